"""The random variants of training examples."""

import numpy as np
import pytest

from gsat_jax import Act, InputError, Schema, Turn
from gsat_jax.dialogue import Dialogue, Labels
from gsat_jax.models.base import ModelVocabulary
from gsat_jax.models.candidates.augmentation import Augmenter
from gsat_jax.models.candidates.config import CandidateConfig
from gsat_jax.models.candidates.examples import build_examples
from gsat_jax.models.candidates.model import CandidateModel
from gsat_jax.models.candidates.schema_index import LIST_EDIT_ACT, SchemaIndex
from gsat_jax.text.utterance import Utterance

SLOTS = {"inn.name": {}, "inn.beds": {"values": ["1", "2"]}, "inn.nights": {"values": ["1", "2"]}, "cab.time": {}}
SCHEMA = Schema.load({"slots": SLOTS})


def _sample_variants(turn, state, before=None, **rates):
    """Returns 50 variants of the last turn of a dialogue. Of the augmentations with a flag, only `rates` apply."""
    values = {"inn.name": tuple(f"inn {n}" for n in range(30)), "cab.time": ("noon",)}
    vocabulary = ModelVocabulary(("the", "lodge"))
    schema_index, disabled_rates = (
        SchemaIndex(SCHEMA, vocabulary),
        {"invent_rate": 0, "act_dropout": 0, "babble_rate": 0},
    )
    augmenter = Augmenter(CandidateConfig(**disabled_rates | rates), schema_index, vocabulary.words, values, None)
    *_, example = build_examples(Dialogue("d", (Turn(), turn), (Labels(before or {}), Labels(state))), schema_index)
    return [augmenter(example, np.random.default_rng(seed)) for seed in range(50)]


def test_a_synthetic_value_replaces_every_occurrence():
    vocabulary, values = ModelVocabulary(("the", "lodge")), {"inn.name": tuple(f"inn {n}" for n in range(30))}
    config = CandidateConfig(invent_rate=1, act_dropout=0, babble_rate=0)
    augmenter = Augmenter(config, SchemaIndex(SCHEMA, vocabulary), vocabulary.words, values, None)
    turn = Turn("york lodge please", "York Lodge?", (Act("offer", "inn.name", "York Lodge"),))
    (example,) = build_examples(
        Dialogue("d", (turn,), (Labels({"inn.name": ("York Lodge",)}),)), SchemaIndex(SCHEMA, vocabulary)
    )
    for seed in range(20):
        variant = augmenter(example, np.random.default_rng(seed))
        (name,) = variant.after["inn.name"]
        assert name != "York Lodge" and variant.turn.system_acts[0].value == name
        assert variant.turn.system == f"{name.title()}?" and variant.turn.user in (f"{name} please", "")


def test_synthetic_values_go_mostly_to_the_slots_in_invent_for():
    state = {"inn.name": ("elm",), "cab.time": ("noon",)}
    for invent_for, frequent_slot, rare_slot in [("", "inn.name", "cab.time"), ("cab.time", "cab.time", "inn.name")]:
        variants = _sample_variants(Turn("elm at noon"), state, invent_rate=1, invent_for=invent_for)
        assert all(item.after[frequent_slot] != state[frequent_slot] for item in variants)
        assert sum(item.after[rare_slot] != state[rare_slot] for item in variants) < 15
        assert all(Utterance(item.turn.user).find_spans(tag.value) for item in variants for tag in item.user_tags)
    with pytest.raises(InputError, match=r'no open slot "inn.nam".*inn.name'):
        CandidateModel.build_vocabulary(CandidateConfig(invent_for="cab.time, inn.nam"), SCHEMA, [], 1)


def test_word_deletion_keeps_the_values():
    variants = _sample_variants(Turn("book us elm at noon"), {"inn.name": ("elm",), "cab.time": ("noon",)}, skip_rate=1)
    texts = {" ".join(item.turn.user.split()) for item in variants} - {""}
    assert texts == {"book us elm at noon", "book elm at noon", "elm at noon", "book us elm noon"}


def test_mishear_rate_corrupts_only_the_previous_state():
    state, turn = {"inn.name": ("old elm",)}, Turn("yes", system_acts=(Act("confirm", "inn.name", "old elm"),))
    variants = _sample_variants(turn, state, state, invent_rate=1, mishear_rate=1)
    assert all(item.after == state for item in variants)
    previous_values = {item.before.values.get("inn.name") for item in variants}
    assert previous_values == {None, "old", "elm", "the old elm", "lodge old elm"}


def test_list_membership_does_not_reveal_whether_an_item_is_added_or_removed():
    schema = Schema.load({"slots": {"toppings": {"values": ["ham", "egg"], "multiple": True}}})
    vocabulary = ModelVocabulary(("no", "but"), acts=(LIST_EDIT_ACT,))
    schema_index = SchemaIndex(schema, vocabulary)
    config = CandidateConfig(invent_rate=0, babble_rate=0, unlisted_rate=0)
    augmenter = Augmenter(config, schema_index, vocabulary.words, {}, None)
    labels = Labels({}, lists={"toppings": ("ham",)}), Labels({}, lists={"toppings": ("egg",)})
    _, example = build_examples(Dialogue("d", (Turn("ham"), Turn("no ham but egg")), labels), schema_index)
    variants = [augmenter(example, np.random.default_rng(seed)) for seed in range(50)]
    previous_lists = {variant.lists_before.get("toppings", ()) for variant in variants}
    assert set(map(frozenset, previous_lists)) == set(map(frozenset, [(), ("ham",), ("egg",), ("ham", "egg")]))
    assert all(variant.after == example.after for variant in variants)


def test_text_dropout_hides_the_systems_text_and_its_tags_and_keeps_its_acts():
    turn = Turn("yes", "How about Elm Lodge?", (Act("offer", "inn.name", "Elm Lodge"),))
    variants = _sample_variants(turn, {"inn.name": ("Elm Lodge",)}, text_dropout=0.5)
    assert {(bool(each.turn.system), bool(each.system_tags)) for each in variants} == {(True, True), (False, False)}
    assert all(each.turn.system_acts == turn.system_acts for each in variants)
