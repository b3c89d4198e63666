"""Rows from one sheet of a workbook, as the same table saved as CSV would give them."""

from collections.abc import Collection, Iterator
from pathlib import Path

from weightline.base.errors import InputError, suggest
from weightline.ml.data.readers import formats, office_files
from weightline.ml.data.readers.formats import (
    SPREADSHEET_ERROR,
    FailedCell,
    Row,
    Sheet,
    format_of,
    name_of,
    plain_name,
    sheet_of,
)
from weightline.ml.data.readers.table_rows import read_cells
from weightline.ml.data.readers.text import unix_line_ends, whole_bytes
from weightline.store.manifest import StoredFile

_MOST_XML_BYTES = 2_000_000_000
_CHARACTERS_PER_BYTE = 1000


def read_sheet(local: Path, file: StoredFile, named: Collection[str]) -> Iterator[Row]:
    """`named` are the columns that the recipe names."""
    from weightline.ml.data.readers import ods_cells, xlsx_cells

    name, wanted = name_of(file), sheet_of(file.path)
    reader = ods_cells if format_of(file.path) == "ods" else xlsx_cells
    content = whole_bytes(local, name)
    with office_files.opened(content, name, _MOST_XML_BYTES) as package:
        if sheet := _chosen(reader.sheets(content, package, name), wanted, name, len(content)):
            place = f"{name}[{sheet.title}]" if wanted else name
            yield from read_cells(_records(sheet, name, len(content)), place, named)


def _chosen(sheets: list[Sheet], wanted: str | None, name: str, size: int) -> Sheet | None:
    if wanted:
        for sheet in sorted(sheets, key=lambda each: each.title != wanted):
            if plain_name(sheet.title) == plain_name(wanted):
                return sheet
        hint = suggest(wanted, (sheet.title for sheet in sheets))
        raise InputError(f"{name}: has no sheet {wanted!r}. {hint}")
    visible = [sheet for sheet in sheets if not sheet.is_hidden]
    filled = [sheet for sheet in visible if len(visible) == 1 or _is_filled(sheet, name, size)]
    if len(filled) > 1:
        titles = ", ".join([repr(sheet.title) for sheet in filled[:30]] + ["…"] * bool(filled[30:]))
        raise InputError(
            f"{name}: has {len(filled)} sheets: {titles}. "
            "Name one in the recipe, beside `files`, as sheet: NAME."
        )
    return filled[0] if filled else None


def _is_filled(sheet: Sheet, name: str, size: int) -> bool:
    try:
        return next(_records(sheet, name, size), None) is not None
    except InputError:  # It matters only once this sheet is chosen.
        return True


def _records(sheet: Sheet, name: str, size: int) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank. A workbook stores a repeated text or row only once."""
    room = limit = max(formats.MAX_ROW_CHARACTERS, _CHARACTERS_PER_BYTE * size)
    for first, count, cells in sheet.runs():
        length = sum(map(len, cells))
        if length > formats.MAX_ROW_CHARACTERS:
            raise formats.too_long(f"{name}:{first}")
        if (room := room - count * (length + len(cells))) < 0:
            raise InputError(
                f"{name}:{first}: its cells repeat to more than the limit of {limit:,} characters "
                "for a workbook of this size. Save the sheet as CSV."
            )
        if any(map(str.strip, cells)):
            texts = [
                FailedCell(cell) if SPREADSHEET_ERROR.fullmatch(cell) else unix_line_ends(cell)
                for cell in cells
            ]
            yield from ((number, texts) for number in range(first, first + count))
