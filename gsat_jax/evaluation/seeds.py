"""Statistics of a metric over the seeds of one recipe, and a significance test between two recipes."""

import statistics
from collections.abc import Mapping, Sequence

import scipy.stats

METRIC_NAMES = ("joint_goal", "turn_request", "calibration_error")


def compute_mean_and_std(values: Sequence[float]) -> dict[str, float | None]:
    """Returns the mean and the sample standard deviation of `values`. The latter is None for a single value."""
    return {"mean": statistics.fmean(values), "std": statistics.stdev(values) if len(values) > 1 else None}


def compare_seeds(values: Mapping[str, float], baseline: Mapping[str, float]) -> dict[str, float]:
    """Runs the two-sided Wilcoxon signed-rank test on the seeds that are keys of both `values` and `baseline`.

    With fewer than six such seeds, the p-value is never below 0.05.
    """
    # Rounding removes floating-point error, so that equal differences tie.
    differences = [round(values[seed] - baseline[seed], 12) for seed in values if seed in baseline]
    p_value = float(scipy.stats.wilcoxon(differences).pvalue) if any(differences) else 1.0
    return {"pairs": len(differences), "difference": statistics.fmean(differences), "p_value": p_value}
