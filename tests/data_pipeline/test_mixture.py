"""The base model's training data, built from small model-written corpora."""

import pytest
from etils import epath

from data_pipeline import mixture
from data_pipeline.corpus import Corpus
from data_pipeline.datasets import load_dataset
from data_pipeline.synthetic.scripts import DOMAIN_DIRECTORY, read_domain
from gsat_jax import Act, InputError, Schema, Turn
from gsat_jax.dialogue import Dialogue, Labels, Span, get_domain

SCHEMA = Schema.load(
    {
        "slots": {name: {"description": "a town"} for name in ("hotel.town", "attraction.town", "ferry.port")},
        "requestable": ["hotel.phone"],
    }
)


def build_dialogue(dialogue_id, slot, system_acts=()):
    domains = ("ferry",) if slot == "ferry.port" else ("hotel",)
    turns = (Turn("In Ely", system_acts=system_acts, domains=domains), Turn("Thanks", domains=domains))
    labels = Labels({slot: ("Ely",)}, spans=(Span(slot, 3, 6),))
    return Dialogue(dialogue_id, turns, (labels, Labels(labels.state)))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    train = [build_dialogue(f"hotel{index}", "hotel.town") for index in range(40)]
    train += [
        build_dialogue("excluded state", "attraction.town"),
        build_dialogue("excluded act", "hotel.town", (Act("request", "attraction.town"),)),
    ]
    source = Corpus("multiwoz", SCHEMA, {"train": lambda: train, "dev": lambda: [build_dialogue("dev", "ferry.port")]})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mixture, "read_domains", lambda: list(map(read_domain, sorted(DOMAIN_DIRECTORY.iterdir())[:2])))
        return mixture.build_mixture("base", {"multiwoz": source}, epath.Path(tmp_path_factory.mktemp("raw")), 1)


def list_domains(dialogues):
    return {domain for dialogue in dialogues for turn in dialogue.turns for domain in turn.domains}


def test_no_attraction_dialogue_or_slot_enters_the_mixture(corpus):
    assert not any("excluded" in dialogue.id for dialogue in corpus.split("train"))
    assert not any("attraction" in name for name in corpus.schema.slots)


def test_dev_domains_are_never_labelled_in_train(corpus):
    labelled = {
        split: {get_domain(slot) for dialogue in corpus.split(split) for slot, _ in dialogue.list_values()}
        for split in ("train", "dev")
    }
    assert len(labelled["dev"]) == 2 and labelled["dev"].isdisjoint(labelled["train"])
    assert labelled["dev"].isdisjoint(list_domains(corpus.split("train")))


def test_a_domain_occurs_in_variants_whose_labels_fit_the_schema(corpus):
    variants = [corpus.schema.slots[f"hotel_{index}.town"] for index in range(3)]
    assert [(slot.description, slot.closed) for slot in variants] == [("a town", False), ("", False), ("a town", True)]
    dialogues = [dialogue for dialogue in corpus.split("train") if dialogue.id.startswith("hotel")]
    assert list_domains(dialogues) == {"hotel_0", "hotel_1", "hotel_2"}
    for dialogue in dialogues:
        (span,), (slot,) = dialogue.labels[0].spans, dialogue.labels[0].state
        assert span.slot == slot and dialogue.turns[0].is_slot_active(slot) and dialogue.labels[0].scored
    assert {dialogue.labels[1].scored for dialogue in dialogues} == {True, False}


def test_reading_again_gives_the_same_dialogues(corpus):
    assert list(corpus.readers["train"]()) == list(corpus.readers["train"]())


def test_the_mixture_needs_a_raw_directory():
    with pytest.raises(InputError, match="sgd, multiwoz, multidogo, snips"):
        load_dataset("base")
