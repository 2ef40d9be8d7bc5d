"""Maps the names and values in a data file to the schema's spelling."""

import functools
import unicodedata
from collections.abc import Iterable
from datetime import datetime

from rapidfuzz import process
from rapidfuzz.distance import OSA

from gsat_jax.canonicalization import ValueCanonicalizer
from gsat_jax.dialogue import Act, Turn, validate_text
from gsat_jax.errors import InputError, format_suggestion, truncate_name
from gsat_jax.schema import Schema
from gsat_jax.text.normalization import normalize_name
from gsat_jax.text.tokenization import Scalar, fold_text, format_scalar

_MIN_SUBSTITUTION_TYPO_LENGTH = 6  # shorter names that differ in one letter are often distinct words: "date", "rate"
_CACHE_SIZE = 2**10  # a few labels and acts recur in most turns


class NameLookup:
    """Looks up slots, requestables or domains, ignoring case, Unicode form and spacing. `names=None` accepts any."""

    def __init__(self, noun: str, names: Iterable[str] | None) -> None:
        self._noun, self._accepts_any_name = noun, names is None
        self._names = {spelling: name for name in names or () for spelling in (_fold_name(name), name)}

    def get_name(self, name: str) -> str | None:
        """Returns the schema's spelling of `name`, or None if the schema lacks it."""
        return name if self._accepts_any_name else self._names.get(name) or self._names.get(_fold_name(name))

    def resolve_name(self, name: str, field: str) -> str:
        """Returns the schema's spelling of `name`, or raises an `InputError` that names `field`."""
        if schema_name := self._names.get(name) or self.get_name(name):
            return schema_name
        raise InputError(
            f'"{field}" has the {self._noun} "{truncate_name(name)}", which is not in the schema. '
            + format_suggestion(name, dict.fromkeys(self._names.values()))
        )


class SchemaLookup:
    """The lookups for one schema. If `schema` is None, every name is accepted unchanged.

    `canonicalize_value` and `build_act` are the cached forms of the private methods with those names.

    Attributes:
        multiple_slots: The slots whose label is a list.
        clock_slots: The date and time slots, whose labels may depend on `now`.
    """

    def __init__(self, schema: Schema | None) -> None:
        self.slots = NameLookup("slot", schema.slots if schema else None)
        self.requestables = NameLookup("requestable", schema.request_names if schema else None)
        self.domains = NameLookup("domain", schema.domains if schema else None)
        slots = schema.slots if schema else {}
        self.multiple_slots = {name for name, slot in slots.items() if slot.multiple}
        self.clock_slots = {name for name, slot in slots.items() if slot.type in ("date", "time")}
        self._canonicalizer = ValueCanonicalizer(schema) if schema else None
        self._names_by_key = (
            {normalize_name(name): name for name in (*schema.request_names, *schema.slots)} if schema else {}
        )
        cache = functools.lru_cache(maxsize=_CACHE_SIZE, typed=True)  # typed, since True equals 1
        self.canonicalize_value, self.build_act = cache(self._canonicalize_value), cache(self._build_act)
        self._get_act_slot = cache(self._resolve_act_slot)

    def validate_now(self, turn: Turn) -> None:
        """Raises `InputError` if the schema requires `turn` to have `now`, and it has none."""
        if self._canonicalizer:
            self._canonicalizer.validate_now(turn)

    def _canonicalize_value(self, slot: str, value: Scalar, now: datetime | None = None) -> str:
        """Returns the canonical form of `value`. A value that `slot` does not allow is kept, stripped and in NFC."""
        text = format_scalar(value).strip()
        validate_text("a value", text)
        text = unicodedata.normalize("NFC", text)
        return (self._canonicalizer and self._canonicalizer(slot, text, now)) or text

    def _build_act(self, name: str, slot: str | None, value: Scalar | None, score: float | None) -> Act:
        """Returns an act with the schema's spelling of `slot`. `value` is not canonicalized."""
        text = None if value is None else format_scalar(value)
        return Act(name, self._get_act_slot(slot) if slot else None, text or None, 1.0 if score is None else score)

    def _resolve_act_slot(self, name: str) -> str:
        """Returns the slot `name` of an act. It may be outside the schema, unless it is a one-character typo."""
        validate_text("an act's slot", name)
        if schema_name := self.slots.get_name(name) or self.requestables.get_name(name):
            return schema_name
        key = normalize_name(name)
        matches = process.extract(key, list(self._names_by_key), scorer=OSA.distance, score_cutoff=1)
        for similar_key, distance, _ in matches:
            is_short = len(similar_key) == len(key) < _MIN_SUBSTITUTION_TYPO_LENGTH
            is_different_word = is_short and sorted(similar_key) != sorted(key)
            if not distance or not (is_different_word or _extract_digits(similar_key) != _extract_digits(key)):
                raise InputError(
                    f'an act has the slot "{name}", which is not in the schema. '
                    f'Did you mean "{self._names_by_key[similar_key]}"? '
                    'If not, rename it or list it in the schema\'s "requestable".'
                )
        return name.strip()


def _fold_name(name: str) -> str:
    return " ".join(fold_text(name).split())


def _extract_digits(name: str) -> list[str]:
    return [character for character in name if character.isdigit()]
