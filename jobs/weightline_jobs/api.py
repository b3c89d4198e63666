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
    recipe: str
    partition: str | None
    stage: str
    status: Literal["build", "reused"]
    reason: str


@dataclass(frozen=True)
class Plan:
    stages: list[PlannedStage]
    estimates: dict[str, dict[str, Any]]
    """By recipe, as `plan --json` has them."""


@dataclass(frozen=True)
class BuiltStage:
    recipe: str
    partition: str | None
    stage: str
    status: Literal["built", "reused"]
    key: str
    digest: str
    uri: str
    metrics: dict[str, float]


class MetricRow(TypedDict):
    recipe: str
    partition: str | None
    trial: bool
    key: str
    at: datetime
    kind: Literal["score", "training"]
    metric: str
    value: float


@dataclass(frozen=True)
class Project:
    """Each call reads the project's files anew, so it sees your edits."""

    root: Path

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
        """What `run` would reuse and build, and what that needs. It changes nothing."""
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
        """Build what is missing, and wait for it. Progress goes to standard error."""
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
        """Every model that the recipe has had, oldest first."""
        from weightline.engine.model_history import history

        return [each.model for each in history(self._read(), recipe, partition)]

    def metrics(self, *recipes: str) -> list[MetricRow]:
        """A row for each metric of each model of these recipes, or else of all."""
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
        """A model's files, to read until the `with` block ends."""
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
        """Copy a model's files into a folder of yours, and return that."""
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
    """The project in that folder, or else at or above the current one."""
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
