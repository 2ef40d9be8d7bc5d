"""Schemas from JSON Schemas and tool definitions, and states as a tool's arguments."""

import json

import pytest

from gsat_jax.canonicalization import ValueCanonicalizer
from gsat_jax.errors import InputError
from gsat_jax.schema import Schema, Slot
from gsat_jax.state import State

PARAMETERS = {
    "type": "object",
    "properties": {
        "guests": {"type": "integer", "minimum": 1, "maximum": 12, "description": "Party size"},
        "area": {"type": "string", "enum": ["bar", "patio"]},
    },
    "required": ["guests"],
}
FUNCTION = {"name": "book", "description": "Book a table.", "parameters": PARAMETERS}
ADDRESS = {"type": "object", "properties": {"city": {"type": "string"}, "zip": {"type": ["string", "null"]}}}


class PydanticModel:
    @classmethod
    def model_json_schema(cls):
        return PARAMETERS | {"title": "book", "description": "Book a table."}


def load_properties(properties, **keywords):
    """Returns the schema of `properties`, saved with sorted keys and loaded again."""
    schema = Schema.load({"type": "object", "properties": properties, **keywords})
    reloaded = Schema.load(json.loads(json.dumps(json.loads(schema.to_json()), sort_keys=True)))
    assert reloaded == schema
    return reloaded


@pytest.mark.parametrize(
    "source",
    [
        FUNCTION,
        {"type": "function", "function": FUNCTION},
        {"type": "function", "strict": True, **FUNCTION},
        {"name": "book", "description": "Book a table.", "input_schema": PARAMETERS},
        [FUNCTION],
        {"model": "any", "tools": [FUNCTION]},
        PydanticModel.model_json_schema(),
        PydanticModel,
    ],
)
def test_each_form_of_one_tool_gives_slots_without_a_domain(source):
    schema = Schema.load(source)
    guests = Slot(description="Party size", type="integer", minimum=1, maximum=12)
    assert schema.slots == {"guests": guests, "area": Slot(("bar", "patio"))}
    assert [(tool.name, tool.description) for tool in schema.tools] == [("book", "Book a table.")]
    state = State({"guests": "4", "area": "dontcare"})
    assert schema.to_arguments(state) == schema.to_arguments(state, "book") == {"guests": 4}


def test_each_of_several_tools_is_a_domain(launch, tmp_path):
    tools = [FUNCTION, {"name": "crm.find", "input_schema": {"properties": {"user.id": {"type": "integer"}}}}]
    (tmp_path / "schema.json").write_text(json.dumps([*tools, {"type": "function", "name": "hang_up"}]))
    for split in ("train", "dev"):
        (tmp_path / f"{split}.jsonl").write_text('{"turns": [{"user": "for 2", "state": {"book.guests": 2}}]}')
    launch("check", f"--data={tmp_path}")
    schema, state = Schema.load(tmp_path / "schema.json"), State({"book.guests": "2", "crm_find.user_id": "7"})
    assert list(schema.slots) == ["book.guests", "book.area", "crm_find.user_id"]
    assert [schema.to_arguments(state, tool) for tool in schema.tool_names] == [{"guests": 2}, {"user.id": 7}, {}]
    with pytest.raises(InputError, match=r'several tools.*"book", "crm\.find", "hang_up"'):
        schema.to_arguments(state)
    with pytest.raises(InputError, match='Did you mean "book"'):
        schema.to_arguments(state, "books")


@pytest.mark.parametrize(
    ("subschema", "text", "expected"),
    [
        ({"enum": [10, 14]}, "fourteen", 14),
        ({"enum": [0.5, 1]}, "0.50", 0.5),
        ({"enum": [1, "two", True]}, "1", 1),
        ({"type": "string", "enum": ["1", "2", ""]}, "2", "2"),
        ({"enum": ["north", "dont_care"]}, "dontcare", "dont_care"),
        ({"enum": ["extra_large", "small"]}, "Extra large", "extra_large"),
        ({"oneOf": [{"const": "S", "title": "Small"}, {"const": "L", "title": "Large"}]}, "large", "L"),
        ({"anyOf": [{"enum": ["a"]}, {"type": "string"}]}, "other", "other"),
        ({"type": "boolean"}, "no", False),
        ({"type": ["integer", "null"]}, "0", 0),
        ({"anyOf": [{"type": "number"}, {"type": "string"}, {"type": "null"}]}, "2.50", 2.5),
        ({"type": "integer", "exclusiveMinimum": 0}, "0", None),
        ({"type": "integer", "maximum": 3, "exclusiveMaximum": True}, "3", None),
        ({"type": "number", "exclusiveMinimum": 0}, "0", None),
        ({"type": "number", "exclusiveMinimum": 1e-7}, "0.01", 0.01),
        ({"type": "string", "format": "date"}, "16 March 2027", "2027-03-16"),
        ({"type": "string", "description": "The day, as YYYY-MM-DD"}, "16 March 2027", "2027-03-16"),
        ({"type": "string", "description": "24-hour HH:MM"}, "7pm", "19:00"),
        ({"type": "string", "description": "As HH:MM-HH:MM"}, "09:00-17:00", "09:00-17:00"),
        ({"type": "string", "description": "A filter, such as after:YYYY-MM-DD"}, "from:ann", "from:ann"),
        (
            {"type": "array", "items": {"type": "string"}, "description": "List of YYYY-MM-DD"},
            "2 May 2027",
            ["2027-05-02"],
        ),
        ({"type": "string", "format": "date", "pattern": r"^\d\d/\d\d/\d{4}$"}, "16/03/2027", "16/03/2027"),
        ({"type": "string", "format": "phone", "pattern": r"^\d{3}-\d{3}-\d{4}$"}, "202-555-0143", "202-555-0143"),
        ({"enum": ["18:00", "19:00"], "format": "time"}, "7pm", "19:00"),
        ({"type": "string", "format": "time", "pattern": r"^\d\d:\d\d:\d\d$"}, "7pm", "19:00:00"),
        ({"type": "string", "format": "email"}, "nobody", None),
        ({"type": "string", "pattern": r"^[A-Z]{2}-\d{4}$"}, "ab-1234", "AB-1234"),
        ({"type": "string", "pattern": "^ORD-"}, "ORD-17", "ORD-17"),
        ({"type": "array", "items": {"enum": [1, 2]}}, "two", [2]),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}]}, "3", 3),
    ],
)
def test_a_value_gets_its_json_type_or_is_rejected(subschema, text, expected):
    schema = load_properties({"x": subschema}, **{"$defs": {"a/b": {"type": "integer"}}})
    value = ValueCanonicalizer(schema)("x", text)
    actual = value and schema.to_arguments(State().set("x", [value] if schema.slots["x"].multiple else value))["x"]
    assert json.dumps(actual) == json.dumps(expected)


