"""The tagger, which proposes spans, and the scorer, which computes each slot's outcome logits.

Both read the encoded turn and the slot contexts of `network`. The record types and layers that they share with it are
also here.
"""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from gsat_jax.models.candidates.candidate_generation import (
    CURRENT_VALUE,
    EARLIER_OFFER,
    FIRST_ACT,
    PADDING,
    UNMENTIONED_AGE,
)
from gsat_jax.models.candidates.features import CandidateInputs, SlotInputs
from gsat_jax.models.candidates.schema_index import DESCRIPTION, NAME
from gsat_jax.nn.layers import apply_dropout
from gsat_jax.runtime.padding import MASKED_LOGIT

SlotContexts = Float[Array, "slot dim"]
"""Each slot's summary of its current value and age, its acts, both speakers' words, and its domain's slots."""

MAX_SPAN_LENGTH = 32
"""In words, punctuation marks, and characters of scripts without spaces."""
SPAN_COUNT = 3
"""The spans that the tagger proposes per slot: the two most probable of the user's text, then one of the system's."""
_NAME_OFFSETS = range(-4, 3)  # token offsets at which a slot's name is evidence for its value

KEEP, DONT_CARE, CLEAR, FIRST_SPAN = range(4)
FIRST_HOST_CANDIDATE = FIRST_SPAN + SPAN_COUNT
"""A slot's outcomes are keep, dontcare, clear, the tagger's spans, the host candidates, and its listed values."""
_KEEP_PRIOR = 6.0  # most slots keep their value in most turns

BoundaryTerms = list[Float[Array, "token dim"]]
"""Two terms for each token: its contribution to a candidate's features as the first word, and as the last."""


class EncodedText(NamedTuple):
    """The encoded tokens. `user` and `system` mask each speaker's tokens."""

    states: Float[Array, "token dim"]
    user: Bool[Array, " token"]
    system: Bool[Array, " token"]
    summary: Float[Array, " summary"]


class NameQueries(NamedTuple):
    """The slots, or the requestables, as attention queries.

    Attributes:
        embeddings: The embedding of each name and description.
        similarity: Each token's cosine similarity to the name, the description and the domain's name.
        valid: False for padding.
    """

    embeddings: Float[Array, "name dim"]
    similarity: Float[Array, "name part token"]
    valid: Bool[Array, " name"]


def apply_module_dropout(module: nn.Module, inputs: Float[Array, "*shape"], rate: float) -> Float[Array, "*shape"]:
    """Applies dropout to `inputs` if `module` has a "dropout" key."""
    return apply_dropout(inputs, rate, module.make_rng("dropout") if module.has_rng("dropout") else None)


def build_linear(size: int, name: str) -> nn.Dense:
    """Returns a dense layer without a bias, for one term of a sum."""
    return nn.Dense(size, use_bias=False, name=name)


def split_columns(matrix: Float[Array, "row column"]) -> list[Float[Array, " row"]]:
    """Returns the rows of `matrix.T`. XLA would fold a transpose into the preceding matmul, making it far slower."""
    return [matrix[:, column] for column in range(matrix.shape[1])]


def compute_argmax(matrix: Float[Array, "row column"], axis: int) -> Int[Array, " other"]:
    """Returns `matrix.argmax(axis)`, computed as two plain reductions, which XLA vectorizes."""
    indices = jax.lax.broadcasted_iota(jnp.int32, matrix.shape, axis)
    return jnp.where(matrix == matrix.max(axis=axis, keepdims=True), indices, matrix.shape[axis] - 1).min(axis=axis)


class TokenAttention(nn.Module):
    """Each query's weights on the tokens in `mask`: softmax(state · query + gates · similarity)."""

    @nn.compact
    def __call__(
        self,
        queries: Float[Array, "name query"],
        similarity: Float[Array, "name part token"],
        text: EncodedText,
        mask: Bool[Array, " token"],
    ) -> Float[Array, "name token"]:
        dim = text.states.shape[-1]
        logits = build_linear(dim, "query")(queries) @ text.states.T * dim**-0.25
        gates = self.param("trust", nn.initializers.constant(0.3), (similarity.shape[1],))
        logits += 8 * sum(similarity[:, part] * weight for part, weight in enumerate(gates))
        return jax.nn.softmax(jnp.where(mask[None], logits, MASKED_LOGIT))


