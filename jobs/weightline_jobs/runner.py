"""Materializes a recipe's assets from the command line, as a Dagster run in this process."""

import contextlib
import fcntl
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dagster as dg

from weightline.base.errors import Cancelled, StageFailed, WeightlineError
from weightline.base.processes import uninterrupted
from weightline.engine.project import Project
from weightline.job.stage import StageRef
from weightline.store.disk import disk_fault, require_writable, unwritable
from weightline_assets.assets import AssetGraph
from weightline_assets.steps import RESOURCE_KEY, Engine
from weightline_jobs.dagster_syncs import syncing_rarely
from weightline_jobs.instance import dagster_home, settings_in
from weightline_jobs.trial import trial_job

# The terminal has a display of its own. The run's log in the UI is not affected.
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
# Dagster would pass our output through a file and `tail`, which a full disk or Ctrl-C breaks.
_NO_CAPTURE = {
    "compute_logs": {
        "module": "dagster.core.storage.noop_compute_log_manager",
        "class": "NoOpComputeLogManager",
    }
}
_ROOM_FOR_DATABASES = 4_000_000


def run_in_dagster(
    engine: Engine, order: Sequence[StageRef], tags: Mapping[str, str] | None = None
) -> str:
    """Run for the resolver's partition, and return the run's id.

    Raises what stopped it, or that the partition was empty.
    """
    resolver, last = engine.materializer.resolver, order[-1]
    project, partition = resolver.project, resolver.recipe(last.recipe).partition
    with syncing_rarely(dagster_home(project)), open_instance(project) as instance:
        common: dict[str, Any] = {
            "instance": instance,
            "resources": {RESOURCE_KEY: engine},
            "tags": {"weightline/recipe": last.recipe, **(tags or {})},
            "raise_on_error": False,
        }
        if resolver.is_trial(last.recipe):
            config = {
                "recipe": last.recipe,
                # For the record only, which Dagster keeps. The resolver has the real ones.
                "overrides": resolver.overrides.shown_settings(),
                "data_fraction": resolver.overrides.data_fraction,
                "partition": partition or "",
                "until": last.stage,
            }
            run_config = {**_QUIET, "ops": {"trial": {"config": config}}}
            result = trial_job.execute_in_process(run_config=run_config, **common)
        else:
            # As the UI has them, or it would take this run's assets for unsynced.
            assets = AssetGraph(project, resolver.written).assets(order)
            is_partitioned = any(each.partitions_def for each in assets)
            key = partition if is_partitioned else None
            result = dg.materialize(assets, run_config=_QUIET, partition_key=key, **common)
        try:
            engine.announce(instance, result.run_id, _warn)
        except KeyboardInterrupt:  # Whoever leaves the wait for a tracker still learns what failed.
            if not engine.failures:
                raise

    if engine.failures:
        raise engine.failures[0]
    if not result.success:
        errors = [event.step_failure_data.error for event in result.get_step_failure_events()]
        details = "".join(error.to_string() for error in errors if error)
        if not details or "KeyboardInterrupt" in details or "InterruptedError" in details:
            raise Cancelled("interrupted. Run it again to go on.")
        raise unwritable([project.home, dagster_home(project)]) or StageFailed(
            f"a fault in weightline itself. Please report it:\n{details}"
        )
    for empty in engine.skipped.values():
        raise empty
    return result.run_id


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


@contextlib.contextmanager
def open_instance(project: Project) -> Iterator[dg.DagsterInstance]:
    home = dagster_home(project)
    # A database that is only half created would fail every later run.
    require_writable(home, _ROOM_FOR_DATABASES)
    home.mkdir(parents=True, exist_ok=True)
    try:
        with (home / ".weightline.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Two first runs would both create the same tables.
            with uninterrupted():
                instance = dg.DagsterInstance.local_temp(str(home), settings_in(home) | _NO_CAPTURE)
        with instance:
            yield instance
    except WeightlineError:
        raise
    except Exception as error:
        if fault := disk_fault(error, [home, project.home]):
            raise fault from None
        raise
