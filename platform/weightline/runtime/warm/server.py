"""`python -m weightline.runtime.warm.server SOCKET`: imports, and forks an agent for each job.

Only the process that started it has the socket's other end, and it ends when that is closed. It
never reads a job's arguments or variables: those go straight to the fork.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import site
import socket
import sys
import threading
import time
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from weightline.runtime.warm.forks import OUTDATED, ROOM_VARIABLE, become_program, send
from weightline.runtime.warm.spare import fork_spare

_IDLE_SECONDS = 120
_LONGEST_MESSAGE = 65536
# pyarrow's allocator starts it on import, and has handlers that make a fork safe.
_HARMLESS_THREADS = {"jemalloc_bg_thd"}


class Server:
    def __init__(self, requests: socket.socket) -> None:
        self._requests, self._env = requests, dict(os.environ)
        self._to_import: list[str] = []
        self._jobs: dict[int, socket.socket] = {}
        self._last_busy = time.monotonic()
        self._stamps = {folder: _stamp(folder) for folder in site.getsitepackages()}

    def serve(self) -> NoReturn:
        signal.signal(signal.SIGCHLD, self._report_ends)
        self._stamp_new_files()
        while True:
            if self._jobs or self._to_import:
                self._last_busy = time.monotonic()
            # A job that needs few of the imports does not wait for the rest.
            if select.select([self._requests], [], [], 0 if self._to_import else 1)[0]:
                self._answer()
            elif self._to_import:
                self._import(self._to_import.pop(0))
            elif time.monotonic() - self._last_busy > _IDLE_SECONDS:
                os._exit(0)

    def _answer(self) -> None:
        """A request lists modules. If it comes with a socket, a job waits there for them."""
        message, files, _, _ = socket.recv_fds(self._requests, _LONGEST_MESSAGE, 1)
        if not message:
            os._exit(0)
        if not files:
            self._to_import += json.loads(message)
            return
        channel = socket.socket(fileno=files[0])
        if any(_stamp(path) != stamp for path, stamp in self._stamps.items()):
            send(channel, OUTDATED)
            os._exit(0)
        for module in json.loads(message):
            self._import(module)
        if _has_threads():
            os._exit(1)
        self._fork(channel)

    def _import(self, module: str) -> None:
        if module in sys.modules:
            return
        try:
            importlib.import_module(module)
        except BaseException:  # A job that needs it will say what is wrong.
            os._exit(1)
        self._stamp_new_files()

    def _stamp_new_files(self) -> None:
        for module in list(sys.modules.values()):
            # Not by getattr, which makes a lazy module import.
            is_module = issubclass(type(module), ModuleType)
            path = is_module and object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(path, str) and path not in self._stamps:
                self._stamps[path] = _stamp(path)

    def _fork(self, channel: socket.socket) -> None:
        gc.freeze()  # Or each fork's collector would copy all of its memory.
        if pid := os.fork():
            self._jobs[pid], self._last_busy = channel, time.monotonic()
            self._report_ends()
            return
        try:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for other in (self._requests, *self._jobs.values()):
                other.close()
            os.setsid()
            fork_spare(self._env, channel)
            send(channel, os.getpid())
            become_program(channel, {})
        finally:
            os._exit(1)

    def _report_ends(self, *_: object) -> None:
        """Also a signal's handler, so that nobody waits for an import to learn an exit code."""
        for pid in list(self._jobs):
            with contextlib.suppress(OSError):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    with self._jobs.pop(pid) as channel:
                        send(channel, {"code": os.waitstatus_to_exitcode(status)})


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 - There are thousands.
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _has_threads() -> bool:
    """A fork would wait for ever for those of OpenMP or CUDA, or for a lock that one holds."""
    if threading.active_count() > 1:
        return True
    if _other_threads():  # OpenBLAS ends its own before a fork, and starts them again on demand.
        if (pid := os.fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)
    return _other_threads()


def _other_threads() -> bool:
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            name = (task / "comm").read_text().strip()
            if int(task.name) != os.getpid() and name not in _HARMLESS_THREADS:
                return True
    return False


if __name__ == "__main__":
    gc.disable()
    del os.environ[ROOM_VARIABLE]
    Server(socket.socket(fileno=int(sys.argv[1]))).serve()
