"""What a cluster is: it starts gangs of workers, and knows nothing of training."""

import ipaddress
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar

from pydantic import Field, PositiveInt, PrivateAttr, model_validator

from weightline.base.errors import StageFailed
from weightline.base.findings import Finding
from weightline.base.secrets import holds_secret, secret_values
from weightline.job.task import Cause, Derived, Layout, Resources, Shortage
from weightline.recipe.gpus import GpuSpecs
from weightline.recipe.section import KeyProblems, Section, Strings, Variables, check_env
from weightline.store.storage import Storage

# Where the store is, as against who may use it.
_STORE_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_REGION", "AWS_DEFAULT_REGION", "STORAGE_EMULATOR_HOST")
PROBE = "weightline-probe"
"""The name of a job that is shown to a cluster, or asked after, and never started."""
EARLY_WARNING_SECONDS = 60
"""A scheduler may warn of a time limit this much sooner than it was asked to."""


class QueueClosed(StageFailed):
    """The cluster takes no job now, and will later: too many are queued, or it is being drained."""


class ClusterSettings(Section):
    kind: str
    """What starts the cluster's jobs. Each kind has further keys of its own."""
    env: Variables = {}
    """Environment variables for every worker. Changing them rebuilds nothing. Workers also get this
    machine's `AWS_ENDPOINT_URL`, `AWS_REGION`, `AWS_DEFAULT_REGION` and `STORAGE_EMULATOR_HOST`,
    unless you set them here. A value that looks secret is kept out of scripts and manifests:
    `kubernetes` puts it into a Secret that the Job owns, and `vertex` refuses it."""
    secrets: Strings = []
    """The names of environment variables that workers need and whose values must never be written
    anywhere, such as `HF_TOKEN`. On `kubernetes` the values come from the Secret `secret_name`, and
    on `vertex` from Secret Manager. Elsewhere they come from the environment that starts the run.
    """
    setup: Strings = []
    """Shell lines that run on each node before its worker, such as `module load cuda`. They need
    `bash` there, and it is that shell which fills in their `${VAR}`. A command that fails ends the
    job, also in a pipe or before `&&`. Write `|| true` after one that may fail."""
    gpu: str | None = None
    """The cluster's kind of GPU, such as `H100` or `A100-40GB`. It is used to estimate memory and
    hours, and to choose a micro-batch. The names of `nvidia-smi` and Google Cloud work too. On
    `vertex` it also chooses the machines, and without it all stages run on CPUs."""
    gpu_specs: GpuSpecs = GpuSpecs()
    """The figures of a GPU that weightline does not know, or corrections to those it has."""
    price_per_gpu_hour: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """What one GPU costs for an hour, in a currency of your choice. The costs in plans and reports
    need it, and so does a recipe's `compute.max_cost`."""
    max_parallel: PositiveInt | None = None
    """How many trainings may run on the cluster at once, across all sweeps, backfills, schedules
    and commands that share the store. Other stages are not counted. Default: no limit."""
    derive_resources: bool | None = None
    """Whether jobs ask for the cores, memory and disk that they are estimated to need, where the
    recipe sets none. On Kubernetes and Docker, an estimate is only a request, never a limit. A
    limit or a larger request in the cluster's settings replaces it.

    A job that can't start because of the estimates is submitted again without them. With Kueue,
    turn this on only if the queue has quotas for `cpu` and `memory`, or the job waits for ever.
    Default: `true`, but `false` on `kubernetes` with a `queue`.
    """

    _secrets_elsewhere: list[str] = PrivateAttr([])

    @property
    def derives_resources(self) -> bool:
        return self.derive_resources is not False

    @model_validator(mode="after")
    def _secrets_are_names(self) -> Self:
        # The offender is not shown: it may be a value that was put here by mistake.
        if not all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in self.secrets):
            raise KeyProblems({"secrets": "should list names of variables, such as HF_TOKEN."})
        return self

    @model_validator(mode="after")
    def _env_can_be_set(self) -> Self:
        check_env(self.env)
        return self

    def also_hide(self, names: Collection[str]) -> None:
        """Secrets that its workers are not sent, but may inherit from this machine."""
        self._secrets_elsewhere = sorted(names)

    @property
    def hidden_variables(self) -> list[str]:
        """Those whose values are taken out of what workers print."""
        return list(dict.fromkeys([*self.secrets, *self._secrets_elsewhere]))

    def tainted(self, values: Mapping[str, Any]) -> list[str]:
        """The keys into whose values `${NAME}` has put a secret."""
        # A key's id or a user's name is no secret, and may well be a word that is found in a path.
        harmless = ("_ID", "USER", "USERNAME")
        names = [name for name in self.hidden_variables if not name.endswith(harmless)]
        known = secret_values({name: os.environ.get(name) for name in names}, names)
        return [key for key in values if key not in self.secrets and _holds(values[key], known)]


