"""The training loop for every tracker and any number of devices and hosts, with temperature calibration at its end."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all
from msgspec.structs import replace

from gsat_jax.dialogue import Dialogue
from gsat_jax.errors import InputError
from gsat_jax.evaluation.metrics import evaluate
from gsat_jax.io.compressed import CompressedSequence
from gsat_jax.models.base import Model, Params, Settings, TrainingConfig, uses_templates
from gsat_jax.models.encoders import EncoderSettings, uses_transformer
from gsat_jax.runtime.distributed import gather_from_processes
from gsat_jax.runtime.randomness import create_run_keys
from gsat_jax.tracker import DistributedTracker
from gsat_jax.training.async_checkpointing import AsyncCheckpointer
from gsat_jax.training.batching import Epoch
from gsat_jax.training.checkpoints import Checkpoint, Progress
from gsat_jax.training.prefetch import start_workers
from gsat_jax.training.progress_bar import ProgressBar
from gsat_jax.training.step import init_train_state
from gsat_jax.training.step_executor import StepExecutor, create_training_mesh
from gsat_jax.training.workdir import Workdir


class _TrainingBudget(NamedTuple):
    """The bounds of `--epochs=0`. `max_step_count` overrides `min_epoch_count`."""

    target_step_count: int
    min_epoch_count: int
    max_epoch_count: int
    max_step_count: int


_DEFAULT_BUDGET, _TRANSFORMER_BUDGET = _TrainingBudget(2_000, 8, 150, 20_000), _TrainingBudget(500, 3, 60, 5_000)
_FINE_TUNING_STEP_COUNT, _MIN_LARGE_DATA_EPOCH_COUNT = 300, 2
_MAX_EXAMPLES_FOR_PARALLEL_COMPILATION = 50_000  # above this, memory matters more than start-up time
# A smaller dev split may contain no errors, so the search would lower the temperature and make scores overconfident.
_MIN_CALIBRATION_TURNS = 200
_MAX_TEMPLATE_TEMPERATURE = 1.4  # some generated turns are ambiguous, which would make all scores too low
_TEMPLATE_JOINT_GOAL_TOLERANCE = 0.02  # with so few turns, a smaller loss is noise and must not prevent calibration
_TEMPLATE_METRICS = ("joint_goal", "turn_request", "calibration_error", "brier_score", "turns")
_HIGHER_TEMPERATURES, _LOWER_TEMPERATURES = (1.2, 1.4, 1.7, 2.0, 2.5, 3.0), (0.8,)


def train_model(
    model: Model,
    initial_params: Params | None,
    training_config: TrainingConfig,
    train_dialogues: Sequence[Dialogue],
    dev_dialogues: Sequence[Dialogue],
    workdir: Workdir | None,
    template_dialogues: Sequence[Dialogue] = (),
    worker_count: int | None = None,
) -> dict[str, Any]:
    """Trains from the checkpoint in `workdir`, or else from `initial_params`, or else from a random initialization.

    In a multi-host job, `workdir` is None in all but process 0. Returns the dev metrics of the saved model.
    `template_dialogues` count as dev turns in selection and calibration, and their metrics are under "templates".
    `worker_count` is passed to `start_workers`, and does not change the result.
    """
    if training_config.train_unscored or model.schema.protocol == "dstc2":  # DSTC2 skips correctly labelled turns
        train_dialogues = _mark_all_scored(train_dialogues)
    mesh, examples = create_training_mesh(training_config.batch_size), model.build_examples(train_dialogues)
    init_key, dropout_key = create_run_keys(training_config.seed)
    state = jax.device_get(init_train_state(model, init_key))
    state = state._replace(params=initial_params or state.params)
    checkpoint = _restore_checkpoint(Checkpoint(state, state.params, Progress()), workdir)
    default_epoch_count = _compute_default_epoch_count(
        len(examples) / training_config.batch_size,
        is_fine_tuning=initial_params is not None,
        budget=_select_budget(model.config),
    )
    epoch_count = training_config.epochs or checkpoint.progress.planned_epochs or default_epoch_count
    if workdir:
        workdir.record_settings(epoch_count)
    compile_serially = len(examples) > _MAX_EXAMPLES_FOR_PARALLEL_COMPILATION
    executor = StepExecutor(model, training_config, mesh, state, dropout_key, compile_serially=compile_serially)

    def count_trained_examples(progress: Progress) -> int:
        return progress.epochs * len(examples) + progress.position.trained_count

    def evaluate_on_dev(params: Params, temperature: float) -> dict[str, Any]:
        tracker = DistributedTracker(model.build_predictor(params, temperature), model.schema)
        metrics = evaluate(tracker, dev_dialogues, model.schema)
        if template_dialogues:
            template_metrics = evaluate(tracker, template_dialogues, replace(model.schema, protocol="default"))
            metrics["templates"] = {name: template_metrics[name] for name in _TEMPLATE_METRICS}
        return metrics

    def train_epoch(checkpoint: Checkpoint) -> Iterator[Checkpoint]:
        """Yields the checkpoints of the rest of the epoch. The host builds each group while the previous one runs."""
        checkpoint = checkpoint._replace(state=executor.replicate_arrays(checkpoint.state))
        start_time = time.monotonic() - checkpoint.progress.seconds
        rng = np.random.default_rng([training_config.seed, checkpoint.progress.epochs])
        epoch = Epoch(featurize, len(examples), training_config.batch_size, training_config.steps_at_once, rng)
        groups = epoch.iterate_step_groups(checkpoint.progress.position, executor.start_compilation)
        for batches, batch_sizes, end_position in groups:
            _validate_loss(checkpoint)
            yield checkpoint
            progress_bar.wait_for_compilation(executor.get_program(batches))
            midpoints = count_trained_examples(checkpoint.progress) + np.cumsum(batch_sizes) - np.divide(batch_sizes, 2)
            state = executor.dispatch_steps(checkpoint.state, batches, midpoints / (epoch_count * len(examples)))
            checkpoint = checkpoint._replace(state=state).replace_progress(
                position=end_position, seconds=time.monotonic() - start_time
            )
            progress_bar.add_examples(sum(batch_sizes))
        _validate_loss(checkpoint)
        yield checkpoint

    def finish_epoch(checkpoint: Checkpoint) -> Checkpoint:
        """Evaluates and logs the epoch, and returns the checkpoint that the next one starts from."""
        start_time, state, progress = time.monotonic(), jax.device_get(checkpoint.state), checkpoint.progress
        metrics, loss = evaluate_on_dev(state.params, 1.0), float(state.loss) / len(examples)
        epoch, seconds = progress.epochs + 1, round(progress.seconds + time.monotonic() - start_time, 3)
        if workdir:
            workdir.log_metrics({"step": int(state.step), "epoch": epoch, "loss": loss, "seconds": seconds, **metrics})
        progress_bar.report_epoch(epoch, loss, metrics["joint_goal"])
        best_params, best_metrics = checkpoint.best_params, progress.best_metrics
        is_before_selection = progress.epochs < max(training_config.best_from * epoch_count, 1)
        if is_before_selection or _get_selection_key(metrics) >= _get_selection_key(best_metrics):
            best_params, best_metrics = state.params, metrics
        return Checkpoint(state._replace(loss=np.zeros((), np.float32)), best_params, Progress(epoch, best_metrics))

    def save_checkpoint(checkpoint: Checkpoint) -> None:
        if workdir and checkpoint.progress != Progress():  # before the first step, the workdir stays free for any run
            workdir.save_checkpoint(model, checkpoint.replace_progress(planned_epochs=epoch_count))

    trained_count = count_trained_examples(checkpoint.progress)
    with (
        start_workers(model, examples, worker_count) as featurize,  # first, because the others start threads
        contextlib.closing(
            ProgressBar(training_config.seed, epoch_count, len(examples), trained_count)
        ) as progress_bar,
        AsyncCheckpointer(save_checkpoint) as checkpointer,
    ):
        while checkpoint.progress.epochs < epoch_count:
            for checkpoint in train_epoch(checkpoint):  # noqa: B020
                checkpointer.set_latest(checkpoint)
            checkpointer.set_latest(checkpoint := finish_epoch(checkpoint))
        evaluate_best = functools.partial(evaluate_on_dev, checkpoint.best_params)
        metrics = calibrate_temperature(evaluate_best, checkpoint.progress.best_metrics)
        checkpointer.set_latest(checkpoint.replace_progress(temperature=metrics["temperature"]))
    result = {"split": "dev", **metrics, "weights": sum(leaf.size for leaf in jax.tree.leaves(checkpoint.best_params))}
    if workdir:
        workdir.write_result(result)
    return result


def calibrate_temperature(
    compute_metrics: Callable[[float], dict[str, Any]], baseline: dict[str, Any]
) -> dict[str, Any]:
    """Returns the metrics, with their "temperature", of the lowest Brier score at no lower joint goal than `baseline`.

    The temperature divides the model's logits, and `baseline` has the metrics at 1. Each call of `compute_metrics`
    tracks the whole dev split, so the search moves away from 1 only while the Brier score falls.
    """
    trials = [baseline | {"temperature": 1.0}]
    turn_count = baseline["turns"] + baseline.get("templates", {}).get("turns", 0)
    max_temperature = _MAX_TEMPLATE_TEMPERATURE if "templates" in baseline else math.inf
    higher_temperatures = [temperature for temperature in _HIGHER_TEMPERATURES if temperature <= max_temperature]
    for temperatures in (higher_temperatures, _LOWER_TEMPERATURES) if turn_count >= _MIN_CALIBRATION_TURNS else ():
        for temperature in temperatures:
            metrics = compute_metrics(temperature)
            if _pool_metric(metrics, "brier_score") >= _pool_metric(trials[-1], "brier_score"):
                break
            trials.append(metrics | {"temperature": temperature})
        if len(trials) > 1:
            break
    min_joint_goal = _pool_metric(baseline, "joint_goal") - _TEMPLATE_JOINT_GOAL_TOLERANCE * ("templates" in baseline)
    return next(metrics for metrics in reversed(trials) if _pool_metric(metrics, "joint_goal") >= min_joint_goal)


def _mark_all_scored(dialogues: Sequence[Dialogue]) -> Sequence[Dialogue]:
    relabelled = (
        replace(dialogue, labels=tuple(replace(labels, scored=True) for labels in dialogue.labels))
        for dialogue in dialogues
    )
    return CompressedSequence(relabelled, Dialogue)


def _select_budget(config: Settings) -> _TrainingBudget:
    if uses_transformer(config):
        return _TRANSFORMER_BUDGET
    if isinstance(config, EncoderSettings) and uses_templates(config):
        return _DEFAULT_BUDGET._replace(target_step_count=config.TEMPLATE_STEP_COUNT)
    return _DEFAULT_BUDGET


def _compute_default_epoch_count(
    steps_per_epoch: float, *, is_fine_tuning: bool, budget: _TrainingBudget = _DEFAULT_BUDGET
) -> int:
    """Returns the epoch count for `--epochs=0`: enough to reach a target step count, and few for very large data."""
    target_step_count = _FINE_TUNING_STEP_COUNT if is_fine_tuning else budget.target_step_count
    epoch_count = min(max(round(target_step_count / steps_per_epoch), budget.min_epoch_count), budget.max_epoch_count)
    return min(epoch_count, max(round(budget.max_step_count / steps_per_epoch), _MIN_LARGE_DATA_EPOCH_COUNT))


def _restore_checkpoint(initial: Checkpoint, workdir: Workdir | None) -> Checkpoint:
    """Returns process 0's latest checkpoint, or else `initial`, in every process, so the hosts need no shared disk."""
    state, best_params, progress = workdir.restore_checkpoint(initial) if workdir else initial
    if jax.process_count() > 1:
        state, best_params = broadcast_one_to_all((state, best_params))
    return Checkpoint(state, best_params, gather_from_processes(progress, Progress)[0])


def _get_selection_key(metrics: dict[str, Any]) -> tuple[float, float]:
    return _pool_metric(metrics, "joint_goal"), _pool_metric(metrics, "turn_request")


def _pool_metric(metrics: dict[str, Any], name: str) -> float:
    """Returns the mean of the metric `name` over the dev turns and any held-out template turns."""
    if "templates" not in metrics:
        return metrics[name]
    parts = (metrics, metrics["templates"])
    return statistics.fmean([part[name] for part in parts], [part["turns"] for part in parts])


def _validate_loss(checkpoint: Checkpoint) -> None:
    """Waits for the steps of `checkpoint`, and raises `InputError` if their loss is not finite."""
    if not math.isfinite(loss := float(checkpoint.state.loss)):
        raise InputError(
            f"the training loss became {loss} in epoch {checkpoint.progress.epochs + 1}, so training has stopped. "
            "Start again with a lower --learning_rate."
        )
