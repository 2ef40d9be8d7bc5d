"""Converts turns to the network's input arrays.

`TurnFeaturizer` gives one turn's delexicalized utterances, new candidates and act features. `build_pack` concatenates
dialogues along the turn axis, and utterances in rows of tokens, separated by a padding token that resets the LSTM.
Packs therefore contain little padding, and nearly all have the same shape.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from gsat_jax.canonicalization import ValueCanonicalizer
from gsat_jax.dialogue import MAX_CHARACTERS, Turn
from gsat_jax.models.base import ModelVocabulary
from gsat_jax.models.baselines import UserActResolver
from gsat_jax.models.published.config import PublishedConfig
from gsat_jax.models.published.scorer import EMPTY
from gsat_jax.models.published.vocabulary import (
    SYSTEM,
    UNKNOWN,
    USER,
    AnnotatedText,
    IndexedAct,
    MentionDetector,
    VocabularyIndex,
)
from gsat_jax.runtime.padding import AnyArray, round_up_to_bucket, stack_examples
from gsat_jax.schema import Schema
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.tokenization import fold_text

_EXTRA_COLUMN_COUNT = 4
_PROBABILITY, _SMOOTHED_PROBABILITY, _IN_TOP_HYPOTHESIS, _IS_EXTERNAL = range(-_EXTRA_COLUMN_COUNT, 0)
"""The feature columns after those of the acts. For a value, they hold the summed probability and smoothed probability
of the hypotheses that mention it, whether the top hypothesis does, and whether `turn.candidates` lists it."""
_SMOOTHING_EXPONENT = 0.3  # applied to ASR probabilities, since recognizers are overconfident in their top hypothesis
_MAX_FILL_FRACTION = 0.95  # of a pack's token capacity; the rest allows for unused space at the ends of rows


class PackShape(NamedTuple):
    """The minimum padded size of a pack. An axis that is too short is doubled, so input is never truncated."""

    turn_count: int
    row_count: int
    row_length: int


SINGLE_TURN_SHAPE = PackShape(turn_count=1, row_count=2, row_length=24)
BULK_SHAPE = PackShape(turn_count=64, row_count=32, row_length=48)


class ScoredHypothesis(NamedTuple):
    """One ASR hypothesis. `smoothed_probability` is proportional to `probability ** _SMOOTHING_EXPONENT`."""

    text: AnnotatedText
    probability: float
    smoothed_probability: float


class Utterance(NamedTuple):
    """One speaker's delexicalized text.

    Attributes:
        speaker: `USER` or `SYSTEM`.
        weight: Its weight among the speaker's utterances, of which an n-best list gives several. They sum to 1.
        word_ids: The word id of each token.
        mention_ids: For each token, the id of the value that it replaces, or 0. Ids start from 1 in each turn.
    """

    speaker: int
    weight: float
    word_ids: list[int]
    mention_ids: list[int]


class ActFeatures(NamedTuple):
    """A turn's inputs other than its utterances. The feature axis has a score for each act, then the extra columns.

    Attributes:
        turn: Features of the whole turn.
        slots: Features of the acts that name a slot and no value.
        dontcare: Features of each slot's dontcare.
        candidates: Features of each new candidate.
        requests: The score of the user's request act for each requestable.
        first_word_ids: The id of each new candidate's first word.
        active_slots: Mask of the slots that the turn may change.
    """

    turn: Float[AnyArray, "*batch feature"]
    slots: Float[AnyArray, "*batch slot feature"]
    dontcare: Float[AnyArray, "*batch slot feature"]
    candidates: Float[AnyArray, "*batch slot candidate feature"]
    requests: Float[AnyArray, "*batch requestable"]
    first_word_ids: Int[AnyArray, "*batch slot candidate"]
    active_slots: Bool[AnyArray, "*batch slot"]


class Candidate(NamedTuple):
    """A value that a turn inserts into a slot's candidate set.

    Attributes:
        slot_index: The slot's index in the schema.
        rank: The value's index in the set.
        normalized_value: `normalize_value(value)`.
        value: The spelling that a state will contain.
        mention_id: Its id in the utterances' `mention_ids`, or 0 if no utterance mentions it.
    """

    slot_index: int
    rank: int
    normalized_value: str
    value: str
    mention_id: int


class TurnFeatures(NamedTuple):
    """A featurized turn, before packing. The slots in `unmatched` are inactive, so they keep their beliefs."""

    turn: Turn
    utterances: list[Utterance]
    candidates: list[Candidate]
    act_features: ActFeatures
    unmatched: dict[str, str]


class PackedTokens(NamedTuple):
    """Rows of concatenated utterances. Padding, and the separator between two utterances, are 0 in every field.

    Attributes:
        word_ids: Each token's word id.
        segment_ids: 2 × the index of its turn + its speaker.
        weights: The weight of its utterance.
        mention_ids: The id of the value that it replaces, or 0. No two turns share an id.
    """

    word_ids: Int[AnyArray, "*batch row token"]
    segment_ids: Int[AnyArray, "*batch row token"]
    weights: Float[AnyArray, "*batch row token"]
    mention_ids: Int[AnyArray, "*batch row token"]


class Pack(NamedTuple):
    """The network's input: whole dialogues, concatenated and padded.

    Attributes:
        tokens: The utterances.
        act_features: The other inputs of each turn.
        new_value_ids: The values that each turn inserts into each slot's candidate set, padded with `EMPTY`.
        mention_ids: The id in `tokens.mention_ids` of each of those values, or 0.
        is_first_turn: Mask of the turns that begin a dialogue.
    """

    tokens: PackedTokens
    act_features: ActFeatures
    new_value_ids: Int[AnyArray, "*batch turn slot candidate"]
    mention_ids: Int[AnyArray, "*batch turn slot candidate"]
    is_first_turn: Bool[AnyArray, "*batch turn"]


class _ValueFeatures(NamedTuple):
    """`support` is the sum of the value's features from each speaker, indexed by speaker id."""

    value: str
    features: Float[np.ndarray, " feature"]
    support: list[float]


