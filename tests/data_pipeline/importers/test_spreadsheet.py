import csv
import io

import pytest
from etils import epath

from data_pipeline.importers import csv_rows
from data_pipeline.importers.cell_values import detect_type
from data_pipeline.importers.spreadsheet import import_dialogues
from gsat_jax.errors import InputError
from gsat_jax.schema import Schema, Slot

NOW = "2027-03-15T10:20:00"
SLOTS = {
    "food": {"values": ["thai", "greek"]},
    "guests": {"type": "integer"},
    "budget": {"type": "number"},
    "date": {"type": "date"},
    "time": {"type": "time"},
    "phone": {"type": "phone"},
    "outside": {"type": "boolean"},
    "extras": {"multiple": True},
}
CHANGES = """conversation,speaker,text,food,guests,budget
a,user,"Hi, thai please",thai,,
a,system,How many?,,,
a,user,four of us,,4,
a,user,up to 22.5 each,,,22.5
b,system,Hello.,,,
b,system,Which food?,,,
b,user,greek for 2,greek,2,
b,user,forget the food,[clear],,
"""
WHOLE_STATES = """conversation,speaker,text,food,guests,budget
a,user,"Hi, thai please",thai,,
a,system,How many?,thai,,
a,user,four of us,thai,4,
a,user,up to 22.5 each,thai,4,22.5
b,system,Hello.,,,
b,system,Which food?,,,
b,user,greek for 2,greek,2,
b,user,forget the food,,2,
"""
EXPECTED_STATES = [
    [{"food": "thai"}, {"food": "thai", "guests": "4"}, {"food": "thai", "guests": "4", "budget": "22.5"}],
    [{"food": "greek", "guests": "2"}, {"guests": "2"}],
]


