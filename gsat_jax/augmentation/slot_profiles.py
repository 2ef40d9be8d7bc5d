"""Describes how people talk about each slot: its kind, its names, the words around its values, and the values."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from rapidfuzz import fuzz, process

from gsat_jax.augmentation.library import TemplateLibrary
from gsat_jax.augmentation.training_samples import SystemTurn, TrainingSamples, ValueContext
from gsat_jax.dialogue import get_domain
from gsat_jax.schema import Schema, Slot
from gsat_jax.text.normalization import normalize_value
from gsat_jax.text.tokenization import split_identifier, tokenize
from gsat_jax.text.value_types import PARSED_TYPES
from gsat_jax.vectors import Vectors
from gsat_jax.vectors.vectors import WORD_START

NUMERIC_KINDS = ("count", "people", "duration", "amount", "rating")
UNAMBIGUOUS_KINDS = ("date", "time", "email", "phone")
"""A value of these kinds needs no context to show its kind."""
GENERIC_KINDS = ("word", "word", "last_name", "business", "title")
"""The kinds of the values that a slot of no known kind is filled with."""
MIN_OPEN_ENDED_VALUE_COUNT = 10
"""A slot with fewer values probably has a fixed list of them."""
MAX_COMPARED_VALUES = 200
"""How many of a closed slot's values a new word is compared with."""

_PLACE_ROLES, _TIME_ROLES = ("origin", "destination"), ("start", "end")
_ROLES_BY_KIND = {"date": _TIME_ROLES, "time": _TIME_ROLES, "place": _PLACE_ROLES, "address": _PLACE_ROLES}
_BOOLEAN_PAIRS = (("true", "false"), ("yes", "no"))
_CLOCK_TIME_PATTERN = re.compile(r"\d\d?:\d\d")
_MIN_KIND_OVERLAP, _MIN_MAJORITY, _MIN_EDGE_WORD_FRACTION = 0.25, 0.7, 0.1  # fractions of a slot's values
_MAX_DESCRIPTION_WORDS = 3  # of a description that serves as a noun
_KEYWORD_DESCRIPTION_WORDS = 4  # later words of a description are mostly about something else
_MIN_CONTEXT_PRECISION, _FUNCTION_WORD_COUNT = 0.8, 150
_MIN_SIMILAR_SPELLING_PERCENT, _MAX_SIMILAR_SPELLING_COSINE = 79, 0.7


@dataclasses.dataclass(frozen=True)
class SlotProfile:
    """What templates need to know about one slot.

    Attributes:
        name: The slot's name in the schema.
        slot: Its definition.
        kind: The library's kind of its values, if any.
        wording_kind: The kind or role whose phrases, sentences and questions identify this slot in its domain, if any.
        has_similar_slot: Whether another slot of its domain takes similar values.
        nouns: What users call it.
        values: Its listed values and training labels.
        booleans: Its spellings of true and false, if it has both.
        contexts: The words around its values in the training turns that identify it.
        edge_words: Words that its labels often start or end with, such as "people", which are thus no context.
        outer_words: Words that precede its labels and start none, such as "the" before "31st".
        similar_spellings: Real words that are spelled almost like one of its listed values, and mean something else.
        questions: The training data's system turns that ask for it.
    """

    name: str
    slot: Slot
    kind: str | None
    wording_kind: str | None
    has_similar_slot: bool
    nouns: tuple[str, ...]
    values: tuple[str, ...]
    booleans: tuple[str, ...]
    contexts: tuple[ValueContext, ...]
    edge_words: frozenset[str]
    outer_words: frozenset[str]
    similar_spellings: tuple[str, ...]
    questions: Sequence[SystemTurn]


