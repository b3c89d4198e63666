"""weightline.yaml: where things are stored, tracked and run."""

import os
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator

from weightline.base.errors import raise_together, suggest
from weightline.base.secrets import declare_secrets, looks_secret, secret_values
from weightline.engine.identity import checked_name
from weightline.recipe.document import Document, KeyPath, dotted
from weightline.recipe.section import KeyProblems, Section, validate
from weightline.runtime.clusters import cluster_settings
from weightline.runtime.clusters.base import ClusterSettings
from weightline.tracking.mirrors import AlsoTrack

_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_WEBHOOK = re.compile(r"https?://[!-~]+")


def _catalog_and_schema(place: str) -> str:
    if not re.fullmatch(r"[^\s./:']+\.[^\s./:']+", place):
        raise ValueError("should be a catalog and a schema, such as main.language_models")
    return place


class MlflowNames(Section):
    experiment: Annotated[str, Field(min_length=1, max_length=500)] | None = None
    """The name of the MLflow experiment. On Databricks it is a path in the workspace, whose folder
    must exist. Without a leading `/`, that path starts at `/Users/YOU/`. Default: the name of the
    project's folder. Clones that share a store take that of the first to use it."""
    models_in: Annotated[str, AfterValidator(_catalog_and_schema)] | None = None
    """On Databricks, the catalog and schema of Unity Catalog that get the releases, as in
    `main.language_models`. A recipe with `release` needs it there. Other servers ignore it.

    The recipe `demo` is then `models:/main.language_models.demo@champion`, in lower case. An upload
    that is cut off leaves a gap in the versions' numbers.
    """


