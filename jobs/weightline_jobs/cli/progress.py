"""What `run` shows: one line per stage, and a bar while one is being built."""

import sys
import time
from collections.abc import Sequence
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from weightline.base.units import format_bytes, format_count, format_duration
from weightline.engine.materialize import Materialized
from weightline.job.events import Event
from weightline.job.observer import Observer
from weightline.job.stage import StageRef
from weightline_jobs.cli.output import paint, summary_of

_SECONDS_BETWEEN_LINES = 10


class Display(Observer):
    """Without a terminal, the bar becomes a line now and then."""

    def __init__(self, order: Sequence[StageRef]) -> None:
        self.results: list[Materialized] = []
        self._width = max(len(str(ref)) for ref in order)
        self._console = Console(file=sys.stderr, soft_wrap=True, highlight=False)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            SpinnerColumn(),
            BarColumn(20),
            TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None, detail="", visible=False)
        self._name = ""
        self._began = self._printed_at = 0.0
        self._first: Event | None = None
        self._measured: list[str] = []

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def begin(self, ref: StageRef) -> Observer:
        self._name, self._first, self._measured = str(ref).ljust(self._width), None, []
        self._began = self._printed_at = time.monotonic()
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(self._name, total=None, detail="starting")
        return self

    def finish(self, result: Materialized) -> None:
        self.results.append(result)
        self._bar.update(self._task, visible=False)
        took = format_duration(time.monotonic() - self._began) if result.status == "built" else ""
        status = paint(result.status) + " " * (6 - len(result.status))
        self._print(f"{self._name}  {status}  {took:>5}  {summary_of(result.manifest)}")

    def note(self, text: str) -> None:
        self._console.print(Text(f"{self._name}  {text}"))

    def warn(self, text: str) -> None:
        self._console.print(Text.assemble(f"{self._name}  ", ("warning: ", "yellow"), text))

    def event(self, event: Event) -> None:
        if event.kind == "metrics" and "loss" in (values := event.data["values"]):
            name = "reward" if "reward" in values else "loss"
            self._measured = [f"{name} {values[name]:.3f}"]
            if speed := values.get("tokens_per_second"):
                self._measured.append(f"{format_count(speed)} tokens/s")
        elif event.kind == "training":
            self._first, self._measured = None, []  # A retry goes back to its checkpoint.
        elif event.kind == "progress":
            self._show_progress(event)

    def _show_progress(self, event: Event) -> None:
        done, total, unit = event.data["done"], event.data["total"], event.data["unit"]
        if self._first is None or self._first.data["unit"] != unit:
            self._first = event
        if unit == "bytes":
            parts = [" of ".join(map(format_bytes, filter(None, [done, total])))]
        else:
            count = f"{done:,}/{total:,}" if total else f"{done:,}"
            parts = [f"step {count}" if unit == "steps" else f"{count} {unit}", *self._measured]
        if total and (advance := done - self._first.data["done"]) > 0:
            left = (total - done) * (event.time - self._first.time) / advance
            parts.append(f"{format_duration(left)} left")
        self._bar.update(self._task, completed=done, total=total, detail="  ".join(parts))
        quiet_for = time.monotonic() - self._printed_at
        if not self._console.is_terminal and quiet_for > _SECONDS_BETWEEN_LINES and done != total:
            self._printed_at = time.monotonic()
            self.note(", ".join(parts))

    def _print(self, line: str) -> None:
        self._console.print(Text.from_ansi(line.rstrip()))
