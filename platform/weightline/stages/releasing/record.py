"""A recipe's releases and rollbacks, from which MLflow and the hub can be restored."""

import re
from collections.abc import Container
from datetime import datetime
from typing import Self

from pydantic import Field

from weightline.ml.export.card import Title
from weightline.recipe.recipe import Recipe
from weightline.recipe.release import HubRepo
from weightline.recipe.release import Release as ReleaseSettings
from weightline.store.manifest import Input, Record, now
from weightline.store.store import Store


class Target(Record):
    """What releasing needs of a recipe and partition, whose file may be edited while it trains."""

    name: str
    description: str | None = None
    settings: ReleaseSettings | None = None
    partition: str | None = None
    order: list[str] | None = None
    """Its partitions' names. Empty if they are dates, and None if it has none."""
    hub_subject: str = ""
    """Starts a message, by saying where the recipe names its repository."""

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        hub = recipe.release and recipe.release.hub
        return cls(
            name=recipe.name,
            description=recipe.description,
            settings=recipe.release,
            partition=recipe.partition,
            order=recipe.partitions.names if recipe.partitions else None,
            hub_subject=recipe.problem("release.hub.repo", f"is {hub.repo}") if hub else "",
        )

    @property
    def title(self) -> Title:
        return Title(self.name, self.description)

    def rank(self, partition: str | None) -> tuple[int, str]:
        """Sorts partitions, oldest first. One that the recipe no longer has is older than all."""
        if self.order and partition in self.order:
            return self.order.index(partition), ""
        if self.order == [] and partition and re.fullmatch(r"\d{4}-\d\d-\d\d", partition):
            return 0, partition
        return -1, ""


class Release(Record):
    number: int = 0
    """Its place in the record, from 0."""
    alias: str
    partition: str | None = None
    export: Input
    evaluation: Input | None = None
    report: Input | None = None
    """Neither is known of a model that someone else gave the alias to."""
    champion: Input | None = None
    """The export that it was compared with. Later runs keep to that one."""
    version: int = 0
    """In MLflow. Releases of the same export share it."""
    had_alias: bool = False
    """False for a partition that passed its gates after a newer one."""
    rolled_back: bool = False
    at: datetime = Field(default_factory=now)

    @property
    def is_own(self) -> bool:
        return self.report is not None

    @property
    def title(self) -> str:
        return f"version {self.version}" + (f" ({self.partition})" if self.partition else "")


class Rollback(Record):
    left: int
    reached: int
    at: datetime = Field(default_factory=now)


class Push(Record):
    hub: HubRepo
    digest: str
    card: str | None = None
    """A fingerprint of the name and description on its card."""
    url: str
    commit: str


