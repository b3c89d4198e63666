"""What a partition's nodes have, and what a job gets there without asking."""

import re
from dataclasses import dataclass

from weightline.job.needs import CORES_PER_PROCESS
from weightline.job.task import Layout, Resources
from weightline.runtime.clusters.base import NodeSize, Room, moves_scratch
from weightline.runtime.clusters.slurm.login import Login
from weightline.runtime.clusters.slurm.script import SlurmSettings

_MIB = 2**20
_SECONDS = 30
_MEMORY_OPTIONS = {"mem", "mem-per-cpu", "mem-per-gpu"}
_CORE_OPTIONS = {"cpus-per-task", "cpus-per-gpu", "exclusive"}
_QUESTIONS = """\
sinfo --noheader --all --exact --format='NODES|%R|%D|%c|%m|%d|%G' &&
scontrol --oneliner --all show partition &&
scontrol show config"""


@dataclass(frozen=True)
class Site:
    """SLURM's answers to `_QUESTIONS`."""

    text: str

    @classmethod
    def ask(cls, login: Login) -> "Site":
        return cls(login.shell(_QUESTIONS, seconds=_SECONDS))

    def room(self, layout: Layout, settings: SlurmSettings) -> Room | None:
        partitions = self._partitions(settings)
        nodes = [node for node in self._nodes(partitions) if node.gpus >= layout.gpus_per_node]
        # With `gres: false`, a site's nodes have GPUs that it does not count.
        if not (nodes := nodes or self._nodes(partitions)):
            return None
        defaults = (self._default_memory(each, layout, nodes) for each in partitions.values())
        limits = (parse_time(_time_limit(each)) for each in partitions.values())
        return Room(
            f"the largest node of partition {','.join(partitions)}",
            nodes,
            enforces=("cpus", "memory", *(["disk"] * (settings.sbatch.get("tmp") is not False))),
            doubts=("disk",),  # A site may point TMPDIR at another disk than the one it declares.
            fixes=dict.fromkeys(("memory", "disk"), "Use a partition with larger nodes."),
            default_memory=max(defaults) or None,
            time_limit=min(filter(None, limits), default=None),
        )

    @property
    def enforces_accounts(self) -> bool:
        return not re.search(r"(?m)^AccountingStorageEnforce *= *(none|\(null\))", self.text)

    def forbids(self, partition: str, nodes: int, seconds: int) -> bool:
        """Whether the partition's own limits rule out a job of this size."""
        limits = self._limits(partition)
        longest, most = parse_time(limits.get("MaxTime", "")), limits.get("MaxNodes", "")
        is_too_long = longest is not None and seconds > longest
        is_too_large = most.isdigit() and nodes > int(most)
        return is_too_long or is_too_large or nodes < int(limits.get("MinNodes", 0))

    def lacks_nodes(self, partition: str, nodes: int) -> bool:
        """Those that are down count too."""
        return nodes > int(self._limits(partition).get("TotalNodes", nodes))

    def _limits(self, partition: str) -> dict[str, str]:
        return dict(re.findall(r"(\w+)=(\S+)", self._lines.get(partition, "")))

    @property
    def _lines(self) -> dict[str, str]:
        return {each[1]: each[0] for each in re.finditer(r"(?m)^PartitionName=(\S+).*", self.text)}

    def _partitions(self, settings: SlurmSettings) -> dict[str, str]:
        """Those that a job may land in, each with its line of settings."""
        lines = self._lines
        if chosen := settings.sbatch.get("partition") or settings.partition:
            return {name: lines[name] for name in str(chosen).split(",") if name in lines}
        return {name: line for name, line in lines.items() if " Default=YES" in line}

    def _nodes(self, partitions: dict[str, str]) -> list[NodeSize]:
        nodes = []
        rows = re.findall(
            r"(?m)^NODES\|(.*?)\|(\d+)\|(\d+)\+?\|(\d+)\+?\|(\d+)\+?\|(.*)", self.text
        )
        for partition, count, cpus, memory, disk, gres in rows:
            gpus = re.findall(r"\bgpu(?::[^:,(]+)?:(\d+)", gres)
            node = NodeSize(
                cpus=int(cpus),
                # A node that declares no memory is listed with 1.
                memory_bytes=int(memory) * _MIB if int(memory) > 1 else None,
                disk_bytes=int(disk) * _MIB or None,
                gpus=sum(map(int, gpus)),
            )
            nodes += [node] * int(count) * (partition in partitions)
        return nodes

    def _default_memory(self, partition: str, layout: Layout, nodes: list[NodeSize]) -> int:
        """A partition's default comes before the site's. Without either, a job has the node's."""
        cores = layout.cpus or CORES_PER_PROCESS * layout.processes_per_node
        site = "\n".join(re.findall(r"(?m)^(?:DefMemPer|JobDefaults).*", self.text))
        for unit, count in (("GPU", layout.gpus_per_node), ("CPU|Node", cores)):
            for text in (partition, site) if count else ():
                if found := re.search(rf"DefMemPer({unit}) *= *([1-9]\d*)", text):
                    return int(found[2]) * _MIB * (1 if found[1] == "Node" else count)
        return max(node.memory_bytes or 0 for node in nodes)


def requests(
    layout: Layout, wanted: Resources, room: Room | None, settings: SlurmSettings
) -> Resources:
    """SLURM enforces --mem, so a job asks for it only to get more than it would have had."""
    given = settings.sbatch.keys() | settings.srun.keys()
    memory, disk = wanted.memory_bytes, wanted.disk_bytes
    if room and (memory or 0) <= (room.default_memory or 0):
        memory = None
    if room and not any(node.memory_bytes for node in room.nodes):
        memory = None
    if given & _MEMORY_OPTIONS or settings.sbatch.get("exclusive") is True:
        memory = None
    declares_disk = room and all(node.disk_bytes for node in room.nodes)
    if not declares_disk or "tmp" in given or moves_scratch(settings):
        disk = None
    cpus = wanted.cpus and max(wanted.cpus, CORES_PER_PROCESS * layout.processes_per_node)
    return Resources(
        cpus=None if given & _CORE_OPTIONS else cpus, memory_bytes=memory, disk_bytes=disk
    )


def parse_time(text: str) -> int | None:
    """Seconds in a --time. None is unlimited."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        return None
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    clock = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return int(found[1] or 0) * 86400 + clock or None


def _time_limit(partition: str) -> str:
    times = dict(re.findall(r"\b(DefaultTime|MaxTime)=(\S+)", partition))
    default = times.get("DefaultTime", "NONE")
    return times.get("MaxTime", "") if default == "NONE" else default
