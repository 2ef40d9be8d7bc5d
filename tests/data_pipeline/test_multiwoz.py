"""MultiWOZ in the publisher's layouts, and the merging of several copies. The contents are model-written."""

import json
import shutil

import pytest

from data_pipeline.corpus import SPLITS
from data_pipeline.datasets import load_dataset
from gsat_jax.dialogue import Act, Labels, Span, Turn
from gsat_jax.errors import InputError


def list_ids_by_split(corpus):
    return [[dialogue.id for dialogue in corpus.split(split)] for split in SPLITS]


def edit_dialogues(directory, edit_turn):
    dialogues = json.loads((directory / "data.json").read_text())
    for turn in (turn for dialogue in dialogues.values() for turn in dialogue["log"]):
        edit_turn(turn)
    (directory / "data.json").write_text(json.dumps(dialogues))


@pytest.fixture
def directory_21(multiwoz_dir, tmp_path):
    """The dialogues of `multiwoz_dir` and two of train, in the publisher's layout."""
    directory = tmp_path / "copies/MultiWOZ_2.1"
    directory.mkdir(parents=True)
    shutil.copy(multiwoz_dir / "schema_2.2.json", directory)
    dialogues = {}
    for stem in ("val", "test"):
        split = {f"{name}.json": log for name, log in json.loads((multiwoz_dir / f"{stem}.json").read_text()).items()}
        (directory / f"{stem}ListFile.txt").write_text("\r\n".join(sorted(split)) + "\r\n")
        dialogues |= split
    dialogues |= dict.fromkeys(("WOZ1.json", "train1.json"), dialogues["val1.json"])
    (directory / "data.json").write_text(json.dumps(dialogues))
    return directory


@pytest.fixture
def directory_22(multiwoz_dir, tmp_path):
    def build_turn(index, utterance, *frames):
        speaker = "SYSTEM" if index % 2 else "USER"
        return {"turn_id": str(index), "speaker": speaker, "utterance": utterance, "frames": frames}

    spans = [
        {"slot": "taxi-leaveat", "start": 9, "exclusive_end": 12, "value": "8pm"},
        {"slot": "taxi-departure", "copy_from": "hotel-name", "value": ["gull inn"]},
        {"slot": "hotel-name", "start": 14, "exclusive_end": 17, "value": "dontcare"},
        {"slot": "taxi-arriveby", "start": 90, "exclusive_end": 95, "value": "21:00"},
    ]
    values = {"taxi-leaveat": ["20:00", "8pm"], "hotel-bookpeople": ["2"], "hotel-name": ["dontcare"], "bus-day": ["x"]}
    requests = {"requested_slots": ["hotel-postcode", "police-phone"]}
    turns = [
        build_turn(0, "A cab at 8pm, any inn", {"slots": spans, "state": {"slot_values": values}}),
        build_turn(1, "Two of you?"),
        build_turn(2, "Its postcode?", {"state": requests}),
    ]
    directory = tmp_path / "copies/MultiWOZ_2.2"
    ids = {"train": ["WOZ2", "train1", "train2", "test1"], "dev": ["val2", "val1", "val4"], "test": ["test4"]}
    for split, names in ids.items():
        (directory / split).mkdir(parents=True)
        dialogues = [{"dialogue_id": f"{name}.json", "turns": turns} for name in names]
        (directory / split / "dialogues_001.json").write_text(json.dumps(dialogues))
    shutil.copy(multiwoz_dir / "schema_2.2.json", directory / "schema.json")
    return directory


def write_acts_22(directory, dialogue_id):
    acts = [
        {"Taxi-Inform": [["leaveat", "8pm"]]},
        {"Hotel-Inform": [["choice", "2"], ["parking", "none"]], "Booking-Request": [["bookpeople", "?"]]},
        {"Taxi-Request": [["type", "?"]]},
    ]
    turns = {str(index): {"dialog_act": dialog_act, "span_info": []} for index, dialog_act in enumerate(acts)}
    (directory / "dialog_acts.json").write_text(json.dumps({f"{dialogue_id}.json": turns}))


def test_multiwoz21_is_the_same_in_both_layouts(multiwoz_dir, directory_21):
    expected, actual = (load_dataset("multiwoz21", directory) for directory in (multiwoz_dir, directory_21))
    assert actual.schema == expected.schema
    for split in SPLITS:
        for dialogue, expected_dialogue in zip(actual.split(split), expected.split(split), strict=True):
            assert (dialogue.id, dialogue.turns) == (expected_dialogue.id, expected_dialogue.turns)
            assert dialogue.labels[1:] == expected_dialogue.labels[1:]
            assert dialogue.labels[0].state == expected_dialogue.labels[0].state


def test_spans_in_untokenized_text_mark_the_nearest_occurrence_of_their_value(directory_21):
    spans = [["Hotel-Inform", "Stay", "2", 10, 10], ["Hotel-Inform", "Name", "gull 's inn", 13, 15]]
    text = "Hi, it's 2 of us, for 2 nights at Gull's Inn."
    absent = ["Hotel-Inform", "Area", "docks", 0, 0]
    edit_dialogues(directory_21, lambda turn: turn.update(text=text, span_info=[*spans, absent]))
    labels = load_dataset("multiwoz21", directory_21).split("test")[0].labels[0]
    assert labels.spans == (Span("hotel.stay", 22, 23), Span("hotel.name", 34, 44))