class ProposedSpans(NamedTuple):
    """The tagger's spans.

    Attributes:
        starts: The start of each slot's spans, or 0 where a speaker has too few words.
        ends: Their ends, or 0.
        end_by_start: The most probable end of a value that starts at each token.
        start_log_probs: The log-probability that each slot's value starts at each token.
    """

    starts: Int[Array, "slot span"]
    ends: Int[Array, "slot span"]
    end_by_start: Int[Array, " token"]
    start_log_probs: Float[Array, "slot token"]

    def gather_at_starts(self, by_start: Float[Array, "slot token"]) -> Float[Array, "slot span"]:
        """Returns the entries of `by_start` at the start of each span."""
        return jnp.take_along_axis(by_start, self.starts, axis=1)


class TaggerOutput(NamedTuple):
    """The tagger's predictions for each token.

    Attributes:
        slot_log_probs: The log-probability that it is in each slot's value. The last row is for no slot.
        begins: The logit that a value starts at it.
        lengths: The logits of that value's length, from 1.
    """

    slot_log_probs: Float[Array, "slot_or_none token"]
    begins: Float[Array, " token"]
    lengths: Float[Array, "length token"]

    def propose_spans(self, text: EncodedText) -> ProposedSpans:
        """Returns each slot's most probable spans, with no threshold: the scorer decides among them."""
        indices, is_word = jnp.arange(len(self.begins)), self.begins > MASKED_LOGIT
        start_log_probs = self.slot_log_probs[:-1] + jax.nn.log_sigmoid(jnp.where(is_word, self.begins, -20.0))[None]

        def find_best_start(allowed: Bool[Array, "#slot token"]) -> Int[Array, " slot"]:
            return compute_argmax(jnp.where(allowed & is_word[None], start_log_probs, MASKED_LOGIT), axis=1)

        first = find_best_start(text.user[None])
        second = find_best_start(text.user[None] & (indices[None] != first[:, None]))
        starts = jnp.stack([first, second, find_best_start(text.system[None])], axis=1)
        end_by_start = jnp.where(is_word, indices + 1 + compute_argmax(self.lengths, axis=0), 0)
        return ProposedSpans(starts, end_by_start[starts], end_by_start, start_log_probs)


class Tagger(nn.Module):
    """Assigns each word to one slot or none. A slot is only a query, so a new one needs no parameters."""

    @nn.compact
    def __call__(
        self, text: EncodedText, is_word: Bool[Array, " token"], slots: NameQueries, contexts: SlotContexts
    ) -> TaggerOutput:
        hidden, dim = text.states, text.states.shape[-1]
        begins, ends, in_any_value = split_columns(nn.Dense(3, name="edges")(hidden))

        # A slot's logit combines the token's state with nearby matches of the slot's name. No slot has logit 0.
        shifted_similarities = _shift_tokens(
            slots.similarity[:, NAME] + slots.similarity[:, DESCRIPTION], _NAME_OFFSETS
        )
        slot_log_probs = build_linear(dim, "query")(jnp.hstack([contexts, slots.embeddings])) @ hidden.T * dim**-0.25
        slot_log_probs += in_any_value[None]
        gates = split_columns(3 * nn.Dense(len(shifted_similarities), name="trust")(hidden))
        slot_log_probs += sum(
            similarity * weight[None] for similarity, weight in zip(shifted_similarities, gates, strict=True)
        )
        slot_log_probs = jnp.vstack(
            [jnp.where(slots.valid[:, None], slot_log_probs - 4, MASKED_LOGIT), jnp.zeros(len(hidden))]
        )
        slot_log_probs = jax.nn.log_softmax(slot_log_probs, axis=0)

        # A span's logit is its last word's end logit, plus the log-probability that each word continues the value.
        slot_probs = jnp.exp(slot_log_probs[:-1])
        continuation_log_probs = jnp.log(
            0.02 + (slot_probs * jnp.roll(slot_probs, 1, axis=1)).sum(axis=0)
        ) + jax.nn.log_sigmoid(-begins)
        spans = _build_span_windows(ends) + np.tri(MAX_SPAN_LENGTH, dtype=np.float32) @ _build_span_windows(
            continuation_log_probs
        )
        # A span must end in a word of the speaker that it starts in: 1 is the system here, and 2 the user.
        is_valid_span = _build_span_windows(is_word * (1 + text.user)) == 1 + text.user[None]
        return TaggerOutput(
            slot_log_probs, jnp.where(is_word, begins, MASKED_LOGIT), jnp.where(is_valid_span, spans, MASKED_LOGIT)
        )


