"""Lookup structures built once per schema: known values, slot ids, frames, paraphrases and the network's tables."""

import dataclasses
import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from gsat_jax.canonicalization import ValueCanonicalizer
from gsat_jax.dialogue import Turn, get_domain
from gsat_jax.errors import InputError
from gsat_jax.models.base import ModelVocabulary
from gsat_jax.models.candidates.vocabulary import LIST_EDIT_ACT, PARSED_VALUE_PREFIX, WordEmbedder, normalize_vector
from gsat_jax.runtime.padding import AnyArray
from gsat_jax.schema import Schema, Slot, iterate_phrases
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.tokenization import fold_text, split_identifier, tokenize
from gsat_jax.text.utterance import Utterance, WordSpan, remove_leading_zeros
from gsat_jax.text.value_matching import ValueMatcher
from gsat_jax.text.value_types import PARSED_TYPES, ValueParser

MAX_LISTED_VALUES = 100
"""A closed slot with up to this many values has them all as candidates in every turn."""
MAX_JOINT_SLOTS, MAX_JOINT_REQUESTABLES = 32, 64
"""Up to this many active slots and requestables form one frame. More are split into one frame per domain."""

REMOVAL_SUFFIX = "\0remove"
"""A `multiple` slot has two rows in the network: its name for the items that a turn adds, and directly after it, its
name with this suffix for those that the turn removes. Any other slot has one row."""

_MAX_LISTED_RANGE = 20  # an integer slot with a range up to this size lists it, for phrases such as "just me"
_MIN_PARAPHRASE_COSINE = 0.5
_DESCRIBED_VALUE_COUNT = 3

NAME, DESCRIPTION, DOMAIN = range(3)
"""Indices of the `part` axis of `SchemaTables.names`."""

_PATTERN_PREFIX = "pattern "

Spellings = dict[str, str]
"""The slots that have a value, each with its spelling of that value."""
ParsedSpans = dict[WordSpan, dict[str, tuple[str, ...]]]
"""For each span that a parser or a pattern matches, its readings for each value kind (`SchemaIndex.value_kinds`)."""


class KnownValueIndex:
    """Indexes the schema's values and synonyms, and the training labels that a model of format 1 stores.

    A training label is another dialogue's data. It helps to locate a value in a text, and is never returned.

    Attributes:
        spellings: By normalized value or synonym, the slots that have it, each with its spelling.
        schema_spellings: The same, without training labels.
        label_phrases: The values of `matcher` that come from training labels.
        matcher: Finds the phrases in a text. A mention's value is one spelling, and its slot is unused.
        canonicalizer: That of the schema.
        canonicalize: `_canonicalize`, cached.
    """

    def __init__(self, schema: Schema, definitions: dict[str, Slot], vocabulary: ModelVocabulary) -> None:
        self._slots, self.canonicalizer = definitions, ValueCanonicalizer(schema)
        self.spellings: dict[str, Spellings] = {}
        self._phrases: dict[str, str] = {}
        self._add_phrases(iterate_phrases(definitions))
        self.schema_spellings, schema_phrase_count = self.spellings, len(self._phrases)
        open_slots = [name for name in vocabulary.values if name in schema.slots and not schema.slots[name].closed]
        if open_slots:
            self.spellings = {key: slots.copy() for key, slots in self.schema_spellings.items()}
            self._add_phrases((name, value, value) for name in open_slots for value in vocabulary.values[name])
        phrases = list(self._phrases.values())
        self.label_phrases = set(phrases[schema_phrase_count:])
        self.matcher = ValueMatcher((("", phrase, remove_leading_zeros(phrase)) for phrase in phrases), fuzzy=True)
        self.canonicalize = functools.lru_cache(maxsize=2**14)(self._canonicalize)

    def _add_phrases(self, phrases: Iterable[tuple[str, str, str]]) -> None:
        for slot, value, phrase in phrases:
            if (key := normalize_value(phrase)) != DONTCARE:
                self.spellings.setdefault(key, {}).setdefault(slot, value)
                self._phrases.setdefault(fold_text(phrase), phrase)

    def select_reading(self, row_name: str, readings: Sequence[str]) -> str | None:
        """Returns the first of a parser's `readings` that the slot of `row_name` allows."""
        return self.canonicalizer.select_reading(row_name.removesuffix(REMOVAL_SUFFIX), readings)

    def _canonicalize(self, row_name: str, value: str, now: datetime | None) -> str | None:
        """Returns the canonical form of `value`, or None if the slot of `row_name` does not allow it.

        An untyped open slot adopts another slot's spelling of `value`, but does not resolve that slot's synonyms.
        """
        canonical = self.canonicalizer(row_name.removesuffix(REMOVAL_SUFFIX), value, now)
        if canonical is None or self._slots[row_name].is_restricted:
            return canonical
        spellings = self.schema_spellings.get(key := normalize_value(value), {})
        others = () if row_name in spellings else spellings.values()
        return next((other for other in others if normalize_value(other) == key), canonical)


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    """Slots that are scored together and compete for a turn's values, and the requestables of their domains.

    Attributes:
        slots: Each slot's index in the frame, which is its row in the network's input and output.
        requestable: Each requestable's index in the frame.
        slot_ids: The `SchemaIndex` id of the slot at each index.
        requestable_ids: The `SchemaIndex` id of the requestable at each index.
        row_names: The keys of `slots`.
        rows_by_kind: For each value kind, the indices of the slots that have it.
    """

    slots: dict[str, int]
    requestable: dict[str, int]
    slot_ids: Int[np.ndarray, " slot"]
    requestable_ids: Int[np.ndarray, " requestable"]
    row_names: list[str]
    rows_by_kind: dict[str, list[int]]


