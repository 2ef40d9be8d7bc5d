"""The job templates give `launch.train` only flags that it has, and a failure to join a job is explained."""

import pathlib
import re
from unittest import mock

import jax
import pytest

from launch import train

TEMPLATES = pathlib.Path(train.__file__).with_name("cloud")


@pytest.mark.parametrize("name", ["Dockerfile", "job.yaml", "slurm.sh", "tpu_vm.sh"])
def test_template_uses_existing_flags_and_states_that_it_is_untested(name):
    text = (TEMPLATES / name).read_text()
    commands = re.findall(r"launch\.train((?:(?: |\n +- )--\w+=\S+)+)", text)
    used_flags = set(re.findall(r"--(\w+)=", " ".join(commands)))
    assert used_flags and used_flags <= set(train.OPTIONS)
    assert re.search(r"# A template: .*never .*run", text)


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (ValueError("coordinator_address should be defined."), 2, "Kubernetes needs jax[k8s]"),
        (jax.errors.JaxRuntimeError("NOT_FOUND: Cannot open mTLS private key"), 1, "=auto: NOT_FOUND: Cannot open"),
    ],
)
def test_a_failure_to_join_a_job_is_an_error_message(launch, monkeypatch, error, status, message):
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock(side_effect=error))
    assert message in launch("predict", "--model=rule", "--coordinator=auto", status=status)
