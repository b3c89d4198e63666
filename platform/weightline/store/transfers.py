"""Moves a file to or from a bucket, with a deadline for each part and none for the whole.

For S3 it sends the parts itself: the calling thread reads or writes and hashes while further parts
travel. s3fs's `put` and `get` idle between batches, and leave the hash to a second pass. At
1 Gbit/s they were 20% and 26% slower with parts of this size, and with their own took 1 GB of
memory. `_call_s3`, `_cat_file` and `_put_file` are fsspec's names for coroutines.
"""

import contextlib
import hashlib
import itertools
import math
import mimetypes
import time
import uuid
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

from weightline.base.transferred import count_transferred
from weightline.store.bucket_faults import is_outage, s3_code

PART_BYTES = 16 * 2**20
_MOST_PARTS = 10_000  # S3's limit.
_GCS_PARTS_AT_ONCE = 4
_MARK = "weightline-upload"
_SECONDS_BETWEEN_COMPLETIONS = 2.0

R = TypeVar("R")


class Download:
    """The start of an object, as far as it has arrived in `target`."""

    def __init__(self, target: Path) -> None:
        self.target = target
        self.restart(None)

    def restart(self, version: str | None) -> None:
        self.version, self.size, self._digest = version, 0, hashlib.sha256()

    def finish(self, parts: Generator[list[bytes], None, None]) -> str:
        """Return the SHA-256 of the whole."""
        with self.target.open("r+b" if self.size else "wb") as file, contextlib.closing(parts):
            file.seek(self.size)
            for piece in itertools.chain.from_iterable(parts):
                file.write(piece)
                self._digest.update(piece)
                self.size += len(piece)
        return self._digest.hexdigest()


class S3Transfer:
    """Of one object. Errors are the client's."""

    def __init__(self, fs: Any, path: str, seconds_per_request: float | None = None) -> None:
        self._fs, self._seconds = fs, seconds_per_request
        bucket, key, version = fs.split_path(path)
        self._object = {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})

    def upload(self, source: Path) -> str:
        """Return the SHA-256 of what was sent."""
        kind = mimetypes.guess_type(source)[0]
        headers = {"ContentType": kind} if kind else {}
        size = source.stat().st_size
        if size <= PART_BYTES:
            data = source.read_bytes()
            self._call("put_object", Body=data, **headers)
            return hashlib.sha256(data).hexdigest()

        mark = uuid.uuid4().hex
        created = self._call("create_multipart_upload", Metadata={_MARK: mark}, **headers)
        upload = {"UploadId": created["UploadId"]}
        part_bytes, digest = max(PART_BYTES, math.ceil(size / _MOST_PARTS)), hashlib.sha256()

        def requests() -> Iterator[Coroutine[Any, Any, dict[str, Any]]]:
            with source.open("rb") as file:
                for number, data in enumerate(iter(lambda: file.read(part_bytes), b""), 1):
                    yield self._request("upload_part", PartNumber=number, Body=data, **upload)
                    digest.update(data)

        try:
            parts = [
                {"PartNumber": number, "ETag": answer["ETag"]}
                for number, answer in enumerate(self._in_order(requests()), 1)
            ]
            self._complete(mark, MultipartUpload={"Parts": parts}, **upload)
        except Exception:
            with contextlib.suppress(Exception):  # The first error says more.
                self._call("abort_multipart_upload", **upload)
            raise
        return digest.hexdigest()

    def download(self, download: Download) -> str:
        """Return the SHA-256 of what was written."""
        try:
            first = self._call("get_object", Range=_range_from(download.size))
        except OSError as error:
            if s3_code(error) != "InvalidRange":
                raise
            if download.size:
                download.restart(None)
                return self.download(download)
            first = self._call("get_object")  # An empty object has no first byte.
        if download.size and first.get("ETag") != download.version:
            first["Body"].close()
            download.restart(None)
            return self.download(download)
        download.version = first.get("ETag")
        size = int(first.get("ContentRange", "/0").rpartition("/")[2])
        rest = map(self._part, range(download.size + PART_BYTES, size, PART_BYTES))
        return download.finish(self._in_order(itertools.chain([_body(first)], rest)))

    def _complete(self, mark: str, **arguments: Any) -> None:
        """A server goes on joining the parts after its proxy has given up on the request.

        Asked again, it fails while it is at work, and knows no such upload once it is done.
        """
        deadline = time.monotonic() + (self._seconds or 0)
        while True:
            try:
                self._call("complete_multipart_upload", **arguments)
                return
            except Exception as error:
                is_gone = s3_code(error) == "NoSuchUpload"
                try:
                    if self._call("head_object")["Metadata"].get(_MARK) == mark:
                        return
                except Exception as unknown:
                    is_gone = is_gone and s3_code(unknown) in ("403", "404")
                if is_gone or not is_outage(error, "s3") or time.monotonic() > deadline:
                    raise
            time.sleep(_SECONDS_BETWEEN_COMPLETIONS)

    async def _part(self, start: int) -> list[bytes]:
        return await _body(await self._request("get_object", Range=_range_from(start)))

    async def _request(self, method: str, **arguments: Any) -> dict[str, Any]:
        answer: dict[str, Any] = await self._fs._call_s3(method, **self._object, **arguments)
        count_transferred(len(arguments.get("Body", b"")))
        return answer

    def _call(self, method: str, **arguments: Any) -> dict[str, Any]:
        (answer,) = self._in_order([self._request(method, **arguments)])
        return answer

    def _in_order(self, requests: Iterable[Coroutine[Any, Any, R]]) -> Generator[R, None, None]:
        return _in_order(requests, self._fs.loop, self._fs.max_concurrency, self._seconds)


