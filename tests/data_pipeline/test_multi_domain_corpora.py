"""The readers of SGD, MultiWOZ and the unified format."""

import json
import shutil
import zipfile

import pytest
from msgspec.structs import replace

from data_pipeline.corpora import sgd
from data_pipeline.corpus import SPLITS
from data_pipeline.datasets import load_dataset
from data_pipeline.folder import read_folder, write_folder
from gsat_jax import Tracker
from gsat_jax.dialogue import Act, Labels, Span, Turn
from gsat_jax.errors import InputError
from gsat_jax.evaluation.metrics import evaluate
from gsat_jax.schema import Requestable, Slot


def list_ids_by_split(corpus):
    return [[dialogue.id for dialogue in corpus.split(split)] for split in SPLITS]


def test_sgd_has_every_splits_services_and_only_slots_that_enter_a_state(sgd_dir):
    schema = load_dataset("sgd", sgd_dir).schema
    assert list(schema.slots) == ["Ferry_1.port", "Ferry_1.intent", "Kites_1.colour", "Kites_2.colour"]
    assert schema.slots["Ferry_1.intent"] == Slot(("work", "fun"), description="its intent")
    assert not schema.slots["Ferry_1.port"].closed and Requestable("Ferry_1.fare", "its fare") in schema.requestable
    assert schema.note == "A partial copy of SGD, with 1 of 127 train, 1 of 20 dev, 1 of 34 test files."


def test_sgd_turns_have_frames_acts_and_the_whole_state(sgd_dir, monkeypatch):
    monkeypatch.setattr(sgd, "_PUBLISHED_FILE_COUNTS", dict.fromkeys(SPLITS, 1))
    corpus = load_dataset("sgd", sgd_dir)
    (dialogue,) = corpus.split("train")
    assert not corpus.schema.note
    assert [turn.domains for turn in dialogue.turns] == [("Ferry_1",), ("Ferry_1", "Kites_1"), ("Kites_1",)]
    assert dialogue.turns[1].system_acts == (
        Act("inform_count", None, "4"),
        Act("offer", "Ferry_1.fare", "$9"),
        Act("request", "Ferry_1.intent", "work"),
        Act("request", "Ferry_1.intent", "fun"),
    )
    first, second, third = dialogue.labels
    port = {"Ferry_1.port": ("the old quay", "Old Quay")}
    assert first.spans == (Span("Ferry_1.port", 11, 23),) and first.gold_acts[0] == Act("inform_intent", None, "Sail")
    assert second == Labels(port, ("Ferry_1.fare",), spans=(), gold_acts=(Act("select"),))
    assert third.state == port | {"Kites_1.colour": ("red",)}
    assert not any(turn.user_acts for turn in dialogue.turns)


def test_sgd_files_without_user_acts_keep_their_requests_and_reject_oracle_lu(sgd_dir):
    (dialogue,) = json.loads((sgd_dir / "train/dialogues_001.json").read_text())
    for frame in (frame for turn in dialogue["turns"][::2] for frame in turn["frames"]):
        del frame["actions"]
    (sgd_dir / "train/dialogues_002.json").write_text(json.dumps([dialogue | {"dialogue_id": "2_00000"}]))
    with_acts, without_acts = load_dataset("sgd", sgd_dir).split("train")
    assert without_acts.turns == with_acts.turns
    assert without_acts.labels == tuple(replace(labels, gold_acts=()) for labels in with_acts.labels)
    oracle = load_dataset("sgd", sgd_dir, oracle_lu=True)
    assert oracle.split("dev")[0].turns[0].user_acts
    with pytest.raises(InputError, match="1 of a split's 2 dialogues have none"):
        oracle.split("train")


