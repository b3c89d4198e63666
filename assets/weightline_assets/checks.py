"""A recipe's gates, as blocking checks on its report."""

import math
import warnings
from collections.abc import Set

import dagster as dg

from weightline.base.errors import GateMissed
from weightline.engine.materialize import Materialized
from weightline.job.stage import StageRef
from weightline.recipe.recipe import Recipe
from weightline.stages.releasing.verdict import Verdict, gates_of
from weightline_assets.partitions import partitions_def

NOT_RELEASED = "not released"
NOT_RELEASED_TAG = "not_released"


def check_specs(recipe: Recipe, report: StageRef) -> list[dg.AssetCheckSpec]:
    with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):
        return [
            dg.AssetCheckSpec(
                gate.name,
                asset=list(report),
                description=gate.description,
                blocking=True,
                partitions_def=partitions_def(recipe),
            )
            for gate in gates_of(recipe)
        ]


def check_results(keys: Set[dg.AssetCheckKey], report: Materialized) -> list[dg.AssetCheckResult]:
    """A run reads the recipe anew, so a gate may have gone since the checks were defined."""
    if not keys:
        return []
    verdict = _verdict(report)
    judged = {check.name: check for check in verdict.checks} if verdict else {}
    results = unjudged({key for key in keys if key.name not in judged}, "It does not apply.")
    for key in sorted(keys):
        if check := judged.get(key.name):
            figures = {"value": check.value, "limit": check.limit}
            results.append(
                dg.AssetCheckResult(
                    asset_key=key.asset_key,
                    check_name=key.name,
                    passed=check.passed,
                    description=check.text,
                    metadata={
                        name: float(figure)
                        for name, figure in figures.items()
                        if figure is not None and math.isfinite(figure)
                    },
                )
            )
    return results


def unjudged(keys: Set[dg.AssetCheckKey], why: str) -> list[dg.AssetCheckResult]:
    """Dagster has no result between passed and failed, and a failure would stop the run."""
    return [
        dg.AssetCheckResult(
            asset_key=key.asset_key,
            check_name=key.name,
            passed=True,
            description=f"Not judged. {why}",
        )
        for key in sorted(keys)
    ]


def missed_gates(report: Materialized) -> GateMissed:
    verdict = _verdict(report)
    assert verdict
    subject = " ".join(filter(None, [report.ref.recipe, report.partition]))
    return verdict.refusal(subject, f"{report.uri}/report.html")


def tag_run(context: dg.OpExecutionContext, report: Materialized, passed: bool) -> None:
    """Short, to fit the run's row in a list. A re-execution inherits it, and can't remove it."""
    verdict = _verdict(report)
    if verdict and not passed:
        text = "; ".join(
            f"{check.metric} {check.value:.4g}, limit {check.limit:.4g}"
            if check.value is not None and check.limit is not None
            else check.text
            for check in verdict.checks
            if not check.passed
        )
        context.instance.add_run_tags(context.run_id, {NOT_RELEASED_TAG: text})
    elif NOT_RELEASED_TAG in context.run.tags:
        context.instance.add_run_tags(
            context.run_id, {NOT_RELEASED_TAG: "only in the original run"}
        )


def _verdict(report: Materialized) -> Verdict | None:
    values = report.manifest.params.get("verdict")
    return Verdict.model_validate(values) if values else None
