"""Fixtures for a real container engine, and for the stand-ins of Docker and Vertex AI."""

import os

import pytest

from support.docker import Engine
from support.rigs import running
from support.vertex import Vertex


@pytest.fixture(scope="session")
def podman_rig():
    with running("podman") as server:
        yield server


@pytest.fixture
def podman(podman_rig):
    """Settings for a `docker` cluster that runs the worker image."""
    with podman_rig.applied():
        yield {"kind": "docker", "image": os.environ["RIG_WORKER_IMAGE"], "gpu_ids": []}


@pytest.fixture
def docker(tmp_path):
    engine = Engine(tmp_path / "engine")
    yield engine
    engine.remove()


@pytest.fixture
def vertex(tmp_path):
    stand_in = Vertex(tmp_path / "vertex")
    yield stand_in
    stand_in.close()
