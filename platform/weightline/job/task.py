"""The records of one attempt at one stage, and where they lie in the store."""

import bisect
from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field

from weightline.base.errors import DamagedFile
from weightline.base.hashing import fingerprint
from weightline.job.events import Event, Kind, read_events
from weightline.job.requirements import Requirement
from weightline.store.manifest import (
    FORMAT,
    Input,
    Machine,
    Metrics,
    Provenance,
    Record,
    StoredFile,
    now,
)
from weightline.store.storage import in_parallel
from weightline.store.store import Store

Cause = Literal[
    "finished",
    "cancelled",
    "preempted",  # Also an eviction or a time limit.
    "requeued",  # It gave its machines back to the queue, through no fault of its own.
    "crashed",  # A worker was killed, or a node was lost.
    "stalled",
    "out_of_memory",
    "diverged",
    "over_budget",  # It reached compute.max_cost.
    "bad_input",
    "failed",  # A fault that would happen again.
]

Shortage = Literal[
    "memory",  # It was killed for the host's. A GPU's has the same cause, and no shortage.
    "allocation",  # The host refused it memory.
    "disk",
    "room",  # The cluster would not start a job with the derived requests.
]


def _is_unset(value: Any) -> bool:
    return value is None


class ExtraNode(Record):
    """One more node, numbered after the others. It has their cores, memory and disk."""

    gpus: int = 0
    image: str | None = None
    python: str | None = None
    """The interpreter in that image."""


class Layout(Record):
    """The machines of a task."""

    nodes: int = 1
    processes_per_node: int = 1
    gpus_per_node: int = 0
    cpus: int | None = None
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    extra: ExtraNode | None = Field(None, exclude_if=_is_unset)
    """For the task's server. It has no ranks."""

    @property
    def all_nodes(self) -> int:
        return self.nodes + (self.extra is not None)

    @property
    def world_size(self) -> int:
        return self.nodes * self.processes_per_node

    @property
    def all_gpus(self) -> int:
        return self.nodes * self.gpus_per_node + (self.extra.gpus if self.extra else 0)


class Resources(Record):
    """Of one node."""

    cpus: float | None = None
    memory_bytes: int | None = None
    disk_bytes: int | None = None

    def at_least(self, other: "Resources | None") -> "Resources":
        theirs = dict(other or Resources())
        return Resources(**{name: max(own or 0, theirs[name] or 0) or None for name, own in self})


class Derived(Record):
    """What a job requests where its layout says nothing. They set no threads and no hard limit."""

    ranks: Resources = Resources()
    server: Resources | None = None
    raises: int = 0
    """How often they were raised, after memory or disk ran out."""

    @property
    def of_any_node(self) -> Resources:
        """For a cluster whose nodes are all alike."""
        return self.ranks.at_least(self.server)

    @property
    def is_empty(self) -> bool:
        return self.of_any_node == Resources()


class Server(Record):
    """An HTTP server that a task's ranks use. It starts before them and ends after them."""

    name: str
    key: str = "compute"
    """Where a recipe asks for it, for messages."""
    gpus: int = 0
    image: str | None = None
    python: str | None = None
    arguments: list[str]
    """For `python`. The words `{host}`, `{port}` and `{INPUT}` (its folder) are filled in.

    So is `{guard}`: the name of an ASGI middleware that admits only the task's own ranks.
    """
    env: dict[str, str] = {}
    """Defaults, and never secrets. Values are filled in like arguments."""
    inputs: list[str] = []
    health_path: str = "/health"
    if_missing: str = ""
    """The fix for a Python that is absent, or lacks the server."""

    @property
    def node(self) -> ExtraNode:
        python = self.python if self.image else None
        return ExtraNode(gpus=self.gpus, image=self.image, python=python)


