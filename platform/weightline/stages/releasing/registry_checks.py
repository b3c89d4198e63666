"""Asks whether MLflow still has a version, without the seconds that importing MLflow takes.

So a loss goes unnoticed with a database other than SQLite, or a server that needs more than a token
or password. `rollback --to VERSION` then registers that version again.
"""

import contextlib
import json
import os
import sqlite3
import time
import urllib.error
import urllib.request
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlencode

from weightline.base.secrets import basic_header
from weightline.recipe.recipe import ProjectView
from weightline.stages.releasing import unity_catalog
from weightline.stages.releasing.copies import Copy
from weightline.stages.releasing.record import Ledger, Release
from weightline.tracking.connection import (
    artifact_root,
    connect,
    database_of,
    is_databricks,
    is_sqlite,
    split_login,
)
from weightline.tracking.mlflow_internals import model_tag, version_source

ABSENT = ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND")
DIGEST_TAG = "weightline.digest"
MARK_TAG = "weightline.alias.{}"
_TIMEOUT_SECONDS = 2
_REST_SECONDS = 60
_silent_since: dict[str, float] = {}


def has_lost(project: ProjectView, name: str, release: Release) -> bool:
    """True only if that is certain. An MLflow that can't be asked is taken to be whole."""
    uri = project.tracking_uri
    if is_sqlite(uri):
        with contextlib.suppress(sqlite3.Error):
            return _database_has_lost(database_of(uri), project, name, release)
    elif uri.startswith(("http://", "https://")) or is_databricks(uri):
        if time.monotonic() - _silent_since.get(uri, float("-inf")) < _REST_SECONDS:
            return False  # A sensor asks for each recipe in turn.
        with contextlib.suppress(OSError, HTTPException, ValueError, LookupError):
            if is_databricks(uri):
                return _catalog_has_lost(project, name, release)
            return _server_has_lost(uri, name, release)
        _silent_since[uri] = time.monotonic()
    return False


def has_missed_a_move(project: ProjectView, name: str, ledger: Ledger, alias: str) -> bool:
    """Clones that share a store may each have a database, and only one is told of a rollback."""
    if is_sqlite(uri := project.tracking_uri):
        with contextlib.suppress(sqlite3.Error):
            mark = model_tag(database_of(uri), name, MARK_TAG.format(alias))
            return ledger.has_moved_since(alias, mark)
    return False


def _database_has_lost(database: Path, project: ProjectView, name: str, release: Release) -> bool:
    if not database.exists():
        return True
    source = version_source(database, name, release.version, (DIGEST_TAG, release.export.digest))
    if source is None or not database.is_relative_to(project.home):
        return source is None
    has_moved = not source.startswith(f"{artifact_root(project.home)}/")
    return has_moved or not Copy.of(project, name, release.export).folder.exists()


def _catalog_has_lost(project: ProjectView, name: str, release: Release) -> bool:
    """Here MLflow is imported after all: only its client knows Databricks' ways to log in."""
    client = connect(project.tracking_uri, project.home)
    from mlflow.exceptions import MlflowException

    try:
        known = client.get_model_version(project.registered_name(name), str(release.version))
    except MlflowException as error:
        if error.error_code in ABSENT:
            return True
        raise ConnectionError from error
    return bool(known.tags.get(unity_catalog.tag_key(DIGEST_TAG)) != release.export.digest)


def _server_has_lost(uri: str, name: str, release: Release) -> bool:
    query = urlencode({"name": name, "version": release.version})
    server, login = split_login(uri.rstrip("/"))
    request = urllib.request.Request(f"{server}/api/2.0/mlflow/model-versions/get?{query}")
    if authorization := login or _authorization():
        request.add_unredirected_header("Authorization", authorization)
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as answer:
            tags = json.load(answer)["model_version"].get("tags", [])
    except urllib.error.HTTPError as error:
        return bool(json.load(error)["error_code"] == "RESOURCE_DOES_NOT_EXIST")
    return {"key": DIGEST_TAG, "value": release.export.digest} not in tags


def _authorization() -> str | None:
    """As MLflow's client would send it."""
    user, password, token = (
        os.environ.get(f"MLFLOW_TRACKING_{name}") for name in ("USERNAME", "PASSWORD", "TOKEN")
    )
    if user and password:
        return basic_header(f"{user}:{password}")
    return f"Bearer {token}" if token else None
