"""Drives one task to its manifest on any cluster, through restarts and changes of supervisor."""

import collections
import contextlib
import re
import shlex
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from weightline.base.errors import (
    Cancelled,
    ClusterUnavailable,
    InputError,
    StageFailed,
    StoreError,
    WeightlineError,
)
from weightline.job.observer import Observer
from weightline.job.task import (
    Attempt,
    Derived,
    Job,
    Outcome,
    Result,
    Shortage,
    Stop,
    Task,
    last_attempt,
    read_attempts,
    task_prefix,
)
from weightline.recipe.compute import Compute
from weightline.runtime.clusters.base import Cluster, Launch, QueueClosed
from weightline.runtime.diagnosis import lost_its_modules
from weightline.runtime.lease import Lease
from weightline.runtime.spending import CostLimit
from weightline.runtime.watch import Follower, LeaseLost, QueueWait, Watch, once_it_answers
from weightline.store.manifest import Manifest, Metrics, attachment_digest, content_digest, now
from weightline.store.store import Store

_ADVICE = {
    "out_of_memory": "Use more memory, a shorter train.max_length or a sharded compute.strategy.",
    "crashed": "No retries are left; the next run goes on from the last checkpoint.",
    "preempted": "No retries are left, and it saved no checkpoint in that time.",
}
_ADVICE_ON_SHORTAGE = (
    "Raise compute.{setting}, or compute.stages.{stage}.{setting} for this stage alone. "
    "If a node has no more, use a larger one."
)
_ADVICE_WITHOUT_GPUS = " Or lower compute.micro_batch_size."
_TO_RAISE: dict[Shortage | None, Literal["memory", "disk"]] = {
    "memory": "memory",
    "allocation": "memory",
    "disk": "disk",
}
_FAULTS_BEFORE_AVOIDING = 2
_LONGEST_PAUSE_FOR_A_QUEUE = 60.0


class Policy(Protocol):
    """The decisions that depend on what a task does. A stage is one."""

    def check_resume(self, task: Task, store: Store) -> None:
        """Refuse a task that could not go on from earlier attempts. Called before each job."""

    def ways_to_save_memory(self, task: Task) -> Iterator[tuple[str, Task]]:
        """For another try after memory ran out, the mildest first. The words say what differs."""

    def attempt_metrics(self, result: Result, outcomes: Sequence[Outcome]) -> Metrics:
        """Metrics that span attempts, for the manifest."""


