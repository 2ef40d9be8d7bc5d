"""The base model that the package ships, and when training starts from it."""

import json
import pickle
import shutil

import jax
import numpy as np
import pytest

from gsat_jax import InputError, Schema, Tracker
from gsat_jax.models.pretrained import BASE_DIRECTORY, export_base_model
from gsat_jax.models.serialization import list_model_files, load_model
from launch.common import experiment

SCHEMA = {
    "slots": {
        "owner": {"description": "name of the boat's owner"},
        "service": {"values": ["cleaning", "painting", "storage"]},
        "day": {"type": "date"},
        "length": {"type": "integer", "description": "length of the boat in metres"},
    }
}
NOW = "2027-03-15T10:00"
ENGLISH_TURN = {"user": "it is for Ada, please", "state": {"owner": "Ada"}}


@pytest.fixture(scope="module")
def tracker():
    return Tracker.load("base", schema=SCHEMA)


def test_it_tracks_a_new_schema_with_no_training(tracker):
    state = tracker.update(tracker.start(), "My boat is 9 metres long and needs painting tomorrow.", now=NOW)
    assert state.values == {"length": "9", "service": "painting", "day": "2027-03-16"}
    state = tracker.update(state, "Ines Varga", system="Who is the owner?", now=NOW)
    state = tracker.update(state, "Sorry, make that cleaning.", now=NOW)
    expected = {"length": "9", "service": "cleaning", "day": "2027-03-16", "owner": "Ines Varga"}
    assert state.values == expected == tracker.update(state, "Thank you very much.", now=NOW).values


def test_a_pickle_refers_to_the_package_and_not_to_its_path(tracker):
    data = pickle.dumps(tracker)
    assert b"base_weights" not in data and pickle.loads(data).schema == tracker.schema


@pytest.mark.parametrize(
    ("schema", "message"), [(None, "needs a schema"), (SCHEMA | {"language": "it"}, "only English")]
)
def test_it_needs_an_english_schema(schema, message):
    with pytest.raises(InputError, match=message):
        Tracker.load("base", schema)


def test_a_model_directory_named_base_takes_precedence(toy_run, tmp_path, monkeypatch):
    shutil.copytree(toy_run / "model", tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    assert list(Tracker.load("base").schema.slots) == ["food", "area"]


def test_its_files_are_small_and_hold_no_training_text():
    assert sum(path.stat().length for path in list_model_files(BASE_DIRECTORY)) <= 25_000_000
    inventory = json.loads((BASE_DIRECTORY / "model.json").read_text())["inventory"]
    assert inventory.keys() == {"words", "acts"} and inventory["words"] == ["<system>", "<user>"]
    assert list(Schema.load(BASE_DIRECTORY / "schema.json").slots) == ["value"]


def test_exporting_quantized_weights_again_changes_nothing(tmp_path, toy_run):
    export_base_model(BASE_DIRECTORY, tmp_path / "copy")
    params = [load_model(directory).params for directory in (BASE_DIRECTORY, tmp_path / "copy")]
    jax.tree.map(lambda first, second: np.testing.assert_allclose(first, second, atol=1e-6), *params)
    with pytest.raises(InputError, match="--encoder=transformer"):
        export_base_model(toy_run / "model", tmp_path / "other")


@pytest.fixture
def get_initial_model(launch, tmp_path, monkeypatch):
    """Returns a function that gives the `--init` that `launch.train` resolves, without training."""

    def stop_before_planning(options, schema):
        raise InputError(f"init={options.init}")

    def run_train(flags=(), schema=SCHEMA, turn=ENGLISH_TURN):
        (tmp_path / "schema.json").write_text(json.dumps(schema))
        if turn:
            (tmp_path / "train.jsonl").write_text(f"{json.dumps({'turns': [turn | {'now': NOW}]})}\n" * 2)
        return launch("train", f"--data={tmp_path}", f"--workdir={tmp_path}/run", *flags, status=2)

    monkeypatch.setattr(experiment, "build_plan", stop_before_planning)
    return run_train


@pytest.mark.parametrize("flags", [[], ["--tracker=candidates", "--dropout=0.3"], ["--encoder=transformer"]])
def test_training_on_english_data_starts_from_it_and_says_so(get_initial_model, flags):
    output = get_initial_model(flags)
    assert "init=base" in output and "starts from the base model" in output


@pytest.mark.parametrize("flag", ["--encoder=lstm", "--hidden_dim=32", "--vectors=x", "--encoder_layers=2"])
def test_an_architecture_flag_trains_from_scratch(get_initial_model, flag):
    assert "init=None" in get_initial_model([flag])


def test_other_languages_and_closed_schemas_train_from_scratch(get_initial_model):
    assert "init=None" in get_initial_model(schema=SCHEMA | {"language": "de"})
    assert "init=None" in get_initial_model(schema={"slots": {"owner": {"values": ["Ada"]}}})
    output = get_initial_model(turn=ENGLISH_TURN | {"user": "vorrei prenotare domani per Ada"})
    assert "init=None" in output and "do not look English" in output


def test_a_run_that_started_from_scratch_resumes_so(get_initial_model, toy_run, tmp_path):
    shutil.copytree(toy_run, tmp_path / "run")
    assert "init=None" in get_initial_model()


def test_a_schema_alone_trains_on_generated_dialogues(get_initial_model, launch, tmp_path):
    output = get_initial_model(turn=None)
    assert "init=base" in output and "generated from schema.json" in output
    assert "generated from the schema" in launch("check", f"--data={tmp_path}")


def test_a_misnamed_training_file_is_not_replaced_by_generated_dialogues(get_initial_model, launch, tmp_path):
    (tmp_path / "training.jsonl").write_text(json.dumps({"turns": [ENGLISH_TURN]}))
    assert "has no train split" in get_initial_model(turn=None)
    assert "no train.jsonl" in launch("check", f"--data={tmp_path}", status=2)
