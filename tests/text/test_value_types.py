"""The parsers of typed slots. The examples are model-written."""

import datetime
import itertools
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gsat_jax.errors import InputError
from gsat_jax.text.value_types import (
    PARSED_TYPES,
    ValueParser,
    get_sort_key,
    is_canonical,
    list_value_forms,
    render_value,
    sample_value,
    validate_language,
)

NOW = datetime.datetime(2027, 3, 10, 14, 20)  # a Wednesday
LANGUAGES = ["en", "en-GB", "it", "de", "de-CH", "fr", "es", "ru", "ja", "hi"]
SEEDED = settings(max_examples=15, derandomize=True, deadline=None, database=None)

# The expected spans are in brackets. Their readings follow "=>", with ";" between spans and "_" for no reading.
EXAMPLES = {
    ("integer", "en"): """
        [3]-[5] people => 3; 5 | [twenty-one] or [a hundred and five] => 21; 105 | [-3] => -3 | [2.5] => _
        [1,200] and [5k] => 1200; 5000 | [a couple] of rooms => 2 | [two dozen] => 24 | [2 million] => 2000000
        6:45 pm, 7pm, A-45, AB-12-34, 12B, 4x4 and the 16th => | a4@example.com => | call 555-0123 => | 2027-03-16 =>
        a table => | [a] night => 1 | a [2]-bedroom, [5]kg => 2; 5 | [４]人 => 4 | [1000]-[2000] => 1000; 2000
        [me and my wife] => 2 | [2] adults and [3] kids => 2; 3 | [just me] => 1 | book me [4] seats => 4
        call 020 7946 0958 => | thousands => | [my wife and myself] => 2 | [two couples] => 4""",
    ("number", "en"): """
        [2.50] => 2.5 | [2.0] => 2 | [minus two point five] => -2.5 | [two and a half] => 2.5 | $[1,234.5] => 1234.5
        [.5] => 0.5 | [-0.0] => 0 | [1.5 million] => 1500000 | [2,5] => _ | [zero point oh five] => 0.05
        [1 1/2] cups => 1.5 | [9½] => 9.5 | [3/4] => 0.75 | [1 1/3] => _ | [three and a quarter] => 3.25 | x[3] => 3
        1.2.3 => | [0.1234567] => 0.1234567""",
    (
        "number",
        "de",
    ): "[1.234,5] => 1234.5 | [zwei komma fünf] => 2.5 | [anderthalb] => 1.5 | ein Tisch [zu viert] => 4",
    ("integer", "it"): "un tavolo per [ventitré] => 23 | [una] persona => 1 | [1.000] => 1000",
    ("integer", "fr"): "une table pour [vingt et un] => 21 | [1 000] => 1000",
    ("date", "en"): """
        on [wensday] => 2027-03-10 2027-03-03 | [tmrw] => 2027-03-11 | [next Friday] => 2027-03-19
        [Monday next week] => 2027-03-15 | [last Wednesday] => 2027-03-03 | [firday] => 2027-03-12 2027-03-05
        [the 5th] => 2027-04-05 2027-03-05 | [February 30] => _ | [Feb 29] => 2028-02-29 2024-02-29
        [3/4/27] => 2027-03-04 | [16/3/2027] => 2027-03-16 | [1/2/48] => 1948-01-02 | [1/2/47] => 2047-01-02
        [Jan 5th '30] => 2030-01-05
        [13/13/2027] => _ | [Tue, 14 Aug 2018] => 2018-08-14 | [August 12,2018] => 2018-08-12
        [16-Mar-27] => 2027-03-16 | [March twenty-first, twenty twenty-eight] => 2028-03-21
        for 4 [April 16th] => 2027-04-16 2026-04-16 | [in two weeks and 3 days] => 2027-03-27
        [a week from Friday] => 2027-03-19 | [two days before Christmas] => 2027-12-23 | [3 days ago] => 2027-03-07
        [the first Monday of May] => 2027-05-03 2026-05-04 | [end of next month] => 2027-04-30
        [next week] => _ | [in a few days] => _ | may I give my first name => | [2027-03-16]T18:30 => 2027-03-16
        [12/16/27]-[12/18/27] => 2027-12-16; 2027-12-18
        [in 10 hours] => 2027-03-11 | [Friday] 4 people => 2027-03-12 2027-03-05""",
    ("date", "en-GB"): "[3/4/27] => 2027-04-03 | [3/16/2027] => 2027-03-16",
    (
        "date",
        "it",
    ): "[dopodomani] => 2027-03-12 | [lunedi prossimo] => 2027-03-15 | [il primo maggio 2027] => 2027-05-01",
    ("date", "de"): """
        guten Morgen, [übermorgen] => 2027-03-12 | [heute Morgen] => 2027-03-10 | am [16.3.] => 2027-03-16 2026-03-16
        am [5.] => 2027-04-05 2027-03-05 | [Freitag Morgen] => 2027-03-12 2027-03-05 | so um 18.30 =>""",
    ("time", "en"): """
        at [4] => 16:00 04:00 | [10ish] => 10:00 22:00 | [6:45 pm] => 18:45 | [06:45] => 06:45 | [25:70] => _
        [in two hours] => 16:20 | [in an hour and a half] => 15:50 | at [noon] => 12:00 | [12 a.m.] => 00:00
        [half past seven] => 19:30 07:30 | [quarter to 8] => 19:45 07:45 | [quarter to 12 pm] => 11:45
        [half nine] => 09:30 21:30 | [seven oh five] => 19:05 07:05 | [730pm] => 19:30 | [1900] => 19:00
        [tonight at 5] => 17:00 | [8 tomorrow evening] => 20:00 | [1 at night] => 01:00 | [13 am] => _
        from [10] to [12] => 10:00 22:00; 12:00 00:00 | [6:30]-[7:30pm] => 18:30 06:30; 19:30 | 4 people =>
        [12 minutes before noon] => 11:48 | [six forty-five] => 18:45 06:45 | [dinner@7pm] => 19:00
        [６：４５ＰＭ] => 18:45 | [6p] => 18:00 | [in half an hour] => 14:50 | [an hour before 7:30pm] => 18:30""",
    ("time", "it"): "alle [otto meno un quarto] => 19:45 07:45 | [stasera alle 9] => 21:00 | [tra un'ora] => 15:20",
    ("time", "de"): """
        um [halb acht] => 19:30 07:30 | [fünf vor halb neun abends] => 20:25 | um [7] am Freitag => 19:00 07:00
        [19 Uhr 30] => 19:30 | [ein Uhr] => 13:00 01:00 | [morgens um 7] => 07:00""",
    ("email", "en"): """
        it is [Anna.B+x@example.co.uk]. => Anna.B+x@example.co.uk | [anna@example] => _ | meet @ 7, or @anna =>
        '[o'neil@example.com]' => o'neil@example.com | [a..b@example.com] => _""",
    ("phone", "en"): """
        [+1 (555) 010-9999] => +15550109999 | ([07700 900123]) => 07700900123 | [030/23125-000] => 03023125000
        [(02) 5550 1234] => 0255501234 | [06.39.98.12.34] => 0639981234 | [555-01] => _ | on 2027-03-16 18:30 =>
        [+44 (0)20 7946 0958] => +4402079460958 +442079460958 | [555 0123] 7 pm => 5550123 | AB-1234567 =>
        [five five five oh one double two] => 5550122""",
}
CASES = [
    (*key, case.strip()) for key, table in EXAMPLES.items() for case in table.strip().replace("\n", " | ").split(" | ")
]


