"""Whether a training by release 0.1.0 can be reused, or needs a new key.

That release rounded small updates away in bfloat16, its adapters missed experts or reached routers
and towers, and it resumed only part of some models. `plan` imports this, so it stays light.
"""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from weightline.job.curve_summary import Summarizer
from weightline.job.task import attempts, last_attempt
from weightline.ml.models.dimensions import Dimensions
from weightline.ml.models.files import ADAPTER_CONFIG
from weightline.ml.models.parts import in_router
from weightline.ml.train.settings import TrainingParams
from weightline.ml.train.workload import trains_loaded_weights
from weightline.store.manifest import Manifest
from weightline.store.store import Store

MASTER_WEIGHTS_MARK = "master_weights"
"""In a task's options and its artifact's details. Release 0.1.0 wrote it in neither."""


def needs_master_weights(params: TrainingParams, by_trl: bool) -> bool:
    return _loads_narrow(params) or (by_trl and _trl_narrows(params, on_gpu=True))


def kept_its_updates(params: TrainingParams, by_trl: bool, key: str, store: Store) -> bool:
    """Whether there is work under `key`, finished or not, that lost nothing to rounding."""
    if manifest := store.manifest("weights", key):
        ran_as = manifest.details.get("ran_as") or {}
        marked, strategy = MASTER_WEIGHTS_MARK in manifest.details, ran_as.get("strategy")
        on_gpu = ran_as.get("on_gpu")
    elif attempt := last_attempt(store, key):
        task = attempt.task
        marked, strategy = MASTER_WEIGHTS_MARK in task.options, task.options.get("strategy")
        on_gpu = task.layout.gpus_per_node > 0
    else:
        return False
    if marked or str(strategy).startswith("zero"):
        return True
    if strategy == "fsdp":  # accelerate widens the weights, but only under mixed precision.
        return bool(params.arguments.get("bf16", on_gpu) or params.arguments.get("fp16"))
    return not (_loads_narrow(params) or (by_trl and _trl_narrows(params, bool(on_gpu))))


def _loads_narrow(params: TrainingParams) -> bool:
    return params.loading.dtype == "bfloat16" and trains_loaded_weights(params.lora)


def _trl_narrows(params: TrainingParams, on_gpu: bool) -> bool:
    """Under bf16, TRL rounds the adapter of a four-bit model."""
    in_bf16 = params.arguments.get("bf16", on_gpu and not params.arguments.get("fp16"))
    return bool(params.load_in_4bit and in_bf16)


def needs_other_targets(lora: Mapping[str, Any], start: Manifest, key: str, store: Store) -> bool:
    """`key` is that of the training as it was then. A finished one that was right is kept."""
    if "shape" not in start.details:
        return False
    dimensions = Dimensions(**start.details["shape"])
    adapts_mixture = dimensions.is_mixture and lora["target_modules"] == "all-linear"
    if not (adapts_mixture or dimensions.has_towers):
        return False
    if not (before := store.manifest("weights", key)):
        return True  # A checkpoint of it would not fit today's adapter.
    # An adapter on a tower got no gradient, and so changed nothing.
    return adapts_mixture and not _had_experts_and_no_router(before, dimensions, store)


def _had_experts_and_no_router(weights: Manifest, dimensions: Dimensions, store: Store) -> bool:
    (file,) = (each for each in weights.files if each.path == ADAPTER_CONFIG)
    config = json.loads(store.storage.read(str(file.stored_at)) or "{}")
    stacks = config.get("target_parameters") or []
    has_experts = any("proj" in name for name in stacks) or not dimensions.expert_parameters
    return has_experts and not any(map(in_router, [*stacks, *config.get("target_modules", [])]))


def was_resumed_in_part(start: Manifest, key: str, store: Store) -> bool:
    """Under ddp, a resume skipped each tensor that its file names otherwise than the model does."""
    if "shape" not in start.details or not _was_resumed_under_ddp(key, store):
        return False
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    dimensions = Dimensions(**start.details["shape"])
    return dimensions.has_towers or bool(get_checkpoint_conversion_mapping(dimensions.model_type))


def _was_resumed_under_ddp(key: str, store: Store) -> bool:
    if manifest := store.manifest("weights", key):
        strategy = (manifest.details.get("ran_as") or {}).get("strategy")
        is_earlier = MASTER_WEIGHTS_MARK not in manifest.details
        return is_earlier and strategy == "ddp" and bool(manifest.metrics.get("resumed_from_step"))
    retries = attempts(store, key)[1:]
    earlier = itertools.takewhile(lambda a: MASTER_WEIGHTS_MARK not in a.task.options, retries)
    return any(
        each.task.options.get("strategy") == "ddp" and Summarizer.stored(each, 0).start()
        for each in earlier
    )
