"""Saves and loads checkpoints: the state of a run between two steps, as orbax arrays and a JSON file."""

import contextlib
import logging
import os
import pathlib
import re
import zlib
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np
from etils import epath

from gsat_jax.errors import InputError, prefix_errors
from gsat_jax.io.files import copy_permissions, is_local, is_staging_directory, open_local_copy, write_atomically
from gsat_jax.io.records import Record, convert_to_type, format_json, read_versioned_json
from gsat_jax.models.base import Params
from gsat_jax.training.batching import EpochPosition
from gsat_jax.training.step import TrainState

FORMAT = 2
"""Format 1 stores each of Adam's moments as one vector over all parameters. Format 2 stores trees."""

_PROGRESS_FILE = "progress.json"  # written last to mark a checkpoint as complete: a bucket has no atomic rename
_ORBAX_TEMPORARY_NAME_PATTERN = re.compile(r"\d+\.orbax-checkpoint-tmp(-\d+)?")
_CHECKPOINT_ENTRY_PATTERN = re.compile(  # the files and directories that orbax writes, relative to the checkpoint
    r"_CHECKPOINT_METADATA|_METADATA|commit_success\.txt|ocdbt\.process_0"
    r"|(ocdbt\.process_0/)?(manifest\.ocdbt|d|d/[0-9a-f]{32})"
)
_OS_ERROR_CODE_PATTERN = re.compile(r"os_error_code='(\d+)'")


class Progress(Record, frozen=True):
    """A checkpoint's fields other than arrays. With the seed, they determine the data order and every random draw.

    Attributes:
        epochs: The number of epochs that have been trained and evaluated.
        best_metrics: The dev metrics of the best epoch.
        temperature: The calibrated temperature of the best epoch.
        position: The position in the current epoch.
        seconds: The time spent on the current epoch.
        planned_epochs: The run's total epoch count, stored because a later version may compute another default.
    """

    epochs: int = 0
    best_metrics: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies the default)
    temperature: float = 1.0
    position: EpochPosition = msgspec.field(default=EpochPosition(), name="place")
    seconds: float = 0.0
    planned_epochs: int = 0


class Checkpoint(NamedTuple):
    """Everything that is needed to resume a run."""

    state: TrainState
    best_params: Params
    progress: Progress

    def replace_progress(self, **changes: Any) -> "Checkpoint":
        """Returns a copy whose `progress` has the field values in `changes`."""
        return self._replace(progress=msgspec.structs.replace(self.progress, **changes))


def find_latest_checkpoint(directory: epath.Path) -> epath.Path | None:
    """Returns the complete checkpoint in `directory` with the highest step, if there is one."""
    complete = [path for path in directory.glob("*") if path.name.isdecimal() and (path / _PROGRESS_FILE).exists()]
    return max(complete, key=lambda path: int(path.name), default=None)


def save_checkpoint(checkpoint: Checkpoint, directory: epath.Path) -> None:
    """Writes `checkpoint` to `directory`/STEP, and only then removes the previous checkpoint."""
    arrays = _fetch_arrays(checkpoint)
    path = directory / str(arrays["step"])
    if (previous := find_latest_checkpoint(directory)) != path:
        _remove_checkpoints_except(previous, directory)
        with write_atomically(path, commit_file=_PROGRESS_FILE) as local_path:
            _write_arrays(arrays, local_path)
            fields = {"format": FORMAT, "checksums": _compute_checksums(local_path)}
            (local_path / _PROGRESS_FILE).write_text(format_json(fields | msgspec.to_builtins(checkpoint.progress)))
            if previous and is_local(previous):
                for entry in [*pathlib.Path(local_path).rglob("*"), local_path]:
                    copy_permissions(previous if entry.is_dir() else previous / _PROGRESS_FILE, entry)
    _remove_checkpoints_except(path, directory)


def load_checkpoint(path: epath.Path, template: Checkpoint) -> Checkpoint:
    """Returns the checkpoint at `path` as NumPy arrays, which suit any device count, in the trees of `template`."""
    with prefix_errors(path / _PROGRESS_FILE):
        fields = read_versioned_json(path / _PROGRESS_FILE, FORMAT)
        read_arrays = _read_format_1_arrays if fields.pop("format") == 1 else _read_arrays
        checksums = convert_to_type(fields.pop("checksums", None), dict[str, int])
        progress = convert_to_type(fields, Progress)
    with open_local_copy(path) as local_path:
        for name, _ in checksums.items() - _compute_checksums(local_path).items():  # orbax would print many tracebacks
            raise InputError(f"{path / name} is missing or damaged. Copy it again, or delete {path} to retrain.")
        arrays = read_arrays(local_path, _fetch_arrays(template))
    best_params = arrays.pop("best")
    return Checkpoint(TrainState(**arrays), best_params, progress)


def _fetch_arrays(checkpoint: Checkpoint) -> dict[str, Any]:
    """Copies the arrays of `checkpoint` to the host, under their stored names."""
    return jax.device_get(checkpoint.state._asdict() | {"best": checkpoint.best_params})


