"""The words and acts that a model has parameters for, and the frozen vectors of words and phrases."""

import functools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import regex
from jaxtyping import Float

from gsat_jax.augmentation.generator import SYSTEM_ACT_NAMES, list_template_words
from gsat_jax.dialogue import Act, Dialogue, Turn
from gsat_jax.errors import InputError, format_suggestion
from gsat_jax.models.base import ModelVocabulary
from gsat_jax.models.candidates.config import CandidateConfig
from gsat_jax.models.lexicon import Lexicon, find_common_words
from gsat_jax.schema import Schema
from gsat_jax.text.tokenization import tokenize
from gsat_jax.text.utterance import Utterance
from gsat_jax.text.value_types import PARSED_TYPES

SYSTEM_MARKER, USER_MARKER = "<system>", "<user>"
"""The tokens that precede each speaker's words."""

_DIGIT = regex.compile(r"\d")
_FULL_WEIGHT_LENGTH = 6  # in characters; shorter words have less weight in a phrase's vector

SYSTEM_ACT_PREFIX, USER_ACT_PREFIX = "system ", "user "
"""An act's name in `ModelVocabulary.acts` is one of these prefixes followed by `Act.act`."""
EXTERNAL_CANDIDATE_ACT = "outside candidate"
"""An entry of `ModelVocabulary.acts` if any training turn had `Turn.candidates`."""

LIST_EDIT_ACT = "list edit"
"""An entry of `ModelVocabulary.acts` if the training schema had a `multiple` slot."""
PARSED_VALUE_PREFIX = "parsed "
"""With `parse_values`, `ModelVocabulary.acts` has this prefix followed by each parsed type, and by "pattern"."""

OPTION_ACTS = ("option 1 of 2", "option 2 of 2", "option 1 of 3", "option 2 of 3", "option 3 of 3")
"""With templates, `ModelVocabulary.acts` has these sources for the options that the system lists."""

_MAX_VOCABULARY_SIZE = 30_000


class WordEmbedder:
    """Looks words up in `lexicon` after `mask_long_number`, and returns unit vectors.

    The vectors are not trained, so a new slot or value needs no parameters.
    """

    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self._embed_cached = functools.lru_cache(maxsize=2**15)(
            lambda word: normalize_vector(lexicon.embed_frozen([word])[0])
        )

    def get_word_id(self, word: str) -> int:
        """Returns the row of `word` in the trained embeddings."""
        return self.lexicon.get_word_id(mask_long_number(word))

    def embed_word(self, word: str) -> Float[np.ndarray, " frozen"]:
        """Returns the unit vector of `word`."""
        return self._embed_cached(mask_long_number(word))

    def embed_phrase(self, text: str) -> Float[np.ndarray, " frozen"]:
        """Returns the normalized, length-weighted sum of the vectors of the words in `text`."""
        if len(words := tokenize(text)) == 1:
            return self.embed_word(words[0])
        vectors = (self.embed_word(word) * min(len(word), _FULL_WEIGHT_LENGTH) for word in words)
        return normalize_vector(sum(vectors, np.zeros(self.lexicon.frozen_dim, np.float32)))


def mask_long_number(word: str) -> str:
    """Returns `word` with each digit replaced by 0 if it has over two characters, so long numbers share entries."""
    return _DIGIT.sub("0", word) if len(word) > 2 and not word.isalpha() else word


def normalize_vector(vector: Float[np.ndarray, " frozen"]) -> Float[np.ndarray, " frozen"]:
    """Returns `vector` scaled to length 1. A zero vector stays zero."""
    return vector / max(math.sqrt(vector.dot(vector)), 1e-6)


def build_vocabulary(
    config: CandidateConfig, schema: Schema, dialogues: Sequence[Dialogue], min_word_dialogues: int
) -> ModelVocabulary:
    """Returns the acts of `dialogues`, and the words in at least `max(2, min_word_dialogues)` of them.

    No word comes from `schema`. Words are sorted by descending frequency, which `augmentation` relies on.
    """
    _validate_novel_slots(config, schema)
    counts = Counter[str]()
    acts = {USER_ACT_PREFIX + "inform", USER_ACT_PREFIX + "request"}  # augmentation adds these to any data
    acts.update(LIST_EDIT_ACT for slot in schema.slots.values() if slot.multiple)
    if config.parse_values:
        acts.update(PARSED_VALUE_PREFIX + name for name in (*PARSED_TYPES, "pattern"))

    def scan_dialogue(dialogue: Dialogue) -> list[str]:
        texts = [text for turn in dialogue.turns for text in (turn.system, turn.get_weighted_hypotheses()[0][0])]
        counts.update(words := list(map(mask_long_number, {word for text in texts for word in Utterance(text).words})))
        acts.update(name for turn in dialogue.turns for name, _ in list_named_acts(turn))
        acts.update(USER_ACT_PREFIX + act.act for labels in dialogue.labels for act in labels.gold_acts)
        acts.update(EXTERNAL_CANDIDATE_ACT for turn in dialogue.turns if turn.candidates)
        return words

    common_words = find_common_words(map(scan_dialogue, dialogues), min_word_dialogues)
    words = sorted((word for word in common_words if counts[word] > 1), key=lambda word: (-counts[word], word))
    if config.template_rate:
        words = list(dict.fromkeys([*words, *map(mask_long_number, list_template_words(schema, dialogues))]))
        acts.update([SYSTEM_ACT_PREFIX + name for name in SYSTEM_ACT_NAMES], OPTION_ACTS)
    return ModelVocabulary(words=(SYSTEM_MARKER, USER_MARKER, *words[:_MAX_VOCABULARY_SIZE]), acts=tuple(sorted(acts)))


def list_named_acts(turn: Turn) -> list[tuple[str, Act]]:
    """Returns the system acts and then the user acts of `turn`, each with its name in `ModelVocabulary.acts`."""
    system_acts = [(SYSTEM_ACT_PREFIX + act.act, act) for act in turn.system_acts]
    return system_acts + [(USER_ACT_PREFIX + act.act, act) for act in turn.user_acts]


def _validate_novel_slots(config: CandidateConfig, schema: Schema) -> None:
    open_slots = [name for name, slot in schema.slots.items() if not slot.closed]
    for name in config.get_novel_slots():
        if name not in open_slots:
            raise InputError(
                f'--invent_for: the schema has no open slot "{name}". {format_suggestion(name, open_slots)}'
            )
