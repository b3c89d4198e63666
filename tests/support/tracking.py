"""A store with trainings that never ran, and a tracker on it."""

from weightline.job.events import Event
from weightline.job.task import Attempt, Task, attempts
from weightline.store.manifest import Input, Manifest, Provenance
from weightline.store.store import Store
from weightline.tracking.connection import connect
from weightline.tracking.tracker import Tracker

KEY = "a" * 64
WORK = {"version": 1, "params": {"train": {"lr": 0.1}}, "made": Provenance(recipe="base")}
WORK["inputs"] = {"dataset": Input(stage="dataset", key="d" * 64, digest="e" * 64)}


def manifest(stage, metrics, **more):
    return Manifest(
        stage=stage, key=KEY, digest="f" * 64, folder="x", files=[], metrics=metrics, **WORK, **more
    )


class Project:
    def __init__(self, home, uri=None, mirrors=None):
        self.home, self.uri, self.warnings = home, uri or f"sqlite:///{home}/mlflow.db", []
        self.store = Store(str(home / "store"))
        self.tracker = Tracker(self.store, self.uri, home, "demo", self.warnings.append, mirrors)

    def attempt(self, steps, names=("loss",), generation=1, per_chunk=1000):
        number = len(attempts(self.store, KEY)) + 1
        attempt = Attempt(self.store, KEY, number)
        work = WORK | {"made": Provenance(recipe="base", dagster_run_id=f"run-{number}")}
        attempt.record(
            Task(stage="weights", key=KEY, name=f"job-{number}", generation=generation, **work)
        )
        data = ({"step": step, "values": dict.fromkeys(names, 1 / step)} for step in steps)
        lines = [Event(kind="metrics", data=entry).to_line() for entry in data]
        for index, start in enumerate(range(0, len(lines), per_chunk)):
            chunk = "".join(lines[start : start + per_chunk])
            self.store.storage.write(attempt.chunk_path("events", 0, index), chunk.encode())
        return attempt

    @property
    def client(self):
        return connect(self.uri, self.home)

    def run(self):
        self.tracker.catch_up(KEY)
        self.tracker.finish()
        return self.client.get_run(self.tracker.run_id(KEY))

    def steps(self, name="loss"):
        return sorted(p.step for p in self.client.get_metric_history(self.run().info.run_id, name))
