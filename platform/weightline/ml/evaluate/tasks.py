"""A recipe's evaluation tasks, its own and its bundle's, and the files that they are read from."""

from pathlib import Path
from typing import Annotated, NamedTuple, get_args

from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeInt

from weightline.base.errors import InputError, raise_together
from weightline.job.stage import Params
from weightline.ml.data.readers.formats import Row, reader_version, suffixes_to_read
from weightline.ml.data.readers.rows import find_column, read_rows
from weightline.ml.data.sources.local import (
    is_glob,
    locate,
    natural_order,
    only_private,
    shown_path,
    sweep,
)
from weightline.ml.data.sources.private_files import LeftOut
from weightline.ml.models.loading import Loading
from weightline.recipe.document import read_document
from weightline.recipe.evaluate import TASK_NAME, TASK_NAME_RULE, CoreType, EvaluationTask, TaskType
from weightline.recipe.recipe import Recipe
from weightline.recipe.section import Section, validate
from weightline.store.filesystems import is_url
from weightline.store.manifest import StoredFile
from weightline.store.shared import LocalFiles

_CONTENTS, _BASELINES, DATA = "core.yaml", "eval_meta_data.csv", "eval_data"
_ANSWER_TOKENS = 512
_LABEL, _BASELINE = "Eval Task", "Random baseline"


def _first(value: object) -> object:
    return value[0] if isinstance(value, list) and value else value


class Entry(Section):
    model_config = ConfigDict(extra="ignore")

    label: str
    dataset_uri: str
    icl_task_type: CoreType
    num_fewshot: Annotated[NonNegativeInt, BeforeValidator(_first)]
    continuation_delimiter: str = " "


class _Contents(Section):
    model_config = ConfigDict(extra="ignore")

    icl_tasks: list[Entry] = Field(min_length=1)


class Listed(NamedTuple):
    entry: Entry
    baseline: float
    """As a share."""
    file: Path
    place: str


def _read_bundle(folder: Path, shown: str) -> list[Listed]:
    """`shown` is what messages call the folder."""
    document = read_document(folder / _CONTENTS, f"{shown}/{_CONTENTS}")
    entries = validate(_Contents, document).icl_tasks
    table = f"{shown}/{_BASELINES}"
    rows = _rows_by_label(folder / _BASELINES, table)
    listed: dict[str, Listed] = {}
    problems = []
    for number, entry in enumerate(entries):
        label, file = entry.label, folder / DATA / entry.dataset_uri
        place = document.place(("icl_tasks", number, "label"))
        if not TASK_NAME.fullmatch(label):
            problems.append(f"{place}: the label is {label!r}. {TASK_NAME_RULE}")
        elif label in listed:
            problems.append(f"{place}: {label} is listed twice. Rename or remove one.")
        elif label not in rows:
            problems.append(f"{place}: {label} has no row in {table}. Add its {_BASELINE}.")
        elif not file.is_file():
            missing = f"{shown}/{DATA}/{entry.dataset_uri}"
            problems.append(f"{place}: {label} needs {missing}, which does not exist. Add it.")
        else:
            listed[label] = Listed(entry, _baseline(rows[label]), file, place)
    raise_together(problems)
    return list(listed.values())


def _rows_by_label(path: Path, name: str) -> dict[str, Row]:
    rows = read_rows(path, StoredFile(path=_BASELINES, size=0, source=name), None)
    return {_cell(row, _LABEL): row for row in rows}


def _baseline(row: Row) -> float:
    written = _cell(row, _BASELINE)
    try:
        # Below 100, a comma can only be a decimal one.
        if 0 <= (percent := float(written.removesuffix("%").replace(",", "."))) < 100:
            return percent / 100
    except ValueError:
        pass
    raise InputError(
        f"{row.place}: {_BASELINE} is {written!r}. Write a percentage below 100, such as 25 or 9.1."
    )


def _cell(row: Row, name: str) -> str:
    if (column := find_column(name, row.values)) is None:
        raise InputError(f"{row.place}: there is no column {name!r}. Add it.")
    return str(row.values[column] or "").strip()


