"""Trains one recipe with several seeds, in WORKDIR/seed_N, and prints the mean and standard deviation as JSON.

Finished seeds are not trained again, so the same command resumes, or scores another split.

python -m launch.sweep --recipe=woz_en --raw_dir=RAW/woz --workdir=runs/ours --seeds=10 --against=runs/paper
"""

import json
import sys
from typing import Any

import msgspec
from absl import flags
from etils import epath

from data_pipeline.corpus import Corpus, compute_fingerprint
from gsat_jax.errors import InputError, prefix_errors
from gsat_jax.evaluation.metrics import evaluate
from gsat_jax.evaluation.seeds import METRIC_NAMES, compare_seeds, compute_mean_and_std
from gsat_jax.io.files import write_text
from gsat_jax.io.records import decode_json, format_json, read_text
from gsat_jax.models.serialization import load_model
from gsat_jax.runtime.devices import map_across_devices
from gsat_jax.runtime.distributed import is_primary_process, run_on_primary_process
from gsat_jax.tracker import Tracker
from launch.common.command import run_command
from launch.common.experiment import open_experiment
from launch.common.input_flags import validate_outputs
from launch.common.training_flags import define_training_flags

OPTIONS = flags.FlagValues()
define_training_flags(OPTIONS)
flags.DEFINE_integer("seeds", 10, "The number of seeds, counting up from --seed.", lower_bound=1, flag_values=OPTIONS)
flags.DEFINE_enum("split", "dev", ["dev", "test"], "The split to score. Reserve test for a final recipe.", OPTIONS)
flags.DEFINE_string("against", None, "Another sweep's workdir, to compare with by Wilcoxon's test.", OPTIONS)


class _MetricBySeed(msgspec.Struct):
    seeds: dict[str, float]


class _SweepSummary(msgspec.Struct):
    """The fields of a sweep's summary file that `--against` reads."""

    data: str
    labels_fingerprint: str
    joint_goal: _MetricBySeed
    turn_request: _MetricBySeed
    calibration_error: _MetricBySeed


def main() -> None:
    with open_experiment(OPTIONS) as experiment:
        workdir, corpus = epath.Path(OPTIONS.workdir), experiment.corpus
        first_seed = experiment.training_config.seed
        seeds = range(first_seed, first_seed + OPTIONS.seeds)
        summary: dict[str, Any] = {"data": corpus.name, "split": OPTIONS.split, "protocol": corpus.schema.protocol}
        summary |= {"note": corpus.schema.note} if corpus.schema.note else {}
        summary["labels_fingerprint"] = compute_fingerprint(dialogue.labels for dialogue in corpus.split(OPTIONS.split))
        baseline = OPTIONS.against and run_on_primary_process(
            lambda: _read_comparison_metrics(epath.Path(OPTIONS.against), summary, seeds)
        )
        compared_files = [_get_summary_path(epath.Path(OPTIONS.against))] if baseline else []
        run_on_primary_process(lambda: validate_outputs(OPTIONS, [_get_summary_path(workdir)], compared_files))

        seed_workdirs = {seed: workdir / f"seed_{seed}" for seed in seeds}
        results = map_across_devices(lambda seed: experiment.train_seed(seed_workdirs[seed], seed), seeds)
        if not is_primary_process():
            return
        seed_metrics = results if OPTIONS.split == "dev" else _evaluate_runs(list(seed_workdirs.values()), corpus)
        for metric_name in METRIC_NAMES:
            by_seed = {str(seed): metrics[metric_name] for seed, metrics in zip(seeds, seed_metrics, strict=True)}
            summary[metric_name] = statistics = {**compute_mean_and_std(list(by_seed.values())), "seeds": by_seed}
            mean, std = statistics["mean"], statistics["std"] or 0
            print(f"{OPTIONS.split} {metric_name}: {mean:.4f} ± {std:.4f}", file=sys.stderr)
            if baseline:
                statistics["against"] = compare_seeds(by_seed, baseline[metric_name])
        write_text(_get_summary_path(workdir), format_json(summary))
        print(json.dumps(summary))


def _evaluate_runs(workdirs: list[epath.Path], corpus: Corpus) -> list[dict[str, Any]]:
    """Returns the metrics on `--split` of the model in each of `workdirs`."""
    seed_metrics, model = [], None
    for workdir in workdirs:
        trained = load_model(workdir / "model")
        model = model or trained.model  # seeds differ in their weights alone, so one compilation serves all
        tracker = Tracker(model.build_predictor(trained.params, trained.temperature), model.schema)
        seed_metrics.append(evaluate(tracker, corpus.split(OPTIONS.split), corpus.schema, corpus.train_domains()))
    return seed_metrics


def _get_summary_path(workdir: epath.Path) -> epath.Path:
    return workdir / f"sweep_{OPTIONS.split}.json"


def _read_comparison_metrics(workdir: epath.Path, summary: dict[str, Any], seeds: range) -> dict[str, dict[str, float]]:
    """Returns the metrics, by name and seed, of the sweep in `workdir`. It is validated before training starts."""
    with prefix_errors(f"--against={workdir}"):
        if not _get_summary_path(workdir).exists():
            raise InputError(f"it has no finished sweep. Run launch.sweep there with --split={OPTIONS.split} first.")
        with prefix_errors(_get_summary_path(workdir).name):
            other = decode_json(read_text(_get_summary_path(workdir)), _SweepSummary)
        if other.labels_fingerprint != summary["labels_fingerprint"]:
            raise InputError(f"it was scored on other dialogues ({other.data}), so the metrics are not comparable.")
        if not any(str(seed) in other.joint_goal.seeds for seed in seeds):
            raise InputError("it has no seed in common with this sweep, and the test pairs runs by seed.")
        return {metric_name: getattr(other, metric_name).seeds for metric_name in METRIC_NAMES}


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
