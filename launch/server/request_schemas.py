"""JSON Schemas of the request bodies that `RequestHandlers` accepts for one tracker's schema.

They restate the rules of `data_pipeline.dialogue_json`, `State.from_json` and `Tracker.step`.
`tests/launch/test_openapi.py` compares them with the server in both directions.
"""

import re
from collections.abc import Sequence
from typing import Any

from data_pipeline.dialogue_json import MAX_TURNS
from gsat_jax.dialogue import ACTS, MAX_ACTS, MAX_CHARACTERS, MAX_HYPOTHESES, MAX_TURN_CHARACTERS, get_domain
from gsat_jax.schema import Schema
from gsat_jax.state import FORMAT
from gsat_jax.text.tokenization import fold_text
from launch.server.handlers import MAX_BATCH_SIZE

JsonSchema = dict[str, Any]

REFERENCE_TEMPLATE = "#/components/schemas/{name}"

_LABEL_FIELDS = ("state", "requests", "informs", "spans", "gold_acts", "scored")
_SCALAR_TYPES = ["string", "number", "boolean"]
_STRING: JsonSchema = {"type": "string"}
_TEXT = _STRING | {"maxLength": MAX_CHARACTERS}
_SCALAR_TEXT = _TEXT | {"type": _SCALAR_TYPES}
_PROBABILITY = {"type": "number", "minimum": 0, "maximum": 1.001}
_MAX_AGE = 2**31 - 1

# The patterns have the same meaning in ECMA-262 and in Python, whose \s and \d differ.
_WHITESPACE = r"[\t-\r\x1c-\x20\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_MONTH_AND_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_MONTH_AND_DAY}|([0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_TIME = "([01][0-9]|2[0-3])(:[0-5][0-9](:[0-5][0-9]([.,][0-9]+)?)?|[0-5][0-9]([0-5][0-9]([.,][0-9]+)?)?)?"
_UTC_OFFSET = "(Z|[+-]([01][0-9]|2[0-3])(:?[0-5][0-9])?)"
_BASIC_DATE = _DATE.replace(")-", ")").replace("02-29", "0229")
_LOCAL_TIME = f"^{_WHITESPACE}*({_DATE}|{_BASIC_DATE})[Tt ]{_TIME}{_UTC_OFFSET}?{_WHITESPACE}*$"


def build_request_schemas(schema: Schema | None) -> dict[str, JsonSchema]:
    """Returns the schemas by component name. "Update" and "Batch" are the request bodies."""
    acts = _make_nullable(_build_array(build_reference("Act"), maxItems=MAX_ACTS))
    candidates = _build_array(_make_nullable({"type": _SCALAR_TYPES, "maxLength": MAX_TURN_CHARACTERS}))
    now = {"anyOf": [build_reference("LocalTime"), {"enum": ["", None]}]}
    inputs = {
        "user": _make_nullable(_SCALAR_TEXT) | {"description": "What the user said."},
        "system": _make_nullable(_SCALAR_TEXT) | {"description": "What the system said just before."},
        "system_acts": acts,
        "asr": _make_nullable(_build_array(build_reference("Hypothesis"), maxItems=MAX_HYPOTHESES)),
        "user_acts": acts,
        "candidates": _make_nullable(
            _build_map(_make_nullable(candidates), _build_name_schema(list(schema.slots) if schema else None))
        ),
        "domains": _make_nullable(_build_array(_build_name_schema(schema.domains if schema else None))),
        "now": now,
    }
    has_user_input = {
        "anyOf": [_require_field("user", {"type": _SCALAR_TYPES}), _require_field("asr", {"type": "array"})]
    }
    now_rules = _build_now_rules(schema)
    saved_text = _STRING | {"contentMediaType": "application/json", "contentSchema": build_reference("PreviousState")}
    previous = {"anyOf": [build_reference("PreviousState"), saved_text, {"type": "null"}]}
    dialogue = _build_object(
        {
            "turns": _build_array(build_reference("Turn"), maxItems=MAX_TURNS),
            "id": _make_nullable({"type": _SCALAR_TYPES}),
            "now": now,
        },
        required=["turns"],
        description="A conversation from its start. `now` is the default for its turns.",
    )
    if now_rules:
        dialogue["anyOf"] = [now_rules[0], {"properties": {"turns": {"items": {"anyOf": now_rules}}}}]
    return {
        "Update": _build_object(
            inputs | {"previous": previous},
            allOf=[has_user_input, *([{"anyOf": now_rules}] if now_rules else [])],
            description="One turn, with `user` or `asr`. `previous` is the last response, and is absent at the start.",
        ),
        "Batch": _build_object(
            {"dialogues": _build_array(build_reference("Dialogue"), maxItems=MAX_BATCH_SIZE)},
            required=["dialogues"],
            description=f"Dialogues to track, with at most {MAX_BATCH_SIZE:,} turns in all.",
        ),
        "Dialogue": dialogue,
        "Turn": _build_object(
            inputs | {name: {"description": "A label, which is ignored."} for name in _LABEL_FIELDS}, **has_user_input
        ),
        "Act": _build_object(
            {
                "act": _TEXT | {"examples": list(ACTS)},
                "slot": _make_nullable(_TEXT),
                "value": _make_nullable(_SCALAR_TEXT),
                "score": _make_nullable(_PROBABILITY),
            },
            required=["act"],
        ),
        "Hypothesis": _build_object({"text": _SCALAR_TEXT, "score": _make_nullable(_PROBABILITY)}, required=["text"]),
        "LocalTime": _STRING | {"pattern": _LOCAL_TIME, "examples": ["2027-03-15T10:20"]},
        "PreviousState": _build_previous_state(schema),
    }


