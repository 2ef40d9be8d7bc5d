"""The template files and their parser."""

import json
import pathlib
from random import Random

import pytest

from gsat_jax.augmentation.library import TemplateLibrary, is_english, load_library, parse_template
from gsat_jax.dialogue import Dialogue, Turn
from gsat_jax.errors import InputError

LANGUAGES = ["en", "it", "de"]
# For each section: the placeholders that every expansion has, and those that it may have.
PLACEHOLDERS = {
    **dict.fromkeys(["inform", "answer", "change", "add_item", "system_confirm", "system_offer"], ("value", "slot")),
    **dict.fromkeys(["inform_either", "inform_items", "replace", "self_correct"], ("value old", "slot")),
    **dict.fromkeys(["reject", "remove_item", "system_statement"], ("old", "slot")),
    **dict.fromkeys(["clear", "keep", "dontcare", "clear_others", "system_request"], ("slot", "")),
    **dict.fromkeys(
        [
            "clear_several",
            "keep_and_clear",
        ],
        ("slot slot2", ""),
    ),
    **dict.fromkeys(
        ["restart", "keep_all", "dontcare_answer", "defer", "chitchat", "noise", "opener", "closer"], ("", "")
    ),
    **{f"choose_{name}": ("", "") for name in ("first", "second", "third", "last", "middle", "other", "none")},
    **dict.fromkeys(["system_open", "or", "prepositions", "conjunction", "values.word"], ("", "")),
    "inform_several": ("value value2", "value3 slot slot2"),
    "inform_and_reject": ("value old2", "slot slot2"),
    "reject_several": ("old other", "slot"),
    "accept": ("", "value"),
    "refuse": ("", "old"),
    "refuse_and_inform": ("value", "old slot"),
    "incidental": ("old", ""),
    "non_answer": ("", "slot"),
    "request": ("request", "request2"),
    "named_value": ("value slot", ""),
    "name_domain": ("value", ""),
    "system_select": ("options", "slot"),
    "system_confirm_dontcare": ("slot", ""),
}
PLACEHOLDERS_BY_PREFIX = {
    **dict.fromkeys(["values", "questions", "nouns", "dontcare", "keywords", "contact_details"], ""),
    "phrases": "value",
    "sentences": "value",
    "distractors": "old",
    "pair": "value value2",
}


def expand_line(line, **macros):
    sections = {name: [parse_template(text, has_digits=True)] for name, text in (macros | {"line": line}).items()}
    return {tuple(TemplateLibrary(sections, {}).expand("line", Random(seed))) for seed in range(200)}


def test_alternatives_macros_and_placeholders_expand():
    assert expand_line("(a|b (c|)) {value} <end> !", end=r":\)") == {
        (start, "value", " :)!") for start in ("a ", "b c ", "b ")
    }
    assert expand_line("%") == {(str(digit),) for digit in range(1, 10)}


@pytest.mark.parametrize("line", ["(a|b", "a|b", "a)", "a < b", "{value"])
def test_malformed_line_is_refused(line):
    with pytest.raises(ValueError, match="the template"):
        parse_template(line)


@pytest.mark.parametrize("held_out", [False, True])
@pytest.mark.parametrize("language", LANGUAGES)
def test_every_line_has_the_placeholders_of_its_section(language, held_out):
    library, rng = load_library(language, held_out=held_out), Random(0)
    assert library.sections.keys() >= PLACEHOLDERS.keys()
    for section, templates in library.sections.items():
        prefix = section.partition(".")[0]
        if section not in PLACEHOLDERS and prefix not in PLACEHOLDERS_BY_PREFIX:
            continue
        required, optional = PLACEHOLDERS.get(section) or (PLACEHOLDERS_BY_PREFIX[prefix], "")
        for template in templates:
            single_line = TemplateLibrary({**library.sections, "line": [template]}, {})
            for parts in (single_line.expand("line", rng) for _ in range(3)):
                names = [name for name in parts[1::2] if name != "slot" or "slot" in required.split()]
                assert set(required.split()) <= set(parts[1::2]) <= set(f"{required} {optional}".split()), parts
                assert len([name for name in names if name != "slot"]) == len(set(names) - {"slot"}), parts


def test_held_out_lines_are_not_training_lines():
    training, held_out = load_library("en"), load_library("en", held_out=True)
    for section in ("inform", "reject", "accept", "chitchat"):
        assert held_out.sections[section]
        assert set(held_out.sections[section]).isdisjoint(training.sections[section])


def test_no_template_repeats_a_long_evaluation_case():
    files = (pathlib.Path(__file__).parents[2] / "benchmarks" / "cases").glob("*.jsonl")
    texts = {json.loads(line)["turns"][-1]["user"].lower() for file in files for line in file.read_text().splitlines()}
    library = load_library("en")
    lines = {line.lower() for section in library.sections for line in library.list_lines(section)}
    assert len(texts) > 100
    assert not {text for text in texts & lines if len(text.split()) > 6}


def test_language_tags_select_a_library():
    assert load_library("de-AT") is load_library("de")
    assert load_library(None) is load_library("en-GB")
    with pytest.raises(InputError, match='no templates for the language "fi"'):
        load_library("fi")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Could I get the Vistaprint router replaced by Friday?", True),
        ("Je voudrais une table pour deux personnes ce soir", False),
        ("Ik wil graag een afspraak maken voor morgen in de middag", False),
        ("vorrei un ristorante in centro a un prezzo basso", False),
        ("我想订一张桌子", False),
    ],
)
def test_english_is_recognized(text, expected):
    assert is_english([Dialogue("", (Turn(text),))]) == expected
