"""The scorers that compare an answer with the expected one. Each gives from 0 to 1.

Their docstrings are the table of scorers in the reference.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from weightline.ml.evaluate.replies import Reply

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0981-\u0dff"
_WORD = re.compile(
    rf"[{_UNSPACED}]|(?:(?<![\w)])-)?\d+(?:[.,]\d+)*(?![A-Za-z\d])"
    rf"|(?:(?![{_UNSPACED}])[^\W_]|[{_MARKS}]|(?<=\w)'(?=t\b))+(?:[+#]+(?!\w))?"
)
_PLAIN_FORMS = str.maketrans("\u2018\u2019\u201c\u201d\u2212", "''\"\"-")
_WRAPPED = re.compile(r"""(\*\*|[*`"'])(.+)\1""")
_FULL_STOPS = ".!\u3002"

_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)%])[-\u2013][$€£¥]?)?"
    r"(?P<digits>\d{1,60}(?:[.,]\d{1,60}){0,20}|(?<![\w.])\.\d{1,60})"
    r"(?:[eE](?P<power>[-+]?\d{1,3})(?!\d)|/(?P<below>[1-9]\d{0,60}))?"
)
_PLAIN_SIGNS = str.maketrans("\u2212\uff0d\uff0e", "--.")
_GROUPING = re.compile(r"(?<=\d)(?:[\u00a0\u202f\u2009'\u2019]|\\,|\\!)(?=\d{3}(?!\d))")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_FINAL_MARKS = (
    re.compile(r"\\boxed\{"),
    re.compile(r"####(?=[^\n]*\s*\Z)"),
    re.compile(r"\banswer(?: is\b|\**:)", re.IGNORECASE),
)
_ROUNDING = Fraction(1, 10**6)


def exact(answer: Reply, expected: Reply) -> float:
    """The texts are equal.

    A last `.` or `!` does not count, and nor do quotes or `**` around the whole.
    """
    return float(_bare(answer.text) == _bare(expected.text))


def contains(answer: Reply, expected: Reply) -> float:
    """The answer has the expected words, whole and in a row.

    So `no` is not in `know`, nor `5` in `-5`.
    """
    if not (wanted := _words(expected.text)):
        return float(_plain(expected.text) in _plain(answer.text))
    return float(f" {' '.join(wanted)} " in f" {' '.join(_words(answer.text))} ")


def f1(answer: Reply, expected: Reply) -> float:
    """The F1 of the words that both texts share.

    In Chinese, Japanese and Thai, each character is a word.
    """
    given, wanted = Counter(_words(answer.text)), Counter(_words(expected.text))
    if not wanted:
        return exact(answer, expected)
    return 2 * (given & wanted).total() / (given.total() + wanted.total())


def number(answer: Reply, expected: Reply) -> float:
    r"""The final numbers are equal: whole ones exactly, and others within a millionth.

    The final number is the one after `\boxed{`, `####`, `answer is` or `answer:`, or else the last.
    It may look like `1,000.0`, `1.000,5`, `-$5`, `1e3`, `1/2` or `\frac{1}{2}`. `1,000` is a
    thousand, `1.000` is one, and `1,5` is one and a half. Units and `%` are ignored.
    """
    if not (numbers := final_numbers(answer.text)):
        return 0.0
    given, wanted = numbers[-1], final_numbers(expected.text)[-1]
    allowed = 0 if wanted.denominator == 1 else _ROUNDING * min(abs(wanted), Fraction(1))
    return float(abs(given - wanted) <= allowed)


def tool_call(answer: Reply, expected: Reply) -> float:
    """The calls have the same names and arguments, in any order.

    `2` equals `2.0`, but not `"2"`. Where no call is expected, none may be made. It reads the calls
    of weightline's default template, Qwen, Llama 3, Mistral, DeepSeek, gpt-oss, Gemma 4, GLM, LFM
    and Olmo, among others.
    """
    if answer.has_broken_call or not (answer.text or answer.calls):
        return 0.0
    return float(Counter(map(_frozen, answer.calls)) == Counter(map(_frozen, expected.calls)))


SCORERS: dict[str, Callable[[Reply, Reply], float]] = {
    each.__name__: each for each in (exact, contains, f1, number, tool_call)
}


def final_numbers(text: str) -> list[Fraction]:
    """The one that the text marks as its answer, or else all that it has."""
    text = _GROUPING.sub("", text.replace("{,}", ",").replace("\\$", "$").translate(_PLAIN_SIGNS))
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    for mark in _FINAL_MARKS:
        *before, after = mark.split(text)
        line = after.lstrip(":* \n").partition("\n")[0]
        # In `the answer is 3 + 4 = 7`, it is the result.
        result = re.split(r"[.,;] ", line)[0].rpartition("=")[2]
        if before and (marked := _numbers_in(result)):
            return marked[:1]
    return _numbers_in(text)


def _numbers_in(text: str) -> list[Fraction]:
    numbers = []
    for found in _NUMBER.finditer(text):
        scale = Fraction(10) ** int(found["power"] or 0) / int(found["below"] or 1)
        first, *others = (Fraction(each) * scale for each in _with_points(found["digits"]))
        numbers += [-first if found["minus"] else first, *others]
    return numbers


def _with_points(digits: str) -> list[str]:
    """1,000 is a thousand and 1,5 one and a half, but 1,2,3 is three numbers."""
    if re.fullmatch(r"\d*\.?\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d+)?", digits):
        return [digits.replace(",", "")]
    if re.fullmatch(r"\d+,\d+|[1-9]\d{0,2}(\.\d{3})+(,\d+)?", digits):
        return [digits.replace(".", "").replace(",", ".")]
    return re.findall(r"\d+(?:\.\d+)?", digits)


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().translate(_PLAIN_FORMS).split())


def _bare(text: str) -> str:
    """Without the full stop, and the quotation marks or emphasis around all of it."""
    bare = _plain(text).rstrip(_FULL_STOPS)
    if wrapped := _WRAPPED.fullmatch(bare):
        bare = wrapped[2].rstrip(_FULL_STOPS)
    return bare.strip() or _plain(text)


def _words(text: str) -> list[str]:
    return _WORD.findall(_plain(text))


def _frozen(value: Any) -> Any:
    """Equal for 2 and 2.0, and for keys in any order, but not for 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, _frozen(each)) for key, each in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value if type(value) in (int, float, str) else (type(value), repr(value))
