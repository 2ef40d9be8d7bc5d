"""The schema: slots with their values and types, and requestables."""

import contextlib
import copy
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

import msgspec
import regex
from etils import epath
from msgspec.structs import force_setattr, replace

from gsat_jax.dialogue import MAX_TURN_CHARACTERS, Dialogue, get_domain, validate_text
from gsat_jax.errors import InputError, check_encodable, format_suggestion, prefix_errors
from gsat_jax.io.records import Record, check_format, convert_to_type, format_json, parse_json, read_text
from gsat_jax.json_schema import Argument, Path, Tool, convert_tools, format_slot_name, is_tool_source
from gsat_jax.state import State, list_items
from gsat_jax.text.normalization import DONTCARE, normalize_name, normalize_value
from gsat_jax.text.tokenization import Scalar, format_scalar
from gsat_jax.text.value_types import ValueParser, get_sort_key, is_canonical, validate_language

FORMAT = 2
"""Format 2 adds `language` and `tools`, and a slot's type, range, pattern, `multiple` and `argument`."""
MAX_SLOTS = 10_000
"""Also the limit on requestables."""
MAX_VALUES = 1_000_000
"""In all slots together, with their synonyms."""
MAX_NAME_CHARACTERS = 1_000
"""In a name, a value or a synonym."""
MAX_SCHEMA_BYTES = 128 * 2**20
"""In `schema.json`."""
PATTERN_TIMEOUT_SECONDS = 1.0
"""For matching one slot's pattern against one text."""

SlotType = Literal["string", "integer", "number", "boolean", "date", "time", "email", "phone"]

_ORDERED_TYPES = ("integer", "number", "date", "time")
_EXAMPLE_VALUES = {
    "date": "2027-03-16",
    "time": "08:30",
    "boolean": "true",
    "email": "a@example.com",
    "phone": "+442079460018",
}
_SHORT_TIME = regex.compile(r"(\d{1,2}:\d\d)(?::00)?")
_OPTIONAL_TEXT_FIELDS = ("language", "type", "minimum", "maximum", "pattern")
_EXAMPLE_SCHEMA = '{"slots": {"food": {"values": […]}}}'


class Slot(Record, frozen=True):
    """Something that the user can constrain.

    Attributes:
        values: The known values, without `dontcare`.
        open: Whether the slot takes values beyond `values`.
        synonyms: Other ways to say a value.
        description: What the slot means, in a few words.
        type: Selects a parser and the canonical form of the slot's values.
        minimum: The least allowed value of an integer, number, date or time.
        maximum: The greatest.
        pattern: A regular expression that each whole value must match.
        multiple: Whether the slot holds a tuple of values.
        argument: How `Schema.to_arguments` writes the slot, where its name and type do not imply that.
    """

    values: tuple[str, ...] = ()
    open: bool = False
    synonyms: dict[str, tuple[str, ...]] = {}  # noqa: RUF012 (msgspec copies the default)
    description: str = ""
    type: SlotType = "string"
    minimum: str | int | float | None = None
    maximum: str | int | float | None = None
    pattern: str | None = None
    multiple: bool = False
    argument: Argument | None = None

    def __post_init__(self) -> None:
        if self.type == "boolean" and not self.values:
            force_setattr(self, "values", ("true", "false"))

    @property
    def is_restricted(self) -> bool:
        """Whether a type or a pattern limits the slot's values."""
        return self.type != "string" or self.pattern is not None

    @property
    def closed(self) -> bool:
        """Whether `values` and `dontcare` are all that the slot can hold."""
        return bool(self.values) and not self.open

    def is_within_limits(self, value: str) -> bool:
        """Returns whether the canonical `value` is in the slot's range and matches its pattern."""
        if self.minimum is not None and not _is_ordered(self.type, format_scalar(self.minimum), value):
            return False
        if self.maximum is not None and not _is_ordered(self.type, value, format_scalar(self.maximum)):
            return False
        if self.pattern is None:
            return True
        with convert_pattern_timeout(self.pattern):
            return bool(regex.fullmatch(self.pattern, value, timeout=PATTERN_TIMEOUT_SECONDS))

    def get_spellings(self) -> dict[str, str]:
        """Returns the canonical value for the key (`normalize_value`) of each value and synonym."""
        synonyms = {
            normalize_value(synonym): value for value, synonyms in self.synonyms.items() for synonym in synonyms
        }
        return synonyms | {normalize_value(value): value for value in (*self.values, DONTCARE)}


