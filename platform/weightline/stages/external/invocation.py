"""The exact words and variables with which a command starts."""

import itertools
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from weightline.base.hashing import fingerprint
from weightline.job.build_context import BuildContext
from weightline.job.task import Layout
from weightline.stages.external.adapters.base import Adapter, Run
from weightline.stages.external.files import unpack_source
from weightline.stages.external.request import ROLES, SOURCE, CommandParams, input_role
from weightline.stages.external.words import fill, followed_by, stopping_on_failure
from weightline.store.manifest import StoredFile, content_digest

OWN_PLACES = ("output", "cache", "source", "resume")
MACHINE_VALUES = (
    "nodes",
    "node_rank",
    "processes_per_node",
    "world_size",
    "master_addr",
    "master_port",
    "save_steps",
)
BATCH_VALUES = ("micro_batch_size", "gradient_accumulation_steps")

DEFAULT_SAVE_STEPS = 500

_MODELS = ("init_checkpoint", "weights", "hf_export")
_MOST_DATA_COPIED = 2**30


def places_of(params: CommandParams, work: BuildContext, output: Path) -> dict[str, str]:
    """Fetches all that the command may read."""
    # Beside the compiled ops, so that `--clear-cache` drops both.
    cache = work.cache_folder / "ops" / "commands" / fingerprint(work.options["recipe"])[:16]
    for folder in (cache, output):
        folder.mkdir(parents=True, exist_ok=True)
    programs = params.programs or []
    source = unpack_source(work.inputs.get(SOURCE), programs, work.scratch / SOURCE)
    folders = {role: work.inputs[role].folder() for role in {*ROLES.values()} & {*work.inputs}}
    places = {name: folders[role] for name, role in ROLES.items() if role in folders}
    for name, single in (params.inputs or {}).items():
        folders[input_role(name)] = work.inputs[input_role(name)].folder()
        places[name] = folders[input_role(name)] / single
    for role, folder in folders.items():
        size = sum(file.size for file in work.inputs[role].files.values())
        if params.command and (role in _MODELS or size <= _MOST_DATA_COPIED):
            copy_links(folder)
    roles = {name: input_role(name) for name in params.inputs or {}} | {SOURCE: SOURCE}
    work.out.details["read"] = {
        name: _summary(list(work.inputs[role].files.values()))
        for name, role in roles.items()
        if role in work.inputs and work.inputs[role].files
    }
    places |= {"output": output, "cache": cache, "source": source}
    return {name: str(path) for name, path in places.items()}


def copy_links(folder: Path) -> None:
    """A command that edits an input, as converters do with a config, must not reach the store."""
    for link in [path for path in folder.rglob("*") if path.is_symlink()]:
        original = link.resolve()
        link.unlink()
        shutil.copyfile(original, link)


def stored_places(places: Mapping[str, str]) -> list[str]:
    return [place for name, place in places.items() if name not in OWN_PLACES]


def machine_values(layout: Layout, node: int | str, address: str, port: str) -> dict[str, str]:
    values = (layout.nodes, node, layout.processes_per_node, layout.world_size, address, port)
    return dict(zip(MACHINE_VALUES, map(str, values), strict=False))


def command_line(
    params: CommandParams, run: Run, machines: Mapping[str, str], adapter: Adapter | None = None
) -> list[str]:
    """`adapter` is given for the trainer alone."""
    values = {**(params.values or {}), **machines, **run.places, "resume": ""}
    values["save_steps"] = str(run.checkpoints.every_steps or DEFAULT_SAVE_STEPS)
    if adapter and run.resume_step is not None:
        values["resume"] = str(adapter.path_of(run.output, run.resume_step))
    if run.micro_batch_size and (batch := run.size.global_batch_size):
        passes = batch // (run.micro_batch_size * run.world_size)
        values |= dict(zip(BATCH_VALUES, map(str, (run.micro_batch_size, passes)), strict=True))
    added = adapter.arguments(run) if adapter else []
    words = followed_by(
        fill(params.command, values), [*added, *fill(params.arguments or [], values)]
    )
    return stopping_on_failure(words, Path(run.places["source"]))


def environments(run: Run, machines: Mapping[str, str], each_process: bool) -> list[dict[str, str]]:
    """One for each process that is started on this node."""
    shared = {k: v for k, v in os.environ.items() if k not in ("RANK", "LOCAL_RANK", "WORLD_SIZE")}
    shared |= {
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": _in_front(run.places["source"], "PYTHONPATH"),
        # `python` and `torchrun` are those beside weightline, even in an inactive environment.
        "PATH": _in_front(str(Path(sys.executable).parent), "PATH"),
        "MASTER_ADDR": machines["master_addr"],
        "MASTER_PORT": machines["master_port"],
        "NODE_RANK": machines["node_rank"],
    }
    if not each_process:
        # torchrun takes the defaults of its options from these.
        options = {
            "NNODES": "nodes",
            "NPROC_PER_NODE": "processes_per_node",
            "NODE_RANK": "node_rank",
            "MASTER_ADDR": "master_addr",
            "MASTER_PORT": "master_port",
        }
        return [shared | {f"PET_{option}": machines[name] for option, name in options.items()}]
    gang = {
        "WORLD_SIZE": str(run.world_size),
        "LOCAL_WORLD_SIZE": str(len(run.ranks)),
        "GROUP_RANK": machines["node_rank"],
    }
    return [
        shared | gang | {"RANK": str(rank), "LOCAL_RANK": str(local)}
        for local, rank in enumerate(run.ranks)
    ]


def _summary(files: list[StoredFile]) -> dict[str, Any]:
    """For lineage: a manifest otherwise has only the digest of such files."""
    sources = [(file.source or file.path).split("/") for file in files]
    shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*sources, strict=False))
    return {
        "from": "/".join(parts[0] for parts in shared) or ".",
        "files": len(files),
        "bytes": sum(file.size for file in files),
        "digest": content_digest(files),
        "versions": fingerprint(sorted(file.version or "" for file in files)),
    }


def _in_front(folder: str, variable: str) -> str:
    folders = [each for each in os.environ.get(variable, "").split(os.pathsep) if each]
    return os.pathsep.join(folders if folder in folders else [folder, *folders])
