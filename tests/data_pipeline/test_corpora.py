import json

import pytest

from data_pipeline.datasets import load_dataset
from gsat_jax.dialogue import Act, Hypothesis, Labels, Span, Turn
from gsat_jax.errors import InputError
from gsat_jax.schema import Schema, Slot


@pytest.mark.parametrize("language", ["en", "it", "de"])
def test_woz_has_the_ontology_acts_and_normalized_labels(woz_dir, language):
    corpus = load_dataset(f"woz/{language}", woz_dir)
    assert corpus.schema == Schema({"food": Slot(("nordic", "andean")), "area": Slot(("centre", "docks"))}, ("phone",))
    assert [dialogue.id for dialogue in corpus.split("train")] == ["30", "4", "100", *map(str, range(5, 20))]
    (dialogue,) = corpus.split("test")
    acts = Act("request", "area"), Act("request", "phone"), Act("confirm", "area", "centre")
    assert dialogue.turns[1] == Turn("Martian. Can I ring?", "Go on.", acts)
    assert dialogue.labels == (
        Labels({"area": ("centre",), "food": ("dontcare",)}, (), {"area": "centre", "food": "dontcare"}),
        Labels({"area": ("centre",), "food": ("martian",)}, ("phone",), {"food": "martian"}),
    )


def test_dstc2_inputs_are_the_live_ones(dstc2_dir):
    (dialogue,) = load_dataset("dstc2", dstc2_dir).split("test")
    assert "SECRET" not in repr(dialogue)
    _, requested, confirmed, _ = dialogue.turns
    assert requested.asr == (Hypothesis("a noise", 0.5), Hypothesis("", 0.25), Hypothesis("a nose", 0.25))
    assert requested.system_acts == (Act("request", "area"),)
    assert requested.user_acts == (Act("inform", "area", "dontcare", 0.75),)
    assert confirmed.system_acts == (
        Act("confirm", "food", "nordic"),
        Act("impl-conf", "area", "dontcare"),
        Act("canthelp", "food", "andean"),
        Act("canthelp", "count", "0"),
    )
    assert confirmed.user_acts == (
        Act("affirm-overruled", score=0.5),
        Act("inform", "food", "andean", 0.5),
        Act("affirm", score=0.375),
        Act("inform-this", "food", "dontcare", 0.125),
    )


def test_dstc2_labels(dstc2_dir):
    corpus = load_dataset("dstc2", dstc2_dir)
    (dialogue,) = corpus.split("dev")
    assert (corpus.schema.protocol, dialogue.id) == ("dstc2", "call-dev")
    assert [labels.scored for labels in dialogue.labels] == [False, True, True, True]
    assert [labels.requests for labels in dialogue.labels] == [(), (), ("phone",), ()]
    assert dialogue.labels[1] == Labels({"area": ("dontcare",)}, gold_acts=(Act("inform", "area", "dontcare"),))


@pytest.mark.parametrize(("act", "is_scored"), [("expl-conf", True), ("impl-conf", True), ("canthelp", False)])
def test_dstc2_is_scored_from_the_systems_first_confirmation_too(dstc2_dir, act, is_scored):
    path = dstc2_dir / "dstc2_test/data/day/test/log.json"
    log = json.loads(path.read_text())
    log["turns"][0]["output"]["dialog-acts"] = [{"act": act, "slots": [["food", "nordic"]]}]
    log["turns"][0]["input"]["live"]["slu-hyps"] = []
    path.write_text(json.dumps(log))
    (dialogue,) = load_dataset("dstc2", dstc2_dir).split("test")
    assert dialogue.labels[0].scored == is_scored


def test_m2m_gives_no_user_acts_unless_asked(m2m_dir):
    corpus = load_dataset("m2m/sim_m", m2m_dir)
    (dialogue,) = corpus.split("train")
    assert all(slot.open and not slot.values for slot in corpus.schema.slots.values())
    assert dialogue.labels[0].spans == (Span("date", 10, 18),)
    assert dialogue.turns[2] == Turn(
        "just not 4 am", "3 am is full", (Act("deny", "time", "3 am"), Act("notify_failure"))
    )


