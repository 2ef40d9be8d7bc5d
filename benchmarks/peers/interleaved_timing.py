"""Times several runtimes in interleaved rounds, so that changes in the machine's load affect all of them equally."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Job = Callable[[], Any]
_ROUND_COUNT = 5
_WARM_UP_SECONDS = 0.01
_COOLDOWN_SECONDS = 0.05  # a runtime's idle threads spin for a while, and would slow the next runtime


class Entry(NamedTuple):
    """One variant of a runtime. `warm_up` is not timed, and `prepare` is called before each of its rounds."""

    runtime: str
    variant: str
    jobs: Sequence[Job]
    warm_up: Sequence[Job]
    prepare: Job = lambda: None


class Timing(NamedTuple):
    """A runtime's fastest variant, and its milliseconds for a job."""

    variant: str
    median: float
    p99: float


def time_implementations(entries: Sequence[Entry]) -> dict[str, Timing]:
    """Returns each runtime's timing. Each job runs once: in a round, each entry runs its next slice of jobs."""
    seconds: list[list[float]] = [[] for _ in entries]
    for entry in entries:
        entry.prepare()
        for job in entry.warm_up:
            job()
    for round_index in range(_ROUND_COUNT):
        for entry, durations in zip(entries, seconds, strict=True):
            entry.prepare()
            time.sleep(_COOLDOWN_SECONDS)
            _run_warm_up(entry.warm_up)
            for job in entry.jobs[
                round_index * len(entry.jobs) // _ROUND_COUNT : (round_index + 1) * len(entry.jobs) // _ROUND_COUNT
            ]:
                start_time = time.perf_counter()
                job()
                durations.append(time.perf_counter() - start_time)
    timings_by_runtime: dict[str, list[Timing]] = {}
    for entry, durations in zip(entries, seconds, strict=True):
        timings_by_runtime.setdefault(entry.runtime, []).append(
            Timing(entry.variant, *(1e3 * np.percentile(durations, [50, 99])).tolist())
        )
    return {runtime: min(times, key=lambda timing: timing.median) for runtime, times in timings_by_runtime.items()}


def _run_warm_up(jobs: Sequence[Job]) -> None:
    deadline = time.perf_counter() + _WARM_UP_SECONDS
    for job in jobs:
        job()
        if time.perf_counter() > deadline:
            return


def check_agreement(outputs: Mapping[str, np.ndarray], tolerance: float = 1e-4) -> float:
    """Returns the maximum difference from the first of `outputs`. Raises RuntimeError if it exceeds `tolerance`."""
    first = next(iter(outputs.values()))
    differences = {name: float(np.abs(output - first).max()) for name, output in outputs.items()}
    if not all(difference <= tolerance for difference in differences.values()):
        raise RuntimeError(f"the runtimes' outputs disagree by more than tolerance={tolerance}: {differences}")
    return max(differences.values())
