"""The optimizer step on a toy model: padding, dropout, parameter groups and frozen parameters."""

import jax
import numpy as np
import optax
import pytest
from etils import epath
from msgspec.structs import replace

from gsat_jax.models.base import TrainingConfig
from gsat_jax.runtime.randomness import create_key
from gsat_jax.training.batching import Batch
from gsat_jax.training.checkpoints import Checkpoint, Progress, load_checkpoint, save_checkpoint
from gsat_jax.training.step import init_train_state, train_step
from gsat_jax.training.step_executor import StepExecutor, create_training_mesh

CONFIG = TrainingConfig(decay=False, learning_rate=0.1, weight_decay=0.3)
PARTLY_FROZEN = {"encoder": {"kernel": 0.0, "bias": 0.25}, "head": 1.0}


class LinearModel:
    """The loss is the example times the sum of all parameters, plus a random draw that stands for dropout."""

    def __init__(self, scales=1.0):
        self.scales = scales

    def init_params(self, key):
        encoder = {"kernel": np.float32([[0.1, -0.0], [0.3, 0.4]]), "bias": np.ones(2, np.float32)}
        return {"encoder": encoder, "head": np.ones((), np.float32)}

    def get_learning_rate_scales(self, params):
        return self.scales

    def compute_loss(self, params, batch, key):
        return optax.tree.sum(params) * batch + jax.random.uniform(key)


MODEL = LinearModel()


def run_step(model, examples, weights=(1, 1), state=None):
    state = state or init_train_state(model, create_key(0))
    batch = Batch(np.float32(examples), np.float32(weights))
    return jax.device_get(train_step(model, CONFIG, state, batch, np.float32(0), create_key(0)))


def test_padding_examples_affect_neither_the_loss_nor_the_update():
    first, second = (run_step(MODEL, [2, padding], [1, 0]) for padding in (2, -100))
    assert first.loss == second.loss and first.params["head"] == second.params["head"] < 1


def test_each_step_has_its_own_dropout_key():
    first = run_step(MODEL, [0, 0], [1, 0])
    second = run_step(MODEL, [0, 0], [1, 0], first)
    assert second.loss - first.loss != pytest.approx(first.loss, abs=1e-3)


@pytest.mark.parametrize(
    ("scales", "labels"),
    [
        (1.0, {"encoder": "full", "head": "full"}),
        ({"encoder": 0.25, "head": 1.0}, {"encoder": "quarter", "head": "full"}),
        (PARTLY_FROZEN, {"encoder": {"kernel": "frozen", "bias": "quarter"}, "head": "full"}),
    ],
)
def test_each_group_follows_optax_adamw_at_its_own_rate(scales, labels):
    model, state = LinearModel(scales), None
    expected = model.init_params(None)
    groups = {name: optax.adamw(rate, weight_decay=0.3) for name, rate in {"full": 0.1, "quarter": 0.025}.items()}
    optimizer = optax.chain(  # frozen parameters do not count in the norm
        optax.partition({**dict.fromkeys(groups, optax.identity()), "frozen": optax.set_to_zero()}, labels),
        optax.clip_by_global_norm(5.0),
        optax.partition({**groups, "frozen": optax.set_to_zero()}, labels),
    )
    optimizer_state = optimizer.init(expected)
    for gradient in 1.0, 40.0, -0.5:  # the second is clipped
        state = run_step(model, [gradient, gradient], state=state)
        updates, optimizer_state = optimizer.update(optax.tree.full_like(expected, gradient), optimizer_state, expected)
        expected = optax.apply_updates(expected, updates)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), state.params, expected)


def test_a_frozen_parameter_has_no_moments_and_stays_bit_identical_through_a_checkpoint(tmp_path):
    model, directory = LinearModel(PARTLY_FROZEN), epath.Path(tmp_path)
    initial, state = jax.device_get(init_train_state(model, create_key(0))), run_step(model, [3, 4])
    save_checkpoint(Checkpoint(state, state.params, Progress()), directory)
    restored = load_checkpoint(directory / "1", Checkpoint(initial, initial.params, Progress())).state
    jax.tree.map(np.testing.assert_array_equal, restored, state)
    state = run_step(model, [3, 4], state=restored)
    assert state.params["encoder"]["kernel"].tobytes() == initial.params["encoder"]["kernel"].tobytes()
    assert state.mu["encoder"]["kernel"] is None and state.nu["encoder"]["kernel"] is None
    assert state.mu["encoder"]["bias"].all() and state.nu["head"]


@pytest.mark.parametrize("steps_at_once", [1, 2])
def test_the_executor_matches_train_step_with_a_separate_or_a_fused_optimizer(steps_at_once):
    model, config = LinearModel(PARTLY_FROZEN), replace(CONFIG, batch_size=2, steps_at_once=steps_at_once)
    state = jax.device_get(init_train_state(model, create_key(0)))
    executor = StepExecutor(model, config, create_training_mesh(2), state, create_key(0))
    executor.start_compilation(np.float32(0))
    batches = Batch(np.float32([[0.3, 0.4]] * steps_at_once), np.ones((steps_at_once, 2), np.float32))
    state, expected = executor.replicate_arrays(state), None
    for _ in range(2):
        state = executor.dispatch_steps(state, batches, np.zeros(1))
        expected = run_step(model, [0.3, 0.4], state=expected)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-5), state, expected)
