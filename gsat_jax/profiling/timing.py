"""Times and traces a program on the local device."""

import itertools
import pathlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from gsat_jax.models.base import Program
from gsat_jax.profiling.hlo import Kernel
from gsat_jax.profiling.targets import is_array

_MIN_DURATION_SECONDS = 0.3
_MIN_ROUND_COUNT = 5
_TRACED_CALL_COUNT = 5


class Timings(NamedTuple):
    """Median seconds of each phase of a call.

    Attributes:
        featurize: Building the program's arguments on the host.
        dispatch: A call with the same arguments that computes nothing.
        device: The program's call, minus `dispatch`.
        state: The rest of the end-to-end call, or 0 if there is none.
    """

    featurize: float
    dispatch: float
    device: float
    state: float


def time_program(program: Program, run_end_to_end: Callable[[], object] | None) -> Timings:
    """Times `program`. `run_end_to_end`, if given, featurizes, runs the program and builds the state.

    The phases are timed in their real order. Repeated alone, each would keep the CPU caches warm and appear faster.
    """
    is_dynamic = [all(map(is_array, jax.tree.leaves(argument))) for argument in program.calls()[0]]
    jitted_noop = jax.jit(lambda *_: 0.0, keep_unused=True)

    def dispatch_noop(*arguments: Any) -> jax.Array:
        return jitted_noop(*itertools.compress(arguments, is_dynamic))

    def time_phases(function: Callable[..., Any]) -> tuple[float, float, float]:
        start, [arguments] = time.perf_counter(), program.calls()
        featurize, call = time.perf_counter() - start, _time_call(function, *_copy_if_donated(program, arguments))
        return featurize, call, _time_call(run_end_to_end) - featurize - call if run_end_to_end else 0.0

    def time_round() -> Timings:
        (featurize, call, state), (_, dispatch, _) = time_phases(program.function), time_phases(dispatch_noop)
        return Timings(featurize, dispatch, call - dispatch, state)

    time_round()  # compiles
    rounds: list[Timings] = []
    deadline = time.perf_counter() + _MIN_DURATION_SECONDS
    while len(rounds) < _MIN_ROUND_COUNT or time.perf_counter() < deadline:
        rounds.append(time_round())
    return Timings(*(max(statistics.median(seconds), 0.0) for seconds in zip(*rounds, strict=True)))


def trace_program(program: Program, name: str, output_directory: pathlib.Path) -> pathlib.Path:
    """Records calls annotated with `name` for XProf and Perfetto. Returns the subdirectory that has the trace files."""
    calls = [_copy_if_donated(program, *program.calls()) for _ in range(_TRACED_CALL_COUNT)]
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Python tracing would take longer than the calls
    with jax.profiler.trace(output_directory, create_perfetto_trace=True, profiler_options=options):
        for arguments in calls:
            with jax.profiler.TraceAnnotation(name):
                jax.block_until_ready(program.function(*arguments))
    return max(output_directory.glob("plugins/profile/*"))


def add_trace_times(trace_directory: pathlib.Path, kernels: list[Kernel]) -> list[Kernel]:
    """Returns `kernels` with their traced times and launch counts. HLO lacks the trip count of a loop over tokens."""
    # A GPU trace spells the "." in a kernel's name as "_".
    kernels_by_name = {name: kernel for kernel in kernels for name in (kernel.name, kernel.name.replace(".", "_"))}
    profile = jax.profiler.ProfileData.from_file(str(next(trace_directory.glob("*.xplane.pb"))))
    planes = [plane for plane in profile.planes if plane.name.startswith("/device:")] or profile.planes
    seconds_by_kernel = defaultdict(list)
    for event in (event for plane in planes for line in plane.lines for event in line.events):
        if kernel := kernels_by_name.get(dict(event.stats).get("hlo_op", "")) or kernels_by_name.get(event.name):
            seconds_by_kernel[kernel].append(event.duration_ns / 1e9)
    return [
        kernel._replace(launches=max(len(seconds) // _TRACED_CALL_COUNT, 1), seconds=statistics.median(seconds))
        if (seconds := seconds_by_kernel[kernel])
        else kernel
        for kernel in kernels
    ]


def _copy_if_donated(program: Program, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns `arguments`, with their device arrays copied if `program` donates them."""
    if not program.donates:
        return arguments
    copies = jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, jax.Array) else leaf, arguments)
    return jax.block_until_ready(copies)


def _time_call(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    result = function(*arguments)
    if isinstance(result, jax.Array):
        result.block_until_ready()
    elif arguments:
        jax.block_until_ready(result)
    return time.perf_counter() - start
