from datetime import datetime

import pytest

from data_pipeline.importers.value_location import ValueLocator
from gsat_jax.dialogue import Span, Turn
from gsat_jax.schema import Schema

SLOTS = {
    "city": {"open": True, "values": ["New York"], "synonyms": {"New York": ["NYC", "New York City"]}},
    "guests": {"type": "integer"},
    "date": {"type": "date"},
    "time": {"type": "time"},
    "outside": {"type": "boolean"},
}
LOCATOR = ValueLocator(Schema.load({"slots": SLOTS}))


@pytest.mark.parametrize(
    "slot, value, text, expected",
    [
        ("city", "New York", "nyc, I mean new york city", ["nyc", "new york city"]),
        ("city", "St Ives", "to St. Ives!", ["St. Ives"]),
        ("city", "Café", "e\u0301 cafe\u0301 x", ["cafe\u0301"]),
        ("city", "York", "Yorkshire", []),
        ("guests", "2", "two of us, not 2.5 or 12", ["two"]),
        ("date", "2027-03-16", "come tomorrow", ["tomorrow"]),
        ("time", "19:30", "at half past seven", ["half past seven"]),
        ("outside", "true", "that is true", []),
    ],
)
def test_find_ranges(slot, value, text, expected):
    ranges = LOCATOR.find_ranges(slot, value, text, datetime(2027, 3, 15, 10, 20))
    assert [text[start:end] for start, end in ranges] == expected


def test_find_spans_omits_nested_and_repeated_mentions():
    turn = Turn("7 at 7 pm in Oslo, yes Oslo")
    spans = LOCATOR.find_spans(turn, [("guests", "7"), ("time", "19:00"), ("city", "Oslo")])
    assert spans == (Span("guests", 0, 1), Span("time", 5, 9))
