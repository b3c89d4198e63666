"""Splits text into words, also in scripts that have no spaces."""

import regex
from datatrove.utils.word_tokenizers import WordTokenizer

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
OF_UNSPACED = regex.compile(rf"[{_UNSPACED}\p{{Hangul}}]")
_WORD = regex.compile(rf"[{_UNSPACED}]{{1,2}}|[^\s{_UNSPACED}]+")
_PUNCTUATION = "\"'.,;:!?()[]*_“”‘’«»„，。、"  # noqa: RUF001
_WORD_OR_SIGN = regex.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


class _Words(WordTokenizer):
    """datatrove's own need spaCy, and for many languages a model from the network."""

    def word_tokenize(self, text: str) -> list[str]:
        words = text.split() if not OF_UNSPACED.search(text) else _WORD.findall(text)
        return [bare for word in words if (bare := word.strip(_PUNCTUATION).lower())] or words

    def sent_tokenize(self, text: str) -> list[str]:
        return [text]

    def span_tokenize(self, text: str) -> list[tuple[int, int]]:
        return [(0, len(text))]


WORDS = _Words()


def words_or_signs(text: str) -> list[str]:
    """Where a script has no spaces each sign stands alone, so that an edit moves no other."""
    is_spaced = text.isascii() or not OF_UNSPACED.search(text)
    return text.split() if is_spaced else _WORD_OR_SIGN.findall(text)
