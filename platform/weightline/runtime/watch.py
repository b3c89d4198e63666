"""Sees one attempt through to its outcome, passing on its events and output."""

import contextlib
import functools
import math
import random
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from weightline.base.errors import ClusterUnavailable, WeightlineError
from weightline.base.secrets import known_secrets, redact
from weightline.job.events import read_events
from weightline.job.observer import Observer
from weightline.job.task import Attempt, Cause, Cursor, Outcome, Stop
from weightline.recipe.compute import Compute
from weightline.runtime.clusters.base import EARLY_WARNING_SECONDS, Cluster, Status
from weightline.runtime.diagnosis import AttemptProgress, diagnose
from weightline.runtime.lease import Lease
from weightline.store.checkpoints import Checkpoints
from weightline.store.storage import in_parallel

# A longer gap between two looks is an outage or a sleeping laptop, and no fault of the workers.
_LONGEST_COUNTED_GAP = 5.0
_RECENT_CHUNKS = 30
_CLUSTER_PATIENCE = 3600.0
# Long enough for an autoscaler to add a node that has what a job's derived requests ask for.
_SECONDS_FOR_ROOM = 600.0

T = TypeVar("T")

# A job that its cluster can't see is taken to be alive for as long as its workers report.
_SILENCE_SECONDS = 120.0
_WAITING = ("queued", "suspended", "unknown")
_NEARED_TIME_LIMIT = Status("ended", "it neared the cluster's time limit", "preempted")
_ADVICE_ON_PARTIAL_STARTS = (
    "Check that the quota has room for all nodes, and that every node can mount the volumes. "
    "If the cluster is only busy, set compute.queue_timeout to keep trying for that long."
)


class LeaseLost(Exception):
    """Another process has taken the task over."""


class QueueWait:
    """One wait for a gang's machines. It spans the attempts that got only some of them."""

    def __init__(self) -> None:
        self._began, self.partial_starts = time.monotonic(), 0

    def is_too_long(self, limits: Compute) -> bool:
        return time.monotonic() - self._began > (limits.queue_timeout or math.inf)


class Follower:
    """Reads what an attempt's nodes have sent. It needs neither the lease nor the cluster."""

    def __init__(self, attempt: Attempt, observer: Observer) -> None:
        self.attempt, self._observer = attempt, observer
        self.progress = AttemptProgress()
        self.without_progress = 0.0
        self.without_events = 0.0
        self._events: Cursor = {}
        self._logs: Cursor = {}
        self._began = self._looked = time.monotonic()
        self._skip_the_middle()

    def look(self) -> None:
        for _, data in self.attempt.chunks("logs", self._logs):
            self._observer.output(data.decode(errors="replace"))
        heard = progressed = False
        for event in self.attempt.events(self._events):
            heard, progressed = True, self.progress.absorb(event) or progressed
            self._observer.tell(event)

        gap = min(time.monotonic() - self._looked, _LONGEST_COUNTED_GAP)
        self._looked = time.monotonic()
        self.without_progress = 0.0 if progressed else self.without_progress + gap
        self.without_events = 0.0 if heard else self.without_events + gap

    def pause(self, sleep: Callable[[float], None] | None = None) -> None:
        """Briefly at first, so that a short stage is not kept waiting."""
        shortest = 0.05 if self.attempt.store.storage.on_disk else 0.25
        (sleep or time.sleep)(min(shortest + (time.monotonic() - self._began) / 200, 2.0))

    def _skip_the_middle(self) -> None:
        """Heartbeats carry totals, so a job of days is known from its first and last chunks."""
        attempt = self.attempt

        def skip(node: int) -> bytes:
            for stream, cursor in (("events", self._events), ("logs", self._logs)):
                cursor[node] = max(0, attempt.chunk_count(stream, node) - _RECENT_CHUNKS)
            first = attempt.chunk_path("events", node, 0)
            return (attempt.store.storage.read(first) if self._events[node] else None) or b""

        for first in in_parallel(skip, range(attempt.task.layout.all_nodes)):
            for event in read_events(first.splitlines()):
                self.progress.absorb(event)


