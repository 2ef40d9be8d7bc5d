"""The first stage of a turn: lists the host candidates from its texts, its acts and the previous state.

Host candidates are found without the network; the tagger adds its spans later. This module also updates the offers and
ages that a state stores for generating the next turn's candidates.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gsat_jax.dialogue import Act, Turn, get_domain
from gsat_jax.models.base import ModelVocabulary
from gsat_jax.models.candidates.schema_index import (
    KnownValueIndex,
    ParaphraseIndex,
    ParsedSpans,
    SchemaIndex,
    Spellings,
)
from gsat_jax.models.candidates.vocabulary import (
    EXTERNAL_CANDIDATE_ACT,
    OPTION_ACTS,
    PARSED_VALUE_PREFIX,
    SYSTEM_ACT_PREFIX,
    list_named_acts,
)
from gsat_jax.state import State, Value, list_items
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.utterance import Utterance, WordSpan

MAX_CANDIDATES = 1024
"""The limit on host candidates in one turn."""
TARGET_CANDIDATE_COUNT, MIN_CONTEXT_CANDIDATES = 32, 16
"""Context candidates fill the set up to the first count, and are always allowed at least the second."""

PADDING, CURRENT_VALUE, EARLIER_OFFER, TEXT_MATCH, PARAPHRASE, EXTERNAL, FIRST_ACT = range(7)
"""The sources of host candidates: a slot's current value, an earlier offer, a known value in the text, a paraphrase,
`Turn.candidates`, and then one for each act of the vocabulary. They index stored parameters.
"""

NO_SPAN = (0, 0)

MAX_AGE = 5
"""A slot's age, the number of turns since it was changed or mentioned by the system, saturates at this value."""
UNMENTIONED_AGE = MAX_AGE + 1
"""The age that the network receives for a slot that has none."""

_MAX_PARAPHRASES = 4
_KINDS_BY_SPECIFICITY = ("pattern", "email", "phone", "date", "integer", "number", "time")  # a bare "4" is an integer


class Candidate(Struct, frozen=True, gc=False):
    """A host candidate. `slot` is the slot that its `source` names, if any, and `span` locates it in `TurnText`.

    If `value` is a training label, it only supplies features: a state gets `surface_form`, the text that matched it.
    """

    value: str
    source: int
    slot: str | None = None
    score: float = 1.0
    span: WordSpan = NO_SPAN
    surface_form: str | None = None


class TurnText:
    """A turn's two texts as one token sequence: a marker, the system's words, a marker, and the user's words.

    Attributes:
        system_start: The index of the system's first word.
        user_start: The index of the user's first word.
        length: The number of tokens.
        allows_final_period: Whether a span of the user's words may end in a period, as the label "Acme Inc." does.
    """

    system_start = 1

    def __init__(self, system: str, user: str, *, allows_final_period: bool = False) -> None:
        self.allows_final_period = allows_final_period
        self.system, self.user = Utterance(system), Utterance(user)
        self.user_start = self.system_start + len(self.system.words) + 1
        self.length = self.user_start + len(self.user.words)

    def find_user_spans(self, value: str) -> list[WordSpan]:
        """Returns the spans of `value` in the user's text."""
        spans = self.user.find_spans(value, self.user_start)
        if not (self.allows_final_period and value.endswith(".")):
            return spans
        words = [""] * self.user_start + self.user.words
        return [(start, end + (words[end : end + 1] == ["."])) for start, end in spans]

    def find_system_spans(self, value: str) -> list[WordSpan]:
        """Returns the spans of `value` in the system's text."""
        return self.system.find_spans(value, self.system_start)

    def find_first_span(self, value: str) -> WordSpan | None:
        """Returns the first span of `value` in the user's text, else in the system's, else None."""
        user_span = next(self.user.iterate_spans(value, self.user_start), None)
        return user_span or next(self.system.iterate_spans(value, self.system_start), None)

    def complete_span(self, start: int, end: int) -> WordSpan:
        """Returns a span of tokens after `Utterance.complete_span`."""
        speaker, offset = self._get_speaker(start)
        start, end = speaker.complete_span(start - offset, end - offset)
        return start + offset, end + offset

    def get_text(self, start: int, end: int) -> str:
        """Returns the original text of a span of tokens."""
        speaker, offset = self._get_speaker(start)
        return speaker.get_text(start - offset, end - offset)

    def _get_speaker(self, index: int) -> tuple[Utterance, int]:
        return (self.user, self.user_start) if index >= self.user_start else (self.system, self.system_start)