class TurnFeaturizer:
    """Featurizes turns for one model and schema, in time that does not depend on the schema's value count."""

    def __init__(self, config: PublishedConfig, schema: Schema, vocabulary: ModelVocabulary) -> None:
        self.config = config
        self.index = VocabularyIndex(schema, vocabulary)
        self.canonicalize = ValueCanonicalizer(schema)
        self.resolver = UserActResolver(schema)
        self._detector = MentionDetector(schema, self.canonicalize, match_schema_values=config.extended)

    def featurize_turn(self, turn: Turn) -> TurnFeatures:
        """Returns the features of `turn`. Acts that the vocabulary lacks are ignored."""
        acts = self.index.index_acts(turn)
        annotate_text = self._detector.build_turn_matcher(_list_turn_values(turn, acts), turn.local_time)
        hypotheses = _score_hypotheses(turn, annotate_text)
        system_text = annotate_text(turn.system) if self.config.system_text else None
        utterances, mention_ids = self._build_utterances(hypotheses, system_text)

        builder = ActFeatureBuilder(self.config, self.index, self.canonicalize, turn)
        builder.add_acts(acts)
        builder.add_hypotheses(hypotheses)
        builder.add_external_candidates()
        unmatched = self.resolver.find_unmatched(turn)
        builder.deactivate_slots(unmatched)
        return TurnFeatures(turn, utterances, *builder.build_candidates(mention_ids), unmatched)

    def annotate_utterances(self, turn: Turn) -> list[AnnotatedText]:
        """Returns the annotated system text (empty without `config.system_text`) and top user hypothesis."""
        turn_values = _list_turn_values(turn, self.index.index_acts(turn))
        annotate_text = self._detector.build_turn_matcher(turn_values, turn.local_time)
        user_text, _ = turn.get_weighted_hypotheses()[0]
        return [annotate_text(turn.system if self.config.system_text else ""), annotate_text(user_text)]

    def _build_utterances(
        self, hypotheses: list[ScoredHypothesis], system_text: AnnotatedText | None
    ) -> tuple[list[Utterance], dict[str, int]]:
        """Returns the LSTM's inputs, and the mention id of each normalized value in them."""
        top_hypotheses = hypotheses[: self.config.hypotheses]
        total = sum(hypothesis.smoothed_probability for hypothesis in top_hypotheses)
        inputs = [(USER, hypothesis.smoothed_probability / total, hypothesis.text) for hypothesis in top_hypotheses]
        if system_text is not None:
            inputs.append((SYSTEM, 1.0, system_text))
        mention_ids: dict[str, int] = {}
        utterances = [
            Utterance(speaker, weight, *self.index.delexicalize_text(text, mention_ids))
            for speaker, weight, text in inputs
        ]
        return utterances, mention_ids


