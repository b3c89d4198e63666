"""A recipe's registered model in MLflow. Every step is safe to repeat."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from weightline.base.errors import StageFailed, WeightlineError
from weightline.base.hashing import fingerprint
from weightline.base.secrets import hide_secrets
from weightline.job.build_context import Artifact
from weightline.recipe.recipe import ProjectView
from weightline.stages.releasing import unity_catalog
from weightline.stages.releasing.copies import Copy
from weightline.stages.releasing.mlflow_model import write_model
from weightline.stages.releasing.record import Ledger, Release, Target
from weightline.stages.releasing.registry_checks import ABSENT, DIGEST_TAG, MARK_TAG
from weightline.store.cache import FileCache
from weightline.store.manifest import Input
from weightline.store.store import Store
from weightline.tracking.connection import (
    artifact_root,
    connect,
    database_of,
    find_or_create,
    is_databricks,
    is_sqlite,
    may_pass,
    patiently,
    without_credentials,
)
from weightline.tracking.mlflow_internals import registry_uri, tracking_by_default
from weightline.tracking.mlflow_runs import MlflowRuns
from weightline.tracking.tracker import tracker_lock
from weightline.tracking.training import dotted_texts, safe_key

_KEY_TAG = "weightline.key"
_ROLLED_BACK_TAG = "weightline.rolled_back.{}"
_STORE_TAG = "weightline.store"
_SOURCES_NAMED = 20
_LONGEST_TAG = 5000


class RegistryFailure(StageFailed):
    """MLflow did not answer, or not as it should."""

    reason = ""


class Registry:
    """Its calls belong in `with registry.opened():`."""

    def __init__(self, project: ProjectView, target: Target) -> None:
        self._project, self._store = project, project.store
        self._recipe, self._title = target.name, target.title
        self._name = project.registered_name(target.name)
        self._uri, self._home = project.tracking_uri, project.home
        self._is_catalog = is_databricks(self._uri)
        self._client: Any = None

    @contextlib.contextmanager
    def opened(
        self, patient: bool = True, note: Callable[[str], None] | None = None
    ) -> Iterator[None]:
        """`note` is told if it begins with a wait."""
        try:
            self._client = connect(self._uri, self._home)
            if note and self._is_down():
                where = without_credentials(self._uri)
                note(f"MLflow at {where} does not answer. Trying again for up to two minutes.")
            with patiently() if patient else contextlib.nullcontext():
                yield
        except WeightlineError:
            raise
        except Exception as error:  # Its database and each transport fail in ways of their own.
            reason = hide_secrets(without_credentials(str(error)), {"uri": self._uri})
            reason = " ".join(reason.split())[:300].rstrip(".") or type(error).__name__
            failure = RegistryFailure(
                f"{self._recipe} needs MLflow at {without_credentials(self._uri)}, which failed: "
                f"{reason}. Once it works, run the same command again; nothing is rebuilt."
            )
            failure.reason = reason
            raise failure from None

    def _is_down(self) -> bool:
        if is_sqlite(self._uri):
            return False
        try:
            self._model()
        except Exception as error:
            return may_pass(error)
        return False

    def find(self, digest: str) -> int | None:
        """The version of an export. A process may have died between making and recording it."""
        return _first_ready(self._versions_with(digest))

    def register(self, release: Release) -> int:
        """Make the export a version, unless it is one. Return its number."""
        tags = _tags(self._store, release)
        if (version := self.find(release.export.digest)) is None:
            return self._create_version(release, self._fitting(tags))
        known = self._client.get_model_version(self._name, str(version))
        # A database outside the project may name the folder of another project.
        if is_sqlite(self._uri) and known.source.startswith(f"{artifact_root(self._home)}/"):
            self._deposit(release.export, known.run_id, known.source.rpartition("/")[2])
        for key, value in self._fitting(tags, known).items() - known.tags.items():
            self._client.set_model_version_tag(self._name, str(version), key, value)
        return version

    def _create_version(self, release: Release, tags: dict[str, str]) -> int:
        client, name, digest = self._client, self._name, release.export.digest
        with _unless("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            find_or_create(self._model, lambda: client.create_registered_model(name))
        run_id = self._run_of(release)
        with self._source(release.export, run_id) as source:
            version = find_or_create(
                lambda: self.find(digest),
                lambda: int(client.create_model_version(name, source, run_id, tags).version),
            )
        # A request that timed out may have been served late, and a cut upload leaves a version
        # that is never ready. The lease keeps out all others who have this store.
        found, store_tag = self._versions_with(digest), self._key(_STORE_TAG)
        version = _first_ready(found) or version
        for each in found:
            if int(each.version) != version and each.tags.get(store_tag) == tags[store_tag]:
                self._delete_version(each.version)
        return version

    def _versions_with(self, digest: str) -> list[Any]:
        if not self._is_catalog:
            found = self._client.search_model_versions(f"tags.`{DIGEST_TAG}` = '{digest}'")
            return [each for each in found if each.name == self._name]
        # Unity Catalog searches by name alone, and leaves the tags out of what it finds.
        numbers, token = [], None
        with _unless(*ABSENT):
            while True:
                page = self._client.search_model_versions(f"name='{self._name}'", page_token=token)
                numbers += [str(each.version) for each in page]
                if not (token := page.token):
                    break
        versions = (self._client.get_model_version(self._name, number) for number in numbers)
        return [each for each in versions if each.tags.get(self._key(DIGEST_TAG)) == digest]

    def _model(self) -> Any:
        with _unless(*ABSENT):
            return self._client.get_registered_model(self._name)
        return None

    def _key(self, tag: str) -> str:
        return unity_catalog.tag_key(tag) if self._is_catalog else tag

    def _fitting(self, tags: dict[str, str], known: Any = None) -> dict[str, str]:
        present = known.tags if known else ()
        return unity_catalog.fitting_tags(tags, present) if self._is_catalog else tags

    def _as_release(self, version: Any, alias: str) -> Release:
        digest, key, partition = (
            version.tags.get(self._key(tag))
            for tag in (DIGEST_TAG, _KEY_TAG, "weightline.partition")
        )
        digest = digest or fingerprint([version.version, version.creation_timestamp])
        return Release(
            alias=alias,
            partition=partition,
            export=Input(stage="hf_export", key=key or digest, digest=digest),
            version=int(version.version),
        )

    def point(self, alias: str, version: int) -> None:
        self._client.set_registered_model_alias(self._name, alias, str(version))

    def holder(self, alias: str) -> Release | None:
        """What has the alias, as far as MLflow can say what it is."""
        with _unless(*ABSENT, "INVALID_PARAMETER_VALUE"):
            return self._as_release(
                self._client.get_model_version_by_alias(self._name, alias), alias
            )
        return None

    def mark(self, ledger: Ledger, alias: str) -> None:
        """Note that the alias is as the record has it."""
        if self._mark_of(alias) != (mark := ledger.mark(alias)):
            self._client.set_registered_model_tag(
                self._name, self._key(MARK_TAG.format(alias)), mark
            )

    def is_behind(self, ledger: Ledger, alias: str) -> bool:
        """Whether nobody moved the alias here while the record's moves went to another MLflow."""
        if not (mark := self._mark_of(alias)) or not ledger.has_moved_since(alias, mark):
            return False
        found = self.holder(alias)
        return found is None or mark.endswith(found.export.digest)

    def _mark_of(self, alias: str) -> str | None:
        tags: dict[str, str] = model.tags if (model := self._model()) else {}
        return tags.get(self._key(MARK_TAG.format(alias)))

    def note_rollback(self, release: Release, rolled_back: bool) -> None:
        """For projects with other stores, which may build the same model."""
        if version := self.version_of(release):
            key, value = _ROLLED_BACK_TAG.format(release.alias), str(rolled_back).lower()
            self._client.set_model_version_tag(self._name, str(version), self._key(key), value)

    def is_rolled_back(self, version: int, alias: str) -> bool:
        """A person who has since given it the alias has undone that."""
        known = self._client.get_model_version(self._name, str(version))
        is_tagged = known.tags.get(self._key(_ROLLED_BACK_TAG.format(alias))) == "true"
        return is_tagged and alias not in known.aliases

    def look_up(self, alias: str, ledger: Ledger | None = None) -> Release | None:
        """`holder`, for a plan: it is opened here, gives up soon, and makes no database.

        None if it is behind the `ledger`.
        """
        if is_sqlite(self._uri) and not database_of(self._uri).exists():
            return None
        with self.opened(patient=False):
            return None if ledger and self.is_behind(ledger, alias) else self.holder(alias)

    def version_of(self, release: Release) -> int | None:
        """Also of a model that weightline did not register, and that has no tags to be found by."""
        with _unless(*ABSENT):
            known = self._client.get_model_version(self._name, str(release.version))
            if self._as_release(known, release.alias).export.digest == release.export.digest:
                return release.version
        return self.find(release.export.digest)

    def aliases_of(self, release: Release) -> list[str]:
        if (version := self.version_of(release)) is None:
            return []
        return list(self._client.get_model_version(self._name, str(version)).aliases)

    def delete(self, release: Release) -> None:
        """Its version, with the aliases on it. Its files go with its run, or with its `Copy`."""
        if (version := self.version_of(release)) is not None:
            self._delete_version(version)

    def _delete_version(self, version: int) -> None:
        with _unless(*ABSENT):  # The client repeats a request whose answer was lost.
            self._client.delete_model_version(self._name, str(version))

    @property
    def client(self) -> Any:
        return self._client

    def download(self, release: Release, folder: Path) -> Path:
        from mlflow.artifacts import download_artifacts

        if (version := self.version_of(release)) is None:
            raise LookupError("MLflow no longer has it")
        uri = self._client.tracking_uri
        if self._is_catalog:  # Only by its name does a version come with credentials for its files.
            source, registry = f"models:/{self._name}/{version}", registry_uri(self._client)
        else:
            source = self._client.get_model_version_download_uri(self._name, str(version))
            registry = None
        place = {"dst_path": str(folder), "tracking_uri": uri, "registry_uri": registry}
        with tracking_by_default(uri):
            return Path(download_artifacts(source, **place))

    def _run_of(self, release: Release) -> str:
        runs = MlflowRuns(self._store, self._uri, self._home, self._project.experiment)
        weights = self._store.original(self._store.require(release.export).inputs["weights"])
        assert release.evaluation
        if weights.role != "weights":
            return runs.run_of_evaluation(self._recipe, self._store.require(release.evaluation))
        with tracker_lock(self._home, "mlflow", weights.key):
            return runs.run_of_training(weights.key)

    @contextlib.contextmanager
    def _source(self, export: Input, run_id: str) -> Iterator[str]:
        """Unity Catalog copies the files. From a run, it would first download them again."""
        if not self._is_catalog:
            yield self._deposit(export, run_id)
            return
        with opened_export(self._project, export) as (files, scratch):
            write_model(files, draft := scratch / "mlmodel", run_id, self._title)
            yield str(draft)

    def _deposit(self, export: Input, run_id: str, folder_name: str | None = None) -> str:
        """Give MLflow files of its own, so that whoever loads the model needs no store."""
        copy = Copy.own(self._project, self._recipe, export)
        if folder_name:
            copy = replace(copy, folder=copy.folder.with_name(folder_name))
        if is_sqlite(self._uri) and copy.is_whole:
            copy.unlink_from_store()
            return copy.folder.as_uri()
        with opened_export(self._project, export) as (files, scratch):
            write_model(files, draft := scratch / "mlmodel", run_id, self._title)
            if is_sqlite(self._uri):
                copy.replace_with(draft)
                return copy.folder.as_uri()
            path = f"models/{copy.folder.name}"
            self._client.log_artifacts(run_id, str(draft), path)
        return f"{self._client.get_run(run_id).info.artifact_uri}/{path}"


