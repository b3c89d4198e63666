"""What is SLURM's own, against a real one, with workers that only run a shell."""

import re
import uuid

import pytest

from support.lab import until
from weightline.base.errors import ClusterUnavailable, InputError, StageFailed
from weightline.job.task import Derived, ExtraNode, Layout, Resources
from weightline.runtime.clusters import cluster_settings
from weightline.runtime.clusters.base import Launch, QueueClosed
from weightline.runtime.clusters.slurm import cluster as slurm_cluster
from weightline.runtime.clusters.slurm.cluster import SlurmCluster
from weightline.store.storage import Storage

pytestmark = pytest.mark.servers

WAIT = "trap 'exit 1' TERM; echo ready; while sleep 0.2; do :; done"
ALL_GPUS = Layout(nodes=2, gpus_per_node=8)


@pytest.fixture
def opened(tmp_path):
    def open_cluster(**settings):
        values = {"kind": "slurm", "python": "bash"} | settings
        return SlurmCluster("hpc", cluster_settings(values), tmp_path / ".weightline")

    return open_cluster


def submit(cluster, script=WAIT, layout=None, **launch):
    name = f"wl-{uuid.uuid4().hex[:8]}"
    return name, cluster.submit(Launch(name, ["-c", script], layout or Layout(), 60, **launch))


def status_when(cluster, name, state, reason=""):
    def look():
        cluster.expect_change(name)
        status = cluster.status(name)
        return status if status.state == state and reason in status.reason else None

    return until(look, pause=0.3)


def log_with(cluster, name, text, count=1):
    def look():
        log = "\n".join(cluster.logs(name))
        return log if log.count(text) >= count else None

    return until(look, pause=0.3)


def test_slurm_takes_every_setting_and_the_last_node_serves(
    bare_slurm, opened, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "by-name-alone")
    # As in an orchestrator that is itself a job, started by someone with habits.
    leaks = {"SLURM_JOB_ID": "999", "SLURM_MEM_PER_CPU": "1", "SQUEUE_PARTITION": "short"}
    leaks |= {"SBATCH_ACCOUNT": "other", "SBATCH_TIMELIMIT": "1", "SBATCH_MEM_PER_CPU": "1"}
    comment = 'it\'s "so" #1 $HOME \\ é'
    cluster = opened(
        account="lab",
        partition="gpu",
        secrets=["HF_TOKEN"],
        setup=["export WARM=$(hostname)"],
        logs='my "logs" 5%j',
        sbatch={"comment": comment, "nice": 1, "mem_per_cpu": "1G"},
        srun={"unbuffered": True},
    )
    layout = Layout(gpus_per_node=2, cpus=3, memory_bytes=2**31, extra=ExtraNode(gpus=2))
    say = 'echo "$WEIGHTLINE_NODE $WEIGHTLINE_HOST $WARM $CUDA_VISIBLE_DEVICES $HF_TOKEN'

    with monkeypatch.context() as patch:
        for variable, value in leaks.items():
            patch.setenv(variable, value)
        script = f'{say} $SLURM_CPUS_ON_NODE"; {WAIT}'
        name, job = submit(cluster, script, layout, time_limit_seconds=90_000)
        log = log_with(cluster, name, "ready", 2)
        assert 0 < status_when(cluster, name, "running").seconds_left <= 90_000

    assert "0 node1 node1 0,1 by-name-alone 3" in log and "1 node2 node2 0,1 by-name" in log
    shown = bare_slurm("scontrol", "show", "job", job)
    for words in ("Account=lab", "TimeLimit=1-01:00:00", "MinMemoryNode=2G", "Nice=1", comment):
        assert words in shown
    assert "by-name-alone" not in bare_slurm("scontrol", "write", "batch_script", job, "-")
    cluster.cancel(name, 60)
    [path] = (tmp_path / 'my "logs" 5%j').iterdir()
    assert re.search(rf"Job {job} ended with status 0 after \d+ s", path.read_text())
    assert f"job {job}" in (hint := cluster.how_to_watch(name, job)) and str(path) in hint


