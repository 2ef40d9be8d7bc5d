"""Checks a data directory in one pass, and prints every error, warnings, and counts for each slot.

python -m launch.check --data=my_data

The exit status is 2 if there is an error, and 0 if there are only warnings.
"""

import shlex

from absl import flags

from data_pipeline.validation.findings import format_count, format_list
from data_pipeline.validation.validator import DatasetValidator, format_statistics_table
from gsat_jax.errors import InputError
from gsat_jax.schema import Schema, select_default_tracker
from launch.common.command import run_command

OPTIONS = flags.FlagValues()
flags.DEFINE_string(
    "data", None, "The data directory: schema.json, train.jsonl, and any other splits.", OPTIONS, required=True
)


def main() -> None:
    validator = DatasetValidator(OPTIONS.data)
    print(*format_statistics_table(validator), "", *validator.warnings.format_lines("warning"), sep="\n", flush=True)
    if validator.errors or not validator.schema:
        summary = f"{OPTIONS.data} has {format_count(len(validator.errors), 'error')}."
        raise InputError("\n".join([summary, *validator.errors.format_lines("error")]))
    print(
        f"No errors, and {format_count(len(validator.warnings), 'warning')}. {_format_tracker_choice(validator.schema)}"
    )
    print(f"Next: python -m launch.train {shlex.quote(f'--data={OPTIONS.data}')} --workdir=runs/first")


def _format_tracker_choice(schema: Schema) -> str:
    open_slots = [name for name, slot in schema.slots.items() if not slot.closed]
    reason = "every slot is closed"
    if any(slot.multiple or slot.type not in ("string", "boolean") for slot in schema.slots.values()):
        reason = "the schema has typed or multiple slots"
    elif open_slots:
        reason = f"the schema has open slots: {format_list(open_slots)}"
    return f"Training will choose --tracker={select_default_tracker(schema)}, since {reason}."


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
