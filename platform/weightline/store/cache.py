"""A node's checked copies of stored files, bounded in size."""

import contextlib
import fcntl
import math
import os
import shutil
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from weightline.base.errors import DamagedFile, InputError, StoreError, StoreUnavailable
from weightline.base.hashing import file_sha256, fingerprint
from weightline.base.progress import transferring
from weightline.store import packs
from weightline.store.disk import Disk, is_full_disk
from weightline.store.filesystems import describe, is_url, open_filesystem
from weightline.store.manifest import StoredFile
from weightline.store.network_disks import can_pass, despite_hiccups, refresh
from weightline.store.storage import Storage, in_parallel, is_bucket
from weightline.store.web import download_from_hub, download_over_http, http_status

DEFAULT_LIMIT = 50 * 10**9
_VERSION_FIELDS = ("generation", "ETag", "etag", "Content-MD5", "Digest", "blob_id", "mtime")
_HELD_PER_THREAD = 2
_INDEXES_KEPT = 1024
_LEAST_BYTES_NOTED = 2**22
# Every entry gets this modification time, so any later write shows. The access time orders them.
_UNTOUCHED_NS = 10**18
# Trimming leaves this share free, so that small files don't each cost a scan of the folder.
_SLACK = 0.01

R = TypeVar("R")


def remote_version(info: dict[str, Any]) -> str | None:
    """What changes when a remote file does, from its fsspec `info`."""
    marks = (str(info[field]).strip('"') for field in _VERSION_FIELDS if info.get(field))
    return next(marks, None)


