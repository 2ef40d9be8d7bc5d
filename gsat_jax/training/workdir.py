"""The workdir of a run, on disk or in a bucket: its settings, lock, logs, model, checkpoints and result."""

import contextlib
import json
import re
import time
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import filelock
import msgspec
import numpy as np
import safetensors.numpy
from etils import epath

from gsat_jax.errors import InputError, prefix_errors
from gsat_jax.io.files import is_local, remove_staging_directories, write_atomically, write_text
from gsat_jax.io.records import format_json, parse_json, read_text, read_versioned_json
from gsat_jax.models.base import Model, ModelVocabulary, Params, TrainingConfig
from gsat_jax.models.registry import MODELS
from gsat_jax.models.serialization import TrainedModel, has_model, list_model_files, load_model, save_model
from gsat_jax.training.checkpoints import Checkpoint, find_latest_checkpoint, load_checkpoint, save_checkpoint
from gsat_jax.vectors import Vectors
from gsat_jax.vectors.vectors import VectorsIndex

FORMAT = 2
"""The format of `run.json`. Format 2 adds "planned_epochs" and the settings in `Settings.FORMAT_1_VALUES`."""

_RUN_FILE, _RESULT_FILE, _METRICS_FILE, _FLAGS_FILE = "run.json", "result.json", "metrics.jsonl", "run.flags"
_MODEL_DIRECTORY, _CHECKPOINT_DIRECTORY, _TENSORBOARD_DIRECTORY = "model", "checkpoints", "tensorboard"
_LOCK_FILE, _OWNER_FILE = ".lock", ".owner"
_OUTPUT_FILES = (_RUN_FILE, _RESULT_FILE, _METRICS_FILE, _FLAGS_FILE, _OWNER_FILE)
_HIDDEN_FILE_CONTENTS = {_LOCK_FILE: re.compile(b""), _OWNER_FILE: re.compile(b"[0-9a-f]{32}")}


class VocabularySnapshot(NamedTuple):
    """The vocabulary and pretrained vectors that a run's parameters are indexed by.

    Process 0 builds them once; other processes and resumed runs reuse that copy. A rebuilt one could differ, because a
    hub model may be revised and another machine may round differently.
    """

    vocabulary: ModelVocabulary
    vectors: Vectors | None

    def iterate_contents(self) -> Iterator[object]:
        """Yields everything in the snapshot, as the input of a fingerprint."""
        yield self.vocabulary
        for table in self.vectors.tables if self.vectors else ():
            yield from (table.index, table.rows.tobytes())
        if encoder := self.vectors and self.vectors.encoder:
            yield encoder.index
            yield from (encoder.arrays[name].tobytes() for name in sorted(encoder.arrays))

    def to_bytes(self) -> bytes:
        """Serializes the snapshot for another process."""
        index, arrays = self.vectors.serialize() if self.vectors else (None, {})
        contiguous_arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        return msgspec.msgpack.encode((self.vocabulary, index, safetensors.numpy.save(contiguous_arrays)))

    @classmethod
    def from_bytes(cls, message: bytes) -> "VocabularySnapshot":
        """Deserializes a `message` from `to_bytes`."""
        message_type = tuple[ModelVocabulary, VectorsIndex | None, bytes]
        vocabulary, index, arrays = msgspec.msgpack.decode(message, type=message_type)
        return cls(vocabulary, Vectors.deserialize(index, safetensors.numpy.load(arrays)) if index else None)


