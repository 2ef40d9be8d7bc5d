"""Adapts a `Tracker` to the interface of a ConvLab-3 DST module, without importing ConvLab."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from gsat_jax.dialogue import Act
from gsat_jax.errors import InputError, format_suggestion
from gsat_jax.state import State, list_items
from gsat_jax.text.tokenization import fold_text, remove_whitespace_and_punctuation
from gsat_jax.tracker import Tracker

Actions = Sequence[Sequence[Any]]
"""ConvLab's dialogue acts, each `[intent, domain, slot, value]`."""
BeliefState = Mapping[str, Mapping[str, str]]
"""ConvLab's `{domain: {slot: value}}`, in which "" means unset."""
DomainSlot = tuple[str, str]
Layout = list[tuple[str, list[str]]]
"""A belief state's domains and slot names, in order. ConvLab's policies vectorise a belief state by index."""

_STATE_KEY, _LAYOUT_KEY = "gsat_jax", "gsat_jax_layout"
_SYSTEM_SPEAKERS = ("sys", "system")
_NULL_UTTERANCE = "null"  # the system utterance that `PipelineAgent.init_session` appends to the history
_EMPTY_FIELDS = (None, "", "none", "?")
_ITEM_SEPARATOR = "|"  # joins the items of a `multiple` slot, as it joins alternatives in ConvLab
_ACT_BY_INTENT = {"recommend": "offer"}

_MULTIWOZ_LAYOUT: Layout = [
    ("attraction", ["type", "name", "area"]),
    (
        "hotel",
        ["name", "area", "parking", "price range", "stars", "internet", "type", "book stay", "book day", "book people"],
    ),
    ("restaurant", ["food", "price range", "name", "area", "book time", "book day", "book people"]),
    ("taxi", ["leave at", "destination", "departure", "arrive by"]),
    ("train", ["leave at", "destination", "day", "arrive by", "departure", "book people"]),
    ("hospital", ["department"]),
]
# The MultiWOZ requestables that are in no belief state, and that `multiwoz21` spells without ConvLab's space.
_MULTIWOZ_REQUESTABLES = [("attraction", "entrance fee"), ("attraction", "open hours"), ("train", "train id")]


