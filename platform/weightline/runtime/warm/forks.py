"""How a fork takes the place of a new `python -m MODULE`, for whoever starts it and for `ps`."""

import contextlib
import ctypes
import gc
import json
import os
import runpy
import socket
import subprocess
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import psutil

# The warm process starts with this much to spare in its arguments and in its variables. The
# kernel shows only what lies there, and jobs are found and told apart by it.
ROOM = " " * 8192
ROOM_VARIABLE = "WEIGHTLINE_WARM_ROOM"
OUTDATED = "outdated"
"""The answer of a warm process whose code is no longer what a new process would import."""
_ARGUMENTS_FIELD = 45  # Of /proc/self/stat, counted from after the name. The variables follow.


class Program(NamedTuple):
    command: Sequence[str]
    """Python, `-m` or `-Pm`, a module, and its arguments."""
    env: Mapping[str, str]
    folder: str
    log: str
    """Both of its outputs are appended to this file."""

    def start_anew(self, new_session: bool = False) -> psutil.Popen:
        """As no fork. Then the command may be any."""
        with Path(self.log).open("ab") as log:
            return psutil.Popen(
                self.command,
                env=self.env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=new_session,
            )


def send(channel: socket.socket, value: object) -> None:
    channel.sendall(json.dumps(value).encode() + b"\n", socket.MSG_NOSIGNAL)


def receive(channel: socket.socket) -> Any:
    """None if the other end has gone. It reads nothing of the next message."""
    line = b""
    with contextlib.suppress(ConnectionError):
        while waiting := channel.recv(65536, socket.MSG_PEEK):
            line += channel.recv(waiting.find(b"\n") + 1 or len(waiting))
            if line.endswith(b"\n"):
                return json.loads(line)
    return None


def hand_over(channel: socket.socket, program: Program) -> bool:
    """Whether the fork at the other end has become the program. If not, it never will."""
    try:
        send(channel, program._replace(env=dict(program.env)))
        return receive(channel) is True
    except OSError:
        return False


def become_program(channel: socket.socket, set_by_imports: Mapping[str, str]) -> NoReturn:
    """In a fork: wait for a program, and run it. Without one, just end."""
    code = 1
    try:
        with channel:
            if (fields := receive(channel)) is None:
                os._exit(0)
            _take_place_of(program := Program(*fields), set_by_imports)
            send(channel, True)
        code = _run(program.command[2])
    finally:
        # An orderly exit would spend a second on taking the libraries apart.
        os._exit(code)


def _take_place_of(program: Program, set_by_imports: Mapping[str, str]) -> None:
    os.chdir(program.folder)
    with Path(program.log).open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    env = {**program.env, **set_by_imports}
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env)
    sys.orig_argv, sys.argv = list(program.command), list(program.command[2:])
    _show(program)
    # Or every job would draw the same numbers, where it sets no seed.
    if random := sys.modules.get("numpy.random"):
        random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    gc.enable()


def _show(program: Program) -> None:
    """Write its command and variables where the kernel reads them."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end, env_start, env_end = map(int, fields[_ARGUMENTS_FIELD : _ARGUMENTS_FIELD + 4])
    if not (start and env_start):
        raise OSError("this kernel does not say where a process's arguments are")
    shown = ctypes.string_at(env_start, env_end - env_start)
    # Those before the room stay as they are, since compiled code may point at them.
    room = shown.index(f"{ROOM_VARIABLE}=".encode())
    kept = set(shown[:room].split(b"\0"))
    entries = (os.fsencode(f"{name}={value}") for name, value in program.env.items())
    _overwrite(env_start + room, env_end, [each for each in entries if each not in kept])
    _overwrite(start, end, [os.fsencode(word) for word in program.command])
    if psutil.Process().cmdline()[:3] != list(program.command[:3]):
        raise OSError("this kernel goes on showing the arguments that a process started with")


def _overwrite(start: int, end: int, words: Sequence[bytes]) -> None:
    if len(data := b"\0".join(words)) >= end - start:
        raise OSError("the arguments or variables are too long to be shown")
    ctypes.memmove(start, data.ljust(end - start, b"\0"), end - start)


def _run(module: str) -> int:
    sys.modules.pop(module, None)  # It was imported for the sake of its own imports.
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        code: object = 0
    except SystemExit as ended:
        code = ended.code or 0
    except BaseException:
        code = traceback.format_exc().rstrip()
    if not isinstance(code, int):
        print(code, file=sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    return code if isinstance(code, int) else 1
