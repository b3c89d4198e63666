"""The four calls, on Vertex AI, and the checks that it can run our jobs."""

import functools
import json
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from weightline.base.errors import ClusterUnavailable, InputError, raise_together, require_extra
from weightline.base.findings import Finding
from weightline.job.task import Layout, Resources
from weightline.runtime.clusters.base import PROBE, Cluster, Launch, RecentStatuses, Room, Status
from weightline.runtime.clusters.vertex.custom_job import (
    DEFAULT_TIMEOUT_SECONDS,
    VertexSettings,
    accelerator_of,
    custom_job,
    gpu_counts,
    needs_spot,
    requests,
    room_for,
    withheld,
)
from weightline.runtime.clusters.vertex.google import LIBRARY, SECONDS, Google, Refused, explained
from weightline.store.storage import Storage

_WAITING = {
    "QUEUED": "Vertex AI has queued it; missing quota keeps it there",
    "PENDING": "Vertex AI is preparing its machines",
}
# A job that is being cancelled still holds its machines, and may yet succeed.
_ALIVE = ("RUNNING", "UPDATING", "CANCELLING")
_OVER = ("SUCCEEDED", "PARTIALLY_SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED")
# INVALID_ARGUMENT, NOT_FOUND, PERMISSION_DENIED and FAILED_PRECONDITION.
_MISTAKES = (3, 5, 7, 9)

_POLL_SECONDS = 5.0
_SECONDS_TO_END = 600.0
_SPOT_NOTICE_SECONDS = 30.0
_LOG_LINES = 200


