"""Reads and writes a data directory: `schema.json`, `train.jsonl`, and optionally `dev.jsonl` and `test.jsonl`.

A split file has one dialogue on each line, indented dialogues one after another, or one array of dialogues.
"""

import codecs
import contextlib
import functools
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import IO

import msgspec
from etils import epath

from data_pipeline.corpus import SPLITS, Corpus
from data_pipeline.dialogue_json import ErrorHandler, encode_dialogue, parse_dialogue, parse_domains, raise_input_error
from data_pipeline.importers.detection import format_import_advice
from data_pipeline.name_lookup import SchemaLookup
from gsat_jax.dialogue import Dialogue
from gsat_jax.errors import InputError, convert_read_errors, prefix_errors
from gsat_jax.evaluation.protocols import get_protocol
from gsat_jax.io.files import write_atomically
from gsat_jax.io.records import decode_text, format_json_error, parse_json
from gsat_jax.schema import Schema

FILE_NAMES = ("schema.json", *(f"{split}.jsonl" for split in SPLITS))
MAX_LINE_BYTES = 16 * 2**20
"""The maximum size of one dialogue."""
MAX_ARRAY_BYTES = 2**30
"""The maximum size of a file that is one array, which is held in memory whole."""


def read_folder(path: epath.PathLike) -> Corpus:
    """Returns the corpus in the data directory `path`. Only the schema is read now; splits are read on demand."""
    directory = validate_data_directory(path)
    schema = Schema.load(directory / "schema.json")
    with prefix_errors(directory / "schema.json"):
        get_protocol(schema)
    reader = functools.partial(read_dialogues, schema=schema, labelled=True)
    readers = {split: functools.partial(reader, file) for split, file in find_split_files(directory).items()}
    return Corpus(str(directory), schema, readers, functools.partial(_read_domains, directory / "train.jsonl", schema))


def validate_data_directory(path: epath.PathLike) -> epath.Path:
    """Returns `path` as an `epath.Path`. Raises `InputError` if it is not a directory, or needs importing."""
    directory = epath.Path(path)
    if advice := format_import_advice(directory):
        raise InputError(advice)
    if not directory.is_dir():
        raise InputError(
            f"{directory} is not a directory. Give the directory that contains schema.json and train.jsonl."
        )
    return directory


def validate_output_directory(path: epath.PathLike) -> epath.Path:
    """Returns `path` as an `epath.Path`. Raises `InputError` if it is a file or already has a dataset file."""
    directory = epath.Path(path)
    if directory.exists():
        if not directory.is_dir():
            raise InputError(f"the output directory {directory} is a file. Choose another path.")
        if existing_names := sorted({entry.name for entry in directory.iterdir()}.intersection(FILE_NAMES)):
            raise InputError(
                f"{directory} already contains {', '.join(existing_names)}. Choose another output directory."
            )
    return directory


def find_split_files(directory: epath.Path) -> dict[str, epath.Path]:
    """Returns the path of each split file that exists in `directory`."""
    return {split: file for split in SPLITS if (file := directory / f"{split}.jsonl").exists()}


def is_schema_only(directory: epath.PathLike) -> bool:
    """Whether `directory` has no train.jsonl, and no file that could be training data under another name."""
    names = {path.name for path in epath.Path(directory).iterdir() if not (path.is_dir() or path.name.startswith("."))}
    return "train.jsonl" not in names and names.issubset(FILE_NAMES)


def write_folder(corpus: Corpus, path: epath.PathLike) -> Counter[str]:
    """Atomically writes `corpus` as a data directory at `path`, and returns the dialogue count of each split."""
    return write_lines(
        corpus.schema, {split: map(encode_dialogue, reader()) for split, reader in corpus.readers.items()}, path
    )


def write_lines(schema: Schema, splits: Mapping[str, Iterable[bytes]], path: epath.PathLike) -> Counter[str]:
    """Like `write_folder`, for dialogues that are already encoded as JSON lines."""
    directory = validate_output_directory(path)
    counts: Counter[str] = Counter()
    with write_atomically(directory, commit_file="schema.json") as temporary_path:
        temporary_path.mkdir()
        (temporary_path / "schema.json").write_bytes(schema.to_json().encode())
        for split, lines in splits.items():
            with (temporary_path / f"{split}.jsonl").open("wb") as file:
                for line in lines:
                    file.write(line + b"\n")
                    counts[split] += 1
    return counts


def read_dialogues(path: epath.PathLike, schema: Schema | None, *, labelled: bool) -> Iterator[Dialogue]:
    """Streams the dialogues in the file `path`, or in stdin for "-". Labels are ignored unless `labelled`."""
    return (dialogue for _, dialogue in read_numbered_dialogues(path, schema, labelled=labelled))


