"""Featurizes training examples ahead of their use, in worker processes.

The workers are forked, so they share the model and the examples with the parent and start in milliseconds. They run
only Python and NumPy code, because the JAX backend that they inherit has no threads and must not be used.
"""

import collections
import contextlib
import functools
import gc
import itertools
import mmap
import multiprocessing
import os
import pickle
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import numpy as np

from gsat_jax.errors import InputError
from gsat_jax.kernels.dispatch import select_worker_count
from gsat_jax.models.base import Model

type Featurize = Callable[[int, Iterable[int]], Iterator[Any]]
"""Yields the features of the examples at some indices, for an epoch's seed. Exhaust one call before the next."""

_EXAMPLES_PER_TASK, _TASKS_PER_WORKER = 16, 4
_RESULT_BUFFER_BYTES = 2**29  # for one task. The operating system commits only the pages that are written


class _Worker(NamedTuple):
    """`connection` carries tasks and errors. Results go through the shared `buffers`, as a pipe is too slow."""

    process: BaseProcess
    connection: Connection
    buffers: Sequence[mmap.mmap]


def featurize_examples(model: Model, examples: Sequence[Any], seed: int, indices: Iterable[int]) -> Iterator[Any]:
    """Yields the features at `indices`. Each example has its own generator, so any process gets the same result."""
    for index in indices:
        yield model.featurize_example(examples[index], np.random.default_rng([seed, index]))


@contextlib.contextmanager
def start_workers(model: Model, examples: Sequence[Any], worker_count: int | None) -> Iterator[Featurize]:
    """Yields a `Featurize` that runs in `worker_count` processes, or in this one for 0. None selects the default.

    Call it while no other thread runs Python code: a worker would inherit that thread's locks in their held state.
    """
    if sys.platform == "linux" and threading.current_thread() is threading.main_thread():
        worker_count = select_worker_count(len(os.sched_getaffinity(0))) if worker_count is None else worker_count
    elif worker_count:
        raise InputError(
            f"--worker_count={worker_count} requires Linux, and a command that trains one seed at a time. Omit it."
        )
    featurize = functools.partial(featurize_examples, model, examples)
    workers: list[_Worker] = []
    try:
        for _ in range(worker_count or 0):
            workers.append(_fork_worker(featurize, workers))
        yield functools.partial(_featurize_in_workers, workers) if workers else featurize
    finally:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join()
            worker.connection.close()
            for buffer in worker.buffers:
                buffer.close()


def _fork_worker(featurize: Featurize, siblings: Sequence[_Worker]) -> _Worker:
    connection, child_connection = multiprocessing.Pipe()
    buffers = [mmap.mmap(-1, _RESULT_BUFFER_BYTES) for _ in range(_TASKS_PER_WORKER)]
    parent_connections = [connection, *(sibling.connection for sibling in siblings)]
    process = multiprocessing.get_context("fork").Process(
        target=_run_worker, args=(featurize, child_connection, buffers, parent_connections)
    )
    with child_connection, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r".*fork\(\)")  # Python's and JAX's, about the backend's threads
        gc.disable()  # until the child has called `gc.freeze`
        try:
            process.start()
        finally:
            gc.enable()
    return _Worker(process, connection, buffers)


def _run_worker(
    featurize: Featurize, connection: Connection, buffers: Sequence[mmap.mmap], parent_connections: Sequence[Connection]
) -> None:
    """Runs tasks until `connection` reaches its end, which happens however the parent exits.

    A worker inherits the parent's signal handlers and wakeup fd, so a command handles a worker's SIGTERM as its own.
    """
    gc.freeze()  # a collection would copy the parent's pages, and could free its device arrays
    gc.enable()
    for parent_connection in parent_connections:
        parent_connection.close()
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            buffer_index, seed, indices = connection.recv()
            try:
                buffers[buffer_index].seek(0)
                pickle.dump(list(featurize(seed, indices)), buffers[buffer_index], pickle.HIGHEST_PROTOCOL)
            except Exception as error:
                error.add_note(f"In a featurization worker:\n{traceback.format_exc()}")
                connection.send(error)
            else:
                connection.send(None)


def _featurize_in_workers(workers: Sequence[_Worker], seed: int, indices: Iterable[int]) -> Iterator[Any]:
    """Assigns tasks round-robin and yields their results in order, with at most one pending task for each buffer."""
    slots = itertools.cycle(itertools.product(range(_TASKS_PER_WORKER), workers))
    pending: collections.deque[tuple[_Worker, int]] = collections.deque()
    for task_indices, (buffer_index, worker) in zip(
        itertools.batched(indices, _EXAMPLES_PER_TASK), slots, strict=False
    ):
        features = _receive_result(*pending.popleft()) if len(pending) == _TASKS_PER_WORKER * len(workers) else []
        with contextlib.suppress(ConnectionError):  # `_receive_result` reports that the worker has exited
            worker.connection.send((buffer_index, seed, task_indices))
        pending.append((worker, buffer_index))
        yield from features
    while pending:
        yield from _receive_result(*pending.popleft())


def _receive_result(worker: _Worker, buffer_index: int) -> list[Any]:
    """Waits for the oldest task of `worker`, and returns a copy of its result or raises its exception."""
    try:
        error = worker.connection.recv()
    except (EOFError, ConnectionError):
        worker.process.join()
        raise ChildProcessError(
            f"featurization worker {worker.process.pid} exited with code {worker.process.exitcode}. The same command "
            "resumes the run. If memory ran out (code -9), lower --worker_count."
        ) from None
    if error is not None:
        raise error
    return pickle.loads(worker.buffers[buffer_index])
