"""The `evaluation` stage: how well a model predicts text and solves tasks, and what it writes."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from weightline.base.errors import InputError, raise_together, require_extra
from weightline.base.hashing import fingerprint
from weightline.base.progress import working
from weightline.job.build_context import BuildContext
from weightline.job.needs import GB, GPU_PROCESS_BYTES, TORCH_BYTES, Needs, Scale, cores_for
from weightline.job.requirements import Requirement
from weightline.job.stage import NamedFiles, PlanContext, Request, Stage, Wanted, roles
from weightline.job.task import Task
from weightline.ml.data.own_code import named_code
from weightline.ml.evaluate.metrics import direction_by_name, harness_name
from weightline.ml.evaluate.own_scorer import ARGUMENTS, require_columns, scorer_code
from weightline.ml.evaluate.precision import keyed_precision
from weightline.ml.evaluate.tasks import (
    EvaluationParams,
    LocalTask,
    TaskFiles,
    TaskParams,
    attachment_role,
    scorer_role,
    tasks_of,
)
from weightline.ml.export.source import stored_precision
from weightline.ml.models.context_length import default_length
from weightline.ml.models.loading import Loading
from weightline.ml.objectives import objective_of, question_formats, row_format_of
from weightline.recipe.keyed_variables import keyed_variables
from weightline.recipe.objective import TEACHER
from weightline.recipe.recipe import Recipe
from weightline.stages.corrections import key_of
from weightline.stages.external.evaluation import CommandEvaluation
from weightline.stages.external.request import command_folder, command_settings
from weightline.stages.external.stage_selection import (
    left_out,
    why_no_export,
)
from weightline.stages.further_models import further_inputs
from weightline.store.cache import DEFAULT_LIMIT
from weightline.store.manifest import Manifest, Metrics, attachment_digest
from weightline.store.store import Store

if TYPE_CHECKING:
    from weightline.ml.evaluate.questions import Question

BESIDE = "beside"
_BATCH_TOKENS = 8192
_LEAST_BATCH_SHARE = 1 / 16
_OF_WHOLE_TEXTS = {"word_perplexity", "byte_perplexity", "bits_per_byte"}


class Evaluation(Stage[EvaluationParams]):
    """Its `hf_export` may be swapped for any other export, or for an `init_checkpoint`.

    With a further model as `beside`, it scores only what neither was trained on. If that is less
    than the other's own evaluation covers, `details.beside` has the other's scores on it.
    """

    name = "evaluation"
    version = 2
    runs_on = "gpu"
    description = "Bits per byte, task scores and greedy samples of the export."
    kinds = frozenset({"pytorch"})
    params_type = EvaluationParams
    external = CommandEvaluation
    scores = True

    def applies_to(self, recipe: Recipe) -> bool:
        return self.name not in left_out(recipe)

    def why_absent(self, recipe: Recipe) -> str | None:
        return why_no_export(recipe)

    def consumes(self, recipe: Recipe) -> Wanted:
        own = roles("hf_export", "dataset") if recipe.data else roles("hf_export")
        return own | {
            name: each for name, each in further_inputs(recipe).items() if name == TEACHER
        }

    def reads(self, recipe: Recipe) -> list[Any]:
        own = [recipe.written("evaluate"), recipe.train.max_length]
        own += filter(None, [_variables(recipe)])
        return [*own, *command_settings(recipe, "evaluate")]

    def recorded_keys(self) -> Sequence[str]:
        return "evaluate.command", "evaluate.prompts", "evaluate.tasks"

    def named_files(self, recipe: Recipe) -> Iterator[NamedFiles]:
        for name, task in recipe.evaluate.tasks.items():
            key = f"evaluate.tasks.{name}.files"
            yield from (NamedFiles(key, entry, "data") for entry in task.files)
        for name in _with_own_scorers(recipe):
            scorer = str(recipe.evaluate.tasks[name].score)
            yield from named_code(recipe, scorer, f"evaluate.tasks.{name}.score")
        if recipe.evaluate.bundle:
            yield NamedFiles("evaluate.bundle", recipe.evaluate.bundle)
        yield from command_folder("evaluate", recipe.evaluate.source)

    def problems(self, recipe: Recipe) -> Iterator[str]:
        try:
            tasks_of(recipe)
        except InputError as error:
            yield str(error)
        for name in _with_own_scorers(recipe):
            try:
                scorer_code(recipe, name).columns((), ARGUMENTS)
            except InputError as error:
                yield str(error)

    def preflight(self, recipe: Recipe) -> None:
        raise_together(content_problems(recipe, tasks_of(recipe)))

    def requirements(self, recipe: Recipe) -> Iterator[Requirement]:
        for name, task in recipe.evaluate.tasks.items():
            if task.type == "lm_eval":
                yield Requirement.extra("harness", f"the task {name}", "lm_eval")

    def request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[EvaluationParams]:
        model, tasks = inputs["hf_export"], tasks_of(recipe)
        limit = model.details.get("max_length")
        wanted = recipe.train.max_length or default_length(None)
        length = min(wanted, limit or wanted)
        attachments = {
            attachment_role(name): task.pin(context.local_files)
            for name, task in tasks.items()
            if task.paths
        }
        of_tasks = {name: task.params for name, task in tasks.items()}
        for name in (name for name, task in tasks.items() if task.asks_held_out_rows):
            held_out = {"held_out": _held_out_key(inputs["dataset"])}
            of_tasks[name] = of_tasks[name].model_copy(update=held_out)
        for name in _with_own_scorers(recipe):
            code = scorer_code(recipe, name)
            files = attachments[scorer_role(name)] = code.pin(context.local_files)
            own = {"scorer_file": code.entry, "scorer_digest": attachment_digest(files)}
            of_tasks[name] = of_tasks[name].model_copy(update=own)
        params = EvaluationParams(
            max_length=length,
            sample_length=wanted if recipe.data and wanted != length else None,
            prompts=recipe.evaluate.prompts,
            max_new_tokens=recipe.evaluate.max_new_tokens,
            # Scores are taken without autocast, which flash attention needs for float32 weights.
            loading=Loading.of(recipe).model_copy(update={"attn_implementation": None}),
            tasks=of_tasks or None,
            tokenizer=None if model.role == "hf_export" else model.inputs["tokenizer"].digest,
            scores_only_unseen_text=_may_be_trained_on(recipe, inputs, tasks) or None,
            asks_which_way_is_better=_has_unknown_metric(tasks) or None,
            harness_chat_tasks=_harness_chat_tasks(recipe, model, context.store),
            variables=_variables(recipe),
        )
        sequences = recipe.compute.micro_batch_size
        batch = min(sequences * length, _BATCH_TOKENS) if isinstance(sequences, int) else None
        options: dict[str, Any] = {"batch_tokens": batch or _BATCH_TOKENS}
        for name, task in recipe.evaluate.tasks.items():
            if task.judge:
                unkeyed = task.judge.model_dump(exclude={"model", "rubric"})
                options.setdefault("judges", {})[name] = unkeyed

        def scored_in(precision: str | None) -> Request[EvaluationParams]:
            return Request(params.model_copy(update={"precision": precision}), attachments, options)

        def stored(precision: str | None) -> Manifest | None:
            return context.store.manifest(self.name, key_of(self, scored_in(precision), inputs))

        exported = functools.partial(stored_precision, model, context.store)
        return scored_in(keyed_precision(params.loading.dtype, exported, stored, context))

    def with_less_memory(self, task: Task) -> Task | None:
        if task.layout.gpus_per_node:  # There the job sizes its batch by the memory that is free.
            share = task.options.get("batch_share", 1) / 2
            halved = task.model_copy(update={"options": task.options | {"batch_share": share}})
            return halved if share >= _LEAST_BATCH_SHARE else None
        if (tokens := task.options["batch_tokens"]) <= task.params["max_length"]:
            return None
        return task.model_copy(update={"options": task.options | {"batch_tokens": tokens // 2}})

    def needs(self, recipe: Recipe, scale: Scale) -> Needs:
        """Weights go straight to a GPU. On CPUs each process holds them, and a batch's logits."""
        layout = scale.layout
        if (model := scale.model()) is None:
            return Needs(cores_for(layout))
        each = GPU_PROCESS_BYTES if layout.gpus_per_node else 2 * TORCH_BYTES + model.loaded
        files = (scale.bytes_of("hf_export") or model.loaded) + (scale.bytes_of(BESIDE) or 0)
        if teacher := scale.further_model(TEACHER):
            each += teacher.largest_part if layout.gpus_per_node else teacher.loaded
            files += teacher.loaded
        held_out = min(scale.bytes_of("dataset") or 0, DEFAULT_LIMIT)
        memory = layout.processes_per_node * (each + model.largest_part)
        return Needs(cores_for(layout), memory, 0.1 * GB + scale.on_disk(files + held_out))

    @working("evaluating")
    def build(self, params: EvaluationParams, work: BuildContext) -> Metrics:
        from weightline.ml.evaluate.items import task_files
        from weightline.ml.evaluate.rank_shares import joined
        from weightline.ml.evaluate.scoring import own_gpus, score, score_other
        from weightline.ml.evaluate.suite import find_overlap
        from weightline.ml.evaluate.unseen import Unseen

        models = [work.inputs[role] for role in ("hf_export", BESIDE) if role in work.inputs]
        dataset = work.inputs.get("dataset")
        objective = objective_of(dataset.manifest) if dataset else None
        on_gpus = work.rank_info.uses_gpus
        gpus = own_gpus(params, models, work) if on_gpus else {}
        with joined(work.rank_info, takes_part=bool(gpus) or not on_gpus) as place:
            if place is None:  # Its GPU holds part of another rank's model.
                return {}
            work = replace(work, rank_info=place)
            tasks = params.tasks or {}
            questions = {
                name: _held_out_questions(name, task, work)
                if task.held_out
                else _questions(name, task, task_files(name, work))
                for name, task in tasks.items()
                if task.type == "answer"
            }
            unseen = Unseen(models, tasks, row_format_of, work, questions)
            metrics = score(params, objective, unseen, gpus, work)
            if unseen.left_out:
                work.out.details["left_out"] = [each.model_dump() for each in unseen.left_out]
            for each in unseen.left_out if work.rank_info.rank == 0 else []:
                work.report.warn(str(each))
            if params.tasks and dataset:
                work.out.details["overlap"] = find_overlap(tasks, questions, work)
            if (
                models[1:]
                and Unseen(models[1:], tasks, row_format_of, work, questions).seen != unseen.seen
            ):
                work.out.details[BESIDE] = score_other(
                    models[1], params, objective, unseen, gpus, work
                )
        # With files to hash, the digest changes whenever the results do.
        results = {"metrics": metrics, **work.out.details}
        (work.out.folder / "results.json").write_text(json.dumps(results, indent=1))
        return metrics