def test_oracle_lu_joins_act_types_to_spans_and_takes_nothing_from_the_state(m2m_dir):
    corpus = load_dataset("m2m/all", m2m_dir, oracle_lu=True)
    assert corpus.name == "m2m/all, oracle LU"
    assert {"movie", "restaurant_name"} < corpus.schema.slots.keys()
    assert [dialogue.id for dialogue in corpus.split("dev")] == ["sim-M dev", "sim-R dev"]
    assert [turn.user_acts for turn in corpus.split("dev")[0].turns] == [
        (Act("greeting"), Act("inform", "date", "leap day")),
        (Act("inform"),),
        (Act("negate", "time"), Act("deny", "time", "4 am")),
    ]


def test_restaurant8k_has_single_turns_whose_labels_are_their_spans(tmp_path):
    example = {
        "userInput": {"text": "Six, at noon"},
        "context": {"requestedSlots": ["people"]},
        "labels": [
            {"slot": "people", "valueSpan": {"endIndex": 3}},
            {"slot": "time", "valueSpan": {"startIndex": 8, "endIndex": 12}},
        ],
    }
    (tmp_path / "train_8.json").write_text(json.dumps([{"userInput": {"text": "Hello"}}] * 10))
    (tmp_path / "test.json").write_text(json.dumps([example]))
    corpus = load_dataset("restaurant8k/train_8", tmp_path)
    assert [len(corpus.split(split)) for split in ("train", "dev", "test")] == [9, 1, 1]
    assert corpus.schema.protocol == "restaurant8k" and not corpus.is_public
    (dialogue,) = corpus.split("test")
    assert dialogue.turns == (Turn("Six, at noon", system_acts=(Act("request", "people"),)),)
    spans = (Span("people", 0, 3), Span("time", 8, 12))
    assert dialogue.labels == (Labels({"people": ("Six",), "time": ("noon",)}, spans=spans),)


def test_invalid_dataset_arguments_are_reported(woz_dir):
    with pytest.raises(InputError, match='Did you mean "m2m/sim_m"'):
        load_dataset("m2m/simm")
    with pytest.raises(InputError, match="no gold user acts"):
        load_dataset("woz/en", woz_dir, oracle_lu=True)
    with pytest.raises(InputError, match=r"ontology_dstc2\.json is missing.*dstc2_traindev/"):
        load_dataset("dstc2", woz_dir)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        *((f"woz/{language}", [600, 200, 400]) for language in ("en", "it", "de")),
        ("m2m/sim_m", [384, 120, 264]),
        ("m2m/sim_r", [1116, 349, 775]),
        ("restaurant8k/train_0", [7378, 820, 3731]),
        ("restaurant8k/train_7", [58, 6, 3731]),
    ],
)
def test_real_corpora_are_complete_and_their_training_labels_fit_the_schema(real_corpora, name, sizes):
    corpus = load_dataset(name, real_corpora / name.partition("/")[0])
    assert [len(corpus.split(split)) for split in ("train", "dev", "test")] == sizes
    for labels in (labels for dialogue in corpus.split("train") for labels in dialogue.labels):
        for slot, (value,) in labels.state.items():
            assert not corpus.schema.slots[slot].closed or value in (*corpus.schema.slots[slot].values, "dontcare")


@pytest.mark.slow
def test_real_dstc2_gives_the_challenges_rule_baseline(real_corpora):
    corpus = load_dataset("dstc2", real_corpora / "dstc2")
    assert [len(corpus.split(split)) for split in ("train", "dev", "test")] == [1612, 506, 1117]
    outcomes = []
    for dialogue in corpus.split("test"):
        best = {}
        for turn, labels in zip(dialogue.turns, dialogue.labels, strict=True):
            confirmed, evidence = [act for act in turn.system_acts if act.act == "confirm"], {}
            for act in turn.user_acts:
                target_act = confirmed[0] if act.act == "affirm" and len(confirmed) == 1 else act
                if act.act in ("inform", "affirm") and target_act.slot:
                    evidence[target_act.slot, target_act.value] = min(
                        evidence.get((target_act.slot, target_act.value), 0) + act.score, 1
                    )
            for (slot, value), score in evidence.items():
                if slot not in best or score >= best[slot][1]:
                    best[slot] = value, score
            if labels.scored:
                outcomes.append(
                    {slot: (value,) for slot, (value, score) in best.items() if score >= 0.5} == labels.state
                )
    assert (len(outcomes), round(sum(outcomes) / len(outcomes), 5)) == (9689, 0.61905)
