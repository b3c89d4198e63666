"""The recovery contract on a real Kubernetes and a real S3, with no more rights than documented."""

import contextlib
import json
import os
import signal
import subprocess

import fsspec
import pytest

from support.recovery import GANG, RECIPE, TRAIN, finish, release_once_asked_to_stop, stored_steps
from support.rigs import free_port
from support.stages import prose
from weightline.store.store import Store

pytestmark = pytest.mark.servers


class Link:
    """The orchestrator's way to the API server, which a test can cut."""

    def __init__(self, target):
        self.port, self._target, self._relay = free_port(), target, None

    def connect(self):
        ends = [
            f"TCP-LISTEN:{self.port},bind=127.0.0.1,fork,reuseaddr",
            f"TCP:127.0.0.1:{self._target}",
        ]
        self._relay = subprocess.Popen(["socat", *ends], start_new_session=True)

    def cut(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._relay.pid, signal.SIGKILL)
        self._relay.wait()


@pytest.fixture
def link(kube):
    link = Link(kube.rig.port)
    link.connect()
    yield link
    link.cut()


@pytest.fixture
def lab(prepared, kube, link, s3_rig, s3_url, faults, tmp_path):
    lab = prepared.copy_to(tmp_path / "lab é")
    Store(s3_url).upload_folder(lab.root / ".weightline/store", "store")
    cluster = kube.cluster_with_bucket(
        s3_rig,
        kubeconfig=kube.restricted_kubeconfig(tmp_path, link.port),
        env=faults.env,
        mounts=[{"path": str(faults.folder), "host_path": str(faults.folder)}],
    )
    lab.settings(store=f"{s3_url}/store", default_cluster="rig", clusters={"rig": cluster})
    yield lab
    lab.close()


def test_a_gang_outlives_its_orchestrator_an_api_outage_and_an_eviction(
    lab, kube, link, s3_url, faults, undisturbed
):
    expected = undisturbed(**GANG)
    fsspec.filesystem("s3").pipe_file(f"{s3_url}/text/a.txt", prose().encode())
    lab.recipe(base=RECIPE, data={"files": f"{s3_url}/text"}, compute={**GANG, "retries": 0})
    held = faults.add("hold", 21, rank=1)
    first = lab.start(*TRAIN)
    faults.pid_at(held)

    first.kill()
    run = lab.start("run", "tiny", "--until", "hf_export", "--json")
    assert any("Attached to" in line for line in run.stderr)
    [job] = kube.get("jobs")
    link.cut()
    assert any("does not answer" in line for line in run.stderr)
    link.connect()
    assert any("Running again" in line for line in run.stderr)
    kube.evict(kube.pod(job["metadata"]["name"], 1))
    release_once_asked_to_stop(lab, faults, held)

    export, said = finish(run)
    weights = lab.json("show", "tiny/weights")
    assert "was evicted" in said and "Going on from its checkpoint" in said
    assert weights["digest"] == expected
    assert (weights["metrics"]["attempts"], weights["metrics"]["resumed_from_step"]) == (2, 22)
    assert export["metrics"]["max_logit_error"] < 1e-5
    assert job["metadata"]["labels"]["weightline/key"] == weights["key"]
    assert kube.get("jobs,pods,services") == []
    assert "[node 0] step 21: loss" in lab.cli("logs", "tiny/weights").stdout


def test_cancel_saves_first_and_leaves_no_pod_or_service(lab, kube, faults):
    lab.recipe(base=RECIPE, compute={"nodes": 2, "gpus_per_node": 0})
    held = faults.add("hold", 6)
    run = lab.start(*TRAIN)
    faults.pid_at(held)

    cancelling = lab.start("cancel", "tiny")
    release_once_asked_to_stop(lab, faults, held)

    assert "last checkpoint is step 7" in cancelling.communicate()[1]
    assert kube.get("jobs,pods,services") == []
    assert "cancelled" in finish(run, code=1)[1]
    assert stored_steps(lab) == [5, 7]


def test_a_pod_that_asked_for_gpus_does_not_train_on_the_cpu(lab, kube):
    lab.recipe(base=RECIPE, compute={"gpus_per_node": 16, "queue_timeout": "5s"})
    assert "Insufficient nvidia.com/gpu" in lab.cli(*TRAIN, code=1).stderr.splitlines()[-2]
    assert kube.get("jobs,pods") == []

    lab.recipe(base=RECIPE, compute={"gpus_per_node": 1})  # The rig's GPUs are only a number.
    assert "GPU" in lab.cli(*TRAIN, code=1).stderr.split("error:")[1]
    assert (lab.attempt().number, stored_steps(lab)) == (2, [])

    manifests = lab.cli("run", "tiny", "--dry-run", "--set", "compute.nodes=2").stdout
    checked = kube.kubectl(
        "apply", "--dry-run=server", "--validate=strict", "-f", "-", stdin=manifests
    )
    assert (checked.count("job.batch/"), checked.count("service/")) == (6, 2)


def test_a_namespaces_limit_refuses_no_job_and_its_kill_for_memory_is_named(lab, kube):
    """The limit is under the derived request, enough for an agent, and too little for torch."""
    limits = {"limits": [{"type": "Container", "default": {"memory": "220Mi"}}]}
    limit_range = {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "small"}}
    kube.kubectl("create", "-f", "-", stdin=json.dumps(limit_range | {"spec": limits}))
    lab.recipe(base=RECIPE, compute={"gpus_per_node": 0, "micro_batch_size": 8})

    said = lab.cli(*TRAIN, code=1).stderr

    assert "Trying again without the derived requests" in said
    assert "out of memory on the host" in said.split("error:")[1] and "Raise compute.memory" in said
    assert (lab.attempt().number, lab.attempt().task.options["micro_batch_size"]) == (2, 8)
