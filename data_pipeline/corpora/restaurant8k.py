"""Restaurants-8k: single turns of real callers, with the spans of five slots (Coope et al. 2020)."""

from collections.abc import Iterator

import msgspec
from etils import epath

from data_pipeline.corpora.reader import Download, Files, group_span_values, read_json
from gsat_jax.dialogue import Act, Dialogue, Labels, Span, Turn
from gsat_jax.schema import Schema, Slot

HOMEPAGE = "https://github.com/PolyAI-LDN/task-specific-datasets"
LAYOUT = "the files of span_extraction/restaurant8k/"
CONFIGS = tuple(f"train_{index}" for index in range(9))
"""The publisher's training files. Each has about half the turns of the one before."""

_SOURCE = (
    "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b"
    "/span_extraction/restaurant8k"
)
_CHECKSUMS = {
    "test.json": (1_189_740, "31dbbb2fa36319f9f1f2c3ed441619ebf6e081f82aefd484b98caf86cd826ab0"),
    "train_0.json": (2_606_612, "90cb03e1cdd3ee141829605955a54d946308e1558250ca1e7413f260443bc6a4"),
    "train_1.json": (1_300_344, "c803c1e0116af892ae52cbe9b65e39f679eec462543873f1f810efe8e7e34fa2"),
    "train_2.json": (636_827, "f83a3f5f6bc50b34a17190e47d9ade8ee1ec5514b3aae13360a09c858a7c2258"),
    "train_3.json": (316_183, "9eb9d0cfd4de0a73c702cb1f199bcac121966d19bdad31ed0d5aaae13fdd6fe3"),
    "train_4.json": (155_681, "1959426e8f9208b8f182c7700903f5539f4c61e01efb5e945e5567fee6367c00"),
    "train_5.json": (75_837, "fe61ffbe16783a2e8452fce408c48e4e9dde58040345d47e231e49ca76664224"),
    "train_6.json": (38_521, "fbf52db69d756d6b249f00ff3a333447f6dda84c9d52f503b4700172130fc567"),
    "train_7.json": (20_498, "575f4a992a9c774c103566aabb32855b148a633fdabb8985db7a09b9de9fb820"),
    "train_8.json": (10_421, "46b18c7a12e30fce22b92e1a48b10a043e7f3f571484b18997f5a3faf4dc321e"),
}
_DESCRIPTIONS = {
    "date": "date of the reservation",
    "time": "time of the reservation",
    "people": "number of people",
    "first_name": "first name of the guest",
    "last_name": "last name of the guest",
}


class _Input(msgspec.Struct):
    text: str = ""


class _Context(msgspec.Struct, rename="camel", frozen=True):
    requested_slots: tuple[str, ...] = ()


class _Span(msgspec.Struct, rename="camel"):
    end_index: int
    start_index: int = 0  # the publisher omits a 0


class _Label(msgspec.Struct, rename="camel"):
    slot: str
    value_span: _Span


class _Example(msgspec.Struct, rename="camel"):
    user_input: _Input
    context: _Context = _Context()
    labels: tuple[_Label, ...] = ()


def list_files(config: str, raw_dir: epath.Path) -> list[str]:
    """Returns the training file `config` and the test file."""
    return list(get_downloads(config))


def get_downloads(config: str) -> dict[str, Download]:
    """Returns the downloads of those files at the publisher's pinned commit."""
    return {name: Download(f"{_SOURCE}/{name}", *_CHECKSUMS[name]) for name in (f"{config}.json", "test.json")}


def read_schema(config: str, files: Files) -> Schema:
    """Returns five open, untyped slots, because the corpus's metric compares the text of spans."""
    return Schema({name: Slot(description=text) for name, text in _DESCRIPTIONS.items()}, protocol="restaurant8k")


def read_split(config: str, files: Files, split: str) -> Iterator[Dialogue]:
    """Yields each example as a dialogue of one turn, whose id is its index in the file. There is no dev split."""
    if split != "dev":
        examples = read_json(files["test.json" if split == "test" else f"{config}.json"], list[_Example])
        yield from (_build_dialogue(f"{split}-{index}", example) for index, example in enumerate(examples))


def _build_dialogue(dialogue_id: str, example: _Example) -> Dialogue:
    text = example.user_input.text
    turn = Turn(text, system_acts=tuple(Act("request", slot) for slot in example.context.requested_slots))
    spans = tuple(
        Span(label.slot, label.value_span.start_index, label.value_span.end_index) for label in example.labels
    )
    return Dialogue(dialogue_id, (turn,), (Labels(group_span_values(text, spans), spans=spans),))
