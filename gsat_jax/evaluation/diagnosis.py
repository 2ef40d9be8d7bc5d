"""The error analysis that the report shows. The result's size is bounded, whatever the size of the corpus."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from gsat_jax.dialogue import Dialogue, Labels, Turn
from gsat_jax.evaluation.metrics import CalibrationBin, MetricsAccumulator, ScoringCanonicalizer, track_dialogues
from gsat_jax.evaluation.protocols import FrameResult
from gsat_jax.models.base import Attention
from gsat_jax.schema import Schema
from gsat_jax.state import State, Value
from gsat_jax.tracker import Tracker

MAX_TURN_ERRORS = 1_000
MAX_TURN_NUMBER = 30
"""Later turns are counted under this turn number."""
_MAX_CONFUSIONS = 50
_MAX_SLOTS_PER_TURN = 4
_MAX_WORDS_PER_SLOT = 100


class RunningAccuracy(msgspec.Struct):
    """A running mean of accuracies from 0 to 1."""

    count: int = 0
    accuracy_sum: float = 0.0

    @property
    def mean(self) -> float:
        return self.accuracy_sum / self.count

    def add_sample(self, accuracy: float) -> None:
        self.count += 1
        self.accuracy_sum += accuracy


class Confusion(NamedTuple):
    """A slot's gold value and its incorrect prediction. None means unset. A tuple is sorted."""

    slot: str
    label: Value | None
    prediction: Value | None


class SlotError(NamedTuple):
    """An incorrect prediction, its score, and the input words, each with its attention weight for the slot."""

    confusion: Confusion
    score: float
    words: list[tuple[str, float]]


class TurnError(NamedTuple):
    """A dialogue's first incorrect turn. `omitted_slot_count` counts the incorrect slots that `slot_errors` lacks."""

    dialogue_id: str
    turn_number: int
    turn: Turn
    slot_errors: list[SlotError]
    omitted_slot_count: int


class Diagnosis(NamedTuple):
    """The result of `diagnose_errors`.

    Attributes:
        metrics: What `evaluate` returns.
        accuracy_by_slot: Accuracy over the turns where the labels or the prediction set the slot, lowest first.
        joint_goal_by_turn: Joint goal accuracy by turn number, counted from 1.
        calibration_bins: The non-empty bins.
        confusions: The most frequent confusions, each with the number of dialogues that have it.
        incorrect_dialogue_count: The number of dialogues with an incorrect turn.
        turn_errors: The first incorrect turn of each such dialogue, or of `MAX_TURN_ERRORS` evenly spaced ones.
    """

    metrics: dict[str, Any]
    accuracy_by_slot: dict[str, RunningAccuracy]
    joint_goal_by_turn: dict[int, RunningAccuracy]
    calibration_bins: list[CalibrationBin]
    confusions: list[tuple[Confusion, int]]
    incorrect_dialogue_count: int
    turn_errors: list[TurnError]


class _IncorrectTurn(NamedTuple):
    """The inputs of `_build_turn_error`, which runs the model and so is called only for the sampled turns."""

    dialogue_id: str
    turn_number: int
    turn: Turn
    previous_state: State
    confusion_scores: dict[Confusion, float]


