"""The network for one pack: `Encoder` processes all turns at once, then `Network` scans the scorer over them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gsat_jax.models.base import Params
from gsat_jax.models.published.config import PublishedConfig
from gsat_jax.models.published.features import Pack, PackedTokens
from gsat_jax.models.published.scorer import (
    Belief,
    Projections,
    Scorer,
    ScorerFeatures,
    compute_belief,
    create_empty_belief,
    update_candidate_set,
)
from gsat_jax.models.published.vocabulary import PADDING, START, UNKNOWN, VALUE, SchemaLayout
from gsat_jax.nn.layers import apply_dropout
from gsat_jax.nn.lstm import BiLSTM

_LSTM_LAYER_COUNT = 2


class Encoder(nn.Module):
    """Computes the paper's three feature groups with a 2-layer BiLSTM over the delexicalized utterances:

        utterance = the LSTM's final states for the user and for the system ⊕ the acts that name no slot
        slot      = the acts that name the slot and no value ⊕ the acts on its dontcare
        candidate = the sums of the LSTM's states at its user mentions and at its system mentions ⊕ the acts on it

    `Scorer` adds the previous turn's scores. The three counts are those of the model's vocabulary.
    """

    config: PublishedConfig
    word_count: int
    slot_count: int
    requestable_count: int

    @nn.compact
    def __call__(
        self, pack: Pack, layout: SchemaLayout, key: PRNGKeyArray | None
    ) -> tuple[ScorerFeatures, Float[Array, "turn requestable"]]:
        """Returns the scorer's features and the request logits. `key=None` disables dropout."""
        config, acts, word_ids = self.config, pack.act_features, pack.tokens.word_ids
        turn_count = len(pack.is_first_turn)
        words_key, inputs_key, states_key, values_key = [None] * 4 if key is None else jax.random.split(key, 4)
        embedding_init = nn.initializers.normal(0.3)
        embed = nn.Embed(self.word_count, config.embedding_dim, embedding_init=embedding_init, name="embed")

        with jax.named_scope("encode"):
            states = apply_dropout(embed(self._drop_words(word_ids, words_key)), config.dropout, inputs_key)
            batched_lstm = nn.vmap(BiLSTM, variable_axes={"params": None}, split_rngs={"params": False})
            for layer in range(_LSTM_LAYER_COUNT):
                states, _ = batched_lstm(config.hidden_dim, name=f"lstm_{layer}")(states, word_ids != PADDING)
            states = apply_dropout(states, config.dropout, states_key)

        with jax.named_scope("features"):
            utterance = [_gather_final_states(states, pack.tokens, turn_count), acts.turn]
            slot = [acts.slots, acts.dontcare]
            candidates = [_sum_mention_states(states, pack.tokens)[pack.mention_ids], acts.candidates]
            if config.extended:
                # Square roots separate small scores from 0. Embeddings let a shared scorer identify slots and values.
                names = embed(layout.slot_name_ids).sum(axis=1, where=layout.slot_name_ids[..., None] != PADDING)
                utterance += [jnp.sqrt(acts.turn)]
                slot += [jnp.sqrt(acts.slots), jnp.sqrt(acts.dontcare), jnp.minimum(acts.candidates.sum(axis=2), 1.0)]
                slot += [jnp.tile(names, (turn_count, 1, 1))]
                candidates += [jnp.sqrt(acts.candidates), embed(self._drop_words(acts.first_word_ids, values_key))]
            features = ScorerFeatures(*(jnp.concatenate(group, axis=-1) for group in (utterance, slot, candidates)))

        with jax.named_scope("requests"):
            return features, self._compute_request_logits(features.utterance, acts.requests, layout)

    def _compute_request_logits(
        self,
        utterance: Float[Array, "turn feature"],
        act_scores: Float[Array, "turn requestable"],
        layout: SchemaLayout,
    ) -> Float[Array, "turn requestable"]:
        """An untrained requestable has no output weights, so its logit depends only on `act_scores`."""
        logits = self.param("request_trust", nn.initializers.constant(6.0), ()) * (act_scores - 0.5)
        if not self.requestable_count:
            return logits
        hidden = nn.relu(nn.Dense(self.config.scorer_dim, name="request_hidden")(utterance))
        trained_logits = nn.Dense(self.requestable_count, name="request")(hidden)
        return logits + jnp.pad(trained_logits, ((0, 0), (0, 1)))[:, layout.request_indices]

    def _drop_words(self, word_ids: Int[Array, "row token"], key: PRNGKeyArray | None) -> Int[Array, "row token"]:
        """With probability `config.word_dropout`, replaces a word with `UNKNOWN` and a placeholder with `VALUE`."""
        if key is None:
            return word_ids
        is_dropped = jax.random.uniform(key, word_ids.shape) < self.config.word_dropout
        is_dropped &= word_ids > VALUE
        is_placeholder = word_ids <= VALUE + self.slot_count
        return jnp.where(is_dropped, jnp.where(is_placeholder, VALUE, UNKNOWN), word_ids)


