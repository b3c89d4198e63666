"""Where a stage runs, and on how much."""

import contextlib
import threading
from dataclasses import dataclass
from typing import Any

from weightline.base.errors import InputError, WeightlineError
from weightline.engine.project import Project
from weightline.job.stage import Stage
from weightline.job.task import Layout, Server, Task
from weightline.recipe.compute import LEAST_GRACE_SECONDS, Compute
from weightline.recipe.gpus import Gpu, gpu_of
from weightline.recipe.recipe import SETTINGS_FILE, Recipe
from weightline.runtime.clusters import cluster_type
from weightline.runtime.clusters.base import Cluster, Room


@dataclass(frozen=True)
class Placement:
    cluster: Cluster[Any]
    compute: Compute
    layout: Layout
    server: Server | None = None

    @property
    def gpu(self) -> Gpu:
        return gpu_of(self.cluster.settings.gpu, self.cluster.settings.gpu_specs)

    def has_software_of(self, other: "Placement") -> bool:
        """Whether their jobs find the same libraries and programs, which variables may change."""
        return self.cluster is other.cluster and self.compute.env == other.compute.env

    def assign(self, task: Task) -> Task:
        """The task, as it runs here."""
        here = {
            "layout": self.layout,
            "server": self.server,
            "made": task.made.model_copy(update={"cluster": self.cluster.name}),
            "grace_seconds": self.compute.grace_period or LEAST_GRACE_SECONDS,
            "report_seconds": min(task.report_seconds, self.compute.stall_timeout / 5),
        }
        return task.model_copy(update=here)


class Clusters:
    """A project's clusters, each opened once."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._open: dict[str, Cluster[Any]] = {}
        self._usable: set[str] = set()
        self._silent: set[str] = set()

    def named(self, name: str) -> Cluster[Any]:
        if name not in self._open:
            if (settings := self._project.settings.clusters.get(name)) is None:
                raise InputError(
                    f"{SETTINGS_FILE}: clusters.{name} is missing, but an unfinished job was "
                    "submitted there. Put it back until that job has ended."
                )
            self._open[name] = cluster_type(settings.kind)(name, settings, self._project.home)
        return self._open[name]

    def require_usable(self, cluster: Cluster[Any]) -> None:
        """Asked once, so that a later outage is waited for and not taken for misconfiguration."""
        if cluster.name not in self._usable:
            cluster.refuse_unusable(self._project.store.storage)
            self._usable.add(cluster.name)

    def room(self, cluster: Cluster[Any], layout: Layout, patience: float) -> Room | None:
        """A cluster that fails to answer within so many seconds is not asked again."""
        if not cluster.is_asked_for_room:
            return cluster.room(layout)
        if not patience or cluster.name in self._silent:
            return None
        answers: list[Room | None] = []

        def ask() -> None:
            with contextlib.suppress(WeightlineError):
                answers.append(cluster.room(layout))

        # In a thread, since neither a name server nor a credential plugin heeds a time-out.
        (asking := threading.Thread(target=ask, daemon=True)).start()
        asking.join(patience)
        if not answers:
            self._silent.add(cluster.name)
        return answers[0] if answers else None

    def place(self, recipe: Recipe, stage: Stage[Any]) -> Placement:
        compute = recipe.compute.for_stage(stage.name)
        cluster = self.named(self._project.cluster_name(recipe, stage.name))
        layout = Layout(cpus=compute.cpus, memory_bytes=compute.memory, disk_bytes=compute.disk)
        if stage.runs_on != "gpu":
            # The recipe's own `nodes` are those with GPUs.
            own = recipe.compute.stages.get(stage.name)
            nodes = {"nodes": own.nodes if own else 1}
            return Placement(cluster, compute, layout.model_copy(update=nodes))
        gpus = cluster.default_gpus() if compute.gpus_per_node is None else compute.gpus_per_node
        if server := stage.back_end(recipe).server(recipe):
            gpus = _gpus_beside(server, gpus, recipe, compute, cluster)
            layout = layout.model_copy(update={"extra": server.node})
        processes = compute.processes_per_node or max(gpus, 1)
        if 0 < gpus < processes:
            raise recipe.error(
                recipe.compute.key_for(stage.name, "processes_per_node"),
                f"is {processes}, but a node has {gpus} GPUs. Use at most one process per GPU.",
            )
        gang = {"nodes": compute.nodes, "processes_per_node": processes, "gpus_per_node": gpus}
        return Placement(cluster, compute, layout.model_copy(update=gang), server)


def _gpus_beside(
    server: Server, gpus: int, recipe: Recipe, compute: Compute, cluster: Cluster[Any]
) -> int:
    """GPUs for each node of ranks, once the server has its own."""
    if server.image and not cluster.runs_images:
        raise recipe.error(
            f"{server.key}.image",
            f"is set, but cluster {cluster.name} runs no images. Use {server.key}.python.",
        )
    asks = f"asks for {server.gpus} GPU{'s' * (server.gpus > 1)}"
    if not cluster.is_one_machine:
        if 0 < gpus < server.gpus:
            raise recipe.error(
                server.key,
                f"{asks} on one node, but a node has {gpus}. "
                "Ask for fewer, or raise compute.gpus_per_node.",
            )
        return gpus
    if compute.gpus_per_node is not None:
        return gpus  # The cluster objects if they are too many.
    if (left := (gpus - server.gpus) // compute.nodes) < 1:
        raise recipe.error(
            server.key,
            f"{asks}, and this machine has {gpus}, which leaves "
            f"{'too few' if gpus > server.gpus else 'none'} to train on. Ask for fewer, share the "
            f"trainers' with {server.key}.nodes: 0, or choose another cluster with --cluster.",
        )
    return left