class Requestable(Record, frozen=True):
    """Something that the user can ask for."""

    name: str
    description: str = ""


class Schema(Record, frozen=True):
    """What a tracker tracks, and how it is scored.

    Attributes:
        slots: By name; in a schema of several domains, `domain.slot`.
        requestable: What the user can ask for.
        protocol: The name of the rule by which states are scored.
        note: What a reader of any figure on this data must know, such as that it is a part of a corpus.
        language: A BCP 47 tag, which selects parsers and the order of day and month. None means English.
        tools: The tool definitions that the slots came from. If there are several, each is a domain.
    """

    slots: dict[str, Slot]
    requestable: tuple[str | Requestable, ...] = ()
    protocol: str = "default"
    note: str = ""
    format: int = FORMAT
    language: str | None = None
    tools: tuple[Tool, ...] = ()

    def __post_init__(self) -> None:
        check_format(self.format, FORMAT)
        force_setattr(self, "format", FORMAT)  # a schema of format 1 is also one of format 2
        if self.language is not None:
            validate_language(self.language)
        if not self.slots:
            raise InputError(f"the schema has no slots. Give at least one, as in {_EXAMPLE_SCHEMA}.")
        _validate_count("slots", len(self.slots), MAX_SLOTS)
        _validate_count("requestables", len(self.requestable), MAX_SLOTS)
        values = sum(len(slot.values) + sum(map(len, slot.synonyms.values())) for slot in self.slots.values())
        _validate_count("values and synonyms", values, MAX_VALUES)
        _validate_distinct("the slots", self.slots)
        _validate_distinct("the requestables", self.request_names)
        for name, slot in self.slots.items():
            _validate_slot(name, slot)
        for entry in self.requestable:
            validate_text("a description", entry.description if isinstance(entry, Requestable) else "")
        for tool in self.tools:
            validate_text("a tool's name", tool.name, MAX_NAME_CHARACTERS)
            validate_text(f'the description of "{tool.name}"', tool.description, MAX_TURN_CHARACTERS)

    @property
    def request_names(self) -> tuple[str, ...]:
        """The names of the requestables."""
        return tuple(entry if isinstance(entry, str) else entry.name for entry in self.requestable)

    @property
    def domains(self) -> tuple[str, ...]:
        """The prefixes of the names that have the form `domain.slot`."""
        names = (*self.slots, *self.request_names)
        return tuple(dict.fromkeys(domain for name in names if (domain := get_domain(name)) is not None))

    @classmethod
    def load(cls, source: "SchemaSource") -> "Schema":
        """Returns the schema in `source`: the path of a JSON file, the same data as a dict or list, or a `Schema`.

        The data may also be a JSON Schema object, an OpenAI or Anthropic tool definition, a class with
        `model_json_schema()`, or a list of these, each of which is a domain.
        """
        if isinstance(source, str | os.PathLike):
            with prefix_errors(source):
                return cls.load(read_schema_file(source))
        if is_tool_source(source):
            source = convert_tools(source)
        if isinstance(source, Mapping):
            source = _clean_schema_fields(source)
            check_format(source.get("format", FORMAT), FORMAT)  # before a later format's new keys are refused
        return convert_to_type(source, cls)

    def to_json(self) -> str:
        """Returns the text of `schema.json`."""
        return format_json({"format": self.format} | msgspec.to_builtins(self))

    @property
    def tool_names(self) -> tuple[str, ...]:
        """The names that `to_arguments` takes: those of `tools`, and then the other domains."""
        domains = {format_slot_name(tool.name) for tool in self.tools}
        return (*(tool.name for tool in self.tools), *(domain for domain in self.domains if domain not in domains))

    def get_argument_paths(self, tool: str) -> dict[str, Path]:
        """Returns the path in the arguments of `tool` of each of its slots, which include those without a domain."""
        domains = (None, format_slot_name(tool), tool)
        return {
            name: (slot.argument and slot.argument.path) or (name.split(".", 1)[-1],)
            for name, slot in self.slots.items()
            if get_domain(name) in domains
        }

    def to_arguments(self, state: State, tool: str | None = None) -> dict[str, Any]:
        """Returns the values of `state` as the arguments of `tool`, with JSON types.

        `tool` is a tool's or a domain's name, and may be omitted unless there are several. A slot that is unset or
        dontcare is omitted, or is None if the tool requires it and allows null.
        """
        if not isinstance(state, State):
            raise InputError(f"to_arguments takes a State, not a {type(state).__name__}.")
        names = self.tool_names
        if tool is None and len(names) > 1:
            raise InputError(f"the schema has several tools, so give one as tool. {format_suggestion('', names)}")
        if tool is not None and tool not in names:
            raise InputError(f'the schema has no tool or domain "{tool}". {format_suggestion(str(tool), names)}')
        tool = next(iter(names), "") if tool is None else tool
        arguments: dict[str, Any] = {}
        date_times: dict[Path, dict[str, str]] = defaultdict(dict)
        for name, path in self.get_argument_paths(tool).items():
            slot = self.slots[name]
            items = _convert_to_json_values(name, slot, list_items(state.values.get(name)))
            if items and slot.argument and slot.argument.format == "date-time":
                date_times[path][slot.type] = str(items[0])
            elif items:
                _set_argument(arguments, path, items if slot.multiple else items[0])
        for path, parts in date_times.items():
            if parts.keys() == {"date", "time"}:
                _set_argument(arguments, path, f"{parts['date']}T{parts['time']}:00")
        for default in (default for each in self.tools if each.name == tool for default in each.defaults):
            if isinstance(parent := get_argument(arguments, default.path[:-1]), dict) and default.path:
                parent.setdefault(default.path[-1], copy.deepcopy(default.value))
        return arguments


