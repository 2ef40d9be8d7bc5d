"""Tiny corpora in the publishers' layouts. Their contents are model-written, and none is taken from a corpus."""

import json

import pytest

from data_pipeline.corpora import multiwoz21


def write_json(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data))


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GSAT_JAX_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def woz_dir(tmp_path):
    def build_turn(text, acts, informs, state, requests=()):
        beliefs = [{"act": "inform", "slots": [pair]} for pair in state]
        return {
            "transcript": text,
            "system_transcript": "Go on." if acts else "",
            "system_acts": acts,
            "turn_label": informs + [["request", name] for name in requests],
            "belief_state": beliefs + [{"act": "request", "slots": [["slot", name]]} for name in requests],
        }

    raw_dir = tmp_path / "raw woz"
    for language, dontcare in [("en", "dontcare"), ("it", "non importa"), ("de", "es ist egal")]:
        area, food = ["area", "center"], ["food", " martian"]
        turns = [
            build_turn("Lunch downtown, any dish", [], [area, ["food", dontcare]], [area, ["food", dontcare]]),
            build_turn("Martian. Can I ring?", ["areas", "phone number", area], [food], [area, food], ["phone"]),
        ]
        informable = {"request": ["phone"], "food": ["nordic", "andean"], "area": ["centre", "docks"]}
        write_json(raw_dir / f"ontology_dstc2_{language}.json", {"requestable": ["phone"], "informable": informable})
        for split, ids in [("train", [30, 4, 100, *range(5, 20)]), ("validate", [1]), ("test", [2])]:
            write_json(raw_dir / f"woz_{split}_{language}.json", [{"dialogue_idx": i, "dialogue": turns} for i in ids])
    return raw_dir


@pytest.fixture
def dstc2_dir(tmp_path):
    def build_act(name, *slots):
        return {"act": name, "slots": slots}

    nordic, andean, this_dontcare = ("food", "nordic"), ("food", "andean"), build_act("inform", ("this", "dontcare"))
    script = [  # system acts, SLU hypotheses, gold acts, goal
        (
            [build_act("welcomemsg")],
            [([build_act("request", ("slot", "area"))], 0.5), ([this_dontcare], 0.5)],
            [build_act("hello")],
            {},
        ),
        (
            [build_act("request", ("slot", "area"))],
            [([this_dontcare, build_act("inform", ("area", "dontcare"))], 0.5), ([this_dontcare], 0.25), ([], 0.25)],
            [this_dontcare],
            {"area": "dontcare"},
        ),
        (
            [
                build_act("expl-conf", nordic),
                build_act("impl-conf", ("area", "dontcare")),
                build_act("canthelp", andean, ("count", 0)),
            ],
            [
                ([build_act("affirm"), build_act("inform", andean)], 0.5),
                ([build_act("affirm")], 0.375),
                ([this_dontcare], 0.125),
            ],
            [build_act("affirm"), build_act("request", ("slot", "phone"))],
            {"area": "dontcare", "food": "nordic"},
        ),
        (
            [build_act("reqmore")],
            [([build_act("bye")], 1.0)],
            [build_act("bye")],
            {"area": "dontcare", "food": "nordic"},
        ),
    ]
    asr_hypotheses = [{"asr-hyp": text, "score": -800.0} for text in ["", "a noise", "a nose", "a noise"]]
    log = [
        {
            "output": {"transcript": "Go on.", "dialog-acts": system},
            "input": {
                "live": {"asr-hyps": asr_hypotheses, "slu-hyps": [{"slu-hyp": acts, "score": p} for acts, p in slu]}
            },
        }
        for system, slu, _, _ in script
    ]
    gold = [{"transcription": "SECRET", "semantics": {"json": acts}, "goal-labels": goal} for *_, acts, goal in script]
    raw_dir = tmp_path / "dstc2"
    ontology = {"requestable": ["phone", "area"], "informable": {"food": ["nordic", "andean"], "area": ["docks"]}}
    write_json(raw_dir / "dstc2_traindev/scripts/config/ontology_dstc2.json", ontology)
    for archive, split in [("dstc2_traindev", "train"), ("dstc2_traindev", "dev"), ("dstc2_test", "test")]:
        write_json(raw_dir / archive / f"data/day/{split}/log.json", {"session-id": f"call-{split}", "turns": log})
        write_json(raw_dir / archive / f"data/day/{split}/label.json", {"turns": gold})
        (raw_dir / archive / "scripts/config").mkdir(parents=True, exist_ok=True)
        (raw_dir / archive / f"scripts/config/dstc2_{split}.flist").write_text(f"day/{split}\n")
    return raw_dir


