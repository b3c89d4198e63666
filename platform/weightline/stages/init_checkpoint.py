"""The `init_checkpoint` stage: the weights that training starts from."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from weightline.base.progress import working
from weightline.job.build_context import BuildContext
from weightline.job.needs import CORES_PER_PROCESS, TORCH_BYTES, Needs, Scale, cores_for_model
from weightline.job.stage import (
    NamedFiles,
    Params,
    PlanContext,
    Request,
    Role,
    Stage,
    StageRef,
    Wanted,
    roles,
)
from weightline.ml.export import chat_defaults
from weightline.ml.models.architecture import Architecture, check_model
from weightline.ml.models.context_length import check_length, context_of
from weightline.ml.models.heads import head_of, head_problems
from weightline.ml.models.pretrained import (
    Pretrained,
    locate,
    own_tokenizer,
    pretrained_problems,
    pretrained_request,
)
from weightline.ml.models.sharded_files import files_of_the_model
from weightline.ml.models.tokenizer_files import sample_of_tokens
from weightline.recipe.recipe import Recipe
from weightline.stages.external.adapters import adapter_named
from weightline.stages.external.init_checkpoint import CommandInit
from weightline.stages.external.request import command_settings
from weightline.stages.external.stage_selection import (
    left_out,
    opaque_folder,
)
from weightline.stages.parent_checkpoint import saved_files
from weightline.store.cache import DEFAULT_LIMIT
from weightline.store.manifest import Input, Manifest, Metrics
from weightline.store.store import Store


class RandomWeights(Params):
    architecture: Architecture
    seed: int
    dtype: str


class InitParams(Params):
    random: RandomWeights | None = None
    pretrained: Pretrained = Pretrained()
    step: int | None = None
    """Of the parent's training."""
    score_head_seed: int | None = Field(None, exclude_if=lambda seed: seed is None)
    """Set if the model is to score texts. One that does not yet gets a head with this seed."""


