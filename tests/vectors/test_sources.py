"""Model2Vec directories, and distinguishing paths from hub names."""

import functools
import http.server
import threading

import huggingface_hub.constants
import numpy as np
import pytest

from gsat_jax import InputError
from gsat_jax.vectors.sources import read_vectors


@pytest.fixture
def rows(piece_ids):
    return np.random.default_rng(0).normal(size=(len(piece_ids), 3)).astype(np.float32)


@pytest.fixture
def hub_requests(tmp_path, monkeypatch):
    """The paths requested from a hub on loopback that has no models. The hub's cache starts empty."""
    requests = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=endpoint, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        yield requests
        server.shutdown()


@pytest.mark.parametrize("normalize", [False, True])
def test_model2vec_is_the_mean_of_known_pieces(write_model2vec, rows, piece_ids, normalize):
    directory = write_model2vec({"model_type": "model2vec", "normalize": normalize}, embeddings=rows)
    pricey, unknown = read_vectors([str(directory)], []).embed(["pricey", "zzz"])
    mean = (rows[piece_ids["price"]] + rows[piece_ids["##y"]]) / 2
    np.testing.assert_allclose(pricey, mean / np.linalg.norm(mean) if normalize else mean, rtol=1e-6)
    assert not unknown.any()


def test_quantized_model2vec_uses_its_mapping_and_weights(write_model2vec, piece_ids):
    ids = np.arange(len(piece_ids))
    directory = write_model2vec({}, embeddings=np.int8([[100, 0], [0, -100]]), mapping=ids % 2, weights=ids * 1.0)
    assert (piece_ids["price"], piece_ids["##y"]) == (8, 9)
    assert read_vectors([str(directory)], []).embed(["pricey"]).tolist() == [[400, -450]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"other": np.ones((20, 2))}, 'no array "embeddings"'),
        ({"embeddings": np.ones((3, 2))}, "lacks rows"),
        ({"embeddings": np.full((20, 2), np.nan)}, "not finite"),
    ],
)
def test_a_broken_model2vec_is_rejected(write_model2vec, arrays, message):
    with pytest.raises(InputError, match=f"static: .*{message}"):
        read_vectors([str(write_model2vec({}, **arrays))], [])


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_models_files_must_exist_and_be_valid(encoder_directory, name):
    (encoder_directory / name).write_text("{")
    with pytest.raises(InputError, match=name.partition(".")[0]):
        read_vectors([str(encoder_directory)], [])
    (encoder_directory / name).unlink()
    with pytest.raises(InputError, match=f"there is no {name}"):
        read_vectors([str(encoder_directory)], [])


@pytest.mark.parametrize(
    "source", ["glove", "a/glove.txt", "./a/b", "../b", "/a/b", "~/no-such", "a/b/c", "a/b/", "here/b", "ngrams:a/b"]
)
def test_a_missing_path_is_not_sent_to_the_hub(source, hub_requests, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(InputError, match=r"(?i)no such file"):
        read_vectors([source], [])
    assert hub_requests == []


def test_an_unknown_hub_name_is_rejected(hub_requests):
    with pytest.raises(InputError, match=r"nobody/nothing: .*downloading config\.json .* failed"):
        read_vectors(["nobody/nothing"], [])
    assert hub_requests == ["/nobody/nothing/resolve/main/config.json"]


def test_a_cached_hub_model_needs_no_request(write_model2vec, rows, piece_ids, hub_requests, tmp_path):
    repository, commit = tmp_path / "hub" / "models--someone--static", "a" * 40
    for name in ("refs", "snapshots"):
        (repository / name).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    write_model2vec({}, embeddings=rows).rename(repository / "snapshots" / commit)
    np.testing.assert_array_equal(read_vectors(["someone/static"], []).embed(["thai"])[0], rows[piece_ids["thai"]])
    assert hub_requests == []


@pytest.mark.parametrize("sources", [[], [""]])
def test_a_source_must_be_named(sources):
    with pytest.raises(InputError, match="must be a file, a directory or a hub name"):
        read_vectors(sources, [])