def _holds(value: Any, secrets: Collection[str]) -> bool:
    if isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        return any(_holds(item, secrets) for item in items)
    return any(secret in str(value) for secret in secrets)


@dataclass(frozen=True)
class Launch:
    """One gang. Each node runs `python ARGUMENTS` with WEIGHTLINE_NODE set to its index.

    `layout.extra` is one of its nodes. It finds the address at which the others reach it in
    WEIGHTLINE_OWN_ADDRESS, or else in WEIGHTLINE_ADDRESS or its hostname.
    """

    name: str
    arguments: Sequence[str]
    layout: Layout
    grace_seconds: float
    env: Mapping[str, str] = field(default_factory=dict)
    storage_options: Mapping[str, Any] = field(default_factory=dict)
    """For WEIGHTLINE_STORAGE_OPTIONS. They may hold secrets."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """What leads back to the recipe, stage, key and Dagster run."""
    avoid_hosts: Sequence[str] = ()
    time_limit_seconds: float | None = None
    """For a scheduler that wants to know. The supervisor stops the gang by then in any case."""
    tainted: Collection[str] = ()
    """Variables that hold a secret, though neither their names nor their values show it."""
    derived: Derived = field(default_factory=Derived)
    """As `Cluster.requests` gave them."""
    imports: Sequence[str] = ()
    """Modules that its ranks will import, for a cluster that can do so once for many jobs."""

    @classmethod
    def on(
        cls,
        settings: ClusterSettings,
        env: Mapping[str, str],
        storage_options: Mapping[str, Any],
        **fields: Any,
    ) -> Self:
        """With the cluster's own variables under `env`, and those that hold a secret marked."""
        env = {**settings.env, **env}
        tainted = settings.tainted({**env, "WEIGHTLINE_STORAGE_OPTIONS": storage_options})
        return cls(env=env, storage_options=storage_options, tainted=tainted, **fields)

    @classmethod
    def sample(cls, settings: ClusterSettings, options: Mapping[str, Any] | None = None) -> Self:
        """To show to a cluster, and never to start."""
        probe = {"name": PROBE, "arguments": ["-V"], "layout": Layout(), "grace_seconds": 1}
        return cls.on(settings, {}, options or {}, **probe)

    def is_private(self, name: str, value: str) -> bool:
        """Whether a variable's value must stay out of scripts and manifests."""
        return name in self.tainted or holds_secret(name, value)


@dataclass(frozen=True)
class Status:
    state: Literal["queued", "running", "suspended", "ended", "refused", "unknown"]
    """`ended` also covers a job that was never seen. A `refused` one can't ever start.
    A `suspended` one is frozen in memory, and will go on."""
    reason: str = ""
    """In the cluster's own words."""
    cause: Cause | None = None
    """Where the cluster knows why the job ended."""
    host: str | None = None
    """The machine at fault, if any."""
    seconds_left: float | None = None
    """Of a time limit that the cluster itself enforces."""
    shortage: Shortage | None = None
    """What it ran out of. `room` is for one whose cores, memory or disk keep it from starting."""


class NodeSize(Resources):
    """None is a figure that the node does not declare."""

    gpus: int = 0


@dataclass(frozen=True)
class Room:
    """The nodes that could take a job."""

    name: str
    """Of the largest, as the subject of a sentence."""
    nodes: Sequence[NodeSize]
    is_final: bool = True
    """False if larger ones may be added."""
    usable: float = 1.0
    """The share of a node that a derived request may take."""
    enforces: Collection[str] = ("cpus", "memory", "disk")
    """The keys of `compute` with which a job that asks for too much never starts."""
    doubts: Collection[str] = ()
    """Those of which a job may find more than the nodes declare."""
    fixes: Mapping[str, str] = field(default_factory=dict)
    """By key, how to get more."""
    default_memory: int | None = None
    """What a job is limited to if it asks for none."""
    time_limit: float | None = None
    """The same for its time."""


class RecentStatuses:
    """Spares a cluster that is polled. An error of the given kinds reads as `unknown`."""

    def __init__(
        self, look: Callable[[str], Status], seconds: float, errors: tuple[type[Exception], ...]
    ) -> None:
        self._look, self._seconds, self._errors = look, seconds, errors
        self._seen: dict[str, tuple[float, Status]] = {}

    def of(self, name: str) -> Status:
        if name not in self._seen or time.monotonic() - self._seen[name][0] > self._seconds:
            try:
                status = self._look(name)
            except self._errors as error:
                status = Status("unknown", str(error))
            self._seen[name] = time.monotonic(), status
        return self._seen[name][1]

    def forget(self, name: str) -> None:
        self._seen.pop(name, None)


