"""Imports a Rasa project: the domain's slots become a schema, and each NLU example a dialogue of one turn."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

import regex
from etils import epath

from data_pipeline.importers.rasa_files import (
    Entity,
    SlotMapping,
    list_project_files,
    read_document,
)
from data_pipeline.importers.rasa_project import (
    ANY_ROLE,
    INTENT_MAPPING_TYPES,
    Example,
    Project,
    build_slot_fields,
    iterate_examples,
    match_mappings,
    read_project,
    report_unused_data,
    select_mappings,
)
from data_pipeline.importers.result import ImportResult, create_findings
from data_pipeline.importers.value_location import PLACEHOLDER_NOW, ValueLocator, build_labels
from data_pipeline.validation.findings import Findings
from gsat_jax.dialogue import Act, Dialogue, Labels, Span, Turn
from gsat_jax.errors import InputError, prefix_errors, truncate_name
from gsat_jax.schema import Schema
from gsat_jax.text.normalization import normalize_value
from gsat_jax.text.value_types import ValueParser

# The parser types that approximate each entity of Duckling and spaCy. Their other entities are names.
_PRETRAINED_ENTITY_TYPES = {
    "time": ("date", "time"),
    "date": ("date",),
    "email": ("email",),
    "phone-number": ("phone",),
}
_PRETRAINED_ENTITY_TYPES |= dict.fromkeys(
    "number cardinal ordinal amount-of-money money percent duration distance quantity temperature volume".split(),  # noqa: SIM905
    ("number",),
)
_PROPER_NOUN = regex.compile(r"(?<=[\w,] )(?!I\b)\p{Lu}\w*|^\p{Lu}\w*(?: \p{Lu}\w*)*$")


class _Fill(NamedTuple):
    """A value for `slot`. If `needs_question`, Rasa fills the slot only while a form requests it."""

    slot: str
    value: str
    entity: Entity | None
    needs_question: bool


def import_dialogues(path: epath.Path, schema: Schema | None, now: str | None) -> ImportResult:
    """Returns the NLU examples of the Rasa project at `path`, labelled by its slot mappings."""
    files, skipped = list_project_files(path), create_findings()
    project = read_project(files, skipped)
    if schema is None:
        mappings = select_mappings(project, skipped)
        if not mappings:
            raise InputError(
                f"{path} has no slot that a message fills, and no annotated entity. Give the directory that has "
                "domain.yml and data/."
            )
        slots = {slot: build_slot_fields(project, slot, mappings[slot]) for slot in mappings}
        with prefix_errors(path):
            schema = Schema.load({"slots": slots, "language": project.language})
    else:
        mappings = match_mappings(project, schema)
    report_unused_data(project, schema, skipped)
    if project.slots and not project.has_examples:
        note = "No NLU examples were found. If they are outside data/ and nlu/, give their directory as --input."
        return ImportResult(schema, (), skipped, (note,), is_schema_only=True)
    examples = (example for file in files for example in iterate_examples(file, read_document(file)))
    labeller = _Labeller(project, schema, mappings, now, skipped)
    notes = ("Each NLU example is a dialogue of one turn.",)
    return ImportResult(schema, labeller.build_dialogues(examples), skipped, notes)


class _Labeller:
    """Labels examples with the slot values that Rasa would set for them."""

    def __init__(
        self,
        project: Project,
        schema: Schema,
        mappings: Mapping[str, Sequence[SlotMapping]],
        now: str | None,
        skipped: Findings,
    ) -> None:
        self._project, self._schema, self._mappings, self._skipped = project, schema, mappings, skipped
        self._locator, self._now = ValueLocator(schema), datetime.fromisoformat(now) if now else None
        self._parser = ValueParser(schema.language or "en", set[str]().union(*_PRETRAINED_ENTITY_TYPES.values()))
        has_date_slot = any(slot.type == "date" for slot in schema.slots.values())
        self._turn_now = now or (PLACEHOLDER_NOW if has_date_slot else None)

    def build_dialogues(self, examples: Iterable[Example]) -> Iterator[Dialogue]:
        """Yields a dialogue for each example, or one for each question that its slot values depend on."""
        for number, example in enumerate(examples, 1):
            fills = self._list_fills(example)
            for entity in example.entities:
                if not any(fill.entity is entity for fill in fills):
                    name = f'"{entity.name}"' + (f' with the role "{entity.role}"' if entity.role else "")
                    self._skipped.add_finding(example.location, f"the entity {name} fills no slot.", "entity")
            is_complete = not self._report_unannotated_entities(example, {fill.slot for fill in fills})
            for slot in dict.fromkeys(fill.slot for fill in fills if fill.needs_question) or [""]:
                try:
                    labels = self._build_labels(
                        example, [each for each in fills if each.slot == slot or not each.needs_question], is_complete
                    )
                except InputError as error:
                    self._skipped.add_finding(example.location, str(error), "value")
                    continue
                acts = (Act("request", slot),) if slot else ()
                turn = Turn(example.text, self._get_question(slot), acts, now=self._turn_now)
                yield Dialogue("-".join(filter(None, [example.intent, str(number), slot])), (turn,), (labels,))

    def _report_unannotated_entities(self, example: Example, filled_slots: Collection[str]) -> bool:
        """Reports each unfilled slot whose entity needs no annotation and may be in `example`. Returns whether any."""
        is_found = False
        for slot, mappings in self._mappings.items():
            names = [
                each.entity
                for each in mappings
                if each.type == "from_entity" and each.entity and each.accepts_intent(example.intent)
                if each.entity in self._project.pretrained_entities or each.entity not in self._project.roles
            ]
            if slot not in filled_slots and any(self._may_have_entity(example, slot, name) for name in names):
                message = f'it may have a value of "{slot}", whose entity is not annotated, so it is unscored.'
                self._skipped.add_finding(example.location, message, "unannotated")
                is_found = True
        return is_found

    def _may_have_entity(self, example: Example, slot: str, entity: str) -> bool:
        """Returns whether `example` has a typed expression, or else a proper noun, outside its annotations."""
        definition = self._schema.slots[slot]
        slot_types = ("number",) if definition.type == "integer" else (definition.type,)
        types = _PRETRAINED_ENTITY_TYPES.get(entity.lower(), slot_types)
        if types == ("string",):
            ranges = [match.span() for match in _PROPER_NOUN.finditer(example.text)]
        else:
            ranges = [(each.start, each.end) for each in self._parser.parse(example.text, None) if each.type in types]
        return any(all(end <= each.start or each.end <= start for each in example.entities) for start, end in ranges)

    def _list_fills(self, example: Example) -> list[_Fill]:
        fills: list[_Fill] = []
        for slot, mappings in self._mappings.items():
            fills += next(filter(None, (self._apply_mapping(slot, mapping, example) for mapping in mappings)), [])
        # A form fills only the requested slot from an entity that several of its slots accept.
        for index, fill in enumerate(fills):
            slots = {other.slot for other in fills if fill.entity and other.entity is fill.entity}
            if any(
                fill.slot in names and len(slots.intersection(names)) > 1 for names in self._project.form_slots.values()
            ):
                fills[index] = fill._replace(needs_question=True)
        return fills

    def _apply_mapping(self, slot: str, mapping: SlotMapping, example: Example) -> list[_Fill]:
        if not mapping.accepts_intent(example.intent):
            return []
        conditions = [each for each in mapping.conditions or () if each.requested_slot in (None, slot)]
        if mapping.conditions and not conditions:
            return []
        if mapping.type in ("from_entity", ANY_ROLE):
            needs_question = bool(conditions) and all(condition.requested_slot for condition in conditions)
            return [
                _Fill(slot, each.value or self._project.resolve_synonym(each.name, each.text), each, needs_question)
                for each in example.entities
                if each.name == mapping.entity
                and (mapping.type == ANY_ROLE or (each.role == mapping.role and mapping.group in (None, each.group)))
            ]
        if mapping.intent and mapping.type in INTENT_MAPPING_TYPES and isinstance(mapping.value, str):
            return [_Fill(slot, mapping.value, None, bool(conditions) and mapping.type == "from_intent")]
        if mapping.intent and mapping.type == "from_text":
            return [_Fill(slot, example.text, None, bool(conditions))]
        return []

    def _build_labels(self, example: Example, fills: Sequence[_Fill], is_scored: bool) -> Labels:
        """Raises `InputError` if a slot rejects its value. A single-valued slot takes the last one, as in Rasa."""
        items: dict[str, dict[str, tuple[str, Entity | None]]] = defaultdict(dict)
        for slot, text, entity, _ in fills:
            is_relative = not self._now and self._locator.is_relative(slot, entity.text if entity else text)
            value = self._locator.canonicalize(slot, text, self._now)
            if is_relative:
                is_scored = False
                message = "it has a relative date or time, so it is unscored. Pass --now."
                self._skipped.add_finding(example.location, message)
            elif value is None:
                raise InputError(
                    f'the slot "{slot}" does not allow "{truncate_name(text)}", so the example is left out.'
                )
            if value is not None:
                if not self._schema.slots[slot].multiple:
                    items[slot].clear()
                items[slot].setdefault(normalize_value(value), (value, entity))
        values = {slot: tuple(value for value, _ in pairs.values()) for slot, pairs in items.items()}
        spans = [
            Span(slot, each.start, each.end) for slot, pairs in items.items() for _, each in pairs.values() if each
        ]
        return build_labels(self._schema, values, spans, is_scored)

    def _get_question(self, slot: str) -> str:
        names = [*(f"utter_ask_{form}_{slot}" for form in self._project.form_slots), f"utter_ask_{slot}"]
        return next(filter(None, map(self._project.responses.get, names)), "")
