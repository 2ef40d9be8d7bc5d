"""The evaluator, against values derived from the metrics' definitions."""

import types

import pytest

from gsat_jax import InputError, Schema, State, Tracker, Turn
from gsat_jax.dialogue import Dialogue, Labels
from gsat_jax.evaluation.metrics import evaluate
from gsat_jax.evaluation.seeds import compare_seeds, compute_mean_and_std


def evaluate_turns(*turns, protocol="default"):
    states, labels = zip(*turns, strict=True)
    schema = Schema.load({"slots": {"food": {"values": ["thai", "greek"]}, "area": {}}, "protocol": protocol})
    tracker = Tracker(types.SimpleNamespace(track=lambda dialogues: [states]), schema)
    return evaluate(tracker, [Dialogue("d", (Turn(),) * len(turns), labels)], schema)


def test_a_turn_is_correct_only_if_every_slot_is():
    thai = State().set("food", "thai")
    metrics = evaluate_turns(
        (thai, Labels({"food": ("thai",)})),
        (thai, Labels({"food": ("thai",), "area": ("north",)}, requests=("phone",))),
        (thai, Labels({})),
        (thai.set("area", "St. Ives"), Labels({"food": ("siam", "thai"), "area": ("stives",)})),
        (thai, Labels({"food": ("greek",)}, scored=False)),
    )
    assert (metrics["joint_goal"], metrics["turn_request"], metrics["turns"]) == (0.5, 0.75, 4)
    assert metrics["slots"] == {"food": 0.75, "area": 0.75}
    assert metrics["candidate_recall"] == 0.75


@pytest.mark.parametrize("protocol", ["default", "dstc2", "sgd"])
@pytest.mark.parametrize(("predicted", "expected"), [(("fax", "map"), 1), (("map",), 0), (("map", "fax", "phone"), 0)])
def test_requests_are_correct_only_with_none_missed_and_none_added(protocol, predicted, expected):
    assert (
        evaluate_turns((State(requests=predicted), Labels({}, ("map", "fax"))), protocol=protocol)["turn_request"]
        == expected
    )


@pytest.mark.parametrize(("predicted", "gold"), [("1.5", "15"), ("-5", "5"), ("1-2", "12")])
def test_a_number_keeps_its_punctuation(predicted, gold):
    assert evaluate_turns((State().set("area", predicted), Labels({"area": (gold,)})))["joint_goal"] == 0


def test_a_gold_value_outside_the_schema_is_an_error_and_is_counted():
    metrics = evaluate_turns((State(), Labels({"food": ("corsican",)})), (State(), Labels({})))
    assert (metrics["joint_goal"], metrics["turns"]) == (0.5, 2)


def test_l2_is_the_distance_over_all_joint_states():
    state = State({"food": "thai"}, (), {"food": {"thai": 0.6, "greek": 0.3}, "area": {"north": 0.2}})
    joint = [food * area for food in (0.6, 0.3, 0.1) for area in (0.8, 0.2)]  # the gold state first
    expected = (1 - joint[0]) ** 2 + sum(p**2 for p in joint[1:])
    assert evaluate_turns((state, Labels({"food": ("thai",)})), protocol="dstc2")["l2"] == pytest.approx(expected)


def test_calibration_compares_confidence_with_accuracy():
    state = State({"food": "thai"}, (), {"food": {"thai": 0.75}})
    correct, incorrect = (state, Labels({"food": ("thai",)})), (state, Labels({"food": ("greek",)}))
    assert evaluate_turns(correct, correct, correct, incorrect)["calibration_error"] == pytest.approx(0)
    assert evaluate_turns(correct, incorrect)["calibration_error"] == pytest.approx(0.25)
    assert evaluate_turns(correct, incorrect)["brier_score"] == pytest.approx((0.25**2 + 0.75**2) / 2)


def evaluate_sgd_turn(state, labels, train_domains=()):
    slots = {"bus.to": {}, "bus.from": {}, "bus.seats": {"values": ["a b", "b a"]}, "inn.name": {}, "zoo.pet": {}}
    schema = Schema.load({"slots": slots, "protocol": "sgd"})
    tracker = Tracker(types.SimpleNamespace(track=lambda dialogues: [[state]]), schema)
    return evaluate(tracker, iter([Dialogue("d", (Turn(domains=("bus", "inn")),), (labels,))]), schema, train_domains)


@pytest.mark.parametrize(
    ("values", "gold", "accuracy"),
    [
        ({"bus.to": "quay, Old"}, {"bus.to": ("harbour", "old quay")}, 1),
        ({"bus.to": "abc", "bus.from": "ab"}, {"bus.to": ("abd",), "bus.from": ("abcdef",)}, 0.67 * 0.5),
        ({"bus.seats": "A B"}, {"bus.seats": ("a b",)}, 1),
        ({"bus.seats": "b a"}, {"bus.seats": ("a b",)}, 0),
        ({"bus.to": "quay"}, {}, 0),
        ({}, {"bus.to": ("quay",)}, 0),
        ({"zoo.pet": "okapi"}, {}, 1),
    ],
)
def test_sgd_multiplies_each_frames_exact_and_fuzzy_matches(values, gold, accuracy):
    metrics = evaluate_sgd_turn(State(values), Labels(gold))
    assert (metrics["joint_goal"], metrics["frames"]) == (pytest.approx((accuracy + 1) / 2), 2)
    assert "zoo.pet" not in metrics["slots"] and "seen" not in metrics


