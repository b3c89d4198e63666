"""`weightline logs` and `cancel`. They need only the store, so they work from any terminal."""

import bisect
import contextlib
import time
from typing import Annotated, Any

import typer

from weightline.base.errors import InputError, StoreError, suggest
from weightline.base.progress import working
from weightline.engine.parallel import Activity, activities, state_of
from weightline.engine.partitions import cancellation_scope, label
from weightline.engine.placement import Clusters
from weightline.engine.project import Project
from weightline.job.observer import Observer
from weightline.job.task import Attempt, Cause, Cursor, attempts, task_prefix
from weightline.recipe.sweep import SEPARATOR
from weightline.runtime import supervisor
from weightline.runtime.lease import is_leased
from weightline.stages import job_names
from weightline.store.history import History, record_cancellation
from weightline.store.storage import in_parallel
from weightline_jobs.cli import options
from weightline_jobs.cli.detach import is_running_detached
from weightline_jobs.cli.json_fields import OfStage
from weightline_jobs.cli.output import print_json, printable, say

# Between two stages of a run, nothing is live for a moment.
_SECONDS_BETWEEN_STAGES = 3
# Of each stage, without --all. A node that prints all the time sends 360 chunks in an hour.
_NEWEST_CHUNKS = 1000
_NEWEST_ATTEMPTS = 20


def logs(
    target: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE[/STAGE]",
            callback=options.target_named,
            help="A recipe's name for all its stages, or RECIPE/STAGE for one.",
        ),
    ],
    partition: options.BegunPartition = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new output until the run ends.")
    ] = False,
    everything: Annotated[
        bool,
        typer.Option(
            "--all", help="Print the whole output. Without this, a very long one is cut to its end."
        ),
    ] = False,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Print the output of a recipe's jobs.

    It shows the newest job of each stage, with every attempt at it. It reads the store, so it works
    from any terminal.
    """
    recipe, _, stage = target.partition("/")
    project = options.open_project(folder)
    names = _names(project, recipe, partition)
    if stage and stage not in job_names():
        raise InputError(f"there is no stage {stage}. {suggest(stage, job_names())}")
    clusters, reader = Clusters(project), _LogReader(as_json, names != [recipe], everything)
    busy_at = time.monotonic()
    while True:
        chosen = [each for name in names for each in _newest(project, name, partition, stage)]
        if follow and (
            is_running_detached(project, recipe) or any(_is_live(a, clusters) for a in chosen)
        ):
            busy_at = time.monotonic()
        for activity in chosen:
            reader.read_up_to(activity.attempt)
        if not follow or time.monotonic() - busy_at > _SECONDS_BETWEEN_STAGES:
            break
        with working("waiting for more output"):
            time.sleep(1)
    if as_json:
        joined = [each | {"output": "".join(each["output"])} for each in reader.attempts.values()]
        print_json({"attempts": joined, "whole": reader.is_whole})
    elif not reader.attempts:
        say(f"No job has run for {target} yet.")


def cancel(
    recipe: options.RecipeName,
    partition: options.PartitionOrAll = None,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Stop a recipe's runs and jobs.

    Its trials are stopped too. A training saves a checkpoint first, and the next `run` resumes from
    it.
    """
    project = options.open_project(folder)
    names = _names(project, recipe, partition)
    store, clusters, stopped = project.store, Clusters(project), []
    if store.check_format() or is_running_detached(project, recipe):
        with contextlib.suppress(StoreError):  # With a full store, the jobs must still be stopped.
            if names != [recipe] and partition is None:  # First, so that no further point starts.
                record_cancellation(store, recipe)
            for name in names:
                record_cancellation(store, cancellation_scope(name, partition))
    for activity in (each for name in names for each in activities(store, name, partition)):
        attempt, task, slot = activity.attempt, activity.attempt.task, activity.order.slot
        # A job that this recipe merely shares belongs to the run that is supervising it.
        is_own = task.made.recipe in names and partition in (None, task.made.partition)
        is_own &= task.made.project in (None, store.owner.name)
        if not attempt.outcome() and (is_own or not is_leased(store, task_prefix(task.key))):
            shown = label(f"{slot.recipe}/{task.stage}", slot.partition)
            say(f"Stopping {shown}.")
            outcome = supervisor.cancel(attempt, clusters.named(str(task.made.cluster)), Observer())
            say(f"{shown}: {outcome.message or 'it had just finished.'}")
            place = {"recipe": slot.recipe, "partition": slot.partition, "stage": task.stage}
            stopped.append({**place, "key": task.key})

    def detached_run_goes_on() -> bool:  # With --partition, it may be another partition's.
        return partition is None and is_running_detached(project, recipe)

    was_running = bool(stopped) or detached_run_goes_on()
    while detached_run_goes_on():
        time.sleep(0.2)
    if not stopped:
        shown = label(recipe, partition)
        say(f"Stopped the run of {shown}." if was_running else f"No job of {shown} is running.")
    if as_json:
        print_json({"cancelled": stopped})


def _names(project: Project, recipe: str, partition: str | None) -> list[str]:
    """A recipe that is broken, or has been deleted, may still have jobs. So may a former point."""
    history = History(project.store)
    recorded = history.recipes()
    if recipe in recorded and partition in history.partitions(recipe):
        return [recipe]
    names = options.named(project, recipe, partition)
    if names[0] not in project.recipe_names() and recipe not in recorded:
        project.recipe(recipe)
    files = set(project.recipe_names())
    former = [
        each for each in recorded if each.startswith(recipe + SEPARATOR) and each not in files
    ]
    return [*names, *former]


