"""An agent's rank, forked before the agent has threads, and so before it is needed."""

import contextlib
import os
import socket
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from weightline.runtime.warm.forks import Program, become_program, hand_over

# They are read only once a job runs. Any other variable may have shaped an import.
JOBS_OWN_VARIABLES = frozenset(
    f"WEIGHTLINE_{name}" for name in ("JOB", "NODE", "SCRATCH", "STORAGE_OPTIONS", "AGENT_PID")
)


class ForkedChild(psutil.Process):
    def poll(self) -> int | None:
        with contextlib.suppress(psutil.TimeoutExpired):
            return self.wait(0)
        return None


class _Spare(NamedTuple):
    process: ForkedChild
    channel: socket.socket
    imported_with: Mapping[str, str]


_spares: list[_Spare] = []


def shared_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Those in which a fork can't differ from the process that did its imports."""
    return {name: value for name, value in env.items() if name not in JOBS_OWN_VARIABLES}


def fork_spare(imported_with: Mapping[str, str], agents_channel: socket.socket) -> None:
    """It ends when this process does, unless it has been given a program by then."""
    ours, theirs = socket.socketpair()
    if (pid := os.fork()) == 0:
        ours.close()
        agents_channel.close()
        become_program(theirs, dict(os.environ.items() - imported_with.items()))
    theirs.close()
    _spares.append(_Spare(ForkedChild(pid), ours, imported_with))


def start_in_spare(program: Program) -> ForkedChild | None:
    """None if this process has no spare that could pass for a new one."""
    if not _spares:
        return None
    process, channel, imported_with = _spares.pop()
    with channel:
        if shared_variables(program.env) == imported_with and hand_over(channel, program):
            return process
    process.kill()
    process.wait()
    return None
