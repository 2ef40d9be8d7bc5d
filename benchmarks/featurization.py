"""Times how fast the host builds training batches, with no device work, and prints JSON. Run it on an idle machine.

python -m benchmarks.featurization --model=runs/woz/model --dataset=woz/en --raw_dir=RAW/woz
"""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from absl import flags

from gsat_jax.errors import InputError
from gsat_jax.models.base import Model
from gsat_jax.models.encoders import get_default_training_config
from gsat_jax.models.serialization import load_model
from gsat_jax.training.batching import Epoch, EpochPosition
from gsat_jax.training.prefetch import start_workers
from launch.common.command import run_command
from launch.common.input_flags import define_data_flags, load_corpus

OPTIONS = flags.FlagValues()
flags.DEFINE_string("model", None, "A model directory. Its weights are not used.", OPTIONS, required=True)
flags.DEFINE_list("worker_counts", ["0", "1", "2"], "The values of --worker_count to time.", OPTIONS)
flags.DEFINE_integer("example_count", 5_000, "Examples in a pass, or all if there are fewer.", 1, flag_values=OPTIONS)
define_data_flags(OPTIONS)


def time_featurization(
    model: Model, examples: Sequence[Any], example_count: int, worker_count: int
) -> dict[str, float]:
    """Times one pass over `example_count` random `examples`, after an untimed pass has filled the caches."""
    config, rng = get_default_training_config(type(model), model.config), np.random.default_rng(0)
    start_time = time.perf_counter()
    with start_workers(model, examples, worker_count) as featurize:
        start_seconds = time.perf_counter() - start_time

        def run_pass() -> int:
            sample = rng.permutation(len(examples))[:example_count].tolist()

            def featurize_sample(seed: int, indices: Iterable[int]) -> Iterator[Any]:
                return featurize(seed, (sample[index] for index in indices))

            epoch = Epoch(featurize_sample, len(sample), config.batch_size, config.steps_at_once, rng)
            return sum(sum(group.batch_sizes) for group in epoch.iterate_step_groups(EpochPosition()))

        run_pass()
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        batched_count = run_pass()
        return {
            "examples_per_second": round(batched_count / (time.perf_counter() - start_time)),
            "main_process_ms_per_example": round(1e3 * (time.process_time() - start_cpu_time) / batched_count, 3),
            "start_seconds": round(start_seconds, 3),
        }


def main() -> None:
    if not all(map(str.isdecimal, OPTIONS.worker_counts)):
        raise InputError(f"--worker_counts={','.join(OPTIONS.worker_counts)} must be integers of at least 0.")
    corpus, model = load_corpus(OPTIONS), load_model(OPTIONS.model).model
    examples = model.build_examples(corpus.split("train"))
    # 0 is last, because it fills this process's caches, which later workers would inherit.
    for worker_count in sorted(map(int, OPTIONS.worker_counts), reverse=True):
        metrics = time_featurization(model, examples, OPTIONS.example_count, worker_count)
        print(json.dumps({"data": corpus.name, "worker_count": worker_count, **metrics}), flush=True)


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
