"""MultiWOZ 2.1 (Eric et al. 2020): five domains and 30 slots, with uncorrected labels."""

import re
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from etils import epath
from msgspec.structs import replace

from data_pipeline.corpora.reader import Download, Files, read_json, select_file_or_archive, split_alternatives
from gsat_jax.dialogue import Act, Dialogue, Labels, Span, Turn, get_domain
from gsat_jax.errors import InputError, prefix_errors, truncate_name
from gsat_jax.io.records import decode_json, read_text
from gsat_jax.schema import Requestable, Schema, Slot
from gsat_jax.text.normalization import DONTCARE
from gsat_jax.text.tokenization import fold_text

HOMEPAGE = "https://github.com/budzianowski/multiwoz"
LAYOUT = (
    "data.json, valListFile.txt and testListFile.txt of data/MultiWOZ_2.1.zip (or train.json, val.json and test.json "
    "of ConvLab-2's data/multiwoz/, zipped or not), and data/MultiWOZ_2.2/schema.json as schema_2.2.json"
)
SCHEMA_FILE = "schema_2.2.json"
SELECTION_SIZE = 99
"""If dev dialogues are used for training, the last this many are the dev split."""

DialogAct = dict[str, list[tuple[str, str]]]
"""The pairs of slot and value of each of a turn's intents, such as "Hotel-Inform"."""

_DATA_FILE = "data.json"
_SYSTEM_ACTS_FILE = "dialogue_acts.json"
"""Version 2.4's system acts, by dialogue id and system turn number from 1. An unlabelled turn has a string."""
_STEMS = {"train": "train", "dev": "val", "test": "test"}
_TRAIN_SIZE = 900
"""Without ConvLab-2's train file, the first this many dev dialogues are the train split."""

_SLOTS = {
    "attraction": ("area", "name", "type"),
    "hotel": ("area", "internet", "name", "parking", "pricerange", "stars", "type", "day", "people", "stay"),
    "restaurant": ("area", "food", "name", "pricerange", "day", "people", "time"),
    "taxi": ("arriveBy", "departure", "destination", "leaveAt"),
    "train": ("arriveBy", "day", "departure", "destination", "leaveAt", "people"),
}
_TRACKED_SLOTS = dict.fromkeys(f"{domain}.{name}" for domain, names in _SLOTS.items() for name in names)
_SLOTS_BY_LOWERCASE = {name.lower(): name for name in _TRACKED_SLOTS}
_UNSET_LABELS = {"", "none", "not mentioned"}
_DONTCARE_LABELS = {"dont care", "don't care", "do n't care", "do nt care", "does not care", DONTCARE}
_TOKEN = re.compile(r"'?[\w:]+|\S")
"""Approximates ConvLab-2's tokenization."""

_ACT_NAMES = {"recommend": "offer", "booking-inform": "offerbook"}
_ACT_SLOTS = {
    "addr": "address",
    "arrive": "arriveBy",
    "attraction.price": "entrancefee",
    "car": "type",
    "depart": "departure",
    "dest": "destination",
    "fee": "entrancefee",
    "id": "trainid",
    "leave": "leaveAt",
    "open": "openhours",
    "post": "postcode",
    "price": "pricerange",
    "ticket": "price",
    "train.time": "duration",
}
_BOOKING_DOMAINS_BY_SLOT = {
    "stay": ("hotel",),
    "time": ("restaurant",),
    "name": ("hotel", "restaurant"),
    **dict.fromkeys(("day", "people", "ref"), ("hotel", "restaurant", "train")),
}


class _Slot(msgspec.Struct):
    name: str
    description: str
    is_categorical: bool
    possible_values: tuple[str, ...] = ()


class _Service(msgspec.Struct):
    slots: list[_Slot]


class _Belief(msgspec.Struct):
    semi: dict[str, str]
    book: dict[str, str | list[object]]


class _Turn(msgspec.Struct):
    text: str
    metadata: dict[str, _Belief] = {}
    dialog_act: DialogAct = {}
    span_info: tuple[tuple[str, str, str, int, int], ...] | None = None


class _Dialogue(msgspec.Struct):
    log: list[_Turn]


def list_files(config: str, raw_dir: epath.Path) -> list[str]:
    """Returns the dialogue files and the schema file."""
    return [*(list_dialogue_files(raw_dir) or [_DATA_FILE]), SCHEMA_FILE]


def get_downloads(config: str) -> dict[str, Download]:
    """Returns no downloads, because the checksums of the publisher's files are unknown."""
    return {}


def read_schema(config: str, files: Files) -> Schema:
    """Returns the 30 slots, with a note if the train split is taken from dev."""
    note = (
        f"MultiWOZ 2.1 without its train split: the first {_TRAIN_SIZE} dev dialogues train, about a tenth of "
        "the usual training data, and the other dev dialogues select."
    )
    return replace(read_slots(files[SCHEMA_FILE]), note="" if _has_train_file(files) else note)


