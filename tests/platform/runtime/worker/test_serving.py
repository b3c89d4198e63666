"""A task's server, with the real supervisor, agents and clusters. vLLM and the loop stand in."""

import os
import signal
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import requests

from support.kube import AS_THE_TESTS_USER
from support.lab import until
from support.serving import Served
from weightline.base.errors import Cancelled, StageFailed
from weightline.job.events import Event
from weightline.job.task import Task, attempts
from weightline.runtime.clusters import cluster_settings
from weightline.runtime.clusters.base import Status
from weightline.runtime.clusters.kubernetes.cluster import KubernetesCluster
from weightline.runtime.clusters.local import LocalCluster, LocalSettings
from weightline.runtime.diagnosis import AttemptProgress, diagnose
from weightline.store.manifest import Provenance

slow = pytest.mark.slow


@pytest.fixture
def served(tmp_path):
    served = Served(tmp_path)
    yield served
    served.close()


@pytest.fixture
def local(tmp_path, served):
    yield LocalCluster("c", LocalSettings(), tmp_path / "home")
    served.close()
    assert served.survivors() == []


def test_trainers_start_once_the_server_is_healthy_and_it_ends_with_them(served, local):
    served.tell("hold")
    served.tell("finish")
    run = served.start(local)
    server = served.wait_for("listening")
    until(lambda: "stand-in: loading" in served.logs(1))
    assert served.logs(0) == ""
    url = "http://{}:{}".format(*server["address"])
    for login in (None, ("gang", "another gang's key")):
        assert requests.post(f"{url}/update_weights", json={}, auth=login).status_code == 401
        assert requests.get(f"{url}/server_info", auth=login).status_code == 401

    (served.root / "hold").unlink()

    assert run.result(180)[0].metrics["attempts"] == 1
    key = urlsplit((served.root / "trainer").read_text().split()[1]).password
    stored = (path for path in Path(served.store.storage.url).rglob("*") if path.is_file())
    assert "http://gang:***@" in served.logs(0) and not served.heard("/update_weights")
    assert not any(key.encode() in path.read_bytes() for path in stored)
    assert served.heard("/first-step")
    assert server["address"][0] == "127.0.0.1"
    assert server["files"] == ["init_checkpoint.json", "tokenizer.json"]


def test_the_server_of_a_cancelled_task_lasts_until_the_trainers_have_saved(served, local):
    run = served.start(local)
    served.wait_for("/first-step")

    served.cancelled = True

    assert isinstance(run.exception(180), Cancelled)
    assert served.heard("/last-step")


@slow
def test_a_server_that_would_answer_anyone_is_ended(served, local):
    served.tell("unguarded")

    with pytest.raises(StageFailed, match="answers callers outside its gang"):
        served.start(local).result(180)
    assert not served.heard("/first-step")


@slow
@pytest.mark.parametrize("whose", ["its own", "the trainers'"])
def test_a_server_ends_with_a_killed_agent_though_nobody_cleans_up(
    served, local, monkeypatch, whose
):
    served.start(local, report_seconds=0.2)
    served.wait_for("/first-step")
    own, trainers = served.wait_for("listening")["agent"], (served.root / "trainer").read_text()
    is_away, has_gone, status = threading.Event(), threading.Event(), local.status
    monkeypatch.setattr(
        local, "status", lambda name: is_away.set() or (has_gone.wait(180) and status(name))
    )
    assert is_away.wait(60)  # The supervisor now does nothing, as if it were dead.

    os.kill(own if whose == "its own" else int(trainers.split()[0]), signal.SIGKILL)

    try:
        until(lambda: served.survivors() == [])
    finally:
        has_gone.set()


@slow
def test_a_dead_server_is_a_crash_of_the_gang_which_restarts_whole(served, local):
    run = served.start(local, retries=1)
    served.wait_for("/first-step")

    os.kill(served.wait_for("listening")["pid"], signal.SIGKILL)
    served.wait_for("/first-step", count=2)
    served.tell("finish")

    run.result(180)
    first, _ = served.outcomes()
    assert first.cause == "crashed"
    assert "the vLLM server was killed by SIGKILL" in first.message
    assert "stand-in: loading" in first.message


@slow
def test_trainers_save_when_only_the_servers_node_is_preempted(served, local):
    run = served.start(local)
    served.wait_for("/first-step")

    os.kill(served.wait_for("listening")["agent"], signal.SIGTERM)

    run.exception(180)
    assert [outcome.cause for outcome in served.outcomes()] == ["preempted"]
    assert served.heard("/last-step")


