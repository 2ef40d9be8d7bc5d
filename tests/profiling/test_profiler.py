"""`launch.profile` on the local device."""

import gzip
import json
import re

import pytest

from gsat_jax import Schema, State, Tracker
from gsat_jax.profiling.profiler import build_example_turn


def test_the_example_turn_is_valid_for_a_schema_with_a_date_slot():
    schema = Schema.load({"slots": {"food": {}, "date": {"type": "date"}}})
    assert Tracker.load("rule", schema).step(State(), build_example_turn(schema)) == State()


@pytest.mark.slow
def test_the_local_device_is_timed_by_stage(launch, toy_run, tmp_path):
    stdout = launch("profile", f"--model={toy_run}/model", f"--output={tmp_path}")
    programs = {entry["program"]: entry for entry in json.loads((tmp_path / "profile.json").read_text())["programs"]}
    update, train = ({stage["name"]: stage for stage in programs[name]["stages"]} for name in ("update", "train"))
    assert {"embed", "encode", "decode", "encode, backward", "decode, backward", "optimise"} <= set(train)
    for stage in (update["encode"], update["decode"], train["encode, backward"]):
        assert min(stage["kernels"], stage["flops"], stage["bytes"]) > 0 and "seconds" in stage
    assert list(programs["update"]["host"]) == ["featurise", "dispatch", "state"]
    assert re.search(r"host: dispatch +[\d,.]+ +\d+%", stdout)

    stablehlo, hlo, trace = (tmp_path / name for name in programs["update"]["files"])
    assert "stablehlo.dot_general" in stablehlo.read_text() and "ENTRY" in hlo.read_text()
    events = json.loads(gzip.decompress((trace / "perfetto_trace.json.gz").read_bytes()))["traceEvents"]
    assert "update" in {event.get("name") for event in events}


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model=rule", "compiles nothing"),
        ("--output=gs://bucket/profile", "a local directory"),
        ("--turn=thai food", "--turn"),
        ('--turn={"usr": "thai"}', "usr"),
        ('--turn={"candidates": {"fod": ["thai"]}}', 'Did you mean "food"'),
        ('--turn={"asr": [{"text": "thai", "score": 0.5}, {"text": "tie", "score": 0.5}]}', "takes 2 calls"),
    ],
)
def test_an_invalid_flag_is_reported_and_nothing_is_written(launch, toy_run, tmp_path, flag, message):
    assert message in launch("profile", f"--model={toy_run}/model", f"--output={tmp_path}", flag, status=2)
    assert not list(tmp_path.iterdir())
