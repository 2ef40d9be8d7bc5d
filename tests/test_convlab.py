"""The ConvLab-3 adapter, driven in the order in which ConvLab's pipeline agent drives a tracker."""

import copy
import json
import pickle

import pytest

from gsat_jax import InputError, Schema, State, Tracker
from gsat_jax.convlab import ConvLabTracker

SCHEMA = {"slots": {"hotel.price range": {}, "train.leaveAt": {}}, "requestable": ["hotel.phone"]}
MULTIWOZ_SLOTS = {  # as the `multiwoz21` corpus reader names them
    "hotel": "pricerange type parking day people stay stars internet name area",
    "train": "arriveBy departure day people leaveAt destination",
    "attraction": "area name type",
    "restaurant": "pricerange area food name day people time",
    "taxi": "leaveAt destination departure arriveBy",
}
MULTIWOZ_SCHEMA = {
    "slots": {f"{domain}.{slot}": {} for domain, slots in MULTIWOZ_SLOTS.items() for slot in slots.split()},
    "requestable": ["attraction.entrancefee", "attraction.openhours", "train.trainid", "train.leaveAt", "taxi.phone"],
}
CONVLAB_SLOTS = {
    "attraction": "type,name,area",
    "hotel": "name,area,parking,price range,stars,internet,type,book stay,book day,book people",
    "restaurant": "food,price range,name,area,book time,book day,book people",
    "taxi": "leave at,destination,departure,arrive by",
    "train": "leave at,destination,day,arrive by,departure,book people",
    "hospital": "department",
}
CONVLAB_BELIEF_STATE = {domain: dict.fromkeys(slots.split(","), "") for domain, slots in CONVLAB_SLOTS.items()}
INFORM_PRICE = [["inform", "hotel", "price range", "cheap"]]


def list_slots(belief_state):
    return [(domain, slot) for domain, slots in belief_state.items() for slot in slots]


def get_values(state):
    return {
        pair: value for pair in list_slots(state["belief_state"]) if (value := state["belief_state"][pair[0]][pair[1]])
    }


def run_turn(dst, observation, system="null", system_action=()):
    dst.state["history"] += [["sys", system], ["user", observation]]
    dst.state.update(system_action=list(system_action), user_action=observation)
    return dst.update(observation)


def test_text_fills_the_belief_state_and_gives_acts_to_the_policy(toy_run):
    dst = ConvLabTracker(Tracker.load(toy_run / "model"), domain="restaurant")
    assert run_turn(dst, "i like thai")["belief_state"] == {"restaurant": {"food": "thai", "area": ""}}
    state = run_turn(dst, "any", "Where?", [["Request", "Restaurant", "Area", "?"]])
    assert state["user_action"] == [["inform", "restaurant", "area", "dontcare"]]
    assert run_turn(dst, "their phone please")["request_state"] == {"restaurant": {"phone": 0}}
    dst.init_session()
    assert dst.update_turn(None, "greek please")["belief_state"] == {"restaurant": {"food": "greek", "area": ""}}


def test_the_systems_text_and_acts_reach_the_tracker():
    recorded_turns = []

    class RecordingPredictor:
        def step(self, state, turn):
            recorded_turns.append(
                (turn.system, turn.user, [(act.act, act.slot, act.value) for act in turn.system_acts])
            )
            return state

    dst = ConvLabTracker(Tracker(RecordingPredictor(), Tracker.load("rule", SCHEMA).schema))
    run_turn(dst, "hello")
    run_turn(
        dst, "yes", "A cheap one?", [["Recommend", "Hotel", "pricerange", "cheap"], ["reqmore", "general", "", ""]]
    )
    dst.state.update(history=[["sys", "Anything else?"], ["user", "no"]], system_action=[])
    dst.update()
    acts = [("offer", "hotel.price range", "cheap"), ("reqmore", None, None)]
    assert recorded_turns == [("", "hello", []), ("A cheap one?", "yes", acts), ("Anything else?", "no", [])]


