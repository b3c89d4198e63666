"""What is Vertex AI's own. The life cycle is in test_conformance.py."""

import json
import sys
from dataclasses import replace

import pytest
import yaml
from pydantic import ValidationError

from support.lab import until
from support.vertex import NO_QUOTA, No
from weightline.base.errors import ClusterUnavailable, InputError, StageFailed
from weightline.job.task import Derived, ExtraNode, Layout, Resources
from weightline.runtime.clusters import cluster_settings, cluster_type
from weightline.runtime.clusters.base import Launch
from weightline.runtime.clusters.vertex.custom_job import MACHINES
from weightline.runtime.diagnosis import false_start
from weightline.store.storage import Storage

LAUNCH = Launch("wl-a-1-b", ["-c", "pass"], Layout(), 5)


@pytest.fixture
def opened(vertex, tmp_path):
    def open_cluster(**changes):
        settings = cluster_settings(vertex.cluster(**changes))
        return cluster_type("vertex")("cloud", settings, tmp_path / ".weightline")

    return open_cluster


@pytest.fixture
def disk(tmp_path):
    return Storage(str(tmp_path))


def spec(cluster, launch=LAUNCH, **layout):
    return yaml.safe_load(cluster.describe(replace(launch, layout=Layout(**layout))))["jobSpec"]


def failures(cluster, storage):
    return {f.subject: f"{f.detail} {f.fix}" for f in cluster.examine(storage) if f.status != "ok"}


def output_of(cluster, launch):
    cluster.submit(launch)
    until(lambda: cluster.status(launch.name).state == "ended")
    return list(cluster.logs(launch.name))


@pytest.mark.parametrize(
    ("settings", "layout", "machine"),
    [
        ({"gpu": "H100"}, {"gpus_per_node": 8}, "a3-highgpu-8g NVIDIA_H100_80GB 8"),
        ({"gpu": "h100", "spot": True}, {"gpus_per_node": 2}, "a3-highgpu-2g NVIDIA_H100_80GB 2"),
        ({"gpu": "H200"}, {"gpus_per_node": 8}, "a3-ultragpu-8g NVIDIA_H200_141GB 8"),
        ({"gpu": "B200"}, {"gpus_per_node": 8}, "a4-highgpu-8g NVIDIA_B200 8"),
        ({"gpu": "A100"}, {"gpus_per_node": 4}, "a2-ultragpu-4g NVIDIA_A100_80GB 4"),
        ({"gpu": "A100-40GB"}, {"gpus_per_node": 16}, "a2-megagpu-16g NVIDIA_TESLA_A100 16"),
        ({"gpu": "NVIDIA_TESLA_A100"}, {"gpus_per_node": 1}, "a2-highgpu-1g NVIDIA_TESLA_A100 1"),
        ({"gpu": "L4"}, {"gpus_per_node": 2}, "g2-standard-24 NVIDIA_L4 2"),
        ({"gpu": "L4"}, {"gpus_per_node": 1, "cpus": 20}, "g2-standard-32 NVIDIA_L4 1"),
        ({"gpu": "T4"}, {"gpus_per_node": 4}, "n1-standard-32 NVIDIA_TESLA_T4 4"),
        ({"gpu": "V100"}, {"gpus_per_node": 1}, "n1-standard-8 NVIDIA_TESLA_V100 1"),
        ({"gpu": "RTX-PRO-6000"}, {"gpus_per_node": 2}, "g4-standard-96 NVIDIA_RTX_PRO_6000 2"),
        (
            {"gpu": "H100", "machine_type": "a3-megagpu-8g"},
            {"gpus_per_node": 8},
            "a3-megagpu-8g NVIDIA_H100_MEGA_80GB 8",
        ),
        ({"gpu": "L4", "machine_type": "g9-new"}, {"gpus_per_node": 3}, "g9-new NVIDIA_L4 3"),
        ({"gpu": "H100"}, {}, "n2-standard-4"),
        ({}, {"cpus": 8, "memory_bytes": 64 * 2**30}, "n2-highmem-8"),
        ({"cpu_machine_type": "e2-standard-4"}, {}, "e2-standard-4"),
    ],
)
def test_the_machine_suits_the_gpu_and_the_recipe(opened, settings, layout, machine):
    cluster = opened(**settings)

    (pool,) = spec(cluster, **layout)["workerPoolSpecs"]

    assert " ".join(map(str, pool["machineSpec"].values())) == machine
    assert cluster.objection(Layout(**layout)) is None


