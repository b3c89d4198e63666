"""From a corpus's rows to examples, and which of them are held out."""

import dataclasses
import itertools
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from weightline.job.build_context import BuildContext
from weightline.ml.data.chat.columns import Cells, Header
from weightline.ml.data.chat.example import (
    Example,
    Unusable,
    fields_of,
    first_of,
    is_blank,
    listed,
    structure_in,
    text_of,
)
from weightline.ml.data.chat.marks import RowMarks
from weightline.ml.data.chat.row_format import RowFormat
from weightline.ml.data.chat.settings import Purpose
from weightline.ml.data.readers.formats import FailedCell, Row, Struct, plain_name
from weightline.ml.data.readers.rows import read_rows
from weightline.ml.data.split import Reading, Selection, lot, threshold_among

ROWS_THAT_SHOW_THE_SHAPE = 100
_OTHER_PROMPTS = ("messages", "conversations", "conversation", "prompt", "question", "instruction")
_ANSWERS = ("output", "answer", "response", "completion", "solution")
_NOT_UNICODE = re.compile("[\ud800-\udfff\ufdd0\ufdd1]")  # The last two mark rendered text.


def examples_of(
    rows: Iterator[Row], row_format: RowFormat, purpose: Purpose, columns: Mapping[str, str]
) -> Iterator[tuple[str, Example | Unusable]]:
    """Each row's place, with its example or the reason why it has none."""
    if not (first := list(itertools.islice(rows, ROWS_THAT_SHOW_THE_SHAPE))):
        return
    named = set(map(plain_name, columns.values()))
    sample = [_values_of(row, named) for row in first]
    names = list(dict.fromkeys(name for row in first for name in row.values))
    written = set(map(plain_name, names))
    names += dict.fromkeys(name for values in sample for name in values if name not in written)
    header = Header(first[0].place, names, columns)
    if (roles := row_format.recognize(header, purpose)) is None:
        raise header.refusal(
            f"has no shape that {purpose.objective} knows",
            f"It needs {row_format.needs}. "
            f"Name yours in the recipe, as data.columns: {row_format.columns_example}.",
        )
    marks = RowMarks(sample, named | roles.not_marks)
    for row in itertools.chain(first, rows):
        try:
            values = _values_of(row, named)
            marks.require_wanted(values)
            marks.require_no_media(values, stands_alone=roles.kind == "text")
            example = row_format.read(Cells(row, values, roles, purpose))
            whole = json.dumps(vars(example), ensure_ascii=False, default=str)
            if _NOT_UNICODE.search(whole):
                raise Unusable("the row is not valid Unicode")
            if any(isinstance(cell, FailedCell) and cell in whole for cell in values.values()):
                raise Unusable("a cell shows a spreadsheet's error, such as #N/A")
            if example.prompt and len(example.replies) == 1 and (doubt := marks.doubt(values)):
                example = dataclasses.replace(example, doubt=doubt)
            yield row.place, example
        except Unusable as reason:
            yield row.place, reason


class Sources:
    def __init__(
        self, selection: Selection, row_format: RowFormat, purpose: Purpose, work: BuildContext
    ) -> None:
        self._format, self._purpose = row_format, purpose
        self._work, self._shares = work, selection.shares
        self._validation_files = selection.validation_files
        self.training = {f"train/{n}/": reading for n, reading in enumerate(selection.sources)}
        """Each source's folder in the corpus, and how it is read."""
        lots = (lot(each.asked) for folder in self.training for each in self._usable(folder))
        self._threshold = threshold_among(lots, selection.held_out_share)

    def read(self, folder: str, reading: Reading) -> Iterator[tuple[str, Example | Unusable]]:
        for rows in self._files(folder, reading):
            yield from self._examples(rows, reading)

    def held_out_rows(self) -> Iterator[tuple[Iterator[Row], Mapping[str, str]]]:
        """Of each file, as they are written, with the names that the recipe gives its columns."""
        if reading := self._validation_files:
            yield from ((rows, reading.columns) for rows in self._files("validation/", reading))
            return
        for folder, reading in self.training.items():
            for rows in self._files(folder, reading):
                yield self._held_out_of(rows, reading), reading.columns

    def holds_out(self, example: Example) -> bool:
        """By the prompt, so that no prompt is on both sides with different answers."""
        return lot(example.asked) < self._threshold

    def sample(self, characters: int) -> Iterator[str]:
        """For a new tokenizer: the start of each source, in proportion to its weight."""
        for folder, share in zip(self.training, self._shares, strict=True):
            room = characters * share
            for example in self._usable(folder):
                if not self.holds_out(example):
                    text = "\n".join(map(text_of, (example.prompt, *example.replies)))
                    yield text
                    if (room := room - len(text)) <= 0:
                        break

    def _files(self, folder: str, reading: Reading) -> Iterator[Iterator[Row]]:
        corpus = self._work.inputs["corpus"]
        for path in sorted(path for path in corpus.files if path.startswith(folder)):
            yield read_rows(
                corpus.fetch(path), corpus.files[path], reading.encoding, reading.columns
            )

    def _examples(
        self, rows: Iterator[Row], reading: Reading
    ) -> Iterator[tuple[str, Example | Unusable]]:
        for found in examples_of(rows, self._format, self._purpose, reading.columns):
            self._work.report.advance()
            yield found

    def _held_out_of(self, rows: Iterator[Row], reading: Reading) -> Iterator[Row]:
        rows, copy = itertools.tee(rows)
        for row, (_, example) in zip(rows, self._examples(copy, reading), strict=True):
            if isinstance(example, Example) and self.holds_out(example):
                yield row

    def _usable(self, folder: str) -> Iterator[Example]:
        found = self.read(folder, self.training[folder])
        return (example for _, example in found if isinstance(example, Example))


