"""`weightline plan`."""

import dataclasses
import difflib
import sys
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from weightline.base.errors import EmptyPartition, InputError, raise_together
from weightline.base.units import format_count, format_duration
from weightline.engine.checkpoint_scoring import scoring_in_words
from weightline.engine.continuation import continuation_of
from weightline.engine.estimate.duration import Measurements
from weightline.engine.estimate.needs import Estimate, format_gb
from weightline.engine.graph import build_order
from weightline.engine.partitions import label
from weightline.engine.placement import Clusters
from weightline.engine.plan import Decision, make_plan
from weightline.engine.project import NO_OVERRIDES, Project
from weightline.engine.resolver import Resolver
from weightline.engine.sizing import Size, Sizer
from weightline.job.stage import StageRef
from weightline.recipe.compute import AUTO_STRATEGY
from weightline.recipe.gpus import GPUS
from weightline.recipe.overrides import Overrides
from weightline.recipe.recipe import Recipe
from weightline.runtime.pruning import newest_checkpoint
from weightline.runtime.spending import format_money
from weightline.tracking.connection import without_credentials
from weightline_jobs.cli import options
from weightline_jobs.cli.json_fields import Both, PlannedStage
from weightline_jobs.cli.machines import Nodes, Placed, machines_json, print_machines
from weightline_jobs.cli.output import count_of, print_json, print_table, printable, say
from weightline_jobs.cli.running import Skips, skipped_json

_REASON_WIDTH = 84

Plans = dict[str, tuple[list[Decision], Estimate]]


class Planned(NamedTuple):
    plans: Plans
    recipes: dict[str, Recipe]
    sizes: dict[StageRef, Size]
    skipped: list[dict[str, Any]]
    problems: list[str]

    def raise_problems(self) -> None:
        refusals = (text for each in self.sizes.values() for text in each.refusals)
        raise_together([*self.problems, *refusals])


