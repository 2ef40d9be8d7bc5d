"""Labels each turn of a conversation from its tool calls.

A call's arguments are the state at its turn. A value that is new in a call enters the state at the turn, since the
previous call, in which the user first said it. A turn whose state that does not determine is unscored.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from data_pipeline.importers.mentions import (
    ACCEPTANCE,
    CLOCK_TYPES,
    CORRECTION,
    NEGATION,
    Mention,
    MentionFinder,
    resolve_overlaps,
)
from data_pipeline.importers.tool_calls import CallReader, CallState, CallSummary, Items, LoggedTurn, list_pairs
from data_pipeline.importers.value_location import ValueLocator, build_labels
from gsat_jax.dialogue import MAX_CHARACTERS, Labels, Turn, get_domain
from gsat_jax.schema import Schema
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.tokenization import tokenize

_MAX_LOOKBACK_TURNS = 50  # searched for a value that earlier calls omitted


class LabelResult(NamedTuple):
    """`labels` is empty if no call is usable. `unscored_reasons` is by turn index. `warnings` name ignored input."""

    labels: tuple[Labels, ...]
    unscored_reasons: dict[int, str]
    warnings: list[str]


class _Window(NamedTuple):
    """The turns in which the values of `call` may have entered the state.

    Attributes:
        indices: The turn indices. The last is that of the call.
        mentions: The mentions of each pair of slot and value.
        carried_indices: For each pair that the user said only for another tool, the first turn that is about this one.
    """

    call: CallState
    indices: range
    mentions: dict[tuple[str, str], list[Mention]]
    carried_indices: dict[tuple[str, str], int]


@dataclasses.dataclass
class _Timeline:
    """The labels of one conversation while they are built.

    Attributes:
        turns: The conversation.
        updates: For each turn, the values of the slots that a call determines there.
        unscored_reasons: The first reason for each unscored turn.
        unresolved: The reason for each pair of slot and value that makes any turn unscored whose state has it.
        omissions: A slot, and turns that are unscored if it is unset in them, because a later call has its value.
    """

    turns: Sequence[Turn]
    updates: list[dict[str, Items]]
    unscored_reasons: dict[int, str] = dataclasses.field(default_factory=dict)
    unresolved: dict[tuple[str, str], str] = dataclasses.field(default_factory=dict)
    omissions: list[tuple[str, range]] = dataclasses.field(default_factory=list)

    def mark_unscored(self, start: int, end: int, reason: str) -> None:
        for index in range(start, end):
            self.unscored_reasons.setdefault(index, reason)


class CallLabeller:
    """Labels conversations with the slots of `schema`. `summary` covers the whole log."""

    def __init__(self, schema: Schema, summary: CallSummary) -> None:
        self._schema, self._locator = schema, ValueLocator(schema)
        self._reader = CallReader(schema, self._locator, summary)
        self._finder = MentionFinder(schema, self._locator, summary)

    def label_turns(self, logged_turns: Sequence[LoggedTurn]) -> LabelResult:
        """Returns the labels of a conversation."""
        warnings: list[str] = []
        calls = list(self._reader.read_calls(logged_turns, warnings))
        if not calls:
            return LabelResult((), {}, warnings)
        turns = [turn for turn, _ in logged_turns]
        timeline = _Timeline(turns, [{} for _ in turns])
        values: dict[str, Items] = {}
        for window in _separate_tools(self._list_windows(turns, calls)):
            self._apply_call(timeline, window, values)
            values |= window.call.values
        timeline.mark_unscored(calls[-1].turn_index + 1, len(turns), "no tool call follows it.")
        states = _accumulate_states(timeline.updates)
        self._mark_other_values(timeline, states, calls)
        for slot, indices in timeline.omissions:
            for index in (index for index in indices if slot not in states[index] or index == indices[-1]):
                timeline.mark_unscored(index, index + 1, f'a call omits the value of "{slot}" that a later call has.')
        for index, state in enumerate(states):
            for pair in timeline.unresolved.keys() & list_pairs(state):
                timeline.unscored_reasons[index] = timeline.unresolved[pair]
        labels = (
            self._build_labels(turn, before, state, index not in timeline.unscored_reasons)
            for index, (turn, before, state) in enumerate(zip(turns, [{}, *states], states, strict=False))
        )
        return LabelResult(tuple(labels), timeline.unscored_reasons, warnings)

    def _list_windows(self, turns: Sequence[Turn], calls: Sequence[CallState]) -> list[_Window]:
        """Returns the window of each call, which starts after the previous call that sets one of its slots."""
        windows, first_indices = [], dict[str, int]()
        for call in calls:
            start = min(max((first_indices.get(slot, 0) for slot in call.values), default=0), call.turn_index)
            indices = range(start, call.turn_index + 1)
            mentions = {pair: self._finder.find_mentions(turns, indices, *pair) for pair in list_pairs(call.values)}
            windows.append(_Window(call, indices, resolve_overlaps(mentions), {}))
            first_indices |= dict.fromkeys(call.values, call.turn_index + 1)
        return windows

    def _apply_call(self, timeline: _Timeline, window: _Window, before: Mapping[str, Items]) -> None:
        """Writes the values of the call's slots for the turns of `window`. `before` has those of earlier calls."""
        call, indices = window.call, window.indices
        if call.error:
            timeline.mark_unscored(indices.start, indices.stop, call.error)
        for slot, items in call.values.items():
            old_items, is_multiple = before.get(slot, ()), self._schema.slots[slot].multiple
            old_keys, keys = set(map(normalize_value, old_items)), set(map(normalize_value, items))
            added = {
                item: self._locate_addition(timeline, window, slot, item)
                for item in items
                if normalize_value(item) not in old_keys
            }
            for item in added if before.get(slot) == () else ():
                self._record_omission(timeline, window, slot, item)
            removal_indices = {}
            for item in (item for item in old_items if normalize_value(item) not in keys):
                if added and (not is_multiple or DONTCARE in (item, *added)):
                    removal_indices[item] = min(added.values()).turn_index
                else:
                    removal_indices[item] = self._locate_removal(timeline, indices, slot, item)
            ordered = sorted(added, key=added.__getitem__)
            for index in {*removal_indices.values(), *(mention.turn_index for mention in added.values())}:
                kept = [item for item in old_items if removal_indices.get(item, indices.stop) > index]
                timeline.updates[index][slot] = (*kept, *(item for item in ordered if added[item].turn_index <= index))

    def _record_omission(self, timeline: _Timeline, window: _Window, slot: str, value: str) -> None:
        """Records the turns since the user said `value`, if that was before a call that left `slot` unset."""
        start = window.indices.start
        if not window.mentions[slot, value] and (slot, value) not in window.carried_indices:
            earlier_indices = range(max(start - _MAX_LOOKBACK_TURNS, 0), start)
            for mention in self._finder.find_mentions(timeline.turns, earlier_indices, slot, value)[-1:]:
                timeline.omissions.append((slot, range(mention.turn_index, start + 1)))

    def _locate_addition(self, timeline: _Timeline, window: _Window, slot: str, value: str) -> Mention:
        """Returns where `value` enters the state, and marks the turns for which that is uncertain."""
        if not (mentions := window.mentions[slot, value]):
            return Mention(self._locate_unsaid_value(timeline, window, slot, value), MAX_CHARACTERS, MAX_CHARACTERS)
        indices, first_index = window.indices, mentions[0].turn_index
        reason = f'the user negates the value of "{slot}", asks about it, or gives it as one alternative.'
        if (first := self._finder.find_first_statement(timeline.turns, slot, mentions)) is None:
            timeline.mark_unscored(first_index, max(indices[-1], mentions[-1].turn_index + 1), reason)
            return mentions[0]
        timeline.mark_unscored(first_index, first.turn_index, reason)
        competing_mentions = [
            mention
            for (other_slot, _), others in window.mentions.items()
            if other_slot != slot and get_domain(other_slot) == get_domain(slot)
            for mention in others
        ]
        certain = next((each for each in mentions if not any(map(each.overlaps, competing_mentions))), mentions[-1])
        reason = f'the value of "{slot}" is in several turns, where it may be another slot\'s.'
        timeline.mark_unscored(first.turn_index, certain.turn_index, reason)
        definition = self._schema.slots[slot]
        is_free_text = not (definition.closed or definition.is_restricted)
        if is_free_text and CORRECTION.search(timeline.turns[first.turn_index].user):
            reason = f'a later turn corrects "{slot}", and no call has the earlier value.'
            timeline.mark_unscored(indices.start, first.turn_index, reason)
        return first

    def _locate_unsaid_value(self, timeline: _Timeline, window: _Window, slot: str, value: str) -> int:
        """Returns the index of the turn at which a `value` that is not in the user's text enters the state."""
        turns, indices, slot_type = timeline.turns, window.indices, self._schema.slots[slot].type
        if (carried_index := window.carried_indices.get((slot, value))) is not None:
            reason = f'"{slot}" takes its value from another tool, and it is unknown since when.'
            timeline.mark_unscored(indices.start, carried_index, reason)
            return carried_index
        other_mentions = [mention for mentions in window.mentions.values() for mention in mentions]
        expressions = [
            (index, each)
            for index in (indices if slot_type in CLOCK_TYPES else ())
            for each in self._finder.parse(turns[index].user, turns[index].local_time)
            if each.type == slot_type
            and (slot_type == "date" or not any(map(Mention(index, each.start, each.end).overlaps, other_mentions)))
        ]
        relative_indices = [index for index, each in expressions if turns[index].now is None and not each.readings]
        offer_indices = [
            index
            for index in indices
            if self._locator.find_ranges(slot, value, turns[index].system, turns[index].local_time)
        ]
        if relative_indices or (slot_type == "date" and not offer_indices and turns[indices[-1]].now is None):
            timeline.unresolved[slot, value] = f'"{slot}" is relative, and there is no timestamp. Give --now.'
            return next(iter(relative_indices), indices.start)
        if offer_indices:
            return self._locate_offered_value(timeline, indices, slot, offer_indices)
        if any(expression.readings for _, expression in expressions):
            reason = f'"{slot}" differs from the user\'s {slot_type}. Check the timestamp or --now, and the time zone.'
            timeline.unresolved[slot, value] = reason
            return expressions[0][0]
        if (named_index := self._locate_boolean(timeline, indices, slot, value)) is not None:
            return named_index
        # The change is assigned to an unscored turn, so that the call's turn is not trained to make it.
        timeline.mark_unscored(indices.start, indices[-1], f'no turn has the value that the next call gives "{slot}".')
        return indices.start

    def _locate_offered_value(self, timeline: _Timeline, indices: range, slot: str, offer_indices: list[int]) -> int:
        """Returns the index of the turn that accepts the assistant's value, or else that of the first offer."""
        definition, first_index = self._schema.slots[slot], offer_indices[0]
        # A summary before the call may be the first to name a listed value or a count that any turn paraphrased.
        start = indices.start if definition.closed or definition.type == "integer" else first_index - 1
        reason = f'the assistant later names the value of "{slot}", which this turn may have paraphrased.'
        timeline.mark_unscored(max(start, indices.start), first_index, reason)
        replies = ((index, timeline.turns[index].user) for index in offer_indices)
        accepted_indices = [
            index for index, text in replies if ACCEPTANCE.search(text) and not (NEGATION.search(text) or "?" in text)
        ]
        reason = f'the assistant has named the value of "{slot}", and the user may not have accepted it yet.'
        timeline.mark_unscored(first_index, min(accepted_indices, default=indices[-1]), reason)
        return min(accepted_indices, default=first_index)

    def _locate_boolean(self, timeline: _Timeline, indices: range, slot: str, value: str) -> int | None:
        """Returns the index of the first turn with a keyword of `slot`, or None if there is none."""
        turns, keywords = timeline.turns, self._finder.keywords.get(slot, frozenset())
        user_indices = [index for index in indices if not keywords.isdisjoint(tokenize(turns[index].user))]
        system_indices = [index for index in indices if not keywords.isdisjoint(tokenize(turns[index].system))]
        if not (user_indices or system_indices):
            return None
        first_index = min(user_indices + system_indices)
        last_index = max(user_indices, default=first_index)
        text = turns[last_index].user
        is_stated = bool(NEGATION.search(text)) == (value == "false") and (user_indices or "?" not in text)
        reason = f'the boolean "{slot}" has been named, but its value may differ from the next call\'s.'
        timeline.mark_unscored(first_index, last_index if is_stated else indices[-1], reason)
        return first_index

    def _locate_removal(self, timeline: _Timeline, indices: range, slot: str, value: str) -> int:
        """Returns the index of the turn at which `value` leaves the state without a replacement."""
        mentions = self._finder.find_mentions(timeline.turns, indices, slot, value)
        first, last = (mentions[0].turn_index, mentions[-1].turn_index) if mentions else (indices.start, indices[-1])
        timeline.mark_unscored(first, last, f'the next call drops a value of "{slot}", and it is unknown since when.')
        return first

    def _mark_other_values(
        self, timeline: _Timeline, states: Sequence[Mapping[str, Items]], calls: Sequence[CallState]
    ) -> None:
        """Marks the turns in which a slot may have had a value that no call has, such as one that was corrected.

        They start where the user names a value of the slot that no label explains, or negates its labelled value. They
        end where the user states the labelled value, or at the next call.
        """
        call_indices = {call.turn_index for call in calls}
        slots = (
            self._schema.slots
            if self._reader.matches_by_arguments
            else {slot: 0 for call in calls for slot in call.values}
        )
        uncertain_slots: dict[str, None] = {}
        for index, state in enumerate(states[: calls[-1].turn_index]):
            if index in call_indices:
                uncertain_slots.clear()
                continue
            turn, indices = timeline.turns[index], range(index, index + 1)
            labelled = [
                (slot, value, mention)
                for slot, value in {*list_pairs(state), *list_pairs(states[max(index - 1, 0)])}
                for mention in self._finder.find_mentions(timeline.turns, indices, slot, value)
            ]
            for slot, start, end in self._finder.find_possible_values(turn, slots):
                if not any(Mention(index, start, end).overlaps(mention) for *_, mention in labelled):
                    uncertain_slots[slot] = None
            for slot, value, mention in sorted(labelled, key=lambda entry: (entry[2], entry[0])):
                if value in state.get(slot, ()) and self._finder.is_negated(slot, turn.user, mention):
                    uncertain_slots[slot] = None
                elif value in state.get(slot, ()) and not self._schema.slots[slot].multiple:
                    uncertain_slots.pop(slot, None)
            if slot := next(iter(uncertain_slots), ""):
                reason = f'the user has named or negated a value of "{slot}", and the next call does not reflect that.'
                timeline.mark_unscored(index, index + 1, reason)

    def _build_labels(
        self, turn: Turn, before: Mapping[str, Items], state: Mapping[str, Items], is_scored: bool
    ) -> Labels:
        new_pairs = [(slot, value) for slot, value in list_pairs(state) if value not in before.get(slot, ())]
        return build_labels(self._schema, state, self._locator.find_spans(turn, new_pairs), is_scored)


