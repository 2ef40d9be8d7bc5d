"""A rule matcher over labelled tokens, and the rules, evaluation and rendering of dates and times."""

import calendar
import datetime
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gsat_jax.text.value_lexicon import Lexicon, Symbols, Token, spell_integer

type Captures = list[tuple[str, Any]]  # (symbol, value) in the order of the text

_MINUTES_PER_DAY = 24 * 60
_DEFAULT_WINDOW_START_HOUR = 8  # an ambiguous hour's first reading lies from 08:00 to 19:59
_MAX_YEARS_AHEAD = 20  # of a two-digit year
_MAX_LEAP_YEAR_GAP = 8
_CACHE_SIZE = 8192
_MAX_CACHED_LENGTH = 256
_SYMBOL_CODES: dict[str, str] = {}  # assigned on first use; no result depends on the order
_CODE_POINTS = itertools.count(0x80)
_RULE_SYNTAX = re.compile(r"<(\w+)>|([!&~]?)([a-z_]+)|[(\[^ ]")


@functools.cache
def _encode_symbol(symbol: str) -> str:
    return _SYMBOL_CODES.setdefault(symbol, chr(next(_CODE_POINTS)))  # atomic, unlike the cache


@functools.cache
def _encode_token(*symbols: str) -> str:
    """Returns one character per symbol and then ";", or a space for a token without symbols."""
    return "".join(map(_encode_symbol, symbols)) + ";" if symbols else " "


@functools.cache
def _compile_rule(rule: str) -> tuple[re.Pattern[str], list[str]]:
    """Returns a pattern over encoded tokens, and each group's symbol. It is a lookahead, so matches can overlap."""
    captured_symbols = []

    def translate_element(element: re.Match[str]) -> str:
        if element[0] == "[" or element[1]:
            captured_symbols.append(element[1] or "[")
        if not (symbol := element[1] or element[3]):
            return {"(": "(?:", "[": "()", "^": "(?<=^;)", " ": ""}[element[0]]
        code = _encode_symbol(symbol)
        token = f"[^;{code}]*+{code}[^;]*+;"
        if element[1]:
            return f"({token})"
        return {"": f"(?:{token})", "&": f"(?={token})", "!": f"(?!{token})", "~": f"(?<!{code};)"}[element[2]]

    return re.compile(f";(?=({_RULE_SYNTAX.sub(translate_element, rule)}))"), captured_symbols


class Grammar:
    """Matches named lists of rules, which are regular expressions over tokens.

    In a rule, `symbol` matches a token with that symbol and `<symbol>` also captures its value. `&symbol` and `!symbol`
    are lookaheads, `~symbol` is a negative lookbehind for a token with no other symbol, `[` excludes what precedes it
    from the span, and `^ ... $` matches a whole text.
    """

    def __init__(self, rules: Mapping[str, Sequence[str]]) -> None:
        self._patterns = {name: [_compile_rule(rule) for rule in rules[name]] for name in rules}
        self._get_segment_matches = functools.lru_cache(_CACHE_SIZE)(self._match_segment)

    def _match_segment(self, segment: str, is_whole_text: bool) -> list[tuple[str, int, int, Captures]]:
        """Matches encoded tokens that all have symbols. A capture has its token's index in place of its value."""
        encoded = f";{segment}" if is_whole_text else f" ;{segment}"
        token_indices = {separator.end(): index for index, separator in enumerate(re.finditer(";", encoded))}
        matches = []
        for name, patterns in self._patterns.items():
            candidates = [
                (token_indices[match.start(1)], token_indices[match.end(1)], match, captured_symbols)
                for pattern, captured_symbols in patterns
                for match in pattern.finditer(encoded)
            ]
            is_used = bytearray(len(token_indices))
            for start, end, match, captured_symbols in sorted(candidates, key=lambda each: each[0] - each[1]):
                if 1 not in is_used[start:end]:
                    is_used[start:end] = b"\1" * (end - start)
                    groups = zip(captured_symbols, match.regs[2:], strict=True)
                    captures = [(symbol, token_indices[position]) for symbol, (position, _) in groups if position >= 0]
                    span_start = dict(captures).get("[", start)
                    matches.append((name, span_start, end, [capture for capture in captures if capture[0] != "["]))
        return matches

    def find_matches(self, tokens: list[Token]) -> Iterator[tuple[str, list[Token], Captures]]:
        """Yields the name, tokens and captures of each match. Matches of one name do not overlap.

        The match with more tokens wins, and then the earlier rule. No rule crosses a token without symbols, so text
        splits into short segments, which recur often enough to be cached.
        """
        segments = "".join([_encode_token(*token.symbols) for token in tokens]).split(" ")
        offset = 0
        for segment in segments:
            if segment:
                match_segment = self._get_segment_matches if len(segment) <= _MAX_CACHED_LENGTH else self._match_segment
                for name, start, end, indices in match_segment(segment, len(segments) == 1):
                    captures = [(symbol, tokens[offset + index].symbols[symbol]) for symbol, index in indices]
                    yield name, tokens[offset + start : offset + end], captures
                offset += segment.count(";")
            offset += 1


