"""What a run would submit. It asks no cluster, writes nothing, and can do without the store."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from weightline.base.errors import EmptyPartition, InputError, WeightlineError
from weightline.base.hashing import fingerprint
from weightline.base.secrets import redact, secret_values
from weightline.engine.plan import Decision, decide_all
from weightline.engine.resolver import Resolver
from weightline.engine.sizing import Sizer
from weightline.job.stage import StageRef
from weightline.job.task import Layout, Server, Task, attempts
from weightline.runtime.pruning import newest_checkpoint
from weightline.runtime.supervisor import launch_of, numbered
from weightline.stages import training_stage
from weightline.stages.external.back_end import CommandBackEnd, ShownCommand
from weightline.stages.external.checks import unused_keys
from weightline.store.manifest import Provenance

UNKNOWN_KEY = "KEY-NOT-YET-KNOWN"
UNKNOWN_RUN = "RUN-NOT-YET-KNOWN"
# A plain word, so that YAML and shell text stay valid wherever it lands.
_HIDDEN = "hidden"


@dataclass(frozen=True)
class StageSubmission:
    decision: Decision
    cluster: str | None = None
    """None for a stage that runs in the orchestrator, and so has no job."""
    language: str | None = None
    job: str | None = None
    command: ShownCommand | None = None
    """For a stage that runs a command of the user's."""


class DryRun:
    def __init__(self, resolver: Resolver, order: Sequence[StageRef]) -> None:
        self._resolver = resolver
        self.warnings: list[str] = []
        plan = self._plan(order)
        self._sizer = Sizer(resolver, patience=0, plan=plan)
        self.stages = [self._describe(decision) for decision in plan]

    def _plan(self, order: Sequence[StageRef]) -> list[Decision]:
        """What would refuse a run is only a warning here."""
        try:
            plan = decide_all(self._resolver, order)
            self._warn(*(str(each.refusal) for each in plan if each.refusal))
        except EmptyPartition as empty:
            plan = []
            self._warn(f"nothing would run: {empty}")
        except WeightlineError as error:
            reason = "the store or a source could not be read"
            plan = [Decision(self._resolver, ref, reason) for ref in order]
            self._warn(f"keys and reuse are unknown: {error}")
            self._warn(*(text for each in plan for text in each.back_end.problems(each.recipe)))
        return plan

    def _describe(self, decision: Decision) -> StageSubmission:
        if (placement := decision.placement) is None:
            return StageSubmission(decision)
        ref, stage, store = decision.ref, decision.stage, self._resolver.store
        cluster, size = placement.cluster, self._sizer.size(decision)
        if decision.status == "build":
            decision.back_end.check_layout(decision.recipe, placement.layout)
            # Sizes for machines that the cluster lacks would only point away from the cause.
            objection = decision.objection
            self._warn(*([objection] if objection else [*size.refusals, *size.warnings]))

        # A job only names its task, so the parameters, which may be unknown, don't show in it.
        task = Task(
            stage=stage.name,
            version=stage.version,
            key=decision.key or UNKNOWN_KEY,
            params={},
            made=Provenance(recipe=ref.recipe, dagster_run_id=UNKNOWN_RUN),
        )
        earlier = attempts(store, task.key) if decision.key else []
        number = earlier[-1].number + 1 if earlier else 1
        task = numbered(
            size.assign(placement.assign(task)), number, token=fingerprint(str(ref))[:8]
        )
        launch = launch_of(task, store, cluster, placement.compute)
        # `${TOKEN}` may have put a secret under any name, or into `pod_spec`. A key's id is no
        # secret, and may well be a word that the job needs.
        variables = {name: value for name, value in os.environ.items() if not name.endswith("_ID")}
        secrets = secret_values(variables, cluster.settings.secrets)
        env = {name: redact(value, secrets, _HIDDEN) for name, value in launch.env.items()}
        text = _server_comment(task.server, task.layout.nodes) if task.server else ""
        job = redact(text + cluster.describe(replace(launch, env=env)), secrets, _HIDDEN)
        if command := self._command(decision, placement.layout):
            words = [redact(word, secrets, _HIDDEN) for word in command.words]
            command = replace(command, words=words)
        return StageSubmission(decision, cluster.name, cluster.language, job, command)

    def _command(self, decision: Decision, layout: Layout) -> ShownCommand | None:
        if not isinstance(decision.back_end, CommandBackEnd):
            return None
        resolver, recipe, resume_step = self._resolver, decision.recipe, None
        if decision.stage.trains:
            self._warn(*unused_keys(recipe))
            if decision.status == "build" and decision.key and not resolver.fresh:
                saved = newest_checkpoint(resolver.store, decision.key)
                resume_step = saved.step if saved else None
        dataset = resolver.provided(recipe.name, "dataset", training_stage())
        try:
            return decision.back_end.show(recipe, layout, dataset, resume_step)
        except InputError as error:
            self._warn(str(error))
            return None

    def _warn(self, *texts: str) -> None:
        self.warnings = list(dict.fromkeys([*self.warnings, *texts]))


def _server_comment(server: Server, node: int) -> str:
    """A comment in both shell and YAML. A job only names its task, so it does not show this."""
    variables = [f"{name}={value}" for name, value in server.env.items()]
    command = shlex.join([*variables, server.python or "python", *server.arguments])
    text = f"Node {node} runs the {server.name} server, and the others wait for it:\n{command}"
    return "".join(f"# {line}\n" for line in text.splitlines())