class ActFeatureBuilder:
    """Accumulates one turn's `ActFeatures`. Call the `add_` methods, then `build_candidates` once."""

    def __init__(
        self, config: PublishedConfig, index: VocabularyIndex, canonicalize: ValueCanonicalizer, turn: Turn
    ) -> None:
        self._config, self._index, self._canonicalize, self._turn = config, index, canonicalize, turn
        self._values: dict[str, dict[str, _ValueFeatures]] = {}  # by slot and normalized value
        slot_count, column_count = len(index.slots), len(index.acts) + _EXTRA_COLUMN_COUNT
        self._features = ActFeatures(
            turn=np.zeros(column_count, np.float32),
            slots=np.zeros((slot_count, column_count), np.float32),
            dontcare=np.zeros((slot_count, column_count), np.float32),
            candidates=np.zeros((slot_count, config.max_candidates, column_count), np.float32),
            requests=np.zeros(len(index.requestable), np.float32),
            first_word_ids=np.zeros((slot_count, config.max_candidates), np.int32),
            active_slots=np.array([turn.is_slot_active(slot) for slot in index.slots]),
        )

    def add_acts(self, acts: Sequence[IndexedAct]) -> None:
        """As in the paper, makes each act a feature of its value, else of its slot, else of the turn."""
        features, slots, requestable = self._features, self._index.slots, self._index.requestable
        for speaker, column, act in acts:
            slot = act.slot if act.slot in slots else None
            if slot and act.value:
                self._add_value(slot, act.value, speaker, {column: act.score})
            elif slot:
                features.slots[slots[slot], column] += act.score
            if not slot or self._config.extended:
                features.turn[column] += act.score
            if speaker == USER and act.act == "request" and act.slot in requestable:
                features.requests[requestable[act.slot]] += act.score

    def add_hypotheses(self, hypotheses: Sequence[ScoredHypothesis]) -> None:
        """Adds the values in `hypotheses` (best first). Without `extended`, only for slots in `turn.candidates`."""
        for rank, (text, probability, smoothed) in enumerate(hypotheses):
            scores = {_PROBABILITY: probability, _SMOOTHED_PROBABILITY: smoothed, _IN_TOP_HYPOTHESIS: float(rank == 0)}
            for slot, value in dict.fromkeys((mention.slot, mention.value) for mention in text.mentions):
                if self._config.extended or slot in self._turn.candidates:
                    self._add_value(slot, value, USER, scores)
        if self._config.extended:
            self._features.turn[_PROBABILITY] = hypotheses[0].probability
            self._features.turn[_SMOOTHED_PROBABILITY] = hypotheses[0].smoothed_probability

    def add_external_candidates(self) -> None:
        """Adds the values in `turn.candidates`."""
        for slot, value in _list_external_candidates(self._turn):
            self._add_value(slot, value, None, {_IS_EXTERNAL: 1.0})

    def deactivate_slots(self, slots: Iterable[str]) -> None:
        """Prevents this turn from changing `slots`."""
        for slot in slots:
            self._features.active_slots[self._index.slots[slot]] = False

    def build_candidates(self, mention_ids: dict[str, int]) -> tuple[list[Candidate], ActFeatures]:
        """Ranks values in the paper's order: the user's by decreasing score, then the system's, then external ones.

        A slot gets at most K - 1, so that a turn cannot evict its best previous value before that is scored.
        """
        features, candidates = self._features, []
        for slot, values in self._values.items():
            slot_index = self._index.slots[slot]
            if not features.active_slots[slot_index]:
                continue
            if DONTCARE in values:
                features.dontcare[slot_index] = values.pop(DONTCARE).features
            ranked = sorted(values.items(), key=lambda entry: (-entry[1].support[USER], -entry[1].support[SYSTEM]))
            for rank, (normalized, (value, value_features, _)) in enumerate(ranked[: self._config.max_candidates - 1]):
                features.candidates[slot_index, rank] = value_features
                features.first_word_ids[slot_index, rank] = self._index.words.get(fold_text(value.split()[0]), UNKNOWN)
                candidates.append(Candidate(slot_index, rank, normalized, value, mention_ids.get(normalized, 0)))
        for scores in (features.turn, features.slots, features.dontcare, features.candidates, features.requests):
            np.minimum(scores, 1.0, out=scores)
        return candidates, features

    def _add_value(self, slot: str, value: str, speaker: int | None, scores: dict[int, float]) -> None:
        """Adds `scores`, keyed by column, to the features of `value`, unless `slot` does not allow that value."""
        canonical = self._canonicalize(slot, value, self._turn.local_time)
        if canonical is None:
            return
        values, normalized = self._values.setdefault(slot, {}), normalize_value(canonical)
        if normalized not in values:
            values[normalized] = _ValueFeatures(canonical, np.zeros(len(self._features.turn), np.float32), [0.0, 0.0])
        for column, score in scores.items():
            values[normalized].features[column] += score
        if speaker is not None:
            values[normalized].support[speaker] += sum(scores.values())


