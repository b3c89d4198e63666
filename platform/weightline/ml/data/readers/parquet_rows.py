"""Rows from Parquet, a few megabytes at a time.

Sizes are checked before decoding, except that a list in the rare `DELTA_BYTE_ARRAY` encoding can be
measured only afterwards.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TException, TType
from thrift.transport.TTransport import TFileObjectTransport

from weightline.base.errors import InputError
from weightline.base.progress import note_position
from weightline.ml.data.readers import formats
from weightline.ml.data.readers.arrow_rows import (
    is_string,
    is_too_deep,
    lengths,
    refuse_long_rows,
    rows_of,
)
from weightline.ml.data.readers.formats import Row, too_deep, too_long

# Numbers from the format's parquet.thrift.
_SIZE, _STORED_SIZE, _DATA, _DICTIONARY, _DATA_V2 = 2, 3, 5, 7, 8
_VALUES, _ENCODING, _ENCODING_V2 = 1, 2, 4
_DICTIONARY_ENCODINGS = (2, 8)


class Page(NamedTuple):
    size: int
    stored_size: int
    values: int
    is_dictionary: bool
    uses_dictionary: bool


def pages_of(local: Path, chunk: pq.ColumnChunkMetaData) -> Iterator[Page]:
    """Raises `OSError` for a damaged header, as pyarrow does."""
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
    left = chunk.num_values
    with local.open("rb") as file:
        while left > 0:
            file.seek(start)
            try:
                header = _struct(TCompactProtocol(TFileObjectTransport(file)))
                data, v2 = header.get(_DATA, {}), header.get(_DATA_V2, {})
                page = Page(
                    abs(header[_SIZE]),
                    abs(header[_STORED_SIZE]),
                    (data or v2 or header.get(_DICTIONARY, {})).get(_VALUES, 0),
                    _DICTIONARY in header,
                    data.get(_ENCODING, v2.get(_ENCODING_V2)) in _DICTIONARY_ENCODINGS,
                )
            except (TException, EOFError, LookupError, TypeError, AttributeError, RecursionError):
                raise OSError("a page's header is damaged") from None
            yield page
            start = file.tell() + page.stored_size
            left -= 0 if page.is_dictionary else page.values


def _struct(protocol: TCompactProtocol) -> dict[int, Any]:
    """Its numbers and inner structs, by field."""
    fields: dict[int, Any] = {}
    protocol.readStructBegin()
    while (field := protocol.readFieldBegin())[1] != TType.STOP:
        _, kind, number = field
        if kind == TType.I32:
            fields[number] = protocol.readI32()
        elif kind == TType.STRUCT:
            fields[number] = _struct(protocol)
        elif kind == TType.STRING:  # `skip` would decode it, and statistics may be any bytes.
            protocol.readBinary()
        else:
            protocol.skip(kind)
        protocol.readFieldEnd()
    protocol.readStructEnd()
    return fields


_BATCH_BYTES = 4_000_000
_BATCH_ROWS = 256
_STREAMED = {"buffer_size": 1 << 20, "pre_buffer": False}
_WORST_BATCH_BYTES = 100_000_000
_BYTES_PER_CHARACTER = 4  # At most, in UTF-8.
_MAX_PAGE_BYTES = 1 << 29
_MAX_EXPANSION = 30  # Of a vast page. Real text expands about four times.


def read_parquet(local: Path, name: str, columns: list[str] | None = None) -> Iterator[Row]:
    number = 0
    with _opened(local, name) as file:
        stored, rows = local.stat().st_size, file.metadata.num_rows
        for group in range(file.num_row_groups):
            size = _rows_at_once(local, name, file, group, columns, number + 1)
            for batch in file.iter_batches(size, [group], columns, use_threads=False):
                yield from rows_of(batch, name, number + 1)
                number += batch.num_rows
                note_position(local, stored * number // max(rows, 1))


def string_columns(local: Path, name: str) -> dict[str, bool]:
    """Every column, and whether it holds strings."""
    with _opened(local, name) as file:
        return {field.name: is_string(field.type) for field in file.schema_arrow}


def _rows_at_once(
    local: Path, name: str, file: pq.ParquetFile, group: int, columns: list[str] | None, first: int
) -> int:
    """How many of a group's rows can be decoded together. Vast ones are refused undecoded."""
    about = file.metadata.row_group(group)
    usual = worst = 0
    for index in range(about.num_columns):
        chunk = about.column(index)
        if columns and not any(f"{chunk.path_in_schema}.".startswith(f"{c}.") for c in columns):
            continue
        pages = list(pages_of(local, chunk))
        _refuse_vast_pages(pages, about.num_rows, chunk.path_in_schema, name, first)
        # A run of equal values takes next to no bytes in the file.
        usual += max(chunk.total_uncompressed_size, 8 * chunk.num_values)
        # Any row may fill a page. It may also repeat an entry of the dictionary, or the row above.
        is_large = chunk.total_uncompressed_size > _WORST_BATCH_BYTES
        may_fill = is_large or "DELTA_BYTE_ARRAY" in chunk.encodings
        worst += max((page.size for page in pages if may_fill or page.is_dictionary), default=0)
        if file.schema.column(index).max_repetition_level:
            worst += 8 * max((page.values for page in pages), default=0)
            if chunk.physical_type == "BYTE_ARRAY" and _may_expand(pages):
                worst += _longest_list(local, name, chunk, group, pages, first)
    by_average = _BATCH_BYTES * about.num_rows // max(1, usual)
    return max(1, min(_BATCH_ROWS, by_average, _WORST_BATCH_BYTES // max(1, worst)))


def _refuse_vast_pages(pages: list[Page], rows: int, column: str, name: str, first: int) -> None:
    """A page is decompressed whole, and a row is decoded whole."""
    longest = _BYTES_PER_CHARACTER * formats.MAX_ROW_CHARACTERS
    for page in pages:
        if page.values > rows * formats.MAX_ROW_CHARACTERS or page.size > rows * 2 * longest:
            raise too_long(f"{name}, row {first}" if rows == 1 else _rows(name, first, rows))
        allowed = max(longest, min(_MAX_EXPANSION * page.stored_size, _MAX_PAGE_BYTES))
        if page.size > allowed or page.values > formats.MAX_ROW_CHARACTERS:
            raise InputError(
                f"{_rows(name, first, rows)}: a page of {column!r} unpacks to {page.size:,} bytes "
                f"and {page.values:,} values, which is too much to decode at once. Split any row "
                f"that is longer than the limit of {formats.MAX_ROW_CHARACTERS:,} characters, or "
                "write the file with smaller row groups."
            )


def _may_expand(pages: list[Page]) -> bool:
    """Whether one list could be too long by naming a dictionary's entry again and again."""
    if not (pages and pages[0].is_dictionary):
        return False
    repeats = sum(page.values for page in pages if page.uses_dictionary) - pages[0].values
    return repeats * pages[0].size > formats.MAX_ROW_CHARACTERS


def _longest_list(
    local: Path, name: str, chunk: pq.ColumnChunkMetaData, group: int, pages: list[Page], first: int
) -> int:
    """Measured on references to the dictionary, which take four bytes however long the text."""
    column, longest = [chunk.path_in_schema], 0
    # What follows the dictionary's pages is spelled out, and would pile up in this reader.
    left = sum(page.values for page in pages if page.uses_dictionary)
    with pq.ParquetFile(local, read_dictionary=column, **_STREAMED) as file:
        size = max(1, min(_BATCH_ROWS, _BATCH_BYTES // max(page.values for page in pages)))
        for batch in file.iter_batches(size, [group], column, use_threads=False):
            refuse_long_rows(sizes := lengths(batch.column(0)), name, first)
            longest, first = max(longest, int(sizes.max())), first + batch.num_rows
            if (left := left - _count_values(batch.column(0))) <= 0:
                break
    return longest


def _rows(name: str, first: int, count: int) -> str:
    return f"{name}, rows {first} to {first + count - 1}"


def _count_values(array: pa.Array) -> int:
    """Of one nested column, or fewer: Parquet also counts each empty list."""
    while array.type.num_fields:
        array = array.field(0) if pa.types.is_struct(array.type) else array.values
    return len(array)


@contextlib.contextmanager
def _opened(local: Path, name: str) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(local, **_STREAMED) as file:
            if any(is_too_deep(field.type, 2) for field in file.schema_arrow):
                raise too_deep(name)
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(
            f"{name}: is not a whole Parquet file ({str(error).strip().rstrip('.')}). "
            "Fetch or export it again."
        ) from None
