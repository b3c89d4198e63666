import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from weightline.base.errors import InputError
from weightline.job.task import Layout, Task
from weightline.recipe.compute import Compute
from weightline.runtime.clusters import cluster_settings
from weightline.runtime.clusters.base import Launch
from weightline.runtime.clusters.kubernetes import manifests
from weightline.runtime.clusters.kubernetes.cluster import KubernetesCluster
from weightline.runtime.supervisor import launch_of, numbered
from weightline.store.manifest import Provenance
from weightline.store.storage import Storage
from weightline.store.store import Store


def settings(**values):
    return cluster_settings({"kind": "kubernetes", "image": "example/weightline:1", **values})


def pod_of(launch, **values):
    return manifests.job(launch, settings(**values))["spec"]["template"]["spec"]


def launch(layout=None, **values):
    return Launch("wl-a", ["-m", "worker"], layout or Layout(), 120, **values)


@given(
    st.text(max_size=80), st.sampled_from(["weights", "init_checkpoint"]), st.integers(1, 99_999)
)
def test_any_recipe_name_gives_valid_names_and_labels(recipe, stage, attempt):
    task = Task(stage=stage, version=1, key="0" * 32, params={}, made=Provenance(recipe=recipe))
    cluster = KubernetesCluster("c", settings(), Path("/project/.weightline"))

    job = manifests.job(
        launch_of(numbered(task, attempt), Store("/s"), cluster, Compute()), cluster.settings
    )

    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", f"{job['metadata']['name']}-9999")
    label = r"([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?"
    assert all(re.fullmatch(label, value) for value in job["metadata"]["labels"].values())
    assert job["metadata"]["annotations"].get("weightline/recipe", "") == recipe


def test_only_gpu_pods_get_gpus_and_devices():
    resources = {"requests": {"cpu": "500m"}, "limits": {"vpc.amazonaws.com/efa": 4}}
    gang = Layout(nodes=2, gpus_per_node=8, cpus=32, memory_bytes=2**30)

    gpu, cpu = (
        pod_of(launch(layout), resources=resources)["containers"][0] for layout in (gang, None)
    )

    assert [{"name": "WEIGHTLINE_EFA", "value": "1"} in each["env"] for each in (gpu, cpu)] == [
        True,
        False,
    ]
    assert gpu["resources"] == {
        "requests": {"cpu": "32", "memory": "1073741824"},
        "limits": {"vpc.amazonaws.com/efa": "4", "memory": "1073741824", "nvidia.com/gpu": "8"},
    }
    assert cpu["resources"] == {"requests": {"cpu": "500m"}}


def test_pod_spec_is_merged_last_and_by_name():
    extra = {
        "terminationGracePeriodSeconds": 7,
        "volumes": [
            {"name": "shm", "emptyDir": {"sizeLimit": "1Gi"}},
            {"name": "v", "emptyDir": {}},
        ],
        "containers": [
            {
                "volumeMounts": [{"name": "v", "mountPath": "/v"}],
                "env": [{"name": "T", "value": "x"}],
            },
            {"name": "sidecar", "image": "example/sidecar"},
        ],
    }

    pod = pod_of(launch(avoid_hosts=["bad"]), pod_spec=extra, secrets=["T"])

    worker, sidecar = pod["containers"]
    assert (pod["terminationGracePeriodSeconds"], sidecar["name"]) == (7, "sidecar")
    assert pod["volumes"][0]["emptyDir"] == {"medium": "Memory", "sizeLimit": "1Gi"}
    assert [mount["mountPath"] for mount in worker["volumeMounts"]] == [
        "/dev/shm",
        "/scratch",
        "/v",
    ]
    assert {"name": "T", "value": "x"} in worker["env"]
    assert "bad" in str(pod["affinity"])


def test_secrets_go_by_reference_and_are_never_printed(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "marked-one")
    given = launch(
        env={"MY_API_KEY": "marked-two", "PROXY": "http://me:marked-three@proxy", "PLAIN": "shown"},
        storage_options={"secret": "marked-four"},
    )

    text = KubernetesCluster("c", settings(secrets=["HF_TOKEN"]), tmp_path).describe(given)

    assert "marked" not in text and "shown" in text
    job, secret = yaml.safe_load_all(text)
    env = {each["name"]: each for each in job["spec"]["template"]["spec"]["containers"][0]["env"]}
    assert env["HF_TOKEN"]["valueFrom"] == {
        "secretKeyRef": {"name": "weightline", "key": "HF_TOKEN"}
    }
    assert secret["stringData"].keys() == {"MY_API_KEY", "PROXY", "WEIGHTLINE_STORAGE_OPTIONS"}


@pytest.mark.parametrize(
    ("storage", "message"),
    [
        (Storage("/home/me/store"), "is a folder on this machine"),
        (Storage("/scratch/store"), "is a folder on this machine"),
        (Storage("s3://b/p", {"endpoint_url": "http://localhost:9000"}), "in a pod is that pod"),
    ],
)
def test_a_store_that_pods_cannot_reach_is_refused_without_asking_the_cluster(
    tmp_path, storage, message
):
    with pytest.raises(InputError, match=message):
        KubernetesCluster("c", settings(kubeconfig="absent"), tmp_path).refuse_unusable(storage)


def test_a_store_on_a_shared_volume_is_accepted(tmp_path):
    cluster = KubernetesCluster(
        "c", settings(kubeconfig="absent", mounts=[{"path": "/data", "claim": "nfs"}]), tmp_path
    )
    with pytest.raises(InputError, match="no usable credentials"):
        cluster.refuse_unusable(Storage("/data/store"))
