"""What is known of a training before it runs, and what `plan` and `run` warn of.

An estimate can be wrong, so none of it refuses a run.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from weightline.base.units import format_bytes, format_count
from weightline.ml.data.readers.formats import COLUMNAR, format_of, is_compressed, is_converted
from weightline.ml.data.sources.local import is_archive, split_at_archive, sweep
from weightline.recipe.recipe import Recipe
from weightline.runtime.spending import format_money
from weightline.store.filesystems import is_url

_MOST_EPOCHS = 10


@dataclass(frozen=True)
class Estimate:
    """Its fields are those of `plan --json`. None is unknown. A GB is 10^9 bytes."""

    parameters: int | None = None
    """How many parameters the model has."""
    steps: int | None = None
    """How many steps the training has."""
    tokens: int | None = None
    """How many tokens it trains on."""
    memory_gb: float | None = None
    """The peak memory of each GPU. Without GPUs, that of each process."""
    hours: float | None = None
    """How long the remaining steps take."""
    cost: float | None = None
    """What those hours cost, at the cluster's `price_per_gpu_hour`."""

    cluster: str | None = None
    """The cluster that trains."""
    gpu: str | None = None
    """Its kind of GPU."""
    gpus: int | None = None
    """How many GPUs the training takes in all."""
    gpu_memory_gb: float | None = None
    """The memory that each of them has."""
    memory_parts_gb: dict[str, float] | None = None
    """The parts of `memory_gb` by name, such as `weights`, `optimizer` and `activations`.
    `reference`, `teacher` and `reward_model` are further models. `loss` is the logits and their
    gradients, and `buffers` is what a strategy and autocast copy. `generation` or `vllm` is what
    writing completions takes. `overhead` is the runtime and the allocator's slack."""
    fits: bool | None = None
    """Whether `memory_gb` fits into `gpu_memory_gb`."""
    would_fit: list[dict[str, Any]] = field(default_factory=list)
    """If it does not fit, changes that would. Each has the recipe keys to `set`, the `memory_gb`
    that results, and whether it `changes_model`."""
    strategy: str | None = None
    """The strategy that it runs with, such as `ddp` or `fsdp`."""
    activation_checkpointing: bool | None = None
    """Whether it recomputes activations to save memory."""
    auto_reason: str | None = None
    """Why `strategy: auto` chose these two and the micro-batch, in words."""
    micro_batch_size: int | None = None
    """How many sequences a process takes at once."""
    accumulation_steps: int | None = None
    """How many micro-batches a process takes in each step."""
    epochs: float | None = None
    """How many passes it makes over the data."""
    steps_done: int = 0
    """How many steps a checkpoint holds already."""
    hours_from: Literal["measured", "flops"] | None = None
    """Whether `hours` rests on a measured speed, or on the GPU's FLOPS."""
    hours_basis: str | None = None
    """Where `hours` comes from, or why it is unknown, in words."""
    cost_per_hour: float | None = None
    """What the training's machines cost in an hour."""
    cost_per_job: float | None = None
    """What one job costs that runs until `compute.time_limit`, if that is set."""
    spent: float | None = None
    """What earlier attempts have cost, if `compute.max_cost` is set."""
    host_memory_gb: float | None = None
    """The host memory that the training uses on a node."""
    scratch_gb: float | None = None
    """The scratch disk that it uses on a node."""
    checkpoint_gb: float | None = None
    """The size of one checkpoint."""
    checkpoint_per_node_gb: float | None = None
    """How much of one checkpoint the first node writes and uploads."""
    checkpoint_storage_gb: float | None = None
    """The most that its checkpoints take in the store."""
    warnings: list[str] = field(default_factory=list)
    """What looks wrong with the training, in words."""


def in_gb(size: float) -> float:
    return rounded(size / 1e9)


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def depth_sets_the_steps(recipe: Recipe) -> bool:
    train = recipe.train
    is_told = train.max_steps or train.num_train_epochs or train.command
    return bool(recipe.model.depth) and not (recipe.objective.reads_rows or is_told)


def _repetition_warnings(needs: Estimate, recipe: Recipe) -> Iterator[str]:
    if not (needs.tokens and depth_sets_the_steps(recipe)):
        return
    epochs, bound = needs.epochs, "about"
    if epochs is None and (size := _text_bytes(recipe, needs.tokens // _MOST_EPOCHS)):
        epochs, bound = needs.tokens / size, "at least"  # A token is a byte or more.
    if epochs and epochs > _MOST_EPOCHS:
        yield recipe.problem(
            "model.depth",
            f"is {recipe.model.depth}, which trains on {format_count(needs.tokens)} tokens: "
            f"{bound} {epochs:,.0f} passes over this data. Add data, lower the depth, "
            "or set train.num_train_epochs.",
        )


def _text_bytes(recipe: Recipe, enough: int) -> int | None:
    """None if that is enough, or if the sizes of local files can't tell."""
    total = 0
    for source in recipe.data.sources if recipe.data else []:
        if not source.files or any(map(is_url, source.files)):
            return None
        entries = (split_at_archive(recipe.root, entry)[0] for entry in source.files)
        for path in (path for entry in entries for path in sweep(recipe.root, entry)):
            if is_archive(path):
                return None
            total += Path(path).stat().st_size
            if (
                total >= enough
                or is_compressed(path)
                or is_converted(path)
                or format_of(path) in COLUMNAR
            ):
                return None
    return total


def warnings_about(needs: Estimate, recipe: Recipe) -> Iterator[str]:
    if needs.fits is False:
        yield _does_not_fit(needs, recipe.name)
    limit, total = recipe.compute.max_cost, (needs.spent or 0) + (needs.cost or 0)
    if limit and total > limit:
        yield recipe.problem(
            "compute.max_cost",
            f"is {format_money(limit)}, but the training will cost about {format_money(total)}, "
            "so it will save and stop before its end.",
        )
    yield from _repetition_warnings(needs, recipe)


def format_gb(size: float | None) -> str:
    return format_bytes(round((size or 0) * 1e9))


def _does_not_fit(needs: Estimate, name: str) -> str:
    text = (
        f"{name} will not fit: it needs about {format_gb(needs.memory_gb)} per GPU, "
        f"and one {needs.gpu} has {format_gb(needs.gpu_memory_gb)}."
    )
    if not needs.would_fit:
        return f"{text} No few changes would help. Use a smaller model, or larger GPUs."
    lines = [
        f"  {format_gb(each['memory_gb']):>7}  {_flags(each['set'])}"
        + "  (changes the result)" * each["changes_model"]
        for each in needs.would_fit
    ]
    return "\n".join([f"{text} Each of these would:", *lines])


def _flags(settings: dict[str, Any]) -> str:
    values = {key: v if isinstance(v, str) else json.dumps(v) for key, v in settings.items()}
    return " ".join(f"--set {key}={value}" for key, value in values.items())
