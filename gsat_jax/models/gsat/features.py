"""Converts a turn to tokens, and each token to a row of features. All matching of words to values happens here.

A row has the word id, a flag for system tokens, the ids of the matched values, the strength of each match by type, and
the word's frozen vector, or else its input embedding for a pretrained encoder.
"""

import bisect
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int
from rapidfuzz import process
from rapidfuzz.distance import Indel, JaroWinkler

from gsat_jax.dialogue import MAX_CHARACTERS, PROPOSAL_ACTS, Act, Turn
from gsat_jax.models.base import ModelVocabulary
from gsat_jax.models.gsat.config import GsatConfig
from gsat_jax.models.gsat.output_layout import REQUESTS, UNLISTED, OutputLayout
from gsat_jax.models.lexicon import UNKNOWN, Lexicon
from gsat_jax.schema import Schema, iterate_phrases
from gsat_jax.text.normalization import DONTCARE
from gsat_jax.text.tokenization import fold_text, split_words, tokenize
from gsat_jax.text.value_matching import Mention, ValueMatcher

START, END = "<s>", "</s>"
MAX_TOKENS = 2 * MAX_CHARACTERS + 4
"""The most tokens that `Turn`'s limits allow: both speakers' words, and four start and end markers."""
PADDED_LENGTHS = (20, 48, 256, 2048, MAX_TOKENS)
"""The lengths that serving pads a turn to. They are few, since each is compiled and the LSTM skips padding."""

MATCHES_PER_TOKEN = 3
"""The maximum number of values that one token matches."""
_SIMILARITY_COUNT = 4  # edit distance, common prefix, substring of a compound, and cosine of pretrained vectors
_SLOT_NAME_MATCH, _MENTION_MATCH, _SYSTEM_REQUEST_MATCH = range(_SIMILARITY_COUNT, _SIMILARITY_COUNT + 3)
MATCH_TYPE_COUNT = _SIMILARITY_COUNT + 3
"""A token matches a value by one of the similarities, or as part of a mention of it. It matches a slot's dontcare by
similarity to the slot's name, or as a system act that asks about the slot."""
_MENTION_MATCH_TYPES = (*range(_SIMILARITY_COUNT), _MENTION_MATCH)  # so mentions also train the similarities' weights
_UNKNOWN_WORD_MATCH = _SYSTEM_REQUEST_MATCH  # a user's word matches `UNLISTED`; no user's word has the other type
_MAX_TYPO_DISTANCE = 2.5  # insertions and deletions: a substitution or a transposition is 2

_WORD_ID_COLUMN, _FROM_SYSTEM_COLUMN, _VALUE_IDS_COLUMN = 0, 1, 2
_STRENGTHS_COLUMN = _VALUE_IDS_COLUMN + MATCHES_PER_TOKEN
VECTOR_COLUMN = _STRENGTHS_COLUMN + MATCHES_PER_TOKEN * MATCH_TYPE_COUNT
"""The column at which a row's vector starts."""

_SIMILARITY_THRESHOLDS = np.array([0.5, 0.75, 0.0, 0.25], np.float32)[:, None, None]  # lower scores occur by chance
_RANKING_WEIGHTS = np.array([1.0, 1.0, 1.0, 3.0], np.float32)[:, None, None]  # cosine weighs as much as spelling
_MIN_SUBSTRING_LENGTH = 4
_SENTENCE_PATTERN = re.compile(r"[^.!?。！？؟]+(?:([?？؟])|.?)")


class AnnotatedToken(NamedTuple):
    """A word with the features that depend on its context. Without `match_types`, it is matched by similarity.

    Only training sets `is_unknown`, which hides the word's id, and `hidden_value_id`, a value that it must not match.
    """

    word: str
    from_system: bool = False
    value_ids: tuple[int, ...] = ()
    match_types: tuple[int, ...] = ()
    strength: float = 1.0
    is_unknown: bool = False
    hidden_value_id: int = 0


Token = str | AnnotatedToken
"""Determines a row of features completely. Most user words are plain strings. Words are folded, except for a
pretrained encoder."""


class TokenizedTurn(NamedTuple):
    """The encoder's input, and the user's words with their mentions. The words are the last tokens before `END`."""

    tokens: list[Token]
    words: list[str]
    mentions: list[Mention]

    @property
    def user_start(self) -> int:
        """The index in `tokens` of the user's first word."""
        return len(self.tokens) - 1 - len(self.words)


