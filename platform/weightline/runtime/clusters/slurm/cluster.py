"""The four calls, on SLURM. A job is found by its name, so any process can take it over."""

import contextlib
import functools
import math
import os
import posixpath
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from weightline.base.errors import ClusterUnavailable, StageFailed
from weightline.base.findings import Finding
from weightline.job.task import Cause, Derived, Layout, Resources, Shortage
from weightline.runtime.clusters.base import Cluster, Launch, QueueClosed, Room, Status
from weightline.runtime.clusters.shell import quote
from weightline.runtime.clusters.slurm import checkup, nodes, reasons
from weightline.runtime.clusters.slurm.login import Login, Refused
from weightline.runtime.clusters.slurm.script import (
    SlurmSettings,
    batch_script,
    inherited_variables,
    log_path,
    sbatch_command,
)
from weightline.store.storage import Storage

_ENDINGS: dict[str, tuple[str, Cause | None]] = {
    "COMPLETED": ("", None),
    "FAILED": ("", None),  # Its workers have given the reason, or its log does.
    "CANCELLED": ("was cancelled", "preempted"),
    "TIMEOUT": ("reached its time limit", "preempted"),
    "PREEMPTED": ("was pre-empted", "preempted"),
    "NODE_FAIL": ("lost a node", "crashed"),
    "BOOT_FAIL": ("had a node that did not boot", "crashed"),
    "OUT_OF_MEMORY": ("used more than its memory", "out_of_memory"),
    "DEADLINE": ("could not meet its deadline", "failed"),
    "SPECIAL_EXIT": ("failed, and is held", "crashed"),
    "REQUEUE_HOLD": ("was requeued, and is held", "requeued"),
    "REVOKED": ("was revoked", "requeued"),
}
_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "RESV_DEL_HOLD")
_FROZEN = ("SUSPENDED", "STOPPED")
_NEVER_STARTS = re.compile(r"launch.failed.requeued.held|JobHoldMaxRequeue|JobLaunchFailure")

_LONGEST_PAUSE = 30.0
# Accounts lag behind the queue, so a job may be in neither for a moment.
_SECONDS_MISSING = 15.0
# SLURM kills what ignores scancel after KillWait, which is 30 s by default.
_SECONDS_TO_VANISH = 90.0
_LOG_LINES = 200
# A job whose log can't be opened dies without a word. SLURM does not make the folder, and reads
# patterns in the whole path, even in the part that is the working directory.
_SUBMIT = r"""{{
log={log}
[[ $log == /* ]] || log=$PWD/$log
mkdir -p -- "${{log%/*}}" || exit
if [[ $log == *\\* ]]; then log=${{log//\\/\\\\}}; else log=${{log//%/%%}}; fi
{sbatch} --parsable --output="$log"
}}"""


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    used: str = ""
    limit: str = ""
    reason: str = ""
    partitions: str = ""
    nodes: str = ""

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDINGS

    @property
    def seconds_left(self) -> float | None:
        used, limit = _seconds(self.used), _seconds(self.limit)
        return None if used is None or limit is None else limit - used


@dataclass
class _Seen:
    job_id: str | None = None
    status: Status = field(default_factory=lambda: Status("unknown"))
    at: float = -math.inf
    changed_at: float = field(default_factory=time.monotonic)
    missing_since: float | None = None
    doubtful_since: float | None = None


