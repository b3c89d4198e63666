"""What MLflow has of the artifacts that `forget` deletes: versions, runs and their files."""

import contextlib
import shutil
from collections.abc import Iterator
from typing import Any

from weightline.engine.project import Project
from weightline.engine.retention.forget_plan import ForgetPlan
from weightline.stages import training_stage
from weightline.stages.releasing.copies import Copy
from weightline.stages.releasing.record import Release, Target
from weightline.stages.releasing.registry import Registry
from weightline.tracking.connection import database_of, is_sqlite
from weightline.tracking.mlflow_runs import IDENTITY_TAG
from weightline.tracking.training import trainings


class MlflowCopies:
    """Every step is safe to repeat."""

    def __init__(self, project: Project, plan: ForgetPlan) -> None:
        self._project, self._plan, uri = project, plan, project.tracking_uri
        self._exists = not is_sqlite(uri) or database_of(uri).exists()
        # In one that others use too, what stays for them in the store stays as well.
        is_private = is_sqlite(uri) and database_of(uri).is_relative_to(project.home)
        self._keys = plan.given_up if is_private else plan.keys

    def aliases(self) -> set[str]:
        found = set()
        for name, release in self._releases() if self._exists else ():
            with self._opened(name) as registry:
                found |= {f"{name}@{alias}" for alias in registry.aliases_of(release)}
        return found

    def delete(self) -> None:
        for name, release in self._releases():
            if self._exists:
                with self._opened(name) as registry:
                    registry.delete(release)
            if (folder := Copy.of(self._project, name, release.export).folder).exists():
                shutil.rmtree(folder)
        if self._exists and (folders := list(self._run_folders())):
            with self._opened("forget") as registry:
                _delete_from_runs(registry.client, folders)

    def _releases(self) -> Iterator[tuple[str, Release]]:
        """Releases of equal exports share a version."""
        plan = self._plan
        for name, release in plan.releases:
            staying = {each.export.digest for each in plan.ledger_after(name).releases}
            is_theirs = release.export.key in plan.given_up - self._keys
            if not (is_theirs or release.export.digest in staying):
                yield name, release

    def _run_folders(self) -> Iterator[tuple[str, str | None]]:
        """A run's identity, and what goes of its files. With None, the whole run does."""
        inventory, store = self._plan.inventory, self._project.store
        for key in self._keys & inventory.works.keys():
            stage = inventory.works[key].stage
            if stage == training_stage().name:
                yield from ((each.identity, None) for each in trainings(store, key))
            elif inventory.works[key].is_evaluation:
                yield key, None  # That of a model which was only evaluated.
                for source in inventory.needed_by([key], other_models=False) - self._keys:
                    work = inventory.works.get(source)
                    if work and work.stage == training_stage().name:
                        yield from (
                            (t.identity, f"evaluation/{key}") for t in trainings(store, source)
                        )

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[Registry]:
        registry = Registry(self._project, Target(name=name))
        with registry.opened():
            yield registry


def _delete_from_runs(client: Any, folders: list[tuple[str, str | None]]) -> None:
    from mlflow.entities import ViewType
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    experiments = [each.experiment_id for each in client.search_experiments(ViewType.ALL)]
    for identity, folder in folders:
        query = f"tags.`{IDENTITY_TAG}` = '{identity}'"
        for run in client.search_runs(experiments, query, ViewType.ALL):
            files = get_artifact_repository(run.info.artifact_uri, tracking_uri=client.tracking_uri)
            if files.list_artifacts(folder):
                files.delete_artifacts(folder)
            if folder is None and run.info.lifecycle_stage == "active":
                client.delete_run(run.info.run_id)
