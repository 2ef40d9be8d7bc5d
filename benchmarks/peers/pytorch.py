"""The forward pass in PyTorch: with the slots stacked, and with one module a slot as the paper's code has it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.peers.reference_arrays import Batch, FoldedWeights, Group, MatchLogitIndices


def convert_to_tensors(tree: Any, device: str = "cpu") -> Any:
    """Returns `tree` with each NumPy array converted to a tensor on `device`."""
    if isinstance(tree, np.ndarray):
        return torch.tensor(np.ascontiguousarray(tree), device=device)
    if isinstance(tree, list):
        return [convert_to_tensors(part, device) for part in tree]
    return type(tree)(*(convert_to_tensors(part, device) for part in tree)) if isinstance(tree, tuple) else tree


class Encoder(nn.Module):
    """Packed sequences would lose the fused LSTM kernel, so a batch's second direction reads each turn reversed."""

    def __init__(self, weights: FoldedWeights) -> None:
        super().__init__()
        lstm = functools.partial(nn.LSTM, weights.input.shape[-1], weights.recurrent.shape[-1])
        self.forward_lstm, self.backward_lstm, self.bidirectional = lstm(), lstm(), lstm(bidirectional=True)
        for module, direction, suffix in (
            (self.forward_lstm, 0, ""),
            (self.backward_lstm, 1, ""),
            (self.bidirectional, 0, ""),
            (self.bidirectional, 1, "_reverse"),
        ):
            arrays = {"weight_ih": weights.input, "weight_hh": weights.recurrent, "bias_ih": weights.input_bias}
            for name, array in (arrays | {"bias_hh": 0 * weights.input_bias}).items():
                getattr(module, f"{name}_l0{suffix}").data.copy_(torch.tensor(array[direction]))

    def forward(self, embedded: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the states, by turn and token, and the summaries."""
        if len(lengths) == 1:
            states, (last, _) = self.bidirectional(embedded)
            return states.transpose(0, 1), last.view(1, -1)
        turns = torch.arange(len(lengths), device=lengths.device)
        reverse = (lengths - 1 - torch.arange(len(embedded), device=lengths.device)[:, None]) % len(embedded)
        forward_states, backward_states = (
            self.forward_lstm(embedded)[0],
            self.backward_lstm(embedded[reverse, turns])[0][reverse, turns],
        )
        return torch.cat([forward_states, backward_states], dim=-1).transpose(0, 1), torch.cat(
            [forward_states[lengths - 1, turns], backward_states[0]], dim=-1
        )


def compute_stacked_logits(
    weights: FoldedWeights,
    states: Tensor,
    summary: Tensor,
    batch: Batch,
    dropout: Callable[[Tensor], Tensor] = lambda x: x,
) -> list[Tensor]:
    """Returns each group's logits, by slot, turn and output."""
    assert weights.gate_kernel is not None and weights.gate_bias is not None, (
        "the reference implementation requires matching=True"
    )
    gate_kernel, groups = torch.addmm(weights.gate_bias, states.flatten(0, 1), weights.gate_kernel), []
    for group, matches in zip(weights.groups, batch.matches, strict=True):
        queries = dropout(torch.addmm(group.query_bias, summary, group.query).relu()).unflatten(
            1, (len(group.values), -1)
        )
        contexts = torch.baddbmm(batch.padding, queries, states.mT).softmax(-1) @ states
        groups.append(
            _add_match_logits(
                torch.baddbmm(group.offsets, contexts.transpose(0, 1), group.values), gate_kernel, matches
            )
        )
    return groups


class StackedNetwork(nn.Module):
    """All the slots of a group are one product. `to` does not move its weights, so pass `device`."""

    def __init__(self, weights: FoldedWeights, device: str = "cpu") -> None:
        super().__init__()
        self.encoder, self.weights, self.device = (
            Encoder(weights).to(device),
            convert_to_tensors(weights, device),
            device,
        )

    @torch.inference_mode()
    def forward(self, batch: Batch) -> list[Tensor]:
        states, summary = self.encoder(batch.embedded, batch.lengths)
        logits = compute_stacked_logits(self.weights, states, summary, batch)
        request_indices = (group.requests_index for group in self.weights.groups)
        requested = [
            group_logits[row].sigmoid()
            for group_logits, row in zip(logits, request_indices, strict=True)
            if row is not None
        ]
        return [group_logits.softmax(-1) for group_logits in logits] + requested

    def build_job(self, batch: Batch) -> Callable[[], list[Tensor]]:
        """Returns a function that runs `batch`."""
        return functools.partial(self.forward, convert_to_tensors(batch, self.device))


class _SlotDecoder(nn.Module):
    def __init__(self, group: Group, slot: int, gate_kernel: np.ndarray, gate_bias: np.ndarray) -> None:
        super().__init__()
        query, bias = (np.split(array, len(group.values), axis=-1)[slot] for array in (group.query, group.query_bias))
        self.query, self.gate_kernel = _build_linear(query, bias), _build_linear(gate_kernel, gate_bias)
        self.values, self.is_requests = (
            _build_linear(group.values[slot], group.offsets[slot, 0]),
            slot == group.requests_index,
        )

    def forward(self, states: Tensor, summary: Tensor, matches: MatchLogitIndices) -> Tensor:
        attention = functional.softmax(states @ functional.relu(self.query(summary)), dim=0)
        logits = _add_match_logits(self.values(attention @ states), self.gate_kernel(states), matches)
        return logits.sigmoid() if self.is_requests else logits.softmax(0)


class ModulePerSlot(nn.Module):
    """For single turns, and one group. Unlike the paper's code, it does not embed the values again for each turn."""

    def __init__(self, weights: FoldedWeights) -> None:
        super().__init__()
        assert weights.gate_kernel is not None and weights.gate_bias is not None, (
            "the reference implementation requires matching=True"
        )
        (group,) = weights.groups
        slots, _, self.width = group.values.shape
        gates = zip(np.split(weights.gate_kernel, slots, axis=1), np.split(weights.gate_bias, slots), strict=True)
        self.encoder = Encoder(weights)
        self.decoders = nn.ModuleList(_SlotDecoder(group, slot, *gate_kernel) for slot, gate_kernel in enumerate(gates))

    @torch.inference_mode()
    def forward(self, embedded: Tensor, lengths: Tensor, matches: list[MatchLogitIndices]) -> list[Tensor]:
        (states,), (summary,) = self.encoder(embedded, lengths)
        return [decoder(states, summary, selected) for decoder, selected in zip(self.decoders, matches, strict=True)]

    def build_job(self, batch: Batch) -> Callable[[], list[Tensor]]:
        """Returns a function that computes each slot's probabilities."""
        ((gate_indices, output_indices, strengths),), slots = batch.matches, len(self.decoders)
        masks = (output_indices // self.width == slot for slot in range(slots))
        matches = [
            MatchLogitIndices(
                gate_indices[selected] // slots, output_indices[selected] % self.width, strengths[selected]
            )
            for selected in masks
        ]
        return functools.partial(self.forward, *convert_to_tensors([batch.embedded, batch.lengths, matches]))


def build_minilm_sized_encoder() -> Callable[[int], Callable[[], Tensor]]:
    """Returns a function from a token count to a job that runs an untrained encoder of MiniLM-L6's shape."""
    layer = nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True)
    encoder = torch.inference_mode()(nn.TransformerEncoder(layer, 6).eval())
    return lambda tokens: functools.partial(encoder, torch.randn(1, tokens, 384))


def _add_match_logits(logits: Tensor, gate_kernel: Tensor, matches: MatchLogitIndices) -> Tensor:
    match_logits = (
        gate_kernel.view(-1, matches.strengths.shape[1]).index_select(0, matches.gate_indices) * matches.strengths
    ).sum(1)
    return logits.view(-1).index_add(0, matches.output_indices, match_logits).view(logits.shape)


def _build_linear(kernel: np.ndarray, bias: np.ndarray) -> nn.Linear:
    layer = nn.Linear(*kernel.shape)
    layer.load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.tensor(bias)})
    return layer
