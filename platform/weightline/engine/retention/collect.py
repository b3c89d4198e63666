"""`gc`: removes what nothing needs, beside runs that go on.

What is needed is read from the store alone, which other projects may share. For each of them, that
is every model that was no trial, every release, each stage's current artifact, pinned trainings,
unfinished ones that have a checkpoint or are a recipe's newest, whatever is being built or was used
lately, and the inputs of all these.

A record that can't be read stops it before it deletes anything. Manifests go before their files,
so a `gc` that is killed leaves a sound store, and the next one finishes its work.
"""

import collections
import re
import time
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from weightline.base.errors import StoreError
from weightline.engine.retention.task_listing import task_entries, task_size
from weightline.job.task import last_attempt, task_prefix
from weightline.runtime.lease import EXPIRY, cleaning, current_term, is_leased, keys_being_built
from weightline.runtime.pruning import (
    Claims,
    Removal,
    delete_checked,
    read_all,
    records_below,
    remove_all,
    survey,
)
from weightline.stages import STAGE_NAMES, training_stage
from weightline.stages.releasing.record import Ledger
from weightline.store import packs
from weightline.store.history import Entry, Order
from weightline.store.manifest import Manifest, StoredFile
from weightline.store.shared import Memo
from weightline.store.storage import in_parallel
from weightline.store.store import PROJECTS, Store, Use, manifest_path

# A job may wait in a queue for days without a word, and with nobody watching it.
_ABANDONED_AFTER = 7 * 86400
# There is no telling whether a process on another host still runs.
_REMOTE_RUN_SECONDS = 3600
_OWNER = rf"(?:{PROJECTS}/[^/]+/)?"

_PREFIXES = ("artifacts", "checkpoints", PROJECTS, "recipes", "shared")
_SMALL_PREFIXES = ("uses", "policies", "pins", "watched", "builders", "gc", "releases", "slots")
_PARTIAL = re.compile(r"/\.[0-9a-f]{32}\.partial$")
_PARTIAL_SECONDS = 3600


@dataclass(frozen=True)
class Collected:
    removed: list[Removal]
    spared_shared_files: bool
    """Because something was being built."""


def collect(
    store: Store,
    older_than: float,
    dry_run: bool = False,
    wanted: Collection[str] = (),
    ignored: Collection[str] = (),
) -> Collected:
    """`wanted` are further keys to keep. A dry run takes the `ignored` records for deleted."""
    if not store.check_format():
        return Collected([], False)
    if dry_run:
        sweep = _Sweep(store, older_than, wanted, ignored)
        memos, shared_files = sweep.memos_and_shared_files()
        return Collected([*sweep.of_keys(), *memos, *shared_files], sweep.building)
    with cleaning(store) as lease:
        sweep = _Sweep(store, older_than, wanted, ())
        sweep.withdraw_manifests()
        memos, shared_files = sweep.memos_and_shared_files()

        def while_leased(removals: list[Removal]) -> Iterator[Removal]:
            for removal in removals:
                if lease.lost or not is_leased(store, "gc"):
                    raise StoreError("gc was held up until its lease ran out. Run it again.")
                yield removal

        # Shared files go only once all the memos that promise them are gone.
        removed = remove_all(store, while_leased([*sweep.of_keys(), *memos]))
        removed += remove_all(store, while_leased(shared_files))
    return Collected(removed, sweep.building)


@dataclass
class _Needs:
    """The roots, and everything that went into them."""

    keys: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    """Where the files of their manifests, attachments and unpublished results lie."""
    folders: set[str] = field(default_factory=set)
    """Those of their manifests and unpublished results."""


