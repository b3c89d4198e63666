"""What an agent and its ranks share: the task, the node's folders, notes and checkpoints."""

import contextlib
import json
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self, TypeVar

from weightline.base.progress import working
from weightline.job.task import Attempt
from weightline.store.cache import FileCache
from weightline.store.checkpoints import Checkpoint, Checkpoints, Save
from weightline.store.manifest import Record, StoredFile
from weightline.store.storage import OUTAGE_PATIENCE
from weightline.store.store import Store

R = TypeVar("R", bound=Record)

_STARTUP_PATIENCE = 20.0

_BACKLOG_SAVES = 2
_BACKLOG_SECONDS = 30
_SECONDS_BETWEEN_LOOKS = 0.05
_SECONDS_BETWEEN_ASKING = 0.5


class Node:
    def __init__(self, store: Store, key: str, attempt: int) -> None:
        self.index = int(os.environ.get("WEIGHTLINE_NODE", "0"))
        # A store that can't be reached at all is misconfigured. One that goes away will return.
        self.task = Attempt(store.patient(_STARTUP_PATIENCE), key, attempt).task
        self.store = store.patient(OUTAGE_PATIENCE)
        self.attempt = Attempt(self.store, key, attempt)
        self.checkpoints = Checkpoints(self.store, key, self.task.generation)

        scratch = Path(os.environ.get("WEIGHTLINE_SCRATCH") or tempfile.gettempdir())
        self.folder = scratch / f"{self.task.name}-{self.index}"
        self.output = self.folder / "output.log"
        self.spool = self.folder / "spool"
        """Ranks append their events here, and the agent ships them."""
        self.outbox = self.folder / "outbox"
        """Ranks leave checkpoints here, and the agent uploads them."""
        self.cache_folder = Path(
            os.environ.get("WEIGHTLINE_CACHE") or "~/.cache/weightline"
        ).expanduser()
        self.cache = FileCache(
            self.store.storage, self.cache_folder / "files", checks=self.folder / "checked"
        )

    @classmethod
    def from_arguments(cls, arguments: Sequence[str]) -> Self:
        url, key, attempt = arguments
        options = json.loads(os.environ.get("WEIGHTLINE_STORAGE_OPTIONS", "{}"))
        return cls(Store(url, options), key, int(attempt))

    def log(self, line: str) -> None:
        """Add a line to what the ranks print."""
        with self.output.open("a") as output:
            print(line, file=output)

    @property
    def serves(self) -> bool:
        """Whether it runs the task's server, and no ranks."""
        return self.index >= self.task.layout.nodes

    @property
    def other_role(self) -> range:
        """The server's node for one with ranks, and theirs for the server's."""
        layout = self.task.layout
        return range(layout.nodes) if self.serves else range(layout.nodes, layout.all_nodes)

    @property
    def arguments(self) -> list[str]:
        return [self.store.storage.url, self.task.key, str(self.task.attempt)]


class Rendezvous:
    """Notes that the nodes of one attempt leave for each other, in the store."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix = store, prefix

    def impatient(self) -> "Rendezvous":
        """One whose calls raise `StoreError` at once during an outage."""
        return Rendezvous(self._store.patient(0), self._prefix)

    def post(self, name: str, note: Record) -> None:
        self._store.write(f"{self._prefix}/{name}.json", note)

    def read(self, name: str, kind: type[R]) -> R | None:
        return self._store.read(f"{self._prefix}/{name}.json", kind)


class StoppedEarly(Exception):
    """The stage saved and stopped, as asked. It has no result."""


class Recovery:
    """A rank's side of checkpoints: finding one to resume, handing new ones over, and stopping."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.cache_folder = node.cache_folder
        self.stop_requested = False
        self.layout, self.node = node.task.layout, node.index
        self.rendezvous = Rendezvous(node.store, node.attempt.path("board"))

    def save_before_stopping(self) -> None:
        """From now on, SIGTERM only sets `stop_requested`."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "stop_requested", True))

    def candidates(self) -> Iterator[Checkpoint]:
        """Newest first."""
        return self._node.checkpoints.newest_first()

    def fetch(
        self, checkpoint: Checkpoint, folder: Path, needed: Callable[[StoredFile], bool]
    ) -> None:
        """Raises DamagedFile unless every needed file is whole."""
        shutil.rmtree(folder, ignore_errors=True)
        self._node.cache.gather(filter(needed, checkpoint.files), folder)

    def discard(self, checkpoint: Checkpoint) -> None:
        """Keep a damaged checkpoint from counting as the newest when others are pruned."""
        self._node.store.storage.delete(checkpoint.marker)

    def hand_over(self, folder: Path, save: Save) -> None:
        """Give this node's files to the agent. It takes no longer than a rename."""
        target = self._node.outbox / f"{save.step:012}"
        folder.mkdir(parents=True, exist_ok=True)
        folder.rename(target)
        note = target.with_suffix(".partial")
        note.write_text(save.model_dump_json())
        note.rename(target.with_suffix(".json"))

    def waiting_uploads(self) -> list[Path]:
        """Their notes, oldest first."""
        return sorted(self._node.outbox.glob("*.json"))

    @working("storing the last checkpoints")
    def wait_for_uploads(self) -> None:
        """Call it once on each node, before there is a result. Node 0 also waits for the others.

        A task with a result is never run again. So a pinned step that was still on a node's disk
        when that node was lost would be gone for good.
        """
        while self.waiting_uploads():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        if self.node:
            self.rendezvous.post(f"uploaded/{self.node}", Record())
            return
        for node in range(1, self.layout.nodes):
            while self.rendezvous.read(f"uploaded/{node}", Record) is None:
                time.sleep(_SECONDS_BETWEEN_ASKING)

    def uploads_are_behind(self) -> bool:
        """Skipping saves while this holds is what bounds the local disk during an outage."""
        waiting = self.waiting_uploads()
        with contextlib.suppress(FileNotFoundError):
            if len(waiting) >= _BACKLOG_SAVES:
                return time.time() - waiting[0].stat().st_mtime > _BACKLOG_SECONDS
        return False