def build_slot_profiles(
    names: Sequence[str], schema: Schema, library: TemplateLibrary, samples: TrainingSamples, vectors: Vectors | None
) -> list[SlotProfile]:
    """Returns the profiles of the slots `names`, which form one domain."""
    slots = {name: schema.slots[name] for name in names}
    values = {name: tuple(dict.fromkeys((*samples.values.get(name, ()), *slots[name].values))) for name in names}
    kinds = {name: _detect_value_kind(name, slots[name], values[name], library) for name in names}
    roles = {
        name: _match_keywords(split_name(name), _ROLES_BY_KIND.get(kinds[name] or "", ()), library) for name in names
    }
    groups = {name: "count" if kind in NUMERIC_KINDS[:2] else kind for name, kind in kinds.items()}
    keys = {name: set(map(normalize_value, values[name])) for name in names}
    key_counts = Counter(key for name in names for key in keys[name])
    kind_counts, group_counts = Counter(kinds.values()), Counter(groups.values())
    role_counts, name_word_counts = (
        Counter(roles.values()),
        Counter(word for name in names for word in split_name(name)),
    )
    contexts = {name: _select_contexts(samples.contexts.get(name, ()), library) for name in names}
    context_counts = Counter(context for name in names for context in contexts[name].elements())
    profiles = []
    for name, slot in slots.items():
        kind, role, words = kinds[name], roles[name], split_name(name)
        shares_values = sum(key_counts[key] > 1 for key in keys[name]) > _MIN_KIND_OVERLAP * len(keys[name])
        has_similar_slot = shares_values or (kind is not None and group_counts[groups[name]] > 1)
        wording_kind = kind if kind_counts[kind] == 1 else role if role_counts[role] == 1 else None
        own_contexts = [
            context
            for context in contexts[name].elements()
            if contexts[name][context] >= _MIN_CONTEXT_PRECISION * context_counts[context] or not has_similar_slot
        ]
        own_words = [word for word in words if len(word) > 3 and name_word_counts[word] == 1]
        synonyms = [synonym for word in own_words for synonym in library.synonyms.get(word, ())]
        nouns = [" ".join(words), *own_words[:1]] * (1 + len(synonyms) // 2) + synonyms
        if 0 < len(slot.description.split()) <= _MAX_DESCRIPTION_WORDS:
            nouns.append(slot.description.lower())
        profiles.append(
            SlotProfile(
                name=name,
                slot=slot,
                kind=kind,
                wording_kind=wording_kind,
                has_similar_slot=has_similar_slot,
                nouns=tuple(nouns),
                values=values[name],
                booleans=_find_booleans(slot),
                contexts=tuple(own_contexts),
                edge_words=_find_edge_words(samples.values.get(name, ())),
                outer_words=frozenset(
                    {word for context in samples.contexts.get(name, ()) for word in context.preceding[-1:]}
                    & library.get_words("prepositions") - {value.lower().split(" ")[0] for value in values[name]}
                ),
                similar_spellings=_find_similar_spellings(slot, library, vectors),
                questions=samples.questions.get(name, ()),
            )
        )
    return profiles


def split_name(name: str) -> list[str]:
    """Returns the words of a slot's or requestable's `name`, without its domain."""
    text = split_identifier(name.removeprefix(get_domain(name) or ""))
    return [word for word in tokenize(text) if word.isalnum()] or [name]


def _detect_value_kind(name: str, slot: Slot, values: Collection[str], library: TemplateLibrary) -> str | None:
    """Returns the kind that the type of `slot` implies, or else its name, its values, or its description."""
    if slot.type in UNAMBIGUOUS_KINDS:
        return slot.type
    kinds = [kind for kind in library.list_suffixes("keywords.") if kind not in (*_PLACE_ROLES, *_TIME_ROLES)]
    if 2 * sum(any(map(str.isdigit, value)) for value in values) >= len(values):  # a "budget" is then an amount
        kinds = [kind for kind in kinds if kind != "price_level"]
    words, description = split_name(name), tokenize(slot.description)[:_KEYWORD_DESCRIPTION_WORDS]
    if slot.type in PARSED_TYPES or sum(map(str.isdecimal, values)) > _MIN_MAJORITY * len(values):
        kinds = list(NUMERIC_KINDS) if slot.type in PARSED_TYPES else kinds
        return _match_keywords(words, kinds, library) or _match_keywords(description, kinds, library) or "count"
    if sum(bool(_CLOCK_TIME_PATTERN.fullmatch(value)) for value in values) > _MIN_MAJORITY * len(values):
        return "time"
    if kind := _match_keywords(words, kinds, library):
        return kind
    folded_values = {value.lower() for value in values}
    overlaps = {
        kind: len(folded_values & library.get_words(f"values.{kind}"))
        for kind in library.list_suffixes("values.")
        if kind not in (*GENERIC_KINDS, "first_name")
    }
    if overlaps[kind := max(overlaps, key=overlaps.__getitem__)] >= max(2, _MIN_KIND_OVERLAP * len(values)):
        return kind
    if _match_keywords(words, _PLACE_ROLES, library):
        return "place"
    return None if 0 < len(values) < MIN_OPEN_ENDED_VALUE_COUNT else _match_keywords(description, kinds, library)


def _match_keywords(words: Sequence[str], kinds: Sequence[str], library: TemplateLibrary) -> str | None:
    """Returns the one of `kinds` that has the longest keyword in `words`, if any has one."""
    text = f" {' '.join(words)} "
    matches = [
        (len(keyword), kind)
        for kind in kinds
        if f"keywords.{kind}" in library.sections
        for keyword in library.list_lines(f"keywords.{kind}")
        if f" {keyword} " in text
    ]
    return max(matches)[1] if matches else None


def _select_contexts(contexts: Sequence[ValueContext], library: TemplateLibrary) -> Counter[ValueContext]:
    """Counts the parts of `contexts` that fit in any sentence: the prepositions before a value, and a noun after it."""
    prepositions = library.get_words("prepositions")
    function_words = {word for word, _ in library.word_counts.most_common(_FUNCTION_WORD_COUNT)}
    selected = Counter[ValueContext]()
    for preceding, following in contexts:
        while not prepositions.issuperset(preceding):
            preceding = preceding[1:]
        following = following if function_words.isdisjoint(following) else ()
        selected.update([ValueContext(preceding, following)] if preceding or following else [])
    return selected


def _find_similar_spellings(slot: Slot, library: TemplateLibrary, vectors: Vectors | None) -> tuple[str, ...]:
    """Returns the words of `vectors` that are spelled like a closed slot's value, at a low cosine similarity."""
    values = [value.lower() for value in slot.values[:MAX_COMPARED_VALUES] if slot.closed and value.isalpha()]
    if not (vectors and values):
        return ()
    words = _list_alphabetic_words(vectors)
    similarities = process.cdist(
        values, words, scorer=fuzz.ratio, score_cutoff=_MIN_SIMILAR_SPELLING_PERCENT, dtype=np.uint8
    )
    synonym_words = {word for value in values for text in library.synonyms.get(value, ()) for word in tokenize(text)}
    matches = {words[index] for index in similarities.nonzero()[1]}
    similar_spellings = sorted(matches - synonym_words - slot.get_spellings().keys())
    if not similar_spellings:
        return ()
    word_vectors, value_vectors = (
        matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-6)
        for matrix in (vectors.embed(similar_spellings), vectors.embed(values))
    )
    cosines = (word_vectors @ value_vectors.T).max(axis=1)
    return tuple(
        word for word, cosine in zip(similar_spellings, cosines, strict=True) if cosine < _MAX_SIMILAR_SPELLING_COSINE
    )


@functools.lru_cache(maxsize=1)
def _list_alphabetic_words(vectors: Vectors) -> list[str]:
    return [word for entry in vectors.list_words() if (word := entry.removeprefix(WORD_START)).isalpha()]


def _find_booleans(slot: Slot) -> tuple[str, ...]:
    spellings: Mapping[str, str] = {value.lower(): value for value in slot.values}
    pairs = (pair for pair in _BOOLEAN_PAIRS if slot.closed and spellings.keys() >= set(pair))
    return tuple(spellings[word] for word in next(pairs, ()))


def _find_edge_words(values: Sequence[str]) -> frozenset[str]:
    phrases = [words for words in map(tokenize, values) if len(words) > 1]
    counts = Counter(word for words in phrases for word in {words[0], words[-1]} if word.isalpha())
    return frozenset(word for word, count in counts.items() if count >= max(2, _MIN_EDGE_WORD_FRACTION * len(values)))