class _Sweep:
    def __init__(
        self, store: Store, older_than: float, wanted: Collection[str], ignored: Collection[str]
    ) -> None:
        self._store, self._older_than, self._ignored = store, older_than, ignored
        # Before the listing: whatever is not busy now has written all that it will.
        self._busy = busy_keys(store, older_than)
        self.building = bool(keys_being_built(store)) or any(map(self._may_share, self._busy))
        listed = [
            e for prefix in (*_PREFIXES, *_SMALL_PREFIXES) for e in store.storage.walk(prefix)
        ]
        listed += task_entries(store)
        self._partials = [entry for entry in listed if _PARTIAL.search(entry.path)]
        self._entries = [entry for entry in listed if not _PARTIAL.search(entry.path)]
        paths = (e.path for e in self._entries if is_manifest(e.path))
        self._manifests = {each.key: each for each in read_all(store, paths, Manifest).values()}
        ages = {
            key: time.time() - each.made.at.timestamp() for key, each in self._manifests.items()
        }
        young = (key for key, age in ages.items() if max(0, age) < older_than)
        self._roots = {*self._busy, *wanted, *young}
        self._mark()

    def withdraw_manifests(self) -> None:
        """Runs may reuse artifacts meanwhile. Each records its use first, and looks second."""
        self._mark()
        unneeded = [each for key, each in self._manifests.items() if key not in self._needs.keys]
        # Newest first, so that whatever an interruption leaves has its whole lineage.
        unneeded.sort(key=lambda each: each.made.at, reverse=True)
        paths = (entry.path for entry in self._entries if is_training_order(entry.path))
        placed = read_all(self._store, paths, Order).items()
        orders = {path: order for path, order in placed if order.key not in self._needs.keys}
        try:
            # First, and oldest first: a recipe's newest order, if it has no manifest, is taken
            # for an unfinished training, which is kept and which pins its sources.
            for path in sorted(orders, key=lambda path: orders[path].at):
                delete_checked(self._store, path)
            for manifest in unneeded:
                delete_checked(self._store, manifest_path(manifest.stage, manifest.key))
        finally:
            self._mark()
            for manifest in reversed(unneeded):
                if manifest.key in self._needs.keys:
                    self._store.publish(manifest)
            for path, order in orders.items():
                if order.key in self._needs.keys:
                    self._store.create(path, order)

    def of_keys(self) -> Iterator[Removal]:
        sizes: collections.Counter[tuple[str, str, bool]] = collections.Counter()
        for entry in self._entries:
            if verdict := self._judge(entry.path, entry.modified):
                sizes[verdict] += entry.size
        for (what, path, is_folder), size in sizes.items():
            if path.startswith("tasks/"):
                yield TaskRecords(what, path, task_size(self._store, path.split("/")[1]))
            else:
                yield Removal(what, path, size, is_folder)
        claims = Claims.read(self._store)
        for key in self._needs.keys.intersection(self._store.storage.children("checkpoints")):
            yield from survey(self._store, key, claims, brief=True).leftovers
        for entry in self._partials:
            if time.time() - entry.modified > _PARTIAL_SECONDS:
                yield Removal("partial file", entry.path, entry.size, is_folder=False)

    def _mark(self) -> None:
        self._roots |= root_keys(self._store, self._older_than, self._manifests, self._ignored)
        self._needs: _Needs = _needs_of(self._store, self._roots, self._manifests)

    def _judge(self, path: str, modified: float) -> tuple[str, str, bool] | None:
        """What the object goes with, if it goes: a name, a path, and whether that is a folder."""
        needed, parts = self._needs.keys, path.split("/")
        match parts:
            case ["artifacts", stage, key, *_] if key not in needed:
                return f"{stage} artifact", "/".join(parts[:3]), True
            case ["artifacts", _, key, _, _, *_] if key not in self._busy:
                if (folder := "/".join(parts[:4])) not in self._needs.folders:
                    return "abandoned attempt", folder, True
            case ["checkpoints", key, _, name] if key not in needed and name.endswith(".json"):
                return "checkpoint marker", path, False  # It is listed before its folder.
            case ["checkpoints", key, generation, name, _, *_] if key not in needed:
                return "checkpoint", f"checkpoints/{key}/{generation}/{name}", True
            case ["tasks" | "policies" as kind, key, _, *_] if key not in needed:
                return "records", f"{kind}/{key}", True
            case [kind, *_, name] if kind in ("uses", "watched") or _is_order(path):
                if name.removesuffix(".json") not in needed:
                    return "records", path, False
            case ["builders", name, *_] if time.time() - modified > EXPIRY.total_seconds():
                if name.split("-")[0] not in self._busy:
                    return "records", f"builders/{name}", True
        return None

    def _may_share(self, key: str) -> bool:
        """A training adds no shared file, so one that was interrupted holds none back."""
        last = last_attempt(self._store, key)
        return last is None or last.task.stage != training_stage().name

    def memos_and_shared_files(self) -> tuple[list[Removal], list[Removal]]:
        if self.building:
            return [], []
        shared = [entry for entry in self._entries if entry.path.startswith("shared/")]
        recent = {e.path for e in shared if max(0, time.time() - e.modified) < self._older_than}
        kept, memos = self._needs.files | recent, []
        for entry in shared:
            if entry.path.startswith("shared/memos/"):
                memo = self._store.read(entry.path, Memo)
                files = {str(file.stored_at) for file in memo.files} if memo else set()
                if entry.path in recent or (files and files <= self._needs.files):
                    kept |= files
                else:
                    memos.append(Removal("memo", entry.path, entry.size, is_folder=False))
        return memos, [
            Removal("shared file", entry.path, entry.size, is_folder=False)
            for entry in shared
            if entry.path.startswith(("shared/files/", packs.FOLDER)) and entry.path not in kept
        ]


