"""`launch.check`, as a user runs it."""

import json
import re

import pytest

from data_pipeline.validation.dialogue_warnings import find_first_mentions
from data_pipeline.validation.split_statistics import check_learnable
from gsat_jax import InputError, Schema, Turn
from gsat_jax.dialogue import Dialogue, Labels

SCHEMA = {"slots": {"food": {"values": ["thai", "greek"], "synonyms": {"thai": ["siamese"]}}}}


def build_turn(text, **fields):
    return {"user": text, "state": {"food": "thai"}} | fields


def encode_dialogues(*dialogues):
    return "".join(json.dumps({"turns": turns}) + "\n" for turns in dialogues)


def build_valid_dialogues(count, start=0):
    foods = ["thai", "greek"] * count
    return [[build_turn(f"{foods[n]} for {start + n}", state={"food": foods[n]})] for n in range(count)]


@pytest.fixture
def run_check(launch, tmp_path):
    def run_check(*dialogues, schema=SCHEMA, status=0, **files):
        files = {
            "train": encode_dialogues(*dialogues, *build_valid_dialogues(10)),
            "dev": encode_dialogues(*build_valid_dialogues(100, 10)),
        } | files
        for name, text in files.items():
            if text is not None:
                (tmp_path / f"{name}.jsonl").write_text(text)
        (tmp_path / "schema.json").write_text(schema if isinstance(schema, str) else json.dumps(schema, indent=1))
        return launch("check", f"--data={tmp_path}", status=status).replace(f"{tmp_path}/", "")

    return run_check


def extend_schema(**slots):
    return {"slots": SCHEMA["slots"] | slots}


def test_valid_data_gets_counts_and_the_tracker_and_no_warning(run_check):
    output = run_check([build_turn("siamese"), build_turn("anything", state={"food": "dontcare"})])
    assert "train: 11 dialogues, 12 turns" in output
    assert re.search(r"food +closed, 2 +12 +100 +2 +1 +0\n", output)
    assert "No errors, and 0 warnings. Training will choose --tracker=gsat" in output
    assert '--tracker=candidates, since the schema has open slots: "name"' in run_check(schema=extend_schema(name={}))


def test_every_error_is_found_in_one_pass(run_check):
    schema = extend_schema(area={"value": ["docks"]}, seats=[1, 2]) | {"protocol": "dstc"}
    invalid_turns = [
        {"usr": "a", "state": {"fod": "thai", "aera": "docks", "area": "docks"}},
        build_turn("b", requests="phone"),
    ]
    train = (
        encode_dialogues(invalid_turns)
        + "\n{broken\n"
        + encode_dialogues([build_turn("c", state=None)], [build_turn("d", state=None)])
    )
    output = run_check(schema=schema, train=train, test="", status=2).splitlines()
    expected = [
        "has 11 errors",
        r'schema.json, line 14: the slot "area".*Did you mean "values"',
        r'schema.json, line 19: the slot "seats": write it as',
        r'schema.json, line 24: .*Did you mean "dstc2"',
        r'train.jsonl, line 1, turn 1: .*Did you mean "user"',
        r'train.jsonl, line 1, turn 1: .*Did you mean "food"',
        r'train.jsonl, line 1, turn 1: .*Did you mean "area"',
        r"train.jsonl, line 1, turn 2: .*`requests`",
        r"train.jsonl, line 3: JSON is malformed.*column 2",
        r'train.jsonl, line 4, turn 1: it has no "state"',
        r"also train.jsonl, line 5, turn 1",
        r"test.jsonl: it has no dialogues",
    ]
    assert [bool(re.search(*pair)) for pair in zip(expected, output, strict=True)] == [True] * len(expected)


def test_dialogues_are_checked_even_where_the_schema_is_invalid_json(run_check):
    output = run_check([{"state": {}}], schema='{"slots": {\n"a": {},}}', status=2)
    assert "at line 2, column 9" in output and 'line 1, turn 1: it has no "user"' in output


def test_a_repeated_error_is_shown_once_and_counted(run_check):
    output = run_check(*[[build_turn("a", state={"fod": "thai"})]] * 50, status=2)
    assert output.count("Did you mean") == 1 and "and 30 more times" in output and "has 50 errors" in output


