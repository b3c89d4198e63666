"""Runs programs in E2B, each in a new sandbox with no network."""

import math
import os
import shlex
from collections.abc import Sequence

import e2b

from weightline.base.errors import InputError
from weightline.base.secrets import redact
from weightline.ml.rewards.sandbox import Program, Run, SandboxUnavailable, with_retries
from weightline.recipe.rewards import Sandbox

_GRACE_SECONDS = 60
_OUTPUT_BYTES = 64 * 2**20
_NOT_FOUND = 127


class E2B:
    def __init__(self, settings: Sandbox) -> None:
        self._key = os.environ.get("E2B_API_KEY", "").strip()
        if not self._key:
            raise InputError(
                "train.sandbox is e2b, but E2B_API_KEY is not set where training runs. "
                "Set it, and name it in the cluster's secrets."
            )
        self._template, self.capacity = settings.template, settings.concurrency

    def takes(self, program: Program, stdin: str) -> bool:
        return True

    def run(self, program: Program, inputs: Sequence[str]) -> list[Run]:
        return with_retries(lambda: self._attempt(program, inputs))

    def _attempt(self, program: Program, inputs: Sequence[str]) -> list[Run]:
        lifetime = math.ceil((program.seconds + 2) * len(inputs)) + 2 * _GRACE_SECONDS
        try:
            with e2b.Sandbox.create(
                self._template, min(lifetime, 3600), allow_internet_access=False, api_key=self._key
            ) as machine:
                return _run_in(machine, program, inputs)
        except InputError:
            raise
        except e2b.AuthenticationException:
            raise InputError("E2B refused the key. Check E2B_API_KEY.") from None
        except Exception as error:  # The client's errors have no common base.
            cause = redact(f"{type(error).__name__}: {error}", [self._key])
            raise SandboxUnavailable(f"E2B gave no result ({cause}).") from None


def _run_in(machine: e2b.Sandbox, program: Program, inputs: Sequence[str]) -> list[Run]:
    is_cpp = program.language == "cpp"
    files = {**program.files, "main.cpp" if is_cpp else "main.py": program.source}
    files |= {f"stdin-{number}": text for number, text in enumerate(inputs)}
    machine.files.write_files([{"path": name, "data": text} for name, text in files.items()])
    if is_cpp:
        compiler = f"timeout {_GRACE_SECONDS // 2} g++ -std=c++17 -O2 -o main ./*.cpp"
        if _output(machine, compiler, 0) is None:
            return [Run(None, compiled=False)] * len(inputs)
    start = ["./main"] if is_cpp else ["python3", "main.py"]
    command = shlex.join(["timeout", "-s", "KILL", f"{program.seconds:g}", *start])
    limits = f"ulimit -f {_OUTPUT_BYTES // 1024}; "
    if program.memory_bytes:
        limits += f"ulimit -v {program.memory_bytes // 1024}; "
    # Through a file, so that a child left running can't hold the stream open. The program's own
    # exit status is hidden, so that it can't pass for a missing interpreter.
    scripts = [
        f"command -v {start[0]} >/dev/null || exit {_NOT_FOUND}; {limits}"
        f"{command} {shlex.join(program.arguments)} <stdin-{number} >stdout 2>/dev/null "
        "&& cat stdout || exit 1"
        for number in range(len(inputs))
    ]
    return [Run(_output(machine, script, program.seconds)) for script in scripts]


def _output(machine: e2b.Sandbox, script: str, seconds: float) -> str | None:
    try:
        return machine.commands.run(script, timeout=seconds + _GRACE_SECONDS).stdout
    except e2b.CommandExitException as failure:
        if failure.exit_code == _NOT_FOUND:
            raise InputError(
                "The E2B template lacks python3 or g++. Name another in train.sandbox.template."
            ) from None
        return None
