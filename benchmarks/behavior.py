"""Scores models on short conversations in wording that their corpora lack, and prints the figures as JSON.

python -m benchmarks.behavior --models=woz_en=runs/woz_en/model,sim_r=runs/sim_r/model --show_errors

A case is right if the state after its last turn is its `expected` one, or one in `also_accepted`. Cases for a recipe
that `--models` does not name are skipped.
"""

import json
import pathlib
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from absl import flags

from gsat_jax import State, Tracker
from gsat_jax.dialogue import Turn
from gsat_jax.state import Value
from gsat_jax.text.normalization import normalize_value
from launch.common.command import run_command

CASES_DIRECTORY = pathlib.Path(__file__).parent / "cases"
CONFIDENT_SCORE = 0.9

OPTIONS = flags.FlagValues()
flags.DEFINE_list("models", None, "Entries of the form RECIPE=MODEL_DIRECTORY.", OPTIONS, required=True)
flags.DEFINE_list("cases", [str(CASES_DIRECTORY / "behavior.jsonl")], "Files of cases.", OPTIONS)
flags.DEFINE_boolean("show_errors", False, "Print each wrong case to stderr.", OPTIONS)

ExpectedState = dict[str, str | dict[str, list[str]]]
"""Each slot's value, or its accepted values under "any_of"."""


class Case(msgspec.Struct, frozen=True):
    """One line of a file of cases. `model` names the recipe that it is for."""

    kind: str
    model: str
    turns: tuple[Turn, ...]
    expected: ExpectedState
    also_accepted: tuple[ExpectedState, ...] = ()


class CaseResult(NamedTuple):
    """The state after a case, whether it is right, and the score and correctness of each change in its last turn."""

    state: State
    is_correct: bool
    changes: list[tuple[float, bool]]


def read_cases(path: pathlib.Path | str) -> list[Case]:
    """Returns the cases in the file at `path`."""
    return msgspec.json.Decoder(Case).decode_lines(pathlib.Path(path).read_bytes())


def score_cases(tracker: Tracker, cases: Sequence[Case]) -> list[CaseResult]:
    """Returns the result of each of `cases`. A restated value is no change."""
    results = []
    for case, (*_, state) in zip(cases, tracker.track(case.turns for case in cases), strict=True):
        accepted = (case.expected, *case.also_accepted)
        is_correct = any(
            all(_is_expected(state.values.get(slot), expected, slot) for slot in {*expected, *state.values})
            for expected in accepted
        )
        changes = [
            (change.score, any(_is_expected(change.value, expected, change.slot) for expected in accepted))
            for change in state.changes
            if change.value != change.previous
        ]
        results.append(CaseResult(state, is_correct, changes))
    return results


def summarize_results(results: Sequence[CaseResult]) -> dict[str, Any]:
    """Returns the counts of right cases and of confident changes."""
    counts = Counter((score >= CONFIDENT_SCORE, is_correct) for each in results for score, is_correct in each.changes)
    return {
        "cases": len(results),
        "right_cases": sum(result.is_correct for result in results),
        "confident_changes": counts[True, True] + counts[True, False],
        "right_confident_changes": counts[True, True],
        "right_changes": counts[True, True] + counts[False, True],
    }


def _is_expected(value: Value | None, expected: Mapping[str, Any], slot: str) -> bool:
    if value is None or slot not in expected:
        return value is None and slot not in expected
    spellings = [expected[slot]] if isinstance(expected[slot], str) else expected[slot]["any_of"]
    return normalize_value(str(value)) in map(normalize_value, spellings)


def main() -> None:
    for recipe, _, directory in (entry.partition("=") for entry in OPTIONS.models):
        tracker = Tracker.load(directory)
        for path in OPTIONS.cases:
            cases = [case for case in read_cases(path) if case.model == recipe]
            results = score_cases(tracker, cases)
            for case, (state, is_correct, _) in zip(cases, results, strict=True):
                if OPTIONS.show_errors and not is_correct:
                    texts = [text for turn in case.turns for text in (turn.system, turn.user) if text]
                    changes = {change.slot: (change.value, round(change.score, 2)) for change in state.changes}
                    print(f"{case.kind}: {texts} changed {changes}; expected {case.expected}", file=sys.stderr)
            print(json.dumps({"recipe": recipe, "file": pathlib.Path(path).name, **summarize_results(results)}))


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
