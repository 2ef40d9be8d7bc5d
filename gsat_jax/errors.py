"""`InputError`, and functions that build its messages."""

import contextlib
import errno
from collections.abc import Iterable, Iterator

from rapidfuzz import fuzz, process

_MAX_LISTED_CHOICES = 12
_MIN_SIMILARITY_PERCENT = 60  # percent
_MAX_NAME_LENGTH = 200
_PATH_ERRORS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)
_PATH_ERROR_CODES = (errno.ENAMETOOLONG, errno.ELOOP, errno.EROFS, errno.ENOTEMPTY, errno.EINVAL)


class InputError(ValueError):
    """Invalid input from the caller. The message names the cause and the remedy."""


def is_user_error(error: InputError | OSError) -> bool:
    """Whether `error` comes from invalid input or an invalid path, and not from a full disk or a lost connection."""
    return isinstance(error, (InputError, *_PATH_ERRORS)) or error.errno in _PATH_ERROR_CODES


def check_encodable(field: str, text: str) -> None:
    """Raises `InputError` if `text` has a lone surrogate, which UTF-8 cannot encode."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{field} {describe_surrogate(error)}") from None


def describe_surrogate(error: UnicodeEncodeError) -> str:
    """Returns the end of a sentence about the character that `error` could not encode."""
    return (
        f"has the lone surrogate U+{ord(error.object[error.start]):04X} at index {error.start}, which is not valid "
        "Unicode. The text was probably truncated inside an emoji, or decoded with the wrong encoding."
    )


def truncate_name(name: str) -> str:
    """Returns `name`, shortened to a length that suits an error message."""
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[:_MAX_NAME_LENGTH]}…"


def find_nearest_name(name: str, choices: list[str], min_similarity: int = _MIN_SIMILARITY_PERCENT) -> str | None:
    """Returns the choice with the highest similarity to `name`, in percent, or else the first that adds a domain."""
    name = truncate_name(name).strip().casefold()
    if match := process.extractOne(
        name, choices, scorer=fuzz.ratio, processor=str.casefold, score_cutoff=min_similarity
    ):
        return match[0]
    return next((choice for choice in choices if choice.casefold().endswith(f".{name}")), None)


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the choice nearest to `name`, or else lists `choices`."""
    choices = list(choices)
    if nearest := find_nearest_name(name, choices):
        return f'Did you mean "{nearest}"?'
    if not choices:
        return "There are none to choose from."
    listed = ", ".join(f'"{choice}"' for choice in choices[:_MAX_LISTED_CHOICES])
    omitted_count = len(choices) - _MAX_LISTED_CHOICES
    return f"The choices are {listed}" + (f" and {omitted_count:,} more." if omitted_count > 0 else ".")


@contextlib.contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Prefixes `location` to the message of any `InputError` that the body raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


@contextlib.contextmanager
def convert_read_errors() -> Iterator[None]:
    """Converts an `OSError` that the body raises to an `InputError`, if its cause is an invalid path."""
    try:
        yield
    except OSError as error:
        if not is_user_error(error):
            raise
        raise InputError(f"cannot be read: {error.strerror or error}.") from None
