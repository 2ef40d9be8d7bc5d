"""Maps the columns of a sheet to slots: infers a schema from them, or matches them to a given one."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from data_pipeline.importers.cell_values import detect_conventions, detect_type
from data_pipeline.importers.csv_rows import Sheet
from data_pipeline.importers.value_location import is_placeholder
from data_pipeline.validation.findings import Findings, format_list
from gsat_jax.errors import InputError, find_nearest_name
from gsat_jax.schema import MAX_NAME_CHARACTERS, Schema, Slot, SlotType
from gsat_jax.text.normalization import DONTCARE, normalize_name, normalize_value

CLEAR_MARKER = "[clear]"
MAX_COUNTED_VALUES = 10_000
"""The distinct values of one column that schema inference counts."""

_METADATA_HEADERS = ("id", "messageid", "index", "row", "#", "note", "notes", "comment", "comments", "remarks")
_UNCHECKED_CELLS = ("FALSE", "FALSCH", "FAUX", "FALSO", "ONWAAR")
_MIN_CONVERSATIONS_PER_LISTED_VALUE = 3  # a rarer value may be personal data, which must stay out of a model's schema
_MIN_TYPO_SIMILARITY_PERCENT = 75


def infer_schema(sheet: Sheet) -> Schema:
    """Returns a slot for each column with a value: typed if all of its cells have one type's format, or else open."""
    types: dict[str, set[SlotType]] = defaultdict(set)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    spellings: dict[tuple[str, str], str] = {}
    label_headers, constant_headers = set[str](), set[str]()
    for rows in sheet.read_conversations():
        user_text = normalize_value(" ".join(row.text for row in rows if row.is_user))
        for header in sheet.other_headers:
            column = [row.cells.get(header) for row in rows if row.is_user]
            if column and (not column[0] or len(set(column)) > 1 or normalize_value(column[0]) in user_text):
                label_headers.add(header)
            elif sum(header in row.cells for row in rows) > 1:
                constant_headers.add(header)
        cells = {
            (header, normalize_value(cell)): cell
            for row in rows[::-1]
            if row.is_user
            for header, cell in row.cells.items()
        }
        for (header, key), cell in cells.items():
            if key not in (DONTCARE, normalize_value(CLEAR_MARKER)) and not is_placeholder(cell, Slot()):
                types[header].add(detect_type(cell))
                if key in counts[header] or (
                    len(counts[header]) < MAX_COUNTED_VALUES and len(cell) <= MAX_NAME_CHARACTERS
                ):
                    counts[header][key] += 1
                    spellings.setdefault((header, key), cell)
    slots = {}
    for header in sheet.other_headers:
        is_constant = header in constant_headers - label_headers  # it describes the conversation, like a channel
        if header in types and not is_constant and normalize_name(header) not in _METADATA_HEADERS:
            found = {"number" if each == "integer" and "number" in types[header] else each for each in types[header]}
            if len(found) == 1 and found != {"string"}:
                slots[header] = Slot(type=found.pop())
            else:
                keys = sorted(
                    key for key, count in counts[header].items() if count >= _MIN_CONVERSATIONS_PER_LISTED_VALUE
                )
                slots[header] = Slot(tuple(spellings[header, key] for key in keys), open=bool(keys))
    if not slots:
        raise InputError("no user row has a slot value. Add a column for each slot, and fill it in the user's rows.")
    return Schema(slots)


def match_columns(sheet: Sheet, schema: Schema, skipped: Findings) -> dict[str, str]:
    """Returns the slot of each header that names one, in the schema's order."""
    slots_by_key = {normalize_name(slot): slot for slot in schema.slots}
    matches = {header: slots_by_key.get(normalize_name(header)) for header in sheet.other_headers}
    missing = [slot for slot in schema.slots if slot not in matches.values()]
    for header in (header for header, slot in matches.items() if slot is None):
        location = f'{sheet.path}, column "{header}"'
        is_metadata = normalize_name(header) in _METADATA_HEADERS
        if not is_metadata and (nearest := find_nearest_name(header, missing, _MIN_TYPO_SIMILARITY_PERCENT)):
            raise InputError(f'{location}: it is not a slot of the schema. Did you mean "{nearest}"?')
        skipped.add_finding(location, "the column is not a slot of the schema.")
    if len(missing) == len(schema.slots):
        raise InputError(f"{sheet.path}: no column is a slot of the schema. Its slots are {format_list(missing)}.")
    headers = {slot: header for header, slot in matches.items()}
    return {headers[slot]: slot for slot in schema.slots if slot in headers}


def validate_checkboxes(sheet: Sheet, schema: Schema, slots_by_header: Mapping[str, str]) -> None:
    """Raises `InputError` for a boolean column of checkboxes, which are saved as FALSE if nobody has touched them."""
    headers = [header for header, slot in slots_by_header.items() if schema.slots[slot].type == "boolean"]
    first_row_numbers: dict[str, int] = {}
    for rows in sheet.read_conversations() if headers else ():
        user_rows = [row for row in rows if row.is_user]
        headers = [header for header in headers if all(header in row.cells for row in user_rows)]
        for header in headers if len(user_rows) > 1 else ():
            if user_rows[0].cells[header] in _UNCHECKED_CELLS:
                first_row_numbers.setdefault(header, user_rows[0].number)
    if header := next((header for header in headers if header in first_row_numbers), ""):
        raise InputError(
            f"{sheet.format_location(first_row_numbers[header], header)}: the column is filled in every user row, as "
            'checkboxes are, so FALSE may mean unset. Empty those cells, or write "no" where the user declines.'
        )


def collect_conventions(sheet: Sheet, schema: Schema, slots_by_header: Mapping[str, str]) -> set[str]:
    """Returns the union of `detect_conventions` over the typed cells and the timestamps."""
    types = ("integer", "number", "date", "time")
    headers = [header for header, slot in slots_by_header.items() if schema.slots[slot].type in types]
    rows = (row for rows in sheet.read_conversations() for row in rows)
    cells = (cell for row in rows for cell in (row.timestamp, *map(row.cells.get, headers)) if cell)
    return {convention for cell in cells for convention in detect_conventions(cell)}
