"""Frozen word vectors at inference time: a lookup table per source, their concatenation, and its saved directory.

A word without a row of its own is split into parts: character n-grams, or the pieces of a pretrained tokenizer. The
frozen part of `--encoder=transformer` is stored with the vectors.
"""

import dataclasses
import itertools
import math
import unicodedata
from collections.abc import Collection, Container, Iterable, Sequence
from typing import Annotated

import msgspec
import numpy as np
import tokenizers
from etils import epath
from jaxtyping import Float, Float32

from gsat_jax.errors import InputError, prefix_errors
from gsat_jax.io.files import Arrays, read_arrays, write_arrays, write_atomically
from gsat_jax.io.records import Record, convert_to_type, read_versioned_json
from gsat_jax.nn.bert import Bert, BertConfig, iterate_mean_states
from gsat_jax.text.tokenization import split_words, tokenize

FORMAT_VERSION = 1
_INDEX_FILE, _ROWS_FILE = "vectors.json", "vectors.safetensors"
NGRAM_BEGIN, NGRAM_END = "#BEGIN#", "#END#"
WORD_START = "▁"  # SentencePiece's marker for the start of a word
_BYTE_LEVEL_WORD_START = "Ġ"
_ENCODER_PREFIX = "encoder/"  # of the stored arrays of a `PretrainedEncoder`
_TEXTS_PER_BATCH, _TEXT_LENGTH_MULTIPLE = 8, 32


class TableIndex(Record, frozen=True):
    """The keys of a table's rows: first its words, then its parts.

    Attributes:
        words: Words that have a row of their own.
        parts: Parts of words. Any other word is the mean of its known parts.
        tokenizer: The text of the `tokenizer.json` that splits a word into parts. Without one, parts are n-grams.
        unit_length: Whether a word's vector is L2-normalised.
    """

    words: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()
    tokenizer: str | None = None
    unit_length: bool = False


class VectorTable:
    """The vectors of one source, whatever its file format. It is immutable."""

    def __init__(self, index: TableIndex, rows: Float[np.ndarray, "..."]) -> None:
        count = len(index.words) + len(index.parts)
        if rows.ndim != 2 or len(rows) != count:
            raise InputError(f"there are {count:,} entries, but their vectors have the shape {rows.shape}.")
        if not np.isfinite(rows).all():
            raise InputError("some vectors contain values that are not finite (NaN or infinity).")
        self.index, self.rows = index, rows
        self._word_rows = {word: row for row, word in enumerate(index.words)}
        self._part_rows = {part: row for row, part in enumerate(index.parts, start=len(index.words))}
        self._split_word = extract_ngrams if index.tokenizer is None else PieceTokenizer(index.tokenizer).split_word

    def embed(self, words: Sequence[str]) -> Float32[np.ndarray, "word dim"]:
        """Returns for each of `words` its own row, or else the mean of its known parts' rows, or else zeros."""
        row_indices = list(map(self._get_row_indices, words))
        counts, totals = np.array(list(map(len, row_indices)), int), np.zeros((len(words), self.rows.shape[1]))
        rows, starts = (
            self.rows[list(itertools.chain.from_iterable(row_indices))],
            (np.cumsum(counts) - counts)[counts > 0],
        )
        totals[counts > 0] = np.add.reduceat(rows.astype(np.float64), starts)
        scales = np.linalg.norm(totals, axis=1) if self.index.unit_length else counts
        return (totals / np.where(scales > 0, scales, 1)[:, None]).astype(np.float32)

    def _get_row_indices(self, word: str) -> list[int]:
        if word in self._word_rows:
            return [self._word_rows[word]]
        return [self._part_rows[part] for part in self._split_word(word) if part in self._part_rows]


class EncoderIndex(Record, frozen=True):
    """The description of a `PretrainedEncoder`.

    Attributes:
        config: The model's config, with the number of layers that are kept.
        tokenizer: The text of its `tokenizer.json`.
        pieces: The keys of its embeddings' rows. The first three are its start, separator and unknown tokens.
    """

    config: BertConfig
    tokenizer: str
    pieces: Annotated[tuple[str, ...], msgspec.Meta(min_length=3)]


