"""Trackers in forked and spawned processes, and pickling."""

import copy
import functools
import json
import multiprocessing
import os
import pathlib
import pickle
import shutil
import subprocess
import sys

import jax
import pytest

from gsat_jax import Act, InputError, State, Tracker, Turn
from gsat_jax.models.baselines import FocusPredictor
from gsat_jax.models.serialization import load_model, save_model

ROOT = pathlib.Path(__file__).parents[1]
STORED_MODEL = ROOT / "tests/formats/1/gsat/run/model"
SCHEMA_OVERRIDE = {"slots": {"dining.food": {"values": ["thai", "sushi"], "synonyms": {"thai": ["siamese"]}}}}
TIMEOUT_SECONDS = 120


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(STORED_MODEL, tmp_path / "model")


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


def replace_model(model_directory):
    trained = load_model(model_directory)
    name = next(iter(trained.params))
    params = trained.params | {name: jax.tree.map(lambda leaf: leaf + 1, trained.params[name])}
    shutil.rmtree(model_directory)
    save_model(trained._replace(params=params), model_directory)


def test_records_and_errors_pickle():
    records = [State({"food": "thai"}, ("phone",)), Turn("hi", system_acts=(Act("request", "food"),))]
    assert round_trip(records) == records
    assert repr(round_trip(InputError("message"))) == "InputError('message')"


@pytest.mark.parametrize(
    "tracker", [Tracker.load("rule"), Tracker.load("focus", SCHEMA_OVERRIDE), Tracker(FocusPredictor(None), None)]
)
def test_baselines_pickle(tracker):
    state = round_trip(tracker.update)(State(), "", user_acts=[Act("inform", "dining.food", "thai")])
    assert state.values == {"dining.food": "thai"} and round_trip(tracker).schema == tracker.schema


def test_unpickling_loads_once_per_schema_from_any_working_directory(model_directory, monkeypatch):
    monkeypatch.chdir(model_directory.parent)
    original, overridden = Tracker.load("model"), Tracker.load("model", SCHEMA_OVERRIDE)
    monkeypatch.chdir(ROOT)
    assert round_trip(original).schema == original.schema != overridden.schema
    assert round_trip(round_trip(overridden)).schema == overridden.schema
    assert round_trip(original)._predictor is round_trip(original)._predictor
    assert not hasattr(round_trip(original), "missing")


@pytest.mark.parametrize("change_directory", [replace_model, shutil.rmtree])
def test_a_changed_model_directory_raises_on_use_not_on_unpickling(model_directory, change_directory):
    tracker = Tracker.load(model_directory)
    change_directory(model_directory)
    unpickled = round_trip(tracker)
    with pytest.raises(InputError, match="replaced or deleted"):
        unpickled.update(State(), "thai")
    assert copy.copy(tracker).schema == copy.deepcopy(tracker).schema == tracker.schema


def test_a_replacement_during_loading_raises(model_directory, monkeypatch):
    unpickled = round_trip(Tracker.load(model_directory))

    def replace_and_load(*arguments):
        monkeypatch.undo()
        replace_model(model_directory)
        return load_model(*arguments)

    monkeypatch.setattr("gsat_jax.models.pretrained.load_model", replace_and_load)
    with pytest.raises(InputError, match="replaced or deleted"):
        unpickled.warm_up()


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_a_pool_returns_the_parents_states_and_errors(model_directory, start_method):
    tracker, stale_tracker = Tracker.load(model_directory, SCHEMA_OVERRIDE), Tracker.load(model_directory)
    update, texts = functools.partial(tracker.update, State()), ["thai food", "sushi please", "hello"]
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        assert pool.map_async(update, texts, chunksize=1).get(TIMEOUT_SECONDS) == list(map(update, texts))
        replace_model(model_directory)
        assert pool.apply_async(update, texts[:1]).get(TIMEOUT_SECONDS) == update(texts[0])  # from the worker's cache
        with pytest.raises(InputError, match="replaced or deleted"):
            pool.apply_async(stale_tracker.update, (State(), "thai")).get(TIMEOUT_SECONDS)


FORK_SCRIPT = """
import json, os, pickle, signal, sys
model = sys.argv[1]
{parent_setup}
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm({timeout})
{child_setup}
from gsat_jax import Act, State, Tracker, Turn
assert Tracker.load("rule").update(State(), "", user_acts=[Act("inform", "a", "b")]).values == dict(a="b")
results = []
for expression in sys.argv[2:]:
    try:
        eval(expression)
        results.append("ok")
    except RuntimeError as error:
        results.append(str(error))
print(json.dumps(results), flush=True)
os._exit(0)
"""
IMPORT_TRACKER = "from gsat_jax import State, Tracker"
INITIALIZE_BACKEND = "import jax; jax.numpy.ones(2).block_until_ready()"
LOAD_AND_UPDATE = "Tracker.load(model).update(State(), 'thai')"


def run_in_forked_child(parent_setup, child_setup, *expressions):
    """Returns "ok" or the RuntimeError's message for each of `expressions`."""
    script = FORK_SCRIPT.format(parent_setup=parent_setup, child_setup=child_setup, timeout=TIMEOUT_SECONDS)
    command = [sys.executable, "-c", script, os.fspath(STORED_MODEL), *expressions]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.slow
def test_every_entry_point_raises_in_a_child_forked_after_loading():
    calls = ["load(model)", "update(State(), 'hi')", "step(State(), Turn())", "attention(State(), Turn())", "warm_up()"]
    expressions = [f"tracker.{call}" for call in calls]
    expressions += ["list(tracker.track([[Turn()]]))", "pickle.loads(pickle.dumps(tracker)).warm_up()"]
    messages = run_in_forked_child(f"{IMPORT_TRACKER}; tracker = Tracker.load(model)", "", *expressions)
    assert ['get_context("spawn")' in message for message in messages] == [True] * len(expressions)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parent_setup", "child_setup", "expected"),
    [
        pytest.param(f"{IMPORT_TRACKER}; {INITIALIZE_BACKEND}", "", "this process was forked", id="import-jax-fork"),
        pytest.param(INITIALIZE_BACKEND, "", "this process was forked", id="jax-fork-import"),
        pytest.param(f"{IMPORT_TRACKER}; Tracker.load('focus')", "", "ok", id="import-fork"),
        pytest.param("", INITIALIZE_BACKEND, "ok", id="fork-jax-import"),
    ],
)
def test_loading_raises_only_if_the_backend_was_initialized_before_the_fork(parent_setup, child_setup, expected):
    [result] = run_in_forked_child(parent_setup, child_setup, LOAD_AND_UPDATE)
    assert result.startswith(expected)
