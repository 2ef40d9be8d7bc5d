"""Converts JSON Schemas and LLM tool definitions to the fields of a `Schema`. docs/tools.md has the mapping."""

import dataclasses
import decimal
import math
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any, Literal

import regex

from gsat_jax.errors import InputError, prefix_errors, truncate_name
from gsat_jax.io.records import Record, convert_to_type
from gsat_jax.text.normalization import DONTCARE, normalize_name, normalize_value
from gsat_jax.text.tokenization import Scalar, format_scalar
from gsat_jax.text.value_types import is_canonical

MAX_DEPTH = 32
"""Of nested objects, unions and references together."""
MAX_SUBSCHEMAS = 200_000
"""In one tool, counting a definition once for each reference to it."""

Path = tuple[str, ...]
"""The keys that lead from a tool's arguments to a value."""

_PARAMETER_KEYS = ("parameters", "input_schema", "inputSchema", "schema")
_OBJECT_KEYS = ("properties", "$ref", "allOf", "anyOf", "oneOf", "$schema")
_TOOL_KEYS = frozenset({*_PARAMETER_KEYS, *_OBJECT_KEYS, "tools", "function", "functions", "json_schema", "type"})
_FORMAT_TYPES = {"date": "date", "time": "time", "email": "email", "idn-email": "email", "phone": "phone"}
_UNTRACKABLE_FORMATS = ("duration", "binary", "byte", "base64", "base64url")
_UUID_PATTERN = "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_DESCRIBED_FORMATS = {  # the first that a description contains applies
    "date-time": regex.compile(r"YYYY-MM-DDTHH:MM(?!(?::SS)?[Z+±.])", regex.IGNORECASE),
    "date": regex.compile(r"^(?!.*HH:MM).*YYYY-MM-DD", regex.IGNORECASE | regex.DOTALL),
    "time": regex.compile(r"^(?!.*(?:YYYY|\b[AP]M\b|duration)).*\bHH:MM", regex.IGNORECASE | regex.DOTALL),
}
_COMPOUND_FORMAT = regex.compile(  # a range, a list, a signed offset or a search operator is not one date or time
    r"(?:YYYY-MM-DD|HH:MM(?::SS)?) ?(?:[-–/,]|\.\.|to) ?(?:YYYY-|HH:)|[+±]HH:MM|\w:YYYY|\bseparated\b|\blist of\b",
    regex.IGNORECASE,
)
# For each type, values in its canonical form, and values in forms that a pattern may require instead.
_FORM_EXAMPLES = {
    "date": (("2027-12-12",), ("12/12/2027", "12.12.2027", "12-12-2027", "2027/12/12", "20271212")),
    "time": (("11:30", "11:30:00"), ("11:30 AM", "11:30AM", "11:30 am", "11:30am", "1130")),
    "phone": (("5555555555", "+15555555555"), ("555-555-5555", "(555) 555-5555", "555 555 5555", "+1-555-555-5555")),
}
_MAX_SAFE_INTEGER = 2**53 - 1  # Zod writes it as the bound of an unbounded integer
_MAX_LISTED_ERRORS = 20


class Argument(Record, frozen=True):
    """How a slot is written in a tool's arguments, where its name and type do not imply that.

    Attributes:
        path: Its keys. If empty, the key is the slot's name without its domain.
        format: "date-time" for a date slot and a time slot that share `path`, or "HH:MM:SS" for a time with seconds.
        values: The JSON value of each listed value that the slot's type would write differently.
    """

    path: Path = ()
    format: Literal["date-time", "HH:MM:SS"] | None = None
    values: dict[str, Scalar] = {}  # noqa: RUF012 (msgspec copies the default)


class Default(Record, frozen=True):
    """The `value` of a required argument that no slot sets: null, a constant, or an empty object."""

    path: Path
    value: Any


class Tool(Record, frozen=True):
    """A tool whose arguments the schema's slots are. In `defaults`, an object precedes its properties."""

    name: str
    description: str = ""
    defaults: tuple[Default, ...] = ()


def format_slot_name(*keys: str) -> str:
    """Returns `keys` as one name without a dot, since a dot ends a domain's name."""
    return "_".join(key.strip() for key in keys).replace(".", "_")