@pytest.mark.parametrize(("type", "language", "case"), CASES)
def test_examples(type, language, case):
    marked_text, _, expected = case.partition(" =>")
    text = marked_text.replace("[", "").replace("]", "")
    values = ValueParser(language, [type]).parse(text, NOW)
    assert values == [value for value in ValueParser(language, PARSED_TYPES).parse(text, NOW) if value.type == type]
    for value in reversed(values):
        text = f"{text[: value.start]}[{text[value.start : value.end]}]{text[value.end :]}"
    assert (text, "; ".join(" ".join(value.readings) or "_" for value in values)) == (marked_text, expected.strip())


@pytest.mark.parametrize(
    ("type", "language", "text", "expected"),
    [
        ("time", "en", "10:30", ("10:30",)),
        ("number", "de", "1.234", ("1.234",)),
        ("time", "en", "at 7 pm", ("19:00",)),
        ("integer", "en", "4 people", ("4",)),
        ("integer", "en", "me, my wife and our 3 kids", ("5",)),
        ("integer", "en", "2 couples and a child", ("5",)),
        ("integer", "en", "me and my friends", ()),
        ("integer", "en", "4 people, 2 adults and 2 kids", ()),
        ("integer", "en", "3 or 4", ()),
        ("integer", "en", "", ()),
        ("date", "en", "tomorrow", ()),
        ("date", "en", "March 16", ()),
        ("date", "en", "March 16, 2027", ("2027-03-16",)),
        ("time", "en", "in two hours", ()),
        ("boolean", "de", "Ja", ("true",)),
        ("boolean", "it", "si", ("true",)),
        ("boolean", "en", "0", ("false",)),
        ("boolean", "en", "maybe", ()),
    ],
)
def test_parse_value_without_now(type, language, text, expected):
    assert ValueParser(language, [type]).parse_value(type, text, None) == expected


