"""Finds labels, acts and spans that are valid, but are probably mistakes or cannot be learned."""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import ahocorasick

from data_pipeline.validation.findings import format_list
from data_pipeline.validation.split_statistics import iterate_added_items
from gsat_jax.canonicalization import ValueCanonicalizer
from gsat_jax.dialogue import ACTS, Dialogue, Labels, Turn
from gsat_jax.errors import find_nearest_name
from gsat_jax.schema import Schema, Slot
from gsat_jax.text.normalization import DONTCARE, normalize_name, normalize_value
from gsat_jax.text.tokenization import fold_text, remove_whitespace_and_punctuation
from gsat_jax.text.value_types import PARSED_TYPES, ValueParser

_NULL_LIKE_VALUES = {"none", "null", "na", "nan", "notmentioned", "unset"}
_MIN_TYPO_SIMILARITY_PERCENT = 80
_MAX_SUGGESTIONS = 200  # each compares a label with all of its slot's values
_MAX_SHORT_VALUE_LENGTH = 3  # characters
_DIGIT, _WORD = re.compile(r"\d"), re.compile(r"\w")


class TurnWarning(NamedTuple):
    """A warning about one turn. `turn_number` counts from 1."""

    turn_number: int
    category: str
    message: str


class DialogueChecker:
    """Checks dialogues against one schema."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._canonicalizer = ValueCanonicalizer(schema)
        parsed_types = {slot.type for slot in schema.slots.values()}.intersection(PARSED_TYPES)
        self._parser = ValueParser(schema.language or "en", parsed_types) if parsed_types else None
        self._listed = {name: set(slot.values) for name, slot in schema.slots.items()}
        self._names = dict.fromkeys([*schema.slots, *schema.request_names])
        self._suggestions: dict[tuple[str, str], str] = {}
        self._get_act_warning = functools.lru_cache(maxsize=2**12)(self._check_act)

    def find_warnings(self, dialogue: Dialogue) -> Iterator[TurnWarning]:
        """Yields the warnings about `dialogue` in turn order within each category."""
        turns = zip(dialogue.turns, dialogue.labels, dialogue.iterate_changes(), strict=True)
        for turn_number, (turn, labels, changes) in enumerate(turns, 1):
            for category, message in (*self._check_labels(turn, labels, changes), *_check_spans(turn, labels)):
                yield TurnWarning(turn_number, category, message)
            for act in (*turn.system_acts, *turn.user_acts, *labels.gold_acts):
                if act_warning := self._get_act_warning(act.act, act.slot):
                    yield TurnWarning(turn_number, "act", act_warning)
        for turn_number, slot, item in iterate_added_items(dialogue):
            for category, message in self._check_change(dialogue.turns[turn_number - 1], slot, item, ()):
                yield TurnWarning(turn_number, category, message)

    def find_unmentioned_labels(self, dialogue: Dialogue) -> Iterator[tuple[int, str, str]]:
        """Yields the turn number, slot and value of each new label that no input up to that turn mentions.

        A typed label is mentioned if an input parses to it. A boolean label is implied, so it needs no mention.
        """
        label_spellings = list(self._iterate_label_spellings(dialogue))
        first_turn_numbers = find_first_mentions(
            {spelling for *_, spellings in label_spellings for spelling in spellings}, dialogue.turns
        )
        first_parsed_turn_numbers = self._find_first_parsed_values(dialogue.turns)
        for turn_number, slot, value, spellings in label_spellings:
            value_type = self._schema.slots[slot].type
            if value_type != "boolean" and all(
                first_turn_numbers.get(spelling, math.inf) > turn_number
                and first_parsed_turn_numbers.get((value_type, spelling), math.inf) > turn_number
                for spelling in spellings
            ):
                yield turn_number, slot, value

    def _find_first_parsed_values(self, turns: Sequence[Turn]) -> dict[tuple[str, str], int]:
        """Returns the number, from 1, of the first of `turns` whose inputs parse to each (type, canonical value)."""
        first_turn_numbers: dict[tuple[str, str], int] = {}
        if self._parser:
            for turn_number, turn in enumerate(turns, 1):
                for text in _list_turn_inputs(turn):
                    for parsed in self._parser.parse(text, turn.local_time, include_totals=True):
                        for reading in parsed.readings:
                            first_turn_numbers.setdefault((parsed.type, reading), turn_number)
        return first_turn_numbers

    def _iterate_label_spellings(self, dialogue: Dialogue) -> Iterator[tuple[int, str, str, tuple[str, ...]]]:
        for turn_number, (labels, changes) in enumerate(
            zip(dialogue.labels, dialogue.iterate_changes(), strict=True), 1
        ):
            for slot, value in changes.items():
                if value is not None and value != DONTCARE:
                    synonyms = self._schema.slots[slot].synonyms.get(value, ())
                    yield turn_number, slot, value, (value, *labels.state.get(slot, ()), *synonyms)
        for turn_number, slot, item in iterate_added_items(dialogue):
            if item != DONTCARE:
                yield turn_number, slot, item, (item, *self._schema.slots[slot].synonyms.get(item, ()))

    def _check_labels(self, turn: Turn, labels: Labels, changes: dict[str, str | None]) -> Iterator[tuple[str, str]]:
        for slot, value in changes.items():
            accepted = labels.state.get(slot, ())
            yield from self._check_change(turn, slot, value, accepted)
            if value is not None and normalize_value(value) not in map(normalize_value, accepted):
                yield "informs", f'"informs" gives "{slot}" a value that "state" does not hold. Make them agree.'

    def _check_change(
        self, turn: Turn, slot: str, value: str | None, accepted: Sequence[str]
    ) -> Iterator[tuple[str, str]]:
        """Checks a slot's new value or item. `accepted` has the other spellings of the label."""
        if not turn.is_slot_active(slot):
            yield "domain", f'"{slot}" changes, but "domains" leaves its domain out, so no tracker can change it.'
        if value is None:
            return
        definition = self._schema.slots[slot]
        if normalize_name(value) in _NULL_LIKE_VALUES and value not in self._listed[slot]:
            yield "blank", f'"{slot}" is "{value}", which is taken as a value. Leave an unset slot out of "state".'
        elif not any(self._canonicalizer.is_valid(slot, spelling) for spelling in (value, *accepted)):
            if definition.closed and definition.type != "boolean":
                yield (
                    "unlisted",
                    f'"{slot}" is "{value}", which is not one of its values. {self._suggest_fix(slot, value)}',
                )
            else:
                yield "invalid", f'"{slot}" is "{value}", which {self._describe_violation(definition, value, turn)}'

    def _describe_violation(self, slot: Slot, value: str, turn: Turn) -> str:
        """Returns which of the type, range and pattern of `slot` rejects `value`, and the fix."""
        if slot.type == "boolean":
            return 'is not a boolean. Write "true" or "false".'
        if self._parser and slot.type != "string" and not self._parser.parse_value(slot.type, value, turn.local_time):
            advice = ' A relative time needs "now".' if slot.type == "time" and turn.now is None else ""
            return f"does not parse as one {slot.type}. Correct the label, or change the slot's type.{advice}"
        limits = {"minimum": slot.minimum, "maximum": slot.maximum, "pattern": slot.pattern}
        description = ", ".join(f"{name} {limit}" for name, limit in limits.items() if limit is not None)
        return f"the slot does not allow ({description}). Correct the label or the schema."

    def _suggest_fix(self, slot: str, value: str) -> str:
        if (slot, value) not in self._suggestions and len(self._suggestions) < _MAX_SUGGESTIONS:
            nearest = find_nearest_name(
                value, [*self._schema.slots[slot].values, DONTCARE], _MIN_TYPO_SIMILARITY_PERCENT
            )
            self._suggestions[slot, value] = f'Did you mean "{nearest}"?' if nearest else ""
        return self._suggestions.get((slot, value)) or 'Add it as a value or a synonym, or make the slot "open".'

    def _check_act(self, name: str, slot: str | None) -> str | None:
        if name not in ACTS and (nearest := next((act for act in ACTS if _is_typo(name, act)), None)):
            return f'the act "{name}" is not a built-in act. Did you mean "{nearest}"?'
        if (
            slot
            and slot not in self._names
            and (nearest := find_nearest_name(slot, list(self._names), _MIN_TYPO_SIMILARITY_PERCENT))
        ):
            return f'an act has the slot "{slot}", which is not in the schema. Did you mean "{nearest}"?'
        return None


