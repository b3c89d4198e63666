"""A number as Excel shows it under a format code, such as `#,##0.00` or `d mmm yyyy`.

An `.xlsx` file holds only the number and the code, and openpyxl does not apply codes.
"""

import datetime
import functools
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

_TOKEN = re.compile(
    r'(?is)"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+(?:\.0+)?|.'
)
_DATE_PART = re.compile(r"(?i)[ymdhs]+(\.0+)?|\[(h+|m+|s+)\]|am/pm|a/p")
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=) *(-?\d+\.?\d*)\]")
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
_DIGITS = ("0", "#", "?")
_EXACT = Context(prec=1000, rounding=ROUND_HALF_UP)
# Not the calendar module's, which follow the machine's language.
_MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July", "August", "September"),
    *("October", "November", "December"),
)
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")

Tokens = tuple[str, ...]


def shown(number: float, code: str, epoch: datetime.datetime) -> str:
    """A date is a number of days from the workbook's `epoch`."""
    value = Decimal(number if isinstance(number, int) else f"{number:.15g}")
    tokens, needs_sign = _section(value, _sections(code))
    if any(map(_DATE_PART.fullmatch, tokens)):
        if {"g", "e", "b", "a"} & {token.lower() for token in tokens}:  # Another calendar's parts.
            tokens = _sections("yyyy-mm-dd")[0]
        try:
            return _date(number, tokens, epoch).strip()
        except OverflowError:  # Excel shows only #####.
            return _general(value)
    text = _number(abs(value), tokens).strip()
    return f"-{text}" if needs_sign and re.search("[1-9]", text) else text


@functools.lru_cache(maxsize=1024)
def _sections(code: str) -> list[Tokens]:
    sections: list[Tokens] = [()]
    for token in _TOKEN.findall(code or "General"):
        if token == ";":
            sections.append(())
        else:
            sections[-1] += (token,)
    return [each for each in sections[:3] if "@" not in each] or [("General",)]


def _section(value: Decimal, sections: list[Tokens]) -> tuple[Tokens, bool]:
    """The part of the code that applies, and whether a minus goes before it."""
    conditions = [next(filter(None, map(_CONDITION.fullmatch, each)), None) for each in sections]
    if any(conditions):
        for tokens, condition in zip(sections, conditions, strict=True):
            if not condition or _COMPARISONS[condition[1]](value, Decimal(condition[2])):
                only_negative = condition and condition[1] == "<" and Decimal(condition[2]) <= 0
                return tokens, value < 0 and not only_negative and "-" not in map(_literal, tokens)
        return ("General",), value < 0
    if value < 0 and sections[1:]:
        return sections[1], False
    return sections[2 if value == 0 and sections[2:] else 0], value < 0


def _literal(token: str) -> str:
    if token.startswith("[$"):  # A currency and its language, as in [$€-407].
        return token[2:-1].partition("-")[0]
    if token[0] in "[_*":  # Colours, conditions and padding.
        return ""
    return token.strip('"') if token[0] == '"' else token.removeprefix("\\")


def _general(value: Decimal) -> str:
    """All digits: how many Excel shows depends on the column's width."""
    return f"{value:f}" if not value or -10 < value.adjusted() < 21 else f"{float(value):.15G}"


def _number(value: Decimal, tokens: Tokens) -> str:
    lower = [token.lower() for token in tokens]
    if "general" in lower or not any(token in _DIGITS for token in tokens):
        return "".join(_general(value) if t.lower() == "general" else _literal(t) for t in tokens)
    value = value.scaleb(2 * tokens.count("%"))
    if at := next((n for n, token in enumerate(lower) if token in ("e+", "e-")), None):
        return _scientific(value, tokens[:at], tokens[at], tokens[at + 1 :])
    if "/" in tokens and tokens[(slash := tokens.index("/")) - 1] in _DIGITS:
        return _fraction(value, tokens[:slash], tokens[slash + 1 :])
    return _decimal(value, tokens)


def _decimal(value: Decimal, tokens: Tokens) -> str:
    places = [n for n, token in enumerate(tokens) if token in _DIGITS] or [0]
    point = tokens.index(".") if "." in tokens else places[-1] + 1
    commas = [n for n, token in enumerate(tokens) if token == "," and n > places[0]]
    between = [n for n in commas if any(n < place < point for place in places)]
    value = value.scaleb(-3 * (len(commas) - len(between)))  # A last comma means thousands.
    tokens = tuple('""' if n in commas else token for n, token in enumerate(tokens))
    decimals = sum(token in _DIGITS for token in tokens[point:])
    whole, _, part = f"{_rounded(value, decimals):f}".partition(".")
    digits = list(part.rstrip("0"))
    after = (
        (digits.pop(0) if digits else "0" * (token == "0")) if token in _DIGITS else _literal(token)
        for token in tokens[point:]
    )
    return _whole(whole, tokens[:point], bool(between)) + "".join(after)


