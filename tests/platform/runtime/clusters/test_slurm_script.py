"""SLURM's script, settings and answers, without a cluster."""

import os
import signal
import sys

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.benches import run_in_bash
from support.lab import until
from weightline.base.errors import ClusterUnavailable, InputError, StageFailed
from weightline.job.task import ExtraNode, Layout
from weightline.runtime.clusters import cluster_settings
from weightline.runtime.clusters.base import Launch, QueueClosed
from weightline.runtime.clusters.slurm import reasons
from weightline.runtime.clusters.slurm.cluster import Job, SlurmCluster, status_of
from weightline.runtime.clusters.slurm.script import batch_script
from weightline.store.storage import Storage

GPUS = Layout(nodes=2, processes_per_node=8, gpus_per_node=8)
SERVED = GPUS.model_copy(update={"extra": ExtraNode(gpus=2, image="vllm:1", python="python3")})


def script(layout=GPUS, launch=None, **settings):
    wanted = Launch("wl-a", ["-m", "worker"], layout, 120, **(launch or {}))
    return batch_script(wanted, cluster_settings({"kind": "slurm", **settings}))


def options(*arguments, **settings):
    lines = script(*arguments, **settings).splitlines()
    pairs = (line[10:].partition("=") for line in lines if line.startswith("#SBATCH --"))
    return {name: value or True for name, _, value in pairs}


def test_the_usual_job():
    assert options(account="lab", partition="gpu", gpu_type="h100", sbatch={"exclusive": True}) == {
        "job-name": "wl-a",
        "account": "lab",
        "partition": "gpu",
        "nodes": "2",
        "ntasks-per-node": "1",
        "gres": "gpu:h100:8",
        "signal": "URG@120",
        "requeue": True,
        "export": "ALL",
        "output": ".weightline/slurm/wl-a.log",
        "open-mode": "append",
        "exclusive": True,
    }


def test_the_recipe_wins_over_the_cluster_which_wins_over_the_defaults():
    sbatch = {"cpus_per_gpu": 8, "--mem-per-gpu": "80G", "time": 30, "requeue": False, "mem": 0}
    sized = GPUS.model_copy(update={"cpus": 64, "memory_bytes": 10**9})

    plain, on_cpus = options(sbatch=sbatch), options(Layout(), sbatch=sbatch)
    asked = options(sized, {"time_limit_seconds": 86400}, sbatch=sbatch)

    assert options()["cpus-per-task"] == "16"
    assert (plain["time"], plain["mem"], plain["cpus-per-gpu"]) == ("30", "0", "8")
    assert "no-requeue" in plain and not plain.keys() & {"requeue", "cpus-per-task"}
    assert (asked["cpus-per-task"], asked["mem"], asked["time"]) == ("64", "954M", "1-00:00:00")
    assert not any("gpu" in name for name in [*asked, *on_cpus]) and "gres" not in on_cpus
    assert on_cpus["cpus-per-task"] == "2"


def test_the_recipe_counts_the_gpus_however_the_site_asks_for_them():
    scratch, per_node = {"gres": "lscratch:100"}, {"gpus-per-node": True}

    assert options(sbatch=scratch)["gres"] == "gpu:8,lscratch:100"
    assert options(Layout(), sbatch=scratch)["gres"] == "lscratch:100"
    assert options(sbatch=per_node, gpu_type="h100")["gpus-per-node"] == "h100:8"
    assert "gres" not in options(sbatch=per_node) | options(sbatch={"gres": False})


def test_sruns_options_for_gpus_go_only_to_jobs_with_gpus():
    srun = {"gpu-bind": "closest", "unbuffered": True}

    assert "--gpu-bind=closest --unbuffered" in script(srun=srun)
    assert "--whole --unbuffered" in script(Layout(), srun=srun)


def test_a_tilde_is_the_home_folder_on_the_node():
    container = {"image": "~/a b.sif", "runtime": "apptainer"}
    text = script(Layout(), container=container, python="~/$v/python")

    words, _ = run_in_bash(
        text.replace("apptainer exec", "python"), 'srun() { HOME=/me "${@: -3}"; }\n'
    )

    assert words[:2] == ["/me/a b.sif", "/me/$v/python"]


