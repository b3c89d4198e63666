"""The `gguf` stage: the export as files for llama.cpp, each checked in it."""

from collections.abc import Iterator, Mapping
from typing import Any

from weightline.job.build_context import BuildContext
from weightline.job.needs import CORES_PER_PROCESS, GB, TORCH_BYTES, Needs, Scale, cores_for_model
from weightline.job.requirements import Requirement
from weightline.job.stage import Params, PlanContext, Request, Stage, Wanted, roles
from weightline.ml.export.gguf.llama_cpp import LlamaCpp
from weightline.recipe.recipe import Recipe
from weightline.store.manifest import Manifest, Metrics

_BYTES_PER_PARAMETER = {"f32": 4, "bf16": 2, "f16": 2}
_QUANTIZED_BYTES = 1.1


class GgufParams(Params):
    types: list[str]
    trust_remote_code: bool | None = None


class Gguf(Stage[GgufParams]):
    name = "gguf"
    version = 1
    runs_on = "cpu"
    loads_models = True
    description = "GGUF files of the export, each checked against it in llama.cpp."
    params_type = GgufParams

    @property
    def stands_beside(self) -> bool:
        return True

    def applies_to(self, recipe: Recipe) -> bool:
        return bool(recipe.converter.gguf)

    def why_absent(self, recipe: Recipe) -> str | None:
        return "it asks for no GGUF files. Add export: {gguf: [q8_0]}."

    def consumes(self, recipe: Recipe) -> Wanted:
        return roles("hf_export")

    def reads(self, recipe: Recipe) -> list[Any]:
        return [recipe.converter.gguf]

    def makes_a_trial(self, recipe: Recipe) -> list[Any]:
        """The model is the same, whichever files are made of it."""
        return []

    def preflight(self, recipe: Recipe) -> None:
        tools = LlamaCpp.find(recipe.problem("export.gguf", "").rstrip())

        from weightline.ml.export.gguf.support import check_support

        check_support(recipe, tools)

    def requirements(self, recipe: Recipe) -> Iterator[Requirement]:
        return LlamaCpp.requirements("export.gguf")

    def request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[GgufParams]:
        trust = recipe.model.trust_remote_code or None
        return Request(GgufParams(types=recipe.converter.gguf, trust_remote_code=trust))

    def needs(self, recipe: Recipe, scale: Scale) -> Needs:
        """llama.cpp copies a quantized model into its own layout, and maps any other."""
        if (model := scale.model()) is None:
            return Needs(CORES_PER_PROCESS)
        export = scale.bytes_of("hf_export") or model.loaded
        each = (_BYTES_PER_PARAMETER.get(kind, _QUANTIZED_BYTES) for kind in recipe.converter.gguf)
        disk = scale.on_disk(export) + export + model.parameters * sum(each) + GB
        held = max(5 * model.largest_part, _QUANTIZED_BYTES * model.parameters)
        return Needs(cores_for_model(model), 2 * TORCH_BYTES + held, disk)

    def build(self, params: GgufParams, work: BuildContext) -> Metrics:
        from weightline.ml.export.gguf.files import make_files

        return make_files(params.types, bool(params.trust_remote_code), work)


STAGE = Gguf()
