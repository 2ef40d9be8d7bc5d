"""The published candidate-set model end to end."""

import random

import jax
import numpy as np
import pytest
from msgspec.structs import replace

from gsat_jax import Act, Change, Hypothesis, InputError, State, Turn
from gsat_jax.dialogue import MAX_CHARACTERS, Dialogue, Labels
from gsat_jax.evaluation.metrics import evaluate
from gsat_jax.models.published.model import PublishedModel
from gsat_jax.models.published.predictor import _predict_beliefs
from gsat_jax.runtime.padding import stack_examples
from gsat_jax.runtime.randomness import create_key
from gsat_jax.schema import Slot
from gsat_jax.tracker import Tracker


@pytest.fixture(params=["trained_model", "paper_ensemble"])
def any_predictor(request):
    model, params = request.getfixturevalue(request.param)
    return model.build_predictor(params, 1.3)


@pytest.fixture
def predictor(trained_model):
    return trained_model[0].build_predictor(trained_model[1], 1.0)


def build_predictor_with_schema(model_and_params, **changes):
    model, params = model_and_params
    return PublishedModel(model.config, replace(model.schema, **changes), model.vocabulary, None).build_predictor(
        params, 1.0
    )


def build_inform_turn(slot, value):
    return Turn(f"i want {value}", user_acts=(Act("inform", slot, value),))


def assert_states_close(first, second):
    assert first.requests == second.requests
    assert first.scores.keys() == second.scores.keys()
    for slot, scores in first.scores.items():
        assert scores == pytest.approx(second.scores[slot], abs=1e-4)


def generate_noisy_turn(rng):
    """Returns a turn with many equally supported values, so that sets overflow and scores tie."""
    towns = [f"town {rng.randrange(12)}" for _ in range(rng.randrange(5))]
    return Turn(
        asr=(Hypothesis(f"i want {rng.choice(['greek', 'town 3', ''])}", 0.7), Hypothesis("yes siamese", 0.3)),
        system_acts=tuple(Act("offer", "taxi.to", rng.choice([town, town.upper()])) for town in towns),
        user_acts=(Act("inform", "meal.food", rng.choice(["korean", "swiss", "cuban", "dontcare"]), rng.random()),),
        domains=rng.choice([None, None, ("taxi",), ("meal",)]),
    )


def test_training_generalizes_to_held_out_dialogues(trained_model, predictor, dialogues):
    metrics = evaluate(Tracker(predictor, trained_model[0].schema), dialogues[150:], trained_model[0].schema)
    assert metrics["joint_goal"] > 0.95
    assert metrics["turn_request"] == metrics["candidate_recall"] == 1


def test_the_temperature_changes_scores_and_no_predicted_value(trained_model, predictor, dialogues):
    conversations = [dialogue.turns for dialogue in dialogues[150:160]]
    calibrated = trained_model[0].build_predictor(trained_model[1], 3.0)
    for turns, states in zip(conversations, predictor.track(conversations), strict=True):
        state = State()
        for turn, expected in zip(turns, states, strict=True):
            state = calibrated.step(state, turn)
            assert state.values == expected.values
            assert all(state.scores[slot][value] < expected.scores[slot][value] for slot, value in state.values.items())


def test_an_ensemble_averages_its_members_logits(paper_ensemble):
    model, params = paper_ensemble
    first, second = (
        jax.tree.map(lambda leaf, index=index: np.asarray(leaf)[[index, index]], params) for index in range(2)
    )

    def compute_log_odds(params):
        scores = (
            model.build_predictor(params, 1.0).step(State(), build_inform_turn("taxi.to", "rome")).scores["taxi.to"]
        )
        return np.log(scores["rome"] / scores["dontcare"])

    assert abs(compute_log_odds(first) - compute_log_odds(second)) > 0.01
    assert compute_log_odds(params) == pytest.approx((compute_log_odds(first) + compute_log_odds(second)) / 2, abs=1e-4)


def test_an_open_slot_takes_a_value_that_training_never_saw(predictor):
    assert predictor.step(State(), build_inform_turn("taxi.to", "Ulan Bator")).values == {"taxi.to": "Ulan Bator"}


def test_changes_list_set_and_restated_slots(predictor):
    turn = build_inform_turn("meal.food", "siamese")
    [[first, restated, idle]] = predictor.track([[turn, turn, Turn("no thanks")]])
    assert first.changes == (Change("meal.food", "Thai", None, first.scores["meal.food"]["Thai"], (7, 14)),)
    assert [(change.value, change.previous) for change in restated.changes] == [("Thai", "Thai")]
    assert idle.changes == ()