def compared_with(store: Store, other: Manifest, export: Manifest) -> dict[str, Manifest]:
    """The inputs to swap, so that `other` and `export` are scored on the same unseen text."""
    weights = store.require(export.inputs["weights"])
    own = weights.inputs.get("dataset")

    def earlier_text(model: Manifest) -> list[str]:
        """What it was trained on besides the recipe's data set. It looks one training back."""
        if model.role == "hf_export":
            trained = store.require(model.inputs["weights"])
            dataset = trained.inputs.get("dataset")
            if dataset and own and dataset.digest != own.digest:
                return [model.digest]
            return earlier_text(trained)
        if start := model.inputs.get("init_checkpoint"):
            return earlier_text(store.require(start))
        return [parent.digest] if (parent := model.inputs.get("parent")) else []

    is_alike = earlier_text(other) == earlier_text(export)
    return {"hf_export": other} | ({} if is_alike else {BESIDE: export})


def _may_be_trained_on(
    recipe: Recipe, inputs: Mapping[str, Manifest], tasks: Mapping[str, LocalTask]
) -> bool:
    """Whether there is both something to score and a training that the store knows."""
    dataset = inputs.get("dataset")
    if dataset and dataset.metrics.get("validation_tokens") and not recipe.objective.generates:
        return True
    has_tasks = any(task.params.type != "lm_eval" for task in tasks.values())
    return has_tasks and bool(dataset or recipe.model.parent or BESIDE in inputs)


