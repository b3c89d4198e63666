"""What a training tries after its GPU's memory has run out, from the mildest step on."""

from collections.abc import Iterator
from typing import Any

from weightline.job.task import Task
from weightline.ml.train.settings import TrainingOptions, largest_divisor
from weightline.ml.train.workload import recomputes


def ways_to_save_memory(task: Task) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each in words, with the options that it changes."""
    options = TrainingOptions.model_validate(task.options)
    halved, by_auto = _smaller_micro_batch(task, options), _left_to_auto(options)
    # A size that the recipe wrote gives way last.
    is_written = options.auto and options.auto.micro_batch_size
    for ways in (by_auto, halved) if is_written else (halved, by_auto):
        yield from ways


def _smaller_micro_batch(
    task: Task, options: TrainingOptions
) -> Iterator[tuple[str, dict[str, Any]]]:
    if half := options.micro_batch_size // 2:
        share = task.params["global_batch_size"] // task.layout.world_size
        yield "a smaller micro-batch", {"micro_batch_size": largest_divisor(share, half)}


def _left_to_auto(options: TrainingOptions) -> Iterator[tuple[str, dict[str, Any]]]:
    if (auto := options.auto) is None:
        return
    if auto.activation_checkpointing is None and not recomputes(options.arguments):
        arguments = options.arguments | {"activation_checkpointing": True}
        yield "activation checkpointing", {"arguments": arguments}
    if options.strategy in auto.strategies:
        for name in auto.strategies[auto.strategies.index(options.strategy) + 1 :]:
            yield f"the strategy {name}", {"strategy": name}
