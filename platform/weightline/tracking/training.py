"""What the store says of a training, in terms that suit any tracker."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

from weightline.base.hashing import fingerprint
from weightline.base.nested import leaves
from weightline.job.checkpoint_scores import CheckpointScores
from weightline.job.task import Attempt, Cursor, Outcome, Task, attempts, task_prefix
from weightline.store.manifest import Manifest, Record
from weightline.store.store import Store, artifact_prefix

_LONGEST = 250
_MARK = re.compile(r"-[0-9a-f]{8}$")

EVALUATION = "evaluation/"
"""Begins the names of scores. The export's are the last point of its checkpoints' curves."""

Status = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]


def safe_key(key: str) -> str:
    """Keep a valid key. A changed one ends in a hash of the original, so two never meet."""
    parts = re.sub(r"[^\w./ -]", "_", key).split("/")
    safe = "/".join(re.sub(r"^\.*$|^\.\.", "_", part) for part in parts)
    if safe == key and len(key) <= _LONGEST and not _MARK.search(key):
        return key
    mark = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{safe[: _LONGEST - 9]}-{mark}"


def dotted_texts(values: Mapping[str, Any]) -> dict[str, str]:
    """`{"a": {"b": 1}}` becomes `{"a.b": "1"}`, as trackers take parameters and tags."""
    return {
        ".".join(path): value if isinstance(value, str) else json.dumps(value)
        for path, value in leaves(values)
    }


class Point(NamedTuple):
    name: str
    value: float
    time: float
    step: int


class Position(Record):
    """How far a training's curves have been read."""

    cursors: dict[int, Cursor] = {}
    last_steps: dict[str, int] = {}
    points: int = 0
    scored_steps: list[int] = []