def _values_of(row: Row, named: set[str]) -> dict[str, Any]:
    """A row's cells by their plain names."""
    is_padded = isinstance(row.values, Struct)
    cells = (cell for cell in row.values.items() if cell[1] is not None or not is_padded)
    return _with_usual_columns({plain_name(name): value for name, value in cells}, named)


def _with_usual_columns(values: dict[str, Any], named: Collection[str]) -> dict[str, Any]:
    """Lifts out what vendors nest. The columns that the recipe has `named` keep their part."""
    found: dict[str, Any] = {}
    if not any(name in values for name in _OTHER_PROMPTS):
        values = _openai_request(values, named)
    if "chat_history" in values and "message" in values:  # Cohere's first form
        asked = {"role": "user", "content": values["message"]}
        found["messages"] = [*listed(structure_in(values["chat_history"])), asked]
    if config := fields_of(structure_in(first_of(values, "toolconfig", "tool_config"))):
        found["tools"] = config.get("tools")  # Bedrock
    contents = structure_in(values.get("contents"))
    if any("parts" in fields_of(each) for each in listed(contents)):  # Gemini
        found["messages"] = contents
        found |= _pair(structure_in(values.get("completions")))
    messages = structure_in(values.get("messages"))
    if isinstance(messages, list) and messages:
        first, last = fields_of(messages[0]), fields_of(messages[-1])
        if tools := first_of(first, "tools", "functions"):  # Phi has them in the system's turn.
            found["tools"] = tools
        if "author" in first and "context" not in named:  # Vertex's first form
            found["system"] = values.get("context")
        if candidates := last.get("candidates"):  # Bedrock
            values = values | {"messages": messages[:-1]}
            found |= _pair(candidates)
    return values | {
        name: value
        for name, value in found.items()
        if not is_blank(value) and is_blank(values.get(name))
    }


def _openai_request(values: dict[str, Any], named: Collection[str]) -> dict[str, Any]:
    """`input` is a whole request in the form for DPO, and a list of items in Responses."""
    if is_blank(request := structure_in(values.get("input"))):
        return values
    values = dict(values)
    if "instructions" in values and "instructions" not in named:
        values.setdefault("system", values["instructions"])
    if "messages" in (inner := fields_of(request)):
        values["input"] = inner["messages"]
        values["tools"] = inner.get("tools") or values.get("tools")
    elif _are_items(request):
        values["input"] = request
        if not named and not any(name in values for name in _ANSWERS):
            values["messages"] = request
    if _are_items(output := structure_in(values.get("output"))):
        values["output"] = output
    return values


def _are_items(value: Any) -> bool:
    return isinstance(value, list) and any(
        ("role" in fields and "content" in fields) or {"callid", "type"} <= fields.keys()
        for fields in map(fields_of, value)
    )


def _pair(candidates: Any) -> dict[str, Any]:
    """Gemini scores the two answers, and Bedrock labels them. Any other number is no pair."""
    answers = []
    ranks: list[Any] = []
    for fields in map(fields_of, listed(candidates)):
        answer = fields.get("completion", {"content": fields.get("content")})
        answers.append([{"role": "assistant"} | fields_of(answer)])
        label = str(fields.get("preferencelabel")).lower()
        ranks.append(fields.get("score", {"preferred": 1, "non-preferred": 0}.get(label)))
    if len(ranks) != 2 or not all(isinstance(r, int | float) for r in ranks) or len({*ranks}) < 2:
        return {}
    better = int(ranks[1] > ranks[0])
    return {"chosen": answers[better], "rejected": answers[1 - better]}
