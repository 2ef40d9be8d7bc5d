"""The network for one frame of one turn: encodes the text, computes slot contexts, and applies the `heads`.

Here and in `heads`, a literal factor is a fixed gain on a feature, and a literal offset is a prior. Parameters are
trained against them, and are stored and seeded under their `name`, so neither may change.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gsat_jax.models.candidates.candidate_generation import UNMENTIONED_AGE
from gsat_jax.models.candidates.config import CandidateConfig
from gsat_jax.models.candidates.features import (
    ACT_FORM_COUNT,
    NO_VALUE,
    CandidateInputs,
    FrameInputs,
    PackedInputs,
    SlotInputs,
    TokenInputs,
    unpack_inputs,
)
from gsat_jax.models.candidates.heads import (
    EncodedText,
    HostCandidates,
    ListedValues,
    NameQueries,
    ProposedSpans,
    Scorer,
    SlotContexts,
    Tagger,
    TaggerOutput,
    TokenAttention,
    apply_module_dropout,
    build_linear,
)
from gsat_jax.models.candidates.schema_index import DESCRIPTION, NAME, SchemaTables
from gsat_jax.models.encoders import uses_transformer
from gsat_jax.models.lexicon import PADDING, UNKNOWN
from gsat_jax.nn.encoder import Encoder

_FROZEN_SCALE = 6.0  # frozen vectors have unit length, so their entries are small
_TOPIC_DIM = 16


class NetworkOutput(NamedTuple):
    """All logits of a frame, the tagger's spans, and each slot's attention on the user's words."""

    slots: Float[Array, "slot outcome"]
    requests: Float[Array, " requestable"]
    acts: Float[Array, " source"]
    tags: TaggerOutput
    proposed: ProposedSpans
    attention: Float[Array, "slot token"]


class SchemaEmbeddings(NamedTuple):
    """The embedded rows of `SchemaTables`, which depend only on the parameters and the schema."""

    names: Float[Array, "name dim"]
    values: Float[Array, "value embedding"]


