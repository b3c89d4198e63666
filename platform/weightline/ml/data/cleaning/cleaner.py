"""Takes one source's rows through its steps. It has no store, so that any process can run it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from weightline.ml.data.chat.example import Example, text_of
from weightline.ml.data.chat.reading import ROWS_THAT_SHOW_THE_SHAPE, examples_of
from weightline.ml.data.chat.row_format import RowFormat
from weightline.ml.data.chat.settings import Purpose
from weightline.ml.data.cleaning import passages
from weightline.ml.data.cleaning.duplicates import SIGNATURE
from weightline.ml.data.cleaning.redaction import fit_to_show, kind_by_name
from weightline.ml.data.cleaning.step import Cleaning, Content, Steps
from weightline.ml.data.cleaning.tally import EXCERPT_CHARACTERS, DroppedRow, Tally
from weightline.ml.data.readers import formats
from weightline.ml.data.readers.cleaned_rows import as_line
from weightline.ml.data.readers.formats import FailedCell, Row, is_text, name_of
from weightline.ml.data.readers.rows import documents_among, placed_documents, read_rows
from weightline.ml.data.readers.text import read_text
from weightline.ml.data.split import Reading
from weightline.store.manifest import StoredFile

ENTRY = np.dtype([("file", "<u4"), ("characters", "<u4")])
"""Of a row that has passed the steps. `file` counts within its shard."""
_COUNT_BYTES = 8


class Piece(NamedTuple):
    """A whole file that is still to be read, or some rows of a large one."""

    file: StoredFile
    rows: Path | list[Row]
    head: Sequence[Row] = ()
    """The file's first rows, unless these are they. They say which column is which."""


@dataclass(frozen=True)
class Cleaner:
    reading: Reading
    cleaning: Cleaning
    steps: Steps
    examples: tuple[RowFormat, Purpose] | None
    """None for documents."""

    def read(self, local: Path, file: StoredFile) -> Iterator[Row]:
        """A text file is one row, as it is one document, unless it is very long."""
        encoding, columns, transform = self.reading.encoding, self.reading.columns, self._transforms
        if is_text(file) and (transform or not self.examples):
            yield from self._text_rows(local, file)
        elif transform or self.examples:  # `columns` names what a transform returns.
            yield from read_rows(local, file, encoding, None if transform else columns)
        else:
            documents = placed_documents(local, file, encoding, columns)
            yield from (Row(place, {"text": text}) for place, text in documents)

    def clean(self, pieces: list[Piece], folder: Path, advance: Callable[[], None]) -> Tally:
        """Write the `rows` that pass, and their `index`. They are not yet counted as kept."""
        tally, entries, signatures = Tally(), [], []
        with (folder / "rows").open("wb") as lines:
            for number, piece in enumerate(pieces):
                for content, is_usable in self._passing(piece, tally, advance):
                    lines.write(as_line(content.row, name_of(piece.file)))
                    entries.append((number, len(content.text)))
                    if self.cleaning.dedup:
                        signatures.append(self._signature(content, is_usable))
        with (folder / "index").open("wb") as index:
            count = len(entries).to_bytes(_COUNT_BYTES)
            index.writelines([count, np.array(entries, ENTRY).tobytes(), *signatures])
        return tally

    @property
    def _transforms(self) -> bool:
        return self.cleaning.transform is not None

    def _text_rows(self, local: Path, file: StoredFile) -> Iterator[Row]:
        longest, shortest = formats.MAX_ROW_CHARACTERS, passages.SHORTEST_FOR_A_TRANSFORM
        if not self._transforms and formats.format_of(file.path) == "txt":
            longest = passages.LONGEST_DOCUMENT
            shortest = max(passages.SHORTEST_PASSAGE, self.cleaning.min_characters or 0)
        chunks = read_text(local, file, self.reading.encoding)
        return passages.rows_of_text(chunks, name_of(file), longest, shortest)

    def _passing(
        self, piece: Piece, tally: Tally, advance: Callable[[], None]
    ) -> Iterator[tuple[Content, bool]]:
        """An example that can't be used passes, for `dataset` to hold against `max_dropped`."""
        given = self.read(piece.rows, piece.file) if isinstance(piece.rows, Path) else piece.rows
        errors: dict[str, list[str]] = {}
        if self._transforms:
            given = _noting_errors(given, errors)
        head = list(self._rewritten(piece.head, Tally(), advance))[:ROWS_THAT_SHOW_THE_SHAPE]
        rows = itertools.chain(head, self._rewritten(given, tally, advance))
        contents = self._contents(rows, piece.file)
        for content in itertools.islice(contents, len(head), None):
            is_usable = not self.examples or content.example is not None
            if is_usable and _shows_any(content, errors.get(content.row.place, ())):
                _drop(tally, "spreadsheet error", content.row.place, content.text)
            elif is_usable and (reason := self._reason_to_drop(content)):
                _drop(tally, reason, content.row.place, content.text)
            else:
                yield content, is_usable

    def _rewritten(
        self, given: Iterable[Row], tally: Tally, advance: Callable[[], None]
    ) -> Iterator[Row]:
        for row in given:
            advance()
            tally.read += 1
            rows = [row]
            for step in self.steps.rewriters:
                if not (rows := [new for each in rows for new in step.rewrite(each, tally.counts)]):
                    _drop(tally, step.name, row.place, text_in(row))
                    break
            tally.added += max(len(rows) - 1, 0)
            yield from rows

    def _contents(self, rows: Iterator[Row], file: StoredFile) -> Iterator[Content]:
        if self.examples:
            rows, again = itertools.tee(rows)
            found = examples_of(again, *self.examples, self.reading.columns)
            for (_, example), row in zip(found, rows, strict=True):
                if isinstance(example, Example):
                    text = "\n".join(map(text_of, (example.prompt, *example.replies)))
                    yield Content(row, text, example)
                else:
                    yield Content(row, text_in(row))
            return
        columns = self.reading.columns if self._transforms else {}
        if columns and is_text(file):  # They may be meant for the tables beside it.
            rows = (_with_text_as(columns.get("text", "text"), row) for row in rows)
        for place, text in documents_among(rows, columns):
            yield Content(Row(place, {"text": text}), text)

    def _reason_to_drop(self, content: Content) -> str | None:
        if not (content.text or content.example):
            return "empty"
        return next(filter(None, (f.reason_to_drop(content) for f in self.steps.filters)), None)

    def _signature(self, content: Content, is_usable: bool) -> bytes:
        from weightline.ml.data.cleaning.signatures import signature

        if not is_usable:
            return bytes(SIGNATURE.itemsize)
        return signature(content, near=self.cleaning.dedup == "near").tobytes()