class NetworkOutput(NamedTuple):
    """The output for each turn. An outcome is a candidate, dontcare or null."""

    beliefs: Belief
    slot_logits: Float[Array, "turn slot outcome"]
    request_logits: Float[Array, "turn requestable"]


class Network(NamedTuple):
    """Pure functions of the parameters. It is hashable, so equal networks share their compiled programs.

    Axis 0 of every parameter is the ensemble member. Without `config.share_slots`, axis 1 of the scorer's is the slot.
    The fields are those of `Encoder`.
    """

    config: PublishedConfig
    word_count: int
    slot_count: int
    requestable_count: int

    def init_params(self, key: PRNGKeyArray, pack: Pack, layout: SchemaLayout) -> Params:
        """Returns newly initialized parameters. `pack` only provides shapes."""

        def init_member(key: PRNGKeyArray) -> Params:
            encoder_key, scorer_key = jax.random.split(key)
            (features, _), encoder = Encoder(*self).init_with_output(encoder_key, pack, layout, None)
            belief = jax.tree.map(lambda leaf: leaf[0], create_empty_belief(*pack.new_value_ids.shape[1:]))
            slot_features = ScorerFeatures(features.utterance[0], features.slot[0, 0], features.candidates[0, 0])
            init_scorer = functools.partial(
                Scorer(self.config).init, method=lambda scorer: scorer(belief, scorer.project_features(slot_features))
            )
            if self.config.share_slots:
                scorer = init_scorer(scorer_key)
            else:
                scorer = jax.vmap(init_scorer)(jax.random.split(scorer_key, self.slot_count))
            return {"encoder": encoder["params"], "scorer": scorer["params"]}

        return jax.vmap(init_member)(jax.random.split(key, self.config.ensemble))

    def step(
        self, scorer_params: Params, belief: Belief, new_value_ids: Int[Array, " candidate"], projections: Projections
    ) -> tuple[Belief, Float[Array, " outcome"]]:
        """Updates and scores one slot's candidate set for one turn. Returns the belief and the ensemble's logits."""
        with jax.named_scope("update_set"):
            belief = update_candidate_set(belief, new_value_ids)
        with jax.named_scope("score"):
            score_members: Callable[..., Any] = jax.vmap(Scorer(self.config).apply, (0, None, 0))
            logits = score_members({"params": scorer_params}, belief, projections).mean(axis=0)
            return compute_belief(belief.value_ids, logits), logits

    def run_pack(
        self,
        params: Params,
        pack: Pack,
        layout: SchemaLayout,
        *,
        initial_belief: Belief | None = None,
        key: PRNGKeyArray | None = None,
    ) -> NetworkOutput:
        """Scans `step` over the turns of `pack`.

        Each dialogue starts from `initial_belief`, which defaults to empty sets. `key=None` disables dropout.
        """
        # The projections' axes become (turn, member, slot), which the scan, `step` and `step_slots` map over in turn.
        encode_pack = functools.partial(self._encode_pack, pack=pack, layout=layout, key=key)
        scorer_params, projections, request_logits = jax.vmap(encode_pack, out_axes=(0, 1, 0))(params)
        step_slots = jax.vmap(self.step, (None if self.config.share_slots else 1, 0, 0, 1))
        initial = initial_belief or create_empty_belief(*pack.new_value_ids.shape[1:])

        def run_turn(belief: Belief, turn: tuple[Array, Array, Array, Projections]) -> tuple[Belief, Any]:
            is_first_turn, active_slots, new_value_ids, projections = turn
            belief = _select_belief(is_first_turn, initial, belief)
            updated, logits = step_slots(scorer_params, belief, new_value_ids, projections)
            belief = jax.vmap(_select_belief)(active_slots, updated, belief)
            return belief, (belief, logits)

        turns = pack.is_first_turn, pack.act_features.active_slots, pack.new_value_ids, projections
        _, (beliefs, slot_logits) = jax.lax.scan(run_turn, initial, turns)
        return NetworkOutput(beliefs, slot_logits, request_logits.mean(axis=0))

    def _encode_pack(
        self, member_params: Params, pack: Pack, layout: SchemaLayout, key: PRNGKeyArray | None
    ) -> tuple[Params, Projections, Float[Array, "turn requestable"]]:
        """Returns one member's scorer parameters for `layout`'s slots, projections by turn and slot, and requests."""
        features, request_logits = Encoder(*self).bind({"params": member_params["encoder"]})(pack, layout, key)
        scorer_params, is_shared = member_params["scorer"], self.config.share_slots
        if not is_shared:
            scorer_params = jax.tree.map(lambda leaf: leaf[layout.scorer_indices], scorer_params)
        with jax.named_scope("project"):
            project: Callable[..., Any] = functools.partial(Scorer(self.config).apply, method=Scorer.project_features)
            project_slots = jax.vmap(project, (None if is_shared else 0, ScorerFeatures(None, 1, 1)), 1)
            return scorer_params, project_slots({"params": scorer_params}, features), request_logits