def test_an_unmatched_value_leaves_the_slot_unchanged(predictor):
    turns = [build_inform_turn("meal.food", "greek"), build_inform_turn("meal.food", "peruvian"), Turn("no thanks")]
    [[first, second, third]] = predictor.track([turns])
    assert (second.unmatched, second.changes, third.unmatched) == ({"meal.food": "peruvian"}, (), {})
    assert second.scores["meal.food"] == first.scores["meal.food"] and third.values == {"meal.food": "greek"}
    assert_states_close(predictor.step(second, turns[2]), third)
    assert not any(predictor.attention(State(), turns[1]).weights["meal.food"])


def test_a_typed_slot_holds_only_canonical_values(trained_model):
    slots = {**trained_model[0].schema.slots, "taxi.to": Slot(type="date")}
    predictor = build_predictor_with_schema(trained_model, slots=slots)
    turns = [replace(build_inform_turn("taxi.to", value), now="2027-03-15T10:20") for value in ("tomorrow", "oslo")]
    [[first, second]] = predictor.track([turns])
    assert first.values == second.values == {"taxi.to": "2027-03-16"} and first.changes[0].span == (7, 15)
    assert second.unmatched == {"taxi.to": "oslo"} and "oslo" not in second.scores["taxi.to"]


def test_a_multiple_slot_is_rejected(trained_model):
    with pytest.raises(InputError, match=r'"taxi.to" is "multiple".*--tracker=candidates'):
        build_predictor_with_schema(trained_model, slots={"taxi.to": Slot(multiple=True)})


def test_stepping_through_saved_states_matches_the_scan(any_predictor):
    rng = random.Random(0)
    conversations = [[generate_noisy_turn(rng) for _ in range(length)] for length in [0, 9, 1, 0, 30, 30, 12, 0]]
    for turns, tracked in zip(conversations, any_predictor.track(conversations), strict=True):
        state = State()
        for turn, expected in zip(turns, tracked, strict=True):
            state = any_predictor.step(State.from_json(state.to_json()), turn)
            assert_states_close(state, expected)
            assert all(len(scores) <= 4 + 1 and sum(scores.values()) < 1.0001 for scores in state.scores.values())


def test_the_training_loss_is_that_of_the_scores_that_serving_gives(paper_ensemble, dialogues):
    model, params = paper_ensemble
    config = replace(model.config, dropout=0.0, word_dropout=0.0)
    model = PublishedModel(config, replace(model.schema, requestable=()), model.vocabulary, None)
    params = jax.tree.map(lambda members: np.asarray(members)[[0, 0]], params)  # identical members equal their average
    unreachable = Dialogue("lost", (build_inform_turn("taxi.to", "oslo"),), (Labels({"taxi.to": ("atlantis",)}),))
    [example] = model.build_examples([*dialogues[:5], unreachable])
    batch = stack_examples([model.featurize_example(example, np.random.default_rng(0))], 1)
    serving, expected = model.build_predictor(params, 1.0), 0.0
    for dialogue in [*dialogues[:5], unreachable]:
        state = State()
        for turn, labels in zip(dialogue.turns, dialogue.labels, strict=True):
            state = serving.step(state, turn)
            for slot, scores in state.scores.items():
                [gold] = labels.state.get(slot, [None])
                expected -= np.log(scores.get(gold, 1 - sum(scores.values())))  # null, if the set lacks the gold value
    assert jax.jit(model.compute_loss)(params, batch, create_key(0))[0] * 64 == pytest.approx(expected, rel=1e-4)


def test_inactive_slots_and_requests_are_unchanged(predictor):
    before = State().set("taxi.to", "oslo")
    turn = Turn(user_acts=(Act("inform", "taxi.to", "rome"), Act("request", "taxi.fare")), domains=("meal",))
    after = predictor.step(before, turn)
    assert (after.values["taxi.to"], after.scores["taxi.to"]) == ("oslo", {"oslo": 1.0})
    assert "taxi.fare" not in after.requests


def test_values_set_or_cleared_by_the_application_persist(predictor):
    state = predictor.step(State().set("meal.food", "greek"), build_inform_turn("taxi.to", "rome"))
    assert state.values == {"meal.food": "greek", "taxi.to": "rome"}
    assert predictor.step(state.clear("taxi.to"), Turn("no thanks")).values == {"meal.food": "greek"}


