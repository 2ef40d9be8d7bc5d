"""Finds and parses the YAML files of a Rasa 2 or 3 project."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from etils import epath
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from gsat_jax.errors import InputError, prefix_errors, truncate_name
from gsat_jax.io.records import convert_to_type, parse_json, read_text
from gsat_jax.text.tokenization import Scalar, format_scalar

MAX_FILE_BYTES = 32 * 2**20
"""A file is parsed whole, and one file is in memory at a time."""
YAML_SUFFIXES = (".yml", ".yaml")
DOMAIN_NAMES = ("domain.yml", "domain.yaml", "domain", "domains")

_UNREAD_STEMS = ("credentials", "endpoints")
_LEGACY_SUFFIXES = (".md", ".json")
_LEGACY_DATA = re.compile(rb'^## *intent:|"rasa_nlu_data"', re.M)
_LEGACY_ADVICE = "Rasa 2 converts older formats: rasa data convert nlu -f yaml."
_SAMPLE_BYTES = 2**16
_DATA_KEY = re.compile(r"""^[ {"']*(?:nlu|slots|forms|responses|stories|rules|language|pipeline)["' ]*:""", re.M | re.I)
# [text](entity), [text](entity:value), [text]{...} or [text][{...}, {...}]
_ANNOTATION = re.compile(
    r"\[(?P<text>[^\[\]]+)\](?:\((?P<entity>[^:()]+)(?::(?P<value>[^)]+))?\)|(?P<json>\{[^}]*\}|\[\s*\{[^\]]*\]))"
)
_INCOMPLETE_ANNOTATION = re.compile(r"""\]\(|\]\s*\{|\{\s*["'“]entity""")


# These records declare only the fields that are read. Rasa's others are ignored.
class Condition(msgspec.Struct, frozen=True):
    """Restricts a mapping to a form, or to one of its questions."""

    requested_slot: str | None = None


class SlotMapping(msgspec.Struct, frozen=True):
    """A rule by which Rasa fills a slot from a message."""

    type: str
    entity: str | None = None
    role: str | None = None
    group: str | None = None
    value: Any = None
    intent: str | list[str] | None = None
    not_intent: str | list[str] | None = None
    conditions: list[Condition] | None = None

    def accepts_intent(self, intent: str) -> bool:
        """Returns whether the mapping applies to a message with `intent`."""
        included, excluded = (
            [each] if isinstance(each, str) else each or [] for each in (self.intent, self.not_intent)
        )
        return intent not in excluded and (not included or intent in included)


_RequiredSlots: Any = list[str] | dict[str, list[SlotMapping] | None]


class DomainSlot(msgspec.Struct, frozen=True):
    """An entry of the domain's `slots`."""

    type: str = "any"
    values: list[str | None] | None = None
    min_value: str | None = None
    max_value: str | None = None
    mappings: list[SlotMapping] | None = None
    auto_fill: str | None = None


class Component(msgspec.Struct, frozen=True):
    """An entry of the configuration's `pipeline`. `dimensions` are the entities of a pretrained extractor."""

    name: str = ""
    dimensions: list[str] | None = None


class Response(msgspec.Struct, frozen=True):
    """One variation of a response."""

    text: str | None = None


class _Example(msgspec.Struct, frozen=True):
    text: str


class NluItem(msgspec.Struct, frozen=True):
    """An entry of `nlu`. One of its first four fields is set."""

    intent: str | None = None
    synonym: str | None = None
    lookup: str | None = None
    regex: str | None = None
    examples: str | list[str | _Example] | msgspec.UnsetType | None = msgspec.UNSET

    def list_examples(self) -> list[str]:
        """Returns the examples, with their annotations."""
        if isinstance(self.examples, str):
            texts = [line.strip().removeprefix("-") for line in self.examples.split("\n") if line.lstrip()[:1] != "#"]
        else:
            texts = [each if isinstance(each, str) else each.text for each in self.examples or ()]
        return [text.strip() for text in texts if text.strip()]


class Document(msgspec.Struct, frozen=True):
    """A file of the domain, the training data or the configuration."""

    nlu: list[NluItem | None] | None = None
    slots: dict[str, DomainSlot | None] | None = None
    forms: dict[str, dict[str, Any] | None] | list[Any] | None = None
    responses: dict[str, list[Response] | None] | None = None
    stories: Any = None
    rules: Any = None
    language: str | None = None
    pipeline: list[Component] | str | None = None

    def list_forms(self) -> Iterator[tuple[str, dict[str, list[SlotMapping] | None]]]:
        """Yields each form's name and slots, with their mappings in Rasa 2, where `required_slots` is optional."""
        for name, form in self.forms.items() if isinstance(self.forms, dict) else ():
            fields = {key: value for key, value in (form or {}).items() if key != "ignored_intents"}
            with prefix_errors(f'the form "{name}"'):
                slots = convert_to_type(fields.get("required_slots", fields) or [], _RequiredSlots)
            yield name, slots if isinstance(slots, dict) else dict.fromkeys(slots)


class _Annotation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    entity: str
    role: str | None = None
    group: Scalar | None = None
    value: Scalar | None = None


class Entity(msgspec.Struct, frozen=True):
    """An annotation of `text`, which is `[start:end]` of its example. `value` is set only if the annotation has one."""

    name: str
    role: str | None
    group: str | None
    value: str | None
    text: str
    start: int
    end: int


class _TextConstructor(SafeConstructor):
    """Reads every scalar but null as text, so that 007 and 1.10 stay as written."""


for _tag in ("bool", "int", "float", "timestamp"):
    _TextConstructor.add_constructor(f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_scalar)


def list_project_files(path: epath.Path) -> list[epath.Path]:
    """Returns the YAML files of the project, or of the training data, at `path`, with its domain and configuration."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir() and path.suffix.lower() not in YAML_SUFFIXES:
        raise InputError(f"{path} is not a YAML file. {_LEGACY_ADVICE}")
    if path.name in DOMAIN_NAMES:
        path = path.parent
    if path.is_dir() and has_domain(path):
        roots = [
            entry for entry in path.iterdir() if not entry.is_dir() or entry.name in (*DOMAIN_NAMES, "data", "nlu")
        ]
    else:
        project = next(filter(has_domain, path.resolve().parents[:2]), None)
        roots = [path, *(project / name for name in (*DOMAIN_NAMES, "config.yml"))] if project else [path]
    files = sorted(file for root in roots for file in _list_files(root, YAML_SUFFIXES))
    for file in (file for root in roots for file in _list_files(root, _LEGACY_SUFFIXES) if root.is_dir()):
        with file.open("rb") as stream:  # the converter writes NAME_converted.yml, and keeps the original
            if _LEGACY_DATA.search(stream.read(_SAMPLE_BYTES)) and not any(
                each.stem in (file.stem, f"{file.stem}_converted") for each in files
            ):
                raise InputError(f"{file} has NLU examples, and is not a YAML file. {_LEGACY_ADVICE}")
    return files


def has_domain(directory: epath.Path) -> bool:
    """Returns whether `directory` has a domain file or a domain directory."""
    return any(next(_list_files(directory / name, YAML_SUFFIXES), None) for name in DOMAIN_NAMES)


def read_document(path: epath.Path) -> Document:
    """Returns the content of a YAML file. A file without Rasa's keys is not parsed: it may belong to another tool."""
    with prefix_errors(path):
        if not _DATA_KEY.search(text := read_text(path, MAX_FILE_BYTES).replace("\r\n", "\n").replace("\r", "\n")):
            return Document()
        parser = YAML(typ="safe", pure=True)
        parser.Constructor = _TextConstructor
        try:
            return convert_to_type(parser.load(text) or {}, Document)
        except (YAMLError, RecursionError) as error:
            mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or str(error)
            location = f"line {mark.line + 1}" if mark else "it"
            raise InputError(f"{location} is not valid YAML: {truncate_name(problem)}.") from None


def parse_example(example: str) -> tuple[str, list[Entity]]:
    """Returns the text of `example` without its annotations, and the annotations."""
    text, position, entities = "", 0, []
    for match in _ANNOTATION.finditer(example):
        text += example[position : match.start()]
        if match["json"]:
            data = parse_json(match["json"])
            annotations = convert_to_type(data if isinstance(data, list) else [data], list[_Annotation])
        else:
            annotations = [_Annotation(match["entity"], value=match["value"])]
        words = match["text"].strip()
        start = len(text) + match["text"].index(words)
        for each in annotations if words else ():
            group, value = (
                None if field is None else format_scalar(field).strip() for field in (each.group, each.value)
            )
            entities.append(Entity(each.entity.strip(), each.role, group, value, words, start, start + len(words)))
        text, position = text + match["text"], match.end()
    text += example[position:]
    if _INCOMPLETE_ANNOTATION.search(text):
        raise InputError(f'"{truncate_name(example)}" has an incomplete annotation. Write it as [text](entity).')
    return text, entities


def _list_files(path: epath.Path, suffixes: tuple[str, ...]) -> Iterator[epath.Path]:
    if path.is_dir():
        for entry in path.iterdir():
            yield from () if entry.name.startswith(".") else _list_files(entry, suffixes)
    elif path.suffix.lower() in suffixes and not path.name.startswith((*_UNREAD_STEMS, ".")) and path.exists():
        yield path
