"""Validates a data directory in one pass, and formats the statistics that `launch.check` prints."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from etils import epath

from data_pipeline.corpus import DEV_FRACTION
from data_pipeline.folder import find_split_files, is_schema_only, read_numbered_dialogues, validate_data_directory
from data_pipeline.validation.dialogue_warnings import DialogueChecker
from data_pipeline.validation.findings import Findings, format_count, format_list
from data_pipeline.validation.split_statistics import SplitStatistics, hash_user_inputs
from gsat_jax.dialogue import Dialogue, get_domain
from gsat_jax.errors import InputError
from gsat_jax.evaluation.protocols import get_protocol
from gsat_jax.io.records import read_text
from gsat_jax.schema import MAX_SLOTS, Schema, Slot, read_schema_file
from gsat_jax.text.normalization import DONTCARE, normalize_value
from gsat_jax.text.value_types import PARSED_TYPES

_MIN_LABELS_PER_VALUE = 3
"""A closed slot's value with fewer training labels is rare."""
_MIN_DEV_TURNS = 100

_MAX_CLEARED_FRACTION = 0.3
_STEMS_BY_PREFIX = {"train": "train", "dev": "dev", "val": "dev", "test": "test", "schema": "schema"}
_JSON_STRING = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?')


class DatasetValidator:
    """Validates the data directory `path` on construction. It keeps counts and digests, but no dialogues.

    Attributes:
        errors: Problems that make a command fail.
        warnings: Valid input that will harm training or bias a metric.
        schema: The valid part of the schema, or None if there is none.
        statistics: The counts of each split that has a file.
        unmentioned_labels: For each slot, the count of each training value that the inputs do not mention.
    """

    def __init__(self, path: epath.PathLike) -> None:
        self._directory = validate_data_directory(path)
        self.errors = Findings(max_messages=1_000, max_locations=20)
        self.warnings = Findings(max_messages=12, max_locations=3)
        self.schema = _check_schema(self._directory / "schema.json", self.errors, self.warnings)
        self.statistics: dict[str, SplitStatistics] = {}
        self.unmentioned_labels: dict[str, Counter[str]] = defaultdict(Counter)
        self._first_unmentioned_locations: dict[str, str] = {}
        self._checker = self.schema and DialogueChecker(self.schema)
        self._first_occurrences: dict[bytes, tuple[str, int]] = {}
        self._files = find_split_files(self._directory)
        self._check_file_names()
        for split in self._files:
            self._check_split(split)
        if self.schema and self.statistics.get("train", SplitStatistics()).turn_count:
            self._check_training_labels(self.schema, self.statistics["train"])

    def _check_file_names(self) -> None:
        if is_schema_only(self._directory):
            message = "it has no train.jsonl, so training will use dialogues that are generated from the schema."
            self.warnings.add_finding(str(self._directory), message, "file")
        elif "train" not in self._files:
            self.errors.add_finding(
                str(self._directory), "it has no train.jsonl. Put the training dialogues there, one a line."
            )
        for file in sorted(self._directory.iterdir()):
            stem = next(
                (stem for prefix, stem in _STEMS_BY_PREFIX.items() if file.name.lower().startswith(prefix)), None
            )
            expected_name = "schema.json" if stem == "schema" else f"{stem}.jsonl"
            if stem and not (self._directory / expected_name).exists():
                self.warnings.add_finding(
                    str(file), f"no command reads it. Did you mean to call it {expected_name}?", "file"
                )

    def _check_split(self, split: str) -> None:
        path, line_numbers_by_id = str(self._files[split]), dict[str, int]()
        statistics = self.statistics[split] = SplitStatistics()
        try:
            for line_number, dialogue in read_numbered_dialogues(
                path, self.schema, labelled=True, on_error=self.errors.add_finding
            ):
                location = f'{path}, line {line_number}, dialogue "{dialogue.id}"'
                statistics.add_dialogue(dialogue)
                if (first_line_number := line_numbers_by_id.setdefault(dialogue.id, line_number)) != line_number:
                    self.warnings.add_finding(
                        location, f"line {first_line_number} has this id too. Give each dialogue its own.", "id"
                    )
                self._check_duplicate(dialogue, split, line_number, location)
                self._check_dialogue(dialogue, split, location)
        except InputError as error:  # the rest of the file cannot be split into dialogues
            self.errors.add_finding(*str(error).split(": ", 1))
        transition_count = statistics.cleared_count + statistics.carried_count
        if not self.errors and statistics.cleared_count > _MAX_CLEARED_FRACTION * transition_count:
            message = f"a slot that is set is unset in the next turn {format_count(statistics.cleared_count, 'time')}."
            self.warnings.add_finding(
                path, f'{message} "state" is the whole state, not only what the turn adds.', "cleared"
            )

    def _check_duplicate(self, dialogue: Dialogue, split: str, line_number: int, location: str) -> None:
        if not any(turn.user or turn.asr or turn.user_acts for turn in dialogue.turns):
            return
        first_split, first_line_number = self._first_occurrences.setdefault(
            hash_user_inputs(dialogue), (split, line_number)
        )
        message = f"the user says the same as in {first_split}.jsonl, line {first_line_number}"
        if first_split != split:
            self.warnings.add_finding(
                location, f"{message}, so {split} scores are inflated. Keep it in one split.", "shared"
            )
        elif first_line_number != line_number and split == "train" and "dev" not in self._files:
            self.warnings.add_finding(
                location, f"{message}, so it may be both trained on and in dev. Remove one.", "repeated"
            )

    def _check_dialogue(self, dialogue: Dialogue, split: str, location: str) -> None:
        if not self._checker:
            return
        for turn_number, category, message in self._checker.find_warnings(dialogue):
            self.warnings.add_finding(f"{location}, turn {turn_number}", message, category)
        for turn_number, slot, value in self._checker.find_unmentioned_labels(dialogue) if split == "train" else ():
            self.unmentioned_labels[slot][value] += 1
            self._first_unmentioned_locations.setdefault(slot, f"{location}, turn {turn_number}")

    def _check_training_labels(self, schema: Schema, train: SplitStatistics) -> None:
        path = str(self._files["train"])
        if not self.errors and (reason := train.get_unlearnable_reason(schema)):  # earlier errors could be its cause
            self.errors.add_finding(path, reason)
        if not self.errors and train.dialogue_count == 1 and "dev" not in self._files:
            self.errors.add_finding(
                path, "one dialogue is too few to hold out a dev split. Add more, or add dev.jsonl."
            )
        for category, message in (*_check_label_coverage(schema, train), *self._check_dev_size(train)):
            self.warnings.add_finding(path, message, category)
        for slot in sorted(
            self.unmentioned_labels,
            key=lambda slot: (schema.slots[slot].closed, -self.unmentioned_labels[slot].total()),
        ):
            values, closed = self.unmentioned_labels[slot], schema.slots[slot].closed
            message = (
                f'"{slot}" has {format_count(values.total(), "label")} of {train.labels[slot].total():,} '
                "that the inputs do not mention up to that turn: "
                f"{format_list(value for value, _ in values.most_common())}. "
            )
            hint = "If the labels are correct, add the words that users say as synonyms."
            if (value_type := schema.slots[slot].type) != "string":
                hint = f'No input parses to that {value_type}. Check the labels, "now" and the schema\'s "language".'
            elif not closed:
                hint = 'An open slot takes what is mentioned: spell them as they were said, or add "synonyms".'
            self.warnings.add_finding(self._first_unmentioned_locations[slot], message + hint, "unmentioned")

    def _check_dev_size(self, train: SplitStatistics) -> Iterator[tuple[str, str]]:
        turn_count = (
            self.statistics["dev"].turn_count if "dev" in self.statistics else round(DEV_FRACTION * train.turn_count)
        )
        if turn_count < _MIN_DEV_TURNS:
            size = f"dev has {'' if 'dev' in self.statistics else 'about '}{format_count(turn_count, 'turn')}"
            yield "dev", f"{size}, so its metrics and the checkpoint selection are noisy. Add dialogues."


