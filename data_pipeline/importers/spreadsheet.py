"""Imports a CSV file that has a row for each message, and a column for each slot.

A filled slot cell sets the slot. An empty cell keeps the slot in a sheet of changes, and clears it in a sheet of whole
states. The two are told apart by repetitions: only a sheet of whole states repeats a value that the user did not say.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import regex
from etils import epath
from msgspec.structs import replace

from data_pipeline.dialogue_json import MAX_SPELLINGS
from data_pipeline.importers.cell_values import CellParser
from data_pipeline.importers.csv_columns import (
    CLEAR_MARKER,
    MAX_COUNTED_VALUES,
    collect_conventions,
    infer_schema,
    match_columns,
    validate_checkboxes,
)
from data_pipeline.importers.csv_rows import Row, Sheet
from data_pipeline.importers.result import ImportResult, create_findings
from data_pipeline.importers.value_location import PLACEHOLDER_NOW, build_labels, is_placeholder
from data_pipeline.validation.findings import Findings, format_count, format_list
from gsat_jax.dialogue import Dialogue, Labels, Turn
from gsat_jax.errors import InputError, prefix_errors
from gsat_jax.schema import Schema, iterate_phrases
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.value_matching import ValueMatcher

_ITEM_SEPARATOR = regex.compile(r"[;|\n]|(?<!\d),|,(?!\d)")

_Items = tuple[str | None, ...]
"""A cell's canonical values: none for `CLEAR_MARKER`, and None for a relative date or time that cannot be resolved."""


class _UserRow(NamedTuple):
    """A parsed row.

    Attributes:
        replaced: The slots whose cell starts with `CLEAR_MARKER`.
        repeated: The slots that have the previous user row's value, although the user does not say it.
        emptied: The slots that have a value in the previous user row, and an empty cell in this one.
    """

    number: int
    turn: Turn
    values: dict[str, _Items]
    replaced: set[str]
    repeated: set[str]
    emptied: set[str]


def import_dialogues(path: epath.Path, schema: Schema | None, now: str | None) -> ImportResult:
    """Returns the dialogues in the CSV file `path`. Iterating them raises an `InputError` that lists invalid cells."""
    errors, skipped, notes = create_findings(), create_findings(), []
    sheet = Sheet(path, errors, skipped)
    _raise_errors(errors)
    if schema is None:
        with prefix_errors(path):
            schema = infer_schema(sheet)
        notes.append(
            f"The inferred slots are {format_list(schema.slots)}. To change them, pass an edited copy as --schema."
        )
    slots_by_header = match_columns(sheet, schema, skipped)
    if missing := [slot for slot in schema.slots if slot not in slots_by_header.values()]:
        notes.append(f"The sheet has no column for {format_list(missing)}, so no turn sets them.")
    cell_parser = CellParser(schema, collect_conventions(sheet, schema, slots_by_header))
    builder = _DialogueBuilder(sheet, schema, slots_by_header, cell_parser, now, errors, skipped)
    validate_checkboxes(sheet, schema, slots_by_header)
    counts: Counter[str] = Counter()
    labelled_values: dict[tuple[str, str, str], None] = {}
    for rows in sheet.read_conversations():
        for row in builder.parse_rows(rows):
            counts.update(filled=len(row.values), repeated=len(row.repeated), emptied=len(row.emptied))
            if len(labelled_values) < MAX_COUNTED_VALUES:
                labelled_values |= {
                    (slot, item, item): None for slot in row.values for item in row.values[slot] if item
                }
    _raise_errors(errors)
    if not counts["filled"]:
        raise InputError(f"{path}: no user row has a slot value. Put each value in the row of the user's message.")
    has_whole_states = counts["repeated"] >= max(counts["emptied"], 1)
    notes.append(
        "The sheet repeats earlier values, so each user row was read as the whole state."
        if has_whole_states
        else "Each user row was read as changes: an empty cell keeps the slot's value."
    )
    phrases = [*iterate_phrases({slot: schema.slots[slot] for slot in slots_by_header.values()}), *labelled_values]
    matcher = ValueMatcher(phrases, fuzzy=False)
    return ImportResult(schema, builder.build_dialogues(has_whole_states, matcher), skipped, tuple(notes))


