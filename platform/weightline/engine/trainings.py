"""What a run does around a stage that trains: retention, limits and tracking."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from weightline.engine.continuation import continuation_of, take_over
from weightline.engine.identity import namesake_notes
from weightline.engine.parallel import training_slot
from weightline.engine.resolver import ResolvedStage, Resolver
from weightline.engine.retention.pruner import pruning, record_claims
from weightline.job.observer import Observer
from weightline.job.stage import StageRef
from weightline.runtime.spending import CostLimit
from weightline.runtime.supervisor import Supervisor
from weightline.stages import stage_named, training_stage
from weightline.store.manifest import Manifest
from weightline.tracking.connection import connect
from weightline.tracking.tracker import WAIT_SECONDS, Tracker


class Trainings:
    """Lasts for one run."""

    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._tracker: Tracker | None = None
        self.sensor_is_on: Callable[[], bool] = lambda: False
        """Whether Dagster prunes checkpoints, so that this process need not."""
        self.is_training_planned = False
        self._preparing: threading.Thread | None = None

    def retaining(
        self, training: ResolvedStage, observer: Observer
    ) -> AbstractContextManager[Observer]:
        """Prune its checkpoints meanwhile. It gives the observer to go on with."""
        self._mention_namesakes(StageRef(training.recipe.name, training.stage.name), observer)
        self.record_claims(training)
        return pruning(self._resolver.project.root, training.key, observer, self.sensor_is_on)

    def record_claims(self, training: ResolvedStage) -> None:
        name, steps = training.recipe.name, training.params["max_steps"]
        record_claims(self._resolver, name, training.key, steps)

    def instruct(self, supervisor: Supervisor, training: ResolvedStage) -> None:
        """Have it heed `--fresh`, `max_cost` and `max_parallel`, and track the curves."""
        resolver, task, observer = self._resolver, supervisor.task, supervisor.observer

        @contextlib.contextmanager
        def leading() -> Iterator[None]:
            is_cancelled = supervisor.is_cancelled
            with (
                training_slot(resolver.store, resolver.clusters, task, observer, is_cancelled),
                self.tracker(observer).following(task.key),
            ):
                if found := continuation_of(resolver, training, task.options.get("strategy")):
                    take_over(resolver.store, found, task, observer)
                yield

        supervisor.fresh = resolver.starts_afresh(training.recipe.name)
        supervisor.cost_limit = CostLimit.of(training.recipe, training.stage.name)
        supervisor.while_leading = leading

    def track(self, ref: StageRef, manifest: Manifest, observer: Observer) -> str | None:
        """Bring the tracked run of the recipe's training up to date, and return its page."""
        weights = self._resolver.resolved.get(ref._replace(stage=training_stage().name))
        if weights is None:
            self._prepare_tracking()
            return None
        tracker, stage = self.tracker(observer), stage_named(ref.stage)
        if stage.trains:
            tracker.catch_up(weights.key)
        elif stage.scores:
            tracker.record_evaluation(weights.key, manifest)
        else:
            tracker.resume(weights.key)
        return tracker.link(weights.key)

    def _prepare_tracking(self) -> None:
        """Load MLflow beside the stages before a training, whose steps it would slow."""
        if self._preparing or not self.is_training_planned:
            return
        uri, home = self._resolver.project.tracking_uri, self._resolver.project.home

        def prepare() -> None:
            with contextlib.suppress(Exception):  # The tracker meets the same fault, and warns.
                connect(uri, home)

        self._preparing = threading.Thread(target=prepare, name="track-prepare", daemon=True)
        self._preparing.start()

    def finish_tracking(self, is_last: Callable[[], bool], note: Callable[[str], None]) -> None:
        """Wait for a tracker's backlog, unless a later stage would then wait too."""
        if self._preparing:  # Neither an import nor a migration may be cut short.
            self._preparing.join(WAIT_SECONDS)
        if self._tracker and (backlogs := self._tracker.backlogs) and is_last():
            for title in backlogs:
                note(f"{title} is still catching up. If you stop this, the next run goes on.")
            self._tracker.finish()

    def tracker(self, observer: Observer) -> Tracker:
        project = self._resolver.project
        self._tracker = self._tracker or Tracker(
            project.store.patient(0),
            project.tracking_uri,
            project.home,
            project.experiment,
            observer.warn,
            project.settings.also_track.chosen(),
        )
        self._tracker.warn = observer.warn
        return self._tracker

    def _mention_namesakes(self, ref: StageRef, observer: Observer) -> None:
        project, history = self._resolver.project, self._resolver.history
        if not history.orders(self._resolver.slot(ref)):
            for note in namesake_notes(project.store, ref.recipe, project.settings.project):
                observer.note(note)
