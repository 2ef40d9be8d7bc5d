"""Training in subprocesses: killed and resumed, on several devices, and as a multi-process job on loopback."""

import contextlib
import json
import os
import pathlib
import random
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import safetensors.numpy

from gsat_jax.training.checkpoints import find_latest_checkpoint

pytestmark = pytest.mark.slow

ROOT = pathlib.Path(__file__).parents[2]
TINY_MODEL_FLAGS = ["--embedding_dim=8", "--hidden_dim=8", "--scorer_dim=8", "--spelling_dim=16", "--batch_size=16"]
TRACKERS = ("gsat", "candidates")
TIMEOUT_SECONDS = 900  # only a hung process reaches it

# Trains with continuous saving, and sends itself a signal `delay` seconds after `step`. It never finishes.
SELF_SIGNALING_SCRIPT = """
import os, runpy, sys, threading, time
import orbax.checkpoint, tensorboardX
from gsat_jax.training import async_checkpointing, workdir

step, delay, signal_number = (float(sys.argv.pop(1)) for _ in range(3))
timer = threading.Timer(delay, os.kill, (os.getpid(), int(signal_number)))
set_latest = async_checkpointing.AsyncCheckpointer.set_latest

def set_latest_and_start_timer(self, checkpoint):
    set_latest(self, checkpoint)
    if int(checkpoint.state.step) >= step and not timer.ident:
        print(int(checkpoint.state.step), flush=True)
        timer.start()
    time.sleep(0.03)

async_checkpointing.AsyncCheckpointer.set_latest = set_latest_and_start_timer
async_checkpointing.SAVE_INTERVAL_SECONDS = 0.001
workdir.Workdir.write_result = lambda *_: time.sleep(3600)
runpy.run_module("launch.train", run_name="__main__")
"""


@contextlib.contextmanager
def start_process(*arguments, devices=1):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], cwd=ROOT, env=os.environ | settings, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_exit(process, status=0):
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == status, stderr
    return stdout


def run_command(name, *arguments, devices=1):
    with start_process("-m", f"launch.{name}", *arguments, devices=devices) as process:
        return wait_for_exit(process)


def run_for_each_tracker(function):
    with ThreadPoolExecutor() as pool:
        list(pool.map(function, TRACKERS))


