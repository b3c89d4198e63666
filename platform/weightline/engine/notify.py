"""Tells a webhook that a run has finished, failed, stalled or missed a gate."""

import html
import json
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from weightline.base.http_calls import NoRedirects
from weightline.base.secrets import hide_secrets
from weightline.engine.materialize import Materialized
from weightline.engine.project import Project
from weightline.job.task import Outcome, Task
from weightline.tracking.connection import split_login, without_credentials

TIMEOUT_SECONDS = 5.0
_LONGEST_MESSAGE = 2000
_HEADLINE_METRICS = ("train_loss", "loss", "bits_per_byte", "goodput")


@dataclass(frozen=True)
class Notifier:
    project: Project
    run_id: str
    warn: Callable[[str], None]

    def finished(self, built: Sequence[Materialized]) -> None:
        metrics = {name: value for each in built for name, value in each.manifest.metrics.items()}
        figures = [f"{name} {metrics[name]:.4g}" for name in _HEADLINE_METRICS if name in metrics]
        names = ", ".join(str(each.ref) for each in built)
        self._post("finished", f"Built {names}.\n{', '.join(figures)}".strip(), built=_rows(built))

    def failed(self, message: str, built: Sequence[Materialized]) -> None:
        self._post("failed", message, built=_rows(built))

    def missed_gate(self, message: str, built: Sequence[Materialized]) -> None:
        self._post("missed_gate", message, built=_rows(built))

    def attempt_failed(self, task: Task, outcome: Outcome) -> None:
        if outcome.cause == "stalled":
            next_step = "No retries are left." if outcome.final else "Restarting."
            self._post(
                "stalled",
                f"{task.made.recipe}/{task.stage}: {outcome.message} {next_step}",
                recipe=task.made.recipe,
                stage=task.stage,
                attempt=task.attempt,
                host=outcome.host,
                restarting=not outcome.final,
            )

    def _post(self, event: str, message: str, **fields: Any) -> None:
        if (secret := self.project.settings.notify) is None:
            return
        url, name = secret.get_secret_value(), self.project.root.name
        message = without_credentials(hide_secrets(message))[:_LONGEST_MESSAGE]
        happened = "missed a gate" if event == "missed_gate" else event
        body = {
            # Slack reads `<!channel>` as a call to everyone, and `<url|words>` as a link.
            "text": html.escape(f"{name}: a run {happened}. {message}", quote=False),
            "mrkdwn": False,
            "event": event,
            "project": name,
            "dagster_run_id": self.run_id,
            "message": message,
        }
        if fault := _deliver(url, json.dumps(body | fields).encode()):
            self.warn(f"The notify webhook was not told that the run {happened}: {fault}.")


def _rows(built: Sequence[Materialized]) -> list[dict[str, Any]]:
    return [
        {
            "recipe": each.ref.recipe,
            "stage": each.ref.stage,
            "trial": each.manifest.made.trial,
            "key": each.manifest.key,
            "uri": each.uri,
            "mlflow": each.tracking_url,
            # By way of the manifest's own JSON, which has a spelling for NaN.
            "metrics": json.loads(each.manifest.model_dump_json(include={"metrics"}))["metrics"],
        }
        for each in built
    ]


def _deliver(url: str, body: bytes) -> str | None:
    """Say what went wrong, but never in an error's own words: those may quote the URL."""
    faults: list[str | None] = [f"no answer within {TIMEOUT_SECONDS:g} seconds"]

    def send() -> None:
        try:
            opener = urllib.request.build_opener(NoRedirects)
            opener.open(_request(url, body), timeout=2 * TIMEOUT_SECONDS).close()
            faults.append(None)
        except urllib.error.HTTPError as error:
            faults.append(f"it answered with status {error.code}")
        except Exception as error:
            cause = error.__context__ or error
            faults.append(f"it could not be reached ({type(cause).__name__})")

    # A socket's timeout covers neither the name's look-up nor an answer that trickles in.
    thread = threading.Thread(target=send, name="notify", daemon=True)
    thread.start()
    thread.join(TIMEOUT_SECONDS)
    return faults[-1]


def _request(url: str, body: bytes) -> urllib.request.Request:
    headers = {"Content-Type": "application/json", "User-Agent": "weightline"}
    address, authorization = split_login(url)
    if authorization:
        headers["Authorization"] = authorization
    return urllib.request.Request(address, body, headers)
