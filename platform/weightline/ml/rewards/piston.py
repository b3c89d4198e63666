"""Runs programs on Piston workers, through version 2 of their HTTP API."""

import base64
import contextlib
import http.client
import json
import math
import os
import re
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from weightline.base.errors import InputError
from weightline.ml.rewards.sandbox import Program, Run, SandboxUnavailable, with_retries
from weightline.recipe.rewards import Sandbox

GRACE_SECONDS = 120.0
"""Beyond a program's own limit, for queueing and compiling."""
_REST_SECONDS = 60.0
_USUAL_LIMIT = 100 * 1024
"""Bytes in a request. A site can raise it only by editing Piston's source."""
_WORKER_JOB = re.compile(r"^piston-worker-(\d+) ([\w.-]+)$", re.MULTILINE)


class _TooLarge(Exception):
    pass


class Piston:
    def __init__(self, settings: Sandbox) -> None:
        self._settings = settings
        self._endpoints: list[str] = []
        self._busy: Counter[str] = Counter()
        self._failed_at: dict[str, float] = {}
        self._changed = threading.Condition()
        self._largest_taken, self._smallest_refused = _USUAL_LIMIT, math.inf
        with_retries(self._find_endpoints)

    @property
    def capacity(self) -> int:
        return len(self._endpoints) * self._settings.concurrency

    def takes(self, program: Program, stdin: str) -> bool:
        """Past the usual limit, a request of the same size that does nothing finds out."""
        size = _size(_request(program, stdin))
        if self._largest_taken < size < self._smallest_refused:
            trial = _request(Program(program.language, "pass\n"), "")
            self._run(trial | {"stdin": "x" * (size - _size(trial))})
        return size < self._smallest_refused

    def run(self, program: Program, inputs: Sequence[str]) -> list[Run]:
        return [self._run(_request(program, stdin)) for stdin in inputs]

    def _run(self, request: dict[str, Any]) -> Run:
        try:
            run = self._execute(request)
        except _TooLarge:
            with self._changed:
                self._smallest_refused = min(self._smallest_refused, _size(request))
            return Run(None)
        self._largest_taken = max(self._largest_taken, _size(request))
        return run

    def _execute(self, request: dict[str, Any]) -> Run:
        def on_any_endpoint() -> Run:
            for _ in self._endpoints[1:]:
                try:
                    return self._on_next_endpoint(request)
                except SandboxUnavailable:
                    continue
            try:
                return self._on_next_endpoint(request)
            except SandboxUnavailable:
                self._find_endpoints()  # A requeued worker comes back on another node.
                raise

        return with_retries(on_any_endpoint)

    def _on_next_endpoint(self, request: dict[str, Any]) -> Run:
        with self._changed:
            endpoint = self._changed.wait_for(self._free_endpoint)
            self._busy[endpoint] += 1
        try:
            run = _post(endpoint, request)
            self._failed_at.pop(endpoint, None)
            return run
        except SandboxUnavailable:
            self._failed_at[endpoint] = time.monotonic()
            raise
        finally:
            with self._changed:
                self._busy[endpoint] -= 1
                self._changed.notify_all()

    def _free_endpoint(self) -> str:
        """The least busy one that has not just failed, or else the one that failed longest ago."""
        rested = time.monotonic() - _REST_SECONDS
        failed_at = {each: self._failed_at.get(each, rested) for each in self._endpoints}
        healthy = [each for each, moment in failed_at.items() if moment <= rested]
        candidates = healthy or sorted(failed_at, key=failed_at.__getitem__)
        free = [each for each in candidates if self._busy[each] < self._settings.concurrency]
        return min(free, key=self._busy.__getitem__, default="")

    def _find_endpoints(self) -> None:
        written = self._settings.endpoints
        self._endpoints = _slurm_endpoints() if written == ["slurm"] else written


def _slurm_endpoints() -> list[str]:
    command = ["squeue", "--noheader", "--states=RUNNING", "--format=%j %N"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except FileNotFoundError:
        raise InputError(
            "train.sandbox.endpoints is slurm, but the training machine has no squeue. "
            "Give Piston's URLs."
        ) from None
    except subprocess.SubprocessError as error:
        raise SandboxUnavailable(f"SLURM did not list Piston's workers: {error}") from None
    if workers := _WORKER_JOB.findall(listing.stdout):
        return sorted({f"http://{node}:{port}" for port, node in workers})
    raise SandboxUnavailable("No running SLURM job is named piston-worker-PORT. Start one.")


def _request(program: Program, stdin: str) -> dict[str, Any]:
    # Piston takes every file that is sent as text for source code, and renames it.
    others = [
        {"name": name, "content": base64.b64encode(text.encode()).decode(), "encoding": "base64"}
        for name, text in program.files.items()
    ]
    language, name = ("c++", "main") if program.language == "cpp" else ("python", "main.py")
    milliseconds = round(program.seconds * 1000)
    return {
        "language": language,
        "version": "*",
        "files": [{"name": name, "content": program.source}, *others],
        "stdin": stdin,
        "args": list(program.arguments),
        "run_timeout": milliseconds,
        "run_cpu_time": milliseconds,
        **({"run_memory_limit": program.memory_bytes} if program.memory_bytes else {}),
    }


def _size(request: dict[str, Any]) -> int:
    return len(json.dumps(request))


def _post(endpoint: str, request: dict[str, Any]) -> Run:
    url = urlsplit(endpoint)
    path = url.path.rstrip("/")
    path = f"{path}/execute" if path.endswith("/v2") or "/v2/" in path else f"{path}/api/v2/execute"
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("PISTON_API_KEY", "").strip():
        headers["Authorization"] = key
    # This client follows no redirect and no proxy, so code goes to the named endpoint alone.
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    connection = kind(url.netloc, timeout=GRACE_SECONDS + request["run_timeout"] / 1000)
    try:
        # A proxy may refuse a large request, and hang up, before it has all of it.
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            connection.request("POST", path, json.dumps(request).encode(), headers)
        response = connection.getresponse()
        status, body = response.status, response.read()
        if status == 200:
            return _run_of(json.loads(body))
        if status == 413 or (status == 400 and b"PayloadTooLargeError" in body):
            raise _TooLarge
        cause = f"{status} {body[:300].decode(errors='replace')}"
    except (OSError, http.client.HTTPException, ValueError, KeyError, TypeError) as error:
        status, cause = 500, f"{type(error).__name__}: {error}"
    finally:
        connection.close()
    if status < 500 and status not in (408, 429):
        raise InputError(
            f"Piston at {endpoint} refused a program: {cause}. Check the URL, PISTON_API_KEY, "
            f"that {request['language']} is installed there, and its limits "
            "(train.sandbox in docs/reference/recipe.md)."
        )
    raise SandboxUnavailable(f"Piston at {endpoint} gave no result ({cause}). Check that it runs.")


def _run_of(result: dict[str, Any]) -> Run:
    for name in ("compile", "run"):
        if name == "compile" and name not in result:
            continue
        phase = result[name]
        if phase.get("status") == "XX":
            raise ValueError(f"its sandbox failed: {phase.get('message')}")
        if name == "run" and phase.get("status") == "OL":
            return Run(None, printed_too_much=True)
        if phase["code"] != 0:
            return Run(None, compiled=name == "run")
    return Run(result["run"]["stdout"])
