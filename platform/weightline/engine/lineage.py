"""The chain from source files to an artifact, read from the store alone."""

from weightline.base.errors import InputError, suggest
from weightline.engine.graph import provider
from weightline.engine.model_history import position
from weightline.engine.partitions import built_partitions, label
from weightline.engine.project import NO_OVERRIDES, Project
from weightline.job.stage import Role, StageRef
from weightline.recipe.overrides import Overrides
from weightline.stages import STAGE_NAMES, providers
from weightline.store.history import History, Slot
from weightline.store.manifest import Input, Manifest
from weightline.store.store import Store


def current_artifact(
    store: Store, recipe: str, stage: str, partition: str | None = None
) -> Manifest | None:
    return History(store).current_manifest(Slot(recipe=recipe, stage=stage, partition=partition))


def last_provider(
    project: Project, name: str, role: str, overrides: Overrides = NO_OVERRIDES
) -> StageRef:
    """By the recipe. If that is broken or gone, by what the store has of it."""
    first, *later = (stage.name for stage in providers(role))
    if not later:
        return StageRef(name, first)
    try:
        return provider(project.recipe(name, overrides), Role(role))
    except InputError:
        store = project.store
        built = (
            stage
            for stage in reversed(later)
            if current_artifact(store, name, stage) or built_partitions(store, name, stage)
        )
        return StageRef(name, next(built, first))


def lineage(store: Store, recipe: str, partition: str | None = None) -> list[Manifest]:
    """The furthest artifact that the recipe has, after everything that went into it."""
    store.check_format()
    built = (current_artifact(store, recipe, stage, partition) for stage in reversed(STAGE_NAMES))
    if (last := next(filter(None, built), None)) is None:
        known = History(store).recipes()
        hint = suggest(recipe, known) if known and recipe not in known else "Run it first."
        raise InputError(f"the store has nothing of {label(recipe, partition)}. {hint}")
    return chain_to(store, last)


def chain_to(store: Store, last: Manifest) -> list[Manifest]:
    # No recursion: years of days that continue from each other make a long chain.
    chain: dict[str, Manifest] = {}
    path = [last]
    while path:
        inputs = sorted(_made_of(path[-1]), key=position)
        if wanted := next((each for each in inputs if each.key not in chain), None):
            # As it was stored, and not as it is consumed. `require` explains its absence.
            path.append(store.manifest(wanted.stage, wanted.key) or store.require(wanted))
        else:
            manifest = path.pop()
            chain[manifest.key] = manifest
    return list(chain.values())


def _made_of(manifest: Manifest) -> list[Input]:
    """Without the evaluations of the other models that it was compared with."""
    inputs = manifest.inputs.items()
    return [each for role, each in inputs if each.role != "evaluation" or role == each.role]
