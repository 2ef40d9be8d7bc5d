"""Maps any spelling of a slot's value to its canonical form: the one that states, labels and scoring use."""

import functools
from collections.abc import Callable, Collection, Iterable
from datetime import datetime

import regex
from msgspec.structs import replace

from gsat_jax.dialogue import Turn, get_domain
from gsat_jax.errors import InputError
from gsat_jax.schema import PATTERN_TIMEOUT_SECONDS, Schema, convert_pattern_timeout
from gsat_jax.state import State, Value, list_items
from gsat_jax.text.normalization import DONTCARE, normalize_value, normalize_words
from gsat_jax.text.value_types import PARSED_TYPES, ValueParser, is_canonical

_ANCHOR = regex.compile(r"\\[AZ]|(?:\\[pP]\{.*?\}|\\.|\[\^?\]?(?:\\.|[^\]])*\])(*SKIP)(*FAIL)|[$^]")  # but none in [^$]
_CACHE_SIZE = 2**12


class ValueCanonicalizer:
    """The canonical form is the schema's spelling of a listed value, a type's standard form, or else the text itself.

    No call's cost depends on the number of slots or values. `is_valid` is the cached form of `_check_value`.
    """

    def __init__(self, schema: Schema) -> None:
        self._slots, self._language = schema.slots, schema.language or "en"
        self._get_spellings = functools.cache(lambda name: schema.slots[name].get_spellings())
        self._get_allowed_values = functools.cache(lambda name: {*schema.slots[name].values, DONTCARE})
        self._canonicalize_typed = functools.lru_cache(_CACHE_SIZE)(self._parse_and_select)
        self.is_valid = functools.lru_cache(_CACHE_SIZE)(self._check_value)
        self._parser_types = {slot.type for slot in schema.slots.values()}.intersection(PARSED_TYPES)
        self._compile_pattern = functools.cache(regex.compile)
        self._date_slots = {get_domain(name): name for name, slot in schema.slots.items() if slot.type == "date"}

    def __call__(self, slot: str, value: str, now: datetime | None = None) -> str | None:
        """Returns the canonical form of `value`, or None if `slot` is unknown or does not allow it.

        A relative date or time is resolved against `now`.
        """
        if (definition := self._slots.get(slot)) is None:
            return None
        if not definition.is_restricted:
            listed_value = self._get_spellings(slot).get(normalize_value(value))
            return listed_value or (None if definition.closed else value.strip() or None)
        return self._canonicalize_typed(slot, value.strip(), now)

    def select_reading(self, slot: str, readings: Iterable[str]) -> str | None:
        """Returns the first of a parser's `readings` that the values, range and pattern of `slot` allow."""
        return next((reading for reading in readings if self.is_valid(slot, reading)), None)

    def validate_now(self, turn: Turn) -> None:
        """Raises `InputError` if `turn` has no `now` although a date slot is active in it."""
        if self._date_slots and turn.now is None:
            for domain in self._date_slots if turn.domains is None else (None, *turn.domains):
                if slot := self._date_slots.get(domain):
                    raise InputError(
                        f'the slot "{slot}" has the type date, so each turn needs now: the user\'s local date and '
                        'time, such as "2027-03-15T10:20".'
                    )

    def find_pattern_matches(self, pattern: str, text: str) -> list[tuple[int, int]]:
        """Returns the character ranges of the whole words in `text` that match a slot's `pattern`, in any case."""
        unanchored = _ANCHOR.sub("", pattern)
        compiled = self._compile_pattern(rf"(?<!\w)(?:{unanchored})(?!\w)", regex.IGNORECASE)
        with convert_pattern_timeout(pattern):
            return [match.span() for match in compiled.finditer(text, timeout=PATTERN_TIMEOUT_SECONDS) if match[0]]

    def restrict_state(self, state: State, turn: Turn | None = None) -> State:
        """Returns `state` with each value that its slot does not allow made canonical, or else removed."""
        is_valid, slots = self.is_valid, self._slots
        invalid_slots = [
            slot
            for slot, value in state.values.items()
            if not (
                not slots[slot].multiple and is_valid(slot, value)
                if isinstance(value, str)
                else slots[slot].multiple and value and all(is_valid(slot, item) for item in value)
            )
        ]
        for slot, scores in state.scores.items():
            for value in scores:
                if not is_valid(slot, value):
                    invalid_slots.append(slot)
                    break
        for slot in invalid_slots:
            state = self._restrict_slot(state, slot, turn.local_time if turn else None)
        return state

    @functools.cached_property
    def _parser(self) -> ValueParser:
        return ValueParser(self._language, self._parser_types)

    def _parse_and_select(self, slot: str, value: str, now: datetime | None) -> str | None:
        if listed_value := self._get_spellings(slot).get(normalize_value(value)):
            return listed_value
        if (value_type := self._slots[slot].type) == "string":  # a pattern may require another case than was typed
            return self.select_reading(slot, (value, value.upper(), value.lower())) if value else None
        return self.select_reading(slot, self._parser.parse_value(value_type, value, now))

    def _check_value(self, slot: str, value: str) -> bool:
        """Whether `value` is in canonical form, and `slot` allows it."""
        definition = self._slots[slot]
        if definition.closed or value in self._get_allowed_values(slot):
            return value in self._get_allowed_values(slot)
        if definition.type != "string" and not is_canonical(definition.type, value):
            return False
        return definition.is_within_limits(value)

    def _restrict_slot(self, state: State, slot: str, now: datetime | None) -> State:
        items = tuple(
            dict.fromkeys(filter(None, (self(slot, item, now) for item in list_items(state.values.get(slot)))))
        )
        if slot in state.values and not items:
            return state.clear(slot)
        scores: dict[str, float] = {}
        for scored_value, score in state.scores.get(slot, {}).items():
            if canonical := self(slot, scored_value, now):
                scores.setdefault(canonical, score)
        value: dict[str, Value] = {slot: items if self._slots[slot].multiple else items[-1]} if items else {}
        all_scores = state.clear(slot).scores | ({slot: scores} if scores else {})
        return replace(state, values=state.values | value, scores=all_scores)


