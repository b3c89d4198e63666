"""A task's server, as its node's agent runs it. It needs no training library.

The trainers start once it is healthy. If it exits or stays unhealthy, the whole gang has crashed.
It ends with its agent, and also when the first trainer node stops calling, so that it holds no GPUs
after a job that no supervisor is watching.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import threading
import time

import psutil

from weightline.base.errors import WeightlineError
from weightline.base.http_calls import get_directly
from weightline.base.processes import is_alive, kill_all, signal_name
from weightline.job.events import Reporter
from weightline.job.node import Node
from weightline.job.task import Cause, Server, Task
from weightline.runtime.worker import gang_guard
from weightline.runtime.worker.machine import only_gpus

_CHECK_SECONDS = 5.0
# A busy server may miss a few checks.
_UNHEALTHY_SECONDS = 120.0
_SECONDS_TO_END = 5.0
_LAST_LINES = 10
# In checks and not in seconds, so that a job that its scheduler has frozen loses nothing.
_CHECKS_WITHOUT_GANG = 24
_GUARD_MODULE = "weightline_gang_guard"
# It leads the server's process group. Its input closes when the agent ends, however that happens.
_END_GROUP_WITH_AGENT = """
import os, signal
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
os.read(0, 1)
os.killpg(0, signal.SIGKILL)
"""


def seconds_between_checks(task: Task) -> float:
    return min(_CHECK_SECONDS, task.report_seconds)


class ServerFault(Exception):
    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class ServerProcess:
    """Fetching and health checks have a thread, so that the agent always hears an order to stop."""

    def __init__(
        self, node: Node, server: Server, host: str, port: int, key_digest: str, report: Reporter
    ) -> None:
        self._node, self._server, self._report = node, server, report
        self._host, self._port = host, port
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._key_digest, self._mark = key_digest, node.folder / "guard" / "called"
        self._is_open_to_all = False
        self._checks_without_gang = 0
        self._leader: psutil.Popen | None = None
        self._child: psutil.Popen | None = None
        self._folders: dict[str, str] | None = None
        self._fetch_error: Exception | None = None
        self._healthy_at: float | None = None
        self._ended = threading.Event()
        report.emit("serving", name=server.name, state="fetching")
        threading.Thread(target=self._fetch_then_probe, daemon=True).start()

    def is_ready(self) -> bool:
        """Take one look, and start the process once its files are here. Raises `ServerFault`."""
        name = self._server.name
        if self._fetch_error:
            cause: Cause = "failed" if isinstance(self._fetch_error, WeightlineError) else "crashed"
            raise ServerFault(cause, f"the {name} server's files did not come: {self._fetch_error}")
        if self._folders is None:
            return False
        self._child = self._child or self._start(self._folders)
        if (code := self._child.poll()) is not None:
            raise self._death(code)
        if self._is_open_to_all:
            fix = "Use a version that loads --middleware."
            raise ServerFault(
                "failed", f"the {name} server answers callers outside its gang. {fix}"
            )
        if self._checks_without_gang > _CHECKS_WITHOUT_GANG:
            raise ServerFault("crashed", f"the {name} server no longer hears from the first node.")
        limit = min(_UNHEALTHY_SECONDS, 12 * self._node.task.report_seconds)
        if self._healthy_at and time.monotonic() - self._healthy_at > limit:
            silence = f"failed its health checks for {limit:.0f} s"
            raise ServerFault("crashed", f"the {name} server {silence}.{self._last_words()}")
        return self._healthy_at is not None

    def end(self) -> None:
        self._ended.set()
        if self._child:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                self._child.terminate()
                self._child.wait(min(_SECONDS_TO_END, self._node.task.grace_seconds / 10))
        # Its workers may have outlived it, and they hold GPUs.
        kill_all(process for process in psutil.process_iter() if self._is_of_its_group(process))
        for process in filter(None, (self._child, self._leader)):
            process.poll()

    def _is_of_its_group(self, process: psutil.Process) -> bool:
        with contextlib.suppress(OSError):
            group = self._leader and self._leader.pid
            return os.getpgid(process.pid) == group and is_alive(process)
        return False

    def _start(self, folders: dict[str, str]) -> psutil.Popen:
        server = self._server
        values = {"{host}": self._host, "{port}": str(self._port), **folders}
        values["{guard}"] = f"{_GUARD_MODULE}.{gang_guard.GangGuard.__name__}"
        command = [server.python or sys.executable, *(values.get(w, w) for w in server.arguments)]
        own = {name: values.get(value, value) for name, value in server.env.items()}
        gpus = only_gpus(server.gpus, os.environ)
        self._node.log(f"Starting the {server.name} server: {shlex.join(command)}")
        self._report.emit("serving", name=server.name, state="starting")
        self._report.note(f"Starting the {server.name} server. The trainers wait for it.")
        env = {"PYTHONUNBUFFERED": "1", **own, **os.environ, **gpus}
        env |= self._install_guard(env.get("PYTHONPATH"))
        self._leader = psutil.Popen(
            [sys.executable, "-ISc", _END_GROUP_WITH_AGENT], stdin=subprocess.PIPE, process_group=0
        )
        try:
            with self._node.output.open("ab") as output:
                return psutil.Popen(
                    command,
                    env=env,
                    cwd=self._node.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=self._leader.pid,
                )
        except OSError as error:
            problem = f"the {server.name} server can't start: {command[0]}: {error.strerror}."
            raise ServerFault("failed", f"{problem} {server.if_missing}".strip()) from None

    def _install_guard(self, python_path: str | None) -> dict[str, str]:
        """The variables with which the server finds it."""
        folder = self._mark.parent
        folder.mkdir(exist_ok=True)
        shutil.copyfile(gang_guard.__file__, folder / f"{_GUARD_MODULE}.py")
        return {
            # Relative to the server's folder, since a path with a colon can't stand in this list.
            "PYTHONPATH": os.pathsep.join(filter(None, [python_path, folder.name])),
            gang_guard.DIGEST_VARIABLE: self._key_digest,
            gang_guard.MARK_VARIABLE: str(self._mark),
        }

    def _fetch_then_probe(self) -> None:
        node = self._node
        try:
            folders = {}
            for role in self._server.inputs:
                files = node.store.require(node.task.inputs[role]).files
                folders[f"{{{role}}}"] = str(node.cache.gather(files, node.folder / role))
        except Exception as error:
            self._fetch_error = error
            return
        self._folders = folders
        while not self._ended.wait(seconds_between_checks(node.task) if self._healthy_at else 0.2):
            if self._child and self._status_at(self._server.health_path) == 200:
                if "{guard}" in self._server.arguments:
                    if not self._healthy_at and (code := self._status_at("/")) != 401:
                        self._is_open_to_all = code is not None
                        continue
                    self._listen_for_the_gang()
                self._healthy_at = time.monotonic()

    def _status_at(self, path: str) -> int | None:
        return get_directly(self.address, path).status

    def _listen_for_the_gang(self) -> None:
        try:
            self._mark.unlink()
            self._checks_without_gang = 0
        except FileNotFoundError:
            self._checks_without_gang += 1

    def _death(self, code: int) -> ServerFault:
        how = f"was killed by {signal_name(-code)}" if code < 0 else f"exited with {code}"
        when = "" if self._healthy_at else " before it was ready"
        words = self._last_words()
        message = f"the {self._server.name} server {how}{when}."
        if not self._healthy_at and "No module named" in words:
            return ServerFault("failed", f"{message} {self._server.if_missing}".strip() + words)
        return ServerFault("crashed", message + words)

    def _last_words(self) -> str:
        with self._node.output.open("rb") as output:
            output.seek(max(0, self._node.output.stat().st_size - 8000))
            lines = output.read().decode(errors="replace").splitlines()[1:][-_LAST_LINES:]
        return " Its last output:" + "".join(f"\n  {line}" for line in lines) if lines else ""
