"""Data augmentation for G-SAT: builds new single-turn dialogues from the training turns.

All words that it inserts come from those turns or from the schema, so it works in any language.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gsat_jax.dialogue import Act, Dialogue, Labels, Turn
from gsat_jax.runtime.randomness import sample_item
from gsat_jax.schema import Schema
from gsat_jax.text.normalization import DONTCARE
from gsat_jax.text.tokenization import fold_text, tokenize
from gsat_jax.text.value_matching import ValueMatcher

_MAX_ANSWER_WORDS = 2  # the later words of an answer to a confirmation are mostly about something else
_NEGATION_WINDOW = 3  # words before a value
_MIN_NEGATION_COUNT, _MIN_NEGATION_FRACTION = 3, 0.5
_MIN_MISSPELLED_LENGTH, _WORD_MISSPELL_PROBABILITY = 5, 0.4
_MIN_COMPOUND_LENGTH = 8
_MIN_NEAR_MISS_LENGTH, _NEAR_MISS_EDIT_COUNTS = 6, (2, 3, 3)
_PROMPT_ACT_NAMES = ("request", "confirm", "select")
_MIN_PROMPT_COUNT, _MIN_PROMPT_FRACTION = 3, 0.1
_MAX_INSERTED_ACTS = 3


class AugmentationPool(NamedTuple):
    """The single-turn dialogues and the words that augmentation samples from.

    Attributes:
        informing_turns: Turns that mention every value that they inform.
        declining_turns: Turns that inform nothing, though the user ("is it cheap?") or the system mentions a value.
        confirmation_answers: The first words of answers to a confirmation, and whether they accepted its value.
            Acceptances and refusals are separate lists, so that the rarer class is sampled as often as the other.
        negation_words: Words that mostly precede declined values, such as "not", repeated by their count there.
        filler_words: Other words that inform and request nothing, repeated by the square root of their count.
        statement_act_names: The names of system acts that neither ask for a slot nor propose a value.
    """

    informing_turns: list[Dialogue]
    declining_turns: list[Dialogue]
    confirmation_answers: list[list[tuple[str, bool]]]
    negation_words: list[str]
    filler_words: list[str]
    statement_act_names: list[str]


def build_augmentation_pool(dialogues: Sequence[Dialogue], matcher: ValueMatcher) -> AugmentationPool:
    """Returns the pool of `dialogues`, each of which has one turn with all its state changes in `informs`."""
    informing_turns, declining_turns = [], []
    answers: dict[bool, list[tuple[str, bool]]] = defaultdict(list)
    filler_counts, counts_before_value, counts_before_declined = Counter[str](), Counter[str](), Counter[str]()
    for dialogue in dialogues:
        (turn,), (labels,) = dialogue.turns, dialogue.labels
        informs, (words, mentions) = labels.informs or {}, matcher.find_in_text(turn.user)
        state_values = {(slot, value) for slot, values in labels.state.items() for value in values}
        accepted_starts = {mention.start for mention in mentions if (mention.slot, mention.value) in state_values}
        exact_starts = {mention.start for mention in mentions if mention.similarity == 1}
        for start in sorted(exact_starts):
            window = range(max(start - _NEGATION_WINDOW, 0), start)
            preceding = [words[index] for index in window if words[index].isalpha() and index not in exact_starts]
            counts_before_value.update(preceding)
            counts_before_declined.update([] if start in accepted_starts else preceding)
        offered_values = {(act.slot, act.value) for act in turn.system_acts if act.act == "confirm"}
        mentions_all_informs = informs.items() <= {(mention.slot, mention.value) for mention in mentions}
        if offered_values and turn.user and all(mention.start >= _MAX_ANSWER_WORDS for mention in mentions):
            is_accepted = offered_values <= state_values
            answers[is_accepted] += [(" ".join(words[: count + 1]), is_accepted) for count in range(_MAX_ANSWER_WORDS)]
        if informs and mentions_all_informs:
            informing_turns.append(dialogue)
        asks_about_value = any(mention.slot in labels.requests for mention in mentions)
        has_declined_value = exact_starts - accepted_starts or offered_values - state_values or asks_about_value
        if not informs and turn.user and has_declined_value:
            declining_turns.append(dialogue)
        elif mentions_all_informs and not labels.requests:
            mention_indices = {index for mention in mentions for index in range(mention.start, mention.end)}
            filler_counts.update(word for index, word in enumerate(words) if index not in mention_indices)
    negations = {
        word: count
        for word, count in counts_before_declined.items()
        if count >= max(_MIN_NEGATION_COUNT, _MIN_NEGATION_FRACTION * counts_before_value[word])
    }
    fillers = {word: math.isqrt(count) for word, count in filler_counts.items() if word not in negations}
    return AugmentationPool(
        informing_turns=informing_turns,
        declining_turns=declining_turns,
        confirmation_answers=list(answers.values()),
        negation_words=list(Counter(negations).elements()),
        filler_words=list(Counter(fillers).elements()),
        statement_act_names=_find_statement_act_names(dialogues),
    )


def insert_system_acts(turn: Turn, act_names: Sequence[str], schema: Schema, rng: np.random.Generator) -> Turn:
    """Returns `turn` with random acts at random indices of `system_acts`. The turn's labels stay valid.

    `act_names` are sampled uniformly, so a rare name is trained as often as a common one. An act has a value of
    `schema`, dontcare, a slot and value that `schema` lacks, or no slot.
    """
    acts = list(turn.system_acts)
    for _ in range(rng.integers(_MAX_INSERTED_ACTS) + 1):
        slot, value = _sample_slot_value(schema, rng)
        unknown_slot = "".join(rng.permutation(list(slot + "x")))
        number = str(rng.integers(100))
        pairs: list[tuple[str | None, str | None]]
        pairs = [(slot, value), (slot, value), (slot, DONTCARE), (unknown_slot, number), (None, None)]
        acts.insert(rng.integers(len(acts) + 1), Act(sample_item(act_names, rng), *sample_item(pairs, rng)))
    return replace(turn, system_acts=tuple(acts))


def misspell_text(text: str, rng: np.random.Generator) -> str:
    """Returns `text` with some long words altered: a letter is dropped or doubled, or another word's suffix is added.

    The second half of a very long word may be replaced, which imitates another compound with the same prefix.
    """
    words = tokenize(text)
    for index, word in enumerate(words):
        if len(word) >= _MIN_MISSPELLED_LENGTH and word.isalpha() and rng.random() < _WORD_MISSPELL_PROBABILITY:
            offset, other_word = rng.integers(1, len(word)), sample_item(words, rng)
            suffix = other_word[-rng.integers(1, 5) :] if other_word.isalpha() else ""
            dropped, doubled = word[:offset] + word[offset + 1 :], word[: offset + 1] + word[offset:]
            variants = [dropped, doubled, word + suffix, word[:-2] + suffix]
            if len(word) >= _MIN_COMPOUND_LENGTH and rng.random() < 0.5:
                variants = [word[: len(word) // 2] + suffix + (sample_item(words, rng)[-3:] if suffix else "")]
            words[index] = sample_item(variants, rng)
    return " ".join(words)


def invent_word(word: str, filler_words: Sequence[str], rng: np.random.Generator) -> str:
    """Returns a word that is not a typo of `word`: a near miss of 2 or 3 edits, or parts of `filler_words` joined.

    A number gets one more digit.
    """
    if word.isdigit():
        offset = rng.integers(len(word) + 1)
        return f"{word[:offset]}{rng.integers(10)}{word[offset:]}"
    parts = [filler for _ in range(8) if (filler := sample_item(filler_words, rng)).isalpha()] or [word[::-1]]
    if len(word) < _MIN_NEAR_MISS_LENGTH or rng.random() < 0.5:
        return "".join(sample_item(parts, rng)[:3] for _ in range(2)) + word[-rng.integers(1, 4) :]
    characters = list(word)
    for index in rng.choice(len(word) - 2, sample_item(_NEAR_MISS_EDIT_COUNTS, rng), replace=False):
        characters[index] = sample_item("".join(parts), rng) + (characters[index] if rng.random() < 0.25 else "")
    return "".join(characters)


def reword_turn(
    dialogue: Dialogue,
    matcher: ValueMatcher,
    filler_words: Sequence[str],
    rng: np.random.Generator,
    negation_word: str | None = None,
) -> Dialogue:
    """Returns a turn with one value that the single turn of `dialogue` informs, between random `filler_words`.

    With a `negation_word` before it, the value is labelled as declined. The model thus learns to accept a value in an
    unseen context unless it is negated.
    """
    (words, mentions), informs = matcher.find_in_text(dialogue.turns[0].user), dialogue.labels[0].informs or {}
    mention = sample_item([mention for mention in mentions if informs.get(mention.slot) == mention.value], rng)
    if any(other.start == mention.start for other in mentions if other != mention):
        return dialogue  # only the original context determines which slot the value fills

    def sample_fillers(max_count: int) -> list[str]:
        return [sample_item(filler_words, rng) for _ in range(rng.integers(max_count + 1) if filler_words else 0)]

    if negation_word:
        prefix, suffix = [*sample_fillers(1), negation_word, *sample_fillers(1)], [","][: rng.integers(2)]
    else:
        prefix, suffix = sample_fillers(5), sample_fillers(2)
    turn = replace(dialogue.turns[0], user=" ".join([*prefix, *words[mention.start : mention.end], *suffix]))
    labels = Labels({}, informs={} if negation_word else {mention.slot: mention.value})
    return Dialogue(dialogue.id, (turn,), (labels,))


def substitute_requested_value(
    dialogue: Dialogue, schema: Schema, matcher: ValueMatcher, rng: np.random.Generator
) -> Dialogue:
    """Puts a random value into a turn that requests a slot by one of its values: "is it cheap?" -> "is it thai?".

    Returns any other single-turn `dialogue` unchanged.
    """
    (turn,), (labels,) = dialogue.turns, dialogue.labels
    words, mentions = matcher.find_in_text(turn.user)
    if len(mentions) != 1 or mentions[0].slot not in labels.requests:
        return dialogue
    (mention,), (slot, value) = mentions, _sample_slot_value(schema, rng)
    requests = tuple(slot if name == mention.slot else name for name in labels.requests)
    turn = Turn(" ".join([*words[: mention.start], value, *words[mention.end :]]))
    return Dialogue(dialogue.id, (turn,), (Labels({}, requests, informs={}),))


def swap_request(dialogue: Dialogue, schema: Schema, rng: np.random.Generator) -> Dialogue:
    """Replaces a request of the single-turn `dialogue` with a random one, if exactly one word starts with its name."""
    (turn,), (labels,) = dialogue.turns, dialogue.labels
    old_name, new_name = sample_item(labels.requests, rng), sample_item(schema.request_names, rng)
    words = tokenize(turn.user)
    name_indices = [index for index, word in enumerate(words) if word.startswith(fold_text(old_name))]
    if len(name_indices) != 1 or new_name in labels.requests or turn.asr:
        return dialogue
    words[name_indices[0]] = new_name
    requests = tuple(new_name if name == old_name else name for name in labels.requests)
    return Dialogue(dialogue.id, (replace(turn, user=" ".join(words)),), (replace(labels, requests=requests),))


def build_confirmation_turn(answer: tuple[str, bool], schema: Schema, rng: np.random.Generator) -> Dialogue:
    """Returns a turn in which the system confirms a random value. `answer` is (user text, whether it accepts)."""
    (text, is_accepted), (slot, value) = answer, _sample_slot_value(schema, rng)
    turn = Turn(text, system_acts=(Act("confirm", slot, value),))
    return Dialogue("", (turn,), (Labels({}, informs={slot: value} if is_accepted else {}),))


def splice_turns(base: Dialogue, other: Dialogue, rng: np.random.Generator) -> Dialogue:
    """Returns the single turn of `base` with the user text of `other` prepended or appended.

    If both inform a slot, the later value is the label, as in a correction. Only `informs` and `requests` are set.
    """
    first, second = (base, other) if rng.random() < 0.5 else (other, base)
    (first_labels,), (second_labels,) = first.labels, second.labels
    turn = replace(base.turns[0], user=f"{first.turns[0].user} {second.turns[0].user}")
    informs = {**(first_labels.informs or {}), **(second_labels.informs or {})}
    return Dialogue(base.id, (turn,), (Labels({}, first_labels.requests + second_labels.requests, informs),))


def _find_statement_act_names(dialogues: Sequence[Dialogue]) -> list[str]:
    """Returns the system act names of the single-turn `dialogues`, except those of prompts.

    A prompt has a slot without a value, or a value that the turn then sets. The user's answer depends on it.
    """
    act_counts, prompt_counts = Counter[str](), Counter[str]()
    for dialogue in dialogues:
        informs = dialogue.labels[0].informs or {}
        for act in dialogue.turns[0].system_acts:
            act_counts[act.act] += 1
            prompt_counts[act.act] += act.slot is not None and act.value in (None, informs.get(act.slot))
    return [
        name
        for name, count in sorted(act_counts.items())
        if name not in _PROMPT_ACT_NAMES
        and prompt_counts[name] < min(count, max(_MIN_PROMPT_COUNT, _MIN_PROMPT_FRACTION * count))
    ]


def _sample_slot_value(schema: Schema, rng: np.random.Generator) -> tuple[str, str]:
    slot = sample_item(list(schema.slots), rng)
    return slot, sample_item(schema.slots[slot].values, rng)