class Workdir:
    """A run's directory, open for writing. `open_workdir` creates it."""

    def __init__(self, path: epath.Path, settings: dict[str, Any], flagfile: str) -> None:
        self._path, self._owner_id = path, uuid.uuid4().hex
        self._settings, self._flagfile = settings, flagfile
        self._metrics_lines: list[str] = []
        self._tensorboard_epoch_count = 0
        self._saved_params: Params | None = None
        self._saved_temperature = 1.0
        write_text(path / _OWNER_FILE, self._owner_id)
        self.record_settings(settings.get("planned_epochs", 0))

    def record_settings(self, epoch_count: int) -> None:
        """Writes `run.json` and `run.flags`. `epoch_count` is what `--epochs` resolved to, or 0 if it has not yet."""
        self._check_owner()
        write_text(
            self._path / _RUN_FILE, format_json({"format": FORMAT} | self._settings | {"planned_epochs": epoch_count})
        )
        write_text(self._path / _FLAGS_FILE, self._flagfile.replace("\n--epochs=0\n", f"\n--epochs={epoch_count}\n"))

    def restore_checkpoint(self, initial: Checkpoint) -> Checkpoint:
        """Returns the latest checkpoint, or else `initial`. Drops the metrics of later epochs, which will run again."""
        latest_path = find_latest_checkpoint(self._path / _CHECKPOINT_DIRECTORY)
        checkpoint = load_checkpoint(latest_path, initial) if latest_path else initial
        self._tensorboard_epoch_count = epoch_count = checkpoint.progress.epochs
        if (self._path / _METRICS_FILE).exists():
            self._metrics_lines = read_text(self._path / _METRICS_FILE).splitlines(keepends=True)[:epoch_count]
        return checkpoint

    def log_metrics(self, metrics: dict[str, Any]) -> None:
        """Appends one epoch's `metrics` to `metrics.jsonl`."""
        self._check_owner()
        self._metrics_lines.append(json.dumps(metrics) + "\n")
        write_text(self._path / _METRICS_FILE, "".join(self._metrics_lines))

    def save_checkpoint(self, model: Model, checkpoint: Checkpoint) -> None:
        """Updates `model/`, `tensorboard/` and `checkpoints/`. Another thread may call `log_metrics` meanwhile."""
        self._check_owner()
        params, progress = checkpoint.best_params, checkpoint.progress
        if progress.epochs and (params is not self._saved_params or progress.temperature != self._saved_temperature):
            save_model(TrainedModel(model, params, progress.temperature), self._path / _MODEL_DIRECTORY)
            self._saved_params, self._saved_temperature = params, progress.temperature
        if lines := self._metrics_lines[self._tensorboard_epoch_count : progress.epochs]:
            _write_tensorboard_events(list(map(json.loads, lines)), self._path / _TENSORBOARD_DIRECTORY)
            self._tensorboard_epoch_count = progress.epochs
        save_checkpoint(checkpoint, self._path / _CHECKPOINT_DIRECTORY)

    def write_result(self, result: dict[str, Any]) -> None:
        """Writes `result.json`, which marks the run as finished."""
        write_text(self._path / _RESULT_FILE, format_json(result))

    def _check_owner(self) -> None:
        """Raises `InputError` if a later run has claimed the workdir, which is possible where there are no locks."""
        if (actual_id := read_text(self._path / _OWNER_FILE)) != self._owner_id:
            raise InputError(
                f"--workdir={self._path} was claimed by another training process: {self._path / _OWNER_FILE} "
                f"contains {actual_id}, expected {self._owner_id}. Training stopped without saving. "
                "Use a different --workdir for each run."
            )