TaskFiles = list[tuple[Path, StoredFile]]
"""Each file where it can be read, with its description."""


class JudgeParams(Params):
    model: str
    rubric: str


class TaskParams(Params):
    type: TaskType
    shots: int | None = None
    delimiter: str = " "
    baseline: float | None = None
    """As a share."""
    limit: int | None = None
    metrics: list[str] | None = None
    bundled: bool = False
    reader_version: int | None = None
    """Set only if an earlier release may have misread such files."""
    score: str | None = None
    judge: JudgeParams | None = None
    columns: dict[str, str] | None = None
    max_new_tokens: int | None = None
    scorer_file: str | None = None
    """Of the user's own scorer, among its files."""
    scorer_digest: str | None = None
    """Of those files, so that scores by other code are not taken for the same measure."""
    held_out: str | None = None
    """For a task without files: stands for the data whose held-out rows it asks."""

    @property
    def has_items(self) -> bool:
        """Whether it is of one of CORE's types."""
        return self.type in get_args(CoreType)


class LocalTask(NamedTuple):
    params: TaskParams
    paths: dict[str, Path]
    """By what the user calls them."""
    place: str
    sheet: str | None = None

    @property
    def asks_held_out_rows(self) -> bool:
        return self.params.type == "answer" and not self.paths

    def files(self) -> TaskFiles:
        return [
            (path, StoredFile(path=suffixes_to_read(name, self.sheet), size=0, source=name))
            for name, path in self.paths.items()
        ]

    def pin(self, local_files: LocalFiles) -> list[StoredFile]:
        """Names are kept only for the harness, whose files refer to each other."""
        keeps_names = self.params.type == "lm_eval"
        return [
            local_files.pin(path, name if keeps_names else f"{number:06}{file.path}", name)
            for number, (name, (path, file)) in enumerate(
                zip(self.paths, self.files(), strict=True)
            )
        ]


def attachment_role(task: str) -> str:
    return f"task_{task}"


def scorer_role(task: str) -> str:
    return f"scorer_{task}"


def answers_path(task: str) -> str:
    """In the evaluation's artifact."""
    return f"answers/{task}.jsonl"


def tasks_of(recipe: Recipe) -> dict[str, LocalTask]:
    """It lists files, but reads only a bundle's contents. All faults are raised together."""
    tasks, problems = {}, []
    try:
        tasks = bundle_tasks(recipe)
    except InputError as error:
        problems.append(str(error))
    for name, task in recipe.evaluate.tasks.items():
        key = f"evaluate.tasks.{name}"
        try:
            if name in tasks:
                raise recipe.error(key, "is in the bundle too. Give it another name.")
            paths = _find(recipe, f"{key}.files", task)
            version = None if task.type == "lm_eval" else reader_version(paths)
            params = own_params(recipe, task).model_copy(update={"reader_version": version})
            tasks[name] = LocalTask(params, paths, recipe.place(key), task.sheet)
        except InputError as error:
            problems.append(str(error))
    raise_together(problems)
    return tasks


def own_params(recipe: Recipe, task: EvaluationTask) -> TaskParams:
    if task.type == "answer":
        return TaskParams(
            type=task.type,
            limit=task.limit or recipe.evaluate.limit,
            score=task.score or "exact",
            judge=task.judge and JudgeParams(model=task.judge.model, rubric=task.judge.rubric),
            columns=task.columns or None,
            max_new_tokens=task.max_new_tokens or _ANSWER_TOKENS,
        )
    is_harness, baseline = task.type == "lm_eval", task.baseline
    return TaskParams(
        type=task.type,
        shots=task.shots if is_harness else task.shots or 0,
        delimiter=task.delimiter,
        baseline=baseline / 100 if baseline and baseline >= 1 else baseline,
        limit=task.limit or recipe.evaluate.limit,
        metrics=task.metrics if is_harness else None,
    )


