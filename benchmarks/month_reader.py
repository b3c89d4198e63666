"""Reads a project in one way for `benchmarks.month`, and prints what that cost."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from weightline.engine.parallel import activities
from weightline.engine.project import Project
from weightline.job.observer import Observer
from weightline.job.task import Attempt
from weightline.store.storage import Storage
from weightline.store.store import manifest_path

_COMMANDS = {
    "status": ["status", "tiny"],
    "logs": ["logs", "tiny"],
    "plan": ["plan", "tiny"],
    "history": ["history", "tiny"],
    "compare": ["compare", "tiny", "tiny"],
    "gc": ["gc", "--dry-run"],
}
_UNDER_WAY = ("attach", "status", "logs", "tick", "plan")


def read(root: Path, name: str, last: Attempt) -> None:
    store = last.store
    if name == "attach":
        from weightline.runtime.watch import Follower
        from weightline.stages import training_stage

        Follower(last, Observer()).look()
        training_stage().check_resume(last.task, store)
    elif name == "tick":
        import dagster as dg

        from weightline_jobs.pruning import pruning_sensor

        store.storage.write(f"watched/{last.key}.json", b"{}")
        pruning_sensor(root).evaluate_tick(dg.build_sensor_context(dg.DagsterInstance.ephemeral()))
    elif name == "report":
        import tempfile

        from weightline.engine.execute import execute
        from weightline.job.build_context import RankInfo
        from weightline.job.events import Reporter
        from weightline.job.task import Task
        from weightline.store.cache import FileCache

        made = store.manifest("report", store.storage.children("artifacts/report")[0])
        assert made
        fields = made.model_dump(exclude={"attachments"})
        task = Task(**fields, options={"prices": {}}, name="report-again")
        with tempfile.TemporaryDirectory() as folder:
            cache = FileCache(store.storage, Path(folder, "cache"))
            execute(task, store, cache, Path(folder), Reporter(print), RankInfo())
    else:
        from weightline_jobs.cli.commands import run_command

        sys.argv = ["weightline", *_COMMANDS[name], "--project", str(root)]
        if code := run_command():
            raise RuntimeError(f"{name} ended with {code}")


@contextlib.contextmanager
def as_if_under_way(last: Attempt) -> Iterator[None]:
    paths = manifest_path("weights", last.key), last.path("outcome.json"), last.path("result.json")
    files = [Path(last.store.storage.uri(path)) for path in paths]
    hidden = {file: file.read_bytes() for file in files if file.exists()}
    for file in hidden:
        file.unlink()
    try:
        yield
    finally:
        for file, data in hidden.items():
            file.write_bytes(data)


def main(root: Path, name: str) -> None:
    tasks = (each.attempt for each in activities(Project(root).store, "tiny"))
    last = next(attempt for attempt in tasks if attempt.task.stage == "weights")
    requests, do = [], Storage._do

    def counted(storage: Storage, verb: str, *arguments: Any) -> Any:
        requests.append(1)
        found = do(storage, verb, *arguments)
        requests.extend([1] * (len(found) // 1000 if verb == "list" else 0))
        return found

    Storage._do = counted  # type: ignore[assignment, method-assign]
    with (
        as_if_under_way(last) if name in _UNDER_WAY else contextlib.nullcontext(),
        Path(os.devnull).open("w") as nowhere,
        contextlib.redirect_stdout(nowhere),
    ):
        began = time.process_time()
        read(root, name, last)
        took = time.process_time() - began
    # Linux's ru_maxrss would begin at that of the process that started this one.
    peak = next(n for n in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in n)
    print(json.dumps({"CPU s": took, "requests": len(requests), "MB": int(peak.split()[1]) / 1000}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
