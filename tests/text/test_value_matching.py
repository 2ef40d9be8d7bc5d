"""Finding values in text."""

import random

import pytest
from rapidfuzz import fuzz, process

from gsat_jax import Schema
from gsat_jax.schema import iterate_phrases
from gsat_jax.text.value_matching import ValueMatcher, _FuzzyIndex

FOODS = ["north american", "türkisch", "gastropub", "寿司", "thai"]
SCHEMA = Schema.load(
    {
        "slots": {
            "food": {"values": FOODS, "synonyms": {"thai": ["siamese"]}},
            "area": {"values": ["north", "south"]},
            "from": {"values": ["oslo", "paris"]},
            "to": {"values": ["oslo", "rome"]},
            "room": {"values": ["10001"]},
        }
    }
)
MATCHER = ValueMatcher(iterate_phrases(SCHEMA.slots), fuzzy=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("North American in the south", [("food", "north american"), ("area", "south")]),
        ("north-american or northamerican", [("food", "north american")] * 2),
        ("north, american", [("area", "north")]),
        ("ein Tu\u0308rkisches Lokal", [("food", "türkisch")]),
        ("a gastro pub", [("food", "gastropub")]),
        ("我想吃寿司吧", [("food", "寿司")]),
        ("siamese", [("food", "thai")]),
        ("oslo", [("from", "oslo"), ("to", "oslo")]),
        ("that room 10002", []),
    ],
)
def test_mentions(text, expected):
    assert [(found.slot, found.value) for found in MATCHER.find_in_text(text)[1]] == expected


def test_exact_matching_takes_no_near_miss():
    assert [
        found.value
        for found in ValueMatcher(iterate_phrases(SCHEMA.slots), fuzzy=False).find_in_text("türkisches thai")[1]
    ] == ["thai"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2.5 kg, 25 kg or .5 kg", ["2.5 kg", "25 kg"]),
        ("-5 degrees", ["-5 degrees"]),
        ("3-5 degrees", ["5 degrees"]),
        ("-5 kg", []),
        ("C# or C++", ["C#"]),
        ("C, please", ["C"]),
        ("A- or A", ["A-", "A"]),
        ("c@example.com", []),
    ],
)
def test_a_mention_never_splits_a_compound(text, expected):
    values = ["2.5 kg", "25 kg", "5 kg", "-5 degrees", "5 degrees", "C", "C#", "A", "A-"]
    matcher = ValueMatcher((("slot", value, value) for value in values), fuzzy=True)
    assert [mention.value for mention in matcher.find_in_text(text)[1]] == expected


def test_the_fuzzy_index_gives_the_result_of_an_exhaustive_search():
    rng = random.Random(0)
    words = sorted({"".join(rng.choices("abcdeé北", k=rng.randint(4, 12))) for _ in range(6_000)})
    index, match_count = _FuzzyIndex(words), 0
    for word in ("".join(rng.choices("abcdeé北", k=rng.randint(4, 12))) for _ in range(200)):
        expected = process.extract(word, words, scorer=fuzz.ratio, score_cutoff=80, limit=5)
        assert index.find_nearest(word) == {choice: score / 100 for choice, score, _ in expected}
        match_count += len(expected)
    assert match_count > 100
