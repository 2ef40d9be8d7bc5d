"""One slot in one turn: the update of its candidate set, and the scorer. Values are represented by integer ids."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gsat_jax.models.published.config import PublishedConfig
from gsat_jax.runtime.padding import MASKED_LOGIT, AnyArray

EMPTY = -1
"""The value id that pads a candidate set."""

_SCORE_RESOLUTION = 1e-4  # scores are quantized to this before ranking, so that rounding errors do not decide evictions


class Belief(NamedTuple):
    """A slot's whole recurrent state. The probability of null (unset) is 1 minus `scores` and `dontcare`."""

    value_ids: Int[AnyArray, "*batch candidate"]
    scores: Float[AnyArray, "*batch candidate"]
    dontcare: Float[AnyArray, "*batch"]


class ScorerFeatures(NamedTuple):
    """The paper's three feature groups, without the previous scores, which are all that a carried-over value has."""

    utterance: Float[AnyArray, "*batch utterance_feature"]
    slot: Float[AnyArray, "*batch slot_feature"]
    candidates: Float[AnyArray, "*batch candidate candidate_feature"]


class Projections(NamedTuple):
    """The terms of the hidden layers' inputs that do not depend on earlier turns, computed for all turns at once."""

    candidates: Float[AnyArray, "*batch candidate hidden"]
    slot: Float[AnyArray, "*batch hidden"]


def create_empty_belief(slot_count: int, set_size: int) -> Belief:
    """Returns the paper's C_s^0 for every slot: an empty set, with probability 1 on null."""
    return Belief(jnp.full((slot_count, set_size), EMPTY), jnp.zeros((slot_count, set_size)), jnp.zeros(slot_count))


def update_candidate_set(belief: Belief, new_ids: Int[Array, " candidate"]) -> Belief:
    """Returns the paper's C_s^t from C_s^(t-1): `new_ids` in order, then previous values by decreasing score, up to K.

    `new_ids` must have no duplicates and its padding last, so that each of its values keeps its index. Every value gets
    its score from `belief`, or 0 if it is new. Among previous values with equal scores, the lower id ranks first.
    """
    old_ids, is_new = belief.value_ids, new_ids != EMPTY
    is_carried = (old_ids != EMPTY) & (old_ids[:, None] != new_ids).all(axis=1)
    # An all-pairs sort: a carried value ranks after the new values and after each carried value that outranks it.
    quantized = jnp.round(belief.scores / _SCORE_RESOLUTION)
    outranks = (quantized[:, None] > quantized) | ((quantized[:, None] == quantized) & (old_ids[:, None] < old_ids))
    rank = is_new.sum() + (outranks & is_carried[:, None]).sum(axis=0)
    moves_to = is_carried & (rank == jnp.arange(len(new_ids))[:, None])
    value_ids = jnp.where(is_new, new_ids, jnp.where(moves_to, old_ids, EMPTY).max(axis=1))
    scores = jnp.where(value_ids[:, None] == old_ids, belief.scores, 0.0).sum(axis=1)
    return Belief(value_ids, scores, belief.dontcare)


def get_distribution(belief: Belief) -> Float[Array, " outcome"]:
    """Returns the probabilities of the candidates, dontcare and null, in that order."""
    null = jnp.maximum(1 - belief.scores.sum() - belief.dontcare, 0.0)
    return jnp.concatenate([belief.scores, belief.dontcare[None], null[None]])


def compute_belief(value_ids: Int[Array, "*batch candidate"], logits: Float[Array, "*batch outcome"]) -> Belief:
    """Applies the paper's softmax, p_o = exp(l_o) / Σ exp(l), to `logits` in the order of `get_distribution`."""
    scores = jax.nn.softmax(logits)
    return Belief(value_ids, scores[..., :-2], scores[..., -2])


class Scorer(nn.Module):
    """The paper's scorer. With g the utterance and slot features, and r_c the features of candidate c:

        l_c = W2 σ(W1 (g ⊕ r_c) + b1) + b2
        l_dontcare = W4 σ(W3 g + b3) + b4
        l_null is a trained scalar

    The previous turn's scores are features too: those of dontcare and null in g, and a candidate's in r_c. A product
    with a concatenation is a sum of products, so W1 and W3 are stored in blocks: `project_features` applies the blocks
    that do not read the previous scores, and `__call__` applies `w1_past` and `w3_past`.

    With `config.extended`, σ is ReLU and the previous scores' logarithms are features. Also, dontcare's hidden layer
    reads the max-pooled hidden layers of the candidates (`w3_rivals`), and l_null reads dontcare's (`w_null`).
    """

    config: PublishedConfig

    def setup(self) -> None:
        size = self.config.scorer_dim
        self.w1_g, self.w1_r, self.w1_past = nn.Dense(size), _create_linear(size), _create_linear(size)
        self.w3_g, self.w3_past, self.w3_rivals = nn.Dense(size), _create_linear(size), _create_linear(size)
        self.w2, self.w4, self.w_null = nn.Dense(1), nn.Dense(1), _create_linear(1)
        self.null = self.param("null", nn.initializers.zeros, (1,))

    def project_features(self, features: ScorerFeatures) -> Projections:
        """Returns W1 (g ⊕ r_c) + b1 and W3 g + b3, without the terms of the previous scores."""
        g = jnp.concatenate([features.utterance, features.slot], axis=-1)
        return Projections(self.w1_g(g)[..., None, :] + self.w1_r(features.candidates), self.w3_g(g))

    def __call__(self, belief: Belief, projections: Projections) -> Float[Array, " outcome"]:
        """Returns the logits of the candidates, dontcare and null. `belief` is the result of `update_candidate_set`."""
        extended, mask = self.config.extended, belief.value_ids != EMPTY
        sigma = nn.relu if extended else nn.sigmoid
        previous = get_distribution(belief)[:, None]
        if extended:
            previous = jnp.concatenate([previous, jnp.log1p(100 * previous) / 4], axis=1)
        g_past, r_past = previous[-2:].ravel(), previous[:-2]

        hidden = sigma(projections.candidates + self.w1_past(jnp.hstack([jnp.tile(g_past, (len(r_past), 1)), r_past])))
        pooled = self.w3_rivals(jnp.where(mask[:, None], hidden, 0.0).max(axis=0)) if extended else 0.0
        dontcare_hidden = sigma(projections.slot + self.w3_past(g_past) + pooled)
        l_null = self.null + self.w_null(dontcare_hidden) if extended else self.null
        l_c = jnp.where(mask, self.w2(hidden)[:, 0], MASKED_LOGIT)
        l_dontcare = self.w4(dontcare_hidden)
        return jnp.concatenate([l_c, l_dontcare, l_null])


def _create_linear(size: int) -> nn.Dense:
    return nn.Dense(size, use_bias=False)