@dataclass
class Supervisor:
    """The holder of the task's lease leads. Any other process that wants the task follows."""

    store: Store
    task: Task
    compute: Compute
    cluster_named: Callable[[str], Cluster]
    policy: Policy
    observer: Observer
    fresh: bool = False
    is_cancelled: Callable[[], bool] = lambda: False
    while_leading: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext
    """Entered for as long as this process holds the lease."""
    cost_limit: CostLimit | None = None
    with_more: Callable[[Task, Literal["memory", "disk"]], Task | None] = lambda *_: None
    """The task with a larger derived request, if its cluster can grant one."""
    imports: Sequence[str] = ()
    """For `Launch.imports`."""
    _ours: Attempt | None = None

    def run(self) -> tuple[Manifest, bool]:
        """Return the artifact, and whether this process saw to its making."""
        task, follower = self.task, None
        while (manifest := self.store.manifest(task.stage, task.key)) is None:
            if lease := Lease.acquire(self.store, task_prefix(task.key)):
                with contextlib.suppress(LeaseLost), lease:
                    if manifest := self.store.manifest(task.stage, task.key):
                        break
                    # The leader that we were watching may have given up, or been cancelled.
                    outcome = follower.attempt.outcome() if follower else None
                    if outcome and outcome.final:
                        raise _final_error(task, outcome)
                    with self.while_leading(), self._stopping_if_interrupted():
                        return self._lead(lease), True
            follower = self._follow(follower)
        return manifest, False

    def _follow(self, follower: Follower | None) -> Follower | None:
        """Only watch another process's task. An interruption here stops nothing."""
        self._end_if_cancelled()
        if self.fresh:
            raise InputError(
                f"--fresh would start {self.task.made.recipe} again, but another run is training "
                "it. Stop that first, with `weightline cancel`."
            )
        attempt = last_attempt(self.store, self.task.key)
        followed = follower.attempt.number if follower else None
        if attempt and attempt.number != followed and not attempt.outcome():
            if follower is None:
                self.observer.note("Another run is building this. Watching it; Ctrl-C detaches.")
            follower = Follower(attempt, self.observer)
        if follower:
            follower.look()
        time.sleep(0.5)
        return follower

    def _lead(self, lease: Lease) -> Manifest:
        self.task = self.task.as_asked_for()
        watch = None
        if earlier := last_attempt(self.store, self.task.key):
            watch = self._attach(earlier, lease)
            self._amend(generation=earlier.task.generation + self.fresh)
            if not self.fresh:
                if not watch and self._is_whole(earlier):
                    return self._publish(earlier)
                self._keep_options_that_fitted(earlier)
        self.fresh = False

        retries = _Retries(
            self.compute.retries, self._with_less_memory, watch.attempt.number if watch else None
        )
        wait = None
        while True:
            watch = watch or self._start(retries, wait, lease)
            attempt, outcome = watch.attempt, self._see_through(watch, lease)
            wait, watch = watch.wait if watch.started_in_part else None, None
            if outcome.cause == "finished":
                attempt.record(outcome)
                return self._publish(attempt)
            retry = self._resized(attempt.task, outcome) or retries.after(attempt.task, outcome)
            outcome = outcome.model_copy(update={"final": retry is None})
            attempt.record(outcome)
            self.observer.attempt_failed(attempt.task, outcome)
            if retry is None:
                raise _final_error(self.task, outcome)
            if attempt.task.asked_for == self.task.asked_for:
                self._amend(options=retry[0].options)
                if retry[0].derived != attempt.task.derived:
                    self._amend(derived=retry[0].derived)
            self.observer.warn(f"Attempt {attempt.number} ended: {outcome.message} {retry[1]}")

    def _with_less_memory(self, ended: Task) -> tuple[Task, str] | None:
        for words, task in self.policy.ways_to_save_memory(ended):
            with contextlib.suppress(InputError):  # That way would lose the checkpoints.
                self.policy.check_resume(task, self.store)
                return task, f"Trying again with {words}."
        return None

    def _resized(self, ended: Task, outcome: Outcome) -> tuple[Task, str] | None:
        """Where a derived request was to blame. Like a smaller micro-batch, it costs no retry."""
        if outcome.shortage == "room" and not ended.derived.is_empty:
            words = "Trying again without the derived requests for cores, memory and disk."
            return ended.model_copy(update={"derived": Derived(raises=ended.derived.raises)}), words
        setting = _TO_RAISE.get(outcome.shortage)
        if setting and (larger := self.with_more(ended, setting)):
            return larger, f"Trying again with more {setting}."
        return None

    def _see_through(self, watch: Watch, lease: Lease) -> Outcome:
        affordable = self._affordable_seconds(watch.attempt.task)

        def must_stop() -> bool:
            is_spent = affordable is not None and watch.held_seconds >= affordable
            return is_spent or self.is_cancelled()

        watch.until_over(self.compute, lease, must_stop)
        return self._conclude(watch)

    def _conclude(self, watch: Watch) -> Outcome:
        outcome = watch.conclude()
        return self.cost_limit.explain(watch.attempt, outcome) if self.cost_limit else outcome

    def _affordable_seconds(self, task: Task) -> float | None:
        return self.cost_limit.affordable_seconds(self.store, task) if self.cost_limit else None

    def _attach(self, attempt: Attempt, lease: Lease) -> Watch | None:
        """Go on with an earlier run's job if it is alive. If not, close its record."""
        if attempt.outcome():
            return None
        watch = self._watch(attempt)
        if self.fresh:
            attempt.record(Stop(cause="crashed"))  # Nothing that it could save is wanted.
        elif not watch.is_over() and not attempt.stop():
            # Its supervisor died while submitting, perhaps midway.
            if attempt.job() is None and watch.is_reachable:
                self._submit(watch, lease, avoid_hosts=[])
            self.observer.note(f"Attached to {attempt.task.name}, which is still running.")
            return watch
        attempt.record(outcome := self._conclude(watch))
        if outcome.message and not self.fresh:
            self.observer.note(f"Attempt {attempt.number} ended unwatched: {outcome.message}")
        return None

    def _keep_options_that_fitted(self, earlier: Attempt) -> None:
        """A halved micro-batch or a raised request stays so, until the recipe asks for another."""
        outcome = earlier.outcome()
        never_fitted = outcome and outcome.final and outcome.cause == "out_of_memory"
        if earlier.task.asked_for == self.task.asked_for and not never_fitted:
            self._amend(options=earlier.task.options)
        if earlier.task.asked_for == self.task.asked_for and earlier.task.derived.raises:
            self._amend(derived=earlier.task.derived.model_copy(update={"raises": 1}))

    def _start(self, retries: "_Retries", wait: QueueWait | None, lease: Lease) -> Watch:
        self._end_if_cancelled()
        self.policy.check_resume(self.task, self.store)
        if self.cost_limit:
            self.cost_limit.refuse_if_spent(self.store, self.task)
        self._amend(affordable_seconds=self._affordable_seconds(self.task))
        earlier = last_attempt(self.store, self.task.key)
        task = numbered(self.task, earlier.number + 1 if earlier else 1)
        attempt = Attempt(self.store, task.key, task.attempt)
        # Recorded first, so that whoever comes next finds the job even if we die in `submit`.
        if (earlier and not earlier.outcome()) or not attempt.record(task):
            raise LeaseLost
        self._amend(clear_cache=False)
        watch = self._watch(attempt, wait)
        self._submit(watch, lease, retries.hosts_to_avoid)
        return watch

    def _submit(self, watch: Watch, lease: Lease, avoid_hosts: list[str]) -> None:
        attempt, task = watch.attempt, watch.attempt.task
        cluster = self.cluster_named(str(task.made.cluster))
        launch = launch_of(task, self.store, cluster, self.compute, avoid_hosts)
        launch = replace(launch, imports=self.imports)
        try:
            job_id = self._once_the_queue_opens(lambda: cluster.submit(launch), watch, lease)
        except ClusterUnavailable:
            raise  # The job may exist, so the record stays open for the next run.
        except WeightlineError as error:
            attempt.record(Stop(cause="failed"))
            with contextlib.suppress(WeightlineError):
                cluster.cancel(task.name, 0)
            attempt.record(Outcome(cause="failed", message=str(error), final=True))
            raise
        if job_id is not None:
            attempt.record(Job(id=job_id))

    def _once_the_queue_opens(
        self, submit: Callable[[], str], watch: Watch, lease: Lease
    ) -> str | None:
        """The job's id, or None if it was cancelled first. The time counts as time in the queue."""
        pause = 1.0
        while True:
            try:
                return once_it_answers(submit, self.observer)
            except QueueClosed as closed:
                if watch.wait.is_too_long(self.compute):
                    raise StageFailed(f"compute.queue_timeout is over, and {closed}") from None
                if pause == 1:
                    self.observer.note(f"Waiting: {closed}")
            for _ in range(int(pause)):
                time.sleep(1)
                if lease.lost:
                    raise LeaseLost
                if self.is_cancelled():
                    watch.attempt.record(Stop(cause="cancelled"))
                if watch.attempt.stop():
                    return None
            pause = min(2 * pause, _LONGEST_PAUSE_FOR_A_QUEUE)

    def _watch(self, attempt: Attempt, wait: QueueWait | None = None) -> Watch:
        self._ours = attempt
        cluster = self.cluster_named(str(attempt.task.made.cluster))
        return Watch(attempt, cluster, self.observer, wait)

    @contextlib.contextmanager
    def _stopping_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            raise
        except BaseException:  # Ctrl-C, or Dagster's own kind of interruption.
            if self._ours and self.observer.interruption_cancels():
                self.observer.note("Stopping the workers; a training saves first.")
                self.store.storage.patience = 0  # Someone is waiting.
                cancel(
                    self._ours, self.cluster_named(str(self._ours.task.made.cluster)), self.observer
                )
            raise

    def _end_if_cancelled(self) -> None:
        if self.is_cancelled():
            outcome = Outcome(cause="cancelled", message="the run was cancelled.")
            raise _final_error(self.task, outcome)

    def _amend(self, **fields: object) -> None:
        self.task = self.task.model_copy(update=fields)

    def _is_whole(self, attempt: Attempt) -> bool:
        """Whether an attempt that finished while nobody watched still has its files."""
        result = attempt.result()
        return result is not None and not result.missing_files(self.store)

    def _publish(self, attempt: Attempt) -> Manifest:
        task, result = attempt.task, attempt.result()
        assert result is not None
        tried = read_attempts(self.store, task.key)
        ours = (each for each in tried if each.task.generation == task.generation)
        outcomes = [outcome for each in ours if (outcome := each.outcome())]
        metrics = result.metrics | self.policy.attempt_metrics(result, outcomes)
        return publish(self.store, task, result.model_copy(update={"metrics": metrics}), outcomes)


