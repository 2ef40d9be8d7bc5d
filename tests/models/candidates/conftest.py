"""A model-written corpus of hotels and taxis with state labels only, and a small tracker trained on it."""

import json
import random

import pytest

from gsat_jax import Tracker

SCHEMA = {
    "slots": {
        "hotel.name": {"open": True, "values": ["The Ritz"], "synonyms": {"The Ritz": ["ritzy"]}},
        "hotel.area": {"values": ["north", "south", "docks"]},
        "taxi.from": {},
        "taxi.to": {},
        "taxi.time": {},
    },
    "requestable": ["hotel.phone", "taxi.fare"],
}


def _generate_dialogue(rng):
    def sample_name():
        syllables = ["ka", "lo", "mir", "den", "su", "bra", "tok", "vel", "an", "pi", "gor", "eth"]
        return " ".join("".join(rng.choices(syllables, k=rng.randint(2, 3))).title() for _ in range(rng.randint(1, 2)))

    state, turns = {}, []

    def add_turn(system, user, changes=(), requests=()):
        state.update(changes)
        current_values = {slot: value for slot, value in state.items() if value}
        turns.append({"system": system, "user": user, "state": current_values, "requests": requests})

    area, hotel = rng.choice(["north", "south", "docks", "dontcare"]), sample_name()
    add_turn("which area?", "any will do" if area == "dontcare" else f"the {area}", {"hotel.area": area})
    if rng.random() < 0.4:
        add_turn("", f"a room at {hotel} please", {"hotel.name": hotel})
    else:
        if rng.random() < 0.4:
            add_turn(f"how about {sample_name()}?", "no, another")
        system = f"how about {hotel}?"
        if rng.random() < 0.5:
            add_turn(system, "what is their phone?", requests=["hotel.phone"])
            system = "it is 555"
        add_turn(system, "yes, book it", {"hotel.name": hotel})
    start, end = sample_name(), sample_name()
    phrasings = [(f"a taxi from {start} to {end}", end), (f"a taxi to {end} from {start}", end)]
    user, end = rng.choice([*phrasings, (f"a taxi from {start} to that hotel", hotel)])
    add_turn("anything else?", user, {"taxi.from": start, "taxi.to": end})
    time = f"{rng.randint(7, 11)}:{rng.choice(['15', '30'])}"
    add_turn("when?", f"at {time}", {"taxi.time": time.zfill(5)})
    other = sample_name()
    endings = [(f"no, go to {other} instead", {"taxi.to": other}), ("forget the time", {"taxi.time": None})]
    add_turn("done", *rng.choice([*endings, ("what is the fare?", {}, ["taxi.fare"])]))
    return turns


@pytest.fixture(scope="session")
def trips_directory(tmp_path_factory):
    data_directory, rng = tmp_path_factory.mktemp("trips"), random.Random(0)
    (data_directory / "schema.json").write_text(json.dumps(SCHEMA))
    for split, count in {"train": 240, "dev": 20, "test": 20}.items():
        lines = [json.dumps({"id": f"{split}{n}", "turns": _generate_dialogue(rng)}) + "\n" for n in range(count)]
        (data_directory / f"{split}.jsonl").write_text("".join(lines))
    return data_directory


@pytest.fixture(scope="session")
def trips_workdir(launch, trips_directory, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("trips run")
    size_flags = ["--embedding_dim=24", "--hidden_dim=24", "--scorer_dim=32", "--spelling_dim=64", "--batch_size=16"]
    # Synthetic titles and templates would add a second padded shape, which compiles slowly.
    training_flags = ["--epochs=10", "--learning_rate=0.01", "--title_rate=0", "--template_rate=0"]
    launch("train", f"--data={trips_directory}", f"--workdir={workdir}", *size_flags, *training_flags)
    return workdir


@pytest.fixture(scope="session")
def tracker(trips_workdir):
    return Tracker.load(trips_workdir / "model")
