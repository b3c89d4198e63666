"""Carries a node's events, output and checkpoints to the store, and brings back any stop."""

import collections
import contextlib
import errno
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from weightline.base.errors import StoreError
from weightline.base.secrets import known_secrets, redact
from weightline.job.curve_summary import Summarizer
from weightline.job.events import Event, Reporter
from weightline.job.node import Node
from weightline.job.task import Attempt, Cause, Stop
from weightline.runtime.worker.movement import Movement, working_processes
from weightline.store.checkpoints import Save
from weightline.store.manifest import StoredFile

MAX_CHUNK_BYTES = 4_000_000

_CHUNKS_BETWEEN_SUMMARIES = 64
_FINAL_PATIENCE = 60.0
_SUPERVISORS_HEAD_START = 2.0


@dataclass
class _Stream:
    """What a reader gives, as numbered chunks."""

    name: str
    read: Callable[[bool], bytes]
    index: int = 0
    pending: bytes = b""


class EventUploader:
    def __init__(self, node: Node) -> None:
        self._node, self._secrets = node, known_secrets()
        # An outage must not hold up the agent, so these calls fail at once and are made again.
        self._attempt = Attempt(node.store.patient(0), node.task.key, node.task.attempt)
        events = EventReader(node.spool)
        self.report = Reporter(events.add, node.index, rank=None)
        self.stop_cause: Cause | None = None
        self.other_role_is_leaving = False
        self._streams = [
            _Stream("logs", OutputReader(node.output).read),
            _Stream("events", events.read),
        ]
        self._curves = Summarizer(self._attempt, node.index)
        self._summary_due_at = _CHUNKS_BETWEEN_SUMMARIES
        self._wake, self._asked = threading.Event(), threading.Event()
        self._shipping = threading.Lock()
        self._closing = False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join()
        self._attempt.store.storage.patience = _FINAL_PATIENCE
        with self._shipping, contextlib.suppress(StoreError):
            self._ship(to_the_end=True)
            if not self._curves.is_empty:
                self._store_summary()

    def flush(self, saved_step: int) -> None:
        """Before a checkpoint: ship what has been written so far, if the store answers."""
        with self._shipping, contextlib.suppress(StoreError):
            self._curves.saved(saved_step)
            for _ in range(2):  # The first round may only repeat a chunk that had failed.
                self._ship(to_the_end=False)
            self._store_summary()

    def ask_why(self) -> Cause | None:
        """Look for an order to stop now, without waiting long for a store that is down."""
        self._asked.clear()
        self._wake.set()
        self._asked.wait(2)
        return self.stop_cause

    def announce_leaving(self) -> None:
        if self._node.other_role:
            with contextlib.suppress(StoreError):  # Then the grace period ends their wait.
                self._attempt.record_leaving(self._node.index)

    def _run(self) -> None:
        began, node = time.monotonic(), self._node
        movement = Movement(
            lambda: working_processes(node.folder), node.output, node.task.report_seconds
        )
        while not self._closing:
            self._wake.clear()
            if movement.has_moved():
                self.report.emit("moving")
            with contextlib.suppress(StoreError):
                # So that compute.max_cost holds with no supervisor too.
                affordable, held = self._node.task.affordable_seconds, time.monotonic() - began
                if (
                    affordable
                    and held > affordable + _SUPERVISORS_HEAD_START
                    and not self.stop_cause
                ):
                    self._attempt.record(Stop(cause="preempted"))
                if stop := self._attempt.stop():
                    self.stop_cause = stop.cause
                if others := self._node.other_role:
                    self.other_role_is_leaving = all(map(self._attempt.is_leaving, others))
                self._asked.set()
                with self._shipping:
                    self._ship(to_the_end=False)
            # Lively at first; a job of days then leaves thousands of objects, not millions.
            self._wake.wait(
                min(0.5 + (time.monotonic() - began) / 600, self._node.task.report_seconds)
            )

    def _ship(self, to_the_end: bool) -> None:
        for stream in self._streams:
            # A failed write may have landed, so the same number always gets the same bytes.
            while stream.pending or self._refill(stream, to_the_end):
                path = self._attempt.chunk_path(stream.name, self._node.index, stream.index)
                self._attempt.store.storage.write(path, stream.pending)
                if stream.name == "events":
                    self._curves.absorb(stream.pending)
                was_full = len(stream.pending) > MAX_CHUNK_BYTES / 2
                stream.index, stream.pending = stream.index + 1, b""
                if not (to_the_end or was_full):
                    break
        if self._curves.chunks >= self._summary_due_at:
            self._store_summary()

    def _store_summary(self) -> None:
        self._summary_due_at = self._curves.chunks + _CHUNKS_BETWEEN_SUMMARIES
        self._curves.store()

    def _refill(self, stream: _Stream, to_the_end: bool) -> bool:
        text = redact(stream.read(to_the_end).decode(errors="replace"), self._secrets)
        stream.pending = text.encode()
        if stream.name == "logs":
            with contextlib.suppress(OSError):  # For `kubectl logs` and the like.
                sys.stdout.buffer.write(stream.pending)
                sys.stdout.flush()
        return bool(text)