class _Retries:
    """Which endings earn another attempt. `attached_to` is the number of an earlier run's job."""

    def __init__(
        self,
        allowed: int,
        with_less_memory: Callable[[Task], tuple[Task, str] | None],
        attached_to: int | None,
    ) -> None:
        self._allowed, self._used = allowed, 0
        self._with_less_memory, self._attached_to = with_less_memory, attached_to
        self._faults: collections.Counter[str] = collections.Counter()

    @property
    def hosts_to_avoid(self) -> list[str]:
        return [host for host, count in self._faults.items() if count >= _FAULTS_BEFORE_AVOIDING]

    def after(self, ended: Task, outcome: Outcome) -> tuple[Task, str] | None:
        """The next task's options, as a task, and a sentence that says so. None gives up."""
        cause = outcome.cause
        if cause == "out_of_memory":
            # A kill may come from loading or saving. And with GPUs, the host holds no activations.
            is_on_cpus = outcome.shortage == "allocation" and not ended.layout.gpus_per_node
            may_help = outcome.shortage is None or is_on_cpus
            if may_help and (smaller := self._with_less_memory(ended)):
                return smaller
            # Memory that grew over many steps is free again after a restart.
            cause = "crashed" if outcome.shortage and outcome.saved_progress else cause
        if ended.attempt == self._attached_to and lost_its_modules(outcome):
            return ended, "Another version of weightline started it. Restarting with this one."
        if outcome.cause == "requeued":
            return ended, "Queueing again."
        if outcome.cause == "preempted" and outcome.saved_progress:
            return ended, "Going on from its checkpoint."
        if cause not in ("preempted", "crashed", "stalled") or self._used >= self._allowed:
            return None
        self._used += 1
        if outcome.host and outcome.cause != "preempted":
            self._faults[outcome.host] += 1
        return ended, f"Restarting: retry {self._used} of {self._allowed}."


