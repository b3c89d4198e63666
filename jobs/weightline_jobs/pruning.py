"""The sensor that sees checkpoints to prune, and the job that removes them."""

import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

import dagster as dg
from pydantic import Field

from weightline.base.errors import InputError, WeightlineError
from weightline.base.units import format_bytes
from weightline.engine.project import Project
from weightline.engine.retention.pruner import project_claims, prune_project
from weightline.runtime.pruning import survey, watched_keys
from weightline_assets.daemon import PRUNING_SENSOR, SECONDS_BETWEEN_TICKS, sensor_cursor
from weightline_assets.liveness import fail_dead_runs, note_process
from weightline_assets.metadata import fenced
from weightline_assets.steps import RESOURCE_KEY, failure

_STORE_TAG = "weightline/store"
# A run that was killed on another host may stay "started", and must not hold the next one back.
_LONGEST_RUN = timedelta(minutes=10)
_UNDER_WAY = [
    dg.DagsterRunStatus.QUEUED,
    dg.DagsterRunStatus.NOT_STARTED,
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
]


class PruneConfig(dg.Config):
    trainings: list[str] = Field([], description="The keys of their weights. Default: all.")


@dg.op(name="prune", required_resource_keys={RESOURCE_KEY}, out=dg.Out(dg.Nothing))
def prune_checkpoints(context: dg.OpExecutionContext, config: PruneConfig) -> None:
    """Remove the checkpoints that no policy or pin keeps. It decides anew, as it runs."""
    note_process(context)
    project = getattr(context.resources, RESOURCE_KEY).materializer.resolver.project
    try:
        storage = project.store.storage
        known = storage.children("checkpoints")
        keys = [key for key in known if key in config.trainings or not config.trainings]
        removed = prune_project(project.root, keys)
    except WeightlineError as error:
        raise failure(str(error)) from None
    lines = [
        f"{each.what}, {format_bytes(each.size)}: {storage.uri(each.path)}" for each in removed
    ]
    freed = sum(each.size for each in removed)
    context.log.info(
        "\n".join([f"Removed {len(removed)} and freed {format_bytes(freed)}.", *lines])
    )
    listing = dg.MetadataValue.md(fenced("\n".join(lines)))
    context.add_output_metadata({"removed": len(removed), "bytes_freed": freed, "what": listing})


@dg.job(name="weightline_prune", executor_def=dg.in_process_executor)
def prune_job() -> None:
    """Apply the recipes' retention to their checkpoints."""
    prune_checkpoints()


def pruning_sensor(root: Path) -> dg.SensorDefinition:
    @dg.sensor(
        name=PRUNING_SENSOR,
        job=prune_job,
        minimum_interval_seconds=SECONDS_BETWEEN_TICKS,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Asks for a pruning run when a training has checkpoints that nothing keeps.",
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        fail_dead_runs(context.instance)  # Enough of them would fill the queue that pruning needs.
        project = Project(root)
        try:
            store = project.store
        except InputError as error:
            return dg.SkipReason(str(error))
        context.update_cursor(cursor := sensor_cursor(store))
        if not (watched := watched_keys(store)):
            return dg.SkipReason("No training is under way.")
        under_way = dg.RunsFilter(
            job_name=prune_job.name,
            statuses=_UNDER_WAY,
            tags={_STORE_TAG: cursor},
            created_after=datetime.now(UTC) - _LONGEST_RUN,
        )
        if context.instance.get_runs_count(under_way):
            return dg.SkipReason("A pruning run is under way.")
        claims = project_claims(project)
        due = [key for key in watched if survey(store, key, claims, brief=True).removals]
        if not due:
            return dg.SkipReason("Every checkpoint is kept.")
        return dg.RunRequest(
            run_key=uuid.uuid4().hex,  # Dagster never repeats a key, even after a failed run.
            run_config=dg.RunConfig(ops={"prune": PruneConfig(trainings=due)}),
            tags={_STORE_TAG: cursor},
        )

    return sensor
