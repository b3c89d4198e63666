"""Ctrl-C for a command: the first asks it to stop, and later ones let it finish stopping."""

import _thread  # noqa: PLC2701 - Python documents it.
import atexit
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_LONGEST_IMPORT_SECONDS = 20.0
_RETRY_SECONDS = 0.05
# Presses that follow the notice sooner than this were made before it could be read.
_SECONDS_TO_READ = 2.0
_STILL_STOPPING = (
    "\nStill stopping, so that nothing is lost. Ctrl-C once more leaves without waiting; "
    "workers then save and stop by themselves.\n"
)
_LEFT = (
    "\nerror: interrupted, and left without waiting. `weightline status` shows what still runs.\n"
)


class CtrlC:
    """Raises once. A second exception would abandon the clean-up that the first began."""

    def __init__(self) -> None:
        self.pressed_at: float | None = None
        self._armed = True
        self._has_said_why = False
        self._noticed_at: float | None = None
        self._raise: Callable[..., Any] = signal.default_int_handler
        self._main_thread = 0

    def install(self) -> None:
        """Unless the shell has told this process to ignore Ctrl-C."""
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return
        self._main_thread = _thread.get_ident()
        signal.signal(signal.SIGINT, self._on_signal)
        sys.unraisablehook = self._on_swallowed
        # Python puts the default back while it shuts down, and a press would change the exit code.
        atexit.register(signal.signal, signal.SIGINT, signal.SIG_IGN)

    def disarm(self) -> None:
        """For when only the clean-up is left."""
        self._armed = False

    @contextlib.contextmanager
    def within_step(self) -> Iterator[None]:
        """Dagster has a handler of its own during a step, which would raise at every press."""
        theirs = signal.getsignal(signal.SIGINT)
        if _thread.get_ident() != self._main_thread or not callable(theirs):
            yield
            return
        usual, self._raise = self._raise, theirs
        try:
            signal.signal(signal.SIGINT, self._on_signal)
            yield
        finally:
            signal.signal(signal.SIGINT, theirs if self._armed else self._on_signal)
            self._raise = usual

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        self.pressed_at = self.pressed_at or now
        if not self._armed:
            self._on_repeat(now)
        elif _is_importing(frame) and now - self.pressed_at < _LONGEST_IMPORT_SECONDS:
            if now - self.pressed_at > 1 and not self._has_said_why:
                self._has_said_why = True
                self._say("\nStopping as soon as a library has loaded.\n")
            self._retry()  # A library that is struck while it loads may abort, or swallow it.
        else:
            self._armed = False
            self._raise(number, frame)

    def _on_repeat(self, now: float) -> None:
        if self._noticed_at is None:
            self._noticed_at = now
            self._say(_STILL_STOPPING)
        elif now - self._noticed_at > _SECONDS_TO_READ:
            self._say(_LEFT)
            os._exit(1)

    def _on_swallowed(self, lost: "sys.UnraisableHookArgs") -> None:
        """Python drops what a destructor raises, so a press that struck one is made again."""
        if self.pressed_at and not issubclass(lost.exc_type, Exception):
            self._armed = True
            self._retry()
        elif not self.pressed_at:  # Afterwards, half-made objects fail to clean up as a rule.
            sys.__unraisablehook__(lost)

    def _retry(self) -> None:
        def press_again() -> None:
            time.sleep(_RETRY_SECONDS)
            if self._armed:
                signal.pthread_kill(self._main_thread, signal.SIGINT)

        _thread.start_new_thread(press_again, ())  # `threading` takes locks, which may be held.

    def _say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, text.encode())


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


ctrl_c = CtrlC()
