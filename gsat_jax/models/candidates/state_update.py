"""The last stage of a turn: decodes the network's output into the next state, its changes and its unmatched values."""

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from rapidfuzz.distance import OSA

from gsat_jax.dialogue import Act, Turn
from gsat_jax.models.candidates.candidate_generation import (
    NO_SPAN,
    TEXT_MATCH,
    Candidate,
    ParsedTurn,
    update_offers_and_ages,
)
from gsat_jax.models.candidates.heads import (
    CLEAR,
    DONT_CARE,
    FIRST_HOST_CANDIDATE,
    FIRST_SPAN,
    KEEP,
    SPAN_COUNT,
    compute_argmax,
)
from gsat_jax.models.candidates.network import NetworkOutput
from gsat_jax.models.candidates.schema_index import REMOVAL_SUFFIX, Frame, SchemaIndex
from gsat_jax.runtime.padding import AnyArray
from gsat_jax.state import Change, State, Value, build_change, get_most_likely_value, list_items
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.utterance import WordSpan

_MIN_SCORE, _MAX_SCORE_COUNT = 0.001, 7  # of a slot's scores; a minimum of 0.01 loses 1.5 points on MultiWOZ
_KEEP_THRESHOLD = 0.98  # from this keep probability, a slot's value and scores stay unchanged
_MIN_OFFER_PROBABILITY = 0.3  # for storing the system's span as an offer
_MAX_ARTICLE_LENGTH = 3  # in characters
_UNSPLITTABLE_TYPES = ("email", "phone")  # a time may include words of a date: "tonight at 7"
# The first column of each field in a row of `FramePrediction.slots`.
_STARTS, _ENDS, _OFFER, _OUTCOMES = 0, SPAN_COUNT, 2 * SPAN_COUNT, 2 * SPAN_COUNT + 1
_SYSTEM_SPAN = FIRST_SPAN + SPAN_COUNT - 1
_HYPHENATED_PARTS = re.compile(r"(?:-\w+)+")
_get_score = operator.itemgetter(1)


class FramePrediction(NamedTuple):
    """The output that the host fetches for one frame. Rows beyond the frame's size are padding.

    Attributes:
        slots: The starts of the slot's spans, their ends, the probability that the system's span is an offer, and the
            probability of each outcome.
        requests: The logits of the requestables.
        tokens: For each token, the probability that a value starts there, its most probable slot, and its end.
    """

    slots: Float[AnyArray, "*batch slot column"]
    requests: Float[AnyArray, "*batch requestable"]
    tokens: Float[AnyArray, "*batch 3 token"]


class _Mention(NamedTuple):
    """What an outcome or a tagged span gives a slot: `value`, or None if the slot does not allow `text`."""

    value: str | None
    text: str
    span: WordSpan = NO_SPAN


_ScoredMentions = list[tuple[_Mention, float]]


def compute_frame_prediction(output: NetworkOutput, temperature: Float[Array, ""]) -> FramePrediction:
    """Reduces `output` on the device to what the host needs."""
    starts, ends, end_by_start, start_log_probs = output.proposed
    offer = jnp.exp(output.proposed.gather_at_starts(start_log_probs)[:, -1:])
    tokens = jnp.stack([jnp.exp(start_log_probs.max(axis=0)), compute_argmax(start_log_probs, axis=0), end_by_start])
    slots = jnp.hstack([starts, ends, offer, jax.nn.softmax(output.slots / temperature)])
    return FramePrediction(slots, output.requests, tokens)


