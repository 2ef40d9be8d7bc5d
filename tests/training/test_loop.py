"""Temperature calibration, and the default epoch count."""

import pytest

from gsat_jax.training.loop import _compute_default_epoch_count, calibrate_temperature


@pytest.mark.parametrize(
    ("optimum", "joint_goal_drops_at", "turn_count", "expected", "trial_count"),
    [
        (1.4, 9, 500, 1.4, 3),
        (1.0, 9, 500, 1.0, 2),
        (0.5, 9, 500, 0.8, 2),
        (2.0, 1.7, 500, 1.4, 5),
        (2.0, 9, 50, 1.0, 0),
    ],
)
def test_calibration_finds_the_best_temperature_that_keeps_joint_goal(
    optimum, joint_goal_drops_at, turn_count, expected, trial_count
):
    temperatures = []

    def compute_metrics(temperature):
        temperatures.append(temperature)
        joint_goal = temperature < joint_goal_drops_at
        return {"brier_score": abs(temperature - optimum), "joint_goal": joint_goal, "turns": turn_count}

    assert calibrate_temperature(compute_metrics, compute_metrics(1.0))["temperature"] == expected
    assert len(temperatures) == 1 + trial_count


@pytest.mark.parametrize(("steps_per_epoch", "expected"), [(2, 150), (80, 25), (1_000, 8), (3_750, 5), (100_000, 2)])
def test_the_default_epoch_count_depends_on_the_data_size(steps_per_epoch, expected):
    assert _compute_default_epoch_count(steps_per_epoch, is_fine_tuning=False) == expected


@pytest.mark.parametrize(("optimum", "expected"), [(1.2, 1.2), (3.0, 1.4)])
def test_held_out_templates_calibrate_a_small_dev_split(optimum, expected):
    def compute_metrics(temperature):
        templates = {"brier_score": abs(temperature - optimum), "joint_goal": 0.5, "turns": 240}
        return {"brier_score": temperature, "joint_goal": 1.0, "turns": 6, "templates": templates}

    assert calibrate_temperature(compute_metrics, compute_metrics(1.0))["temperature"] == expected
