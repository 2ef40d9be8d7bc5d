"""Two trackers that need no training, after the baselines of the second Dialog State Tracking Challenge.

Both read only acts. A turn's support q(v) for a value is the summed score of the user's acts that inform it, or that
affirm it when it is the only thing that the system asked to confirm. Each item of a `multiple` slot is tracked
independently, and a `deny` act with score d multiplies its score by 1 − d.
"""

import abc
import itertools
from collections.abc import Iterable, Iterator, Sequence

from gsat_jax.canonicalization import ValueCanonicalizer
from gsat_jax.dialogue import Act, Turn
from gsat_jax.models.base import Attention, Program
from gsat_jax.schema import Schema
from gsat_jax.state import Change, State, build_change, list_items
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.utterance import Utterance

_SCORE_THRESHOLD = 0.5

Scores = dict[str, float]


class UserActResolver:
    """Resolves the values of a turn's user acts against a schema. If `schema` is None, every value is allowed."""

    def __init__(self, schema: Schema | None) -> None:
        self._slots = schema.slots if schema else {}
        self._canonicalizer = ValueCanonicalizer(schema) if schema else None

    def sum_scores(self, turn: Turn, acts: Iterable[Act]) -> dict[str, Scores]:
        """Returns the summed score of `acts` for each active slot and allowed canonical value."""
        sums: dict[str, Scores] = {}
        for slot, _, value, score in self._resolve_acts(turn, acts):
            if value:
                scores = sums.setdefault(slot, {})
                scores[value] = min(scores.get(value, 0.0) + score, 1.0)
        return sums

    def is_informed(self, turn: Turn, slot: str, value: str) -> bool:
        """Whether the user's `inform` acts for the canonical `value` of `slot` have a summed score of at least 0.5."""
        return self.sum_scores(turn, _select_acts(turn, "inform")).get(slot, {}).get(value, 0.0) >= _SCORE_THRESHOLD

    def find_unmatched(self, turn: Turn) -> dict[str, str]:
        """Returns the top invalid value of each slot whose invalid `inform` acts have a summed score of at least 0.5.

        For a single-valued slot, that sum must also exceed the summed score of its valid `inform` acts.
        """
        invalid: dict[str, Scores] = {}
        valid_totals: Scores = {}
        for slot, text, value, score in self._resolve_acts(turn, _select_acts(turn, "inform")):
            if value:
                valid_totals[slot] = valid_totals.get(slot, 0.0) + score
            elif slot in self._slots:
                scores = invalid.setdefault(slot, {})
                scores[text] = scores.get(text, 0.0) + score
        return {
            slot: max(scores, key=scores.__getitem__)
            for slot, scores in invalid.items()
            if (total := sum(scores.values())) >= _SCORE_THRESHOLD
            and (self._slots[slot].multiple or total > valid_totals.get(slot, 0.0))
        }

    def find_span(self, turn: Turn, slot: str, values: Iterable[str]) -> tuple[int, int] | None:
        """Returns the character range in `turn.user` of the first of the canonical `values` of `slot` that is there.

        A value is searched for as the user's acts spell it, then in its canonical form, then by its synonyms.
        """
        if turn.asr or not turn.user:
            return None
        utterance = Utterance(turn.user)
        acts = list(self._resolve_acts(turn, (act for act in turn.user_acts if act.slot == slot)))
        synonyms = self._slots[slot].synonyms if slot in self._slots else {}
        for value in values:
            act_texts = (text for _, text, canonical, _ in acts if canonical == value)
            for text in (*act_texts, value, *synonyms.get(value, ())):
                if word_span := next(utterance.iterate_spans(text), None):
                    return utterance.get_input_range(*utterance.complete_span(*word_span))
        return None

    def _resolve_acts(self, turn: Turn, acts: Iterable[Act]) -> Iterator[tuple[str, str, str | None, float]]:
        """Yields (slot, text, canonical value or None, score) for each of `acts` that gives an active slot a value."""
        for act in acts:
            if act.slot and act.value and (text := act.value.strip()) and turn.is_slot_active(act.slot):
                value = self._canonicalizer(act.slot, text, turn.local_time) if self._canonicalizer else act.value
                yield act.slot, text, value, act.score