def read_numbered_dialogues(
    path: epath.PathLike, schema: Schema | None, *, labelled: bool, on_error: ErrorHandler = raise_input_error
) -> Iterator[tuple[int, Dialogue]]:
    """Yields each dialogue's line number and the dialogue. If `labelled`, a file without dialogues is an error."""
    lookup, dialogue_count = SchemaLookup(schema), 0
    file_name = "stdin" if path == "-" else os.fspath(path)
    with _open_input(path) as file:
        for dialogue_count, (line_number, text) in enumerate(split_json_values(file, file_name), 1):
            location = f"{file_name}, line {line_number}"
            try:
                data = _parse_json_value(text, line_number)
            except InputError as error:
                on_error(location, str(error))
                continue
            yield (
                line_number,
                parse_dialogue(
                    data,
                    lookup,
                    labelled=labelled,
                    location=location,
                    default_id=str(dialogue_count),
                    on_error=on_error,
                ),
            )
    if labelled and not dialogue_count:
        on_error(file_name, "it has no dialogues. Put one on each line.")


def _read_domains(path: epath.Path, schema: Schema) -> Iterator[str]:
    if not path.exists():
        return
    lookup = SchemaLookup(schema)
    with _open_input(path) as file:
        for line_number, text in split_json_values(file, str(path)):
            with prefix_errors(f"{path}, line {line_number}"):
                yield from parse_domains(text, lookup)


def _open_input(path: epath.PathLike) -> contextlib.AbstractContextManager[IO[bytes]]:
    with prefix_errors(path), convert_read_errors():
        return contextlib.nullcontext(sys.stdin.buffer) if path == "-" else epath.Path(path).open("rb")


def split_json_values(file: IO[bytes], file_name: str, *, allows_array: bool = True) -> Iterator[tuple[int, bytes]]:
    """Lazily yields the first line number and the bytes of each top-level value.

    With `allows_array`, a file that starts with an array is that one array, and its items are yielded.
    """
    lines = enumerate(iter(functools.partial(file.readline, MAX_LINE_BYTES + 1), b""), 1)
    is_first = True
    for line_number, line in lines:
        text = line.removeprefix(codecs.BOM_UTF8)
        if is_first and allows_array and text.lstrip().startswith(b"["):
            yield from _split_json_array(text + file.read(MAX_ARRAY_BYTES), line_number, file_name)
            return
        if is_first and b"\0" in text:
            raise InputError(f"{file_name}, line {line_number}: it is not UTF-8 text. Save the file as UTF-8.")
        if text.rstrip() == b"{":
            line = text = _read_indented_object(text, lines)
        _validate_dialogue_size(line, line_number, file_name)
        if text.strip():
            is_first = False
            yield line_number, text


def _parse_json_value(text: bytes, first_line: int) -> object:
    """Decodes `text`, which starts on line `first_line` of its file."""
    return parse_json(
        decode_text(text).rstrip(),
        first_line,
        advice="Each line must be one whole dialogue in JSON, or the file one array.",
    )


def _read_indented_object(first_line: bytes, lines: Iterator[tuple[int, bytes]]) -> bytes:
    """Returns the object that `first_line` opens, up to the first unindented closing brace."""
    text = bytearray(first_line)
    for _, line in lines:
        text += line
        if line.startswith(b"}") or len(text) > MAX_LINE_BYTES:
            break
    return bytes(text)


def _split_json_array(array: bytes, line_number: int, file_name: str) -> Iterator[tuple[int, bytes]]:
    if len(array) > MAX_ARRAY_BYTES:
        raise InputError(f"{file_name}: one array may have {MAX_ARRAY_BYTES:,} bytes. Put one dialogue on each line.")
    try:
        items = msgspec.json.decode(array, type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        with prefix_errors(f"{file_name}, in the array that starts on line {line_number}"):
            advice = 'A file is one array of dialogues, or has one on each line, as in {"turns": […]}.'
            raise InputError(f"{format_json_error(error, array, line_number)} {advice}") from None
    end = 0
    for item in map(bytes, items):
        start = array.index(item, end)
        line_number += array.count(b"\n", end, start)
        _validate_dialogue_size(item, line_number, file_name)
        yield line_number, item
        line_number, end = line_number + item.count(b"\n"), start + len(item)


def _validate_dialogue_size(text: bytes, line_number: int, file_name: str) -> None:
    if len(text) > MAX_LINE_BYTES:
        raise InputError(
            f"{file_name}, line {line_number}: it is over the limit of {MAX_LINE_BYTES:,} bytes a dialogue."
        )
