"""Streams the rows of a CSV file of messages, as spreadsheets save it, and groups them by conversation."""

import contextlib
import csv
import functools
import itertools
from collections import Counter
from collections.abc import Generator, Iterator
from io import TextIOWrapper
from typing import NamedTuple

import regex
from etils import epath

from data_pipeline.importers.result import MAX_DIALOGUES
from data_pipeline.validation.findings import Findings, format_list
from gsat_jax.errors import InputError, convert_read_errors, prefix_errors, truncate_name
from gsat_jax.text.normalization import normalize_name

MAX_HEADER_ROW = 50
MAX_LINE_CHARACTERS = 2**20
MAX_BUFFERED_ROWS = 200_000
"""The rows of all conversations that have started and not yet ended."""
SCIENTIFIC_NOTATION = regex.compile(r"-?[0-9](?:[.,][0-9]+)?E[+-][0-9]{1,3}")

_DELIMITERS = ",;\t|"
_CONVERSATION_NAMES = ("conversation", "dialogue", "dialog", "session", "chat", "thread", "conv")
# The accepted headers of each column, as keys of `normalize_name`. The first that a sheet has is used.
_HEADERS = {
    "conversation": (*(name + suffix for name in _CONVERSATION_NAMES for suffix in ("id", "", "no", "number")), "id"),
    "speaker": ("speaker", "role", "sender", "author", "who", "from"),
    "text": ("text", "utterance", "message", "messagetext", "content"),
    "timestamp": ("now", "timestamp", "sentat", "createdat"),
    "turn": ("turn", "turnid", "turnindex", "turnno", "turnnumber"),
}
_REQUIRED_COLUMNS = ("conversation", "speaker", "text")
_USER_SPEAKERS = ("user", "usr", "customer", "client", "caller", "guest", "patient", "visitor", "human")
_SYSTEM_SPEAKERS = ("system", "sys", "assistant", "bot", "chatbot", "agent", "operator", "ai")
_IGNORED_SPEAKERS = ("tool", "function", "developer")
_FORMULA_ERROR = regex.compile(r"#(?:NAME\?|(?:REF|VALUE|DIV/0|NUM|NULL|ERROR|SPILL|WERT|BEZUG)!|#{3,})")
_TEXT_FORMULA = regex.compile(r'="(.*)"')  # exporters write this so that Excel keeps leading zeros
_SAVE_ADVICE = 'Save the sheet as "CSV UTF-8" in Excel, or download it as CSV from Google Sheets.'


class Row(NamedTuple):
    """One message. `number` is the row number that a spreadsheet shows, and `cells` has the other non-empty cells."""

    number: int
    conversation: str
    is_user: bool
    text: str
    timestamp: str
    turn: str
    cells: dict[str, str]