class ListedValues(NamedTuple):
    """Each slot's listed values, and the attention-weighted embedding of the user's words."""

    is_closed: Bool[Array, " slot"]
    takes_spans: Bool[Array, " slot"]
    value_ids: Int[Array, "slot listed"]
    embeddings: Float[Array, "slot listed embedding"]
    attended_words: Float[Array, "slot embedding"]


class HostCandidates(NamedTuple):
    """The host candidates, and how each one's source slot (the slot that its source names) relates to the frame.

    Attributes:
        candidates: The unpacked inputs.
        embeddings: The embeddings of the source slot and of the value, concatenated.
        source_slot_similarity: The source slot's similarity to each slot, by name and by description.
        is_same_domain: Whether the source slot and each slot share a domain.
        source_logits: A term of each one's logit that depends only on its source and the user's words.
    """

    candidates: CandidateInputs
    embeddings: Float[Array, "candidate embedding_pair"]
    source_slot_similarity: list[Float[Array, "slot candidate"]]
    is_same_domain: Bool[Array, "slot candidate"]
    source_logits: Float[Array, "1 candidate"] | None = None


class SlotCandidateFeatures(NamedTuple):
    """Binary features shared by all candidates with equal values. Sets of candidates are bit sets of 32-bit words.

    Attributes:
        feature_sets: For each feature and slot, the host candidates that have it: the value is the current value, an
            offer or in an act, of the slot or of another in its domain; the slot is known to take it; each speaker said
            it.
        same_value: For each host candidate, those with an equal value.
    """

    feature_sets: list[UInt32[Array, "#slot word"]]
    same_value: UInt32[Array, "candidate word"]

    def lookup_features(
        self, candidates: UInt32[Array, "#slot candidate word"]
    ) -> list[Bool[Array, "#slot candidate"]]:
        """Returns, for each feature, whether any member of each set in `candidates` has it."""
        return [((feature_set[:, None] & candidates) > 0).any(axis=-1) for feature_set in self.feature_sets]


