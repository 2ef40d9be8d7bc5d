"""Builds one generated turn: fills templates with values, and records the labels that they imply."""

import itertools
from collections.abc import Mapping, Sequence
from datetime import datetime
from random import Random
from typing import NamedTuple

from gsat_jax.augmentation.library import TemplateLibrary
from gsat_jax.augmentation.slot_profiles import SlotProfile
from gsat_jax.augmentation.training_samples import SystemTurn
from gsat_jax.augmentation.value_sampling import SampledValue, ValueSampler, add_typo
from gsat_jax.dialogue import Act, Labels, Span, Turn, get_domain
from gsat_jax.text.normalization import DONTCARE
from gsat_jax.text.tokenization import tokenize

SlotValues = Mapping[str, tuple[str, ...]]
"""For each slot that is set, its items if it is `multiple`, and else its accepted values."""

_MAX_ATTEMPTS = 8
_MAX_USER_WORDS, _MAX_SYSTEM_WORDS = 30, 26
_SENTENCE_SEPARATORS = (". ", ". ", ", ", ", ", " ", "! ", " - ", "... ")
_ENDINGS = ("", "", "", "", ".", ".", "!", "!!", "...", " :)", "?", "?!", " 🙂", " 👍")
_CONJUNCTION_PROBABILITY, _TYPO_PROBABILITY, _QUOTE_PROBABILITY = 0.25, 0.1, 0.01


class GeneratedTurn(NamedTuple):
    """A turn with its labels.

    Attributes:
        before: The labels of the state before it.
        turn: The input.
        labels: The labels after it. `informs` has the single-valued slots that it sets.
        unlisted: The values that the user asks for and their slots do not allow, as typed. `labels` ignores them.
        refused: The slots for which the user refuses a value, whether or not that is the current one.
        cleared: The slots that the user withdraws, whether or not they are set.
        refers_to_state: Whether the value that it sets depends on `before`, as with "the other one".
        domain: The domain of all slots that it involves.
    """

    before: Labels
    turn: Turn
    labels: Labels
    unlisted: Mapping[str, str]
    refused: tuple[str, ...]
    cleared: tuple[str, ...]
    refers_to_state: bool
    domain: str | None


class InfeasibleTurnError(Exception):
    """The schema or the state lacks what a scenario needs, so the caller samples another."""


class Segment(NamedTuple):
    """A part of the user's text. A value has its `slot` if the turn sets it, and an empty one if not."""

    text: str
    slot: str | None = None


