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

    monkeypatch.setattr(os, "environ", {CUDA: "4,5,6,7"})
    monkeypatch.setattr(rank_main, "inspect_machine", inspect_machine)
    layout, made = Layout(gpus_per_node=2), Provenance(recipe="r")
    node = mock.Mock(
        task=Task(stage=stage, version=1, key="k", params=params, layout=layout, made=made)
    )

    rank_main._check_machine(node, RankInfo(uses_gpus=True))

    assert os.environ[CUDA] == seen
    assert node.attempt.record_machine.call_args.args[1].gpus == ["H100"] * 2  # For the cost.


@pytest.mark.parametrize(
    ("given", "params", "arguments", "added"),
    [
        ({}, {}, {}, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
        ({}, {}, {"vllm_mode": "colocate"}, {}),
        ({}, {"command": []}, {}, {}),
        ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, {}, {}, {}),
        ({"PYTORCH_CUDA_ALLOC_CONF": ""}, {}, {}, {}),
    ],
)
def test_segments_expand_from_cudas_start_unless_vllm_or_the_user_is_in_the_way(
    monkeypatch, given, params, arguments, added
):
    """Torch's allocator reads its variables once, when the GPUs are first looked at."""
    when_cuda_starts = {}

    def inspect_machine(_):
        when_cuda_starts.update(os.environ)
        return Machine(host="h", gpus=["H100"])

    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(rank_main, "inspect_machine", inspect_machine)
    task = Task(
        stage="weights",
        version=1,
        key="k",
        params=params,
        options={"arguments": arguments},
        layout=Layout(gpus_per_node=1),
        made=Provenance(recipe="r"),
    )

    rank_main._check_machine(mock.Mock(task=task), RankInfo(uses_gpus=True))

    assert when_cuda_starts == given | added | {CUDA: "0"}
