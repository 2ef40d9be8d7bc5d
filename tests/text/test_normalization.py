"""Value equality, and the privacy of the stored vocabulary."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gsat_jax import InputError, Schema, State, Tracker, Turn
from gsat_jax.dialogue import Act, Dialogue, Labels
from gsat_jax.models.registry import MODELS
from gsat_jax.schema import add_open_values
from gsat_jax.text.normalization import normalize_value, normalize_words
from gsat_jax.text.tokenization import split_words

DIFFERENT = [
    ("$1.50", "$150"),
    ("1/12/2024", "11/2/2024"),
    ("C#", "C"),
    ("C++", "C"),
    (".NET", "NET"),
    ("A-", "A"),
    ("-5 degrees", "5 degrees"),
    ("minimum -5", "minimum 5"),
    (".5 kg", "5 kg"),
    ("2.5 kg", "25 kg"),
    ("2,5 kg", "25 kg"),
    ("1, 2", "12"),
    ("1-2 days", "12 days"),
    ("1 1/2 cups", "11/2 cups"),
    ("1½", "11/2"),
    ("10²", "102"),
    ("1e-5", "1e5"),
    ("9:15", "915"),
    ("5%", "5"),
    ("5'1", "51"),
    ("007", "7"),
    ("01-234", "1-234"),
    ("B&B", "BB"),
    ("maria.wright@example.com", "maria_wright@example.com"),
    ("maria-wright@example.com", "mariawright@example.com"),
    ("j.r@example.com", "jr@example.com"),
    ("my-site.com", "mysite.com"),
    ("john_doe", "john.doe"),
]
EQUAL = [
    ("Guest House", "guesthouse"),
    ("2.5kg", " 2.5  KG"),
    ("Séville", "Se\u0301ville"),
    ("ＡＢ－１２", "ab 12"),
    ("St. John’s", "st johns"),
    ("john 's", "johns"),
    ("north-american", "North American"),
    ("5-star", "5 star"),
    ("7 p.m.", "7pm"),
    ("Austin, TX", "austin tx"),
    ("thai!", "thai"),
    ("09:15", "9 : 15"),
    ("−5", "-5"),
    ("1½", "1 1/2"),
    ("m²", "m2"),
    ("don't care", "dontcare"),
    ("DONT_CARE", "dontcare"),
]


@pytest.mark.parametrize(("first", "second"), DIFFERENT)
def test_different_values_stay_apart(first, second):
    assert normalize_value(first) != normalize_value(second)
    tracker = Tracker.load("focus", {"slots": {"slot": {"values": [first, second]}}})
    for value in (first, second):
        assert tracker.update(State(), "", user_acts=[Act("inform", "slot", value.upper())]).values == {"slot": value}


@pytest.mark.parametrize(("first", "second"), EQUAL)
def test_spellings_of_one_value_are_equal(first, second):
    assert normalize_value(first) == normalize_value(second)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("0129 .,:-/'@()aBé北½"))
def test_the_keys_of_the_words_add_up_to_the_key_of_the_text(text):
    keys = normalize_words(text)
    assert len(keys) == len(split_words(text))
    assert "".join(keys) in (normalize_value(text), "")


def test_convert_and_evaluate_keep_meaningful_punctuation(launch, tmp_path):
    slots = {"tip": {"open": True, "values": ["$150"]}, "language": {"values": ["C", "Python"]}, "date": {}}
    state = {"tip": "$1.50", "language": "C#", "date": "1/12/2024"}
    acts = [{"act": "inform", "slot": "date", "value": "11/2/2024"}]
    (data := tmp_path / "data").mkdir()
    (data / "schema.json").write_text(json.dumps({"slots": slots}))
    for split in ("train", "dev", "test"):
        turn = {"user": "hello", "user_acts": acts, "state": state}
        (data / f"{split}.jsonl").write_text(json.dumps({"id": split, "turns": [turn]}))
    launch("convert", f"--data={data}", f"--output={tmp_path}/converted")
    assert json.loads((tmp_path / "converted/test.jsonl").read_text())["turns"][0]["state"] == state
    assert json.loads(launch("evaluate", "--model=focus", f"--data={data}", "--split=test"))["slots"]["date"] == 0


@pytest.mark.parametrize("model_class", MODELS.values())
def test_a_vocabulary_has_no_word_of_one_or_two_dialogues(model_class):
    schema = Schema.load({"slots": {"size": {"values": ["small"]}}})

    def build_dialogue(word):
        turn = Turn(f"{word} {word} {word}", f"is it {word}?", (Act("confirm", "size", word),))
        return Dialogue("d", (turn,) * 3, (Labels({}),) * 3)

    dialogues = list(map(build_dialogue, ["unigram", "bigram", "bigram", "trigram", "trigram", "trigram"]))
    inventory = model_class.build_vocabulary(
        model_class.Config(), schema, dialogues, model_class.default_training_config.min_word_dialogues
    )
    assert {"unigram", "bigram", "trigram"} & set(inventory.words) == {"trigram"}


def test_a_public_corpus_lists_its_open_values():
    schema = Schema.load({"slots": {"name": {}, "size": {"values": ["small"]}}})
    states = [{"name": ("Elm",)}, {"name": ("Oak", "oak"), "size": ("large",)}, {"name": ("Oak",)}]
    slots = add_open_values(schema, [Dialogue("d", (Turn(),), (Labels(state),)) for state in states]).slots
    assert (slots["name"].values, slots["name"].closed, slots["size"]) == (("Oak", "Elm"), False, schema.slots["size"])


@pytest.mark.parametrize(
    "call",
    [
        lambda tracker, text: tracker.update(State(), text),
        lambda tracker, text: tracker.update(State(), "", system=text),
        lambda tracker, text: tracker.update(State(), asr=[{"text": text}]),
        lambda tracker, text: tracker.update(State(), "", user_acts=[{"act": "inform", "slot": "a", "value": text}]),
        lambda tracker, text: tracker.update(State(), "", candidates={"a": [text]}),
        lambda tracker, text: tracker.update(State({"a": text}), ""),
        lambda tracker, text: State().set("a", text),
        lambda tracker, text: State.from_json({"format": 1, "values": {"a": text}}),
        lambda tracker, text: State.from_json({"format": 1, text: 1}),
        lambda tracker, text: Schema.load({"slots": {"a": {"values": [text]}}}),
        lambda tracker, text: Schema.load({"slots": {text: {}}}),
    ],
)
def test_a_lone_surrogate_is_an_input_error(call):
    with pytest.raises(InputError, match=r"U\+D83D"):
        call(Tracker.load("focus", {"slots": {"a": {}}}), "hello \ud83d")


def test_update_unsets_a_value_that_a_closed_slot_lacks(toy_run):
    tracker = Tracker.load(toy_run / "model")
    state = State({"food": "gravel", "area": "North"}, scores={"area": {"North": 0.7, "moon": 0.2}})
    after = tracker.update(state, "thank you")
    assert (after.values, after.scores["area"]) == ({"area": "north"}, {"north": 0.7})
    assert "gravel" not in tracker.update(State().set("food", "gravel"), "thank you").to_json()
