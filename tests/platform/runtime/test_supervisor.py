"""The supervisor's decisions, against a cluster that plays a script. Real jobs: test_recovery."""

import contextlib
import itertools
import time
import types

import pytest

from weightline.base.errors import Cancelled, ClusterUnavailable, InputError, StageFailed
from weightline.job.events import Event
from weightline.job.observer import Observer
from weightline.job.task import (
    Attempt,
    Derived,
    Job,
    Layout,
    Resources,
    Result,
    Stop,
    Task,
    attempts,
    task_prefix,
)
from weightline.recipe.compute import Compute
from weightline.runtime import supervisor, watch
from weightline.runtime.clusters.base import Cluster, ClusterSettings, QueueClosed, Status
from weightline.runtime.lease import Lease, Term, is_leased
from weightline.runtime.supervisor import Supervisor, numbered
from weightline.runtime.watch import Follower
from weightline.runtime.worker.faults import KILLED_FOR_MEMORY, describe_fault
from weightline.stages import stage_named
from weightline.store.checkpoints import Checkpoints, Save
from weightline.store.manifest import Provenance
from weightline.store.store import Store

POLICY = stage_named("weights")
TASK = Task(
    stage="weights",
    version=1,
    key="k",
    params={"global_batch_size": 8, "max_steps": 100},
    options={"micro_batch_size": 8, "strategy": "ddp"},
    made=Provenance(recipe="r", cluster="c"),
)


class Scripted(Cluster):
    """Each job plays the next script: a generator that does a worker's part, and yields states."""

    def __init__(self, store, *scripts):
        super().__init__("c", ClusterSettings(kind="scripted"), None)
        self.store, self.scripts, self.launches, self.live = store, list(scripts), [], {}
        self.outages = 0

    def submit(self, launch):
        if launch.name not in self.live:
            self.launches.append(launch)
            attempt = Attempt(self.store, "k", int(launch.arguments[-1]))
            self.live[launch.name] = self.scripts.pop(0)(attempt)
        if self.outages:
            self.outages -= 1
            raise ClusterUnavailable("the answer was lost")
        return launch.name

    def status(self, name):
        return next(self.live.get(name, iter(())), Status("ended"))

    def logs(self, name):
        raise ClusterUnavailable("the stream was cut")

    def cancel(self, name, grace_seconds):
        self.live.pop(name, None)

    def describe(self, launch):
        return launch.name


def send(attempt, index, *events):
    lines = "".join(event.to_line() for event in events)
    attempt.store.storage.write(attempt.chunk_path("events", 0, index), lines.encode())


def finishes(attempt):
    yield Status("running")
    attempt.record(Result(folder="f", files=[], metrics={}, details={"step_seconds": 1}))


def loses_its_node(attempt):
    yield Status("ended", "the node is gone", "crashed", "bad-node")


def runs_out_of_memory(attempt):
    send(attempt, 0, Event(kind="error", rank=0, data=describe_fault(MemoryError())))
    yield Status("ended")


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"))


def supervise(cluster, fresh=False, task=TASK, **compute):
    limits = Compute(**compute)
    return Supervisor(
        cluster.store, task, limits, lambda _: cluster, POLICY, Observer(), fresh
    ).run()[0]


def test_a_long_queue_is_no_stall_and_a_lost_answer_submits_nothing_twice(store):
    def queues(attempt):
        yield from [Status("queued", "no free GPUs")] * 5
        yield Status("unknown", "the API is away")
        yield from finishes(attempt)

    cluster = Scripted(store, queues)
    cluster.outages = 1

    assert supervise(cluster, startup_timeout="0.2s", retries=0).metrics["attempts"] == 1
    assert (len(cluster.launches), cluster.live) == (1, {})


def test_a_job_that_the_scheduler_has_frozen_is_waited_for(store):
    def is_frozen(attempt):
        send(attempt, 0, Event(kind="started", data={"host": "h"}))
        yield from [Status("suspended", "for a more urgent job")] * 5
        attempt.record(Result(folder="f", files=[], metrics={}, details={"step_seconds": 1}))

    made = supervise(Scripted(store, is_frozen), startup_timeout="0.1s", retries=0)

    assert made.metrics["attempts"] == 1


def test_a_node_that_failed_twice_is_avoided_and_retries_run_out(store):
    cluster = Scripted(store, *[loses_its_node] * 3)

    with pytest.raises(StageFailed, match=r"r/weights: the node is gone.\nNo retries are left"):
        supervise(cluster)

    assert [list(launch.avoid_hosts) for launch in cluster.launches] == [[], [], ["bad-node"]]
    assert [attempt.outcome().final for attempt in attempts(store, "k")] == [False, False, True]


