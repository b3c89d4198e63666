"""Which of a training's checkpoints are to be scored, and the scores of those that were.

They lie with the training's records, so that pruning, tracking and a later run all go by them.
"""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import Self

from pydantic import Field, PositiveInt

from weightline.job.task import task_prefix
from weightline.recipe.recipe import Recipe
from weightline.store.checkpoints import Checkpoint
from weightline.store.manifest import Metrics, Record, now
from weightline.store.storage import in_parallel
from weightline.store.store import Store


class ScoringSchedule(Record):
    every_steps: PositiveInt
    max_steps: int
    """The last step is left to the `evaluation` stage."""

    @classmethod
    def of(cls, recipe: Recipe, max_steps: int) -> Self | None:
        every = recipe.evaluate.every_steps
        return cls(every_steps=every, max_steps=max_steps) if every else None

    @property
    def steps(self) -> range:
        return range(self.every_steps, self.max_steps, self.every_steps)

    def due(self, saved: Iterable[int], settled: Iterable[int]) -> list[int]:
        """The first saved step of each interval, since GRPO can't save at every step."""
        done = {step // self.every_steps for step in settled}
        first: dict[int, int] = {}
        for step in sorted(saved):
            if self.every_steps <= step < self.max_steps:
                first.setdefault(step // self.every_steps, step)
        return [step for interval, step in first.items() if interval not in done]


class StepScores(Record):
    step: int
    metrics: Metrics = {}
    """Empty if the scoring failed."""
    at: datetime = Field(default_factory=now)


class CheckpointScores:
    """Those of the training with this key."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._prefix = store, f"{task_prefix(key)}/scores"

    def ask(self, recipe: str, schedule: ScoringSchedule) -> None:
        """Pruning now spares the checkpoints that are due."""
        self._store.write(self._schedule_path(recipe), schedule)

    def withdraw(self, recipe: str) -> None:
        if self._store.storage.size(path := self._schedule_path(recipe)) is not None:
            self._store.storage.delete(path)

    def awaited(self, generation: int, saved: Sequence[Checkpoint]) -> set[int]:
        """The steps that any recipe of any project still wants scored."""
        paths = (entry.path for entry in self._store.storage.walk(f"{self._prefix}/wanted"))
        asked = [self._store.read(p, ScoringSchedule) for p in paths if p.endswith(".json")]
        steps, settled = [each.step for each in saved], self.settled(generation) if asked else []
        return {step for each in asked if each for step in each.due(steps, settled)}

    def settled(self, generation: int) -> list[int]:
        """The steps that were scored, or whose scoring failed."""
        names = self._store.storage.children(f"{self._prefix}/{generation}")
        return [int(stem) for name in names if (stem := name.removesuffix(".json")).isdigit()]

    def record(self, generation: int, scores: StepScores) -> None:
        self._store.create(self._scores_path(generation, scores.step), scores)

    def read(self, generation: int, but_for: Collection[int] = ()) -> list[StepScores]:
        """In the order of their steps."""
        steps = sorted(set(self.settled(generation)).difference(but_for))
        paths = [self._scores_path(generation, step) for step in steps]
        return list(filter(None, in_parallel(lambda p: self._store.read(p, StepScores), paths)))

    def _schedule_path(self, recipe: str) -> str:
        return f"{self._prefix}/wanted/{self._store.owner.name}/{recipe}.json"

    def _scores_path(self, generation: int, step: int) -> str:
        return f"{self._prefix}/{generation}/{step:08}.json"