@given(st.integers(1, 10**7))
def test_any_time_limit_leaves_time_to_work_before_the_warning(seconds):
    written = options(launch={"time_limit_seconds": seconds})["time"]

    limit = Job("1", "RUNNING", "0:00", written).seconds_left

    assert limit >= seconds and limit - 120 - 60 >= seconds / 2
    assert seconds < 360 or limit - seconds < 60


def test_the_server_has_the_last_node_and_its_own_image():
    def started_on(node):
        srun = f'srun() {{ SLURM_PROCID={node} "${{@: -3}}"; }}\n'
        text = script(SERVED, container={"image": "a b", "runtime": "apptainer", "mounts": "/x"})
        return run_in_bash(text.replace("apptainer exec", "python exec"), srun)[0]

    assert (options(SERVED)["nodes"], options(SERVED)["gres"]) == ("3", "gpu:8")
    assert started_on(1) == ["exec", "--nv", "--bind=/x", "a b", "python", "-m", "worker"]
    assert started_on(2) == ["exec", "--nv", "--bind=/x", "vllm:1", "python3", "-m", "worker"]


def test_pyxis_gets_each_roles_image_and_the_mounts():
    text = script(SERVED, container={"image": "nvcr.io#a:1", "mounts": ["/x", "/y z:/y:ro"]})

    words, _ = run_in_bash(text, 'srun() { python "$@"; }\n')

    trainers, server = set(words[: words.index(":")]), set(words[words.index(":") :])
    assert {"--nodes=2", "--container-image=nvcr.io#a:1"} <= trainers
    assert {"--nodes=1", "--container-image=vllm:1"} <= server
    assert {"--container-mounts=/x:/x,/y z:/y:ro", "--kill-on-bad-exit=1"} <= trainers & server


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("sbatch: {nodes: 4}", "sbatch.nodes can't be set here. Use the recipe's compute.nodes"),
        ("sbatch: {job: mine}", "sbatch.job can't be set here"),
        ("sbatch: {gres: 'gpu:a100:2'}", "sbatch.gres can't ask for GPUs"),
        ("sbatch: {gpus-per-node: 2}", "sbatch.gpus-per-node can only be true"),
        ("container: {image: a, mounts: '/a,/b'}", "container.mounts should list one mount"),
        ("sbatch: {N: 4}", "sbatch.N should be an option's long name"),
        ('sbatch: {comment: "a\\nreboot"}', "sbatch.comment should be one line"),
        ('account: "a\\nreboot"', "account is .* but should be one line"),
        ("logs: ~/logs", "logs is .* but should be absolute or relative to workdir"),
        ("workdir: ~bob/lab", "workdir is .* but should be written out"),
        ("ssh: -oProxyCommand=x", "ssh is .* but should be HOST or USER@HOST"),
        ("partiton: gpu", "partiton is not a known key. Did you mean partition"),
    ],
)
def test_a_bad_setting_is_named_with_its_line(empty_lab, lines, message):
    empty_lab.write("weightline.yaml", f"clusters:\n  hpc:\n    kind: slurm\n    {lines}\n")

    with pytest.raises(InputError, match=f"weightline.yaml:4: clusters.hpc.{message}"):
        empty_lab.project.settings  # noqa: B018


def test_a_time_is_not_read_as_a_number(empty_lab):
    empty_lab.write("weightline.yaml", "clusters: {a: {kind: slurm, sbatch: {time: 12:00:00}}}")

    assert empty_lab.project.settings.clusters["a"].sbatch == {"time": "12:00:00"}