class PretrainedEncoder:
    """A BERT model as it was before fine-tuning: its tokenizer, word embeddings and layers. It is immutable.

    `arrays` has the weights of `Bert`, the "embeddings" of `index.pieces`, and their "mean".
    """

    def __init__(self, index: EncoderIndex, arrays: Arrays) -> None:
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise InputError("some of the encoder's weights are not finite float16 values.")
        self.index, self.arrays, weights = index, arrays, dict(arrays)
        self._embeddings, self._mean = weights.pop("embeddings"), weights.pop("mean")
        self.bert = Bert(index.config, weights)
        self.start_embedding, self.separator_embedding = self._embeddings[:2].astype(np.float32)
        self._rows = {piece: row for row, piece in enumerate(index.pieces)}
        self._tokenizer = PieceTokenizer(index.tokenizer)

    def embed_word(self, word: str) -> Float32[np.ndarray, " dim"]:
        """Returns BERT's input for `word`: the sum of its pieces' embeddings, over the square root of their count."""
        rows = self._get_piece_rows(word)
        return self._embeddings[rows].sum(axis=0, dtype=np.float32) / math.sqrt(len(rows))

    def embed(self, words: Sequence[str]) -> Float32[np.ndarray, "word dim"]:
        """Returns static vectors for `words`: the mean of each one's pieces' embeddings, centered and normalized."""
        means = [self._embeddings[self._get_piece_rows(word)].mean(axis=0, dtype=np.float32) for word in words]
        return _normalize_rows(np.array(means, np.float32).reshape(-1, self.bert.dim) - self._mean)

    def encode_texts(self, texts: Sequence[str]) -> Float32[np.ndarray, "text dim"]:
        """Returns the normalized mean of the pretrained layers' states for the first window of each of `texts`."""

        def embed_text(text: str) -> Float32[np.ndarray, "token dim"]:
            words = split_words(text)[: self.bert.window_length - 2]
            return np.array([self.start_embedding, *map(self.embed_word, words), self.separator_embedding])

        distinct = sorted(dict.fromkeys(texts), key=len)
        padded = [*[""] * (-len(distinct) % _TEXTS_PER_BATCH), *distinct]
        batches = (list(map(embed_text, batch)) for batch in itertools.batched(padded, _TEXTS_PER_BATCH))
        states = itertools.chain.from_iterable(iterate_mean_states(self.bert, batches, _TEXT_LENGTH_MULTIPLE))
        state_by_text = dict(zip(padded, states, strict=True))
        return _normalize_rows(np.array([state_by_text[text] for text in texts]))

    def list_words(self) -> list[str]:
        """Returns the pieces without their word-start markers."""
        return [piece.lstrip(WORD_START + _BYTE_LEVEL_WORD_START) for piece in self.index.pieces]

    def _get_piece_rows(self, word: str) -> list[int]:
        """Tokenizes `word` as if a space precedes it, unless it is punctuation. Row 2 is the unknown token."""
        if word[:1].isalnum():
            pieces = self._tokenizer.split_word(" " + word)
        else:
            pieces = [piece for piece in self._tokenizer.split_word(word) if piece != WORD_START]
        return [self._rows.get(piece, 2) for piece in pieces] or [2]


class VectorsIndex(Record, frozen=True):
    """The contents of `vectors.json`."""

    format: int
    tables: tuple[TableIndex, ...]
    encoder: EncoderIndex | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Vectors:
    """Frozen vectors for any word: those of `tables` concatenated, or else those of `encoder`. It is thread-safe."""

    tables: tuple[VectorTable, ...]
    encoder: PretrainedEncoder | None = None

    @property
    def dim(self) -> int:
        """The dimension of a word's vector."""
        if self.encoder and not self.tables:
            return self.encoder.bert.dim
        return sum(table.rows.shape[1] for table in self.tables)

    def embed(self, words: Sequence[str]) -> Float32[np.ndarray, "word dim"]:
        """Returns the vectors of `words`, which are tokens of `tokenize`. A table gives zeros for an unknown word."""
        if self.encoder and not self.tables:
            return self.encoder.embed(words)
        return np.hstack([table.embed(words) for table in self.tables])

    def list_words(self) -> list[str]:
        """Returns the words and parts of words that have a vector of their own."""
        if self.encoder and not self.tables:
            return self.encoder.list_words()
        return [word for table in self.tables for word in (*table.index.parts, *table.index.words)]

    def serialize(self) -> tuple[VectorsIndex, Arrays]:
        """Returns the arguments of `deserialize`."""
        arrays = {str(table_index): table.rows for table_index, table in enumerate(self.tables)}
        if self.encoder:
            arrays |= {_ENCODER_PREFIX + name: array for name, array in self.encoder.arrays.items()}
        encoder_index = self.encoder.index if self.encoder else None
        return VectorsIndex(FORMAT_VERSION, tuple(table.index for table in self.tables), encoder_index), arrays

    @classmethod
    def deserialize(cls, index: VectorsIndex, arrays: Arrays) -> "Vectors":
        """Returns the vectors for which `serialize` returned `index` and `arrays`."""
        encoder_arrays = {
            name.removeprefix(_ENCODER_PREFIX): arrays[name] for name in sorted(arrays) if _ENCODER_PREFIX in name
        }
        table_names = {name for name in arrays if _ENCODER_PREFIX not in name}
        if table_names != set(map(str, range(len(index.tables)))) or bool(index.encoder) != bool(encoder_arrays):
            raise InputError(f"{_INDEX_FILE} and {_ROWS_FILE} do not list the same tables.")
        if not arrays:
            raise InputError(f"{_INDEX_FILE} lists no tables.")
        tables = tuple(VectorTable(table, arrays[str(table_index)]) for table_index, table in enumerate(index.tables))
        return cls(tables, PretrainedEncoder(index.encoder, encoder_arrays) if index.encoder else None)

    def save(self, directory: epath.Path, *, quantize: bool = False) -> None:
        """Writes the tables and the encoder to `directory`, atomically."""
        index, arrays = self.serialize()
        with write_atomically(directory) as temporary_directory:
            temporary_directory.mkdir()
            (temporary_directory / _INDEX_FILE).write_bytes(msgspec.json.encode(index))
            write_arrays(temporary_directory / _ROWS_FILE, arrays, quantize=quantize)

    @classmethod
    def load(cls, directory: epath.Path) -> "Vectors":
        """Reads the vectors that `save` wrote to `directory`."""
        with prefix_errors(directory / _INDEX_FILE):
            index = convert_to_type(read_versioned_json(directory / _INDEX_FILE, FORMAT_VERSION), VectorsIndex)
        arrays = read_arrays(directory / _ROWS_FILE)
        with prefix_errors(directory):
            return cls.deserialize(index, arrays)


