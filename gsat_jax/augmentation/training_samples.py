"""Collects from the training dialogues what templates are filled with: values, their context words, and whole turns."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gsat_jax.augmentation.library import sample_evenly
from gsat_jax.dialogue import Act, Dialogue, Labels, Turn, get_domain
from gsat_jax.schema import Schema, collect_open_values
from gsat_jax.text.normalization import DONTCARE
from gsat_jax.text.utterance import Utterance, WordSpan

_MAX_DIALOGUES = 3_000
_MAX_WORD_COUNT = 22  # of a turn or a value that is reused
_PRECEDING_WORD_COUNT = 2


class SystemTurn(NamedTuple):
    """What the system said, as text and as acts."""

    text: str = ""
    acts: tuple[Act, ...] = ()


class ValueContext(NamedTuple):
    """The words directly before and after a value, up to any punctuation or other value."""

    preceding: tuple[str, ...]
    following: tuple[str, ...]


class DelexicalizedTurn(NamedTuple):
    """A training turn that only sets slots. `parts` has its text at even indices, and those slots at odd ones."""

    system: SystemTurn
    parts: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class TrainingSamples:
    """What `collect_training_samples` found. It holds training labels, so it must not be part of a model.

    Attributes:
        has_domains: Whether the turns name their active domains.
        has_only_acts: Whether the system has acts and never any text.
        values: Each open slot's labels, the most frequent first.
        contexts: For each slot, the context of each of its mentions.
        questions: For each slot, the system turns that ask for it alone.
        turns: For each domain, or None, its delexicalized turns.
    """

    has_domains: bool
    has_only_acts: bool
    values: Mapping[str, Sequence[str]]
    contexts: Mapping[str, Sequence[ValueContext]]
    questions: Mapping[str, Sequence[SystemTurn]]
    turns: Mapping[str | None, Sequence[DelexicalizedTurn]]


def collect_training_samples(schema: Schema, dialogues: Sequence[Dialogue]) -> TrainingSamples:
    """Returns the samples of up to `_MAX_DIALOGUES` of `dialogues`."""
    dialogues = list(sample_evenly(dialogues, _MAX_DIALOGUES))
    contexts, questions, turns = defaultdict(list), defaultdict(list), defaultdict(list)
    for dialogue in dialogues:
        previous_lists: dict[str, tuple[str, ...]] = {}
        for turn, labels, changes in zip(dialogue.turns, dialogue.labels, dialogue.iterate_changes(), strict=True):
            edited_lists = sorted({slot for slot, _ in labels.lists.items() ^ previous_lists.items()})
            domains, previous_lists = dict.fromkeys(map(get_domain, (*changes, *edited_lists))), labels.lists
            if not labels.scored:
                continue
            system, user = SystemTurn(turn.system, turn.system_acts), Utterance(turn.user)
            is_question = len(turn.system.split()) <= _MAX_WORD_COUNT and not any(act.value for act in system.acts)
            requested_slots = {act.slot for act in system.acts if act.slot}
            if is_question and len(requested_slots) == 1 and any(act.act == "request" for act in system.acts):
                questions[requested_slots.pop()].append(system)
            spans = _locate_changes(user, turn, labels, changes)
            for slot, span in spans.items():
                contexts[slot].append(_extract_context(user, span, list(spans.values())))
            is_complete = len(spans) == len(changes) and len(domains) == 1 and not (labels.requests or edited_lists)
            has_context = is_question and (system.acts or not system.text)
            unchanged = (value for slot, values in labels.state.items() if slot not in changes for value in values)
            is_complete = is_complete and not any(map(user.find_spans, unchanged))  # that value would have no label
            if is_complete and has_context and len(user.words) <= _MAX_WORD_COUNT and not turn.asr:
                turns[next(iter(domains))].append(DelexicalizedTurn(system, _delexicalize(user, spans)))
    values = {
        slot: [value for value in labels if len(value.split()) <= _MAX_WORD_COUNT]
        for slot, labels in collect_open_values(schema, dialogues).items()
    }
    all_turns = [turn for dialogue in dialogues for turn in dialogue.turns]
    has_domains = any(turn.domains is not None for turn in all_turns)
    has_only_acts = any(turn.system_acts for turn in all_turns) and not any(turn.system for turn in all_turns)
    return TrainingSamples(has_domains, has_only_acts, values, dict(contexts), dict(questions), dict(turns))


def count_dialogues_by_domain(schema: Schema, dialogues: Sequence[Dialogue]) -> dict[str | None, int]:
    """Returns how many of `dialogues` use each domain of the slots of `schema`, or 1 for each if they use none.

    A dialogue uses a domain if it sets one of its slots or names it in `domains`. None is for slots without a domain.
    """
    counts = Counter[str | None]()
    for dialogue in dialogues:
        slots = {slot for labels in dialogue.labels for slot in (*labels.state, *labels.lists)}
        counts.update({*map(get_domain, slots), *(domain for turn in dialogue.turns for domain in turn.domains or ())})
    domains = dict.fromkeys(map(get_domain, schema.slots), 1)
    return {domain: counts[domain] for domain in domains if counts[domain]} or domains


def _locate_changes(
    user: Utterance, turn: Turn, labels: Labels, changes: Mapping[str, str | None]
) -> dict[str, WordSpan]:
    """Returns the span of each changed slot whose value is in `user` once and overlaps no other, in text order."""
    labelled_texts = {span.slot: turn.user[span.start : span.end] for span in labels.spans or ()}
    spans: dict[str, WordSpan] = {}
    for slot, value in changes.items():
        matches = user.find_spans(labelled_texts.get(slot, value)) if value and value != DONTCARE else []
        if len(matches) == 1 and all(end <= matches[0][0] or matches[0][1] <= start for start, end in spans.values()):
            spans[slot] = matches[0]
    return dict(sorted(spans.items(), key=lambda entry: entry[1]))


def _extract_context(user: Utterance, span: WordSpan, all_spans: Sequence[WordSpan]) -> ValueContext:
    def take_words(indices: range) -> list[str]:
        def is_context(index: int) -> bool:
            is_word = 0 <= index < len(user.words) and user.words[index].isalpha()
            return is_word and not any(start <= index < end for start, end in all_spans)

        return [user.words[index] for index in itertools.takewhile(is_context, indices)]

    start, end = span
    preceding = take_words(range(start - 1, start - 1 - _PRECEDING_WORD_COUNT, -1))
    return ValueContext(tuple(reversed(preceding)), tuple(take_words(range(end, end + 1))))


def _delexicalize(user: Utterance, spans: Mapping[str, WordSpan]) -> tuple[str, ...]:
    parts, offset = [], 0
    for slot, span in spans.items():
        characters = user.get_character_range(*span)
        parts += [user.text[offset : characters.start], slot]
        offset = characters.stop
    return (*parts, user.text[offset:])
