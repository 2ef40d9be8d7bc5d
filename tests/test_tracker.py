"""The serving API, on a small trained G-SAT."""

import concurrent.futures
import json
import shutil
from datetime import datetime

import jax
import msgspec
import numpy as np
import pytest

from data_pipeline.folder import read_folder
from gsat_jax import Act, Change, Hypothesis, InputError, State, Tracker, Turn
from gsat_jax.evaluation.metrics import evaluate

ASKED = [Act("request", "area")]


@pytest.fixture(scope="module")
def tracker(toy_run):
    return Tracker.load(toy_run / "model")


@pytest.fixture(scope="module")
def dialogues(toy_data):
    return read_folder(toy_data).split("test")


def step_through(tracker, turns):
    state = tracker.start()
    return [state := tracker.update(state, **msgspec.structs.asdict(turn)) for turn in turns]


def test_a_conversation(tracker):
    first = tracker.update(tracker.start(), "some THAI food")
    second = tracker.update(first, "any", system="Where?", system_acts=ASKED)
    third = tracker.update(second, "their phone please")
    assert first.values == {"food": "thai"} and first.scores["food"]["thai"] > 0.5
    assert third.values == {"food": "thai", "area": "dontcare"} and third.requests == ("phone",)
    assert tracker.update(third, "greek please").values["food"] == "greek"
    assert tracker.update(third, "thank you").requests == ()
    assert tracker.update(third, "forget the food").values == {"area": "dontcare"}


def test_a_value_inside_another_sets_only_its_own_slot(tracker):
    assert tracker.update(tracker.start(), "some north american food").values == {"food": "north american"}


def test_update_track_and_evaluate_agree(tracker, dialogues):
    odd = [Turn("the docks " * 20), Turn(asr=(Hypothesis("i like thai", 0.6), Hypothesis("i like tapas " * 5, 0.3)))]
    conversations = [*(dialogue.turns for dialogue in dialogues), odd, []]
    stepped = [step_through(tracker, turns) for turns in conversations]
    for ones, others in zip(stepped, tracker.track(iter(conversations)), strict=True):
        for one, other in zip(ones, others, strict=True):
            assert (one.values, one.requests) == (other.values, other.requests)
            assert one.scores == {slot: pytest.approx(scores, abs=1e-4) for slot, scores in other.scores.items()}
    # Against labels that are wrong in the first dialogue, so that a score of 1 is not the only thing tested.
    relabelled = [msgspec.structs.replace(dialogues[0], labels=dialogues[1].labels), *dialogues[1:]]
    right = [
        state.values == {slot: value for slot, (value,) in labels.state.items()}
        for states, dialogue in zip(stepped, relabelled, strict=False)
        for state, labels in zip(states, dialogue.labels, strict=True)
    ]
    assert 0.5 < evaluate(tracker, relabelled, tracker.schema)["joint_goal"] == sum(right) / len(right) < 1


def test_serving_has_no_dropout_and_no_memory(tracker, dialogues, toy_run):
    conversations = [dialogue.turns for dialogue in dialogues] * 4
    other = Tracker.load(toy_run / "model")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(lambda turns: step_through(other, turns), conversations))
    assert threaded == [step_through(tracker, turns) for turns in conversations]


def test_nothing_is_traced_after_warm_up(tracker):
    def use(words):
        for count in range(1, 30):
            tracker.update(tracker.start(), words * count)
            tracker.attention(tracker.start(), Turn(words * count))  # `unmatched` uses this program too
            list(tracker.track([[Turn(words * count)]] * count))

    use("thai ")
    with jax.no_tracing(True):
        use("unheard ")
        with pytest.raises(RuntimeError, match="re-tracing"):
            tracker.update(tracker.start(), "thai " * 300)


def test_an_n_best_list_is_weighted_by_score(tracker):
    def get_food_scores(*asr):
        return tracker.update(tracker.start(), asr=[Hypothesis(*entry) for entry in asr]).scores["food"]

    thai, greek = get_food_scores(("i like thai", 1))["thai"], get_food_scores(("i like greek", 1))["greek"]
    mixed = get_food_scores(("i like greek", 0.15), ("i like thai", 0.25), ("i like thai", 0.1))
    assert mixed == pytest.approx({"thai": 0.7 * thai, "greek": 0.3 * greek}, abs=0.02)


