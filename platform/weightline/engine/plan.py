"""The one decision of what becomes of a stage. `plan`, `run` and `--dry-run` all go by it.

Deciding changes nothing, and is quick. What is slow, or asks a machine, waits until it is read.
"""

import contextlib
import functools
import json
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from weightline.base.errors import EmptyPartition, InputError, raise_together
from weightline.base.progress import working
from weightline.engine.estimate.training import with_options_that_fit
from weightline.engine.graph import build_order, inputs_of
from weightline.engine.left_out import left_out_notes
from weightline.engine.partitions import label
from weightline.engine.placement import Placement
from weightline.engine.resolver import ResolvedStage, Resolver
from weightline.job.checkpoint_scores import ScoringSchedule
from weightline.job.stage import BackEnd, Stage, StageRef
from weightline.job.task import Task
from weightline.recipe.recipe import SETTINGS_FILE, Recipe
from weightline.recipe.written_secrets import secret_problems
from weightline.runtime.pruning import Claims
from weightline.runtime.spending import CostLimit
from weightline.stages import stage_named
from weightline.stages.corrections import REASONS
from weightline.store.manifest import Manifest, Provenance, StoredFile

_CHANGES_SHOWN = 3


@dataclass(frozen=True)
class Decision:
    """For one stage: whether it is built, why, where, by which task, and what refuses it."""

    resolver: Resolver = field(repr=False, compare=False)
    ref: StageRef
    reason: str
    manifest: Manifest | None = None
    """The artifact to reuse."""
    resolved: ResolvedStage | None = None
    """None while an input is still to be built, and for a frozen or pinned artifact."""
    refusal: InputError | None = None
    """What is wrong with the recipe or its inputs. `preflight` looks further."""
    has_variants: bool = False
    kept: Literal["frozen", "pinned", "stopped"] | None = None
    """Why the artifact is reused, whatever its recipe and sources now say."""
    runs_here: bool = False
    """Whether this process builds it, though the stage usually has a job."""

    @property
    def status(self) -> Literal["build", "reused"]:
        return "reused" if self.manifest else "build"

    @property
    def key(self) -> str | None:
        known = self.manifest or self.resolved
        return known.key if known else None

    @property
    def recipe(self) -> Recipe:
        return self.resolver.recipe(self.ref.recipe)

    @property
    def partition(self) -> str | None:
        return self.recipe.partition

    @property
    def stage(self) -> Stage[Any]:
        return stage_named(self.ref.stage)

    @functools.cached_property
    def back_end(self) -> BackEnd[Any]:
        return self.stage.back_end(self.recipe)

    @functools.cached_property
    def placement(self) -> Placement | None:
        """None for a stage that runs in the orchestrator, and so has no job."""
        if self.runs_here or self.stage.runs_on == "orchestrator":
            return None
        return self.resolver.clusters.place(self.recipe, self.stage)

    @property
    def objection(self) -> str | None:
        """Why its cluster can't give it those machines."""
        text = self.placement and self.placement.cluster.objection(self.placement.layout)
        key = self.recipe.compute.key_for(self.ref.stage, "gpus_per_node")
        return self.recipe.problem(key, text) if text else None

    def left_out_notes(self) -> list[str]:
        request = self.resolved.request if self.resolved else None
        return left_out_notes(self.recipe, self.stage, self.resolver.store.storage, request)

    def preflight(self) -> None:
        """Refuse now whatever would fail after the queue. It may import torch, or read data."""
        recipe = self.recipe
        raise_together(secret_problems(recipe, self.stage.recorded_keys()))
        self.resolver.project.settings.also_track.require_libraries(SETTINGS_FILE)
        if objection := self.objection:
            raise InputError(objection)
        if self.placement:
            self.back_end.check_layout(recipe, self.placement.layout)
        if self.stage.trains:
            CostLimit.of(recipe, self.stage.name)  # It refuses a limit that has no price.
        with contextlib.redirect_stdout(sys.stderr):  # Libraries print, and stdout may be for JSON.
            self.back_end.preflight(recipe)

    def task(self, dagster_run_id: str | None = None, clear_cache: bool = False) -> Task:
        """The one that builds it, once its inputs are known."""
        assert self.resolved
        resolved, resolver, recipe = self.resolved, self.resolver, self.recipe
        options = dict(resolved.request.options)
        if self.stage.trains:
            pins = Claims.read(resolver.store).pins_of(resolved.key)
            options["pinned_steps"] = sorted({pin.step for pin in pins})
            if scoring := ScoringSchedule.of(recipe, resolved.params["max_steps"]):
                options["pinned_steps"] = sorted({*options["pinned_steps"], *scoring.steps})
        task = Task(
            stage=self.stage.name,
            version=self.stage.version,
            key=resolved.key,
            params=resolved.params,
            inputs={role: manifest.as_input() for role, manifest in resolved.inputs.items()},
            attachments=dict(resolved.request.attachments),
            options=options,
            made=Provenance(
                recipe=recipe.name,
                partition=recipe.partition,
                trial=resolver.is_trial(recipe.name),
                dagster_run_id=dagster_run_id,
            ),
            clear_cache=clear_cache,
        )
        if self.placement is None:
            return task
        task = task.model_copy(update={"requirements": list(self.back_end.requirements(recipe))})
        task = self.back_end.fit(recipe, self.placement.assign(task))
        if self.stage.trains:
            return with_options_that_fit(task, resolver, recipe, self.placement)
        return task


