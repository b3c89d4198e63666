"""The size, memory, time and cost of a recipe's training, as far as they are known beforehand."""

import contextlib
import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from weightline.base.errors import InputError
from weightline.engine.continuation import continuation_of
from weightline.engine.estimate.auto import Choice, choose
from weightline.engine.estimate.duration import (
    Measurements,
    Pace,
    as_measurement,
    measured_pace,
    outside_pace,
    own_pace,
    pace_by_flops,
)
from weightline.engine.estimate.earlier import as_earlier
from weightline.engine.estimate.host import (
    checkpoint_bytes,
    checkpoint_bytes_on_a_node,
    host_bytes,
    largest_part,
    scratch_bytes,
    stored_bytes,
)
from weightline.engine.estimate.memory import fitting_micro_batch, memory_parts
from weightline.engine.estimate.needs import (
    Estimate,
    depth_sets_the_steps,
    in_gb,
    rounded,
    warnings_about,
)
from weightline.engine.estimate.remedies import Adjustable, remedies
from weightline.engine.graph import inputs_of
from weightline.engine.placement import Clusters, Placement
from weightline.engine.resolver import Resolver
from weightline.job.needs import ModelSize
from weightline.job.stage import StageRef
from weightline.job.task import Attempt, Layout, Task, last_attempt
from weightline.ml.models.architecture import model_dimensions, model_max_length
from weightline.ml.models.context_length import completion_length
from weightline.ml.models.dimensions import Dimensions
from weightline.ml.objectives import OBJECTIVES
from weightline.ml.train.schedule import Schedule
from weightline.ml.train.settings import (
    Budget,
    budget_of,
    global_batch_of,
    optimizer_of,
    trainer_settings,
)
from weightline.ml.train.setup import shape_of
from weightline.ml.train.strategies.choice import Strategy
from weightline.ml.train.token_rows import rows_to_train
from weightline.ml.train.workload import Frozen, Workload
from weightline.recipe.gpus import Gpu
from weightline.recipe.recipe import Recipe
from weightline.runtime.spending import CostLimit, billed_units
from weightline.stages import stage_named, training_stage
from weightline.stages.external.adapters.base import Size
from weightline.stages.external.request import size_of, trainer_params
from weightline.store.checkpoints import Checkpoint, Checkpoints

_SHORT_RUN = "a short run (--data-fraction) will do"

_MANY_STEPS = 10**9


def workload_of(
    recipe: Recipe,
    dimensions: Dimensions,
    length: int,
    global_batch: int,
    layout: Layout,
    gpu: Gpu,
    trains_token_rows: bool = False,
    further_models: Mapping[str, Frozen] | None = None,
) -> Workload:
    """With the micro-batch that the training will start with, unless the strategy is auto."""
    strategy = Strategy(recipe)
    train, vllm = strategy.recipe.train, recipe.compute.vllm
    zero = (strategy.deepspeed_config() or {}).get("zero_optimization", {})
    offloads = (zero.get("offload_param") or {}).get("device") not in (None, "none")
    arguments = train.trainer_arguments | {"optim": optimizer_of(recipe)}
    work = Workload(
        dimensions=dimensions,
        length=length + completion_length(recipe),
        global_batch=global_batch,
        micro_batch=strategy.micro_batch_size(global_batch, length, layout.world_size),
        cost=OBJECTIVES[train.objective].cost(arguments | {"global_batch_size": global_batch}),
        dtype=recipe.model.dtype,
        lora=train.lora.settings if train.lora else None,
        trains_token_rows=trains_token_rows,
        four_bit=recipe.model.load_in_4bit,
        eager_attention=recipe.model.attn_implementation == "eager",
        arguments={key: value for key, value in arguments.items() if value is not None},
        strategy=strategy.name,
        offloads_weights=offloads and zero.get("stage") == 3,
        nodes=layout.nodes,
        processes_per_node=layout.processes_per_node,
        on_gpu=layout.gpus_per_node > 0,
        has_bf16=gpu.has_bf16,
        vllm=None if vllm is None else "server" if vllm.nodes else "colocate",
        completion_length=completion_length(recipe),
        kept_for_more_steps=_kept_for_more_steps(strategy),
        further_models=further_models or {},
    )
    if work.on_gpu and gpu.memory and strategy.leaves_micro_batch_open and not strategy.is_auto:
        return replace(work, micro_batch=fitting_micro_batch(work, gpu.memory))
    return work


