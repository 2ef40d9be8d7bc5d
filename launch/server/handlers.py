"""Request handlers that map a JSON request body to a JSON response body, independently of HTTP."""

import codecs
from collections.abc import Generator
from typing import Any

import msgspec

from data_pipeline.dialogue_json import parse_dialogue, parse_turn
from data_pipeline.name_lookup import SchemaLookup
from data_pipeline.predictions import encode_prediction
from gsat_jax.errors import InputError, prefix_errors
from gsat_jax.io.records import Record, convert_to_type, parse_json
from gsat_jax.state import State
from gsat_jax.tracker import Tracker

MAX_BATCH_SIZE = 10_000
"""The maximum number of turns in one batch, and the maximum number of dialogues."""

Job = Generator[None, None, bytes]
"""A computation that returns a response body. It can be suspended or cancelled wherever it yields."""

_INTEGER_DECODER = msgspec.json.Decoder(
    float_hook=lambda text: int(number) if (number := float(text)).is_integer() else number
)


class _Batch(Record, frozen=True):
    dialogues: list[Any]


class RequestHandlers:
    """Parses requests with the data file parser. Invalid input raises `InputError`."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._lookup = SchemaLookup(tracker.schema)

    def update_state(self, body: bytes) -> bytes:
        """Returns the serialized state after the turn in `body`."""
        fields = _parse_object(body, example='{"user": "cheap thai food"}')
        if "state" in fields:
            raise InputError('"state" is a label. Send the last response as "previous".')
        previous = fields.pop("previous", None)
        state = self._tracker.start() if previous is None else _parse_state(previous)
        return self._tracker.step(state, parse_turn(fields, self._lookup)).to_json().encode()

    def track_batch(self, body: bytes) -> Job:
        """Tracks the dialogues in `body` with `Tracker.step`, the only path that `Tracker.warm_up` compiles."""
        batch = convert_to_type(_parse_object(body, example='{"dialogues": [{"turns": [{"user": "thai"}]}]}'), _Batch)
        _validate_batch_size(len(batch.dialogues), "dialogues")
        _validate_batch_size(sum(map(_count_turns, batch.dialogues)), "turns")
        dialogues = []
        for index, data in enumerate(batch.dialogues):
            location, default_id = f"dialogues[{index}]", str(index + 1)
            dialogues.append(
                parse_dialogue(data, self._lookup, labelled=False, location=location, default_id=default_id)
            )
            yield
        encoded_dialogues = []  # encoded separately, because the encoder holds the GIL for a whole call
        for index, dialogue in enumerate(dialogues):
            states = [self._tracker.start()]
            for turn_number, turn in enumerate(dialogue.turns, 1):
                with prefix_errors(f"dialogues[{index}], turn {turn_number}"):
                    states.append(self._tracker.step(states[-1], turn))
                yield
            encoded_dialogues.append(msgspec.Raw(encode_prediction(dialogue.id, states[1:])))
        return msgspec.json.encode({"dialogues": encoded_dialogues})


def _parse_object(body: bytes, example: str) -> dict[str, Any]:
    with prefix_errors("the body is not JSON"):
        data = parse_json(body.removeprefix(codecs.BOM_UTF8))
    if not isinstance(data, dict):
        raise InputError(f"the body must be a JSON object, such as {example}.")
    return data


def _parse_state(previous: Any) -> State:
    """Applies JSON Schema's typing, in which 2.0 is an integer and `true` is not."""
    if isinstance(previous, dict) and isinstance(previous.get("format"), bool):
        raise InputError('saved state: "format" must be a number, not a boolean.')
    return State.from_json(_INTEGER_DECODER.decode(msgspec.json.encode(previous)))


def _count_turns(dialogue: Any) -> int:
    """Returns the turn count of an unvalidated `dialogue`, or 0 if it is malformed."""
    return len(turns) if isinstance(dialogue, dict) and isinstance(turns := dialogue.get("turns"), list) else 0


def _validate_batch_size(count: int, unit: str) -> None:
    if count > MAX_BATCH_SIZE:
        raise InputError(f"the batch has {count:,} {unit}; the limit is {MAX_BATCH_SIZE:,}. Send it in parts.")
