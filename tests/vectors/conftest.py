"""Tiny models with random weights, laid out as published ones are."""

import json

import numpy as np
import pytest
import safetensors.numpy

PIECES = "[PAD] [UNK] [CLS] [SEP] cheap thai food north price ##y ##s ##e stra ##ss ? 7 Cheap straße щи ##щ".split()  # noqa: SIM905
HIDDEN_DIM, INTERMEDIATE_DIM, LAYER_COUNT, HEAD_COUNT = 8, 12, 2, 2


def write_model(directory, config, arrays):
    special = {name: {"id": name, "ids": [PIECES.index(name)], "tokens": [name]} for name in ("[CLS]", "[SEP]")}
    cls_token, sep_token = ({"SpecialToken": {"id": name, "type_id": 0}} for name in special)
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [cls_token, first, sep_token],
            "pair": [cls_token, first, sep_token, second, sep_token],
            "special_tokens": special,
        },
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {piece: index for index, piece in enumerate(PIECES)},
        },
    }
    directory.mkdir()
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(arrays, directory / "model.safetensors")
    return directory


@pytest.fixture(autouse=True)
def cache_directory(request, tmp_path, monkeypatch):
    """An empty cache for each quick test. Slow ones share the user's, since a real table is slow to compute."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("GSAT_JAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "vectors"


@pytest.fixture
def piece_ids():
    return {piece: index for index, piece in enumerate(PIECES)}


@pytest.fixture
def checkpoint():
    shapes = {
        "embeddings.word_embeddings.weight": (len(PIECES), HIDDEN_DIM),
        "embeddings.position_embeddings.weight": (20, HIDDEN_DIM),
        "embeddings.token_type_embeddings.weight": (2, HIDDEN_DIM),
    }
    layer = {f"attention.self.{role}": (HIDDEN_DIM, HIDDEN_DIM) for role in ("query", "key", "value")} | {
        "attention.output.dense": (HIDDEN_DIM, HIDDEN_DIM),
        "attention.output.LayerNorm": (HIDDEN_DIM,),
        "intermediate.dense": (INTERMEDIATE_DIM, HIDDEN_DIM),
        "output.dense": (HIDDEN_DIM, INTERMEDIATE_DIM),
        "output.LayerNorm": (HIDDEN_DIM,),
    }
    modules = {f"encoder.layer.{index}.{name}": shape for index in range(LAYER_COUNT) for name, shape in layer.items()}
    for name, shape in (modules | {"embeddings.LayerNorm": (HIDDEN_DIM,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(name.endswith("LayerNorm.weight"), 0.4, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


@pytest.fixture
def encoder_directory(tmp_path, checkpoint):
    config = {
        "model_type": "bert",
        "num_hidden_layers": LAYER_COUNT,
        "num_attention_heads": HEAD_COUNT,
        "hidden_size": HIDDEN_DIM,
    }
    return write_model(tmp_path / "encoder", config, checkpoint)


@pytest.fixture
def write_model2vec(tmp_path):
    return lambda config, **arrays: write_model(tmp_path / "static", config, arrays)
