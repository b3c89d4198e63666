"""A step of a Dagster run: it reaches the engine through a resource, and reports the result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import dagster as dg

# MLflow would import it in a thread of the tracker's. While it is half imported, any query that
# Dagster makes in another thread fails.
import sqlalchemy.orm  # noqa: F401

from weightline.base.errors import Cancelled, EmptyPartition, WeightlineError
from weightline.base.interrupts import ctrl_c
from weightline.engine.materialize import Materialized, Materializer
from weightline.engine.project import Project
from weightline.engine.resolver import Resolver
from weightline.job.observer import Observer
from weightline.job.stage import StageRef
from weightline.recipe.overrides import Overrides
from weightline.stages import stage_named
from weightline.store.disk import disk_fault
from weightline_assets import SOURCES
from weightline_assets.announcing import announce
from weightline_assets.checks import (
    NOT_RELEASED,
    check_results,
    missed_gates,
    tag_run,
    unjudged,
)
from weightline_assets.daemon import sensor_is_on
from weightline_assets.liveness import note_process, retried_run, was_cancelled_meanwhile
from weightline_assets.metadata import metadata_of
from weightline_assets.partition_order import wait_for_earlier_partition
from weightline_assets.run_log import RunLog

RESOURCE_KEY = "weightline"


@dataclass
class Engine:
    """One run's engine. The command line brings its own, to show progress and collect results."""

    materializer: Materializer
    observer_for: Callable[[StageRef], Observer] = lambda ref: Observer()
    on_materialized: Callable[[Materialized], None] = lambda result: None
    failures: list[WeightlineError] = field(default_factory=list)
    results: list[Materialized] = field(default_factory=list)
    skipped: dict[str, EmptyPartition] = field(default_factory=dict)
    """The recipes whose partition is empty."""

    def announce(
        self, instance: dg.DagsterInstance, run_id: str, warn: Callable[[str], None]
    ) -> None:
        project = self.materializer.resolver.project
        announce(project, instance, run_id, self.results, self.failures, warn)
        self.materializer.trainings.finish_tracking(lambda: self._is_over(instance, run_id), warn)

    def _is_over(self, instance: dg.DagsterInstance, run_id: str) -> bool:
        """Not if it was cancelled, nor if another process has a later step to run."""
        if self.failures:
            return not any(isinstance(each, Cancelled) for each in self.failures)
        kinds = dg.DagsterEventType
        planned, made = (
            {each.asset_key for each in instance.get_records_for_run(run_id, of_type=kind).records}
            for kind in (kinds.ASSET_MATERIALIZATION_PLANNED, kinds.ASSET_MATERIALIZATION)
        )
        return planned <= made


def engine_resource(root: Path) -> dg.ResourceDefinition:
    """Each run reads the recipes anew, so an edit needs no reload to take effect."""

    @dg.resource(
        description="The project's recipes, store and clusters.",
        config_schema={
            "fresh": dg.Field(
                bool,
                default_value=False,
                description="Ignore the checkpoints and pinned sources of an unfinished training.",
            ),
            "keep_sources": dg.Field(
                bool,
                default_value=False,
                description="Go on with an unfinished training whose files have changed or gone.",
            ),
            "clear_cache": dg.Field(
                bool,
                default_value=False,
                description="Drop the nodes' compiled ops and cached files.",
            ),
            "cluster": dg.Field(
                str, is_required=False, description="Run every job on this cluster instead."
            ),
        },
    )
    def engine(context: dg.InitResourceContext) -> Iterator[Engine]:
        config = context.resource_config
        try:
            # A retry inherits its run's config, and must not throw away what that run has trained.
            is_retry = bool(context.run and context.run.parent_run_id)
            overrides = Overrides(cluster=config.get("cluster"))
            fresh, keep_sources = config["fresh"] and not is_retry, config["keep_sources"]
            resolver = Resolver(Project(root), None, overrides, fresh, keep_sources=keep_sources)
        except WeightlineError as error:
            raise dg.Failure(str(error), allow_retries=False) from None
        engine = Engine(Materializer(resolver, clear_cache=config["clear_cache"]))
        yield engine
        if context.instance and context.run and context.log:
            engine.announce(context.instance, context.run.run_id, context.log.warning)

    return engine


