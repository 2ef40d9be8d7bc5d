"""Finds the mentions of values in a logged conversation, and the English wording that puts one in doubt."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import regex

from data_pipeline.importers.tool_calls import CallSummary
from data_pipeline.importers.value_location import ValueLocator
from gsat_jax.dialogue import Turn, get_domain
from gsat_jax.schema import Schema, iterate_phrases
from gsat_jax.text.tokenization import split_identifier, tokenize
from gsat_jax.text.value_matching import ValueMatcher
from gsat_jax.text.value_types import PARSED_TYPES, ValueParser

CLOCK_TYPES = ("date", "time")

_NEGATION_WORDS = (
    r"(?:\b(?:no|nope|nah|not|never|nothing|neither|nor|cannot|dont|cant|without|except|hate|dislike|avoid|skip|forget"
    r"|remove|drop|(?:anything|anywhere) but|other than|rather than|instead of)|n['’]t)\b"
)
NEGATION = regex.compile(_NEGATION_WORDS, regex.IGNORECASE)
ACCEPTANCE = regex.compile(
    r"\b(?:yes|yeah|yep|ok|okay|sure|fine|good|great|perfect|correct|right|works|take|first|second|third|last)\b",
    regex.IGNORECASE,
)
CORRECTION = regex.compile(
    r"^no\b|\b(?:not|actually|instead|rather|change|switch|sorry|meant|correction|mistake|wrong|make (?:it|that)"
    r"|no wait)\b",
    regex.IGNORECASE,
)
# These match at a mention's start or end. A negation's scope is 4 words of its clause. "No later than" is a bound.
_NEGATION_BEFORE = regex.compile(
    rf"(?<=(?<!why ){_NEGATION_WORDS}"
    r"(?: +(?!(?:but|and|just|than|before|after|over|under)\b)[\w'’]+){0,4} +\p{Sc}?)",
    regex.IGNORECASE,
)
_NEGATION_AFTER = regex.compile(
    r"(?: \w+)? (?:(?:is|are|does|do|would|will)(?: not|n['’]t| too)|won['’]t|is no good)\b", regex.IGNORECASE
)
_ALTERNATIVE = regex.compile(r"(?<=\bor (?:\w+ )?)|[^\s,.?!]*(?: \w+)?,? or\b(?! so\b)", regex.IGNORECASE)
_QUESTION = regex.compile(r"[^.!?]*\?")
_EXCLUSION_NAME = regex.compile(r"\b(?:no\b(?! of)|without|omit|exclu|remov|avoid|dislik|allerg|restrict)")
_MIN_KEYWORD_LENGTH = 4
_GENERIC_NAME_WORDS = frozenset({"need", "needs", "want", "wants", "with", "have", "include", "required", "requires"})
_CACHE_SIZE = 2**10


class Mention(NamedTuple):
    """A character range in the user's text."""

    turn_index: int
    start: int
    end: int

    def overlaps(self, other: "Mention") -> bool:
        """Returns whether the two share a character."""
        return self.turn_index == other.turn_index and self.start < other.end and other.start < self.end

    def is_inside(self, other: "Mention") -> bool:
        """Returns whether `other` is longer, and contains this mention."""
        return self != other and self.overlaps(other) and other.start <= self.start and self.end <= other.end


