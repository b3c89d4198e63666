"""The job behind `evaluate.every_steps`: one checkpoint, exported and evaluated on a scratch disk.

It is no asset, and so is not among `STAGE_NAMES`. Only the scores are stored, and not the model.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from weightline.job.build_context import BuildContext, Output
from weightline.job.needs import Needs, Scale
from weightline.job.requirements import Requirement
from weightline.job.stage import Params, PlanContext, Request, Stage
from weightline.job.task import Task
from weightline.ml.evaluate.tasks import EvaluationParams
from weightline.ml.models.files import CHAT_FILE, TEMPLATE_FILE
from weightline.recipe.recipe import Recipe
from weightline.stages import CHECKPOINT_SCORES
from weightline.stages.evaluation import STAGE as EVALUATION
from weightline.stages.hf_export import STAGE as EXPORT
from weightline.stages.hf_export import ExportParams
from weightline.store.checkpoints import Checkpoint
from weightline.store.manifest import Manifest, Metrics, Provenance, StoredFile, content_digest

_TRAINING_ROLES = ("dataset", "init_checkpoint", "tokenizer")


class ScoringParams(Params):
    export: ExportParams
    evaluation: EvaluationParams
    training: dict[str, Any] = {}
    """Its parameters."""
    step: int = 0
    checkpoint: str = ""
    """Its digest."""


class CheckpointScoring(Stage[ScoringParams]):
    """Its inputs are the training's."""

    name = CHECKPOINT_SCORES
    version = 1
    runs_on = "gpu"
    description = "The scores of one checkpoint."
    params_type = ScoringParams

    def request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[ScoringParams]:
        """What all of a training's checkpoints have in common."""
        start, weights = inputs["init_checkpoint"], _weights_to_be(inputs)
        export = EXPORT.request(recipe, {**inputs, "weights": weights}, context)
        limit = recipe.train.max_length or start.details.get("max_length")
        config = [file for file in start.files if file.path == "config.json"]
        model = _export_to_be(weights, [*config, *weights.files], {"max_length": limit})
        # Without a GPU in the context it is scored in `model.dtype`, so all steps are alike.
        evaluation = EVALUATION.request(recipe, {**inputs, "hf_export": model}, context)
        return Request(
            ScoringParams(export=export.params, evaluation=evaluation.params),
            {**export.attachments, **evaluation.attachments},
            {**export.options, **evaluation.options},
        )

    def for_checkpoint(
        self, request: Request[ScoringParams], training: dict[str, Any], checkpoint: Checkpoint
    ) -> Request[ScoringParams]:
        digest = content_digest(checkpoint.files)
        own = {"training": training, "step": checkpoint.step, "checkpoint": digest}
        files = {"checkpoint": [file.model_dump() for file in checkpoint.files]}
        params = request.params.model_copy(update=own)
        return replace(request, params=params, options={**request.options, **files})

    def requirements(self, recipe: Recipe) -> Iterator[Requirement]:
        yield from EXPORT.requirements(recipe)
        yield from EVALUATION.requirements(recipe)

    def needs(self, recipe: Recipe, scale: Scale) -> Needs:
        export, evaluation = EXPORT.needs(recipe, scale), EVALUATION.needs(recipe, scale)
        memory = max(export.memory or 0, evaluation.memory or 0)
        disk = (export.disk or 0) + (evaluation.disk or 0)
        return Needs(evaluation.cpus, memory or None, disk or None)

    def with_less_memory(self, task: Task) -> Task | None:
        as_evaluation = task.model_copy(update={"params": task.params["evaluation"]})
        smaller = EVALUATION.with_less_memory(as_evaluation)
        return smaller and task.model_copy(update={"options": smaller.options})

    def build(self, params: ScoringParams, work: BuildContext) -> Metrics:
        out, scratch = Output(work.scratch / "exported"), work.scratch / "exporting"
        out.folder.mkdir()
        scratch.mkdir()
        trained_on = {role: work.inputs[role].manifest for role in _TRAINING_ROLES}
        manifest = _weights_to_be(trained_on).model_copy(update={"params": params.training})
        # It has no files yet. The export takes them from the checkpoint that the options name.
        weights = work.inputs["init_checkpoint"].unstored(manifest, scratch)
        inputs = {**work.inputs, "weights": weights}
        if not params.training.get("lora"):  # An export takes it for an adapter's base.
            del inputs["init_checkpoint"]
        EXPORT.build(params.export, replace(work, inputs=inputs, out=out, scratch=scratch))
        export = weights.unstored(_export_to_be(manifest, [], out.details), out.folder)
        evaluated = replace(work, inputs={**work.inputs, "hf_export": export})
        return EVALUATION.build(params.evaluation, evaluated)


def _weights_to_be(inputs: Mapping[str, Manifest]) -> Manifest:
    """What is known of the weights before they exist: their lineage and their chat files."""
    chat = [file for file in inputs["dataset"].files if file.path in (CHAT_FILE, TEMPLATE_FILE)]
    return Manifest(
        stage="weights",
        version=0,
        key="unstored-weights",
        digest="",
        params={},
        inputs={role: inputs[role].as_input() for role in _TRAINING_ROLES},
        folder="unstored",
        files=chat,
        metrics={},
        made=Provenance(recipe=""),
    )


def _export_to_be(weights: Manifest, files: list[StoredFile], details: dict[str, Any]) -> Manifest:
    inputs = {"weights": weights.as_input(), "tokenizer": weights.inputs["tokenizer"]}
    own = {"stage": "hf_export", "key": "unstored-export", "params": {}, "inputs": inputs}
    return weights.model_copy(update={**own, "files": files, "details": details})


STAGE = CheckpointScoring()
