"""The samples of each released format load completely, and give the outputs that were recorded with them.

Never edit the numbered directories. If a test fails, revert the change, or write a migration and add a format.
"""

import itertools
import json
import pathlib
import shutil

import jax
import msgspec
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from flax.traverse_util import flatten_dict

from data_pipeline.folder import read_folder
from gsat_jax import InputError, State, Tracker
from gsat_jax.models import serialization
from gsat_jax.models.registry import MODELS
from gsat_jax.models.serialization import load_model
from gsat_jax.runtime.randomness import create_key
from gsat_jax.training import checkpoints
from gsat_jax.training import workdir as workdir_module
from gsat_jax.training.async_checkpointing import AsyncCheckpointer
from gsat_jax.training.step import init_train_state

FORMATS = sorted(pathlib.Path(__file__).parent.glob("[0-9]*"))
RUNS = [path.parent for directory in FORMATS for path in sorted(directory.glob("*/answers.json"))]
for_each_run = pytest.mark.parametrize("stored", RUNS, ids=lambda path: f"{path.parent.name}-{path.name}")

# The command lines that trained the samples of format 1.
FORMAT_1_COMMON_FLAGS = ["--embedding_dim=8", "--hidden_dim=8", "--learning_rate=0.02", "--epochs=14"]
FORMAT_1_VECTOR_FLAGS = [
    "--spelling_dim=8",
    "--batch_size=8",
    "--vectors=vectors/words.txt,ngrams:vectors/ngrams.txt,vectors/pieces",
]
FORMAT_1_FLAGS = {
    "gsat": ["--data=closed_data", *FORMAT_1_VECTOR_FLAGS, "--splice_rate=0", "--reword_rate=0"],
    "candidates": ["--data=data", *FORMAT_1_VECTOR_FLAGS, "--scorer_dim=8"],
    "published": ["--data=data", "--scorer_dim=8"],
}


def read_json(path):
    return json.loads(path.read_bytes())


def assert_state_matches(state, expected):
    actual = json.loads(msgspec.json.encode(state))
    assert (actual["values"], actual["requests"]) == (expected["values"], expected["requests"])
    if "changes" in expected:  # format 1 has neither field
        assert actual["unmatched"] == expected["unmatched"]
        assert actual["changes"] == [
            change | {"score": pytest.approx(change["score"], abs=1e-4)} for change in expected["changes"]
        ]
    assert (state.offers, state.ages) == (expected["offers"], expected["ages"])
    assert state.scores == {slot: pytest.approx(scores, abs=1e-4) for slot, scores in expected["scores"].items()}


def load_checkpoint_and_model(workdir):
    trained = load_model(workdir / "model")
    shapes = init_train_state.eval_shape(trained.model, create_key(0))
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    template = checkpoints.Checkpoint(zeros, zeros.params, checkpoints.Progress())
    path = checkpoints.find_latest_checkpoint(epath.Path(workdir / "checkpoints"))
    return checkpoints.load_checkpoint(path, template), trained


def copy_workdir(stored, tmp_path):
    workdir = shutil.copytree(stored / "run", tmp_path / "run")
    flagfile = workdir / "run.flags"
    flagfile.write_text(flagfile.read_text().replace("{here}", str(stored.parent.resolve())))
    return workdir


def assert_resumed(workdir, stored):
    lines = (workdir / "metrics.jsonl").read_text()
    assert lines.startswith((stored / "run/metrics.jsonl").read_text())
    losses = [json.loads(line)["loss"] for line in lines.splitlines()]
    assert losses == pytest.approx(read_json(stored / "answers.json")["losses"], rel=0.05)


@pytest.mark.parametrize("directory", FORMATS, ids=lambda path: path.name)
def test_each_format_has_a_run_of_each_tracker(directory):
    assert {run.name for run in RUNS if run.parent == directory} == set(MODELS)


def test_the_current_formats_have_samples():
    current = {
        "model/model.json": serialization.FORMAT,
        "run.json": workdir_module.FORMAT,
        "checkpoints/*/progress.json": checkpoints.FORMAT,
    }
    for pattern, expected in current.items():
        assert {read_json(path)["format"] for path in FORMATS[-1].glob(f"*/run/{pattern}")} == {expected}


@pytest.mark.parametrize("directory", FORMATS, ids=lambda path: path.name)
def test_a_data_directory_gives_the_same_schema_dialogues_and_dev_split(directory):
    for name, expected in read_json(directory / "data.json").items():
        corpus = read_folder(directory / name)
        actual = {"schema": corpus.schema, "dev": corpus.split("dev"), "test": corpus.split("test")}
        assert json.loads(msgspec.json.encode(actual)) == expected


