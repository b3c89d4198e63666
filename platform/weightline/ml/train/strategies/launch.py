"""Puts a strategy into effect on a worker, for any trainer."""

import copy
import json
import os
from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback

from weightline.base.errors import StageFailed
from weightline.job.build_context import BuildContext, RankInfo
from weightline.ml.train.device import use_device
from weightline.ml.train.library_internals import (
    is_zero3_sharded,
    local_share,
    skip_shared_memory_op,
)
from weightline.ml.train.settings import TrainingOptions, TrainingParams
from weightline.ml.train.strategies.deepspeed_ops import cache_compiled_ops
from weightline.recipe.compute import is_fsdp

CONFIG_FILE = "deepspeed.json"


def start_strategy(
    params: TrainingParams, options: TrainingOptions, work: BuildContext
) -> dict[str, Any]:
    """Prepare this process, and return the trainer arguments that select the strategy."""
    arguments = use_device(params, options, work.rank_info)
    if options.deepspeed:
        _start_deepspeed(work)
        if params.loading.dtype == "bfloat16" and not params.arguments.get("fp16"):
            arguments["bf16"] = True  # DeepSpeed casts the model to its own precision.
        return arguments | {"deepspeed": copy.deepcopy(options.deepspeed)}
    if is_fsdp(options.strategy):
        added = _start_fsdp(work.rank_info)
        accelerator = arguments.get("accelerator_config", {}) | added.pop("accelerator_config", {})
        return arguments | added | {"accelerator_config": accelerator}
    return arguments


def verify_strategy(trainer: Any, options: TrainingOptions, work: BuildContext) -> None:
    """Have the trainer verify the strategy before its first step, and keep DeepSpeed's config."""
    if is_fsdp(options.strategy) and not trainer.is_fsdp_enabled:  # The saves need its groups.
        raise _not_applied(options.strategy)
    _keep_config(trainer, work)
    trainer.add_callback(_StrategyCheck(trainer, options.strategy, work))


class _StrategyCheck(TrainerCallback):
    """Where the libraries can't apply a strategy, they fall back to DDP without a word."""

    def __init__(self, trainer: Any, strategy: str, work: BuildContext) -> None:
        self._trainer, self._strategy, self._work = trainer, strategy, work

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer, strategy, work = self._trainer, self._strategy, self._work
        parameters = list(trainer.model.parameters())
        if is_fsdp(strategy):
            applied = all(hasattr(parameter, "to_local") for parameter in parameters)
        elif strategy.startswith("zero"):
            stage = getattr(trainer.model_wrapped, "zero_optimization_stage", lambda: None)()
            sharded = all(map(is_zero3_sharded, parameters))
            applied = strategy.startswith(f"zero{stage}") and sharded == (stage == 3)
        else:
            return
        if not applied:
            raise _not_applied(strategy)
        work.out.details["parameters_on_rank_0"] = sum(local_share(p).numel() for p in parameters)
        _keep_config(trainer, work)  # By now every "auto" has its value.


def _not_applied(strategy: str) -> StageFailed:
    return StageFailed(
        f"{strategy} did not take effect on these machines. Use another compute.strategy."
    )


def _keep_config(trainer: Any, work: BuildContext) -> None:
    if plugin := trainer.args.deepspeed_plugin:
        # JSON has no infinity, which accelerate gives to `steps_per_print`.
        config = {k: v for k, v in plugin.deepspeed_config.items() if v != float("inf")}
        (work.out.folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
        work.out.outside_digest.add(CONFIG_FILE)


def _start_deepspeed(work: BuildContext) -> None:
    try:
        import deepspeed
    except ImportError as error:
        raise StageFailed(
            f"DeepSpeed can't be imported on the workers ({error}). It runs on Linux only. "
            "Install it there, or use compute.strategy: fsdp."
        ) from error

    cache_compiled_ops(work.cache_folder, work.report)
    skip_shared_memory_op()
    _group_of_one(work.rank_info)
    deepspeed.init_distributed(_backend(work.rank_info), auto_mpi_discovery=False)


def _start_fsdp(rank_info: RankInfo) -> dict[str, Any]:
    from accelerate import DistributedType, PartialState

    _group_of_one(rank_info)
    arguments = {"fsdp": True, "fsdp_config": {"version": 2}}
    # Or every rank would hold all gradients, whole, until a step's last micro-batch.
    accelerator: dict[str, Any] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    if not rank_info.uses_gpus:
        # Torch shards on CPUs as well, but accelerate asks it to only if it believes in GPUs.
        PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU
        accelerator["use_configured_state"] = True
    return arguments | {"accelerator_config": accelerator}


def _group_of_one(rank_info: RankInfo) -> None:
    """A lone process is started without torchrun, but sharding needs a process group."""
    if rank_info.world_size == 1:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
        dist.init_process_group(_backend(rank_info), store=dist.HashStore(), rank=0, world_size=1)


def _backend(rank_info: RankInfo) -> str:
    return "nccl" if rank_info.uses_gpus else "gloo"
