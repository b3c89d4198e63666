"""Files that many artifacts refer to, stored once under their content's hash."""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from weightline.base.errors import InputError
from weightline.base.hashing import file_sha256
from weightline.base.progress import transferring, working
from weightline.store import packs
from weightline.store.disk import Disk, copy_counting
from weightline.store.manifest import Record, StoredFile
from weightline.store.storage import in_parallel
from weightline.store.store import Store

# A file may change again within one tick of its clock, so a younger one's hash is not remembered.
_SETTLED_SECONDS = 2

T = TypeVar("T")


class Memo(Record):
    """The result of a part of a stage's work, such as tokenizing one source file."""

    files: list[StoredFile]
    details: dict[str, Any] = {}


class SharedFiles:
    def __init__(self, store: Store) -> None:
        self._store = store

    def add(
        self, source: Path, path: str, is_final: bool = False, sha256: str | None = None
    ) -> StoredFile:
        """Store a file that nothing else is writing to. `path` is its name in an artifact.

        One that `is_final` is never written again, and so need not be copied. `sha256` is its
        hash, if that is known.
        """
        sha256, size = sha256 or file_sha256(source), source.stat().st_size
        if not self.holds(sha256, size):
            storage = self._store.storage
            with transferring("storing", size):
                (storage.take if is_final else storage.upload)(source, shared_path(sha256))
        return StoredFile(path=path, size=size, sha256=sha256, stored_at=shared_path(sha256))

    def add_together(self, contents: Sequence[tuple[str, bytes]]) -> list[StoredFile]:
        """Store files by their names in an artifact, the small ones in packs."""
        hashed = [(path, hashlib.sha256(data).hexdigest(), data) for path, data in contents]
        small = {sha256: data for _, sha256, data in hashed if len(data) < packs.SMALL_BYTES}
        members, places = list(small), dict[str, str]()
        for start in range(0, len(members), packs.MOST_MEMBERS):
            sizes = {each: len(small[each]) for each in members[start : start + packs.MOST_MEMBERS]}
            places |= dict.fromkeys(sizes, self.add_pack(sizes, small.__getitem__))
        for _, sha256, data in hashed:
            if sha256 not in small and not self.holds(sha256, len(data)):
                self._store.storage.write(shared_path(sha256), data)
        return [
            StoredFile(
                path=path,
                size=len(data),
                sha256=sha256,
                stored_at=places.get(sha256) or shared_path(sha256),
            )
            for path, sha256, data in hashed
        ]

    def add_pack(self, sizes: Mapping[str, int], read: Callable[[str], bytes]) -> str:
        """Return its path. `read` gives a member by its SHA-256, if the pack is not there yet."""
        path, size = packs.path_and_size(sizes)
        if self._store.storage.size(path) != size:  # One that `forget` took from is smaller.
            self._store.storage.write(path, packs.encode({each: read(each) for each in sizes}))
        return path

    def holds(self, sha256: str, size: int) -> bool:
        return self._store.storage.size(shared_path(sha256)) == size

    def recall(self, key: str) -> Memo | None:
        """A memo's files exist for as long as it does."""
        return self._store.read(f"shared/memos/{key}.json", Memo)

    def remember(self, key: str, memo: Memo) -> None:
        self._store.write(f"shared/memos/{key}.json", memo)

    def mark(self, key: str) -> None:
        """For good: a mark that says not to trust some memos must outlast them, even in `gc`."""
        self._store.storage.write(f"shared/marks/{key}", b"")

    def is_marked(self, key: str) -> bool:
        return self._store.storage.size(f"shared/marks/{key}") is not None


def shared_path(sha256: str) -> str:
    return f"shared/files/{sha256[:2]}/{sha256}"


class _Remembered:
    """A text about each of some files, which holds until that file changes."""

    def __init__(self, memory: Path) -> None:
        self._memory, self._changed = memory, False

    @functools.cached_property
    def _texts(self) -> dict[str, list[str]]:
        with contextlib.suppress(OSError, ValueError):
            return json.loads(self._memory.read_bytes())
        return {}

    def get(self, file: str, status: os.stat_result) -> str | None:
        signature, text = self._texts.get(file, ("", ""))
        return text if signature == _signature(status) else None

    def put(self, file: str, status: os.stat_result, text: str) -> None:
        if time.time() - status.st_ctime > _SETTLED_SECONDS:
            self._texts[file] = [_signature(status), text]
            self._changed = True

    def save(self) -> None:
        if self._changed:
            with contextlib.suppress(OSError):
                Disk().write(str(self._memory), json.dumps(self._texts).encode())
            self._changed = False


