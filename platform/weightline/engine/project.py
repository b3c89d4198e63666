"""A project: a folder of recipes and settings, which are loaded and checked here.

The parser knows no stage, objective or adapter, so it is handed what they take.
"""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from weightline.base.errors import InputError, raise_together, suggest
from weightline.base.paths import starting_at
from weightline.engine.identity import clone_name, project_name
from weightline.engine.settings import Settings
from weightline.ml.objectives import OBJECTIVES
from weightline.recipe.document import Document, read_document
from weightline.recipe.model import RecipeReference, recipe_reference
from weightline.recipe.overrides import Overrides
from weightline.recipe.placeholders import for_partition, in_its_time_zone, partition_problems
from weightline.recipe.recipe import SETTINGS_FILE, Origin, Recipe, recipe_with
from weightline.recipe.recipe_files import RecipeFiles
from weightline.recipe.train import TrainSchemas
from weightline.stages import STAGE_NAMES, all_stages, stage_named
from weightline.stages.external.adapters import ADAPTERS
from weightline.store.filesystems import is_url
from weightline.store.store import Owner, Store
from weightline.tracking.connection import is_databricks

NO_OVERRIDES = Overrides()
_TRAIN_SCHEMAS = TrainSchemas(objectives=OBJECTIVES, adapters=ADAPTERS)


def recipe_type() -> type[Recipe]:
    """With the sections that stages add."""
    return recipe_with(*((stage.name, stage.section) for stage in all_stages() if stage.section))


class Project:
    """Each file is read once. Make a new Project to see edits."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.home = self.root / ".weightline"
        self._recipes: dict[tuple[str, Overrides], Recipe] = {}

    @classmethod
    def find(cls, folder: Path | None = None) -> Self:
        """The project in `folder`, or else at or above the current folder."""
        for candidate in [folder] if folder else [Path.cwd(), *Path.cwd().parents]:
            if (candidate / SETTINGS_FILE).is_file() or (candidate / "recipes").is_dir():
                return cls(candidate)
        raise InputError(
            f"{folder or Path.cwd()} is not {'' if folder else 'in '}a project: it has no "
            f"{SETTINGS_FILE} and no recipes folder. Name one with --project, "
            "or make one with `weightline init DIR`."
        )

    @functools.cached_property
    def _files(self) -> RecipeFiles:
        return RecipeFiles(self.root, [stage.name for stage in all_stages() if stage.section])

    @functools.cached_property
    def settings(self) -> Settings:
        path = self.root / SETTINGS_FILE
        return Settings.load(read_document(path, SETTINGS_FILE)) if path.exists() else Settings()

    @functools.cached_property
    def store(self) -> Store:
        location = self.settings.store.removeprefix("file://")
        if not is_url(location):
            location = os.path.normpath(starting_at(self.root, location))
        store = Store(location, self.settings.storage_options)
        name = project_name(self.root, self.home, store, self.settings.project)
        clone = None if store.lies_in(self.home) else clone_name(self.root)
        store.owner = Owner(name, self.home, clone)
        return store

    @property
    def tracking_uri(self) -> str:
        default = os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///.weightline/mlflow.db"
        uri = self.settings.tracking or default
        if uri.startswith("sqlite:///"):
            return f"sqlite:///{self.root / uri.removeprefix('sqlite:///')}"
        return uri

    @property
    def experiment(self) -> str:
        """Clones agree on it, whatever their folders are called."""
        if written := self.settings.mlflow.experiment:
            return written
        membership = self.store.membership()
        return (membership and membership.folder_name) or self.root.name

    def registered_name(self, recipe: str) -> str:
        """Of the recipe's model in MLflow. Unity Catalog keeps names in lower case."""
        place = self.settings.mlflow.models_in
        return f"{place}.{recipe}".lower() if place and is_databricks(self.tracking_uri) else recipe

    @property
    def secret_names(self) -> set[str]:
        """The variables that any of its clusters hides."""
        return {name for each in self.settings.clusters.values() for name in each.hidden_variables}

    @property
    def prices(self) -> dict[str, float]:
        """Per GPU and hour, for the clusters that name one."""
        prices = {name: each.price_per_gpu_hour for name, each in self.settings.clusters.items()}
        return {name: price for name, price in prices.items() if price is not None}

    def recipe_names(self) -> list[str]:
        """Those that can be built: a sweep's points stand in its place.

        A name that starts with `_` is only there to be extended.
        """
        names = []
        for name in self._files.names:
            try:
                names += self.points(name) or [name]
            except InputError:  # Loading it says what is wrong.
                names.append(name)
        return names

    def points(self, name: str) -> list[str]:
        """The recipes that a sweep expands into. Empty for any other recipe."""
        return list(self._files.points(name))

    def swept_keys(self, name: str) -> list[str]:
        return list(self._files.document(name).values["sweep"]) if self.points(name) else []

    def recipe(self, name: str, overrides: Overrides = NO_OVERRIDES) -> Recipe:
        """Load and check a recipe, along with those that it extends or starts from."""
        return self._load(name, overrides, ())

    def on_cluster(self, name: str, cluster: str | None) -> Recipe:
        return self.recipe(name, Overrides(cluster=cluster))

    def parse(self, name: str, document: Document) -> Recipe:
        """One document by itself, whatever recipes and clusters it names."""
        return recipe_type().load(Origin(name, self, document, _TRAIN_SCHEMAS))

    def written_parent(self, name: str) -> RecipeReference | None:
        """The recipe that `model.from` names, whatever faults the other keys have."""
        model = self._files.document(name).values.get("model")
        return recipe_reference(str(model.get("from"))) if isinstance(model, dict) else None

    def cluster_name(self, recipe: Recipe, stage: str) -> str:
        return recipe.compute.for_stage(stage).cluster or self.settings.default_cluster

    def _load(self, name: str, overrides: Overrides, descendants: tuple[str, ...]) -> Recipe:
        if (name, overrides) in self._recipes:
            return self._recipes[name, overrides]
        document = overrides.apply(self._files.document(name))
        if document.values.get("sweep"):
            raise InputError(self._not_one_recipe(name))
        sweep = self._files.sweep_of(name)
        fraction, cluster = overrides.data_fraction, overrides.cluster
        origin = Origin(
            name, self, document, _TRAIN_SCHEMAS, fraction, sweep=sweep, cluster=cluster
        )
        recipe, parents, chain = recipe_type().load(origin), {}, (*descendants, name)
        raise_together([*_stage_compute_problems(recipe), *self._unknown_clusters(recipe)])
        for key, parent_name in recipe.parents.items():
            self._files.check_link(f"{recipe.place(key)}: {key}", parent_name, chain)
            if points := self.points(parent_name):
                problem = f"names {parent_name}, a sweep. Name a point, as in recipe:{points[0]}."
                raise recipe.error(key, problem)
            parents[key] = self._load(parent_name, Overrides(cluster=cluster), chain)
        recipe, origin = in_its_time_zone(recipe, origin, parents)
        raise_together(partition_problems(recipe, origin, parents))
        if recipe.partitions and overrides.partition is not None:
            recipe = for_partition(recipe, origin, overrides.partition)
        if sweep:
            recipe = recipe.model_copy(update={"release": None})
        if (parent := recipe.model.parent) and parent.step is not None:
            _check_step(recipe, parent.step, parents["model.from"])
        raise_together(_further_step_problems(recipe))
        self._recipes[name, overrides] = recipe
        return recipe

    def _unknown_clusters(self, recipe: Recipe) -> Iterator[str]:
        for stage in STAGE_NAMES:
            if (cluster := self.cluster_name(recipe, stage)) not in self.settings.clusters:
                hint = suggest(cluster, self.settings.clusters)
                yield recipe.problem(
                    recipe.compute.key_for(stage, "cluster"),
                    f"is {cluster}, which is no cluster in {SETTINGS_FILE}. {hint}",
                )

    def _not_one_recipe(self, name: str) -> str:
        if points := self.points(name):
            place = self._files.document(name).place(("sweep",))
            listed = ", ".join(points[:6]) + (", …" if points[6:] else ".")
            return f"{place}: {name} is a sweep. Name one of its points: {listed}"
        return "--set: can't add a sweep, whose points are recipes. Write it into the recipe."


