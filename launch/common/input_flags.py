"""The flags that name a command's input data and model, and the check that no output replaces an input."""

import contextlib
import os
import stat
import sys
from collections.abc import Hashable, Iterable, Iterator

from absl import flags
from etils import epath

from data_pipeline import sources
from data_pipeline.corpus import Corpus
from data_pipeline.datasets import DATASETS, MIXTURES, load_dataset
from data_pipeline.folder import FILE_NAMES, read_folder
from gsat_jax.errors import InputError
from gsat_jax.io.files import is_local
from launch.common.command import flagfile_paths


def define_data_flags(options: flags.FlagValues) -> None:
    """Defines the flags that `load_corpus` reads in `options`."""
    flags.DEFINE_string("dataset", None, f"A dataset by name: {', '.join(DATASETS)}.", options)
    flags.DEFINE_string("raw_dir", None, "A directory with the dataset's raw files, instead of a download.", options)
    flags.DEFINE_bool("oracle_lu", False, "Give the tracker the dataset's gold user acts as input.", options)
    flags.DEFINE_string("data", None, "A data directory. It overrides --dataset, --raw_dir and --oracle_lu.", options)


def load_corpus(options: flags.FlagValues) -> Corpus:
    """Returns the corpus that the parsed `options` name."""
    if options.data:
        if options.oracle_lu:
            print("--oracle_lu is ignored with --data: user_acts are read from the data files.", file=sys.stderr)
        return read_folder(options.data)
    if not options.dataset:
        raise InputError(f"no data was given. Pass --data=DIRECTORY, or --dataset with one of {', '.join(DATASETS)}.")
    return load_dataset(options.dataset, options.raw_dir, options.oracle_lu)


def define_model_flags(options: flags.FlagValues) -> None:
    """Defines the arguments of `Tracker.load` as flags in `options`."""
    flags.DEFINE_string(
        "model", None, "A model directory; base, with --schema; or rule or focus.", options, required=True
    )
    flags.DEFINE_string("schema", None, "The schema for base, or one to replace the model's.", options)


def validate_outputs(
    options: flags.FlagValues, outputs: Iterable[epath.PathLike], other_inputs: Iterable[epath.PathLike] = ()
) -> None:
    """Raises `InputError` if an output is the same file as an input that `options` names, or one of `other_inputs`."""
    outputs_by_id = {file_id: path for path in outputs if (file_id := _get_file_id(path))}
    if not outputs_by_id:
        return
    for path in [*_list_inputs(options), *other_inputs]:
        if output := outputs_by_id.get(_get_file_id(path)):
            name = "stdin" if isinstance(path, int) else path
            raise InputError(f"writing {output} would replace the input {name}. Choose another output path.")


def _list_inputs(options: flags.FlagValues) -> Iterator[epath.PathLike | int]:
    """Yields the path or the file descriptor of each input that the flags name."""
    # Imported here because they import JAX, which `convert` must not.
    from gsat_jax.models.pretrained import resolve_model_directory
    from gsat_jax.models.registry import BASELINES
    from gsat_jax.models.serialization import list_model_files

    values = options.flag_values_dict()
    yield from flagfile_paths
    if values.get("schema"):
        yield options.schema
    if values.get("input") == "-":
        with contextlib.suppress(OSError):  # stdin has no file descriptor
            yield sys.stdin.fileno()
    elif values.get("input"):
        yield options.input
    if values.get("model") and options.model not in BASELINES:
        yield from list_model_files(resolve_model_directory(options.model))
    if values.get("init"):
        yield from list_model_files(resolve_model_directory(options.init))
    for vector_source in values.get("vectors", []):
        path = epath.Path(vector_source.removeprefix("ngrams:")).expanduser()
        yield from path.iterdir() if path.is_dir() else [path]
    if values.get("data"):
        yield from (epath.Path(options.data) / name for name in FILE_NAMES)
    elif values.get("dataset") not in (None, "quickstart", *MIXTURES):
        source = sources.find_source(options.dataset, options.raw_dir)
        yield from (source.files or {}).values()
        yield from (source.data_directory / name for name in FILE_NAMES)


def _get_file_id(path: epath.PathLike | int) -> Hashable:
    """Returns an id that all symlinks and hard links to one regular file share, or None if `path` is not one."""
    if not isinstance(path, int) and not is_local(path):
        return str(epath.Path(path)) if epath.Path(path).exists() else None
    try:
        status = os.stat(path)  # noqa: PTH116 (it may be a file descriptor)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