class Settings(Section):
    project: Annotated[str, AfterValidator(checked_name)] | None = None
    """The project's name in the store, of up to 100 letters, digits, `.`, `_` and `-`. Clones, CI
    and a deployment with the same name share their history and releases. If the folder has run
    already, write the name that `weightline doctor` shows. Default: derived from the git remote,
    else from the host and the folder's path, and then remembered."""
    store: str = ".weightline/store"
    """Where artifacts, checkpoints and records are kept: a folder, `s3://BUCKET/PREFIX` or
    `gs://BUCKET/PREFIX`. Every cluster's workers must be able to reach it."""
    storage_options: dict[str, Any] = {}
    """Options for the store's fsspec file system, which is s3fs or gcsfs. They also apply to source
    files in a bucket of the same protocol. `AWS_ENDPOINT_URL` and the usual credential chains work
    without them.

    They reach the workers through the environment, and are never written to the store. A running
    job can renew credentials from a role or a file, but not those given here or in variables.

    A request may take 4 s to connect and be silent for 10 s. To change that, set `connect_timeout`
    and `read_timeout` under `config_kwargs` for S3, or `requests_timeout` for GCS. On S3,
    `max_concurrency` sets how many parts of a file travel at once, each of 16 MiB in memory.
    """
    tracking: str | None = None
    """Where MLflow is: a server's URL, a database's URI, `databricks` or `databricks://PROFILE`.

    If browsers reach MLflow at another address than runs do, set `WEIGHTLINE_MLFLOW_URL` to it. A
    server that is reached by a service name must list that name in its
    `MLFLOW_SERVER_ALLOWED_HOSTS`. `MLFLOW_HTTP_REQUEST_TIMEOUT` and
    `MLFLOW_HTTP_REQUEST_MAX_RETRIES` override how long weightline waits for it.

    For Databricks, log in with a profile, or with `DATABRICKS_HOST` and `DATABRICKS_TOKEN`.
    Releases go to the workspace's Unity Catalog, unless `MLFLOW_REGISTRY_URI` names another as
    `databricks-uc://PROFILE`. The older workspace registry is not supported. Default:
    `MLFLOW_TRACKING_URI`, else `sqlite:///.weightline/mlflow.db`.
    """
    mlflow: MlflowNames = MlflowNames()
    """Where in MLflow the runs and the released models go."""
    also_track: AlsoTrack = AlsoTrack()
    """Mirrors: trackers besides MLflow that get each training's curves, results and scores.

    `NAME: {}` turns one on with its defaults. Each needs the extra of its name, as in
    `pip install '.[wandb]'`, on the machine that runs the recipe. Workers don't need it.

    A mirror that you add later gets unfinished and new trainings, but not finished ones. One that
    fails costs a warning, and catches up when it works again.
    """
    notify: SecretStr | None = None
    """The URL of a webhook, such as Slack's. It gets a JSON post when a run finishes, fails, misses
    a gate or stalls. An empty value turns it off, so you can write `${SLACK_WEBHOOK:-}`.
    `user:password@` in the URL is sent as basic authentication.

    A post is tried once, for 5 seconds, and follows no redirect. The URL is written to no message,
    log or store. Nothing is posted for a run that only reuses and misses no gate, or that is
    cancelled, killed or refused before it starts. If Dagster gives each step a process, these must
    share the project's folder, or two may post.
    """
    default_cluster: str = "local"
    """The cluster for recipes that have no `compute.cluster`."""
    clusters: dict[str, Annotated[ClusterSettings, BeforeValidator(cluster_settings)]] = {}
    """The places where jobs can run, each under a name of your choice.

    A cluster called `local` always exists. Every cluster takes the keys below, and those of its
    kind.
    """

    @classmethod
    def load(cls, document: Document) -> Self:
        problems: list[str] = []
        values = _expand(document.values, (), document, problems)
        raise_together(problems)
        settings = validate(cls, Document(document.name, values, document.places))
        named = {name for cluster in settings.clusters.values() for name in cluster.secrets}
        for cluster in settings.clusters.values():
            cluster.also_hide(named | _variables_with_secrets(document.values))
        declare_secrets(settings.secrets())
        return settings

    def secrets(self) -> set[str]:
        found = secret_values({"storage_options": self.storage_options, "tracking": self.tracking})
        for cluster in self.clusters.values():
            for variables in (os.environ, cluster.env):
                found |= secret_values(variables, cluster.hidden_variables)
        return found | ({self.notify.get_secret_value()} if self.notify else set())

    @model_validator(mode="before")
    @classmethod
    def _notify_is_a_url(cls, values: Any) -> Any:
        """Checked here, because the message for a field's own fault would quote the secret."""
        if not isinstance(values, dict) or (url := values.get("notify")) is None:
            return values
        if not isinstance(url, str) or (url and not _WEBHOOK.fullmatch(url.strip())):
            raise KeyProblems({"notify": "should be one URL that starts with https:// or http://."})
        return values | {"notify": url.strip() or None}

    @model_validator(mode="after")
    def _default_cluster_exists(self) -> Self:
        self.clusters.setdefault("local", cluster_settings({"kind": "local"}))
        if self.default_cluster not in self.clusters:
            hint = suggest(self.default_cluster, self.clusters)
            problem = f"is {self.default_cluster}, which is not under clusters. {hint}"
            raise KeyProblems({"default_cluster": problem})
        return self


def _variables_with_secrets(written: dict[str, Any]) -> set[str]:
    """Those that fill in the webhook or the tracker's login, or whose names say so."""
    login = str(written.get("tracking")).rpartition("@")[0]
    by_place = {name for _, name, _ in _VARIABLE.findall(f"{written.get('notify')} {login}")}
    return by_place | {name for _, name, _ in _VARIABLE.findall(str(written)) if looks_secret(name)}


def _expand(value: Any, path: KeyPath, document: Document, problems: list[str]) -> Any:
    """Fill in `${VAR}` and `${VAR:-default}`. A cluster's `setup` is for the nodes' own shells."""
    if path[:1] == ("clusters",) and path[2:] == ("setup",):
        return value
    if isinstance(value, dict):
        return {key: _expand(item, (*path, key), document, problems) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, (*path, i), document, problems) for i, item in enumerate(value)]
    if not isinstance(value, str):
        return value

    def fill(match: re.Match[str]) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        if name not in os.environ and default is None:
            problems.append(
                f"{document.place(path)}: {dotted(path)} uses ${{{name}}}, which is not set. "
                f"Set it, or write ${{{name}:-default}}."
            )
        return os.environ.get(name) or default or ""

    expanded = _VARIABLE.sub(fill, value)
    # `tracking: ${URI:-}` with nothing to fill in means the default.
    return None if value and not expanded and len(path) == 1 else expanded