def test_a_warning_reaches_the_workers_alone_and_a_slow_node_may_finish_saving(slurm, opened):
    cluster = opened()
    script = """
        sleep 600 & child=$!
        trap 'stopping=1' TERM; echo ready
        until [[ $stopping ]]; do sleep 0.2; done
        trap 'echo "told again"' TERM; sleep $((WEIGHTLINE_NODE * 2))
        kill $child && echo saved; exit 1"""
    name, _ = submit(cluster, script, Layout(nodes=2))
    log_with(cluster, name, "ready", 2)

    cluster.cancel(name, 600)

    log = "\n".join(cluster.logs(name))
    assert log.count("saved") == 2 and "told again" not in log


def test_waiting_suspension_preemption_and_a_lost_node_are_told_apart(bare_slurm, opened):
    cluster = opened()
    victim, _ = submit(cluster, layout=ALL_GPUS)
    log_with(cluster, victim, "ready", 2)
    waiting, _ = submit(cluster, layout=ALL_GPUS)
    status_when(cluster, waiting, "queued", "PENDING (Resources)")
    cluster.cancel(waiting, 600)
    assert "was cancelled" in status_when(cluster, waiting, "ended").reason

    urgent, job = submit(opened(partition="urgent", sbatch={"requeue": False}), layout=ALL_GPUS)
    assert status_when(cluster, victim, "ended", "PREEMPTED").cause == "preempted"
    log_with(cluster, urgent, "ready", 2)
    bare_slurm("scontrol", "suspend", job)
    status_when(cluster, urgent, "suspended")
    bare_slurm("scontrol", "resume", job)
    status_when(cluster, urgent, "running")

    bare_slurm("scontrol", "update", "nodename=node2", "state=down", "reason=test")
    try:
        assert status_when(cluster, urgent, "ended", "NODE_FAIL").cause == "crashed"
    finally:
        bare_slurm("scontrol", "update", "nodename=node2", "state=resume")


def test_a_job_that_can_never_start_is_refused(slurm, opened):
    cluster = opened(partition="short")
    name, _ = submit(cluster, time_limit_seconds=3600)

    status_when(cluster, name, "refused", "PartitionTimeLimit")
    with pytest.raises(StageFailed, match="Requested node configuration is not available"):
        submit(cluster, layout=Layout(gpus_per_node=9))
    with pytest.raises(StageFailed, match="unrecognized option '--exclusve'"):
        submit(opened(sbatch={"exclusve": True}))


def test_a_partitions_limits_are_told_from_what_will_pass(slurm, opened):
    slurm("scontrol", "create", "PartitionName=one", "Nodes=ALL", "MaxNodes=1")
    try:
        cluster = opened(partition="one")
        name, job = submit(cluster, layout=Layout(nodes=2))
        status_when(cluster, name, "refused", "PartitionNodeLimit")
        slurm("scancel", job)

        slurm("scontrol", "update", "PartitionName=one", "State=DRAIN")
        with pytest.raises(QueueClosed, match="inactive or drain"):
            submit(cluster)

        slurm("scontrol", "update", "PartitionName=one", "State=DOWN")
        either = opened(partition="one,short")
        name, _ = submit(either, time_limit_seconds=3600)
        status_when(either, name, "queued", "Partition")
        slurm("scontrol", "update", "PartitionName=one", "State=UP")
        status_when(either, name, "running")
        either.cancel(name, 0)
    finally:
        slurm("scancel", "--partition=one")
        until(lambda: not slurm("squeue", "--noheader", "--partition=one"), pause=0.3)
        slurm("scontrol", "delete", "PartitionName=one")


