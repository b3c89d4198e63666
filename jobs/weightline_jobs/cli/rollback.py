"""`weightline rollback`."""

from typing import Annotated, Any

import typer

from weightline.base.errors import InputError
from weightline.job.events import Reporter
from weightline.stages.releasing.record import Release, Target
from weightline_jobs.cli import options
from weightline_jobs.cli.output import Messages, print_json, say


def rollback(
    recipe: options.RecipeName,
    to: Annotated[
        int | None,
        typer.Option(
            metavar="VERSION",
            help="Move the alias to this MLflow version instead. It may be one that was rolled "
            "back, so this also undoes a rollback.",
        ),
    ] = None,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Go back to a recipe's previous release.

    It moves the recipe's MLflow alias, such as champion, to the model that had it before. Repeat it
    to go further back. No run releases the rolled-back model again.

    If no earlier model had the alias, it goes to the newest older partition that passed. Repeating
    a rollback that was interrupted only finishes it. Moving the alias to an earlier version in
    MLflow counts as a rollback too.
    """
    from weightline.stages.releasing.publisher import Publisher, end_rollback

    project = options.open_project(folder)
    target = Target.of(project.recipe(recipe))
    if not project.store.check_format():
        raise InputError(f"{recipe} has no release, so there is nothing to roll back.")
    project.store.initialize()
    with Publisher.locked(project, target, Reporter(Messages().tell)) as publisher:
        left, reached = publisher.roll_back(to)
    _tell(recipe, left, reached, as_json)
    end_rollback(project.store, recipe)


def _tell(recipe: str, left: Release, reached: Release, as_json: bool) -> None:
    if as_json:
        moved = {"from": _as_json(left), "to": _as_json(reached)}
        return print_json({"recipe": recipe, "alias": reached.alias, **moved})
    typer.echo(f"{recipe}@{reached.alias} is {reached.title}.")
    if left.rolled_back and left.version != reached.version:
        command = options.command_line("rollback", recipe, "--to", str(left.version))
        say(f"It was {left.title}. No run releases that model again; to go back to it:")
        say(f"  {command}")


def _as_json(release: Release) -> dict[str, Any]:
    export = {"key": release.export.key, "digest": release.export.digest}
    return {"version": release.version, "partition": release.partition, **export}


class AliasedRelease:
    version: int
    """Its version in MLflow."""
    partition: str | None
    """Its partition, or null if the recipe has none."""
    key: str
    """The key of its export."""
    digest: str
    """A hash of the export's content."""


class RollbackJson:
    recipe: str
    """The recipe's name."""
    alias: str
    """The alias that was moved."""
    from_: AliasedRelease
    """The release that had the alias."""
    to: AliasedRelease
    """The release that has it now."""


JSON = {"rollback": RollbackJson}
