"""One optimizer step as a pure function: AdamW with gradient clipping, parameter groups and frozen parameters."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from gsat_jax.models.base import Model, Params, TrainingConfig
from gsat_jax.training.batching import Batch

_WARMUP_FRACTION = 0.05  # of the run
_SCHEDULE_LENGTH = 1000  # optax schedules count steps, so `progress` is scaled to this many
_MAX_GRADIENT_NORM = 5.0


class TrainState(NamedTuple):
    """The arrays that a step updates. A checkpoint stores them under these field names.

    Attributes:
        params: All parameters, frozen or not.
        mu: Adam's first moments: a tree like `params`, with None for each frozen parameter.
        nu: Adam's second moments, likewise.
        step: The number of completed steps.
        loss: The current epoch's total loss. It is summed on the device, so that no step waits for the host.
    """

    params: Params
    mu: Params
    nu: Params
    step: Int[Array, ""]
    loss: Float[Array, ""]


@functools.partial(jax.jit, static_argnames="model")
def init_train_state(model: Model, key: PRNGKeyArray) -> TrainState:
    """Returns the state before the first step, with parameters initialized from `key`."""
    params = model.init_params(key)
    adam = optax.scale_by_adam().init(_select_trainable(params, _broadcast_scales(model, params)))
    return TrainState(params, adam.mu, adam.nu, step=jnp.zeros((), jnp.int32), loss=jnp.zeros((), jnp.float32))


@functools.partial(jax.jit, static_argnames=("model", "training_config"), donate_argnames="state")
def train_step(
    model: Model,
    training_config: TrainingConfig,
    state: TrainState,
    batch: Batch,
    progress: Float[Array, ""],
    key: PRNGKeyArray,
) -> TrainState:
    """Returns `state` updated on `batch`. `progress` goes from 0 to 1 over the run; only `key` depends on the seed."""
    loss, gradients = compute_gradients(model, state.params, state.step, batch, key)
    return apply_gradients(model, training_config, len(batch.weights), state, loss, gradients, progress)


def compute_gradients(
    model: Model, params: Params, step: Int[Array, ""], batch: Batch, key: PRNGKeyArray
) -> tuple[Float[Array, ""], Params]:
    """Returns the total loss of `batch`, and its gradient: a tree like `params`, with None for each frozen leaf."""

    def compute_total_loss(trainable: Params) -> Array:
        losses = model.compute_loss(_merge_trainable(params, trainable), batch.examples, jax.random.fold_in(key, step))
        return losses @ batch.weights

    return jax.value_and_grad(compute_total_loss)(_select_trainable(params, _broadcast_scales(model, params)))


def apply_gradients(
    model: Model,
    training_config: TrainingConfig,
    batch_size: int,
    state: TrainState,
    loss: Float[Array, ""],
    gradients: Params,
    progress: Float[Array, ""],
) -> TrainState:
    """Returns `state` after one AdamW update. `loss` and `gradients` are sums over `batch_size` examples."""
    scales = _broadcast_scales(model, state.params)
    trainable = _select_trainable(state.params, scales)
    with jax.named_scope("optimise"):
        # Flattened, the global norm is one reduction in place of one for each parameter.
        clipping = optax.flatten(optax.clip_by_global_norm(_MAX_GRADIENT_NORM))
        gradients, _ = clipping.update(optax.tree.scale(1 / batch_size, gradients), optax.EmptyState())
        directions, adam = optax.scale_by_adam().update(
            gradients, optax.ScaleByAdamState(state.step, state.mu, state.nu)
        )
        learning_rate = _compute_learning_rate(training_config, progress)

        def update_parameter(parameter: Array, direction: Array, scale: float) -> Array:
            return parameter - learning_rate * scale * (direction + training_config.weight_decay * parameter)

        trainable = jax.tree.map(update_parameter, trainable, directions, _select_trainable(scales, scales))
        params = _merge_trainable(state.params, trainable)
        return TrainState(params, adam.mu, adam.nu, adam.count, state.loss + loss)


def run_train_steps(
    model: Model,
    training_config: TrainingConfig,
    state: TrainState,
    batches: Batch,
    progress: Float[Array, " step"],
    step_count: Int[Array, ""],
    key: PRNGKeyArray,
) -> TrainState:
    """Returns `state` updated on the first `step_count` of the stacked `batches`. One program serves every count."""

    def run_step(index: Array, state: TrainState) -> TrainState:
        batch = jax.tree.map(lambda leaf: leaf[index], batches)
        return train_step(model, training_config, state, batch, progress[index], key)

    return jax.lax.fori_loop(0, step_count, run_step, state)


def _compute_learning_rate(training_config: TrainingConfig, progress: Float[Array, ""]) -> float | Array:
    """Returns the rate at `progress`: a linear warmup and then a cosine decay, or a constant without `decay`."""
    schedule = optax.warmup_cosine_decay_schedule(0.0, 1.0, _SCHEDULE_LENGTH * _WARMUP_FRACTION, _SCHEDULE_LENGTH)
    return training_config.learning_rate * (schedule(_SCHEDULE_LENGTH * progress) if training_config.decay else 1.0)


def _broadcast_scales(model: Model, params: Params) -> Params:
    """Returns a tree like `params` with the learning rate scale of each parameter."""
    return jax.tree.broadcast(model.get_learning_rate_scales(params), params)


def _select_trainable(tree: Params, scales: Params) -> Params:
    """Returns `tree` with None, which JAX treats as an empty subtree, for each leaf whose scale is 0."""
    return jax.tree.map(lambda leaf, scale: leaf if scale else None, tree, scales)


def _merge_trainable(params: Params, trainable: Params) -> Params:
    """Returns `trainable` with each None replaced by the frozen parameter in `params`."""
    return jax.tree.map(lambda old, new: old if new is None else new, params, trainable)
