"""What `weightline run --dry-run` prints.

A real job differs in the end of its name, has keys and a run's id in place of the words
`…-NOT-YET-KNOWN`, and does not hide its secrets.
"""

import shlex
from collections.abc import Sequence
from typing import Any

from weightline.engine.dry_run import DryRun, StageSubmission
from weightline.engine.partitions import label
from weightline.stages.external.back_end import ShownCommand
from weightline_jobs.cli.json_fields import PlannedStage, Sometimes
from weightline_jobs.cli.output import print_json, printable, say
from weightline_jobs.cli.running import Run


def print_dry_run(runs: Sequence[Run], as_json: bool) -> None:
    dry_runs = [DryRun(run.resolver, run.order) for run in runs]
    warnings = list(dict.fromkeys(warning for each in dry_runs for warning in each.warnings))
    stages = {stage.decision.ref: stage for each in dry_runs for stage in each.stages}.values()
    for warning in warnings:
        say(f"warning: {warning}")
    if as_json:
        return print_json({"stages": list(map(_as_json, stages)), "warnings": warnings})
    # With one manifest in it, the whole output must be fit for kubectl.
    is_yaml = any(each.language == "yaml" for each in stages)
    print(_comment("A dry run: nothing was submitted. Real jobs' names end in other characters."))
    for each in stages:
        print(f"\n{_comment(_heading(each))}")
        if each.command:
            print(_comment(_command_text(each.command)))
        if each.job:
            print(_comment(each.job) if is_yaml and each.language != "yaml" else each.job.rstrip())


def _heading(described: StageSubmission) -> str:
    decision = described.decision
    where = f"on cluster {described.cluster}" if described.cluster else "in the orchestrator"
    fate = "reused, so it would not run" if decision.status == "reused" else "would be built"
    return f"{label(decision.ref, decision.partition)}, {where}: {fate} ({decision.reason})"


def _command_text(command: ShownCommand) -> str:
    size, lines = command.size, []
    if size and size.steps:
        batches = f" of {size.global_batch_size} x {size.max_length}" if size.tokens else ""
        lines.append(
            f"{size.steps} steps{batches}" + (f", {size.tokens} tokens" if batches else "")
        )
    lines.append(f"The job runs this {command.where}. Braces stand for what only a node knows:")
    return "\n".join([*lines, shlex.join(command.words)])


def _comment(text: str) -> str:
    """YAML ends a line at more characters than a newline. None of them is printable."""
    return "\n".join(f"# {line}" for line in printable(text).split("\n"))


def _as_json(described: StageSubmission) -> dict[str, Any]:
    decision, command = described.decision, described.command
    size = command.size if command else None
    return {
        "recipe": decision.ref.recipe,
        "partition": decision.partition,
        "stage": decision.ref.stage,
        "status": decision.status,
        "reason": decision.reason,
        "key": decision.key,
        "cluster": described.cluster,
        "job": described.job,
        **({"command": command.words} if command else {}),
        **({"steps": size.steps, "tokens": size.tokens} if size else {}),
    }


class StageJob(PlannedStage):
    key: str | None
    """Its key, or null until its inputs are built."""
    cluster: str | None
    """The cluster of its job, or null if it runs in the orchestrator."""
    job: str | None
    """The command, script or manifests that would be submitted, or null if it has no job."""
    command: Sometimes[list[str]]
    """Only for a stage that runs a command of yours: its words. Braces stand for what only a node
    knows."""
    steps: Sometimes[int | None]
    """Only for an outside trainer: its steps, if they are known."""
    tokens: Sometimes[int | None]
    """Only for an outside trainer: its tokens, if they are known."""


class DryRunJson:
    stages: list[StageJob]
    """Every stage, in order."""
    warnings: list[str]
    """What is missing or could not be reached, such as an input file or the store."""
