"""HTTP requests whose credentials must reach the named host alone."""

import contextlib
import http.client
import urllib.request
from collections.abc import Mapping
from typing import Any, NamedTuple


class Answer(NamedTuple):
    status: int | None
    """None if nothing answered."""
    body: bytes = b""


def get_directly(
    address: str, path: str, headers: Mapping[str, str] = {}, timeout: float = 10
) -> Answer:
    """For a server of our own. Unlike urllib, it never goes through a proxy."""
    connection = http.client.HTTPConnection(address, timeout=timeout)
    with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return Answer(response.status, response.read())
    return Answer(None)


class NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would repeat a POST as a GET: with its headers, and without its body."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None