def _gather_final_states(
    states: Float[Array, "row token dim"], tokens: PackedTokens, turn_count: int
) -> Float[Array, "turn 2*dim"]:
    """Returns each turn's final LSTM states: the weighted mean over the user's hypotheses ⊕ the system's."""
    forward, backward = jnp.split(states * tokens.weights[..., None], 2, axis=-1)
    is_last = jnp.pad(tokens.word_ids[:, 1:], ((0, 0), (0, 1))) == PADDING
    is_first = tokens.word_ids == START
    final = jnp.concatenate(
        [jnp.where(is_last[..., None], forward, 0), jnp.where(is_first[..., None], backward, 0)], -1
    )
    return jnp.zeros((2 * turn_count, states.shape[-1])).at[tokens.segment_ids].add(final).reshape(turn_count, -1)


def _sum_mention_states(states: Float[Array, "row token dim"], tokens: PackedTokens) -> Float[Array, "mention 2*dim"]:
    """Returns, for each mention id, the weighted sum of `states` at its user mentions ⊕ that at its system mentions."""
    weighted = jnp.where(tokens.mention_ids[..., None] > 0, states * tokens.weights[..., None], 0.0)
    sums = jnp.zeros((tokens.word_ids.size, 2, states.shape[-1]))
    return sums.at[tokens.mention_ids, tokens.segment_ids % 2].add(weighted).reshape(len(sums), -1)


def _select_belief(condition: Bool[Array, ""], on_true: Belief, on_false: Belief) -> Belief:
    return jax.tree.map(functools.partial(jnp.where, condition), on_true, on_false)
