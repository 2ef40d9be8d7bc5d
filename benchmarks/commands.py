"""Runs each command as a user does, at the data's size and at ten times it, and prints a table. Use an idle machine.

python -m benchmarks.commands --model=runs/woz/model --dataset=woz/en --raw_dir=RAW/woz

Times are of whole processes, imports included, with caches of their own that start empty. A command that had to
compile is run and timed again. The larger data is the same dialogues repeated, under new ids. It needs Linux.
"""

import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from absl import flags
from etils import epath

from data_pipeline.folder import read_folder
from gsat_jax.errors import InputError
from gsat_jax.io.files import get_cache_directory
from launch.common.command import run_command
from launch.common.input_flags import define_data_flags

_COMMANDS = ("convert", "check", "start", "predict", "evaluate", "report", "serve")

OPTIONS = flags.FlagValues()
flags.DEFINE_string("model", "focus", "A model directory, or rule or focus.", OPTIONS)
flags.DEFINE_enum("split", "test", ["dev", "test"], "What is tracked. No score is printed.", OPTIONS)
flags.DEFINE_integer("copies", 10, "Number of copies of the data in the larger runs.", 2, None, OPTIONS)
flags.DEFINE_multi_enum("only", list(_COMMANDS), _COMMANDS, "What to time; give it once for each.", OPTIONS)
define_data_flags(OPTIONS)

_FIRST_TURN_SCRIPT = """
import sys
from gsat_jax import Tracker
tracker = Tracker.load(sys.argv[1])
tracker.update(tracker.start(), "I am looking for a cheap place in the north.", now="2027-03-15T10:20")
"""


class ResourceUsage(NamedTuple):
    seconds: float
    peak_mib: float


class DataDirectory(NamedTuple):
    """A data directory, with the number of turns in each split."""

    path: pathlib.Path
    turn_counts: Counter[str]


Measurement = tuple[str, int, ResourceUsage]
"""A command's label, its turn count and its resource usage."""


def run_python(*arguments: str, **environment: str) -> ResourceUsage:
    """Runs a new process. Its peak memory is never reported below this one's, so this one imports no JAX."""
    start_time = time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise InputError(f"python {' '.join(arguments)} failed:\n{log.read()}")
    return ResourceUsage(time.monotonic() - start_time, usage.ru_maxrss / 1024)


def run_launcher(name: str, **flag_values: object) -> ResourceUsage:
    """Runs `launch.<name>` with those of `flag_values` that are set."""
    return run_python("-m", f"launch.{name}", *(f"--{flag}={value}" for flag, value in flag_values.items() if value))


def replicate_data(source: pathlib.Path, copy_count: int) -> DataDirectory:
    """Writes a directory beside `source` in which each dialogue is repeated `copy_count` times."""
    directory = DataDirectory(source.with_name(f"{copy_count} copies"), Counter())
    directory.path.mkdir()
    shutil.copy(source / "schema.json", directory.path)
    for file in source.glob("*.jsonl"):
        with (directory.path / file.name).open("w") as output:
            for copy_index in range(copy_count):
                with file.open("rb") as lines:
                    for dialogue in map(json.loads, lines):
                        print(json.dumps(dialogue | {"id": f"{dialogue['id']}/{copy_index}"}), file=output)
                        directory.turn_counts[file.stem] += len(dialogue["turns"])
    return directory


def measure_commands(temporary_directory: pathlib.Path) -> Iterator[Measurement]:
    """Yields a measurement of each command in `--only`, on each size of data."""
    data_flags = {name: OPTIONS[name].value for name in ("data", "dataset", "raw_dir", "oracle_lu")}
    first_build = run_launcher("convert", **data_flags, output=temporary_directory / "data")
    directories = [replicate_data(temporary_directory / "data", copy_count) for copy_count in (1, OPTIONS.copies)]
    if "convert" in OPTIONS.only and not OPTIONS.data:
        turns = sum(directories[0].turn_counts.values())
        yield "`convert --dataset`, the first time", turns, first_build
        yield (
            "`convert --dataset`, again",
            turns,
            run_launcher("convert", **data_flags, output=temporary_directory / "again"),
        )
    for name in _COMMANDS:
        if name in OPTIONS.only:
            yield from _measure_command(name, directories)


def _measure_command(name: str, directories: list[DataDirectory]) -> Iterator[Measurement]:
    if name == "start":
        cold = run_python("-c", _FIRST_TURN_SCRIPT, OPTIONS.model, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
        yield "import, `load` and one `update`, nothing compiled", 0, cold
        yield "the same, with the cache that training leaves", 0, run_python("-c", _FIRST_TURN_SCRIPT, OPTIONS.model)
        return
    for directory in directories:
        programs_before, measurements = _list_compiled_programs(), list(_run_on_data(name, directory))
        yield from measurements if _list_compiled_programs() == programs_before else _run_on_data(name, directory)


def _run_on_data(name: str, directory: DataDirectory) -> Iterator[Measurement]:
    data, model, split = directory.path, OPTIONS.model, OPTIONS.split
    total_turn_count, split_turn_count = sum(directory.turn_counts.values()), directory.turn_counts[split]
    match name:
        case "convert":
            yield "`convert --data`", total_turn_count, run_launcher("convert", data=data, output=f"{data} converted")
        case "check":
            yield "`check`", total_turn_count, run_launcher("check", data=data)
        case "predict":
            files = {"input": data / f"{split}.jsonl", "output": f"{data}.jsonl", "schema": data / "schema.json"}
            yield "`predict`", split_turn_count, run_launcher("predict", model=model, **files)
        case "evaluate":
            yield "`evaluate`", split_turn_count, run_launcher("evaluate", model=model, data=data, split=split)
        case "report":
            usage = run_launcher("evaluate", model=model, data=data, split=split, report=f"{data}.html")
            yield "`evaluate --report`", split_turn_count, usage
        case "serve":
            yield from _measure_server(directory)


def _measure_server(directory: DataDirectory) -> Iterator[Measurement]:
    from benchmarks import serving  # imported late, since its client adds to this process's peak memory

    dialogues = [dialogue.turns for dialogue in read_folder(directory.path).stream_split(OPTIONS.split)]
    start_time = time.monotonic()
    with serving.start_server(OPTIONS.model) as (url, server):

        def measure_interval() -> ResourceUsage:
            nonlocal start_time
            previous_time, start_time = start_time, time.monotonic()
            return ResourceUsage(start_time - previous_time, _read_peak_mib(server.pid))

        yield "`serve`, until it is ready", 0, measure_interval()
        serving.send_updates(url, dialogues)
        yield "`/v1/update`, 32 connections", directory.turn_counts[OPTIONS.split], measure_interval()
        serving.send_batches(url, dialogues)
        yield "`/v1/track`, 100 dialogues a request", directory.turn_counts[OPTIONS.split], measure_interval()


def _list_compiled_programs() -> set[epath.Path]:
    return set(get_cache_directory("compiled").glob("*"))


def _read_peak_mib(pid: int) -> float:
    """Returns the peak resident memory of the running process `pid`."""
    return int(pathlib.Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def main() -> None:
    print("| command | turns | seconds | turns a second | peak MiB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["GSAT_JAX_CACHE"] = f"{temporary_directory}/cache"
        for name, turns, (seconds, peak_mib) in measure_commands(pathlib.Path(temporary_directory)):
            count, rate = (f"{turns:,}", f"{turns / seconds:,.0f}") if turns else ("", "")
            print(f"| {name} | {count} | {seconds:.2f} | {rate} | {peak_mib:.0f} |", flush=True)


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