def _build_duration_rule(unit: str) -> str:
    term = f"((<vague> | <count> | <article>) of? more? <and_half>? dash? {unit} | <duration>) <and_half>?"
    return f"approximately? {term} ((comma | and)? {term})?"


_DURATION = _build_duration_rule("(<time_unit> | <day_unit> | <month_unit>)")
_CLOCK_DURATION = _build_duration_rule("<time_unit>")
_NOT_COUNTED = "!person !time_unit !day_unit !month_unit"
_NOT_QUANTITY = f"{_NOT_COUNTED} !meridiem !oclock"
_WEEKDAY_PREFIX = "(modifier? (weekday | short_weekday) dot? comma? on?)?"
_WEEKDAY_SUFFIX = "(comma? on? weekday)?"
_YEAR_FORMS = f"<year> {_NOT_QUANTITY} | (<century> | apostrophe) <short_year> | <year_shift>"
_YEAR = f"(dot? (comma | of | dash | slash)? ({_YEAR_FORMS}))?"
_DAY_MONTH = "the? <day> dot? (day_word? of | dash | slash)? <month>"
_MONTH_DAY = f"<month> dot? (the | dash | slash)? <day> {_NOT_QUANTITY}"
_ANCHOR = f"(now | <relative_day> | <modifier>? <weekday> | <holiday> | {_DAY_MONTH} | {_MONTH_DAY})"
_ANY_MONTH = f"(<month> {_YEAR} | <month_shift>)"

DATE_RULES = (
    f"<relative_day> | now | <holiday> {_YEAR}",
    f"{_WEEKDAY_PREFIX} (&dotted <numeric_date> dot | <numeric_date>) <year_shift>?",
    f"<month> &ordinal <day> {_NOT_QUANTITY}",  # before the next rule, for "a table for 4 April 16th"
    f"{_WEEKDAY_PREFIX} {_DAY_MONTH} (dash <short_year> | {_YEAR}) {_WEEKDAY_SUFFIX}",
    f"{_WEEKDAY_PREFIX} {_MONTH_DAY} {_YEAR} {_WEEKDAY_SUFFIX}",
    f"(weekday comma? the? <day> | the? &ordinal <day>) comma <month> {_YEAR}",
    f"<year> (comma | dash | slash | dot)? {_MONTH_DAY}",
    f"the? (<ordinal> | <last>) (<weekday> | day_word) (of | in)? {_ANY_MONTH} | <month_end> {_ANY_MONTH}",
    f"{_WEEKDAY_PREFIX} the? &ordinal <day> of? <month_shift> | <month_shift> comma? on? the <day>",
    f"{_WEEKDAY_PREFIX} (the | &digits) &ordinal <day> | weekday &ordinal <day> | ^ &ordinal <day> $",
    f"{_WEEKDAY_PREFIX} the &digits <day> !of {_NOT_QUANTITY}",
    f"{_WEEKDAY_PREFIX} ordinal_context [ (&digits <day> dot | &ordinal <day> | <short_weekday> !dot !comma) !month",
    "<modifier>? <weekday> (comma? of? the? <week> | <postmodifier> | morning)?",
    "<week> comma? on? <weekday>",
    f"(<relative_day> | <weekday>)? in {_DURATION} (time_word | (from | <direction>) {_ANCHOR} | <shift>)?",
    f"{_DURATION} (<shift> | (from | <direction>) {_ANCHOR}) | <shift_prefix> {_DURATION}",
    "(<count> | <article>) <day_unit> (on <weekday> | <relative_day>)",
    f"the <day_unit> <direction> {_ANCHOR}",
    "<week> | <month_shift> | (modifier | the)? <weekend>",
)

