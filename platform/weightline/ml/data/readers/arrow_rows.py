"""Rows from Arrow's own files, and Arrow's values as those of JSON."""

import contextlib
import datetime
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from weightline.base.errors import InputError
from weightline.base.progress import note_position
from weightline.ml.data.readers import formats
from weightline.ml.data.readers.formats import Row, Struct, too_deep, too_long


def refuse_long_rows(sizes: Any, name: str, first: int) -> None:
    if (over := np.flatnonzero(sizes > formats.MAX_ROW_CHARACTERS)).size:
        raise too_long(f"{name}, row {first + over[0]}")


def lengths(array: pa.Array) -> Any:
    """Of each row, without making Python's objects: its characters, and 1 for any other value."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return lengths(array.storage)
    if pa.types.is_dictionary(kind):
        return np.append(lengths(array.dictionary), 0)[array.indices.fill_null(-1).to_numpy()]
    if pa.types.is_struct(kind):
        return sum(map(lengths, array.flatten()), np.zeros(len(array), np.int64))
    if pa.types.is_map(kind):
        return lengths(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if kind.num_fields:
        counts = pc.list_value_length(array).fill_null(0).to_numpy()
        if not _has_lengths(kind.value_type):
            return counts.astype(np.int64)
        ends = np.concatenate([[0], lengths(array.flatten()).cumsum()])[counts.cumsum()]
        return np.diff(ends, prepend=0)
    if not _has_lengths(kind):
        return np.ones(len(array), np.int64)
    array = array.cast(pa.large_string()) if kind == pa.string_view() else array
    measure = pc.utf8_length if is_string(kind) else pc.binary_length
    return measure(array).fill_null(0).to_numpy().astype(np.int64)


def _has_lengths(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return True
    is_bytes = kind in (pa.binary(), pa.large_binary())
    return is_bytes or is_string(kind) or pa.types.is_dictionary(kind) or kind.num_fields > 0


def is_string(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return is_string(kind.value_type)
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_too_deep(kind: pa.DataType, depth: int) -> bool:
    children = (kind.field(index).type for index in range(kind.num_fields))
    return any(depth > formats.MAX_NESTING or is_too_deep(child, depth + 1) for child in children)


_BATCH_ROWS = 64
_FILE_FORMAT = b"ARROW1"  # `save_to_disk` writes the stream format, and Feather this one.


def read_arrow(local: Path, name: str, columns: list[str] | None = None) -> Iterator[Row]:
    number = 1
    with _opened(local, name) as (_, batches):
        for whole in batches:
            batch = whole if columns is None else whole.select(columns)
            batch.validate(full=True)  # Nothing else checks the offsets of a mapped file.
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                yield from rows_of(batch.slice(start, _BATCH_ROWS), name, number + start)
            number += batch.num_rows


def string_columns(local: Path, name: str) -> dict[str, bool]:
    """Every column, and whether it holds strings."""
    with _opened(local, name) as (schema, _):
        return {field.name: is_string(field.type) for field in schema}


def rows_of(batch: pa.RecordBatch, name: str, first: int) -> Iterator[Row]:
    if batch.nbytes > formats.MAX_ROW_CHARACTERS:
        refuse_long_rows(sum(map(lengths, batch.columns)), name, first)
    nested = {
        field.name: field.type
        for field in batch.schema
        if field.type.num_fields or isinstance(field.type, pa.BaseExtensionType)
    }
    for number, values in enumerate(batch.to_pylist(), first):
        place = f"{name}, row {number}"
        try:
            values |= {key: _as_in_json(values[key], kind) for key, kind in nested.items()}
        except (ValueError, RecursionError):
            raise InputError(f"{place}: is not valid JSON. Correct or remove the row.") from None
        yield Row(place, Struct(values))


def _as_in_json(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):  # How `datasets` keeps objects that differ in their keys.
        return json.loads(value)
    if pa.types.is_struct(kind):
        struct = Struct({each.name: _as_in_json(value[each.name], each.type) for each in kind})
        struct.only_null = {each.name for each in kind if pa.types.is_null(each.type)}
        return struct
    if pa.types.is_map(kind):
        members = {str(key): _as_in_json(each, kind.item_type) for key, each in value}
        return members if len(members) == len(value) else value  # No object repeats a key.
    if kind.num_fields == 1 and isinstance(value, list):
        return [_as_in_json(each, kind.field(0).type) for each in value]
    if isinstance(value, datetime.date):  # Arrow's JSON reader makes these of such strings.
        return value.isoformat().removesuffix("T00:00:00")
    return value


@contextlib.contextmanager
def _opened(local: Path, name: str) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    try:
        with pa.memory_map(str(local)) as file:
            is_stream = file.read(len(_FILE_FORMAT)) != _FILE_FORMAT
            file.seek(0)
            if is_stream:
                batches = reader = pa.ipc.open_stream(file)
            else:
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            if any(is_too_deep(field.type, 2) for field in reader.schema):
                raise too_deep(name)

            def noting_position() -> Iterator[pa.RecordBatch]:
                position = 0
                for batch in batches:
                    yield batch
                    position = (
                        file.tell() if is_stream else position + batch.get_total_buffer_size()
                    )
                    note_position(local, position)

            yield reader.schema, noting_position()
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(
            f"{name}: is not a whole Arrow file ({str(error).strip().rstrip('.')}). "
            "Fetch or save it again."
        ) from None