class ParsedTurn(NamedTuple):
    """A turn's tokens, acts and host candidates.

    Attributes:
        turn_text: The system's words and the user's; of an n-best list, the most probable hypothesis.
        acts: The acts that the vocabulary has, each with its source index.
        candidates: The host candidates: those from acts and the user's text, then those from the context.
        keys: Each candidate's normalized value.
        slot_spellings: For each candidate, the slots that are known to take its value.
        external: The spellings of `Turn.candidates`, by normalized value.
        parsed_spans: The typed expressions and pattern matches in `turn_text`.
        value_kinds: For each candidate, the kinds of slot that can parse it.
    """

    turn_text: TurnText
    acts: list[tuple[int, Act]]
    candidates: list[Candidate]
    keys: list[str]
    slot_spellings: list[Spellings]
    external: dict[str, Spellings]
    parsed_spans: ParsedSpans
    value_kinds: list[Collection[str]]


def index_act_sources(vocabulary: ModelVocabulary) -> dict[str, int]:
    """Returns the source index of each act, by its name in `vocabulary.acts`."""
    return {name: source for source, name in enumerate(vocabulary.acts, FIRST_ACT)}


def get_system_offers(turn: Turn) -> dict[str, str]:
    """Returns the first value that the system acts of `turn` give each slot, ignoring `deny` acts."""
    return {act.slot: act.value for act in reversed(turn.system_acts) if act.slot and act.value and act.act != "deny"}


def update_offers_and_ages(
    before: State, turn: Turn, values: Mapping[str, Value], tagged_offers: Mapping[str, str], schema_index: SchemaIndex
) -> tuple[dict[str, str], dict[str, int]]:
    """Returns the offers and ages after `turn`, whose resulting slot values are `values`.

    `tagged_offers`, from the system's text, are used if `turn` has no system acts. An offer ends when its slot changes.
    """
    changed_slots = sorted({slot for slot, _ in values.items() ^ before.values.items()})
    system_values = get_system_offers(turn) if turn.system_acts else tagged_offers
    names, canonicalize = schema_index.get_offerable_names(turn), schema_index.known_values.canonicalize
    offered = {slot: value for slot, value in system_values.items() if slot in names}
    for slot in offered.keys() & schema_index.value_kinds.keys():  # "tomorrow" must not move with a later turn's `now`
        offered[slot] = canonicalize(slot, offered[slot], turn.local_time) or offered[slot]
    accepted_slots = [slot for slot, value in offered.items() if _contains_value(values.get(slot), value)]
    offers = before.offers | offered
    for slot in changed_slots + accepted_slots:
        offers.pop(slot, None)
    mentioned_slots = [
        *changed_slots,
        *offered,
        *(act.slot for act in turn.system_acts if act.slot and act.slot in names),
    ]
    return offers, {slot: age + (age < MAX_AGE) for slot, age in before.ages.items()} | dict.fromkeys(
        mentioned_slots, 0
    )