def test_include_totals_adds_the_sum_of_head_counts():
    values = ValueParser("en", ["integer"]).parse("2 adults and 3 kids", None, include_totals=True)
    assert {value[1:] for value in values} == {(0, 19, ("5",)), (0, 1, ("2",)), (13, 14, ("3",))}


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("type", PARSED_TYPES)
@SEEDED
@given(seed=st.integers(0, 2**32), now=st.none() | st.datetimes())
def test_every_form_parses_back(type, language, seed, now):
    rng, parser = np.random.default_rng(seed), ValueParser(language, PARSED_TYPES)
    value = sample_value(type, now, rng)
    forms = list_value_forms(type, value, language, now)
    assert render_value(type, value, language, now, rng) in forms
    if type != "email":
        forms += [unicodedata.normalize("NFD", form.upper()) for form in forms]
    for form in forms:
        values = [each for each in parser.parse(f"xyz {form} xyz", now) if each.type == type]
        assert [(each.start, each.end, each.readings[:1]) for each in values] == [(4, 4 + len(form), (value,))], form


FRAGMENTS = sorted({word for *_, case in CASES for word in case.replace("[", " ").replace("]", " ").split()})
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3) | st.integers().map(str), max_size=10)


@pytest.mark.parametrize("language", ["en", "it", "de", "fr"])
@settings(SEEDED, max_examples=100)
@given(words=TEXTS, separator=st.sampled_from([" ", " ", "", "-"]), now=st.none() | st.datetimes())
@example(words=["9" * 10_000, "million days ago", "1." + "9" * 5000, "\ud800"], separator=" ", now=NOW)
@example(
    words=["tomorrow, Monday, May 5, the 5th, 1/2/03, in 999999999 years"], separator="", now=datetime.datetime.max
)
@example(words=["yesterday, Friday, May 5, the 5th, 1/2/99, 3 hours ago"], separator="", now=datetime.datetime.min)
def test_any_text_gives_ordered_spans_with_canonical_readings(language, words, separator, now):
    text = separator.join(words)
    values = ValueParser(language, PARSED_TYPES).parse(text, now)
    assert values == sorted(values, key=lambda value: value.start)
    assert all(0 <= value.start < value.end <= len(text) for value in values)
    assert all(is_canonical(value.type, reading) for value in values for reading in value.readings)
    for type in PARSED_TYPES:
        pairs = itertools.pairwise(value for value in values if value.type == type)
        assert all(first.end <= second.start for first, second in pairs)


@pytest.mark.parametrize(
    ("type", "value"),
    [("integer", "-0"), ("integer", "07"), ("number", "2.0"), ("number", "-0"), ("date", "2027-02-30"),
     ("date", "20270316"), ("time", "24:00"), ("time", "7:00"), ("email", "a@b"), ("phone", "555 0123")],
)  # fmt: skip
def test_non_canonical_values_are_rejected(type, value):
    assert not is_canonical(type, value)
    with pytest.raises(InputError, match="not a canonical"):
        render_value(type, value, "en", NOW, np.random.default_rng(0))


def test_numbers_sort_by_value():
    assert sorted(["10", "9.5", "-20"], key=lambda value: get_sort_key("number", value)) == ["-20", "9.5", "10"]


@pytest.mark.parametrize("tag", ["", "xx", "english", "en_US", "en-UK"])
def test_unknown_language_raises(tag):
    with pytest.raises(InputError, match="BCP 47"):
        validate_language(tag)
    with pytest.raises(InputError, match="BCP 47"):
        ValueParser(tag, [])


@pytest.mark.slow
def test_libraries_are_imported_only_for_types_that_need_them():
    script = """
import sys
from gsat_jax.text.value_types import ValueParser
ValueParser("zh-Hant-TW", ["email", "boolean"]).parse("a@example.com", None)
print([name for name in ("babel", "text_to_num") if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout == "[]\n"
