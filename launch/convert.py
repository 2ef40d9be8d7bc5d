"""Writes a dataset, chat logs, a spreadsheet or a Rasa project as a data directory.

python -m launch.convert --dataset=woz/en --output=data/woz_en
python -m launch.convert --input_format=csv --input=chats.csv --schema=schema.json --output=data/chats

A converted dataset trains and scores exactly as the dataset does. An --input is split into train, dev and test.
"""

import importlib
import shlex
import sys
from collections import Counter

from absl import flags
from etils import epath

from data_pipeline.folder import validate_output_directory, write_folder
from data_pipeline.importers.result import ImportResult, write_import
from gsat_jax.dialogue import format_local_time
from gsat_jax.errors import InputError, prefix_errors
from gsat_jax.schema import Schema
from launch.common.command import run_command
from launch.common.input_flags import define_data_flags, load_corpus

_IMPORTER_MODULES = {"messages": "messages", "csv": "spreadsheet", "rasa": "rasa"}

OPTIONS = flags.FlagValues()
define_data_flags(OPTIONS)
flags.DEFINE_string("input", None, "The file, or Rasa project directory, to import.", OPTIONS)
flags.DEFINE_enum("input_format", None, list(_IMPORTER_MODULES), "The format of --input.", OPTIONS)
flags.DEFINE_string("schema", None, "The schema of --input. By default it is inferred from the input.", OPTIONS)
flags.DEFINE_string("now", None, "The local time, such as 2027-03-15T10:20, of turns with no timestamp.", OPTIONS)
flags.DEFINE_string("output", None, "The output directory. It must not contain a dataset.", OPTIONS, required=True)


def main() -> None:
    if any(OPTIONS[name].value for name in ("input", "input_format", "schema", "now")):
        _import_input()
    else:
        corpus = load_corpus(OPTIONS)
        _print_summary(corpus.name, write_folder(corpus, OPTIONS.output), corpus.schema)


def _import_input() -> None:
    if OPTIONS.data or OPTIONS.dataset:
        raise InputError("--input, --input_format, --schema and --now cannot be combined with --data or --dataset.")
    if not (OPTIONS.input and OPTIONS.input_format):
        raise InputError(f"an import needs both --input=PATH and --input_format={'|'.join(_IMPORTER_MODULES)}.")
    validate_output_directory(OPTIONS.output)
    with prefix_errors("--now"):
        now = format_local_time(OPTIONS.now) if OPTIONS.now else None
    schema = Schema.load(OPTIONS.schema) if OPTIONS.schema else None
    importer = importlib.import_module(f"data_pipeline.importers.{_IMPORTER_MODULES[OPTIONS.input_format]}")
    result: ImportResult = importer.import_dialogues(epath.Path(OPTIONS.input), schema, now)
    counts = write_import(result, OPTIONS.output)
    for line in (*result.notes, *result.skipped.format_lines("skipped")):
        print(line, file=sys.stderr)
    _print_summary(OPTIONS.input, counts, result.schema)
    print(f"Next: python -m launch.check {shlex.quote(f'--data={OPTIONS.output}')}", file=sys.stderr)


def _print_summary(source: str, counts: Counter[str], schema: Schema) -> None:
    sizes = ", ".join(f"{count:,} {split}" for split, count in counts.items())
    content = f"{sizes} dialogues" if counts else "schema.json only"
    print(f"Wrote {source} to {OPTIONS.output}: {content}. {schema.note}".strip(), file=sys.stderr)


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
