"""Downloads from the hub or a web server that go on from the bytes which the target already has."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from weightline.base.transferred import count_transferred

_SILENT_SECONDS = 60
_PARTIAL_CONTENT, _PAST_THE_END = 206, 416


def http_status(error: BaseException) -> int | None:
    """Of the answer behind an error of the hub's client, if there was one."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", None)


def as_sha256(mark: str | None) -> str | None:
    """The hub marks a large file by its SHA-256, unless it hides that. Others have git's hash."""
    return mark if re.fullmatch("[0-9a-f]{64}", mark or "") else None


def download_from_hub(url: str, target: Path) -> None:
    """The hub's own client deletes what it has got once an outage lasts five seconds."""
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    def rest(file: IO[bytes]) -> None:
        headers = build_hf_headers() | _asking_for_the_rest(file)
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_SILENT_SECONDS
        ) as answer:
            if answer.status_code == _PAST_THE_END:
                return
            hf_raise_for_status(answer)
            _start_over_unless_partial(file, answer.status_code)
            for piece in answer.iter_bytes():
                count_transferred(file.write(piece))

    _while_it_grows(target, rest)


def download_over_http(fs: Any, url: str, target: Path) -> None:
    """`fs` is fsspec's HTTP file system, whose own download always starts at the first byte."""
    from fsspec.asyn import sync

    async def rest(file: IO[bytes]) -> None:
        session = await fs.set_session()
        async with session.get(fs.encode_url(url), headers=_asking_for_the_rest(file)) as answer:
            if answer.status == _PAST_THE_END:
                return
            answer.raise_for_status()
            _start_over_unless_partial(file, answer.status)
            async for piece in answer.content.iter_any():
                count_transferred(file.write(piece))

    _while_it_grows(target, lambda file: sync(fs.loop, rest, file))


def _while_it_grows(target: Path, rest: Callable[[IO[bytes]], None]) -> None:
    with target.open("ab") as file:
        while True:
            before = file.tell()
            try:
                return rest(file)
            except Exception:  # Each transport fails in ways of its own.
                if file.tell() <= before:
                    raise


def _asking_for_the_rest(file: IO[bytes]) -> dict[str, str]:
    # A range of a compressed answer would count other bytes.
    ranged = {"Range": f"bytes={file.tell()}-", "Accept-Encoding": "identity"}
    return ranged if file.tell() else {}


def _start_over_unless_partial(file: IO[bytes], status: int) -> None:
    if status != _PARTIAL_CONTENT:
        file.seek(0)
        file.truncate()
