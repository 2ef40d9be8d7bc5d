"""Caches an array row for each distinct token, and batches turns as indices into a table of those rows."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from gsat_jax.models.gsat.features import PADDED_LENGTHS, Token

TOKENS_PER_BATCH = 64
"""The maximum number of tokens in one call of a cache's `compute_rows`."""
_CACHE_SIZE = 2**15
_ALIGNMENT_BYTES = 64  # XLA reads an array with this alignment in place, and copies any other
_MAX_TOKENS_PER_CALL, _MAX_DISTINCT_TOKENS_PER_CALL, _MAX_OUTPUTS_PER_CALL = 8192, 1024, 2**22
_TOKENS_PER_BLOCK = 480  # so that a block stays in the CPU's cache
_LARGE_OUTPUT_COUNT, _TOKENS_PER_LARGE_BLOCK = (
    1024,
    640,
)  # the decoder weights exceed the cache, so read them less often


class BulkCall(NamedTuple):
    """The arguments of one `predict_blocks` call: `table[row_indices]` is the turns `turn_indices`, then padding."""

    turn_indices: Int[np.ndarray, " unpadded"]
    table: Float[np.ndarray, "row column"]
    row_indices: Int[np.ndarray, "block turn token"]


class _Entries(NamedTuple):
    """Row 0 of `table` is padding, all zeros. A row is written before its index is published, and never changes."""

    row_indices: dict[Token, int]
    table: Float[np.ndarray, "row column"]


class TokenCache:
    """A thread-safe cache of the row of `column_count` values that `compute_rows` returns for each token."""

    def __init__(
        self, compute_rows: Callable[[Sequence[Token]], Float[np.ndarray, "token column"]], column_count: int
    ) -> None:
        self._compute_rows, self.column_count = compute_rows, column_count
        self._entries, self._write_lock = self._allocate_entries(0), threading.Lock()

    def find_rows(self, tokens: Sequence[Token]) -> tuple[Float[np.ndarray, "row column"], list[int]]:
        """Returns a table, and the row index of each of `tokens` in it."""
        row_indices, table = self._entries
        try:
            return table, list(map(row_indices.__getitem__, tokens))
        except KeyError:
            row_indices, table = self._add_missing_tokens(tokens)
            return table, list(map(row_indices.__getitem__, tokens))

    def get_padded_rows(
        self, tokens: Sequence[Token], length: int, out: Float[np.ndarray, "token column"] | None = None
    ) -> Float[np.ndarray, "token column"]:
        """Returns the rows of `tokens`, padded with zeros to `length`. They are written to `out` if it is given."""
        table, row_indices = self.find_rows(tokens)
        return table.take(row_indices + [0] * (length - len(row_indices)), axis=0, out=out, mode="clip")

    def _add_missing_tokens(self, tokens: Sequence[Token]) -> _Entries:
        """Returns entries that hold all `tokens`. A full table is replaced, not cleared: other threads may read it."""
        with self._write_lock:
            distinct = dict.fromkeys(tokens)
            missing = [token for token in distinct if token not in self._entries.row_indices]
            if len(self._entries.row_indices) + len(missing) >= len(self._entries.table):
                self._entries, missing = self._allocate_entries(len(distinct)), list(distinct)
            row_indices, table = self._entries
            for start in range(0, len(missing), TOKENS_PER_BATCH):
                batch, first_row = missing[start : start + TOKENS_PER_BATCH], len(row_indices) + 1
                table[first_row : first_row + len(batch)] = self._compute_rows(batch)
                row_indices.update(zip(batch, range(first_row, first_row + len(batch)), strict=True))
            return self._entries

    def _allocate_entries(self, min_size: int) -> _Entries:
        """Returns empty entries. The operating system commits memory only for the rows that are written."""
        return _Entries({}, np.zeros((1 + max(_CACHE_SIZE, min_size), self.column_count), np.float32))


