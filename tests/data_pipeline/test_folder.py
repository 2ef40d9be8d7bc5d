import dataclasses
import io
import json
import sys
import unicodedata

import pytest

from data_pipeline.dialogue_json import parse_turn
from data_pipeline.folder import read_dialogues, read_folder, write_folder
from data_pipeline.name_lookup import SchemaLookup
from gsat_jax.dialogue import Act, Dialogue, Hypothesis, Labels, Span, Turn
from gsat_jax.errors import InputError
from gsat_jax.schema import Schema

SCHEMA = {
    "slots": {
        "food": {"values": ["thai", "crêpes", "fish & chips"], "synonyms": {"thai": ["siamese"]}},
        "price range": {"values": ["cheap"]},
        "inn.café": {"values": ["true", "2", "2.5", "20"]},
        "inn.name": {},
    },
    "requestable": ["phone"],
}
MINIMAL_TURN = {"user": "crêpes", "state": {"food": "crêpes"}}
FULL_TURN = {
    "user": "the Swan",
    "system": "Where?",
    "system_acts": [{"act": "ponder", "slot": "weather", "value": "Wet "}],
    "asr": [{"text": "the swan", "score": 0.75}],
    "user_acts": [{"act": "inform", "slot": "inn.name", "value": "swan", "score": 0.5}],
    "candidates": {"inn.name": ["Swan"]},
    "domains": ["inn"],
    "state": {"inn.name": {"any_of": ["Swan", "the Swan"]}},
    "requests": ["phone"],
    "informs": {"inn.name": "Swan"},
    "spans": [{"slot": "inn.name", "start": 4, "end": 8}],
    "gold_acts": [{"act": "affirm"}],
    "scored": False,
}


def encode_dialogue(*turns, name="d1"):
    return json.dumps({"id": name, "turns": turns}, ensure_ascii=False)


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, labelled=True):
        path = tmp_path / "my data.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_dialogues(path, Schema.load(SCHEMA), labelled=labelled))

    return read_content


@pytest.fixture
def data_directory(tmp_path):
    path = tmp_path / "my directory"
    path.mkdir()
    (path / "schema.json").write_text(json.dumps(SCHEMA))
    (path / "train.jsonl").write_text(
        "\n".join(encode_dialogue(MINIMAL_TURN, name=f"d{i}") for i in range(40)), encoding="utf-8"
    )
    return path


def test_every_field_is_read(read_content):
    turn = Turn(
        "the Swan",
        "Where?",
        (Act("ponder", "weather", "Wet "),),
        (Hypothesis("the swan", 0.75),),
        (Act("inform", "inn.name", "swan", 0.5),),
        {"inn.name": ("Swan",)},
        ("inn",),
    )
    spans, state = (Span("inn.name", 4, 8),), {"inn.name": ("Swan", "the Swan")}
    labels = Labels(state, ("phone",), {"inn.name": "Swan"}, spans, (Act("affirm"),), scored=False)
    assert read_content(encode_dialogue(FULL_TURN)) == [Dialogue("d1", (turn,), (labels,))]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff{0}\n\ufeff{1}",
        "{0}\r\n{1}\r\n",
        "\n  \n{0}\n\n\t{1}  \n\n",
        "[{0},{1}]",
        "\ufeff\r\n[\r\n  {0},\r\n  {1}\r\n]\r\n",
    ],
)
def test_byte_order_marks_crlf_blank_lines_and_arrays_are_accepted(read_content, content):
    lines = encode_dialogue(MINIMAL_TURN), encode_dialogue(FULL_TURN, name="d2")
    assert read_content(content.format(*lines)) == read_content("\n".join(lines))


def test_indented_dialogues_are_read_one_after_another(read_content):
    lines = encode_dialogue(MINIMAL_TURN), encode_dialogue(FULL_TURN, name="d2")
    assert read_content("\r\n".join(json.dumps(json.loads(item), indent=2) for item in lines)) == read_content(
        "\n".join(lines)
    )


def test_acts_take_the_librarys_names_and_the_schemas_slots(read_content):
    acts = [{"act": " Request", "slot": "PRICE\u00a0RANGE ", "value": ""}, {"act": "offer", "slot": "mood", "value": 2}]
    (turn,) = read_content(encode_dialogue(MINIMAL_TURN | {"system_acts": acts}))[0].turns
    assert turn.system_acts == (Act("request", "price range"), Act("offer", "mood", "2"))