class PieceTokenizer:
    """A pretrained model's tokenizer, applied to one word at a time. It is thread-safe."""

    def __init__(self, tokenizer_json: str) -> None:
        try:
            tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
            tokenizer.padding = tokenizer.truncation = None
            self._tokenizer = tokenizer.compile()
        except ValueError as error:
            raise InputError(f"the tokenizer cannot be read: {error}") from None

    def split_word(self, word: str) -> list[str]:
        """Returns the pieces of `word`, as they are spelled in the vocabulary."""
        ids = self._tokenizer.encode(word, add_special_tokens=False).ids
        return [self._tokenizer.id_to_token(piece_id) or "" for piece_id in ids]

    def encode_word(self, word: str) -> list[int]:
        """Returns the encoder's input ids for `word` alone: its pieces, between the special tokens."""
        return self._tokenizer.encode(word).ids

    def get_special_ids(self) -> list[int]:
        """Returns the ids of the start token and the separator token."""
        if len(special_ids := self.encode_word("")) != 2:
            raise InputError("tokenizer.json must put a sentence between two special tokens, as BERT's does.")
        return special_ids

    def get_vocabulary(self) -> dict[str, int]:
        """Returns the id of each piece, sorted by id."""
        return dict(sorted(self._tokenizer.get_vocab().items(), key=lambda entry: entry[1]))


def extract_ngrams(word: str) -> list[str]:
    """Returns the character 2-, 3- and 4-grams of `word`, keyed as in Hashimoto et al. 2017: `3gram-#BEGIN#th`."""
    symbols = [NGRAM_BEGIN, *word, NGRAM_END]
    return [
        f"{n}gram-{''.join(symbols[start : start + n])}" for n in (2, 3, 4) for start in range(len(symbols) - n + 1)
    ]


def prune_tokenizer(tokenizer_json: str, kept_pieces: Container[str]) -> str:
    """Returns a smaller, faster-loading tokenizer with the same output for words that can have only `kept_pieces`."""
    tokenizer = msgspec.json.decode(tokenizer_json)
    model = tokenizer["model"]
    if model.get("unk_id") is None:  # only Unigram has one; WordPiece maps a word to [UNK] if one piece is missing
        return tokenizer_json
    unknown = model["vocab"][model["unk_id"]]
    vocabulary = [
        unknown,
        *([piece, score] for piece, score in model["vocab"] if piece in kept_pieces or piece == WORD_START),
    ]
    tokenizer |= {"model": model | {"vocab": vocabulary, "unk_id": 0}, "added_tokens": [], "post_processor": None}
    return msgspec.json.encode(tokenizer).decode()


def is_single_token(text: str) -> bool:
    """Returns whether `text` can be a token of `tokenize`, or part of one. Capitals, "ß" and "[CLS]" cannot."""
    return tokenize(text) == [text]


def get_scripts(words: Iterable[str]) -> set[str]:
    """Returns the scripts of the letters in `words`, such as LATIN or CJK: the first word of each Unicode name."""
    return {unicodedata.name(letter, "").partition(" ")[0] for letter in set().union(*words) if letter.isalpha()}


def filter_pieces(pieces: Collection[str], scripts: set[str]) -> list[str]:
    """Returns the `pieces` whose letters are all in `scripts`."""
    excluded_letters = {letter for letter in set().union(*pieces) if not get_scripts([letter]) <= scripts}
    return list(filter(excluded_letters.isdisjoint, pieces))


def _normalize_rows(rows: Float32[np.ndarray, "row dim"]) -> Float32[np.ndarray, "row dim"]:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-6)
