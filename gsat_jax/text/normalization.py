"""The one definition of value equality: two values are equal if `normalize_value` gives the same key for both."""

import functools
import itertools
import re

import regex

from gsat_jax.text.tokenization import fold_text, get_word_pattern, remove_whitespace_and_punctuation

DONTCARE = "dontcare"
"""Every slot accepts this value, with this spelling in every language."""

# NFKC alone would turn 1½ into 11/2 and 10² into 102.
_FRACTION = regex.compile(r"\p{Decomposition_Type=Fraction}")
_EXPONENT = regex.compile("[⁰¹²³⁴-⁹]+")
_TYPOGRAPHIC_VARIANTS = str.maketrans(
    dict.fromkeys("‘’ʼ", "'")
    | dict.fromkeys("“”„«»", '"')
    | dict.fromkeys("‐‒–—−", "-")
    | {"⁄": "/", "。": ". ", "、": ", "}
    | dict.fromkeys("\u00ad\u200b\u200e\u200f\u2060\ufe0f\ufeff")  # invisible
)
_IGNORED_CHARACTERS = regex.compile(
    r"""
    (?<!\S) (?= \S*? (?: [@_] | :// | \w\.\p{L}{2} ) ) \S*\w (*SKIP)(*FAIL)  # nothing inside an address or identifier
    | ' (?: (?<=[\p{L}\p{M}]\ ?') (?=\ ?\p{L}) | (?<=\p{L}s') (?!\w) )       # john's, kings'
    | - (?: (?<=[\p{L}\p{M}]-) (?=\p{L}) | (?<=\p{L}-) (?<!\de-) (?=\d) | (?<=\d-) (?=\p{L}) )  # x-ray, b-12, 5-star
    | - (?: (?<=\p{L}\s+-) (?=\s+\w) | (?<=\d\s+-) (?=\s+\p{L}) )            # spider - man
    | \. (?<=\b\p{L}\.) (?=\p{L}\b)                                          # p.m
    | [,;] (?<=\w.) (?=\p{L})                                                # austin,tx
    | (?=[.,;:!?]) (?<=[\w)"'%#+]\s*) (?! (?<=\d\s*) .\s*\d ) [.,;:!?]++ (?!\S)  # st. ives, but not 9 : 15
    | [("] (?<!\w.) (?=\p{L}) | [)"] (?<=\p{L}.)                             # (rear)
    | \^ (?<=\p{L}.) (?=\d)                                                  # m²
    | 0 (?<![\d:./-]0) (?= \d (?: :\d\d | /\d | \.\d\d(?!\.?\d) | [.-]\d\d?[.-]\d{4} ) )  # 09:15, 01/12
    """,
    regex.VERBOSE,
)
_MIXED_NUMBER_GAP = re.compile(r"(?<=\d) +(?=\d\d?/(?:[2348]|16|32)(?![\d/]))")
_NUMBER = regex.compile(r"-?\d+(?:[-.,/]\d+)?")
_REMOVED = "\0"


@functools.lru_cache(maxsize=2**14)
def normalize_value(value: str) -> str:
    """Returns the key that all spellings of `value` share.

    Case, Unicode form and spacing are ignored, and so is punctuation that only separates words, as in "St. John's".
    Punctuation that can carry meaning stays: $1.50 is not $150, -5 is not 5, and C# is not C.
    """
    folded = _fold_typography(value)
    if (key := "".join(folded.split())).isalnum():
        return key
    key = _remove_gaps(_mask_ignored(folded)) or key
    return DONTCARE if key == "dont_care" else key


def normalize_words(text: str) -> list[str]:
    """Returns each word's part of the key of `text`, so that a value can be searched for by its key.

    The words are those of `split_words`. A punctuation mark that is ignored in its context gives "".
    """
    ends = [match.end() for match in get_word_pattern(text).finditer(text)]
    parts = [_fold_typography(text[start:end]) for start, end in itertools.pairwise([0, *ends])]
    masked, offsets = _mask_ignored("".join(parts)), itertools.accumulate(map(len, parts), initial=0)
    return [_remove_gaps(masked[start:end]) for start, end in itertools.pairwise(offsets)]


def normalize_name(name: str) -> str:
    """Returns a key without any punctuation, except in a number. It detects names that are too similar to coexist."""
    folded = fold_text(name).strip()
    return folded if _NUMBER.fullmatch(folded) else remove_whitespace_and_punctuation(folded) or folded


def _fold_typography(text: str) -> str:
    if text.isascii():
        return text.lower()
    return fold_text(_EXPONENT.sub(r"^\g<0>", _FRACTION.sub(r" \g<0>", text))).translate(_TYPOGRAPHIC_VARIANTS)


def _mask_ignored(folded: str) -> str:
    """Replaces each ignored character by `_REMOVED`, and the gap in "1 1/2" by "+". Offsets do not change."""
    masked = _IGNORED_CHARACTERS.sub(lambda match: _REMOVED * len(match[0]), folded)
    return _MIXED_NUMBER_GAP.sub(lambda match: "+".ljust(len(match[0])), masked) if "/" in masked else masked


def _remove_gaps(masked: str) -> str:
    return "".join(masked.replace(_REMOVED, "").split())
