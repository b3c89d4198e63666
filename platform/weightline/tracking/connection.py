"""An MLflow client that is quiet, gives up soon, and keeps its files in one place."""

import base64
import logging
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from weightline.tracking.mlflow_internals import create_tables, move_artifact_root

_SQLITE = "sqlite:///"
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_PATIENT_TIMEOUT = "300"
# MLflow takes these from the environment alone. A user's own values win.
_SETTINGS = {
    "MLFLOW_CONFIGURE_LOGGING": "false",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    _TIMEOUT: "5",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # A pooled connection would go on writing to a database file that was deleted.
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",
}
# Alembic keeps the connection that it migrates in a global, which two threads would share.
_MIGRATING = threading.Lock()


def is_sqlite(uri: str) -> bool:
    return uri.startswith(_SQLITE)


def database_of(uri: str) -> Path:
    return Path(unquote(uri.removeprefix(_SQLITE)))


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub("", text)


def split_login(url: str) -> tuple[str, str | None]:
    """The URL without `user:password@`, which urllib takes for the host, and that as a header."""
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    return parts._replace(netloc=host).geturl(), basic_header(unquote(login)) if login else None


def basic_header(login: str) -> str:
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def artifact_root(home: Path) -> str:
    return (home.absolute() / "mlartifacts").as_uri()


def connect(uri: str, home: Path) -> Any:
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    if is_sqlite(uri):
        database = database_of(uri)
        with _MIGRATING:
            if not database.exists():
                _create_database(database, home)
        if database.is_relative_to(home):
            move_artifact_root(database, artifact_root(home))
        uri = _sqlite_uri(database)
    return MlflowClient(uri, registry_uri=uri)


@contextmanager
def patiently() -> Iterator[None]:
    """For a release, which can't be left for later, and whose server has weights to store."""
    before = os.environ[_TIMEOUT]
    if before == _SETTINGS[_TIMEOUT]:
        os.environ[_TIMEOUT] = _PATIENT_TIMEOUT
    try:
        yield
    finally:
        os.environ[_TIMEOUT] = before


def _sqlite_uri(database: Path) -> str:
    return _SQLITE + re.sub(r"[%?]", lambda found: quote(found[0]), str(database))


def _create_database(database: Path, home: Path) -> None:
    """Build it aside: MLflow's migrations survive neither a second process nor a kill."""
    database.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=database.parent, prefix=".mlflow-") as folder:
        draft = Path(folder) / database.name
        create_tables(_sqlite_uri(draft), artifact_root(home))
        with suppress(FileExistsError):
            os.link(draft, database)
