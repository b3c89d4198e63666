"""datatrove's Gopher rules, fitted to long documents, to any language and to conversations."""

import functools
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from datatrove.data import Document
from datatrove.pipeline.filters.gopher_quality_filter import GopherQualityFilter
from datatrove.pipeline.filters.gopher_repetition_filter import GopherRepetitionFilter

from weightline.ml.data.chat.example import Example
from weightline.ml.data.cleaning.language import is_in_another_language, without_code_blocks
from weightline.ml.data.cleaning.step import Content, Filter
from weightline.ml.data.cleaning.words import OF_UNSPACED, WORDS

_FEWEST_WORDS = 50
_TOO_SHORT = f"has fewer than {_FEWEST_WORDS} words"
_REPEATS, _SYMBOLS = "repeats itself", "is mostly numbers or symbols"
_REASONS = {
    "gopher_below_avg_threshold": "has too short or too long words",
    "gopher_above_avg_threshold": "has too short or too long words",
    "gopher_too_many_hashes": _SYMBOLS,
    "gopher_below_alpha_threshold": _SYMBOLS,
    "gopher_too_many_ellipsis": "is full of ellipses",
    "gopher_too_many_end_ellipsis": "is full of ellipses",
    "gopher_too_many_bullets": "is only a list",
    "gopher_enough_stop_words": "has no sentences",
}
_WINDOW, _WINDOWS = 4000, 5
_COMMON_WORDS = (
    "the be to of and that have with a an in is it for on as are was by at or this from not i you "
    "he she we they his her"
)
_RULES_AND_PADDING = re.compile(r"([-=_*#|+:. ])[-=_*#|+:. ]{3,}")
_SHORTEST_LOOP, _LOOP_SHARE = 200, 0.06


@dataclass
class Quality(Filter):
    needs_length: bool
    """False where `min_characters` says how short a document may be."""

    def reason_to_drop(self, content: Content) -> str | None:
        if content.example is None:
            fault = _document_fault(content.text, self.needs_length)
        else:  # A good answer may be one word, a sum, a list or a program.
            fault = _REPEATS if any(map(_is_loop, _wanted_texts(content.example))) else None
        return fault and f"quality: {fault}"


@functools.cache
def _rules(has_short_words: bool, is_short: bool) -> list[Any]:
    """Shares of repeated words say nothing of a few sentences."""
    shape = GopherQualityFilter(
        min_doc_words=None,
        max_doc_words=None,
        min_avg_word_length=None if has_short_words or is_short else 3,
        max_avg_word_length=None if has_short_words else 14,  # Finnish and Tamil pass 10.
        max_non_alpha_words_ratio=0.6,  # Arithmetic in prose is below Gopher's 0.8.
        min_stop_words=None if is_short else 2,
        stop_words=_COMMON_WORDS.split(),
        language=WORDS,
    )
    return [shape] if is_short else [GopherRepetitionFilter(language=WORDS), shape]


def _document_fault(text: str, needs_length: bool) -> str | None:
    """The rules are for pages, so a long text fails if most of five pages from it do."""
    prose = without_code_blocks(text).strip()
    if len(prose) < len(text) / 2 and _is_loop(text):
        return _REPEATS
    if needs_length and len(WORDS.word_tokenize(text[:_WINDOW])) < _FEWEST_WORDS:
        return _TOO_SHORT
    pages = list(_pages(prose))
    faults = list(filter(None, map(_page_fault, pages)))
    return faults[0] if 2 * len(faults) > len(pages) else None


def _wanted_texts(example: Example) -> list[str]:
    """An answer that the model is to avoid may well be a bad one."""
    if example.replies and example.extra.get("label") is False:
        return []
    turns = example.replies[0] if example.replies else example.prompt
    if isinstance(turns, str):
        return [turns]
    role = "assistant" if example.replies else "user"
    return [each["content"] for each in turns if each["role"] == role and each.get("weight") != 0]


def _pages(text: str) -> Iterator[str]:
    count = min(len(text) // _WINDOW, _WINDOWS)
    if count < 3:
        yield text
        return
    for number in range(count):
        start = (len(text) - _WINDOW) * number // (count - 1)
        yield text[start : start + _WINDOW]


def _page_fault(page: str) -> str | None:
    if not (words := WORDS.word_tokenize(page)):
        return None
    is_short = len(words) < _FEWEST_WORDS
    if is_short and _is_loop(page):
        return _REPEATS
    for rule in _rules(bool(OF_UNSPACED.search(page)), is_short):
        if (verdict := rule.filter(Document(page, ""))) is not True:
            # Its list of common words is English. That rule is the last.
            if verdict[1] == "gopher_enough_stop_words" and is_in_another_language(page, ["en"]):
                return None
            return _REASONS.get(verdict[1], _REPEATS)
    return None


def _is_loop(text: str) -> bool:
    """Whether its end is one phrase over and over, as when a model or a crawler gets stuck."""
    end = _RULES_AND_PADDING.sub(r"\1", text[-_WINDOW:]).encode(errors="replace")
    return len(end) >= _SHORTEST_LOOP and len(zlib.compress(end)) < 30 + _LOOP_SHARE * len(end)