class Task(Record):
    """All that a worker needs besides the store. It holds no secret and no environment."""

    format: int = FORMAT
    stage: str
    version: int
    key: str
    params: dict[str, Any]
    inputs: dict[str, Input] = {}
    attachments: dict[str, list[StoredFile]] = {}
    options: dict[str, Any] = {}
    layout: Layout = Layout()
    derived: Derived = Derived()
    """They follow an estimate, which may move, and so are no part of `asked_for`."""
    server: Server | None = Field(None, exclude_if=_is_unset)
    requirements: list[Requirement] = Field([], exclude_if=lambda value: not value)
    """What each node of ranks must have, also for the run's later jobs on the same workers."""
    made: Provenance
    attempt: int = 0
    """Counts from 1 for each key."""
    name: str = Field("", pattern=r"^[\w-]*$")
    """The job's name: a DNS label, and unique to this attempt."""
    submitted_from: str = ""
    asked_for: str = ""
    """A hash of the options and machines that the recipe asked for, before any were reduced."""
    generation: int = 1
    """`--fresh` starts a new one. Checkpoints and the tracker's run belong to one generation."""
    grace_seconds: float = 120.0
    """How long workers have to save when they are asked to stop."""
    report_seconds: float = 10.0
    """The longest that a node keeps its events to itself."""
    clear_cache: bool = False
    affordable_seconds: float | None = Field(None, exclude_if=_is_unset)
    """What is left of compute.max_cost. After it the workers stop, even with no supervisor."""

    def as_asked_for(self) -> Self:
        """With `asked_for` settled. Later changes to its options are not the recipe's."""
        asked = [self.options, self.layout.model_dump(), self.made.cluster]
        return self.model_copy(update={"asked_for": self.asked_for or fingerprint(asked)})

    @property
    def token(self) -> str:
        """The random end of the name. The attempt's files lie in a folder of this name."""
        return self.name.rsplit("-", 1)[-1]


class Job(Record):
    """What the cluster calls an attempt."""

    id: str


class Stop(Record):
    """Written before the cluster is told, so that a cancellation is never taken for pre-emption."""

    cause: Cause


class Result(Record):
    """Written by the worker once its files are in the store. It becomes the manifest."""

    folder: str
    files: list[StoredFile]
    metrics: Metrics
    details: dict[str, Any] = {}
    versions: dict[str, str] = {}
    machines: list[Machine] = []

    def missing_files(self, store: Store) -> list[str]:
        """Those of its own files that are not in the store at their full size."""
        sizes = {entry.path: entry.size for entry in store.storage.walk(self.folder)}
        own = (file for file in self.files if (file.stored_at or "").startswith(self.folder))
        return [file.path for file in own if sizes.get(str(file.stored_at)) != file.size]


class Timeline(Record):
    """How an attempt spent the time for which it held its machines, in seconds."""

    held: float = 0.0
    startup: float = 0.0
    steps: float = 0.0
    saves: float = 0.0


class Outcome(Record):
    cause: Cause
    message: str = ""
    host: str | None = None
    """Where the first fault was."""
    shortage: Shortage | None = Field(None, exclude_if=_is_unset)
    saved_progress: bool = False
    """Whether the attempt completed a checkpoint."""
    final: bool = False
    """No further attempt follows until someone runs the recipe again."""
    timeline: Timeline = Timeline()
    at: datetime = Field(default_factory=now)


Cursor = dict[int, int]
"""For each node, how many chunks of a stream have been read."""

_CHUNKS_BEFORE_READING_AHEAD = 4
_MOST_CHUNKS_AHEAD = 32


