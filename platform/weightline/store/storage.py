"""Named objects on a disk or in a bucket, with one behaviour and one set of errors."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from weightline.base.errors import StoreError, StoreMisconfigured, StoreUnavailable, WeightlineError
from weightline.store.bucket import PROTOCOLS, Bucket
from weightline.store.disk import Disk
from weightline.store.filesystems import is_url

TRANSFERS_AT_ONCE = 8
OUTAGE_PATIENCE = 6 * 3600.0
"""How long orchestrators and workers wait for a store that has answered before."""

T = TypeVar("T")
R = TypeVar("R")


class Entry(NamedTuple):
    path: str
    size: int
    modified: float


def in_parallel(action: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Hide a bucket's latency. Results come in order."""
    with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
        return list(pool.map(action, items))


def is_bucket(url: str) -> bool:
    return is_url(url) and url.partition("://")[0] in PROTOCOLS


class Storage:
    """Paths are relative to the root, and no write is ever visible in part.

    None, an empty listing and FileNotFoundError mean that the store said so. An outage raises
    StoreUnavailable, and any other fault a StoreError.
    """

    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        self.patience = 0.0
        """For how many seconds an operation is tried again while the store does not answer."""
        self.on_outage: Callable[[StoreUnavailable], None] = lambda error: None
        self.url = url.removeprefix("file://").rstrip("/")
        self.options = dict(options or {})
        self.on_disk = not is_url(self.url) and not url.endswith("://")
        self._root = self.url.split("://", 1)[-1]
        if "@" in self._root.split("/")[0] and not self.on_disk:
            raise StoreMisconfigured(
                "The store's URL holds credentials. Put them in the environment or storage_options."
            )
        if not self.on_disk and not is_bucket(self.url):
            raise StoreMisconfigured(
                f"{url} can't be a store. Use a folder, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX."
            )
        self._backend = Disk() if self.on_disk else Bucket(self.url, self.options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.url, self.options), {"patience": self.patience}

    def uri(self, path: str) -> str:
        return f"{self.url}/{path}"

    def options_for(self, url: str) -> dict[str, Any]:
        """The store's options also serve source data that speaks the same protocol."""
        own, other = (each.split("://")[0].replace("gcs", "gs") for each in (self.url, url))
        return self.options if own == other else {}

    def bucket_of(self, url: str) -> tuple["Storage", str]:
        """The bucket that holds some source data, as patient as this one, and the path in it."""
        protocol, _, rest = url.partition("://")
        name, _, path = rest.partition("/")
        bucket = Storage(f"{protocol}://{name}", self.options_for(url))
        bucket.patience, bucket.on_outage = self.patience, self.on_outage
        return bucket, path

    def read(self, path: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return self._do("read", path, self._backend.read)
        return None

    def read_start(self, path: str, size: int) -> bytes:
        """At most `size` bytes. None at all if there is no such object."""
        with contextlib.suppress(FileNotFoundError):
            return self._do("read", path, lambda full: self._backend.read_start(full, size))
        return b""

    def open(self, path: str) -> IO[bytes]:
        """Errors while reading from it are the client's own; `download` explains and waits."""
        return self._do("read", path, self._backend.open)

    def info(self, path: str) -> dict[str, Any] | None:
        """What the backend says of an object. A folder is none."""
        with contextlib.suppress(FileNotFoundError):
            info = self._do("read", path, self._backend.info)
            return info if info["type"] == "file" else None
        return None

    def size(self, path: str) -> int | None:
        return info["size"] if (info := self.info(path)) else None

    def entry(self, path: str) -> Entry | None:
        return Entry(path, info["size"], _modified(info)) if (info := self.info(path)) else None

    def write(self, path: str, data: bytes) -> None:
        self._do("write", path, lambda full: self._backend.write(full, data))

    def create(self, path: str, data: bytes) -> bool:
        """Write unless the object exists. Of racing writers with distinct data, one gets True."""
        created = self._do("write", path, lambda full: self._backend.create(full, data))
        # A client that retries after a lost answer finds its own object in the way.
        return created or self.read(path) == data

    def upload(self, source: Path, path: str) -> str | None:
        """Return the file's SHA-256, if the backend took it on the way."""
        return self._do("write", path, lambda full: self._backend.upload(source, full))

    def take(self, source: Path, path: str) -> str | None:
        """As `upload`, for a file that is never written again. Its own disk gets no second copy."""
        if not isinstance(disk := self._backend, Disk):
            return self.upload(source, path)
        return self._do("write", path, lambda full: disk.take(source, full))

    def copy(self, source: str, path: str) -> None:
        """A bucket does it by itself, so the bytes never come to this machine."""
        self._do("write", path, lambda full: self._backend.copy(self._full(source), full))

    def download(self, path: str, target: Path) -> str | None:
        """Returns as `upload` does. Raises FileNotFoundError if there is no such object."""
        target.parent.mkdir(parents=True, exist_ok=True)
        return self._do("download", path, self._backend.downloader(target))

    def children(self, prefix: str) -> list[str]:
        """The names directly below a prefix, in order."""
        with contextlib.suppress(FileNotFoundError):
            return sorted(self._do("list", prefix, self._backend.children))
        return []

    def infos(self, prefix: str) -> dict[str, dict[str, Any]]:
        """The `info` of every object below a prefix, by path and in order."""
        with contextlib.suppress(FileNotFoundError):
            found = self._do("list", prefix, self._backend.find)
            return {name[len(self._root) + 1 :]: found[name] for name in sorted(found)}
        return {}

    def walk(self, prefix: str) -> list[Entry]:
        """Every object below a prefix, in order."""
        return [
            Entry(path, info["size"], _modified(info)) for path, info in self.infos(prefix).items()
        ]

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._do("delete", path, self._backend.delete)

    def delete_tree(self, prefix: str) -> int:
        """Delete everything below a prefix, and return the bytes freed."""
        entries = self.walk(prefix)
        # One request each: a bucket's bulk delete answers "done" when some keys were denied.
        in_parallel(self.delete, [entry.path for entry in entries])
        self._backend.remove_empty_folders(self._full(prefix))
        return sum(entry.size for entry in entries)

    def outlasting_outages(self, action: Callable[[], R]) -> R:
        if not self.patience:
            return action()
        import tenacity  # Most commands have no patience, and start sooner without it.

        def report(state: tenacity.RetryCallState) -> None:
            if state.outcome and isinstance(error := state.outcome.exception(), StoreUnavailable):
                self.on_outage(error)

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(StoreUnavailable),
            wait=tenacity.wait_exponential(0.5, max=5),
            stop=tenacity.stop_before_delay(self.patience),
            before_sleep=report,
            reraise=True,
        )(action)

    def _full(self, path: str) -> str:
        # Paths are made from what records say. In a bucket, `..` is a name like any other.
        if self.on_disk and "/../" in f"/{path}/":
            raise StoreError(
                f"{self.uri(path)} is outside the store. Delete the record that names it."
            )
        return f"{self._root}/{path}".rstrip("/")

    def _do(self, verb: str, path: str, action: Callable[[str], R]) -> R:
        def once() -> R:
            try:
                try:
                    return action(self._full(path))
                except OSError as error:
                    if verb == "write" or not self._backend.is_missing(error):
                        raise
            except WeightlineError:
                raise
            except Exception as error:  # Each client has exception types of its own.
                # Without its cause, whose text may hold a secret.
                raise self._backend.explain(error, f"can't {verb} {self.uri(path)}") from None
            raise FileNotFoundError(self.uri(path))

        return self.outlasting_outages(once)


def _modified(info: Mapping[str, Any]) -> float:
    moment = info.get("LastModified") or info["mtime"]
    return moment.timestamp() if isinstance(moment, datetime) else moment