class SchemaIndex:
    """Assigns ids to a schema's names and values. Lookups do not slow down with more values or inactive domains.

    Attributes:
        definitions: The slot of each row name. See `REMOVAL_SUFFIX`.
        value_kinds: For each row with a parser, its type, or else "pattern " and its pattern.
        slots: The id of each row name, from 1, which is its row in `SchemaTables`.
        requestable: Each requestable's id. These follow the slots' ids.
        names: The union of both. A slot that is also requestable has the slot's id.
        listed: For each slot, its listed values: those that are candidates in every turn.
        max_listed_count: The largest number of listed values of any slot.
        listed_values: The distinct listed values of all slots.
        listed_value_ids: Their ids, from 1, by normalized value.
        known_values: All values that slots are known to take, listed or not.
    """

    def __init__(self, schema: Schema, vocabulary: ModelVocabulary) -> None:
        self.schema = schema
        list_slot = next((name for name, slot in schema.slots.items() if slot.multiple), None)
        if list_slot and LIST_EDIT_ACT not in vocabulary.acts:
            raise InputError(
                f'"{list_slot}" is a multiple slot, and this model was trained on none. '
                "Fine-tune it on dialogues with that slot, with launch.train --init."
            )
        self.definitions = {
            name + suffix: slot
            for name, slot in schema.slots.items()
            for suffix in ("", REMOVAL_SUFFIX)[: 1 + slot.multiple]
        }
        self.value_kinds = {name: kind for name, slot in self.definitions.items() if (kind := _get_value_kind(slot))}
        self.known_values = KnownValueIndex(schema, self.definitions, vocabulary)
        self.slots = _assign_indices(self.definitions, 1)
        self.requestable = _assign_indices(schema.request_names, 1 + len(self.slots))
        self.names = self.requestable | self.slots
        self.listed = {name: self._list_values(name, slot) for name, slot in self.definitions.items()}
        self.max_listed_count = max(map(len, self.listed.values()))
        distinct = {normalize_value(value): value for values in self.listed.values() for value in values}
        self.listed_values, self.listed_value_ids = list(distinct.values()), _assign_indices(distinct, 1)
        self._get_frames = functools.lru_cache(maxsize=2**10)(self._build_frames)
        types = [name for name in PARSED_TYPES if PARSED_VALUE_PREFIX + name in vocabulary.acts]
        self._slot_types = set(self.value_kinds.values()).intersection(PARSED_TYPES)
        self._parser = (
            ValueParser(schema.language or "en", {*types, *self._slot_types}) if types or self._slot_types else None
        )

    def parse_spans(self, utterance: Utterance, turn: Turn) -> ParsedSpans:
        """Returns the typed expressions and the matches of active slots' patterns in `utterance`.

        An expression inside a longer one, such as the 4 of "March 4", is kept only if some slot has its type.
        """
        spans: ParsedSpans = {}
        if not utterance.words:
            return spans
        parsed_values = (
            self._parser.parse(utterance.text, turn.local_time, include_totals="integer" in self._slot_types)
            if self._parser
            else []
        )
        covered = (0, 0)
        for value_type, start, end, readings in sorted(parsed_values, key=lambda value: (value.start, -value.end)):
            span = utterance.find_covering_span(start, end)
            if span[1] > covered[1] or span == covered or value_type in self._slot_types:
                spans.setdefault(span, {})[value_type] = readings
                covered = max(covered, span, key=operator.itemgetter(1))
        for kind in {kind: None for frame in self.get_frames(turn) for kind in frame.rows_by_kind}:
            if kind.startswith(_PATTERN_PREFIX):
                pattern = kind.removeprefix(_PATTERN_PREFIX)
                for start, end in self.known_values.canonicalizer.find_pattern_matches(pattern, utterance.text):
                    if utterance.complete_span(*(span := utterance.find_covering_span(start, end))) == span:
                        spans.setdefault(span, {})[kind] = ()
        return {span: readings for span, readings in spans.items() if span[0] < span[1]}

    def get_offerable_names(self, turn: Turn) -> dict[str, int]:
        """Returns the names whose offers the state stores after `turn`.

        With `turn.domains`, this includes requestables: an address may become a slot value of the next domain.
        """
        return self.slots if turn.domains is None else self.names

    def get_frames(self, turn: Turn) -> list[Frame]:
        """Returns the frames of the slots and requestables that are active in `turn`."""
        return self._get_frames(None if turn.domains is None else frozenset(turn.domains))

    def build_frame(self, slots: list[str], requestable: list[str]) -> Frame:
        """Returns the frame of `slots` and `requestable`."""
        rows_by_kind = defaultdict(list)
        for index, name in enumerate(slots):
            if name in self.value_kinds:
                rows_by_kind[self.value_kinds[name]].append(index)
        return Frame(
            _assign_indices(slots, 0),
            _assign_indices(requestable, 0),
            np.array([self.slots[name] for name in slots]),
            np.array([self.requestable[name] for name in requestable]),
            slots,
            dict(rows_by_kind),
        )

    def _list_values(self, name: str, slot: Slot) -> tuple[str, ...]:
        """Returns the values that are candidates for `slot` in every turn."""
        if slot.closed:
            return slot.values if len(slot.values) <= MAX_LISTED_VALUES else ()
        if slot.type != "integer" or slot.minimum is None or slot.maximum is None:
            return ()
        minimum, maximum = int(slot.minimum), int(slot.maximum)
        values = map(str, range(minimum, maximum + 1) if maximum - minimum < _MAX_LISTED_RANGE else ())
        return tuple(value for value in values if self.known_values.select_reading(name, [value]))

    def _build_frames(self, domains: frozenset[str] | None) -> list[Frame]:
        is_active = Turn(domains=None if domains is None else tuple(domains)).is_slot_active
        slots, requestable = list(filter(is_active, self.slots)), list(filter(is_active, self.requestable))
        is_joint = len(slots) <= MAX_JOINT_SLOTS and len(requestable) <= MAX_JOINT_REQUESTABLES
        groups: dict[str | None, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for group_index, names in enumerate((slots, requestable)):
            for name in names:
                groups[None if is_joint else get_domain(name)][group_index].append(name)
        return [self.build_frame(*group) for group in groups.values()]


class ParaphraseIndex:
    """Finds the `values` whose pretrained vectors are close to a word's, such as "5" for "five".

    Without pretrained vectors it finds none.
    """

    def __init__(self, embedder: WordEmbedder, values: Sequence[str]) -> None:
        self._embedder, self._lexicon, self._values = embedder, embedder.lexicon, values
        vectors = np.array([*map(embedder.embed_phrase, values)]).reshape(-1, self._lexicon.frozen_dim)
        self._value_vectors = self._lexicon.extract_pretrained(vectors)
        self.find_paraphrases = functools.lru_cache(maxsize=2**15)(self._find_paraphrases)

    def _find_paraphrases(self, word: str) -> list[tuple[str, float]]:
        """Returns the values close to `word`, each with its cosine similarity, in descending order."""
        if not (word.isalpha() and self._value_vectors.size):
            return []
        cosines = self._value_vectors @ self._lexicon.extract_pretrained(self._embedder.embed_word(word))
        indices = sorted((cosines > _MIN_PARAPHRASE_COSINE).nonzero()[0].tolist(), key=cosines.item, reverse=True)
        return [(self._values[index], cosines.item(index)) for index in indices]


class SchemaTables(NamedTuple):
    """The schema as arrays for the network. Rows are indexed by `SchemaIndex` ids, so row 0 is padding.

    Attributes:
        names: For each slot and requestable, the vectors of its name, its description and its domain's name.
        summaries: The normalized sum of its name and description vectors.
        encodings: The pretrained encoder's output for those three texts and `_describe_values`. The LSTM has none.
        domains: The id of its domain.
        closed: Whether it takes only the host candidates that it is known to take: it is closed or has a parser.
        takes_spans: Whether the tagger's spans are its outcomes. For a closed slot they are unmatched values.
        listed: The ids of its listed values.
        value_ids: The word id of each listed value's first word.
        value_vectors: Each listed value's vector.
    """

    names: Float[AnyArray, "name part frozen"]
    summaries: Float[AnyArray, "name frozen"]
    encodings: Float[AnyArray, "name input"]
    domains: Int[AnyArray, " name"]
    closed: Bool[AnyArray, " name"]
    takes_spans: Bool[AnyArray, " name"]
    listed: Int[AnyArray, "name listed"]
    value_ids: Int[AnyArray, " value"]
    value_vectors: Float[AnyArray, "value frozen"]


def build_schema_tables(schema_index: SchemaIndex, embedder: WordEmbedder, *, detects_unlisted: bool) -> SchemaTables:
    """Returns the frozen vectors and ids that the network needs for the schema of `schema_index`."""
    schema, values = schema_index.schema, ["", *schema_index.listed_values]
    descriptions = [("", ""), *((name, slot.description) for name, slot in schema_index.definitions.items())]
    descriptions += [
        (entry, "") if isinstance(entry, str) else (entry.name, entry.description) for entry in schema.requestable
    ]
    name_parts = [_get_name_parts(name, description) for name, description in descriptions]
    names = np.array([[*map(embedder.embed_phrase, parts)] for parts in name_parts])
    hints = ["", *map(_describe_values, schema_index.definitions.values()), *[""] * len(schema.requestable)]
    texts = [
        f"{domain} {name}" + (f": {text}" if text != name else "") + hint
        for (name, text, domain), hint in zip(name_parts, hints, strict=True)
    ]
    encoder = embedder.lexicon.encoder
    _, domains = np.unique([get_domain(name) or "" for name, _ in descriptions], return_inverse=True)
    closed, listed = np.zeros(len(names), bool), np.zeros((len(names), schema_index.max_listed_count), np.int32)
    takes_spans = np.ones(len(names), bool)
    for slot, row in schema_index.slots.items():
        definition, has_parser = schema_index.definitions[slot], slot in schema_index.value_kinds
        takes_spans[row] = has_parser or not definition.closed or (detects_unlisted and definition.type != "boolean")
        if slot.endswith(REMOVAL_SUFFIX):
            names[row, DOMAIN] += embedder.embed_word("<remove>")
        value_ids = [schema_index.listed_value_ids[normalize_value(value)] for value in schema_index.listed[slot]]
        closed[row], listed[row, : len(value_ids)] = definition.closed or has_parser, value_ids
    return SchemaTables(
        names=names,
        summaries=np.array([*map(normalize_vector, names[:, NAME] + names[:, DESCRIPTION])]),
        encodings=encoder.encode_texts(texts) if encoder else np.zeros((len(names), 0), np.float32),
        domains=domains.astype(np.int32),
        closed=closed,
        takes_spans=takes_spans,
        listed=listed,
        value_ids=np.array([embedder.get_word_id(next(iter(tokenize(value)), "")) for value in values], np.int32),
        value_vectors=np.array([*map(embedder.embed_phrase, values)]),
    )


def _get_value_kind(slot: Slot) -> str | None:
    if slot.type in PARSED_TYPES:
        return slot.type
    return _PATTERN_PREFIX + slot.pattern if slot.type == "string" and slot.pattern is not None else None


def _describe_values(slot: Slot) -> str:
    """Returns a suffix for the text that the pretrained encoder reads: the type of `slot`, or its first values."""
    if slot.type in PARSED_TYPES:
        return f" ({slot.type})"
    return f" ({', '.join(slot.values[:_DESCRIBED_VALUE_COUNT])})" if slot.closed else ""


def _assign_indices(names: Iterable[str], start: int) -> dict[str, int]:
    return {name: index for index, name in enumerate(names, start)}


def _get_name_parts(name: str, description: str) -> tuple[str, str, str]:
    """Returns the texts for `NAME`, `DESCRIPTION` and `DOMAIN`. An empty `description` defaults to the name."""
    domain = get_domain(name) or ""
    name_text = split_identifier(name.removeprefix(domain).removesuffix(REMOVAL_SUFFIX))
    return name_text, description or name_text, split_identifier(domain)
