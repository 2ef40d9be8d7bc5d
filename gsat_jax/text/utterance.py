"""A tokenised text with character offsets, in which one value can be located and from which a span can be extracted."""

import bisect
import functools
import itertools
import operator
import re
import unicodedata
from collections.abc import Callable, Container, Iterator

import regex

from gsat_jax.text.normalization import normalize_value, normalize_words
from gsat_jax.text.tokenization import (
    find_compound_boundaries,
    fold_text,
    get_word_pattern,
    remove_whitespace_and_punctuation,
    split_words,
)

WordSpan = tuple[int, int]
"""The start and end of a run of words."""

_fold = functools.lru_cache(maxsize=2**15)(fold_text)
_LEADING_ZERO = regex.compile(r"(?<![\d:./-])0(?=\d[:./-]\d)")
_MAYBE_PADDED = re.compile(r"0\w[:./-]")  # far faster, and matches wherever `_LEADING_ZERO` does
_EMOJI = regex.compile(r"[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}\u200d]\p{M}*")
_NOT_COMPARED = re.compile(r"[\W_0ʼ]+")
_BRACKETS = dict(zip("([{“«（「", ")]}”»）」", strict=True))


def remove_leading_zeros(text: str) -> str:
    """Returns `text` with "9:15" for "09:15", and likewise for dates, so that the network reads both alike."""
    return _LEADING_ZERO.sub("", text) if "0" in text and _MAYBE_PADDED.search(text) else text


@functools.lru_cache(maxsize=2**15)
def can_bound_span(word: str) -> bool:
    """Whether the tagger may start or end a span at `word`. It learns from the labels if # or * is in a value."""
    return word in ("#", "*") or bool(remove_whitespace_and_punctuation(word))


class Utterance:
    """One speaker's words.

    Attributes:
        text: The text, in one Unicode form.
        cased_words: Its words in their own letter case, unless the whole text is in capitals.
        words: Its words, folded.
    """

    def __init__(self, text: str) -> None:
        self._input, self.text = text, unicodedata.normalize("NFC", text)
        self.cased_words = split_words(remove_leading_zeros(self.text.lower() if text.isupper() else self.text))
        self.words = list(map(_fold, self.cased_words))
        self._letters = _extract_letters(self.text)

    def find_spans(self, value: str, first_index: int = 0) -> list[WordSpan]:
        """Returns all of `iterate_spans`."""
        return list(self.iterate_spans(value, first_index))

    def iterate_spans(self, value: str, first_index: int = 0) -> Iterator[WordSpan]:
        """Yields each run of words that equals `value` and splits no compound. Word indices start at `first_index`.

        A span leaves out the punctuation at the edges of the value, as the tagger's do. `extract_value` restores it.
        """
        if _extract_value_letters(value) not in self._letters or not (key := normalize_value(value)):
            return
        text_key, starts, ends = self._search_index
        offset = text_key.find(key)
        while offset >= 0:
            if offset in starts and offset + len(key) in ends:
                indices = range(starts[offset], ends[offset + len(key)])
                if span := self._trim_span(indices, can_bound_span):
                    yield first_index + span[0], first_index + span[1]
            offset = text_key.find(key, offset + 1)

    def get_character_range(self, start: int, end: int) -> slice:
        """Returns the character range of `words[start:end]` in the text."""
        ranges = self._character_ranges
        return slice(ranges[start][0], ranges[end - 1][1])

    def get_text(self, start: int, end: int) -> str:
        """Returns the original text of `words[start:end]`."""
        return self.text[self.get_character_range(start, end)]

    def get_input_range(self, start: int, end: int) -> tuple[int, int] | None:
        """Returns the character range of `words[start:end]` in the string as it was given, before normalization."""
        ranges = self._character_ranges if self._input == self.text else _list_word_ranges(self._input)
        return (ranges[start][0], ranges[end - 1][1]) if len(ranges) == len(self.words) else None

    def find_covering_span(self, start_offset: int, end_offset: int) -> WordSpan:
        """Returns the span of the words that overlap a character range of `text`."""
        ranges = self._character_ranges
        start = bisect.bisect_right(ranges, start_offset, key=operator.itemgetter(1))
        return start, bisect.bisect_left(ranges, end_offset, key=operator.itemgetter(0))

    def extract_value(self, start: int, end: int) -> str:
        """Returns the text of `complete_span`."""
        return self.get_text(*self.complete_span(start, end))

    def complete_span(self, start: int, end: int) -> WordSpan:
        """Returns the span without emoji at its edges, and with whole compounds and brackets."""
        if not self.text.isascii():
            span = self._trim_span(range(start, end), lambda word: can_bound_span(word) and not _EMOJI.fullmatch(word))
            start, end = span or (start, end)
        while start in self._boundaries:
            start -= 1
        while end in self._boundaries:
            end += 1
        value = self.get_text(start, end)
        for opening, closing in () if value.isalnum() else _BRACKETS.items():
            if closing in value.partition(opening)[0] and self.cased_words[max(start - 1, 0) : start] == [opening]:
                start -= 1
            if (
                opening in value.rpartition(closing)[2]
                and end < len(self.words)
                and self.get_text(end, end + 1) == closing
            ):
                end += 1
        return start, end

    def _trim_span(self, indices: range, is_edge: Callable[[str], bool]) -> WordSpan | None:
        """Returns the span from the first to the last of `indices` whose word `is_edge`."""
        start = next((index for index in indices if is_edge(self.words[index])), None)
        if start is None:
            return None
        return start, 1 + next(index for index in reversed(indices) if is_edge(self.words[index]))

    @functools.cached_property
    def _search_index(self) -> tuple[str, dict[int, int], dict[int, int]]:
        """The key of the whole text, and the word index for each offset in it at which a value may start, and end."""
        keys = normalize_words(self.text)
        offsets, boundaries = list(itertools.accumulate(map(len, keys), initial=0)), self._boundaries
        indices = [index for index, key in enumerate(keys) if key]
        starts = {offsets[index]: index for index in indices if index not in boundaries}
        # A label may omit the percent sign.
        ends = {offsets[i + 1]: i + 1 for i in indices if i + 1 not in boundaries or self.words[i + 1] == "%"}
        return "".join(keys), starts, ends

    @functools.cached_property
    def _boundaries(self) -> Container[int]:
        return find_compound_boundaries(self.text)

    @functools.cached_property
    def _character_ranges(self) -> list[tuple[int, int]]:
        return _list_word_ranges(self.text)


def _list_word_ranges(text: str) -> list[tuple[int, int]]:
    return [match.span() for match in get_word_pattern(text).finditer(text)]


def _extract_letters(text: str) -> str:
    """Returns the letters and digits of `text`, except zeros. Equal values have the same, so it is a cheap filter."""
    return _NOT_COMPARED.sub("", fold_text(text))


_extract_value_letters = functools.lru_cache(maxsize=2**14)(_extract_letters)
