"""The second stage of a turn: packs each frame into one float32 array, and unpacks it on the device.

The array holds five tables end to end, because each separate array costs a transfer. Frames are padded to a few shapes,
each of which is compiled once.
"""

import dataclasses
import functools
import itertools
import math
import struct
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from gsat_jax.dialogue import Act
from gsat_jax.models.base import ModelVocabulary
from gsat_jax.models.candidates.candidate_generation import (
    FIRST_ACT,
    MAX_AGE,
    UNMENTIONED_AGE,
    ParsedTurn,
    TurnText,
    index_act_sources,
)
from gsat_jax.models.candidates.schema_index import Frame, SchemaIndex
from gsat_jax.models.candidates.shapes import Shape
from gsat_jax.models.candidates.vocabulary import SYSTEM_MARKER, USER_ACT_PREFIX, USER_MARKER, WordEmbedder
from gsat_jax.runtime.padding import AnyArray
from gsat_jax.state import State
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.tokenization import fold_text
from gsat_jax.text.utterance import can_bound_span

WORD_SHAPE_DIM = 4
"""Whether a token can bound a span, starts with a capital, is all capitals, and has digits."""
NO_VALUE, WITH_VALUE, WITH_DONTCARE, ACT_FORM_COUNT = range(4)
"""The forms of an act that names a slot, and their count."""

# The columns of each table. A row's last field takes all the columns that remain.
TOKEN_IS_USER_MARKER, TOKEN_ID, TOKEN_WORD_SHAPE, TOKEN_VECTOR = 0, 1, 2, 2 + WORD_SHAPE_DIM
CANDIDATE_SCORE, CANDIDATE_VECTOR = 6, 7  # after the integer fields of `CandidateInputs`, in their order
# The act columns are followed by one column for each candidate.
SLOT_NAME, SLOT_AGE, SLOT_HAS_VALUE, SLOT_HAS_DONTCARE, SLOT_ACTS = range(5)
REQUESTABLE_NAME, REQUESTABLE_ACT_SCORE, REQUESTABLE_COLUMN_COUNT = range(3)

_FLOAT32_BYTES = 4
_TOKEN_HEAD, _CANDIDATE_HEAD = struct.Struct(f"{TOKEN_VECTOR}f"), struct.Struct(f"{CANDIDATE_VECTOR}f")


class Layout(NamedTuple):
    """The row and column counts of each table."""

    tokens: tuple[int, int]
    candidates: tuple[int, int]
    slots: tuple[int, int]
    requestable: tuple[int, int]
    acts: tuple[int, int]

    def get_offsets(self) -> list[int]:
        """Returns the offset of each table in `PackedInputs.buffer`."""
        return list(itertools.accumulate(map(math.prod, self[:-1]), initial=0))