type SchemaSource = Schema | Mapping[str, Any] | Sequence[Any] | type | epath.PathLike
"""What `Schema.load` takes."""


def get_argument(arguments: Any, path: Path) -> Any:
    """Returns the value at `path` in a tool's `arguments`, or None if there is none."""
    for key in path:
        arguments = arguments.get(key) if isinstance(arguments, dict) else None
    return arguments


def _set_argument(arguments: dict[str, Any], path: Path, value: Any) -> None:
    for key in path[:-1]:
        if not isinstance(arguments := arguments.setdefault(key, {}), dict):
            break
    if not isinstance(arguments, dict) or path[-1] in arguments:
        raise InputError(f'two slots give the argument "{".".join(path)}". Rename one.')
    arguments[path[-1]] = value


def _convert_to_json_values(name: str, slot: Slot, items: Iterable[str]) -> list[Scalar]:
    """Returns the JSON value of each of `items`, without dontcare unless the tool lists it."""
    argument = slot.argument or Argument()
    values: list[Scalar] = []
    for item in items:
        if item in argument.values:
            values.append(argument.values[item])
        elif item == DONTCARE:
            continue
        elif slot.type != "string" and not is_canonical(slot.type, item):
            example = _EXAMPLE_VALUES.get(slot.type, "12")
            raise InputError(f'the state has "{item}" for the {slot.type} slot "{name}". Use the form "{example}".')
        elif slot.type in ("integer", "number", "boolean"):
            values.append(parse_json(item))
        else:
            values.append(f"{item}:00" if argument.format == "HH:MM:SS" else item)
    if len(values) > 1 and not slot.multiple:
        raise InputError(f'the state has {len(values)} values for "{name}", which is not a multiple slot.')
    return values


