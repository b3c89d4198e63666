"""Tells apart the exceptions that end a rank, since each kind calls for another response."""

import contextlib
import itertools
import re
import shutil
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from weightline.base.errors import Diverged, InputError, StoreUnavailable, WeightlineError
from weightline.base.secrets import hide_secrets
from weightline.job.task import Cause, Shortage
from weightline.store.disk import is_full_disk

_OUT_OF_GPU_MEMORY = re.compile(r"out of memory|OutOfMemoryError|ALLOC_FAILED", re.IGNORECASE)
_OUT_OF_HOST_MEMORY = re.compile(
    r"can(no|')t allocate memory|not enough memory|bad_alloc|(?<!OutOf)MemoryError", re.IGNORECASE
)
_LOST_PEER = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|gloo/transport|NCCL (error|communicator)|"
    r"Dist(Network|Backend|Store)Error"
)
_MACHINE_FAULT = re.compile(
    r"\bECC\b|unspecified launch failure|nvlink|busy or unavailable|CUDA error: unknown error|"
    r"DataLoader worker .* (killed by signal|exited unexpectedly)",
    re.IGNORECASE,
)
_FULL_DISK = re.compile(
    r"No space left|Disk quota exceeded|File too large|file write failed|unexpected pos \d+ vs"
)
_TORCHRUNS_REPORT = re.compile(r"[EW]\d{4} .*torch/distributed/elastic/multiprocessing/api\.py")
_FIRST_TO_END = re.compile(r"Root Cause \(first observed.*?exitcode *: (-?\d+)", re.DOTALL)
_LINES_SHOWN, _LINES_JUDGED = 12, 40
_LEAST_FREE_BYTES = 2**20

KILLED_FOR_MEMORY = {
    "cause": "out_of_memory",
    "shortage": "memory",
    "message": "the kernel killed a process",
    "by_kernel": True,
}


class CommandFailed(Exception):
    """A user's command ended with an error. Only its last output can say why."""

    def __init__(self, key: str, code: int, tail: Sequence[str]) -> None:
        # torchrun's own report would bury its workers' error, and its exit code is always 1.
        if first := _FIRST_TO_END.search("\n".join(tail)):
            code = int(first[1])
            tail = list(itertools.takewhile(lambda line: not _TORCHRUNS_REPORT.match(line), tail))
        # A shell reports a signal as 128 and its number.
        number = -code if code < 0 else code - 128
        self.signal = next((each.name for each in signal.Signals if each == number), None)
        self.output = "\n".join(tail[-_LINES_JUDGED:])
        how = f"was killed by {self.signal}" if self.signal else f"ended with code {code}"
        shown = "".join(f"\n  {line[:300]}" for line in tail[-_LINES_SHOWN:])
        has_said_why = shown and self.signal != "SIGKILL"
        super().__init__(f"{key} {how}." + (f" Its last output:{shown}\n" if has_said_why else ""))

    @property
    def verdict(self) -> tuple[Cause, bool]:
        """The cause, and whether it only echoes another process's fault."""
        if self.signal in ("SIGKILL", "SIGTERM"):
            return "crashed", False
        if _is_out_of_memory(self.output):
            return "out_of_memory", False
        echo = bool(_LOST_PEER.search(self.output))
        is_passing = echo or self.signal or _MACHINE_FAULT.search(self.output)
        return "crashed" if is_passing else "failed", echo


class Unfinished(Exception):
    """A trainer ended well, but early, as it does at a time limit of its own."""


def describe_fault(error: BaseException) -> dict[str, Any]:
    """The data of an `error` event."""
    if isinstance(error, CommandFailed):
        verdict, is_echo = error.verdict
        fault = {"cause": verdict, "message": str(error), "echo": is_echo}
        return fault | _shortage(verdict, error.output)
    if isinstance(error, Unfinished):
        return {"cause": "preempted", "message": str(error), "echo": False}
    ours = isinstance(error, WeightlineError)
    message = str(error) if ours else f"{type(error).__name__}: {error}"
    cause: Cause = "failed"
    # A rank that loses a peer only echoes that peer's fault.
    echo = not ours and bool(_LOST_PEER.search(message))
    if isinstance(error, InputError):
        cause = "bad_input"
    elif isinstance(error, Diverged):
        cause = "diverged"
    elif isinstance(error, MemoryError) or (not ours and _is_out_of_memory(message)):
        cause = "out_of_memory"
    elif echo or isinstance(error, StoreUnavailable) or _MACHINE_FAULT.search(message):
        cause = "crashed"
    elif is_full_disk(error) or _FULL_DISK.search(message):
        message = full_disk_message(message)
    fault = {"cause": cause, "message": hide_secrets(message)[:4000], "echo": echo}
    return fault if ours else fault | _shortage(cause, message)


def _is_out_of_memory(text: str) -> bool:
    return bool(_OUT_OF_GPU_MEMORY.search(text) or _OUT_OF_HOST_MEMORY.search(text))


def _shortage(cause: Cause, text: str) -> dict[str, Shortage]:
    if cause == "out_of_memory" and not _OUT_OF_GPU_MEMORY.search(text):
        return {"shortage": "allocation"}
    return {"shortage": "disk"} if cause == "failed" and _FULL_DISK.search(text) else {}


def is_full(folder: Path) -> bool:
    # Some file systems in containers report no size at all.
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage(folder)
        return usage.free < _LEAST_FREE_BYTES < usage.total
    return False


def full_disk_message(evidence: str) -> str:
    return (
        f"the worker's disk is full ({evidence}). Stored checkpoints are unharmed. "
        "Free some space, or point WEIGHTLINE_SCRATCH at a larger disk, then run again."
    )
