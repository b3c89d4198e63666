"""Standard output and error that may be closed, or on a full disk, and share a status line."""

import contextlib
import io
import os
import sys
from typing import Any

from weightline.base.errors import WeightlineError
from weightline_jobs.status_line import is_pipe, status_line


class OutputLost(WeightlineError):
    """A command's result could not be printed."""


class _Progress(io.FileIO):
    """What can't be shown is dropped, and the work goes on."""

    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            return super().write(data) or len(data)
        return len(data)


class _Results(io.FileIO):
    """Fails once. Otherwise Python would try again as it exits, and print that failure."""

    _failed = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self._failed else super().write(data)
        except OSError as error:
            self._failed = True
            if isinstance(error, BrokenPipeError):  # As with `| head`, the reader has enough.
                raise SystemExit(OutputLost.exit_code) from None
            raise OutputLost(
                f"can't write standard output: {error.strerror}. The command's work is kept. "
                "Send its output elsewhere, or free some space."
            ) from None


class _Output(io.TextIOWrapper):
    def write(self, text: str) -> int:
        with status_line.making_room(text, feeds_a_program=is_pipe(self.fileno())):
            return super().write(text)


class _Messages(io.TextIOWrapper):
    def write(self, text: str) -> int:
        # On a full disk, Dagster prints a page of SQL for each event. The run reports it once.
        if text.startswith("Exception while writing logger call to event log"):
            return len(text)
        with status_line.making_room(text):
            return super().write(text)


def guard_streams() -> None:
    for number in range(3):
        try:
            os.fstat(number)
        except OSError:  # Or the next file to be opened would get its number, and the progress.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    results = io.BufferedWriter(_Results(1, "w", closefd=False))
    progress = io.BufferedWriter(_Progress(2, "w", closefd=False))
    sys.stdout = _Output(results, *_coding(sys.stdout), line_buffering=True)
    sys.stderr = _Messages(progress, *_coding(sys.stderr), line_buffering=True)


def _coding(stream: Any) -> tuple[str, str]:
    """Python gives None for a stream that was closed when it started."""
    return (stream.encoding, stream.errors) if stream else ("utf-8", "replace")