S = TypeVar("S", bound=ClusterSettings)


class Cluster(ABC, Generic[S]):
    """Retries, re-attaching and diagnosis belong to the supervisor."""

    settings_type: type[S]
    language: Literal["shell", "yaml"] = "shell"
    """What `describe` writes."""
    runs_images = False
    is_one_machine = False
    """Then a gang's nodes divide `default_gpus` among them."""
    is_asked_for_room = False
    """Whether `room` asks a server, and so may be slow or fail."""
    warns_of_time_limit = False
    """If not, the supervisor stops the workers while `Status.seconds_left` still lets them save."""

    def __init__(self, name: str, settings: S, home: Path) -> None:
        self.name, self.settings, self.home = name, settings, home

    @abstractmethod
    def submit(self, launch: Launch) -> str:
        """Start the gang, unless one with its name exists. Return the cluster's id for it."""

    @abstractmethod
    def status(self, name: str) -> Status:
        """A gang has ended once any of its nodes has failed. An outage is `unknown`, no error."""

    @abstractmethod
    def logs(self, name: str) -> Iterator[str]:
        """Yield the lines of output so far. No result may depend on them."""

    @abstractmethod
    def cancel(self, name: str, grace_seconds: float) -> None:
        """Let workers save within the grace; return once nothing of the gang is left."""

    @abstractmethod
    def describe(self, launch: Launch) -> str:
        """Exactly what `submit` would run or send, without secrets. It needs no cluster."""

    def prepare(self, launch: Launch) -> None:
        """A gang like this one will be submitted soon. It returns at once, and never fails."""
        return None

    def how_to_watch(self, name: str, job_id: str) -> str | None:
        """For the person who ran it: the job's id, its log, and the cluster's own commands."""
        return None

    def pause(self, name: str, seconds: float) -> None:
        """Between two looks at a gang. A cluster that learns of its end at once returns then."""
        time.sleep(seconds)

    def expect_change(self, name: str) -> None:
        """Workers have reported their end. A cluster that is asked rarely should be asked now."""
        return None

    def default_gpus(self) -> int:
        """GPUs per node for a recipe that does not say."""
        return 1

    def objection(self, layout: Layout) -> str | None:
        """Why this cluster can never offer those GPUs, as the rest of a sentence."""
        return None

    def room(self, layout: Layout) -> Room | None:
        """The nodes that have those GPUs. None if that can't be known."""
        return None

    def requests(self, layout: Layout, wanted: Resources, room: Room | None) -> Resources:
        """What a job would request of the derived figures. It leaves out any that could harm."""
        return wanted

    def time_limit(self, room: Room | None) -> float | None:
        """Of a job whose recipe sets none, if the workers are warned a grace period before it."""
        return None

    def notice_seconds(self) -> float | None:
        """What a pre-emption leaves, whatever the grace period."""
        return None

    def refuse_unusable(self, storage: Storage) -> None:
        """Raise if a job could not be submitted, or its workers could not reach the store."""

    def examine(self, storage: Storage) -> Iterator[Finding]:
        """For `doctor`. It changes nothing, and reports faults rather than raising them."""
        return iter(())

    def unset_secrets(self) -> list[str]:
        """Those of `secrets` that workers would take from this machine, but that it lacks."""
        return []

    def reaches(self, submitted_from: str) -> bool:
        """Whether this process can see a job that was submitted from that host."""
        return True


def store_variables() -> dict[str, str]:
    """What workers on other machines take over from this process, to find the store."""
    return {name: os.environ[name] for name in _STORE_VARIABLES if os.environ.get(name)}


def moves_scratch(settings: ClusterSettings) -> bool:
    """Whether workers may write to another disk than the cluster's usual one."""
    return "WEIGHTLINE_SCRATCH" in " ".join([*settings.env, *settings.setup])


def endpoint_option(storage: Storage) -> str | None:
    options = storage.options
    return options.get("endpoint_url") or options.get("client_kwargs", {}).get("endpoint_url")


def endpoint_variable(storage: Storage) -> str:
    return "AWS_ENDPOINT_URL" if storage.url.startswith("s3:") else "STORAGE_EMULATOR_HOST"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def secrets_unset_here(settings: ClusterSettings) -> list[str]:
    variables = os.environ | settings.env
    return [name for name in settings.secrets if not variables.get(name)]


def examine_secrets(
    cluster: str, settings: ClusterSettings, unset: Sequence[str]
) -> Iterator[Finding]:
    """For workers that take their secrets from the submitting environment."""
    if unset:
        fix = f"Export them, or take them out of clusters.{cluster}.secrets."
        yield Finding("secrets", "failed", f"not set: {', '.join(unset)}", fix)
    elif settings.secrets:
        yield Finding("secrets", "ok", ", ".join(settings.secrets))
