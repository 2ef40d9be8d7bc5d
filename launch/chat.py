"""Tracks what you type, and shows the state and its confidence after each line. Input may be piped.

python -m launch.chat --model=runs/quickstart/model
"""

import contextlib
import csv
import re
import sys
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from absl import flags
from msgspec.structs import replace

from data_pipeline.name_lookup import SchemaLookup
from gsat_jax.canonicalization import ValueCanonicalizer
from gsat_jax.dialogue import Act, Turn, format_local_time, validate_text
from gsat_jax.errors import InputError, format_suggestion, prefix_errors, truncate_name
from gsat_jax.schema import Slot
from gsat_jax.state import Change, State, Value, list_items
from gsat_jax.tracker import Tracker
from launch.common.command import cache_all_compilations, run_command
from launch.common.input_flags import define_model_flags

_COMMAND_HELP = """\
TEXT                          what the user says; write // for a slash at the start
/system TEXT                  what the system says before the next turn
/act NAME [SLOT[=VALUE]]      one of the system's acts before the next turn: /act confirm food=thai
/user-act NAME [SLOT[=VALUE]] one of the user's acts in the next turn, for a model that reads them
/domains [A, B]               the active domains from now on; all, if none is named
/now [TIME]                   fix the local time, as in /now 2027-03-15T10:20; without TIME, use the clock
/set SLOT=VALUE, /clear SLOT  change the state, as an application would; a multiple slot takes A, B, "C, D"
/undo, /reset                 undo the last line; return to the initial state
/schema, /help, /quit"""

_MIN_ALTERNATIVE_SCORE = 0.1  # values with a lower score are not shown
_MAX_LISTED_VALUES = 8

OPTIONS = flags.FlagValues()
define_model_flags(OPTIONS)


class _HistoryEntry(NamedTuple):
    """The state, and the inputs of the next turn that have been entered so far."""

    state: State
    next_turn: Turn


class Conversation:
    """Runs chat commands, and keeps their history for `/undo`."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._lookup = SchemaLookup(tracker.schema)
        self._canonicalizer = ValueCanonicalizer(tracker.schema) if tracker.schema else None
        self._history = [_HistoryEntry(tracker.start(), Turn())]
        self._commands: dict[str, Callable[[str], list[str]]] = {
            "/system": lambda text: self._update_next_turn(system=text),
            "/act": lambda text: self._add_act("system_acts", text),
            "/user-act": lambda text: self._add_act("user_acts", text),
            "/domains": self._set_domains,
            "/now": lambda text: self._update_next_turn(now=format_local_time(text) if text else None),
            "/set": self._set_slot,
            "/clear": lambda slot: self._push_state(
                self._current.state.clear(self._lookup.slots.resolve_name(slot, "/clear"))
            ),
            "/undo": self._undo_line,
            "/reset": lambda _: self._push_state(tracker.start(), Turn(now=self._current.next_turn.now)),
            "/schema": self._format_schema,
            "/help": lambda _: _COMMAND_HELP.splitlines(),
        }

    def handle_line(self, line: str) -> list[str]:
        """Runs the command or the user utterance in `line`, and returns the lines to print."""
        if not line:
            return []
        if not line.startswith("/") or line.startswith("//"):
            state, next_turn = self._current
            state = self._tracker.step(state, replace(next_turn, user=line.removeprefix("/"), now=self._get_now()))
            return self._push_state(state, Turn(domains=next_turn.domains, now=next_turn.now)) + _format_changes(state)
        name, _, argument = line.partition(" ")
        if name not in self._commands:
            raise InputError(f"there is no command {name}. {format_suggestion(name, self._commands)}")
        return self._commands[name](argument.strip())

    @property
    def _current(self) -> _HistoryEntry:
        return self._history[-1]

    def _get_now(self) -> str:
        """Returns the time that `/now` fixed, or else the clock's local time."""
        return self._current.next_turn.now or format_local_time(datetime.now())

    def _push_state(self, state: State, next_turn: Turn | None = None) -> list[str]:
        self._history.append(_HistoryEntry(state, next_turn or self._current.next_turn))
        return _format_state(state)

    def _update_next_turn(self, **fields: object) -> list[str]:
        self._history.append(_HistoryEntry(self._current.state, replace(self._current.next_turn, **fields)))
        return []

    def _undo_line(self, _: str) -> list[str]:
        if len(self._history) == 1:
            return ["  there is nothing to undo"]
        self._history.pop()
        has_pending_inputs = replace(self._current.next_turn, domains=None, now=None) != Turn()
        note = ["  (earlier /system and /act lines still stand)"] if has_pending_inputs else []
        return _format_state(self._current.state) + note

    def _set_domains(self, text: str) -> list[str]:
        names = [self._lookup.domains.resolve_name(name, "/domains") for name in text.split(",") if name.strip()]
        return self._update_next_turn(domains=tuple(names) or None)

    def _set_slot(self, text: str) -> list[str]:
        name, _, value = text.partition("=")
        if not value.strip():
            raise InputError("write /set SLOT=VALUE.")
        slot = self._lookup.slots.resolve_name(name.strip(), "/set")
        validate_text("a value", value)
        if not (self._tracker.schema and self._tracker.schema.slots[slot].multiple):
            return self._push_state(self._current.state.set(slot, self._canonicalize_value(slot, value)))
        [items] = csv.reader([" ".join(value.split())], skipinitialspace=True)
        values = [self._canonicalize_value(slot, item) for item in items if item.strip()]
        return self._push_state(self._current.state.set(slot, values))

    def _canonicalize_value(self, slot: str, text: str) -> str:
        """Returns the canonical form of `text`. Raises `InputError` if `slot` does not allow it."""
        if not (self._canonicalizer and self._tracker.schema):
            return text.strip()
        if value := self._canonicalizer(slot, text, datetime.fromisoformat(self._get_now())):
            return value
        allowed = _describe_slot(self._tracker.schema.slots[slot])
        raise InputError(f'the slot "{slot}" does not allow "{truncate_name(text.strip())}". It takes: {allowed}.')

    def _add_act(self, field: str, text: str) -> list[str]:
        """Adds an act to `field` of the next turn. A slot outside the schema is valid, so it only gets a note."""
        name, _, argument = text.partition(" ")
        slot, _, value = (part.strip() for part in argument.partition("="))
        if not name.replace("-", "_").isidentifier():
            raise InputError("write an act as NAME [SLOT[=VALUE]], such as: request area, or: confirm food=thai.")
        self._update_next_turn(
            **{field: (*getattr(self._current.next_turn, field), Act(name, slot or None, value or None))}
        )
        schema = self._tracker.schema
        if slot and schema and slot not in (known_names := [*schema.slots, *schema.request_names]):
            return [f'  note: "{slot}" is not in the schema. {format_suggestion(slot, known_names)}']
        return []

    def _format_schema(self, _: str) -> list[str]:
        if not (schema := self._tracker.schema):
            return ["  there is no schema: any slot that an act names is tracked"]
        lines = [f"  {name}: {_describe_slot(slot)}" for name, slot in schema.slots.items()]
        return [*lines, f"  requestable: {', '.join(schema.request_names) or 'nothing'}"]


