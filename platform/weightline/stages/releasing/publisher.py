"""Makes releases and rollbacks, one at a time for each recipe.

MLflow and the hub are told first and the record is written last. So the record never claims what
has not happened, and the command that a crash interrupted only has to be run again. A rollback
also notes where it goes first, since to repeat one would otherwise be to go further back.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Self

from weightline.base.errors import InputError, Outdated, StageFailed, WeightlineError
from weightline.base.hashing import fingerprint
from weightline.job.events import Reporter
from weightline.recipe.recipe import ProjectView
from weightline.recipe.release import HubRepo
from weightline.runtime.lease import Lease
from weightline.stages.releasing.champion import stored_export
from weightline.stages.releasing.copies import copies_of
from weightline.stages.releasing.record import (
    Ledger,
    Push,
    Release,
    Target,
    ledger_folder,
    ledger_path,
    read_ledger,
)
from weightline.stages.releasing.registry import Registry, opened_export
from weightline.stages.releasing.registry_checks import has_lost, has_missed_a_move
from weightline.store.manifest import Record
from weightline.store.store import Store

_POLL_SECONDS = 0.2


class PendingRollback(Record):
    """It lasts until its user has been told of it."""

    left: int
    target: int
    releases: int
    """How many the record had. After another release, it is of no account."""


def end_rollback(store: Store, name: str) -> None:
    store.storage.delete(_pending_path(store, name))


def is_shown(project: ProjectView, target: Target, ledger: Ledger) -> bool:
    """Whether MLflow and the hub have the model that the record gives the alias to."""
    if (alias := ledger.alias_of(target)) and has_missed_a_move(
        project, target.name, ledger, alias
    ):
        return False
    return not (_needs_restoring(project, target, ledger) or _needs_push(target, ledger))


class Publisher:
    def __init__(
        self, project: ProjectView, target: Target, report: Reporter, lease: Lease
    ) -> None:
        self._project, self._target, self._report, self._lease = project, target, report, lease
        self._registry = Registry(project, target)
        self.ledger = read_ledger(project.store, target.name)

    @classmethod
    @contextlib.contextmanager
    def locked(cls, project: ProjectView, target: Target, report: Reporter) -> Iterator[Self]:
        folder = ledger_folder(project.store, target.name)
        if (lease := Lease.acquire(project.store, folder)) is None:
            report.note(f"Waiting for another release of {target.name} to finish.")
        while lease is None:
            time.sleep(_POLL_SECONDS)
            lease = Lease.acquire(project.store, folder)
        with lease:
            yield cls(project, target, report, lease)

    def release(self, wanted: Release) -> Release:
        """`wanted` has passed its gates. It is given its number and version here."""
        target, digest = self._target, wanted.export.digest
        with self._registry.opened(note=self._report.note):
            self._restore()
            self._follow_alias(digest)
            settled = self.ledger.settled(target, digest)
            if settled and not settled.rolled_back:  # It may have new scores.
                self._save(self.ledger.with_version(digest, self._registry.register(wanted)))
            elif not settled:
                self._check_champion(wanted)
                version = self._registry.register(wanted)
                # Again: that took an upload, and projects with other stores hold other leases.
                self._follow_alias(digest)
                self._check_champion(wanted)
                wanted = wanted.model_copy(update={"number": len(self.ledger.releases)})
                self._move(self._with_release(wanted, version).with_version(digest, version))
        self._push()
        return self.ledger.releases[(settled or wanted).number]

    def _with_release(self, wanted: Release, version: int) -> Ledger:
        """What a project with another store has rolled back stays so."""
        ledger = self.ledger
        is_new = ledger.holder(self._target) and not ledger.knows(wanted)
        if is_new and self._registry.is_rolled_back(version, wanted.alias):
            refused = wanted.model_copy(update={"rolled_back": True})
            return ledger.model_copy(update={"releases": [*ledger.releases, refused]})
        return ledger.with_release(self._target, wanted)

    def roll_back(self, version: int | None) -> tuple[Release, Release]:
        """Return the release that had the alias, and the one that has it now.

        Until `end_rollback` is called, repeating it goes to the same release.
        """
        target = self._target
        if self.ledger.holder(target) is None:
            raise InputError(f"{target.name} has no release, so there is nothing to roll back.")
        with self._registry.opened(note=self._report.note):
            self._restore()
            self._follow_alias()
            pending = self._pending_rollback(version)
            goal = self.ledger.releases[pending.target]
            ledger = self.ledger.with_rollback(target, goal)
            self._move(ledger.with_version(goal.export.digest, self._version_of(goal)))
        reached = self.ledger.releases[pending.target]
        try:
            self._push()
        except WeightlineError as error:
            raise StageFailed(
                f"{target.name}@{reached.alias} is now {reached.title}, but the hub is not: {error}"
            ) from None
        return self.ledger.releases[pending.left], reached

    def _pending_rollback(self, version: int | None) -> PendingRollback:
        store, left = self._project.store, self.ledger.holder(self._target)
        path, count = _pending_path(store, self._target.name), len(self.ledger.releases)
        assert left
        pending = store.read(path, PendingRollback) if version is None else None
        if pending and pending.releases == count and left.number in (pending.left, pending.target):
            self._report.note("Finishing a rollback that was interrupted.")
            return pending
        goal = self._before(left) if version is None else self._with_version(version, left)
        self._version_of(goal)  # What can't be reached must not be tried again and again.
        pending = PendingRollback(left=left.number, target=goal.number, releases=count)
        store.write(path, pending)
        return pending

    def _version_of(self, release: Release) -> int:
        """A version whose files the store has lost is still MLflow's."""
        if self._is_stored(release):
            return self._registry.register(release)
        if (version := self._registry.version_of(release)) is None:
            raise InputError(
                f"{release.title} of {self._target.name} is in neither MLflow nor the store. "
                "Name another with --to."
            )
        return version

    def _is_stored(self, release: Release) -> bool:
        parts = release.export, release.evaluation, release.report
        return all(part and self._project.store.manifest(part.stage, part.key) for part in parts)

    def _follow_alias(self, releasing: str = "") -> None:
        """People and other projects move it too."""
        target, registry = self._target, self._registry
        if not (alias := self.ledger.alias_of(target)):
            return
        if (own := self.ledger.holder(target)) and registry.is_behind(self.ledger, alias):
            registry.point(alias, self._version_of(own))
        found = registry.holder(alias)
        ledger = self.ledger.with_holder(target, found, releasing)
        if (
            found
            and (holder := ledger.holder(target))
            and holder.export.digest == found.export.digest
        ):
            self._annotate(ledger, alias)
        self._save(ledger)

    def _annotate(self, ledger: Ledger, alias: str) -> None:
        """Tell MLflow what the record is about to say, once the alias agrees with it."""
        before, after = self.ledger.rolled_back(), ledger.rolled_back()
        for model in before.keys() ^ after.keys():
            self._registry.note_rollback((before | after)[model], model in after)
        self._registry.mark(ledger, alias)

    def _push(self) -> None:
        """The hub follows the alias."""
        holder, hub = self.ledger.holder(self._target), _needs_push(self._target, self.ledger)
        if holder and hub:
            from weightline.stages.releasing.hub import Hub

            title = self._target.title
            with opened_export(self._project, holder.export) as (export, _):
                url, commit = Hub(hub, self._target.hub_subject).push(export, self._report, title)
            pushed = Push(
                hub=hub,
                digest=holder.export.digest,
                card=fingerprint(title),
                url=url,
                commit=commit,
            )
            self._save(self.ledger.model_copy(update={"pushed": pushed}))
            self._report.note(f"The model is at {url}")

    def _check_champion(self, wanted: Release) -> None:
        settings = self._target.settings
        if settings and settings.no_worse_than and settings.rival_alias == settings.alias:
            champion, judged = self.ledger.champion_for(self._target), wanted.champion
            stored = champion and stored_export(self._project.store, champion.export)
            if champion and not (stored and judged and stored.digest == judged.digest):
                raise Outdated(
                    f"{self._target.name}@{settings.alias} moved while this model was judged. "
                    "Run again to compare it with the new one; nothing is trained."
                )

    def _before(self, left: Release) -> Release:
        if (goal := self.ledger.before(self._target)) is None:
            raise InputError(
                f"{self._target.name}@{left.alias} is {left.title}, and there is no release "
                "before it to roll back to."
            )
        return goal

    def _with_version(self, version: int, left: Release) -> Release:
        own = {each.version: each for each in self.ledger.releases if each.alias == left.alias}
        if version not in own:
            raise InputError(
                f"--to is {version}, but {self._target.name} has released no such version. "
                f"It has {', '.join(map(str, sorted(own)[-20:]))}."
            )
        return left if version == left.version else own[version]

    def _restore(self) -> None:
        """All versions and in order, so that `models:/NAME/2` goes on meaning the same model."""
        if not _needs_restoring(self._project, self._target, self.ledger):
            return
        self._report.note(f"Bringing MLflow's versions of {self._target.name} back from the store.")
        ledger, registry = self.ledger, self._registry
        if any(registry.version_of(ledger.releases[n]) is None for n in ledger.aliases.values()):
            self._save(ledger := ledger.model_copy(update={"restoring": True}))
        own = {each.export.digest: each for each in ledger.releases if each.is_own}
        for digest, release in own.items():
            if self._is_stored(release):
                ledger = ledger.with_version(digest, registry.register(release))
        for alias, number in ledger.aliases.items():
            found = registry.holder(alias)
            # An older backup has it on an older version. Anyone else's model keeps it.
            is_behind = found is None or (ledger.restoring and found.export.digest in own)
            if is_behind and (version := registry.version_of(ledger.releases[number])):
                registry.point(alias, version)
        self._save(ledger.model_copy(update={"restoring": False}))

    def _move(self, ledger: Ledger) -> None:
        holder = ledger.holder(self._target)
        assert holder
        self._check_lease()
        self._registry.point(holder.alias, holder.version)
        self._annotate(ledger, holder.alias)
        self._save(ledger)

    def _save(self, ledger: Ledger) -> None:
        if ledger != self.ledger:
            self._check_lease()
            self._project.store.write(ledger_path(self._project.store, self._target.name), ledger)
            self.ledger = ledger

    def _check_lease(self) -> None:
        if self._lease.lost or read_ledger(self._project.store, self._target.name) != self.ledger:
            raise StageFailed(
                f"the release of {self._target.name} was held up until another took over. "
                "Run again."
            )


def _needs_restoring(project: ProjectView, target: Target, ledger: Ledger) -> bool:
    own = [each for each in (*ledger.releases, ledger.holder(target)) if each and each.is_own]
    if ledger.restoring or (own and has_lost(project, target.name, own[-1])):
        return True
    damaged = (copy.export for copy in copies_of(project, target.name) if not copy.is_whole)
    return any(project.store.manifest(export.stage, export.key) for export in damaged)


def _pending_path(store: Store, name: str) -> str:
    return f"{ledger_folder(store, name)}/rollback.json"


def _needs_push(target: Target, ledger: Ledger) -> HubRepo | None:
    hub, holder, pushed = (
        target.settings and target.settings.hub,
        ledger.holder(target),
        ledger.pushed,
    )
    if not (hub and holder and holder.is_own):
        return None
    wanted = hub, holder.export.digest, fingerprint(target.title)
    return None if pushed and (pushed.hub, pushed.digest, pushed.card) == wanted else hub