def test_many_external_candidates_do_not_evict_the_slots_value(predictor):
    turn = Turn("no thanks", candidates={"taxi.to": tuple(map(str, range(500)))})
    assert "oslo" in predictor.step(State().set("taxi.to", "oslo"), turn).scores["taxi.to"]


def test_a_state_from_another_model_is_limited_to_the_set_size_and_the_schema(predictor):
    towns = {f"town {index}": index / 100 for index in range(10)}
    state = predictor.step(State(scores={"taxi.to": towns, "meal.food": {"thai": 0.3, "martian": 0.2}}), Turn())
    assert state.scores["taxi.to"].keys() == {"town 9", "town 8", "town 7", "town 6", "dontcare"}
    assert state.scores["meal.food"].keys() == {"Thai", "dontcare"}


def test_unknown_acts_change_nothing(predictor):
    turn = build_inform_turn("taxi.to", "rome")
    with_unknown_acts = replace(
        turn, system_acts=(Act("hum"), Act("impl-conf", "taxi.to", "oslo"), Act("hum", "tune", "x"))
    )
    assert predictor.step(State(), with_unknown_acts) == predictor.step(State(), turn)


def test_empty_and_very_long_turns_are_not_truncated(predictor):
    assert np.isfinite(list(predictor.step(State(), Turn()).scores["taxi.to"].values())).all()
    scores = predictor.step(State(), Turn("a " * (MAX_CHARACTERS // 2 - 3) + "greek")).scores["meal.food"]
    assert 0 < scores["greek"] <= 1


def test_a_shared_scorer_accepts_new_slots_and_requestables(trained_model):
    predictor = build_predictor_with_schema(trained_model, slots={"hotel.city": Slot()}, requestable=("hotel.stars",))
    state = predictor.step(State(), build_inform_turn("hotel.city", "paris"))
    assert (state.values, state.requests) == ({"hotel.city": "paris"}, ())
    assert predictor.step(state, Turn(user_acts=(Act("request", "hotel.stars"),))).requests == ("hotel.stars",)


def test_per_slot_scorers_are_matched_by_name_and_reject_a_new_slot(paper_ensemble):
    model, params = paper_ensemble
    turn = build_inform_turn("taxi.to", "rome")
    reordered = build_predictor_with_schema(paper_ensemble, slots=dict(reversed(model.schema.slots.items())))
    assert_states_close(reordered.step(State(), turn), model.build_predictor(params, 1.0).step(State(), turn))
    with pytest.raises(InputError, match=r'no parameters for the slot "hotel.city".*--share_slots'):
        build_predictor_with_schema(paper_ensemble, slots={"hotel.city": Slot()})


def test_new_parameters_and_more_values_compile_nothing(trained_model, predictor):
    predictor.step(State(), build_inform_turn("meal.food", "greek"))
    cache_size = _predict_beliefs._cache_size()
    model, params = trained_model
    slots = {**model.schema.slots, "meal.food": Slot(tuple(f"dish {index}" for index in range(5000)))}
    larger = build_predictor_with_schema((model, jax.tree.map(np.array, params)), slots=slots)
    assert larger.step(State(), build_inform_turn("meal.food", "dish 4321")).values == {"meal.food": "dish 4321"}
    assert _predict_beliefs._cache_size() == cache_size


@pytest.mark.slow
def test_after_warm_up_no_turn_is_compiled(predictor):
    predictor.warm_up()
    with jax.no_tracing(True):
        for word_count in (0, 23, 24, 95, 96, 959, 960, MAX_CHARACTERS):
            hypotheses = tuple(Hypothesis(character * word_count, 0.2) for character in "!?.,;")
            for turn in (Turn("!" * word_count), Turn(system="?" * word_count, asr=hypotheses)):
                assert predictor.step(State().set("taxi.to", "oslo"), turn).scores.keys() == {"meal.food", "taxi.to"}


def test_attention_marks_a_candidates_words_with_its_score(predictor):
    turn = replace(build_inform_turn("taxi.to", "new york"), system="which ?", domains=("taxi",))
    score = predictor.step(State(), turn).scores["taxi.to"]["new york"]
    attention = predictor.attention(State(), turn)
    assert attention.words == ("which", "?", "i", "want", "new", "york")
    assert attention.weights == {"taxi.to": (0, 0, 0, 0, score, score)}
