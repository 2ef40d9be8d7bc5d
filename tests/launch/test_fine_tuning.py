"""`launch.train --init`."""

import json
import shutil

import numpy as np
import pytest

from data_pipeline.folder import read_folder
from gsat_jax import Act, State, Tracker, Turn
from gsat_jax.models.serialization import load_model


@pytest.fixture(scope="module")
def changed_data(toy_data, tmp_path_factory):
    """The toy data with a new value in place of an old one, a new slot and new words."""
    directory = shutil.copytree(toy_data, tmp_path_factory.mktemp("changed") / "data")
    for path in directory.iterdir():
        path.write_text(path.read_text().replace("korean", "polish"))
    schema = json.loads((directory / "schema.json").read_text())
    schema["slots"] = {"price": {"values": ["low", "high"]}, **schema["slots"]}
    (directory / "schema.json").write_text(json.dumps(schema))
    turns = [{"user": text, "state": {"price": price}} for text, price in [("a bargain", "low"), ("luxury", "high")]]
    for split in ("train", "dev"):
        with (directory / f"{split}.jsonl").open("a") as lines:
            lines.writelines(json.dumps({"id": f"{split}{n}", "turns": [turns[n % 2]]}) + "\n" for n in range(20))
    return directory


def test_an_extended_model_keeps_its_trained_parameters(toy_run, changed_data):
    (old_model, params, _), corpus = load_model(toy_run / "model"), read_folder(changed_data)
    model, initial_params = old_model.extend_for_fine_tuning(
        params, corpus.schema, old_model.build_vocabulary(old_model.config, corpus.schema, corpus.split("train"), 3)
    )
    assert model.vocabulary.slots == ("food", "area", "price") and {"bargain", "korean"} <= set(model.vocabulary.words)
    np.testing.assert_array_equal(initial_params["marks"]["slot"][np.array([0, 1, 3])], params["marks"]["slot"])
    predictor = model.build_predictor(initial_params, 1.0)
    assert predictor.step(State(), Turn("i like thai")).values["food"] == "thai"
    assert predictor.step(State(), Turn("any", system_acts=(Act("request", "area"),))).values["area"] == "dontcare"
    assert predictor.step(State(), Turn("where is it")).requests == ("address",)


@pytest.mark.slow
def test_fine_tuning_learns_a_changed_schema_and_its_flagfile_repeats_it(launch, toy_run, changed_data, tmp_path):
    flags = [f"--data={changed_data}", f"--init={toy_run}/model", "--learning_rate=0.01"]
    result = launch("train", *flags, f"--workdir={tmp_path}/a")
    tracker = Tracker.load(tmp_path / "a/model")
    assert json.loads(result)["joint_goal"] > 0.9 and "korean" not in tracker.schema.slots["food"].values
    state = tracker.update(tracker.update(tracker.start(), "polish please"), "luxury")
    assert state.values == {"food": "polish", "price": "high"}
    assert launch("train", f"--flagfile={tmp_path}/a/run.flags", f"--workdir={tmp_path}/a") == result
    other_init_flags = [*flags, f"--init={tmp_path}/a/model", f"--workdir={tmp_path}/a"]
    assert "init_fingerprint" in launch("train", *other_init_flags, status=2)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--hidden_dim=99", "hidden_dim is 16"), ("--tracker=published", "tracker is gsat"), ("--vectors=x", "vectors")],
)
def test_flags_that_conflict_with_the_initial_model_are_rejected(launch, toy_run, toy_data, tmp_path, flag, message):
    flags = [f"--data={toy_data}", f"--init={toy_run}/model", f"--workdir={tmp_path}"]
    assert message in launch("train", *flags, flag, status=2)