class TurnBuilder:
    """Accumulates one turn in the domain of `profiles`, from the state `before`. Use each instance once.

    Attributes:
        system: The system's part of the turn.
        focus: The slots that the context identifies, so that their values need no words around them.
        requests: What the user asks for.
        refers_to_state: See `GeneratedTurn`.
    """

    def __init__(
        self,
        library: TemplateLibrary,
        sampler: ValueSampler,
        profiles: Sequence[SlotProfile],
        before: SlotValues,
        now: datetime,
        rng: Random,
    ) -> None:
        self.library, self.profiles, self.before, self.rng = library, profiles, before, rng
        self._sampler, self._now = sampler, now
        self.system, self.focus, self.requests = SystemTurn(), set[str](), list[str]()
        self._after, self._informs, self._unlisted = dict(before), dict[str, str](), dict[str, str]()
        self.refers_to_state, self._refused, self._cleared = False, list[str](), list[str]()
        self._used_slots, self._used_texts = set[str](), set[str]()
        self._sentences: list[list[Segment]] = []

    def sample_slot(
        self, *, is_set: bool | None = None, is_multiple: bool | None = None, is_boolean: bool | None = False
    ) -> SlotProfile:
        """Returns a random slot that the turn has not used. A condition that is None does not apply."""
        profiles = [
            profile
            for profile in self.profiles
            if profile.name not in self._used_slots
            and is_set in (None, self.before.get(profile.name, (DONTCARE,)) != (DONTCARE,))
            and is_multiple in (None, profile.slot.multiple)
            and is_boolean in (None, bool(profile.booleans))
        ]
        return self.use_slot(self.sample_choice(profiles))

    def use_slot(self, profile: SlotProfile) -> SlotProfile:
        """Returns `profile`, and keeps `sample_slot` from returning it."""
        self._used_slots.add(profile.name)
        return profile

    def sample_choice[T](self, choices: Sequence[T]) -> T:
        """Returns a random one of `choices`, which a scenario cannot do without."""
        if not choices:
            raise InfeasibleTurnError
        return self.rng.choice(choices)

    def sample_value(self, profile: SlotProfile, *, must_be_allowed: bool = False) -> SampledValue:
        """Returns a value for `profile` whose words overlap neither its current value nor one that the turn has."""
        excluded_texts = self._used_texts.union(map(_join_words, self.before.get(profile.name, ())))
        for _ in range(_MAX_ATTEMPTS):
            value = self._sampler.sample_value(profile, self._now, self.rng, is_in_focus=profile.name in self.focus)
            if value and (value.is_allowed or not must_be_allowed):
                texts = {_join_words(value.label), _join_words(value.text)}
                if not any(text in other or other in text for text in texts for other in excluded_texts):
                    self._used_texts |= texts
                    return value
        raise InfeasibleTurnError

    def sample_old_value(self, profile: SlotProfile, current_probability: float = 0.75) -> SampledValue:
        """Returns the current value of `profile` with `current_probability` if it has one, and else another."""
        label = self.rng.choice(self.before.get(profile.name, (DONTCARE,)))
        if label == DONTCARE or self.rng.random() >= current_probability:
            return self.sample_value(profile)
        self._used_texts.add(_join_words(label))
        self.focus.add(profile.name)
        return self._sampler.restate_value(profile, label, self._now, self.rng)

    def sample_noun(self, profile: SlotProfile) -> str:
        """Returns what a user may call the slot of `profile`."""
        section = f"nouns.{profile.wording_kind}"
        if section in self.library.sections and self.rng.random() < 0.5:
            return self.library.sample_text(section, self.rng)
        return self.rng.choice(profile.nouns)

    def set_value(self, profile: SlotProfile, value: SampledValue, *alternatives: SampledValue) -> list[Segment]:
        """Labels `value` as set or added, with `alternatives` accepted in its place. Returns its bare text."""
        name = profile.name
        if not value.is_allowed:
            self._unlisted[name] = value.text
        elif profile.slot.multiple and value.label != DONTCARE:
            self._after[name] = (*(item for item in self._after.get(name, ()) if item != DONTCARE), value.label)
        else:
            self._after[name] = (value.label, *(other.label for other in alternatives))
            self._informs |= {} if profile.slot.multiple else {name: value.label}
        return [Segment(value.text, name)]

    def reject_value(self, profile: SlotProfile, value: SampledValue) -> list[Segment]:
        """Labels `value` as removed if the slot has it. Returns its bare text."""
        if remaining := tuple(item for item in self._after.pop(profile.name, ()) if item != value.label):
            self._after[profile.name] = remaining
        self._refused.append(profile.name)
        return [Segment(value.text, "")]

    def clear_slot(self, name: str) -> None:
        """Labels the slot `name` as unset."""
        self._after.pop(name, None)
        self._cleared.append(name)

    def add_context(self, profile: SlotProfile, value: SampledValue, segments: list[Segment]) -> list[Segment]:
        """Returns the bare `segments` of `value`, with words that identify its slot if needed, and sometimes if not."""
        rng, section = self.rng, f"phrases.{profile.wording_kind}"
        if (value.is_recognizable or profile.name in self.focus) and rng.random() < 0.6:
            return segments
        has_phrases, draw = section in self.library.sections, rng.random()
        if profile.contexts and draw < (0.5 if has_phrases else 0.9):
            preceding, following = rng.choice(profile.contexts)
            prefix, suffix = "".join(f"{word} " for word in preceding), "".join(f" {word}" for word in following)
            return [Segment(prefix), *segments, Segment(suffix)]
        section = section if has_phrases and draw < 0.93 else "named_value"
        return self.fill_template(self.expand_template(profile, section), {"value": segments}, slot=profile)

    def expand_template(self, profile: SlotProfile, section: str) -> list[str]:
        """Returns an expansion of `section` in which no word beside a placeholder belongs in a label of `profile`."""
        if section not in self.library.sections:
            raise InfeasibleTurnError
        for _ in range(_MAX_ATTEMPTS):
            parts = self.library.expand(section, self.rng)
            if not profile.edge_words or not any(
                profile.edge_words.intersection(tokenize(parts[index - 1])[-1:] + tokenize(parts[index + 1])[:1])
                for index in range(1, len(parts), 2)
            ):
                return parts
        raise InfeasibleTurnError

    def fill_template(
        self, parts: Sequence[str], fillers: Mapping[str, list[Segment]], **slots: SlotProfile
    ) -> list[Segment]:
        """Returns `parts` with each placeholder replaced by its entry of `fillers`, or a noun for that of `slots`."""
        segments = []
        for index, part in enumerate(parts):
            if index % 2 == 0:
                segments.append(Segment(part))
            else:
                segments += fillers[part] if part in fillers else [Segment(self.sample_noun(slots[part]))]
        return segments

    def add_sentence(self, segments: list[Segment], *, is_first: bool = False) -> None:
        """Adds `segments` to the end of the user's text, or to its start."""
        self._sentences.insert(0 if is_first else len(self._sentences), segments)

    def set_system_turn(
        self, section: str, acts: Sequence[Act], texts: Mapping[str, str], **slots: SlotProfile
    ) -> None:
        """Makes the system say a template of `section`, with `texts` and the nouns of `slots` in its placeholders."""
        fillers = {name: [Segment(text)] for name, text in texts.items()}
        segments = self.fill_template(self.library.expand(section, self.rng), fillers, **slots)
        self.system = SystemTurn("".join(segment.text for segment in segments), tuple(acts))

    def build_turn(self, domains: tuple[str, ...] | None, *, has_now: bool) -> GeneratedTurn:
        """Returns the finished turn, with random typos, letter case and punctuation."""
        segments = self._vary_spelling(self._join_sentences())
        user = "".join(segment.text for segment in segments)
        if len(tokenize(user)) > _MAX_USER_WORDS or len(tokenize(self.system.text)) > _MAX_SYSTEM_WORDS:
            raise InfeasibleTurnError
        offsets = itertools.accumulate((len(segment.text) for segment in segments), initial=0)
        spans = tuple(
            Span(slot, start, start + len(text)) for (text, slot), start in zip(segments, offsets, strict=False) if slot
        )
        turn = Turn(
            user, self.system.text, self.system.acts, domains=domains, now=self._now.isoformat() if has_now else None
        )
        state, lists = self._split_lists(self._after)
        labels = Labels(state, tuple(self.requests), self._informs, spans, lists=lists)
        state_before, lists_before = self._split_lists(self.before)
        before, domain = Labels(state_before, lists=lists_before), get_domain(self.profiles[0].name)
        refused, cleared = tuple(self._refused), tuple(self._cleared)
        return GeneratedTurn(before, turn, labels, self._unlisted, refused, cleared, self.refers_to_state, domain)

    def _split_lists(self, values: SlotValues) -> tuple[dict[str, tuple[str, ...]], dict[str, tuple[str, ...]]]:
        lists = {each.name: values[each.name] for each in self.profiles if each.slot.multiple and each.name in values}
        return {name: items for name, items in values.items() if name not in lists}, lists

    def _join_sentences(self) -> list[Segment]:
        segments: list[Segment] = []
        for sentence in self._sentences:
            previous_text = "".join(segment.text for segment in segments)
            if previous_text:
                segments.append(Segment(self.rng.choice(_SENTENCE_SEPARATORS) if previous_text[-1].isalnum() else " "))
                if self.rng.random() < _CONJUNCTION_PROBABILITY:
                    segments.append(Segment(self.library.sample_text("conjunction", self.rng) + " "))
            segments += sentence
        return [segment for segment in segments if segment.text]

    def _vary_spelling(self, segments: list[Segment]) -> list[Segment]:
        rng, draw = self.rng, self.rng.random()
        if not segments:
            return segments
        if segments[-1].slot is not None or segments[-1].text[-1].isalnum():
            segments = [*segments, Segment(rng.choice(_ENDINGS))]
        elif segments[-1].text[-1] in ".!?" and rng.random() < 0.4:
            segments = [*segments[:-1], Segment(segments[-1].text.rstrip(".!?"))]
        varied = []
        for index, (text, slot) in enumerate(segments):
            if slot is None and rng.random() < _TYPO_PROBABILITY:
                text = add_typo(text, rng)
            if slot is None and draw < 0.15:  # as a speech recognizer writes
                text = text.replace(",", "").replace("'", "" if draw < 0.07 else "'")
            if draw < 0.45:
                text = text.lower()
            elif draw > 0.8 and slot is not None and text.islower() and text.replace(" ", "").isalpha():
                text = text.title()
            elif index == 0 and slot is None:
                text = text[:1].upper() + text[1:]
            is_quoted = slot is not None and rng.random() < _QUOTE_PROBABILITY
            varied += [Segment('"'), Segment(text, slot), Segment('"')] if is_quoted else [Segment(text, slot)]
        return varied


def _join_words(text: str) -> str:
    """Returns the words of `text` with a space around each, so that `in` compares whole words."""
    return f" {' '.join(tokenize(text))} "