@contextlib.contextmanager
def opened_export(project: ProjectView, export: Input) -> Iterator[tuple[Artifact, Path]]:
    """Its files, and a scratch folder on the project's disk."""
    store, folder = project.store, project.home / "cache"
    folder.mkdir(parents=True, exist_ok=True)
    cache = FileCache(store.storage, folder / "files")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        yield Artifact(store.require(export), store, cache, Path(scratch, "export")), Path(scratch)


def _first_ready(versions: list[Any]) -> int | None:
    return min((int(each.version) for each in versions if each.status == "READY"), default=None)


@contextlib.contextmanager
def _unless(*codes: str) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code not in codes:
            raise


def _tags(store: Store, release: Release) -> dict[str, str]:
    """Its data, keys and scores."""
    assert release.evaluation and release.report
    export, evaluation = store.require(release.export), store.require(release.evaluation)
    own: dict[str, Any] = {
        "store": store.storage.url,
        "key": export.key,
        "digest": export.digest,
        "uri": store.uri(export),
        "partition": release.partition,
        "report": f"{store.uri(store.require(release.report))}/report.html",
    }
    inputs = {"evaluation": evaluation.key}
    weights = store.require(export.inputs["weights"])
    inputs |= {weights.stage: weights.key} | {r: each.key for r, each in weights.inputs.items()}
    if dataset := weights.inputs.get("dataset"):
        own["data"] = {"digest": dataset.digest}
        if corpus := store.require(dataset).inputs.get("corpus"):
            files = store.require(store.original(corpus)).files
            sources = [file.source or file.path for file in files]
            own["data"] |= {"files": len(sources), "sources": ", ".join(sources[:_SOURCES_NAMED])}
            inputs["corpus"] = corpus.key
    tags = dotted_texts({"weightline": own | {"input": inputs}})
    tags |= {f"evaluation/{name}": str(value) for name, value in evaluation.metrics.items()}
    return {safe_key(key): without_credentials(text)[:_LONGEST_TAG] for key, text in tags.items()}
