"""Rows that `clean` has written: JSON lines that remember their place in the user's file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from weightline.base.progress import note_position
from weightline.ml.data.readers.formats import FailedCell, Row, Struct

SUFFIX = ".weightline.jsonl"
_BYTES_AT_ONCE = 1 << 16
_PLACE, _STRUCT, _FAILED = "weightline_place", "weightline_struct", "weightline_failed_cell"


def is_cleaned(path: str) -> bool:
    return path.endswith(SUFFIX)


def as_line(row: Row, name: str) -> bytes:
    """Without the file's name, which is no part of a digest."""
    values = _spelled(row.values) | {_PLACE: row.place.removeprefix(name)}
    return (
        json.dumps(values, ensure_ascii=False, default=str).encode(errors="surrogatepass") + b"\n"
    )


def from_line(line: bytes, name: str) -> Row:
    values = json.loads(line, object_hook=_restored)
    return Row(name + values.pop(_PLACE, ""), values)


def read_cleaned(local: Path, name: str) -> Iterator[Row]:
    with local.open("rb") as lines:
        while some := lines.readlines(_BYTES_AT_ONCE):
            yield from (from_line(line, name) for line in some)
            note_position(local, lines.tell())


def _spelled(value: Any) -> Any:
    """JSON would lose the types that tell padding from a meant null, and an error from text."""
    if isinstance(value, dict):
        values = {key: _spelled(each) for key, each in value.items()}
        return values | {_STRUCT: sorted(value.only_null)} if isinstance(value, Struct) else values
    if isinstance(value, list | tuple):
        return [_spelled(each) for each in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return {_FAILED: str(value)} if isinstance(value, FailedCell) else value


def _restored(values: dict[str, Any]) -> Any:
    if _STRUCT in values:
        struct = Struct(values)
        struct.only_null = struct.pop(_STRUCT)
        return struct
    return FailedCell(values[_FAILED]) if _FAILED in values else values
