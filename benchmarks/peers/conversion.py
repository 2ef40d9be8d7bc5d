"""Converts gsat-jax's weights and feature rows for the reference implementations."""

from collections.abc import Sequence

import jax
import numpy as np

from benchmarks.peers.reference_arrays import EmbeddedTurn, FoldedWeights, Group
from gsat_jax.models.base import Params
from gsat_jax.models.gsat.features import MATCH_TYPE_COUNT, Token, TokenFeatures
from gsat_jax.models.gsat.model import GsatModel
from gsat_jax.models.lexicon import PADDING


def fold_weights(model: GsatModel, params: Params, temperature: float) -> FoldedWeights:
    """Returns `params` with the constants folded in. `model` must have the light decoder."""
    _, prepared = jax.device_get(model.serving.prepare_weights(params, np.float32(temperature)))
    decoders, lstm = len(model.vocabulary.slots) + 1, jax.device_get(params["encoder"]["lstm"])
    scales = np.where(np.arange(decoders) == decoders - 1, 1, 1 / temperature).astype(np.float32)  # requests are last
    groups = []
    for slots, (members, _) in zip(prepared.groups, model.output_layout.groups, strict=True):
        dim, slot_scales = len(slots.query), scales[members, None, None]
        query, bias = slots.query.reshape(dim, -1) * dim**-0.25, slots.query_bias.ravel() * dim**-0.25
        requests_index = len(members) - 1 if members[-1] == decoders - 1 else None
        groups.append(
            Group(query, bias, slot_scales * slots.values.mT, slot_scales * slots.offsets[:, None], requests_index)
        )
    gate_kernel = gate_bias = None
    if prepared.match_gate is not None:
        by_column = np.repeat(scales, MATCH_TYPE_COUNT)
        gate_kernel, gate_bias = (
            prepared.match_gate.kernel * by_column,
            np.tile(prepared.match_gate.bias, decoders) * by_column,
        )
    kernels, biases = np.stack(np.split(lstm["input"]["kernel"].T, 2)), lstm["input"]["bias"].reshape(2, -1)
    return FoldedWeights(kernels, biases, lstm["recurrent"].mT, gate_kernel, gate_bias, groups)


def embed_turns(model: GsatModel, params: Params, turns: Sequence[Sequence[Token]]) -> list[EmbeddedTurn]:
    """Returns the embedded `turns`. Each distinct token is embedded once, as in serving."""
    row_indices = {token: index for index, token in enumerate(dict.fromkeys(token for turn in turns for token in turn))}
    rows = model.featurizer.compute_token_features(list(row_indices))
    token_weights, _ = model.serving.prepare_weights(params, np.float32(1))
    embedded = np.asarray(
        jax.jit(lambda rows: model.network.embed_tokens(token_weights, TokenFeatures.from_rows(rows), None))(rows)
    )
    indices_by_turn = ([row_indices[token] for token in turn] for turn in turns)
    return [
        build_embedded_turn(model, TokenFeatures.from_rows(rows[indices]), embedded[indices])  # type: ignore[arg-type]
        for indices in indices_by_turn
    ]


def build_embedded_turn(model: GsatModel, tokens: TokenFeatures, embedded: np.ndarray) -> EmbeddedTurn:
    """Returns one turn's `embedded` tokens and matches, without padding."""
    layout = model.output_layout
    output_indices = layout.output_indices_by_value_id[tokens.value_ids]
    token, match, _ = match_indices = np.nonzero(output_indices < len(layout.names))
    strengths = np.asarray(tokens.match_strengths)[token, match]
    return EmbeddedTurn(
        embedded[tokens.ids != PADDING],
        token,
        layout.decoder_indices[output_indices[match_indices]],
        output_indices[match_indices],
        strengths,
    )