def build_layout(shape: Shape, frozen_dim: int, input_dim: int, source_count: int) -> Layout:
    """Returns the table sizes for a frame of `shape`."""
    return Layout(
        tokens=(shape.token_count, TOKEN_VECTOR + frozen_dim + input_dim),
        candidates=(shape.candidate_count, CANDIDATE_VECTOR + frozen_dim),
        slots=(shape.slot_count, SLOT_ACTS + ACT_FORM_COUNT * source_count + shape.candidate_count),
        requestable=(shape.requestable_count, REQUESTABLE_COLUMN_COUNT),
        acts=(1, source_count),
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(slots=True)
class PackedInputs:
    """One frame, or a batch of frames that have one layout."""

    buffer: Float[AnyArray, "*batch number"]
    layout: Layout = dataclasses.field(metadata={"static": True})


class TokenInputs(NamedTuple):
    """The system's words and the user's, each after a marker. An id of 0 is padding.

    `input_embeddings` are those of a pretrained encoder, and have no columns for the LSTM.
    """

    from_user: Bool[Array, " token"]
    ids: Int[Array, " token"]
    word_shape_features: Float[Array, "token shape_feature"]
    frozen: Float[Array, "token frozen"]
    input_embeddings: Float[Array, "token input"]

    def get_word_mask(self) -> Bool[Array, " token"]:
        """Returns which tokens can bound a span: those that are not punctuation, markers or padding."""
        return self.word_shape_features[:, 0] > 0


class CandidateInputs(NamedTuple):
    """The host candidates.

    Attributes:
        sources: Each candidate's source index; 0 is padding.
        value_ids: Equal for candidates with equal values. A listed value has its `SchemaIndex` id.
        names: The id of the slot or requestable that its source names, or 0.
        ages: The age of that slot or requestable.
        starts: The start of its span, or 0.
        ends: The end of its span, or 0.
        scores: The confidence of its source.
        frozen: The frozen vector of its value.
    """

    sources: Int[Array, " candidate"]
    value_ids: Int[Array, " candidate"]
    names: Int[Array, " candidate"]
    ages: Int[Array, " candidate"]
    starts: Int[Array, " candidate"]
    ends: Int[Array, " candidate"]
    scores: Float[Array, " candidate"]
    frozen: Float[Array, "candidate frozen"]


class SlotInputs(NamedTuple):
    """The slots of the frame.

    Attributes:
        names: Each slot's row in `SchemaTables`; 0 is padding.
        ages: Its age in turns.
        has_value: Whether its current value is other than dontcare, and whether it is dontcare.
        acts: The scores of the acts that name it.
        knows_candidate: Whether it is known to take each candidate's value.
    """

    names: Int[Array, " slot"]
    ages: Int[Array, " slot"]
    has_value: Float[Array, "slot 2"]
    acts: Float[Array, "slot form source"]
    knows_candidate: Float[Array, "slot candidate"]


class RequestableInputs(NamedTuple):
    """The frame's requestables: their rows in `SchemaTables`, or 0, and the scores of their `request` acts."""

    names: Int[Array, " requestable"]
    act_scores: Float[Array, "requestable 1"]


class FrameInputs(NamedTuple):
    """One unpacked frame. `acts` has the highest score of each act in the turn, by source index."""

    tokens: TokenInputs
    candidates: CandidateInputs
    slots: SlotInputs
    requestable: RequestableInputs
    acts: Float[Array, " source"]


def unpack_inputs(inputs: PackedInputs) -> FrameInputs:
    """Splits the buffer of one frame into named arrays."""
    tokens, candidates, slots, requestable, (acts,) = (
        inputs.buffer[start : start + math.prod(size)].reshape(size)
        for start, size in zip(inputs.layout.get_offsets(), inputs.layout, strict=True)
    )
    slot_acts = slots[:, SLOT_ACTS : -len(candidates)].reshape(len(slots), ACT_FORM_COUNT, -1)
    knows_candidate = slots[:, -len(candidates) :]
    ids, indices = _cast_to_int(tokens[:, TOKEN_ID]), np.arange(len(tokens), dtype=np.int32)
    from_user = (indices >= (_cast_to_int(tokens[:, TOKEN_IS_USER_MARKER]) * indices).sum()) & (ids > 0)
    frozen_end = TOKEN_VECTOR + candidates.shape[1] - CANDIDATE_VECTOR
    return FrameInputs(
        TokenInputs(
            from_user,
            ids,
            tokens[:, TOKEN_WORD_SHAPE:TOKEN_VECTOR],
            tokens[:, TOKEN_VECTOR:frozen_end],
            tokens[:, frozen_end:],
        ),
        CandidateInputs._make(
            [
                *_cast_to_int(candidates[:, :CANDIDATE_SCORE]).T,
                candidates[:, CANDIDATE_SCORE],
                candidates[:, CANDIDATE_VECTOR:],
            ]
        ),
        SlotInputs(
            _cast_to_int(slots[:, SLOT_NAME]),
            _cast_to_int(slots[:, SLOT_AGE]),
            slots[:, SLOT_HAS_VALUE:SLOT_ACTS],
            slot_acts,
            knows_candidate,
        ),
        RequestableInputs(_cast_to_int(requestable[:, REQUESTABLE_NAME]), requestable[:, REQUESTABLE_ACT_SCORE:]),
        acts,
    )


class _Template(NamedTuple):
    """The part shared by all turns of one frame and shape. `tail` has the slot, requestable and act tables."""

    layout: Layout
    offsets: list[int]
    tail: bytes


class Featurizer:
    """Builds `PackedInputs`, and caches the bytes of recent tokens, values and frames.

    It joins bytes and sets single cells, because the overhead of NumPy calls would dominate.
    """

    def __init__(self, schema_index: SchemaIndex, vocabulary: ModelVocabulary, embedder: WordEmbedder) -> None:
        self._schema_index, self._embedder = schema_index, embedder
        self._source_count = FIRST_ACT + len(vocabulary.acts)
        self._request_source = index_act_sources(vocabulary)[USER_ACT_PREFIX + "request"]
        self._get_template = functools.lru_cache(maxsize=2**10)(self._build_template)
        self._get_token_row = functools.lru_cache(maxsize=2**15)(self._pack_token)
        self._get_value_bytes = functools.lru_cache(maxsize=2**13)(lambda value: embedder.embed_phrase(value).tobytes())

    def featurize(self, state: State, parsed_turn: ParsedTurn, frame: Frame, shape: Shape) -> PackedInputs:
        """Returns the inputs for one `frame` of `parsed_turn`, padded to `shape`."""
        ages = dict.fromkeys(state.values, MAX_AGE) | state.ages  # a value set by the application has no age
        template = self._get_template(frame, shape)
        _, candidates_start, slots_start, _, _ = template.offsets
        tokens = self._pack_tokens(parsed_turn.turn_text).ljust(_FLOAT32_BYTES * candidates_start, b"\0")
        candidates = self._pack_candidates(ages, parsed_turn).ljust(
            _FLOAT32_BYTES * (slots_start - candidates_start), b"\0"
        )
        buffer = bytearray().join((tokens, candidates, template.tail))
        self._fill_tail(memoryview(buffer).cast("f"), template, state, ages, parsed_turn, frame)
        return PackedInputs(np.frombuffer(buffer, np.float32), template.layout)

    def build_empty_inputs(self, shape: Shape) -> PackedInputs:
        """Returns the inputs of an empty turn and frame, padded to `shape`."""
        return self.featurize(
            State(),
            ParsedTurn(TurnText("", ""), [], [], [], [], {}, {}, []),
            self._schema_index.build_frame([], []),
            shape,
        )

    def _build_template(self, frame: Frame, shape: Shape) -> _Template:
        lexicon = self._embedder.lexicon
        layout = build_layout(shape, lexicon.frozen_dim, lexicon.input_dim, self._source_count)
        slots, requestable, acts = (
            np.zeros(size, np.float32) for size in (layout.slots, layout.requestable, layout.acts)
        )
        slots[: len(frame.slots), SLOT_NAME] = frame.slot_ids
        slots[: len(frame.slots), SLOT_AGE] = UNMENTIONED_AGE
        requestable[: len(frame.requestable), REQUESTABLE_NAME] = frame.requestable_ids
        return _Template(layout, layout.get_offsets(), slots.tobytes() + requestable.tobytes() + acts.tobytes())

    def _pack_tokens(self, turn_text: TurnText) -> bytes:
        tokens = [SYSTEM_MARKER, *turn_text.system.cased_words, USER_MARKER, *turn_text.user.cased_words]
        return b"".join(map(self._get_token_row, tokens))

    def _pack_token(self, token: str) -> bytes:
        word = fold_text(token)
        is_word = can_bound_span(word) and token not in (SYSTEM_MARKER, USER_MARKER)
        is_word |= token == "." and self._embedder.lexicon.encoder is not None  # see `TurnText.allows_final_period`
        word_shape_features = [
            is_word,
            token[0].isupper(),
            len(token) > 1 and token.isupper(),
            any(map(str.isdecimal, word)),
        ]
        head = _TOKEN_HEAD.pack(token == USER_MARKER, self._embedder.get_word_id(word), *word_shape_features)
        input_embedding = self._embedder.lexicon.embed_input(token, (SYSTEM_MARKER, USER_MARKER))
        return head + self._embedder.embed_word(word).tobytes() + input_embedding.tobytes()

    def _pack_candidates(self, ages: dict[str, int], parsed_turn: ParsedTurn) -> bytes:
        listed, unlisted, names = self._schema_index.listed_value_ids, dict[str, int](), self._schema_index.names
        rows: list[bytes] = []
        for candidate, key in zip(parsed_turn.candidates, parsed_turn.keys, strict=True):
            value_id = listed.get(key) or unlisted.setdefault(key, 1 + len(listed) + len(unlisted))
            slot = candidate.slot or ""
            head = _CANDIDATE_HEAD.pack(
                candidate.source,
                value_id,
                names.get(slot, 0),
                ages.get(slot, UNMENTIONED_AGE),
                *candidate.span,
                candidate.score,
            )
            rows += head, self._get_value_bytes(candidate.value)
        return b"".join(rows)

    def _fill_tail(
        self, cells: Any, template: _Template, state: State, ages: dict[str, int], parsed_turn: ParsedTurn, frame: Frame
    ) -> None:
        """Sets the cells of the slot, requestable and act tables that differ between turns."""
        indices, source_count, (_, width) = frame.slots, self._source_count, template.layout.slots
        _, _, slots_offset, requestable_offset, acts_offset = template.offsets
        for slot, age in ages.items():
            if slot in indices:
                cells[slots_offset + indices[slot] * width + SLOT_AGE] = age
        for slot, value in state.values.items():
            if slot in indices:
                column = SLOT_HAS_DONTCARE if value in (DONTCARE, (DONTCARE,)) else SLOT_HAS_VALUE
                cells[slots_offset + indices[slot] * width + column] = 1
                if not isinstance(value, str):  # its removal row follows
                    cells[slots_offset + (indices[slot] + 1) * width + column] = 1
        for source, act in parsed_turn.acts:
            cells[acts_offset + source] = max(cells[acts_offset + source], act.score)
            if source == self._request_source and act.slot in frame.requestable:
                row = requestable_offset + frame.requestable[act.slot] * REQUESTABLE_COLUMN_COUNT
                cells[row + REQUESTABLE_ACT_SCORE] = act.score
            elif act.slot in indices:
                cells[
                    slots_offset + indices[act.slot] * width + SLOT_ACTS + _get_act_form(act) * source_count + source
                ] = act.score
        for column, spellings in enumerate(parsed_turn.slot_spellings, SLOT_ACTS + ACT_FORM_COUNT * source_count):
            for slot in indices.keys() & spellings.keys():
                cells[slots_offset + indices[slot] * width + column] = 1
        for column, kinds in enumerate(parsed_turn.value_kinds, SLOT_ACTS + ACT_FORM_COUNT * source_count):
            for kind in kinds:
                for index in frame.rows_by_kind.get(kind, ()):
                    cells[slots_offset + index * width + column] = 1


def _cast_to_int(array: Float[AnyArray, "*shape"]) -> Int[AnyArray, "*shape"]:
    return array.astype(np.int32)


def _get_act_form(act: Act) -> int:
    if not act.value:
        return NO_VALUE
    return WITH_DONTCARE if normalize_value(act.value) == DONTCARE else WITH_VALUE