def allocate_aligned(*shape: int) -> Float[np.ndarray, "..."]:
    """Returns an uninitialized float32 array of `shape` that a compiled program reads without a copy."""
    memory: Int[np.ndarray, " byte"] = np.empty(4 * math.prod(shape) + _ALIGNMENT_BYTES, np.uint8)
    return np.ndarray(shape, np.float32, memory, -memory.ctypes.data % _ALIGNMENT_BYTES)


def build_bulk_calls(turns: Sequence[Sequence[Token]], cache: TokenCache, output_count: int) -> Iterator[BulkCall]:
    """Yields calls that cover each of `turns` once, sorted by length. Each padded length has one call shape."""
    table, found = cache.find_rows(list(itertools.chain.from_iterable(turns)))
    flat_indices, sizes = np.fromiter(found, np.int32, len(found)), np.fromiter(map(len, turns), int, len(turns))
    offsets, order = np.cumsum(sizes) - sizes, np.argsort(sizes, kind="stable")
    bounds = [0, *np.searchsorted(sizes[order], PADDED_LENGTHS, side="right").tolist()]
    for length, (start, end) in zip(PADDED_LENGTHS, itertools.pairwise(bounds), strict=True):
        block_count, block_size = _get_call_shape(length, output_count)
        turn_count = block_count * block_size
        while start < end:
            turn_indices = order[start : min(start + turn_count, end)][::-1]  # a partial block gets the shortest turns
            row_indices, positions = np.zeros((block_count * block_size, length), np.int32), np.arange(length)
            flat_indices.take(
                offsets[turn_indices, None] + positions, out=row_indices[: len(turn_indices)], mode="clip"
            )
            row_indices[: len(turn_indices)] *= positions < sizes[turn_indices, None]
            if compacted := compact_table(table, row_indices.reshape(block_count, block_size, length)):
                yield BulkCall(turn_indices, *compacted)
                start += len(turn_indices)
            else:
                turn_count = len(turn_indices) // 2


def restore_turn_order(
    calls: Sequence[BulkCall], outputs: Sequence[np.ndarray], output_count: int
) -> Float[np.ndarray, "turn output"]:
    """Returns the `outputs` of `calls` as one row for each turn, in the order given to `build_bulk_calls`."""
    rows = np.empty((sum(len(call.turn_indices) for call in calls), output_count), np.float32)
    for call, output in zip(calls, outputs, strict=True):
        rows[call.turn_indices] = output.reshape(-1, output_count)[: len(call.turn_indices)]
    return rows


def compact_table(
    table: Float[np.ndarray, "_row column"], row_indices: Int[np.ndarray, "*shape"]
) -> tuple[Float[np.ndarray, "_row column"], Int[np.ndarray, "*shape"]] | None:
    """Returns a fixed-size table of the rows in use and their new indices, or None if they do not fit.

    One turn's rows always fit. Padding stays at row 0.
    """
    is_used = np.zeros(row_indices.max() + 1, bool)
    is_used[0] = is_used[row_indices] = True
    used = np.flatnonzero(is_used)
    compacted = allocate_aligned(1 + max(_MAX_DISTINCT_TOKENS_PER_CALL, row_indices.shape[-1]), table.shape[1])
    if len(used) > len(compacted):
        return None
    table.take(used, axis=0, out=compacted[: len(used)], mode="clip")
    return compacted, (np.cumsum(is_used, dtype=np.int32) - 1).take(row_indices)


def _get_call_shape(length: int, output_count: int) -> tuple[int, int]:
    """Returns the number of blocks in a call, and of turns in a block, for turns of `length` tokens."""
    block_size = max(
        (_TOKENS_PER_LARGE_BLOCK if output_count > _LARGE_OUTPUT_COUNT else _TOKENS_PER_BLOCK) // length, 1
    )
    turn_count = min(_MAX_TOKENS_PER_CALL // length, _MAX_OUTPUTS_PER_CALL // output_count)
    return max(turn_count // block_size, 1), block_size