def _in_order(
    requests: Iterable[Coroutine[Any, Any, R]], loop: Any, at_once: int, seconds: float | None
) -> Generator[R, None, None]:
    """Their results, with a few under way at any time. That number bounds the memory."""
    import asyncio  # A process with a store on disk never needs it.

    under_way: deque[Future[R]] = deque()

    def oldest() -> R:
        result = under_way[0].result(seconds)
        under_way.popleft()
        return result

    try:
        for request in requests:
            under_way.append(asyncio.run_coroutine_threadsafe(request, loop))
            if len(under_way) >= at_once:
                yield oldest()
        while under_way:
            yield oldest()
    except Exception:
        # A part that reaches the server during an abort can keep its upload alive.
        wait(list(under_way)[1:], seconds)
        raise
    finally:
        for future in under_way:
            future.cancel()


def upload_to_gcs(fs: Any, source: Path, path: str, seconds_per_part: float) -> None:
    """gcsfs sends the parts, and each one that arrives postpones the deadline."""
    import asyncio

    from fsspec.asyn import sync

    async def put() -> None:
        async with asyncio.timeout(seconds_per_part) as deadline:

            def postpone() -> None:
                with contextlib.suppress(RuntimeError):  # A part can outlive a failed upload.
                    deadline.reschedule(fs.loop.time() + seconds_per_part)

            await fs._put_file(str(source), path, callback=_counting(postpone))

    sync(fs.loop, put)


def download_from_gcs(fs: Any, path: str, download: Download) -> str | None:
    """Return the SHA-256 of a large object. gcsfs itself would delete a download that is cut."""
    info = fs.info(path)
    size, generation = info["size"], info.get("generation")
    # An object that the server unpacks on its way has no ranges.
    if size <= PART_BYTES or info.get("contentEncoding"):
        fs.get_file(path, str(download.target), callback=_counting(lambda: None), concurrency=1)
        return None
    if generation != download.version:
        download.restart(generation)

    async def part(start: int) -> list[bytes]:
        end = min(size, start + PART_BYTES)
        data = await fs._cat_file(path, start=start, end=end, generation=generation)
        count_transferred(len(data))
        return [data]

    parts = map(part, range(download.size, size, PART_BYTES))
    return download.finish(_in_order(parts, fs.loop, _GCS_PARTS_AT_ONCE, None))


def _counting(on_progress: Callable[[], None]) -> Any:
    """A callback for fsspec, which tells its hooks the total so far."""
    from fsspec.callbacks import Callback

    counted = 0

    def count(size: int | None, total: int, **_: object) -> None:
        nonlocal counted
        count_transferred(max(0, total - counted))
        counted = total
        on_progress()

    return Callback(hooks={"": count})


def _range_from(start: int) -> str:
    return f"bytes={start}-{start + PART_BYTES - 1}"


async def _body(answer: dict[str, Any]) -> list[bytes]:
    """In pieces, since joining them would only be one more copy."""
    pieces = []
    try:
        async for piece in answer["Body"].iter_chunks(2**20):
            pieces.append(piece)
            count_transferred(len(piece))
        return pieces
    finally:
        answer["Body"].close()
