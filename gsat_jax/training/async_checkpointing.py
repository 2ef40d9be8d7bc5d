"""Saves checkpoints periodically in a background thread, and once more when training ends.

A save never waits for the training thread, which may be blocked in a compilation, an evaluation or a collective.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from gsat_jax.errors import InputError

SAVE_INTERVAL_SECONDS = 30.0
SAVE_LOCK = threading.RLock()
"""Held during every save. A thread that is about to end the process holds it, so that no save is cut short."""

_ACTIVE_CHECKPOINTERS: set["AsyncCheckpointer"] = set()


class AsyncCheckpointer[T]:
    """A context manager that calls `write_checkpoint` with the latest checkpoint, unless that is already saved."""

    def __init__(self, write_checkpoint: Callable[[T], None]) -> None:
        self._write_checkpoint = write_checkpoint
        self._latest: T | None = None
        self._last_saved: T | None = None
        self._stop_event, self._executor = threading.Event(), ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        _ACTIVE_CHECKPOINTERS.add(self)
        self._background_task = self._executor.submit(self._save_periodically)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._stop_event.set()
        self._executor.shutdown()
        try:
            if not isinstance(error, InputError):  # a run that diverged or lost its workdir must not be resumed
                self.save_latest()
        finally:
            _ACTIVE_CHECKPOINTERS.remove(self)

    def set_latest(self, latest: T) -> None:
        """Sets `latest` as the checkpoint to save next. Re-raises any exception from an earlier background save.

        The caller must not mutate `latest`, because a background thread reads it.
        """
        if self._background_task.done():
            self._background_task.result()
        self._latest = latest

    def save_latest(self) -> None:
        """Saves the latest checkpoint in the calling thread, unless it is already saved."""
        with SAVE_LOCK:
            if (latest := self._latest) is not None and latest is not self._last_saved:
                self._write_checkpoint(latest)
                self._last_saved = latest

    def _save_periodically(self) -> None:
        while not self._stop_event.wait(SAVE_INTERVAL_SECONDS):
            self.save_latest()


def save_active_runs() -> None:
    """Saves the latest checkpoint of every run that this process is training. Any thread may call it."""
    for checkpointer in list(_ACTIVE_CHECKPOINTERS):
        checkpointer.save_latest()