class TokenFeatures(NamedTuple):
    """A turn's rows, split into fields on the device. One array is sent, since each transfer has a fixed cost.

    `vectors` holds the words' frozen vectors, until the network replaces them with the LSTM's gate inputs.
    """

    ids: Int[Array, " token"]
    from_system: Float[Array, " token"]
    value_ids: Int[Array, "token match"]
    match_strengths: Float[Array, "token match match_type"]
    vectors: Float[Array, "token vector"]

    @classmethod
    def from_rows(cls, rows: Float[Array, "token column"]) -> "TokenFeatures":
        """Splits `rows`, which have the columns of `Featurizer.compute_token_features`."""
        ids = rows[:, _WORD_ID_COLUMN].astype(np.int32)
        value_ids = rows[:, _VALUE_IDS_COLUMN:_STRENGTHS_COLUMN].astype(np.int32)
        strengths = rows[:, _STRENGTHS_COLUMN:VECTOR_COLUMN].reshape(-1, MATCHES_PER_TOKEN, MATCH_TYPE_COUNT)
        return cls(ids, rows[:, _FROM_SYSTEM_COLUMN], value_ids, strengths, rows[:, VECTOR_COLUMN:])


class Featurizer:
    """Builds the encoder's input X: `<s> system </s> <s> user </s>`.

    The system part is the acts whose types occurred in training or, if there are none, `get_system_text`.
    """

    def __init__(
        self,
        config: GsatConfig,
        schema: Schema,
        vocabulary: ModelVocabulary,
        output_layout: OutputLayout,
        lexicon: Lexicon,
        matcher: ValueMatcher,
    ) -> None:
        self._config, self._output_layout, self._lexicon = config, output_layout, lexicon
        self._act_types = set(vocabulary.acts)
        self._matcher = matcher
        self._unlisted_id = max(output_layout.get_value_id(slot, UNLISTED) for slot in schema.slots)
        self._similarity_index = _ValueSimilarityIndex(schema, output_layout, lexicon) if config.matching else None
        self._get_value_id = functools.cache(output_layout.get_value_id)
        self._tokenize_act_cached = functools.lru_cache(maxsize=2**10)(self._tokenize_act)
        self._system_start, self._system_end = (
            _get_system_token(word) if config.matching else word for word in (START, END)
        )
        self.column_count = get_column_count(lexicon)

    def tokenize_turn(self, turn: Turn, user_text: str) -> list[Token]:
        """Returns the tokens of `turn`, with `user_text` (its text or one ASR hypothesis) as the user part."""
        return self.tokenize_with_mentions(turn, user_text).tokens

    def tokenize_with_mentions(self, turn: Turn, user_text: str) -> TokenizedTurn:
        """Returns `tokenize_turn`, and the words and mentions of `user_text`."""
        tokens = [self._system_start]
        for act in turn.system_acts:
            if act.act in self._act_types:
                tokens += self._tokenize_act_cached(act)
        if len(tokens) == 1 and (text := get_system_text(turn, self._config, has_acts=bool(self._act_types))):
            tokens += self._tokenize_system_text(text)
        words, mentions = self._matcher.find_in_text(user_text)
        tokens += (
            self._system_end,
            START,
            *self._annotate_mentions(user_text, words, mentions, from_system=False),
            END,
        )
        return TokenizedTurn(tokens, words, mentions)

    def find_refusable_values(self, turn: Turn, tokenized: TokenizedTurn) -> dict[str, set[str]]:
        """Returns, by slot, the values that a refusal in `turn` refers to: the user's, or else the proposed ones."""
        proposals = [act.value for act in turn.system_acts if act.value and act.act in PROPOSAL_ACTS]
        _, system_mentions = self._matcher.find_in_text(" , ".join(proposals) or extract_questions(turn.system))
        system_values, user_values = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        for values, mentions in ((system_values, system_mentions), (user_values, tokenized.mentions)):
            for mention in mentions:
                values[mention.slot].add(mention.value)
        return {**system_values, **user_values}

    def is_unknown_word(self, token: Token) -> bool:
        """Whether `token` is a user's word that is in no mention and not in the vocabulary."""
        if isinstance(token, str):
            return token[0].isalnum() and self._lexicon.get_word_id(self._fold_word(token)) == UNKNOWN
        return token.is_unknown

    def compute_token_features(self, tokens: Sequence[Token]) -> Float[np.ndarray, "token column"]:
        """Returns a row for each of `tokens`. A row depends only on its own token, so it can be cached."""
        annotated_tokens = [AnnotatedToken(token) if isinstance(token, str) else token for token in tokens]
        words = [self._fold_word(token.word) for token in annotated_tokens]
        rows = np.zeros((len(words), self.column_count), np.float32)
        rows[:, _WORD_ID_COLUMN] = [
            UNKNOWN if token.is_unknown else self._lexicon.get_word_id(word)
            for token, word in zip(annotated_tokens, words, strict=True)
        ]
        frozen = self._lexicon.embed_frozen(words)
        if self._lexicon.encoder:
            rows[:, VECTOR_COLUMN:] = [
                self._lexicon.embed_input(token.word, (START, END)) for token in annotated_tokens
            ]
        else:
            rows[:, VECTOR_COLUMN:] = frozen
        if self._similarity_index:
            value_ids = rows[:, _VALUE_IDS_COLUMN:_STRENGTHS_COLUMN]
            strengths = np.zeros((len(words), MATCHES_PER_TOKEN, MATCH_TYPE_COUNT), np.float32)
            value_ids[:], strengths[..., : _SLOT_NAME_MATCH + 1] = self._similarity_index.find_nearest_values(
                words, frozen, [token.hidden_value_id for token in annotated_tokens], MATCHES_PER_TOKEN
            )
            for index, annotated in enumerate(annotated_tokens):
                rows[index, _FROM_SYSTEM_COLUMN] = annotated.from_system
                if annotated.match_types or annotated.word in (START, END):
                    value_ids[index] = (*annotated.value_ids, *[0] * MATCHES_PER_TOKEN)[:MATCHES_PER_TOKEN]
                    strengths[index] = 0
                    strengths[index][: len(annotated.value_ids), list(annotated.match_types)] = annotated.strength
                elif self._unlisted_id and self.is_unknown_word(tokens[index]):  # replaces the least similar value
                    value_ids[index, -1], strengths[index, -1] = self._unlisted_id, 0
                    strengths[index, -1, _UNKNOWN_WORD_MATCH] = 1
            rows[:, _STRENGTHS_COLUMN:VECTOR_COLUMN] = strengths.reshape(len(words), -1)
        return rows

    def _fold_word(self, word: str) -> str:
        return fold_text(word) if self._lexicon.encoder else word

    def _tokenize_act(self, act: Act) -> list[Token]:
        tokens = self._tokenize_system_text(format_act(act))
        if self._config.matching and tokens and act.slot and act.value is None:
            # Not through the unbounded cache, since the caller can send any `act.slot`.
            dontcare_id = self._output_layout.get_value_id(act.slot, DONTCARE)
            tokens[0] = AnnotatedToken(get_token_word(tokens[0]), True, (dontcare_id,), (_SYSTEM_REQUEST_MATCH,))
        return tokens

    def _tokenize_system_text(self, text: str) -> list[Token]:
        tokens = self._annotate_mentions(text, *self._matcher.find_in_text(text), from_system=True)
        if not self._config.matching:
            return tokens
        return [_get_system_token(token) if isinstance(token, str) else token for token in tokens]

    def _annotate_mentions(
        self, text: str, words: list[str], mentions: list[Mention], *, from_system: bool
    ) -> list[Token]:
        """A mention's words match only its value: "north" in "north american" does not match the area.

        With `UNLISTED`, a word that is several edits from a value may be another word, so it is not annotated.
        """
        words = _restore_case(text, words) if self._lexicon.encoder else words
        tokens: list[Token] = list(words)
        value_ids: tuple[int, ...] = ()
        for slot, value, start, end, similarity in mentions if self._config.matching else ():
            if self._unlisted_id and end == start + 1 and 2 * len(words[start]) * (1 - similarity) > _MAX_TYPO_DISTANCE:
                continue
            value_ids = () if isinstance(tokens[start], str) else value_ids  # mentions of one span are consecutive
            if (value_id := self._get_value_id(slot, value)) not in value_ids:
                value_ids, strength = (*value_ids, value_id)[:MATCHES_PER_TOKEN], similarity**2 / (end - start)
                for index in range(start, end):
                    tokens[index] = AnnotatedToken(words[index], from_system, value_ids, _MENTION_MATCH_TYPES, strength)
        return tokens