def _signature(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


class LocalFiles:
    """The user's own files on the submitting machine: hashed once, and stored once."""

    def __init__(self, memory: Path) -> None:
        self._memory = memory
        self._hashes = _Remembered(memory)
        self._passed = _Remembered(memory.with_name("passed.json"))
        self._copy_from: dict[str, Path | str] = {}

    def check(
        self, file: str, status: os.stat_result, rules: str, find: Callable[[str], T | None]
    ) -> T | None:
        """What `find` has against a file. One that passed by these `rules` is not read again."""
        if self._passed.get(file, status) == rules:
            return None
        if (found := find(file)) is None:
            self._passed.put(file, status, rules)
        return found

    def pin(self, file: Path | str, path: str, source: str, copy: bool = True) -> StoredFile:
        """Describe a file as it is now: `path` in its artifact, and `source` to the user."""
        try:
            size, sha256 = self._measure(file)
        except OSError as error:
            raise InputError(
                f"{source}: can't be read: {error.strerror}. Check the file."
            ) from None
        if not copy:
            return StoredFile(
                path=path, size=size, sha256=sha256, source=source, pinned_at=str(Path(file))
            )
        self._copy_from[sha256] = file
        stored_at = shared_path(sha256)
        return StoredFile(path=path, size=size, sha256=sha256, source=source, stored_at=stored_at)

    def copy_to_store(self, file: StoredFile, shared: SharedFiles) -> None:
        """Make sure that a pinned file is where its `stored_at` says."""
        if (
            file.sha256 not in self._copy_from
            or file.pinned_at
            or shared.holds(file.sha256, file.size)
        ):
            return
        # A private copy can't change between being hashed and being uploaded.
        self._memory.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=self._memory.parent) as folder,
            contextlib.suppress(FileNotFoundError),
        ):
            snapshot = Path(folder, "snapshot")
            with transferring("copying", file.size):
                sha256 = copy_counting(Path(self._copy_from[file.sha256]), snapshot, syncs=False)
            if shared.add(snapshot, file.path, is_final=True, sha256=sha256).sha256 == file.sha256:
                return
        raise _changed(file)

    def copy_packed(self, files: Sequence[StoredFile], shared: SharedFiles) -> list[StoredFile]:
        """Copy pinned files, the small ones into packs if they are many. Say where each lies."""
        small = {
            file.sha256: file
            for file in files
            if file.sha256 in self._copy_from and file.stored_at and file.size < packs.SMALL_BYTES
        }
        if len(small) < packs.FEWEST_FILES:
            small = {}

        def read(sha256: str) -> bytes:
            with (
                contextlib.suppress(FileNotFoundError),
                Path(self._copy_from[sha256]).open("rb") as file,
            ):
                content = file.read(packs.SMALL_BYTES)
                if hashlib.sha256(content).hexdigest() == sha256:
                    return content
            raise _changed(small[sha256])

        def pack(group: list[str]) -> dict[str, str]:
            path = shared.add_pack({sha256: small[sha256].size for sha256 in group}, read)
            return dict.fromkeys(group, path)

        groups = list(packs.in_groups(small, str, lambda sha256: small[sha256].size))
        with working("storing", len(groups), "packs of small files") as work:
            packed = in_parallel(work.counting(pack), groups)
        places = {each: path for some in packed for each, path in some.items()}
        others = [file for file in files if file.stored_at and file.sha256 not in places]
        with working("storing", len(others), "files") as work:
            in_parallel(work.counting(lambda file: self.copy_to_store(file, shared)), others)
        return [
            file.model_copy(update={"stored_at": places[file.sha256]})
            if file.stored_at and file.sha256 in places
            else file
            for file in files
        ]

    def save(self) -> None:
        """It only saves time, so a project that is read-only or full does without."""
        self._hashes.save()
        self._passed.save()

    def _measure(self, file: Path | str) -> tuple[int, str]:
        status = os.stat(file)  # noqa: PTH116 - pathlib is several times slower.
        if (sha256 := self._hashes.get(str(file), status)) is None:
            sha256 = file_sha256(Path(file))
            self._hashes.put(str(file), status, sha256)
        return status.st_size, sha256


def _changed(file: StoredFile) -> InputError:
    return InputError(
        f"{file.source}: changed while it was being read. Run again once it is complete."
    )