def _is_typo(name: str, act: str) -> bool:
    return abs(len(name) - len(act)) <= 1 and find_nearest_name(name, [act], _MIN_TYPO_SIMILARITY_PERCENT) is not None


def _check_spans(turn: Turn, labels: Labels) -> Iterator[tuple[str, str]]:
    for span in labels.spans or ():
        boundaries = (turn.user[max(offset - 1, 0) : offset + 1] for offset in (span.start, span.end))
        if any(len(pair) == 2 and all(letter.lower() != letter.upper() for letter in pair) for pair in boundaries):
            span_text = format_list([turn.user[span.start : span.end]])
            yield (
                "span",
                f"the span {span_text} cuts a word. Offsets count characters from 0, and the end is exclusive.",
            )


def find_first_mentions(values: Iterable[str], turns: Sequence[Turn]) -> dict[str, int]:
    """Returns the number, from 1, of the first of `turns` that mentions each of `values`, in linear time.

    A short value must match a whole word. Others may differ in spaces, punctuation and a leading zero.
    """
    short_keys, long_keys = {}, {}
    for value in values:
        if len(folded := fold_text(value)) <= _MAX_SHORT_VALUE_LENGTH and folded.isascii():
            short_keys[value] = folded
        else:
            long_keys[value] = remove_whitespace_and_punctuation(folded).removeprefix("0")
    texts = [fold_text("\n".join(_list_turn_inputs(turn))) for turn in turns]
    whole_words = (
        occurrence
        for occurrence in _find_occurrences(short_keys.values(), texts)
        if _is_whole_word(texts[occurrence[0] - 1], *occurrence[1:])
    )
    return _get_first_turn_numbers(short_keys, whole_words) | _get_first_turn_numbers(
        long_keys, _find_occurrences(long_keys.values(), map(remove_whitespace_and_punctuation, texts))
    )