class TurnValueIndex:
    """The known values for one turn: with `turn.candidates`, and without the normalized values in `masked_keys`.

    Attributes:
        external: The `turn.candidates` of the active slots, as pairs of slot and value.
        external_spellings: The same, by normalized value.
    """

    def __init__(self, known_values: KnownValueIndex, turn: Turn, masked_keys: Container[str]) -> None:
        self._known_values, self._turn, self._masked_keys = known_values, turn, masked_keys
        self.external: list[tuple[str, str]] = []
        self.external_spellings: dict[str, Spellings] = {}
        for slot in filter(turn.is_slot_active, turn.candidates):
            for value in filter(
                None, (known_values.canonicalize(slot, value, turn.local_time) for value in turn.candidates[slot])
            ):
                if slot not in (spellings := self.external_spellings.setdefault(normalize_value(value), {})):
                    self.external.append((slot, value))
                    spellings[slot] = value

    def get_spellings(self, key: str) -> Spellings:
        """Returns the slots that are known to take the normalized value `key`, each with its spelling."""
        spellings = {} if key in self._masked_keys else self._known_values.spellings.get(key, {})
        return spellings | self.external_spellings[key] if key in self.external_spellings else spellings

    def is_value_active(self, value: str) -> bool:
        """Returns whether an active slot is known to take `value`."""
        slots = self.get_spellings(normalize_value(value))
        return bool(slots) if self._turn.domains is None else any(map(self._turn.is_slot_active, slots))

    def find_candidates(self, utterance: Utterance, offset: int) -> list[Candidate]:
        """Returns the known values in `utterance`, which starts at token `offset`, in reverse text order."""
        value_filter = self.is_value_active if self._masked_keys or self._turn.domains is not None else None
        candidates = []
        for _, phrase, start, end, similarity in self._known_values.matcher.find_mentions(
            utterance.words, utterance.text, value_filter
        ):
            surface_form = utterance.extract_value(start, end) if phrase in self._known_values.label_phrases else None
            candidates.append(
                Candidate(phrase, TEXT_MATCH, None, similarity, (offset + start, offset + end), surface_form)
            )
        return candidates[::-1]