def test_a_span_may_have_whole_floats(read_content):
    (labels,) = read_content(encode_dialogue(MINIMAL_TURN | {"spans": [{"slot": "food", "start": 0.0, "end": 6.0}]}))[
        0
    ].labels
    assert labels.spans == (Span("food", 0, 6),) and isinstance(labels.spans[0].end, int)


def test_a_value_in_another_form_or_case_is_no_change(read_content):
    names = [unicodedata.normalize("NFD", "Café"), "CAFÉ", "Bar"]
    (dialogue,) = read_content(encode_dialogue(*({"user": "", "state": {"inn.name": name}} for name in names)))
    assert list(dialogue.iterate_changes()) == [{"inn.name": "Café"}, {}, {"inn.name": "Bar"}]


def test_parse_turn_normalizes_inputs_and_rejects_labels():
    lookup = SchemaLookup(Schema.load(SCHEMA))
    fields = {"user": 2, "system": None, "candidates": {"Food": [" thai", None]}}
    assert parse_turn(fields, lookup) == Turn("2", candidates={"food": ("thai",)})
    with pytest.raises(InputError, match=r"^Object contains unknown field `state`"):
        parse_turn(MINIMAL_TURN, lookup)


def test_null_is_an_absent_field(read_content):
    nulls = (
        dict.fromkeys(FULL_TURN) | MINIMAL_TURN | {"state": {"food": "crêpes", "price range": None, "inn.name": " "}}
    )
    assert read_content(encode_dialogue(nulls)) == read_content(encode_dialogue(MINIMAL_TURN))


@pytest.mark.parametrize(
    ("fields", "slot", "value"),
    [
        ({"food": " THAI "}, "food", "thai"),
        ({" Food": "Siamese"}, "food", "thai"),
        ({"food": "fish&chips"}, "food", "fish & chips"),
        ({"food": "Don't care"}, "food", "dontcare"),
        ({"food": unicodedata.normalize("NFD", "crêpes")}, "food", "crêpes"),
        ({"food": " Martian"}, "food", "Martian"),
        ({unicodedata.normalize("NFD", "inn.café"): True}, "inn.café", "true"),
        ({"inn.café": 2}, "inn.café", "2"),
        ({"inn.café": 2.0}, "inn.café", "2"),
        ({"inn.café": 2.5}, "inn.café", "2.5"),
    ],
)
def test_labels_take_the_schemas_spelling_and_unlisted_values_are_kept(read_content, fields, slot, value):
    (labels,) = read_content(encode_dialogue({"user": "", "state": fields, "informs": fields}))[0].labels
    assert (labels.state, labels.informs) == ({slot: (value,)}, {slot: value})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"state": {"pricerange": "cheap"}}, 'slot "pricerange".*Did you mean "price range"'),
        ({"informs": {"fod": "thai"}}, 'Did you mean "food"'),
        ({"candidates": {"fod": []}}, 'Did you mean "food"'),
        ({"spans": [{"slot": "fod", "start": 0, "end": 1}]}, 'Did you mean "food"'),
        ({"requests": ["phon"]}, 'Did you mean "phone"'),
        ({"domains": ["in"]}, 'Did you mean "inn"'),
        ({"sytem": "hi"}, 'Did you mean "system"'),
        ({"system_acts": [{"act": "request", "solt": "food"}]}, 'Did you mean "slot"'),
        ({"system_acts": [{"act": "request", "slot": "price_range"}]}, 'Did you mean "price range"'),
        ({"user_acts": [{"act": "request", "slot": "phon"}]}, 'Did you mean "phone"'),
        ({"state": {"name": "Swan"}}, 'Did you mean "inn.name"'),
        ({"state": {"food": ["thai"]}}, "a slot holds one value.*any_of"),
        ({"state": {"food": {"any_of": []}}}, "any_of.*empty"),
        ({"state": {"food": "thai", "Food": "thai"}}, "twice"),
        ({"state": None}, 'no "state"'),
        ({"user": None}, 'no "user"'),
        ({"user": "a" * 10_001}, "the limit is 10,000"),
        ({"asr": [{"text": "a", "score": -2.5}]}, "probability"),
        ({"spans": [{"slot": "food", "start": 0, "end": 7}]}, "has 6 characters"),
    ],
)
def test_errors_give_location_and_cause(read_content, change, cause):
    with pytest.raises(InputError, match=f'my data.jsonl, line 3, dialogue "d2", turn 2: .*{cause}'):
        read_content(
            f"{encode_dialogue(MINIMAL_TURN)}\n\n{encode_dialogue(MINIMAL_TURN, MINIMAL_TURN | change, name='d2')}"
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_dialogue(MINIMAL_TURN) + "\n" + encode_dialogue(MINIMAL_TURN)[:-5], "line 2: .*one whole dialogue"),
        (encode_dialogue(MINIMAL_TURN).encode("latin-1"), "line 1: .*Save the file as UTF-8"),
        (encode_dialogue(MINIMAL_TURN).encode("utf-16"), "line 1: .*Save the file as UTF-8"),
        ('{"turn": []}', 'line 1: .*Did you mean "turns"'),
        ('{"turns": [{"user": "a", "state": {"food": "x", "food": "y"}}]}', 'line 1: .*the key "food" 2 times'),
        ('\n{"turns": [{"user": "é", "system": NaN}]}', "line 2, column 36, near .*NaN"),
        ('{"turns": []}', "line 1: it has no turns"),
        (
            f'[\n{encode_dialogue(MINIMAL_TURN)},\n{{"turns":\n[{json.dumps(MINIMAL_TURN)}]}},\n{encode_dialogue({})}]',
            'line 5, dialogue "d1", turn 1',
        ),
        (f"[{encode_dialogue(MINIMAL_TURN)}", "array that starts on line 1"),
    ],
)
def test_broken_files_are_located(read_content, content, message):
    with pytest.raises(InputError, match=message):
        read_content(content)


