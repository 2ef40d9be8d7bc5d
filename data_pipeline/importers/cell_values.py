"""Parses spreadsheet cells, whose numbers, dates and times are formatted for a locale that the file does not name."""

import contextlib
import decimal
import functools
from collections.abc import Sequence
from datetime import datetime

import regex

from data_pipeline.importers.csv_rows import SCIENTIFIC_NOTATION, validate_cell
from data_pipeline.importers.value_location import ValueLocator
from data_pipeline.validation.findings import format_list
from gsat_jax.dialogue import Turn, format_local_time, validate_text
from gsat_jax.errors import InputError, format_suggestion, truncate_name
from gsat_jax.schema import Schema, SlotType
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.tokenization import fold_text
from gsat_jax.text.value_lexicon import format_decimal
from gsat_jax.text.value_types import ValueParser, is_canonical

_NUMBER = regex.compile(r"(?<sign>[-−(]?)\+?(?<digits>[0-9]*(?:[.,][0-9]+)*)(?<suffix>[-)]?)", regex.ASCII)
_NUMBER_DECORATION = regex.compile(r"\p{Sc}\s*|\s*[\p{Sc}%]|(?<=\d)[\s'’](?=\d{3}\b)")
_WHOLE_NUMBER = regex.compile(r"([0-9]+)(?:[.,]0+)?")
_GROUPED_DIGITS = regex.compile(r"[1-9][0-9]{0,2}(?:([.,])[0-9]{2,3}(?=\1))*[.,][0-9]{3}")
_TIME = r"(?<hour>[0-9]{1,2}):(?<minute>[0-5][0-9])(?::[0-5][0-9](?:\.[0-9]+)?)?\s*(?<meridiem>[AaPp]\.?[Mm]\.?)?"
_CLOCK_TIME = regex.compile(_TIME)
_NUMERIC_DATE = regex.compile(r"([0-9]{1,2})([-/.])([0-9]{1,2})\2(?:[0-9]{2}){1,2}(?![0-9])")
_MONTH = "(?:Jan|Feb|M[aä]r|Mrz|Apr|Ma[iy]|Jun|Jul|Aug|Sep|O[ck]t|Nov|De[cz])"
_AUTOMATIC_DATE = regex.compile(rf"[0-9]{{1,2}}(?:-|\. ){_MONTH}|{_MONTH}-[0-9]{{2}}")  # Excel's 4-Mar for 3-4
_YEAR = regex.compile(r"\b[12][0-9]{3}\b")
_TIMESTAMP = regex.compile(rf"(?<date>.+?)(?:(?:[\s,]+|T)(?<time>{_TIME}))?")
_BOOLEANS = dict.fromkeys(["true", "wahr", "vrai", "vero", "verdadero", "verdadeiro", "waar", "yes", "y"], "true")
_BOOLEANS |= dict.fromkeys(["false", "falsch", "faux", "falso", "onwaar", "no", "n"], "false")
_MAX_INFERRED_DIGITS = 6  # a longer run of digits is an identifier or a phone number
_TWO_DIGIT_YEAR_REFERENCE = datetime(2030, 1, 1)


def detect_conventions(cell: str) -> set[str]:
    """Returns the formatting conventions that `cell` proves, such as "day first" for 16/03/2027."""
    if date := _NUMERIC_DATE.match(cell):
        return {"day first"} if int(date[1]) > 12 else {"month first"} if int(date[3]) > 12 else set()
    if time := _CLOCK_TIME.fullmatch(cell):
        return {"24-hour"} if int(time["hour"]) > 12 else set()
    readings = _list_number_readings(cell)
    return set(readings) if len(readings) == 1 else set()


