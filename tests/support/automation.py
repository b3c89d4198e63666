"""A project's schedules and its sensor for new data, ticked by hand."""

import time
from datetime import UTC, datetime

import dagster as dg
from dagster._core.events import JobFailureData, RunFailureReason
from dagster._core.execution.plan.objects import StepFailureData
from dagster._core.test_utils import create_run_for_test
from dagster._utils.error import SerializableErrorInfo

from support.stages import prose
from weightline_jobs import build_definitions
from weightline_jobs.new_data import new_data_sensor

MONTHS = ["2025-01-01", "2025-02-01", "2025-03-01"]
APRIL = datetime(2025, 4, 2, 3, tzinfo=UTC)


def monthly(lab, name="monthly", partitions=None, **sections):
    """A recipe by month, with text for the first three."""
    for seed, month in enumerate(MONTHS):
        lab.write(f"months/{month}/a.txt", prose(seed=seed))
    by_month = {"every": "month", "start": MONTHS[0], **(partitions or {})}
    lab.recipe(name, data={"files": "months/{partition}"}, partitions=by_month, **sections)


class Ticker:
    """Does the daemon's part, but its runs only exist: they end when a test says so."""

    def __init__(self, lab, instance):
        self.lab, self.instance, self.cursor = lab, instance, None
        self.now, self.seconds_per_look = time.time(), 0
        self.reload()

    def reload(self):
        self.repository = build_definitions(self.lab.root).get_repository_def()

    def cron(self, name, at=APRIL):
        context = dg.build_schedule_context(self.instance, at, repository_def=self.repository)
        return self._launch(self.repository.get_schedule_def(f"{name}_schedule"), context)

    def sensor(self, *names, after=0):
        self.now += after
        context = dg.build_sensor_context(
            self.instance, self.cursor, repository_def=self.repository
        )
        runs = self._launch(new_data_sensor(self.lab.project, list(names), self._clock), context)
        self.cursor = self.last.cursor
        return runs

    def end(self, runs, failed=False, missed_gate=False):
        for run in runs:
            if missed_gate:
                check = dg.AssetCheckEvaluation(
                    dg.AssetKey([run.tags["weightline/recipe"], "report"]), "gate", passed=False
                )
                event = dg.DagsterEvent("ASSET_CHECK_EVALUATION", "job", event_specific_data=check)
                self.instance.report_dagster_event(event, run.run_id)
            kind = "PIPELINE_FAILURE" if failed or missed_gate else "PIPELINE_SUCCESS"
            if failed or missed_gate:
                self._fail_step(run, "Failure")
            self._report(run, kind, RunFailureReason.STEP_FAILURE)

    def interrupt(self, run):
        """As when `weightline ui` is stopped."""
        self._fail_step(run, "DagsterExecutionInterruptedError")
        self._report(run, "PIPELINE_FAILURE", RunFailureReason.UNEXPECTED_TERMINATION)

    def _fail_step(self, run, error):
        data = StepFailureData(SerializableErrorInfo("", [], error), None)
        event = dg.DagsterEvent("STEP_FAILURE", run.job_name, event_specific_data=data)
        self.instance.report_dagster_event(event, run.run_id)

    def _report(self, run, kind, reason):
        data = JobFailureData(None, reason) if kind == "PIPELINE_FAILURE" else None
        event = dg.DagsterEvent(kind, run.job_name, event_specific_data=data)
        self.instance.report_dagster_event(event, run.run_id)

    def _clock(self):
        self.now += self.seconds_per_look
        return self.now

    def _launch(self, definition, context):
        self.last = definition.evaluate_tick(context)
        runs = [
            create_run_for_test(
                self.instance, tags=each.tags, asset_selection=frozenset(each.asset_selection)
            )
            for each in self.last.run_requests
        ]
        for run in runs:
            started = dg.DagsterEvent("PIPELINE_START", run.job_name)
            self.instance.report_dagster_event(started, run.run_id)
        return runs


def partitions_of(runs):
    return [run.tags.get("dagster/partition") for run in runs]