@dataclass(frozen=True)
class Training:
    """One generation of one key, across its attempts."""

    store: Store
    task: Task
    attempts: list[tuple[Attempt, Outcome | None]]
    superseded: bool
    weights: Manifest | None
    evaluations: list[Manifest]

    @property
    def identity(self) -> str:
        """The first attempt's random token tells it from the same work in another store."""
        return f"{self.task.key}-{self.task.generation}-{self.task.token}"

    @property
    def short_identity(self) -> str:
        return f"{self.task.key[:12]}-{self.task.generation}-{self.task.token}".rstrip("-")

    @property
    def outcome(self) -> Outcome | None:
        return self.attempts[-1][1] if self.attempts else None

    @property
    def status(self) -> Status:
        if self.superseded:
            return "KILLED"
        if self.weights:
            return "FINISHED"
        if self.outcome and self.outcome.final:
            return "KILLED" if self.outcome.cause == "cancelled" else "FAILED"
        return "RUNNING"

    @property
    def ended(self) -> datetime | None:
        if self.status == "RUNNING":
            return None
        if self.outcome:
            return self.outcome.at
        return self.weights.made.at if self.weights else self.attempts[-1][0].task.made.at

    @property
    def revision(self) -> str:
        """Changes whenever anything but the curves does."""
        return fingerprint(
            {
                "status": self.status,
                "attempts": [[attempt.number, bool(outcome)] for attempt, outcome in self.attempts],
                "weights": self.weights.digest if self.weights else None,
                "evaluations": [evaluation.key for evaluation in self.evaluations],
            }
        )

    def params(self) -> dict[str, str]:
        start = self.task.inputs.get("init_checkpoint")
        manifest = self.store.find(start) if start else None
        inherited = dotted_texts({"init_checkpoint": manifest.params}) if manifest else {}
        return inherited | dotted_texts(self.task.params)

    def tags(self) -> dict[str, str]:
        last = self.attempts[-1][0].task if self.attempts else self.task
        own = {
            "recipe": self.task.made.recipe,
            "partition": self.task.made.partition,
            "trial": self.task.made.trial,
            "store": self.store.storage.url,
            "key": self.task.key,
            "generation": self.task.generation,
            "digest": self.weights.digest if self.weights else None,
            "uri": self.store.uri(self.weights) if self.weights else None,
            "input": {role: given.key for role, given in self.task.inputs.items()},
            "attempt": {
                str(attempt.number): {
                    "job": attempt.task.name,
                    "cluster": attempt.task.made.cluster,
                    "dagster_run_id": attempt.task.made.dagster_run_id,
                    "layout": attempt.task.layout.model_dump(),
                    "outcome": outcome.cause if outcome else None,
                    "message": (outcome.message or None) if outcome else None,
                }
                for attempt, outcome in self.attempts
            },
        }
        dagster = {"run_id": last.made.dagster_run_id, "asset_key": f"{last.made.recipe}/weights"}
        return dotted_texts({"weightline": own, "dagster": dagster})

    def dataset(self) -> tuple[str, str] | None:
        """The digest and URI of the data that it trains on."""
        if (given := self.task.inputs.get("dataset")) is None:
            return None
        manifest = self.store.manifest(given.stage, given.key)
        folder = manifest.folder if manifest else artifact_prefix(given.stage, given.key)
        return given.digest, self.store.storage.uri(folder)

    def curves(self, since: Position) -> tuple[list[Point], Position]:
        """New points. A step that is done again after a restart keeps its first value."""
        cursors = {number: dict(cursor) for number, cursor in since.cursors.items()}
        last_steps, points = dict(since.last_steps), []
        for attempt, _ in self.attempts:
            for event in attempt.events(cursors.setdefault(attempt.number, {})):
                if event.kind != "metrics":
                    continue
                step = event.data["step"]
                for name, value in event.data["values"].items():
                    if value is not None and step > last_steps.get(name, -1):
                        last_steps[name] = step
                        points.append(Point(name, float(value), event.time, step))
        records, scored = CheckpointScores(self.store, self.task.key), list(since.scored_steps)
        for scores in records.read(self.task.generation, but_for=since.scored_steps):
            scored.append(scores.step)
            for name, value in scores.metrics.items():
                points.append(Point(EVALUATION + name, value, scores.at.timestamp(), scores.step))
        total = since.points + len(points)
        return points, Position(
            cursors=cursors, last_steps=last_steps, points=total, scored_steps=scored
        )

    def completions(self, since: dict[int, Cursor]) -> tuple[dict[int, Any], dict[int, Cursor]]:
        """New sample completions, by step."""
        cursors = {number: dict(cursor) for number, cursor in since.items()}
        samples = {
            int(event.data["step"]): event.data["samples"]
            for attempt, _ in self.attempts
            for event in attempt.events(cursors.setdefault(attempt.number, {}))
            if event.kind == "completions"
        }
        return samples, cursors

    def results(self, position: Position) -> list[Point]:
        """The manifests' metrics, named so that none lands on a curve."""
        step, points = max(position.last_steps.values(), default=0), []
        if self.weights:
            for name, value in self.weights.metrics.items():
                label = f"final/{name}" if name in position.last_steps else name
                points.append(Point(label, value, self.weights.made.at.timestamp(), step))
        for evaluation in self.evaluations:
            for name, value in evaluation.metrics.items():
                at = evaluation.made.at.timestamp()
                points.append(Point(EVALUATION + name, value, at, step))
        return points


def tracking_prefix(key: str) -> str:
    return f"{task_prefix(key)}/tracking"


def note_evaluation(store: Store, key: str, evaluation: Manifest) -> None:
    path = f"{tracking_prefix(key)}/evaluations/{evaluation.key}.json"
    if store.storage.size(path) is None:
        store.create(path, evaluation)


def trainings(store: Store, key: str) -> list[Training]:
    """Every generation of a key, oldest first."""
    # Read before the events: once there is a manifest or an outcome, they are complete.
    weights = store.manifest("weights", key)
    generations: dict[int, list[tuple[Attempt, Outcome | None]]] = {}
    for attempt in attempts(store, key):
        generations.setdefault(attempt.task.generation, []).append((attempt, attempt.outcome()))
    folder = f"{tracking_prefix(key)}/evaluations"
    noted = (store.read(f"{folder}/{name}", Manifest) for name in store.storage.children(folder))
    evaluations = [evaluation for evaluation in noted if evaluation]
    if not generations and weights:  # The attempts' records are gone; the manifest says enough.
        task = Task.model_validate(weights.model_dump(exclude={"attachments"}))
        return [Training(store, task, [], False, weights, evaluations)]
    return [
        Training(store, found[0][0].task, found, False, weights, evaluations)
        if generation == max(generations)
        else Training(store, found[0][0].task, found, True, None, [])
        for generation, found in sorted(generations.items())
    ]
