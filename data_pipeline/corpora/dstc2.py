"""DSTC2 (Henderson et al. 2014), with the challenge's inputs: live ASR and SLU, never the user's transcript."""

import collections
import math
from collections.abc import Iterator, Sequence

import msgspec
from etils import epath

from data_pipeline.corpora.reader import Download, Files, read_json
from gsat_jax.dialogue import Act, Dialogue, Hypothesis, Labels, Turn
from gsat_jax.errors import InputError, prefix_errors
from gsat_jax.io.records import read_text
from gsat_jax.schema import Schema, Slot

HOMEPAGE = "https://github.com/matthen/dstc"
LAYOUT = "the two archives unpacked as dstc2_traindev/ and dstc2_test/, each holding data/ and scripts/"

_ARCHIVES = {"train": "dstc2_traindev", "dev": "dstc2_traindev", "test": "dstc2_test"}
_ONTOLOGY = "dstc2_traindev/scripts/config/ontology_dstc2.json"
_INFORMABLE = {"food", "area", "pricerange", "name"}


class _KebabCaseStruct(msgspec.Struct, rename="kebab"):
    pass


class _Ontology(_KebabCaseStruct):
    informable: dict[str, tuple[str, ...]]
    requestable: tuple[str, ...]


class _Act(_KebabCaseStruct):
    act: str
    slots: list[tuple[str, str | int]]


class _AsrHypothesis(_KebabCaseStruct):
    asr_hyp: str
    score: float


class _SluHypothesis(_KebabCaseStruct):
    slu_hyp: list[_Act]
    score: float


class _Live(_KebabCaseStruct):
    asr_hyps: list[_AsrHypothesis]
    slu_hyps: list[_SluHypothesis]


class _Input(_KebabCaseStruct):
    live: _Live


class _Output(_KebabCaseStruct):
    transcript: str = ""
    dialog_acts: tuple[_Act, ...] = ()


class _LogTurn(_KebabCaseStruct):
    input: _Input
    output: _Output


class _Log(_KebabCaseStruct):
    session_id: str
    turns: list[_LogTurn]


class _Semantics(_KebabCaseStruct):
    json: list[_Act]


class _GoldTurn(_KebabCaseStruct):
    goal_labels: dict[str, str]
    semantics: _Semantics


class _Gold(_KebabCaseStruct):
    turns: list[_GoldTurn]


def list_files(config: str, raw_dir: epath.Path) -> Iterator[str]:
    """Yields the ontology, each split's list of calls, and each call's log and labels."""
    yield _ONTOLOGY
    for split in _ARCHIVES:
        yield _get_call_list_name(split)
        for call in _read_call_directories(raw_dir / _get_call_list_name(split), split):
            yield from (f"{call}/log.json", f"{call}/label.json")


def get_downloads(config: str) -> dict[str, Download]:
    """Returns no downloads, because the checksums of the publisher's archives are unknown."""
    return {}


def read_schema(config: str, files: Files) -> Schema:
    """Returns the ontology, with the challenge's featured metric as its protocol."""
    ontology = read_json(files[_ONTOLOGY], _Ontology)
    slots = {name: Slot(values) for name, values in ontology.informable.items()}
    return Schema(slots, ontology.requestable, protocol="dstc2")


def read_split(config: str, files: Files, split: str) -> Iterator[Dialogue]:
    """Yields the calls of `split`."""
    for call in _read_call_directories(files[_get_call_list_name(split)], split):
        log, gold = read_json(files[f"{call}/log.json"], _Log), read_json(files[f"{call}/label.json"], _Gold)
        with prefix_errors(call):
            yield _build_dialogue(log, gold)


def _build_dialogue(log: _Log, gold: _Gold) -> Dialogue:
    if len(log.turns) != len(gold.turns):
        raise InputError(f"log.json has {len(log.turns)} turns, and label.json has {len(gold.turns)}.")
    turns, labels, scored = [], [], False
    for raw, gold_turn in zip(log.turns, gold.turns, strict=True):
        live, system_acts = raw.input.live, _convert_acts(raw.output.dialog_acts)
        turn = Turn(
            "",
            raw.output.transcript,
            system_acts,
            _convert_asr_hypotheses(live.asr_hyps),
            _convert_slu_hypotheses(live.slu_hyps, system_acts),
        )
        scored = scored or _mentions_goal(turn)
        gold_acts = _convert_acts(gold_turn.semantics.json, this_slot=_get_prompted_slot(system_acts))
        requests = tuple(dict.fromkeys(act.slot for act in gold_acts if act.act == "request" and act.slot))
        state: dict[str, tuple[str, ...]] = {slot: (value,) for slot, value in gold_turn.goal_labels.items()}
        turns.append(turn)
        labels.append(Labels(state, requests, gold_acts=gold_acts, scored=scored))
    return Dialogue(log.session_id, tuple(turns), tuple(labels))


