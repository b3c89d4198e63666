"""What an attempt's events add up to, and why it ended: the cause, where, and what to do."""

import math
import re
from collections.abc import Sequence

from weightline import __version__
from weightline.job.events import STORE_UNREACHABLE, TASK_UNREADABLE, Event
from weightline.job.task import Cause, Outcome, Shortage, Stop, Timeline
from weightline.runtime.clusters.base import Status

_LAST_WORDS = re.compile(f"error: (({STORE_UNREACHABLE}|{TASK_UNREADABLE}).*)")
_NO_MODULE = re.compile(r"(?:ModuleNotFoundError|python[\d.]*): No module named '?(\w+)")
_OWN_IMPORT_FAILED = re.compile(r"(ModuleNotFound|Import)Error: .*'weightline[.']")
_NO_PYTHON = re.compile(r"python[\d.]*: (not found|command not found|No such file or directory)")

_SHORT_OF: dict[Shortage | None, str] = {
    "memory": "out of memory on the host: ",
    "allocation": "out of memory on the host: ",
    "disk": "out of scratch disk: ",
}
_OUTPUT_LINES = 15
_SIGNS_OF_PROGRESS = ("started", "serving", "checkpoint", "moving", "uploading", "exited")


class AttemptProgress:
    def __init__(self) -> None:
        self.hosts: dict[int, str] = {}
        self.heartbeats: dict[int, Event] = {}
        self.errors: list[Event] = []
        self._kills: list[Event] = []
        self.exits: list[Event] = []
        self.stopped = False
        self.serving: Event | None = None
        self.under_way = False
        """False during start-up, which has a time-out of its own."""
        self.first_time = math.inf
        self.last_time = 0.0

    def absorb(self, event: Event) -> bool:
        """Return whether it shows progress."""
        self.first_time = min(event.time, self.first_time)
        self.last_time = max(event.time, self.last_time)
        match event.kind:
            case "heartbeat":
                last = self.heartbeats.get(event.rank or 0)
                self.heartbeats[event.rank or 0] = event
                before = last.data if last else {}
                advanced = event.data["advances"] > before.get("advances", 0)
                has_transferred = event.data.get("transferred", 0) != before.get("transferred", 0)
                self.under_way |= advanced
                return advanced or has_transferred or event.data["busy"]
            case "started":
                self.hosts[event.node] = event.data["host"]
            case "serving":
                self.serving = event
            case "stopped":
                self.stopped = True
            case "error" if event.data.get("by_kernel"):
                self._kills.append(event)
            case "error":
                self.errors.append(event)
            case "exited":
                self.exits.append(event)
        return event.kind in _SIGNS_OF_PROGRESS

    @property
    def first_error(self) -> Event | None:
        return min(self.errors, key=lambda e: (e.data.get("echo", False), e.time), default=None)

    @property
    def kill_for_memory(self) -> Event | None:
        """Unless a rank gave a reason of its own: the kernel's victim may have been another."""
        first = self.first_error
        is_unexplained = first is None or first.data["cause"] == "crashed"
        return self._kills[0] if self._kills and is_unexplained else None

    @property
    def server_fault(self) -> Event | None:
        """The server's end, unless a rank's own fault came first or explains more."""
        fault = next((event for event in self.errors if event.data.get("server")), None)
        first = self.first_error
        if fault is None or first is None or first is fault:
            return fault
        # A rank may report its broken connection a moment before the server's agent reports.
        is_echo = first.data["cause"] in ("failed", "crashed") and fault.time - first.time < 2
        return fault if is_echo else None

    @property
    def node_failed(self) -> bool:
        return any(event.data["code"] for event in self.exits)

    @property
    def laggard(self) -> Event | None:
        """The last heartbeat of the rank that the others are waiting for."""
        if not self.heartbeats:
            return None
        newest = max(beat.time for beat in self.heartbeats.values())

        def how_far(beat: Event) -> tuple[bool, bool, int, int]:
            still_beating, waiting = newest - beat.time < 3, beat.data.get("waiting", False)
            return still_beating, waiting, beat.data["advances"], beat.data.get("collectives") or 0

        return min(self.heartbeats.values(), key=how_far)

    def timeline(self) -> Timeline:
        if self.first_time == math.inf:
            return Timeline()
        leader = self.heartbeats[0].data if 0 in self.heartbeats else {}
        return Timeline(
            held=self.last_time - self.first_time,
            startup=leader.get("training_since", self.last_time) - self.first_time,
            steps=leader.get("steps", 0.0),
            saves=leader.get("saves", 0.0),
        )


