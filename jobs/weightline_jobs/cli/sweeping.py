"""`weightline run` of a sweep: every point is a run of its own, and may fail alone."""

import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from weightline.base.errors import Cancelled, StageFailed, WeightlineError
from weightline.base.progress import working
from weightline.engine.parallel import MOST_RUNS_AT_ONCE
from weightline.stages import providers
from weightline_jobs.cli import options
from weightline_jobs.cli.detach import COMMAND, environment_with
from weightline_jobs.cli.output import print_error, say, summary_of_metrics
from weightline_jobs.cli.running import Ending, Run
from weightline_jobs.status_line import environment_of_side_runs


def run_sweep(name: str, runs: Sequence[Run], as_json: bool) -> Ending:
    at_once = _at_once(runs)
    say(f"{name} has {len(runs)} points. They train {at_once} at a time.")
    endings = _end_all(name, runs, Run.execute if at_once == 1 else _in_a_process, at_once)

    say()
    width = max(len(run.name) for run in runs)
    for run, ending in zip(runs, endings, strict=True):
        say(f"{run.name:<{width}}  {_summary(ending)}".rstrip())
    pairs = zip(runs, endings, strict=True)
    failed = [{"recipe": run.name, "error": str(end.error)} for run, end in pairs if end.error]
    whole = Ending(
        _without_repeats([stage for ending in endings for stage in ending.stages]),
        [each for ending in endings for each in ending.skipped],
    )
    if failed:
        whole.error = StageFailed(f"{len(failed)} of the {len(runs)} points of {name} failed.")
        print_error(whole.error)
    whole.tell(as_json, failed=failed)
    return whole


def _at_once(runs: Sequence[Run]) -> int:
    trainings = [
        each.placement
        for run in runs
        for each in run.to_build
        if each.stage.trains and each.ref.recipe == run.name
    ]
    caps = [each.cluster.settings.max_parallel for each in trainings if each]
    return max(1, min([len(trainings), MOST_RUNS_AT_ONCE, *filter(None, caps)]))


def _end_all(
    name: str, runs: Sequence[Run], execute: Callable[[Run], Ending], at_once: int
) -> list[Ending]:
    def end(run: Run) -> Ending:
        watch = run.materializer.cancellations
        if watch.is_cancelled([name]):
            return Ending(error=Cancelled("the sweep was cancelled."))
        ending = execute(run)
        by_command = watch.is_cancelled([name, *run.cancellation_scopes])
        if isinstance(ending.error, Cancelled) and not by_command:
            raise Cancelled("the sweep was interrupted. Run it again to go on.")
        return ending

    if at_once == 1:
        return [end(run) for run in runs]
    # Ctrl-C reaches the points' processes too. `map` then starts no more, and we wait for them.
    with working("training", len(runs), "points") as work, ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(work.counting(end), runs))


def _in_a_process(run: Run) -> Ending:
    """A Dagster run in process wants the main thread, for its signals."""
    overrides = run.resolver.overrides
    words = ["run", run.name, "--json", "--project", str(run.resolver.project.root)]
    words += options.flags_of(overrides)
    words += ["--cluster", overrides.cluster] if overrides.cluster else []
    words += ["--until", run.until] if run.until else []
    words += ["--fresh"] * run.resolver.fresh + ["--keep-sources"] * run.resolver.keep_sources
    words += ["--clear-cache"] * run.clear_cache
    with (
        ThreadPoolExecutor(1) as reader,
        subprocess.Popen(
            [*COMMAND, *words],
            env=environment_with(run.materializer.cancellations) | environment_of_side_runs(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as process,
    ):
        assert process.stdout and process.stderr
        output = reader.submit(process.stdout.read)
        for line in process.stderr:  # Whole lines, so that those of two points don't mix.
            sys.stderr.write(line)
        text = output.result()
    try:
        values = json.loads(text)
    except ValueError:
        return Ending(error=StageFailed(f"its run ended with exit code {process.returncode}."))
    error = WeightlineError(values["error"]) if "error" in values else None
    return Ending(values.get("stages", []), values.get("skipped", []), error)


def _summary(ending: Ending) -> str:
    if ending.error:
        return f"failed: {str(ending.error).splitlines()[0]}"
    if ending.skipped:
        return "skipped"
    by_stage = {each["stage"]: each["metrics"] for each in ending.stages}
    scores: dict[str, float] = {}
    for stage in providers("evaluation"):
        scores |= by_stage.get(stage.name) or {}
    return summary_of_metrics(scores or ending.stages[-1]["metrics"])


def _without_repeats(stages: list[dict[str, object]]) -> list[dict[str, object]]:
    """Points may start from the same recipe. The first of them is the one that built it."""
    first: dict[object, dict[str, object]] = {}
    for each in stages:
        first.setdefault((each["recipe"], each["stage"]), each)
    return list(first.values())
