"""`weightline status`."""

from typing import Any

from weightline.base.errors import EmptyPartition, InputError, StoreUnavailable
from weightline.base.progress import Progress
from weightline.engine.graph import build_order, provider
from weightline.engine.lineage import current_artifact
from weightline.engine.parallel import Activity, activities, state_of
from weightline.engine.partitions import built_partitions, label
from weightline.engine.placement import Clusters
from weightline.engine.plan import Decision, make_plan
from weightline.engine.project import Project
from weightline.engine.resolver import Resolver
from weightline.job.events import work_in
from weightline.job.stage import Role
from weightline.recipe.overrides import Overrides
from weightline.stages import STAGE_NAMES
from weightline.stages.external.stage_selection import exports
from weightline.store.manifest import now
from weightline_jobs.cli import options
from weightline_jobs.cli.json_fields import OfRecipe
from weightline_jobs.cli.output import print_json, print_table, printable, summary_of

_LIVE = ("running", "queued")


def status(
    recipe: options.RecipeOrAll = None,
    partition: options.Partition = None,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Show which stages are built, out of date or running.

    A running job is shown with its progress. A recipe whose sources don't answer is `unknown`.
    """
    project = options.open_project(folder)
    names = options.named(project, recipe, partition)
    if recipe and names[0] not in project.recipe_names():
        project.recipe(recipe)
    clusters = Clusters(project)
    project.store.check_format()
    rows = [row for name in names for row in _rows(project, clusters, name, partition)]
    if as_json:
        return print_json({"stages": rows})
    print_table(
        [
            label("/".join(filter(None, [row["recipe"], row["stage"]])), row["partition"]),
            row["status"],
            row["detail"],
        ]
        for row in rows
    )


def _rows(
    project: Project, clusters: Clusters, name: str, partition: str | None
) -> list[dict[str, Any]]:
    """Of the newest finished partition unless one is named, and of whatever else is running."""
    rows: list[dict[str, Any]] = []

    def add(
        stage: str | None, key: str | None, state: str, detail: str, trial: bool = False
    ) -> None:
        place = {"recipe": name, "partition": key, "stage": stage}
        rows.append({**place, "status": state, "detail": detail, "trial": trial})

    tasks = {each.order.key: each for each in activities(project.store, name, partition)}
    shown = partition
    try:
        overrides = options.to_build(project, name, Overrides(partition=partition), quiet=True)
        resolver, shown = Resolver(project, name, overrides), overrides.partition
        if shown != partition:
            add(None, None, "partitions", _partitions_built(project, name))
        for decision in make_plan(resolver, build_order(resolver.recipe, name)):
            if decision.ref.recipe == name:
                activity = tasks.pop(decision.resolved.key, None) if decision.resolved else None
                add(decision.ref.stage, shown, *_state(project, clusters, decision, activity))
    except (EmptyPartition, options.NothingFinished) as nothing:
        add(None, shown, "empty", str(nothing))
    except InputError as error:
        add(None, shown, "broken", " ".join(str(error).splitlines()))
    except StoreUnavailable as error:  # One recipe's hub or bucket must not hide the others.
        add(None, shown, "unknown", " ".join(str(error).splitlines()))
    for other in tasks.values():
        if (state := state_of(other.attempt, clusters)) in _LIVE:
            slot = other.order.slot
            is_replaced = slot.partition == shown and slot.stage in STAGE_NAMES
            edited = "from before an edit; " if is_replaced else ""
            whose = "a trial; " if slot.trial else edited
            add(slot.stage, slot.partition, state, whose + _progress(other), slot.trial)
    return rows


def _partitions_built(project: Project, name: str) -> str:
    recipe = project.recipe(name)
    assert recipe.partitions
    model = provider(recipe, Role("hf_export" if exports(recipe) else "weights"))
    built = set(built_partitions(project.store, *model))
    finished = recipe.partitions.finished(now())
    missing = [key for key in finished if key not in built]
    text = f"{len(finished) - len(missing):,} of {len(finished):,} have a model"
    return f"{text}; the first without is {missing[0]}" if missing else text


def _state(
    project: Project, clusters: Clusters, decision: Decision, activity: Activity | None
) -> tuple[str, str]:
    if decision.manifest:
        return "frozen" if decision.kept == "frozen" else "built", summary_of(decision.manifest)
    if activity is None:
        stale = current_artifact(project.store, *decision.ref, decision.partition) is not None
        return ("stale", decision.reason) if stale else ("missing", "")
    state, outcome = state_of(activity.attempt, clusters), activity.attempt.outcome()
    if state == "finished":
        return "unpublished", "its job has finished; `run` publishes it and goes on"
    if outcome:
        state = (
            "cancelled" if state == "cancelled" else "failed" if outcome.final else "interrupted"
        )
        return state, outcome.message.splitlines()[0] if outcome.message else ""
    return state, _progress(activity)


def _progress(activity: Activity) -> str:
    task = activity.attempt.task
    parts = [f"attempt {task.attempt} on {task.made.cluster}"]
    heartbeat = activity.attempt.latest("heartbeat", rank=0)
    if work := heartbeat and work_in(heartbeat):
        parts.append(str(work))
    elif latest := activity.attempt.latest("progress"):
        parts.append(str(Progress.read(latest.data)))
    return printable(", ".join(filter(None, parts)))


class StageStatus(OfRecipe):
    stage: str | None
    """The stage's name, or null in a line about the whole recipe."""
    status: str
    """Of a stage: `built`, `frozen`, `stale` (built before a change), `missing`, `queued`,
    `running`, `interrupted`, `cancelled`, `failed`, or `unpublished` (its job has finished, and the
    next `run` takes the result). Of a recipe: `partitions` (`detail` counts those with a model),
    `empty` (it has nothing to train on yet), `broken` (it has a fault) or `unknown` (its sources
    don't answer)."""
    detail: str
    """Its metrics, its progress or the reason, in words."""
    trial: bool
    """Whether it is the job of a trial."""


class StatusJson:
    stages: list[StageStatus]
    """A line for each stage of each recipe, and for each other job that is running."""


JSON = {"status": StatusJson}
