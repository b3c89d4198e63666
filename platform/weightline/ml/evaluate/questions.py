"""Reads the questions of an `answer` task, from rows in any shape that training takes."""

import dataclasses
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from weightline.base.errors import InputError
from weightline.base.hashing import fingerprint
from weightline.ml.data.chat.columns import Cells, Header, Roles
from weightline.ml.data.chat.example import (
    Example,
    Message,
    Unusable,
    as_json_text,
    ends_with_an_answer,
    is_blank,
    said,
    unpadded,
)
from weightline.ml.data.chat.marks import Unwanted
from weightline.ml.data.chat.reading import Sources, examples_of
from weightline.ml.data.chat.row_format import RowFormat
from weightline.ml.data.chat.settings import Purpose
from weightline.ml.data.readers.formats import SPREADSHEET_ERROR, Row, name_of
from weightline.ml.data.readers.rows import read_rows
from weightline.ml.evaluate.replies import Reply, read_reply
from weightline.ml.evaluate.scorers import SCORERS, final_numbers
from weightline.ml.evaluate.tasks import TaskFiles, TaskParams

_LIMIT_SEED = 1337
_LEDGER_NEGATIVE = re.compile(r"\([$€£]?[\d.,]+\)|[\d.,]+-")
_DECIMAL_COMMA = re.compile(r"-?([\d.]+,(\d{1,2}|\d{4,})|0,\d+)")
_THOUSANDS_OR_DECIMALS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")

_RowsAndColumns = Iterable[tuple[Iterator[Row], Mapping[str, str]]]
"""Of each file."""


class Question(NamedTuple):
    id: str
    """From its content, so it is the same for every model and wherever the row stands."""
    place: str
    example: Example
    """All that comes before the answer. `extra` has the row's columns."""
    expected: Reply | None

    @property
    def messages(self) -> list[Message]:
        prompt = self.example.prompt
        return [said("user", prompt)] if isinstance(prompt, str) else prompt

    @property
    def expects_a_call(self) -> bool:
        return bool(self.expected and self.expected.calls)

    @property
    def user_turns(self) -> list[str]:
        return [each["content"] for each in self.messages if each["role"] == "user"]

    @property
    def shown(self) -> str:
        """Without the system prompt. Of several turns, each has its role."""
        turns = [each for each in self.messages if each["role"] != "system"]
        if len(turns) == 1:
            return str(turns[0]["content"])
        return "\n".join(f"{each['role']}: {_reply_of(each, None).shown}" for each in turns)


def read_questions(
    name: str, task: TaskParams, files: TaskFiles, formats: Sequence[RowFormat]
) -> list[Question]:
    """In the files' order. The first of the `formats` that knows a file's columns reads it."""

    def refuse(place: str, reason: Unusable) -> NoReturn:
        raise InputError(f"{place}: {reason}. Correct or remove the row.") from None

    columns = task.columns or {}
    rows = ((read_rows(path, file, None, columns), columns) for path, file in files)
    return _sample(name, task, _questions(name, task, rows, formats, refuse), name_of(files[0][1]))


def held_out_questions(
    name: str,
    task: TaskParams,
    sources: Sources,
    formats: Sequence[RowFormat],
    warn: Callable[[str], None],
) -> list[Question]:
    """A row that is good for training need not suit the scorer, so such a row is passed over."""
    unfit: list[str] = []

    def pass_over(place: str, reason: Unusable) -> None:
        unfit.append(f"{place}: {reason}")

    rows = ((some, task.columns or columns) for some, columns in sources.held_out_rows())
    questions = _questions(name, task, rows, formats, pass_over)
    if unfit:
        warn(f"Held-out rows that {name} can't ask: {len(unfit):,}. The first is {unfit[0]}.")
    return _sample(name, task, questions, f"The data that is held out for {name}")


def _questions(
    name: str,
    task: TaskParams,
    files: _RowsAndColumns,
    formats: Sequence[RowFormat],
    on_unusable: Callable[[str, Unusable], None],
) -> list[Question]:
    questions, copies = [], Counter[str]()
    for place, example in _examples(name, task, files, formats):
        try:
            if isinstance(example, Unusable):
                raise example
            asked, expected = _cut(example, task.score == "tool_call")
            _require_fit(expected, task)
        except Unwanted:  # Its answer is marked as a bad one.
            continue
        except Unusable as reason:
            on_unusable(place, reason)
            continue
        question = Question("", place, asked, expected)
        content = as_json_text([question.messages, asked.tools, expected and expected.shown])
        copies[content] += 1
        questions.append(question._replace(id=fingerprint([content, copies[content]])[:16]))
    return questions


