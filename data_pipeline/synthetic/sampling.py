"""Samples schemas from a model-written domain, and labelled dialogues from its scripts with new values."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from datetime import datetime
from random import Random

from msgspec.structs import replace

from data_pipeline.synthetic.scripts import INCIDENTAL, REFUSED, Domain, Line, Mention, SlotSpecification
from gsat_jax.augmentation.library import load_library
from gsat_jax.augmentation.value_sampling import sample_local_time, spawn_generator
from gsat_jax.canonicalization import ValueCanonicalizer
from gsat_jax.dialogue import Act, Dialogue, Labels, Span, Turn
from gsat_jax.schema import Schema, Slot
from gsat_jax.text.normalization import DONTCARE, normalize_name, normalize_value
from gsat_jax.text.value_types import PARSED_TYPES, render_value, sample_value

# For each slot of a sampled schema. The mentions of an omitted slot become values that no slot takes.
_OMISSION_PROBABILITY, _NO_DESCRIPTION_PROBABILITY, _UNTYPED_PROBABILITY = 0.12, 0.25, 0.5
_LISTED_VALUES_PROBABILITY, _NO_RANGE_PROBABILITY = 0.18, 0.4
_BOOLEAN_SPELLINGS = (("true", "false"), ("true", "false"), ("True", "False"), ("yes", "no"))
# For each value of a sampled dialogue.
_SUBSTITUTION_PROBABILITY, _LIBRARY_VALUE_PROBABILITY, _RENDERED_VALUE_PROBABILITY = 0.75, 0.6, 0.5
_TRANSCRIPT_PROBABILITY = 0.25  # for each dialogue: lower case, and no punctuation outside values
_PUNCTUATION_PATTERN = re.compile(r"[,.!?;:]+(?=\s|$)")


class DomainSampler:
    """One random schema for `domain`, whose slot names start with `prefix` and a dot, and dialogues for it.

    Attributes:
        slots: The schema's slots.
    """

    def __init__(self, domain: Domain, prefix: str, rng: Random) -> None:
        self._domain, self._prefix, self._rng, self._library = domain, prefix, rng, load_library("en")
        self._texts = defaultdict(list, {key: list(each.examples) for key, each in domain.slots.items()})
        for mention in (mention for script in domain.scripts for line in script for mention in line.mentions):
            if mention.role != INCIDENTAL:
                self._texts[mention.slot].append(mention.text)
        self._names: dict[str, str] = {}
        self.slots: dict[str, Slot] = {}
        for index, (key, specification) in enumerate(domain.slots.items()):
            if index == 0 or rng.random() >= _OMISSION_PROBABILITY:
                used_names = set(map(normalize_name, self.slots))
                names = [f"{prefix}.{name}" for name in (*specification.names, key)]
                self._names[key] = rng.choice([name for name in names if normalize_name(name) not in used_names])
                self.slots[self._names[key]] = _sample_slot(specification, self._texts[key], rng)
        self._canonicalize = ValueCanonicalizer(Schema(self.slots))

    def sample_dialogue(self, script: Sequence[Line], dialogue_id: str) -> Dialogue:
        """Returns `script` with new values. It ends before a turn with a value that its typed slot cannot parse."""
        pairs = list(self._iterate_turns(script))
        return Dialogue(dialogue_id, tuple(turn for turn, _ in pairs), tuple(labels for _, labels in pairs))

    def _iterate_turns(self, script: Sequence[Line]) -> Iterator[tuple[Turn, Labels]]:
        now = sample_local_time(self._rng)
        is_transcript, substitutions = self._rng.random() < _TRANSCRIPT_PROBABILITY, dict[tuple[str, str], str]()
        used_texts = {mention.text.lower() for line in script for mention in line.mentions}
        state: dict[str, tuple[str, ...]] = {}
        proposals: dict[str, list[str]] = {}
        turn = empty_turn = Turn(domains=(self._prefix,), now=now.isoformat())
        for line in script:
            text, marked = "", []
            for part in line.parts:
                if isinstance(part, str):
                    text += _PUNCTUATION_PATTERN.sub("", part) if is_transcript and line.is_user else part
                    continue
                if (key := (part.slot, part.text.lower())) not in substitutions:
                    substitutions[key] = self._sample_text(part, used_texts, now)
                    used_texts.add(substitutions[key].lower())
                start, text = len(text), text + substitutions[key]
                if (name := self._names.get(part.slot)) and part.role != INCIDENTAL:
                    value = self._get_label(name, part, substitutions[key], now)
                    if value is None and not part.role:
                        return
                    marked.append((part.role, Span(name, start, len(text)), value or ""))
            if not line.is_user:
                acts = self._build_acts(line, [(span.slot, value) for role, span, value in marked if not role])
                proposals |= {
                    act.slot: [each.value for each in acts if each.slot == act.slot and each.value]
                    for act in acts
                    if act.slot and act.value
                }
                turn = replace(empty_turn, system=text, system_acts=acts)
                continue
            state = self._apply_directives(line, state, proposals)
            for role, span, value in marked:
                others = tuple(
                    item for item in state.get(span.slot, ()) if normalize_value(item) != normalize_value(value)
                )
                items = tuple(item for item in others if item != DONTCARE and self.slots[span.slot].multiple)
                state = state | {span.slot: others if role == REFUSED else (*items, value)}
            state = {name: values for name, values in state.items() if values}
            spans = tuple(span for role, span, value in marked if not role and value in state.get(span.slot, ()))
            user = text.lower() if is_transcript and text.isascii() else text
            yield replace(turn, user=user), self._build_labels(state, spans)
            turn = empty_turn

    def _sample_text(self, mention: Mention, used_texts: Container[str], now: datetime) -> str:
        """Returns a text for `mention` outside `used_texts`, or its own. A closed slot's text always stays."""
        specification, rng = self._domain.slots[mention.slot], self._rng
        if specification.listed_values or rng.random() >= _SUBSTITUTION_PROBABILITY:
            return mention.text
        if specification.type in PARSED_TYPES and rng.random() < _RENDERED_VALUE_PROBABILITY:
            generator = spawn_generator(rng)
            text = render_value(
                specification.type, sample_value(specification.type, now, generator), "en", now, generator
            )
        elif specification.kind and rng.random() < _LIBRARY_VALUE_PROBABILITY:
            text = self._library.sample_text(f"values.{specification.kind}", rng)
        else:
            text = rng.choice(self._texts[mention.slot] or [mention.text])
        text = text.lower() if mention.text.islower() and not specification.pattern else text
        name = self._names.get(mention.slot)
        is_valid = name is None or self._canonicalize(name, text, now) is not None
        return text if is_valid and text.lower() not in used_texts else mention.text

    def _get_label(self, name: str, mention: Mention, text: str, now: datetime) -> str | None:
        specification = self._domain.slots[mention.slot]
        if not specification.listed_values:
            return self._canonicalize(name, text, now)
        return mention.value and self.slots[name].values[specification.listed_values.index(mention.value)]

    def _build_acts(self, line: Line, values: list[tuple[str, str]]) -> tuple[Act, ...]:
        keys = [key for name, *arguments in line.directives if name == "request" for key in arguments]
        act = next((name for name, *_ in line.directives if name != "request"), "inform")
        requests = [Act("request", self._names[key]) for key in keys if key in self._names]
        return (*(Act(act, slot, value) for slot, value in values), *requests)

    def _apply_directives(
        self, line: Line, before: dict[str, tuple[str, ...]], proposals: dict[str, list[str]]
    ) -> dict[str, tuple[str, ...]]:
        state = dict(before)
        for directive, *arguments in line.directives:
            for key, _, position in (each.partition(":") for each in arguments[: 1 if directive == "copy" else None]):
                if (name := self._names.get(key)) is None:
                    continue
                if directive == "accept":
                    options, index = proposals.get(name, []), int(position or 1) - 1
                    if self.slots[name].multiple:
                        accepted = options[index : index + 1] if position else options
                        state[name] = tuple(dict.fromkeys([*state.get(name, ()), *accepted]))
                    elif index < len(options):
                        state[name] = (options[index],)
                elif directive == "copy":
                    values = state.get(self._names.get(arguments[1], ""), ())
                    state[name] = tuple(filter(None, (self._canonicalize(name, value) for value in values)))
                else:
                    state[name] = (DONTCARE,) if directive == "dontcare" else ()
        return state

    def _build_labels(self, state: dict[str, tuple[str, ...]], spans: tuple[Span, ...]) -> Labels:
        lists = {name: values for name, values in state.items() if self.slots[name].multiple}
        return Labels({name: values for name, values in state.items() if name not in lists}, spans=spans, lists=lists)


def _sample_slot(specification: SlotSpecification, texts: Sequence[str], rng: Random) -> Slot:
    """Returns one way in which a developer might define the slot of `specification`, whose values include `texts`."""
    description = "" if rng.random() < _NO_DESCRIPTION_PROBABILITY else rng.choice(specification.descriptions)
    slot = Slot(specification.values, description=description, multiple=specification.multiple)
    if specification.type == "boolean":
        spellings = rng.choice(_BOOLEAN_SPELLINGS)
        return replace(slot, values=spellings, type="boolean" if spellings == _BOOLEAN_SPELLINGS[0] else "string")
    if specification.values:
        return slot
    if (specification.type != "string" or specification.pattern) and rng.random() >= _UNTYPED_PROBABILITY:
        slot = replace(slot, type=specification.type, pattern=specification.pattern)
        has_range = rng.random() >= _NO_RANGE_PROBABILITY
        return replace(slot, minimum=specification.minimum, maximum=specification.maximum) if has_range else slot
    if specification.examples and rng.random() < _LISTED_VALUES_PROBABILITY:
        values, is_open = tuple({normalize_value(text): text for text in texts}.values()), rng.random() < 0.4
        return replace(slot, values=values[:: 1 + is_open], open=is_open)
    return slot