def link_or_copy(source: Path, target: Path) -> None:
    """For files that nobody writes to."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, target)


def configured_limit() -> int:
    if not (text := os.environ.get("WEIGHTLINE_CACHE_GB")):
        return DEFAULT_LIMIT
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 10**9)
    raise InputError(f"WEIGHTLINE_CACHE_GB is {text}. Use a number of gigabytes, such as 200.")


class FileCache:
    """Safe among threads and processes, which download each file once between them."""

    def __init__(
        self, storage: Storage, folder: Path, limit: int | None = None, checks: Path | None = None
    ) -> None:
        """`checks` is a folder of one job's, whose processes then hash a large file only once."""
        self._storage, self._checks = storage, checks
        self._folder = _CacheFolder(folder, configured_limit() if limit is None else limit)
        self._checked: dict[Path, tuple[object, ...]] = {}
        self._indexes: dict[str, dict[str, packs.Place]] = {}
        self._thread = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return FileCache, (self._storage, self._folder.path, self._folder.limit, self._checks)

    def fetch(self, file: StoredFile) -> Path:
        """A local path whose content has been checked. Never write to it.

        Open it soon: once this thread has fetched two more files, it may be evicted.
        """
        if in_place := self._in_place(file):
            if not self._on_shared_disk(in_place, lambda: self._is_intact(in_place, file)):
                raise self._mismatch(file)
            return in_place
        name = file.sha256 or fingerprint([file.pinned_at, file.version])
        with self._explained(), self._folder.locked(name) as cached:
            if not (_is_untouched(cached) and self._is_intact(cached, file)):
                self._download(file, cached)
            _mark_used(cached)
            holds = vars(self._thread).setdefault("holds", deque(maxlen=_HELD_PER_THREAD))
            holds.append(_Hold(cached))
        return cached

    def read_packed(self, file: StoredFile) -> bytes:
        """The checked content of a file in a pack, with no entry of its own in the cache."""
        with self._explained():
            if (content := self._from_pack(file)) is None:
                raise self._mismatch(file)
        return content

    def gather(self, files: Iterable[StoredFile], folder: Path) -> Path:
        """Lay files out under their names, without copying. Read them; never write to them."""

        def link(file: StoredFile) -> None:
            target = folder / file.path
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            if self._in_place(file):
                target.symlink_to(self.fetch(file))
            else:
                link_or_copy(self.fetch(file), target)  # So that it outlives the cache's own.

        folder.mkdir(parents=True, exist_ok=True)
        files = list(files)
        with transferring("fetching", sum(file.size for file in files)):
            in_parallel(link, files)
        return folder

    def adopt(self, file: StoredFile, local: Path) -> None:
        """Take over a file that was just uploaded, so that this node never downloads it."""
        if not file.sha256 or self._in_place(file):
            return
        with contextlib.suppress(OSError), self._folder.locked(file.sha256, wait=False) as cached:
            # From another disk, a copy would cost too much.
            if local.stat().st_dev == cached.parent.stat().st_dev:
                with self._folder.room_for(file.size):
                    _mark_used(local.replace(cached))

    def forget(self, file: StoredFile) -> None:
        if file.sha256 and not self._in_place(file):
            with contextlib.suppress(OSError):
                self._folder.drop(file.sha256)

    def clear(self) -> None:
        """Drop every file that is not in use."""
        with self._explained():
            self._folder.trim(-1)

    def _in_place(self, file: StoredFile) -> Path | None:
        if packs.is_packed(file):
            return None
        location = file.pinned_at or self._storage.uri(str(file.stored_at))
        return None if is_url(location) else Path(location)

    def _on_shared_disk(self, path: Path | str, read: Callable[[], R]) -> R:
        """Neither an old look at the folder nor an outage may pass for a damaged file."""

        def once() -> R:
            refresh(path)
            try:
                return despite_hiccups(read)()
            except OSError as error:
                if can_pass(error):
                    raise Disk().explain(error, f"can't read {path}") from None
                raise

        return self._storage.outlasting_outages(once)

    def _from_pack(self, file: StoredFile) -> bytes | None:
        """A bucket's pack is downloaded once, and again only if that copy lacks the file."""
        stored_at, sha256 = str(file.stored_at), str(file.sha256)
        if self._storage.on_disk:
            path = self._storage.uri(stored_at)
            with contextlib.suppress(OSError):  # The careful way is slower, and says what is wrong.
                if (content := self._member(path, sha256)) is not None:
                    return content
            return self._on_shared_disk(path, lambda: self._member(path, sha256))
        name = packs.CACHED_AS + stored_at.rpartition("/")[2]
        if (content := self._member(f"{self._folder.path}/{name}", sha256)) is not None:
            return content
        with self._folder.locked(name) as cached:
            if (content := self._member(str(cached), sha256)) is not None:
                return content  # Another has fetched it meanwhile.
            partial = cached.with_suffix(".partial")
            try:
                self._storage.download(stored_at, partial)
                with self._folder.room_for(partial.stat().st_size):
                    _mark_used(partial.replace(cached))
            except FileNotFoundError:
                return None
            finally:
                partial.unlink(missing_ok=True)
            return self._member(str(cached), sha256)

    def _member(self, path: str, sha256: str) -> bytes | None:
        """It needs no lock, since what it reads is checked."""
        with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as pack:  # noqa: PTH123 - pathlib is several times slower.
            place = self._indexes.get(path, {}).get(sha256)
            if place and (content := packs.read_member(pack, sha256, place)) is not None:
                return content
            if len(self._indexes) > _INDEXES_KEPT:
                self._indexes.clear()
            pack.seek(0)
            places = self._indexes[path] = packs.read_places(pack)
            if not self._storage.on_disk:
                _mark_used(Path(path))
            return packs.read_member(pack, sha256, places[sha256]) if sha256 in places else None
        return None

    def _is_intact(self, path: Path, file: StoredFile) -> bool:
        if not path.is_file() or path.stat().st_size != file.size:
            return False
        state = _state(path, file)
        if self._checked.get(path) != state and file.sha256 and not self._has_its_hash(path, file):
            return False
        self._checked[path] = state
        return True

    def _has_its_hash(self, path: Path, file: StoredFile) -> bool:
        with self._note_of_check(path, file) as note:
            if note and note.exists():
                return True
            if (is_right := file_sha256(path) == file.sha256) and note:
                _leave(note)
            return is_right

    @contextlib.contextmanager
    def _note_of_check(self, path: Path, file: StoredFile) -> Iterator[Path | None]:
        """It exists if the job has found this very file whole. Others wait while it is held."""
        with contextlib.ExitStack() as stack:
            note = None
            if self._checks and file.size >= _LEAST_BYTES_NOTED:
                name = fingerprint([str(path), _state(path, file)])
                with contextlib.suppress(OSError):  # It only saves time.
                    note = stack.enter_context(_CacheFolder(self._checks, 0).locked(name))
            yield note

    def _download(self, file: StoredFile, cached: Path) -> None:
        partial = cached.with_suffix(".partial")
        cached.unlink(missing_ok=True)
        partial.unlink(missing_ok=True)
        try:
            with self._folder.room_for(file.size), transferring("fetching", file.size):
                if not (self._copy(file, partial) and self._is_intact(partial, file)):
                    raise self._mismatch(file)
                _mark_used(partial)
                partial.replace(cached)
            self._checked[cached] = _state(cached, file)
            with self._note_of_check(cached, file) as note:
                if note:
                    _leave(note)
        finally:
            self._checked.pop(partial, None)
            partial.unlink(missing_ok=True)

    def _copy(self, file: StoredFile, target: Path) -> bool:
        """False if the file is gone, or is another version than the pinned one."""
        if packs.is_packed(file):
            if (content := self._from_pack(file)) is not None:
                target.write_bytes(content)
                self._checked[target] = _state(target, file)
            return content is not None
        url = file.pinned_at
        try:
            if url is None:
                self._download_from(self._storage, str(file.stored_at), file, target)
                return True
            # The version is asked afterwards, so that a change during the download shows too.
            if is_bucket(url):
                bucket, path = self._storage.bucket_of(url)
                self._download_from(bucket, path, file, target)
                return bool(file.sha256) or remote_version(bucket.info(path) or {}) == file.version
            return self._storage.outlasting_outages(lambda: _copy_from_web(url, file, target))
        except FileNotFoundError:
            return False

    def _download_from(self, storage: Storage, path: str, file: StoredFile, target: Path) -> None:
        if storage.download(path, target) == file.sha256:  # Then it need not be read again.
            self._checked[target] = _state(target, file)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = "the disk is full" if is_full_disk(error) else error.strerror or error
            raise StoreError(
                f"can't use the cache in {self._folder.path}: {reason}. "
                "Point WEIGHTLINE_CACHE at a local disk with room, or lower WEIGHTLINE_CACHE_GB."
            ) from None

    def _mismatch(self, file: StoredFile) -> Exception:
        if file.pinned_at:
            return InputError(
                f"{file.source or file.pinned_at} has changed or gone since it was pinned. "
                "Restore it, or run with --fresh to read the sources anew."
            )
        uri = self._storage.uri(str(file.stored_at))
        return DamagedFile(
            f"{uri} is missing or damaged. `weightline verify` shows what is affected, "
            "and with --repair removes it, so that the next run builds it again."
        )


