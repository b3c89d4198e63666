"""What runs with nobody asking: a schedule for each cron line, and one sensor for new data."""

import uuid
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import dagster as dg

from weightline.base.errors import InputError, WeightlineError
from weightline.base.hashing import fingerprint
from weightline.engine.arrivals import Arrivals
from weightline.engine.graph import build_order
from weightline.engine.last_run import LastRun
from weightline.engine.partitions import depends_on_earlier
from weightline.engine.project import Project
from weightline.recipe.recipe import Recipe
from weightline.recipe.schedule import checked_cron
from weightline.stages import stage_named
from weightline.store.storage import in_parallel
from weightline_assets.assets import identifier
from weightline_jobs import recipe_runs
from weightline_jobs.new_data import new_data_sensor

_INPUTS_TAG = "weightline/inputs"
# The next tick may be a month away, so the daemon takes up a run that was cut off.
_RETRIED = {"dagster/max_retries": "20", "dagster/retry_on_asset_or_op_failure": "false"}
_MOST_RUNS_OF_A_TICK = 50
# Only `dagster job backfill` needs a job, and each costs every load a pass over all assets.
MOST_JOBS = 20


def automation(project: Project) -> dg.Definitions:
    """It reads the recipes, and neither the store nor any data."""
    recipes = list(_sound_recipes(project))
    scheduled = [(recipe, recipe.schedule) for recipe in recipes if recipe.schedule]
    watched = [recipe.name for recipe, schedule in scheduled if schedule.on_change]
    partitioned = [recipe.name for recipe in recipes if recipe.partitions]
    return dg.Definitions(
        jobs=[_backfill_job(project, name) for name in partitioned[:MOST_JOBS]],
        schedules=[_schedule(project, recipe) for recipe, schedule in scheduled if schedule.cron],
        sensors=[new_data_sensor(project, watched)] if watched else [],
    )


def _sound_recipes(project: Project) -> Iterator[Recipe]:
    """A broken recipe has an asset that shows its fault."""
    for name in project.recipe_names():
        try:
            recipe = project.recipe(name)
            if recipe.schedule or recipe.partitions:
                build_order(project.recipe, name)
                yield recipe
        except InputError:
            continue


def _backfill_job(project: Project, name: str) -> Any:
    return dg.define_asset_job(
        f"{identifier(name)}_job",
        recipe_runs.asset_keys(project, name),
        description=f"Builds one partition of {name}, and the recipes that it starts from.",
        tags={recipe_runs.RECIPE_TAG: name},
    )


def _schedule(project: Project, recipe: Recipe) -> dg.ScheduleDefinition:
    assert recipe.schedule and recipe.schedule.cron

    def evaluate(context: dg.ScheduleEvaluationContext) -> Iterator[dg.RunRequest | dg.SkipReason]:
        answer = _tick(project, recipe, context.instance, context.scheduled_execution_time)
        yield from [answer] if isinstance(answer, dg.SkipReason) else answer

    what = "the newest finished partition of " if recipe.partitions else ""
    return dg.ScheduleDefinition(
        name=f"{identifier(recipe.name)}_schedule",
        cron_schedule=checked_cron(recipe.schedule.cron),
        execution_timezone=recipe.schedule_zone,
        job_name=recipe_runs.ASSET_JOB,
        execution_fn=evaluate,
        default_status=dg.DefaultScheduleStatus.RUNNING,
        description=f"Builds {what}{recipe.name}. Whatever has not changed is reused.",
    )


def _tick(
    project: Project, recipe: Recipe, instance: dg.DagsterInstance, at: datetime
) -> list[dg.RunRequest] | dg.SkipReason:
    name, partitions = recipe.name, recipe.partitions
    keys: list[str | None] = [*partitions.finished(at)] if partitions else [None]
    if not keys:
        return dg.SkipReason("No partition has ended yet.")
    in_order = depends_on_earlier(project, name)
    busy = recipe_runs.RunsUnderWay(project, instance).partitions(name)
    if keys[-1] in busy or (busy and in_order):
        return dg.SkipReason(f"A run of {name} is under way.")

    try:
        return _requests(project, recipe, instance, keys, busy)
    except (WeightlineError, OSError):  # A run will meet the same fault, and it tells someone.
        return [recipe_runs.run_request(project, name, keys[-1], _RETRIED)]


