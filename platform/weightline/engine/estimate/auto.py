"""`compute.strategy: auto`: the fastest strategy, micro-batch and checkpointing that fit."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from weightline.base.units import format_bytes
from weightline.engine.estimate.memory import SAFE_SHARE, peak_memory, state_bytes
from weightline.engine.estimate.speed import step_seconds
from weightline.ml.train.settings import AutoBounds, largest_divisor
from weightline.ml.train.workload import Workload
from weightline.recipe.gpus import GPUS, Gpu

# Where a GPU's size is unknown: half of the smallest, for weights, gradients and optimizer.
_STATE_ON_ANY_GPU = min(gpu.memory for gpu in GPUS if gpu.memory) / 2


@dataclass(frozen=True)
class Choice:
    work: Workload
    reason: str
    """For people."""


@dataclass(frozen=True)
class Earlier:
    """How the last attempt at an unfinished training ran."""

    strategy: str
    micro_batch: int
    recomputes: bool
    bounds: AutoBounds | None
    """None if those were not auto's choice, or if they ran out of memory for good."""
    on_same_machines: bool
    has_progress: bool
    """Whether it has a checkpoint, or may still save one."""
    resumes_under: Callable[[str], bool]


def choose(work: Workload, bounds: AutoBounds, gpu: Gpu, earlier: Earlier | None = None) -> Choice:
    """`work` is the recipe's under ddp, with the micro-batch for machines of unknown size."""
    if earlier and (kept := _kept(work, bounds, gpu, earlier)):
        return kept
    if earlier and earlier.has_progress:
        able = [name for name in bounds.strategies if earlier.resumes_under(name)]
        # With none, the refusal to resume says what to do.
        bounds = bounds.model_copy(update={"strategies": able or [earlier.strategy]})
    if not (work.on_gpu and gpu.memory):
        return _without_a_capacity(work, bounds)
    candidates = candidates_for(work, bounds, bounds.strategies)
    if best := _fastest(candidates, gpu):
        return Choice(best, _why(best, candidates, gpu))
    smallest = min(candidates, key=lambda each: peak_memory(each, gpu.memory))
    return Choice(smallest, "Nothing leaves a tenth of the GPU free, and this needs the least.")


def candidates_for(work: Workload, bounds: AutoBounds, strategies: Sequence[str]) -> list[Workload]:
    """The plainest first, which so wins a tie."""
    divisors = [size for size in range(1, work.share + 1) if work.share % size == 0]
    sizes = [work.micro_batch] if bounds.micro_batch_size else divisors
    switches = [False, True] if bounds.activation_checkpointing is None else [work.recomputes]
    return [
        _varied(work, name, size, recomputes)
        for name, recomputes, size in itertools.product(strategies, switches, sizes)
    ]


def leaves_room(work: Workload, gpu: Gpu) -> bool:
    """True where that is not known."""
    if not (work.on_gpu and gpu.memory):
        return True
    return peak_memory(work, gpu.memory) <= SAFE_SHARE * gpu.memory


def _varied(work: Workload, strategy: str, micro_batch: int, recomputes: bool) -> Workload:
    switch = {"activation_checkpointing": recomputes} if recomputes != work.recomputes else {}
    arguments = {**work.arguments, **switch}
    return replace(work, strategy=strategy, micro_batch=micro_batch, arguments=arguments)


def _fastest(candidates: Sequence[Workload], gpu: Gpu) -> Workload | None:
    fitting = (each for each in candidates if leaves_room(each, gpu))
    return min(fitting, key=lambda each: step_seconds(each, gpu), default=None)


def _kept(work: Workload, bounds: AutoBounds, gpu: Gpu, earlier: Earlier) -> Choice | None:
    """An attempt knows better than an estimate: it may have run out of memory on its way here."""
    then, whole = earlier.bounds, None
    if then and then.model_copy(update={"strategies": bounds.strategies}) == bounds:
        size = largest_divisor(work.share, earlier.micro_batch)
        whole = _varied(work, earlier.strategy, size, earlier.recomputes)
    as_before = "It goes on as the unfinished training did."
    if whole and earlier.on_same_machines:
        return Choice(whole, as_before)
    if not (earlier.has_progress and earlier.resumes_under(earlier.strategy)):
        return None
    if whole and leaves_room(whole, gpu):
        return Choice(whole, as_before)
    if work.on_gpu and gpu.memory:
        best = _fastest(candidates_for(work, bounds, [earlier.strategy]), gpu)
    else:
        best = replace(work, strategy=earlier.strategy)
    return Choice(best, f"The unfinished training ran under {best.strategy}.") if best else None


def _without_a_capacity(work: Workload, bounds: AutoBounds) -> Choice:
    options = [replace(work, strategy=name) for name in bounds.strategies]
    if not work.on_gpu:
        return Choice(options[0], "Without GPUs, sharding would only add traffic.")
    best = next((each for each in options if state_bytes(each) <= _STATE_ON_ANY_GPU), options[-1])
    if len(options) == 1:
        why = _why_alone(best)
    elif best.shards_weights:
        state = _size(state_bytes(options[0]))
        why = f"{_holds(best)}, since a whole copy with its optimizer takes {state}."
    else:
        why = "The model is small enough for any GPU."
    return Choice(best, f"{why} The GPU's size is unknown, so it steps down if memory runs out.")


def _why(best: Workload, candidates: Sequence[Workload], gpu: Gpu) -> str:
    """Each part of the choice is set against the best without it."""

    def against(rivals: list[Workload], name: str) -> str:
        if rival := _fastest(rivals, gpu):
            slower = step_seconds(rival, gpu) / step_seconds(best, gpu) - 1
            if slower < 0.005:
                return f"{name} would be no faster"
            return f"{name} would take about {slower:.0%} longer"
        least = min(peak_memory(each, gpu.memory) for each in rivals)
        near = ", which leaves too little room" if gpu.memory and least <= gpu.memory else ""
        return f"{name} would need {_size(least)} per GPU{near}"

    names = list(dict.fromkeys(each.strategy for each in candidates))
    if len(names) == 1:
        text = _why_alone(best)
    elif place := names.index(best.strategy):
        rivals = [each for each in candidates if each.strategy == names[place - 1]]
        name = "sharding within a node" if rivals[0].shards_weights else "a whole copy"
        text = f"{_holds(best)}, since {against(rivals, name)}."
    else:
        text = f"{_holds(best)}, which fits and needs the least traffic."
    keeping = [
        each for each in candidates if each.strategy == best.strategy and not each.recomputes
    ]
    if best.recomputes and keeping:
        text += f" Activations are computed twice, since {against(keeping, 'keeping them')}."
    return text


def _why_alone(work: Workload) -> str:
    if work.processes == 1:
        return "One process has none to share the model with."
    if work.four_bit:
        return "Each GPU holds the whole model, since four-bit weights can't be sharded."
    return f"Only {work.strategy} can go on from the training's checkpoint."


def _holds(work: Workload) -> str:
    if not work.shards_weights:
        return "Each GPU holds the whole model"
    if work.shards < work.processes:
        return f"Each node spreads a copy of the model over its {work.shards} GPUs"
    return f"The model is spread over all {work.shards} GPUs"


def _size(size: float) -> str:
    return format_bytes(round(size))
