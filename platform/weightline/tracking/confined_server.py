"""An MLflow server that opens no files but its own: `mlflow server --app-name weightline`.

MLflow lets a client choose where an experiment or a model lies, and then serves that place with the
server's rights. A deployment's server has no login, and its environment holds a password.
"""

import functools
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from mlflow.exceptions import MlflowException

from weightline.tracking import mlflow_internals

# These only point to another place, which is then opened and checked in its turn.
_INDIRECT = {"runs", "models", "mlflow-artifacts"}


def create_app() -> Any:
    root, repositories = mlflow_internals.served_root(), mlflow_internals.artifact_repositories()
    for scheme in repositories.keys() - _INDIRECT:
        repositories[scheme] = functools.partial(_open_within, root, repositories[scheme])
    return mlflow_internals.server_app()


def _open_within(root: str, repository: Callable[..., Any], uri: str, **options: Any) -> Any:
    if not f"{uri}/".startswith(f"{root.rstrip('/')}/") or ".." in unquote(uri).split("/"):
        raise MlflowException.invalid_parameter_value(
            f"This server opens only its own files, and not {uri}. Read that place directly."
        )
    return repository(uri, **options)
