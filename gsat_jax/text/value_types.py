"""Parsers for typed slots: they propose spans with canonical values, and a tracker decides which slot takes them."""

import datetime
import decimal
import functools
import importlib.util
import itertools
import operator
import pathlib
import re
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import regex

from gsat_jax.errors import InputError, format_suggestion, truncate_name
from gsat_jax.text import date_time_grammar
from gsat_jax.text.date_time_grammar import Captures, Grammar
from gsat_jax.text.value_lexicon import (
    Lexicon,
    Token,
    fold_word,
    format_decimal,
    normalize_characters,
    spell_integer,
)

if TYPE_CHECKING:
    import numpy as np

PARSED_TYPES = ("integer", "number", "date", "time", "email", "phone")

_LEXICON_TYPES = frozenset(PARSED_TYPES) - {"email"}
_LANGUAGE_TAG = re.compile(
    r"([a-z]{2,3})(?:-([a-z]{4}))?(?:-([a-z]{2}|[0-9]{3}))?(?:-(?:[a-z0-9]{5,8}|[0-9][a-z0-9]{3}))*(?:-[a-z](?:-[a-z0-9]{1,8})+)?"
)
_EMAIL = r"(?![.'-])(?:[\w%+'-]++\.)*+[\w%+'-]++@(?:[\w-]++\.)++\p{L}[\w-]++"
_CANONICAL_PATTERNS = {
    "integer": re.compile(r"0|-?[1-9][0-9]*"),
    "number": re.compile(r"(?!-0$)-?(?:0|[1-9][0-9]*)(?:\.[0-9]*[1-9])?"),
    "date": re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}"),
    "time": re.compile(r"(?:[01][0-9]|2[0-3]):[0-5][0-9]"),
    "email": regex.compile(_EMAIL),
    "phone": re.compile(r"\+?[0-9]{7,15}"),  # ITU-T E.164 allows 15 digits
    "boolean": re.compile("true|false"),
}
_EMAIL_CANDIDATE = regex.compile(r"(?<![\w.%+'-])[.'-]*+([\w.%+'-]++@(?:[\w-]++(?:\.[\w-]++)*+)?)")
_PHONE_CANDIDATE = re.compile(
    r"(?<![0-9A-Za-z_+])(?<![0-9A-Za-z]-)(?<![0-9][:.,/])(?:\(?\+ ?|\((?=[0-9]{1,5}\)))?[0-9]++"
    r"(?:(?:\)[ .-]?| ?\((?=[0-9]{1,5}\))|[ ./-]| [-/] )[0-9]++(?![:A-Za-z]| ?[ap]\.?m\b)){0,14}(?![A-Za-z_]|[:,][0-9])"
)
_NUMERIC_DATE = r"(?:[0-9]{1,2}[-/.][0-9]{1,2}[-/.](?:[0-9]{2}){1,2}|[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2})"
_SHORT_DATE_OR_TIME = r"[0-9]{1,2}[./][0-9]{1,2}"
_NOT_PHONE = re.compile(rf"{_NUMERIC_DATE}(?: .*|-{_NUMERIC_DATE})?|{_SHORT_DATE_OR_TIME} ?- ?{_SHORT_DATE_OR_TIME}")
_NUMBER_LIST = re.compile(
    r"[1-9][0-9.]{3,} ?- ?[1-9][0-9.]{3,}|[1-9][0-9]{2} ?- ?[1-9][0-9]{2}0"  # a range
    r"|(?:[1-9]|0\.)[0-9.]*(?: [0-9]{1,3})*(?: [12][0-9]{3}(?: [0-9]+)?)?"  # numbers, perhaps with a year
)
_FIVE_DIGITS = re.compile(r"[0-9](?:[^0-9A-Za-z]{0,3}[0-9]){4}")  # fewer are not even an incomplete phone number
_SYLLABLES = ("an", "be", "da", "el", "jo", "ka", "li", "mar", "na", "ol", "ri", "sa", "tom", "vi")
_YES_NO = {"en": "yes no", "it": "sì no", "de": "ja nein", "da": "ja nej", "es": "sí no", "fr": "oui non"}
_YES_NO |= {"nl": "ja nee", "pt": "sim não"}

