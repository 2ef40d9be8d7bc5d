"""`launch.predict` and `launch.evaluate`, as a user runs them."""

import json
import os
import stat

import pytest


@pytest.fixture
def run_predict(launch, toy_run):
    return lambda *flags, **keywords: launch("predict", f"--model={toy_run}/model", *flags, **keywords)


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_removing_the_labels_changes_no_prediction(run_predict, toy_data, tmp_path):
    dialogues = parse_json_lines((toy_data / "test.jsonl").read_text())
    gold = [[turn.pop("state") for turn in dialogue["turns"]] for dialogue in dialogues]
    for dialogue in dialogues:
        dialogue["turns"][-1].pop("requests", None)
    (tmp_path / "bare.jsonl").write_text("\n".join(map(json.dumps, dialogues)))
    run_predict(f"--input={tmp_path}/bare.jsonl", f"--output={tmp_path}/out.jsonl")
    output = run_predict(f"--input={toy_data}/test.jsonl", "--output=-")
    assert output == (tmp_path / "out.jsonl").read_text()
    assert [line["id"] for line in parse_json_lines(output)] == [dialogue["id"] for dialogue in dialogues]
    assert [[turn["state"] for turn in line["turns"]] for line in parse_json_lines(output)] == gold


def test_a_failure_leaves_the_old_output_and_the_input_is_never_replaced(run_predict, toy_data, tmp_path):
    (tmp_path / "in.jsonl").write_text((toy_data / "test.jsonl").read_text() + "{broken\n")
    (tmp_path / "out.jsonl").write_text("old")
    assert "line 11" in run_predict(f"--input={tmp_path}/in.jsonl", f"--output={tmp_path}/out.jsonl", status=2)
    assert "replace the input" in run_predict(f"--input={tmp_path}/in.jsonl", f"--output={tmp_path}/in.jsonl", status=2)
    assert (tmp_path / "out.jsonl").read_text() == "old" and len(list(tmp_path.iterdir())) == 2


def test_a_pipe_is_written_to_and_not_replaced(run_predict, toy_data, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        run_predict(f"--input={toy_data}/test.jsonl", f"--output={pipe}")
        assert len(parse_json_lines(reader.read())) == 10 and stat.S_ISFIFO(pipe.stat().st_mode)


def test_a_link_is_followed_and_never_replaced(run_predict, toy_data, tmp_path):
    (tmp_path / "link").symlink_to(target := tmp_path / "target")
    run_predict(f"--input={toy_data}/test.jsonl", f"--output={tmp_path}/link")
    assert (tmp_path / "link").is_symlink() and len(parse_json_lines(target.read_text())) == 10
    assert "replace the input" in run_predict(f"--input={tmp_path}/link", f"--output={target}", status=2)


def test_a_new_schema_works_without_retraining(run_predict, tmp_path):
    (tmp_path / "schema.json").write_text('{"slots": {"food": {"values": ["thai", "peruvian"]}}}')
    (tmp_path / "in.jsonl").write_text('{"id": "d", "turns": [{"user": "some peruvian food"}]}')
    (line,) = parse_json_lines(run_predict(f"--input={tmp_path}/in.jsonl", f"--schema={tmp_path}/schema.json"))
    assert line["turns"][0]["state"] == {"food": "peruvian"}


def test_a_baseline_needs_no_schema_and_can_write_the_challenges_format(launch, tmp_path):
    turn = {"user": "", "user_acts": [{"act": "inform", "slot": "food", "value": "thai", "score": 0.75}]}
    (tmp_path / "in.jsonl").write_text(json.dumps({"id": "call", "turns": [turn]}))
    (line,) = parse_json_lines(launch("predict", "--model=rule", f"--input={tmp_path}/in.jsonl"))
    change = {"slot": "food", "value": "thai", "previous": None, "score": 0.75, "span": None}
    scores = {"food": {"thai": 0.75}}
    assert line["turns"] == [
        {"state": {"food": "thai"}, "requests": [], "scores": scores, "changes": [change], "unmatched": {}}
    ]
    (session,) = json.loads(launch("predict", "--model=focus", f"--input={tmp_path}/in.jsonl", "--format=dstc2"))[
        "sessions"
    ]
    assert session["session-id"] == "call" and session["turns"][0]["goal-labels"] == {"food": {"thai": 0.75}}


def test_evaluate_prints_one_object(launch, toy_run, toy_data):
    metrics = json.loads(launch("evaluate", f"--model={toy_run}/model", f"--data={toy_data}"))
    assert (metrics["split"], metrics["protocol"], metrics["turns"]) == ("test", "default", 30)
    assert metrics["joint_goal"] > 0.9 and metrics["turn_request"] > 0.9 and list(metrics["slots"]) == ["food", "area"]
