"""Shards a model with torch's FSDP, layer by layer, and fills each rank's shards."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from transformers.modeling_layers import GradientCheckpointingLayer

from weightline.ml.models.parts import in_one_expert, sharded_axis
from weightline.ml.models.stored_tensor import rows_of
from weightline.ml.train.device import widen
from weightline.ml.train.library_internals import layer_classes_of, settle_fsdp_dtypes


def device_mesh(device_type: str, replicas: int) -> DeviceMesh:
    """Neighbouring ranks share one replica, so that with one for each node, shards stay in it."""
    shards = dist.get_world_size() // replicas
    if replicas == 1:
        return init_device_mesh(device_type, (shards,), mesh_dim_names=("shard",))
    return init_device_mesh(device_type, (replicas, shards), mesh_dim_names=("replicate", "shard"))


def compute_dtype_of(arguments: Mapping[str, Any]) -> torch.dtype | None:
    """None without mixed precision."""
    if arguments.get("fp16"):
        return torch.float16
    return torch.bfloat16 if arguments.get("bf16") else None


def shard(
    model: Any,
    mesh: DeviceMesh,
    compute_dtype: torch.dtype | None,
    on_progress: Callable[[], None] = lambda: None,
) -> None:
    """Its parameters may be stored, in memory, or on the meta device, which leaves shards empty.

    Afterwards each is a shard, except during its own unit's forward and backward pass.
    """
    sources = dict(model.named_parameters())
    _move_parameters_to_meta(model)
    widen(model, autocasts=compute_dtype is not None)
    precision = MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=torch.float32)
    for unit in [*_units(model), model]:
        sharded = fully_shard(
            unit,
            mesh=mesh,
            mp_policy=precision,
            reshard_after_forward=True,
            shard_placement_fn=lambda each: Shard(sharded_axis(each.shape, mesh.shape[-1])),
        )
        if unit is not model and any(in_one_expert(path) for path, _ in unit.named_parameters()):
            # An expert may get no token on one rank, and all ranks must reduce the same tensors.
            sharded.set_reduce_scatter_unused_params(True)
    _allocate(model, mesh.device_type)
    for name, parameter in model.named_parameters():
        if not (source := sources.pop(name)).is_meta:
            _fill(parameter, source, mesh)
        on_progress()


def shard_for_training(trainer: Any, mesh: DeviceMesh, on_progress: Callable[[], None]) -> None:
    """For a trainer that has no optimizer yet. accelerate leaves a sharded model as it is."""
    model, given = trainer.model, trainer.args
    # Sharding widens what is trained, and the finished model is rounded back.
    trainer.loaded_dtypes = {name: each.dtype for name, each in model.state_dict().items()}
    shard(model, mesh, compute_dtype_of(vars(given)), on_progress)
    settle_fsdp_dtypes(model)
    _keep_parameters_of_optimizer(trainer)
    # Each token gathers the layers, so a rank whose completions have ended must go on with them.
    if hasattr(model, "generate"):
        model.generate = functools.partial(model.generate, synced_gpus=True)
    if mesh.ndim == 2:
        _reduce_across_nodes_once_a_step(trainer)


def _keep_parameters_of_optimizer(trainer: Any) -> None:
    """accelerate looks each one up again by its address, which all empty shards have in common.

    A rank has such shards where there are more ranks than rows, as in an adapter.
    """
    prepare = trainer.accelerator.prepare

    def keeping(*args: Any, **kwargs: Any) -> Any:
        optimizers = [each for each in args if isinstance(each, torch.optim.Optimizer)]
        before = [list(group["params"]) for each in optimizers for group in each.param_groups]
        prepared = prepare(*args, **kwargs)
        groups = (group for each in optimizers for group in each.param_groups)
        for group, parameters in zip(groups, before, strict=True):
            group["params"] = parameters
        return prepared

    trainer.accelerator.prepare = keeping


def _reduce_across_nodes_once_a_step(trainer: Any) -> None:
    training_step = trainer.training_step

    def step(*args: Any, **kwargs: Any) -> torch.Tensor:
        trainer.model.set_requires_all_reduce(trainer.accelerator.sync_gradients)
        return training_step(*args, **kwargs)

    trainer.training_step = step


def _units(model: Any) -> list[nn.Module]:
    """What is gathered apart from the rest. The head is not, as losses read its weight directly."""
    embedding, marked = model.get_input_embeddings(), layer_classes_of(model)
    everywhere = _uses(model)

    def outermost(parent: nn.Module) -> Iterator[nn.Module]:
        for module in parent.children():
            is_layer = isinstance(module, GradientCheckpointingLayer)
            if is_layer or module is embedding or type(module).__name__ in marked:
                yield module
            else:
                yield from outermost(module)

    # A weight that is tied to another module's stays with the rest, which is gathered throughout.
    return [
        module
        for module in outermost(model)
        if all(everywhere[each] == count for each, count in _uses(module).items())
    ]


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))


def _move_parameters_to_meta(model: nn.Module) -> None:
    """`model.to` would untie weights, and lose the buffers that no file holds."""
    empty = {
        each: nn.Parameter(
            torch.empty(each.shape, dtype=each.dtype, device="meta"), each.requires_grad
        )
        for each in model.parameters()
    }
    for module in model.modules():
        for name, each in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, empty[each])


@torch.no_grad()
def _allocate(model: nn.Module, device: str) -> None:
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=device)
    for name, values in buffers.items():
        if not values.is_meta:
            model.get_buffer(name).copy_(values)


@torch.no_grad()
def _fill(parameter: Any, source: torch.Tensor, mesh: DeviceMesh) -> None:
    """FSDP cuts rows as `torch.chunk` does, so the last ranks may get fewer, or none."""
    own, axis = parameter.to_local(), parameter.placements[-1].dim
    first = mesh.get_local_rank("shard") * math.ceil(source.shape[axis] / mesh.shape[-1])
    rows = slice(first, first + own.shape[axis])
    if axis == 0:
        own.copy_(rows_of(source, rows))
    else:
        for index, expert in enumerate(own):
            expert.copy_(rows_of(source, slice(index, index + 1))[0, rows])