def test_acts_alone_are_tracked_and_the_state_restores_the_dialogue():
    dst, other = (ConvLabTracker(Tracker.load("rule", SCHEMA)) for _ in range(2))
    confirm = [["confirm", "train", "leave at", "09:15"]]
    run_turn(dst, [["affirm", "general", "none", "none"]], confirm, confirm)
    other.from_cache(json.loads(json.dumps(dst.to_cache())))
    dst.state["belief_state"]["train"]["leaveAt"] = ""
    inform = [["inform", "hotel", "price range", "cheap"]]
    assert run_turn(other, inform)["belief_state"] == {"hotel": {"price range": "cheap"}, "train": {"leaveAt": "09:15"}}
    assert run_turn(dst, inform)["belief_state"]["train"] == {"leaveAt": ""}


def test_invalid_input_raises():
    with pytest.raises(InputError, match="domain="):
        ConvLabTracker(Tracker.load("rule", {"slots": {"food": {}}}))
    with pytest.raises(InputError, match="intent, domain, slot, value"):
        ConvLabTracker(Tracker.load("rule", SCHEMA)).update({"Hotel-Inform": [["Area", "east"]]})


def test_a_multiwoz_schema_gets_convlabs_layout_by_default():
    dst = ConvLabTracker(Tracker.load("rule", MULTIWOZ_SCHEMA))
    for domain, slot in list_slots(CONVLAB_BELIEF_STATE)[:-1]:
        dst.init_session()
        state = run_turn(dst, [["inform", domain, slot, "2"]])
        assert list_slots(state["belief_state"]) == list_slots(CONVLAB_BELIEF_STATE)
        assert get_values(state) == {(domain, slot): "2"}


def test_a_unified_schema_keeps_its_own_layout():
    schema = {"slots": {"restaurant.price range": {}, "restaurant.area": {}, "restaurant.food": {}}}
    belief_state = ConvLabTracker(Tracker.load("rule", schema)).state["belief_state"]
    assert list(map(".".join, list_slots(belief_state))) == list(schema["slots"])


@pytest.mark.parametrize("source", ["constructor", "state", "belief_state", "from_cache"])
@pytest.mark.parametrize("resets_first", [False, True])
def test_a_given_layout_survives_updates_sessions_caching_and_pickling(source, resets_first):
    tracker, belief_state = Tracker.load("rule", SCHEMA), copy.deepcopy(CONVLAB_BELIEF_STATE)
    dst = ConvLabTracker(tracker, belief_state=belief_state if source == "constructor" else None)
    if source == "state":
        dst.state = {"belief_state": belief_state, "history": []}
    elif source == "belief_state":
        dst.state["belief_state"] = belief_state
    elif source == "from_cache":
        dst.from_cache({"belief_state": belief_state, "history": []})
    if resets_first:
        dst.init_session()
    run_turn(dst, INFORM_PRICE)
    restored = ConvLabTracker(tracker)
    restored.from_cache(json.loads(json.dumps(dst.to_cache(), sort_keys=True)))
    for adapter in (pickle.loads(pickle.dumps(dst)), restored, dst):
        state = run_turn(adapter, [["inform", "train", "leave at", "09:15"]])
        assert list_slots(state["belief_state"]) == list_slots(CONVLAB_BELIEF_STATE)
        assert get_values(state) == {("hotel", "price range"): "cheap", ("train", "leave at"): "09:15"}
        adapter.init_session()
        assert json.dumps(adapter.state["belief_state"]) == json.dumps(CONVLAB_BELIEF_STATE)
    assert belief_state == CONVLAB_BELIEF_STATE


def test_requests_and_inferred_actions_use_convlabs_names():
    class FixedPredictor:
        def step(self, state, turn):
            return State({"hotel.people": "2"}, tuple(MULTIWOZ_SCHEMA["requestable"]))

    state = run_turn(ConvLabTracker(Tracker(FixedPredictor(), Schema.load(MULTIWOZ_SCHEMA))), "text")
    requests = [("attraction", "entrance fee"), ("attraction", "open hours"), ("train", "train id")]
    requests += [("train", "leave at"), ("taxi", "phone")]
    assert list_slots(state["request_state"]) == requests
    assert state["user_action"] == [
        ["inform", "hotel", "book people", "2"],
        *(["request", *pair, ""] for pair in requests),
    ]