def decide(resolver: Resolver, ref: StageRef, to_build: Collection[StageRef] = ()) -> Decision:
    """`to_build` are the earlier stages that are not built yet. A run has built them by now."""
    try:
        return _decide(resolver, ref, to_build)
    except EmptyPartition:
        raise
    except InputError as error:
        return Decision(resolver, ref, str(error), refusal=error)


def _decide(resolver: Resolver, ref: StageRef, to_build: Collection[StageRef]) -> Decision:
    resolver.require_data(ref)
    if frozen := resolver.frozen(ref):
        return Decision(resolver, ref, "frozen", frozen, kept="frozen")
    if pinned := resolver.pinned_corpus(ref):
        reason = "pinned by an unfinished training; --fresh reads the sources anew"
        return Decision(resolver, ref, reason, pinned, kept="pinned")

    upstreams = [each for each in resolver.upstreams(ref).values() if isinstance(each, StageRef)]
    if waiting := [each for each in upstreams if each in to_build]:
        return _waiting_for(resolver, ref, waiting)
    variants = resolver.variants(ref)
    for role, variant in variants.items():
        if resolver.store.manifest(variant.stage.name, variant.key) is None:
            reason = f"needs an {variant.stage.name} of the {role}"
            return Decision(resolver, ref, reason, has_variants=True)
    resolved = resolver.resolve(ref, variants)
    if saved := _only_step_needed(resolver, ref, resolved):
        reason = f"unfinished; only its step {saved.metrics['steps']} is needed"
        return Decision(resolver, ref, reason, saved, kept="stopped")
    return replace(decide_by_key(resolver, resolved), has_variants=bool(variants))


def _only_step_needed(
    resolver: Resolver, ref: StageRef, resolved: ResolvedStage
) -> Manifest | None:
    """An ancestor's training that was given up is not taken up again for a step that it has."""
    if not resolved.stage.trains or resolver.target in (None, ref.recipe):
        return None
    if resolver.store.manifest(ref.stage, resolved.key):
        return None
    consumers = [
        each
        for each in build_order(resolver.recipe, resolver.target)
        if ref in inputs_of(resolver.recipe(each.recipe), stage_named(each.stage)).values()
    ]
    return resolver.stopped_at_wanted_step(resolved, *consumers) if len(consumers) == 1 else None


