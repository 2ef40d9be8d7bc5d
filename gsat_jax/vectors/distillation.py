"""Distills a BERT encoder into a static table of vectors, which is cached on disk."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence

import msgspec
import numpy as np
import tqdm
from jaxtyping import Float

from gsat_jax.errors import InputError
from gsat_jax.io.files import Arrays, get_cache_directory, read_arrays, write_arrays, write_atomically
from gsat_jax.nn.bert import BertConfig, convert_checkpoint, iterate_mean_states
from gsat_jax.vectors.hub import TOKENIZER_FILE, WEIGHTS_FILE, fetch_model_file, read_model_text
from gsat_jax.vectors.vectors import (
    WORD_START,
    PieceTokenizer,
    TableIndex,
    VectorTable,
    filter_pieces,
    get_scripts,
    is_single_token,
    prune_tokenizer,
)

PCA_DIM = 128
_BATCH_SIZE = 256
_MAX_PIECES_PER_WORD = 16  # a longer word is a code or an address, and gets the mean of its pieces' rows
_CACHE_VERSION = 1  # part of every cache key: increment it when the same input gives different rows


def distill_vectors(model: str, config: BertConfig, words: Sequence[str]) -> VectorTable:
    """Returns a table with a row for each usable piece of `model`, and for each of `words` that has several pieces.

    A row is the encoder's output for that piece or word alone, reduced to `PCA_DIM` dimensions.
    """
    tokenizer_json, weights_file = read_model_text(model, TOKENIZER_FILE), fetch_model_file(model, WEIGHTS_FILE)
    piece_tokenizer = PieceTokenizer(tokenizer_json)
    special_ids = piece_tokenizer.get_special_ids()
    selected_pieces = _select_pieces(piece_tokenizer.get_vocabulary(), get_scripts(words))
    multi_piece_words = [
        word for word in set(words) if 1 < len(piece_tokenizer.split_word(word)) <= _MAX_PIECES_PER_WORD
    ]
    multi_piece_words.sort(key=lambda word: (len(piece_tokenizer.split_word(word)), word))
    load_checkpoint = functools.cache(lambda: read_arrays(weights_file))

    def encode_pieces() -> Arrays:
        sequences = [[special_ids[0], piece_id, special_ids[1]] for piece_id in selected_pieces.values()]
        vectors = encode_sequences(config, load_checkpoint(), sequences, "Encoding pieces, once")
        basis = _fit_pca(vectors)
        return {**basis, "rows": _apply_pca(vectors, basis)}

    def encode_words() -> Arrays:
        vectors = encode_sequences(
            config,
            load_checkpoint(),
            [piece_tokenizer.encode_word(word) for word in multi_piece_words],
            "Encoding words",
        )
        return {"rows": _apply_pca(vectors, piece_arrays)}

    with weights_file.open("rb") as file:
        weights_digest = hashlib.file_digest(file, "sha256").hexdigest()
    key = (_CACHE_VERSION, PCA_DIM, weights_digest, config, tokenizer_json, selected_pieces)
    piece_arrays = _load_or_compute("pieces", key, encode_pieces)
    rows = piece_arrays["rows"]
    if multi_piece_words:  # the key includes the PCA axes, whose signs may change if they are computed again
        words_key = (key, piece_arrays["axes"].tobytes(), multi_piece_words)
        rows = np.concatenate([_load_or_compute("words", words_key, encode_words)["rows"], rows])
    index = TableIndex(
        words=tuple(multi_piece_words),
        parts=tuple(selected_pieces),
        tokenizer=prune_tokenizer(tokenizer_json, selected_pieces),
        unit_length=True,
    )
    return VectorTable(index, rows)


def encode_sequences(
    config: BertConfig, checkpoint: Arrays, sequences: Sequence[Sequence[int]], description: str
) -> Float[np.ndarray, "sequence dim"]:
    """Returns a vector for each of `sequences` of piece ids, and shows a progress bar labelled `description`.

    Each batch is padded to its longest sequence, so sort `sequences` by length.
    """
    embeddings, bert = convert_checkpoint(config, checkpoint)
    validate_piece_ids(map(max, sequences), embeddings)
    batches = ([embeddings[list(ids)] for ids in batch] for batch in itertools.batched(sequences, _BATCH_SIZE))
    vectors = []
    with tqdm.tqdm(desc=description, total=len(sequences), unit="") as progress_bar:
        for batch_vectors in iterate_mean_states(bert, batches):
            vectors.append(batch_vectors)
            progress_bar.update(len(batch_vectors))
    return np.concatenate(vectors)


def validate_piece_ids(ids: Iterable[int], embeddings: Float[np.ndarray, "piece dim"]) -> None:
    """Raises `InputError` unless each of `ids` is a row of `embeddings`."""
    if max(ids) >= len(embeddings):
        raise InputError(
            f"{WEIGHTS_FILE} lacks rows of 'embeddings.word_embeddings.weight' for some of the tokenizer's pieces."
        )


def _select_pieces(vocabulary: dict[str, int], scripts: set[str]) -> dict[str, int]:
    """Returns the pieces that can occur in folded words in `scripts`. Digits and punctuation are in every script."""
    texts = {piece: piece.removeprefix("##").removeprefix(WORD_START) for piece in filter_pieces(vocabulary, scripts)}
    return {piece: vocabulary[piece] for piece, text in texts.items() if is_single_token(text)}


def _fit_pca(vectors: Float[np.ndarray, "piece hidden"]) -> Arrays:
    mean = vectors.mean(axis=0, dtype=np.float64)
    _, axes = np.linalg.eigh(np.cov(vectors, rowvar=False))
    return {"centre": mean, "axes": axes[:, ::-1][:, :PCA_DIM]}


def _apply_pca(vectors: Float[np.ndarray, "row hidden"], basis: Arrays) -> Float[np.ndarray, "row dim"]:
    return ((vectors - basis["centre"]) @ basis["axes"]).astype(np.float16)


def _load_or_compute(prefix: str, key: object, compute_arrays: Callable[[], Arrays]) -> Arrays:
    digest = hashlib.sha256(msgspec.json.encode(key)).hexdigest()
    path = get_cache_directory("vectors") / f"{prefix}-{digest[:24]}.safetensors"
    if not path.exists():
        with write_atomically(path) as temporary_path:
            write_arrays(temporary_path, compute_arrays())
    try:
        return read_arrays(path)
    except InputError as error:
        raise InputError(f"{error} Delete it, and it will be recomputed.") from None