class MentionFinder:
    """Finds the values of the slots of `schema` in the user's text. `summary` adds values to the open slots.

    Attributes:
        parse: Returns the typed expressions in a text, given `now`.
        keywords: The words that name each boolean slot.
    """

    def __init__(self, schema: Schema, locator: ValueLocator, summary: CallSummary) -> None:
        self._schema, self._locator = schema, locator
        self._is_english = (schema.language or "en").lower().split("-")[0] == "en"
        types = {*CLOCK_TYPES, *(slot.type for slot in schema.slots.values())}.intersection(PARSED_TYPES)
        self.parse = functools.lru_cache(_CACHE_SIZE)(ValueParser(schema.language or "en", types).parse)
        self.keywords = _find_boolean_keywords(schema)
        string_slots = {name: slot for name, slot in schema.slots.items() if slot.type == "string"}
        open_slots = defaultdict(list)
        for tool in schema.tool_names or ("",):
            for name, path in schema.get_argument_paths(tool).items():
                if name in string_slots and not string_slots[name].closed:
                    open_slots[path].append(name)
        logged_phrases = ((name, text, text) for path, text in summary.strings for name in open_slots.get(path, ()))
        self._matcher = ValueMatcher([*iterate_phrases(string_slots), *logged_phrases], fuzzy=False)

    def find_mentions(self, turns: Sequence[Turn], indices: range, slot: str, value: str) -> list[Mention]:
        """Returns the mentions of `value`. One inside a date or time, as the 6 of "6 pm", counts only if all are."""
        mentions = [
            Mention(index, *bounds)
            for index in indices
            for bounds in self._locator.find_ranges(slot, value, turns[index].user, turns[index].local_time)
        ]

        def is_nested(mention: Mention) -> bool:
            turn = turns[mention.turn_index]
            expressions = (each for each in self.parse(turn.user, turn.local_time) if each.type in CLOCK_TYPES)
            return any(mention.is_inside(Mention(mention.turn_index, each.start, each.end)) for each in expressions)

        return [mention for mention in mentions if not is_nested(mention)] or mentions

    def find_possible_values(self, turn: Turn, slots: Collection[str]) -> Iterator[tuple[str, int, int]]:
        """Yields the slot and character range of each listed, logged, typed or pattern value in the user's text."""
        canonicalizer, expressions = self._locator.canonicalize, self.parse(turn.user, turn.local_time)
        for slot, value in dict.fromkeys(mention[:2] for mention in self._matcher.find_in_text(turn.user)[1]):
            if slot in slots:
                yield from ((slot, *bounds) for bounds in self._locator.find_ranges(slot, value, turn.user))
        for slot in slots:
            definition = self._schema.slots[slot]
            if definition.type == "string" and definition.pattern:
                yield from ((slot, *each) for each in canonicalizer.find_pattern_matches(definition.pattern, turn.user))
            for value_type, start, end, readings in expressions:
                if value_type == definition.type and (not readings or canonicalizer.select_reading(slot, readings)):
                    yield slot, start, end

    def is_negated(self, slot: str, text: str, mention: Mention) -> bool:
        """Returns whether `text` negates `mention`. That is how a user gives a slot such as `exclude` its value."""
        if not self._is_english or _EXCLUSION_NAME.search(split_identifier(slot.split(".", 1)[-1]).lower()):
            return False
        return bool(_NEGATION_BEFORE.match(text, mention.start) or _NEGATION_AFTER.match(text, mention.end))

    def find_first_statement(self, turns: Sequence[Turn], slot: str, mentions: Sequence[Mention]) -> Mention | None:
        """Returns the first of `mentions` that is not negated, an alternative, or a question that a later one settles.

        In a language other than English, that is the first one in the last turn that has any.
        """
        for mention in mentions:
            text, is_repeated = turns[mention.turn_index].user, mention.turn_index < mentions[-1].turn_index
            is_alternative = not self._schema.slots[slot].multiple and _ALTERNATIVE.match(text, mention.start)
            is_unsettled = is_repeated and (not self._is_english or _QUESTION.match(text, mention.end))
            if not (is_alternative or is_unsettled or self.is_negated(slot, text, mention)):
                return mention
        return None


def resolve_overlaps[Key](mentions: Mapping[Key, list[Mention]]) -> dict[Key, list[Mention]]:
    """Drops each mention that is inside another value's or is another value's only one, unless none would be left."""
    by_turn = defaultdict(list)
    for own in mentions.values():
        for mention in own:
            by_turn[mention.turn_index].append(mention)
    outermost = {
        key: [each for each in own if not any(map(each.is_inside, by_turn[each.turn_index]))] or own
        for key, own in mentions.items()
    }
    claimed = {own[0] for own in outermost.values() if len(own) == 1}
    return {key: [each for each in own if each not in claimed] or own for key, own in outermost.items()}


def _find_boolean_keywords(schema: Schema) -> dict[str, frozenset[str]]:
    """Returns the words of each boolean slot's name that no other name in its domain has."""
    words = {
        name: {(get_domain(name), word) for word in tokenize(split_identifier(name.split(".", 1)[-1]))}
        for name in schema.slots
    }
    counts = Counter(entry for entries in words.values() for entry in entries)
    return {
        name: frozenset(
            word for domain, word in words[name] if counts[domain, word] == 1 and len(word) >= _MIN_KEYWORD_LENGTH
        )
        - _GENERIC_NAME_WORDS
        for name, slot in schema.slots.items()
        if slot.type == "boolean"
    }
