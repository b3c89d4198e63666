"""Rows from a file of any format, and the text that each holds."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from weightline.base.errors import InputError
from weightline.ml.data.readers.cleaned_rows import is_cleaned, read_cleaned
from weightline.ml.data.readers.formats import (
    COLUMNAR,
    EXAMPLE_COLUMNS,
    SPREADSHEETS,
    TEXT_COLUMNS,
    FailedCell,
    Row,
    format_of,
    is_text,
    name_of,
    plain_name,
)
from weightline.ml.data.readers.json_rows import read_json
from weightline.ml.data.readers.sheet_rows import read_sheet
from weightline.ml.data.readers.table_rows import read_table
from weightline.ml.data.readers.text import read_text, unix_line_ends
from weightline.store.manifest import StoredFile

__all__ = [
    "Row",
    "documents_among",
    "find_column",
    "placed_documents",
    "read_documents",
    "read_rows",
]

_NEVER_THE_TEXT = {"id", "uuid", "url", "path", "source", "lang", "language", "label", "date"}
_BLANK_ROWS_PER_TEXT = 10
_ROWS_COMPARED = 20
_LONGEST_TITLE = 200
_NUMBER_OR_DATE = re.compile(r"[\d\s.,:/+-]+")


def read_rows(
    local: Path, file: StoredFile, encoding: str | None, columns: Mapping[str, str] | None = None
) -> Iterator[Row]:
    """Stream a file's rows. In CSV, TSV and workbooks every value is a string."""
    name, kind = name_of(file), format_of(file.path)
    if is_cleaned(file.path):
        return read_cleaned(local, name)
    if kind in COLUMNAR:
        return _read_columnar(local, file)
    if is_text(file):
        what = "plain text" if kind == "txt" else "a document"
        raise InputError(f"{name}: is {what}, not rows. Use .jsonl, .csv, .xlsx or .parquet.")
    named = {plain_name(column) for column in (columns or {}).values()}
    if kind in SPREADSHEETS:
        return read_sheet(local, file, named)
    chunks = read_text(local, file, encoding)
    if kind in ("csv", "tsv"):
        return read_table(chunks, name, "," if kind == "csv" else "\t", named)
    return read_json(chunks, name, may_be_wrapped=kind == "json", named=named)


def read_documents(
    local: Path, file: StoredFile, encoding: str | None, columns: Mapping[str, str]
) -> Iterator[str]:
    """Each row's text, with `\\n` for line ends. Rows whose text is blank or null are left out."""
    return (text for _, text in placed_documents(local, file, encoding, columns) if text)


