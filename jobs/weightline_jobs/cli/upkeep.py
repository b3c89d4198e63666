"""`weightline checkpoints`, `prune`, `gc` and `verify`."""

import collections
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import typer

from weightline.base.errors import InputError, StoreUnavailable
from weightline.base.units import format_bytes, parse_duration
from weightline.engine.current_training import resolvers_of, training_key
from weightline.engine.graph import build_order
from weightline.engine.plan import make_plan
from weightline.engine.project import Project
from weightline.engine.resolver import Resolver
from weightline.engine.retention.collect import Collected
from weightline.engine.retention.pruner import add_policy, project_claims
from weightline.engine.retention.superseded import Superseded, clean, clean_superseded
from weightline.engine.retention.verify import Verifier, repair
from weightline.recipe.overrides import Overrides
from weightline.runtime import pruning
from weightline.runtime.pruning import Removal
from weightline.stages import training_stage
from weightline.stages.releasing.copies import copies_of
from weightline.store.history import History
from weightline.store.store import Store
from weightline_jobs.cli import options
from weightline_jobs.cli.output import count_of, print_json, print_table, say

DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show what would be removed, and remove nothing.")
]
DEFAULT_AGE = "7d"
OlderThan = Annotated[
    str,
    typer.Option(
        metavar="DURATION",
        help="`gc` removes only what has not been used or written for this long, such as 12h "
        "or 30d.",
    ),
]
Unowned = Annotated[
    bool,
    typer.Option(
        "--unowned",
        help="With --superseded, also remove what other clones of this project last used, and "
        "what weightline 0.1.0 recorded, which names no project. It only matters for a store "
        "outside `.weightline/`, which others may share.",
    ),
]


