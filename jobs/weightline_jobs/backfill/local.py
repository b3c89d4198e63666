"""A backfill with no daemon: this command starts a process, and so a run, for each partition."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator

from weightline.engine.parallel import MOST_RUNS_AT_ONCE
from weightline.engine.placement import Clusters
from weightline.store.history import CancellationWatch
from weightline_jobs.backfill.outcome import conclude
from weightline_jobs.backfill.partitions import Backfill, Partition
from weightline_jobs.recipe_runs import BACKFILL_TAG, PARTITION_TAG, RECIPE_TAG, last_run
from weightline_jobs.runner import open_instance
from weightline_jobs.status_line import environment_of_side_runs


@contextlib.contextmanager
def _ctrl_c_held_back() -> Iterator[None]:
    """Holds Ctrl-C back. A process started meanwhile does too, until it is ready for one."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


class LocalBackfill:
    def __init__(self, backfill: Backfill, on_ended: Callable[[Partition], None]) -> None:
        self.id = uuid.uuid4().hex[:8]
        self._backfill, self._on_ended = backfill, on_ended
        self._waiting = backfill.to_build
        self._running: dict[subprocess.Popen[str], Partition] = {}
        self._said: dict[subprocess.Popen[str], str] = {}
        self._stopping = False

    def run(self) -> None:
        names, room = {partition.recipe for partition in self._waiting}, self._room()
        cancellations = CancellationWatch.from_now(self._backfill.project.store, names)
        while self._running or self._waiting:
            try:
                while len(self._running) < room and (partition := self._next()):
                    with _ctrl_c_held_back():
                        self._running[self._start(partition)] = partition
                        self._waiting.remove(partition)
                time.sleep(0.1)
                for process in [each for each in self._running if each.poll() is not None]:
                    if cancellations.is_cancelled(names):
                        self._stopping, self._waiting = True, []
                    self._conclude(self._running[process], process)
                    del self._running[process]
            except KeyboardInterrupt:
                self._stopping, self._waiting = True, []
                for process in self._running:
                    process.send_signal(signal.SIGINT)

    def _room(self) -> int:
        project, resolver = self._backfill.project, self._backfill.resolver
        recipes = {partition.recipe: partition for partition in self._waiting}
        names = {project.cluster_name(resolver(p).recipe(n), "weights") for n, p in recipes.items()}
        caps = (Clusters(project).named(name).settings.max_parallel for name in names)
        return sum(cap or MOST_RUNS_AT_ONCE for cap in caps)

    def _next(self) -> Partition | None:
        busy = {partition.recipe for partition in self._running.values()}
        ready = (
            p
            for p in self._waiting
            if not (p.recipe in busy and self._backfill.depends_on_earlier(p))
        )
        return next(ready, None)

    def _start(self, partition: Partition) -> subprocess.Popen[str]:
        backfill = self._backfill
        what = [str(backfill.project.root), partition.recipe, partition.key, backfill.until]
        argument = json.dumps([self.id, *what, backfill.cluster])
        return subprocess.Popen(
            [sys.executable, "-Pm", "weightline_jobs.cli.partition_main", argument],
            env=os.environ | environment_of_side_runs(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            # Out of the terminal's reach, so that one Ctrl-C arrives once.
            start_new_session=True,
        )

    def _conclude(self, partition: Partition, process: subprocess.Popen[str]) -> None:
        if process not in self._said:  # After a Ctrl-C in here, this runs again on a closed pipe.
            self._said[process] = process.communicate()[0]
        said, project = self._said[process], self._backfill.project
        tags = {BACKFILL_TAG: self.id, RECIPE_TAG: partition.recipe, PARTITION_TAG: partition.key}
        with open_instance(project) as instance:
            if run := last_run(instance, tags):
                conclude(partition, project, instance, [run])
        if run is None:
            partition.status = "failed" if process.returncode else "skipped"
            partition.reason = f"its process ended with status {process.returncode}"
        if partition.status in ("failed", "skipped"):
            partition.reason = said or partition.reason
        if self._stopping:
            partition.mark_interrupted()
        self._on_ended(partition)
        if partition.status == "failed" and self._backfill.depends_on_earlier(partition):
            for later in [each for each in self._waiting if each.recipe == partition.recipe]:
                later.status, later.reason = "stopped", f"it needs {partition.key}, which failed"
                self._waiting.remove(later)
