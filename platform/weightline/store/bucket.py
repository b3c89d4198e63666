"""Objects in S3 or GCS.

fsspec's `isfile`, `isdir`, `walk` and `glob` take an outage for "not there", so none is used.
"""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from weightline.base.errors import StoreError
from weightline.store import bucket_faults
from weightline.store.bucket_faults import s3_code, status_of
from weightline.store.disk import is_full_disk
from weightline.store.filesystems import describe, open_filesystem
from weightline.store.transfers import Download, S3Transfer, download_from_gcs, upload_to_gcs

PROTOCOLS = ("s3", "gs", "gcs")

# The clients' own timeouts start only once a request has been sent in full.
WRITE_SECONDS = 30.0
_SLOWEST_BYTES_PER_SECOND = 50_000
_BYTES_IN_FLIGHT = 200 * 2**20


class Bucket:
    """Paths start with the bucket's name. Errors are the client's: see `explain`."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options
        self._protocol, _, root = url.partition("://")
        self._name = root.split("/")[0]
        self._clients: dict[int, Any] = {}
        self._gcs_bucket_exists = False

    @property
    def _fs(self) -> Any:
        # A client does not survive a fork, as into a data loader's worker.
        if (client := self._clients.get(os.getpid())) is None:
            client = self._clients[os.getpid()] = open_filesystem(self._url, self._options)
        return client

    def read(self, path: str) -> bytes:
        # Otherwise s3fs first asks for the size.
        one_request = {"max_concurrency": 1} if self._protocol == "s3" else {}
        return self._fs.cat_file(path, **one_request)

    def read_start(self, path: str, size: int) -> bytes:
        return self._fs.cat_file(path, start=0, end=size)

    def open(self, path: str) -> IO[bytes]:
        return self._fs.open(path, "rb", size=self.info(path)["size"])

    def info(self, path: str) -> dict[str, Any]:
        try:
            return self._fs.info(path)
        except OSError as error:
            if s3_code(error) in ("400", "403"):  # The answer to HEAD gives no reason.
                self._fs.cat_file(path, start=0, end=1)
            raise

    def write(self, path: str, data: bytes) -> None:
        self._fs.pipe_file(path, data, timeout=_time_to_send(len(data)))

    def create(self, path: str, data: bytes) -> bool:
        import tenacity

        # 409: another write of this key is under way, and may yet fail.
        despite_conflicts = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: status_of(error) == 409),
            wait=tenacity.wait_exponential(0.05, exp_base=4),
            stop=tenacity.stop_after_attempt(5),
            reraise=True,
        )
        seconds = _time_to_send(len(data))
        try:
            despite_conflicts(self._fs.pipe_file, path, data, mode="create", timeout=seconds)
        except OSError as error:
            if isinstance(error, FileExistsError) or status_of(error) == 412:
                return False
            raise
        return True

    def upload(self, source: Path, path: str) -> str | None:
        """It may take any time, as long as parts keep arriving."""
        seconds = _time_to_send(min(source.stat().st_size, _BYTES_IN_FLIGHT))
        if self._protocol == "s3":
            return S3Transfer(self._fs, path, seconds).upload(source)
        upload_to_gcs(self._fs, source, path, seconds)
        return None

    def copy(self, source: str, path: str) -> None:
        self._fs.cp_file(source, path)

    def downloader(self, target: Path) -> Callable[[str], str | None]:
        """Called again after an outage, it goes on from the parts that have arrived."""
        download = Download(target)

        def go_on(path: str) -> str | None:
            while True:
                before = download.size
                try:
                    if self._protocol == "s3":
                        return S3Transfer(self._fs, path).download(download)
                    return download_from_gcs(self._fs, path, download)
                except Exception as error:
                    is_cut = bucket_faults.is_outage(error, self._protocol)
                    if download.size <= before or not is_cut:
                        raise

        return go_on

    def children(self, prefix: str) -> list[str]:
        names = {path[len(prefix) :].strip("/") for path in self._fs.ls(prefix, detail=False)}
        return list(names - {""})

    def find(self, prefix: str) -> dict[str, dict[str, Any]]:
        # A name that ends in a slash is a folder's marker, as web consoles make them.
        return {
            name: info
            for name, info in self._fs.find(prefix, detail=True).items()
            if name.startswith(f"{prefix}/") and not name.endswith("/") and info["type"] == "file"
        }

    def delete(self, path: str) -> None:
        self._fs.rm_file(path)

    def remove_empty_folders(self, prefix: str) -> None:
        """A bucket has none."""

    def is_missing(self, error: Exception) -> bool:
        """Whether the server says that the object, and not the bucket, is not there."""
        if not isinstance(error, FileNotFoundError) or error.filename:
            return False
        if self._protocol == "s3":
            return s3_code(error) in (None, "NoSuchKey")
        return self._confirm_gcs_bucket()

    def explain(self, error: Exception, failure: str) -> StoreError:
        if is_full_disk(error):
            return StoreError(
                f"{failure}: this machine's disk is full. Free some space, then run again."
            )
        if isinstance(error, OSError) and error.filename:
            return StoreError(f"{failure}: {error}. Check that path and its permissions.")
        fault = bucket_faults.classify(error, self._protocol)
        if isinstance(error, FileNotFoundError) and self._protocol != "s3":
            with contextlib.suppress(Exception):  # Then it is an outage, as classified.
                fault = fault if self._confirm_gcs_bucket() else bucket_faults.NO_BUCKET
        if fault is bucket_faults.EXPIRED and (stale := self._clients.pop(os.getpid(), None)):
            stale.clear_instance_cache()  # A new client reads the credentials anew.
        reason = "" if fault is bucket_faults.NO_BUCKET else f" ({describe(error, self._options)})"
        return fault.kind(f"{failure}: {fault.what}{reason}. {fault.fix}")

    def _confirm_gcs_bucket(self) -> bool:
        """gcsfs raises the same for a missing bucket as for a missing object."""
        if not self._gcs_bucket_exists:
            try:
                self._fs.call("GET", "b/{}/o", self._name, maxResults=1)
            except FileNotFoundError:
                return False
            except OSError as error:
                if status_of(error) != 403:  # Only a bucket that exists forbids a listing.
                    raise
            self._gcs_bucket_exists = True
        return True


def _time_to_send(size: int) -> float:
    return WRITE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND
