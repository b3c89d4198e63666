"""A `kind: docker` entry of weightline.yaml, and the Compose file that it gives a gang."""

import json
import math
import os
import re
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import Field, PositiveInt, model_validator

from weightline.base.paths import starting_at
from weightline.job.task import Resources
from weightline.recipe.section import Bytes, KeyProblems, Section, Strings
from weightline.runtime.clusters.base import ClusterSettings, Launch, store_variables
from weightline.runtime.clusters.shell import with_setup

_INSTEAD = {
    "command": "setup",
    "entrypoint": "setup",
    "environment": "env or secrets",
    "image": "image",
    "network_mode": "host_network",
    "restart": "a recipe's compute.retries",
}


class DockerMount(Section):
    path: str = Field(pattern="^/")
    """The absolute path at which it appears in the container."""
    host_path: str | None = None
    """A path on this machine to mount. A relative one starts at the project's folder."""
    volume: str | None = Field(None, pattern="^[A-Za-z0-9][A-Za-z0-9_.-]*$")
    """The name of a Docker volume to mount."""
    read_only: bool = False
    """Whether to mount it read-only."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.host_path) == bool(self.volume):
            raise KeyProblems({"path": "needs exactly one of host_path and volume beside it."})
        return self


class DockerSettings(ClusterSettings):
    """Runs each job as a Compose project on this machine, with one container for each node."""

    kind: Literal["docker"]
    image: str = Field(min_length=1)
    """The workers' container image. It must hold the same weightline as this machine. Its entry
    point and command are not used."""
    python: str = "python"
    """The Python interpreter in the image."""
    gpu_ids: Strings | None = None
    """The GPUs to use, each by its index or UUID, as in `[0, 1]`. Default: all that `nvidia-smi`
    and `CUDA_VISIBLE_DEVICES` show."""
    shm_size: Bytes = 16 * 2**30
    """The size of each container's `/dev/shm`. Docker's own 64 MiB is too small for NCCL."""
    mounts: list[DockerMount] = []
    """Folders, files and volumes to mount in every container.

    Each has a `path`, and either a `host_path` or a `volume`, which must exist.
    """
    user: str | None = None
    """The user that the containers run as. With the default, you own what the workers write. For
    rootless Docker, set it to `0`. Default: your own user and group ids."""
    host_network: bool = False
    """Whether the containers share this machine's network. They need that to reach a store or a
    server on its loopback address."""
    service: dict[str, Any] = {}
    """More keys for each Compose service, such as `ulimits`, `ipc` or `pull_policy`. Its `volumes`
    are added to weightline's. Any other key replaces weightline's, so `deploy` replaces the GPU
    reservation. `command`, `entrypoint`, `environment`, `image`, `network_mode` and `restart` are
    refused."""
    docker: Strings = Field(["docker"], min_length=1)
    """The command that runs Docker's client, such as `[sudo, -E, docker]`. To use podman, run
    `podman system service` and set `DOCKER_HOST` to its socket. You still need Docker's client and
    Compose, and for several nodes podman's `aardvark-dns`. Default: `docker`."""
    max_parallel: PositiveInt | None = 1
    """How many trainings may run on this machine at once, across all commands that share the store.
    They are all given the same GPUs."""

    @model_validator(mode="after")
    def _service_leaves_ours(self) -> Self:
        problems = {
            f"service.{key}": f"is weightline's to set. Use {instead}."
            for key, instead in _INSTEAD.items()
            if key in self.service
        }
        if not isinstance(self.service.get("volumes", []), list):
            problems["service.volumes"] = "should be a list."
        if len(set(self.gpu_ids or [])) != len(self.gpu_ids or []):
            problems["gpu_ids"] = "names a GPU twice. Name each once."
        if any(each == "all" or "," in each for each in self.gpu_ids or []):
            problems["gpu_ids"] = "should be a list, such as [0, 1]. For all GPUs, leave it out."
        if problems:
            raise KeyProblems(problems)
        return self