@pytest.mark.parametrize("directory", ["sgd_x/data", "sgd_x"])
def test_sgd_x_paraphrases_are_matched_by_slot_index(sgd_dir, directory):
    assert sgd.read_paraphrases(sgd_dir) == {}
    for number in (2, 1):
        services = json.loads((sgd_dir / "train/schema.json").read_text())
        for service in services:
            service["service_name"] += str(number)
            for index, slot in enumerate(service["slots"]):
                slot |= {"name": f"slot{index}_v{number}", "description": f"variant {number}"}
        path = sgd_dir / f"{directory}/v{number}/train/schema.json"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(services))
    paraphrases = sgd.read_paraphrases(sgd_dir)
    assert list(paraphrases) == ["Ferry_1.port", "Ferry_1.intent", "Ferry_1.fare", "Kites_1.colour"]
    assert paraphrases["Ferry_1.intent"] == [("Ferry_1.slot1_v1", "variant 1"), ("Ferry_1.slot1_v2", "variant 2")]
    path.write_text(json.dumps(services[::-1]))
    with pytest.raises(InputError, match=r"v1/train/schema\.json must have the services"):
        sgd.read_paraphrases(sgd_dir)


def test_sgd_and_its_converted_directory_score_equally_by_seen_and_unseen_services(sgd_dir, tmp_path, launch):
    data = ["--dataset=sgd", f"--raw_dir={sgd_dir}", "--oracle_lu"]
    launch("convert", *data, f"--output={tmp_path}/converted")
    direct = json.loads(launch("evaluate", "--model=focus", *data))
    converted = json.loads(launch("evaluate", "--model=focus", f"--data={tmp_path}/converted"))
    assert converted | {"data": direct["data"]} == direct
    assert (direct["seen"]["frames"], direct["unseen"]["frames"], direct["turns"]) == (2, 2, 3)
    assert (direct["seen"]["turn_request"], direct["unseen"]["turn_request"]) == (0.5, 1)
    assert "partial copy" in direct["note"]


def test_multiwoz_keeps_its_labels_in_five_domains(multiwoz_dir):
    corpus = load_dataset("multiwoz21", multiwoz_dir)
    assert len(corpus.schema.slots) == 30 and len(corpus.schema.domains) == 5
    assert [name for name, slot in corpus.schema.slots.items() if slot.closed] == ["attraction.area"]
    dialogue = corpus.split("test")[0]
    assert [labels.state for labels in dialogue.labels] == [
        {"hotel.name": ("gull inn",), "hotel.area": ("dontcare",)},
        {"hotel.type": ("hotel", "hut")},
        {},
        {"hotel.people": ("2",)},
    ]
    assert dialogue.labels[0].spans == (Span("hotel.name", 4, 12),)
    assert dialogue.labels[1].requests == ("hotel.postcode",)
    assert dialogue.turns[0] == Turn("The Gull Inn , anywhere")


def test_multiwoz_bookings_take_their_domain_from_the_systems_own_acts(multiwoz_dir):
    _, without_domain, offer, booking = load_dataset("multiwoz21", multiwoz_dir).split("test")[0].turns
    assert without_domain.system_acts == (Act("offerbook", None, "friday"),)  # only the user has named the hotel so far
    assert offer.system_acts == (
        Act("offer", "hotel.pricerange", "low"),
        Act("offer", "hotel.parking", "yes"),
        Act("inform_count", None, "2"),
        Act("inform", "taxi.type", "van"),
    )
    assert booking.system_acts == (Act("request", "hotel.people"), Act("request", "restaurant.time"), Act("reqmore"))


