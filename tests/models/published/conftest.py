"""Synthetic two-domain dialogues with user acts, and published models for them."""

import random

import jax
import numpy as np
import pytest

from gsat_jax import Act, Schema, Turn
from gsat_jax.dialogue import Dialogue, Labels
from gsat_jax.models.base import TrainingConfig
from gsat_jax.models.published.config import PublishedConfig
from gsat_jax.models.published.model import PublishedModel
from gsat_jax.runtime.randomness import create_key
from gsat_jax.training.batching import iterate_batches
from gsat_jax.training.step import init_train_state, train_step

FOODS = ["Thai", "greek", "north indian", "korean", "swiss", "cuban"]
TOWNS = ["oslo", "rome", "new york", "lima", "cairo", "perth", "bonn", "kyoto"]
SCHEMA = Schema.load(
    {
        "slots": {"meal.food": {"values": FOODS, "synonyms": {"Thai": ["siamese"]}}, "taxi.to": {}},
        "requestable": ["meal.phone", "taxi.fare"],
    }
)
SMALL_SIZES = {"embedding_dim": 8, "hidden_dim": 8, "scorer_dim": 16, "max_candidates": 4}


def _generate_dialogue(index):
    rng, state, turns, labels = random.Random(index), {}, [], []
    for _ in range(rng.randint(2, 7)):
        slot, values = rng.choice([("meal.food", FOODS), ("taxi.to", TOWNS)])
        value, requestable, requests = rng.choice(values), rng.choice(SCHEMA.request_names), ()
        offer = {"system": f"how about {value} ?", "system_acts": (Act("offer", slot, value),)}
        match rng.choice(["inform", "inform", "accept", "reject", "dontcare", "ask"]):
            case "inform":
                turn, state[slot] = Turn(f"i want {value}", user_acts=(Act("inform", slot, value),)), (value,)
            case "accept":
                turn, state[slot] = Turn("yes please", **offer), (value,)
            case "reject":
                turn = Turn("no thanks", **offer)
            case "dontcare":
                turn, state[slot] = Turn("anything", "which ?", (Act("request", slot),)), ("dontcare",)
            case _:
                turn, requests = (
                    Turn(f"tell me the {requestable}", user_acts=(Act("request", requestable),)),
                    (requestable,),
                )
        turns.append(turn)
        labels.append(Labels(dict(state), requests))
    return Dialogue(str(index), tuple(turns), tuple(labels))


@pytest.fixture(scope="session")
def dialogues():
    return [_generate_dialogue(index) for index in range(200)]


def _build_model(config, dialogues):
    return PublishedModel(config, SCHEMA, PublishedModel.build_vocabulary(config, SCHEMA, dialogues, 1), None)


@pytest.fixture(scope="session")
def trained_model(dialogues):
    """The default model, and its parameters after training on the first 150 dialogues."""
    model, epoch_count, key = _build_model(PublishedConfig(**SMALL_SIZES), dialogues[:150]), 20, create_key(0)
    examples, rng = model.build_examples(dialogues[:150]), np.random.default_rng(0)
    train_state, training_config = init_train_state(model, key), TrainingConfig(learning_rate=0.02)
    batches = [batch for _ in range(epoch_count) for batch in iterate_batches(model, examples, 1, rng)]
    for index, batch in enumerate(batches):
        train_state = train_step(model, training_config, train_state, batch, np.float32(index / len(batches)), key)
    return model, train_state.params


@pytest.fixture(scope="session")
def paper_ensemble(dialogues):
    """An ensemble of the paper's model with a scorer for each slot, untrained."""
    model = _build_model(PublishedConfig(**SMALL_SIZES, extended=False, share_slots=False, ensemble=2), dialogues)
    return model, jax.jit(model.init_params)(create_key(0))
