"""Any corpus with dialogue states in ConvLab-3's unified format (Zhu et al. 2022)."""

from collections.abc import Iterator

import msgspec
from etils import epath

from data_pipeline.corpora.reader import Download, Files, read_json, select_file_or_archive, split_alternatives
from gsat_jax.dialogue import Act, Dialogue, Labels, Span, Turn
from gsat_jax.errors import InputError, format_suggestion, prefix_errors
from gsat_jax.io.records import decode_json
from gsat_jax.schema import Requestable, Schema, Slot
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.tokenization import Scalar, format_scalar

HOMEPAGE = "https://github.com/ConvLab/ConvLab-3"
LAYOUT = "one dataset's data.zip, or the ontology.json and dialogues.json that are in it"

_SPLITS = {"train": "train", "validation": "dev", "test": "test"}
_ACT_NAMES = {"recommend": "offer"}


class _Slot(msgspec.Struct):
    description: str = ""
    is_categorical: bool = False
    possible_values: tuple[Scalar, ...] = ()


class _Domain(msgspec.Struct):
    slots: dict[str, _Slot] = {}


class _Ontology(msgspec.Struct):
    domains: dict[str, _Domain]
    state: dict[str, dict[str, str]] = {}


class _Act(msgspec.Struct):
    intent: str
    domain: str = ""
    slot: str = ""
    value: Scalar = ""
    start: int = 0
    end: int = 0


class _Turn(msgspec.Struct):
    speaker: str
    utterance: str
    dialogue_acts: dict[str, list[_Act]] = {}
    state: dict[str, dict[str, Scalar]] = {}


class _DialogueHeader(msgspec.Struct):
    dialogue_id: str
    data_split: str


class _Dialogue(msgspec.Struct):
    turns: list[_Turn]


def list_files(config: str, raw_dir: epath.Path) -> list[str]:
    """Returns data.zip, or else its two files, which may be in `raw_dir` or in its subdirectory data/."""
    prefix = "data/" if (raw_dir / "data/ontology.json").exists() else ""
    names = (select_file_or_archive(raw_dir, f"{prefix}{name}.json", "data.zip") for name in ("ontology", "dialogues"))
    return list(dict.fromkeys(names))


def get_downloads(config: str) -> dict[str, Download]:
    """Returns no downloads, because the user supplies the corpus."""
    return {}


def read_schema(config: str, files: Files) -> Schema:
    """Returns the slots of the ontology's state. Every slot of a domain is requestable."""
    path = _get_path(files, "ontology.json")
    ontology = read_json(path, _Ontology, "data/ontology.json")
    known_slots = {
        f"{domain}.{name}": slot for domain, entry in ontology.domains.items() for name, slot in entry.slots.items()
    }
    tracked = [f"{domain}.{name}" for domain, names in ontology.state.items() for name in names]
    with prefix_errors(path):
        if not tracked:
            raise InputError('its "state" has no slots, so this corpus has no states to learn from.')
        slots = {name: _build_slot(known_slots.get(name, _Slot())) for name in tracked}
        return Schema(slots, tuple(Requestable(name, slot.description) for name, slot in known_slots.items()))


def read_split(config: str, files: Files, split: str) -> Iterator[Dialogue]:
    """Yields the dialogues of `split`. Those with an unknown split name or without a user turn are skipped."""
    path, schema = _get_path(files, "dialogues.json"), read_schema(config, files)
    known_slots = {*schema.slots, *schema.request_names}
    for dialogue_number, raw in enumerate(read_json(path, list[msgspec.Raw], "data/dialogues.json"), 1):
        with prefix_errors(f"{path}, dialogue {dialogue_number}"):
            header = decode_json(raw, _DialogueHeader)
            if _SPLITS.get(header.data_split) == split:
                pairs = list(_build_labelled_turns(decode_json(raw, _Dialogue).turns, schema, known_slots))
                if pairs:
                    yield Dialogue(header.dialogue_id, *map(tuple, zip(*pairs, strict=True)))


def _get_path(files: Files, name: str) -> epath.Path:
    return files.get(name) or files.get(f"data/{name}") or files["data.zip"]


def _build_slot(raw: _Slot) -> Slot:
    values: dict[str, str] = {}
    for value in (
        alternative for listed in raw.possible_values for alternative in split_alternatives(format_scalar(listed))
    ):
        values.setdefault(normalize_value(value), value)
    values.pop(DONTCARE, None)
    return Slot(tuple(values.values()), open=not raw.is_categorical, description=raw.description)


def _build_labelled_turns(turns: list[_Turn], schema: Schema, known_slots: set[str]) -> Iterator[tuple[Turn, Labels]]:
    """Yields each user turn, with the system turns since the previous one. An omitted domain keeps its state."""
    system_turns: list[_Turn] = []
    values_by_domain: dict[str, dict[str, Scalar]] = {}
    for turn in turns:
        if turn.speaker != "user":
            system_turns.append(turn)
            continue
        values_by_domain |= turn.state
        gold_acts = _build_acts([turn], known_slots)
        requests = tuple(dict.fromkeys(act.slot for act in gold_acts if act.act == "request" and act.slot))
        yield (
            Turn(
                turn.utterance,
                " ".join(system_turn.utterance for system_turn in system_turns),
                _build_acts(system_turns, known_slots),
            ),
            Labels(
                _build_state(values_by_domain, schema), requests, spans=_build_spans(turn, schema), gold_acts=gold_acts
            ),
        )
        system_turns = []


def _build_state(values_by_domain: dict[str, dict[str, Scalar]], schema: Schema) -> dict[str, tuple[str, ...]]:
    state = {
        f"{domain}.{name}": tuple(accepted)
        for domain, values in values_by_domain.items()
        for name, label in values.items()
        if (accepted := split_alternatives(format_scalar(label)))
    }
    for slot in state.keys() - schema.slots.keys():
        raise InputError(
            f'a state has "{slot}", which the ontology\'s state lacks. {format_suggestion(slot, schema.slots)}'
        )
    return state


def _build_acts(turns: list[_Turn], known_slots: set[str]) -> tuple[Act, ...]:
    acts = []
    for raw in (act for turn in turns for group in turn.dialogue_acts.values() for act in group):
        name, slot = raw.intent.lower(), f"{raw.domain}.{raw.slot}"
        values: list[str | None] = [*split_alternatives(format_scalar(raw.value))]
        acts += [
            Act(_ACT_NAMES.get(name, name), slot if slot in known_slots else None, value) for value in values or [None]
        ]
    return tuple(dict.fromkeys(acts))


def _build_spans(turn: _Turn, schema: Schema) -> tuple[Span, ...] | None:
    """Returns the spans, or None if a value has no offsets: partial spans would imply that it is not in the text."""
    acts = turn.dialogue_acts.get("non-categorical", [])
    spans = [Span(f"{act.domain}.{act.slot}", act.start, act.end) for act in acts if act.value != DONTCARE]
    spans = [span for span in spans if span.slot in schema.slots]
    is_complete = any(turn.dialogue_acts.values()) and all(
        0 <= span.start < span.end <= len(turn.utterance) for span in spans
    )
    return tuple(spans) if is_complete else None
