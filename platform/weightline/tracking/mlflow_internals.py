"""All that relies on MLflow's tables or private names. Each function says why its client can't.

test_mlflow_internals.py checks each against that client, and so fails when MLflow changes.
"""

import importlib.machinery
import importlib.util
import os
import sqlite3
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_VARIABLES = "mlflow.environment_variables"


def set_defaults(values: Mapping[str, object]) -> None:
    """Import MLflow, with other defaults for its environment variables.

    It has no other settings, and every worker would inherit the environment. It reads some as it
    is imported, so their module, which needs nothing else of MLflow, is loaded first.
    """
    if "mlflow" in sys.modules:
        variables = importlib.import_module(_VARIABLES)
    else:
        package = importlib.util.find_spec("mlflow")
        folders = package.submodule_search_locations if package else []
        spec = importlib.machinery.PathFinder.find_spec(_VARIABLES, folders)
        assert spec and spec.loader
        spec.loader.exec_module(loaded := importlib.util.module_from_spec(spec))
        variables = sys.modules.setdefault(_VARIABLES, loaded)
    for name, value in values.items():
        getattr(variables, name).default = value
    vars(importlib.import_module("mlflow"))["environment_variables"] = variables


@contextmanager
def tracking_by_default(uri: str) -> Iterator[None]:
    """For the clients that MLflow makes itself, which would create ./mlflow.db."""
    set_defaults({"MLFLOW_TRACKING_URI": uri})
    try:
        yield
    finally:
        set_defaults({"MLFLOW_TRACKING_URI": None})


def registry_uri(client: Any) -> str:
    """The client tells only its tracking URI."""
    return str(client._registry_uri)


def databricks_host(uri: str) -> str:
    """The client finds it among the variables and profiles, and does not tell."""
    from mlflow.utils.databricks_utils import get_databricks_host_creds

    return str(get_databricks_host_creds(uri).host).rstrip("/")


def databricks_user(uri: str) -> str:
    """Asked with the client's own login, timeout and retries."""
    from mlflow.utils.databricks_utils import get_databricks_host_creds
    from mlflow.utils.rest_utils import http_request_safe

    answer = http_request_safe(get_databricks_host_creds(uri), "/api/2.0/preview/scim/v2/Me", "GET")
    return str(answer.json()["userName"])


def served_root() -> str:
    """In a server's process, its `--artifacts-destination`."""
    from mlflow.server.constants import ARTIFACTS_DESTINATION_ENV_VAR

    return os.environ[ARTIFACTS_DESTINATION_ENV_VAR]


def artifact_repositories() -> dict[str, Any]:
    """The table itself, by scheme. A plugin could replace one only for every program at once."""
    from mlflow.store.artifact import artifact_repository_registry

    return artifact_repository_registry.get_registered_artifact_repositories()


def server_app() -> Any:
    """What `mlflow server` runs without `--app-name`."""
    from mlflow.server.fastapi_app import app

    return app


def create_tables(uri: str, artifact_root: str) -> None:
    """The client would put the default experiment's files under the current folder.

    It would also sync the SQLite file after every statement. Here the caller syncs it once.
    """
    from mlflow.store.db.utils import _initialize_tables
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
    from sqlalchemy import create_engine, event

    unsynced = create_engine(uri)
    pragmas = "PRAGMA synchronous=OFF; PRAGMA journal_mode=MEMORY"
    event.listen(unsynced, "connect", lambda connection, _: connection.executescript(pragmas))
    _initialize_tables(unsynced)
    unsynced.dispose()
    SqlAlchemyStore(uri, artifact_root).engine.dispose()


def reopen_run(client: Any, run_id: str) -> None:
    """An end time of zero means none. The REST API takes it, but the client has no word for it."""
    from mlflow.entities import RunStatus

    client._tracking_client.store.update_run_info(run_id, RunStatus.RUNNING, 0, None)


def move_artifact_root(database: Path, new: str) -> None:
    """MLflow keeps absolute paths, and has no call to change them when the project has moved."""
    query = "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
    with suppress(sqlite3.Error), closing(sqlite3.connect(database, timeout=20)) as connection:
        (default,) = connection.execute(query).fetchone() or ("",)
        old = default.removesuffix("/0")
        if old == new or Path(old).name != Path(new).name:
            return
        with connection:
            for table, column in _PATH_COLUMNS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                    {"old": old, "new": new},
                )


def version_source(database: Path, name: str, version: int, tag: tuple[str, str]) -> str | None:
    """Where a model version's files are, if it exists and has that tag and value.

    Every `plan` of a released recipe asks, and takes far less time than importing the client does.
    """
    query = (
        "SELECT source FROM model_versions JOIN model_version_tags USING (name, version) "
        "WHERE name = ? AND version = ? AND key = ? AND value = ? "
        "AND current_stage != 'Deleted_Internal'"
    )
    return _first_value(database, query, name, version, *tag)


def model_tag(database: Path, name: str, key: str) -> str | None:
    """Of a registered model. Every `plan` asks this too."""
    query = "SELECT value FROM registered_model_tags WHERE name = ? AND key = ?"
    return _first_value(database, query, name, key)


def _first_value(database: Path, query: str, *values: object) -> str | None:
    read_only = f"{database.absolute().as_uri()}?mode=ro"
    with closing(sqlite3.connect(read_only, uri=True)) as connection:
        row = connection.execute(query, values).fetchone()
    return row[0] if row else None
