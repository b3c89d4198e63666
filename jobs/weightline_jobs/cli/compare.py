"""`weightline compare`."""

import itertools
import json
import shutil
import string
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.cells import cell_len, chop_cells, set_cell_size

from weightline.base.errors import InputError
from weightline.base.hashing import fingerprint
from weightline.base.units import format_count
from weightline_jobs.cli import options
from weightline_jobs.cli.json_fields import OfRecipe, Sometimes
from weightline_jobs.cli.output import Messages, print_json, printable, say

if TYPE_CHECKING:
    from weightline.engine.compare import Comparison, Row


Line = list[str]
"""A label, and a cell for each column."""

WIDEST_CELL = 24

_GAP = 2


def side_by_side(names: Sequence[str], groups: Sequence[list[Line]], width: int) -> Iterator[str]:
    """Tables of as many columns as fit, each with the labels again. Long text wraps."""
    lines = [[" ".join(printable(cell).split()) for cell in line] for g in groups for line in g]
    labels, *columns = zip(*lines, strict=True) if lines else [[""]] * (len(names) + 1)
    first = min(max(2, *map(cell_len, labels)), max(width * 2 // 5, 8))
    widest = max(min(WIDEST_CELL, width - first - _GAP), 8)
    widths = [
        min(max(map(cell_len, [*_name_parts(name), *column])), widest)
        for name, column in zip(names, columns, strict=True)
    ]
    for chosen in _fitting(widths, width - first):
        sizes = [first, *(widths[n] for n in chosen)]
        head = ["", *("\n".join(_name_parts(names[n])) for n in chosen)]
        text, rest = [typer.style(_set(head, sizes), bold=True)], iter(lines)
        for group in groups:
            text.append(_set(["-" * size for size in sizes], sizes))
            for _, (label, *cells) in zip(group, rest, strict=False):
                text.append(_set([label, *(cells[n] for n in chosen)], sizes))
        yield "\n".join(text)


def _name_parts(name: str) -> list[str]:
    """A sweep's values, a partition and a trial each get a line of the heading."""
    return name.replace("__", "\n__").replace(" ", "\n").replace("trial\n", "trial ").split("\n")


def _fitting(widths: Sequence[int], room: int) -> Iterator[list[int]]:
    chosen: list[int] = []
    for number in range(len(widths)):
        if chosen and sum(widths[n] + _GAP for n in [*chosen, number]) > room:
            yield chosen
            chosen = []
        chosen.append(number)
    yield chosen


def _set(cells: Sequence[str], sizes: Sequence[int]) -> str:
    wrapped = [
        [part for line in cell.split("\n") for part in chop_cells(line, size)]
        for cell, size in zip(cells, sizes, strict=True)
    ]
    lines = (
        (" " * _GAP).join(map(set_cell_size, parts, sizes)).rstrip()
        for parts in itertools.zip_longest(*wrapped, fillvalue="")
    )
    return "\n".join(lines)


_TRAINING: dict[str, Callable[[float], str]] = {
    "parameters": format_count,
    "tokens": format_count,
    "train_loss": "{:.4f}".format,
    "final_reward": "{:.4f}".format,
    "tokens_per_second": format_count,
    "goodput": "{:.1%}".format,
}


def compare(
    recipes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RECIPE",
            callback=lambda texts: [options.target_named(text) for text in texts or ()],
            help="The recipes to compare. A sweep stands for all its points, and a recipe with "
            "partitions for all that are built. RECIPE@STEP is the model in a checkpoint, "
            "which is evaluated first.",
        ),
    ] = None,
    keys: Annotated[
        list[str] | None,
        typer.Option(
            "--key",
            metavar="PREFIX",
            help="Add the model whose key starts with this. `weightline history` lists the keys. "
            "Repeatable.",
        ),
    ] = None,
    partitions: Annotated[
        list[str] | None,
        typer.Option(
            "--partition",
            metavar="KEY",
            help="Compare only this partition, named by its first day (2026-03-01) or its name. "
            "Repeatable.",
        ),
    ] = None,
    trials: Annotated[
        bool,
        typer.Option(
            "--trials",
            help="Add each recipe's trials: its runs with --set, --data-fraction or trainer "
            "arguments.",
        ),
    ] = False,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Show the scores of several models side by side.

    Below the scores come the figures of each training, and the parameters in which the models
    differ.
    """
    from weightline.engine.compare import compare as read_comparison

    if not (recipes or keys):
        raise InputError("name the recipes to compare, or give each model's --key.")
    project = options.open_project(folder)
    comparison = read_comparison(
        project, recipes or (), partitions or (), trials, keys or (), Messages()
    )
    rows = comparison.rows()
    if as_json:
        return print_json(_as_json(comparison, rows))
    width = shutil.get_terminal_size().columns
    names = [model.name for model in comparison.models]
    groups = [list(map(_score_line, rows)), _training_lines(comparison), _parameters(comparison)]
    typer.echo("\n\n".join(side_by_side(names, [each for each in groups if each], width)))
    if notes := list(_notes(comparison, rows)):
        say("\n" + "\n".join(textwrap.fill(note, width) for note in notes))


def _score_line(row: "Row") -> Line:
    def cell(score: object, data: int | None, best: bool) -> str:
        letter = "" if row.on_same_data or data is None else f" [{_letter(data)}]"
        return "-" if score is None else f"{score}{letter}{' *' * best}"

    return [row.metric, *map(cell, row.scores, row.data, row.best)]


def _letter(number: int) -> str:
    rounds, place = divmod(number, len(string.ascii_lowercase))
    return f"{string.ascii_lowercase[place]}{rounds or ''}"


def _training_lines(comparison: "Comparison") -> list[Line]:
    lines = []
    for name, show in _TRAINING.items():
        values = [model.training.get(name) for model in comparison.models]
        if any(value is not None for value in values):
            lines.append([name, *("-" if value is None else show(value) for value in values)])
    return lines


def _parameters(comparison: "Comparison") -> list[Line]:
    def shown(value: Any) -> str:
        is_plain = isinstance(value, str) and value.split() == value.split(" ")
        text = value if is_plain else json.dumps(value, ensure_ascii=False)
        if len(text) > 3 * WIDEST_CELL:  # Such as a chat template. The hash tells them apart.
            return f"{text[: 2 * WIDEST_CELL - 8]}… {fingerprint(text)[:6]}"
        return "-" if value is None else text

    return [[name, *map(shown, row)] for name, row in comparison.differing_parameters().items()]


def _notes(comparison: "Comparison", rows: Sequence["Row"]) -> Iterator[str]:
    if any(any(row.best) for row in rows):
        yield "* is the best of its row, and ± is one standard error."
    if not all(row.on_same_data for row in rows):
        yield (
            "Scores with different letters were taken on different data (or, for a loss, "
            "different tokens), and don't compare."
        )
    if unscored := [model.name for model in comparison.models if not model.evaluation]:
        yield f"Not evaluated yet: {', '.join(unscored)}."
    if comparison.not_built:
        yield f"Not built yet: {', '.join(comparison.not_built)}."


def _as_json(comparison: "Comparison", rows: Sequence["Row"]) -> dict[str, Any]:
    parameters, models = comparison.differing_parameters(), comparison.models
    return {
        "models": [
            {
                "name": model.name,
                "recipe": model.slot.recipe,
                "partition": model.slot.partition,
                "trial": model.trial,
                **({"step": model.step} if model.step else {}),
                "keys": {stage: each.key for stage, each in model.ancestry.stages.items()},
                "metrics": {**model.ancestry.metrics("evaluation"), **model.training},
                "params": {name: row[number] for name, row in parameters.items()},
                "best": [row.metric for row in rows if row.best[number]],
            }
            for number, model in enumerate(models)
        ],
        "different_data": [row.metric for row in rows if not row.on_same_data],
        "not_built": comparison.not_built,
    }


class ComparedModel(OfRecipe):
    name: str
    """The heading of its column."""
    trial: int | None
    """Its number among the recipe's trials, or null if it is not listed as one."""
    step: Sometimes[int]
    """Only for `RECIPE@STEP`: the step."""
    keys: dict[str, str]
    """The key of each of its stages."""
    metrics: dict[str, float]
    """The metrics of its evaluation and its training, by name."""
    params: dict[str, Any]
    """Its value of each parameter in which the models differ."""
    best: list[str]
    """The metrics in which it is the best."""


class CompareJson:
    models: list[ComparedModel]
    """The models, in the order of the table's columns."""
    different_data: list[str]
    """The metrics that were not all taken on the same data, and so don't compare."""
    not_built: list[str]
    """The sweep points and partitions that have no model yet."""


JSON = {"compare": CompareJson}