@dataclass(frozen=True)
class Sizes:
    parameters: int | None
    dimensions: Dimensions | None = None
    steps: int | None = None
    tokens: int | None = None
    epochs: float | None = None
    budget: Budget | None = None
    """None where weightline's own trainer does not run."""
    dataset_bytes: int = 0
    outside: Size | None = None
    """In place of `budget`, for `train.command`."""
    trains_token_rows: bool = False
    """Known only once the model and the dataset are built."""
    repeated_share: float = 0.0
    further_models: Mapping[str, Frozen] = field(default_factory=dict)


def _sizes_of(resolver: Resolver, name: str) -> Sizes:
    recipe = resolver.recipe(name)
    dataset = resolver.provided(name, "dataset", training_stage())
    train_tokens = _metric(resolver, name, "dataset", "train_tokens")
    with contextlib.redirect_stdout(sys.stderr):  # Libraries print; stdout may be for JSON.
        parameters, dimensions, limit = _model(resolver, recipe)
    if not recipe.trains:
        return Sizes(parameters)
    if recipe.train.command:
        size = size_of(recipe, train_tokens)
        return Sizes(parameters, dimensions, size.steps, size.tokens, outside=size)
    examples = _metric(resolver, name, "dataset", "train_examples")
    budget = budget_of(recipe, limit, parameters, train_tokens, examples)
    epochs = rounded(budget.tokens / train_tokens) if budget.tokens and train_tokens else None
    stored = dataset.size if dataset else 0
    sizes = Sizes(parameters, dimensions, budget.steps, budget.tokens, epochs, budget, stored)
    repeated = _metric(resolver, name, "dataset", "train_repeated_tokens")
    with contextlib.redirect_stdout(sys.stderr):
        further = _further_models(resolver, recipe)
    return replace(
        sizes,
        dimensions=None if further is None else dimensions,  # Too low a figure would mislead.
        further_models=further or {},
        trains_token_rows=_trains_token_rows(resolver, recipe),
        repeated_share=repeated / train_tokens if repeated and train_tokens else 0,
    )


def _further_models(resolver: Resolver, recipe: Recipe) -> dict[str, Frozen] | None:
    """None if the size of one is known only once it is built."""
    found = {}
    for name, each in recipe.further_models.items():
        if each.link:
            shape = _model(resolver, resolver.recipe(each.link.name))[1]
        elif fetched := resolver.provided(recipe.name, name):
            shape = shape_of(fetched, resolver.store)
        else:
            shape = model_dimensions(recipe.starting_from(each))
        if shape is None:
            return None
        found[name] = Frozen(shape, each.is_sharded)
    return found


def model_size(resolver: Resolver, name: str) -> ModelSize | None:
    recipe = resolver.recipe(name)
    with contextlib.redirect_stdout(sys.stderr):
        parameters, dimensions, _ = _model(resolver, recipe)
    return _size(recipe, parameters, dimensions) if parameters else None


def further_model_size(resolver: Resolver, recipe: Recipe, name: str) -> ModelSize | None:
    with contextlib.redirect_stdout(sys.stderr):
        found = (_further_models(resolver, recipe) or {}).get(name)
    return _size(recipe, found.dimensions.parameters, found.dimensions) if found else None


