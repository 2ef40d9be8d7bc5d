"""Schema-Guided Dialogue (Rastogi et al. 2020). A service is a domain, and most of test's are not in train."""

from collections.abc import Container, Iterator, Sequence

import msgspec
from etils import epath

from data_pipeline.corpora.reader import Download, Files, read_json
from data_pipeline.corpus import SPLITS
from gsat_jax.dialogue import Act, Dialogue, Labels, Span, Turn, get_domain
from gsat_jax.errors import InputError, prefix_errors
from gsat_jax.schema import Requestable, Schema, Slot
from gsat_jax.text.normalization import DONTCARE

HOMEPAGE = "https://github.com/google-research-datasets/dstc8-schema-guided-dialogue"
LAYOUT = "train/, dev/ and test/, each holding schema.json and dialogues_001.json onwards"

_PUBLISHED_FILE_COUNTS = {"train": 127, "dev": 20, "test": 34}
_SGD_X_PATTERNS = ("sgd_x/data/v?/train/schema.json", "sgd_x/v?/train/schema.json")
_ACTS_WITHOUT_SLOT = {"INFORM_COUNT", "INFORM_INTENT", "OFFER_INTENT"}


class _Slot(msgspec.Struct):
    name: str
    description: str
    is_categorical: bool
    possible_values: tuple[str, ...] = ()


class _Intent(msgspec.Struct):
    required_slots: list[str]
    optional_slots: dict[str, str]


class _Service(msgspec.Struct):
    service_name: str
    slots: list[_Slot]
    intents: list[_Intent]


class _Action(msgspec.Struct):
    act: str
    slot: str = ""
    values: tuple[str, ...] = ()


class _Span(msgspec.Struct):
    slot: str
    start: int
    exclusive_end: int


class _State(msgspec.Struct, frozen=True):
    requested_slots: tuple[str, ...] = ()
    slot_values: dict[str, tuple[str, ...]] = {}


class _Frame(msgspec.Struct):
    service: str
    actions: tuple[_Action, ...] = ()
    slots: tuple[_Span, ...] = ()
    state: _State = _State()


class _Turn(msgspec.Struct):
    speaker: str
    utterance: str
    frames: list[_Frame]


class _Dialogue(msgspec.Struct):
    dialogue_id: str
    turns: list[_Turn]


def list_files(config: str, raw_dir: epath.Path) -> Iterator[str]:
    """Yields each split's schema file and all of its dialogue files that exist in `raw_dir`."""
    for split in SPLITS:
        yield f"{split}/schema.json"
        names = sorted(path.name for path in (raw_dir / split).glob("dialogues_*.json"))
        yield from (f"{split}/{name}" for name in names or ["dialogues_001.json"])


def get_downloads(config: str) -> dict[str, Download]:
    """Returns no downloads, because the checksums of the publisher's files are unknown."""
    return {}


def read_schema(config: str, files: Files) -> Schema:
    """Returns the services of all splits. Only the slots of an intent are tracked, and every slot is requestable."""
    services = {service.service_name: service for split in SPLITS for service in _read_services(files, split)}
    slots, requestable = {}, []
    for service in services.values():
        intent_slots = {name for intent in service.intents for name in (*intent.required_slots, *intent.optional_slots)}
        for slot in service.slots:
            name = f"{service.service_name}.{slot.name}"
            requestable.append(Requestable(name, slot.description))
            if slot.name in intent_slots:
                values = tuple(value for value in slot.possible_values if value != DONTCARE)
                slots[name] = Slot(values, open=not slot.is_categorical, description=slot.description)
    return Schema(slots, tuple(requestable), protocol="sgd", note=_format_partial_copy_note(files))


def read_split(config: str, files: Files, split: str) -> Iterator[Dialogue]:
    """Yields the dialogues of `split`."""
    slots = read_schema(config, files).slots
    for path in _list_dialogue_files(files, split):
        for raw in read_json(path, list[_Dialogue]):
            with prefix_errors(f'{path}, dialogue "{raw.dialogue_id}"'):
                yield _build_dialogue(raw, slots)


