"""The `teacher` stage: a pinned copy of a teacher from the hub or a folder."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from weightline.base.errors import InputError
from weightline.job.build_context import BuildContext, Output
from weightline.job.needs import CORES_PER_PROCESS, TORCH_BYTES, Needs, Scale, cores_for_model
from weightline.job.stage import NamedFiles, Params, PlanContext, Request, Stage
from weightline.ml.data.tokenizer.given import copy_tokenizer
from weightline.ml.models.architecture import check_model
from weightline.ml.models.context_length import context_of
from weightline.ml.models.dimensions import dimensions_of
from weightline.ml.models.files import TEMPLATE_FILE, link_into, needed_files, pass_on
from weightline.ml.models.loading import WrongWeights
from weightline.ml.models.pretrained import (
    ROLE,
    Pretrained,
    fetch_pretrained,
    locate,
    pretrained_problems,
    pretrained_request,
)
from weightline.recipe.objective import TEACHER
from weightline.recipe.recipe import Recipe
from weightline.store.manifest import Manifest, Metrics

_OF_THE_TOKENIZER = "tokenizer_"


class TeacherParams(Params):
    pretrained: Pretrained
    tokenizer: Pretrained | None = None
    """Where that lies elsewhere, as a checkpoint's may."""


class Teacher(Stage[TeacherParams]):
    """A teacher that is a recipe needs no copy: the training reads that recipe's export."""

    name = TEACHER
    version = 1
    runs_on = "cpu"
    loads_models = True
    description = "A pinned copy of the model that the training learns from, with its vocabulary."
    kinds = frozenset({"pytorch", "huggingface"})
    params_type = TeacherParams

    def applies_to(self, recipe: Recipe) -> bool:
        teacher = recipe.further_models.get(TEACHER)
        return bool(teacher and not teacher.link)

    def why_absent(self, recipe: Recipe) -> str | None:
        return "train.teacher names no hub model or folder."

    def reads(self, recipe: Recipe) -> list[Any]:
        return [recipe.written_keys("train", "teacher", "teacher_revision")]

    def named_files(self, recipe: Recipe) -> Iterator[NamedFiles]:
        if self.applies_to(recipe) and isinstance(locate(_as_start(recipe), "model.from"), Path):
            yield NamedFiles("train.teacher", str(recipe.train.teacher))

    def problems(self, recipe: Recipe) -> Iterator[str]:
        for problem in pretrained_problems(_as_start(recipe), "model.from"):
            yield problem.replace(", or name one as tokenizer.from", "")  # That is the student's.

    def preflight(self, recipe: Recipe) -> None:
        check_model(_as_start(recipe))

    def request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[TeacherParams]:
        start = _as_start(recipe)
        model, files = pretrained_request(start, "model.from", context, "model")
        tokenizer, own_files = pretrained_request(start, "model.from", context, "tokenizer")
        return Request(
            TeacherParams(pretrained=model, tokenizer=None if tokenizer == model else tokenizer),
            files | {_OF_THE_TOKENIZER + role: each for role, each in own_files.items()},
            {"subject": recipe.problem("train.teacher", f"is {recipe.train.teacher}")},
        )

    def needs(self, recipe: Recipe, scale: Scale) -> Needs:
        """It passes through part by part."""
        if (model := scale.further_model(TEACHER)) is None:
            return Needs(CORES_PER_PROCESS)
        return Needs(cores_for_model(model), TORCH_BYTES + 3 * model.largest_part, model.loaded)

    def build(self, params: TeacherParams, work: BuildContext) -> Metrics:
        from weightline.ml.models.on_disk import load_on_disk
        from weightline.ml.models.stored_tensor import Scratch

        folder = fetch_pretrained(params.pretrained, work, "model")
        trust, disk = (
            params.pretrained.trust_remote_code,
            Scratch(work.scratch, work.report.advance),
        )
        try:
            model = load_on_disk(folder, disk, dtype="auto", trust_remote_code=trust)
        except WrongWeights as error:
            raise InputError(
                f"{work.options['subject']}: {error} Name a whole causal language model."
            ) from None
        stored = work.inputs[ROLE].files if ROLE in work.inputs else {}
        pass_on(folder, needed_files(folder, "model", trust), stored, work.out)
        _keep_vocabulary(params, work)
        work.out.details.update(context_of(model.config), shape=dimensions_of(model).model_dump())
        return {"parameters": model.num_parameters()}


def _as_start(recipe: Recipe) -> Recipe:
    return recipe.starting_from(recipe.further_models[TEACHER])


def _keep_vocabulary(params: TeacherParams, work: BuildContext) -> None:
    source = params.tokenizer or params.pretrained
    if (hub := work.out.details.get("hub")) and hub["name"] == source.name:
        source = source.model_copy(update={"revision": hub["commit"]})  # A branch may move.
    inputs = {
        role.removeprefix(_OF_THE_TOKENIZER): files
        for role, files in work.inputs.items()
        if role.startswith(_OF_THE_TOKENIZER)
    }
    out = Output(work.scratch / "tokenizer")
    copy_tokenizer(source, work.options["subject"], replace(work, inputs=inputs, out=out))
    template = [TEMPLATE_FILE] * (out.folder / TEMPLATE_FILE).exists()
    link_into(work.out.folder, out.folder, ["tokenizer.json", *template])


STAGE = Teacher()