class StateUpdater:
    """Applies the predictions for one `turn` to the state `before` it. Use each instance once."""

    def __init__(
        self,
        before: State,
        turn: Turn,
        parsed_turn: ParsedTurn,
        schema_index: SchemaIndex,
        min_change_score: float = 0.0,
    ) -> None:
        self._min_change_score = min_change_score
        self._before, self._turn, self._parsed_turn, self._schema_index = before, turn, parsed_turn, schema_index
        self._now = turn.local_time
        self._after = State(before.values.copy(), scores=before.scores.copy())
        self._changes: list[Change] = []
        self._acts_by_row: dict[str, list[Act]] = defaultdict(list)
        for act in turn.user_acts:
            if act.slot and act.act in ("inform", "deny") and act.score > 0.5:
                self._acts_by_row[act.slot + REMOVAL_SUFFIX * (act.act == "deny")].append(act)

    def update_state(self, predictions: Iterable[tuple[Frame, FramePrediction]]) -> State:
        """Returns the state after the turn, from each frame's prediction."""
        turn, after, definitions = self._turn, self._after, self._schema_index.definitions
        requests, tagged_offers = list[str](), dict[str, str]()
        for frame, (rows, logits, tokens) in predictions:
            requests += _decode_requests(turn, frame, logits.tolist())
            if not turn.system_acts:
                tagged_offers |= self._decode_offers(frame, rows[:, :_OUTCOMES].tolist())
            tagged = self._decode_tagged_spans(frame, tokens)
            keep_probabilities = rows[:, _OUTCOMES + KEEP].tolist()
            for (slot, index), keep_probability in zip(frame.slots.items(), keep_probabilities, strict=False):
                if slot.endswith(REMOVAL_SUFFIX):
                    continue
                if definitions[slot].multiple:
                    self._update_list(slot, rows[index].tolist(), rows[index + 1].tolist(), tagged)
                elif keep_probability < _KEEP_THRESHOLD or slot in tagged or slot in self._acts_by_row:
                    self._update_value(slot, rows[index].tolist(), tagged.get(slot, []))
        offers, ages = update_offers_and_ages(self._before, turn, after.values, tagged_offers, self._schema_index)
        return State(after.values, tuple(requests), after.scores, offers, ages, tuple(self._changes), after.unmatched)

    def list_candidate_values(self, predictions: Iterable[tuple[Frame, FramePrediction]]) -> dict[str, set[str]]:
        """Returns every value that each slot could have taken, regardless of probability."""
        return {
            slot: {mention.value for mention, _ in self._decode_outcomes(slot, row, -1.0) if mention.value}
            for frame, prediction in predictions
            for slot, row in zip(frame.slots, prediction.slots.tolist(), strict=False)
            if not slot.endswith(REMOVAL_SUFFIX)
        }

    def _update_value(self, slot: str, row: list[float], tagged: _ScoredMentions) -> None:
        """Updates a single-valued slot. If its outcomes mostly name a value that it does not allow, it is unmatched."""
        before, after, keep_probability = self._before, self._after, row[_OUTCOMES + KEEP]
        outcomes = self._decode_outcomes(slot, row, _MIN_SCORE) if keep_probability < _KEEP_THRESHOLD else []
        invalid = [(mention, probability) for mention, probability in outcomes if mention.value is None]
        if (invalid_probability := sum(map(_get_score, invalid))) > 0.5:
            self._record_unmatched(slot, invalid[0][0])
            return
        if keep_probability < _KEEP_THRESHOLD:
            scores = self._update_scores(slot, keep_probability + invalid_probability, outcomes)
            best_value = get_most_likely_value(scores)
            # Without this check, doubt about a value would accumulate over turns until it is dropped or replaced.
            clear_probability = row[_OUTCOMES + CLEAR] if slot in before.values else 1.0
            if (scores[best_value] if best_value else clear_probability) < self._min_change_score:
                return
            after.values.pop(slot, None)
            after.scores.pop(slot, None)
            if scores:
                after.scores[slot] = scores
            if best_value:
                after.values[slot] = best_value
        keys = set(map(normalize_value, list_items(after.values.get(slot))))
        support = [entry for entry in outcomes + tagged if entry[0].value and normalize_value(entry[0].value) in keys]
        user_start = self._parsed_turn.turn_text.user_start
        is_restated = sum(probability for mention, probability in support if mention.span[0] >= user_start) > 0.5
        is_restated |= any(
            mention.value in list_items(after.values.get(slot)) for mention, _ in self._decode_acts(slot)
        )
        if is_restated or after.values.get(slot) != before.values.get(slot):
            self._changes.append(build_change(slot, before, after, self._locate_in_user_text(support)))

    def _update_scores(self, slot: str, keep_probability: float, outcomes: _ScoredMentions) -> dict[str, float]:
        """Returns the top scores of `slot`, descending: p'(v) = P(keep) p(v) + Σ P(o) over the outcomes o that give v.

        A value keeps its previous spelling, or else gets that of its most probable outcome.
        """
        previous_scores = self._before.scores.get(slot, {})
        if isinstance(current_value := self._before.values.get(slot), str) and current_value not in previous_scores:
            previous_scores = {current_value: 1.0}
        scores = {value: score * keep_probability for value, score in previous_scores.items()}
        get_key = str if slot in self._schema_index.value_kinds else normalize_value  # an address keeps its new case
        spellings = {get_key(value): value for value in scores}
        for mention, probability in outcomes:
            if mention.value:
                value = spellings.setdefault(get_key(mention.value), mention.value)
                scores[value] = min(scores.get(value, 0.0) + probability, 1.0)
        ranked = sorted(scores.items(), key=_get_score, reverse=True)[:_MAX_SCORE_COUNT]
        return {value: score for value, score in ranked if score > _MIN_SCORE}

    def _update_list(
        self, slot: str, addition_row: list[float], removal_row: list[float], tagged: dict[str, _ScoredMentions]
    ) -> None:
        """Updates a `multiple` slot: clears it if the removal row says so, then removes items, then adds items."""
        previous = list_items(self._before.values.get(slot))
        previous_scores = self._before.scores.get(slot, {})
        removals = self._collect_items(slot + REMOVAL_SUFFIX, removal_row, tagged)
        additions = self._collect_items(slot, addition_row, tagged)
        for key in additions.keys() & removals.keys():
            del (additions if additions[key][1] < removals[key][1] else removals)[key]
        is_cleared = removal_row[_OUTCOMES + CLEAR] > 0.5
        items = {normalize_value(item): (item, previous_scores.get(item, 1.0)) for item in previous}
        edits = [*additions.values(), *(entry for key, entry in removals.items() if key in items)]
        edits += [(_Mention(None, ""), removal_row[_OUTCOMES + CLEAR])] if is_cleared and previous else []
        if not edits:
            return
        items = {key: entry for key, entry in items.items() if key in additions or not (is_cleared or key in removals)}
        for key, (mention, probability) in additions.items():
            item, score = items.get(key, (mention.value or "", 0.0))
            items[key] = item, max(score, probability)
        if len(items) > 1 and DONTCARE in items:  # whichever is newer replaces the other
            is_newer = DONTCARE in additions and len(additions) == 1
            items = {key: entry for key, entry in items.items() if (key == DONTCARE) == is_newer}
        self._after.values.pop(slot, None)
        self._after.scores.pop(slot, None)
        value: Value | None = tuple(item for item, _ in items.values()) or None
        if value:
            self._after.values[slot] = value
            self._after.scores[slot] = dict(sorted(items.values(), key=_get_score, reverse=True))
        score, span = min(map(_get_score, edits)), self._locate_in_user_text(edits)
        self._changes.append(Change(slot, value, previous or None, score, span))

    def _collect_items(
        self, row_name: str, row: list[float], tagged: dict[str, _ScoredMentions]
    ) -> dict[str, tuple[_Mention, float]]:
        """Returns the items that one row of a `multiple` slot names, by normalized value, in the order of mention.

        The tagger finds any number of them. The scorer adds one that need not be in the text, such as an offer.
        """
        slot, outcomes = row_name.removesuffix(REMOVAL_SUFFIX), self._decode_outcomes(row_name, row, _MIN_SCORE)
        mentions = tagged.get(row_name, [])
        if (total := sum(map(_get_score, outcomes))) > 0.5:
            best = outcomes[0][0]
            if best.value and best.span == NO_SPAN and all(mention.value != best.value for mention, _ in mentions):
                mentions = [entry for entry in mentions if entry[0].value]  # a tagged span paraphrased this item
            mentions = [*mentions, (best, min(total, 1.0))]
        mentions = mentions + self._decode_acts(row_name)
        valid_edges = {
            edge for mention, _ in mentions if mention.value and mention.span != NO_SPAN for edge in mention.span
        }
        items: dict[str, tuple[_Mention, float]] = {}
        for mention, probability in sorted(mentions, key=lambda entry: (entry[0].span == NO_SPAN, entry[0].span)):
            if mention.value is None:
                if row_name == slot and valid_edges.isdisjoint(mention.span):  # an adjacent word is a modifier
                    self._record_unmatched(slot, mention)
            elif not any(_is_inside(mention.span, other.span) for other, _ in mentions):
                first, score = items.get(key := normalize_value(mention.value), (mention, 0.0))
                items[key] = first, max(score, probability)
        return items

    def _decode_acts(self, row_name: str) -> _ScoredMentions:
        """Returns the values of the confident `inform` acts of a slot, or of the `deny` acts for its removal row."""
        acts = self._acts_by_row.get(row_name, ())
        return [(self._resolve_text(row_name, act.value, NO_SPAN), min(act.score, 1.0)) for act in acts if act.value]

    def _record_unmatched(self, slot: str, mention: _Mention) -> None:
        """Records the text of `mention`, with any part joined to it by a hyphen, unless a longer one is recorded."""
        text = mention.text
        if character_range := self._locate_in_user_text([(mention, 1.0)]):
            suffix = _HYPHENATED_PARTS.match(self._turn.user, character_range[1])
            text = self._turn.user[slice(*character_range)] + (suffix[0] if suffix else "")
        self._after.unmatched[slot] = max(self._after.unmatched.get(slot, ""), text, key=len)

    def _locate_in_user_text(self, mentions: _ScoredMentions) -> tuple[int, int] | None:
        """Returns the character range in `Turn.user` of the first of `mentions` that is there."""
        turn_text = self._parsed_turn.turn_text
        for (_, _, (start, end)), _ in () if self._turn.asr else mentions:
            if start >= turn_text.user_start:
                return turn_text.user.get_input_range(start - turn_text.user_start, end - turn_text.user_start)
        return None

    def _decode_offers(self, frame: Frame, rows: list[list[float]]) -> dict[str, str]:
        """Returns the values that the tagger finds in the system's text."""
        offers = {}
        for slot, row in zip(frame.slots, rows, strict=False):
            is_offer = row[_OFFER] > _MIN_OFFER_PROBABILITY and not slot.endswith(REMOVAL_SUFFIX)
            if is_offer and (mention := self._decode_outcome(slot, row, _SYSTEM_SPAN)) and mention.value:
                offers[slot] = mention.value
        return offers

    def _decode_tagged_spans(self, frame: Frame, tokens: Float[AnyArray, "3 token"]) -> dict[str, _ScoredMentions]:
        """Returns the disjoint spans of the user's text that the tagger assigns to each row of `frame`."""
        turn_text, mentions = self._parsed_turn.turn_text, dict[str, _ScoredMentions]()
        previous_end = turn_text.user_start
        for start in (tokens[0, : turn_text.length] > 0.5).nonzero()[0].tolist():
            probability, row_index, end = tokens[:, start].tolist()
            if previous_end <= start < end and row_index < len(frame.row_names):
                row_name, previous_end = frame.row_names[int(row_index)], int(end)
                mention = self._resolve_span(row_name, (start, previous_end))
                mentions.setdefault(row_name, []).append((mention, min(probability, 1.0)))
        return mentions

    def _decode_outcomes(self, slot: str, row: list[float], min_probability: float) -> _ScoredMentions:
        """Returns the outcomes above `min_probability` that name a value, the most probable first."""
        likely = [entry for entry in enumerate(row[_OUTCOMES:]) if entry[1] > min_probability]
        return [
            (mention, probability)
            for outcome, probability in sorted(likely, key=_get_score, reverse=True)
            if (mention := self._decode_outcome(slot, row, outcome))
        ]

    def _decode_outcome(self, slot: str, row: list[float], outcome: int) -> _Mention | None:
        """Returns what `outcome` gives `slot`, or None for keep, clear and padding."""
        if outcome < FIRST_SPAN:
            return _Mention(DONTCARE, DONTCARE) if outcome == DONT_CARE else None
        if outcome < FIRST_HOST_CANDIDATE:
            start, end = int(row[_STARTS + outcome - FIRST_SPAN]), int(row[_ENDS + outcome - FIRST_SPAN])
            return self._resolve_span(slot, (start, end)) if end else None
        if outcome - FIRST_HOST_CANDIDATE < len(candidates := self._parsed_turn.candidates):
            candidate = candidates[outcome - FIRST_HOST_CANDIDATE]
            return self._resolve_text(
                slot, candidate.surface_form or candidate.value, candidate.span, uses_context=candidate.slot is None
            )
        # The listed values have padding before and after them.
        listed, index = self._schema_index.listed[slot], outcome - (len(row) - _OUTCOMES)
        index += self._schema_index.max_listed_count
        return _Mention(listed[index], listed[index]) if 0 <= index < len(listed) else None

    def _resolve_span(self, slot: str, span: WordSpan) -> _Mention:
        """Returns the value of a tagged span, or that of the parsed expression or listed value that it stands for."""
        parsed_turn, value_kind = self._parsed_turn, self._schema_index.value_kinds.get(slot)
        span = parsed_turn.turn_text.complete_span(*span)
        expressions = [
            parsed_span
            for parsed_span, readings in parsed_turn.parsed_spans.items()
            if (
                value_kind in readings and _measure_overlap(span, parsed_span) > 0
                if value_kind
                else _is_inside(span, parsed_span) and any(map(readings.get, _UNSPLITTABLE_TYPES))
            )
        ]
        span = max(expressions, key=functools.partial(_measure_overlap, span), default=span)
        mention = self._resolve_text(slot, parsed_turn.turn_text.get_text(*span), span, uses_context=True)
        for candidate in parsed_turn.candidates if mention.value is None and value_kind is None else ():
            is_match = candidate.source == TEXT_MATCH and self._is_same_mention(span, candidate)
            if is_match and (match := self._resolve_text(slot, candidate.value, candidate.span)).value:
                return match
        return mention

    def _is_same_mention(self, span: WordSpan, match: Candidate) -> bool:
        """Whether `span` is `match`, up to a typo and adjacent short words: "a rash", but not "south american"."""
        if _measure_overlap(span, match.span) <= 0:
            return False
        get_text = self._parsed_turn.turn_text.get_text
        other_words = [get_text(index, index + 1) for index in range(*span) if index not in range(*match.span)]
        distance = OSA.distance(normalize_value(get_text(*match.span)), normalize_value(match.value))
        return distance <= 1 + len(match.value) // 10 and all(len(word) <= _MAX_ARTICLE_LENGTH for word in other_words)

    def _resolve_text(self, slot: str, text: str, span: WordSpan, *, uses_context: bool = False) -> _Mention:
        """Returns the canonical form of `text` for `slot`. With `uses_context`, a parsed `span` gives its readings."""
        parsed_turn, known_values, key = self._parsed_turn, self._schema_index.known_values, normalize_value(text)
        if listed := parsed_turn.external.get(key, {}).get(slot) or known_values.schema_spellings.get(key, {}).get(
            slot
        ):
            return _Mention(listed, text, span)
        value_kind = self._schema_index.value_kinds.get(slot, "")
        if uses_context and (readings := parsed_turn.parsed_spans.get(span, {}).get(value_kind)):
            return _Mention(known_values.select_reading(slot, readings), text, span)
        return _Mention(known_values.canonicalize(slot, text, self._now), text, span)


def _measure_overlap(span: WordSpan, other: WordSpan) -> float:
    """Returns the intersection of two spans divided by their union, or at most 0 if they are disjoint."""
    return (min(span[1], other[1]) - max(span[0], other[0])) / (max(span[1], other[1]) - min(span[0], other[0]))


def _is_inside(span: WordSpan, other: WordSpan) -> bool:
    """Whether `span` is a proper part of `other`."""
    return span != other and span != NO_SPAN and other[0] <= span[0] and span[1] <= other[1]


def _decode_requests(turn: Turn, frame: Frame, logits: list[float]) -> list[str]:
    """Returns the requestables with a positive logit, and those with a `request` act that scores above 0.5."""
    requested_by_acts = {act.slot for act in turn.user_acts if act.act == "request" and act.score > 0.5}
    return [
        name for name, logit in zip(frame.requestable, logits, strict=False) if logit > 0 or name in requested_by_acts
    ]
