"""Processes, known by identity. A process id alone may since have gone to a stranger."""

import atexit
import contextlib
import gc
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import psutil
from pydantic import BaseModel, ConfigDict

COMMAND_VARIABLE = "WEIGHTLINE_COMMAND_IN"
"""The processes of a user's command inherit it. It holds a folder that is one attempt's own."""
_USUAL_THRESHOLD = gc.get_threshold()[0]
_START_TOLERANCE_SECONDS = 2
_BRIEF_SECONDS = 0.05


class ProcessIdentity(BaseModel):
    """Stored in leases, pins and the tags of runs. Older records have only one of the two times."""

    model_config = ConfigDict(frozen=True)

    host: str
    pid: int
    started: float = 0.0
    since_boot: float | None = None
    """Preferred, because `started` moves when the clock is set, and the process then looks dead."""

    @classmethod
    def of(cls, process: psutil.Process, **fields: Any) -> Self:
        booted, started = psutil.boot_time(), process.create_time()
        times = {"started": started, "since_boot": started - booted}
        return cls(host=socket.gethostname(), pid=process.pid, **times, **fields)

    @classmethod
    def own(cls) -> Self:
        return cls.of(psutil.Process())

    def is_running(self) -> bool | None:
        """None for a process on another host."""
        if self.host != socket.gethostname():
            return None
        try:
            process = psutil.Process(self.pid)
            booted = psutil.boot_time()
            started = self.started if self.since_boot is None else booted + self.since_boot
            is_same = abs(process.create_time() - started) < _START_TOLERANCE_SECONDS
        except psutil.NoSuchProcess:
            return False
        return is_same and is_alive(process)


def processes_with(variable: str, matches: Callable[[str], bool]) -> list[psutil.Process]:
    """By a variable that they inherited, which also finds those that have lost their parents."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if (value := process.environ().get(variable)) and matches(value) and is_alive(process):
                found.append(process)
    return found


def command_processes(folder: Path | str) -> list[psutil.Process]:
    """Those of the users' commands that were started in or below this folder."""
    return processes_with(COMMAND_VARIABLE, lambda start: Path(start).is_relative_to(folder))


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_all(processes: Iterable[psutil.Process]) -> None:
    """Kill them, and give them a moment to go."""
    doomed = list(processes)
    for process in doomed:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + 5
    while any(map(is_alive, doomed)) and time.monotonic() < deadline:
        time.sleep(0.02)


def pause_until_exit(processes: Iterable[psutil.Process], seconds: float) -> None:
    """Sleep, but only until one of them ends. Where the system can't tell, sleep briefly."""
    with contextlib.ExitStack() as opened:
        exits = select.poll()
        try:
            for process in processes:
                exits.register(number := os.pidfd_open(process.pid), select.POLLIN)
                opened.callback(os.close, number)
        except (AttributeError, OSError):
            seconds = min(seconds, _BRIEF_SECONDS)
        exits.poll(1000 * seconds)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:  # Most real-time signals have none.
        return f"signal {number}"


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the end. Libraries that it strikes midway may print or swallow it."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def collect_garbage_rarely() -> None:
    """Large libraries make millions of lasting objects, and import a third faster this way."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)  # Or the exit would spend a second on collecting them all.


def collect_garbage_as_usual() -> None:
    """For once the imports are over, where a little garbage may hold large tensors."""
    gc.set_threshold(_USUAL_THRESHOLD)
