"""The real command line, with stand-ins for Docker's engine and Vertex AI."""

import json

import pytest
import yaml

from support.benches.vertex import SETTINGS as VERTEX

HIDE_GOOGLE = "import sys; sys.modules.update(google=None, vertexai=None)\n"


def tokenizer_on(lab, cluster):
    done = lab.cli("run", "tiny", "--until", "tokenizer", "--cluster", cluster, "--json")
    built = json.loads(done.stdout)["stages"][-1]
    return lab.project.store.manifest("tokenizer", built["key"]), done.stderr


def test_dry_runs_need_no_docker_credentials_or_extra_and_print_no_secret(empty_lab):
    common = {"secrets": ["HF_TOKEN"], "env": {"HEADER": "Bearer ${HF_TOKEN}"}}
    box = {"kind": "docker", "image": "wl:1", "docker": "absent", **common}
    clusters = {"box": box, "cloud": VERTEX | common | {"gpu": "H100", "spot": True}}
    empty_lab.settings(clusters=clusters, also_track={"vertex": {"experiment": "stories"}})
    on_docker = {"dataset": {"cluster": "box"}, "weights": {"cluster": "box"}}
    compute = {"cluster": "cloud", "gpus_per_node": 8, "stages": on_docker}
    empty_lab.recipe(compute=compute)
    hiding = empty_lab.write("hiding/sitecustomize.py", HIDE_GOOGLE).parent
    empty_lab.env = {"HF_TOKEN": "hunter2-named", "PYTHONPATH": str(hiding)}

    done = empty_lab.cli("run", "tiny", "--dry-run")

    assert "hunter2" not in done.stdout + done.stderr
    tokenizer, dataset, _, weights, *_, evaluation = yaml.safe_load_all(done.stdout)
    pools = [job["jobSpec"]["workerPoolSpecs"][0] for job in (tokenizer, evaluation)]
    assert [pool["machineSpec"]["machineType"] for pool in pools] == [
        "n2-standard-4",
        "a3-highgpu-8g",
    ]
    assert dataset["services"]["node-0"]["deploy"]["resources"]["reservations"].keys() == {"memory"}
    (device,) = weights["services"]["node-0"]["deploy"]["resources"]["reservations"]["devices"]
    assert len(device["device_ids"]) == 8


@pytest.mark.slow
@pytest.mark.cold
def test_a_stage_is_built_in_docker_after_a_warning_of_a_missing_token(empty_lab, docker):
    empty_lab.settings(clusters={"box": docker.cluster(secrets=["WANDB_API_KEY"])})
    empty_lab.env = {"WANDB_API_KEY": ""}

    manifest, progress = tokenizer_on(empty_lab, "box")

    assert manifest.made.cluster == "box" and manifest.metrics["vocab_size"] == 300
    assert progress.index("names WANDB_API_KEY, which is not set") < progress.index("To see them")
    assert any("up" in call and "--detach" in call for call in docker.calls())
    assert docker.containers() == []


@pytest.mark.servers
@pytest.mark.cold
def test_a_stage_is_built_on_vertex_with_its_store_under_a_prefix_in_gcs(
    empty_lab, vertex, gcs_url
):
    vertex.secrets["HF_TOKEN"] = "hunter2-named"
    cloud = vertex.cluster(secrets=["HF_TOKEN"], spot=True)
    empty_lab.settings(store=gcs_url, clusters={"cloud": cloud})

    manifest, progress = tokenizer_on(empty_lab, "cloud")

    assert manifest.made.cluster == "cloud" and manifest.metrics["vocab_size"] == 300
    assert empty_lab.project.store.uri(manifest).startswith(f"{gcs_url}/")
    ((id_, job),) = vertex.jobs.items()
    assert job.state == "SUCCEEDED" and f"/training/{id_}?project=my-project" in progress
    assert "hunter2" not in progress + str(job.body)
