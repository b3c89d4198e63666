"""`gc` for one project: what its recipes ask for, and what they once did, which goes on request."""

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import replace

from weightline.base.errors import InputError, StoreUnavailable
from weightline.engine.current_training import current_training, resolvers_of
from weightline.engine.graph import build_order
from weightline.engine.model_history import note_models
from weightline.engine.plan import decide_all
from weightline.engine.project import Project
from weightline.engine.resolver import Resolver
from weightline.engine.retention.collect import (
    Collected,
    busy_keys,
    collect,
    entry_paths,
    is_training_order,
    recent_keys,
)
from weightline.engine.retention.pruner import (
    WantedStep,
    add_policy,
    project_claims,
    steps_wanted_by_recipes,
)
from weightline.recipe.sweep import SEPARATOR
from weightline.runtime.pruning import Claims, Pin, delete_checked, prune, read_all, survey
from weightline.store.history import Entry, History, Order, Slot


class Superseded:
    """It looks only at recipes that the project has and can read: others may be on a branch.

    It leaves what another clone last used, whose recipes may differ, and the records of format 1,
    which name no project. `unowned` says that those may go too.
    """

    def __init__(self, project: Project, unowned: bool = False) -> None:
        self._project, self._store, self._unowned = project, project.store, unowned
        self._history = History(project.store)
        self._wanted_steps, self._unreadable = steps_wanted_by_recipes(project)
        self._names = [name for name in project.recipe_names() if name not in self._unreadable]
        self.as_written = functools.cache(self._as_written)

    @functools.cached_property
    def of_other_clones(self) -> set[str]:
        names = [] if self._unowned else self._names
        return set().union(*map(self._history.last_of_other_clones, names))

    def adopted_trials(self) -> set[str]:
        """What the recipes with trials give now: a trial's values may have been written in."""
        orders = {name: self._history.orders(name) for name in self._names}
        tried = [name for name in orders if any(order.slot.trial for order in orders[name])]
        return set().union(*map(self.as_written, tried))

    def wanted(self) -> set[str]:
        return set().union(*map(self.as_written, self._names))

    def release_claims(self, claims: Claims, keys: Iterable[str]) -> set[str]:
        """End the earlier policies and pins on these trainings. Return those that had any."""
        changed, resolver = set(), Resolver(self._project)
        owners = (self._store.owner.name, None) if self._unowned else (self._store.owner.name,)
        for key in (keys := set(keys) - self.of_other_clones):
            for path, policy in claims.policies_of(key).items():
                is_own = policy.project in owners and policy.recipe in self._names
                if is_own and policy.checkpoints != resolver.recipe(policy.recipe).checkpoints:
                    claims.release(path, policy)
                    add_policy(claims, resolver, policy.recipe, key)
                    changed.add(key)
        for path, pin in list(claims.pins.items()):
            if pin.key in keys and pin.project in owners and not self._is_still_asked_for(pin):
                claims.release(path, pin)
                changed.add(pin.key)
        return changed

    def records(self, older_than: float) -> dict[str, Entry | Order]:
        """By path, the entries and orders that hold earlier models and abandoned trainings."""
        in_use = self._in_use(older_than)
        found: dict[str, Entry | Order] = {}
        for name in self._names:
            places = self._store.places(f"recipes/{name}")[: None if self._unowned else 1]
            paths = [entry.path for place in places for entry in self._store.storage.walk(place)]
            entries = read_all(self._store, set().union(*entry_paths(paths)), Entry)
            current = {e.slot: e for e in map(self._history.current, _slots(entries)) if e}
            newest = {order.slot: order.key for order in self._history.orders(name)}
            kept = {*in_use, *self.as_written(name), *newest.values(), *self.of_other_clones}
            kept |= {entry.artifact.key for entry in current.values()}
            found |= {path: e for path, e in entries.items() if e.artifact.key not in kept}
            orders = read_all(self._store, filter(is_training_order, paths), Order)
            found |= {path: order for path, order in orders.items() if order.key not in kept}
        return {path: record for path, record in found.items() if not record.slot.trial}

    def forget(self, older_than: float) -> None:
        """Delete the `records`, so that the last project to let go of a shared model frees it."""
        records = self.records(older_than)
        for path in records:
            delete_checked(self._store, path)
        in_use = self._in_use(older_than)
        for path, record in records.items():
            if isinstance(record, Order) and record.key in in_use:  # A run came back to it.
                self._store.create(path, record)

    def _in_use(self, older_than: float) -> set[str]:
        return recent_keys(self._store, older_than) | busy_keys(self._store, older_than)

    def _as_written(self, name: str) -> set[str]:
        """The keys that the recipe gives now, which after an undone edit are not its last."""
        keys: set[str | None] = set()
        for resolver in resolvers_of(self._project, name):
            with contextlib.suppress(InputError, StoreUnavailable):  # The data need not be here.
                keys.add(current_training(resolver, name))
                plan = decide_all(resolver, build_order(resolver.recipe, name))
                keys |= {each.key for each in plan}
        return set(filter(None, keys))

    def _is_still_asked_for(self, pin: Pin) -> bool:
        if pin.during is not None:
            return pin.during.is_running() is not False
        # A slip in a recipe's file must not cost it its checkpoint, nor a sweep's points theirs.
        if any(f"{pin.child}{SEPARATOR}".startswith(n + SEPARATOR) for n in self._unreadable):
            return True
        if (wanted := WantedStep.of(pin)) not in self._wanted_steps:
            return False
        if wanted.parent not in self._names or pin.key in self.as_written(wanted.parent):
            return True
        newest = {order.slot: order.key for order in self._history.orders(wanted.parent)}
        return pin.key in newest.values()


def _slots(entries: dict[str, Entry]) -> set[Slot]:
    return {entry.slot for entry in entries.values()}


def clean(project: Project, older_than: float, dry_run: bool) -> Collected:
    """It removes no finished model but a trial's, and no checkpoint that was asked for."""
    store, claims = project.store, project_claims(project)
    # A dry run saves no claim, and must come to the same.
    pinned, ignored = {pin.key for pin in claims.pins.values()}, set(claims.released)
    if not dry_run:
        store.initialize()
        note_models(store)
        claims.save()
    wanted = Superseded(project).adopted_trials() | pinned
    return collect(store, older_than, dry_run, wanted, ignored)


def clean_superseded(
    project: Project, older_than: float, dry_run: bool, unowned: bool
) -> Collected:
    """Also the project's earlier models, and what only its earlier policies and pins keep."""
    store, superseded = project.store, Superseded(project, unowned)
    claims, wanted = project_claims(project), superseded.wanted()
    pinned = {pin.key for pin in claims.pins.values()}
    trainings = {*store.storage.children("checkpoints"), *pinned}
    keys = sorted(superseded.release_claims(claims, trainings))
    if dry_run:
        pruned = [each for key in keys for each in survey(store, key, claims, brief=True).removals]
        ignored = {*superseded.records(older_than), *claims.released}
        collected = collect(store, older_than, True, wanted, ignored)
    else:
        store.initialize()
        note_models(store)
        claims.save()
        pruned = prune(store, keys)
        superseded.forget(older_than)
        collected = collect(store, older_than, False, wanted)
    paths = {path for each in pruned for path in (each.path, each.marker)}
    rest = [each for each in collected.removed if each.path not in paths]
    return replace(collected, removed=[*pruned, *rest])
