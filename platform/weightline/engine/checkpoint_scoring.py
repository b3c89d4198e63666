"""`evaluate.every_steps`: has a training's checkpoints scored, one job at a time, beside it.

The oldest step goes first, and none is scored twice. Scores outlast an edit of the tasks, and a
training that goes on from another takes over those of the steps that they share. Where no
checkpoint is left at the very step, the next one of its interval is scored.

A training that stops leaves its unscored checkpoints for its next run. Removing the key lets them
go then, and `gc --superseded` does if there is no next run.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from weightline.base.errors import Cancelled, WeightlineError, raise_together
from weightline.engine.placement import Clusters, Placement
from weightline.engine.plan import Decision
from weightline.engine.resolver import ResolvedStage, Resolver
from weightline.engine.sizing import Size, Sizer
from weightline.job.checkpoint_scores import CheckpointScores, ScoringSchedule, StepScores
from weightline.job.observer import Observer
from weightline.job.stage import BackEnd, PlanContext, StageRef
from weightline.job.task import last_attempt
from weightline.ml.evaluate.metrics import STDERR
from weightline.ml.objectives import OBJECTIVES
from weightline.recipe.recipe import Recipe
from weightline.runtime.lease import building
from weightline.runtime.pruning import checkpoints_of
from weightline.runtime.supervisor import Supervisor
from weightline.stages import training_stage
from weightline.stages.checkpoint_scores import STAGE
from weightline.stages.evaluation import STAGE as EVALUATION
from weightline.store.checkpoints import Checkpoint
from weightline.store.history import Order
from weightline.store.manifest import Metrics
from weightline.store.shared import SharedFiles

_SCORES_IN_A_NOTE = 3


def scoring_placement(clusters: Clusters, recipe: Recipe, beside_training: bool) -> Placement:
    """One process on one node of the evaluation's cluster, with one GPU unless that stage says."""
    placement = clusters.place(recipe, EVALUATION)
    own, gpus = recipe.compute.stages.get(EVALUATION.name), placement.layout.gpus_per_node
    if placement.cluster.is_one_machine:
        # Its jobs all get the same GPUs, so the training could run out of memory.
        trains_here = clusters.place(recipe, training_stage()).cluster.is_one_machine
        gpus = 0 if beside_training and trains_here else gpus
    elif not (own and own.gpus_per_node):
        gpus = min(gpus, 1)
    alone = {"nodes": 1, "processes_per_node": 1, "gpus_per_node": gpus}
    return replace(placement, layout=placement.layout.model_copy(update=alone))


def scoring_in_words(clusters: Clusters, recipe: Recipe, max_steps: int | None) -> str | None:
    """For `plan`, which may not know the number of steps yet."""
    if (schedule := ScoringSchedule.of(recipe, max_steps or 0)) is None:
        return None
    every, count = schedule.every_steps, len(schedule.steps)
    if max_steps and not count:
        return f"evaluate.every_steps is {every:,}, so no checkpoint is scored before the end."
    placement = scoring_placement(clusters, recipe, beside_training=True)
    gpus = placement.layout.gpus_per_node
    machine = f"{gpus} GPU{'s' * (gpus > 1)}" if gpus else "CPUs"
    in_all = f" ({count:,} in all)" if count else ""
    return (
        f"evaluate.every_steps scores a checkpoint every {every:,} steps{in_all}, "
        f"each in a job of its own with {machine} on {placement.cluster.name}."
    )


@contextlib.contextmanager
def scoring_checkpoints(
    resolver: Resolver,
    training: ResolvedStage,
    observer: Observer,
    is_cancelled: Callable[[], bool],
    dagster_run_id: str | None,
) -> Iterator[None]:
    """Around a training, or its reuse. If that succeeds, this waits for the last scores."""
    recipe, records = training.recipe, CheckpointScores(resolver.store, training.key)
    asker = recipe.name + ".trial" * resolver.is_trial(recipe.name)
    scorer = None
    if schedule := ScoringSchedule.of(recipe, training.params["max_steps"]):
        try:
            scorer = _Scorer(resolver, training, schedule, observer, is_cancelled, dagster_run_id)
        except WeightlineError as error:
            observer.warn(f"No checkpoint is scored: {error}")
    if not (schedule and scorer):
        records.withdraw(asker)
        yield
        return
    records.ask(asker, schedule)
    with scorer.running():
        yield
    if not scorer.due():
        records.withdraw(asker)


@dataclass(frozen=True)
class _Scoring(Decision):
    beside_training: bool = True

    @functools.cached_property
    def back_end(self) -> BackEnd[Any]:
        return STAGE

    @functools.cached_property
    def placement(self) -> Placement:
        return scoring_placement(self.resolver.clusters, self.recipe, self.beside_training)


class _LeftRunning(Exception):
    """This process ends, and the next run attaches to the job."""


