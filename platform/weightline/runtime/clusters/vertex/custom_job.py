"""A `kind: vertex` entry of weightline.yaml, and the CustomJob that it gives a gang.

It is spelt as in the REST API, and making it needs no library.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from weightline.base.errors import InputError, suggest
from weightline.base.secrets import holds_secret, secret_values
from weightline.job.task import Derived, Layout, Resources
from weightline.recipe.gpus import find_gpu
from weightline.recipe.section import KeyProblems, Variables
from weightline.runtime.clusters.base import (
    ClusterSettings,
    Launch,
    NodeSize,
    Room,
    store_variables,
)
from weightline.runtime.clusters.shell import with_setup
from weightline.runtime.clusters.vertex.google import Emulator, ProjectId, Region, matching

_GIB = 2**30
_CORES_PER_GPU = 6
"""Unless a recipe asks otherwise. Fewer would leave a GPU waiting for its data."""

ACCELERATORS = {
    "T4": "NVIDIA_TESLA_T4",
    "V100-16GB": "NVIDIA_TESLA_V100",
    "L4": "NVIDIA_L4",
    "A100-40GB": "NVIDIA_TESLA_A100",
    "A100-80GB": "NVIDIA_A100_80GB",
    "H100": "NVIDIA_H100_80GB",
    "H200": "NVIDIA_H200_141GB",
    "B200": "NVIDIA_B200",
    "RTX-PRO-6000": "NVIDIA_RTX_PRO_6000",
}

Object = dict[str, Any]

_ENTRY = "weightline.runtime.clusters.vertex.entry"
_MOST_VARIABLES = 100
_SYSTEM_DISK_GB = 100
_LARGEST_DISK_GB = 64_000
# Of the default disk, the system and the image leave at least this much.
_ALWAYS_FREE_BYTES = 10 * 10**9
# The supervisor stops a job at its time limit. Vertex AI's own is for a job that nobody watches.
_SECONDS_BEYOND_LIMIT = 1800
DEFAULT_TIMEOUT_SECONDS = _LONGEST_FLEX_START = 7 * 24 * 3600
_WITHOUT_FLEX_START = (ACCELERATORS["T4"], ACCELERATORS["V100-16GB"])
_NOT_ON_DEMAND = ("a3-highgpu-1g", "a3-highgpu-2g", "a3-highgpu-4g")
_SECRET = r"[\w-]+|projects/[\w.:-]+/secrets/[\w-]+/versions/[\w-]+"
_SecretName = Annotated[str, matching(_SECRET, "a secret's name, or a version's full name")]


class VertexSettings(ClusterSettings):
    """Runs each job as a CustomJob on Vertex AI. It needs the extra `vertex`, and a store in a
    bucket."""

    kind: Literal["vertex"]
    project: ProjectId
    """The Google Cloud project that jobs run in."""
    region: Region
    """The region that jobs run in, such as `us-central1`."""
    image: str = Field(min_length=1)
    """The workers' container image. It must hold the same weightline as the machine that runs the
    recipe, with the extra `gcs`."""
    python: str = "python"
    """The Python interpreter in the image. It must find weightline before `setup` has run."""
    machine_type: str | None = None
    """The machine type for nodes with GPUs. It needs `gpu` beside it. A type that weightline does
    not know is sent as it is. Default: the smallest that suits `gpu` and the recipe."""
    cpu_machine_type: str | None = None
    """The machine type for nodes without GPUs. Default: the smallest N2 machine that suits the
    recipe."""
    spot: bool = False
    """Whether every stage runs on Spot machines, which Google may take back at any time."""
    service_account: str | None = None
    """The service account that workers run as. Default: the project's Custom Code Service Agent."""
    secret_names: dict[str, _SecretName] = {}
    """For a variable in `secrets`, where Secret Manager has its value: a secret's name, which means
    its latest version, or a version's full name. Default: the secret with the variable's own name.
    """
    labels: Variables = {}
    """Further labels for each job."""
    job_spec: dict[str, Any] = {}
    """More fields of the `CustomJobSpec`, as the REST API spells them, such as `network` or
    `scheduling: {strategy: FLEX_START}`. `workerPoolSpecs` is refused. With Flex-start, a job with
    GPUs waits until all its machines are free, or until `compute.queue_timeout`. Google does not
    offer it for T4 or V100."""
    emulator: Emulator | None = None
    """The `http://` address of an emulator to use in place of all of Google's APIs. It is sent no
    credentials."""

    @model_validator(mode="after")
    def _fits_vertex(self) -> Self:
        problems = {}
        if self.gpu and not accelerator_of(self.gpu):
            hint = suggest(self.gpu.upper(), ACCELERATORS)
            problems["gpu"] = f"is {self.gpu}, for which no Vertex AI machine is known. {hint}"
        if self.machine_type and not self.gpu:
            problems["machine_type"] = "needs gpu beside it. Without GPUs, use cpu_machine_type."
        for name in self.secret_names.keys() - set(self.secrets):
            problems[f"secret_names.{name}"] = "is not in secrets. Add it there."
        for key in self.job_spec:
            if key == "workerPoolSpecs":
                problems[f"job_spec.{key}"] = "is weightline's to set, from a recipe's compute."
            elif "_" in key:
                problems[f"job_spec.{key}"] = "should be in camelCase, as in the REST API."
        if not isinstance(self.job_spec.get("scheduling", {}), dict):
            problems["job_spec.scheduling"] = "should hold keys and values."
        elif self.strategy == "FLEX_START":
            problems |= self._problems_of_flex_start()
        if problems:
            raise KeyProblems(problems)
        return self

    def _problems_of_flex_start(self) -> dict[str, str]:
        problems = {}
        if self.gpu and accelerator_of(self.gpu) in _WITHOUT_FLEX_START:
            problems["job_spec.scheduling.strategy"] = (
                f"is FLEX_START, which Vertex AI does not offer for {self.gpu}. "
                "Remove it, or choose another gpu, such as L4."
            )
        timeout = re.fullmatch(r"(\d+(?:\.\d+)?)s", str(self.job_spec["scheduling"].get("timeout")))
        if timeout and float(timeout[1]) > _LONGEST_FLEX_START:
            problems["job_spec.scheduling.timeout"] = (
                f"is {timeout[0]}, but FLEX_START allows seven days, or {_LONGEST_FLEX_START}s. "
                "Remove it: a longer training goes on in a new job."
            )
        return problems

    @property
    def strategy(self) -> str | None:
        """Of jobs with GPUs."""
        return self.job_spec.get("scheduling", {}).get("strategy", "SPOT" if self.spot else None)

    def secret_version(self, variable: str) -> str:
        name = self.secret_names.get(variable, variable)
        return name if "/" in name else f"projects/{self.project}/secrets/{name}/versions/latest"


