"""A node's agent. It starts the ranks or the server, speaks to the store, and stops them in time.

It calls no training library, so it lives through whatever happens to the ranks.
"""

import os
import shutil
import signal
import socket
import time
from collections.abc import Callable

from weightline import __version__
from weightline.base.errors import StageFailed
from weightline.base.processes import free_port
from weightline.job.node import Node
from weightline.job.requirements import require_on_worker
from weightline.job.task import Cause, Server, Task
from weightline.runtime.worker.faults import KILLED_FOR_MEMORY, describe_fault
from weightline.runtime.worker.gang_key import GangKey
from weightline.runtime.worker.launcher import RankProgram, Ranks
from weightline.runtime.worker.machine import host_name
from weightline.runtime.worker.memory_kills import MemoryKills
from weightline.runtime.worker.server import ServerFault, ServerProcess, seconds_between_checks
from weightline.runtime.worker.uploaders import CheckpointUploader, EventUploader
from weightline.store.disk import is_full_disk
from weightline.store.manifest import Record

_POLL_SECONDS = 0.05
# Each look takes a core from ranks that use them all.
_SECONDS_BETWEEN_LOOKS_AT_RANKS = 0.25
# Of the grace period, the ranks may use this much to save. The rest is for the upload.
_SHARE_FOR_SAVING = 0.75
_WORTH_SAVING: set[Cause | None] = {None, "cancelled", "preempted"}


class Claim(Record):
    """Only one agent may be each node of an attempt. Node 0's also tells the others where it is."""

    token: str
    """The digest of the agent's key. A server admits only node 0's."""
    address: str
    port: int


class Endpoint(Record):
    """Written once the server is healthy. Until then, no rank starts."""

    url: str