def collect_open_values(schema: Schema, dialogues: Iterable[Dialogue]) -> dict[str, tuple[str, ...]]:
    """Returns the values that the labels of `dialogues` give each open slot, the most frequent first."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for dialogue in dialogues:
        for slot, value in dialogue.list_values():
            if value != DONTCARE and not schema.slots[slot].closed:
                counts[slot][value] += 1
    return {slot: tuple(value for value, _ in values.most_common()) for slot, values in counts.items()}


def add_open_values(schema: Schema, dialogues: Iterable[Dialogue]) -> Schema:
    """Returns `schema` with the labels of `dialogues` added to the values of its open slots."""
    slots = dict(schema.slots)
    for name, labels in collect_open_values(schema, dialogues).items():
        listed, new_values = slots[name].get_spellings(), dict[str, str]()
        for label in labels:
            if (key := normalize_value(label)) not in listed:
                new_values.setdefault(key, label)
        slots[name] = replace(slots[name], values=(*slots[name].values, *new_values.values()), open=True)
    return replace(schema, slots=slots)


def read_schema_file(path: epath.PathLike) -> dict[str, Any]:
    """Returns the unvalidated fields of the schema in the file at `path`. Tool definitions are converted."""
    data = parse_json(read_text(path, MAX_SCHEMA_BYTES))
    if is_tool_source(data):
        return convert_tools(data)
    if not isinstance(data, dict):
        raise InputError(f"expected a JSON object, as in {_EXAMPLE_SCHEMA}.")
    return data


@contextlib.contextmanager
def convert_pattern_timeout(pattern: str) -> Iterator[None]:
    """Converts a `TimeoutError` from matching `pattern` into an `InputError`."""
    try:
        yield
    except TimeoutError:
        raise InputError(
            f'the schema\'s pattern "{pattern}" took over {PATTERN_TIMEOUT_SECONDS:g} s on this text. '
            "Rewrite it without nested repetition."
        ) from None


def _clean_schema_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `fields` without null entries, with numbers and booleans as text, and with names stripped."""
    cleaned = _drop_blank_options(_drop_null_fields(fields))
    language = "en"
    if isinstance(cleaned.get("language"), str):
        language = cleaned["language"] = cleaned["language"].replace("_", "-")
        validate_language(language)
    if isinstance(slots := cleaned.get("slots"), Mapping):
        _validate_count("slots", len(slots), MAX_SLOTS)
        lists = [slot.get("values") for slot in slots.values() if isinstance(slot, Mapping)]
        _validate_count("values", sum(len(values) for values in lists if isinstance(values, list)), MAX_VALUES)
        _validate_distinct("the slots", map(str, slots))
        cleaned["slots"] = {_format_item(name): _parse_slot(name, slot, language) for name, slot in slots.items()}
    if isinstance(requestable := _format_list_items(cleaned.get("requestable")), list):
        cleaned["requestable"] = [
            _drop_null_fields(entry) if isinstance(entry, Mapping) else entry for entry in requestable
        ]
    return cleaned


def _parse_slot(name: str, fields: Any, language: str) -> Slot:
    if isinstance(fields, Slot):
        return fields
    with prefix_errors(f'the slot "{name}"'):
        if not isinstance(fields, Mapping):
            raise InputError('write it as {"values": […]}, or as {} if it takes any value.')
        cleaned = _drop_blank_options(_drop_null_fields(fields))
        if "values" in cleaned:
            cleaned["values"] = _format_list_items(cleaned["values"])
        synonyms = cleaned.pop("synonyms", {})
        if isinstance(value_type := cleaned.get("type"), str):
            cleaned["type"] = value_type.lower()
            if cleaned["type"] not in get_args(SlotType):
                raise InputError(
                    f'there is no type "{value_type}". {format_suggestion(value_type, get_args(SlotType))}'
                )
        slot = convert_to_type(cleaned, Slot)
        values = tuple(value for value in slot.values if normalize_value(value) != DONTCARE)
        slot = replace(slot, values=values, synonyms=_parse_synonyms(synonyms, values) if synonyms else {})
        return slot if slot.type == "string" else _canonicalize_typed_slot(slot, language)


