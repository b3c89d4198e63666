"""Trainings on several ranks and nodes that start at once, as forks, and need no agent.

The ranks are real, and nodes share only the store. Use it under `forking("support.gangs")`.
"""

import contextlib
import os
import shutil
import socket
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from support.forks import Fork, kill
from support.stages import Workshop
from weightline.engine.execute import execute
from weightline.engine.plan import decide_by_key
from weightline.engine.project import Project
from weightline.engine.resolver import Resolver
from weightline.job.build_context import RankInfo
from weightline.job.events import Reporter
from weightline.job.node import Node, Recovery, StoppedEarly
from weightline.job.stage import StageRef
from weightline.job.task import Attempt, Result, Task, attempts
from weightline.runtime.worker.faults import describe_fault
from weightline.store.checkpoints import Checkpoints
from weightline.store.manifest import Manifest, content_digest
from weightline.store.shared import SharedFiles
from weightline.store.store import Store


def warm_up():
    import peft  # noqa: F401
    from transformers import LlamaForCausalLM  # noqa: F401
    from trl import DPOTrainer, GRPOTrainer, KTOTrainer, SFTTrainer  # noqa: F401

    import weightline.ml.train.loop  # noqa: F401

    with contextlib.suppress(ImportError):  # accelerate imports it wherever it is installed.
        import deepspeed  # noqa: F401


@dataclass
class Rank:
    result: Result | None
    fault: dict | None
    events: list
    fetched: set
    """The files of a checkpoint that its node has downloaded."""
    seen: object
    """What `watch` yielded."""


@dataclass
class Trained:
    shop: Workshop
    task: Task
    ranks: list[Rank]

    @property
    def result(self):
        assert [rank.fault for rank in self.ranks if rank.fault] == []
        return self.ranks[0].result

    @property
    def checkpoints(self):
        return Checkpoints(self.shop.store, self.task.key, self.task.generation)

    @property
    def tensors(self):
        folder = self.shop.artifact(self.result.files).folder()
        return {n: t for f in folder.glob("*model*.safetensors") for n, t in load_file(f).items()}

    @property
    def losses(self):
        assert self.result
        logged = (event.data for event in self.ranks[0].events if event.kind == "metrics")
        return {each["step"]: each["values"]["loss"] for each in logged if "loss" in each["values"]}

    def publish(self):
        task, result = self.task, self.result
        of_task = ("stage", "version", "key", "params", "inputs", "made")
        manifest = Manifest(
            **{name: getattr(task, name) for name in of_task},
            **{name: getattr(result, name) for name in ("folder", "files", "metrics", "details")},
            digest=content_digest(result.files),
        )
        self.shop.store.publish(manifest)

    def forget_after(self, step):
        """As if it had been killed once that step was stored."""
        for each in self.checkpoints.complete():
            if each.step > step:
                self.checkpoints.remove(each)


def task_of(shop, recipe):
    project = Project(shop.root)
    project.store = shop.store
    resolver = Resolver(project)
    fetched = [name for name, each in recipe.further_models.items() if not each.link]
    for stage in ("corpus", "tokenizer", "dataset", "init_checkpoint", *fetched):
        resolver.resolved[StageRef(recipe.name, stage)] = shop.build(recipe, stage).manifest
    for name in (each.link.name for each in recipe.further_models.values() if each.link):
        export = shop.build(shop.recipe(name), "hf_export")
        resolver.resolved[StageRef(name, "hf_export")] = export.manifest
    task = decide_by_key(resolver, resolver.resolve(StageRef(recipe.name, "weights"))).task()
    for files in task.attachments.values():
        for file in files:
            resolver.local_files.copy_to_store(file, SharedFiles(shop.store))
    return task


def train_gang(shop, recipe, watch=contextlib.nullcontext):
    """Go on from the store's newest checkpoint. Each rank trains inside `watch()`."""
    task = task_of(shop, recipe)
    number = len(attempts(shop.store, task.key)) + 1
    task = task.model_copy(update={"attempt": number, "name": f"gang-{number}"})
    Attempt(shop.store, task.key, number).record(task)
    scratch = Path(tempfile.mkdtemp(dir=shop.root))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    forks = [
        Fork(_rank, shop.store.storage.url, task, rank, port, scratch, watch)
        for rank in range(task.layout.world_size)
    ]
    try:
        return Trained(shop, task, [fork.result() for fork in forks])
    finally:
        for fork in forks:
            kill(fork.identity)


class _UploadingAtOnce(Recovery):
    fetched = frozenset()

    def fetch(self, checkpoint, folder, needed):
        self.fetched |= {file.path for file in checkpoint.files if needed(file)}
        super().fetch(checkpoint, folder, needed)

    def hand_over(self, folder, save):
        node = self._node
        folder.mkdir(parents=True, exist_ok=True)
        node.checkpoints.upload(folder, save, node.task.attempt, node.index, node.task.layout.nodes)
        shutil.rmtree(folder)


def _rank(url, task, rank, port, scratch, watch):
    import torch

    torch.set_num_threads(1)
    size, per_node = task.layout.world_size, task.layout.processes_per_node
    index, local_rank = divmod(rank, per_node)
    given = {"WEIGHTLINE_NODE": index, "WEIGHTLINE_SCRATCH": scratch, "OMP_NUM_THREADS": 1}
    given["WEIGHTLINE_CACHE"] = scratch / f"cache-{index}"
    if size > 1:
        given |= {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        given |= {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": per_node, "GROUP_RANK": index}
    os.environ.update({name: str(value) for name, value in given.items()})
    node, events = Node(Store(url), task.key, task.attempt), []
    recovery, report = _UploadingAtOnce(node), Reporter(events.append, index, rank)
    rank_info = RankInfo(rank=rank, world_size=size, local_rank=local_rank)
    result = fault = None
    with watch() as seen:
        try:
            result = execute(task, node.store, node.cache, node.folder, report, rank_info, recovery)
        except StoppedEarly:
            pass
        except Exception as error:
            fault = describe_fault(error)
            traceback.print_exc()
    return Rank(result, fault, events, set(recovery.fetched), seen)