@pytest.fixture
def import_sheet(tmp_path):
    def run_import(content, slots=SLOTS, now=NOW, language=None):
        (tmp_path / "sheet.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        schema = slots and Schema.load({"slots": slots, "language": language})
        result = import_dialogues(epath.Path(tmp_path / "sheet.csv"), schema, now)
        return list(result.dialogues), "\n".join(result.skipped.format_lines("skipped")), result.schema

    return run_import


def list_states(dialogue):
    return [{slot: values[0] for slot, values in labels.state.items()} | labels.lists for labels in dialogue.labels]


def format_rows(rows, **options):
    csv.writer(output := io.StringIO(), **options).writerows(rows)
    return output.getvalue()


@pytest.mark.parametrize("content", [CHANGES, WHOLE_STATES])
@pytest.mark.parametrize("slots", [SLOTS, None])
def test_changes_and_whole_states_give_the_same_labels(import_sheet, content, slots):
    dialogues, skipped, _ = import_sheet(content, slots)
    assert list(map(list_states, dialogues)) == EXPECTED_STATES
    assert [turn.system for turn in dialogues[1].turns] == ["Hello. Which food?", ""]
    assert [(span.slot, span.start, span.end) for span in dialogues[0].labels[1].spans] == [("guests", 0, 4)]
    assert not skipped


ROWS = list(csv.reader(CHANGES.splitlines()))
VARIANTS = {
    "european": "\ufeff" + format_rows(ROWS, delimiter=";").replace(";22.5", ";22,50 €"),
    "tabs": format_rows(ROWS, delimiter="\t", lineterminator="\r"),
    "title and empty rows": format_rows([["sep=,"], ["Chats; March"], [], ROWS[0], [""] * 6, *ROWS[1:], []]),
    "letter case": CHANGES.replace("conversation,speaker,text,food", "Dialogue ID, Role ,Message,FOOD")
    .replace(",user,", ",Customer,")
    .replace(",thai,", ",Thai ,"),
    "merged cells": format_rows([[row[0] if index in (0, 1, 5) else "", *row[1:]] for index, row in enumerate(ROWS)]),
    "interleaved": format_rows(ROWS[index] for index in (0, 1, 5, 2, 6, 3, 0, 7, 4, 8)),
    "placeholders": format_rows([cell or "-" for cell in row] for row in ROWS),
    "short rows": "\n".join(line.rstrip(",") for line in CHANGES.splitlines()),
    "index column and footer": format_rows([["", *ROWS[0]], *(["7", *row] for row in ROWS[1:]), ["", "Total"]]),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_saved_variant_equals_the_clean_file(import_sheet, name):
    assert import_sheet(VARIANTS[name])[0] == import_sheet(CHANGES)[0]


@pytest.mark.parametrize(
    "slot, text, cell, expected",
    [
        ("budget", "about that", "1.234,5", "1234.5"),
        ("budget", "about that", "$1,234.50", "1234.5"),
        ("budget", "about that", "(5)", "-5"),
        ("budget", "1234 at most", "1.234", "1234"),
        ("budget", "22.75 each", "2.275E+01", "22.75"),
        ("guests", "a crowd", "1 200", "1200"),
        ("guests", "a pair", "2,00", "2"),
        ("date", "that day", "16/03/2027", "2027-03-16"),
        ("date", "that day", "03.04.27", "2027-04-03"),
        ("date", "on April 3", "3/4/2027", "2027-04-03"),
        ("date", "tomorrow", "tomorrow", "2027-03-16"),
        ("date", "that day", "2027-03-16 00:00:00", "2027-03-16"),
        ("time", "then", "7:30:00 PM", "19:30"),
        ("time", "at 7:30 am", "7:30", "07:30"),
        ("time", "at 7:30 tonight", "7:30", "19:30"),
        ("phone", "call 07700 900123", "7700900123", "07700900123"),
        ("outside", "in the garden", "WAHR", "true"),
        ("extras", "cake and wine", "cake; wine, Cake", ("cake", "wine")),
        ("extras", "for my nan", "Nan", ("Nan",)),
        ("food", "anything", "Don't care", "dontcare"),
    ],
)
def test_a_formatted_cell_gives_the_canonical_value(import_sheet, slot, text, cell, expected):
    dialogues, *_ = import_sheet(format_rows([["conversation", "speaker", "text", slot], [1, "user", text, cell]]))
    assert list_states(dialogues[0]) == [{slot: expected}]


def test_other_cells_or_the_language_decide_the_order_of_a_date(import_sheet):
    content = "conversation,speaker,text,date\n1,user,then,03/04/2027\n"
    assert list_states(import_sheet(content + "2,user,then,16/04/2027")[0][0]) == [{"date": "2027-04-03"}]
    assert list_states(import_sheet(content, language="en-US")[0][0]) == [{"date": "2027-03-04"}]
    with pytest.raises(InputError, match=r'row 2, column "date": "03/04/2027" is ambiguous'):
        import_sheet(content)


def test_timestamps_resolve_relative_dates_and_a_repeated_one_does_not_move(import_sheet):
    content = """conversation,timestamp,speaker,text,date,guests
1,3/15/2027 11:59:00 PM,user,tomorrow,tomorrow,
1,3/16/2027 0:01,user,for 2,tomorrow,2
"""
    (dialogue,), *_ = import_sheet(content, now=None)
    assert [turn.now for turn in dialogue.turns] == ["2027-03-15T23:59:00", "2027-03-16T00:01:00"]
    assert [state["date"] for state in list_states(dialogue)] == ["2027-03-16"] * 2


@pytest.mark.parametrize("cell", ["tomorrow", "2027-03-16"])
def test_turns_that_hold_a_relative_date_are_unscored_without_now(import_sheet, cell):
    rows = f"1,user,for 2,,2\n1,user,tomorrow,{cell},\n1,user,thanks,,\n1,user,no: 2 May 2027,2027-05-02,"
    (dialogue,), skipped, _ = import_sheet(f"conversation,speaker,text,date,guests\n{rows}", now=None)
    assert [labels.scored for labels in dialogue.labels] == [True, False, False, True]
    assert 'row 3, column "date"' in skipped and "--now" in skipped


def test_a_relative_time_is_unscored_without_now(import_sheet):
    content = "conversation,speaker,text,time\n1,user,in two hours,14:20\n1,user,make it 3 pm,15:00"
    assert [labels.scored for labels in import_sheet(content, now=None)[0][0].labels] == [False, True]


def test_a_list_cell_is_the_whole_list(import_sheet):
    content = "conversation,speaker,text,extras\n1,user,cake,cake\n1,user,wine too,cake; wine\n1,user,just tea,{}"
    states = list_states(import_sheet(content.format("[clear]; tea"))[0][0])
    assert [state["extras"] for state in states] == [("cake",), ("cake", "wine"), ("tea",)]
    with pytest.raises(InputError, match=r"row 4.*may add to the list or replace it"):
        import_sheet(content.format("tea"))


def test_an_inferred_schema_has_types_and_lists_only_frequent_values(import_sheet):
    rows = [
        f"{n},1,user,hi,{food},Ann {n},{n},{n}.5,2027-03-1{n},1{n}:30,TRUE,0123{n},x," for n, food in enumerate("aaab")
    ]
    header = "conversation,turn,speaker,text,food,name,guests,budget,date,time,outside,zip,notes,unused"
    _, skipped, schema = import_sheet("\n".join([header, *rows]), None)
    typed = {name: Slot(type=SLOTS[name]["type"]) for name in ("guests", "budget", "date", "time", "outside")}
    assert schema.slots == {"food": Slot(("a",), open=True), "name": Slot(), "zip": Slot()} | typed
    assert '"notes"' in skipped and '"unused"' in skipped


@pytest.mark.parametrize(
    "cell, expected",
    [("16 Mar 2027", "date"), ("2027-03-16T00:00:00", "date"), ("Expo 2027", "string"), ("２.５", "number")],
)
def test_detect_type(cell, expected):
    assert detect_type(cell) == expected


def test_a_column_that_describes_whole_conversations_is_not_inferred_as_a_slot(import_sheet):
    dialogues, skipped, _ = import_sheet(
        format_rows([[*ROWS[0], "channel"], *([*row, "web"] for row in ROWS[1:])]), None
    )
    assert list(map(list_states, dialogues)) == EXPECTED_STATES and '"channel"' in skipped


def test_a_constant_column_of_user_rows_does_not_make_a_sheet_of_whole_states(import_sheet):
    rows = [[*ROWS[0], "account"], *([*row, "A17" if row[1] == "user" else ""] for row in ROWS[1:])]
    assert list(map(list_states, import_sheet(format_rows(rows), None)[0])) == EXPECTED_STATES


def test_prompts_and_tool_results_are_not_system_text(import_sheet):
    content = CHANGES.replace(",system,", ",assistant,").replace(
        "b,user,greek", "b,system,Be brief.\nb,tool,{}\nb,user,greek"
    )
    assert import_sheet(content)[0] == import_sheet(CHANGES)[0]


def test_a_conversation_that_names_a_value_and_has_no_slot_cell_is_unscored(import_sheet):
    dialogues, skipped, _ = import_sheet(CHANGES + "c,user,thai food\nd,user,hello\ne,user,not thai,[clear]")
    assert [dialogue.labels[0].scored for dialogue in dialogues[2:]] == [False, True, True]
    assert "row 10: the conversation names a value" in skipped


def test_skipped_rows_and_cells_are_reported(import_sheet):
    _, skipped, _ = import_sheet(CHANGES + "b,system,Thai?,thai,,\nb,user,,,3,\nc,system,Hello.,,,\n")
    assert all(part in skipped for part in ('row 10, column "food"', "row 11: the row has no text", "row 12: the conv"))


@pytest.mark.parametrize(
    "content, message",
    [
        (WHOLE_STATES + "b,user,thanks,,,\n", 'row 10, column "guests": .* may keep or clear'),
        (CHANGES + "c,user,thai for 2,thai,2,\nc,user,yes,thai,,\n", 'row 11, column "guests": .* may keep or clear'),
        (CHANGES.replace(",thai,", ",tai,"), 'row 2, column "food": .* Did you mean "thai"'),
        (CHANGES.replace(",22.5\n", ",1.234\n"), "row 5.* is ambiguous"),
        (CHANGES.replace(",22.5\n", ",4.42079E+11\n"), "row 5.*Format the column as text"),
        ("conversation,speaker,text,date\n1,user,then,46482", "serial number"),
        ("conversation,speaker,text,time\n1,user,at 7:30,7:30", "is ambiguous"),
        (CHANGES.replace("four of us", "#NAME?"), "row 4.*Format the column as text"),
        (CHANGES.replace('"', ""), "row 2: it has more cells than the header"),
        (CHANGES.replace('please"', "please"), "row 2 is not valid CSV"),
        (CHANGES.replace("a,system", "a,Bob"), 'row 3: the speaker is "Bob"'),
        (CHANGES.replace("speaker", "side"), 'Add or rename "speaker"'),
        (CHANGES.replace("guests", "gests"), 'Did you mean "guests"'),
        (CHANGES.replace("guests", "Food"), "name the same column"),
        ("conversation,turn,speaker,text,food\n1,2,user,b,\n1,1,user,thai,thai", "Sort its rows"),
        ("conversation,speaker,text,food\n1,user,thai,\n1,bot,ok,thai", "no user row has a slot value"),
        (CHANGES.encode("utf-16"), "CSV UTF-8"),
        (CHANGES.replace("Hi", "Olé").encode("cp1252"), "CSV UTF-8"),
        ("", "is a header"),
        ("conversation,speaker,text,outside\n1,user,hi,FALSE\n1,user,outside,TRUE", "row 2.*checkboxes"),
        ("conversation,speaker,text,extras\n1,user,size 3-4,04-Mar", "a date that the spreadsheet made"),
        ("id,speaker,text,food\n1,user,thai,thai\n2,bot,ok,", 'each row has its own "id"'),
        (CHANGES + "c,user,thai,,,\nc,bot,ok,thai,,", "error: .*row 11.*only user rows set slots"),
    ],
    ids=lambda argument: str(argument)[-20:],
)
def test_an_invalid_or_ambiguous_sheet_gives_the_cause(import_sheet, content, message):
    with pytest.raises(InputError, match=message):
        import_sheet(content)


@pytest.mark.parametrize("limit", ["MAX_BUFFERED_ROWS", "MAX_LINE_CHARACTERS", "MAX_DIALOGUES"])
def test_a_sheet_over_a_limit_is_rejected(import_sheet, monkeypatch, limit):
    monkeypatch.setattr(csv_rows, limit, 1)
    with pytest.raises(InputError, match="limit"):
        import_sheet(CHANGES)
