"""The `Model` implementation of the published candidate-set model, with its training targets and loss."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gsat_jax.dialogue import Dialogue, Labels, Turn
from gsat_jax.errors import InputError, format_suggestion
from gsat_jax.models.base import ModelVocabulary, Params, Settings, TrainingConfig
from gsat_jax.models.published.config import PublishedConfig
from gsat_jax.models.published.features import (
    BULK_SHAPE,
    SINGLE_TURN_SHAPE,
    Pack,
    TurnFeatures,
    TurnFeaturizer,
    apply_act_dropout,
    assign_value_ids,
    build_pack,
    group_dialogues,
)
from gsat_jax.models.published.network import Network, NetworkOutput
from gsat_jax.models.published.predictor import PublishedPredictor
from gsat_jax.models.published.vocabulary import build_vocabulary
from gsat_jax.nn.layers import compute_binary_loss, compute_choice_loss
from gsat_jax.runtime.padding import AnyArray
from gsat_jax.schema import Schema
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.vectors import Vectors

# Ids of the two outcomes that are not candidates, and of target padding. They differ from value ids and `scorer.EMPTY`.
_DONTCARE_ID, _NULL_ID, _PADDING_ID = -2, -3, -4


class Example(NamedTuple):
    """The whole dialogues that fill one pack, and the labels of all their turns."""

    dialogues: list[list[TurnFeatures]]
    labels: list[Labels]


class Targets(NamedTuple):
    """The training targets of a pack.

    Attributes:
        gold_ids: The ids of each slot's correct outcomes, padded.
        requests: Whether the user requests each requestable.
        turn_mask: The turns that are neither padding nor unscored.
    """

    gold_ids: Int[AnyArray, "*batch turn slot spelling"]
    requests: Bool[AnyArray, "*batch turn requestable"]
    turn_mask: Bool[AnyArray, "*batch turn"]


class PublishedModel:
    """Keeps a bounded candidate set for each slot, and rescores it in every turn. It trains on whole dialogues."""

    Config: ClassVar[type[Settings]] = PublishedConfig
    default_training_config: ClassVar[TrainingConfig] = TrainingConfig(
        batch_size=1, learning_rate=5e-3, weight_decay=0.1
    )
    build_vocabulary = staticmethod(build_vocabulary)

    def __init__(
        self, config: PublishedConfig, schema: Schema, vocabulary: ModelVocabulary, vectors: Vectors | None
    ) -> None:
        if vectors is not None:
            raise InputError("--tracker=published does not use pretrained vectors. Omit --vectors.")
        if multiple_slots := [name for name, slot in schema.slots.items() if slot.multiple]:
            raise InputError(
                f'the slot "{multiple_slots[0]}" is "multiple", but --tracker=published holds one value for each slot. '
                'Train with --tracker=candidates, or remove "multiple" from the schema.'
            )
        new_slots = [slot for slot in schema.slots if slot not in vocabulary.slots]
        if new_slots and not config.share_slots:
            raise InputError(
                f'this model was trained with --noshare_slots, and has no parameters for the slot "{new_slots[0]}". '
                f"{format_suggestion(new_slots[0], vocabulary.slots)} "
                "To add slots without retraining, train with --share_slots."
            )
        self.config, self.schema, self.vocabulary, self.vectors = config, schema, vocabulary, vectors
        self._featurizer = TurnFeaturizer(config, schema, vocabulary)
        self._network = Network(config, len(vocabulary.words), len(vocabulary.slots), len(vocabulary.requestable))
        self._layout = self._featurizer.index.layout

    def init_params(self, key: PRNGKeyArray) -> Params:
        empty_pack = build_pack([[self._featurizer.featurize_turn(Turn())]], {}, SINGLE_TURN_SHAPE)
        return self._network.init_params(key, jax.device_put(empty_pack), self._layout)

    def get_learning_rate_scales(self, params: Params) -> float:
        """Returns 1: all of `params` train at the full learning rate."""
        return 1.0

    def extend_for_fine_tuning(
        self, params: Params, schema: Schema, vocabulary: ModelVocabulary
    ) -> tuple[Self, Params]:
        """Returns a model for `schema`, and `params` unchanged. New words and acts in `vocabulary` stay unknown."""
        return type(self)(self.config, schema, self.vocabulary, self.vectors), params

    def build_examples(self, dialogues: Sequence[Dialogue]) -> list[Example]:
        """Featurizes every turn once. `dialogues` are shuffled before packing, in case they are sorted by domain."""
        shuffled = [dialogues[index] for index in np.random.default_rng(0).permutation(len(dialogues)).tolist()]
        features = [[self._featurizer.featurize_turn(turn) for turn in dialogue.turns] for dialogue in shuffled]
        return [
            Example(features[group], [labels for dialogue in shuffled[group] for labels in dialogue.labels])
            for group in group_dialogues(features)
        ]

    def featurize_example(self, example: Example, rng: np.random.Generator) -> tuple[Pack, Targets]:
        """Returns the pack and its targets. Dropout on system acts reduces overfitting to one dialogue manager."""
        value_ids = assign_value_ids(example.dialogues)
        pack = build_pack(example.dialogues, value_ids, BULK_SHAPE)
        columns = self._featurizer.index.system_act_columns
        pack = pack._replace(act_features=apply_act_dropout(pack.act_features, columns, self.config.act_dropout, rng))
        return pack, build_targets(example.labels, self.schema, value_ids, pack)

    def compute_loss(self, params: Params, batch: tuple[Pack, Targets], key: PRNGKeyArray) -> Float[Array, " batch"]:
        """Returns the loss of each pack. Each ensemble member runs independently, on its own previous scores."""

        def compute_member_loss(member_params: Params, pack: Pack, targets: Targets, key: PRNGKeyArray) -> Array:
            singleton_ensemble = jax.tree.map(lambda leaf: leaf[None], member_params)
            output = self._network.run_pack(singleton_ensemble, pack, self._layout, key=key)
            return compute_pack_loss(output, targets, pack.act_features.active_slots)

        compute_losses = jax.vmap(compute_member_loss, (None, 0, 0, 0))
        keys = jax.random.split(key, (self.config.ensemble, len(batch[0].is_first_turn)))
        # On a CPU, mapping over the members sequentially is faster than `vmap`.
        return jax.lax.map(lambda member: compute_losses(member[0], *batch, member[1]), (params, keys)).mean(axis=0)

    def build_predictor(self, params: Params, temperature: float) -> PublishedPredictor:
        return PublishedPredictor(self._network, self._featurizer, params, temperature)


def build_targets(labels: Sequence[Labels], schema: Schema, value_ids: dict[str, int], pack: Pack) -> Targets:
    """Converts the `labels` of `pack`'s turns to arrays. `value_ids` must be those that `pack` was built with."""
    value_ids = {**value_ids, DONTCARE: _DONTCARE_ID}
    gold_ids = np.full(pack.new_value_ids.shape, _PADDING_ID, np.int32)
    requests = np.zeros(pack.act_features.requests.shape, bool)
    for turn_index, turn_labels in enumerate(labels):
        requests[turn_index] = [name in turn_labels.requests for name in schema.request_names]
        for slot_index, slot in enumerate(schema.slots):
            gold = dict.fromkeys(map(normalize_value, turn_labels.state.get(slot, ())))
            ids = [value_ids[value] for value in gold if value in value_ids] if gold else [_NULL_ID]
            gold_ids[turn_index, slot_index, : len(ids)] = ids[: gold_ids.shape[-1]]
    turn_mask = np.zeros(len(requests), bool)
    turn_mask[: len(labels)] = [turn_labels.scored for turn_labels in labels]
    return Targets(gold_ids, requests, turn_mask)


@jax.named_scope("loss")
def compute_pack_loss(
    output: NetworkOutput, targets: Targets, active_slots: Bool[Array, "turn slot"]
) -> Float[Array, ""]:
    """Returns the cross-entropy of slots and requests, summed within a turn and averaged over the padded turn axis.

    If a candidate set lacks the gold value, the target is null: every candidate is incorrect, and so is dontcare.
    """
    special_ids = jnp.broadcast_to(jnp.array([_DONTCARE_ID, _NULL_ID]), (*active_slots.shape, 2))
    outcome_ids = jnp.concatenate([output.beliefs.value_ids, special_ids], axis=-1)
    correct = (outcome_ids[..., None] == targets.gold_ids[..., None, :]).any(axis=-1)
    correct |= ~correct.any(axis=-1, keepdims=True) & (outcome_ids == _NULL_ID)
    slot_losses = compute_choice_loss(output.slot_logits, correct).sum(
        axis=1, where=active_slots & targets.turn_mask[:, None]
    )
    request_losses = compute_binary_loss(output.request_logits, targets.requests)
    return (slot_losses + request_losses.sum(axis=1, where=targets.turn_mask[:, None])).mean()