def apply_act_dropout(
    features: ActFeatures, columns: Sequence[int], rate: float, rng: np.random.Generator
) -> ActFeatures:
    """Returns a pack's `features` with each of `columns` zeroed in each turn with probability `rate`."""
    keep_mask = ~(np.isin(np.arange(features.turn.shape[1]), columns) & (rng.random(features.turn.shape) < rate))
    return features._replace(
        turn=features.turn * keep_mask,
        slots=features.slots * keep_mask[:, None],
        dontcare=features.dontcare * keep_mask[:, None],
        candidates=features.candidates * keep_mask[:, None, None],
    )


def list_serving_shapes(config: PublishedConfig) -> list[PackShape]:
    """Returns the shapes for serving a single turn, smallest first. They are few because warm-up compiles each."""
    row_count = config.hypotheses + config.system_text
    return [SINGLE_TURN_SHAPE, *(PackShape(1, row_count, length) for length in (24, 96, 960, MAX_CHARACTERS + 1))]


def group_dialogues(dialogues: Sequence[Sequence[TurnFeatures]]) -> Iterator[slice]:
    """Yields slices of `dialogues` that each fill a pack of `BULK_SHAPE`. A longer dialogue gets its own slice."""
    max_tokens = _MAX_FILL_FRACTION * BULK_SHAPE.row_count * BULK_SHAPE.row_length
    start = turn_count = token_count = 0
    for end, dialogue in enumerate(dialogues):
        length = sum(len(utterance.word_ids) + 1 for turn in dialogue for utterance in turn.utterances)
        if turn_count and (turn_count + len(dialogue) > BULK_SHAPE.turn_count or token_count + length > max_tokens):
            yield slice(start, end)
            start, turn_count, token_count = end, 0, 0
        turn_count, token_count = turn_count + len(dialogue), token_count + length
    if turn_count:
        yield slice(start, len(dialogues))


def assign_value_ids(dialogues: Iterable[Iterable[TurnFeatures]], initial_values: Iterable[str] = ()) -> dict[str, int]:
    """Returns an id for each normalized value in `dialogues` and `initial_values`.

    Ids are in alphabetical order, so that tie-breaking does not depend on how turns are packed.
    """
    values = {
        candidate.normalized_value for dialogue in dialogues for turn in dialogue for candidate in turn.candidates
    }
    return {value: index for index, value in enumerate(sorted(values.union(initial_values)))}


