"""Applying a turn's output probabilities to the state."""

import numpy as np
import pytest

from gsat_jax import InputError, Schema, State, Turn
from gsat_jax.models.base import ModelVocabulary
from gsat_jax.models.gsat.features import TokenizedTurn
from gsat_jax.models.gsat.output_layout import CLEAR, KEEP, REQUESTS, UNLISTED, build_output_layout
from gsat_jax.models.gsat.predictor import StateUpdater
from gsat_jax.state import Change

SCHEMA = Schema.load({"slots": {"eat.food": {"values": ["thai", "greek"]}, "stay.area": {"values": ["north"]}}})
VOCABULARY = ModelVocabulary(words=(UNLISTED,), slots=tuple(SCHEMA.slots), acts=(), cleared=("eat.food",))
NO_TOKENS = TokenizedTurn([], [], [])


def build_updater(layout, reluctance=0.0):
    return StateUpdater(layout, reluctance, lambda slot, turn, tokenized: turn.user, lambda turn, tokenized: {})


def apply_probabilities(state, food, turn=None, reluctance=0.0):
    layout = build_output_layout(SCHEMA, VOCABULARY)
    probabilities = np.zeros(len(layout.names), np.float32)
    probabilities[[layout.get_output_index("eat.food", value) for value in food]] = list(food.values())
    updater = build_updater(layout, reluctance)
    return updater.update_state(
        state, turn or Turn(), NO_TOKENS, probabilities, updater.get_indices_above_threshold(probabilities)
    )


def test_a_value_that_loses_to_none_is_listed_for_an_unset_slot_and_ignored_for_a_set_one():
    uncertain, greek = {KEEP: 0.75, "thai": 0.25}, State().set("eat.food", "greek")
    assert apply_probabilities(State(), uncertain) == State({}, (), {"eat.food": {"thai": 0.25}})
    assert apply_probabilities(greek, uncertain) == greek


def test_an_inactive_domain_keeps_its_state():
    assert apply_probabilities(State(), {"thai": 1}, Turn(domains=("stay",))) == State()
    assert apply_probabilities(State(), {"thai": 1}, Turn(domains=())) == State()
    assert apply_probabilities(State(), {"thai": 1}, Turn(domains=("eat",))).values == {"eat.food": "thai"}


def test_an_inactive_domain_is_not_requested():
    schema = Schema(SCHEMA.slots, ("eat.phone", "stay.phone"))
    layout = build_output_layout(schema, VOCABULARY)
    request_indices = [layout.get_output_index(REQUESTS, name) for name in schema.request_names]
    probabilities = np.ones(len(layout.names), np.float32)
    state = build_updater(layout).update_state(
        State(), Turn(domains=("stay",)), NO_TOKENS, probabilities, request_indices
    )
    assert state.requests == ("stay.phone",)


def test_setting_a_slot_leaves_the_others_their_values_and_scores():
    before = State({"stay.area": "north"}, (), {"stay.area": {"north": 0.75}})
    after, expected = apply_probabilities(before, {"thai": 1}), before.set("eat.food", "thai")
    assert (after.values, after.scores) == (expected.values, expected.scores)


def test_changes_lists_what_the_last_turn_set_restated_or_cleared():
    state = State()
    for food, expected in [
        ({"thai": 0.75}, (Change("eat.food", "thai", None, 0.75, None),)),
        ({"thai": 1}, (Change("eat.food", "thai", "thai", 1, None),)),
        ({KEEP: 1}, ()),
        ({CLEAR: 0.75}, (Change("eat.food", None, "thai", 0.75, None),)),
        ({CLEAR: 1}, ()),
    ]:
        state = apply_probabilities(state, food)
        assert state.changes == expected
    assert state == State()


@pytest.mark.parametrize("before", [State(), State().set("eat.food", "greek")])
def test_an_unlisted_value_is_unmatched_for_one_turn_and_changes_no_value_or_score(before):
    after = apply_probabilities(before, {UNLISTED: 0.75, "thai": 0.25}, Turn("Lao"))
    assert after == State(before.values, (), before.scores, unmatched={"eat.food": "Lao"})
    assert apply_probabilities(after, {KEEP: 0.75, UNLISTED: 0.25}) == before
    assert apply_probabilities(before, {UNLISTED: 0.25, "thai": 0.75}).scores == {"eat.food": {"thai": 0.75}}


@pytest.mark.parametrize(
    ("slot", "message"),
    [
        ({"values": ["ham"], "multiple": True}, '"multiple"'),
        ({"type": "date"}, "the type date"),
        ({"type": "email"}, "the type email"),
        ({"type": "integer", "values": [1, 2]}, "the type integer"),
        ({"pattern": "[a-z]+"}, "a pattern"),
    ],
)
def test_a_slot_that_needs_the_candidate_tracker_is_rejected(slot, message):
    with pytest.raises(InputError, match=f"eat.food.*{message}.*--tracker=candidates"):
        build_output_layout(Schema.load({"slots": {"eat.food": slot}}), VOCABULARY)


def test_reluctance_in_serving_is_the_lower_logit_that_training_uses():
    def compute_softmax(*logits):
        return dict(zip([KEEP, "dontcare", "thai"], np.exp(logits) / np.exp(logits).sum(), strict=True))

    previous_state, expected = State().set("eat.food", "greek"), compute_softmax(0.0, 4.0 - 3, 2.0)
    del expected[KEEP]
    after = apply_probabilities(previous_state, compute_softmax(0.0, 4.0, 2.0), reluctance=3)
    assert after.values == {"eat.food": "thai"} and after.scores["eat.food"] == pytest.approx(expected, abs=1e-5)
    assert apply_probabilities(State(), compute_softmax(0.0, 4.0, 2.0), reluctance=3).values == {"eat.food": "dontcare"}
