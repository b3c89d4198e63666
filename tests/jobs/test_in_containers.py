"""The worker image under a real container engine, and under Apptainer in a real SLURM."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.faults import Faults
from support.images import built_images
from support.kube import HOOKS
from support.lab import until
from support.recovery import TRAIN, release_once_asked_to_stop, stored_steps
from support.rigs import Rig, rig
from support.slurm import Slurm
from weightline.job.task import Layout
from weightline.runtime.clusters import cluster_settings, cluster_type
from weightline.runtime.clusters.base import Launch
from weightline.store.store import Store

pytestmark = [pytest.mark.servers, pytest.mark.cold]

GANG = {"nodes": 2, "gpus_per_node": 0, "retries": 0}
NOBODY = 65534


def test_doctor_passes_and_two_containers_train_together(lab, podman):
    lab.settings(default_cluster="box", clusters={"box": podman})
    lab.recipe(train={"max_steps": 4}, compute=GANG)

    checked = lab.cli("doctor", "--cluster", "box").stdout
    weights = lab.stages(*TRAIN)["weights"]

    assert f"{podman['image']}: " in checked
    made = lab.project.store.manifest("weights", weights["key"]).made
    assert (weights["status"], made.cluster, len(made.machines)) == ("built", "box", 2)
    assert subprocess.check_output(["docker", "ps", "--all", "--quiet"]) == b""


def test_a_paused_container_is_waited_for_and_can_be_cancelled(podman, tmp_path):
    cluster = cluster_type("docker")("box", cluster_settings(podman), tmp_path)
    cluster.submit(Launch("wl-a-1-b", ["-c", "import time; time.sleep(600)"], Layout(), 5))
    subprocess.run(["docker", "compose", "--project-name", "wl-a-1-b", "pause"], check=True)
    assert cluster.status("wl-a-1-b").state == "suspended"

    cluster.cancel("wl-a-1-b", 5)

    assert cluster.status("wl-a-1-b").state == "ended"


@pytest.fixture
def public():
    """A folder that another account may use. pytest's own are private."""
    with tempfile.TemporaryDirectory(prefix="public-") as folder:
        Path(folder).chmod(0o777)
        yield Path(folder)


@pytest.fixture
def image_folder(public):
    """The worker image's files. Making a SIF of them would take minutes."""

    def buildah(*arguments):
        env = os.environ | built_images()
        return subprocess.check_output(["buildah", *arguments], env=env, text=True).strip()

    (folder := public / "an image").mkdir()
    with contextlib.ExitStack() as stack:
        container = buildah("from", "--pull-never", built_images()["RIG_WORKER_IMAGE"])
        stack.callback(buildah, "rm", container)
        subprocess.run(["mount", "--bind", buildah("mount", container), folder], check=True)
        stack.callback(subprocess.run, ["umount", folder], check=True)
        yield folder


def test_a_gang_in_apptainer_saves_when_slurm_ends_it(lab, public, image_folder, s3_rig, s3_url):
    """Its job is an ordinary account's, as on any cluster."""
    (apptainer := Rig("apptainer", state=""))("install")
    faults = Faults(public / "faults")
    (public / "logs").mkdir()
    for folder in (faults.folder, public / "logs"):
        folder.chmod(0o777)
    built, bucket = lab.project.store.storage, Store(s3_url).storage
    for entry in (*built.walk("artifacts"), *built.walk("shared")):
        bucket.write(entry.path, built.read(entry.path))
    container = {"image": str(image_folder), "runtime": "apptainer"}
    cluster = {
        "kind": "slurm",
        "container": container | {"mounts": [f"{HOOKS}/mischief:/mnt:ro", str(faults.folder)]},
        "python": "/opt/venv/bin/python",
        "setup": [f"export PATH={apptainer('path').strip()}:$PATH HOME={public}"],
        "env": faults.env | {"PYTHONPATH": "/mnt", "WEIGHTLINE_CACHE": str(public / "cache")},
        "sbatch": {"uid": NOBODY},
        "workdir": str(public),
        "logs": "logs",
    }
    lab.settings(store=s3_url, default_cluster="hpc", clusters={"hpc": cluster})
    lab.recipe(train={"max_steps": 9}, compute=GANG)
    hold = faults.add("hold", 3)

    # Of its own, since a sandbox sees only the mounts that were there at its start.
    with rig("slurm", RIG_SLURM_ACCOUNTING="0", RIG_SLURM_KILL_WAIT="600") as server:
        slurm = Slurm(server)
        server("share", s3_rig.port)
        run = lab.start(*TRAIN)
        until(lambda: (faults.folder / f"reached-{hold}").exists() or run.poll() is not None)
        assert run.poll() is None, run.communicate()
        rank = f"/proc/{faults.pid_at(hold)}"
        assert server("exec", "stat", "--format=%u", rank).strip() == str(NOBODY)
        server("exec", "grep", "-qz", "^APPTAINER_CONTAINER=", f"{rank}/environ")
        slurm("scontrol", "update", "partition=gpu", "state=down")  # A second attempt only queues.
        slurm("scancel", *slurm.live_jobs())
        release_once_asked_to_stop(lab, faults, hold)

        assert any("Going on from its checkpoint" in line for line in run.stderr)
        assert stored_steps(lab) == [4]
