"""What a file's name says about how to read it, and the limits that every reader keeps."""

import base64
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from weightline.base.errors import InputError
from weightline.store.manifest import Manifest, StoredFile

if TYPE_CHECKING:
    from weightline.recipe.data import Data

Format = Literal[
    "txt", "json", "jsonl", "csv", "tsv", "parquet", "arrow", "xlsx", "ods", "pdf", "docx", "html",
    "rtf",
]  # fmt: skip
COLUMNAR = ("parquet", "arrow")
SPREADSHEETS = ("xlsx", "ods")
MARKUP = ("html", "rtf")
DOCUMENTS = ("pdf", "docx", *MARKUP)
DOCUMENT_VERSION = 3
"""Raise it when a change of ours would give a document or a workbook another text."""

MAX_ROW_CHARACTERS = 32_000_000
MAX_NESTING = 64
MAX_WHOLE_BYTES = 500_000_000
"""Of a document or workbook, which is held in memory."""
MAX_EXPANSION = 200
_ALWAYS_UNPACKED_BYTES = 16_000_000
TEXT_COLUMNS = ("text", "content", "body", "document", "raw_content", "contents", "article", "code")
EXAMPLE_COLUMNS = ("messages", "conversations", "prompt", "question", "instruction", "chosen")
SPREADSHEET_ERROR = re.compile(
    r"#(N/A|DIV/0!|REF!|VALUE!|NUM!|NULL!|NAME\?|SPILL!|CALC!)|Err:5\d\d"
)

LOCKED = "is locked with a password"
NO_TEXT = "has no text"
DAMAGED = "is damaged, or not what its name says"

_FORMATS: dict[str, Format] = {
    "json": "json",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "csv": "csv",
    "tsv": "tsv",
    "tab": "tsv",
    "parquet": "parquet",
    "pq": "parquet",
    "arrow": "arrow",
    "feather": "arrow",
    "xlsx": "xlsx",
    "xlsm": "xlsx",
    "ods": "ods",
    "pdf": "pdf",
    "docx": "docx",
    "html": "html",
    "htm": "html",
    "xhtml": "html",
    "rtf": "rtf",
}
_COMPRESSIONS = {
    "gz": ".gz",
    "gzip": ".gz",
    "zst": ".zst",
    "zstd": ".zst",
    "xz": ".xz",
    "bz2": ".bz2",
}
_USUALLY_TEXT = {"txt", "text", "md", "rst", "py", *_FORMATS} - {"html", "htm", "xhtml", "rtf"}
_NEVER_TEXT = {
    *("png", "jpg", "jpeg", "gif", "webp", "bmp", "ico", "tif", "tiff", "heic"),
    *("mp3", "mp4", "wav", "flac", "ogg", "mov", "ttf", "otf", "woff", "woff2"),
    *("doc", "xls", "ppt", "pptx", "odt", "epub"),
    *("zip", "tar", "tgz", "7z", "rar", "whl", "jar", "pyc", "so", "dll", "exe"),
    *("bin", "idx", "npy", "npz", "pt", "pkl", "safetensors", "sqlite", "db"),
}
_SHEET = re.compile(r"(?:^|/)\d*(\.sheet=((?:[\w-]{4})*[\w-]{2,4}))\.(?:xlsx|ods)\b", re.ASCII)


class Row(NamedTuple):
    place: str
    """The file and line, for messages."""
    values: dict[str, Any]


class Struct(dict[str, Any]):
    """An object from Parquet or Arrow. It has the keys of all its neighbours, as nulls."""

    only_null: Collection[str] = ()
    """Keys that have a value in no row, and so were written as null in some."""


class FailedCell(str):
    """A workbook's cell that shows an error, such as `#DIV/0!`."""


class Run(NamedTuple):
    """Equal rows of a sheet, one below the other."""

    first: int
    length: int
    cells: list[str]


class Sheet(NamedTuple):
    title: str
    is_hidden: bool
    runs: Callable[[], Iterator[Run]]


class Unreadable(InputError):
    """A document or workbook that gives no text on any machine."""

    def __init__(self, name: str, fault: str) -> None:
        super().__init__(name, fault)
        self.name, self.fault = name, fault

    def __str__(self) -> str:
        fixes = {LOCKED: "Save a copy without it", NO_TEXT: "If it is a scan, run OCR on it"}
        fix = fixes.get(self.fault, "Open it, and save it again in the format of its name")
        return f"{self.name}: {self.fault}. {fix}."


