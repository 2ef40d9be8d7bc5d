"""File access. Writing never exposes partial output, changes permissions or deletes a user's files."""

import contextlib
import errno
import os
import pathlib
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator

import numpy as np
import platformdirs
import safetensors.numpy
from etils import epath

from gsat_jax.errors import InputError, convert_read_errors, prefix_errors

Arrays = dict[str, np.ndarray]

_SCALES_SUFFIX, _MIN_QUANTIZED_SIZE = "#scales", 2**14

_STAGING_SUFFIX = ".gsat-jax-tmp"
_MAX_STAGING_NAME_LENGTH = 48  # characters of the target's name, so that the total stays below 255 bytes
_NO_SPACE_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def write_atomically(path: epath.PathLike, *, commit_file: str | None = None) -> Iterator[epath.Path]:
    """Yields a local temporary path. The file or directory written there is moved to `path` if the body succeeds.

    Until then it is in a staging directory that only its owner can read. A replaced file keeps its permissions.
    An existing directory is updated in place, so it keeps its other entries and may be a mount point.

    Args:
        path: The target. A symlink is followed. A pipe or a device is yielded itself, and never replaced.
        commit_file: The entry that marks a directory as complete. It is absent while the other entries are moved.
    """
    if not is_local(path):
        with tempfile.TemporaryDirectory() as staging_directory:
            yield (temporary_path := epath.Path(staging_directory) / "output")
            _copy_tree(temporary_path, epath.Path(path), commit_file)
        return
    target = pathlib.Path(path)
    if target.exists() and not (target.is_file() or target.is_dir()):
        yield epath.Path(path)
        return
    target = target.resolve()
    parent = target if target.is_dir() else target.parent  # a rename cannot cross file systems
    parent.mkdir(parents=True, exist_ok=True)
    with (
        _attribute_errors_to(path),
        tempfile.TemporaryDirectory(_STAGING_SUFFIX, _get_staging_prefix(target), parent) as staging_directory,
    ):
        source = pathlib.Path(staging_directory, "output")
        yield epath.Path(source)
        moves = list(_list_moves(source, target, commit_file))
        for move in moves:
            _prepare_move(*move)
        if commit_file:
            (target / commit_file).unlink(missing_ok=True)
        for move in moves:
            _move_entry(*move)


def remove_staging_directories(path: epath.Path) -> None:
    """Removes the staging directories that killed calls of `write_atomically(path)` left. None may be running."""
    if is_local(path):
        target = pathlib.Path(path).resolve()
        pattern = rf"{re.escape(_get_staging_prefix(target))}\w+{re.escape(_STAGING_SUFFIX)}"
        for entry in [*target.parent.glob(".*"), *target.glob(".*")]:
            if re.fullmatch(pattern, entry.name):
                shutil.rmtree(entry)


def is_staging_directory(path: epath.Path) -> bool:
    """Whether `path` is the staging directory of a call of `write_atomically`."""
    return path.name.startswith(".") and path.name.endswith(_STAGING_SUFFIX)


def copy_permissions(source: epath.PathLike, target: epath.PathLike) -> None:
    """Gives `target` the mode, ACL, group and owner of `source`, as far as this process is permitted to."""
    source, target = pathlib.Path(source), pathlib.Path(target)
    expected = source.stat()
    if target.stat().st_gid != expected.st_gid:
        with contextlib.suppress(OSError):
            os.chown(target, -1, expected.st_gid)
    with contextlib.suppress(PermissionError):  # FAT and some network file systems have no modes
        shutil.copystat(source, target)
        os.utime(target)
        if target.stat().st_gid != expected.st_gid:  # the new group must not gain the access of the old group
            mode = stat.S_IMODE(expected.st_mode)
            target.chmod(mode & (~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3))
    if target.stat().st_uid != expected.st_uid:
        with contextlib.suppress(OSError):
            os.chown(target, expected.st_uid, -1)


@contextlib.contextmanager
def open_local_copy(directory: epath.Path) -> Iterator[epath.Path]:
    """Yields a local path for `directory`, for a library that reads files itself."""
    if is_local(directory):
        yield directory.resolve()
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        _copy_tree(directory, epath.Path(temporary_directory))
        yield epath.Path(temporary_directory)


def is_local(path: epath.PathLike) -> bool:
    """Whether `path` is on a file system, and not in a bucket."""
    return "://" not in os.fspath(path)