def detect_type(cell: str) -> SlotType:
    """Returns the slot type that the format of `cell` suggests."""
    if normalize_value(cell) in _BOOLEANS:
        return "boolean"
    if _NUMERIC_DATE.match(cell) or _is_absolute_date(cell):
        return "date"
    if _CLOCK_TIME.fullmatch(cell):
        return "time"
    if is_canonical("email", cell):
        return "email"
    if SCIENTIFIC_NOTATION.fullmatch(cell):
        cell = _list_original_texts(cell, "number")[0]
    is_identifier = regex.match(rf"\+|0[0-9]|[0-9]{{{_MAX_INFERRED_DIGITS + 1}}}", cell)
    if not is_identifier and (readings := _list_number_readings(cell)):
        return "number" if any("." in reading for reading in readings.values()) else "integer"
    return "string"


class CellParser:
    """Maps cells to canonical values. A cell with several readings needs evidence for one, or it is an error."""

    def __init__(self, schema: Schema, conventions: set[str]) -> None:
        """`conventions` is the union of `detect_conventions` over the sheet's typed cells and timestamps."""
        self.locator = ValueLocator(schema)
        self._schema, self._conventions = schema, conventions

    def parse_value(self, slot: str, cell: str, turn: Turn) -> str | None:
        """Returns the canonical value of `cell`, or None if it is a relative date or time and `turn` has no `now`."""
        validate_text("the cell", cell)
        definition, now = self._schema.slots[slot], turn.local_time
        for original in _list_original_texts(cell, definition.type):
            if (value := self.locator.canonicalize(slot, original)) and self.is_mentioned(slot, value, turn):
                return value
        validate_cell(cell)
        is_automatic_date = definition.type == "string" and _AUTOMATIC_DATE.fullmatch(cell)
        if is_automatic_date and cell not in definition.values and not self.is_mentioned(slot, cell, turn):
            raise InputError(
                f'"{cell}" looks like a date that the spreadsheet made of a text such as 3-4. Format the column as '
                "text and enter it again, or give the slot the type date."
            )
        readings = [self.locator.canonicalize(slot, text, now) for text in self._list_readings(slot, cell, now)]
        allowed = list(dict.fromkeys(filter(None, readings)))
        if len(allowed) > 1:
            allowed = [value for value in allowed if self.is_mentioned(slot, value, turn)] or allowed
        if allowed:
            is_24_hour = definition.type == "time" and "24-hour" in self._conventions
            return allowed[0] if is_24_hour else self._select_reading(cell, allowed)
        if now is None and self.locator.is_relative(slot, cell):
            return None
        advice = f"Correct the cell, or the slot's definition (type {definition.type}) in the schema."
        if definition.closed:
            advice = format_suggestion(cell, [*definition.values, DONTCARE])
        elif definition.type in ("date", "time") and _list_number_readings(cell):
            advice = f"It may be a spreadsheet's serial number. Format the column as a {definition.type}."
        raise InputError(f'the slot "{slot}" does not allow "{truncate_name(cell)}". {advice}')

    def parse_timestamp(self, cell: str) -> str:
        """Returns `cell` as an ISO 8601 local time. A date without a time is read as noon."""
        with contextlib.suppress(InputError):
            return format_local_time(cell)
        if (match := _TIMESTAMP.fullmatch(cell)) and (dates := self._list_dates(match["date"], None)):
            time = _format_clock_time(match) if match["time"] else "12:00"
            if is_canonical("time", time):
                return f"{self._select_reading(cell, dates)}T{time}:00"
        raise InputError(f'"{truncate_name(cell)}" is not a local date and time. Write it as 2027-03-15 10:20.')

    def is_mentioned(self, slot: str, value: str, turn: Turn) -> bool:
        """Returns whether the user's text in `turn` has the canonical `value`."""
        return bool(self.locator.find_ranges(slot, value, turn.user, turn.local_time))

    def _list_readings(self, slot: str, cell: str, now: datetime | None) -> Sequence[str]:
        value_type = self._schema.slots[slot].type
        if value_type in ("integer", "number") and (numbers := _list_number_readings(cell)):
            return self._filter_by_convention(numbers)
        if value_type == "date" and _NUMERIC_DATE.match(cell):
            return self._list_dates(cell, now)
        if value_type == "time" and (match := _CLOCK_TIME.fullmatch(cell)):
            as_typed = f"{match['hour']}:{match['minute']}"  # "7:30" may be the user's 19:30, or a saved 07:30
            return [_format_clock_time(match), *([] if match["meridiem"] else [as_typed])]
        return [_BOOLEANS.get(normalize_value(cell), cell) if value_type == "boolean" else cell]

    def _list_dates(self, cell: str, now: datetime | None) -> Sequence[str]:
        """Returns the possible dates. Without evidence from the sheet, an explicit `language` decides the order."""
        languages = {"day first": "en-GB", "month first": "en-US"}
        if not (match := _NUMERIC_DATE.match(cell)):
            return _get_date_parser(self._schema.language or "en").parse_value("date", cell, now)[:1]
        if match[2] == ".":
            del languages["month first"]
        elif self._schema.language and self._conventions.isdisjoint(languages):
            languages = {"": self._schema.language}
        dates = {
            order: date
            for order, language in languages.items()
            for date in _get_date_parser(language).parse_value("date", match[0], now or _TWO_DIGIT_YEAR_REFERENCE)[:1]
        }
        return self._filter_by_convention(dates)

    def _filter_by_convention(self, readings: dict[str, str]) -> list[str]:
        proven = [reading for convention, reading in readings.items() if convention in self._conventions]
        return list(dict.fromkeys(proven or readings.values()))

    def _select_reading(self, cell: str, readings: Sequence[str]) -> str:
        if len(readings) > 1:
            raise InputError(
                f'"{cell}" is ambiguous: its readings are {format_list(readings)}. Write dates as 2027-03-16, times '
                "with am or pm, and numbers without grouping and with other than 3 decimals."
            )
        return readings[0]