class VertexCluster(Cluster[VertexSettings]):
    settings_type = VertexSettings
    language = "yaml"
    runs_images = True

    def __init__(self, name: str, settings: VertexSettings, home: Path) -> None:
        super().__init__(name, settings, home)
        self._jobs = _Jobs(name, settings)
        self._resources: dict[str, list[str]] = {}
        self._may_have_twins: set[str] = set()
        # Google limits requests by the minute, across a whole project.
        self._poll_seconds = 0.2 if settings.emulator else _POLL_SECONDS
        errors = ClusterUnavailable, Refused, InputError  # A login may lapse.
        self._statuses = RecentStatuses(self._look, self._poll_seconds, errors)

    def submit(self, launch: Launch) -> str:
        if names := withheld(launch, self.settings):
            raise InputError(" ".join(_refusal_of_secrets(self.name, names)))
        if not (jobs := self._find(launch.name)):
            try:
                jobs = [self._jobs.create(custom_job(launch, self.settings))]
            except ClusterUnavailable:
                self._may_have_twins.add(launch.name)
                raise
            self._resources[launch.name] = [jobs[0].name]
        self._statuses.forget(launch.name)
        return _id_of(jobs[0])

    def status(self, name: str) -> Status:
        return self._statuses.of(name)

    def logs(self, name: str) -> Iterator[str]:
        for job in self._find(name):
            yield from self._jobs.last_lines(job, _LOG_LINES)

    def cancel(self, name: str, grace_seconds: float) -> None:
        """Vertex AI promises no time to save, so the grace comes first.

        Agents find the order to stop in the store, and need no signal.
        """
        patience = time.monotonic() + grace_seconds
        while alive := [job for job in self._find(name) if _state_of(job) not in _OVER]:
            for job in alive:
                may_save = _state_of(job) == "RUNNING" and time.monotonic() < patience
                if not may_save and _state_of(job) != "CANCELLING":
                    self._ask_to_cancel(job)
            if time.monotonic() > patience + _SECONDS_TO_END:
                raise ClusterUnavailable(f"Vertex AI has not yet ended job {_id_of(alive[0])}")
            time.sleep(self._poll_seconds)
        self._statuses.forget(name)

    def describe(self, launch: Launch) -> str:
        comment = f"# A CustomJob in {self._jobs.parent}\n"
        if names := withheld(launch, self.settings):
            warning = " ".join(_refusal_of_secrets(self.name, names))
            comment += f"# It would be refused: {' '.join(warning.split())}\n"
        job = custom_job(launch, self.settings)
        return comment + yaml.safe_dump(job, explicit_start=True, sort_keys=False)

    def how_to_watch(self, name: str, job_id: str) -> str:
        page = f"https://console.cloud.google.com/agent-platform/locations/{self.settings.region}"
        return f"Vertex AI job {job_id}: {page}/training/{job_id}?project={self.settings.project}"

    def expect_change(self, name: str) -> None:
        self._statuses.forget(name)

    def default_gpus(self) -> int:
        return min(gpu_counts(self.settings), default=1) if self.settings.gpu else 0

    def objection(self, layout: Layout) -> str | None:
        wanted, counts = layout.gpus_per_node, gpu_counts(self.settings)
        if (wanted or (layout.extra and layout.extra.gpus)) and not self.settings.gpu:
            return f"asks for GPUs, but clusters.{self.name}.gpu is missing. Set it, as to H100."
        if wanted and counts and wanted not in counts:
            machine = self.settings.machine_type or f"a machine with {self.settings.gpu}"
            choices = " or ".join(", ".join(map(str, counts)).rsplit(", ", 1))
            return f"is {wanted}, but on Vertex AI {machine} has {choices} GPUs. Use one of those."
        # Taking the whole machine unasked would cost up to eight times as much.
        if machine_type := needs_spot(self.settings, wanted):
            return (
                f"is {wanted}, but Vertex AI has {machine_type} only as Spot or Flex-start. "
                f"Use {max(counts)}, or give clusters.{self.name} spot: true or "
                "job_spec: {scheduling: {strategy: FLEX_START}}."
            )
        return None

    def room(self, layout: Layout) -> Room | None:
        return room_for(layout, self.settings)

    def requests(self, layout: Layout, wanted: Resources, room: Room | None) -> Resources:
        return requests(layout, wanted, self.settings)

    def notice_seconds(self) -> float | None:
        return _SPOT_NOTICE_SECONDS if self.settings.spot else None

    def refuse_unusable(self, storage: Storage) -> None:
        _Checkup(self._jobs, self.name, self.settings, storage).refuse_unusable()

    def examine(self, storage: Storage) -> Iterator[Finding]:
        return _Checkup(self._jobs, self.name, self.settings, storage).examine()

    def _look(self, name: str) -> Status:
        if not (jobs := self._find(name)):
            return Status("ended", "Vertex AI has no such job")
        # A request that timed out may have made a twin. Its agents find their places taken.
        job = next((each for each in jobs if _state_of(each) not in _OVER), jobs[0])
        status = _status_of(_state_of(job), bool(job.start_time), job.error.code, job.error.message)
        if status.state != "running" or not job.start_time:
            return status
        timeout = job.job_spec.scheduling.timeout
        allowed = timeout.total_seconds() if timeout else DEFAULT_TIMEOUT_SECONDS
        return replace(status, seconds_left=job.start_time.timestamp() + allowed - time.time())

    def _find(self, name: str) -> list[Any]:
        """By id once that is known, since a listing may lag."""
        known = self._resources.setdefault(name, [])
        jobs = self._jobs.named(name) if not known or name in self._may_have_twins else []
        listed = [job.name for job in jobs]
        known += [resource for resource in listed if resource not in known]
        for resource in (each for each in known if each not in listed):
            try:
                jobs.append(self._jobs.get(resource))
            except Refused as refusal:
                if refusal.code != 404:
                    raise
        return jobs

    def _ask_to_cancel(self, job: Any) -> None:
        try:
            self._jobs.cancel(job.name)
        except Refused:
            if _state_of(self._jobs.get(job.name)) not in (*_OVER, "CANCELLING"):
                raise