@dataclasses.dataclass(frozen=True)
class _DialogueBuilder:
    sheet: Sheet
    schema: Schema
    slots_by_header: Mapping[str, str]
    cell_parser: CellParser
    default_now: str | None
    errors: Findings
    skipped: Findings

    def build_dialogues(self, has_whole_states: bool, matcher: ValueMatcher) -> Iterator[Dialogue]:
        """Yields each conversation. One with no slot cell is unscored if `matcher` finds a value in the user's text."""
        needs_now = any(slot.type == "date" for slot in self.schema.slots.values())
        for rows in self.sheet.read_conversations():
            self._report_system_cells(rows)
            if not (user_rows := list(self.parse_rows(rows))):
                self.skipped.add_finding(
                    self.sheet.format_location(rows[0].number), "the conversation has no user row."
                )
                continue
            turns = [row.turn for row in user_rows]
            turns = [replace(turn, now=PLACEHOLDER_NOW) if needs_now and not turn.now else turn for turn in turns]
            labels = tuple(self._build_labels(user_rows, has_whole_states))
            if not any(row.values for row in user_rows) and any(matcher.find_in_text(turn.user)[1] for turn in turns):
                message = (
                    "the conversation names a value and has no slot cell, so it is unscored. "
                    f"If it sets no slot, write {CLEAR_MARKER} in a cell."
                )
                self.skipped.add_finding(self.sheet.format_location(rows[0].number), message)
                labels = tuple(replace(each, scored=False) for each in labels)
            yield Dialogue(rows[0].conversation, tuple(turns), labels)
        _raise_errors(self.errors)

    def parse_rows(self, rows: list[Row]) -> Iterator[_UserRow]:
        """Yields each user row of one conversation, with the system rows before it as its `system`."""
        system_texts: list[str] = []
        previous_cells: dict[str, str] = {}
        previous_values: dict[str, _Items] = {}
        for row, now in zip(rows, self._parse_timestamps(rows), strict=True):
            if not row.is_user:
                system_texts.append(row.text)
                continue
            try:
                turn = Turn(row.text, " ".join(system_texts), now=now)
            except InputError as error:
                self.errors.add_finding(self.sheet.format_location(row.number), str(error))
                return
            cells = self._get_slot_cells(row)
            values, repeated = {}, set()
            for slot, cell in cells.items():
                previous = previous_values.get(slot, ())
                if previous and cell == previous_cells[slot] and normalize_value(cell) not in normalize_value(row.text):
                    values[slot] = previous  # "tomorrow" does not move at midnight
                else:
                    values[slot] = self._parse_cell(row.number, slot, cell, turn)
                if previous and _get_keys(values[slot]) == _get_keys(previous):
                    is_mentioned = any(self.cell_parser.is_mentioned(slot, item or cell, turn) for item in previous)
                    repeated.update([] if is_mentioned else [slot])
            replaced = {slot for slot, cell in cells.items() if cell.lower().startswith(CLEAR_MARKER)}
            emptied = {slot for slot, items in previous_values.items() if items and slot not in cells}
            yield _UserRow(row.number, turn, values, replaced, repeated, emptied)
            system_texts, previous_cells, previous_values = [], cells, values

    def _parse_timestamps(self, rows: list[Row]) -> list[str | None]:
        """Returns each row's `now`, and reports a conversation whose rows are out of order."""
        times, now = [], self.default_now
        for row in rows:
            try:
                now = self.cell_parser.parse_timestamp(row.timestamp) if row.timestamp else now
            except InputError as error:
                self.errors.add_finding(f"{self.sheet.format_location(row.number)}, timestamp", str(error))
            times.append(now)
        stamps = [time for time, row in zip(times, rows, strict=True) if time and row.timestamp]
        turn_numbers = [int(row.turn) for row in rows if row.turn.isdecimal()]
        if turn_numbers != sorted(turn_numbers) or (not turn_numbers and stamps[:1] > stamps[-1:]):
            message = "the conversation's turn numbers or timestamps decrease. Sort its rows, the earliest first."
            self.errors.add_finding(self.sheet.format_location(rows[0].number), message)
        return times

    def _get_slot_cells(self, row: Row) -> dict[str, str]:
        return {
            slot: cell
            for header, slot in self.slots_by_header.items()
            if (cell := row.cells.get(header)) and not is_placeholder(cell, self.schema.slots[slot])
        }

    def _parse_cell(self, row_number: int, slot: str, cell: str, turn: Turn) -> _Items:
        definition = self.schema.slots[slot]
        is_listed = definition.closed and self.cell_parser.locator.canonicalize(slot, cell)
        texts = map(str.strip, _ITEM_SEPARATOR.split(cell)) if definition.multiple and not is_listed else [cell]
        try:
            items = [
                self.cell_parser.parse_value(slot, text, turn)
                for text in texts
                if text.lower() not in ("", CLEAR_MARKER)
            ]
            if len(items) > MAX_SPELLINGS:
                raise InputError(f"the list has {len(items):,} items; the limit is {MAX_SPELLINGS:,}.")
            if DONTCARE in items and len(set(items)) > 1:
                raise InputError(f'the list has both "{DONTCARE}" and values. Keep one or the other.')
        except InputError as error:
            self.errors.add_finding(self.sheet.format_location(row_number, slot), str(error))
            return ()
        keys = _get_keys(tuple(items))
        return tuple(items[keys.index(key)] for key in dict.fromkeys(keys))

    def _build_labels(self, rows: list[_UserRow], has_whole_states: bool) -> Iterator[Labels]:
        state: dict[str, _Items] = {}
        unresolved_slots: set[str] = set()
        for row in rows:
            self._validate_row(row, state, has_whole_states)
            changes = {slot: items for slot, items in row.values.items() if slot not in row.repeated}
            changes |= dict.fromkeys(row.emptied if has_whole_states else (), ())
            for slot, items in changes.items():
                if self._depends_on_missing_now(slot, items, row.turn):
                    unresolved_slots.add(slot)
                    message = "the row has no timestamp, so turns with this relative value are unscored. Pass --now."
                    self.skipped.add_finding(self.sheet.format_location(row.number, slot), message)
                else:
                    unresolved_slots.discard(slot)
            pairs = [(slot, item) for slot, items in changes.items() for item in items if item]
            state = {slot: items for slot, items in (state | changes).items() if items}
            known = {slot: values for slot, items in state.items() if (values := tuple(filter(None, items)))}
            spans = self.cell_parser.locator.find_spans(row.turn, pairs)
            yield build_labels(self.schema, known, spans, is_scored=not unresolved_slots)

    def _depends_on_missing_now(self, slot: str, items: _Items, turn: Turn) -> bool:
        """Returns whether a tracker needs the real time of `turn`, which is unknown, to give `items`."""
        if None in items:
            return True
        if turn.now or not items:
            return False
        if self.schema.slots[slot].type != "date":
            return self.cell_parser.locator.is_relative(slot, turn.user)
        find_ranges = self.cell_parser.locator.find_ranges
        dates = (item for item in items if item and item != DONTCARE)
        return not all(find_ranges(slot, date, turn.user) or find_ranges(slot, date, turn.system) for date in dates)

    def _validate_row(self, row: _UserRow, state: Mapping[str, _Items], has_whole_states: bool) -> None:
        """Reports each cell whose meaning differs between changes and whole states, unless row and sheet agree."""
        for slot in sorted(row.emptied) if bool(row.repeated) != has_whole_states else ():
            fix = "repeat its value" if has_whole_states else f"empty the unchanged {format_list(sorted(row.repeated))}"
            message = (
                "the cell is empty, and the sheet repeats earlier values only in some rows, so it may keep or clear "
                f"the slot. To keep it, {fix} in this row. To clear it, write {CLEAR_MARKER}."
            )
            self.errors.add_finding(self.sheet.format_location(row.number, slot), message)
        for slot, items in () if has_whole_states else row.values.items():
            previous = [item for item in state.get(slot, ()) if item and item != DONTCARE]
            if (
                self.schema.slots[slot].multiple
                and slot not in row.replaced
                and DONTCARE not in items
                and set(_get_keys(items)).isdisjoint(map(normalize_value, previous))
                and not all(self.cell_parser.is_mentioned(slot, item, row.turn) for item in previous)
            ):
                message = (
                    "the cell has none of the earlier items, so it may add to the list or replace it. Repeat them to "
                    f'add, or start the cell with "{CLEAR_MARKER}," to replace.'
                )
                self.errors.add_finding(self.sheet.format_location(row.number, slot), message)

    def _report_system_cells(self, rows: list[Row]) -> None:
        """Reports the slot cells of system rows that repeat no user row's. One that the user just said is an error."""
        user_cells: dict[str, str] = {}
        user_text = ""
        for row in rows:
            if row.is_user:
                user_cells, user_text = user_cells | self._get_slot_cells(row), row.text
                continue
            for slot, cell in self._get_slot_cells(row).items():
                if normalize_value(cell) != normalize_value(user_cells.get(slot, "")):
                    value = self.cell_parser.locator.canonicalize(slot, cell)
                    is_misplaced = value and self.cell_parser.locator.find_ranges(slot, value, user_text)
                    message = "only user rows set slots. Put the value in the row in which the user says or accepts it."
                    findings = self.errors if is_misplaced else self.skipped
                    findings.add_finding(self.sheet.format_location(row.number, slot), message)


def _get_keys(items: _Items) -> list[str]:
    return [normalize_value(item or "") for item in items]


def _raise_errors(errors: Findings) -> None:
    if errors:
        summary = f"the sheet has {format_count(len(errors), 'error')}, so nothing was written."
        raise InputError("\n".join([summary, *errors.format_lines("error")]))
