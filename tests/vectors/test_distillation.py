"""The BERT forward pass, and the table that is distilled from it."""

import json
import math

import numpy as np
import pytest
import safetensors.numpy
from etils import epath

from gsat_jax import InputError
from gsat_jax.nn.bert import BertConfig
from gsat_jax.vectors import distillation
from gsat_jax.vectors.distillation import encode_sequences
from gsat_jax.vectors.sources import read_vectors

CONFIG = BertConfig(num_hidden_layers=2, num_attention_heads=2)
LATIN_PIECES = ["cheap", "thai", "food", "north", "price", "##y", "##s", "##e", "stra", "##ss", "?", "7"]


def run_reference_bert(checkpoint, ids):
    """The equations in float64, one head at a time and with no padding."""
    weights = {name: array.astype(np.float64) for name, array in checkpoint.items()}

    def apply_linear(x, name):
        return np.einsum("ti,oi->to", x, weights[name + ".weight"]) + weights[name + ".bias"]

    def apply_layer_norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-12)
        return x * weights[name + ".LayerNorm.weight"] + weights[name + ".LayerNorm.bias"]

    word, position, token_type = (
        weights[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
    )
    x = apply_layer_norm(
        np.array([word[piece] + position[index] + token_type[0] for index, piece in enumerate(ids)]), "embeddings"
    )
    for layer in ("encoder.layer.0.", "encoder.layer.1."):
        q, k, v = (apply_linear(x, layer + "attention.self." + role) for role in ("query", "key", "value"))
        heads = []
        for head in (slice(0, 4), slice(4, 8)):
            exponentials = np.exp(q[:, head] @ k[:, head].T / math.sqrt(4))
            heads.append(exponentials / exponentials.sum(1, keepdims=True) @ v[:, head])
        x = apply_layer_norm(
            x + apply_linear(np.hstack(heads), layer + "attention.output.dense"), layer + "attention.output"
        )
        intermediate = apply_linear(x, layer + "intermediate.dense")
        intermediate *= (1 + np.vectorize(math.erf)(intermediate / math.sqrt(2))) / 2
        x = apply_layer_norm(x + apply_linear(intermediate, layer + "output.dense"), layer + "output")
    return x.mean(0)


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


@pytest.mark.parametrize("old_names", [False, True])
def test_padded_batches_match_the_equations(checkpoint, monkeypatch, old_names):
    monkeypatch.setattr(distillation, "_BATCH_SIZE", 2)
    sentences = [[2, 4, 3], [2, 8, 9, 10, 5, 3], [2, 7, 3], [2, 4, 5, 6, 7, 3]]
    expected = [run_reference_bert(checkpoint, ids) for ids in sentences]
    if old_names:
        checkpoint = {
            "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): array
            for name, array in checkpoint.items()
        }
    np.testing.assert_allclose(encode_sequences(CONFIG, checkpoint, sentences, "test"), expected, atol=1e-5)


def test_words_are_their_pieces_unless_encoded_whole(encoder_directory, checkpoint, piece_ids, monkeypatch):
    monkeypatch.setattr(distillation, "PCA_DIM", 4)
    vectors = read_vectors([str(encoder_directory)], ["cheap", "pricey"])

    def encode_pieces(*pieces):
        return run_reference_bert(checkpoint, [piece_ids[piece] for piece in ("[CLS]", *pieces, "[SEP]")])

    table = np.array([encode_pieces(piece) for piece in LATIN_PIECES])
    mean = table.mean(0)
    axes = np.linalg.svd(table - mean)[2][:4]
    expected_by_word = {
        "cheap": encode_pieces("cheap"),
        "pricey": encode_pieces("price", "##y"),
        "prices": (encode_pieces("price") + encode_pieces("##s")) / 2,
        "strasse": (encode_pieces("stra") + encode_pieces("##ss") + encode_pieces("##e")) / 3,
        "foodщ": encode_pieces("food"),
    }
    expected, actual = (
        normalize_rows((np.array(list(expected_by_word.values())) - mean) @ axes.T),
        vectors.embed(list(expected_by_word)),
    )
    assert vectors.dim == 4
    np.testing.assert_allclose(actual, expected * np.sign((actual * expected).sum(0)), atol=2e-3)  # an axis may flip


def test_only_pieces_of_folded_text_in_the_words_scripts_are_kept(encoder_directory):
    latin, both = (read_vectors([str(encoder_directory)], words) for words in (["cheap"], ["cheap", "щи"]))
    assert list(latin.tables[0].index.parts) == LATIN_PIECES
    assert not latin.embed(["щи", "zzz"]).any()
    assert both.embed(["щи"]).any()


def test_a_sentencepiece_tokenizer_is_pruned_and_other_scripts_get_zeros(encoder_directory):
    pieces = ["<pad>", "<unk>", "[CLS]", "[SEP]", "▁", "▁щи", "▁Preis", "▁groß", "▁gro", "ss", "▁preis", "wert"]
    path = encoder_directory / "tokenizer.json"
    changes = {
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
        "model": {"type": "Unigram", "unk_id": 1, "vocab": [[piece, -1.0] for piece in pieces]},
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    vectors = read_vectors([str(encoder_directory)], ["preis"])
    (table,) = vectors.tables
    assert table.index.parts == ("▁gro", "ss", "▁preis", "wert")
    assert "Preis" not in table.index.tokenizer
    gro, ss, preis, wert = table.rows.astype(float)
    expected = normalize_rows(np.array([gro + ss, preis + wert, wert, preis]))
    np.testing.assert_allclose(vectors.embed(["gross", "preiswert", "wert", "preisщи"]), expected, atol=1e-6)
    assert not vectors.embed(["щи", "🍣"]).any()


def test_the_cache_is_keyed_by_weights_and_words(encoder_directory, checkpoint, cache_directory, monkeypatch):
    sequence_counts = []
    monkeypatch.setattr(
        distillation, "encode_sequences", lambda *args: sequence_counts.append(len(args[2])) or encode_sequences(*args)
    )
    first = read_vectors([str(encoder_directory)], ["pricey", "foods"])
    moved = encoder_directory.rename(encoder_directory.with_name("moved"))
    again = read_vectors([str(moved)], ["foods", "pricey", "süss"])
    assert sequence_counts == [len(LATIN_PIECES), 2]
    np.testing.assert_array_equal(first.embed(["pricey", "thai"]), again.embed(["pricey", "thai"]))

    read_vectors([str(moved)], ["prices"])
    checkpoint["embeddings.LayerNorm.bias"] += 1
    safetensors.numpy.save_file(checkpoint, moved / "model.safetensors")
    read_vectors([str(moved)], ["cheap"])
    assert sequence_counts == [len(LATIN_PIECES), 2, 1, len(LATIN_PIECES)]

    for path in cache_directory.iterdir():
        path.write_bytes(b"")
    with pytest.raises(InputError, match=r"pieces-\w+\.safetensors: .* Delete it"):
        read_vectors([str(moved)], ["cheap"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mpnet"}, 'config.json: the model_type is "mpnet"'),
        ({"hidden_act": "relu"}, 'only BERT with the "gelu"'),
        ({"num_hidden_layers": 3}, "no array 'encoder.layer.2"),
    ],
)
def test_an_unsupported_encoder_is_rejected(encoder_directory, cache_directory, change, message):
    path = encoder_directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        read_vectors([str(encoder_directory)], ["cheap"])
    assert not list(cache_directory.glob("*"))


def test_a_tokenizer_with_more_pieces_than_the_weights_is_rejected(checkpoint, piece_ids):
    with pytest.raises(InputError, match="lacks rows"):
        encode_sequences(CONFIG, checkpoint, [[2, len(piece_ids), 3]], "test")


@pytest.mark.slow
@pytest.mark.parametrize("words", [["cheap"], ["pricey", "sushi"]], ids=["from pieces", "whole"])
def test_real_minilm_ranks_related_words_first_and_stays_small(words, tmp_path):
    vectors = read_vectors(["sentence-transformers/all-MiniLM-L6-v2"], words)
    for triple in (["pricey", "expensive", "north"], ["sushi", "japanese", "cheap"]):
        word, near, far = vectors.embed(triple)
        assert word @ near > word @ far
    vectors.save(epath.Path(tmp_path / "saved"))
    assert vectors.dim == 128
    assert sum(path.stat().st_size for path in (tmp_path / "saved").iterdir()) <= 10e6