def _status_of(state: str, has_started: bool, code: int, message: str) -> Status:
    """`state` is without `JOB_STATE_`. `code` and `message` are those of the job's error."""
    message = message.strip().removesuffix(".")
    if state in _WAITING:
        return Status("queued", message or _WAITING[state])
    if state == "PAUSED":
        return Status("suspended", message or "Vertex AI has paused it")
    if state in _ALIVE:
        return Status("running")
    if state not in _OVER:
        return Status("unknown", f"Vertex AI calls it {state}")
    if state == "SUCCEEDED":
        return Status("ended")
    if state in ("CANCELLED", "EXPIRED"):
        reason = f"Vertex AI ended it as {state}" + (f": {message}" if message else "")
        return Status("ended", reason, "preempted" if has_started else None)
    # What follows this is the replica's own output, in which any word may stand.
    verdict = message.partition("Termination reason")[0]
    if re.search("preempt|stockout", verdict, re.IGNORECASE):
        return Status("ended", message, "preempted")
    if re.search("out.of.memory", verdict, re.IGNORECASE) or "reason: OOMKilled" in message:
        return Status("ended", message, "out_of_memory", shortage="memory")
    if re.search("out.of.disk", verdict, re.IGNORECASE):
        return Status("ended", message, "failed", shortage="disk")
    is_mistake = code in _MISTAKES or "quota" in verdict
    if is_mistake and not has_started and "exited with" not in verdict:
        return Status("refused", message, shortage="room" if "quota" in verdict else None)
    return Status("ended", message or f"Vertex AI ended it as {state}")


class _Jobs:
    """One region's CustomJobs, through Google's client."""

    def __init__(self, cluster: str, settings: VertexSettings) -> None:
        self._cluster, self._settings = cluster, settings
        self.google = Google(settings.emulator)
        self.parent = f"projects/{settings.project}/locations/{settings.region}"

    def require_library(self) -> None:
        require_extra(LIBRARY, "vertex", f"weightline.yaml: cluster {self._cluster}")

    def parse(self, job: dict[str, Any]) -> Any:
        self.require_library()
        from google.cloud.aiplatform_v1 import CustomJob
        from google.protobuf.json_format import ParseError

        try:
            return CustomJob.from_json(json.dumps(job))
        except ParseError as error:
            reason = str(error).partition("\n")[0]
            raise InputError(
                f"weightline.yaml: clusters.{self._cluster}.job_spec is no CustomJobSpec: {reason} "
                "Spell it as the REST API does."
            ) from None

    def create(self, job: dict[str, Any]) -> Any:
        return self._call("create_custom_job", parent=self.parent, custom_job=self.parse(job))

    def named(self, name: str) -> list[Any]:
        """Oldest first. Vertex AI chooses the ids, and lets any number of jobs share a name."""
        pages = self._call("list_custom_jobs", parent=self.parent, filter=f'display_name="{name}"')
        with explained():
            return sorted(pages, key=lambda job: job.create_time)

    def get(self, resource: str) -> Any:
        return self._call("get_custom_job", name=resource)

    def cancel(self, resource: str) -> None:
        self._call("cancel_custom_job", name=resource)

    def last_lines(self, job: Any, count: int) -> list[str]:
        query = {
            "resourceNames": [f"projects/{self._settings.project}"],
            "filter": f'resource.type="ml_job" AND resource.labels.job_id="{_id_of(job)}" '
            f'AND timestamp>="{job.create_time.isoformat()}"',
            "orderBy": "timestamp desc",
            "pageSize": count,
        }
        entries = self.google.request("POST", "logging", "v2/entries:list", query).get(
            "entries", []
        )
        texts = (e.get("textPayload") or e.get("jsonPayload", {}).get("message") for e in entries)
        return [line for text in reversed(list(texts)) for line in str(text or "").splitlines()]

    def _call(self, method: str, **request: Any) -> Any:
        call = getattr(self._client, method)
        with explained():
            return call(request=request, timeout=SECONDS)

    @functools.cached_property
    def _client(self) -> Any:
        self.require_library()
        return self.google.client("Job", self._settings.region)


def _id_of(job: Any) -> str:
    return str(job.name).rpartition("/")[2]


def _state_of(job: Any) -> str:
    """A state that is newer than the client comes as a number."""
    return str(getattr(job.state, "name", job.state)).removeprefix("JOB_STATE_")


def _refusal_of_secrets(cluster: str, names: Sequence[str]) -> tuple[str, str]:
    return (
        f"env holds what looks secret ({', '.join(names)}), and a job's spec is no place for that.",
        f"Put it in Secret Manager and name it in clusters.{cluster}.secrets. "
        "If it is no secret, export it in setup.",
    )


