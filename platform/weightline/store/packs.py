"""Packs: many small files in one object.

A pack is a line of JSON, which gives its members' sizes by their SHA-256, and then their bytes in
that order. A record names only the pack and the SHA-256, so `forget` can take a member out of a
pack and leave every record as it is.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, NamedTuple, TypeVar

from weightline.store.manifest import StoredFile

FOLDER = "shared/packs"
SMALL_BYTES = 1 << 20
"""From this size on, a file is an object of its own."""
FEWEST_FILES = 100
"""Fewer small files are not worth packing."""
MOST_MEMBERS = 4096
MOST_INDEX_BYTES = 80 * MOST_MEMBERS
CACHED_AS = "pack-"
"""The start of a pack's name in a node's cache."""

_USUAL_FILES, _USUAL_BYTES = 256, 8 << 20
_MOST_FILES, _MOST_BYTES = 2048, 32 << 20

T = TypeVar("T")


class Place(NamedTuple):
    offset: int
    size: int


def in_groups(
    items: Iterable[T], mark: Callable[[T], str], size: Callable[[T], int]
) -> Iterator[list[T]]:
    """Runs of items that are each about a pack's worth. `mark` is a hash of an item, in hex.

    An item ends its group or not by its own mark and size. So one that is changed, added or
    removed leaves the other groups as they were.
    """
    group, total = [], 0
    for item in items:
        group.append(item)
        total += size(item)
        chance = max(1 / _USUAL_FILES, size(item) / _USUAL_BYTES)
        is_full = len(group) == _MOST_FILES or total >= _MOST_BYTES
        if is_full or int(mark(item)[:8], 16) < chance * 16**8:
            yield group
            group, total = [], 0
    if group:
        yield group


def is_packed(file: StoredFile) -> bool:
    return (file.stored_at or "").startswith(FOLDER)


def path_and_size(sizes: Mapping[str, int]) -> tuple[str, int]:
    """Those of the pack with these members."""
    index = _index(sizes)
    name = hashlib.sha256(index).hexdigest()
    return f"{FOLDER}/{name[:2]}/{name}", len(index) + sum(sizes.values())


def encode(contents: Mapping[str, bytes]) -> bytes:
    sizes = {sha256: len(content) for sha256, content in contents.items()}
    return b"".join([_index(sizes), *contents.values()])


def read_places(pack: IO[bytes]) -> dict[str, Place]:
    """By SHA-256, from the start of a pack. One whose index is damaged has none."""
    line, places = b"", {}
    while b"\n" not in line and len(line) < MOST_INDEX_BYTES and (more := pack.read(1 << 15)):
        line += more
    line = line.partition(b"\n")[0]
    offset = len(line) + 1
    try:
        for sha256, size in json.loads(line).items():
            if not (isinstance(size, int) and 0 <= size < SMALL_BYTES):
                return {}
            places[sha256] = Place(offset, size)
            offset += size
    except (ValueError, AttributeError, RecursionError):
        return {}
    return places


def read_member(pack: IO[bytes], sha256: str, place: Place) -> bytes | None:
    """None if those bytes are not the member's."""
    pack.seek(place.offset)
    content = pack.read(place.size)
    return content if hashlib.sha256(content).hexdigest() == sha256 else None


def _index(sizes: Mapping[str, int]) -> bytes:
    return json.dumps(sizes, separators=(",", ":")).encode() + b"\n"
