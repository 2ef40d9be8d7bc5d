"""The code paths that `dispatch` selects for a GPU give the CPU's results. They run on a GPU if there is one."""

import jax
import numpy as np
import pytest

from gsat_jax import Act, State, Tracker, Turn
from gsat_jax.kernels.dispatch import override_platform, select_recurrence_options, use_full_precision
from gsat_jax.nn.lstm import run_bidirectional_lstm


@pytest.mark.parametrize("length", [5, pytest.param(70, marks=pytest.mark.slow)])
def test_unrolled_lstm_has_the_same_states_and_gradients(length):
    rng = np.random.default_rng(0)
    recurrent, gate_inputs = (rng.normal(size=shape).astype("f") for shape in ((2, 3, 12), (length, 24)))

    @jax.jit
    @jax.value_and_grad
    @use_full_precision()
    def compute_loss(inputs):
        mask, options = jax.numpy.arange(length) < length - 2, select_recurrence_options(length, skip_padding=False)
        return (run_bidirectional_lstm(*inputs, mask, options) ** 2).sum()

    with override_platform("cpu"), jax.default_device("cpu"):
        expected, cpu_jaxpr = (
            compute_loss((recurrent, gate_inputs)),
            str(compute_loss.trace((recurrent, gate_inputs)).jaxpr),
        )
    with override_platform("gpu"):
        assert str(compute_loss.trace((recurrent, gate_inputs)).jaxpr) != cpu_jaxpr
        jax.tree.map(
            lambda *pair: np.testing.assert_allclose(*pair, atol=1e-3), compute_loss((recurrent, gate_inputs)), expected
        )


@pytest.mark.slow
def test_tracker_gives_the_same_states(any_model, assert_states_close):
    turns = [Turn("some thai food", user_acts=(Act("inform", "food", "thai"),)), Turn("the north, and their phone")]
    with override_platform("cpu"), jax.default_device("cpu"):
        tracker = Tracker.load(any_model)
        expected = [first := tracker.step(State(), turns[0]), tracker.step(first, turns[1])]
    with override_platform("gpu"):
        tracker = Tracker.load(any_model)
        assert_states_close(tracker.step(first, turns[1]), expected[1])
        for states in tracker.track([turns] * 40):
            for state, expected_state in zip(states, expected, strict=True):
                assert_states_close(state, expected_state)
