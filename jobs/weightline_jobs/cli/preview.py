"""`weightline preview`."""

import json
from typing import Annotated, Any

import typer

from weightline.engine.graph import build_order, provider
from weightline.engine.plan import make_plan
from weightline.engine.resolver import Resolver
from weightline.job.build_context import Artifact
from weightline.job.stage import Role
from weightline.ml.data.cleaning.summary import cleaning_in
from weightline.ml.data.cleaning.tally import Tally
from weightline.ml.data.sources.local import data_of
from weightline.ml.data.sources.remote import without_secrets
from weightline.ml.objectives import OBJECTIVES
from weightline.recipe.data import Source
from weightline.stages import training_stage
from weightline.store.ancestry import Ancestry
from weightline.store.manifest import Manifest
from weightline_jobs.cli import options
from weightline_jobs.cli.cleaning import print_cleaning
from weightline_jobs.cli.json_fields import Sometimes
from weightline_jobs.cli.lookup import reading_cache
from weightline_jobs.cli.options import to_build
from weightline_jobs.cli.output import count_of, print_json, printable, summary_of

OPEN, CLOSE = "⟦", "⟧"


def preview(
    recipe: options.RecipeName,
    rows: Annotated[int, typer.Option(min=0, metavar="N", help="How many examples to show.")] = 3,
    settings: options.Settings = None,
    partition: options.Partition = None,
    cluster: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="The cluster from weightline.yaml that builds the data set, if it is not built "
            "yet.",
        ),
    ] = "local",
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Show training examples as the model sees them.

    It marks the text that is trained on, and says which rows are dropped and why. It builds the
    data set if that is missing. It trains nothing, and needs no model's weights. A mixture's
    sources take turns, and each shows at least one example.
    """
    from weightline.ml.data.chat.preview import first_examples

    project = options.open_project(folder)
    overrides = options.overrides_of(settings, cluster=cluster, partition=partition)
    resolver = Resolver(project, recipe, to_build(project, recipe, overrides))
    dataset = _dataset(resolver)
    target = resolver.recipe(str(resolver.target))
    objective = OBJECTIVES[target.train.objective]
    with reading_cache(project) as (cache, temporary):
        files = Artifact(dataset, project.store, cache, temporary / "dataset")
        examples = first_examples(files, objective.rows, rows)
    for example in examples:
        if "source" in example:
            example["source"] = _name_of(data_of(target).sources[example["source"]])
    notes = {name: dataset.details.get(name, []) for name in ("dropped", "warnings")}
    if cleaned := cleaning_in(Ancestry.of(project.store, dataset)):
        notes["warnings"] = [*cleaned.warnings, *notes["warnings"]]
        notes["cleaning"] = cleaned.tally.model_dump(mode="json")
    if as_json:
        shown = {"objective": objective.name, "examples": examples, "metrics": dataset.metrics}
        return print_json({"recipe": recipe, **shown, **notes})
    for number, example in enumerate(examples, start=1):
        _print_example(number, example)
    if cleaned:
        print_cleaning(cleaned.tally)
    if objective.generates:
        print("The model is trained on what it writes after each prompt.")
    elif objective.head == "score":
        print(f"Each text gets one score. Its answer stands between {OPEN} and {CLOSE}.")
    else:
        print(f"Text between {OPEN} and {CLOSE} is trained.")
    print(summary_of(dataset))
    for warning in notes["warnings"]:
        print(printable(warning))


def _dataset(resolver: Resolver) -> Manifest:
    """The one that the training reads. It builds what is missing, as `run --until` does."""
    dataset = provider(resolver.recipe(str(resolver.target)), Role("dataset"), training_stage())
    order = build_order(resolver.recipe, *dataset)
    if missing := [each for each in make_plan(resolver, order) if each.status == "build"]:
        from weightline.engine.materialize import Materializer
        from weightline_assets.steps import Engine
        from weightline_jobs.cli.progress import Display
        from weightline_jobs.runner import run_in_dagster

        materializer = Materializer(resolver)
        materializer.watch_for_cancellation(order)
        for decision in missing:
            materializer.preflight(decision)
        with Display(order) as display:
            run_in_dagster(Engine(materializer, display.begin, display.finish), order)
    return resolver.store.as_consumed(resolver.resolved[dataset])


def _name_of(source: Source) -> str:
    return (
        source.hub.name
        if source.hub
        else ", ".join(map(without_secrets, source.files or source.indexed))
    )


def _print_example(number: int, example: dict[str, Any]) -> None:
    origin = printable(f" from {example['source']}") if "source" in example else ""
    for sequence in example["sequences"]:
        size = f"{count_of(sequence['tokens'], 'token')}, {sequence['trained_tokens']:,} trained"
        typer.secho(f"── {number}. {sequence['name']}{origin}: {size}", bold=True)
        for piece in sequence["pieces"]:
            text = printable(piece["text"])
            marked = typer.style(OPEN + text + CLOSE, fg="green") if piece["trained"] else text
            typer.echo(marked, nl=False)
        print()
    for name, value in example.get("extra", {}).items():
        text = json.dumps(value, ensure_ascii=False)
        print(printable(f"   {name}: {text[:200]}{'…' * (len(text) > 200)}"))
    print()


class Piece:
    text: str
    """Its text."""
    trained: bool
    """Whether it is trained on."""


class TokenSequence:
    name: str
    """What it is, such as `document`, `chosen` or `rejected`."""
    tokens: int
    """Its length in tokens."""
    trained_tokens: int
    """How many of those are trained on."""
    pieces: list[Piece]
    """Its text, cut wherever the trained part starts or ends."""


class Example:
    sequences: list[TokenSequence]
    """What the model sees of it. A preference pair has two."""
    extra: Sometimes[dict[str, Any]]
    """Only for GRPO: the row's other columns, which rewards can read."""
    source: Sometimes[str]
    """Only in a mixture: the source that it comes from."""


class Dropped:
    reason: str
    """Why they were dropped."""
    rows: int
    """How many there are."""
    places: list[str]
    """Where the first few are."""


class PreviewJson:
    recipe: str
    """The recipe's name."""
    objective: str
    """Its `train.objective`."""
    examples: list[Example]
    """The first training examples."""
    metrics: dict[str, float]
    """The data set's metrics, by name."""
    dropped: list[Dropped]
    """The rows that were left out of the data set, by reason."""
    warnings: list[str]
    """What looks wrong with the data, in words."""
    cleaning: Sometimes[Tally]
    """Only with `data.clean` or `data.transform`: what they did to the training rows."""


JSON = {"preview": PreviewJson}
