"""No command loses a user's file, replaces one of its inputs or reports a failed write as success."""

import json
import os
import resource
import shutil
import stat
import subprocess
import sys

import pytest
from etils import epath
from tensorboardX.proto.event_pb2 import Event, SessionLog

from gsat_jax.training import loop
from gsat_jax.training.workdir import read_finished_result


@pytest.fixture
def project(toy_run, toy_data, tmp_path, monkeypatch):
    """The working directory, with a copy of a finished run and its data."""
    shutil.copytree(toy_run, tmp_path / "run")
    shutil.copytree(toy_data, tmp_path / "data")
    shutil.copy(toy_data / "schema.json", tmp_path)
    (tmp_path / "own.flags").write_text("--model=run/model\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


MODEL_INPUTS = ["run/model/model.json", "run/model/weights.safetensors", "own.flags"]
SCORING_INPUTS = [*MODEL_INPUTS, "schema.json", "data/test.jsonl"]
COMMANDS = {
    "predict": (["--schema=schema.json", "--input=data/test.jsonl", "--output=out"], "out", SCORING_INPUTS),
    "evaluate": (
        ["--schema=schema.json", "--data=data", "--report=out.html"],
        "out.html",
        [*SCORING_INPUTS, "data/schema.json", "run/metrics.jsonl"],
    ),
    "profile": (["--output=."], "update.hlo", MODEL_INPUTS),
}


@pytest.mark.parametrize("create_link", [os.symlink, os.link])
@pytest.mark.parametrize("name", COMMANDS)
def test_no_output_replaces_an_input(launch, project, name, create_link):
    flags, output, inputs = COMMANDS[name]
    for path in inputs:
        expected = (project / path).read_bytes()
        create_link(path, output)
        assert "would replace the input" in launch(name, "--flagfile=own.flags", *flags, status=2)
        assert (project / path).read_bytes() == expected
        (project / output).unlink()


def test_predict_does_not_replace_stdin_but_may_write_beside_the_model(launch, project, monkeypatch):
    with (project / "data/test.jsonl").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert "the input stdin" in launch("predict", "--model=rule", "--output=data/test.jsonl", status=2)
    (output := project / "run/model/states.jsonl").touch(0o600)
    launch("predict", "--model=run/model", "--input=data/test.jsonl", f"--output={output}")
    assert output.read_text() and stat.S_IMODE(output.stat().st_mode) == 0o600


def test_training_does_not_replace_its_schema(launch, toy_flags, project):
    (project / "run/result.json").unlink()
    (project / "data/schema.json").unlink()
    (project / "data/schema.json").symlink_to(project / "run/model/schema.json")
    assert "would replace the input" in launch("train", *toy_flags, "--data=data", "--workdir=run", status=2)


@pytest.mark.parametrize("name", ["model/notes", "checkpoints/1/notes", ".owner", ".lock", "run.json"])
def test_a_new_run_rejects_a_directory_whose_files_it_would_replace(launch, toy_flags, tmp_path, name):
    (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text('{"format": 1}')
    assert "new or empty --workdir" in launch("train", *toy_flags, f"--workdir={tmp_path}", status=2)
    assert path.read_text() == '{"format": 1}'


def test_a_new_run_accepts_a_mount_point_and_the_hidden_files_of_a_deleted_run(toy_run, tmp_path):
    (tmp_path / "lost+found").mkdir()
    for path in toy_run.glob(".*"):
        shutil.copy(path, tmp_path)
    assert read_finished_result(epath.Path(tmp_path), {}) is None


def test_resuming_keeps_user_files_and_modes(launch, toy_flags, project, monkeypatch):
    run = project / "run"
    (run / "result.json").unlink()
    names = [
        ".env.old",
        ".notes.draft",
        ".model.7.old/notes",
        "model/README",
        "checkpoints/2024/notes",
        "checkpoints/7",
    ]
    for name in names:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("kept")
    modes = {path: 0o700 if path.is_dir() else 0o600 for path in run.rglob("*")}
    for path, mode in modes.items():
        path.chmod(mode)
    monkeypatch.chdir(run / "model")
    launch("train", *toy_flags, "--workdir=..")
    assert all((run / name).read_text() == "kept" for name in names)
    assert {path: stat.S_IMODE(path.stat().st_mode) for path in modes} == modes


def test_a_finished_run_with_truncated_weights_fails_and_can_be_repaired(launch, toy_flags, project):
    expected = (weights := project / "run/model/weights.safetensors").read_bytes()
    weights.write_bytes(expected[:100])
    assert "weights.safetensors" in launch("train", *toy_flags, "--workdir=run", status=2)
    (project / "run/model").rename(project / "damaged")
    launch("train", *toy_flags, "--workdir=run")
    assert weights.read_bytes() == expected


def test_run_flags_has_the_resolved_epoch_count_and_both_forms_resume(launch, toy_flags, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_compute_default_epoch_count", lambda *_, **__: 2)
    original, recorded = [*toy_flags, "--epochs=0"], [f"--flagfile={tmp_path}/run.flags"]
    expected = launch("train", *original, f"--workdir={tmp_path}")
    for flags in recorded, original:
        (tmp_path / "result.json").unlink()
        assert launch("train", *flags, f"--workdir={tmp_path}") == expected
        assert "--epochs=2" in (tmp_path / "run.flags").read_text().splitlines()
    assert "epochs is 0 there, 3 now" in launch("train", *recorded, "--epochs=3", f"--workdir={tmp_path}", status=2)


def test_the_event_files_hold_the_loss_curve(toy_run):
    events = []
    for path in sorted(toy_run.glob("tensorboard/events.out.tfevents.*")):
        records = path.read_bytes()
        while records:  # each is a length, its CRC, an event and its CRC
            end = 12 + int.from_bytes(records[:8], "little")
            events.append(Event.FromString(records[12:end]))
            records = records[end + 4 :]
    losses = {
        event.step: value.simple_value for event in events for value in event.summary.value if value.tag == "loss"
    }
    lines = map(json.loads, (toy_run / "metrics.jsonl").read_text().splitlines())
    assert losses == pytest.approx({line["step"]: line["loss"] for line in lines})
    assert events[1].session_log.status == SessionLog.START


@pytest.mark.slow
def test_a_failed_checkpoint_write_ends_with_one_message(launch, toy_run, toy_flags, tmp_path):
    limit = (toy_run / "model/weights.safetensors").stat().st_size + 1024  # a checkpoint is several times larger
    flags = [*toy_flags, "--epochs=1", f"--workdir={tmp_path}"]
    script = (
        f"import resource, runpy; resource.setrlimit({resource.RLIMIT_FSIZE}, ({limit}, {limit}));"
        "runpy.run_module('launch.train', {}, '__main__')"
    )
    process = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, text=True)
    assert process.returncode == 1 and "Traceback" not in process.stderr and "absl" not in process.stderr
    assert f"File too large: '{tmp_path}/checkpoints/" in process.stderr.splitlines()[-1]
    assert json.loads(launch("train", *flags))["split"] == "dev"