def is_tool_source(source: object) -> bool:
    """Returns whether `source` is for `convert_tools`, and not a schema in the library's own form."""
    if isinstance(source, Mapping):
        return "slots" not in source and not _TOOL_KEYS.isdisjoint(source)
    return isinstance(source, list | tuple) or hasattr(source, "model_json_schema")


def convert_tools(source: Any, on_untrackable: Callable[[str], None] | None = None) -> dict[str, Any]:
    """Returns the fields of the `Schema` for `source`: a tool definition, a JSON Schema, a class, or a list of them.

    Each tool or property that cannot be tracked is left out and passed to `on_untrackable`, as a message that names it.
    If that is None, one `InputError` names them all.
    """
    errors: list[str] = []
    on_untrackable = on_untrackable or errors.append
    definitions = list_tool_definitions(source, on_untrackable)
    slots, tools = dict[str, Any](), dict[str, Tool]()
    for name, description, parameters in definitions:
        if len(definitions) > 1 and not name.strip():
            raise InputError('each of several tools needs a "name", or a "title" if it is a JSON Schema.')
        if (domain := format_slot_name(name)) in tools:
            raise InputError(f'the tools "{tools[domain].name}" and "{name}" have the same name. Rename one.')
        converter = _ParameterConverter(parameters, name, on_untrackable)
        tools[domain] = Tool(name, description, tuple(converter.convert_parameters()))
        slots |= {f"{domain}.{key}" if len(definitions) > 1 else key: slot for key, slot in converter.slots.items()}
    if errors:
        omitted = [f"{len(errors) - _MAX_LISTED_ERRORS:,} more."] if len(errors) > _MAX_LISTED_ERRORS else []
        raise InputError("\n".join([*errors[:_MAX_LISTED_ERRORS], *omitted, "Remove or change each of these."]))
    if not slots:
        raise InputError('no tool has "properties" that can be tracked, so the schema would have no slots.')
    language = source.get("language") if isinstance(source, Mapping) else None
    return {"slots": slots, "tools": tuple(tools.values()), "language": language}


def list_tool_definitions(source: Any, on_untrackable: Callable[[str], None]) -> list[tuple[str, str, Any]]:
    """Returns the name, description and JSON Schema of each tool in `source`."""
    if isinstance(source, list | tuple):
        return [definition for item in source for definition in list_tool_definitions(item, on_untrackable)]
    if hasattr(source, "model_json_schema"):
        source = source.model_json_schema()
    if not isinstance(source, Mapping):
        raise InputError(f"expected a tool definition or a JSON Schema object, not {truncate_name(repr(source))}.")
    for key in ("tools", "functions", "function", "json_schema"):
        if source.get(key) is not None:
            return list_tool_definitions(source[key], on_untrackable)
    parameters = next((source[key] for key in _PARAMETER_KEYS if source.get(key) is not None), None)
    name, tool_type = source.get("name"), source.get("type")
    if parameters is None and (tool_type == "object" or any(key in source for key in _OBJECT_KEYS)):
        name, parameters = name or source.get("title"), source
    elif parameters is None and not (name and tool_type in (None, "function")):
        name = name or _get_mapping(source, "custom").get("name") or tool_type
        if not name:
            raise InputError(f"expected a tool definition or a JSON Schema object, not {truncate_name(repr(source))}.")
        on_untrackable(f'"{name}" cannot be tracked: it is not a function whose parameters are a JSON Schema object.')
        return []
    with prefix_errors("a tool's name and description"):
        return [(*convert_to_type((name or "", source.get("description") or ""), tuple[str, str]), parameters or {})]


@dataclasses.dataclass(frozen=True)
class _Node:
    """A subschema without `$ref`, `allOf`, unions or null. `references` led to it, and `depth` counts its ancestors."""

    keywords: Mapping[str, Any]
    is_nullable: bool = False
    references: tuple[str, ...] = ()
    depth: int = 0

    @property
    def type(self) -> str | None:
        implied = (name for key, name in (("properties", "object"), ("items", "array")) if key in self.keywords)
        return self.keywords.get("type") or next(implied, None)


