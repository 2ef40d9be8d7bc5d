"""The evaluation report: one HTML page with a model's learning curves, metrics and errors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from etils import epath

from gsat_jax.errors import prefix_errors
from gsat_jax.evaluation.diagnosis import MAX_TURN_NUMBER, Diagnosis
from gsat_jax.evaluation.pages import TEMPLATE_DIRECTORY, Chart, Point, build_chart, render_page
from gsat_jax.io.records import convert_to_type, parse_json, read_text


class TrainingLogEntry(msgspec.Struct, frozen=True):
    """The fields of a line of metrics.jsonl that the report uses."""

    step: int
    loss: float | None
    joint_goal: float
    turn_request: float
    templates: dict[str, Any] | None = None


class _RunSettings(msgspec.Struct, frozen=True):
    """The fields of run.json that the report uses."""

    best_from: float | None = None


class TrainingLog(NamedTuple):
    """A run's epochs, and its `--best_from`, which is None if the workdir does not record it."""

    entries: Sequence[TrainingLogEntry] = ()
    best_from: float | None = None


def read_training_log(model_directory: epath.PathLike) -> TrainingLog:
    """Reads the workdir that contains `model_directory`. The log is empty if the model was moved out of it."""
    directory = epath.Path(model_directory).resolve()
    log_path, settings_path = directory.parent / "metrics.jsonl", directory.parent / "run.json"
    if directory.name != "model" or not log_path.exists():
        return TrainingLog()
    with prefix_errors(log_path):
        *complete_lines, _ = read_text(log_path).split("\n")  # a running job may have written part of its last line
        entries = [convert_to_type(parse_json(line), TrainingLogEntry) for line in complete_lines if line.strip()]
    if not settings_path.exists():
        return TrainingLog(entries)
    with prefix_errors(settings_path):
        return TrainingLog(entries, convert_to_type(parse_json(read_text(settings_path)), _RunSettings).best_from)


def render_report(model_name: str, data_name: str, split: str, diagnosis: Diagnosis, training_log: TrainingLog) -> str:
    """Returns the report's HTML. `model_name`, `data_name` and `split` appear only in its title and heading."""
    return render_page(
        TEMPLATE_DIRECTORY / "report.html",
        model_name=model_name,
        data_name=data_name,
        split=split,
        metrics=diagnosis.metrics,
        diagnosis=diagnosis,
        learning_curves=_build_learning_curves(training_log.entries),
        best_from=training_log.best_from,
        selection_rule=_describe_selection_rule(training_log),
        turn_chart=_build_turn_chart(diagnosis),
        calibration_chart=_build_calibration_chart(diagnosis),
    )


def _describe_selection_rule(training_log: TrainingLog) -> str:
    """Returns a sentence on which epoch training saves as the model, or "" if that is unknown."""
    if (best_from := training_log.best_from) is None:
        return ""
    if best_from == 1:
        return "Training keeps the last epoch."
    has_templates = any(entry.templates for entry in training_log.entries)
    turns = "dev and held-out template turns together" if has_templates else "dev"
    period = f", within the last {100 * (1 - best_from):g}% of the run" if best_from else ""
    return f"Training keeps the best epoch on {turns}{period}."


def _build_learning_curves(entries: Sequence[TrainingLogEntry]) -> list[Chart]:
    """Returns the charts of dev accuracy and training loss, or [] if `entries` have no loss."""

    def build_points(metric: str, format_spec: str) -> list[Point]:
        values = ((entry.step, getattr(entry, metric)) for entry in entries)
        return [Point(step, y, f"step {step:,}: {y:{format_spec}}") for step, y in values if y is not None]

    if not (losses := build_points("loss", ".3f")):
        return []
    accuracies = {"joint goal": build_points("joint_goal", ".1%"), "turn request": build_points("turn_request", ".1%")}
    return [build_chart("training step", accuracies), build_chart("training step", {"loss": losses}, y_format=".2f")]


def _build_turn_chart(diagnosis: Diagnosis) -> Chart:
    points = [
        Point(number, accuracy.mean, f"turn {number}: {accuracy.mean:.1%} of {accuracy.count:,}", accuracy.count)
        for number, accuracy in diagnosis.joint_goal_by_turn.items()
    ]
    suffix = f" ({MAX_TURN_NUMBER} includes all later ones)" if MAX_TURN_NUMBER in diagnosis.joint_goal_by_turn else ""
    return build_chart(f"turn{suffix}", {"joint goal": points})


def _build_calibration_chart(diagnosis: Diagnosis) -> Chart:
    points = [
        Point(confidence_sum / count, correct_count / count, f"{correct_count:,} of {count:,} are correct", count)
        for count, confidence_sum, correct_count in map(msgspec.structs.astuple, diagnosis.calibration_bins)
    ]
    lines = {"accuracy": points, "perfect calibration": [Point(0, 0), Point(1, 1)]}
    return build_chart("score", lines, x_format=".0%")