def _size(recipe: Recipe, parameters: int, dimensions: Dimensions | None) -> ModelSize:
    loaded = parameters * (2 if recipe.model.dtype == "bfloat16" else 4)
    return ModelSize(parameters, loaded, largest_part(dimensions) if dimensions else loaded // 8)


def _trains_token_rows(resolver: Resolver, recipe: Recipe) -> bool:
    refs = inputs_of(recipe, stage_named("weights"))
    if not recipe.train.lora or not all(ref in resolver.resolved for ref in refs.values()):
        return False
    inputs = {role: resolver.resolved[ref] for role, ref in refs.items()}
    return bool(rows_to_train(recipe.train.lora.settings, inputs, resolver.store))


def _model(resolver: Resolver, recipe: Recipe) -> tuple[int | None, Dimensions | None, int | None]:
    """Its parameters, dimensions and longest sequence, which a child has from its parent."""
    chain = [recipe]
    while parent := chain[-1].model.parent:
        chain.append(resolver.recipe(parent.name))
    built = (resolver.provided(each.name, "init_checkpoint") for each in chain)
    model, origin = next(filter(None, built), None), chain[-1]
    vocabulary = _metric(resolver, recipe.name, "tokenizer", "vocab_size")
    if model is None:
        if not (origin.model.source or origin.model.architecture or origin.model.depth):
            return None, None, None
        dimensions = model_dimensions(origin, vocabulary)
        limit = None if recipe.train.max_length else model_max_length(origin)
        return dimensions.parameters if dimensions else None, dimensions, limit
    dimensions = (
        Dimensions.model_validate(model.details["shape"]) if "shape" in model.details else None
    )
    will_train = recipe.trains and StageRef(recipe.name, "weights") not in resolver.resolved
    if (
        dimensions is None and will_train and not origin.train.command
    ):  # An earlier release built it.
        dimensions = model_dimensions(origin, vocabulary)
    parameters = int(model.metrics.get("parameters", 0)) or None
    return parameters, dimensions, model.details.get("max_length")


def _metric(resolver: Resolver, name: str, role: str, key: str) -> int | None:
    manifest = resolver.provided(name, role, training_stage())
    return int(manifest.metrics[key]) if manifest and key in manifest.metrics else None


def estimate(resolver: Resolver, name: str, measurements: Measurements | None = None) -> Estimate:
    """Call it after planning: what is already built gives exact figures."""
    recipe, sizes = resolver.recipe(name), _sizes_of(resolver, name)
    known = Estimate(sizes.parameters, sizes.steps, sizes.tokens, epochs=sizes.epochs)
    if not recipe.trains:
        return known
    try:
        training = _Training(resolver, recipe, sizes, measurements or Measurements(resolver.store))
        needs = replace(known, **training.machines(), **training.memory(), **training.time())
    except InputError:  # These machines can't train it. If they are asked to, `preflight` says why.
        return known
    if training.finished:
        return needs
    return replace(needs, warnings=list(warnings_about(needs, recipe)))


class _Training:
    """Its methods give fields of an `Estimate`."""

    def __init__(
        self, resolver: Resolver, recipe: Recipe, sizes: Sizes, measurements: Measurements
    ) -> None:
        self._resolver, self._recipe, self._sizes = resolver, recipe, sizes
        self._measurements = measurements
        self._placement = Clusters(resolver.project).place(recipe, stage_named("weights"))
        self._cluster, self.layout = self._placement.cluster, self._placement.layout
        self._gpu = self._placement.gpu
        self._ref = StageRef(recipe.name, "weights")
        self.finished = resolver.resolved.get(self._ref)
        self._asked: Workload | None = None
        """As the recipe has it, before auto has chosen."""
        self._choice: Choice | None = None
        if (dimensions := sizes.dimensions) and (budget := sizes.budget):
            batch = budget.max_length, budget.global_batch_size
            beside = sizes.trains_token_rows, sizes.further_models
            asked = workload_of(recipe, dimensions, *batch, self.layout, self._gpu, *beside)
            self._asked = replace(
                asked, repeated_share=sizes.repeated_share, epochs=sizes.epochs or 1
            )
            self._choice = _choice(self._asked, recipe, self._placement, self._last_attempt)
        self._work = self._choice.work if self._choice else self._asked

    def machines(self) -> dict[str, Any]:
        gpu, gpus = self._gpu, self.layout.all_gpus
        return {
            "cluster": self._cluster.name,
            "gpus": gpus,
            "gpu": gpu.name if gpus and (self._cluster.settings.gpu or gpu.memory) else None,
            "gpu_memory_gb": in_gb(gpu.memory) if gpus and gpu.memory else None,
        }

    def memory(self) -> dict[str, Any]:
        if (work := self._work) is None:
            return {}
        capacity = self._gpu.memory if work.on_gpu else None
        parts, checkpoint = memory_parts(work, capacity), checkpoint_bytes(work)
        fits = sum(parts.values()) <= capacity if capacity else None
        on_disk = self._resolver.store.storage.on_disk
        stored = stored_bytes(work, self._recipe.checkpoints, self._sizes.steps)
        return {
            "memory_gb": in_gb(sum(parts.values())),
            "memory_parts_gb": {name: in_gb(size) for name, size in parts.items()},
            "fits": fits,
            "would_fit": self._would_fit() if capacity and not fits else [],
            "strategy": work.strategy,
            "activation_checkpointing": work.recomputes,
            "auto_reason": self._choice.reason if self._choice else None,
            "micro_batch_size": work.micro_batch,
            "accumulation_steps": work.share // work.micro_batch,
            "host_memory_gb": in_gb(host_bytes(work)),
            "scratch_gb": in_gb(scratch_bytes(work, self._sizes.dataset_bytes, on_disk)),
            "checkpoint_per_node_gb": in_gb(checkpoint_bytes_on_a_node(work)),
            "checkpoint_gb": in_gb(checkpoint),
            "checkpoint_storage_gb": in_gb(stored),
        }

    def time(self) -> dict[str, Any]:
        steps, done = self._sizes.steps, self._checkpoint.step if self._checkpoint else 0
        pace = self._pace() if steps else None
        hours = rounded(pace.hours(steps - done)) if pace and steps else None
        found: dict[str, Any] = {
            "hours": hours,
            "steps_done": done,
            "hours_from": pace.source if pace else None,
            "hours_basis": pace.basis if pace else self._why_hours_are_unknown(),
        }
        if (price := self._cluster.settings.price_per_gpu_hour) is None:
            return found
        rate, limit = billed_units(self.layout) * price, self._placement.compute.time_limit
        if self._key and (cost_limit := CostLimit.of(self._recipe, self._ref.stage)):
            found["spent"] = round(cost_limit.spent(self._resolver.store, self._key), 6)
        return found | {
            "cost_per_hour": round(rate, 6),
            "cost": None if hours is None else round(rate * hours, 6),
            "cost_per_job": round(rate * limit / 3600, 6) if limit else None,
        }

    def _would_fit(self) -> list[dict[str, Any]]:
        assert self._asked
        recipe, cluster = self._recipe, self._cluster
        adjustable = Adjustable(
            micro_batch_is_auto=Strategy(recipe).leaves_micro_batch_open,
            is_pretrained=bool(recipe.model.source),
            most_gpus=max(1, cluster.default_gpus()) if cluster.is_one_machine else None,
            strategy_is_auto=Strategy(recipe).is_auto,
            checkpointing_is_open=Strategy(recipe).leaves_checkpointing_open,
            batch_at=functools.partial(global_batch_of, recipe),
        )
        return [
            {
                "set": self._as_the_recipe_spells(each.settings),
                "memory_gb": in_gb(each.memory),
                "changes_model": each.changes_model,
            }
            for each in remedies(self._asked, self._gpu, adjustable)
        ]

    def _as_the_recipe_spells(self, settings: dict[str, Any]) -> dict[str, Any]:
        """`compute.stages.weights` may override a key, and `processes_per_node` idle new GPUs."""
        gpus = settings.get("compute.gpus_per_node")
        if gpus and self._placement.compute.processes_per_node:
            settings = settings | {"compute.processes_per_node": gpus}
        key_for = functools.partial(self._recipe.compute.key_for, "weights")
        return {
            key_for(key.removeprefix("compute.")) if key.startswith("compute.") else key: value
            for key, value in settings.items()
        }

    def _pace(self) -> Pace | None:
        if self._checkpoint and (pace := own_pace(self.layout, self._checkpoint)):
            return pace
        if size := self._sizes.outside:
            params = trainer_params(self._recipe, size).model_dump(mode="json")
            last = self.finished or self._measurements.of_command(
                self._recipe.name, params, self._sizes.parameters, self._cluster.name, self.layout
            )
            return outside_pace(last, self._sizes.dimensions, size, self.layout, self._gpu)
        if (work := self._work) is None or (budget := self._sizes.budget) is None:
            return None
        where = work, self._cluster.name, self._gpu
        if self.finished:  # With nothing to build, the whole store is not worth reading.
            then = as_measurement(self.finished, *where)
        else:
            then = self._measurements.nearest(self._recipe.train.objective, *where)
        if then:
            return measured_pace(work, budget.mean_length, then)
        return pace_by_flops(work, budget.mean_length, self._gpu)

    def _why_hours_are_unknown(self) -> str:
        name, work = self._cluster.name, self._work
        if self._sizes.outside and not self._sizes.steps:
            return "the recipe does not say how many steps train.command takes"
        if self._sizes.outside:
            return f"train.command has not been measured on {name}; {_SHORT_RUN}"
        if work is None:
            return "the model's size is known once init_checkpoint is built"
        if not self._sizes.steps:
            return "the steps are known once the dataset is built (run --until dataset)"
        if work.on_gpu and not self._gpu.tflops:
            setting = "gpu_specs.tflops" if self._cluster.settings.gpu else "gpu"
            return f"set clusters.{name}.{setting}, or measure a short run with --data-fraction"
        return f"nothing like it has been measured on {name}; {_SHORT_RUN}"

    @functools.cached_property
    def _key(self) -> str | None:
        """Of a training that is still to be done, if its inputs are built."""
        inputs = self._resolver.upstreams(self._ref).values()
        is_ready = all(each in self._resolver.resolved for each in inputs)
        return self._resolver.resolve(self._ref).key if is_ready and not self.finished else None

    @functools.cached_property
    def _last_attempt(self) -> Attempt | None:
        return _to_go_on_from(self._resolver, self._recipe, self._key) if self._key else None

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint | None:
        training = self._resolver.resolve(self._ref) if self._key else None
        if (found := training and continuation_of(self._resolver, training)) and found.checkpoints:
            return found.checkpoints[-1]
        if (last := self._last_attempt) is None:
            return None
        return Checkpoints(last.store, last.key, last.task.generation).newest()


def _kept_for_more_steps(strategy: Strategy) -> Literal["last", "earlier"] | None:
    steps = strategy.recipe.train.max_steps or _MANY_STEPS
    kept = Schedule(steps, trainer_settings(strategy.recipe, steps), strategy.keyed).step_to_keep
    return None if not kept else "last" if kept == steps else "earlier"


def _to_go_on_from(resolver: Resolver, recipe: Recipe, key: str) -> Attempt | None:
    return None if resolver.starts_afresh(recipe.name) else last_attempt(resolver.store, key)


def _choice(
    work: Workload, recipe: Recipe, placement: Placement, last: Attempt | None
) -> Choice | None:
    if (bounds := Strategy(recipe).auto_bounds(placement.layout)) is None:
        return None
    return choose(work, bounds, placement.gpu, as_earlier(last, placement) if last else None)


def early_warnings(resolver: Resolver, clusters: Clusters, recipe: Recipe) -> list[str]:
    placement = clusters.place(recipe, stage_named("weights"))
    if _has_known_gpus(placement) or placement.compute.max_cost or depth_sets_the_steps(recipe):
        return estimate(resolver, recipe.name).warnings
    return []


def with_options_that_fit(
    task: Task, resolver: Resolver, recipe: Recipe, placement: Placement
) -> Task:
    """For `strategy: auto` and `micro_batch_size: auto`."""
    is_open = "micro_batch_size" in task.options and _has_known_gpus(placement)
    if not (is_open or task.options.get("auto")):
        return task
    sizes = _sizes_of(resolver, recipe.name)
    if not (sizes.dimensions and sizes.budget):
        return task
    batch = task.params["max_length"], task.params["global_batch_size"]
    beside = sizes.trains_token_rows, sizes.further_models
    work = workload_of(recipe, sizes.dimensions, *batch, task.layout, placement.gpu, *beside)
    options, last = dict(task.options), _to_go_on_from(resolver, recipe, task.key)
    if choice := _choice(work, recipe, placement, last):
        if choice.work.recomputes != work.recomputes:
            options["arguments"] = options["arguments"] | {"activation_checkpointing": True}
        work = choice.work
        options["strategy"] = work.strategy
        if last and work.zero_stage is not None:  # Kept from before the recipe said auto.
            options["deepspeed"] = last.task.options["deepspeed"]
    options["micro_batch_size"] = work.micro_batch
    # Settled first, so that an unfinished training keeps its options if the estimate should change.
    return task.as_asked_for().model_copy(update={"options": options})


def _has_known_gpus(placement: Placement) -> bool:
    return bool(placement.layout.gpus_per_node and placement.gpu.memory)
