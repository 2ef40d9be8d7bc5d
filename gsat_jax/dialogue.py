"""A tracker's inputs (`Turn`) and its training and evaluation targets (`Labels`), as separate records."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import datetime

from msgspec.structs import force_setattr

from gsat_jax.errors import InputError, check_encodable, truncate_name
from gsat_jax.io.records import Record, convert_to_type
from gsat_jax.text.normalization import normalize_value
from gsat_jax.text.tokenization import fold_text

ACTS = ("inform", "request", "confirm", "offer", "select", "affirm", "negate", "deny")
"""The acts that the library understands. Any other name is just a feature."""
PROPOSAL_ACTS = ("confirm", "offer", "select")
"""The system acts whose values the user may accept, refuse or choose among."""

MAX_CHARACTERS = 10_000
"""In one utterance, or in one speaker's acts together, before and after `fold_text`. It also bounds the word count."""
MAX_TURN_CHARACTERS = 100_000
"""In all of a turn's inputs together."""
MAX_HYPOTHESES = 100
"""In one n-best list."""
MAX_ACTS = 1_000
"""By one speaker in one turn."""

_SCORE_TOLERANCE = 1e-3  # scores that were summed over hypotheses may exceed 1 by this much


class Act(Record, frozen=True):
    """A dialogue act, such as `Act("request", "food")` or `Act("confirm", "food", "thai")`. Its name is lower-cased."""

    act: str
    slot: str | None = None
    value: str | None = None
    score: float = 1.0

    def __post_init__(self) -> None:
        validate_text("an act's name", self.act)
        if self.slot is not None:
            validate_text("an act's slot", self.slot)
        if self.value is not None:
            validate_text("an act's value", self.value)
        _validate_probability(self.score)
        force_setattr(self, "act", self.act.strip().lower())


class Hypothesis(Record, frozen=True):
    """One entry of a speech recogniser's n-best list."""

    text: str
    score: float = 1.0

    def __post_init__(self) -> None:
        validate_text("a hypothesis", self.text)
        _validate_probability(self.score)


class Turn(Record, frozen=True):
    """The inputs of one turn: the user's utterance, and the application's context for it.

    Attributes:
        user: What the user said. It may be left out when `asr` is there.
        system: What the system said just before.
        system_acts: The same, as acts.
        asr: The recogniser's n-best list, which trackers read in place of `user`.
        user_acts: The output of the application's own language understanding.
        candidates: Values for each slot from a database or other outside knowledge.
        domains: The active domains, or None for all. Other domains keep their state.
        now: The user's local date and time in ISO 8601, for relative dates and times. A `datetime` is converted.
    """

    user: str = ""
    system: str = ""
    system_acts: tuple[Act, ...] = ()
    asr: tuple[Hypothesis, ...] = ()
    user_acts: tuple[Act, ...] = ()
    candidates: dict[str, tuple[str, ...]] = {}  # noqa: RUF012 (msgspec copies the default)
    domains: tuple[str, ...] | None = None
    now: str | None = None

    def __post_init__(self) -> None:
        if self.now is not None:
            force_setattr(self, "now", format_local_time(self.now))
        length = validate_text("user", self.user) + validate_text("system", self.system)
        if self.system_acts != ():
            length += _validate_acts("system_acts", self.system_acts)
        if self.user_acts != ():
            length += _validate_acts("user_acts", self.user_acts)
        if self.asr != ():
            _validate_list("asr", self.asr, Hypothesis, MAX_HYPOTHESES)
            length += validate_text("asr", " ".join([hypothesis.text for hypothesis in self.asr]), MAX_TURN_CHARACTERS)
        if self.candidates:
            values = convert_to_type(self.candidates, dict[str, tuple[str, ...]]).values()
            length += validate_text("candidates", " ".join(map(" ".join, values)), MAX_TURN_CHARACTERS)
        if length > MAX_TURN_CHARACTERS:
            raise InputError(f"the turn's inputs have {length:,} characters; the limit is {MAX_TURN_CHARACTERS:,}.")

    @property
    def local_time(self) -> datetime | None:
        """`now` as a `datetime`."""
        return None if self.now is None else datetime.fromisoformat(self.now)

    def get_weighted_hypotheses(self) -> list[tuple[str, float]]:
        """Returns each distinct text of the user with its probability, most probable first. They sum to 1."""
        if not self.asr:
            return [(self.user, 1.0)]
        total = sum(hypothesis.score for hypothesis in self.asr)
        probabilities: dict[str, float] = {}
        for hypothesis in self.asr:
            probability = hypothesis.score / total if total else 1 / len(self.asr)
            probabilities[hypothesis.text] = probabilities.get(hypothesis.text, 0.0) + probability
        return sorted(probabilities.items(), key=lambda entry: -entry[1])

    def is_slot_active(self, slot: str) -> bool:
        """Whether this turn may change or request `slot`. A slot with no `domain.` prefix is always active."""
        return self.domains is None or (domain := get_domain(slot)) is None or domain in self.domains


