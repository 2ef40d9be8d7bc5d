"""G-SAT's augmentation functions."""

import numpy as np

from gsat_jax import Schema, Turn
from gsat_jax.dialogue import Dialogue, Labels
from gsat_jax.models.gsat.augmentation import misspell_text, substitute_requested_value, swap_request
from gsat_jax.schema import iterate_phrases
from gsat_jax.text.value_matching import ValueMatcher

SLOT_VALUES = {"food": ["north american", "寿司", "thai"], "area": ["north", "south"], "room": ["10001"]}
SCHEMA = Schema.load({"slots": {slot: {"values": values} for slot, values in SLOT_VALUES.items()}})


def test_a_substituted_value_is_requested_and_not_informed():
    original = Dialogue("d", (Turn("is it Thai?"),), (Labels({}, ("food", "phone"), {}),))
    matcher, requested_slots = ValueMatcher(iterate_phrases(SCHEMA.slots), fuzzy=True), set()
    for seed in range(40):
        dialogue = substitute_requested_value(original, SCHEMA, matcher, np.random.default_rng(seed))
        (turn,), (labels,) = dialogue.turns, dialogue.labels
        slot, phone = labels.requests
        assert turn.user.removeprefix("is it ").removesuffix(" ?") in SCHEMA.slots[slot].values
        assert phone == "phone" and not labels.informs
        requested_slots.add(slot)
    assert requested_slots == set(SCHEMA.slots)


def test_swapping_a_request_changes_its_text_and_its_label_together():
    schema = Schema(SCHEMA.slots, ("Telefon", "adresse", "name"))
    original = Dialogue("d", (Turn("die Telefonnummer und wo?"),), (Labels({}, ("Telefon", "adresse")),))
    swapped = [swap_request(original, schema, np.random.default_rng(seed)) for seed in range(30)]
    assert {(dialogue.turns[0].user, dialogue.labels[0].requests) for dialogue in swapped} == {
        ("die Telefonnummer und wo?", ("Telefon", "adresse")),
        ("die name und wo ?", ("name", "adresse")),
    }


def test_misspelling_changes_only_long_words_and_keeps_their_first_letter():
    texts = {misspell_text("not 123456 hungarian", np.random.default_rng(seed)) for seed in range(30)}
    assert len(texts) > 5 and all(text.startswith("not 123456 h") for text in texts)