class CheckpointUploader:
    def __init__(self, node: Node, events: EventUploader) -> None:
        self._node, self._events, self._report = node, events, events.report
        self._cached: list[StoredFile] = []
        self._closing = threading.Event()
        self.failed = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            while True:
                last_round = self._closing.wait(0.1)
                for note in sorted(self._node.outbox.glob("*.json")):
                    self._upload(note)
                if last_round:
                    return
        except (StoreError, OSError) as error:
            message = f"a checkpoint could not be stored, and earlier ones are unharmed: {error}"
            self._report.emit("error", cause="failed", message=message)
            self.failed = True

    def _upload(self, note: Path) -> None:
        node, folder = self._node, note.with_suffix("")
        save = Save.model_validate_json(note.read_bytes())
        # The steps before a checkpoint are never redone, so their metrics must not be lost.
        self._events.flush(save.step)
        files, completed = node.checkpoints.upload(
            folder, save, node.task.attempt, node.index, node.task.layout.nodes
        )
        if completed:
            self._report.emit("checkpoint", step=save.step)
        # Only the newest would be resumed, so only it is worth room in the cache.
        for file in self._cached:
            node.cache.forget(file)
        for file in files:
            node.cache.adopt(file, folder / file.path)
        self._cached = files
        shutil.rmtree(folder)
        note.unlink()


def spool_writer(path: Path) -> Callable[[Event], None]:
    """Each event is one appending write, so a kill loses none."""
    file, lock = path.open("ab", buffering=0), threading.Lock()

    def write(event: Event) -> None:
        line = event.to_line().encode()
        with lock:
            size = os.fstat(file.fileno()).st_size
            if file.write(line) < len(line):
                file.truncate(size)  # Half a line would spoil the next one too.
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    return write


class OutputReader:
    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def read(self, to_the_end: bool) -> bytes:
        """Whole lines, unless no more will come or one line fills a chunk."""
        data = _read_from(self._path, self._offset)
        taken = _whole_lines(data) or (data if to_the_end or len(data) == MAX_CHUNK_BYTES else b"")
        self._offset += len(taken)
        return taken


class EventReader:
    """The agent's own events stay in memory, so that it can say that the disk is full."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: collections.Counter[Path] = collections.Counter()
        self._own: collections.deque[Event] = collections.deque()

    def add(self, event: Event) -> None:
        self._own.append(event)

    def read(self, to_the_end: bool) -> bytes:
        # The agent's are taken first and put last, so that no event follows `exited`.
        own = [self._own.popleft().to_line().encode() for _ in range(len(self._own))]
        of_ranks = []
        for path in self._folder.glob("*.jsonl"):
            lines = _whole_lines(_read_from(path, self._offsets[path]))
            self._offsets[path] += len(lines)
            of_ranks.append(_without_old_heartbeats(lines))
        return b"".join([*of_ranks, *own])


def _read_from(path: Path, offset: int) -> bytes:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        return file.read(MAX_CHUNK_BYTES)
    return b""


def _whole_lines(data: bytes) -> bytes:
    return data[: data.rfind(b"\n") + 1]


def _without_old_heartbeats(data: bytes) -> bytes:
    """A rank's newest heartbeat says all that its older ones do."""
    lines = data.splitlines(keepends=True)
    old = [n for n, line in enumerate(lines) if b'{"payload": {"kind": "heartbeat"' in line][:-1]
    return b"".join(lines[n] for n in sorted(set(range(len(lines))) - set(old)))