def checkpoints(
    recipe: options.RecipeName,
    settings: options.TrialSettings = None,
    data_fraction: options.TrialFraction = 1.0,
    partition: options.BegunPartition = None,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """List a training's checkpoints, and why each is kept.

    It lists only complete checkpoints, and also works while the training runs.
    """
    project = options.open_project(folder)
    overrides = options.overrides_of(settings, data_fraction, partition=partition)
    resolver = Resolver(project, recipe, _newest_trained(project, recipe, overrides))
    store, claims = project.store, project_claims(project)
    store.check_format()
    rows: list[dict[str, Any]] = []
    if key := _current_key(resolver, recipe):
        add_policy(claims, resolver, recipe, key)
    elif key := _newest_key(resolver, recipe):
        say(f"warning: {recipe} has changed. These are the checkpoints of its last training.")
    if key:
        found = pruning.survey(store, key, claims)
        rows = [
            {
                "step": each.step,
                "uri": store.storage.uri(each.folder),
                "bytes": each.size,
                "kept_because": found.kept.get(each.step, []),
            }
            for each in found.complete
        ]
    if as_json:
        return print_json({"checkpoints": rows})
    if not rows:
        return say(f"{recipe} has no complete checkpoint.")
    print_table(
        [
            f"step {row['step']}",
            format_bytes(row["bytes"]),
            ", ".join(row["kept_because"]) or "to be pruned",
            row["uri"],
        ]
        for row in rows
    )


def prune(
    recipe: options.RecipeOrAll = None,
    partition: options.PartitionOrAll = None,
    superseded: Annotated[
        bool,
        typer.Option(
            "--superseded",
            help="Also remove checkpoints that are kept only by a `checkpoints` section or a "
            "RECIPE@STEP that the recipes no longer have.",
        ),
    ] = False,
    unowned: Unowned = False,
    dry_run: DryRun = False,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Remove the checkpoints that no recipe asks to keep.

    A recipe keeps checkpoints by its `checkpoints` section, or by starting from one as RECIPE@STEP.
    `weightline checkpoints` shows why each is kept.
    """
    project = options.open_project(folder)
    store, names = project.store, options.named(project, recipe, partition)
    if recipe:
        project.recipe(names[0])
    unowned = _counts_unowned(project, superseded, unowned)
    if store.check_format() and not dry_run:
        store.initialize()
    claims, keys = project_claims(project), set()
    for name in names:
        orders = History(store).orders(name, partition)
        keys |= {each.key for each in orders if each.slot.stage == training_stage().name}
        for resolver in resolvers_of(project, name):
            with contextlib.suppress(InputError):  # A broken recipe keeps the policy that it had.
                is_meant = partition in (None, resolver.overrides.partition)
                if is_meant and (key := training_key(resolver, name)):
                    add_policy(claims, resolver, name, key)

    def removable() -> list[Removal]:
        surveys = (pruning.survey(store, key, claims, brief=True) for key in sorted(keys))
        return [removal for found in surveys for removal in found.removals]

    if superseded:
        Superseded(project, unowned).release_claims(claims, keys)
    if dry_run:
        removed = removable()
    else:
        claims.save()
        removed = pruning.prune(store, sorted(keys))
    further = []
    if not superseded and Superseded(project, unowned).release_claims(claims, keys):
        further = _beyond(removed, removable())
    if as_json:
        return print_json(_as_json(store, removed, further, dry_run))
    print_table([r.what, format_bytes(r.size), store.storage.uri(r.path)] for r in removed)
    _say_total(removed, dry_run)
    command = options.command_line("prune", *filter(None, [recipe]), "--superseded")
    _say_further(further, command, "checkpoints that only earlier policies and pins keep")


def gc(
    older_than: OlderThan = DEFAULT_AGE,
    superseded: Annotated[
        bool,
        typer.Option(
            "--superseded",
            help="Also remove the recipes' earlier models that were never released, and do what "
            "`prune --superseded` does. A recipe whose file is gone keeps everything: use `forget` "
            "for that.",
        ),
    ] = False,
    unowned: Unowned = False,
    dry_run: DryRun = False,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Free space in the store by removing what nothing needs.

    It removes finished trials, data that no model was trained on, and the files of abandoned
    attempts. It keeps every release, every model that was no trial, and whatever is being built, so
    it is safe beside running jobs.
    """
    seconds, project = seconds_of(older_than), options.open_project(folder)
    store, further = project.store, []
    unowned = _counts_unowned(project, superseded, unowned)
    if not store.check_format():
        collected = Collected([], False)
    elif superseded:
        collected = clean_superseded(project, seconds, dry_run, unowned)
    else:
        collected = clean(project, seconds, dry_run)
        if dry_run:
            everything = clean_superseded(project, seconds, dry_run, unowned)
            further = _beyond(collected.removed, everything.removed)
    if collected.spared_shared_files:
        say("Something is being built, so shared files are left for the next gc.")
    if as_json:
        return print_json(_as_json(store, collected.removed, further, dry_run))
    sizes = collections.defaultdict(list)
    for each in collected.removed:
        sizes[each.what].append(each.size)
    print_table([what, f"{len(each):,}", format_bytes(sum(each))] for what, each in sizes.items())
    _say_total(collected.removed, dry_run)
    command = options.command_line("gc", "--older-than", older_than, "--superseded")
    _say_further(further, command, "the recipes' earlier models and checkpoints")


def verify(
    repairing: Annotated[
        bool,
        typer.Option(
            "--repair",
            help="Restore each damaged file from an equal copy. Where there is none, remove what "
            "it belongs to, so that the next `run` builds that again.",
        ),
    ] = False,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Check the store for missing or damaged files.

    It reads every file of every artifact and checkpoint, and compares it with its recorded hash.
    Without --repair, it exits 1 if any is missing or damaged.

    It also checks the released copies in the project's own MLflow. Sources that were not copied
    into the store are checked when a stage reads them.
    """
    project = options.open_project(folder)
    store, verifier = project.store, Verifier(project.store)
    in_store, copies = verifier.damage(), copies_of(project)
    in_copies = {path: problem for copy in copies for path, problem in copy.damage(read=True)}
    rows = [
        {"kind": each.kind, "uri": store.storage.uri(each.path), "problem": each.problem}
        for each in in_store
    ]
    rows += [
        {"kind": "released copy", "uri": str(path), "problem": problem}
        for path, problem in in_copies.items()
    ]
    if rows and repairing:
        files = (each for copy in copies for each in copy.files().items())
        spares = {str(file.sha256): path for path, file in files if path not in in_copies}
        repair(store, verifier, spares)
        for path in in_copies:  # The next release sees the gap.
            path.unlink(missing_ok=True)
    if as_json:
        totals = {"files": verifier.files, "bytes": verifier.size}
        print_json({**totals, "damaged": rows, "repaired": bool(rows and repairing)})
    else:
        for row in rows:
            typer.echo(f"damaged {row['kind']} {row['uri']}: {row['problem']}")
    checked = f"Checked {count_of(verifier.files, 'file')}, {format_bytes(verifier.size)}."
    if not rows:
        say(f"{checked} Nothing is damaged.")
    elif repairing:
        say(f"{checked} Restored what has an equal copy; the next run builds the rest again.")
    else:
        command = options.command_line("verify", "--repair")
        say(f"{checked} `{command}` restores it from equal copies, or has it built again.")
        raise typer.Exit(1)


def seconds_of(older_than: str) -> float:
    try:
        return parse_duration(older_than)
    except ValueError as error:
        raise InputError(f"--older-than is {older_than}, but {error}.") from None


def _newest_trained(project: Project, recipe: str, overrides: Overrides) -> Overrides:
    """Checkpoints matter most while a training is unfinished, so the last one begun counts."""
    if project.recipe(recipe, overrides).partitions and overrides.partition is None:
        slots = [order.slot for order in History(project.store).orders(recipe)]
        if begun := [
            slot.partition
            for slot in slots
            if slot.stage == training_stage().name and slot.partition
        ]:
            say(f"{recipe}: taking {begun[-1]}, the last to train. --partition names another.")
            return replace(overrides, partition=begun[-1])
    return options.to_build(project, recipe, overrides)


def _current_key(resolver: Resolver, recipe: str) -> str | None:
    """The training that the recipe has asked for as it is now, or that it shares with another."""
    order = build_order(resolver.recipe, recipe, "weights")
    with contextlib.suppress(InputError, StoreUnavailable):  # The data need not be here.
        planned = make_plan(resolver, order)[-1]
        known = planned.manifest or planned.resolved
        if known and pruning.newest_checkpoint(resolver.store, known.key):
            return known.key
    return training_key(resolver, recipe)


def _newest_key(resolver: Resolver, recipe: str) -> str | None:
    if resolver.is_trial(recipe):
        return None
    orders = resolver.history.orders(recipe, resolver.overrides.partition)
    trainings = [
        each for each in orders if each.slot.stage == training_stage().name and not each.slot.trial
    ]
    return trainings[-1].key if trainings else None


def _counts_unowned(project: Project, superseded: bool, unowned: bool) -> bool:
    if unowned and not superseded:
        raise InputError("--unowned only widens --superseded. Give both.")
    unowned |= project.store.is_private
    if superseded and Superseded(project, unowned).of_other_clones:
        say("What other clones of this project last used is kept. To remove it, add --unowned.")
    return unowned


def _beyond(removed: Sequence[Removal], everything: Sequence[Removal]) -> list[Removal]:
    paths = {each.path for each in removed}
    return [each for each in everything if each.path not in paths]


def _as_json(
    store: Store, removed: Sequence[Removal], further: Sequence[Removal], dry_run: bool
) -> dict[str, Any]:
    def rows(removals: Sequence[Removal]) -> list[dict[str, Any]]:
        return [
            {"what": r.what, "uri": store.storage.uri(r.path), "bytes": r.size} for r in removals
        ]

    return {
        "removed": rows(removed),
        "bytes_freed": sum(each.size for each in removed),
        "superseded": rows(further),
        "bytes_superseded": sum(each.size for each in further),
        "dry_run": dry_run,
    }


def _say_further(further: Sequence[Removal], command: str, what: str) -> None:
    if further:
        size = format_bytes(sum(each.size for each in further))
        say(f"`{command}` would free {size} more: {what}.")


def _say_total(removed: Sequence[Removal], dry_run: bool) -> None:
    freed = format_bytes(sum(each.size for each in removed))
    say(f"{'Would free' if dry_run else 'Freed'} {freed}." if removed else "Nothing to remove.")


class KeptCheckpoint:
    step: int
    """The step after which it was saved."""
    uri: str
    """Where it is in the store."""
    bytes: int
    """Its size."""
    kept_because: list[str]
    """The reasons to keep it. If there are none, `prune` would remove it. Each is a key of
    `checkpoints`, such as `keep_last`, or one of these: `pinned by NAME` (that recipe starts from
    it), `for more steps` (a longer training would go on from it), `newest` (the training is
    unfinished), `not scored yet`, `being loaded` (by a new attempt) or `no policy is recorded`."""


class CheckpointsJson:
    checkpoints: list[KeptCheckpoint]
    """The complete checkpoints, oldest first."""


class Removed:
    what: str
    """What it is, in words."""
    uri: str
    """Its place in the store."""
    bytes: int
    """Its size."""


class RemovalJson:
    removed: list[Removed]
    """What was removed, or with `--dry-run` would be."""
    bytes_freed: int
    """The size of `removed`."""
    superseded: list[Removed]
    """What `--superseded` would remove as well. `gc` works that out only with `--dry-run`."""
    bytes_superseded: int
    """The size of `superseded`."""
    dry_run: bool
    """True with `--dry-run`, when nothing was removed."""


class Damaged:
    kind: str
    """`artifact`, `checkpoint`, `memo`, `shared file` or `released copy`."""
    uri: str
    """Where it is."""
    problem: str
    """What is wrong with it."""


class VerifyJson:
    files: int
    """How many files of the store were checked."""
    bytes: int
    """Their size."""
    damaged: list[Damaged]
    """What was found missing or damaged, before any repair."""
    repaired: bool
    """Whether `--repair` had something to restore or remove."""


JSON = {
    "checkpoints": CheckpointsJson,
    "prune": RemovalJson,
    "gc": RemovalJson,
    "verify": VerifyJson,
}
