"""The one way in which an artifact comes to be: decide, and then reuse it or run its task."""

import functools
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from weightline.base.errors import Cancelled, Outdated, StoreUnavailable, raise_together
from weightline.base.progress import working
from weightline.engine.checkpoint_scoring import scoring_checkpoints
from weightline.engine.estimate.training import early_warnings
from weightline.engine.execute import execute
from weightline.engine.graph import stages_after
from weightline.engine.partitions import cancellation_scopes
from weightline.engine.plan import Decision, decide, decide_by_key, make_plan
from weightline.engine.preloading import imports_of, prepare_clusters
from weightline.engine.resolver import Resolver, training_fingerprint
from weightline.engine.sizing import Sizer
from weightline.engine.trainings import Trainings
from weightline.job.build_context import RankInfo
from weightline.job.events import Reporter
from weightline.job.observer import Observer, OfOtherWork
from weightline.job.requirements import Requirement
from weightline.job.saved_weights import CHECKPOINT, publish_saved_weights
from weightline.job.stage import StageRef
from weightline.job.task import Outcome, Task, Timeline
from weightline.runtime.lease import building
from weightline.runtime.supervisor import Supervisor, numbered, publish
from weightline.stages import source_stage
from weightline.store.cache import FileCache
from weightline.store.history import CancellationWatch, Entry, Order
from weightline.store.manifest import Manifest
from weightline.store.shared import SharedFiles
from weightline.store.storage import OUTAGE_PATIENCE, in_parallel
from weightline.store.store import use_manifest

_SECONDS_BETWEEN_WARNINGS = 300
_RETRIES_WHILE_OUTDATED = 19


@dataclass(frozen=True)
class Materialized:
    ref: StageRef
    status: Literal["built", "reused"]
    manifest: Manifest
    uri: str
    tracking_url: str | None = None
    partition: str | None = None


