"""Chat logs with tool calls, as labelled dialogues. The conversations are model-written."""

import json

import pytest
from etils import epath

from data_pipeline.folder import read_folder
from data_pipeline.importers.messages import import_dialogues
from gsat_jax.dialogue import Span
from gsat_jax.errors import InputError
from gsat_jax.schema import Schema

NOW = "2027-03-15T10:20:00"
PROPERTIES = {
    "guests": {"type": "integer", "minimum": 1, "maximum": 12},
    "date": {"type": "string", "format": "date"},
    "time": {"type": "string", "format": "time"},
    "name": {"type": "string"},
    "area": {"enum": ["bar", "patio"]},
    "high_chair": {"type": "boolean"},
    "extras": {"type": "array", "items": {"enum": ["cake", "flowers", "wine"]}},
}
TOOL = {"type": "function", "function": {"name": "book", "parameters": {"type": "object", "properties": PROPERTIES}}}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "ok"}


def build_call(function_name="book", /, **arguments):
    call = {"id": "1", "type": "function", "function": {"name": function_name, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def build_conversation(*entries, **fields):
    """A string is a user message, after the assistant's "Go on." or its text before "|"."""
    messages = []
    for entry in entries:
        if isinstance(entry, str):
            system, _, user = entry.rpartition("|")
            messages += [{"role": "assistant", "content": system or "Go on."}, {"role": "user", "content": user}]
        else:
            messages += [entry, RESULT]
    return {"messages": messages, "tools": [TOOL], **fields}


@pytest.fixture
def import_lines(tmp_path):
    def import_lines(*lines, schema=None, now=NOW):
        path = epath.Path(tmp_path / "log.jsonl")
        path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))
        result = import_dialogues(path, schema and Schema.load(schema), now)
        return list(result.dialogues), "\n".join(result.skipped.format_lines("skipped"))

    return import_lines


def list_states(dialogue):
    """Returns the state of each turn, or None if it is unscored."""
    return [
        {slot: values[0] for slot, values in labels.state.items()} | labels.lists if labels.scored else None
        for labels in dialogue.labels
    ]


