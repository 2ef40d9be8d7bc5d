"""The benchmarks: the inputs that each runtime is given, and the variants in which it is run."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np
import torch

from benchmarks.peers import pytorch, variants
from benchmarks.peers.conversion import embed_turns, fold_weights
from benchmarks.peers.interleaved_timing import Entry, Job, Timing, check_agreement, time_implementations
from benchmarks.peers.jax_runtime import build_single_block, build_training_step
from benchmarks.peers.onnx_runtime import OnnxRuntime
from benchmarks.peers.pytorch_training import Trainer
from benchmarks.peers.reference_arrays import flatten_outputs, get_group_shapes, stack_turns
from gsat_jax import State, Tracker, Turn
from gsat_jax.dialogue import Dialogue
from gsat_jax.models.gsat.features import get_padded_length
from gsat_jax.models.gsat.model import GsatModel
from gsat_jax.models.gsat.predictor import NetworkRunner
from gsat_jax.models.gsat.token_cache import BulkCall, allocate_aligned, compact_table, restore_turn_order
from gsat_jax.models.serialization import TrainedModel
from gsat_jax.runtime.randomness import create_key
from gsat_jax.training.batching import iterate_batches

GSAT_JAX, ONNX, STACKED = "gsat-jax", "ONNX Runtime", "PyTorch, stacked"
PER_SLOT, MINILM = "PyTorch, a module a slot", "PyTorch, MiniLM-sized"
_CORES = os.cpu_count() or 1
_THREAD_COUNTS = sorted({1, min(2, _CORES), _CORES})
_BULK_REPEATS = 5


class Result(NamedTuple):
    """Each runtime's timing, and the maximum difference between their outputs."""

    times: dict[str, Timing]
    difference: float