class Scorer(nn.Module):
    """Computes each slot's outcome logits.

    With g a slot's context, r_c a candidate's features and p_c the features of the pair,

        l_c = r_c · U g + p_c · V g.

    All slots share the parameters, and no hidden layer is computed per pair. The exception is the pair of a host
    candidate and its source slot, as when the system offers a value.
    """

    dim: int

    @nn.compact
    def __call__(
        self,
        text: EncodedText,
        slots: SlotInputs,
        contexts: SlotContexts,
        proposed: ProposedSpans,
        host: HostCandidates,
        listed: ListedValues,
    ) -> Float[Array, "slot outcome"]:
        candidates, is_open = host.candidates, ~listed.is_closed[:, None]
        boundary_terms = jnp.split(build_linear(2 * self.dim, "edges")(text.states), 2, axis=1)
        is_source_slot = (candidates.names[None] == slots.names[:, None]) & (candidates.names > 0)[None]
        match_features = _build_match_features(text, slots, host, is_source_slot)
        allows_candidate = (
            (candidates.sources != PADDING)[None] & (is_open | (slots.knows_candidate > 0)) & (slots.names > 0)[:, None]
        )

        fixed = nn.Dense(FIRST_SPAN, name="fixed")(contexts).at[:, KEEP].add(_KEEP_PRIOR)
        allows_fixed = (jnp.arange(FIRST_SPAN) != CLEAR)[None] | slots.has_value.any(axis=1, keepdims=True)
        spans = self._score_spans(contexts, boundary_terms, proposed, candidates, match_features)
        host_logits = self._score_host_candidates(
            contexts, boundary_terms, text, proposed, host, match_features, is_source_slot, slots.acts.shape[-1]
        )
        logits = [
            fixed,
            spans,
            self._apply_cross_slot_penalty(host_logits, allows_candidate),
            self._score_listed_values(contexts, listed, candidates, match_features),
        ]
        allowed = [
            allows_fixed,
            listed.takes_spans[:, None] & (proposed.ends > 0),
            allows_candidate,
            listed.value_ids > 0,
        ]
        return jnp.where(jnp.hstack(allowed), jnp.hstack(logits), MASKED_LOGIT)

    def _score_spans(
        self,
        contexts: SlotContexts,
        boundary_terms: BoundaryTerms,
        proposed: ProposedSpans,
        candidates: CandidateInputs,
        match_features: SlotCandidateFeatures,
    ) -> Float[Array, "slot span"]:
        """Returns the logits of the tagger's spans. Each has its rank, and the features of host candidates at it."""
        first, last = boundary_terms
        by_start = (
            self._project_contexts("span", contexts, self.dim) @ nn.relu(first + last[proposed.end_by_start - 1]).T
        )
        is_same = proposed.starts[..., None] == candidates.starts[None, None]
        is_same &= proposed.ends[..., None] == candidates.ends[None, None]
        same_value = jnp.bitwise_or.reduce(
            jnp.where(is_same[..., None], match_features.same_value[None, None], np.uint32(0)), axis=-2
        )
        start_log_probs, ranks = proposed.gather_at_starts(proposed.start_log_probs), list(jnp.eye(SPAN_COUNT)[:, None])
        pair_features = [
            *match_features.lookup_features(same_value),
            *ranks,
            *_compute_confidence_features(start_log_probs),
        ]
        return (
            proposed.gather_at_starts(by_start)
            + start_log_probs / 2
            + self._sum_weighted_features("span_facts", contexts, pair_features)
        )

    def _score_host_candidates(
        self,
        contexts: SlotContexts,
        boundary_terms: BoundaryTerms,
        text: EncodedText,
        proposed: ProposedSpans,
        host: HostCandidates,
        match_features: SlotCandidateFeatures,
        is_source_slot: Bool[Array, "slot candidate"],
        source_count: int,
    ) -> Float[Array, "slot candidate"]:
        """Returns the logits of the host candidates. Pair features are weighted by both slot and candidate."""
        (first, last), candidates = boundary_terms, host.candidates
        has_span, ages = (candidates.ends > 0)[:, None], jax.nn.one_hot(candidates.ages, UNMENTIONED_AGE + 1)
        features = jnp.hstack(
            [host.embeddings, candidates.scores[:, None], has_span, text.user[candidates.starts, None], ages]
        )
        hidden = nn.Dense(self.dim, name="features")(features) + nn.Embed(source_count, self.dim, name="kinds")(
            candidates.sources
        )
        hidden += jnp.where(has_span, first[candidates.starts] + last[candidates.ends - 1], 0.0)
        hidden += build_linear(self.dim, "turn")(text.summary)[None]
        # The source slot scores its candidate through a hidden layer, in place of r_c · U g.
        source_contexts = contexts[is_source_slot.argmax(axis=0)] * is_source_slot.any(axis=0)[:, None]
        source_slot_logits = nn.Dense(1, name="own")(
            nn.relu(hidden + build_linear(self.dim, "owner")(source_contexts))
        ).T
        hidden = nn.relu(hidden)

        pair_features = [
            *match_features.lookup_features(match_features.same_value[None]),
            *_compute_confidence_features(proposed.start_log_probs[:, candidates.starts]),
            *host.source_slot_similarity,
            host.is_same_domain,
        ]
        candidate_weights = split_columns(build_linear(len(pair_features), "trust")(hidden) / 2)
        logits = jnp.where(
            is_source_slot, source_slot_logits, self._project_contexts("note", contexts, self.dim) @ hidden.T
        )
        logits = logits if host.source_logits is None else logits + host.source_logits
        slot_weights = split_columns(nn.Dense(len(pair_features), name="note_facts")(contexts))
        return logits + sum(
            feature * (by_slot[:, None] + by_candidate[None])
            for feature, by_slot, by_candidate in zip(pair_features, slot_weights, candidate_weights, strict=True)
        )

    def _apply_cross_slot_penalty(
        self, logits: Float[Array, "slot candidate"], allowed: Bool[Array, "slot candidate"]
    ) -> Float[Array, "slot candidate"]:
        """Lowers a slot's logit for a candidate when other slots have higher `logits` for it."""
        slot_log_probs = jax.nn.log_softmax(
            jnp.vstack([jnp.where(allowed, logits, MASKED_LOGIT), jnp.zeros_like(logits[0])]), axis=0
        )
        return logits + self.param("rivalry", nn.initializers.constant(0.3), ()) * jnp.where(
            allowed, slot_log_probs[:-1], 0.0
        )

    def _score_listed_values(
        self,
        contexts: SlotContexts,
        listed: ListedValues,
        candidates: CandidateInputs,
        match_features: SlotCandidateFeatures,
    ) -> Float[Array, "slot listed"]:
        """Returns the logits of the listed values, which need not occur in the text. The last feature is a bias."""
        size = listed.attended_words.shape[-1]
        attended_words = (listed.attended_words + build_linear(size, "heard")(listed.attended_words)) * size**-0.5
        logits = jnp.einsum(
            "sve,se->sv", listed.embeddings, self._project_contexts("listed", contexts, size) + attended_words
        )
        pair_features = [
            *match_features.lookup_features(
                _pack_bits(listed.value_ids[..., None] == candidates.value_ids[None, None])
            ),
            jnp.ones((1, 1)),
        ]
        return logits + self._sum_weighted_features("listed_facts", contexts, pair_features)

    def _project_contexts(self, name: str, contexts: SlotContexts, size: int) -> Float[Array, "slot size"]:
        """Returns U g."""
        return nn.Dense(size, name=name)(contexts) * size**-0.25

    def _sum_weighted_features(
        self, name: str, contexts: SlotContexts, pair_features: list[Array]
    ) -> Float[Array, "slot candidate"]:
        """Returns p_c · V g. XLA fuses this sum of terms, and runs a reduction over their stack far more slowly."""
        slot_weights = split_columns(nn.Dense(len(pair_features), name=name)(contexts))
        return sum(
            (feature * weight[:, None] for feature, weight in zip(pair_features, slot_weights, strict=True)),
            jnp.zeros(()),
        )


