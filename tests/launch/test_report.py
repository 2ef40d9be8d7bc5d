"""`launch.evaluate --report`, and the error analysis in it."""

import html
import json
import re

import pytest
from playwright.sync_api import expect

from data_pipeline.folder import read_folder
from gsat_jax import Tracker
from gsat_jax.evaluation import diagnosis
from gsat_jax.evaluation.diagnosis import Confusion, RunningAccuracy, diagnose_errors
from gsat_jax.evaluation.metrics import CalibrationBin
from gsat_jax.evaluation.pages import Point, build_chart
from gsat_jax.evaluation.report import read_training_log, render_report

SCHEMA = {"slots": {"food": {"values": ["thai", "greek"]}, "area": {"values": ["north", "south"]}}}


def build_turn(state, **informed):
    acts = [{"act": "inform", "slot": slot, "value": value, "score": 0.75} for slot, value in informed.items()]
    return {"user": "", "user_acts": acts, "state": state}


def diagnose_rule_baseline(directory):
    corpus = read_folder(directory)
    return diagnose_errors(Tracker.load("rule", corpus.schema), corpus.split("test"), corpus.schema)


def test_the_diagnosis_matches_the_expected_counts(create_data_directory):
    north, both = {"area": "north"}, {"area": "north", "food": "thai"}
    dialogues = [
        {"id": "right", "turns": [build_turn(north, area="north")]},
        {"id": "wrong", "turns": [build_turn(north, area="north"), build_turn(both, food="greek"), build_turn(both)]},
        {"id": "skipped", "turns": [build_turn(north) | {"scored": False}, build_turn(both, food="greek")]},
    ]
    result = diagnose_rule_baseline(create_data_directory(SCHEMA, dialogues))
    assert list(result.accuracy_by_slot.items()) == [("food", RunningAccuracy(3, 0)), ("area", RunningAccuracy(5, 4))]
    assert result.joint_goal_by_turn == {1: RunningAccuracy(2, 2), 2: RunningAccuracy(2, 0), 3: RunningAccuracy(1, 0)}
    assert result.confusions == [(Confusion("food", "thai", "greek"), 2), (Confusion("area", "north", None), 1)]
    assert [(error.dialogue_id, error.turn_number, len(error.slot_errors)) for error in result.turn_errors] == [
        ("wrong", 2, 1),
        ("skipped", 2, 2),
    ]
    assert result.calibration_bins == [CalibrationBin(7, 5.25, 4), CalibrationBin(1, 1.0, 0)]
    assert result.metrics["joint_goal"] == 0.4


def test_on_a_large_corpus_the_page_stops_growing_and_says_so(create_data_directory, launch, monkeypatch):
    monkeypatch.setattr(diagnosis, "MAX_TURN_ERRORS", 10)
    sizes = []
    for count in (100, 1000):
        dialogues = [
            {"turns": [build_turn({"name": f"n{index:04}"}) | {"user": "a" * count * 9}]} for index in range(count)
        ]
        directory = create_data_directory({"slots": {"name": {}}}, dialogues)
        launch("evaluate", "--model=rule", f"--data={directory}", f"--report={directory}/report.html")
        sizes.append(len(page := (directory / "report.html").read_text()))
    assert sizes[1] < 1.01 * sizes[0] and "Shown: 10 of them" in page and "n0900" in page


def test_a_report_changes_no_metric_and_overwrites_only_html_files(launch, toy_run, toy_data, tmp_path):
    flags = f"--model={toy_run}/model", f"--data={toy_data}"
    assert launch("evaluate", *flags, f"--report={tmp_path}/new/report.html") == launch("evaluate", *flags)
    assert (tmp_path / "new/report.html").read_text().count("<svg") == 4
    assert ".html" in launch("evaluate", *flags, f"--report={toy_data}/test.jsonl", status=2)


@pytest.mark.parametrize(
    ("best_from", "templates", "expected"),
    [
        (0, None, "Training keeps the best epoch on dev."),
        (0.8, None, "Training keeps the best epoch on dev, within the last 20% of the run."),
        (1, None, "Training keeps the last epoch."),
        (0, {"turns": 9}, "Training keeps the best epoch on dev and held-out template turns together."),
        (None, None, ""),
    ],
)
def test_learning_curve_caption_states_the_selection_rule(create_data_directory, best_from, templates, expected):
    directory = create_data_directory(SCHEMA, [{"turns": [build_turn({"food": "thai"})]}])
    entry = {"step": 1, "loss": 1.0, "joint_goal": 0.5, "turn_request": 0.5, "templates": templates}
    (directory / "metrics.jsonl").write_text(json.dumps(entry) + "\n")
    if best_from is not None:
        (directory / "run.json").write_text(json.dumps({"format": 2, "best_from": best_from}))
    page = render_report("", "", "", diagnose_rule_baseline(directory), read_training_log(directory / "model"))
    assert f"Accuracy on dev during training. {expected}\n" in page
    assert ("--best_from=" in page) == bool(best_from)
    assert "colour" not in page  # a baseline has no attention weights


