"""Commands and ranks that start as forks of a process that has imported their libraries.

The product starts them as ever. As Python starts up, `startup/warm_start.py` asks `server.py` for
a fork with the same arguments, environment and files, passes signals on to it, and ends as it
does. A test marked `cold` does without, as does a process whose environment or namespaces would
have made the imports turn out differently.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from support.warm.startup import warm_migrations
from support.warm.startup.warm_start import SERVERS_VARIABLE
from weightline.runtime.warm.forks import ROOM, ROOM_VARIABLE

STARTUP = str(Path(__file__).with_name("startup"))

# What a local cluster and its agent add for a rank, as far as imports look at it.
_RANK_ENV = {
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "GOMP_SPINCOUNT": "10000",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
_first_environment = {}


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every process from scratch")


def pytest_configure(config):
    config.addinivalue_line("markers", "cold: its processes start from scratch, and not as forks")
    warm_migrations.read_once()
    is_worker = hasattr(config, "workerinput")  # It inherits the servers.
    if sys.platform == "linux" and not is_worker and not config.getoption("cold"):
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(_servers(at_once=config.getoption("dist") != "no"))
    _first_environment.update(os.environ)


@pytest.fixture(autouse=True)
def _cold_if_marked(request):
    with cold() if request.node.get_closest_marker("cold") else contextlib.nullcontext():
        yield


@pytest.fixture
def first_environment():
    """Libraries that earlier tests imported may have set variables that rule a fork out."""
    with mock.patch.dict(os.environ, _first_environment, clear=True):
        yield


@contextlib.contextmanager
def cold():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(SERVERS_VARIABLE, raising=False)
        yield


@contextlib.contextmanager
def _servers(at_once):
    """They import when they are first asked, or `at_once`, and end when their input is closed."""
    with (
        tempfile.TemporaryDirectory() as folder,  # A socket's path has to be short.
        pytest.MonkeyPatch.context() as patch,
        contextlib.ExitStack() as servers,
    ):
        for name in {"COLUMNS", "LINES"} - os.environ.keys():
            os.unsetenv(name)  # readline sets them behind the back of `os.environ`.
        patch.setenv("PYTHONPATH", STARTUP, prepend=os.pathsep)
        for kind, env in {"command": {}, "rank": _RANK_ENV}.items():
            servers.enter_context(_start_server(folder, kind, os.environ | env))
            if at_once:
                with socket.socket(socket.AF_UNIX) as asking:
                    asking.connect(f"{folder}/{kind}")
        patch.setenv(SERVERS_VARIABLE, folder)
        yield


def _start_server(folder, kind, env):
    program = Path(__file__).with_name("server.py")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/{kind}")
        listener.listen(64)
        return subprocess.Popen(
            [sys.executable, "-uP", program, kind, str(listener.fileno()), ROOM],
            env=env | {ROOM_VARIABLE: ROOM},  # A fork may become the product's warm process.
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
