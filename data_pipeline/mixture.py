"""The base model's training data: public corpora and model-written domains under one schema.

Each domain occurs in several variants, with other names, descriptions and types for its slots, so that a model must
read a schema instead of memorizing it. A variant is a domain of its own, and each dialogue uses one.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from random import Random
from typing import NamedTuple

from etils import epath
from msgspec.structs import replace

from data_pipeline.corpora import sgd
from data_pipeline.corpus import Corpus
from data_pipeline.synthetic.sampling import DomainSampler
from data_pipeline.synthetic.scripts import Domain, read_domains
from gsat_jax.augmentation.library import sample_evenly
from gsat_jax.dialogue import Act, Dialogue, get_domain
from gsat_jax.io.compressed import CompressedSequence
from gsat_jax.schema import Requestable, Schema, Slot, collect_open_values
from gsat_jax.text.normalization import normalize_name, normalize_value

CORPORA = ("sgd", "multiwoz", "multidogo", "snips")
"""The public corpora, each in the subdirectory of `--raw_dir` that has its name."""

_HELD_OUT_DOMAIN = "attraction"  # MultiWOZ's zero-shot test
# The limits on a corpus's dialogues. MultiDoGO and SNIPS are repetitive, and have no system turns.
_TRAIN_DIALOGUE_LIMITS = {"multidogo": 1_400, "snips": 7_000}
_DEV_DIALOGUE_LIMITS = {"sgd": 100, "multiwoz": 50, "multidogo": 12, "snips": 100}
_MAX_CLOSED_VALUE_COUNT = 100
_LOWERCASE_PROBABILITY = 0.12  # for each public dialogue
# For each public turn that changes nothing. It is contrastive if it has a request, or the system names a value.
_CONTRASTIVE_TURN_PROBABILITY, _UNCHANGED_TURN_PROBABILITY = 0.4, 0.25
_SYNTHETIC_VARIANT_COUNT, _SYNTHETIC_DEV_INTERVAL = 5, 20


class _Variant(NamedTuple):
    """A corpus's schema after renaming. `names` maps each original name, and `suffix` extends each domain.

    `spellings` has `Slot.get_spellings` for the original name of each closed slot.
    """

    slots: dict[str, Slot]
    requestable: list[Requestable]
    names: dict[str, str]
    suffix: str
    spellings: dict[str, dict[str, str]]


class _Part(NamedTuple):
    """One source of the mixture. `readers` streams its "train" and "dev" splits."""

    slots: dict[str, Slot]
    requestable: list[Requestable]
    readers: Mapping[str, Callable[[], Iterable[Dialogue]]]


def build_mixture(name: str, corpora: Mapping[str, Corpus], raw_dir: epath.Path, interval: int) -> Corpus:
    """Returns `corpora`, which has the keys `CORPORA`, and the model-written domains.

    The train split is sampled at `interval`.
    """
    paraphrases = {"sgd": sgd.read_paraphrases(raw_dir / "sgd")}
    parts = [
        _build_public_part(key, corpus, paraphrases.get(key, {}), 10 * index)
        for index, (key, corpus) in enumerate(corpora.items())
    ]
    parts += [
        _build_synthetic_part(domain, is_dev=index % _SYNTHETIC_DEV_INTERVAL == 0)
        for index, domain in enumerate(read_domains())
    ]
    slots = {name: slot for part in parts for name, slot in part.slots.items()}
    schema = Schema(slots, tuple(entry for part in parts for entry in part.requestable), language="en")

    def read_split(split: str, step: int) -> Iterator[Dialogue]:
        dialogues = (dialogue for part in parts if split in part.readers for dialogue in part.readers[split]())
        return itertools.islice(dialogues, 0, None, step)

    intervals = {"train": interval, "dev": 1}
    return Corpus(
        name, schema, {split: functools.partial(read_split, split, step) for split, step in intervals.items()}
    )


def _build_public_part(
    name: str, corpus: Corpus, paraphrases: Mapping[str, Sequence[tuple[str, str]]], first_index: int
) -> _Part:
    """Returns `corpus` with these variants: as it is, without descriptions, with closed slots, and each paraphrase."""
    schema, train = corpus.schema, _select_dialogues(corpus.stream_split("train"), _TRAIN_DIALOGUE_LIMITS.get(name))
    dev = _select_dialogues(corpus.stream_split("dev"), _DEV_DIALOGUE_LIMITS[name])
    train_domains, dev_domains = _list_domains(train), _list_domains(dev)
    descriptions = {entry.name: entry.description for entry in schema.requestable if isinstance(entry, Requestable)}
    descriptions = dict.fromkeys(schema.request_names, "") | descriptions
    descriptions |= {key: slot.description for key, slot in schema.slots.items()}
    originals = {key: (key, text) for key, text in descriptions.items() if get_domain(key) in train_domains}
    definitions = [
        (
            schema,
            {key: (key, text) for key, text in descriptions.items() if get_domain(key) in train_domains | dev_domains},
        ),
        (schema, {key: (key, "") for key in originals}),
        (_close_slots(schema, train), originals),
        *((schema, dict(zip(paraphrases, each, strict=True))) for each in zip(*paraphrases.values(), strict=True)),
    ]
    variants = [
        _build_variant(variant_schema, texts, f"_{index}")
        for index, (variant_schema, texts) in enumerate(definitions, first_index)
    ]

    def read_train() -> Iterator[Dialogue]:
        rng = Random(first_index)
        for dialogue in train:
            sampled = _sample_unchanged_turns(dialogue, rng)
            yield _rename_dialogue(sampled, rng.choice(variants), lowercase=rng.random() < _LOWERCASE_PROBABILITY)

    return _Part(
        {key: slot for variant in variants for key, slot in variant.slots.items()},
        [entry for variant in variants for entry in variant.requestable],
        {"train": read_train, "dev": lambda: (_rename_dialogue(each, variants[0], lowercase=False) for each in dev)},
    )


def _select_dialogues(dialogues: Iterable[Dialogue], limit: int | None) -> Sequence[Dialogue]:
    """Returns at most `limit` of the `dialogues` that never name `_HELD_OUT_DOMAIN`."""
    selected = CompressedSequence(
        (each for each in dialogues if _HELD_OUT_DOMAIN not in _list_domains([each])), Dialogue
    )
    return list(sample_evenly(selected, limit)) if limit else selected


def _sample_unchanged_turns(dialogue: Dialogue, rng: Random) -> Dialogue:
    """Marks most turns that neither mention nor change a value as unscored, so that training skips them."""
    sampled = []
    for turn, labels, changes in zip(dialogue.turns, dialogue.labels, dialogue.iterate_changes(), strict=True):
        is_contrastive = labels.requests or any(act.value for act in turn.system_acts)
        probability = _CONTRASTIVE_TURN_PROBABILITY if is_contrastive else _UNCHANGED_TURN_PROBABILITY
        sampled.append(replace(labels, scored=bool(changes or labels.spans) or rng.random() < probability))
    return replace(dialogue, labels=tuple(sampled))


def _list_domains(dialogues: Iterable[Dialogue]) -> set[str | None]:
    """Returns the domains that any state, request, act or `Turn.domains` of `dialogues` names."""
    names, domains = set[str](), set[str | None]()
    for dialogue in dialogues:
        for turn, labels in zip(dialogue.turns, dialogue.labels, strict=True):
            names.update(labels.state, labels.requests, (act.slot or "" for act in turn.system_acts + labels.gold_acts))
            domains.update(turn.domains or ())
    return domains.union(map(get_domain, names)) - {None}


def _close_slots(schema: Schema, dialogues: Sequence[Dialogue]) -> Schema:
    """Returns `schema` with each open slot closed to its labels in `dialogues`, if those are few."""
    slots = dict(schema.slots)
    for name, labels in collect_open_values(schema, dialogues).items():
        values = {normalize_value(label): label for label in labels[::-1]}
        if len(values) <= _MAX_CLOSED_VALUE_COUNT:
            slots[name] = replace(slots[name], values=tuple(values.values())[::-1], open=False)
    return replace(schema, slots=slots)


def _build_variant(schema: Schema, texts: Mapping[str, tuple[str, str]], suffix: str) -> _Variant:
    """Returns the part of `schema` for which `texts` has a new name and description."""
    names, used_keys = {}, set()
    for name, (new_name, _) in texts.items():
        unique_name = name if normalize_name(new_name) in used_keys else new_name
        used_keys.add(normalize_name(unique_name))
        names[name] = unique_name.replace(".", f"{suffix}.", 1)
    return _Variant(
        {names[key]: replace(slot, description=texts[key][1]) for key, slot in schema.slots.items() if key in names},
        [Requestable(names[key], texts[key][1]) for key in schema.request_names if key in names],
        names,
        suffix,
        {key: slot.get_spellings() for key, slot in schema.slots.items() if slot.closed},
    )


def _rename_dialogue(dialogue: Dialogue, variant: _Variant, *, lowercase: bool) -> Dialogue:
    """Returns `dialogue` in the names of `variant`. A turn that names no domains gets all those of `variant`."""
    names = variant.names
    all_domains = tuple(dict.fromkeys(filter(None, map(get_domain, variant.slots))))

    def rename_acts(acts: tuple[Act, ...]) -> tuple[Act, ...]:
        return tuple(replace(act, slot=names[act.slot]) if act.slot in names else act for act in acts)

    def rename_values(values_by_slot: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        return {
            names[slot]: tuple(spellings.get(normalize_value(value), value) for value in values)
            if (spellings := variant.spellings.get(slot))
            else values
            for slot, values in values_by_slot.items()
        }

    turns = tuple(
        replace(
            turn,
            user=turn.user.lower() if lowercase and turn.user.isascii() else turn.user,
            system_acts=rename_acts(turn.system_acts),
            domains=all_domains if turn.domains is None else tuple(domain + variant.suffix for domain in turn.domains),
        )
        for turn in dialogue.turns
    )
    labels = tuple(
        replace(
            each,
            state=rename_values(each.state),
            lists=rename_values(each.lists),
            informs=each.informs and {names[slot]: value for slot, value in each.informs.items()},
            requests=tuple(map(names.__getitem__, each.requests)),
            spans=each.spans and tuple(replace(span, slot=names[span.slot]) for span in each.spans),
            gold_acts=rename_acts(each.gold_acts),
        )
        for each in dialogue.labels
    )
    return Dialogue(dialogue.id + variant.suffix, turns, labels)


def _build_synthetic_part(domain: Domain, *, is_dev: bool) -> _Part:
    """Returns each script of `domain` once for each of its variants. A dev domain has one, and is never trained on."""
    slots, dialogues = dict[str, Slot](), []
    for index in range(1 if is_dev else _SYNTHETIC_VARIANT_COUNT):
        sampler = DomainSampler(domain, prefix := f"{domain.name}_{index}", Random(prefix))
        slots |= sampler.slots
        dialogues += [
            sampler.sample_dialogue(script, f"{prefix}-{index}") for index, script in enumerate(domain.scripts)
        ]
    return _Part(slots, [], {"dev" if is_dev else "train": lambda: [each for each in dialogues if each.turns]})
