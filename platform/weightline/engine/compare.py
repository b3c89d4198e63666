"""Models side by side, read from the store alone: what each last got, stale or not.

Only a checkpoint, which has no scores until it is asked for, has anything built.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from weightline.base.errors import InputError, suggest
from weightline.base.hashing import fingerprint
from weightline.engine.by_key import resolve_key, stored_ancestry
from weightline.engine.lineage import last_provider
from weightline.engine.project import Project
from weightline.engine.resolver import Resolver
from weightline.job.observer import Observer
from weightline.ml.evaluate.precision import precision_of
from weightline.ml.evaluate.tasks import attachment_role
from weightline.recipe.evaluate import CoreType
from weightline.recipe.model import name_and_step
from weightline.recipe.overrides import Overrides
from weightline.stages import side_stages
from weightline.stages.reporting.scores import Score, best_of, scores_of
from weightline.store.ancestry import Ancestry, dotted_settings
from weightline.store.history import History, Slot
from weightline.store.manifest import KEEPS_VALIDATION_FILES, Input, Manifest
from weightline.store.storage import in_parallel
from weightline.store.store import Store

_FILES_NAMED = 2


@dataclass(frozen=True)
class Model:
    slot: Slot
    trial: int | None
    """Counts from 1, in the order in which they were first run."""
    ancestry: Ancestry
    key: str | None = None
    """Set if a key chose it."""
    step: int | None = None
    """Set for `RECIPE@STEP`."""

    @property
    def name(self) -> str:
        trial, key = self.trial and f"trial {self.trial}", self.key and self.key[:12]
        recipe = f"{self.slot.recipe}@{self.step}" if self.step else self.slot.recipe
        return " ".join(filter(None, [recipe, self.slot.partition, trial or None, key]))

    @property
    def evaluation(self) -> Manifest | None:
        return self.ancestry.stages.get("evaluation")

    @property
    def scores(self) -> dict[str, Score]:
        return scores_of(self.ancestry.metrics("evaluation"))

    @property
    def training(self) -> dict[str, float]:
        return {**self.ancestry.metrics("init_checkpoint"), **self.ancestry.metrics("weights")}

    def parameters(self) -> dict[str, Any]:
        found = self.ancestry.settings()
        if corpus := self.ancestry.stages.get("corpus"):
            names = [name for name, _ in self.ancestry.sources()]
            listed = ", ".join(names) if len(names) <= _FILES_NAMED else f"{len(names):,} files"
            found = {"data.files": listed, "data.digest": corpus.digest[:8]} | found
        return found

    def task_settings(self, task: str) -> dict[str, Any]:
        tasks = (self.evaluation and self.evaluation.params.get("tasks")) or {}
        return dotted_settings(tasks.get(task), f"evaluate.tasks.{task}")

    def scored_on(self, metric: str) -> str:
        """Equal for two models if the metric was measured on the same data, in the same way."""
        assert self.evaluation
        tasks, files = self.evaluation.params.get("tasks") or {}, self.evaluation.attachments
        if (task := metric.split(".")[0]) in tasks or metric == "core":
            core = [name for name in tasks if tasks[name]["type"] in get_args(CoreType)]
            names = core if metric == "core" else [task]
            return fingerprint(
                {name: [tasks[name], files.get(attachment_role(name))] for name in names}
            )
        stages = self.ancestry.stages
        if command := self.evaluation.params.get("command"):
            return fingerprint([command, files])
        if "corpus" not in stages or "dataset" not in stages:
            return self.evaluation.key
        params, corpus = stages["dataset"].params, stages["corpus"]
        held_out = [f.sha256 or f.version for f in corpus.files if f.path.startswith("validation/")]
        if is_of_own_files := bool(held_out) and not metric.startswith("train_"):
            text = [held_out, params["selection"]["validation_files"]]
        else:
            text = [corpus.digest, params["selection"]]
        # A loss is per token, so it also depends on how the text was cut.
        tokenizer = metric.endswith("loss") and stages["dataset"].inputs["tokenizer"].digest
        limit = params["max_tokens" if metric.startswith("train_") else "validation_max_tokens"]
        between = [
            [each.stage, each.params, each.attachments]
            for each in stages.values()
            if each.role in ("corpus", "dataset") and each.role != each.stage
            if not (is_of_own_files and each.details.get(KEEPS_VALIDATION_FILES))
        ]
        return fingerprint([text, limit, params.get("examples"), tokenizer, *between])


@dataclass(frozen=True)
class Row:
    """One metric. Each list has an entry for each model."""

    metric: str
    scores: list[Score | None]
    data: list[int | None]
    """Scores with the same number were taken on the same data."""
    best: list[bool]
    """Among those on the same data."""

    @property
    def on_same_data(self) -> bool:
        return len(set(self.data) - {None}) == 1


@dataclass(frozen=True)
class Comparison:
    models: list[Model]
    not_built: list[str]

    def rows(self) -> list[Row]:
        scores = [model.scores for model in self.models]
        names = dict.fromkeys(name for each in scores for name in each)
        return [self._row(name, [each.get(name) for each in scores]) for name in names]

    def differing_parameters(self) -> dict[str, list[Any]]:
        """A task's settings count only among the models that have the task."""
        found = _differing([model.parameters() for model in self.models])
        for task in dict.fromkeys(name.split(".")[0] for m in self.models for name in m.scores):
            found |= _differing([model.task_settings(task) for model in self.models])
        evaluations = (model.evaluation for model in self.models)
        used = (each and precision_of(each) for each in evaluations)
        found |= _differing([{"evaluation.precision": each} if each else {} for each in used])
        return dict(sorted(found.items(), key=lambda row: row[0].split(".")[0]))

    def _row(self, metric: str, scores: list[Score | None]) -> Row:
        numbers: dict[str, int] = {}
        data = [
            numbers.setdefault(model.scored_on(metric), len(numbers)) if score else None
            for model, score in zip(self.models, scores, strict=True)
        ]
        pairs = list(zip(scores, data, strict=True))
        best = {n: best_of(metric, (s for s, on in pairs if s and on == n)) for n in set(data)}
        return Row(metric, scores, data, [bool(s and s.value == best[on]) for s, on in pairs])


