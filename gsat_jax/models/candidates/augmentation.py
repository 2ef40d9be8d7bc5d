"""Data augmentation: a new random variant of each example in each epoch, to cover what the training data lacks.

It is language-independent: all words and values come from the training data and the pretrained vectors.
"""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from gsat_jax.augmentation.generator import TurnGenerator
from gsat_jax.dialogue import Act
from gsat_jax.errors import InputError
from gsat_jax.models.candidates.candidate_generation import get_system_offers
from gsat_jax.models.candidates.config import CandidateConfig
from gsat_jax.models.candidates.examples import Example, ValueTag, build_generated_example
from gsat_jax.models.candidates.schema_index import REMOVAL_SUFFIX, SchemaIndex
from gsat_jax.runtime.randomness import sample_item
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.utterance import Utterance
from gsat_jax.text.value_types import PARSED_TYPES, is_canonical, render_value, sample_value
from gsat_jax.vectors import Vectors

_PSEUDOWORD_VALUE_LENGTHS = (1, 1, 1, 2, 2, 2, 3, 3, 4, 5)
_TITLE_LENGTHS = (1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7)
_COMMON_WORD_COUNT = 50
_DICTIONARY_RANK_LIMITS = (500, 2_000, 6_000, 20_000)  # vector files list the most frequent words first
_PUNCTUATION = (", ", ": ", ": ", "-", "-", ". ", "! ", " & ")
_PUNCTUATION_PROBABILITY, _NUMBER_PROBABILITY = 0.06, 0.08  # per word boundary, and per title

_CORRECTION_PROBABILITY = 0.15  # per slot that the user mentions
_ORACLE_ACTS_PROBABILITY, _LOWERCASE_PROBABILITY = 0.08, 0.1  # per turn
_LIST_VARIATION_PROBABILITY = 0.4  # per item, and per list
_RERENDER_PROBABILITY, _TYPO_PROBABILITY = 0.5, 0.1  # per typed value, and per value of a closed slot
_INSERTION_PROBABILITY, _DISTINCTIVE_TYPES = 0.3, ("date", "time", "email", "phone")  # per turn
_MAX_SEPARATOR_WORDS = 3
_GENERATED_ACT_DROPOUT = 0.3
_MASK_PROBABILITY = 0.3  # per value in the state
_FULL_RATE_VALUE_COUNT = 20  # a slot with fewer training values gets fewer synthetic ones...
_MIN_RATE_FRACTION = 0.1  # ...down to this fraction of `invent_rate`


