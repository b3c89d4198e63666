"""The `init_checkpoint` stage, for initial weights in a trainer's own format."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from weightline.base.errors import StageFailed
from weightline.job.build_context import BuildContext
from weightline.job.stage import PlanContext, Request, Role, StageRef, Wanted
from weightline.ml.data.sources.local import sweep
from weightline.ml.models.files import pass_on
from weightline.ml.models.pretrained import ROLE, Pretrained, fetch_pretrained, locate
from weightline.ml.models.sharded_files import sharded_weights
from weightline.recipe.recipe import Recipe
from weightline.stages.external import stage_selection
from weightline.stages.external.adapters import adapter_named
from weightline.stages.external.adapters.base import Run
from weightline.stages.external.files import pin_folder
from weightline.stages.external.one_shot import OneShot, run_command
from weightline.stages.external.request import CommandParams
from weightline.stages.external.results import keep_logs_out_of_digest
from weightline.stages.parent_checkpoint import saved_files
from weightline.store.manifest import Manifest, Metrics, StoredFile


class CommandInitParams(CommandParams):
    pretrained: Pretrained | None = None
    """A hub model, for the command to convert."""
    step: int | None = None
    """Of the parent's training."""


class CommandInit(OneShot):
    section = "model"
    params_type = CommandInitParams

    @staticmethod
    def takes_over(recipe: Recipe) -> bool:
        return stage_selection.has_own_init(recipe)

    def consumes(self, recipe: Recipe) -> Wanted:
        inputs = self.written(recipe).consumes(recipe)
        if (parent := recipe.model.parent) and parent.step:
            inputs["parent"] = StageRef(
                parent.name, "weights"
            )  # Only the training has checkpoints.
        elif parent:
            role = "weights" if stage_selection.continues_weights(recipe) else "hf_export"
            inputs["parent"] = Role(role, parent.name)
        return inputs

    def problems(self, recipe: Recipe) -> Iterator[str]:
        yield from super().problems(recipe)
        if (folder := stage_selection.opaque_folder(recipe)) and not (
            folder.is_dir() and any(sweep(recipe.root, str(folder)))
        ):
            problem = "which is no folder with files. Name the folder of the initial weights."
            yield recipe.problem("model.from", f"is {recipe.model.source}, {problem}")

    def command_request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[CommandParams]:
        request, model = super().command_request(recipe, inputs, context), recipe.model
        params = CommandInitParams(**dict(request.params))
        if model.parent and model.parent.step:
            params = params.model_copy(update={"step": model.parent.step})
            files, obstacle = saved_files(recipe, inputs["parent"], context.store)
            options = {**request.options, "checkpoint": [file.model_dump() for file in files]}
            return Request(params, request.attachments, options, obstacle)
        if model.source and not model.parent:
            if isinstance(found := locate(recipe, "model.from"), Path):
                files = pin_folder(recipe, str(found), context, model.copy_files)
                request = replace(request, attachments={**request.attachments, ROLE: files})
            else:
                params = params.model_copy(update={"pretrained": found})
        return replace(request, params=params)

    def build(self, params: CommandParams, work: BuildContext) -> Metrics:
        assert isinstance(params, CommandInitParams)
        adapter, given = adapter_named(params.adapter), None
        start = work.inputs.get("parent") or work.inputs.get(ROLE)
        if start and params.step:
            start = start.beside(list(map(StoredFile.model_validate, work.options["checkpoint"])))
        parent = work.inputs["parent"] if params.step else None
        if (
            start
            and parent
            and (sharded_weights(start.files) or parent.manifest.params.get("lora"))
        ):
            from weightline.ml.models.saved_step import whole_model

            given = whole_model(parent, start, False, work)
        elif start:
            given = start.folder()
        elif params.pretrained:
            given = fetch_pretrained(params.pretrained, work, "model")
        if params.step:
            adapter.restore(Run({"output": str(given)}), params.step)
        if params.command:
            run_command(params, work, work.out.folder, init=given)
        else:
            assert start and given
            names = [p.relative_to(given).as_posix() for p in given.rglob("*") if p.is_file()]
            pass_on(given, names, start.files, work.out)
        if not (paths := keep_logs_out_of_digest(work.out, adapter)):
            raise StageFailed("model.command left nothing. Have it write its weights to {output}.")
        return {"files": len(paths)}
