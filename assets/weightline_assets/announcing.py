"""Posts to the webhook once for a Dagster run, whichever processes ran its steps."""

from collections.abc import Callable, Sequence
from typing import Any

import dagster as dg

from weightline.base.errors import Cancelled, GateMissed, WeightlineError
from weightline.engine.materialize import Materialized
from weightline.engine.notify import Notifier
from weightline.engine.project import Project
from weightline.job.stage import StageRef
from weightline_assets.liveness import INTERRUPTIONS


def announce(
    project: Project,
    instance: dg.DagsterInstance,
    run_id: str,
    results: Sequence[Materialized],
    failures: Sequence[WeightlineError],
    warn: Callable[[str], None],
) -> None:
    """Call it when a process is done with its steps.

    Some executors give each step a process. Then the first to fail posts, or the last to finish.
    """
    if project.settings.notify is None or any(isinstance(f, Cancelled) for f in failures):
        return

    def logged(kind: dg.DagsterEventType) -> list[Any]:
        records = instance.get_records_for_run(run_id, of_type=kind).records
        return [
            record.event_log_entry.get_dagster_event().event_specific_data for record in records
        ]

    kinds = dg.DagsterEventType
    errors = [each.error for each in logged(kinds.STEP_FAILURE) if each.error]
    if any(error.cls_name in INTERRUPTIONS for error in errors):
        return
    made = {
        e.materialization.asset_key: e.materialization for e in logged(kinds.ASSET_MATERIALIZATION)
    }
    planned = [each.asset_key for each in logged(kinds.ASSET_MATERIALIZATION_PLANNED)]
    ours = [key for key in planned if len(key.path) == 2 and key.path[0] in project.recipe_names()]
    done = logged(kinds.STEP_SUCCESS) and all(key in made for key in ours)
    if not (failures or errors or done):
        return

    here = {tuple(result.ref) for result in results}
    elsewhere = [made[key] for key in made if key in ours and tuple(key.path) not in here]
    built = [result for each in elsewhere if (result := _built(project, each))]
    built += [result for result in results if result.status == "built"]
    faults = [each for each in failures if not isinstance(each, GateMissed)]
    if failures and not (faults or built) and _is_automatic(instance, run_id):
        return  # Or each tick of a schedule would post the same refusal again.
    if not (failures or errors or built) or not _claim(project, run_id):
        return
    notifier = Notifier(project, run_id, warn)
    if faults:
        notifier.failed(str(faults[0]), built)
    elif failures:
        notifier.missed_gate("\n".join(map(str, failures)), built)
    elif errors:
        notifier.failed((errors[0].cause or errors[0]).message.strip(), built)
    else:
        notifier.finished(built)


def _is_automatic(instance: dg.DagsterInstance, run_id: str) -> bool:
    run = instance.get_run_by_id(run_id)
    return bool(run and run.tags.keys() & {"dagster/schedule_name", "dagster/sensor_name"})


def _built(project: Project, made: dg.AssetMaterialization) -> Materialized | None:
    values: dict[str, Any] = {name: entry.value for name, entry in made.metadata.items()}
    if values.get("status") != "built":
        return None
    ref = StageRef(*made.asset_key.path)
    try:
        manifest = project.store.manifest(ref.stage, values["key"])
    except WeightlineError:  # The store's outage may be the very news.
        return None
    if manifest is None:
        return None
    uri = project.store.uri(manifest)
    return Materialized(ref, "built", manifest, uri, values.get("mlflow"), made.partition)


def _claim(project: Project, run_id: str) -> bool:
    marker = project.home / "locks" / f"announced-{run_id}"
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch(exist_ok=False)
    except OSError as error:  # A full disk is no reason to keep quiet.
        return not isinstance(error, FileExistsError)
    return True