@pytest.mark.parametrize(("limit", "content"), [("MAX_LINE_BYTES", "{}"), ("MAX_ARRAY_BYTES", "[\n{}]")])
def test_size_limits(read_content, monkeypatch, limit, content):
    monkeypatch.setattr(f"data_pipeline.folder.{limit}", 20)
    with pytest.raises(InputError, match="20 bytes"):
        read_content(content.format(encode_dialogue(MINIMAL_TURN)))


def test_labels_are_ignored_unless_labelled(read_content):
    dialogues = read_content(encode_dialogue({"user": "a"}, {"user": 7, "state": {"unheard of": []}}), labelled=False)
    assert dialogues == [Dialogue("d1", (Turn("a"), Turn("7")))]


def test_stdin_is_streamed_and_missing_ids_are_numbered(monkeypatch):
    first = b'{"turns": [{"user": "a"}]}\n'
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(first + b"broken")))
    dialogues = read_dialogues("-", Schema.load(SCHEMA), labelled=False)
    assert next(dialogues) == Dialogue("1", (Turn("a"),))
    assert sys.stdin.buffer.tell() == len(first)
    with pytest.raises(InputError, match="stdin, line 2"):
        next(dialogues)


def test_a_schema_may_have_nulls_numbers_and_a_byte_order_mark(data_directory):
    schema = {"slots": {"seats": {"values": [1, 2.0, False, " all "], "open": None}}, "requestable": None}
    (data_directory / "schema.json").write_text(json.dumps(schema), encoding="utf-8-sig")
    assert read_folder(data_directory).schema == Schema.load(
        {"slots": {"seats": {"values": ["1", "2", "false", "all"]}}}
    )


def test_a_schemas_names_are_trimmed_and_its_synonyms_follow_their_values():
    fields = {"slots": {" food ": {"values": ["thai", None, "Don't care"], "synonyms": {"THAI ": ["siamese"]}}}}
    assert Schema.load(fields) == Schema.load(
        {"slots": {"food": {"values": ["thai"], "synonyms": {"thai": ["siamese"]}}}}
    )


