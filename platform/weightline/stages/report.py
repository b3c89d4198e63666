"""The `report` stage: the verdict on a model, and all that a person needs to check it.

It is written again when the model, its scores or verdict, the parent's or champion's scores, the
description or a cluster's price changes. Its cost counts every attempt's GPUs, also of failed ones,
of stages that another recipe built first, and of the parent's and champion's evaluations. The
parent's training, CPUs and storage are not counted.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from weightline.base.progress import working
from weightline.job.build_context import BuildContext
from weightline.job.stage import PlanContext, Request, Stage, StageRef, Variant, Wanted, roles
from weightline.recipe.recipe import Recipe
from weightline.stages import STAGE_NAMES, side_stages
from weightline.stages.external.stage_selection import (
    exports,
    left_out,
    why_no_export,
)
from weightline.stages.releasing.champion import baselines, with_other_tokens
from weightline.stages.releasing.verdict import gate_problems, gates_of, judge
from weightline.stages.reporting.params import ReportParams
from weightline.store.manifest import Manifest, Metrics

PAGE = "report.html"


class Report(Stage[ReportParams]):
    name = "report"
    version = 1
    runs_on = "orchestrator"
    description = "One page with the verdict, curves, scores, samples, cost and lineage."
    kinds = frozenset({"matplotlib"})
    params_type = ReportParams
    judges = True

    def applies_to(self, recipe: Recipe) -> bool:
        return self.name not in left_out(recipe)

    def why_absent(self, recipe: Recipe) -> str | None:
        return why_no_export(recipe)

    def consumes(self, recipe: Recipe) -> Wanted:
        # The training itself, whose curves it shows.
        training = {"weights": StageRef(recipe.name, "weights")} if recipe.trains else {}
        model = roles("hf_export", "evaluation") if exports(recipe) else roles("evaluation")
        earlier = STAGE_NAMES[: STAGE_NAMES.index(self.name)]
        beside = {
            stage.name: StageRef(recipe.name, stage.name)
            for stage in side_stages()
            if stage.name in earlier and stage.applies_to(recipe)
        }
        return {**training, **model, **beside}

    def reads(self, recipe: Recipe) -> list[Any]:
        return [recipe.written_keys("release", "require", "no_worse_than")]

    def variants(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> dict[str, Variant]:
        return baselines(recipe, inputs, context)

    def problems(self, recipe: Recipe) -> Iterator[str]:
        return gate_problems(recipe)

    def request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[ReportParams]:
        # Pricing a cluster that it never ran on must not make a report stale.
        used, prices = {each.made.cluster for each in inputs.values()}, context.prices
        other_tokens = with_other_tokens(context.store, inputs)
        params = ReportParams(
            recipe=recipe.name,
            partition=recipe.partition,
            trial=bool(context.slot and context.slot.trial),
            description=recipe.description,
            verdict=judge(recipe, inputs, other_tokens) if gates_of(recipe) else None,
            training=inputs["weights"].key if recipe.trains else None,
            prices={name: prices[name] for name in prices if name in used} or None,
        )
        return Request(params, options={"prices": dict(prices)})

    @working("writing the report")
    def build(self, params: ReportParams, work: BuildContext) -> Metrics:
        from weightline.stages.reporting.compose import compose

        page, plots, metrics = compose(params, work)
        files = {PAGE: page.html().encode(), "report.md": page.markdown().encode()}
        files |= {plot.path: plot.png for plot in plots}
        work.out.outside_digest.update(files)
        # The digest says what was judged and how, and nothing of when, where or at what cost.
        judged = {role: each.manifest.digest for role, each in sorted(work.inputs.items())}
        verdict = params.verdict and params.verdict.model_dump(mode="json")
        files["verdict.json"] = json.dumps({"verdict": verdict, "of": judged}, indent=1).encode()
        for path, content in files.items():
            (work.out.folder / path).parent.mkdir(exist_ok=True)
            (work.out.folder / path).write_bytes(content)
        work.out.details["plots"] = {plot.title: plot.path for plot in plots}
        return metrics


STAGE = Report()
