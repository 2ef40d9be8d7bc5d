"""G-SAT's predictor, on the toy model."""

import itertools

import jax.monitoring
import numpy as np
import pytest
from msgspec.structs import replace

from gsat_jax import Act, State, Tracker, Turn
from gsat_jax.dialogue import MAX_CHARACTERS, Hypothesis
from gsat_jax.models.gsat import predictor, token_cache


@pytest.fixture(scope="module")
def tracker(toy_run):
    return Tracker.load(toy_run / "model")


def test_no_turn_compiles_after_warm_up(tracker):
    compilations = []

    def record_compilation(event, seconds, **details):
        compilations.extend([details] if event.endswith("backend_compile_duration") else [])

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        tracker.warm_up()
        assert compilations
        compilations.clear()
        for count in [*range(130), 2040, 2050, MAX_CHARACTERS]:
            tracker.update(State(), "," * count)
        tracker.update(State(), "?" * MAX_CHARACTERS, system="a?" * (MAX_CHARACTERS // 2))
        tracker.update(State(), "?" * MAX_CHARACTERS, system_acts=[Act("request", ",", "")] * 900)
        tracker.update(State(), asr=[{"text": f"novel{n} " * n, "score": 0.01} for n in range(40)])
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    assert not compilations


def test_attention_is_highest_on_the_predicted_value(tracker):
    attention = tracker.attention(State(), Turn("i like Thai", system_acts=(Act("request", "area"),)))
    assert attention.words == ("request", "area", "i", "like", "thai") and set(attention.weights) == {"food", "area"}
    assert np.argmax(attention.weights["food"]) == 4
    assert all(len(row) == 5 and 0 <= min(row) <= max(row) <= 1 for row in attention.weights.values())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I like  North American", "North American"),
        ("some koreann food", "koreann"),
        ("🙂 cafe\u0301… ＴＨＡＩ please", "ＴＨＡＩ"),
    ],
)
def test_a_change_has_the_character_range_of_its_mention(tracker, text, expected):
    (change,) = [change for change in tracker.update(State(), text).changes if change.slot == "food"]
    assert text[slice(*change.span)] == expected


def test_a_change_without_a_mention_in_user_has_no_span(tracker):
    for turn in (Turn("any", system_acts=(Act("request", "area"),)), Turn(asr=(Hypothesis("thai please", 1.0),))):
        assert [change.span for change in tracker.step(State(), turn).changes] == [None]


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (Turn("some Peruvian food"), {"food": "Peruvian"}),
        (Turn("i like Ethiopian"), {"food": "Ethiopian"}),
        (Turn("the Airport", system_acts=(Act("request", "area"),)), {"area": "Airport"}),
    ],
)
def test_an_unlisted_value_is_unmatched(tracker, turn, expected):
    before = State().set("food", "greek").set("area", "south")
    assert tracker.step(before, turn) == State(before.values, (), before.scores, unmatched=expected)


def test_state_is_independent_of_the_token_cache_contents(toy_run, monkeypatch):
    monkeypatch.setattr(token_cache, "_CACHE_SIZE", 0)
    tracker = Tracker.load(toy_run / "model")
    first = tracker.update(State(), "thaii or grek, somewhere unheard of")
    tracker.update(State(), "now quite different words, then grek")
    assert tracker.update(State(), "thaii or grek, somewhere unheard of") == first and first.scores


def test_track_equals_update_across_threads_calls_and_full_tables(tracker, monkeypatch):
    monkeypatch.setattr(predictor, "_TURNS_PER_CHUNK", 16)
    monkeypatch.setattr(
        token_cache, "_MAX_DISTINCT_TOKENS_PER_CALL", 0
    )  # so a table holds one turn of new words, and calls are split
    utterances = ["thai", "greek in the north", "their phone", "", "i like Peruvian"]
    turns = [Turn(" ".join([*(f"w{n}x{k}" for k in range(n % 23)), utterances[n % 5]])) for n in range(60)]
    turns[8] = Turn("i like Peruvian")
    turns[7] = Turn(asr=(Hypothesis("thai", 0.6), Hypothesis("greek food", 0.3)))
    dialogues = [turns[start : start + 3] for start in range(0, 60, 3)] + [[]]
    for dialogue, states in zip(dialogues, tracker.track(dialogues), strict=True):
        expected_states = list(itertools.accumulate(dialogue, tracker.step, initial=State()))[1:]
        assert [(state.values, state.requests) for state in states] == [
            (each.values, each.requests) for each in expected_states
        ]
        for state, expected in zip(states, expected_states, strict=True):
            assert state.unmatched == expected.unmatched
            assert [replace(change, score=0) for change in state.changes] == [
                replace(change, score=0) for change in expected.changes
            ]
            assert state.scores == {slot: pytest.approx(scores, abs=1e-4) for slot, scores in expected.scores.items()}
