"""The sheets of an Excel workbook, with each cell as Excel shows it."""

import datetime
import functools
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.datetime import to_excel

from weightline.ml.data.readers.formats import DAMAGED, Run, Sheet, Unreadable, never_calculated
from weightline.ml.data.readers.number_formats import shown

_LAST_ROW = 1 << 20
_CODES = {
    # Excel shows these two in the order of the computer's region, which the file does not hold.
    BUILTIN_FORMATS[14]: "yyyy-mm-dd",
    BUILTIN_FORMATS[22]: "yyyy-mm-dd hh:mm",
    # openpyxl's table lacks the separators of these.
    BUILTIN_FORMATS[44]: '"$"#,##0.00;"$"(#,##0.00);"$"-',
    BUILTIN_FORMATS[47]: "mm:ss.0",
}
_ESCAPE = re.compile("_x(00[01][0-9A-Fa-f])_")  # How Excel writes control characters.


def sheets(content: bytes, package: zipfile.ZipFile, name: str) -> list[Sheet]:
    @functools.cache
    def book(data_only: bool) -> Any:
        with warnings.catch_warnings(action="ignore"):  # They are about what saving would lose.
            return openpyxl.load_workbook(
                io.BytesIO(content), read_only=True, data_only=data_only, keep_links=False
            )

    def rows(title: str, data_only: bool) -> Iterator[tuple[int, Any]]:
        sheet = book(data_only)[title]
        sheet.reset_dimensions()  # Programs declare far too many rows, or too few.
        yield from enumerate(sheet.iter_rows(), start=1)

    # XlsxWriter stores 0 for every formula, and asks Excel to calculate them.
    settings = b"".join(package.read(n) for n in package.namelist() if n == "xl/workbook.xml")
    unknown = (None, 0) if re.search(rb'fullCalcOnLoad="(1|true)"', settings) else (None,)

    def runs(title: str) -> Iterator[Run]:
        formulas, epoch = rows(title, False), book(True).epoch
        for number, row in rows(title, True):
            if number > _LAST_ROW:
                raise Unreadable(name, DAMAGED)
            cells = [(n, cell) for n, cell in enumerate(row) if cell is not EMPTY_CELL]
            if doubtful := [n for n, c in cells if c.data_type == "n" and c.value in unknown]:
                written = next(found for at, found in formulas if at == number)
                for cell in (written[n] for n in doubtful if written[n].data_type == "f"):
                    raise never_calculated(f"{name}:{number}", cell.column)
            texts = [""] * len(row)
            for n, cell in cells:
                texts[n] = _text(cell, epoch)
            if texts:
                yield Run(number, 1, texts)

    if not book(True).sheetnames:  # openpyxl finds none in "Strict Open XML".
        raise Unreadable(name, "has no sheet that can be read, as when it is Strict Open XML")
    return [
        Sheet(each.title, each.sheet_state != "visible", functools.partial(runs, each.title))
        for each in book(True).worksheets
    ]


def _text(cell: Any, epoch: datetime.datetime) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), value)
    if isinstance(value, bool):
        return str(value).upper()
    code = _CODES.get(cell.number_format, cell.number_format)
    if isinstance(value, int | float):
        return shown(value, code, epoch)
    return value.isoformat() if code == "General" else shown(to_excel(value, epoch), code, epoch)