@pytest.mark.parametrize("text", ["", " \n", "🙂🙂", "zxqv wvvt", "\x00\uffff", "你好", "thank you " * 1000])
def test_odd_text_gives_a_valid_state(tracker, text):
    tokens = tracker._predictor._tokenize_turn(Turn(text), text)
    assert np.isfinite(tracker._predictor._runner.predict_turn(tokens)).all()  # a NaN would leave the state as it was
    state = tracker.update(tracker.start().set("area", "docks"), text)
    assert all(0 < score <= 1 for scores in state.scores.values() for score in scores.values())
    assert all(value in (*tracker.schema.slots[slot].values, "dontcare") for slot, value in state.values.items())


def test_offers_and_ages_of_slots_that_the_model_lacks_are_ignored(tracker):
    state = State(offers={"hotel": "ritz"}, ages={"hotel": 2})
    assert tracker.step(state, Turn("i like thai")).values == {"food": "thai"}


def test_an_unknown_act_changes_nothing(tracker):
    strange = [Act("juggle", "food", "greek"), {"act": "hum"}]
    assert tracker.update(State(), "i like thai", system_acts=strange) == tracker.update(State(), "i like thai")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"user": "x" * 10_001}, "the limit is 10,000"),
        ({}, "give user or asr"),
        ({"user": "", "now": "2027-03-15"}, "ISO 8601 local date and time"),
        ({"user": 7}, "Expected `str`"),
        ({"user": "", "system_acts": "request"}, "system_acts"),
        ({"user": "", "system_acts": [{"act": "request", "slott": "x"}]}, 'Did you mean "slot"'),
        ({"asr": [{"text": "thai", "score": -2.5}]}, "probability"),
        ({"user": "", "candidates": {"fod": ["thai"]}}, 'Did you mean "food"'),
        ({"user": "", "state": State().set("aera", "north")}, 'Did you mean "area"'),
        ({"user": "", "state": {}}, "takes a State"),
        ({"user": "", "state": State(scores={"food": {"x" * 10_001: 0.5}})}, "over the limit"),
        ({"user": "", "state": State(offers={"food": "x" * 10_001})}, "over the limit"),
        ({"user": "", "state": State(ages={"food": -1})}, "ages"),
    ],
)
def test_bad_input_is_rejected_with_its_cause(tracker, arguments, message):
    with pytest.raises(InputError, match=message):
        tracker.update(**{"state": State(), **arguments})


@pytest.mark.parametrize("dialogues", [[Turn("thai")], [["thai"]]])
def test_track_rejects_what_is_not_a_list_of_turns(tracker, dialogues):
    with pytest.raises(InputError, match="lists of Turn"):
        list(tracker.track(dialogues))


def test_a_saved_state_continues_and_keeps_a_value_that_was_set(tracker):
    state = tracker.update(tracker.start(), "i like thai").set("area", "docks")
    saved = state.to_json()
    assert State.from_json(saved) == State.from_json(json.loads(saved)) == state
    after = tracker.update(State.from_json(saved).clear("food"), "thank you")
    assert after == State({"area": "docks"}, (), {"area": {"docks": 1.0}})
    assert state.to_json() == saved


def test_a_state_of_format_1_loads_and_is_saved_as_format_2():
    saved = {"format": 1, "values": {"a": "b"}, "requests": [], "scores": {"a": {"b": 0.5}}, "offers": {}, "ages": {}}
    assert json.loads(State.from_json(saved).to_json()) == saved | {"format": 2, "changes": [], "unmatched": {}}


def test_format_2_preserves_lists_changes_and_unmatched():
    state = State({"a": ("b", "c")}, changes=(Change("a", ("b", "c"), None, 0.9, (0, 3)),), unmatched={"d": "e"})
    assert State.from_json(state.to_json()) == state
    assert json.loads(state.to_json())["changes"] == [
        {"slot": "a", "value": ["b", "c"], "previous": None, "score": 0.9, "span": [0, 3]}
    ]


