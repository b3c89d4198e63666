"""What a training is told: its length, the parameters of its key, and the options outside it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from weightline.job.stage import Params
from weightline.ml.models.context_length import default_length
from weightline.ml.models.dimensions import WIDTH_PER_LAYER
from weightline.ml.models.loading import Loading
from weightline.recipe.checkpoints import CheckpointPolicy
from weightline.recipe.compute import AUTO_STRATEGY, FSDP_STRATEGIES
from weightline.recipe.recipe import Recipe
from weightline.recipe.train import MUON
from weightline.store.manifest import Record

_DEFAULT_BATCH_SIZE = 32
# nanochat's figures, for a model that is sized by its depth.
_TOKENS_PER_PARAMETER = 20
_TOKENS_PER_STEP = 524_288

MUON_STRATEGIES = (AUTO_STRATEGY, "ddp", *FSDP_STRATEGIES)
"""ZeRO hands its optimizer flat pieces of the weights, and Muon needs whole matrices."""

_FROM_RANDOM_WEIGHTS = {
    "learning_rate": 1e-3,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 0.05,
    "weight_decay": 0.1,
    "adam_beta2": 0.95,
}
# Divided by the root of the width, this moves a square matrix as nanochat's rate of 0.02 does.
_MUON_RATE = 0.1
_STABLE_THEN_DECAYING = "warmup_stable_decay"
_DECAYING_SHARE = 0.8

_DEFAULT_TOKENS_AT_ONCE = 16_384
# About a quarter of an hour on a small CPU, and five minutes on a large GPU.
_REPAYING_FLOPS_ON_CPU, _REPAYING_FLOPS_ON_GPU = 1e14, 1e17

# By their whole names, so that a key which a later library adds is keyed until it is known here.
_OPTIONS = {
    "logs": (
        "log_level log_level_replica log_on_each_node logging_steps logging_first_step "
        "include_num_input_tokens_seen skip_memory_metrics log_completions log_multimodal "
        "log_unique_prompts num_completions_to_print"
    ),
    "validation": (
        "eval_steps eval_delay eval_on_start eval_do_concat_batches eval_use_gather_object "
        "eval_accumulation_steps per_device_eval_batch_size include_for_metrics "
        "num_generations_eval"
    ),
    "speed": (
        "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers "
        "dataloader_prefetch_factor dataloader_multiprocessing_context ddp_find_unused_parameters "
        "ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_timeout"
    ),
    "memory": (
        "gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing "
        "activation_checkpointing_kwargs torch_empty_cache_steps ds3_gather_for_generation"
    ),
    "vllm": (
        "vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_max_model_length "
        "vllm_server_timeout"
    ),
}
_OPTION_NAMES = {name for names in _OPTIONS.values() for name in names.split()}


@dataclass(frozen=True)
class Budget:
    max_length: int
    global_batch_size: int
    steps: int | None
    mean_length: float | None
    """Tokens per sequence, without padding, if that is known."""

    @property
    def tokens(self) -> int | None:
        if not (self.steps and self.mean_length):
            return None
        return round(self.steps * self.global_batch_size * self.mean_length)


def budget_of(
    recipe: Recipe,
    model_limit: int | None,
    parameters: int | None,
    train_tokens: int | None,
    train_examples: int | None = None,
) -> Budget:
    """The steps are None if they depend on something that is not known yet."""
    train, objective = recipe.train, recipe.objective
    length = train.max_length or default_length(model_limit)
    batch, on_text = global_batch_of(recipe, length), not objective.reads_rows

    if train.max_steps:
        steps: int | None = train.max_steps
    elif not on_text:
        passes = (train.num_train_epochs or 1) * objective.uses_of_a_row(train.trainer_arguments)
        steps = train_examples and math.ceil(passes * train_examples / batch)
    elif recipe.model.depth and not train.num_train_epochs:
        steps = parameters and max(1, _TOKENS_PER_PARAMETER * parameters // (batch * length))
    else:
        epochs = train.num_train_epochs or 1
        steps = train_tokens and math.ceil(epochs * train_tokens / (batch * length))

    mean_length: float | None = length if on_text else None
    # How much a model will write, nobody knows.
    if not (on_text or objective.generates) and train_tokens and train_examples:
        mean_length = train_tokens / train_examples
    return Budget(length, batch, steps and max(1, round(steps * recipe.data_fraction)), mean_length)


def global_batch_of(recipe: Recipe, length: int) -> int:
    by_depth = not recipe.objective.reads_rows and recipe.model.depth
    default = max(1, _TOKENS_PER_STEP // length) if by_depth else _DEFAULT_BATCH_SIZE
    return recipe.train.global_batch_size or default


def is_by_depth(recipe: Recipe) -> bool:
    """Whether the recipe leaves its pretraining to `model.depth`, and so gets our best."""
    train = recipe.train
    is_plain = not (recipe.objective.reads_rows or train.lora or train.command)
    return bool(recipe.model.depth and is_plain)


def trainer_settings(recipe: Recipe, steps: int) -> dict[str, Any]:
    """The recipe's trainer keys over our defaults, with a shortened schedule made to fit."""
    settings = {**_defaults(recipe), **recipe.train.trainer_arguments, "seed": recipe.train.seed}
    if recipe.train.learning_rate is not None:
        settings["learning_rate"] = recipe.train.learning_rate
    if recipe.data_fraction < 1:
        warmup = settings.get("warmup_steps") or 0
        if warmup >= 1:  # Below 1 it is a ratio, which fits any length.
            settings["warmup_steps"] = min(warmup, steps - 1)
        schedule = settings.get("lr_scheduler_kwargs")
        if isinstance(schedule, dict) and "num_decay_steps" in schedule:
            decay = min(schedule["num_decay_steps"], steps)
            settings["lr_scheduler_kwargs"] = {**schedule, "num_decay_steps": decay}
    if settings.get("lr_scheduler_type") == _STABLE_THEN_DECAYING:
        settings["lr_scheduler_kwargs"] = _with_decay(settings, steps)
    return settings


