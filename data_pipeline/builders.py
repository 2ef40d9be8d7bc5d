"""The public corpora as TFDS datasets. An example is one dialogue: its id, and its JSON line."""

import contextlib
import functools
import io
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import filelock
import requests
from absl import logging
from etils import epath

from data_pipeline import sources
from data_pipeline.corpora import dstc2, m2m, multidogo, multiwoz, multiwoz21, restaurant8k, sgd, snips, unified, woz
from data_pipeline.corpora.reader import Files, Reader
from data_pipeline.corpus import SPLITS
from data_pipeline.dialogue_json import encode_dialogue
from data_pipeline.folder import write_lines
from gsat_jax.errors import InputError
from gsat_jax.io.compressed import CompressedSequence
from gsat_jax.io.records import parse_json
from gsat_jax.schema import Schema

try:
    import array_record  # noqa: F401 (TFDS would import it only after the download)
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.download import downloader
    from tensorflow_datasets.core.download.checksums import UrlInfo
    from tensorflow_datasets.core.download.download_manager import NonMatchingChecksumError
except ModuleNotFoundError as error:
    raise InputError(
        f"building a public corpus requires tensorflow-datasets and array-record ({error}), which gsat-jax installs "
        "only under Python 3.14 on Linux or macOS. Run `python -m launch.convert --dataset=NAME --output=DIRECTORY` "
        "there, then pass --data=DIRECTORY here."
    ) from None

_DIALOGUES_PER_SHARD = 1_000
"""TFDS holds a whole shard in memory while it writes it."""
_DOWNLOAD_CONFIG = tfds.download.DownloadConfig(try_download_gcs=False, force_checksums_validation=True)

_Examples = Iterator[tuple[int, dict[str, str]]]


class DialogueBuilder(tfds.core.ShardBasedBuilder):
    """Builds one corpus from `files`, or downloads it if `files` is None. The schema is in `info.metadata`."""

    VERSION = tfds.core.Version(sources.VERSION)
    reader: Reader

    def __init__(self, *, files: Files | None = None, **kwargs: Any) -> None:
        self._files = files
        super().__init__(file_format="array_record", **kwargs)

    @property
    def url_infos(self) -> dict[str, UrlInfo]:
        """The expected size and checksum of each download."""
        downloads = self.reader.get_downloads(self._config_name).values()
        return {url: UrlInfo(tfds.core.utils.Size(size), sha256, filename=None) for url, size, sha256 in downloads}

    @property
    def _config_name(self) -> str:
        return self.builder_config_name or ""

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.reader.__doc__,
            homepage=self.reader.HOMEPAGE,
            features=tfds.features.FeaturesDict({"id": tfds.features.Text(), "json": tfds.features.Text()}),
            metadata=tfds.core.MetadataDict(),
            disable_shuffling=True,
        )

    def _shard_iterators_per_split(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        urls = {name: download.url for name, download in self.reader.get_downloads(self._config_name).items()}
        files = self._files or dl_manager.download(urls)
        self.info.metadata["schema"] = parse_json(self.reader.read_schema(self._config_name, files).to_json())
        return {split: shards for split in SPLITS if (shards := self._build_shards(files, split))}

    def _build_shards(self, files: Files, split: str) -> list[Callable[[], _Examples]]:
        dialogues = self.reader.read_split(self._config_name, files, split)
        lines = CompressedSequence(
            ((dialogue.id, encode_dialogue(dialogue)) for dialogue in dialogues), tuple[str, bytes]
        )
        return [
            functools.partial(_generate_examples, lines[start : start + _DIALOGUES_PER_SHARD], start)
            for start in range(0, len(lines), _DIALOGUES_PER_SHARD)
        ]


class Woz(DialogueBuilder):
    """WOZ 2.0."""

    reader = woz
    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name) for name in ("en", "it", "de"))


class Dstc2(DialogueBuilder):
    """DSTC2."""

    reader = dstc2


class M2m(DialogueBuilder):
    """Sim-M, Sim-R, and both together."""

    reader = m2m
    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name) for name in ("sim_m", "sim_r", "all"))


class Sgd(DialogueBuilder):
    """Schema-Guided Dialogue."""

    reader = sgd


class Multiwoz21(DialogueBuilder):
    """MultiWOZ 2.1."""

    reader = multiwoz21


class Multiwoz(DialogueBuilder):
    """MultiWOZ 2.1 or 2.4, and 2.2."""

    reader = multiwoz


class Multidogo(DialogueBuilder):
    """Four domains of MultiDoGO."""

    reader = multidogo


class Snips(DialogueBuilder):
    """SNIPS."""

    reader = snips


class Restaurant8k(DialogueBuilder):
    """Restaurants-8k, with each of its training files."""

    reader = restaurant8k
    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name) for name in restaurant8k.CONFIGS)


class Unified(DialogueBuilder):
    """A corpus in ConvLab-3's format."""

    reader = unified


_BUILDERS = {builder.name: builder for builder in DialogueBuilder.__subclasses__()}


def prepare(name: str, raw_dir: epath.PathLike | None = None) -> DialogueBuilder:
    """Returns the builder of the dataset `name`, ready for `as_data_source`."""
    return build_dataset(sources.find_source(name, raw_dir))


def build_dataset(source: sources.Source) -> DialogueBuilder:
    """Builds what the cache lacks: the TFDS dataset, and a data directory that commands read without importing TFDS."""
    corpus, _, config = source.name.partition("/")
    source.cache_directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(source.cache_directory / "build.lock"), _override_tfds_logging_and_retries():
        builder = _BUILDERS[corpus](files=source.files, data_dir=source.cache_directory, config=config or None)
        if not builder.is_prepared():
            print(f"Preparing {source.name} in {source.cache_directory}, once.", file=sys.stderr)
            try:
                builder.download_and_prepare(download_config=_DOWNLOAD_CONFIG)
            except (requests.RequestException, tfds.download.DownloadError, NonMatchingChecksumError) as error:
                raise InputError(f"{source.name} could not be downloaded: {error}\n{source.download_hint}") from None
        if not source.data_directory.exists():
            splits = {split: map(_get_json_line, builder.as_data_source(split)) for split in builder.info.splits}
            write_lines(Schema.load(dict(builder.info.metadata["schema"])), splits, source.data_directory)
    return builder


def _generate_examples(lines: Iterable[tuple[str, bytes]], start_index: int) -> _Examples:
    return enumerate(({"id": dialogue_id, "json": line.decode()} for dialogue_id, line in lines), start_index)


def _get_json_line(example: dict[str, bytes]) -> bytes:
    return example["json"]


@contextlib.contextmanager
def _override_tfds_logging_and_retries() -> Iterator[None]:
    """By default, TFDS prints to stdout, warns about unbuilt datasets, and retries for minutes when offline."""
    verbosity, retries = logging.get_verbosity(), downloader.MAX_RETRIES
    logging.set_verbosity(logging.ERROR)
    downloader.MAX_RETRIES = 3
    tfds.disable_progress_bar()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.set_verbosity(verbosity)
        downloader.MAX_RETRIES = retries
