"""G-SAT's `Predictor`: it tokenizes a turn, runs the serving programs, and applies the probabilities to the state."""

import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jaxtyping import Float

from gsat_jax.dialogue import Turn
from gsat_jax.models.base import Attention, Params, Program
from gsat_jax.models.gsat.features import (
    END,
    PADDED_LENGTHS,
    START,
    VECTOR_COLUMN,
    Featurizer,
    Token,
    TokenizedTurn,
    get_padded_length,
    get_token_word,
)
from gsat_jax.models.gsat.output_layout import CLEAR, KEEP, REFUSE, REQUESTS, UNLISTED, OutputLayout
from gsat_jax.models.gsat.serving import MAX_KERNEL_TOKENS, ServingPrograms, get_unsupported_reason, is_kernel_selected
from gsat_jax.models.gsat.token_cache import (
    TOKENS_PER_BATCH,
    BulkCall,
    TokenCache,
    allocate_aligned,
    build_bulk_calls,
    restore_turn_order,
)
from gsat_jax.runtime.compilation import jit_with_constants
from gsat_jax.runtime.devices import shard_across_devices
from gsat_jax.state import MIN_CHANGE_SCORE, Change, State
from gsat_jax.text.normalization import DONTCARE
from gsat_jax.text.tokenization import get_word_pattern, tokenize

_MIN_SCORE = 0.01  # a state omits lower scores
_BUFFERED_LENGTHS = PADDED_LENGTHS[:2]
_THREAD_COUNT = 2
_TURNS_PER_CHUNK = 400
_MIN_ATTRIBUTION_RATIO = 0.5  # of a word of an unlisted value, relative to its highest word