@pytest.mark.parametrize("slots", [["day"], ["book day"], ["day", "book day"]])
def test_an_exact_name_takes_precedence_over_a_book_prefix(slots):
    tracker = Tracker.load("rule", {"slots": {slot: {} for slot in slots}})
    dst = ConvLabTracker(tracker, "hotel", belief_state={"hotel": {"book day": "", "day": ""}})
    state = run_turn(dst, [["inform", "hotel", slot, slot] for slot in ("day", "book day")])
    assert get_values(state) == {("hotel", slot): slot for slot in slots}


def test_untracked_slots_keep_their_values_and_deleted_slots_are_cleared():
    dst = ConvLabTracker(Tracker.load("rule", MULTIWOZ_SCHEMA))
    run_turn(dst, INFORM_PRICE)["belief_state"]["hospital"]["department"] = "neurology"
    del dst.state["belief_state"]["hotel"]
    state = run_turn(dst, "hello")
    assert list_slots(state["belief_state"]) == list_slots(CONVLAB_BELIEF_STATE)
    assert get_values(state) == {("hospital", "department"): "neurology"}


def test_a_schema_slot_without_a_counterpart_raises_and_keeps_the_state():
    tracker = Tracker.load("rule", {"slots": {"hotel.price": {}}})
    with pytest.raises(InputError, match=r'"hotel\.price" has no counterpart.*"hotel\.price range"'):
        ConvLabTracker(tracker, belief_state=CONVLAB_BELIEF_STATE)
    dst = ConvLabTracker(tracker)
    run_turn(dst, [["inform", "hotel", "price", "cheap"]])
    with pytest.raises(InputError, match="no counterpart"):
        dst.from_cache({"belief_state": CONVLAB_BELIEF_STATE})
    assert get_values(run_turn(dst, "hello")) == {("hotel", "price"): "cheap"}


@pytest.mark.parametrize(("belief_state", "slot"), [(None, "leaveAt"), (CONVLAB_BELIEF_STATE, "leave at")])
def test_a_cache_from_release_0_1_0_opens_in_the_adapters_layout(belief_state, slot):
    cached = {
        "history": [["sys", "null"], ["user", "text"]],
        "system_action": [],
        "user_action": [["inform", "train", "leaveAt", "09:15"]],
        "booked": {},
        "terminated": False,
        "belief_state": {"hotel": {"price range": "cheap"}, "train": {"leaveAt": "09:15"}},  # the price is an edit
        "request_state": {},
        "gsat_jax": '{"format":1,"values":{"train.leaveAt":"09:15"},"requests":[],'
        '"scores":{"train.leaveAt":{"09:15":0.75}},"offers":{},"ages":{}}',
    }
    dst = ConvLabTracker(Tracker.load("rule", SCHEMA), belief_state=belief_state)
    expected_slots = list_slots(dst.state["belief_state"])
    dst.from_cache(cached)
    assert dst.state["history"] == cached["history"]
    state = run_turn(dst, "hello")
    assert list_slots(state["belief_state"]) == expected_slots
    assert get_values(state) == {("hotel", "price range"): "cheap", ("train", slot): "09:15"}
    assert State.from_json(state["gsat_jax"]).scores["train.leaveAt"] == {"09:15": 0.75}


def test_a_multiple_slots_items_are_joined_and_split_at_vertical_bars():
    adapter = ConvLabTracker(Tracker.load("rule", {"slots": {"pizza.toppings": {"multiple": True}}}))
    assert get_values(adapter.update([["inform", "pizza", "toppings", "ham|egg"]])) == {
        ("pizza", "toppings"): "ham|egg"
    }
    adapter.state["belief_state"]["pizza"]["toppings"] = "egg|olives"
    state = adapter.update([["deny", "pizza", "toppings", "egg"], ["inform", "pizza", "toppings", "tuna"]])
    assert State.from_json(state["gsat_jax"]).values == {"pizza.toppings": ("olives", "tuna")}


def test_now_is_a_value_or_a_function():
    tracker, acts = (
        Tracker.load("rule", {"slots": {"hotel.date": {"type": "date"}}}),
        [["inform", "hotel", "date", "tomorrow"]],
    )
    adapter = ConvLabTracker(tracker, now="2027-03-15T10:20")
    assert adapter.update(acts)["belief_state"] == {"hotel": {"date": "2027-03-16"}}
    adapter.now = lambda: "2027-04-01T10:20"
    assert adapter.update(acts)["belief_state"] == {"hotel": {"date": "2027-04-02"}}
