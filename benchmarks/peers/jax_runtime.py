"""gsat-jax's side of the benchmarks, on a CPU or a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gsat_jax.models.gsat.features import Token, get_padded_length
from gsat_jax.models.gsat.token_cache import TokenCache
from gsat_jax.models.serialization import TrainedModel
from gsat_jax.runtime.randomness import create_key
from gsat_jax.training.batching import Batch
from gsat_jax.training.step import init_train_state, train_step


def build_single_block(cache: TokenCache, turns: Sequence[Sequence[Token]]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the table and the row indices that pass all `turns` to `predict_blocks` as one block."""
    table, flat_indices = cache.find_rows([token for turn in turns for token in turn])
    row_indices = np.zeros((1, len(turns), get_padded_length(max(turns, key=len))), np.int32)
    row_indices[0, np.arange(row_indices.shape[-1]) < np.array([[len(turn)] for turn in turns])] = flat_indices
    return table, row_indices


def build_training_step(trained: TrainedModel) -> Callable[[Batch, Any], None]:
    """Returns a function that runs one step from a batch and the progress, and blocks. It starts from `trained`."""
    model, key = trained.model, create_key(0)
    train_state = init_train_state(model, key)._replace(params=jax.tree.map(jnp.array, trained.params))

    def run_step(batch: Batch, progress: Any) -> None:
        nonlocal train_state
        train_state = jax.block_until_ready(
            train_step(model, model.default_training_config, train_state, batch, progress, key)
        )

    return run_step
