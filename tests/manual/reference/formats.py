"""docs/reference/formats.md: the files that can be read, with the readers' names and limits."""

from collections.abc import Iterable

from manual.reference.markdown import table
from weightline.base.units import format_bytes
from weightline.ml.data.readers import formats, pdf_process, table_rows
from weightline.ml.data.sources import archives, unpacking

_SHEET = "[one sheet's rows](#spreadsheets)"
_READ_AS = {
    "json": "an array of rows, an object that holds one, or a single row",
    "jsonl": "one object or string after another",
    "csv": "[a table](#tables)",
    "tsv": "[a table](#tables)",
    "parquet": "rows",
    "arrow": "rows",
    "xlsx": _SHEET,
    "ods": _SHEET,
    "pdf": "a document, with its running heads and page numbers",
    "docx": "a document, with footnotes, but without comments, deletions, headers or equations",
    "html": "a document, without scripts, styles, title, navigation or hidden elements",
    "rtf": "a document, without the addresses of links",
}


def page() -> str:
    return f"""\
<!-- Generated from platform/weightline/ml/data/ by `make reference`. -->

# File formats

{table(["name ends in", "read as"], _formats())}

Any other file that is not binary is plain text. All but Parquet and Arrow may be compressed, as
{_listed(f".{each}" for each in formats._COMPRESSIONS)}.

Of a folder from `save_to_disk`, `files` reads the split `train`. `validation_files` reads its
`validation`, or else `dev`, `eval` or `test`. Any other split needs its own folder's path.

## What a folder leaves out

A folder or glob leaves these out. Name one by itself to read it.

| left out | such as |
| --- | --- |
| hidden files, and litter | `.git`, `Thumbs.db`, `__pycache__` |
| keys and credentials | `id_rsa`, `prod.env`, or a small file of settings with a password |
| environments | a folder with `pyvenv.cfg` or `conda-meta`; `site-packages`, `node_modules` |
| the project's own files | `weightline.yaml`, the recipes, the store |
| a second form of a file | `a.pdf` beside `a.txt`, or `faq.xlsx` beside `faq.csv` |

It also leaves out binary files, and documents if the objective needs rows and there is no
`transform`.

## The text column

Pretraining reads the first of these that a file has, ignoring case:
{_listed(formats.TEXT_COLUMNS)}.
Otherwise it reads the only column of strings, unless that is called `id`, `url` or the like.
Blank rows are left out.

## Tables

Commas, tabs, semicolons or bars separate the cells, and every value is a string. Blank rows,
repeated headers and up to {table_rows._MAX_TITLE_ROWS} title rows are skipped.
In TSV, a quote that does not enclose a whole cell is text.

## Spreadsheets

| in the workbook | what is read |
| --- | --- |
| a number or date | as shown, such as `25.6%`, with English months and separators in `.xlsx` |
| the region's short date, in `.xlsx` | `2024-03-09` |
| a formula | its stored result |
| an error, such as `#N/A` | nothing: a row that would train on it is dropped |
| merged cells | the value, in the first cell only |
| hidden rows and columns | all of them |
| a hidden sheet | only if `sheet` names it |

`.xls` and `.xlsb` are not read.

## Archives

Zip and tar files are read as folders, except in a hub data set or an evaluation task. A glob such
as `**/*.txt` enters no archive that it does not name. A web address can't lead into one. An archive
that lies beside its unpacked files is left out, with a warning.

## Limits

A file over a limit is refused by name. Plain text has no limit.

{table(["what", "limit"], _limits())}
"""


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _formats() -> list[list[str]]:
    suffixes: dict[str, list[str]] = {}
    for suffix, kind in formats._FORMATS.items():
        suffixes.setdefault(_READ_AS[kind], []).append(f".{suffix}")
    return [[_listed(some), meaning] for meaning, some in suffixes.items()]


def _limits() -> list[list[str]]:
    def unpacked(times: int, least: int) -> str:
        return f"{times} times its size, or {format_bytes(least)} if that is more"

    return [
        ["a row, or a document's text", f"{formats.MAX_ROW_CHARACTERS:,} characters"],
        ["a row's nesting", f"{formats.MAX_NESTING} levels"],
        ["a document or workbook", format_bytes(formats.MAX_WHOLE_BYTES)],
        ["the same, unpacked", unpacked(formats.MAX_EXPANSION, formats._ALWAYS_UNPACKED_BYTES)],
        [
            "reading a PDF",
            f"{pdf_process.SECONDS_PER_PAGE} seconds a page, "
            f"and {format_bytes(pdf_process.MEMORY_BYTES)} of memory",
        ],
        ["an archive, unpacked", unpacked(unpacking.MAX_EXPANSION, unpacking.ALWAYS_ALLOWED_BYTES)],
        ["an archive's entries", f"{unpacking.MAX_ENTRIES:,}"],
        ["archives within archives", f"{archives.MAX_NESTING} levels"],
    ]
