"""Keeps a backfill's runs in order, where a partition starts from the one before.

Dagster's own means fall short: an asset may depend only on its own earlier partitions, and only by
time. That holds a run back until the first stage of the run before has ended, but not its last.
"""

import time
from datetime import UTC, datetime

import dagster as dg

from weightline.base.errors import StageFailed
from weightline.engine.partitions import depends_on_earlier
from weightline.engine.project import Project
from weightline.stages import all_stages
from weightline_assets.liveness import will_be_retried

_BACKFILL_TAGS = ("dagster/backfill", "weightline/backfill")
_PARTITION_TAGS = ("dagster/partition", "dagster/asset_partition_range_start")
_SECONDS_BETWEEN_LOOKS = 2.0


def wait_for_earlier_partition(context: dg.OpExecutionContext, project: Project, name: str) -> None:
    """Return once this backfill is done with the recipe's partition before this run's."""
    tags = {tag: context.run.tags[tag] for tag in _BACKFILL_TAGS if tag in context.run.tags}
    if not (tags and context.has_partition_key and (partitions := project.recipe(name).partitions)):
        return
    keys = partitions.finished(datetime.now(UTC))
    if context.partition_key not in keys or not depends_on_earlier(project, name):
        return
    earlier, said = keys[: keys.index(context.partition_key)], False
    while found := _run_before(context.instance, tags, name, earlier):
        key, run = found
        if run.is_finished and not will_be_retried(run):
            if _broke_off(context.instance, run, name):
                raise StageFailed(
                    f"{name} goes on from its partition {key}, whose run {run.run_id[:8]} did not "
                    "finish. See that run, and then backfill again."
                )
            return
        if not said:
            context.log.info(f"Waiting for the partition {key}, in run {run.run_id[:8]}.")
            said = True
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _run_before(
    instance: dg.DagsterInstance, tags: dict[str, str], name: str, earlier: list[str]
) -> tuple[str, dg.DagsterRun] | None:
    """The newest run of the nearest earlier partition. That one has waited for the others."""
    newest = {
        run.tags.get(tag): run
        for run in instance.get_runs(dg.RunsFilter(tags=tags), ascending=True)
        if run.asset_selection is None or any(key.path[0] == name for key in run.asset_selection)
        for tag in _PARTITION_TAGS
    }
    return next(((key, newest[key]) for key in reversed(earlier) if key in newest), None)


def _broke_off(instance: dg.DagsterInstance, run: dg.DagsterRun, name: str) -> bool:
    """A missed gate fails a run too, and so does another recipe. Neither is in the way."""
    if run.is_success:
        return False
    kinds = dg.DagsterEventType
    wanted = {kinds.ASSET_MATERIALIZATION_PLANNED, kinds.ASSET_MATERIALIZATION}
    actions = [stage.name for stage in all_stages() if stage.acts]
    planned: set[dg.AssetKey] = set()
    made: set[dg.AssetKey] = set()
    for record in instance.get_records_for_run(run.run_id, of_type=wanted).records:
        if (key := record.asset_key) and key.path[0] == name and key.path[-1] not in actions:
            (made if record.asset_materialization else planned).add(key)
    return not made or bool(planned - made)
