"""The DSTC2 challenge's tracker-output format."""

import json
import types

import pytest

from data_pipeline import predictions as dstc2_output
from data_pipeline.predictions import encode_tracker_output
from gsat_jax import Act, State, Turn
from gsat_jax.dialogue import Dialogue


def decode_output(results):
    return json.loads(b"".join(encode_tracker_output(results, "-")))


@pytest.mark.parametrize("session_count", [0, 1, 3])
def test_output_is_one_object_for_any_session_count(session_count):
    output = decode_output((Dialogue(str(index), (Turn(),)), [State()]) for index in range(session_count))
    assert [session["session-id"] for session in output["sessions"]] == list(map(str, range(session_count)))
    assert isinstance(output["wall-time"], float) and output["wall-time"] > 0


def test_wall_time_includes_tracking(monkeypatch):
    clock = types.SimpleNamespace(seconds=100.0, perf_counter=lambda: clock.seconds)
    monkeypatch.setattr(dstc2_output, "time", clock)

    def generate_results():
        for index in range(2):
            clock.seconds += 1.5
            yield Dialogue(str(index), (Turn(),)), [State()]

    wall_time = decode_output(generate_results())["wall-time"]
    assert isinstance(wall_time, float) and wall_time == 3.0


@pytest.mark.parametrize(
    ("stem", "expected"),
    [("train", "dstc2_train"), ("dev", "dstc2_dev"), ("test", "dstc2_test"), ("calls", "dstc2_test")],
)
def test_predict_writes_the_fields_that_the_checker_requires(launch, tmp_path, stem, expected):
    input_path = tmp_path / f"{stem}.jsonl"
    input_path.write_text(json.dumps({"id": "call", "turns": [{"user": "hello"}]}))
    output = json.loads(launch("predict", "--model=focus", f"--input={input_path}", "--format=dstc2"))
    turn = {"goal-labels": {}, "method-label": {"none": 1.0}, "requested-slots": {}}
    assert output.pop("wall-time") > 0
    assert output == {"dataset": expected, "sessions": [{"session-id": "call", "turns": [turn]}]}


def test_a_slot_stays_requested_until_the_system_informs_it():
    turns = (Turn(), Turn(), Turn(system_acts=(Act("inform", "phone", "123"),)))
    states = [State(requests=("phone",)), State(requests=("addr",)), State()]
    [session] = decode_output([(Dialogue("call", turns), states)])["sessions"]
    assert [set(turn["requested-slots"]) for turn in session["turns"]] == [{"phone"}, {"phone", "addr"}, {"addr"}]


def test_goal_scores_match_the_state_and_sum_to_at_most_one():
    state = State(scores={"food": {"thai": 0.7, "greek": 0.3000002}, "area": {"east": 0.4}})
    [turn] = decode_output([(Dialogue("call", (Turn(),)), [state])])["sessions"][0]["turns"]
    assert turn["goal-labels"]["area"] == {"east": 0.4}
    assert 0.999 < sum(turn["goal-labels"]["food"].values()) <= 1


def test_a_multiple_slots_scores_are_rescaled_to_a_distribution():
    [turn] = decode_output([(Dialogue("call", (Turn(),)), [State().set("a", ["b", "c"])])])["sessions"][0]["turns"]
    assert turn["goal-labels"]["a"] == pytest.approx({"b": 0.5, "c": 0.5})
