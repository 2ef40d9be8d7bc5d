"""Collects the slots, mappings, synonyms and lookup tables of a Rasa project, and derives a schema's slots."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from etils import epath
from msgspec.structs import replace

from data_pipeline.importers.rasa_files import (
    Condition,
    Document,
    DomainSlot,
    Entity,
    SlotMapping,
    parse_example,
    read_document,
)
from data_pipeline.validation.findings import Findings
from gsat_jax.dialogue import validate_text
from gsat_jax.errors import InputError, prefix_errors
from gsat_jax.schema import Schema
from gsat_jax.text.normalization import normalize_name, normalize_value
from gsat_jax.text.value_types import is_canonical

_BUILT_IN_SLOTS = ("requested_slot", "session_started_metadata")
_ACTION_MAPPING_TYPES = ("custom", "controlled")
INTENT_MAPPING_TYPES = ("from_intent", "from_trigger_intent")
_SLOT_TYPES = {"bool": "boolean", "boolean": "boolean", "float": "number"}
_DEFAULT_RANGE = ("0", "0.0"), ("1", "1.0")  # Rasa writes it for each float slot when it saves or migrates a domain
ANY_ROLE = "from_entity_with_any_role"  # the type of a mapping that the project implies, but does not state


class Example(NamedTuple):
    """An NLU example. `text` is without its annotations."""

    location: str
    intent: str
    text: str
    entities: list[Entity]


@dataclasses.dataclass
class Project:
    """All that a project has besides its examples.

    Attributes:
        synonyms: The text and the value of each entry of a synonym block, by the key of the text.
        inline_synonyms: The same for each entity, from its annotations.
        entity_keys: The keys of each entity's annotated values.
        roles: The roles with which each entity is annotated. None stands for no role.
        pretrained_entities: The entities that an extractor such as Duckling finds without annotations.
    """

    slots: dict[str, DomainSlot] = dataclasses.field(default_factory=dict)
    mappings: dict[str, list[SlotMapping]] = dataclasses.field(default_factory=lambda: defaultdict(list))
    form_slots: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    responses: dict[str, str] = dataclasses.field(default_factory=dict)
    synonyms: dict[str, tuple[str, str]] = dataclasses.field(default_factory=dict)
    lookups: dict[str, list[str]] = dataclasses.field(default_factory=lambda: defaultdict(list))
    inline_synonyms: dict[str, dict[str, tuple[str, str]]] = dataclasses.field(
        default_factory=lambda: defaultdict(dict)
    )
    entity_keys: dict[str, set[str]] = dataclasses.field(default_factory=lambda: defaultdict(set))
    roles: dict[str, dict[str | None, None]] = dataclasses.field(default_factory=lambda: defaultdict(dict))
    pretrained_entities: set[str] = dataclasses.field(default_factory=set)
    language: str | None = None
    has_examples: bool = False

    def resolve_synonym(self, entity: str, text: str) -> str:
        """Returns the value that `text` stands for, as Rasa's `EntitySynonymMapper` does."""
        key = normalize_value(text)
        return (self.inline_synonyms[entity].get(key) or self.synonyms.get(key, (text, text)))[1]


def read_project(files: Iterable[epath.Path], skipped: Findings) -> Project:
    """Returns the project in `files`, and adds what is not imported to `skipped`."""
    project = Project()
    for file in files:
        document = read_document(file)
        with prefix_errors(file):
            _add_domain(project, document)
        _add_nlu_data(project, file, document, skipped)
    return project


def _add_domain(project: Project, document: Document) -> None:
    project.language = document.language or project.language
    for name, slot in (document.slots or {}).items():
        if name not in _BUILT_IN_SLOTS:
            project.slots[name] = slot or DomainSlot()
            project.mappings[name] += project.slots[name].mappings or ()
    for component in document.pipeline if isinstance(document.pipeline, list) else ():
        project.pretrained_entities.update(component.dimensions or ())
    for form_name, required_slots in document.list_forms():
        project.form_slots[form_name] = list(required_slots)
        for name, mappings in required_slots.items():
            project.mappings[name] += [  # a Rasa 2 form fills a slot that it did not request only from an entity
                each
                if each.type in ("from_entity", "from_trigger_intent")
                else replace(each, conditions=[Condition(name)])
                for each in mappings or ()
            ]
    for name, variations in (document.responses or {}).items():
        if texts := [each.text for each in variations or () if each.text and "{" not in each.text]:
            project.responses[name] = texts[0].strip()


def _add_nlu_data(project: Project, file: epath.Path, document: Document, skipped: Findings) -> None:
    if document.stories or document.rules:
        skipped.add_finding(str(file), "stories and rules are not imported.")
    for index, item in enumerate(document.nlu or (), 1):
        if item is None:
            continue
        if not (item.intent or item.synonym or item.lookup or item.regex) or item.examples is msgspec.UNSET:
            raise InputError(
                f'{file}: item {index} of "nlu" needs examples, and one of intent, synonym, lookup, regex.'
            )
        if item.synonym:
            project.synonyms |= {normalize_value(text): (text, item.synonym) for text in item.list_examples()}
        elif item.lookup:
            project.lookups[item.lookup] += item.list_examples()
        elif item.regex:
            message = (
                'Rasa uses it as a feature, not as a constraint. To restrict a slot, add a "pattern" to the schema.'
            )
            skipped.add_finding(f'{file}, regex "{item.regex}"', message)
    for example in iterate_examples(file, document):
        project.has_examples = True
        for entity in example.entities:
            project.roles[entity.name][entity.role] = None
            project.entity_keys[entity.name].add(normalize_value(entity.value or entity.text))
            if entity.value and normalize_value(entity.value) != normalize_value(entity.text):
                project.inline_synonyms[entity.name][normalize_value(entity.text)] = (entity.text, entity.value)