class GsatPredictor:
    """A `Predictor`. The probabilities of an n-best list are the mean over its hypotheses, weighted by score."""

    def __init__(self, serving: ServingPrograms, featurizer: Featurizer, params: Params, temperature: float) -> None:
        self._xla_serving, self._params = serving, params
        if is_kernel_selected(serving.network):
            serving = serving.fused
        self._featurizer, self._tokenize_turn, self._layout = featurizer, featurizer.tokenize_turn, serving.layout
        self._row_indices = {slot: index for index, slot in enumerate(serving.layout.slots)}
        self._runner = NetworkRunner(serving, featurizer, params, temperature)
        dontcare_penalty = serving.network.config.reluctance / temperature
        self._updater = StateUpdater(
            serving.layout, dontcare_penalty, self._extract_unlisted_text, featurizer.find_refusable_values
        )

    def step(self, state: State, turn: Turn) -> State:
        tokenize_turn, predict_turn = self._featurizer.tokenize_with_mentions, self._runner.predict_turn
        if turn.asr:
            hypotheses = [tokenize_turn(turn, text) for text, _ in turn.get_weighted_hypotheses()]
            by_hypothesis = [predict_turn(hypothesis.tokens) for hypothesis in hypotheses]
            tokenized, probabilities = hypotheses[0], _average_hypotheses([turn], np.array(by_hypothesis))[0]
        else:
            tokenized = tokenize_turn(turn, turn.user)
            probabilities = predict_turn(tokenized.tokens)
        output_indices = self._updater.get_indices_above_threshold(probabilities)
        return self._updater.update_state(state, turn, tokenized, probabilities, output_indices)

    def track(self, dialogues: Sequence[Sequence[Turn]]) -> list[list[State]]:
        """Tracks chunks of `dialogues` in two threads, so that one runs Python while the other's programs run."""
        track_chunk, turn_count = functools.partial(self._track_chunk, threading.Lock()), sum(map(len, dialogues))
        if turn_count <= _TURNS_PER_CHUNK // _THREAD_COUNT:
            return track_chunk(dialogues)
        chunk_count = _THREAD_COUNT * math.ceil(turn_count / (_THREAD_COUNT * _TURNS_PER_CHUNK))
        chunk_size = math.ceil(len(dialogues) / chunk_count)
        chunks = [dialogues[start : start + chunk_size] for start in range(0, len(dialogues), chunk_size)]
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            return list(itertools.chain.from_iterable(pool.map(track_chunk, chunks)))

    def warm_up(self) -> None:
        self.step(State(), Turn())
        self._runner.compile_all_lengths(
            with_attribution=any(name and name[1] == UNLISTED for name in self._layout.names)
        )

    def attention(self, state: State, turn: Turn) -> Attention:
        """Returns the weights on the most likely hypothesis, without the start and end tokens."""
        tokens = self._tokenize_turn(turn, turn.get_weighted_hypotheses()[0][0])
        indices = [index for index, token in enumerate(tokens) if get_token_word(token) not in (START, END)]
        by_slot = zip(self._layout.slots, self._runner.attribute_turn(tokens)[:, indices].tolist(), strict=True)
        weights = {slot: tuple(row) for slot, row in by_slot if slot != REQUESTS and turn.is_slot_active(slot)}
        return Attention(tuple(get_token_word(tokens[index]) for index in indices), weights)

    def get_programs(self, state: State, turn: Turn) -> dict[str, Program]:
        runner, xla_serving, params = self._runner, self._xla_serving, self._params

        def build_update_arguments() -> list[tuple]:
            hypotheses = (self._tokenize_turn(turn, text) for text, _ in turn.get_weighted_hypotheses())
            return [(*runner.predict_rows.args, runner.get_padded_rows(tokens).copy()) for tokens in hypotheses]

        def build_track_arguments() -> list[tuple]:
            turns = [self._tokenize_turn(turn, turn.get_weighted_hypotheses()[0][0]) for _ in range(50)]
            return [(runner.weights, call.table, call.row_indices) for call in runner.build_calls(turns)[:1]]

        length = len(build_update_arguments()[0][-1])
        programs = {
            "update": Program("one turn", runner.predict_rows.func, build_update_arguments),
            "track": Program("the first call for 50 such turns", runner.serving.predict_blocks, build_track_arguments),
            "decoder_xla": xla_serving.build_decoder_program("the decoder alone", params, length),
        }
        if length <= MAX_KERNEL_TOKENS and not get_unsupported_reason(xla_serving.network):
            programs["decoder_fused"] = xla_serving.fused.build_decoder_program("the same, fused", params, length)
        return programs

    def _track_chunk(self, python_lock: threading.Lock, dialogues: Sequence[Sequence[Turn]]) -> list[list[State]]:
        """Batches turns by length across `dialogues`, since the network does not read the state."""
        turns, tokenize_turn = list(itertools.chain.from_iterable(dialogues)), self._featurizer.tokenize_with_mentions
        with python_lock:
            best_hypotheses, inputs = [], []
            for turn in turns:
                hypotheses = turn.get_weighted_hypotheses()
                best_hypotheses.append(tokenized := tokenize_turn(turn, hypotheses[0][0]))
                inputs.append(tokenized.tokens)
                for text, _ in hypotheses[1:]:
                    inputs.append(self._tokenize_turn(turn, text))
            calls = self._runner.build_calls(inputs)
        outputs = list(map(self._runner.run_call, calls))
        with python_lock:
            probabilities = _average_hypotheses(turns, restore_turn_order(calls, outputs, len(self._layout.names)))
            predictions = zip(
                best_hypotheses, probabilities, self._updater.get_indices_by_turn(probabilities), strict=True
            )
            update_state, states = self._updater.update_state, []
            for dialogue in dialogues:
                state = State()
                states.append([state := update_state(state, turn, *next(predictions)) for turn in dialogue])
            return states

    def _extract_unlisted_text(self, slot: str, turn: Turn, tokenized: TokenizedTurn) -> str:
        """Returns the run of user words with the highest attribution for `slot`, as typed. Unknown words come first."""
        text, user_tokens = turn.get_weighted_hypotheses()[0][0], tokenized.tokens[tokenized.user_start : -1]
        indices = [index for index, token in enumerate(user_tokens) if self._featurizer.is_unknown_word(token)]
        indices = indices or [index for index, word in enumerate(tokenized.words) if word[0].isalnum()]
        if not indices:
            return text.strip()
        start = last = indices[0]
        if len(indices) > 1:
            weights = self._runner.attribute_turn(tokenized.tokens)[self._row_indices[slot], tokenized.user_start :]
            start = last = indices[weights[indices].argmax()]
            selected = {index for index in indices if weights[index] >= _MIN_ATTRIBUTION_RATIO * weights[start]}
            while start - 1 in selected:
                start -= 1
            while last + 1 in selected:
                last += 1
        span = _get_character_range(text, len(tokenized.words), start, last + 1)
        return text[slice(*span)] if span else " ".join(tokenized.words[start : last + 1])