class _Scorer:
    def __init__(
        self,
        resolver: Resolver,
        training: ResolvedStage,
        schedule: ScoringSchedule,
        observer: Observer,
        is_cancelled: Callable[[], bool],
        dagster_run_id: str | None,
    ) -> None:
        self._resolver, self._store, self._training = resolver, resolver.store, training
        self._schedule, self._observer = schedule, observer
        self._is_cancelled, self._dagster_run_id = is_cancelled, dagster_run_id
        self._records = CheckpointScores(self._store, training.key)
        self._clusters = Clusters(resolver.project)  # Its own, since they keep state.
        self._training_ended, self._stopped = threading.Event(), threading.Event()
        self._leaves_its_job = False

        name, last = training.recipe.name, last_attempt(self._store, training.key)
        is_built = self._store.manifest(training.stage.name, training.key) is not None
        is_abandoned = resolver.starts_afresh(name) and not is_built
        self._abandoned_generation = last.task.generation if last and is_abandoned else None
        if is_built:
            self._training_ended.set()
            if not self.due():
                return
        context = PlanContext(self._store, resolver.local_files)
        self._request = STAGE.request(training.recipe, training.inputs, context)
        for file in (file for files in self._request.attachments.values() for file in files):
            # Now, since the user may edit a task's file while the training goes on.
            resolver.local_files.copy_to_store(file, SharedFiles(self._store))
        self._sizes = {beside: self._size(beside) for beside in {False, not is_built}}

    def due(self) -> list[Checkpoint]:
        checkpoints = checkpoints_of(self._store, self._training.key)
        if checkpoints is None or checkpoints.generation == self._abandoned_generation:
            return []
        saves = [save for save in checkpoints.listed() if save.is_marked]
        settled = self._records.settled(checkpoints.generation) if saves else []
        while True:  # Only the markers of those that are due are read.
            due = set(self._schedule.due((save.step for save in saves), settled))
            found = {c.step: c for c in checkpoints.complete(s for s in saves if s.step in due)}
            if not (damaged := due - found.keys()):
                return list(found.values())
            saves = [save for save in saves if save.step not in damaged]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # Not `join`: once Ctrl-C has struck it, it takes a thread that still runs for ended.
        finished = threading.Event()

        def work() -> None:
            try:
                self._score_what_is_due()
            except (Cancelled, _LeftRunning):
                pass
            except Exception as error:  # Whatever it is, it must not cost a training.
                self._observer.warn(f"The next run scores the remaining checkpoints: {error}")
            finally:
                finished.set()

        threading.Thread(target=work, name="score-checkpoints", daemon=True).start()
        try:
            yield
            self._training_ended.set()
            if left := len(self.due()):
                self._observer.note(f"The weights are stored. Checkpoints left to score: {left}.")
            finished.wait()
        except BaseException as error:
            is_interruption = not isinstance(error, Exception)
            self._leaves_its_job = is_interruption and not self._observer.interruption_cancels()
            self._stopped.set()
            self._training_ended.set()
            finished.wait()
            raise

    def _score_what_is_due(self) -> None:
        while not self._must_stop():
            has_ended = self._training_ended.is_set()  # First: then no checkpoint is still to come.
            if due := self.due():
                self._settle(due[0])
            elif has_ended:
                return
            else:
                self._training_ended.wait(1 if self._store.storage.on_disk else 15)

    def _must_stop(self) -> bool:
        if self._leaves_its_job:
            raise _LeftRunning
        return self._stopped.is_set() or self._is_cancelled()

    def _settle(self, checkpoint: Checkpoint) -> None:
        """A failure settles it too, or a task that can't be scored would keep every checkpoint."""
        step, metrics = checkpoint.step, Metrics()
        try:
            metrics = self._score(checkpoint)
            self._observer.note(f"Step {step:,} scores {_in_words(metrics)}.")
        except (Cancelled, _LeftRunning):
            raise
        except Exception as error:
            self._observer.warn(f"Step {step:,} has no scores. Training is not affected. {error}")
        self._records.record(checkpoint.generation, StepScores(step=step, metrics=metrics))

    def _score(self, checkpoint: Checkpoint) -> Metrics:
        resolver, training = self._resolver, self._training
        request = STAGE.for_checkpoint(self._request, training.params, checkpoint)
        resolved = ResolvedStage(training.recipe, STAGE, training.inputs, request)
        ref, beside = StageRef(training.recipe.name, STAGE.name), not self._training_ended.is_set()
        decision = _Scoring(resolver, ref, "", resolved=resolved, beside_training=beside)
        supervisor = Supervisor(
            self._store,
            self._sizes[beside].assign(decision.task(self._dagster_run_id)),
            decision.placement.compute,
            self._clusters.named,
            STAGE,
            Observer(),  # The run's progress bar is the training's.
            is_cancelled=self._must_stop,
        )
        with building(self._store, resolved.key, self._observer):
            # So that `cancel`, `status` and `logs` find the job, even if this process has died.
            order = Order(slot=resolver.slot(ref), key=resolved.key, fingerprint=training.key)
            resolver.history.place(order)
            return supervisor.run()[0].metrics

    def _size(self, beside_training: bool) -> Size:
        """Under the evaluation's name, whose keys the messages then point to."""
        ref = StageRef(self._training.recipe.name, EVALUATION.name)
        decision = _Scoring(self._resolver, ref, "", beside_training=beside_training)
        size = Sizer(self._resolver).size(decision)
        raise_together(size.refusals)
        return size


def _in_words(metrics: Metrics) -> str:
    """The tasks' first, and then those that an objective is judged by."""
    own = {name for each in OBJECTIVES.values() for name in each.held_out_metrics}
    names = [name for name in metrics if not name.endswith(STDERR)]
    names.sort(key=lambda name: ("." not in name, name not in own))
    shown = (f"{name} {metrics[name]:.4g}" for name in names[:_SCORES_IN_A_NOTE])
    return ", ".join(shown) or "nothing"
