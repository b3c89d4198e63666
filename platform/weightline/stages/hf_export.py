"""The `hf_export` stage: a checked folder that `from_pretrained` loads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightline.base.progress import working
from weightline.job.build_context import BuildContext
from weightline.job.needs import CORES_PER_PROCESS, TORCH_BYTES, Needs, Scale, cores_for_model
from weightline.job.requirements import Requirement
from weightline.job.stage import (
    NamedFiles,
    Params,
    PlanContext,
    Request,
    Role,
    Stage,
    Wanted,
    roles,
)
from weightline.ml.export.chat_defaults import defaults_of, write_defaults
from weightline.ml.export.source import Source, pin_processor, source_of, was_like_source
from weightline.ml.models.loading import four_bit_requirements
from weightline.recipe.recipe import Recipe
from weightline.stages.corrections import key_of
from weightline.stages.external.hf_export import CommandExport
from weightline.stages.external.request import command_folder, command_settings
from weightline.stages.external.stage_selection import (
    exports,
    why_no_export,
)
from weightline.store.manifest import Manifest, Metrics, StoredFile


class ExportParams(Params):
    trust_remote_code: bool = False
    like_source: Source | None = None
    chat_defaults_in_template: bool | None = None
    """Set only for a model that was trained with a system prompt or a template's settings."""


class HfExport(Stage[ExportParams]):
    name = "hf_export"
    version = 1
    runs_on = "cpu"
    loads_models = True
    description = "A Hugging Face model with its tokenizer and card, checked against the weights."
    kinds = frozenset({"huggingface"})
    params_type = ExportParams
    external = CommandExport

    def applies_to(self, recipe: Recipe) -> bool:
        return exports(recipe)

    def why_absent(self, recipe: Recipe) -> str | None:
        return why_no_export(recipe)

    def consumes(self, recipe: Recipe) -> Wanted:
        weights = Role("weights" if recipe.trains else "init_checkpoint")
        base = ["init_checkpoint"] if recipe.train.lora else []
        return {"weights": weights, **roles("tokenizer", *base)}

    def reads(self, recipe: Recipe) -> list[Any]:
        written = [] if recipe.export is None else [recipe.written("export")]
        if recipe.converter.gguf:  # That key is another stage's.
            written = [own] if (own := recipe.written_keys("export", "command", "source")) else []
        return [*written, *command_settings(recipe, "export")]

    def makes_a_trial(self, recipe: Recipe) -> list[Any]:
        """Not `export: false`, which only ends the run early."""
        converter = recipe.converter
        return [converter.command, converter.source, *command_settings(recipe, "export")]

    def recorded_keys(self) -> Sequence[str]:
        return "export.command", "description"

    def named_files(self, recipe: Recipe) -> Iterator[NamedFiles]:
        return command_folder("export", recipe.converter.source)

    def requirements(self, recipe: Recipe) -> Iterator[Requirement]:
        """An adapter is merged into the rounded weights that it was trained on."""
        return four_bit_requirements(recipe)

    def request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[ExportParams]:
        has_defaults = bool(defaults_of(inputs["weights"], context.store))
        request = Request(
            ExportParams(
                trust_remote_code=recipe.model.trust_remote_code,
                chat_defaults_in_template=has_defaults or None,
            ),
            options={"name": recipe.name, "description": recipe.description},
        )
        return self._like_source(request, recipe, inputs, context)

    def _like_source(
        self,
        request: Request[ExportParams],
        recipe: Recipe,
        inputs: Mapping[str, Manifest],
        context: PlanContext,
    ) -> Request[ExportParams]:
        """With what it keeps of its source, unless an export that lacks none of it is stored."""
        store, start = context.store, inputs.get("init_checkpoint", inputs["weights"])
        if start.role == "weights":
            start = store.require(start.inputs["init_checkpoint"])
        if not (source := source_of(recipe, start)):
            return request
        processor = pin_processor(recipe, context)
        before = store.manifest(self.name, key_of(self, request, inputs))
        if before and not processor and was_like_source(before, start, source, store):
            return request
        params = request.params.model_copy(update={"like_source": source})
        return replace(request, params=params, attachments=processor)

    def needs(self, recipe: Recipe, scale: Scale) -> Needs:
        """The model passes through part by part. Its disk holds what it reads and writes."""
        if (model := scale.model()) is None:
            return Needs(CORES_PER_PROCESS)
        start = scale.bytes_of("init_checkpoint") or model.loaded
        if recipe.train.lora:  # It writes the merged model, and then that in its base's form.
            disk = scale.on_disk(start) + model.loaded + start
        else:
            disk = scale.on_disk(start + 4 * model.parameters) + start
        return Needs(cores_for_model(model), TORCH_BYTES + 5 * model.largest_part, disk)

    @working("exporting")
    def build(self, params: ExportParams, work: BuildContext) -> Metrics:
        from weightline.ml.export.folder import export

        work.out.final_folders.append(work.scratch)
        if files := work.options.get("checkpoint"):
            from weightline.ml.models.saved_step import as_finished

            saved = work.inputs["weights"].beside(list(map(StoredFile.model_validate, files)))
            weights = as_finished(work.inputs["weights"], saved, params.trust_remote_code, work)
            work = replace(work, inputs={**work.inputs, "weights": weights})
        metrics = export(work, params.trust_remote_code, params.like_source)
        if params.chat_defaults_in_template:
            weights = work.inputs["weights"]
            write_defaults(work.out.folder, defaults_of(weights.manifest, weights.records))
        return metrics


STAGE = HfExport()
