"""The rule and focus baselines."""

import pytest

from data_pipeline.datasets import load_dataset
from gsat_jax import Act, Change, Schema, State, Turn
from gsat_jax.evaluation.metrics import evaluate
from gsat_jax.models.baselines import FocusPredictor, RulePredictor
from gsat_jax.tracker import Tracker

SCHEMA = Schema.load(
    {
        "slots": {"food": {"values": ["Thai", "greek"], "synonyms": {"Thai": ["siamese"]}}, "taxi.to": {}},
        "requestable": ["phone"],
    }
)
TYPED_SCHEMA = Schema.load(
    {
        "slots": {
            "date": {"type": "date"},
            "guests": {"type": "integer", "minimum": 1, "maximum": 5},
            "toppings": {"values": ["ham", "olives", "egg"], "multiple": True},
            "symptoms": {"multiple": True},
        }
    }
)
both = pytest.mark.parametrize("predictor_class", [RulePredictor, FocusPredictor])


def build_turn(value, score=1.0, slot="food", **fields):
    return Turn(user_acts=(Act("inform", slot, value, score),), **fields)


def get_final_state(predictor, *turns):
    return predictor.track([turns])[0][-1]


def test_rule_keeps_the_best_supported_value_and_a_later_one_wins_a_tie():
    rule = RulePredictor(None)
    assert get_final_state(rule, build_turn("thai", 0.9), build_turn("greek", 0.8)).values == {"food": "thai"}
    assert get_final_state(rule, build_turn("thai", 0.9), build_turn("greek", 0.9)).values == {"food": "greek"}


def test_rule_reports_a_value_from_one_half_up():
    assert get_final_state(RulePredictor(None), build_turn("thai", 0.49)) == State(scores={"food": {"thai": 0.49}})
    assert get_final_state(RulePredictor(None), build_turn("thai", 0.5)).values == {"food": "thai"}


def test_focus_lets_new_support_displace_old_belief():
    state = get_final_state(FocusPredictor(None), build_turn("thai", 0.9), build_turn("greek", 0.6))
    assert state.values == {"food": "greek"}
    assert state.scores["food"] == pytest.approx({"greek": 0.6, "thai": 0.36})


def test_focus_adds_up_weak_support():
    assert get_final_state(FocusPredictor(None), build_turn("thai", 0.4)).values == {}
    assert get_final_state(FocusPredictor(None), build_turn("thai", 0.4), build_turn("thai", 0.4)).values == {
        "food": "thai"
    }


def test_focus_scores_never_sum_past_one():
    turn = Turn(user_acts=(Act("inform", "food", "thai"), Act("inform", "food", "greek")))
    assert get_final_state(FocusPredictor(None), turn).scores == {"food": {"thai": 0.5, "greek": 0.5}}


@both
def test_an_affirm_supports_only_a_sole_confirmation(predictor_class):
    thai, yes = Act("confirm", "food", "thai"), (Act("affirm"),)
    assert get_final_state(predictor_class(None), Turn(system_acts=(thai,), user_acts=yes)).values == {"food": "thai"}
    assert (
        get_final_state(
            predictor_class(None), Turn(system_acts=(thai, Act("confirm", "area", "east")), user_acts=yes)
        ).values
        == {}
    )


@both
def test_a_schema_limits_slots_and_values_and_spells_them(predictor_class):
    turns = [
        build_turn("SIAMESE"),
        build_turn("martian"),
        build_turn("east", slot="area"),
        build_turn("Oslo", slot="taxi.to"),
    ]
    assert get_final_state(predictor_class(SCHEMA), *turns).values == {"food": "Thai", "taxi.to": "Oslo"}


@both
def test_a_domain_that_is_inactive_keeps_its_state(predictor_class):
    turns = [build_turn("Oslo", slot="taxi.to"), build_turn("Rome", slot="taxi.to", domains=())]
    assert get_final_state(predictor_class(SCHEMA), *turns).values == {"taxi.to": "Oslo"}


@both
def test_requests_last_one_turn(predictor_class):
    asks = Turn(user_acts=(Act("request", "phone", score=0.7), Act("request", "fax"), Act("request", "map", score=0.2)))
    assert [state.requests for state in predictor_class(SCHEMA).track([[asks, Turn()]])[0]] == [("phone",), ()]
    assert get_final_state(predictor_class(None), asks).requests == ("phone", "fax")