def _separate_tools(windows: Sequence[_Window]) -> list[_Window]:
    """Returns `windows` without the turns and mentions from before the conversation turned to each one's tool.

    A tool's first turn is that of its first mention that no other tool shares, or else that of its call. In "a table
    for 4 … and a taxi", the 4 thus belongs to the table, and the taxi's value is carried over.
    """
    by_turn: dict[int, list[tuple[Mention, int]]] = defaultdict(list)
    for window_index, window in enumerate(windows):
        for mention in (mention for mentions in window.mentions.values() for mention in mentions):
            by_turn[mention.turn_index].append((mention, window_index))

    def list_sharing_windows(window: _Window, mention: Mention) -> list[int]:
        indices = (index for other, index in by_turn[mention.turn_index] if mention.overlaps(other))
        return [index for index in indices if windows[index].call.domain != window.call.domain]

    def find_first_turn(window: _Window) -> int:
        mentions = (mention for mentions in window.mentions.values() for mention in mentions)
        indices = (mention.turn_index for mention in mentions if not list_sharing_windows(window, mention))
        return min(indices, default=window.call.turn_index)

    first_turns, separated = list(map(find_first_turn, windows)), []
    call_turns = {window.call.turn_index for window in windows}
    for window, first_turn in zip(windows, first_turns, strict=True):
        start = window.indices.start
        if window.call.domain:
            start = max((index + 1 for index in range(start, first_turn) if index in call_turns), default=start)
        own_mentions = {
            pair: [
                each
                for each in mentions
                if each.turn_index >= first_turn
                or all(first_turns[index] >= first_turn for index in list_sharing_windows(window, each))
            ]
            for pair, mentions in window.mentions.items()
        }
        carried = {
            pair: first_turn for pair, mentions in own_mentions.items() if window.mentions[pair] and not mentions
        }
        separated.append(_Window(window.call, range(start, window.indices.stop), own_mentions, carried))
    return separated


def _accumulate_states(updates: Sequence[Mapping[str, Items]]) -> list[dict[str, Items]]:
    states: list[dict[str, Items]] = []
    for update in updates:
        states.append({slot: items for slot, items in {**(states[-1] if states else {}), **update}.items() if items})
    return states