def test_sgd_separates_seen_from_unseen_domains():
    metrics = evaluate_sgd_turn(
        State({"bus.to": "abc"}), Labels({"bus.to": ("abd",)}, requests=("inn.phone",)), ["inn"]
    )
    seen, unseen = metrics["seen"], metrics["unseen"]
    assert (seen["joint_goal"], seen["turn_request"], unseen["joint_goal"], unseen["turn_request"]) == (1, 0, 0.67, 1)
    assert (metrics["joint_goal_exact"], metrics["slots"]["bus.to"]) == (0.5, pytest.approx(0.67))


def test_an_unknown_protocol_is_rejected():
    with pytest.raises(InputError, match='Did you mean "dstc2"'):
        evaluate_turns((State(), Labels({})), protocol="dstc")


def test_seeds_are_summarized_and_compared_in_pairs():
    assert compute_mean_and_std([1.0, 2.0, 3.0]) == {"mean": 2.0, "std": 1.0}
    baseline = {str(seed): seed / 10 for seed in range(7)}
    values = {str(seed): seed / 10 + (seed + 1) / 100 for seed in range(6)}
    assert compare_seeds(values, baseline) == pytest.approx({"pairs": 6, "difference": 0.035, "p_value": 2 / 2**6})
    assert compare_seeds(values, values)["p_value"] == 1


def evaluate_slot(data_slot, tracker_slot, *turns, protocol="default"):
    """Scores the slot "a". Each of `turns` is a state and its labels, and starts a day after the one before."""
    states, labels = zip(*turns, strict=True)
    tracker_schema = Schema.load({"slots": {"a": tracker_slot}})
    tracker = types.SimpleNamespace(track=lambda dialogues: [states], schema=tracker_schema)
    inputs = tuple(Turn(now=f"2027-03-{15 + index}T10:20") for index in range(len(turns)))
    return evaluate(
        tracker, [Dialogue("d", inputs, labels)], Schema.load({"slots": {"a": data_slot}, "protocol": protocol})
    )


@pytest.mark.parametrize("protocol", ["default", "dstc2", "sgd"])
@pytest.mark.parametrize(
    ("data_slot", "label", "tracker_slot", "predicted", "expected"),
    [
        ({"type": "date"}, "2027-03-16", {}, "tomorrow", 1),
        ({}, "tomorrow", {"type": "date"}, "2027-03-16", 1),
        ({}, "tomorrow", {"type": "date"}, "2027-03-17", 0),
        ({"type": "date"}, "2027-03-16", {"type": "date"}, "2027-03-17", 0),
        ({"type": "integer", "maximum": 5}, "seven", {"type": "integer"}, "7", 1),
        ({"values": ["centre"], "synonyms": {"centre": ["downtown"]}}, "centre", {}, "downtown", 1),
        ({"values": ["low", "mid"]}, "mid", {"values": ["low"], "synonyms": {"low": ["mid"]}}, "low", 0),
    ],
)
def test_values_are_compared_in_canonical_form(protocol, data_slot, label, tracker_slot, predicted, expected):
    turn = State().set("a", predicted), Labels({"a": (label,)})
    metrics = evaluate_slot(data_slot, tracker_slot, turn, turn, protocol=protocol)
    assert (metrics["joint_goal"], metrics["brier_score"]) == (expected, 1 - expected)


@pytest.mark.parametrize("protocol", ["default", "dstc2", "sgd"])
@pytest.mark.parametrize(
    ("predicted", "label", "expected"),
    [
        (("Ham", "egg"), ("egg", "ham"), 1),
        (("ham",), ("egg", "ham"), 0),
        (("ham", "egg"), ("ham",), 0),
        ("ham", ("ham",), 1),
        ((), ("ham",), 0),
        (("ham",), (), 0),
    ],
)
def test_a_multiple_slot_is_compared_as_a_set(protocol, predicted, label, expected):
    turn = State().set("a", predicted) if predicted else State(), Labels({}, lists={"a": label} if label else {})
    assert evaluate_slot({"multiple": True}, {"multiple": True}, turn, protocol=protocol)["joint_goal"] == expected


@pytest.mark.parametrize(("predicted", "expected"), [(["19:00"], 1), (["19:00", "7 pm"], 0)])
def test_a_list_equals_a_single_label_only_if_it_has_one_item(predicted, expected):
    turn = State().set("a", predicted), Labels({"a": ("7 pm", "19:00")})
    assert evaluate_slot({}, {"multiple": True}, turn)["joint_goal"] == expected


@pytest.mark.parametrize(("items", "probability"), [(("ham",), 0.75 * 0.5), ((), 0.25 * 0.5)])
def test_a_lists_scores_are_independent_probabilities(items, probability):
    lists = {"a": items} if items else {}
    turn = State(lists, scores={"a": {"ham": 0.75, "egg": 0.5}}), Labels({}, lists=lists)
    metrics = evaluate_slot({"multiple": True}, {"multiple": True}, turn, protocol="dstc2")
    assert metrics["l2"] == pytest.approx(1 - 2 * probability + 2 * 0.375**2 + 2 * 0.125**2)
    assert metrics["calibration_error"] == pytest.approx(1 - probability if items else 0)


def test_restaurant8k_reports_f1_on_text_that_differs_only_in_case():
    metrics = evaluate_turns(
        (State().set("area", "St. Ives").set("food", "thai"), Labels({"area": ("st. ives",), "food": ("thai",)})),
        (State().set("area", "St Ives"), Labels({"area": ("St. Ives",)})),
        (State(), Labels({"area": ("Ely",)})),
        (State(), Labels({})),
        protocol="restaurant8k",
    )
    assert metrics["f1_by_slot"] == {"food": 1, "area": 0.4}
    assert (metrics["slot_f1"], metrics["joint_goal"]) == (0.7, 0.5)
