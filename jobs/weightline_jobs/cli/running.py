"""One recipe's run from the command line: checked first, and then run through Dagster."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from weightline.base.errors import EmptyPartition, WeightlineError
from weightline.engine.graph import build_order
from weightline.engine.partitions import cancellation_scopes
from weightline.engine.plan import Decision
from weightline.engine.resolver import Resolver
from weightline_jobs.cli.json_fields import OfRecipe, OfStage, Sometimes
from weightline_jobs.cli.output import Messages, print_error, print_json, say

if TYPE_CHECKING:
    from weightline.engine.materialize import Materialized
    from weightline_jobs.last_recorded import LastRecorded


@dataclass
class Ending:
    """How one run, or all those of a sweep, ended."""

    stages: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[dict[str, Any]] = field(default_factory=list)
    error: WeightlineError | None = None

    def tell(self, as_json: bool, **more: Any) -> None:
        values = {"stages": self.stages, **({"skipped": self.skipped} if self.skipped else {})}
        if self.error:
            more |= {"error": str(self.error), "exit_code": self.error.exit_code}
        if as_json:
            print_json(values | more)


class Run:
    def __init__(self, resolver: Resolver, until: str | None, clear_cache: bool = False) -> None:
        from weightline.engine.materialize import Materializer

        self.resolver, self.name = resolver, str(resolver.target)
        self.until, self.clear_cache = until, clear_cache
        self.materializer = Materializer(resolver, clear_cache)
        self.materializer.builds_after_check = True
        self.order = build_order(resolver.recipe, self.name, until)
        self.to_build: list[Decision] = []
        self.empty: EmptyPartition | None = None
        self.results: list[Materialized] = []

    @property
    def cancellation_scopes(self) -> set[str]:
        return cancellation_scopes(self.resolver.recipe(ref.recipe) for ref in self.order)

    def check(self) -> None:
        """Refuse now whatever would fail later."""
        try:
            self.to_build = self.materializer.check(self.order)
            trainings = self.materializer.trainings
            trainings.is_training_planned = any(each.stage.trains for each in self.to_build)
        except EmptyPartition as empty:
            self.empty = empty

    def execute(self, just_checked: bool = False) -> Ending:
        """An error is shown and returned: what was built before it still counts.

        A sweep's point is not `just_checked`: its files may change while the earlier ones train.
        """
        error = None
        try:
            if not self.empty:
                self._materialize(just_checked)
        except EmptyPartition as empty:
            self.empty = empty
        except WeightlineError as failure:
            print_error(error := failure)
        skipped = [skipped_json(self.resolver, self.empty)] if self.empty else []
        if self.empty:
            say(f"Skipped: {self.empty}")
        return Ending([stage_json(result) for result in self.results], skipped, error)

    def _materialize(self, just_checked: bool) -> None:
        from weightline_jobs.cli.progress import Display
        from weightline_jobs.last_recorded import LastRecorded

        recorded = LastRecorded(self.resolver, self.order)
        with Display(self.order) as display:
            try:
                if self.to_build or not recorded.is_current():
                    self._through_dagster(recorded, display.begin, display.finish)
                    return
                # Reusing still keeps the history, the trackers and `gc` informed.
                for ref in self.order:
                    known = self.materializer.checked_sources.get(ref) if just_checked else None
                    display.finish(self.materializer.materialize(ref, display.begin(ref), known))
                self.materializer.trainings.finish_tracking(lambda: True, Messages().warn)
                if not recorded.shows(display.results):
                    self._through_dagster(recorded)
            finally:
                self.results = sorted(display.results, key=lambda each: self.order.index(each.ref))

    def _through_dagster(self, recorded: "LastRecorded", *display: Any) -> None:
        from weightline_assets.steps import Engine
        from weightline_jobs.runner import run_in_dagster

        engine = Engine(self.materializer, *display)
        recorded.replace(run_in_dagster(engine, self.order), engine.results)


def warn_of_unset_secrets(runs: Sequence[Run]) -> None:
    placements = (each.placement for run in runs for each in run.to_build)
    clusters = {each.cluster.name: each.cluster for each in placements if each}
    for name in sorted(clusters):
        for secret in clusters[name].unset_secrets():
            say(f"warning: clusters.{name}.secrets names {secret}, which is not set. Export it.")


def stage_json(result: "Materialized") -> dict[str, Any]:
    return {
        "recipe": result.ref.recipe,
        "partition": result.partition,
        "stage": result.ref.stage,
        "status": result.status,
        "key": result.manifest.key,
        "digest": result.manifest.digest,
        "uri": result.uri,
        "metrics": result.manifest.metrics,
    }


def skipped_json(resolver: Resolver, empty: EmptyPartition) -> dict[str, Any]:
    partition = resolver.overrides.partition
    return {"recipe": resolver.target, "partition": partition, "reason": str(empty)}


class BuiltStage(OfStage):
    status: Literal["built", "reused"]
    """Whether it was built now, or was in the store already."""
    key: str
    """Its key, a hash of the stage, its parameters and its inputs."""
    digest: str
    """A hash of its content."""
    uri: str
    """Where its files are in the store."""
    metrics: dict[str, float]
    """Its metrics, by name. They depend on the stage: `dataset` has `tokens`, `weights` has `steps`
    and `train_loss`, and `evaluation` has `validation_loss` and the tasks' scores."""


class Skipped(OfRecipe):
    reason: str
    """Why it has nothing to train on."""


class Skips:
    skipped: Sometimes[list[Skipped]]
    """Only if there are any: the empty partitions that `if_empty: skip` passes over."""
