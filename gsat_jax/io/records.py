"""The base class of frozen records, and the validation and decoding of external data into them."""

import collections
import functools
import json
import re
from typing import Any, cast

import msgspec
from etils import epath

from gsat_jax.errors import InputError, convert_read_errors, describe_surrogate, format_suggestion, truncate_name

_ERROR_CONTEXT_BYTES = 20


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Frozen, compared by value, and written as JSON without the fields that have their default."""


def convert_to_type[T](data: Any, target_type: type[T]) -> T:
    """Returns plain Python `data` as a `target_type`. Raises `InputError` if it does not validate."""
    try:
        return msgspec.convert(data, target_type)
    except UnicodeEncodeError as error:
        raise InputError(f"a string {describe_surrogate(error)}") from None
    except msgspec.ValidationError as error:
        message = str(error).replace("`$.", "`")
        message = re.sub(
            r"Expected `array` of length <= (\d+)", lambda match: f"the limit is {int(match[1]):,} entries", message
        )
        if unknown := re.search(r"unknown field `(.*?)`( - at)?", message, re.DOTALL):
            name, is_nested = unknown[1], bool(unknown[2])
            choices = (choice for choice in _list_field_names(cast(Any, target_type), is_nested) if choice != name)
            message = f"{message.replace(name, truncate_name(name))}. {format_suggestion(name, choices)}"
        raise InputError(message) from None


def parse_json(text: str | bytes, first_line: int = 1, advice: str = "") -> Any:
    """Returns JSON `text` as plain Python data. `advice` is appended to the message about a syntax error."""
    try:
        encoded = text.encode() if isinstance(text, str) else text
        data = msgspec.json.decode(encoded)
        if encoded.count(b":") > msgspec.json.encode(data).count(b":"):  # a duplicate key was dropped
            json.loads(encoded, object_pairs_hook=_reject_duplicate_keys)
    except (UnicodeError, RecursionError) as error:
        raise InputError(str(error)) from None
    except msgspec.DecodeError as error:
        raise InputError(f"{format_json_error(error, encoded, first_line)} {advice}".rstrip()) from None
    return data


def check_format(found: object, latest: int) -> None:
    """Raises `InputError` unless `found` is a format number from 1 to `latest`."""
    if found not in range(1, latest + 1):
        advice = " Upgrade gsat-jax." if isinstance(found, int) and found > latest else ""
        raise InputError(f"it has format {found!r}, and this version of gsat-jax reads up to format {latest}.{advice}")


def read_versioned_json(path: epath.PathLike, latest: int) -> dict[str, Any]:
    """Returns the fields of a JSON object whose "format" is at most `latest`. The caller migrates earlier formats."""
    fields = convert_to_type(parse_json(read_text(path)), dict[str, Any])
    check_format(fields.get("format"), latest)
    return fields


def decode_json[T](text: bytes | str | msgspec.Raw, target_type: type[T]) -> T:
    """Decodes JSON `text` as a `target_type`. Undeclared fields are skipped, which saves time and memory."""
    try:
        return msgspec.json.decode(text, type=target_type)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(str(error)) from None


def format_json_error(error: Exception, text: bytes, first_line: int = 1) -> str:
    """Returns a message for a decoder's `error`, with a line, a column and context instead of a byte offset."""
    if "truncated" in str(error):
        return "the JSON stops before its end." if text.strip() else "it is empty, where JSON was expected."
    if not (found := re.fullmatch(r"(.*) \(byte (\d+)\)", str(error))):
        return f"{error}."
    offset = int(found[2])
    line, start = first_line + text.count(b"\n", 0, offset), text.rfind(b"\n", 0, offset) + 1
    column = len(text[start:offset].decode(errors="ignore")) + 1
    context = " ".join(
        text[max(offset - _ERROR_CONTEXT_BYTES, 0) : offset + _ERROR_CONTEXT_BYTES].decode(errors="ignore").split()
    )
    return f"{found[1]} at line {line}, column {column}, near {context!r}."


def read_text(path: epath.PathLike, limit: int | None = None) -> str:
    """Returns the text of a UTF-8 file of at most `limit` bytes."""
    with convert_read_errors(), epath.Path(path).open("rb") as file:
        content = file.read(-1 if limit is None else limit + 1)
    if limit is not None and len(content) > limit:
        raise InputError(f"it is over the limit of {limit:,} bytes.")
    return decode_text(content)


def decode_text(content: bytes) -> str:
    """Decodes `content` as UTF-8, with or without a byte-order mark."""
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"byte {error.start} is not UTF-8. Save the file as UTF-8.") from None


def format_json(data: Any) -> str:
    """Returns records and plain data as indented JSON text."""
    return msgspec.json.format(msgspec.json.encode(data), indent=2).decode() + "\n"


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> None:
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise InputError(f'one object has the key "{key}" {count} times. Keep one.')


@functools.cache
def _list_field_names(target_type: Any, is_nested: bool) -> list[str]:
    """Returns the field names of `target_type`, or if `is_nested`, those of all records inside it."""
    own_fields = getattr(target_type, "__struct_encode_fields__", None)
    if own_fields and not is_nested:
        return list(own_fields)
    _, records = msgspec.json.schema_components([target_type])
    nested_records = [
        record for record in records.values() if record.get("title") != getattr(target_type, "__name__", None)
    ]
    return list(dict.fromkeys(name for record in nested_records for name in record.get("properties", ())))