def _canonicalize_typed_slot(slot: Slot, language: str) -> Slot:
    """Returns `slot` with its values and bounds in canonical form. Validation rejects those that have none."""

    def canonicalize(text: str) -> str:
        return _parse_literal(slot.type, text, language)

    synonyms: dict[str, tuple[str, ...]] = {}
    for value, texts in slot.synonyms.items():
        canonical = canonicalize(value)
        synonyms[canonical] = synonyms.get(canonical, ()) + texts
    minimum, maximum = (
        canonicalize(bound) if isinstance(bound, str) else bound for bound in (slot.minimum, slot.maximum)
    )
    values = tuple(dict.fromkeys(map(canonicalize, slot.values)))
    return replace(slot, values=values, synonyms=synonyms, minimum=minimum, maximum=maximum)


def _parse_literal(value_type: str, text: str, language: str) -> str:
    """Returns the canonical form of `text` if all of it is one unambiguous, absolute value, and otherwise `text`."""
    if is_canonical(value_type, text) or len(text) > MAX_NAME_CHARACTERS:
        return text
    if value_type == "time" and (match := _SHORT_TIME.fullmatch(text)):
        return match[1].zfill(5)  # a schema uses the 24-hour clock, so "8:00" is never 20:00
    parser = ValueParser(language, [value_type])
    if value_type == "boolean":
        readings = parser.parse_value(value_type, text, None)
    else:
        readings = next((each.readings for each in parser.parse(text, None) if text[each.start : each.end] == text), ())
    if len(readings) > 1:
        raise InputError(f'"{text}" is ambiguous. Write "{readings[0]}" or "{readings[1]}".')
    return readings[0] if readings else text


