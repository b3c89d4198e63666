"""`RECIPE@STEP` as a model: the export of a checkpoint, and its scores.

They are ordinary artifacts, made when they are first asked for. No history names them, so `gc`
removes them once they lie unused. So even `get` needs a writable store, and the recipe's file.

Under `ddp` in bfloat16, a step at which an earlier length ended is that length's rounded model.
"""

from dataclasses import replace

from weightline.base.errors import InputError
from weightline.engine.continuation import trainings_that_share
from weightline.engine.current_training import current_training
from weightline.engine.materialize import Materializer
from weightline.engine.partitions import label
from weightline.engine.plan import decide_by_key
from weightline.engine.resolver import ResolvedStage, Resolver
from weightline.job.observer import Observer
from weightline.job.saved_weights import publish_saved_weights, saved_weights, training_key_of
from weightline.job.stage import StageRef
from weightline.job.task import last_attempt
from weightline.recipe.objective import TEACHER
from weightline.runtime.pruning import complete_checkpoints, newest_checkpoint
from weightline.stages import training_stage
from weightline.store.manifest import Manifest
from weightline.store.store import use_manifest


def export_at_step(
    resolver: Resolver, name: str, step: int, observer: Observer, training: str | None = None
) -> Manifest:
    """Of the recipe's training, or of the one with the key `training`. This process makes it."""
    store, recipe = resolver.store, resolver.recipe(name)
    if not recipe.trains:
        raise InputError(f"{name} is not trained, so it has no step {step}. Leave out @{step}.")
    if recipe.train.command:
        raise InputError(
            f"{name}@{step} is a checkpoint of an outside trainer. To make a model of it, run a "
            f"recipe that has `model: {{from: recipe:{name}@{step}}}`."
        )
    weights = _weights_at(resolver, name, step, training or _training(resolver, name, observer))
    roles = ["tokenizer", *(["init_checkpoint"] if weights.params.get("lora") else [])]
    inputs = {"weights": weights, **{role: store.require(weights.inputs[role]) for role in roles}}
    resolved = resolver.with_inputs(StageRef(name, "hf_export"), inputs)
    if training_key_of(weights) != weights.key:
        saved = complete_checkpoints(store, training_key_of(weights))
        files = [file.model_dump() for file in {c.step: c for c in saved}[step].files]
        options = {**resolved.request.options, "checkpoint": files}
        resolved = replace(resolved, request=replace(resolved.request, options=options))
    return _obtain(resolver, resolved, observer, f"Making a model of {name}@{step}.", here=True)


def evaluation_of(resolver: Resolver, name: str, export: Manifest, observer: Observer) -> Manifest:
    """By the recipe's `evaluate`, as a job on its cluster."""
    weights = resolver.store.require(export.inputs["weights"])
    roles = [role for role in ("dataset", TEACHER) if role in weights.inputs]
    inputs = {"hf_export": export} | {r: resolver.store.require(weights.inputs[r]) for r in roles}
    resolved = resolver.with_inputs(StageRef(name, "evaluation"), inputs)
    return _obtain(resolver, resolved, observer, f"Scoring {name}@{weights.metrics['steps']}.")


def _training(resolver: Resolver, name: str, observer: Observer) -> str:
    if key := current_training(resolver, name):
        return key
    slot = resolver.slot(StageRef(name, training_stage().name))
    if slot.trial or not (orders := resolver.history.orders(slot)):
        raise InputError(f"{label(name, slot.partition)} has not been trained. Run it first.")
    observer.warn(f"{name} has been edited, and this is a step of its last training before that.")
    return orders[-1].key


def _weights_at(resolver: Resolver, name: str, step: int, key: str) -> Manifest:
    store, stage = resolver.store, training_stage().name
    finished = store.manifest(stage, key)
    last = finished.metrics["steps"] if finished else None
    if finished and step == last:
        return finished
    saved = newest_checkpoint(store, key, step)
    attempt = last_attempt(store, key)
    if attempt and not saved:  # It may have gone on from a training that has kept it.
        for other in trainings_that_share(resolver, StageRef(name, stage), attempt.task, step):
            if newest_checkpoint(store, other, step):
                return _weights_at(resolver, name, step, other)
    if not saved or not attempt:
        others = (each.step for each in complete_checkpoints(store, key))
        steps = ", ".join(map(str, sorted({*others, *filter(None, [last])})))
        choices = f"Name one that it has: {steps}." if steps else "It has saved none yet."
        raise InputError(f"{name} has no checkpoint of step {step}. {choices}")
    weights = saved_weights(attempt.task, saved)
    return use_manifest(store, stage, weights.key) or publish_saved_weights(store, weights)


def _obtain(
    resolver: Resolver, resolved: ResolvedStage, observer: Observer, note: str, here: bool = False
) -> Manifest:
    decision = replace(decide_by_key(resolver, resolved), runs_here=here)
    if not decision.manifest:
        observer.note(note)
    return Materializer(resolver).reuse_or_build(decision, observer)[0]
