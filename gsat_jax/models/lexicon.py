"""Maps a word to its id in the trained embedding, and to a frozen vector, which unseen words have too."""

import itertools
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float

from gsat_jax.vectors import Vectors

PADDING, UNKNOWN = 0, 1
_NGRAM_SIZES = (3, 4, 5)


class Lexicon:
    """The training vocabulary, and the two parts of a frozen vector: hashed character n-grams, then pretrained.

    With a pretrained `encoder`, there are no n-grams, and a word also has an input embedding of `input_dim` entries.
    """

    def __init__(self, words: Sequence[str], spelling_dim: int, vectors: Vectors | None) -> None:
        self._ids = {word: index for index, word in enumerate(words, start=UNKNOWN + 1)}
        self.encoder = vectors.encoder if vectors else None
        self._spelling_dim, self._vectors = 0 if self.encoder else spelling_dim, vectors
        self.size = len(words) + UNKNOWN + 1
        self.frozen_dim = self._spelling_dim + (vectors.dim if vectors else 0)
        self.input_dim = self.encoder.bert.dim if self.encoder else 0

    def get_word_id(self, word: str) -> int:
        """Returns the row of `word` in the trained embedding, or `UNKNOWN`."""
        return self._ids.get(word, UNKNOWN)

    def embed_frozen(self, words: Sequence[str]) -> Float[np.ndarray, "word frozen"]:
        """Returns the frozen vector of each of `words`."""
        ngram_vectors = embed_character_ngrams(words, self._spelling_dim)
        return np.hstack([ngram_vectors, self._vectors.embed(words)]) if self._vectors else ngram_vectors

    def embed_input(self, word: str, markers: tuple[str, str]) -> Float[np.ndarray, " input"]:
        """Returns the input embedding of `word`, in its typed case. `markers` are the start and separator tokens."""
        if self.encoder is None:
            return np.zeros(0, np.float32)
        if word in markers:
            return self.encoder.start_embedding if word == markers[0] else self.encoder.separator_embedding
        return self.encoder.embed_word(word)

    def extract_pretrained(self, frozen: Float[np.ndarray, "*word frozen"]) -> Float[np.ndarray, "*word pretrained"]:
        """Returns the pretrained part of `frozen`, L2-normalised. It is empty for a model without vectors."""
        pretrained = frozen[..., self._spelling_dim :]
        return pretrained / np.maximum(np.linalg.norm(pretrained, axis=-1, keepdims=True), 1e-6)


def find_common_words(words_by_dialogue: Iterable[Iterable[str]], min_dialogue_count: int) -> set[str]:
    """Returns the words that occur in at least `min_dialogue_count` dialogues.

    A model directory stores its vocabulary, and a rarer word may be one person's name or card number.
    """
    dialogue_counts = Counter(word for words in words_by_dialogue for word in set(words))
    return {word for word, count in dialogue_counts.items() if count >= min_dialogue_count}


def embed_character_ngrams(words: Sequence[str], dim: int) -> Float[np.ndarray, "word dim"]:
    """Returns each word's character n-grams, feature-hashed. Typos and inflections get vectors near their stem's."""
    if not (dim and words):
        return np.zeros((len(words), dim), np.float32)
    hashed = list(map(_hash_ngrams, words))
    counts, hashes = np.array(list(map(len, hashed))), np.fromiter(itertools.chain.from_iterable(hashed), np.int64)
    indices = np.repeat(np.arange(len(words)) * dim, counts) + (hashes >> 1) % dim
    sums = np.bincount(indices, 1.0 - 2 * (hashes & 1), len(words) * dim).reshape(len(words), dim)
    return (sums / np.sqrt(counts)[:, None]).astype(np.float32)


def _hash_ngrams(word: str) -> list[int]:
    delimited = f"<{word}>"
    return [
        zlib.crc32(delimited[start : start + size].encode())
        for size in _NGRAM_SIZES
        for start in range(len(delimited) - size + 1)
    ]
