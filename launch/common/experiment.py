"""Starts or resumes training runs for `train`, `sweep` and `quickstart`, and saves them on SIGTERM and SIGINT."""

import contextlib
import functools
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from absl import flags
from etils import epath
from msgspec.structs import replace

from data_pipeline.corpus import Corpus, compute_fingerprint
from data_pipeline.folder import is_schema_only
from data_pipeline.generated import add_generated_splits
from data_pipeline.validation.split_statistics import check_learnable
from gsat_jax.augmentation.generator import explain_missing_templates, generate_held_out_dialogues
from gsat_jax.augmentation.library import is_english
from gsat_jax.dialogue import Dialogue
from gsat_jax.errors import InputError
from gsat_jax.models.base import Model, Params, Settings, uses_templates
from gsat_jax.models.encoders import EncoderSettings, uses_transformer
from gsat_jax.models.pretrained import BASE_NAME, is_base_model, is_english_schema, validate_base_schema
from gsat_jax.models.registry import MODELS
from gsat_jax.runtime.distributed import gather_from_processes, is_primary_process, run_on_primary_process
from gsat_jax.schema import Schema, add_open_values
from gsat_jax.text.tokenization import tokenize
from gsat_jax.training.async_checkpointing import SAVE_LOCK, save_active_runs
from gsat_jax.training.loop import train_model
from gsat_jax.training.workdir import (
    VocabularySnapshot,
    list_outputs,
    open_workdir,
    read_finished_result,
    read_stored_settings,
    read_vocabulary_snapshot,
)
from gsat_jax.vectors import Vectors
from gsat_jax.vectors.sources import fingerprint_source, read_encoder, read_vectors
from launch.common.command import cache_all_compilations
from launch.common.distributed_flags import join_distributed_job
from launch.common.input_flags import load_corpus, validate_outputs
from launch.common.training_flags import apply_recipe, build_plan, format_run_flagfile, is_base_model_applicable


@contextlib.contextmanager
def open_experiment(options: flags.FlagValues) -> Iterator["Experiment"]:
    """Yields the experiment that `options` describe, with signal handlers installed and any multi-host job joined."""
    apply_recipe(options)
    with _save_and_exit_on_signals(), join_distributed_job(options):
        cache_all_compilations()
        corpus = load_corpus(options)
        if options.data and is_schema_only(options.data):
            corpus = add_generated_splits(corpus)
            print(
                f"{options.data} has no train.jsonl: training on dialogues generated from schema.json.", file=sys.stderr
            )
        yield Experiment(options, corpus)


