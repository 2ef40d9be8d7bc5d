"""The metrics that `launch.evaluate` prints and that training selects checkpoints by."""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from gsat_jax.canonicalization import DialogueCanonicalizer, ValueCanonicalizer
from gsat_jax.dialogue import Dialogue, Labels, get_domain
from gsat_jax.errors import InputError
from gsat_jax.evaluation.protocols import FrameResult, get_protocol
from gsat_jax.schema import Schema
from gsat_jax.state import State
from gsat_jax.tracker import Tracker

CALIBRATION_BIN_COUNT = 10


def evaluate(
    tracker: Tracker, dialogues: Iterable[Dialogue], schema: Schema, train_domains: Iterable[str] = ()
) -> dict[str, Any]:
    """Tracks `dialogues` without their labels, and returns the metrics under the protocol of the data's `schema`.

    A gold value or slot that `tracker` does not know counts as an error. Only the `sgd` protocol reads `train_domains`,
    to separate seen from unseen domains.
    """
    canonicalizer = ScoringCanonicalizer(schema, tracker.schema)
    accumulator = MetricsAccumulator(canonicalizer.schema)
    for dialogue, states in track_dialogues(tracker, dialogues):
        accumulator.add_dialogue(*canonicalizer.canonicalize_dialogue(dialogue, states))
    return accumulator.compute_metrics(tracker.schema, train_domains)


def track_dialogues(tracker: Tracker, dialogues: Iterable[Dialogue]) -> Iterator[tuple[Dialogue, list[State]]]:
    """Yields each dialogue with its predicted states, in one pass over `dialogues` and in bounded memory."""
    dialogues, inputs = itertools.tee(dialogues)
    return zip(dialogues, tracker.track(dialogue.turns for dialogue in inputs), strict=True)


class ScoringCanonicalizer:
    """Maps labels and predictions to one canonical form, although the data's and the tracker's schemas may differ.

    The data's schema applies first, and then the tracker's type if it has one. The synonyms of the tracker's untyped
    slots do not apply, so a tracker cannot merge values that the data distinguishes.

    Attributes:
        schema: The data's schema, with the tracker's definition of each slot that only the tracker gives a type.
    """

    def __init__(self, schema: Schema, tracker_schema: Schema | None) -> None:
        tracker_slots = tracker_schema.slots if tracker_schema else {}
        data_slots = {} if get_protocol(schema).is_span_extraction else schema.slots
        typed_slots = {
            name: slot for name, slot in tracker_slots.items() if slot.type != "string" and name in data_slots
        }
        self._tracker_typed_slots = typed_slots.keys()
        self._slots = typed_slots.keys() | {
            name
            for name, slot in data_slots.items()
            if slot.is_restricted or (slot.synonyms and slot != tracker_slots.get(name))
        }
        self._data_canonicalizer = ValueCanonicalizer(schema)
        self._tracker_canonicalizer = ValueCanonicalizer(tracker_schema or schema)
        overrides = {name: slot for name, slot in typed_slots.items() if not data_slots[name].is_restricted}
        self.schema = replace(schema, slots=schema.slots | overrides) if overrides else schema

    def canonicalize_dialogue(self, dialogue: Dialogue, states: Sequence[State]) -> tuple[Dialogue, Sequence[State]]:
        """Returns `dialogue` and `states` with canonical labels, values and scores."""
        if not self._slots:
            return dialogue, states
        for_labels, for_states = (DialogueCanonicalizer(self._canonicalize_value) for _ in range(2))
        canonical_labels, canonical_states = [], []
        for turn, labels, state in zip(dialogue.turns, dialogue.labels, states, strict=True):
            for_labels.start_turn(turn, labels.informs)
            for_states.start_turn(turn)
            canonical_labels.append(self._canonicalize_labels(for_labels, labels))
            canonical_states.append(self._canonicalize_state(for_states, state))
        return replace(dialogue, labels=tuple(canonical_labels)), canonical_states

    def _canonicalize_value(self, slot: str, value: str, now: datetime | None) -> str:
        value = self._data_canonicalizer(slot, value, now) or value
        return (slot in self._tracker_typed_slots and self._tracker_canonicalizer(slot, value, now)) or value

    def _canonicalize_labels(self, canonicalize: DialogueCanonicalizer, labels: Labels) -> Labels:
        state, lists = dict(labels.state), dict(labels.lists)
        for values in (state, lists):
            for slot in values.keys() & self._slots:
                values[slot] = tuple(canonicalize(slot, value) for value in values[slot])
        return replace(labels, state=state, lists=lists)

    def _canonicalize_state(self, canonicalize: DialogueCanonicalizer, state: State) -> State:
        values, scores = dict(state.values), dict(state.scores)
        for slot in values.keys() & self._slots:
            if isinstance(value := values[slot], str):
                values[slot] = canonicalize(slot, value)
            else:
                values[slot] = tuple(canonicalize(slot, item) for item in value)
        for slot in scores.keys() & self._slots:
            scores[slot] = merged = dict[str, float]()
            for value, score in state.scores[slot].items():
                canonical = canonicalize(slot, value)
                merged[canonical] = min(merged.get(canonical, 0.0) + score, 1.0)
        return replace(state, values=values, scores=scores)


class CalibrationBin(msgspec.Struct):
    """Sums over the predictions whose confidence is in one of `CALIBRATION_BIN_COUNT` equal intervals."""

    prediction_count: int = 0
    confidence_sum: float = 0.0
    correct_count: int = 0


