"""Supervision: splits dialogues into per-frame examples, builds their targets, and computes the loss."""

import functools
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from msgspec.structs import replace

from gsat_jax.augmentation.turn_builder import GeneratedTurn
from gsat_jax.dialogue import Dialogue, Labels, Turn, get_domain
from gsat_jax.io.records import Record
from gsat_jax.models.base import ModelVocabulary
from gsat_jax.models.candidates.candidate_generation import FIRST_ACT, ParsedTurn, TurnText, update_offers_and_ages
from gsat_jax.models.candidates.features import PackedInputs, unpack_inputs
from gsat_jax.models.candidates.heads import CLEAR, DONT_CARE, FIRST_HOST_CANDIDATE, FIRST_SPAN, KEEP, TaggerOutput
from gsat_jax.models.candidates.network import NetworkOutput
from gsat_jax.models.candidates.schema_index import REMOVAL_SUFFIX, Frame, ParsedSpans, SchemaIndex
from gsat_jax.models.candidates.shapes import Shape
from gsat_jax.models.candidates.vocabulary import USER_ACT_PREFIX
from gsat_jax.nn.layers import compute_binary_loss, compute_choice_loss
from gsat_jax.runtime.padding import MASKED_LOGIT, AnyArray
from gsat_jax.runtime.randomness import sample_item
from gsat_jax.state import State, list_items
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.utterance import Utterance

ALL_OCCURRENCES = -1
"""`ValueTag.occurrence` when the labels do not say which occurrence is meant."""

ALL_ITEMS = "\0all"
"""In `Example.after`, the target of a removal row when the turn clears or replaces the whole list."""

Lists = dict[str, tuple[str, ...]]

_TAGGER_WEIGHT, _ACTS_WEIGHT = 0.5, 0.5
_GENERATED_AGES = (0, 0, 0, 1, 1, 2, 3, 5)


class ValueTag(Record, frozen=True, array_like=True):
    """A slot's value in a text. `occurrence` is the index of the intended match in that text."""

    slot: str
    value: str
    occurrence: int = ALL_OCCURRENCES


class Example(Record, frozen=True, array_like=True):
    """One frame of one turn.

    Attributes:
        turn: The input.
        frame_index: The index among the turn's frames.
        before: The gold state before the turn, without its `multiple` slots.
        after: The accepted spellings of the frame's slots that are set after the turn. For the two rows of a `multiple`
            slot, those of all items that the turn adds, and removes.
        requests: The gold requests.
        acts: The names of the gold user acts, if the data has them.
        user_tags: The values in the user's text.
        system_tags: The values in the system's text.
        lists_before: The `multiple` slots of the gold state before the turn.
    """

    turn: Turn
    frame_index: int
    before: State
    after: dict[str, tuple[str, ...]]
    requests: tuple[str, ...]
    acts: tuple[str, ...]
    user_tags: tuple[ValueTag, ...]
    system_tags: tuple[ValueTag, ...]
    lists_before: Lists = {}  # noqa: RUF012 (msgspec copies the default)

    @property
    def full_before(self) -> State:
        """`before` with `lists_before`: the state that the network reads."""
        return replace(self.before, values=self.before.values | self.lists_before) if self.lists_before else self.before


def build_examples(dialogue: Dialogue, schema_index: SchemaIndex) -> Iterator[Example]:
    """Yields an example per frame of each scored turn. State labels suffice: spans and acts locate values better."""
    dialogue_tags, before = [ValueTag(slot, value) for slot, value in dialogue.list_values()], State()
    for turn, labels, changes in zip(dialogue.turns, dialogue.labels, dialogue.iterate_changes(), strict=True):
        user = _MentionFinder(turn.get_weighted_hypotheses()[0][0], turn, schema_index)
        system = _MentionFinder(turn.system, turn, schema_index)
        lists_before = {slot: value for slot, value in before.values.items() if not isinstance(value, str)}
        edits = _build_list_edits(lists_before, labels.lists, user)
        after = {slot: user.add_spellings(slot, values) for slot, values in (labels.state | edits).items()}
        user_tags = tuple(_iterate_user_tags(turn, labels, after, changes.keys() | edits.keys(), user.utterance))
        # Without system acts, the offers are the values in the system's text that any turn's labels have.
        act_tags = [
            ValueTag(act.slot, act.value) for act in turn.system_acts if act.slot in schema_index.slots and act.value
        ]
        offer_tags = [
            ValueTag(tag.slot, spelling)
            for tag in (act_tags if turn.system_acts else dialogue_tags)
            for spelling in system.add_spellings(tag.slot, (tag.value,))
        ]
        system_tags = tuple(_filter_mentioned(offer_tags, system.utterance, turn))
        acts = tuple(dict.fromkeys(act.act for act in labels.gold_acts))
        values_before = replace(
            before, values={slot: value for slot, value in before.values.items() if slot not in lists_before}
        )
        for frame_index, frame in enumerate(schema_index.get_frames(turn) if labels.scored else ()):
            frame_after = {
                slot: system.add_spellings(slot, values) for slot, values in after.items() if slot in frame.slots
            }
            yield Example(
                turn,
                frame_index,
                values_before,
                frame_after,
                labels.requests,
                acts,
                user_tags,
                system_tags,
                lists_before,
            )
        before = _build_gold_state(before, turn, labels, system_tags, schema_index)


