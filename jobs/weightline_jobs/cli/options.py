"""Options that several commands take, and what they mean where the user has not said."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from weightline.base.errors import InputError
from weightline.engine.partitions import built_partitions
from weightline.engine.project import Project
from weightline.job.stage import StageRef
from weightline.recipe.overrides import Overrides
from weightline.recipe.recipe_files import RECIPE_SUFFIXES
from weightline.stages import STAGE_NAMES, training_stage
from weightline.store.manifest import now
from weightline_jobs.cli.output import say


class NothingFinished(InputError):
    """A recipe's first partition is still open."""


def members(project: Project, name: str, overrides: Overrides) -> list[str]:
    """A sweep's points, or else the one recipe."""
    if not (points := project.points(name)):
        return [name]
    if overrides.trainer_arguments and project.recipe(points[0], overrides).train.command:
        overrides = replace(overrides, trainer_arguments=())  # An outside trainer's are no keys.
    for setting in overrides.as_settings():
        if (key := setting.partition("=")[0]) in project.swept_keys(name):
            raise InputError(
                f"{key} is swept by {name}, so one value would make its points the same. "
                f"Edit the sweep, or name a point such as {points[0]}."
            )
    return points


def named(project: Project, name: str | None, partition: str | None) -> list[str]:
    """For commands that cover everything unless told, and put up with broken recipes."""
    if name is None:
        if partition is not None:
            raise InputError("--partition applies to one recipe. Name it.")
        return project.recipe_names()
    names = [name] if name in project.recipe_names() else project.points(name) or [name]
    if partition is not None:
        to_build(project, names[0], Overrides(partition=partition))
    return names


def to_build(project: Project, name: str, overrides: Overrides, quiet: bool = False) -> Overrides:
    """With the newest finished partition, if the recipe has partitions and none was named."""
    recipe = project.recipe(name, overrides)
    if recipe.train.command and overrides.trainer_arguments:
        overrides = overrides.with_arguments_as(recipe.train.arguments)
    if recipe.partitions is None and overrides.partition is not None:
        raise InputError(f"{recipe.place('')}: {name} has no partitions. Leave out --partition.")
    if recipe.partitions is None or overrides.partition is not None:
        return overrides
    if (newest := recipe.partitions.newest(now())) is None:
        end = recipe.partitions.end_of(str(recipe.partitions.start))
        problem = f"has none that is finished. The first ends at {end:%Y-%m-%d %H:%M} UTC."
        raise NothingFinished(recipe.problem("partitions", problem))
    if not quiet:
        _say_chosen(recipe.point_of or name, newest, "finished")
    return replace(overrides, partition=newest)


def to_look_up(project: Project, ref: StageRef, overrides: Overrides) -> Overrides:
    """With the newest partition that has this stage. The recipe's file may be gone."""
    built = built_partitions(project.store, *ref)
    try:
        partitions = project.recipe(ref.recipe, overrides).partitions
    except InputError:
        if overrides.partition not in (None, *built):
            raise
        if overrides.partition or not built:
            return overrides
    else:
        places = {key: partitions.position(key) if partitions else None for key in built}
        built = [key for _, key in sorted((n, key) for key, n in places.items() if n is not None)]
        if overrides.partition is not None or not built:
            return to_build(project, ref.recipe, overrides)
    _say_chosen(ref.recipe, built[-1], "built")
    return replace(overrides, partition=built[-1])


def _say_chosen(name: str, key: str, state: str) -> None:
    say(f"{name}: taking {key}, the newest {state} partition. --partition names another.")


STAGES = ", ".join(STAGE_NAMES)


@dataclass
class _Invocation:
    project: Path | None = None
    """From a --project that came before the command."""


invocation = _Invocation()


def target_named(text: str) -> str:
    """RECIPE[/STAGE]. A shell completes `recipes/NAME.yaml`, so that is taken for NAME."""
    path = Path(text)
    if path.suffix.lower() not in RECIPE_SUFFIXES:
        return text
    if path.parent not in (Path(), Path("recipes")):
        raise InputError(
            f"{text}: a recipe goes by its name, and its file lies in the project's recipes "
            f"folder. Write {path.stem}, and name another project with --project."
        )
    return path.stem


def recipe_named(text: str) -> str:
    target = target_named(text)
    name, _, stage = target.partition("/")
    if stage in STAGE_NAMES:
        raise InputError(
            f"{text}: names a stage, but this command takes a whole recipe. Write {name}; "
            f"`plan` and `run` stop early with --until {stage}."
        )
    return target


def _optional_recipe(meaning: str) -> Any:
    return typer.Argument(
        metavar="RECIPE", callback=lambda text: text and recipe_named(text), help=meaning
    )


