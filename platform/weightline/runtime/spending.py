"""What a training has cost over all its attempts, and the limit that a recipe sets to that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from weightline.base.errors import StageFailed
from weightline.job.task import Attempt, Layout, Outcome, Task, read_attempts
from weightline.recipe.recipe import SETTINGS_FILE, Recipe
from weightline.store.checkpoints import Checkpoints
from weightline.store.store import Store


def billed_units(layout: Layout) -> int:
    """Without GPUs, a training pays for each process as for one, so that a limit still binds."""
    return layout.all_gpus or layout.world_size


def format_money(amount: float) -> str:
    """It has no currency: that is the price's."""
    return f"{amount:.2g}" if 0 < amount < 0.01 else f"{amount:,.2f}".removesuffix(".00")


@dataclass(frozen=True)
class CostLimit:
    amount: float
    place: str
    """Where the recipe sets it."""
    price: float
    """Per GPU and hour, where the training runs now."""
    prices: Mapping[str, float]
    """The same by cluster, for earlier attempts."""

    @classmethod
    def of(cls, recipe: Recipe, stage: str) -> Self | None:
        if (amount := recipe.compute.max_cost) is None:
            return None
        project, prices = recipe.project, recipe.project.prices
        if (cluster := project.cluster_name(recipe, stage)) not in prices:
            raise recipe.error(
                "compute.max_cost",
                f"is {amount:g}, but cluster {cluster} has no price to count with. Set "
                f"clusters.{cluster}.price_per_gpu_hour in {SETTINGS_FILE}; 0 means free.",
            )
        return cls(amount, recipe.place("compute.max_cost"), prices[cluster], prices)

    def spent(self, store: Store, key: str) -> float:
        """By the attempts that have ended, whichever run made them."""
        ended = ((each.task, each.outcome()) for each in read_attempts(store, key))
        return sum(self._per_second(task) * end.timeline.held for task, end in ended if end)

    def affordable_seconds(self, store: Store, task: Task) -> float | None:
        """For an attempt that has not ended. None where it costs nothing."""
        rate = self._per_second(task)
        return max(0.0, self.amount - self.spent(store, task.key)) / rate if rate else None

    def refuse_if_spent(self, store: Store, task: Task) -> None:
        if self.affordable_seconds(store, task) == 0:
            reason = self._reason(store, task, self.spent(store, task.key))
            raise StageFailed(f"{task.made.recipe}/{task.stage}: no job was started: {reason}")

    def explain(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        """The outcome, not yet recorded, with the limit as its cause if that is what stopped it."""
        store, task, rate = attempt.store, attempt.task, self._per_second(attempt.task)
        spent = self.spent(store, task.key) + rate * outcome.timeline.held
        if outcome.cause not in ("cancelled", "preempted") or not rate or spent < self.amount:
            return outcome
        message = self._reason(store, task, spent)
        return outcome.model_copy(update={"cause": "over_budget", "message": message})

    def _per_second(self, task: Task) -> float:
        price = self.prices.get(str(task.made.cluster), self.price)
        return billed_units(task.layout) * price / 3600

    def _reason(self, store: Store, task: Task, spent: float) -> str:
        saved = Checkpoints(store, task.key, task.generation).newest()
        then = f"go on from step {saved.step}" if saved else "start over: it saved no step"
        return (
            f"it has cost {format_money(spent)} over all attempts, and compute.max_cost is "
            f"{format_money(self.amount)} ({self.place}). Raise that, and run it again to {then}."
        )
