"""Training data for a data directory that has a schema and no training dialogues."""

import dataclasses
import functools

from msgspec.structs import replace

from data_pipeline.corpus import Corpus
from gsat_jax.augmentation.generator import TurnGenerator, explain_missing_templates
from gsat_jax.errors import InputError

_TURN_COUNTS = {"train": 1_500, "dev": 240}


def add_generated_splits(corpus: Corpus) -> Corpus:
    """Returns `corpus` with a train split from templates, and a dev split from held-out ones unless it has its own."""
    if reason := explain_missing_templates(replace(corpus.schema, language=corpus.schema.language or "en"), ()):
        raise InputError(f"{corpus.name} has no train.jsonl, and no templates can generate dialogues: {reason}.")
    readers = {
        split: functools.partial(
            TurnGenerator(corpus.schema, (), held_out=split == "dev").generate_dialogues, turn_count, seed
        )
        for seed, (split, turn_count) in enumerate(_TURN_COUNTS.items(), 1)
    }
    return dataclasses.replace(corpus, readers=readers | dict(corpus.readers), language="en")