@for_each_run
def test_a_model_gives_the_same_states_and_continues_from_a_saved_one(stored):
    tracker, answers = Tracker.load(stored / "run/model"), read_json(stored / "answers.json")
    dialogues = read_folder(stored.parent / answers["data"]).split("test")
    for dialogue, expected in zip(dialogues, answers["states"], strict=True):
        states = list(itertools.accumulate(dialogue.turns, tracker.step, initial=tracker.start()))[1:]
        for pair in zip(states, expected, strict=True):
            assert_state_matches(*pair)
    saved = State.from_json((stored / "state.json").read_bytes())
    assert saved.values
    assert_state_matches(saved, expected[-2])
    assert_state_matches(tracker.step(saved, dialogue.turns[-1]), expected[-1])


@for_each_run
def test_a_checkpoint_loads_completely(stored):
    (state, best_params, progress), trained = load_checkpoint_and_model(stored / "run")
    for name, norm in read_json(stored / "answers.json")["checkpoint"].items():
        vector = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(getattr(state, name))])
        assert np.linalg.norm(vector) == pytest.approx(norm, rel=1e-5) and norm
    jax.tree.map(np.testing.assert_array_equal, best_params, trained.params)
    assert progress.epochs == len((stored / "run/metrics.jsonl").read_text().splitlines())
    assert progress.position.read_count


@pytest.mark.parametrize("tracker", FORMAT_1_FLAGS)
def test_format_1_moment_vectors_are_split_exactly_by_parameter_name(tracker):
    workdir = FORMATS[0] / tracker / "run"
    (state, _, _), _ = load_checkpoint_and_model(workdir)
    [path] = workdir.resolve().glob("checkpoints/*")
    stored_arrays = ocp.StandardCheckpointer().restore(path)
    for vector, moments in (stored_arrays["mu"], state.mu), (stored_arrays["nu"], state.nu):
        expected, offset = {}, 0
        for name, parameter in sorted(flatten_dict(stored_arrays["params"]).items()):
            expected[name] = vector[offset : offset + parameter.size].reshape(parameter.shape)
            offset += parameter.size
        assert offset == len(vector) and flatten_dict(moments).keys() == expected.keys()
        for name, moment in flatten_dict(moments).items():
            np.testing.assert_array_equal(moment, expected[name], strict=True)


@pytest.mark.slow
@for_each_run
def test_an_interrupted_run_resumes_from_its_own_flagfile(stored, launch, tmp_path):
    workdir = copy_workdir(stored, tmp_path)
    launch("train", f"--flagfile={workdir}/run.flags", f"--workdir={workdir}")
    assert_resumed(workdir, stored)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tracker", "has_model", "use_flagfile"),
    [*((tracker, False, False) for tracker in FORMAT_1_FLAGS), ("gsat", True, False), ("gsat", False, True)],
)
def test_a_format_1_run_resumes_twice(tracker, has_model, use_flagfile, launch, tmp_path, monkeypatch):
    stored, set_latest = FORMATS[0] / tracker, AsyncCheckpointer.set_latest
    workdir = copy_workdir(stored, tmp_path)
    monkeypatch.chdir(stored.parent)
    original_flags = [f"--tracker={tracker}", *FORMAT_1_COMMON_FLAGS, *FORMAT_1_FLAGS[tracker]]
    flags = [*([f"--flagfile={workdir}/run.flags"] if use_flagfile else original_flags), f"--workdir={workdir}"]

    def set_latest_and_interrupt(checkpointer, checkpoint):
        set_latest(checkpointer, checkpoint)
        if checkpoint.progress.epochs == 13:
            raise KeyboardInterrupt

    def remove_model():
        if not has_model:  # as in a run that was stopped in its first epoch
            shutil.rmtree(workdir / "model")

    remove_model()
    with monkeypatch.context() as patch:
        patch.setattr(AsyncCheckpointer, "set_latest", set_latest_and_interrupt)
        launch("train", *flags, status=130)
    settings, [progress_path] = read_json(workdir / "run.json"), workdir.glob("checkpoints/*/progress.json")
    assert (settings["format"], settings["min_word_dialogues"], settings["planned_epochs"]) == (2, 1, 14)
    assert read_json(progress_path)["format"] == checkpoints.FORMAT
    remove_model()
    launch("train", *flags)
    assert_resumed(workdir, stored)


@pytest.mark.parametrize(
    ("pattern", "corrupt", "message"),
    [
        ("progress.json", lambda data: data.replace(b'"format": 1', b'"format": 99'), "has format 99"),
        ("**/d/*", lambda data: data[: len(data) // 2], "is missing or damaged"),
    ],
)
def test_a_later_or_damaged_checkpoint_is_rejected_by_name(tmp_path, pattern, corrupt, message):
    workdir = shutil.copytree(FORMATS[0] / "gsat/run", tmp_path / "run")
    for path in workdir.glob(f"checkpoints/*/{pattern}"):
        path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=f"checkpoints.*{message}"):
        load_checkpoint_and_model(workdir)
