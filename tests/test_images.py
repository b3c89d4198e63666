"""The two images, as k8s/Dockerfile builds them from this checkout."""

import hashlib
import json
import subprocess
import tomllib
from pathlib import Path

import pytest

from support.images import built_images, images_rig
from support.kube import CHECKOUT

pytestmark = pytest.mark.servers

IMAGES = ["RIG_WORKER_IMAGE", "RIG_ORCHESTRATOR_IMAGE"]


def shell(image, script):
    return images_rig("run", built_images()[image], "sh", "-ec", script)


def blob(digest):
    return Path(built_images()["RIG_IMAGE_LAYOUT"], "blobs", *digest.split(":"))


def manifest(image):
    index = json.loads(Path(built_images()["RIG_IMAGE_LAYOUT"], "index.json").read_text())
    name = built_images()[image]
    [entry] = [each for each in index["manifests"] if name in each["annotations"].values()]
    return json.loads(blob(entry["digest"]).read_text())


def test_the_demo_runs_in_the_worker_as_its_unprivileged_user():
    script = """id -u; weightline init demo >&2
        sed -i 's/max_steps: 400/max_steps: 10/' demo/recipes/demo.yaml
        weightline run demo --project demo --json"""

    user, report = shell("RIG_WORKER_IMAGE", script).split("\n", 1)

    stages = {each["stage"]: each["status"] for each in json.loads(report)["stages"]}
    assert user == "65534"
    assert {"weights", "hf_export"} < stages.keys() and set(stages.values()) == {"built"}


@pytest.mark.parametrize("image", IMAGES)
def test_an_image_holds_this_checkouts_source_and_current_bytecode(image):
    package = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    wanted = {
        f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.relative_to(folder.parent)}"
        for name in package["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
        for folder in [CHECKOUT / name]
        for file in folder.rglob("*.py")
    }
    listing = "cd /opt/venv/lib/*/site-packages; find weightline* -name '*.py' -exec sha256sum {} +"
    imports = shell(image, "python -v -c 'import weightline_jobs.cli' 2>&1")

    assert set(shell(image, listing).splitlines()) == wanted
    assert "could not create" not in imports and "weightline_jobs/cli/__pycache__" in imports


@pytest.mark.parametrize("image", IMAGES)
def test_no_layer_holds_the_builders_settings_or_the_repository(image):
    found = manifest(image)
    listings = (
        subprocess.run(["tar", "-tf", blob(layer["digest"])], capture_output=True, check=True)
        for layer in found["layers"]
    )
    paths = [Path(name) for each in listings for name in each.stdout.decode().splitlines()]
    mounted = [Path("run", name) for name in ("files", "secrets", "uv")]
    config = blob(found["config"]["digest"]).read_text()

    assert Path("opt/venv/bin/weightline") in paths
    assert [path for path in paths if path.parent in mounted] == []
    assert not {".git", ".env", "pip.conf", "uv.toml"} & {path.name for path in paths}
    assert not {Path("etc/apt/sources.list"), Path("root/.cache/uv")} & set(paths)
    assert "PIP_CERT" not in config and str(CHECKOUT) not in config


def test_the_images_share_their_libraries_and_the_source_is_a_thin_layer():
    worker, orchestrator = (manifest(image)["layers"] for image in IMAGES)

    def size(layers):
        return sum(layer["size"] for layer in layers)

    assert size(layer for layer in worker if layer in orchestrator) > 0.7 * size(worker)
    assert size(worker[-2:]) < 0.01 * size(worker)
