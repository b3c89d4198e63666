"""The four calls, on Kubernetes. Polling reads only the task's own objects."""

import contextlib
import functools
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

from weightline.base.errors import ClusterUnavailable
from weightline.base.findings import Finding
from weightline.job.task import Cause, Layout, Resources, Shortage
from weightline.runtime.clusters.base import Cluster, Launch, Room, Status
from weightline.runtime.clusters.kubernetes import checkup, manifests, nodes
from weightline.runtime.clusters.kubernetes.api import Api, Refused
from weightline.runtime.clusters.kubernetes.manifests import (
    CONTAINER,
    EXTRA_JOB,
    JOB_LABEL,
    KubernetesSettings,
    Object,
)
from weightline.store.storage import Storage

_HOPELESS = ("InvalidImageName", "ErrImageNeverPull")
_NOT_STARTED = ("StartError", "ContainerCannotRun")
_BAD_COMMAND = re.compile(r"executable file not found|exec: .*(no such file|permission denied)")
_TROUBLE = ("ErrImagePull", "ImagePullBackOff", "CreateContainer")
_PASSING = re.compile(
    r"too ?many ?requests|QPS|time(d )?out|deadline|EOF|reset|unavailable|\b(429|50\d)\b",
    re.IGNORECASE,
)
_USED_TOO_MUCH = re.compile(
    rf"low on resource: (memory|ephemeral-storage).*Container {CONTAINER} was using"
)

Warnings = Callable[[Object], str]
"""Gives the newest warning event of an object, as `Reason: message`."""

_POLL_SECONDS = 1.0
_SECONDS_TO_VANISH = 30.0
_LOG_LINES = 200


@dataclass
class _Seen:
    status: Status = field(default_factory=lambda: Status("unknown"))
    at: float = -math.inf
    nodes: dict[str, str | None] = field(default_factory=dict)
    """By pod."""
    failing_since: float | None = None


