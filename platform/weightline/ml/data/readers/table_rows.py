"""Rows from CSV and TSV, as programs and spreadsheets write them."""

import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from weightline.base.errors import InputError
from weightline.ml.data.readers import formats
from weightline.ml.data.readers.formats import (
    EXAMPLE_COLUMNS,
    TEXT_COLUMNS,
    Row,
    plain_name,
    too_long,
)

_DELIMITERS = ",\t;|"
_TOP_LINES = 30
_TOP_CHARACTERS = 1_000_000
_MAX_TITLE_ROWS = 10
_SURELY_NAMES = {"text", "messages", "conversations", "prompt"}

_NUMBER_OR_SENTENCE = re.compile(r"^[\d\s.,]*\d\s*$|.{81}|\w \w+ .*[.!]\s*$")


class _Header(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str
    last_line: int


def read_table(
    chunks: Iterator[str], name: str, usual_delimiter: str, named: Collection[str]
) -> Iterator[Row]:
    """`named` are the columns that the recipe names."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * formats.MAX_ROW_CHARACTERS))
    lines = _lines(chunks, name)
    top = _top(lines)
    if top and top[0].startswith("```"):
        raise InputError(f"{name}:1: is a Markdown fence. Remove it, and the one at the end.")
    delimiters = usual_delimiter + _DELIMITERS.replace(usual_delimiter, "")
    if declared := top and re.fullmatch(r'"?sep=([^"\n])"?\n', top[0]):  # Excel's hint.
        delimiters, top[0] = declared[1], "\n"
    if not (header := _header(top, name, delimiters, named)):
        if any(line.strip(f' \n"{delimiters}') for line in lines):
            raise InputError(f"{name}:1: has over {_TOP_LINES} blank lines. Remove them.")
        return
    # Many programs write tabs and bars with no quoting, so there a quote may be just a character.
    is_quoted = bool(declared) or header.delimiter not in "\t|" or top[header.line - 1][0] == '"'
    records = _records(itertools.chain(top[header.line - 1 :], lines), name, header, is_quoted)
    yield from _rows(records, name, header)


def read_cells(
    records: Iterator[tuple[int, list[str]]], name: str, named: Collection[str]
) -> Iterator[Row]:
    """From a sheet's rows that are not blank, each with its number."""
    if not (top := list(itertools.islice(records, _TOP_LINES))):
        return
    used = [n for _, cells in top for n, cell in enumerate(cells) if cell.strip()]
    left, width = min(used), max(used) + 1 - min(used)

    def fitted(cells: list[str]) -> list[str]:
        return (cells[left : left + width] + [""] * width)[:width]

    rows = [_Header(line, fitted(cells), ",", line) for line, cells in top]
    rows = rows[_titles(rows, named) :]
    header = _header_among([rows], name, named, lambda _: 0)
    below = ((n, fitted(cells)) for n, cells in itertools.chain(top, records) if n >= header.line)
    yield from _rows((record for record in below if _filled(record[1])), name, header)


def _titles(rows: list[_Header], named: Collection[str]) -> int:
    """A sheet's titles may be in any column, but fill fewer cells than the header below them."""
    known = {*named, *TEXT_COLUMNS, *EXAMPLE_COLUMNS}
    for index, row in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
        if _filled(row.cells) > 1 and known.intersection(map(plain_name, row.cells)):
            is_widest = all(_filled(each.cells) < _filled(row.cells) for each in rows[:index])
            is_set_off = index > 0 and row.line - rows[index - 1].line > 1
            return index if is_widest or is_set_off else 0
    return 0


def _rows(records: Iterator[tuple[int, list[str]]], name: str, header: _Header) -> Iterator[Row]:
    _, names = next(records)
    columns = [cell.strip() for cell in names]
    if twice := [column for n, column in enumerate(columns) if column and column in columns[:n]]:
        raise InputError(f"{name}:{header.line}: two columns are called {twice[0]!r}. Rename one.")
    for line, cells in records:
        if len(cells) > len(columns) and _filled(cells[len(columns) :]):
            raise InputError(
                f"{name}:{line}: has {len(cells)} cells, but the header on line {header.line} has "
                f"{len(columns)}. Put double quotes around cells that hold {header.delimiter!r}."
                + (" If each line is one cell, add a first line `sep=;`." * (len(columns) == 1))
            )
        if cells != names or _filled(names) == 1:  # Files that were joined repeat the header.
            pairs = zip(columns, cells, strict=False)
            yield Row(f"{name}:{line}", {column: cell for column, cell in pairs if column})


def _header(top: list[str], name: str, delimiters: str, named: Collection[str]) -> _Header | None:
    tables = [_top_rows(top, delimiter) for delimiter in delimiters]
    if not all(tables):
        return None
    return _header_among(tables, name, named, lambda header: _agreement(header, top))


def _header_among(
    tables: list[list[_Header]],
    name: str,
    named: Collection[str],
    agreement: Callable[[_Header], int],
) -> _Header:
    """The first row that names a known column, below titles at most; or else the first row.

    `tables` are the top rows as each delimiter splits them, with the usual one first.
    """
    known = {*named, *TEXT_COLUMNS, *EXAMPLE_COLUMNS}
    several = [header for rows in tables if (header := _of_several_columns(rows))]
    for header in several:
        if known.intersection(map(plain_name, header.cells)):
            return header
    header = tables[0][0]
    if plain_name(header.cells[0]) in known:
        return _of_one_column(tables[0], name, named)
    # With no known name, titles are skipped only where the file's name gives the delimiter.
    several = [h for h in several if h.line == header.line or h.delimiter == header.delimiter]
    if several:
        header = max(several, key=agreement)
    if _holds_data(header.cells):
        raise InputError(
            f"{name}:{header.line}: holds data or a title where the header should be. Add a first "
            "row that names the columns, such as text, or name the column in data.columns."
        )
    return header if several else _of_one_column(tables[0], name, named)


def _holds_data(cells: list[str]) -> bool:
    """Numbers and sentences do, but pandas calls columns that have no name 0, 1, 2."""
    names = [cell for cell in cells if cell]
    return names != list(map(str, range(len(names)))) and any(
        map(_NUMBER_OR_SENTENCE.search, names)
    )


def _of_several_columns(rows: list[_Header]) -> _Header | None:
    """A title fills only its first cell, and the rows below titles must fit their header."""
    for index, row in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
        # NumPy writes its header as a comment, but a comment may also describe the header below.
        is_last_to_name = _names_a_column(row) and not any(map(_names_a_column, rows[index + 1 :]))
        if (is_last_to_name or not row.cells[0].startswith("# ")) and _filled(row.cells[1:]):
            below = [len(each.cells) for each in rows[index + 1 :]]
            fits = 2 * below.count(len(row.cells)) > len(below)
            return row if index == 0 or fits else None
    return None


def _names_a_column(row: _Header) -> bool:
    return any(plain_name(cell) in TEXT_COLUMNS + EXAMPLE_COLUMNS for cell in row.cells)


def _of_one_column(rows: list[_Header], name: str, named: Collection[str]) -> _Header:
    """Titles look like its rows, so a later row is the header only where that is beyond doubt."""
    first, *below = rows[: _MAX_TITLE_ROWS + 1]
    names = [plain_name(row.cells[0]) for row in (first, *below)]
    if asked := [row for row, each in zip(rows, names, strict=False) if each in named]:
        return asked[0]
    gaps = [row.line - above.last_line > 1 for above, row in itertools.pairwise((first, *below))]
    is_set_off = gaps[:2] == [True, False]
    if names[0] in TEXT_COLUMNS + EXAMPLE_COLUMNS:
        return first
    if is_set_off or not re.fullmatch(r"[\w.-]+( [\w.-]+)?", names[0]):
        for row, each, follows_a_gap in zip(below, names[1:], gaps, strict=True):
            if each in _SURELY_NAMES and (follows_a_gap or names[0].startswith("# ")):
                return row
    elif _SURELY_NAMES.isdisjoint(names[1:2]):
        return first
    raise InputError(
        f"{name}:{first.line}: may be a title or the header. Name the column in data.columns, or "
        "begin the file with the column's name, such as text, and no blank line below it."
    )


def _agreement(header: _Header, top: list[str]) -> int:
    return sum(len(row.cells) == len(header.cells) for row in _top_rows(top, header.delimiter))


def _top_rows(top: list[str], delimiter: str) -> list[_Header]:
    """Each row that may be the header. Leniently, since `top` may end within a cell."""
    reader, rows, line = csv.reader(top, delimiter=delimiter), [], 1
    for cells in reader:
        if _filled(cells):
            rows.append(_Header(line, cells, delimiter, reader.line_num))
        line = reader.line_num + 1
    return rows


def _records(
    lines: Iterator[str], name: str, header: _Header, is_quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, from the header on, each with the line on which it starts."""
    number, length, delimiter, width = header.line, 0, header.delimiter, len(header.cells)
    taken: list[str] = []
    put_back: deque[str] = deque()

    def feed() -> str:
        nonlocal length
        line = put_back.popleft() if put_back else next(lines, "")
        if (length := length + len(line)) > formats.MAX_ROW_CHARACTERS:
            raise too_long(f"{name}:{number}")
        # Joining files with `cat` leaves their byte-order marks.
        taken.append(line if taken else line.removeprefix("\ufeff") or line)
        return taken[-1]

    is_padded = width > 1 and all(cell.startswith(" ") for cell in header.cells[1:])

    def records() -> Iterator[list[str]]:
        fed = iter(feed, "")
        return csv.reader(fed, delimiter=delimiter, skipinitialspace=is_padded, strict=True)

    reader = records()
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if delimiter != "\t":
                raise InputError(
                    f"{name}:{number}: a quoted cell does not end where it should. "
                    'Close it, and write each quote inside it as "".'
                ) from None
            put_back.extendleft(reversed(taken[1:]))
            del taken[1:]
            reader, cells = records(), taken[0].removesuffix("\n").split("\t")
        if not is_quoted and (len(taken) > 1 or len(cells) < width):
            ends = [line.count(delimiter) + 1 for line in (taken[0], taken[-1])]
            if ends == [width, width] or (taken[1:] and len(cells) != width and min(ends) > 1):
                raise InputError(
                    f"{name}:{number}: a cell begins with a quote, and one on line "
                    f"{number + len(taken) - 1} ends with one, so they may be one cell or several. "
                    "If one, put quotes around the header's first name. If several, enclose each "
                    'of the two in quotes, and write its own quote as "".'
                )
        if _filled(cells):
            yield number, cells
        number, length = number + len(taken), 0
        taken.clear()


def _lines(chunks: Iterator[str], name: str) -> Iterator[str]:
    begun: list[str] = []
    number, length = 1, 0
    for chunk in chunks:
        for piece in io.StringIO(chunk):
            begun.append(piece)
            if (length := length + len(piece)) > formats.MAX_ROW_CHARACTERS:
                raise too_long(f"{name}:{number}")
            if piece.endswith("\n"):
                yield "".join(begun)
                begun, number, length = [], number + 1, 0
    if begun:
        yield "".join(begun)


def _top(lines: Iterator[str]) -> list[str]:
    top, length = [], 0
    for line in itertools.islice(lines, _TOP_LINES):
        top.append(line)
        if (length := length + len(line)) > _TOP_CHARACTERS:
            break
    return top


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell and not cell.isspace())
