"""What a cluster's nodes have, and which derived figures a pod can safely request."""

import re
from collections.abc import Sequence

from weightline.job.task import Layout, Resources
from weightline.runtime.clusters.base import Launch, NodeSize, Room, moves_scratch
from weightline.runtime.clusters.kubernetes import manifests
from weightline.runtime.clusters.kubernetes.manifests import (
    CONTAINER,
    GPU,
    RESOURCE_NAMES,
    SCRATCH,
    KubernetesSettings,
    Object,
)

_SUFFIXES = {"": 1, "m": 1e-3, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15} | {
    f"{prefix}i": 1024**power for power, prefix in enumerate("KMGTP", 1)
}
# A selector on one of these also binds the nodes that an autoscaler may add.
_PINNING_LABELS = {"kubernetes.io/hostname", "node.kubernetes.io/instance-type"}
# A node's own pods have requested some of what it can allocate.
_USABLE = 0.9
# A pod may use idle cores beyond its request, so a smaller one costs little and fits more nodes.
_CORES_WITH_GPUS, _CORES_WITHOUT = 0.5, 0.25
_SIZES = "cpu|memory|ephemeral-storage"


def room_among(
    nodes: Sequence[Object], layout: Layout, settings: KubernetesSettings
) -> Room | None:
    """None where no node could take the pod, as in a pool that has been scaled to zero."""
    selector = _sample_pod(settings).get("nodeSelector", {})
    sizes = [
        _size_of(node)
        for node in nodes
        if selector.items() <= node["metadata"].get("labels", {}).items()
    ]
    if not (sizes := [size for size in sizes if size.gpus >= layout.gpus_per_node]):
        return None
    # Only a cloud's nodes have a provider, and a queue may send its jobs to another cluster.
    may_grow = any(node.get("spec", {}).get("providerID") for node in nodes)
    is_final = not settings.queue and (not may_grow or bool(_PINNING_LABELS & selector.keys()))
    if not _scratch_is_ephemeral(settings):
        sizes = [size.model_copy(update={"disk_bytes": None}) for size in sizes]
    return Room(
        "the largest node that suits it",
        sizes,
        is_final=is_final,
        usable=_USABLE,
        fixes={
            "memory": "Add larger nodes, or check the cluster's node_selector.",
            "disk": f"Give the nodes larger disks, or mount a volume at {SCRATCH}.",
        },
    )


def requests(layout: Layout, wanted: Resources, settings: KubernetesSettings) -> Resources:
    """The cluster's own request is a floor. Where it sets a limit, it has settled the figure."""
    given = _worker(_sample_pod(settings)).get("resources", {})
    amounts = wanted.model_dump()
    if wanted.cpus:
        amounts["cpus"] *= _CORES_WITH_GPUS if layout.gpus_per_node else _CORES_WITHOUT
    # Few of Kueue's queues have a quota for disk, and without one the Job is never admitted.
    if settings.queue or not _scratch_is_ephemeral(settings):
        amounts["disk_bytes"] = None
    for field, name in RESOURCE_NAMES.items():
        floor = quantity(given.get("requests", {}).get(name))
        if name in given.get("limits", {}) or (amounts[field] or 0) <= floor:
            amounts[field] = None
    return Resources(**amounts)


def is_about_size(reason: str) -> bool:
    """Whether cores, memory or disk are what keeps a pod from starting."""
    if found := re.search(r"0/(\d+) nodes are available: (.*?)(?: preemption:|$)", reason):
        counts = re.findall(rf"(?:^|, )(\d+) (?!Insufficient (?:{_SIZES}))", found[2])
        is_lacking = re.search(f"Insufficient ({_SIZES})", found[2])
        return bool(is_lacking) and sum(map(int, counts)) < int(found[1])
    # A quota, or the bounds of a LimitRange.
    return bool(re.search(rf"(quota|forbidden|invalid).*\b({_SIZES})\b", reason, re.IGNORECASE))


def quantity(text: object) -> float:
    """0 for what is none. The client's own parser would cost a dry run the client's import."""
    found = re.fullmatch(r"(\d+\.?\d*(?:[eE]\d+)?|\.\d+)([a-zA-Z]*)", str(text))
    return float(found[1]) * _SUFFIXES.get(found[2], 0) if found else 0


def _size_of(node: Object) -> NodeSize:
    allocatable = node.get("status", {}).get("allocatable", {})
    cpus, memory, disk = (quantity(allocatable.get(name)) for name in RESOURCE_NAMES.values())
    return NodeSize(
        cpus=cpus or None,
        memory_bytes=int(memory) or None,
        disk_bytes=int(disk) or None,
        gpus=int(quantity(allocatable.get(GPU))),
    )


def _scratch_is_ephemeral(settings: KubernetesSettings) -> bool:
    pod = _sample_pod(settings)
    mounts = (each for each in _worker(pod)["volumeMounts"] if each["mountPath"] == SCRATCH)
    names = [mount["name"] for mount in mounts]
    is_own = names == ["scratch"] and {"name": "scratch", "emptyDir": {}} in pod["volumes"]
    return is_own and not moves_scratch(settings)


def _sample_pod(settings: KubernetesSettings) -> Object:
    """With `pod_spec` merged in."""
    return manifests.job(Launch.sample(settings), settings)["spec"]["template"]["spec"]


def _worker(pod: Object) -> Object:
    return next(each for each in pod["containers"] if each["name"] == CONTAINER)
