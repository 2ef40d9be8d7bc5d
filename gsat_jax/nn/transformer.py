"""The `Encoder` that fine-tunes a pretrained BERT on a sequence of words, in overlapping windows if it is long."""

import functools
import math
from collections.abc import Callable
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gsat_jax.nn.bert import Bert, apply_bert
from gsat_jax.nn.layers import TokenLookup, gather_tokens

PRETRAINED_PARAMETER_NAME = "bert"
"""The key of the parameters that start from pretrained values."""

# These gains lower the effective learning rate of the new layers that adjoin the pretrained ones.
_FEATURE_GAIN, _OUTPUT_GAIN = 0.1, 0.25
_WINDOW_MARGIN_FRACTION = 1 / 8  # a token has at least this fraction of a window as context on each side


class Transformer(nn.Module):
    """An `Encoder` whose input for a token is the tracker's features, and then the word's pretrained embedding.

    The features are added to the output, and to BERT's input through a layer that starts at zero. So before training,
    BERT computes exactly what it was pretrained to.
    """

    pretrained: Bert
    output_dim: int
    parameter_name: ClassVar[str] = "transformer"
    is_single_threaded: ClassVar[bool] = False

    @property
    def projection_dim(self) -> int:
        return self.output_dim + self.pretrained.dim

    def setup(self) -> None:
        self.bert = self.param(PRETRAINED_PARAMETER_NAME, lambda _: _convert_to_float32(self.pretrained))
        self.features = nn.Dense(self.output_dim)
        self.input = nn.Dense(self.pretrained.dim, use_bias=False, kernel_init=nn.initializers.zeros)
        initializer = nn.initializers.variance_scaling(_OUTPUT_GAIN**-2 / 4, "fan_in", "normal")
        self.output = nn.Dense(self.output_dim, use_bias=False, kernel_init=initializer)

    def __call__(
        self, inputs: Float[Array, "token input"], mask: Bool[Array, " token"], *, skip_padding: bool = False
    ) -> tuple[Float[Array, "token dim"], Float[Array, " dim"]]:
        """Returns each token's state, which is zero at padding, and their mean."""
        return self._encode(self.project_tokens(inputs), mask, is_unbatched=skip_padding)

    def project_tokens(self, inputs: Float[Array, "token input"]) -> Float[Array, "token projection"]:
        features, embeddings = jnp.split(inputs, [inputs.shape[-1] - self.pretrained.dim], axis=-1)
        return jnp.hstack([self.features(features), embeddings])

    def encode_projections(
        self, projections: Float[Array, "token projection"] | TokenLookup, mask: Bool[Array, "*batch token"]
    ) -> tuple[Float[Array, "*batch token dim"], Float[Array, "*batch dim"]]:
        projections = gather_tokens(projections, mask.shape[-1]) if callable(projections) else projections
        return self._encode(projections, mask, is_unbatched=mask.size == mask.shape[-1])

    def _encode(
        self,
        projections: Float[Array, "*batch token projection"],
        mask: Bool[Array, "*batch token"],
        *,
        is_unbatched: bool,
    ) -> tuple[Float[Array, "*batch token dim"], Float[Array, "*batch dim"]]:
        features, embeddings = jnp.split(projections, [self.output_dim], axis=-1)
        encode = functools.partial(
            apply_in_windows,
            functools.partial(apply_bert, self.pretrained.config, self.bert, is_unbatched=is_unbatched),
            self.pretrained.window_length,
        )
        for _ in mask.shape[:-1]:
            encode = jax.vmap(encode)
        # The embeddings are frozen, but share an array with the features, which have a gradient.
        states = encode(jax.lax.stop_gradient(embeddings), mask, _FEATURE_GAIN * self.input(features))
        states = jnp.where(mask[..., None], _OUTPUT_GAIN * (self.output(states) + features), 0.0)
        return states, states.sum(axis=-2) / jnp.maximum(mask.sum(axis=-1, keepdims=True, dtype=states.dtype), 1)


def apply_in_windows(
    encode: Callable[[Array, Array, Array], Array],
    window_length: int,
    embeddings: Float[Array, "token dim"],
    mask: Bool[Array, " token"],
    features: Float[Array, "token dim"],
) -> Float[Array, "token dim"]:
    """Returns `encode(embeddings, mask, features)`, computed in overlapping windows of `window_length` tokens.

    The windows depend on the unpadded length alone, and the last one ends at the last token. They run one at a time.
    """
    if len(mask) <= window_length:
        return encode(embeddings, mask, features)
    margin = int(_WINDOW_MARGIN_FRACTION * window_length)
    stride, last_start = window_length - 2 * margin, jnp.maximum(mask.sum() - window_length, 0)
    last_index = -(-last_start // stride)

    @jax.checkpoint
    def encode_window(index: Array) -> Array:
        start = jnp.minimum(index * stride, last_start)
        arrays = (jax.lax.dynamic_slice_in_dim(array, start, window_length) for array in (embeddings, mask, features))
        return jax.lax.cond(index <= last_index, encode, lambda window, *_: jnp.zeros_like(window), *arrays)

    states = jax.lax.map(encode_window, jnp.arange(1 + math.ceil((len(mask) - window_length) / stride)))
    token_indices = jnp.arange(len(mask))
    window_indices = jnp.clip((token_indices - margin) // stride, 0, last_index)
    offsets = token_indices - jnp.minimum(window_indices * stride, last_start)
    return states[window_indices, jnp.minimum(offsets, window_length - 1)]


def _convert_to_float32(pretrained: Bert) -> dict[str, Array]:
    """Returns the initial parameters. The barrier prevents XLA from folding each conversion into a new constant."""
    weights = jax.lax.optimization_barrier(pretrained.weights)
    return {name: array.astype(jnp.float32) for name, array in weights.items()}