class TaskRecords(Removal):
    """Only a key's last attempt may lack its `task.json`, and then it must hold nothing else:
    the next attempt takes its number, and would take its claims and its outcome for its own."""

    def carry_out(self, store: Store) -> None:
        storage = store.storage
        storage.delete_tree(f"{self.path}/tracking")  # Its cursors count the attempts' events.
        paths = (entry.path for entry in storage.walk(self.path))
        details = [path for path in paths if not path.endswith(("/task.json", "/outcome.json"))]
        in_parallel(lambda path: delete_checked(store, path), details)
        for name in reversed(storage.children(f"{self.path}/attempts")):
            attempt = f"{self.path}/attempts/{name}"
            delete_checked(store, f"{attempt}/outcome.json")
            storage.delete_tree(attempt)
        super().carry_out(store)


def busy_keys(store: Store, older_than: float) -> set[str]:
    """Those that a run or a job may be writing to."""
    busy = keys_being_built(store)
    for key, silence in _silences(store).items():
        last = last_attempt(store, key)
        may_run = last and not last.outcome() and silence < max(older_than, _ABANDONED_AFTER)
        # Jobs are submitted under a lease. With no trace of one, a `gc` has died removing these.
        term = current_term(store, task_prefix(key))
        if term and (may_run or term.is_live):
            busy.add(key)
    return busy


def root_keys(
    store: Store, older_than: float, built: Container[str], ignored: Container[str] = ()
) -> set[str]:
    """Besides the busy ones. `ignored` are the paths of records that count as deleted."""
    # Uses first: a run writes its use before its history, so one of the two is seen.
    recent = recent_keys(store, older_than)
    paths = [path for path in _record_paths(store) if path not in ignored]
    return {
        *recent,
        *_of_history(store, paths),
        *_of_orders(store, paths, built),
        *_released(store, paths),
        *(pin.key for path, pin in Claims.read(store).pins.items() if path not in ignored),
    }


def recent_keys(store: Store, older_than: float) -> set[str]:
    silences = _silences(store).items()
    return {*_used(store, older_than), *(key for key, silence in silences if silence < older_than)}


def _record_paths(store: Store) -> list[str]:
    """The history, orders and releases of every project, and those of format 1. In order."""
    prefixes = (PROJECTS, "recipes", "releases")
    return [entry.path for prefix in prefixes for entry in store.storage.walk(prefix)]


