"""The validation of a schema's types and limits, and the canonical form of its values."""

from datetime import datetime

import pytest

from gsat_jax import InputError, Schema, State, Turn, schema
from gsat_jax.canonicalization import ValueCanonicalizer
from gsat_jax.io.records import parse_json

NOW = datetime(2027, 3, 15, 10, 20)
SCHEMA = Schema.load(
    {
        "slots": {
            "date": {"type": "date"},
            "time": {"type": "time", "minimum": "08:00", "maximum": "17:30"},
            "guests": {"type": "integer", "minimum": 2, "maximum": 12},
            "weight": {"type": "number", "minimum": 0},
            "insured": {"type": "boolean"},
            "email": {"type": "email"},
            "phone": {"type": "phone"},
            "code": {"pattern": r"[A-Z]{2}-\d{4}"},
            "start": {"type": "time", "values": ["09:00", "14:00"], "synonyms": {"09:00": ["early"]}},
            "toppings": {"values": ["ham", "olives"], "multiple": True},
            "name": {},
        }
    }
)


def load_slot(fields, **options):
    return Schema.load({"slots": {"a": fields}, **options})


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        ({"type": " Date "}, {"type": "date"}),
        ({"type": "", "pattern": "", "minimum": ""}, {}),
        ({"type": "time", "minimum": "8:00"}, {"type": "time", "minimum": "08:00"}),
        ({"type": "time", "maximum": "17:30:00"}, {"type": "time", "maximum": "17:30"}),
        ({"type": "time", "maximum": "5:30 PM"}, {"type": "time", "maximum": "17:30"}),
        ({"type": "date", "minimum": "March 16, 2027"}, {"type": "date", "minimum": "2027-03-16"}),
        ({"type": "integer", "values": ["two", 3.0, "03"]}, {"type": "integer", "values": ["2", "3"]}),
        ({"type": "number", "maximum": "2.50"}, {"type": "number", "maximum": "2.5"}),
        ({"type": "boolean", "values": ["Yes", "No"]}, {"type": "boolean"}),
        (
            {"type": "time", "values": ["9am", "noon"], "synonyms": {"9am": ["early"], "09:00": ["first"]}},
            {"type": "time", "values": ["09:00", "12:00"], "synonyms": {"09:00": ["early", "first"]}},
        ),
    ],
)
def test_a_slot_as_people_write_it_equals_the_clean_one(written, clean):
    assert load_slot(written) == load_slot(clean)


def test_a_locale_name_is_a_language_tag_that_orders_day_and_month():
    british = load_slot({"type": "date", "minimum": "01/02/2027"}, language="en_GB")
    assert (british.language, british.slots["a"].minimum) == ("en-GB", "2027-02-01")
    with pytest.raises(InputError, match='"English" is not a known BCP 47 tag'):
        load_slot({}, language="English")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"type": "intger"}, 'Did you mean "integer"'),
        ({"minimum": 1}, "need one of the types"),
        ({"type": "integer", "minimum": 1.5}, '"1.5" is not a fixed integer'),
        ({"type": "integer", "minimum": 10, "maximum": 9}, 'above "maximum"'),
        ({"type": "integer", "values": ["5 or more"]}, '"5 or more" is not a fixed integer'),
        ({"type": "integer", "values": [1, 6], "maximum": 5}, 'the value "6" is outside'),
        ({"type": "number", "maximum": float("inf")}, "is not a fixed number"),
        ({"type": "date", "minimum": "today"}, '"today" is not a fixed date'),
        ({"type": "date", "minimum": "2027-02-30"}, "is not a fixed date"),
        ({"type": "time", "values": ["half past 7"]}, "is ambiguous"),
        ({"type": "time", "minimum": "25:00"}, "is not a fixed time"),
        ({"type": "boolean", "multiple": True}, "a boolean slot cannot"),
        ({"pattern": "[a-"}, "not a regular expression"),
        ({"pattern": r"\d+", "values": ["abc"]}, 'does not match "pattern"'),
    ],
)
def test_an_invalid_slot_is_named_with_the_cause(fields, message):
    with pytest.raises(InputError, match=f'the slot "a".*{message}'):
        load_slot(fields)


def test_a_typed_schema_round_trips_through_json():
    assert Schema.load(parse_json(SCHEMA.to_json())) == SCHEMA


@pytest.mark.parametrize(
    ("slot", "value", "expected"),
    [
        ("date", "Tomorrow", "2027-03-16"),
        ("date", "2027-02-30", None),
        ("date", "Dont care", "dontcare"),
        ("time", "3", "15:00"),
        ("time", "in two hours", "12:20"),
        ("time", "7pm", None),
        ("guests", "twelve", "12"),
        ("guests", "100", None),
        ("guests", "1", None),
        ("guests", "2.5", None),
        ("weight", "2.50", "2.5"),
        ("weight", "-1", None),
        ("insured", "Yes", "true"),
        ("insured", "maybe", None),
        ("email", " Ann@Example.com ", "Ann@Example.com"),
        ("phone", "+44 20 7946 0018", "+442079460018"),
        ("code", "ab-1234", "AB-1234"),
        ("code", "AB-12345", None),
        ("start", "early", "09:00"),
        ("start", "2pm", "14:00"),
        ("start", "3pm", None),
        ("toppings", "HAM", "ham"),
        ("name", " Ann ", "Ann"),
        ("name", " ", None),
        ("unknown", "Ann", None),
    ],
)
def test_a_value_has_its_canonical_form_or_none(slot, value, expected):
    canonicalize = ValueCanonicalizer(SCHEMA)
    assert canonicalize(slot, value, NOW) == expected
    assert expected is None or canonicalize(slot, expected) == expected


def test_a_restricted_state_has_only_allowed_canonical_values():
    state = State().set("guests", "100").set("time", "9am").set("toppings", ["HAM", "tofu", "ham"]).set("name", "Ann")
    expected = State().set("time", "09:00").set("toppings", ["ham"]).set("name", "Ann")
    restrict_state = ValueCanonicalizer(SCHEMA).restrict_state
    assert restrict_state(state) == expected
    assert restrict_state(expected) is expected
    assert restrict_state(State().set("toppings", "ham")).values == {"toppings": ("ham",)}


def test_now_is_required_only_if_a_date_slot_is_active():
    canonicalizer = ValueCanonicalizer(Schema.load({"slots": {"inn.day": {"type": "date"}, "cab.to": {}}}))
    canonicalizer.validate_now(Turn(domains=("cab",)))
    for domains in (None, ("cab", "inn")):
        with pytest.raises(InputError, match=r'"inn\.day" has the type date'):
            canonicalizer.validate_now(Turn(domains=domains))


def test_a_pattern_matches_whole_words_in_any_case():
    matches = ValueCanonicalizer(SCHEMA).find_pattern_matches(r"^[A-Z]{2}-\d{4}$", "ab-1234, not XAB-1234")
    assert matches == [(0, 7)]


def test_a_pattern_that_backtracks_exponentially_is_an_input_error(monkeypatch):
    monkeypatch.setattr(schema, "PATTERN_TIMEOUT_SECONDS", 0.01)
    with pytest.raises(InputError, match="nested repetition"):
        ValueCanonicalizer(load_slot({"pattern": "(a|aa)+"}))("a", "a" * 100 + "!")