def _has_unknown_metric(tasks: Mapping[str, LocalTask]) -> bool:
    metrics = (harness_name(m) for task in tasks.values() for m in task.params.metrics or [])
    return any(direction_by_name(f"task.{metric}") is None for metric in metrics)


def _with_own_scorers(recipe: Recipe) -> list[str]:
    return [name for name, task in recipe.evaluate.tasks.items() if task.has_own_scorer]


def _variables(recipe: Recipe) -> dict[str, str] | None:
    return keyed_variables(recipe, Evaluation.name) if _with_own_scorers(recipe) else None


def _harness_chat_tasks(recipe: Recipe, model: Manifest, store: Store) -> list[str] | None:
    """A task that only measures whole texts has no prompt to put in a template."""
    names = sorted(
        name
        for name, task in recipe.evaluate.tasks.items()
        if task.type == "lm_eval" and task.chat_template is not False
        if set(task.metrics) - _OF_WHOLE_TEXTS
    )
    if not names:
        return None
    from weightline.ml.evaluate.prompts import is_chat_model

    return names if is_chat_model(model, store) else None


def _questions(name: str, task: TaskParams, files: TaskFiles) -> list["Question"]:
    from weightline.ml.evaluate.questions import read_questions

    return read_questions(name, task, files, question_formats())


