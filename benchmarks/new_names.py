"""Scores models on dev with one open slot's values replaced by names that training never saw.

python -m benchmarks.new_names --model=runs/sim_m/seed_0/model --dataset=m2m/sim_m --raw_dir=RAW/m2m --slot=movie
"""

import itertools
import json
import pathlib
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from absl import flags
from msgspec.structs import replace

from gsat_jax import InputError, State, Tracker
from gsat_jax.dialogue import Dialogue
from gsat_jax.evaluation.metrics import MetricsAccumulator, track_dialogues
from gsat_jax.evaluation.protocols import score_slot
from gsat_jax.io.records import read_text
from gsat_jax.text.normalization import DONTCARE
from launch.common.command import cache_all_compilations, run_command
from launch.common.input_flags import define_data_flags, load_corpus

_TITLES_FILE = pathlib.Path(__file__).with_name("titles.txt")  # of films from before 2016, which a model listed
_DIALOGUES_PER_NAME = 6

OPTIONS = flags.FlagValues()
flags.DEFINE_multi_string("model", None, "A model directory. Repeat the flag for several.", OPTIONS, required=True)
flags.DEFINE_string("slot", None, "The slot whose values are replaced.", OPTIONS, required=True)
flags.DEFINE_string("names", str(_TITLES_FILE), "A file with one name per line.", OPTIONS)
flags.DEFINE_boolean("errors", False, "Also print each dialogue's first wrong turn, to stderr.", OPTIONS)
define_data_flags(OPTIONS)


def substitute_names(dialogues: Sequence[Dialogue], slot: str, names: Sequence[str]) -> Iterator[Dialogue]:
    """Yields `_DIALOGUES_PER_NAME` dialogues for each of `names`, which replaces their only value of `slot`."""
    slot_values = [
        {value for labels in dialogue.labels for value in labels.state.get(slot, ())} - {DONTCARE}
        for dialogue in dialogues
    ]
    usable = [
        (dialogue, min(values)) for dialogue, values in zip(dialogues, slot_values, strict=True) if len(values) == 1
    ]
    if not usable:
        raise InputError(f'no dialogue of dev gives the slot "{slot}" just one value.')
    shuffled = np.random.default_rng(0).permutation([*names] * _DIALOGUES_PER_NAME).tolist()
    for name, (dialogue, value) in zip(shuffled, itertools.cycle(usable)):
        without_spans = replace(dialogue, labels=tuple(replace(labels, spans=None) for labels in dialogue.labels))
        pattern = re.compile(rf"(?<!\w){re.escape(value)}(?!\w)", re.IGNORECASE)
        yield msgspec.convert(_replace_strings(msgspec.to_builtins(without_spans), pattern, name), Dialogue)


def _replace_strings(tree: Any, pattern: re.Pattern[str], replacement: str) -> Any:
    if isinstance(tree, dict):
        return {key: _replace_strings(item, pattern, replacement) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return [_replace_strings(item, pattern, replacement) for item in tree]
    return pattern.sub(lambda _: replacement, tree) if isinstance(tree, str) else tree


def format_first_error(dialogue: Dialogue, states: Sequence[State]) -> str | None:
    """Returns the first incorrect turn of `dialogue` with its predictions and labels, or None."""
    for turn, state, labels in zip(dialogue.turns, states, dialogue.labels, strict=True):
        slots = sorted(state.values.keys() | labels.state.keys())
        if incorrect_slots := [slot for slot in slots if not score_slot(slot, state, labels).correct]:
            details = (
                f"{slot}: {state.values.get(slot)!r} for {labels.state.get(slot, ())}" for slot in incorrect_slots
            )
            return " | ".join([turn.user, *details])
    return None


def main() -> None:
    cache_all_compilations()
    corpus, names = load_corpus(OPTIONS), read_text(OPTIONS.names).splitlines()
    dialogues = list(substitute_names(corpus.split("dev"), OPTIONS.slot, [name for name in names if name.strip()]))
    joint_goals = []
    for tracker in map(Tracker.load, OPTIONS.model):
        accumulator = MetricsAccumulator(corpus.schema)
        for dialogue, states in track_dialogues(tracker, dialogues):
            accumulator.add_dialogue(dialogue, states)
            if OPTIONS.errors and (error := format_first_error(dialogue, states)):
                print(error, file=sys.stderr)
        joint_goals.append(accumulator.compute_metrics(None, ())["joint_goal"])
    print(json.dumps({"dialogues": len(dialogues), "joint_goal": joint_goals, "mean": float(np.mean(joint_goals))}))


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