def _parse_synonyms(raw_synonyms: Any, values: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Returns the synonyms of each value, keyed by its spelling in `values`."""
    values_by_key = {normalize_value(value): value for value in (*values, DONTCARE)}
    synonyms: dict[str, tuple[str, ...]] = {}
    with prefix_errors("synonyms"):
        for name, texts in _drop_null_fields(convert_to_type(raw_synonyms, dict[str, Any])).items():
            value = values_by_key.get(normalize_value(name), name)
            synonyms[value] = synonyms.get(value, ()) + convert_to_type(_format_list_items(texts), tuple[str, ...])
    return synonyms


def _drop_null_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: item.strip() if isinstance(item, str) else item for key, item in fields.items() if item is not None}


def _drop_blank_options(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in fields.items() if item != "" or key not in _OPTIONAL_TEXT_FIELDS}


def _format_list_items(items: Any) -> Any:
    if not isinstance(items, list | tuple):
        return items
    _validate_count("entries in one list", len(items), MAX_VALUES)
    return [_format_item(item) for item in items if item is not None]


def _format_item(item: Any) -> Any:
    return format_scalar(item).strip() if isinstance(item, str | int | float) else item


def _validate_slot(name: str, slot: Slot) -> None:
    validate_text(f'the description of "{name}"', slot.description)
    _validate_distinct(f'the values of "{name}"', slot.values, _get_duplicate_key)
    with prefix_errors(f'the slot "{name}"'):
        _validate_restrictions(slot)
    for value in slot.synonyms.keys() - {*slot.values, DONTCARE}:
        raise InputError(
            f'"{name}" has synonyms for "{value}", which is not one of its values. '
            + format_suggestion(value, slot.values)
        )
    for synonym in itertools.chain.from_iterable(slot.synonyms.values()):
        _validate_distinct(f'the synonyms of "{name}"', [synonym])


def _validate_restrictions(slot: Slot) -> None:
    """Raises `InputError` unless the type, range, pattern and listed values of `slot` agree."""
    bounds = _list_bounds(slot)
    if bounds and slot.type not in _ORDERED_TYPES:
        raise InputError(f'"minimum" and "maximum" need one of the types {", ".join(_ORDERED_TYPES)}, not {slot.type}.')
    if slot.type == "boolean" and (slot.open or slot.multiple):
        raise InputError('a boolean slot cannot be "open" or "multiple".')
    for value in (*bounds, *slot.values) if slot.type != "string" else ():
        if not is_canonical(slot.type, value):
            example = _EXAMPLE_VALUES.get(slot.type, "12")
            raise InputError(f'"{value}" is not a fixed {slot.type} value. Write it in the form "{example}".')
    if len(bounds) == 2 and not _is_ordered(slot.type, *bounds):
        raise InputError(f'"minimum" is {bounds[0]}, which is above "maximum", {bounds[1]}.')
    if slot.pattern is not None:
        validate_text('"pattern"', slot.pattern, MAX_NAME_CHARACTERS)
        try:
            regex.compile(slot.pattern)
        except regex.error as error:
            raise InputError(f'"pattern" is not a regular expression: {error}.') from None
    for value in slot.values if slot.is_restricted else ():
        if not slot.is_within_limits(value):
            raise InputError(f'the value "{value}" is outside "minimum" and "maximum", or does not match "pattern".')


def _is_ordered(value_type: str, first: str, second: str) -> bool:
    """Returns whether `first` is at most `second`. Both are canonical."""
    return min(first, second, key=lambda value: get_sort_key(value_type, value)) == first


def _list_bounds(slot: Slot) -> list[str]:
    return [format_scalar(bound) for bound in (slot.minimum, slot.maximum) if bound is not None]


def _validate_count(description: str, count: int, limit: int) -> None:
    if count > limit:
        raise InputError(f"the schema has {count:,} {description}; the limit is {limit:,}.")


def _get_duplicate_key(value: str) -> tuple[str, str]:
    """A list may have both "9:15" and "09:15", although they are equal, because format 1 allows that."""
    return normalize_value(value), normalize_name(value)


def _validate_distinct(
    description: str, names: Iterable[str], get_key: Callable[[str], Hashable] = normalize_name
) -> None:
    names_by_key: dict[Hashable, str] = {}
    for name in names:
        if len(name) > MAX_NAME_CHARACTERS:
            raise InputError(
                f"one of {description} has {len(name):,} characters; the limit is {MAX_NAME_CHARACTERS:,}."
            )
        if not name.strip():
            raise InputError(f"one of {description} is empty.")
        check_encodable(f"one of {description}", name)
        if (key := get_key(name)) in names_by_key:
            raise InputError(
                f'{description} have both "{names_by_key[key]}" and "{name}", which count as one: they differ only '
                "in case, spacing or punctuation between words. Remove or rename one."
            )
        names_by_key[key] = name


def select_default_tracker(schema: Schema) -> str:
    """Returns the name of the tracker to train if `--tracker` is not given."""
    is_plain = (
        slot.closed and not slot.multiple and slot.type in ("string", "boolean") for slot in schema.slots.values()
    )
    return "gsat" if all(is_plain) else "candidates"


def iterate_phrases(slots: Mapping[str, Slot]) -> Iterator[tuple[str, str, str]]:
    """Yields each slot name and value with each way to say it: the value itself, and its synonyms."""
    for name, slot in slots.items():
        yield from ((name, value, value) for value in slot.values)
        yield from ((name, value, synonym) for value, synonyms in slot.synonyms.items() for synonym in synonyms)
