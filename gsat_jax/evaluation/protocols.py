"""The scoring protocols that a schema's `protocol` field selects: `default`, `dstc2`, `sgd` and `restaurant8k`."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from rapidfuzz import fuzz, utils

from gsat_jax.dialogue import Labels, Turn, get_domain
from gsat_jax.errors import InputError, format_suggestion
from gsat_jax.schema import Schema
from gsat_jax.state import State, list_items
from gsat_jax.text.normalization import DONTCARE, normalize_value

_UNSET = ""


class SlotResult(msgspec.Struct, frozen=True, gc=False):
    """The comparison of one slot's prediction with its label, in one turn.

    Attributes:
        correct: The predicted value equals a gold value, or the slot is unset in both.
        gold_in_candidates: The gold value is among those that the tracker scored, or is dontcare.
        is_set: The slot is set in the labels or in the prediction.
        confidence: The score of the predicted value.
        scores: The score of each normalized value, and of unset.
        gold: The normalized gold values.
        is_multiple: The value is a set of items. `gold` has those of the label, and `scores` are independent.
    """

    correct: bool
    gold_in_candidates: bool
    is_set: bool
    confidence: float
    scores: dict[str, float]
    gold: set[str]
    is_multiple: bool = False


class FrameResult(msgspec.Struct, frozen=True, gc=False):
    """The unit that metrics are averaged over: a whole turn, or under `sgd` one domain's slots in a turn.

    Attributes:
        domain: The frame's domain, or None for a whole turn.
        slot_results: The result of each slot. An omitted slot is correctly unset.
        slot_accuracies: The protocol's accuracy for each of those slots, from 0 to 1.
        requests_correct: The predicted set of requests equals the gold set.
    """

    domain: str | None
    slot_results: dict[str, SlotResult]
    slot_accuracies: dict[str, float]
    requests_correct: bool

    @property
    def joint_goal(self) -> float:
        """The product of `slot_accuracies`."""
        return math.prod(self.slot_accuracies.values())


class ScoringProtocol(NamedTuple):
    """A scoring rule. No protocol is applied to a turn that is marked `"scored": false`.

    Attributes:
        score_turn: Returns the results of one turn's frames.
        extra_metrics: Metrics that only this protocol reports, by name. Each is averaged over frames.
        is_span_extraction: Values are compared as typed, not in canonical form, and each slot's F1 is reported.
    """

    score_turn: Callable[[Schema, Turn, State, Labels], list[FrameResult]]
    extra_metrics: dict[str, Callable[[FrameResult], float]]
    is_span_extraction: bool = False


def get_protocol(schema: Schema) -> ScoringProtocol:
    """Returns the protocol that `schema.protocol` names. Raises `InputError` for an unknown name."""
    if schema.protocol not in PROTOCOLS:
        raise InputError(f'unknown protocol "{schema.protocol}". {format_suggestion(schema.protocol, PROTOCOLS)}')
    return PROTOCOLS[schema.protocol]


def score_slot(slot: str, state: State, labels: Labels) -> SlotResult:
    """Compares the canonical values of `slot`. The score of unset is 1 minus the sum of the slot's scores."""
    prediction = state.values.get(slot, _UNSET)
    if not isinstance(prediction, str) or slot in labels.lists:
        return _score_multiple_slot(slot, state, labels)
    scores = {}
    for value, score in state.scores.get(slot, {}).items():
        scores[normalize_value(value)] = score
    remainder = 1 - sum(scores.values())
    scores[_UNSET] = remainder if remainder > 0 else 0.0
    predicted = prediction and normalize_value(prediction)
    gold = set(map(normalize_value, labels.state.get(slot) or (_UNSET,)))
    gold_in_candidates = not gold.isdisjoint(scores) or DONTCARE in gold
    is_set = predicted != _UNSET or any(gold)
    return SlotResult(predicted in gold, gold_in_candidates, is_set, scores.get(predicted, 0.0), scores, gold)


def _score_multiple_slot(slot: str, state: State, labels: Labels) -> SlotResult:
    """Compares sets of items. The confidence is the probability of the predicted set, and of no other item."""
    scores = {normalize_value(item): score for item, score in state.scores.get(slot, {}).items()}
    predicted = set(map(normalize_value, list_items(state.values.get(slot))))
    gold = set(map(normalize_value, labels.lists.get(slot, ())))
    if spellings := labels.state.get(slot):  # the slot is `multiple` only in the tracker's schema
        gold = {next(filter(predicted.__contains__, map(normalize_value, spellings)), normalize_value(spellings[0]))}
    confidence = _compute_set_probability(predicted, scores)
    gold_in_candidates = gold <= {*scores, DONTCARE}
    return SlotResult(predicted == gold, gold_in_candidates, bool(predicted or gold), confidence, scores, gold, True)


def _compute_set_probability(items: set[str], scores: dict[str, float]) -> float:
    """Returns the probability of exactly `items`, given an independent probability for each item."""
    if not items <= scores.keys():
        return 0.0
    return math.prod(score if item in items else max(1 - score, 0.0) for item, score in scores.items())


