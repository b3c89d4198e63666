"""`weightline forget`."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from weightline.base.errors import Cancelled, InputError
from weightline.base.units import format_bytes
from weightline.engine.project import Project
from weightline.engine.retention import forget as forgetting
from weightline.engine.retention.forget_plan import (
    SHORTEST_PREFIX,
    ForgetPlan,
    Subject,
    plan_forgetting,
)
from weightline.recipe.recipe_files import RECIPE_SUFFIXES
from weightline.store.history import History
from weightline.tracking.connection import without_credentials
from weightline_jobs.cli import options
from weightline_jobs.cli.json_fields import OfStage
from weightline_jobs.cli.output import count_of, print_json, print_table, printable, say
from weightline_jobs.cli.upkeep import DryRun
from weightline_jobs.status_line import status_line

_KEY = re.compile(f"[0-9a-f]{{{SHORTEST_PREFIX},}}")


def forget(
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="FILE|KEY|RECIPE",
            help="A source file, the start of an artifact's key, or a recipe's name. If the word "
            "could mean two of these, use --file, --key or --recipe instead.",
        ),
    ] = None,
    file: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="Forget this source file or URL. It need not exist any more."
        ),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(
            metavar="PREFIX",
            help=f"Forget the artifact whose key starts with these {SHORTEST_PREFIX} or more "
            "characters.",
        ),
    ] = None,
    recipe: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Forget all the stages, partitions and trials of this recipe."
        ),
    ] = None,
    yes: Annotated[
        bool,
        typer.Option(
            "--yes",
            "-y",
            help="Delete without asking. It is required with --json, and where there is no "
            "terminal.",
        ),
    ] = False,
    drop_aliases: Annotated[
        bool,
        typer.Option(
            "--drop-aliases",
            help="Go ahead even if a model to delete has an MLflow alias, such as champion. The "
            "alias is removed too.",
        ),
    ] = False,
    unowned: Annotated[
        bool,
        typer.Option(
            "--unowned",
            help="Also delete what weightline 0.1.0 recorded, which names no project. It only "
            "matters for a store outside `.weightline/`, which others may share.",
        ),
    ] = False,
    dry_run: DryRun = False,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Delete a file or a model, and all that was made from it.

    It deletes from the store and from MLflow, for good, and leaves your source files and recipes
    alone. First it lists what would go, what stays and what it can't reach, and then it asks.

    A file stands for all the contents that it has had, under any name. It may be one in an archive,
    as in a.zip/b.txt. An export's key stands for its training too. What another project or recipe
    still needs stays.

    It needs MLflow to answer, and refuses while any project has a job on the store. If it is cut
    off, the same command finishes the work.
    """
    project = options.open_project(folder)
    if sum(map(bool, (target, file, key, recipe))) != 1:
        raise InputError("name one file, key or recipe to forget.")
    project.store.check_format()
    subject = _subject(project, *_guessed(project, target) if target else (file, key, recipe))
    unowned = unowned or project.store.is_private
    for other in forgetting.unfinished(project):
        if other.subject != subject:
            again = options.command_line("forget", f"--{other.subject.kind}", other.subject.name)
            say(f"warning: an earlier forget was cut off. `{again}` finishes it.")

    plan = plan_forgetting(project, subject, unowned)
    aliases = forgetting.aliases_on(project, plan)
    report = _report(project, plan, aliases)
    if not as_json:
        _show(plan, report)
    if not dry_run:
        if aliases and not drop_aliases:
            raise InputError(
                f"{', '.join(aliases)} would lose its model, so nothing is deleted. Release "
                "another model or roll back first, or end the alias with --drop-aliases."
            )
        forgetting.refuse_beside_runs(project, plan)
        if not yes:
            with status_line.resting():
                _confirm(can_ask=not as_json and sys.stdin.isatty())
        try:
            report = _report(project, forgetting.forget(project, plan, unowned, aliases), aliases)
        except BaseException:
            if any(each.subject == subject for each in forgetting.unfinished(project)):
                say("Not all is deleted yet. The same command finishes it.")
            raise
    if as_json:
        return print_json(report | {"dry_run": dry_run})
    say(f"{'Would free' if dry_run else 'Deleted. Freed'} {format_bytes(report['bytes_freed'])}.")


def _guessed(project: Project, target: str) -> tuple[str | None, str | None, str | None]:
    """As a file, a key and a recipe. What is deleted must not rest on a guess between two."""
    path = Path(target)
    if path.suffix.lower() in RECIPE_SUFFIXES and path.parent.name == "recipes":
        return None, None, path.stem
    is_recipe = target in (*project.recipe_names(), *History(project.store).recipes())
    is_key = bool(_KEY.fullmatch(target))
    is_file = path.is_file() or (not is_recipe and ("/" in target or "." in target))
    if is_recipe + is_key + is_file > 1:
        raise InputError(f"{target} could mean two things. Give it as --file, --key or --recipe.")
    if is_file or (path.is_dir() and not is_recipe):
        return target, None, None
    return (None, target, None) if is_key else (None, None, target)