FOUR, SIX, ANNA, BAR = {"guests": "4"}, {"guests": "6"}, {"name": "Anna"}, {"area": "bar"}
CASES = {
    "first mention": (
        ["hi", "four of us tomorrow", "I'm anna", build_call(guests=4, date="2027-03-16", name="Anna"), "thanks"],
        [{}, FOUR | {"date": "2027-03-16"}, FOUR | {"date": "2027-03-16"} | ANNA, None],
    ),
    "number inside a time": (
        ["at 4pm", "for 4", "yes", build_call(guests=4, time="16:00:00")],
        [{"time": "16:00"}, FOUR | {"time": "16:00"}, FOUR | {"time": "16:00"}],
    ),
    "number that could be a time": (
        ["for 4", "at 4pm", build_call(guests=4, time="16:00")],
        [FOUR, FOUR | {"time": "16:00"}],
    ),
    "number inside a replaced time": (
        ["at 6 pm", "6 people", "7 pm then", build_call(guests=6, time="19:00")],
        [None, None, {"guests": "6", "time": "19:00"}],
    ),
    "correction": (["hi", "for 4", "the bar", "no, 6", build_call(guests=6, area="bar")], [{}, None, None, SIX | BAR]),
    "retraction": (["the patio", "Anna", "anywhere", build_call(name="Anna", area=None)], [None, None, ANNA]),
    "free text correction": (["I'm Bob", "sorry, Anna", build_call(name="Anna")], [None, ANNA]),
    "second call": (
        ["for 4", build_call(guests=4), "hm", "make it 6", "yes", build_call(guests=6)],
        [FOUR, FOUR, SIX, SIX],
    ),
    "dropped argument": (["4, bar", build_call(guests=4, area="bar"), "hm", "yes", build_call(guests=4)],
                         [FOUR | BAR, None, FOUR]),
    "paraphrase": (["at the counter", "for 4", build_call(guests=4, area="bar")], [None, FOUR | BAR]),
    "summary": (["counter", "for 4", "4, bar?|ok", build_call(guests=4, area="bar")], [None, None, FOUR | BAR]),
    "offer": (["for 4", "hm", "Anna?|yes", "hm", build_call(guests=4, name="Anna")], [FOUR, None, *[FOUR | ANNA] * 2]),
    "unanswered offer": (["The bar?|is it loud?", "fine", build_call(area="bar")], [None, BAR]),
    "negated first mention": (["not the bar", "hm", "bar then", "ok", build_call(area="bar")], [None, None, BAR, BAR]),
    "negated only mention": (["I don't want the bar", "ok", build_call(area="bar")], [None, BAR]),
    "negated at the call": (["for 4", "the bar is too loud", build_call(guests=4, area="bar")], [FOUR, None]),
    "negated later mention": (["bar", "not the bar", "bar", build_call(area="bar")], [BAR, None, BAR]),
    "negation of another value": (["no, not the patio but the bar", build_call(area="bar")], [BAR]),
    "bound": (["no more than 4", "ok", build_call(guests=4)], [FOUR, FOUR]),
    "restatement": (["the bar", "hm", "yes, the bar", build_call(area="bar")], [BAR, BAR, BAR]),
    "alternatives": (["bar or patio", "hm", "the first", build_call(area="bar")], [None, None, BAR]),
    "question": (["is the bar open?", "hm", "the bar then", build_call(area="bar")], [None, None, BAR]),
    "correction with no": (["I'm Ana", "no, Anna", build_call(name="Anna")], [None, ANNA]),
    "corrected boolean": (["a high chair", "hm", "forget it", build_call(high_chair=False)],
                          [None, None, {"high_chair": "false"}]),
    "partial call": (["4, bar", build_call(guests=4, area="bar"), "6", build_call(guests=6), "hm", "ok",
                      build_call(guests=6, area="bar")], [FOUR | BAR, None, None, SIX | BAR]),
    "consecutive calls": (["one for 4, one for 6", build_call(guests=4), build_call(guests=6)], [None]),
    "placeholders": (["for 4", build_call(guests=4, name="Unknown", date="N/A")], [FOUR]),
    "time in UTC": (["at 7pm", build_call(time="23:00:00Z")], [None]),
    "boolean": (
        ["for 4", "A high chair?|yes", "Anna", build_call(guests=4, high_chair=True, name="Anna")],
        [FOUR, FOUR | {"high_chair": "true"}, FOUR | {"high_chair": "true"} | ANNA],
    ),
    "list": (
        ["wine", "and cake", build_call(extras=["cake", "wine"]), "no wine", "yes", build_call(extras=["cake"])],
        [{"extras": items} for items in (("wine",), ("wine", "cake"), ("cake",), ("cake",))],
    ),
    "rejected value": (["for 20", build_call(guests=20), "6 then", build_call(guests=6)], [None, SIX]),
    "retry": (["for 4", build_call(guests=40), build_call(guests=4)], [FOUR]),
    "other date": (["tomorrow", "for 4", build_call(guests=4, date="2027-05-01")], [None, None]),
}  # fmt: skip


@pytest.mark.parametrize(("entries", "expected"), CASES.values(), ids=CASES)
def test_turns_are_labelled_from_calls_or_unscored(import_lines, entries, expected):
    [dialogue], report = import_lines(build_conversation(*entries))
    assert list_states(dialogue) == expected
    assert ("it is unscored" in report) == (None in expected)


def test_an_unsaid_value_is_not_a_change_of_a_scored_turn(import_lines):
    [dialogue], _ = import_lines(build_conversation(*CASES["paraphrase"][0]))
    assert list(dialogue.iterate_changes()) == [BAR, FOUR]
    assert dialogue.labels[1].spans == (Span("guests", 4, 5),)


def test_a_replaced_free_text_value_is_known_from_other_calls(import_lines):
    replaced = build_conversation("hi", "for Bob", "for Anna", build_call(name="Anna"))
    (dialogue, _), _ = import_lines(replaced, build_conversation("Bob", build_call(name="Bob")))
    assert list_states(dialogue) == [{}, None, ANNA]