def build_generated_example(
    generated: GeneratedTurn, schema_index: SchemaIndex, rng: np.random.Generator, *, detects_unlisted: bool
) -> Example:
    """Returns the example of the frame that `generated` is about, with random ages in its previous state.

    With `detects_unlisted`, the target of a value that its slot does not allow is its text, which decodes as unmatched.
    """
    before, turn, labels, unlisted, *_, domain = generated
    for slot, text in unlisted.items():
        if not detects_unlisted:
            labels = replace(labels, spans=tuple(span for span in labels.spans or () if span.slot != slot))
        elif schema_index.definitions[slot].multiple:
            labels = replace(labels, lists=labels.lists | {slot: (*labels.lists.get(slot, ()), text)})
        else:
            labels = replace(labels, state=labels.state | {slot: (text,)})
    frames, dialogue = schema_index.get_frames(turn), Dialogue("", (Turn(domains=turn.domains), turn), (before, labels))
    index = next(index for index, frame in enumerate(frames) if domain in map(get_domain, frame.slots))
    example = list(build_examples(dialogue, schema_index))[len(frames) + index]
    ages = {slot: sample_item(_GENERATED_AGES, rng) for slot in example.before.ages}
    return replace(example, before=replace(example.before, ages=ages))


class _MentionFinder:
    """Finds how one text of `turn` spells canonical values."""

    def __init__(self, text: str, turn: Turn, schema_index: SchemaIndex) -> None:
        self.utterance, self._turn, self._schema_index = Utterance(text), turn, schema_index

    def add_spellings(self, slot: str, values: tuple[str, ...]) -> tuple[str, ...]:
        """Returns `values`, then each typed expression, or item's synonym, in the text that means one of them."""
        definition = self._schema_index.definitions[slot]
        synonyms = [synonym for value in values for synonym in definition.synonyms.get(value, ())]
        spellings = list(filter(self.utterance.find_spans, synonyms)) if definition.multiple else []
        if kind := self._schema_index.value_kinds.get(slot):
            for span, readings in self._parsed_spans.items():
                if any(reading in values for reading in readings.get(kind, ())):
                    spellings.append(self.utterance.get_text(*span))
        return tuple(dict.fromkeys([*values, *spellings])) if spellings else values

    def is_mentioned(self, slot: str, value: str) -> bool:
        """Whether the text has any spelling of `value`."""
        return any(map(self.utterance.find_spans, self.add_spellings(slot, (value,))))

    @functools.cached_property
    def _parsed_spans(self) -> ParsedSpans:
        return self._schema_index.parse_spans(self.utterance, self._turn)


def _build_list_edits(before: Lists, after: Lists, user: _MentionFinder) -> Lists:
    """Returns the items that each row of a `multiple` slot should name.

    Items that are dropped without being mentioned are `ALL_ITEMS` if no unmentioned item survives them.
    """
    edits: Lists = {}
    for slot in before | after:
        old_items, new_items = before.get(slot, ()), after.get(slot, ())
        old_keys, new_keys = set(map(normalize_value, old_items)), set(map(normalize_value, new_items))
        unmentioned = [item for item in old_items if not user.is_mentioned(slot, item)]
        added = [item for item in new_items if normalize_value(item) not in old_keys or user.is_mentioned(slot, item)]
        removed = [item for item in old_items if normalize_value(item) not in new_keys]
        if new_items and removed == [DONTCARE]:  # any new item replaces it
            removed = []
        elif unmentioned and set(unmentioned) <= set(removed):
            removed = [ALL_ITEMS]
        edits |= {slot: tuple(added), slot + REMOVAL_SUFFIX: tuple(removed)}
    return {name: items for name, items in edits.items() if items}


class Targets(NamedTuple):
    """The training targets for one frame.

    Attributes:
        accepted: Each slot's correct outcomes, except for the tagger's spans, which the host cannot know.
        correct_ends: The end at which a span starting at each token equals the slot's value, or -1.
        slot_labels: The slots that each token may belong to. The last row is for no slot.
        lengths: The length of the value that starts at each token, or 0.
        requests: The gold requests.
        acts: The user's acts: 1 for present, -1 for absent, 0 for unknown.
    """

    accepted: Bool[AnyArray, "*batch slot outcome"]
    correct_ends: Int[AnyArray, "*batch slot token"]
    slot_labels: Bool[AnyArray, "*batch slot_or_none token"]
    lengths: Int[AnyArray, "*batch token"]
    requests: Bool[AnyArray, "*batch requestable"]
    acts: Float[AnyArray, "*batch source"]


