"""Samples a slot's values as users type them: known ones, new ones of the same kind, and ones that are not allowed."""

import re
import string
from datetime import datetime, timedelta
from random import Random
from typing import NamedTuple

import numpy as np

from gsat_jax.augmentation.library import TemplateLibrary
from gsat_jax.augmentation.slot_profiles import (
    GENERIC_KINDS,
    MAX_COMPARED_VALUES,
    MIN_OPEN_ENDED_VALUE_COUNT,
    NUMERIC_KINDS,
    UNAMBIGUOUS_KINDS,
    SlotProfile,
)
from gsat_jax.canonicalization import ValueCanonicalizer
from gsat_jax.schema import Schema
from gsat_jax.text.normalization import DONTCARE
from gsat_jax.text.value_types import PARSED_TYPES, is_canonical, render_value, sample_value

_NOVEL_VALUE_PROBABILITY, _ARBITRARY_WORD_PROBABILITY, _RENUMBERING_PROBABILITY = 0.6, 0.25, 0.3
_UNLISTED_PROBABILITY, _SIMILAR_SPELLING_PROBABILITY = 0.08, 0.03
_SYNONYM_PROBABILITY, _ACCENT_PROBABILITY, _TYPO_PROBABILITY = 0.35, 0.03, 0.06
_MIN_TYPO_LENGTH, _MAX_VALUE_WORDS = 6, 6
_ACCENTED_LETTERS = {"a": "àáâä", "e": "èéêë", "i": "ìíîï", "o": "òóôö", "u": "ùúûü"}
_FIRST_TIME, _TIME_RANGE_MINUTES = datetime(2026, 1, 1), 3 * 365 * 24 * 60
_LAST_DIGIT_PATTERN = re.compile(r"[1-9]\b")


class SampledValue(NamedTuple):
    """A value as a user types it.

    Attributes:
        label: Its canonical form, or `text` if the slot does not allow it.
        text: What the user types.
        is_allowed: Whether the slot can hold it.
        is_recognizable: Whether `text` alone shows which slot it is for.
    """

    label: str
    text: str
    is_allowed: bool = True
    is_recognizable: bool = False


def sample_local_time(rng: Random) -> datetime:
    """Returns a random minute of three years, for a generated turn's `now`."""
    return _FIRST_TIME + timedelta(minutes=rng.randrange(_TIME_RANGE_MINUTES))


def spawn_generator(rng: Random) -> np.random.Generator:
    """Returns a NumPy generator that is seeded from `rng`."""
    return np.random.default_rng(rng.getrandbits(32))


def add_typo(text: str, rng: Random) -> str:
    """Returns `text` with one inner letter of a long word dropped, doubled, replaced or swapped with the next."""
    words = text.split(" ")
    indices = [index for index, word in enumerate(words) if len(word) > 3 and word.isalpha()]
    if not indices:
        return text
    word = words[index := rng.choice(indices)]
    offset = rng.randrange(1, len(word) - 1)
    letter, following = word[offset], word[offset + 1]
    edits = (following, letter * 2 + following, rng.choice(word).lower() + following, following + letter)
    words[index] = word[:offset] + rng.choice(edits) + word[offset + 2 :]
    return " ".join(words)