def read_split(config: str, files: Files, split: str) -> Iterator[Dialogue]:
    """Yields the dialogues of `split`. Train and dev are parts of the published dev, unless there is a train file."""
    schema = read_slots(files[SCHEMA_FILE])
    if split == "test" or _has_train_file(files):
        return read_published_split(files, split, schema)
    dialogues = list(read_published_split(files, "dev", schema))
    return iter(dialogues[-SELECTION_SIZE:] if split == "dev" else dialogues[:-SELECTION_SIZE][:_TRAIN_SIZE])


def list_dialogue_files(directory: epath.Path) -> list[str]:
    """Returns the files that the copy in `directory` needs, in ConvLab-2's or the publisher's layout, if it has one."""
    train, dev, test = (
        select_file_or_archive(directory, f"{stem}.json", f"{stem}.json.zip") for stem in _STEMS.values()
    )
    if (directory / dev).exists():
        return [*([train] if (directory / train).exists() else []), dev, test]
    id_files = [  # version 2.4 names these text files .json
        select_file_or_archive(directory, f"{stem}ListFile.txt", f"{stem}ListFile.json") for stem in ("val", "test")
    ]
    if not any((directory / name).exists() for name in (_DATA_FILE, *id_files)):
        return []
    return [_DATA_FILE, *id_files, *([_SYSTEM_ACTS_FILE] if (directory / _SYSTEM_ACTS_FILE).exists() else [])]


def find_split_file(files: Files, split: str) -> str | None:
    """Returns the name in `files` of the file that has the dialogues of the published `split`."""
    return _find_file(files, f"{_STEMS[split]}.json") or _find_file(files, _DATA_FILE)


def read_slots(path: epath.Path) -> Schema:
    """Returns the 30 slots as MultiWOZ 2.2's schema at `path` describes them, with the names of 2.1's states."""
    slots, requestable = {}, []
    for slot in (slot for service in read_json(path, list[_Service]) for slot in service.slots):
        name = convert_slot_name(slot.name)
        if name in _TRACKED_SLOTS:
            values = slot.possible_values if slot.is_categorical else ()
            slots[name] = Slot(values, open=not slot.is_categorical, description=slot.description)
        if get_domain(name) in _SLOTS:
            requestable.append(Requestable(name, slot.description))
    if missing := _TRACKED_SLOTS.keys() - slots.keys():
        raise InputError(f"{path} lacks the slot {min(missing)}. It must be MultiWOZ 2.2's schema.json.")
    return Schema(slots, tuple(requestable))


def read_published_split(files: Files, split: str, schema: Schema) -> Iterator[Dialogue]:
    """Yields the dialogues of the publisher's `split` in file order, or none if `files` lacks it."""
    if not (name := find_split_file(files, split)):
        return
    path, known_slots = files[name], set(schema.request_names)
    entries = {key.removesuffix(".json"): raw for key, raw in read_json(path, dict[str, msgspec.Raw]).items()}
    is_tokenized = path.name != _DATA_FILE
    acts_name = _find_file(files, _SYSTEM_ACTS_FILE)
    system_acts = read_json(files[acts_name], dict[str, dict[int, DialogAct | str]]) if acts_name else {}
    for dialogue_id in entries if is_tokenized else _select_ids(files, split, list(entries)):
        with prefix_errors(f'{path}, dialogue "{dialogue_id}"'):
            log = decode_json(entries[dialogue_id], _Dialogue).log
            for number, dialog_act in system_acts.get(dialogue_id, {}).items():
                if isinstance(dialog_act, dict) and 0 < (index := 2 * number - 1) < len(log):
                    log[index] = replace(log[index], dialog_act=log[index].dialog_act or dialog_act)
            yield _build_dialogue(dialogue_id, log, known_slots, is_tokenized)


def convert_slot_name(name: str) -> str:
    """Returns the schema's name for a slot of version 2.2: "hotel.day" for "hotel-bookday"."""
    domain, _, name = name.partition("-")
    name = f"{domain}.{name.removeprefix('book')}"
    return _SLOTS_BY_LOWERCASE.get(name, name)


def build_state(labels: Iterable[tuple[str, str]]) -> dict[str, tuple[str, ...]]:
    """Returns the accepted values of each tracked slot that is set, given pairs of slot and label."""
    return {
        slot: accepted
        for slot, label in labels
        if slot in _TRACKED_SLOTS
        and (accepted := tuple(filter(None, map(_normalize_label, split_alternatives(label)))))
    }


def list_act_domains(dialog_act: DialogAct) -> list[str]:
    """Returns the domain of each intent in `dialog_act`."""
    return [intent.partition("-")[0].lower() for intent in dialog_act]


def build_acts(dialog_act: DialogAct, system_domains: Sequence[str], known_slots: set[str]) -> tuple[Act, ...]:
    """Converts `dialog_act`. An act whose slot is not in `known_slots` keeps only its name and value."""
    acts = []
    for intent, pairs in dialog_act.items():
        act_name = intent.partition("-")[2].lower()
        act_name = _ACT_NAMES.get(intent.lower(), _ACT_NAMES.get(act_name, act_name))
        for name, text in ((name.lower(), text) for name, text in pairs):
            slot = _resolve_act_slot(intent, name, system_domains)
            value = None if text == "?" else _normalize_label(text)
            if name in ("parking", "internet") and act_name != "request":
                value = value or "yes"  # an amenity without a value is available
            acts.append(
                Act("inform_count" if name == "choice" else act_name, slot if slot in known_slots else None, value)
            )
    return tuple(dict.fromkeys(acts))


