"""The serving API, the same for every kind of tracker."""

import functools
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import msgspec
from etils import epath

from gsat_jax.canonicalization import ValueCanonicalizer
from gsat_jax.dialogue import MAX_CHARACTERS, Act, Hypothesis, Turn, format_local_time
from gsat_jax.errors import (
    InputError,
    check_encodable,
    convert_read_errors,
    format_suggestion,
    prefix_errors,
)
from gsat_jax.io.records import convert_to_type
from gsat_jax.models.base import Attention, Predictor
from gsat_jax.models.pretrained import BASE_NAME, is_base_model, load_named_model, resolve_model_directory
from gsat_jax.models.registry import BASELINES
from gsat_jax.runtime.compilation import enable_compilation_cache
from gsat_jax.runtime.devices import is_backend_inherited
from gsat_jax.runtime.distributed import (
    map_across_processes,
)
from gsat_jax.schema import Schema, SchemaSource
from gsat_jax.state import State

_MIN_DIALOGUES_PER_CHUNK, _MIN_TURNS_PER_CHUNK = 512, 8192  # `track` reads ahead until it has both
_MAX_AGE = 2**31
_UNPICKLED_CACHE_SIZE = 16  # distinct trackers that a process keeps loaded between tasks
_FORK_ERROR = (
    "this process was forked after JAX's backend was initialised, so JAX would deadlock in it. Start workers with "
    'multiprocessing.get_context("spawn"), or fork before any Tracker.load or JAX computation and load in each worker '
    '(gunicorn: omit --preload; "forkserver": move Tracker.load under `if __name__ == "__main__":`).'
)


class _Source(NamedTuple):
    """The pickled form of a loaded tracker.

    Attributes:
        model: The name of a baseline or of the base model, or the absolute path of a model directory.
        digest: Identifies the directory's contents at the time of loading. It is empty for a baseline.
        schema_json: The `schema` argument of `Tracker.load`, if there was one.
    """

    model: str
    digest: str
    schema_json: bytes | None