class Machine(NamedTuple):
    type: str
    cores: int
    gibibytes: float
    accelerator: str | None = None
    gpus: int = 0


def _machines() -> Iterator[Machine]:
    """As Google's page "Configure compute resources" pairs them with GPUs."""
    for cores in (4, 8, 16, 32, 48, 64, 80):
        yield Machine(f"n2-standard-{cores}", cores, 4 * cores)
        yield Machine(f"n2-highmem-{cores}", cores, 8 * cores)
    # For each count of GPUs, the most cores that an N1 machine may have.
    attached = {"T4": {1: 16, 2: 32, 4: 96}, "V100-16GB": {1: 8, 2: 16, 4: 32, 8: 96}}
    for gpu, limits in attached.items():
        for gpus, most in limits.items():
            for cores in (n for n in (4, 8, 16, 32, 64, 96) if n <= most):
                yield Machine(f"n1-standard-{cores}", cores, 3.75 * cores, ACCELERATORS[gpu], gpus)
                yield Machine(f"n1-highmem-{cores}", cores, 6.5 * cores, ACCELERATORS[gpu], gpus)
    for cores, gpus in {4: 1, 8: 1, 12: 1, 16: 1, 32: 1, 24: 2, 48: 4, 96: 8}.items():
        yield Machine(f"g2-standard-{cores}", cores, 4 * cores, "NVIDIA_L4", gpus)
    for n in (1, 2, 4, 8):
        yield Machine(f"a2-highgpu-{n}g", 12 * n, 85 * n, "NVIDIA_TESLA_A100", n)
        yield Machine(f"a2-ultragpu-{n}g", 12 * n, 170 * n, "NVIDIA_A100_80GB", n)
        yield Machine(f"a3-highgpu-{n}g", 26 * n, 234 * n, "NVIDIA_H100_80GB", n)
        yield Machine(f"g4-standard-{48 * n}", 48 * n, 180 * n, "NVIDIA_RTX_PRO_6000", n)
    yield Machine("a2-megagpu-16g", 96, 1360, "NVIDIA_TESLA_A100", 16)
    yield Machine("a3-ultragpu-8g", 224, 2952, "NVIDIA_H200_141GB", 8)
    yield Machine("a4-highgpu-8g", 224, 3968, "NVIDIA_B200", 8)


