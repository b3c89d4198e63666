"""What a month of training costs those who read it, against the same training of four steps.

A tiny recipe is really run. A copy of its project then gets a month's records: 300 attempts,
260,000 chunks of output and as many of events (2 million events), and 3,000 checkpoints that
`keep_every` keeps. Each attempt is killed, and the next goes back to its last checkpoint. The
events have the agent's form, and the summaries and markers are written by its code. It takes 3 GB.

Each reader is a new process. The store is a folder, and requests are counted as a bucket would
get them: one for each call, and one more for each 1,000 names that a listing returns.
"""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench, Figure, python, weightline
from benchmarks.overhead import RECIPE
from benchmarks.runs import write_text
from weightline.engine.parallel import activities
from weightline.engine.project import Project
from weightline.job.curve_summary import Summarizer
from weightline.job.events import Event, Kind
from weightline.job.task import Attempt, Outcome, Timeline, read_attempts
from weightline.runtime.supervisor import numbered
from weightline.stages.reporting.training import Curves
from weightline.store.checkpoints import Checkpoints, Save

ATTEMPTS, QUICK_ATTEMPTS = 300, 30
READERS = ("attach", "status", "logs", "tick", "plan", "history", "compare", "gc", "report")

_CHUNKS, _STEPS_IN_A_CHUNK, _STEPS_BETWEEN_SAVES = 867, 5, 400
_KEPT_SPIKE, _LOST_SPIKE = 50.0, 99.0


def measure(bench: Bench) -> Iterator[Figure]:
    short, long = projects(bench, QUICK_ATTEMPTS if bench.quick else ATTEMPTS)
    for name in READERS:
        ours, theirs = cost(long, name), cost(short, name)
        for unit in ours:
            yield Figure(f"{name}, a month", "four steps", [(ours[unit], theirs[unit])], unit)


def projects(bench: Bench, attempts: int) -> tuple[Path, Path]:
    recipe = RECIPE | {"checkpoints": {"keep_every": _STEPS_BETWEEN_SAVES}}
    short = bench.project("short", {"tiny": recipe})
    write_text(short / "text", 1, 20_000)
    weightline(short, "run", "tiny")
    add_history(long := shutil.copytree(short, bench.folder / "long"), attempts)
    return short, long


def cost(root: Path, reader: str) -> dict[str, float]:
    """Processor time, requests and the process's greatest memory, by their units."""
    return json.loads(python("-P", Path(__file__).with_name("month_reader.py"), root, reader))


def add_history(root: Path, attempts: int) -> None:
    store = Project(root).store
    real = next(a.attempt for a in activities(store, "tiny") if a.attempt.task.stage == "weights")
    task, saved = real.task, 0
    store.storage.delete_tree(real.prefix)
    (files := root.parent / "checkpoint").mkdir(exist_ok=True)
    for name in ("model.safetensors", "optimizer.pt", "trainer_state.json"):
        (files / name).write_text(name)
    for number in range(1, attempts + 1):
        attempt, is_last = Attempt(store, task.key, number), number == attempts
        attempt.record(numbered(task, number, task.token if is_last else None))
        saved = _train(attempt, saved, files, is_last)
        timeline = Timeline(held=10 * _CHUNKS)
        attempt.record(Outcome(cause="finished" if is_last else "preempted", timeline=timeline))

    weights = store.manifest("weights", task.key)
    assert weights
    losses = Curves.read(weights, read_attempts(store, task.key)).spans["loss"]
    found = sum(span.values for span in losses), max(span.greatest for span in losses)
    if found != (losses[-1].last // _STEPS_IN_A_CHUNK, _KEPT_SPIKE) or losses[-1].last < saved:
        raise RuntimeError("The curve should have each kept step once, and only their spikes.")


def _train(attempt: Attempt, step: int, files: Path, is_last: bool) -> int:
    """Return the step of its last checkpoint."""
    store, saved, summarizer = attempt.store, step, Summarizer(attempt, 0)
    last_save = step + _CHUNKS * _STEPS_IN_A_CHUNK // _STEPS_BETWEEN_SAVES * _STEPS_BETWEEN_SAVES
    opening = _line("started", host="node") + _line("training", resumed_from_step=step)
    others = _line("heartbeat", advances=1, busy=False) + _line("moving")
    progress = _line("progress", done="STEP", total=2_000_000, unit="steps")
    for stream in ("events", "logs"):
        Path(store.storage.uri(attempt.path(f"{stream}/0"))).mkdir(parents=True)
    for index in range(_CHUNKS):
        steps, step = range(step + 1, step + _STEPS_IN_A_CHUNK + 1), step + _STEPS_IN_A_CHUNK
        loss = 2 + 9 / math.log(step + 2) + math.sin(step) / 10
        loss = _KEPT_SPIKE if (attempt.number, index) == (2, 100) else loss
        loss = _LOST_SPIKE if step > last_save and not is_last else loss
        values = {"loss": loss, "grad_norm": loss / 3, "learning_rate": 1 / step}
        values |= {"tokens_per_second": 1e5 + index, "model_tflops": 400 - loss}
        lines = [opening, *(progress.replace('"STEP"', str(each)) for each in steps), others]
        chunk = "".join([*lines, _line("metrics", step=step, values=values)]).encode()
        for stream, data in (("events", chunk), ("logs", f"step {step}: {values}\n".encode())):
            # Not through the store, which would sync each of them to the disk.
            with Path(store.storage.uri(attempt.chunk_path(stream, 0, index))).open("wb") as file:
                file.write(data)
        summarizer.absorb(chunk)
        opening = ""
        if step % _STEPS_BETWEEN_SAVES == 0:
            summarizer.saved(saved := step)
            save = Save(step=step, strategy="ddp", world_size=1)
            Checkpoints(store, attempt.key, 1).upload(files, save, attempt.number, 0, 1)
        if step == last_save:  # The agent's earlier ones would be overwritten by now.
            summarizer.store()
    return saved


def _line(kind: Kind, **data: Any) -> str:
    return Event(kind=kind, data=data).to_line()