def test_dev_is_held_out_from_train_whatever_the_files_order(data_directory):
    corpus = read_folder(data_directory)
    train, dev = ({dialogue.id for dialogue in corpus.split(name)} for name in ("train", "dev"))
    assert (len(train), len(dev), len(train | dev)) == (36, 4, 40)
    lines = (data_directory / "train.jsonl").read_bytes().splitlines()
    (data_directory / "train.jsonl").write_bytes(b"\n".join(reversed(lines)))
    assert {dialogue.id for dialogue in read_folder(data_directory).split("dev")} == dev


def test_streaming_a_split_gives_its_dialogues_whether_or_not_dev_is_held_out(data_directory):
    without_dev = read_folder(data_directory)
    (data_directory / "dev.jsonl").write_text(encode_dialogue(FULL_TURN))
    for corpus in (without_dev, read_folder(data_directory)):
        assert all(tuple(corpus.stream_split(name)) == corpus.split(name) for name in ("train", "dev"))
        with pytest.raises(InputError, match='no split called "tran"'):
            corpus.stream_split("tran")


def test_a_split_is_read_on_demand(data_directory):
    (data_directory / "dev.jsonl").write_text(encode_dialogue(FULL_TURN))
    (data_directory / "test.jsonl").write_text("broken")
    corpus = read_folder(data_directory)
    assert (len(corpus.split("train")), len(corpus.split("dev"))) == (40, 1)
    with pytest.raises(InputError, match=r"test\.jsonl, line 1"):
        corpus.split("test")


def test_errors_name_the_missing_split_or_file(data_directory):
    with pytest.raises(InputError, match=r"no test split.* test\.jsonl"):
        read_folder(data_directory).split("test")
    with pytest.raises(InputError, match='Did you mean "train"'):
        read_folder(data_directory).split("training")
    for content, message in [(encode_dialogue(FULL_TURN), "too few"), ("\n", "no dialogues")]:
        (data_directory / "train.jsonl").write_text(content)
        with pytest.raises(InputError, match=message):
            read_folder(data_directory).split("train")
    with pytest.raises(InputError, match="not a directory"):
        read_folder(data_directory / "train.jsonl")
    with pytest.raises(InputError, match=r"schema\.json: cannot be read"):
        read_folder(data_directory.parent)


def test_a_written_directory_reads_back_the_same(data_directory, tmp_path):
    empty_turn = {"user": "", "state": {}, "informs": {}, "spans": [], "domains": []}
    (data_directory / "test.jsonl").write_text(
        encode_dialogue(FULL_TURN, empty_turn, {"asr": [{"text": "a"}], "state": {}})
    )
    corpus = read_folder(data_directory)
    (tmp_path / "copy").mkdir()
    write_folder(corpus, tmp_path / "copy")
    copy = read_folder(tmp_path / "copy")
    assert copy.schema == corpus.schema
    assert all(copy.split(name) == corpus.split(name) for name in ("train", "dev", "test"))


def test_writing_replaces_nothing_and_leaves_no_partial_output(data_directory, tmp_path):
    corpus = read_folder(data_directory)
    for existing_path in (data_directory, data_directory / "schema.json"):
        with pytest.raises(InputError, match=r"already contains|is a file"):
            write_folder(corpus, existing_path)
    failing = dataclasses.replace(corpus, readers={**corpus.readers, "test": lambda: corpus.split("test")})
    with pytest.raises(InputError, match="no test split"):
        write_folder(failing, tmp_path / "copy")
    assert list(tmp_path.iterdir()) == [data_directory]


def test_the_cache_distinguishes_true_from_one():
    lookup = SchemaLookup(None)
    assert [lookup.canonicalize_value("a", item) for item in (1, True, 1.0, 1)] == ["1", "true", "1", "1"]
    assert [lookup.build_act("inform", "a", item, None).value for item in (1, True, 1)] == ["1", "true", "1"]


TYPED_SLOTS = {
    "date": {"type": "date"},
    "guests": {"type": "integer", "maximum": 5},
    "code": {"pattern": r"[A-Z]\d"},
    "extras": {"multiple": True},
    "days": {"type": "date", "multiple": True},
}
EVENING, NEXT_MORNING = "2027-03-15T23:59:00", "2027-03-16T00:01:00"


