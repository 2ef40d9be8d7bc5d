"""Maps strings to the network's ids: builds the vocabulary, detects value mentions in text, and delexicalizes it."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from gsat_jax.canonicalization import ValueCanonicalizer
from gsat_jax.dialogue import Act, Dialogue, Turn
from gsat_jax.models.base import ModelVocabulary
from gsat_jax.models.lexicon import find_common_words
from gsat_jax.models.published.config import PublishedConfig
from gsat_jax.runtime.padding import AnyArray
from gsat_jax.schema import Schema, iterate_phrases
from gsat_jax.text.normalization import normalize_value
from gsat_jax.text.tokenization import fold_text, tokenize
from gsat_jax.text.value_matching import Mention, ValueMatcher

USER, SYSTEM = range(2)
"""Speaker ids."""
PADDING, UNKNOWN, START, VALUE = range(4)
"""Reserved word ids. The trained slots' placeholders follow them. `VALUE` is the placeholder of any other slot."""

_RESERVED_WORDS = ("<padding>", "<unknown>", "<start>", "<value>")
_SPEAKER_NAMES = {USER: "user", SYSTEM: "system"}
_CACHE_SIZE = 2**16
_MAX_CACHED_CHARACTERS = 200


class AnnotatedText(NamedTuple):
    """A text's words and value mentions. Mentions are sorted, and overlap only if their spans are equal."""

    words: list[str]
    mentions: list[Mention]


class IndexedAct(NamedTuple):
    """An act whose name the vocabulary has for `speaker`, with its column among the act features."""

    speaker: int
    column: int
    act: Act


class SchemaLayout(NamedTuple):
    """Maps the schema in use to the parameters.

    Attributes:
        scorer_indices: Each slot's index among the trained slots. Unused with `share_slots`.
        slot_name_ids: The word ids of each slot's name, padded.
        request_indices: Each requestable's index among the trained ones, or their count if it is new.
    """

    scorer_indices: Int[AnyArray, " slot"]
    slot_name_ids: Int[AnyArray, "slot word"]
    request_indices: Int[AnyArray, " requestable"]


def build_vocabulary(
    config: PublishedConfig, schema: Schema, dialogues: Sequence[Dialogue], min_word_dialogues: int
) -> ModelVocabulary:
    """Collects the acts of `dialogues`, and the words that occur at least twice and in `min_word_dialogues` of them."""

    def iterate_words(dialogue: Dialogue) -> Iterator[str]:
        for turn in dialogue.turns:
            for text, _ in turn.get_weighted_hypotheses()[: config.hypotheses]:
                yield from tokenize(text)
            yield from tokenize(turn.system) if config.system_text else ()

    turns = [turn for dialogue in dialogues for turn in dialogue.turns]
    counts = Counter(word for dialogue in dialogues for word in iterate_words(dialogue))
    words = {word for word in find_common_words(map(iterate_words, dialogues), min_word_dialogues) if counts[word] > 1}
    words.update(word for slot in schema.slots for word in _tokenize_slot_name(slot))
    return ModelVocabulary(
        words=(*_RESERVED_WORDS, *map(_format_placeholder, schema.slots), *sorted(words)),
        slots=tuple(schema.slots),
        requestable=schema.request_names,
        acts=tuple(sorted({name for turn in turns for _, name, _ in _iterate_named_acts(turn)})),
    )


