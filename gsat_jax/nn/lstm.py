"""The bidirectional LSTM (G-SAT's eq. 2 to eq. 5): one cell, one recurrence, and the encoder with their weights."""

import functools
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from gsat_jax.kernels.dispatch import RecurrenceOptions, add_fusion_barrier, select_recurrence_options
from gsat_jax.nn.layers import TokenLookup, gather_tokens, index_tokens

_GATE_SCALES = np.array([0.5, 0.5, 1.0, 0.5], np.float32)  # sigmoid(x) = (tanh(x / 2) + 1) / 2

type _Carry = tuple[Array, Array]


class BiLSTM(nn.Module):
    """An `Encoder` with `hidden_dim` units in each direction. A token's projection is its input to all gates."""

    hidden_dim: int
    parameter_name: ClassVar[str] = "lstm"
    is_single_threaded: ClassVar[bool] = True

    @property
    def output_dim(self) -> int:
        return 2 * self.hidden_dim

    @property
    def projection_dim(self) -> int:
        return 8 * self.hidden_dim

    def setup(self) -> None:
        self.recurrent = self.param("recurrent", _init_orthogonal_stack, (2, self.hidden_dim, 4 * self.hidden_dim))
        self.input = nn.Dense(self.projection_dim)

    def __call__(
        self, inputs: Float[Array, "token input"], mask: Bool[Array, " token"], *, skip_padding: bool = False
    ) -> tuple[Float[Array, "token dim"], Float[Array, " dim"]]:
        """Returns each token's state (eq. 4), which is zero at padding, and the summary (eq. 5)."""
        gate_inputs = self.project_tokens(inputs)
        return self.encode_projections(
            functools.partial(index_tokens, gate_inputs) if skip_padding else gate_inputs, mask
        )

    def project_tokens(self, inputs: Float[Array, "token input"]) -> Float[Array, "token projection"]:
        return self.input(inputs)

    def encode_projections(
        self, projections: Float[Array, "token projection"] | TokenLookup, mask: Bool[Array, "*batch token"]
    ) -> tuple[Float[Array, "*batch token dim"], Float[Array, "*batch dim"]]:
        options = select_recurrence_options(mask.shape[-1], skip_padding=callable(projections))
        states = run_bidirectional_lstm(jnp.asarray(self.recurrent), projections, mask, options)
        return states, jnp.vectorize(_compute_summary, signature="(token,dim),(token)->(dim)")(states, mask)


def run_bidirectional_lstm(
    recurrent: Float[Array, "2 hidden gates"],
    gate_inputs: Float[Array, "token projection"] | TokenLookup,
    mask: Bool[Array, "*batch token"],
    options: RecurrenceOptions,
) -> Float[Array, "*batch token dim"]:
    """Returns each token's forward state (eq. 2) and backward state (eq. 3), concatenated (eq. 4).

    `gate_inputs` has the forward direction's four gates, then the backward direction's. It must be a `TokenLookup`
    for `options.dynamic_length`, and for batch axes.
    """
    if callable(gate_inputs):
        if options.dynamic_length:
            return _loop_to_length(recurrent, gate_inputs, mask)
        run_sequence = functools.partial(run_bidirectional_lstm, recurrent, options=options)
        run_batch = jnp.vectorize(run_sequence, signature="(token,projection),(token)->(token,dim)")
        return run_batch(gather_tokens(gate_inputs, mask.shape[-1]), mask)
    forward, backward = jnp.split(gate_inputs, 2, axis=-1)
    if options.merge_directions:
        inputs, masks = jnp.stack([forward, backward[::-1]], axis=1), jnp.stack([mask, mask[::-1]], axis=1)
        states = _scan_tokens(recurrent, inputs, masks, options.unroll, False)
        return jnp.hstack([states[:, 0], states[::-1, 1]])
    forward = _scan_with_hoisted_gradient(recurrent[0], forward, mask, options.unroll, False)
    backward = _scan_with_hoisted_gradient(recurrent[1], backward, mask, options.unroll, True)
    return jnp.hstack([forward, backward])


def _advance_state(kernel: Array, carry: _Carry, token: tuple[Array, Array | bool]) -> tuple[_Carry, Array]:
    """The recurrence of eq. 2 and eq. 3. A `kernel` with a leading direction axis advances both directions."""
    (hidden, cell), (gate_inputs, is_unmasked) = carry, token
    if kernel.ndim == 3:
        carry = _apply_cell(gate_inputs + jnp.einsum("dh,dhg->dg", hidden, kernel), cell, is_unmasked)
    else:  # on a CPU, recomputing the gates for the gradient is faster than storing them
        carry = jax.checkpoint(_apply_cell, prevent_cse=False)(gate_inputs + hidden @ kernel, cell, is_unmasked)
    carry = add_fusion_barrier(carry)  # or XLA recomputes parts of each step in kernels of their own
    return carry, carry[0]


