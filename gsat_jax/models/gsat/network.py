"""G-SAT's parameters and its stages: embed the tokens, encode the turn once, and decode all slots with `vmap`.

Training and serving call the same stages. The Flax modules' names are the parameter paths of a saved model.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gsat_jax.kernels.dispatch import should_multiply_by_reduction
from gsat_jax.models.base import ModelVocabulary, Params
from gsat_jax.models.encoders import uses_transformer
from gsat_jax.models.gsat.config import GsatConfig
from gsat_jax.models.gsat.decoder import (
    AdditiveAttentionParams,
    EncodedTurn,
    MatchGateParams,
    ReductionMatrix,
    SlotDecoderParams,
    compute_attention_weights,
    compute_match_logits,
    compute_slot_logits,
    compute_token_attribution,
    sum_match_logits,
)
from gsat_jax.models.gsat.features import MATCH_TYPE_COUNT, TokenFeatures, get_column_count
from gsat_jax.models.gsat.output_layout import build_output_layout, tokenize_value
from gsat_jax.models.lexicon import PADDING, Lexicon
from gsat_jax.nn.encoder import Encoder
from gsat_jax.nn.layers import TokenLookup, apply_dropout
from gsat_jax.runtime.padding import MASKED_LOGIT
from gsat_jax.schema import Schema

_FROZEN_SCALE = 4.0  # frozen vectors have unit length, so their entries are small
_MATCH_GATE_SCALE = 4.0  # a match has to outweigh a decoder's logit


class TokenWeights(NamedTuple):
    """The weights that are applied to each token independently."""

    embedder: Params
    feature_embeddings: Params
    encoder: Params


class TurnWeights(NamedTuple):
    """The weights that are applied to a whole turn. Each of `groups` stacks the slots of one width."""

    encoder: Params
    match_gate: MatchGateParams | None
    groups: list[SlotDecoderParams]
    temperature: Float[Array, ""] | float


class Network:
    """The pure functions of G-SAT for one schema. In each, `key=None` disables dropout."""

    def __init__(
        self,
        config: GsatConfig,
        schema: Schema,
        vocabulary: ModelVocabulary,
        lexicon: Lexicon,
        encoder: Encoder,
        width_multiple: int = 1,
    ) -> None:
        """Pads each slot's outputs to a multiple of `width_multiple`. `pad_outputs(n)` builds a copy with another."""
        self.pad_outputs = functools.partial(Network, config, schema, vocabulary, lexicon, encoder)
        self.config, self.encoder = config, encoder
        self.layout = build_output_layout(schema, vocabulary, width_multiple)
        self._decoder_count = len(vocabulary.slots) + 1  # the last decodes the requests
        self._column_count = get_column_count(lexicon)
        self._embedder, self._decoder = Embedder(config, lexicon.size), SlotDecoder(config, encoder.output_dim)
        self._apply_embedder: Callable[..., Any] = self._embedder.apply
        self._apply_decoder: Callable[..., Any] = self._decoder.apply
        self.is_request = self.layout.decoder_indices == self._decoder_count - 1
        words = [
            (index, word) for index, name in enumerate(self.layout.names) if name for word in tokenize_value(name[1])
        ]
        self.value_tokens = (
            np.array([output_index for output_index, _ in words], np.int32),
            np.array([lexicon.get_word_id(word) for _, word in words], np.int32),
            lexicon.embed_frozen([word for _, word in words]),
        )

    def init_params(self, key: PRNGKeyArray) -> Params:
        """Returns new parameters. The decoders' are stacked along axis 0."""
        embedder_key, encoder_key, decoder_key, features_key = jax.random.split(key, 4)
        tokens, mask = TokenFeatures.from_rows(jnp.zeros((1, self._column_count))), jnp.ones(1, bool)
        frozen = jnp.zeros((1, self.value_tokens[2].shape[1]))
        embedded, embedder = self._embedder.init_with_output(embedder_key, tokens.ids, frozen, None)
        inputs = jnp.hstack([embedded, tokens.vectors]) if uses_transformer(self.config) else embedded
        encoder = _EncoderParams(self.config, self.encoder).init(encoder_key, inputs, mask)
        decoder_keys = jax.random.split(decoder_key, self._decoder_count)
        decoders = jax.vmap(lambda key: self._decoder.init(key, embedded, mask, None))(decoder_keys)
        params = {"embedder": embedder.get("params", {}), "encoder": encoder["params"], "decoders": decoders["params"]}
        if self.config.matching:
            table = 0.3 * jax.random.normal(
                features_key, (self._decoder_count + MATCH_TYPE_COUNT + 1, embedded.shape[-1])
            )
            slot, kind, system = jnp.split(table, [self._decoder_count, len(table) - 1])
            params["marks"] = {"slot": slot, "kind": kind, "system": system}
        return params

    @jax.named_scope("values")
    def prepare_weights(
        self, params: Params, temperature: Float[Array, ""] | float, key: PRNGKeyArray | None
    ) -> tuple[TokenWeights, TurnWeights]:
        """Precomputes the turn-independent arrays from `params`.

        They are the value embeddings, each the sum of its words' embeddings, and the stacked decoder weights.
        """
        layout, embedder = self.layout, {"params": params.get("embedder", {})}
        encoder = {"params": params["encoder"][self.encoder.parameter_name]}
        embed_key, *group_keys = _split_key(key, 1 + len(layout.groups))
        output_indices, word_ids, frozen = self.value_tokens
        words = self._apply_embedder(embedder, jnp.array(word_ids), jnp.array(frozen), embed_key)
        embedded = jax.ops.segment_sum(words, output_indices, len(layout.names), indices_are_sorted=True)
        groups = []
        for group, group_key in zip(layout.groups, group_keys, strict=True):
            variables = {"params": jax.tree.map(operator.itemgetter(group.decoder_indices), params["decoders"])}
            keys = _split_key_for_vmap(group_key, len(group.decoder_indices))
            slots = jax.vmap(self._apply_decoder)(
                variables, group.get_rows(embedded), group.get_rows(layout.valid), keys
            )
            groups.append(jax.tree.map(lambda leaf, axis: jnp.moveaxis(leaf, 0, axis), slots, _get_slot_axes(slots)))
        features, match_gate = dict(params.get("marks", {})), None
        if self.config.matching:
            by_output = features.pop("slot")[layout.decoder_indices] * layout.value_id_weights[:, None]
            features["value"] = jax.ops.segment_sum(by_output, layout.value_ids, len(layout.output_indices_by_value_id))
            shared_gate = params["encoder"]["trust"]
            kernels = _MATCH_GATE_SCALE * shared_gate["kernel"][None] + params["decoders"]["trust"]["kernel"]
            kernel = kernels.swapaxes(0, 1).reshape(kernels.shape[1], -1)
            match_gate = MatchGateParams(kernel, _MATCH_GATE_SCALE * shared_gate["bias"])
        return TokenWeights(embedder, features, encoder), TurnWeights(encoder, match_gate, groups, temperature)

    def compute_logits(
        self,
        token_weights: TokenWeights,
        weights: TurnWeights,
        rows: Float[Array, "token column"],
        key: PRNGKeyArray | None,
    ) -> list[Float[Array, "_slot _output"]]:
        """Runs all stages on one turn's feature `rows`. Returns the logits of each group of slots."""
        tokens, (embed_key, encode_key, decode_key) = TokenFeatures.from_rows(rows), _split_key(key, 3)
        turn = self.encode_turn(weights, tokens, self.project_tokens(token_weights, tokens, embed_key), encode_key)
        return self.decode_slots(weights, turn, self.score_matches(weights, turn, tokens), decode_key)

    def embed_tokens(
        self, weights: TokenWeights, tokens: TokenFeatures, key: PRNGKeyArray | None
    ) -> Float[Array, "token embedding"]:
        """Returns the encoder's inputs: the embedding of the paper's input X. A transformer has its own."""
        if uses_transformer(self.config):
            features = jnp.zeros((len(tokens.ids), self.config.embedding_dim or self.value_tokens[2].shape[1]))
            if self.config.matching:
                features = _embed_features(weights.feature_embeddings, tokens)
            return jnp.hstack([features, tokens.vectors])
        embedded = self._apply_embedder(weights.embedder, tokens.ids, tokens.vectors, key)
        return embedded + _embed_features(weights.feature_embeddings, tokens) if self.config.matching else embedded

    @jax.named_scope("embed")
    def project_tokens(
        self, weights: TokenWeights, tokens: TokenFeatures, key: PRNGKeyArray | None
    ) -> Float[Array, "token projection"]:
        """Embeds `tokens` and runs the encoder's per-token stage. Serving caches the result for each token."""
        return self.encoder.bind(weights.encoder).project_tokens(self.embed_tokens(weights, tokens, key))

    @jax.named_scope("encode")
    def encode_turn(
        self,
        weights: TurnWeights,
        tokens: TokenFeatures,
        projections: Float[Array, "token projection"] | TokenLookup,
        key: PRNGKeyArray | None,
    ) -> EncodedTurn:
        """Runs the encoder's sequence stage. With a `TokenLookup`, `tokens` may be a batch."""
        mask, rate, (states_key, summary_key) = tokens.ids != PADDING, self.config.dropout, _split_key(key, 2)
        states, summary = self.encoder.bind(weights.encoder).encode_projections(projections, mask)
        return EncodedTurn(apply_dropout(states, rate, states_key), apply_dropout(summary, rate, summary_key), mask)

    @jax.named_scope("vote")
    def score_matches(self, weights: TurnWeights, turn: EncodedTurn, tokens: TokenFeatures) -> Float[Array, " output"]:
        """Returns what the lexical matches of `tokens` add to each logit."""
        if weights.match_gate is None:
            return jnp.zeros(len(self.layout.names))
        return sum_match_logits(compute_match_logits(weights.match_gate, turn.states, tokens, self.layout), self.layout)

    @jax.named_scope("decode")
    def decode_slots(
        self, weights: TurnWeights, turn: EncodedTurn, match_logits: Float[Array, " output"], key: PRNGKeyArray | None
    ) -> list[Float[Array, "_slot _output"]]:
        """Returns the logits of each group, from one decoder that is vmapped over its slots."""
        wrap_matrix: Any = ReductionMatrix if key is None and should_multiply_by_reduction() else jnp.asarray

        def decode_slot(slot: SlotDecoderParams, match_logits: Array, key: PRNGKeyArray | None) -> Array:
            dropout = functools.partial(apply_dropout, rate=self.config.dropout, key=key)
            slot, states = slot._replace(values=wrap_matrix(slot.values)), wrap_matrix(turn.states)
            return compute_slot_logits(slot, turn._replace(states=states), match_logits, dropout)

        decode_group = jax.vmap(decode_slot, in_axes=(_get_slot_axes(weights.groups[0]), 0, 0))
        groups = zip(weights.groups, self.layout.groups, _split_key(key, len(weights.groups)), strict=True)
        return [
            decode_group(
                slots, group.get_rows(match_logits), _split_key_for_vmap(group_key, len(group.decoder_indices))
            )
            for slots, group, group_key in groups
        ]

    def compute_attribution(
        self, weights: TurnWeights, turn: EncodedTurn, tokens: TokenFeatures
    ) -> Float[Array, "slot token"]:
        """Returns the larger of each token's attention weight and match attribution, for each slot of `layout`."""
        attend_group = jax.vmap(compute_attention_weights, in_axes=(_get_slot_axes(weights.groups[0]), None))
        attention = jnp.concatenate([attend_group(slots, turn) for slots in weights.groups])
        if weights.match_gate is None:
            return attention
        matches = compute_match_logits(weights.match_gate, turn.states, tokens, self.layout)
        by_output = compute_token_attribution(matches, self.layout)
        by_slot = [group.get_rows(by_output).max(axis=1) for group in self.layout.groups]
        return jnp.maximum(attention, jnp.concatenate(by_slot))


