"""WOZ 2.0 in English, Italian and German (Mrkšić et al. 2017)."""

from collections.abc import Iterator

import msgspec
from etils import epath

from data_pipeline.corpora.reader import Download, Files, read_json
from gsat_jax.dialogue import Act, Dialogue, Labels, Turn
from gsat_jax.schema import Schema, Slot
from gsat_jax.text.normalization import DONTCARE

HOMEPAGE = "https://github.com/nmrksic/neural-belief-tracker"
LAYOUT = "the files of data/woz/ and ontologies/, side by side"

_SOURCE = "https://raw.githubusercontent.com/nmrksic/neural-belief-tracker/63b5933d867fd9dacc2bfadcc5f6be3a3ef8ee77"
_CHECKSUMS = {
    "ontology_dstc2_de.json": (3_216, "ccde218006a5c2c726b7390b14f0d34ea7a11e354bbd3e0f7d9cd37b49ddf209"),
    "ontology_dstc2_en.json": (3_023, "7b8bed8b0b3d32934984c2fe4efff76ba23799f41bd968a55fbb9169a38fc6ae"),
    "ontology_dstc2_it.json": (2_980, "f08d0af508e2b169f31c0cedd256fdedf1f8e9e9b4f8eb92ec3610e8898a8059"),
    "woz_test_de.json": (2_513_360, "e40219302733703ae5beadccd7cc4079befdc720903b9ccf22b4a952c83bdbe6"),
    "woz_test_en.json": (2_481_214, "3673e433b21a6b0d74e9144bd059e64b29bc3e1c5dc0e18654a98ec597c0d72c"),
    "woz_test_it.json": (2_491_416, "5a86bd9fb3f86fde802dd5121f6b1e83e3f9b4925d5b7e0ee32fb574b3b2d28b"),
    "woz_train_de.json": (3_879_554, "5a45bf0aefd258dbd05fd178b0be04ea7bbd4594b245e381f4ffeaabe3fa3c8a"),
    "woz_train_en.json": (3_825_261, "7cd9e971553e5f3e80bb0c93164bf4c619c7f49f45d636a0512474cdeb074485"),
    "woz_train_it.json": (3_840_879, "233b8b473f1a5d65e576cdbcb86e282388b5035f93394f136375654ff1753b05"),
    "woz_validate_de.json": (1_233_820, "d2c0086b86430b61eab7f816c6f34d52e79a403a46e9b45d5867b0fa912cfb48"),
    "woz_validate_en.json": (1_222_746, "ae1ea9067fd05c0179d349f140b38de1b2db587d5bfcb4f99ef0d77474ab00ad"),
    "woz_validate_it.json": (1_227_320, "81daa64a2969d181702332597e291c298156c1b2a9ce525c52889327dafe91e0"),
}
_SPLITS = {"train": "train", "dev": "validate", "test": "test"}
_VARIANTS = {
    "center": "centre",
    "areas": "area",
    "phone number": "phone",
    "non importa": DONTCARE,
    "es ist egal": DONTCARE,
}


class _Ontology(msgspec.Struct):
    informable: dict[str, tuple[str, ...]]
    requestable: tuple[str, ...]


class _Belief(msgspec.Struct):
    act: str
    slots: list[tuple[str, str]]


class _Turn(msgspec.Struct):
    transcript: str
    system_transcript: str
    system_acts: list[str | tuple[str, str]]
    belief_state: list[_Belief]
    turn_label: list[tuple[str, str]]


class _Dialogue(msgspec.Struct):
    dialogue_idx: int
    dialogue: list[_Turn]


def list_files(config: str, raw_dir: epath.Path) -> list[str]:
    """Returns the ontology and the three split files of the language `config`."""
    return list(get_downloads(config))


def get_downloads(config: str) -> dict[str, Download]:
    """Returns the downloads of those files at the publisher's pinned commit."""
    directories = {_get_ontology_file_name(config): "ontologies"} | {
        _get_split_file_name(config, split): "data/woz" for split in _SPLITS
    }
    return {
        name: Download(f"{_SOURCE}/{directory}/{name}", *_CHECKSUMS[name]) for name, directory in directories.items()
    }


def read_schema(config: str, files: Files) -> Schema:
    """Returns the ontology without its pseudo-slot "request", which repeats the requestables."""
    ontology = read_json(files[_get_ontology_file_name(config)], _Ontology)
    slots = {name: Slot(values) for name, values in ontology.informable.items() if name != "request"}
    return Schema(slots, ontology.requestable)


def read_split(config: str, files: Files, split: str) -> Iterator[Dialogue]:
    """Yields the dialogues of `split`."""
    for raw in read_json(files[_get_split_file_name(config, split)], list[_Dialogue]):
        yield Dialogue(
            str(raw.dialogue_idx), tuple(map(_build_turn, raw.dialogue)), tuple(map(_build_labels, raw.dialogue))
        )


def _build_turn(raw: _Turn) -> Turn:
    acts = [
        Act("request", _normalize_label(act))
        if isinstance(act, str)
        else Act("confirm", _normalize_label(act[0]), _normalize_label(act[1]))
        for act in raw.system_acts
    ]
    return Turn(raw.transcript, raw.system_transcript, tuple(acts))


def _build_labels(raw: _Turn) -> Labels:
    beliefs = [
        (belief.act, _normalize_label(slot), _normalize_label(value))
        for belief in raw.belief_state
        for slot, value in belief.slots
    ]
    return Labels(
        state={slot: (value,) for act, slot, value in beliefs if act == "inform"},
        requests=tuple(dict.fromkeys(value for act, _, value in beliefs if act == "request")),
        informs={
            _normalize_label(slot): _normalize_label(value)
            for slot, value in raw.turn_label
            if _normalize_label(slot) != "request"
        },
    )


def _normalize_label(label: str) -> str:
    return _VARIANTS.get(label.strip(), label.strip())


def _get_ontology_file_name(language: str) -> str:
    return f"ontology_dstc2_{language}.json"


def _get_split_file_name(language: str, split: str) -> str:
    return f"woz_{_SPLITS[split]}_{language}.json"