class Watch:
    """Follows an attempt and its job, stops it at its limits, and says how it ended."""

    def __init__(
        self, attempt: Attempt, cluster: Cluster, observer: Observer, wait: QueueWait | None = None
    ) -> None:
        self.attempt, self._cluster, self._observer = attempt, cluster, observer
        self._follower = Follower(attempt, observer)
        self.is_reachable = cluster.reaches(attempt.task.submitted_from)
        self._status = Status("unknown")
        self._has_run = False
        self._too_large_since: float | None = None
        self._jitter = random.uniform(1, 1.5)
        self.wait = wait or QueueWait()
        self.started_in_part = False
        self._limits: Compute | None = None

    @property
    def held_seconds(self) -> float:
        return self._follower.progress.timeline().held

    def is_over(self) -> bool:
        """Take one look."""
        if self.is_reachable:
            self._ask_cluster()
        self._follower.look()
        progress, nodes = self._follower.progress, self.attempt.task.layout.nodes
        silent = not self.is_reachable and self._follower.without_events > _SILENCE_SECONDS
        ended = self._status.state in ("ended", "refused")
        ranks_done = sum(event.node < nodes for event in progress.exits) == nodes
        return ended or progress.node_failed or ranks_done or silent

    def until_over(self, limits: Compute, lease: Lease, is_cancelled: Callable[[], bool]) -> None:
        name, job = self.attempt.task.name, self.attempt.job()
        self._limits, sleep = limits, functools.partial(self._cluster.pause, name)
        if job and (hint := self._cluster.how_to_watch(name, job.id)):
            self._observer.note(hint)
        while not self.is_over():
            if lease.lost:
                raise LeaseLost
            if self.attempt.stop():
                return
            if verdict := self._waited_too_long(limits) or self._nears_time_limit():
                self._status = verdict
                return
            if cause := "cancelled" if is_cancelled() else self._limit_reached(limits):
                self.attempt.record(Stop(cause=cause))
                return
            self._follower.pause(sleep if self.is_reachable else None)

    def conclude(self) -> Outcome:
        """Leave nothing running, and say what happened. The caller records it."""
        attempt, name = self.attempt, self.attempt.task.name
        stop, progress = attempt.stop(), self._follower.progress
        finished = attempt.result() is not None
        if stop is None and not finished:
            # Peers of a dead node can't save. Those of a node that was asked to stop can.
            asked = self._status.cause in ("preempted", "requeued")
            asked |= any(event.data["signalled"] for event in progress.exits)
            attempt.record(Stop(cause="preempted" if asked or progress.stopped else "crashed"))
        output: list[str] = []
        if self.is_reachable:
            self._settle()
            self._notice_time_limit()
            if self._limits:
                self._count_partial_start(self._limits)
            with contextlib.suppress(WeightlineError):
                output = [] if finished else self._raw_output()
            end = functools.partial(self._cluster.cancel, name, attempt.task.grace_seconds)
            once_it_answers(end, self._observer)
        else:
            while not self.is_over():  # Its agents look for the order to stop themselves.
                self._follower.pause()
        self._follower.look()
        has_result = attempt.result() is not None
        return diagnose(progress, self._status, stop, has_result, self._saved_step(), output)

    def _raw_output(self) -> list[str]:
        """What `setup` prints has not been through a worker, which would hide the secrets."""
        secrets = known_secrets()
        return [redact(line, secrets) for line in self._cluster.logs(self.attempt.task.name)]

    def _saved_step(self) -> int | None:
        """From the store, since a node that was killed may never have reported it."""
        task = self.attempt.task
        checkpoints = Checkpoints(self.attempt.store, task.key, task.generation)
        own = (save for save in reversed(checkpoints.listed()) if save.attempt == task.attempt)
        return next((save.step for save in own if checkpoints.read(save)), None)

    def _settle(self) -> None:
        """A cluster learns why a node failed a moment after its agent has reported."""
        deadline = time.monotonic() + 5
        self._cluster.expect_change(self.attempt.task.name)
        while self._follower.progress.node_failed and self._status.state in ("running", "queued"):
            if time.monotonic() > deadline:
                return
            self._follower.pause()
            self._ask_cluster()

    def _notice_time_limit(self) -> None:
        """Workers that heed the warning end in time, so the cluster itself reports no limit."""
        first = min(self._follower.progress.exits, key=lambda event: event.time, default=None)
        if self._is_time_to_save and not self._status.reason and first and first.data["signalled"]:
            self._status = _NEARED_TIME_LIMIT

    def _nears_time_limit(self) -> Status | None:
        is_ours_to_say = self._follower.progress.under_way and not self._cluster.warns_of_time_limit
        return _NEARED_TIME_LIMIT if is_ours_to_say and self._is_time_to_save else None

    @property
    def _is_time_to_save(self) -> bool:
        left = self._status.seconds_left
        return left is not None and left <= self.attempt.task.grace_seconds + EARLY_WARNING_SECONDS

    def _ask_cluster(self) -> None:
        before, status = self._status, self._cluster.status(self.attempt.task.name)
        signalled = any(event.data["signalled"] for event in self._follower.progress.exits)
        if status.state == "queued" and (self._has_run or signalled):
            status = Status("ended", f"it was put back in the queue: {status.reason}", "requeued")
        elif status.state in _WAITING and status.reason not in ("", before.reason):
            self._observer.note(f"Waiting: {status.reason}")
        elif status.state == "running" and before.reason:
            self._observer.note("Running again." if self._has_run else "Running.")
        self._status = status
        self._has_run |= status.state == "running"

    def _waited_too_long(self, limits: Compute) -> Status | None:
        if self._status.state != "queued":
            return None
        reason, first_start = self._status.reason, self._follower.progress.first_time
        if self._has_found_no_room(limits):
            return replace(self._status, state="refused")
        if self.wait.is_too_long(limits):
            return Status("refused", f"it was still queued after compute.queue_timeout. {reason}")
        # Two gangs that each hold part of a cluster would wait for each other for ever.
        if time.time() - first_start > limits.startup_timeout * self._jitter:
            words = f"only some of its nodes were placed: {reason.removesuffix('.')}"
            return Status("ended", words, "requeued", shortage=self._status.shortage)
        return None

    def _count_partial_start(self, limits: Compute) -> None:
        """A quota, or a volume for one node, stops the same part of a gang every time."""
        started, wanted = len(self._follower.progress.hosts), self.attempt.task.layout.all_nodes
        if self._status.cause != "requeued" or self._has_run or not 0 < started < wanted:
            return
        self.started_in_part = True
        self.wait.partial_starts += 1
        if not limits.queue_timeout and (count := self.wait.partial_starts) > limits.retries:
            times = f"{count} times in a row, " * (count > 1)
            words = f"{times}{self._status.reason.removesuffix('.')}. {_ADVICE_ON_PARTIAL_STARTS}"
            self._status = Status("refused", words, shortage=self._status.shortage)

    def _has_found_no_room(self, limits: Compute) -> bool:
        if self._status.shortage != "room" or self.attempt.task.derived.is_empty:
            self._too_large_since = None
            return False
        self._too_large_since = self._too_large_since or time.monotonic()
        patience = min(_SECONDS_FOR_ROOM, (limits.queue_timeout or math.inf) / 2)
        return time.monotonic() - self._too_large_since > patience

    def _limit_reached(self, limits: Compute) -> Cause | None:
        follower, progress = self._follower, self._follower.progress
        state = self._status.state
        if state in ("queued", "suspended") or (state == "unknown" and not progress.hosts):
            follower.without_progress = 0.0
            return None
        allowed = limits.stall_timeout if progress.under_way else limits.startup_timeout
        if follower.without_progress > allowed:
            return "stalled"
        if limits.time_limit and progress.timeline().held > limits.time_limit:
            return "preempted"
        return None


def once_it_answers(call: Callable[[], T], observer: Observer) -> T:
    """Make a call that is safe to repeat, waiting through an outage of the cluster."""
    import tenacity  # Here, because `plan` imports this module and makes no such call.

    def warn_once(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            observer.warn(f"Waiting for the cluster: {state.outcome.exception()}")

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(ClusterUnavailable),
        stop=tenacity.stop_after_delay(_CLUSTER_PATIENCE),
        wait=tenacity.wait_fixed(2),
        before_sleep=warn_once,
        reraise=True,
    )(call)
