"""What the store says of a training, in terms that suit any tracker."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

from weightline.base.hashing import fingerprint
from weightline.base.nested import leaves
from weightline.job.checkpoint_scores import CheckpointScores
from weightline.job.events import Event, read_events
from weightline.job.task import Attempt, Cursor, Outcome, Task, attempts, task_prefix
from weightline.store.manifest import Manifest, Record
from weightline.store.store import Store, artifact_prefix

_LONGEST = 250
BATCH_POINTS = 900
"""With their losses' copies, they usually fit the 1,000 of one request to MLflow."""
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


class Batch(NamedTuple):
    points: list[Point]
    position: Position
    is_last: bool
    """Whether the store had no more."""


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

    def curves(self, since: Position) -> Batch:
        """The next points. A step that is done again after a restart keeps its first value."""
        position, points = since.model_copy(deep=True), []
        is_last = True
        for found in self._new_points(position):
            points += found
            if len(points) >= BATCH_POINTS:
                is_last = False
                break
        return Batch(
            points, position.model_copy(update={"points": since.points + len(points)}), is_last
        )

    def completions(self, since: dict[int, Cursor]) -> tuple[dict[int, Any], dict[int, Cursor]]:
        """The sample completions of the next chunk that has any, by step."""
        cursors = {number: dict(cursor) for number, cursor in since.items()}
        samples: dict[int, Any] = {}
        for events in self._unread(cursors):
            if samples:
                break
            found = (event.data for event in events if event.kind == "completions")
            samples = {int(data["step"]): data["samples"] for data in found}
        return samples, cursors

    def _new_points(self, position: Position) -> Iterator[list[Point]]:
        """Those of one event or one scoring at a time. `position` moves past them."""
        last_steps = position.last_steps
        for events in self._unread(position.cursors):
            for event in events:
                if event.kind == "metrics":
                    step = event.data["step"]
                    points = [
                        Point(name, float(value), event.time, step)
                        for name, value in event.data["values"].items()
                        if value is not None and step > last_steps.get(name, -1)
                    ]
                    last_steps.update((point.name, step) for point in points)
                    yield points
        records = CheckpointScores(self.store, self.task.key)
        for scores in records.read(self.task.generation, but_for=position.scored_steps):
            position.scored_steps.append(scores.step)
            at, metrics = scores.at.timestamp(), scores.metrics.items()
            yield [Point(EVALUATION + name, value, at, scores.step) for name, value in metrics]

    def _unread(self, cursors: dict[int, Cursor]) -> Iterator[Iterator[Event]]:
        """Chunk by chunk. `cursors` passes one only when the next is asked for.

        It keeps the newest attempt that was reached. Those before it have ended and were read.
        """
        reached = max(cursors, default=0)
        for attempt, _ in self.attempts:
            if attempt.number >= reached:
                cursor = cursors.get(attempt.number, {})
                cursors.clear()
                cursors[attempt.number] = dict(cursor)
                for _, data in attempt.chunks("events", cursor):
                    yield read_events(data.splitlines())
                    cursors[attempt.number] = dict(cursor)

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


Ended = dict[int, tuple[Attempt, Outcome | None]]
"""Attempts whose records can no longer change, by number."""


def trainings(store: Store, key: str, ended: Ended | None = None) -> list[Training]:
    """Every generation of a key, oldest first. Whoever asks often keeps `ended` between calls."""
    ended = {} if ended is None else ended
    # Read before the events: once there is a manifest or an outcome, they are complete.
    weights = store.manifest("weights", key)
    generations: dict[int, list[tuple[Attempt, Outcome | None]]] = {}
    for attempt in attempts(store, key):
        attempt, outcome = ended.get(attempt.number) or (attempt, attempt.outcome())
        if outcome:
            ended[attempt.number] = attempt, outcome
        generations.setdefault(attempt.task.generation, []).append((attempt, outcome))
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
