"""Times `update`, `track` and a training step of one model, and prints JSON. Run it on an otherwise idle machine.

python -m benchmarks.timings --model=runs/woz/model --dataset=woz/en --raw_dir=RAW/woz
"""

import json
import time
from collections.abc import Callable, Sequence

import jax
import msgspec
import numpy as np
from absl import flags

from gsat_jax import Tracker, Turn
from gsat_jax.dialogue import Dialogue
from gsat_jax.models.base import Model
from gsat_jax.models.serialization import load_model
from gsat_jax.runtime.randomness import create_key
from gsat_jax.training.batching import iterate_batches
from gsat_jax.training.step import init_train_state, train_step
from launch.common.command import run_command
from launch.common.input_flags import define_data_flags, load_corpus

OPTIONS = flags.FlagValues()
flags.DEFINE_string("model", None, "A model directory.", OPTIONS, required=True)
flags.DEFINE_enum("split", "test", ["dev", "test"], "The turns to time; labels are not read.", OPTIONS)
flags.DEFINE_integer("trackers", 5, "`track` is the median of this many new trackers.", 1, flag_values=OPTIONS)
define_data_flags(OPTIONS)

# Compiles a length that the training turns may lack.
_LONG_DIALOGUE = Dialogue("long", (Turn("and " * 100, now="2027-03-15T10:20"),), ())


def time_updates(tracker: Tracker, dialogues: Sequence[Dialogue]) -> list[float]:
    """Returns the seconds that `update` takes for each turn. Each is timed once, from the previous state."""
    seconds = []
    for dialogue in dialogues:
        state = tracker.start()
        for turn in dialogue.turns:
            fields = msgspec.structs.asdict(turn)
            start_time = time.perf_counter()
            state = tracker.update(state, **fields)
            seconds.append(time.perf_counter() - start_time)
    return seconds


def measure_track_throughput(tracker: Tracker, dialogues: Sequence[Dialogue]) -> float:
    """Returns the turns per second of one call of `track` on `dialogues`."""
    start_time = time.perf_counter()
    turn_count = sum(map(len, tracker.track(dialogue.turns for dialogue in dialogues)))
    return turn_count / (time.perf_counter() - start_time)


def time_training_steps(model: Model, dialogues: Sequence[Dialogue]) -> list[float]:
    """Returns the seconds that each step of one epoch takes, after all shapes have been compiled."""
    batches = list(
        iterate_batches(
            model, model.build_examples(dialogues), model.default_training_config.batch_size, np.random.default_rng(0)
        )
    )
    train_state, seconds = init_train_state(model, key := create_key(0)), []
    for batch in batches * 2:
        start_time = time.perf_counter()
        train_state = jax.block_until_ready(
            train_step(model, model.default_training_config, train_state, batch, np.float32(0.5), key)
        )
        seconds.append(time.perf_counter() - start_time)
    return seconds[len(batches) :]


def summarize_milliseconds(seconds: Sequence[float]) -> dict[str, float]:
    """Returns the median and the 99th percentile of `seconds`, in milliseconds."""
    return {name: round(1e3 * float(np.percentile(seconds, q)), 4) for name, q in (("median", 50), ("p99", 99))}


def main() -> None:
    corpus = load_corpus(OPTIONS)
    train_dialogues, timed_dialogues = corpus.split("train"), corpus.split(OPTIONS.split)

    def load_warm_tracker(warm_up: Callable[[Tracker, Sequence[Dialogue]], object]) -> Tracker:
        """Returns a tracker that has processed the training turns, and none of the timed ones."""
        tracker = Tracker.load(OPTIONS.model)
        warm_up(tracker, [*train_dialogues, _LONG_DIALOGUE])
        return tracker

    rates = [
        measure_track_throughput(load_warm_tracker(measure_track_throughput), timed_dialogues)
        for _ in range(OPTIONS.trackers)
    ]
    metrics = {
        "update_ms": summarize_milliseconds(time_updates(load_warm_tracker(time_updates), timed_dialogues)),
        "track_turns_per_second": round(np.median(rates)),
        "track_turns_per_second_ten_times": round(
            measure_track_throughput(load_warm_tracker(measure_track_throughput), [*timed_dialogues] * 10)
        ),
        "training_step_ms": summarize_milliseconds(
            time_training_steps(load_model(OPTIONS.model).model, train_dialogues)
        ),
    }
    print(json.dumps({"data": corpus.name, "device": jax.devices()[0].device_kind, "jax": jax.__version__, **metrics}))


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
