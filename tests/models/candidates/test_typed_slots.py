"""Typed and multi-valued slots, changes and unmatched values, with a small tracker trained on `clinic.py`."""

import ast
import datetime
import pathlib
import re
import runpy
import sys
import unicodedata

import msgspec
import pytest

from gsat_jax import Act, Change, InputError, State, Tracker, Turn
from gsat_jax.dialogue import Dialogue, Labels
from gsat_jax.models.candidates.examples import ALL_ITEMS, build_examples
from gsat_jax.models.candidates.schema_index import REMOVAL_SUFFIX
from gsat_jax.models.serialization import load_model

pytestmark = pytest.mark.slow

DIRECTORY = pathlib.Path(__file__).parent
NOW = "2027-03-15T10:20"  # a Monday


@pytest.fixture(scope="module")
def model_directory(launch, tmp_path_factory):
    data, workdir = tmp_path_factory.mktemp("clinic"), tmp_path_factory.mktemp("clinic run")
    runpy.run_path(str(DIRECTORY / "clinic.py"))["write_corpus"](data, {"train": 250, "dev": 10})
    sizes = ["--embedding_dim=32", "--hidden_dim=32", "--scorer_dim=48", "--spelling_dim=64", "--batch_size=16"]
    launch(
        "train",
        f"--data={data}",
        f"--workdir={workdir}",
        *sizes,
        "--epochs=12",
        "--learning_rate=0.008",
        "--template_rate=0",
    )
    return workdir / "model"


@pytest.fixture(scope="module")
def clinic(model_directory):
    return Tracker.load(model_directory)


def update_state(tracker, state, user, system="anything else?"):
    return State.from_json(tracker.update(state, user, system=system, now=NOW).to_json())


@pytest.mark.parametrize(
    ("system", "user", "slot", "expected"),
    [
        ("which day?", "wensday", "date", "2027-03-17"),
        ("what time?", "10ish", "time", "10:00"),
        ("what time?", "half past seven", "time", "07:30"),  # 19:30 is above the maximum
        ("how many patients?", "three", "patients", "3"),
        ("your email?", "Anna@example.co.uk", "email", "Anna@example.co.uk"),
        ("your phone number?", "+44 20 7946 0958", "phone", "+442079460958"),
        ("your member id?", "ab-1234", "member id", "AB-1234"),
        ("which doctor?", "dentst", "doctor", "dentist"),
    ],
)
def test_an_answer_gives_a_canonical_value_and_its_span(clinic, system, user, slot, expected):
    state = update_state(clinic, State(), user, system)
    assert (state.values, state.unmatched) == ({slot: expected}, {})
    assert state.changes == (Change(slot, expected, None, state.scores[slot][expected], (0, len(user))),)


@pytest.mark.parametrize(
    ("user", "slot", "current", "text"),
    [
        ("for seven people", "patients", "2", "seven"),
        ("at 6:45 pm", "time", "09:00", "6:45 pm"),
        ("book it for february 30", "date", "2027-03-16", "february 30"),
        ("my email is anna@example", "email", "a@example.com", "anna@example"),
    ],
)
def test_a_value_that_the_slot_does_not_allow_is_unmatched(clinic, user, slot, current, text):
    before = State().set(slot, current)
    state = update_state(clinic, before, user)
    assert (state.values, state.scores, state.changes, state.unmatched) == (
        before.values,
        before.scores,
        (),
        {slot: text},
    )
    assert update_state(clinic, state, "thanks").unmatched == {}


def test_a_closed_slot_keeps_its_value_and_reports_most_unlisted_ones(clinic):
    doctors = ["cardiologist", "midwife", "optician", "neurologist", "vet"]
    states = {
        doctor: update_state(clinic, State().set("doctor", "dentist"), doctor, "which doctor?") for doctor in doctors
    }
    assert all(state.values == {"doctor": "dentist"} for state in states.values())
    assert sum(state.unmatched == {"doctor": doctor} for doctor, state in states.items()) >= 4


def test_a_non_answer_is_no_address(clinic):
    assert update_state(clinic, State(), "why do you need that", "your email?").values == {}


def test_a_restated_value_is_a_change_and_an_idle_turn_has_none(clinic):
    state = update_state(clinic, State({"patients": "2", "insured": "true"}), "for two people")
    assert [(change.slot, change.value, change.previous) for change in state.changes] == [("patients", "2", "2")]
    assert update_state(clinic, state, "no thanks").changes == ()


def test_a_span_refers_to_the_text_as_it_was_given(clinic):
    user = unicodedata.normalize("NFD", "olé, for 3 people")
    (change,) = update_state(clinic, State(), user).changes
    assert user[slice(*change.span)] == "3"


