"""Keeps MLflow and the mirrors up to date with the store, and never lets them hurt a training.

Workers write metrics only to the store. The process that supervises them forwards these, so a
tracker catches up after an outage or a detached training, at the latest in the recipe's next run. A
run that MLflow has lost is made again when its training next has something to report.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from weightline.base.errors import DamagedFile, StoreError
from weightline.base.hashing import fingerprint
from weightline.base.links import mlflow_url
from weightline.base.secrets import hide_secrets
from weightline.store.manifest import Manifest, Record
from weightline.store.store import Store
from weightline.tracking.connection import is_sqlite, without_credentials
from weightline.tracking.mirrors.base import Mirror, Writer
from weightline.tracking.mlflow_runs import Forwarded, MlflowRuns
from weightline.tracking.training import (
    Ended,
    Position,
    Training,
    note_evaluation,
    tracking_prefix,
    trainings,
)

_POLL_SECONDS = 2.0
_MOST_POLLS_APART = 5
WAIT_SECONDS = 30.0
"""The longest that a caller waits. It has room to import MLflow and create its database."""
_MIRROR_REST_SECONDS = 60.0
_BATCHES_AWAITED = 3
"""More are a backlog, which is sent beside the run's stages."""


class Tracker:
    """Lasts for one run, so that a tracker that is down is reported once."""

    def __init__(
        self,
        store: Store,
        uri: str,
        home: Path,
        experiment: str,
        warn: Callable[[str], None],
        mirrors: Mapping[str, Mirror] | None = None,
    ) -> None:
        self._store, self._uri, self.warn = store, uri, warn
        self._home = home
        self._mlflow = mlflow = MlflowRuns(store, uri, home, experiment)
        common = store, home, lambda text: self.warn(text)
        title = f"MLflow at {without_credentials(uri)}"
        self._relays = [
            _Relay("mlflow", title, *common, lambda each, _: mlflow.forward(each), uri=uri)
        ]
        for name, mirror in (mirrors or {}).items():
            runs, title = _MirrorRuns(name, mirror, home), f"The {name} mirror"
            self._relays.append(
                _Relay(name, title, *common, runs.forward, runs.close, _MIRROR_REST_SECONDS)
            )

    @contextlib.contextmanager
    def following(self, key: str) -> Iterator[None]:
        """Forward in the background, and once more at the end."""
        done = threading.Event()
        for relay in self._relays:
            relay.start(key, until=done)
        try:
            yield
        finally:
            done.set()
            self._wait()

    def catch_up(self, key: str) -> None:
        """Forward whatever an outage or a killed process left behind."""
        for relay in self._relays:
            relay.start(key)
        self._wait()

    def resume(self, key: str) -> None:
        """Go on with a backlog that an earlier stage's process, or a release, has begun to send."""
        if (saved := self._saved(key)) and not saved.revision and not self.backlogs:
            self.catch_up(key)

    @property
    def backlogs(self) -> list[str]:
        """The trackers that are still being sent what no stage waited for."""
        return [relay.title for relay in self._relays if relay.is_sending]

    def finish(self) -> None:
        """When the last stage is over, wait for each backlog for as long as it shrinks."""
        for relay in self._relays:
            relay.finish()

    def record_evaluation(self, key: str, evaluation: Manifest) -> None:
        """Add an evaluation to the run of the weights with this key."""
        try:
            note_evaluation(self._store, key, evaluation)
        except StoreError as error:
            self.warn(f"The evaluation was not passed on to MLflow: {error}")
        else:
            self.catch_up(key)

    def run_id(self, key: str) -> str | None:
        saved = self._saved(key)
        return saved.run_id if saved else None

    def link(self, key: str) -> str | None:
        if (saved := self._saved(key)) is None:
            return None
        if saved.workspace:
            return f"{saved.workspace}/ml/experiments/{saved.experiment_id}/runs/{saved.run_id}"
        # A browser may know the server by another name than a pod does.
        page = os.environ.get("WEIGHTLINE_MLFLOW_URL") or (
            mlflow_url(self._home) if is_sqlite(self._uri) else saved.server
        )
        if page is None:
            return None
        run = f"experiments/{saved.experiment_id}/runs/{saved.run_id}"
        # A run's page opens in the GenAI view unless the link says otherwise.
        return f"{page.rstrip('/')}/#/{run}?workflowType=machine_learning"

    def _saved(self, key: str) -> Forwarded | None:
        with contextlib.suppress(StoreError, DamagedFile):
            return self._mlflow.latest(key)
        return None

    def _wait(self) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        for relay in self._relays:
            relay.wait(deadline)