def decide_by_key(resolver: Resolver, resolved: ResolvedStage) -> Decision:
    """The end of `decide`, and all that there is to decide for a variant. It raises a refusal."""
    recipe = resolved.recipe
    ref = StageRef(recipe.name, resolved.stage.name)
    if manifest := resolver.store.manifest(ref.stage, resolved.key):
        made = manifest.made
        is_own = (made.recipe, made.partition) == (recipe.name, recipe.partition)
        reason = "up to date" if is_own else f"shared with {label(made.recipe, made.partition)}"
        return Decision(resolver, ref, reason, manifest, resolved)
    if resolved.request.obstacle:
        raise InputError(resolved.request.obstacle)
    resolver.check_resumed_sources(resolved)
    before = _built_before(resolver, ref)
    reason = _what_changed(before, resolved) if before else "not built yet"
    return Decision(resolver, ref, reason, resolved=resolved)


@working("planning")
def decide_all(resolver: Resolver, order: Sequence[StageRef]) -> list[Decision]:
    resolver.store.check_format()
    plan: list[Decision] = []
    for ref in order:
        plan.append(decide(resolver, ref, [each.ref for each in plan if not each.manifest]))
        if manifest := plan[-1].manifest:
            resolver.resolved[ref] = manifest
    return plan


def make_plan(resolver: Resolver, order: Sequence[StageRef]) -> list[Decision]:
    """`decide_all`, with one error for all that is refused."""
    plan = decide_all(resolver, order)
    raise_together(str(each.refusal) for each in plan if each.refusal)
    return plan


def _waiting_for(resolver: Resolver, ref: StageRef, waiting: list[StageRef]) -> Decision:
    """Its key is unknown until they are built."""
    recipe = resolver.recipe(ref.recipe)
    raise_together(stage_named(ref.stage).back_end(recipe).problems(recipe))
    names = ", ".join(each.stage if each.recipe == ref.recipe else str(each) for each in waiting)
    is_new = _built_before(resolver, ref) is None
    return Decision(resolver, ref, "not built yet" if is_new else f"follows from {names}")


def _built_before(resolver: Resolver, ref: StageRef) -> Manifest | None:
    """What the recipe as written last got. A trial is compared with that too."""
    written = resolver.slot(ref).model_copy(update={"trial": False})
    return resolver.history.current_manifest(written)


def _what_changed(before: Manifest, resolved: ResolvedStage) -> str:
    old, new, reasons = before.params, resolved.params, resolved.request.reasons
    changes = list(changed_values(old, new | {name: old.get(name) for name in reasons}))
    changes += [text for name, text in reasons.items() if text and old.get(name) != new.get(name)]
    for role, manifest in resolved.inputs.items():
        if role not in before.inputs or before.inputs[role].digest != manifest.digest:
            source = manifest.made.partition if role == "parent" else None
            is_earlier = source not in (None, resolved.recipe.partition)
            changes.append(f"partition {source} changed" if is_earlier else f"{role} changed")
    for role, digest in resolved.attachment_digests.items():
        if before.attachments.get(role) != digest:
            files = resolved.request.attachments[role]
            changes += changed_files(before, files) or [f"{role} changed"]
    if before.version != resolved.stage.version:
        changes.append("this weightline builds it differently")
    more = f"; and {len(changes) - _CHANGES_SHOWN} more" if len(changes) > _CHANGES_SHOWN else ""
    return "; ".join(changes[:_CHANGES_SHOWN]) + more or "its inputs changed"


def changed_values(old: Any, new: Any, name: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from changed_values(old.get(key), new.get(key), key)
    elif old != new and name in REASONS and new is not None:
        yield REASONS[name]
    elif old != new:
        was, now = _brief(old), _brief(new)
        yield f"{name} changed" if was == now else f"{name}: {was} → {now}"


def _brief(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:39]}…"


def changed_files(before: Manifest, files: Sequence[StoredFile]) -> list[str]:
    old = {file.source: file.sha256 or file.version for file in before.files if file.source}
    new = {file.source: file.sha256 or file.version for file in files}
    if not old:
        return []
    groups: dict[str, list[str | None]] = {
        "added": [name for name in new if name not in old],
        "changed": [name for name in new if name in old and new[name] != old[name]],
        "removed": [name for name in old if name not in new],
    }
    return [
        f"{names[0] if len(names) == 1 else f'{len(names):,} files'} {verb}"
        for verb, names in groups.items()
        if names
    ]
