"""Input at a stated limit is accepted, and input over it is rejected."""

import pytest

from data_pipeline.dialogue_json import MAX_TURNS, parse_dialogue, parse_turn
from data_pipeline.name_lookup import SchemaLookup
from gsat_jax import schema
from gsat_jax.dialogue import MAX_ACTS, MAX_CHARACTERS, MAX_HYPOTHESES, MAX_TURN_CHARACTERS
from gsat_jax.errors import InputError
from gsat_jax.schema import Schema
from gsat_jax.text.tokenization import tokenize

SCHEMALESS_LOOKUP = SchemaLookup(None)


@pytest.mark.parametrize(
    ("build_fields", "size"),
    [
        (lambda n: {"system": "a" * n}, MAX_CHARACTERS),
        (lambda n: {"asr": [{"text": "a"}] * n}, MAX_HYPOTHESES),
        (lambda n: {"user_acts": [{"act": "a"}] * n}, MAX_ACTS),
        (lambda n: {"system_acts": [{"act": "a", "value": "b" * (n - 4)}, {"act": "c"}]}, MAX_CHARACTERS),
        (lambda n: {"candidates": {"slot": ["a" * (n - 3), "b"]}, "system": "c"}, MAX_TURN_CHARACTERS),
    ],
)
def test_a_turns_limits(build_fields, size):
    parse_turn({"user": ""} | build_fields(size), SCHEMALESS_LOOKUP)
    with pytest.raises(InputError, match=f"the limit is {size:,}"):
        parse_turn({"user": ""} | build_fields(size + 1), SCHEMALESS_LOOKUP)


def test_normalization_cannot_take_a_turn_past_the_limit_in_words():
    assert len(tokenize("⑴")) == 3
    assert len(tokenize(parse_turn({"user": "⑴" * (MAX_CHARACTERS // 3)}, SCHEMALESS_LOOKUP).user)) <= MAX_CHARACTERS
    with pytest.raises(InputError, match="once normalised"):
        parse_turn({"user": "⑴" * (MAX_CHARACTERS // 3 + 1)}, SCHEMALESS_LOOKUP)


@pytest.mark.parametrize("turn", [{"x" * 10_000: ""}, {"user": "", "domains": ["x" * 10_000]}])
def test_a_message_does_not_repeat_a_long_name(turn):
    with pytest.raises(InputError, match="x…") as error_info:
        parse_turn(turn, SchemaLookup(Schema.load({"slots": {"inn.name": {}}})))
    assert len(str(error_info.value)) < 500


def test_a_dialogues_turns_are_limited():
    with pytest.raises(InputError, match=f"the limit is {MAX_TURNS:,} entries - at `turns`"):
        parse_dialogue(
            {"turns": [{"user": ""}] * (MAX_TURNS + 1)}, SCHEMALESS_LOOKUP, labelled=False, location="x", default_id="1"
        )


@pytest.mark.parametrize(
    ("limit", "build_fields"),
    [
        ("MAX_SLOTS", lambda n: {"slots": {f"s{i}": {} for i in range(n)}}),
        ("MAX_SLOTS", lambda n: {"slots": {"s": {}}, "requestable": list(range(n))}),
        ("MAX_VALUES", lambda n: {"slots": {"s": {"values": [1], "synonyms": {"1": list(range(2, n + 1))}}}}),
        ("MAX_NAME_CHARACTERS", lambda n: {"slots": {"s": {"values": ["a" * n]}}}),
    ],
)
def test_a_schemas_limits(monkeypatch, limit, build_fields):
    monkeypatch.setattr(schema, limit, 5)
    Schema.load(build_fields(5))
    with pytest.raises(InputError, match="the limit is 5"):
        Schema.load(build_fields(6))


def test_a_schemas_file_is_not_read_past_the_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(schema, "MAX_SCHEMA_BYTES", 10)
    (tmp_path / "schema.json").write_text('{"slots": {"food": {}}}')
    with pytest.raises(InputError, match="limit of 10 bytes"):
        Schema.load(tmp_path / "schema.json")