@pytest.mark.parametrize(
    ("state", "reason", "expected"),
    [
        ("PENDING", "QOSMaxJobsPerUserLimit", ("queued", None)),
        ("PENDING", "AssocGrpGRES", ("queued", None)),
        ("PENDING", "launch failed requeued held", ("ended", "crashed")),
        ("CONFIGURING", "None", ("queued", None)),
        ("COMPLETING", "None", ("running", None)),
        ("TIMEOUT", "TimeLimit", ("ended", "preempted")),
        ("OUT_OF_MEMORY", "OutOfMemory", ("ended", "out_of_memory")),
        ("BOOT_FAIL", "None", ("ended", "crashed")),
        ("DEADLINE", "DeadLine", ("ended", "failed")),
    ],
)
def test_what_a_state_amounts_to(state, reason, expected):
    status = status_of(Job("7", state, "1:05", "UNLIMITED", reason))

    assert (status.state, status.cause, status.seconds_left) == (*expected, None)


@pytest.fixture
def scripted(empty_lab, monkeypatch):
    """Scripts stand in for SLURM's commands, to give answers that the rig can't."""
    monkeypatch.setenv("PATH", f"{empty_lab.root / 'bin'}:{os.defpath}")

    def cluster(settings=None, **commands):
        for name in ("sbatch", "srun", "squeue", "sacct", "scancel", "sinfo", "scontrol"):
            empty_lab.write(f"bin/{name}", f"#!/bin/sh\n{commands.get(name, '')}\n").chmod(0o755)
        values = cluster_settings({"kind": "slurm", **(settings or {})})
        return SlurmCluster("hpc", values, empty_lab.root / ".weightline")

    return cluster


PARTITIONS = """
PartitionName=a MaxNodes=2 MaxTime=01:00:00 MinNodes=0 TotalNodes=8
PartitionName=b MaxNodes=UNLIMITED MaxTime=UNLIMITED MinNodes=2 TotalNodes=4
PartitionName=c MaxNodes=UNLIMITED MaxTime=00:30:00 MinNodes=0 TotalNodes=4"""
NEVER = "QOSNotAllowed AccountNotAllowed PartitionConfig MaxMemPerLimit QOSMaxGRESPerJob QOSMinGRES"
PASSING = "QOSMaxSubmitJobPerUserLimit QOSMaxGRESPerUser AssocMaxJobsLimit PartitionDown Resources"


@pytest.mark.parametrize(
    ("job", "enforced", "verdicts"),
    [
        *((f"{reason}|b|2", "qos", "refused refused") for reason in NEVER.split()),
        *((f"{reason}|b|2", "qos", "queued queued") for reason in PASSING.split()),
        ("ReservationDeleted|a,b|2", "none", "refused refused"),
        ("InvalidAccount|b|2", "none", "queued queued"),
        ("InvalidAccount|b|2", "associations", "queued refused"),
        ("PartitionTimeLimit|a,b|2", "none", "queued queued"),
        ("QOSNotAllowed|a,b|2", "qos", "queued queued"),
        ("PartitionTimeLimit|a,c|2", "none", "refused refused"),
        ("PartitionNodeLimit|b|1", "none", "refused refused"),
        ("PartitionNodeLimit|b|4", "none", "queued queued"),
        ("PartitionNodeLimit|b|5", "none", "queued refused"),
    ],
)
def test_a_job_is_given_up_only_if_it_can_never_start(
    scripted, monkeypatch, job, enforced, verdicts
):
    """At first, and once the time for doubts is over."""
    site = f"echo '{PARTITIONS}'; echo 'AccountingStorageEnforce = {enforced}'"
    cluster = scripted(squeue=f"echo '7|PENDING|0:00|2:00:00|{job}'", scontrol=site)

    first = cluster.status("wl-a")
    monkeypatch.setattr(reasons, "SECONDS_OF_DOUBT", 1e-9)
    cluster.expect_change("wl-a")

    assert f"{first.state} {cluster.status('wl-a').state}" == verdicts