_MEMBER = "(determiner? (count (of determiner)? more? | article)? person)"
_FIRST_MEMBER = _MEMBER.replace("person", "!everyone person")  # "4 people, 2 adults and 2 kids" are not 8
_RULES = {
    "date": date_time_grammar.DATE_RULES,
    "time": date_time_grammar.TIME_RULES,
    "number": (
        "<minus>? <number> (<point> (digit_word | zero | !digits short_year){1,20} | <and_half>)?",
        "<minus>? <number> <and_half>? (<multiplier> | <scale>)",
        "<minus>? (<number> and?)? <fraction> !past",
        "<minus>? <point> (digit_word | zero){1,20}",
        "<article> (&person | &counted | &day_unit | &month_unit | &time_unit) | ^ <article> $",
        "<half> !past !hour | <alone> | ^ <speaker> $ | for [ <speaker> !and !comma !plus",
    ),
    "total": (
        f"(count everyone (&and | &plus | &with) | {_FIRST_MEMBER} | speaker !count !article"
        " | count &plus | &digits count (&and | &with))"
        f" ((comma? (and | plus | with) | comma) ({_MEMBER} | speaker) | (&count | &determiner) {_MEMBER}"
        " | (and | plus) the? count !meridiem){1,7}",
    ),
    "phone": ("<plus>? (repeat? (digit_word | zero) (dash | comma)?){3,14} repeat? (digit_word | zero)",),
}


class ParsedValue(NamedTuple):
    """An expression at `text[start:end]`. `readings` has its canonical values, preferred first; it may have none."""

    type: str
    start: int
    end: int
    readings: tuple[str, ...]


@functools.cache
def _list_locale_identifiers() -> frozenset[str]:
    """Lists Babel's locale files without importing it, because every schema's language is validated."""
    spec = importlib.util.find_spec("babel")
    assert spec and spec.origin
    return frozenset(path.stem for path in pathlib.Path(spec.origin).with_name("locale-data").glob("*.dat"))


@functools.lru_cache(256)
def _resolve_locale(tag: str) -> str:
    """Returns the identifier of the most specific Babel locale for `tag`."""
    identifiers = _list_locale_identifiers()
    if match := _LANGUAGE_TAG.fullmatch(tag.lower()):
        language, script, region = match[1], (match[2] or "").title(), (match[3] or "").upper()
        subtags = {subtag for identifier in identifiers for subtag in identifier.split("_")}
        if language in identifiers and {script, region} <= subtags | {""}:
            candidates = (f"{language}_{script}_{region}", f"{language}_{script}", f"{language}_{region}", language)
            return next(candidate for candidate in candidates if candidate in identifiers)
    raise InputError(f'language="{truncate_name(tag)}" is not a known BCP 47 tag, such as "en", "en-GB", "it" or "de".')


def validate_language(tag: str) -> None:
    """Raises `InputError` unless `tag` is a BCP 47 tag whose language, script and region are known."""
    _resolve_locale(tag)


def _validate_type(type: str, choices: Collection[str]) -> None:
    if type not in choices:
        raise InputError(f'type="{truncate_name(type)}" has no parser. {format_suggestion(type, choices)}')


@functools.cache
def _load_lexicon(locale_identifier: str) -> Lexicon:
    import babel

    return Lexicon(babel.Locale.parse(locale_identifier))


@functools.cache
def _build_grammar(types: frozenset[str]) -> Grammar:
    names = types | {"number", "total"} if types & {"integer", "number"} else types
    return Grammar({name: rules for name, rules in _RULES.items() if name in names})


