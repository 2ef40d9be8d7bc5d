"""Writes samples of the current formats, with their expected outputs: python tests/formats/make.py tests/formats/N

Run it once for each new format, and never again for a released one. The dialogues are model-written.
"""

import contextlib
import itertools
import json
import pathlib
import runpy
import shutil
import sys
from unittest import mock

import jax
import msgspec
import numpy as np

from data_pipeline.folder import read_dialogues, read_folder
from gsat_jax import Tracker
from gsat_jax.training.async_checkpointing import AsyncCheckpointer
from launch import train

FOODS, AREAS = ["thai", "greek", "north american", "crêpes"], ["north", "south", "docks"]
NAMES = ["The Ritz", "Oskerby Inn", "Casa 7", "Bellmont", "Hôtel du Lac"]
SLOTS = {
    "dining.food": {"values": FOODS, "synonyms": {"thai": ["siamese"]}, "description": "cuisine"},
    "dining.area": {"values": AREAS},
}
OPEN_SLOTS = {"hotel.name": {"description": "name of the hotel"}, "hotel.area": {"open": True, "values": AREAS[:2]}}
TYPED_SLOTS = {
    "hotel.date": {"type": "date"},
    "hotel.time": {"type": "time", "minimum": "12:00"},
    "hotel.guests": {"type": "integer", "minimum": 1, "maximum": 8},
    "hotel.code": {"pattern": r"[A-Z]{2}-\d{4}"},
    "hotel.extras": {"values": ["breakfast", "parking", "cot"], "multiple": True},
}
NOW = "2027-03-15T10:20"
REQUESTABLE = ["dining.phone", {"name": "dining.address", "description": "street address"}]
# Scores on these turns are far from 1, so they reveal a change in tokenization, matching or features.
AMBIGUOUS_TURNS = [
    ("", "greak or thaï"),
    ("North, or the Bellmont at 19:30?", "cheaps prices? not the north american one"),
    ("Where?", "docs, or casa 8 by the souht"),
    ("", "book food any phone"),
    ("How about Oskerby Inn in the docks?", "crepe, the ritzy yes"),
    ("", "forget it"),
    ("When?", "wensday at 4 or half past seven, twenty of us, ab-1234, no cot"),
]

COMMON_FLAGS = ["--embedding_dim=8", "--hidden_dim=8", "--learning_rate=0.02", "--epochs=14"]
VECTOR_FLAGS = [
    "--spelling_dim=8",
    "--template_rate=0.02",
    "--batch_size=8",
    "--vectors=vectors/words.txt,ngrams:vectors/ngrams.txt,vectors/pieces",
]
FLAGS_BY_TRACKER = {
    "gsat": ["--data=closed_data", *VECTOR_FLAGS, "--splice_rate=0", "--reword_rate=0"],
    "candidates": ["--data=typed_data", *VECTOR_FLAGS, "--scorer_dim=8"],
    "published": ["--data=data", "--scorer_dim=8"],
}
INTERRUPT_AFTER_EPOCHS = 12  # and one group of steps


def create_typed_turns(index, state):
    """Returns turns that set each of `TYPED_SLOTS`, and remove an item."""
    text, date = [("tomorrow", "2027-03-16"), ("Friday", "2027-03-19"), ("2 April", "2027-04-02")][index % 3]
    guests, hour, code = index % 7 + 1, index % 5 + 2, f"KP-{1000 + 37 * index}"
    booked = state | {"hotel.date": date, "hotel.time": f"{12 + hour}:00", "hotel.guests": str(guests)}
    return [
        {"system": "When?", "user": f"{text} at {hour} pm, {guests} of us", "state": booked},
        {"user": "with parking and a cot", "state": booked | {"hotel.extras": ["parking", "cot"]}},
        {"user": f"no cot, code {code}", "state": booked | {"hotel.extras": ["parking"], "hotel.code": code}},
    ]


def format_dialogue(index, food, area, name, is_typed):
    """With a hotel's `name` and `is_typed`, it uses every field that a turn can have."""
    state = {"dining.food": food, "dining.area": area}
    informed = [{"act": "inform", "slot": "dining.food", "value": food, "score": 0.9}]
    turns = [
        {"user": ["some {} food", "{} please"][index % 2].format(food), "user_acts": informed},
        {
            "system": "Where?",
            "system_acts": [{"act": "request", "slot": "dining.area"}],
            "asr": [
                {"text": "any" if area == "dontcare" else f"the {area}", "score": 0.8},
                {"text": "uh", "score": 0.1},
            ],
            "state": state,
        },
        [
            {"user": "their phone please", "state": state, "requests": ["dining.phone"]},
            {"user": "where is it", "state": state, "requests": ["dining.address"], "scored": False},
            {"user": "forget the food", "state": {"dining.area": area}},
        ][index % 3],
    ]
    turns[0] |= {"state": {"dining.food": food}, "informs": {"dining.food": food}, "gold_acts": informed}
    if name:
        booked = turns[-1]["state"] | {"hotel.name": {"any_of": [name, f"{name} hotel"]}}
        booking = {"user": f"book {name}", "spans": [{"slot": "hotel.name", "start": 5, "end": 5 + len(name)}]}
        offer = {"system": "In the south?", "system_acts": [{"act": "offer", "slot": "hotel.area", "value": "south"}]}
        turns += [
            {**booking, "domains": ["hotel"], "candidates": {"hotel.name": [name]}, "state": booked},
            {**offer, "user": "yes", "state": booked | {"hotel.area": "south"}},
        ]
    if is_typed:
        turns = [turn | {"now": NOW} for turn in (*turns, *create_typed_turns(index, turns[-1]["state"]))]
    return json.dumps({"id": f"d{index}", "turns": turns}, ensure_ascii=False) + "\n"


