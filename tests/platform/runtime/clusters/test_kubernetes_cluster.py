"""The four calls against a real Kubernetes, with pods that only run a shell."""

import json
from pathlib import Path

import pytest

from support.kube import AS_THE_TESTS_USER
from support.lab import until
from weightline.base.errors import ClusterUnavailable, StageFailed
from weightline.job.observer import Observer
from weightline.job.task import Derived, Layout, Resources, Task
from weightline.recipe.compute import Compute
from weightline.runtime.clusters import cluster_settings
from weightline.runtime.clusters.base import Launch
from weightline.runtime.clusters.kubernetes import api
from weightline.runtime.clusters.kubernetes.cluster import KubernetesCluster
from weightline.runtime.supervisor import Supervisor
from weightline.stages import stage_named
from weightline.store.manifest import Provenance
from weightline.store.storage import Storage
from weightline.store.store import Store

pytestmark = pytest.mark.servers

WAIT = "trap 'exit 1' TERM; echo ready; sleep 600 & wait"


@pytest.fixture
def start(kube, tmp_path):
    def submit(name, script=WAIT, layout=None, launch=None, **settings):
        values = kube.cluster(
            python="sh", kubeconfig=kube.restricted_kubeconfig(tmp_path), **settings
        )
        cluster = KubernetesCluster("rig", cluster_settings(values), tmp_path)
        wanted = Launch(name, ["-c", script], layout or Layout(), 5, **(launch or {}))
        assert cluster.submit(wanted) == cluster.submit(wanted)
        return cluster

    return submit


def status_when(cluster, name, state, reason=""):
    def look():
        status = cluster.status(name)
        return status if status.state == state and reason in status.reason else None

    return until(look, pause=0.2)


def test_every_setting_passes_strict_validation_and_text_stays_text(kube, start):
    text = 'it\'s $(HOME) $$ "quoted"\nand more'
    kube.kubectl("create", "secret", "generic", "weightline", "--from-literal=HF_TOKEN=by-name")
    kube.kubectl("create", "priorityclass", kube.namespace, "--value=1")
    cluster = start(
        "wl-all",
        'echo "$WEIGHTLINE_NODE $WEIGHTLINE_HOST $HF_TOKEN $FROM_SETUP $TEXT"; '
        "grep /dev/shm /proc/mounts; "
        f'until getent hosts "$WEIGHTLINE_ADDRESS"; do sleep 1; done; {WAIT}',
        Layout(nodes=2, gpus_per_node=2, memory_bytes=2**27, disk_bytes=2**20),
        {"env": {"TEXT": text}, "labels": {"recipe": "é b"}, "avoid_hosts": ["node"]},
        secrets=["HF_TOKEN"],
        setup=["export FROM_SETUP=$(echo set-up)"],
        service_account="default",
        pull_secrets=["registry"],
        image_pull_policy="IfNotPresent",
        priority=kube.namespace,
        node_selector={"kubernetes.io/hostname": "node"},
        tolerations=[{"key": "nvidia.com/gpu", "operator": "Exists"}],
        resources={"requests": {"cpu": "10m"}},
        pod_spec={"containers": [{"workingDir": "/scratch"}]},
    )

    status_when(cluster, "wl-all", "running")
    until(lambda: list(cluster.logs("wl-all")).count("ready") == 2, pause=0.5)

    output = "\n".join(cluster.logs("wl-all"))
    assert all(f"{node} node by-name set-up {text}" in output for node in (0, 1))
    assert "size=131072k" in output
    cluster.cancel("wl-all", 5)
    assert kube.get("jobs,pods,services") == []
    cluster.cancel("wl-all", 5)
    assert cluster.status("wl-all").state == "ended"


def test_evicted_deleted_and_oom_killed_pods_are_told_apart(kube, start):
    names = ("wl-evicted", "wl-deleted", "wl-vanished", "wl-gone")
    cluster, *_ = [start(name, layout=Layout(nodes=2)) for name in names]
    hog = "exec python -c \"b'x' * 2**30\""
    start("wl-hog", hog, Layout(memory_bytes=2**26))
    for name in names:
        status_when(cluster, name, "running")

    kube.evict(kube.pod("wl-evicted", 1))
    kube.kubectl("delete", "pod", kube.pod("wl-deleted", 1), "--wait=false")
    kube.kubectl("delete", "pod", kube.pod("wl-vanished", 1), "--force")
    kube.kubectl("delete", "job", "wl-gone", "--wait=false")

    ended = {name: status_when(cluster, name, "ended") for name in (*names, "wl-hog")}
    assert [each.cause for each in ended.values()] == ["preempted"] * 4 + ["out_of_memory"]
    assert "was evicted" in ended["wl-evicted"].reason
    assert all("was deleted" in ended[name].reason for name in names[1:])
    assert ("OOM-killed" in ended["wl-hog"].reason, ended["wl-hog"].host) == (True, "node")


def test_a_pod_that_cannot_start_shows_the_clusters_reason(kube, start):
    cluster = start("wl-greedy", layout=Layout(gpus_per_node=64))
    start("wl-image", image="localhost/absent:1")
    start("wl-secret", secrets=["HF_TOKEN"])
    start("wl-account", service_account="absent")
    start("wl-volume", mounts=[{"path": "/v", "config_map": "absent"}])

    status_when(cluster, "wl-secret", "queued", 'secret "weightline" not found')
    status_when(cluster, "wl-greedy", "queued", "Insufficient nvidia.com/gpu")
    status_when(cluster, "wl-image", "refused", "localhost/absent:1")
    status_when(cluster, "wl-secret", "refused", 'secret "weightline" not found')
    status_when(cluster, "wl-account", "refused", 'serviceaccount "absent" not found')
    status_when(cluster, "wl-volume", "queued", 'configmap "absent" not found')

    kube.kubectl("create", "quota", "none", "--hard=pods=0")
    until(lambda: kube.get("quota")[0].get("status", {}).get("used"), pause=0.5)
    start("wl-quota")
    status_when(cluster, "wl-quota", "queued", "exceeded quota")
    with pytest.raises(StageFailed, match=r'unknown field "spec.template.spec.nodeSelecter"'):
        start("wl-misspelt", pod_spec={"nodeSelecter": {"a": "b"}})


