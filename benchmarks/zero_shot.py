"""Scores trackers on three corpora that the base model never saw, from their schemas alone.

python -m benchmarks.zero_shot --raw_dir=RAW --trackers=base,qa,empty

`qa` is an outside baseline: an extractive question-answering model is asked each slot's description about each user
turn. Its threshold is selected on the corpus's dev split, which the base model does without.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import tokenizers
from absl import flags
from etils import epath
from msgspec.structs import replace

from data_pipeline.datasets import load_dataset
from gsat_jax import State, Tracker
from gsat_jax.augmentation.library import sample_evenly
from gsat_jax.canonicalization import ValueCanonicalizer
from gsat_jax.dialogue import Dialogue, Turn
from gsat_jax.evaluation.metrics import MetricsAccumulator
from gsat_jax.io.files import read_arrays
from gsat_jax.nn.bert import apply_bert, convert_checkpoint, parse_config
from gsat_jax.schema import Schema
from gsat_jax.vectors.hub import CONFIG_FILE, TOKENIZER_FILE, WEIGHTS_FILE, fetch_model_file, read_model_text
from launch.common.command import run_command

OPTIONS = flags.FlagValues()
flags.DEFINE_string("raw_dir", None, "The directory with restaurant8k/, multiwoz21/ and woz/.", OPTIONS, required=True)
flags.DEFINE_list("trackers", ["base"], "Any of base, qa, empty, and model directories.", OPTIONS)
flags.DEFINE_list("tasks", ["restaurant8k", "attraction", "woz"], "The tasks to score.", OPTIONS)
flags.DEFINE_integer("interval", 1, "Score every n-th test dialogue.", lower_bound=1, flag_values=OPTIONS)

_QA_MODEL = "distilbert/distilbert-base-cased-distilled-squad"
_QA_THRESHOLDS, _QA_DEV_TURN_COUNT, _MAX_ANSWER_PIECES = range(-10, 26), 150, 8

type TrackFunction = Callable[[Sequence[Dialogue]], list[list[State]]]


class Task(NamedTuple):
    """A zero-shot test. A tracker is given `schema`, and is scored on the slots whose names start with `prefix`."""

    dataset: str
    metric: str
    prefix: str = ""


_TASKS = {
    "restaurant8k": Task("restaurant8k/train_4", "slot_f1"),
    "attraction": Task("multiwoz21", "joint_goal", "attraction."),
    "woz": Task("woz/en", "joint_goal"),
}


class QuestionAnswerer:
    """Runs `_QA_MODEL`. It was trained on no unanswerable question, so a threshold on its logits rejects answers."""

    def __init__(self) -> None:
        fields = json.loads(read_model_text(_QA_MODEL, CONFIG_FILE))
        checkpoint = read_arrays(fetch_model_file(_QA_MODEL, WEIGHTS_FILE))
        self._embeddings, bert = convert_checkpoint(parse_config(fields), checkpoint, fields["model_type"])
        self._weights = jax.device_put(bert.weights)
        self._head = checkpoint["qa_outputs.weight"].T, checkpoint["qa_outputs.bias"]
        self._encode = jax.jit(functools.partial(apply_bert, bert.config, is_unbatched=True))
        self._tokenizer = tokenizers.Tokenizer.from_str(read_model_text(_QA_MODEL, TOKENIZER_FILE)).compile()
        self.find_answer = functools.cache(self._find_answer)

    def _find_answer(self, question: str, context: str) -> tuple[str, float]:
        """Returns the best span of `context`, and the sum of its start and end logits."""
        question_ids = self._tokenizer.encode(question).ids
        pieces = [
            (piece_id, word)
            for word in re.finditer(r"\w+|\S", context)
            for piece_id in self._tokenizer.encode(word[0], add_special_tokens=False).ids
        ]
        if not pieces:
            return "", -np.inf
        ids = [*question_ids, *(piece_id for piece_id, _ in pieces), question_ids[-1]]
        padded_ids = np.pad(ids, (0, -len(ids) % 8))
        states = self._encode(self._weights, self._embeddings[padded_ids], np.arange(len(padded_ids)) < len(ids))
        starts, ends = (np.asarray(states) @ self._head[0] + self._head[1])[len(question_ids) : len(ids) - 1].T
        lengths = np.arange(len(starts))[None] - np.arange(len(starts))[:, None]
        logits = np.where((lengths >= 0) & (lengths < _MAX_ANSWER_PIECES), starts[:, None] + ends[None], -np.inf)
        start, end = np.unravel_index(logits.argmax(), logits.shape)
        return context[pieces[start][1].start() : pieces[end][1].end()], float(logits.max())


def track_with_answers(
    answerer: QuestionAnswerer, schema: Schema, threshold: float, dialogues: Sequence[Dialogue]
) -> list[list[State]]:
    """Sets each slot to its answer if that exceeds `threshold`. A closed slot takes a listed value in the answer."""
    canonicalize = ValueCanonicalizer(schema)

    def update_state(state: State, turn: Turn) -> State:
        values = dict(state.values)
        for name, slot in schema.slots.items():
            answer, logit = answerer.find_answer(f"What is the {slot.description or name}?", turn.user)
            words = answer.split()
            phrases = (
                " ".join(words[start:end]) for start in range(len(words)) for end in range(len(words), start, -1)
            )
            if logit > threshold and (
                value := next(filter(None, (canonicalize(name, each) for each in phrases)), None)
            ):
                values[name] = value
        return State(values)

    return [list(itertools.accumulate(each.turns, update_state, initial=State()))[1:] for each in dialogues]


def select_dialogues(dialogues: Sequence[Dialogue], prefix: str) -> list[Dialogue]:
    """Returns `dialogues` with only the labels of the slots that start with `prefix`, if they have any."""
    if not prefix:
        return list(dialogues)
    restricted = (
        replace(each, labels=tuple(replace(labels, state=_filter_keys(labels.state, prefix)) for labels in each.labels))
        for each in dialogues
    )
    return [each for each in restricted if any(labels.state for labels in each.labels)]


def compute_score(track: TrackFunction, dialogues: Sequence[Dialogue], schema: Schema, task: Task) -> float:
    """Returns the metric of `task` for the states that `track` gives `dialogues`."""
    accumulator = MetricsAccumulator(schema)
    for dialogue, states in zip(dialogues, track(dialogues), strict=True):
        accumulator.add_dialogue(dialogue, [State(_filter_keys(state.values, task.prefix)) for state in states])
    return accumulator.compute_metrics()[task.metric]


def main() -> None:
    get_answerer = functools.cache(QuestionAnswerer)
    for task_name in OPTIONS.tasks:
        task = _TASKS[task_name]
        corpus = load_dataset(task.dataset, epath.Path(OPTIONS.raw_dir) / task.dataset.partition("/")[0])
        scored_schema = replace(corpus.schema, slots=_filter_keys(corpus.schema.slots, task.prefix))
        test = select_dialogues(corpus.split("test"), task.prefix)[:: OPTIONS.interval]
        for name in OPTIONS.trackers:
            if name == "qa":
                track = _tune_answerer(
                    get_answerer(), select_dialogues(corpus.split("dev"), task.prefix), scored_schema, task
                )
            else:
                track = _track_nothing if name == "empty" else _build_track_function(Tracker.load(name, corpus.schema))
            score = compute_score(track, test, scored_schema, task)
            print(
                json.dumps({"task": task_name, "tracker": name, task.metric: score, "dialogues": len(test)}), flush=True
            )


def _tune_answerer(answerer: QuestionAnswerer, dev: Sequence[Dialogue], schema: Schema, task: Task) -> TrackFunction:
    """Returns `track_with_answers` with the best threshold on about `_QA_DEV_TURN_COUNT` turns of `dev`."""
    dev = list(sample_evenly(dev, _QA_DEV_TURN_COUNT * len(dev) // sum(len(each.turns) for each in dev)))
    functions = [functools.partial(track_with_answers, answerer, schema, threshold) for threshold in _QA_THRESHOLDS]
    return max(functions, key=lambda track: compute_score(track, dev, schema, task))


def _build_track_function(tracker: Tracker) -> TrackFunction:
    return lambda dialogues: list(tracker.track(dialogue.turns for dialogue in dialogues))


def _track_nothing(dialogues: Sequence[Dialogue]) -> list[list[State]]:
    return [[State()] * len(dialogue.turns) for dialogue in dialogues]


def _filter_keys[T](items: Mapping[str, T], prefix: str) -> dict[str, T]:
    return {key: item for key, item in items.items() if key.startswith(prefix)}


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
