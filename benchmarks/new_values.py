"""Holds out a fifth of one slot's values, trains, adds them at load, and scores the turns that inform them.

python -m benchmarks.new_values --recipe=woz_en --raw_dir=RAW/woz --workdir=runs/new_values --split=test
"""

import json
from collections.abc import Sequence

import numpy as np
from absl import flags
from etils import epath
from msgspec.structs import replace

from data_pipeline.corpus import Corpus
from gsat_jax import Tracker
from gsat_jax.dialogue import Dialogue
from gsat_jax.schema import iterate_phrases
from gsat_jax.text.value_matching import ValueMatcher
from launch.common.command import run_command
from launch.common.experiment import Experiment
from launch.common.input_flags import load_corpus
from launch.common.training_flags import apply_recipe, define_training_flags

OPTIONS = flags.FlagValues()
define_training_flags(OPTIONS)
flags.DEFINE_string("slot", "food", "The slot whose values are held out. --seed draws them.", OPTIONS)
flags.DEFINE_enum("split", "dev", ["dev", "test"], "What to score.", OPTIONS)


def remove_values(corpus: Corpus, slot: str, held_out: set[str]) -> Corpus:
    """Returns train, dev and the schema without `held_out`, and without turns that mention one of those values."""
    matcher = ValueMatcher(iterate_phrases(corpus.schema.slots), fuzzy=True)

    def remove_turns(dialogue: Dialogue) -> Dialogue:
        turns, labels, state = [], [], dict[str, tuple[str, ...]]()
        for turn, turn_labels, changes in zip(dialogue.turns, dialogue.labels, dialogue.iterate_changes(), strict=True):
            mentioned_values = {mention.value for mention in matcher.find_in_text(f"{turn.system} {turn.user}")[1]}
            if held_out.isdisjoint([*mentioned_values, *changes.values(), *(act.value for act in turn.system_acts)]):
                state = state | {name: (value,) for name, value in changes.items() if value}
                turns.append(turn)
                labels.append(replace(turn_labels, state=state))
        return Dialogue(dialogue.id, tuple(turns), tuple(labels))

    original_slot = corpus.schema.slots[slot]
    slots = corpus.schema.slots | {
        slot: replace(original_slot, values=tuple(value for value in original_slot.values if value not in held_out))
    }
    splits = {
        name: [dialogue for dialogue in map(remove_turns, corpus.split(name)) if dialogue.turns]
        for name in ("train", "dev")
    }
    return Corpus(
        corpus.name, replace(corpus.schema, slots=slots), {name: dialogues.copy for name, dialogues in splits.items()}
    )


def score_held_out_turns(tracker: Tracker, dialogues: Sequence[Dialogue], slot: str, held_out: set[str]) -> list[bool]:
    """Returns, for each turn that informs a value of `held_out`, whether the state has it afterwards."""
    return [
        state.values.get(slot) == changes[slot]
        for dialogue, states in zip(dialogues, tracker.track(dialogue.turns for dialogue in dialogues), strict=True)
        for state, changes in zip(states, dialogue.iterate_changes(), strict=True)
        if changes.get(slot) in held_out
    ]


def main() -> None:
    apply_recipe(OPTIONS)
    corpus, seed, workdir = load_corpus(OPTIONS), OPTIONS.seed or 0, epath.Path(OPTIONS.workdir)
    values = corpus.schema.slots[OPTIONS.slot].values
    held_out = set(np.random.default_rng(seed).choice(values, round(len(values) / 5), replace=False).tolist())
    Experiment(OPTIONS, remove_values(corpus, OPTIONS.slot, held_out)).train_seed(workdir, seed)
    tracker = Tracker.load(workdir / "model", schema=corpus.schema)
    is_correct = score_held_out_turns(tracker, corpus.split(OPTIONS.split), OPTIONS.slot, held_out)
    print(
        json.dumps(
            {"split": OPTIONS.split, "hidden": sorted(held_out), "turns": len(is_correct), "right": sum(is_correct)}
        )
    )


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
