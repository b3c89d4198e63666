"""The thread that writes a checkpoint while the training goes on."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class BackgroundWrite:
    """At most one is under way. Its error is raised once, in the training's thread."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None

    def start(self, write: Callable[[], None]) -> None:
        self.wait()
        # torch keeps its settings, such as that for checksums, in the context.
        self._writing = self._thread.submit(contextvars.copy_context().run, write)

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