class ConvLabTracker:
    """Tracks one dialogue, as the `dst` of a `PipelineAgent`. Many instances may share one `Tracker`.

    Attributes:
        state: ConvLab's dialogue state, whose entry "gsat_jax" is the serialised `State`. It may be edited or replaced;
            the layout of its `belief_state` is preserved from then on.
        now: The `now` of each turn, or a function that returns it, such as `datetime.now`. It may be reassigned.
    """

    state: dict[str, Any]

    def __init__(
        self,
        tracker: Tracker,
        domain: str | None = None,
        *,
        belief_state: BeliefState | None = None,
        now: str | datetime | Callable[[], str | datetime] | None = None,
    ) -> None:
        """Starts a session.

        Args:
            tracker: Must have a schema.
            domain: ConvLab's domain for the schema's slots that have no `domain.` prefix.
            belief_state: Defines the layout; its values are ignored. The default is ConvLab's MultiWOZ layout if the
                schema has MultiWOZ's slots, and otherwise the schema's own.
            now: The initial value of the attribute `now`. A schema with a date slot requires it.
        """
        if tracker.schema is None:
            raise InputError(
                'tracker.schema is None, but ConvLab lists every slot. Use Tracker.load("rule", schema=…).'
            )
        self._tracker, self.now = tracker, now
        self._multiple_slots = {name for name, slot in tracker.schema.slots.items() if slot.multiple}
        self._schema_slots = {name: _split_name(name, domain) for name in tracker.schema.slots}
        self._schema_requestables = {name: _split_name(name, domain) for name in tracker.schema.request_names}
        self._set_layout(_choose_layout(self._schema_slots) if belief_state is None else _get_layout(belief_state))
        self.info_dict: dict[str, Any] = {}
        self.state = {}
        self.init_session()

    def init_session(self) -> None:
        """Starts a new dialogue, with the current layout and no values."""
        self._sync_layout(self.state)
        self.state = _create_dialogue_state()
        self._write_state(State())

    def update(self, action: str | Actions | None = None) -> dict[str, Any]:
        """Tracks the user's text or acts. The system's turn is read from `state["history"]` and `["system_action"]`."""
        self._sync_layout(self.state)
        history = list(self.state.get("history", ()))
        user = _get_text(history.pop()[1]) if history and history[-1][0] not in _SYSTEM_SPEAKERS else ""
        system = _get_text(history[-1][1]) if history and history[-1][0] in _SYSTEM_SPEAKERS else ""
        previous_state = self._read_state()
        user_acts = self._parse_actions(action)
        next_state = self._tracker.update(
            previous_state,
            action if isinstance(action, str) else user,
            system="" if system == _NULL_UTTERANCE else system,
            system_acts=self._parse_actions(self.state.get("system_action")),
            user_acts=user_acts,
            now=self.now() if callable(self.now) else self.now,
        )
        self._write_state(next_state)
        self.state["user_action"] = action if user_acts else self._infer_actions(previous_state, next_state)
        return self.state

    def update_turn(self, sys_utt: str | None, user_utt: str) -> dict[str, Any]:
        """Appends both utterances to the history, and tracks `user_utt`."""
        self.state.setdefault("history", []).extend([["sys", sys_utt or _NULL_UTTERANCE], ["user", user_utt]])
        return self.update(user_utt)

    def to_cache(self) -> dict[str, Any]:
        """Returns a JSON-serialisable copy of `state`, with the layout as arrays because stores may reorder keys."""
        self._sync_layout(self.state)
        return copy.deepcopy(self.state | {_LAYOUT_KEY: list(map(list, self._layout))})

    def from_cache(self, cached: dict[str, Any]) -> None:
        """Restores a dialogue from the result of `to_cache`, or from any ConvLab dialogue state."""
        state = copy.deepcopy(cached)
        values = _flatten_belief_state(state.get("belief_state", {}))
        if _LAYOUT_KEY in state:
            self._set_layout([(domain, slots) for domain, slots in state.pop(_LAYOUT_KEY)])
        elif _STATE_KEY in state and values.keys() <= set(self._schema_slots.values()):
            # Release 0.1.0 stored the schema's names in the schema's order.
            self._sync_layout(self.state)
            values = {self._convlab_names[name]: values.get(pair, "") for name, pair in self._schema_slots.items()}
        else:
            self._sync_layout(state)
        self.state = state | {"belief_state": _build_belief_state(self._layout, values)}

    def _sync_layout(self, dialogue_state: Mapping[str, Any]) -> None:
        """Adopts the layout of `dialogue_state`, unless it is the current one with some tracked slots deleted."""
        layout = _get_layout(dialogue_state.get("belief_state", {}))
        if layout == self._layout:
            return
        pairs = set(_list_slots(layout))
        has_tracked_slots = all(self._convlab_names[name] in pairs for name in self._schema_slots)
        if has_tracked_slots or not pairs <= set(_list_slots(self._layout)):
            self._set_layout(layout)

    def _set_layout(self, layout: Layout) -> None:
        """Maps the schema's names to and from those of `layout`. Raises `InputError` if a slot has no counterpart."""
        pairs = _list_slots(layout)
        matches = _match_names(self._schema_slots, pairs)
        for name, pair in self._schema_slots.items():
            if name not in matches:
                raise InputError(
                    f'the schema\'s slot "{name}" has no counterpart in belief_state. '
                    f"{format_suggestion('.'.join(pair), map('.'.join, pairs))} "
                    "Add the slot to belief_state, or remove it from "
                    "the schema with Tracker.load(model, schema=…)."
                )
        is_schema_layout = layout == _group_by_domain(self._schema_slots.values())
        request_pairs = pairs if is_schema_layout else pairs + _MULTIWOZ_REQUESTABLES
        domains = {_normalize_name(domain): domain for domain, _ in layout}
        requestables = {
            name: (domains.get(_normalize_name(domain), domain), slot)
            for name, (domain, slot) in self._schema_requestables.items()
        }
        self._layout = layout
        self._convlab_names = requestables | _match_names(requestables, request_pairs) | matches
        self._schema_names = [
            {get_key(pair): name for name, pair in self._convlab_names.items()} for get_key in _KEY_FUNCTIONS
        ]

    def _write_state(self, state: State) -> None:
        """Writes `state` into `self.state`. Slots that the schema lacks keep their values."""
        values = _flatten_belief_state(self.state.get("belief_state", {}))
        values |= {self._convlab_names[name]: _join_items(state, name) for name in self._schema_slots}
        requests = _group_by_domain(self._convlab_names[name] for name in state.requests)
        for key, default in _create_dialogue_state().items():
            self.state.setdefault(key, default)
        self.state["belief_state"] = _build_belief_state(self._layout, values)
        self.state["request_state"] = {domain: dict.fromkeys(slots, 0) for domain, slots in requests}
        self.state[_STATE_KEY] = state.to_json()

    def _read_state(self) -> State:
        """Returns the serialised `State`, with any edits that other modules have made to `belief_state` since."""
        state = State.from_json(self.state[_STATE_KEY]) if _STATE_KEY in self.state else State()
        values = _flatten_belief_state(self.state.get("belief_state", {}))
        for name in self._schema_slots:
            value = values.get(self._convlab_names[name], "")
            if value != _join_items(state, name):
                items = self._split_items(name, value)
                state = (
                    state.set(name, items if name in self._multiple_slots else value) if items else state.clear(name)
                )
        return state

    def _split_items(self, slot: str | None, value: str | None) -> list[str]:
        """Returns the non-empty items in `value`. There is at most one unless `slot` is `multiple`."""
        if value and slot in self._multiple_slots:
            return [item.strip() for item in str(value).split(_ITEM_SEPARATOR) if item.strip()]
        return [value] if value else []

    def _parse_actions(self, actions: str | Actions | None) -> list[Act]:
        """Returns no acts for a string, which an agent without an NLU module passes as `actions`."""
        acts = [] if isinstance(actions, str) else [self._parse_action(action) for action in actions or ()]
        return [
            Act(act.act, act.slot, item) for act in acts for item in self._split_items(act.slot, act.value) or (None,)
        ]

    def _parse_action(self, action: Sequence[Any]) -> Act:
        if not isinstance(action, list | tuple) or len(action) != 4:
            raise InputError(f"a ConvLab act must be [intent, domain, slot, value]; got {action!r}.")
        intent, domain, slot, value = action
        return Act(
            _ACT_BY_INTENT.get(intent.lower(), intent.lower()),
            None if slot in _EMPTY_FIELDS else self._get_schema_name(domain, slot),
            None if value in _EMPTY_FIELDS else str(value),
        )

    def _get_schema_name(self, domain: str, slot: str) -> str:
        """Returns the schema's name for an act's slot, or `domain.slot` if the schema has none."""
        is_in_layout = (domain, slot) in _list_slots(self._layout)  # then it matches exactly, or is untracked
        for get_key, names in zip(_KEY_FUNCTIONS[: 1 if is_in_layout else None], self._schema_names, strict=False):
            if name := names.get(get_key((domain, slot))):
                return name
        return f"{domain}.{slot}"

    def _infer_actions(self, previous_state: State, next_state: State) -> list[list[str]]:
        """Returns an `inform` for each new value or item and a `request` for each request, for ConvLab's policies."""
        informs = [
            ["inform", *self._convlab_names[name], item]
            for name, value in next_state.values.items()
            for item in list_items(value)
            if item not in list_items(previous_state.values.get(name))
        ]
        return informs + [["request", *self._convlab_names[name], ""] for name in next_state.requests]