class ValueSynthesizer:
    """Samples unseen slot values, so that the tagger learns the context of values instead of memorizing them."""

    def __init__(self, words: Sequence[str], labels: Mapping[str, Sequence[str]], vectors: Vectors | None) -> None:
        self.words = [word for word in words if word.isalpha()]
        self._common, self._letters = self.words[:_COMMON_WORD_COUNT], "".join(self.words)
        self._rare = self.words[_COMMON_WORD_COUNT:] or self.words
        values = [value.lower().split() for values in labels.values() for value in values]
        self._value_words = [word for words in values for word in words if word.isalpha()] or self.words
        # Common words that training values begin with, such as "the".
        self._prefix_words = [
            words[0] for words in values if len(words) > 1 and words[0] in self.words[: 2 * _COMMON_WORD_COUNT]
        ]
        entries = vectors.list_words() if vectors else []
        self._dictionary = [word for word in entries if word.isalpha() and len(word) > 1]
        self._apostrophe_suffixes = [word for word in self.words if len(word) == 1] or self._letters

    def sample_pseudowords(self, rng: np.random.Generator) -> str:
        """Returns a phrase of words from other values, joined halves of two words, and random letters."""
        words = [self._sample_pseudoword(rng) for _ in range(sample_item(_PSEUDOWORD_VALUE_LENGTHS, rng))]
        if len(words) > 2 and rng.random() < 0.5:  # values may contain common words
            words[-2] = sample_item(self._common, rng)
        return " ".join(words)

    def sample_title(self, rng: np.random.Generator) -> str:
        """Returns content and function words, sometimes with punctuation, a number or a prefix word."""
        length = sample_item(_TITLE_LENGTHS, rng)
        # For the first word, the inner words and the last word.
        function_word_probabilities = [0.1, *[0.55] * (length - 2), 0.04] if length > 1 else [0.0]
        words = [
            self._sample_function_word(rng) if rng.random() < probability else self.sample_content_word(rng)
            for probability in function_word_probabilities
        ]
        if rng.random() < _NUMBER_PROBABILITY:
            words.insert(sample_item((0, length), rng), str(rng.integers(2, sample_item((5, 10, 30, 3_000), rng))))
        separators = [
            self._sample_punctuation(rng) if rng.random() < _PUNCTUATION_PROBABILITY else " " for _ in words[1:]
        ]
        prefix = f"{sample_item(self._prefix_words, rng)} " if self._prefix_words and rng.random() < 0.3 else ""
        return (
            prefix + "".join(separator + word for separator, word in zip(["", *separators], words, strict=True)).lower()
        )

    def sample_letters(self, count: int, rng: np.random.Generator) -> str:
        """Returns `count` letters, each as frequent as it is in the vocabulary."""
        return "".join(sample_item(self._letters, rng) for _ in range(count))

    def _sample_pseudoword(self, rng: np.random.Generator) -> str:
        value_word, other, draw = sample_item(self._value_words, rng), sample_item(self.words, rng), rng.random()
        if draw < 0.4:
            return self.sample_letters(len(value_word), rng)
        return value_word if draw < 0.6 else value_word[: len(value_word) // 2 + 1] + other[len(other) // 2 :]

    def sample_content_word(self, rng: np.random.Generator) -> str:
        """Returns a word of the pretrained vectors, a rare word of the vocabulary, or a pseudoword."""
        if self._dictionary and rng.random() < 0.8:
            return self._dictionary[rng.integers(min(sample_item(_DICTIONARY_RANK_LIMITS, rng), len(self._dictionary)))]
        return sample_item(self._rare, rng) if rng.random() < 0.5 else self._sample_pseudoword(rng)

    def _sample_function_word(self, rng: np.random.Generator) -> str:
        draw = rng.random()
        if self._dictionary and draw < 0.7:
            return _sample_zipf(self._dictionary[: 2 * _COMMON_WORD_COUNT], rng)
        return sample_item(self._prefix_words if self._prefix_words and draw > 0.9 else self._common, rng)

    def _sample_punctuation(self, rng: np.random.Generator) -> str:
        return (
            sample_item(_PUNCTUATION, rng) if rng.random() < 0.7 else f"'{sample_item(self._apostrophe_suffixes, rng)} "
        )


class Augmenter:
    """Applies all augmentations to an example, at the rates in `config`."""

    def __init__(
        self,
        config: CandidateConfig,
        schema_index: SchemaIndex,
        words: Sequence[str],
        labels: Mapping[str, Sequence[str]],
        vectors: Vectors | None,
        examples: Iterable[Example] = (),
    ) -> None:
        """`words` is the vocabulary, and `labels` has each open slot's training values, both most frequent first."""
        has_lists = any(slot.multiple for slot in schema_index.definitions.values())
        self._separators = (_collect_separators(examples) if has_lists else []) or [", "]
        self._schema_index, self._vocabulary_words = schema_index, set(words)
        self._config = config
        self._schema_spellings = schema_index.known_values.schema_spellings
        self._slots, self._value_kinds = schema_index.definitions, schema_index.value_kinds
        self._language = schema_index.schema.language or "en"
        self._synthesizer = ValueSynthesizer(words, labels, vectors)
        self._values = {
            name: labels.get(name.removesuffix(REMOVAL_SUFFIX)) or slot.values for name, slot in self._slots.items()
        }
        labels = {name: self._values[name] for name in self._slots if name.removesuffix(REMOVAL_SUFFIX) in labels}
        # A slot with few training values, such as the day of the week, is unlikely to get unseen ones.
        novelty = {slot: (len(values) / _FULL_RATE_VALUE_COUNT) ** 2 for slot, values in labels.items()}
        if novel_slots := config.get_novel_slots():
            novelty = {slot: slot in novel_slots for slot in novelty}
        self._invent_rates = {
            slot: config.invent_rate * np.clip(fraction, _MIN_RATE_FRACTION, 1.0)
            for slot, fraction in novelty.items()
            if slot not in self._value_kinds
        }

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        hide_acts, add_user_acts, lowercase = rng.random(3) < (
            self._config.act_dropout,
            _ORACLE_ACTS_PROBABILITY,
            _LOWERCASE_PROBABILITY,
        )
        for augment in (
            self._vary_lists,
            self._toggle_list_membership,
            self._vary_restricted_values,
            self._insert_typed_value,
            self._substitute_synthetic_values,
            self._simulate_corrections,
            self._corrupt_repeated_values,
            self._apply_word_deletion,
            self._apply_noise_words,
        ):
            example = augment(example, rng)
        if hide_acts and example.turn.system:
            example = _replace_turn_fields(example, system_acts=())
        example = self._apply_text_dropout(example, rng)
        edits_list = any(self._slots[slot].multiple for slot in example.after)  # its acts are applied by rule
        if add_user_acts and not (example.turn.user_acts or edits_list):
            example = _add_oracle_user_acts(example, rng)
        return _replace_turn_fields(example, user=example.turn.user.lower()) if lowercase else example

    def generate_example(self, generator: TurnGenerator, rng: np.random.Generator) -> Example:
        """Returns an example from templates. Its wording is already varied, so only the system's turn may be hidden."""
        detects_unlisted = self._config.unlisted_rate > 0
        example = build_generated_example(
            generator.generate_turn(rng), self._schema_index, rng, detects_unlisted=detects_unlisted
        )
        hides_acts = example.turn.system and rng.random() < _GENERATED_ACT_DROPOUT
        return self._apply_text_dropout(_replace_turn_fields(example, system_acts=()) if hides_acts else example, rng)

    def sample_masked_keys(self, example: Example, rng: np.random.Generator) -> set[str]:
        """Returns a sample of the state's normalized values to treat as unknown, except active closed slots'."""
        keys = dict.fromkeys(normalize_value(value) for values in example.after.values() for value in values)

        def is_closed(key: str) -> bool:
            return any(
                self._slots[slot].closed and example.turn.is_slot_active(slot)
                for slot in self._schema_spellings.get(key, ())
            )

        return {key for key in keys if not is_closed(key) and rng.random() < _MASK_PROBABILITY}

    def _apply_text_dropout(self, example: Example, rng: np.random.Generator) -> Example:
        """Hides the system's text. Without acts, that makes many labels unpredictable, so its rate is squared."""
        rate = self._config.text_dropout ** (1 if example.turn.system_acts else 2)
        if not rate or rng.random() >= rate:
            return example
        return replace(_replace_turn_fields(example, system=""), system_tags=())

    def _vary_lists(self, example: Example, rng: np.random.Generator) -> Example:
        """Swaps or extends the mentioned items of `multiple` slots, and adds items to the previous lists."""
        for tag in () if example.turn.asr else example.user_tags:
            is_item = self._slots[tag.slot].multiple and tag.slot not in self._value_kinds
            if is_item and (item := self._sample_unused_item(tag.slot, example, rng)):
                with contextlib.suppress(InputError):  # the text exceeds the length limit of `Turn`
                    is_swap = rng.random() < 0.5
                    separator = sample_item(self._separators, rng)
                    example = (
                        _replace_values(example, {tag.value: item})
                        if is_swap
                        else _append_item(example, tag, separator, item)
                    )
        for slot, items in example.lists_before.items():
            if DONTCARE not in items and (item := self._sample_unused_item(slot, example, rng)):
                example = replace(example, lists_before=example.lists_before | {slot: (*items, item)})
        return example

    def _toggle_list_membership(self, example: Example, rng: np.random.Generator) -> Example:
        """Puts some added items in the previous list, and takes some removed ones out of it.

        Otherwise the network learns to remove any mentioned item that the list has, whatever the wording.
        """
        for tag in example.user_tags:
            if not self._slots[tag.slot].multiple or rng.random() >= _LIST_VARIATION_PROBABILITY:
                continue
            slot = tag.slot.removesuffix(REMOVAL_SUFFIX)
            item = self._schema_index.known_values.canonicalize(slot, tag.value, example.turn.local_time)
            previous = example.lists_before.get(slot, ())
            if item is None or DONTCARE in previous:
                continue
            items = tuple(other for other in previous if normalize_value(other) != normalize_value(item))
            lists = example.lists_before | {slot: (*items, item) if slot == tag.slot else items}
            example = replace(example, lists_before={name: items for name, items in lists.items() if items})
        return example

    def _sample_unused_item(self, slot: str, example: Example, rng: np.random.Generator) -> str | None:
        """Returns, with `_LIST_VARIATION_PROBABILITY`, a value of `slot` that `example` does not involve."""
        if not self._values[slot] or rng.random() >= _LIST_VARIATION_PROBABILITY:
            return None
        item = sample_item(self._values[slot], rng)
        texts = (
            example.turn.user,
            example.turn.system,
            *itertools.chain(*example.after.values(), *example.lists_before.values()),
        )
        return None if any(normalize_value(item) in normalize_value(text) for text in texts) else item

    def _vary_restricted_values(self, example: Example, rng: np.random.Generator) -> Example:
        """Rewrites the new values of typed and closed slots in the user's text, some as values that they do not allow.

        The target is then the new text: the decoder parses it, and reports it as unmatched if that fails.
        """
        for tag in () if example.turn.asr else example.user_tags:
            slot, key = self._slots[tag.slot], normalize_value(tag.value)
            if not (tag.slot in self._value_kinds or (slot.closed and self._config.unlisted_rate)):
                continue
            tags = example.user_tags + example.system_tags
            is_unique = sum(normalize_value(other.value) == key for other in tags) == 1
            spellings = example.after.get(tag.slot, ())
            if not (is_unique and spellings) or example.before.values.get(tag.slot) in spellings:
                continue
            is_allowed = tag.slot.endswith(REMOVAL_SUFFIX) or rng.random() >= self._config.unlisted_rate
            text = self._sample_spelling(tag, example, rng) if is_allowed else self._sample_unlisted_value(tag, rng)
            if not text or (not is_allowed and normalize_value(text) in self._schema_spellings):
                continue
            with contextlib.suppress(InputError):  # the text exceeds the length limit of `Turn`
                if not is_allowed and tag.slot in self._value_kinds and rng.random() < 0.5:
                    example = self._replace_with_non_answer(example, tag, rng)
                else:
                    is_typo = is_allowed and slot.type == "string"
                    others = tuple(item for item in spellings if slot.multiple and item != tag.value)
                    example = _replace_user_value(example, tag, text, spellings if is_typo else others)
        return example

    def _sample_spelling(self, tag: ValueTag, example: Example, rng: np.random.Generator) -> str | None:
        """Returns any expression of a typed slot's type, or a typo of a listed value. None leaves the text as it is."""
        slot, now = self._slots[tag.slot], example.turn.local_time
        if slot.type in PARSED_TYPES:
            if rng.random() >= _RERENDER_PROBABILITY:
                return None
            value = sample_item(self._values[tag.slot] or ("",), rng)
            if rng.random() < 0.5 or not is_canonical(slot.type, value):
                value = sample_value(slot.type, now, rng)
            return render_value(slot.type, value, self._language, now, rng)
        if slot.pattern is None and len(tag.value) > 4 and rng.random() < _TYPO_PROBABILITY:
            index = int(rng.integers(1, len(tag.value)))
            return tag.value[:index] + tag.value[index] * sample_item((0, 2), rng) + tag.value[index + 1 :]
        return None

    def _sample_unlisted_value(self, tag: ValueTag, rng: np.random.Generator) -> str | None:
        """Returns a corrupted form of the value of `tag`, or other words."""
        if not self._synthesizer.words:
            return None
        value, draw = tag.value, rng.random()
        if self._slots[tag.slot].pattern is not None and len(value) > 2:
            return value[: -int(rng.integers(1, 1 + len(value) // 2))] if draw < 0.7 else value + value[-1]
        if value.isdecimal() and self._slots[tag.slot].type == "string":
            return render_value("integer", sample_value("integer", None, rng), self._language, None, rng)
        if draw < 0.25 and len(value) > 5 and tag.slot not in self._value_kinds:  # as "peruvian" is to "persian"
            middle = len(value) // 2
            return value[:middle] + self._synthesizer.sample_letters(2, rng) + value[middle + 1 :]
        words = [self._synthesizer.sample_content_word(rng) for _ in range(3)]
        return " ".join([word for word in words if word not in self._vocabulary_words][: 1 + (draw > 0.85)])

    def _insert_typed_value(self, example: Example, rng: np.random.Generator) -> Example:
        """Inserts a value that only one slot can parse, so that such a value counts in contexts that the data lacks."""
        turn = example.turn
        if not self._value_kinds or turn.asr or rng.random() >= _INSERTION_PROBABILITY:
            return example
        frame = self._schema_index.get_frames(turn)[example.frame_index]
        choices = [
            (kind, rows[0])
            for kind, rows in frame.rows_by_kind.items()
            if kind in _DISTINCTIVE_TYPES and len(rows) == 1
        ]
        if not choices:
            return example
        kind, row = sample_item(choices, rng)
        slot, now, user = frame.row_names[row], turn.local_time, Utterance(turn.user)
        text = render_value(kind, sample_value(kind, now, rng), self._language, now, rng)
        is_ambiguous = any(
            "integer" in readings for readings in self._schema_index.parse_spans(Utterance(text), turn).values()
        )
        is_unchanged = slot not in example.after or example.before.values.get(slot) in example.after[slot]
        if is_ambiguous or not is_unchanged or any(tag.slot == slot for tag in example.user_tags):
            return example
        spans = [span for tag in example.user_tags for span in user.find_spans(tag.value)]
        word_count = len(user.words)
        index = sample_item([0, word_count, *(end for _, end in spans)], rng)
        offset = user.get_character_range(0, index).stop if index else 0
        with contextlib.suppress(InputError):  # the text exceeds the length limit of `Turn`
            example = replace(
                _replace_turn_fields(example, user=f"{user.text[:offset]} {text} {user.text[offset:]}", user_acts=()),
                after=example.after | {slot: (text,)},
                user_tags=(*example.user_tags, ValueTag(slot, text)),
            )
        return example

    def _replace_with_non_answer(self, example: Example, tag: ValueTag, rng: np.random.Generator) -> Example:
        """Replaces a turn that only gives the value of `tag` by unrelated words, which change nothing."""
        before = example.before.values
        if example.requests or any(
            slot != tag.slot and before.get(slot) not in example.after[slot] for slot in example.after
        ):
            return example
        after = {slot: (str(value),) for slot, value in before.items()}
        user = " ".join(self._synthesizer.sample_title(rng) for _ in range(2))
        return replace(_replace_turn_fields(example, user=user, user_acts=()), after=after, user_tags=(), acts=())

    def _substitute_synthetic_values(self, example: Example, rng: np.random.Generator) -> Example:
        """Replaces some open values with synthetic ones, so that the tagger must rely on their context."""
        if example.turn.asr or not self._synthesizer.words:
            return example
        tags, replacements = example.user_tags + example.system_tags, {}
        values = {
            normalize_value(value)
            for values in (*example.after.values(), [tag.value for tag in tags])
            for value in values
        }
        for key, tag in {normalize_value(tag.value): tag for tag in tags}.items():
            is_name = not any(map(str.isdigit, key)) and not any(key in other for other in values - {key})
            if is_name and rng.random() < self._invent_rates.get(tag.slot, 0.0):
                is_title = rng.random() < self._config.title_rate
                replacements[tag.value] = (
                    self._synthesizer.sample_title(rng) if is_title else self._synthesizer.sample_pseudowords(rng)
                )
        try:
            return _replace_values(example, replacements) if replacements else example
        except InputError:  # the text exceeds the length limit of `Turn`
            return example

    def _simulate_corrections(self, example: Example, rng: np.random.Generator) -> Example:
        """Replaces or removes the previous value of some slots that the user mentions."""
        values, ages = dict(example.before.values), dict(example.before.ages)
        for slot in dict.fromkeys(tag.slot for tag in example.user_tags if not self._slots[tag.slot].multiple):
            if not (self._values.get(slot) and slot in example.after and rng.random() < _CORRECTION_PROBABILITY):
                continue
            if values.pop(slot, None) is None or rng.random() < 0.5:
                values[slot] = sample_item(self._values[slot], rng)
                ages.setdefault(slot, int(rng.integers(3)))
        return replace(example, before=replace(example.before, values=values, ages=ages))

    def _corrupt_repeated_values(self, example: Example, rng: np.random.Generator) -> Example:
        """Removes or corrupts some previous values that the system repeats, so that the tracker learns to recover."""
        if not (self._config.mishear_rate and self._synthesizer.words):
            return example
        values = dict(example.before.values)
        for slot, value in get_system_offers(example.turn).items():
            is_repeated = values.get(slot) == value and value in example.after.get(slot, ())
            if is_repeated and rng.random() < self._config.mishear_rate * self._invent_rates.get(slot, 0.0):
                words = value.split()
                cut, longer = int(rng.integers(len(words) or 1)), [sample_item(self._synthesizer.words, rng), *words]
                if corrupted_words := sample_item((words[:cut], words[cut + 1 :], longer), rng):
                    values[slot] = " ".join(corrupted_words)
                else:
                    del values[slot]
        return replace(example, before=replace(example.before, values=values))

    def _apply_word_deletion(self, example: Example, rng: np.random.Generator) -> Example:
        return (
            _replace_turn_fields(example, user=_delete_adjacent_words(example, rng))
            if rng.random() < self._config.skip_rate
            else example
        )

    def _apply_noise_words(self, example: Example, rng: np.random.Generator) -> Example:
        if self._synthesizer.words and rng.random() < self._config.babble_rate:
            with contextlib.suppress(InputError):  # the text exceeds the length limit of `Turn`
                return _replace_turn_fields(example, user=self._insert_noise_words(example, rng))
        return example

    def _insert_noise_words(self, example: Example, rng: np.random.Generator) -> str:
        """Returns the user's text with noise words away from its values, so that not every unknown word is a value.

        With probability 0.5, a turn without values, requests, system acts or state changes is replaced by noise words,
        and an answer to a `request` act is reduced to its value. The model then sees one-phrase turns with both labels.
        """
        turn, before, user = example.turn, example.before.values, Utterance(example.turn.user)
        slots = filter(turn.is_slot_active, example.after.keys() | before.keys())
        changed = {slot for slot in slots if before.get(slot) not in example.after.get(slot, ())}
        if not example.requests and rng.random() < 0.5:
            if not (changed or example.user_tags or example.system_tags or turn.system_acts):
                return self._synthesizer.sample_pseudowords(rng)
            if len(example.user_tags) == 1 and changed == {(tag := example.user_tags[0]).slot}:
                is_answer = Act("request", tag.slot) in turn.system_acts
                if is_answer and (spans := user.find_spans(tag.value)) and tag.occurrence < 1:
                    return user.get_text(*spans[0])
        adjacent_indices = {
            index
            for tag in example.user_tags
            for start, end in user.find_spans(tag.value)
            for index in range(start - 1, end + 2)
        }
        indices = [index for index in range(len(user.words) + 1) if index not in adjacent_indices]
        if not indices:
            return f"{self._synthesizer.sample_pseudowords(rng)}, {user.text}"
        index = sample_item(indices, rng)
        cut = user.get_character_range(index, index + 1).start if index < len(user.words) else len(user.text)
        return f"{user.text[:cut]} {self._synthesizer.sample_pseudowords(rng)} {user.text[cut:]}"


def _sample_zipf(words: Sequence[str], rng: np.random.Generator) -> str:
    """Samples one of `words`, which are sorted by descending frequency, by Zipf's law."""
    return words[int((len(words) + 1) ** rng.random()) - 1]


def _replace_turn_fields(example: Example, **fields: object) -> Example:
    return replace(example, turn=replace(example.turn, **fields))


def _delete_adjacent_words(example: Example, rng: np.random.Generator) -> str:
    """Returns the user's text without 1 or 2 words beside a value, so that the tagger relies less on fixed phrases."""
    user = Utterance(example.turn.user)
    spans = [span for tag in example.user_tags for span in user.find_spans(tag.value)]
    if not spans:
        return user.text
    value_indices = {index for span in spans for index in range(*span)}
    (start, end), count = sample_item(spans, rng), int(rng.integers(1, 3))
    deleted = range(start - count, start) if rng.random() < 0.6 else range(end, end + count)
    if deleted.start < 0 or deleted.stop > len(user.words) or not value_indices.isdisjoint(deleted):
        return user.text
    characters = user.get_character_range(deleted.start, deleted.stop)
    return f"{user.text[: characters.start]} {user.text[characters.stop :]}"


def _collect_separators(examples: Iterable[Example]) -> list[str]:
    """Returns each text between two consecutive values of one slot in a user's turn, such as " and "."""
    separators = []
    for example in examples:
        user = Utterance(example.turn.user)
        spans = sorted((span, tag.slot) for tag in example.user_tags for span in user.find_spans(tag.value))
        for (first, first_slot), (second, second_slot) in itertools.pairwise(spans):
            if first_slot == second_slot and 0 < second[0] - first[1] <= _MAX_SEPARATOR_WORDS:
                separators.append(
                    user.text[user.get_character_range(*first).stop : user.get_character_range(*second).start]
                )
    return separators


def _append_item(example: Example, tag: ValueTag, separator: str, item: str) -> Example:
    """Returns `example` with `item` after the item of `tag` in the user's text, added or removed as that one is."""
    user, slot = Utterance(example.turn.user), tag.slot.removesuffix(REMOVAL_SUFFIX)
    if len(spans := user.find_spans(tag.value)) != 1 or tag.slot not in example.after:
        return example
    offset, lists_before = user.get_character_range(*spans[0]).stop, example.lists_before
    return replace(
        _replace_turn_fields(example, user=user.text[:offset] + separator + item + user.text[offset:], user_acts=()),
        after=example.after | {tag.slot: (*example.after[tag.slot], item)},
        user_tags=(*example.user_tags, ValueTag(tag.slot, item)),
        lists_before=lists_before if slot == tag.slot else lists_before | {slot: (*lists_before[slot], item)},
    )


def _replace_user_value(example: Example, tag: ValueTag, text: str, other_targets: tuple[str, ...]) -> Example:
    """Returns `example` with `text` as the value of `tag` in the user's text, and as an accepted target of its slot."""
    user = Utterance(example.turn.user)
    spans, new_text = user.find_spans(tag.value), user.text
    if len(spans) != 1:
        return example
    characters = user.get_character_range(*user.complete_span(*spans[0]))
    new_text = new_text[: characters.start] + text + new_text[characters.stop :]
    return replace(
        _replace_turn_fields(example, user=new_text, user_acts=()),
        after=example.after | {tag.slot: (text, *other_targets)},
        user_tags=tuple(ValueTag(tag.slot, text) if other == tag else other for other in example.user_tags),
    )


def _replace_values(example: Example, new_values: dict[str, str]) -> Example:
    """Returns `example` with each key of `new_values` replaced by its value. Texts keep their capitalization."""
    replacements = {normalize_value(old): name for old, name in new_values.items()}
    turn = example.turn
    before = example.before

    def replace_in_text(text: str) -> str:
        utterance = Utterance(text)
        text = utterance.text
        spans = [(span, name) for old, name in new_values.items() for span in utterance.find_spans(old)]
        for span, name in sorted(spans, reverse=True):
            characters = utterance.get_character_range(*span)
            text = (
                text[: characters.start]
                + (name.title() if text[characters][:1].isupper() else name)
                + text[characters.stop :]
            )
        return text

    def replace_value(value: str) -> str:
        return replacements.get(normalize_value(value), value)

    def replace_in_records[Valued: (Act, ValueTag)](records: Sequence[Valued]) -> tuple[Valued, ...]:
        return tuple(replace(record, value=record.value and replace_value(record.value)) for record in records)

    def replace_in_lists(lists: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        return {slot: tuple(map(replace_value, values)) for slot, values in lists.items()}

    acts = {"system_acts": replace_in_records(turn.system_acts), "user_acts": replace_in_records(turn.user_acts)}
    values, offers = (
        {slot: replace_value(str(value)) for slot, value in by_slot.items()}
        for by_slot in (before.values, before.offers)
    )
    return replace(
        example,
        turn=replace(
            turn,
            user=replace_in_text(turn.user),
            system=replace_in_text(turn.system),
            candidates=replace_in_lists(turn.candidates),
            **acts,
        ),
        before=replace(before, values=values, offers=offers),
        after=replace_in_lists(example.after),
        lists_before=replace_in_lists(example.lists_before),
        user_tags=replace_in_records(example.user_tags),
        system_tags=replace_in_records(example.system_tags),
    )


def _add_oracle_user_acts(example: Example, rng: np.random.Generator) -> Example:
    """Adds the gold changes and requests as `user_acts`, so that those work on a model whose data had none."""
    changed_values = {
        slot: values[0] for slot, values in example.after.items() if example.before.values.get(slot) not in values
    }
    acts = (
        *(Act("inform", *entry) for entry in changed_values.items()),
        *(Act("request", name) for name in example.requests),
    )
    if acts and rng.random() < 0.5:  # the acts must take effect even without text
        return replace(_replace_turn_fields(example, user_acts=acts, user="", asr=()), user_tags=(), acts=())
    return _replace_turn_fields(example, user_acts=acts)