class CandidateGenerator:
    """Generates the host candidates of turns, for one vocabulary and schema."""

    def __init__(
        self,
        schema_index: SchemaIndex,
        vocabulary: ModelVocabulary,
        paraphrases: ParaphraseIndex,
        *,
        allows_final_period: bool = False,
    ) -> None:
        self._allows_final_period = allows_final_period
        self._schema_index = schema_index
        self._act_sources = index_act_sources(vocabulary)
        self._option_sources = [self._act_sources[name] for name in OPTION_ACTS if name in self._act_sources]
        self._proposal_sources = {self._act_sources.get(SYSTEM_ACT_PREFIX + name) for name in ("offer", "select")}
        self._paraphrases = paraphrases
        self._has_kinds = bool(schema_index.value_kinds)

    def parse_turn(self, state: State, turn: Turn, masked_keys: Container[str] = ()) -> ParsedTurn:
        """Returns `turn` with its host candidates.

        The normalized values in `masked_keys` are treated as unknown, so that training can simulate unseen values.
        """
        turn_text = TurnText(
            turn.system, turn.get_weighted_hypotheses()[0][0], allows_final_period=self._allows_final_period
        )
        acts = [(self._act_sources[name], act) for name, act in list_named_acts(turn) if name in self._act_sources]
        known_values = TurnValueIndex(self._schema_index.known_values, turn, masked_keys)
        user_matches = known_values.find_candidates(turn_text.user, turn_text.user_start)
        user_matches += itertools.islice(_iterate_external_mentions(known_values, turn_text), MAX_CANDIDATES)
        act_candidates = [
            Candidate(act.value, source, act.slot, act.score) for source, act in acts[::-1] if act.slot and act.value
        ]
        text_candidates = _merge_hypotheses(user_matches, turn, known_values) if turn.asr else user_matches
        user_spans = self._parse_spans(turn_text.user, turn_text.user_start, turn)
        system_spans = self._parse_spans(turn_text.system, turn_text.system_start, turn) if self._has_kinds else {}
        text_candidates = text_candidates + self._list_parsed_candidates(user_spans, turn_text)
        system_matches = known_values.find_candidates(turn_text.system, turn_text.system_start)
        system_parsed = self._list_parsed_candidates(system_spans, turn_text)
        if self._option_sources and turn.system_acts:
            is_proposal = self._proposal_sources.__contains__
            act_candidates = self._mark_options(act_candidates, lambda each: is_proposal(each.source) and each.slot)
        elif self._option_sources:
            system_parsed = self._mark_options(system_parsed, lambda each: each.source)
            system_matches = self._mark_options(
                system_matches, lambda each: frozenset(known_values.get_spellings(normalize_value(each.value)))
            )
        context_candidates = [
            *itertools.islice(self._iterate_paraphrases(turn_text, user_matches, known_values), _MAX_PARAPHRASES),
            *system_matches,
            *system_parsed,
            *self._list_state_candidates(state, turn),
            *(
                Candidate(value, EXTERNAL, slot)
                for slot, value in known_values.external
                if EXTERNAL_CANDIDATE_ACT in self._act_sources
            ),
        ]
        candidates = _limit_candidates(list(self._iterate_usable(act_candidates + text_candidates, turn, turn_text)))
        context_count = max(TARGET_CANDIDATE_COUNT - len(candidates), MIN_CONTEXT_CANDIDATES)
        candidates += itertools.islice(self._iterate_usable(context_candidates, turn, turn_text), context_count)
        keys = [normalize_value(candidate.value) for candidate in candidates]
        parsed_spans = user_spans | system_spans
        return ParsedTurn(
            turn_text,
            acts,
            candidates,
            keys,
            list(map(known_values.get_spellings, keys)),
            known_values.external_spellings,
            parsed_spans,
            [self._get_value_kinds(candidate, parsed_spans) for candidate in candidates] if self._has_kinds else [],
        )

    def _mark_options(self, candidates: list[Candidate], get_group: Callable[[Candidate], object]) -> list[Candidate]:
        """Returns `candidates`, which are in reverse order, with each one's position in its group as its source.

        That lets a user choose "the second one". A candidate is unchanged if `get_group` returns a falsy key for it, or
        no other has its key. Of over three options, the last counts as the third.
        """
        if len(candidates) < 2:
            return candidates
        indices_by_group, marked = defaultdict(list), candidates.copy()
        for index in reversed(range(len(candidates))):
            if group := get_group(candidates[index]):
                indices_by_group[group].append(index)
        for indices in indices_by_group.values():
            sources = self._option_sources[:2] if len(indices) == 2 else self._option_sources[2:]
            for index, source in zip([*indices[:2], indices[-1]], sources, strict=False) if len(indices) > 1 else ():
                marked[index] = replace(candidates[index], source=source)
        return marked

    def _parse_spans(self, utterance: Utterance, offset: int, turn: Turn) -> ParsedSpans:
        spans = self._schema_index.parse_spans(utterance, turn)
        return {(offset + start, offset + end): readings for (start, end), readings in spans.items()}

    def _list_parsed_candidates(self, spans: ParsedSpans, turn_text: TurnText) -> list[Candidate]:
        """Returns a candidate for each of `spans`, last first. Its source is its most specific kind."""
        candidates = []
        for span, readings in reversed(spans.items()):
            kinds = {kind.partition(" ")[0] for kind in readings}
            kind = next(kind for kind in _KINDS_BY_SPECIFICITY if kind in kinds)
            source = self._act_sources.get(PARSED_VALUE_PREFIX + kind, TEXT_MATCH)
            candidates.append(Candidate(turn_text.get_text(*span), source, span=span))
        return candidates

    def _get_value_kinds(self, candidate: Candidate, parsed_spans: ParsedSpans) -> Collection[str]:
        if candidate.slot is None:
            return parsed_spans.get(candidate.span, {}).keys()
        return [kind] if (kind := self._schema_index.value_kinds.get(candidate.slot)) else []

    def _iterate_paraphrases(
        self, turn_text: TurnText, user_matches: list[Candidate], known_values: TurnValueIndex
    ) -> Iterator[Candidate]:
        """Yields the closest active listed value, if any, for each user word outside `user_matches`."""
        for index, paraphrases in enumerate(
            map(self._paraphrases.find_paraphrases, turn_text.user.words), turn_text.user_start
        ):
            if paraphrases and not any(candidate.span[0] <= index < candidate.span[1] for candidate in user_matches):
                for value, cosine in paraphrases:
                    if known_values.is_value_active(value):
                        yield Candidate(value, PARAPHRASE, None, cosine, (index, index + 1))
                        break

    def _list_state_candidates(self, state: State, turn: Turn) -> list[Candidate]:
        """Returns the current values and the offers in `state`: active slots first, then by ascending age."""
        values, ages, new_offers = state.values, state.ages, get_system_offers(turn)
        unknown_act_slots = {
            act.slot for act in turn.system_acts if SYSTEM_ACT_PREFIX + act.act not in self._act_sources
        }
        entries = [(slot, CURRENT_VALUE, item) for slot, value in values.items() for item in list_items(value)]
        for slot, value in (state.offers | new_offers).items():
            if slot in new_offers and slot not in unknown_act_slots:  # its act already produced a candidate
                continue
            # Only the offers of requestables expire.
            is_expired = slot not in self._schema_index.slots and ages.get(slot) == MAX_AGE
            if not is_expired and not _contains_value(values.get(slot), value):
                entries.append((slot, EARLIER_OFFER, value))
        ranked = sorted(
            [
                (not turn.is_slot_active(slot), ages.get(slot, MAX_AGE), slot, source, value)
                for slot, source, value in entries
            ]
        )
        return [Candidate(value, source, slot) for _, _, slot, source, value in ranked]

    def _iterate_usable(self, candidates: list[Candidate], turn: Turn, turn_text: TurnText) -> Iterator[Candidate]:
        """Yields each distinct candidate that a slot could take. One that names a slot gets its span in the text."""
        slots = self._schema_index.slots
        for candidate in dict.fromkeys(candidates):
            if candidate.slot is None or candidate.slot in slots:
                if normalize_value(candidate.value) == DONTCARE:  # dontcare is a separate outcome
                    continue
            elif not self._is_cross_domain_requestable(candidate.slot, turn):
                continue
            span = candidate.slot and turn_text.find_first_span(candidate.value)
            yield replace(candidate, span=span) if span else candidate

    def _is_cross_domain_requestable(self, name: str, turn: Turn) -> bool:
        """Returns whether `name` is a requestable whose value another active domain could take."""
        return name in self._schema_index.requestable and any(
            get_domain(name) != domain for domain in turn.domains or ()
        )