def plan(
    recipe: options.RecipeOrAll = None,
    trainer_arguments: options.TrainerArguments = None,
    settings: options.Settings = None,
    data_fraction: options.DataFraction = 1.0,
    partition: options.Partition = None,
    until: options.Until = None,
    skip_export: options.SkipExport = False,
    cluster: options.ClusterName = None,
    fresh: options.Fresh = False,
    keep_sources: options.KeepSources = False,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Show what `run` would build, and what that would take.

    For each stage, it says whether it is reused or would be built, and why. For a training, it
    estimates the memory, hours and cost. It builds nothing.
    """
    project = options.open_project(folder)
    overrides = options.overrides_of(settings, data_fraction, cluster, trainer_arguments, partition)
    if overrides != NO_OVERRIDES and not recipe:
        raise InputError(
            "--set, --data-fraction, --partition and --cluster apply to one recipe. Name it."
        )
    last = options.last_stage(until, skip_export)
    planned = plan_recipes(project, recipe, overrides, last, fresh, keep_sources)
    plans, recipes, sizes, skipped, _ = planned
    for number, (name, (stages, size)) in enumerate(plans.items()):
        if not as_json:
            print("\n" * (number > 0), end="")
            _print(stages, size, recipes[name])
            print_machines(stages, sizes)
        warnings = [
            text for each in stages if each.ref in sizes for text in sizes[each.ref].warnings
        ]
        for warning in [*(size.warnings if _trains(stages, name) else []), *warnings]:
            sys.stdout.flush()
            say(f"warning: {warning}")
    sys.stdout.flush()
    planned.raise_problems()
    if as_json:
        print_json(_as_json(plans, sizes) | ({"skipped": skipped} if skipped else {}))


def plan_recipes(
    project: Project,
    recipe: str | None,
    overrides: Overrides,
    last: str | None,
    fresh: bool,
    keep_sources: bool,
) -> Planned:
    """For one recipe, a sweep's points, or else all. A fault in one does not stop the others."""
    names = options.members(project, recipe, overrides) if recipe else project.recipe_names()
    if not names:
        raise InputError(f"{project.root / 'recipes'} holds no recipe. Add recipes/NAME.yaml.")

    plans, skipped, problems = {}, [], []
    local_files = Resolver(project).local_files
    measurements, recipes = Measurements(project.store), {}
    sizes: dict[StageRef, Size] = {}
    clusters = Clusters(project)
    for name in names:
        try:
            chosen = options.to_build(project, name, overrides, bool(recipe) and name != names[0])
            resolver = Resolver(project, name, chosen, fresh, keep_sources)
            resolver.local_files = local_files  # Each file is hashed once.
            resolver.clusters = clusters  # Each is asked once.
            stages = _plan(resolver, name, last)
            sizer = Sizer.for_plan(resolver, stages, measurements)
            plans[name] = stages, sizer.estimate(name)
            jobs = (each for each in stages if each.status == "build" and each.placement)
            sizes |= {each.ref: sizer.size(each) for each in jobs}
            recipes[name] = resolver.recipe(name)
        except EmptyPartition as empty:
            say(f"Would be skipped: {empty}")
            skipped.append(skipped_json(resolver, empty))
        except InputError as error:
            if isinstance(error, options.NothingFinished) and not recipe:
                say(str(error))
            else:
                problems.append(str(error))
    return Planned(_with_sharing(plans), recipes, sizes, skipped, problems)


def _plan(resolver: Resolver, name: str, until: str | None) -> list[Decision]:
    stages = make_plan(resolver, build_order(resolver.recipe, name, until))
    for decision in stages:
        if decision.status == "build":
            decision.preflight()
        if decision.kept != "frozen":
            for note in decision.left_out_notes():
                say(f"warning: {note}")
    return list(map(_with_its_start, stages))


def _with_its_start(decision: Decision) -> Decision:
    """Says whether a training goes on from its checkpoint, or from one of another length."""
    training = decision.resolved if decision.stage.trains and not decision.manifest else None
    if found := training and continuation_of(decision.resolver, training):
        return dataclasses.replace(decision, reason=f"{decision.reason}; {found.words}")
    if saved := training and newest_checkpoint(decision.resolver.store, training.key):
        reason = f"unfinished; goes on from its checkpoint of step {saved.step:,}"
        return dataclasses.replace(decision, reason=reason)
    return decision


def _with_sharing(plans: Plans) -> Plans:
    """Says where two recipes, such as a sweep's points, are about to ask for the same work."""
    first: dict[str, str] = {}

    def told(decision: Decision) -> Decision:
        work = decision.key if decision.status == "build" else None
        if work and (owner := first.setdefault(work, decision.ref.recipe)) != decision.ref.recipe:
            return dataclasses.replace(decision, reason=f"built once, with {owner}")
        return decision

    return {name: ([told(each) for each in stages], size) for name, (stages, size) in plans.items()}


def _print(stages: list[Decision], size: Estimate, recipe: Recipe) -> None:
    print_table([label(each.ref, each.partition), each.status, each.reason] for each in stages)
    print_size(size)
    if _trains(stages, recipe.name):
        print_needs(size, recipe)
        if scoring := scoring_in_words(stages[0].resolver.clusters, recipe, size.steps):
            print(scoring)


def _trains(stages: list[Decision], name: str) -> bool:
    own = (each for each in stages if each.ref.recipe == name)
    return any(each.stage.trains and each.status == "build" for each in own)


def _as_json(plans: Plans, sizes: dict[StageRef, Size]) -> dict[str, Any]:
    stages = {each.ref: each for decisions, _ in plans.values() for each in decisions}
    estimates = {name: dataclasses.asdict(size) for name, (_, size) in plans.items()}
    only = next(iter(estimates.values())) if len(estimates) == 1 else dataclasses.asdict(Estimate())
    rows = [
        {
            "recipe": ref.recipe,
            "partition": each.partition,
            "stage": ref.stage,
            "status": each.status,
            "reason": each.reason,
            "machines": machines_json(each, sizes[ref]) if ref in sizes else None,
        }
        for ref, each in stages.items()
    ]
    return {"stages": rows, "estimate": only, "estimates": estimates}


def print_size(needs: Estimate) -> None:
    counts = {"parameter": needs.parameters, "step": needs.steps, "token": needs.tokens}
    if known := [count_of(count, noun) for noun, count in counts.items() if count]:
        epochs = f" ({format_count(needs.epochs)} epochs)" if needs.epochs else ""
        print(", ".join(known) + epochs)


def print_needs(needs: Estimate, recipe: Recipe) -> None:
    if needs.cluster is None:
        return
    rows = [*_data(recipe), ("machines", _machines(needs)), *_strategy(needs, recipe)]
    rows += _memory(needs, recipe)
    rows += [("time", _time(needs)), *_cost(needs, recipe), *_beside(needs)]
    print()
    print_table(rows)


def _data(recipe: Recipe) -> Iterator[tuple[str, str]]:
    names = [
        without_credentials(name).partition("?")[0] if "://" in name else name
        for source in (recipe.data.sources if recipe.data else [])
        for name in ([source.hub.name] if source.hub else source.files or source.indexed)
    ]
    if names:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        yield "data", printable(", ".join(names[:3])) + more


def _machines(needs: Estimate) -> str:
    gpus = f"{needs.gpus} x {needs.gpu}" if needs.gpu else count_of(needs.gpus or 0, "GPU")
    text = f"{gpus if needs.gpus else 'CPUs'} on {needs.cluster}"
    if needs.micro_batch_size:
        text += f", micro-batch {needs.micro_batch_size}, accumulation {needs.accumulation_steps}"
    return text


def _strategy(needs: Estimate, recipe: Recipe) -> Iterator[tuple[str, str]]:
    if needs.strategy is None:
        if recipe.compute.strategy == AUTO_STRATEGY and not recipe.train.command:
            yield "strategy", "auto, which chooses once the model is built"
        return
    text = needs.strategy + " with activation checkpointing" * bool(needs.activation_checkpointing)
    yield "strategy", text + ", chosen by auto" * bool(needs.auto_reason)
    yield from (("", line) for line in textwrap.wrap(needs.auto_reason or "", _REASON_WIDTH))


def _memory(needs: Estimate, recipe: Recipe) -> Iterator[tuple[str, str]]:
    if not needs.memory_parts_gb:
        why = "train.command lays out its own" if recipe.train.command else "the model is not built"
        yield "memory", f"unknown: {why}"
        return
    yield "memory", f"{format_gb(needs.memory_gb)} per {_verdict(needs)}"
    for name, size in needs.memory_parts_gb.items():
        yield "", f"{format_gb(size):>9}  {name}"


def _verdict(needs: Estimate) -> str:
    if not needs.gpus:
        return "process"
    if needs.gpu_memory_gb:
        return f"GPU, of {format_gb(needs.gpu_memory_gb)}: {'fits' if needs.fits else 'too much'}"
    if not needs.gpu:
        return f"GPU; to see whether that fits, set clusters.{needs.cluster}.gpu"
    nearest = difflib.get_close_matches(needs.gpu.upper(), [gpu.name for gpu in GPUS], n=1)
    hint = f" (did you mean {nearest[0]}?)" if nearest else ""
    return f"GPU; {needs.gpu} is not listed{hint}, so set clusters.{needs.cluster}.gpu_specs"


def _time(needs: Estimate) -> str:
    if needs.hours is None:
        return f"unknown: {needs.hours_basis}"
    rest = f" from step {needs.steps_done:,}" if needs.steps_done else ""
    return f"{format_duration(needs.hours * 3600)}{rest}, {needs.hours_basis}"


def _cost(needs: Estimate, recipe: Recipe) -> Iterator[tuple[str, str]]:
    if needs.cost_per_hour is None:
        if needs.gpus:
            yield "cost", f"unknown: set clusters.{needs.cluster}.price_per_gpu_hour"
        return
    rate = f"{format_money(needs.cost_per_hour)} an hour"
    limit = recipe.compute.for_stage("weights").time_limit
    if needs.cost is not None:
        yield "cost", f"{format_money(needs.cost)}, at {rate}"
    elif limit:
        job = f"{format_money(needs.cost_per_job or 0)} for each job"
        yield "cost", f"at most {job}: compute.time_limit is {format_duration(limit)}, at {rate}"
    else:
        yield "cost", f"{rate}, for an unknown time"
    if most := recipe.compute.max_cost:
        spent = f", of which {format_money(needs.spent)} is spent" if needs.spent else ""
        yield "", f"compute.max_cost stops it at {format_money(most)} in all{spent}"


def _beside(needs: Estimate) -> Iterator[tuple[str, str]]:
    if needs.checkpoint_gb is None:
        return
    memory, disk = format_gb(needs.host_memory_gb), format_gb(needs.scratch_gb)
    yield "each node", f"uses {memory} of host memory and {disk} of scratch disk"
    each, kept = format_gb(needs.checkpoint_gb), format_gb(needs.checkpoint_storage_gb)
    yield "checkpoints", f"{each} each, up to {kept} in the store"


class SizedStage(PlannedStage):
    machines: Both[Nodes, Placed] | None
    """What its job asks for. Null if it is reused or has no job."""


class PlanJson(Skips):
    stages: list[SizedStage]
    """Every stage, in order."""
    estimate: Estimate
    """The size and needs of the training. A null is unknown, and a GB is 10^9 bytes. If several
    recipes are planned, it has no figures: use `estimates`."""
    estimates: dict[str, Estimate]
    """The estimate of each recipe, by the recipe's name."""


JSON = {"plan": PlanJson}