def _held_out_key(dataset: Manifest) -> str:
    """Its digest would not do: a held-out row is asked whole, even if it is too long to be kept."""
    return fingerprint([dataset.inputs["corpus"].digest, dataset.params["selection"]])[:16]


@working("reading the held-out rows")
def _held_out_questions(name: str, task: TaskParams, work: BuildContext) -> list["Question"]:
    from weightline.ml.data.chat.build import sources_of
    from weightline.ml.evaluate.questions import held_out_questions

    dataset = work.inputs["dataset"]
    row_format = row_format_of(dataset.manifest)
    assert row_format
    warn = (lambda _: None) if work.rank_info.rank else work.report.warn
    sources = sources_of(dataset, row_format, work)
    return held_out_questions(name, task, sources, question_formats(), warn)


def content_problems(recipe: Recipe, tasks: Mapping[str, LocalTask]) -> Iterator[str]:
    """Reads every row, so that a bad one does not wait for the training to end."""
    from weightline.ml.evaluate.items import doubles_spaces, read_items, read_texts

    for name, task in tasks.items():
        try:
            if task.params.has_items:
                if doubles_spaces(read_items(task.params, task.files()), task.params):
                    yield (
                        f"{task.place}: the answers of {name} begin with a space, so they would be "
                        f"scored after two, which few models predict. Set evaluate.tasks.{name}."
                        f"delimiter to {json.dumps(task.params.delimiter[:-1])}."
                    )
            elif task.params.type == "answer" and not task.asks_held_out_rows:
                questions = _questions(name, task.params, task.files())
                if name in _with_own_scorers(recipe):
                    needed = scorer_code(recipe, name).columns((), ARGUMENTS)
                    require_columns(str(task.params.score), needed, questions)
            elif task.params.type == "bits_per_byte":
                sum(len(chunk) for text in read_texts(task.params, task.files()) for chunk in text)
        except InputError as error:
            yield str(error)
    if harnessed := {name: task for name, task in tasks.items() if task.params.type == "lm_eval"}:
        from weightline.ml.evaluate.harness import harness_problems

        require_extra("lm_eval", "harness", f"{next(iter(harnessed.values())).place}: the task")
        yield from harness_problems(harnessed)


STAGE = Evaluation()
