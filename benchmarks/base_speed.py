"""Times the base model's `update` beside ONNX Runtime's bare forward pass of the whole MiniLM-L6 on the same text.

python -m benchmarks.base_speed --dataset=multiwoz21 --raw_dir=RAW/multiwoz21

`benchmarks.candidates --model=base` shows that the time does not grow with past turns or inactive domains.
"""

import functools
import itertools
import json
from collections.abc import Sequence

import numpy as np
import tokenizers
from absl import flags

from benchmarks.peers.interleaved_timing import Entry, Job, time_implementations
from benchmarks.peers.memory import measure_peak_megabytes
from gsat_jax import Schema, Tracker, Turn
from gsat_jax.vectors.hub import TOKENIZER_FILE, fetch_model_file, read_model_text
from launch.common.command import run_command
from launch.common.input_flags import define_data_flags, load_corpus

_ONNX_MODEL, _ONNX_FILE = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
_TIMED_TURN_COUNT, _WARM_UP_TURN_COUNT = 500, 100

OPTIONS = flags.FlagValues()
flags.DEFINE_string("model", "base", "A model directory, or base.", OPTIONS)
define_data_flags(OPTIONS)


def build_onnx_jobs(turns: Sequence[Turn], thread_count: int) -> list[Job]:
    """Returns a forward pass for each of `turns`. Tokenization is not timed, and there is no padding."""
    import onnxruntime  # imported here so that the process whose memory is measured does not load it

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(str(fetch_model_file(_ONNX_MODEL, _ONNX_FILE)), options)
    tokenizer = tokenizers.Tokenizer.from_str(read_model_text(_ONNX_MODEL, TOKENIZER_FILE))
    tokenizer.padding = tokenizer.truncation = None
    encode = tokenizer.compile().encode
    batches = (np.array([encode(f"{turn.system} {turn.user}").ids], np.int64) for turn in turns)
    feeds = ({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids} for ids in batches)
    return [functools.partial(session.run, None, feed) for feed in feeds]


def serve_turns(model: str, schema: Schema, turns: Sequence[Turn]) -> None:
    """Loads `model` and tracks `turns` as one dialogue."""
    tracker = Tracker.load(model, schema)
    functools.reduce(tracker.step, turns, tracker.start())


def main() -> None:
    corpus = load_corpus(OPTIONS)
    tracker, timed_tracker = (Tracker.load(OPTIONS.model, corpus.schema) for _ in range(2))
    pairs = (
        pair
        for dialogue in corpus.split("test")
        for pair in zip(
            itertools.accumulate(dialogue.turns, tracker.step, initial=tracker.start()), dialogue.turns, strict=False
        )
    )
    states, turns = zip(*itertools.islice(pairs, _WARM_UP_TURN_COUNT + _TIMED_TURN_COUNT), strict=True)
    timed_tracker.warm_up()  # a second tracker, whose caches do not have the timed turns' words
    updates: list[Job] = [functools.partial(timed_tracker.step, *pair) for pair in zip(states, turns, strict=True)]
    jobs = {("gsat-jax", "update"): updates}
    jobs |= {("onnxruntime", f"{count} threads"): build_onnx_jobs(turns, count) for count in (1, 2)}
    entries = [Entry(*key, each[_WARM_UP_TURN_COUNT:], each[:_WARM_UP_TURN_COUNT]) for key, each in jobs.items()]
    timings = time_implementations(entries)
    result = {name: timing._asdict() for name, timing in timings.items()} | {
        "slots": len(corpus.schema.slots),
        "ratio": timings["onnxruntime"].median / timings["gsat-jax"].median,
        "peak_megabytes": measure_peak_megabytes(serve_turns, OPTIONS.model, corpus.schema, turns),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