@pytest.fixture
def m2m_dir(tmp_path):
    def build_turn(text, spans, acts, state, **system):
        slots = [{"slot": slot, "start": start, "exclusive_end": end} for slot, start, end in spans]
        return {
            "user_utterance": {"text": text, "tokens": text.split(), "slots": slots},
            "user_acts": acts,
            "dialogue_state": [{"slot": slot, "value": value} for slot, value in state.items()],
            **system,
        }

    inform, state = {"type": "INFORM"}, {"date": "leap day", "time": "dontcare"}
    turns = [
        build_turn("ahoy , on leap day", [("date", 3, 5)], [{"type": "GREETING"}, inform], {"date": "leap day"}),
        build_turn("whenever", [], [inform], state, system_acts=[{"type": "REQUEST", "slot": "time"}]),
        build_turn(
            "just not 4 am",
            [("time", 2, 4)],
            [{"type": "NEGATE", "slot": "time"}],
            state,
            system_acts=[{"type": "NEGATE", "slot": "time", "value": "3 am"}, {"type": "NOTIFY_FAILURE"}],
            system_utterance={"tokens": ["3", "am", "is", "full"]},
        ),
    ]
    for domain in ("sim-M", "sim-R"):
        for split in ("train", "dev", "test"):
            write_json(tmp_path / f"m2m/{domain}/{split}.json", [{"dialogue_id": f"{domain} {split}", "turns": turns}])
    return tmp_path / "m2m"


@pytest.fixture
def sgd_dir(tmp_path):
    def build_service(name, optional, **slots):
        slot_fields = [
            {"name": slot, "description": f"its {slot}", "is_categorical": bool(values), "possible_values": values}
            for slot, values in slots.items()
        ]
        intent = {"required_slots": [next(iter(slots))], "optional_slots": dict.fromkeys(optional, "dontcare")}
        return {"service_name": name, "slots": slot_fields, "intents": [intent]}

    def build_frame(name, *actions, spans=(), requested=(), **values):
        return {
            "service": name,
            "actions": [
                {"act": build_act, "slot": slot, "values": action_values} for build_act, slot, *action_values in actions
            ],
            "slots": [{"slot": slot, "start": start, "exclusive_end": end} for slot, start, end in spans],
            "state": {"requested_slots": requested, "slot_values": values},
        }

    def build_dialogue(other_service):
        port, both = ["the old quay"], ["Old Quay", "the old quay"]
        user_actions = [("INFORM_INTENT", "intent", "Sail"), ("INFORM", "port", *port)]
        offer = [("INFORM_COUNT", "count", "4"), ("OFFER", "fare", "$9"), ("REQUEST", "intent", "work", "fun")]
        turns = [
            ("Sail me to the old quay", [build_frame("Ferry_1", *user_actions, spans=[("port", 11, 23)], port=port)]),
            ("Four boats, from $9. Work or fun?", [build_frame("Ferry_1", *offer)]),
            (
                "Is it $9? And a kite",
                [
                    build_frame("Ferry_1", ("SELECT", ""), spans=[("fare", 6, 8)], requested=["fare"], port=both),
                    build_frame(other_service),
                ],
            ),
            ("Which colour?", [build_frame(other_service, ("REQ_MORE", ""))]),
            ("Red", [build_frame(other_service, ("INFORM", "colour", "red"), colour=["red"])]),
            ("Done.", [build_frame(other_service, ("NOTIFY_SUCCESS", ""))]),
        ]
        speakers = ["USER", "SYSTEM"] * 3
        turns = [
            {"speaker": speaker, "utterance": t, "frames": f} for speaker, (t, f) in zip(speakers, turns, strict=True)
        ]
        return {"dialogue_id": "1_00000", "turns": turns}

    ferry = build_service("Ferry_1", ["intent"], port=[], intent=["work", "fun", "dontcare"], fare=[])
    for split, other_service in [("train", "Kites_1"), ("dev", "Kites_1"), ("test", "Kites_2")]:
        write_json(tmp_path / f"sgd/{split}/schema.json", [ferry, build_service(other_service, [], colour=[])])
        write_json(tmp_path / f"sgd/{split}/dialogues_001.json", [build_dialogue(other_service)])
    return tmp_path / "sgd"