def read_finished_result(path: epath.Path, settings: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the result of the run in `path` if it has finished. Raises `InputError` if `path` holds anything else.

    `settings` has everything that determines the trained model: the flag values, and fingerprints of the inputs.
    """
    if path.exists() and not path.is_dir():
        raise InputError(f"--workdir must be a directory, and {path} is a file.")
    if not (path / _RUN_FILE).exists():
        if path.exists() and (names := sorted(entry.name for entry in path.iterdir() if _is_conflicting(entry))):
            raise InputError(
                f"{path} holds files that are not a training run's, such as {names[0]}. "
                "Choose a new or empty --workdir."
            )
        return None
    differences = _list_differences(_read_settings(path), settings)
    # A run that saved nothing may be replaced.
    if differences and ((path / _MODEL_DIRECTORY).exists() or _has_checkpoint(path)):
        raise InputError(f"{path} holds a different run: {'; '.join(differences)}. Choose another --workdir.")
    if not ((path / _RESULT_FILE).exists() and _load_model(path)):
        return None
    with prefix_errors(path / _RESULT_FILE):
        return parse_json(read_text(path / _RESULT_FILE))


def read_vocabulary_snapshot(path: epath.Path) -> VocabularySnapshot | None:
    """Returns the snapshot that the checkpoint in `path` was trained with, or None while there is no `model/`."""
    model = _load_model(path)
    return VocabularySnapshot(model.vocabulary, model.vectors) if model and _has_checkpoint(path) else None


def read_stored_settings(path: epath.Path) -> dict[str, Any]:
    """Returns the settings of the run in `path`, or none if that run has not saved anything."""
    has_progress = (path / _RUN_FILE).exists() and (has_model(path / _MODEL_DIRECTORY) or _has_checkpoint(path))
    return _read_settings(path) if has_progress else {}


def list_outputs(path: epath.Path) -> list[epath.Path]:
    """Returns the files that training in `path` replaces, except `run.flags`, from which a run may be resumed."""
    return [*(path / name for name in _OUTPUT_FILES if name != _FLAGS_FILE), *list_model_files(path / _MODEL_DIRECTORY)]


@contextlib.contextmanager
def open_workdir(path: epath.Path, settings: dict[str, Any], flagfile: str) -> Iterator[Workdir]:
    """Claims and locks `path` for the run with `settings`. `flagfile` is the text of its `run.flags`."""
    with contextlib.ExitStack() as exit_stack:
        if is_local(path):  # a bucket has no locks
            try:
                exit_stack.enter_context(filelock.FileLock(path / _LOCK_FILE, blocking=False))
            except filelock.Timeout:
                raise InputError(
                    f"another run is training in {path}. Wait for it, or choose another --workdir."
                ) from None
        if read_finished_result(path, settings) is None:  # checked again, now under the lock
            (path / _RESULT_FILE).unlink(missing_ok=True)  # of a run whose model was deleted
        if (path / _RUN_FILE).exists() and not _list_differences(stored := _read_settings(path), settings):
            # A stored "epochs": 0 is kept, so that both the original command and `run.flags` continue to match.
            settings = settings | {name: stored[name] for name in ("epochs", "planned_epochs") if name in stored}
        for name in (*_OUTPUT_FILES, _MODEL_DIRECTORY, _TENSORBOARD_DIRECTORY):
            remove_staging_directories(path / name)
        yield Workdir(path, settings, flagfile)


def _has_checkpoint(path: epath.Path) -> bool:
    return find_latest_checkpoint(path / _CHECKPOINT_DIRECTORY) is not None


def _is_conflicting(entry: epath.Path) -> bool:
    """Whether `entry` prevents a new run in its directory. Logs do not, nor hidden files that training leaves alone."""
    if pattern := _HIDDEN_FILE_CONTENTS.get(entry.name):
        return entry.is_dir() or not pattern.fullmatch(entry.read_bytes())
    return not (entry.name.startswith(".") or entry.suffix == ".log" or entry.name == "lost+found")


def _read_settings(path: epath.Path) -> dict[str, Any]:
    """Returns the fields of `run.json` in `path`, migrated from any earlier format."""
    with prefix_errors(path / _RUN_FILE):
        stored = read_versioned_json(path / _RUN_FILE, FORMAT)
        if not stored.keys() & {"data_fingerprint", "planned_epochs"}:
            raise InputError("it was not written by a training run. Choose a new or empty --workdir.")
    return _migrate_format_1(stored, path) if stored["format"] == 1 else stored


def _migrate_format_1(stored: dict[str, Any], path: epath.Path) -> dict[str, Any]:
    """Returns `stored` in format 2. Only the checkpoint of such a run has its planned epoch count."""
    model_settings = MODELS[stored["tracker"]].Config.FORMAT_1_VALUES if stored.get("tracker") in MODELS else {}
    migrated = {**stored, **TrainingConfig.FORMAT_1_VALUES, **model_settings, "format": 2, "planned_epochs": 0}
    if stored.get("tracker") == "candidates" and not has_model(path / _MODEL_DIRECTORY):
        migrated.pop("vocabulary_fingerprint", None)  # it covers training labels, which a rebuilt vocabulary lacks
    return migrated


def _list_differences(stored: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    """Describes each of `settings` that differs from `stored`. `--epochs` may be the count that 0 resolved to."""
    settings = parse_json(format_json(settings))
    if settings.get("epochs") and settings["epochs"] == stored.get("planned_epochs"):
        del settings["epochs"]
    return [
        f"{name} is {stored[name]} there, {value} now"
        for name, value in settings.items()
        if stored.get(name, value) != value
    ]


def _load_model(path: epath.Path) -> Model | None:
    """Loads and verifies the run's model, if it has one. An invalid model is kept: the user may have edited it."""
    if not has_model(path / _MODEL_DIRECTORY):
        return None
    try:
        return load_model(path / _MODEL_DIRECTORY).model
    except InputError as error:
        advice = f"Or move {path / _MODEL_DIRECTORY} away, and the same command will write it again."
        raise InputError(f"{error} {advice}") from None


def _write_tensorboard_events(evaluations: list[dict[str, Any]], output_directory: epath.Path) -> None:
    """Writes a new event file, since a bucket has no append. It supersedes earlier points from its first step on."""
    # Slow to import. `SummaryWriter` is not used because it writes in a thread, where a full disk goes unreported.
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.summary import scalar

    first_step, wall_time = evaluations[0]["step"], time.time()
    with write_atomically(output_directory) as directory:
        directory.mkdir()
        with contextlib.closing(EventsWriter(str(directory / "events"), f".{first_step:09}")) as writer:
            restart = SessionLog(status=SessionLog.START)
            writer.write_event(Event(wall_time=wall_time, step=first_step, session_log=restart))
            for metrics in evaluations:
                for name, value in metrics.items():
                    if isinstance(value, float):
                        writer.write_event(
                            Event(wall_time=wall_time, step=metrics["step"], summary=scalar(name, value))
                        )
