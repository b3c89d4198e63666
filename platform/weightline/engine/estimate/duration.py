"""How long a training's steps take: as a like one's did here, or else by their FLOPs."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from weightline.base.units import format_count
from weightline.job.task import Layout, last_attempt
from weightline.ml.models.dimensions import Dimensions
from weightline.ml.objectives import OBJECTIVES
from weightline.ml.train.flops import flops_per_token
from weightline.ml.train.speed_ups.architectures import is_flat
from weightline.ml.train.workload import RanAs, Workload
from weightline.recipe.gpus import Gpu, find_gpu
from weightline.runtime.spending import billed_units
from weightline.stages.external.adapters.base import Size
from weightline.store.checkpoints import Checkpoint
from weightline.store.manifest import Manifest
from weightline.store.storage import in_parallel
from weightline.store.store import Store

# Beyond this factor in size, length or processes, machines are used too differently to scale.
_FARTHEST = 4
_NO_BEARING_ON_SPEED = re.compile(
    r"^(programs|inputs|partition)$"
    r"|(^|[-_])(steps|iters|iterations|epochs|warmup|decay|lr|learning|seed)($|[-_])"
)


@dataclass(frozen=True)
class Measurement:
    manifest: Manifest
    work: Workload

    @property
    def mean_length(self) -> float:
        metrics = self.manifest.metrics
        return metrics["tokens"] / (metrics["steps"] * self.work.global_batch)

    @property
    def tokens_per_second(self) -> float:
        return self.manifest.metrics["tokens"] / self.manifest.details["step_seconds"]

    @property
    def startup_seconds(self) -> float:
        return self.manifest.metrics.get("goodput.startup_seconds", 0.0)


class Measurements:
    """It reads the store once, when first asked."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def nearest(self, objective: str, work: Workload, cluster: str, gpu: Gpu) -> Measurement | None:
        """Of equally near ones the longest, in which the first steps' slowness counts least."""
        same = (each for each in self._trainings if each.params.get("objective") == objective)
        alike = filter(None, (as_measurement(each, work, cluster, gpu) for each in same))
        return min(
            alike,
            key=lambda each: (
                math.prod(_factors(each.work, work)),
                -each.manifest.details["step_seconds"],
            ),
            default=None,
        )

    def of_command(
        self,
        name: str,
        params: Mapping[str, Any],
        parameters: int | None,
        cluster: str,
        layout: Layout,
    ) -> Manifest | None:
        """The newest run of a recipe's `train.command`, with the same model, batch and GPUs."""
        wanted = name, cluster, _work_of_a_step(params)
        for each in sorted(self._trainings, key=lambda each: each.made.at, reverse=True):
            is_same = (each.made.recipe, each.made.cluster, _work_of_a_step(each.params)) == wanted
            if is_same and not self._had_another_size(each, parameters):
                attempt = last_attempt(self._store, each.key)
                if attempt and billed_units(attempt.task.layout) == billed_units(layout):
                    return each
        return None

    def _had_another_size(self, weights: Manifest, parameters: int | None) -> bool:
        """Roughly: a vocabulary may turn out smaller than planned."""
        start = weights.inputs.get("init_checkpoint")
        init = self._store.find(start) if start else None
        then = init.metrics.get("parameters") if init else None
        return bool(then and parameters and not math.isclose(then, parameters, rel_tol=0.1))

    @functools.cached_property
    def _trainings(self) -> list[Manifest]:
        keys = sorted(self._store.storage.children("artifacts/weights"))
        found = in_parallel(lambda key: self._store.manifest("weights", key), keys)
        return list(filter(None, found))


def as_measurement(
    manifest: Manifest, work: Workload, cluster: str, gpu: Gpu
) -> Measurement | None:
    """None unless that training, which had the same objective, is like `work` on that cluster."""
    if manifest.made.cluster != cluster or "ran_as" not in manifest.details:
        return None
    if not (manifest.metrics.get("tokens") and manifest.details.get("step_seconds")):
        return None
    ran_as, params = RanAs.model_validate(manifest.details["ran_as"]), manifest.params
    if ran_as.shape is None or _had_another_gpu(manifest, gpu):
        return None
    given, objective = params["arguments"], OBJECTIVES[params["objective"]]
    then = replace(
        work,
        dimensions=ran_as.shape,
        length=params["max_length"] + objective.completion_length(given),
        global_batch=params["global_batch_size"],
        cost=objective.cost(given | {"global_batch_size": params["global_batch_size"]}),
        dtype=params["loading"]["dtype"],
        lora=params.get("lora"),
        four_bit=bool(params.get("load_in_4bit")),
        arguments=given | {"activation_checkpointing": ran_as.recomputes},
        strategy=ran_as.strategy,
        nodes=1,
        processes_per_node=ran_as.processes,
        on_gpu=ran_as.on_gpu,
    )
    is_alike = _kind(then) == _kind(work) and ran_as.uses_vllm == bool(work.vllm)
    is_near = max(_factors(then, work)) <= _FARTHEST
    return Measurement(manifest, then) if is_alike and is_near else None


