"""Inference: featurizes and packs turns, runs the network, and converts its beliefs to states.

`State.scores` is the model's whole recurrent state: each slot's candidates and dontcare, with null as the remainder.
"""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gsat_jax.dialogue import Turn
from gsat_jax.kernels.dispatch import use_full_precision
from gsat_jax.models.base import Attention, Params, Program
from gsat_jax.models.published.features import (
    BULK_SHAPE,
    Pack,
    PackShape,
    TurnFeatures,
    TurnFeaturizer,
    assign_value_ids,
    build_pack,
    group_dialogues,
    list_serving_shapes,
)
from gsat_jax.models.published.network import Network
from gsat_jax.models.published.scorer import EMPTY, Belief, compute_belief, get_distribution
from gsat_jax.models.published.vocabulary import AnnotatedText, SchemaLayout
from gsat_jax.runtime.padding import AnyArray
from gsat_jax.state import Change, State, build_change, get_most_likely_value, list_items
from gsat_jax.text.normalization import DONTCARE, normalize_value


class PublishedPredictor:
    """Implements `gsat_jax.models.base.Predictor`. A single turn is run as a pack of one dialogue."""

    def __init__(self, network: Network, featurizer: TurnFeaturizer, params: Params, temperature: float) -> None:
        self._featurizer, self._shapes = featurizer, list_serving_shapes(featurizer.config)
        arrays = jax.device_put((params, featurizer.index.layout, np.float32(temperature)))
        self._predict_beliefs = functools.partial(_predict_beliefs, network, *arrays)

    def step(self, state: State, turn: Turn) -> State:
        features = self._featurizer.featurize_turn(turn)
        return self._predict_states(state, [[features]], self._select_shape(features))[0]

    def track(self, dialogues: Sequence[Sequence[Turn]]) -> list[list[State]]:
        features = [[self._featurizer.featurize_turn(turn) for turn in turns] for turns in dialogues]
        groups = group_dialogues(features)
        states = (state for group in groups for state in self._predict_states(State(), features[group], BULK_SHAPE))
        return [[next(states) for _ in turns] for turns in dialogues]

    def warm_up(self) -> None:
        for shape in self._shapes:
            self._predict_states(State(), [[self._featurizer.featurize_turn(Turn())]], shape)

    def attention(self, state: State, turn: Turn) -> Attention:
        """The model has no attention, so each word of a candidate's mention is weighted by that candidate's score."""
        scores = self.step(state, turn).scores
        texts = self._featurizer.annotate_utterances(turn)
        weights = {
            slot: tuple(weight for text in texts for weight in _compute_word_weights(text, slot, scores.get(slot, {})))
            for slot in filter(turn.is_slot_active, self._featurizer.index.slots)
        }
        return Attention(tuple(word for text in texts for word in text.words), weights)

    def get_programs(self, state: State, turn: Turn) -> dict[str, Program]:
        def build_arguments() -> list[tuple]:
            features = self._featurizer.featurize_turn(turn)
            converter = BeliefStateConverter(self._featurizer, state, [[features]])
            pack = build_pack([[features]], converter.value_ids, self._select_shape(features))
            return [(*self._predict_beliefs.args, pack, converter.build_initial_belief())]

        return {"update": Program("one turn", self._predict_beliefs.func, build_arguments)}

    def _select_shape(self, features: TurnFeatures) -> PackShape:
        """Returns the smallest serving shape with a row for each utterance of `features`."""
        row_count = len(features.utterances)
        row_length = max(len(utterance.word_ids) for utterance in features.utterances)
        return next(shape for shape in self._shapes if row_count <= shape.row_count and row_length <= shape.row_length)

    def _predict_states(
        self, initial_state: State, dialogues: Sequence[Sequence[TurnFeatures]], shape: PackShape
    ) -> list[State]:
        """Returns a flat list of the state after each turn. Each of `dialogues` starts from `initial_state`."""
        converter = BeliefStateConverter(self._featurizer, initial_state, dialogues)
        pack = build_pack(dialogues, converter.value_ids, shape)
        return list(converter.iterate_states(*self._predict_beliefs(pack, converter.build_initial_belief())))


