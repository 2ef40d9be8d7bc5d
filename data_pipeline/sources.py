"""Finds the raw files and the cache directory of a public corpus, without importing TFDS."""

import hashlib
import importlib
from typing import NamedTuple, cast

from etils import epath

from data_pipeline.corpora.reader import Files, Reader
from gsat_jax.errors import InputError
from gsat_jax.io.files import get_cache_directory

VERSION = "1.0.0"
"""The version of the cached datasets. Increase it when any reader's output changes."""


class Source(NamedTuple):
    """The inputs and the output location of a dataset build.

    Attributes:
        name: The dataset's name, such as "woz/en".
        files: The files in `--raw_dir`, or None to download them.
        cache_directory: Specific to the contents of `files`, because TFDS keys a dataset by name and version only.
        download_hint: A sentence that says how to get the files manually.
    """

    name: str
    files: Files | None
    cache_directory: epath.Path
    download_hint: str

    @property
    def data_directory(self) -> epath.Path:
        """The path of the built dataset's copy in the data directory format."""
        return self.cache_directory / "folders" / self.name / VERSION


def find_source(name: str, raw_dir: epath.PathLike | None) -> Source:
    """Returns the source of the dataset `name`. Reads all of its files in `raw_dir` to hash them."""
    corpus, _, config = name.partition("/")
    reader = cast(Reader, importlib.import_module(f"data_pipeline.corpora.{corpus}"))
    download_hint = f"Get it from {reader.HOMEPAGE} and pass --raw_dir, a directory with {reader.LAYOUT}."
    if not raw_dir and not reader.get_downloads(config):
        raise InputError(f"{name} cannot be downloaded automatically. {download_hint}")
    files = _find_raw_files(reader, config, epath.Path(raw_dir)) if raw_dir else None
    return Source(
        name, files, get_cache_directory("datasets") / (_hash_files(files) if files else "downloaded"), download_hint
    )


def _find_raw_files(reader: Reader, config: str, raw_dir: epath.Path) -> Files:
    files = {}
    for name in reader.list_files(config, raw_dir):  # lazily, because one file may list the following ones
        files[name] = path = raw_dir / name
        if not path.exists():
            raise InputError(
                f"{path} is missing. --raw_dir is a directory with {reader.LAYOUT}, from {reader.HOMEPAGE}."
            )
    return files


def _hash_files(files: Files) -> str:
    digest = hashlib.sha256()
    for name, path in files.items():
        with path.open("rb") as file:
            digest.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