def _contains_value(value: Value | None, item: str) -> bool:
    """Whether a slot's `value` equals `item`, or is a tuple that has it."""
    return normalize_value(item) in map(normalize_value, list_items(value))


def _limit_candidates(candidates: list[Candidate]) -> list[Candidate]:
    """Truncates `candidates` to the limit. Each source and slot gets an equal quota, so none displaces another."""
    if len(candidates) <= (limit := MAX_CANDIDATES - MIN_CONTEXT_CANDIDATES):
        return candidates
    ranks: dict[tuple[int, str | None], Iterator[int]] = defaultdict(itertools.count)
    return sorted(candidates, key=lambda candidate: (next(ranks[candidate.source, candidate.slot]), candidate.source))[
        :limit
    ]


def _iterate_external_mentions(known_values: TurnValueIndex, turn_text: TurnText) -> Iterator[Candidate]:
    """Yields each occurrence of an external candidate in the user's text, lazily, since there may be millions."""
    for value in dict.fromkeys(value for _, value in known_values.external):
        yield from (
            Candidate(value, TEXT_MATCH, span=span)
            for span in turn_text.user.iterate_spans(value, turn_text.user_start)
        )


def _merge_hypotheses(best_matches: list[Candidate], turn: Turn, known_values: TurnValueIndex) -> list[Candidate]:
    """Returns the matches of all ASR hypotheses, each value scored by the hypotheses that contain it.

    Only the best hypothesis is encoded, so only `best_matches` have spans.
    """
    (_, best_probability), *others = turn.get_weighted_hypotheses()
    scores = {candidate.value: candidate.score * best_probability for candidate in best_matches}
    other_matches: dict[str, Candidate] = {}
    for text, probability in others:
        for value, candidate in {
            candidate.value: candidate for candidate in known_values.find_candidates(Utterance(text), 0)
        }.items():
            scores[value] = scores.get(value, 0.0) + candidate.score * probability
            other_matches.setdefault(value, replace(candidate, span=NO_SPAN))
    additional_values = sorted(
        scores.keys() - {candidate.value for candidate in best_matches}, key=lambda value: (-scores[value], value)
    )
    return [
        replace(candidate, score=scores[candidate.value])
        for candidate in [*best_matches, *map(other_matches.__getitem__, additional_values)]
    ]
