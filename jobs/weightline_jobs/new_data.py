"""`schedule: on_change`: one sensor that asks for a run when a recipe's files have settled."""

import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime

import dagster as dg

from weightline.base.errors import WeightlineError
from weightline.base.hashing import fingerprint
from weightline.engine.arrivals import Arrivals
from weightline.engine.last_run import LastRun
from weightline.engine.partitions import depends_on_earlier
from weightline.engine.project import Project
from weightline.store.manifest import Record
from weightline_assets.liveness import how_it_was_cut_off, was_cancelled_meanwhile, will_be_retried
from weightline_jobs import recipe_runs

NEW_DATA_SENSOR = "weightline_new_data_sensor"
BUDGET_SECONDS = 15.0
_SECONDS_BETWEEN_TICKS = 30
_MOST_RUNS_OF_A_TICK = 20
_MOST_RUNS_OF_A_RECIPE = 4
_MOST_RUNS_OF_A_CHANGE = 3
_CHANGE_TAG = "weightline/change"
_RESUMES_TAG = "weightline/resumes"
_SHARED, _CHAMPION = "*", "@"
"""No partition has these keys."""


class Sightings(Record):
    """By partition, with "" for a recipe that has none.

    It is in the store because Dagster keeps a copy of the cursor with every tick.
    """

    signatures: dict[str, str] = {}
    others: dict[str, str] = {}
    """The same for what enters later keys, and also under `_SHARED` and `_CHAMPION`."""
    changed_at: dict[str, float] = {}
    """Those that still need a run. One leaves only when its run exists, so none is lost."""


