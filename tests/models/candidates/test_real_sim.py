"""The BiLSTM on a real corpus, from texts and states alone."""

import json
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_tracker_beats_lookup_by_ten_points_on_sim_m_with_state_labels_only(real_corpora, tmp_path):
    flags = ["--dataset=m2m/sim_m", f"--raw_dir={real_corpora}/m2m", f"--workdir={tmp_path}", "--epochs=6"]
    flags.append("--template_rate=0")  # templates would double the time, and other tests cover them
    stdout = subprocess.check_output([sys.executable, "-m", "benchmarks.states_only", *flags])
    metrics = json.loads(stdout)
    assert metrics["split"] == "dev" and metrics["tracker"] > metrics["lookup"] + 0.1
