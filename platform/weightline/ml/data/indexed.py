"""Megatron's indexed data sets: tokens in a `.bin` file, and their sequences in an `.idx` file."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from weightline.base.errors import InputError

_MAGIC = b"MMIDIDX\x00\x00"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CODES = {np.dtype(name): code for code, name in _DTYPES.items()}


def token_dtype(vocab_size: int) -> np.dtype[Any]:
    """Megatron's own choice, which stays a little short of uint16's range."""
    return np.dtype("<u2" if vocab_size < 65_500 else "<i4")


@dataclass(frozen=True)
class Index:
    dtype: np.dtype[Any]
    lengths: np.ndarray
    """The tokens in each sequence. Sequences lie one after another in the `.bin` file."""
    documents: np.ndarray
    """The sequence at which each document starts, and then the number of sequences."""


def write_index(path: Path, dtype: np.dtype[Any], lengths: ArrayLike) -> None:
    path.write_bytes(encode_index(dtype, lengths))


def encode_index(dtype: np.dtype[Any], lengths: ArrayLike) -> bytes:
    """Describe a `.bin` file in which each document is one sequence."""
    sizes = np.asarray(lengths, "<i4")
    header = _HEADER.pack(_MAGIC, _VERSION, _CODES[dtype], len(sizes), len(sizes) + 1)
    arrays = sizes, _offsets(sizes, dtype), np.arange(len(sizes) + 1, dtype="<i8")
    return b"".join([header, *(each.tobytes() for each in arrays)])


def lengths_between(ends: np.ndarray, size: int) -> np.ndarray:
    """Those of the documents in `size` tokens, of which the last may be unfinished."""
    is_unfinished = size and size not in ends[-1:]
    return np.diff(np.append(ends, size) if is_unfinished else ends, prepend=0)


def read_index(path: Path, name: str, bin_size: int) -> Index:
    """Read an `.idx` file that the user calls `name`, and check it against its `.bin` file."""

    def refuse(problem: str) -> InputError:
        return InputError(f"{name}: {problem}. Copy or make the .bin and .idx files again.")

    size = path.stat().st_size
    if size < _HEADER.size:
        raise refuse("is too short for a Megatron index")
    data = np.memmap(path, np.uint8, mode="r")
    magic, version, code, sequences, boundaries = _HEADER.unpack(data[: _HEADER.size].tobytes())
    if magic != _MAGIC:
        raise refuse("is not a Megatron index")
    if version != _VERSION:
        raise refuse(f"has version {version}, but only version {_VERSION} is known")
    if code not in _DTYPES:
        raise refuse(f"has type code {code}, which is no integer type")
    expected = _HEADER.size + 12 * sequences + 8 * boundaries
    if size not in (expected, expected + sequences):  # Multimodal sets add a byte per sequence.
        raise refuse(f"has {size:,} bytes, but its header promises {expected:,}")

    dtype = np.dtype(_DTYPES[code])
    body = data[_HEADER.size : expected]
    lengths = body[: 4 * sequences].view("<i4")
    offsets = body[4 * sequences : 12 * sequences].view("<i8")
    documents = body[12 * sequences :].view("<i8")
    if (lengths < 0).any() or (offsets != _offsets(lengths, dtype)).any():
        raise refuse("has sequences that don't follow one another")
    spans_all = boundaries and documents[0] == 0 and documents[-1] == sequences
    if not spans_all or (documents[1:] < documents[:-1]).any():
        raise refuse("has document boundaries that are out of order")
    if (described := int(lengths.sum(dtype=np.int64)) * dtype.itemsize) != bin_size:
        raise refuse(f"describes {described:,} bytes, but its .bin file has {bin_size:,}")
    return Index(dtype, lengths, documents)


def _offsets(lengths: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    return ((np.cumsum(lengths, dtype=np.int64) - lengths) * dtype.itemsize).astype("<i8")
