"""Strips a corpus to texts and states, trains with the defaults, and compares with a lookup of the training values.

python -m benchmarks.states_only --dataset=sgd --raw_dir=RAW/sgd --domains=Hotels_2,Services_1 --workdir=runs/bare
"""

import functools
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from absl import flags
from etils import epath

from data_pipeline.corpus import Corpus
from gsat_jax import InputError, Schema, State, Tracker, Turn
from gsat_jax.dialogue import Dialogue, Labels, get_domain
from gsat_jax.evaluation.metrics import evaluate
from gsat_jax.models.base import Attention, Program
from gsat_jax.schema import Slot
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.value_matching import ValueMatcher
from launch.common.command import run_command
from launch.common.experiment import Experiment
from launch.common.input_flags import load_corpus
from launch.common.training_flags import apply_recipe, define_training_flags

OPTIONS = flags.FlagValues()
define_training_flags(OPTIONS)
flags.DEFINE_list("domains", [], "Keep only the dialogues that stay within these domains.", OPTIONS)
flags.DEFINE_enum("split", "dev", ["dev", "test"], "Which of the corpus's own splits to score.", OPTIONS)


def strip_annotations(corpus: Corpus, domains: Sequence[str]) -> Corpus:
    """Returns `corpus` within `domains`, without acts, spans, requests, descriptions, turn domains or protocol."""

    def is_kept(dialogue: Dialogue) -> bool:
        return not domains or all(set(turn.domains or ()) <= set(domains) for turn in dialogue.turns)

    def read_split(split: str) -> Iterable[Dialogue]:
        for dialogue in filter(is_kept, corpus.readers[split]()):
            turns = tuple(Turn(turn.user, turn.system) for turn in dialogue.turns)
            yield Dialogue(dialogue.id, turns, tuple(Labels(labels.state) for labels in dialogue.labels))

    slots = {
        name: Slot(slot.values) if slot.closed else Slot(open=True)
        for name, slot in corpus.schema.slots.items()
        if not domains or get_domain(name) in domains
    }
    return Corpus(corpus.name, Schema(slots), {split: functools.partial(read_split, split) for split in corpus.readers})


class LookupPredictor:
    """Assigns each training value in the user's text to its most frequent slot. The longest match wins."""

    def __init__(self, dialogues: Iterable[Dialogue]) -> None:
        self._slot_counts_by_value: dict[str, Counter[str]] = defaultdict(Counter)
        spellings = {}
        for labels in (labels for dialogue in dialogues for labels in dialogue.labels):
            for slot, value in ((slot, value) for slot, values in labels.state.items() for value in values):
                self._slot_counts_by_value[normalize_value(value)][slot] += 1
                spellings[normalize_value(value)] = value
        spellings.pop(DONTCARE, None)
        self._matcher = ValueMatcher((("", value, value) for value in spellings.values()), fuzzy=False)

    def step(self, state: State, turn: Turn) -> State:
        for mention in self._matcher.find_in_text(turn.user)[1]:
            state = state.set(
                self._slot_counts_by_value[normalize_value(mention.value)].most_common(1)[0][0], mention.value
            )
        return state

    def track(self, dialogues: Sequence[Sequence[Turn]]) -> list[list[State]]:
        return [list(itertools.accumulate(turns, self.step, initial=State()))[1:] for turns in dialogues]

    def warm_up(self) -> None:
        pass

    def attention(self, state: State, turn: Turn) -> Attention:
        return Attention()

    def get_programs(self, state: State, turn: Turn) -> dict[str, Program]:
        return {}


def main() -> None:
    apply_recipe(OPTIONS)
    corpus, workdir = strip_annotations(load_corpus(OPTIONS), OPTIONS.domains), epath.Path(OPTIONS.workdir)
    train_corpus = Corpus(corpus.name, corpus.schema, {"train": corpus.readers["train"]})  # a tenth is held out as dev
    train, scored_dialogues = train_corpus.split("train"), corpus.split(OPTIONS.split)
    if not scored_dialogues:
        raise InputError(f"no dialogue of {OPTIONS.split} stays within --domains.")
    Experiment(OPTIONS, train_corpus).train_seed(workdir, OPTIONS.seed or 0)
    trackers = {"tracker": Tracker.load(workdir / "model"), "lookup": Tracker(LookupPredictor(train), corpus.schema)}
    joint_goals = {
        name: evaluate(tracker, scored_dialogues, corpus.schema)["joint_goal"] for name, tracker in trackers.items()
    }
    print(
        json.dumps(
            {"split": OPTIONS.split, "trained_on": len(train), "scored_on": len(scored_dialogues), **joint_goals}
        )
    )


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