def test_what_no_machine_has_is_refused(opened):
    assert "H100 has 1, 2, 4 or 8 GPUs" in opened(gpu="H100").objection(Layout(gpus_per_node=3))
    assert "clusters.cloud.gpu is missing" in opened().objection(Layout(gpus_per_node=1))
    assert [opened(gpu=gpu).default_gpus() for gpu in (None, "L4", "H200")] == [0, 1, 8]
    with pytest.raises(InputError, match="more than a2-highgpu-1g has: 12 cores and 85Gi"):
        spec(opened(gpu="A100-40GB"), gpus_per_node=1, memory_bytes=2**40)


def test_a_servers_node_need_not_be_as_large_as_the_trainers(opened):
    layout = {"gpus_per_node": 8, "memory_bytes": 500 * 2**30, "extra": ExtraNode(gpus=1)}

    trainers, _, server = spec(opened(gpu="H100", spot=True), **layout)["workerPoolSpecs"]

    assert trainers["machineSpec"]["machineType"] == "a3-highgpu-8g"
    assert server["machineSpec"]["machineType"] == "a3-highgpu-1g"


FLEX_START = {"scheduling": {"strategy": "FLEX_START"}}


def test_part_of_an_h100_machine_is_not_asked_for_on_demand(opened):
    on_demand, one = opened(gpu="H100"), Layout(gpus_per_node=1)

    pools = spec(on_demand, gpus_per_node=8, extra=ExtraNode(gpus=1))["workerPoolSpecs"]

    assert pools[2]["machineSpec"]["machineType"] == "a3-highgpu-8g"
    assert "a3-highgpu-1g only as Spot or Flex-start. Use 8, or" in on_demand.objection(one)
    for way in ({"spot": True}, {"job_spec": FLEX_START}):
        assert (cluster := opened(gpu="H100", **way)).objection(one) is None
        assert cluster.submit(replace(LAUNCH, name=f"wl-{min(way)}", layout=one))


def test_flex_start_gets_equal_pools_and_at_most_a_week(opened):
    cluster = opened(gpu="L4", job_spec=FLEX_START)
    layout = {"nodes": 2, "gpus_per_node": 4, "extra": ExtraNode(gpus=1, image="vllm:1")}
    derived = Derived(server=Resources(disk_bytes=10**12))
    launch = replace(LAUNCH, layout=Layout(**layout), time_limit_seconds=7 * 86400, derived=derived)

    assert cluster.submit(launch)

    sent = spec(cluster, launch, **layout)
    assert (sent["scheduling"]["timeout"], sent["scheduling"]["maxWaitDuration"]) == (
        "604800s",
        "0s",
    )
    assert [pool["diskSpec"]["bootDiskSizeGb"] for pool in sent["workerPoolSpecs"]] == [1100] * 3
    assert sent["workerPoolSpecs"][2]["containerSpec"]["imageUri"] == "vllm:1"
    with pytest.raises(ValidationError, match="does not offer for T4"):
        opened(gpu="T4", job_spec=FLEX_START)
    with pytest.raises(ValidationError, match="allows seven days"):
        opened(job_spec={"scheduling": {"strategy": "FLEX_START", "timeout": "604801s"}})


@pytest.mark.parametrize(("scheduling", "limit"), [({}, 604800), ({"timeout": "3600s"}, 3600)])
def test_a_running_job_says_when_vertex_will_end_it(opened, scheduling, limit):
    cluster = opened(job_spec={"scheduling": scheduling})
    cluster.submit(replace(LAUNCH, arguments=["-c", "import time; time.sleep(600)"]))

    left = until(lambda: cluster.status(LAUNCH.name).seconds_left)

    assert limit - 600 < left <= limit and not cluster.warns_of_time_limit


def test_flex_start_is_only_for_jobs_with_gpus(opened):
    flex = {"strategy": "FLEX_START", "maxWaitDuration": "1800s"}
    cluster = opened(gpu="H100", job_spec={"scheduling": flex})

    assert spec(cluster, gpus_per_node=8)["scheduling"] == {"disableRetries": True, **flex}
    assert spec(cluster)["scheduling"] == {"disableRetries": True}


def test_googles_client_knows_every_accelerator():
    from google.cloud.aiplatform_v1 import AcceleratorType

    assert {each.accelerator for each in MACHINES if each.gpus} < set(AcceleratorType.__members__)