def _build_span_windows(by_token: Shaped[Array, " token"]) -> Shaped[Array, "length token"]:
    """Returns the entry of `by_token` at the last token of each span, indexed by length and start.

    It tiles the array and reshapes it to rows that are one longer. With a gather, XLA would recompute each entry.
    """
    count, padded = len(by_token), jnp.pad(by_token, (0, MAX_SPAN_LENGTH))
    copies = jnp.tile(padded, MAX_SPAN_LENGTH + 1)[: MAX_SPAN_LENGTH * (len(padded) + 1)]
    return copies.reshape(MAX_SPAN_LENGTH, -1)[:, :count]


def _shift_tokens(by_token: Float[Array, "slot token"], shifts: range) -> list[Float[Array, "slot token"]]:
    """Returns, for each of `shifts`, the entries of `by_token` at that offset from each token."""
    before, length = -shifts[0], by_token.shape[-1]
    padded = jnp.pad(by_token, [(0, 0), (before, shifts[-1])])
    return [padded[:, before + shift : before + shift + length] for shift in shifts]


def _build_match_features(
    text: EncodedText, slots: SlotInputs, host: HostCandidates, is_source_slot: Bool[Array, "slot candidate"]
) -> SlotCandidateFeatures:
    candidates = host.candidates
    origins = [
        candidates.sources == CURRENT_VALUE,
        candidates.sources == EARLIER_OFFER,
        candidates.sources >= FIRST_ACT,
    ]
    speakers = [speaker_mask[candidates.starts] & (candidates.ends > 0) for speaker_mask in (text.user, text.system)]
    *origins, by_user, by_system = _pack_bits(jnp.stack([*origins, *speakers]))[:, None]
    own, siblings, known_by_slot = _pack_bits(
        jnp.stack([is_source_slot, host.is_same_domain & ~is_source_slot, slots.knows_candidate > 0])
    )
    feature_sets = [
        *(origin & slot_set for slot_set in (own, siblings) for origin in origins),
        known_by_slot,
        by_user,
        by_system,
    ]
    return SlotCandidateFeatures(feature_sets, _pack_bits(candidates.value_ids[:, None] == candidates.value_ids[None]))


def _pack_bits(is_member: Bool[Array, "*shape candidate"]) -> UInt32[Array, "*shape word"]:
    """Packs the last axis of `is_member` into a bit set. Above 32, its length must be a multiple of 32."""
    *shape, candidate_count = is_member.shape
    is_member = is_member.reshape(*shape, math.ceil(candidate_count / 32), min(candidate_count, 32))
    bits = np.broadcast_to(1 << np.arange(is_member.shape[-1], dtype=np.uint32), is_member.shape)
    return jnp.where(is_member, bits, np.uint32(0)).sum(axis=-1)


def _compute_confidence_features(
    log_probability: Float[Array, "slot candidate"],
) -> list[Float[Array, "slot candidate"]]:
    """Returns two features of `log_probability`: one resolves large probabilities, the other small ones."""
    return [2 * jnp.exp(log_probability), jnp.maximum(log_probability, -12.0) / 4 + 3]