def _requests(
    project: Project,
    recipe: Recipe,
    instance: dg.DagsterInstance,
    keys: list[str | None],
    busy: set[str | None],
) -> list[dg.RunRequest] | dg.SkipReason:
    name, partitions = recipe.name, recipe.partitions
    tick, in_order = _Tick(project, name, instance), depends_on_earlier(project, name)
    # No name is newer than another, so each of them is kept up to date.
    earlier = keys[:-1] if in_order or (partitions and partitions.names) else []
    wanted = tick.outdated([key for key in earlier if key not in busy], in_order)
    if (wanted and in_order) or not tick.was_refused(keys[-1]):
        wanted.append(keys[-1])
    if not wanted:
        return dg.SkipReason("Nothing has changed since this recipe missed a gate.")
    # Runs that share this tag wait for each other, where their partitions must be in order.
    together = {recipe_runs.BACKFILL_TAG: uuid.uuid4().hex[:8]} if len(wanted) > 1 else {}
    return [
        recipe_runs.run_request(project, name, key, tick.tags(key) | together | _RETRIED, key)
        for key in wanted[:_MOST_RUNS_OF_A_TICK]
    ]


class _Tick:
    def __init__(self, project: Project, name: str, instance: dg.DagsterInstance) -> None:
        self._name, self._instance, self._arrivals = name, instance, Arrivals(project, name)
        self._project, order = project, build_order(project.recipe, name)
        partitions = project.recipe(name).partitions
        self._is_by_name = bool(partitions and partitions.names)
        self._versions = [stage_named(ref.stage).version for ref in order]
        names = dict.fromkeys(ref.recipe for ref in order)
        self._recipes = [project.recipe(each).model_dump(mode="json") for each in names]

    def tags(self, key: str | None) -> dict[str, str]:
        """Equal for two runs of the same recipes on the same files, against the same champion."""
        if not self._arrivals.is_complete:
            return {}
        arrivals, last = self._arrivals, LastRun(self._project, self._name, key)
        inputs = [
            [self._name, self._recipes, self._versions, key],
            [arrivals.signature(key), *map(arrivals.named_signature, (key, None))],
            [last.unfinished_trainings(), last.new_champion(), last.new_parent()],
        ]
        return {_INPUTS_TAG: fingerprint(inputs)[:16]}

    def was_refused(self, key: str | None) -> bool:
        run = self._last_run(key)
        return run is not None and bool(recipe_runs.missed_gates(self._instance, run))

    def outdated(self, keys: list[str | None], in_order: bool) -> list[str | None]:
        """Those not built from today's files, and in a chain those after them. Oldest first."""
        arrivals = self._arrivals
        keys = [key for key in keys if not arrivals.is_empty(key)]
        found: list[str | None] = []
        for key, is_done in zip(keys, in_parallel(self._is_done, keys), strict=True):
            if len(found) == _MOST_RUNS_OF_A_TICK:
                break
            follows_one = bool(in_order and found) and not arrivals.is_frozen(key)
            if follows_one or not (is_done or self._has_had_its_run(key)):
                found.append(key)
        arrivals.remember_hashes()
        return found

    def _is_done(self, key: str | None) -> bool:
        """What all partitions share counts like an edit: not for those of an earlier time."""
        arrivals, last = self._arrivals, LastRun(self._project, self._name, key)
        if arrivals.is_frozen(key):
            return True
        if arrivals.has_newer_named_files(key, with_shared=self._is_by_name) or last.new_parent():
            return False
        return arrivals.needs_no_run(key) and not (self._is_by_name and last.missed_a_gate())

    def _has_had_its_run(self, key: str | None) -> bool:
        run = self._last_run(key)
        return run is not None and (run.is_success or self.was_refused(key))

    def _last_run(self, key: str | None) -> dg.DagsterRun | None:
        return recipe_runs.last_run(self._instance, tags) if (tags := self.tags(key)) else None
