"""Builds G-SAT's training examples: single turns, augmented in each epoch, with their target outcomes."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from msgspec.structs import replace

from gsat_jax.augmentation.generator import TurnGenerator, count_generated_examples
from gsat_jax.dialogue import Dialogue, Labels, Turn
from gsat_jax.errors import InputError
from gsat_jax.models.gsat.augmentation import (
    AugmentationPool,
    build_augmentation_pool,
    build_confirmation_turn,
    insert_system_acts,
    invent_word,
    misspell_text,
    reword_turn,
    splice_turns,
    substitute_requested_value,
    swap_request,
)
from gsat_jax.models.gsat.config import GsatConfig
from gsat_jax.models.gsat.features import (
    AnnotatedToken,
    Featurizer,
    Token,
    TokenizedTurn,
    extract_questions,
    get_token_word,
)
from gsat_jax.models.gsat.output_layout import CLEAR, KEEP, REFUSE, REQUESTS, UNLISTED, OutputLayout
from gsat_jax.models.gsat.token_cache import TokenCache
from gsat_jax.runtime.padding import round_up_to_bucket
from gsat_jax.runtime.randomness import sample_item
from gsat_jax.schema import Schema
from gsat_jax.text.normalization import DONTCARE
from gsat_jax.text.tokenization import tokenize
from gsat_jax.text.value_matching import ValueMatcher
from gsat_jax.vectors import Vectors

_CONFIRMATION_PROBABILITY, _DECLINING_PROBABILITY = 0.15, 0.3  # for a turn sampled from the augmentation pool
_INVENTED_WORD_PROBABILITY = 0.4  # for an unlisted value; otherwise its words stay, and it is hidden from the schema
# The first two padded lengths; later ones double. Each length takes as long to compile as 500 steps take to run.
_SHORT_LENGTH, _MEDIUM_LENGTH = 20, 48
_GENERATED_MISSPELL_SCALE = 0.3  # generated turns have typos already
_MAX_GENERATION_ATTEMPTS, _MAX_ACT_OVERHEAD = 10, 12  # the tokens that markers and acts add to the words of a turn


class Example(NamedTuple):
    """One training turn, before augmentation.

    Attributes:
        dialogue: The turn as a single-turn dialogue, with all its state changes in `informs`.
        filled_slots: The slots that had a value other than dontcare before the turn.
        augmentation_pool: Shared by all examples.
    """

    dialogue: Dialogue
    filled_slots: tuple[str, ...]
    augmentation_pool: AugmentationPool


class TemplateExample(NamedTuple):
    """Stands for a turn that `generator` creates anew in each epoch."""

    generator: TurnGenerator
    augmentation_pool: AugmentationPool


class FeaturizedExample(NamedTuple):
    """A turn's feature rows, and masks of its targets, of dontcares that would overwrite, and of hidden values."""

    rows: Float[np.ndarray, "token column"]
    accepted: Bool[np.ndarray, " outcome"]
    dontcare_overwrite_mask: Bool[np.ndarray, " outcome"]
    hidden_mask: Bool[np.ndarray, " outcome"]