class BenchmarkSetup:
    """One model and a list of turns, converted for every runtime."""

    def __init__(self, trained: TrainedModel, turns: Sequence[Turn]) -> None:
        model, params, temperature = trained
        assert isinstance(model, GsatModel)
        self.model, self.runner = model, NetworkRunner(model.serving, model.featurizer, params, temperature)
        self.tokens = [model.featurizer.tokenize_turn(turn, turn.user) for turn in turns]
        self.weights, self._embedded_turns = (
            fold_weights(model, params, temperature),
            embed_turns(model, params, self.tokens),
        )
        self.by_length = sorted(range(len(turns)), key=lambda index: len(self.tokens[index]))
        self._pool = ThreadPoolExecutor(_CORES)

    def time_single_turns(self, turn_indices: Sequence[int]) -> Result:
        """Times the forward pass on each of `turn_indices` separately, from NumPy arrays to NumPy arrays."""
        jobs = list(map(self._build_turn_job, turn_indices))
        entries = [
            Entry(GSAT_JAX, "", jobs, jobs[::5]),
            *self.build_reference_entries([[index] for index in turn_indices], single=True),
        ]
        results = {GSAT_JAX: np.stack([job() for job in jobs[:50]])}
        for entry in entries[1:]:
            results[entry.runtime + entry.variant] = np.vstack(
                [flatten_outputs(self.weights, job()) for job in entry.jobs[:50]]
            )
        return Result(time_implementations(entries), check_agreement(results))

    def time_batches(self, size: int) -> Result:
        """Times batches of `size` turns, sorted by length. Each is run whole, and also split among the cores."""
        batches = [self.by_length[start : start + size] for start in range(0, len(self.tokens) - size + 1, size)]
        parts = [part.tolist() for batch in batches for part in np.array_split(batch, _CORES)]
        entries = [
            _build_entry(GSAT_JAX, "whole", list(map(self._build_batch_job, batches))),
            *self.build_reference_entries(batches, single=False),
        ]
        results = {
            entry.runtime + entry.variant: flatten_outputs(self.weights, entry.jobs[-1]()) for entry in entries[1:]
        }
        difference = check_agreement({GSAT_JAX: entries[0].jobs[-1]()[0], **results})
        for entry in (
            _build_entry(GSAT_JAX, "", list(map(self._build_batch_job, parts))),
            *self.build_reference_entries(parts, single=False, thread_counts=[1]),
        ):
            split_jobs = [
                self._run_concurrently(entry.jobs[index : index + _CORES]) for index in range(0, len(parts), _CORES)
            ]
            entries.append(_build_entry(entry.runtime, "shared", split_jobs, entry.prepare))
        return Result(time_implementations(entries), difference)

    def time_bulk(self) -> Result:
        """Times all turns: in `track`'s calls for JAX, and in sorted batches of two sizes for the other runtimes."""
        calls_by_core = [self.runner.build_calls(self.tokens[start::_CORES]) for start in range(_CORES)]
        jax_job = self._run_concurrently(
            [
                _run_sequentially([functools.partial(self.runner.run_call, call) for call in calls])
                for calls in calls_by_core
            ]
        )
        entries = [Entry(GSAT_JAX, "", [jax_job] * _BULK_REPEATS, [jax_job])]
        for size in 32, 128:
            batches = [self.by_length[start : start + size] for start in range(0, len(self.tokens), size)][::-1]
            for entry in self.build_reference_entries(batches, single=False):
                bulk_job = (
                    self._run_in_pool(entry.jobs)
                    if entry.variant == _format_thread_count(1)
                    else _run_sequentially(entry.jobs)
                )
                variant = f"batches of {size}, {entry.variant}"
                entries.append(entry._replace(variant=variant, jobs=[bulk_job] * _BULK_REPEATS, warm_up=[bulk_job]))
        results = {GSAT_JAX: restore_turn_order(calls_by_core[0], jax_job()[0], len(self.model.output_layout.names))}
        for entry in entries[1:]:
            reference_outputs = np.vstack([flatten_outputs(self.weights, outputs) for outputs in entry.jobs[0]()[::-1]])
            results[entry.runtime + entry.variant] = reference_outputs[np.argsort(self.by_length)][::_CORES]
        difference = check_agreement(results)
        return Result(time_implementations(entries), difference)

    def build_reference_entries(
        self, batches: Sequence[Sequence[int]], *, single: bool, thread_counts: Sequence[int] = ()
    ) -> list[Entry]:
        """Returns an entry for each reference implementation and each of `thread_counts`."""
        inputs, entries = list(map(self.build_batch, batches)), []
        for count in thread_counts or _THREAD_COUNTS:
            session = OnnxRuntime(self.weights, thread_count=count, single=single)
            entries.append(_build_entry(ONNX, _format_thread_count(count), list(map(session.build_job, inputs))))
        if self.weights.gate_kernel is not None:
            entries += _build_pytorch_entries(
                STACKED, list(map(pytorch.StackedNetwork(self.weights).build_job, inputs)), thread_counts
            )
        return entries

    def build_batch(self, turn_indices: Sequence[int]) -> Any:
        """Returns the turns at `turn_indices` as a reference implementation's input."""
        return stack_turns([self._embedded_turns[index] for index in turn_indices], get_group_shapes(self.weights))

    def _build_turn_job(self, index: int) -> Job:
        length, cache = get_padded_length(self.tokens[index]), self.runner.token_cache
        predict_rows = self.runner.predict_rows
        inputs = cache.get_padded_rows(self.tokens[index], length, allocate_aligned(length, cache.column_count))
        return lambda: np.asarray(predict_rows(inputs))

    def _build_batch_job(self, turn_indices: Sequence[int]) -> Job:
        block = build_single_block(self.runner.token_cache, [self.tokens[index] for index in turn_indices])
        arrays = jax.device_put(compact_table(*block))
        return functools.partial(self.runner.run_call, BulkCall(np.array(turn_indices), *arrays))

    def _run_concurrently(self, jobs: Sequence[Job]) -> Job:
        """Returns a job that runs `jobs` concurrently, the first in the caller's thread."""

        def run_jobs() -> list[Any]:
            others = list(map(self._pool.submit, jobs[1:]))
            return [jobs[0](), *(other.result() for other in others)]

        return run_jobs

    def _run_in_pool(self, jobs: Sequence[Job]) -> Job:
        return lambda: list(self._pool.map(lambda job: job(), jobs))


