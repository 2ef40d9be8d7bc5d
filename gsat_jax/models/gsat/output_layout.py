"""The index layout of G-SAT's outputs.

An outcome is one output class of one slot. Each slot has a row of outcomes: keep, dontcare, clear, its values,
unlisted and refuse. The requestables are the values of one more row. Rows are padded to the widest of their group, and
the groups are concatenated into one flat vector.
"""

import dataclasses
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from gsat_jax.errors import InputError, format_suggestion
from gsat_jax.models.base import ModelVocabulary
from gsat_jax.runtime.padding import round_up_to_bucket
from gsat_jax.schema import Schema, Slot
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.tokenization import tokenize

REQUESTS = ""
"""The name of the requestables' row. It is not a valid slot name."""
KEEP, CLEAR = "<keep>", "<clear>"
UNLISTED = "<unlisted>"
"""The outcome for a value that the slot does not list. Only a model with this word in its vocabulary has it."""
REFUSE = "<refuse>"
"""The outcome that clears a slot only if the turn names its current value, which the network cannot see. Only a model
with this word in its vocabulary has it: one that was trained on templates."""
# Rows up to this width share a group. Wider rows are bucketed by doubling, so they add no padding to narrow ones.
_FIRST_BUCKET_WIDTH = 128
_UNSUPPORTED_TYPES = ("integer", "number", "date", "time")  # even with listed values, since "seven" has to match "7"
_USE_CANDIDATES = "Train with --tracker=candidates."


class SlotGroup(NamedTuple):
    """Rows that are padded to one width: the decoder index of each, and their `span` in the flat vector."""

    decoder_indices: Int[np.ndarray, " slot"]
    span: slice

    def get_rows[A: (np.ndarray, Array)](self, flat: A) -> A:
        """Returns this group's span of `flat`, which has an entry per outcome, reshaped to a row per slot."""
        return flat[self.span].reshape(len(self.decoder_indices), -1, *flat.shape[1:])


@dataclasses.dataclass(frozen=True)
class OutputLayout:
    """Describes each index of the flat output vector.

    Attributes:
        groups: The consecutive spans of the vector.
        names: The (slot, value) at each index, or None for padding.
        indices_by_name: The index of each (slot, `normalize_value(value)`).
        decoder_indices: For each outcome, the index of its slot's decoder.
        value_ids: For each outcome, the id that a match in the text refers to, or 0 if no text can match it. Slots
            that share a value share its id, so a word needs one match however many slots it could fill.
        output_indices_by_value_id: For each value id but 0, the indices of its outcomes, padded with `len(names)`.
        valid: False at padding.
    """

    groups: tuple[SlotGroup, ...]
    names: tuple[tuple[str, str] | None, ...]
    indices_by_name: dict[tuple[str, str], int]
    decoder_indices: Int[np.ndarray, " outcome"]
    value_ids: Int[np.ndarray, " outcome"]
    output_indices_by_value_id: Int[np.ndarray, "value_id output_index"]
    valid: Bool[np.ndarray, " outcome"]

    @property
    def slots(self) -> list[str]:
        """The name of each row, in the order of `groups`."""
        return [name[0] for name in self.names if name and name[1] == KEEP]

    @property
    def value_id_weights(self) -> Float[np.ndarray, " outcome"]:
        """For each outcome, 1 / the number of outcomes with its value id, or 0 if that id is 0."""
        return ((self.value_ids > 0) / np.bincount(self.value_ids)[self.value_ids]).astype(np.float32)

    def get_output_index(self, slot: str, value: str) -> int | None:
        """Returns the index of `value` of `slot`, or None if the schema lacks it."""
        return self.indices_by_name.get((slot, normalize_value(value)))

    def get_value_id(self, slot: str, value: str) -> int:
        """Returns the value id of `value` of `slot`, or 0 if the schema lacks it."""
        index = self.get_output_index(slot, value)
        return 0 if index is None else int(self.value_ids[index])


