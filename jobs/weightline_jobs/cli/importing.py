"""`weightline import`."""

import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from weightline.base.errors import InputError
from weightline.recipe.recipe_files import RECIPE_SUFFIXES
from weightline_jobs.cli import options
from weightline_jobs.cli.init import make_empty_project
from weightline_jobs.cli.output import print_json, say

if TYPE_CHECKING:
    from weightline.engine.importers.draft import Entry


def import_(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="The config to import: one of Axolotl, LLaMA-Factory, TRL, open-r1, "
            "zen-coder-flash or the Megatron driver.",
        ),
    ],
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            help="The new recipe's name. It is written to recipes/NAME.yaml. Default: the name "
            "of FILE.",
        ),
    ] = None,
    accelerate: Annotated[
        Path | None,
        typer.Option(
            "--accelerate",
            metavar="FILE",
            help="The accelerate config that the original ran with. It gives the GPUs, nodes, "
            "strategy and precision.",
        ),
    ] = None,
    objective: Annotated[
        str | None,
        typer.Option(
            "--objective",
            metavar="NAME",
            help="The recipe's `train.objective`, such as sft. It is needed only if the "
            "config's keys and path don't tell.",
        ),
    ] = None,
    nodes: Annotated[
        int | None,
        typer.Option(
            "--nodes",
            metavar="N",
            min=1,
            help="How many nodes train, not counting a vLLM server's. It overrides the accelerate "
            "config.",
        ),
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(
            "--gpus",
            metavar="N",
            min=1,
            help="How many GPUs the original had on each node, which decides the batch size. Give "
            "this or --accelerate.",
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace an existing recipe of that name.")
    ] = False,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Turn another tool's training config into a recipe.

    It lists what became of each key, and which keys need a decision from you. Outside a
    project, it makes one of the current folder.
    """
    from weightline.engine.importers import import_file
    from weightline.engine.importers.draft import Choices
    from weightline.engine.importers.render import (
        account,
        cluster_entry,
        recipe_text,
        transform_text,
    )

    try:
        root, is_project = options.open_project(folder).root, True
    except InputError:
        if options.invocation.project:  # It may be misspelt.
            raise
        root, is_project = Path.cwd(), False
    if name is None:
        name = re.sub(r"[^\w-]+", "-", file.stem).strip("-")[:100] or "imported"
    path = _recipe_path(root, name, force)
    if gpus and accelerate:
        raise InputError("--gpus and --accelerate both count the GPUs. Give one of them.")
    choices = Choices(accelerate, objective, nodes, gpus, root, name)
    draft = import_file(file, choices)
    if path.exists() and any(path.samefile(each) for each in (file, accelerate) if each):
        raise InputError(f"recipes/{path.name}: is the file being imported. Choose another --name.")
    if draft.functions and (root / choices.transform_file).exists() and not force:
        raise InputError(
            f"{choices.transform_file}: exists. Choose another --name, or give --force."
        )
    if not is_project:
        make_empty_project(root)
        say(f"Made a project in {root}.")
    if draft.functions:
        _write(root / choices.transform_file, transform_text(draft))
    _write(path, recipe_text(draft))

    if as_json:
        entries = [asdict(entry) for entry in draft.entries]
        return print_json(
            {"recipe": name, "file": str(path), "keys": entries, "cluster": draft.cluster}
        )
    purpose = draft.get("train.adapter") or draft.get("train.objective")
    lines = [*account(draft, "mapped", "default", "dropped", "decide"), *cluster_entry(draft)]
    written = f"recipes/{path.name}" + f" and {choices.transform_file}" * bool(draft.functions)
    typer.echo("\n".join([f"Wrote {written}, for {purpose}.", *lines]))
    say(f"\nNext:\n  {options.command_line('plan', name)}")


def _recipe_path(root: Path, name: str, force: bool) -> Path:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name) or name.lower().endswith(RECIPE_SUFFIXES):
        raise InputError(
            f"--name is {name!r}, but should be letters, digits, `_`, `-` and `.`, "
            "with no folder or suffix."
        )
    path = root / "recipes" / f"{name}.yaml"
    for twin in sorted(path.parent.glob(f"{name}.*")):
        is_recipe = twin.stem == name and twin.suffix.lower() in RECIPE_SUFFIXES
        if is_recipe and not (force and twin == path):
            fix = "give --force to replace it" if twin == path else "remove it"
            raise InputError(f"recipes/{twin.name}: exists. Choose another --name, or {fix}.")
    return path


def _write(path: Path, text: str) -> None:
    """By way of a hidden file, so that a full disk does not cost the recipe that was there."""
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(exist_ok=True)
        unfinished.write_text(text, "utf-8")
        unfinished.replace(path)
    except OSError as error:
        raise InputError(f"recipes/{path.name}: can't be written: {error.strerror}.") from None


class ImportJson:
    recipe: str
    """The new recipe's name."""
    file: str
    """The path of the recipe's file."""
    keys: "list[Entry]"
    """What became of each key."""
    cluster: dict[str, Any]
    """Settings of the original that belong to a cluster in `weightline.yaml`, for you to add
    there."""


JSON = {"import": ImportJson}