def test_a_preemption_is_free_only_while_checkpoints_are_stored(store, tmp_path):
    def is_evicted(attempt):
        yield Status("ended", "it was evicted", "preempted")

    def saves_unreported(attempt):
        save = Save(step=attempt.number, strategy="ddp", world_size=1)
        Checkpoints(store, "k", 1).upload(tmp_path / "nothing", save, attempt.number, 0, 1)
        yield from is_evicted(attempt)

    with pytest.raises(StageFailed, match="it was evicted"):
        supervise(Scripted(store, saves_unreported, saves_unreported, is_evicted), retries=0)

    assert len(attempts(store, "k")) == 3


GANG = TASK.model_copy(update={"layout": Layout(nodes=2)})


def is_suspended(attempt):
    yield Status("running")
    yield Status("queued", "suspended")


def is_half_placed(attempt):
    send(attempt, 0, Event(kind="started", time=1, data={"host": "h"}))
    yield from itertools.repeat(Status("queued", "exceeded quota."))


def is_half_placed_and_taken_back(attempt):
    """As by Kueue, when the other pods are not ready in time."""
    exited = Event(kind="exited", data={"code": 1, "signalled": True})
    send(attempt, 0, Event(kind="started", data={"host": "h"}), exited)
    yield from itertools.repeat(Status("queued", "exceeded quota."))


def test_a_gang_that_has_run_queues_again_for_free_and_its_partial_starts_are_forgotten(store):
    scripts = [is_half_placed, is_suspended, is_suspended, is_half_placed, loses_its_node, finishes]

    made = supervise(Scripted(store, *scripts), task=GANG, retries=1)

    assert made.metrics["attempts"] == 6


@pytest.mark.parametrize("script", [is_half_placed, is_half_placed_and_taken_back])
def test_a_gang_that_only_ever_starts_in_part_is_given_up(store, script):
    with pytest.raises(StageFailed, match=r"3 times in a row, .*: exceeded quota\. Check that"):
        supervise(cluster := Scripted(store, *[script] * 4), task=GANG)

    assert (len(cluster.launches), cluster.live) == (3, {})


def test_the_queue_timeout_spans_partial_starts_and_replaces_their_count(store, monkeypatch):
    clock = types.SimpleNamespace(
        **vars(time) | {"monotonic": lambda: 3600 * len(cluster.launches)}
    )
    cluster = Scripted(store, *[is_half_placed] * 9)
    monkeypatch.setattr(watch, "time", clock)

    with pytest.raises(StageFailed, match=r"still queued after compute.queue_timeout. exceeded"):
        supervise(cluster, task=GANG, retries=0, queue_timeout="3.5h")

    assert len(cluster.launches) == 4


@pytest.mark.parametrize("ending", ["opens", "times out", "is cancelled"])
def test_a_closed_queue_is_waited_for_like_any_other(store, monkeypatch, ending):
    def submit(launch):
        if len(refusals) == 3 and ending == "opens":
            return Scripted.submit(cluster, launch)
        if ending == "is cancelled":
            Attempt(store, "k", 1).record(Stop(cause="cancelled"))
        refusals.append(launch)
        raise QueueClosed("too many jobs")

    cluster, refusals = Scripted(store, finishes), []
    cluster.submit = submit
    monkeypatch.setattr(supervisor, "time", types.SimpleNamespace(sleep=lambda _: None))
    expected = {
        "opens": contextlib.nullcontext(),
        "times out": pytest.raises(StageFailed, match="queue_timeout is over, and too many jobs"),
        "is cancelled": pytest.raises(Cancelled),
    }

    with expected[ending]:
        supervise(
            cluster, retries=0, **({"queue_timeout": "0.1s"} if ending == "times out" else {})
        )

    assert [each.outcome() is not None for each in attempts(store, "k")] == [True]


@pytest.mark.parametrize("warns", [False, True])
def test_workers_are_told_to_save_before_a_time_limit_that_gives_no_warning(store, warns):
    def nears_its_limit(attempt):
        send(attempt, 0, Event(kind="heartbeat", rank=0, data={"advances": 1, "busy": False}))
        yield Status("running", seconds_left=3600)
        yield Status("running", seconds_left=attempt.task.grace_seconds + 30)
        yield from finishes(attempt)

    cluster = Scripted(store, nears_its_limit, finishes)
    cluster.warns_of_time_limit = warns

    assert supervise(cluster).metrics["attempts"] == (1 if warns else 2)
    first = attempts(store, "k")[0]
    assert warns or (first.stop().cause, first.outcome().message) == (
        "preempted",
        "it neared the cluster's time limit.",
    )


def test_a_halved_micro_batch_stays_halved_in_the_next_run(store):
    with pytest.raises(StageFailed):
        supervise(Scripted(store, runs_out_of_memory, loses_its_node), retries=0)

    supervise(Scripted(store, finishes))

    assert [each.task.options["micro_batch_size"] for each in attempts(store, "k")] == [8, 4, 4]


@pytest.mark.parametrize(
    ("written", "saved", "tried"),
    [
        ({}, False, "ddp 2, ddp 1, ddp 1 recomputing, fsdp 1 recomputing"),
        ({}, True, "ddp 2, ddp 1, ddp 1 recomputing"),
        ({"activation_checkpointing": False}, False, "ddp 2, ddp 1, fsdp 1"),
        ({"micro_batch_size": 2}, True, "ddp 2, ddp 2 recomputing, ddp 1 recomputing"),
    ],
)
def test_auto_steps_down_as_far_as_the_recipe_and_the_checkpoints_allow(
    store, monkeypatch, written, saved, tried
):
    def check_resume(task, _):
        if saved and task.options["strategy"] != "ddp":
            raise InputError("cannot resume")

    monkeypatch.setattr(POLICY, "check_resume", check_resume)
    auto = {"strategies": ["ddp", "fsdp"], **written}
    options = {"micro_batch_size": 2, "strategy": "ddp", "arguments": {}, "auto": auto}
    cluster = Scripted(store, *[runs_out_of_memory] * 5)

    with pytest.raises(StageFailed, match="out of memory"):
        supervise(cluster, task=TASK.model_copy(update={"options": options}))

    assert tried == ", ".join(
        f"{each['strategy']} {each['micro_batch_size']}" + " recomputing" * bool(each["arguments"])
        for each in (attempt.task.options for attempt in attempts(store, "k"))
    )


def a_rank_imports_what_has_moved(attempt):
    error = ModuleNotFoundError("No module named 'weightline.export'")
    send(attempt, 0, Event(kind="error", rank=0, data=describe_fault(error)))
    yield Status("ended")


def prints_before_any_agent(line):
    def script(attempt):
        yield Status("ended")

    script.output = [f"/bin/python: Error while finding module specification for {line}"]
    return script


@pytest.mark.parametrize(
    "ending",
    [
        a_rank_imports_what_has_moved,
        prints_before_any_agent(
            "'weightline.clusters.vertex.entry' "
            "(ModuleNotFoundError: No module named 'weightline.clusters')"
        ),
        prints_before_any_agent(
            "'weightline.worker.rank' (ModuleNotFoundError: __path__ attribute not found on "
            "'weightline.worker' while trying to find 'weightline.worker.rank')"
        ),
    ],
    ids=["running", "queued", "starting"],
)
@pytest.mark.parametrize("is_ours_broken_too", [False, True])
def test_a_job_whose_weightline_was_upgraded_under_it_is_restarted_once(
    store, ending, is_ours_broken_too
):
    def is_alive_at_first(attempt):
        yield Status("queued")
        yield from ending(attempt)

    cluster = Scripted(store, ending if is_ours_broken_too else finishes)
    cluster.logs = lambda name: getattr(ending, "output", [])
    (earlier := Attempt(store, "k", 1)).record(numbered(TASK, 1))
    earlier.record(Job(id="7"))
    cluster.live[earlier.task.name] = is_alive_at_first(earlier)

    with pytest.raises(StageFailed) if is_ours_broken_too else contextlib.nullcontext():
        supervise(cluster, retries=0)

    assert [each.outcome().final for each in attempts(store, "k")] == [False, is_ours_broken_too]


def test_fresh_is_refused_beside_a_live_supervisor(store):
    with Lease.acquire(store, task_prefix("k")), pytest.raises(InputError, match="cancel"):
        supervise(Scripted(store), fresh=True)


def test_a_lease_is_taken_from_a_dead_holder_and_not_from_a_live_one(store):
    mine = Term(number=1)
    elsewhere = mine.holder.model_copy(update={"host": "elsewhere"})
    dead = mine.holder.model_copy(update={"since_boot": -60})
    long_ago = mine.renewed.replace(year=2000)
    terms = {
        "live": (mine, True),
        "remote": (mine.model_copy(update={"holder": elsewhere}), True),
        "dead": (mine.model_copy(update={"holder": dead}), False),
        "expired": (mine.model_copy(update={"holder": elsewhere, "renewed": long_ago}), False),
    }
    for name, (term, held) in terms.items():
        store.write(f"{name}/leases/000001.json", term)
        assert is_leased(store, name) == held
        assert (Lease.acquire(store, name) is None) == held