@pytest.fixture
def read_typed_dialogue(tmp_path):
    def read_typed_dialogue(*turns, now=EVENING, labelled=True):
        path = tmp_path / "train.jsonl"
        path.write_text(json.dumps({"now": now, "turns": [{"user": "ok", "state": {}} | turn for turn in turns]}))
        (tmp_path / "schema.json").write_text(json.dumps({"slots": TYPED_SLOTS}))
        (dialogue,) = read_dialogues(path, read_folder(tmp_path).schema, labelled=labelled)
        return dialogue

    return read_typed_dialogue


def test_typed_labels_are_canonical_and_round_trip(read_typed_dialogue, tmp_path):
    state = {"date": {"any_of": ["tomorrow", "March 16"]}, "guests": "seven", "code": "a1", "days": ["today"]}
    informs = {"date": "tomorrow", "days": ["today"]}
    dialogue = read_typed_dialogue({"state": state, "informs": informs}, {"now": "2027-03-16 00:01"})
    assert [turn.now for turn in dialogue.turns] == [EVENING, NEXT_MORNING]
    assert dialogue.labels[0] == Labels(
        {"date": ("2027-03-16",), "guests": ("seven",), "code": ("A1",)},
        informs={"date": "2027-03-16"},
        lists={"days": ("2027-03-15",)},
    )
    write_folder(read_folder(tmp_path), tmp_path / "copy")
    assert list(read_folder(tmp_path / "copy").readers["train"]()) == [dialogue]


@pytest.mark.parametrize(
    ("label", "expected"),
    [("cot", ("cot",)), (["cot", "Cot", None, "", 2], ("cot", "2")), ([], None), (None, None), ("", None)],
)
def test_a_multiple_slots_label_is_a_list_of_distinct_items(read_typed_dialogue, label, expected):
    (labels,) = read_typed_dialogue({"state": {"extras": label}}).labels
    assert labels == Labels({}, lists={"extras": expected} if expected else {})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"user": "thanks"}, "2027-03-16"),
        ({"user": "Tomorrow, I said"}, "2027-03-17"),
        ({"user": "the day after today", "informs": {"date": "tomorrow", "days": "tomorrow"}}, "2027-03-17"),
        ({"user": "tomorrow is my birthday", "informs": {}}, "2027-03-16"),
    ],
)
def test_a_carried_label_keeps_its_value_after_midnight_unless_it_is_restated(read_typed_dialogue, fields, expected):
    turn = {"state": {"date": "tomorrow", "days": ["tomorrow"]}}
    dialogue = read_typed_dialogue(turn, turn | fields | {"now": NEXT_MORNING}, turn | {"now": "2027-04-01T09:00"})
    assert [labels.state["date"] for labels in dialogue.labels] == [("2027-03-16",), (expected,), (expected,)]
    assert dialogue.labels[-1].lists == {"days": (expected,)}


def test_a_label_that_was_cleared_is_resolved_again(read_typed_dialogue):
    turn = {"state": {"date": "tomorrow"}}
    assert read_typed_dialogue(turn, {}, turn | {"now": NEXT_MORNING}).labels[-1].state == {"date": ("2027-03-17",)}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"state": {"guests": [1, 2]}}, "a slot holds one value"),
        ({"informs": {"guests": [1, 2]}}, "holds one value"),
        ({"state": {"extras": {"any_of": ["cot"]}}}, "must be a list of values"),
        ({"state": {"extras": [["cot"]]}}, "must be a list of values"),
        ({"state": {"extras": ["cot", "dontcare"]}}, 'both "dontcare" and values'),
        ({"now": "15/03/2027"}, "now must be an ISO 8601"),
    ],
)
def test_an_invalid_list_or_now_is_reported_with_its_location(read_typed_dialogue, fields, message):
    with pytest.raises(InputError, match=f"line 1, turn 1: .*{message}"):
        read_typed_dialogue(fields)


@pytest.mark.parametrize("labelled", [True, False])
def test_a_date_slot_requires_now_in_every_turn(read_typed_dialogue, labelled):
    with pytest.raises(InputError, match=r"line 1, turn 2: .*needs now"):
        read_typed_dialogue({"now": EVENING}, {}, now=None, labelled=labelled)


def test_a_single_turn_takes_now():
    lookup = SchemaLookup(Schema.load({"slots": TYPED_SLOTS}))
    assert parse_turn({"user": "hi", "now": "2027-03-15T23:59+02:00"}, lookup) == Turn("hi", now=EVENING)
