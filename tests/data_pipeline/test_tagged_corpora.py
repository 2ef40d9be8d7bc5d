"""The readers of MultiDoGO and SNIPS. The contents of the files are model-written."""

import json

import pytest

from data_pipeline.corpora import multidogo, snips
from data_pipeline.datasets import load_dataset
from gsat_jax.dialogue import Labels, Span, Turn
from gsat_jax.errors import InputError

HEADER = "conversationId\tturnNumber\tutteranceId\tutterance\tslot-labels\tintent\n"
TAGGED_TURNS = {
    "airline": [("to oslo", "O arrival_city")],
    "fastfood": [
        ("2 kelp wraps with dill", "quantity food_item food_item O ingredient"),
        ("", "O"),
        ('"9 pier rd \n hull"', "address address address O address"),
        ("3 buns and kelp wraps", "quantity food_item O food_item food_item"),
    ],
    "media": [("in hull", "O current_city"), ("no york", "O new_city")],
    "software": [("hello", "O")],
}


@pytest.fixture
def multidogo_dir(tmp_path):
    for name in multidogo.list_files("", tmp_path):
        path = tmp_path / "multidogo" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        turns = enumerate(TAGGED_TURNS[path.parent.name])
        rows = (f"{path.parent.name}-1\t{index}\tu{index}\t{text}\t{tags}\tother\n" for index, (text, tags) in turns)
        path.write_text(HEADER + "".join(rows))
    return tmp_path / "multidogo"


@pytest.fixture
def snips_dir(tmp_path):
    segments = [{"text": "🎺 Play"}, {"text": " Gull Song ", "entity": "track"}, {"text": "now"}]
    for name in snips.list_files("", tmp_path):
        path = tmp_path / "snips" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        examples = [{"data": segments}] if path.parent.name == "PlayMusic" else []
        text = json.dumps({path.parent.name: examples}, ensure_ascii=False)
        if name.endswith("_full.json"):  # CESU-8
            text = text.replace("🎺", "\ud83c\udfba")
        path.write_bytes(text.encode(errors="surrogatepass"))
    return tmp_path / "snips"


def test_multidogo_accumulates_states_from_tags(multidogo_dir):
    corpus = load_dataset("multidogo", multidogo_dir)
    assert all(slot.description and not slot.closed for slot in corpus.schema.slots.values())
    _, order, media, greeting = corpus.split("train")
    assert order.turns[1] == Turn("9 pier rd hull", domains=("fastfood",))
    first, second, third = order.labels
    assert first.spans == (Span("fastfood.quantity", 0, 1), Span("fastfood.food_item", 2, 12))
    assert second.state == {"fastfood.quantity": ("2",), "fastfood.address": ("9 pier rd hull",)}
    assert third.state == second.state | {"fastfood.quantity": ("3",)}
    assert [labels.lists["fastfood.food_item"] for labels in (second, third)] == [
        ("kelp wraps",),
        ("kelp wraps", "buns"),
    ]
    assert [labels.state for labels in media.labels] == [{"media.city": ("hull",)}, {"media.city": ("york",)}]
    assert greeting.labels == (Labels({}, spans=()),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER.replace("\t", ","), 'no column "conversationId"'),
        (f"{HEADER}c\t0\tu\tto oslo\tO\tother\n", "line 2 has 2 tokens and 1 slot-labels"),
        (f"{HEADER.upper()}c\t0\tu\toslo\tcity\tother\n", '"city", which is not a tag of the domain airline'),
        (HEADER, "no utterances"),
    ],
)
def test_multidogo_errors_name_the_file_and_cause(multidogo_dir, content, message):
    (multidogo_dir / "airline/dev.tsv").write_text(content)
    with pytest.raises(InputError, match=f"airline/dev.tsv.*{message}"):
        load_dataset("multidogo", multidogo_dir)


def test_snips_has_trimmed_spans_in_utf8_and_cesu8_files(snips_dir):
    corpus = load_dataset("snips", snips_dir)
    assert all(slot.description for slot in corpus.schema.slots.values()) and list(corpus.readers) == ["train", "dev"]
    for (dialogue,) in (corpus.split("train"), corpus.split("dev")):
        assert dialogue.turns == (Turn("🎺 Play Gull Song now", domains=("PlayMusic",)),)
        assert dialogue.labels == (
            Labels({"PlayMusic.track": ("Gull Song",)}, spans=(Span("PlayMusic.track", 7, 16),)),
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\xff", "not UTF-8"),
        (b'{"RateBook": []}', 'no key "GetWeather"'),
        (b'{"GetWeather": [{"data": [{"text": "Hull", "entity": "citty"}]}]}', 'example 0: .*Did you mean "city"'),
    ],
)
def test_snips_errors_name_the_file(snips_dir, content, message):
    (snips_dir / "GetWeather/validate_GetWeather.json").write_bytes(content)
    with pytest.raises(InputError, match=f"validate_GetWeather.json: .*{message}"):
        load_dataset("snips", snips_dir)