def time_update(
    trained: TrainedModel, tracker: Tracker, train_dialogues: Sequence[Dialogue], test_dialogues: Sequence[Dialogue]
) -> Result:
    """Times `update`, from text to state, and bare forward passes. ONNX Runtime runs a paper-sized network."""
    turns = [turn for dialogue in test_dialogues for turn in dialogue.turns]
    setup, paper_setup = (
        BenchmarkSetup(trained, turns),
        BenchmarkSetup(variants.build_paper_sized_model(trained), turns),
    )
    singles = [[index] for index in range(len(turns))]
    onnx_entries = paper_setup.build_reference_entries(singles, single=True)
    per_slot = list(map(pytorch.ModulePerSlot(setup.weights).build_job, map(setup.build_batch, singles)))
    minilm = list(map(pytorch.build_minilm_sized_encoder(), map(len, setup.tokens[::20])))
    difference = max(
        check_agreement(
            {
                GSAT_JAX: paper_setup._build_turn_job(0)(),
                ONNX: flatten_outputs(paper_setup.weights, onnx_entries[0].jobs[0]()),
            }
        ),
        check_agreement({GSAT_JAX: setup._build_turn_job(0)(), PER_SLOT: torch.cat(per_slot[0]()).numpy()}),
    )
    jax_entry = Entry(
        GSAT_JAX, "", _build_update_jobs(tracker, test_dialogues), _build_update_jobs(tracker, train_dialogues)
    )
    return Result(
        time_implementations(
            [
                jax_entry,
                *onnx_entries,
                *_build_pytorch_entries(PER_SLOT, per_slot),
                *_build_pytorch_entries(MINILM, minilm),
            ]
        ),
        difference,
    )


def time_training_step(trained: TrainedModel, dialogues: Sequence[Dialogue]) -> Result:
    """Times one epoch's steps on prebuilt batches. The losses are compared with dropout off."""
    model, params, key = trained.model, trained.params, create_key(0)
    assert isinstance(model, GsatModel)
    batches = list(
        iterate_batches(
            model, model.build_examples(dialogues), model.default_training_config.batch_size, np.random.default_rng(0)
        )
    )
    trainer, step = Trainer(model, params), build_training_step(trained)
    deterministic_model = GsatModel(
        msgspec.structs.replace(model.config, dropout=0.0), model.schema, model.vocabulary, model.vectors
    )
    reference_outputs = trainer.eval()(trainer.convert_batch(batches[0].examples)).detach().numpy()
    difference = check_agreement(
        {
            GSAT_JAX: np.array(jax.jit(deterministic_model.compute_loss)(params, batches[0].examples, key)),
            STACKED: reference_outputs,
        }
    )

    jax_jobs = [functools.partial(step, batch, np.float32(0.5)) for batch in batches]
    torch_jobs = [trainer.train().build_job(batch.examples) for batch in batches]
    return Result(
        time_implementations([_build_entry(GSAT_JAX, "", jax_jobs), *_build_pytorch_entries(STACKED, torch_jobs)]),
        difference,
    )


def _build_update_jobs(tracker: Tracker, dialogues: Sequence[Dialogue]) -> list[Job]:
    """Returns a job for each turn, which continues from the state that the previous job produced."""
    latest = [State()]

    def update_state(is_first: bool, turn: Turn) -> None:
        state = tracker.start() if is_first else latest[0]
        latest[0] = tracker.update(state, turn.user, system=turn.system, system_acts=turn.system_acts)

    return [
        functools.partial(update_state, not index, turn)
        for dialogue in dialogues
        for index, turn in enumerate(dialogue.turns)
    ]


def _build_entry(runtime: str, variant: str, jobs: Sequence[Job], prepare: Job = lambda: None) -> Entry:
    """Returns an entry. A short list of `jobs` is all run as warm-up, since each may have its own shape."""
    return Entry(runtime, variant, jobs, jobs if len(jobs) < 150 else jobs[::5], prepare)


def _build_pytorch_entries(runtime: str, jobs: Sequence[Job], thread_counts: Sequence[int] = ()) -> list[Entry]:
    return [
        _build_entry(runtime, _format_thread_count(count), jobs, functools.partial(torch.set_num_threads, count))
        for count in thread_counts or _THREAD_COUNTS
    ]


def _run_sequentially(jobs: Sequence[Job]) -> Callable[[], list[Any]]:
    return lambda: [job() for job in jobs]


def _format_thread_count(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"
