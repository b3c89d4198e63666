"""A recipe with overrides. It is no asset, so it never becomes the asset's latest version."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import dagster as dg

from weightline.base.errors import EmptyPartition, WeightlineError
from weightline.engine.graph import build_order
from weightline.engine.resolver import Resolver
from weightline.engine.ui_overrides import check_ui_overrides
from weightline.recipe.overrides import Overrides
from weightline_assets.metadata import metadata_of
from weightline_assets.steps import RESOURCE_KEY, Engine, failure, materialize_stage

TRIAL_TAG = "weightline/trial"


# Not a `dg.Config`: its text fields also take `{env: NAME}`, and an error would show that value.
_CONFIG = {
    "recipe": dg.Field(str, description="The name of a recipe, or of a sweep's point."),
    "overrides": dg.Field([str], [], description="Each is KEY=VALUE, as in train.seed=7."),
    "data_fraction": dg.Field(float, 1.0, description="Train for this share of the steps."),
    # Not None, because the Launchpad shows only the keys that have a default.
    "partition": dg.Field(str, "", description="Its key. Default: the newest finished one."),
    "until": dg.Field(dg.Noneable(str), None, description="Stop after this stage."),
}


@dg.op(
    name="trial",
    config_schema=_CONFIG,
    required_resource_keys={RESOURCE_KEY},
    out=dg.Out(dg.Nothing),
)
def run_trial(context: dg.OpExecutionContext) -> None:
    """Build a variant of a recipe. Writing its values into the recipe later reuses the result."""
    config = context.op_config
    engine: Engine = getattr(context.resources, RESOURCE_KEY)
    resolver = engine.materializer.resolver
    try:
        if resolver.target is None:  # From the Launchpad; the command line has set these.
            resolver.target = config["recipe"]
            resolver.overrides = _overrides(config, resolver)
        order = build_order(resolver.recipe, config["recipe"], config["until"])
    except WeightlineError as error:
        raise failure(str(error)) from None
    engine.materializer.asked_for.update(order)
    metadata: dict[str, object] = {}
    for ref in order:
        try:
            result = materialize_stage(context, engine, ref)
        except EmptyPartition as empty:
            return context.add_output_metadata({"status": "skipped", "reason": str(empty)})
        context.log.info(f"{ref}: {result.status}, at {result.uri}")
        metadata |= metadata_of(result, resolver.project)
    context.add_output_metadata(metadata)


def _overrides(config: Mapping[str, Any], resolver: Resolver) -> Overrides:
    name, partition = config["recipe"], config["partition"] or None
    chosen = replace(
        resolver.overrides,
        settings=tuple(config["overrides"]),
        data_fraction=config["data_fraction"],
        partition=partition,
    )
    check_ui_overrides(resolver.project, name, chosen)
    if partitions := resolver.project.recipe(name, chosen).partitions:
        return replace(chosen, partition=partition or partitions.newest(datetime.now(UTC)))
    return chosen


@dg.job(name="weightline_trial", tags={TRIAL_TAG: "true"}, executor_def=dg.in_process_executor)
def trial_job() -> None:
    """Try a recipe with other values, or on a fraction of its steps. A trial is never released."""
    run_trial()
