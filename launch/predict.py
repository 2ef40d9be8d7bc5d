"""Tracks dialogues in bulk. It reads one dialogue a line, needs no labels, and writes one line for each, in order.

python -m launch.predict --model=runs/woz/model --input=dialogues.jsonl --output=states.jsonl
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import IO, Any

from absl import flags
from etils import epath

from data_pipeline.folder import read_dialogues
from data_pipeline.predictions import encode_prediction, encode_tracker_output
from gsat_jax.errors import InputError
from gsat_jax.evaluation.metrics import track_dialogues
from gsat_jax.io.files import write_atomically
from gsat_jax.runtime.distributed import is_primary_process
from gsat_jax.tracker import DistributedTracker
from launch.common.command import cache_all_compilations, run_command
from launch.common.distributed_flags import define_distributed_flags, join_distributed_job
from launch.common.input_flags import define_model_flags, validate_outputs

OPTIONS = flags.FlagValues()
define_model_flags(OPTIONS)
flags.DEFINE_string("input", "-", "A file of dialogues, as in a data directory; - is stdin.", OPTIONS)
flags.DEFINE_string("output", "-", "The file to write; - is stdout.", OPTIONS)
flags.DEFINE_enum("format", "jsonl", ["jsonl", "dstc2"], "dstc2 is that challenge's tracker-output JSON.", OPTIONS)
define_distributed_flags(OPTIONS)


@join_distributed_job(OPTIONS)
def main() -> None:
    cache_all_compilations()
    tracker = DistributedTracker.load(OPTIONS.model, OPTIONS.schema)
    results = track_dialogues(tracker, read_dialogues(OPTIONS.input, tracker.schema, labelled=False))
    lines = (encode_prediction(dialogue.id, states) + b"\n" for dialogue, states in results)
    with _open_output(OPTIONS.output if is_primary_process() else "-") as output:
        for chunk in encode_tracker_output(results, OPTIONS.input) if OPTIONS.format == "dstc2" else lines:
            output.write(chunk)


@contextlib.contextmanager
def _open_output(path: str) -> Iterator[IO[Any]]:
    if path == "-" or _is_stdout(path):
        yield sys.stdout.buffer
        return
    if epath.Path(path).is_dir():
        raise InputError(f'--output takes a file, and "{path}" is a directory.')
    validate_outputs(OPTIONS, [path])
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        yield file


def _is_stdout(path: str) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(sys.stdout.fileno()))  # noqa: PTH116
    except OSError:  # `path` does not exist, or stdout has no file descriptor
        return False


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
