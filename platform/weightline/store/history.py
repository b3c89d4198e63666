"""What the store keeps of each recipe: the artifacts that it got, its orders and cancellations."""

import re
import uuid
from collections.abc import Container, Iterable, Mapping
from datetime import datetime
from typing import Any, Self

from pydantic import Field

from weightline.base.errors import InputError
from weightline.base.hashing import fingerprint
from weightline.store.manifest import Input, Manifest, Record, StoredFile, now
from weightline.store.storage import in_parallel
from weightline.store.store import Store


class Slot(Record):
    """One stage of one recipe. Its trials have a history of their own."""

    recipe: str
    stage: str
    partition: str | None = None
    trial: bool = False

    @property
    def prefix(self) -> str:
        return f"{_folder(self.recipe, self.partition)}/{'trials/' * self.trial}{self.stage}"


class Entry(Record):
    slot: Slot
    artifact: Input
    folder: str
    settings: dict[str, Any] = {}
    """The recipe's keys that led here, where the artifact's parameters don't show them."""
    clone: str | None = None
    """Which of the project's folders got it. `History` fills that in."""
    at: datetime = Field(default_factory=now)


class Order(Record):
    """A recipe asked for this key to be built. It is how commands find a recipe's tasks."""

    slot: Slot
    key: str
    fingerprint: str
    """Of the recipe, so that an interrupted training can tell whether it was edited."""
    corpus: Input | None = None
    clone: str | None = None
    at: datetime = Field(default_factory=now)


class OtherNames(Record):
    """Source files that were renamed or copied. A manifest has only the names it was built with."""

    sha256: dict[str, str]
    at: datetime = Field(default_factory=now)


class History:
    """That of the store's owner. Its entries are append-only."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def current(self, slot: Slot) -> Entry | None:
        paths = list(self._entry_paths(slot).values())
        return self._store.read(paths[-1], Entry) if paths else None

    def current_manifest(self, slot: Slot) -> Manifest | None:
        entry = self.current(slot)
        return self._store.manifest(slot.stage, entry.artifact.key) if entry else None

    def entries(self, slot: Slot) -> list[Entry]:
        """Oldest first."""
        paths = self._entry_paths(slot).values()
        return list(filter(None, in_parallel(lambda path: self._store.read(path, Entry), paths)))

    def all_entries(self, recipe: str) -> list[Entry]:
        """Those of all its stages, partitions and trials. Each slot's are oldest first."""
        paths = {
            entry.path.removeprefix(place): entry.path
            for place in reversed(self._store.places(_folder(recipe)))
            for entry in self._store.storage.walk(place)
            if re.search(r"(?<!/orders)/\d+\.json$", entry.path)
        }
        in_order = [paths[name] for name in sorted(paths)]
        return list(filter(None, in_parallel(lambda path: self._store.read(path, Entry), in_order)))

    def note_names(self, reused: Manifest, files: Iterable[StoredFile]) -> None:
        """Record what these files are called now, where the artifact knows them otherwise."""
        known = {(file.source, file.sha256) for file in reused.files}
        names = {
            file.source: file.sha256
            for file in files
            if file.source and file.sha256 and (file.source, file.sha256) not in known
        }
        if names:
            path = self._store.own(f"names/{fingerprint(names)}.json")
            self._store.create(path, OtherNames(sha256=names))

    def other_names(self) -> list[OtherNames]:
        paths = [entry.path for entry in self._store.storage.walk(self._store.own("names"))]
        whole = [path for path in paths if path.endswith(".json")]
        return list(filter(None, in_parallel(lambda p: self._store.read(p, OtherNames), whole)))

    def forget_names(self, contents: Container[str | None]) -> None:
        """Those of the files with these SHA-256s."""
        store = self._store
        for path in (entry.path for entry in store.storage.walk(store.own("names"))):
            if names := path.endswith(".json") and store.read(path, OtherNames):
                kept = {name: each for name, each in names.sha256.items() if each not in contents}
                if not kept:
                    store.storage.delete(path)
                elif kept != names.sha256:
                    store.write(path, names.model_copy(update={"sha256": kept}))

    def append(self, entry: Entry) -> None:
        """Record an entry, unless it is the current one already, and this clone's."""
        own, clone = self._store.own(entry.slot.prefix), self._store.owner.clone
        while True:
            paths = self._entry_paths(entry.slot)
            number = max(paths, default=0)
            # An inherited one is recorded again, so that no other project can let go of it.
            is_own = paths.get(number, "").startswith(own)
            current = self._store.read(paths[number], Entry) if is_own else None
            new = entry.model_copy(update={"clone": clone})
            if current and (current.artifact, current.settings) == (entry.artifact, entry.settings):
                if clone in (None, current.clone):
                    return
                new = current.model_copy(update={"clone": clone})  # Files are late by its time.
            # Numbered, not dated: the clocks of two machines may disagree.
            if self._store.create(f"{own}/{number + 1:06}.json", new):
                return

    def place(self, order: Order) -> None:
        order = order.model_copy(update={"clone": self._store.owner.clone})
        self._store.write(self._store.own(order_path(order.slot, order.key)), order)

    def order(self, slot: Slot, key: str) -> Order | None:
        places = self._store.places(order_path(slot, key))
        return next(filter(None, (self._store.read(path, Order) for path in places)), None)

    def orders(self, scope: Slot | str, partition: str | None = None) -> list[Order]:
        """Those of one slot, of a whole recipe or of one of its partitions, oldest first."""
        prefix = f"{scope.prefix}/orders" if isinstance(scope, Slot) else _folder(scope, partition)
        wanted = {
            entry.path.removeprefix(place): entry.path
            for place in reversed(self._store.places(prefix))
            for entry in self._store.storage.walk(place)
            if entry.path.split("/")[-2] == "orders" and entry.path.endswith(".json")
        }
        orders = in_parallel(lambda path: self._store.read(path, Order), wanted.values())
        return sorted(filter(None, orders), key=lambda order: order.at)

    def last_of_other_clones(self, recipe: str) -> set[str]:
        """The keys that each of them last got and last ordered, which it may still ask for."""
        got = {(e.clone, e.slot): e.artifact.key for e in self.all_entries(recipe)}
        ordered = {(order.clone, order.slot): order.key for order in self.orders(recipe)}
        return {
            key
            for (clone, slot), key in [*got.items(), *ordered.items()]
            if clone not in (None, self._store.owner.clone) and not slot.trial
        }

    def recipes(self) -> list[str]:
        return self._children("recipes")

    def partitions(self, recipe: str) -> list[str]:
        """The keys of which anything is recorded, in alphabetical order."""
        return self._children(f"{_folder(recipe)}/partitions")

    def _children(self, prefix: str) -> list[str]:
        places = self._store.places(prefix)
        return sorted({name for place in places for name in self._store.storage.children(place)})

    def _entry_paths(self, slot: Slot) -> dict[int, str]:
        """By number, in order."""
        paths = {
            int(number): f"{place}/{name}"
            for place in reversed(self._store.places(slot.prefix))
            for name in self._store.storage.children(place)
            if (number := name.removesuffix(".json")).isdigit()
        }
        return dict(sorted(paths.items()))


