"""`weightline run`."""

from typing import Annotated, Any

import typer

from weightline.base.errors import GateMissed, InputError, raise_together
from weightline.engine.project import Project
from weightline.engine.resolver import Resolver
from weightline.job.stage import StageRef
from weightline.ml.evaluate.metrics import PER_TOKEN, scores_beside
from weightline.ml.evaluate.sample_text import prompt_and_completion
from weightline.ml.models.heads import head_of
from weightline.recipe.overrides import Overrides
from weightline.stages import stage_named
from weightline.stages.releasing.record import rollback_notice
from weightline.store.history import CancellationWatch
from weightline.store.manifest import Manifest
from weightline.store.store import Store
from weightline_jobs.cli import options
from weightline_jobs.cli.detach import detach, inherited_cancellations
from weightline_jobs.cli.dry_run import DryRunJson, print_dry_run
from weightline_jobs.cli.json_fields import Failure, Sometimes
from weightline_jobs.cli.output import print_json, printable, say, summary_of_metrics
from weightline_jobs.cli.running import BuiltStage, Ending, Run, Skips, warn_of_unset_secrets
from weightline_jobs.cli.sweeping import run_sweep


def run(
    recipe: options.RecipeName,
    trainer_arguments: options.TrainerArguments = None,
    settings: options.Settings = None,
    data_fraction: options.DataFraction = 1.0,
    partition: options.Partition = None,
    until: options.Until = None,
    skip_export: options.SkipExport = False,
    cluster: options.ClusterName = None,
    fresh: options.Fresh = False,
    keep_sources: options.KeepSources = False,
    clear_cache: Annotated[
        bool,
        typer.Option(
            "--clear-cache",
            help="Delete the compiled ops and cached files on the job's nodes before it starts. "
            "Checkpoints are kept.",
        ),
    ] = False,
    detached: Annotated[
        bool,
        typer.Option(
            "--detach",
            help="Check the recipe and return, while the run goes on in the background. Watch it "
            "with `status` or `logs --follow`.",
        ),
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="Print the command, script or manifests of each stage's job, and submit nothing. "
            "It needs no cluster or credentials, and skips the slow checks that `plan` makes. With "
            "manifests, the whole output is YAML that kubectl can check. KEY-NOT-YET-KNOWN and "
            "RUN-NOT-YET-KNOWN stand for values that only a real run has.",
        ),
    ] = False,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Train a recipe's model, building only what is missing.

    It also builds what it needs of the recipes that this one starts from. An unfinished training
    resumes from its last checkpoint.

    If --set, --data-fraction or trainer arguments change what is built, the run is a trial. A trial
    is never released, and does not become the recipe's current model.
    """
    project, last = options.open_project(folder), options.last_stage(until, skip_export)
    overrides = options.overrides_of(settings, data_fraction, cluster, trainer_arguments, partition)
    runs = runs_of(project, recipe, overrides, last, fresh, keep_sources, clear_cache)
    names = [each.name for each in runs]
    if dry_run:
        return print_dry_run(runs, as_json)
    inherited = inherited_cancellations(project)
    scopes = cancellation_scopes_of(recipe, runs)
    cancellations = inherited or CancellationWatch.from_now(project.store, scopes)
    check_runs(runs, cancellations)
    if runs[0].resolver.is_trial(names[0]):
        say(f"This is a trial: it skips gates and release, and leaves {recipe}'s model as it is.")
    if detached and not inherited:
        return _detach(project, recipe, cancellations, as_json)

    if names != [recipe]:
        ending = run_sweep(recipe, runs, as_json)
        if ending.stages:
            written = Overrides(partition=runs[0].resolver.overrides.partition)
            _say_next([("compare", recipe), ("ui",)], written)
    else:
        ending = runs[0].execute(just_checked=True)
        if not (inherited and runs[0].resolver.recipe(recipe).point_of):  # Or its sweep speaks.
            _say_how_it_went(runs[0], ending)
        ending.tell(as_json)
    if ending.error:
        raise typer.Exit(ending.error.exit_code)


def runs_of(
    project: Project,
    recipe: str,
    overrides: Overrides,
    last: str | None,
    fresh: bool,
    keep_sources: bool,
    clear_cache: bool = False,
) -> list[Run]:
    """One for the recipe, or for each point of a sweep."""
    names = options.members(project, recipe, overrides)
    chosen = {name: options.to_build(project, name, overrides, name != names[0]) for name in names}
    resolvers = [Resolver(project, name, chosen[name], fresh, keep_sources) for name in names]
    return [Run(resolver, last, clear_cache) for resolver in resolvers]


def cancellation_scopes_of(recipe: str, runs: list[Run]) -> set[str]:
    return {recipe}.union(*(each.cancellation_scopes for each in runs))


def check_runs(runs: list[Run], cancellations: CancellationWatch) -> None:
    """All of a sweep's points, before any is trained."""
    problems = []
    for each in runs:
        each.materializer.cancellations = cancellations
        each.resolver.local_files = runs[0].resolver.local_files  # Each file is hashed once.
        try:
            each.check()
        except InputError as error:
            problems.append(str(error))
    raise_together(problems)
    warn_of_unset_secrets(runs)
    for warning in (text for each in runs for text in each.materializer.take_warnings()):
        say(f"warning: {warning}")


