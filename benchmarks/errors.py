"""Scores a candidate-set model, and counts its errors by cause. An error that lasts for several turns counts once.

python -m benchmarks.errors --model=runs/sgd/model --dataset=sgd --raw_dir=RAW/sgd [--nosystem_acts]
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from absl import flags
from msgspec.structs import replace

from gsat_jax import InputError, State, Tracker, Turn
from gsat_jax.dialogue import Dialogue, Labels
from gsat_jax.evaluation.metrics import MetricsAccumulator, track_dialogues
from gsat_jax.evaluation.protocols import score_slot
from gsat_jax.models.candidates.predictor import CandidatePredictor
from gsat_jax.models.serialization import load_model
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.utterance import Utterance
from launch.common.command import cache_all_compilations, run_command
from launch.common.input_flags import define_data_flags, load_corpus

_MISSED_CANDIDATE = "missed candidate"

OPTIONS = flags.FlagValues()
flags.DEFINE_string("model", None, "A model directory.", OPTIONS, required=True)
flags.DEFINE_enum("split", "dev", ["dev", "test"], "What to score.", OPTIONS)
flags.DEFINE_boolean("system_acts", True, "Give the tracker the system's acts as well as its text.", OPTIONS)
define_data_flags(OPTIONS)


class ClassifiedError(NamedTuple):
    """A slot that is incorrect after a turn. `is_new` is true if its prediction or label changed in that turn."""

    cause: str
    is_new: bool


def iterate_errors(
    predictor: CandidatePredictor, dialogue: Dialogue, states: Sequence[State]
) -> Iterator[list[ClassifiedError]]:
    """Yields the errors in the active single-valued slots of each turn of `dialogue`."""
    previous_state, previous_labels = State(), Labels({})
    for turn, state, labels in zip(dialogue.turns, states, dialogue.labels, strict=True):
        slots = sorted(filter(turn.is_slot_active, _get_single_values(state).keys() | labels.state.keys()))
        incorrect_slots = [slot for slot in slots if not score_slot(slot, state, labels).correct]
        candidates = predictor.list_candidates(previous_state, turn) if incorrect_slots else {}
        yield [
            ClassifiedError(
                _classify_error(
                    slot,
                    {*candidates[slot], _get_single_values(previous_state).get(slot, "")},
                    incorrect_slots,
                    turn,
                    state,
                    labels,
                ),
                state.values.get(slot) != previous_state.values.get(slot)
                or labels.state.get(slot, ())[:1] != previous_labels.state.get(slot, ())[:1],
            )
            for slot in incorrect_slots
        ]
        previous_state, previous_labels = state, labels


def _get_single_values(state: State) -> dict[str, str]:
    return {slot: value for slot, value in state.values.items() if isinstance(value, str)}


def _classify_error(
    slot: str, candidates: set[str], incorrect_slots: list[str], turn: Turn, state: State, labels: Labels
) -> str:
    values = _get_single_values(state)
    prediction, gold = values.get(slot, ""), labels.state.get(slot, ())
    if gold and set(map(normalize_value, gold)).isdisjoint(map(normalize_value, candidates)):
        return _MISSED_CANDIDATE
    if DONTCARE in (prediction, *gold):
        return "dontcare"
    for other in incorrect_slots:
        pairs = [(values.get(other, ""), gold), (prediction, labels.state.get(other, ()))]
        if other != slot and any(
            normalize_value(value) in map(normalize_value, gold_values) for value, gold_values in pairs
        ):
            return "wrong slot"
    is_in_user_text = any(Utterance(turn.user).find_spans(value) for value in gold or (prediction,))
    return "wrong choice" if is_in_user_text else "wrong carry-over"


def remove_system_acts(dialogue: Dialogue) -> Dialogue:
    """Returns `dialogue` without system acts, as an application that has none would send it."""
    return replace(dialogue, turns=tuple(replace(turn, system_acts=()) for turn in dialogue.turns))


def main() -> None:
    cache_all_compilations()
    corpus, (model, params, temperature) = load_corpus(OPTIONS), load_model(OPTIONS.model)
    predictor = model.build_predictor(params, temperature)
    if not isinstance(predictor, CandidatePredictor):
        raise InputError("only a model of --tracker=candidates has candidates to count.")
    dialogues = (
        dialogue if OPTIONS.system_acts else remove_system_acts(dialogue) for dialogue in corpus.split(OPTIONS.split)
    )
    accumulator, causes, has_all_candidates = MetricsAccumulator(corpus.schema), Counter[str](), []
    for dialogue, states in track_dialogues(Tracker(predictor, model.schema), dialogues):
        accumulator.add_dialogue(dialogue, states)
        for turn in iterate_errors(predictor, dialogue, states):
            causes.update(error.cause for error in turn if error.is_new)
            has_all_candidates.append(all(error.cause != _MISSED_CANDIDATE for error in turn))
    metrics = {
        name: metric
        for name, metric in accumulator.compute_metrics(None, corpus.train_domains()).items()
        if name != "slots"
    }
    recall = {
        "turns_with_every_candidate": sum(has_all_candidates) / len(has_all_candidates),
        "errors": dict(causes.most_common()),
    }
    print(json.dumps({"split": OPTIONS.split, **metrics, **recall}))


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
