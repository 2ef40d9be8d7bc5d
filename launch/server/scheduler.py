"""Runs request handlers in worker threads, and cancels them when the client disconnects.

The cost of a turn depends on its text, the state, the schema and the model, so no handler runs on the event loop.
"""

import asyncio
import time
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import ClientDisconnect, Request

from launch.server.handlers import Job, RequestHandlers

# The threads share the GIL with the event loop, so each additional busy thread adds latency to every request.
SMALL_TURN_THREAD_COUNT = 8
_LARGE_TURN_THREAD_COUNT = 2
_MAX_SMALL_TURN_BYTES = 2048
MAX_ACTIVE_BATCHES = 8  # bounds the memory for parsed batches and their states
_TIME_SLICE_SECONDS = 0.02


class Scheduler:
    """Has separate thread pools for small turns, large turns and batches, so that none queues behind another."""

    def __init__(self, handlers: RequestHandlers) -> None:
        self._handlers = handlers
        self._small_turn_pool = ThreadPoolExecutor(SMALL_TURN_THREAD_COUNT, "small-turn")
        self._large_turn_pool = ThreadPoolExecutor(_LARGE_TURN_THREAD_COUNT, "large-turn")
        self._batch_pool = ThreadPoolExecutor(1, "batch")
        self._batch_semaphore = asyncio.Semaphore(MAX_ACTIVE_BATCHES)

    async def run_update(self, request: Request, body: bytes) -> bytes:
        """Returns the response body for one turn. A turn that has started cannot be cancelled."""
        pool = self._small_turn_pool if len(body) <= _MAX_SMALL_TURN_BYTES else self._large_turn_pool
        return await _cancel_on_disconnect(request, asyncio.wrap_future(pool.submit(self._handlers.update_state, body)))

    async def run_batch(self, request: Request, body: bytes) -> bytes:
        """Returns the response body for a batch. Active batches are scheduled round-robin, in time slices."""
        return await _cancel_on_disconnect(request, self._run_job(self._handlers.track_batch(body)))

    async def _run_job(self, job: Job) -> bytes:
        async with self._batch_semaphore:
            while (result := await asyncio.wrap_future(self._batch_pool.submit(_run_time_slice, job))) is None:
                pass
            return result


def _run_time_slice(job: Job) -> bytes | None:
    """Advances `job` for `_TIME_SLICE_SECONDS`. Returns its result, or None if it is unfinished."""
    deadline = time.monotonic() + _TIME_SLICE_SECONDS
    try:
        while True:
            next(job)
            if time.monotonic() >= deadline:
                return None
    except StopIteration as stop:
        return stop.value


async def _cancel_on_disconnect(request: Request, work: Awaitable[bytes]) -> bytes:
    """Awaits `work`. If the client disconnects first, cancels `work` and raises `ClientDisconnect`."""
    result = asyncio.ensure_future(work)
    disconnect = asyncio.create_task(_wait_for_disconnect(request))
    try:
        await asyncio.wait((result, disconnect), return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise ClientDisconnect
        return result.result()
    finally:
        result.cancel()
        disconnect.cancel()


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
