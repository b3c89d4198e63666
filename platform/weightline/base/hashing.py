"""The hashes behind keys and digests. Changing anything here invalidates every user's store."""

import hashlib
import json
from pathlib import Path
from typing import Any

from weightline.base.progress import working
from weightline.base.transferred import count_hashed

_PIECE_BYTES = 2**18


def fingerprint(value: Any) -> str:
    """A 128-bit name for a JSON value, whatever its key order and however its numbers are spelt."""
    text = json.dumps(_canonical(value), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def file_sha256(path: Path) -> str:
    digest, piece = hashlib.sha256(), memoryview(bytearray(_PIECE_BYTES))
    with (
        path.open("rb", buffering=0) as file,
        working("hashing", path.stat().st_size, "bytes") as work,
    ):
        while size := file.readinto(piece):
            digest.update(piece[:size])
            count_hashed(size)
            work.advance(size)
    return digest.hexdigest()


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