def read_paraphrases(raw_dir: epath.PathLike) -> dict[str, list[tuple[str, str]]]:
    """Returns SGD-X's paraphrases (Lee et al. 2022) of the training services, or {} if `raw_dir` has no sgd_x/.

    Returns:
        For the name of each slot and requestable, its name and description in each variant, from the closest
        paraphrase to the most distant. The names keep the original service as their domain.
    """
    raw_dir = epath.Path(raw_dir)
    paraphrases: dict[str, list[tuple[str, str]]] = {}
    for path in sorted(path for pattern in _SGD_X_PATTERNS for path in raw_dir.glob(pattern)):
        services, variants = read_json(raw_dir / "train/schema.json", list[_Service]), read_json(path, list[_Service])
        if [(service.service_name, len(service.slots)) for service in services] != [
            (variant.service_name[:-1], len(variant.slots))
            for variant in variants  # the last digit is the variant's number
        ]:
            raise InputError(f"{path} must have the services and slot counts of train/schema.json, in the same order.")
        for service, variant in zip(services, variants, strict=True):
            for slot, renamed in zip(service.slots, variant.slots, strict=True):
                paraphrase = (f"{service.service_name}.{renamed.name}", renamed.description)
                paraphrases.setdefault(f"{service.service_name}.{slot.name}", []).append(paraphrase)
    return paraphrases


def _read_services(files: Files, split: str) -> list[_Service]:
    return read_json(files[f"{split}/schema.json"], list[_Service])


def _list_dialogue_files(files: Files, split: str) -> list[epath.Path]:
    return [path for name, path in files.items() if name.startswith(f"{split}/dialogues_")]


def _format_partial_copy_note(files: Files) -> str:
    counts = {split: len(_list_dialogue_files(files, split)) for split in SPLITS}
    incomplete_splits = [
        f"{counts[split]} of {total} {split}"
        for split, total in _PUBLISHED_FILE_COUNTS.items()
        if counts[split] < total
    ]
    return f"A partial copy of SGD, with {', '.join(incomplete_splits)} files." if incomplete_splits else ""


def _build_dialogue(raw: _Dialogue, slots: Container[str]) -> Dialogue:
    turns, labels = [], []
    system = _Turn("SYSTEM", "", [])
    state: dict[str, tuple[str, ...]] = {}
    for turn in raw.turns:
        if turn.speaker == "SYSTEM":
            system = turn
            continue
        frames = turn.frames
        state = _update_state(state, frames)
        domains = tuple(frame.service for frame in frames)
        requests = tuple(f"{frame.service}.{name}" for frame in frames for name in frame.state.requested_slots)
        spans = tuple(span for span in _build_spans(frames) if span.slot in slots)
        turns.append(Turn(turn.utterance, system.utterance, _build_acts(system.frames), domains=domains))
        labels.append(Labels(state, requests, spans=spans, gold_acts=_build_acts(frames)))
    return Dialogue(raw.dialogue_id, tuple(turns), tuple(labels))


def _update_state(previous_state: dict[str, tuple[str, ...]], frames: Sequence[_Frame]) -> dict[str, tuple[str, ...]]:
    """Replaces the slots of the services in `frames`. The oldest spelling stays first, though SGD reorders them."""
    services = {frame.service for frame in frames}
    state = {slot: value for slot, value in previous_state.items() if get_domain(slot) not in services}
    for frame in frames:
        for name, spellings in frame.state.slot_values.items():
            slot = f"{frame.service}.{name}"
            state[slot] = tuple(
                dict.fromkeys([*(old for old in previous_state.get(slot, ()) if old in spellings), *spellings])
            )
    return state


def _build_spans(frames: Sequence[_Frame]) -> list[Span]:
    return [
        Span(f"{frame.service}.{span.slot}", span.start, span.exclusive_end) for frame in frames for span in frame.slots
    ]


def _build_acts(frames: Sequence[_Frame]) -> tuple[Act, ...]:
    """Returns an act for each value. An act about an intent or a result count has no slot."""
    acts = []
    for frame in frames:
        for action in frame.actions:
            slot = f"{frame.service}.{action.slot}" if action.slot and action.act not in _ACTS_WITHOUT_SLOT else None
            acts += [Act(action.act.lower(), slot, value) for value in action.values or [None]]
    return tuple(dict.fromkeys(acts))