def build_job_flags():
    """Returns the flags of each of two processes, with an unused port."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return [[f"--coordinator=127.0.0.1:{port}", "--num_processes=2", f"--process_id={index}"] for index in (0, 1)]


def run_two_process_job(name, *arguments):
    first_flags, second_flags = build_job_flags()
    command = ("-m", f"launch.{name}", *arguments)
    with start_process(*command, *first_flags) as first, start_process(*command, *second_flags) as second:
        stdout, second_stdout = wait_for_exit(first), wait_for_exit(second)
    assert not second_stdout
    return stdout


def read_metrics(workdir):
    return [json.loads(line) | {"seconds": 0} for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def get_saved_step(workdir):
    last = find_latest_checkpoint(workdir / "checkpoints")
    return int(last.name) if last else 0


def assert_runs_close(workdir, other):
    """Compares two runs up to rounding error, which grows because Adam normalizes gradients that are only noise."""
    for line, expected in zip(read_metrics(workdir), read_metrics(other), strict=True):
        assert line["loss"] == pytest.approx(expected["loss"], rel=2e-4 if line["epoch"] == 1 else 3e-2)
        assert all(line[name] == expected[name] for name in ("step", "epoch", "dialogues", "turns"))


def get_flagfile_flag(workdir):
    return f"--flagfile={workdir}/run.flags"


@pytest.fixture(scope="module")
def reference_runs(toy_data, toy_flags, tmp_path_factory):
    """An uninterrupted run of each tracker on one device."""
    candidates = [
        f"--data={toy_data}",
        *TINY_MODEL_FLAGS,
        "--tracker=candidates",
        "--invent_rate=0",
        "--babble_rate=0",
        "--template_rate=0",
    ]
    directory = tmp_path_factory.mktemp("uninterrupted")
    (directory / "words.txt").write_text("thai 1 0\ngreek 0 1\nnorth -1 1\n")
    # G-SAT covers templates and the loop over steps, and the candidate-set tracker the separate optimizer program.
    flags = {
        "gsat": [*toy_flags, f"--vectors={directory}/words.txt", "--steps_at_once=2", "--template_rate=0.03"],
        "candidates": candidates,
    }
    run_for_each_tracker(lambda name: run_command("train", *flags[name], "--epochs=8", f"--workdir={directory / name}"))
    return {name: directory / name for name in TRACKERS}


def for_both_trackers(test):
    """Calls `test` concurrently for each tracker, with its reference run and an empty directory."""

    def run_test(reference_runs, toy_data, tmp_path_factory):
        directories = {name: tmp_path_factory.mktemp(name) for name in TRACKERS}
        run_for_each_tracker(lambda name: test(reference_runs[name], toy_data, directories[name]))

    return run_test


@for_both_trackers
def test_killed_at_five_random_times_a_run_ends_with_the_same_weights(reference, toy_data, tmp_path):
    rng, saved_steps = random.Random(reference.name), []
    epoch_end_steps = [line["step"] for line in read_metrics(reference)]
    for count, step in enumerate(sorted(rng.sample(range(epoch_end_steps[-1]), 5))):
        signal_number = signal.SIGKILL if count % 3 else signal.SIGTERM
        script_arguments = (step, rng.uniform(0, 0.3), int(signal_number))
        flags = (get_flagfile_flag(reference), f"--workdir={tmp_path}", f"--worker_count={(count + 1) % 3}")
        with start_process("-c", SELF_SIGNALING_SCRIPT, *script_arguments, *flags) as process:
            signaled_step = int(wait_for_exit(process, 143 if signal_number == signal.SIGTERM else -signal_number))
        saved_steps.append(get_saved_step(tmp_path))
        assert signal_number == signal.SIGKILL or saved_steps[-1] >= signaled_step
    assert saved_steps == sorted(saved_steps) and set(saved_steps) - {0, *epoch_end_steps}
    run_command("train", get_flagfile_flag(reference), f"--workdir={tmp_path}")
    for name in ("model/weights.safetensors", "model/model.json", "result.json"):
        assert (tmp_path / name).read_bytes() == (reference / name).read_bytes()
    assert read_metrics(tmp_path) == read_metrics(reference) and len(list(tmp_path.glob("checkpoints/*"))) == 1


@for_both_trackers
def test_eight_devices_resume_from_one_devices_checkpoint_to_the_same_loss(reference, toy_data, tmp_path):
    with start_process(
        "-c", SELF_SIGNALING_SCRIPT, 2, 0, int(signal.SIGTERM), get_flagfile_flag(reference), f"--workdir={tmp_path}"
    ) as process:
        wait_for_exit(process, 143)
    assert 0 < get_saved_step(tmp_path) < get_saved_step(reference) / 2
    run_command("train", get_flagfile_flag(reference), f"--workdir={tmp_path}", devices=8)
    assert_runs_close(tmp_path, reference)


def test_two_processes_end_when_one_is_killed_and_resume_to_the_same_loss(reference_runs, tmp_path):
    flags, (first_flags, second_flags) = (
        (get_flagfile_flag(reference_runs["gsat"]), f"--workdir={tmp_path}", "--worker_count=2"),
        build_job_flags(),
    )
    with (
        start_process("-m", "launch.train", *flags, *first_flags) as first,
        start_process("-c", SELF_SIGNALING_SCRIPT, 30, 0, int(signal.SIGKILL), *flags, *second_flags) as second,
    ):
        wait_for_exit(second, -signal.SIGKILL)
        wait_for_exit(first, 1)
    assert 0 < get_saved_step(tmp_path) < get_saved_step(reference_runs["gsat"])
    assert json.loads(run_two_process_job("train", *flags)) == json.loads((tmp_path / "result.json").read_text())
    assert_runs_close(tmp_path, reference_runs["gsat"])


def parse_states(stdout):
    return jax.tree.flatten([json.loads(line) for line in stdout.splitlines()])


@for_both_trackers
def test_three_devices_predict_as_one_does(reference, toy_data, tmp_path):
    (tmp_path / "many.jsonl").write_text(5 * (toy_data / "train.jsonl").read_text())
    flags = (f"--model={reference}/model", f"--input={tmp_path}/many.jsonl")
    (actual, structure), (expected, expected_structure) = (
        parse_states(run_command("predict", *flags, devices=count)) for count in (3, 1)
    )
    assert structure == expected_structure and actual == pytest.approx(expected, abs=1e-4)


def test_two_processes_score_and_predict_each_dialogue_once(reference_runs, toy_data, tmp_path):
    model = f"--model={reference_runs['gsat']}/model"
    metrics, expected = (
        json.loads(run_two_process_job("evaluate", model, f"--data={toy_data}", "--split=dev")),
        reference_runs["gsat"],
    )
    for name in ("turns", "dialogues", "joint_goal", "brier_score"):
        assert metrics[name] == pytest.approx(json.loads((expected / "result.json").read_text())[name], rel=1e-4)
    lines = 18 * (toy_data / "train.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "many.jsonl").write_text("".join(lines[:-1]))  # an odd number, and more than one exchange holds
    run_two_process_job("predict", model, f"--input={tmp_path}/many.jsonl", f"--output={tmp_path}/out.jsonl")
    actual, structure = parse_states((tmp_path / "out.jsonl").read_text())
    expected, expected_structure = parse_states(run_command("predict", model, f"--input={tmp_path}/many.jsonl"))
    assert structure == expected_structure and actual == pytest.approx(expected, abs=1e-4)


def test_a_sweep_gives_each_device_a_seed(reference_runs, tmp_path):
    summary = json.loads(
        run_command("sweep", get_flagfile_flag(reference_runs["gsat"]), "--seeds=3", f"--workdir={tmp_path}", devices=2)
    )
    assert list(summary["joint_goal"]["seeds"]) == ["0", "1", "2"]
    first, second, reference = (
        safetensors.numpy.load_file(workdir / "model/weights.safetensors")["encoder/lstm/recurrent"]
        for workdir in (tmp_path / "seed_0", tmp_path / "seed_1", reference_runs["gsat"])
    )
    assert np.array_equal(first, reference) and not np.allclose(second, reference)
