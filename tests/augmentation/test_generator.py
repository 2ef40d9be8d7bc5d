"""Properties of generated turns, for any schema."""

import numpy as np
import pytest

from gsat_jax.augmentation.generator import (
    TurnGenerator,
    count_generated_examples,
    explain_missing_templates,
    generate_held_out_dialogues,
    list_template_words,
)
from gsat_jax.canonicalization import ValueCanonicalizer
from gsat_jax.dialogue import Dialogue, Labels, Turn, get_domain
from gsat_jax.schema import Schema
from gsat_jax.text.normalization import DONTCARE, normalize_value

PARCEL_SLOTS = {
    "colour": {"values": ["red", "green", "blue"]},
    "origin city": {},
    "destination city": {},
    "date": {"type": "date"},
    "weight": {"type": "integer", "minimum": 1, "maximum": 30},
    "insured": {"type": "boolean"},
    "order id": {"pattern": "[A-Z]{2}-\\d{4}"},
    "extras": {"values": ["tracking", "signature", "gift wrap", "padding"], "multiple": True},
}
SCHEMAS = {
    "typed": {"slots": PARCEL_SLOTS, "requestable": ["price", "status"]},
    "italian": {"language": "it", "slots": PARCEL_SLOTS},
    "german": {"language": "de-CH", "slots": PARCEL_SLOTS},
    "one value": {"slots": {"x": {"values": ["y"]}}},
    "only a pattern": {"slots": {"id": {"pattern": "\\d{9}"}}},
    "template syntax": {"slots": {"{value}": {"values": ["(a|b)", "<noise>", "{slot}", "\\"]}, "…": {}}},
    "long values": {"slots": {"text": {"values": ["a " * 400 + "b", "c " * 400 + "d"]}}},
}


def generate_turns(schema, count=400, dialogues=()):
    generator, rng = TurnGenerator(schema, dialogues), np.random.default_rng(0)
    return [generator.generate_turn(rng) for _ in range(count)]


@pytest.mark.parametrize("name", SCHEMAS)
def test_labels_are_allowed_and_spans_locate_them(name):
    schema = Schema.load(SCHEMAS[name])
    canonicalize = ValueCanonicalizer(schema)
    for before, turn, labels, unlisted, refused, cleared, *_ in generate_turns(schema):
        for slot, values in (labels.state | labels.lists).items():
            assert schema.slots[slot].multiple == (slot in labels.lists)
            assert all(canonicalize.is_valid(slot, value) for value in values)
        for slot, text in unlisted.items():
            assert canonicalize(slot, text, turn.local_time) is None
        for span in labels.spans:
            text = turn.user[span.start : span.end]
            assert text == text.strip()
            if not schema.slots[span.slot].closed and span.slot not in unlisted:
                value = canonicalize(span.slot, text, turn.local_time)
                assert normalize_value(value) in map(normalize_value, labels.state[span.slot]), turn
        changed = {slot for slot in before.state | labels.state if before.state.get(slot) != labels.state.get(slot)}
        assert changed <= {*labels.informs, *refused, *cleared} or any(
            schema.slots[slot].is_restricted for slot in changed
        )


def test_turns_set_keep_replace_clear_and_edit_lists():
    outcomes = set()
    for before, turn, labels, unlisted, *_ in generate_turns(Schema.load(SCHEMAS["typed"]), 1500):
        old, new = before.state.get("colour"), labels.state.get("colour")
        outcomes.add((old is None, "dontcare" if new == (DONTCARE,) else new and "value", old == new))
        outcomes.add(np.sign(len(labels.lists.get("extras", ())) - len(before.lists.get("extras", ()))))
        outcomes.update(unlisted, labels.requests, (act.act for act in turn.system_acts))
    assert {(True, "value", False), (False, "value", False), (False, "value", True), (False, None, False)} <= outcomes
    assert {(False, "dontcare", False), -1, 1, "colour", "price", "confirm", "offer", "select"} <= outcomes


def test_roles_follow_their_prepositions():
    preceding_words = {"origin city": [], "destination city": []}
    for _, turn, labels, *_ in generate_turns(Schema.load(SCHEMAS["typed"]), 1500):
        for span in labels.spans:
            preceding_words.get(span.slot, []).extend(turn.user[: span.start].lower().split()[-1:])
    assert preceding_words["origin city"].count("from") > 10 * preceding_words["destination city"].count("from") + 10


def test_a_seed_determines_the_turns():
    schema = Schema.load(SCHEMAS["typed"])
    assert generate_turns(schema, 50) == generate_turns(schema, 50)


def test_only_the_training_domains_are_used():
    schema = Schema.load({"slots": {"seen.city": {}, "unseen.song": {"values": ["zyzzyva"]}}})
    dialogues = [Dialogue("", (Turn("to Oslo", domains=("seen",)),), (Labels({"seen.city": ("Oslo",)}),))]
    for _, turn, labels, *_ in generate_turns(schema, dialogues=dialogues):
        assert turn.domains == ("seen",)
        assert set(map(get_domain, labels.state)) <= {"seen"}
        assert "zyzzyva" not in turn.user + turn.system


def test_words_inside_labels_are_not_taught_as_context():
    schema = Schema.load({"slots": {"people": {}}})
    dialogues = [Dialogue("", (Turn(f"{n} people"),), (Labels({"people": (f"{n} people",)}),)) for n in range(2, 9)]
    texts_after = [
        turn.user[span.end :].lower()
        for _, turn, labels, *_ in generate_turns(schema, 1000, dialogues)
        for span in labels.spans
    ]
    assert sum(text.startswith(" people") for text in texts_after) < 0.02 * len(texts_after)


def test_vocabulary_has_no_example_values():
    words = list_template_words(Schema.load(SCHEMAS["typed"]), [])
    assert {"not", "instead", "second"} <= set(words)
    assert "peruvian" not in words


def test_held_out_dialogues_are_only_for_a_small_dev_split():
    schema, dialogue = Schema.load(SCHEMAS["typed"]), Dialogue("", (Turn("hi"),) * 5, (Labels({}),) * 5)
    assert sum(len(each.turns) for each in generate_held_out_dialogues(schema, [], [dialogue] * 2)) >= 200
    assert not generate_held_out_dialogues(schema, [], [dialogue] * 100)


def test_rate_is_the_fraction_of_all_examples():
    assert [count_generated_examples(3000, rate) for rate in (0, 0.25, 0.5)] == [0, 1000, 3000]
    assert count_generated_examples(10, 0.5) == count_generated_examples(1000, 0.5) > 100


def test_other_languages_get_no_templates():
    slots, french = {"x": {}}, [Dialogue("", (Turn("je voudrais une chambre pour deux nuits"),))]
    assert "do not look English" in explain_missing_templates(Schema.load({"slots": slots}), french)
    assert '"fr"' in explain_missing_templates(Schema.load({"slots": slots, "language": "fr"}), french)
    assert explain_missing_templates(Schema.load({"slots": slots, "language": "it"}), french) is None
