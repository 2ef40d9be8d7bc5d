"""Scores an English restaurant model on common failure cases of trackers, and prints JSON.

The phrasings are model-written, and each is tried with every value. No training sees them.

python -m benchmarks.pitfalls --model=runs/woz/model
"""

import json
from collections import defaultdict
from collections.abc import Iterator

from absl import flags

from gsat_jax import Act, Schema, State, Tracker
from gsat_jax.text.normalization import DONTCARE
from gsat_jax.text.tokenization import tokenize
from launch.common.command import run_command

OPTIONS = flags.FlagValues()
flags.DEFINE_string("model", None, "A model directory.", OPTIONS, required=True)

_CORRECTIONS = ["actually, make it {new}", "no, {new} please", "sorry, I meant {new}", "let's try {new} instead"]
_NOT_X_Y = ["not {old}, {new}", "no, not {old}, I said {new}", "I don't want {old}, I want {new}"]
_Y_NOT_X = ["{new}, not {old}", "I want {new}, not {old}"]
_DONTCARE_TEXTS = ["I don't care", "it doesn't matter", "any", "no preference", "anything is fine"]
_QUESTIONS = ["what is the {slot}?", "can you tell me their {slot}?", "and what {slot} is that?"]
_NOW = "2027-03-15T10:20"

Case = tuple[str, State, str, list[Act], dict[str, str]]


def iterate_cases(schema: Schema) -> Iterator[Case]:
    """Yields (case name, previous state, user text, system acts, expected values) for each value of `schema`."""
    all_values = {value for slot in schema.slots.values() for value in slot.values}
    for name, slot in schema.slots.items():
        if slot.multiple or not slot.values:  # the cases replace one listed value with another
            continue
        for old, new in zip(slot.values, (*slot.values[1:], slot.values[0]), strict=True):
            for pitfall, templates in {"correction": _CORRECTIONS, "not X, Y": _NOT_X_Y, "Y, not X": _Y_NOT_X}.items():
                for template in templates:
                    yield (
                        f"{pitfall}: {name}",
                        State().set(name, old),
                        template.format(old=old, new=new),
                        [],
                        {name: new},
                    )
            if new not in tokenize(new) and not all_values.isdisjoint(tokenize(new)):
                yield "a value inside another", State(), f"I'd like {new}", [], {name: new}
            confirm_acts = [Act("confirm", name, new)]
            yield "yes to a confirmation", State(), "yes", confirm_acts, {name: new}
            yield "no to a confirmation", State(), "no", confirm_acts, {}
            yield "asking whether it has a value", State(), f"is it {new}?", [], {}
        for text in _DONTCARE_TEXTS:
            yield "don't-care on the slot asked", State(), text, [Act("request", name)], {name: DONTCARE}
        for template in _QUESTIONS:
            yield "asking about a slot", State(), template.format(slot=name), [], {}


def main() -> None:
    tracker, results = Tracker.load(OPTIONS.model), defaultdict(list)
    assert tracker.schema is not None
    for pitfall, state, text, acts, expected in iterate_cases(tracker.schema):
        results[pitfall].append(tracker.update(state, text, system_acts=acts, now=_NOW).values == expected)
    print(
        json.dumps({pitfall: f"{sum(is_correct)}/{len(is_correct)}" for pitfall, is_correct in sorted(results.items())})
    )


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
