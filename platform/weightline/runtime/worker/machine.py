"""What a node has to work with, checked before any of it is used."""

import contextlib
import itertools
import os
import platform
import socket
from collections import Counter
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version

from weightline import __version__
from weightline.base.errors import StageFailed
from weightline.base.units import format_bytes
from weightline.store.manifest import Machine

_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def host_name() -> str:
    """In a pod, the machine's name is not the hostname."""
    return os.environ.get("WEIGHTLINE_HOST") or socket.gethostname()


def listed_gpus(text: str) -> list[str]:
    """Indexes, UUIDs or MIG ids. As for CUDA, the list ends at an entry that is none."""
    entries = (entry.strip() for entry in text.split(","))
    return list(itertools.takewhile(lambda entry: entry not in ("", "-1", "NoDevFiles"), entries))


def only_gpus(count: int, env: Mapping[str, str]) -> dict[str, str]:
    """The variables that leave a process the first `count` of the GPUs that `env` shows."""
    # AMD's runtime heeds both, and its own first.
    given = {name: env[name] for name in _VISIBLE if name in env}
    given = given or {_VISIBLE[0]: ",".join(map(str, range(count)))}
    return {name: ",".join(listed_gpus(text)[:count]) for name, text in given.items()}


def expandable_segments(env: Mapping[str, str]) -> dict[str, str]:
    """The variable that keeps batches of changing lengths from fragmenting a GPU's memory."""
    is_settled = any(name in env for name in _ALLOCATOR)
    return {} if is_settled else {_ALLOCATOR[0]: "expandable_segments:True"}


def inspect_machine(with_gpus: bool) -> Machine:
    """Importing torch takes seconds, so only a task with GPUs does. That starts CUDA."""
    versions = {"weightline": __version__, "python": platform.python_version()}
    for name in ("torch", "transformers"):
        with contextlib.suppress(PackageNotFoundError):
            versions[name] = version(name)
    if not with_gpus:
        return Machine(host=host_name(), versions=versions)

    import torch

    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    devices = map(torch.cuda.get_device_properties, range(count))
    gpus = [f"{device.name} ({format_bytes(device.total_memory)})" for device in devices]
    return Machine(host=host_name(), gpus=gpus, versions=versions)


def describe_machine(machine: Machine) -> str:
    gpus = ", ".join(f"{count} x {name}" for name, count in Counter(machine.gpus).items())
    versions = ", ".join(f"{name} {number}" for name, number in machine.versions.items())
    return f"{machine.host}: {gpus or 'no GPU'}; {versions}"


def require_gpus(machine: Machine, wanted: int) -> None:
    if len(machine.gpus) >= wanted:
        return
    if machine.gpus:
        fix = "Lower compute.gpus_per_node, or check CUDA_VISIBLE_DEVICES."
    elif cuda := machine.versions.get("cuda"):
        fix = (
            f"Check that the node's driver supports CUDA {cuda}, "
            "and that the container runtime and CUDA_VISIBLE_DEVICES pass the GPUs on."
        )
    else:
        fix = "Its torch was built without CUDA. Give the workers a CUDA build."
    raise StageFailed(
        f"the task asked for {wanted} GPU{'s' * (wanted > 1)} per node, but torch sees "
        f"{len(machine.gpus) or 'none'}. {fix} To run on CPUs, set compute.gpus_per_node: 0."
    )
