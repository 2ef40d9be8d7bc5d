"""A training step of the default recipe in PyTorch, with the slots stacked."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from flax.traverse_util import flatten_dict
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.peers.conversion import build_embedded_turn, fold_weights
from benchmarks.peers.pytorch import Encoder, compute_stacked_logits, convert_to_tensors
from benchmarks.peers.reference_arrays import Batch, FoldedWeights, Group, stack_turns
from gsat_jax.models.base import Params
from gsat_jax.models.gsat.examples import FeaturizedExample
from gsat_jax.models.gsat.features import TokenFeatures
from gsat_jax.models.gsat.model import GsatModel
from gsat_jax.runtime.padding import MASKED_LOGIT


class TrainingBatch(NamedTuple):
    """A batch of featurized examples. The tokens come time first, and the masks slot first."""

    batch: Batch
    tokens: Any  # `TokenFeatures`, of tensors
    accepted: Tensor
    dontcare_overwrite_mask: Tensor
    hidden_mask: Tensor


class Trainer(nn.Module):
    """The model's weights, loss and optimizer, for a schema whose slots form one group."""

    def __init__(self, model: GsatModel, params: Params, device: str = "cpu") -> None:
        super().__init__()
        self.model, self.device, layout = model, device, model.output_layout
        (self.group,) = layout.groups
        arrays = {name: np.array(array) for name, array in flatten_dict(params, sep="_").items() if "lstm" not in name}
        self.params = nn.ParameterDict(
            {name: nn.Parameter(convert_to_tensors(array, device)) for name, array in arrays.items()}
        )
        self.encoder = Encoder(fold_weights(model, params, 1.0)).to(device)
        self.dropout = nn.Dropout(model.config.dropout)
        self.value_tokens = convert_to_tensors(
            [array.astype(int) if array.ndim == 1 else array for array in model.network.value_tokens], device
        )
        value_slot_weights = np.zeros(
            (len(layout.output_indices_by_value_id), len(self.group.decoder_indices)), np.float32
        )
        np.add.at(value_slot_weights, (layout.value_ids, layout.decoder_indices), layout.value_id_weights)
        self.value_slot_weights, self.valid = convert_to_tensors(
            [value_slot_weights, self.group.get_rows(layout.valid)], device
        )
        rate, decay = model.default_training_config.learning_rate, model.default_training_config.weight_decay
        self.optimizer = torch.optim.AdamW(
            self.parameters(), rate, weight_decay=decay, fused=True, capturable=device != "cpu"
        )

    def convert_batch(self, examples: FeaturizedExample) -> TrainingBatch:
        """Returns `examples` as tensors, with the match indices precomputed."""
        turns = [TokenFeatures.from_rows(rows) for rows in examples.rows]
        embedded_turns = [build_embedded_turn(self.model, tokens, np.zeros((len(tokens.ids), 0))) for tokens in turns]
        batch = stack_turns(embedded_turns, [tuple(self.valid.shape)])
        length = len(batch.embedded)
        tokens = TokenFeatures._make(np.stack(field, axis=1)[:length] for field in zip(*turns, strict=True))
        masks = (
            mask.reshape(len(mask), *self.valid.shape).swapaxes(0, 1)
            for mask in (examples.accepted, examples.dontcare_overwrite_mask, examples.hidden_mask)
        )
        return convert_to_tensors(TrainingBatch(batch, tokens, *masks), self.device)

    def forward(self, training_batch: TrainingBatch) -> Tensor:
        """Returns each turn's loss."""
        batch, tokens, accepted, dontcare_overwrite_mask, hidden_mask = training_batch
        params, config, strengths = self.params, self.model.config, tokens.match_strengths
        slots = (
            strengths.amax(-1, keepdim=True) * (self.value_slot_weights @ params["marks_slot"])[tokens.value_ids]
        ).sum(2)
        features = (
            slots + strengths.amax(2) @ params["marks_kind"] + tokens.from_system[..., None] * params["marks_system"]
        )
        encoded = self.encoder(self._embed_words(tokens.ids, tokens.vectors) + features, batch.lengths)
        states, summary = map(self.dropout, encoded)
        (logits,) = compute_stacked_logits(self._fold_weights(), states, summary, batch, self.dropout)
        logits = (logits - config.reluctance * dontcare_overwrite_mask).masked_fill(hidden_mask, MASKED_LOGIT)
        accepted_logits = logits.masked_fill(accepted.any(-1, keepdim=True) & ~accepted, MASKED_LOGIT)
        requested = functional.softplus(torch.where(accepted[-1], -logits[-1], logits[-1]))[:, 1:].sum(1)
        return (logits.logsumexp(-1) - accepted_logits.logsumexp(-1))[:-1].sum(0) + config.request_weight * requested

    def build_job(self, examples: FeaturizedExample) -> Callable[[], None]:
        """Returns a function that runs one training step on `examples`."""
        training_batch = self.convert_batch(examples)

        def run_step() -> None:
            self.optimizer.zero_grad()
            self(training_batch).mean().backward()
            nn.utils.clip_grad_norm_(self.parameters(), 5.0, foreach=True)
            self.optimizer.step()

        return run_step

    def _embed_words(self, ids: Tensor, frozen: Tensor) -> Tensor:
        trained = functional.embedding(ids, self.params["embedder_table_embedding"])
        return self.dropout(trained + 4 * (frozen @ self.params["embedder_frozen_kernel"]))

    def _fold_weights(self) -> FoldedWeights:
        params, (output_indices, ids, frozen), (slots, width) = (
            self.params,
            self.value_tokens,
            self.valid.shape,
        )
        words = self._embed_words(ids, frozen)
        embedded = (
            words.new_zeros(slots * width, words.shape[1]).index_add(0, output_indices, words).view(slots, width, -1)
        )
        values = self.dropout(
            torch.baddbmm(params["decoders_value_bias"][:, None], embedded, params["decoders_value_kernel"])
        )
        offsets = torch.cat([params["decoders_none"][:, None], MASKED_LOGIT * ~self.valid[:, 1:]], dim=1)[:, None]
        scale = values.shape[-1] ** -0.25
        query = scale * params["decoders_query_kernel"].transpose(0, 1).flatten(1)
        group = Group(query, scale * params["decoders_query_bias"].flatten(), values.mT, offsets, slots - 1)
        gate_kernel = (4 * params["encoder_trust_kernel"] + params["decoders_trust_kernel"]).transpose(0, 1).flatten(1)
        return FoldedWeights(None, None, None, gate_kernel, 4 * params["encoder_trust_bias"].repeat(slots), [group])
