"""Times G-SAT on a GPU: XLA, the fused decoder, and PyTorch with cuDNN and CUDA graphs. Prints a table.

Inputs and outputs stay on the device, and each call blocks until it finishes. Without a GPU it runs what a CPU can.

python -m benchmarks.gpu --model=runs/woz/model --data=data/woz
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch
from absl import flags

from benchmarks.peers import pytorch, variants
from benchmarks.peers.conversion import embed_turns, fold_weights
from benchmarks.peers.interleaved_timing import Entry, Job, Timing, check_agreement, time_implementations
from benchmarks.peers.jax_runtime import build_single_block, build_training_step
from benchmarks.peers.pytorch_training import Trainer
from benchmarks.peers.reference_arrays import flatten_outputs, get_group_shapes, stack_turns
from gsat_jax import InputError
from gsat_jax.dialogue import Dialogue
from gsat_jax.models.gsat.features import PADDED_LENGTHS, Token, get_padded_length
from gsat_jax.models.gsat.model import GsatModel
from gsat_jax.models.gsat.predictor import NetworkRunner
from gsat_jax.models.gsat.serving import ServingPrograms, get_unsupported_reason
from gsat_jax.models.serialization import TrainedModel, load_model
from gsat_jax.training.batching import iterate_batches
from launch.common.command import cache_all_compilations, run_command
from launch.common.input_flags import define_data_flags, load_corpus

OPTIONS = flags.FlagValues()
flags.DEFINE_string(
    "model", None, "The directory of a G-SAT model with the default configuration.", OPTIONS, required=True
)
flags.DEFINE_integer("calls", 200, "How many calls of each runtime are timed in a benchmark.", 5, flag_values=OPTIONS)
define_data_flags(OPTIONS)

XLA, FUSED = "XLA", "fused decoder"
_BATCH_SIZES, _BATCH_COUNT = (1, 50, 4096), 4
_TRAINING_BATCH_SIZE = 50
_Turns = Sequence[Sequence[Token]]


def time_serving(model: GsatModel, trained: TrainedModel, turns: _Turns, size: int) -> tuple[dict[str, Timing], float]:
    """Times batches of `size` turns of similar length. Every runtime must give the CPU's probabilities."""
    pool = sorted(list(turns) * math.ceil(_BATCH_COUNT * size / len(turns)), key=len)
    middles = (len(pool) * (2 * index + 1) // (2 * _BATCH_COUNT) for index in range(_BATCH_COUNT))
    batches = [pool[middle - size // 2 :][:size] for middle in middles]
    with jax.default_device("cpu"):
        on_cpu = _build_jax_jobs(model, model.serving, jax.device_get(trained.params), trained.temperature, batches)
        outputs_by_runtime = {"CPU": _remove_padding(model.serving, [job() for job in on_cpu])}
    entries = []
    for name, serving in _get_serving_programs(model).items():
        jobs = _build_jax_jobs(model, serving, trained.params, trained.temperature, batches)
        outputs_by_runtime[name] = _remove_padding(serving, [job() for job in jobs])
        entries.append(_build_entry(name, jobs))

    weights, embedded_turns = (
        fold_weights(model, trained.params, trained.temperature),
        iter(embed_turns(model, trained.params, _flatten_lists(batches))),
    )
    stacked = pytorch.StackedNetwork(weights, _get_torch_device())
    eager: list[Job] = [
        stacked.build_job(stack_turns([next(embedded_turns) for _ in batch], get_group_shapes(weights)))
        for batch in batches
    ]
    for name, jobs in _build_pytorch_variants(eager).items():
        outputs_by_runtime[name] = _remove_padding(
            model.serving, [flatten_outputs(weights, [each.cpu() for each in job()]) for job in jobs]
        )
        entries.append(_build_entry(name, jobs))
    return time_implementations(entries), check_agreement(outputs_by_runtime)


def time_decoders(model: GsatModel, trained: TrainedModel, size: int) -> dict[str, Timing]:
    """Times only the decoders, on `size` short turns."""
    entries = []
    for name, serving in _get_serving_programs(model).items():
        program = serving.build_decoder_program(name, trained.params, PADDED_LENGTHS[0])
        function, [(weights, *inputs)] = program.function, program.calls()
        if size > 1:
            function = jax.jit(jax.vmap(function.__wrapped__, in_axes=(None, 0, 0)))
            inputs = jax.tree.map(lambda leaf: leaf[None].repeat(size, axis=0), inputs)
        entries.append(_build_entry(name, [functools.partial(_call_and_block, function, weights, *inputs)]))
    return time_implementations(entries)


def time_training_step(model: GsatModel, trained: TrainedModel, dialogues: Sequence[Dialogue]) -> dict[str, Timing]:
    """Times steps on prebuilt batches. Both runtimes multiply in TensorFloat-32, as training does."""
    epoch = iterate_batches(model, model.build_examples(dialogues), _TRAINING_BATCH_SIZE, np.random.default_rng(0))
    batches, step = list(itertools.islice(epoch, _BATCH_COUNT)), build_training_step(trained)
    trainer = Trainer(model, trained.params, _get_torch_device()).train()
    jax_jobs: list[Job] = [functools.partial(step, *jax.device_put((batch, np.float32(0.5)))) for batch in batches]
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    torch_jobs = _build_pytorch_variants([trainer.build_job(batch.examples) for batch in batches])
    return time_implementations([_build_entry(name, jobs) for name, jobs in {XLA: jax_jobs, **torch_jobs}.items()])


def run_benchmarks(
    trained: TrainedModel, train: Sequence[Dialogue], dev: Sequence[Dialogue]
) -> Iterator[tuple[str, dict[str, Timing], float | None]]:
    """Yields each benchmark's name, its timings, and the maximum difference between the runtimes' probabilities."""
    model = trained.model
    if not (isinstance(model, GsatModel) and model.config.decoder == "light" and model.config.matching):
        raise InputError(f"--model={OPTIONS.model} must be a G-SAT model with --decoder=light and --matching.")
    turns = [model.featurizer.tokenize_turn(turn, turn.user) for dialogue in dev for turn in dialogue.turns]
    torch.backends.cudnn.allow_tf32 = False
    for size in _BATCH_SIZES:
        yield f"batch {size:,}", *time_serving(model, trained, turns, size)
        yield f"decoder alone, batch {size:,}", time_decoders(model, trained, size), None
    wide = variants.resize_slots(trained, 300)
    assert isinstance(wide.model, GsatModel)
    for size in _BATCH_SIZES[:2]:
        yield f"decoder alone, 300 slots, batch {size:,}", time_decoders(wide.model, wide, size), None
    yield f"training step, batch {_TRAINING_BATCH_SIZE}", time_training_step(model, trained, train), None


def _get_serving_programs(model: GsatModel) -> dict[str, ServingPrograms]:
    is_supported = not get_unsupported_reason(model.network)
    return {XLA: model.serving} | ({FUSED: model.serving.fused} if is_supported else {})


def _build_jax_jobs(
    model: GsatModel, serving: ServingPrograms, params: Any, temperature: float, batches: list[Any]
) -> list[Job]:
    """Returns calls of the programs that `update` and `track` run."""
    runner = NetworkRunner(serving, model.featurizer, params, temperature)
    jobs: list[Job] = []
    for batch in batches:
        if len(batch) == 1:
            rows = jax.device_put(runner.token_cache.get_padded_rows(batch[0], get_padded_length(batch[0])))
            jobs.append(functools.partial(_call_and_block, runner.predict_rows, rows))
        else:
            block = jax.device_put(build_single_block(runner.token_cache, batch))
            jobs.append(functools.partial(_call_and_block, serving.predict_blocks, runner.weights, *block))
    return jobs


def _build_pytorch_variants(jobs: list[Job]) -> dict[str, list[Job]]:
    if _get_torch_device() == "cpu":
        return {"PyTorch": jobs}
    jobs_by_variant = {"PyTorch, cuDNN": jobs, "PyTorch, cuDNN and CUDA graphs": list(map(_capture_cuda_graph, jobs))}
    return {
        name: [functools.partial(_run_and_synchronize, job) for job in each] for name, each in jobs_by_variant.items()
    }


def _capture_cuda_graph(job: Job) -> Job:
    """Captures `job` as a CUDA graph, after the warm-up on a side stream that PyTorch requires."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            job()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        outputs = job()

    def replay_graph() -> Any:
        graph.replay()
        return outputs

    return replay_graph


def _run_and_synchronize(job: Job) -> Any:
    outputs = job()
    torch.cuda.synchronize()
    return outputs


def _call_and_block(function: Any, *arguments: Any) -> jax.Array:
    return function(*arguments).block_until_ready()


def _get_torch_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _build_entry(name: str, jobs: Sequence[Job]) -> Entry:
    return Entry(name, "", list(itertools.islice(itertools.cycle(jobs), OPTIONS.calls)), jobs)


def _remove_padding(serving: ServingPrograms, outputs: Sequence[Any]) -> np.ndarray:
    """Returns a row for each turn, without the padding outputs, which differ between the two decoders."""
    valid = serving.layout.valid
    return np.vstack([np.reshape(np.asarray(each), (-1, len(valid))) for each in outputs])[:, valid]


def _flatten_lists(lists: Sequence[Sequence[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(lists))


def main() -> None:
    cache_all_compilations()
    corpus = load_corpus(OPTIONS)
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, torch {torch.__version__}\n")
    print("| benchmark | runtime | median, ms | p99, ms | its time ÷ XLA's | outputs differ by |\n" + "|---" * 6 + "|")
    for name, times, difference in run_benchmarks(
        load_model(OPTIONS.model), corpus.split("train"), corpus.split("dev")
    ):
        for runtime, (_, median, p99) in times.items():
            ratio, difference_text = median / times[XLA].median, "" if difference is None else f"{difference:.0e}"
            print(f"| {name} | {runtime} | {median:.3f} | {p99:.3f} | {ratio:.2f} | {difference_text} |", flush=True)


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
