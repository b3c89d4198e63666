"""`weightline history`, and the list of models that `lineage --file` prints."""

from dataclasses import asdict
from typing import Any, Literal

from weightline.engine.descendants import learnt_from
from weightline.engine.identity import namesake_notes
from weightline.engine.model_history import history as read_history
from weightline.engine.model_summary import Model
from weightline.engine.partitions import label
from weightline.engine.project import Project
from weightline_jobs.cli import options
from weightline_jobs.cli.json_fields import Both, OfRecipe
from weightline_jobs.cli.output import (
    count_of,
    print_json,
    print_table,
    printable,
    say,
    summary_of_metrics,
)

_CHANGES_SHOWN = 4
_WAYS = {"data": "trained on it", "parent": "through a parent", "tokenizer": "its tokenizer only"}


def history(
    recipe: options.RecipeName,
    partition: options.PartitionOrAll = None,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """List every model that a recipe has had.

    The oldest comes first. Each has its key, what had changed, its scores and its releases. Give a
    key to the --key of another command to use that model.

    A model is marked "no export" if its run ended with the weights, and "removed" if gc took its
    files. An unfinished training is not listed.
    """
    project = options.open_project(folder)
    models = [each.model for each in read_history(project, recipe, partition)]
    if as_json:
        return print_json({"models": list(map(_as_json, models))})
    if not models:
        for note in namesake_notes(project.store, recipe, project.settings.project):
            say(note)
        return say(f"{recipe} has no model yet. Run `{options.command_line('run', recipe)}`.")
    for model in models:
        print(_heading(model))
        more = len(model.changes) - _CHANGES_SHOWN
        changes = model.changes[:_CHANGES_SHOWN] + [f"and {more} more"] * (more > 0)
        scores = summary_of_metrics(model.scores) or ("" if model.removed else "not evaluated")
        gates = [f"missed a gate: {text}" for text in model.missed_gates]
        for line in filter(None, ["; ".join(changes), scores, *gates, _releases(model)]):
            print(f"    {printable(line)}")


def print_learners(project: Project, path: str, as_json: bool) -> None:
    learnt = learnt_from(project, path)
    source, others = learnt.source, learnt.other_exports
    if as_json:
        models = [
            _as_json(each.model)
            | {"through": each.through, "present_content": each.has_present_content}
            for each in learnt.learners
        ]
        exports = [
            {"project": each.made.project, "recipe": each.made.recipe, "key": each.key}
            for each in others
        ]
        unfinished = [
            {"recipe": each.slot.recipe, "partition": each.slot.partition, "key": each.key}
            for each in learnt.unfinished
        ]
        found = {"models": models, "unfinished": unfinished, "other_exports": exports}
        return print_json({"file": source.name, **found})
    print_table(
        [
            _heading(each.model),
            _WAYS[each.through]
            + ", as it was" * bool(source.present and not each.has_present_content),
            _releases(each.model),
        ]
        for each in learnt.learners
    )
    for order in learnt.unfinished:
        name = label(order.slot.recipe, order.slot.partition)
        print(f"{order.key[:12]}  {name}  the checkpoints of an unfinished training")
    if not (learnt.learners or learnt.unfinished):
        held_out = " It was held out, for validation." * learnt.is_held_out
        say(f"No model of this project learnt from {printable(source.name)}.{held_out}")
    if learnt.is_dropped:
        say(
            "Cleaning dropped all of its rows from a corpus, whose models are not listed for it. "
            "If the rows were duplicates, those models have learnt them from another file."
        )
    if others:
        say(
            f"The store has {count_of(len(others), 'more export')} that learnt from it, in no "
            "history of this project. --json lists them."
        )


def _heading(model: Model) -> str:
    states = {
        "trial": model.trial,
        "current": model.current,
        "removed": model.removed,
        "no export": "hf_export" not in model.keys,
    }
    state = ", ".join(name for name, holds in states.items() if holds)
    name = label(model.recipe, model.partition)
    return f"{model.key[:12]}  {model.at:%Y-%m-%d %H:%M} UTC  {name}  {state}".rstrip()


def _releases(model: Model) -> str:
    texts = (
        f"released as version {each.version}"
        + f", now {each.alias}" * each.has_alias
        + ", rolled back" * each.rolled_back
        for each in model.releases
    )
    return "; ".join(dict.fromkeys(texts))


def _as_json(model: Model) -> dict[str, Any]:
    releases = [asdict(each) | {"at": each.at.isoformat()} for each in model.releases]
    return asdict(model) | {"at": model.at.isoformat(), "releases": releases}


class HistoryJson:
    models: list[Model]
    """Every model that the recipe has had, oldest first."""


class Learner:
    through: Literal["data", "parent", "tokenizer"]
    """Whether it was trained on the file, comes from a model that was, or has only a vocabulary
    that was learnt from it."""
    present_content: bool
    """Whether it learnt from the file as it is now, and not only as it once was."""


class UnfinishedTraining(OfRecipe):
    key: str
    """The training's key."""


class OtherExport:
    project: str | None
    """The project that made it, if that was recorded."""
    recipe: str
    """The recipe that made it."""
    key: str
    """The export's key."""


class LearnersJson:
    file: str
    """The file's name or URL."""
    models: list[Both[Model, Learner]]
    """This project's models that learnt from the file."""
    unfinished: list[UnfinishedTraining]
    """The unfinished trainings whose checkpoints learnt from it."""
    other_exports: list[OtherExport]
    """Exports that learnt from it but are in no history of this project, such as another project's
    or those of `RECIPE@STEP`."""


JSON = {"history": HistoryJson}