def format_of(name: str) -> Format:
    return _FORMATS.get(_endings(name)[0], "txt")


def suffixes(name: str) -> str:
    """The one spelling of a name's format and compression, such as `.jsonl.gz`."""
    sheet = _SHEET.search(name) if ".sheet=" in name else None
    return f"{sheet[1] if sheet else ''}.{format_of(name)}{_endings(name)[1]}"


def suffixes_to_read(name: str, sheet: str | None, keep_markup: bool = False) -> str:
    """With the recipe's choices, which so reach every key and every reader of the stored file."""
    kind, compression = format_of(name), _endings(name)[1]
    if sheet and kind in SPREADSHEETS:
        spelled = base64.urlsafe_b64encode(sheet.encode()).decode().rstrip("=")
        return f".sheet={spelled}.{kind}{compression}"
    return f".{'txt' if keep_markup and kind in MARKUP else kind}{compression}"


def sheet_of(path: str) -> str | None:
    found = _SHEET.search(path)
    return base64.urlsafe_b64decode(f"{found[2]}==").decode(errors="replace") if found else None


def is_text(file: StoredFile) -> bool:
    """Plain text or a document, as against rows."""
    return format_of(file.path) in ("txt", *DOCUMENTS)


def is_converted(name: str) -> bool:
    """A document or workbook, whose bytes are not its text."""
    return format_of(name) in (*DOCUMENTS, *SPREADSHEETS)


def is_compressed(name: str) -> bool:
    return bool(_endings(name)[1])


def reader_version(names: Iterable[str], encoding: str | None = None) -> int | None:
    """For keys. It is unset where every release has read such files alike, and so keys nothing."""
    kinds = set(map(format_of, names)) - {*COLUMNAR}
    if not kinds.isdisjoint((*DOCUMENTS, *SPREADSHEETS)):
        return DOCUMENT_VERSION
    by_encoding = kinds and encoding and is_multibyte(encoding)
    return 2 if by_encoding or kinds & {"csv", "tsv", "json"} else None


def corpus_reader_version(data: "Data", corpus: Manifest) -> int | None:
    """The same for all files of a corpus, each in the encoding of its source."""
    encodings = {f"train/{n}/": source.encoding for n, source in enumerate(data.sources)}
    versions = (
        reader_version((f.path for f in corpus.files if f.path.startswith(folder)), encoding)
        for folder, encoding in (encodings | {"validation/": data.encoding}).items()
    )
    return max(filter(None, versions), default=None)


def is_multibyte(encoding: str) -> bool:
    """Whether it is a code page such as GBK, or a wide encoding such as UTF-16."""
    upper_half = bytes(range(0x80, 0x100))
    return len(upper_half.decode(encoding, "replace")) < len(upper_half)


def binary_by_name(name: str) -> bool | None:
    """Whether this is neither text nor rows, or None if only the content can tell."""
    ending = _endings(name)[0]
    return False if ending in _USUALLY_TEXT else ending in _NEVER_TEXT or None


def name_of(file: StoredFile) -> str:
    return file.source or file.path


def plain_name(column: str) -> str:
    """A column's name without the differences that people don't mean."""
    return column.strip().casefold()


def too_long(place: str) -> InputError:
    return InputError(
        f"{place}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Split it, or close the quote or bracket that is open."
    )


def require_size(name: str, unpacked: int, packed: int, most: int | None = None) -> None:
    limit = max(_ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * packed)
    if unpacked > (limit := min(limit, most or limit)):
        raise InputError(
            f"{name}: unpacks to more than the limit of {limit:,} bytes for such a file. "
            "Split it, save it as text or CSV, or add it to data.exclude."
        )


def never_calculated(place: str, column: int) -> InputError:
    return InputError(
        f"{place}: the formula in column {column} has no stored result, and formulas are never "
        "run. Open the workbook in Excel or LibreOffice, recalculate it and save it."
    )


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: the row is nested more than {MAX_NESTING} deep. Flatten it.")


@functools.lru_cache(maxsize=64)  # Each name is asked about several times in a row.
def _endings(name: str) -> tuple[str, str]:
    stem, dot, ending = name.rpartition("/")[2].lower().rpartition(".")
    if compression := _COMPRESSIONS.get(ending, "") if dot else "":
        _, dot, ending = stem.rpartition(".")
    return (ending if dot else ""), compression
