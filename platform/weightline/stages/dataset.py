"""The `dataset` stage: the corpus as tokens."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightline.base.errors import InputError
from weightline.base.progress import working
from weightline.job.build_context import BuildContext
from weightline.job.needs import GB, Needs, Scale, cores_for_text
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
from weightline.job.task import Task
from weightline.ml.data.chat.settings import (
    ExampleParams,
    example_length,
    example_params,
    given_template,
)
from weightline.ml.data.readers.formats import corpus_reader_version, is_text
from weightline.ml.data.sources.local import locate
from weightline.ml.data.split import Selection
from weightline.ml.objectives import OBJECTIVES
from weightline.recipe.recipe import Recipe
from weightline.stages.corrections import (
    held_only_conversations,
    key_of,
    unless_right_before,
    was_read_right,
)
from weightline.store.cache import DEFAULT_LIMIT
from weightline.store.manifest import Manifest, Metrics
from weightline.store.store import Store


class DatasetParams(Params):
    selection: Selection
    max_tokens: int | None
    validation_max_tokens: int
    examples: ExampleParams | None = None
    """None for pretraining."""
    reader_version: int | None = None
    """Set only if an earlier release may have misread such files."""
    checks_for_held_out_copies: bool | None = None
    """None where the split itself keeps equal files and rows on one side."""
    trains_every_turn: bool | None = None
    """Set only where the store has a doubtful data set of an earlier release in its place."""


class DatasetStage(Stage[DatasetParams]):
    name = "dataset"
    version = 1
    runs_on = "cpu"
    description = "Training and held-out tokens: Megatron's .bin/.idx, or examples in Parquet."
    kinds = frozenset({"python", "numpy"})
    params_type = DatasetParams

    def applies_to(self, recipe: Recipe) -> bool:
        return recipe.data is not None

    def consumes(self, recipe: Recipe) -> Wanted:
        wanted = roles("corpus", "tokenizer")
        # For its chat template, which is known long before its weights are.
        parent = recipe.parent if recipe.objective.reads_rows else None
        if parent and parent.objective.reads_rows:
            wanted["parent"] = Role("dataset", parent.name)
        return wanted

    def reads(self, recipe: Recipe) -> list[Any]:
        keys = ("objective", "max_length", "eos_token", "assistant_only_loss", "packing")
        return [
            recipe.written("data"),
            recipe.objective.reads_rows and recipe.written_keys("train", *keys),
        ]

    def recorded_keys(self) -> Sequence[str]:
        return "data.system_prompt", "data.chat_template", "data.chat_template_kwargs"

    def named_files(self, recipe: Recipe) -> Iterator[NamedFiles]:
        template = recipe.data and recipe.data.chat_template  # A file's name, or the text itself.
        if template and os.path.isfile(locate(recipe.root, template)):  # noqa: PTH113 - Path's may raise.
            yield NamedFiles("data.chat_template", template)

    def processes(self, recipe: Recipe) -> tuple[bool, str]:
        if recipe.objective.reads_rows:
            return False, f"as one process for {recipe.train.objective}"
        return True, "as one process on each node"

    def problems(self, recipe: Recipe) -> Iterator[str]:
        try:
            given_template(recipe)
        except InputError as error:
            yield str(error)

    def request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[DatasetParams]:
        assert recipe.data
        examples = None
        options: dict[str, str | bool] = {}
        if row_format := OBJECTIVES[recipe.train.objective].rows:
            length = example_length(recipe, inputs["tokenizer"])
            examples = example_params(recipe, row_format.purpose(recipe), length)
            options["template"] = f"{recipe.place('data.chat_template')}: data.chat_template"
            options["default_length"] = recipe.train.max_length is None
            options["plain_prompts"] = recipe.data.plain_prompts
        data, corpus, store = recipe.data, inputs["corpus"], context.store
        params = DatasetParams(
            selection=Selection.of(recipe.data),
            max_tokens=recipe.data.max_tokens,
            validation_max_tokens=recipe.data.validation_max_tokens,
            examples=examples,
            reader_version=corpus_reader_version(data, corpus),
            checks_for_held_out_copies=_may_hold_copies(recipe, corpus) or None,
        )
        contents = [file.sha256 or file.version for file in corpus.files]

        def corrected(params: DatasetParams) -> Request[DatasetParams]:
            return unless_right_before(
                self,
                Request(params, options=options),
                inputs,
                store,
                reader_version=lambda: was_read_right(data, corpus, store),
                # Copies that differ in their bytes are found by the evaluation.
                checks_for_held_out_copies=lambda: len(set(contents)) == len(contents),
            )

        if examples and examples.prompts_are_turns and not recipe.objective.generates:
            plain = examples.model_copy(update={"prompts_are_turns": False})
            before = corrected(params.model_copy(update={"examples": plain}))
            if held_only_conversations(store.manifest(self.name, key_of(self, before, inputs))):
                return self._past_doubtful_rows(before, inputs, store)
        request = corrected(params)
        return self._past_doubtful_rows(request, inputs, store) if examples else request

    def _past_doubtful_rows(
        self, request: Request[DatasetParams], inputs: Mapping[str, Manifest], store: Store
    ) -> Request[DatasetParams]:
        """Only reading the rows shows whether they are of a kind that was trained wrongly."""
        from weightline.ml.data.chat.earlier_release import was_built_right

        anew = replace(
            request, params=request.params.model_copy(update={"trains_every_turn": True})
        )
        if store.manifest(self.name, key_of(self, anew, inputs)):
            return anew
        stored = store.manifest(self.name, key_of(self, request, inputs))
        return anew if stored and not was_built_right(stored, inputs["corpus"], store) else request

    def starts_own_processes(self, task: Task) -> bool:
        """Its nodes meet in the store, and so need neither torchrun nor torch."""
        return task.layout.nodes > 1

    def needs(self, recipe: Recipe, scale: Scale) -> Needs:
        """Text streams, so memory stops growing with it. Rows are kept on disk until the end."""
        text = (scale.bytes_of("corpus") or 0) // scale.layout.nodes
        cached = min(text, DEFAULT_LIMIT)
        written = 3 * text if recipe.objective.reads_rows else min(text, 10 * GB)
        memory = 1.5 * GB + min(4 * text, 3 * GB)
        return Needs(cores_for_text(text), memory, disk=0.1 * GB + cached + written)

    @working("tokenizing")
    def build(self, params: DatasetParams, work: BuildContext) -> Metrics:
        limits = params.max_tokens, params.validation_max_tokens
        if params.examples and (row_format := OBJECTIVES[params.examples.objective].rows):
            from weightline.ml.data.chat.build import build_example_dataset

            return build_example_dataset(
                row_format, params.examples, params.selection, *limits, work
            )
        from weightline.ml.data.pretraining.build import build_token_dataset

        checks = bool(params.checks_for_held_out_copies)
        return build_token_dataset(params.selection, *limits, checks, work)


def _may_hold_copies(recipe: Recipe, corpus: Manifest) -> bool:
    """Whether one file can be held out, or its end, while a copy is trained on."""
    assert recipe.data
    files = [file for file in corpus.files if not file.path.endswith(".idx")]
    if recipe.objective.reads_rows or len(files) < 2:
        return False
    by_position = recipe.data.held_out_share > 0 and any(map(is_text, files))
    return by_position or bool(recipe.data.validation_files)


STAGE = DatasetStage()
