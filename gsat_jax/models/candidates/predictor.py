"""Inference: runs the stages of a turn, one at a time or in batches."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from gsat_jax.dialogue import Turn
from gsat_jax.kernels.dispatch import select_compiler_options, use_full_precision
from gsat_jax.models.base import Attention, Params, Program
from gsat_jax.models.candidates.candidate_generation import CandidateGenerator, ParsedTurn
from gsat_jax.models.candidates.features import Featurizer, PackedInputs
from gsat_jax.models.candidates.network import Network, NetworkOutput, SchemaEmbeddings
from gsat_jax.models.candidates.schema_index import Frame, SchemaIndex, SchemaTables
from gsat_jax.models.candidates.shapes import ShapeBuckets, select_shape
from gsat_jax.models.candidates.state_update import FramePrediction, StateUpdater, compute_frame_prediction
from gsat_jax.runtime.compilation import FAST_COMPILE_OPTIONS, SINGLE_THREAD_OPTIONS, jit_with_constants
from gsat_jax.runtime.devices import shard_across_devices
from gsat_jax.runtime.padding import AnyArray, stack_examples
from gsat_jax.state import MIN_CHANGE_SCORE, State

_TOKENS_PER_BATCH = 640
_TOKENS_PER_GROUP = 2**15  # bounds the featurized turns that `track` keeps in memory
_MIN_BATCHED_DIALOGUES, _MIN_BATCH_SIZE = 256, 3  # below these, compiling costs more than batching saves
_SINGLE_FRAME_OPTIONS = SINGLE_THREAD_OPTIONS | FAST_COMPILE_OPTIONS  # these small kernels run no slower


class ServingWeights(NamedTuple):
    """The turn-independent inputs of the network."""

    params: Params
    tables: SchemaTables
    embeddings: SchemaEmbeddings
    temperature: Float[AnyArray, ""]


def build_serving_weights(network: Network, params: Params, tables: SchemaTables, temperature: float) -> ServingWeights:
    """Embeds the schema once, and transfers all turn-independent inputs to the device."""
    return jax.device_put(
        ServingWeights(params, tables, _embed_schema(network, params, tables), np.float32(temperature))
    )


class _FeaturizedTurn(NamedTuple):
    """A parsed turn, with the network inputs for each of its frames."""

    before: State
    turn: Turn
    parsed_turn: ParsedTurn
    frames: list[Frame]
    inputs: list[PackedInputs]


class CandidatePredictor:
    """Implements `gsat_jax.models.base.Predictor`.

    `step` runs programs that have the small weights compiled in, which makes them a fifth faster. `track` passes all
    weights as arguments, so that training can evaluate each epoch without recompiling.
    """

    def __init__(
        self,
        schema_index: SchemaIndex,
        generator: CandidateGenerator,
        shapes: ShapeBuckets,
        featurizer: Featurizer,
        network: Network,
        weights: ServingWeights,
    ) -> None:
        self._schema_index = schema_index
        self._generator = generator
        self._shapes = shapes
        self._min_change_score = MIN_CHANGE_SCORE if network.has_option_sources else 0.0
        self._featurizer = featurizer
        self._network, self._weights, inference_network = network, weights, network.clone(skip_padding=True)
        is_single_threaded = network.encoder.is_single_threaded
        options = select_compiler_options(_SINGLE_FRAME_OPTIONS) if is_single_threaded else None
        self._step_one = jit_with_constants(functools.partial(_predict_frame, inference_network), weights, options)
        predict_frame = _predict_frame_single_threaded if is_single_threaded else _predict_frame_multithreaded
        self._track_one = functools.partial(predict_frame, inference_network, weights)
        self._track_batch = shard_across_devices(_predict_batch, weights, network)

    def step(self, state: State, turn: Turn) -> State:
        featurized = self._featurize_turn(state, turn)
        return self._decode_state(featurized, map(self.predict_frame, featurized.inputs))

    def track(self, dialogues: Sequence[Sequence[Turn]]) -> list[list[State]]:
        """Returns each dialogue's states. A turn needs the previous state, so `dialogues` advance in lockstep."""
        tracked = [[State()] for _ in dialogues]
        for turns in itertools.zip_longest(*dialogues):
            unfinished = [(states, turn) for states, turn in zip(tracked, turns, strict=True) if turn is not None]
            featurized_turns = (self._featurize_turn(states[-1], turn, in_batch=True) for states, turn in unfinished)
            after = self._predict_states(featurized_turns, may_batch=len(dialogues) >= _MIN_BATCHED_DIALOGUES)
            for (states, _), state in zip(unfinished, after, strict=True):
                states.append(state)
        return [states[1:] for states in tracked]

    def warm_up(self) -> None:
        for shape in self._shapes.all:
            self.predict_frame(self._featurizer.build_empty_inputs(shape))

    def attention(self, state: State, turn: Turn) -> Attention:
        featurized, weights = self._featurize_turn(state, turn), dict[str, tuple[float, ...]]()
        turn_text = featurized.parsed_turn.turn_text
        for frame, inputs in zip(featurized.frames, featurized.inputs, strict=True):
            token_weights = np.asarray(_compute_attention(self._network, self._weights, inputs))
            rows = token_weights[:, turn_text.user_start : turn_text.length].tolist()
            weights |= {
                slot: tuple(rows[index])
                for slot, index in frame.slots.items()
                if slot in self._schema_index.schema.slots
            }
        return Attention(tuple(turn_text.user.cased_words), weights)

    def get_programs(self, state: State, turn: Turn) -> dict[str, Program]:
        def build_calls() -> list[tuple]:
            return [(*self._step_one.args, inputs) for inputs in self._featurize_turn(state, turn).inputs]

        return {"update": Program("one turn", self._step_one.func, build_calls)}

    def list_candidates(self, state: State, turn: Turn) -> dict[str, set[str]]:
        """Returns the values that `step` chooses among, for measuring candidate recall."""
        featurized = self._featurize_turn(state, turn)
        updater = StateUpdater(state, turn, featurized.parsed_turn, self._schema_index)
        return updater.list_candidate_values(
            zip(featurized.frames, map(self.predict_frame, featurized.inputs), strict=True)
        )

    def predict_frame(self, inputs: PackedInputs) -> FramePrediction:
        """Runs the network on one frame, and copies the prediction to the host."""
        return _copy_to_host(self._step_one(inputs))

    def _featurize_turn(self, state: State, turn: Turn, *, in_batch: bool = False) -> _FeaturizedTurn:
        parsed_turn, frames = self._generator.parse_turn(state, turn), self._schema_index.get_frames(turn)
        shapes = self._shapes.batched if in_batch else self._shapes.all
        inputs = [
            self._featurizer.featurize(state, parsed_turn, frame, select_shape(shapes, parsed_turn, frame))
            for frame in frames
        ]
        return _FeaturizedTurn(state, turn, parsed_turn, frames, inputs)

    def _decode_state(self, featurized: _FeaturizedTurn, predictions: Iterator[FramePrediction]) -> State:
        """Returns the next state, consuming one of `predictions` for each frame of `featurized`."""
        updater = StateUpdater(
            featurized.before, featurized.turn, featurized.parsed_turn, self._schema_index, self._min_change_score
        )
        return updater.update_state(zip(featurized.frames, predictions, strict=False))

    def _predict_states(self, featurized_turns: Iterator[_FeaturizedTurn], *, may_batch: bool) -> Iterator[State]:
        """Yields the state after each of `featurized_turns`. Frames outside a full batch run individually."""
        while group := list(_take_turns(featurized_turns, _TOKENS_PER_GROUP)):
            frames = [inputs for featurized in group for inputs in featurized.inputs]
            batched = self._predict_full_batches(frames) if may_batch else {}
            predictions = (
                batched.get(index) or _copy_to_host(self._track_one(inputs)) for index, inputs in enumerate(frames)
            )
            yield from (self._decode_state(featurized, predictions) for featurized in group)

    def _predict_full_batches(self, frames: list[PackedInputs]) -> dict[int, FramePrediction]:
        """Returns predictions, by index in `frames`, for as many frames of each shape as fill whole batches."""
        by_shape, predictions = defaultdict(list), dict[int, FramePrediction]()
        for index, inputs in enumerate(frames):
            by_shape[inputs.layout].append(index)
        for layout, indices in by_shape.items():
            if (size := _TOKENS_PER_BATCH // layout.tokens[0]) < _MIN_BATCH_SIZE:
                continue
            for end in range(size, len(indices) + 1, size):
                batch = indices[end - size : end]
                prediction = _copy_to_host(self._track_batch(stack_examples([frames[index] for index in batch], size)))
                predictions.update(zip(batch, map(FramePrediction, *prediction), strict=True))
        return predictions


def _take_turns(featurized_turns: Iterator[_FeaturizedTurn], token_count: int) -> Iterator[_FeaturizedTurn]:
    """Yields the next of `featurized_turns`, until their padded tokens reach `token_count`."""
    while token_count > 0 and (featurized := next(featurized_turns, None)):
        token_count -= sum(inputs.layout.tokens[0] for inputs in featurized.inputs)
        yield featurized


def _copy_to_host(prediction: FramePrediction) -> FramePrediction:
    return FramePrediction(*map(np.asarray, prediction))


@functools.partial(jax.jit, static_argnums=0)
@use_full_precision()
def _embed_schema(network: Network, params: Params, tables: SchemaTables) -> Any:
    return network.apply({"params": params}, tables, method="embed_schema")


@use_full_precision()
def _apply_network(network: Network, weights: ServingWeights, inputs: PackedInputs) -> NetworkOutput:
    apply: Callable[..., Any] = network.apply
    return apply({"params": weights.params}, inputs, weights.tables, weights.embeddings)


def _predict_frame(network: Network, weights: ServingWeights, inputs: PackedInputs) -> FramePrediction:
    return compute_frame_prediction(_apply_network(network, weights, inputs), weights.temperature)


_predict_frame_single_threaded = jax.jit(_predict_frame, static_argnums=0, compiler_options=_SINGLE_FRAME_OPTIONS)
_predict_frame_multithreaded = jax.jit(_predict_frame, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def _predict_batch(network: Network, weights: ServingWeights, batch: PackedInputs) -> FramePrediction:
    return jax.vmap(functools.partial(_predict_frame, network, weights))(batch)


@functools.partial(jax.jit, static_argnums=0)
def _compute_attention(network: Network, weights: ServingWeights, inputs: PackedInputs) -> Float[Array, "slot token"]:
    return _apply_network(network, weights, inputs).attention
