"""Untrained models of each tracker type."""

import jax
import numpy as np
import pytest

from data_pipeline.folder import read_folder
from gsat_jax import Act, Schema, Turn
from gsat_jax.dialogue import Dialogue, Labels
from gsat_jax.models.registry import MODELS
from gsat_jax.models.serialization import TrainedModel, save_model
from gsat_jax.runtime.randomness import create_key


def _build_untrained_model(tracker_type, schema, dialogues, **sizes):
    config, rng = MODELS[tracker_type].Config(**sizes), np.random.default_rng(0)
    model = MODELS[tracker_type](
        config, schema, MODELS[tracker_type].build_vocabulary(config, schema, dialogues, 1), None
    )
    shapes = jax.eval_shape(model.init_params, create_key(0))
    return TrainedModel(model, jax.tree.map(lambda leaf: rng.normal(0, 0.2, leaf.shape).astype("f"), shapes), 1.3)


@pytest.fixture(scope="session")
def build_gsat():
    """Returns a function that builds a G-SAT whose slots have `widths` values."""

    def build_model(widths, hidden_dim=32, **sizes):
        slots = {
            f"slot {index}": {"values": [f"value {n}" for n in range(width)]} for index, width in enumerate(widths)
        }
        schema = Schema.load({"slots": slots, "requestable": ["phone", "address"]})
        dialogues = [Dialogue("d", (Turn("their phone", system_acts=(Act("request", "slot 0"),)),), (Labels({}),))]
        return _build_untrained_model(
            "gsat", schema, dialogues, embedding_dim=8, spelling_dim=8, hidden_dim=hidden_dim, **sizes
        )

    return build_model


@pytest.fixture(scope="session")
def assert_states_close():
    def compare_states(state, expected):
        assert (state.values, state.requests) == (expected.values, expected.requests) and expected.scores
        assert state.scores == {slot: pytest.approx(scores, abs=1e-4) for slot, scores in expected.scores.items()}

    return compare_states


@pytest.fixture(scope="session", params=list(MODELS))
def any_model(request, toy_data, tmp_path_factory):
    """The directory of a small model of each tracker type."""
    corpus, model_directory = read_folder(toy_data), tmp_path_factory.mktemp(request.param) / "model"
    save_model(
        _build_untrained_model(request.param, corpus.schema, corpus.split("train"), embedding_dim=8, hidden_dim=8),
        model_directory,
    )
    return model_directory