def _score_default_turn(schema: Schema, turn: Turn, state: State, labels: Labels) -> list[FrameResult]:
    """Scores the turn as one frame. Only the slots that `state` or `labels` sets can be incorrect."""
    return [_score_whole_turn({**labels.state, **labels.lists, **state.values}, state, labels)]


def _score_dstc2_turn(schema: Schema, turn: Turn, state: State, labels: Labels) -> list[FrameResult]:
    """Like `_score_default_turn`, but includes the unset slots that have scores, which L2 needs."""
    frame = _score_whole_turn({**labels.state, **labels.lists, **state.values, **state.scores}, state, labels)
    for slot in state.scores:
        if slot not in state.values and slot in schema.slots and schema.slots[slot].multiple:
            frame.slot_results[slot] = _score_multiple_slot(slot, state, labels)
    return [frame]


def _score_restaurant8k_turn(schema: Schema, turn: Turn, state: State, labels: Labels) -> list[FrameResult]:
    """Like `_score_default_turn`, but a value must be the label's text, ignoring only case."""
    (frame,) = _score_default_turn(schema, turn, state, labels)
    for slot, result in frame.slot_results.items():
        predicted = {item.casefold() for item in list_items(state.values.get(slot))}
        if result.correct and predicted.isdisjoint(map(str.casefold, labels.state.get(slot) or labels.lists[slot])):
            frame.slot_results[slot], frame.slot_accuracies[slot] = replace(result, correct=False), 0.0
    return [frame]


def _score_whole_turn(slots: Collection[str], state: State, labels: Labels) -> FrameResult:
    results, accuracies = {}, {}
    for slot in slots:
        results[slot] = result = score_slot(slot, state, labels)
        accuracies[slot] = 1.0 if result.correct else 0.0
    return FrameResult(None, results, accuracies, {*state.requests} == {*labels.requests})


def _score_sgd_turn(schema: Schema, turn: Turn, state: State, labels: Labels) -> list[FrameResult]:
    """Scores one frame for each of `turn.domains`, or the whole turn if that is None."""
    domains = (None,) if turn.domains is None else dict.fromkeys(turn.domains)
    return [_score_sgd_frame(schema, domain, state, labels) for domain in domains]


def _score_sgd_frame(schema: Schema, domain: str | None, state: State, labels: Labels) -> FrameResult:
    slots = [slot for slot in {**labels.state, **labels.lists, **state.values} if _is_in_frame(domain, slot)]
    results = {slot: score_slot(slot, state, labels) for slot in slots}
    return FrameResult(
        domain,
        results,
        {slot: _compute_sgd_slot_accuracy(schema, slot, state, labels, result) for slot, result in results.items()},
        not any(_is_in_frame(domain, name) for name in {*state.requests} ^ {*labels.requests}),
    )


def _is_in_frame(domain: str | None, slot: str) -> bool:
    """Returns whether the frame of `domain` scores `slot`."""
    return domain is None or get_domain(slot) in (None, domain)


def _compute_sgd_slot_accuracy(schema: Schema, slot: str, state: State, labels: Labels, result: SlotResult) -> float:
    """Returns a case-insensitive exact match for a closed slot, and the best fuzzy match for an open slot.

    A typed, pattern or `multiple` slot gets no partial credit: dates that differ in one digit are not similar.
    """
    predicted, gold_values = state.values.get(slot), labels.state.get(slot)
    if not (isinstance(predicted, str) and gold_values) or (definition := schema.slots[slot]).is_restricted:
        return float(result.correct)
    if definition.closed:
        return float(predicted.lower() in map(str.lower, gold_values))
    ratios = (fuzz.token_sort_ratio(predicted, gold, processor=utils.default_process) for gold in gold_values)
    return max(map(round, ratios)) / 100


def _compute_joint_l2(frame: FrameResult) -> float:
    """Returns DSTC2's L2: the squared distance from the product of the slots' distributions to the gold state."""
    gold_probability = sum_of_squares = 1.0
    for result in frame.slot_results.values():
        if result.is_multiple:
            gold_probability *= _compute_set_probability(result.gold, result.scores)
            sum_of_squares *= math.prod(score**2 + (1 - score) ** 2 for score in result.scores.values())
        else:
            gold_probability *= sum([score for value, score in result.scores.items() if value in result.gold])
            sum_of_squares *= sum([score**2 for score in result.scores.values()])
    return 1 - 2 * gold_probability + sum_of_squares


def _compute_exact_match(frame: FrameResult) -> float:
    return all(result.correct for result in frame.slot_results.values())


PROTOCOLS = {
    "default": ScoringProtocol(_score_default_turn, {}),
    "dstc2": ScoringProtocol(_score_dstc2_turn, {"l2": _compute_joint_l2}),
    "sgd": ScoringProtocol(_score_sgd_turn, {"joint_goal_exact": _compute_exact_match}),
    "restaurant8k": ScoringProtocol(_score_restaurant8k_turn, {}, is_span_extraction=True),
}
