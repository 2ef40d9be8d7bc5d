"""Parses and encodes the JSON of one dialogue. docs/data.md describes the fields."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, NoReturn

import msgspec

from data_pipeline.name_lookup import SchemaLookup
from gsat_jax.canonicalization import DialogueCanonicalizer
from gsat_jax.dialogue import MAX_ACTS, MAX_HYPOTHESES, Act, Dialogue, Hypothesis, Labels, Span, Turn, format_local_time
from gsat_jax.errors import InputError, prefix_errors, truncate_name
from gsat_jax.io.records import Record, convert_to_type, decode_json
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.tokenization import Scalar, format_scalar

MAX_TURNS = 10_000
"""The maximum number of turns in one dialogue."""
MAX_SPELLINGS = 1_000
"""The maximum number of entries in one `any_of`, or in the label of a `multiple` slot."""

ErrorHandler = Callable[[str, str], None]
"""Is called with an error's location and message. If it returns, parsing continues without the invalid part."""


# These records mirror the file format. Unlike the library's, they accept null for any absent field.
class _Act(Record, frozen=True):
    act: str
    slot: str | None = None
    value: Scalar | None = None
    score: float | None = None


class _Hypothesis(Record, frozen=True):
    text: Scalar
    score: float | None = None


class _Span(Record, frozen=True):
    slot: str
    start: Annotated[float, msgspec.Meta(multiple_of=1)]  # a spreadsheet exports 4 as 4.0
    end: Annotated[float, msgspec.Meta(multiple_of=1)]


class _AnyOf(Record, frozen=True):
    any_of: Annotated[list[Scalar], msgspec.Meta(max_length=MAX_SPELLINGS)]


_Acts = Annotated[list[_Act], msgspec.Meta(max_length=MAX_ACTS)]
_Items = Annotated[list[Scalar | None], msgspec.Meta(max_length=MAX_SPELLINGS)]
_Label = Scalar | _AnyOf | list[Any]


class _Inputs(Record, frozen=True):
    user: Scalar | None = None
    system: Scalar | None = None
    system_acts: _Acts | None = None
    asr: Annotated[list[_Hypothesis], msgspec.Meta(max_length=MAX_HYPOTHESES)] | None = None
    user_acts: _Acts | None = None
    candidates: dict[str, list[Scalar | None] | None] | None = None
    domains: list[str] | None = None
    now: str | None = None


class _Turn(_Inputs, frozen=True):
    state: dict[str, _Label | None] | None = None
    requests: list[str] | None = None
    informs: dict[str, Scalar | list[Any] | None] | None = None
    spans: list[_Span] | None = None
    gold_acts: _Acts | None = None
    scored: bool | None = None


_NO_LABELS = dict.fromkeys(_Turn.__struct_fields__[len(_Inputs.__struct_fields__) :])


class _Dialogue(Record, frozen=True):
    turns: Annotated[list[Any], msgspec.Meta(max_length=MAX_TURNS)] | None = None
    id: Scalar | None = None
    now: str | None = None


class _TurnDomains(msgspec.Struct):
    domains: list[str] | None = None


class _DialogueDomains(msgspec.Struct):
    turns: list[_TurnDomains]


def raise_input_error(location: str, message: str) -> NoReturn:
    """The default `ErrorHandler`, which stops at the first error."""
    raise InputError(f"{location}: {message}" if location else message) from None


def parse_dialogue(
    data: Any,
    lookup: SchemaLookup,
    *,
    labelled: bool,
    location: str,
    default_id: str,
    on_error: ErrorHandler = raise_input_error,
) -> Dialogue:
    """Returns the dialogue in the decoded JSON `data`. Labels are ignored unless `labelled`.

    Error locations start with `location`. A dialogue without an id gets `default_id`.
    """
    return _Parser(lookup, location, on_error).parse_dialogue(data, labelled, default_id)


def parse_turn(data: Any, lookup: SchemaLookup) -> Turn:
    """Returns the turn inputs in the decoded JSON `data`. A label is rejected like any other unknown field."""
    parser = _Parser(lookup, "", raise_input_error)
    return parser.build_turn(parser.parse_fields(data, _Inputs))


def parse_domains(text: bytes | str, lookup: SchemaLookup) -> set[str]:
    """Returns the active domains of all turns in the dialogue JSON `text`, without decoding its other fields."""
    names = {name for turn in decode_json(text, _DialogueDomains).turns for name in turn.domains or ()}
    return {lookup.domains.resolve_name(name, "domains") for name in names}


def encode_dialogue(dialogue: Dialogue) -> bytes:
    """Returns the one-line JSON that `parse_dialogue` reads back as `dialogue`."""
    turns = [({} if turn.asr else {"user": ""}) | msgspec.to_builtins(turn) for turn in dialogue.turns]
    for fields, labels in zip(turns, dialogue.labels, strict=False):
        state = {slot: values[0] if len(values) == 1 else _AnyOf([*values]) for slot, values in labels.state.items()}
        fields.update(msgspec.to_builtins(labels), state=state | labels.lists)
        fields.pop("lists", None)
    return msgspec.json.encode({"id": dialogue.id, "turns": turns})


