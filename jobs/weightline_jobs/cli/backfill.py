"""`weightline backfill`."""

import contextlib
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from weightline.base.progress import Work, showing
from weightline_jobs.cli import options
from weightline_jobs.cli.json_fields import Failure, OfRecipe
from weightline_jobs.cli.output import count_of, paint, print_json, print_table, printable, say
from weightline_jobs.cli.running import BuiltStage, stage_json

if TYPE_CHECKING:
    from weightline_jobs.backfill.partitions import Backfill, Partition, Status


def backfill(
    recipe: options.RecipeName,
    first: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="KEY",
            help="The first partition to build, by its first day (2026-03-01) or its name. "
            "Default: the recipe's first.",
        ),
    ] = None,
    last: Annotated[
        str | None,
        typer.Option(
            "--to",
            metavar="KEY",
            help="The last partition to build. Default: the newest one whose period has ended.",
        ),
    ] = None,
    until: options.Until = None,
    cluster: options.ClusterName = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="List which partitions would be built and why, and build nothing."
        ),
    ] = False,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Build a range of a recipe's partitions, such as past months.

    Partitions that are up to date are left alone, so the same command continues after an
    interruption. It exits 1 if a partition failed, missed a gate or was stopped.

    If `weightline ui` is running, the backfill runs there and this command follows it. Partitions
    that continue from each other are built in order, and others side by side.
    """
    from weightline_jobs.backfill.partitions import Backfill, partitions_between

    project = options.open_project(folder)
    work = Backfill(project, partitions_between(project, recipe, first, last), until, cluster)
    work.survey(thoroughly=dry_run)
    if dry_run:
        if as_json:
            return print_json({"stages": [], "partitions": list(map(_as_json, work.partitions))})
        return print_table(
            [p.recipe, p.key, p.status, _one_line(p.reason)] for p in work.partitions
        )

    if work.to_build:
        with contextlib.suppress(KeyboardInterrupt):
            _build(work)
    for partition in work.to_build:
        partition.status, partition.reason = "stopped", "the backfill was stopped first"
    _sum_up(work.partitions, as_json)


def _build(work: "Backfill") -> None:
    from weightline_jobs.backfill.daemon import DaemonBackfill
    from weightline_jobs.backfill.local import LocalBackfill
    from weightline_jobs.ui_api import running_ui

    built = Work("building", len(work.to_build), "partitions")

    def ended(partition: "Partition") -> None:
        built.advance()
        say(f"{partition}  {paint(partition.status)}  {printable(partition.reason)}")

    say(f"{len(work.to_build):,} of {count_of(len(work.partitions), 'partition')} to build.")
    with showing(built):
        if ui := running_ui(work.project):
            DaemonBackfill(work, ui, ended, say).run()
        else:
            LocalBackfill(work, ended).run()


def _sum_up(partitions: list["Partition"], as_json: bool) -> None:
    counts = Counter(partition.status for partition in partitions)
    summary = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    say(f"\n{count_of(len(partitions), 'partition')}: {summary}.")
    troubled = [partition for partition in partitions if partition.status in ("failed", "refused")]
    for partition in troubled:
        say(f"  {partition}  {paint(partition.status)}  {_one_line(partition.reason)}")
    if counts["failed"] or counts["stopped"]:
        say("The same command goes on from here.")
    code = 1 if troubled or counts["stopped"] else 0
    if as_json:
        stages: dict[object, Any] = {}
        for result in (result for partition in partitions for result in partition.results):
            # A recipe that all partitions start from is listed once.
            if result.status == "built" or (result.ref, result.partition) not in stages:
                stages[result.ref, result.partition] = stage_json(result)
        done = {"stages": list(stages.values()), "partitions": list(map(_as_json, partitions))}
        print_json(done | ({"error": summary, "exit_code": code} if code else {}))
    raise typer.Exit(code)


def _as_json(partition: "Partition") -> dict[str, str]:
    known = {"recipe": partition.recipe, "partition": partition.key}
    return known | {"status": partition.status, "reason": partition.reason}


def _one_line(text: str) -> str:
    return printable(text).partition("\n")[0]


class Backfilled(OfRecipe):
    status: "Status"
    """How it ended. `build` is for `--dry-run`, `skipped` is empty, `refused` missed a gate, and
    `stopped` was interrupted or needs one that failed."""
    reason: str
    """Why, in words. It may be empty."""


class BackfillJson(Failure):
    stages: list[BuiltStage]
    """The stages that were built or reused. With `--dry-run`, it is empty."""
    partitions: list[Backfilled]
    """Every partition of the range."""


JSON = {"backfill": BackfillJson}
