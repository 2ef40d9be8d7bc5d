"""Finds a schema's values in text, by spelling. It has no language-specific rules."""

import bisect
import functools
import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from rapidfuzz import fuzz, process

from gsat_jax.text.tokenization import find_compound_boundaries, fold_text, split_words

_HYPHEN = "-"
_VALUES_KEY = ""  # the key, in a node of the trie, of the (slot, value) pairs whose phrase ends there
_MIN_SIMILARITY_PERCENT = 80  # percent
_MIN_FUZZY_LENGTH = 4  # shorter words, and words with digits, differ in meaning when they differ in one character
_MIN_JOINED_LENGTH = 7

_Node = dict[str, Any]
_Path = tuple[_Node, int, float]  # a trie node, the word count of the path to it, and its similarity


class _StartPaths(NamedTuple):
    """The trie paths that a word starts, and whether it may also start one when joined to the next word."""

    paths: list[_Path]
    may_join: bool


class Mention(NamedTuple):
    """`words[start:end]` match `value`. The similarity is 1 if they spell it or a synonym exactly."""

    slot: str
    value: str
    start: int
    end: int
    similarity: float


class _FuzzyIndex:
    """Finds the words that are within `_MIN_SIMILARITY_PERCENT` of a word, without an edit distance to each of them.

    A word's signature has a bit for the first and for the second occurrence of each character. One insertion or
    deletion changes at most one bit, so the Hamming distance of two signatures is a lower bound on their edit distance.
    """

    def __init__(self, words: Sequence[str]) -> None:
        self._words = words
        self._signatures = np.fromiter(map(_compute_signature, words), np.uint64, len(words))
        self._lengths = np.fromiter(map(len, words), np.uint16, len(words))

    def find_nearest(self, word: str) -> dict[str, float]:
        """Returns up to five words, nearest first, each with its similarity from 0 to 1."""
        if not (self._words and _allows_fuzzy_match(word)):
            return {}
        distances = np.bitwise_count(self._signatures ^ np.uint64(_compute_signature(word)))
        # A similar word is at most 1.5 times as long, so the first test needs no lengths.
        indices = np.flatnonzero(distances <= min(len(word) // 2, 64))
        indices = indices[
            distances[indices] <= (self._lengths[indices] + len(word)) // (100 // (100 - _MIN_SIMILARITY_PERCENT))
        ]
        choices = [self._words[index] for index in indices.tolist()]
        nearest = process.extract(word, choices, scorer=fuzz.ratio, score_cutoff=_MIN_SIMILARITY_PERCENT, limit=5)
        return {choice: score / 100 for choice, score, _ in nearest}


class ValueMatcher:
    """A trie of the words of all values and synonyms.

    Without `fuzzy`, the cost of a search does not depend on the number of values. With it, inflected and misspelt
    words match too, and each word that is not in the cache is looked up in a `_FuzzyIndex`.
    """

    def __init__(self, phrases: Iterable[tuple[str, str, str]], *, fuzzy: bool) -> None:
        """`phrases` has triples of a slot, a value, and a way to say that value."""
        self._trie: _Node = {}
        known_words: dict[str, None] = {}
        for slot, value, phrase in phrases:
            words = _split_phrase(phrase)
            joined = "".join(words)
            for spelling in (words, [joined]) if joined.isalpha() else (words,):
                node = functools.reduce(lambda node, word: node.setdefault(word, {}), spelling, self._trie)
                node.setdefault(_VALUES_KEY, {})[slot, value] = None
                known_words.update(dict.fromkeys(spelling))
        self._long_words = sorted(word for word in self._trie if len(word) >= _MIN_JOINED_LENGTH)
        self._fuzzy_index = _FuzzyIndex([word for word in known_words if _allows_fuzzy_match(word)]) if fuzzy else None
        self._get_similar_words = functools.lru_cache(maxsize=2**16)(self._find_similar_words)
        self._get_start_paths = functools.lru_cache(maxsize=2**16)(self._find_start_paths)

    def find_in_text(self, text: str) -> tuple[list[str], list[Mention]]:
        """Returns `tokenize(text)`, and the mentions in those words."""
        words = split_words(folded := fold_text(text))
        return words, self.find_mentions(words, folded)

    def find_mentions(
        self, words: Sequence[str], text: str, value_filter: Callable[[str], bool] | None = None
    ) -> list[Mention]:
        """Returns the mentions that pass `value_filter`, in order. Of overlapping ones, the longest and closest stay.

        `words` are the folded words of `split_words(text)`. No mention splits a compound, such as "-2.5".
        """
        mentions: list[Mention] = []
        boundaries = None
        for start, start_paths in enumerate(map(self._get_start_paths, words)):
            if start_paths is None:
                continue
            if boundaries is None:
                boundaries = find_compound_boundaries(text)
            if start in boundaries or (start and words[start] == _HYPHEN and words[start - 1].isdigit()):  # 3-5
                continue
            paths, may_join = [*start_paths.paths], start_paths.may_join and start + 1 < len(words)
            if (
                may_join
                and (joined := words[start] + words[start + 1]) in self._trie
                and len(joined) >= _MIN_JOINED_LENGTH
            ):
                paths.append((self._trie[joined], 2, 1.0))  # "gastro pub" for "gastropub"
            while paths:
                node, length, similarity = paths.pop()
                end = start + length
                node_values = node.get(_VALUES_KEY, ())
                for slot, value in () if end in boundaries else node_values:
                    mentions.append(Mention(slot, value, start, end, similarity))
                if len(node) > bool(node_values):
                    paths += self._extend_path(node, words, start, end, similarity, boundaries)
        if value_filter:
            mentions = [mention for mention in mentions if value_filter(mention.value)]
        return _resolve_overlaps(mentions)

    def _extend_path(
        self, node: _Node, words: Sequence[str], start: int, end: int, similarity: float, boundaries: Container[int]
    ) -> list[_Path]:
        paths = []
        if end < len(words) and words[end] == _HYPHEN:
            if _HYPHEN in node:
                paths.append((node[_HYPHEN], end + 1 - start, similarity))
            if end + 1 in boundaries:  # a minus sign, which cannot be skipped
                return paths
            end += 1
        similar = self._get_similar_words(words[end]) if end < len(words) else ()
        return paths + [
            (node[word], end + 1 - start, min(similarity, word_similarity))
            for word, word_similarity in similar
            if word in node
        ]

    def _find_start_paths(self, word: str) -> _StartPaths | None:
        paths = [
            (self._trie[similar_word], 1, similarity)
            for similar_word, similarity in self._get_similar_words(word)
            if similar_word in self._trie
        ]
        next_index = bisect.bisect_right(self._long_words, word)
        may_join = next_index < len(self._long_words) and self._long_words[next_index].startswith(word)
        return _StartPaths(paths, may_join) if paths or may_join else None

    def _find_similar_words(self, word: str) -> tuple[tuple[str, float], ...]:
        nearest = self._fuzzy_index.find_nearest(word) if self._fuzzy_index else {}
        return tuple((nearest | {word: 1.0}).items())


def _resolve_overlaps(mentions: list[Mention]) -> list[Mention]:
    """Returns `mentions`, in order, without those that overlap a longer or more similar one."""
    if len(mentions) < 2 or all(first.end <= second.start for first, second in itertools.pairwise(mentions)):
        return mentions
    selected: dict[tuple[str, str, int], Mention] = {}
    claims_by_index: dict[int, tuple[int, int, float]] = {}
    for mention in sorted(mentions, key=lambda mention: (mention.start - mention.end) * mention.similarity):
        claim, span = (mention.start, mention.end, mention.similarity), range(mention.start, mention.end)
        if all(claims_by_index.get(index, claim) == claim for index in span):
            claims_by_index.update(dict.fromkeys(span, claim))
            selected[mention.slot, mention.value, mention.start] = mention
    return sorted(selected.values(), key=lambda mention: mention.start)


def _split_phrase(phrase: str) -> list[str]:
    """Returns the words of `phrase`, without the hyphens that only separate two of them."""
    words = split_words(folded := fold_text(phrase))
    if _HYPHEN not in words:
        return words
    boundaries, edges = find_compound_boundaries(folded), (0, len(words) - 1)
    return [word for index, word in enumerate(words) if word != _HYPHEN or index in edges or index + 1 in boundaries]


def _compute_signature(word: str) -> int:
    first = second = 0
    for character in word:
        bit = 1 << ord(character) % 32
        first, second = first | bit, second | first & bit
    return first << 32 | second


def _allows_fuzzy_match(word: str) -> bool:
    return len(word) >= _MIN_FUZZY_LENGTH and not any(character.isdigit() for character in word)