def _needs_of(store: Store, roots: set[str], manifests: Mapping[str, Manifest]) -> _Needs:
    needs, waiting = _Needs(), list(roots)
    while waiting:
        if (key := waiting.pop()) in needs.keys:
            continue
        needs.keys.add(key)
        files: list[StoredFile] = []
        if manifest := manifests.get(key):
            waiting += [each.key for each in manifest.inputs.values()]
            files += manifest.files
            needs.folders.add(manifest.folder)
        elif last := last_attempt(store, key):
            waiting += [each.key for each in last.task.inputs.values()]
            files += [file for each in last.task.attachments.values() for file in each]
            if result := last.result():
                files += result.files
                needs.folders.add(result.folder)
        needs.files.update(file.stored_at for file in files if file.stored_at)
    return needs


def _is_order(path: str) -> bool:
    return re.fullmatch(rf"{_OWNER}recipes/.+/orders/[^/]+\.json", path) is not None


def is_training_order(path: str) -> bool:
    return _is_order(path) and path.split("/")[-3] == training_stage().name


def entry_paths(paths: Iterable[str]) -> tuple[set[str], set[str]]:
    """Those of the history's current entries, and those of its earlier models."""
    pattern = re.compile(rf"{_OWNER}recipes/.+(?<!/orders)/\d+\.json")
    numbered = list(filter(pattern.fullmatch, paths))
    current = set({path.rpartition("/")[0]: path for path in numbered}.values())
    # What these make is a finished model, or says how good one is. The rest is cheap to make again.
    of_models = STAGE_NAMES[STAGE_NAMES.index(training_stage().name) :]
    return current, {path for path in numbered if path.split("/")[-2] in of_models} - current


def _used(store: Store, older_than: float) -> Iterator[str]:
    for use in records_below(store, "uses", Use).values():
        age, running = time.time() - use.at.timestamp(), use.by.is_running()
        if running or age < older_than or (running is None and age < _REMOTE_RUN_SECONDS):
            yield use.key


def _of_history(store: Store, paths: list[str]) -> Iterator[str]:
    current, earlier = entry_paths(paths)
    for entry in read_all(store, current | earlier, Entry).values():
        if not entry.slot.trial:
            yield entry.artifact.key


def _of_orders(store: Store, paths: list[str], built: Container[str]) -> Iterator[str]:
    """Trainings with weights or checkpoints, trials aside, and each newest unfinished one."""
    orders = read_all(store, filter(is_training_order, paths), Order)
    by_age = sorted(orders, key=lambda path: orders[path].at)
    newest = set({path.rpartition("/")[0]: path for path in by_age}.values())
    saved = set(store.storage.children("checkpoints"))
    for path, order in orders.items():
        if order.key in built:
            if not order.slot.trial:  # Its run may have died before it wrote its history.
                yield order.key
        elif path in newest or (order.key in saved and not order.slot.trial):
            yield order.key
            if order.corpus:
                yield order.corpus.key


def _released(store: Store, paths: list[str]) -> Iterator[str]:
    """Also those that were rolled back, or whose run died before it wrote its history."""
    ledgers = filter(re.compile(rf"{_OWNER}releases/[^/]+/record\.json").fullmatch, paths)
    for ledger in read_all(store, ledgers, Ledger).values():
        for release in ledger.releases:
            parts = release.export, release.evaluation, release.report, release.champion
            yield from (part.key for part in parts if part)


def _silences(store: Store) -> dict[str, float]:
    """For each task, the seconds since any of its records was written."""
    entries = sorted(task_entries(store), key=lambda entry: entry.modified)
    return {entry.path.split("/")[1]: max(0.0, time.time() - entry.modified) for entry in entries}


def is_manifest(path: str) -> bool:
    return re.fullmatch(r"artifacts/[^/]+/[^/]+/manifest\.json", path) is not None