def build_reference(name: str) -> JsonSchema:
    """Returns a reference to the component `name`."""
    return {"$ref": REFERENCE_TEMPLATE.format(name=name)}


def _build_previous_state(schema: Schema | None) -> JsonSchema:
    slot_name = {"enum": list(schema.slots)} if schema else _STRING
    optional_value = {"type": ["string", "array", "null"], "items": _STRING}
    change_fields = {
        "slot": _STRING,
        "value": optional_value,
        "previous": optional_value,
        "score": {"type": "number"},
        "span": _make_nullable(_build_array({"type": "integer"}, minItems=2, maxItems=2)),
    }
    fields = {
        "format": {"enum": list(range(1, FORMAT + 1))},
        "values": _build_map({"anyOf": [_TEXT, _build_array(_TEXT)]}, slot_name),
        "requests": _build_array(_STRING),
        "scores": _build_map(_build_map(_PROBABILITY, _TEXT), slot_name),
        "offers": _build_map(_TEXT),
        "ages": _build_map({"type": "integer", "minimum": 0, "maximum": _MAX_AGE}),
        "changes": _build_array(_build_object(change_fields, required=list(change_fields))),
        "unmatched": _build_map(_STRING),
    }
    return _build_object(fields, required=["format"], description="A response of /v1/update, which may be edited.")


def _build_now_rules(schema: Schema | None) -> list[JsonSchema]:
    """Returns the alternatives for a turn if `schema` has date slots: it has `now`, or none of them is active."""
    date_domains = {get_domain(name) for name, slot in schema.slots.items() if slot.type == "date"} if schema else set()
    if not schema or not date_domains:
        return []
    has_now = _require_field("now", build_reference("LocalTime"))
    if None in date_domains:
        return [has_now]
    other_domain = _build_name_schema([domain for domain in schema.domains if domain not in date_domains])
    return [has_now, _require_field("domains", _build_array(other_domain))]


def _build_name_schema(names: Sequence[str] | None) -> JsonSchema | bool:
    """Accepts `names` in any letter case and spacing, as `NameLookup` does. None accepts any non-empty name."""
    if names is None:
        return _STRING | {"minLength": 1}
    if not names:
        return False
    patterns = (
        f"{_WHITESPACE}+".join("".join(map(_build_character_pattern, word)) for word in name.split()) for name in names
    )
    pattern = f"^{_WHITESPACE}*({'|'.join(patterns)}){_WHITESPACE}*$"
    return {"anyOf": [{"enum": list(names)}, _STRING | {"pattern": pattern}]}


def _build_character_pattern(character: str) -> str:
    variants = {
        variant
        for variant in (character, character.lower(), character.upper())
        if len(variant) == 1 and fold_text(variant) == fold_text(character)
    }
    if len(variants) > 1:
        return f"[{''.join(sorted(variants))}]"
    return re.sub(r"[$()*+.?[\\\]^{|}]", r"\\\g<0>", character)  # ECMA-262 rejects some escapes of `re.escape`


def _build_object(properties: dict[str, Any], **keywords: Any) -> JsonSchema:
    return {"type": "object", "properties": properties, "additionalProperties": False, **keywords}


def _build_map(value: JsonSchema, key: JsonSchema | bool = _STRING) -> JsonSchema:
    return {"type": "object", "propertyNames": key, "additionalProperties": value}


def _build_array(item: JsonSchema | bool, **keywords: Any) -> JsonSchema:
    return {"type": "array", "items": item, **keywords}


def _make_nullable(schema: JsonSchema) -> JsonSchema:
    types = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    return schema | {"type": [*types, "null"]}


def _require_field(name: str, schema: JsonSchema) -> JsonSchema:
    return {"required": [name], "properties": {name: schema}}
