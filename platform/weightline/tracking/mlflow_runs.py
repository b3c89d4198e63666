"""Makes an MLflow run match a training. Every step is safe to repeat."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import Field

from weightline.job.task import Cursor
from weightline.store.manifest import Manifest, Record
from weightline.store.store import Store
from weightline.tracking.connection import (
    artifact_root,
    connect,
    find_or_create,
    is_databricks,
    is_sqlite,
    may_pass,
    without_credentials,
)
from weightline.tracking.mlflow_internals import databricks_host, databricks_user, reopen_run
from weightline.tracking.training import Position, Training, safe_key, tracking_prefix, trainings

IDENTITY_TAG = "weightline.training"
_POINTS = "weightline.points"
_KIND = "mlflow.experimentKind"
# MLflow's pages group charts by what precedes a name's slash, sort the groups, and show names
# without a slash last. They have no other order, so the losses get a second name.
_FIRST_CHARTS = {"loss": "1. Loss/loss", "validation_loss": "1. Loss/validation_loss"}
_LONGEST_VALUE = 6000
_LONGEST_DIGEST = 36


class Forwarded(Record):
    """What MLflow has been told of one training."""

    server: str
    experiment_id: str
    run_id: str
    workspace: str | None = Field(None, exclude_if=lambda url: url is None)
    """Its address, on Databricks."""
    revision: str = ""
    """Empty while there is more to send."""
    position: Position = Position()
    completions: dict[int, Cursor] = {}
    """Apart from `position`, so that an artifact store that refuses writes holds back no curve."""


class MlflowRuns:
    def __init__(self, store: Store, uri: str, home: Path, experiment: str) -> None:
        self._store, self._uri, self._home, self._experiment = store, uri, home, experiment
        self.server = "sqlite" if is_sqlite(uri) else without_credentials(uri).rstrip("/")

    def latest(self, key: str) -> Forwarded | None:
        names = self._store.storage.children(_folder(key))
        saved = self._store.read(f"{_folder(key)}/{names[-1]}", Forwarded) if names else None
        return saved if saved and saved.server == self.server else None

    def forward(self, training: Training) -> bool:
        """Send the next batch, and return whether there was one. If not, MLflow is not imported."""
        path = _path(training)
        return self._forward_run(training, path) or self._forward_completions(training, path)

    def run_of_training(self, key: str) -> str:
        """The id of the run of these weights, which is made again if MLflow has lost it.

        It sends one batch at most, so that a release does not wait for a backlog.
        """
        training = trainings(self._store, key)[-1]
        self._forward_run(training, _path(training), even_if_told=True)
        saved = self._store.read(_path(training), Forwarded)
        assert saved
        return saved.run_id

    def run_of_evaluation(self, name: str, evaluation: Manifest) -> str:
        """A model that was only evaluated has no training, but its version needs a run."""
        client = connect(self._uri, self._home)
        from mlflow.entities import Metric

        run_id = self._find_or_create(client, evaluation.key, name, evaluation.made.at).info.run_id
        at = int(evaluation.made.at.timestamp() * 1000)
        scores = evaluation.metrics.items()
        metrics = [Metric(safe_key(f"evaluation/{key}"), value, at, 0) for key, value in scores]
        client.log_batch(run_id, metrics=metrics, synchronous=True)
        client.set_terminated(run_id, "FINISHED", at)
        return run_id

    def _forward_run(self, training: Training, path: str, even_if_told: bool = False) -> bool:
        saved = self._store.read(path, Forwarded)
        points, position, is_last = training.curves(saved.position if saved else Position())
        if saved and not points and saved.revision == training.revision and not even_if_told:
            if position != saved.position:
                self._store.write(path, saved.model_copy(update={"position": position}))
            return False

        client = connect(self._uri, self._home)
        from mlflow.entities import Metric, RunTag

        made = training.task.made
        run = saved and _active_run(client, saved.run_id)
        run = run or self._find_or_create(client, training.identity, made.recipe, made.at)
        run_id = run.info.run_id
        # A database that was restored from a backup has the run, but not all of its points.
        behind = saved and int(run.data.tags.get(_POINTS, 0)) < saved.position.points
        if not saved or behind or (saved.run_id, saved.server) != (run_id, self.server):
            saved = Forwarded(
                server=self.server,
                experiment_id=run.info.experiment_id,
                run_id=run_id,
                workspace=databricks_host(self._uri) if is_databricks(self._uri) else None,
            )
            self._store.write(path, saved)
            points, position, is_last = training.curves(Position())

        points += [
            p._replace(name=_FIRST_CHARTS[p.name]) for p in points if p.name in _FIRST_CHARTS
        ]
        if changed := saved.revision != training.revision:
            _describe(client, run, training)
        if changed and is_last:
            points += training.results(position)
        # MLflow drops a point that it already has, time included, so a repeat doubles nothing.
        metrics = [Metric(safe_key(p.name), p.value, int(p.time * 1000), p.step) for p in points]
        tags = [RunTag(_POINTS, str(position.points))]
        client.log_batch(run_id, metrics=metrics, tags=tags, synchronous=True)
        if changed and is_last:
            _conclude(client, run_id, training)
        done = {"revision": training.revision if is_last else "", "position": position}
        self._store.write(path, saved.model_copy(update=done))
        return True

    def _forward_completions(self, training: Training, path: str) -> bool:
        if not training.task.params.get("rewards"):
            return False
        saved = self._store.read(path, Forwarded)
        assert saved
        found, cursors = training.completions(saved.completions)
        if found:
            client = connect(self._uri, self._home)
            for step, samples in found.items():
                # As JSON, which MLflow's pages show as text, whatever the model wrote.
                client.log_dict(saved.run_id, samples, f"completions/step-{step:06}.json")
        if cursors != saved.completions:
            self._store.write(path, saved.model_copy(update={"completions": cursors}))
        return bool(found)

    def _find_or_create(self, client: Any, identity: str, name: str, at: datetime) -> Any:
        """A process may have died between creating the run and saving its id."""
        experiment_id = self._experiment_id(client)
        query = f"tags.`{IDENTITY_TAG}` = '{identity}'"
        started, tags = int(at.timestamp() * 1000), {IDENTITY_TAG: identity}
        return find_or_create(
            lambda: next(iter(client.search_runs([experiment_id], query, max_results=1)), None),
            lambda: client.create_run(experiment_id, started, tags, run_name=name),
        )

    def _experiment_id(self, client: Any) -> str:
        from mlflow.exceptions import MlflowException

        name = self._experiment
        if is_databricks(self._uri) and not name.startswith("/"):  # There it is a path.
            name = f"/Users/{databricks_user(self._uri)}/{name}"
        location = artifact_root(self._home) if is_sqlite(self._uri) else None
        try:
            experiment = find_or_create(
                lambda: client.get_experiment_by_name(name),
                lambda: client.get_experiment(client.create_experiment(name, location)),
            )
        except MlflowException as error:  # Another process may have been first.
            if may_pass(error) or (experiment := client.get_experiment_by_name(name)) is None:
                raise
        if experiment.lifecycle_stage == "deleted":  # Its name stays taken.
            client.restore_experiment(experiment.experiment_id)
        # Left to guess, MLflow's pages take our runs for evaluations of a GenAI app.
        if "inferred" in experiment.tags.get(_KIND, "inferred"):
            client.set_experiment_tag(experiment.experiment_id, _KIND, "custom_model_development")
        return experiment.experiment_id


def _folder(key: str) -> str:
    return f"{tracking_prefix(key)}/mlflow"


def _path(training: Training) -> str:
    return f"{_folder(training.task.key)}/{training.task.generation:06}.json"


def _active_run(client: Any, run_id: str) -> Any:
    from mlflow.exceptions import MlflowException

    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    return run if run.info.lifecycle_stage == "active" else None


def _describe(client: Any, run: Any, training: Training) -> None:
    from mlflow.entities import Dataset, DatasetInput, InputTag, Param, RunTag

    params = [
        Param(safe_key(name), value[:_LONGEST_VALUE])
        for name, value in training.params().items()
        if safe_key(name) not in run.data.params
    ]
    # Hundreds of attempts have thousands of tags, which take many requests.
    wanted = {safe_key(name): text[:_LONGEST_VALUE] for name, text in training.tags().items()}
    tags = [RunTag(name, text) for name, text in wanted.items() if run.data.tags.get(name) != text]
    client.log_batch(run.info.run_id, params=params, tags=tags, synchronous=True)
    if not run.inputs.dataset_inputs and (dataset := training.dataset()):
        digest, uri = dataset
        name, source = f"{training.task.made.recipe}/dataset", json.dumps({"uri": uri})
        entry = Dataset(name, digest[:_LONGEST_DIGEST], "weightline", source)
        context = InputTag("mlflow.data.context", "training")
        find_or_create(
            lambda: client.get_run(run.info.run_id).inputs.dataset_inputs or None,
            lambda: client.log_inputs(run.info.run_id, [DatasetInput(entry, [context])]),
        )


def _conclude(client: Any, run_id: str, training: Training) -> None:
    if training.ended:
        client.set_terminated(run_id, training.status, int(training.ended.timestamp() * 1000))
    else:
        reopen_run(client, run_id)
    # Last, so that an artifact store that refuses writes holds back nothing else.
    for evaluation in training.evaluations:
        if samples := evaluation.details.get("samples"):
            client.log_dict(run_id, samples, f"evaluation/{evaluation.key}/samples.json")