@pytest.mark.parametrize(
    ("limit", "own_jobs", "passes"),
    [
        ("QOSMaxSubmitJobPerUserLimit", "41", True),
        ("AssocGrpSubmitJobsLimit", "", True),
        ("AssocMaxSubmitJobLimit", "", False),
        ("QOSMaxGRESPerJob", "41", False),
    ],
)
def test_only_a_limit_that_other_jobs_fill_is_waited_for(scripted, limit, own_jobs, passes):
    policy = "Job violates accounting/QOS policy (job submit limit, user size and/or time limits)"
    cluster = scripted(
        sbatch=f"echo 'sbatch: error: {limit} {policy}' >&2; exit 1",
        squeue=f'case "$*" in *--me*) echo {own_jobs};; esac',
    )

    with pytest.raises(StageFailed, match=limit) as refusal:
        cluster.submit(Launch("wl-a", ["-V"], Layout(), 5))

    assert isinstance(refusal.value, QueueClosed) == passes


def test_a_federations_id_is_read_and_an_outage_is_no_verdict(scripted):
    launch = Launch("wl-a", ["-V"], Layout(), 5)
    down = "echo 'error: Unable to contact slurm controller (connect failure)' >&2; exit 1"

    assert scripted(sbatch="cat >/dev/null; echo Hello; echo '42;east'").submit(launch) == "42"
    assert scripted(squeue=down).status("wl-a").state == "unknown"
    assert scripted(sacct="echo '42|RUNNING|00:01:00|01:00:00'").status("wl-a").state == "unknown"
    with pytest.raises(ClusterUnavailable, match="Unable to contact"):
        scripted(sbatch=down).submit(launch)


def test_the_script_wins_over_sbatchs_variables_and_a_refusal_shows_no_secret(
    scripted, monkeypatch
):
    for name in ("PARTITION", "TIMELIMIT", "ACCOUNT", "OUTPUT"):
        monkeypatch.setenv(f"SBATCH_{name}", "mine")
    monkeypatch.setenv("PASS", "hunter2-named")
    tell = 'echo "$SBATCH_PARTITION$SBATCH_TIMELIMIT$SBATCH_OUTPUT, $SBATCH_ACCOUNT, $PASS" >&2'
    cluster = scripted({"partition": "gpu", "secrets": "PASS"}, sbatch=f"{tell}; exit 1")

    with pytest.raises(StageFailed, match=r"refused the job: , mine, \*\*\*\n"):
        cluster.submit(Launch("wl-a", ["-V"], Layout(), 5, time_limit_seconds=600))


def test_an_sbatch_that_is_given_up_on_can_submit_nothing_later(scripted, empty_lab):
    def interrupt(*_):
        raise KeyboardInterrupt

    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    # More than a pipe holds, so that it signals only once it is being listened to.
    waits = f"echo $$ >pid; head -c 2000000 /dev/zero; kill -USR1 {os.getpid()}; exec sleep 600"
    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            scripted(sbatch=waits).submit(Launch("wl-a", ["-V"], Layout(), 5))
    finally:
        signal.signal(signal.SIGUSR1, before)

    until(lambda: is_gone(int((empty_lab.root / "pid").read_text())))


def test_what_could_not_work_is_refused_before_anything_is_submitted(scripted, empty_lab):
    store = Storage(str(empty_lab.root / "store"))
    scripted({"container": {"image": "a", "mounts": str(empty_lab.root)}}).refuse_unusable(store)

    with pytest.raises(InputError, match="is not mounted in the container"):
        scripted({"container": "a"}).refuse_unusable(store)
    with pytest.raises(StageFailed, match="can't be used: no configuration\nSee that `sinfo`"):
        scripted(squeue="echo no configuration >&2; exit 1").refuse_unusable(store)


def test_a_machine_without_sbatch_is_told_of_ssh(empty_lab, monkeypatch):
    (empty_lab.root / "bash").symlink_to("/bin/bash")
    monkeypatch.setenv("PATH", str(empty_lab.root))
    cluster = SlurmCluster(
        "hpc", cluster_settings({"kind": "slurm"}), empty_lab.root / ".weightline"
    )

    with pytest.raises(InputError, match=r"this machine has no sbatch.*clusters\.hpc\.ssh"):
        cluster.refuse_unusable(Storage("s3://bucket/lab"))
    assert cluster.settings.interpreter == sys.executable