def stage_step(
    ref: StageRef, context: dg.OpExecutionContext
) -> Iterator[dg.MaterializeResult[None] | dg.AssetCheckResult]:
    engine: Engine = getattr(context.resources, RESOURCE_KEY)
    resolver, checks = engine.materializer.resolver, context.selected_asset_check_keys
    selected = context.job_def.asset_layer.selected_asset_keys
    engine.materializer.asked_for.update(
        StageRef(*key.path) for key in selected if len(key.path) == 2
    )
    if context.has_partition_key:
        resolver.overrides = replace(resolver.overrides, partition=context.partition_key)
    elif context.has_partition_key_range:
        raise failure("A run builds one partition. For a range, launch a backfill.")
    if stage_named(ref.stage).pins_sources and context.assets_def.partitions_def:
        _introduce_sources(context, dg.AssetKey([ref.recipe, SOURCES]))
    refusal = None
    try:
        result = materialize_stage(context, engine, ref)
    except EmptyPartition as empty:
        # It must count as materialized: a backfill waits for each partition that it asked for.
        version, metadata = "empty", {"status": "skipped", "reason": str(empty)}
        verdicts = unjudged(checks, str(empty))
    else:
        version, metadata = result.manifest.digest, metadata_of(result, resolver.project)
        verdicts = check_results(checks, result)
        if missed := [str(each.description) for each in verdicts if not each.passed]:
            engine.failures.append(refusal := missed_gates(result))
            metadata = {NOT_RELEASED: " ".join(missed), **metadata}
        if checks:
            tag_run(context, result, passed=not missed)
    if context.selected_asset_keys:
        yield dg.MaterializeResult(
            asset_key=list(ref), data_version=dg.DataVersion(version), metadata=metadata
        )
    yield from verdicts
    if refusal:  # Dagster's own error would name the checks, and neither value nor limit.
        raise failure(str(refusal))


@ctrl_c.within_step()
def materialize_stage(
    context: dg.OpExecutionContext, engine: Engine, ref: StageRef
) -> Materialized:
    """Of the engine's errors, only `EmptyPartition` does not become a Dagster failure."""
    if ref.recipe in engine.skipped:
        raise engine.skipped[ref.recipe]
    note_process(context)
    resolver = engine.materializer.resolver
    engine.materializer.dagster_run_id = context.run_id
    engine.materializer.trainings.sensor_is_on = lambda: sensor_is_on(
        context.instance, resolver.store
    )
    try:
        _refuse_a_cancelled_retry(context, resolver, ref)
        wait_for_earlier_partition(context, resolver.project, ref.recipe)
        log = RunLog(context, engine.observer_for(ref), resolver.project, ref)
        result = engine.materializer.materialize(ref, log)
    except EmptyPartition as empty:
        context.log.info(str(empty))
        engine.skipped[ref.recipe] = empty
        raise
    except WeightlineError as error:
        engine.failures.append(error)
        raise failure(str(error)) from None
    except Exception as error:
        if (fault := disk_fault(error, [resolver.project.home])) is None:
            raise
        engine.failures.append(fault)
        raise failure(str(fault)) from None
    engine.results.append(result)
    engine.on_materialized(result)
    return result


def _refuse_a_cancelled_retry(
    context: dg.OpExecutionContext, resolver: Resolver, ref: StageRef
) -> None:
    if earlier := retried_run(context.run):
        partition = resolver.recipe(ref.recipe).partition
        if was_cancelled_meanwhile(
            context.instance, earlier, resolver.store, ref.recipe, partition
        ):
            raise Cancelled(f"{ref}: the run that this one retries was cancelled.")


def _introduce_sources(context: dg.OpExecutionContext, sources: dg.AssetKey) -> None:
    """Dagster never finds a partition unsynced if its upstream had no event at all before it."""
    if not context.instance.fetch_observations(sources, limit=1).records:
        first = dg.AssetObservation(sources, partition=context.partition_key)
        context.instance.report_runless_asset_event(first)
        context.get_step_execution_context().fetch_external_input_asset_version_info()


def failure(message: str) -> dg.Failure:
    """The supervisor has already made whatever retries could help."""
    return dg.Failure(message, allow_retries=False)
