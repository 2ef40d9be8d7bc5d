"""Shares work among this host's devices, and detects a JAX backend that was inherited through `fork`."""

import contextlib
import functools
import os
import pathlib
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax._src import xla_bridge
from jax.sharding import Mesh, NamedSharding, PartitionSpec

BATCH_AXIS = "batch"
"""The name of the only axis of every mesh."""

_PF_FORKNOEXEC = 0x40  # in the flags field of /proc/self/stat: forked, with no exec since


def get_local_devices() -> Sequence[jax.Device]:
    """Returns all of this host's devices, or only the one that `jax.default_device` has selected."""
    default_device = jax.default_device.value
    return [default_device] if isinstance(default_device, jax.Device) else jax.local_devices(backend=default_device)


def shard_across_devices(function: Callable[..., Any], weights: Any, *static_arguments: Hashable) -> Callable[..., Any]:
    """Binds a jitted `function(*static_arguments, weights, ..., batch)`, and shards each batch across the devices.

    The batch and the result are trees of arrays with a leading batch axis. All other arguments are replicated.
    """
    if jax.local_device_count() == 1:
        return functools.partial(function, *static_arguments, weights)
    mesh = Mesh(get_local_devices(), (BATCH_AXIS,))
    replicated_weights = jax.device_put(weights, NamedSharding(mesh, PartitionSpec()))

    def call_sharded(*arguments: Any) -> Any:
        *other_arguments, batch = arguments
        batch_size = len(jax.tree.leaves(batch)[0])
        row_indices = np.arange(batch_size + -batch_size % mesh.size).clip(max=batch_size - 1)  # pads with the last row
        sharded_batch = jax.device_put(
            jax.tree.map(lambda leaf: leaf[row_indices], batch), NamedSharding(mesh, PartitionSpec(BATCH_AXIS))
        )
        result = _map_shards(function, static_arguments, mesh, (replicated_weights, *other_arguments), sharded_batch)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[:batch_size], result)

    return call_sharded


def map_across_devices[T, U](function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """Calls `function` on each of `items`, in a pool of threads that each have their own default device.

    With one item, one device or several hosts, the calls are sequential and each uses all devices.
    """
    if len(items) == 1 or len(get_local_devices()) == 1 or jax.process_count() > 1:
        return list(map(function, items))
    free_devices, thread_state = list(get_local_devices()), threading.local()

    def assign_device() -> None:
        thread_state.device = free_devices.pop(0)

    def call_on_device(item: T) -> U:
        with jax.default_device(thread_state.device):
            return function(item)

    with ThreadPoolExecutor(len(free_devices), initializer=assign_device) as pool:
        return list(pool.map(call_on_device, items))


def is_backend_inherited() -> bool:
    """Returns whether JAX's backend was initialised before a `fork` that led to this process, so lacks its threads."""
    return _is_backend_inherited


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _map_shards(function: Any, static_arguments: tuple, mesh: Mesh, replicated: tuple, batch: Any) -> Any:
    """Calls `function` on each shard of `batch`. It runs no collective, so threads may call this concurrently."""

    def compute_shard(replicated: tuple, shard: Any) -> Any:
        return function.__wrapped__(*static_arguments, *replicated, shard)  # a nested jit may have no compiler options

    sharded = PartitionSpec(BATCH_AXIS)
    mapped = jax.shard_map(
        compute_shard, mesh=mesh, in_specs=(PartitionSpec(), sharded), out_specs=sharded, check_vma=False
    )
    return mapped(replicated, batch)


def _detect_fork_before_import() -> bool:
    """Returns whether this Linux process was forked, and has a CPU backend but none of that backend's threads."""
    if sys.platform != "linux" or "cpu" not in xla_bridge._backends:
        return False
    with contextlib.suppress(OSError):  # /proc is not mounted
        process_directory = pathlib.Path("/proc/self")
        flags = int((process_directory / "stat").read_bytes().rpartition(b")")[2].split()[6])
        return bool(flags & _PF_FORKNOEXEC) and not any(map(_is_xla_thread, (process_directory / "task").iterdir()))
    return False


def _is_xla_thread(task_directory: pathlib.Path) -> bool:
    with contextlib.suppress(OSError):  # the thread has exited
        return b"XLA" in (task_directory / "comm").read_bytes()
    return False


def _record_fork() -> None:
    """Runs in the child. JAX has no public query that leaves the backend uninitialised, and its lock may be held."""
    global _is_backend_inherited
    _is_backend_inherited = bool(xla_bridge._backends) or xla_bridge._backend_lock.locked()


_is_backend_inherited = _detect_fork_before_import()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_record_fork)