@dataclass(frozen=True)
class ComposeFile:
    launch: Launch
    settings: DockerSettings
    home: Path
    gpus: Sequence[str]

    def text(self) -> str:
        nodes = range(self.launch.layout.all_nodes)
        file = {"name": self.launch.name, "services": {_name(n): self._service(n) for n in nodes}}
        # External, so that `down` leaves them.
        if volumes := {m.volume: {"external": True} for m in self.settings.mounts if m.volume}:
            file["volumes"] = volumes
        return "---\n" + yaml.dump(
            _literal(file), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize
        )

    def variables(self) -> dict[str, str]:
        values = store_variables() | {
            "WEIGHTLINE_SCRATCH": str(self.scratch),
            "WEIGHTLINE_CACHE": str(self.cache),
            "WEIGHTLINE_HOST": socket.gethostname(),
        }
        if self.settings.user is None:  # The image has no account for these ids.
            values |= {"HOME": str(self.cache), "USER": "weightline"}
        if self.launch.storage_options:
            values["WEIGHTLINE_STORAGE_OPTIONS"] = json.dumps(dict(self.launch.storage_options))
        return values | dict(self.launch.env)

    def private_variables(self) -> dict[str, str]:
        """The file only names these. Compose takes their values from its own environment."""
        named = {name: os.environ[name] for name in self.settings.secrets if name in os.environ}
        return {
            name: value
            for name, value in (named | self.variables()).items()
            if name in self.settings.secrets or self.launch.is_private(name, value)
        }

    @property
    def scratch(self) -> Path:
        return job_folder(self.home, self.launch.name) / "scratch"

    @property
    def cache(self) -> Path:
        """Apart from the local cluster's, whose compiled ops suit another Python."""
        return self.home / "docker-cache"

    def _service(self, node: int) -> dict[str, Any]:
        launch, settings, layout = self.launch, self.settings, self.launch.layout
        extra = layout.extra if node == layout.nodes else None
        first = node * layout.gpus_per_node
        gpus = list(self.gpus[first : first + (extra.gpus if extra else layout.gpus_per_node)])
        python = (extra and extra.python) or settings.python
        device = {"driver": "nvidia", "device_ids": gpus, "capabilities": ["gpu"]}
        reserved: dict[str, Any] = {"devices": [device]} if gpus else {}
        # It is no limit. Docker refuses one above the limit, and two ways of saying it.
        derived = (launch.derived.server if extra else launch.derived.ranks) or Resources()
        if derived.memory_bytes and not any(key.startswith("mem") for key in settings.service):
            reserved["memory"] = str(derived.memory_bytes)
        service = {
            "image": (extra and extra.image) or settings.image,
            # As the entry point, so that the image's own entry point and command are both dropped.
            "entrypoint": with_setup(settings.setup, [python, *launch.arguments]),
            "working_dir": str(self.scratch),
            "user": settings.user or f"{os.getuid()}:{os.getgid()}",
            "init": True,
            # One restarted node would leave its peers hanging. The supervisor restarts whole gangs.
            "restart": "no",
            "stop_grace_period": f"{math.ceil(launch.grace_seconds)}s",
            "shm_size": settings.shm_size,
            "cpus": layout.cpus,
            "mem_limit": layout.memory_bytes,
            "network_mode": "host" if settings.host_network else None,
            "deploy": {"resources": {"reservations": reserved}} if reserved else None,
            "environment": self._environment(node, bool(gpus)),
            "labels": {f"weightline.{name}": value for name, value in launch.labels.items()},
            **settings.service,
            "volumes": [*self._volumes(), *settings.service.get("volumes", [])],
        }
        return {key: value for key, value in service.items() if value is not None}

    def _environment(self, node: int, has_gpus: bool) -> dict[str, str | None]:
        # NVIDIA's images ask for all GPUs, and get them where its runtime is the default.
        hidden = {} if has_gpus else {"NVIDIA_VISIBLE_DEVICES": "void"}
        return {
            **hidden,
            **self.variables(),
            **dict.fromkeys([*self.settings.secrets, *self.private_variables()]),
            "WEIGHTLINE_NODE": str(node),
            "WEIGHTLINE_ADDRESS": "127.0.0.1" if self.settings.host_network else _name(node),
        }

    def _volumes(self) -> list[dict[str, Any]]:
        """Our own folders keep their paths, so that a path in a message is true on both sides."""
        own = [str(self.scratch), str(self.cache)]
        if store := store_folder(self.launch):
            own.append(store)
        mounts = [*(DockerMount(path=path, host_path=path) for path in own), *self.settings.mounts]
        return [self._volume(mount) for mount in {each.path: each for each in mounts}.values()]

    def _volume(self, mount: DockerMount) -> dict[str, Any]:
        kind = "volume" if mount.volume else "bind"
        volume = {"type": kind, "source": mount.volume or str(host_path(mount, self.home))}
        return volume | {"target": mount.path} | ({"read_only": True} if mount.read_only else {})


def store_folder(launch: Launch) -> str | None:
    """The store that a worker is given, unless that is a bucket."""
    match list(launch.arguments):
        case [_, "weightline.worker", store, *_] if store.startswith("/"):
            return store
    return None


def job_folder(home: Path, name: str) -> Path:
    return home / "jobs" / name


def host_path(mount: DockerMount, home: Path) -> Path:
    # Unlike pathlib's, it leaves an unknown ~name as it is, for the checkup to report.
    return starting_at(home.parent, mount.host_path or "")


def _name(node: int) -> str:
    """A service's name is also its address in the project's network."""
    return f"node-{node}"


def _literal(value: Any) -> Any:
    """Compose fills in `$NAME` in every value, though in no key, and turns `$$` into `$`."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value


class _Dumper(yaml.SafeDumper):
    """Compose reads a newer YAML, in which 1e3 and 0o17 are numbers."""


def _quoted_unless_plain(dumper: _Dumper, text: str) -> yaml.Node:
    is_plain = re.fullmatch(r"[A-Za-z/][\w./-]*", text, re.ASCII)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')


_Dumper.add_representer(str, _quoted_unless_plain)
