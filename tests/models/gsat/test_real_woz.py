"""Brief training on real English WOZ 2.0, scored on dev. The thresholds are well below what any seed has given."""

import json

import pytest

from benchmarks.behavior import CASES_DIRECTORY, read_cases, score_cases, summarize_results
from gsat_jax import Act, State, Tracker

pytestmark = pytest.mark.slow


def run_training(launch, real_corpora, workdir, *flags):
    return json.loads(launch("train", f"--raw_dir={real_corpora}/woz", f"--workdir={workdir}", *flags))


def test_the_papers_model(launch, real_corpora, tmp_path):
    dev_metrics = run_training(launch, real_corpora, tmp_path, "--recipe=woz_en_paper", "--epochs=12")
    assert dev_metrics["joint_goal"] > 0.81 and dev_metrics["turn_request"] > 0.95
    assert dev_metrics["turns"] == 830 and 450_000 < dev_metrics["weights"] < 470_000


def test_our_recipe(launch, real_corpora, tmp_path):
    dev_metrics = run_training(launch, real_corpora, tmp_path, "--recipe=woz_en", "--epochs=10")
    assert (
        dev_metrics["joint_goal"] > 0.86 and dev_metrics["turn_request"] > 0.96 and dev_metrics["weights"] < 2_000_000
    )
    assert sum(path.stat().st_size for path in (tmp_path / "model").rglob("*")) < 20_000_000

    tracker = Tracker.load(tmp_path / "model")
    state = tracker.update(State(), "cheap thai food, and their number", system_acts=[Act("request", "food")])
    assert (state.values, state.requests) == ({"food": "thai", "price range": "cheap"}, ("phone",))
    for text, food in [("actually, make it greek", "greek"), ("not thai, I said north american", "north american")]:
        assert tracker.update(state, text).values == {"food": food, "price range": "cheap"}
    for text in ["what area is it in?", "", "🙂", "zxqv blorp"]:
        assert tracker.update(state, text).values == state.values
    for slot in tracker.schema.slots:
        assert tracker.update(State(), "I don't care", system_acts=[Act("request", slot)]).values == {slot: "dontcare"}

    cases = [case for case in read_cases(CASES_DIRECTORY / "behavior.jsonl") if case.model == "woz_en"]
    counts = summarize_results(score_cases(tracker, cases))
    assert counts["cases"] == 42 and counts["right_cases"] >= 28