def test_a_faulty_host_is_avoided_unless_there_is_no_other(slurm, opened):
    cluster = opened()
    for nodes, expected in ((1, "node2"), (2, "node[1-2]")):
        name, _ = submit(cluster, "true", Layout(nodes=nodes), avoid_hosts=["node1"])
        assert f"started on {expected} " in log_with(cluster, name, "ended with status 0")


@pytest.mark.parametrize(
    ("site", "verdict"), [("slurm", "was cancelled"), ("bare_slurm", "no account says why")]
)
def test_a_job_that_squeue_has_forgotten(request, opened, monkeypatch, site, verdict):
    """SLURM forgets after five minutes, so the test has squeue forget at once."""
    slurm, cluster = request.getfixturevalue(site), opened(sbatch={"hold": True})
    name, job = submit(cluster)
    in_queue = slurm_cluster.in_queue
    monkeypatch.setattr(slurm_cluster, "in_queue", lambda login, *_: in_queue(login, name, "9999"))
    monkeypatch.setattr(slurm_cluster, "_SECONDS_MISSING", 3600)
    assert cluster.status(name).state == "unknown"

    slurm("scancel", job)
    if site == "bare_slurm":
        monkeypatch.setattr(slurm_cluster, "_SECONDS_MISSING", 0)

    status_when(cluster, name, "ended", verdict)


def test_examining_names_what_is_missing(slurm, opened, tmp_path, monkeypatch):
    def findings(**settings):
        found = opened(**settings).examine(Storage(str(tmp_path / "store")))
        return {each.subject: each for each in found}

    monkeypatch.setenv("HERE", "1")
    sound = findings(**slurm.over_ssh(secrets=["HERE", "SSH_CONNECTION"]))
    faulty = findings(**slurm.over_ssh(secrets=["ABSENT"], python="absent", partition="absent"))

    assert {each.status for each in sound.values()} == {"ok"}
    assert (sound["GPUs"].detail, sound["accounting"].detail) == (
        "2 x gpu:8 in gpu",
        "sacct answers",
    )
    wrong = {subject: each for subject, each in faulty.items() if each.status != "ok"}
    assert list(wrong) == ["secrets", "workers' Python", "GPUs", "job"]
    assert all(each.fix for each in wrong.values())
    assert "invalid partition" in wrong["job"].detail
    assert slurm("squeue", "--noheader", "--name=weightline-probe") == ""


def test_a_login_node_that_turns_us_away_is_an_outage(slurm, opened, tmp_path):
    settings = slurm.over_ssh()
    settings["ssh_options"] += ["-oPubkeyAuthentication=no"]
    cluster, storage = opened(**settings), Storage(str(tmp_path))

    assert cluster.status("wl-a").state == "unknown"
    with pytest.raises(ClusterUnavailable, match=r"(?s)Permission denied.*clusters\.hpc\.ssh"):
        cluster.refuse_unusable(storage)
    with pytest.raises(InputError, match="is a folder that login lacks"):
        opened(**slurm.over_ssh()).refuse_unusable(Storage("/var/lib/dpkg/store"))  # Covered there.


def test_derived_requests_suit_the_partition_and_one_that_is_refused_is_left_out(slurm, opened):
    cluster, layout = opened(partition="short"), Layout(gpus_per_node=8)
    room = cluster.room(layout)
    assert [(each.cpus, each.memory_bytes) for each in room.nodes] == [(16, 2**36)] * 2
    assert (room.default_memory, cluster.time_limit(room)) == (2**31, 300)
    wanted = Resources(cpus=4, memory_bytes=2**33, disk_bytes=2**33)

    for ranks, granted in ((cluster.requests(layout, wanted, room), "4 8G 0"), (wanted, "2 1G 0")):
        name, job = submit(cluster, layout=layout, derived=Derived(ranks=ranks))
        status_when(cluster, name, "running")
        assert (
            slurm("squeue", "--noheader", f"--jobs={job}", "--format=%C %m %d").strip() == granted
        )
        cluster.cancel(name, 0)