@pytest.fixture
def multiwoz_dir(tmp_path, monkeypatch):
    def build_user_turn(text, acts, *spans):
        return {"text": text, "metadata": {}, "dialog_act": acts, "span_info": spans}

    def build_system_turn(acts, **hotel):
        book = {"booked": [], "people": hotel.pop("people", "")}
        others = {"train": {"book": {"ticket": "x"}, "semi": {"leaveAt": "none"}}}
        others["hospital"] = {"book": {}, "semi": {"department": "ears"}}
        return {"text": "Go on .", "dialog_act": acts, "metadata": {"hotel": {"book": book, "semi": hotel}, **others}}

    spans = ["Hotel-Inform", "Name", "gull inn", 1, 2], ["Hotel-Inform", "Area", "do nt care", 4, 4]
    offer = {
        "Hotel-Recommend": [["Price", "low"], ["Parking", "none"], ["Choice", "2"]],
        "Taxi-Inform": [["Car", "van"]],
    }
    log = [
        build_user_turn(
            "The Gull Inn , anywhere", {"Hotel-Inform": [["Name", "gull inn"]]}, *spans, [*spans[0][:3], 7, 9]
        ),
        build_system_turn(
            {"Booking-Inform": [["Day", "friday"]]}, name="gull inn", area="do n't care", type="not mentioned"
        ),
        build_user_turn("Its postcode ?", {"Hotel-Request": [["Post", "?"]], "Hospital-Request": [["Phone", "?"]]}),
        build_system_turn(offer, type="hotel|hut"),
        build_user_turn("Fine", {"Restaurant-Inform": [["none", "none"]]}),
        build_system_turn({"Booking-Request": [["People", "?"], ["Time", "?"]], "general-reqmore": [["none", "none"]]}),
        build_user_turn("Two", {}),
        build_system_turn({}, people="2"),
    ]
    names = [name.lower().replace(".", "-") for name in multiwoz21._TRACKED_SLOTS]
    names = [name.replace("-people", "-bookpeople") for name in names] + ["hotel-postcode", "taxi-type", "bus-day"]
    slots = [{"name": name, "description": name, "is_categorical": False} for name in names]
    slots[0] |= {"is_categorical": True, "possible_values": ["docks"]}
    write_json(tmp_path / "multiwoz/schema_2.2.json", [{"slots": slots}])
    for stem in ("val", "test"):
        write_json(tmp_path / f"multiwoz/{stem}.json", {f"{stem}{number}": {"log": log} for number in (3, 1, 2)})
    monkeypatch.setattr(multiwoz21, "SELECTION_SIZE", 1)
    return tmp_path / "multiwoz"


@pytest.fixture
def unified_dir(tmp_path):
    def build_turn(speaker, text, *acts, **state):
        acts_by_category = {"categorical": [], "non-categorical": [], "binary": []}
        for intent, slot, *rest in acts:
            build_act = {
                "intent": intent,
                "domain": "zoo",
                "slot": slot,
                **dict(zip(["value", "start", "end"], rest, strict=False)),
            }
            acts_by_category["non-categorical" if slot == "animal" else "categorical" if rest else "binary"].append(
                build_act
            )
        return {"speaker": speaker, "utterance": text, "dialogue_acts": acts_by_category, "state": state}

    zoo = {"animal": "okapi|giraffe", "pass": ""}
    turns = [
        build_turn("system", "Hello.", ("greet", "")),
        build_turn("system", "A day pass?", ("recommend", "pass", "day")),
        build_turn("user", "An okapi. Hours?", ("inform", "animal", "okapi", 3, 8), ("request", "hours"), zoo=zoo),
        build_turn("user", "The tall one", ("inform", "animal", "giraffe")),
    ]
    slots = {
        "animal": {"description": "what to see", "is_categorical": False, "possible_values": []},
        "pass": {"description": "", "is_categorical": True, "possible_values": ["day", "Day", "year", "dontcare"]},
        "hours": {"description": "opening hours", "is_categorical": False},
    }
    ontology = {"domains": {"zoo": {"slots": slots}}, "state": {"zoo": {"animal": "", "pass": ""}}}
    splits = ["train", "test", "train", "extra", "validation"]
    dialogues = [{"dialogue_id": f"zoo-{i}", "data_split": split, "turns": turns} for i, split in enumerate(splits)]
    write_json(tmp_path / "unified/ontology.json", ontology)
    write_json(tmp_path / "unified/dialogues.json", dialogues)
    return tmp_path / "unified"