def _scan_tokens(kernel: Array, gate_inputs: Array, mask: Array, unroll: int | bool, reverse: bool) -> Array:
    """Returns the hidden states of `_advance_state` along axis 0 of `gate_inputs` and `mask`."""
    zeros, advance_state = jnp.zeros(kernel.shape[:-1], kernel.dtype), functools.partial(_advance_state, kernel)
    tokens = gate_inputs, mask[..., None]
    return jax.lax.scan(advance_state, (zeros, zeros), tokens, reverse=reverse, unroll=unroll)[1]


_scan_with_hoisted_gradient = jax.custom_jvp(_scan_tokens, nondiff_argnums=(3, 4))


@_scan_with_hoisted_gradient.defjvp
def _differentiate_scan(
    unroll: int | bool, reverse: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Adds the kernel's tangent to that of the gate inputs, so its gradient is one product outside the loop."""
    (kernel, gate_inputs, mask), (kernel_tangent, inputs_tangent, _) = primals, tangents
    states, apply_jacobian = jax.linearize(lambda x: _scan_tokens(kernel, x, mask, unroll, reverse), gate_inputs)
    previous_states = jnp.pad(states, ((1, 1), (0, 0)))[slice(2, None) if reverse else slice(-2)]
    transposed = jax.lax.optimization_barrier(kernel_tangent.T)  # or XLA folds it into a slower product on a CPU
    return states, apply_jacobian(inputs_tangent + jnp.einsum("th,gh->tg", previous_states, transposed))


def _loop_to_length(recurrent: Array, lookup: TokenLookup, mask: Array) -> Array:
    """Returns the states of `_advance_state` in both directions, up to the end of the longest sequence in `mask`.

    Both loops write into one array, since a concatenation makes a batch about 10% slower.
    """
    batch_shape, hidden_dim, length = mask.shape[:-1], recurrent.shape[1], mask.sum(axis=-1).max()

    def write_state(direction: int, kernel: Array, step: Array, loop_state: tuple) -> tuple[_Carry, Array]:
        (carry, states), index = loop_state, length - 1 - step if direction else step
        gate_inputs = jnp.split(lookup(index), 2, axis=-1)[direction]
        carry, hidden = _advance_state(kernel, carry, (gate_inputs, True))  # zero inputs keep a zero state at zero
        start: tuple = (*[0] * len(batch_shape), index, direction * hidden_dim)
        return carry, jax.lax.dynamic_update_slice(states, hidden[..., None, :], start, allow_negative_indices=False)

    zeros, states = jnp.zeros((*batch_shape, hidden_dim)), jnp.zeros((*mask.shape, 2 * hidden_dim))
    for direction, kernel in enumerate(recurrent):
        _, states = jax.lax.fori_loop(
            0, length, functools.partial(write_state, direction, kernel), ((zeros, zeros), states)
        )
    return states


def _apply_cell(gates: Array, cell: Array, is_unmasked: Array | bool) -> _Carry:
    """Returns the next hidden state and cell, or zeros at padding. One tanh computes all four `gates`."""
    scales = jnp.broadcast_to(np.repeat(_GATE_SCALES, cell.shape[-1]), gates.shape)
    input_gate, forget_gate, cell_candidate, output_gate = jnp.split(jnp.tanh(scales * gates), 4, axis=-1)
    cell = _convert_to_sigmoid(forget_gate) * cell + _convert_to_sigmoid(input_gate) * cell_candidate
    cell = jnp.where(is_unmasked, cell, 0.0)
    return _convert_to_sigmoid(output_gate) * jnp.tanh(cell), cell


def _convert_to_sigmoid(tanh_of_half: Array) -> Array:
    return 0.5 * tanh_of_half + 0.5


def _compute_summary(states: Float[Array, "token dim"], mask: Bool[Array, " token"]) -> Float[Array, " dim"]:
    """Returns the last state of each direction (eq. 5)."""
    forward, backward = jnp.split(states, 2, axis=-1)
    return jnp.concatenate([forward[jnp.maximum(mask.sum() - 1, 0)], backward[0]])


def _init_orthogonal_stack(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    return jax.vmap(lambda key: nn.initializers.orthogonal()(key, shape[1:]))(jax.random.split(key, shape[0]))
