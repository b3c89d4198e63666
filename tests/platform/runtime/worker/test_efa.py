"""The check of EFA, with the real loader and small libraries in the place of AWS's."""

import os
import subprocess
import sys
from unittest import mock

import pytest

from weightline.base.errors import StageFailed
from weightline.engine import rank_main
from weightline.job.build_context import RankInfo
from weightline.job.task import Layout, Task
from weightline.store.manifest import Machine, Provenance

LIBFABRIC = """
#include <stdlib.h>
extern "C" int fi_version() { return 1; }
extern "C" int fi_getinfo() { return getenv("HAS_DEVICE") && getenv("FI_PROVIDER") ? 0 : -61; }
"""
CHECK = """
import os
from weightline.runtime.worker.efa import require_efa
require_efa()
print(os.environ["NCCL_NET_PLUGIN"], os.environ["FI_PROVIDER"])
"""


@pytest.mark.parametrize(
    ("env", "nodes", "is_refused"),
    [
        ({"WEIGHTLINE_EFA": "1"}, 2, True),
        ({"WEIGHTLINE_EFA": "1"}, 1, False),
        ({"WEIGHTLINE_EFA": "1", "NCCL_NET": "Socket"}, 2, False),
        ({}, 2, False),
    ],
)
def test_a_gang_with_efa_and_no_plugin_does_not_start(monkeypatch, env, nodes, is_refused):
    monkeypatch.setattr(os, "environ", env | {"NCCL_NET_PLUGIN": "absent"})
    monkeypatch.setattr(rank_main, "inspect_machine", lambda _: Machine(host="h", gpus=["H100"]))
    layout, made = Layout(nodes=nodes, gpus_per_node=1), Provenance(recipe="r")
    node = mock.Mock(
        task=Task(stage="weights", version=1, key="k", params={}, layout=layout, made=made)
    )

    try:
        refusal = rank_main._check_machine(node, RankInfo(uses_gpus=True)) or ""
    except StageFailed as error:
        refusal = str(error)

    assert ("lacks libfabric or aws-ofi-nccl, so NCCL would use TCP" in refusal) == is_refused


@pytest.mark.slow
def test_the_plugin_must_load_and_find_a_device(tmp_path):
    def build(name, source, *flags):
        command = ["g++", "-shared", "-fPIC", "-o", name, "-xc++", "-", *flags]
        subprocess.run(command, input=source, text=True, cwd=tmp_path, check=True)

    def check(**env):
        env = os.environ | {"WEIGHTLINE_EFA": "1", "LD_LIBRARY_PATH": str(tmp_path), **env}
        done = subprocess.run(
            [sys.executable, "-c", CHECK], env=env, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    build("libnccl-net.so", "")
    build("libfabric.so", LIBFABRIC)
    build("libnccl-net-ofi.so", "", "-L.", "-Wl,--no-as-needed", "-lfabric")

    assert check(HAS_DEVICE="1") == "libnccl-net-ofi.so efa\n"
    assert "libfabric.so finds no such device" in check()
    (tmp_path / "libfabric.so").unlink()
    assert "another network's plugin; libfabric.so: cannot open" in check(HAS_DEVICE="1")