class Sheet:
    """A CSV file with a header row. Construction reads it once, and adds its invalid rows to `errors`.

    Attributes:
        path: The file.
        other_headers: The headers of the columns that may be slots.
    """

    def __init__(self, path: epath.Path, errors: Findings, skipped: Findings) -> None:
        self.path = path
        self._delimiter, self._header_number, self._headers = self._find_header()
        self._indices = _find_column_indices(self._headers)
        self._other_indices = [index for index in range(len(self._headers)) if index not in self._indices.values()]
        self.other_headers = [self._headers[index] for index in self._other_indices if self._headers[index]]
        keys = [normalize_name(header) for header in self._headers]
        if duplicates := [header for header in self._headers if header and keys.count(normalize_name(header)) > 1]:
            raise InputError(f"{path}, row {self._header_number}: {format_list(duplicates)} name the same column.")
        # Some exporters end every row but the header with a delimiter.
        min_width = min((len(cells) for _, cells in self._read_body() if any(cells[1:])), default=0)
        self._max_width = max(len(self._headers), min_width)
        speaker_index = self._indices["speaker"]
        speakers = (normalize_name(cells[speaker_index]) for _, cells in self._read_body() if cells[speaker_index:])
        # In an LLM's log, "system" is the role of the prompt.
        self._ignored_speakers = (*_IGNORED_SPEAKERS, *(["system"] if "assistant" in speakers else []))
        self._last_row_numbers: dict[str, int] = {}
        row_counts = Counter[bool]()
        for row in self._read_messages(errors, skipped):
            row_counts[row.is_user] += 1
            self._last_row_numbers[row.conversation] = row.number
            if len(self._last_row_numbers) > MAX_DIALOGUES:
                raise InputError(f"{path} has over {MAX_DIALOGUES:,} conversations, which is the limit. Divide it.")
        if len(row_counts) == 2 and row_counts.total() == len(self._last_row_numbers):
            raise InputError(
                f'{path}: each row has its own "{self._headers[self._indices["conversation"]]}", so that column does '
                'not group the messages. Add a column "conversation" with one id for each conversation.'
            )

    def read_conversations(self) -> Iterator[list[Row]]:
        """Yields the rows of each conversation once its last row is read, so conversations may be interleaved."""
        buffered: dict[str, list[Row]] = {}
        buffered_count = 0
        for row in self._read_messages(Findings(0, 0), Findings(0, 0)):
            buffered.setdefault(row.conversation, []).append(row)
            if (buffered_count := buffered_count + 1) > MAX_BUFFERED_ROWS:
                raise InputError(
                    f"{self.format_location(row.number)}: unfinished conversations have over {MAX_BUFFERED_ROWS:,} "
                    "rows, which is the limit. Sort the sheet by conversation."
                )
            if row.number == self._last_row_numbers.get(row.conversation):
                buffered_count -= len(buffered[row.conversation])
                yield buffered.pop(row.conversation)

    def format_location(self, row_number: int, header: str = "") -> str:
        """Returns the location of a row, or of its cell in the column `header`."""
        return f"{self.path}, row {row_number}" + (f', column "{truncate_name(header)}"' if header else "")

    def _find_header(self) -> tuple[str, int, list[str]]:
        """Returns the delimiter, the row number and the cells of the first row that names the required columns."""
        nearest: tuple[list[str], list[str]] = ([*_REQUIRED_COLUMNS], [])
        for delimiter in _DELIMITERS:
            with contextlib.closing(self._read_rows(delimiter, strict=False)) as rows:
                for number, cells in itertools.islice(rows, MAX_HEADER_ROW):
                    headers = [" ".join(cell.split()) for cell in cells]
                    indices = _find_column_indices(headers)
                    if not (missing := [name for name in _REQUIRED_COLUMNS if name not in indices]):
                        return delimiter, number, headers
                    if len(missing) < len(nearest[0]):
                        nearest = missing, headers
        found = f" The nearest row has {format_list(map(truncate_name, nearest[1]))}." if nearest[1] else ""
        raise InputError(
            f"{self.path}: none of the first {MAX_HEADER_ROW} rows is a header with the columns "
            f"{format_list(_REQUIRED_COLUMNS)}.{found} Add or rename {format_list(nearest[0])}."
        )

    def _read_messages(self, errors: Findings, skipped: Findings) -> Iterator[Row]:
        conversation = ""
        for number, cells in self._read_body():
            location = self.format_location(number)
            if len(cells) > self._max_width or any(cells[len(self._headers) :]):
                message = f'it has more cells than the header. Put quotes around a text with "{self._delimiter}" in it.'
                errors.add_finding(location, message)
                continue
            cells += [""] * (len(self._headers) - len(cells))
            fields = {name: cells[index] for name, index in self._indices.items()}
            conversation = fields["conversation"] or conversation  # a merged cell is saved in its first row only
            if not fields["text"]:
                skipped.add_finding(location, "the row has no text.")
                continue
            if normalize_name(fields["speaker"]) in self._ignored_speakers:
                skipped.add_finding(location, "the row is a prompt or a tool's result, which a tracker does not read.")
                continue
            other_cells = {self._headers[index]: cells[index] for index in self._other_indices if cells[index]}
            if other_cells.pop("", None):
                skipped.add_finding(location, "a cell is in a column that has no header.")
            try:
                if not conversation:
                    raise InputError("the conversation cell is empty. Give an id in each conversation's first row.")
                validate_cell(conversation)
                if _FORMULA_ERROR.fullmatch(fields["text"]):
                    validate_cell(fields["text"])
                is_user = _parse_speaker(fields["speaker"])
            except InputError as error:
                errors.add_finding(location, str(error))
                continue
            timestamp, turn = fields.get("timestamp", ""), fields.get("turn", "")
            yield Row(number, conversation, is_user, fields["text"], timestamp, turn, other_cells)

    def _read_body(self) -> Iterator[tuple[int, list[str]]]:
        """Yields the rows below the header, except empty rows and repetitions of the header."""
        for number, cells in self._read_rows(self._delimiter, strict=True):
            is_header = all(cells[index : index + 1] == [self._headers[index]] for index in self._indices.values())
            if number > self._header_number and any(cells) and not is_header:
                yield number, cells

    def _read_rows(self, delimiter: str, *, strict: bool) -> Generator[tuple[int, list[str]], None, None]:
        number = 0
        with prefix_errors(self.path), convert_read_errors(), self.path.open("rb") as file:
            lines = _read_lines(TextIOWrapper(file, "utf-8-sig", newline=None))
            try:
                reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
                for number, cells in enumerate(reader, 1):
                    yield number, list(map(_clean_cell, cells))
            except UnicodeDecodeError:
                raise InputError(f"it is not UTF-8 text. {_SAVE_ADVICE}") from None
            except csv.Error as error:
                if strict:  # otherwise the delimiter may be the wrong one
                    raise InputError(
                        f"row {number + 1} is not valid CSV ({error}). A cell that starts with a quote must end with "
                        "one, and a quote inside it must be doubled."
                    ) from None


def validate_cell(cell: str) -> None:
    """Raises `InputError` if a spreadsheet replaced the content of `cell` with an error code or a rounded number."""
    if _FORMULA_ERROR.fullmatch(cell) or SCIENTIFIC_NOTATION.fullmatch(cell):
        raise InputError(
            f'the spreadsheet saved "{cell}" in place of the content of the cell. Format the column as text, and enter '
            "the content again."
        )


def _read_lines(file: TextIOWrapper) -> Iterator[str]:
    for line in iter(functools.partial(file.readline, MAX_LINE_CHARACTERS + 1), ""):
        if "\0" in line:
            raise InputError(f"it has a NUL character, so it is not plain text. {_SAVE_ADVICE}")
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(f"a line is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
        yield line


def _clean_cell(cell: str) -> str:
    cell = cell.strip().strip("\u200b\ufeff")
    return match[1] if cell.startswith("=") and (match := _TEXT_FORMULA.fullmatch(cell)) else cell


def _find_column_indices(headers: list[str]) -> dict[str, int]:
    indices = {normalize_name(header): index for index, header in enumerate(headers)}
    matches = {column: [indices[name] for name in names if name in indices] for column, names in _HEADERS.items()}
    return {column: found[0] for column, found in matches.items() if found}


def _parse_speaker(speaker: str) -> bool:
    """Returns whether `speaker` is the user, and not the system."""
    if (key := normalize_name(speaker)) not in (*_USER_SPEAKERS, *_SYSTEM_SPEAKERS):
        raise InputError(f'the speaker is "{truncate_name(speaker)}". Write "user" or "system".')
    return key in _USER_SPEAKERS
