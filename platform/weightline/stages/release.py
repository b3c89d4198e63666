"""The `release` stage: an action. Its manifest notes that the recipe's record was acted on."""

import json
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from weightline.base.progress import working
from weightline.job.build_context import BuildContext
from weightline.job.stage import Params, PlanContext, Request, Stage, Variant, Wanted, roles
from weightline.recipe.recipe import Recipe
from weightline.recipe.release import HubRepo
from weightline.stages.external.stage_selection import (
    exports,
    why_no_export,
)
from weightline.stages.releasing import record, unity_catalog
from weightline.stages.releasing.champion import baselines, with_other_tokens
from weightline.stages.releasing.copies import copies_of
from weightline.stages.releasing.publisher import Publisher, is_shown
from weightline.stages.releasing.record import Target
from weightline.stages.releasing.verdict import Verdict, gate_problems, judge
from weightline.store.history import History, Slot
from weightline.store.manifest import Input, Manifest, Metrics
from weightline.store.store import Store
from weightline.tracking.connection import is_databricks

_OUT_OF_STEP = "MLflow or the Hub must be updated, as after a move"


class ReleaseParams(Params):
    recipe: str
    """Unlike work, an action is not shared between recipes."""
    project: str | None = None
    """Nor between projects. None for the one in whose folder the store lies."""
    partition: str | None = None
    alias: str
    hub: HubRepo | None = None
    verdict: Verdict
    follows: str | None = None
    """The action before. With it, going back to an earlier model is a new action."""