def _sample(name: str, task: TaskParams, questions: list[Question], origin: str) -> list[Question]:
    """Those within the task's limit, if all of them together make a task."""
    if not questions:
        raise InputError(f"{origin}: has no question with an answer. Add some.")
    if task.score == "tool_call" and not any(each.expects_a_call for each in questions):
        raise InputError(
            f"{origin}: no answer calls a tool. "
            f"Add some that do, or change evaluate.tasks.{name}.score."
        )
    if task.score == "number":
        _require_clear_numbers(questions)
    count = min(task.limit or len(questions), len(questions))
    kept = random.Random(_LIMIT_SEED).sample(range(len(questions)), count)
    return [questions[number] for number in sorted(kept)]


def _examples(
    name: str, task: TaskParams, files: _RowsAndColumns, formats: Sequence[RowFormat]
) -> Iterator[tuple[str, Example | Unusable]]:
    purpose = Purpose(objective="an answer task")
    try:
        for rows, columns in files:
            shape = _AnyShape(formats, needs_answers=task.score in SCORERS)
            yield from examples_of(rows, shape, purpose, columns)
    except InputError as error:
        key = f"evaluate.tasks.{name}.columns"
        raise InputError(str(error).replace("data.columns", key)) from None


class _AnyShape(RowFormat):
    """Reads one file. Its rows are never stored."""

    needs = "messages; question and answer; prompt and completion; or chosen and rejected"
    columns_example = "{question: NAME, answer: NAME}"

    def __init__(self, formats: Sequence[RowFormat], needs_answers: bool) -> None:
        self._formats, self._needs_answers = formats, needs_answers
        self._format: RowFormat | None = None

    def recognize(self, header: Header, purpose: Purpose) -> Roles | None:
        for each in self._formats:
            if (roles := each.recognize(header, purpose)) and roles.kind != "text":
                self._format = each
                return roles
        prompts = header.prompts()
        return header.roles(prompts) if prompts and not self._needs_answers else None

    def read(self, cells: Cells) -> Example:
        if self._format and (self._needs_answers or self._has_answer(cells)):
            example = self._format.read(cells)
        else:
            example = cells.example(cells.prompt())
        return dataclasses.replace(example, extra=unpadded(cells.values))

    def _has_answer(self, cells: Cells) -> bool:
        if cells.roles.own or not is_blank(cells.values.get(cells.roles.answering or "")):
            return True
        return cells.roles.kind == "messages" and ends_with_an_answer(cells.prompt())

    def tokenize(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("questions are encoded for the model that answers them")


def _cut(example: Example, wants_calls: bool) -> tuple[Example, Reply | None]:
    """Before the last answer, or before the last one that calls a tool."""
    asked = dataclasses.replace(example, replies=())
    if not example.replies:
        return asked, None
    reply = example.replies[0]
    if isinstance(reply, str):
        return asked, read_reply(reply)
    answers = {
        number: _reply_of(each, example.tools)
        for number, each in enumerate(reply)
        if each["role"] == "assistant" and each.get("weight") != 0
    }
    if not answers:
        raise Unwanted("every answer is marked as not to be learnt")
    last = max([n for n in answers if wants_calls and answers[n].calls] or answers)
    assert isinstance(example.prompt, list)
    prompt = [*example.prompt, *reply[:last]]
    if all(each["role"] != "user" for each in prompt):
        raise Unusable("no turn of the user comes before the answer")
    return dataclasses.replace(asked, prompt=prompt), answers[last]


def _reply_of(message: Message, tools: list[Any] | None) -> Reply:
    reply = read_reply(message["content"], tools=tools)
    calls = tuple(each["function"] for each in message.get("tool_calls", []))
    return reply._replace(calls=calls or reply.calls)


def _require_clear_numbers(questions: Sequence[Question]) -> None:
    """Among decimal commas, 12.000 and 1,250 would not mean what they do in English."""
    written = {each.expected.text: each.place for each in questions if each.expected}
    comma = next(filter(_DECIMAL_COMMA.fullmatch, written), None)
    if comma and (unclear := next(filter(_THOUSANDS_OR_DECIMALS.fullmatch, written), None)):
        raise InputError(
            f"{written[unclear]}: {unclear} is ambiguous, since {written[comma]} has the decimal "
            f"comma of {comma}. Write the answers with decimal points, and no grouping."
        )


def _require_fit(expected: Reply | None, task: TaskParams) -> None:
    if expected is None or task.score not in SCORERS:
        return
    if task.score == "tool_call":
        if expected.has_broken_call:
            raise Unusable("the answer has a tool call that can't be read")
    elif not expected.text:
        only = "tool calls, which need score: tool_call" if expected.calls else "reasoning"
        raise Unusable(f"the answer has only {only}")
    elif SPREADSHEET_ERROR.fullmatch(expected.text):
        raise Unusable(f"the answer is a spreadsheet's error, {expected.text}")
    elif task.score == "number" and _LEDGER_NEGATIVE.fullmatch(expected.text):
        raise Unusable(f"the answer {expected.text!r} may be negative, but has no leading minus")
    elif task.score == "number" and (count := len(set(final_numbers(expected.text)))) != 1:
        fault = "several numbers, and no last line such as `#### 42`" if count else "no number"
        raise Unusable(f"the answer {expected.text[:60]!r} has {fault}")