class Network(nn.Module):
    """Only the word embeddings and the per-act parameters have sizes that depend on the training data.

    `skip_padding` is for one frame without gradients, and lets `encoder` stop where the padding begins.
    `has_option_sources` is true for a model that was trained on templates: see `_score_sources`.
    """

    config: CandidateConfig
    vocabulary_size: int
    encoder: Encoder
    has_option_sources: bool = False
    skip_padding: bool = False

    def setup(self) -> None:
        config = self.config
        if not uses_transformer(config):
            initializer = nn.initializers.normal(0.1)
            self.words = nn.Embed(self.vocabulary_size, config.embedding_dim, embedding_init=initializer)
        self.frozen = nn.Dense(config.embedding_dim, use_bias=False)  # trained: it projects the frozen vectors
        self.meaning = nn.Dense(config.scorer_dim)

    def embed_schema(self, tables: SchemaTables, name_ids: Int[Array, " id"] | None = None) -> SchemaEmbeddings:
        """Embeds `tables`, once per batch or loaded model. Dropout also removes whole parts of a name.

        With `name_ids`, the other names' embeddings are zero, so that the cost is independent of the schema's size.
        """
        rows = slice(None) if name_ids is None else name_ids
        parts = tables.names[rows]
        parts *= apply_module_dropout(self, jnp.ones((*parts.shape[:2], 1)), self.config.dropout)
        parts = jnp.hstack([parts.reshape(len(parts), -1), tables.encodings[rows]])
        names = jnp.tanh(self.meaning(_FROZEN_SCALE * apply_module_dropout(self, parts, self.config.dropout)))
        if name_ids is not None:
            names = jnp.zeros((len(tables.names), names.shape[1])).at[name_ids].set(names)
        return SchemaEmbeddings(names, self._embed_words(tables.value_ids, tables.value_vectors))

    @nn.compact
    def __call__(
        self, packed_inputs: PackedInputs, tables: SchemaTables, embeddings: SchemaEmbeddings
    ) -> NetworkOutput:
        tokens, candidates, slots, requestable, act_scores = inputs = unpack_inputs(packed_inputs)
        names, domains = tables.names[slots.names], tables.domains[slots.names]
        slot_queries = NameQueries(embeddings.names[slots.names], names @ tokens.frozen.T, slots.names > 0)
        request_queries = NameQueries(
            embeddings.names[requestable.names],
            (tables.summaries[requestable.names] @ tokens.frozen.T)[:, None],
            requestable.names > 0,
        )

        with jax.named_scope("embed"):
            words = self._embed_words(tokens.ids, tokens.frozen)
            token_features = self._embed_token_features(inputs, embeddings.names)
        with jax.named_scope("encode"):
            text, acts = self._encode_turn(words, token_features, tokens, act_scores)
        with jax.named_scope("attend"):
            contexts, attention = self._compute_slot_contexts(
                text, slots, slot_queries, _match_domains(domains, domains, slot_queries.valid)
            )
        with jax.named_scope("tag"):
            tags = Tagger(name="tagger")(text, tokens.get_word_mask(), slot_queries, contexts)
            proposed = tags.propose_spans(text)
        with jax.named_scope("score"):
            host = self._embed_host_candidates(candidates, names, domains, tables, embeddings)
            if self.has_option_sources:
                host = host._replace(source_logits=self._score_sources(candidates, words, text.user, len(act_scores)))
            value_ids = tables.listed[slots.names]
            pointer = TokenAttention(name="pointer")(contexts, jnp.exp(tags.slot_log_probs[:-1, None]), text, text.user)
            listed = ListedValues(
                tables.closed[slots.names],
                tables.takes_spans[slots.names],
                value_ids,
                embeddings.values[value_ids],
                pointer @ words,
            )
            logits = Scorer(self.config.scorer_dim, name="scorer")(text, slots, contexts, proposed, host, listed)
        with jax.named_scope("requests"):
            domain_slots = _match_domains(tables.domains[requestable.names], domains, slot_queries.valid)
            topics = _compute_masked_mean(domain_slots, build_linear(_TOPIC_DIM, "topic")(contexts))
            requests = self._compute_request_logits(text, request_queries, topics, requestable.act_scores)
        return NetworkOutput(logits, requests, acts, tags, proposed, attention)

    def _embed_words(
        self, ids: Int[Array, " word"], frozen: Float[Array, "word frozen"]
    ) -> Float[Array, "word embedding"]:
        if uses_transformer(self.config):
            return apply_module_dropout(self, _FROZEN_SCALE * self.frozen(frozen), self.config.dropout)
        is_kept = apply_module_dropout(self, jnp.ones(len(ids)), self.config.word_dropout) > 0
        embedded = self.words(jnp.where(is_kept, ids, UNKNOWN)) + _FROZEN_SCALE * self.frozen(frozen)
        return apply_module_dropout(self, embedded, self.config.dropout)

    def _embed_token_features(
        self, inputs: FrameInputs, names: Float[Array, "name dim"]
    ) -> Float[Array, "token embedding"]:
        """Returns the features that are added to each word's embedding before the encoder."""
        tokens, candidates, slots, *_ = inputs
        size, indices = self.config.embedding_dim, jnp.arange(len(tokens.ids))[:, None]
        # A candidate's words get its source, score and source slot, and the slots known to take its value.
        known_slot_embeddings = _compute_masked_mean(
            jax.lax.optimization_barrier(slots.knows_candidate.T > 0), names[slots.names]
        )
        by_candidate = nn.Embed(slots.acts.shape[-1], size, name="note_marks")(candidates.sources)
        by_candidate += build_linear(size, "slot_marks")(
            jnp.hstack([names[candidates.names], known_slot_embeddings, candidates.scores[:, None]])
        )
        covers = (indices >= candidates.starts[None]) & (indices < candidates.ends[None])
        # The user's words get the slots that an act names with no value, as the system's question does.
        requested_slots = build_linear(size, "asked_marks")(
            _compute_masked_mean(slots.acts[None, :, NO_VALUE].any(axis=-1), names[slots.names])
        )
        # Every word gets its shape, its speaker, and whether a candidate starts at it.
        word_shape_features = [
            tokens.word_shape_features,
            tokens.from_user[:, None],
            (indices == candidates.starts[None]) @ candidates.scores[:, None] > 0,
        ]
        by_word_shape = nn.Dense(size, kernel_init=nn.initializers.zeros, name="looks")(
            3 * jnp.hstack(word_shape_features)
        )
        return 0.5 * (covers @ by_candidate + tokens.from_user[:, None] * requested_slots) + by_word_shape

    def _encode_turn(
        self,
        words: Float[Array, "token embedding"],
        token_features: Float[Array, "token embedding"],
        tokens: TokenInputs,
        act_scores: Float[Array, " source"],
    ) -> tuple[EncodedText, Float[Array, " source"]]:
        """Returns the encoded text and the user act logits. The summary includes both those and `act_scores`."""
        config, mask = self.config, tokens.ids != PADDING
        encoder = self.encoder.copy(name=self.encoder.parameter_name)
        if uses_transformer(config):
            is_kept = apply_module_dropout(self, jnp.ones((len(mask), 1)), config.word_dropout) > 0
            inputs = jnp.hstack([token_features, jnp.where(is_kept, tokens.input_embeddings, 0.0)])
        else:
            inputs = words + token_features
        states, _ = encoder(inputs, mask, skip_padding=self.skip_padding)
        states = apply_module_dropout(self, states, config.dropout)
        user, system = tokens.from_user, mask & ~tokens.from_user
        pooled = [jnp.where(speaker_mask[:, None], states, -1.0).max(axis=0) for speaker_mask in (user, system)]
        size, source_count = config.scorer_dim, len(act_scores)
        summary = nn.relu(
            nn.Dense(size, name="summary")(jnp.hstack(pooled))
            + act_scores @ self._create_source_weights("given", source_count, size)
        )
        act_weights = self._create_source_weights("guess", source_count, size + 1)  # the last column is the bias
        act_logits = act_weights[:, :-1] @ summary - 8 * act_weights[:, -1]
        acts = jnp.maximum(jax.nn.sigmoid(act_logits), act_scores) @ self._create_source_weights(
            "acts", source_count, size
        )
        # A transformer's states have no skip connection from `words`, through which little data would be memorized.
        states = nn.relu(
            nn.Dense(size, name="token")(states if uses_transformer(config) else jnp.hstack([states, words]))
        )
        return EncodedText(states, user, system, summary + acts), act_logits

    def _compute_slot_contexts(
        self, text: EncodedText, slots: SlotInputs, queries: NameQueries, same_domain: Bool[Array, "slot slot"]
    ) -> tuple[SlotContexts, Float[Array, "slot token"]]:
        """Returns each slot's context, and its attention on the user's words."""
        size, source_count = self.config.scorer_dim, slots.acts.shape[-1]
        # The slot alone: its name, current value and age, its similarity to each speaker's words, and its acts.
        domain_ages = jnp.where(same_domain, slots.ages[None], UNMENTIONED_AGE).min(axis=1)
        ages = [jax.nn.one_hot(age, UNMENTIONED_AGE + 1) for age in (slots.ages, domain_ages)]
        speakers = (text.user, text.system)
        max_similarities = [
            3 * jnp.where(speaker_mask[None, None], queries.similarity, 0.0).max(axis=-1) for speaker_mask in speakers
        ]
        slot_states = nn.Dense(size, name="own")(
            jnp.hstack([queries.embeddings, slots.has_value, *ages, *max_similarities])
        )
        by_act = self._create_source_weights("slot_acts", source_count, ACT_FORM_COUNT * size).reshape(
            -1, ACT_FORM_COUNT, size
        )
        slot_states += jnp.einsum("sfk,kfd->sd", slots.acts, by_act) + build_linear(size, "turn")(text.summary)[None]
        slot_states = nn.relu(slot_states)
        # Add attention over each speaker's words, and then the mean of the slots in the same domain.
        user_attention = TokenAttention(name="on_user")(slot_states, queries.similarity, text, text.user)
        system_attention = TokenAttention(name="on_system")(slot_states, queries.similarity, text, text.system)
        attended = build_linear(size, "seen")(
            jnp.hstack([user_attention @ text.states, system_attention @ text.states])
        )
        contexts = slot_states + nn.relu(attended + nn.Dense(size, name="seen_by")(slot_states))
        contexts = nn.relu(
            nn.Dense(size, name="context")(jnp.hstack([contexts, _compute_masked_mean(same_domain, contexts)]))
        )
        return apply_module_dropout(self, contexts, self.config.dropout / 2), user_attention

    def _embed_host_candidates(
        self,
        candidates: CandidateInputs,
        names: Float[Array, "slot part frozen"],
        domains: Int[Array, " slot"],
        tables: SchemaTables,
        embeddings: SchemaEmbeddings,
    ) -> HostCandidates:
        """Embeds `candidates`, and compares their source slots to the frame's `names` and `domains`."""
        values = apply_module_dropout(self, _FROZEN_SCALE * self.frozen(candidates.frozen), self.config.dropout)
        source_slot_similarity = [
            3 * names[:, part] @ tables.names[candidates.names, part].T for part in (NAME, DESCRIPTION)
        ]
        is_same_domain = _match_domains(domains, tables.domains[candidates.names], candidates.names > 0)
        return HostCandidates(
            candidates, jnp.hstack([embeddings.names[candidates.names], values]), source_slot_similarity, is_same_domain
        )

    def _score_sources(
        self,
        candidates: CandidateInputs,
        words: Float[Array, "token embedding"],
        is_user_word: Bool[Array, " token"],
        source_count: int,
    ) -> Float[Array, "1 candidate"]:
        """Returns the product of each candidate's source and the user's pooled `words`.

        It links "the second one" to an option's position. Through the encoder, that link is too weak to be learned.
        """
        pooled = is_user_word @ words * jax.lax.rsqrt(jnp.maximum(is_user_word.sum(dtype=words.dtype), 1))
        by_source = self._create_source_weights("positions", source_count, words.shape[-1]) @ pooled
        return by_source[candidates.sources][None]

    def _compute_request_logits(
        self,
        text: EncodedText,
        queries: NameQueries,
        topics: Float[Array, "name topic"],
        act_scores: Float[Array, "name 1"],
    ) -> Float[Array, " name"]:
        """Returns the logits of the requestables. `topics` summarizes the slots of each one's domain."""
        size = self.config.scorer_dim // 2
        weights = TokenAttention(name="on_request")(queries.embeddings, queries.similarity, text, text.user)
        similarity = 3 * (queries.similarity * weights[:, None]).sum(axis=-1)
        added, gated = jnp.split(build_linear(2 * size, "request_words")(weights @ text.states), 2, axis=1)
        hidden = nn.Dense(size, name="request")(jnp.hstack([queries.embeddings, topics, similarity, 3 * act_scores]))
        hidden += added + gated * build_linear(size, "request_gate")(queries.embeddings)
        hidden += build_linear(size, "request_turn")(text.summary)[None]
        return nn.Dense(1, name="request_logit")(nn.relu(hidden))[:, 0] - 3

    def _create_source_weights(self, name: str, source_count: int, size: int) -> Float[Array, "source size"]:
        """Returns a parameter with one row per source, so that fine-tuning can append rows for new acts."""
        return self.param(name, nn.initializers.normal(0.2), (source_count, size))


def _match_domains(
    domains: Int[Array, " row"], others: Int[Array, " column"], valid: Bool[Array, " column"]
) -> Bool[Array, "row column"]:
    return (domains[:, None] == others[None]) & valid[None]


def _compute_masked_mean(mask: Bool[Array, "row item"], items: Float[Array, "item dim"]) -> Float[Array, "row dim"]:
    """Returns the mean of the `items` that each row of `mask` selects, or zeros if it selects none."""
    return mask / jnp.maximum(mask.sum(axis=1, keepdims=True), 1) @ items