def test_a_negated_mention_is_a_value_of_an_exclusion_slot(import_lines):
    conversation = build_conversation("no onions", "ok", build_call(excluded_topping="onions"))
    [dialogue], _ = import_lines(conversation, schema={"slots": {"excluded_topping": {}}})
    assert list_states(dialogue) == [{"excluded_topping": "onions"}] * 2


def test_only_the_last_mention_is_scored_in_another_language(import_lines):
    conversation = build_conversation("nicht die Bar", "doch die Bar", build_call(area="bar"))
    [dialogue], _ = import_lines(conversation, schema={"tools": [TOOL], "language": "de"})
    assert list_states(dialogue) == [None, BAR]


@pytest.mark.parametrize("is_booked_first", [True, False])
def test_a_shared_value_enters_each_tool_at_its_own_turn(import_lines, is_booked_first):
    taxi = {"name": "taxi", "parameters": {"properties": {"seats": {"type": "integer"}, "to": {"type": "string"}}}}
    entries = ["the bar for 4", "a taxi to Soho", build_call("taxi", seats=4, to="Soho"), "ok"]
    entries.insert(1 if is_booked_first else 4, build_call(guests=4, area="bar"))
    [dialogue], _ = import_lines(build_conversation(*entries, tools=[TOOL, taxi]))
    table = {"book.guests": "4", "book.area": "bar"}
    expected = [table if is_booked_first else None, table | {"taxi.seats": "4", "taxi.to": "Soho"}]
    assert list_states(dialogue)[:2] == expected


def test_parallel_calls_of_one_tool_are_unscored(import_lines):
    calls = build_call(guests=4)
    calls["tool_calls"] += build_call(guests=6)["tool_calls"]
    [dialogue], report = import_lines(build_conversation("one for 4 and one for 6", calls))
    assert list_states(dialogue) == [None]
    assert "in parallel" in report


def test_relative_dates_need_a_timestamp_or_now(import_lines):
    relative = ["for 4", "tomorrow", "yes", build_call(guests=4, date="2027-03-16")]
    absolute = build_conversation("16 March 2027", build_call(date="2027-03-16"))
    lines = [build_conversation(*relative, created=timestamp) for timestamp in (None, 1805106000, 1805106000_000)]
    (undated, *dated, fixed), report = import_lines(*lines, absolute, now=None)
    assert list_states(undated) == [FOUR, None, None]
    assert "Give --now" in report
    assert [(each.turns[1].now, each.labels[1].scored) for each in dated] == [(NOW, True)] * 2
    assert list_states(fixed) == [{"date": "2027-03-16"}]


def test_each_api_gives_the_same_dialogue(import_lines):
    arguments = {"guests": 4, "name": "Anna"}
    call = {"name": "book", "arguments": json.dumps(arguments)}
    messages = [
        {"role": "developer", "content": "You book tables for 6."},
        {"role": "user", "content": [{"type": "text", "text": "Hello."}, {"type": "image_url", "image_url": {}}]},
        {"role": "user", "content": "For 4", "name": "web", "timestamp": "2027-03-15T10:20:00+02:00"},
        {"role": "assistant", "content": "Sure."},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Name?"}], "weight": 1},
        {"role": "user", "content": [{"type": "input_text", "text": "Anna"}]},
    ]
    tool_use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "book", "input": arguments}]}
    files = [
        [{"messages": [*messages, build_call(**arguments), RESULT]}],
        [{"messages": [*messages, {"role": "assistant", "function_call": call}]}],
        [{"request": {"messages": messages}, "response": {"choices": [{"message": build_call(**arguments)}]}}],
        [{"input": messages, "output": [{"type": "reasoning"}, {"type": "function_call", **call}]}],
        [{"messages": [*messages, tool_use, {"role": "user", "content": [{"type": "tool_result"}]}]}],
        [[*messages, tool_use], []],
        [*messages, tool_use],
    ]
    for lines in files:
        [dialogue], report = import_lines(*lines, schema=TOOL, now=None)
        turns = [(turn.system, turn.user, turn.now) for turn in dialogue.turns]
        assert turns == [("", "Hello. For 4", NOW), ("Sure. Name?", "Anna", NOW)]
        assert list_states(dialogue) == [FOUR, FOUR | ANNA]
        assert '"image_url" is ignored' in report