def bundle_tasks(recipe: Recipe) -> dict[str, LocalTask]:
    if (written := recipe.evaluate.bundle) is None:
        return {}
    folder = locate(recipe.root, written)
    try:
        missing = [name for name in (_CONTENTS, _BASELINES) if not (folder / name).is_file()]
    except OSError as error:
        problem = f"can't be read: {error.strerror}. Check the path."
        raise recipe.error("evaluate.bundle", problem) from None
    if missing:
        fault = f"has no {missing[0]}" if folder.is_dir() else "is not a folder"
        fix = f"Name the unpacked folder that holds {_CONTENTS} and {_BASELINES}."
        raise recipe.error("evaluate.bundle", f"names {written}, which {fault}. {fix}")
    tasks = {}
    for entry, baseline, file, place in _read_bundle(folder, _shown(recipe, folder)):
        params = TaskParams(
            type=entry.icl_task_type,
            shots=entry.num_fewshot,
            delimiter=entry.continuation_delimiter,
            baseline=baseline,
            limit=recipe.evaluate.limit,
            bundled=True,
            reader_version=reader_version([file.name]),
        )
        tasks[entry.label] = LocalTask(params, {_shown(recipe, file): file}, place)
    return tasks


def _find(recipe: Recipe, key: str, task: EvaluationTask) -> dict[str, Path]:
    if task.type == "answer" and not task.files and not _holds_out_rows(recipe):
        fix = "Name the file that holds the questions"
        fix += ", or set data.validation above 0." if recipe.objective.reads_rows else "."
        raise recipe.error(key, f"is missing, and the recipe holds out no rows to ask. {fix}")
    paths: dict[str, Path] = {}
    for entry in task.files:
        if not entry.strip() or "\0" in entry or (is_url(entry) and "file://" not in entry):
            raise recipe.error(key, "must name local files. Download the task into the project.")
        left_out: LeftOut = {}
        try:
            found = sorted(set(sweep(recipe.root, entry, left_out)), key=natural_order)
        except OSError as error:
            problem = f"names {entry}, which can't be read: {error.strerror}. Check the path."
            raise recipe.error(key, problem) from None
        if not found and left_out:
            raise recipe.error(key, f"names {entry}, which {only_private(recipe.root, left_out)}")
        if not found:
            has_place = is_glob(entry) or locate(recipe.root, entry).is_dir()
            fault = "holds no file" if has_place else "does not exist"
            fix = "Correct it; relative paths start at the project's folder."
            raise recipe.error(key, f"names {entry}, which {fault}. {fix}")
        paths |= {_shown(recipe, Path(path)): Path(path) for path in found}
    if task.type == "lm_eval" and any(name.startswith(("/", "../")) for name in paths):
        raise recipe.error(key, "names files outside the project. Move them into it.")
    return paths


def _holds_out_rows(recipe: Recipe) -> bool:
    data = recipe.data if recipe.objective.reads_rows else None
    return bool(data and (data.validation_files or data.held_out_share))


def _shown(recipe: Recipe, path: Path) -> str:
    return shown_path(recipe.root, str(path))


class EvaluationParams(Params):
    max_length: int
    sample_length: int | None = None
    """Of the windows that are drawn from the training data, if not `max_length`."""
    prompts: list[str]
    max_new_tokens: int
    loading: Loading
    precision: str | None = None
    """That of the export, if the model is scored in it and it is not `loading.dtype`."""
    tasks: dict[str, TaskParams] | None = None
    tokenizer: str | None = None
    """Its digest, for a model whose own digest leaves the tokenizer out."""
    scores_only_unseen_text: bool | None = None
    """None where nothing that is scored can have been trained on."""
    asks_which_way_is_better: bool | None = None
    """Set for a metric of the harness whose name does not tell."""
    harness_chat_tasks: list[str] | None = None
    """The harness's tasks that go through the model's chat template."""
    variables: dict[str, str] | None = None
    """Of `compute.env`, for a scorer of the user's, which may read them."""

    @property
    def dtype(self) -> str:
        return self.precision or self.loading.dtype