def optimizer_of(recipe: Recipe) -> str | None:
    """None for the trainer's own default, a fused AdamW."""
    takes_muon = is_by_depth(recipe) and recipe.compute.strategy in MUON_STRATEGIES
    return recipe.train.trainer_arguments.get("optim") or (MUON if takes_muon else None)


def _defaults(recipe: Recipe) -> dict[str, Any]:
    if recipe.model.source:
        rates = recipe.objective.learning_rates
        return {"learning_rate": rates.lora if recipe.train.lora else rates.whole_model}
    if not (recipe.model.depth and is_by_depth(recipe)):
        return _FROM_RANDOM_WEIGHTS
    defaults = _FROM_RANDOM_WEIGHTS | {"lr_scheduler_type": _STABLE_THEN_DECAYING}
    if optimizer_of(recipe) != MUON:
        return defaults
    rate = _MUON_RATE / math.sqrt(WIDTH_PER_LAYER * recipe.model.depth)
    return defaults | {"optim": MUON, "learning_rate": round(rate, 5)}


def _with_decay(settings: dict[str, Any], steps: int) -> Any:
    """transformers has no default for the length of the decay."""
    given = settings.get("lr_scheduler_kwargs") or {}
    if not isinstance(given, dict) or "num_decay_steps" in given:
        return given
    warmup = settings.get("warmup_steps") or 0
    after_warmup = steps - (int(warmup) if warmup >= 1 else math.ceil(warmup * steps))
    decay = max(0, min(round(_DECAYING_SHARE * steps), after_warmup))
    return {"num_decay_steps": decay, "decay_type": "linear", **given}


def repays_compiling(params: Mapping[str, Any], size: int, processes: int, on_gpu: bool) -> bool:
    """For a training with these parameters, of a model with `size` weights."""
    tokens = params["max_steps"] * params["global_batch_size"] * params["max_length"]
    threshold = _REPAYING_FLOPS_ON_GPU if on_gpu else _REPAYING_FLOPS_ON_CPU
    return bool(6 * size * tokens / processes >= threshold)


