"""What the steps that see one row at a time ask of a recipe, add to a key, and are made from."""

from collections.abc import Iterator
from typing import Any

from weightline.base.errors import InputError, raise_together, suggest
from weightline.job.build_context import BuildContext
from weightline.job.stage import NamedFiles, Params, PlanContext, Request
from weightline.ml.data.cleaning.language import Language, known_languages
from weightline.ml.data.cleaning.length import MinCharacters
from weightline.ml.data.cleaning.step import Cleaning, Filter, Rewriter, Steps
from weightline.ml.data.own_code import OwnCode, named_code
from weightline.ml.data.sources.local import data_of, source_key
from weightline.ml.evaluate.tasks import LocalTask, TaskParams, attachment_role, tasks_of
from weightline.ml.objectives import question_formats
from weightline.recipe.keyed_variables import keyed_variables
from weightline.recipe.recipe import Recipe
from weightline.stages.evaluation import content_problems

_STAGE = "clean"
_OF_A_TASK = {"type", "reader_version", "columns", "bundled"}
"""What says how a task's items are read. How many are scored, and how, changes no row's fate."""


class OwnTransform(Params):
    role: str
    entry: str


class StepParams(Params):
    transforms: dict[str, OwnTransform] | None = None
    variables: dict[str, str] | None = None
    """Of `compute.env`, which a transform may read."""
    tasks: dict[str, TaskParams] | None = None


def problems(recipe: Recipe) -> Iterator[str]:
    for function, key in _transforms(recipe).items():
        try:
            _require_function_of_a_row(recipe, key, function)
        except InputError as error:
            yield str(error)
    if key := next((key for key, _ in _asked(recipe, "decontaminate")), ""):
        try:
            tasks = _tasks(recipe)
        except InputError as error:
            yield str(error)
            return
        if not tasks:
            fault = "can't read the items of an lm_eval task"
            fault = fault if unchecked_tasks(recipe) else "has nothing to look for"
            yield recipe.problem(key, f"{fault}. Add files to evaluate.tasks, or remove it.")


def preflight(recipe: Recipe) -> None:
    raise_together([*_language_problems(recipe), *content_problems(recipe, _tasks(recipe))])


def reads(recipe: Recipe) -> list[Any]:
    tasks = any(_asked(recipe, "decontaminate")) and recipe.written_keys(
        "evaluate", "tasks", "bundle"
    )
    return list(filter(None, [tasks, _variables(recipe)]))


def named_files(recipe: Recipe) -> Iterator[NamedFiles]:
    for function, key in _transforms(recipe).items():
        yield from named_code(recipe, function, key)
    if any(_asked(recipe, "decontaminate")):
        for name, task in recipe.evaluate.tasks.items():
            yield from (NamedFiles(f"evaluate.tasks.{name}.files", e, "data") for e in task.files)
        if recipe.evaluate.bundle:
            yield NamedFiles("evaluate.bundle", recipe.evaluate.bundle)


def request(recipe: Recipe, context: PlanContext) -> Request[StepParams]:
    attachments, transforms, tasks = {}, {}, _tasks(recipe)
    for number, (function, key) in enumerate(sorted(_transforms(recipe).items())):
        code, role = OwnCode(recipe, function, key, "transform"), f"transform_code_{number}"
        attachments[role] = code.pin(context.local_files)
        transforms[function] = OwnTransform(role=role, entry=code.entry)
    for name, task in tasks.items():
        attachments[attachment_role(name)] = task.pin(context.local_files)
    params = StepParams(
        transforms=transforms or None,
        variables=_variables(recipe),
        tasks={name: _for_reading(task.params) for name, task in tasks.items()} or None,
    )
    return Request(params, attachments)


def steps_for(cleaning: Cleaning, params: StepParams, work: BuildContext) -> Steps:
    """The cheapest filter comes first. Each step's libraries load only if it is asked for."""
    rewriters: list[Rewriter] = []
    filters: list[Filter] = []
    if cleaning.transform:
        from weightline.ml.data.cleaning.transform import Transform

        own = (params.transforms or {})[cleaning.transform]
        rewriters.append(Transform(cleaning.transform, work.inputs[own.role].folder(), own.entry))
    if cleaning.redact:
        from weightline.ml.data.cleaning.redaction import Redact

        rewriters.append(Redact())
    if cleaning.min_characters:
        filters.append(MinCharacters(cleaning.min_characters))
    if cleaning.language:
        filters.append(Language(cleaning.language))
    if cleaning.quality:
        from weightline.ml.data.cleaning.quality import Quality

        filters.append(Quality(needs_length=not cleaning.min_characters))
    if cleaning.decontaminate:
        from weightline.ml.evaluate.contamination import Decontaminate
        from weightline.ml.evaluate.items import task_files

        tasks = {n: (task, task_files(n, work)) for n, task in (params.tasks or {}).items()}
        filters.append(Decontaminate(tasks, question_formats(), bool(cleaning.redact)))
    return Steps(rewriters, filters)


def _asked(recipe: Recipe, step: str) -> Iterator[tuple[str, Any]]:
    """Each key that turns a step on for some rows, with its value."""
    data, path = data_of(recipe), step if step == "transform" else f"clean.{step}"
    shared = getattr(Cleaning.of(data), step)
    if data.validation_files and getattr(Cleaning.of(data).for_held_out_files(), step):
        yield f"data.{path}", shared
    for number, source in enumerate(data.sources):
        if value := getattr(Cleaning.of(source), step):
            yield f"{'data' if value == shared else source_key(data, number)}.{path}", value


def _transforms(recipe: Recipe) -> dict[str, str]:
    """Each function, and a key that names it."""
    return {function: key for key, function in _asked(recipe, "transform")}


def _variables(recipe: Recipe) -> dict[str, str] | None:
    return keyed_variables(recipe, _STAGE) if _transforms(recipe) else None


def _require_function_of_a_row(recipe: Recipe, key: str, function: str) -> None:
    file, _, name = function.rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise recipe.error(key, f"is {function}. Name a file and its function, as steps.py:fix.")
    if not OwnCode(recipe, function, key, "transform").takes_one_argument():
        raise recipe.error(key, f"names {function}, which must take just the row: def {name}(row).")


def _tasks(recipe: Recipe) -> dict[str, LocalTask]:
    """Those with files of items. The harness finds its items only as it runs."""
    tasks = _tasks_to_look_for(recipe)
    return {name: task for name, task in tasks.items() if task.paths and not _is_harness(task)}


def unchecked_tasks(recipe: Recipe) -> list[str]:
    """Those that `decontaminate` is asked to look for, and can't."""
    return sorted(name for name, task in _tasks_to_look_for(recipe).items() if _is_harness(task))


def _tasks_to_look_for(recipe: Recipe) -> dict[str, LocalTask]:
    return tasks_of(recipe) if any(_asked(recipe, "decontaminate")) else {}


def _is_harness(task: LocalTask) -> bool:
    return task.params.type == "lm_eval"


def _for_reading(task: TaskParams) -> TaskParams:
    # This scorer's questions end before a call, and not before the last answer.
    score = task.score if task.score == "tool_call" else None
    return TaskParams(**task.model_dump(include=_OF_A_TASK), score=score)


def _language_problems(recipe: Recipe) -> Iterator[str]:
    for key, codes in _asked(recipe, "language"):
        for code in sorted(set(codes) - set(known := known_languages())):
            hint = suggest(code.lower(), known)
            yield recipe.problem(key, f"has {code}, which is no code such as en or de. {hint}")
