"""`launch.chat`, through a pipe and at a terminal."""

import io
import os
import pty
import subprocess
import sys
from datetime import date

import pytest


@pytest.fixture
def run_chat(launch, monkeypatch):
    def run_script(model, script, *flags, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(script.encode(errors="surrogateescape"))))
        output = launch("chat", f"--model={model}", *flags, status=status)
        return output if status else [" ".join(block.split("\n", 1)[1].split()) for block in output.split("user> ")[1:]]

    return run_script


def test_each_line_shows_the_state_and_undo_and_reset_go_back(run_chat, toy_run):
    script = (
        "\ufeffi like thai\r\n\n/system Where?\n/act request area\nany\ntheir phone please\n/undo\n/undo\n/reset\n/undo"
    )
    thai, _, _, both, asked, undone, again, reset, restored = run_chat(toy_run / "model", script + "\n/quit\nunread")
    thai, both = (text.partition(" changes: ")[0] for text in (thai, both))
    assert thai.startswith("food = thai ") and thai.endswith("%")
    assert "area = dontcare" in both and asked == f"{both} asks for phone" and undone == both
    assert again.startswith(thai) and "still stand" in again
    assert reset == "no slot is set" and restored == again


def test_acts_last_for_one_turn_and_domains_until_they_change(run_chat, tmp_path):
    (tmp_path / "schema.json").write_text('{"slots": {"taxi.to": {}, "hotel.city": {}}}')
    script = """/domains taxi
        /user-act inform hotel.city=oslo
        ignored
        /act confirm taxi.to = new york
        /user-act affirm
        yes
        /clear taxi.to
        /domains
        //nothing is left over
        /set Hotel.City=rome
        /act request taxi.too"""
    outputs = [text for text in run_chat("rule", script, f"--schema={tmp_path}/schema.json") if text]
    empty = "no slot is set"
    assert outputs[:5] == [
        empty,
        "taxi.to = new york 100% changes: set taxi.to",
        empty,
        empty,
        "hotel.city = rome 100%",
    ]
    assert 'Did you mean "taxi.to"' in outputs[5]


def test_now_persists_across_turns_and_reset_until_the_clock_is_restored(run_chat, typed_schema):
    start_date = date.today()
    script = "/now 2001-03-15T10:20\nhello\n/reset\n/user-act inform date=tomorrow\ntomorrow\n/now\n/set date=today"
    *_, fixed, _, current = run_chat("rule", script, f"--schema={typed_schema}")
    assert fixed == "date = 2001-03-16 100% changes: set date"
    assert current in {f"date = {day} 100%" for day in (start_date, date.today())}


def test_lists_changes_and_unmatched_values_are_shown(run_chat, typed_schema):
    script = """/set guests=two
        /set toppings=HAM, "salt, pepper"
        /user-act inform guests=seven
        /user-act deny toppings=ham
        seven, no ham
        /schema"""
    *_, turn, schema = run_chat("rule", script, f"--schema={typed_schema}")
    assert turn == (
        "guests = 2 100% toppings = [salt, pepper] 100% changes: set toppings (was [ham, salt, pepper]) "
        'unmatched: guests does not allow "seven"'
    )
    assert "date: any date guests: any integer, minimum 1, maximum 5" in schema and "(multiple)" in schema


def test_control_characters_are_escaped(run_chat, typed_schema):
    assert run_chat("rule", "/user-act inform guests=\x1b[2J\nhi", f"--schema={typed_schema}")[1].endswith(r'"\x1b[2J"')
    assert run_chat("rule", "/set a=\x1b[2J\x9b") == [r"a = \x1b[2J\x9b 100%"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("/undoo", 'Did you mean "/undo"'),
        ("/act request(area)", "NAME [SLOT[=VALUE]]"),
        ("/set fod=thai", 'Did you mean "food"'),
        ("/set food=martian", 'does not allow "martian". It takes: thai, greek'),
        ("/now tomorrow", "ISO 8601"),
        ("/domains taxi", "not in the schema"),
        ("caf\udce9", "UTF-8"),
        ("/system " + "x" * 10_001, "limit"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_an_invalid_line_in_a_script_ends_it_with_the_line_and_the_cause(run_chat, toy_data, line, cause):
    error = run_chat("rule", f"hello\n{line}", f"--schema={toy_data}/schema.json", status=2)
    assert "line 2" in error and cause in error


@pytest.mark.slow
def test_at_a_terminal_an_invalid_line_does_not_end_the_conversation():
    controller, terminal = pty.openpty()
    os.write(controller, b"/undoo\n/set food=thai\n/quit\n")
    command = [sys.executable, "-m", "launch.chat", "--model=rule"]
    result = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=120, check=True)
    os.close(controller), os.close(terminal)
    assert "Did you mean" in result.stderr and "food = thai  100%" in result.stdout