def micro_batch_size(recipe: Recipe, global_batch: int, length: int, workers: int) -> int:
    """Gradient accumulation makes up the rest, so the result must divide a worker's share."""
    if global_batch % workers:
        nearest = max(1, round(global_batch / workers)) * workers
        raise recipe.error(
            "train.global_batch_size",
            f"is {global_batch}, which {workers} workers cannot share evenly. "
            f"Use a multiple of {workers}, such as {nearest}.",
        )
    share, wanted = global_batch // workers, recipe.compute.micro_batch_size
    if wanted and share > wanted and share % wanted:
        raise recipe.error(
            "compute.micro_batch_size",
            f"is {wanted}, which does not divide a worker's {share} sequences per step. "
            f"Use {largest_divisor(share, wanted)}.",
        )
    return largest_divisor(share, wanted or max(1, _DEFAULT_TOKENS_AT_ONCE // length))


def largest_divisor(number: int, at_most: int) -> int:
    return next(size for size in range(min(number, at_most), 0, -1) if number % size == 0)


def is_option(trainer_key: str) -> bool:
    """Whether it leaves the weights as they are, but for the values in `keyed_options`."""
    return trainer_key in _OPTION_NAMES


def keyed_options(arguments: Mapping[str, Any], recipe: Recipe) -> dict[str, Any]:
    """The options among the trainer's arguments whose values do change the weights."""
    keyed: dict[str, Any] = {}
    if arguments.get("eval_on_start"):  # It draws random numbers, which moves every later one.
        keyed["eval_on_start"] = True
    for key in ("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs"):
        # The backward pass then sees another dropout than the forward pass did.
        if re.search(r"preserve_rng_state\W+(false|0)", str(arguments.get(key)), re.IGNORECASE):
            keyed[key] = {"preserve_rng_state": False}
    if recipe.compute.vllm and (limit := arguments.get("vllm_max_model_length")):
        keyed["vllm_max_model_length"] = limit  # It cuts completions short.
    return keyed


class TrainingParams(Params):
    objective: str
    max_length: int
    global_batch_size: int
    max_steps: int
    loading: Loading
    arguments: dict[str, Any]
    deepspeed: dict[str, Any] | None = None
    """What a user's DeepSpeed file says of the optimizer, scheduler and precision."""
    lora: dict[str, Any] | None = None
    """The arguments of PEFT's `LoraConfig`."""
    lora_targets: bool | None = None
    """Only for the key. Set where an earlier release adapted other layers."""
    token_rows: list[int] | None = None
    """The tokens whose rows are trained with the adapter, if the model has not learnt some."""
    load_in_4bit: bool | None = None
    packing: bool | None = None
    rewards: dict[str, Any] | None = None
    env: dict[str, str] | None = None
    """Hashes of the variables that the user's rewards may read."""
    keyed_options: dict[str, Any] | None = None
    """Only for the key. The trainer gets them with the other options."""
    master_weights: bool | None = None
    """Only for the key. Set where an earlier release may have rounded updates away."""
    resumes_every_weight: bool | None = None
    """Only for the key. Set where an earlier release resumed only part of the model."""


class AutoBounds(Record):
    """What `strategy: auto` may choose from. A value is the recipe's own, and None is open."""

    strategies: list[str]
    """From the one that shards least."""
    micro_batch_size: int | None = None
    activation_checkpointing: bool | None = None


class TrainingOptions(Record):
    arguments: dict[str, Any] = {}
    place: str = "the recipe"
    """Where the `train` section was written, for messages."""
    by_depth: bool = False
    """Whether to take the speed-ups that change the rounding: bf16 on a CPU, and compiling."""
    master_weights: bool = True
    """Marks the tasks that keep their updates under every strategy."""
    strategy: str = "ddp"
    deepspeed: dict[str, Any] | None = None
    """The whole config, under a ZeRO strategy."""
    micro_batch_size: int
    auto: AutoBounds | None = Field(None, exclude_if=lambda bounds: bounds is None)
    eval_steps: int | None = None
    checkpoints: CheckpointPolicy = CheckpointPolicy()
    pinned_steps: list[int] = []
    further_models: list[str] = Field([], exclude_if=lambda names: not names)
    """The inputs that are frozen models."""
    rewards: dict[str, Any] = {}
    """What the rewards need besides their parameters, such as a sandbox's address."""