def new_data_sensor(
    project: Project, names: list[str], clock: Callable[[], float] = time.time
) -> dg.SensorDefinition:
    settle = min(each.settle for name in names if (each := project.recipe(name).schedule))

    @dg.sensor(
        name=NEW_DATA_SENSOR,
        job_name=recipe_runs.ASSET_JOB,
        minimum_interval_seconds=max(1, min(int(settle), _SECONDS_BETWEEN_TICKS)),
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Retrains recipes with `schedule: on_change` once their files have settled.",
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        deadline = clock() + BUDGET_SECONDS
        under_way = recipe_runs.RunsUnderWay(project, context.instance)
        requests: list[dg.RunRequest] = []
        notes: list[str] = []
        first = names.index(context.cursor) + 1 if context.cursor in names else 0
        for name in names[first:] + names[:first]:
            try:
                watch = _Watch(project, name, context.instance, clock, deadline)
                requests += watch.requests(under_way)
                notes += [f"{name} has new files."] * bool(watch.changed_at)
            except (WeightlineError, OSError) as error:  # The other recipes must not suffer.
                context.log.warning(f"{name}: {error}")
                notes.insert(0, f"{name}: {error}")
            if clock() > deadline or len(requests) >= _MOST_RUNS_OF_A_TICK:
                break
        reason = None if requests else " ".join(notes[:5]) or "No files have changed."
        return dg.SensorResult(requests, skip_reason=reason, cursor=name)

    return sensor


class _Watch:
    """One look at one recipe."""

    def __init__(
        self,
        project: Project,
        name: str,
        instance: dg.DagsterInstance,
        clock: Callable[[], float],
        deadline: float,
    ) -> None:
        self._project, self._name, self._instance = project, name, instance
        self._clock, self._deadline = clock, deadline
        self._recipe, self._path = project.recipe(name), project.store.own(f"sightings/{name}.json")
        self._in_order, self._arrivals = depends_on_earlier(project, name), Arrivals(project, name)
        self._before = project.store.read(self._path, Sightings) or Sightings()
        self.signatures = dict(self._before.signatures)
        self.others = dict(self._before.others)
        self.changed_at = dict(self._before.changed_at)

    def requests(self, under_way: recipe_runs.RunsUnderWay) -> list[dg.RunRequest]:
        partitions, now = self._recipe.partitions, datetime.fromtimestamp(self._clock(), UTC)
        keys = partitions.finished(now) if partitions else [""]
        self._note_changes(keys)
        self._note_other_changes([key for key in keys if not self._arrivals.is_empty(key or None)])
        self._arrivals.remember_hashes()
        requests = list(self._for_settled(keys, under_way)) if self.changed_at else []
        after = Sightings(
            signatures=self.signatures, others=self.others, changed_at=self.changed_at
        )
        if after != self._before:
            self._project.store.initialize()
            self._project.store.write(self._path, after)
        return requests

    def _note_changes(self, keys: list[str]) -> None:
        arrivals, follows_a_change = self._arrivals, False
        now, has_read = self._clock(), False
        for key in keys:
            if arrivals.is_empty(key or None):
                self.changed_at.pop(key, None)
                continue
            signature = arrivals.signature(key or None)
            if self.signatures.get(key) != signature:
                if has_read and self._clock() > self._deadline and not follows_a_change:
                    return  # The rest will be as new to the next look.
                has_read = True
                # A change since the last look is a fact. At the first look, the store is asked.
                is_spared = arrivals.is_frozen if key in self.signatures else arrivals.needs_no_run
                self.signatures[key] = signature
                if follows_a_change or not is_spared(key or None):
                    self.changed_at[key], follows_a_change = now, self._in_order
            elif follows_a_change:
                self.changed_at[key] = now
        self.changed_at = {key: self.changed_at[key] for key in keys if key in self.changed_at}

    def _note_other_changes(self, keys: list[str]) -> None:
        """What all partitions share counts like an edit: not for those of an earlier time."""
        arrivals, partitions = self._arrivals, self._recipe.partitions
        current = keys if partitions and partitions.names else keys[-1:]
        looks = {key: [key] for key in keys if key and arrivals.has_own_named_files}
        for subject, affected in (looks | {_SHARED: current}).items():
            is_shared = subject == _SHARED
            signature = arrivals.named_signature(None if is_shared else subject)
            before, self.others[subject] = self.others.get(subject), signature
            for key in affected if before != signature else ():
                if before or arrivals.has_newer_named_files(key or None, is_shared):
                    self._mark(key)
        for key in keys[-1:]:  # Only the newest model can become champion.
            last = LastRun(self._project, self._name, key or None)
            champion = (last.missed_a_gate() and last.new_champion()) or ""
            if champion not in ("", self.others.get(_CHAMPION)):
                self._mark(key)
            self.others[_CHAMPION] = champion

    def _mark(self, key: str) -> None:
        self.signatures.setdefault(key, self._arrivals.signature(key or None))
        self.changed_at[key] = self._clock()

    def _for_settled(
        self, keys: list[str], under_way: recipe_runs.RunsUnderWay
    ) -> Iterator[dg.RunRequest]:
        assert self._recipe.schedule
        busy = under_way.partitions(self._name)
        room = (1 if self._in_order else _MOST_RUNS_OF_A_RECIPE) - len(busy)
        for key in [key for key in keys if key in self.changed_at]:
            if room <= 0:
                return
            since = self.changed_at[key]
            if self._clock() - since < self._recipe.schedule.settle or (key or None) in busy:
                if self._in_order:
                    return
                continue
            change = fingerprint([self._name, key, self.signatures[key], since])[:16]
            tags = {_CHANGE_TAG: change}
            runs = self._instance.get_runs(dg.RunsFilter(tags=tags))
            if runs and will_be_retried(runs[0]):  # As in the deployment, by the daemon.
                room -= 1
                continue
            last = LastRun(self._project, self._name, key or None)
            unfinished = " ".join(last.unfinished_trainings())
            is_closed = self._arrivals.is_frozen(key or None) and not last.missed_a_gate()
            if is_closed or not self._is_due(key, runs, unfinished):
                del self.changed_at[key]
            else:
                room -= 1
                run_key = f"{change}-{len(runs)}"
                tags |= {_RESUMES_TAG: unfinished} if unfinished else {}
                yield recipe_runs.run_request(self._project, self._name, key or None, tags, run_key)

    def _is_due(self, key: str, runs: Sequence[dg.DagsterRun], unfinished: str) -> bool:
        """`runs` are those of one change, newest first. A failure must not loop."""
        if not runs:
            return True
        endings = [how_it_was_cut_off(self._instance, run) for run in runs]
        if endings[0]:  # What kills a run may do so every time, but an interruption is someone's.
            is_cancelled = was_cancelled_meanwhile(
                self._instance, runs[0].run_id, self._project.store, self._name, key or None
            )
            return not is_cancelled and endings.count("died") < _MOST_RUNS_OF_A_CHANGE
        # It finished an earlier training, which kept to its own sources.
        has_resumed = runs[0].tags.get(_RESUMES_TAG, unfinished) != unfinished
        return has_resumed and not self._arrivals.needs_no_run(key or None)