class KubernetesCluster(Cluster[KubernetesSettings]):
    settings_type = KubernetesSettings
    language = "yaml"
    runs_images = True
    is_asked_for_room = True

    def __init__(self, name: str, settings: KubernetesSettings, home: Path) -> None:
        super().__init__(name, settings, home)
        self._api = Api(name, settings, home.parent)
        self._seen: dict[str, _Seen] = {}

    def submit(self, launch: Launch) -> str:
        job = self._api.create(manifests.job(launch, self.settings))
        if (job := job or self._api.get("jobs", launch.name)) is None:
            raise ClusterUnavailable(f"Job {launch.name} went while it was being submitted")
        uid = job["metadata"]["uid"]
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": launch.name, "uid": uid}
        for owned in manifests.owned_objects(launch, self.settings):
            owned["metadata"]["ownerReferences"] = [owner]
            self._api.create(owned)
        return uid

    def status(self, name: str) -> Status:
        seen = self._seen.setdefault(name, _Seen())
        if time.monotonic() - seen.at > _POLL_SECONDS:
            try:
                seen.status = self._look(name, seen)
            except (ClusterUnavailable, Refused) as error:  # A restarting server also says 403.
                seen.status = Status("unknown", str(error))
            seen.at = time.monotonic()
        return seen.status

    def logs(self, name: str) -> Iterator[str]:
        for pod in self._pods(name):
            with contextlib.suppress(Refused):  # It never started.
                yield from self._api.log(
                    pod["metadata"]["name"], CONTAINER, _LOG_LINES
                ).splitlines()

    def cancel(self, name: str, grace_seconds: float) -> None:
        """Each pod gets the grace period that it was made with."""
        # Left to its default, deleting a Job orphans its pods.
        job = self._api.get("jobs", name)
        self._api.delete("jobs", name, propagationPolicy="Background")
        if job and (second := _second_job_name(job)):  # It would follow its owner, but later.
            self._api.delete("jobs", second, propagationPolicy="Background")
        deadline = time.monotonic() + grace_seconds + _SECONDS_TO_VANISH
        while pods := self._pods(name):
            for pod in pods:
                if time.monotonic() > deadline:  # Its node is gone, and will never confirm.
                    self._api.delete("pods", pod["metadata"]["name"], gracePeriodSeconds=0)
                elif not pod["metadata"].get("deletionTimestamp"):
                    self._api.delete("pods", pod["metadata"]["name"])
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS / 2)
        self._api.delete("services", name)
        self._seen.pop(name, None)
        self._seen.pop(manifests.extra_job_name(name), None)

    def describe(self, launch: Launch) -> str:
        objects = [
            manifests.job(launch, self.settings),
            *manifests.owned_objects(launch, self.settings),
        ]
        for each in objects:
            if "stringData" in each:
                each["stringData"] = dict.fromkeys(each["stringData"], "<hidden>")
        return yaml.dump_all(
            objects, Dumper=_Plain, explicit_start=True, sort_keys=False, allow_unicode=True
        )

    def room(self, layout: Layout) -> Room | None:
        return nodes.room_among(self._nodes, layout, self.settings)

    def requests(self, layout: Layout, wanted: Resources, room: Room | None) -> Resources:
        return nodes.requests(layout, wanted, self.settings)

    @functools.cached_property
    def _nodes(self) -> list[Object]:
        """Most accounts may not list them. Version 0 lets the server answer from its cache."""
        with contextlib.suppress(Refused):
            return (self._api.call("GET", "/api/v1/nodes", resourceVersion="0") or {}).get(
                "items", []
            )
        return []

    def refuse_unusable(self, storage: Storage) -> None:
        checkup.refuse_unusable(self._api, self.name, self.settings, storage)

    def examine(self, storage: Storage) -> Iterator[Finding]:
        return checkup.examine(self._api, self.name, self.settings, storage)

    def _look(self, name: str, seen: _Seen) -> Status:
        if (job := self._api.get("jobs", name)) is None:
            return Status("ended", "its Job was deleted", "preempted" if seen.nodes else None)
        pods = self._pods(name)
        if second := _second_job_name(job):
            its_pods = [pod for pod in pods if pod["metadata"]["name"].startswith(f"{second}-")]
            first = self._status_of(job, [pod for pod in pods if pod not in its_pods], seen)
            status = together(first, self._look_at_second(second, its_pods))
        else:
            status = self._status_of(job, pods, seen)

        if status.state in ("queued", "refused") and nodes.is_about_size(status.reason):
            status = replace(status, shortage="room")
        if (bearable := seconds_to_bear(status.reason)) is None:
            seen.failing_since = None
        elif seen.failing_since is None:
            seen.failing_since = time.monotonic()
        elif time.monotonic() - seen.failing_since > bearable:
            return Status("refused", status.reason)
        return status

    def _look_at_second(self, name: str, pods: list[Object]) -> Status:
        seen = self._seen.setdefault(name, _Seen())
        if job := self._api.get("jobs", name):
            return self._status_of(job, pods, seen)
        if seen.nodes:
            return Status("ended", f"its Job {name} was deleted", "preempted")
        return Status("queued", f"its Job {name} is not there yet")

    def _status_of(self, job: Object, pods: list[Object], seen: _Seen) -> Status:
        present = {pod["metadata"]["name"]: pod["spec"].get("nodeName") for pod in pods}
        # Pods that went during a suspension were not lost: the Job makes new ones.
        seen.nodes = {} if job["spec"].get("suspend") else seen.nodes | present
        vanished = {pod: node for pod, node in seen.nodes.items() if pod not in present}
        return status_of(job, pods, vanished, self._newest_warning)

    def _pods(self, name: str) -> list[Object]:
        return self._api.find("pods", labelSelector=f"{JOB_LABEL}={name}")

    def _newest_warning(self, thing: Object) -> str:
        selector = f"involvedObject.uid={thing['metadata']['uid']},type=Warning"
        with contextlib.suppress(Refused):
            if events := self._api.find("events", fieldSelector=selector):
                newest = max(
                    events, key=lambda e: e.get("lastTimestamp") or e.get("eventTime") or ""
                )
                return f"{newest.get('reason')}: {newest.get('message')}"
        return ""


def _second_job_name(job: Object) -> str | None:
    return job["metadata"].get("annotations", {}).get(EXTRA_JOB)