def compare(
    project: Project,
    names: Sequence[str],
    partitions: Sequence[str] = (),
    trials: bool = False,
    keys: Sequence[str] = (),
    observer: Observer | None = None,
) -> Comparison:
    """A sweep stands for its points, and a partitioned recipe for its built partitions."""
    store, history = project.store, History(project.store)
    store.check_format()
    models: dict[str, Model] = {}
    not_built: list[str] = []
    for name in names:
        if "@" in name:
            saved = _at_step(project, *name_and_step(name), partitions, observer or Observer())
            models |= {model.name: model for model in saved}
            continue
        recipes = _points(project, name) or [name]
        slots = [slot for recipe in recipes for slot in _slots(history, recipe, partitions)]
        found = in_parallel(lambda slot: list(_models(project, slot, trials)), slots)
        if not any(found):
            raise _nothing_of(project, name, partitions)
        models |= {model.name: model for each in found for model in each}
        not_built += [
            " ".join(filter(None, [slot.recipe, slot.partition]))
            for slot, each in zip(slots, found, strict=True)
            if not each
        ]
    for prefix in keys:
        keyed = resolve_key(project, prefix)
        recorded, ancestry = stored_ancestry(project, keyed)
        own = recorded.model
        slot = Slot(recipe=own.recipe, stage="weights", partition=own.partition)
        # Two evaluations of one model are told apart by their own keys.
        is_last = own.keys[keyed.stage] == keyed.key
        model = Model(slot, None, _scored(ancestry), own.key if is_last else keyed.key)
        models[model.name] = model
    if partitions and not any(model.slot.partition for model in models.values()):
        raise InputError(
            "--partition is given, but none of these has a built partition. Remove it."
        )
    return Comparison(list(models.values()), list(dict.fromkeys(not_built)))


def _at_step(
    project: Project, name: str, step: int, partitions: Sequence[str], observer: Observer
) -> Iterator[Model]:
    """A checkpoint is scored when it is first compared."""
    from weightline.engine.saved_models import evaluation_of, export_at_step

    is_partitioned = project.recipe(name).partitions is not None
    if is_partitioned and not partitions:
        raise InputError(f"{name} has partitions. Say whose step {step} with --partition.")
    for partition in partitions if is_partitioned else [None]:
        resolver = Resolver(project, name, Overrides(partition=partition))
        export = export_at_step(resolver, name, step, observer)
        ancestry = Ancestry.of(
            project.store, export, evaluation_of(resolver, name, export, observer)
        )
        yield Model(
            Slot(recipe=name, stage="weights", partition=partition), None, ancestry, step=step
        )


