"""What Kubernetes and SLURM say of their nodes, and what a job then requests."""

import pytest

from weightline.job.task import Layout, Resources
from weightline.runtime.clusters import cluster_settings
from weightline.runtime.clusters.kubernetes.nodes import is_about_size, quantity, room_among
from weightline.runtime.clusters.slurm.nodes import Site, parse_time, requests

GIB = 2**30
SITE = """\
NODES|gpu|4|64|512000|0|gpu:h100:8(S:0-1)
NODES|gpu|2|128|2048000|0|(null)
NODES|bare|2|8|1|0|(null)
NODES|whole|2|8|64000|900000|(null)
PartitionName=gpu Default=YES DefaultTime=01:00:00 MaxTime=2-00:00:00 DefMemPerCPU=2048
PartitionName=bare Default=NO DefaultTime=NONE MaxTime=UNLIMITED DefMemPerNode=UNLIMITED
PartitionName=whole Default=NO DefaultTime=NONE MaxTime=00:30:00 DefMemPerNode=UNLIMITED
DefMemPerNode           = UNLIMITED
"""


def on_slurm(memory=40 * GIB, **settings):
    settings, layout = cluster_settings({"kind": "slurm", **settings}), Layout(processes_per_node=8)
    wanted = Resources(cpus=32, memory_bytes=memory, disk_bytes=GIB)
    granted = requests(layout, wanted, Site(SITE).room(layout, settings), settings)
    return set(granted.model_dump(exclude_none=True))


@pytest.mark.parametrize(
    ("changes", "requested"),
    [
        ({}, {"cpus", "memory_bytes"}),
        ({"memory": 32 * GIB}, {"cpus"}),  # It gets as much unasked.
        ({"partition": "bare"}, {"cpus"}),
        ({"partition": "whole"}, {"cpus", "disk_bytes"}),
        ({"partition": "whole", "sbatch": {"tmp": False}}, {"cpus"}),
        ({"partition": "whole", "setup": ["export WEIGHTLINE_SCRATCH=/nvme"]}, {"cpus"}),
        ({"sbatch": {"exclusive": True, "mem": 0}}, set()),
        ({"sbatch": {"mem-per-gpu": "80G", "cpus-per-gpu": 8}}, set()),
    ],
)
def test_slurm_is_asked_only_for_what_it_knows_and_would_not_give_anyway(changes, requested):
    assert on_slurm(**changes) == requested


def test_only_slurms_nodes_with_enough_gpus_count():
    room = Site(SITE).room(Layout(gpus_per_node=8), cluster_settings({"kind": "slurm"}))

    assert [node.memory_bytes for node in room.nodes] == [512000 * 2**20] * 4
    assert room.time_limit == 3600


def test_times_and_quantities_are_read_as_their_schedulers_read_them():
    times = {"90": 5400, "1:30": 90, "1:00:00": 3600, "1-2": 93600, "1-0:30": 88200, "0": None}
    sizes = {"95500m": 95.5, "2Ki": 2048, "1e3": 1000, "2G": 2e9, "7": 7, None: 0}

    assert {text: parse_time(text) for text in times} == times
    assert {text: quantity(text) for text in sizes} == sizes


def test_a_pool_that_is_scaled_to_zero_says_nothing_of_its_nodes():
    settings = cluster_settings({"kind": "kubernetes", "image": "i", "node_selector": {"a": "b"}})
    node = {"metadata": {"labels": {"a": "b"}}, "status": {"allocatable": {"memory": "4Gi"}}}

    assert room_among([node], Layout(), settings).nodes[0].memory_bytes == 4 * GIB
    assert room_among([node], Layout(gpus_per_node=1), settings) is None
    assert room_among([node | {"metadata": {}}], Layout(), settings) is None


@pytest.mark.parametrize(
    ("reason", "is_size"),
    [
        ("0/5 nodes are available: 2 Insufficient memory, 3 Insufficient nvidia.com/gpu.", True),
        ("0/2 nodes are available: 2 Insufficient memory, 2 Insufficient nvidia.com/gpu.", False),
        ("0/1 nodes are available: 1 Insufficient cpu. preemption: 0/1 nodes are available", True),
        ("0/1 nodes are available: 1 node(s) had untolerated taint {a: b}.", False),
        ("is forbidden: exceeded quota: q, requested: requests.memory=4Gi, used: 0", True),
        ("is forbidden: exceeded quota: q, requested: requests.nvidia.com/gpu=8", False),
        ('is invalid: requests: Invalid value: "4Gi": must be less than memory limit', True),
    ],
)
def test_a_pod_that_waits_for_gpus_is_not_too_large(reason, is_size):
    assert is_about_size(reason) == is_size