class _Hold:
    """Keeps an entry from eviction for as long as this object lives."""

    def __init__(self, entry: Path) -> None:
        descriptor = os.open(entry, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)


class _CacheFolder:
    """A folder of bounded size that the threads and processes of a node share.

    An entry NAME changes only under NAME.lock, and is written as NAME.partial. Readers hold a
    shared lock on the entry itself. The kernel drops the locks of a process that dies.
    """

    def __init__(self, path: Path, limit: int) -> None:
        self.path, self.limit = path, limit
        self._added_since_scan = math.inf

    @contextlib.contextmanager
    def locked(self, name: str, wait: bool = True) -> Iterator[Path]:
        """Give the entry's path. Without `wait`, raise BlockingIOError if another has it."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = self.path / f"{name}.lock"
        while True:
            with lock.open("ab") as file:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                try:
                    # Each holder removes the lock file, so the one we waited for may be obsolete.
                    if _is_at(lock, file.fileno()):
                        try:
                            yield self.path / name
                        finally:
                            lock.unlink(missing_ok=True)
                        return
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough after a fork.

    @contextlib.contextmanager
    def room_for(self, size: int) -> Iterator[None]:
        self._added_since_scan += size
        slack = _SLACK * self.limit
        if due := self._added_since_scan > slack:
            self._added_since_scan = 0
            self.trim(self.limit - slack - size)
        yield
        if due:  # Others may have counted on the same room.
            self.trim(self.limit - slack)

    def trim(self, size: float) -> None:
        """Drop what dead processes left, then the entries that were used longest ago."""
        entries = []
        for path in self.path.glob("*"):
            if path.suffix in (".partial", ".lock"):
                with contextlib.suppress(BlockingIOError), self.locked(path.stem, wait=False):
                    path.with_suffix(".partial").unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_atime_ns, status.st_size, path))
        used = sum(length for _, length, _ in entries)
        for _, length, path in sorted(entries):
            if used <= size:
                break
            if not path.suffix and self.drop(path.name):
                used -= length

    def drop(self, name: str) -> bool:
        """Remove an entry, unless it is in use."""
        try:
            with self.locked(name, wait=False) as entry, entry.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                entry.unlink()
        except FileNotFoundError:
            pass
        except BlockingIOError:
            return False
        return True


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _copy_from_web(url: str, file: StoredFile, target: Path) -> bool:
    fs = open_filesystem(url, {})
    try:
        if url.startswith("hf://"):
            download_from_hub(fs.url(url), target)
        elif url.startswith(("http://", "https://")):
            download_over_http(fs, url, target)
        else:
            fs.get_file(url, str(target))
        return bool(file.sha256) or remote_version(fs.info(url)) == file.version
    except Exception as error:  # Each client has exception types of its own.
        # The HTTP client's `info` raises FileNotFoundError from any failure.
        cause = error.__cause__ or error
        status = getattr(cause, "status", None) or http_status(error)
        if is_full_disk(error):
            raise
        if status in (404, 410) or isinstance(cause, FileNotFoundError):
            return False
        failure = f"can't download {file.source or url}: {describe(cause, {})}."
        if status in (401, 403):
            raise InputError(f"{failure} Check the URL and its access.") from None
        raise StoreUnavailable(f"{failure} Check the network.") from None


def _state(path: Path, file: StoredFile) -> tuple[object, ...]:
    status = path.stat()
    return file.sha256, status.st_ino, status.st_mtime_ns


def _leave(note: Path) -> None:
    with contextlib.suppress(OSError):
        note.touch()


def _is_untouched(entry: Path) -> bool:
    return entry.is_file() and entry.stat().st_mtime_ns == _UNTOUCHED_NS


def _mark_used(entry: Path) -> None:
    os.utime(entry, ns=(time.time_ns(), _UNTOUCHED_NS))
