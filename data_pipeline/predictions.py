"""The output formats of `launch.predict` and `/v1/track`: JSON lines, and the DSTC2 challenge's tracker output."""

import pathlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from gsat_jax.dialogue import Dialogue, Turn
from gsat_jax.state import Change, State, Value

# DSTC2's search method is not tracked. Its scorer crashes on an empty distribution, so "none" gets 1.
_METHOD_LABEL = {"none": 1.0}


class TrackedTurn(msgspec.Struct):
    """The state after one turn. `state` is `State.values`; the other fields have `State`'s names."""

    state: dict[str, Value]
    requests: tuple[str, ...]
    scores: dict[str, dict[str, float]]
    changes: tuple[Change, ...]
    unmatched: dict[str, str]


class TrackedDialogue(msgspec.Struct):
    """A dialogue's id, or else its position counted from 1, and the state after each turn."""

    id: str
    turns: list[TrackedTurn]


def encode_prediction(dialogue_id: str, states: Iterable[State]) -> bytes:
    """Returns a `TrackedDialogue` as JSON on one line."""
    turns = [
        TrackedTurn(state.values, state.requests, state.scores, state.changes, state.unmatched) for state in states
    ]
    return msgspec.json.encode(TrackedDialogue(dialogue_id, turns))


def encode_tracker_output(results: Iterable[tuple[Dialogue, Sequence[State]]], input_path: str) -> Iterator[bytes]:
    """Yields the chunks of DSTC2's tracker-output JSON object, with a session for each dialogue in `results`.

    `wall-time` is the time in seconds taken to consume `results`, which must be lazy for it to include tracking.
    `dataset` is `dstc2_train` or `dstc2_dev` if the stem of `input_path` is that split, and otherwise `dstc2_test`.
    """
    start_time = time.perf_counter()
    stem = pathlib.PurePath(input_path).stem
    yield b'{"dataset":%b,"sessions":[' % msgspec.json.encode(f"dstc2_{stem if stem in ('train', 'dev') else 'test'}")
    for index, (dialogue, states) in enumerate(results):
        session = {"session-id": dialogue.id, "turns": list(_build_turn_outputs(dialogue.turns, states))}
        yield (b"," if index else b"") + msgspec.json.encode(session)
    yield b'],"wall-time":%b}\n' % msgspec.json.encode(time.perf_counter() - start_time)


def _build_turn_outputs(turns: Sequence[Turn], states: Sequence[State]) -> Iterator[dict[str, Any]]:
    """Yields each turn's labels. In DSTC2, a slot stays requested until a system `inform` act names it."""
    requested: dict[str, float] = {}
    for turn, state in zip(turns, states, strict=True):
        informed = {act.slot for act in turn.system_acts if act.act == "inform"}
        requested = {slot: 1.0 for slot in requested if slot not in informed} | dict.fromkeys(state.requests, 1.0)
        goals = {slot: _normalize_scores(scores) for slot, scores in state.scores.items()}
        yield {"goal-labels": goals, "method-label": _METHOD_LABEL, "requested-slots": requested}


def _normalize_scores(scores: dict[str, float]) -> dict[str, float]:
    """Rescales `scores` to the format's maximum sum of 1, which rounding error or a `multiple` slot can exceed."""
    total = max(sum(scores.values()) + 1e-9, 1.0)
    return {value: score / total for value, score in scores.items()}