class Materializer:
    """Lasts for one run."""

    def __init__(self, resolver: Resolver, clear_cache: bool = False) -> None:
        self.resolver, self._clear_cache = resolver, clear_cache
        self.trainings = Trainings(resolver)
        self.cancellations = CancellationWatch(resolver.store, {})
        self.dagster_run_id: str | None = None
        self.asked_for: set[StageRef] = set()
        """The run's stages, so that an early job can look for what the later ones need."""
        self.builds_after_check = False
        """If so, `check` tells the clusters which jobs to expect."""
        self.checked_sources: dict[StageRef, Decision] = {}
        """What `check` decided of the sources, if it found nothing to build."""
        self._checked: set[StageRef] = set()
        self._warnings: list[str] = []
        self._said: set[str] = set()
        self._warned_at = float("-inf")

    def watch_for_cancellation(self, order: Iterable[StageRef]) -> None:
        """From now on, so that a `cancel` typed before the first job starts is not missed."""
        scopes = cancellation_scopes(self.resolver.recipe(ref.recipe) for ref in order)
        self.cancellations = CancellationWatch.from_now(self.resolver.store, scopes)

    @working("checking the run")
    def check(self, order: Sequence[StageRef]) -> list[Decision]:
        """Refuse now whatever would fail later. Returns the stages that are to be built."""
        self.asked_for.update(order)
        plan = make_plan(self.resolver, order)
        to_build = [each for each in plan if each.status == "build"]
        if not to_build:
            self.checked_sources = {each.ref: each for each in plan if each.stage.pins_sources}
        if self.builds_after_check:  # Before the preflights, which may take seconds.
            prepare_clusters(to_build)
        for decision in to_build:
            self.preflight(decision)
        sizer = Sizer(self.resolver, plan=plan)
        sizes = [sizer.size(decision) for decision in to_build if decision.placement]
        raise_together(text for size in sizes for text in size.refusals)
        self._warn_once(text for size in sizes for text in size.warnings)
        return to_build

    def preflight(self, decision: Decision) -> None:
        """Once for each stage. Unlike `plan`, it also asks whether the cluster can be used."""
        if decision.ref in self._checked:
            return
        if decision.placement:
            self.resolver.clusters.require_usable(decision.placement.cluster)
        decision.preflight()
        self._checked.add(decision.ref)
        if decision.stage.trains:
            self._warnings += early_warnings(self.resolver, self.resolver.clusters, decision.recipe)

    def _warn_once(self, texts: Iterable[str]) -> None:
        new = [text for text in texts if text not in self._said]
        self._said.update(new)
        self._warnings += new

    def take_warnings(self) -> list[str]:
        """What `preflight` has to say. Whatever nobody takes is said before the next job."""
        taken, self._warnings = self._warnings, []
        return taken

    def materialize(
        self, ref: StageRef, observer: Observer, decision: Decision | None = None
    ) -> Materialized:
        """It decides anew, unless it is given a decision that was made just now."""
        resolver, store = self.resolver, self.resolver.store
        store.initialize()
        # The store has answered, so silence from here on is an outage and no misconfiguration.
        store.storage.patience = OUTAGE_PATIENCE
        store.storage.on_outage = functools.partial(self._on_outage, observer)
        if self._is_cancelled(ref):
            raise Cancelled(f"{ref}: the run was cancelled.")
        manifest, built = self._obtain(decision or decide(resolver, ref), observer)

        resolver.resolved[ref] = manifest
        slot, artifact = resolver.slot(ref), manifest.as_input()
        if CHECKPOINT in manifest.details:  # The recipe has no model for its history yet.
            return Materialized(ref, "reused", manifest, store.uri(manifest), None, slot.partition)
        settings = resolver.settings(ref)
        resolver.history.append(
            Entry(slot=slot, artifact=artifact, folder=manifest.folder, settings=settings)
        )
        with working("tracking"):
            url = self.trainings.track(ref, manifest, observer)
        status: Literal["built", "reused"] = "built" if built else "reused"
        return Materialized(ref, status, manifest, store.uri(manifest), url, slot.partition)

    def _obtain(self, decision: Decision, observer: Observer) -> tuple[Manifest, bool]:
        """The artifact, and whether this run built it."""
        ref = decision.ref
        if decision.kept is None:
            for note in decision.left_out_notes():
                observer.warn(note)
        for _ in range(_RETRIES_WHILE_OUTDATED):
            try:
                return self._carry_out(decision, observer)
            except Outdated:  # Partitions that end together change the champion under each other.
                decision = decide(self.resolver, ref)
        return self._carry_out(decision, observer)

    def _carry_out(self, decision: Decision, observer: Observer) -> tuple[Manifest, bool]:
        resolver, ref = self.resolver, decision.ref
        if decision.kept:
            return self._keep(decision, observer), False
        if decision.has_variants:
            self._build_variants(ref, observer)
            decision = decide(resolver, ref)
        if decision.resolved is None:
            raise decision.refusal or resolver.outdated(ref)
        resolver.local_files.save()
        if decision.stage.pins_sources and decision.manifest:
            for files in decision.resolved.request.attachments.values():
                resolver.history.note_names(decision.manifest, files)
        if not decision.stage.trains:
            return self.reuse_or_build(decision, observer)
        training, is_cancelled = decision.resolved, functools.partial(self._is_cancelled, ref)
        with (
            self.trainings.retaining(training, observer) as pruning_observer,
            scoring_checkpoints(resolver, training, observer, is_cancelled, self.dagster_run_id),
        ):
            return self.reuse_or_build(decision, pruning_observer)

    def _keep(self, decision: Decision, observer: Observer) -> Manifest:
        assert decision.manifest
        if decision.kept == "pinned":
            observer.note(
                "An unfinished training goes on with the sources that it pinned. "
                "To read them anew and start again, use --fresh."
            )
        else:
            use_manifest(self.resolver.store, decision.ref.stage, decision.manifest.key)
        if decision.kept == "stopped":
            observer.note(f"{decision.ref.recipe} is {decision.reason}.")
        return decision.manifest

    def _build_variants(self, ref: StageRef, observer: Observer) -> None:
        for role, variant in self.resolver.variants(ref, fetching=True).items():
            if not use_manifest(self.resolver.store, variant.stage.name, variant.key):
                work = f"the {variant.stage.name} of the {role}"
                observer.note(f"First, {work} on the same data.")
                decision = decide_by_key(self.resolver, variant)
                self.reuse_or_build(decision, OfOtherWork(observer, work))

    def reuse_or_build(self, decision: Decision, observer: Observer) -> tuple[Manifest, bool]:
        assert decision.resolved
        store, stage, key = self.resolver.store, decision.stage, decision.resolved.key
        # Since the decision, another run may have built it, or `gc` may have removed it.
        if manifest := use_manifest(store, stage.name, key):
            stage.on_reuse(decision.recipe)
            if stage.trains:
                self.place_order(decision)  # Or an abandoned training would stay the newest.
            return manifest, False
        if decision.manifest:
            raise self.resolver.outdated(decision.ref)
        self.preflight(decision)
        for warning in self.take_warnings():
            observer.warn(warning)
        with building(store, key, observer):
            # Again: a `gc` that we waited for may have taken the records of our use.
            use_manifest(store, stage.name, key)
            if stage.trains:
                self.trainings.record_claims(decision.resolved)
            return self._build(decision, observer)

    def _build(self, decision: Decision, observer: Observer) -> tuple[Manifest, bool]:
        assert decision.resolved
        resolver, task = self.resolver, decision.task(self.dagster_run_id, self._clear_cache)
        for given in decision.resolved.inputs.values():
            if CHECKPOINT in given.details:
                publish_saved_weights(resolver.store, given)
        shared = SharedFiles(resolver.store)
        with working("storing its files"):
            # Other attachments may be read straight from the store.
            if decision.stage.pins_sources:
                copy = resolver.local_files.copy_packed
                packed = {role: copy(files, shared) for role, files in task.attachments.items()}
                task = task.model_copy(update={"attachments": packed})
            else:
                attached = [file for files in task.attachments.values() for file in files]
                in_parallel(lambda file: resolver.local_files.copy_to_store(file, shared), attached)
        if decision.placement is None:
            return self._build_here(task, observer), True

        requirements = [*task.requirements, *self._later_requirements(decision)]
        task = task.model_copy(update={"requirements": requirements})
        sizer = Sizer(resolver)
        size = sizer.size(decision)  # Again, now that its inputs are built.
        raise_together(size.refusals)
        self._warn_once(size.warnings)
        for warning in self.take_warnings():
            observer.warn(warning)
        self.place_order(decision)
        supervisor = Supervisor(
            resolver.store,
            size.assign(task),
            decision.placement.compute,
            resolver.clusters.named,
            decision.back_end,
            observer,
            is_cancelled=lambda: self._is_cancelled(decision.ref),
            with_more=sizer.with_more,
            imports=imports_of(decision),
        )
        if decision.stage.trains:
            self.trainings.instruct(supervisor, decision.resolved)
        with working("supervising its job"):
            return supervisor.run()

    def _later_requirements(self, decision: Decision) -> Iterator[Requirement]:
        """Those that its job can look for, so that no training is paid for before they fail."""
        assert decision.placement
        for ref in stages_after(decision.recipe, decision.ref):
            later = Decision(self.resolver, ref, f"follows from {decision.ref.stage}")
            needed = list(later.back_end.requirements(later.recipe))
            if not (ref in self.asked_for and needed and later.placement):
                continue
            self.preflight(later)  # This machine needs them too, and the UI's runs have no `check`.
            if later.placement.has_software_of(decision.placement):
                yield from (each.model_copy(update={"later_stage": ref.stage}) for each in needed)

    def place_order(self, decision: Decision) -> None:
        """Record that the recipe asks for this key, so that commands can find its task."""
        assert decision.key
        corpus = self.resolver.resolved.get(decision.ref._replace(stage=source_stage().name))
        order = Order(
            slot=self.resolver.slot(decision.ref),
            key=decision.key,
            fingerprint=training_fingerprint(decision.recipe),
            corpus=corpus and corpus.as_input(),
        )
        self.resolver.history.place(order)

    def _build_here(self, task: Task, observer: Observer) -> Manifest:
        store, cache_folder = self.resolver.store, self.resolver.project.home / "cache"
        cache_folder.mkdir(parents=True, exist_ok=True)
        cache, began = FileCache(store.storage, cache_folder / "files"), time.monotonic()
        with tempfile.TemporaryDirectory(dir=cache_folder) as folder:
            task = numbered(task, attempt=1)
            report, project = Reporter(observer.tell), self.resolver.project
            result = execute(task, store, cache, Path(folder), report, RankInfo(), project=project)
        assert result is not None
        outcome = Outcome(cause="finished", timeline=Timeline(held=time.monotonic() - began))
        return publish(store, task, result, [outcome])

    def _is_cancelled(self, ref: StageRef) -> bool:
        recipes = map(self.resolver.recipe, {ref.recipe, self.resolver.target or ref.recipe})
        return self.cancellations.is_cancelled(cancellation_scopes(recipes))

    def _on_outage(self, observer: Observer, error: StoreUnavailable) -> None:
        if time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            observer.warn(f"The store does not answer. Jobs go on while we wait for it: {error}")
