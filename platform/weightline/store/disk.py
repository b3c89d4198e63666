"""Objects as files in a folder, and what to say when a disk is full or read-only."""

import contextlib
import errno
import hashlib
import itertools
import os
import shutil
import sqlite3
import stat
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, TypeVar

from weightline.base.errors import StoreError, StoreUnavailable
from weightline.base.hashing import file_sha256
from weightline.base.transferred import count_transferred
from weightline.store.network_disks import DELETED_BUT_OPEN, can_pass, despite_hiccups, refresh

_PIECE_BYTES = 2**20
_BYTES_AT_ONCE = 256 * 2**20
_LEAST_FREE_BYTES = 2**20
_SQLITE_FAULTS = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
)

R = TypeVar("R")


def is_full_disk(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Disk:
    """Has the methods of `Bucket`, and `take`."""

    @despite_hiccups
    def read(self, path: str) -> bytes:
        return _fresh(path).read_bytes()

    @despite_hiccups
    def read_start(self, path: str, size: int) -> bytes:
        with _fresh(path).open("rb") as file:
            return file.read(size)

    @despite_hiccups
    def open(self, path: str) -> IO[bytes]:
        return _fresh(path).open("rb")

    @despite_hiccups
    def info(self, path: str) -> dict[str, Any]:
        return _info(_fresh(path))

    @despite_hiccups
    def write(self, path: str, data: bytes) -> None:
        _place(_fresh(path), lambda file: file.write_bytes(data), os.replace)

    @despite_hiccups
    def create(self, path: str, data: bytes) -> bool:
        try:
            _place(_fresh(path), lambda file: file.write_bytes(data), os.link)
        except FileExistsError:
            if not _fresh(path).exists():  # It is a file where a folder should be.
                raise
            return False
        return True

    @despite_hiccups
    def upload(self, source: Path, path: str) -> str | None:
        return _place(
            _fresh(path), lambda file: copy_counting(source, file, syncs=True), os.replace
        )

    @despite_hiccups
    def take(self, source: Path, path: str) -> str | None:
        def fill(file: Path) -> str | None:
            if not _link(source, file):
                return copy_counting(source, file, syncs=True)
            with ThreadPoolExecutor(1) as pool:  # Syncing waits for the disk, and hashing does not.
                hashing = pool.submit(file_sha256, file)
                _sync(file)
                return hashing.result()

        return _place(_fresh(path), fill, os.replace)

    def copy(self, source: str, path: str) -> None:
        self.upload(_fresh(source), path)

    def downloader(self, target: Path) -> Callable[[str], str | None]:
        return despite_hiccups(lambda path: copy_counting(_fresh(path), target, syncs=False))

    @despite_hiccups
    def children(self, prefix: str) -> list[str]:
        return [
            path.name
            for path in _fresh(prefix).iterdir()
            if path.suffix != ".partial" and not DELETED_BUT_OPEN.fullmatch(path.name)
        ]

    @despite_hiccups
    def find(self, prefix: str) -> dict[str, dict[str, Any]]:
        def unless_gone(error: OSError) -> None:
            # A folder that can't be read must not look empty.
            if not self.is_missing(error):
                raise error

        refresh(prefix)
        found = {}
        for folder, _, names in os.walk(prefix, onerror=unless_gone):
            for name in itertools.filterfalse(DELETED_BUT_OPEN.fullmatch, names):
                with contextlib.suppress(FileNotFoundError):
                    found[f"{folder}/{name}"] = _info(Path(folder, name))
        return found

    @despite_hiccups
    def delete(self, path: str) -> None:
        _fresh(path).unlink()

    def remove_empty_folders(self, prefix: str) -> None:
        for folder, _, _ in os.walk(prefix, topdown=False):
            with contextlib.suppress(OSError):
                Path(folder).rmdir()

    def is_missing(self, error: Exception) -> bool:
        return isinstance(error, FileNotFoundError | NotADirectoryError)

    def explain(self, error: Exception, failure: str) -> StoreError:
        if is_full_disk(error):
            return StoreError(f"{failure}: the disk is full. Free some space, then run again.")
        if getattr(error, "errno", None) == errno.EROFS:
            return StoreError(
                f"{failure}: it is read-only. Make it writable, or work in a copy of the project."
            )
        reason = getattr(error, "strerror", None) or error
        if can_pass(error):
            return StoreUnavailable(
                f"{failure}: the disk or its server is not working ({reason}). "
                "Check the mount, or try again later."
            )
        return StoreError(f"{failure}: {reason}. Check the folder and its permissions.")


def _fresh(path: str) -> Path:
    refresh(path)
    return Path(path)


def _info(path: Path) -> dict[str, Any]:
    status = path.stat()
    kind = "directory" if stat.S_ISDIR(status.st_mode) else "file"
    return {"type": kind, "size": status.st_size, "mtime": status.st_mtime}


def _link(source: Path, target: Path) -> bool:
    """Only if the file has no other name, and the owner and permissions that a copy would get."""
    target.touch()
    new, given = target.stat(), source.stat()
    target.unlink()
    alike = ("st_dev", "st_uid", "st_gid", "st_mode", "st_nlink")
    if any(getattr(new, name) != getattr(given, name) for name in alike):
        return False
    try:
        target.hardlink_to(source.resolve())
    except OSError:  # Some file systems have no links, and none reaches across mounts.
        return False
    os.utime(target)  # `gc` spares what has only just been stored.
    return True


def copy_counting(source: Path, target: Path, syncs: bool) -> str | None:
    """A large file goes in pieces, so that a slow disk shows progress and a hung one does not.

    Its SHA-256 is taken on the way, and returned.
    """
    if (size := source.stat().st_size) <= _BYTES_AT_ONCE:
        shutil.copyfile(source, target)
        count_transferred(size)
        return None
    digest = hashlib.sha256()
    with source.open("rb") as reader, target.open("wb") as writer:
        while piece := reader.read(_PIECE_BYTES):
            writer.write(piece)
            digest.update(piece)
            count_transferred(len(piece))
            # Or the system would take gigabytes at once, and the last sync would show nothing.
            if syncs and writer.tell() % _BYTES_AT_ONCE == 0:
                os.fsync(writer.fileno())
    return digest.hexdigest()


def _place(target: Path, fill: Callable[[Path], R], place: Callable[[Path, Path], None]) -> R:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        filled = fill(partial)
        _sync(partial)
        place(partial, target)
        _sync(target.parent)
        return filled
    finally:
        partial.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def disk_fault(error: BaseException, folders: Sequence[Path]) -> StoreError | None:
    """The full or read-only disk behind any library's error, or None if that is not the cause.

    Many errors name no file. Then `folders` are the places to look at.
    """
    for cause in _causes(error):
        if isinstance(cause, sqlite3.Error):
            code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
            if code in _SQLITE_FAULTS and (fault := unwritable(folders)):
                return fault
            if code == sqlite3.SQLITE_FULL:
                return _full(_either(folders))
        elif isinstance(cause, OSError):
            place = cause.filename2 or cause.filename
            if is_full_disk(cause):
                return _full(place) if place else unwritable(folders) or _full(_either(folders))
            if str(cause.strerror).startswith("No usable temporary directory"):
                return StoreError(
                    "can't write in any temporary folder: the disk is full or read-only. "
                    "Free some space, or point TMPDIR at a folder with room, then run again."
                )
            if cause.errno == errno.EROFS:
                return _read_only(place or _either(folders))
            if cause.errno in (errno.EACCES, errno.EPERM) and place:
                return StoreError(
                    f"can't use {place}: permission denied. Correct its permissions, or work in "
                    "a copy of the project that is yours."
                )
    return None


def unwritable(folders: Sequence[Path], room: int = _LEAST_FREE_BYTES) -> StoreError | None:
    """What is wrong with the first folder that is read-only, or lacks `room` bytes."""
    for folder in folders:
        if not os.access(_nearest(folder), os.W_OK):
            return _read_only(folder)
        usage = shutil.disk_usage(_nearest(folder))
        if usage.free < room and usage.total:  # Some file systems in containers report no size.
            return _full(folder)
    return None


def require_writable(folder: Path, room: int = _LEAST_FREE_BYTES) -> None:
    if fault := unwritable([folder], room):
        raise fault


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _nearest(folder: Path) -> Path:
    return next(each for each in [folder, *folder.absolute().parents] if os.access(each, os.F_OK))


def _either(folders: Sequence[Path]) -> str:
    return " or ".join(map(str, folders)) or "a file"


def _full(place: object) -> StoreError:
    return StoreError(
        f"can't write {place}: the disk is full. What is stored is unharmed. "
        "Free some space, then run again."
    )


def _read_only(place: object) -> StoreError:
    return StoreError(
        f"can't write {place}: it is read-only. Make it writable, or work in a copy of the project."
    )