class Embedder(nn.Module):
    """The paper's embedding E, which turns and values share. With a transformer, only values use it."""

    config: GsatConfig
    vocabulary_size: int

    @nn.compact
    def __call__(
        self, ids: Int[Array, " word"], frozen: Float[Array, "word frozen"], key: PRNGKeyArray | None
    ) -> Float[Array, "word embedding"]:
        config, embedded = self.config, frozen
        if config.embedding_dim:
            initializer = nn.initializers.normal(0.1 if frozen.size else 1.0)  # a small correction to frozen vectors
            table = nn.Embed(self.vocabulary_size, config.embedding_dim, embedding_init=initializer, name="table")
            embedded = table(ids)
            if frozen.size:
                embedded += _FROZEN_SCALE * nn.Dense(config.embedding_dim, use_bias=False, name="frozen")(frozen)
        return apply_dropout(embedded, config.dropout, key)


class SlotDecoder(nn.Module):
    """Holds one slot's parameters, for encoder states of width `dim`."""

    config: GsatConfig
    dim: int

    @nn.compact
    def __call__(
        self, embedded: Float[Array, "output embedding"], valid: Bool[Array, " output"], key: PRNGKeyArray | None
    ) -> SlotDecoderParams:
        """Returns the weights that `compute_slot_logits` takes, for the outputs whose values are `embedded`."""
        dim, is_none, additive = self.dim, jnp.arange(len(valid)) == 0, None
        values = apply_dropout(nn.Dense(dim, name="value")(embedded), self.config.dropout, key)  # eq. 6
        none_score = self.param("none", nn.initializers.constant(0.2), ())
        if self.config.matching:
            _DenseParams(dim, MATCH_TYPE_COUNT, use_bias=False, kernel_init=nn.initializers.zeros, name="trust")()
        if self.config.decoder == "paper":  # its none score does not depend on the context
            values = jnp.where(is_none[:, None], 0.0, values)
            query, bias = _DenseParams(dim, dim, name="energy_query")()
            (state,) = _DenseParams(dim, dim, use_bias=False, name="energy_state")()
            energy = self.param("energy", nn.initializers.normal(dim**-0.5), (dim,))
            additive = AdditiveAttentionParams(query, state, bias, energy)
        query, bias = _DenseParams(dim, dim, name="query")()
        offsets = jnp.where(is_none, none_score, jnp.where(valid, 0.0, MASKED_LOGIT))
        return SlotDecoderParams(query, bias, values, offsets, additive)


