"""Reads a task's files: CORE's three kinds of item, or plain documents."""

import ast
import contextlib
import itertools
import json
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from weightline.base.errors import InputError
from weightline.job.build_context import BuildContext
from weightline.ml.data.readers.formats import TEXT_COLUMNS, Row, is_text, name_of
from weightline.ml.data.readers.rows import find_column, read_documents, read_rows
from weightline.ml.data.readers.text import read_text
from weightline.ml.evaluate.tasks import TaskFiles, TaskParams, attachment_role
from weightline.store.manifest import StoredFile

_ORDER_SEED, _SHOTS_SEED = 1337, 1234
_FIELDS = {
    "multiple_choice": "query, choices and gold",
    "schema": "context_options, continuation and gold",
    "language_modeling": "context and continuation, or text alone",
}


class Item(NamedTuple):
    options: list[tuple[str, str]]
    """Each candidate's context and answer."""
    gold: int = 0


def stored_task_files(name: str, work: BuildContext) -> Mapping[str, StoredFile]:
    """By their paths. A task that asks the held-out rows has none."""
    attached = work.inputs.get(attachment_role(name))
    return attached.files if attached else {}


def task_files(name: str, work: BuildContext) -> TaskFiles:
    attached = work.inputs[attachment_role(name)]
    folder = attached.folder()
    return [(folder / path, file) for path, file in attached.files.items()]


def read_items(task: TaskParams, files: TaskFiles) -> list[Item]:
    """In CORE's order, and no more than the task's limit."""
    items = [
        _Fields(row, task).item() for path, file in files for row in read_rows(path, file, None)
    ]
    if not items:
        raise InputError(f"{_names(files)}: has no rows. Add some, with {_FIELDS[task.type]}.")
    random.Random(_ORDER_SEED).shuffle(items)
    kept = items[: task.limit]
    if task.shots and task.shots >= len(kept):
        fix = "Raise the limit" if task.shots < len(items) else "Add rows"
        raise InputError(
            f"{_names(files)}: {task.shots} shots take {task.shots + 1} items, "
            f"but the task has {len(kept)}. {fix}, or use fewer shots."
        )
    return kept


def shots_for(index: int, items: list[Item], task: TaskParams) -> str:
    """The solved items that come before this one."""
    drawn = random.Random(_SHOTS_SEED + index).sample(range(len(items) - 1), task.shots or 0)
    others = (items[number + (number >= index)] for number in drawn)
    return "".join(f"{task.delimiter.join(item.options[item.gold])}\n\n" for item in others)


def doubles_spaces(items: list[Item], task: TaskParams) -> bool:
    """Whether most answers bring a space of their own after the delimiter's."""
    spaced = sum(item.options[item.gold][1].startswith(" ") for item in items)
    return not task.bundled and task.delimiter.endswith(" ") and 2 * spaced > len(items)


def read_texts(task: TaskParams, files: TaskFiles) -> Iterator[Iterable[str]]:
    """The documents of a `bits_per_byte` task, each in chunks."""
    documents = itertools.islice(_documents(files), task.limit)
    if (first := next(documents, None)) is None:
        raise InputError(f"{_names(files)}: holds no text. Add some.")
    return itertools.chain([first], documents)


def _documents(files: TaskFiles) -> Iterator[Iterable[str]]:
    for path, file in files:
        if is_text(file):
            if not all(chunk.isspace() for chunk in read_text(path, file, None)):
                yield read_text(path, file, None)
            continue
        try:
            yield from ((text,) for text in read_documents(path, file, None, {}))
        except InputError as error:
            if "data.columns" not in str(error):
                raise
            fault = str(error).rpartition(". ")[0]  # Its fix is one for training data.
            raise InputError(f"{fault}. Put the text in a column {TEXT_COLUMNS[0]!r}.") from None


def _names(files: TaskFiles) -> str:
    more = f" and {len(files) - 1} more" if len(files) > 1 else ""
    return name_of(files[0][1]) + more


def _from_cell(text: str) -> object:
    """A list as JSON, or as Python prints it, which is what pandas saves."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(text.strip())
    return None


class _Fields:
    """A row's values, checked. A table's cells are all text, so numbers and lists may be too."""

    def __init__(self, row: Row, task: TaskParams) -> None:
        self._row, self._task = row, task

    def item(self) -> Item:
        if self._task.type == "multiple_choice":
            query, choices = self._text("query"), self._texts("choices")
            return Item([(query, choice) for choice in choices], self._gold(len(choices)))
        if self._task.type == "schema":
            contexts, ending = self._texts("context_options"), self._continuation()
            return Item([(context, ending) for context in contexts], self._gold(len(contexts)))
        if self._has("text") and not self._has("context") and not self._has("continuation"):
            context, space, word = self._text("text").rstrip().rpartition(" ")
            if not space:
                raise self._fault("text", "has no space to split it at. Correct or remove the row.")
            return Item([(context.strip(), word)])
        return Item([(self._text("context").strip(), self._continuation())])

    def _continuation(self) -> str:
        # A bundle is taken as it is, for its scores are compared with published ones.
        if not (text := self._text("continuation")) and not self._task.bundled:
            raise self._fault("continuation", "leaves nothing to score. Correct or remove the row.")
        return text

    def _gold(self, count: int) -> int:
        with contextlib.suppress(ValueError):
            if (place := float(str(self._value("gold")))) in range(count):
                return int(place)
        raise self._fault("gold", f"should be the right option's place, from 0 to {count - 1}.")

    def _texts(self, name: str) -> list[str]:
        values = self._value(name)
        if isinstance(values, str):
            values = _from_cell(values)
        if not isinstance(values, list) or len(values) < 2:
            raise self._fault(name, 'should list two options or more, such as ["yes", "no"].')
        return [self._as_text(name, value) for value in values]

    def _text(self, name: str) -> str:
        return self._as_text(name, self._value(name))

    def _as_text(self, name: str, value: Any) -> str:
        is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
        if not (isinstance(value, str) or is_number):
            raise self._fault(name, "should hold text. Correct or remove the row.")
        try:
            return str(value).encode().decode()
        except UnicodeError:
            raise self._fault(name, "is not valid Unicode. Correct or remove the row.") from None

    def _has(self, name: str) -> bool:
        return find_column(name, self._row.values) is not None

    def _value(self, name: str) -> Any:
        if (column := find_column(name, self._row.values)) is None:
            found = ", ".join(column[:40] for column in list(self._row.values)[:12]) or "nothing"
            raise InputError(
                f"{self._row.place}: the row has no {name!r}, only: {found}. "
                f"A {self._task.type} row needs {_FIELDS[self._task.type]}."
            )
        return self._row.values[column]

    def _fault(self, name: str, problem: str) -> InputError:
        given = json.dumps(self._value(name), default=str)[:60]
        return InputError(f"{self._row.place}: {name!r} is {given}, which {problem}")
