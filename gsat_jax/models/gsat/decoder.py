"""G-SAT's decoder for one slot and one turn (eq. 7 to eq. 14), and the logit terms from lexical matches.

These are plain functions of arrays. `network` vmaps them over slots, and the fused GPU kernel runs the same code.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gsat_jax.models.gsat.features import MATCH_TYPE_COUNT, TokenFeatures
from gsat_jax.models.gsat.output_layout import OutputLayout
from gsat_jax.runtime.padding import MASKED_LOGIT

Dropout = Callable[[Array], Array]

_ATTRIBUTION_SCALE = 4.0  # a match logit of this size decides a slot


class EncodedTurn(NamedTuple):
    """The encoder's output, which all slots read."""

    states: Float[Array, "token dim"]
    summary: Float[Array, " dim"]
    mask: Bool[Array, " token"]


class AdditiveAttentionParams(NamedTuple):
    """The weights of the paper's attention (eq. 8)."""

    query: Float[Array, "dim dim"]
    state: Float[Array, "dim dim"]
    bias: Float[Array, " dim"]
    energy: Float[Array, " dim"]


class SlotDecoderParams(NamedTuple):
    """One slot's weights. Output 0 is the paper's none: the turn does not change the slot.

    Attributes:
        query, query_bias: The dense layer of eq. 7.
        values: Z of eq. 6. It does not depend on the turn, so serving computes it once.
        offsets: The none score, then 0 for each value and `MASKED_LOGIT` for padding.
        additive: None selects dot-product attention.
    """

    query: Float[Array, "dim dim"]
    query_bias: Float[Array, " dim"]
    values: Float[Array, "output dim"]
    offsets: Float[Array, " output"]
    additive: AdditiveAttentionParams | None = None


class MatchGateParams(NamedTuple):
    """A dense layer from a token's state to the weight of each match type, for each decoder."""

    kernel: Float[Array, "dim decoder*type"]
    bias: Float[Array, " type"]


class TokenMatchLogits(NamedTuple):
    """The logit that each match of each token adds to each output that has the matched value.

    An index past the last output is padding.
    """

    output_indices: Int[Array, "token match slot"]
    logits: Float[Array, "token match slot"]


@dataclasses.dataclass(frozen=True)
class ReductionMatrix:
    """A matrix whose `@` with a vector is an elementwise product and a sum, which XLA can fuse on a GPU."""

    matrix: Array

    def __matmul__(self, other: Array) -> Array:
        return (self.matrix * other[None]).sum(axis=1) if other.ndim == 1 else self.matrix @ other

    def __rmatmul__(self, vector: Array) -> Array:
        return (vector[:, None] * self.matrix).sum(axis=0)


def compute_attention_weights(
    slot: SlotDecoderParams, turn: EncodedTurn, dropout: Dropout = jnp.asarray
) -> Float[Array, " token"]:
    """Returns the attention of `slot` on each token of `turn`. `dropout` is applied to the query."""
    query = dropout(jnp.maximum(turn.summary @ slot.query + slot.query_bias, 0.0))  # eq. 7
    if (layer := slot.additive) is None:
        energies = turn.states @ query * len(query) ** -0.25  # a dot product replaces eq. 8
    else:
        hidden = (query @ layer.query + layer.bias)[None] + turn.states @ layer.state
        energies = jnp.tanh(hidden) @ layer.energy  # eq. 8
    return _compute_softmax(jnp.where(turn.mask, energies, MASKED_LOGIT))  # eq. 9


def compute_slot_logits(
    slot: SlotDecoderParams, turn: EncodedTurn, match_logits: Float[Array, " output"], dropout: Dropout = jnp.asarray
) -> Float[Array, " output"]:
    """Returns the score of each output of `slot`, plus its `match_logits`."""
    context = compute_attention_weights(slot, turn, dropout) @ turn.states  # eq. 10
    return slot.values @ context + slot.offsets + match_logits  # eq. 11 and eq. 13


def compute_probabilities(
    logits: Float[Array, " output"], is_requests: Bool[Array, ""], temperature: Array | float
) -> Float[Array, " output"]:
    """Returns a softmax over a slot's `logits` (eq. 12), or with `is_requests` a sigmoid of each (eq. 14)."""
    return jnp.where(is_requests, jax.nn.sigmoid(logits), _compute_softmax(logits / temperature))


def compute_match_logits(
    gate: MatchGateParams, states: Float[Array, "token dim"], tokens: TokenFeatures, layout: OutputLayout
) -> TokenMatchLogits:
    """Returns each match's strengths, weighted by `gate` from its token's state. A value needs no weights for this.

    A token matches few outputs, so this is sparse and covers all slots at once.
    """
    output_indices = _gather_clipped(jnp.asarray(layout.output_indices_by_value_id), tokens.value_ids)
    decoder_indices = _gather_clipped(jnp.asarray(layout.decoder_indices), output_indices)
    weights_by_decoder = (states @ gate.kernel).reshape(len(states), -1, MATCH_TYPE_COUNT)
    weights = _gather_clipped(weights_by_decoder, jnp.arange(len(states))[:, None, None], decoder_indices)
    strengths, match_types = tokens.match_strengths, range(MATCH_TYPE_COUNT)
    logits = sum((weights[..., index] + gate.bias[index]) * strengths[..., index, None] for index in match_types)
    return TokenMatchLogits(output_indices, jnp.asarray(logits))


def sum_match_logits(matches: TokenMatchLogits, layout: OutputLayout) -> Float[Array, " output"]:
    """Returns the total that `matches` add to each output's logit."""
    totals = jnp.zeros(len(layout.names))
    return totals.at[matches.output_indices].add(matches.logits, mode="drop", wrap_negative_indices=False)


def compute_token_attribution(matches: TokenMatchLogits, layout: OutputLayout) -> Float[Array, "output token"]:
    """Returns each token's largest match logit for each output, mapped to the range from 0 to 1."""
    token_indices = jnp.arange(len(matches.logits))[:, None, None]
    largest = jnp.zeros((len(layout.names), len(token_indices)))
    largest = largest.at[matches.output_indices, token_indices].max(matches.logits, mode="drop")
    return jnp.tanh(largest / _ATTRIBUTION_SCALE)


def _compute_softmax(logits: Float[Array, " choice"]) -> Float[Array, " choice"]:
    """Returns `jax.nn.softmax(logits)`, using only operations that Mosaic GPU supports."""
    exponentials = jnp.exp(logits - logits.max())
    return exponentials / exponentials.sum()


def _gather_clipped(array: Array, *indices: Array) -> Array:
    return array.at[indices].get(mode="clip", wrap_negative_indices=False)
