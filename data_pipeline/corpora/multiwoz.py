"""All of the MultiWOZ in a directory: versions 2.1 or 2.4, and 2.2 (Zang et al. 2020), with `multiwoz21`'s schema."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

import msgspec
from etils import epath
from msgspec.structs import replace

from data_pipeline.corpora import multiwoz21
from data_pipeline.corpora.reader import Download, Files, read_json
from data_pipeline.corpus import SPLITS
from gsat_jax.dialogue import Act, Dialogue, Labels, Span, Turn
from gsat_jax.errors import InputError, prefix_errors
from gsat_jax.io.records import decode_json
from gsat_jax.schema import Schema

HOMEPAGE = "https://github.com/budzianowski/multiwoz"
LAYOUT = (
    "MultiWOZ 2.2 (schema.json, train/, dev/, test/ and optionally dialog_acts.json), MultiWOZ 2.1 or 2.4 (data.json, "
    "valListFile and testListFile, and without 2.2, its schema.json as schema_2.2.json), or a subdirectory for each"
)

_PUBLISHED_TRAIN_SIZE = 8_438
_WOZ_ID_PREFIX = "WOZ"
"""The publisher's train split contains WOZ 2.0, including its test split, under these ids."""
_ACTS_FILE = "dialog_acts.json"
_ACT_SLOTS_21 = {"arriveby": "arrive", "leaveat": "leave", "price": "ticket"}
"""The names in 2.1's acts of the slots that `multiwoz21.build_acts` would not resolve under their 2.2 names."""


class _Span(msgspec.Struct):
    slot: str
    start: int | None = None  # a value that is copied from another slot has no offsets
    exclusive_end: int | None = None
    value: str | list[str] = ""


class _State(msgspec.Struct, frozen=True):
    requested_slots: tuple[str, ...] = ()
    slot_values: dict[str, tuple[str, ...]] = {}


class _Frame(msgspec.Struct):
    slots: tuple[_Span, ...] = ()
    state: _State = _State()


class _Turn(msgspec.Struct):
    turn_id: str
    speaker: Literal["USER", "SYSTEM"]
    utterance: str
    frames: list[_Frame]


class _Dialogue(msgspec.Struct):
    dialogue_id: str
    turns: list[_Turn]


class _TurnActs(msgspec.Struct):
    dialog_act: multiwoz21.DialogAct


def list_files(config: str, raw_dir: epath.Path) -> list[str]:
    """Returns the files of the copies in `raw_dir` and its subdirectories: at most one in each of the two formats."""
    subdirectories = sorted(path for path in raw_dir.iterdir() if path.is_dir()) if raw_dir.is_dir() else []
    names_21 = _list_copy(raw_dir, subdirectories, multiwoz21.list_dialogue_files, "2.1 or 2.4")
    names_22 = _list_copy(raw_dir, subdirectories, _list_files_22, "2.2")
    if not names_21 and not names_22:
        raise InputError(f"{raw_dir} has no MultiWOZ. --raw_dir is a directory with {LAYOUT}, from {HOMEPAGE}.")
    return names_21 + (names_22 or [str(epath.Path(names_21[0]).with_name(multiwoz21.SCHEMA_FILE))])


def get_downloads(config: str) -> dict[str, Download]:
    """Returns no downloads, because the checksums of the publisher's files are unknown."""
    return {}


def read_schema(config: str, files: Files) -> Schema:
    """Returns `multiwoz21`'s schema. Its note gives the size of the train split and the source of the test labels."""
    train_size = len(_read_train_dialogues(files))
    test_source = multiwoz21.find_split_file(files, "test") or "MultiWOZ 2.2"
    note = (
        f"{'A partial copy of ' if train_size < _PUBLISHED_TRAIN_SIZE else ''}MultiWOZ, with {train_size:,} training "
        f"dialogues, including all of dev but the {multiwoz21.SELECTION_SIZE} that select; the publisher's train split "
        f"has {_PUBLISHED_TRAIN_SIZE:,}. Dev and test have the labels of {test_source}."
    )
    return replace(_read_slots(files), note=note)


def read_split(config: str, files: Files, split: str) -> Iterator[Dialogue]:
    """Yields the dialogues of `split`. Dev and test are `multiwoz21`'s, or 2.2's if there is no other copy."""
    if split == "train":
        return iter(_read_train_dialogues(files))
    read_copy = multiwoz21.read_published_split if multiwoz21.find_split_file(files, "test") else _read_split_22
    dialogues = read_copy(files, split, _read_slots(files))
    return iter(list(dialogues)[-multiwoz21.SELECTION_SIZE :]) if split == "dev" else dialogues


def _list_copy(
    raw_dir: epath.Path, subdirectories: list[epath.Path], list_names: Callable[[epath.Path], list[str]], version: str
) -> list[str]:
    """Returns the names, relative to `raw_dir`, that `list_names` finds in one of the directories."""
    directories = {"": raw_dir} | {f"{path.name}/": path for path in subdirectories}
    copies = {prefix: names for prefix, directory in directories.items() if (names := list_names(directory))}
    if len(copies) > 1:
        raise InputError(
            f"{' and '.join(str(directories[prefix]) for prefix in copies)} each hold MultiWOZ {version}, so the "
            "labels to read are ambiguous. Keep one of them in --raw_dir."
        )
    return [prefix + name for prefix, names in copies.items() for name in names]