def diagnose(
    progress: AttemptProgress,
    status: Status,
    stop: Stop | None,
    has_result: bool,
    saved_step: int | None,
    output: Sequence[str],
) -> Outcome:
    """`output` is the cluster's log, which only matters if no worker lived to report."""

    def outcome(
        cause: Cause, message: str, host: str | None = status.host, shortage: Shortage | None = None
    ) -> Outcome:
        return Outcome(
            cause=cause,
            message=message,
            host=host,
            shortage=shortage,
            saved_progress=saved_step is not None,
            timeline=progress.timeline(),
        )

    def outcome_of(event: Event) -> Outcome:
        host, shortage = progress.hosts.get(event.node), event.data.get("shortage")
        return outcome(event.data["cause"], _fault(progress, event), host, shortage)

    error = progress.first_error
    if has_result:
        return outcome("finished", "")
    if stop and stop.cause == "cancelled":
        saved = f" Its last checkpoint is step {saved_step}." if saved_step else ""
        return outcome("cancelled", f"it was cancelled.{saved} Run it again to go on.")
    if stop and stop.cause == "stalled":
        laggard = progress.laggard
        host = progress.hosts.get(laggard.node) if laggard else None
        return outcome("stalled", _stall(progress, laggard), host)
    if status.state == "refused":
        return outcome("failed", f"the job can't start: {status.reason}", shortage=status.shortage)
    if progress.kill_for_memory and not (status.cause or progress.stopped):
        return outcome_of(progress.kill_for_memory)
    if (fault := progress.server_fault) and not status.cause:
        host = progress.hosts.get(fault.node)
        return outcome(fault.data["cause"], f"on {host}, {fault.data['message']}", host)
    # What the cluster did to a worker explains an exception better than the exception does.
    if error and error.data["cause"] not in ("crashed", "failed" if status.cause else ""):
        return outcome_of(error)
    if not progress.under_way and (found := false_start(output)):
        return outcome(*found)
    if status.cause:
        whose = "the server's " * _is_the_servers(progress, status.host)
        short = _SHORT_OF.get(status.shortage, "")
        message = f"{short}{whose if short else ''}{status.reason}."
        return outcome(status.cause, message, shortage=status.shortage)
    if stop and stop.cause == "preempted":
        return outcome("preempted", "it reached compute.time_limit.")
    # Once one node has failed, the supervisor signals the others itself.
    first_exit = min(progress.exits, key=lambda event: event.time, default=None)
    if progress.stopped or (first_exit and first_exit.data["signalled"] and stop is None):
        return outcome(
            "preempted", "the workers were told to stop, by something outside weightline."
        )
    reported = {event.node for event in [*progress.exits, *progress.errors]}
    if error and error.data.get("echo") and (lost := progress.hosts.keys() - reported):
        host = progress.hosts[min(lost)]  # Its peers only noticed.
        return outcome(
            "crashed", f"node {min(lost)} on {host} was lost. {status.reason}".strip(), host
        )
    if error and not (error.data.get("echo") and status.reason):
        return outcome("crashed", _fault(progress, error), progress.hosts.get(error.node))
    tail = "" if progress.under_way else "".join(f"\n  {line}" for line in output[-_OUTPUT_LINES:])
    if status.reason:
        return outcome("crashed", f"{status.reason}.{'' if progress.hosts else tail}")
    said = f" Their last output:{tail}" if tail else ""
    return outcome("crashed", f"the workers were killed, or ended without a result.{said}")


def false_start(output: Sequence[str]) -> tuple[Cause, str] | None:
    """The cause and its message, if the output of a gang that never got going shows one."""
    for line in output:
        if found := _LAST_WORDS.search(line):
            # An outage may pass, and another node may have the network that this one lacks.
            return "crashed" if found[2] == STORE_UNREACHABLE else "failed", found[1]
        if (found := _NO_MODULE.search(line)) or _NO_PYTHON.search(line):
            return "failed", (
                f"the workers' image or environment has no {found[1] if found else 'Python'} "
                f"({line.strip()}). Use one that holds weightline {__version__} with its "
                "dependencies, and check which Python the cluster starts."
            )
    return None


def lost_its_modules(outcome: Outcome) -> bool:
    """What a job shows when weightline is upgraded while it runs, or while it is queued."""
    is_fault = outcome.cause in ("failed", "crashed")
    return is_fault and bool(_OWN_IMPORT_FAILED.search(outcome.message))


def _is_the_servers(progress: AttemptProgress, host: str | None) -> bool:
    nodes_there = [node for node, each in progress.hosts.items() if each == host]
    return progress.serving is not None and nodes_there == [progress.serving.node]


def _fault(progress: AttemptProgress, error: Event) -> str:
    message = error.data["message"]
    if error.data["cause"] == "bad_input":
        return message  # It names its file and line, and no rank is to blame.
    if error.data["cause"] == "out_of_memory":
        message = _SHORT_OF.get(error.data.get("shortage"), "out of memory: ") + message
    where = _where(progress, error)
    is_one_sentence = ". " not in message and "\n" not in message
    return f"{message.removesuffix('.')} ({where})." if is_one_sentence else f"{message} ({where})"


def _stall(progress: AttemptProgress, laggard: Event | None) -> str:
    if progress.serving and progress.serving.data["state"] != "ready" and not progress.heartbeats:
        return (
            f"the {progress.serving.data['name']} server did not answer within "
            "compute.startup_timeout. Its output is in the logs. If it only needs longer, raise it."
        )
    if not progress.under_way:
        return (
            "the workers did not get going within compute.startup_timeout. "
            "Their stacks are in the logs. If they only need longer, raise it."
        )
    if laggard and (awaited := laggard.data.get("awaited")):
        return (
            f"{awaited} hung: it wrote no token for compute.stall_timeout. "
            "Its output and the ranks' stacks are in the logs."
        )
    behind = f" {_where(progress, laggard)} is behind." if laggard else ""
    return (
        f"it stalled, with no progress for compute.stall_timeout:{behind} "
        "The ranks' stacks are in the logs. If a step only needs longer, raise it."
    )


def _where(progress: AttemptProgress, event: Event) -> str:
    rank = event.data.get("rank", event.rank)
    who = f"node {event.node}" if rank is None else f"rank {rank}"
    return f"{who} on {progress.hosts.get(event.node, 'an unknown host')}"