def test_a_suspended_job_is_queued(kube, start):
    """The test plays Kueue's part, which is to turn `suspend` off and on."""

    def suspend(value):
        kube.kubectl("patch", "job", "wl-q", "--patch", json.dumps({"spec": {"suspend": value}}))

    cluster = start("wl-q", queue="research", priority="high")
    assert kube.get("jobs")[0]["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] == "high"
    for _ in range(2):
        status_when(cluster, "wl-q", "queued", "queue research has not admitted it")
        until(lambda: kube.get("pods") == [], pause=0.5)
        suspend(False)
        status_when(cluster, "wl-q", "running")
        suspend(True)


def test_examining_names_what_is_missing(kube, tmp_path):
    def findings(**settings):
        cluster = KubernetesCluster("rig", cluster_settings(kube.cluster(**settings)), tmp_path)
        return {each.subject: each for each in cluster.examine(Storage("s3://bucket/prefix"))}

    as_admin = findings(secrets=["HF_TOKEN"])
    restricted = findings(kubeconfig=kube.restricted_kubeconfig(tmp_path))
    elsewhere = findings(kubeconfig=kube.restricted_kubeconfig(tmp_path), namespace="default")
    with_secret = findings(kubeconfig=kube.restricted_kubeconfig(tmp_path), env={"MY_TOKEN": "a"})

    assert [name for name, each in as_admin.items() if each.status != "ok"] == ["Secret weightline"]
    assert "kubectl -n" in as_admin["Secret weightline"].fix and "8" in as_admin["GPUs"].detail
    assert [name for name, each in restricted.items() if each.status != "ok"] == ["GPUs"]
    assert "may not create jobs" in elsewhere["permissions"].detail
    assert (
        "may not create secrets, which jobs need for MY_TOKEN" in with_secret["permissions"].detail
    )
    assert kube.get("jobs") == []


def test_derived_requests_are_no_limits_and_one_that_finds_no_room_is_known(kube, start, tmp_path):
    admin = KubernetesCluster("rig", cluster_settings(kube.cluster()), tmp_path)
    room = admin.room(Layout(gpus_per_node=8))
    [node] = room.nodes

    def asking_for(memory):
        ranks = Resources(cpus=0.05, memory_bytes=memory, disk_bytes=2**30)
        return {"derived": Derived(ranks=ranks)}

    hog = f"python -c \"b'x' * 2**27\" && echo survived; {WAIT}"
    cluster = start("wl-modest", hog, launch=asking_for(2**24))
    start("wl-large", launch=asking_for(node.memory_bytes + 2**30))

    assert room.is_final and node.cpus and node.disk_bytes
    assert cluster.room(Layout()) is None  # Its account may not list nodes.
    assert status_when(cluster, "wl-large", "queued", "Insufficient memory").shortage == "room"
    status_when(cluster, "wl-modest", "running")
    until(lambda: "survived" in cluster.logs("wl-modest"), pause=0.5)


def test_a_token_plugin_that_failed_is_asked_again(kube, tmp_path, monkeypatch):
    path = Path(kube.restricted_kubeconfig(tmp_path))
    config, answer = json.loads(path.read_text()), tmp_path / "answer"
    version, user = "client.authentication.k8s.io/v1", config["users"][0]["user"]
    credential = {"apiVersion": version, "kind": "ExecCredential", "status": dict(user)}
    config["users"][0]["user"] = {
        "exec": {"apiVersion": version, "command": "cat", "args": [str(answer)]}
    }
    path.write_text(json.dumps(config))
    monkeypatch.setattr(api, "_SECONDS_BETWEEN_LOGINS", 0)
    client = api.Api("rig", cluster_settings(kube.cluster(kubeconfig=str(path))), tmp_path)

    with pytest.raises(ClusterUnavailable, match="the kubeconfig gave none"):
        client.find("pods")
    path.write_text("")  # As while a login rewrites it.
    with pytest.raises(ClusterUnavailable, match="no usable credentials"):
        client.find("pods")
    path.write_text(json.dumps(config))
    answer.write_text(json.dumps(credential))

    assert client.find("pods") == []
    with pytest.raises(api.Refused, match="cannot list"):
        client.find("secrets")


def test_a_gang_with_quota_for_one_of_its_pods_is_given_up(kube, tmp_path):
    kube.kubectl("create", "quota", "one", "--hard=pods=1")
    until(lambda: kube.get("quota")[0].get("status", {}).get("used"), pause=0.5)
    mounts = [{"path": str(tmp_path), "host_path": str(tmp_path)}]
    values = kube.cluster(mounts=mounts, pod_spec=AS_THE_TESTS_USER)
    cluster = KubernetesCluster("c", cluster_settings(values), tmp_path / "home")
    made, store = Provenance(recipe="r", cluster="c"), Store(str(tmp_path / "store"))
    task = Task(stage="tokenizer", version=1, key="k", params={}, layout=Layout(nodes=2), made=made)
    limits = Compute(retries=1, startup_timeout="2s")

    with pytest.raises(StageFailed, match=r"2 times in a row, only some .* exceeded quota"):
        Supervisor(
            store, task, limits, lambda _: cluster, stage_named("tokenizer"), Observer()
        ).run()

    assert kube.get("jobs,pods") == []
