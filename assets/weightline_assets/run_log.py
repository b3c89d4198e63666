"""Tells a Dagster run how its task is going."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator

import dagster as dg

from weightline.base.processes import uninterrupted
from weightline.engine.notify import Notifier
from weightline.engine.project import Project
from weightline.job.events import Event, work_in
from weightline.job.observer import Observer
from weightline.job.stage import StageRef
from weightline.job.task import Outcome, Task

_SECONDS_BETWEEN_PROGRESS = 10
_SECONDS_BETWEEN_OBSERVATIONS = 30
_SECONDS_BETWEEN_OUTPUTS = 5
_LONGEST_PAUSE = 600
_NO_RUN = ""
_LONGEST_OUTPUT = 20_000
_FIGURES = {"loss": ", loss {:.4f}", "tokens_per_second": ", {:,.0f} tokens/s"}


class RunLog(Observer):
    """Writes to the run's log, and passes everything on to `terminal`. Neither can fail the run."""

    def __init__(
        self, context: dg.OpExecutionContext, terminal: Observer, project: Project, ref: StageRef
    ) -> None:
        self._notifier = Notifier(project, context.run_id, self.warn)
        self._context, self._terminal = context, terminal
        self._began = time.monotonic()
        self._logged_at = float("-inf")
        self._observed_at = float("-inf")
        self._latest, self._latest_step = "", 0
        self._counted_unit = ""
        """Of the work that has events of its own, so that heartbeats need not speak for it."""
        self._has_failed = False
        self._is_training = False
        self._held_output, self._held_since = "", 0.0
        self._figures: dict[str, float] = {}
        # A trial is no asset, and must leave no trace on one.
        self._asset = dg.AssetKey(list(ref)) if context.has_assets_def else None
        if self._asset:
            # On SQLite, the first event of no run makes a database, with Alembic. That is not safe
            # once a tracker's thread may be making MLflow's: they would share one connection.
            with self._only_showing():
                context.instance.get_records_for_run(_NO_RUN, limit=1)

    def note(self, text: str) -> None:
        with self._only_showing():
            self._log_held_output()
            self._context.log.info(text)
        with self._only_showing():
            self._terminal.note(text)

    def warn(self, text: str) -> None:
        with self._only_showing():
            self._log_held_output()
            self._context.log.warning(text)
        with self._only_showing():
            self._terminal.warn(text)

    def event(self, event: Event) -> None:
        with self._only_showing():
            self._terminal.event(event)
        with self._only_showing():
            self._log_event(event)

    @contextlib.contextmanager
    def _only_showing(self) -> Iterator[None]:
        with uninterrupted():
            try:
                yield
            except Exception as error:  # Whatever it is, the store has what was to be shown.
                if not self._has_failed:
                    self._has_failed = True
                    reason = str(error).partition("\n")[0][:200]
                    self.warn(
                        f"Some progress could not be shown ({type(error).__name__}: {reason}). "
                        "The run is not affected."
                    )

    def _log_event(self, event: Event) -> None:
        data = event.data
        if event.kind in ("training", "stopped", "error", "exited"):
            self._is_training = event.kind == "training"
        self._log_output_if_due()
        if event.kind == "metrics" and "loss" in data["values"]:
            values = data["values"]
            known = {name: values[name] for name in _FIGURES if name in values}
            self._latest = "".join(_FIGURES[name].format(value) for name, value in known.items())
            self._latest_step = data["step"]
            self._figures = {name: value for name, value in known.items() if math.isfinite(value)}
        elif event.kind == "training":  # A retry goes back to its checkpoint.
            self._latest, self._figures = "", {}
        elif event.kind == "checkpoint":
            self._context.log.info(f"Stored the checkpoint of step {data['step']}.")
        elif (work := work_in(event)) and work.total and work.unit != self._counted_unit:
            if self._is_due(max(self._logged_at, self._began), _SECONDS_BETWEEN_PROGRESS):
                self._logged_at = time.monotonic()
                self._context.log.info(str(work))
        elif event.kind == "progress":
            self._counted_unit = data["unit"]
            overdue = self._is_due(self._logged_at, _SECONDS_BETWEEN_PROGRESS)
            if overdue or data["done"] == data["total"]:
                self._logged_at = time.monotonic()
                of_total = f" of {data['total']:,}" if data["total"] else ""
                unit = data["unit"] if data["total"] else f"{data['unit']} so far"
                latest = self._latest_as_of(data["done"])
                self._context.log.info(f"{data['done']:,}{of_total} {unit}{latest}")
            if self._figures and data["unit"].startswith("step"):
                self._observe(data["done"], data["total"])

    def _is_due(self, last: float, shortest: float) -> bool:
        """Ever more rarely, or a month would put 350,000 of these into Dagster's database."""
        now = time.monotonic()
        return now - last > min(max(shortest, (now - self._began) / 100), _LONGEST_PAUSE)

    def _latest_as_of(self, step: int) -> str:
        """A step is counted before its loss is known, and not every step's is logged."""
        is_earlier = self._latest and self._latest_step != step
        return f"{self._latest} (at step {self._latest_step:,})" if is_earlier else self._latest

    def _observe(self, step: int, steps: int | None) -> None:
        """Show a training's progress on its asset, where the numbers are plotted."""
        if not self._asset or not self._is_due(self._observed_at, _SECONDS_BETWEEN_OBSERVATIONS):
            return
        self._observed_at, context = time.monotonic(), self._context
        figures, latest = {"step": step, **self._figures}, self._latest_as_of(step)
        observation = dg.AssetObservation(
            self._asset,
            description=f"Training: step {step:,}{f' of {steps:,}' if steps else ''}{latest}",
            partition=context.partition_key if context.assets_def.partitions_def else None,
            metadata={f"live/{name}": value for name, value in figures.items()},
        )
        # `context.log_event` would keep it until the step ends.
        context.instance.report_runless_asset_event(observation)

    def output(self, text: str) -> None:
        with self._only_showing():
            self._log_output(text)

    def _log_output(self, text: str) -> None:
        manager = type(self._context.instance.compute_log_manager).__name__
        if type(self._terminal) is Observer and manager != "NoOpComputeLogManager":
            sys.stdout.write(text)  # Dagster captures the step's stdout.
            sys.stdout.flush()
        else:  # Stdout is the command line's, or is lost with the run's pod.
            if len(self._held_output) + len(text) > _LONGEST_OUTPUT:
                self._log_held_output()
            if not self._held_output:
                self._held_since = time.monotonic()
            self._held_output += text
            self._log_output_if_due()

    def _log_output_if_due(self) -> None:
        """Each entry is a write to Dagster's database, which holds up a local training."""
        if not self._is_training or time.monotonic() - self._held_since > _SECONDS_BETWEEN_OUTPUTS:
            self._log_held_output()

    def _log_held_output(self) -> None:
        text, self._held_output = self._held_output, ""
        if text:
            self._context.log.debug(text[-_LONGEST_OUTPUT:].rstrip())

    def attempt_failed(self, task: Task, outcome: Outcome) -> None:
        self._is_training = False
        with self._only_showing():
            self._log_held_output()
        self._terminal.attempt_failed(task, outcome)
        self._notifier.attempt_failed(task, outcome)

    def interruption_cancels(self) -> bool:
        if self._context.run.remote_job_origin is None:
            return True  # It runs in someone's terminal, so this was Ctrl-C.
        run = self._context.instance.get_run_by_id(self._context.run_id)
        return run is None or run.status in (
            dg.DagsterRunStatus.CANCELING,
            dg.DagsterRunStatus.CANCELED,
        )
