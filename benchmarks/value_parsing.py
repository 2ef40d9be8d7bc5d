"""Measures the coverage and speed of the parsers for typed slots.

python -m benchmarks.value_parsing --restaurants=RAW/restaurant8k/train_0.json
"""

import collections
import datetime
import pathlib
import sys
import time
from typing import Any

import numpy as np
from absl import flags

from gsat_jax.io.records import format_json, parse_json, read_text
from gsat_jax.text.value_types import PARSED_TYPES, ValueParser
from launch.common.command import run_command

_EXPRESSIONS_PATH = pathlib.Path(__file__).with_name("typed_expressions.jsonl")  # model-written
_SLOT_TYPES = {"date": "date", "time": "time", "people": "integer"}
_NOW = datetime.datetime(2018, 8, 1, 12)  # Restaurants-8k has no timestamps

OPTIONS = flags.FlagValues()
flags.DEFINE_string("restaurants", None, "The path of Restaurants-8k's train_0.json.", OPTIONS, required=True)
flags.DEFINE_boolean("errors", False, "Also print each expression whose first reading is wrong, to stderr.", OPTIONS)
flags.DEFINE_integer("sample_size", 0, "Print this many parsed spans to stderr.", 0, flag_values=OPTIONS)


def average_results(results: dict[str, list[dict[str, bool]]]) -> dict[str, dict[str, float]]:
    """Returns each group's size, and the percentage of its rows in which each field is true."""
    return {
        group: {"count": len(rows)}
        | {key: round(100 * sum(row[key] for row in rows) / len(rows), 1) for key in rows[0]}
        for group, rows in results.items()
    }


def score_expressions() -> dict[str, dict[str, float]]:
    """Scores `parse_value` on whole expressions, so a text with two spans of its type counts as not parsed."""
    results = collections.defaultdict(list)
    for row in map(parse_json, read_text(_EXPRESSIONS_PATH).splitlines()):
        parser, now = ValueParser(row["language"], [row["type"]]), datetime.datetime.fromisoformat(row["now"])
        readings = parser.parse_value(row["type"], row["text"], now)
        first_readings = [value.readings[:1] for value in parser.parse(row["text"], now, include_totals=True)]
        result = {"parsed": bool(readings), "correct": readings[:1] == (row["value"],)}
        result["proposed"] = (row["value"],) in first_readings
        results[row["type"]].append(result)
        if OPTIONS.errors and not result["correct"]:
            print(*row.values(), first_readings, sep=" | ", file=sys.stderr)
    return average_results(results)


def score_spans(parser: ValueParser, turns: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Scores each labelled span alone, and whether parsing its whole turn proposes the same first reading there."""
    results, parsed_spans = collections.defaultdict(list), []
    for turn in turns:
        text = turn["userInput"]["text"]
        for label in turn.get("labels", []):
            if value_type := _SLOT_TYPES.get(label["slot"]):
                start, end = label["valueSpan"].get("startIndex", 0), label["valueSpan"]["endIndex"]
                readings = parser.parse_value(value_type, text[start:end], _NOW)
                is_proposed = bool(readings) and any(
                    (each.type, each.readings[:1]) == (value_type, readings[:1])
                    and each.start < end
                    and start < each.end
                    for each in parser.parse(text, _NOW, include_totals=True)
                )
                results[label["slot"]].append({"parsed": bool(readings), "proposed": is_proposed})
                if readings:
                    parsed_spans.append(f"{text[:start]}[{text[start:end]}]{text[end:]} | {value_type} {readings[0]}")
    for index in np.random.default_rng(0).permutation(len(parsed_spans))[: OPTIONS.sample_size]:
        print(parsed_spans[index], file=sys.stderr)
    return average_results(results)


def time_turns(parser: ValueParser, turns: list[dict[str, Any]]) -> dict[str, float]:
    """Returns percentiles of the CPU time of `parse` in one pass over `turns`."""
    durations_ns = []
    for turn in turns:
        start_ns = time.thread_time_ns()
        parser.parse(turn["userInput"]["text"], _NOW)
        durations_ns.append(time.thread_time_ns() - start_ns)
    return {f"p{rank}_ms": round(float(np.percentile(durations_ns, rank)) / 1e6, 3) for rank in (50, 99)}


def main() -> None:
    turns, parser = parse_json(read_text(OPTIONS.restaurants)), ValueParser("en", PARSED_TYPES)
    timings = {name: time_turns(parser, turns) for name in ("first_pass", "second_pass")}  # caches start empty
    print(format_json({"expressions": score_expressions(), "restaurants": score_spans(parser, turns), **timings}))


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
