"""Everything in a store by key: what each was made from, its files, and whose records name it."""

import collections
import re
from collections.abc import Iterable
from dataclasses import dataclass

from weightline.base.progress import counted, working
from weightline.job.saved_weights import training_key_of
from weightline.job.task import last_attempt
from weightline.runtime.pruning import Claims, read_all
from weightline.stages import providers
from weightline.stages.releasing.champion import copy_key
from weightline.stages.releasing.record import Ledger
from weightline.store.checkpoints import Checkpoint
from weightline.store.history import Entry, Order
from weightline.store.manifest import Input, Manifest, Provenance, StoredFile
from weightline.store.storage import in_parallel
from weightline.store.store import PROJECTS, Store

_RECORD = re.compile(rf"(?:{PROJECTS}/([^/]+)/)?(recipes|releases)/([^/]+)/(.*)\.json")


@dataclass(frozen=True)
class Work:
    """An artifact, or a task that has not made its artifact."""

    key: str
    stage: str
    made: Provenance
    inputs: dict[str, Input]
    files: list[StoredFile]
    """With those that were attached to its task, and those of its checkpoints."""
    manifest: Manifest | None

    @property
    def is_evaluation(self) -> bool:
        return any(self.stage == each.name for each in providers("evaluation"))


@dataclass(frozen=True)
class Mention:
    """A record that names a key: an entry of a history, an order, a release or a pin."""

    path: str
    project: str | None
    """None for a record of format 1."""
    recipe: str
    key: str


class Inventory:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.sizes = {
            entry.path: entry.size
            for prefix in counted(store.storage.children(""), "listing the store", "folders")
            for entry in store.storage.walk(prefix)
        }
        if (size := store.storage.size("store.json")) is not None:
            self.sizes["store.json"] = size
        self.works = {work.key: work for work in self._works()}
        self._consumers: dict[str, set[str]] = collections.defaultdict(set)
        self.mentions = list(self._mentions())
        for work in self.works.values():
            for each in work.inputs.values():
                self._consumers[each.key].add(work.key)
            if work.manifest:  # A champion that was fetched from MLflow names no input.
                self._consumers[work.key].add(copy_key(work.manifest.as_input()))
                self._consumers[training_key_of(work.manifest)].add(work.key)  # Nor does a step.

    def paths(self, pattern: str) -> list[str]:
        return list(filter(re.compile(pattern).fullmatch, self.sizes))

    def made_from(self, keys: Iterable[str]) -> set[str]:
        """These, and all that they went into."""
        found, waiting = set(), list(keys)
        while waiting:
            if (key := waiting.pop()) not in found:
                found.add(key)
                waiting += self._consumers.get(key, set()) & self.works.keys()
        return found

    def needed_by(self, keys: Iterable[str], other_models: bool = True) -> set[str]:
        """These, and all that went into them. `other_models` are parents and champions."""
        found, waiting = set(), list(keys)
        while waiting:
            if (key := waiting.pop()) not in found:
                found.add(key)
                inputs = self.works[key].inputs.items() if key in self.works else ()
                waiting += [
                    each.key
                    for role, each in inputs
                    if other_models or role in (each.role, "weights")
                ]
        return found

    def _works(self) -> Iterable[Work]:
        store = self.store
        published = read_all(store, self.paths(r"artifacts/[^/]+/[^/]+/manifest\.json"), Manifest)
        manifests = {each.key: each for each in published.values()}
        saved: dict[str, list[StoredFile]] = collections.defaultdict(list)
        markers = self.paths(r"checkpoints/[^/]+/\d+/[^/]+\.json")
        for checkpoint in read_all(store, markers, Checkpoint).values():
            saved[checkpoint.key] += checkpoint.files

        def read(key: str) -> Work | None:
            last, manifest = last_attempt(store, key), manifests.get(key)
            if (known := manifest or (last.task if last else None)) is None:
                return None
            outcome = manifest or (last and last.result())
            attached = (
                (file for each in last.task.attachments.values() for file in each) if last else ()
            )
            files = [*(outcome.files if outcome else ()), *attached, *saved.get(key, ())]
            return Work(key, known.stage, known.made, known.inputs, files, manifest)

        keys = sorted({*manifests, *store.storage.children("tasks")})
        with working("reading the store", len(keys), "tasks") as reading:
            works = in_parallel(reading.counting(read), keys)
        return sorted(filter(None, works), key=lambda work: work.made.at)

    def _mentions(self) -> Iterable[Mention]:
        def read(found: re.Match[str]) -> list[Mention]:
            (project, kind, recipe, rest), path = found.groups(), found[0]
            named: list[str] = []
            if kind == "releases":
                ledger = self.store.read(path, Ledger) if rest == "record" else None
                for each in ledger.releases if ledger else ():
                    named += [
                        part.key for part in (each.export, each.evaluation, each.report) if part
                    ]
            elif rest.split("/")[-2:-1] == ["orders"]:
                if order := self.store.read(path, Order):
                    named = [order.key]
                    if order.fingerprint in self.works:  # It scores a checkpoint of that training.
                        self._consumers[order.fingerprint].add(order.key)
            elif rest.rpartition("/")[2].isdigit() and (entry := self.store.read(path, Entry)):
                named = [entry.artifact.key]
            return [Mention(path, project, recipe, key) for key in named]

        for mentions in in_parallel(read, filter(None, map(_RECORD.fullmatch, self.sizes))):
            yield from mentions
        for path, pin in Claims.read(self.store).pins.items():
            yield Mention(path, pin.project, pin.parent.partition("/")[0], pin.key)