def test_multiwoz_trains_on_dev_and_says_so_only_without_its_train_file(multiwoz_dir):
    partial = load_dataset("multiwoz21", multiwoz_dir)
    assert list_ids_by_split(partial) == [["val3", "val1"], ["val2"], ["test3", "test1", "test2"]]
    assert "without its train split" in evaluate(Tracker.load("rule"), partial.split("dev"), partial.schema)["note"]
    with zipfile.ZipFile(multiwoz_dir / "train.json.zip", "w") as archive:
        archive.writestr("train.json", (multiwoz_dir / "val.json").read_text().replace('"val', '"train'))
    complete = load_dataset("multiwoz21", multiwoz_dir)
    assert (
        list_ids_by_split(complete)[:2] == [["train3", "train1", "train2"], ["val3", "val1", "val2"]]
        and not complete.schema.note
    )
    (multiwoz_dir / "train.json.zip").write_text("a pointer to a large file")
    with pytest.raises(InputError, match=r"train\.json\.zip: it is not the publisher's archive"):
        load_dataset("multiwoz21", multiwoz_dir)


def test_unified_has_the_ontologys_slots_and_merges_system_turns(unified_dir):
    corpus = load_dataset("unified", unified_dir)
    assert corpus.schema.slots == {
        "zoo.animal": Slot(open=True, description="what to see"),
        "zoo.pass": Slot(("day", "year")),
    }
    assert list_ids_by_split(corpus) == [["zoo-0", "zoo-2"], ["zoo-4"], ["zoo-1"]]
    (dialogue,) = corpus.split("test")
    opening = Turn("An okapi. Hours?", "Hello. A day pass?", (Act("greet"), Act("offer", "zoo.pass", "day")))
    assert dialogue.turns == (opening, Turn("The tall one"))
    assert [(labels.state, labels.requests, labels.spans) for labels in dialogue.labels] == [
        ({"zoo.animal": ("okapi", "giraffe")}, ("zoo.hours",), (Span("zoo.animal", 3, 8),)),
        ({"zoo.animal": ("okapi", "giraffe")}, (), None),
    ]


def test_unified_is_read_zipped_or_unpacked(unified_dir, tmp_path):
    shutil.copytree(unified_dir, tmp_path / "unpacked/data")
    shutil.make_archive(tmp_path / "zipped/data", "zip", tmp_path / "unpacked")
    plain, *others = (load_dataset("unified", tmp_path / name) for name in ("unified", "unpacked", "zipped"))
    assert all(other.split("train") == plain.split("train") and other.schema == plain.schema for other in others)


def test_unified_may_lack_a_split_but_not_states(unified_dir, tmp_path):
    dialogues = json.loads((unified_dir / "dialogues.json").read_text())
    (unified_dir / "dialogues.json").write_text(json.dumps([dialogues[0], dialogues[2]]))
    corpus = load_dataset("unified", unified_dir)
    write_folder(corpus, tmp_path / "converted")
    assert len(corpus.split("dev")) == 1 and corpus.split("dev") == read_folder(tmp_path / "converted").split("dev")
    with pytest.raises(InputError, match="no test split"):
        corpus.split("test")
    (unified_dir / "ontology.json").write_text('{"domains": {}, "state": {}}')
    with pytest.raises(InputError, match="no states to learn from"):
        load_dataset("unified", unified_dir)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "slots", "spans_agree"), [("sgd", 248, 0.99), ("multiwoz21", 30, 0.85)])
def test_real_dev_labels_agree_with_the_schema_and_the_text(real_corpora, name, slots, spans_agree):
    corpus = load_dataset(name, real_corpora / name)
    assert len(corpus.schema.slots) == slots
    spans, listed = [], []
    for dialogue in corpus.split("dev"):
        for turn, labels, changes in zip(dialogue.turns, dialogue.labels, dialogue.iterate_changes(), strict=True):
            assert all(map(turn.is_slot_active, changes))
            for span in labels.spans:
                spans.append(
                    turn.user[span.start : span.end].lower() in map(str.lower, labels.state.get(span.slot, ()))
                )
            closed = [(corpus.schema.slots[slot], value) for slot, value in changes.items() if value]
            listed += [value in (*slot.values, "dontcare") for slot, value in closed if slot.closed]
    assert sum(spans) / len(spans) > spans_agree and sum(listed) / len(listed) > 0.99
