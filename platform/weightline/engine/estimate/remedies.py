"""The smallest changes to a recipe with which a training would fit its GPUs."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from weightline.engine.estimate.auto import choose, leaves_room
from weightline.engine.estimate.memory import fitting_micro_batch, peak_memory
from weightline.ml.train.settings import MUON_STRATEGIES, AutoBounds
from weightline.ml.train.strategies.choice import auto_strategies
from weightline.ml.train.workload import Workload
from weightline.recipe.compute import AUTO_STRATEGY
from weightline.recipe.gpus import Gpu
from weightline.recipe.train import MUON

_SHOWN = 4
_MOST_CHANGES = 5
_GPUS_IN_A_NODE = 8
_MOST_NODES = 64
_SHORTEST = 256
_BURDENS = {AUTO_STRATEGY: 0.5, "zero2": 2.1, "hsdp": 2.15, "fsdp": 2.2, "zero3": 2.3}
_BURDENS |= {"zero3-offload": 7}


@dataclass(frozen=True)
class Change:
    settings: Mapping[str, Any]
    """By a recipe's dotted keys."""
    fields: Mapping[str, Any]
    """The same, for a `Workload`."""
    burden: float
    """How much it is likely to be minded: speed least, then money, then another model."""
    changes_model: bool = False

    @property
    def kind(self) -> str:
        """Changes of one kind differ only in degree."""
        return self.settings.get("compute.strategy") or next(iter(self.fields))


@dataclass(frozen=True)
class Remedy:
    settings: dict[str, Any]
    memory: float
    changes_model: bool


@dataclass(frozen=True)
class Adjustable:
    """What may be changed besides the strategy and the precision."""

    micro_batch_is_auto: bool
    is_pretrained: bool
    most_gpus: int | None
    """On a cluster that is one machine."""
    strategy_is_auto: bool
    checkpointing_is_open: bool
    batch_at: Callable[[int], int]
    """The global batch at another `max_length`."""


def remedies(work: Workload, gpu: Gpu, adjustable: Adjustable) -> list[Remedy]:
    """The least burdensome first. None is another one with more changes, or with a larger one."""
    kinds = [choices for choices in _choices(work, adjustable) if choices]
    groups = (
        group
        for count in range(_MOST_CHANGES)
        for group in itertools.combinations(kinds, count + 1)
    )
    candidates = [changes for group in groups for changes in itertools.product(*group)]
    candidates.sort(key=lambda changes: sum(change.burden for change in changes))
    found: list[tuple[set[str], Remedy]] = []
    for changes in candidates:
        touched = {change.kind for change in changes}
        if any(earlier <= touched for earlier, _ in found):
            continue
        if remedy := _tried(work, changes, gpu, adjustable):
            found.append((touched, remedy))
            if len(found) == _SHOWN:
                break
    return [remedy for _, remedy in found]


def _tried(
    work: Workload, changes: tuple[Change, ...], gpu: Gpu, adjustable: Adjustable
) -> Remedy | None:
    fields = {name: value for change in changes for name, value in change.fields.items()}
    settings = {key: value for change in changes for key, value in change.settings.items()}
    tried = replace(work, **fields)
    if tried.global_batch % tried.processes:
        return None
    if tried.four_bit and (tried.shards_weights or not tried.lora):
        return None
    if adjustable.micro_batch_is_auto:
        tried = replace(tried, micro_batch=1)
    tried = replace(tried, micro_batch=min(tried.micro_batch, tried.share))
    if tried.share % tried.micro_batch:
        return None
    named = settings.get("compute.strategy")
    if named == AUTO_STRATEGY or (adjustable.strategy_is_auto and not named):
        is_open = adjustable.checkpointing_is_open and not tried.recomputes
        bounds = AutoBounds(
            strategies=auto_strategies(tried.nodes, tried.processes_per_node, not tried.four_bit),
            micro_batch_size=None if adjustable.micro_batch_is_auto else tried.micro_batch,
            activation_checkpointing=None if is_open else tried.recomputes,
        )
        tried = choose(tried, bounds, gpu).work
    elif adjustable.micro_batch_is_auto and gpu.memory and leaves_room(tried, gpu):
        tried = replace(tried, micro_batch=fitting_micro_batch(tried, gpu.memory))
    if not leaves_room(tried, gpu):
        return None
    changes_model = any(change.changes_model for change in changes)
    return Remedy(settings, peak_memory(tried, gpu.memory), changes_model)


def _choices(work: Workload, adjustable: Adjustable) -> Iterator[list[Change]]:
    """Each list holds alternatives for one setting."""
    if not adjustable.micro_batch_is_auto:
        smaller = [size for size in range(work.micro_batch - 1, 0, -1) if work.share % size == 0]
        yield [
            Change({"compute.micro_batch_size": size}, {"micro_batch": size}, 1 + 0.1 / size)
            for size in smaller
        ]
    if not work.recomputes:
        arguments = {**work.arguments, "activation_checkpointing": True}
        yield [Change({"train.activation_checkpointing": True}, {"arguments": arguments}, 2)]
    yield list(_other_strategies(work, adjustable))
    yield list(_more_gpus(work, adjustable.most_gpus))
    if work.dtype != "bfloat16" and work.has_bf16:
        yield [Change({"model.dtype": "bfloat16"}, {"dtype": "bfloat16"}, 5, True)]
    if adjustable.is_pretrained and not work.lora:
        lora = {"r": 16, "target_modules": "all-linear"}
        yield [Change({"train.lora.r": 16}, {"lora": lora}, 6, True)]
    if adjustable.is_pretrained and not work.four_bit:
        yield [Change({"model.load_in_4bit": True}, {"four_bit": True}, 6, True)]
    extra = work.completion_length
    yield [
        Change(
            {"train.max_length": length},
            {"length": length + extra, "global_batch": adjustable.batch_at(length)},
            8 + halvings,
            True,
        )
        for halvings in (1, 2, 3)
        if (length := (work.length - extra) >> halvings) >= _SHORTEST
    ]


def _other_strategies(work: Workload, adjustable: Adjustable) -> Iterator[Change]:
    uses_muon = work.arguments.get("optim") == MUON
    within_auto = auto_strategies(work.nodes, work.processes_per_node, can_shard=True)
    useless = {AUTO_STRATEGY, "fsdp", "hsdp"} if adjustable.strategy_is_auto else {work.strategy}
    useless |= {"hsdp"} - set(within_auto)
    for name, burden in _BURDENS.items():
        if name not in useless and (name in MUON_STRATEGIES or not uses_muon):
            start = "ddp" if name == AUTO_STRATEGY else name
            fields = {"strategy": start, "offloads_weights": name.endswith("-offload")}
            yield Change({"compute.strategy": name}, fields, burden)


def _more_gpus(work: Workload, most: int | None) -> Iterator[Change]:
    nodes, each = work.nodes, work.processes_per_node
    for doublings in itertools.count(1):
        nodes, each = (nodes, 2 * each) if 2 * each <= _GPUS_IN_A_NODE else (2 * nodes, each)
        if work.global_batch % (nodes * each) or nodes * each > (most or _MOST_NODES * each):
            return
        settings = {"compute.nodes": nodes} if nodes != work.nodes else {}
        if each != work.processes_per_node:
            settings["compute.gpus_per_node"] = each
        yield Change(settings, {"nodes": nodes, "processes_per_node": each}, 3 + doublings)
