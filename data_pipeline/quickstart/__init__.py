"""A small built-in corpus about restaurants. Its phrasings are model-written, and a program joins and labels them."""

import functools

from data_pipeline.corpus import Corpus
from data_pipeline.quickstart.phrasings import REQUESTABLE, VALUES
from data_pipeline.quickstart.simulation import simulate_dialogues
from gsat_jax.schema import Schema, Slot

_DIALOGUE_COUNTS = {"train": 300, "dev": 80, "test": 80}


def build_corpus() -> Corpus:
    """Returns the corpus, which is deterministic. Dev and test each have phrasings that no other split has."""
    schema = Schema({slot: Slot(tuple(values)) for slot, values in VALUES.items()}, tuple(REQUESTABLE))
    readers = {split: functools.partial(simulate_dialogues, split, count) for split, count in _DIALOGUE_COUNTS.items()}
    return Corpus("quickstart (model-written)", schema, readers)