def placed_documents(
    local: Path, file: StoredFile, encoding: str | None, columns: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """Each row's place and text, which is empty where the row's is blank or null."""
    kind, name = format_of(file.path), name_of(file)
    wanted = "text" if is_cleaned(file.path) else columns.get("text")

    def rows(only: list[str]) -> Iterator[Row]:
        if kind not in COLUMNAR:
            return read_rows(local, file, encoding, {"text": wanted} if wanted else None)
        return _read_columnar(local, file, only)  # Other columns may be far larger.

    found = rows([])
    if kind in COLUMNAR:
        from weightline.ml.data.readers import arrow_rows, parquet_rows

        reader = parquet_rows if kind == "parquet" else arrow_rows
        place, strings = name, reader.string_columns(local, name)
    elif first := next(found, None):
        place, found = first.place, itertools.chain([first], found)
        typed = kind not in ("csv", "tsv", *SPREADSHEETS)
        strings = {key: _is_string(value, typed) for key, value in first.values.items()}
    else:
        return
    column = _unrivalled_text_column(place, strings, wanted, rows)
    is_a_guess = not wanted and plain_name(column) not in TEXT_COLUMNS
    kept = blank = 0
    for row in rows([column]) if kind in COLUMNAR else found:
        if is_a_guess and (usual := _usual_column(row.values)):
            raise InputError(
                f"{row.place}: the row has {usual!r}, which the first row lacks. "
                "Correct the first row, or name the column in data.columns."
            )
        if (text := _text(row, column)) and not text.isspace():
            kept += 1
            yield row.place, text
        else:
            blank += 1
            yield row.place, ""
    if not wanted and len(strings) > 1 and blank > _BLANK_ROWS_PER_TEXT * max(kept, 1):
        raise InputError(
            f"{name}: {column!r} is blank in {blank:,} of {kept + blank:,} rows. Its columns are: "
            f"{_listed(strings)}. Name the one that is meant in data.columns."
        )


def documents_among(rows: Iterator[Row], columns: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The same for rows that are in no file, such as those that a function has returned."""
    if not (first := list(itertools.islice(rows, _ROWS_COMPARED))):
        return
    place, values = first[0]
    strings = {key: _is_string(value, typed=True) for key, value in values.items()}
    column = _unrivalled_text_column(place, strings, columns.get("text"), lambda _: iter(first))
    for row in itertools.chain(first, rows):
        text = _text(row, column)
        yield row.place, "" if text.isspace() else text


def _unrivalled_text_column(
    place: str,
    is_string: Mapping[str, bool],
    wanted: str | None,
    rows: Callable[[list[str]], Iterator[Row]],
) -> str:
    column = _text_column(place, is_string, wanted)
    rivals = [each for each in is_string if each != column and plain_name(each) in TEXT_COLUMNS]
    if rivals and not wanted:
        _refuse_a_title(place, column, rivals, rows([column, *rivals]))
    return column


def _read_columnar(local: Path, file: StoredFile, only: list[str] | None = None) -> Iterator[Row]:
    from weightline.ml.data.readers.arrow_rows import read_arrow
    from weightline.ml.data.readers.parquet_rows import read_parquet

    read = read_parquet if format_of(file.path) == "parquet" else read_arrow
    return read(local, name_of(file), only)


def _refuse_a_title(place: str, column: str, rivals: list[str], rows: Iterator[Row]) -> None:
    """The first of the usual names may hold a heading, and a later one the text."""
    lengths: Counter[str] = Counter()
    count = 0
    for row in itertools.islice(rows, _ROWS_COMPARED):
        lengths.update({key: len(v) for key, v in row.values.items() if isinstance(v, str)})
        count += 1
    rival = max(rivals, key=lengths.__getitem__)
    if lengths[column] < _LONGEST_TITLE * count and lengths[rival] > 3 * lengths[column]:
        raise InputError(
            f"{place}: both {column!r} and {rival!r} may be the text, and {rival!r} holds far "
            "more. Name the one that is meant in data.columns."
        )


def find_column(name: str, among: Mapping[str, Any]) -> str | None:
    """The column of that name, whatever its case and stray spaces."""
    if name in among:
        return name
    return next((column for column in among if plain_name(column) == plain_name(name)), None)


def _is_string(value: Any, typed: bool) -> bool:
    return isinstance(value, str) and (typed or not _NUMBER_OR_DATE.fullmatch(value))


def _usual_column(among: Mapping[str, Any]) -> str | None:
    return next(filter(None, (find_column(name, among) for name in TEXT_COLUMNS)), None)


def _text_column(place: str, is_string: Mapping[str, bool], wanted: str | None) -> str:
    if column := find_column(wanted, is_string) if wanted else _usual_column(is_string):
        return column
    strings = [column for column in is_string if is_string[column]]
    if not wanted and len(strings) == 1 and plain_name(strings[0]) not in _NEVER_THE_TEXT:
        return strings[0]
    fault = f"has no column {wanted!r}" if wanted else "has no column that is plainly the text"
    fix = "Name one in the recipe, as data.columns: {text: NAME}, or the file in data.exclude"
    if any(find_column(name, is_string) for name in EXAMPLE_COLUMNS):
        fix += "; to fine-tune on these rows, set train.objective, such as sft"
    raise InputError(f"{place}: {fault}. Its columns are: {_listed(is_string)}. {fix}.")


def _text(row: Row, column: str) -> str:
    found = find_column(column, row.values)
    if found is None:
        raise InputError(
            f"{row.place}: the row has no {column!r}, only: {_listed(row.values)}. "
            "Correct or remove it."
        )
    value = row.values[found]
    if value is None or isinstance(value, FailedCell):
        return ""
    try:
        if isinstance(value, bytes):  # Some Parquet writers don't mark their strings.
            value = value.decode()
        if not isinstance(value, str):
            raise InputError(
                f"{row.place}: {column!r} is {repr(value)[:40]}, which is not text. "
                "Correct the row, or name another column in data.columns."
            )
        value.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
    except UnicodeError:
        raise InputError(
            f"{row.place}: {column!r} is not valid Unicode. Correct or remove the row."
        ) from None
    return unix_line_ends(value.removeprefix("\ufeff"))


def _listed(columns: Mapping[str, Any]) -> str:
    names = [column[:40] for column in columns]
    return ", ".join(names[:30] + ["…"] * (len(names) > 30)) or "none"
