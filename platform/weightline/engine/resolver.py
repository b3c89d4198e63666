"""From a recipe to each stage's key. All commands and assets find their inputs through here."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from weightline.base.errors import (
    EmptyPartition,
    InputError,
    Outdated,
    raise_together,
)
from weightline.base.hashing import fingerprint
from weightline.engine.chain_start import (
    NOTE,
    ChainStart,
    chain_start,
    edited_section,
    ignored_edit,
    is_before_the_first,
)
from weightline.engine.graph import inputs_of, provider
from weightline.engine.partitions import continued_export, frozen_artifacts, label
from weightline.engine.placement import Clusters
from weightline.engine.project import NO_OVERRIDES, Project
from weightline.job.saved_weights import saved_weights
from weightline.job.stage import PlanContext, Request, Role, Stage, StageRef
from weightline.job.task import last_attempt
from weightline.ml.data.sources.emptiness import is_skipped, lost_files, own_entries
from weightline.ml.data.sources.remote import without_secrets
from weightline.recipe.gpus import Gpu
from weightline.recipe.overrides import Overrides
from weightline.recipe.recipe import Recipe
from weightline.stages import STAGE_NAMES, all_stages, source_stage, stage_named, training_stage
from weightline.stages.corpus import source_settings, withdrawn_files
from weightline.store.checkpoints import Checkpoints
from weightline.store.history import History, Order, Slot
from weightline.store.manifest import Input, Manifest, artifact_key, attachment_digest
from weightline.store.shared import LocalFiles


@dataclass(frozen=True)
class ResolvedStage:
    """One stage of one recipe, with its inputs known."""

    recipe: Recipe
    stage: Stage[Any]
    inputs: dict[str, Manifest]
    request: Request[Any]

    @property
    def params(self) -> dict[str, Any]:
        return self.request.params.model_dump(mode="json")

    @property
    def attachment_digests(self) -> dict[str, str]:
        return {role: attachment_digest(files) for role, files in self.request.attachments.items()}

    @functools.cached_property
    def key(self) -> str:
        digests = {role: manifest.digest for role, manifest in self.inputs.items()}
        digests |= self.attachment_digests
        params = self.request.params.keyed()
        return artifact_key(self.stage.name, self.stage.version, params, digests)


class Resolver:
    """Lasts for one command or run. Of `overrides`, cluster and partition go beyond `target`."""

    def __init__(
        self,
        project: Project,
        target: str | None = None,
        overrides: Overrides = NO_OVERRIDES,
        fresh: bool = False,
        keep_sources: bool = False,
    ) -> None:
        if fresh and keep_sources:
            raise InputError(
                "--fresh reads the sources anew, and --keep-sources keeps the old ones. Give one."
            )
        self.keep_sources = keep_sources
        self.project, self.target, self.overrides, self.fresh = project, target, overrides, fresh
        self.store, self.history = project.store, History(project.store)
        self.clusters = Clusters(project)
        self.local_files = LocalFiles(project.home / "cache" / "hashes.json")
        self.resolved: dict[StageRef, Manifest] = {}
        """What this run has settled on. Its later stages get exactly these."""
        self._frozen: dict[str, dict[str, Manifest]] = {}
        self._continued: dict[str, Manifest | None] = {}
        self._chain_starts: dict[str, ChainStart] = {}
        self._unread: set[StageRef] = set()
        """The corpora that were taken from history, with no look at their sources."""
        self._still_there: set[tuple[StageRef, str]] = set()

    def recipe(self, name: str) -> Recipe:
        recipe = self.project.recipe(name, self._overrides_of(name))
        if recipe.release and self.is_trial(name):  # A trial is never released.
            return recipe.model_copy(update={"release": None})
        return recipe

    def written(self, name: str) -> Recipe:
        """As Dagster's UI has it: with no other values, and no partition filled in."""
        return self.project.recipe(name, Overrides(cluster=self.overrides.cluster))

    def is_trial(self, name: str) -> bool:
        """Whether the overrides change what would be built, and not only where or how."""
        if name != self.target or self.overrides == self.overrides.inherited():
            return False
        try:
            written = self.project.recipe(name, self.overrides.inherited())
        except InputError:  # Only the overrides make it a whole recipe.
            return True
        return _what_is_built(self.project.recipe(name, self.overrides)) != _what_is_built(written)

    def starts_afresh(self, name: str) -> bool:
        """Whether `--fresh` is meant for this recipe."""
        return self.fresh and self.target in (None, name)

    def slot(self, ref: StageRef) -> Slot:
        partition, trial = self.recipe(ref.recipe).partition, self.is_trial(ref.recipe)
        return Slot(recipe=ref.recipe, stage=ref.stage, partition=partition, trial=trial)

    def provided(self, name: str, role: str, consumer: Stage[Any] | None = None) -> Manifest | None:
        """What this run has settled on for a role of the recipe, as its consumer reads it."""
        manifest = self.resolved.get(provider(self.recipe(name), Role(role), consumer))
        return manifest and self.store.as_consumed(manifest)

    def require_data(self, ref: StageRef) -> None:
        """Raise `EmptyPartition` for any stage of a partition that is to be skipped."""
        recipe = self.recipe(ref.recipe)
        if recipe.partitions is None:
            return
        if recipe.partition is None:
            raise InputError(f"{ref.recipe} has partitions. Choose one.")
        corpus = _sources_of(ref.recipe)
        if corpus in self.resolved or self.frozen(ref) or self._pinned(corpus):
            return
        if ref != corpus and self.history.current(self.slot(corpus)):
            return  # Only `corpus` reads the sources anew.
        for parent in recipe.parents.values():
            self.require_data(provider(recipe, Role("hf_export", parent)))
        raise_together(lost_files(recipe, self.store))
        if is_skipped(recipe, self.store):
            paths = ", ".join(map(without_secrets, own_entries(recipe)))
            raise EmptyPartition(
                f"partition {recipe.partition} of {recipe.name} is empty: nothing is in {paths}."
            )

    def frozen(self, ref: StageRef) -> Manifest | None:
        """What a frozen partition keeps, whatever its files and its recipe now say."""
        if ref.recipe not in self._frozen:
            recipe, is_trial = self.recipe(ref.recipe), self.is_trial(ref.recipe)
            self._frozen[ref.recipe] = {} if is_trial else frozen_artifacts(self.store, recipe)
        return self._frozen[ref.recipe].get(ref.stage)

    def upstreams(self, ref: StageRef) -> Mapping[str, StageRef | Input]:
        """By role: the stages that it follows, and what it takes from an earlier partition."""
        recipe, stage = self.recipe(ref.recipe), stage_named(ref.stage)
        if stage.continues and ref.recipe not in self._continued:
            self._continued[ref.recipe] = self._export_to_continue(ref)
        if stage.continues and (export := self._continued[ref.recipe]):
            return {
                name: provider(recipe, wanted, stage) if isinstance(wanted, Role) else wanted
                for name, wanted in stage.continued_inputs(export).items()
            }
        return inputs_of(recipe, stage)

    def settings(self, ref: StageRef) -> dict[str, Any]:
        """What history notes beside the stage's artifact."""
        if (stage := stage_named(ref.stage)).pins_sources:
            return source_settings(self.recipe(ref.recipe))
        begins_the_model = stage.continues and stage.provides == "init_checkpoint"
        start = self._chain_starts.get(ref.recipe) if begins_the_model else None
        return {NOTE: start.model_dump(mode="json")} if start else {}

    def resolve(
        self, ref: StageRef, variants: Mapping[str, ResolvedStage] | None = None
    ) -> ResolvedStage:
        """Its variants, which are looked for unless they are given, must have been built."""
        recipe, stage = self.recipe(ref.recipe), stage_named(ref.stage)
        back_end = stage.back_end(recipe)
        raise_together(back_end.problems(recipe))
        inputs = self._inputs(ref)
        for role, variant in (self.variants(ref) if variants is None else variants).items():
            if (manifest := self.store.manifest(variant.stage.name, variant.key)) is None:
                raise self.outdated(ref)
            inputs[role] = manifest
        request = back_end.request(recipe, inputs, self._context(ref))
        return ResolvedStage(recipe, stage, inputs, request)

    def with_inputs(self, ref: StageRef, inputs: dict[str, Manifest]) -> ResolvedStage:
        """The stage as the recipe asks for it, but on other inputs than the recipe's own."""
        recipe, stage = self.recipe(ref.recipe), stage_named(ref.stage)
        raise_together(stage.back_end(recipe).problems(recipe))
        request = stage.back_end(recipe).request(recipe, inputs, self._context(ref))
        return ResolvedStage(recipe, stage, inputs, request)

    def variants(self, ref: StageRef, fetching: bool = False) -> dict[str, ResolvedStage]:
        """What the stage needs beyond its upstream assets, by role."""
        recipe, found = self.recipe(ref.recipe), {}
        back_end = stage_named(ref.stage).back_end(recipe)
        for role, named in back_end.variants(recipe, self._inputs(ref), self._context(ref)).items():
            variant = named.fetch() if fetching and named.fetch else named
            original, stage = ref._replace(stage=variant.stage), stage_named(variant.stage)
            inputs = {**self._inputs(original), **variant.inputs}
            context = replace(self._context(original), original=self._upstream(original, ref))
            request = stage.back_end(recipe).request(recipe, inputs, context)
            found[role] = ResolvedStage(recipe, stage, inputs, request)
        return found

    def outdated(self, ref: StageRef) -> Outdated:
        return Outdated(f"{ref} is out of date. Run `{self._run_command(ref)}`.")

    def pinned_corpus(self, ref: StageRef) -> Manifest | None:
        """The sources of an interrupted training: a new file must not cost it its progress.

        It raises if one of them has been removed or corrected.
        """
        if pinned := self._pinned(ref):
            self._require_still_there(ref, pinned)
        return pinned

    def stopped_at_wanted_step(self, training: ResolvedStage, by: StageRef) -> Manifest | None:
        """The checkpoint that `by` starts from, if this training was given up after saving it."""
        parent, attempt = (
            self.recipe(by.recipe).model.parent,
            last_attempt(self.store, training.key),
        )
        outcome = attempt and attempt.outcome()
        if not (parent and attempt and outcome and outcome.final and outcome.cause != "finished"):
            return None
        saved = Checkpoints(self.store, training.key, attempt.task.generation)
        found = saved.newest(parent.step or 0)
        is_its_parent = parent.name == training.recipe.name and stage_named(by.stage).continues
        return saved_weights(attempt.task, found) if found and is_its_parent else None

    def check_resumed_sources(self, resolved: ResolvedStage) -> None:
        """The same stop for a run that leaves `corpus` out, and so never asked for the pin."""
        corpus = _sources_of(resolved.recipe.name)
        is_unread = resolved.stage.trains and corpus in self._unread
        if is_unread and last_attempt(self.store, resolved.key):
            self._require_still_there(corpus, self.resolved[corpus])

    def interrupted_training(self, name: str) -> Order | None:
        """The order of a training that a run would go on with, on the sources that it pinned."""
        unchanged, training = training_fingerprint(self.recipe(name)), training_stage().name
        orders = self.history.orders(self.slot(StageRef(name, training)))
        order = next((each for each in reversed(orders) if each.fingerprint == unchanged), None)
        if not order or not order.corpus or self.store.manifest(training, order.key):
            return None
        if (attempt := last_attempt(self.store, order.key)) is None:
            return None
        outcome = attempt.outcome()
        if outcome and outcome.cause in ("bad_input", "diverged"):  # New data may be the cure.
            return None
        under_way = outcome is None or outcome.cause == "finished"
        if under_way or Checkpoints(self.store, order.key, attempt.task.generation).newest():
            return order
        return None

    def _export_to_continue(self, ref: StageRef) -> Manifest | None:
        """It raises where going on from it would ignore an edit."""
        recipe = self.recipe(ref.recipe)
        export = continued_export(self.project, recipe, self._overrides_of(ref.recipe))
        if export is None:
            return None
        back_ends = (stage.back_end(recipe) for stage in all_stages() if stage.continues)
        raise_together(problem for each in back_ends for problem in each.problems(recipe))
        start = chain_start(self.store, recipe, export)
        if section := edited_section(self.project, recipe, start, self._context(ref)):
            if is_before_the_first(self.store, recipe, export):  # A new chain begins here.
                return None
            raise ignored_edit(recipe, section, start, self.is_trial(ref.recipe))
        self._chain_starts[ref.recipe] = start
        return export

    def _pinned(self, ref: StageRef) -> Manifest | None:
        if not stage_named(ref.stage).pins_sources or self.starts_afresh(ref.recipe):
            return None
        order = self.interrupted_training(ref.recipe)
        return self.store.manifest(ref.stage, order.corpus.key) if order and order.corpus else None

    def _require_still_there(self, ref: StageRef, corpus: Manifest) -> None:
        is_wanted = self.keep_sources and self.target in (None, ref.recipe)
        if is_wanted or (ref, corpus.key) in self._still_there:
            return
        recipe = self.recipe(ref.recipe)
        if lines := withdrawn_files(recipe, corpus, self._context(ref)):
            again = "add `" if self.is_trial(ref.recipe) else f"run `{self._run_command(ref)} "
            raise InputError(
                f"{label(ref.recipe, recipe.partition)} has an unfinished training, "
                "and its sources no longer hold what it began with:\n"
                + "".join(f"  {line}\n" for line in lines)
                + f"To start again on the files as they are, {again}--fresh`.\n"
                f"To go on with the old ones, {again}--keep-sources`.\n"
                "In Dagster, set `fresh` and include the corpus, or set `keep_sources`."
            )
        self._still_there.add((ref, corpus.key))

    def _overrides_of(self, name: str) -> Overrides:
        return self.overrides if name == self.target else self.overrides.inherited()

    def _inputs(self, ref: StageRef) -> dict[str, Manifest]:
        return {
            role: self.store.require(each) if isinstance(each, Input) else self._upstream(each, ref)
            for role, each in self.upstreams(ref).items()
        }

    def _context(self, ref: StageRef) -> PlanContext:
        def gpu() -> Gpu | None:
            placement = self.clusters.place(self.recipe(ref.recipe), stage_named(ref.stage))
            return placement.gpu if placement.layout.gpus_per_node else None

        return PlanContext(self.store, self.local_files, self.slot(ref), self.project.prices, gpu)

    def _upstream(self, ref: StageRef, needed_by: StageRef) -> Manifest:
        if ref not in self.resolved:
            if (manifest := self._unselected(ref)) is None:
                if stage_named(ref.stage).trains and (
                    saved := self.stopped_at_wanted_step(self.resolve(ref), needed_by)
                ):
                    return saved
                built = self.history.current(self.slot(ref))
                state = "no longer matches its recipe or inputs" if built else "is not built yet"
                raise InputError(
                    f"{needed_by} needs {ref}, which {state}. Materialize it too, "
                    f"or run `{self._run_command(needed_by)}`."
                )
            self.resolved[ref] = manifest
        return self.store.as_consumed(self.resolved[ref])

    def _run_command(self, ref: StageRef) -> str:
        partition = self.recipe(ref.recipe).partition
        return f"weightline run {ref.recipe}" + (f" --partition {partition}" if partition else "")

    def _unselected(self, ref: StageRef) -> Manifest | None:
        """An upstream that is not part of this run. Its sources are not read anew."""
        if frozen := self.frozen(ref):
            return frozen
        if not stage_named(ref.stage).pins_sources:
            return self.store.manifest(ref.stage, self.resolve(ref).key)
        entry = self.history.current(self.slot(ref))
        if entry and entry.settings == source_settings(self.recipe(ref.recipe)):
            self._unread.add(ref)
            return self.store.manifest(ref.stage, entry.artifact.key)
        return None


def training_fingerprint(recipe: Recipe) -> str:
    """Changes when an edit to the recipe may change its weights, and not when we add a key."""
    values: dict[str, Any] = {}
    for stage in all_stages()[: STAGE_NAMES.index(training_stage().name) + 1]:
        values |= stage.training_values(recipe)
    return fingerprint([values, recipe.data_fraction])


def _what_is_built(recipe: Recipe) -> list[Any]:
    """Also by the stages that it lacks, since ending early is no trial."""
    stages = (stage for stage in all_stages() if not stage.section or stage.applies_to(recipe))
    return [
        training_fingerprint(recipe),
        {each.name: each.makes_a_trial(recipe) for each in stages},
    ]


def _sources_of(recipe: str) -> StageRef:
    return StageRef(recipe, source_stage().name)
