"""GloVe, fastText and character n-gram files."""

import pytest
from etils import epath

from gsat_jax import InputError
from gsat_jax.vectors import Vectors
from gsat_jax.vectors.sources import read_vectors
from gsat_jax.vectors.textfile import read_ngram_vectors, read_word_vectors


@pytest.fixture
def write_file(tmp_path):
    def write_file(content):
        path = epath.Path(tmp_path / "vectors.txt")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.mark.parametrize(
    "text",
    [
        "7 1 2\nthai -30 0.5\n",
        "2 2\n7 1 2 \nthai -3e1 .5 \n",
        "\ufeff7 1 2\r\n\r\nthai -30 0.5",
        ". . . 9 9\n7 1 2\nthai food 9 9\nthai 66 9 9\nthai\u00a0food 9 9\nthai -30 0.5\n",
        b"7 1 2\nthai\xff 9 9\nthai -30 0.5\n",
    ],
    ids=["glove", "fasttext", "windows", "keys with spaces", "a key that is not UTF-8"],
)
def test_rows_keep_their_scale(write_file, text):
    vectors = read_vectors([str(write_file(text))], [])
    assert vectors.embed(["7", "thai", "greek"]).tolist() == [[1, 2], [-30, 0.5], [0, 0]]


def test_the_folded_spelling_wins_or_else_the_first(write_file):
    path = write_file("Thai 1\nthai 2\nTHAI 3\nthai 4\nParis 5\nPARIS 6\nStraße 7\n")
    assert read_vectors([str(path)], []).embed(["thai", "paris", "strasse"]).tolist() == [[2], [5], [7]]


def test_only_the_first_words_and_the_required_are_kept(write_file):
    table = read_word_vectors(write_file("The 1\nof 2\nrare 3\nThai 4\nthe 5\n"), ["thai"], common_count=2)
    assert Vectors((table,)).embed(["the", "of", "rare", "thai"]).tolist() == [[5], [2], [0], [4]]


def test_a_word_is_the_mean_of_its_known_ngrams(write_file):
    path = write_file("1gram-t 99\n2gram-th 1\n3gram-#BEGIN#th 2\n3gram-#BEGIN#Th 99\n4gram-the#END# 6\n2gram-aa 8\n")
    vectors = read_vectors([f"ngrams:{path}"], ["the"])
    assert vectors.embed(["the", "moth", "thaaa", "x"]).tolist() == [[3], [1], [(1 + 2 + 8 + 8) / 4], [0]]
    assert read_ngram_vectors(path, ["aa"], common_count=1).index.parts == ("2gram-th", "2gram-aa")


@pytest.mark.parametrize(
    ("prefix", "text", "message"),
    [
        ("", "a 1 2\n\nb 1\n", "line 3 has 1 numbers, where 2 are expected"),
        ("", "a 1 2\nb 0.1 0.2 0.3\n", "line 2 has 3 numbers, where 2 are expected"),
        ("", "5 3\na 1 2\n", "line 2 has 2 numbers, where 3 are expected"),
        ("", "a 1 2\nb 1 two\n", "line 2: could not convert"),
        ("", "a 1 2\nb nan 2\n", "line 2: numbers must be finite"),
        ("", "a 1 2\nb 1e9 2\n", "line 2: numbers must be finite"),
        ("", b"PK\x03\x04\xff \x00", "line 1 is not a word and its numbers"),
        ("", "", "the file contains no word vectors"),
        ("", "2gram-th 1 2\n", "the file contains no word vectors.*ngrams:PATH"),
        ("ngrams:", "the 1 2\n", "the file contains no character n-grams"),
    ],
)
def test_errors_name_the_file_and_line(write_file, prefix, text, message):
    with pytest.raises(InputError, match=f"vectors.txt: {message}"):
        read_vectors([f"{prefix}{write_file(text)}"], [])
