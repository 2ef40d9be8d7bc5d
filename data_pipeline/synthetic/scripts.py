"""Reads `domains/*.toml`. Each file has one domain's slots and its scripts: dialogues with their values marked.

The markup is described in docs/base.md.
"""

import pathlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from gsat_jax.errors import InputError, prefix_errors
from gsat_jax.io.records import Record
from gsat_jax.schema import SlotType

DOMAIN_DIRECTORY = pathlib.Path(__file__).parent / "domains"
REFUSED, INCIDENTAL = "-", "~"
"""The values of `Mention.role`, besides "" for a value that is set or proposed."""

_MENTION_PATTERN = re.compile(r"\[([^\[\]]+)\]\(([-~]?)(\w+)(?:=([^()]+))?\)")
_DIRECTIVE_PATTERN = re.compile(r"\s*\{([^{}]+)\}")
_DIRECTIVES = {
    "S": ("request", "offer", "confirm", "select", "inform"),
    "U": ("accept", "dontcare", "clear", "copy"),
}


class SlotSpecification(Record, frozen=True):
    """A slot with alternative `names` and `descriptions`. `examples` and the template library's `kind` give values."""

    names: tuple[str, ...]
    descriptions: tuple[str, ...]
    values: tuple[str, ...] = ()
    examples: tuple[str, ...] = ()
    kind: str | None = None
    type: SlotType = "string"
    minimum: int | float | None = None
    maximum: int | float | None = None
    pattern: str | None = None
    multiple: bool = False

    @property
    def listed_values(self) -> tuple[str, ...]:
        """The values of a closed or boolean slot."""
        return ("true", "false") if self.type == "boolean" else self.values


class Mention(NamedTuple):
    """A marked value. `value` is the listed value that `text` means, if `slot` is closed."""

    text: str
    role: str
    slot: str
    value: str | None


class Line(NamedTuple):
    """One utterance. `directives` are the words in each pair of braces."""

    is_user: bool
    parts: tuple[str | Mention, ...]
    directives: tuple[tuple[str, ...], ...]

    @property
    def mentions(self) -> list[Mention]:
        """The marked values, in text order."""
        return [part for part in self.parts if isinstance(part, Mention)]


class Domain(NamedTuple):
    """The contents of one file."""

    name: str
    slots: dict[str, SlotSpecification]
    scripts: list[list[Line]]


class _DomainFile(Record, frozen=True):
    dialogues: str
    slots: dict[str, SlotSpecification]


def read_domains() -> list[Domain]:
    """Returns all built-in domains, sorted by name."""
    return list(map(read_domain, sorted(DOMAIN_DIRECTORY.glob("*.toml"))))


def read_domain(path: pathlib.Path) -> Domain:
    """Returns the domain in the file at `path`. Raises `InputError` for markup that does not fit its slots."""
    with prefix_errors(path):
        file = msgspec.toml.decode(path.read_bytes(), type=_DomainFile)
        blocks = re.split(r"\n\s*\n", file.dialogues.strip())
        scripts = [[_parse_line(line.strip(), file.slots) for line in block.splitlines()] for block in blocks]
    return Domain(path.stem, file.slots, scripts)


def _parse_line(line: str, slots: dict[str, SlotSpecification]) -> Line:
    with prefix_errors(f'the line "{line}"'):
        speaker, _, text = line.partition(":")
        if speaker not in _DIRECTIVES:
            raise InputError('expected "S:" or "U:" at its start.')
        directives = tuple(tuple(match.split()) for match in _DIRECTIVE_PATTERN.findall(text))
        for name, *arguments in directives:
            if name not in _DIRECTIVES[speaker] or any(each.partition(":")[0] not in slots for each in arguments):
                raise InputError(f"{{{name} {' '.join(arguments)}}} has an unknown directive or slot.")
        parts = tuple(_iterate_parts(_DIRECTIVE_PATTERN.sub("", text).strip(), slots))
        if any(isinstance(part, str) and re.search(r"[\[\]{}]", part) for part in parts):
            raise InputError("it has a bracket or a brace outside the markup.")
        return Line(speaker == "U", parts, directives)


def _iterate_parts(text: str, slots: dict[str, SlotSpecification]) -> Iterator[str | Mention]:
    offset = 0
    for match in _MENTION_PATTERN.finditer(text):
        mention = Mention(*match.groups())
        if mention.slot not in slots:
            raise InputError(f'there is no slot "{mention.slot}".')
        if values := slots[mention.slot].listed_values:
            spellings = {value.lower(): value for value in values}
            mention = mention._replace(value=spellings.get((mention.value or mention.text).lower()))
            if mention.value is None and not mention.role:
                raise InputError(f'"{mention.text}" needs one of the values of "{mention.slot}": {", ".join(values)}.')
        elif mention.value:
            raise InputError(f'"{mention.slot}" lists no values, so "={mention.value}" is not allowed.')
        yield from (text[offset : match.start()], mention)
        offset = match.end()
    yield text[offset:]