def diagnose_errors(
    tracker: Tracker, dialogues: Iterable[Dialogue], schema: Schema, train_domains: Iterable[str] = ()
) -> Diagnosis:
    """Returns the metrics of `evaluate`, which takes the same arguments, and a breakdown of the errors."""
    canonicalizer = ScoringCanonicalizer(schema, tracker.schema)
    accumulator = MetricsAccumulator(canonicalizer.schema)
    accuracy_by_slot: dict[str, RunningAccuracy] = defaultdict(RunningAccuracy)
    joint_goal_by_turn: dict[int, RunningAccuracy] = defaultdict(RunningAccuracy)
    confusion_counts: Counter[Confusion] = Counter()
    incorrect_turns: list[_IncorrectTurn] = []
    for dialogue, states in track_dialogues(tracker, dialogues):
        canonical_dialogue, canonical_states = canonicalizer.canonicalize_dialogue(dialogue, states)
        frames_by_turn = accumulator.add_dialogue(canonical_dialogue, canonical_states)
        for turn_number, frames in enumerate(frames_by_turn, 1):
            for frame in frames:
                joint_goal_by_turn[min(turn_number, MAX_TURN_NUMBER)].add_sample(frame.joint_goal)
                for slot, result in frame.slot_results.items():
                    if result.is_set:
                        accuracy_by_slot[slot].add_sample(frame.slot_accuracies[slot])
        confusions = list(map(_find_confusions, frames_by_turn, canonical_states, canonical_dialogue.labels))
        confusion_counts.update({confusion: 1 for turn in confusions for confusion in turn})
        if (index := next((index for index, turn in enumerate(confusions) if turn), None)) is not None:
            previous_state = states[index - 1] if index else State()
            incorrect_turns.append(
                _IncorrectTurn(dialogue.id, index + 1, dialogue.turns[index], previous_state, confusions[index])
            )
    sample_size = min(len(incorrect_turns), MAX_TURN_ERRORS)
    sample = [incorrect_turns[index * len(incorrect_turns) // sample_size] for index in range(sample_size)]
    return Diagnosis(
        metrics=accumulator.compute_metrics(tracker.schema, train_domains),
        accuracy_by_slot=dict(sorted(accuracy_by_slot.items(), key=lambda entry: entry[1].mean)),
        joint_goal_by_turn=dict(sorted(joint_goal_by_turn.items())),
        calibration_bins=[bin_ for bin_ in accumulator.calibration_bins if bin_.prediction_count],
        confusions=confusion_counts.most_common(_MAX_CONFUSIONS),
        incorrect_dialogue_count=len(incorrect_turns),
        turn_errors=[_build_turn_error(tracker, incorrect) for incorrect in sample],
    )


def _find_confusions(frames: list[FrameResult], state: State, labels: Labels) -> dict[Confusion, float]:
    """Returns one turn's predictions whose accuracy is below 1, with their scores."""
    confusions = {}
    for frame in frames:
        for slot, accuracy in frame.slot_accuracies.items():
            if accuracy < 1:
                label = labels.lists.get(slot) or labels.state.get(slot, (None,))[0]
                confusion = Confusion(slot, _sort_items(label), _sort_items(state.values.get(slot)))
                confusions[confusion] = frame.slot_results[slot].confidence
    return confusions


def _sort_items(value: Value | None) -> Value | None:
    return tuple(sorted(value)) if isinstance(value, tuple) else value


def _build_turn_error(tracker: Tracker, incorrect: _IncorrectTurn) -> TurnError:
    attention = tracker.attention(incorrect.previous_state, incorrect.turn)
    slot_errors = [
        SlotError(confusion, score, _get_weighted_words(attention, confusion.slot))
        for confusion, score in list(incorrect.confusion_scores.items())[:_MAX_SLOTS_PER_TURN]
    ]
    omitted_slot_count = len(incorrect.confusion_scores) - len(slot_errors)
    return TurnError(incorrect.dialogue_id, incorrect.turn_number, incorrect.turn, slot_errors, omitted_slot_count)


def _get_weighted_words(attention: Attention, slot: str) -> list[tuple[str, float]]:
    """Returns up to `_MAX_WORDS_PER_SLOT` words around `slot`'s highest weight. An ellipsis marks each truncation."""
    if not (weights := attention.weights.get(slot)):
        return []
    words = list(zip(attention.words, weights, strict=True))
    start = max(min(int(np.argmax(weights)) - _MAX_WORDS_PER_SLOT // 2, len(words) - _MAX_WORDS_PER_SLOT), 0)
    end, ellipsis = start + _MAX_WORDS_PER_SLOT, [("…", 0.0)]
    return (ellipsis if start else []) + words[start:end] + (ellipsis if end < len(words) else [])