def test_nested_nullable_and_constant_properties_give_valid_arguments():
    reference = {"$ref": "#/$defs/Address"}
    properties = {
        "kind": {"const": "order"},
        "ship": reference,
        "bill": {"anyOf": [reference, {"type": "null"}], "description": "Billing address."},
        "start": {"type": "string", "format": "date-time"},
        "note": {"type": "string", "nullable": True},
    }
    definitions = {"Address": ADDRESS | {"required": ["city", "zip"]}}
    schema = load_properties(properties, required=list(properties), **{"$defs": definitions})
    assert schema.domains == ()
    assert schema.slots["bill_city"].description == "Billing address: city"
    state = State({"ship_city": "Rome", "start_date": "2027-03-16", "note": "dontcare"})
    expected = {"kind": "order", "ship": {"city": "Rome", "zip": None}, "bill": None, "note": None}
    assert schema.to_arguments(state) == expected
    assert schema.to_arguments(state.set("start_time", "18:35")) == expected | {"start": "2027-03-16T18:35:00"}


def test_a_native_schema_gives_arguments():
    slots = {"name": {}, "taxi.seats": {"type": "integer"}, "pizza.toppings": {"multiple": True}}
    schema, state = Schema.load({"slots": slots}), State({"name": "7", "taxi.seats": "2", "pizza.toppings": ("ham",)})
    assert schema.to_arguments(state, "taxi") == {"name": "7", "seats": 2}
    assert schema.to_arguments(state, "pizza") == {"name": "7", "toppings": ["ham"]}
    with pytest.raises(InputError, match=r'"two" for the integer slot "taxi\.seats"'):
        schema.to_arguments(state.set("taxi.seats", "two"), "taxi")


def test_one_error_names_everything_that_cannot_be_tracked():
    properties = {
        "rows": {"type": "array", "items": ADDRESS},
        "map": {"type": "object", "additionalProperties": True},
        "pair": {"type": "array", "prefixItems": [{"type": "integer"}]},
        "anything": {},
        "either": {"anyOf": [ADDRESS, {"type": "integer"}]},
        "wait": {"type": "string", "format": "duration"},
        "remote": {"$ref": "other.json#/a"},
        "missing": {"$ref": "#/$defs/Nothing"},
        "code": {"type": "string", "pattern": "("},
        "a_b": {"type": "string", "enum": 3},
    }
    trackable = {"c.d": {"type": "string"}, "c_d": {"type": "string"}, "tree": {"$ref": "#/$defs/Tree"}}
    definitions = {"Tree": {"properties": {"child": {"$ref": "#/$defs/Tree"}}}}
    tool = {"name": "f", "parameters": {"properties": properties | trackable, "$defs": definitions}}
    with pytest.raises(InputError) as error:
        Schema.load([{"type": "web_search"}, tool])
    names = [line.split('"')[1] for line in str(error.value).splitlines()[:-1]]
    assert names == ["web_search", *properties, "c_d", "tree.child"]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"city": {"type": "string"}}, 'must be under "properties"'),
        (ADDRESS | {"then": {"properties": {"state": {"type": "string"}}}}, '"state".*only a condition'),
        ({"properties": {"tags": {"type": "array"}}}, 'an array without "items"'),
    ],
)
def test_no_property_is_dropped_silently(parameters, message):
    with pytest.raises(InputError, match=message):
        Schema.load([FUNCTION, {"name": "ship", "parameters": parameters}])


def test_references_that_expand_exponentially_are_refused(monkeypatch):
    monkeypatch.setattr("gsat_jax.json_schema.MAX_SUBSCHEMAS", 100)
    definitions = {f"{n}": {"properties": {key: {"$ref": f"#/$defs/{n + 1}"} for key in "abcd"}} for n in range(12)}
    with pytest.raises(InputError, match="100 subschemas"):
        Schema.load({"$ref": "#/$defs/0", "$defs": definitions | {"12": {"type": "string"}}})
