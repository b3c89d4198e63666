"""An MLflow client that is quiet, gives up soon, and keeps its files in one place."""

import logging
import os
import re
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

from weightline.base.secrets import basic_header
from weightline.tracking.mlflow_internals import create_tables, move_artifact_root, set_defaults

T = TypeVar("T")

_SQLITE = "sqlite:///"
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
# Defaults for MLflow's environment variables. A user's own values win.
_HASTY = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": 0,
    "MLFLOW_HTTP_REQUEST_TIMEOUT": 5,
    "MLFLOW_DATABRICKS_ENDPOINT_HTTP_RETRY_TIMEOUT": 1,
}
_PATIENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": 6,  # With MLflow's own waits, two minutes.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": 300,
    "MLFLOW_DATABRICKS_ENDPOINT_HTTP_RETRY_TIMEOUT": 120,
}
_SETTINGS = {
    "MLFLOW_CONFIGURE_LOGGING": False,
    "MLFLOW_DISABLE_AGENT_HINT": True,
    "MLFLOW_DISABLE_TELEMETRY": True,
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": False,
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": True,
    # A pooled connection would go on writing to a database file that was deleted.
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",
}
_PASSING_ERRORS = (
    *("INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "DEADLINE_EXCEEDED"),
    *("REQUEST_LIMIT_EXCEEDED", "RESOURCE_EXHAUSTED"),
)
_CONFIGURING = threading.Lock()
_patient_callers = 0
# Alembic keeps the connection that it migrates in a global, which two threads would share.
_MIGRATING = threading.Lock()

# requests hides this while it is imported, but another thread's `catch_warnings` can undo that.
warnings.filterwarnings("ignore", "SOCKS support in urllib3")


def is_sqlite(uri: str) -> bool:
    return uri.startswith(_SQLITE)


def is_databricks(uri: str) -> bool:
    return uri.partition("://")[0] == "databricks"


def database_of(uri: str) -> Path:
    return Path(unquote(uri.removeprefix(_SQLITE)))


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub("", text)


def split_login(url: str) -> tuple[str, str | None]:
    """The URL without `user:password@`, which urllib takes for the host, and that as a header."""
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    return parts._replace(netloc=host).geturl(), basic_header(unquote(login)) if login else None


def artifact_root(home: Path) -> str:
    return (home.absolute() / "mlartifacts").as_uri()


def connect(uri: str, home: Path) -> Any:
    _configure()
    from mlflow import MlflowClient

    for name in ("mlflow", "alembic", "databricks.sdk"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    if is_sqlite(uri):
        database = database_of(uri)
        with _MIGRATING:
            if not database.exists():
                _create_database(database, home)
        if database.is_relative_to(home):
            move_artifact_root(database, artifact_root(home))
        uri = _sqlite_uri(database)
    # For Databricks, MLflow takes MLFLOW_REGISTRY_URI, else the workspace's Unity Catalog.
    return MlflowClient(uri, registry_uri=None if is_databricks(uri) else uri)


@contextmanager
def patiently() -> Iterator[None]:
    """For a release, which can't be left for later, and whose server has weights to store."""
    _configure(more_patient_callers=1)
    try:
        yield
    finally:
        _configure(more_patient_callers=-1)


def may_pass(error: Exception) -> bool:
    """Whether it is an outage's kind of error, and no refusal."""
    is_transport = isinstance(error, TimeoutError | ConnectionError)
    return is_transport or getattr(error, "error_code", None) in _PASSING_ERRORS


def find_or_create(find: Callable[[], T | None], create: Callable[[], T]) -> T:
    """MLflow does not repeat a write that creates: it may have been done despite the error."""
    from mlflow import environment_variables as settings

    failures = 0
    while (found := find()) is None:
        try:
            return create()
        except Exception as error:
            if not may_pass(error) or failures >= settings.MLFLOW_HTTP_REQUEST_MAX_RETRIES.get():
                raise
        time.sleep(settings.MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR.get() * 2**failures)
        failures += 1
    return found


def _configure(more_patient_callers: int = 0) -> None:
    """For the whole process, since MLflow uploads in threads of its own."""
    global _patient_callers
    with _CONFIGURING:
        _patient_callers += more_patient_callers
        set_defaults(_SETTINGS | (_PATIENT if _patient_callers else _HASTY))


def _sqlite_uri(database: Path) -> str:
    return _SQLITE + re.sub(r"[%?]", lambda found: quote(found[0]), str(database))


def _create_database(database: Path, home: Path) -> None:
    """Build it aside: MLflow's migrations survive neither a second process nor a kill."""
    database.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=database.parent, prefix=".mlflow-") as folder:
        draft = Path(folder) / database.name
        create_tables(_sqlite_uri(draft), artifact_root(home))
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        with suppress(FileExistsError):
            os.link(draft, database)
