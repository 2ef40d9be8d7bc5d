"""Reads the tool calls of a conversation as the values of a schema's slots."""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime, time
from typing import Any, NamedTuple

from data_pipeline.dialogue_json import MAX_SPELLINGS
from data_pipeline.importers.value_location import ValueLocator, is_placeholder
from gsat_jax.dialogue import MAX_CHARACTERS, Turn, get_domain
from gsat_jax.errors import truncate_name
from gsat_jax.json_schema import Argument, Path
from gsat_jax.schema import Schema, Slot, get_argument
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.tokenization import format_scalar

_UNSET_ARGUMENTS = ("", "unknown", "unspecified", "not specified", "not provided")
_MAX_LOGGED_STRINGS, _MAX_LOGGED_STRING_LENGTH = 100_000, 60
_CACHE_SIZE = 2**10

Items = tuple[str, ...]
"""A slot's canonical values: none if it is unset, and at most one unless it is `multiple`."""


class ToolCall(NamedTuple):
    """`arguments` is None if the log does not have a JSON object."""

    name: str
    arguments: dict[str, Any] | None


@dataclasses.dataclass
class CallSummary:
    """The names of a log's calls, and the first `_MAX_LOGGED_STRINGS` short strings in their arguments, with paths."""

    names: set[str] = dataclasses.field(default_factory=set)
    strings: dict[tuple[Path, str], None] = dataclasses.field(default_factory=dict)

    def add_call(self, call: ToolCall) -> None:
        """Adds the name and the strings of `call`."""
        self.names.add(call.name)
        pending: list[tuple[Path, Any]] = [((), call.arguments)]
        while pending and len(self.strings) < _MAX_LOGGED_STRINGS:
            path, value = pending.pop()
            if isinstance(value, dict):
                pending += [((*path, key), item) for key, item in value.items()]
            elif isinstance(value, list):
                pending += [(path, item) for item in value]
            elif isinstance(value, str) and 0 < len(value.strip()) <= _MAX_LOGGED_STRING_LENGTH:
                self.strings[path, value.strip()] = None


class LoggedTurn(NamedTuple):
    """A turn, and the calls before the next turn. Those of one group are parallel: no tool result separates them."""

    turn: Turn
    call_groups: list[list[ToolCall]]


class CallState(NamedTuple):
    """The state that a call gives its tool's slots. With an `error`, that state is incomplete."""

    turn_index: int
    values: dict[str, Items]
    error: str | None

    @property
    def domain(self) -> str | None:
        """The domain of the tool's slots, if they have one."""
        return next(filter(None, map(get_domain, self.values)), None)


