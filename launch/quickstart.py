"""Tracks a conversation with the base model, from a schema alone. Then trains G-SAT on the built-in corpus."""

import json
from datetime import datetime

from absl import flags
from etils import epath

from gsat_jax import Act, Tracker
from gsat_jax.state import list_items
from launch.common.command import run_command
from launch.common.experiment import open_experiment
from launch.common.training_flags import define_training_flags

OPTIONS = flags.FlagValues()
define_training_flags(OPTIONS)
OPTIONS.set_default("recipe", "quickstart")
OPTIONS.set_default("workdir", "runs/quickstart")

_BASE_SCHEMA = {
    "slots": {
        "name": {"description": "the customer's name"},
        "bike": {"values": ["city", "mountain", "electric"], "description": "kind of bike to hire"},
        "day": {"type": "date"},
        "count": {"type": "integer", "description": "number of bikes"},
    }
}
_BASE_TURNS: list[tuple[str, list[Act], str]] = [
    ("", [], "Hi, we need two mountain bikes for tomorrow."),
    ("What name should I put down?", [], "Amara Lindqvist"),
    ("Anything else?", [], "Actually, make them electric."),
]
_CORPUS_TURNS = [
    ("", [], "Hi, I'm after some cheap thai food."),
    ("Which part of town?", [Act("request", "area")], "I don't mind."),
    ("Bangkok Corner is cheap.", [], "Actually, make that italian."),
    ("Then try Da Vinci.", [], "Great, what's their phone number and address?"),
]


def main() -> None:
    workdir = epath.Path(OPTIONS.workdir)
    slots = ",\n".join(f"  {json.dumps(name)}: {json.dumps(slot)}" for name, slot in _BASE_SCHEMA["slots"].items())
    with open_experiment(OPTIONS) as experiment:
        print(f'1. With no training: Tracker.load("base", schema=…), for these slots:\n\n{slots}\n', flush=True)
        _print_conversation(Tracker.load("base", _BASE_SCHEMA), _BASE_TURNS)
        print("2. With labelled dialogues: training G-SAT, the fastest tracker.", flush=True)
        dev_metrics = experiment.train_seed(workdir, experiment.training_config.seed)
    print(f"\nOn {dev_metrics['turns']} dev turns of the built-in corpus (model-written):")
    print(f"joint goal {dev_metrics['joint_goal']:.1%}, turn request {dev_metrics['turn_request']:.1%}\n")
    _print_conversation(Tracker.load(workdir / "model"), _CORPUS_TURNS)
    print(f'Use it from Python: Tracker.load("{workdir / "model"}")')


def _print_conversation(tracker: Tracker, turns: list[tuple[str, list[Act], str]]) -> None:
    state = tracker.start()
    for system, system_acts, user in turns:
        state = tracker.update(state, user, system=system, system_acts=system_acts, now=datetime.now())
        values = ", ".join(
            f"{slot} = {item} ({state.scores[slot][item]:.2f})"
            for slot, value in state.values.items()
            for item in list_items(value)
        )
        requests = f"; asks for {', '.join(state.requests)}" if state.requests else ""
        print((f"system: {system}\n" if system else "") + f"  user: {user}\n state: {values}{requests}\n")


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