def _subject(project: Project, file: str | None, key: str | None, recipe: str | None) -> Subject:
    if key:
        if not _KEY.fullmatch(key.lower()):
            raise InputError(
                f"--key is {key}. Give {SHORTEST_PREFIX} or more of a key's characters."
            )
        return Subject(kind="key", name=key.lower())
    if not file:
        return Subject(kind="recipe", name=options.recipe_named(str(recipe)))
    if "://" in file:
        return Subject(kind="file", name=without_credentials(file).partition("?")[0])
    path, root = Path(os.path.normpath(Path(file).expanduser().absolute())), project.root
    if not path.exists() and not Path.cwd().is_relative_to(root):  # As a recipe would name it.
        path = Path(os.path.normpath(root / Path(file).expanduser()))
    if path.is_dir():
        raise InputError(f"{file}: is a folder. Name a file in it, or the recipe that reads it.")
    return Subject(
        kind="file", name=str(path.relative_to(root) if path.is_relative_to(root) else path)
    )


def _report(project: Project, plan: ForgetPlan, aliases: list[str]) -> dict[str, Any]:
    saved = plan.inventory.paths(r"checkpoints/[^/]+/\d+/[^/]+\.json")
    trainings = [path.split("/")[1] for path in saved]
    return {
        "kind": plan.subject.kind,
        "name": plan.subject.name,
        "removed": [
            {
                "recipe": work.made.recipe,
                "partition": work.made.partition,
                "stage": work.stage,
                "key": work.key,
                "finished": work.manifest is not None,
                "checkpoints": trainings.count(work.key),
            }
            for work in plan.works
        ],
        "releases": [{"recipe": name, "version": each.version} for name, each in plan.releases],
        "aliases": aliases,
        "left": [each._asdict() for each in plan.left],
        "out_of_reach": forgetting.out_of_reach(project, plan),
        "bytes_freed": sum(plan.paths.values()),
    }


def _show(plan: ForgetPlan, report: dict[str, Any]) -> None:
    print(printable(f"To forget {plan.subject}, these go:"))
    rows = []
    for each in report["removed"]:
        notes = ["unfinished"] * (not each["finished"])
        notes += [count_of(each["checkpoints"], "checkpoint")] * bool(each["checkpoints"])
        name = " ".join(filter(None, [f"{each['recipe']}/{each['stage']}", each["partition"]]))
        rows.append([f"  {printable(name)}", each["key"][:12], ", ".join(notes)])
    rows += [
        [f"  {r['recipe']} in MLflow", f"version {r['version']}", ""] for r in report["releases"]
    ]
    rows += [[f"  {alias}", "alias", ""] for alias in report["aliases"]]
    print_table(rows)
    print(f"  {count_of(len(plan.paths), 'stored file')} in all, and their copies on this machine")
    left = [f"{each.what}, for {each.needed_by}" for each in plan.left]
    for title, lines in (("These stay:", left), ("It can't reach:", report["out_of_reach"])):
        if lines:
            print(printable("\n  ".join([title, *lines])))
    sys.stdout.flush()


def _confirm(can_ask: bool) -> None:
    if not can_ask:
        raise InputError("nothing is deleted unasked. Add --yes, or --dry-run to only look.")
    print("Delete them for good? Type yes: ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Cancelled("nothing is deleted.")


class ForgottenStage(OfStage):
    key: str
    """Its key."""
    finished: bool
    """False if it was begun and never finished."""
    checkpoints: int
    """How many checkpoints go with it."""


class ForgottenRelease:
    recipe: str
    """The recipe that released it."""
    version: int
    """Its version in MLflow."""


class Spared:
    what: str
    """What stays, in words."""
    needed_by: str
    """Who or what still needs it."""


class ForgetJson:
    kind: Literal["file", "key", "recipe"]
    """What you asked it to forget."""
    name: str
    """The file, key or recipe."""
    removed: list[ForgottenStage]
    """The artifacts and unfinished work that go."""
    releases: list[ForgottenRelease]
    """The releases that go."""
    aliases: list[str]
    """The aliases that lose their model, as `RECIPE@ALIAS`."""
    left: list[Spared]
    """What stays in the store, because something else needs it."""
    out_of_reach: list[str]
    """Where copies may remain that it can't delete, in words."""
    bytes_freed: int
    """The size of what goes."""
    dry_run: bool
    """True with `--dry-run`, when nothing was deleted."""


JSON = {"forget": ForgetJson}
