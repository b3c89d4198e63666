"""Tells from outside whether a node's processes are saving, loading or downloading.

The system counts the bytes that each process reads and writes, so no library and no user's trainer
has to report them. A rank that waits or spins in a collective adds nothing to those counts.
A hung trainer that keeps reading or writing its own files is not found.
"""

import contextlib
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from weightline.base.processes import command_processes
from weightline.base.transferred import transferred_bytes

# Well above what heartbeats, progress bars and a tracker's polling come to.
SLOWEST_BYTES_PER_SECOND = 200_000
_LONGEST_WINDOW_SECONDS = 5.0
# A line that a user's trainer prints is written and read several times on its way to the log.
_COUNTS_OF_A_LOGGED_BYTE = 8


class Movement:
    """`processes` gives those to look at, and `output` is the file that they print to."""

    def __init__(
        self,
        processes: Callable[[], Iterable[psutil.Process]],
        output: Path,
        window_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._processes, self._output, self._clock = processes, output, clock
        self._window = min(window_seconds, _LONGEST_WINDOW_SECONDS)
        self._looked_at, self._transferred = clock(), transferred_bytes()
        self._counts: dict[psutil.Process, tuple[int, ...]] = {}
        self._logged = 0

    def has_moved(self) -> bool:
        """Since the last look. Looks that follow each other too soon are put off."""
        seconds = self._clock() - self._looked_at
        if seconds < self._window:
            return False
        self._looked_at += seconds
        before, self._transferred = self._transferred, transferred_bytes()
        moved = self._moved_by_processes() - _COUNTS_OF_A_LOGGED_BYTE * self._newly_logged()
        return self._transferred > before or moved >= SLOWEST_BYTES_PER_SECOND * seconds

    def _moved_by_processes(self) -> int:
        before, self._counts = self._counts, {}
        for process in self._processes():
            with contextlib.suppress(psutil.Error, OSError, ValueError, RuntimeError):
                self._counts[process] = _counts_of(process)
        return sum(
            # The counts overlap, and each sees a way of reading that the others miss.
            max(0, *(now - then for now, then in zip(counts, before[process], strict=True)))
            for process, counts in self._counts.items()
            if process in before
        )

    def _newly_logged(self) -> int:
        before = self._logged
        with contextlib.suppress(OSError):
            self._logged = self._output.stat().st_size
        return self._logged - before


def _counts_of(process: psutil.Process) -> tuple[int, ...]:
    """Bytes passed to system calls, read from a disk, and mapped from files. Linux has all."""
    io = process.io_counters() if hasattr(process, "io_counters") else None
    return (
        getattr(io, "read_chars", 0) + getattr(io, "write_chars", 0),
        getattr(io, "read_bytes", 0),
        getattr(process.memory_info(), "shared", 0),
    )


def working_processes(folder: Path) -> list[psutil.Process]:
    """An agent's ranks or server, and all that they have started.

    While a user's command runs, only its own count. The rank beside it keeps reading its files.
    """
    return command_processes(folder) or psutil.Process().children(recursive=True)
