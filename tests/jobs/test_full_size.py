import json
import socket

import pytest
import yaml
from huggingface_hub import constants
from typer.testing import CliRunner

from support.real_sizes import FULL_SIZE, offline_examples
from weightline_jobs.cli.commands import app


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    """It needs no hub, bucket or cluster."""
    addresses = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: addresses.append(address))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("WEIGHTLINE_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.chdir(FULL_SIZE)

    def run(recipe, *flags):
        words = ["run", recipe, "--dry-run", "--until", "weights", *flags]
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        assert "warning:" in done.stderr
        assert not addresses and not (tmp_path / "store").exists()
        return done.stdout

    return run


@pytest.mark.parametrize(
    ("recipe", "gpus"), [("distill-sft", [8]), ("math-grpo", [2, 8]), ("lora-offload", [8])]
)
def test_a_full_size_recipe_asks_kubernetes_for_its_gpus(recipe, gpus, dry_run):
    jobs = [each for each in yaml.safe_load_all(dry_run(recipe)) if each["kind"] == "Job"]
    workers = [job["spec"]["template"]["spec"]["containers"][0] for job in jobs]
    limits = [worker.get("resources", {}).get("limits", {}) for worker in workers]
    assert (
        sorted(int(each["nvidia.com/gpu"]) for each in limits if "nvidia.com/gpu" in each) == gpus
    )


@pytest.mark.parametrize(
    ("recipe", "cluster", "request_for_gpus"),
    [
        ("coder-lora", "hpc", "#SBATCH --gres=gpu:8"),
        ("coder-lora", "box", "driver: nvidia"),
        ("depth-20", "cloud", "machineType: a3-highgpu-8g"),
    ],
)
def test_elsewhere_only_the_training_asks_for_gpus(recipe, cluster, request_for_gpus, dry_run):
    assert dry_run(recipe, "--cluster", cluster).count(request_for_gpus) == 1


@pytest.mark.parametrize(
    ("recipe", "gpus", "max_cost"),
    [("sft-7b", 8, 250), ("lora-32b", 8, 500), ("continue-70b", 64, 25_000)],
)
def test_a_real_size_fits_its_gpus_and_its_budget(
    recipe, gpus, max_cost, dry_run, tmp_path, monkeypatch
):
    project, cache = offline_examples(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.chdir(project)

    done = CliRunner().invoke(app, ["plan", recipe, "--json"], catch_exceptions=False)

    plan = json.loads(done.stdout)["estimate"]
    assert (plan["gpus"], plan["strategy"], plan["fits"]) == (gpus, "fsdp", True)
    assert plan["cost"] < max_cost and not plan["warnings"]
