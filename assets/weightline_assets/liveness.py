"""Runs that were cut off, and ended neither by a step's fault nor by a cancellation.

Dagster would leave a killed one "started" for ever, where it holds one of the queue's few places.
"""

import contextlib
from typing import Literal

import dagster as dg
import psutil
from pydantic import ValidationError

from weightline.base.processes import ProcessIdentity
from weightline.engine.partitions import cancellation_scope
from weightline.store.history import is_cancelled_since
from weightline.store.store import Store

_PROCESS_TAG = "weightline/process"
INTERRUPTIONS = ("KeyboardInterrupt", "DagsterExecutionInterruptedError")
_IN_A_PROCESS = [dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING]
_CANCELLED = (dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED)


class _RunProcess(ProcessIdentity):
    run_id: str
    """A re-execution inherits the tags of its original."""


def note_process(context: dg.OpExecutionContext) -> None:
    """Tag the run with the process that started it, if that is this one or an ancestor."""
    started = dg.DagsterEventType.RUN_START
    events = context.instance.all_logs(context.run_id, of_type=started)
    pids = {event.get_dagster_event().pid for event in events}
    with contextlib.suppress(psutil.Error):
        for process in [own := psutil.Process(), *own.parents()]:
            if process.pid in pids:
                noted = _RunProcess.of(process, run_id=context.run_id)
                context.instance.add_run_tags(
                    context.run_id, {_PROCESS_TAG: noted.model_dump_json()}
                )


def fail_dead_runs(instance: dg.DagsterInstance) -> None:
    for run in instance.get_runs(dg.RunsFilter(statuses=_IN_A_PROCESS)):
        process = _process_of(run)
        if process is None or process.is_running() is not False:
            continue
        # It may have ended well since it was listed.
        if (now := instance.get_run_by_id(run.run_id)) and not now.is_finished:
            instance.report_run_failed(
                now, "Its process was killed. Its job may go on, and the next run attaches to it."
            )


def how_it_was_cut_off(
    instance: dg.DagsterInstance, run: dg.DagsterRun
) -> Literal["interrupted", "died"] | None:
    """Of a run that is no longer under way. To stop `weightline ui` interrupts its runs."""
    if run.is_success or run.status in _CANCELLED:
        return None
    failed = instance.all_logs(run.run_id, of_type=dg.DagsterEventType.STEP_FAILURE)
    errors = [each.get_dagster_event().step_failure_data.error for each in failed]
    if any(error and error.cls_name in INTERRUPTIONS for error in errors):
        return "interrupted"
    return None if errors or run.tags.get("dagster/failure_reason") == "STEP_FAILURE" else "died"


def will_be_retried(run: dg.DagsterRun) -> bool:
    return run.tags.get("dagster/will_retry") == "true"


def retried_run(run: dg.DagsterRun) -> str | None:
    """The id of the run that the daemon repeats with this one. None if a person asked for it."""
    return run.parent_run_id if "dagster/retry_number" in run.tags else None


def was_cancelled_meanwhile(
    instance: dg.DagsterInstance, run_id: str, store: Store, recipe: str, partition: str | None
) -> bool:
    """Whether `weightline cancel` came after a run that was cut off, which then must not go on."""
    record = instance.get_run_record_by_id(run_id)
    scopes = {cancellation_scope(recipe, key) for key in (None, partition)}
    return record is not None and is_cancelled_since(store, scopes, record.create_timestamp)


def _process_of(run: dg.DagsterRun) -> _RunProcess | None:
    with contextlib.suppress(ValidationError):
        process = _RunProcess.model_validate_json(run.tags.get(_PROCESS_TAG, ""))
        return process if process.run_id == run.run_id else None
    return None