class DialogueCanonicalizer:
    """Canonicalizes the values of one dialogue's states, turn by turn.

    A value that is carried over from the previous state keeps its canonical form, so "tomorrow" does not move at
    midnight. It is resolved against the new `now` only if the user restates it.
    """

    def __init__(self, canonicalize: Callable[[str, str, datetime | None], str]) -> None:
        self._canonicalize = canonicalize
        self._previous_values: dict[tuple[str, str], str] = {}
        self._current_values: dict[tuple[str, str], str] = {}
        self._informed_slots: Collection[str] | None = None
        self._turn = Turn()

    def start_turn(self, turn: Turn, informed_slots: Collection[str] | None = None) -> None:
        """Advances to `turn`. If `informed_slots` is None, a value is restated if the user's text contains it."""
        self._previous_values, self._current_values = self._current_values, {}
        self._turn, self._informed_slots = turn, informed_slots

    def __call__(self, slot: str, value: str) -> str:
        """Returns the canonical form of `value` in the current turn's state."""
        canonical, key = self._canonicalize(slot, value, self._turn.local_time), (slot, normalize_value(value))
        previous = self._previous_values.get(key, canonical)
        if normalize_value(previous) != normalize_value(canonical) and not self._is_restated(slot, value):
            canonical = previous
        self._current_values[key] = canonical
        return canonical

    def _is_restated(self, slot: str, value: str) -> bool:
        if self._informed_slots is not None:
            return slot in self._informed_slots
        texts = (self._turn.user, *(hypothesis.text for hypothesis in self._turn.asr[:1]))
        return any(_join_words(value) in _join_words(text) for text in texts)


def _join_words(text: str) -> str:
    """Returns the normalized words of `text`, each between spaces, so that a substring consists of whole words."""
    return " ".join(["", *filter(None, normalize_words(text)), ""])
