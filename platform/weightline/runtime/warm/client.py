"""This process's warm processes: one for each set of variables that its jobs are to have."""

import atexit
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from weightline.base.processes import is_alive
from weightline.runtime.warm.forks import OUTDATED, ROOM, ROOM_VARIABLE, Program, hand_over, receive
from weightline.runtime.warm.spare import shared_variables

SWITCH = "WEIGHTLINE_WARM"
_MOST_KEPT = 3
_SECONDS_FOR_IMPORTS = 120
_SECONDS_FOR_AN_EXIT_CODE = 2
_INHERITED = re.compile(r"^(?:Umask|Uid|Gid|Groups|Cpus_allowed|Mems_allowed):.*", re.MULTILINE)


class Fork(psutil.Process):
    """An agent. It is the warm process's child, and outlives it."""

    def __init__(self, pid: int, channel: socket.socket) -> None:
        super().__init__(pid)
        self._channel = channel
        self._code: int | None = None

    def poll(self) -> int | None:
        """None while it runs, and for good if the warm process did not live to tell."""
        if self._channel.fileno() >= 0 and not is_alive(self):
            self._channel.settimeout(_SECONDS_FOR_AN_EXIT_CODE)
            with self._channel, contextlib.suppress(OSError):
                self._code = (receive(self._channel) or {}).get("code")
        return self._code


class _WarmProcess:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._is_unfit = False
        with theirs:
            module, number = f"{__package__}.server", theirs.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-Pm", module, str(number), ROOM],
                env={**env, ROOM_VARIABLE: ROOM},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[number],
                start_new_session=True,
            )

    @property
    def should_be_replaced(self) -> bool:
        """Not if it failed a job that waited: the next would wait as long, and in vain too."""
        return self._process.poll() is not None and not self._is_unfit

    def ask(self, modules: Sequence[str], *channels: socket.socket) -> None:
        message, files = json.dumps(list(modules)).encode(), [each.fileno() for each in channels]
        socket.send_fds(self._requests, [message], files)

    def fork(self, program: Program, modules: Sequence[str]) -> Fork | None:
        ours, theirs = socket.socketpair()
        ours.settimeout(_SECONDS_FOR_IMPORTS)
        with contextlib.ExitStack() as unless_started:
            unless_started.callback(ours.close)  # A fork that comes later then ends at once.
            try:
                with theirs:
                    self.ask(modules, theirs)
                pid = receive(ours)
            except OSError:
                pid = None
            if not isinstance(pid, int):
                self._is_unfit = pid != OUTDATED
                self.end()
                return None
            with contextlib.suppress(psutil.NoSuchProcess):
                fork = Fork(pid, ours)
                if hand_over(ours, program):
                    unless_started.pop_all()
                    return fork
                fork.kill()
        return None

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._requests.close()


_warm: dict[str, _WarmProcess] = {}
_choosing = threading.Lock()


def is_possible(env: Mapping[str, str]) -> bool:
    return sys.platform == "linux" and env.get(SWITCH) != "0"


def import_ahead(env: Mapping[str, str], modules: Sequence[str]) -> None:
    """For jobs that will have these variables. It returns at once."""
    with contextlib.suppress(OSError):
        _warm_process(env).ask(modules)


def start_as_fork(program: Program, modules: Sequence[str]) -> Fork | None:
    """Once `modules` are imported. None if the program has to be started in the usual way."""
    with contextlib.suppress(OSError):
        warm = _warm_process(program.env)
        if fork := warm.fork(program, modules):
            return fork
        if warm.should_be_replaced:
            return _warm_process(program.env).fork(program, modules)
    return None


def _warm_process(env: Mapping[str, str]) -> _WarmProcess:
    shared = shared_variables(env)
    key = json.dumps([shared, _inheritance()], sort_keys=True)
    with _choosing:
        if key in _warm and _warm[key].should_be_replaced:
            _warm.pop(key).end()
        _warm[key] = _warm.pop(key) if key in _warm else _WarmProcess(shared)
        if len(_warm) > _MOST_KEPT:
            _warm.pop(next(iter(_warm))).end()
        return _warm[key]


def _inheritance() -> list[object]:
    """What else a new process would take over from this one, as it is now."""
    own = Path("/proc/self")
    return [
        _INHERITED.findall((own / "status").read_text(errors="replace")),
        [(own / name).read_text() for name in ("limits", "cgroup")],
        os.getpriority(os.PRIO_PROCESS, 0),
        os.getpid(),
    ]


@atexit.register
def end_warm_processes() -> None:
    """Their jobs go on. One that is left to notice would first finish an import."""
    while _warm:
        _warm.popitem()[1].end()