def write_data(directory, slots, names, splits):
    directory.mkdir()
    is_typed = TYPED_SLOTS.keys() <= slots.keys()
    (directory / "schema.json").write_text(json.dumps({"format": 2, "slots": slots, "requestable": REQUESTABLE}))
    goals = zip(itertools.cycle(FOODS), itertools.cycle([*AREAS, "dontcare", "north"]), itertools.cycle(names))
    lines = (format_dialogue(index, *goal, is_typed) for index, goal in enumerate(goals))
    unseen = format_dialogue(0, "Siamese", "docks", names[0] and "Quillon & Fay", is_typed)
    unseen = unseen.replace("some", "sóme 美味 grek or")
    for split, count in splits.items():
        (directory / f"{split}.jsonl").write_text("".join(itertools.islice(lines, count)), "utf-8")
    ambiguous_turns = [{"system": system, "user": user, "now": NOW, "state": {}} for system, user in AMBIGUOUS_TURNS]
    with (directory / "test.jsonl").open("a", encoding="utf-8") as test:
        test.write(json.dumps({"id": "puzzles", "turns": ambiguous_turns}) + "\n" + unseen)


def write_vectors(directory):
    """Writes one vector source of each type that a model directory can hold."""
    rng, helpers = (
        np.random.default_rng(0),
        runpy.run_path(str(pathlib.Path(__file__).parents[1] / "vectors/conftest.py")),
    )
    directory.mkdir()
    for name, keys in {"words": ["thai", "siamese", "food"], "ngrams": ["2gram-th", "3gram-#BEGIN#gr"]}.items():
        (directory / f"{name}.txt").write_text(
            "".join(f"{key} {rng.normal():.2f} {rng.normal():.2f}\n" for key in keys)
        )
    embeddings = rng.normal(size=(len(helpers["PIECES"]), 2)).astype(np.float32)
    helpers["write_model"](directory / "pieces", {"normalize": True}, {"embeddings": embeddings})


def run_training(*flags):
    train.OPTIONS.unparse_flags()
    with mock.patch.object(sys, "argv", ["train", *flags]), contextlib.suppress(SystemExit):
        train.run_command(train.main, train.OPTIONS, train.__doc__)


def write_run(tracker, flags):
    """Writes a workdir that was interrupted in mid-epoch, a saved state, and the expected outputs."""
    set_latest, checkpoints, workdir = AsyncCheckpointer.set_latest, [], pathlib.Path(tracker, "run")

    def set_latest_and_interrupt(checkpointer, checkpoint):
        set_latest(checkpointer, checkpoint)
        if checkpoint.progress.epochs == INTERRUPT_AFTER_EPOCHS and checkpoint.progress.position.read_count:
            checkpoints.append(checkpoint)
            raise KeyboardInterrupt

    with mock.patch.object(AsyncCheckpointer, "set_latest", set_latest_and_interrupt):
        run_training(f"--tracker={tracker}", *COMMON_FLAGS, *flags, f"--workdir={workdir}")
    run_training(f"--tracker={tracker}", *COMMON_FLAGS, *flags, "--workdir=uninterrupted")
    losses = [json.loads(line)["loss"] for line in pathlib.Path("uninterrupted/metrics.jsonl").read_text().splitlines()]
    for directory in ("uninterrupted", workdir / "tensorboard"):  # its files are named after the machine
        shutil.rmtree(directory)
    for path in workdir.glob(".*"):
        path.unlink()
    for path in [workdir / "run.flags", *workdir.glob("checkpoints/*/*.txt")]:
        path.write_text(path.read_text().replace(str(pathlib.Path.cwd()), "{here}"))

    model, data = Tracker.load(workdir / "model"), flags[0].removeprefix("--data=")
    dialogues = read_dialogues(f"{data}/test.jsonl", model.schema, labelled=False)
    states = [
        list(itertools.accumulate(dialogue.turns, model.step, initial=model.start()))[1:] for dialogue in dialogues
    ]
    pathlib.Path(tracker, "state.json").write_text(states[-1][-2].to_json() + "\n", "utf-8")
    norms = {name: compute_norm(getattr(checkpoints[0].state, name)) for name in ("step", "loss", "mu", "nu")}
    write_json(f"{tracker}/answers.json", {"data": data, "states": states, "checkpoint": norms, "losses": losses})


def compute_norm(tree):
    return float(np.linalg.norm(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])))


def write_json(path, data):
    pathlib.Path(path).write_bytes(msgspec.json.encode(data) + b"\n")


if __name__ == "__main__":
    pathlib.Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        write_data(pathlib.Path("data"), SLOTS | OPEN_SLOTS, NAMES, {"train": 20, "dev": 3, "test": 2})
        write_data(pathlib.Path("closed_data"), SLOTS, [None], {"train": 30, "test": 2})
        all_slots = SLOTS | OPEN_SLOTS | TYPED_SLOTS
        write_data(pathlib.Path("typed_data"), all_slots, NAMES, {"train": 20, "dev": 3, "test": 2})
        corpora = {name: read_folder(name) for name in ("data", "closed_data", "typed_data")}
        splits = {name: {split: corpus.split(split) for split in ("dev", "test")} for name, corpus in corpora.items()}
        write_json("data.json", {name: {"schema": corpus.schema, **splits[name]} for name, corpus in corpora.items()})
        write_vectors(pathlib.Path("vectors"))
        for name, run_flags in FLAGS_BY_TRACKER.items():
            write_run(name, run_flags)
