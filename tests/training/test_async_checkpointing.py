"""Saving in a background thread."""

import threading

import pytest

from gsat_jax.training import async_checkpointing
from gsat_jax.training.async_checkpointing import AsyncCheckpointer


@pytest.fixture(autouse=True)
def short_save_interval(monkeypatch):
    monkeypatch.setattr(async_checkpointing, "SAVE_INTERVAL_SECONDS", 0.001)


def test_each_checkpoint_is_saved_once_and_the_last_on_exit():
    saved, has_saved = [], threading.Event()
    with AsyncCheckpointer(lambda checkpoint: (saved.append(checkpoint), has_saved.set())) as checkpointer:
        checkpointer.set_latest("first")
        assert has_saved.wait(600)
        checkpointer.save_latest()
        checkpointer.set_latest("last")
    assert saved == ["first", "last"]


def test_a_failed_background_save_stops_the_run():
    def write_checkpoint(checkpoint):
        if checkpoint == "early":
            raise OSError("the disk is full")

    with pytest.raises(OSError, match="full"), AsyncCheckpointer(write_checkpoint) as checkpointer:
        checkpointer.set_latest("early")
        checkpointer._background_task.exception(600)
        checkpointer.set_latest("late")
