"""Tests that the request schemas in /openapi.json accept the same bodies as the server."""

import contextlib
import json
import re

import hypothesis
import jsonschema_rs
import pytest
import schemathesis
from schemathesis import GenerationMode
from starlette.testclient import TestClient

from gsat_jax import Tracker
from gsat_jax.dialogue import MAX_ACTS, MAX_CHARACTERS, MAX_HYPOTHESES
from launch.server.app import make_app
from launch.server.handlers import MAX_BATCH_SIZE

NOW = "2027-03-15T10:20"
SCHEMAS = {
    "no_schema": None,
    "one_domain": {"slots": {"food": {"values": ["thai"]}, "price range": {}, "größe (c++)": {"multiple": True}}},
    "date": {"slots": {"food": {}, "day": {"type": "date"}}},
    "date_in_one_domain": {"slots": {"food": {}, "hotel.day": {"type": "date"}, "taxi.seats": {"type": "integer"}}},
}
EXAMPLE_COUNT = 12
# The rules of docs/serving.md that JSON Schema cannot express, and that generated bodies can violate.
INEXPRESSIBLE_ERRORS = re.compile("twice, in two spellings|an act has the slot|characters.*; the limit is")


def build_previous(**fields):
    return {"user": "", "previous": {"format": 2, **fields}}


def build_act_turn(**fields):
    return {"user": "", "user_acts": [{"act": "inform", **fields}]}


CHANGE = {"slot": "food", "value": None, "previous": ["thai"], "score": 1e300, "span": [0.0, 4]}
TURNS = [
    *({"user": value} for value in (None, "", 2.5, True, [])),
    *(
        turn
        for text in ("x" * MAX_CHARACTERS, "x" * (MAX_CHARACTERS + 1))
        for turn in (
            {"user": text},
            {"user": "", "system": text},
            {"asr": [{"text": text}]},
            build_act_turn(act=text),
            build_previous(values={"food": [text]}),
            build_previous(scores={"food": {text: 1}}),
            build_previous(offers={"food": text}),
        )
    ),
    {},
    {"user": "", "unknown": None},
    {"user": "", "state": 7, "scored": "no"},
    {"user": ""} | dict.fromkeys(["system", "system_acts", "asr", "user_acts", "candidates", "domains"]),
    *({"asr": [{"text": 7, "score": None}] * count} for count in (0, MAX_HYPOTHESES, MAX_HYPOTHESES + 1)),
    *({"user": "", "system_acts": [{"act": "a"}] * count} for count in (MAX_ACTS, MAX_ACTS + 1)),
    *(build_act_turn(score=score) for score in (None, -0.001, 0, 1.001, 1.002, True, "1")),
    *(build_act_turn(slot=slot, value=value) for slot, value in [("", None), ("other", 2), (2, "a"), ("food", [])]),
    *(
        {"user": "", "candidates": {slot: [None, 2, "a"]}}
        for slot in ("food", " FOOD\n", "foods", "", "Price\xa0 Range", "pricerange", "GRÖßE (C++)", "hotelxday")
    ),
    *({"user": "", "domains": domains} for domains in ([], [""], ["Taxi"], ["taxi", "HOTEL"], ["train"], [None])),
    *(
        {"user": "", "now": now}
        for now in (
            *(
                None,
                "",
                " ",
                7,
                "2027-03-15",
                "2027-03-15 10",
                " 2027-03-15T10:20:30.123456789+05:30 ",
                "20270315T1020Z",
            ),
            *("2028-02-29T10:20", "2027-02-29T10:20", "2000-02-29T10:20", "2100-02-29T10:20", "2027-04-31T10:20"),
            *("0000-01-01T10:20", "2027-03-15T25:00", "2027-03-15T10:60", "2027-03-15T10:20+24:00", "2027-0315T10:20"),
        )
    ),
    *({"user": "", "previous": value} for value in (None, {}, [], 2, '{"format": 1}')),
    *(build_previous(format=number) for number in (0, 1, 2.0, 3, True, "2")),
    *(build_previous(values={slot: "a"}) for slot in ("food", "FOOD")),
    *(build_previous(values={"food": value}) for value in (None, 2, [], ["a"], "x" * (MAX_CHARACTERS + 1))),
    *(build_previous(scores={"food": {"a": score}}) for score in (-1, 1, 1.001, 1.002, True)),
    *(build_previous(ages={"other": age}) for age in (-1, 0, 3.0, 3.5, 2**31 - 1, 2**31)),
    *(build_previous(changes=[change]) for change in (CHANGE, CHANGE | {"span": [0]}, {"slot": "food"})),
]
DIALOGUES = [
    {},
    {"turns": None},
    {"turns": [], "unknown": 1},
    *({"turns": [], "id": value} for value in (None, 2.5, True, [])),
    *({"turns": [{"user": "", "now": None}], "now": now} for now in (None, "", NOW, "tomorrow")),
]


@pytest.fixture(scope="module")
def clients():
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(TestClient(make_app(Tracker.load("rule", schema))))
            for name, schema in SCHEMAS.items()
        }


def build_validator(client, component):
    components = client.get("/openapi.json").json()["components"]
    return jsonschema_rs.Draft202012Validator({"$ref": f"#/components/schemas/{component}", "components": components})


@pytest.mark.parametrize("schema_name", SCHEMAS)
def test_schemas_and_server_agree_on_boundary_cases(clients, schema_name):
    client = clients[schema_name]
    turns = [turn for turn in TURNS if "date" not in schema_name or turn.keys() & {"now", "domains"}]
    batches = [{"dialogues": [dialogue]} for dialogue in [*DIALOGUES, *({"turns": [turn]} for turn in turns)]]
    batches += [{}, {"dialogues": [{"turns": []}] * (MAX_BATCH_SIZE + 1)}]
    disagreements = []
    for route, component, bodies in [("update", "Update", turns), ("track", "Batch", batches)]:
        validator = build_validator(client, component)
        for body in bodies:
            response = client.post(f"/v1/{route}", json=body)
            if response.status_code != (200 if validator.is_valid(body) else 400):
                disagreements.append((json.dumps(body)[:200], response.text[:200]))
    assert not disagreements


@pytest.mark.parametrize("mode", GenerationMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("route", ["/v1/update", pytest.param("/v1/track", marks=pytest.mark.slow)])
def test_schemas_and_server_agree_on_generated_bodies(clients, route, mode):
    client = clients["date_in_one_domain"]
    operation = schemathesis.openapi.from_dict(client.get("/openapi.json").json())[route]["POST"]

    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=EXAMPLE_COUNT, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(operation.as_strategy(generation_mode=mode))
    def check_case(case):
        response = client.post(route, **{"content" if isinstance(case.body, bytes) else "json": case.body})
        if mode == GenerationMode.NEGATIVE:
            assert response.status_code in (400, 413), case.body
        elif not response.is_success:
            has_saved_text = isinstance(case.body.get("previous"), str) and "saved state" in response.text
            assert has_saved_text or INEXPRESSIBLE_ERRORS.search(response.text), (case.body, response.text)
        validators[response.status_code].validate(response.json())

    responses = operation.definition.raw["responses"]
    validators = {
        int(status): build_validator(client, body["content"]["application/json"]["schema"]["$ref"].split("/")[-1])
        for status, body in responses.items()
    }
    check_case()
