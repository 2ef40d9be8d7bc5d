"""Reads the sources that `--vectors` names: text files, Model2Vec models and BERT encoders; and `--encoder_model`."""

import hashlib
import re
from collections.abc import Sequence

import msgspec
import numpy as np
from etils import epath

from gsat_jax.errors import InputError, prefix_errors
from gsat_jax.io.files import read_arrays
from gsat_jax.io.records import convert_to_type, parse_json
from gsat_jax.nn.bert import BertConfig, convert_checkpoint, parse_config
from gsat_jax.vectors.distillation import distill_vectors, validate_piece_ids
from gsat_jax.vectors.hub import CONFIG_FILE, TOKENIZER_FILE, WEIGHTS_FILE, fetch_model_file, read_model_text
from gsat_jax.vectors.textfile import read_ngram_vectors, read_word_vectors
from gsat_jax.vectors.vectors import (
    EncoderIndex,
    PieceTokenizer,
    PretrainedEncoder,
    TableIndex,
    Vectors,
    VectorTable,
    filter_pieces,
    get_scripts,
    prune_tokenizer,
)

_NGRAMS_PREFIX = "ngrams:"
_HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = {".txt", ".vec", ".bin", ".gz", ".zip", ".json", ".safetensors"}
_MAX_UNPRUNED_PIECE_COUNT = 2**16  # a larger vocabulary is multilingual


def read_vectors(sources: Sequence[str], words: Sequence[str]) -> Vectors:
    """Returns the concatenated vectors of `sources`.

    Args:
        sources: Each is a GloVe or fastText text file, `ngrams:` and a file of character n-grams, or the directory
            or hub name of a Model2Vec model or a BERT encoder.
        words: The words of the training text and the schema. They select the rows to keep from a large source.
    """
    if not sources or not all(sources):
        raise InputError(f"each source of vectors must be a file, a directory or a hub name, but got {list(sources)}.")
    tables = []
    for source in sources:
        with prefix_errors(source):
            tables.append(_read_source(source, words))
    return Vectors(tuple(tables))


def read_encoder(model: str, layer_count: int, words: Sequence[str]) -> PretrainedEncoder:
    """Returns the first `layer_count` layers of `model`, a directory or a hub name, in float16.

    A multilingual vocabulary is pruned to the Latin script and the scripts of `words`.
    """
    with prefix_errors(f"--encoder_model={model}"):
        config_text = read_model_text(model, CONFIG_FILE)
        with prefix_errors(CONFIG_FILE):
            config = parse_config(fields := convert_to_type(parse_json(config_text), dict))
        if layer_count > config.num_hidden_layers:
            raise InputError(f"--encoder_layers is {layer_count}, but the model has {config.num_hidden_layers} layers.")
        config = msgspec.structs.replace(config, num_hidden_layers=layer_count)
        tokenizer_json, piece_ids = _select_encoder_pieces(read_model_text(model, TOKENIZER_FILE), words)
        checkpoint = read_arrays(fetch_model_file(model, WEIGHTS_FILE))
        embeddings, bert = convert_checkpoint(config, checkpoint, fields["model_type"])
        pieces, ids = zip(*piece_ids, strict=True)
        validate_piece_ids(ids, embeddings)
        embeddings = embeddings[list(ids)]
        arrays = bert.weights | {"embeddings": embeddings, "mean": embeddings.mean(axis=0)}
        return PretrainedEncoder(
            EncoderIndex(config, tokenizer_json, pieces),
            {name: array.astype(np.float16, order="C") for name, array in arrays.items()},
        )


def fingerprint_source(source: str) -> str:
    """Returns a hash of the contents of `source`, so it is independent of the path. A hub name is returned as is."""
    path, digest = _get_source_path(source), hashlib.sha256()
    files = [path / name for name in (CONFIG_FILE, TOKENIZER_FILE, WEIGHTS_FILE)] if path.is_dir() else [path]
    if not all(file.exists() for file in files):
        return source
    for file in files:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:16]


class _Model2VecConfig(msgspec.Struct, frozen=True):
    """The fields of Model2Vec's `config.json` that affect the vectors."""

    normalize: bool | None = None