_MINUTE = f"(<minute> | zero <digit_word>) {_NOT_COUNTED} !month"
_HOUR = "(&padded <padded> | <hour> | <named_hour>)"
_PERIOD_PREFIX = "(<period> (at | approximately){0,2} | <period> for &clock | weekday <morning> at)?"
_PERIOD_SUFFIX = "ish? oclock? <meridiem>? ish? ((on? (relative_day | weekday))? <period>)?"
_OFFSET = "(~from <offset> | <count> &time_unit time_unit) dash? <past> dash?"

_CLOCK_TIMES = (
    "<clock>",
    "<compact_clock> !person",
    f"{_HOUR} (oclock? {_MINUTE} | &oclock | !month {_NOT_COUNTED})",
    f"!digits <hour> dash !digits {_MINUTE}",
    "(<count> time_unit? <past>)? <hour_prefix> <hour>",
    f"({_OFFSET} | <count> &modifier <past>) ({_HOUR} | <clock>) !person !month",
    f"{_HOUR} (<hour_suffix> | <suffix_sign> (<offset> | <count>) !person)",
    "<count> (&meridiem | !time_unit &oclock)",
    f"<article> !time_unit oclock ({_MINUTE})?",
    f"{_CLOCK_DURATION} <direction> ({_HOUR} | <clock>)",
)
TIME_RULES = (
    *[f"{_PERIOD_PREFIX} {rule} {_PERIOD_SUFFIX}" for rule in _CLOCK_TIMES],
    f"in {_CLOCK_DURATION} (time_word | <shift>)? | {_CLOCK_DURATION} <shift> | <shift_prefix> {_CLOCK_DURATION} | now",
)


def _sum_duration(captures: Captures) -> tuple[float, float]:
    """Returns the signed (months, minutes) of the duration in `captures`."""
    totals, count, sign, unit, size = {"months": 0.0, "minutes": 0.0}, None, 1, "minutes", 0
    for symbol, value in captures:
        if symbol in ("count", "article"):
            count = value
        elif symbol == "and_half" and count is not None:
            count += 0.5
        elif symbol == "and_half":
            totals[unit] += size / 2
        elif symbol in ("time_unit", "day_unit", "month_unit", "duration"):
            unit = "months" if symbol == "month_unit" else "minutes"
            size = value * _MINUTES_PER_DAY if symbol == "day_unit" else value
            totals[unit] += size * (1 if count is None else count)
            count = None
        elif symbol in ("direction", "shift", "shift_prefix"):
            sign = value
    return sign * totals["months"], sign * totals["minutes"]


def _add_months(year: int, month: int, month_count: int) -> tuple[int, int]:
    year, month_index = divmod(year * 12 + month - 1 + month_count, 12)
    return year, month_index + 1


def _build_date(year: int, month: int, fields: Symbols) -> datetime.date | None:
    """Returns the day of the month that `fields` selects, or None if the month has no such day."""
    if not (datetime.MINYEAR <= year <= datetime.MAXYEAR and 1 <= month <= 12):
        return None
    first_weekday, day_count = calendar.monthrange(year, month)
    days = range(1, day_count + 1)
    if "day" not in fields and "weekday" in fields:
        days = days[(fields["weekday"] - first_weekday) % 7 :: 7]
    position = {"day": fields.get("ordinal", len(days)), **fields}["day"]
    return datetime.date(year, month, days[position - 1]) if 1 <= position <= len(days) else None


def _read_numeric_date(first: str, second: str, third: str | None, lexicon: Lexicon) -> Symbols:
    if third and (len(first) > 2 or (lexicon.is_year_first and len(third) <= 2)):
        year, month, day = first, int(second), int(third)
    else:
        year, month, day = third or "", int(first), int(second)
        if lexicon.is_day_first:
            month, day = day, month
        if month > 12:
            month, day = day, month
    if len(year) in (1, 3):
        return {"month": 0, "day": 0}
    return {"month": month, "day": day} | ({"short_year" if len(year) == 2 else "year": int(year)} if year else {})