class _Baseline(abc.ABC):
    """Without a schema, it tracks whatever slots the acts name, and a slot is `multiple` if it holds a tuple."""

    def __init__(self, schema: Schema | None) -> None:
        self._schema = schema
        self._requestable = schema.request_names if schema else None
        self._resolver = UserActResolver(schema)

    @abc.abstractmethod
    def _update_scores(self, previous: Scores, support: Scores) -> tuple[Scores, bool]:
        """Returns a slot's new scores, in descending order, and whether the first is the slot's value."""

    def step(self, state: State, turn: Turn) -> State:
        """Returns the state after `turn`."""
        support = self._resolver.sum_scores(turn, _iterate_supporting_acts(turn))
        denials = self._resolver.sum_scores(turn, _select_acts(turn, "deny"))
        after, unmatched = State(dict(state.values), scores=dict(state.scores)), self._resolver.find_unmatched(turn)
        changes: list[Change | None] = []
        for slot in support | denials:
            if self._schema.slots[slot].multiple if self._schema else isinstance(state.values.get(slot), tuple):
                changes.append(self._update_list(slot, after, turn, support.get(slot, {}), denials.get(slot, {})))
            elif slot in support and slot not in unmatched:
                changes.append(self._update_value(slot, state, after, turn, support[slot]))
        requests = self._find_requests(turn)
        return State(after.values, requests, after.scores, changes=tuple(filter(None, changes)), unmatched=unmatched)

    def track(self, dialogues: Sequence[Sequence[Turn]]) -> list[list[State]]:
        """Returns the states that `step` gives for each dialogue, from an empty state."""
        return [list(itertools.accumulate(turns, self.step, initial=State()))[1:] for turns in dialogues]

    def warm_up(self) -> None:  # noqa: B027
        """Does nothing: a baseline compiles no program."""

    def attention(self, state: State, turn: Turn) -> Attention:
        """Returns no words: the baselines read only acts."""
        return Attention()

    def get_programs(self, state: State, turn: Turn) -> dict[str, Program]:
        """Returns no programs."""
        return {}

    def _update_value(self, slot: str, before: State, after: State, turn: Turn, support: Scores) -> Change | None:
        """Updates the single-valued `slot` of `after` in place, and returns its change, if any."""
        previous = before.scores.get(slot) or dict.fromkeys(list_items(before.values.get(slot)), 1.0)
        after.scores[slot], is_set = self._update_scores(previous, support)
        after.values.pop(slot, None)
        if not is_set:
            return build_change(slot, before, after) if slot in before.values else None
        value = after.values[slot] = next(iter(after.scores[slot]))
        if value == before.values.get(slot) and support.get(value, 0.0) < _SCORE_THRESHOLD:
            return None
        return build_change(slot, before, after, self._resolver.find_span(turn, slot, [value]))

    def _update_list(self, slot: str, state: State, turn: Turn, support: Scores, denials: Scores) -> Change | None:
        """Updates the `multiple` `slot` of `state` in place, and returns its change, if any."""
        previous = list_items(state.values.pop(slot, None))
        items, scores = dict.fromkeys(previous), dict.fromkeys(previous, 1.0) | state.scores.pop(slot, {})
        spellings = {normalize_value(item): item for item in scores}
        edits: Scores = {}  # the probability of each addition, restatement and removal
        for value in support | denials:
            item = spellings.setdefault(normalize_value(value), value)
            updated, _ = self._update_scores({item: scores.get(item, 0.0)}, {item: support.get(value, 0.0)})
            score = scores[item] = updated.get(item, 0.0) * (1 - denials.get(value, 0.0))
            if score < _SCORE_THRESHOLD and item in items:
                del items[item]
                edits[value] = 1 - score
            elif (
                score >= _SCORE_THRESHOLD
                and value in support
                and (item not in items or support[value] >= _SCORE_THRESHOLD)
            ):
                for excluded in [other for other in items if (other == DONTCARE) != (item == DONTCARE)]:
                    del items[excluded], scores[excluded]
                items[item], edits[value] = None, score
        if items:
            state.values[slot] = tuple(items)
        if ranked := _rank_scores(scores):
            state.scores[slot] = ranked
        if not edits:
            return None
        span = self._resolver.find_span(turn, slot, edits)
        return Change(slot, tuple(items) or None, previous or None, min(edits.values()), span)

    def _find_requests(self, turn: Turn) -> tuple[str, ...]:
        request_scores: Scores = {}
        for act in turn.user_acts:
            if act.act == "request" and act.slot and turn.is_slot_active(act.slot):
                request_scores[act.slot] = request_scores.get(act.slot, 0.0) + act.score
        names = self._requestable if request_scores and self._requestable is not None else request_scores
        return tuple(name for name in names if request_scores.get(name, 0.0) >= _SCORE_THRESHOLD)


class RulePredictor(_Baseline):
    """Keeps the value with the highest support so far, a later one winning a tie, and reports it from 0.5 up."""

    def _update_scores(self, previous: Scores, support: Scores) -> tuple[Scores, bool]:
        value, score = max(reversed([*previous.items(), *support.items()]), key=lambda entry: entry[1])
        return {value: score}, score >= _SCORE_THRESHOLD


class FocusPredictor(_Baseline):
    """Lets new support displace old belief: p(v) = q(v) + (1 − Σq) p(v). The likeliest outcome may be "unset"."""

    def _update_scores(self, previous: Scores, support: Scores) -> tuple[Scores, bool]:
        total = sum(support.values())
        retained_fraction, scale = max(1 - total, 0.0), max(total, 1.0)
        updated = {
            value: support.get(value, 0.0) / scale + retained_fraction * previous.get(value, 0.0)
            for value in previous | support
        }
        ranked = _rank_scores(updated)
        return ranked, bool(ranked) and max(ranked.values()) >= 1 - sum(updated.values())


def _select_acts(turn: Turn, name: str) -> list[Act]:
    return [act for act in turn.user_acts if act.act == name]


def _iterate_supporting_acts(turn: Turn) -> Iterator[Act]:
    """Yields the user's `inform` acts, and one for each `affirm` of the system's only `confirm` act."""
    confirmed = [act for act in turn.system_acts if act.act == "confirm"]
    for act in turn.user_acts:
        if act.act == "inform":
            yield act
        elif act.act == "affirm" and len(confirmed) == 1:
            yield Act("inform", confirmed[0].slot, confirmed[0].value, act.score)


def _rank_scores(scores: Scores) -> Scores:
    """Returns the positive `scores` in descending order."""
    return dict(sorted((entry for entry in scores.items() if entry[1] > 0), key=lambda entry: -entry[1]))
