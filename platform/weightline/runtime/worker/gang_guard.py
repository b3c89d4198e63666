"""An ASGI middleware that lets only a gang's own trainers use its server.

vLLM's own API key leaves out the routes that replace its weights. This file is copied to where
the server's Python finds it, which may have no weightline, so it needs only the standard library.
"""

import contextlib
import hashlib
import hmac
import os
from pathlib import Path
from typing import Any

DIGEST_VARIABLE = "WEIGHTLINE_GANG_DIGEST"
MARK_VARIABLE = "WEIGHTLINE_GANG_MARK"
"""A file that is made whenever the gang calls."""


def digest_of(header: bytes) -> str:
    return hashlib.sha256(header).hexdigest()


class GangGuard:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._digest, self._mark = os.environ[DIGEST_VARIABLE], Path(os.environ[MARK_VARIABLE])

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or self._admits(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b"It serves only its own gang."})
        else:
            await send({"type": "websocket.close"})

    def _admits(self, scope: Any) -> bool:
        given = dict(scope["headers"]).get(b"authorization", b"")
        if hmac.compare_digest(digest_of(given), self._digest):
            with contextlib.suppress(OSError):
                self._mark.touch()
            return True
        # For the server's own agent, which has only the digest.
        return (scope.get("method"), scope["path"]) == ("GET", "/health")