def _list_files_22(directory: epath.Path) -> list[str]:
    if not (directory / "schema.json").exists():  # SGD has the same dialogue files, and a schema in each split
        return []
    names = [
        f"{split}/{path.name}" for split in SPLITS for path in sorted((directory / split).glob("dialogues_*.json"))
    ]
    return names and [*names, "schema.json", *([_ACTS_FILE] if (directory / _ACTS_FILE).exists() else [])]


def _read_slots(files: Files) -> Schema:
    (path,) = (path for path in files.values() if path.name in ("schema.json", multiwoz21.SCHEMA_FILE))
    return multiwoz21.read_slots(path)


def _read_train_dialogues(files: Files) -> list[Dialogue]:
    """Returns each id once, preferring the copy with system acts, then with user acts, then version 2.1 or 2.4."""
    schema = _read_slots(files)
    held_out_ids = {dialogue.id for split in ("dev", "test") for dialogue in read_split("", files, split)}
    dialogues: dict[str, Dialogue] = {}
    for read_copy, split in itertools.product((multiwoz21.read_published_split, _read_split_22), ("train", "dev")):
        for dialogue in read_copy(files, split, schema):
            if dialogue.id in held_out_ids or dialogue.id.startswith(_WOZ_ID_PREFIX):
                continue
            if _rank_by_acts(dialogue) > _rank_by_acts(dialogues.setdefault(dialogue.id, dialogue)):
                dialogues[dialogue.id] = dialogue
    return list(dialogues.values())


def _rank_by_acts(dialogue: Dialogue) -> tuple[bool, bool]:
    return any(turn.system_acts for turn in dialogue.turns), any(labels.gold_acts for labels in dialogue.labels)


def _read_split_22(files: Files, split: str, schema: Schema) -> Iterator[Dialogue]:
    acts_path = next((path for path in files.values() if path.name == _ACTS_FILE), None)
    encoded_acts = read_json(acts_path, dict[str, msgspec.Raw]) if acts_path else {}
    known_slots = set(schema.request_names)
    for path in (path for path in files.values() if path.match(f"{split}/dialogues_*.json")):
        for raw in read_json(path, list[_Dialogue]):
            with prefix_errors(f'{acts_path}, dialogue "{raw.dialogue_id}"'):
                acts = decode_json(encoded_acts.get(raw.dialogue_id, b"{}"), dict[str, _TurnActs])
            with prefix_errors(f'{path}, dialogue "{raw.dialogue_id}"'):
                yield _build_dialogue(raw, acts, known_slots)


def _build_dialogue(raw: _Dialogue, acts_by_turn_id: Mapping[str, _TurnActs], known_slots: set[str]) -> Dialogue:
    turns, labels = [], []
    system_text = ""
    system_acts: tuple[Act, ...] = ()
    system_domains: list[str] = []
    for turn in raw.turns:
        dialog_act = _rename_act_slots(acts_by_turn_id.get(turn.turn_id, _TurnActs({})))
        if turn.speaker == "SYSTEM":
            system_domains += multiwoz21.list_act_domains(dialog_act)
            system_text, system_acts = turn.utterance, multiwoz21.build_acts(dialog_act, system_domains, known_slots)
            continue
        gold_acts = multiwoz21.build_acts(dialog_act, [], known_slots)
        names = (multiwoz21.convert_slot_name(name) for frame in turn.frames for name in frame.state.requested_slots)
        requests = (*(name for name in names if name in known_slots), *multiwoz21.list_requests(gold_acts))
        state = multiwoz21.build_state(
            (multiwoz21.convert_slot_name(name), "|".join(spellings))
            for frame in turn.frames
            for name, spellings in frame.state.slot_values.items()
        )
        turns.append(Turn(turn.utterance, system_text, system_acts))
        labels.append(Labels(state, tuple(dict.fromkeys(requests)), spans=_build_spans(turn), gold_acts=gold_acts))
    return Dialogue(raw.dialogue_id.removesuffix(".json"), tuple(turns), tuple(labels))


def _rename_act_slots(acts: _TurnActs) -> multiwoz21.DialogAct:
    return {
        intent: [(_ACT_SLOTS_21.get(name, name).removeprefix("book"), value) for name, value in pairs]
        for intent, pairs in acts.dialog_act.items()
    }


def _build_spans(user: _Turn) -> tuple[Span, ...]:
    """Returns the spans that have offsets in range. Version 2.2 has spans for open slots only."""
    return tuple(
        Span(slot, span.start, span.exclusive_end)
        for frame in user.frames
        for span in frame.slots
        if span.start is not None
        and span.exclusive_end is not None
        and 0 <= span.start < span.exclusive_end <= len(user.utterance)
        and multiwoz21.is_span_value(slot := multiwoz21.convert_slot_name(span.slot), str(span.value))
    )