class _ParameterConverter:
    """Collects in `slots` the slots of one tool, by name without a domain."""

    def __init__(self, root: Any, tool_name: str, on_untrackable: Callable[[str], None]) -> None:
        self._root, self._tool_name, self._on_untrackable = root, tool_name, on_untrackable
        self._subschema_count = 0
        self._paths_by_key: dict[str, Path] = {}
        self.slots: dict[str, dict[str, Any]] = {}

    def convert_parameters(self) -> list[Default]:
        """Fills `slots`, and returns the tool's defaults."""
        try:
            node = self._resolve(self._root, _Node({}))
            if node.type not in ("object", None):
                raise InputError(f"its parameters have the type {node.type}, not object.")
            if "properties" not in node.keywords and any(
                isinstance(value, Mapping) and "type" in value
                for key, value in node.keywords.items()
                if key != "additionalProperties"
            ):
                raise InputError('its parameters must be under "properties", in an object with "type": "object".')
            return self._convert_object(node, (), "")
        except InputError as error:
            self._on_untrackable(f'"{self._tool_name or "the JSON Schema"}" cannot be tracked: {error}')
            self.slots.clear()
            return []

    def _convert_object(self, node: _Node, path: Path, description: str) -> list[Default]:
        defaults, required = [], _get_keyword(node.keywords, "required", list[str]) or ()
        properties = _get_mapping(node.keywords, "properties")
        for key in dict.fromkeys([*properties, *_list_conditional_properties(node.keywords)]):
            try:
                if key not in properties:
                    raise InputError('only a condition defines it. Define it in "properties" too.')
                defaults += self._convert_property(properties[key], node, (*path, key), key in required, description)
            except InputError as error:
                if self._subschema_count > MAX_SUBSCHEMAS:
                    raise
                owner = f' of "{self._tool_name}"' if self._tool_name else ""
                self._on_untrackable(f'the property "{".".join((*path, key))}"{owner} cannot be tracked: {error}')
        return defaults

    def _convert_property(
        self, subschema: Any, parent: _Node, path: Path, is_required: bool, parent_description: str
    ) -> list[Default]:
        """Adds the slots of the property at `path`, and returns its defaults."""
        node = self._resolve(subschema, parent)
        description = _get_description(node.keywords, path[-1])
        if parent_description and not description:
            description = f"{parent_description.rstrip('.')}: {path[-1].replace('_', ' ')}"
        defaults = [Default(path, None)] if is_required and node.is_nullable else []
        if node.type == "object":
            if not node.keywords.get("properties"):
                raise InputError('it is an object without "properties".')
            inner_defaults = self._convert_object(node, path, description)
            required_paths = {(*path, key) for key in node.keywords.get("required") or ()}
            if is_required and not defaults and required_paths <= {default.path for default in inner_defaults}:
                defaults = [Default(path, {})]
            return defaults + inner_defaults
        if is_multiple := node.type == "array":
            if "prefixItems" in node.keywords or isinstance(node.keywords.get("items"), list):
                raise InputError("it is a tuple. Use an object with a property for each position.")
            if not node.keywords.get("items"):
                raise InputError('it is an array without "items". Give their type, as in "items": {"type": "string"}.')
            node = self._resolve(node.keywords["items"], node)
            description = description or _get_description(node.keywords, path[-1])
            if node.type in ("object", "array", "boolean") or _get_format(node.keywords) == "date-time":
                raise InputError(f"it is an array of {_get_format(node.keywords) or node.type}s.")
        values = node.keywords.get("enum", ())
        if is_required and not (defaults or is_multiple) and len(values) == 1 and isinstance(values[0], str):
            return [Default(path, values[0])]
        for suffix, fields in _build_slots(node.keywords, node.type, description, is_multiple).items():
            name = format_slot_name(*path, *filter(None, [suffix]))
            if (other_path := self._paths_by_key.setdefault(normalize_name(name), path)) != path:
                raise InputError(f'its slot "{name}" has the same name as that of "{".".join(other_path)}".')
            argument = Argument(() if path == (name,) else path, fields.pop("format", None), fields.pop("json", {}))
            fields |= {"description": description, "multiple": is_multiple}
            self.slots[name] = fields | ({} if argument == Argument() else {"argument": argument})
        return defaults

    def _resolve(self, subschema: Any, parent: _Node) -> _Node:
        """Returns `subschema` as a `_Node`. Its own keywords take precedence over those that it refers to."""
        self._subschema_count += 1
        if self._subschema_count > MAX_SUBSCHEMAS or parent.depth > MAX_DEPTH:
            raise InputError(f"the limits are {MAX_DEPTH} levels of nesting and {MAX_SUBSCHEMAS:,} subschemas.")
        if not isinstance(subschema, Mapping):
            raise InputError(f"its schema is {truncate_name(repr(subschema))}, not an object.")
        keywords, node = dict(subschema), _Node({}, False, parent.references, parent.depth + 1)
        if "const" in keywords:
            keywords["enum"] = [keywords.pop("const")]
        parts = [self._resolve(part, node) for part in _pop_list(keywords, "allOf")]
        if (reference := _get_keyword(keywords, "$ref", str)) is not None:
            if keywords.pop("$ref") in node.references:
                raise InputError(f'"{reference}" is recursive.')
            referrer = dataclasses.replace(node, references=(*node.references, reference))
            parts.append(self._resolve(self._find_reference(reference), referrer))
        branches = _pop_list(keywords, "anyOf") + _pop_list(keywords, "oneOf")
        if isinstance(keywords.get("type"), list | tuple):
            branches = branches or [{"type": name} for name in keywords["type"]]
            del keywords["type"]
        if branches and not all(isinstance(branch, Mapping) and set(branch) == {"required"} for branch in branches):
            parts.append(_merge_union([self._resolve(branch, node) for branch in branches]))
        own_type = _get_keyword(keywords, "type", str)
        is_nullable = keywords.get("nullable") is True or (bool(parts) and all(part.is_nullable for part in parts))
        if "enum" in keywords:
            values = _pop_list(keywords, "enum")
            keywords["enum"] = [value for value in values if value is not None]
            is_nullable |= None in values
            keywords |= {} if keywords["enum"] else {"type": "null"}
        merged: dict[str, Any] = {}
        for layer in (*(part.keywords for part in parts), keywords):
            merged = _merge_keywords(merged, layer)
        references = tuple(dict.fromkeys(name for part in (node, *parts) for name in part.references))
        return _Node(merged, is_nullable or own_type == "null", references, node.depth)

    def _find_reference(self, reference: str) -> Any:
        """Returns the target of a JSON Pointer into the tool's own schema (RFC 6901)."""
        if reference != "#" and not reference.startswith("#/"):
            raise InputError(f'"{reference}" is not a reference into this schema, such as "#/$defs/Name".')
        target = self._root
        for token in urllib.parse.unquote(reference).split("/")[1:]:
            children = dict(zip(map(str, range(len(target))), target, strict=True)) if type(target) is list else target
            key = token.replace("~1", "/").replace("~0", "~")
            if not isinstance(children, Mapping) or key not in children:
                raise InputError(f'"{reference}" is not defined.')
            target = children[key]
        return target


