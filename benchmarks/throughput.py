"""Steady tokens per second of `weightline run`, against a bare loop and against Trainer.

All start from the same weights, get the same batches and compute at the same precision, each in a
new process. The rate is by the clock, from the end of the warm-up steps to the end of the last.
weightline logs every step to MLflow meanwhile, and its supervisor and agent share the processor
with the training. On CPUs the warm-up is long enough for MLflow to be imported.
"""

import collections
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.harness import Bench, Figure, python, weightline
from benchmarks.runs import write_text
from weightline.engine.project import Project
from weightline.job.build_context import Artifact
from weightline.job.task import Attempt
from weightline.ml.data.pretraining.samples import TrainingSamples
from weightline.store.cache import FileCache

_SEED = 42
_OTHERS = {
    "tuned-loop": "a bare loop with our loss and allocator",
    "trainer": "`Trainer`, at the same precision",
}
# What is compared with what, the target, and in how many rounds.
_COMPARISONS = (("AdamW", "tuned-loop", 0.97, 3), ("AdamW", "trainer", 1.0, 2))
# On two cores, these would take longer than all the rest.
_ONLY_ON_GPU = (("defaults", "trainer", 1.15, 2), ("compiled", "trainer", 1.15, 2))


@dataclass(frozen=True)
class Size:
    name: str
    depth: int
    vocabulary: int
    length: int
    batch: int
    warm_up: int
    steps: int


_ON_CPU = (Size("1M", 2, 2048, 128, 16, 50, 120), Size("30M", 7, 16_384, 256, 4, 4, 10))
_ON_GPU = (Size("1M", 2, 2048, 1024, 64, 50, 550), Size("30M", 7, 16_384, 1024, 64, 20, 220))
_QUICK = (Size("tiny", 1, 512, 32, 4, 2, 6),)


def measure(bench: Bench) -> Iterator[Figure]:
    for size in _QUICK if bench.quick else _ON_GPU if bench.gpu else _ON_CPU:
        race = _Race(bench, size)
        comparisons = _COMPARISONS + _ONLY_ON_GPU * (bench.gpu and not bench.quick)
        rates: dict[str, list[float]] = collections.defaultdict(list)
        for number in range(1 if bench.quick else max(each[3] for each in comparisons)):
            due = dict.fromkeys(
                name for each in comparisons if number < each[3] for name in each[:2]
            )
            for name in reversed(due) if number % 2 else due:
                rates[name].append(race.tokens_per_second(name))
        for ours, theirs, target, _ in comparisons:
            pairs = list(zip(rates[ours], rates[theirs], strict=False))
            what = f"training {size.name} parameters, {ours}"
            yield Figure(what, _OTHERS[theirs], pairs, "tokens/s", at_least=target)


class _Race:
    def __init__(self, bench: Bench, size: Size) -> None:
        self._size, self._runs = size, itertools.count()
        self._settings: dict[str, dict[str, Any]] = {
            "AdamW": {"optim": "adamw_torch_fused", "bf16": bench.gpu},
            "defaults": {},
            # The default for a long training, which this one is not.
            "compiled": {"torch_compile": True},
        }
        recipe = {
            "data": {"files": "data"},
            "tokenizer": {"vocab_size": min(size.vocabulary, 2048)},
            "model": {"depth": size.depth, "config": {"vocab_size": size.vocabulary}},
            "train": {
                "max_length": size.length,
                "global_batch_size": size.batch,
                "max_steps": size.steps,
                "seed": _SEED,
            },
            "compute": {"micro_batch_size": size.batch},
        }
        self._root = root = bench.project(size.name, {"base": recipe})
        write_text(root / "data", 20, 10_000)
        self._store = store = Project(root).store
        self._build("base", "init_checkpoint")
        weightline(root, "get", "base/init_checkpoint", str(root / "model"))

        manifest = store.manifest("dataset", self._build("base", "dataset"))
        assert manifest
        dataset = Artifact(
            manifest, store, FileCache(store.storage, root / "cache"), root / "files"
        )
        samples = TrainingSamples(dataset, size.length, _SEED, size.steps * size.batch)
        rows = np.stack([samples[index] for index in range(len(samples))])
        np.save(root / "batches.npy", rows.reshape(size.steps, size.batch, size.length))

    def tokens_per_second(self, name: str) -> float:
        size = self._size
        ended = self._theirs(name) if name in _OTHERS else self._ours(name)
        assert len(ended) == size.steps
        tokens = (size.steps - size.warm_up) * size.batch * size.length
        return tokens / (ended[-1] - ended[size.warm_up - 1])

    def _theirs(self, name: str) -> list[float]:
        files = self._root / "model", self._root / "batches.npy"
        return json.loads(python("-m", "benchmarks.other_trainers", name, *files).splitlines()[-1])

    def _ours(self, name: str) -> list[float]:
        # A learning rate of its own, or the run would reuse the last one's weights.
        train = self._settings[name] | {"learning_rate": 1e-3 + 1e-6 * next(self._runs)}
        recipe = json.dumps({"extends": "base", "train": train})
        (self._root / "recipes" / "timed.yaml").write_text(recipe)
        events = Attempt(self._store, self._build("timed", "weights"), 1).events({})
        return [event.time for event in events if event.kind == "metrics"]

    def _build(self, recipe: str, stage: str) -> str:
        built = json.loads(weightline(self._root, "run", recipe, "--until", stage, "--json"))
        return next(each["key"] for each in built["stages"] if each["stage"] == stage)
