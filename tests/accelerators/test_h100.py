"""What the programs compile to for an H100. `make test-h100` installs the compiler; no GPU is needed."""

import importlib.util
import re

import jax
import numpy as np
import pytest

from gsat_jax import State, Turn
from gsat_jax.kernels.dispatch import override_platform
from gsat_jax.models.gsat.serving import MAX_KERNEL_HIDDEN_DIM, MAX_KERNEL_OUTPUTS, MAX_KERNEL_TOKENS
from gsat_jax.models.serialization import load_model, save_model
from gsat_jax.profiling.hlo import parse_kernels
from gsat_jax.profiling.targets import compile_for_target

pytestmark = [
    pytest.mark.slow,
    pytest.mark.h100,
    pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="run `make test-h100`"),
]
MOSAIC = 'custom_call_target="mosaic_gpu'


def build_programs(trained, user="a turn"):
    with override_platform("gpu"):
        return trained.model.build_predictor(trained.params, trained.temperature).get_programs(State(), Turn(user))


def compile_to_hlo(program, batch_size=None, **options):
    function, [arguments] = program.function, program.calls()
    if batch_size:
        weights, *inputs = arguments
        function = jax.jit(jax.vmap(function.__wrapped__, in_axes=(None, 0, 0)))
        arguments = weights, *jax.tree.map(lambda leaf: np.stack([leaf] * batch_size), inputs)
    return compile_for_target("h100", function, arguments, **options).hlo


@pytest.mark.parametrize("batch_size", [None, 50])
def test_decoder_kernel_count_is_independent_of_the_slot_count(build_gsat, batch_size):
    xla_launch_counts = []
    for slot_count in (4, 30, 300):  # the requests count as one
        programs = build_programs(build_gsat([91, *(3 + index % 30 for index in range(slot_count - 2))], hidden_dim=64))
        hlo = compile_to_hlo(programs["decoder_fused"], batch_size)
        assert [kernel.launches for kernel in parse_kernels(hlo)] == [1] and MOSAIC in hlo
        xla_launch_counts.append(
            sum(kernel.launches for kernel in parse_kernels(compile_to_hlo(programs["decoder_xla"], batch_size)))
        )
    assert max(xla_launch_counts) == xla_launch_counts[0] <= (4 if batch_size else 1), xla_launch_counts


def test_fused_decoder_is_one_kernel_at_its_limits_and_with_mixed_slot_widths(build_gsat):
    trained = build_gsat([2, 200, 400, MAX_KERNEL_OUTPUTS - 5], hidden_dim=MAX_KERNEL_HIDDEN_DIM)
    hlo = compile_to_hlo(build_programs(trained, "word " * (MAX_KERNEL_TOKENS - 4))["decoder_fused"])
    assert len(parse_kernels(hlo)) == 1 and MOSAIC in hlo
    assert "decoder_fused" not in build_programs(trained, "word " * MAX_KERNEL_TOKENS)


@pytest.mark.parametrize("decoder", ["xla", "fused"])
def test_short_turn_has_no_loop_and_is_one_cuda_graph(build_gsat, monkeypatch, tmp_path, decoder):
    monkeypatch.setenv("GSAT_JAX_DECODER", decoder)
    hlo = compile_to_hlo(build_programs(build_gsat([91, 5, 3], hidden_dim=64))["update"], xla_dump_to=str(tmp_path))
    update_kernels = parse_kernels(hlo)
    assert " while(" not in hlo and (MOSAIC in hlo) == (decoder == "fused")
    assert len(update_kernels) <= 20 + 12 and [kernel.stage for kernel in update_kernels].count("decode") == 1
    [thunks] = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    assert re.findall(r"^\d+: (\w+)", thunks.read_text(), re.MULTILINE) == ["kCommandBuffer"]


def test_every_tracker_serves_at_full_precision(any_model):
    hlo = compile_to_hlo(build_programs(load_model(any_model))["update"])
    products = re.findall(r"= f32\S* dot\(.*|.*lhs_contracting_dimensions.*", hlo)
    assert products and all("highest" in product.lower() for product in products) and "tf32" not in hlo.lower()


def test_profile_command_writes_both_decoders_and_the_training_step(launch, build_gsat, tmp_path):
    save_model(build_gsat([5, 3]), tmp_path / "model")
    stdout = launch("profile", f"--model={tmp_path}/model", "--target=h100", f"--output={tmp_path}/out")
    counts = {file.stem: len(parse_kernels(file.read_text())) for file in (tmp_path / "out").glob("*.hlo")}
    assert counts["train"] > counts["update"] > counts["decoder_xla"] >= counts["decoder_fused"] == 1
    assert "encode, backward" in stdout and "µs" not in stdout
