"""Says what a command is doing whenever it has nothing else to say. It imports nothing slow."""

import contextlib
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TextIO

from weightline.base.errors import InputError
from weightline.base.progress import Progress, current_progress
from weightline.base.units import format_duration, parse_duration

PAUSE_VARIABLE = "WEIGHTLINE_PROGRESS_EVERY"
ERASE_LINE = "\r\x1b[K"

_TICK_SECONDS = 0.2
_PAUSE_ON_A_TERMINAL = 0.4
_SHORTEST_PAUSE = 1.5
_LONGEST_PAUSE = 300.0
_PAUSE_OF_SIDE_RUNS = "10s"
_BAR_WIDTH = 12
_SPINNER = "|/-\\"
# A line that wrapped, as one with wide characters could, would not be erased whole.
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"

Reported = Callable[[], tuple[Progress | None, list[str]]]
"""What a job has last said of its work, and figures to show beside that."""


def _nothing_reported() -> tuple[None, list[str]]:
    return None, []


class StatusLine:
    """A terminal gets one line that is redrawn. A pipe or a log gets a new one now and then."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.RLock()
        self._command = self._title = "weightline"
        self._reported: Reported = _nothing_reported
        self._command_began = self._began = self._spoke_at = clock()
        self._shortest_pause = _SHORTEST_PAUSE
        self._is_running = self._is_resting = self._is_drawn = self._is_drawing = False
        self._is_mid_line = self._feeds_a_program = False
        self._ticks = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if self._is_running:
            yield
            return
        self._shortest_pause = _chosen_pause()
        self._command_began = self._began = self._spoke_at = self._clock()
        ended = threading.Event()
        thread = threading.Thread(target=self._tick_until, args=(ended,), daemon=True)
        try:
            self._is_running = True
            thread.start()
            yield
        finally:
            ended.set()
            with self._lock:
                self._is_running = False
                self._erase()

    def name_command(self, name: str) -> None:
        self._command = self._title = name

    def begin(self, title: str, reported: Reported) -> None:
        """A part of the command, such as a stage, with a time of its own."""
        with self._lock:
            self._title, self._reported, self._began = title, reported, self._clock()

    def end(self) -> None:
        with self._lock:
            self._title, self._reported = self._command, _nothing_reported
            self._began = self._command_began

    def rest(self) -> None:
        """From now on the command waits for its user, and so has no work to show."""
        with self._lock:
            self._is_resting = True
            self._erase()

    def wake(self) -> None:
        with self._lock:
            self._is_resting = self._is_mid_line = False  # The user's Enter has ended any prompt.
            self._command_began = self._began = self._spoke_at = self._clock()

    @contextlib.contextmanager
    def resting(self) -> Iterator[None]:
        self.rest()
        try:
            yield
        finally:
            self.wake()

    @contextlib.contextmanager
    def making_room(self, text: str, feeds_a_program: bool = False) -> Iterator[None]:
        """For as long as `text` is being written."""
        with self._lock:
            if text and not self._is_drawing:
                self._erase()
                self._spoke_at, self._is_mid_line = self._clock(), not text.endswith("\n")
                self._feeds_a_program |= feeds_a_program
            yield

    def tick(self) -> None:
        with self._lock:
            if self._is_resting or self._is_mid_line:
                return
            now = self._clock()
            if not is_terminal(sys.stderr):
                # Ever more rarely, or a month would fill a log with a million lines.
                pause = max(self._shortest_pause, min((now - self._began) / 40, _LONGEST_PAUSE))
                if now - self._spoke_at >= pause:
                    self._spoke_at = now
                    self._write(f"{self._text(with_bar=False)}\n")
            elif now - self._spoke_at >= _PAUSE_ON_A_TERMINAL and self._has_the_terminal():
                self._ticks += 1
                text = f"{_SPINNER[self._ticks % len(_SPINNER)]} {self._text(with_bar=True)}"
                if len(text) >= (columns := _columns()):
                    text = f"{text[0]} {self._text(with_bar=False)}"[: columns - 1]
                self._is_drawn = True
                self._write(f"{ERASE_LINE}{_NO_WRAP}{text}{_WRAP}")

    def _has_the_terminal(self) -> bool:
        """Not from the background, nor once a pager may be showing the results."""
        with contextlib.suppress(OSError):
            if os.tcgetpgrp(sys.stderr.fileno()) != os.getpgrp():
                return False
        return not self._feeds_a_program

    def _text(self, with_bar: bool) -> str:
        progress, figures = self._reported()
        progress = progress or current_progress() or Progress()
        parts = [self._title, format_duration(self._clock() - self._began)]
        if with_bar and progress.total:
            filled = int(_BAR_WIDTH * min(progress.done / progress.total, 1))
            parts.append(f"[{'=' * filled:<{_BAR_WIDTH}}]")
        parts.append(", ".join([str(progress) or "working", *figures]))
        return "".join(c if c.isprintable() else " " for c in "  ".join(parts))

    def _tick_until(self, ended: threading.Event) -> None:
        # Or a signal that the main thread holds back would arrive through this one.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while not ended.wait(_TICK_SECONDS):
            with self._lock:
                if not ended.is_set():
                    self.tick()

    def _erase(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            self._write(ERASE_LINE)

    def _write(self, text: str) -> None:
        try:
            self._is_drawing = True
            with contextlib.suppress(OSError, ValueError):  # The work goes on unseen.
                sys.stderr.write(text)
                sys.stderr.flush()
        finally:
            self._is_drawing = False

    def leave_to_parent(self) -> None:
        """A fork has no thread to draw with, and that thread may have held the lock."""
        self._lock = threading.RLock()
        self._is_running = self._is_drawn = self._is_drawing = False


def is_terminal(stream: TextIO) -> bool:
    with contextlib.suppress(AttributeError, ValueError):  # It is missing, or closed.
        return stream.isatty() and os.environ.get("TERM") != "dumb"
    return False


def is_pipe(number: int) -> bool:
    return stat.S_ISFIFO(os.fstat(number).st_mode)


def environment_of_side_runs() -> dict[str, str]:
    """Several of them share one standard error, where their parent fills the silences."""
    return {PAUSE_VARIABLE: os.environ.get(PAUSE_VARIABLE) or _PAUSE_OF_SIDE_RUNS}


def _chosen_pause() -> float:
    text = os.environ.get(PAUSE_VARIABLE)
    try:
        return parse_duration(text) if text else _SHORTEST_PAUSE
    except ValueError as error:
        raise InputError(f"{PAUSE_VARIABLE} is {text!r}, but {error}.") from None


def _columns() -> int:
    with contextlib.suppress(OSError):
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    return 80


status_line = StatusLine()
os.register_at_fork(after_in_child=status_line.leave_to_parent)
