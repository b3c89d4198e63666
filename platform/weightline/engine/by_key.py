"""Finds the model, or the artifact, that `--key PREFIX` or `--alias NAME` means."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from weightline.base.errors import InputError, suggest
from weightline.engine.model_history import Recorded, all_models, history
from weightline.engine.partitions import label
from weightline.engine.project import Project
from weightline.stages import STAGE_NAMES, providers, training_stage
from weightline.stages.releasing.record import Release, Target, read_ledger
from weightline.store.ancestry import Ancestry
from weightline.store.manifest import Manifest

_CHOICES_SHOWN = 6


class Keyed(NamedTuple):
    """A key, and the models that have it, oldest first."""

    stage: str
    key: str
    models: list[Recorded]


def resolve_key(
    project: Project, prefix: str, recipes: Sequence[str] = (), partition: str | None = None
) -> Keyed:
    """Among the models of these recipes, or else of all."""
    if not re.fullmatch("[0-9a-f]+", start := prefix.strip().lower()):
        raise InputError(
            f"--key {prefix!r} is not the start of a key, which has only 0-9 and a-f. "
            "`weightline history RECIPE` lists the keys."
        )
    project.store.check_format()
    models = [each for name in recipes for each in history(project, name, partition)]
    found = _matches(models if recipes else all_models(project.store), start)
    if len(found) == 1:
        return found[0]
    if found:
        choices = [f"{each.key} ({each.stage} of {_name(each.models[0])})" for each in found]
        raise InputError(
            f"--key {prefix} is the start of {len(found)} keys. Give more of it:{_listed(choices)}"
        )
    if recipes and (elsewhere := _matches(all_models(project.store), start)):
        raise InputError(
            f"--key {prefix} is of {_name(elsewhere[0].models[0])}, not of "
            f"{label(', '.join(recipes), partition)}. Name that, or no recipe."
        )
    raise InputError(
        f"no model of {', '.join(recipes) or 'this project'} has a key that starts with {prefix}. "
        f"`weightline history {recipes[0] if recipes else 'RECIPE'} --json` lists the keys."
    )


def one_model(keyed: Keyed) -> Recorded:
    """Of several exports of one training, the newest. Trials and sharers of it are the same."""
    trainings = {
        each.model.keys.get(training_stage().name, each.model.key): each for each in keyed.models
    }
    if len(trainings) > 1:
        choices = [
            f"{each.model.key[:12]} ({_name(each)}, {each.model.at:%Y-%m-%d %H:%M} UTC)"
            for each in trainings.values()
        ]
        raise InputError(
            f"{keyed.stage} {keyed.key[:12]} went into {len(choices)} models. "
            f"Give the key of one:{_listed(choices)}"
        )
    return max(keyed.models, key=_preference)


def stored_ancestry(project: Project, keyed: Keyed) -> tuple[Recorded, Ancestry]:
    """With the very artifact that the key names, though the model has had a later one."""
    recorded = one_model(keyed)
    if recorded.model.removed:
        raise _removed(recorded, "the model", recorded.model.key)
    stages = recorded.ancestry.stages
    named = _stored(project, recorded, keyed.stage, keyed.key)
    return recorded, Ancestry(stages | {keyed.stage: named}, recorded.ancestry.parent)


def artifact_of(project: Project, keyed: Keyed, stage: str | None) -> tuple[Recorded, Manifest]:
    """That stage of the model. Without a stage, it is the export."""
    if stage == keyed.stage:
        recorded = max(keyed.models, key=_preference)
        return recorded, _stored(project, recorded, stage, keyed.key)
    recorded = one_model(keyed)
    keys = recorded.model.keys
    exports = [each.name for each in providers("hf_export")]
    stage = stage or next((name for name in reversed(exports) if name in keys), exports[0])
    if stage not in keys:
        hint = f"It has {', '.join(keys)}." if stage in STAGE_NAMES else suggest(stage, keys)
        raise InputError(
            f"the model {recorded.model.key[:12]} of {_name(recorded)} has no {stage}. {hint}"
        )
    return recorded, _stored(project, recorded, stage, keys[stage])


def resolve_alias(project: Project, recipe: str, alias: str, warn: Callable[[str], None]) -> Keyed:
    """MLflow is asked first, because people can set and move aliases there."""
    from weightline.stages.releasing.registry import Registry, RegistryFailure

    models, ledger = history(project, recipe), read_ledger(project.store, recipe)
    release: Release | None = None
    try:
        release = Registry(project, Target(name=recipe)).look_up(alias, ledger)
    except RegistryFailure as failure:
        warn(f"MLflow failed ({failure.reason}), so {alias} is taken from the store's record.")
    if release is None and alias in ledger.aliases:
        release = ledger.releases[ledger.aliases[alias]]
    if release is None:
        hint = suggest(alias, ledger.aliases) if ledger.aliases else "It has no release yet."
        raise InputError(f"no model of {recipe} has the alias {alias}. {hint}")
    same = [each for each in models if each.model.digest == release.export.digest]
    if not same:
        raise InputError(
            f"{recipe}@{alias} is {release.title}, which this project did not build. "
            f"Load it from MLflow, as models:/{project.registered_name(recipe)}@{alias}."
        )
    chosen = max(same, key=lambda each: (each.model.key == release.export.key, _preference(each)))
    stage = chosen.stages_by_key[chosen.model.key]
    return Keyed(stage, chosen.model.key, [chosen])


def _matches(models: list[Recorded], start: str) -> list[Keyed]:
    found: dict[str, Keyed] = {}
    for each in models:
        for key, stage in each.stages_by_key.items():
            if key.startswith(start):
                found.setdefault(key, Keyed(stage, key, [])).models.append(each)
    return list(found.values())


def _preference(recorded: Recorded) -> tuple[object, ...]:
    model = recorded.model
    return not model.removed, not model.trial, len(model.keys), model.current, model.at


def _stored(project: Project, recorded: Recorded, stage: str, key: str) -> Manifest:
    if (manifest := project.store.manifest(stage, key)) is None:
        raise _removed(recorded, stage, key)
    return manifest


def _removed(recorded: Recorded, what: str, key: str) -> InputError:
    return InputError(
        f"{what} {key[:12]} of {_name(recorded)} was removed from the store. "
        f"`weightline history {recorded.model.recipe}` shows which models remain."
    )


def _name(recorded: Recorded) -> str:
    return label(recorded.model.recipe, recorded.model.partition)


def _listed(choices: list[str]) -> str:
    more = [f"and {len(choices) - _CHOICES_SHOWN:,} more"] * (len(choices) > _CHOICES_SHOWN)
    return "".join(f"\n  {line}" for line in [*choices[:_CHOICES_SHOWN], *more])