def format_act(act: Act) -> str:
    """Returns `act` as text: `request food`, `confirm food = thai`."""
    return f"{act.act} {act.slot or ''} {'' if act.value is None else '= ' + act.value}"


def get_system_text(turn: Turn, config: GsatConfig, *, has_acts: bool) -> str:
    """Returns the system text that is encoded if `turn` has no known acts.

    A model that was trained on acts (`has_acts`) needs only the questions, which keeps its input short.
    """
    if not has_acts:
        return turn.system
    return extract_questions(turn.system) if config.hide_acts_rate else ""


def extract_questions(text: str) -> str:
    """Returns the sentences of `text` that end in a question mark."""
    if text.isascii() and "?" not in text:
        return ""
    return " ".join([sentence[0] for sentence in _SENTENCE_PATTERN.finditer(text) if sentence[1]])


def get_column_count(lexicon: Lexicon) -> int:
    """Returns the width of a token's row of features."""
    return VECTOR_COLUMN + (lexicon.input_dim or lexicon.frozen_dim)


def get_padded_length(tokens: Sequence[Token]) -> int:
    """Returns the smallest of `PADDED_LENGTHS` that is at least `len(tokens)`."""
    return PADDED_LENGTHS[bisect.bisect_left(PADDED_LENGTHS, len(tokens))]


