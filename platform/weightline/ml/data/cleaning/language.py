"""Drops rows that are clearly in another language. py3langid's model comes with its package."""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from weightline.ml.data.chat.example import Example, said
from weightline.ml.data.cleaning.step import Content, Filter

_SAMPLE_CHARACTERS = 500
_FEWEST_BYTES = 24
_ODDS = 8
"""How much likelier than the wanted ones another language must be."""
_NO_LANGUAGE = "zxx"
# The model takes everyday text in the first of each for one of the others.
_VARIETIES = {
    "en": ("pcm",),
    "zh": ("wuu", "yue"),
    "ar": ("ary", "arz"),
    "no": ("nn",),
}
_FENCED = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_NOT_PROSE = re.compile(
    r"`[^`\n]*`|https?://\S+|<[^<>\n]{1,200}>|\\[A-Za-z]+|\[(?:EMAIL|PHONE|IP|KEY)]"
)
_CODE_LINE = re.compile(
    r"[;{}]\s*$|\w[(\[].*[)\]]:?,?\s*$|^\s*[\w.\[\]]+ [-+*]?= "
    r"|^\s*(?:import|from|return|#include) [\w<\"]"
)
_LATIN = re.compile(r"[\0-\u036f\u1e00-\u206f]+")
_NOT_LETTERS = re.compile(r"[\d\s_=+*/<>|#$%^&~\\()\[\]{}-]+")


@dataclass
class Language(Filter):
    wanted: Collection[str]

    def reason_to_drop(self, content: Content) -> str | None:
        text = _spoken(content.example) if content.example else content.text
        return "language" if is_in_another_language(text, self.wanted) else None


def _spoken(example: Example) -> str:
    """System prompts and tools' results are often English, whatever the conversation is in."""
    texts = []
    for turns in (example.prompt, *example.replies[:1]):
        messages = [said("user", turns)] if isinstance(turns, str) else turns
        texts += [each["content"] for each in messages if each["role"] in ("user", "assistant")]
    return "\n".join(map(without_code_blocks, texts))


@functools.cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def known_languages() -> list[str]:
    return [code for code in _identifier().labels if code != _NO_LANGUAGE]


def without_code_blocks(text: str) -> str:
    return _FENCED.sub("\n", text) if "```" in text else text


def is_in_another_language(text: str, wanted: Collection[str]) -> bool:
    """False also where nothing can be said: of a few words, of numbers, or of code."""
    prose = _prose_of(text)
    if len(prose.encode(errors="replace")) < _FEWEST_BYTES:
        return False
    accepted = {each for code in wanted for each in (code, *_VARIETIES.get(code, ()))}
    if (found := _identifier().classify(prose)[0]) in accepted or found == _NO_LANGUAGE:
        return False
    chances = dict(_identifier().rank(prose))
    if chances[found] < _ODDS * sum(chances[code] for code in accepted):
        return False
    # Terms in Latin letters outweigh the Chinese or Russian around them.
    rest = _LATIN.sub(" ", prose)
    is_mixed = 5 * len(rest.strip().encode(errors="replace")) > len(prose)
    return not (is_mixed and _identifier().classify(rest)[0] in accepted)


def _prose_of(text: str) -> str:
    """Of a long text, parts from within: a page begins and ends with menus."""
    text, size = without_code_blocks(text), _SAMPLE_CHARACTERS
    if len(text) > 3 * size:
        starts = (len(text) * sixths // 6 - size // 2 for sixths in (1, 3, 5))
        text = "\n".join(text[start : start + size] for start in starts)
    lines = (line for line in text.splitlines() if len(line) > 200 or not _CODE_LINE.search(line))
    return _NOT_LETTERS.sub(" ", _NOT_PROSE.sub(" ", "\n".join(lines))).strip()