def order_path(slot: Slot, key: str) -> str:
    return f"{slot.prefix}/orders/{key}.json"


class Cancellation(Record):
    """`cancel RECIPE`, for runs that are between jobs and so have no job to stop."""

    token: str = Field(default_factory=lambda: uuid.uuid4().hex)
    at: datetime = Field(default_factory=now)


def record_cancellation(store: Store, recipe: str) -> None:
    store.write(_cancellation_path(store, recipe), Cancellation())


class CancellationWatch:
    """Compares tokens and not times, because the clocks of two machines may disagree."""

    def __init__(self, store: Store, seen: Mapping[str, str | None]) -> None:
        self._store, self.seen = store, dict(seen)

    @classmethod
    def from_now(cls, store: Store, recipes: Iterable[str]) -> Self:
        return cls(store, {recipe: _token(store, recipe) for recipe in recipes})

    def is_cancelled(self, recipes: Iterable[str]) -> bool:
        """Whether any was cancelled since this run first asked about it."""
        tokens = {recipe: _token(self._store, recipe) for recipe in recipes}
        return any(self.seen.setdefault(name, token) != token for name, token in tokens.items())


def is_cancelled_since(store: Store, recipes: Iterable[str], moment: datetime) -> bool:
    """For a run whose process is gone, and with it the tokens that it saw."""
    found = (store.read(_cancellation_path(store, recipe), Cancellation) for recipe in recipes)
    return any(each.at > moment for each in found if each)


def _token(store: Store, recipe: str) -> str | None:
    found = store.read(_cancellation_path(store, recipe), Cancellation)
    return found.token if found else None


def _cancellation_path(store: Store, recipe: str) -> str:
    return store.own(f"recipes/{recipe}/cancellation.json")


def _folder(recipe: str, partition: str | None = None) -> str:
    """Some commands look in the store alone, with names as they were typed."""
    for kind, name in (("recipe", recipe), ("partition", partition or "")):
        if ".." in name.split("/"):
            raise InputError(f"there is no {kind} {name}. Give its name, not a path.")
    return f"recipes/{recipe}/partitions/{partition}" if partition else f"recipes/{recipe}"
