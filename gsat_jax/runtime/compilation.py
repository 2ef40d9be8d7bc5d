"""Compiles low-latency programs for serving, and enables JAX's persistent compilation cache."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import jax

from gsat_jax.io.files import get_cache_directory

SINGLE_THREAD_OPTIONS = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter",
    "xla_cpu_enable_fast_min_max": True,
}
"""Compiler options for CPU kernels that take microseconds: to wake a thread or split a kernel costs more."""
FAST_COMPILE_OPTIONS = {"xla_backend_optimization_level": 1}
"""Compiler options that shorten LLVM's passes on a CPU. Matrix products are library calls, so they are unaffected."""
_MAX_CONSTANT_BYTES = 2**19


def jit_with_constants(
    function: Callable[..., Any], weights: Any, options: Any = SINGLE_THREAD_OPTIONS
) -> functools.partial:
    """Returns `function` jitted with the compiler `options`, and with `weights` bound as its first argument.

    Each array argument adds about a microsecond to a call, so small arrays are compiled in as constants. Large ones
    stay arguments, because otherwise the program of every shape would hold a copy.
    """
    leaves, tree_structure = jax.tree.flatten(weights)
    large_indices = [index for index, leaf in enumerate(leaves) if leaf.nbytes > _MAX_CONSTANT_BYTES]

    @functools.wraps(function)
    def call_with_weights(*arguments: Any) -> Any:
        leaf_by_index = dict(enumerate(leaves)) | dict(zip(large_indices, arguments, strict=False))
        return function(jax.tree.unflatten(tree_structure, leaf_by_index.values()), *arguments[len(large_indices) :])

    jitted = jax.jit(call_with_weights, compiler_options=options)
    return functools.partial(jitted, *(leaves[index] for index in large_indices))


def enable_compilation_cache(*, include_fast_compilations: bool = False) -> None:
    """Enables JAX's persistent cache, unless it already has a directory or the default one is not writable.

    Without `include_fast_compilations`, JAX caches only programs that took a second or more to compile, which is the
    right default inside a caller's process.
    """
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    cache_directory = get_cache_directory("compiled")
    with contextlib.suppress(OSError):
        cache_directory.mkdir(parents=True, exist_ok=True)
    if not os.access(cache_directory, os.W_OK):
        return
    jax.config.update("jax_compilation_cache_dir", str(cache_directory))
    if include_fast_compilations:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
