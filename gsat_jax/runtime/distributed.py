"""Collectives on Python values, among the processes of a job that has one process on each host.

Every process must make the same calls in the same order. In a single-process job they do not communicate.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import jax
import msgspec
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from gsat_jax.errors import InputError, is_user_error
from gsat_jax.runtime.padding import round_up_to_bucket

_ITEMS_PER_EXCHANGE = 512  # for each process
_MIN_MESSAGE_BYTES = 2**12  # each padded length compiles once


def is_primary_process() -> bool:
    """Returns whether this is process 0, which writes files and prints results."""
    return jax.process_index() == 0


def gather_from_processes[T](value: T, value_type: Any = Any) -> list[T]:
    """Returns every process's `value`, by process index. It is sent as msgpack, and decoded as `value_type`."""
    if jax.process_count() == 1:
        return [value]
    message = np.frombuffer(msgspec.msgpack.encode(value), np.uint8)
    lengths = process_allgather(np.int32(len(message)))
    padded_length = round_up_to_bucket(int(lengths.max()), _MIN_MESSAGE_BYTES)
    rows = process_allgather(np.pad(message, (0, padded_length - len(message))))
    return [
        msgspec.msgpack.decode(row[:length].tobytes(), type=value_type)
        for row, length in zip(rows, lengths, strict=True)
    ]


def run_on_primary_process[T](function: Callable[[], T]) -> T:
    """Calls `function` in process 0 only. Every process gets its result, which must be plain data, or its error."""
    outcome: tuple[Any, str | None, bool]
    try:
        outcome = function() if is_primary_process() else None, None, False
    except (InputError, OSError) as error:
        outcome = None, str(error), is_user_error(error)
    result, error_message, is_input_error = gather_from_processes(outcome)[0]
    if error_message is not None:
        raise InputError(error_message) if is_input_error else OSError(error_message)
    return cast(T, result)


def map_across_processes[T, U](
    function: Callable[[Iterable[T]], Iterable[U]], items: Iterable[T], result_type: Any
) -> Iterator[U]:
    """Yields `function(items)`, one `result_type` for each item. Each process computes a shard and gets all results."""
    process_count, remaining = jax.process_count(), iter(items)
    if process_count == 1:
        yield from function(items)
        return
    while True:
        chunk = list(itertools.islice(remaining, process_count * _ITEMS_PER_EXCHANGE))
        local_results = list(function(chunk[jax.process_index() :: process_count]))
        shards = gather_from_processes((len(chunk), local_results), tuple[int, list[result_type]])
        if any(chunk_size != len(chunk) for chunk_size, _ in shards):
            raise InputError("the processes of this job were given different data. Give each process all of it.")
        if not chunk:
            return
        yield from (shards[index % process_count][1][index // process_count] for index in range(len(chunk)))