def _newest(project: Project, recipe: str, partition: str | None, stage: str) -> list[Activity]:
    """Each stage's last task. Without `partition`, of the partition that last asked for one."""
    found = activities(project.store, recipe, partition)
    wanted = [each for each in found if stage in ("", each.order.slot.stage)]
    slots = [(each.order.slot, each) for each in wanted]
    newest = {slot.stage: each for slot, each in slots if slot.partition == slots[-1][0].partition}
    return [newest[name] for name in job_names() if name in newest]


def _is_live(activity: Activity, clusters: Clusters) -> bool:
    attempt = activity.attempt
    leased = is_leased(attempt.store, task_prefix(attempt.key))
    return leased or state_of(attempt, clusters) in ("running", "queued")


def _generation_of(last: Attempt) -> list[Attempt]:
    """The attempts since the last `--fresh`, up to this one."""
    tried = [each for each in attempts(last.store, last.key) if each.number < last.number]
    first = bisect.bisect_left(tried, last.task.generation, key=lambda each: each.task.generation)
    return [*tried[first:], last]


def _log_lengths(attempt: Attempt) -> list[int]:
    nodes = range(attempt.task.layout.all_nodes)
    return in_parallel(lambda node: attempt.chunk_count("logs", node), nodes)


def _within(lengths: list[int], most: int) -> int:
    return sum(min(length, most) for length in lengths)


class _LogReader:
    def __init__(self, as_json: bool, names_recipes: bool, everything: bool) -> None:
        self._as_json, self._names_recipes, self._everything = as_json, names_recipes, everything
        self._cursors: dict[str, Cursor] = {}
        self._reached: dict[str, Attempt] = {}
        self.attempts: dict[str, dict[str, Any]] = {}
        self.is_whole = True

    def read_up_to(self, last: Attempt) -> None:
        """Take what is new in a task."""
        if reached := self._reached.get(last.key):
            between = range(reached.number + 1, last.number)
            chosen = [reached, *(Attempt(last.store, last.key, n) for n in between), last]
        else:
            chosen = _generation_of(last) if self._everything else self._the_end(last)
        for attempt in {each.task.name: each for each in chosen}.values():
            self._read(attempt)
        self._reached[last.key] = last

    def _the_end(self, last: Attempt) -> list[Attempt]:
        """The newest attempts, with the cursors of the first moved past what is left out."""
        tried, left, is_cut = _generation_of(last), _NEWEST_CHUNKS, False
        chosen: list[Attempt] = []
        for attempt in reversed(tried[-_NEWEST_ATTEMPTS:]):
            chosen.insert(0, attempt)
            lengths = _log_lengths(attempt)
            if is_cut := sum(lengths) > left:
                # The most that each node can have, where quiet nodes leave theirs to the others.
                each = bisect.bisect(range(left + 1), left, key=lambda n: _within(lengths, n)) - 1
                skipped = (max(0, length - each) for length in lengths)
                self._cursors[attempt.task.name] = dict(enumerate(skipped))
                break
            left -= sum(lengths)
        if is_cut or len(chosen) < len(tried):
            self.is_whole = False
            say(
                f"This is the end of the output of {last.task.made.recipe}/{last.task.stage}. "
                "Add --all for the whole of it."
            )
        return chosen

    def _read(self, attempt: Attempt) -> None:
        task = attempt.task
        if task.name not in self.attempts:
            known: dict[str, Any] = {"recipe": task.made.recipe, "partition": task.made.partition}
            known |= {"stage": task.stage, "attempt": task.attempt, "job": task.name}
            self.attempts[task.name] = known | {"outcome": None, "message": None, "output": []}
            whose = f"{task.made.recipe}/" if self._names_recipes else ""
            name = label(whose + task.stage, task.made.partition)
            self._show(f"── {name}, attempt {task.attempt}, on {task.made.cluster}\n")
        if (entry := self.attempts[task.name])["outcome"]:
            return
        outcome = attempt.outcome()  # First: once it exists, the output is whole.
        for node, data in attempt.chunks("logs", self._cursors.setdefault(task.name, {})):
            who = task.server.name if task.server and node == task.layout.nodes else f"node {node}"
            prefix = f"[{who}] " if task.layout.all_nodes > 1 else ""
            text = "".join(
                f"{prefix}{line}\n" for line in data.decode(errors="replace").splitlines()
            )
            entry["output"] += [text] if self._as_json else []
            self._show(text)
        if outcome:
            entry |= {"outcome": outcome.cause, "message": outcome.message}
            self._show(f"── {outcome.message}\n" if outcome.message else "")

    def _show(self, text: str) -> None:
        if not self._as_json:
            print(printable(text), end="", flush=True)


class LoggedAttempt(OfStage):
    attempt: int
    """The attempt's number."""
    job: str
    """The job's name on its cluster."""
    output: str
    """What its workers wrote."""
    outcome: Cause | None
    """How it ended, or null while it runs."""
    message: str | None
    """The same in words, or null while it runs."""


class LogsJson:
    attempts: list[LoggedAttempt]
    """The attempts at each stage's newest job."""
    whole: bool
    """False if only the end of the output is here. `--all` gives all of it."""


class CancelledJob(OfStage):
    key: str
    """The key of what it was building."""


class CancelJson:
    cancelled: list[CancelledJob]
    """The jobs that were stopped."""


JSON = {"logs": LogsJson, "cancel": CancelJson}