def _work_of_a_step(params: Mapping[str, Any]) -> dict[str, Any]:
    kept = (
        (key, _work_of_a_step(value) if isinstance(value, dict) else value)
        for key, value in params.items()
        if not _NO_BEARING_ON_SPEED.search(key)
    )
    return {key: value for key, value in kept if value not in (None, {})}


def _kind(work: Workload) -> tuple[object, ...]:
    adapter = bool(work.lora), work.four_bit
    return work.on_gpu, work.strategy, work.compute_bytes, adapter


def _factors(one: Workload, other: Workload) -> list[float]:
    sizes = [(each.dimensions.parameters, each.length, each.processes) for each in (one, other)]
    return [max(pair) / min(pair) for pair in zip(*sizes, strict=True)]


def _had_another_gpu(manifest: Manifest, gpu: Gpu) -> bool:
    names = [name for machine in manifest.made.machines for name in machine.gpus]
    seen = find_gpu(names[0].partition(" (")[0]) if names else None
    return bool(seen and find_gpu(gpu.name) and seen.name.split("-")[0] != gpu.name.split("-")[0])


@dataclass(frozen=True)
class Pace:
    step_seconds: float
    source: Literal["measured", "flops"]
    basis: str
    """For people."""
    startup_seconds: float = 0.0

    def hours(self, steps: int) -> float:
        return (self.startup_seconds + steps * self.step_seconds) / 3600


def own_pace(layout: Layout, checkpoint: Checkpoint) -> Pace | None:
    """Of an unfinished training, unless its processes have changed since."""
    seconds = checkpoint.metrics.get("step_seconds")
    if not seconds or not checkpoint.step or checkpoint.world_size != layout.world_size:
        return None
    return Pace(seconds / checkpoint.step, "measured", "measured on its steps so far")


def measured_pace(work: Workload, mean_length: float | None, then: Measurement) -> Pace:
    """It takes each process to reach the FLOP/s that it reached then."""
    mean_length = mean_length or then.mean_length * work.length / then.work.length
    effort = _flops_per_token(work, mean_length) / _flops_per_token(then.work, then.mean_length)
    speedup = work.processes / then.work.processes / effort
    rate, name = then.tokens_per_second, then.manifest.made.recipe
    basis = f"measured: {name} trained at {format_count(rate)} tokens/s"
    if abs(speedup - 1) > 0.01:
        basis += f", scaled to {format_count(rate * speedup)}"
    seconds = work.global_batch * mean_length / (rate * speedup)
    return Pace(seconds, "measured", basis, then.startup_seconds)


def pace_by_flops(work: Workload, mean_length: float | None, gpu: Gpu) -> Pace | None:
    """None where time goes into writing completions, and not into arithmetic."""
    peak = gpu.tflops if work.compute_bytes == 2 else gpu.fp32_tflops
    if not (peak and work.on_gpu) or work.cost.generates:
        return None
    length = mean_length or work.tokens_at_once / work.micro_batch
    flops = _flops_per_token(work, length)
    basis = (
        f"from FLOPs: {flops / 1e9:.3g} GFLOP a token, "
        f"at an assumed {gpu.utilization:.0%} of {peak:g} TFLOP/s"
    )
    if not mean_length:
        basis += ", if every row is as long as train.max_length"
    rate = work.processes * peak * 1e12 * gpu.utilization
    return Pace(work.global_batch * length * flops / rate, "flops", basis)


def outside_pace(
    then: Manifest | None, dimensions: Dimensions | None, size: Size, layout: Layout, gpu: Gpu
) -> Pace | None:
    """For `train.command`. Unmeasured, it is taken to train all of the recipe's model in bf16."""
    if then and (seconds := then.details.get("step_seconds")) and then.metrics.get("steps"):
        each = seconds / then.metrics["steps"]
        basis = f"measured: its last run took {each:.3g} s a step"
        return Pace(each, "measured", basis, then.metrics.get("goodput.startup_seconds", 0.0))
    if not (dimensions and size.max_length and size.global_batch_size and layout.gpus_per_node):
        return None
    work = Workload(dimensions, size.max_length, size.global_batch_size)
    work = replace(work, nodes=layout.nodes, processes_per_node=layout.gpus_per_node)
    return pace_by_flops(work, size.max_length, gpu)


def _flops_per_token(work: Workload, mean_length: float) -> float:
    """Of a row's tokens. Its prompt counts once, but each padded sequence reads it anew."""
    repeated = 1 + work.repeated_share
    length = repeated * mean_length / work.cost.sequences_per_row
    return (1 if is_flat(work) else repeated) * flops_per_token(work, length)
