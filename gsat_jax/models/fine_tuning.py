"""Extends a trained model's vocabulary and parameters for fine-tuning on new data."""

import jax
import numpy as np

from gsat_jax.models.base import Model, ModelVocabulary, Params
from gsat_jax.runtime.randomness import create_key
from gsat_jax.schema import Schema


def extend_parameters[M: Model](
    model: M, params: Params, schema: Schema, vocabulary: ModelVocabulary
) -> tuple[M, Params]:
    """Implements `Model.extend_for_fine_tuning` for parameters whose first axis the vocabulary indexes.

    New entries are appended, so each trained row keeps its index and newly initialised rows follow.
    """
    vocabulary = _merge_vocabularies(model.vocabulary, vocabulary)
    extended_model = type(model)(model.config, schema, vocabulary, model.vectors)
    return extended_model, jax.tree.map(_append_new_rows, params, jax.jit(extended_model.init_params)(create_key(0)))


def _merge_vocabularies(old: ModelVocabulary, new: ModelVocabulary) -> ModelVocabulary:
    def merge_entries(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(first + second))

    merged_fields = {
        name: merge_entries(getattr(old, name), getattr(new, name))
        for name in old.__struct_fields__
        if name != "values"
    }
    return ModelVocabulary(**merged_fields, values={})  # the training labels of a format 1 model are not passed on


def _append_new_rows(old: jax.Array, initial: jax.Array) -> np.ndarray:
    return np.array(old) if old.shape == initial.shape else np.concatenate([old, np.asarray(initial)[len(old) :]])