def _list_conditional_properties(keywords: Mapping[str, Any]) -> list[str]:
    branches = [keywords.get("then"), keywords.get("else"), *_get_mapping(keywords, "dependentSchemas").values()]
    return [key for branch in branches if isinstance(branch, Mapping) for key in _get_mapping(branch, "properties")]


def _merge_keywords(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keywords of both. Properties and required names accumulate, and otherwise `second` has precedence."""
    merged = {**first, **second}
    if "properties" in first and "properties" in second:
        merged["properties"] = {**_get_mapping(first, "properties"), **_get_mapping(second, "properties")}
    if "required" in first and "required" in second:
        merged["required"] = [key for part in (first, second) for key in _get_keyword(part, "required", list) or ()]
    return merged


def _merge_union(branches: list[_Node]) -> _Node:
    """Returns one node that can hold the values of `branches`. Raises `InputError` if no slot can."""
    is_nullable = any(branch.is_nullable for branch in branches)
    branches = [branch for branch in branches if branch.type != "null"] or branches[:1]
    types = {branch.type for branch in branches}
    enums = [branch.keywords for branch in branches if "enum" in branch.keywords]
    others = [branch for branch in branches if "enum" not in branch.keywords]
    is_plain = not any(_get_format(branch.keywords) or "pattern" in branch.keywords for branch in others)
    keywords: dict[str, Any] = {}
    if len(branches) == 1:
        return dataclasses.replace(branches[0], is_nullable=is_nullable)
    if not enums and types in ({"number", "integer"}, {"number", "string"}):  # the second is a `Decimal`
        keywords = next(dict(branch.keywords) for branch in branches if branch.type == "number")
    elif not others or (
        is_plain and "string" in {branch.type for branch in others} and not types & {"object", "array"}
    ):
        keywords = {"type": "string"} if others else {}
        if enums:
            keywords["enum"] = [value for enum in enums for value in enum["enum"]]
            keywords["enumNames"] = [
                enum.get("title") if len(enum["enum"]) == 1 else None for enum in enums for _ in enum["enum"]
            ]
            keywords["x-open"] = bool(others)
    else:
        names = (_get_format(branch.keywords) or branch.type or "enum" for branch in branches)
        raise InputError(f"it is a union of {' and '.join(names)}. Keep one of them.")
    return _Node(keywords, is_nullable)


def _build_slots(
    keywords: Mapping[str, Any], json_type: str | None, description: str, is_item: bool
) -> dict[str, dict[str, Any]]:
    """Returns the slots of a scalar, by the suffix of their names. "format" and "json" are for their `Argument`."""
    string_format = _get_format(keywords) or _infer_format(description, is_item)
    if keywords.get("enum"):
        return {"": _build_enum_slot(keywords, string_format)}
    if json_type in ("integer", "number"):
        return {"": {"type": json_type, **_convert_bounds(keywords, json_type == "integer")}}
    if json_type == "boolean":
        return {"": {"type": "boolean"}}
    if json_type != "string":
        cause = 'it has no "type" or "enum"' if json_type is None else f'it has the type "{json_type}"'
        raise InputError(f"{cause}. Use string, integer, number, boolean, array or object.")
    pattern = _get_keyword(keywords, "pattern", str)
    if string_format in _UNTRACKABLE_FORMATS:
        raise InputError(f'there is no parser for the format "{string_format}".')
    if string_format == "date-time":
        return {name: {"type": name, "format": "date-time"} for name in ("date", "time")}
    fields: dict[str, Any] = {"type": _FORMAT_TYPES.get(string_format, "string")}
    if pattern and fields["type"] in _FORM_EXAMPLES:
        matches_canonical, matches_other = (
            any(_matches_pattern(pattern, text) for text in texts) for texts in _FORM_EXAMPLES[fields["type"]]
        )
        if matches_other and not matches_canonical:  # the typed slot would reject every value
            fields["type"] = "string"
    has_seconds = _matches_pattern(pattern, "12:00:00") if pattern else "hh:mm:ss" in description.lower()
    if fields["type"] == "time" and has_seconds:
        return {"": fields | {"format": "HH:MM:SS"}}
    if pattern:
        return {"": fields | {"pattern": _complete_pattern(pattern)}}
    return {"": fields | ({"pattern": _UUID_PATTERN} if string_format.startswith("uuid") else {})}


def _build_enum_slot(keywords: Mapping[str, Any], string_format: str) -> dict[str, Any]:
    """Returns a slot that lists the values of "enum". An identifier such as "extra_large" gets its words as synonym."""
    with prefix_errors('"enum" must list strings, numbers or booleans'):
        json_values = convert_to_type(keywords["enum"], list[Scalar])
    classes, is_open = {type(value) for value in json_values}, bool(keywords.get("x-open"))
    slot_type = "boolean" if classes == {bool} else "integer" if classes == {int} else "number"
    slot_type = "string" if is_open or (slot_type == "number" and not classes <= {int, float}) else slot_type
    values, synonyms, overrides = dict[str, None](), {}, {}
    titles = dict(enumerate(_get_keyword(keywords, "enumNames", list[str | None]) or ()))
    for index, json_value in enumerate(json_values):
        text = _format_number(json_value) if type(json_value) is float else format_scalar(json_value).strip()
        if not text:  # "" means unset
            continue
        text = DONTCARE if normalize_value(text) == DONTCARE else text
        values[text] = None
        if slot_type == "string" and (text != json_value or text == DONTCARE):
            overrides[text] = json_value
        phrases = (titles.get(index), text.replace("_", " ").strip())
        if new_phrases := [
            each for each in phrases if each and normalize_value(each) not in ("", normalize_value(text))
        ]:
            synonyms[text] = new_phrases
    if string_format in ("date", "time") and all(is_canonical(string_format, value) for value in values):
        slot_type = string_format
    return {"type": slot_type, "values": list(values), "open": is_open, "synonyms": synonyms, "json": overrides}


def _convert_bounds(keywords: Mapping[str, Any], is_integer: bool) -> dict[str, Any]:
    """Returns a slot's inclusive range. A number's exclusive bounds are excluded by a pattern."""
    fields: dict[str, Any] = {}
    excluded = []
    for key, sign in (("minimum", 1), ("maximum", -1)):
        inclusive = _get_keyword(keywords, key, int | float)
        exclusive = _get_keyword(keywords, f"exclusive{key.title()}", bool | int | float)
        if isinstance(exclusive, bool):  # in draft 4 and OpenAPI 3.0, it modifies the inclusive bound
            exclusive = inclusive if exclusive else None
        bounds = [
            (sign * bound, is_exclusive)
            for bound, is_exclusive in ((inclusive, False), (exclusive, True))
            if bound is not None and abs(bound) < _MAX_SAFE_INTEGER
        ]
        if not bounds:
            continue
        bound, is_exclusive = max(bounds)
        if is_integer:
            fields[key] = sign * (math.floor(bound) + 1 if is_exclusive else math.ceil(bound))
        else:
            text = _format_number(sign * bound)
            fields[key] = sign * bound if text == format_scalar(sign * bound) else text
            excluded += [regex.escape(text)] if is_exclusive else []
    return fields | ({"pattern": f"(?!(?:{'|'.join(excluded)})$).*"} if excluded else {})


def _complete_pattern(pattern: str) -> str:
    """Returns a pattern for a whole value. One that is anchored only at one end is extended to the word's other end."""
    has_start, has_end = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith("\\$")
    if has_start == has_end:
        return pattern
    return rf"(?:{pattern})(?:\S*\w)?" if has_start else rf"(?:\w\S*)?(?:{pattern})"


def _matches_pattern(pattern: str, text: str) -> bool:
    try:
        return bool(regex.fullmatch(pattern, text, timeout=1))
    except (regex.error, TimeoutError) as error:
        raise InputError(f'"pattern" is not a usable regular expression: {error}.') from None


def _infer_format(description: str, is_item: bool) -> str:
    """Returns the format that `description` prescribes, as in "The day, as YYYY-MM-DD", or "".

    With `is_item`, it may describe the array, so it may speak of a list.
    """
    if _COMPOUND_FORMAT.search(description.lower().replace("list of", "") if is_item else description):
        return ""
    return next((name for name, pattern in _DESCRIBED_FORMATS.items() if pattern.search(description)), "")


def _get_description(keywords: Mapping[str, Any], key: str) -> str:
    """Returns the description, or else a title that says more than the property's `key`."""
    title = _get_keyword(keywords, "title", str) or ""
    is_informative = " " in title and normalize_name(title) != normalize_name(key)  # one word is a class's name
    return (_get_keyword(keywords, "description", str) or (title if is_informative else "")).strip()


def _get_format(keywords: Mapping[str, Any]) -> str:
    return _get_keyword(keywords, "format", str) or ""


def _format_number(number: float) -> str:
    return format(decimal.Decimal(format_scalar(number)), "f")


def _get_keyword(keywords: Mapping[str, Any], key: str, target_type: Any) -> Any:
    """Returns the value of `key`, or None if it is absent. Raises `InputError` unless it is a `target_type`."""
    with prefix_errors(f'"{key}"'):
        return None if keywords.get(key) is None else convert_to_type(keywords[key], target_type)


def _get_mapping(keywords: Mapping[str, Any], key: str) -> dict[str, Any]:
    return _get_keyword(keywords, key, dict[str, Any]) or {}


def _pop_list(keywords: dict[str, Any], key: str) -> list[Any]:
    items = _get_keyword(keywords, key, list[Any]) or []
    keywords.pop(key, None)
    return list(items)