@pytest.mark.parametrize(
    ("train", "cause"),
    [
        (encode_dialogues([build_turn("a", state={})]), "nothing to learn"),
        (encode_dialogues([build_turn("a", state={"food": "x"})]), "1 of 1 training labels are not in the schema"),
        ("[" + encode_dialogues([build_turn("a")]), "the array that starts on line 1"),
    ],
)
def test_data_that_training_rejects_is_an_error(run_check, train, cause):
    assert cause in run_check(train=train, status=2)


@pytest.mark.parametrize(
    ("turn", "warning"),
    [
        (build_turn("grek", state={"food": "grek"}), 'not one of its values. Did you mean "greek"'),
        (build_turn("n/a", state={"food": "N/A"}), "Leave an unset slot out"),
        (build_turn("noodles"), '"food" has 1 label of 11 that the inputs do not mention up to that turn: "thai"'),
        (
            build_turn("thai or greek", informs={"food": "greek"}),
            '"informs" gives "food" a value that "state" does not',
        ),
        (build_turn("thai", spans=[{"slot": "food", "start": 0, "end": 3}]), 'the span "tha" cuts a word'),
        (build_turn("thai", system_acts=[{"act": "reqest"}]), 'Did you mean "request"'),
        (
            build_turn("thai", system_acts=[{"act": "request", "slot": "mood"}, {"act": "x", "slot": "foodie"}]),
            '"foodie"',
        ),
    ],
)
def test_a_likely_mistake_is_one_warning_with_its_location(run_check, turn, warning):
    (line,) = re.findall("warning: .*", run_check([turn]))
    assert line.startswith('warning: train.jsonl, line 1, dialogue "1", turn 1: ') and warning in line


def test_a_span_between_latin_and_han_characters_cuts_no_word(run_check):
    assert "cuts a word" not in run_check([build_turn("我要thai菜", spans=[{"slot": "food", "start": 2, "end": 6}])])


@pytest.mark.parametrize(
    ("value", "inputs", "is_mentioned"),
    [
        ("09:15", {"user": "at 9.15"}, True),
        ("Gull-Inn", {"user": "yes", "system": "The gull inn?"}, True),
        ("Gull Inn", {"user": "yes", "system_acts": [{"act": "offer", "value": "gull inn"}]}, True),
        ("Gull Inn", {"asr": [{"text": "a gull inn"}]}, True),
        ("2", {"user": "at 2pm"}, True),
        ("2", {"user": "for 12"}, False),
        ("ely", {"user": "lovely"}, False),
        ("ely", {"user": "lovely Ely"}, True),
        ("東京", {"user": "東京駅まで"}, True),
    ],
)
def test_a_label_is_searched_for_in_all_inputs_so_far(run_check, value, inputs, is_mentioned):
    turns = [inputs | {"state": {}}, build_turn("ok", state={"name": value})]
    assert ("do not mention" not in run_check(turns, schema=extend_schema(name={}))) == is_mentioned


@pytest.mark.parametrize(
    ("texts", "value", "is_mentioned"),
    [
        (["for 2", "at 12 or 22", "ok"], "2", True),
        (["hello", "at 12 or 22", "for 2"], "2", False),
        (["the swan", "ok", "bye"], "The Swan", True),
        (["hello", "the", "swan"], "The Swan", False),
    ],
)
def test_a_label_is_searched_for_in_all_earlier_turns_and_in_no_later_one(run_check, texts, value, is_mentioned):
    turns = [build_turn(text, state={"name": value} if index else {}) for index, text in enumerate(texts)]
    assert ("do not mention" not in run_check(turns, schema=extend_schema(name={}))) == is_mentioned


def test_values_are_found_within_and_across_one_another():
    turns = [Turn("the swan inn"), Turn("at 12"), Turn("2 swans")]
    values = ["Swan", "swan-inn", "The Swan", "swans", "2", "12", "1", "inn at", "????"]
    expected = {"Swan": 1, "swan-inn": 1, "The Swan": 1, "swans": 3, "2": 3, "12": 2, "????": 1}
    assert find_first_mentions(values, turns) == expected and find_first_mentions([], turns) == {}