class SlurmCluster(Cluster[SlurmSettings]):
    settings_type = SlurmSettings
    is_asked_for_room = True
    warns_of_time_limit = True

    def __init__(self, name: str, settings: SlurmSettings, home: Path) -> None:
        super().__init__(name, settings, home)
        self.runs_images = settings.container is not None
        self._login = Login(name, settings, home.parent)
        self._seen: dict[str, _Seen] = {}
        self._without_derived: set[str] = set()

    def submit(self, launch: Launch) -> str:
        try:
            job = in_queue(self._login, launch.name, None)
            job_id = job.id if job else self._sbatch(launch)
        except Refused as refusal:
            raise StageFailed(
                f"cluster {self.name} refused the job: {refusal}\n"
                "To read its script, run again with --dry-run."
            ) from None
        self._seen[launch.name] = _Seen(job_id)
        return job_id

    def status(self, name: str) -> Status:
        seen = self._seen.setdefault(name, _Seen())
        if time.monotonic() - seen.at > _pause(seen.changed_at):
            try:
                status = self._look(name, seen)
            except (ClusterUnavailable, Refused) as error:
                status = Status("unknown", str(error))
            if status.state != seen.status.state:
                seen.changed_at = time.monotonic()
            seen.status, seen.at = status, time.monotonic()
        return seen.status

    def logs(self, name: str) -> Iterator[str]:
        path = quote(log_path(name, self.settings))
        with contextlib.suppress(Refused):  # It never started.
            yield from self._login.in_workdir(f"tail -n {_LOG_LINES} -- {path}").splitlines()

    def cancel(self, name: str, grace_seconds: float) -> None:
        """scancel alone would allow the site's KillWait, whatever the grace."""
        job = in_queue(self._login, name, self._seen.get(name, _Seen()).job_id)
        if job and job.state == "RUNNING" and grace_seconds:
            with contextlib.suppress(Refused):  # It has no step yet, or has just ended.
                self._login.run("scancel", "--signal=URG", job.id)
            job = self._wait(name, job, grace_seconds)
        if job and job.state not in ("COMPLETED", "FAILED", "CANCELLED"):  # Others may return.
            self._scancel(job)
            self._wait(name, job, _SECONDS_TO_VANISH, through_queue=True)
        self._seen.pop(name, None)

    def describe(self, launch: Launch) -> str:
        return batch_script(launch, self.settings)

    def how_to_watch(self, name: str, job_id: str) -> str:
        log = posixpath.join(self._login.workdir, log_path(name, self.settings))
        commands = [f"squeue --jobs={job_id}", f"tail -F {quote(log)}"]
        state, output = map(self._login.as_typed, commands)
        hint = f"SLURM job {job_id}. Its state: `{state}`. Its log: `{output}`."
        if name in self._without_derived:
            hint += " sbatch refused the derived cores, memory or disk, so it goes without them."
        return hint

    def expect_change(self, name: str) -> None:
        seen = self._seen.setdefault(name, _Seen())
        seen.at, seen.changed_at = -math.inf, time.monotonic()

    def room(self, layout: Layout) -> Room | None:
        return self._site.room(layout, self.settings)

    def requests(self, layout: Layout, wanted: Resources, room: Room | None) -> Resources:
        return nodes.requests(layout, wanted, room, self.settings)

    def time_limit(self, room: Room | None) -> float | None:
        if given := self.settings.sbatch.get("time"):
            return nodes.parse_time(str(given))
        return room.time_limit if room else None

    @functools.cached_property
    def _site(self) -> nodes.Site:
        return nodes.Site.ask(self._login)

    def refuse_unusable(self, storage: Storage) -> None:
        checkup.refuse_unusable(self._login, self.name, self.settings, storage)

    def examine(self, storage: Storage) -> Iterator[Finding]:
        return checkup.examine(self._login, self.name, self.settings, storage)

    def unset_secrets(self) -> list[str]:
        with contextlib.suppress(ClusterUnavailable, Refused):  # Submitting will say so.
            return checkup.unset_secrets(self._login, self.settings)
        return []

    def _sbatch(self, launch: Launch, has_no_jobs: bool = False) -> str:
        variables = {name: v for name in self.settings.secrets if (v := os.environ.get(name))}
        variables |= inherited_variables(launch, self.settings)
        log = quote(log_path(launch.name, self.settings))
        command = _SUBMIT.format(log=log, sbatch=sbatch_command(launch, self.settings))
        try:
            answer = self._login.in_workdir(command, variables)
        except Refused as refusal:
            if reasons.QUEUE_IS_CLOSED.search(str(refusal)):
                if reasons.OWN_JOBS_FILL_THE_QUEUE.search(str(refusal)):
                    if has_no_jobs:  # The limit is zero, which is how a site shuts an account.
                        raise
                    if not self._login.run("squeue", "--noheader", "--all", "--me").strip():
                        return self._sbatch(launch, has_no_jobs=True)  # One may just have gone.
                raise QueueClosed(f"cluster {self.name} takes no job now: {refusal}") from None
            if launch.avoid_hosts:  # There may be no other nodes.
                return self._sbatch(replace(launch, avoid_hosts=()))
            if not launch.derived.is_empty:  # A site has rules that sinfo does not show.
                self._without_derived.add(launch.name)
                return self._sbatch(replace(launch, derived=Derived()))
            raise
        # A site's wrapper may print more, and a federation adds `;cluster`.
        ids = [line.partition(";")[0].strip() for line in answer.splitlines()]
        if job_id := next(filter(str.isdigit, reversed(ids)), None):
            return job_id
        raise Refused(f"sbatch gave no job id, but: {answer.strip()}")

    def _look(self, name: str, seen: _Seen) -> Status:
        if job := in_queue(self._login, name, seen.job_id):
            seen.job_id, seen.missing_since = job.id, None
            return status_of(job, job.is_waiting and self._would_wait_for_ever(job, seen))
        if (job := in_accounts(self._login, name, seen.job_id)) and job.has_ended:
            return status_of(job)
        if not (job or seen.job_id):
            return Status("ended")
        seen.missing_since = seen.missing_since or time.monotonic()
        if time.monotonic() - seen.missing_since < _SECONDS_MISSING:
            return Status("unknown", "neither squeue nor sacct says what became of the job")
        return Status("ended", "the job has left SLURM's queue, and no account says why")

    def _would_wait_for_ever(self, job: Job, seen: _Seen) -> bool:
        def site() -> nodes.Site:
            with contextlib.suppress(Refused):  # A site may keep its settings to itself.
                return nodes.Site.ask(self._login)
            return nodes.Site("")

        partitions, count = list(filter(None, job.partitions.split(","))), job.nodes.split("-")[0]
        size = int(count) if count.isdigit() else 1, _seconds(job.limit) or 0
        if (bearable := reasons.seconds_to_bear(job.reason, partitions, *size, site)) is None:
            # Any job shows None for a while in each round of the scheduler.
            seen.doubtful_since = seen.doubtful_since if job.reason == "None" else None
            return False
        seen.doubtful_since = seen.doubtful_since or time.monotonic()
        return time.monotonic() - seen.doubtful_since >= bearable

    def _scancel(self, job: Job) -> None:
        try:
            self._login.run("scancel", job.id)
        except Refused as refusal:
            if "already" not in str(refusal) and "Invalid job id" not in str(refusal):
                raise StageFailed(f"SLURM job {job.id} could not be cancelled: {refusal}") from None

    def _wait(self, name: str, job: Job, seconds: float, through_queue: bool = False) -> Job | None:
        """The job, once it has given up its nodes or the time is over."""
        began = time.monotonic()
        while (now := in_queue(self._login, name, job.id)) and not now.has_ended:
            left = began + seconds - time.monotonic()
            if left <= 0 or (now.is_waiting and not through_queue):
                break
            time.sleep(min(left, _pause(began)))
        return now