@dataclass
class _Relay:
    """Carries a training from the store to one tracker, in a thread whose failure only warns."""

    name: str
    title: str
    store: Store
    home: Path
    warn: Callable[[str], None]
    forward: Callable[[Training, bool], bool]
    """Takes a training and whether it is being followed. Returns whether it sent a batch."""
    close: Callable[[], None] = lambda: None
    rest_seconds: float = 0.0
    """How long to leave the tracker alone after a failure, if trying is costly."""
    uri: str = ""
    """Its password is kept out of warnings."""

    is_behind = False
    """It is sending a backlog, for which no stage waits."""
    _warned = False
    _awaited = False
    _failed_at = float("-inf")
    _sent_at = float("-inf")
    _thread: threading.Thread | None = None

    def start(self, key: str, until: threading.Event | None = None) -> None:
        """Forward all there is, or else keep at it `until` that is set."""
        earlier, live = self._thread, until is not None
        if not live and self._is_resting():
            return  # It has had its wait and its warning.

        def carry() -> None:
            if earlier:
                earlier.join()
            ended: Ended = {}
            polls_apart = 1
            while until and not until.wait(polls_apart * _POLL_SECONDS):
                # A batch costs the same however small, and a local training's threads wait for it.
                polls_apart = min(2 * polls_apart, _MOST_POLLS_APART)
                if not self._is_resting():
                    self._forward(key, live, ended)
            if live or not self._is_resting():
                self._forward(key, live, ended)
            while self.is_behind and self._has_sent_lately() and not self._is_resting():
                time.sleep(_POLL_SECONDS)
                self._forward(key, live, ended)
            self.is_behind = False
            with self._harmless():
                self.close()

        self._awaited = not live and bool(earlier and earlier.is_alive())
        self._thread = threading.Thread(target=carry, name=f"track-{self.name}", daemon=True)
        self._thread.start()

    def wait(self, deadline: float) -> None:
        if self._thread and not self._awaited:
            self._awaited = True
            self._join_while(lambda: not self.is_behind and time.monotonic() < deadline)
            if self._thread.is_alive() and not self.is_behind:
                self._report("no answer in time")

    @property
    def is_sending(self) -> bool:
        return bool(self._thread and self._thread.is_alive()) and self._has_sent_lately()

    def finish(self) -> None:
        self._join_while(self._has_sent_lately)

    def _join_while(self, is_worth_it: Callable[[], bool]) -> None:
        while self._thread and self._thread.is_alive() and is_worth_it():
            self._thread.join(0.05)

    def _has_sent_lately(self) -> bool:
        return time.monotonic() - self._sent_at < WAIT_SECONDS

    def _is_resting(self) -> bool:
        return time.monotonic() - self._failed_at < self.rest_seconds

    def _forward(self, key: str, live: bool, ended: Ended) -> None:
        """Each batch saves its place, so a failure costs one batch."""
        batches, failed_before = 0, self._failed_at
        with self._harmless():
            while self._forward_batch(key, live, ended):
                batches, self._sent_at = batches + 1, time.monotonic()
                self.is_behind |= batches >= _BATCHES_AWAITED
                time.sleep(0.005)  # A release may be waiting for the lock, which keeps no queue.
            self.is_behind = False
            # A mirror that comes and goes warns once. Each outage of MLflow is news.
            if batches and not self.rest_seconds:
                self._warned = False
        if batches and self._failed_at != failed_before:
            self.is_behind = True

    def _forward_batch(self, key: str, live: bool, ended: Ended) -> bool:
        with tracker_lock(self.home, self.name, key):
            sent = [self.forward(each, live) for each in trainings(self.store, key, ended)]
        return any(sent)

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever it is, the store keeps what was not forwarded.
            self._failed_at = time.monotonic()
            self._report(str(error).partition("\n")[0] or type(error).__name__)
            with contextlib.suppress(Exception):
                self.close()

    def _report(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            reason = hide_secrets(without_credentials(reason), {"uri": self.uri})
            self.warn(
                f"{self.title} was not updated ({reason[:200]}). Training is not affected. "
                "Its metrics are kept in the store, and are sent once that works again."
            )


class Mirrored(Record):
    """What a mirror has been told of one training."""

    revision: str = ""
    position: Position = Position()
    results: dict[str, float] = {}


class _MirrorRuns:
    def __init__(self, name: str, mirror: Mirror, home: Path) -> None:
        self._mirror, self._home = mirror, home
        # Other settings mean another destination, which has been told nothing.
        self._folder = f"{name}-{fingerprint(mirror.model_dump(mode='json'))[:8]}"
        self._writers: dict[str, Writer] = {}

    def forward(self, training: Training, live: bool) -> bool:
        """Send the next batch, and return whether there was one. If not, no library is imported.

        Only a `live` training begins a run, so that reusing old weights stays quick.
        """
        store, task = training.store, training.task
        path = f"{tracking_prefix(task.key)}/{self._folder}/{task.generation:06}.json"
        if (saved := store.read(path, Mirrored)) is None:
            if not live:
                return False
            store.write(path, saved := Mirrored())
        curves, position, is_last = training.curves(saved.position)
        if not curves and saved.revision == training.revision:
            if position != saved.position:
                store.write(path, saved.model_copy(update={"position": position}))
            return False

        if training.identity not in self._writers:
            if saved.position.points and self._mirror.has_lost(training, self._home):
                store.write(path, saved := Mirrored())
                curves, position, is_last = training.curves(saved.position)
            self._writers[training.identity] = self._mirror.open(training, self._home)
        results = {point.name: point for point in training.results(position) if is_last}
        new = [point for name, point in results.items() if saved.results.get(name) != point.value]
        self._writers[training.identity].write(training, curves, new)
        values = saved.results | {name: point.value for name, point in results.items()}
        revision = training.revision if is_last else ""
        store.write(path, Mirrored(revision=revision, position=position, results=values))
        return True

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()


@contextlib.contextmanager
def tracker_lock(home: Path, tracker: str, key: str) -> Iterator[None]:
    """Two processes that catch up at once would each create a run."""
    folder = home / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{tracker}-{key}").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