def _write_arrays(arrays: dict[str, Any], directory: epath.Path) -> None:
    """Saves `arrays`. Raises `OSError` for a failed system call, which TensorStore reports as a `ValueError`."""
    import orbax.checkpoint as ocp

    errors: list[ValueError] = []

    class ErrorCollectingHandler(ocp.type_handlers.NumpyHandler):
        """Awaits every write. Orbax abandons the pending ones at the first error, and each prints a traceback."""

        async def _open_and_write(self, *args: Any) -> None:
            try:
                await super()._open_and_write(*args)
            except ValueError as error:
                errors.append(error)

    logging.getLogger("absl").addFilter(_should_log_record)
    options = _get_single_process_options()
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ErrorCollectingHandler()),
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),  # unused, but orbax warns without it
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options, type_handler_registry=registry)
    try:
        ocp.Checkpointer(handler, multiprocessing_options=options).save(directory, jax.tree.map(np.asarray, arrays))
    except ValueError as error:
        errors.append(error)
    if errors:
        match = _OS_ERROR_CODE_PATTERN.search(str(errors[0]))
        raise OSError(int(match[1]), os.strerror(int(match[1])), str(directory)) if match else errors[0]


def _read_arrays(directory: epath.Path, template: dict[str, Any]) -> dict[str, Any]:
    import orbax.checkpoint as ocp

    options = _get_single_process_options()
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options).restore(directory, template)


def _read_format_1_arrays(directory: epath.Path, template: dict[str, Any]) -> dict[str, Any]:
    """Reads a format 1 checkpoint, and splits its moment vectors into the trees that `template` has.

    A vector concatenates all parameters in the order of their names. The moments of frozen parameters are dropped.
    """
    params = template["params"]
    leaves, tree_structure = jax.tree.flatten(params)
    offsets = np.cumsum([leaf.size for leaf in leaves])

    def reshape_piece(parameter: np.ndarray, piece: np.ndarray, expected: np.ndarray | None) -> np.ndarray | None:
        return None if expected is None else piece.reshape(parameter.shape)

    def split_vector(vector: np.ndarray) -> Params:
        pieces = jax.tree.unflatten(tree_structure, np.split(vector, offsets[:-1]))
        return jax.tree.map(reshape_piece, params, pieces, template["mu"])

    vector_template = np.zeros(offsets[-1], np.float32)
    arrays = _read_arrays(directory, template | {"mu": vector_template, "nu": vector_template})
    return arrays | {"mu": split_vector(arrays["mu"]), "nu": split_vector(arrays["nu"])}


def _should_log_record(record: logging.LogRecord) -> bool:
    """Returns False for the traceback that orbax logs for a failed system call, which `_write_arrays` raises."""
    error = record.exc_info and record.exc_info[1]
    return not (record.module == "future" and (isinstance(error, OSError) or _OS_ERROR_CODE_PATTERN.search(str(error))))


def _compute_checksums(directory: epath.Path) -> dict[str, int]:
    """Returns the CRC-32 of each file but orbax's commit marker, which has a temporary path and is never read."""
    files = sorted(path for path in pathlib.Path(directory).rglob("*") if path.is_file() and path.suffix != ".txt")
    return {path.relative_to(directory).as_posix(): zlib.crc32(path.read_bytes()) for path in files}


def _get_single_process_options() -> Any:
    """Returns options under which process 0 saves alone, even after the others have exited. `ocp.v1` has none."""
    import orbax.checkpoint as ocp  # imported late: it takes a second, which would delay the first step

    return ocp.options.MultiprocessingOptions(active_processes={0})


def _remove_checkpoints_except(retained: epath.Path | None, directory: epath.Path) -> None:
    """Removes all checkpoints but `retained`, complete or not. A user's files stay, with their directories."""
    for path in list(directory.iterdir()) if directory.exists() else []:
        if is_staging_directory(path) or _ORBAX_TEMPORARY_NAME_PATTERN.fullmatch(path.name):
            path.rmtree()
        elif path != retained and path.name.isdecimal() and path.is_dir() and not pathlib.Path(path).is_symlink():
            (path / _PROGRESS_FILE).unlink(missing_ok=True)  # first, so that a partial checkpoint is never resumed
            _remove_checkpoint_entries(path)


def _remove_checkpoint_entries(directory: epath.Path, prefix: str = "") -> None:
    """Removes the entries that match `_CHECKPOINT_ENTRY_PATTERN` after `prefix`, then `directory` if now empty."""
    entries = [entry for entry in directory.iterdir() if _CHECKPOINT_ENTRY_PATTERN.fullmatch(prefix + entry.name)]
    for entry in entries:
        if entry.is_dir():
            _remove_checkpoint_entries(entry, f"{prefix}{entry.name}/")
        else:
            entry.unlink()
    if entries:
        with contextlib.suppress(OSError):  # not empty. Locally, `epath` would delete files whose names end in "~"
            (pathlib.Path(directory) if is_local(directory) else directory).rmdir()
