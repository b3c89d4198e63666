"""Docker's own client and Compose, against podman's service."""

import pytest
import yaml

from support.docker import interpolated

SETTINGS = {"kind": "docker", "image": "weightline:1", "gpu_ids": []}
MARKS = [pytest.mark.servers]
REFUSED = {"image": "absent:1", "service": {"pull_policy": "never"}}, "absent"


def live(request):
    return request.getfixturevalue("podman")


def worker(text):
    service = _service(text)
    return service["entrypoint"][1:], service["environment"]


def scripts(text):
    command = _service(text)["entrypoint"]
    return [command[2]] if command[0] == "bash" else []


def _service(text):
    return interpolated(yaml.safe_load(text))["services"]["node-0"]