class InitCheckpoint(Stage[InitParams]):
    name = "init_checkpoint"
    version = 1
    runs_on = "cpu"
    loads_models = True
    description = "Seeded random weights, or a pinned copy of a pretrained model."
    kinds = frozenset({"pytorch", "huggingface"})
    params_type = InitParams
    external = CommandInit
    continues = True

    def applies_to(self, recipe: Recipe) -> bool:
        return self.name not in left_out(recipe)

    def consumes(self, recipe: Recipe) -> Wanted:
        wanted = roles("tokenizer")
        if (parent := recipe.model.parent) and parent.step:
            # Only the training itself has checkpoints.
            wanted["parent"] = StageRef(parent.name, "weights")
        elif parent:
            wanted["parent"] = Role("hf_export", parent.name)
        return wanted

    def continued_inputs(self, export: Manifest) -> Mapping[str, Role | Input]:
        return {"tokenizer": Role("tokenizer"), "parent": export.as_input()}

    def training_values(self, recipe: Recipe) -> dict[str, Any]:
        return recipe.written_by_name("model")

    def reads(self, recipe: Recipe) -> list[Any]:
        model = recipe.written("model") or {}
        return [
            {key: value for key, value in model.items() if key != "attn_implementation"},
            recipe.model.source or recipe.train.seed,
            recipe.written_keys("partitions", "continue_from"),
            *command_settings(recipe, "model"),
            *([recipe.train.seed] if recipe.objective.head == "score" else []),
        ]

    def recorded_keys(self) -> Sequence[str]:
        return "model.command", "model.config"

    def named_files(self, recipe: Recipe) -> Iterator[NamedFiles]:
        source = None if recipe.model.parent else recipe.model.source
        if source and isinstance(locate(recipe, "model.from"), Path):
            yield NamedFiles("model.from", source, "folder" if opaque_folder(recipe) else "chosen")

    def problems(self, recipe: Recipe) -> Iterator[str]:
        yield from pretrained_problems(recipe, "model.from")
        yield from head_problems(recipe)

    def preflight(self, recipe: Recipe) -> None:
        check_model(recipe)

    def request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[InitParams]:
        model = recipe.model
        seed = recipe.train.seed if head_of(recipe) == "score" else None
        if "parent" in inputs:
            check_length(recipe, inputs["parent"].details)
            source = Pretrained(trust_remote_code=model.trust_remote_code)
            step = (
                model.parent.step if model.parent and inputs["parent"].stage == "weights" else None
            )
            params = InitParams(pretrained=source, step=step, score_head_seed=seed)
            if params.step:
                return _from_checkpoint(recipe, params, inputs["parent"], context.store)
            return Request(params)
        if model.source:
            source, attachments = pretrained_request(recipe, "model.from", context, "model")
            params = InitParams(pretrained=source, score_head_seed=seed)
            return Request(params, attachments, _tokenizer_options(recipe))
        rows, tokens = model.config.get("vocab_size"), inputs["tokenizer"].metrics["vocab_size"]
        if isinstance(rows, int) and rows < tokens:
            problem = f"is {rows}, but the tokenizer has {tokens} tokens. Remove it."
            raise recipe.error("model.config.vocab_size", problem)
        random = RandomWeights(
            architecture=Architecture.of(recipe), seed=recipe.train.seed, dtype=model.dtype
        )
        return Request(InitParams(random=random, score_head_seed=seed))

    def needs(self, recipe: Recipe, scale: Scale) -> Needs:
        """Random weights are made whole. Those of an existing model pass through part by part."""
        if (model := scale.model()) is None:
            return Needs(CORES_PER_PROCESS)
        cores, size = cores_for_model(model), model.loaded
        if not recipe.model.source:
            return Needs(cores, TORCH_BYTES + size, size, least_memory=size, least_disk=size)
        files: float = scale.bytes_of("parent") or size
        if head_of(recipe) == "score":  # It is written anew, with its head.
            files *= 2
        if (parent := recipe.model.parent) and parent.step:
            # At most two copies in float32: the shards' weights, and the joined model. ZeRO's
            # shards are three times as large, and pass through the cache.
            copy = 4 * model.parameters
            files = 2 * copy + scale.on_disk(min(3 * copy, DEFAULT_LIMIT))
            if recipe.other(parent.name).train.lora:  # Merging takes what it takes an export.
                return Needs(cores, TORCH_BYTES + 5 * model.largest_part, disk=files)
        return Needs(cores, TORCH_BYTES + 3 * model.largest_part, disk=files)

    @working("preparing the model")
    def build(self, params: InitParams, work: BuildContext) -> Metrics:
        from weightline.ml.models.initial import copy_existing, write_probe, write_random

        work.out.final_folders += [work.out.folder, work.scratch]
        if random := params.random:
            scores = params.score_head_seed is not None
            model = write_random(random.architecture, random.seed, random.dtype, work, scores)
        else:
            model = copy_existing(params.pretrained, work, params.score_head_seed)
        parent = work.inputs.get("parent")
        if parent and parent.manifest.params.get(chat_defaults.PARAMETER):
            chat_defaults.remove_defaults(work.out.folder)  # This recipe's export gets its own.
        write_probe(model, work)
        work.out.details.update(context_of(model.config), model_type=model.config.model_type)
        return {"parameters": model.num_parameters()}


def _tokenizer_options(recipe: Recipe) -> dict[str, Any]:
    """What lets the worker check `tokenizer.from`. It gets no more of a folder than the model."""
    if not recipe.tokenizer.source:
        return {}
    if folder := own_tokenizer(recipe):
        return {"own_tokens": sample_of_tokens(folder)}
    return {"has_other_tokenizer": True}


def _from_checkpoint(
    recipe: Recipe, params: InitParams, weights: Manifest, store: Store
) -> Request[InitParams]:
    """The parent's weights and the step make the key, so reuse outlasts the checkpoint."""
    saved, obstacle = saved_files(recipe, weights, store)
    # An outside trainer's checkpoint keeps its folder.
    folder = adapter_named(weights.params.get("adapter")).path_of(Path(), params.step or 0)
    renamed = [f.model_copy(update={"path": f.path.removeprefix(f"{folder}/")}) for f in saved]
    wanted = files_of_the_model([file.path for file in renamed])
    files = [file.model_dump() for file in renamed if file.path in wanted]
    return Request(params, options={"checkpoint": files} if files else {}, obstacle=obstacle)


STAGE = InitCheckpoint()