@functools.cache
def _get_date_parser(language: str) -> ValueParser:
    return ValueParser(language, ["date"])


def _is_absolute_date(cell: str) -> bool:
    """Returns whether all of `cell` is one date with a year, perhaps followed by a time."""
    if not (_YEAR.search(cell) and (match := _TIMESTAMP.fullmatch(cell))):
        return False
    dates = _get_date_parser("en").parse(match["date"], None)
    return any(date.readings and (date.start, date.end) == match.span("date") for date in dates)


def _list_original_texts(cell: str, value_type: SlotType) -> list[str]:
    """Returns what may have been typed in `cell`, if a spreadsheet saved it as a number and changed its digits."""
    if SCIENTIFIC_NOTATION.fullmatch(cell):
        return [f"{decimal.Decimal(cell.replace(',', '.')).normalize():f}"]
    if value_type in ("string", "phone") and (match := _WHOLE_NUMBER.fullmatch(cell)):
        return [cell, *(prefix + match[1] for prefix in ("", "+", *("0" * count for count in range(1, 6))))]
    return []


def _list_number_readings(cell: str) -> dict[str, str]:
    """Returns the canonical value of `cell` for each decimal separator with which it is a valid number."""
    if not (match := _NUMBER.fullmatch(_NUMBER_DECORATION.sub("", fold_text(cell)))) or not match["digits"]:
        return {}
    readings = {}
    for convention, separator in (("decimal point", "."), ("decimal comma", ",")):
        whole, _, fraction = match["digits"].partition(separator)
        if (not whole or whole.isdigit() or _GROUPED_DIGITS.fullmatch(whole)) and (not fraction or fraction.isdigit()):
            is_negative = bool(match["sign"] or match["suffix"])
            readings[convention] = format_decimal(is_negative, regex.sub("[.,]", "", whole) or "0", fraction)
    return readings


def _format_clock_time(match: "regex.Match[str]") -> str:
    hour = int(match["hour"])
    if match["meridiem"] and hour <= 12:
        hour = hour % 12 + 12 * (match["meridiem"][0] in "Pp")
    return f"{hour:02}:{match['minute']}"
