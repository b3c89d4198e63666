"""What workers tell their supervisor, as Dagster Pipes messages."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import NoneType
from typing import Any, Literal

from dagster_pipes import PIPES_PROTOCOL_VERSION, PIPES_PROTOCOL_VERSION_FIELD
from pydantic import Field

from weightline import __version__
from weightline.base.errors import StoreUnavailable, WeightlineError
from weightline.base.progress import Progress, count_towards_open_work, current_progress
from weightline.base.transferred import transferred_bytes
from weightline.store.manifest import Record

STORE_UNREACHABLE = "the worker can't reach the store: "
TASK_UNREADABLE = "the worker can't take up its task: "

Kind = Literal[
    "started",  # A node's agent is up: host, versions.
    "serving",  # The task's server has got further: name, state (fetching, starting or ready).
    "heartbeat",  # A rank is alive: how far it has got. The first also says what `work` it is at.
    "progress",  # done, total, unit.
    "training",  # The first step is about to run: resumed_from_step and the layout.
    "metrics",  # step, values.
    "completions",  # What a model wrote while it trained: step, samples.
    "checkpoint",  # One is complete in the store: step.
    "moving",  # A node has saved, loaded, uploaded or downloaded more.
    "uploading",  # The same, from a job of release 0.1.0.
    "note",  # text, level.
    "stopped",  # A rank saved and stopped, as asked.
    "error",  # cause, message.
    "exited",  # A node's agent is done: code, signalled.
]


_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
_NUMBER = (int, float)
# What readers rely on.
_NEEDED: dict[Kind, dict[str, Any]] = {
    "started": {"host": str},
    "serving": {"name": str, "state": str},
    "heartbeat": {"advances": int, "busy": bool},
    "progress": {"done": _NUMBER, "total": (*_NUMBER, NoneType), "unit": str},
    "training": {"resumed_from_step": int},
    "metrics": {"step": int, "values": dict},
    "completions": {"step": int, "samples": list},
    "checkpoint": {"step": int},
    "note": {"level": str, "text": str},
    "error": {"cause": str, "message": str},
    "exited": {"code": int, "signalled": bool},
}


class Event(Record):
    kind: Kind
    time: float = Field(default_factory=time.time, allow_inf_nan=False)
    node: int = 0
    rank: int | None = None
    data: dict[str, Any] = {}

    def to_line(self) -> str:
        params = {"payload": self.model_dump()}
        message = {"method": "report_custom_message", "params": params}
        return json.dumps({PIPES_PROTOCOL_VERSION_FIELD: PIPES_PROTOCOL_VERSION, **message}) + "\n"

    @classmethod
    def from_line(cls, line: str | bytes) -> "Event":
        return cls.model_validate(json.loads(line)["params"]["payload"])


def read_events(lines: Iterable[bytes]) -> Iterator[Event]:
    """A line that is no event is left out: a full disk can tear one, and the rest still hold."""
    for line in lines:
        try:
            event = Event.from_line(line)
            needed = _NEEDED.get(event.kind, {})
            is_whole = all(isinstance(event.data[name], kind) for name, kind in needed.items())
            if is_whole and event.kind == "progress":
                is_whole = math.isfinite(event.data["done"] + (event.data["total"] or 0))
        except (ValueError, LookupError, TypeError, RecursionError, OverflowError):
            continue
        if is_whole and event.kind == "metrics":
            event.data["values"] = dict(_numbers(event.data["values"]))
        if is_whole:
            yield event


def _numbers(values: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """A trainer may log anything. NaN stays, since a tracker shows with it where a loss failed."""
    for name, value in values.items():
        if isinstance(value, _NUMBER):
            with contextlib.suppress(OverflowError):
                yield name, float(value)


def work_in(event: Event) -> Progress | None:
    """It rides on heartbeats, of which only a chunk's newest is stored."""
    return Progress.read(event.data.get("work")) if event.kind == "heartbeat" else None


class Reporter:
    """A stage's voice. Calls are cheap, and never wait for the store."""

    def __init__(
        self,
        write: Callable[[Event], None],
        node: int = 0,
        rank: int | None = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._write, self._node, self._rank, self._clock = write, node, rank, clock
        self._began, self._last_progress = clock(), float("-inf")
        self._advances, self._warns = 0, True
        self._silent_work: set[object] = set()
        self.waiting = False
        """For its peers, so a stall is not its fault."""
        self.awaited: str | None = None
        """What else it is waiting for, such as a server, as a stall's message names it."""
        self.seconds: dict[str, float] = {}
        """Time spent so far on `steps` and `saves`, and the moment `training_since`."""

    def emit(self, kind: Kind, **data: Any) -> None:
        self._write(Event(kind=kind, node=self._node, rank=self._rank, data=data))

    def progress(self, done: int, total: int | None, unit: str) -> None:
        """Call it often: a stage that makes no progress for `stall_timeout` is restarted."""
        self.advance()
        count_towards_open_work(done, total, unit)
        now = self._clock()
        # Ever more rarely, as the agent sends them: each is stored for good.
        pause = min(_SHORTEST_PAUSE + (now - self._began) / 600, _LONGEST_PAUSE)
        if done == total or now - self._last_progress > pause:
            self._last_progress = now
            if not self._rank:
                self.emit("progress", done=done, total=total, unit=unit)

    def advance(self) -> None:
        """Progress that is not shown."""
        self._advances += 1

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """For work that shows no progress, such as compiling. However long, it is no stall.

        Not for a save, a load or a transfer. Their bytes are counted, so that one which has stopped
        is found.
        """
        self._silent_work.add(work := object())
        try:
            yield
        finally:
            self._silent_work.remove(work)

    def heartbeat(self, **data: Any) -> None:
        counts = {"advances": self._advances, "transferred": transferred_bytes()}
        state = {"busy": bool(self._silent_work), "waiting": self.waiting}
        data |= {"awaited": self.awaited} if self.awaited else {}
        if self._rank == 0:
            data["work"] = (current_progress() or Progress())._asdict()
        self.emit("heartbeat", **counts, **state, **self.seconds, **data)

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        self.emit("metrics", step=step, values=dict(values))

    def note(self, text: str) -> None:
        self.emit("note", level="info", text=text)

    def warn(self, text: str) -> None:
        if self._warns:
            self.emit("note", level="warning", text=text)

    @contextlib.contextmanager
    def without_warnings(self) -> Iterator[None]:
        """For work whose warnings another job has given."""
        self._warns = False
        try:
            yield
        finally:
            self._warns = True


def last_words(error: WeightlineError) -> str:
    """A worker that can't use the store can't report through it, so it prints this one line."""
    opening = STORE_UNREACHABLE if isinstance(error, StoreUnavailable) else TASK_UNREADABLE
    return (
        f"error: {opening}{' '.join(str(error).split())} Workers need the store and its "
        f"credentials, and the orchestrator's weightline; this one has {__version__}."
    )