def build_pack(dialogues: Sequence[Sequence[TurnFeatures]], value_ids: dict[str, int], shape: PackShape) -> Pack:
    """Packs `dialogues`, which must contain at least one turn in total, into arrays no smaller than `shape`."""
    turns = [turn for dialogue in dialogues for turn in dialogue]
    padded_length = round_up_to_bucket(len(turns), shape.turn_count)
    act_features = stack_examples([turn.act_features for turn in turns], padded_length)
    act_features.active_slots[len(turns) :] = False
    is_first_turn = np.zeros(padded_length, bool)
    is_first_turn[: len(turns)] = [index == 0 for dialogue in dialogues for index in range(len(dialogue))]
    tokens, mention_offsets = _pack_utterances(turns, shape)
    new_value_ids = np.full(act_features.candidates.shape[:3], EMPTY, np.int32)
    mention_ids = np.zeros_like(new_value_ids)
    for turn_index, turn in enumerate(turns):
        for slot_index, rank, normalized_value, _, mention_id in turn.candidates:
            new_value_ids[turn_index, slot_index, rank] = value_ids[normalized_value]
            mention_ids[turn_index, slot_index, rank] = mention_id and mention_id + mention_offsets[turn_index]
    return Pack(tokens, act_features, new_value_ids, mention_ids, is_first_turn)


def _score_hypotheses(turn: Turn, annotate_text: Callable[[str], AnnotatedText]) -> list[ScoredHypothesis]:
    hypotheses = turn.get_weighted_hypotheses()
    total = sum(probability**_SMOOTHING_EXPONENT for _, probability in hypotheses)
    return [
        ScoredHypothesis(annotate_text(text), probability, probability**_SMOOTHING_EXPONENT / total)
        for text, probability in hypotheses
    ]


def _list_turn_values(turn: Turn, acts: list[IndexedAct]) -> list[tuple[str, str]]:
    """Returns the (slot, value) pairs of `acts` and of `turn.candidates`."""
    return [(act.slot, act.value) for _, _, act in acts if act.slot and act.value] + _list_external_candidates(turn)


def _list_external_candidates(turn: Turn) -> list[tuple[str, str]]:
    return [(slot, value) for slot, values in turn.candidates.items() for value in values]


def _pack_utterances(turns: Sequence[TurnFeatures], shape: PackShape) -> tuple[PackedTokens, list[int]]:
    """Packs the utterances into rows, first-fit decreasing. Also returns the offset of each turn's mention ids."""
    offsets = [0]
    for turn in turns:
        offsets.append(offsets[-1] + max(max(utterance.mention_ids) for utterance in turn.utterances))
    utterances = [(turn_index, utterance) for turn_index, turn in enumerate(turns) for utterance in turn.utterances]
    utterances.sort(key=lambda entry: -len(entry[1].word_ids))
    row_length = round_up_to_bucket(len(utterances[0][1].word_ids), shape.row_length)
    rows: list[list[tuple[int, int, float, int]]] = []
    for turn_index, (speaker, weight, word_ids, mention_ids) in utterances:
        recent_rows = rows[-BULK_SHAPE.row_count :]  # searching all rows would be quadratic in a long dialogue
        row = next((row for row in recent_rows if len(row) + len(word_ids) <= row_length), None)
        if row is None:
            rows.append(row := [])
        segment_id, offset = 2 * turn_index + speaker, offsets[turn_index]
        row += [
            (word_id, segment_id, weight, mention_id and mention_id + offset)
            for word_id, mention_id in zip(word_ids, mention_ids, strict=True)
        ]
        row.append((0, 0, 0.0, 0))
    row_count = round_up_to_bucket(len(rows), max(shape.row_count * shape.row_length // row_length, 1))
    fields = np.zeros((4, row_count, row_length), np.float32)
    for row_index, row in enumerate(rows):
        fields[:, row_index, : len(row)] = np.array(row[:row_length], np.float32).T
    ids = fields.astype(np.int32)
    return PackedTokens(word_ids=ids[0], segment_ids=ids[1], weights=fields[2], mention_ids=ids[3]), offsets
