"""Reads an answer while it is written, to the same end as an evaluation reads the whole."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from weightline.ml.data.chat.vocabulary import Vocabulary
from weightline.ml.evaluate.replies import read_reply
from weightline.ml.evaluate.samples import text_after

_CONTEXT_TOKENS = 8  # Enough for a tokenizer to know whether a space comes first.
_BEFORE_CALLS = re.compile(
    r"(?:\A|</think>)(?=\s*[\[{])"
    r"|(?=<[|\uff5c]?tool.call|<function=|\[TOOL_CALLS\]|<\|python_tag|<\|START_ACTION"
    r"|<\|channel\|>commentary|(?:<\|start\|>)?(?:assistant)? ?to=functions\.)"
)
# A tag, a header of gpt-oss or a character that the next tokens may complete.
_UNFINISHED = re.compile(
    r"(?:<\|(?:start|channel)\|?>(?:(?!<\|message\|>).){0,60}|<[^<>\s]{0,30}|\[[A-Z_/]{0,20}"
    r"|\ufffd+)\Z"
)


class Asked(NamedTuple):
    """A conversation."""

    prompt: str
    tools: list[Any] | None


class Said(NamedTuple):
    content: str
    reasoning: str = ""
    calls: Sequence[dict[str, str]] = ()
    """Each has a `name`, and `arguments` as JSON."""


class Reading:
    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: list[int],
        asked: Asked | None,
        ends: Collection[int],
        stops: Sequence[str],
    ) -> None:
        """Without `asked`, the text is only continued. `ends` are tokens, and `stops` are text."""
        self._vocabulary, self._prompt = vocabulary, prompt[-_CONTEXT_TOKENS:]
        self._asked, self._ends, self._stops = asked, ends, stops
        self._tokens: list[int] = []
        self._content = self._reasoning = ""

    def add(self, tokens: list[int], is_last: bool = False) -> Said:
        """What is new, and certain. Calls come with the last tokens."""
        self._tokens += [token for token in tokens if token not in self._ends]
        written = text_after(self._vocabulary.decode, self._prompt, self._tokens)
        said = self._read(self._certain(written, is_last), is_last)
        content = said.content[len(self._content) :]
        reasoning = said.reasoning[len(self._reasoning) :]
        self._content += content
        self._reasoning += reasoning
        return Said(content, reasoning, said.calls)

    def _certain(self, text: str, is_last: bool) -> str:
        """transformers stops after a stop string, and OpenAI's API before it."""
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            return text[: min(found)]
        if is_last:
            return text
        begun = (n for stop in self._stops for n in range(len(stop)) if text.endswith(stop[:n]))
        return _UNFINISHED.sub("", text[: len(text) - max(begun, default=0)])

    def _read(self, text: str, is_last: bool) -> Said:
        special = sorted(token for token in self._vocabulary.special if token in text)
        if self._asked is None:
            for token in special:
                text = text.replace(token, "")
            return Said(text)
        prompt, tools = self._asked
        whole = read_reply(text, prompt, tools, special)
        if not tools:
            return Said(whole.text, whole.reasoning)
        opening = _BEFORE_CALLS.search(text)
        before = read_reply(text[: opening.end()], prompt, tools, special) if opening else whole
        if not is_last:
            return Said(before.text, whole.reasoning)
        if whole.has_broken_call or not whole.calls:  # Then it is the model's answer, as text.
            return Said(whole.text, whole.reasoning)
        calls = [
            {"name": each["name"], "arguments": json.dumps(each["arguments"], default=str)}
            for each in whole.calls
        ]
        return Said(before.text, whole.reasoning, calls)
