"""The Python API, for notebooks and scripts. It calls what the commands call.

Each method imports what it needs, so that importing the API loads no library.
"""

import contextlib
import dataclasses
import json
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from weightline.engine.model_summary import Model

if TYPE_CHECKING:
    from weightline.engine import project as engine
    from weightline.recipe.overrides import Overrides


@dataclass(frozen=True)
class PlannedStage:
    """What a run would do with one stage."""

    recipe: str
    """The recipe that the stage belongs to. It may be one that yours starts from."""
    partition: str | None
    """None if the recipe has no partitions."""
    stage: str
    """Its name, such as `dataset` or `weights`."""
    status: Literal["build", "reused"]
    """Whether it would be built, or taken from the store."""
    reason: str
    """Why it would be built, such as `data/b.txt added`."""


@dataclass(frozen=True)
class Plan:
    """What `Project.plan` returns."""

    stages: list[PlannedStage]
    """Each stage that the run needs."""
    estimates: dict[str, dict[str, Any]]
    """Each recipe's steps, memory, hours and cost, with the fields that `plan --json` gives."""


@dataclass(frozen=True)
class BuiltStage:
    """One finished stage. `Project.run` returns a list of these."""

    recipe: str
    """The recipe that the stage belongs to. It may be one that yours starts from."""
    partition: str | None
    """None if the recipe has no partitions."""
    stage: str
    """Its name, such as `dataset` or `weights`."""
    status: Literal["built", "reused"]
    """Whether this run built it, or found it in the store."""
    key: str
    """A hash of its settings and inputs, under which the store keeps it."""
    digest: str
    """A hash of the content that later stages read."""
    uri: str
    """Where it lies in the store."""
    metrics: dict[str, float]
    """What the stage counted or measured, by name."""


class MetricRow(TypedDict):
    """One metric of one model. It is a dict, so `pandas.DataFrame(rows)` makes a table."""

    recipe: str
    """The model's recipe."""
    partition: str | None
    """None if the recipe has no partitions."""
    trial: bool
    """Whether the model came from a trial."""
    key: str
    """The model's key."""
    at: datetime
    """When the recipe first got the model."""
    kind: Literal["score", "training"]
    """Whether the metric comes from the evaluation or from the training."""
    metric: str
    """Its name, such as `validation_loss`."""
    value: float
    """Its value."""


