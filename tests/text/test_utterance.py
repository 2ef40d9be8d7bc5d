"""Locating a value in a text, and extracting one from it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gsat_jax.text.tokenization import split_words
from gsat_jax.text.utterance import Utterance


@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ("At King's  Cross, or kings cross?", "kings cross", ["King's  Cross", "kings cross"]),
        ("by 9:15 or 09:15, not 19:15", "09:15", ["9:15", "09:15"]),
        ("the northern line", "north", []),
        ("我想去北京玩", "北京", ["北京"]),
        ("TO ST. IVES", "st ives", ["ST. IVES"]),
        ("...", "?", []),
        ("$1.50 or $150", "$150", ["$150"]),
        ("haha ha, ha", "ha ha", ["haha", "ha, ha"]),
        ("-5, 2.5, 5:30 or 5", "5", ["5"]),
        ("-5 or 5", "-5", ["5"]),
        ("C# or C", "C", ["C"]),
        ("a_b@example.com, a.b@example.com.", "a.b@example.com", ["a.b@example.com"]),
        ("1½ or 11/2 cups", "1 1/2", ["1½"]),
        ("20% off", "20", ["20"]),
    ],
)
def test_values_are_found_as_whole_words(text, value, expected):
    utterance = Utterance(text)
    assert [utterance.get_text(*span) for span in utterance.find_spans(value)] == expected


@pytest.mark.parametrize(
    ("text", "tagged", "expected"),
    [
        ("set it to -5", "5", "-5"),
        ("from 3-5", "5", "5"),
        ("about .5 kg", "5 kg", ".5 kg"),
        ("ok.5 kg", "5 kg", "5 kg"),
        ("refund -$5.", "5", "-$5"),
        ("call +44 20 7946", "44 20 7946", "+44 20 7946"),
        ("call (303) 555-0177", "303) 555-0177", "(303) 555-0177"),
        ("call (303 555-0177)", "303 555-0177", "303 555-0177"),
        ("flat 4 (rear), thanks", "flat 4 (rear", "flat 4 (rear)"),
        ("at 6:45 pm", "45 pm", "6:45 pm"),
        ("tip 15%!", "15", "15%"),
        ("in C#.", "C", "C#"),
        ("type AB-", "AB", "AB-"),
        ("on .NET", "NET", ".NET"),
        ("it's anna@example.co.uk.", "anna@example.co", "anna@example.co.uk"),
        ("温度-5度", "5", "-5"),
        ("Anna Lee! 👩‍💻👍🏽", "Anna Lee! 👩‍💻👍🏽", "Anna Lee"),
        ("❤️Anna🇮🇹", "❤️Anna🇮🇹", "Anna"),
        ("🍕", "🍕", "🍕"),
    ],
)
def test_a_span_gives_a_whole_value(text, tagged, expected):
    first_offset = text.index(tagged)
    start, end = (len(split_words(text[:offset])) for offset in (first_offset, first_offset + len(tagged)))
    assert Utterance(text).extract_value(start, end) == expected


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text() | st.text("0019:.-/ AİßǅΣ北"))
def test_every_word_has_a_character_range(text):
    utterance = Utterance(text)
    assert len(utterance.words) == len(utterance._character_ranges)
