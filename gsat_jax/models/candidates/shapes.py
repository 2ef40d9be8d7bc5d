"""The few shapes that frames are padded to. Each shape is compiled once."""

from collections.abc import Sequence
from operator import ge
from typing import NamedTuple

from gsat_jax.dialogue import MAX_CHARACTERS, Turn
from gsat_jax.models.candidates.candidate_generation import MAX_CANDIDATES, TARGET_CANDIDATE_COUNT, ParsedTurn
from gsat_jax.models.candidates.schema_index import MAX_JOINT_REQUESTABLES, MAX_JOINT_SLOTS, Frame, SchemaIndex
from gsat_jax.runtime.padding import round_up_to_bucket

# A shape combines a length (tokens, candidates) with a width (slots, requestables).
_COMMON_LENGTHS = ((24, 16), (32, 16), (40, 20), (56, 24), (80, TARGET_CANDIDATE_COUNT))
_LONG_LENGTHS = ((256, 96), (2048, 256), (2 * MAX_CHARACTERS + 2, MAX_CANDIDATES))
_BATCHED_LENGTHS = _COMMON_LENGTHS[::2]
_BATCHED_WIDE_LENGTH = (96, 64)  # one shape for two rare cases: a wide frame, and a slightly long turn

_FINE_LENGTHS = ((12, 12), (18, 16), (24, 20), (32, 24), (42, 32), (56, 32), (96, 64))


class Shape(NamedTuple):
    """The padded sizes of a frame."""

    token_count: int
    candidate_count: int
    slot_count: int
    requestable_count: int


class ShapeBuckets:
    """The padded shapes for one schema. Each common width has every common length; long turns use the largest width.

    Attributes:
        all: The shapes, in the order in which `select_shape` tries them.
        batched: The fewer shapes of training and of `track`, whose programs compile slowly, in the same order.
        fine: Shapes with less padding, for a transformer's training that takes much longer than their compilation.
    """

    def __init__(self, schema_index: SchemaIndex) -> None:
        common_widths, max_width = _compute_widths(schema_index)
        self.all = [Shape(*length, *width) for width in sorted(common_widths) for length in _COMMON_LENGTHS]
        self.all += [
            Shape(*length, *max_width)
            for length in (_LONG_LENGTHS if max_width in common_widths else (_COMMON_LENGTHS[-1], *_LONG_LENGTHS))
        ]
        self.batched = [Shape(*length, *width) for width in _merge_widths(common_widths) for length in _BATCHED_LENGTHS]
        self.batched += [
            Shape(*length, *max_width)
            for length in (_LONG_LENGTHS if max_width in common_widths else (_BATCHED_WIDE_LENGTH, *_LONG_LENGTHS))
        ]
        narrow_width = max(common_widths - {max_width}, default=max_width)
        self.fine = [Shape(*length, *narrow_width) for length in _FINE_LENGTHS[:-1]]
        self.fine += [Shape(*length, *max_width) for length in (*_FINE_LENGTHS[2:], *_LONG_LENGTHS)]


def select_shape(shapes: Sequence[Shape], parsed_turn: ParsedTurn, frame: Frame) -> Shape:
    """Returns the first of `shapes` that fits `parsed_turn` and `frame`."""
    sizes = (parsed_turn.turn_text.length, len(parsed_turn.candidates), len(frame.slots), len(frame.requestable))
    return next(shape for shape in shapes if all(map(ge, shape, sizes)))


def _merge_widths(widths: set[tuple[int, int]]) -> list[tuple[int, int]]:
    """Returns `widths` in ascending order, without each one that at most doubles when padded to a retained one."""
    retained: list[tuple[int, int]] = []
    for width in sorted(widths, reverse=True):
        if not retained or any(padded > 2 * size for size, padded in zip(width, retained[0], strict=True)):
            retained.insert(0, width)
    return retained


def _compute_widths(schema_index: SchemaIndex) -> tuple[set[tuple[int, int]], tuple[int, int]]:
    """Returns the widths that one domain or a few need, and the width that fits any frame."""
    total_slots, total_requestables = len(schema_index.slots), len(schema_index.requestable)

    def round_up_width(slot_count: int, requestable_count: int) -> tuple[int, int]:
        size = round_up_to_bucket(max(slot_count, (requestable_count + 1) // 2))
        return min(size, total_slots), min(2 * size, total_requestables)

    common_widths = {
        round_up_width(len(frame.slots), len(frame.requestable)) for frame in schema_index.get_frames(Turn())
    }
    max_width = max(
        *common_widths,
        round_up_width(min(MAX_JOINT_SLOTS, total_slots), min(MAX_JOINT_REQUESTABLES, total_requestables)),
    )
    if max_width not in common_widths:  # the domains are small, and two or three may be active in a turn
        common_widths.add(round_up_width(MAX_JOINT_SLOTS // 2, 0))
    return common_widths, max_width
