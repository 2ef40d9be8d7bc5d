"""Turns examples into batches: shuffles them, featurizes them lazily, and groups them by padded shape."""

import functools
import itertools
import operator
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np
from jaxtyping import Float

from gsat_jax.io.records import Record
from gsat_jax.models.base import Model
from gsat_jax.runtime.distributed import map_across_processes
from gsat_jax.runtime.padding import AnyArray
from gsat_jax.training.prefetch import Featurize, featurize_examples


class Batch(NamedTuple):
    """Stacked examples. A padding example has weight 0."""

    examples: Any
    weights: Float[AnyArray, "*step batch"]


class EpochPosition(Record, frozen=True):
    """A position in an epoch, from which it can be resumed.

    Attributes:
        read_count: The number of examples read from the shuffled order.
        pending_indices: The examples that were read, and have not been in a step yet.
    """

    read_count: int = msgspec.field(default=0, name="read")
    pending_indices: tuple[int, ...] = msgspec.field(default=(), name="waiting")

    @property
    def trained_count(self) -> int:
        """The number of examples that have been in a step."""
        return self.read_count - len(self.pending_indices)


class StepGroup(NamedTuple):
    """The steps of one dispatch to the devices.

    Attributes:
        batches: This host's shard of each batch. All have one shape, and they are padded to `steps_per_group`.
        batch_sizes: The number of real examples, over all hosts, in each batch that is not padding.
        end_position: The position after the last step.
    """

    batches: Batch
    batch_sizes: list[int]
    end_position: EpochPosition


class Epoch:
    """One pass over `example_count` examples, in groups of up to `steps_per_group` batches of `batch_size`.

    An example's features depend on neither the host, the worker count nor the resume position.
    """

    def __init__(
        self, featurize: Featurize, example_count: int, batch_size: int, steps_per_group: int, rng: np.random.Generator
    ) -> None:
        self._batch_size, self._steps_per_group = batch_size, steps_per_group
        self._order = rng.permutation(example_count)
        self._featurize = functools.partial(featurize, int(rng.integers(2**32)))
        self._feature_cache: dict[int, Any] = {}

    def iterate_step_groups(
        self, start: EpochPosition, on_new_shape: Callable[[Any], object] = id
    ) -> Iterator[StepGroup]:
        """Yields the groups after `start`. At most one incomplete group of each shape is in memory.

        `on_new_shape` is called with the features of the first example of each shape, long before its first group.
        """
        pending_by_shape: dict[int, list[int]] = defaultdict(list)
        remaining = itertools.chain(start.pending_indices, map(int, self._order[start.read_count :]))
        indices, indices_to_hash = itertools.tee(remaining)
        read_count, seen_shapes = start.trained_count, set()

        def pop_group(shape: int) -> StepGroup:
            group_indices = pending_by_shape.pop(shape)
            # Pending examples can fill a group if an earlier release, with other shapes, stored `start`.
            unread = start.pending_indices[read_count - start.trained_count :]
            pending_indices = tuple(itertools.chain(*pending_by_shape.values(), unread))
            end_position = EpochPosition(read_count + len(unread), pending_indices)
            return self._build_step_group(group_indices, end_position)

        for index, shape in zip(indices, map_across_processes(self._hash_shapes, indices_to_hash, int), strict=True):
            read_count += 1
            pending_by_shape[shape].append(index)
            if shape not in seen_shapes:
                seen_shapes.add(shape)
                on_new_shape(*self._get_features([index]))
            if len(pending_by_shape[shape]) == self._batch_size * self._steps_per_group:
                yield pop_group(shape)
        yield from map(pop_group, list(pending_by_shape))

    def _hash_shapes(self, indices: Iterable[int]) -> Iterator[int]:
        """Yields a hash of each example's shapes. That takes featurizing it, since augmentation can change them."""
        indices, indices_to_featurize = itertools.tee(indices)
        for index, features in zip(indices, self._featurize(indices_to_featurize), strict=True):
            self._feature_cache[index] = features
            yield zlib.crc32(repr([leaf.shape for leaf in jax.tree.leaves(features)]).encode())

    def _get_features(self, indices: list[int]) -> list[Any]:
        """Returns the features at `indices`. Only those that another host has hashed are not in the cache."""
        if missing := [index for index in dict.fromkeys(indices) if index not in self._feature_cache]:
            self._feature_cache.update(zip(missing, self._featurize(missing), strict=True))
        return [self._feature_cache[index] for index in indices]

    def _build_step_group(self, indices: list[int], end_position: EpochPosition) -> StepGroup:
        """Stacks this host's shard of the examples at `indices`, repeating the last as padding."""
        step_count, batch_size = self._steps_per_group, self._batch_size
        batch_sizes = [min(len(indices) - first, batch_size) for first in range(0, len(indices), batch_size)]
        offsets_by_process = np.arange(step_count * batch_size).reshape(step_count, jax.process_count(), -1)
        offsets = offsets_by_process[:, jax.process_index()]
        features = self._get_features([indices[min(offset, len(indices) - 1)] for offset in offsets.ravel().tolist()])
        examples = jax.tree.map(lambda *leaves: np.stack(leaves).reshape(offsets.shape + leaves[0].shape), *features)
        for index in indices:
            self._feature_cache.pop(index, None)
        return StepGroup(Batch(examples, (offsets < len(indices)).astype(np.float32)), batch_sizes, end_position)


def iterate_batches(
    model: Model, examples: Sequence[Any], batch_size: int, rng: np.random.Generator
) -> Iterator[Batch]:
    """Yields one epoch's batches singly, as `train_step` takes them."""
    epoch = Epoch(functools.partial(featurize_examples, model, examples), len(examples), batch_size, 1, rng)
    for group in epoch.iterate_step_groups(EpochPosition()):
        yield jax.tree.map(operator.itemgetter(0), group.batches)
