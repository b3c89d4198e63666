"""`du`: the store's bytes by recipe and kind. Each object counts once."""

import collections
from typing import NamedTuple

from weightline.engine.retention.inventory import Inventory, Work
from weightline.store.store import DEPLOYMENTS, PROJECTS, Store


class Owner(NamedTuple):
    project: str | None
    recipe: str | None


class Share(NamedTuple):
    project: str | None
    recipe: str | None
    """None for what belongs to no recipe."""
    kind: str
    size: int


_NOBODY = Owner(None, None)


def usage(store: Store) -> list[Share]:
    """What several recipes have is counted for the one that made it, while that still has it."""
    inventory = Inventory(store)
    owners, first_users = _owners(inventory), dict[str | None, Work]()
    for work in reversed(inventory.works.values()):
        first_users |= {file.stored_at: work for file in work.files}
    sizes: collections.Counter[tuple[Owner, str]] = collections.Counter()
    for path, size in inventory.sizes.items():
        match path.split("/"):
            case ["artifacts", stage, key, *_]:
                sizes[owners.get(key, _NOBODY), stage] += size
            case ["checkpoints", key, *_]:
                sizes[owners.get(key, _NOBODY), "checkpoints"] += size
            case ["shared", *_] if user := first_users.get(path):
                sizes[owners[user.key], user.stage] += size
            case ["shared", *_]:
                sizes[_NOBODY, "shared"] += size
            case ["tasks" | "policies", key, *_]:
                sizes[owners.get(key, _NOBODY), "records"] += size
            case [folder, project, "recipes" | "releases", recipe, *_] if folder == PROJECTS:
                sizes[Owner(project, recipe), "records"] += size
            case [folder, _, server, *_] if folder == DEPLOYMENTS:
                sizes[_NOBODY, server] += size
            case _:
                sizes[_NOBODY, "records"] += size
    # Format 1 named no project, and its recipes would otherwise be listed twice.
    merged: collections.Counter[tuple[str | None, str | None, str]] = collections.Counter()
    for (owner, kind), size in sizes.items():
        is_inherited = owner.recipe and len(store.places(f"recipes/{owner.recipe}")) > 1
        holder = owner.project or (store.owner.name if is_inherited else None)
        merged[holder, owner.recipe, kind] += size
    return [Share(*what, size) for what, size in merged.most_common()]


def _owners(inventory: Inventory) -> dict[str, Owner]:
    holders = collections.defaultdict(list)
    for mention in inventory.mentions:
        holders[mention.key].append(Owner(mention.project, mention.recipe))
    owners = {key: found[0] for key, found in holders.items()}
    for key, work in inventory.works.items():
        maker = Owner(work.made.project, work.made.recipe)
        if key not in holders or maker in holders[key]:
            owners[key] = maker
    return owners