class CallReader:
    """Converts calls to slot values.

    Attributes:
        matches_by_arguments: Whether any function's arguments set the slots of the same names.
    """

    def __init__(self, schema: Schema, locator: ValueLocator, summary: CallSummary) -> None:
        self._schema, self._locator, self._tool_names = schema, locator, set(schema.tool_names)
        # A JSON Schema's title need not be the name of the tool, and a schema without tools has no name.
        self.matches_by_arguments = not schema.domains and self._tool_names.isdisjoint(summary.names)
        self._get_paths = functools.lru_cache(_CACHE_SIZE)(schema.get_argument_paths)
        self._constant_paths = {default.path for tool in schema.tools for default in tool.defaults}

    def read_calls(self, logged_turns: Sequence[LoggedTurn], warnings: list[str]) -> Iterator[CallState]:
        """Yields each tool's last call in each turn. An earlier one was retried, unless the user said its values."""
        slots_by_tool: dict[str, dict[str, Items]] = defaultdict(dict)
        for turn_index, (turn, groups) in enumerate(logged_turns):
            calls: dict[str, CallState] = {}
            for group in groups:
                parallel_calls: dict[str, CallState] = {}
                for name, arguments in group:
                    if (paths := self._match_call(name, arguments, warnings)) is None:
                        continue
                    values, error = self._read_arguments(paths, arguments, turn.local_time)
                    if self.matches_by_arguments:  # several functions may share the slots, and each clears its own
                        values = slots_by_tool[name] | {slot: items for slot, items in values.items() if items}
                        slots_by_tool[name] = dict.fromkeys(values, ())
                    if (other := parallel_calls.get(name)) and (other.values != values or other.error):
                        error = f'"{name}" is called several times in parallel, and a state holds one call.'
                    elif (other := calls.get(name)) and self._replaces_user_value(other, values, turn):
                        error = f'"{name}" is called for several of the user\'s values, and a state holds one call.'
                    parallel_calls[name] = CallState(turn_index, values, error)
                calls |= parallel_calls
            yield from calls.values()

    def _replaces_user_value(self, earlier_call: CallState, values: Mapping[str, Items], turn: Turn) -> bool:
        """Returns whether `values` lack a value of `earlier_call` that the user says in `turn`."""
        return any(
            self._locator.find_ranges(slot, value, turn.user, turn.local_time)
            for slot, value in list_pairs(earlier_call.values)
            if normalize_value(value) not in map(normalize_value, values.get(slot, ()))
        )

    def _match_call(self, name: str, arguments: dict[str, Any] | None, warnings: list[str]) -> dict[str, Path] | None:
        """Returns the path of each slot of the tool `name`, or None if its call gives no state."""
        quoted_name, paths = f'"{truncate_name(name)}"', self._get_paths(name)
        is_known = name in self._tool_names
        if self.matches_by_arguments:
            is_known = arguments is None or any(get_argument(arguments, path) is not None for path in paths.values())
        if not is_known:
            warnings.append(f"the call of {quoted_name} is ignored: the schema does not have that tool.")
            return None
        if arguments is None:
            warnings.append(f"the call of {quoted_name} is ignored: its arguments are not a JSON object.")
            return None
        for path in _find_unknown_paths(arguments, {*paths.values()}):
            if path not in self._constant_paths:
                key = truncate_name(".".join(path))
                warnings.append(f'the argument "{key}" of {quoted_name} is ignored: it is not a slot.')
        return paths

    def _read_arguments(
        self, paths: Mapping[str, Path], arguments: Any, now: datetime | None
    ) -> tuple[dict[str, Items], str | None]:
        """Returns the values of the slots in `paths`, without those that a slot rejects, and an error about these."""
        values, error = {}, None
        for slot, path in paths.items():
            definition, raw_value = self._schema.slots[slot], get_argument(arguments, path)
            raw_items = raw_value if isinstance(raw_value, list) else [raw_value]
            raw_items = [item for item in raw_items if not _is_unset(item, definition)]
            items = [self._canonicalize_argument(slot, item, now) for item in raw_items[: MAX_SPELLINGS + 1]]
            distinct_items = tuple({normalize_value(item): item for item in items if item is not None}.values())
            max_count = MAX_SPELLINGS if definition.multiple and DONTCARE not in items else 1
            if None in items or len(distinct_items) > max_count or len(items) > MAX_SPELLINGS:
                error = f'the call has a value that the slot "{slot}" does not allow.'
            else:
                values[slot] = distinct_items
        return values, error

    def _canonicalize_argument(self, slot: str, value: Any, now: datetime | None) -> str | None:
        """The inverse of `Schema.to_arguments`, for one JSON value. Returns None if `slot` does not allow it."""
        definition = self._schema.slots[slot]
        if not isinstance(value, str | int | float) or len(text := format_scalar(value).strip()) > MAX_CHARACTERS:
            return None
        with contextlib.suppress(ValueError):
            if (definition.argument or Argument()).format == "date-time":
                moment = datetime.fromisoformat(text)
                text = moment.date().isoformat() if definition.type == "date" else moment.strftime("%H:%M")
            elif definition.type == "time" and ":" in text:
                text = time.fromisoformat(text).strftime("%H:%M")
        return self._locator.canonicalize(slot, text, now)


def list_pairs(state: Mapping[str, Items]) -> list[tuple[str, str]]:
    """Returns each pair of slot and value in `state`."""
    return [(slot, value) for slot, items in state.items() for value in items]


def _is_unset(value: Any, slot: Slot) -> bool:
    """Returns whether `value` is null, or a text that an LLM writes for a required argument that it does not know."""
    return value is None or is_placeholder(str(value).strip(), slot, _UNSET_ARGUMENTS)


def _find_unknown_paths(arguments: Mapping[str, Any], paths: Collection[Path], prefix: Path = ()) -> Iterator[Path]:
    """Yields the path of each non-null value in `arguments` that is not at one of `paths`."""
    for key, value in arguments.items():
        if (path := (*prefix, key)) in paths or value is None:
            continue
        if isinstance(value, dict) and any(known[: len(path)] == path for known in paths):
            yield from _find_unknown_paths(value, paths, path)
        else:
            yield path
