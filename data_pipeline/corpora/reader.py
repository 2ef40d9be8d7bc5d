"""The interface of a corpus reader, and the functions that readers share."""

import codecs
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

from etils import epath

from gsat_jax.dialogue import Dialogue, Span
from gsat_jax.errors import InputError, prefix_errors
from gsat_jax.io.records import decode_json
from gsat_jax.schema import Schema

Files = Mapping[str, epath.Path]
"""The path of each of a corpus's files, by its name relative to `--raw_dir`."""


class Download(NamedTuple):
    """The URL of a publisher's file, with its expected size in bytes and checksum."""

    url: str
    size: int
    sha256: str


class Reader(Protocol):
    """A module in this package. `config` is the part of a dataset's name after the slash, or empty."""

    HOMEPAGE: str
    LAYOUT: str
    """A description of the expected contents of `--raw_dir`, for error messages."""

    def list_files(self, config: str, raw_dir: epath.Path) -> Iterable[str]:
        """Returns the name, relative to `raw_dir`, of every file that is read."""

    def get_downloads(self, config: str) -> dict[str, Download]:
        """Returns a download for every file that is read, or none if any file has no known checksum."""

    def read_schema(self, config: str, files: Files) -> Schema:
        """Returns the schema, which must not depend on the dialogues of dev or test."""

    def read_split(self, config: str, files: Files, split: str) -> Iterator[Dialogue]:
        """Yields the dialogues of "train", "dev" or "test", in the publisher's order and with its ids."""


def read_json[T](path: epath.Path, target_type: type[T], member: str = "") -> T:
    """Decodes the JSON file `path` as `target_type`. For x.zip, it reads the archive's `member`, by default x."""
    with prefix_errors(path):
        return decode_json(_read_content(path, member or path.stem).removeprefix(codecs.BOM_UTF8), target_type)


def select_file_or_archive(raw_dir: epath.Path, name: str, archive: str) -> str:
    """Returns `name`, or `archive` if only that exists in `raw_dir`."""
    return archive if (raw_dir / archive).exists() and not (raw_dir / name).exists() else name


def split_alternatives(label: str) -> list[str]:
    """Returns the values that a label such as "hotel|guesthouse" accepts."""
    return [value for part in label.split("|") if (value := part.strip())]


def build_tagged_text(segments: Iterable[tuple[str, str | None]]) -> tuple[str, tuple[Span, ...]]:
    """Concatenates pairs of text and slot. Returns the text, and the span without outer whitespace of each slot."""
    text, spans = "", []
    for segment, slot in segments:
        if slot and segment.strip():
            spans.append(Span(slot, len(text + segment) - len(segment.lstrip()), len(text + segment.rstrip())))
        text += segment
    return text, tuple(spans)


def group_span_values(text: str, spans: Iterable[Span]) -> dict[str, tuple[str, ...]]:
    """Returns the distinct substrings of `text` that `spans` mark for each slot."""
    values: dict[str, tuple[str, ...]] = {}
    for span in spans:
        values[span.slot] = tuple(dict.fromkeys((*values.get(span.slot, ()), text[span.start : span.end])))
    return values


def _read_content(path: epath.Path, member: str) -> bytes:
    if path.suffix != ".zip":
        return path.read_bytes()
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            return archive.read(member)
    except (zipfile.BadZipFile, KeyError) as error:
        raise InputError(f"it is not the publisher's archive: {error}") from None
