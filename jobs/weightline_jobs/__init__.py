"""Jobs, sensors, definitions, the command line and the Python API."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from weightline.base.errors import Cancelled, GateMissed, InputError, StageFailed, WeightlineError
from weightline.engine.model_summary import Model, Released
from weightline_jobs.api import BuiltStage, MetricRow, Plan, PlannedStage, Project, open_project

if TYPE_CHECKING:
    from dagster import Definitions

__all__ = [
    "BuiltStage",
    "Cancelled",
    "GateMissed",
    "InputError",
    "MetricRow",
    "Model",
    "Plan",
    "PlannedStage",
    "Project",
    "Released",
    "StageFailed",
    "WeightlineError",
    "build_definitions",
    "open_project",
]


def build_definitions(project: str | PathLike[str]) -> "Definitions":
    """Make Dagster's assets, jobs, sensors and schedules for the project in that folder.

    Add them to your own with `Definitions.merge`. They name no executor, because
    `Definitions.merge` refuses a second one. If you have none, choose `in_process_executor`: it
    saves a process for each step, and Dagster's default lets the Launchpad name modules to import.

    A relative path starts at the working folder of whichever process loads the code.
    """
    # The command line is in this package too, and starts without Dagster.
    import dagster as dg

    from weightline.engine import project as engine
    from weightline_assets.assets import project_assets
    from weightline_assets.steps import RESOURCE_KEY, engine_resource
    from weightline_jobs.pruning import prune_job, pruning_sensor
    from weightline_jobs.schedules import automation
    from weightline_jobs.staleness import sources_sensor
    from weightline_jobs.trial import trial_job

    found = engine.Project.find(Path(project))
    own = dg.Definitions(
        assets=project_assets(found),
        jobs=[trial_job, prune_job],
        sensors=[pruning_sensor(found.root), sources_sensor(found.root)],
        resources={RESOURCE_KEY: engine_resource(found.root)},
    )
    return dg.Definitions.merge(own, automation(found))
