"""`Vectors`: several sources at once, any word, and the saved directory."""

import concurrent.futures
import shutil
import subprocess
import sys

import numpy as np
import pytest
from etils import epath

from gsat_jax import InputError
from gsat_jax.text.tokenization import tokenize
from gsat_jax.vectors import Vectors
from gsat_jax.vectors.sources import read_vectors

WORDS = tokenize("Cheap pricey prices thai Straße? 7 zzz щи 寿司 🍣 [CLS] ##y _ e\u0301\u0301 \u0301 " + "s" * 5000)


@pytest.fixture
def sources(tmp_path, write_model2vec, piece_ids):
    (tmp_path / "glove.txt").write_text("cheap 0.1 0.2\nthai 3 4\n")
    (tmp_path / "ngrams.txt").write_text("2gram-th 0.7\n2gram-ss 0.3\n")
    rows = np.random.default_rng(0).normal(size=(len(piece_ids), 3))
    static = write_model2vec({"normalize": True}, embeddings=rows)
    return [str(tmp_path / "glove.txt"), f"ngrams:{tmp_path / 'ngrams.txt'}", str(static)]


@pytest.fixture
def directory(tmp_path):
    return epath.Path(tmp_path / "saved")


def test_sources_are_concatenated_and_any_word_is_finite(sources):
    vectors = read_vectors(sources, [])
    embedded = vectors.embed(WORDS)
    assert (vectors.dim, embedded.dtype, vectors.embed([]).shape) == (6, np.float32, (0, 6))
    assert np.isfinite(embedded).all()
    np.testing.assert_array_equal(embedded, np.hstack([read_vectors([source], []).embed(WORDS) for source in sources]))


def test_a_vector_is_independent_of_threads_and_batch(sources):
    vectors = read_vectors(sources, [])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        one_by_one = list(pool.map(lambda word: vectors.embed([word])[0], WORDS * 5))
    np.testing.assert_array_equal(one_by_one, vectors.embed(WORDS * 5))


def test_a_saved_directory_is_self_contained_and_bit_identical(
    sources, encoder_directory, directory, tmp_path, tmp_path_factory
):
    vectors = read_vectors([*sources, str(encoder_directory)], ["pricey"])
    vectors.save(directory)
    moved = epath.Path(shutil.move(directory, tmp_path_factory.mktemp("elsewhere")))
    shutil.rmtree(tmp_path)
    assert sorted(path.name for path in moved.iterdir()) == ["vectors.json", "vectors.safetensors"]
    assert Vectors.load(moved).embed(WORDS).tobytes() == vectors.embed(WORDS).tobytes()


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("vectors.json", None),
        ("vectors.json", lambda data: data[:-5]),
        ("vectors.json", lambda data: data.replace(b'"format":1', b'"format":2')),
        ("vectors.json", lambda data: data.replace(b'"cheap",', b"", 1)),
        ("vectors.json", lambda data: data.replace(b'"tables":[', b'"tables":[{},')),
        ("vectors.json", lambda data: data.replace(b"WordPiece", b"WordPeace")),
        ("vectors.safetensors", None),
        ("vectors.safetensors", lambda data: data[:-5]),
        ("vectors.safetensors", lambda data: data[:-4] + b"\xff" * 4),
    ],
)
def test_a_corrupt_directory_is_rejected(sources, directory, name, corrupt):
    read_vectors(sources, []).save(directory)
    if corrupt:
        (directory / name).write_bytes(corrupt((directory / name).read_bytes()))
    else:
        (directory / name).unlink()
    with pytest.raises(InputError, match="saved"):
        Vectors.load(directory)


def test_serving_does_not_import_the_hub_client(sources, directory):
    read_vectors(sources, []).save(directory)
    script = (
        "import sys; from etils import epath; from gsat_jax.vectors import Vectors;"
        "Vectors.load(epath.Path(sys.argv[1])).embed(['pricey']); print('huggingface_hub' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, directory], text=True) == "False\n"