def is_canonical(type: str, value: str) -> bool:
    """Returns whether `value` is in the form that a state holds for `type`, one of `PARSED_TYPES` or "boolean"."""
    _validate_type(type, _CANONICAL_PATTERNS)
    if not _CANONICAL_PATTERNS[type].fullmatch(value):
        return False
    if type == "date":
        try:
            datetime.date.fromisoformat(value)
        except ValueError:
            return False
    return True


def get_sort_key(type: str, value: str) -> decimal.Decimal | str:
    """Returns a key that orders canonical values of `type`. Dates and times already sort as strings."""
    return decimal.Decimal(value) if type in ("integer", "number") else value


def _find_emails(text: str) -> Iterator[ParsedValue]:
    for match in _EMAIL_CANDIDATE.finditer(text):
        address = match[1].rstrip("-")
        is_valid = is_canonical("email", address)
        if is_valid or not address.partition("@")[2][:1].isdigit():  # "dinner@7pm" is a time
            yield ParsedValue("email", match.start(1), match.start(1) + len(address), (address,) if is_valid else ())


def _get_phone_readings(*numbers: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(number for number in numbers if is_canonical("phone", number)))


def _find_phones(text: str) -> Iterator[ParsedValue]:
    for match in _PHONE_CANDIDATE.finditer(text):
        if _FIVE_DIGITS.search(match[0]) and not _NOT_PHONE.fullmatch(match[0]):
            # The second reading omits the trunk prefix of "+44 (0)20 ...".
            typed, dialled = (re.sub("[^+0-9]", "", each) for each in (match[0], match[0].replace("(0)", "")))
            readings = _get_phone_readings(typed, dialled)
            if readings or not re.search("[./]", match[0]):
                yield ParsedValue("phone", *match.span(), readings)


def _join_digits(tokens: Sequence[Token]) -> str:
    """Returns the digits that `tokens` spell out, as in "oh double five"."""
    digits, repeat_count = "", 1
    for _, _, _, symbols in tokens:
        if "count" in symbols or "zero" in symbols:
            digits += str(symbols.get("count", 0)) * repeat_count
        repeat_count = symbols.get("repeat", 1)
    return digits


def _evaluate_number(captures: Captures, tokens: Sequence[Token]) -> tuple[str, ...]:
    fields = dict(captures)
    if "half" in fields:
        return ("0.5",)
    number = fields.get("number", "0" if "point" in fields or "fraction" in fields else "1")
    if number is None or fields.get("fraction", "") is None:
        return ()
    if len(tokens) == 1 and "fraction" not in fields:
        return (number,)
    whole, _, fraction = number.lstrip("-").partition(".")
    fraction += "5" if "and_half" in fields else str(fields.get("fraction", ""))
    fraction += _join_digits(list(itertools.dropwhile(lambda token: "point" not in token.symbols, tokens)))
    with decimal.localcontext(decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)):
        product = decimal.Decimal(f"{whole}.{fraction}") * fields.get("multiplier", fields.get("scale", 1))
    whole, _, fraction = f"{product:f}".partition(".")
    return (format_decimal("minus" in fields or number[0] == "-", whole, fraction),)


def _sum_head_counts(tokens: Sequence[Token]) -> tuple[str, ...]:
    """Returns the number of people in a list such as "me, my wife and 3 kids", if each plural has a numeral."""
    total, count = 0, None
    for _, _, _, symbols in tokens:
        if "person" in symbols and (count is not None or "count" not in symbols):
            if count is None and not symbols["person"]:
                return ()
            total += symbols["person"] if count is None else count * symbols.get("multiplier", 1)
            count = None
        elif "count" in symbols:
            total, count = total + (count or 0), symbols["count"]
        elif symbols.keys() & {"and", "plus", "comma", "with", "speaker"}:
            total, count = total + (count or 0) + symbols.get("speaker", 0), None
    total += count or 0
    return () if total % 1 else (str(int(total)),)


