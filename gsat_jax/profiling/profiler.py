"""Profiles a model's programs for one turn: writes their IR, sums their kernels by stage, and formats the table."""

import functools
import pathlib
from collections import defaultdict
from collections.abc import Callable, Iterator

import jax
import numpy as np

from gsat_jax.dialogue import Act, Dialogue, Labels, Turn, get_domain
from gsat_jax.errors import InputError
from gsat_jax.io.files import write_text
from gsat_jax.io.records import Record
from gsat_jax.kernels.dispatch import override_platform
from gsat_jax.models.base import Program
from gsat_jax.models.encoders import get_default_training_config
from gsat_jax.models.serialization import TrainedModel
from gsat_jax.profiling import hlo, timing
from gsat_jax.profiling.targets import PLATFORMS, compile_for_target
from gsat_jax.runtime.randomness import create_key
from gsat_jax.schema import Schema
from gsat_jax.state import State
from gsat_jax.tracker import Tracker
from gsat_jax.training.batching import iterate_batches
from gsat_jax.training.step import init_train_state, train_step

_TABLE_HEADER = ("stage", "kernels", "launches", "MFLOP", "MB", "µs", "share")
_EXAMPLE_NOW = "2027-03-15T10:20"  # fixed, so that profiles are reproducible


class Stage(Record, frozen=True):
    """The kernels of one named scope, summed over one call. `seconds` is measured only for the local target."""

    name: str
    kernels: int
    launches: int
    flops: int
    bytes: int
    seconds: float | None = None


class Profile(Record, frozen=True):
    """One program's entry in profile.json. `host` has the seconds of each phase that runs on the host."""

    program: str
    about: str
    files: list[str]
    stages: list[Stage]
    host: dict[str, float]


def profile_model(trained: TrainedModel, turn: Turn, target: str, output_directory: pathlib.Path) -> Iterator[Profile]:
    """Yields the profiles of the predictor's programs for `turn`, then that of the training step."""
    schema = trained.model.schema
    Tracker.load("rule", schema).step(State(), turn)  # validates `turn` against the schema without compiling
    with override_platform(PLATFORMS[target]):
        predictor = trained.model.build_predictor(trained.params, trained.temperature)
        programs = predictor.get_programs(State(), turn) | {"train": _build_train_program(trained, turn)}
    run_update = functools.partial(Tracker(predictor, schema).step, State(), turn)
    if (call_count := len(programs["update"].calls())) != 1:
        raise InputError(
            f"--turn takes {call_count} calls of the model, expected 1. Give one ASR hypothesis and one active domain."
        )
    for name, program in programs.items():
        yield _profile_program(name, program, run_update if name == "update" else None, target, output_directory)


def build_example_turn(schema: Schema) -> Turn:
    """Returns a turn of typical length, in which the user answers a request for the first slot of `schema`."""
    name, slot = next(iter(schema.slots.items()))
    value, domain = slot.values[0] if slot.values else "the usual", get_domain(name)
    return Turn(
        user=f"i am looking for {value}, please",
        system_acts=(Act("request", name),),
        domains=None if domain is None else (domain,),
        now=_EXAMPLE_NOW if any(each.type == "date" for each in schema.slots.values()) else None,
    )


