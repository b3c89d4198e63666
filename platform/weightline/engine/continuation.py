"""A training whose length has changed goes on from a checkpoint of the recipe's earlier one.

It gets copies, so that neither training depends on the other when one is pruned or removed.
A shorter one does the same, and trains nothing if a kept checkpoint is of its last step. Its curves
and `tokens` cover all steps, and its time and cost only its own.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Any

from weightline.base.errors import StoreError, StoreUnavailable
from weightline.engine.resolver import ResolvedStage, Resolver
from weightline.job.checkpoint_scores import CheckpointScores
from weightline.job.observer import Observer
from weightline.job.stage import StageRef
from weightline.job.task import Task, attempts, last_attempt
from weightline.ml.models.probe import PROBE_FILE
from weightline.ml.train.schedule import Schedule, without_length
from weightline.ml.train.settings import repays_compiling
from weightline.ml.train.strategies.choice import (
    Strategy,
    can_resume,
    is_last,
    is_on_nvme,
    layout_in_words,
)
from weightline.recipe.compute import is_fsdp
from weightline.runtime.pruning import Claims, checkpoints_to_keep, complete_checkpoints
from weightline.stages.reporting.training import every_logged_value
from weightline.store.checkpoints import COPIED, EARLIER_CURVES, Checkpoint, Checkpoints
from weightline.store.manifest import attachment_digest
from weightline.store.storage import in_parallel
from weightline.store.store import Store


@dataclass(frozen=True)
class Continuation:
    words: str
    """Where the training begins, and why."""
    checkpoints: list[Checkpoint] = field(default_factory=list)
    """Oldest first: those that it would have kept by now, and the one that it goes on from."""


def continuation_of(
    resolver: Resolver, training: ResolvedStage, strategy: str | None = None
) -> Continuation | None:
    """None unless it has no steps of its own, and the recipe had a training of another length.

    `strategy` is the one that was chosen, if the recipe leaves that open. It changes nothing.
    """
    store, name = resolver.store, training.recipe.name
    if "command" in training.params or resolver.starts_afresh(name):
        return None
    if (last := last_attempt(store, training.key)) and (
        last.task.generation > 1
        or not last.outcome()
        or any(each.attempt != COPIED for each in Checkpoints(store, last.key, 1).newest_first())
    ):
        return None
    digests = {role: each.digest for role, each in training.inputs.items()}
    identity = _but_for_length(training.params, digests | training.attachment_digests)
    ref = StageRef(name, training.stage.name)
    others = _other_lengths(resolver, ref, training.key, identity)
    found = [_from(other, resolver, training, strategy) for other in others]
    return max(found, key=lambda each: [c.step for c in each.checkpoints[-1:]], default=None)


def trainings_that_share(resolver: Resolver, ref: StageRef, task: Task, step: int) -> Iterator[str]:
    """The keys of the recipe's other trainings that were at this step where `task` was."""
    for other in _other_lengths(resolver, ref, task.key, _identity_of(task)):
        if step <= Schedule.of(task.params).shared_with(Schedule.of(other.params)):
            yield other.key


def take_over(store: Store, found: Continuation, task: Task, observer: Observer) -> None:
    """Call it with the task's lease, before its job starts."""
    observer.note(f"This training {found.words}.")
    own = Checkpoints(store, task.key, task.generation)
    present = {each.step for each in own.complete()}
    if not (missing := [each for each in found.checkpoints if each.step not in present]):
        return
    tried = attempts(store, missing[0].key)
    curves = every_logged_value([a for a in tried if a.task.generation == missing[0].generation])
    # Before the checkpoints, which would otherwise be scored again.
    for scores in CheckpointScores(store, missing[0].key).read(missing[0].generation):
        if scores.metrics and scores.step <= missing[-1].step:
            CheckpointScores(store, task.key).record(task.generation, scores)
    for saved in missing:  # Oldest first, so that an interruption leaves no gap.
        ours = {
            "files": [file for file in saved.files if _is_needed_to_go_on(file.path, saved)],
            "metrics": saved.metrics | {"inherited_seconds": saved.metrics["step_seconds"]},
            "for_more_steps": saved.step == Schedule.of(task.params).step_to_keep,
        }
        has_curves = any(file.path == EARLIER_CURVES for file in saved.files)
        added = {} if has_curves else {EARLIER_CURVES: _as_json(curves, saved.step)}
        try:
            own.copy_in(saved.model_copy(update=ours), added)
        except StoreUnavailable:
            raise
        except StoreError as error:  # It was pruned meanwhile, or has lost a file.
            observer.warn(f"Step {saved.step} is trained again, since it can't be copied: {error}")
            return


