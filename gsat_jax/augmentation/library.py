"""Reads one language's template files, and expands their alternatives and macros."""

import functools
import importlib.resources
import itertools
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from random import Random
from typing import NamedTuple

from gsat_jax.dialogue import Dialogue
from gsat_jax.errors import InputError
from gsat_jax.text.tokenization import tokenize

_DIRECTORY = importlib.resources.files(__package__) / "templates"
_SYNTAX_PATTERN = re.compile(r"\\.|<[\w.]+>|\{\w+\}|[(|)#%]|[^\\<{(|)#%]+|.")
_EXTRA_SPACE_PATTERN = re.compile(r"^[ ,]+| +$| +(?=[ ,.?!])")
_PLACEHOLDER_DELIMITER = "\0"
_DIGITS = {"#": "0123456789", "%": "123456789"}
_VALUES_PREFIX = "values."
_HELD_OUT_PERIOD, _MIN_LINES_FOR_HOLDING_OUT = 20, 30
_MIN_WORD_LINE_COUNT = 3  # a rarer word stays unknown, so that a tracker also sees unknown words that are no values
_MIN_ENGLISH_COVERAGE, _MAX_COVERAGE_DIALOGUES = 0.6, 500


class _Macro(NamedTuple):
    section: str


class _Alternatives(NamedTuple):
    templates: tuple["Template", ...]


Template = tuple[str | _Macro | _Alternatives, ...]
"""One parsed line. A placeholder is text between two `_PLACEHOLDER_DELIMITER`."""


class TemplateLibrary:
    """The templates of one language, by section.

    Attributes:
        synonyms: Other ways to say a value, by that value in lower case.
    """

    def __init__(self, sections: Mapping[str, Sequence[Template]], synonyms: Mapping[str, Sequence[str]]) -> None:
        self.sections, self.synonyms = sections, synonyms
        self.get_words = functools.cache(self._collect_section_words)

    def expand(self, section: str, rng: Random) -> list[str]:
        """Returns a random expansion of `section`: literal text at even indices, and placeholder names at odd ones."""
        text = self._expand_template(rng.choice(self.sections[section]), rng)
        return _EXTRA_SPACE_PATTERN.sub("", text).split(_PLACEHOLDER_DELIMITER)

    def sample_text(self, section: str, rng: Random) -> str:
        """Returns a random expansion of a `section` that has no placeholders."""
        (text,) = self.expand(section, rng)
        return text

    def list_suffixes(self, prefix: str) -> list[str]:
        """Returns the rest of each section name that starts with `prefix`."""
        return [name.removeprefix(prefix) for name in self.sections if name.startswith(prefix)]

    def list_lines(self, section: str) -> list[str]:
        """Returns the lines of a `section` that has only literal text."""
        return ["".join(map(str, template)) for template in self.sections[section]]

    @functools.cached_property
    def word_counts(self) -> Counter[str]:
        """The number of lines that have each word, outside the lists of values."""
        sections = (lines for name, lines in self.sections.items() if not name.startswith((_VALUES_PREFIX, "words.")))
        return Counter(word for lines in sections for line in lines for word in sorted(set(_iterate_words(line))))

    def list_common_words(self) -> list[str]:
        """Returns the words that a tracker's vocabulary needs, the most frequent first."""
        return [word for word, count in self.word_counts.most_common() if count >= _MIN_WORD_LINE_COUNT]

    def _expand_template(self, template: Template, rng: Random) -> str:
        parts = []
        for node in template:
            if isinstance(node, str):
                parts.append(node)
            else:
                choices = self.sections[node.section] if isinstance(node, _Macro) else node.templates
                parts.append(self._expand_template(rng.choice(choices), rng))
        return "".join(parts)

    def _collect_section_words(self, section: str) -> frozenset[str]:
        return frozenset(word for template in self.sections[section] for word in _iterate_words(template))


def find_template_language(language: str | None) -> str | None:
    """Returns the directory of the templates for the BCP 47 tag `language`, or None. No tag means English."""
    primary_subtag = (language or "en").partition("-")[0].lower()
    return primary_subtag if (_DIRECTORY / primary_subtag).is_dir() else None