def _iterate_calendar_dates(fields: Symbols, today: datetime.date | None) -> Iterator[datetime.date | None]:
    """Yields the readings of a date that is given by its day of the month."""
    month = fields.get("month", 0)
    if "year" in fields or "century" in fields:
        yield _build_date(
            fields["year"] if "year" in fields else fields["century"] * 100 + fields["short_year"], month, fields
        )
    elif today is None:
        return
    elif "short_year" in fields:
        max_year = today.year + _MAX_YEARS_AHEAD
        yield _build_date(max_year - (max_year - fields["short_year"]) % 100, month, fields)
    elif "year_shift" in fields:
        yield _build_date(today.year + fields["year_shift"], month, fields)
    elif "month_shift" in fields:
        yield _build_date(*_add_months(today.year, today.month, fields["month_shift"]), fields)
    else:
        period, month = (12, month) if "month" in fields else (1, today.month)
        for sign in (1, -1) if 1 <= month <= 12 else ():
            for step in range(_MAX_LEAP_YEAR_GAP + 1):
                date = _build_date(*_add_months(today.year, month, sign * step * period), fields)
                if date and (date >= today) == (sign == 1):
                    yield date
                    break
            else:
                return  # a past date is never the first reading


def _get_day_offsets(fields: Symbols, today: datetime.date) -> tuple[int, ...]:
    """Returns the readings of a weekday or a relative day, in days after `today`."""
    if "weekday" not in fields:
        return () if fields.keys() & {"week", "month_shift", "weekend"} else (fields.get("relative_day", 0),)
    difference = fields["weekday"] - today.weekday()
    modifier = {"modifier": fields.get("postmodifier", 0), **fields}["modifier"]
    if "week" in fields or modifier > 0:
        return (difference + 7 * fields.get("week", modifier),)
    return (difference % 7, difference % 7 - 7)[modifier < 0 :]