class NetworkRunner:
    """Runs `serving` with `params` on lists of tokens, in a few padded shapes, and caches each token's projection."""

    def __init__(self, serving: ServingPrograms, featurizer: Featurizer, params: Params, temperature: float) -> None:
        self.serving, self._featurizer = serving, featurizer
        self._token_weights, self.weights = serving.prepare_weights(params, np.float32(temperature))
        self.token_cache = TokenCache(self._compute_projected_rows, serving.column_count)
        self.predict_rows = jit_with_constants(serving.predict_turn, self.weights, serving.compiler_options)
        self._predict_blocks = shard_across_devices(serving.predict_blocks, self.weights)
        self._buffers = _ThreadBuffers(serving.column_count)

    def predict_turn(self, tokens: list[Token]) -> Float[np.ndarray, " output"]:
        """Returns the probabilities of one turn."""
        return np.asarray(self.predict_rows(self.get_padded_rows(tokens)))

    def attribute_turn(self, tokens: list[Token]) -> Float[np.ndarray, "slot token"]:
        """Returns `Network.compute_attribution` for one turn."""
        return np.asarray(self.serving.attribute_turn(self.weights, self.get_padded_rows(tokens)))

    def get_padded_rows(self, tokens: list[Token]) -> Float[np.ndarray, "token column"]:
        """Returns the argument of `predict_rows`. This thread's next call may overwrite it."""
        length = get_padded_length(tokens)
        return self.token_cache.get_padded_rows(tokens, length, self._buffers.by_length.get(length))

    def build_calls(self, turns: Sequence[Sequence[Token]]) -> list[BulkCall]:
        """Returns the calls that cover `turns`. Their arrays are on the device, so they start without more Python."""
        calls = build_bulk_calls(turns, self.token_cache, len(self.serving.layout.names))
        return [BulkCall(turn_indices, *jax.device_put(arrays)) for turn_indices, *arrays in calls]

    def run_call(self, call: BulkCall) -> Float[np.ndarray, "block turn output"]:
        """Returns the probabilities of the turns in `call`."""
        return np.asarray(self._predict_blocks(call.table, call.row_indices))

    def compile_all_lengths(self, *, with_attribution: bool) -> None:
        """Compiles `predict_rows`, and optionally `attribute_turn`, for each padded length, without running them."""
        for length in PADDED_LENGTHS:
            rows = jax.ShapeDtypeStruct((length, self.token_cache.column_count), np.float32)
            self.predict_rows.func.lower(*self.predict_rows.args, rows).compile()  # type: ignore[attr-defined]
            if with_attribution:
                self.serving.attribute_turn.lower(self.weights, rows).compile()

    def _compute_projected_rows(self, tokens: Sequence[Token]) -> Float[np.ndarray, "token column"]:
        """Returns the feature rows of `tokens`, with each frozen vector replaced by the encoder's projection."""
        rows = np.zeros((TOKENS_PER_BATCH, self._featurizer.column_count), np.float32)
        rows[: len(tokens)] = self._featurizer.compute_token_features(tokens)
        projections = np.asarray(self.serving.project_tokens(self._token_weights, rows))
        return np.hstack([rows[: len(tokens), :VECTOR_COLUMN], projections[: len(tokens)]])


