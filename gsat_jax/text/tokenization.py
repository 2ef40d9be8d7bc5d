"""Tokenisation: text to words, and the runs of words that must not be split."""

import re
import unicodedata
from collections.abc import Container

import regex

_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
WORD = regex.compile(rf"[\w--[{_UNSPACED_SCRIPTS}]]+|[^\s\p{{C}}]\p{{M}}*", regex.VERSION1)
"""One word, as `tokenize` finds them."""
_ASCII_WORD = re.compile(r"\w+|[!-~]", re.ASCII)  # the same words, several times faster
_COMPOUND = regex.compile(
    r"""
    (?<!WORD|WORD[.+'-]) WORD (?:WORD|[.+'-])*+ @ WORD++ (?:[.-]WORD++)*          # an e-mail address
    | (?<!WORD) (?: https?:// | www\. ) [!-~]* [a-z0-9/]                          # a URL
    | (?: (?<!WORD|[)\]%+-]) [-+−] \p{Sc}? )? (?: (?<!WORD|[.)]) \. )? \d++       # a number, with its sign,
      (?: [.,:/']\d++ )* (?: \ \d/(?:[2348]|16) (?![\d/]) )? %?                   # separators and percent sign
    | (?<!WORD|[.)]) [.@] WORD++                                                  # .NET, @maria
    | (?<!WORD) (?: [a-z] (?:\+\+|\#) | (?:ab|[a-fo]) [-+] ) (?!WORD|[-+])        # C#, C++, AB-
    """.replace("WORD", rf"[\w--[{_UNSPACED_SCRIPTS}]]"),
    regex.VERSION1 | regex.VERBOSE | regex.IGNORECASE,
)
_MAY_HAVE_COMPOUND = re.compile(r"[\d@#+]|-(?!\w)|[./]\w")  # far faster, and matches wherever `_COMPOUND` does
_IDENTIFIER_BREAK = regex.compile(r"[_.\d]|(?<=\p{Ll})(?=\p{Lu})")
_WHITESPACE_AND_PUNCTUATION = regex.compile(r"[\s\p{P}]+")
_ASCII_WHITESPACE_AND_PUNCTUATION = bytes(code for code in range(128) if _WHITESPACE_AND_PUNCTUATION.match(chr(code)))

Scalar = str | bool | int | float
"""The JSON types that are accepted where text is expected."""


def format_scalar(value: Scalar) -> str:
    """Returns `value` as JSON writes it, except that 2.0, which spreadsheets write for 2, is "2"."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def fold_text(text: str) -> str:
    """Returns `text` case-folded and in Unicode form NFKC."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()


def tokenize(text: str) -> list[str]:
    """Returns the folded words. Each punctuation mark, emoji, and character of an unspaced script is one word."""
    return split_words(fold_text(text))


def split_words(text: str) -> list[str]:
    """Returns the words of `text`, unfolded."""
    return get_word_pattern(text).findall(text)


def split_identifier(name: str) -> str:
    """Splits "leaveAt_2" into "leave At 2". Each digit becomes a word, so digits have little weight in a phrase."""
    return _IDENTIFIER_BREAK.sub(r" \g<0> ", name).replace("_", " ").replace(".", " ")


def get_word_pattern(text: str) -> "re.Pattern[str] | regex.Pattern[str]":
    """Returns the fastest pattern that matches the words of `text`."""
    return _ASCII_WORD if text.isascii() else WORD


def remove_whitespace_and_punctuation(text: str) -> str:
    """Returns `text` without whitespace and punctuation."""
    return (
        text.encode().translate(None, _ASCII_WHITESPACE_AND_PUNCTUATION).decode()
        if text.isascii()
        else _WHITESPACE_AND_PUNCTUATION.sub("", text)
    )


def find_compound_boundaries(text: str) -> Container[int]:
    """Returns each index i for which words i - 1 and i of `split_words(text)` are in one compound, as in "-2.5".

    A value must not start or end at such a boundary.
    """
    if not _MAY_HAVE_COMPOUND.search(text):
        return ()
    inner_offsets = {offset for match in _COMPOUND.finditer(text) for offset in range(match.start() + 1, match.end())}
    words = get_word_pattern(text).finditer(text) if inner_offsets else ()
    return {index for index, word in enumerate(words) if word.start() in inner_offsets}