def evaluate_date(captures: Captures, lexicon: Lexicon, now: datetime.datetime | None) -> tuple[str, ...]:
    """Returns the readings of a match of `DATE_RULES`."""
    fields = dict(captures)
    if "numeric_date" in fields:
        first, second, third = fields["numeric_date"]
        fields |= _read_numeric_date(first, second, third, lexicon)
    if "holiday" in fields:
        fields["month"], fields["day"] = divmod(fields["holiday"], 100)
    if "short_weekday" in fields:
        fields["weekday"] = fields["short_weekday"]
    if "vague" in fields:
        return ()
    if fields.keys() & {"day", "ordinal", "last", "month_end"}:
        dates = [date for date in _iterate_calendar_dates(fields, now and now.date()) if date]
        ordinals = [date.toordinal() for date in dates]
    else:
        ordinals = [now.toordinal() + offset for offset in _get_day_offsets(fields, now)] if now else []
    max_ordinal = datetime.date.max.toordinal()
    if not ordinals or not 1 <= ordinals[0] <= max_ordinal:
        return ()
    month_count, minute_count = _sum_duration(captures)
    if month_count or minute_count:
        anchor = datetime.date.fromordinal(ordinals[0])
        year, month = _add_months(anchor.year, anchor.month, int(month_count))
        shifted = _build_date(year, month, {"day": anchor.day}) or _build_date(year, month, {})
        if not shifted or month_count % 1:
            return ()
        minute_count += now.hour * 60 + now.minute if now else 0
        ordinals = [shifted.toordinal() + int(minute_count // _MINUTES_PER_DAY)]
    return tuple([datetime.date.fromordinal(each).isoformat() for each in ordinals if 1 <= each <= max_ordinal])


def _format_time(minute_count: float) -> str:
    hour, minute = divmod(int(minute_count) % _MINUTES_PER_DAY, 60)
    return f"{hour:02}:{minute:02}"


def evaluate_time(captures: Captures, now: datetime.datetime | None) -> tuple[str, ...]:
    """Returns the readings of a match of `TIME_RULES`."""
    fields = dict(captures)
    if "vague" in fields:
        return ()
    is_relative = not fields or "time_unit" in fields or "duration" in fields
    offset = _sum_duration(captures)[1] if is_relative else 0
    if sign := fields.get("past", fields.get("suffix_sign")):
        offset = sign * fields.get("offset", fields.get("count"))
    offset += fields.get("hour_prefix", 0) + fields.get("hour_suffix", 0)
    minute = fields.get("minute", fields.get("digit_word", 0))
    if clock := fields.get("clock", fields.get("compact_clock")):
        hour, minute, is_24_hour = clock
    elif "named_hour" in fields:
        return (_format_time(fields["named_hour"] * 60 + minute + offset),)
    elif "hour" in fields or "padded" in fields:
        hour, is_24_hour = fields.get("hour", fields.get("padded")), "padded" in fields
    elif is_relative:
        return (_format_time(now.hour * 60 + now.minute + offset),) if now else ()
    else:
        hour, is_24_hour = fields.get("count", fields.get("article")), False
    window_start = fields.get("meridiem", fields.get("period", 0 if "morning" in fields else None))
    if minute >= 60 or hour * 60 + minute > _MINUTES_PER_DAY or hour % 1 or (hour > 12 and fields.get("meridiem") == 0):
        return ()
    if window_start is not None and 1 <= hour <= 12:
        hour = window_start + (hour - window_start) % 12
    elif not is_24_hour and 1 <= hour <= 12:
        start = _DEFAULT_WINDOW_START_HOUR * 60
        first = start + (hour * 60 + minute + offset - start) % (12 * 60)
        return _format_time(first), _format_time(first + 12 * 60)
    return (_format_time(hour * 60 + minute + offset),)


# Templates are separated by "|". One applies only if the value has all of its fields.
_DATE_TEMPLATES = {
    "": "{iso}|{numeric}|{day} {month} {year}|{near}{day} {month}|{this_week}{weekday}",
    "en": "{today}today|{today}tonight|{tomorrow}tomorrow|{tomorrow}tmrw|{in_two_days}the day after tomorrow"
    "|{this_week}this {weekday}|{this_week}{short_weekday}|{next_week}next {weekday}|{next_week}{weekday} next week"
    "|{last_week}last {weekday}|in {day_count} days|{day_count} days from now|in {week_count} weeks"
    "|{near}{month} {ordinal}|{near}{short_month} {day}|{near}the {ordinal} of {month}|{this_month}the {ordinal}"
    "|{near}{weekday}, {month} {ordinal}|{month} {day}, {year}|{short_weekday}, {day} {short_month} {year}",
    "it": "{today}oggi|{tomorrow}domani|{in_two_days}dopodomani|{next_week}{weekday} prossimo|tra {day_count} giorni"
    "|{last_week}{weekday} scorso|{near}il {day} {month}|{near}{weekday} {day} {month}|{this_month}il {day}",
    "de": "{today}heute|{tomorrow}morgen|{in_two_days}übermorgen|{next_week}nächsten {weekday}|in {day_count} Tagen"
    "|{last_week}letzten {weekday}|{near}{day}. {month}|{near}{weekday}, den {day}. {month}|{day}. {month} {year}",
}
_TIME_TEMPLATES = {
    "": "{hh}:{mm}|{day}{h}:{mm}",
    "en": "{h}:{mm} {meridiem}|{h}:{mm}{meridiem}|{h}.{mm}{meridiem}|{h}:{mm} {period}|{m0}{h}{meridiem}"
    "|{m0}{h} {meridiem}|{m0}{hour} {period}|{m0}{day}{h}|{m0}{day}{h}ish|{m0}{day}{hour} o'clock|{day}{hour} {minute}"
    "|{hour} {minute} {meridiem}|{m30}{day}half past {hour}|{m30}half past {h} {period}|{m15}{day}quarter past {hour}"
    "|{m45}{day}a quarter to {next_hour}|{m50}{day}ten to {next_hour}|{m20}{day}twenty past {hour}|{noon}noon"
    "|{noon}midday|{midnight}midnight|in {minute_count} minutes|in {hour_count} hours",
    "it": "{hh}.{mm}|{h}:{mm} {period}|{m0}{h} {period}|{m0}{day}{hour}|{m30}{day}{hour} e mezza|{day}{hour} e {minute}"
    "|{m15}{day}{hour} e un quarto|{m45}{day}{next_hour} meno un quarto|{noon}mezzogiorno|{midnight}mezzanotte"
    "|tra {minute_count} minuti|tra {hour_count} ore",
    "de": "{hh}:{mm} Uhr|{hh}.{mm} Uhr|{m0}{hh} Uhr|{hh} Uhr {mm}|{m0}{h} Uhr {period}|{m0}{day}{hour}"
    "|{m30}{day}halb {next_hour}|{m15}{day}Viertel nach {hour}|{m45}{day}Viertel vor {next_hour}|{noon}Mittag"
    "|{midnight}Mitternacht|in {minute_count} Minuten|in {hour_count} Stunden",
}
_PERIOD_NAMES = {  # for each six hours from midnight
    "en": ("in the morning", "in the morning", "in the afternoon", "in the evening"),
    "it": ("di notte", "di mattina", "del pomeriggio", "di sera"),
    "de": ("nachts", "morgens", "nachmittags", "abends"),
}


def _fill_templates(templates: dict[str, str], language: str, fields: Symbols, conditions: Symbols) -> list[str]:
    fields = fields | {name: "" for name, is_met in conditions.items() if is_met}
    candidates = f"{templates['']}|{templates.get(language, templates[''])}".split("|")
    usable = [template for template in candidates if fields.keys() >= set(re.findall(r"{(\w+)}", template))]
    return list(dict.fromkeys(template.format_map(fields) for template in usable))


def list_date_forms(date: datetime.date, lexicon: Lexicon, now: datetime.datetime | None) -> list[str]:
    """Returns expressions whose first reading is `date`."""
    month, weekday = lexicon.month_names[date.month - 1], lexicon.weekday_names[date.weekday()]
    suffix = "th" if date.day in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(date.day % 10, "th")
    numeric = f"{date.day}/{date.month}" if lexicon.is_day_first else f"{date.month}/{date.day}"
    fields: Symbols = {"iso": date.isoformat(), "day": date.day, "ordinal": f"{date.day}{suffix}"}
    fields |= {"numeric": f"{numeric}/{date.year:04}".replace("/", "." if lexicon.language == "de" else "/")}
    fields |= {"weekday": weekday, "short_weekday": weekday[:3], "short_month": month[:3]}
    if not any(map(str.isdigit, month)):
        fields["month"] = month
    if 1000 <= date.year < 3000:
        fields["year"] = date.year
    conditions = {}
    if now:
        offset = date.toordinal() - now.toordinal()
        conditions = {"today": offset == 0, "tomorrow": offset == 1, "in_two_days": offset == 2}
        conditions |= {"this_week": 0 <= offset < 7, "last_week": -7 <= offset < 0, "this_month": 0 <= offset < 28}
        conditions |= {"next_week": (offset + now.weekday()) // 7 == 1, "near": 0 <= offset < 365}
        if 2 <= offset <= 30:
            fields["day_count"] = offset
        if offset in (14, 21, 28):
            fields["week_count"] = spell_integer(offset // 7, lexicon.language)
    return _fill_templates(_DATE_TEMPLATES, lexicon.language, fields, conditions)


def list_time_forms(time: datetime.time, language: str, now: datetime.datetime | None) -> list[str]:
    """Returns expressions whose first reading is `time`."""
    hour = time.hour % 12 or 12
    fields: Symbols = {"hh": f"{time.hour:02}", "mm": f"{time.minute:02}", "h": hour}
    for name, value in (("hour", hour), ("next_hour", hour % 12 + 1)):
        fields[name] = "l'una" if (value, language) == (1, "it") else spell_integer(value, language)
    fields["meridiem"] = "am" if time.hour < 12 else "pm"
    if language in _PERIOD_NAMES:
        fields["period"] = _PERIOD_NAMES[language][time.hour // 6]
    if time.minute >= 10:
        fields["minute"] = spell_integer(time.minute, language)
    if now:
        offset = (time.hour - now.hour) * 60 + time.minute - now.minute
        if 5 <= offset < 60:
            fields["minute_count"] = offset
        if offset in (120, 180, 240):
            fields["hour_count"] = spell_integer(offset // 60, language)
    conditions = {f"m{time.minute}": True, "day": 0 <= time.hour - _DEFAULT_WINDOW_START_HOUR < 12}
    conditions |= {"noon": time == datetime.time(12), "midnight": time == datetime.time(0)}
    return _fill_templates(_TIME_TEMPLATES, language, fields, conditions)