def test_attaching_to_a_long_job_reads_only_its_ends(store):
    attempt = Attempt(store, "k", 1)
    attempt.record(TASK)
    send(attempt, 0, Event(kind="started", time=0, data={"host": "h"}))
    for index in range(1, 100):
        beat = {"advances": index, "busy": False, "steps": index - 1, "training_since": 1}
        send(attempt, index, Event(kind="heartbeat", time=index, rank=0, data=beat))
    send(attempt, 50, Event(kind="started", node=7, data={"host": "never read"}))

    follower = Follower(attempt, Observer())
    follower.look()

    assert follower.progress.hosts == {0: "h"}
    timeline = follower.progress.timeline()
    assert (timeline.held, timeline.startup, timeline.steps) == (99, 1, 98)
    assert follower.progress.hosts == {0: "h"}


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), "out_of_memory"),
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."), "crashed"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "crashed"),
        (RuntimeError("Connection closed by peer"), "crashed"),
        (InputError("a.csv:3: out of memory is no number"), "bad_input"),
        (OSError(28, "No space left on device"), "failed"),
        (KeyError("label"), "failed"),
    ],
)
def test_faults_are_told_apart(error, cause):
    assert describe_fault(error)["cause"] == cause


ON_A_GPU = TASK.model_copy(
    update={"layout": Layout(gpus_per_node=1), "derived": Derived(ranks=Resources(memory_bytes=8))}
)


def is_oom_killed(attempt):
    yield Status("ended", "pod p was OOM-killed", "out_of_memory", shortage="memory")


def is_killed_by_the_kernel(attempt):
    death = Event(kind="error", data={"cause": "crashed", "message": "it was killed."})
    send(attempt, 0, death, Event(kind="error", data=KILLED_FOR_MEMORY))
    yield Status("ended")


def supervise_task(task, cluster, with_more=lambda *_: None, **compute):
    limits = Compute(**compute)
    Supervisor(
        cluster.store, task, limits, lambda _: cluster, POLICY, Observer(), with_more=with_more
    ).run()
    return [each.task for each in attempts(cluster.store, "k")]


ON_THE_HOST = (
    r"out of memory on the host: .*\nRaise compute.memory, or compute.stages.weights.memory"
)


@pytest.mark.parametrize("script", [is_oom_killed, is_killed_by_the_kernel])
@pytest.mark.parametrize("task", [TASK, ON_A_GPU], ids=["cpu", "gpu"])
def test_a_kill_for_the_hosts_memory_is_named_and_halves_no_micro_batch(store, script, task):
    with pytest.raises(StageFailed, match=ON_THE_HOST) as failure:
        supervise_task(task, Scripted(store, script))

    assert len(attempts(store, "k")) == 1
    assert ("lower compute.micro_batch_size" in str(failure.value)) == (task is TASK)


def test_an_allocation_that_the_host_refuses_halves_a_micro_batch_only_on_cpus(store):
    with pytest.raises(StageFailed, match=ON_THE_HOST):
        supervise_task(ON_A_GPU, Scripted(store, runs_out_of_memory))

    tasks = supervise_task(TASK, Scripted(store, runs_out_of_memory, finishes))

    assert [task.options["micro_batch_size"] for task in tasks] == [8, 8, 4]


def test_a_gpus_memory_halves_the_micro_batch_and_raises_no_request(store):
    def fills_its_gpu(attempt):
        fault = describe_fault(RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"))
        send(attempt, 0, Event(kind="error", data=fault))
        yield Status("ended")

    tasks = supervise_task(ON_A_GPU, Scripted(store, fills_its_gpu, finishes), with_more=None)

    assert [task.options["micro_batch_size"] for task in tasks] == [8, 4]


def test_a_derived_request_is_raised_and_stays_so_in_the_next_run(store):
    def doubled(task, setting):
        derived = Derived(ranks=Resources(memory_bytes=16), raises=1)
        return task.model_copy(update={"derived": derived})

    with pytest.raises(StageFailed, match="the node is gone"):
        supervise_task(ON_A_GPU, Scripted(store, is_oom_killed, loses_its_node), doubled, retries=0)
    tasks = supervise_task(ON_A_GPU, cluster := Scripted(store, finishes))

    assert [task.derived.ranks.memory_bytes for task in tasks] == [8, 16, 16]
    assert {task.options["micro_batch_size"] for task in tasks} == {8}
    assert cluster.launches[0].derived == tasks[-1].derived


@pytest.mark.parametrize("state", ["refused", "queued"])
def test_a_job_that_its_derived_requests_keep_from_starting_goes_without(store, state):
    def finds_no_room(attempt):
        yield from itertools.repeat(Status(state, "Insufficient memory", shortage="room"))

    cluster = Scripted(store, finds_no_room, finishes)

    tasks = supervise_task(ON_A_GPU, cluster, retries=0, queue_timeout="0.6s")

    assert [task.derived.is_empty for task in tasks] == [False, True]
