"""Word tables for each language, and the tokenizer that labels text with the symbols of the value grammars."""

import functools
import re
import unicodedata
from typing import TYPE_CHECKING, Any, NamedTuple

import regex
from rapidfuzz import process
from rapidfuzz.distance import OSA

if TYPE_CHECKING:
    import babel

type Symbols = dict[str, Any]  # a token's grammar symbols, each with its value

# An entry is "symbol[=integer]: phrase, phrase". The values of the symbols:
#   period, meridiem: the first hour of a 12-hour window    offset, hour_prefix, hour_suffix, *duration: minutes
#   *_unit: minutes, days or months    holiday: 100 * month + day    person: a head count, or 0 if it needs a numeral
_COMMON_TABLE = """
dot: . | dash: - | slash: / | apostrophe: ' | and: & | plus: + | at: @ | approximately: ~ | oclock: h
glued: h, t | times: x
meridiem=0: a.m, a.m. | meridiem=12: pm, p.m, p.m. | multiplier=1000: k
measure: x, g, kg, mg, lb, lbs, oz, l, ml, m, km, cm, mm, mi, ft, gb, mb, tb, eur, usd, gbp, ppl, pax, yrs, k, h
"""
_TABLES = {
    "en": """
meridiem=12: p
meridiem=0: am | ordinal_suffix: st, nd, rd, th | article=1: a, an | the: the | of: of | on: on | at: at | for: for
and: and | plus: plus | with: with | from: from | in: in, within, after | more: more, other
time_word: time, 'time, 's time
glued: at, on, for, past, to, of | point: point, dot | minus: minus, negative | ish: ish, -ish | zero: oh, o
approximately: about, around, approximately, approx, roughly, like, another, exactly, at about, at around, say
number=2: couple, a couple, a pair, pair, both, twice | number=12: dozen, a dozen | number=6: half a dozen, half dozen
number=1: single, a single | number=0: none | number=90: ninty | number=8: eigth | multiplier=12: dozen
multiplier=2: couple, couples | multiplier=1000: grand | repeat=2: double | repeat=3: triple, treble
fraction=25: a quarter, one quarter | fraction=75: three quarters
half: half, a half, one half | and_half: and a half, and half, and one half | vague: a few, few, several, some
oclock: o'clock, oclock, o clock, o' clock, hr, hrs, hours | offset=15: quarter, a quarter | offset=30: half
hour_prefix=30: half | past=1: past, after | past=-1: to, before, till, til, of
named_hour=12: noon, midday, mid-day, mid day, noontime | named_hour=0: midnight, mid-night, mid night
period=0: morning, in the morning, this morning, breakfast, in the am | period=10: lunch, lunchtime, noon, midday
period=12: afternoon, in the afternoon, this afternoon, in the pm
period=13: evening, in the evening, this evening, dinner
period=17: night, at night, in the night, last night, midnight | period=16: tonight, tonite, 2nite
now: now, right now, right away, immediately, straight away, asap
relative_day=0: today, 2day, tdy, tonight, tonite, 2nite, this morning, this afternoon, this evening
relative_day=1: tomorrow, tmrw, tmr, tmw, tmrow, tomoz, tomo, tomm, tmoro, tomoro, tommorow, tomorow, 2moro, 2morrow
relative_day=2: day after tomorrow, the day after tomorrow, day after tmrw, the day after tmrw, overmorrow
relative_day=-1: yesterday, yday, last night | relative_day=-2: day before yesterday, the day before yesterday
weekday=1: tues | weekday=2: weds, wensday, wendsday, wednsday, wenesday, wedensday | weekday=3: thur, thurs
weekday=5: saterday | month=2: febuary | month=9: sep, sept
modifier=0: this, coming, this coming, upcoming, this upcoming | modifier=1: next, nxt, this next, following
modifier=-1: last, past, this past, previous | last: last, final | day_word: day | month_end: end of, the end of
week=0: this week | week=1: next week, nxt week | week=-1: last week | week=2: after next, week after next
month_shift=0: this month, the month | month_shift=1: next month | month_shift=-1: last month
year_shift=0: this year | year_shift=1: next year | year_shift=-1: last year | weekend: weekend
holiday=1225: christmas, christmas day, xmas, xmas day | holiday=1224: christmas eve, xmas eve
holiday=1226: boxing day
holiday=1231: new year's eve, new years eve, nye | holiday=101: new year's day, new years day | holiday=1031: halloween
holiday=214: valentine's, valentines, valentine's day, valentines day | holiday=317: st patrick's day, st. patrick's day
time_unit=1: minute, minutes, min, mins | time_unit=60: hour, hours, hr, hrs, h | day_unit=1: day, days
day_unit=7: week, weeks, wk, wks | day_unit=14: fortnight | month_unit=1: month, months | month_unit=12: year, years
duration=30: half an hour, half hour, a half hour, half-hour | duration=15: a quarter of an hour, quarter of an hour
duration=45: three quarters of an hour | direction=1: after | direction=-1: before
shift=1: later, hence, from now | shift=-1: ago, back | counted: night
speaker=1: me, myself, i | alone=1: alone, solo, myself, just me, only me, on my own, by myself
determiner: my, our, his, her, their, the | person=2: parents, twins, grandparents, couple, couples | person=3: triplets
person=1: wife, husband, hubby, partner, spouse, girlfriend, boyfriend, fiance, fiancee, friend, colleague, coworker
person=1: co-worker, boss, son, daughter, child, kid, baby, infant, toddler, teen, teenager, adult, senior, man, woman
person=1: boy, girl, lady, mother, mom, mum, father, dad, brother, sister, aunt, uncle, cousin, nephew, niece, guest
person=1: grandmother, grandfather, grandma, grandpa, nan, parent, grandson, granddaughter, person, other, student
person=0: friends, colleagues, coworkers, co-workers, sons, daughters, children, kids, babies, infants, toddlers, teens
person=0: teenagers, adults, seniors, men, women, boys, girls, ladies, guys, brothers, sisters, siblings, cousins, mates
person=0: buddies, associates, girlfriends, others, students, family, people, persons, guests, ppl, pax
everyone: people, persons, ppl, pax
""",
    "it": """
meridiem=0: am | ordinal_suffix: °, o | article=1: un, una | the: il, l' | of: di, del | at: alle, verso le, per le, ore
and: e | plus: più | in: tra, fra, entro | approximately: circa | point: virgola | minus: meno | repeat=2: doppio
number=2: un paio, una coppia | number=12: una dozzina | number=6: mezza dozzina | multiplier=12: dozzine
half: mezzo, mezza | and_half: e mezzo, e mezza | vague: qualche, pochi, alcuni
hour=1: l'una, all'una, dall'una | oclock: in punto | offset=15: un quarto | offset=45: tre quarti | past=-1: alle, a
hour_suffix=30: e mezzo, e mezza | suffix_sign=1: e | suffix_sign=-1: meno
named_hour=12: mezzogiorno | named_hour=0: mezzanotte | now: adesso, subito
period=0: mattina, di mattina, del mattino, della mattina, stamattina, domattina | period=10: pranzo
period=12: pomeriggio, del pomeriggio, di pomeriggio | period=13: sera, di sera, della sera, stasera, cena
period=18: notte, di notte, della notte, stanotte
relative_day=0: oggi, stasera, stamattina, stanotte, questa sera | relative_day=1: domani, domattina
relative_day=2: dopodomani, dopo domani | relative_day=-1: ieri | relative_day=-2: l'altro ieri, altroieri
modifier=0: questo, questa | modifier=1: prossimo, prossima | modifier=-1: scorso, scorsa
postmodifier=1: prossimo, prossima | postmodifier=-1: scorso, scorsa
week=1: prossima settimana, della prossima settimana, settimana prossima, della settimana prossima
holiday=1225: natale | holiday=1224: vigilia di natale | holiday=101: capodanno | holiday=815: ferragosto
time_unit=1: minuto, minuti, min | time_unit=60: ora, ore | day_unit=1: giorno, giorni
day_unit=7: settimana, settimane
month_unit=1: mese, mesi | month_unit=12: anno, anni | duration=60: un'ora | duration=15: un quarto d'ora
duration=30: mezz'ora, mezzora, una mezz'ora | shift=-1: fa | counted: notte, camera, biglietto, posto
speaker=1: io, me | alone=1: da solo, da sola, solo io | determiner: mio, mia, miei, i miei | everyone: persone
person=1: persona, adulto, bambino, bambina, moglie, marito, amico, amica | person=0: persone, adulti, bambini, amici
""",
    "de": """
article=1: ein, eine, einen, einem, einer | the: der, den, dem | on: am | ordinal_context: am, den, der, dem, vom, zum
at: um | and: und | plus: plus | in: in | approximately: gegen, etwa, ca, ca., circa, ungefähr | point: komma
minus: minus | number=2: zu zweit, ein paar | number=3: zu dritt | number=4: zu viert | number=5: zu fünft
number=6: zu sechst | number=7: zu siebt | number=12: ein dutzend | multiplier=12: dutzend | glued: um, am
half: ein halb, ein halbes, eine halbe | and_half: einhalb | vague: ein paar, einigen, wenigen | oclock: uhr
offset=15: viertel | past=1: nach | past=-1: vor
hour_prefix=-30: halb | hour_prefix=-45: viertel | hour_prefix=-15: dreiviertel, drei viertel
named_hour=12: mittag, mittags | named_hour=0: mitternacht | now: jetzt, sofort | greeting: guten morgen
period=0: morgens, früh, in der früh, am morgen, heute morgen, vormittag, vormittags, am vormittag | morning: morgen
period=10: mittag, mittags | period=12: nachmittag, nachmittags, am nachmittag | period=13: abend, abends, am abend
period=18: nacht, nachts, in der nacht
relative_day=0: heute, heut, heute morgen | relative_day=1: morgen | relative_day=2: übermorgen
relative_day=-1: gestern | relative_day=-2: vorgestern | weekday=5: sonnabend | month=1: jänner
modifier=0: diesen, dieser, diesem, kommenden, kommender | modifier=1: nächsten, nächster, nächste
modifier=2: übernächsten | modifier=-1: letzten, letzter, vergangenen | week=0: diese woche, dieser woche
week=1: nächste woche, nächster woche, kommende woche | week=-1: letzte woche, letzter woche
holiday=1224: heiligabend | holiday=1231: silvester | holiday=101: neujahr
time_unit=1: minute, minuten, min | time_unit=60: stunde, stunden, std | day_unit=1: tag, tage, tagen
day_unit=7: woche, wochen | month_unit=1: monat, monate, monaten | month_unit=12: jahr, jahre, jahren
duration=30: einer halben stunde | duration=15: einer viertelstunde | duration=45: einer dreiviertelstunde
shift_prefix=-1: vor | counted: nacht, zimmer, ticket, karte | speaker=1: ich, mich | alone=1: allein, alleine, nur ich
determiner: mein, meine, meinen | person=1: person, erwachsener, kind, frau, mann, freund, freundin
person=0: personen, leute, erwachsene, kinder, freunde | everyone: personen, leute
""",
    # For these languages, only the words that text2num needs: articles that it would read as 1, and conjunctions.
    "da": "article=1: en, et | and: og | point: komma | counted: person",
    "es": "article=1: un, una | and: y | point: coma | of: de | counted: persona",
    "fr": "article=1: un, une | and: et | point: virgule | ordinal_suffix: er | counted: personne",
    "nl": "article=1: een | and: en | point: komma | counted: persoon",
    "pt": "article=1: um, uma | and: e | point: vírgula | of: de | counted: pessoa",
}  # fmt: skip
_GLUED_PREFIXES = {"times", "glued", "month", "weekday", "meridiem", "ordinal", "time_unit"}
_GLUED_SUFFIXES = {"glued", "month", "meridiem", "oclock", "ish", "time_unit", "day_unit", "measure"}
_MISSPELLING_EXCEPTIONS = {"sundae", "sundry", "frida", "augusta", "mayday"}
_MAX_WORD_LENGTH = 64
_MAX_NUMBER_WORD_COUNT = 24
_CACHE_SIZE = 8192
_PUNCTUATION = dict.fromkeys("‐‑‒–—−", "-") | dict.fromkeys("’‘`´ʼ", "'") | {"٫": ".", "٬": ",", "،": ","}


