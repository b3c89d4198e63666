"""Compares the plan's host memory and scratch disk with those of a real training, on Linux.

    python -m benchmarks host

A random Llama trains on two ranks under fsdp, on the CPU, and saves after every step. Memory is the
sum over the agent and all its descendants of their anonymous and shared pages, each counted once.
Mapped files are left out, since the kernel drops them before it kills. Disk is the blocks in the
job's scratch folder and the node's cache, with hard links counted once.
"""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import Bench, Figure
from benchmarks.runs import write_text
from weightline.engine.estimate.training import estimate
from weightline.engine.graph import build_order
from weightline.engine.materialize import Materializer
from weightline.engine.project import Project
from weightline.engine.resolver import Resolver
from weightline.job.observer import Observer

_SECONDS_BETWEEN_LOOKS = 0.1


def measure(bench: Bench) -> Iterator[Figure]:
    root = bench.project("host", {"host": _recipe(*((256, 2) if bench.quick else (1024, 16)))})
    write_text(root / "data", files=2, words_in_each=2000)
    resolver = Resolver(Project(root), "host")
    materializer = Materializer(resolver)
    *before, weights = build_order(resolver.recipe, "host", "weights")
    for ref in before:
        materializer.materialize(ref, Observer())
    planned = estimate(resolver, "host")

    with _peaks(resolver.project.home) as peaks:
        materializer.materialize(weights, Observer())

    size = f"{planned.parameters / 1e6:.0f}M parameters"
    for what, plan in (("host memory", planned.host_memory_gb), ("disk", planned.scratch_gb)):
        pairs = [(plan, peaks[what] / 1e9)]
        yield Figure(f"planned {what} ({size})", "its peak", pairs, "GB", at_least=1, at_most=1.3)


def _recipe(width: int, layers: int) -> dict[str, Any]:
    config = {
        "hidden_size": width,
        "intermediate_size": width * 11 // 4,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 64,
        "vocab_size": 24 * width,
    }
    return {
        "data": {"files": "data", "validation": 0},
        "tokenizer": {"vocab_size": 260},
        "model": {"architecture": "llama", "config": config, "dtype": "float32"},
        "train": {"max_length": 16, "global_batch_size": 2, "max_steps": 4, "bf16": False},
        "checkpoints": {"every_steps": 1, "keep_last": 1},
        "compute": {"gpus_per_node": 0, "processes_per_node": 2, "strategy": "fsdp"},
    }


@contextlib.contextmanager
def _peaks(home: Path) -> Iterator[dict[str, int]]:
    peaks, over = {"host memory": 0, "disk": 0}, threading.Event()

    def look() -> None:
        while not over.wait(_SECONDS_BETWEEN_LOOKS):
            memory = sum(map(_memory_of, psutil.Process().children(recursive=True)))
            peaks["host memory"] = max(peaks["host memory"], memory)
            peaks["disk"] = max(peaks["disk"], _disk_of(home / "jobs", home / "cache"))

    (looking := threading.Thread(target=look)).start()
    try:
        yield peaks
    finally:
        over.set()
        looking.join()


def _memory_of(process: psutil.Process) -> int:
    with contextlib.suppress(OSError):
        text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        return 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text)))
    return 0


def _disk_of(*folders: Path) -> int:
    blocks = {}
    for parent, _, names in (each for folder in folders for each in os.walk(folder)):
        for name in names:
            with contextlib.suppress(OSError):
                status = Path(parent, name).lstat()
                blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())
