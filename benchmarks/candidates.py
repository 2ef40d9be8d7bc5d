"""Times `update` of a candidate-set model with many values, inactive domains or past turns. None should slow it.

python -m benchmarks.candidates --model=runs/multiwoz21/model --dataset=multiwoz21 --raw_dir=RAW/multiwoz21
"""

import itertools
import json
from collections.abc import Sequence

import jax
from absl import flags
from msgspec.structs import replace

from benchmarks.timings import measure_track_throughput, summarize_milliseconds, time_updates
from gsat_jax import Schema, Tracker
from gsat_jax.dialogue import Dialogue
from gsat_jax.schema import Slot
from gsat_jax.text.normalization import DONTCARE, normalize_value
from launch.common.command import run_command
from launch.common.input_flags import define_data_flags, load_corpus

_CASES = ("plain", "values", "domains", "length", "track")
_VALUE_COUNT, _INACTIVE_DOMAIN_COUNT, _WARM_UP_DIALOGUE_COUNT, _TIMED_DIALOGUE_COUNT = 100_000, 50, 300, 150
_TURN_RANGES = ((0, 50), (450, 500), (950, 1000))

OPTIONS = flags.FlagValues()
flags.DEFINE_string("model", None, "A model directory.", OPTIONS, required=True)
flags.DEFINE_enum("split", "test", ["dev", "test"], f"Its first {_TIMED_DIALOGUE_COUNT} dialogues are timed.", OPTIONS)
flags.DEFINE_multi_enum(
    "case", _CASES, _CASES, "What to time: `update` in four ways, and `track`. Repeat it for several.", OPTIONS
)
define_data_flags(OPTIONS)


def add_values(schema: Schema, dialogues: Sequence[Dialogue]) -> Schema:
    """Returns `schema` with `_VALUE_COUNT` values in its first open slot: those of `dialogues`, then suffixed ones."""
    name = next(name for name, slot in schema.slots.items() if not slot.closed)
    labelled_values = [
        value for dialogue in dialogues for labels in dialogue.labels for value in labels.state.get(name, ())
    ]
    distinct_values = {normalize_value(value): value for value in labelled_values if value != DONTCARE}
    real_values = list(distinct_values.values()) or [name]
    synthetic_values = (f"{value} x{index}" for index, value in enumerate(itertools.cycle(real_values)))
    values = tuple(itertools.islice(itertools.chain(real_values, synthetic_values), _VALUE_COUNT))
    return replace(schema, slots=schema.slots | {name: replace(schema.slots[name], values=values, open=True)})


def add_inactive_domains(schema: Schema) -> Schema:
    """Returns `schema` with `_INACTIVE_DOMAIN_COUNT` more domains of six slots each."""
    inactive_slots = {
        f"idle{domain}.slot{slot}": Slot(open=True) for domain in range(_INACTIVE_DOMAIN_COUNT) for slot in range(6)
    }
    return replace(schema, slots=schema.slots | inactive_slots)


def set_default_domains(domains: tuple[str, ...], dialogues: Sequence[Dialogue]) -> list[Dialogue]:
    """Returns `dialogues` with `domains` active in each turn that specifies none."""
    return [
        replace(dialogue, turns=tuple(replace(turn, domains=turn.domains or domains) for turn in dialogue.turns))
        for dialogue in dialogues
    ]


def main() -> None:
    corpus = load_corpus(OPTIONS)
    schema, train = corpus.schema, corpus.split("train")[:_WARM_UP_DIALOGUE_COUNT]
    timed = corpus.split(OPTIONS.split)[:_TIMED_DIALOGUE_COUNT]

    def time_with_schema(
        schema: Schema, warm_up_dialogues: Sequence[Dialogue], dialogues: Sequence[Dialogue]
    ) -> list[float]:
        tracker = Tracker.load(OPTIONS.model, schema)
        time_updates(tracker, warm_up_dialogues)  # compiles the usual shapes, on other turns than the timed ones
        return time_updates(tracker, dialogues)

    metrics: dict[str, object] = {}
    if "plain" in OPTIONS.case:
        metrics["as trained"] = summarize_milliseconds(time_with_schema(schema, train, timed))
    if "values" in OPTIONS.case:
        metrics[f"{_VALUE_COUNT:,} values"] = summarize_milliseconds(
            time_with_schema(add_values(schema, train), train, timed)
        )
    if "domains" in OPTIONS.case:
        splits = (set_default_domains(schema.domains, dialogues) for dialogues in (train, timed))
        metrics[f"{_INACTIVE_DOMAIN_COUNT} idle domains"] = summarize_milliseconds(
            time_with_schema(add_inactive_domains(schema), *splits)
        )
    if "length" in OPTIONS.case:
        seconds = time_with_schema(
            schema, train, [Dialogue("", tuple(turn for dialogue in timed for turn in dialogue.turns))]
        )
        metrics |= {
            f"turns {start + 1} to {end}": summarize_milliseconds(seconds[start:end])
            for start, end in _TURN_RANGES
            if seconds[start:end]
        }
    if "track" in OPTIONS.case:
        tracker = Tracker.load(OPTIONS.model)
        measure_track_throughput(tracker, train)
        metrics["track, turns a second"] = round(measure_track_throughput(tracker, corpus.split(OPTIONS.split)))
    print(json.dumps({"data": corpus.name, "device": jax.devices()[0].device_kind, "jax": jax.__version__, **metrics}))


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