def build_targets(
    example: Example,
    parsed_turn: ParsedTurn,
    frame: Frame,
    shape: Shape,
    schema_index: SchemaIndex,
    vocabulary: ModelVocabulary,
) -> Targets:
    """Returns the targets of `example` for `frame`, padded to `shape`."""
    accepted, correct_ends = _build_outcome_targets(example, parsed_turn, frame, shape, schema_index)
    slot_labels, lengths = _build_tagger_targets(example, parsed_turn.turn_text, frame, shape)
    requests = np.zeros(shape.requestable_count, bool)
    requests[[frame.requestable[name] for name in example.requests if name in frame.requestable]] = True
    return Targets(accepted, correct_ends, slot_labels, lengths, requests, _build_act_targets(example, vocabulary))


@jax.named_scope("loss")
def compute_frame_loss(output: NetworkOutput, inputs: PackedInputs, targets: Targets) -> Float[Array, ""]:
    """Returns the joint loss of the scorer, the tagger, the requests and the user acts.

    The scorer is trained on the spans that the tagger proposed. A slot with no correct outcome contributes 0.
    """
    correct_spans = output.proposed.gather_at_starts(targets.correct_ends) == output.proposed.ends
    accepted = targets.accepted.at[:, FIRST_SPAN:FIRST_HOST_CANDIDATE].set(correct_spans) & (
        output.slots > MASKED_LOGIT
    )
    slots = compute_choice_loss(output.slots, accepted).sum()
    requests = compute_binary_loss(output.requests, targets.requests).sum(
        where=unpack_inputs(inputs).requestable.names > 0
    )
    acts = compute_binary_loss(output.acts, targets.acts > 0).sum(where=targets.acts != 0)
    tagger = _compute_tagger_loss(output.tags, targets)
    return slots + requests + _TAGGER_WEIGHT * tagger + _ACTS_WEIGHT * acts


def _build_gold_state(
    before: State, turn: Turn, labels: Labels, system_tags: Iterable[ValueTag], schema_index: SchemaIndex
) -> State:
    """Returns the gold state after `turn`. A value keeps its spelling for as long as `labels` accept it."""
    kept = {slot: value for slot, value in before.values.items() if value in labels.state.get(slot, ())}
    values = {slot: kept.get(slot, spellings[0]) for slot, spellings in labels.state.items()} | labels.lists
    offers, ages = update_offers_and_ages(
        before, turn, values, {tag.slot: tag.value for tag in system_tags}, schema_index
    )
    return State(values, offers=offers, ages=ages)


def _iterate_user_tags(
    turn: Turn, labels: Labels, after: Lists, changes: Container[str], user: Utterance
) -> Iterator[ValueTag]:
    """Yields the labelled spans, then the new values of other slots, then old values that overlap none of those."""
    # A labelled span does not say whether an item is added or removed.
    spans = () if turn.asr else [span for span in labels.spans or () if span.slot + REMOVAL_SUFFIX not in after]
    tags = []
    for span in spans:
        value = turn.user[span.start : span.end]
        tags.append(ValueTag(span.slot, value, len(Utterance(turn.user[: span.start]).find_spans(value))))
    for is_new in (True, False):
        tagged_indices = {
            index for tag in tags for word_span in user.find_spans(tag.value) for index in range(*word_span)
        }
        slots = [slot for slot in after if (slot in changes) == is_new and all(tag.slot != slot for tag in tags)]
        mentioned = _filter_mentioned([ValueTag(slot, value) for slot in slots for value in after[slot]], user, turn)
        tags += [tag for tag in mentioned if is_new or tagged_indices.isdisjoint(range(*user.find_spans(tag.value)[0]))]
    yield from tags


def _filter_mentioned(tags: Iterable[ValueTag], text: Utterance, turn: Turn) -> list[ValueTag]:
    return [
        tag
        for tag in tags
        if turn.is_slot_active(tag.slot) and tag.value not in (DONTCARE, ALL_ITEMS) and text.find_spans(tag.value)
    ]


def _build_act_targets(example: Example, vocabulary: ModelVocabulary) -> Float[np.ndarray, " source"]:
    """Returns `Targets.acts`. Without gold acts, the user acts are unknown and only the system acts are negative."""
    gold_acts = {USER_ACT_PREFIX + act for act in example.acts}
    acts = np.zeros(FIRST_ACT + len(vocabulary.acts), np.float32)
    acts[FIRST_ACT:] = [
        1 if act in gold_acts else 0 if not gold_acts and act.startswith(USER_ACT_PREFIX) else -1
        for act in vocabulary.acts
    ]
    return acts