class _Parser:
    """Builds the library's records from JSON. Errors go to `on_error`, so that one pass can report all of them."""

    def __init__(self, lookup: SchemaLookup, location: str, on_error: ErrorHandler) -> None:
        self._lookup, self._location, self._on_error = lookup, location, on_error
        self._turn_number = 0
        self._has_invalid_field = False  # an invalid field is dropped, and must not be reported again as missing
        self._default_now: str | None = None
        self._has_invalid_default_now = False
        self._canonicalize_clock_label = (
            DialogueCanonicalizer(lookup.canonicalize_value) if lookup.clock_slots else None
        )

    def parse_dialogue(self, data: Any, labelled: bool, default_id: str) -> Dialogue:
        record = self.parse_fields(data, _Dialogue)
        if record.id is not None:
            self._location += f', dialogue "{truncate_name(format_scalar(record.id))}"'
        if record.turns is None or (labelled and not record.turns):
            self._report_missing_field('it has no turns. Give it one in "turns", or remove it.')
        if record.now:
            self._default_now = next(iter(self._parse_items(format_local_time, [record.now])), None)
        self._has_invalid_default_now = isinstance(data, dict) and bool(data.get("now")) and not self._default_now
        turns, labels = [], []
        for raw_turn in record.turns or ():
            self._turn_number += 1
            fields = self.parse_fields(
                raw_turn | _NO_LABELS if isinstance(raw_turn, dict) and not labelled else raw_turn, _Turn
            )
            turns.append(self.build_turn(fields))
            if labelled:
                labels.append(self._build_labels(fields, turns[-1]))
        return Dialogue(default_id if record.id is None else format_scalar(record.id), tuple(turns), tuple(labels))

    def parse_fields[Fields: (_Inputs, _Turn, _Dialogue)](self, data: Any, cls: type[Fields]) -> Fields:
        """Returns `data` as a `cls`. Each invalid field is reported and dropped."""
        self._has_invalid_field = False
        try:
            return convert_to_type(data, cls)
        except InputError as error:
            self._has_invalid_field = True
            if not isinstance(data, dict):
                self._report_error(str(error))
                return cls()
        return convert_to_type(dict(self._parse_items(functools.partial(_validate_field, cls), data.items())), cls)

    def build_turn(self, record: _Inputs) -> Turn:
        """Returns the inputs of a turn. Text and act values are not normalized."""
        if record.user is None and record.asr is None:
            self._report_missing_field('it has no "user". Give what the user said, or an n-best list as "asr".')
        fields = (
            "" if record.user is None else format_scalar(record.user),
            "" if record.system is None else format_scalar(record.system),
            self._parse_items(self._build_act, record.system_acts) if record.system_acts else (),
            self._parse_items(_build_hypothesis, record.asr) if record.asr else (),
            self._parse_items(self._build_act, record.user_acts) if record.user_acts else (),
            self._parse_slot_entries("candidates", _parse_candidates, record.candidates) if record.candidates else {},
            None if record.domains is None else self._resolve_names("domains", record.domains),
            record.now or self._default_now,
        )
        try:
            turn = Turn(*fields)
        except InputError as error:
            self._report_error(str(error))
            return Turn()
        if self._lookup.clock_slots and not (self._has_invalid_field or self._has_invalid_default_now):
            self._parse_items(self._lookup.validate_now, [turn])
        return turn

    def _build_labels(self, record: _Turn, turn: Turn) -> Labels:
        if record.state is None:
            self._report_missing_field(
                'it has no "state". Give the whole state after the turn, or {} if no slot is set.'
            )
        informs = None
        if record.informs is not None:
            informs = self._parse_slot_entries("informs", functools.partial(self._parse_inform, turn), record.informs)
        if self._canonicalize_clock_label:
            self._canonicalize_clock_label.start_turn(turn, informs)
        state, lists = self._parse_slot_entries("state", self._parse_state_label, record.state or {}), {}
        if multiple_slots := self._lookup.multiple_slots:
            lists = {slot: items for slot, items in state.items() if slot in multiple_slots and items}
            state = {slot: spellings for slot, spellings in state.items() if slot not in multiple_slots}
            informs = informs and {slot: value for slot, value in informs.items() if slot not in multiple_slots}
        return Labels(
            state,
            self._resolve_names("requests", record.requests) if record.requests else (),
            informs,
            None
            if record.spans is None
            else self._parse_items(functools.partial(self._build_span, record.user), record.spans),
            self._parse_items(self._build_act, record.gold_acts) if record.gold_acts else (),
            record.scored is not False,
            lists,
        )

    def _resolve_names(self, field: str, names: list[str]) -> tuple[str, ...]:
        name_lookup = self._lookup.domains if field == "domains" else self._lookup.requestables
        return tuple(dict.fromkeys(self._parse_items(lambda name: name_lookup.resolve_name(name, field), names)))

    def _parse_slot_entries[T, U](
        self, field: str, parse: Callable[[str, T], U], entries: Mapping[str, T | None]
    ) -> dict[str, U]:
        """Returns `entries` parsed and keyed by the schema's slot names, without those that are null or blank."""
        parsed, seen_slots = {}, set()
        for name, entry in entries.items():
            try:
                if (slot := self._lookup.slots.resolve_name(name, field)) in seen_slots:
                    raise InputError(f'"{field}" has the slot "{slot}" twice, in two spellings. Remove one.')
                seen_slots.add(slot)
                if entry is not None and not (isinstance(entry, str) and not entry.strip()):
                    parsed[slot] = parse(slot, entry)
            except InputError as error:
                self._report_error(str(error))
        return parsed

    def _parse_state_label(self, slot: str, label: _Label) -> tuple[str, ...]:
        """Returns the accepted spellings of the value of `slot`, or its items if it is `multiple`."""
        if slot in self._lookup.multiple_slots:
            return self._parse_list_label(slot, label)
        if isinstance(label, (str, int, float)):
            return (self._canonicalize_label(slot, label),)
        if isinstance(label, list):
            raise InputError(
                f'"state" has a list for "{slot}", but a slot holds one value unless the schema marks it "multiple". '
                'For several spellings of one value, write {"any_of": […]}.'
            )
        spellings = tuple(dict.fromkeys([self._canonicalize_label(slot, spelling) for spelling in label.any_of]))
        if not (spellings and all(spellings)):
            raise InputError(
                f'"any_of" for "{slot}" is empty or has a blank entry. Leave an unset slot out of "state".'
            )
        return spellings

    def _parse_list_label(self, slot: str, label: _Label) -> tuple[str, ...]:
        """Returns the distinct items of a `multiple` slot's label, without those that are null or blank."""
        items_by_key: dict[str, str] = {}
        with prefix_errors(f'the label of the multiple slot "{slot}" must be a list of values'):
            items = convert_to_type(label if isinstance(label, list) else [label], _Items)
        for item in items:
            if item is not None and (value := self._canonicalize_label(slot, item)):
                items_by_key.setdefault(normalize_value(value), value)
        if DONTCARE in items_by_key and len(items_by_key) > 1:
            raise InputError(f'the list for "{slot}" has both "{DONTCARE}" and values. Keep one or the other.')
        return tuple(items_by_key.values())

    def _parse_inform(self, turn: Turn, slot: str, label: Scalar | list[Any]) -> str:
        """Returns the canonical value, or "" for a `multiple` slot, whose edits follow from its states."""
        if slot in self._lookup.multiple_slots:
            return ""
        if isinstance(label, list):
            raise InputError(f'"informs" has a list for "{slot}", but the slot holds one value.')
        return self._lookup.canonicalize_value(slot, label, turn.local_time)

    def _canonicalize_label(self, slot: str, label: Scalar) -> str:
        if self._canonicalize_clock_label and slot in self._lookup.clock_slots:
            return self._canonicalize_clock_label(slot, format_scalar(label))
        return self._lookup.canonicalize_value(slot, label)

    def _build_span(self, user: Scalar | None, span: _Span) -> Span:
        start, end, length = int(span.start), int(span.end), 0 if user is None else len(format_scalar(user))
        if not 0 <= start < end <= length:
            raise InputError(
                f'the span of "{span.slot}" runs from {start} to {end}, and "user" has {length} characters. '
                "Offsets count characters from 0, and the end is exclusive."
            )
        return Span(self._lookup.slots.resolve_name(span.slot, "spans"), start, end)

    def _build_act(self, act: _Act) -> Act:
        return self._lookup.build_act(act.act, act.slot, act.value, act.score)

    def _parse_items[T, U](self, parse: Callable[[T], U], items: Iterable[T]) -> tuple[U, ...]:
        """Returns `parse(item)` for each valid item, and reports the others."""
        results = []
        for item in items:
            try:
                results.append(parse(item))
            except InputError as error:
                self._report_error(str(error))
        return tuple(results)

    def _report_missing_field(self, message: str) -> None:
        if not self._has_invalid_field:
            self._report_error(message)

    def _report_error(self, message: str) -> None:
        self._on_error(f"{self._location}, turn {self._turn_number}" if self._turn_number else self._location, message)


def _validate_field(cls: type, field: tuple[str, Any]) -> tuple[str, Any]:
    convert_to_type(dict([field]), cls)
    return field


def _parse_candidates(slot: str, values: list[Scalar | None]) -> tuple[str, ...]:
    return tuple(text for value in values if value is not None and (text := format_scalar(value).strip()))


def _build_hypothesis(hypothesis: _Hypothesis) -> Hypothesis:
    return Hypothesis(format_scalar(hypothesis.text), 1.0 if hypothesis.score is None else hypothesis.score)