def format_statistics_table(validator: DatasetValidator) -> Iterator[str]:
    """Yields the counts for each split and slot as aligned lines."""
    statistics_by_split = validator.statistics
    for split, statistics in statistics_by_split.items():
        dialogues = format_count(statistics.dialogue_count, "dialogue")
        yield f"{split}: {dialogues}, {format_count(statistics.turn_count, 'turn')}"
    if "train" in statistics_by_split and "dev" not in statistics_by_split:
        yield "dev: a tenth of train will be held out"
    if not validator.schema:
        return
    label_columns = [f"{split} labels" for split in statistics_by_split]
    rows = [["slot", "kind", *label_columns, "train values", "dontcare", "not in text"]]
    for name, slot in validator.schema.slots.items():
        values = statistics_by_split.get("train", SplitStatistics()).labels[name]
        slot_counts = [statistics_by_split[split].labels[name].total() for split in statistics_by_split]
        slot_counts += [len(values.keys() - {DONTCARE}), values[DONTCARE], validator.unmentioned_labels[name].total()]
        rows.append([name, _format_slot_kind(slot), *(f"{count:,}" for count in slot_counts)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield ""
    for row in rows:
        yield "  ".join(
            cell.ljust(widths[index]) if index < 2 else cell.rjust(widths[index]) for index, cell in enumerate(row)
        )


def _format_slot_kind(slot: Slot) -> str:
    """Returns a summary such as "open", "closed, 5", "date" or "list, pattern"."""
    kind: str = slot.type if slot.type != "string" else "open" if slot.pattern is None else "pattern"
    if slot.closed and slot.type != "boolean":
        kind = f"{'closed' if slot.type == 'string' else kind}, {len(slot.values):,}"
    return f"list, {kind}" if slot.multiple else kind


def _check_label_coverage(schema: Schema, train: SplitStatistics) -> Iterator[tuple[str, str]]:
    if unset := [name for name in schema.slots if not train.labels.get(name)]:
        yield "unset", f"no turn sets {format_list(unset)}. Add dialogues that do."
    if unrequested := [name for name in schema.request_names if name not in train.requests]:
        yield "unrequested", f'no turn requests {format_list(unrequested)}. Add turns that have them in "requests".'
    for name, slot in schema.slots.items():
        counts = train.labels.get(name)
        if (
            counts
            and slot.closed
            and slot.type not in PARSED_TYPES
            and (rare := [value for value in slot.values if counts[value] < _MIN_LABELS_PER_VALUE])
        ):
            message = (
                f'"{name}" has {format_count(len(rare), "value")} with fewer than {_MIN_LABELS_PER_VALUE} examples'
            )
            yield "rare", f"{message}: {format_list(rare)}. Add dialogues or synonyms: only their spelling can match."


def _check_schema(path: epath.Path, errors: Findings, warnings: Findings) -> Schema | None:
    """Returns the valid part of the schema at `path`, so that the dialogues can be checked too, or None."""
    try:
        fields = read_schema_file(path)
    except InputError as error:
        errors.add_finding(str(path), str(error))
        return None
    line_numbers = _find_key_line_numbers(read_text(path))

    def get_location(key: str) -> str:
        return f"{path}, line {line_numbers[key]}" if key in line_numbers else str(path)

    def load_schema(part: dict[str, Any], key: str = "") -> Schema | None:
        try:
            get_protocol(schema := Schema.load(part))
        except InputError as error:
            errors.add_finding(get_location(key), str(error))
            return None
        return schema

    if isinstance(slots := fields.get("slots"), dict) and len(slots) <= MAX_SLOTS:
        # Each part is loaded separately, so that one error hides no other. An invalid slot is treated as open.
        language = fields.get("language")
        if not load_schema({"slots": {"any": {}}, "language": language}, "language"):
            language = None
        slot_schemas = {
            name: load_schema({"slots": {name: slot}, "language": language}, name) for name, slot in slots.items()
        }
        other_fields = {key: part for key, part in fields.items() if key != "slots"} | {"language": language}
        fields = {
            key: part for key, part in other_fields.items() if load_schema({"slots": {"any": {}}, key: part}, key)
        }
        fields["slots"] = {
            name: slot_schema.slots[name.strip()] if slot_schema else _build_open_slot(slots[name])
            for name, slot_schema in slot_schemas.items()
            if name.strip()
        }
    if schema := load_schema(fields):
        for name, message in _find_accidental_domains(schema):
            warnings.add_finding(get_location(name), message, "dot")
        for name, message in _find_ambiguous_synonyms(schema):
            warnings.add_finding(get_location(name), message, "synonym")
    return schema


def _build_open_slot(invalid_fields: Any) -> Slot:
    """Returns a replacement for an invalid slot, which accepts its labels so that they cause no further errors."""
    return Slot(multiple=isinstance(invalid_fields, dict) and bool(invalid_fields.get("multiple")))


def _find_key_line_numbers(text: str) -> dict[str, int]:
    """Returns the line number of the first occurrence of each key in the JSON `text`."""
    line_numbers: dict[str, int] = {}
    for line_number, line in enumerate(text.split("\n"), 1):
        for quoted, colon in _JSON_STRING.findall(line) if ":" in line else ():
            if colon:
                line_numbers.setdefault(json.loads(quoted), line_number)
    return line_numbers


def _find_accidental_domains(schema: Schema) -> Iterator[tuple[str, str]]:
    names = dict.fromkeys([*schema.slots, *schema.request_names])
    sizes = Counter(map(get_domain, names))
    for name in names:
        domain, dot, rest = name.partition(".")
        if dot and (not domain or not rest[:1].strip() or (sizes[domain] == 1 and sizes[None])):
            message = f'the dot in "{name}" makes "{domain}" a domain, which a turn\'s "domains" can deactivate.'
            yield name, f"{message} If that is not meant, rename it without the dot."


def _find_ambiguous_synonyms(schema: Schema) -> Iterator[tuple[str, str]]:
    for name, slot in schema.slots.items():
        values_by_key = slot.get_spellings() if slot.synonyms else {}
        for value, synonyms in slot.synonyms.items():
            for synonym in synonyms:
                if (other := values_by_key[normalize_value(synonym)]) != value:
                    yield name, f'in "{name}", "{synonym}" stands for both "{value}" and "{other}". Keep one.'
