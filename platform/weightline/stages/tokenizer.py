"""The `tokenizer` stage: trained on the corpus, or taken from a model, a folder or a recipe."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from weightline.base.progress import working
from weightline.job.build_context import BuildContext
from weightline.job.needs import CORES_PER_PROCESS, GB, Needs, Scale, cores_for_text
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
from weightline.job.task import attempts
from weightline.ml.data.chat.settings import Purpose
from weightline.ml.data.readers.formats import corpus_reader_version
from weightline.ml.data.split import Selection
from weightline.ml.data.tokenizer.given import (
    add_tokens,
    copy_tokenizer,
    has_tokens,
    overlooked_template,
    special_tokens_of,
)
from weightline.ml.models.pretrained import (
    Key,
    Pretrained,
    locate,
    pretrained_problems,
    pretrained_request,
)
from weightline.ml.objectives import OBJECTIVES
from weightline.recipe.data import DEFAULT_VOCAB_SIZE
from weightline.recipe.model import recipe_reference
from weightline.recipe.recipe import Recipe
from weightline.stages.corrections import key_of, unless_right_before, was_read_right
from weightline.stages.external.stage_selection import (
    inherits_tokenizer,
    left_out,
)
from weightline.store.cache import DEFAULT_LIMIT
from weightline.store.manifest import Input, Manifest, Metrics
from weightline.store.store import Store


class TokenizerParams(Params):
    """`vocab_size` and `selection` train one, `pretrained` names one, and none takes a parent's."""

    vocab_size: int | None = None
    selection: Selection | None = None
    pretrained: Pretrained | None = None
    rows: Purpose | None = None
    """Set if the corpus holds examples, not documents."""
    special_tokens: list[str] | None = None
    """Those that the recipe spells. A given tokenizer gains the ones that it lacks."""
    reader_version: int | None = None
    """Set only if an earlier release may have misread such files."""
    reads_chat_template_json: bool | None = None
    """Set only where an earlier release overlooked the template."""
    pattern: Literal["o200k"] | None = None
    """How a trained one cuts words. Unset for those that were trained before there was a choice."""