class Experiment:
    """A corpus, a model and a training config. Its runs differ only in their seed, and share compiled code."""

    def __init__(self, options: flags.FlagValues, corpus: Corpus) -> None:
        self._options, self.corpus, self.has_trained = options, corpus, False
        self._setup_lock = threading.Lock()
        self._models: dict[tuple[str, Settings], Model] = {}
        self._train_dialogues, self._dev_dialogues = corpus.split("train"), corpus.split("dev")
        self._schema = add_open_values(corpus.schema, self._train_dialogues) if corpus.is_public else corpus.schema
        self._schema = replace(self._schema, language=corpus.schema.language or corpus.language)
        if is_base_model_applicable(options, self._schema) and not _has_run_from_scratch(options.workdir):
            options["init"].value = _select_base_model(self._schema, self._train_dialogues)
        if options.init and is_base_model(options.init):
            validate_base_schema(self._schema)
        self._plan = build_plan(options, corpus.schema)
        self.training_config = self._plan.training_config
        self._missing_templates_reason = None
        if uses_templates(self._plan.model_config):
            self._missing_templates_reason = explain_missing_templates(self._schema, self._train_dialogues)
        if self._missing_templates_reason:
            self._plan = self._plan._replace(model_config=replace(self._plan.model_config, template_rate=0.0))
        self._get_starting_point = functools.cache(self._build_starting_point)
        if warning := check_learnable(corpus.schema, self._train_dialogues):
            print(warning, file=sys.stderr)
        initial_model = self._plan.initial_model
        param_bytes = initial_model and (np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(initial_model.params))
        self._input_fingerprints = {  # of contents and not paths, so the inputs may be moved
            "vectors": list(map(fingerprint_source, self._plan.vector_sources)),
            "data_fingerprint": compute_fingerprint([corpus.schema], self._train_dialogues, self._dev_dialogues),
            "init_fingerprint": param_bytes and compute_fingerprint(param_bytes),
        }
        if initial_model and is_base_model(options.init):  # so that the run resumes after the base model is upgraded
            self._input_fingerprints["init_fingerprint"] = BASE_NAME
        if corpus.schema.note:
            print(f"{corpus.name}: {corpus.schema.note}", file=sys.stderr)

    def train_seed(self, path: epath.Path, seed: int) -> dict[str, Any]:
        """Starts or resumes the run with `seed` in the workdir `path`, unless it is finished. Returns dev metrics."""
        stored_settings = run_on_primary_process(lambda: read_stored_settings(path))
        training_config = self._restore_added_settings(replace(self.training_config, seed=seed), stored_settings)
        model_config = self._restore_added_settings(self._plan.model_config, stored_settings)
        plan = self._plan._replace(model_config=model_config, training_config=training_config)
        starting_point_key = (model_config, training_config.min_word_dialogues)
        settings = plan.get_flag_values() | self._input_fingerprints
        _validate_settings_across_processes(settings)
        if result := run_on_primary_process(lambda: read_finished_result(path, settings)):
            print(f"{path} holds this run, finished. Its model is {path / 'model'}.", file=sys.stderr)
            return result
        run_on_primary_process(lambda: validate_outputs(self._options, list_outputs(path)))
        with self._setup_lock:
            settings["vocabulary_fingerprint"], model = self._get_model(path, *starting_point_key)
            initial_params = self._get_starting_point(*starting_point_key)[1] if plan.initial_model else None
        workdir_context = open_workdir(path, settings, format_run_flagfile(self._options, plan))
        with workdir_context if is_primary_process() else contextlib.nullcontext() as workdir:
            self.has_trained = True
            splits = (self._train_dialogues, self._dev_dialogues)
            held_out = generate_held_out_dialogues(self._schema, *splits) if uses_templates(model_config) else []
            worker_count = self._options.worker_count
            return train_model(model, initial_params, training_config, *splits, workdir, held_out, worker_count)

    def _restore_added_settings[S: Settings](self, config: S, stored_settings: dict[str, Any]) -> S:
        """Returns `config` with the workdir's value of each unset flag that format 1 lacks, so such a run resumes."""
        names = [
            name for name in config.FORMAT_1_VALUES if name in stored_settings and self._options[name].value is None
        ]
        return replace(config, **{name: stored_settings[name] for name in names})

    def _get_model(self, path: epath.Path, config: Settings, min_word_dialogues: int) -> tuple[str, Model]:
        """Returns the fingerprint of process 0's vocabulary snapshot for the run in `path`, and its model."""
        snapshot = VocabularySnapshot.from_bytes(
            run_on_primary_process(
                lambda: (
                    read_vocabulary_snapshot(path) or self._get_starting_point(config, min_word_dialogues)[0]
                ).to_bytes()
            )
        )
        fingerprint = compute_fingerprint(snapshot.iterate_contents())
        if (fingerprint, config) not in self._models:
            self._models[fingerprint, config] = MODELS[self._plan.tracker](config, self._schema, *snapshot)
        return fingerprint, self._models[fingerprint, config]

    def _build_starting_point(
        self, config: Settings, min_word_dialogues: int
    ) -> tuple[VocabularySnapshot, Params | None]:
        """Returns the vocabulary snapshot of a new run, and the initial parameters if it fine-tunes a model."""
        plan = self._plan
        if self._missing_templates_reason:
            print(f"Training uses no templates: {self._missing_templates_reason}.", file=sys.stderr)
        elif uses_templates(config) and self._schema.language is None:
            print(
                'Training uses the English templates: the schema has no "language", and the turns look English.',
                file=sys.stderr,
            )
        vocabulary = MODELS[plan.tracker].build_vocabulary(
            config, self._schema, self._train_dialogues, min_word_dialogues
        )
        if initial_model := plan.initial_model:
            model, params = initial_model.model.extend_for_fine_tuning(initial_model.params, self._schema, vocabulary)
            return VocabularySnapshot(model.vocabulary, model.vectors), params
        words = [word for word in vocabulary.words if tokenize(word) == [word]]  # excludes the model's special tokens
        vectors = read_vectors(plan.vector_sources, words) if plan.vector_sources else None
        if isinstance(config, EncoderSettings) and uses_transformer(config):
            encoder = read_encoder(config.encoder_model, config.encoder_layers, words)
            vectors = Vectors(vectors.tables if vectors else (), encoder)
        return VocabularySnapshot(vocabulary, vectors), None