MACHINES = sorted(_machines(), key=lambda each: (each.gpus, each.cores, each.gibibytes))
# Its H100s have a name of their own, and are had only by asking for the machine.
_MEGA = Machine("a3-megagpu-8g", 208, 1872, "NVIDIA_H100_MEGA_80GB", 8)


def custom_job(launch: Launch, settings: VertexSettings) -> Object:
    layout = launch.layout
    is_flex_start = settings.strategy == "FLEX_START" and layout.all_gpus > 0  # Only GPUs have it.
    if is_flex_start:
        launch = replace(launch, derived=Derived(ranks=launch.derived.of_any_node))
    # Pools go by position. The first has exactly one replica, and an unused one is empty.
    pools = [_pool(launch, settings, first_node=0, replicas=1)]
    if layout.all_nodes > 1:
        pools.append(_pool(launch, settings, 1, layout.nodes - 1) if layout.nodes > 1 else {})
    if layout.extra:
        pools.append(_pool(launch, settings, first_node=layout.nodes, replicas=1))
        if is_flex_start:  # It takes only pools that are all alike.
            pools[-1] = pools[0] | {"containerSpec": pools[-1]["containerSpec"]}
    # One restarted replica would leave its peers hanging. The supervisor restarts whole gangs.
    scheduling: Object = {"disableRetries": True}
    if settings.spot:
        scheduling["strategy"] = "SPOT"
    if is_flex_start:  # Or it gives up after a day, whatever compute.queue_timeout says.
        scheduling["maxWaitDuration"] = "0s"
    if limit := launch.time_limit_seconds:
        seconds = math.ceil(limit + launch.grace_seconds) + _SECONDS_BEYOND_LIMIT
        seconds = min(seconds, _LONGEST_FLEX_START) if is_flex_start else seconds
        scheduling["timeout"] = f"{seconds}s"
    given = settings.job_spec.get("scheduling", {})
    if settings.strategy == "FLEX_START" and not is_flex_start:
        given = {name: given[name] for name in given if name not in ("strategy", "maxWaitDuration")}
    account = {"serviceAccount": settings.service_account} if settings.service_account else {}
    labels = {f"weightline-{name}": value for name, value in launch.labels.items()}
    return {
        "displayName": launch.name,
        "labels": {name: _label(value) for name, value in labels.items()} | settings.labels,
        "jobSpec": {
            **account,
            **settings.job_spec,
            "scheduling": scheduling | given,
            "workerPoolSpecs": pools,
        },
    }


def withheld(launch: Launch, settings: VertexSettings) -> list[str]:
    """Variables that look secret. Whoever may list jobs reads their specs, which are kept."""
    return [
        name
        for name, value in launch.env.items()
        if name not in settings.secrets and launch.is_private(name, value)
    ]


def gpu_counts(settings: VertexSettings) -> list[int]:
    """What a node can have. Empty for a machine type that only Vertex AI can judge."""
    offers = _offers_of(settings.gpu, settings.machine_type) if settings.gpu else []
    return sorted({machine.gpus for machine in offers})


def needs_spot(settings: VertexSettings, gpus: int) -> str | None:
    """The machine with so many GPUs, if it can't be had on demand and the cluster asks for that."""
    offers = _offers_of(settings.gpu, settings.machine_type) if settings.gpu else []
    lacking = (each for each in offers if each.gpus == gpus and not _is_offered(each, settings))
    return next((each.type for each in lacking), None)