class TokenizerStage(Stage[TokenizerParams]):
    name = "tokenizer"
    version = 1
    runs_on = "cpu"
    description = "A Hugging Face tokenizer: trained on the training text, or taken as it is."
    kinds = frozenset({"python", "huggingface"})
    params_type = TokenizerParams
    continues = True

    def applies_to(self, recipe: Recipe) -> bool:
        return self.name not in left_out(recipe)

    def consumes(self, recipe: Recipe) -> Wanted:
        _, source = _given(recipe)
        if parent := recipe_reference(source):
            return {"parent": Role("tokenizer", parent.name)}
        return {} if source else roles("corpus")

    def continued_inputs(self, export: Manifest) -> Mapping[str, Role | Input]:
        return {"parent": export.inputs["tokenizer"]}

    def training_values(self, recipe: Recipe) -> dict[str, Any]:
        return recipe.written_by_name("tokenizer")

    def reads(self, recipe: Recipe) -> list[Any]:
        is_trained = not (recipe.model.source or recipe.tokenizer.source)
        reading = recipe.written_keys("data", "columns", "encoding", "validation", "mixture")
        return [
            recipe.written("tokenizer"),
            recipe.written_keys("model", "source", "revision"),
            is_trained and [reading, recipe.train.objective],
        ]

    def named_files(self, recipe: Recipe) -> Iterator[NamedFiles]:
        source = recipe.tokenizer.source
        is_given = source and not recipe_reference(source)
        if is_given and isinstance(locate(recipe, "tokenizer.from"), Path):
            yield NamedFiles("tokenizer.from", str(source))

    def problems(self, recipe: Recipe) -> Iterator[str]:
        key, source = _given(recipe)
        return pretrained_problems(recipe, key) if source else iter(())

    def request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[TokenizerParams]:
        request, store = self._request(recipe, inputs, context), context.store
        if request.params.vocab_size or not (tokens := special_tokens_of(recipe)):
            return request
        if has_tokens(store.manifest(self.name, key_of(self, request, inputs)), tokens, store):
            return request
        return replace(request, params=request.params.model_copy(update={"special_tokens": tokens}))

    def _request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[TokenizerParams]:
        key, source = _given(recipe)
        if "parent" in inputs:
            return Request(TokenizerParams())
        if source:
            pretrained, attachments = pretrained_request(recipe, key, context, "tokenizer")
            subject = recipe.problem(key, f"is {source}")
            params = TokenizerParams(pretrained=pretrained)
            request = Request(params, attachments, {"subject": subject})
            return self._with_template_read(request, context.store)
        assert recipe.data
        vocab_size = recipe.tokenizer.vocab_size or DEFAULT_VOCAB_SIZE
        row_format = OBJECTIVES[recipe.train.objective].rows
        rows = row_format.purpose(recipe) if row_format else None
        selection = Selection.of(recipe.data)
        data, corpus, store = recipe.data, inputs["corpus"], context.store
        version = corpus_reader_version(data, corpus)
        params = TokenizerParams(
            vocab_size=vocab_size, selection=selection, rows=rows, reader_version=version
        )
        earlier = unless_right_before(
            self,
            Request(params),
            inputs,
            store,
            reader_version=lambda: was_read_right(data, corpus, store),
        )
        return self._with_pattern(earlier, params, inputs, store)

    def _with_pattern(
        self,
        earlier: Request[TokenizerParams],
        params: TokenizerParams,
        inputs: Mapping[str, Manifest],
        store: Store,
    ) -> Request[TokenizerParams]:
        """Today's pattern, unless the store has trained on this text with the first one alone."""

        def is_known(**changes: Any) -> bool:
            """Its attempts outlast a repair, after which it must come out as its models had it."""
            key = key_of(self, Request(params.model_copy(update=changes)), inputs)
            return bool(store.manifest(self.name, key) or attempts(store, key))

        # One that may have misread its files keeps its pattern too, so it can come out the same.
        if not is_known(pattern="o200k") and (
            is_known() or (params.reader_version and is_known(reader_version=None))
        ):
            return earlier
        return Request(params.model_copy(update={"pattern": "o200k"}))

    def _with_template_read(
        self, request: Request[TokenizerParams], store: Store
    ) -> Request[TokenizerParams]:
        """The request under another key, if the tokenizer under its own lacks its template."""
        params = request.params.model_copy(update={"reads_chat_template_json": True})
        corrected = replace(request, params=params)
        if store.manifest(self.name, key_of(self, corrected, {})):
            return corrected
        stored = store.manifest(self.name, key_of(self, request, {}))
        given = [file.path for files in request.attachments.values() for file in files]
        return corrected if stored and overlooked_template(stored, given) else request

    def needs(self, recipe: Recipe, scale: Scale) -> Needs:
        if _given(recipe)[1]:  # Converting it may import transformers.
            return Needs(CORES_PER_PROCESS, memory=1.5 * GB, disk=0.1 * GB)
        text = scale.bytes_of("corpus") or 0
        # It learns from a bounded sample, whose distinct words it holds many times over.
        memory = 1.5 * GB + min(50 * text, 4 * GB)
        return Needs(cores_for_text(text), memory, disk=0.1 * GB + min(text, DEFAULT_LIMIT))

    @working("making the tokenizer")
    def build(self, params: TokenizerParams, work: BuildContext) -> Metrics:
        from weightline.ml.data.tokenizer.encoder import Encoder

        if params.vocab_size and params.selection:
            from weightline.ml.data.chat.reading import Sources
            from weightline.ml.data.tokenizer.bpe import (
                SAMPLE_CHARACTERS,
                sample_text,
                train_tokenizer,
            )

            if params.rows and (row_format := OBJECTIVES[params.rows.objective].rows):
                sources = Sources(params.selection, row_format, params.rows, work)
                texts = sources.sample(SAMPLE_CHARACTERS)
            else:
                texts = sample_text(params.selection, work)
            train_tokenizer(params.vocab_size, params.pattern, texts, work)
        elif params.pretrained:
            copy_tokenizer(params.pretrained, work.options["subject"], work)
        else:
            shutil.copytree(work.inputs["parent"].folder(), work.out.folder, dirs_exist_ok=True)
            if context := work.inputs["parent"].manifest.details.get("context"):
                work.out.details["context"] = context

        if params.special_tokens:
            add_tokens(params.special_tokens, work)
        encoder = Encoder(work.out.folder)
        work.out.details.update(
            bos_token_id=encoder.bos_token_id,
            eos_token_id=encoder.eos_token_id,
            pad_token_id=encoder.pad_token_id,
        )
        return {"vocab_size": encoder.vocab_size}


def _given(recipe: Recipe) -> tuple[Key, str | None]:
    """The key that names an existing tokenizer, and its value."""
    if recipe.tokenizer.source:
        return "tokenizer.from", recipe.tokenizer.source
    is_inherited = not recipe.train.command or inherits_tokenizer(recipe)
    return "model.from", recipe.model.source if is_inherited else None


STAGE = TokenizerStage()