class _Plain(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        # YAML takes these for line breaks, and only double quotes keep them as they are.
        has_break = any(each in value for each in "\x85\u2028\u2029")
        return super().represent_scalar(tag, value, '"' if has_break else style)


def status_of(
    job: Object, pods: Sequence[Object], vanished: Mapping[str, str | None], warnings: Warnings
) -> Status:
    """`vanished` has the pods that were seen before and are now gone, with their nodes."""
    if job["spec"].get("suspend"):
        queue = job["metadata"].get("labels", {}).get("kueue.x-k8s.io/queue-name")
        return Status(
            "queued", f"queue {queue} has not admitted it" if queue else "it is suspended"
        )
    if job["metadata"].get("deletionTimestamp"):
        return Status("ended", "its Job was deleted", "preempted")
    if ending := next(_endings(job, pods, vanished), None):
        return ending
    if len(pods) < job["spec"]["completions"]:
        reason = warnings(job)
        # A quota frees up in time. A missing service account or a forbidden pod does not.
        hopeless = "is forbidden" in reason and "exceeded quota" not in reason
        return Status("refused" if hopeless or "is invalid" in reason else "queued", reason)
    if pending := [pod for pod in pods if _phase(pod) == "Pending"]:
        return Status("queued", _why_pending(pending[0], warnings))
    return Status("running")


def together(first: Status, second: Status) -> Status:
    """Of a gang that is two Jobs: the one that says more about why it does not run."""
    if second == Status("ended"):  # It succeeded, and the first may still be finishing.
        return first

    def weight(status: Status) -> tuple[int, bool, bool]:
        order = ("running", "queued", "ended", "refused")
        is_doomed = seconds_to_bear(status.reason) is not None
        return order.index(status.state), bool(status.cause) or is_doomed, bool(status.reason)

    return max(first, second, key=weight)


def seconds_to_bear(reason: str) -> float | None:
    """How long a pod may wait for this reason before it counts as refused. None is for ever."""
    if not reason.startswith(_TROUBLE):
        return None
    # A failed pull stays the pod's reason for as long as the next one takes.
    return 1200.0 if _PASSING.search(reason) else 20.0


def _endings(
    job: Object, pods: Sequence[Object], vanished: Mapping[str, str | None]
) -> Iterator[Status]:
    """Likeliest cause first. Once one pod fails, Kubernetes deletes its peers."""
    for pod in pods:
        state = _state(pod, "terminated") or _state(pod, "waiting")
        reason, message = state.get("reason"), state.get("message", "")
        if reason in _HOPELESS or (reason in _NOT_STARTED and _BAD_COMMAND.search(message)):
            yield Status("refused", f"{reason}: {message}")
        if reason in _NOT_STARTED:  # The node's fault, as with a broken GPU driver.
            yield _ended(pod, f"could not start: {message}", "crashed")
        if reason == "OOMKilled":
            yield _ended(pod, "was OOM-killed", "out_of_memory", "memory")
        message = _evicted(pod).get("message", "").strip().removesuffix(".")
        if re.search("exceed.* limit", message):
            yield _ended(pod, f"was evicted: {message}", "failed", "disk")
        # Another node may have more to spare, so it stays an eviction.
        if found := _USED_TOO_MUCH.search(message):
            shortage: Shortage = "memory" if found[1] == "memory" else "disk"
            yield _ended(pod, f"was evicted: {message}", "preempted", shortage)
    for pod in pods:
        if disruption := _condition(pod, "DisruptionTarget") or _evicted(pod):
            why = f"{disruption.get('reason')}: {disruption.get('message', '')}".rstrip(": .")
            yield _ended(pod, f"was evicted ({why})", "preempted")
    failure = _condition(job, "FailureTarget") or _condition(job, "Failed")
    if failure.get("reason") == "PodFailurePolicy":
        yield Status("ended", f"a pod was evicted ({failure.get('message')})", "preempted")
    failed = [pod for pod in pods if _has_failed(pod) and not _deleted_at(pod)]
    for pod in sorted(failed, key=lambda pod: _state(pod, "terminated").get("finishedAt") or ""):
        code = _state(pod, "terminated").get("exitCode")
        # With 1, its agent has given the reason itself.
        how = f"exited with {code}" if code else f"failed: {pod['status'].get('message')}"
        yield Status("ended", host=_node(pod)) if code == 1 else _ended(pod, how, None)
    for name, node in vanished.items():
        yield Status("ended", f"pod {name} was deleted", "preempted", node)
    for pod in sorted(filter(_deleted_at, pods), key=_deleted_at):
        yield _ended(pod, "was deleted", "preempted")
    if failure:
        yield Status("ended", f"its Job failed: {failure.get('message')}")
    if _condition(job, "Complete") or (pods and all(_phase(pod) == "Succeeded" for pod in pods)):
        yield Status("ended")


def _why_pending(pod: Object, warnings: Warnings) -> str:
    unscheduled = _condition(pod, "PodScheduled", "False")
    for source in (unscheduled, _state(pod, "waiting")):
        if source.get("message"):
            return f"{source.get('reason')}: {source['message']}"
    return warnings(pod)


def _ended(pod: Object, what: str, cause: Cause | None, shortage: Shortage | None = None) -> Status:
    where = f" on {_node(pod)}" if _node(pod) else ""
    reason = f"pod {pod['metadata']['name']}{where} {what}"
    return Status("ended", reason, cause, _node(pod), shortage=shortage)


def _condition(thing: Object, kind: str, status: str = "True") -> Object:
    conditions = thing.get("status", {}).get("conditions") or []
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), {})


def _state(pod: Object, kind: str) -> Object:
    """Of the worker, or of an init container that holds it up."""
    status = pod.get("status", {})
    ours = [each for each in status.get("containerStatuses") or [] if each["name"] == CONTAINER]
    held_up = all(
        each["state"].get("waiting", {}).get("reason") == "PodInitializing" for each in ours
    )
    unready = [each for each in status.get("initContainerStatuses") or [] if not each["ready"]]
    return next((each["state"].get(kind, {}) for each in (unready if held_up else ours)), {})


def _has_failed(pod: Object) -> bool:
    """A sidecar keeps a pod running after its worker has ended."""
    return _phase(pod) == "Failed" or bool(_state(pod, "terminated").get("exitCode"))


def _evicted(pod: Object) -> Object:
    return pod["status"] if pod.get("status", {}).get("reason") == "Evicted" else {}


def _phase(pod: Object) -> str:
    return pod.get("status", {}).get("phase", "Pending")


def _deleted_at(pod: Object) -> str:
    return pod["metadata"].get("deletionTimestamp", "")


def _node(pod: Object) -> str | None:
    return pod["spec"].get("nodeName")