def read_index(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """A shard's entries, and its signatures if it has any."""
    content = path.read_bytes()
    entries = np.frombuffer(content, ENTRY, int.from_bytes(content[:_COUNT_BYTES]), _COUNT_BYTES)
    return entries, np.frombuffer(content[_COUNT_BYTES + entries.nbytes :], SIGNATURE)


def text_in(row: Row) -> str:
    """For a row that has not been read as a document or an example. It is for showing."""

    def texts(value: object, name: str = "") -> Iterator[str]:
        if isinstance(value, str):  # Without its column's name, a password looks like any word.
            yield f"[{kind}]" if (kind := kind_by_name(name, value)) else value
        elif isinstance(value, dict):
            for key, each in value.items():
                yield from texts(each, str(key))
        elif isinstance(value, list):
            for each in value:
                yield from texts(each, name)

    return "\n".join(texts(row.values))


def excerpt_of(text: str) -> str:
    return fit_to_show(text, EXCERPT_CHARACTERS)


def _drop(tally: Tally, reason: str, place: str, text: str) -> None:
    shown = DroppedRow(place=place, excerpt=excerpt_of(text)) if tally.shows_next(reason) else None
    tally.drop(reason, shown, len(text))


def _noting_errors(rows: Iterable[Row], errors: dict[str, list[str]]) -> Iterator[Row]:
    """By place, since a cell such as `#N/A` is plain text once a transform has worked on it."""
    for row in rows:
        if failed := [cell for cell in row.values.values() if isinstance(cell, FailedCell)]:
            errors[row.place] = list(map(str.casefold, failed))
        yield row


def _shows_any(content: Content, errors: Sequence[str]) -> bool:
    return any(error in str(content.example or content.text).casefold() for error in errors)


def _with_text_as(column: str, row: Row) -> Row:
    return Row(row.place, {column: row.values["text"]}) if list(row.values) == ["text"] else row
