"""The label counts of one split, and the check that a model can learn from them."""

import dataclasses
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import msgspec

from gsat_jax.canonicalization import ValueCanonicalizer
from gsat_jax.dialogue import Dialogue
from gsat_jax.errors import InputError
from gsat_jax.schema import Schema
from gsat_jax.text.normalization import normalize_value
from gsat_jax.text.tokenization import fold_text


@dataclasses.dataclass
class SplitStatistics:
    """Running counts. A label is a turn that sets or restates a slot, or an item that a turn adds to a list.

    Attributes:
        labels: For each slot, how many labels each value has.
        requests: How often each requestable is requested.
        carried_count: How many times a slot that was set before a turn is still set after it.
        cleared_count: How many times such a slot is unset after the turn.
    """

    dialogue_count: int = 0
    turn_count: int = 0
    labels: dict[str, Counter[str]] = dataclasses.field(default_factory=lambda: defaultdict(Counter))
    requests: Counter[str] = dataclasses.field(default_factory=Counter)
    carried_count: int = 0
    cleared_count: int = 0

    def add_dialogue(self, dialogue: Dialogue) -> None:
        """Adds `dialogue` to the counts."""
        self.dialogue_count += 1
        self.turn_count += len(dialogue.turns)
        previous_slot_count = 0
        for labels, changes in zip(dialogue.labels, dialogue.iterate_changes(), strict=True):
            for name in labels.requests:
                self.requests[name] += 1
            self.carried_count, previous_slot_count = self.carried_count + previous_slot_count, len(labels.state)
            for slot, value in changes.items():
                if value is None:
                    self.carried_count, self.cleared_count = self.carried_count - 1, self.cleared_count + 1
                else:
                    self.labels[slot][value] += 1
        for _, slot, item in iterate_added_items(dialogue):
            self.labels[slot][item] += 1

    def count_disallowed_labels(self, schema: Schema) -> Counter[tuple[str, str]]:
        """Returns the count of each (slot, value) that the schema does not allow, so that no tracker can predict it."""
        is_valid = ValueCanonicalizer(schema).is_valid
        counts = (((name, value), count) for name in schema.slots for value, count in self.labels[name].items())
        return Counter({label: count for label, count in counts if not is_valid(*label)})

    def get_unlearnable_reason(self, schema: Schema) -> str | None:
        """Returns why a model cannot be trained on this split, or None if it can."""
        disallowed = self.count_disallowed_labels(schema)
        label_count = sum(values.total() for values in self.labels.values())
        if not label_count:
            return "no training turn sets a slot, so there is nothing to learn. Give each turn's state."
        if disallowed.total() > label_count / 2:
            return (
                f"{disallowed.total():,} of {label_count:,} training labels are not in the schema, such as "
                f"{_format_most_common(disallowed)}. Add them to their slots' values, or change the slots' type, range "
                "or pattern."
            )
        return None


def iterate_added_items(dialogue: Dialogue) -> Iterator[tuple[int, str, str]]:
    """Yields the turn number, counted from 1, the slot and the value of each item that a turn adds to a list."""
    previous_lists: dict[str, tuple[str, ...]] = {}
    for turn_number, labels in enumerate(dialogue.labels, 1):
        for slot, items in labels.lists.items():
            previous_keys = set(map(normalize_value, previous_lists.get(slot, ())))
            yield from ((turn_number, slot, item) for item in items if normalize_value(item) not in previous_keys)
        previous_lists = labels.lists


def check_learnable(schema: Schema, train: Iterable[Dialogue]) -> str | None:
    """Raises `InputError` if `train` is unlearnable. Returns a warning if only some of its labels are, else None."""
    statistics = SplitStatistics()
    for dialogue in train:
        statistics.add_dialogue(dialogue)
    if reason := statistics.get_unlearnable_reason(schema):
        raise InputError(reason)
    if not (disallowed := statistics.count_disallowed_labels(schema)):
        return None
    message = (
        f"{disallowed.total():,} training labels are not in the schema, such as {_format_most_common(disallowed)}."
    )
    return f"{message} The model cannot predict those values."


def hash_user_inputs(dialogue: Dialogue) -> bytes:
    """Returns a digest of the user's text and acts in `dialogue`, ignoring its id, labels, case and spacing."""
    texts = [
        [" ".join(fold_text(text).split()) for text, _ in turn.get_weighted_hypotheses()] for turn in dialogue.turns
    ]
    acts = [turn.user_acts for turn in dialogue.turns]
    return hashlib.blake2b(msgspec.json.encode([texts, acts]), digest_size=16).digest()


def _format_most_common(labels: Counter[tuple[str, str]]) -> str:
    return ", ".join(f'{slot} = "{value}"' for (slot, value), _ in labels.most_common(5))