def _create_dialogue_state() -> dict[str, Any]:
    return {"history": [], "system_action": [], "user_action": [], "booked": {}, "terminated": False}


def _join_items(state: State, slot: str) -> str:
    return _ITEM_SEPARATOR.join(list_items(state.values.get(slot)))


def _split_name(name: str, default_domain: str | None) -> DomainSlot:
    domain, dot, slot = name.partition(".")
    if dot:
        return domain, slot
    if default_domain is None:
        raise InputError(f'ConvLab requires a domain for each slot, and "{name}" has no prefix. Pass domain="…".')
    return default_domain, name


def _normalize_name(name: str) -> str:
    return remove_whitespace_and_punctuation(fold_text(name))


_KEY_FUNCTIONS: tuple[Callable[[DomainSlot], DomainSlot], ...] = (
    lambda pair: pair,
    lambda pair: (_normalize_name(pair[0]), _normalize_name(pair[1])),
    lambda pair: (_normalize_name(pair[0]), _normalize_name(pair[1]).removeprefix("book")),
)
"""The keys by which names are matched, strictest first. The last matches `people` to `book people`."""


def _match_names(names: Mapping[str, DomainSlot], candidates: Sequence[DomainSlot]) -> dict[str, DomainSlot]:
    """Returns a distinct element of `candidates` for each of `names` that has a counterpart."""
    matches: dict[str, DomainSlot] = {}
    for get_key in _KEY_FUNCTIONS:
        matched = set(matches.values())
        unmatched = {get_key(pair): pair for pair in candidates if pair not in matched}
        for name, pair in names.items():
            if name not in matches and get_key(pair) in unmatched:
                matches[name] = unmatched.pop(get_key(pair))
    return matches


