"""The few calls to the API server that weightline makes, with their errors explained."""

import functools
import json
import logging
import os
import time
from pathlib import Path
from typing import Any

from weightline.base.errors import ClusterUnavailable, InputError, StageFailed
from weightline.base.paths import starting_at
from weightline.runtime.clusters.kubernetes.manifests import KubernetesSettings, Object

_TIMEOUTS = (5, 30)
_SECONDS_TO_WAKE = 60
_SECONDS_BETWEEN_LOGINS = 10
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Refused(StageFailed):
    """The API server answered no."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class Api:
    """A missing object is None. Nothing is retried here."""

    def __init__(self, cluster_name: str, settings: KubernetesSettings, root: Path) -> None:
        self._name, self._settings, self._root = cluster_name, settings, root
        self._away_at = self._reloaded_at = float("-inf")

    @property
    def namespace(self) -> str:
        return self._settings.namespace or self._connection[1]

    @property
    def server(self) -> str:
        return self._connection[0].configuration.host

    def get(self, resource: str, name: str) -> Object | None:
        return self.call("GET", f"{self._path(resource)}/{name}")

    def find(self, resource: str, **selectors: str) -> list[Object]:
        found = self.call("GET", self._path(resource), None, **selectors)
        return found["items"] if found else []

    def create(self, manifest: Object, **options: str) -> Object | None:
        """None if it exists already."""
        path = self._path(f"{manifest['kind'].lower()}s")
        try:
            return self.call("POST", path, manifest, fieldValidation="Strict", **options)
        except Refused as refusal:
            if refusal.code != 409:
                raise
            if "already exists" not in str(refusal):  # As when two requests race for a quota.
                raise ClusterUnavailable(str(refusal)) from None
        return None

    def delete(self, resource: str, name: str, **options: Any) -> None:
        self.call("DELETE", f"{self._path(resource)}/{name}", options)

    def log(self, pod: str, container: str, lines: int) -> str:
        path = f"{self._path('pods')}/{pod}/log"
        data = self._request("GET", path, None, {"container": container, "tailLines": lines})
        return (data or b"").decode(errors="replace")

    def call(self, method: str, path: str, body: Object | None = None, **query: str) -> Any:
        data = self._request(method, path, body, query)
        return json.loads(data) if data else None

    def _path(self, resource: str) -> str:
        group = "/apis/batch/v1" if resource == "jobs" else "/api/v1"
        return f"{group}/namespaces/{self.namespace}/{resource}"

    def _request(
        self, method: str, path: str, body: Object | None, query: Object, may_reload: bool = True
    ) -> bytes | None:
        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError

        try:
            return (
                self._connection[0]
                .call_api(
                    path,
                    method,
                    query_params=list(query.items()),
                    header_params={
                        "Content-Type": "application/json",
                        "Accept": "application/json, */*",
                    },
                    body=body,
                    auth_settings=["BearerToken"],
                    _preload_content=False,
                    _return_http_data_only=True,
                    _request_timeout=_TIMEOUTS,
                )
                .data
            )
        except (HTTPError, OSError) as error:
            self._away_at = time.monotonic()
            raise ClusterUnavailable(
                f"{self.server} does not answer: {_innermost(error)}"
            ) from None
        except ApiException as error:
            if error.status == 404 and method != "POST":
                return None
            reason = _server_words(error)
            # When a token's plugin fails, the client only logs that, and goes on without a token.
            if error.status == 401 or (error.status == 403 and '"system:anonymous"' in reason):
                if may_reload and self._has_reloaded():
                    return self._request(method, path, body, query, may_reload=False)
                if error.status == 403:
                    reason = "the kubeconfig gave none. If it has a token plugin, log in again"
                raise ClusterUnavailable(
                    f"{self._name} refuses the credentials: {reason}"
                ) from None
            if error.status in (0, 408, 429) or error.status >= 500 or self._is_waking(reason):
                raise ClusterUnavailable(f"{self.server} can't serve now: {reason}") from None
            raise Refused(f"cluster {self._name} refused: {reason}", error.status) from None

    def _has_reloaded(self) -> bool:
        """Read the credentials anew, unless that was just done: it may run a plugin."""
        if time.monotonic() - self._reloaded_at < _SECONDS_BETWEEN_LOGINS:
            return False
        try:
            self._connection = self._connect()
        except InputError as error:  # It was usable before, and a login may be rewriting it.
            raise ClusterUnavailable(str(error)) from None
        finally:
            self._reloaded_at = time.monotonic()
        return True

    def _is_waking(self, reason: str) -> bool:
        """A server that has just restarted forbids everything until it has read its roles."""
        return " cannot " in reason and time.monotonic() - self._away_at < _SECONDS_TO_WAKE

    @functools.cached_property
    def _connection(self) -> tuple[Any, str]:
        return self._connect()

    def _connect(self) -> tuple[Any, str]:
        from kubernetes import client, config

        logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)
        settings, configuration = self._settings, client.Configuration()
        file = settings.kubeconfig and str(starting_at(self._root, settings.kubeconfig))
        file = file or os.environ.get("KUBECONFIG")
        try:
            if file or settings.context or "KUBERNETES_SERVICE_HOST" not in os.environ:
                config.load_kube_config(file, settings.context, configuration, persist_config=False)
                contexts, active = config.list_kube_config_contexts(file)
                chosen = next(
                    (each for each in contexts if each["name"] == settings.context), active
                )
                namespace = chosen["context"].get("namespace", "default")
            else:
                config.load_incluster_config(configuration)
                namespace = _OWN_NAMESPACE.read_text().strip()
        except Exception as error:  # A damaged kubeconfig fails in many ways.
            reason = error if isinstance(error, config.ConfigException) else type(error).__name__
            raise InputError(
                f"weightline.yaml: clusters.{self._name} has no usable credentials: {reason} "
                "Set KUBECONFIG, or its kubeconfig and context."
            ) from None
        configuration.retries = False
        return client.ApiClient(configuration), namespace


def _server_words(error: Any) -> str:
    try:
        return json.loads(error.body)["message"]
    except (TypeError, ValueError, KeyError):
        return " ".join(str(error.reason).split())


def _innermost(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