def load_library(language: str | None, *, held_out: bool = False) -> TemplateLibrary:
    """Returns the training templates for the BCP 47 tag `language`.

    With `held_out`, each large section of sentences has instead the lines that training never sees.
    """
    if (directory := find_template_language(language)) is None:
        raise InputError(f'there are no templates for the language "{language}". Train with --template_rate=0.')
    return _read_library(directory, held_out)


def is_english(dialogues: Sequence[Dialogue]) -> bool:
    """Returns whether the English templates have most of the words of the users in `dialogues`."""
    library = _read_library("en", False)
    known_words = {word for section in library.sections if section != "noise" for word in library.get_words(section)}
    texts = (
        turn.get_weighted_hypotheses()[0][0]
        for dialogue in sample_evenly(dialogues, _MAX_COVERAGE_DIALOGUES)
        for turn in dialogue.turns
    )
    is_known = [word in known_words for text in texts for word in tokenize(text) if word.isalpha()]
    return sum(is_known) >= _MIN_ENGLISH_COVERAGE * len(is_known)


def sample_evenly[T](items: Sequence[T], max_count: int) -> Iterator[T]:
    """Yields at most `max_count` of `items`, at equal intervals."""
    return map(items.__getitem__, range(0, len(items), -(-len(items) // max_count) or 1))


def parse_template(line: str, *, has_digits: bool = False) -> Template:
    """Returns the syntax tree of `line`. With `has_digits`, # is a random digit and % one other than 0."""
    stack: list[list[list[str | _Macro | _Alternatives]]] = [[[]]]
    for token in _SYNTAX_PATTERN.findall(line):
        nodes = stack[-1][-1]
        if token == "(":
            stack.append([[]])
        elif token == "|" and len(stack) > 1:
            stack[-1].append([])
        elif token == ")" and len(stack) > 1:
            alternatives = _Alternatives(tuple(map(tuple, stack.pop())))
            stack[-1][-1].append(alternatives)
        elif token in ("|", ")", "<", "{"):
            raise ValueError(f'the template "{line}" has a stray "{token}". Escape it with a backslash.')
        elif token in _DIGITS and has_digits:
            nodes.append(_Alternatives(tuple((digit,) for digit in _DIGITS[token])))
        elif token[0] == "<":
            nodes.append(_Macro(token[1:-1]))
        elif token[0] == "{":
            nodes.append(_PLACEHOLDER_DELIMITER + token[1:-1] + _PLACEHOLDER_DELIMITER)
        else:
            nodes.append(token[1:] if token[0] == "\\" else token)
    if len(stack) > 1:
        raise ValueError(f'the template "{line}" has an unclosed bracket.')
    return tuple(stack[0][0])


@functools.cache
def _read_library(directory: str, held_out: bool) -> TemplateLibrary:
    files = sorted((_DIRECTORY / directory).iterdir(), key=lambda file: file.name)
    lines_by_section = _split_sections(line for file in files for line in file.read_text("utf-8").splitlines())
    groups = (line.partition("=") for line in lines_by_section.pop("synonyms"))
    synonyms = {word.strip(): [text.strip() for text in others.split(",")] for word, _, others in groups}
    sections = {}
    for name, lines in lines_by_section.items():
        if "." not in name and len(lines) >= _MIN_LINES_FOR_HOLDING_OUT:
            lines = [line for line in lines if (zlib.crc32(line.encode()) % _HELD_OUT_PERIOD == 0) == held_out] or lines
        sections[name] = [parse_template(line, has_digits="." in name) for line in lines]
    return TemplateLibrary(sections, synonyms)


def _split_sections(lines: Iterable[str]) -> dict[str, list[str]]:
    sections: dict[str, list[str]] = {}
    current: list[str] = []
    for line in map(str.strip, lines):
        if header := re.fullmatch(r"\[([\w.]+)\]", line):
            current = sections.setdefault(header[1], [])
        elif line and not line.startswith("#"):
            current.append(line)
    return sections


def _iterate_words(template: Template) -> Iterator[str]:
    for node in template:
        if isinstance(node, _Alternatives):
            yield from itertools.chain.from_iterable(map(_iterate_words, node.templates))
        elif isinstance(node, str) and not node.startswith(_PLACEHOLDER_DELIMITER):
            yield from tokenize(node)
