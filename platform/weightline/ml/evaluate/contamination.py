"""Finds the training rows for which `unseen` would leave something out of an evaluation task."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from weightline.ml.data.chat.example import Example
from weightline.ml.data.chat.row_format import RowFormat
from weightline.ml.data.cleaning.redaction import redacted_text
from weightline.ml.data.cleaning.step import Content, Filter
from weightline.ml.data.repeats import SHORTEST_WITHIN, Passages, Text, WholeTexts
from weightline.ml.evaluate.items import read_items, read_texts
from weightline.ml.evaluate.questions import read_questions
from weightline.ml.evaluate.tasks import TaskFiles, TaskParams


@dataclass
class Decontaminate(Filter):
    tasks: Mapping[str, tuple[TaskParams, TaskFiles]]
    question_formats: Sequence[RowFormat]
    redacts: bool
    """Then rows arrive redacted, and the tasks are looked for in that form too."""

    def reason_to_drop(self, content: Content) -> str | None:
        text = Text.of(_turns(content.example) if content.example else [content.text])
        whole, task_of = self._items
        if task_of:
            whole.found.clear()
            whole.read(text)
            if whole.found:
                return f"decontaminate: {min(task_of[each] for each in whole.found)}"
        if self._passages:
            text = text.at_every_shift()
        names = (name for name, passages in self._passages if passages.read(text))
        return next((f"decontaminate: {name}" for name in names), None)

    @functools.cached_property
    def _items(self) -> tuple[WholeTexts, dict[bytes, str]]:
        task_of: dict[bytes, str] = {}
        for name in sorted(self.tasks):
            for turns, answer in self._solved(name):
                for *asked, answered in self._forms([*turns, answer]):
                    spelt = [Text.of([each]).joined for each in asked]
                    for each in filter(None, _telling(spelt, Text.of([answered]).joined)):
                        task_of.setdefault(each, name)
        return WholeTexts(task_of), task_of

    @functools.cached_property
    def _passages(self) -> list[tuple[str, Passages]]:
        return [
            (name, Passages(Text.of(documents)))
            for name, (task, files) in sorted(self.tasks.items())
            if task.type == "bits_per_byte"
            for documents in self._forms(list(map("".join, read_texts(task, files))))
        ]

    def _solved(self, name: str) -> Iterator[tuple[list[str], str]]:
        """What each item asks, and its right answer."""
        task, files = self.tasks[name]
        if task.has_items:
            for item in read_items(task, files):
                question, answer = item.options[item.gold]
                yield [question], answer
        elif task.type == "answer":
            for each in read_questions(name, task, files, self.question_formats):
                yield each.user_turns, each.expected.text if each.expected else ""

    def _forms(self, texts: list[str]) -> list[list[str]]:
        other = [redacted_text(each, Counter()) for each in texts] if self.redacts else texts
        return [texts] if other == texts else [texts, other]


def _telling(turns: list[bytes], answer: bytes) -> list[bytes]:
    """The texts without which the item does not count as seen.

    That takes every turn, and the answer too if it is long. A short question may be any row's.
    """
    longest = max(turns, key=len, default=b"")
    by_answer = len(longest) < SHORTEST_WITHIN <= len(answer)
    return [b"".join(turns) + answer, answer if by_answer else longest]


def _turns(example: Example) -> Iterable[str]:
    """The prompt before each of its answers, as they are trained."""
    for reply in example.replies or [""]:
        for turns in (example.prompt, reply):
            yield from [turns] if isinstance(turns, str) else (each["content"] for each in turns)