def _has_run_from_scratch(workdir: str) -> bool:
    """Whether `workdir`, or a sweep in it, has progress of a run that fine-tunes no model, which must stay so."""

    def check_workdirs() -> bool:
        path = epath.Path(workdir)
        stored = map(read_stored_settings, [path, *path.glob("seed_*")] if path.is_dir() else [])
        return any(settings and not settings.get("init_fingerprint") for settings in stored)

    return run_on_primary_process(check_workdirs)


def _select_base_model(schema: Schema, train_dialogues: Sequence[Dialogue]) -> str | None:
    """Returns the value of `--init` for the base model if the data is English, and prints that decision."""
    if not is_english_schema(schema):
        return None
    if schema.language is None and not is_english(train_dialogues):
        print(
            'Training starts from scratch: the schema has no "language", and the turns do not look English.',
            file=sys.stderr,
        )
        return None
    reason = "" if schema.language else ': the schema has no "language", and the turns look English'
    print(f"Training starts from the base model{reason}. --encoder=lstm gives a faster model.", file=sys.stderr)
    return BASE_NAME


def _validate_settings_across_processes(settings: dict[str, Any]) -> None:
    """Raises `InputError` unless every process of the job has the same `settings`."""
    first, *others = gather_from_processes(settings)
    for index, other in enumerate(others, start=1):
        if names := [name for name in first | other if first.get(name) != other.get(name)]:
            raise InputError(f"processes 0 and {index} differ in {', '.join(names)}. Give all the same flags and data.")


@contextlib.contextmanager
def _save_and_exit_on_signals() -> Iterator[None]:
    """Makes SIGTERM and SIGINT, unless they are ignored, save every active run and exit with 128 plus their number."""
    signals = [number for number in (signal.SIGTERM, signal.SIGINT) if signal.getsignal(number) != signal.SIG_IGN]
    read_socket, write_socket = socket.socketpair()
    with read_socket, write_socket:
        write_socket.setblocking(False)
        # A Python handler runs only once the main thread returns from native code. The wakeup fd is written at once.
        previous_wakeup_fd = signal.set_wakeup_fd(write_socket.fileno())
        previous_handlers = {number: signal.signal(number, lambda *_: None) for number in signals}
        (listener := threading.Thread(target=_wait_for_signal, args=(read_socket, signals))).start()
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
            signal.set_wakeup_fd(previous_wakeup_fd)
            write_socket.close()
            listener.join()


def _wait_for_signal(read_socket: socket.socket, signals: list[signal.Signals]) -> None:
    """Reads signal numbers until `read_socket` reaches its end. One of `signals` ends the process."""
    while received := read_socket.recv(1):
        if received[0] in signals:
            _save_and_exit(signal.Signals(received[0]))


def _save_and_exit(cause: signal.Signals) -> None:
    with SAVE_LOCK:
        try:
            save_active_runs()
            print(f"\nStopped by {cause.name}. The same command resumes the run.", file=sys.stderr)
        except Exception as error:
            print(f"\nStopped by {cause.name}, and could not save: {error}", file=sys.stderr)
        finally:
            os._exit(128 + cause)
