"""A model directory that has been damaged on its way."""

import shutil

import jax
import pytest
from etils import epath

from gsat_jax import InputError, Schema, Tracker
from gsat_jax.models.gsat.model import GsatModel
from gsat_jax.models.serialization import TrainedModel, load_model, save_model
from gsat_jax.vectors.sources import read_vectors

FILES = ["model.json", "schema.json", "weights.safetensors", "vectors/vectors.json", "vectors/vectors.safetensors"]


@pytest.fixture(scope="module")
def directories(toy_run, tmp_path_factory):
    """Two models whose files all differ, though their arrays have the same shapes."""
    toy, root = load_model(toy_run / "model"), tmp_path_factory.mktemp("models")
    for number, word in enumerate(["thai", "greek"]):
        (root / "words.txt").write_text(f"{word} 1 {number} 0\nfood 0 1 1\n")
        schema = Schema.load({"slots": {"food": {"values": [word]}}})
        model = GsatModel(toy.model.config, schema, toy.model.vocabulary, read_vectors([f"{root}/words.txt"], [word]))
        save_model(TrainedModel(model, jax.tree.map(float(number + 1).__mul__, {"w": 1.0})), root / word)
    return root / "thai", root / "greek"


@pytest.mark.parametrize("damage", ["missing", "cut", "changed", "foreign"])
@pytest.mark.parametrize("name", FILES)
def test_each_file_is_checked(directories, tmp_path, name, damage):
    directory = shutil.copytree(directories[0], tmp_path / "model")
    assert {str(path.relative_to(directory)) for path in directory.rglob("*.*")} == set(FILES)
    data = (directory / name).read_bytes()
    changed = data[:-1] + b"\x01" if name.endswith("safetensors") else data.replace(b"thai", b"tofu")
    damaged = {"cut": data[: len(data) // 2], "changed": changed, "foreign": (directories[1] / name).read_bytes()}
    (directory / name).unlink() if damage == "missing" else (directory / name).write_bytes(damaged[damage])
    with pytest.raises(InputError, match=name):
        Tracker.load(directory)


def test_line_ends_may_change(directories, tmp_path):
    directory = shutil.copytree(directories[0], tmp_path / "model")
    for path in directory.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_model(epath.Path(directory)).model.schema.slots["food"].values == ("thai",)