def test_items_are_added_removed_replaced_and_cleared(clinic):
    state = State()
    for user, expected in [
        ("i have fever, cough and nausea", ("fever", "cough", "nausea")),
        ("and rash too", ("fever", "cough", "nausea", "rash")),
        ("no cough after all", ("fever", "nausea", "rash")),
        ("just back pain instead", ("back pain",)),
        ("forget the symptoms", None),
    ]:
        previous, state = state.values.get("symptoms"), update_state(clinic, state, user)
        assert [(change.slot, change.value, change.previous) for change in state.changes] == [
            ("symptoms", expected, previous)
        ]
        assert state.values.get("symptoms") == expected and set(state.scores.get("symptoms", ())) == set(expected or ())


def test_user_acts_edit_a_list(clinic):
    acts = [Act("inform", "symptoms", "Rash"), Act("inform", "symptoms", "nausea"), Act("deny", "symptoms", "cough")]
    state = clinic.update(State().set("symptoms", ["cough", "fever"]), "", user_acts=acts, now=NOW)
    assert state.values["symptoms"] == ("fever", "rash", "nausea")


def test_an_offer_keeps_the_date_of_its_own_turn(clinic):
    state = clinic.update(State(), "thanks", system_acts=[Act("offer", "date", "tomorrow")], now=NOW)
    assert (state.offers | state.values)["date"] == "2027-03-16"


def test_a_relative_date_that_the_application_set_is_resolved(clinic):
    assert update_state(clinic, State().set("date", "tomorrow"), "thanks").values == {"date": "2027-03-16"}


def test_a_date_slot_needs_now(clinic):
    with pytest.raises(InputError, match="now"):
        clinic.update(State(), "hello")


@pytest.mark.parametrize(
    ("user", "after", "expected"),
    [
        ("rash too", ("cough", "fever", "rash"), {"": ("rash",)}),
        ("no cough", ("fever",), {REMOVAL_SUFFIX: ("cough",)}),
        ("only rash", ("rash",), {"": ("rash",), REMOVAL_SUFFIX: (ALL_ITEMS,)}),
        ("only cough", ("cough",), {"": ("cough",), REMOVAL_SUFFIX: (ALL_ITEMS,)}),
        ("drop the first", ("fever",), {REMOVAL_SUFFIX: ("cough",)}),
        ("thanks", ("cough", "fever"), {}),
    ],
)
def test_list_labels_become_edits(model_directory, user, after, expected):
    labels = tuple(Labels({}, lists={"symptoms": items}) for items in (("cough", "fever"), after))
    dialogue = Dialogue("d", (Turn("cough, fever", now=NOW), Turn(user, now=NOW)), labels)
    _, example = build_examples(dialogue, load_model(model_directory).model.schema_index)
    assert example.after == {f"symptoms{suffix}": items for suffix, items in expected.items()}


def test_track_gives_the_changes_of_update(clinic):
    turns = [Turn(user, "anything else?", now=NOW) for user in ("i have cough and fever", "for 9 people", "at 4")]
    state = State()
    for turn, tracked in zip(turns, next(clinic.track([turns])), strict=True):
        state = clinic.step(state, turn)
        assert (state.values, state.unmatched) == (tracked.values, tracked.unmatched)
        assert [msgspec.structs.replace(change, score=0) for change in state.changes] == [
            msgspec.structs.replace(change, score=0) for change in tracked.changes
        ]


def test_the_documented_bot_loop_confirms_and_answers_unmatched(clinic, monkeypatch, capsys):
    page = (DIRECTORY.parents[2] / "docs/types.md").read_text()
    script = re.search(r"## A bot loop.*?```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(script.splitlines()) <= 30
    answers = iter(["tomorrow", "y", "at 4", "n", "at 9", "y", "seven", "two", "y"])
    monkeypatch.setattr(sys, "argv", ["bot.py", "model"])
    monkeypatch.setattr(Tracker, "load", lambda path: clinic)
    exec(script.replace("MIN_SCORE = 0.8", "MIN_SCORE = 1.1"), {"input": lambda prompt: next(answers)})  # confirms all
    unmatched, booked = capsys.readouterr().out.splitlines()
    assert unmatched == 'Sorry, "seven" is not possible for patients.'
    values = ast.literal_eval(booked.removeprefix("Booked: "))
    assert datetime.date.fromisoformat(values.pop("date")) >= datetime.date.today()
    assert values == {"time": "09:00", "patients": "2"}
