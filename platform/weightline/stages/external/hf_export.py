"""The `hf_export` stage after an outside trainer: its own model, or its converter's.

The export is checked against the model that the command wrote, so that does not show that a
converter is right.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from weightline.base.errors import StageFailed
from weightline.job.build_context import BuildContext
from weightline.job.stage import PlanContext, Request, Wanted
from weightline.recipe.recipe import Recipe
from weightline.stages.external.adapters import adapter_named
from weightline.stages.external.adapters.base import Adapter
from weightline.stages.external.one_shot import OneShot, run_command
from weightline.stages.external.request import CommandParams
from weightline.store.manifest import Manifest, Metrics


class CommandExportParams(CommandParams):
    trust_remote_code: bool = False


class CommandExport(OneShot):
    section = "export"
    params_type = CommandExportParams

    @staticmethod
    def takes_over(recipe: Recipe) -> bool:
        return recipe.train.command is not None

    def consumes(self, recipe: Recipe) -> Wanted:
        return self.written(recipe).consumes(recipe, "weights", "tokenizer")

    def problems(self, recipe: Recipe) -> Iterator[str]:
        yield from super().problems(recipe)
        name = recipe.train.adapter
        if name and not (recipe.converter.command or adapter_named(name).writes_hf_model):
            problem = f"needs a converter, since {name} has a format of its own. Add a command."
            yield recipe.problem("export", problem)

    def command_request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[CommandParams]:
        request, trust = (
            super().command_request(recipe, inputs, context),
            recipe.model.trust_remote_code,
        )
        params = CommandExportParams(**dict(request.params), trust_remote_code=trust)
        options = {**request.options, "name": recipe.name, "description": recipe.description}
        return replace(request, params=params, options=options)

    def build(self, params: CommandParams, work: BuildContext) -> Metrics:
        assert isinstance(params, CommandExportParams)
        if params.command:
            run_command(params, work, converted := work.scratch / "converted")
            model = Adapter().hf_model(converted)
            fault = "export.command left no config.json in {output}. Write it with save_pretrained."
        else:
            model = adapter_named(params.adapter).hf_model(work.inputs["weights"].folder())
            fault = (
                "train.command left no whole transformers model in {output}. The weights are kept: "
                "add an export.command that converts or merges them, or set export: false."
            )
        if model is None:
            raise StageFailed(fault)

        from weightline.ml.export.folder import export_foreign

        return export_foreign(model, work, params.trust_remote_code)