def _list_turn_inputs(turn: Turn) -> list[str]:
    hypotheses = [hypothesis.text for hypothesis in turn.asr]
    act_values = [act.value for act in (*turn.system_acts, *turn.user_acts) if act.value]
    return [turn.system, turn.user, *hypotheses, *act_values, *map(" ".join, turn.candidates.values())]


def _find_occurrences(keys: Iterable[str], texts: Iterable[str]) -> Iterator[tuple[int, str, int]]:
    """Yields the text number, the key and the exclusive end offset of each match, in one pass over `texts`."""
    automaton = ahocorasick.Automaton()
    for key in keys:
        automaton.add_word(key, key)
    automaton.make_automaton()
    for turn_number, text in enumerate(texts if len(automaton) else (), 1):
        for last_index, key in automaton.iter(text):
            yield turn_number, key, last_index + 1


def _is_whole_word(text: str, key: str, end: int) -> bool:
    start, word_character = end - len(key), _DIGIT if key.isdigit() else _WORD
    return not (word_character.match(text, end) or (start and word_character.match(text, start - 1)))


def _get_first_turn_numbers(keys: dict[str, str], occurrences: Iterable[tuple[int, str, int]]) -> dict[str, int]:
    first_turn_numbers = {"": 1}  # a value that is only punctuation has an empty key, which always matches
    for turn_number, key, _ in occurrences:
        first_turn_numbers.setdefault(key, turn_number)
    return {value: first_turn_numbers[key] for value, key in keys.items() if key in first_turn_numbers}