def in_queue(login: Login, name: str, job_id: str | None) -> Job | None:
    """Ids are reused, so the name always counts. An id only spares the controller work."""
    which = [f"--name={name}", *([f"--jobs={job_id}"] if job_id else [])]
    columns = "--format=%i|%T|%M|%l|%r|%P|%D"
    try:
        return _first(login.run("squeue", "--noheader", "--all", "--states=all", columns, *which))
    except Refused as refusal:
        if "Invalid job id" in str(refusal):
            return None
        raise


def in_accounts(login: Login, name: str, job_id: str | None) -> Job | None:
    """For a job that squeue has forgotten. A site may keep no accounts."""
    which = [f"--name={name}", f"--jobs={job_id}" if job_id else "--starttime=now-7days"]
    columns = "--format=JobIDRaw,State,Elapsed,Timelimit"
    with contextlib.suppress(Refused, ClusterUnavailable):
        return _first(login.run("sacct", "-X", "--noheader", "--parsable2", columns, *which))
    return None


def status_of(job: Job, is_hopeless: bool = False) -> Status:
    it, why = f"SLURM job {job.id}", "" if job.reason in ("", "None") else f" ({job.reason})"
    if _NEVER_STARTS.search(job.reason):
        fix = "The nodes must share the cluster's workdir and logs"
        return Status("ended", f"{it} could not be started{why}. {fix}", "crashed")
    if job.has_ended:
        what, cause = _ENDINGS[job.state]
        reason = f"{it} {what} ({job.state})" if what else ""
        shortage: Shortage | None = "memory" if cause == "out_of_memory" else None
        return Status("ended", reason, cause, seconds_left=job.seconds_left, shortage=shortage)
    if job.state in _FROZEN:
        return Status("suspended", f"{it} is {job.state}")
    if not job.is_waiting:  # Also COMPLETING, which hides how it ended, and states to come.
        return Status("running", seconds_left=job.seconds_left)
    if is_hopeless:
        fix = "Check compute.time_limit, the job's size, and the partition, account and qos."
        shortage = "room" if reasons.ABOUT_SIZE.search(job.reason) else None
        return Status("refused", f"{it} would wait for ever{why}. {fix}", shortage=shortage)
    return Status("queued", f"{it} is {job.state}{why}")


def _first(table: str) -> Job | None:
    """Should a name have several jobs, the one that is alive."""
    rows = [line.strip().split("|", 6) for line in table.splitlines() if line.count("|") >= 3]
    # sacct writes "CANCELLED by 1000".
    jobs = [Job(job_id, state.partition(" ")[0], *rest) for job_id, state, *rest in rows]
    return min(jobs, key=lambda job: job.has_ended, default=None)


def _seconds(clock: str) -> int | None:
    if not (found := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", clock)):
        return None  # UNLIMITED, for instance.
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _pause(since: float) -> float:
    """A controller serves a whole site, so it is asked less often while nothing changes."""
    return min(0.5 + (time.monotonic() - since) / 10, _LONGEST_PAUSE)