class BeliefStateConverter:
    """Converts between `State` and `Belief` for the `dialogues` of one pack, which each start from `initial_state`.

    Attributes:
        value_ids: The id of each normalized value that is in `initial_state` or is a turn's candidate.
    """

    def __init__(
        self, featurizer: TurnFeaturizer, initial_state: State, dialogues: Sequence[Sequence[TurnFeatures]]
    ) -> None:
        self._featurizer, self._initial_state, self._dialogues = featurizer, initial_state, dialogues
        self._initial_scores = [self._select_initial_scores(slot) for slot in featurizer.index.slots]
        initial_values = (normalize_value(value) for scores in self._initial_scores for value in scores)
        self.value_ids = assign_value_ids(dialogues, initial_values)

    def build_initial_belief(self) -> Belief:
        """Returns each slot's belief in `initial_state`."""
        value_ids = np.full((len(self._initial_scores), self._featurizer.config.max_candidates), EMPTY, np.int32)
        scores = np.zeros(value_ids.shape, np.float32)
        for slot_index, slot_scores in enumerate(self._initial_scores):
            for rank, value in enumerate(value for value in slot_scores if value != DONTCARE):
                value_ids[slot_index, rank] = self.value_ids[normalize_value(value)]
                scores[slot_index, rank] = slot_scores[value]
        dontcare = np.array([slot_scores.get(DONTCARE, 0.0) for slot_scores in self._initial_scores], np.float32)
        return Belief(value_ids, scores, dontcare)

    def iterate_states(self, beliefs: Belief, request_logits: Float[AnyArray, "turn requestable"]) -> Iterator[State]:
        """Yields the state after each turn of each dialogue. A value has the spelling of its latest `Candidate`."""
        rows = zip(*(np.asarray(array).tolist() for array in (*beliefs, request_logits)), strict=True)
        for dialogue in self._dialogues:
            state = self._initial_state
            spellings = [
                {self.value_ids[normalize_value(value)]: value for value in scores} for scores in self._initial_scores
            ]
            for features in dialogue:
                for candidate in features.candidates:
                    spellings[candidate.slot_index][self.value_ids[candidate.normalized_value]] = candidate.value
                *belief, logits = next(rows)
                state = self._build_state(state, features, spellings, Belief(*belief), logits)
                yield state

    def _select_initial_scores(self, slot: str) -> dict[str, float]:
        """Returns the scores of dontcare and of the top K values that `slot` allows, by canonical spelling."""
        state = self._initial_state
        scores = state.scores.get(slot) or dict.fromkeys(list_items(state.values.get(slot)), 1.0)
        selected: dict[str, tuple[str, float]] = {}
        for value, score in sorted(scores.items(), key=lambda entry: -entry[1]):
            canonical = self._featurizer.canonicalize(slot, value)
            has_capacity = len(selected) - (DONTCARE in selected) < self._featurizer.config.max_candidates
            if canonical and (has_capacity or canonical == DONTCARE):
                selected.setdefault(normalize_value(canonical), (canonical, score))
        return dict(selected.values())

    def _build_state(
        self,
        previous: State,
        features: TurnFeatures,
        spellings: list[dict[int, str]],
        belief: Belief,
        request_logits: list[float],
    ) -> State:
        """Converts one turn's network output to a state. Inactive slots are copied from `previous`."""
        values, scores, index = dict(previous.values), dict(previous.scores), self._featurizer.index
        turn, after, changes = features.turn, State(values, scores=scores), list[Change]()
        for slot, slot_index in index.slots.items():
            if not features.act_features.active_slots[slot_index]:
                continue
            candidates = zip(belief.value_ids[slot_index], belief.scores[slot_index], strict=True)
            outcomes = [(spellings[slot_index][value_id], score) for value_id, score in candidates if value_id != EMPTY]
            outcomes.append((DONTCARE, belief.dontcare[slot_index]))
            scores[slot] = dict(sorted(outcomes, key=lambda outcome: -outcome[1]))
            values.pop(slot, None)
            if best_value := get_most_likely_value(scores[slot]):
                values[slot] = best_value
            if best_value != previous.values.get(slot) or (
                best_value and self._is_restated(slot, best_value, features)
            ):
                span = self._featurizer.resolver.find_span(turn, slot, [best_value]) if best_value else None
                changes.append(build_change(slot, previous, after, span))
        logits = zip(index.requestable, request_logits, strict=True)
        requests = tuple(name for name, logit in logits if logit > 0 and turn.is_slot_active(name))
        return State(values, requests, scores, changes=tuple(changes), unmatched=features.unmatched)

    def _is_restated(self, slot: str, value: str, features: TurnFeatures) -> bool:
        """Whether the user's acts inform `value`, or, in a turn without any, it is a candidate in the user's text."""
        turn, resolver, slot_index = features.turn, self._featurizer.resolver, self._featurizer.index.slots[slot]
        if turn.user_acts:
            return resolver.is_informed(turn, slot, value)
        is_candidate = any((each.slot_index, each.value) == (slot_index, value) for each in features.candidates)
        return is_candidate and resolver.find_span(turn, slot, [value]) is not None


def _compute_word_weights(text: AnnotatedText, slot: str, scores: dict[str, float]) -> list[float]:
    """Returns, for each word of `text`, the score of the value of `slot` that it is part of, or 0."""
    normalized_scores = {normalize_value(value): score for value, score in scores.items()}
    weights = np.zeros(len(text.words))
    for mention in text.mentions:
        if mention.slot == slot:
            weights[mention.start : mention.end] = normalized_scores.get(normalize_value(mention.value), 0.0)
    return weights.tolist()


@functools.partial(jax.jit, static_argnums=0)
@use_full_precision()
def _predict_beliefs(
    network: Network, params: Params, layout: SchemaLayout, temperature: Float[Array, ""], pack: Pack, initial: Belief
) -> tuple[Belief, Float[Array, "turn requestable"]]:
    """Returns each turn's calibrated beliefs and request logits.

    The calibration of `initial` is inverted before the network reads it, so `temperature` changes no predicted value.
    """
    uncalibrated = compute_belief(initial.value_ids, temperature * jnp.log(jax.vmap(get_distribution)(initial)))
    output = network.run_pack(params, pack, layout, initial_belief=uncalibrated)
    return compute_belief(output.beliefs.value_ids, output.slot_logits / temperature), output.request_logits
