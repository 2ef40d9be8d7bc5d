"""Decoding a span or a host candidate, which the test chooses in place of a network."""

import pytest

from gsat_jax import Act, InputError, Schema, State, Turn
from gsat_jax.models.candidates.config import CandidateConfig
from gsat_jax.models.candidates.heads import FIRST_HOST_CANDIDATE
from gsat_jax.models.candidates.model import CandidateModel
from gsat_jax.models.candidates.state_update import StateUpdater


def build_updater(slot, turn):
    schema, config = Schema.load({"slots": {"slot": slot}}), CandidateConfig()
    model = CandidateModel(config, schema, CandidateModel.build_vocabulary(config, schema, [], 3), None)
    parsed_turn = model.generator.parse_turn(State(), turn)
    return StateUpdater(State(), turn, parsed_turn, model.schema_index), parsed_turn


@pytest.mark.parametrize(
    ("slot", "user", "tagged", "expected"),
    [
        ({"type": "integer"}, "2 adults and 3 kids", "3", "3"),
        ({"type": "integer"}, "2 adults and 3 kids", "2 adults and 3 kids", "5"),
        ({"type": "integer", "values": ["3"], "synonyms": {"3": ["a couple"]}}, "a couple", "a couple", "3"),
        ({"type": "time"}, "half past seven", "seven", "19:30"),
        ({}, "book Pier 7 tonight", "Pier 7", "Pier 7"),
        ({}, "tonight at 6:45 pm", "6:45 pm", "6:45 pm"),
        ({}, "call 020 7946 0958", "7946 0958", "020 7946 0958"),
        ({"values": ["rash"]}, "i have a rash", "a rash", "rash"),
        ({"values": ["dentist"]}, "the dentst", "dentst", "dentist"),
        ({"values": ["american"]}, "south american", "south american", None),
        ({"values": ["Austria"]}, "Australia", "Australia", None),
    ],
)
def test_a_tagged_span_gives_its_value(slot, user, tagged, expected):
    updater, parsed_turn = build_updater(slot, Turn(user))
    user_text, start = parsed_turn.turn_text.user, user.index(tagged)
    span = tuple(
        parsed_turn.turn_text.user_start + index for index in user_text.find_covering_span(start, start + len(tagged))
    )
    assert updater._resolve_span("slot", span).value == expected


def test_an_acts_canonical_value_is_not_parsed_again_from_the_text():
    turn = Turn("7:30", user_acts=(Act("inform", "slot", "07:30"),))
    updater, _ = build_updater({"type": "time"}, turn)
    assert updater._decode_outcome("slot", [], FIRST_HOST_CANDIDATE).value == "07:30"


@pytest.mark.parametrize(
    ("pattern", "user", "expected"),
    [(r"\d{3}", "pay 1,250 or 12.345 to 678", ["678"]), (r"^\d{5}$|^[^\d\s]\d{3}$", "it is A123 thanks", ["A123"])],
)
def test_a_pattern_matches_whole_values(pattern, user, expected):
    _, parsed_turn = build_updater({"pattern": pattern}, Turn(user))
    pairs = zip(parsed_turn.candidates, parsed_turn.value_kinds, strict=True)
    assert [candidate.value for candidate, kinds in pairs if f"pattern {pattern}" in kinds] == expected


def test_a_model_trained_without_lists_rejects_a_multiple_slot():
    config = CandidateConfig()
    vocabulary = CandidateModel.build_vocabulary(config, Schema.load({"slots": {"slot": {}}}), [], 3)
    with pytest.raises(InputError, match="--init"):
        CandidateModel(config, Schema.load({"slots": {"slot": {"multiple": True}}}), vocabulary, None)