def numbered(task: Task, attempt: int, token: str | None = None) -> Task:
    """Give a task the number and name of one attempt."""
    readable = re.sub(r"[^a-z0-9]+", "-", task.made.recipe.lower())[:20].strip("-")
    parts = [readable, task.stage.replace("_", "-"), str(attempt), token or uuid.uuid4().hex[:8]]
    name = "-".join(["wl", *filter(None, parts)])
    update = {"attempt": attempt, "name": name, "submitted_from": socket.gethostname()}
    return task.model_copy(update=update)


def launch_of(
    task: Task, store: Store, cluster: Cluster, compute: Compute, avoid_hosts: Sequence[str] = ()
) -> Launch:
    hidden = cluster.settings.hidden_variables
    secrets = {"WEIGHTLINE_SECRETS": ",".join(hidden)} if hidden else {}
    labels = {
        "recipe": task.made.recipe,
        "stage": task.stage,
        "key": task.key,
        "partition": task.made.partition,
        "dagster-run": task.made.dagster_run_id,
    }
    launch = Launch.on(
        cluster.settings,
        compute.env,
        store.storage.options,
        name=task.name,
        # -P, because a job may start in the project's folder, among the user's own modules.
        arguments=["-Pm", "weightline.worker", store.storage.url, task.key, str(task.attempt)],
        layout=task.layout,
        grace_seconds=task.grace_seconds,
        labels={name: value for name, value in labels.items() if value},
        avoid_hosts=avoid_hosts,
        derived=task.derived,
        time_limit_seconds=compute.time_limit,
    )
    return replace(launch, env={**launch.env, **secrets})


