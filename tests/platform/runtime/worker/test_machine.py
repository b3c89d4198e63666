import os
from unittest import mock

import pytest

from weightline.engine import rank_main
from weightline.job.build_context import RankInfo
from weightline.job.task import Layout, Task
from weightline.runtime.worker.machine import listed_gpus, only_gpus
from weightline.store.manifest import Machine, Provenance

CUDA = "CUDA_VISIBLE_DEVICES"


@pytest.mark.parametrize(
    ("given", "count", "left"),
    [
        ({}, 2, {CUDA: "0,1"}),
        ({}, 0, {CUDA: ""}),
        ({CUDA: "5, 3,1"}, 2, {CUDA: "5,3"}),
        ({CUDA: "GPU-a1,GPU-b2"}, 1, {CUDA: "GPU-a1"}),
        ({CUDA: "MIG-GPU-a1/7/0,MIG-c3"}, 4, {CUDA: "MIG-GPU-a1/7/0,MIG-c3"}),
        ({CUDA: "2,-1,0"}, 2, {CUDA: "2"}),
        ({CUDA: ""}, 1, {CUDA: ""}),
        ({"HIP_VISIBLE_DEVICES": "4,5"}, 1, {"HIP_VISIBLE_DEVICES": "4"}),
    ],
)
def test_gpus_are_only_ever_taken_away(given, count, left):
    assert only_gpus(count, given) == left


@pytest.mark.parametrize(
    ("stage", "params", "seen"),
    [("weights", {}, "4"), ("weights", {"command": []}, "4,5"), ("evaluation", {}, "4,5")],
)
def test_a_trainer_sees_one_gpu_for_each_process_and_others_those_asked_for(
    monkeypatch, stage, params, seen
):
    def inspect_machine(_):
        return Machine(host="h", gpus=["H100" for _ in listed_gpus(os.environ[CUDA])])

    monkeypatch.setenv(CUDA, "4,5,6,7")
    monkeypatch.setattr(rank_main, "inspect_machine", inspect_machine)
    layout, made = Layout(gpus_per_node=2), Provenance(recipe="r")
    node = mock.Mock(
        task=Task(stage=stage, version=1, key="k", params=params, layout=layout, made=made)
    )

    rank_main._check_machine(node, RankInfo(uses_gpus=True))

    assert os.environ[CUDA] == seen
    assert node.attempt.record_machine.call_args.args[1].gpus == ["H100"] * 2  # For the cost.
