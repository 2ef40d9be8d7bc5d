"""Compiles and dispatches data-parallel steps: the train state is replicated, and each batch is sharded."""

import operator
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import msgspec
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray

from gsat_jax.errors import InputError
from gsat_jax.kernels.dispatch import select_compiler_options, should_compile_optimizer_separately
from gsat_jax.models.base import Model, Params, TrainingConfig
from gsat_jax.runtime.compilation import FAST_COMPILE_OPTIONS
from gsat_jax.runtime.devices import BATCH_AXIS, get_local_devices
from gsat_jax.training.batching import Batch
from gsat_jax.training.step import TrainState, apply_gradients, compute_gradients, run_train_steps

type StepProgram = Callable[..., TrainState]  # takes the array arguments of `run_train_steps`

_PARALLEL_COMPILATION_POOL = ThreadPoolExecutor(min(os.cpu_count() or 1, 4))  # a compilation takes hundreds of MB
_SERIAL_COMPILATION_POOL = ThreadPoolExecutor(1)
_TRACING_LOCK = threading.Lock()  # tracing holds the GIL, so serializing it lets the first compilation start sooner


def create_training_mesh(batch_size: int) -> Mesh:
    """Returns a mesh of all devices of a multi-host job, or on one host of as many as divide `batch_size`."""
    if jax.process_count() == 1:
        devices = get_local_devices()
        device_count = max(count for count in range(1, len(devices) + 1) if not batch_size % count)
        return Mesh(devices[:device_count], (BATCH_AXIS,))
    if batch_size % jax.device_count():
        raise InputError(
            f"--batch_size={batch_size} must be a multiple of this job's device count, {jax.device_count()}, "
            "because each batch is sharded across all devices."
        )
    return Mesh(sorted(jax.devices(), key=lambda device: device.process_index), (BATCH_AXIS,))


class StepExecutor:
    """Compiles `run_train_steps` for each batch shape in background threads, and calls it.

    With one step per dispatch on a CPU, only the gradient is compiled for each shape, and the optimizer once.

    No call donates its state's buffers, so an earlier state can be saved while later steps run. `state_template`
    gives the state's shapes. `compile_serially` lowers peak memory, and delays the first steps.
    """

    def __init__(
        self,
        model: Model,
        training_config: TrainingConfig,
        mesh: Mesh,
        state_template: TrainState,
        key: PRNGKeyArray,
        *,
        compile_serially: bool = False,
    ) -> None:
        self._pool = _SERIAL_COMPILATION_POOL if compile_serially else _PARALLEL_COMPILATION_POOL
        self._model = model
        self._training_config = msgspec.structs.replace(training_config, seed=0)  # seeds share compiled code
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self._batch_sharded = NamedSharding(mesh, PartitionSpec(None, BATCH_AXIS))
        self._state_shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state_template)
        key_data = self.replicate_arrays(np.asarray(jax.random.key_data(key)))
        self._key = jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(key))
        self._programs: dict[tuple, Future[StepProgram]] = {}
        self._optimizer: Future[jax.stages.Compiled] | None = None

    def replicate_arrays(self, arrays: Any) -> Any:
        """Copies a tree of `arrays`, which must be the same on every host, to each device."""
        return jax.make_array_from_process_local_data(self._replicated, arrays)

    def start_compilation(self, example: Any) -> None:
        """Starts to compile for batches of examples with the shapes of `example`, unless that has already started."""
        group_shape = (self._training_config.steps_at_once, self._training_config.batch_size)
        examples = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(group_shape + leaf.shape, leaf.dtype), example)
        batches = Batch(examples, jax.ShapeDtypeStruct(group_shape, np.float32))
        if (shapes := _get_example_shapes(batches)) in self._programs:
            return
        if self._training_config.steps_at_once == 1 and should_compile_optimizer_separately():
            # The pool is first in, first out, so waiting for the optimizer cannot deadlock.
            self._optimizer = self._optimizer or self._pool.submit(self._compile_optimizer)
            self._programs[shapes] = self._pool.submit(self._compile_split_program, batches, self._optimizer)
        else:
            self._programs[shapes] = self._pool.submit(self._compile_fused_program, batches)

    def get_program(self, batches: Batch) -> Future[StepProgram]:
        """Returns the future of the program that `dispatch_steps` will call for `batches`."""
        return self._programs[_get_example_shapes(batches)]

    def dispatch_steps(self, state: TrainState, batches: Batch, progress: Float[np.ndarray, " step"]) -> TrainState:
        """Starts one step for each entry of `progress`, on this host's shard of `batches`, and returns at once."""
        padded_progress = np.resize(progress, self._training_config.steps_at_once).astype(np.float32)
        sharded_batches = jax.make_array_from_process_local_data(self._batch_sharded, batches)
        return self.get_program(batches).result()(
            state, sharded_batches, *self.replicate_arrays((padded_progress, np.int32(len(progress)))), self._key
        )

    def _compile_fused_program(self, batches: Batch) -> StepProgram:
        replicated = self._replicated
        shardings = (replicated, self._batch_sharded, replicated, replicated, replicated)
        progress, step_count = np.zeros(self._training_config.steps_at_once, np.float32), np.int32(0)
        arguments = (self._state_shapes, batches, progress, step_count, self._key)
        return self._compile_function(run_train_steps, shardings, arguments)

    def _compile_split_program(self, batches: Batch, optimizer: Future[jax.stages.Compiled]) -> StepProgram:
        """Returns a function that runs one step as two programs: the gradient's for `batches`, then `optimizer`."""
        replicated, shapes = self._replicated, self._state_shapes
        shardings = (replicated, replicated, self._batch_sharded, replicated)
        arguments = (shapes.params, shapes.step, batches, self._key)
        differentiate = self._compile_function(_compute_step_gradients, shardings, arguments, FAST_COMPILE_OPTIONS)
        update = optimizer.result()

        def run_step(state: TrainState, batches: Batch, progress: Array, _: Array, key: PRNGKeyArray) -> TrainState:
            return update(state, *differentiate(state.params, state.step, batches, key), progress)

        return run_step

    def _compile_optimizer(self) -> jax.stages.Compiled:
        shapes = self._state_shapes
        arguments = (shapes, shapes.loss, shapes.mu, np.zeros(1, np.float32))
        return self._compile_function(_apply_step_gradients, self._replicated, arguments, FAST_COMPILE_OPTIONS)

    def _compile_function(
        self, function: Callable[..., Any], shardings: Any, arguments: tuple, cpu_options: dict[str, Any] | None = None
    ) -> jax.stages.Compiled:
        """Compiles `function` for the model and the training config, which are static, followed by `arguments`."""
        jitted = jax.jit(
            function,
            static_argnums=(0, 1),
            in_shardings=shardings,
            out_shardings=self._replicated,
            compiler_options=cpu_options and select_compiler_options(cpu_options),
        )
        with _TRACING_LOCK:
            lowered = jitted.lower(self._model, self._training_config, *arguments)
        return lowered.compile()


def _compute_step_gradients(
    model: Model, _: TrainingConfig, params: Params, step: Array, batches: Batch, key: PRNGKeyArray
) -> tuple[Array, Params]:
    return compute_gradients(model, params, step, jax.tree.map(operator.itemgetter(0), batches), key)


def _apply_step_gradients(
    model: Model, config: TrainingConfig, state: TrainState, loss: Array, gradients: Params, progress: Array
) -> TrainState:
    return apply_gradients(model, config, config.batch_size, state, loss, gradients, progress[0])


def _get_example_shapes(batches: Batch) -> tuple:
    return tuple(leaf.shape[2:] for leaf in jax.tree.leaves(batches))