def room_for(layout: Layout, settings: VertexSettings) -> Room | None:
    """None for a machine type that only Vertex AI can judge."""
    if not (machines := _candidates(settings, layout.gpus_per_node)):
        return None
    largest, disk = (
        max(machines, key=lambda each: each.gibibytes),
        _LARGEST_DISK_GB - _SYSTEM_DISK_GB,
    )
    node = NodeSize(
        cpus=max(each.cores for each in machines),
        memory_bytes=int(largest.gibibytes * _GIB),
        disk_bytes=disk * 10**9,
        gpus=largest.gpus,
    )
    key = "machine_type" if layout.gpus_per_node else "cpu_machine_type"
    more_gpus = "Raise compute.gpus_per_node, or name" if layout.gpus_per_node else "Name"
    return Room(
        f"Vertex AI's {largest.type}",
        [node] * layout.nodes,
        enforces=("disk",) if getattr(settings, key) else ("cpus", "memory", "disk"),
        fixes={"memory": f"{more_gpus} a larger machine in the cluster's {key}."},
    )


def requests(layout: Layout, wanted: Resources, settings: VertexSettings) -> Resources:
    """The whole machine that holds them, so that a job that asks for more gets the next."""
    machines = _candidates(settings, layout.gpus_per_node)
    is_named = settings.machine_type if layout.gpus_per_node else settings.cpu_machine_type
    if is_named or not machines or not (wanted.cpus or wanted.memory_bytes):
        return Resources(disk_bytes=wanted.disk_bytes)
    try:
        machine = _smallest(
            machines, _cores(layout, wanted), layout.memory_bytes or wanted.memory_bytes
        )
    except InputError:  # `room_for` shows that to whoever can name the key.
        return Resources(disk_bytes=wanted.disk_bytes)
    return Resources(
        cpus=wanted.cpus and machine.cores,
        memory_bytes=wanted.memory_bytes and int(machine.gibibytes * _GIB),
        disk_bytes=wanted.disk_bytes,
    )


def accelerator_of(gpu: str) -> str | None:
    """A name means here what it means to the plan."""
    known = find_gpu(gpu)
    return ACCELERATORS.get(known.name if known else gpu.upper())


def _pool(launch: Launch, settings: VertexSettings, first_node: int, replicas: int) -> Object:
    layout = launch.layout
    extra = layout.extra if first_node == layout.nodes else None
    python = (extra and extra.python) or settings.python
    variables = _variables(launch, settings) | {"WEIGHTLINE_FIRST_NODE": str(first_node)}
    # Vertex AI expands `$(NAME)` in a variable, and takes no empty one. The entry sets those.
    plain = [name for name, value in variables.items() if _is_plain(name, value)][-_MOST_VARIABLES:]
    words = [
        *(f"--env={name}={value}" for name, value in variables.items() if name not in plain),
        *(f"--secret={name}={settings.secret_version(name)}" for name in settings.secrets),
        *([f"--emulator={settings.emulator}"] if settings.emulator else []),
        "--",
        *with_setup(settings.setup, [python, *launch.arguments]),
    ]
    # `compute.cpus` and `memory` are the trainers' needs, and not their server's.
    size = Layout(gpus_per_node=extra.gpus) if extra else layout
    derived = (launch.derived.server if extra else launch.derived.ranks) or Resources()
    pool: Object = {
        "replicaCount": replicas,
        "machineSpec": _machine(settings, size, derived),
        "containerSpec": {
            "imageUri": (extra and extra.image) or settings.image,
            "command": [python, "-m", _ENTRY],
            "args": [word.replace("%", "%25").replace("$", "%24") for word in words],
            "env": [{"name": name, "value": variables[name]} for name in plain],
        },
    }
    disk = layout.disk_bytes or derived.disk_bytes or 0
    if layout.disk_bytes or disk > _ALWAYS_FREE_BYTES:
        pool["diskSpec"] = {"bootDiskSizeGb": _SYSTEM_DISK_GB + math.ceil(disk / 1e9)}
    return pool


