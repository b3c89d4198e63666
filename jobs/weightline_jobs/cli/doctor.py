"""`weightline doctor`."""

import dataclasses
import textwrap
from typing import Annotated

import typer

from weightline.base.findings import Finding
from weightline_jobs.cli import options
from weightline_jobs.cli.json_fields import Both
from weightline_jobs.cli.output import paint, print_json, printable


def doctor(
    cluster: Annotated[
        str | None,
        typer.Option(
            "--cluster",
            metavar="NAME",
            help="Check only this cluster instead of all. The store, tracking and recipes are "
            "still checked.",
        ),
    ] = None,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Check that the project and its clusters are ready to run.

    It checks the store, MLflow, every recipe, and each cluster with its GPUs, CUDA and secrets. It
    exits 1 if a check failed. A warning does not count.
    """
    from weightline.engine.doctor import examine

    areas = examine(options.open_project(folder), cluster)
    rows = [{"area": area, **dataclasses.asdict(f)} for area in areas for f in areas[area]]
    healthy = all(row["status"] != "failed" for row in rows)
    if as_json:
        print_json({"ok": healthy, "findings": rows})
    else:
        for area, findings in areas.items():
            typer.echo("\n".join([area, *map(_lines, findings)]))
    raise typer.Exit(0 if healthy else 1)


def _lines(finding: Finding) -> str:
    text = printable(f"{finding.subject}: {finding.detail}\n{finding.fix}".strip())
    margin = 2 + len(finding.status)
    return f"  {paint(finding.status)}{textwrap.indent(text, ' ' * 11)[margin:]}"


class InArea:
    area: str
    """`settings`, `store`, `tracking`, `recipes` or `cluster NAME`."""


class DoctorJson:
    ok: bool
    """Whether no check failed. Warnings don't count."""
    findings: list[Both[InArea, Finding]]
    """The result of each check."""


JSON = {"doctor": DoctorJson}