def write_text(path: epath.PathLike, text: str) -> None:
    """Replaces the file at `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


def read_arrays(path: epath.Path) -> Arrays:
    """Returns the arrays in a safetensors file, with those that `write_arrays` quantized as floats again."""
    try:
        with prefix_errors(path), convert_read_errors():
            return _dequantize_arrays(safetensors.numpy.load(path.read_bytes()))
    except safetensors.SafetensorError as error:
        raise InputError(f"{path}: the file is damaged ({error}).") from None
    except KeyError as error:
        raise InputError(f"{path}: arrays of type {error} are not supported. Save them as F32 or F16.") from None


def write_arrays(path: epath.Path, arrays: Arrays, *, quantize: bool = False) -> None:
    """Writes `arrays`, in any memory layout, to a safetensors file. `quantize` stores large matrices in 8 bits."""
    arrays = _quantize_arrays(arrays) if quantize else arrays
    path.write_bytes(safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()}))


def get_cache_directory(name: str) -> epath.Path:
    """Returns the subdirectory `name` of `$GSAT_JAX_CACHE`, or else of the user's cache directory."""
    return epath.Path(os.environ.get("GSAT_JAX_CACHE") or platformdirs.user_cache_dir("gsat-jax")) / name


def _quantize_arrays(arrays: Arrays) -> Arrays:
    """Replaces each large matrix by int8 values and a scale for each row, which keeps the matrix's dtype."""
    quantized = dict(arrays)
    for name, array in arrays.items():
        if array.ndim == 2 and array.size >= _MIN_QUANTIZED_SIZE:
            matrix = np.asarray(array, np.float32)
            scales = np.maximum(np.abs(matrix).max(axis=1, keepdims=True) / 127, 1e-4).astype(array.dtype)
            quantized[name] = np.clip(np.rint(matrix / scales), -127, 127).astype(np.int8)
            quantized[name + _SCALES_SUFFIX] = scales
    return quantized


def _dequantize_arrays(arrays: Arrays) -> Arrays:
    def dequantize(values: np.ndarray, scales: np.ndarray | None) -> np.ndarray:
        return values if scales is None else (values * scales.astype(np.float32)).astype(scales.dtype, copy=False)

    names = (name for name in arrays if not name.endswith(_SCALES_SUFFIX))
    return {name: dequantize(arrays[name], arrays.get(name + _SCALES_SUFFIX)) for name in names}


def _get_staging_prefix(target: pathlib.Path) -> str:
    return f".{target.name[:_MAX_STAGING_NAME_LENGTH]}."


@contextlib.contextmanager
def _attribute_errors_to(path: epath.PathLike) -> Iterator[None]:
    """Makes an `OSError` name `path` if it names a staging directory, or if the disk is full and it names nothing."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_SPACE_CODES or _STAGING_SUFFIX in str(error.filename):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise


def _list_moves(
    source: pathlib.Path, target: pathlib.Path, commit_file: str | None = None
) -> Iterator[tuple[pathlib.Path, pathlib.Path]]:
    """Yields the (source, target) renames that merge `source` into `target`, with `commit_file` last."""
    if target.exists() and source.is_dir() != target.is_dir():
        code = errno.EISDIR if target.is_dir() else errno.ENOTDIR
        raise OSError(code, os.strerror(code), str(target))
    if target.is_dir():
        for entry in sorted(source.iterdir(), key=lambda entry: entry.name == commit_file):
            yield from _list_moves(entry, target / entry.name)
    else:
        yield source, target


def _prepare_move(source: pathlib.Path, target: pathlib.Path) -> None:
    """Flushes `source` to disk, so that a power failure cannot truncate it, and copies `target`'s permissions."""
    for path in filter(pathlib.Path.is_file, [source, *source.rglob("*")]):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    if target.exists():
        copy_permissions(target, source)


def _move_entry(source: pathlib.Path, target: pathlib.Path) -> None:
    try:
        source.replace(target)
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.EXDEV):
            raise
        shutil.copyfile(source, target)  # `target` is a mount point, or lies below one that `source` does not


def _copy_tree(source: epath.Path, target: epath.Path, commit_file: str | None = None) -> None:
    """Copies a file or a directory to or from a bucket, where writing one object is atomic."""
    if not source.is_dir():
        with source.open("rb") as input_file, target.open("wb") as output_file:
            shutil.copyfileobj(input_file, output_file)
        return
    target.mkdir(parents=True, exist_ok=True)
    if commit_file:
        (target / commit_file).unlink(missing_ok=True)
    for entry in sorted(source.iterdir(), key=lambda entry: entry.name == commit_file):
        _copy_tree(entry, target / entry.name)