class Token(NamedTuple):
    start: int
    end: int
    word: str  # case-folded
    symbols: Symbols  # shared between tokens, so never mutated


@functools.lru_cache(_CACHE_SIZE)
def _normalize_character(character: str) -> str:
    if character.isdecimal():
        return str(int(character))
    normalized = _PUNCTUATION.get(character) or unicodedata.normalize("NFKC", character)
    return normalized if len(normalized) == 1 and not normalized.isdigit() else character


def normalize_characters(text: str) -> str:
    """Returns `text` with ASCII digits, punctuation and spaces. Every character keeps its index."""
    return text if text.isascii() else "".join(map(_normalize_character, text))


def fold_word(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold()


def format_decimal(is_negative: bool, whole: str, fraction: str) -> str:
    """Returns the canonical number with these digits. It uses no `int`, which limits the number of digits."""
    number = f"{whole.lstrip('0') or '0'}.{fraction}".rstrip("0").rstrip(".")
    return f"-{number}" if is_negative and number != "0" else number


def _get_integer_symbols(value: int, digits: str = "") -> Symbols:
    """Returns the symbols of a non-negative integer, written as `digits` or, if that is empty, in words."""
    is_padded = len(digits) > 1 and digits[0] == "0"
    conditions = {
        "count": True,
        "digits": bool(digits),
        "digit_word": value < 10 and not digits,
        "day": value < 100 and len(digits) <= 2,
        "hour": value <= 24 and len(digits) <= 2,
        "padded": is_padded,
        "minute": value < 60 and len(digits) <= 2 and (value >= 10 or is_padded),
        "offset": value in (10, 20, 25) or (value == 5 and not digits),
        "century": value in (19, 20) and not digits,
        "short_year": value < 100 and (value >= 10 or is_padded),
        "scale": value in (100, 10**3, 10**6, 10**9) and not digits,
        "year": 1000 <= value < 3000,
    }
    symbols: Symbols = {symbol: value for symbol, is_met in conditions.items() if is_met}
    if value < 2400 and value % 100 < 60 and (len(digits) in (3, 4) or (value >= 1300 and value % 100 == 0)):
        symbols["compact_clock"] = (*divmod(value, 100), is_padded)
    return symbols | {"number": str(value)}


class Lexicon:
    """The tokenizer of one locale. It is immutable but for two bounded, thread-safe caches."""

    def __init__(self, locale: "babel.Locale") -> None:
        import text_to_num

        self.language: str = locale.language
        self._replace_number_words = text_to_num.alpha2digit
        separators = locale.number_symbols["latn"]
        self.decimal_separator, self.group_separator = (
            normalize_characters(separators[k]) for k in ("decimal", "group")
        )
        month_day = locale.datetime_skeletons["Md"].pattern.replace("L", "M")
        self.is_day_first = month_day.find("d") < month_day.find("M")
        self.is_year_first = locale.date_formats["short"].pattern.startswith("y")
        self.month_names = [locale.months["format"]["wide"][month] for month in range(1, 13)]
        self.weekday_names = [locale.days["format"]["wide"][weekday] for weekday in range(7)]

        group, decimal = re.escape(self.group_separator), re.escape(self.decimal_separator)
        grouped = rf"[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2}}){{0,8}}(?:{group}[0-9]{{3}}){{1,20}}"
        self._number_pattern = re.compile(
            rf"(-?)(?:({grouped})(?:{decimal}([0-9]+))?|([0-9]*)(?:[.{decimal}]([0-9]+))?)"
        )
        comma = "," if self.decimal_separator == "," else r",(?![12][0-9]{3}\b)"  # "May 5,2027" has two numerals
        spaced = rf"{grouped}(?:{decimal}[0-9]+)?(?![0-9])|" if self.group_separator == " " else ""
        self._token_pattern = regex.compile(
            r"[\p{L}\p{M}]+|[0-9]+(?::[0-9]+)+|[0-9]{1,2}[hH][0-9]{2}\b|[0-9]+(?:-[0-9]+){2,}(?![0-9]*:)"
            rf"|(?:(?<![\w.)-]|[0-9] )(?:-\.?|\.))?(?:{spaced}[0-9]+(?:(?:[./']|{comma})[0-9]+)*)|\S"
        )
        self._phrases: dict[tuple[str, ...], Symbols] = {}
        self._add_table(f"{_COMMON_TABLE}\n{_TABLES.get(self.language, '')}")
        self._add_phrase(",", "comma", None)
        self._add_calendar_names(locale)
        self._phrase_prefixes = {words[:size] for words in self._phrases for size in range(1, len(words))}
        self._phrase_starts = {words[0] for words in self._phrase_prefixes}
        names = [*self.month_names, *self.weekday_names, "tomorrow", "tonight", "yesterday"]
        self._spelling_targets = [name.lower() for name in names if len(name) >= 6 and self.language == "en"]
        self._get_word_labels = functools.lru_cache(_CACHE_SIZE)(self._label_word)
        self._get_number_symbols = functools.lru_cache(_CACHE_SIZE)(self._compute_number_symbols)

    def _add_table(self, table: str) -> None:
        for entry in filter(str.strip, re.split(r"[|\n]", table)):
            head, _, phrases = entry.strip().partition(": ")
            symbol, _, value = head.partition("=")
            for phrase in phrases.split(", "):
                self._add_phrase(phrase, symbol, int(value) if value else None)

    def _add_phrase(self, phrase: str, symbol: str, value: int | None) -> None:
        symbols = {symbol: value}
        if symbol == "number":
            symbols = {"number": str(value), "count": value}  # type: ignore[dict-item]
        unaccented = "".join(c for c in unicodedata.normalize("NFD", phrase) if not unicodedata.combining(c))
        transliterated = phrase.replace("ä", "ae").replace("ö", "oe").replace("ü", "ue")
        for spelling in (phrase, phrase.upper(), unaccented, transliterated):
            words = tuple(map(fold_word, self._token_pattern.findall(normalize_characters(spelling))))
            self._phrases.setdefault(words, {}).update(symbols)

    def _add_calendar_names(self, locale: "babel.Locale") -> None:
        for symbol, names in (("month", locale.months), ("weekday", locale.days)):
            for width in ("abbreviated", "wide"):
                for value, name in [*names["format"][width].items(), *names["stand-alone"][width].items()]:
                    # Two-letter abbreviations are common words too (German "so"), so they need a date beside them.
                    is_short = symbol == "weekday" and width == "abbreviated" and len(name.rstrip(".")) <= 2
                    if not any(map(str.isdigit, name)):
                        self._add_phrase(name.rstrip("."), "short_weekday" if is_short else symbol, value)

    def _compute_number_symbols(self, words: str) -> Symbols:
        """Returns the symbols of `words` if text2num reads them as one cardinal or ordinal number, or else {}."""
        if self.language not in _TABLES or (self.language == "en" and words.endswith("s")):  # "thousands"
            return {}
        if self.language == "de":
            words = words.replace("fuenf", "fünf").replace("zwoelf", "zwölf")
            if words == "anderthalb" or words.endswith("einhalb"):
                whole = (
                    1 if words in ("anderthalb", "eineinhalb") else self._get_number_symbols(words[:-7]).get("count")
                )
                return {"number": f"{whole}.5", "count": whole + 0.5} if isinstance(whole, int) else {}
        match = re.fullmatch(r"(0|[1-9][0-9]*)([^\s0-9]*)", self._replace_number_words(words, self.language, 0))
        if not match:
            return {}
        value = int(match[1])
        return {"ordinal": value, "day": value} if match[2] else _get_integer_symbols(value)

    def _compute_numeral_symbols(self, numeral: str) -> Symbols:
        if numeral.isdigit() and len(numeral) <= 9:
            return _get_integer_symbols(int(numeral), numeral)
        symbols: Symbols = {}
        if number := self._number_pattern.fullmatch(numeral):
            whole = re.sub("[^0-9]", "", number[2] or number[4])
            symbols["number"] = format_decimal(bool(number[1]), whole, number[3] or number[5] or "")
            if len(numeral) <= 9 and not number[1]:
                symbols["count"] = float(symbols["number"])
        elif re.fullmatch(r"-?[0-9]+(?:,[0-9]+)+", numeral):
            symbols["number"] = None
        if (fraction := re.fullmatch("([1-7])/([2348])", numeral)) and fraction[1] < fraction[2]:
            symbols["fraction"] = None if fraction[2] == "3" else str(int(fraction[1]) / int(fraction[2]))[2:]
        if clock := re.fullmatch(r"([0-9]{1,2})([:.,h])([0-9]{2})(?::[0-5][0-9])?", numeral):
            hour, minute = int(clock[1]), int(clock[3])
            if clock[2] == ":" or (hour <= 24 and minute < 60):
                symbols["clock"] = (hour, minute, numeral[0] == "0")
        if date := re.fullmatch(r"([0-9]{1,4})([-/.])([0-9]{1,2})(?:\2([0-9]{1,4}))?", numeral):
            low, high = sorted((int(date[1]), int(date[3])))
            if date[4] or (1 <= low <= 12 and high <= 31 and (date[2] == "/" or self.decimal_separator == ",")):
                symbols["numeric_date"] = (date[1], date[3], date[4])
                if date[2] == "." and not date[4]:
                    symbols["dotted"] = None
        return symbols

    def _compute_word_symbols(self, word: str) -> Symbols:
        symbols = self._phrases.get((word,), {})
        if len(word) > _MAX_WORD_LENGTH or not word.isalpha() or "article" in symbols or "zero" in symbols:
            return symbols
        if number_symbols := self._get_number_symbols(word):
            return symbols | number_symbols | {"number_word": None}
        if not symbols and len(word) >= 5 and word not in _MISSPELLING_EXCEPTIONS:
            match = process.extractOne(word, self._spelling_targets, scorer=OSA.distance, score_cutoff=1)
            if match and match[0][0] == word[0]:
                return self._phrases[(match[0],)]
        return symbols

    def _label_word(self, typed: str) -> tuple[str, Symbols, bool]:
        """Returns the folded word, its symbols, and whether its neighbours can change them."""
        word = fold_word(typed)
        if "0" <= typed[-1] <= "9":
            return word, self._compute_numeral_symbols(word), True
        if "⁄" in word and (fraction := self._compute_numeral_symbols(word.replace("⁄", "/"))):  # "½"
            return word, {"fraction": fraction.get("fraction")}, False
        symbols = self._compute_word_symbols(word)
        return word, symbols, word in self._phrase_starts or "number_word" in symbols or "article" in symbols

    def _merge_phrase(self, tokens: list[Token], index: int) -> tuple[int, Symbols]:
        """Returns the index of the last token of the longest phrase or number at `index`, and its symbols."""
        last_index, symbols = index, tokens[index].symbols
        words: tuple[str, ...] = (tokens[index].word,)
        while words in self._phrase_prefixes and index + len(words) < len(tokens):
            words += (tokens[index + len(words)].word,)
            if words in self._phrases:
                last_index, symbols = index + len(words) - 1, self._phrases[words]
        if last_index > index or not ("number_word" in symbols or "article" in symbols):
            return last_index, symbols
        number_words = [tokens[index].word]
        for next_index in range(index + 1, min(index + _MAX_NUMBER_WORD_COUNT, len(tokens))):
            _, _, word, next_symbols = tokens[next_index]
            if last_index == next_index - 1 and "count" in symbols and ("and" in next_symbols or word == "-"):
                number_words += [word] if word != "-" else []
                continue
            if "number_word" not in next_symbols and "article" not in next_symbols:
                break
            is_scaled_article = "article" in symbols and next_symbols.get("count", 0) >= 100  # "a hundred"
            number_words = [word] if is_scaled_article else [*number_words, word]
            if not (merged_symbols := self._get_number_symbols(" ".join(number_words))):
                break
            last_index, symbols = next_index, merged_symbols
        return last_index, symbols

    def tokenize(self, text: str) -> list[Token]:
        """Splits `text`, a result of `normalize_characters`. A phrase or a number in words is one token."""
        tokens: list[Token] = []
        pending_indices, end = [], 0
        for typed in self._token_pattern.findall(text):  # faster than creating match objects
            start = text.index(typed, end)
            end = start + len(typed)
            label_word = self._get_word_labels if end - start <= _MAX_WORD_LENGTH else self._label_word
            word, symbols, needs_context = label_word(typed)
            if needs_context:
                pending_indices.append(len(tokens))
            tokens.append(tuple.__new__(Token, (start, end, word, symbols)))  # twice as fast as Token(...)
        merged: list[Token] = []
        last_index = -1
        for index in pending_indices:
            if index > last_index:
                merged += tokens[last_index + 1 : index]
                start, _, word, symbols = token = tokens[index]
                last_index, symbols = self._merge_phrase(tokens, index)
                if last_index == index and "0" <= word[-1] <= "9":
                    last_index, symbols = _resolve_affixes(tokens, index, merged)
                merged.append(
                    token if symbols is token.symbols else Token(start, tokens[last_index].end, word, symbols)
                )
        return merged + tokens[last_index + 1 :]


def _is_cased_word(token: Token) -> bool:
    """Scripts without case, such as Chinese, join numerals to ordinary words, so those make no identifier."""
    return token.word[:1].islower() or token.word == "_"


def _resolve_affixes(tokens: list[Token], index: int, previous_tokens: list[Token]) -> tuple[int, Symbols]:
    """Returns the last index and the symbols of the numeral at `index`, given the words that touch it.

    "16th" is an ordinal, "7pm" has no number, and an identifier such as "A-45" or "12B" has no symbols.
    """
    start, end, _, symbols = tokens[index]
    is_number = True
    prefixes = previous_tokens[-2:]
    if prefixes and prefixes[-1].word == "-" and prefixes[-1].end == start:
        start = prefixes.pop().start
    if prefixes and (prefix := prefixes[-1]).end == start:
        if prefix.word[-1:].isdigit() and not prefix.symbols:
            return index, {}
        if _is_cased_word(prefix):
            is_dimension = prefix.word == "x" and index >= 2 and tokens[index - 2].end == prefix.start  # "4x4"
            if is_dimension or _GLUED_PREFIXES.isdisjoint(prefix.symbols):
                return index, {}
            is_number = "for" in prefix.symbols or "times" in prefix.symbols
    if index + 1 < len(tokens) and (suffix := tokens[index + 1]).start == end:
        if "ordinal_suffix" in suffix.symbols and "day" in symbols:
            return index + 1, {"ordinal": symbols["day"], "day": symbols["day"], "digits": None}
        if _is_cased_word(suffix):
            following = "".join(token.word for token in tokens[index + 2 : index + 3] if token.start == suffix.end)
            is_clock = suffix.word + following in ("a.", "p.", "o'")
            if not is_clock and len(suffix.word) < 4 and _GLUED_SUFFIXES.isdisjoint(suffix.symbols):
                return index, {}
            if suffix.word == "x" and following.isdigit():  # "4x4"
                return index, {}
            is_number &= not is_clock and {"meridiem", "month", "glued"}.isdisjoint(suffix.symbols)
    return index, symbols if is_number else {symbol: value for symbol, value in symbols.items() if symbol != "number"}


_NUMBER_WORDS = {
    "en": "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety",
    "it": "zero uno due tre quattro cinque sei sette otto nove dieci undici dodici tredici quattordici quindici sedici "
    "diciassette diciotto diciannove venti trenta quaranta cinquanta sessanta settanta ottanta novanta",
    "de": "null eins zwei drei vier fünf sechs sieben acht neun zehn elf zwölf dreizehn vierzehn fünfzehn sechzehn "
    "siebzehn achtzehn neunzehn zwanzig dreißig vierzig fünfzig sechzig siebzig achtzig neunzig",
}


def spell_integer(value: int, language: str) -> str:
    """Returns `value` in words if it is from 0 to 99 and `language` is en, it or de, and otherwise in digits."""
    if language not in _NUMBER_WORDS or not 0 <= value < 100:
        return str(value)
    words = _NUMBER_WORDS[language].split()
    if value < 20 or value % 10 == 0:
        return words[value if value < 20 else 18 + value // 10]
    tens, ones = words[18 + value // 10], words[value % 10]
    if language == "it":
        return (tens[:-1] if ones[0] in "uo" else tens) + ones.replace("tre", "tré")
    return f"{tens}-{ones}" if language == "en" else f"{ones.replace('eins', 'ein')}und{tens}"
