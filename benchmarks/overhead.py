"""What the commands cost when the work itself costs next to nothing.

The tiny run is `weightline run` in a new project: eight stages, of which six are jobs, with
Dagster's and MLflow's databases still to be made. Then `plan` and `run` find nothing to build,
there and in a project whose corpus is 10,000 files. Each command is a new process.
"""

import functools
import json
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Bench, Figure, python, seconds, weightline
from benchmarks.runs import IMPORTING_THE_TRAINER, import_the_trainer, write_text

RECIPE = {
    "data": {"files": "text"},
    "tokenizer": {"vocab_size": 300},
    "model": {"depth": 1},
    "train": {"max_length": 32, "global_batch_size": 4, "max_steps": 4},
}


def measure(bench: Bench) -> Iterator[Figure]:
    projects: list[Path] = []

    def first_run(files: int, words_in_each: int) -> float:
        projects.append(root := bench.project(f"project-{len(projects)}", {"tiny": RECIPE}))
        write_text(root / "text", files, words_in_each)
        return timed(root, "run", "built")

    pairs = bench.pairs(lambda: first_run(1, 20_000), import_the_trainer)
    yield Figure("a run in which every stage is tiny", IMPORTING_THE_TRAINER, pairs, at_most=2.5)
    yield from nothing_to_build(bench, projects[-1], "")

    first_run(files := 100 if bench.quick else 10_000, 20)
    yield from nothing_to_build(bench, projects[-1], f", {files:,} source files")


def nothing_to_build(bench: Bench, root: Path, remark: str) -> Iterator[Figure]:
    # The hashes of files that were only seconds old at the first run are not yet remembered.
    timed(root, "run", "reused")
    for command, target in (("plan", 1), ("run", 1.5)):
        ours = functools.partial(timed, root, command, "reused")
        pairs = bench.pairs(ours, lambda: seconds(lambda: python("-c", "import dagster")), 5)
        what = f"`{command}` with nothing to build{remark}"
        yield Figure(what, "`import dagster`", pairs, at_most=target)


def timed(root: Path, command: str, status: str) -> float:
    """The command's time, provided that it gives every stage this status."""
    began = time.perf_counter()
    output = weightline(root, command, "tiny", "--json")
    took = time.perf_counter() - began
    if [stage["status"] for stage in json.loads(output)["stages"]] != [status] * 8:
        raise RuntimeError(f"`{command}` should find eight stages {status}:\n{output}")
    return took
