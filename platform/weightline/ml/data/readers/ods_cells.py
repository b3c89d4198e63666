"""The sheets of an OpenDocument workbook, which stores each cell's text as it was shown."""

import functools
import zipfile
from collections.abc import Iterator
from typing import Any

from lxml import etree

from weightline.ml.data.readers import formats
from weightline.ml.data.readers.formats import Run, Sheet, never_calculated, too_long

_OFFICE, _STYLE, _TABLE, _TEXT = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{each}:1.0}}"
    for each in ("office", "style", "table", "text")
)
_ROW, _CELL = f"{_TABLE}table-row", f"{_TABLE}table-cell"
_VALUES = ("string-value", "date-value", "time-value", "boolean-value", "value")
_SPACES = {f"{_TEXT}s": " ", f"{_TEXT}tab": "\t", f"{_TEXT}line-break": "\n"}
_LAST_COLUMN = 1 << 14


def sheets(content: bytes, package: zipfile.ZipFile, name: str) -> list[Sheet]:
    hidden, found = set(), []
    for element in _elements(package, f"{_TABLE}table", f"{_STYLE}table-properties"):
        if element.get(f"{_TABLE}display") == "false":
            hidden.add(element.getparent().get(f"{_STYLE}name"))
        elif _is_sheet(element):
            title, style = element.get(f"{_TABLE}name", ""), element.get(f"{_TABLE}style-name")
            runs = functools.partial(_runs, package, name, title)
            found.append(Sheet(title, style in hidden, runs))
    return found


def _is_sheet(element: Any) -> bool:
    return bool(element.getparent().tag == f"{_OFFICE}spreadsheet")


def _elements(package: zipfile.ZipFile, *tags: str) -> Iterator[Any]:
    """These and the rows, each of which is dropped once it was seen."""
    with package.open("content.xml") as xml:
        for _, element in etree.iterparse(xml, tag=(_ROW, *tags), resolve_entities=False):
            yield element
            if element.tag == _ROW:
                element.clear()
                if (before := element.getprevious()) is not None:
                    element.getparent().remove(before)


def _runs(package: zipfile.ZipFile, name: str, title: str) -> Iterator[Run]:
    number = 1
    for row in _elements(package):
        table = next(row.iterancestors(f"{_TABLE}table"))
        if _is_sheet(table) and table.get(f"{_TABLE}name", "") == title:
            count = max(int(row.get(f"{_TABLE}number-rows-repeated", 1)), 1)
            if cells := _cells(row, f"{name}:{number}"):
                yield Run(number, count, cells)
            number += count


def _cells(row: Any, place: str) -> list[str]:
    cells: list[str] = []
    column = length = 0
    for cell in row.iterchildren(_CELL, f"{_TABLE}covered-table-cell"):
        count = max(int(cell.get(f"{_TABLE}number-columns-repeated", 1)), 1)
        if cell.tag == _CELL and (text := _text(cell, place, column + 1)):
            length += len(text) * count
            if column + count > _LAST_COLUMN or length > formats.MAX_ROW_CHARACTERS:
                raise too_long(place)
            cells += [""] * (column - len(cells)) + [text] * count
        column += count
    return cells


def _text(cell: Any, place: str, column: int) -> str:
    if paragraphs := list(cell.iterchildren(f"{_TEXT}p", f"{_TEXT}h")):
        pieces, length = [], 0
        for text, count in (each for p in paragraphs for each in (("\n", 1), *_pieces(p))):
            if (length := length + len(text) * count) > formats.MAX_ROW_CHARACTERS:
                raise too_long(place)
            pieces.append(text * count)
        return "".join(pieces[1:])
    values = (cell.get(_OFFICE + each) for each in _VALUES)
    value = next((each for each in values if each is not None), None)
    # A formula whose result is empty has an empty paragraph.
    if value is None and cell.get(f"{_TABLE}formula"):
        raise never_calculated(place, column)
    return value or ""


def _pieces(element: Any) -> Iterator[tuple[str, int]]:
    """Each text, and how often it stands there."""
    yield element.text or "", 1
    for child in element:
        if child.tag in _SPACES:
            yield _SPACES[child.tag], max(int(child.get(f"{_TEXT}c", 1)), 1)
        elif str(child.tag).startswith(_TEXT):
            yield from _pieces(child)
        yield child.tail or "", 1