class ExampleBuilder(NamedTuple):
    """Splits dialogues into examples once, and augments and featurizes each example in every epoch."""

    config: GsatConfig
    schema: Schema
    output_layout: OutputLayout
    featurizer: Featurizer
    token_cache: TokenCache
    matcher: ValueMatcher

    def build_examples(self, dialogues: Sequence[Dialogue], vectors: Vectors | None) -> list[Example | TemplateExample]:
        """Returns one example for each scored turn of `dialogues`, and then those generated from templates."""
        single_turns, filled_slots = [], []
        for dialogue in dialogues:
            previous_state: dict[str, tuple[str, ...]] = {}
            for turn, labels, changes in zip(dialogue.turns, dialogue.labels, dialogue.iterate_changes(), strict=True):
                informs = {slot: value or CLEAR for slot, value in changes.items()}
                if labels.scored:
                    single_turns.append(Dialogue(dialogue.id, (turn,), (replace(labels, informs=informs),)))
                    filled_slots.append(_list_filled_slots(previous_state))
                previous_state = labels.state
        pool = build_augmentation_pool(single_turns, self.matcher)
        examples = [Example(dialogue, slots, pool) for dialogue, slots in zip(single_turns, filled_slots, strict=True)]
        if not (count := count_generated_examples(len(examples), self.config.template_rate)):
            return [*examples]
        return [*examples, *[TemplateExample(TurnGenerator(self.schema, dialogues, vectors), pool)] * count]

    def featurize_example(self, source: Example | TemplateExample, rng: np.random.Generator) -> FeaturizedExample:
        """Returns the arrays of a random augmentation of `source`.

        One ASR hypothesis is sampled by its score, whereas serving averages over all of them.
        """
        example = self._generate_example(source, rng) if isinstance(source, TemplateExample) else source
        dialogue, is_generated = example.dialogue, example is not source
        with contextlib.suppress(InputError):  # a turn that augmentation makes exceed `Turn`'s limits stays unchanged
            dialogue = dialogue if is_generated else self._augment_turn(dialogue, example.augmentation_pool, rng)
        (turn,), (labels,) = dialogue.turns, dialogue.labels
        texts, scores = zip(*turn.get_weighted_hypotheses(), strict=True)
        text = texts[rng.choice(len(texts), p=scores) if turn.asr else 0]
        if rng.random() < self.config.misspell_rate * (_GENERATED_MISSPELL_SCALE if is_generated else 1):
            text = misspell_text(text, rng)
        act_names = example.augmentation_pool.statement_act_names if self.config.insert_acts_rate else []
        if act_names and turn.system_acts and rng.random() < self.config.insert_acts_rate:
            with contextlib.suppress(InputError):  # as above
                turn = insert_system_acts(turn, act_names, self.schema, rng)
        questions = extract_questions(turn.system) if self.config.hide_acts_rate else ""
        # A generated turn may depend on any sentence of the system, and without acts only the questions are read.
        can_hide_acts = questions and (not is_generated or tokenize(questions) == tokenize(turn.system))
        if can_hide_acts and rng.random() < self.config.hide_acts_rate:
            turn = replace(turn, system_acts=())
        tokenized = self.featurizer.tokenize_with_mentions(turn, text)
        tokens, hidden_mask = tokenized.tokens, self._build_mask([])
        if self.config.unlisted_rate:
            if rng.random() < self.config.unlisted_rate:
                filler_words = example.augmentation_pool.filler_words if dialogue is example.dialogue else []
                tokens, labels, hidden_mask = self._make_value_unlisted(tokenized, labels, filler_words, rng)
            tokens = self._drop_word_ids(tokens, rng)
        if len(tokens) > _MEDIUM_LENGTH:  # do not compile a longer shape only because of augmentation
            (original_turn,), (original_labels,) = example.dialogue.turns, example.dialogue.labels
            original_text, _ = original_turn.get_weighted_hypotheses()[0]
            if len(original_tokens := self.featurizer.tokenize_turn(original_turn, original_text)) <= _MEDIUM_LENGTH:
                turn, labels, tokens, hidden_mask = (
                    original_turn,
                    original_labels,
                    original_tokens,
                    self._build_mask([]),
                )
        length = _SHORT_LENGTH if len(tokens) <= _SHORT_LENGTH else round_up_to_bucket(len(tokens), _MEDIUM_LENGTH)
        may_refuse = self.config.template_rate and not is_generated  # labels do not say if a value was refused
        refusals = self._list_no_op_refusals(turn, labels, tokenized) if may_refuse else []
        return FeaturizedExample(
            rows=self.token_cache.get_padded_rows(tokens, length),
            accepted=self._build_mask(self._get_targets(turn, labels) + refusals),
            dontcare_overwrite_mask=self._build_mask([(slot, DONTCARE) for slot in example.filled_slots]),
            hidden_mask=hidden_mask,
        )

    def _generate_example(self, example: TemplateExample, rng: np.random.Generator) -> Example:
        """Returns a generated turn that fits the medium length, and whose meaning does not depend on the state."""
        for _ in range(_MAX_GENERATION_ATTEMPTS):
            generated = example.generator.generate_turn(rng)
            turn, labels = generated.turn, generated.labels
            is_short = len(tokenize(f"{turn.system} {turn.user}")) <= _MEDIUM_LENGTH - _MAX_ACT_OVERHEAD
            if is_short and not generated.refers_to_state:
                break
        informs = dict.fromkeys(generated.refused, REFUSE) | dict.fromkeys(generated.cleared, CLEAR)
        informs |= dict.fromkeys(generated.unlisted, UNLISTED) if self.config.unlisted_rate else {}
        dialogue = Dialogue("", (turn,), (replace(labels, informs=informs | (labels.informs or {})),))
        return Example(dialogue, _list_filled_slots(generated.before.state), example.augmentation_pool)

    def _list_no_op_refusals(self, turn: Turn, labels: Labels, tokenized: TokenizedTurn) -> list[tuple[str, str]]:
        """Returns `REFUSE` for each unchanged slot in which it would refer only to other values than the current."""
        return [
            (slot, REFUSE)
            for slot, values in self.featurizer.find_refusable_values(turn, tokenized).items()
            if slot not in (labels.informs or {}) and values.isdisjoint(labels.state.get(slot, ()))
            if turn.is_slot_active(slot)
        ]

    def _make_value_unlisted(
        self, tokenized: TokenizedTurn, labels: Labels, filler_words: Sequence[str], rng: np.random.Generator
    ) -> tuple[list[Token], Labels, Bool[np.ndarray, " outcome"]]:
        """Returns the tokens, labels and `hidden_mask` of a turn in which one informed and mentioned value is unlisted.

        Either the value is hidden from the matches and the outputs, or a word made from `filler_words` replaces it.
        """
        layout, informs, tokens = self.output_layout, labels.informs or {}, list(tokenized.tokens)
        system_tokens = (token for token in tokens if not isinstance(token, str) and token.from_system)
        excluded_ids = {0, *(value_id for token in system_tokens for value_id in token.value_ids)}
        value_ids = [
            value_id
            for slot, value, *_ in tokenized.mentions
            if informs.get(slot) == value != DONTCARE and layout.get_value_id(slot, UNLISTED)
            if (value_id := layout.get_value_id(slot, value)) not in excluded_ids
        ]
        if not value_ids:
            return tokens, labels, self._build_mask([])
        value_id = sample_item(value_ids, rng)
        is_invented = bool(filler_words) and rng.random() < _INVENTED_WORD_PROBABILITY
        for slot, value, start, end, _ in tokenized.mentions:
            for index in range(start, end) if layout.get_value_id(slot, value) == value_id else ():
                word = get_token_word(tokenized.tokens[tokenized.user_start + index])
                if is_invented:
                    word = invent_word(word, filler_words, rng)
                    if word.isdigit() and layout.get_value_id(slot, word):  # "12" for "1" may be listed too
                        return tokenized.tokens, labels, self._build_mask([])
                hidden_token = AnnotatedToken(word, is_unknown=True, hidden_value_id=value_id)
                tokens[tokenized.user_start + index] = word if is_invented else hidden_token
        unlisted = {slot: UNLISTED for slot, value in informs.items() if layout.get_value_id(slot, value) == value_id}
        return tokens, replace(labels, informs=informs | unlisted), (layout.value_ids == value_id) & (not is_invented)

    def _drop_word_ids(self, tokens: list[Token], rng: np.random.Generator) -> list[Token]:
        """Makes random words outside mentions unknown, so that an unknown word alone does not imply `UNLISTED`."""
        is_dropped = (rng.random(len(tokens)) < self.config.unlisted_rate / 2).tolist()
        return [
            AnnotatedToken(token, is_unknown=True) if dropped and isinstance(token, str) and token.isalnum() else token
            for token, dropped in zip(tokens, is_dropped, strict=True)
        ]

    def _augment_turn(self, dialogue: Dialogue, pool: AugmentationPool, rng: np.random.Generator) -> Dialogue:
        if pool.informing_turns and rng.random() < self.config.reword_rate and not self.config.template_rate:
            dialogue = self._sample_turn(pool, rng, is_reworded=True)
        if self.config.swap_rate and dialogue.labels[0].requests and rng.random() < self.config.swap_rate:
            dialogue = swap_request(dialogue, self.schema, rng)
        if pool.informing_turns and not dialogue.turns[0].asr and rng.random() < self.config.splice_rate:
            dialogue = splice_turns(dialogue, self._sample_turn(pool, rng, is_reworded=False), rng)
        return dialogue

    def _sample_turn(self, pool: AugmentationPool, rng: np.random.Generator, *, is_reworded: bool) -> Dialogue:
        """Returns a turn that informs a value or, less often, declines one or answers a confirmation."""
        if is_reworded and pool.confirmation_answers and rng.random() < _CONFIRMATION_PROBABILITY:
            answer = sample_item(sample_item(pool.confirmation_answers, rng), rng)
            return build_confirmation_turn(answer, self.schema, rng)
        informing_turn = sample_item(pool.informing_turns, rng)
        if rng.random() < _DECLINING_PROBABILITY:
            if pool.negation_words and rng.random() < 0.5:
                negation_word = sample_item(pool.negation_words, rng)
                return reword_turn(informing_turn, self.matcher, pool.filler_words, rng, negation_word)
            if pool.declining_turns:
                declining_turn = sample_item(pool.declining_turns, rng)
                return substitute_requested_value(declining_turn, self.schema, self.matcher, rng)
        return reword_turn(informing_turn, self.matcher, pool.filler_words, rng) if is_reworded else informing_turn

    def _get_targets(self, turn: Turn, labels: Labels) -> list[tuple[str, str]]:
        """Returns the correct (slot, value) pairs. An inactive slot has none, so it adds no loss."""
        targets = [(REQUESTS, name) for name in labels.requests]
        for slot in filter(turn.is_slot_active, self.schema.slots):
            informed_value, spellings = (labels.informs or {}).get(slot), labels.state.get(slot, ())
            values = [informed_value or KEEP]
            if informed_value in spellings or (self.config.lenient and informed_value is None):
                values += spellings
            is_listed = any(self.output_layout.get_output_index(slot, value) is not None for value in values)
            targets += [(slot, value) for value in values] if is_listed else [(slot, UNLISTED)]
        return targets

    def _build_mask(self, names: list[tuple[str, str]]) -> Bool[np.ndarray, " outcome"]:
        """Returns a mask that is true at each (slot, value) of `names`. Values that the schema lacks are skipped."""
        mask = np.zeros(len(self.output_layout.names), bool)
        mask[[index for name in names if (index := self.output_layout.get_output_index(*name)) is not None]] = True
        return mask


def _list_filled_slots(state: dict[str, tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(slot for slot, values in state.items() if DONTCARE not in values)
