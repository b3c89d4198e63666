"""Finds the artifact that a command means by what was typed, and lays its files out to be read."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from weightline.base.errors import InputError, StoreUnavailable
from weightline.engine.by_key import Keyed, artifact_of, resolve_alias, resolve_key
from weightline.engine.graph import build_order, stage_of
from weightline.engine.lineage import current_artifact, last_provider
from weightline.engine.model_summary import Model
from weightline.engine.partitions import label
from weightline.engine.plan import make_plan
from weightline.engine.project import Project
from weightline.engine.resolver import Resolver
from weightline.job.stage import StageRef
from weightline.recipe.model import name_and_step
from weightline.recipe.overrides import Overrides
from weightline.stages import stage_named
from weightline.store.cache import FileCache
from weightline.store.disk import unwritable
from weightline.store.manifest import Manifest
from weightline_jobs.cli.options import command_line, to_look_up
from weightline_jobs.cli.output import Messages, say


@contextlib.contextmanager
def reading_cache(project: Project) -> Iterator[tuple[FileCache, Path]]:
    """The project's cache and an empty folder. If it is read-only or full, both are temporary."""
    own = project.home / "cache"
    if is_usable := not unwritable([own]):
        own.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=own if is_usable else None) as temporary:
        files = (own if is_usable else Path(temporary)) / "files"
        (folder := Path(temporary, "work")).mkdir()
        yield FileCache(project.store.storage, files), folder


def parse_target(project: Project, target: str, overrides: Overrides) -> StageRef:
    """Without a stage, it is the model."""
    recipe, _, stage = target.partition("/")
    if stage:
        return StageRef(recipe, stage)
    return last_provider(project, recipe, "hf_export", overrides)


class Found(NamedTuple):
    ref: StageRef
    manifest: Manifest
    overrides: Overrides
    """With the partition that was taken."""
    is_stale: bool
    model: Model | None = None
    """Set if --key or --alias chose it."""


def find(
    project: Project,
    target: str | None,
    overrides: Overrides,
    key: str | None = None,
    alias: str | None = None,
) -> Found:
    """What RECIPE[/STAGE] or RECIPE@STEP means, with --set, --partition, --key and --alias."""
    if target and "@" in target:
        return _at_step(project, *name_and_step(target), overrides, key, alias)
    recipe, _, stage = (target or "").partition("/")
    if keyed := chosen_by_flag(project, recipe, overrides, key, alias):
        recorded, manifest = artifact_of(project, keyed, stage or None)
        model = recorded.model
        ref = StageRef(model.recipe, manifest.stage)
        return Found(ref, manifest, Overrides(partition=model.partition), False, model)
    return look_up(project, parse_target(project, target or "", overrides), overrides)


def _at_step(
    project: Project, name: str, step: int, overrides: Overrides, key: str | None, alias: str | None
) -> Found:
    from weightline.engine.saved_models import (
        export_at_step,  # It can build, so it is slow to load.
    )

    project.store.check_format()
    model = training = None
    if keyed := chosen_by_flag(project, name, overrides, key, alias):
        model = artifact_of(project, keyed, "weights")[0].model
        overrides, training = Overrides(partition=model.partition), model.keys["weights"]
    else:
        overrides = to_look_up(project, StageRef(name, "weights"), overrides)
    export = export_at_step(Resolver(project, name, overrides), name, step, Messages(), training)
    return Found(StageRef(name, export.stage), export, overrides, False, model)


def chosen_by_flag(
    project: Project, recipe: str | None, overrides: Overrides, key: str | None, alias: str | None
) -> Keyed | None:
    """None if neither --key nor --alias is given."""
    if key is None and not recipe:
        raise InputError("name a recipe, or give a model's --key.")
    if key is None and alias is None:
        return None
    if key is not None and alias is not None:
        raise InputError("--key and --alias each name a model. Give one of them.")
    if overrides != Overrides(partition=overrides.partition if recipe and not alias else None):
        flag = "--key" if alias is None else "--alias"
        raise InputError(
            f"{flag} names a model by itself. Leave out --set, --data-fraction and --partition."
        )
    if key is not None:
        return resolve_key(project, key, [recipe] if recipe else [], overrides.partition)
    return resolve_alias(project, str(recipe), str(alias), Messages().warn)


@contextlib.contextmanager
def export_folder(project: Project, found: Found) -> Iterator[Path]:
    """Its files, checked, in a folder that lasts as long as the context. Only read them."""
    with reading_cache(project) as (cache, temporary):
        yield cache.gather(found.manifest.files, temporary)


def trusts_its_code(project: Project, found: Found) -> bool:
    try:
        recipe = project.recipe(found.ref.recipe, replace(found.overrides, partition=None))
    except InputError:  # The recipe is broken or gone, and so vouches for no code.
        return False
    # What the recipe says today is not about an earlier model that was built without it.
    was_trusted = found.model is None or found.manifest.params.get("trust_remote_code", True)
    return recipe.model.trust_remote_code and bool(was_trusted)


def look_up(project: Project, ref: StageRef, overrides: Overrides) -> Found:
    """What the recipe gives now. If that is not built, the last that it got, with a warning."""
    project.store.check_format()
    overrides = to_look_up(project, ref, overrides)
    resolver, partition = Resolver(project, ref.recipe, overrides), overrides.partition
    as_written = overrides == Overrides(partition=partition)
    last = current_artifact(project.store, *ref, partition) if as_written else None
    name = label(ref, partition)
    try:
        stage_of(resolver.recipe(ref.recipe), ref.stage)
        planned = make_plan(resolver, build_order(resolver.recipe, *ref))[-1]
    except (InputError, StoreUnavailable) as error:  # Neither recipe nor data need be here.
        if last is None:
            raise
        say(f"warning: using the last {name} that was built, which may be stale. {error}")
        return Found(ref, last, overrides, is_stale=True)
    if planned.manifest:
        return Found(ref, planned.manifest, overrides, is_stale=False)
    command = command_line("run", ref.recipe, overrides=overrides)
    if last is None:
        is_model = stage_named(ref.stage).provides == "hf_export"
        missing = f"the model of {label(ref.recipe, partition)}" if is_model else name
        raise InputError(f"{missing} is not built yet. Run `{command}`.")
    say(f"warning: {name} is stale ({planned.reason}). `{command}` brings it up to date.")
    return Found(ref, last, overrides, is_stale=True)
