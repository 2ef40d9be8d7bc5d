"""Times G-SAT, ONNX Runtime and PyTorch, and prints a table. Run it on an otherwise idle machine.

python -m benchmarks.peers --model=runs/woz/model --data=data/woz --plot=docs/speed.svg
"""

import functools
from collections.abc import Callable, Sequence
from importlib.metadata import version

from absl import flags

from benchmarks.peers import memory, plot, scenarios, variants
from benchmarks.peers.scenarios import GSAT_JAX, ONNX, STACKED, BenchmarkSetup, Result
from gsat_jax import InputError, Tracker
from gsat_jax.dialogue import Dialogue
from gsat_jax.models.gsat.config import GsatConfig
from gsat_jax.models.serialization import load_model
from launch.common.command import run_command
from launch.common.input_flags import define_data_flags, load_corpus

OPTIONS = flags.FlagValues()
flags.DEFINE_string(
    "model", None, "The directory of a G-SAT model with the default configuration.", OPTIONS, required=True
)
flags.DEFINE_enum("split", "test", ["dev", "test"], "The turns to time; labels are not read.", OPTIONS)
flags.DEFINE_multi_string("only", [""], "Run only the benchmarks whose names contain this text.", OPTIONS)
flags.DEFINE_string("plot", None, "Where to write a plot of the main benchmarks.", OPTIONS)
define_data_flags(OPTIONS)

_PLOTTED_BENCHMARKS = (
    "4 slots, batch 1",
    "4 slots, batch 50",
    "30 slots, batch 1",
    "300 slots, batch 1",
    "training step",
)
_MAX_TURNS_FOR_LARGE_MODELS = 400


def build_benchmarks(train: Sequence[Dialogue], timed_dialogues: Sequence[Dialogue]) -> dict[str, Callable[[], Result]]:
    """Returns a function that runs each benchmark, by name. The requests' decoder counts as a slot."""
    tracker, trained = Tracker.load(OPTIONS.model), load_model(OPTIONS.model)
    config = trained.model.config
    if not (
        isinstance(config, GsatConfig) and (config.encoder, config.decoder) == ("lstm", "light") and config.matching
    ):
        raise InputError(
            f"--model={OPTIONS.model} must be a G-SAT model with --encoder=lstm, --decoder=light and --matching."
        )
    turns, trained_name = (
        [turn for dialogue in timed_dialogues for turn in dialogue.turns],
        f"{len(trained.model.schema.slots) + 1} slots",
    )
    setups = {
        trained_name: lambda: BenchmarkSetup(trained, turns),
        "30 slots": lambda: BenchmarkSetup(variants.resize_slots(trained, 30), turns),
        "300 slots": lambda: BenchmarkSetup(variants.resize_slots(trained, 300), turns[:_MAX_TURNS_FOR_LARGE_MODELS]),
        "10 values": lambda: BenchmarkSetup(variants.resize_values(trained, 10), turns),
        "10,000 values": lambda: BenchmarkSetup(
            variants.resize_values(trained, 10_000), turns[:_MAX_TURNS_FOR_LARGE_MODELS]
        ),
    }
    get_setup, decile_size = functools.lru_cache(1)(lambda name: setups[name]()), len(turns) // 10
    modes: dict[str, Callable[[BenchmarkSetup], Result]] = {
        "batch 1": lambda setup: setup.time_single_turns(range(len(setup.tokens))),
        "batch 50": lambda setup: setup.time_batches(50),
        "bulk": BenchmarkSetup.time_bulk,
    }
    modes_by_length: dict[str, Callable[[BenchmarkSetup], Result]] = {
        "shortest tenth": lambda setup: setup.time_single_turns(setup.by_length[:decile_size]),
        "longest tenth": lambda setup: setup.time_single_turns(setup.by_length[-decile_size:]),
    }
    return {
        **{
            f"{name}, {mode}": functools.partial(lambda run, name: run(get_setup(name)), run, name)
            for name in setups
            for mode, run in (modes | modes_by_length if name == trained_name else modes).items()
        },
        "update": lambda: scenarios.time_update(trained, tracker, train, timed_dialogues),
        "training step": lambda: scenarios.time_training_step(trained, train),
        "memory": lambda: _print_memory(get_setup(trained_name), [turn.user for turn in turns]),
    }


def _print_memory(setup: BenchmarkSetup, texts: Sequence[str]) -> Result:
    batches = [setup.build_batch([index]) for index in range(len(texts))]
    peaks = {
        GSAT_JAX: memory.measure_peak_megabytes(memory.serve_with_jax, OPTIONS.model, texts),
        ONNX: memory.measure_peak_megabytes(memory.serve_with_onnx, setup.weights, batches),
        STACKED: memory.measure_peak_megabytes(memory.serve_with_pytorch, setup.weights, batches),
    }
    print("\nPeak memory: " + "; ".join(f"{runtime} {peak} MB" for runtime, peak in peaks.items()))
    return Result({}, 0.0)


def main() -> None:
    corpus, results = load_corpus(OPTIONS), {}
    print(", ".join(f"{package} {version(package)}" for package in ("jax", "onnxruntime", "torch")), end="\n\n")
    print(
        "| benchmark | runtime | best variant | median, ms | p99, ms | its time ÷ ours | outputs differ by |\n"
        + "|---" * 7
        + "|"
    )
    for name, run in build_benchmarks(corpus.split("train"), corpus.split(OPTIONS.split)).items():
        if any(part in name for part in OPTIONS.only):
            times, difference = results[name] = run()
            for runtime, (variant, median, p99) in times.items():
                metrics = f"{median:.3f} | {p99:.3f} | {median / times[GSAT_JAX].median:.2f} | {difference:.0e}"
                print(f"| {name} | {runtime} | {variant} | {metrics} |", flush=True)
    if OPTIONS.plot:
        plot.draw_timings({name: results[name].times for name in _PLOTTED_BENCHMARKS if name in results}, OPTIONS.plot)


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
