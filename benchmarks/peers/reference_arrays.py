"""The weights and inputs of the reference implementations, as NumPy arrays.

Everything that their operators allow is precomputed. Their LSTMs apply the input weights at each token, whereas
gsat-jax applies them once for each distinct token.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Tensor = Any
"""A NumPy array or a PyTorch tensor."""


class Group(NamedTuple):
    """The decoders of slots that are padded to one width. Attention's scale and the temperature are folded in."""

    query: Tensor  # dim, slot * dim
    query_bias: Tensor  # slot * dim
    values: Tensor  # slot, dim, output
    offsets: Tensor  # slot, 1, output
    requests_index: int | None


class FoldedWeights(NamedTuple):
    """The weights. The gates are in the order input, forget, cell candidate, output."""

    input: Tensor  # direction, gates, embedding
    input_bias: Tensor  # direction, gates
    recurrent: Tensor  # direction, gates, hidden
    gate_kernel: Tensor | None  # dim, decoder * match type
    gate_bias: Tensor | None  # decoder * match type
    groups: list[Group]


class EmbeddedTurn(NamedTuple):
    """One turn: its embedded tokens, and an entry for each match of a token with an output."""

    embedded: np.ndarray
    tokens: np.ndarray
    decoders: np.ndarray
    output_indices: np.ndarray
    strengths: np.ndarray


class MatchLogitIndices(NamedTuple):
    """A batch's lexical matches in one group, with precomputed flat indices."""

    gate_indices: Tensor  # into turn * token * decoder
    output_indices: Tensor  # into slot * turn * output
    strengths: Tensor  # match, type


class Batch(NamedTuple):
    """Turns that are padded to the longest, and no further."""

    embedded: Tensor  # token, turn, embedding
    lengths: Tensor  # turn
    padding: Tensor  # turn, 1, token: what is added to attention's energies
    matches: list[MatchLogitIndices]


def stack_turns(turns: Sequence[EmbeddedTurn], shapes: Sequence[tuple[int, int]], length: int = 0) -> Batch:
    """Returns `turns` as one batch. `shapes` holds each group's slot count and output count."""
    lengths = np.array([len(turn.embedded) for turn in turns], np.int32)
    length, decoders = max(length, int(lengths.max())), sum(slots for slots, _ in shapes)
    embedded = np.stack([np.pad(turn.embedded, [(0, length - len(turn.embedded)), (0, 0)]) for turn in turns], axis=1)
    padding = np.where(np.arange(length) < lengths[:, None, None], 0, -1e9).astype(np.float32)
    _, tokens, decoder_indices, output_indices, strengths = map(np.concatenate, zip(*turns, strict=True))
    turn_indices = np.repeat(np.arange(len(turns)), [len(turn.output_indices) for turn in turns])
    gate_indices, matches, start = (turn_indices * length + tokens) * decoders + decoder_indices, [], 0
    for slots, width in shapes:
        slot, output = np.divmod(output_indices - start, width)
        in_group = (slot >= 0) & (slot < slots)
        matches.append(
            MatchLogitIndices(
                gate_indices[in_group],
                ((slot * len(turns) + turn_indices) * width + output)[in_group],
                strengths[in_group],
            )
        )
        start += slots * width
    return Batch(embedded, lengths, padding, matches)


def get_group_shapes(weights: FoldedWeights) -> list[tuple[int, int]]:
    """Returns each group's slot count and output count."""
    return [(len(group.values), group.values.shape[-1]) for group in weights.groups]


def flatten_outputs(weights: FoldedWeights, outputs: Sequence[Tensor]) -> np.ndarray:
    """Returns a row in gsat-jax's layout for each turn, from each group's softmax and the requests' sigmoid."""
    *groups, requests = map(np.array, map(np.asarray, outputs))
    for group, probabilities in zip(weights.groups, groups, strict=True):
        if group.requests_index is not None:
            probabilities[group.requests_index] = requests
    return np.hstack([probabilities.swapaxes(0, 1).reshape(len(requests), -1) for probabilities in groups])
