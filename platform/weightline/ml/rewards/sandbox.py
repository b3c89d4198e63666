"""What code rewards need of a sandbox. Nothing here runs a program on this machine."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeVar

from weightline.base.errors import WeightlineError

PAUSES = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0)
"""Seconds between tries."""

T = TypeVar("T")


class SandboxUnavailable(WeightlineError):
    """The sandbox gave no verdict. It may later."""


@dataclass(frozen=True)
class Program:
    language: Literal["python", "cpp"]
    source: str
    seconds: float = 5.0
    memory_bytes: int | None = None
    files: Mapping[str, str] = field(default_factory=dict)
    """They lie beside the source. Those that end in .cpp are compiled with it."""
    arguments: Sequence[str] = ()


@dataclass(frozen=True)
class Run:
    stdout: str | None
    """None if the program failed, or ran past a limit."""
    compiled: bool = True
    printed_too_much: bool = False


class Sandbox(Protocol):
    @property
    def capacity(self) -> int:
        """How many calls of `run` are worth making at once."""

    def takes(self, program: Program, stdin: str) -> bool:
        """Whether one run can be this large. If not, `run` says that the program failed."""

    def run(self, program: Program, inputs: Sequence[str]) -> list[Run]:
        """Run it once for each standard input, where no other call's files can be seen."""


def with_retries(attempt: Callable[[], T]) -> T:
    for pause in PAUSES:
        try:
            return attempt()
        except SandboxUnavailable:
            time.sleep(pause)
    return attempt()
