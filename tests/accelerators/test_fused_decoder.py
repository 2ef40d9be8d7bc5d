"""The fused decoder against XLA: on an H100 if there is one, and else in Pallas's interpreter."""

import contextlib

import jax
import msgspec
import numpy as np
import pytest

from gsat_jax import Act, InputError, State, Tracker, Turn
from gsat_jax.kernels.dispatch import is_hopper, override_platform, use_full_precision
from gsat_jax.models.gsat import serving as serving_module
from gsat_jax.models.gsat.decoder import EncodedTurn
from gsat_jax.models.gsat.serving import (
    MAX_KERNEL_HIDDEN_DIM,
    MAX_KERNEL_OUTPUTS,
    MAX_KERNEL_TOKENS,
    get_unsupported_reason,
    is_kernel_selected,
)

TURN = Turn("value 3 or value 70, and their phone", system_acts=(Act("request", "slot 1"), Act("request", "phone")))


@pytest.fixture
def kernel_context(monkeypatch):
    from jax._src.pallas.mosaic_gpu.interpret.params import force_gpu_interpret_mode

    if is_hopper():
        return contextlib.nullcontext
    monkeypatch.setattr(serving_module, "is_hopper", lambda: True)
    return force_gpu_interpret_mode


def decode_probabilities(serving, trained, turns, match_logits):
    """Returns the probability of each unpadded output, for each of `turns`."""
    output_indices = np.flatnonzero(serving.layout.valid)
    padded_logits = np.zeros((len(match_logits), len(serving.layout.names)), np.float32)
    padded_logits[:, output_indices] = match_logits

    @jax.jit
    @use_full_precision()
    def decode_turns(params):
        _, weights = serving.network.prepare_weights(params, trained.temperature, None)
        return jax.vmap(lambda turn, logits: serving.decode_turn(weights, serving.pad_turn(turn), logits))(
            turns, padded_logits
        )

    return np.asarray(decode_turns(trained.params))[:, output_indices]


@pytest.mark.parametrize(
    ("widths", "hidden_dim", "token_count"),
    [
        ((2, 70), 32, 20),
        pytest.param((91, 1, 130, 61, 62), 64, 48, marks=pytest.mark.slow),
        pytest.param((MAX_KERNEL_OUTPUTS - 3, 5), MAX_KERNEL_HIDDEN_DIM, MAX_KERNEL_TOKENS, marks=pytest.mark.slow),
    ],
)
def test_kernel_agrees_with_xla_on_ragged_slots_and_turns(build_gsat, kernel_context, widths, hidden_dim, token_count):
    trained, rng = build_gsat(widths, hidden_dim), np.random.default_rng(1)
    model, mask = trained.model, np.arange(token_count) < np.array([[4], [token_count]])
    turns = EncodedTurn(
        *(rng.normal(0, 0.5, (2, *size, 2 * hidden_dim)).astype("f") for size in ((token_count,), ())), mask
    )
    match_logits = rng.normal(size=(2, model.output_layout.valid.sum()))
    expected = decode_probabilities(model.serving, trained, turns, match_logits)
    with kernel_context():
        np.testing.assert_allclose(
            decode_probabilities(model.serving.fused, trained, turns, match_logits), expected, atol=1e-5
        )
    assert ((expected > 0.01) & (expected < 0.99)).sum() > 2 * len(widths)


def build_tracker(trained):
    return Tracker(trained.model.build_predictor(trained.params, trained.temperature), trained.model.schema)


@pytest.mark.slow
def test_environment_variable_selects_the_kernel_and_long_turns_fall_back_to_xla(
    build_gsat, kernel_context, assert_states_close, monkeypatch
):
    trained, turns = build_gsat((4, 80)), [TURN, msgspec.structs.replace(TURN, user="value 2 and " * MAX_KERNEL_TOKENS)]
    expected = [build_tracker(trained).step(State(), turn) for turn in turns]
    monkeypatch.setenv("GSAT_JAX_DECODER", "fused")
    with kernel_context():
        predictor = trained.model.build_predictor(trained.params, trained.temperature)
        for turn, state, is_fused in zip(turns, expected, (True, False), strict=True):
            assert_states_close(predictor.step(State(), turn), state)
            update = predictor.get_programs(State(), turn)["update"]
            assert ("fused_decoder" in str(update.function.trace(*update.calls()[0]).jaxpr)) == is_fused


@pytest.mark.parametrize(
    ("widths", "sizes", "reason"),
    [
        ((3,), {"decoder": "paper"}, "only the light decoder"),
        ((3,), {"hidden_dim": 48}, "a multiple of 32, up to 128"),
        ((3,), {"hidden_dim": 160}, "a multiple of 32, up to 128"),
        ((3, 1020), {}, "at most 1,019 values"),
        ((3, 1019), {}, "compute capability 9.0"),
    ],
)
def test_unsupported_model_falls_back_to_xla_with_a_warning(build_gsat, monkeypatch, widths, sizes, reason):
    model = build_gsat(widths, **sizes).model
    monkeypatch.setenv("GSAT_JAX_DECODER", "fused")
    with override_platform("tpu"), pytest.warns(UserWarning, match=reason):
        assert not is_kernel_selected(model.network)


def test_kernel_is_not_the_default_and_an_unknown_decoder_is_an_error(build_gsat, monkeypatch):
    trained = build_gsat((3,))
    monkeypatch.delenv("GSAT_JAX_DECODER", raising=False)
    with override_platform("gpu"):
        assert not get_unsupported_reason(trained.model.network)
        assert not is_kernel_selected(trained.model.network)
    monkeypatch.setenv("GSAT_JAX_DECODER", "fuse")
    with pytest.raises(InputError, match="xla or fused"):
        build_tracker(trained)