def _check_step(child: Recipe, step: int, parent: Recipe) -> None:
    last = parent.train.max_steps
    if not parent.trains:
        problem = f"{parent.name} is not trained. Use recipe:{parent.name}."
    elif step == 0:
        problem = "the first step is 1. Name a later one."
    elif last and step > last:
        problem = f"{parent.name} trains for {last} steps. Name an earlier one."
    else:
        return
    raise child.error("model.from", f"names step {step}, but {problem}")


def _further_step_problems(recipe: Recipe) -> Iterator[str]:
    for each in recipe.further_models.values():
        if each.link and each.link.step is not None:
            fix = f"Name a recipe that has only `model: {{from: {each.source}}}`."
            yield recipe.problem(each.key, f"names a step, but takes a finished model. {fix}")


def _stage_compute_problems(recipe: Recipe) -> Iterator[str]:
    """What `compute.stages` gives a stage that can't use it."""
    for name, own in recipe.compute.stages.items():
        key = f"compute.stages.{name}"
        if name not in STAGE_NAMES:
            jobs = [stage.name for stage in all_stages() if stage.runs_on != "orchestrator"]
            yield recipe.problem(key, f"is no stage. {suggest(name, jobs)}")
        elif (stage := stage_named(name)).runs_on == "orchestrator":
            yield recipe.problem(key, "runs in the orchestrator, and not as a job. Remove it.")
        elif stage.runs_on == "cpu":
            if own.gpus_per_node:
                problem = f"is {own.gpus_per_node}, but {name} uses no GPU. Remove it."
                yield recipe.problem(f"{key}.gpus_per_node", problem)
            uses_nodes, how = stage.processes(recipe)
            for setting in ["nodes"] * (not uses_nodes) + ["processes_per_node"]:
                if (count := getattr(own, setting) or 1) > 1:
                    problem = f"is {count}, but {name} runs {how}. Give it cpus instead."
                    yield recipe.problem(f"{key}.{setting}", problem)