def iterate_examples(file: epath.Path, document: Document) -> Iterator[Example]:
    """Yields the examples of the intents in `document`, which is the content of `file`."""
    for item in document.nlu or ():
        if item and item.intent:
            for number, example in enumerate(item.list_examples(), 1):
                with prefix_errors(location := f'{file}, intent "{item.intent}", example {number}'):
                    validate_text("the example", example)
                    text, entities = parse_example(example)
                yield Example(location, item.intent.partition("/")[0], text, entities)


def select_mappings(project: Project, skipped: Findings) -> dict[str, list[SlotMapping]]:
    """Returns the mappings of each slot that a message can fill. Without a domain, each entity and role is a slot."""
    if not project.slots:
        return {
            f"{entity}_{role}" if role else entity: [SlotMapping("from_entity", entity, role)]
            for entity, roles in project.roles.items()
            for role in roles
        }
    mappings = {}
    for slot in project.slots:
        stated = project.mappings[slot]
        has_mappings = stated or project.slots[slot].mappings is not None  # in Rasa 3, `mappings: []` is for actions
        if has_mappings and all(each.type in _ACTION_MAPPING_TYPES for each in stated) and slot not in project.roles:
            skipped.add_finding(f'slot "{slot}"', "only a custom action sets it, so it is not in the schema.")
        else:
            mappings[slot] = _list_mappings(project, slot)
    return mappings


def _list_mappings(project: Project, slot: str) -> list[SlotMapping]:
    """Returns the stated mappings of `slot`. If none names an entity, the entity with the slot's name fills it."""
    stated = project.mappings[slot]
    has_auto_fill = (project.slots[slot].auto_fill or "").lower() != "false"
    return (
        [*stated, SlotMapping(ANY_ROLE, slot)] if has_auto_fill and not any(each.entity for each in stated) else stated
    )


def match_mappings(project: Project, schema: Schema) -> dict[str, list[SlotMapping]]:
    """Returns the mappings of each slot of `schema`: those of the domain's slot, or entity, with the same name."""
    by_key: dict[str, list[SlotMapping]] = {}
    for entity, roles in project.roles.items():
        by_key[normalize_name(entity)] = [SlotMapping("from_entity", entity)]
        for role in filter(None, roles):
            for name in (role, f"{entity} {role}", f"{role} {entity}"):
                by_key.setdefault(normalize_name(name), []).append(SlotMapping("from_entity", entity, role))
    by_key |= {normalize_name(slot): _list_mappings(project, slot) for slot in project.slots}
    return {
        slot: by_key.get(normalize_name(slot)) or by_key.get(normalize_name(slot.partition(".")[2]), [])
        for slot in schema.slots
    }


def build_slot_fields(project: Project, name: str, mappings: Sequence[SlotMapping]) -> dict[str, Any]:
    """Returns the entry of `schema.json` for the slot `name`."""
    slot = project.slots.get(name, DomainSlot())
    value_type = _SLOT_TYPES.get(slot.type, "string")
    entities = list(dict.fromkeys(each.entity for each in mappings if each.entity))
    synonyms = [pair for entity in entities for pair in project.inline_synonyms[entity].values()]
    intent_values = [
        each.value for each in mappings if each.type in INTENT_MAPPING_TYPES and isinstance(each.value, str)
    ]
    is_closed = value_type == "boolean" or (slot.type == "categorical" and bool(slot.values))
    if is_closed:
        values = (
            ["true", "false"]
            if value_type == "boolean"
            else [each for each in slot.values or () if each and each != "__other__"]
        )
    else:
        keys = {key for entity in entities for key in project.entity_keys[entity]}
        values = [
            *(
                project.resolve_synonym(table, text)
                for table in dict.fromkeys([*entities, name])
                for text in project.lookups.get(table, ())
            ),
            *intent_values,
            *(value for _, value in synonyms),
            *(value for key, (_, value) in project.synonyms.items() if {key, normalize_value(value)} & keys),
        ]
    values_by_key: dict[str, str] = {}
    for value in values:
        if value_type == "string" or is_canonical(value_type, value):
            values_by_key.setdefault(normalize_value(value), value)
    texts_by_value: dict[str, dict[str, str]] = defaultdict(dict)
    for text, value in (*synonyms, *project.synonyms.values()):
        if (listed := values_by_key.get(normalize_value(value))) and normalize_value(text) not in values_by_key:
            texts_by_value[listed].setdefault(normalize_value(text), text)
    has_range = value_type == "number" and not (
        slot.min_value in _DEFAULT_RANGE[0] and slot.max_value in _DEFAULT_RANGE[1]
    )
    return {
        "type": value_type,
        "values": list(values_by_key.values()),
        "open": bool(values_by_key) and not is_closed,
        "synonyms": {value: list(texts.values()) for value, texts in texts_by_value.items()},
        "multiple": slot.type == "list",
    } | ({"minimum": slot.min_value, "maximum": slot.max_value} if has_range else {})


def report_unused_data(project: Project, schema: Schema, skipped: Findings) -> None:
    """Adds the synonyms and lookup tables that `schema` lacks to `skipped`."""
    keys = {normalize_value(value) for slot in schema.slots.values() for value in slot.values}
    for value in dict.fromkeys(value for _, value in project.synonyms.values()):
        if normalize_value(value) not in keys:
            skipped.add_finding(f'synonym "{value}"', "no slot of the schema lists this value.")
    for table, texts in project.lookups.items():
        if not all(normalize_value(project.resolve_synonym(table, text)) in keys for text in texts):
            message = "some entries are not in the schema. A table extends the open slots that its entity fills."
            skipped.add_finding(f'lookup "{table}"', message)
