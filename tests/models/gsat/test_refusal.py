"""How G-SAT applies refusals, withdrawals and improbable values to the state."""

import numpy as np
import pytest

from gsat_jax import Act, Schema, State, Turn
from gsat_jax.models.gsat.config import GsatConfig
from gsat_jax.models.gsat.model import GsatModel
from gsat_jax.models.gsat.output_layout import CLEAR, KEEP, REFUSE
from gsat_jax.models.gsat.predictor import StateUpdater

SCHEMA = Schema.load({"slots": {"food": {"values": ["thai", "greek", "korean"], "synonyms": {"thai": ["siamese"]}}}})


def update_thai_state(turn, probabilities_by_value):
    config = GsatConfig(spelling_dim=4)
    model = GsatModel(config, SCHEMA, GsatModel.build_vocabulary(config, SCHEMA, [], 1), None)
    layout, featurizer = model.output_layout, model.featurizer
    probabilities = np.zeros(len(layout.names), np.float32)
    for value, probability in probabilities_by_value.items():
        probabilities[layout.get_output_index("food", value)] = probability
    updater = StateUpdater(layout, 0.0, lambda *_: "", featurizer.find_refusable_values)
    tokenized, indices = (
        featurizer.tokenize_with_mentions(turn, turn.user),
        updater.get_indices_above_threshold(probabilities),
    )
    return updater.update_state(State().set("food", "thai"), turn, tokenized, probabilities, indices)


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (Turn("not thai"), None),
        (Turn("not siamese"), None),
        (Turn("not greek"), "thai"),
        (Turn("not that"), "thai"),
        (Turn("no", system_acts=(Act("confirm", "food", "thai"),)), None),
        (Turn("no", "Was that thai?"), None),
        (Turn("no", system_acts=(Act("offer", "food", "greek"),)), "thai"),
        (Turn("not greek", system_acts=(Act("confirm", "food", "thai"),)), "thai"),
    ],
)
def test_a_refusal_clears_only_the_current_value(turn, expected):
    state = update_thai_state(turn, {REFUSE: 0.9, KEEP: 0.05, "korean": 0.05})
    assert state.values.get("food") == expected
    assert REFUSE not in state.scores.get("food", {})


def test_a_withdrawal_clears_whatever_is_mentioned():
    turn = Turn("start over", system_acts=(Act("offer", "food", "greek"),))
    assert update_thai_state(turn, {CLEAR: 0.9, KEEP: 0.1}).values == {}


def test_an_improbable_best_value_changes_nothing():
    state = update_thai_state(Turn("lorem ipsum"), {"greek": 0.28, "korean": 0.27, KEEP: 0.25, "dontcare": 0.2})
    assert (state.values, state.scores, state.changes) == ({"food": "thai"}, {"food": {"thai": 1.0}}, ())