def _rounded(value: Decimal, decimals: int) -> Decimal:
    return value.quantize(Decimal(1).scaleb(-decimals), context=_EXACT)


def _whole(digits: str, tokens: Tokens, is_grouped: bool = False) -> str:
    """Digits fill their places from the right, and the first place takes all that are left."""
    places = [n for n, token in enumerate(tokens) if token in _DIGITS]
    digits = digits.lstrip("0").zfill(tokens.count("0"))
    if is_grouped:
        digits = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", digits)
    pieces = list(map(_literal, tokens))
    for place in reversed(places[1:]):
        digits, pieces[place] = digits[:-1], digits[-1:]
    if not places:
        return "".join(pieces) + digits
    pieces[places[0]] = digits
    return "".join(pieces)


def _scientific(value: Decimal, before: Tokens, mark: str, after: Tokens) -> str:
    point = before.index(".") if "." in before else len(before)
    step = max(sum(token in _DIGITS for token in before[:point]), 1)
    decimals = sum(token in _DIGITS for token in before[point:])
    exponent = value.adjusted() // step * step if value else 0
    if _rounded(value.scaleb(-exponent), decimals) >= 10**step:
        exponent += step
    sign = "-" if exponent < 0 else "+" * (mark[1] == "+")
    power = _whole(str(abs(exponent)), after)
    return f"{_decimal(value.scaleb(-exponent), before)}{mark[0]}{sign}{power}"


def _fraction(value: Decimal, before: Tokens, after: Tokens) -> str:
    while before and before[-1] in _DIGITS:
        before = before[:-1]
    whole = int(value) if any(token in _DIGITS for token in before) else 0
    width = next((n for n, t in enumerate(after) if not t.isdigit() and t not in _DIGITS), None)
    written, rest = "".join(after[:width]), Fraction(value - whole)
    if written.isdigit() and int(written):
        top, bottom = round(rest * int(written)), int(written)
    else:
        top, bottom = rest.limit_denominator(max(10 ** len(written) - 1, 1)).as_integer_ratio()
    if top == bottom and before:
        whole, top = whole + 1, 0
    start = _whole(str(whole), before)
    text = f"{start}{top}/{bottom}" if top else start.strip() or "0"
    return text + "".join(map(_literal, after[len(written) :]))


def _date(days: float, tokens: Tokens, epoch: datetime.datetime) -> str:
    parts = {n: token.lower() for n, token in enumerate(tokens) if _DATE_PART.fullmatch(token)}
    decimals = max(len(part.partition(".")[2]) for part in parts.values())
    is_elapsed = any(part[0] == "[" for part in parts.values())
    seconds = _rounded(Decimal(f"{(abs(days) if is_elapsed else days) * 86400:.6f}"), decimals)
    # Excel counts a 29 February 1900, which never was.
    leap_day = epoch.year < 1900 and 0 < days < 60
    moment = epoch + datetime.timedelta(days=leap_day, seconds=float(seconds))
    hour = (moment.hour % 12 or 12) if {"am/pm", "a/p"} & {*parts.values()} else moment.hour
    month, day = _MONTHS[moment.month - 1], _DAYS[moment.weekday()]
    names = {"mmm": month[:3], "mmmm": month, "mmmmm": month[0], "ddd": day[:3], "dddd": day}
    units = ["", *(part.lstrip("[")[0] for part in parts.values()), ""]
    pieces = list(map(_literal, tokens))
    for order, (n, part) in enumerate(parts.items(), start=1):
        letters, _, fraction = part.strip("[]").partition(".")
        unit = units[order]
        if part[0] == "[":
            pieces[n] = f"{int(seconds) // {'h': 3600, 'm': 60, 's': 1}[unit]:0{len(letters)}}"
        elif unit == "a":
            pieces[n] = tokens[n].upper().split("/")[moment.hour >= 12]
        elif unit == "y":
            pieces[n] = f"{moment.year:04}"[0 if len(letters) > 2 else 2 :]
        elif letters in names:
            pieces[n] = names[letters]
        else:
            is_minute = units[order - 1] == "h" or units[order + 1] == "s"
            m = moment.minute if is_minute else moment.month
            count = {"m": m, "d": moment.day, "h": hour, "s": moment.second}[unit]
            pieces[n] = f"{count:0{min(len(letters), 2)}}"
            if fraction:
                pieces[n] += f".{moment.microsecond:06}"[: len(fraction) + 1]
    return "-" * (is_elapsed and days < 0) + "".join(pieces)