def test_the_client_sends_pools_spot_and_account_but_no_secret(opened, vertex, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2-named")
    more = {"network": "projects/1/global/networks/a", "scheduling": {"maxWaitDuration": "60s"}}
    cluster = opened(gpu="L4", spot=True, service_account="a@b", secrets="HF_TOKEN", job_spec=more)
    server = ExtraNode(gpus=3, image="vllm:1")
    launch = replace(
        LAUNCH,
        layout=Layout(nodes=3, gpus_per_node=8, disk_bytes=500 * 10**9, extra=server),
        env={"HF_TOKEN": "hunter2-named"},
        storage_options={"token": {"private_key": "hunter2-of-the-store"}, "project": "p"},
        labels={"recipe": "Ünï Code", "key": "f" * 64},
        time_limit_seconds=3600,
    )

    job = vertex.jobs[cluster.submit(launch)].body

    sent = job["jobSpec"]
    pools = [
        (int(p["replicaCount"]), p["machineSpec"]["machineType"], p["containerSpec"]["imageUri"])
        for p in sent["workerPoolSpecs"]
    ]
    trainer = "g2-standard-96", "weightline:1"
    assert pools == [(1, *trainer), (2, *trainer), (1, "g2-standard-48", "vllm:1")]
    assert sent["workerPoolSpecs"][0]["diskSpec"] == {"bootDiskSizeGb": 600}
    spot = {"strategy": 4, "disableRetries": True, "timeout": "5405s", "maxWaitDuration": "60s"}
    assert (sent["scheduling"], sent["serviceAccount"]) == (spot, "a@b")
    assert sent["network"] == more["network"]
    assert job["labels"] == {"weightline-recipe": "-n-code", "weightline-key": "f" * 63}
    assert "hunter2" not in str(vertex.requests) and "secrets/HF_TOKEN/versions" in str(sent)
    assert {authorization for _, _, authorization, _ in vertex.requests} == {None}
    assert spec(cluster, extra=server)["workerPoolSpecs"][1] == {}


def test_a_secret_in_env_is_refused_and_never_sent(opened, vertex, disk):
    with pytest.raises(InputError, match=r"looks secret \(API_KEY\).*Secret Manager"):
        opened().submit(replace(LAUNCH, env={"API_KEY": "hunter2"}))
    with pytest.raises(InputError, match=r"looks secret \(DB\)"):
        opened(env={"DB": "pg://me:hunter2@db"}).refuse_unusable(disk)
    assert vertex.requests == []


def test_each_replica_learns_its_node_its_secrets_and_any_variable(opened, vertex):
    vertex.secrets["hf-token"] = "hunter2\n"
    cluster = opened(secrets=["HF_TOKEN"], secret_names={"HF_TOKEN": "hf-token"})
    env = {f"V{n}": str(n) for n in range(120)} | {"EMPTY": "", "a.b": "$(V1) %24"}
    show = "import json, os; print(json.dumps(dict(os.environ)))"
    layout = Layout(nodes=3, extra=ExtraNode())

    lines = output_of(cluster, replace(LAUNCH, arguments=["-c", show], layout=layout, env=env))

    nodes = list(map(json.loads, lines))
    assert [each["WEIGHTLINE_NODE"] for each in nodes] == ["0", "1", "2", "3"]
    wanted = env | {"HF_TOKEN": "hunter2", "WEIGHTLINE_ADDRESS": "127.0.0.1"}
    assert all(each.items() >= wanted.items() and "RANK" not in each for each in nodes)


def test_a_worker_that_cannot_read_a_secret_says_so_for_good(opened):
    cause, message = false_start(output_of(opened(secrets=["HF_TOKEN"]), LAUNCH))

    assert cause == "failed" and "HF_TOKEN can't be read" in message and "secretAccessor" in message


@pytest.mark.parametrize(
    ("verdict", "has_started", "state", "cause"),
    [
        (["QUEUED"], False, "queued", None),
        (["PENDING"], False, "queued", None),
        (["RUNNING"], True, "running", None),
        (["UPDATING"], True, "running", None),
        (["CANCELLING"], True, "running", None),
        (["PAUSED"], True, "suspended", None),
        (["SUCCEEDED"], True, "ended", None),
        (["PARTIALLY_SUCCEEDED"], True, "ended", None),
        (["CANCELLED"], True, "ended", "preempted"),
        (["EXPIRED"], True, "ended", "preempted"),
        (["UNSPECIFIED"], False, "unknown", None),
        (["FAILED", 8, "STOCKOUT"], True, "ended", "preempted"),
        (["FAILED", 3, "Replicas low: ran out-of-memory"], True, "ended", "out_of_memory"),
        (["FAILED", 3, "exited with 1. Termination reason: preempt.py"], False, "ended", None),
        (["FAILED", 8, "Resources are insufficient in region"], False, "ended", None),
        (["FAILED", 8, NO_QUOTA], False, "refused", None),
        (["FAILED", 3, "The image cannot be found"], False, "refused", None),
    ],
)
def test_every_state_has_its_meaning(opened, vertex, verdict, has_started, state, cause):
    vertex.is_held = True
    job = vertex.jobs[opened().submit(LAUNCH)]
    job.become(*verdict)
    job.body |= {"startTime": job.body["createTime"]} if has_started else {}

    status = opened().status(LAUNCH.name)

    assert (status.state, status.cause) == (state, cause)
    assert "".join(verdict[2:]) in status.reason


def test_a_queued_job_is_cancelled_at_once_and_a_running_one_may_save_first(opened, vertex):
    cluster = opened()
    queued = vertex.jobs[cluster.submit(LAUNCH)]
    cluster.cancel(LAUNCH.name, 36000)
    running = vertex.jobs[cluster.submit(replace(LAUNCH, name="wl-a-2-b"))]
    running.look()

    cluster.cancel("wl-a-2-b", 36000)

    assert (queued.state, running.state) == ("CANCELLED", "SUCCEEDED")
    assert sum(path.endswith(":cancel") for _, path, _, _ in vertex.requests) == 1


def test_an_outage_is_waited_for_but_a_lack_of_quota_is_not(opened, vertex):
    with pytest.raises(StageFailed, match=NO_QUOTA):
        opened(gpu="H100").submit(replace(LAUNCH, layout=Layout(gpus_per_node=8)))
    for vertex.fault in [(503, "The service is unavailable"), (429, "Too many requests a minute")]:
        status = opened().status(LAUNCH.name)
        assert status.state == "unknown" and vertex.fault[1] in status.reason
        with pytest.raises(ClusterUnavailable):
            opened().submit(LAUNCH)


def test_a_twin_from_a_request_that_timed_out_is_cancelled_too(opened, vertex):
    cluster, answer = opened(), vertex.answer
    endless = replace(LAUNCH, arguments=["-c", "import signal; signal.pause()"])

    def lose_the_answer(method, *request):
        answered = answer(method, *request)
        if method == "POST" and len(vertex.jobs) == 1:
            raise No(504, "Deadline exceeded")
        return answered if method == "POST" else {"customJobs": []}  # The listing lags.

    vertex.answer = lose_the_answer
    with pytest.raises(ClusterUnavailable):
        cluster.submit(endless)
    cluster.submit(endless)
    vertex.answer = answer

    cluster.cancel(LAUNCH.name, 0)

    assert [job.state for job in vertex.jobs.values()] == ["CANCELLED", "CANCELLED"]


def test_doctor_gives_each_fault_its_fix(opened, vertex, disk):
    vertex.secrets["PRESENT"] = "hunter2"
    cluster = opened(gpu="H100", secrets=["PRESENT", "HF_TOKEN"])

    ((subject, words),) = failures(cluster, disk).items()

    assert subject == "secret HF_TOKEN" and "gcloud secrets create HF_TOKEN --project=my-" in words
    with pytest.raises(InputError, match="HF_TOKEN/versions/latest is missing"):
        cluster.refuse_unusable(disk)
    assert not any(path.endswith(":access") for _, path, _, _ in vertex.requests)
    assert "netwrk" in failures(opened(job_spec={"netwrk": "a"}), disk)["client"]
    vertex.fault = 403, "Permission 'aiplatform.customJobs.list' denied"
    assert "denied Enable aiplatform.googleapis.com" in failures(cluster, disk)["access"]


def test_a_local_store_missing_credentials_and_a_missing_extra_are_named(opened, disk, monkeypatch):
    # With this set, Google's library looks for credentials nowhere else.
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", f"{disk.url}/absent.json")

    found = failures(opened(gpu="L4", emulator=None), disk)

    assert "Set store to gs://" in found["store, from jobs"]
    assert "gcloud auth application-default login" in found["client"]
    monkeypatch.setitem(sys.modules, "vertexai", None)
    with pytest.raises(InputError, match=r"pip install '\.\[vertex\]'"):
        opened().refuse_unusable(disk)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"gpu": "H101"}, "Did you mean H100"),
        ({"region": "us-central1-a"}, "a region, such as"),
        ({"machine_type": "a3-highgpu-8g"}, "needs gpu beside it"),
        ({"secret_names": {"A": "b"}}, "is not in secrets"),
        ({"job_spec": {"workerPoolSpecs": []}}, "is weightline's to set"),
    ],
)
def test_faulty_settings_are_refused(opened, changes, words):
    with pytest.raises(ValidationError, match=words):
        opened(**changes)