class ValueSampler:
    """Samples values for the slots of `schema`, with the kinds and synonyms of `library`."""

    def __init__(self, schema: Schema, library: TemplateLibrary) -> None:
        self._library, self._language = library, schema.language or "en"
        self._canonicalize = ValueCanonicalizer(schema)

    def sample_value(
        self, profile: SlotProfile, now: datetime, rng: Random, *, is_in_focus: bool = False
    ) -> SampledValue | None:
        """Returns a value for `profile`, or None if this attempt found none.

        A slot of no known kind with few values gets an arbitrary word only if it `is_in_focus`: nothing else would show
        that the word is meant for it.
        """
        slot = profile.slot
        if slot.type in PARSED_TYPES:
            return self._sample_typed_value(profile, now, rng)
        if profile.similar_spellings and rng.random() < _SIMILAR_SPELLING_PROBABILITY:
            text = rng.choice(profile.similar_spellings)
            return SampledValue(text, text, is_allowed=False, is_recognizable=True)
        probability = _UNLISTED_PROBABILITY if slot.closed else _NOVEL_VALUE_PROBABILITY
        if f"values.{profile.kind}" not in self._library.sections and len(profile.values) < MIN_OPEN_ENDED_VALUE_COUNT:
            probability = min(probability, _ARBITRARY_WORD_PROBABILITY) * is_in_focus
        if profile.values and (slot.pattern is not None or rng.random() >= probability):
            label = rng.choice(profile.values)
            if slot.pattern is not None and rng.random() < probability:
                label = self._canonicalize(profile.name, _replace_characters(label, rng)) or label
            return SampledValue(label, self._spell_value(profile, label, rng), True, _is_recognizable(profile, label))
        text = self._sample_novel_text(profile, rng) if slot.pattern is None else ""
        if not text:
            return None
        text = add_typo(text, rng) if not slot.closed and rng.random() < _TYPO_PROBABILITY else text
        canonical = self._canonicalize(profile.name, text, now)
        is_unambiguous = profile.kind in UNAMBIGUOUS_KINDS or (slot.closed and profile.kind == "nationality")
        is_recognizable = is_unambiguous and _is_recognizable(profile, text)
        return (
            None if canonical == DONTCARE else SampledValue(canonical or text, text, bool(canonical), is_recognizable)
        )

    def restate_value(self, profile: SlotProfile, label: str, now: datetime, rng: Random) -> SampledValue:
        """Returns the canonical `label` as a user types it."""
        is_typed = profile.slot.type in PARSED_TYPES and is_canonical(profile.slot.type, label)
        if is_typed:
            text = render_value(profile.slot.type, label, self._language, now, spawn_generator(rng))
        else:
            text = self._spell_value(profile, label, rng)
        return SampledValue(label, text, True, _is_recognizable(profile, label))

    def _sample_typed_value(self, profile: SlotProfile, now: datetime, rng: Random) -> SampledValue | None:
        slot = profile.slot
        if profile.values and rng.random() < (1 - _UNLISTED_PROBABILITY if slot.closed else 0.3):
            label = rng.choice(profile.values)
        elif slot.type == "integer" and slot.minimum is not None and slot.maximum is not None and rng.random() < 0.7:
            label = str(rng.randint(int(slot.minimum), int(slot.maximum)))
        else:
            label = sample_value(slot.type, now, spawn_generator(rng))
        value = self.restate_value(profile, label, now, rng)
        if canonical := self._canonicalize(profile.name, value.text, now):
            return value._replace(label=canonical)
        return value._replace(label=value.text, is_allowed=False) if rng.random() < 0.3 else None

    def _spell_value(self, profile: SlotProfile, label: str, rng: Random) -> str:
        """Returns `label`, or a synonym or, for a closed slot, a typo that means no other of its values."""
        synonyms, text = list(profile.slot.synonyms.get(label, ())), label
        if profile.slot.closed:
            synonyms += self._library.synonyms.get(label.lower(), ())
            if label.isdecimal() and is_canonical("integer", label):
                synonyms.append(render_value("integer", label, self._language, None, spawn_generator(rng)))
        if synonyms and rng.random() < _SYNONYM_PROBABILITY:
            text = rng.choice(synonyms)
        elif profile.slot.closed and len(label) >= _MIN_TYPO_LENGTH and rng.random() < _TYPO_PROBABILITY:
            text = add_typo(label, rng)
        elif profile.slot.closed and rng.random() < _ACCENT_PROBABILITY:
            index = rng.choice([index for index, letter in enumerate(label) if letter in _ACCENTED_LETTERS] or [0])
            text = label[:index] + rng.choice(_ACCENTED_LETTERS.get(label[index], label[index])) + label[index + 1 :]
        return text if self._canonicalize(profile.name, text) in (None, label) else label

    def _sample_novel_text(self, profile: SlotProfile, rng: Random) -> str:
        """Returns a value of the kind of `profile`, or "" if it is too long or may mean a closed slot's value."""
        library = self._library
        if f"values.{(kind := profile.kind or rng.choice(GENERIC_KINDS))}" not in library.sections:
            kind = "word"
        text = library.sample_text(f"values.{kind}", rng)
        if profile.values and not profile.slot.closed and rng.random() < _RENUMBERING_PROBABILITY:
            known_text = rng.choice(profile.values)  # its wording follows the conventions of the data's labels
            renumbered = _LAST_DIGIT_PATTERN.sub(lambda _: str(rng.randint(1, 9)), known_text, count=1)
            text = text if renumbered == known_text else renumbered
        first_word, _, remainder = text.partition(" ")
        text = remainder if remainder and first_word.lower() in profile.outer_words else text
        if profile.slot.closed and not text.isdecimal():
            synonyms = (
                each
                for value in profile.values[:MAX_COMPARED_VALUES]
                for each in library.synonyms.get(value.lower(), ())
            )
            is_synonym = any(text.lower() in synonym for synonym in synonyms)
            if is_synonym or profile.values[0].isdecimal():  # a number in words may be a listed one
                return ""
        return text if len(text.split()) <= _MAX_VALUE_WORDS else ""


def _replace_characters(text: str, rng: Random) -> str:
    """Returns `text` with random digits, and often with random capital letters, in place of its own."""
    alphabets = (string.digits, string.ascii_uppercase)[: rng.randint(1, 2)]
    return "".join(rng.choice(next((each for each in alphabets if character in each), character)) for character in text)


def _is_recognizable(profile: SlotProfile, label: str) -> bool:
    return not (
        profile.has_similar_slot or label.isdecimal() or (profile.kind in NUMERIC_KINDS and not profile.slot.closed)
    )
