"""What `run` shows: one line per stage, and in the status line what its job reports."""

import contextlib
import time
from collections.abc import Sequence
from typing import Self

from weightline.base.progress import Progress
from weightline.base.units import format_count, format_duration
from weightline.engine.materialize import Materialized
from weightline.job.events import Event, work_in
from weightline.job.observer import Observer
from weightline.job.stage import StageRef
from weightline.job.task import Outcome, Task
from weightline_jobs.cli.output import paint, printable, say, summary_of
from weightline_jobs.status_line import status_line


class Display(Observer):
    def __init__(self, order: Sequence[StageRef]) -> None:
        self.results: list[Materialized] = []
        self._width = max(len(str(ref)) for ref in order)
        self._name = ""
        self._began = 0.0
        self._stack = contextlib.ExitStack()
        self._progress: Progress | None = None
        self._measured: list[str] = []
        self._has_job = self._names_its_work = False

    def __enter__(self) -> Self:
        self._stack.enter_context(status_line.running())
        self._stack.callback(status_line.end)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def begin(self, ref: StageRef) -> Observer:
        self._name, self._began = str(ref).ljust(self._width), time.monotonic()
        self._forget_the_job()
        status_line.begin(str(ref), self.reported)
        return self

    def finish(self, result: Materialized) -> None:
        self.results.append(result)
        status_line.end()
        took = format_duration(time.monotonic() - self._began) if result.status == "built" else ""
        status = paint(result.status) + " " * (6 - len(result.status))
        say(f"{self._name}  {status}  {took:>5}  {summary_of(result.manifest)}".rstrip())

    def note(self, text: str) -> None:
        say(f"{self._name}  {printable(text)}")

    def warn(self, text: str) -> None:
        say(f"{self._name}  {paint('warning')}: {printable(text)}")

    def attempt_failed(self, task: Task, outcome: Outcome) -> None:
        self._forget_the_job()

    def event(self, event: Event) -> None:
        if event.kind == "metrics" and "loss" in (values := event.data["values"]):
            name = "reward" if "reward" in values else "loss"
            self._measured = [f"{name} {values[name]:.3f}"]
            if speed := values.get("tokens_per_second"):
                self._measured.append(f"{format_count(speed)} tokens/s")
        elif event.kind == "training":
            self._measured = []  # A retry goes back to its checkpoint.
        elif event.kind == "started" and not self._progress:
            self._progress = Progress("starting its workers")
        elif event.kind == "exited" and event.node == 0:
            self._forget_the_job()
        elif progress := work_in(event):
            self._names_its_work = True
            if str(progress):  # It has no work before its stage begins, and after it has ended.
                self._progress = progress
        elif event.kind == "heartbeat":
            self._has_job = True
        # A stage that is built in this process needs no event to be shown.
        elif event.kind == "progress" and self._has_job and not self._names_its_work:
            self._progress = Progress.read(event.data)

    def reported(self) -> tuple[Progress | None, list[str]]:
        progress = self._progress
        return progress, self._measured if progress and progress.unit == "steps" else []

    def _forget_the_job(self) -> None:
        self._progress, self._measured = None, []
        self._has_job = self._names_its_work = False