def _build_outcome_targets(
    example: Example, parsed_turn: ParsedTurn, frame: Frame, shape: Shape, schema_index: SchemaIndex
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `accepted` and `correct_ends`. Every outcome that leaves a slot with an accepted value is correct."""
    first_listed = FIRST_HOST_CANDIDATE + shape.candidate_count
    accepted = np.zeros((shape.slot_count, first_listed + schema_index.max_listed_count), bool)
    correct_ends = np.full((shape.slot_count, shape.token_count), -1, np.int32)
    accepted[:, KEEP] = True
    for slot in frame.slots.keys() & (example.after.keys() | example.before.values.keys()):
        row, spellings = frame.slots[slot], example.after.get(slot, ())
        keys = set(map(normalize_value, spellings))
        accepted[row, KEEP] = not keys.isdisjoint(map(normalize_value, list_items(example.before.values.get(slot))))
        accepted[row, DONT_CARE], accepted[row, CLEAR] = DONTCARE in keys, not keys or ALL_ITEMS in spellings
        if ALL_ITEMS in spellings:
            continue
        has_parser, canonicalize = slot in schema_index.value_kinds, schema_index.known_values.canonicalize
        for index, (candidate, candidate_spellings) in enumerate(
            zip(parsed_turn.candidates, parsed_turn.slot_spellings, strict=True), FIRST_HOST_CANDIDATE
        ):
            value = candidate_spellings.get(slot, candidate.value)
            if has_parser and candidate.slot:  # an act may spell a typed value in any way
                value = canonicalize(slot, value, example.turn.local_time) or value
            accepted[row, index] = normalize_value(value) in keys
        # A typed slot must take the parsed candidate if there is one, or it would also guess at values out of range.
        is_parsed = has_parser and any(tag.slot == slot for tag in example.user_tags)
        for index, value in enumerate(() if is_parsed else schema_index.listed[slot], first_listed):
            if normalize_value(value) in keys:
                accepted[row, index] = True
        for value in spellings:
            for start, end in parsed_turn.turn_text.find_user_spans(value) + parsed_turn.turn_text.find_system_spans(
                value
            ):
                correct_ends[row, start] = end
                if value.endswith(".") and parsed_turn.turn_text.get_text(end - 1, end) == ".":
                    for index, candidate in enumerate(parsed_turn.candidates, FIRST_HOST_CANDIDATE):
                        accepted[row, index] &= candidate.span != (start, end - 1)  # it lacks the label's period
    return accepted, correct_ends


def _build_tagger_targets(
    example: Example, turn_text: TurnText, frame: Frame, shape: Shape
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `slot_labels` and `lengths`. Where the labels are ambiguous, a word accepts every possible slot."""
    slot_labels = np.zeros((shape.slot_count + 1, shape.token_count), bool)
    lengths = np.zeros(shape.token_count, np.int32)
    for tags, find_spans in (
        (example.user_tags, turn_text.find_user_spans),
        (example.system_tags, turn_text.find_system_spans),
    ):
        for tag in tags:
            spans = find_spans(tag.value) if tag.slot in frame.slots else []
            for start, end in (
                spans if tag.occurrence == ALL_OCCURRENCES else spans[tag.occurrence : tag.occurrence + 1]
            ):
                slot_labels[frame.slots[tag.slot], start:end] = True
                lengths[start] = max(int(lengths[start]), end - start)
    slot_labels[-1] = ~slot_labels.any(axis=0)
    tagged_slots = {tag.slot for tag in example.user_tags}
    for slot, spellings in example.after.items():
        is_new = example.before.values.get(slot) not in spellings and ALL_ITEMS not in spellings
        if is_new and slot not in tagged_slots:  # paraphrased or implicit
            slot_labels[frame.slots[slot], turn_text.user_start :] |= slot_labels[-1, turn_text.user_start :]
    slot_labels[:, turn_text.length :] = False
    return slot_labels, lengths


def _compute_tagger_loss(tags: TaggerOutput, targets: Targets) -> Float[Array, ""]:
    """Sums the slot loss of all tokens, the start loss of value tokens, and the length loss of first tokens."""
    is_length = (targets.lengths[None] == 1 + jnp.arange(len(tags.lengths))[:, None]) & (tags.lengths > MASKED_LOGIT)
    begins = compute_binary_loss(tags.begins, targets.lengths > 0).sum(
        where=~targets.slot_labels[-1] & (tags.begins > MASKED_LOGIT)
    )
    return (
        compute_choice_loss(tags.slot_log_probs.T, targets.slot_labels.T).sum()
        + begins
        + compute_choice_loss(tags.lengths.T, is_length.T).sum()
    )
