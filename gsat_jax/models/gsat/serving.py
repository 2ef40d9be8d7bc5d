"""The compiled programs that run `network`'s stages for inference, with XLA's decoder or the fused GPU kernel."""

import functools
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gsat_jax.errors import InputError
from gsat_jax.kernels.dispatch import add_fusion_barrier, is_hopper, should_use_dynamic_loops, use_full_precision
from gsat_jax.models.base import Params, Program
from gsat_jax.models.gsat.decoder import EncodedTurn, SlotDecoderParams, compute_probabilities, compute_slot_logits
from gsat_jax.models.gsat.features import VECTOR_COLUMN, TokenFeatures
from gsat_jax.models.gsat.network import Network, TokenWeights, TurnWeights
from gsat_jax.models.gsat.output_layout import REQUESTS
from gsat_jax.nn.layers import TokenLookup, index_tokens
from gsat_jax.runtime.compilation import SINGLE_THREAD_OPTIONS

TILE_SIZE = 64
"""The fused kernel requires the token count, each slot's output count and the state width to be multiples of this."""
MAX_KERNEL_TOKENS, MAX_KERNEL_OUTPUTS, MAX_KERNEL_HIDDEN_DIM = 256, 1024, 128
_DECODER_VARIABLE = "GSAT_JAX_DECODER"


class ServingPrograms:
    """The jitted functions of one network. They hold no weights, so all predictors of a model share the compilations.

    Call `prepare_weights` once, and `project_tokens` once for each distinct token. `predict_turn`, `predict_blocks`
    and `attribute_turn` take cached rows, in which a token's projection replaces its frozen vector.
    """

    def __init__(self, network: Network, *, is_fused: bool = False) -> None:
        self.network, self.layout, self._is_fused = network, network.layout, is_fused
        self.column_count = VECTOR_COLUMN + network.encoder.projection_dim
        self.compiler_options = SINGLE_THREAD_OPTIONS if network.encoder.is_single_threaded else None
        self.prepare_weights = jax.jit(use_full_precision()(functools.partial(network.prepare_weights, key=None)))
        self.project_tokens = jax.jit(self._project_tokens)
        self.predict_blocks = jax.jit(self._predict_blocks, compiler_options=self.compiler_options)
        self.attribute_turn = jax.jit(self._attribute_turn)

    @functools.cached_property
    def fused(self) -> "ServingPrograms":
        """These programs with the fused GPU kernel as their decoder."""
        return ServingPrograms(self.network.pad_outputs(TILE_SIZE), is_fused=True)

    @use_full_precision()
    def predict_turn(self, weights: TurnWeights, rows: Float[Array, "token column"]) -> Float[Array, " output"]:
        """Returns the probabilities of one turn. It is not jitted, so that the caller can compile `weights` in."""
        tokens = TokenFeatures.from_rows(rows)
        turn = self._encode_rows(weights, tokens, functools.partial(index_tokens, rows))
        return self._predict_encoded(weights, turn, tokens)

    def pad_turn(self, turn: EncodedTurn) -> EncodedTurn:
        """Returns `turn` as `decode_turn` takes it: in whole tiles for the fused kernel, and otherwise unchanged."""
        if not self._uses_kernel(turn):
            return turn
        padding, mask = (0, -len(turn.mask) % TILE_SIZE), turn.mask.astype(jnp.int32)  # the kernel cannot load booleans
        return EncodedTurn(jnp.pad(turn.states, (padding, (0, 0))), turn.summary, jnp.pad(mask, padding))

    def decode_turn(
        self, weights: TurnWeights, turn: EncodedTurn, match_logits: Float[Array, " output"]
    ) -> Float[Array, " output"]:
        """Returns the probabilities of all slots' outputs."""
        if self._uses_kernel(turn):
            return self._decode_fused(weights, turn, match_logits)
        groups = zip(self.network.decode_slots(weights, turn, match_logits, None), self.layout.groups, strict=True)
        with jax.named_scope("decode"):
            normalize_group = jax.vmap(functools.partial(compute_probabilities, temperature=weights.temperature))
            rows = [normalize_group(logits, group.get_rows(self.network.is_request)[:, 0]) for logits, group in groups]
            return jnp.concatenate([row.ravel() for row in rows])

    def build_decoder_program(self, description: str, params: Params, length: int) -> Program:
        """Returns `decode_turn` for `length` tokens, to be profiled. Its work is data-independent, so inputs are 0."""

        def build_inputs(params: Params) -> tuple[TurnWeights, EncodedTurn, Array]:
            _, weights = self.network.prepare_weights(params, jnp.ones(()), None)
            tokens = TokenFeatures.from_rows(jnp.zeros((length, self.column_count)))
            turn = self.network.encode_turn(weights, tokens, tokens.vectors, None)
            return weights, self.pad_turn(turn), self.network.score_matches(weights, turn, tokens)

        shapes = jax.eval_shape(build_inputs, params)
        weights, *inputs = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        arguments = jax.device_put((weights._replace(temperature=np.float32(1)), *inputs))
        function = jax.jit(use_full_precision()(self.decode_turn), compiler_options=SINGLE_THREAD_OPTIONS)
        return Program(description, function, lambda: [arguments])

    @use_full_precision()
    def _project_tokens(self, weights: TokenWeights, rows: Float[Array, "token column"]) -> Array:
        return self.network.project_tokens(weights, TokenFeatures.from_rows(rows), None)

    @use_full_precision()
    def _predict_blocks(
        self, weights: TurnWeights, table: Float[Array, "row column"], row_indices: Int[Array, "block turn token"]
    ) -> Float[Array, "block turn output"]:
        """Returns the probabilities of the turns `table[row_indices]`. Row 0 is padding.

        A CPU runs one block at a time, so that it stays in the cache, and skips the trailing blocks of padding.
        """

        def predict_block(indices: Int[Array, "turn token"]) -> Array:
            tokens = jax.vmap(TokenFeatures.from_rows)(_gather_rows(table, indices, VECTOR_COLUMN))
            turns = self._encode_rows(
                weights, tokens, lambda index: _gather_rows(table, index_tokens(indices, index, 1))
            )
            return jax.vmap(self._predict_encoded, in_axes=(None, 0, 0))(weights, turns, tokens)

        def write_block(block_index: Array, outputs: Array) -> Array:
            return jax.lax.dynamic_update_index_in_dim(outputs, predict_block(row_indices[block_index]), block_index, 0)

        shape = (*row_indices.shape[:2], len(self.layout.names))
        if not should_use_dynamic_loops():
            return predict_block(row_indices.reshape(-1, row_indices.shape[-1])).reshape(shape)
        return jax.lax.fori_loop(0, jnp.count_nonzero(row_indices[:, 0, 0]), write_block, jnp.zeros(shape))

    @use_full_precision()
    def _attribute_turn(self, weights: TurnWeights, rows: Float[Array, "token column"]) -> Float[Array, "slot token"]:
        tokens = TokenFeatures.from_rows(rows)
        turn = self._encode_rows(weights, tokens, functools.partial(index_tokens, rows))
        return self.network.compute_attribution(weights, turn, tokens)

    def _encode_rows(self, weights: TurnWeights, tokens: TokenFeatures, get_rows: TokenLookup) -> EncodedTurn:
        return self.network.encode_turn(weights, tokens, lambda index: get_rows(index)[..., VECTOR_COLUMN:], None)

    def _predict_encoded(
        self, weights: TurnWeights, turn: EncodedTurn, tokens: TokenFeatures
    ) -> Float[Array, " output"]:
        with jax.named_scope("encode"):
            turn = add_fusion_barrier(turn)  # or XLA moves the encoder's last kernels into the decoder, and splits it
            padded_turn = self.pad_turn(turn)
        return self.decode_turn(weights, padded_turn, self.network.score_matches(weights, turn, tokens))

    def _uses_kernel(self, turn: EncodedTurn) -> bool:
        return self._is_fused and len(turn.mask) <= MAX_KERNEL_TOKENS

    @jax.named_scope("decode")
    def _decode_fused(self, weights: TurnWeights, turn: EncodedTurn, match_logits: Array) -> Array:
        from gsat_jax.kernels.fused_decoder import run_fused_decoder  # Pallas is slow to import

        def decode_slot(slot_index: Array, slot: tuple, turn: tuple, match_logits: Array, temperature: Array) -> Array:
            logits = compute_slot_logits(SlotDecoderParams(*slot), EncodedTurn(*turn), match_logits)
            return compute_probabilities(logits, slot_index == self.layout.slots.index(REQUESTS), temperature)

        groups = [(slots.query, slots.query_bias, slots.values, slots.offsets) for slots in weights.groups]
        return run_fused_decoder(decode_slot, groups, turn, match_logits, jnp.asarray(weights.temperature))