def _scored(ancestry: Ancestry) -> Ancestry:
    """Without its report and release, whose parameters are no settings of the model."""
    stages = {s: m for s, m in ancestry.stages.items() if m.role not in ("report", "release")}
    return Ancestry(stages, ancestry.parent)


def _differing(settings: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {
        name: [each.get(name) for each in settings]
        for name in dict.fromkeys(name for each in settings for name in each)
        if len({json.dumps(each.get(name)) for each in settings if each}) > 1
    }


def _points(project: Project, name: str) -> list[str]:
    try:
        return project.points(name)
    except InputError:  # The store is enough: the recipe may be gone, or broken.
        return []


def _slots(history: History, recipe: str, wanted: Sequence[str]) -> list[Slot]:
    recorded = history.partitions(recipe) if recipe in history.recipes() else []
    keys: Iterable[str | None] = (wanted or recorded) if recorded else [None]
    return [Slot(recipe=recipe, stage="weights", partition=key) for key in keys]


def _models(project: Project, slot: Slot, with_trials: bool) -> Iterator[Model]:
    store, scoring = project.store, last_provider(project, slot.recipe, "evaluation").stage

    def recorded(stage: str, trial: bool) -> list[Manifest]:
        history, wanted = History(store), slot.model_copy(update={"stage": stage, "trial": trial})
        entries = history.entries(wanted) if trial else filter(None, [history.current(wanted)])
        keys = dict.fromkeys(entry.artifact.key for entry in entries)
        return [manifest for key in keys if (manifest := store.manifest(stage, key))]

    def ancestries(trial: bool) -> Iterator[Ancestry]:
        reports = recorded("report", trial) if side_stages() else []
        for model in _paired(store, recorded(slot.stage, trial), recorded(scoring, trial)):
            yield Ancestry.of(store, *model, *_beside(store, model[-1], reports))

    yield from (Model(slot, None, each) for each in ancestries(trial=False))
    if with_trials:
        yield from (Model(slot, n, each) for n, each in enumerate(ancestries(trial=True), 1))


def _paired(
    store: Store, trained: list[Manifest], evaluated: list[Manifest]
) -> list[list[Manifest]]:
    """Each training with its own evaluations, or alone: never with an earlier model's scores."""
    if not trained:
        return [[evaluation] for evaluation in evaluated]
    of_weights: dict[str, list[Manifest]] = {}
    for evaluation in evaluated:
        if weights := _weights_behind(store, evaluation):
            of_weights.setdefault(weights.digest, []).append(evaluation)
    pairs: list[list[Manifest]] = []
    for training in trained:
        pairs += [[training, each] for each in of_weights.get(training.digest, [])] or [[training]]
    return pairs


def _weights_behind(store: Store, evaluation: Manifest) -> Input | None:
    """As they were trained, through the export and any stage between."""
    inputs = store.as_consumed(evaluation).inputs
    if "weights" not in inputs and "hf_export" in inputs:
        export = store.find(inputs["hf_export"])
        inputs = export.inputs if export else {}
    return store.original(inputs["weights"]) if "weights" in inputs else None


def _beside(store: Store, evaluation: Manifest, reports: list[Manifest]) -> list[Manifest]:
    """What the side stages made, which only the model's latest report names."""
    own = (each.inputs for each in reversed(reports))
    inputs = next((each for each in own if each["evaluation"].key == evaluation.key), {})
    found = (store.find(inputs[stage.name]) for stage in side_stages() if stage.name in inputs)
    return list(filter(None, found))


def _nothing_of(project: Project, name: str, partitions: Sequence[str]) -> InputError:
    history = History(project.store)
    known = {*history.recipes(), *project.recipe_names()}
    if name not in known and not _points(project, name):
        return InputError(f"there is no recipe {name}. {suggest(name, known)}")
    if partitions and (recorded := history.partitions(name)):
        hint = suggest(partitions[0], recorded)
        return InputError(f"{name} has no model for {', '.join(partitions)}. {hint}")
    return InputError(f"{name} has no model yet. Run it first, or add --trials for its trials.")