class Ledger(Record):
    """One object, so that a thousand partitions cost one read. Change it only under its lease."""

    releases: list[Release] = []
    rollbacks: list[Rollback] = []
    aliases: dict[str, int] = {}
    """The number of the release that has each."""
    pushed: Push | None = None
    restoring: bool = False
    """Set while MLflow is given back the versions that it lost."""

    def alias_of(self, target: Target) -> str | None:
        """A trial has no `release` section, but sees the releases of its recipe."""
        if target.settings:
            return target.settings.alias
        return self.releases[-1].alias if self.releases else None

    def holder(self, target: Target) -> Release | None:
        number = self.aliases.get(self.alias_of(target) or "")
        return None if number is None else self.releases[number]

    def mark(self, alias: str) -> str:
        """Left in MLflow with an alias: which record set it, how far that was, and to what."""
        digest = self.releases[self.aliases[alias]].export.digest
        return f"{self.releases[0].at.isoformat()} {self._moves} {digest}"

    def has_moved_since(self, alias: str, mark: str | None) -> bool:
        """Whether it has given the alias to another model than the one that it marked there."""
        if not mark or alias not in self.aliases or mark.count(" ") != 2:
            return False
        (record, moves, digest), holder = mark.split(" "), self.releases[self.aliases[alias]]
        is_earlier = record == self.releases[0].at.isoformat() and int(moves) < self._moves
        return is_earlier and holder.is_own and digest != holder.export.digest

    @property
    def _moves(self) -> int:
        return len(self.releases) + len(self.rollbacks)

    def rolled_back(self) -> dict[tuple[str, str], Release]:
        """By alias and digest."""
        latest = {(each.alias, each.export.digest): each for each in self.releases}
        return {model: each for model, each in latest.items() if each.rolled_back}

    def knows(self, release: Release) -> bool:
        model = release.alias, release.export.digest
        return any((each.alias, each.export.digest) == model for each in self.releases)

    def standing(self, target: Target) -> list[Release]:
        """Those that were not rolled back, by partition and then by age."""
        alias = self.alias_of(target)
        kept = (each for each in self.releases if each.alias == alias and not each.rolled_back)
        return sorted(kept, key=lambda each: target.rank(each.partition))

    def settled(self, target: Target, digest: str) -> Release | None:
        """The release that leaves nothing to decide: it is the latest, or was rolled back."""
        own = [e for e in self.standing(target) if e.is_own and e.partition == target.partition]
        if own and own[-1].export.digest == digest:
            return own[-1]
        model = self.alias_of(target), digest
        same = [each for each in self.releases if (each.alias, each.export.digest) == model]
        return same[-1] if same and same[-1].rolled_back else None

    def outcome(self, target: Target, release: Release) -> str:
        """Who has the alias now that this release is made, for a person to read."""
        holder = self.holder(target)
        assert holder
        name = f"{target.name}@{holder.alias}"
        if holder.version == release.version:
            return f"{name} is {holder.title}."
        if release.rolled_back:
            return (
                f"This model was rolled back, so {name} stays {holder.title}. To undo that: "
                f"weightline rollback {target.name} --to {release.version}"
            )
        return f"Released as {release.title}. {name} stays {holder.title}, which is newer."

    def champion_for(self, target: Target) -> Release | None:
        """Who has the alias, leaving out newer partitions: they may have trained on its data."""
        holder, own = self.holder(target), target.rank(target.partition)
        if holder is None or target.rank(holder.partition) <= own:
            return holder
        earlier = [each for each in self.standing(target) if target.rank(each.partition) <= own]
        return earlier[-1] if earlier else None

    def with_release(self, target: Target, release: Release) -> Self:
        holder = self.holder(target)
        takes = not holder or target.rank(holder.partition) <= target.rank(release.partition)
        releases = [*self.releases, release.model_copy(update={"had_alias": takes})]
        aliases = self.aliases | ({release.alias: release.number} if takes else {})
        return self.model_copy(update={"releases": releases, "aliases": aliases})

    def with_holder(self, target: Target, found: Release | None, releasing: str = "") -> Self:
        """As it is now that MLflow has `found` under the alias, which others can move.

        A model that is `releasing` may have got there by a run that died before it recorded that.
        """
        holder = self.holder(target)
        if found is None or (holder and holder.export.digest == found.export.digest):
            return self
        model = found.alias, found.export.digest
        if known := [each for each in self.releases if (each.alias, each.export.digest) == model]:
            return self.with_rollback(target, known[-1])
        if found.export.digest == releasing:
            return self
        added = found.model_copy(update={"number": len(self.releases), "had_alias": True})
        aliases = self.aliases | {added.alias: added.number}
        return self.model_copy(update={"releases": [*self.releases, added], "aliases": aliases})

    def before(self, target: Target) -> Release | None:
        """Where a rollback goes: to a model that has had the alias, if there is one."""
        if (holder := self.holder(target)) is None:
            return None
        others = [e for e in self.standing(target) if e.export.digest != holder.export.digest]
        proven = [each for each in others if each.had_alias]
        return (proven or others)[-1] if others else None

    def with_rollback(self, target: Target, reached: Release) -> Self:
        """Whatever came after `reached` is rolled back, and that itself no longer is."""
        if (left := self.aliases[reached.alias]) == reached.number:
            return self
        place, releases = (target.rank(reached.partition), reached.number), list(self.releases)
        for each in self.standing(target):
            if each.number == left or (target.rank(each.partition), each.number) > place:
                releases[each.number] = each.model_copy(update={"rolled_back": True})
        releases[reached.number] = reached.model_copy(
            update={"rolled_back": False, "had_alias": True}
        )
        changes = {
            "releases": releases,
            "aliases": self.aliases | {reached.alias: reached.number},
            "rollbacks": [*self.rollbacks, Rollback(left=left, reached=reached.number)],
        }
        return self.model_copy(update=changes)

    def without(self, keys: Container[str]) -> Self:
        """As if the exports with these keys had never been released. Their aliases end."""
        kept = [each for each in self.releases if each.export.key not in keys]
        numbers = {each.number: place for place, each in enumerate(kept)}
        changes = {
            "releases": [each.model_copy(update={"number": numbers[each.number]}) for each in kept],
            "rollbacks": [
                Rollback(left=numbers[each.left], reached=numbers[each.reached], at=each.at)
                for each in self.rollbacks
                if each.left in numbers and each.reached in numbers
            ],
            "aliases": {alias: numbers[n] for alias, n in self.aliases.items() if n in numbers},
        }
        return self.model_copy(update=changes)

    def with_version(self, digest: str, version: int) -> Self:
        releases = [
            each.model_copy(update={"version": version}) if each.export.digest == digest else each
            for each in self.releases
        ]
        return self.model_copy(update={"releases": releases})


def ledger_folder(store: Store, name: str) -> str:
    return store.own(f"releases/{name}")


def ledger_path(store: Store, name: str) -> str:
    return f"{ledger_folder(store, name)}/record.json"


def read_ledger(store: Store, name: str) -> Ledger:
    found = (store.read(path, Ledger) for path in store.places(f"releases/{name}/record.json"))
    return next(filter(None, found), Ledger())


def released_recipes(store: Store) -> list[str]:
    places = store.places("releases")
    return sorted({name for place in places for name in store.storage.children(place)})


def releases(store: Store, recipe: Recipe) -> list[Release]:
    """All of them, in the order in which they were made, with those that were rolled back."""
    return read_ledger(store, recipe.name).releases


def last_released_before(store: Store, recipe: Recipe, partition: str) -> Release | None:
    """That of the nearest earlier partition whose release was not rolled back."""
    target = Target.of(recipe)
    standing = [each for each in read_ledger(store, recipe.name).standing(target) if each.is_own]
    earlier = [each for each in standing if target.rank(each.partition) < target.rank(partition)]
    return earlier[-1] if earlier else None


def rollback_notice(store: Store, recipe: Recipe, digest: str) -> str | None:
    """What to tell someone whose export was released, but has been rolled back."""
    ledger, target = read_ledger(store, recipe.name), Target.of(recipe)
    release = ledger.settled(target, digest)
    return ledger.outcome(target, release) if release and release.rolled_back else None