class Attempt:
    def __init__(self, store: Store, key: str, number: int) -> None:
        self.store, self.key, self.number = store, key, number
        self.prefix = f"{task_prefix(key)}/attempts/{number:06}"
        self._task: Task | None = None
        self._outcome: Outcome | None = None

    @property
    def task(self) -> Task:
        self._task = self._task or self.store.read(self.path("task.json"), Task)
        if self._task is None:
            raise DamagedFile(f"{self.store.storage.uri(self.path('task.json'))} is missing.")
        return self._task

    def path(self, name: str) -> str:
        return f"{self.prefix}/{name}"

    def job(self) -> Job | None:
        return self.store.read(self.path("job.json"), Job)

    def stop(self) -> Stop | None:
        return self.store.read(self.path("stop.json"), Stop)

    def result(self) -> Result | None:
        return self.store.read(self.path("result.json"), Result)

    def outcome(self) -> Outcome | None:
        """None while the attempt may be running."""
        return self._outcome or self.store.read(self.path("outcome.json"), Outcome)

    def preload(self) -> None:
        """Its task and outcome, which never change once they are written."""
        self._task, self._outcome = self.store.read(self.path("task.json"), Task), self.outcome()

    def record(self, record: Task | Job | Stop | Result | Outcome) -> bool:
        """Each kind of record is written once. False if another process wrote it first."""
        return self.store.create(self.path(f"{type(record).__name__.lower()}.json"), record)

    def record_machine(self, node: int, machine: Machine) -> None:
        self.store.write(self.path(f"machines/{node}.json"), machine)

    def machines(self) -> list[Machine]:
        """Those that have started, in the order of their nodes."""
        paths = (self.path(f"machines/{node}.json") for node in range(self.task.layout.nodes))
        return [machine for path in paths if (machine := self.store.read(path, Machine))]

    def record_leaving(self, node: int) -> None:
        """How ranks and their server learn of each other's end, even with no supervisor."""
        self.store.storage.write(self.path(f"leaving/{node}"), b"")

    def is_leaving(self, node: int) -> bool:
        return self.store.storage.size(self.path(f"leaving/{node}")) is not None

    def chunk_path(self, stream: str, node: int, index: int) -> str:
        return self.path(f"{stream}/{node}/{index:08}.{'jsonl' if stream == 'events' else 'log'}")

    def chunks(self, stream: str, cursor: Cursor) -> Iterator[tuple[int, bytes]]:
        """What nodes have added to `events` or `logs`. `cursor` moves past each chunk yielded.

        Chunks are numbered without gaps, so following a stream needs no listing.
        """
        for node in range(self.task.layout.all_nodes):
            for data in self.chunks_of(stream, node, cursor.get(node, 0)):
                cursor[node] = cursor.get(node, 0) + 1
                yield node, data

    def chunks_of(self, stream: str, node: int, start: int) -> Iterator[bytes]:
        """A reader that turns out to be far behind gets several at once."""
        read, index = self.store.storage.read, start
        while True:
            if index - start < _CHUNKS_BEFORE_READING_AHEAD:
                found = [read(self.chunk_path(stream, node, index))]
            else:
                ahead = range(index, index + min(index - start, _MOST_CHUNKS_AHEAD))
                found = in_parallel(read, [self.chunk_path(stream, node, n) for n in ahead])
            for data in found:
                if not data:
                    return
                index += 1
                yield data

    def chunk_count(self, stream: str, node: int) -> int:
        """By bisection: a month has 260,000, which a bucket would list a thousand at a time."""

        def is_missing(index: int) -> bool:
            return self.store.storage.size(self.chunk_path(stream, node, index)) is None

        known, beyond = 0, 0
        while not is_missing(beyond):
            known, beyond = beyond + 1, 8 * beyond + 7
        return bisect.bisect_left(range(beyond), True, lo=known, key=is_missing)

    def events(self, cursor: Cursor) -> Iterator[Event]:
        for _, data in self.chunks("events", cursor):
            yield from read_events(data.splitlines())

    def latest(self, kind: Kind, rank: int | None = None) -> Event | None:
        """The first node's newest event of a kind, if it is among its last few chunks."""
        recent = self.chunks_of("events", 0, max(0, self.chunk_count("events", 0) - 5))
        events = [event for data in recent for event in read_events(data.splitlines())]
        wanted = (e for e in reversed(events) if e.kind == kind and rank in (None, e.rank))
        return next(wanted, None)


def task_prefix(key: str) -> str:
    return f"tasks/{key}"


def attempts(store: Store, key: str) -> list[Attempt]:
    """Oldest first."""
    names = store.storage.children(f"{task_prefix(key)}/attempts")
    found = [Attempt(store, key, int(name)) for name in names if name.isdigit()]
    # On a disk, a writer that died can leave a folder without its record.
    if found and store.storage.size(found[-1].path("task.json")) is None:
        found.pop()
    return found


def read_attempts(store: Store, key: str) -> list[Attempt]:
    """For a caller that looks at the task or outcome of each. There may be hundreds."""
    in_parallel(Attempt.preload, found := attempts(store, key))
    return found


def last_attempt(store: Store, key: str) -> Attempt | None:
    return next(reversed(attempts(store, key)), None)