def main() -> None:
    cache_all_compilations()
    conversation = Conversation(Tracker.load(OPTIONS.model, OPTIONS.schema))
    (_run_interactively if sys.stdin.isatty() else _run_script)(conversation)


def _describe_slot(slot: Slot) -> str:
    """Returns the first listed values of `slot`, and its type and restrictions."""
    parts = list(slot.values[:_MAX_LISTED_VALUES])
    if not slot.closed:
        parts.append("anything said" if slot.type == "string" else f"any {slot.type}")
    elif (omitted_count := len(slot.values) - _MAX_LISTED_VALUES) > 0:
        parts.append(f"and {omitted_count:,} more")
    restrictions = {"minimum": slot.minimum, "maximum": slot.maximum, "pattern": slot.pattern}
    parts += [f"{name} {restriction}" for name, restriction in restrictions.items() if restriction is not None]
    return ", ".join(parts) + (" (multiple)" if slot.multiple else "")


def _format_value(value: Value) -> str:
    return value if isinstance(value, str) else f"[{', '.join(value)}]"


def _format_changes(state: State) -> list[str]:
    """Returns a line for the last turn's changes, if there are any, and one for each unmatched value."""
    changes = "; ".join(map(_format_change, sorted(state.changes, key=lambda change: change.slot)))
    unmatched = [f'  unmatched: {slot} does not allow "{text}"' for slot, text in state.unmatched.items()]
    return ([f"  changes: {changes}"] if changes else []) + unmatched


def _format_change(change: Change) -> str:
    if change.value == change.previous:
        return f"restated {change.slot}"
    previous = f" (was {_format_value(change.previous)})" if change.previous else ""
    return f"{'set' if change.value else 'cleared'} {change.slot}{previous}"


def _format_state(state: State) -> list[str]:
    """Returns a line for each slot that has a value or a likely alternative, and one for the requests."""
    rows = {}
    for slot in {**state.values, **state.scores}:
        scores, value = state.scores.get(slot, {}), state.values.get(slot)
        alternatives = [
            f"{other} {score:.0%}"
            for other, score in scores.items()
            if other not in list_items(value) and score >= _MIN_ALTERNATIVE_SCORE
        ]
        if value or alternatives:
            percentages = ", ".join(f"{scores.get(item, 1.0):.0%}" for item in list_items(value))
            current_text = f"{_format_value(value)}  {percentages}" if value else "unset"
            rows[slot] = current_text + (f"  (or {', '.join(alternatives)})" if alternatives else "")
    width = max(map(len, rows), default=0)
    lines = [f"  {slot:{width}} = {text}" for slot, text in rows.items()] or ["  no slot is set"]
    return lines + ([f"  asks for {', '.join(state.requests)}"] if state.requests else [])


def _run_interactively(conversation: Conversation) -> None:
    """Reads lines from a terminal. An invalid line prints an error, and the conversation continues."""
    with contextlib.suppress(ImportError):  # Windows has no readline
        import readline  # noqa: F401 (importing it gives `input` editing and a history)
    print("Type what the user says. /help lists the commands, and Ctrl-D ends.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while (line := input("user> ").strip()) != "/quit":
            try:
                _print_lines(conversation.handle_line(line))
            except InputError as error:
                print(f"error: {error}", file=sys.stderr)


def _run_script(conversation: Conversation) -> None:
    """Reads piped lines and echoes them, so that the output is a transcript. An invalid line ends the run."""
    for line_number, raw_line in enumerate(sys.stdin.buffer, 1):
        with prefix_errors(f"stdin, line {line_number}"):
            try:
                line = raw_line.decode("utf-8-sig").strip()
            except UnicodeDecodeError:
                raise InputError("it is not UTF-8. Save the file as UTF-8.") from None
            if line == "/quit":
                return
            if line:
                _print_lines([f"user> {line}", *conversation.handle_line(line)])


def _print_lines(lines: list[str]) -> None:
    for line in lines:
        print(_escape_control_characters(line), flush=True)


def _escape_control_characters(text: str) -> str:
    """Returns `text` with control characters escaped, so that it cannot contain terminal escape sequences."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


if __name__ == "__main__":
    run_command(main, OPTIONS, f"{__doc__}\n{_COMMAND_HELP}")