def list_requests(acts: Iterable[Act]) -> tuple[str, ...]:
    """Returns the slots that `acts` request."""
    return tuple(act.slot for act in acts if act.act == "request" and act.slot)


def is_span_value(slot: str, label: str) -> bool:
    """Returns whether `slot` is tracked and `label` is neither unset nor `dontcare`."""
    return slot in _TRACKED_SLOTS and _normalize_label(label) not in (None, DONTCARE)


def _find_file(files: Files, prefix: str) -> str | None:
    return next((name for name in files if name.rpartition("/")[2].startswith(prefix)), None)


def _has_train_file(files: Files) -> bool:
    return _find_file(files, "train.json") is not None


def _select_ids(files: Files, split: str, ids: Sequence[str]) -> list[str]:
    """Returns the `ids` of data.json that are in `split`. Train has those that are in neither list file."""
    splits_by_id: dict[str, str] = {}
    for listed_split in ("dev", "test"):
        path = files[_find_file(files, f"{_STEMS[listed_split]}ListFile") or ""]
        with prefix_errors(path):
            listed_ids = {name.removesuffix(".json") for name in read_text(path).split()}
            if not listed_ids:
                raise InputError("it is empty. It must have one dialogue id on each line.")
            if unknown_ids := listed_ids.difference(ids):
                raise InputError(f'the dialogue "{truncate_name(min(unknown_ids))}" is not in {_DATA_FILE}.')
        splits_by_id |= dict.fromkeys(listed_ids, listed_split)
    return [dialogue_id for dialogue_id in ids if splits_by_id.get(dialogue_id, "train") == split]


def _build_dialogue(dialogue_id: str, log: Sequence[_Turn], known_slots: set[str], is_tokenized: bool) -> Dialogue:
    """Converts `log`, which stores the state after a user turn in the system turn that follows it."""
    turns, labels = [], []
    system_domains: list[str] = []
    for system, user, reply in zip([_Turn(""), *log[1::2]], log[::2], log[1::2], strict=False):
        system_domains += list_act_domains(system.dialog_act)
        gold_acts = build_acts(user.dialog_act, [], known_slots)
        state = build_state(
            (f"{domain}.{name}", str(label))
            for domain, belief in reply.metadata.items()
            for name, label in (belief.book | belief.semi).items()
        )
        spans = None if user.span_info is None else tuple(_build_spans(user, is_tokenized))
        turns.append(Turn(user.text, system.text, build_acts(system.dialog_act, system_domains, known_slots)))
        labels.append(Labels(state, list_requests(gold_acts), spans=spans, gold_acts=gold_acts))
    return Dialogue(dialogue_id, tuple(turns), tuple(labels))


def _normalize_label(text: str) -> str | None:
    key = fold_text(text).strip().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return None if key in _UNSET_LABELS else DONTCARE if key in _DONTCARE_LABELS else text


def _resolve_act_slot(intent: str, name: str, system_domains: Sequence[str] = ()) -> str:
    """Returns the schema's name for an act's slot. A booking gets the last of `system_domains` that has the slot."""
    domain, name = intent.partition("-")[0].lower(), name.lower()
    if domain == "booking":
        possible_domains = _BOOKING_DOMAINS_BY_SLOT.get(name, ())
        domain = (
            possible_domains[0]
            if len(possible_domains) == 1
            else next(
                (system_domain for system_domain in reversed(system_domains) if system_domain in possible_domains), ""
            )
        )
    return f"{domain}.{_ACT_SLOTS.get(f'{domain}.{name}', _ACT_SLOTS.get(name, name))}"


def _build_spans(user: _Turn, is_tokenized: bool) -> Iterator[Span]:
    """Converts token indices to character offsets. Skips spans that are not in the text or that mark `dontcare`.

    The indices count ConvLab-2's tokens, also in data.json, whose text is not tokenized. There, a span is the
    occurrence of its value whose token index is nearest.
    """
    words = list(re.finditer(r"\S+", user.text))
    for intent, name, label, first_index, last_index in user.span_info or ():
        if not is_span_value(slot := _resolve_act_slot(intent, name), label):
            continue
        if not is_tokenized:
            pattern = r"\s*".join(map(re.escape, label.split()))
            matches = re.finditer(rf"(?<!\w)(?<!\d:){pattern}(?!\w|:\d)", user.text, re.IGNORECASE)
            offsets = [
                (abs(len(_TOKEN.findall(user.text[: match.start()])) - first_index), match.span()) for match in matches
            ]
            if offsets:
                yield Span(slot, *min(offsets)[1])
        elif 0 <= first_index <= last_index < len(words):
            yield Span(slot, words[first_index].start(), words[last_index].end())