def _variables(launch: Launch, settings: VertexSettings) -> dict[str, str]:
    env = store_variables() | dict(launch.env)
    left_out = {*settings.secrets, *(name for name in env if launch.is_private(name, env[name]))}
    values = {name: value for name, value in env.items() if name not in left_out}
    # Workers are their service account, and need none of the orchestrator's credentials.
    options = {
        name: value
        for name, value in launch.storage_options.items()
        if not (_is_credential(name, value) or settings.tainted({name: value}))
    }
    return values | ({"WEIGHTLINE_STORAGE_OPTIONS": json.dumps(options)} if options else {})


def _is_credential(name: str, value: Any) -> bool:
    return bool(secret_values({name: value})) or holds_secret("", json.dumps(value))


def _is_plain(name: str, value: str) -> bool:
    return bool(value) and "$" not in value and name.isascii() and name.isidentifier()


def _label(text: str) -> str:
    return re.sub("[^a-z0-9_-]+", "-", text.lower())[:63]


def _machine(settings: VertexSettings, layout: Layout, derived: Resources) -> Object:
    offers = _candidates(settings, gpus := layout.gpus_per_node)
    size = _cores(layout, derived), layout.memory_bytes or derived.memory_bytes
    if not gpus:
        return {"machineType": settings.cpu_machine_type or _smallest(offers, *size).type}
    if not settings.gpu:
        raise InputError(
            "weightline.yaml: a job asks for GPUs, but its Vertex AI cluster has no gpu. "
            "Add one, such as gpu: H100."
        )
    if not offers:
        accelerator = accelerator_of(settings.gpu)
        machine = Machine(str(settings.machine_type), 0, 0, accelerator, gpus)
    else:
        machine = offers[0] if settings.machine_type else _smallest(offers, *size)
    return {
        "machineType": machine.type,
        "acceleratorType": machine.accelerator,
        "acceleratorCount": machine.gpus,
    }


def _candidates(settings: VertexSettings, gpus: int) -> list[Machine]:
    """The known machines that a node with so many GPUs may get, smallest first."""
    if not gpus:
        named = settings.cpu_machine_type
        return [each for each in MACHINES if not each.gpus and named in (None, each.type)]
    offers = _offers_of(settings.gpu, settings.machine_type) if settings.gpu else []
    offers = [each for each in offers if _is_offered(each, settings)]
    # A server's node is rounded up. For the others, the cluster has objected.
    counts = [each.gpus for each in offers]
    count = next((each for each in counts if each >= gpus), max(counts, default=0))
    return [each for each in offers if each.gpus == count]


def _is_offered(machine: Machine, settings: VertexSettings) -> bool:
    """A machine that the cluster names is left for Vertex AI to judge."""
    is_on_demand = settings.strategy not in ("SPOT", "FLEX_START")
    return bool(settings.machine_type) or not (is_on_demand and machine.type in _NOT_ON_DEMAND)


def _cores(layout: Layout, derived: Resources) -> float:
    return layout.cpus or max(derived.cpus or 0, _CORES_PER_GPU * layout.gpus_per_node)


def _offers_of(gpu: str, machine_type: str | None) -> list[Machine]:
    """The known machines with that GPU, smallest first; given a type, only those of the type."""
    known = [each for each in MACHINES if each.accelerator == accelerator_of(gpu)]
    if machine_type == _MEGA.type and accelerator_of(gpu) == ACCELERATORS["H100"]:
        return [_MEGA]
    return [each for each in known if machine_type in (None, each.type)]


def _smallest(machines: list[Machine], cores: float, memory: int | None) -> Machine:
    """Of machines that have the same GPUs."""
    for machine in machines:
        if machine.cores >= cores and machine.gibibytes * _GIB >= (memory or 0):
            return machine
    largest = machines[-1]
    raise InputError(
        f"compute.cpus or compute.memory asks for more than {largest.type} has: "
        f"{largest.cores} cores and {largest.gibibytes:g}Gi. Lower it, or name a larger machine "
        f"in the cluster's {'machine_type' if largest.gpus else 'cpu_machine_type'}."
    )