def test_the_users_text_is_escaped_wherever_the_page_has_it(launch, create_data_directory, markup_text):
    acts = [{"act": markup_text, "slot": markup_text, "value": markup_text}]
    incorrect_turn = {
        "user": markup_text,
        "system": markup_text,
        "system_acts": acts,
        "state": {markup_text: markup_text},
    }
    directory = create_data_directory(
        {"slots": {markup_text: {}}, "note": markup_text}, [{"id": markup_text, "turns": [incorrect_turn]}]
    )
    launch("evaluate", "--model=rule", f"--data={directory}", f"--report={directory}/report.html")
    page = (directory / "report.html").read_text()
    assert "<img" not in page and markup_text in html.unescape(page)


@pytest.mark.parametrize("fractions", [[1.0], [0.0, 0.0], [0.31, 0.999], [0.9991, 0.9992], [0.0, 1.0] * 500])
def test_a_chart_contains_its_points_and_no_tick_exceeds_100_percent(fractions):
    chart = build_chart("step", {"fraction": [Point(step, fraction) for step, fraction in enumerate(fractions, 1)]})
    points, labels = chart.lines[0].points, [int(tick.label[:-1]) for tick in chart.y_ticks]
    assert 0 < len(points) <= 150 and labels == sorted(set(labels)) and 0 <= labels[0] < labels[-1] <= 100
    assert all(
        0 <= point.x <= chart.x_ticks[-1].position and 0 <= point.y <= chart.y_ticks[0].position for point in points
    )


# Returns the words in table cells that are laid out on more than one line.
FIND_BROKEN_WORDS = """() => [...document.querySelectorAll("td, th")].flatMap((cell) => {
  const walker = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT), words = [];
  while (walker.nextNode()) {
    for (const match of walker.currentNode.data.matchAll(/\\w+/g)) {
      const range = new Range();
      range.setStart(walker.currentNode, match.index);
      range.setEnd(walker.currentNode, match.index + match[0].length);
      if (range.getClientRects().length > 1) words.push(match[0]);
    }
  }
  return words;
})"""


@pytest.mark.slow
def test_in_a_browser_attention_shows_and_the_users_text_stays_text(
    page, launch, toy_run, create_data_directory, markup_text
):
    acts = [{"act": markup_text, "slot": "a", "value": "b"}]
    dialogues = [
        {"id": "plain", "turns": [{"user": "i like thai", "state": {"food": "greek"}}]},
        {
            "id": markup_text,
            "turns": [
                {"user": markup_text, "system": markup_text, "system_acts": acts, "state": {markup_text: markup_text}}
            ],
        },
        {"id": "right", "turns": [{"user": "i like thai", "state": {"food": "thai"}}]},
    ]
    directory = create_data_directory(
        {"slots": {"food": SCHEMA["slots"]["food"], markup_text: {}}, "note": markup_text}, dialogues
    )
    stdout = launch("evaluate", f"--model={toy_run}/model", f"--data={directory}", f"--report={directory}/report.html")
    page.goto((directory / "report.html").as_uri())
    expect(page.locator("#joint-goal b")).to_have_text(f"{json.loads(stdout)['joint_goal']:.1%}")
    plain, marked_up = page.locator("article").all()
    expect(plain.locator(".words span[title]", has_text="thai")).to_have_attribute("style", re.compile("--weight"))
    assert marked_up.text_content().count(markup_text) == 6
    expect(page.locator("img")).to_have_count(0)
    assert "colour" in page.text_content("#error-count")
    for field, query, expected_count in [
        ("", "GREEK", 1),
        ("", "the label", 0),
        ("", "dialogue", 0),
        ("slot", "food", 1),
        ("slot", "thai", 0),
        ("utterance", "like  thai", 1),
        ("id", "plain", 1),
        ("value", "", 2),
    ]:
        page.fill("#filter", query)
        page.select_option("#filter-field", field)
        expect(page.locator("article:visible")).to_have_count(expected_count)
        expect(page.locator("#filter-count")).to_have_text(f"Matching turns: {expected_count} of 2")
    page.set_viewport_size({"width": 320, "height": 640})
    assert page.evaluate(FIND_BROKEN_WORDS) == [] and page.evaluate("document.documentElement.scrollWidth") == 320


def test_a_list_is_one_confusion_in_any_order_and_is_escaped(launch, create_data_directory):
    dialogues = [{"turns": [build_turn({"extras": items})]} for items in (["<cot>", "desk"], ["desk", "<cot>"])]
    directory = create_data_directory({"slots": {"extras": {"multiple": True}}}, dialogues)
    assert diagnose_rule_baseline(directory).confusions == [(Confusion("extras", ("<cot>", "desk"), None), 2)]
    launch("evaluate", "--model=rule", f"--data={directory}", f"--report={directory}/report.html")
    assert "[&lt;cot&gt;, desk]" in (directory / "report.html").read_text()