class Tracker:
    """Tracks conversations. It is stateless, so one tracker serves any number of dialogues and threads.

    Attributes:
        schema: What it tracks. Only a baseline that was loaded without a schema has None.
    """

    def __init__(self, predictor: Predictor, schema: Schema | None) -> None:
        self._unguarded_predictor = predictor
        self._source: _Source | None = None
        self.schema = schema
        self._slots = dict.fromkeys(schema.slots if schema else ()).keys()
        self._canonicalizer = ValueCanonicalizer(schema) if schema else None
        self._domains = dict.fromkeys(schema.domains if schema else ())

    @classmethod
    def load(cls, model: epath.PathLike, schema: SchemaSource | None = None) -> "Tracker":
        """Loads a model directory, the base model "base", or the baseline "rule" or "focus".

        "base" tracks any English `schema`. For a model directory, `schema` replaces the model's: it may add and remove
        values, and new slots need weights that slots share.
        """
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"load takes the path of a model directory, not a {type(model).__name__}.")
        schema_override = None if schema is None else Schema.load(schema)
        schema_json = None if schema_override is None else msgspec.json.encode(schema_override)
        if model in BASELINES:
            tracker = cls(BASELINES[str(model)](schema_override), schema_override)
            tracker._source = _Source(str(model), "", schema_json)
            return tracker
        if is_backend_inherited():
            raise RuntimeError(_FORK_ERROR)
        if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
            # Handing a turn to another thread costs as much as tracking it. JAX reads this once, as it starts.
            jax.config.update("jax_cpu_enable_async_dispatch", False)
        enable_compilation_cache()
        digest = _compute_digest(model)  # before loading, so that a concurrent replacement causes a mismatch later
        trained = load_named_model(model, schema_override)
        tracker = cls(trained.model.build_predictor(trained.params, trained.temperature), trained.model.schema)
        name = BASE_NAME if is_base_model(model) else os.fspath(epath.Path(model).resolve())
        tracker._source = _Source(name, digest, schema_json)
        return tracker

    @property
    def _predictor(self) -> Predictor:
        """The predictor, for every entry point. Raises `RuntimeError` if it needs JAX and JAX would deadlock."""
        if is_backend_inherited() and type(self._unguarded_predictor) not in BASELINES.values():
            raise RuntimeError(_FORK_ERROR)
        return self._unguarded_predictor

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only `_source` if the tracker came from `load`, so that no task carries the weights."""
        if self._source is None:
            return type(self), (self._unguarded_predictor, self.schema)
        return object.__new__, (type(self),), {"_source": self._source}

    if not TYPE_CHECKING:  # type checkers would otherwise accept any attribute name

        def __getattr__(self, name: str) -> Any:
            """Loads an unpickled tracker on first use. An error during unpickling would make `Pool.map` hang."""
            if not name.startswith("__") and vars(self).keys() == {"_source"}:
                vars(self).update(vars(_load_source(self._source)))
            return object.__getattribute__(self, name)

    def __copy__(self) -> Self:
        return self  # a tracker is immutable

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def start(self) -> State:
        """Returns the state before the first turn."""
        return State()

    def update(
        self,
        state: State,
        user: str | None = None,
        *,
        system: str | None = None,
        system_acts: Sequence[Act] | None = None,
        asr: Sequence[Hypothesis] | None = None,
        user_acts: Sequence[Act] | None = None,
        candidates: Mapping[str, Sequence[str]] | None = None,
        domains: Sequence[str] | None = None,
        now: str | datetime | None = None,
    ) -> State:
        """Returns the state after one turn. The arguments are `Turn`'s fields; acts and hypotheses may be dicts."""
        if user is None and asr is None:
            raise InputError("a turn needs the user's words: give user or asr.")
        fields = {
            "user": "" if user is None else user,
            "system": "" if system is None else system,
            "system_acts": () if system_acts is None else system_acts,
            "asr": () if asr is None else asr,
            "user_acts": () if user_acts is None else user_acts,
            "candidates": {} if candidates is None else candidates,
            "domains": domains,
            "now": format_local_time(now) if isinstance(now, datetime) else now,
        }
        return self.step(state, convert_to_type(fields, Turn))

    def step(self, state: State, turn: Turn) -> State:
        """Returns the state after `turn`, as `update` does."""
        return self._predictor.step(self._validate_state(state, self._validate_turn(turn)), turn)

    def attention(self, state: State, turn: Turn) -> Attention:
        """Returns the words that `step` reads, and each active slot's weight on each of them."""
        return self._predictor.attention(self._validate_state(state, self._validate_turn(turn)), turn)

    def warm_up(self) -> None:
        """Compiles all that `update` can need, so that no later turn, of any length, waits for a compilation."""
        self._predictor.warm_up()

    def track(self, dialogues: Iterable[Sequence[Turn]]) -> Iterator[list[State]]:
        """Yields each dialogue's states after each turn: the results of `update`, batched and in bounded memory."""
        if not isinstance(dialogues, Iterable):
            raise InputError(f"track takes a list of dialogues, not a {type(dialogues).__name__}.")
        chunk: list[list[Turn]] = []
        turn_count = 0
        for dialogue in map(self._validate_dialogue, dialogues):
            chunk.append(dialogue)
            turn_count += len(dialogue) or 1
            if len(chunk) >= _MIN_DIALOGUES_PER_CHUNK and turn_count >= _MIN_TURNS_PER_CHUNK:
                yield from self._predictor.track(chunk)
                chunk, turn_count = [], 0
        if chunk:
            yield from self._predictor.track(chunk)

    def _validate_dialogue(self, turns: Sequence[Turn]) -> list[Turn]:
        if not isinstance(turns, Iterable):
            raise InputError(f"track takes dialogues that are lists of Turn, not a {type(turns).__name__}.")
        return [self._validate_turn(turn) for turn in turns]

    def _validate_turn(self, turn: Turn) -> Turn:
        if not isinstance(turn, Turn):
            raise InputError(f"a turn must be a Turn, and dialogues lists of Turn; got a {type(turn).__name__}.")
        if turn.candidates:
            self._validate_slot_names("candidates", turn.candidates)
        for domain in turn.domains or ():
            if self._domains and domain not in self._domains:
                raise InputError(f'the schema has no domain "{domain}". {format_suggestion(domain, self._domains)}')
        if self._canonicalizer:
            self._canonicalizer.validate_now(turn)
        return turn

    def _validate_state(self, state: State, turn: Turn) -> State:
        """Returns `state` with only values that the schema allows. A model ignores offers and ages of unknown slots."""
        if not isinstance(state, State):
            raise InputError(f"update takes a State first, as start() gives, not a {type(state).__name__}.")
        self._validate_slot_names("the state", state.values)
        self._validate_slot_names("the state", state.scores)
        if state.ages and not 0 <= min(state.ages.values()) <= max(state.ages.values()) < _MAX_AGE:
            raise InputError(f"the state's ages must be numbers of turns, from 0 to {_MAX_AGE - 1:,}.")
        values = ["", *state.offers.values(), *itertools.chain(*state.scores.values())]
        for value in state.values.values():
            values += (value,) if isinstance(value, str) else value
        if max(map(len, values)) > MAX_CHARACTERS:
            raise InputError(f"the state has a value that is over the limit of {MAX_CHARACTERS:,} characters.")
        if not (text := "".join(values)).isascii():
            check_encodable("the state", text)
        return self._canonicalizer.restrict_state(state, turn) if self._canonicalizer else state

    def _validate_slot_names(self, field: str, by_slot: Mapping[str, object]) -> None:
        if self._slots and not by_slot.keys() <= self._slots:
            slot = next(slot for slot in by_slot if slot not in self._slots)
            raise InputError(
                f'{field} has the slot "{slot}", which is not in the schema. {format_suggestion(slot, self._slots)}'
            )


@functools.lru_cache(maxsize=_UNPICKLED_CACHE_SIZE)
def _load_source(source: _Source) -> Tracker:
    """Loads and caches the tracker that `source` identifies, so that a worker loads and compiles it once."""
    schema = None if source.schema_json is None else msgspec.json.decode(source.schema_json, type=Schema)
    _verify_digest(source)
    tracker = Tracker.load(source.model, schema)
    _verify_digest(source)  # the directory may have been replaced during loading
    return tracker


def _verify_digest(source: _Source) -> None:
    if source.model not in BASELINES and _compute_digest(source.model) != source.digest:
        raise InputError(
            f"the model directory {source.model} was replaced or deleted after this pickled Tracker was loaded from "
            "it, or is not visible to this process. Restore it, or call Tracker.load again to use its current model."
        )


def _compute_digest(model: epath.PathLike) -> str:
    """Returns the SHA-256 of `model.json`, which holds the other files' checksums, or "" if there is no such file."""
    path = resolve_model_directory(model) / "model.json"
    with prefix_errors(path), convert_read_errors():
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else ""


class DistributedTracker(Tracker):
    """A tracker whose `track` every process calls with the same dialogues. Each dialogue is tracked by one of them."""

    def track(self, dialogues: Iterable[Sequence[Turn]]) -> Iterator[list[State]]:
        return map_across_processes(super().track, dialogues, list[State])