@dataclass(frozen=True)
class _Checkup:
    """What is asked before any job is submitted, and by `doctor`."""

    jobs: _Jobs
    name: str
    settings: VertexSettings
    storage: Storage

    def refuse_unusable(self) -> None:
        self._refuse(self._faults_of_settings())
        self._parse_sample()
        try:
            self.jobs.named(PROBE)
        except ClusterUnavailable as error:
            hint = "Check the cluster, with `weightline doctor`."
            raise ClusterUnavailable(f"{error}. {hint}") from None
        self._refuse(self._secrets())

    def examine(self) -> Iterator[Finding]:
        yield from self._faults_of_settings()
        yield self._gpus()
        try:
            self._parse_sample()
            self.jobs.named(PROBE)
        except InputError as error:  # Its message ends with the fix.
            yield Finding("client", "failed", str(error))
        except ClusterUnavailable as error:
            fix = f"Check this machine's network, and clusters.{self.name}.region."
            yield Finding("access", "failed", str(error), fix)
        except Refused as error:
            fix = (
                f"Enable aiplatform.googleapis.com in {self.settings.project}, "
                "and give this account roles/aiplatform.user."
            )
            yield Finding("access", "failed", str(error), fix)
        else:
            yield Finding("access", "ok", f"may list the jobs of {self.jobs.parent}")
            yield from self._secrets()

    def _refuse(self, findings: Iterator[Finding]) -> None:
        raise_together(
            f"weightline.yaml: cluster {self.name} can't run jobs: {each.detail} {each.fix}"
            for each in findings
            if each.status == "failed"
        )

    def _faults_of_settings(self) -> Iterator[Finding]:
        # An emulator's workers run beside it.
        if self.storage.on_disk and not self.settings.emulator:
            detail = f"the store, {self.storage.url}, is a folder on this machine."
            yield Finding("store, from jobs", "failed", detail, "Set store to gs://BUCKET/PREFIX.")
        if names := withheld(Launch.sample(self.settings), self.settings):
            yield Finding("env", "failed", *_refusal_of_secrets(self.name, names))

    def _parse_sample(self) -> None:
        self.jobs.parse(custom_job(Launch.sample(self.settings), self.settings))

    def _gpus(self) -> Finding:
        if not (gpu := self.settings.gpu):
            fix = f"Set clusters.{self.name}.gpu, as to H100."
            return Finding("GPUs", "warning", "none, so stages run on CPUs", fix)
        if not (counts := gpu_counts(self.settings)):
            detail = f"{self.settings.machine_type} is not known to have {gpu}"
            fix = f"Check clusters.{self.name}.machine_type, or leave it out."
            return Finding("GPUs", "warning", detail, fix)
        sizes = ", ".join(str(count) for count in counts if not needs_spot(self.settings, count))
        return Finding("GPUs", "ok", f"{accelerator_of(gpu)}: {sizes} a node; quota is not checked")

    def _secrets(self) -> Iterator[Finding]:
        """Only whether each is there. Its value is for the workers alone."""
        for name in self.settings.secrets:
            subject, version = f"secret {name}", self.settings.secret_version(name)
            try:
                state = self.jobs.google.request("GET", "secretmanager", f"v1/{version}")["state"]
            except (Refused, ClusterUnavailable) as error:
                if not isinstance(error, Refused) or error.code != 404:
                    fix = "To have it checked, give this account roles/secretmanager.viewer."
                    yield Finding(subject, "warning", f"unknown: {error}", fix)
                    continue
                state = "MISSING"
            if state == "ENABLED":
                yield Finding(subject, "ok", version)
                continue
            _, project, _, secret, *_ = version.split("/")
            verb = "create" if state == "MISSING" else "versions add"
            command = f"gcloud secrets {verb} {secret} --project={project} --data-file=-"
            fix = f'Run: printf %s "${name}" | {command}'
            yield Finding(subject, "failed", f"{version} is {state.lower()}.", fix)