def get_token_word(token: Token) -> str:
    """Returns `token` without its annotations."""
    return token if isinstance(token, str) else token.word


class _ValueSimilarityIndex:
    """Compares a word, by spelling and by vector, with each word of each value, synonym, requestable and slot name."""

    def __init__(self, schema: Schema, output_layout: OutputLayout, lexicon: Lexicon) -> None:
        weights: dict[tuple[str, int], float] = {}
        for slot, value, phrase in _iterate_output_phrases(schema):
            words = tokenize(phrase)
            for word in words:
                key = (word, output_layout.get_value_id(slot, value))
                weights[key] = max(weights.get(key, 0.0), len(word) / sum(map(len, words)))
        slot_name_weights = {
            (word, output_layout.get_value_id(slot, DONTCARE)): 1.0
            for slot in schema.slots
            for word in _tokenize_name(slot)
        }
        weights |= slot_name_weights
        self._words = [word for word, _ in weights]
        self._is_slot_name = np.array([key in slot_name_weights for key in weights])
        self._word_array = np.array(self._words)
        self._may_be_substring = np.strings.str_len(self._word_array) >= _MIN_SUBSTRING_LENGTH
        self._value_ids = np.array([value_id for _, value_id in weights])
        self._scales = np.array(list(weights.values()), np.float32) / (1 - _SIMILARITY_THRESHOLDS)
        self._lexicon = lexicon
        self._pretrained_vectors = lexicon.extract_pretrained(lexicon.embed_frozen(self._words))

    def find_nearest_values(
        self, words: Sequence[str], frozen: Float[np.ndarray, "word frozen"], hidden_ids: Sequence[int], count: int
    ) -> tuple[Int[np.ndarray, "word match"], Float[np.ndarray, "word match similarity"]]:
        """Returns the ids of the `count` values most similar to each of `words`, padded with 0, and scores in [0, 1].

        The scores have a column for each similarity to a value, where one word of a longer value is weighted by its
        fraction of the characters, and a last column for the highest similarity to a slot's name. No word matches its
        entry of `hidden_ids`.
        """
        scores = np.empty((_SIMILARITY_COUNT, len(words), len(self._words)), np.float32)
        scores[0] = process.cdist(words, self._words, scorer=Indel.normalized_similarity)
        scores[1] = process.cdist(words, self._words, scorer=JaroWinkler.normalized_similarity)
        scores[2] = (np.strings.find(np.array(words)[:, None], self._word_array) >= 0) & self._may_be_substring
        # One product for each word, so that its rounding does not depend on the other words.
        scores[3] = (self._pretrained_vectors @ self._lexicon.extract_pretrained(frozen)[..., None])[..., 0]
        scores = np.maximum(scores - _SIMILARITY_THRESHOLDS, 0) * self._scales
        totals, word_indices = (scores * _RANKING_WEIGHTS).sum(axis=0), np.arange(len(words))
        totals[self._value_ids == np.array(hidden_ids)[:, None]] = 0
        best_indices, is_match = np.empty((len(words), count), int), np.empty((len(words), count), bool)
        for rank in range(count):
            best_indices[:, rank] = nearest = totals.argmax(axis=1)
            is_match[:, rank] = totals[word_indices, nearest] > 0
            totals[self._value_ids == self._value_ids[nearest, None]] = 0
        best_scores = scores[:, word_indices[:, None], best_indices] * is_match
        is_slot_name = self._is_slot_name[best_indices]
        columns = np.concatenate([best_scores * ~is_slot_name, best_scores.max(axis=0, keepdims=True) * is_slot_name])
        return self._value_ids[best_indices] * is_match, columns.transpose(1, 2, 0)


def _restore_case(text: str, words: list[str]) -> list[str]:
    """Returns the folded `words` of `text` as they were typed, unless the whole text is in capitals."""
    if text.isupper():
        return words
    typed_words = []
    for typed_word in split_words(text):
        parts = tokenize(typed_word)  # folding may split a word: "…" is three
        typed_words += [typed_word] if len(parts) == 1 else parts
    return typed_words if list(map(fold_text, typed_words)) == words else words


def _iterate_output_phrases(schema: Schema) -> Iterator[tuple[str, str, str]]:
    """Yields (slot, value, phrase) for each value, synonym and requestable of `schema`."""
    yield from iterate_phrases(schema.slots)
    yield from ((REQUESTS, name, " ".join(_tokenize_name(name))) for name in schema.request_names)


def _tokenize_name(name: str) -> list[str]:
    """Returns the words of a slot's or requestable's `name`, without its domain."""
    return tokenize(name.rpartition(".")[2].replace("_", " "))


@functools.lru_cache(maxsize=2**14)
def _get_system_token(word: str) -> AnnotatedToken:
    return AnnotatedToken(word, from_system=True)