class StateUpdater:
    """Applies a turn's probabilities to the state."""

    def __init__(
        self,
        layout: OutputLayout,
        dontcare_penalty: float,
        extract_unlisted: Callable[[str, Turn, TokenizedTurn], str],
        find_refusable_values: Callable[[Turn, TokenizedTurn], dict[str, set[str]]],
    ) -> None:
        """`dontcare_penalty` lowers dontcare's logit in a set slot. `extract_unlisted` gives `State.unmatched`.

        `REFUSE` counts as `CLEAR` if `find_refusable_values` returns the slot's current value, and else as `KEEP`.
        """
        self._extract_unlisted, self._find_refusable_values = extract_unlisted, find_refusable_values
        self._min_change_score = MIN_CHANGE_SCORE if any(name and name[1] == REFUSE for name in layout.names) else 0.0
        self._dontcare_odds_factor = math.exp(-dontcare_penalty)
        self._names = [name or (REQUESTS, KEEP) for name in layout.names]
        self._keep_indices = {slot: index for index, (slot, value) in enumerate(self._names) if value == KEEP}
        thresholds = [2.0 if value == KEEP else 0.5 if slot == REQUESTS else _MIN_SCORE for slot, value in self._names]
        self._thresholds = np.array(thresholds, np.float32)

    def get_indices_above_threshold(self, probabilities: Float[np.ndarray, " output"]) -> list[int]:
        """Returns the indices of the outputs that are probable enough to change the state."""
        return (probabilities > self._thresholds).nonzero()[0].tolist()

    def get_indices_by_turn(self, probabilities: Float[np.ndarray, "turn output"]) -> list[list[int]]:
        """Returns `get_indices_above_threshold` for each row of `probabilities`."""
        turn_indices, output_indices = np.divmod(np.flatnonzero(probabilities > self._thresholds), len(self._names))
        bounds = np.searchsorted(turn_indices, np.arange(len(probabilities) + 1)).tolist()
        indices = output_indices.tolist()
        return [indices[start:end] for start, end in itertools.pairwise(bounds)]

    def update_state(
        self,
        state: State,
        turn: Turn,
        tokenized: TokenizedTurn,
        probabilities: Float[np.ndarray, " output"],
        output_indices: list[int],
    ) -> State:
        """Returns the next state. A slot keeps its value and scores unless one of `output_indices` outscores `KEEP`.

        It keeps them if `UNLISTED` is best too. A slot that stays unset under `KEEP` has the highest scores so far.
        """
        scores_by_slot: dict[str, dict[str, float]] = {}
        for index in output_indices:
            slot, value = self._names[index]
            if turn.domains is None or turn.is_slot_active(slot or value):
                scores_by_slot.setdefault(slot, {})[value] = probabilities.item(index)
        values, all_scores, requests = state.values, state.scores, tuple(scores_by_slot.pop(REQUESTS, ()))
        changes: tuple[Change, ...] = ()
        unmatched: dict[str, str] = {}
        refusable_values = None
        for slot, scores in scores_by_slot.items():
            previous, keep_score = values.get(slot), probabilities.item(self._keep_indices[slot])
            if DONTCARE in scores and previous not in (None, DONTCARE):
                scores = self._apply_dontcare_penalty(scores | {KEEP: keep_score})
                keep_score = scores.pop(KEEP)
            if refuse_score := scores.pop(REFUSE, 0.0):
                if previous is not None and refusable_values is None:
                    refusable_values = self._find_refusable_values(turn, tokenized)
                if refusable_values and previous in refusable_values.get(slot, ()):
                    scores[CLEAR] = min(scores.get(CLEAR, 0.0) + refuse_score, 1.0)
                elif scores:
                    keep_score += refuse_score
                else:
                    continue
            if len(scores) > 1:
                scores = dict(sorted(scores.items(), key=operator.itemgetter(1), reverse=True))
            best, score = next(iter(scores.items()))
            scores.pop(CLEAR, None)
            scores.pop(UNLISTED, None)
            if score < keep_score or score < self._min_change_score:
                if previous is None and max([0, *scores.values()]) > max([0, *all_scores.get(slot, {}).values()]):
                    all_scores = {**all_scores, slot: scores}
            elif best == UNLISTED:
                if text := self._extract_unlisted(slot, turn, tokenized):
                    unmatched[slot] = text
            elif best == CLEAR:
                cleared = State(values, requests, all_scores).clear(slot)
                values, all_scores = cleared.values, cleared.scores
                changes += () if previous is None else (Change(slot, None, previous, score, None),)
            else:
                values, all_scores = {**values, slot: best}, {**all_scores, slot: scores}
                changes += (Change(slot, best, previous, score, _find_mention_range(slot, best, turn, tokenized)),)
        return State(values, requests, all_scores, changes=changes, unmatched=unmatched)

    def _apply_dontcare_penalty(self, scores: dict[str, float]) -> dict[str, float]:
        """Returns the softmax `scores` renormalized for a lower dontcare logit, so the network needs no state."""
        reduced = scores[DONTCARE] * self._dontcare_odds_factor
        total = max(1 - scores[DONTCARE], 0.0) + reduced
        return {value: min(score / total, 1.0) for value, score in (scores | {DONTCARE: reduced}).items()}


class _ThreadBuffers(threading.local):
    """Each thread's input arrays for short turns. A call finishes before its array is overwritten."""

    def __init__(self, column_count: int) -> None:
        self.by_length = {length: allocate_aligned(length, column_count) for length in _BUFFERED_LENGTHS}


def _find_mention_range(slot: str, value: str, turn: Turn, tokenized: TokenizedTurn) -> tuple[int, int] | None:
    """Returns the character range in `turn.user` of the first mention of `value`, or None for an n-best list."""
    for mention in () if turn.asr else tokenized.mentions:
        if mention.value == value and mention.slot == slot:
            return _get_character_range(turn.user, len(tokenized.words), mention.start, mention.end)
    return None


def _get_character_range(text: str, word_count: int, start: int, end: int) -> tuple[int, int] | None:
    """Returns the range in `text` of `tokenize(text)[start:end]`, or None if its `word_count` words do not align."""
    words = get_word_pattern(text).finditer(text)
    if text.isascii():
        matches = list(itertools.islice(words, start, end))
        return matches[0].start(), matches[-1].end()
    matches = [match for match in words for _ in tokenize(match[0])]  # folding may split a word: "…" is three
    return (matches[start].start(), matches[end - 1].end()) if len(matches) == word_count else None


def _average_hypotheses(
    turns: Sequence[Turn], probabilities: Float[np.ndarray, "hypothesis output"]
) -> Float[np.ndarray, "turn output"]:
    """Returns the weighted mean of `probabilities` over the hypotheses of each of `turns`."""
    if len(probabilities) == len(turns):
        return probabilities
    hypotheses_by_turn = [turn.get_weighted_hypotheses() for turn in turns]
    weights = np.array([[weight] for hypotheses in hypotheses_by_turn for _, weight in hypotheses], np.float32)
    return np.add.reduceat(weights * probabilities, np.cumsum([0, *map(len, hypotheses_by_turn[:-1])]))