def _select_encoder_pieces(tokenizer_json: str, words: Sequence[str]) -> tuple[str, list[tuple[str, int]]]:
    """Returns the tokenizer to store, and `EncoderIndex.pieces`, each with its id in the pretrained model."""
    tokenizer = PieceTokenizer(tokenizer_json)
    vocabulary, special_ids = tokenizer.get_vocabulary(), tokenizer.get_special_ids()
    unknown_id = _get_unknown_id(tokenizer_json, vocabulary)  # None for byte-level BPE, which encodes every word
    special_ids.append(special_ids[1] if unknown_id is None else unknown_id)
    piece_by_id = {piece_id: piece for piece, piece_id in vocabulary.items()}
    pieces = list(vocabulary)
    if len(pieces) > _MAX_UNPRUNED_PIECE_COUNT:
        pieces = filter_pieces(pieces, {"LATIN", *get_scripts(words)})
        tokenizer_json = prune_tokenizer(tokenizer_json, set(pieces))
    ids = special_ids + [vocabulary[piece] for piece in pieces if vocabulary[piece] not in special_ids]
    return tokenizer_json, [(piece_by_id.get(piece_id, ""), piece_id) for piece_id in ids]


def _get_unknown_id(tokenizer_json: str, vocabulary: dict[str, int]) -> int | None:
    tokenizer_model = parse_json(tokenizer_json)["model"]
    return vocabulary.get(tokenizer_model.get("unk_token"), tokenizer_model.get("unk_id"))


def _get_source_path(source: str) -> epath.Path:
    return epath.Path(source.removeprefix(_NGRAMS_PREFIX)).expanduser()


def _read_source(source: str, words: Sequence[str]) -> VectorTable:
    path = _get_source_path(source)
    if source.startswith(_NGRAMS_PREFIX):
        return read_ngram_vectors(path, words)
    if path.is_dir():
        return _read_model(str(path), words)
    if path.exists():
        return read_word_vectors(path, words)
    if _HUB_NAME_PATTERN.fullmatch(source) and path.suffix not in _FILE_SUFFIXES and not path.parent.exists():
        return _read_model(source, words)
    raise InputError("there is no such file or directory. A model on the Hugging Face hub is named as owner/model.")


def _read_model(model: str, words: Sequence[str]) -> VectorTable:
    text = read_model_text(model, CONFIG_FILE)
    with prefix_errors(CONFIG_FILE):
        fields = convert_to_type(parse_json(text), dict)
        model_type = fields.get("model_type", "model2vec")  # Model2Vec does not always write its name
        if model_type not in ("bert", "model2vec"):
            raise InputError(f'the model_type is "{model_type}", but only "bert" and "model2vec" are supported.')
        config = (
            convert_to_type(fields, BertConfig) if model_type == "bert" else convert_to_type(fields, _Model2VecConfig)
        )
    if isinstance(config, BertConfig):
        return distill_vectors(model, config, words)
    return _read_model2vec(model, config)


def _read_model2vec(model: str, config: _Model2VecConfig) -> VectorTable:
    """Returns a table that embeds a word as Model2Vec does: the mean of its known pieces' weighted rows."""
    tokenizer, arrays = read_model_text(model, TOKENIZER_FILE), read_arrays(fetch_model_file(model, WEIGHTS_FILE))
    vocabulary = PieceTokenizer(tokenizer).get_vocabulary()
    if "embeddings" not in arrays:
        raise InputError(f'{WEIGHTS_FILE} has no array "embeddings", so this is not a Model2Vec model.')
    unknown_id = _get_unknown_id(tokenizer, vocabulary)
    known_pieces = {piece: piece_id for piece, piece_id in vocabulary.items() if piece_id != unknown_id}
    ids = np.array(list(known_pieces.values()), int)
    try:
        rows = arrays["embeddings"][arrays["mapping"][ids] if "mapping" in arrays else ids]
        if "weights" in arrays:
            rows = rows * arrays["weights"][ids, None].astype(np.float32)
    except IndexError:
        raise InputError(
            f"{WEIGHTS_FILE} lacks rows for some of the {len(vocabulary):,} pieces of {TOKENIZER_FILE}."
        ) from None
    rows = rows.astype(np.float16 if rows.itemsize <= 2 else np.float32)  # float16 holds int8 exactly
    return VectorTable(
        TableIndex(parts=tuple(known_pieces), tokenizer=tokenizer, unit_length=bool(config.normalize)), rows
    )
