"""Generates training turns and held-out dialogues: chooses a domain, a state and a scenario for each turn."""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from random import Random

import numpy as np

from gsat_jax.augmentation.library import find_template_language, is_english, load_library
from gsat_jax.augmentation.scenarios import (
    SCENARIO_WEIGHTS,
    add_incidental_mention,
    add_plain_sentence,
    add_template,
    reuse_training_turn,
)
from gsat_jax.augmentation.slot_profiles import SlotProfile, build_slot_profiles, split_name
from gsat_jax.augmentation.training_samples import collect_training_samples, count_dialogues_by_domain
from gsat_jax.augmentation.turn_builder import GeneratedTurn, InfeasibleTurnError, Segment, SlotValues, TurnBuilder
from gsat_jax.augmentation.value_sampling import ValueSampler, sample_local_time
from gsat_jax.dialogue import PROPOSAL_ACTS, Dialogue, get_domain
from gsat_jax.errors import InputError
from gsat_jax.schema import Schema
from gsat_jax.text.normalization import DONTCARE
from gsat_jax.text.tokenization import tokenize
from gsat_jax.vectors import Vectors

SYSTEM_ACT_NAMES = ("request", *PROPOSAL_ACTS)
"""The acts whose meaning generated turns teach."""

_MIN_EXAMPLE_COUNT = 1_500  # less data gets as many generated turns as this much would
_MAX_STATE_SIZE = 6
_MIN_DEV_TURNS, _HELD_OUT_TURN_COUNT, _TURNS_PER_DIALOGUE = 500, 240, 3
_TRAINING_TURN_PROBABILITY, _REQUEST_PROBABILITY = 0.14, 0.02
_OMITTED_TEXT_PROBABILITY = 0.8  # of the system, if the training data has only its acts
_DONTCARE_PROBABILITY = 0.07  # for each slot of a sampled state


class TurnGenerator:
    """Fills templates from `schema` and its training `dialogues`. It holds labels, so it must not be part of a model.

    Only the domains of `dialogues` are used, if they have any: another domain of `schema` stays unseen.
    """

    def __init__(
        self, schema: Schema, dialogues: Sequence[Dialogue], vectors: Vectors | None = None, *, held_out: bool = False
    ) -> None:
        """`vectors` supply words that look like values. `held_out` selects the templates that training never sees."""
        library = load_library(schema.language, held_out=held_out)
        self._library, self._sampler = library, ValueSampler(schema, library)
        self._has_now = any(slot.type in ("date", "time") for slot in schema.slots.values())
        self._samples = collect_training_samples(schema, dialogues)
        slot_names, self._requestables = defaultdict(list), defaultdict[str | None, list[str]](list)
        for name in schema.slots:
            slot_names[get_domain(name)].append(name)
        for name in schema.request_names:
            self._requestables[get_domain(name)].append(name)
        counts = count_dialogues_by_domain(schema, dialogues)
        self._domains, self._domain_weights = list(counts), list(itertools.accumulate(map(math.sqrt, counts.values())))
        self._get_profiles = functools.cache(
            lambda domain: build_slot_profiles(slot_names[domain], schema, library, self._samples, vectors)
        )
        self._scenarios, self._weights = list(SCENARIO_WEIGHTS), list(itertools.accumulate(SCENARIO_WEIGHTS.values()))

    def generate_turn(self, rng: np.random.Generator) -> GeneratedTurn:
        """Returns a turn that follows a random state."""
        random = Random(int(rng.integers(2**63)))
        domain, now = self._sample_domain_and_time(random)
        return self._generate_next_turn(
            domain, self._sample_state(self._get_profiles(domain), now, random), now, random
        )

    def generate_dialogues(self, turn_count: int, seed: int) -> list[Dialogue]:
        """Returns dialogues that start from an empty state, with at least `turn_count` turns in all."""
        random, dialogues = Random(seed), []
        for index in range(math.ceil(turn_count / _TURNS_PER_DIALOGUE)):
            (domain, now), turns = self._sample_domain_and_time(random), []
            state: SlotValues = {}
            for _ in range(_TURNS_PER_DIALOGUE):
                turns.append(generated := self._generate_next_turn(domain, state, now, random))
                state = generated.labels.state | generated.labels.lists
            dialogues.append(
                Dialogue(f"template-{index}", tuple(each.turn for each in turns), tuple(each.labels for each in turns))
            )
        return dialogues

    def _sample_domain_and_time(self, rng: Random) -> tuple[str | None, datetime]:
        (domain,) = rng.choices(self._domains, cum_weights=self._domain_weights)
        return domain, sample_local_time(rng)

    def _sample_state(self, profiles: Sequence[SlotProfile], now: datetime, rng: Random) -> SlotValues:
        state = {}
        for profile in rng.sample(profiles, rng.randint(0, min(len(profiles), _MAX_STATE_SIZE))):
            values = [self._sampler.sample_value(profile, now, rng) for _ in range(3 if profile.slot.multiple else 1)]
            labels = tuple(dict.fromkeys(value.label for value in values if value and value.is_allowed))
            if labels:
                is_dontcare = rng.random() < _DONTCARE_PROBABILITY
                state[profile.name] = (DONTCARE,) if is_dontcare else labels[: rng.randint(1, len(labels))]
        return state

    def _generate_next_turn(self, domain: str | None, before: SlotValues, now: datetime, rng: Random) -> GeneratedTurn:
        """Samples scenarios until one is feasible. Those that use no slot always are."""
        domains = ((domain,) if domain else ()) if self._samples.has_domains else None
        while True:
            builder = TurnBuilder(self._library, self._sampler, self._get_profiles(domain), before, now, rng)
            with contextlib.suppress(InfeasibleTurnError, InputError):  # the latter is for the limits of `Turn`
                self._apply_scenario(builder, domain)
                self._add_extra_sentences(builder, domain)
                if domain and not domains and len(self._domains) > 1 and not (before or builder.system.acts):
                    self._add_domain_name(builder, domain)
                if self._samples.has_only_acts and rng.random() < _OMITTED_TEXT_PROBABILITY:
                    builder.system = builder.system._replace(text="")
                return builder.build_turn(domains, has_now=self._has_now)

    def _apply_scenario(self, builder: TurnBuilder, domain: str | None) -> None:
        draw = builder.rng.random()
        if draw < _TRAINING_TURN_PROBABILITY:
            reuse_training_turn(builder, *builder.sample_choice(self._samples.turns.get(domain, ())))
        elif draw < _TRAINING_TURN_PROBABILITY + _REQUEST_PROBABILITY:
            self._add_request(builder, domain)
        else:
            builder.rng.choices(self._scenarios, cum_weights=self._weights)[0](builder)

    def _add_extra_sentences(self, builder: TurnBuilder, domain: str | None) -> None:
        rng = builder.rng
        draw, is_first = rng.random(), rng.random() < 0.5
        if draw < 0.15:
            add_template(builder, rng.choice(("inform", "inform", "reject")), builder.sample_slot())
        elif draw < 0.21:
            add_incidental_mention(builder, is_first=is_first)
        elif draw < 0.28:
            add_plain_sentence(builder, "chitchat", is_first=is_first)
        elif draw < 0.3 and self._requestables[domain]:
            self._add_request(builder, domain)
        elif draw < 0.32 and "contact_details" in self._library.sections:
            if all(profile.kind not in ("email", "phone") for profile in builder.profiles):
                add_plain_sentence(builder, "contact_details")
        elif draw < 0.48:
            add_plain_sentence(builder, "opener" if is_first else "closer", is_first=is_first)

    def _add_request(self, builder: TurnBuilder, domain: str | None) -> None:
        parts, fillers = self._library.expand("request", builder.rng), {}
        for placeholder in parts[1::2]:
            name = builder.sample_choice([name for name in self._requestables[domain] if name not in builder.requests])
            builder.requests.append(name)
            fillers[placeholder] = [Segment(" ".join(split_name(name)))]
        builder.add_sentence(builder.fill_template(parts, fillers))

    def _add_domain_name(self, builder: TurnBuilder, domain: str) -> None:
        """Starts the user's text with the domain's name, since nothing else shows which domain's slots it means."""
        noun = " ".join(word for word in split_name(domain) if not word.isdecimal())
        parts = self._library.expand("name_domain", builder.rng)
        builder.add_sentence(builder.fill_template(parts, {"value": [Segment(noun)]}), is_first=True)


