"""Saves and loads the model directory: self-contained JSON and safetensors files."""

import json
import zlib
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from gsat_jax.errors import InputError, format_suggestion, prefix_errors
from gsat_jax.io.files import read_arrays, write_arrays, write_atomically
from gsat_jax.io.records import Record, convert_to_type, format_json, read_versioned_json
from gsat_jax.models.base import Model, ModelVocabulary, Params
from gsat_jax.models.registry import MODELS, get_model_name
from gsat_jax.schema import Schema
from gsat_jax.vectors import Vectors

FORMAT = 2
"""Format 2 adds settings. See `Settings.FORMAT_1_VALUES`."""
_MANIFEST_FILE, _SCHEMA_FILE, _WEIGHTS_FILE, _VECTORS_DIRECTORY = (
    "model.json",
    "schema.json",
    "weights.safetensors",
    "vectors",
)


class TrainedModel(NamedTuple):
    """The contents of a model directory."""

    model: Model
    params: Params
    temperature: float = 1.0


class _Manifest(Record, frozen=True):
    format: int
    tracker: str
    config: dict[str, Any]
    temperature: float
    has_vectors: bool
    shapes: dict[str, tuple[int, ...]]
    inventory: ModelVocabulary
    checksums: dict[str, int]


def save_model(trained: TrainedModel, directory: epath.PathLike, *, quantize: bool = False) -> None:
    """Writes `trained` to `directory`, with large matrices in 8 bits if `quantize`. The manifest is moved last."""
    model, weights = trained.model, flatten_dict(trained.params, sep="/")
    manifest = _Manifest(
        format=FORMAT,
        tracker=get_model_name(model),
        config=msgspec.to_builtins(model.config),
        temperature=trained.temperature,
        has_vectors=model.vectors is not None,
        shapes={name: np.shape(array) for name, array in weights.items()},
        inventory=model.vocabulary,
        checksums={},
    )
    with write_atomically(directory, commit_file=_MANIFEST_FILE) as temporary_directory:
        temporary_directory.mkdir()
        (temporary_directory / _SCHEMA_FILE).write_text(model.schema.to_json())
        write_arrays(temporary_directory / _WEIGHTS_FILE, weights, quantize=quantize)
        if model.vectors is not None:
            model.vectors.save(temporary_directory / _VECTORS_DIRECTORY, quantize=quantize)
        fields = msgspec.to_builtins(manifest)
        names = [
            _MANIFEST_FILE,
            _SCHEMA_FILE,
            _WEIGHTS_FILE,
            *(f"{_VECTORS_DIRECTORY}/{file.name}" for file in temporary_directory.glob(f"{_VECTORS_DIRECTORY}/*")),
        ]
        checksums = {name: _compute_checksum(temporary_directory, name, fields) for name in sorted(names)}
        (temporary_directory / _MANIFEST_FILE).write_text(format_json(fields | {"checksums": checksums}))


def load_model(directory: epath.PathLike, schema: Schema | None = None) -> TrainedModel:
    """Reads and verifies a model directory. `schema` replaces the stored one."""
    directory = epath.Path(directory)
    manifest = _read_verified_manifest(directory)
    with prefix_errors(directory / _MANIFEST_FILE):
        if manifest.tracker not in MODELS:
            raise InputError(f'there is no tracker "{manifest.tracker}". {format_suggestion(manifest.tracker, MODELS)}')
        model_class = MODELS[manifest.tracker]
        added_settings = model_class.Config.FORMAT_1_VALUES if manifest.format == 1 else {}
        config = convert_to_type({**added_settings, **manifest.config}, model_class.Config)
    weights = read_arrays(directory / _WEIGHTS_FILE)
    with prefix_errors(directory / _WEIGHTS_FILE):
        if {name: array.shape for name, array in weights.items()} != manifest.shapes:
            raise InputError(
                f"these are not the weights that {_MANIFEST_FILE} describes. Copy the model directory again."
            )
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise InputError("some weights are not finite numbers. Copy the model directory again.")
    vectors = Vectors.load(directory / _VECTORS_DIRECTORY) if manifest.has_vectors else None
    model = model_class(config, schema or Schema.load(directory / _SCHEMA_FILE), manifest.inventory, vectors)
    return TrainedModel(model, jax.device_put(unflatten_dict(weights, sep="/")), manifest.temperature)


def has_model(directory: epath.Path) -> bool:
    """Whether a call of `save_model` completed in `directory`."""
    return (directory / _MANIFEST_FILE).exists()


def list_model_files(directory: epath.Path) -> list[epath.Path]:
    """The paths that `save_model` writes and `load_model` reads in `directory`."""
    return [
        directory / _MANIFEST_FILE,
        directory / _SCHEMA_FILE,
        directory / _WEIGHTS_FILE,
        *directory.glob(f"{_VECTORS_DIRECTORY}/*"),
    ]


def _read_verified_manifest(directory: epath.Path) -> _Manifest:
    if not (directory / _MANIFEST_FILE).exists():
        cause = f"it has no {_MANIFEST_FILE}" if directory.exists() else "there is no such directory"
        hint = f' Did you mean "{directory / "model"}"?' if (directory / "model" / _MANIFEST_FILE).exists() else ""
        raise InputError(f"{directory} is not a model directory: {cause}.{hint}")
    with prefix_errors(directory / _MANIFEST_FILE):
        fields = read_versioned_json(directory / _MANIFEST_FILE, FORMAT)
        manifest = convert_to_type(fields, _Manifest)
    for name, checksum in manifest.checksums.items():
        if not (directory / name).exists():
            raise InputError(f"{directory / name} is missing. Copy the model directory again.")
        if _compute_checksum(directory, name, fields) != checksum:
            hint = " To change the schema, give one as the model is loaded." if name == _SCHEMA_FILE else ""
            raise InputError(
                f"{directory / name} is not the file that was saved with this {_MANIFEST_FILE}: it is damaged, "
                f"edited, or from another model. Copy the model directory again.{hint}"
            )
    return manifest


def _compute_checksum(directory: epath.Path, name: str, manifest: dict[str, Any]) -> int:
    """Returns a file's CRC-32, ignoring line ends, which Git may change. The manifest's covers its other fields."""
    if name == _MANIFEST_FILE:
        fields = {key: field for key, field in manifest.items() if key != "checksums"}
        return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
    data = (directory / name).read_bytes()
    return zlib.crc32(data.replace(b"\r\n", b"\n") if name.endswith(".json") else data)
