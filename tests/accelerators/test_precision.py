"""The matmul precision of every tracker's serving and training programs, lowered for a TPU."""

import re

import jax
import pytest

from gsat_jax import State, Tracker, Turn
from gsat_jax.kernels.dispatch import override_platform


def list_matmul_precisions(stablehlo):
    """Returns, for each float32 matrix product in `stablehlo`, whether it is at full precision."""
    return ["HIGHEST" in line for line in re.findall(r"stablehlo\.dot_general.*xf32>, tensor", stablehlo)]


@pytest.mark.slow
def test_both_steps_lower_for_a_tpu(launch, any_model, tmp_path):
    launch("profile", f"--model={any_model}", "--target=tpu", f"--output={tmp_path}")
    assert set(list_matmul_precisions((tmp_path / "update.stablehlo").read_text())) == {True}
    assert set(list_matmul_precisions((tmp_path / "train.stablehlo").read_text())) == {False}
    assert not list(tmp_path.glob("*.hlo"))


@pytest.mark.slow
def test_every_serving_program_uses_full_precision_matmuls(any_model, tmp_path, monkeypatch):
    turn = Turn("some thai food")
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")  # for `track`'s threads
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        with override_platform("tpu"):  # no program is cached for this platform yet
            tracker = Tracker.load(any_model)
            tracker.step(State(), turn)
            tracker.attention(State(), turn)
            list(tracker.track([[turn]] * 300))
    finally:
        jax.config.update("jax_dump_ir_to", "")
    assert {is_full for file in tmp_path.iterdir() for is_full in list_matmul_precisions(file.read_text())} == {True}
    assert jax.config.jax_default_matmul_precision is None