def is_kernel_selected(network: Network) -> bool:
    """Returns whether GSAT_JAX_DECODER requests the fused kernel and it supports `network`. Warns if it does not."""
    choice = os.environ.get(_DECODER_VARIABLE) or "xla"
    if choice not in ("xla", "fused"):
        raise InputError(f'{_DECODER_VARIABLE} must be xla or fused, not "{choice}".')
    if choice == "fused" and (reason := get_unsupported_reason(network)):
        warnings.warn(f"{_DECODER_VARIABLE}=fused is ignored, and XLA's decoder is used: {reason}.", stacklevel=1)
        return False
    return choice == "fused"


def get_unsupported_reason(network: Network) -> str | None:
    """Returns why the fused kernel cannot serve `network` on the target platform, or None if it can."""
    config, layout, dim = network.config, network.layout, network.encoder.output_dim
    if config.decoder != "light":
        return f"the kernel implements only the light decoder, not decoder={config.decoder}"
    if dim > 2 * MAX_KERNEL_HIDDEN_DIM or dim % TILE_SIZE:
        return f"hidden_dim={config.hidden_dim} must be a multiple of {TILE_SIZE // 2}, up to {MAX_KERNEL_HIDDEN_DIM}"
    if max(group.get_rows(layout.valid).shape[1] for group in layout.groups) > MAX_KERNEL_OUTPUTS:
        return f"a slot may have at most {MAX_KERNEL_OUTPUTS - 5:,} values"
    return None if is_hopper() else "the kernel needs a GPU of compute capability 9.0, such as an H100"


def _gather_rows(table: Array, row_indices: Int[Array, "*index"], column_count: int | None = None) -> Array:
    """Returns `table[row_indices, :column_count]`, without a bounds check."""
    return table.at[row_indices, :column_count].get(mode="promise_in_bounds", wrap_negative_indices=False)