def test_version_24_has_system_acts_in_a_separate_file_and_no_user_acts(directory_21):
    edit_dialogues(directory_21, lambda turn: [turn.pop(key, None) for key in ("dialog_act", "span_info")])
    for path in list(directory_21.glob("*ListFile.txt")):
        path.rename(path.with_suffix(".json"))
    acts = {"1": "No Annotation", "2": {"Hotel-Request": [["Area", "?"]]}, "9": {}}
    (directory_21 / "dialogue_acts.json").write_text(json.dumps({"test3": acts}))
    dialogue = load_dataset("multiwoz", directory_21).split("test")[0]
    assert [turn.system_acts for turn in dialogue.turns] == [(), (), (Act("request", "hotel.area"),), ()]
    assert all(labels.spans is None and not labels.gold_acts for labels in dialogue.labels)
    with pytest.raises(InputError, match="3 of a split's 3 dialogues have none"):
        load_dataset("multiwoz21", directory_21, oracle_lu=True).split("test")


def test_version_22_is_converted_to_the_names_of_21_and_has_no_acts_without_their_file(directory_22):
    corpus = load_dataset("multiwoz", directory_22)
    assert list_ids_by_split(corpus) == [["train1", "train2", "test1", "val2", "val1"], ["val4"], ["test4"]]
    assert corpus.schema.note.endswith("the labels of MultiWOZ 2.2.")
    (dialogue,) = corpus.split("test")
    assert dialogue.turns == (Turn("A cab at 8pm, any inn"), Turn("Its postcode?", "Two of you?"))
    state = {"taxi.leaveAt": ("20:00", "8pm"), "hotel.people": ("2",), "hotel.name": ("dontcare",)}
    assert dialogue.labels == (
        Labels(state, spans=(Span("taxi.leaveAt", 9, 12),)),
        Labels({}, ("hotel.postcode",), spans=()),
    )


def test_version_22_acts_are_converted_like_those_of_21(directory_22):
    write_acts_22(directory_22, "test4")
    (dialogue,) = load_dataset("multiwoz", directory_22).split("test")
    assert dialogue.labels[0].gold_acts == (Act("inform", "taxi.leaveAt", "8pm"),)
    assert dialogue.labels[1].requests == ("hotel.postcode", "taxi.type")
    assert dialogue.turns[1].system_acts == (
        Act("inform_count", None, "2"),
        Act("inform", "hotel.parking", "yes"),
        Act("request", "hotel.people"),
    )


def test_train_has_each_id_once_and_no_woz_test_or_selection_dialogue(directory_21, directory_22):
    corpus, reference = load_dataset("multiwoz", directory_21.parent), load_dataset("multiwoz21", directory_21)
    assert list_ids_by_split(corpus)[0] == ["train1", "val3", "val1", "train2", "val4"]
    assert corpus.split("train")[1:3] == reference.split("train")
    assert corpus.split("dev") == reference.split("dev") and corpus.split("test") == reference.split("test")
    assert (corpus.schema.slots, corpus.schema.requestable) == (reference.schema.slots, reference.schema.requestable)
    assert corpus.schema.note.startswith("A partial copy of MultiWOZ, with 5 training dialogues")


@pytest.mark.parametrize(("has_acts_21", "expected_text"), [(True, "The Gull Inn"), (False, "A cab")])
def test_version_22_is_preferred_only_if_21_lacks_acts(directory_21, directory_22, has_acts_21, expected_text):
    write_acts_22(directory_22, "train1")
    if not has_acts_21:
        edit_dialogues(directory_21, lambda turn: turn.pop("dialog_act"))
    assert load_dataset("multiwoz", directory_21.parent).split("train")[0].turns[0].user.startswith(expected_text)


def test_missing_and_ambiguous_copies_are_reported(directory_21, sgd_dir):
    with pytest.raises(InputError, match="sgd has no MultiWOZ"):
        load_dataset("multiwoz", sgd_dir)
    shutil.copytree(directory_21, directory_21.with_name("MULTIWOZ2.4"))
    with pytest.raises(InputError, match=r"MULTIWOZ2\.4 and .*MultiWOZ_2\.1 each hold"):
        load_dataset("multiwoz", directory_21.parent)
    (directory_21 / "testListFile.txt").unlink()
    with pytest.raises(InputError, match=r"testListFile\.txt is missing"):
        load_dataset("multiwoz", directory_21)


@pytest.mark.parametrize(("content", "message"), [("", "it is empty"), ("test9.json", '"test9" is not in data.json')])
def test_an_invalid_list_file_cannot_move_test_dialogues_to_train(directory_21, content, message):
    (directory_21 / "testListFile.txt").write_text(content)
    with pytest.raises(InputError, match=f"testListFile.txt: .*{message}"):
        load_dataset("multiwoz", directory_21)