class MetricsAccumulator:
    """Running sums for the metrics. Memory use does not depend on the number of dialogues.

    Attributes:
        calibration_bins: Sums over the slots that are set in the labels or in the prediction.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema, self._protocol = schema, get_protocol(schema)
        self._dialogue_count = self._turn_count = 0
        self._sums_by_domain: dict[str | None, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._frame_counts: Counter[str | None] = Counter()  # by domain
        self._slot_error_sums: dict[str, float] = defaultdict(float)
        self._squared_error_sum = 0.0
        self._true_positive_counts: Counter[str] = Counter()
        self._value_counts: Counter[str] = Counter()  # predictions plus labels, the denominator of F1
        self.calibration_bins = [CalibrationBin() for _ in range(CALIBRATION_BIN_COUNT)]

    def add_dialogue(self, dialogue: Dialogue, states: Sequence[State]) -> list[list[FrameResult]]:
        """Scores `states` against `dialogue`'s labels, and returns each turn's frames. An unscored turn has none."""
        frames_by_turn = [
            self._protocol.score_turn(self._schema, turn, state, labels) if labels.scored else []
            for turn, state, labels in zip(dialogue.turns, states, dialogue.labels, strict=True)
        ]
        self._dialogue_count += 1
        self._turn_count += sum(map(bool, frames_by_turn))
        for frame in itertools.chain.from_iterable(frames_by_turn):
            self._add_frame(frame)
        if self._protocol.is_span_extraction:
            for frames, state, labels in zip(frames_by_turn, states, dialogue.labels, strict=True):
                for frame in frames:
                    self._value_counts.update([*state.values, *labels.state, *labels.lists])
                    self._true_positive_counts.update(slot for slot, each in frame.slot_results.items() if each.correct)
        return frames_by_turn

    def compute_metrics(
        self, tracker_schema: Schema | None = None, train_domains: Iterable[str] = ()
    ) -> dict[str, Any]:
        """Returns the metrics of the dialogues added so far. `tracker_schema` may have slots that the data lacks."""
        if not self._frame_counts:
            raise InputError("there is no turn to score.")
        bins = self.calibration_bins
        prediction_count = max(sum(bin_.prediction_count for bin_ in bins), 1)
        calibration_gap = sum(abs(bin_.confidence_sum - bin_.correct_count) for bin_ in bins)
        return {
            "protocol": self._schema.protocol,
            **self._compute_means(list(self._frame_counts)),
            "calibration_error": calibration_gap / prediction_count,
            "brier_score": self._squared_error_sum / prediction_count,
            **self._compute_domain_metrics(train_domains),
            **(self._compute_f1_metrics() if self._protocol.is_span_extraction else {}),
            "slots": self._compute_slot_accuracies({**self._schema.slots, **(tracker_schema or self._schema).slots}),
            "dialogues": self._dialogue_count,
            "turns": self._turn_count,
            **({"note": self._schema.note} if self._schema.note else {}),
        }

    def _add_frame(self, frame: FrameResult) -> None:
        self._frame_counts[frame.domain] += 1
        sums = self._sums_by_domain[frame.domain]
        sums["joint_goal"] += frame.joint_goal
        sums["turn_request"] += frame.requests_correct
        for name, compute_metric in self._protocol.extra_metrics.items():
            sums[name] += compute_metric(frame)
        gold_in_candidates = True
        for slot, result in frame.slot_results.items():
            gold_in_candidates &= result.gold_in_candidates
            self._slot_error_sums[slot] += 1 - frame.slot_accuracies[slot]
            if result.is_set:
                confidence = result.confidence
                bin_ = self.calibration_bins[int(confidence * CALIBRATION_BIN_COUNT) if confidence < 1 else -1]
                bin_.prediction_count += 1
                bin_.confidence_sum += confidence
                bin_.correct_count += result.correct
                self._squared_error_sum += (confidence - result.correct) ** 2
        sums["candidate_recall"] += gold_in_candidates

    def _count_frames(self, domains: list[str | None]) -> int:
        return sum(self._frame_counts[domain] for domain in domains)

    def _compute_means(self, domains: list[str | None]) -> dict[str, float]:
        sums, frame_count = [self._sums_by_domain[domain] for domain in domains], self._count_frames(domains)
        return {name: sum(domain_sums[name] for domain_sums in sums) / frame_count for name in sums[0]}

    def _compute_domain_metrics(self, train_domains: Iterable[str]) -> dict[str, Any]:
        """Returns the frame count and the seen and unseen domains' metrics, or {} if no frame has a domain."""
        domains: list[str | None] = [domain for domain in self._frame_counts if domain is not None]
        if not domains:
            return {}
        metrics: dict[str, Any] = {"frames": self._frame_counts.total()}
        seen = set(train_domains)
        for name in ("seen", "unseen") if seen else ():
            if group := [domain for domain in domains if (domain in seen) == (name == "seen")]:
                metrics[name] = {**self._compute_means(group), "frames": self._count_frames(group)}
        return metrics

    def _compute_f1_metrics(self) -> dict[str, Any]:
        """Returns each slot's F1, and their mean. A slot with no label and no prediction has no F1."""
        f1_by_slot = {
            slot: 2 * self._true_positive_counts[slot] / self._value_counts[slot]
            for slot in self._schema.slots
            if self._value_counts[slot]
        }
        return {"slot_f1": statistics.fmean(f1_by_slot.values() or [0.0]), "f1_by_slot": f1_by_slot}

    def _compute_slot_accuracies(self, slots: Iterable[str]) -> dict[str, float]:
        """Averages each slot over its domain's frames and whole turns, or over all frames if it has no domain."""
        accuracies = {}
        for slot in slots:
            domain = get_domain(slot)
            if frame_count := self._frame_counts.total() if domain is None else self._count_frames([None, domain]):
                accuracies[slot] = (frame_count - self._slot_error_sums[slot]) / frame_count
        return accuracies
