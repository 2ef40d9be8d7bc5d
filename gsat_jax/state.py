"""The dialogue state, and its JSON form."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from gsat_jax.errors import InputError, check_encodable, prefix_errors
from gsat_jax.io.records import Record, check_format, convert_to_type, parse_json

FORMAT = 2
"""Format 2 adds `changes`, `unmatched`, and lists as values."""

MIN_CHANGE_SCORE = 0.3
"""A model that was trained on templates changes a slot only with at least this probability."""

Value = str | tuple[str, ...]
"""A slot's value: a tuple if the slot is `multiple`, and else a string."""


class Change(Record, frozen=True, omit_defaults=False):
    """A slot that a turn set, restated or cleared.

    Attributes:
        slot: The slot's name.
        value: Its value after the turn, or None if the turn cleared it.
        previous: Its value before the turn, or None if it was unset.
        score: The probability of `value`. For a `multiple` slot, that of the turn's least certain edit.
        span: The character range in the turn's `user` that gave the value, or None if there is none.
    """

    slot: str
    value: Value | None
    previous: Value | None
    score: float
    span: tuple[int, int] | None


class State(Record, frozen=True, omit_defaults=False):
    """All that a tracker carries between turns. It has strings and no ids, so any model can continue from it.

    States share their dicts with the states that they came from: change one with `set` and `clear` only.

    Attributes:
        values: The value of each slot that is set.
        requests: What the user asked for in the last turn.
        scores: For each slot, its leading values and their probabilities, best first. The rest is mostly "unset".
        offers: The last value that the system named for each slot, which the user may still accept.
        ages: For each slot, the turns since it was last mentioned. Only the candidate-set tracker uses these two.
        changes: What the last turn set, restated or cleared.
        unmatched: For each slot, the text of a value that the user named in the last turn, but the slot does not allow.
    """

    values: dict[str, Value] = {}  # noqa: RUF012 (msgspec copies the default)
    requests: tuple[str, ...] = ()
    scores: dict[str, dict[str, float]] = {}  # noqa: RUF012
    offers: dict[str, str] = {}  # noqa: RUF012
    ages: dict[str, int] = {}  # noqa: RUF012
    changes: tuple[Change, ...] = ()
    unmatched: dict[str, str] = {}  # noqa: RUF012

    def set(self, slot: str, value: str | Sequence[str]) -> "State":
        """Returns this state with `slot` set to `value`, with score 1. A `multiple` slot takes a list."""
        is_list = isinstance(value, list | tuple)
        items: tuple[Any, ...] = tuple(value) if is_list else (value,)
        if not (isinstance(slot, str) and items and all(isinstance(item, str) and item.strip() for item in items)):
            raise InputError(
                f"set takes a slot and a value or list of values, all non-empty strings; got {slot!r} and {value!r}."
            )
        check_encodable("the slot", slot)
        check_encodable("the value", "".join(items))
        scores = dict.fromkeys(items, 1.0)
        values = {**self.values, slot: tuple(scores) if is_list else items[0]}
        return replace(self, values=values, scores={**self.scores, slot: scores})

    def clear(self, slot: str) -> "State":
        """Returns this state with `slot` unset."""
        values = {name: value for name, value in self.values.items() if name != slot}
        return replace(
            self, values=values, scores={name: scores for name, scores in self.scores.items() if name != slot}
        )

    def to_json(self) -> str:
        """Returns the state as JSON text, with its format number."""
        return msgspec.json.encode({"format": FORMAT, **msgspec.structs.asdict(self)}).decode()

    @classmethod
    def from_json(cls, saved: str | bytes | Mapping[str, Any]) -> "State":
        """Returns the state that `to_json` saved. `saved` is that text, or the parsed object."""
        with prefix_errors("saved state"):
            fields = parse_json(saved) if isinstance(saved, str | bytes) else saved
            if not isinstance(fields, Mapping) or "format" not in fields:
                raise InputError('expected a JSON object with a "format" number, as State.to_json writes.')
            check_format(fields["format"], FORMAT)
            state = convert_to_type({name: field for name, field in fields.items() if name != "format"}, cls)
            if not all(0 <= score <= 1.001 for scores in state.scores.values() for score in scores.values()):
                raise InputError("scores must be probabilities from 0 to 1.")
            for name, by_slot in (("values", state.values), ("offers", state.offers), ("scores", state.scores)):
                for slot, strings in by_slot.items():
                    check_encodable(name, slot + "".join(strings))
            return replace(state, scores={slot: _sort_by_score(scores) for slot, scores in state.scores.items()})


def list_items(value: Value | None) -> tuple[str, ...]:
    """Returns the strings in `value`: none if it is None, and one unless the slot is `multiple`."""
    return (value,) if isinstance(value, str) else value or ()


def build_change(slot: str, before: State, after: State, span: tuple[int, int] | None = None) -> Change:
    """Returns the change of a single-valued `slot`. A cleared slot's score is what its scores leave of 1."""
    value, scores = after.values.get(slot), after.scores.get(slot, {})
    score = scores.get(value, 1.0) if isinstance(value, str) else max(1.0 - sum(scores.values()), 0.0)
    return Change(slot, value, before.values.get(slot), score, span)


def get_most_likely_value(scores: Mapping[str, float]) -> str | None:
    """Returns the first key of the descending `scores`, or None if their remainder, "unset", is at least as high."""
    best = next(iter(scores), None)
    return best if best is not None and scores[best] > 1 - sum(scores.values()) else None


def _sort_by_score(scores: Mapping[str, float]) -> dict[str, float]:
    """Returns `scores` in descending order, which software that reorders JSON keys does not preserve."""
    return dict(sorted(scores.items(), key=lambda entry: -entry[1]))