@dataclass(frozen=True)
class Project:
    """What `open_project` returns. Each call reads the recipes anew, so it sees your edits."""

    root: Path
    """The project's folder."""

    def plan(
        self,
        recipe: str,
        *,
        settings: Mapping[str, Any] | None = None,
        data_fraction: float = 1.0,
        partition: str | None = None,
        until: str | None = None,
        cluster: str | None = None,
        fresh: bool = False,
        keep_sources: bool = False,
    ) -> Plan:
        """Say what `run` would reuse and build, and estimate what the training needs.

        It takes the same arguments as `run`, and changes nothing.
        """
        from weightline_jobs.cli.plan import plan_recipes

        overrides = _overrides(settings, data_fraction, partition, cluster)
        planned = plan_recipes(self._read(), recipe, overrides, until, fresh, keep_sources)
        planned.raise_problems()
        decisions = {each.ref: each for stages, _ in planned.plans.values() for each in stages}
        return Plan(
            [
                PlannedStage(ref.recipe, each.partition, ref.stage, each.status, each.reason)
                for ref, each in decisions.items()
            ],
            {name: dataclasses.asdict(size) for name, (_, size) in planned.plans.items()},
        )

    def run(
        self,
        recipe: str,
        *,
        settings: Mapping[str, Any] | None = None,
        data_fraction: float = 1.0,
        partition: str | None = None,
        until: str | None = None,
        cluster: str | None = None,
        fresh: bool = False,
        keep_sources: bool = False,
    ) -> list[BuiltStage]:
        """Build what is missing, wait for it, and return every stage, built or reused.

        Progress goes to standard error. A partition that is skipped as empty has no stages.
        Call it from the main thread, as a notebook's cells do: Dagster needs that for its signals.

        Args:
            recipe: NAME, for `recipes/NAME.yaml`. A sweep's name stands for all its points.
            settings: Recipe keys to change for this call, as in `{"train.max_steps": 50}`.
                If that changes what is built, the run is a trial, which is never released.
            data_fraction: Train for this share of the steps, such as 0.1, as a trial.
            partition: A partition's first day, as in `"2026-03-01"`, or its name. The default
                is the newest finished one.
            until: Stop after this stage, such as `"weights"`.
            cluster: Run every stage on this cluster of `weightline.yaml`.
            fresh: Start an unfinished training again, and read its sources anew.
            keep_sources: Go on with an unfinished training, though its files were removed or
                corrected.
        """
        from weightline.store.history import CancellationWatch
        from weightline_jobs.cli.run import cancellation_scopes_of, check_runs, runs_of
        from weightline_jobs.cli.sweeping import run_sweep
        from weightline_jobs.status_line import status_line

        project, overrides = self._read(), _overrides(settings, data_fraction, partition, cluster)
        with status_line.running(), warnings.catch_warnings():
            runs = runs_of(project, recipe, overrides, until, fresh, keep_sources)
            scopes = cancellation_scopes_of(recipe, runs)
            check_runs(runs, CancellationWatch.from_now(project.store, scopes))
            is_sweep = runs[0].name != recipe
            # Dagster can't tidy its own, unused event loop while a notebook's is running.
            warnings.filterwarnings("ignore", ".*shutdown_asyncgens", RuntimeWarning)
            if is_sweep:
                ending = run_sweep(recipe, runs, as_json=False)
            else:
                ending = runs[0].execute(just_checked=True)
        if ending.error:
            raise ending.error
        return [BuiltStage(**each) for each in ending.stages]

    def history(self, recipe: str, *, partition: str | None = None) -> list[Model]:
        """List every model that the recipe has had, oldest first, with its trials.

        Args:
            recipe: Its name. Its file may be gone. A sweep's name stands for all its points.
            partition: List only this partition's models.
        """
        from weightline.engine.model_history import history

        return [each.model for each in history(self._read(), recipe, partition)]

    def metrics(self, *recipes: str) -> list[MetricRow]:
        """List each metric of each model of these recipes, or of all recipes if none is named."""
        from weightline.engine.model_history import all_models

        models = [model for name in recipes for model in self.history(name)]
        if not recipes:
            (store := self._read().store).check_format()
            models = [each.model for each in all_models(store)]
        return [row for model in models for row in _rows(model)]

    @contextlib.contextmanager
    def export_folder(
        self,
        recipe: str | None = None,
        *,
        key: str | None = None,
        alias: str | None = None,
        settings: Mapping[str, Any] | None = None,
        data_fraction: float = 1.0,
        partition: str | None = None,
    ) -> Iterator[Path]:
        """Give a `with` block a folder with a model's files, such as for `from_pretrained`.

        Only read the folder. It is gone when the block ends. The arguments pick the model, as
        those of `get` do.
        """
        from weightline_jobs.cli.lookup import export_folder, find

        project, overrides = self._read(), _overrides(settings, data_fraction, partition)
        with export_folder(project, find(project, recipe, overrides, key, alias)) as folder:
            yield folder

    def get(
        self,
        recipe: str | None = None,
        *,
        to: str | PathLike[str],
        key: str | None = None,
        alias: str | None = None,
        settings: Mapping[str, Any] | None = None,
        data_fraction: float = 1.0,
        partition: str | None = None,
        force: bool = False,
    ) -> Path:
        """Copy a model's files into a folder that is yours to keep, and return that folder.

        If the recipe has changed since it was built, you get its last model, with a warning.

        Args:
            recipe: Its name, or `NAME@STEP` for the model in a checkpoint. With `key`, you may
                leave it out.
            to: The folder. It is made if it is missing.
            key: Take the model that has this key at any of its stages. The key's start is enough.
            alias: Take the released model that has this alias, such as `"champion"`.
            settings: Take the trial that was run with these settings.
            data_fraction: Take the trial that was run with this share of the steps.
            partition: Take this partition's model. The default is the newest that is built.
            force: Replace files that differ, and remove those of another model. Without it,
                such files raise `InputError`.
        """
        from weightline_jobs.cli.artifacts import copy_out, warn_of_standing
        from weightline_jobs.cli.lookup import find

        project, folder = self._read(), Path(to).expanduser()
        found = find(project, recipe, _overrides(settings, data_fraction, partition), key, alias)
        copy_out(project, found, folder, force)
        warn_of_standing(project, found)
        return folder

    def _read(self) -> "engine.Project":
        return _find(self.root)


def open_project(folder: str | PathLike[str] | None = None) -> Project:
    """Open the project in that folder. Without one, look in the current folder and above it."""
    return Project(_find(None if folder is None else Path(folder).expanduser()).root)


def _find(folder: Path | None) -> "engine.Project":
    from weightline.engine import project as engine

    return engine.Project.find(folder)


def _overrides(
    settings: Mapping[str, Any] | None,
    data_fraction: float,
    partition: str | None,
    cluster: str | None = None,
) -> "Overrides":
    from weightline_jobs.cli.options import overrides_of

    typed = [f"{key}={_as_typed(value)}" for key, value in (settings or {}).items()]
    return overrides_of(typed, data_fraction, cluster, partition=partition)


def _as_typed(value: Any) -> str:
    """As `--set` reads it. A notebook's numbers are often NumPy's, and its paths no strings."""

    def plain(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else str(other)

    return json.dumps(value, ensure_ascii=False, default=plain)


def _rows(model: Model) -> Iterator[MetricRow]:
    kinds: dict[Literal["score", "training"], dict[str, float]]
    kinds = {"score": model.scores, "training": model.training}
    for kind, metrics in kinds.items():
        for metric, value in metrics.items():
            yield MetricRow(
                recipe=model.recipe,
                partition=model.partition,
                trial=model.trial,
                key=model.key,
                at=model.at,
                kind=kind,
                metric=metric,
                value=value,
            )