def _choose_layout(schema_slots: Mapping[str, DomainSlot]) -> Layout:
    """Returns ConvLab's MultiWOZ layout if `schema_slots` are its slots, `hospital` being optional, else their own."""
    pairs = _list_slots(_MULTIWOZ_LAYOUT)
    matched = set(_match_names(schema_slots, pairs).values())
    is_multiwoz = len(matched) == len(schema_slots) and all(pair in matched or pair[0] == "hospital" for pair in pairs)
    return _MULTIWOZ_LAYOUT if is_multiwoz else _group_by_domain(schema_slots.values())


def _get_layout(belief_state: BeliefState) -> Layout:
    if not isinstance(belief_state, Mapping) or not all(isinstance(slots, Mapping) for slots in belief_state.values()):
        raise InputError('belief_state must be {domain: {slot: value}}, as ConvLab\'s ontology["state"] is.')
    return [(domain, list(slots)) for domain, slots in belief_state.items()]


def _list_slots(layout: Layout) -> list[DomainSlot]:
    return [(domain, slot) for domain, slots in layout for slot in slots]


def _group_by_domain(pairs: Iterable[DomainSlot]) -> Layout:
    slots_by_domain: dict[str, list[str]] = {}
    for domain, slot in pairs:
        slots_by_domain.setdefault(domain, []).append(slot)
    return list(slots_by_domain.items())


def _flatten_belief_state(belief_state: BeliefState) -> dict[DomainSlot, str]:
    return {(domain, slot): belief_state[domain][slot] for domain, slot in _list_slots(_get_layout(belief_state))}


def _build_belief_state(layout: Layout, values: Mapping[DomainSlot, str]) -> dict[str, dict[str, str]]:
    return {domain: {slot: values.get((domain, slot), "") for slot in slots} for domain, slots in layout}


def _get_text(utterance: str | Actions) -> str:
    """Returns "" for a list of acts, which an agent without an NLG module appends to the history."""
    return utterance if isinstance(utterance, str) else ""