def _mentions_goal(turn: Turn) -> bool:
    """Schedule 2: scoring starts once the SLU or a confirmation by the system names an informable slot."""
    confirmations = [act for act in turn.system_acts if act.act in ("confirm", "impl-conf")]
    return any(act.slot in _INFORMABLE and act.value for act in (*turn.user_acts, *confirmations))


def _convert_asr_hypotheses(hypotheses: Sequence[_AsrHypothesis]) -> tuple[Hypothesis, ...]:
    """Converts unnormalized log scores to probabilities, merges equal texts, and sorts by descending score."""
    max_score = max((hypothesis.score for hypothesis in hypotheses), default=0.0)
    weights: dict[str, float] = collections.defaultdict(float)
    for hypothesis in hypotheses:
        weights[hypothesis.asr_hyp] += math.exp(hypothesis.score - max_score)
    total = sum(weights.values())
    ranked = sorted(weights.items(), key=lambda entry: -entry[1])
    return tuple(Hypothesis(text, round(weight / total, 6)) for text, weight in ranked)


def _convert_slu_hypotheses(hypotheses: Sequence[_SluHypothesis], system_acts: Sequence[Act]) -> tuple[Act, ...]:
    """Returns each distinct act with the sum of its hypotheses' scores, in descending order.

    The sums are not rounded: the rule baseline's published figure depends on their last digit, through ties near 1.
    """
    scores: dict[Act, float] = collections.defaultdict(float)
    for hypothesis in hypotheses:
        for act in dict.fromkeys(
            _mark_overruled_acts(_resolve_this_slot(hypothesis.slu_hyp, system_acts), system_acts)
        ):
            scores[act] += hypothesis.score
    ranked = sorted(scores.items(), key=lambda entry: -entry[1])
    return tuple(Act(act.act, act.slot, act.value, score) for act, score in ranked)


def _resolve_this_slot(raw: Sequence[_Act], system_acts: Sequence[Act]) -> list[Act]:
    """Resolves `this`. As in the challenge's baselines, it informs a slot only where the system requested one."""
    requested = _get_prompted_slot([act for act in system_acts if act.act == "request"])
    return [
        Act(f"{act.act}-this", _get_prompted_slot(system_acts), act.value) if act.slot == "this" else act
        for act in _convert_acts(raw, this_slot=requested or "this")
    ]


def _mark_overruled_acts(acts: Sequence[Act], system_acts: Sequence[Act]) -> list[Act]:
    """Appends "-overruled" to all but the last inform or affirm of each slot, so that a hypothesis counts once."""
    confirmed = [act.slot for act in system_acts if act.act == "confirm"]
    affirmed = confirmed[0] if len(confirmed) == 1 else None
    slots = [{"inform": act.slot, "affirm": affirmed}.get(act.act) for act in acts]
    last_acts = {slot: act for slot, act in zip(slots, acts, strict=True) if slot}
    return [
        act if not slot or act == last_acts[slot] else Act(f"{act.act}-overruled", act.slot, act.value)
        for slot, act in zip(slots, acts, strict=True)
    ]


def _get_prompted_slot(system_acts: Sequence[Act]) -> str | None:
    """Returns the slot of the system's last request, confirm or select act."""
    return next((act.slot for act in reversed(system_acts) if act.act in ("request", "confirm", "select")), None)


def _convert_acts(raw: Sequence[_Act], this_slot: str | None = None) -> tuple[Act, ...]:
    """Returns an act for each slot-value pair, with `this_slot` in place of the slot "this"."""
    acts = []
    for raw_act in raw:
        name = "confirm" if raw_act.act == "expl-conf" else raw_act.act
        if not raw_act.slots:
            acts.append(Act(name))
        for slot, value in raw_act.slots:
            is_request = slot == "slot"
            acts.append(
                Act(name, str(value)) if is_request else Act(name, this_slot if slot == "this" else slot, str(value))
            )
    return tuple(acts)


def _get_call_list_name(split: str) -> str:
    return f"{_ARCHIVES[split]}/scripts/config/dstc2_{split}.flist"


def _read_call_directories(call_list: epath.Path, split: str) -> list[str]:
    with prefix_errors(call_list):
        return [f"{_ARCHIVES[split]}/data/{call}" for call in read_text(call_list).split()]
