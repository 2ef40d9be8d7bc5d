"""Recognizes input that must be imported, so that a command that expects a data directory can say how."""

import codecs
import pathlib
import re
import shlex

from etils import epath

from data_pipeline.corpus import SPLITS
from gsat_jax.io.files import is_local

_SAMPLE_BYTES = 2**18
_MAX_SAMPLED_FILES = 100
_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods")
_SPREADSHEET_SUFFIXES = (".csv", ".tsv", *_WORKBOOK_SUFFIXES)
_OTHER_SUFFIXES = (".json", ".jsonl", ".ndjson", ".yml", ".yaml")
_DESCRIPTIONS = {"messages": "chat logs", "csv": "a spreadsheet", "rasa": "Rasa data"}
_NATIVE_KEY = re.compile(rb'"turns"\s*:')
_PATTERNS = {
    "messages": re.compile(rb'"role"\s*:\s*"(?:user|assistant|system|developer)"|"messages"\s*:\s*\['),
    "rasa": re.compile(rb"^(?:nlu|slots|intents):", re.MULTILINE),
    "csv": re.compile(rb'(?:^|[,;\t]) *"?(?:speaker|role|sender)"? *[,;\t\r\n]', re.MULTILINE | re.IGNORECASE),
}


def format_import_advice(path: epath.Path) -> str | None:
    """Returns a message with the `convert` command if `path` is, or contains, input in an importable format."""
    if not (found := _find_importable_input(path)):
        return None
    input_format, input_path = found
    output_directory = path.parent / f"{path.stem}_data" if path.name not in ("", "..") else path / "converted"
    subject, instruction = f"{input_path} holds {_DESCRIPTIONS[input_format]}", "Convert it"
    if input_path.suffix.lower() in _WORKBOOK_SUFFIXES:
        input_path, instruction = input_path.with_suffix(".csv"), 'Save it as "CSV UTF-8", convert it'
    arguments = [f"--input_format={input_format}", f"--input={input_path}", f"--output={output_directory}"]
    if path.is_dir() and (path / "schema.json").exists():
        arguments.insert(2, f"--schema={path / 'schema.json'}")
    return (
        f"{subject}, not the dialogues of a data directory. {instruction}, and pass the output as --data:\n"
        f"  python -m launch.convert {shlex.join(arguments)}"
    )


def _find_importable_input(path: epath.Path) -> tuple[str, epath.Path] | None:
    """Returns the format and the path of the input. Beside a split file, other files are not considered."""
    if not path.is_dir():
        files = [path]
    elif not (files := [file for split in SPLITS if (file := path / f"{split}.jsonl").exists()]):
        entries = [*path.iterdir(), *path.glob("domain/*.y*ml"), *path.glob("data/*.y*ml")]
        files = sorted(entry for entry in entries if entry.name != "schema.json")[:_MAX_SAMPLED_FILES]
    has_schema = path.is_dir() and (path / "schema.json").exists()  # then a spreadsheet may be any other table
    formats = {file: input_format for file in files if (input_format := _detect_format(file, not has_schema))}
    if "rasa" in formats.values():
        return "rasa", path
    return next(((input_format, file) for file, input_format in formats.items()), None)


def _detect_format(path: epath.Path, accepts_any_spreadsheet: bool) -> str | None:
    """Returns the `--input_format` of the file `path`, from its suffix or its first bytes."""
    suffix = path.suffix.lower()
    if suffix not in (*_SPREADSHEET_SUFFIXES, *_OTHER_SUFFIXES) or not _is_regular_file(path):
        return None
    if accepts_any_spreadsheet and suffix in _SPREADSHEET_SUFFIXES:
        return "csv"
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES).removeprefix(codecs.BOM_UTF8)
    if _NATIVE_KEY.search(sample):
        return None
    is_json = sample.lstrip()[:1] in (b"{", b"[")
    candidates = ["messages"] if is_json else ["rasa"] if suffix in (".yml", ".yaml") else ["csv"]
    return next((input_format for input_format in candidates if _PATTERNS[input_format].search(sample)), None)


def _is_regular_file(path: epath.Path) -> bool:
    """Returns False for a pipe, which sampling would consume."""
    return pathlib.Path(path).is_file() if is_local(path) else path.exists()
