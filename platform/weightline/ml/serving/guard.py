"""Stands before either server, and lets through only text for its one model, from this machine.

Left alone, they take a request's word for a model, a template or a URL to load.
"""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HOST = "127.0.0.1"
MOST_BYTES = 16 * 10**6

_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?", re.IGNORECASE)
# Servers pass a template's variables to `apply_chat_template`, which takes these for itself.
_NOT_VARIABLES = {"chat_template", "messages", "conversation", "tools", "tokenize"}
# Clients send them as a matter of course, and they have no bearing on the answer.
_IGNORED = {"user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def response(self) -> JSONResponse:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return JSONResponse({"error": {"message": str(self), "type": kind}}, self.status)


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any]


class _Call(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    """Clients send an answer back with all the fields that it came with. The rest are dropped."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_text(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        try:
            return "".join(_Text.model_validate(part).text for part in content)
        except ValidationError:
            raise ValueError("only parts of type text are served") from None


_Stop = Annotated[str, Field(min_length=1)]


class _Generation(_Closed):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^\d+$")], float] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    n: int | None = None
    logprobs: bool | int | None = None
    stop: _Stop | list[_Stop] | None = None
    stream: bool | None = None
    stream_options: dict[str, bool] | None = None


class _Completion(_Generation):
    prompt: str
    echo: bool | None = None
    best_of: int | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one(cls, prompt: Any) -> Any:
        return prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt


class _Chat(_Generation):
    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    top_logprobs: int | None = None
    chat_template_kwargs: dict[str, str | bool | int | float | None] | None = None

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, given: dict[str, Any] | None) -> dict[str, Any] | None:
        if taken := _NOT_VARIABLES.intersection(given or ()):
            raise ValueError(f"{min(taken)} is no variable of the template")
        return given


_POSTED: Mapping[str, type[_Generation]] = {
    "/v1/chat/completions": _Chat,
    "/v1/completions": _Completion,
}
_READ = ("/v1/models", "/health")


class Guard:
    """An ASGI middleware, which vLLM takes by its name."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        try:
            body = await _admitted(Request(scope, receive))
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send)
        except ClientDisconnect:
            return None
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_checked() -> Message:
            return unread.pop() if unread else await receive()

        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        headers.append((b"host", HOST.encode()))
        await self._app({**scope, "headers": headers}, receive_checked, send)


async def _admitted(request: Request) -> bytes:
    _refuse_web_pages(request.headers)
    path = request.scope["path"]
    if request.method == "GET" and path in _READ:
        return b""
    if request.method != "POST" or path not in _POSTED:
        served = ", ".join([*(f"POST {p}" for p in _POSTED), *(f"GET {p}" for p in _READ)])
        raise Refusal(404, f"{request.method} {path} is not served. These are: {served}.")
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "Send the header Content-Type: application/json.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BYTES:
            raise Refusal(413, f"A request may have up to {MOST_BYTES:,} bytes.")
    return _checked(bytes(body), _POSTED[path])


def _refuse_web_pages(headers: Headers) -> None:
    """A browser says where a request comes from. A page's own name may resolve to loopback."""
    if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
        raise Refusal(403, "Web pages may not call this server.")
    if not _LOOPBACK.fullmatch(headers.get("host", "")):
        raise Refusal(403, f"This server answers only as {HOST} or localhost.")


def _checked(body: bytes, kind: type[_Generation]) -> bytes:
    try:
        given = json.loads(body)
        wanted = {k: v for k, v in given.items() if v is not None and k not in _IGNORED}
        values = kind.model_validate(wanted).model_dump(exclude_none=True)
        return json.dumps(values, ensure_ascii=False).encode()
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            raise Refusal(400, f"{place} is not served. Leave it out.") from None
        raise Refusal(400, f"{place}: {fault['msg'].removeprefix('Value error, ')}.") from None
    except (ValueError, AttributeError, RecursionError):
        raise Refusal(400, "The request is no JSON object in UTF-8.") from None