class VocabularyIndex:
    """Indices by name. Those of words and acts follow `vocabulary`; those of slots and requestables follow `schema`."""

    def __init__(self, schema: Schema, vocabulary: ModelVocabulary) -> None:
        self.words, self.acts = _index_names(vocabulary.words), _index_names(vocabulary.acts)
        self.slots, self.requestable = _index_names(schema.slots), _index_names(schema.request_names)
        self.system_act_columns = [
            column for name, column in self.acts.items() if name.startswith(_SPEAKER_NAMES[SYSTEM])
        ]
        self.layout = SchemaLayout(
            scorer_indices=_find_trained_indices(self.slots, vocabulary.slots),
            slot_name_ids=self._encode_slot_names(),
            request_indices=_find_trained_indices(self.requestable, vocabulary.requestable),
        )

    def index_acts(self, turn: Turn) -> list[IndexedAct]:
        """Returns the user acts and then the system acts of `turn`, omitting those that the vocabulary lacks."""
        acts = self.acts
        return [
            IndexedAct(speaker, acts[name], act) for speaker, name, act in _iterate_named_acts(turn) if name in acts
        ]

    def delexicalize_text(self, text: AnnotatedText, mention_ids: dict[str, int]) -> tuple[list[int], list[int]]:
        """Replaces each value of a slot s with the single token delex(s), as in the paper. Slot names are kept.

        Returns the word id and the mention id of each token. `mention_ids` is keyed by normalized value, and new values
        are added to it in place.
        """
        words = [self.words.get(word, UNKNOWN) for word in text.words]
        mentions = [0] * len(words)
        last_to_first = {(mention.start, mention.end): mention for mention in reversed(text.mentions)}
        for (start, end), mention in last_to_first.items():
            words[start:end] = [self.words.get(_format_placeholder(mention.slot), VALUE)]
            mentions[start:end] = [mention_ids.setdefault(normalize_value(mention.value), len(mention_ids) + 1)]
        return [START, *words], [0, *mentions]

    def _encode_slot_names(self) -> Int[np.ndarray, "slot word"]:
        names = [[self.words[word] for word in _tokenize_slot_name(slot) if word in self.words] for slot in self.slots]
        max_length = max(1, *map(len, names))
        return np.array([ids + [PADDING] * (max_length - len(ids)) for ids in names], np.int32)


class MentionDetector:
    """Finds values in text by exact whole-word match, in time that does not depend on the schema's value count."""

    def __init__(self, schema: Schema, canonicalize: ValueCanonicalizer, *, match_schema_values: bool) -> None:
        """With `match_schema_values`, the schema's values are matched even if no act names them."""
        self._canonicalize = canonicalize
        self._matcher = ValueMatcher(iterate_phrases(schema.slots) if match_schema_values else (), fuzzy=False)
        self._find_cached = functools.lru_cache(_CACHE_SIZE)(self._matcher.find_in_text)

    def build_turn_matcher(
        self, turn_values: Iterable[tuple[str, str]], now: datetime | None = None
    ) -> Callable[[str], AnnotatedText]:
        """Returns a function that annotates a text with the schema's values and the (slot, value) `turn_values`."""
        phrases = [
            (slot, self._canonicalize(slot, value, now) or value, value) for slot, value in dict.fromkeys(turn_values)
        ]
        if not phrases:
            return self._match_schema_values
        matcher = ValueMatcher(phrases, fuzzy=False)

        def annotate_text(text: str) -> AnnotatedText:
            words, mentions = self._match_schema_values(text)
            if turn_mentions := matcher.find_mentions(words, fold_text(text)):
                mentions = list(_remove_overlaps(turn_mentions + mentions))
            return AnnotatedText(words, mentions)

        return annotate_text

    def _match_schema_values(self, text: str) -> AnnotatedText:
        is_cacheable = len(text) <= _MAX_CACHED_CHARACTERS
        return AnnotatedText(*(self._find_cached(text) if is_cacheable else self._matcher.find_in_text(text)))


def _remove_overlaps(mentions: list[Mention]) -> Iterator[Mention]:
    """Of two overlapping mentions, keeps the earlier, or else the longer. Mentions with equal spans are all kept."""
    start = end = 0
    for mention in sorted(mentions, key=lambda mention: (mention.start, -mention.end)):
        if mention.start >= end or (mention.start, mention.end) == (start, end):
            start, end = mention.start, mention.end
            yield mention


def _iterate_named_acts(turn: Turn) -> Iterator[tuple[int, str, Act]]:
    """Yields each act of `turn` as (speaker, name in the vocabulary, act)."""
    for speaker, acts in ((USER, turn.user_acts), (SYSTEM, turn.system_acts)):
        yield from ((speaker, f"{_SPEAKER_NAMES[speaker]} {act.act}", act) for act in acts)


def _format_placeholder(slot: str) -> str:
    return f"<value of {slot}>"


def _tokenize_slot_name(slot: str) -> list[str]:
    return tokenize(slot.replace("_", " ").replace(".", " "))


def _index_names(names: Iterable[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(names)}


def _find_trained_indices(names: Iterable[str], trained_names: Sequence[str]) -> Int[np.ndarray, " name"]:
    """Returns the index in `trained_names` of each of `names`, or `len(trained_names)` for a new name."""
    indices = _index_names(trained_names)
    return np.array([indices.get(name, len(trained_names)) for name in names], np.int32)
