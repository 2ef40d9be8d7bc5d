"""Pads arrays to a few shapes, so that the number of compiled programs is bounded."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

type AnyArray = Any
"""A NumPy array on the host, or a JAX array on the device."""

MASKED_LOGIT = -1e9
"""The logit of padding. It is finite, because -inf gives NaN in gradients and in a fully masked softmax."""


def round_up_to_bucket(size: int, min_bucket: int = 8) -> int:
    """Returns the first of `min_bucket`, 2 * `min_bucket`, 4 * `min_bucket`, ... that is at least `size`."""
    return min_bucket << (max(size - 1, 0) // min_bucket).bit_length()


def stack_examples(examples: Sequence[Any], batch_size: int) -> Any:
    """Stacks trees of equal shapes into one batch of `batch_size`, repeating the last as padding."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *examples, *[examples[-1]] * (batch_size - len(examples)))