def publish(store: Store, task: Task, result: Result, outcomes: Sequence[Outcome]) -> Manifest:
    if missing := result.missing_files(store):
        raise StageFailed(
            f"{task.made.recipe}/{task.stage}: the worker reported {missing[0]}, "
            "which is not whole in the store. Run it again."
        )
    seconds = sum(outcome.timeline.held for outcome in outcomes)
    made = {
        "at": now(),
        "seconds": round(seconds, 3),
        "versions": result.versions,
        "machines": result.machines,
    }
    manifest = Manifest(
        stage=task.stage,
        version=task.version,
        key=task.key,
        digest=content_digest(result.files),
        params=task.params,
        inputs=task.inputs,
        attachments={role: attachment_digest(files) for role, files in task.attachments.items()},
        folder=result.folder,
        files=result.files,
        metrics=result.metrics,
        details=result.details,
        made=task.made.model_copy(update=made),
    )
    return store.publish(manifest)


def cancel(attempt: Attempt, cluster: Cluster, observer: Observer) -> Outcome:
    """Have an attempt save and stop. It is safe beside the attempt's own supervisor."""
    try:
        attempt.record(Stop(cause="cancelled"))
    except StoreError:  # Workers must not go on just because the store is full or away.
        cluster.cancel(attempt.task.name, attempt.task.grace_seconds)
        raise
    outcome = Watch(attempt, cluster, observer).conclude()
    outcome = outcome.model_copy(update={"final": outcome.cause == "cancelled"})
    attempt.record(outcome)
    return outcome


def _final_error(task: Task, outcome: Outcome) -> WeightlineError:
    recipe, message = task.made.recipe, outcome.message
    if outcome.cause == "bad_input":
        return InputError(message)
    if outcome.cause == "cancelled":
        return Cancelled(f"{recipe}/{task.stage}: {message}")
    fix = _ADVICE.get(outcome.cause, "")
    if setting := _TO_RAISE.get(outcome.shortage):
        fix = _ADVICE_ON_SHORTAGE.format(setting=setting, stage=task.stage)
    has_batches = "micro_batch_size" in task.options and not task.layout.gpus_per_node
    fix += _ADVICE_WITHOUT_GPUS * (outcome.shortage == "memory" and has_batches)
    advice = f"{fix} See `weightline logs {shlex.quote(recipe)}`."
    return StageFailed(f"{recipe}/{task.stage}: {message}\n{advice.strip()}")
