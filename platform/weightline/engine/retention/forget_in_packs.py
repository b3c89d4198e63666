"""What `forget` does with packs, which may hold a file that goes beside files that stay."""

import contextlib
import io
from collections.abc import Collection, Container
from pathlib import Path

from weightline.store import packs
from weightline.store.storage import Storage, in_parallel


def packs_holding(
    storage: Storage, paths: list[str], contents: Collection[str | None]
) -> list[str]:
    """Also those whose index is damaged, since they could hold anything."""

    def holds(path: str) -> bool:
        members = packs.read_places(io.BytesIO(storage.read_start(path, packs.MOST_INDEX_BYTES)))
        return not members or any(sha256 in contents for sha256 in members)

    paths = paths if contents else []
    return [path for path, is_so in zip(paths, in_parallel(holds, paths), strict=True) if is_so]


def take_out(storage: Storage, path: str, contents: Container[str | None]) -> None:
    """In one write, so that the other members can be read at every moment."""
    pack = io.BytesIO(storage.read(path) or b"")
    if not (places := packs.read_places(pack)):
        storage.delete(path)  # None of its members could be read any more.
        return
    data = pack.getbuffer()
    kept = {
        sha256: bytes(data[offset : offset + size])
        for sha256, (offset, size) in places.items()
        if sha256 not in contents
    }
    storage.write(path, packs.encode(kept))


def is_copy_with(entry: Path, contents: Container[str | None]) -> bool:
    """Whether an entry of a node's cache is a pack with any of these."""
    if entry.name.startswith(packs.CACHED_AS):
        with contextlib.suppress(FileNotFoundError), entry.open("rb") as pack:
            return any(sha256 in contents for sha256 in packs.read_places(pack))
    return False
