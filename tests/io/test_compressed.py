"""Packed records behave as a tuple of them does."""

import tracemalloc

import pytest

from data_pipeline import corpus
from data_pipeline.datasets import load_dataset
from gsat_jax.dialogue import Dialogue
from gsat_jax.io.compressed import CompressedSequence


@pytest.fixture(scope="module")
def dialogues():
    return load_dataset("quickstart").split("train")


def test_indexes_and_slices(dialogues):
    packed = CompressedSequence(iter(dialogues), Dialogue)
    assert packed == dialogues and packed != dialogues[1:] and not CompressedSequence([], Dialogue)
    assert (packed[0], packed[-1]) == (dialogues[0], dialogues[-1])
    assert packed[5:][::-3][2:9] == dialogues[5:][::-3][2:9]
    with pytest.raises(IndexError):
        packed[:3][3]


def test_a_large_split_takes_less_memory_than_its_text(dialogues, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_UNCOMPRESSED_TURNS", 100)
    large = corpus.Corpus("large", None, {"test": lambda: dialogues * 10})
    tracemalloc.start()
    split = large.split("test")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert split == dialogues * 10
    assert held < sum(len(turn.user + turn.system) for dialogue in split for turn in dialogue.turns)


def test_dev_is_split_equally_from_a_compressed_train(dialogues, monkeypatch):
    plain = corpus.Corpus("plain", None, {"train": lambda: dialogues}).split("dev")
    monkeypatch.setattr(corpus, "MAX_UNCOMPRESSED_TURNS", 10)
    packed = corpus.Corpus("packed", None, {"train": lambda: dialogues}).split("dev")
    assert isinstance(packed, CompressedSequence) and packed == plain
