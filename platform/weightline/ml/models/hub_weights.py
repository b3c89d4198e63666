"""Brings a file of weights into the hub's cache, however often its download is cut.

`HF_HUB_DISABLE_XET=1` uses plain HTTP from the start, which goes on from the last byte. The hub
serves files above 50 GB only through Xet.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from weightline.base.hashing import file_sha256
from weightline.base.progress import transferring
from weightline.base.transferred import count_transferred
from weightline.store.web import as_sha256, download_from_hub, http_status

PATIENCE_SECONDS = 600.0
"""For how long a hub that has answered before may send nothing."""
_PAUSE_SECONDS = 5.0
# The hub's own tools take this ending for an unfinished download.
_PARTIAL = ".weightline.incomplete"


def fetch_weights(name: str, file: str, snapshot: Path) -> None:
    """`snapshot` is the commit's folder in the hub's cache. Errors are the client's."""
    deadline, furthest = 0.0, -1
    while True:
        try:
            return _fetch(name, file, snapshot)
        except Exception as error:
            # What is kept counts, so that a download which always starts over comes to an end.
            if (kept := _kept_bytes(snapshot)) > furthest:
                deadline, furthest = time.monotonic() + PATIENCE_SECONDS, kept
            if not is_hub_outage(error) or time.monotonic() > deadline:
                raise
        time.sleep(_PAUSE_SECONDS)


def is_hub_outage(error: BaseException) -> bool:
    from huggingface_hub.utils import httpx

    if status := http_status(error):
        return status in (408, 429) or status >= 500
    return any(isinstance(each, httpx.TransportError) for each in (error, error.__cause__))


def _fetch(name: str, file: str, snapshot: Path) -> None:
    """Xet is faster, but keeps nothing of a download that fails. Plain HTTP then takes over."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.utils import WeakFileLock

    def with_the_client() -> None:
        hf_hub_download(name, file, revision=snapshot.name, tqdm_class=_counting_bar())

    url = hf_hub_url(name, file, revision=snapshot.name)
    remote = get_hf_file_metadata(url)
    sha256, size = as_sha256(remote.etag), remote.size or 0
    if sha256 and 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        blob = snapshot.parents[1] / "blobs" / sha256
        blob.parent.mkdir(exist_ok=True)
        partial = blob.with_suffix(_PARTIAL)
        locks = snapshot.parents[2] / ".locks" / snapshot.parents[1].name
        locks.mkdir(parents=True, exist_ok=True)
        with (
            WeakFileLock(locks / f"{sha256}.weightline.lock"),
            transferring(
                f"downloading {file}", size - (partial.stat().st_size if partial.exists() else 0)
            ),
        ):
            has_xet = remote.xet_file_data and not constants.HF_HUB_DISABLE_XET
            if has_xet and not partial.exists() and _succeeds(with_the_client):
                return
            if not (blob.exists() or (snapshot / file).exists()):
                download_from_hub(url, partial)
                if file_sha256(partial) == sha256:
                    partial.replace(blob)
                partial.unlink(missing_ok=True)
    with transferring(f"downloading {file}", size):
        with_the_client()  # Where the blob is there, it only links it.


def _kept_bytes(snapshot: Path) -> int:
    with contextlib.suppress(FileNotFoundError):  # Another process may just have finished one.
        return sum(each.stat().st_size for each in snapshot.parents[1].glob(f"blobs/*{_PARTIAL}"))
    return 0


def _succeeds(download: Callable[[], None]) -> bool:
    try:
        download()
    except Exception:  # Xet's errors have no types. What is no outage will show again.
        return False
    return True


def _counting_bar() -> Any:
    from huggingface_hub.utils import tqdm

    class CountingBar(tqdm):
        def update(self, n: float | None = 1) -> Any:
            count_transferred(max(0, int(n or 0)))
            return super().update(n)

    return CountingBar
