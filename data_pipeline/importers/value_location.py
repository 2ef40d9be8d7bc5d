"""Locates a label's value in a turn's text, with the equality rule and the parsers that trackers use."""

import functools
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime

from gsat_jax.canonicalization import ValueCanonicalizer
from gsat_jax.dialogue import Labels, Span, Turn
from gsat_jax.schema import Schema, Slot
from gsat_jax.text.normalization import DONTCARE
from gsat_jax.text.utterance import Utterance
from gsat_jax.text.value_types import PARSED_TYPES, ValueParser

PLACEHOLDER_NOW = "2000-01-01T00:00:00"
"""The `now` of a turn without a timestamp, if a date slot requires one. No scored label may depend on it."""

_PLACEHOLDERS = ("-", "--", "–", "—", "n/a", "N/A", "N/a", "#N/A", "null", "NULL", "nan", "NaN")  # Nan is a name
_CACHE_SIZE = 2**10  # texts; each is searched for several values


class ValueLocator:
    """Finds the mentions of canonical values.

    Attributes:
        canonicalize: Maps a slot, any spelling and `now` to the canonical value, or to None if the slot rejects it.
    """

    def __init__(self, schema: Schema) -> None:
        self.canonicalize = ValueCanonicalizer(schema)
        self._slots = schema.slots
        parser = self._parser = ValueParser(
            schema.language or "en", {slot.type for slot in schema.slots.values()} & {*PARSED_TYPES}
        )
        self._parse = functools.lru_cache(_CACHE_SIZE)(functools.partial(parser.parse, include_totals=True))
        self._get_utterance = functools.lru_cache(_CACHE_SIZE)(Utterance)

    def find_ranges(self, slot: str, value: str, text: str, now: datetime | None = None) -> list[tuple[int, int]]:
        """Returns the character range of each mention of the canonical `value` in `text`, in order.

        A mention is a synonym, an expression that parses to `value` if the slot is typed, or else an equal text. So a
        boolean and `dontcare` are found only by their synonyms, and a relative date only with `now`.
        """
        definition, utterance = self._slots[slot], self._get_utterance(text)
        spellings = definition.synonyms.get(value, ())
        if definition.type == "string" and value != DONTCARE:
            spellings = (value, *spellings)
        word_spans = [span for spelling in spellings for span in utterance.find_spans(spelling)]
        ranges = {bounds for span in word_spans if (bounds := utterance.get_input_range(*span))}
        if definition.type in PARSED_TYPES:
            expressions = (each for each in self._parse(text, now) if each.type == definition.type)
            ranges.update((each.start, each.end) for each in expressions if value in each.readings)
        outermost: list[tuple[int, int]] = []
        for start, end in sorted(ranges, key=lambda bounds: (bounds[0], -bounds[1])):
            if not outermost or start >= outermost[-1][1]:
                outermost.append((start, end))
        return outermost

    def is_relative(self, slot: str, text: str) -> bool:
        """Returns whether `text` is a date or time of `slot` that has a value only if `now` is known."""
        if (value_type := self._slots[slot].type) not in ("date", "time"):
            return False
        parse = functools.partial(self._parser.parse_value, value_type, text)
        return not parse(None) and bool(parse(datetime.fromisoformat(PLACEHOLDER_NOW)))

    def find_spans(self, turn: Turn, values: Iterable[tuple[str, str]]) -> tuple[Span, ...]:
        """Returns the span in `turn.user` of each pair of slot and canonical value that has exactly one mention.

        A mention does not count if it is inside a longer one of another value, as the 7 of "7 pm" is, or if it is the
        only mention of another value.
        """
        ranges = {pair: set(self.find_ranges(*pair, turn.user, turn.local_time)) for pair in values}
        all_ranges = set().union(*ranges.values())
        nested = {a for a in all_ranges for b in all_ranges if a != b and b[0] <= a[0] and a[1] <= b[1]}
        claimed = set().union(*(mentions - nested for mentions in ranges.values() if len(mentions - nested) == 1))
        spans = []
        for (slot, _), mentions in ranges.items():
            if len(remaining := mentions - nested - claimed or mentions - nested) == 1:
                spans.append(Span(slot, *remaining.pop()))
        return tuple(sorted(spans, key=lambda span: span.start))


def is_placeholder(text: str, slot: Slot, other_placeholders: Collection[str] = ()) -> bool:
    """Returns whether `text` stands for no value, and `slot` does not list it. `other_placeholders` are lowercase."""
    key = text.lower()
    return (text in _PLACEHOLDERS or key in other_placeholders) and key not in map(str.lower, slot.values)


def build_labels(
    schema: Schema, state: Mapping[str, tuple[str, ...]], spans: Iterable[Span], is_scored: bool
) -> Labels:
    """Returns the labels of a turn whose `state` has both single-valued and `multiple` slots."""
    lists = {slot: values for slot, values in state.items() if schema.slots[slot].multiple}
    return Labels(
        {slot: values for slot, values in state.items() if slot not in lists},
        spans=tuple(sorted(spans, key=lambda span: span.start)) or None,
        scored=is_scored,
        lists=lists,
    )