def format_profile_table(profile: Profile) -> str:
    """Returns a text table with a row for each stage and, if `profile` was timed, for each host phase."""
    title = f"{profile.program}: {profile.about}\n  {', '.join(profile.files)}\n"
    if not profile.stages:
        return title
    sums = (sum(getattr(stage, field) or 0 for stage in profile.stages) for field in Stage.__struct_fields__[1:])
    kernel_count, launch_count, flops, byte_count, seconds = sums
    all_kernels = Stage("all kernels", kernel_count, launch_count, flops, byte_count, seconds if profile.host else None)
    total_seconds = seconds + sum(profile.host.values())

    def format_time_cells(seconds: float | None) -> tuple[str, ...]:
        return () if seconds is None else (f"{1e6 * seconds:,.1f}", f"{seconds / total_seconds:.0%}")

    rows: list[tuple[str, ...]] = [_TABLE_HEADER if profile.host else _TABLE_HEADER[:-2]]
    for stage in (*profile.stages, all_kernels):
        counts = f"{stage.kernels:,}", f"{stage.launches:,}", f"{stage.flops / 1e6:,.2f}", f"{stage.bytes / 1e6:,.2f}"
        rows.append((stage.name, *counts, *format_time_cells(stage.seconds)))
    if profile.host:
        rows += [(f"host: {name}", *[""] * 4, *format_time_cells(seconds)) for name, seconds in profile.host.items()]
        rows.append(("total", *[""] * 4, *format_time_cells(total_seconds)))
    width = max(len(name) for name, *_ in rows)
    return title + "".join(f"  {name:{width}}{''.join(f'{cell:>11}' for cell in cells)}\n" for name, *cells in rows)


def _build_train_program(trained: TrainedModel, turn: Turn) -> Program:
    """Returns one training step with the model's default `TrainingConfig`, on a batch of copies of `turn`."""
    model, key = trained.model, create_key(0)
    training_config = get_default_training_config(type(model), model.config)
    batch_size = training_config.batch_size
    examples = model.build_examples([Dialogue(str(index), (turn,), (Labels({}),)) for index in range(batch_size)])
    zero_state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), init_train_state.eval_shape(model, key))
    train_state = jax.device_put(zero_state._replace(params=trained.params))

    def build_arguments() -> list[tuple]:
        batch = next(iterate_batches(model, examples, batch_size, np.random.default_rng(0)))
        return [(model, training_config, train_state, batch, np.float32(0.5), key)]

    return Program(f"a training step, with a batch of {batch_size}", train_step, build_arguments, donates=True)


def _profile_program(
    name: str, program: Program, run_end_to_end: Callable | None, target: str, output_directory: pathlib.Path
) -> Profile:
    [arguments] = program.calls()
    texts = compile_for_target(target, program.function, arguments)
    files = {f"{name}.{extension}": text for extension, text in texts._asdict().items() if text}
    for file_name, text in files.items():
        write_text(output_directory / file_name, text)
    kernels = hlo.parse_kernels(texts.hlo) if texts.hlo else []
    if target != "local":
        return Profile(name, program.about, [*files], _sum_by_stage(kernels, None), {})
    timings = timing.time_program(program, run_end_to_end)
    trace_directory = timing.trace_program(program, name, output_directory / "trace" / name)
    stages = _sum_by_stage(timing.add_trace_times(trace_directory, kernels), timings.device)
    host = {"featurise": timings.featurize, "dispatch": timings.dispatch}  # public keys of profile.json
    if run_end_to_end:
        host["state"] = timings.state
    return Profile(name, program.about, [*files, str(trace_directory.relative_to(output_directory))], stages, host)


def _sum_by_stage(kernels: list[hlo.Kernel], device_seconds: float | None) -> list[Stage]:
    """Returns the stages, ordered by their kernels' median launch index.

    Tracing slows kernels down, so traced times only set each stage's fraction of `device_seconds`.
    """
    indices, stages = defaultdict(list), []
    for index, kernel in enumerate(kernels):
        indices[kernel.stage].append(index)
    traced_total = sum(kernel.launches * kernel.seconds for kernel in kernels)
    for name in sorted(indices, key=lambda name: (name == hlo.UNSCOPED_STAGE, np.median(indices[name]))):
        stage_kernels = [kernels[index] for index in indices[name]]
        launch_count, flops, byte_count, traced_seconds = np.dot(
            [kernel.launches for kernel in stage_kernels],
            [(1, kernel.flops, kernel.bytes, kernel.seconds) for kernel in stage_kernels],
        )
        seconds = None
        if device_seconds is not None and traced_total:
            seconds = device_seconds * float(traced_seconds) / traced_total
        stages.append(Stage(name, len(stage_kernels), int(launch_count), int(flops), int(byte_count), seconds))
    return stages
