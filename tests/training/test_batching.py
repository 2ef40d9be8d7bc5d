"""The order of an epoch, resuming within it, and featurizing it in worker processes."""

import functools
import os
import signal
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from gsat_jax.errors import InputError
from gsat_jax.kernels.dispatch import override_platform, select_worker_count
from gsat_jax.training.batching import Epoch, EpochPosition
from gsat_jax.training.prefetch import featurize_examples, start_workers

# The features repeat the example a random number of times, which gives three shapes, and end in a random float.
MODEL = types.SimpleNamespace(
    featurize_example=lambda example, rng: np.array([example] * rng.integers(1, 4) + [rng.random()])
)


FEATURIZE = functools.partial(featurize_examples, MODEL, range(101))
SIGNALED_PARENT_SCRIPT = """
import os, signal, types
from concurrent.futures import ThreadPoolExecutor
from gsat_jax.training.prefetch import start_workers
from launch.common.experiment import _save_and_exit_on_signals

(idle_pool := ThreadPoolExecutor(1)).submit(int).result()
model = types.SimpleNamespace(featurize_example=lambda *_: 0)
with _save_and_exit_on_signals(), start_workers(model, range(10**9), 3) as featurize:
    for index, _ in enumerate(featurize(0, range(10**9))):
        if index == 500:
            {statement}
"""


def list_step_groups(steps_per_group, start, featurize=FEATURIZE, example_count=101):
    return list(
        Epoch(featurize, example_count, 4, steps_per_group, np.random.default_rng(0)).iterate_step_groups(start)
    )


@pytest.mark.parametrize("steps_per_group", [1, 3])
def test_an_epoch_has_each_example_once_and_resumes_from_any_position(steps_per_group):
    groups = list_step_groups(steps_per_group, EpochPosition())
    examples = np.concatenate([batches.examples[batches.weights > 0][:, 0] for batches, _, _ in groups])
    assert sorted(examples) == list(range(101)) and max(len(group.batch_sizes) for group in groups) == steps_per_group
    expected_counts = np.cumsum([sum(group.batch_sizes) for group in groups]).tolist()
    assert [group.end_position.trained_count for group in groups] == expected_counts
    for next_index, (batches, batch_sizes, end_position) in enumerate(groups, start=1):
        assert batches.weights.sum(axis=1).tolist() == batch_sizes + [0] * (steps_per_group - len(batch_sizes))
        np.testing.assert_equal(list_step_groups(steps_per_group, end_position), groups[next_index:])


def test_an_epoch_resumes_while_it_regroups_more_pending_examples_than_fit_a_batch():
    order = np.random.default_rng(0).permutation(101).tolist()
    groups = list_step_groups(1, EpochPosition(30, tuple(order[:30])))
    for next_index, group in enumerate(groups, start=1):
        np.testing.assert_equal(list_step_groups(1, group.end_position), groups[next_index:])
    assert groups[0].end_position.read_count == 30 and groups[0].end_position.trained_count == 4


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [1, 3])
def test_workers_give_the_same_groups_from_any_position(worker_count):
    expected = list_step_groups(2, EpochPosition(), functools.partial(featurize_examples, MODEL, range(500)), 500)
    with start_workers(MODEL, range(500), worker_count) as featurize:
        np.testing.assert_equal(list_step_groups(2, EpochPosition(), featurize, 500), expected)
        np.testing.assert_equal(list_step_groups(2, expected[9].end_position, featurize, 500), expected[10:])


@pytest.mark.slow
def test_workers_exit_with_the_context():
    with start_workers(types.SimpleNamespace(featurize_example=lambda *_: os.getpid()), range(99), 2) as featurize:
        pids = set(featurize(0, range(99)))
    assert len(pids - {os.getpid()}) == 2 and not any(map(psutil.pid_exists, pids))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("featurize_example", "error_type", "message"),
    [
        (lambda example, _: 1 / (example - 70), ZeroDivisionError, "In a featurization worker"),
        (lambda *_: os.kill(os.getpid(), signal.SIGKILL), ChildProcessError, "exited with code -9"),
    ],
)
def test_a_worker_failure_raises_in_the_parent(featurize_example, error_type, message):
    model = types.SimpleNamespace(featurize_example=featurize_example)
    with pytest.raises(error_type, match=message), start_workers(model, range(500), 2) as featurize:
        list(featurize(0, range(500)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "status", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL, ""),
        ("os.killpg(0, signal.SIGTERM)", 143, "Stopped by SIGTERM. The same command resumes the run."),
    ],
)
def test_workers_exit_silently_with_a_signaled_parent(statement, status, message):
    command = [sys.executable, "-c", SIGNALED_PARENT_SCRIPT.format(statement=statement)]
    # The workers inherit stderr, so `run` returns only when all of them have exited.
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, start_new_session=True)
    assert (result.returncode, result.stderr.strip()) == (status, message)


def test_only_the_main_thread_forks_workers():
    def get_featurizing_pid(worker_count):
        model = types.SimpleNamespace(featurize_example=lambda *_: os.getpid())
        with override_platform("gpu"), start_workers(model, [0], worker_count) as featurize:
            return next(featurize(0, [0]))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_featurizing_pid, None).result() == os.getpid()
        with pytest.raises(InputError, match="--worker_count=2 requires"):
            pool.submit(get_featurizing_pid, 2).result()


@pytest.mark.parametrize(("platform", "expected"), [("cpu", [0, 0, 4, 16]), ("gpu", [0, 2, 14, 16])])
def test_the_default_worker_count_leaves_cores_for_the_steps(platform, expected):
    with override_platform(platform):
        assert list(map(select_worker_count, [1, 4, 16, 200])) == expected
