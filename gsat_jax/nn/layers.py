"""Parameter-free layers that the trackers share: token lookup, dropout and two cross-entropy losses."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gsat_jax.runtime.padding import MASKED_LOGIT

TokenLookup = Callable[[Array], Array]
"""Maps a token index to that token's row in each sequence of a batch, so that a loop reads only the rows it reaches."""


def index_tokens(array: Array, index: Int[Array, ""], axis: int = 0) -> Array:
    """Returns the slice of `array` at the non-negative `index` along its token `axis`."""
    return jax.lax.dynamic_index_in_dim(array, index, axis, keepdims=False, allow_negative_indices=False)


def gather_tokens(lookup: TokenLookup, length: int) -> Float[Array, "*batch token column"]:
    """Returns the rows of `lookup` for the first `length` tokens."""
    return jax.vmap(lookup, out_axes=-2)(jnp.arange(length))


def apply_dropout(inputs: Float[Array, "*shape"], rate: float, key: PRNGKeyArray | None) -> Float[Array, "*shape"]:
    """Returns `inputs` with dropout at `rate`. `key=None` disables dropout."""
    if key is None or not rate:
        return inputs
    return jnp.where(jax.random.bits(key, inputs.shape) >= np.uint32(rate * 2**32), inputs / (1 - rate), 0.0)


def compute_choice_loss(
    logits: Float[Array, "*row choice"], accepted: Bool[Array, "*row choice"]
) -> Float[Array, "*row"]:
    """Returns -log of the summed probability of the `accepted` choices, or 0 for a row that accepts none."""
    accepted |= ~accepted.any(axis=-1, keepdims=True)
    return jax.nn.logsumexp(logits, axis=-1) - jax.nn.logsumexp(jnp.where(accepted, logits, MASKED_LOGIT), axis=-1)


def compute_binary_loss(logits: Float[Array, "*shape"], targets: Bool[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns the sigmoid cross-entropy of each of `logits` with its target."""
    return jax.nn.softplus(jnp.where(targets, -logits, logits))