def _from(
    other: Task, resolver: Resolver, training: ResolvedStage, strategy: str | None
) -> Continuation:
    store, recipe, params = resolver.store, training.recipe, training.params
    schedule, layout = Schedule.of(params), resolver.clusters.place(recipe, training.stage).layout
    if not (shared := schedule.shared_with(Schedule.of(other.params))):
        why = schedule.why_it_shares_little or "one of them decays from the start"
        return _anew(f"it shares no step with the earlier training, since {why}")
    if training.request.options["by_depth"] and "torch_compile" not in params["arguments"]:
        size = int(training.inputs["init_checkpoint"].metrics["parameters"])
        machines = layout.world_size, layout.gpus_per_node > 0
        if len({repays_compiling(each, size, *machines) for each in (params, other.params)}) > 1:
            return _anew(
                "only the longer training is compiled, which changes the rounding. "
                "With torch_compile set, a longer training would go on"
            )

    complete = {each.step: each for each in complete_checkpoints(store, other.key)}
    pins = [(pin.step, pin.child) for pin in Claims.read(store).pins_of(training.key)]
    unsaved = [step for step, _ in pins if step not in complete]  # These must be trained again.
    limit = min([shared, *(step - 1 for step in unsaved)])
    earlier = [each for step, each in complete.items() if step <= limit]
    if not (usable := [each for each in earlier if each.for_more_steps or not is_last(each)]):
        if limit < shared:
            return _anew(f"a recipe starts from its step {limit + 1}, which was not kept")
        why = schedule.why_it_shares_little or "none of their checkpoints remains to go on from"
        return _anew(f"it matches the earlier training up to step {shared:,}, but {why}")
    saved, chosen = usable[-1], Strategy(recipe)
    strategy = strategy or (saved.strategy if chosen.is_auto else chosen.name)
    if not can_resume(saved, strategy, layout.world_size, params):
        before = layout_in_words(saved.strategy, saved.world_size)
        return _anew(f"to go on from step {saved.step:,}, set compute back to {before}")
    policy = recipe.checkpoints.model_copy(update={"keep_after_finish": 0})
    asked_for = checkpoints_to_keep(usable, [policy], pins, finished=True)
    kept = [each for each in usable[:-1] if each.step in asked_for]
    return Continuation(f"goes on from step {saved.step:,} of the earlier one", [*kept, saved])


def _anew(why: str) -> Continuation:
    return Continuation(f"starts from step 0: {why}")


def _other_lengths(resolver: Resolver, ref: StageRef, key: str, identity: object) -> list[Task]:
    """Newest first, and trials too."""
    slots = (resolver.slot(ref).model_copy(update={"trial": trial}) for trial in (True, False))
    orders = [order for slot in slots for order in resolver.history.orders(slot)]
    keys = dict.fromkeys(order.key for order in reversed(orders) if order.key != key)
    tried = filter(None, in_parallel(lambda each: last_attempt(resolver.store, each), keys))
    # Release 0.1.0, whose tasks lack this option, rounded differently.
    tasks = (each.task for each in tried if each.task.options.get("master_weights"))
    return [task for task in tasks if _identity_of(task) == identity]


def _identity_of(task: Task) -> object:
    digests = {role: each.digest for role, each in task.inputs.items()}
    digests |= {role: attachment_digest(files) for role, files in task.attachments.items()}
    return _but_for_length(task.params, digests)


def _but_for_length(params: Mapping[str, Any], digests: Mapping[str, str]) -> object:
    given = {name: value for name, value in params.items() if value is not None}
    return given | {
        "max_steps": 0,
        "arguments": without_length(given.get("arguments", {})),
    }, digests


def _is_needed_to_go_on(path: str, saved: Checkpoint) -> bool:
    """Not the probe, which marks a training's end, nor a whole model that the shards hold too."""
    if is_fsdp(saved.strategy):
        return ".safetensors" not in path
    is_model = fnmatch(path, "model*.safetensors*")
    is_spare = is_model and saved.strategy != "ddp" and not is_on_nvme(saved)
    return path != PROBE_FILE and not is_spare


def _as_json(curves: Mapping[int, dict[str, float]], last_step: int) -> bytes:
    return json.dumps(sorted(each for each in curves.items() if each[0] <= last_step)).encode()