def _detach(project: Project, name: str, cancellations: CancellationWatch, as_json: bool) -> None:
    pid, log = detach(project, name, cancellations)
    say(f"{name} is running in the background, as process {pid}. Its progress goes to {log}.")
    _say_next([("status", name), ("logs", name, "--follow"), ("cancel", name)])
    if as_json:
        print_json({"stages": [], "detached": {"pid": pid, "log": str(log)}})


def _say_how_it_went(run: Run, ending: Ending) -> None:
    resolver, name, refused = run.resolver, run.name, isinstance(ending.error, GateMissed)
    if ending.skipped or not run.results or (ending.error and not refused):
        return
    last = run.results[-1]
    evaluation = resolver.provided(name, "evaluation") or last.manifest
    for sample in [] if refused else evaluation.details.get("samples", [])[:1]:
        text = "".join(prompt_and_completion(sample)).strip()
        say("\n" + "\n".join(f"  │ {line}" for line in printable(text).splitlines()[:12]))
    export = resolver.provided(name, "hf_export")
    has_not_acted = stage_named(last.ref.stage).acts and last.status == "reused"
    if export and has_not_acted:
        notice = rollback_notice(resolver.store, resolver.recipe(name), export.digest)
        if notice:
            say(f"\n{notice}")
    commands: list[tuple[str, ...]] = []
    if report := resolver.resolved.get(StageRef(name, "report")):
        if (page := f"{resolver.store.uri(report)}/report.html") not in str(ending.error):
            say(f"\nReport: {page}")
        if not resolver.store.storage.on_disk:
            commands.append(("get", f"{name}/report", f"{name}-report"))
        if scores := scores_before_and_after(resolver.store, report):
            say(f"\n{scores}")
    writes = head_of(resolver.recipe(name)) == "causal_lm"
    if refused:
        place = resolver.recipe(name).place("release")
        say(f"\nImprove the data or the training, or loosen the gate at {place}.")
        say("Then run the recipe again. A new gate alone needs no training.")
        commands += [("chat", name)] * writes
    elif export:
        commands += [*[("chat", name), ("serve", name)] * writes, ("get", name, f"{name}-model")]
    elif run.until is None and (weights := resolver.provided(name, "weights")):  # It has no export.
        commands += [("get", f"{name}/{weights.stage}", f"{name}-weights")]
    else:
        commands += [("show", str(last.ref)), ("run", name)]
    written = Overrides(partition=resolver.overrides.partition)
    _say_next([*commands, ("ui",)], resolver.overrides if resolver.is_trial(name) else written)


def scores_before_and_after(store: Store, report: Manifest) -> str | None:
    """None for a training from random weights, which has no parent to score."""
    if "parent" not in report.inputs:
        return None
    parent, own = (store.find(report.inputs[role]) for role in ("parent", "evaluation"))
    if not (parent and own):
        return None
    after = scores_beside(own, parent)
    # A loss is per token, and the parent's tokens may be others.
    shared = [name for name in after if name in parent.metrics and name != PER_TOKEN]
    was, now = (
        summary_of_metrics({n: each[n] for n in shared}) for each in (parent.metrics, after)
    )
    return f"Before training: {was}\nAfter training:  {now}" if was else None


def _say_next(commands: list[tuple[str, ...]], overrides: Overrides | None = None) -> None:
    say("\nNext:")
    for words in commands:
        say(f"  {options.command_line(*words, overrides=None if words == ('ui',) else overrides)}")


class FailedPoint:
    recipe: str
    """The point's name."""
    error: str
    """Why it failed."""


class RunJson(Failure, Skips):
    stages: list[BuiltStage]
    """The stages that were built or reused, in order. After a failure, those that had finished."""
    failed: Sometimes[list[FailedPoint]]
    """Only for a sweep: the points that failed."""


class Detached:
    pid: int
    """Its process id."""
    log: str
    """The file that its progress goes to."""


class DetachedJson:
    stages: list[Any]
    """Always empty, since nothing is built yet."""
    detached: Detached
    """The run in the background."""


JSON = {"run": RunJson, "run --detach": DetachedJson, "run --dry-run": DryRunJson}