def build_output_layout(schema: Schema, vocabulary: ModelVocabulary, width_multiple: int = 1) -> OutputLayout:
    """Returns the layout of `schema` for a model trained with `vocabulary`, with rows padded to `width_multiple`."""
    rows = _build_rows(schema, vocabulary)
    decoder_by_slot = {slot: index for index, slot in enumerate((*vocabulary.slots, REQUESTS))}
    slots_by_bucket = defaultdict(list)
    for slot, row in rows.items():
        slots_by_bucket[round_up_to_bucket(len(row), _FIRST_BUCKET_WIDTH)].append(slot)
    groups: list[SlotGroup] = []
    names: list[tuple[str, str] | None] = []
    decoder_indices: list[int] = []
    for slots in slots_by_bucket.values():
        start, width = len(names), max(len(rows[slot]) for slot in slots)
        width += -width % width_multiple
        for slot in slots:
            names += [(slot, value) if value else None for value in rows[slot]] + [None] * (width - len(rows[slot]))
            decoder_indices += [decoder_by_slot[slot]] * width
        groups.append(
            SlotGroup(np.array([decoder_by_slot[slot] for slot in slots], np.int32), slice(start, len(names)))
        )

    indices_by_name = {(name[0], normalize_value(name[1])): index for index, name in enumerate(names) if name}
    value_ids = np.zeros(len(names), np.int32)
    ids_by_value: dict[object, int] = {}
    for (slot, value), index in indices_by_name.items():
        if names[index] not in ((slot, KEEP), (slot, CLEAR), (slot, REFUSE)):
            key = (slot, value) if value == DONTCARE else value  # slots do not share dontcare
            value_ids[index] = ids_by_value.setdefault(key, len(ids_by_value) + 1)
    return OutputLayout(
        groups=tuple(groups),
        names=tuple(names),
        indices_by_name=indices_by_name,
        decoder_indices=np.array(decoder_indices, np.int32),
        value_ids=value_ids,
        output_indices_by_value_id=_group_indices_by_value_id(value_ids),
        valid=np.array([name is not None for name in names]),
    )


def tokenize_value(value: str) -> list[str]:
    """Returns the words whose embeddings are summed for `value`. A special outcome is one word."""
    return [value] if value in (KEEP, CLEAR, UNLISTED, REFUSE) else tokenize(value)


def _build_rows(schema: Schema, vocabulary: ModelVocabulary) -> dict[str, list[str | None]]:
    """Returns each slot's unpadded row, with None instead of `CLEAR` if the training data never cleared the slot."""
    rows: dict[str, list[str | None]] = {}
    has_unlisted, has_refuse = UNLISTED in vocabulary.words, REFUSE in vocabulary.words
    for name, slot in schema.slots.items():
        if name not in vocabulary.slots:
            raise InputError(
                f'G-SAT has weights for each slot, and this model was not trained on "{name}". Add the slot by '
                f"fine-tuning, with launch.train --init. {format_suggestion(name, vocabulary.slots)}"
            )
        _validate_slot(name, slot)
        values = [value for value in slot.values if normalize_value(value) != DONTCARE]
        rows[name] = [KEEP, DONTCARE, CLEAR if name in vocabulary.cleared else None, *values]
        if has_unlisted and slot.type != "boolean":
            rows[name].append(UNLISTED)
        if has_refuse:
            rows[name].append(REFUSE)
    rows[REQUESTS] = [KEEP, *schema.request_names]
    return rows


def _validate_slot(name: str, slot: Slot) -> None:
    """Raises `InputError` unless `slot` holds one of its listed values, and needs no parser to recognise them."""
    if slot.multiple:
        raise InputError(f'G-SAT chooses one value for a slot, and "{name}" is "multiple". {_USE_CANDIDATES}')
    if slot.type in _UNSUPPORTED_TYPES or (slot.is_restricted and not slot.closed):
        restriction = "a pattern" if slot.type == "string" else f"the type {slot.type}"
        raise InputError(f'G-SAT does not parse values, and "{name}" has {restriction}. {_USE_CANDIDATES}')
    if not slot.closed:
        raise InputError(
            f'G-SAT chooses among listed values, and "{name}" is an open slot. List its values and leave out '
            '"open", or train with --tracker=candidates.'
        )


def _group_indices_by_value_id(value_ids: Int[np.ndarray, " outcome"]) -> Int[np.ndarray, "value_id output_index"]:
    indices = np.flatnonzero(value_ids)
    indices = indices[np.argsort(value_ids[indices], kind="stable")]
    ranks = np.arange(len(indices)) - np.searchsorted(value_ids[indices], value_ids[indices])
    table = np.full((value_ids.max() + 1, ranks.max(initial=0) + 1), len(value_ids), np.int32)
    table[value_ids[indices], ranks] = indices
    return table