def count_generated_examples(example_count: int, template_rate: float) -> int:
    """Returns how many generated turns an epoch has beside `example_count` examples from the training data."""
    return round(max(example_count, _MIN_EXAMPLE_COUNT) * template_rate / (1 - template_rate))


def list_template_words(schema: Schema, dialogues: Sequence[Dialogue]) -> list[str]:
    """Returns the words that a vocabulary needs for generated turns, the most frequent first."""
    library = load_library(schema.language)
    domains = count_dialogues_by_domain(schema, dialogues)
    slots = (slot for name, slot in schema.slots.items() if slot.closed and get_domain(name) in domains)
    values = (value.lower() for slot in slots for value in slot.values)
    synonyms = (synonym for value in values for synonym in library.synonyms.get(value, ()))
    return list(dict.fromkeys([*library.list_common_words(), *tokenize(" ".join(synonyms))]))


def explain_missing_templates(schema: Schema, dialogues: Sequence[Dialogue]) -> str | None:
    """Returns why no templates suit `schema` and its training `dialogues`, or None if some do."""
    if find_template_language(schema.language) is None:
        return f'there are none for the language "{schema.language}"'
    if schema.language is None and not is_english(dialogues):
        return 'the schema has no "language", and the training turns do not look English'
    return None


def generate_held_out_dialogues(
    schema: Schema, train_dialogues: Sequence[Dialogue], dev_dialogues: Sequence[Dialogue]
) -> list[Dialogue]:
    """Returns dialogues in wording that training never sees if `dev_dialogues` are too few to select a model on."""
    if len(dev_dialogues) >= _MIN_DEV_TURNS or sum(len(each.turns) for each in dev_dialogues) >= _MIN_DEV_TURNS:
        return []
    return TurnGenerator(schema, train_dialogues, held_out=True).generate_dialogues(_HELD_OUT_TURN_COUNT, seed=0)
