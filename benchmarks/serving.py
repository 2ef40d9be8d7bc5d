"""Starts `launch.serve`, loads it from this process over loopback, and prints JSON. Run it on an idle machine.

python -m benchmarks.serving --model=runs/woz/model --dataset=woz/en --raw_dir=RAW/woz
"""

import asyncio
import contextlib
import itertools
import json
import random
import statistics
import string
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import aiohttp
import msgspec
import psutil
import uvloop
from absl import flags

import gsat_jax
from gsat_jax import InputError, Turn
from launch.common.command import cache_all_compilations, run_command
from launch.common.input_flags import define_data_flags, load_corpus

OPTIONS = flags.FlagValues()
flags.DEFINE_string("model", None, "A model directory.", OPTIONS, required=True)
flags.DEFINE_enum("split", "test", ["dev", "test"], "The turns to send, repeatedly; labels are not read.", OPTIONS)
flags.DEFINE_integer("requests", 100_000, "Approximate number of requests to send.", 10, None, OPTIONS)
flags.DEFINE_integer("connections", 32, "Concurrent connections, with one request in flight each.", 1, None, OPTIONS)
flags.DEFINE_bool("new_words", False, "End each turn with a random word, so that every cache keeps filling.", OPTIONS)
define_data_flags(OPTIONS)

_DIALOGUES_PER_BATCH = 100


class TimedResponse(NamedTuple):
    body: bytes
    seconds: float


@contextlib.contextmanager
def start_server(model: str) -> Iterator[tuple[str, psutil.Popen]]:
    """Starts `launch.serve` with `model`, and yields its URL and process once it is ready."""
    arguments = [sys.executable, "-m", "launch.serve", f"--model={model}", "--port=0"]
    with psutil.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            if not (ready_line := server.stdout.readline()):
                raise InputError(f"launch.serve failed:\n{server.stderr.read()}")
            yield ready_line.split()[-1], server
        finally:
            server.terminate()


def send_updates(
    url: str, dialogues: Sequence[Sequence[Turn]], connection_count: int = 32
) -> list[list[TimedResponse]]:
    """Sends each turn to `/v1/update`, with the response to the previous turn as `previous`."""
    responses: list[list[TimedResponse]] = [[] for _ in dialogues]
    pending = zip(dialogues, responses, strict=True)

    async def run_connection() -> None:
        async with aiohttp.ClientSession(url, raise_for_status=True) as session:
            for turns, dialogue_responses in pending:
                for turn in turns:
                    previous = msgspec.Raw(dialogue_responses[-1].body) if dialogue_responses else None
                    dialogue_responses.append(
                        await _post_json(session, "/v1/update", _serialize_turn(turn) | {"previous": previous})
                    )

    async def run_connections() -> None:
        await asyncio.gather(*(run_connection() for _ in range(connection_count)))

    uvloop.run(run_connections())
    return responses


def send_batches(url: str, dialogues: Sequence[Sequence[Turn]]) -> None:
    """Sends `dialogues` to `/v1/track`, `_DIALOGUES_PER_BATCH` per request, on one connection."""

    async def run_connection() -> None:
        async with aiohttp.ClientSession(url, raise_for_status=True) as session:
            for start in range(0, len(dialogues), _DIALOGUES_PER_BATCH):
                batch = [
                    {"turns": list(map(_serialize_turn, turns))}
                    for turns in dialogues[start : start + _DIALOGUES_PER_BATCH]
                ]
                await _post_json(session, "/v1/track", {"dialogues": batch})

    uvloop.run(run_connection())


def append_random_words(dialogues: Iterable[Sequence[Turn]]) -> Iterator[list[Turn]]:
    """Yields `dialogues` with a word of eight random letters appended to each user utterance."""
    rng = random.Random(0)
    for turns in dialogues:
        words = ("".join(rng.choices(string.ascii_lowercase, k=8)) for _ in turns)
        yield [msgspec.structs.replace(turn, user=f"{turn.user} {next(words)}") for turn in turns]


def count_mismatches(dialogues: Iterable[Sequence[Turn]], responses: Iterable[Sequence[TimedResponse]]) -> int:
    """Returns how many of `responses` differ, in any byte, from those of a tracker in this process."""
    cache_all_compilations()
    tracker, count = gsat_jax.Tracker.load(OPTIONS.model), 0
    for turns, dialogue_responses in zip(dialogues, responses, strict=True):
        _, *states = itertools.accumulate(turns, tracker.step, initial=tracker.start())
        count += sum(
            state.to_json().encode() != response.body
            for state, response in zip(states, dialogue_responses, strict=True)
        )
    return count


def _serialize_turn(turn: Turn) -> dict[str, object]:
    return {"user": turn.user, **msgspec.to_builtins(turn)}


async def _post_json(session: aiohttp.ClientSession, route: str, body: object) -> TimedResponse:
    start_time = time.perf_counter()
    async with session.post(route, data=msgspec.json.encode(body)) as response:
        return TimedResponse(await response.read(), time.perf_counter() - start_time)


def main() -> None:
    corpus = load_corpus(OPTIONS)
    split = [dialogue.turns for dialogue in corpus.split(OPTIONS.split)]
    repeated = append_random_words(itertools.cycle(split)) if OPTIONS.new_words else itertools.cycle(split)
    dialogues_per_tenth = max(round(OPTIONS.requests / 10 / statistics.fmean(map(len, split))), 1)
    dialogues = list(itertools.islice(repeated, 10 * dialogues_per_tenth))
    responses, memory_mib = [], []
    with start_server(OPTIONS.model) as (url, server):
        start_time, cpu_seconds_before = time.perf_counter(), sum(server.cpu_times()[:2])
        for start in range(0, len(dialogues), dialogues_per_tenth):
            responses += send_updates(url, dialogues[start : start + dialogues_per_tenth], OPTIONS.connections)
            memory_mib.append(round(server.memory_info().rss / 2**20, 1))
        seconds, cpu_seconds = time.perf_counter() - start_time, sum(server.cpu_times()[:2]) - cpu_seconds_before
    latencies = [response.seconds for dialogue_responses in responses for response in dialogue_responses]
    percentiles = statistics.quantiles(latencies, n=100)
    metrics = {
        "data": corpus.name,
        "requests": len(latencies),
        "connections": OPTIONS.connections,
        "turns_per_second": round(len(latencies) / seconds),
        **{f"p{q}_ms": round(1e3 * percentiles[q - 1], 2) for q in (50, 99)},
        "server_processor_ms_a_request": round(1e3 * cpu_seconds / len(latencies), 3),
        "answers_unlike_update": count_mismatches(dialogues, responses),
        "server_mib": memory_mib,
    }
    print(json.dumps(metrics))


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
