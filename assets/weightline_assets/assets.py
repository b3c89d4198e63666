"""One asset for each stage of each recipe. Each is a thin wrapper over `materialize_stage`."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import dagster as dg

from weightline.base.errors import InputError
from weightline.base.hashing import fingerprint
from weightline.engine.graph import code_versions, inputs_of, stages_of
from weightline.engine.partitions import depends_on_earlier
from weightline.engine.project import Project
from weightline.engine.settings import Settings
from weightline.job.stage import StageRef
from weightline.recipe.recipe import SETTINGS_FILE, Recipe
from weightline.stages import stage_named
from weightline_assets import SOURCES
from weightline_assets.checks import check_specs
from weightline_assets.metadata import fenced
from weightline_assets.partitions import partitions_def
from weightline_assets.steps import RESOURCE_KEY, failure, stage_step

_PREVIOUS = dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)


class _WithoutSettings(Project):
    """Keeps the recipes in view while the settings are broken. No run ever uses it."""

    settings = Settings()

    def cluster_name(self, recipe: Recipe, stage: str) -> str:
        return self.settings.default_cluster


def project_assets(project: Project) -> list[dg.AssetsDefinition]:
    """It reads the recipes, and neither the store nor any data."""
    assets = []
    try:
        _ = project.settings
    except InputError as error:
        assets.append(_error_asset(SETTINGS_FILE, str(error)))
        project = _WithoutSettings(project.root)
    graph = AssetGraph(project, project.recipe)
    for name in project.recipe_names():
        try:
            stages = stages_of(project.recipe(name))
            assets += graph.assets([StageRef(name, stage.name) for stage in stages])
        except InputError as error:
            assets.append(_error_asset(name, str(error)))
    return assets


class AssetGraph:
    """`recipe_named` gives recipes as they are written, with no partition filled in."""

    def __init__(self, project: Project, recipe_named: Callable[[str], Recipe]) -> None:
        self._recipe = recipe_named
        self._code_version = code_versions(recipe_named)
        self._is_ordered = functools.cache(functools.partial(depends_on_earlier, project))

    def assets(self, refs: Sequence[StageRef]) -> list[dg.AssetsDefinition]:
        """Those of the stages, and the source files that lead into them."""
        with_data = [self._recipe(name) for name, stage in refs if stage_named(stage).pins_sources]
        return [*map(self._sources, with_data), *map(self._stage, refs)]

    def _stage(self, ref: StageRef) -> dg.AssetsDefinition:
        recipe, stage = self._recipe(ref.recipe), stage_named(ref.stage)
        spec = dg.AssetSpec(
            key=list(ref),
            deps=list(self._deps(recipe, ref)),
            description="\n\n".join(filter(None, [stage.description, recipe.description])),
            group_name=_group(recipe),
            kinds=set(stage.kinds),
            code_version=self._code_version(ref),
            partitions_def=partitions_def(recipe),
            metadata={"recipe": recipe.place(""), "runs on": stage.runs_on},
        )
        checks = check_specs(recipe, ref) if stage.judges else []
        # Without a policy, Dagster submits a backfill's runs in the order of the alphabet.
        in_order = recipe.partitions and recipe.partitions.names and self._is_ordered(ref.recipe)
        policy = dg.BackfillPolicy.multi_run(1) if in_order else None
        return _define(spec, functools.partial(stage_step, ref), checks, policy)

    def _deps(self, recipe: Recipe, ref: StageRef) -> Iterator[dg.AssetDep]:
        stage = stage_named(ref.stage)
        upstreams = dict.fromkeys(inputs_of(recipe, stage).values())
        partitions = partitions_def(recipe)
        if recipe.partitions and self._is_ordered(ref.recipe):
            # Only the first stage waits, and all follow it. So a partition stays one run.
            first = StageRef(ref.recipe, stages_of(recipe)[0].name)
            if ref != first and not any(each.recipe == ref.recipe for each in upstreams):
                upstreams[first] = None
            elif ref == first and isinstance(partitions, dg.TimeWindowPartitionsDefinition):
                yield dg.AssetDep(list(ref), partition_mapping=_PREVIOUS)
        if stage.pins_sources:
            yield dg.AssetDep([ref.recipe, SOURCES])
        yield from (dg.AssetDep(list(upstream)) for upstream in upstreams)

    def _sources(self, recipe: Recipe) -> dg.AssetsDefinition:
        spec = dg.AssetSpec(
            key=[recipe.name, SOURCES],
            description="Your files as they are now. When they change, the corpus is unsynced.",
            # The UI refuses to materialize a group that holds an external asset.
            group_name="source_files",
            partitions_def=partitions_def(recipe),
            metadata={"recipe": recipe.place("data")},
        )
        return dg.AssetsDefinition(specs=[spec])


def identifier(name: str) -> str:
    """A name that Dagster accepts for a group or an op. Distinct names stay distinct."""
    plain = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return name if plain == name else f"{plain}_{fingerprint(name)[:4]}"


def _group(recipe: Recipe) -> str:
    return identifier(recipe.point_of or recipe.name)


def _error_asset(name: str, message: str) -> dg.AssetsDefinition:
    """Stands in for a broken file, which would otherwise take the whole project down."""
    spec = dg.AssetSpec(
        key=[name, "error"],
        description=f"This file can't be loaded.\n\n{fenced(message)}",
        group_name="broken_files",
        kinds={"yaml"},
    )

    def fail(context: dg.OpExecutionContext) -> Iterator[Any]:
        raise failure(message)

    return _define(spec, fail)


def _define(
    spec: dg.AssetSpec,
    step: Callable[[dg.OpExecutionContext], Iterator[Any]],
    checks: Sequence[dg.AssetCheckSpec] = (),
    backfill_policy: dg.BackfillPolicy | None = None,
) -> dg.AssetsDefinition:
    """Without the decorators: they take several times as long, and refuse a dot in a key."""
    recipe, stage = spec.key.path
    upstreams = {f"upstream_{number}": dep.asset_key for number, dep in enumerate(spec.deps)}
    check_outputs = {f"check_{number}": check for number, check in enumerate(checks)}
    # A run may select a gated asset without its checks, or the checks alone.
    out = dg.Out(dg.Nothing, is_required=not checks, code_version=spec.code_version)

    def compute(context: dg.OpExecutionContext, inputs: object) -> Iterator[Any]:
        yield from step(context)

    op = dg.OpDefinition(
        name=f"{identifier(recipe)}__{stage}",
        compute_fn=compute,
        ins=dict.fromkeys(upstreams, dg.In(dg.Nothing)),
        outs=dict.fromkeys(["result", *check_outputs], out),
        required_resource_keys={RESOURCE_KEY},
    )
    return dg.AssetsDefinition(
        specs=[spec],
        node_def=op,
        keys_by_input_name=upstreams,
        keys_by_output_name={"result": spec.key},
        check_specs_by_output_name=check_outputs,
        can_subset=bool(checks),
        backfill_policy=backfill_policy,
    )
