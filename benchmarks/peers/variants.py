"""A trained model with more slots, more values, or the paper's sizes. These are timed, and never scored."""

import jax
import numpy as np
from msgspec.structs import replace

from gsat_jax.models.gsat.config import GsatConfig
from gsat_jax.models.gsat.model import GsatModel
from gsat_jax.models.serialization import TrainedModel
from gsat_jax.schema import Schema, Slot

_VALUES_PER_SLOT = 32
_SLOTS_PER_VALUE_LIST = 3  # slots that have the same values, as the days of a hotel, a table and a train do


def resize_slots(trained: TrainedModel, decoder_count: int) -> TrainedModel:
    """Returns a model of `decoder_count` decoders: its slots cut to 32 values, copies of them, and the requests."""
    model, trained_slots = trained.model, trained.model.schema.slots
    slots = {name: Slot(slot.values[:_VALUES_PER_SLOT]) for name, slot in trained_slots.items()}
    slots |= {
        f"slot{n}": Slot(_generate_values(_VALUES_PER_SLOT, 1 + n // _SLOTS_PER_VALUE_LIST))
        for n in range(decoder_count - 1 - len(trained_slots))
    }
    sources = np.array([*np.arange(len(slots)) % len(trained_slots), len(trained_slots)])
    params = trained.params | {"decoders": jax.tree.map(lambda leaf: leaf[sources], trained.params["decoders"])}
    params["marks"] = params["marks"] | {"slot": params["marks"]["slot"][sources]}
    schema, vocabulary = Schema(slots, model.schema.requestable), replace(model.vocabulary, slots=tuple(slots))
    return TrainedModel(GsatModel(model.config, schema, vocabulary, model.vectors), params, trained.temperature)


def resize_values(trained: TrainedModel, count: int) -> TrainedModel:
    """Returns the model with its largest slot truncated, or extended with random values, to `count` values."""
    model, slots = trained.model, trained.model.schema.slots
    name = max(slots, key=lambda name: len(slots[name].values))
    schema = Schema(
        slots | {name: Slot((*slots[name].values, *_generate_values(count, 0))[:count])}, model.schema.requestable
    )
    return trained._replace(model=GsatModel(model.config, schema, model.vocabulary, model.vectors))


def build_paper_sized_model(trained: TrainedModel) -> TrainedModel:
    """Returns an untrained model of the paper's sizes, with dot-product attention and no matching."""
    config = GsatConfig(embedding_dim=128, hidden_dim=64, spelling_dim=0, matching=False, template_rate=0)
    model = GsatModel(config, trained.model.schema, trained.model.vocabulary, None)
    return TrainedModel(model, jax.jit(model.init_params)(jax.random.key(0)))


def _generate_values(count: int, seed: int) -> tuple[str, ...]:
    letters = np.random.default_rng(seed).choice(list("abcdefghiklmnoprstuvz"), (count, 8))
    return tuple(map("".join, letters))