class ValueParser:
    """Finds values of `types` in text of `language`, a BCP 47 tag. Its methods are pure and thread-safe."""

    def __init__(self, language: str, types: Collection[str]) -> None:
        for type in types:
            _validate_type(type, _CANONICAL_PATTERNS)
        self._locale_identifier = _resolve_locale(language)
        self._types = frozenset(types)
        self._parse_types("0", None, self._types, False)  # loads the lexicon and grammars that `types` need

    def parse(self, text: str, now: datetime.datetime | None, *, include_totals: bool = False) -> list[ParsedValue]:
        """Returns the expressions in `text`, in order of start. Those of one type do not overlap.

        "2 adults and 3 kids" has the integers 2 and 3. `include_totals` adds their sum, whose span overlaps theirs.
        """
        return self._parse_types(text, now, self._types, include_totals)

    def parse_value(self, type: str, text: str, now: datetime.datetime | None) -> tuple[str, ...]:
        """Returns the readings of `text` if it has exactly one expression of `type`, and otherwise ()."""
        if is_canonical(type, text):
            return (text,)
        if type == "boolean":
            yes, no = _YES_NO.get(self._locale_identifier.partition("_")[0], "yes no").split()
            word = fold_word(text).strip(" \t\n.!")
            if word in ("true", "yes", "1", yes, yes.replace("ì", "i").replace("í", "i")):
                return ("true",)
            return ("false",) if word in ("false", "no", "0", no) else ()
        values = self._parse_types(text, now, frozenset([type]), True)
        longest = max(values, key=lambda value: value.end - value.start, default=None)
        if longest and all(longest.start <= value.start and value.end <= longest.end for value in values):
            return longest.readings
        return ()

    def _parse_types(
        self, text: str, now: datetime.datetime | None, types: frozenset[str], include_totals: bool
    ) -> list[ParsedValue]:
        emails = list(_find_emails(text)) if "@" in text else []
        values = emails if "email" in types else []
        if _LEXICON_TYPES.isdisjoint(types):
            return values
        text = _mask_spans(normalize_characters(text), emails)
        lexicon = _load_lexicon(self._locale_identifier)
        phones = list(_find_phones(text)) if _FIVE_DIGITS.search(text) else []
        # The groups of a phone number are no numbers or times, unless it may also be a list or a range of numbers.
        compounds = [each for each in phones if each.readings and not _NUMBER_LIST.fullmatch(text, *each[1:3])]
        tokens = lexicon.tokenize(_mask_spans(text, compounds))
        values += phones if "phone" in types else []
        numbers, totals = {}, []
        for name, span_tokens, captures in _build_grammar(types).find_matches(tokens):
            start, end = span_tokens[0].start, span_tokens[-1].end
            if name == "number":
                numbers[start] = end, _evaluate_number(captures, span_tokens)
            elif name == "time":
                values.append(ParsedValue(name, start, end, date_time_grammar.evaluate_time(captures, now)))
            elif name == "date":
                values.append(ParsedValue(name, start, end, date_time_grammar.evaluate_date(captures, lexicon, now)))
            elif name == "phone":
                if readings := _get_phone_readings("+" * bool(captures) + _join_digits(span_tokens)):
                    values.append(ParsedValue(name, start, end, readings))
            elif any(token.symbols.keys() & {"person", "speaker", "plus"} for token in span_tokens):  # not "4 and 5"
                has_numeral = any(token.symbols.keys() & {"count", "article"} for token in span_tokens)
                if not has_numeral:  # "myself" is part of "my wife and myself"
                    for token in span_tokens:
                        numbers.pop(token.start, None)
                if include_totals or not has_numeral:
                    totals.append((start, (end, _sum_head_counts(span_tokens))))
        for start, (end, readings) in (*totals, *numbers.items()):
            if "integer" in types:
                values.append(ParsedValue("integer", start, end, () if "." in "".join(readings) else readings))
            if "number" in types:
                values.append(ParsedValue("number", start, end, readings))
        values.sort(key=operator.attrgetter("start"))
        return values