@slow
@pytest.mark.parametrize(
    ("order", "limits", "message"),
    [
        ("fail", {}, "ZeroDivisionError"),
        ("sick", {"report_seconds": 0.5}, "the vLLM server failed its health checks for 6 s"),
    ],
)
def test_a_fault_of_either_role_ends_both_and_is_named(served, local, order, limits, message):
    run = served.start(local, **limits)
    served.wait_for("/first-step")

    served.tell(order)

    with pytest.raises(StageFailed, match=message):
        run.result(180)


@slow
def test_a_long_generation_is_no_stall_but_a_healthy_server_that_writes_nothing_is(served, local):
    served.tell("generate")
    run = served.start(local, stall_timeout="5s", grace_period="1s", report_seconds=0.5)
    served.wait_for("/generate")
    with pytest.raises(TimeoutError):
        run.result(7)

    served.tell("hang")

    with pytest.raises(StageFailed, match="the vLLM server hung: it wrote no token"):
        run.result(180)


@slow
def test_a_server_that_loads_is_bound_by_the_startup_timeout_alone(served, local):
    served.tell("hold")
    run = served.start(local, stall_timeout="0.1s", startup_timeout="15s")

    with pytest.raises(StageFailed, match=r"server did not answer within compute.startup_timeout"):
        run.result(180)


@slow
@pytest.mark.parametrize("script", [None, f'#!/bin/sh\nexec "{sys.executable}" -I -S "$@"'])
def test_a_python_without_vllm_fails_at_once_with_the_fix(served, local, script):
    if script:
        served.workshop.write("python", script).chmod(0o755)
    run = served.start(local, {"python": str(served.root / "python")}, retries=2)

    with pytest.raises(StageFailed, match=r"PIP_PACKAGES\), or set compute.vllm.python"):
        run.result(180)
    assert len(served.outcomes()) == 1


def pulse_of(*events):
    progress = AttemptProgress()
    for node, host in enumerate(["trainer", "server"]):
        progress.absorb(Event(kind="started", node=node, data={"host": host}))
    for event in [Event(kind="serving", node=1, data={"state": "ready"}), *events]:
        progress.absorb(event)
    return progress


@pytest.mark.parametrize(
    ("cause", "lead", "blamed"),
    [("failed", 1, "server"), ("failed", 30, "trainer"), ("out_of_memory", 1, "trainer")],
)
def test_of_two_faults_the_one_that_caused_the_other_is_named(cause, lead, blamed):
    ranks = Event(kind="error", time=100 - lead, rank=0, data={"cause": cause, "message": "a"})
    fault = {"cause": "crashed", "message": "b", "server": True}
    progress = pulse_of(ranks, Event(kind="error", time=100, node=1, data=fault))

    assert diagnose(progress, Status("ended"), None, False, None, []).host == blamed


@pytest.mark.parametrize("host", ["server", "trainer"])
def test_a_kill_for_memory_says_if_it_was_the_servers(host):
    status = Status("ended", "pod p was OOM-killed", "out_of_memory", host, shortage="memory")

    outcome = diagnose(pulse_of(), status, None, False, None, [])

    assert (outcome.shortage, "the server's" in outcome.message) == ("memory", host == "server")


def test_the_record_of_a_task_without_a_server_does_not_mention_one():
    record = Task(
        stage="s", version=1, key="k", params={}, made=Provenance(recipe="r")
    ).model_dump()

    assert "server" not in record
    assert "extra" not in record["layout"]


@pytest.mark.servers
def test_on_kubernetes_two_jobs_are_one_gang(kube, served, tmp_path):
    """The server has its own image and GPUs. Evicting it lets the trainer save."""
    values = kube.cluster(
        kubeconfig=kube.restricted_kubeconfig(tmp_path),
        mounts=[{"path": str(tmp_path), "host_path": str(tmp_path)}],
        pod_spec=AS_THE_TESTS_USER,
    )
    cluster = KubernetesCluster("c", cluster_settings(values), tmp_path / "home")
    run = served.start(cluster, {"image": kube.image, "python": "python"}, gpus=2)
    served.wait_for("/first-step")
    pod = kube.pod(f"{attempts(served.store, 'k')[0].task.name}-x", 0)
    status = next(each["status"] for each in kube.get("pods") if each["metadata"]["name"] == pod)

    kube.evict(pod)

    with pytest.raises(StageFailed, match="was evicted"):
        run.result(180)
    assert served.heard("listening")[0]["address"][0] == status["podIP"]
    assert served.heard("/last-step")
    assert kube.get("jobs,pods") == []
