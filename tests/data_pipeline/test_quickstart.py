import collections

import pytest

from data_pipeline.datasets import load_dataset
from gsat_jax.text.tokenization import tokenize


@pytest.fixture(scope="module")
def corpus():
    return load_dataset("quickstart")


def test_the_corpus_is_named_model_written_and_is_deterministic(corpus):
    assert "model-written" in corpus.name
    assert load_dataset("quickstart").split("test") == corpus.split("test")


def test_train_covers_every_value_and_request(corpus):
    labels = [labels for dialogue in corpus.split("train") for labels in dialogue.labels]
    informs = collections.Counter(pair for turn_labels in labels for pair in turn_labels.informs.items())
    slots = corpus.schema.slots
    assert informs.keys() == {(slot, value) for slot in slots for value in (*slots[slot].values, "dontcare")}
    assert min(informs.values()) >= 10
    assert {name for turn_labels in labels for name in turn_labels.requests} == set(corpus.schema.request_names)


def test_a_food_is_labelled_only_where_it_is_said_or_confirmed(corpus):
    for dialogue in corpus.split("train"):
        for turn, labels in zip(dialogue.turns, dialogue.labels, strict=True):
            confirmed = [act.value for act in turn.system_acts if act.act == "confirm"]
            assert labels.informs.get("food") in [None, "dontcare", *tokenize(turn.user), *confirmed]


@pytest.mark.parametrize("split", ["dev", "test"])
def test_many_held_out_turns_have_words_that_train_lacks(corpus, split):
    train_words = {
        word for dialogue in corpus.split("train") for turn in dialogue.turns for word in tokenize(turn.user)
    }
    has_unseen_word = [
        not train_words.issuperset(tokenize(turn.user)) for dialogue in corpus.split(split) for turn in dialogue.turns
    ]
    assert 0.25 < sum(has_unseen_word) / len(has_unseen_word) < 0.6