def test_set_takes_a_list_and_removes_duplicates():
    assert State().set("a", ["c", "b", "c"]) == State({"a": ("c", "b")}, scores={"a": {"c": 1.0, "b": 1.0}})


@pytest.mark.parametrize("value", ["", [], ["b", " "], 3, [3], None])
def test_set_rejects_empty_and_non_string_values(value):
    with pytest.raises(InputError, match="non-empty strings"):
        State().set("a", value)


def test_update_canonicalizes_or_unsets_values_from_set():
    slots = {"guests": {"type": "integer"}, "time": {"type": "time"}, "toppings": {"values": ["ham"], "multiple": True}}
    state = State().set("guests", "two").set("time", "soon").set("toppings", ["HAM", "kiwi"])
    assert Tracker.load("rule", {"slots": slots}).update(state, "").values == {"guests": "2", "toppings": ("ham",)}


@pytest.mark.parametrize("now", ["2027-03-15T23:20", "2027-03-15T23:20:00-08:00", datetime(2027, 3, 15, 23, 20)])
def test_now_is_a_local_time_as_a_string_or_datetime(now):
    tracker = Tracker.load("rule", {"slots": {"date": {"type": "date"}}})
    state = tracker.update(State(), "", user_acts=[Act("inform", "date", "tomorrow")], now=now)
    assert state.values == {"date": "2027-03-16"}


def test_now_is_required_only_while_a_date_slot_is_active():
    tracker = Tracker.load("rule", {"slots": {"hotel.date": {"type": "date"}, "taxi.time": {"type": "time"}}})
    with pytest.raises(InputError, match=r'"hotel.date".*needs now'):
        tracker.update(State(), "")
    state = tracker.update(State(), "", user_acts=[Act("inform", "taxi.time", "in two hours")], domains=["taxi"])
    assert state == State(unmatched={"taxi.time": "in two hours"})


def test_a_saved_states_scores_come_back_best_first_whatever_reordered_them():
    state = State.from_json({"format": 1, "scores": {"food": {"greek": 0.1, "thai": 0.8}}})
    assert list(state.scores["food"]) == ["thai", "greek"]


@pytest.mark.parametrize("saved", ["{", "[]", "{}", '{"format": 3}', '{"format": 1, "scores": {"a": {"b": 7}}}'])
def test_a_damaged_state_is_rejected(saved):
    with pytest.raises(InputError, match="saved state"):
        State.from_json(saved)


def test_values_and_synonyms_can_be_added_and_removed_at_load(toy_run):
    food = {"values": ["greek", "peruvian"], "synonyms": {"greek": ["hellenic"]}}
    tracker = Tracker.load(toy_run / "model", schema={"slots": {"food": food}})
    assert tracker.update(State(), "some peruvian food").values == {"food": "peruvian"}
    assert tracker.update(State(), "some peruvain food").values == {"food": "peruvian"}
    assert tracker.update(State(), "some hellenic food").values == {"food": "greek"}
    assert "thai" not in tracker.update(State(), "some thai food").scores.get("food", {})


def test_gsat_rejects_a_new_or_open_slot(toy_run):
    with pytest.raises(InputError, match='not trained on "price"'):
        Tracker.load(toy_run / "model", schema={"slots": {"price": {"values": ["low"]}}})
    with pytest.raises(InputError, match="open slot"):
        Tracker.load(toy_run / "model", schema={"slots": {"food": {}}})


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weights.safetensors", lambda data: data[:-9], "damaged"),
        ("model.json", lambda data: data.replace(b'"format": 2', b'"format": 3'), "has format 3"),
        ("model.json", lambda data: data[:99], "model.json"),
        ("schema.json", lambda data: b"", "schema.json"),
    ],
)
def test_a_damaged_model_directory_is_rejected(toy_run, tmp_path, name, damage, message):
    directory = shutil.copytree(toy_run / "model", tmp_path / "model")
    (directory / name).write_bytes(damage((directory / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        Tracker.load(directory)


def test_a_workdir_is_not_a_model_directory(toy_run):
    with pytest.raises(InputError, match=r"Did you mean .*model"):
        Tracker.load(toy_run)
