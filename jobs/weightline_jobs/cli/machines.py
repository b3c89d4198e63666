"""How `weightline plan` shows what each stage's job asks for."""

from collections.abc import Mapping, Sequence
from typing import Any

from weightline.base.units import format_bytes, format_duration
from weightline.engine.estimate.needs import in_gb
from weightline.engine.plan import Decision
from weightline.engine.sizing import SETTINGS, Size
from weightline.job.stage import StageRef
from weightline_jobs.cli.output import print_table

_HEADINGS = ["each node of", "cluster", "nodes", "GPUs", "cpus", "memory", "disk", "grace_period"]
_DERIVED = "*"


def print_machines(stages: Sequence[Decision], sizes: Mapping[StageRef, Size]) -> None:
    rows = []
    for decision in (each for each in stages if each.ref in sizes):
        assert decision.placement
        size, cluster = sizes[decision.ref], decision.placement.cluster.name
        rows.append([str(decision.ref), cluster, *_cells(size)])
        if server := decision.placement.server:
            rows.append([f"  its {server.name} server", cluster, *_cells(size.of_server())])
    if rows:
        print()
        print_table([_HEADINGS, *rows])
        print(f"{_DERIVED} derived; `compute` overrides it. A dash leaves it to the cluster.")


def machines_json(decision: Decision, size: Size) -> dict[str, Any]:
    assert decision.placement
    server = _node_json(size.of_server()) if decision.placement.server else None
    return {"cluster": decision.placement.cluster.name, **_node_json(size), "server": server}


def _cells(size: Size) -> list[str]:
    cells = [str(size.layout.nodes), str(size.layout.gpus_per_node)]
    for setting in SETTINGS:
        amount, is_derived = size.figure(setting)
        text = "-" if not amount else f"{amount:g}" if setting == "cpus" else format_bytes(amount)
        cells.append(text + _DERIVED * is_derived)
    return [*cells, format_duration(size.grace_seconds) + _DERIVED * size.is_grace_derived]


def _node_json(size: Size) -> dict[str, Any]:
    (cpus, _), (memory, _), (disk, _) = map(size.figure, SETTINGS)
    derived: list[str] = [setting for setting in SETTINGS if size.figure(setting)[1]]
    return {
        "nodes": size.layout.nodes,
        "gpus_per_node": size.layout.gpus_per_node,
        "cpus": cpus,
        "memory_gb": memory and in_gb(memory),
        "disk_gb": disk and in_gb(disk),
        "grace_seconds": size.grace_seconds,
        "derived": derived + ["grace_period"] * size.is_grace_derived,
    }


class Nodes:
    nodes: int
    """How many nodes."""
    gpus_per_node: int
    """The GPUs of each node."""
    cpus: float | None
    """The cores of each node. Null leaves it to the cluster."""
    memory_gb: float | None
    """The memory of each node. Null leaves it to the cluster."""
    disk_gb: float | None
    """The disk of each node. Null leaves it to the cluster."""
    grace_seconds: float
    """How long the job has to save when it is told to stop."""
    derived: list[str]
    """Which of `cpus`, `memory`, `disk` and `grace_period` weightline worked out itself."""


class Placed:
    cluster: str
    """The cluster's name."""
    server: Nodes | None
    """What its server, such as vLLM's, asks for, without `cluster` and `server`. Or null."""
