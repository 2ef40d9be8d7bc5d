"""Measures the peak memory of a process that loads one runtime and the model, and serves some turns."""

import multiprocessing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.peers.reference_arrays import Batch, FoldedWeights


def measure_peak_megabytes(serve: Callable[..., None], *arguments: Any) -> int:
    """Returns the peak resident size of a new process that runs `serve(*arguments)`. It requires Linux."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(serve, arguments)
        return pool.apply(_read_peak_megabytes)


def serve_with_jax(model_directory: str, texts: Sequence[str]) -> None:
    """Runs all of `update` on each of `texts`, with the vectors loaded."""
    from gsat_jax import Tracker

    tracker = Tracker.load(model_directory)
    for text in texts:
        tracker.update(tracker.start(), text)


def serve_with_onnx(weights: FoldedWeights, batches: Sequence[Batch]) -> None:
    """Runs only the forward pass on each of `batches`."""
    from benchmarks.peers.onnx_runtime import OnnxRuntime

    for job in map(OnnxRuntime(weights, thread_count=1, single=True).build_job, batches):
        job()


def serve_with_pytorch(weights: FoldedWeights, batches: Sequence[Batch]) -> None:
    """Runs only the forward pass on each of `batches`."""
    from benchmarks.peers.pytorch import StackedNetwork

    for job in map(StackedNetwork(weights).build_job, batches):
        job()


def _read_peak_megabytes() -> int:
    """Reads VmHWM, since `getrusage` would include the parent process."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024