def test_a_log_of_requests_keeps_the_longest_of_each_conversation(import_lines):
    entries = ["for 4", build_call(guests=4), "no, 6", build_call(guests=6)]
    [dialogue], report = import_lines(*(build_conversation(*entries[:count]) for count in (1, 2, 4, 3)))
    assert list_states(dialogue) == [FOUR, SIX]
    assert "with more messages" in report


def test_tools_are_domains_and_nested_arguments_are_read(import_lines):
    start = {"type": "string", "format": "date-time"}
    taxi = {"name": "taxi", "input_schema": {"properties": {"trip": {"properties": {"start": start}}, "map": {}}}}
    entries = ["for 4", build_call(guests=4), "a taxi tomorrow at 7pm"]
    call = build_call("taxi", trip={"start": "2027-03-16T19:00:00+01:00"})
    [dialogue], report = import_lines(build_conversation(*entries, call, tools=[TOOL, taxi, {"type": "web_search"}]))
    trip = {"taxi.trip_start_date": "2027-03-16", "taxi.trip_start_time": "19:00"}
    assert list_states(dialogue) == [{"book.guests": "4"}, {"book.guests": "4"} | trip]
    assert '"map" of "taxi" cannot be tracked' in report
    assert '"web_search" cannot be tracked' in report


def test_calls_match_a_native_schema_by_their_arguments(import_lines):
    entries = ["for 4", build_call("check", guests=4), "Anna", build_call("log_in", name="Anna"), build_call("ping")]
    schema = {"slots": {"guests": {"type": "integer"}, "name": {}}}
    [dialogue], _ = import_lines(build_conversation(*entries), schema=schema)
    assert list_states(dialogue) == [FOUR, FOUR | ANNA]


def test_invalid_parts_are_skipped_and_reported(import_lines):
    truncated = build_call()
    truncated["tool_calls"][0]["function"]["arguments"] = '{"guests": '
    lines = {
        '"pets" of "book" is ignored': build_conversation("for 4", build_call(guests=4, pets=1), id=7),
        '"weather" is ignored': build_conversation("for 6", build_call("weather"), build_call(guests=6), id=7),
        "not a JSON object": build_conversation("for 4", truncated),
        "no tool call": build_conversation("hi"),
        'the role "narrator"': build_conversation({"role": "narrator"}),
        "the limit is 10,000": build_conversation("a" * 10_001, build_call(guests=4)),
        'expected a list in "messages"': {"turns": []},
        "the JSON stops": '{"messages": [',
    }
    dialogues, report = import_lines(*lines.values())
    assert [dialogue.id for dialogue in dialogues] == ["7", "7-2"]
    for line_number, reason in enumerate(lines, 1):
        assert any(f"line {line_number}:" in line and reason in line for line in report.splitlines()), reason


def test_unusable_files_are_refused(import_lines):
    with pytest.raises(InputError, match="--schema"):
        import_lines(build_conversation("for 4", build_call(guests=4), tools=None))
    with pytest.raises(InputError, match="it has no conversation"):
        import_lines("speaker,text")
    with pytest.raises(InputError, match='line 3: the messages of the conversation "a" are not consecutive'):
        import_lines(*({"role": "user", "content": "hi", "session_id": name} for name in "aba"))


def test_convert_writes_a_valid_data_directory(launch, tmp_path):
    lines = (build_conversation(f"for {count}", "tomorrow", build_call(guests=count)) for count in range(1, 13))
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    launch("convert", "--input_format=messages", f"--input={tmp_path}/log.jsonl", f"--output={tmp_path}/data")
    launch("check", f"--data={tmp_path}/data")
    corpus = read_folder(tmp_path / "data")
    assert [len(corpus.split(split)) for split in ("train", "dev", "test")] == [10, 1, 1]
    assert corpus.schema.slots == Schema.load(TOOL).slots
    assert "model-labelled" in corpus.schema.note
