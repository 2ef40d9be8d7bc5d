"""Text to words."""

from gsat_jax.text.tokenization import WORD, fold_text, tokenize


def test_ascii_is_split_as_any_other_text_is():
    for character in map(chr, range(128)):
        text = f"{character}aB{character}{character}9 {character}"
        assert tokenize(text) == WORD.findall(fold_text(text))