RecipeName = Annotated[
    str,
    typer.Argument(
        metavar="RECIPE", callback=recipe_named, help="A recipe's name: NAME for recipes/NAME.yaml."
    ),
]
RecipeOrAll = Annotated[
    str | None,
    _optional_recipe("A recipe's name: NAME for recipes/NAME.yaml. Default: every recipe."),
]
ProjectFolder = Annotated[
    Path | None,
    typer.Option(
        "--project",
        metavar="DIR",
        help="The project's folder. Default: the nearest project at or above the current folder.",
    ),
]
TrainerArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="-- TRAINER_ARGUMENTS",
        help="Everything after `--` sets keys of `train`: `-- --seed 7` means `--set "
        "train.seed=7`. With `train.command`, that command gets these words as you typed them.",
    ),
]
AsJson = Annotated[
    bool, typer.Option("--json", help="Print the result as one JSON object, for scripts.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a recipe key for this command only, as in `train.max_steps=50`. A value "
        "that starts with `[`, `{` or a quote is read as YAML. Repeatable.",
    ),
]
DataFraction = Annotated[
    float,
    typer.Option(
        "--data-fraction",
        metavar="F",
        help="Train for only this share of the steps, such as 0.1, as a trial.",
    ),
]
Until = Annotated[
    str | None,
    typer.Option(
        "--until", metavar="STAGE", help=f"Stop after this stage. The stages are {STAGES}."
    ),
]
SkipExport = Annotated[
    bool,
    typer.Option("--skip-export", help="Stop after the training. The same as `--until weights`."),
]
Fresh = Annotated[
    bool,
    typer.Option(
        "--fresh",
        help="Start an unfinished training again from step 0, on the data as it is now. Its "
        "old checkpoints are pruned.",
    ),
]
KeepSources = Annotated[
    bool,
    typer.Option(
        "--keep-sources",
        help="Resume an unfinished training on the data that it started with, even though some "
        "of those files have since been removed or corrected.",
    ),
]
ClusterName = Annotated[
    str | None,
    typer.Option(
        "--cluster",
        metavar="NAME",
        help="Run every job on this cluster from weightline.yaml. It overrides "
        "`compute.cluster` and `compute.stages`, also in the recipes that this one starts "
        "from.",
    ),
]


def _partition_flag(default: str) -> Any:
    return typer.Option(
        "--partition",
        metavar="KEY",
        help="For a recipe with partitions: which one, by its first day (2026-03-01) or its name. "
        f"Default: {default}.",
    )


Partition = Annotated[str | None, _partition_flag("the newest one whose period has ended")]
BuiltPartition = Annotated[str | None, _partition_flag("the newest one that is built")]
BegunPartition = Annotated[str | None, _partition_flag("the one that was started last")]
PartitionOrAll = Annotated[str | None, _partition_flag("all of them")]
TrialSettings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Use the trial that was run with this --set. Repeatable."
    ),
]
TrialFraction = Annotated[
    float,
    typer.Option(
        "--data-fraction", metavar="F", help="Use the trial that was run with this --data-fraction."
    ),
]
Key = Annotated[
    str | None,
    typer.Option(
        "--key",
        metavar="PREFIX",
        help="Use the model with this key instead of the current one. `weightline history` "
        "lists the keys. The first characters of the key of any of its stages are enough.",
    ),
]
Alias = Annotated[
    str | None,
    typer.Option(
        "--alias",
        metavar="NAME",
        help="Use the recipe's released model that has this MLflow alias, such as champion.",
    ),
]
RecipeOrKey = Annotated[
    str | None,
    _optional_recipe(
        "A recipe's name: NAME for recipes/NAME.yaml. With --key or --file, it can be left out."
    ),
]
ModelName = Annotated[
    str | None,
    _optional_recipe(
        "A recipe's name, or RECIPE@STEP for the model in one of its checkpoints. "
        "With --key, it can be left out."
    ),
]


def open_project(folder: Path | None) -> Project:
    invocation.project = folder or invocation.project
    return Project.find(invocation.project)


def overrides_of(
    settings: Sequence[str] | None,
    data_fraction: float = 1.0,
    cluster: str | None = None,
    trainer_arguments: Sequence[str] | None = None,
    partition: str | None = None,
) -> Overrides:
    arguments = tuple(trainer_arguments or ())
    return Overrides(tuple(settings or ()), data_fraction, cluster, arguments, partition)


def last_stage(until: str | None, skip_export: bool) -> str | None:
    if not skip_export:
        return until
    if until not in (None, training := training_stage().name):
        raise InputError(f"--skip-export means --until {training}, not {until}. Give one of them.")
    return training


def command_line(*words: str, overrides: Overrides | None = None) -> str:
    """A command to suggest, which finds the same project, trial and partition as this one."""
    flags = ["--project", str(invocation.project)] if invocation.project else []
    if overrides:
        shown = tuple(overrides.shown_settings())
        flags += flags_of(replace(overrides, settings=shown, trainer_arguments=()))
    return shlex.join(["weightline", *words, *flags])


def flags_of(overrides: Overrides) -> list[str]:
    """Those that say which model is meant."""
    flags = [word for setting in overrides.as_settings() for word in ("--set", setting)]
    if overrides.data_fraction < 1:
        flags += ["--data-fraction", str(overrides.data_fraction)]
    return flags + (["--partition", overrides.partition] if overrides.partition else [])