class Span(Record, frozen=True):
    """The character range of a slot's value in `Turn.user`."""

    slot: str
    start: int
    end: int


class Labels(Record, frozen=True):
    """The gold labels of one turn.

    Attributes:
        state: For each slot that is set after the turn, its accepted spellings, the preferred one first.
        requests: What the user asks for in this turn.
        informs: The values stated or restated in this turn, or None if they are not labelled.
        spans: The character ranges of values in the user's text, or None if they are not labelled.
        gold_acts: The user's true acts.
        scored: False for a turn that is left out of the metrics and of the training loss.
        lists: For each `multiple` slot that is set after the turn, its values. `state` has only the other slots.
    """

    state: dict[str, tuple[str, ...]]
    requests: tuple[str, ...] = ()
    informs: dict[str, str] | None = None
    spans: tuple[Span, ...] | None = None
    gold_acts: tuple[Act, ...] = ()
    scored: bool = True
    lists: dict[str, tuple[str, ...]] = {}  # noqa: RUF012 (msgspec copies the default)


class Dialogue(Record, frozen=True):
    """A conversation. `labels` has an entry for each turn, or is empty."""

    id: str
    turns: tuple[Turn, ...]
    labels: tuple[Labels, ...] = ()

    def iterate_changes(self) -> Iterator[dict[str, str | None]]:
        """Yields each turn's single-valued slots that it informs, sets or clears (None). Respelling is no change."""
        before: dict[str, tuple[str, ...]] = {}
        for labels in self.labels:
            changes = {} if labels.state == before else _compute_state_changes(before, labels.state)
            yield changes | labels.informs if labels.informs else changes
            before = labels.state

    def list_values(self) -> list[tuple[str, str]]:
        """Returns each pair of slot and value that some state accepts, once."""
        states = (state for labels in self.labels for state in (labels.state, labels.lists))
        pairs = ((slot, value) for state in states for slot, values in state.items() for value in values)
        return list(dict.fromkeys(pairs))


def format_local_time(now: object) -> str:
    """Returns a `datetime` or an ISO 8601 string as ISO 8601 to the second. A UTC offset is dropped, not applied."""
    if isinstance(now, str) and len(text := now.strip()) > len("2027-03-15"):  # a date alone would be read as midnight
        with contextlib.suppress(ValueError):
            now = datetime.fromisoformat(text)
    if not isinstance(now, datetime):
        raise InputError(
            f'now must be an ISO 8601 local date and time, such as "2027-03-15T10:20", not {truncate_name(ascii(now))}.'
        )
    return now.replace(tzinfo=None).isoformat(timespec="seconds")


def get_domain(name: str) -> str | None:
    """Returns the prefix before the first dot in a slot's or a requestable's `name`, or None if it has no dot."""
    domain, dot, _ = name.partition(".")
    return domain if dot else None


def _compute_state_changes(
    before: dict[str, tuple[str, ...]], after: dict[str, tuple[str, ...]]
) -> dict[str, str | None]:
    changes: dict[str, str | None] = {slot: None for slot in before if slot not in after}
    for slot, spellings in after.items():
        previous = before.get(slot, ())
        if spellings != previous and not (
            previous and set(map(normalize_value, spellings)).intersection(map(normalize_value, previous))
        ):
            changes[slot] = spellings[0]
    return changes


def validate_text(field: str, text: object, limit: int = MAX_CHARACTERS) -> int:
    """Returns the length of `text` after `fold_text`. Raises `InputError` if it is invalid or over `limit`."""
    if not isinstance(text, str):
        raise InputError(f"{field} must be a string, not {type(text).__name__}.")
    length = len(text)
    if length > limit:
        raise InputError(f"{field} has {length:,} characters; the limit is {limit:,}.")
    if text.isascii():
        return length
    check_encodable(field, text)
    if (length := len(fold_text(text))) > limit:
        raise InputError(f"{field} has {length:,} characters once normalised (NFKC); the limit is {limit:,}.")
    return length


def _validate_acts(field: str, acts: Sequence[Act]) -> int:
    _validate_list(field, acts, Act, MAX_ACTS)
    return validate_text(field, " ".join([part for act in acts for part in (act.act, act.slot, act.value) if part]))


def _validate_probability(score: float) -> None:
    if not (hasattr(score, "__float__") and 0 <= score <= 1 + _SCORE_TOLERANCE):
        raise InputError(f"a score must be a probability from 0 to 1, not {score!r}.")


def _validate_list(field: str, items: object, item_type: type, limit: int) -> None:
    if not isinstance(items, (tuple, list)) or not {item_type}.issuperset(map(type, items)):
        raise InputError(f"{field} must be a list of {item_type.__name__}.")
    if len(items) > limit:
        raise InputError(f"{field} has {len(items):,} entries; the limit is {limit:,}.")