def _mask_spans(text: str, values: Sequence[ParsedValue]) -> str:
    """Replaces each of `values`, which are in order and do not overlap, with one word that has no symbols."""
    if not values:
        return text
    pieces, position = [], 0
    for _, start, end, _ in values:
        pieces += [text[position:start], "q" * (end - start)]
        position = end
    return "".join(pieces) + text[position:]


def list_value_forms(type: str, value: str, language: str, now: datetime.datetime | None) -> list[str]:
    """Returns the expressions that `render_value` chooses from. The first reading of each is `value`."""
    if not is_canonical(type, value):
        raise InputError(f'value="{truncate_name(value)}" is not a canonical {type}.')
    locale_identifier = _resolve_locale(language)
    if type in ("email", "boolean"):
        return [value]
    if type == "phone":
        if value[0] == "+":
            groups = [value[:3], value[3:-4], value[-4:]]
        else:
            groups = [group for group in (value[:-7], value[-7:-4], value[-4:]) if group]
        forms = [value, *(separator.join(groups) for separator in " -.")]
        forms += ["({}) {}-{}".format(*groups)] if len(groups) == 3 and len(groups[0]) <= 5 else []
        return [form for form in forms if not _NOT_PHONE.fullmatch(form)]
    lexicon = _load_lexicon(locale_identifier)
    if type == "date":
        return date_time_grammar.list_date_forms(datetime.date.fromisoformat(value), lexicon, now)
    if type == "time":
        return date_time_grammar.list_time_forms(datetime.time.fromisoformat(value), lexicon.language, now)
    forms = [value.replace(".", lexicon.decimal_separator)]
    if value.isdigit() and len(value) <= 15:
        forms += [spell_integer(int(value), lexicon.language), f"{int(value):,}".replace(",", lexicon.group_separator)]
    return list(dict.fromkeys(forms))


def render_value(
    type: str, value: str, language: str, now: datetime.datetime | None, rng: "np.random.Generator"
) -> str:
    """Returns a random expression in `language` whose first reading is the canonical `value`."""
    forms = list_value_forms(type, value, language, now)
    return forms[rng.integers(len(forms))]


def sample_value(type: str, now: datetime.datetime | None, rng: "np.random.Generator") -> str:
    """Returns a plausible canonical value: mostly small counts, dates soon after `now`, and daytime quarter hours."""
    _validate_type(type, _CANONICAL_PATTERNS)
    match type:
        case "integer":
            return str(rng.integers(1, rng.choice([9, 21, 100, 2000], p=[0.6, 0.25, 0.1, 0.05])))
        case "number":
            fraction = rng.choice(["", "5", f"{rng.integers(100):02}"])
            return format_decimal(False, str(rng.integers(rng.choice([10, 100, 5000]))), str(fraction))
        case "date":
            low, high = [(0, 3), (0, 14), (0, 365), (-25_000, 0)][rng.choice(4, p=[0.25, 0.35, 0.33, 0.07])]
            ordinal = (now or datetime.date(2027, 1, 1)).toordinal() + int(rng.integers(low, high))
            return datetime.date.fromordinal(min(max(ordinal, 1), datetime.date.max.toordinal())).isoformat()
        case "time":
            hour = rng.integers(8, 23) if rng.random() < 0.9 else rng.integers(24)
            minute = rng.choice([0, 30, 15 * rng.integers(4), rng.integers(60)], p=[0.35, 0.2, 0.3, 0.15])
            return f"{hour:02}:{minute:02}"
        case "email":
            first, last = ("".join(rng.choice(_SYLLABLES, rng.integers(2, 4))) for _ in range(2))
            local_part = rng.choice([first, f"{first}.{last}", f"{first[0]}{last}", f"{first}{rng.integers(100)}"])
            return f"{local_part}@{rng.choice(['example.com', 'example.org', 'mail.example.net', 'example.co.uk'])}"
        case "phone":
            prefix = rng.choice(["", "0", "+1", "+44", "+39", "+49"])
            return f"{prefix}{rng.integers(2 * 10**9, 10**10)}"
    return str(rng.choice(["true", "false"]))