class _EncoderParams(nn.Module):
    """Initializes `params["encoder"]`: the encoder's parameters, and the match gate that all slots share."""

    config: GsatConfig
    encoder: Encoder

    @nn.compact
    def __call__(self, inputs: Float[Array, "token embedding"], mask: Bool[Array, " token"]) -> None:
        if self.config.matching:
            _DenseParams(self.encoder.output_dim, MATCH_TYPE_COUNT, name="trust")()
        self.encoder.copy(name=self.encoder.parameter_name)(inputs, mask)


class _DenseParams(nn.Module):
    """Returns the kernel and bias of a dense layer, for a plain function to apply."""

    input_dim: int
    output_dim: int
    use_bias: bool = True
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self) -> tuple[Array, ...]:
        kernel = self.param("kernel", self.kernel_init, (self.input_dim, self.output_dim))
        return (kernel, self.param("bias", nn.initializers.zeros, (self.output_dim,))) if self.use_bias else (kernel,)


def _get_slot_axes(slots: SlotDecoderParams) -> SlotDecoderParams:
    """Returns the slot axis of each array in a group. The query kernels form one matrix, so no call transposes them."""
    return jax.tree.map(lambda _: 0, slots)._replace(query=1)


def _embed_features(embeddings: Params, tokens: TokenFeatures) -> Float[Array, "token embedding"]:
    """Returns the embeddings of each token's speaker, its match types, and the slots whose values it matches."""
    strengths, by_match = tokens.match_strengths.max(axis=-1, keepdims=True), embeddings["value"][tokens.value_ids]
    slots = sum(jnp.unstack(strengths * by_match, axis=1))  # a reduction takes ten times as long on a CPU
    kinds = tokens.match_strengths.max(axis=1) @ embeddings["kind"]
    return slots + kinds + tokens.from_system[:, None] * embeddings["system"]


def _split_key(key: PRNGKeyArray | None, count: int) -> list[PRNGKeyArray | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))


def _split_key_for_vmap(key: PRNGKeyArray | None, count: int) -> PRNGKeyArray | None:
    return None if key is None else jax.random.split(key, count)