def test_rare_values_unused_slots_and_a_small_dev_split_are_reported(run_check):
    schema = {"slots": {"food": {"values": ["thai", "greek", "nordic"]}, "area": {}}, "requestable": ["phone"]}
    output = run_check(schema=schema, dev=None, valid="")
    for warning in ['3 examples: "nordic".', 'no turn sets "area"', 'no turn requests "phone"', "about 1 turn,"]:
        assert warning in output
    assert "valid.jsonl: no command reads it. Did you mean to call it dev.jsonl?" in output


def test_shared_dialogues_are_found_by_their_words_and_not_their_ids(run_check):
    output = run_check(
        [build_turn("Thai,  please")], test=encode_dialogues([build_turn("thai again")], [build_turn("thai, please")])
    )
    (line,) = re.findall("warning: .*", output)
    assert 'test.jsonl, line 2, dialogue "2": the user says the same as in train.jsonl, line 1' in line


def test_states_that_hold_only_the_turns_changes_are_reported(run_check):
    assert '"state" is the whole state' in run_check([build_turn("thai"), build_turn("thanks", state={})])


def test_accidental_domains_and_ambiguous_synonyms_are_reported(run_check):
    slots = {"no. of guests": {}, "inn.name": {}, "inn.town": {"values": ["ay", "be"], "synonyms": {"ay": ["be"]}}}
    output = run_check([build_turn("thai", state={"inn.name": "thai"}, domains=[])], schema=extend_schema(**slots))
    assert re.findall('the dot in "(.*?)"', output) == ["no. of guests"]
    assert '"be" stands for both "ay" and "be"' in output and '"inn.name" changes, but "domains"' in output


TYPED_SCHEMA = {
    "slots": SCHEMA["slots"]
    | {
        "time": {"type": "time"},
        "guests": {"type": "integer", "maximum": 5},
        "code": {"pattern": r"[A-Z]\d"},
        "member": {"type": "boolean"},
        "extras": {"values": ["cot", "desk"], "multiple": True},
    }
}


def test_a_canonical_label_is_mentioned_if_the_text_parses_to_it(run_check):
    state = {"time": "12:20", "guests": 4, "member": True, "extras": ["cot"]}
    turns = [
        build_turn("three of us in two hours, with a cot", state=state, now="2027-03-15T10:20"),
        build_turn("that too", state=state | {"extras": ["cot", "desk"]}),
    ]
    output = run_check(turns, schema=TYPED_SCHEMA)
    assert re.findall(r'"(\w+)" has 1 label of \d that the inputs do not mention', output) == ["guests", "extras"]
    assert re.search(r"extras +list, closed, 2 +2 ", output) and "typed or multiple slots" in output


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"guests": "seven"}, '"seven", which the slot does not allow (maximum 5)'),
        ({"guests": "many"}, '"many", which does not parse as one integer'),
        ({"time": "in two hours"}, 'A relative time needs "now"'),
        ({"code": "A12"}, r"does not allow (pattern [A-Z]\d)"),
        ({"member": "maybe"}, "is not a boolean"),
        ({"extras": ["cot", "desks"]}, 'is not one of its values. Did you mean "desk"?'),
    ],
)
def test_a_label_that_its_slot_does_not_allow_is_reported_with_the_cause(run_check, state, message):
    assert message in run_check([build_turn("hello", state=state)], schema=TYPED_SCHEMA)


def test_list_items_and_typed_labels_count_towards_learnability():
    schema = Schema.load(TYPED_SCHEMA)
    lists_only = Dialogue("a", (Turn(),), (Labels({}, lists={"extras": ("cot",)}),))
    out_of_range = Dialogue("b", (Turn(),), (Labels({"guests": ("7",)}),))
    assert check_learnable(schema, [lists_only]) is None
    assert 'guests = "7"' in check_learnable(schema, [lists_only, out_of_range])
    with pytest.raises(InputError, match="type, range or pattern"):
        check_learnable(schema, [out_of_range])
