"""Sim-M (cinema tickets) and Sim-R (restaurants), from Machines Talking To Machines (Shah et al. 2018)."""

import itertools
from collections.abc import Iterator

import msgspec
from etils import epath

from data_pipeline.corpora.reader import Download, Files, read_json
from data_pipeline.corpus import SPLITS
from gsat_jax.dialogue import Act, Dialogue, Labels, Span, Turn
from gsat_jax.errors import InputError, prefix_errors
from gsat_jax.schema import Schema, Slot

HOMEPAGE = "https://github.com/google-research-datasets/simulated-dialogue"
LAYOUT = "sim-M/ and sim-R/, each holding train.json, dev.json and test.json"

_SOURCE = (
    "https://raw.githubusercontent.com/google-research-datasets/simulated-dialogue/"
    "9c5752ffa60d00c58efe52ce2ec6a29f2c2bb47b"
)
_CHECKSUMS = {
    "sim-M/train.json": (3_170_513, "241086da5a732de470a7b7f899cd27a84648fd31d9d33159ef00ef3c3c831ea9"),
    "sim-M/dev.json": (964_851, "5afd669f6049c658f5abcc2e1c192d54565dfb2f639a16196e0176e0af28b2c8"),
    "sim-M/test.json": (2_186_275, "ec663a1f94b005d4f0a83fd7b83b242785b976bf9613a3eea2b6e10ac1a6b894"),
}
_DIRECTORIES = {"sim_m": ("sim-M",), "sim_r": ("sim-R",), "all": ("sim-M", "sim-R")}
# The corpus has no ontology. The descriptions are model-written.
_SLOTS = {
    "sim-M": {
        "movie": "title of the movie",
        "theatre_name": "name of the cinema",
        "num_tickets": "number of tickets",
        "date": "date of the booking",
        "time": "time of the booking",
    },
    "sim-R": {
        "restaurant_name": "name of the restaurant",
        "category": "kind of food",
        "location": "town or area of the restaurant",
        "price_range": "price range of the restaurant",
        "rating": "rating of the restaurant",
        "meal": "meal of the day",
        "num_people": "number of people",
        "date": "date of the booking",
        "time": "time of the booking",
    },
}


class _Act(msgspec.Struct):
    type: str
    slot: str | None = None
    value: str | None = None


class _Span(msgspec.Struct):
    slot: str
    start: int
    exclusive_end: int


class _Utterance(msgspec.Struct):
    tokens: list[str]
    slots: tuple[_Span, ...] = ()


class _Value(msgspec.Struct):
    slot: str
    value: str


class _Turn(msgspec.Struct):
    dialogue_state: list[_Value]
    user_utterance: _Utterance
    user_acts: tuple[_Act, ...] = ()
    system_utterance: _Utterance | None = None
    system_acts: tuple[_Act, ...] = ()


class _Dialogue(msgspec.Struct):
    dialogue_id: str
    turns: list[_Turn]


def list_files(config: str, raw_dir: epath.Path) -> list[str]:
    """Returns the three split files of each domain of `config`."""
    return [f"{directory}/{split}.json" for directory in _DIRECTORIES[config] for split in SPLITS]


def get_downloads(config: str) -> dict[str, Download]:
    """Returns downloads for Sim-M only, because the checksums of the publisher's Sim-R are unknown."""
    return (
        {name: Download(f"{_SOURCE}/{name}", *checksum) for name, checksum in _CHECKSUMS.items()}
        if config == "sim_m"
        else {}
    )


def read_schema(config: str, files: Files) -> Schema:
    """Returns open slots without listed values. The two domains share `date` and `time`."""
    slots = {name: description for directory in _DIRECTORIES[config] for name, description in _SLOTS[directory].items()}
    return Schema({name: Slot(open=True, description=description) for name, description in slots.items()})


def read_split(config: str, files: Files, split: str) -> Iterator[Dialogue]:
    """Yields the dialogues of `split`, those of Sim-M first."""
    for path in (files[f"{directory}/{split}.json"] for directory in _DIRECTORIES[config]):
        for raw in read_json(path, list[_Dialogue]):
            with prefix_errors(f'{path}, dialogue "{raw.dialogue_id}"'):
                yield Dialogue(
                    raw.dialogue_id, tuple(map(_build_turn, raw.turns)), tuple(map(_build_labels, raw.turns))
                )


def _build_turn(raw: _Turn) -> Turn:
    system = " ".join(raw.system_utterance.tokens) if raw.system_utterance else ""
    return Turn(" ".join(raw.user_utterance.tokens), system, tuple(map(_build_act, raw.system_acts)))


def _build_act(raw: _Act) -> Act:
    return Act("deny" if raw.type == "NEGATE" and raw.value else raw.type.lower(), raw.slot, raw.value)


def _build_labels(raw: _Turn) -> Labels:
    spans = _build_spans(raw.user_utterance)
    state: dict[str, tuple[str, ...]] = {entry.slot: (entry.value,) for entry in raw.dialogue_state}
    return Labels(state, spans=spans, gold_acts=_build_user_acts(raw, spans))


def _build_spans(utterance: _Utterance) -> tuple[Span, ...]:
    """Converts the spans of `utterance` from token offsets to character offsets."""
    if not all(0 <= span.start < span.exclusive_end <= len(utterance.tokens) for span in utterance.slots):
        raise InputError(f'a span lies outside "{" ".join(utterance.tokens)}".')
    starts = [0, *itertools.accumulate(len(token) + 1 for token in utterance.tokens)]
    return tuple(Span(span.slot, starts[span.start], starts[span.exclusive_end] - 1) for span in utterance.slots)


def _build_user_acts(raw: _Turn, spans: tuple[Span, ...]) -> tuple[Act, ...]:
    """Combines the corpus's act types, which have no values, with the text of `spans`. The state is not read."""
    text = " ".join(raw.user_utterance.tokens)
    negated = {act.slot for act in raw.user_acts if act.type == "NEGATE"}
    type_acts = [_build_act(act) for act in raw.user_acts if not (act.type == "INFORM" and spans)]
    span_acts = [
        Act("deny" if span.slot in negated else "inform", span.slot, text[span.start : span.end]) for span in spans
    ]
    return tuple(dict.fromkeys([*type_acts, *span_acts]))
