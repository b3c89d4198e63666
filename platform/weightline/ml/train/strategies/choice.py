"""What `compute.strategy` means for a training, and which checkpoints it can resume."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from weightline.base.errors import InputError, raise_together
from weightline.job.task import Layout, Task
from weightline.ml.models.probe import PROBE_FILE
from weightline.ml.train.optimizer_libraries import is_of_bitsandbytes
from weightline.ml.train.settings import AutoBounds, micro_batch_size
from weightline.ml.train.strategies.deepspeed_file import AUTO, BATCH_KEYS, DeepSpeedFile
from weightline.ml.train.workload import recomputes
from weightline.recipe.compute import AUTO_STRATEGY, is_fsdp
from weightline.recipe.recipe import Recipe
from weightline.store.checkpoints import COPIED, Checkpoint, Checkpoints
from weightline.store.store import Store

_CHECKPOINTING = re.compile(r"(activation|gradient)_checkpointing(_kwargs)?")
_QUANTIZED_OPTIMIZER = re.compile(r"[48]bit")
_GPU_OPTIMIZERS = ("lamb", "onebitadam", "onebitlamb", "zerooneadam")
_GPU_FEATURES = ("zero_quantized_weights", "zero_quantized_gradients")


class Strategy:
    def __init__(self, recipe: Recipe) -> None:
        self._file = file = DeepSpeedFile.of(recipe)
        written = file.layout_name if file else recipe.compute.strategy
        self.is_auto = written == AUTO_STRATEGY
        self.name = "ddp" if self.is_auto else written
        """Auto starts from ddp. The engine, which has the estimate, puts its choice in a task."""
        self.keyed = (file.keyed() or None) if file else None
        """What a user's file does to the weights, beyond what it adds to the recipe."""
        train = recipe.train.model_copy(update=file.train_settings if file else {})
        self.recipe = recipe.model_copy(update={"train": train})
        """With the literals of a user's file in its `train` section."""

    def deepspeed_config(self, on_gpu: bool = False) -> dict[str, Any] | None:
        """The trainer fills in each "auto" from its arguments."""
        if not self.name.startswith("zero"):
            return None
        config = self._file.config() if self._file else _generated(self.name, on_gpu)
        for key in (*BATCH_KEYS, "gradient_clipping"):
            config.setdefault(key, AUTO)
        for precision in ("bf16", "fp16"):
            config.setdefault(precision, {}).setdefault("enabled", AUTO)
        config.setdefault("zero_optimization", {}).setdefault("stage", 0)
        return config

    def auto_bounds(self, layout: Layout) -> AutoBounds | None:
        if not self.is_auto:
            return None
        recipe, is_open = self.recipe, self.leaves_checkpointing_open
        can_shard = layout.gpus_per_node > 0 and not recipe.model.load_in_4bit
        can_shard &= fsdp_can_run(recipe.train.trainer_arguments.get("optim"))
        return AutoBounds(
            strategies=auto_strategies(layout.nodes, layout.processes_per_node, can_shard),
            micro_batch_size=recipe.compute.micro_batch_size,
            activation_checkpointing=None
            if is_open
            else recomputes(recipe.train.trainer_arguments),
        )

    @property
    def leaves_checkpointing_open(self) -> bool:
        """Its `_kwargs` count too: some change the weights, but only where it is on."""
        written = self.recipe.train.trainer_arguments.items()
        return not any(_CHECKPOINTING.fullmatch(key) and v is not None for key, v in written)

    @property
    def leaves_micro_batch_open(self) -> bool:
        in_file = self._file and any(map(self._file.literal, BATCH_KEYS[1:]))
        return not (self.recipe.compute.micro_batch_size or in_file)

    def micro_batch_size(self, global_batch: int, length: int, workers: int) -> int:
        size = micro_batch_size(self.recipe, global_batch, length, workers)
        if (file := self._file) is None:
            return size
        share, (_, micro, accumulation) = global_batch // workers, map(file.literal, BATCH_KEYS)
        if not self.recipe.compute.micro_batch_size:
            wanted = micro or (accumulation and share // accumulation)
            size = wanted if wanted and share % wanted == 0 else size
        raise_together(
            file.problem(
                key,
                f"is {file.literal(key)}, but {global_batch} sequences per step "
                f"(train.global_batch_size) on {workers} workers, {size} at a time, "
                f'make it {value}. Use "auto".',
            )
            for key, value in zip(BATCH_KEYS, (global_batch, size, share // size), strict=True)
            if file.literal(key) not in (None, value)
        )
        return size

    def check_machines(self, layout: Layout) -> None:
        optimizer = self.recipe.train.trainer_arguments.get("optim")
        if is_fsdp(self.name) and not fsdp_can_run(optimizer):
            raise self.recipe.error(
                "train.optim",
                f"is {optimizer}, which can't update the sharded weights of {self.name}. "
                "Remove it, or use compute.strategy: ddp.",
            )
        if not layout.gpus_per_node:
            raise_together(self._needing_a_gpu())

    def _needing_a_gpu(self) -> Iterator[str]:
        advice = "needs a GPU, and this training has none. Remove it, or set compute.gpus_per_node."
        file = self._file
        if self.name != "ddp" and self.recipe.train.trainer_arguments.get("fp16"):
            text = f"under {self.name} {advice}"
            if file and file.literal("fp16.enabled"):
                yield file.problem("fp16.enabled", text)
            else:
                yield self.recipe.problem("train.fp16", text)
        if file is None:
            return
        if str(optimizer := file.literal("optimizer.type")).lower() in _GPU_OPTIMIZERS:
            yield file.problem("optimizer.type", f"is {optimizer}, which {advice}")
        for key in (f"zero_optimization.{feature}" for feature in _GPU_FEATURES):
            if file.literal(key):
                yield file.problem(key, advice)


def fsdp_can_run(optimizer: str | None) -> bool:
    """The kernels of bitsandbytes take no sharded tensors."""
    return not is_of_bitsandbytes(optimizer)


def auto_strategies(nodes: int, processes_per_node: int, can_shard: bool) -> list[str]:
    """ZeRO is never among them: it would take Muon away, and so change a key."""
    if not can_shard or nodes * processes_per_node == 1:
        return ["ddp"]
    return ["ddp", "hsdp", "fsdp"] if nodes > 1 and processes_per_node > 1 else ["ddp", "fsdp"]


def file_settings(recipe: Recipe) -> dict[str, Any]:
    """All that a user's file does to the weights. Its faults are reported by the stage."""
    try:
        file = DeepSpeedFile.of(recipe)
    except InputError:
        return {}
    return file.train_settings | file.keyed() if file else {}


def _generated(name: str, on_gpu: bool) -> dict[str, Any]:
    stage = int(name.removeprefix("zero").removesuffix("-offload"))
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": AUTO}
    if on_gpu:  # DeepSpeed does it unasked only under stage 3.
        zero["overlap_comm"] = True
    if stage == 3:
        zero |= {"stage3_prefetch_bucket_size": AUTO, "stage3_param_persistence_threshold": AUTO}
    if name.endswith("-offload"):
        for part in ("optimizer", "param"):
            zero[f"offload_{part}"] = {"device": "cpu", "pin_memory": on_gpu}
    return {"zero_optimization": zero}


def check_layout_can_resume(task: Task, store: Store) -> None:
    if not (saved := Checkpoints(store, task.key, task.generation).newest()):
        return
    strategy, workers = task.options["strategy"], task.layout.world_size
    # Of its own last checkpoint, only the model is read.
    is_loaded = saved.step < task.params["max_steps"] or saved.attempt == COPIED
    if is_loaded and not can_resume(saved, strategy, workers, task.params):
        before = layout_in_words(saved.strategy, saved.world_size)
        raise InputError(
            f"{task.made.recipe} has a checkpoint of step {saved.step} from {before}, which "
            f"{layout_in_words(strategy, workers)} cannot resume. Set compute back to {before}, "
            "or start again from step 0 with --fresh."
        )


def can_resume(saved: Checkpoint, strategy: str, workers: int, params: Mapping[str, Any]) -> bool:
    if is_fsdp(saved.strategy) and is_fsdp(strategy):  # Shards are cut anew as they load.
        return True
    is_cut_alike = saved.world_size == workers
    return saved.strategy == strategy and (is_cut_alike or _can_be_cut(saved, params))


def _can_be_cut(saved: Checkpoint, params: Mapping[str, Any]) -> bool:
    """For other processes. ZeRO's can't if the optimizer's state is quantized, or lay on NVMe."""
    if saved.strategy in ("ddp", "zero0"):  # Every process has all of it.
        return True
    optimizer = params["arguments"].get("optim") or ""
    is_quantized = bool(_QUANTIZED_OPTIMIZER.search(optimizer))
    return not (is_quantized or is_on_nvme(saved))


def is_on_nvme(saved: Checkpoint) -> bool:
    return any("/offloaded_tensors/" in file.path for file in saved.files)


def is_last(saved: Checkpoint) -> bool:
    """Only the one that ends a training has a probe."""
    return any(file.path == PROBE_FILE for file in saved.files)


def layout_in_words(strategy: str, workers: int) -> str:
    return f"{strategy} on {workers} process{'es' if workers > 1 else ''}"