@both
def test_the_applications_value_is_kept_despite_weak_support(predictor_class):
    assert predictor_class(SCHEMA).step(State().set("food", "greek"), build_turn("thai", 0.3)).values == {
        "food": "greek"
    }


@both
def test_changes_list_set_and_restated_slots_with_spans(predictor_class):
    turns = [
        build_turn("thai", user="cafe\u0301, Siamese"),
        build_turn("thai"),
        Turn(),
        build_turn("greek", user="greek"),
    ]
    assert [state.changes for state in predictor_class(SCHEMA).track([turns])[0]] == [
        (Change("food", "Thai", None, 1.0, (7, 14)),),
        (Change("food", "Thai", "Thai", 1.0, None),),
        (),
        (Change("food", "greek", "Thai", 1.0, (0, 5)),),
    ]


def test_focus_reports_a_cleared_slot():
    state = FocusPredictor(None).step(
        State({"food": "thai"}, scores={"food": {"thai": 0.25}}), build_turn("greek", 0.2)
    )
    assert state.changes == (Change("food", None, "thai", pytest.approx(0.6), None),)


@both
def test_a_relative_date_is_resolved_against_now(predictor_class):
    turn = build_turn("tomorrow", slot="date", user="come tomorrow", now="2027-03-15T10:20")
    assert get_final_state(predictor_class(TYPED_SCHEMA), turn).changes == (
        Change("date", "2027-03-16", None, 1.0, (5, 13)),
    )


@both
def test_an_invalid_value_is_unmatched_for_one_turn_and_the_slot_keeps_its_value(predictor_class):
    turns = [build_turn(value, score, "guests") for value, score in [("two", 1.0), ("seven", 1.0), ("nine", 0.2)]]
    _, invalid, improbable = predictor_class(TYPED_SCHEMA).track([turns])[0]
    assert invalid == State({"guests": "2"}, scores={"guests": {"2": 1.0}}, unmatched={"guests": "seven"})
    assert improbable == State({"guests": "2"}, scores={"guests": {"2": 1.0}})
    assert get_final_state(predictor_class(TYPED_SCHEMA), build_turn("x", slot="unknown")) == State()


@both
@pytest.mark.parametrize(
    ("previous", "acts", "expected"),
    [
        (None, ["inform olives", "inform ham"], ("olives", "ham")),
        (("olives",), ["inform HAM"], ("olives", "ham")),
        (("olives", "ham"), ["inform olives"], ("olives", "ham")),
        (("olives", "ham"), ["deny olives", "inform egg"], ("ham", "egg")),
        (("ham",), ["deny ham"], None),
        (("ham", "egg"), ["inform dontcare"], ("dontcare",)),
        (("dontcare",), ["inform egg"], ("egg",)),
    ],
)
def test_inform_adds_an_item_and_deny_removes_one(predictor_class, previous, acts, expected):
    turn = Turn(user_acts=tuple(Act(name, "toppings", value) for name, value in map(str.split, acts)))
    state = predictor_class(TYPED_SCHEMA).step(State().set("toppings", previous) if previous else State(), turn)
    assert state.values.get("toppings") == expected
    assert state.scores.get("toppings", {}) == dict.fromkeys(expected or (), 1.0)
    assert state.changes == (Change("toppings", expected, previous, 1.0, None),)


@both
def test_a_list_takes_valid_items_beside_an_unmatched_one_and_has_no_duplicates(predictor_class):
    acts = [("toppings", "kiwi"), ("toppings", "ham"), ("symptoms", "Cough"), ("symptoms", "cough")]
    turn = Turn(user_acts=(*(Act("inform", *act) for act in acts), Act("deny", "symptoms", "fever")))
    state = get_final_state(predictor_class(TYPED_SCHEMA), turn)
    assert (state.values, state.unmatched) == ({"toppings": ("ham",), "symptoms": ("Cough",)}, {"toppings": "kiwi"})


@pytest.mark.slow
def test_rule_baseline_has_the_challenges_figure_on_dstc2(real_corpora):
    corpus = load_dataset("dstc2", real_corpora / "dstc2")
    metrics = evaluate(Tracker.load("rule", corpus.schema), corpus.split("test"), corpus.schema)
    assert (metrics["turns"], round(metrics["joint_goal"], 5)) == (9_689, 0.61905)
