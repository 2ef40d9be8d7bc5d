"""The only module that tests the platform. Other modules ask it for a named decision while they are traced."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

override_platform = jax.make_user_context(None)
"""`with override_platform("gpu"):` traces for a platform that need not be present. It is part of `jax.jit`'s key."""

_MAX_FULLY_UNROLLED_LENGTH = 64
_UNROLLED_STEP_COUNT = 16  # for each iteration of a longer loop
_HOPPER_COMPUTE_CAPABILITY = 9.0
_MAX_WORKER_COUNT = 16  # a container's CPU quota may be far below its core count
_MIN_CORES_FOR_CPU_WORKERS = 8


class RecurrenceOptions(NamedTuple):
    """How a bidirectional recurrence is compiled. No option changes its result at an unmasked token.

    Attributes:
        dynamic_length: Stop at the end of the longest sequence. Such a loop has no gradient.
        merge_directions: Advance both directions in the same kernels, which halves the launches on an accelerator.
            With a loop for each direction, its weights stay in a CPU's cache.
        unroll: As in `jax.lax.scan`. The host launches each kernel of each iteration of a GPU's loop, whereas
            unrolled code is one CUDA graph.
    """

    dynamic_length: bool
    merge_directions: bool
    unroll: int | bool


def select_recurrence_options(length: int, *, skip_padding: bool) -> RecurrenceOptions:
    """Returns the fastest options for `length` tokens. `skip_padding` permits a dynamic length."""
    unroll = (length <= _MAX_FULLY_UNROLLED_LENGTH or _UNROLLED_STEP_COUNT) if _get_platform() == "gpu" else 1
    return RecurrenceOptions(skip_padding and should_use_dynamic_loops(), _get_platform() != "cpu", unroll)


def should_use_dynamic_loops() -> bool:
    """Returns whether a loop with a run-time trip count is cheap. A GPU waits for the host at each iteration."""
    return _get_platform() == "cpu"


def should_multiply_by_reduction() -> bool:
    """Returns whether to write matrix-vector products as sums: on a GPU, XLA fuses reductions but not products."""
    return _get_platform() == "gpu"


def should_multiply_weights_first() -> bool:
    """Returns whether large weights should be a product's left operand. A CPU repacks the right one in every call."""
    return _get_platform() == "cpu"


def should_compile_optimizer_separately() -> bool:
    """Returns whether all batch shapes share one optimizer program. A CPU compiles three kernels for each parameter."""
    return _get_platform() == "cpu"


def should_use_bfloat16() -> bool:
    """Returns whether the transformer multiplies in bfloat16: where that is native, and no precision is requested.

    So serving, which is traced under `use_full_precision`, never does.
    """
    is_native = _get_platform() == "tpu" or (_get_platform() == "gpu" and _get_compute_capability() >= 8.0)
    return is_native and jax.default_matmul_precision.value is None


def select_worker_count(core_count: int) -> int:
    """Returns the default number of featurization processes. On a CPU, the steps need most of the cores."""
    if _get_platform() == "cpu":
        return min(core_count // 4, _MAX_WORKER_COUNT) if core_count >= _MIN_CORES_FOR_CPU_WORKERS else 0
    return min(max(core_count - 2, 0), _MAX_WORKER_COUNT)


def add_fusion_barrier[T](arrays: T) -> T:
    """Returns `arrays`. On a GPU, XLA cannot then fuse their producers into their consumers, which adds kernels."""
    return jax.lax.optimization_barrier(arrays) if _get_platform() == "gpu" else arrays


def select_compiler_options(cpu_options: dict[str, Any]) -> dict[str, Any] | None:
    """Returns `cpu_options` on a CPU, and None, which selects XLA's defaults, on any other platform."""
    return cpu_options if _get_platform() == "cpu" else None


def is_hopper() -> bool:
    """Returns whether the target is a GPU of compute capability 9.0."""
    return _get_platform() == "gpu" and _get_compute_capability() == _HOPPER_COMPUTE_CAPABILITY


@contextlib.contextmanager
def use_full_precision() -> Iterator[None]:
    """Traces matrix products in float32. By default a GPU uses TensorFloat-32, and a TPU bfloat16.

    A CPU uses float32 by default, and requesting it there makes serving eight times slower with JAX 0.12.
    """
    with contextlib.nullcontext() if _get_platform() == "cpu" else jax.default_matmul_precision("highest"):
        yield


def _get_compute_capability() -> float:
    """Returns that of the target GPU, or 0 if it is not NVIDIA's. `override_platform("gpu")` targets an H100."""
    version = _HOPPER_COMPUTE_CAPABILITY if override_platform.value else jax.devices()[0].compute_capability
    return 0.0 if str(version).startswith("gfx") else float(version)


def _get_platform() -> str:
    """Returns "cpu", "gpu" or "tpu"."""
    device = jax.default_device.value
    return override_platform.value or getattr(device, "platform", device) or jax.default_backend()
