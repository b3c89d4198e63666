"""Which stages a recipe has, which feeds which, and in what order they run."""

import functools
from collections.abc import Callable
from typing import Any

from weightline.base.errors import InputError, raise_together, suggest
from weightline.base.hashing import fingerprint
from weightline.job.stage import Role, Stage, StageRef
from weightline.recipe.recipe import Recipe
from weightline.stages import STAGE_NAMES, all_stages, stage_named
from weightline.stages.external.checks import ending_problems


def stages_of(recipe: Recipe) -> list[Stage[Any]]:
    return [stage for stage in all_stages() if stage.applies_to(recipe)]


def stage_of(recipe: Recipe, name: str) -> Stage[Any]:
    names = [stage.name for stage in stages_of(recipe)]
    if name in names:
        return stage_named(name)
    if name in STAGE_NAMES and (why := stage_named(name).why_absent(recipe)):
        raise InputError(f"{recipe.name} has no stage {name}: {why}")
    raise InputError(f"{recipe.name} has no stage {name}. {suggest(name, names)}")


def provider(recipe: Recipe, role: Role, consumer: Stage[Any] | None = None) -> StageRef:
    """The last stage before the consumer that provides the role.

    If the recipe has none, it is the first that could, whose absence `build_order` explains.
    """
    end = STAGE_NAMES.index(consumer.name) if consumer and not role.recipe else None
    first, *later = (stage for stage in all_stages()[:end] if stage.provides == role.name)
    if later and role.recipe:
        recipe = recipe.other(role.recipe)
    last = next((stage for stage in reversed(later) if stage.applies_to(recipe)), first)
    return StageRef(role.recipe or recipe.name, last.name)


def inputs_of(recipe: Recipe, stage: Stage[Any]) -> dict[str, StageRef]:
    return {
        name: provider(recipe, wanted, stage) if isinstance(wanted, Role) else wanted
        for name, wanted in stage.back_end(recipe).consumes(recipe).items()
    }


def stages_after(recipe: Recipe, ref: StageRef) -> list[StageRef]:
    """Those of its recipe that are made from it, directly or not."""
    found = [ref]
    for stage in stages_of(recipe):
        if any(each in found for each in inputs_of(recipe, stage).values()):
            found.append(StageRef(ref.recipe, stage.name))
    return found[1:]


def code_versions(recipe_named: Callable[[str], Recipe]) -> Callable[[StageRef], str]:
    """An edit changes the version of the first stage that reads it, and of all that follow.

    A stage's key would be exact, but takes the store and the data.
    """

    @functools.cache
    def version(ref: StageRef) -> str:
        recipe, stage = recipe_named(ref.recipe), stage_named(ref.stage)
        upstreams = [version(each) for each in inputs_of(recipe, stage).values()]
        return fingerprint([stage.version, stage.reads(recipe) or None, upstreams])[:12]

    return version


def build_order(
    recipe_named: Callable[[str], Recipe], target: str, until: str | None = None
) -> list[StageRef]:
    """The target's stages up to `until`, after those of other recipes that they need."""
    recipe = recipe_named(target)
    if until is None:
        raise_together(ending_problems(recipe))
    own = [stage.name for stage in stages_of(recipe)]
    last = own.index(stage_of(recipe, until).name) if until else len(own)
    order: dict[StageRef, None] = {}

    def add(ref: StageRef) -> None:
        if ref not in order:
            upstreams = inputs_of(recipe_named(ref.recipe), stage_named(ref.stage)).values()
            for upstream in sorted(upstreams, key=lambda each: STAGE_NAMES.index(each.stage)):
                _check_parent_has(recipe_named, ref, upstream)
                add(upstream)
            order[ref] = None

    wanted = [StageRef(target, name) for name in own[: last + 1]]
    # Other recipes first, so that each recipe's stages stay together.
    inherited = [
        ref for each in wanted for ref in inputs_of(recipe, stage_named(each.stage)).values()
    ]
    for ref in [*reversed([ref for ref in inherited if ref.recipe != target]), *wanted]:
        add(ref)
    return list(order)


def _check_parent_has(
    recipe_named: Callable[[str], Recipe], ref: StageRef, upstream: StageRef
) -> None:
    parent, stage = recipe_named(upstream.recipe), stage_named(upstream.stage)
    if upstream.recipe != ref.recipe and not stage.applies_to(parent):
        child = recipe_named(ref.recipe)
        key = next(key for key, name in child.parents.items() if name == parent.name)
        why = stage.why_absent(parent) or "it names none. Add one."
        raise child.error(key, f"names {parent.name}, which has no {upstream.stage}: {why}")