class Release(Stage[ReleaseParams]):
    name = "release"
    version = 2
    runs_on = "orchestrator"
    description = "An MLflow model version with its alias, for a model that passed its gates."
    kinds = frozenset({"mlflow"})
    params_type = ReleaseParams
    acts = True

    def applies_to(self, recipe: Recipe) -> bool:
        return recipe.release is not None and not recipe.point_of and exports(recipe)

    def why_absent(self, recipe: Recipe) -> str | None:
        return None if exports(recipe) else why_no_export(recipe)

    def consumes(self, recipe: Recipe) -> Wanted:
        return roles("hf_export", "evaluation", "report")

    def reads(self, recipe: Recipe) -> list[Any]:
        return [recipe.written("release")]

    def on_reuse(self, recipe: Recipe) -> None:
        for copy in copies_of(recipe.project, recipe.name):
            copy.unlink_from_store()

    def variants(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> dict[str, Variant]:
        """None, unless another model has become champion since the report judged this one."""
        if not (recipe.release and recipe.release.no_worse_than):
            return {}
        if (champion := baselines(recipe, inputs, context).get("champion")) is None:
            return {}
        reported = inputs["report"].inputs.get("champion")
        judged = context.store.require(reported).inputs["hf_export"] if reported else None
        is_same = judged and judged.digest == champion.inputs["hf_export"].digest
        return {} if is_same else {"champion": champion}

    def problems(self, recipe: Recipe) -> Iterator[str]:
        assert recipe.release
        yield from gate_problems(recipe)
        if {":", "@"} & set(recipe.name):
            yield recipe.problem(
                "release", "needs a name that MLflow can load. Rename the recipe, without : or @."
            )
        if is_databricks(recipe.project.tracking_uri):
            yield from unity_catalog.problems(recipe)
        file = PurePath(recipe.place("release.hub.repo").rpartition(":")[0])
        inherited = recipe.extends and file.parent.name == "recipes" and file.stem != recipe.name
        if recipe.release.hub and inherited:
            yield recipe.problem(
                "release.hub.repo",
                f"is inherited by {recipe.name}, whose model would replace the one there. "
                f"In {recipe.name}, name a repository or set release.hub to null.",
            )

    def preflight(self, recipe: Recipe) -> None:
        if recipe.release and recipe.release.hub:
            from weightline.stages.releasing.hub import Hub, refuse_shared_repository

            refuse_shared_repository(recipe)
            Hub(recipe.release.hub, Target.of(recipe).hub_subject).check()

    def request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[ReleaseParams]:
        assert recipe.release
        store, export, target = context.store, inputs["hf_export"], Target.of(recipe)
        # The evaluation's key has this export's digest in it, so it is of no other model.
        assert inputs["evaluation"].inputs["hf_export"].digest == export.digest
        ledger, report = record.read_ledger(store, recipe.name), inputs["report"]
        settled = ledger.settled(target, export.digest)
        if settled:
            verdict = Verdict.model_validate(report.params.get("verdict") or {"checks": []})
        else:  # Not the report's verdict: that of a frozen partition knows no later gate.
            rivals = report.inputs.keys() & {"parent", "champion"}
            judged = {role: store.require(report.inputs[role]) for role in rivals} | dict(inputs)
            verdict = judge(recipe, judged, with_other_tokens(store, judged))
        params = ReleaseParams(
            recipe=recipe.name,
            partition=recipe.partition,
            alias=recipe.release.alias,
            hub=recipe.release.hub,
            verdict=verdict,
        )
        own = {"project": None if store.is_private else store.owner.name, "follows": None}
        reason = ""  # The changed model, report or setting says enough.
        if last := _last_action(store, recipe):
            is_repeated = _is_repeated(last, params, inputs)
            is_done = is_repeated and settled and is_shown(recipe.project, target, ledger)
            if is_repeated:
                reason = _OUT_OF_STEP if settled else "another model was released since"
            before = {name: last.params.get(name) for name in own}
            own = before if is_done else own | {"follows": last.key}
        params = params.model_copy(update=own)
        options = {"target": target.model_dump(mode="json")}
        return Request(params, options=options, reasons={"follows": reason})

    @working("releasing")
    def build(self, params: ReleaseParams, work: BuildContext) -> Metrics:
        assert work.project
        project, target = work.project, Target(**work.options["target"])
        export, report = work.inputs["hf_export"].manifest, work.inputs["report"].manifest
        if not params.verdict.passed:
            subject = params.recipe + (f" ({params.partition})" if params.partition else "")
            raise params.verdict.refusal(subject, f"{project.store.uri(report)}/report.html")
        wanted = record.Release(
            alias=params.alias,
            partition=params.partition,
            export=export.as_input(),
            evaluation=work.inputs["evaluation"].manifest.as_input(),
            report=report.as_input(),
            champion=_compared_with(work),
        )
        with Publisher.locked(project, target, work.report) as publisher:
            release, ledger = publisher.release(wanted), publisher.ledger
        work.report.note(ledger.outcome(target, release))
        registered = project.registered_name(target.name)
        work.out.details["model_uri"] = f"models:/{registered}/{release.version}"
        if ledger.pushed and ledger.pushed.digest == export.digest:
            work.out.details["pushed"] = ledger.pushed.model_dump(include={"url", "commit"})
        noted = {"export": export.digest, "version": release.version}
        (work.out.folder / "release.json").write_text(json.dumps(noted, indent=1))
        return {"version": release.version}


def _last_action(store: Store, recipe: Recipe) -> Manifest | None:
    slot = Slot(recipe=recipe.name, stage="release", partition=recipe.partition)
    entry = History(store).current(slot)
    return store.manifest("release", entry.artifact.key) if entry else None


def _is_repeated(last: Manifest, params: ReleaseParams, inputs: Mapping[str, Manifest]) -> bool:
    asked = last.params | {"follows": None, "project": None}
    before = asked, {role: each.digest for role, each in last.inputs.items()}
    return before == (params.model_dump(mode="json"), {r: e.digest for r, e in inputs.items()})


def _compared_with(work: BuildContext) -> Input | None:
    champion, report = work.inputs.get("champion"), work.inputs["report"]
    if champion is None and "champion" in report.manifest.inputs:
        champion = report.upstream("champion")
    return champion.manifest.inputs["hf_export"] if champion else None


STAGE = Release()
