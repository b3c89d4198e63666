"""Which training a recipe stands for as it is now written. No data is read to tell."""

from collections.abc import Iterator

from weightline.base.errors import InputError
from weightline.engine.project import Project
from weightline.engine.resolver import Resolver, training_fingerprint
from weightline.job.stage import StageRef
from weightline.recipe.overrides import Overrides
from weightline.store.history import History


def resolvers_of(project: Project, name: str) -> Iterator[Resolver]:
    """One for each partition of which the store has anything, or the one for a whole recipe."""
    try:
        is_partitioned = project.recipe(name).partitions is not None
    except InputError:
        return
    for partition in History(project.store).partitions(name) if is_partitioned else [None]:
        yield Resolver(project, overrides=Overrides(partition=partition))


def current_training(resolver: Resolver, name: str) -> str | None:
    frozen = resolver.frozen(StageRef(name, "weights"))
    return frozen.key if frozen else training_key(resolver, name)


def training_key(resolver: Resolver, name: str) -> str | None:
    """Of the newest training that the recipe, as it is now, has asked for."""
    wanted = training_fingerprint(resolver.recipe(name))
    orders = resolver.history.orders(resolver.slot(StageRef(name, "weights")))
    return next((order.key for order in reversed(orders) if order.fingerprint == wanted), None)
