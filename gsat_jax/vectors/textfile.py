"""Reads text files with a key and its vector on each line: GloVe, fastText and character n-grams."""

import codecs
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from etils import epath

from gsat_jax.errors import InputError, convert_read_errors
from gsat_jax.text.tokenization import fold_text
from gsat_jax.vectors.vectors import NGRAM_BEGIN, NGRAM_END, TableIndex, VectorTable, extract_ngrams, is_single_token

COMMON_WORD_COUNT = 20_000
COMMON_NGRAM_COUNT = 50_000

_MAX_FLOAT16 = float(np.finfo(np.float16).max)
_HEADER_PATTERN = re.compile(rb"\d+ ([1-9]\d*)")
_NUMBER_PATTERN = re.compile(rb"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_NGRAM_PATTERN = re.compile(rf"[234]gram-(?:{NGRAM_BEGIN})?(.+?)(?:{NGRAM_END})?")


def read_word_vectors(path: epath.Path, words: Sequence[str], common_count: int = COMMON_WORD_COUNT) -> VectorTable:
    """Returns the rows of `words` and of the file's first `common_count` words, which are its most frequent."""
    rows = _select_rows(
        path, lambda key: word if is_single_token(word := fold_text(key)) else None, set(words), common_count
    )
    if not rows:
        raise InputError("the file contains no word vectors. A file of character n-grams is given as ngrams:PATH.")
    return VectorTable(TableIndex(words=tuple(rows)), np.stack(list(rows.values())))


def read_ngram_vectors(path: epath.Path, words: Sequence[str], common_count: int = COMMON_NGRAM_COUNT) -> VectorTable:
    """Returns the rows of the n-grams of `words`, and the first `common_count` that can occur in folded text."""
    required_keys = {ngram for word in words for ngram in extract_ngrams(word)}
    rows = _select_rows(
        path,
        lambda key: key if (match := _NGRAM_PATTERN.fullmatch(key)) and is_single_token(match[1]) else None,
        required_keys,
        common_count,
    )
    if not rows:
        raise InputError(f'the file contains no character n-grams, whose keys look like "3gram-{NGRAM_BEGIN}th".')
    return VectorTable(TableIndex(parts=tuple(rows)), np.stack(list(rows.values())))


def _select_rows(
    path: epath.Path, normalize_key: Callable[[str], str | None], required_keys: set[str], common_count: int
) -> dict[str, np.ndarray]:
    """Returns the rows of `required_keys` and of the first `common_count` keys, by `normalize_key(key)`.

    Keys that normalize to None are skipped. Of keys that collide, the already normalized one is kept, else the first.
    """
    rows: dict[str, np.ndarray] = {}
    exact_keys: set[str] = set()
    for line_number, key, numbers in _iterate_entries(path):
        if (normalized_key := normalize_key(key)) is None or normalized_key in exact_keys:
            continue
        is_kept = (
            key == normalized_key
            if normalized_key in rows
            else normalized_key in required_keys or len(rows) < common_count
        )
        if is_kept:
            rows[normalized_key] = _parse_row(numbers, line_number)
            if key == normalized_key:
                exact_keys.add(normalized_key)
    return rows


def _iterate_entries(path: epath.Path) -> Iterator[tuple[int, str, bytes]]:
    """Yields each line's number, key and unparsed vector. The dimension comes from the header or the first row."""
    dim = 0
    for line_number, line in _iterate_lines(path):
        if not dim and (header := _HEADER_PATTERN.fullmatch(line)):
            dim = int(header[1])
            continue
        dim = dim or _count_numbers(line)
        if not dim:
            raise InputError(
                f"line {line_number} is not a word and its numbers. Unpack an archive; of fastText's files, use .vec."
            )
        *key, numbers = line.split(b" ", max(line.count(b" ") - dim + 1, 0))
        # A key may contain spaces, as in "route 66", but one that ends in a decimal means the row is too long.
        if not key or (len(key) > 1 and b"." in key[-1] and _NUMBER_PATTERN.fullmatch(key[-1])):
            raise InputError(f"line {line_number} has {_count_numbers(line)} numbers, where {dim} are expected.")
        yield line_number, b" ".join(key).decode(errors="surrogateescape"), numbers


def _iterate_lines(path: epath.Path) -> Iterator[tuple[int, bytes]]:
    with convert_read_errors(), path.open("rb") as file:
        for line_number, line in enumerate(file, start=1):
            if line := line.removeprefix(codecs.BOM_UTF8).rstrip():
                yield line_number, line


def _count_numbers(line: bytes) -> int:
    """Returns the number of numeric fields at the end of `line`, excluding its first field."""
    fields = line.split(b" ")[:0:-1]
    return next((count for count, field in enumerate(fields) if not _NUMBER_PATTERN.fullmatch(field)), len(fields))


def _parse_row(numbers: bytes, line_number: int) -> np.ndarray:
    try:
        row = np.array([float(field) for field in numbers.split(b" ")])
    except ValueError as error:
        raise InputError(f"line {line_number}: {error}.") from None
    if not (np.abs(row) <= _MAX_FLOAT16).all():
        raise InputError(f"line {line_number}: numbers must be finite, and within ±{_MAX_FLOAT16:,.0f}.")
    return row.astype(np.float16)
