"""Compiles a jitted function for the local device, or for an H100 or a TPU that is not attached."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

from gsat_jax.errors import InputError
from gsat_jax.kernels.dispatch import override_platform

PLATFORMS = {"local": None, "h100": "gpu", "tpu": "tpu"}
"""For each target, the platform whose kernel implementations it uses. None is the local platform."""

_H100_TARGET_CONFIG = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: 85899345920
  memory_bandwidth: 3352320000000
}
"""  # XLA's GpuTargetConfigProto


class ProgramTexts(NamedTuple):
    """A program's StableHLO and optimized HLO. `hlo` is None for a TPU, whose compiler is not installed."""

    stablehlo: str
    hlo: str | None


def compile_for_target(target: str, function: Any, arguments: tuple[Any, ...], **options: str) -> ProgramTexts:
    """Compiles the jitted `function` for `target`, a key of `PLATFORMS`. `options` are XLA compiler options."""
    with override_platform(PLATFORMS[target]):
        if target == "tpu":
            return ProgramTexts(_format_stablehlo(function.trace(*arguments).lower(lowering_platforms=("tpu",))), None)
        if target == "h100":
            arguments = _build_abstract_arguments(create_h100_device(), arguments)
            options["xla_gpu_autotune_level"] = "0"  # autotuning would run kernels
        lowered = function.lower(*arguments)
    return ProgramTexts(_format_stablehlo(lowered), lowered.compile(options or None).as_text())


def create_h100_device() -> Any:
    """Returns a compile-only H100 device. Raises `InputError` if JAX's CUDA plugin is unavailable."""
    try:
        return topologies.get_topology_desc(
            "h100", "cuda", target_config=_H100_TARGET_CONFIG, topology="1x1x1"
        ).devices[0]
    except (NotImplementedError, RuntimeError) as error:
        install = f'pip install "jax[cuda13]=={jax.__version__}"'
        raise InputError(f"--target=h100 needs JAX's CUDA plugin, though no GPU. Run {install} ({error})") from None


def is_array(leaf: Any) -> bool:
    """Returns whether `leaf` is an array rather than a static argument."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _build_abstract_arguments(device: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replaces each array in `arguments` with its shape and dtype, sharded on `device`."""
    sharding = jax.sharding.make_single_device_sharding(device)
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding) if is_array(leaf) else leaf,
        arguments,
    )


def _format_stablehlo(lowered: jax.stages.Lowered) -> str:
    """Returns StableHLO text with each operation's scope and source line, and with large constants elided."""
    module: Any = lowered.compiler_ir()
    return module.operation.get_asm(large_elements_limit=64, enable_debug_info=True)