class Agent:
    def __init__(self, node: Node, program_for: Callable[[Task], RankProgram]) -> None:
        self._node, self._program_for = node, program_for
        self._signalled_at: float | None = None
        self._key = GangKey()

    def run(self) -> int:
        node = self._node
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)
        if node.attempt.stop() or not self._claim():
            print(f"Attempt {node.task.attempt} is over, or another job runs it. Leaving.")
            return 1
        with EventUploader(node) as events:
            events.report.emit("started", host=host_name(), weightline=__version__)
            kills = MemoryKills()
            try:
                code = self._work(events)
            except (StageFailed, OSError) as error:
                may_pass = isinstance(error, OSError) and not is_full_disk(error)
                cause = {"cause": "crashed" if may_pass else "failed"}
                events.report.emit("error", **describe_fault(error) | cause)
                code = 1
            if code and kills.happened_lately:
                events.report.emit("error", **KILLED_FOR_MEMORY)
            events.report.emit("exited", code=code, signalled=self._signalled_at is not None)
            # A server that has died is a crash, and no request to save.
            if not node.serves or self._signalled_at:
                events.announce_leaving()
        shutil.rmtree(node.folder, ignore_errors=True)
        return code

    def _work(self, events: EventUploader) -> int:
        program = self._program_for(self._node.task)
        if not self._node.serves:  # A server may have an image or a Python of its own.
            require_on_worker(self._node.task.requirements)
        for folder in (self._node.spool, self._node.outbox):
            folder.mkdir(parents=True, exist_ok=True)
        if self._node.task.clear_cache:
            shutil.rmtree(self._node.cache_folder / "ops", ignore_errors=True)
            self._node.cache.clear()
        server, url = self._node.task.server, None
        if server and self._node.serves:
            return self._serve(server, events)
        if server:
            if (endpoint := self._wait_for_server(events)) is None:
                return 1
            url = endpoint.url
            if self._node.index == 0:  # Only its first rank calls the server.
                pause = seconds_between_checks(self._node.task)
                self._key.keep_calling(url, server.health_path, pause)
                url = self._key.added_to(url)
        if (leader := self._wait_for_nodes(self._node.task.layout.nodes, events)) is None:
            return 1
        checkpoints = CheckpointUploader(self._node, events)
        ranks = Ranks(self._node, program, leader.address, leader.port, events.report, url)
        try:
            self._watch(ranks, checkpoints, events)
        finally:
            ranks.kill()
        # Whatever became of the ranks, a checkpoint that they finished is worth having.
        checkpoints.finish()
        # To a scheduler, a job that was told to stop has not succeeded, however well it saved.
        return 0 if ranks.succeeded and not (checkpoints.failed or self._signalled_at) else 1

    def _watch(self, ranks: Ranks, checkpoints: CheckpointUploader, events: EventUploader) -> None:
        asked_at = None
        while ranks.running() and not checkpoints.failed:
            if events.stop_cause == "stalled":
                ranks.dump_stacks()
            if events.stop_cause not in _WORTH_SAVING:
                return
            if events.other_role_is_leaving:  # The server's node was told to stop.
                self._signalled_at = self._signalled_at or time.monotonic()
            if asked_at is None and (self._signalled_at or events.stop_cause):
                asked_at = time.monotonic()
                if events.ask_why() in _WORTH_SAVING:
                    ranks.ask_to_stop()
                    self._node.log("Asked the ranks to stop; a training saves first.")
            limit = _SHARE_FOR_SAVING * self._node.task.grace_seconds
            if asked_at and time.monotonic() - asked_at > limit:
                events.report.warn("The ranks did not save in time. Raise compute.grace_period.")
                return
            ranks.pause(_SECONDS_BETWEEN_LOOKS_AT_RANKS)

    def _serve(self, server: Server, events: EventUploader) -> int:
        if (leader := self._wait_for_nodes(1, events)) is None:
            return 1
        host, port = os.environ.get("WEIGHTLINE_OWN_ADDRESS") or _address(), free_port()
        process = ServerProcess(self._node, server, host, port, leader.token, events.report)
        try:
            while not process.is_ready():
                if self._signalled_at or events.stop_cause or events.other_role_is_leaving:
                    return 1
                time.sleep(_POLL_SECONDS)
            url = f"http://{process.address}"
            self._node.store.create(self._endpoint_path, Endpoint(url=url))
            events.report.emit("serving", name=server.name, state="ready")
            events.report.note(f"The {server.name} server is ready, at {url}.")
            self._outlast_the_ranks(process, events)
        except ServerFault as fault:
            events.report.emit("error", cause=fault.cause, message=str(fault), server=True)
            return 1
        finally:
            process.end()
        return 0 if events.other_role_is_leaving and not self._signalled_at else 1

    def _outlast_the_ranks(self, process: ServerProcess, events: EventUploader) -> None:
        """Ranks that are asked to stop finish their step first, and for that they need it."""
        asked_at, has_announced = None, False
        while not events.other_role_is_leaving and events.stop_cause in _WORTH_SAVING:
            process.is_ready()
            if self._signalled_at and not has_announced:
                events.announce_leaving()
                has_announced = True
            if self._signalled_at or events.stop_cause:
                asked_at = asked_at or time.monotonic()
                if time.monotonic() - asked_at > _SHARE_FOR_SAVING * self._node.task.grace_seconds:
                    return
                events.ask_why()
            time.sleep(0.5 if asked_at else _POLL_SECONDS)

    def _wait_for_server(self, events: EventUploader) -> Endpoint | None:
        while not (self._signalled_at or events.stop_cause or events.other_role_is_leaving):
            if endpoint := self._node.store.read(self._endpoint_path, Endpoint):
                return endpoint
            time.sleep(0.5)
        return None

    @property
    def _endpoint_path(self) -> str:
        return self._node.attempt.path("endpoint.json")

    def _on_signal(self, *_: object) -> None:
        self._signalled_at = time.monotonic()

    def _claim(self) -> bool:
        claim = Claim(token=self._key.digest, address=_address(), port=free_port())
        return self._node.store.create(self._claim_path(self._node.index), claim)

    def _wait_for_nodes(self, count: int, events: EventUploader) -> Claim | None:
        """Node 0's claim, once so many have come. torchrun would give up on a late one."""
        claims: list[Claim] = []
        while len(claims) < count:
            if self._signalled_at or events.stop_cause:
                return None
            if claim := self._node.store.read(self._claim_path(len(claims)), Claim):
                claims.append(claim)
            else:
                time.sleep(0.5)
        return claims[0]

    def _claim_path(self, node: int) -> str:
        return self._node.attempt.path(f"claims/{node}.json")


def _address() -> str:
    return os.environ.get("WEIGHTLINE_ADDRESS") or socket.gethostname()
