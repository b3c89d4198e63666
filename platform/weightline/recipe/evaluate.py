"""A recipe's `evaluate` section."""

import re
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from weightline.base.errors import suggest
from weightline.recipe.command import Command, is_unset
from weightline.recipe.data import COLUMNS, SheetName
from weightline.recipe.section import KeyProblems, Section, Strings

CoreType = Literal["multiple_choice", "schema", "language_modeling"]
TaskType = Literal[CoreType, "bits_per_byte", "lm_eval", "answer"]

# It becomes part of the names of metrics and checks.
TASK_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")
TASK_NAME_RULE = "Use letters, digits, _ and -."

SCORES = ("exact", "contains", "f1", "number", "tool_call", "judge")
JUDGE_KEY = "JUDGE_API_KEY"
"""The variable that holds it."""

_CORE_KEYS = {"shots", "delimiter", "baseline"}
_OWN_KEYS = {
    "bits_per_byte": set(),
    "lm_eval": {"shots", "metrics", "chat_template"},
    "answer": {"score", "judge", "columns", "max_new_tokens"},
}
_COLUMNS = [*(key for key in COLUMNS if key != "text"), "chosen", "rejected"]


class Judge(Section):
    url: str
    """The address of an endpoint with OpenAI's chat API, such as `http://localhost:8000/v1`. The
    workers must be able to reach it. It may hold no password or query: put the key in the variable
    `JUDGE_API_KEY`, and list that in the cluster's `secrets`.

    The key reaches neither the store nor a log, and no redirect is followed.
    """
    model: str = Field(min_length=1)
    """The judge's name at that endpoint. Stored verdicts are reused for the same `model` and
    `rubric`, whatever the `url`, so give another judge another name. `gc` removes old verdicts."""
    rubric: str = Field(
        "Pass if the answer is correct and answers the question. Where an expected answer is "
        "given, it must agree with that in substance. Wording and length don't matter.",
        min_length=1,
    )
    """Tells the judge when an answer passes."""
    concurrency: int = Field(4, ge=1, le=256)
    """How many requests are sent at once."""
    max_unread: float = Field(0.05, ge=0, lt=1)
    """The share of verdicts that may be unreadable. Those items are left out of the score. If there
    are more, the stage fails.

    A verdict counts as unreadable after it has been asked for twice.
    """

    @model_validator(mode="after")
    def _url_is_plain(self) -> Self:
        if {"@", "?", "#"} & set(self.url):
            problem = "holds a password or a query, which would be saved in the store."
            raise KeyProblems({"url": f"{problem} Remove it, and put the key in {JUDGE_KEY}."})
        try:
            url = urlsplit(self.url)
            valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            valid = False
        if not valid or not re.fullmatch("[!-~]+", self.url):
            raise KeyProblems({"url": "should be a URL such as http://localhost:8000/v1."})
        return self


class EvaluationTask(Section):
    type: TaskType
    """What the task's rows hold, and how they are scored.

    `answer` asks the model each question, and marks what it says with `score`.

    `multiple_choice` has rows of `query`, `choices` and `gold`, which counts from 0. The model is
    right if the gold choice has the lowest mean loss.

    `schema` has rows of `context_options`, `continuation` and `gold`. The model is right if the
    gold context gives the continuation the lowest mean loss.

    `language_modeling` has rows of `context` and `continuation`, or of `text`, which is split at
    its last space. The model is right if each token of the continuation is its likeliest.

    `multiple_choice`, `schema` and `language_modeling` are scored as nanochat scores CORE, without
    a chat template.

    `bits_per_byte` measures the loss on further held-out text: plain text, or rows of `text`.

    `lm_eval` runs the task or group of this name in lm-evaluation-harness. It needs the extra
    `harness`, also on the workers, which download the task's data. Stored scores are reused even
    if that data or the harness changes. The harness refuses tasks that execute a model's code.
    """
    files: Strings = []
    """The files that hold the task's rows, in UTF-8: a local path, folder or glob, or a list of
    them. Without it, an `answer` task asks the rows that `data.validation` or
    `data.validation_files` holds out. In a CSV cell, write a list as `["yes", "no"]` or
    `['yes', 'no']`.

    For `answer`, a row may have any shape that training takes, except bare `text`. The expected
    answer is the row's answer, the chosen one of a pair, or the assistant's last turn. For
    `tool_call`, it is the last turn with calls, if there is one. A row that is marked as bad is
    skipped. Only `judge` and your own scorer take a question without an answer.

    For `lm_eval`, it is needed only for a task of your own. It then names a folder in the project,
    with the task's YAML, code and data. Paths in that YAML start at the project's folder.
    """
    sheet: SheetName | None = Field(None, exclude_if=is_unset)
    """The sheet to read, if a workbook has several. Not for `lm_eval`."""
    shots: NonNegativeInt | None = None
    """How many solved items come before each question. Not for `answer` or `bits_per_byte`.

    Under a chat template, `lm_eval` gives them as earlier turns. The other types draw them from the
    items within `limit`, so a limit changes them too. Default: 0; for `lm_eval`, the task's own
    number.
    """
    delimiter: str = " "
    """For `multiple_choice`, `schema` and `language_modeling`: the text between a question and its
    answer. If the answers begin with a space, set it to `""`, or the task is refused."""
    baseline: float | None = Field(None, ge=0, lt=100)
    """For `multiple_choice`, `schema` and `language_modeling`: what guessing would score, which the
    metric `core` counts as zero. From 1 up it is a percentage, and below 1 a share, so `25` is
    `0.25`. Default: 1 / the number of options; 0 for `language_modeling`."""
    limit: PositiveInt | None = None
    """Score at most this many items. They are a fixed random sample, except that `bits_per_byte`
    takes the first documents, and `lm_eval` passes the limit to the harness. Default:
    `evaluate.limit`, else all."""
    metrics: Strings = Field(["acc"], min_length=1)
    """For `lm_eval`: which metrics to keep, by the harness's names. `acc` becomes `TASK.accuracy`.
    If the task has several filters, the first counts. To choose another, write its name after a
    comma, as in `"exact_match,flexible-extract"`, which becomes
    `TASK.exact_match.flexible-extract`."""
    chat_template: bool | None = Field(None, exclude_if=lambda value: value is None)
    """For `lm_eval`: whether to ask the model under its chat template and system prompt. `false`
    asks in plain text, as many published figures do. Set that for a base model that comes with a
    template. Default: `true` for a model that was tuned on conversations, or that came with a
    template and has not been pretrained further."""
    score: str | None = Field(None, exclude_if=is_unset)
    """For `answer`: how an answer is marked. It is one of the scorers `exact`, `contains`, `f1`,
    `number` and `tool_call`, or `judge`, which asks another model.

    `FILE.py:NAME` calls a function of yours for each item. It returns `True`, `False`, a number
    from 0 to 1, or `None` to leave the item out. The model is evaluated again if you change the
    function's code, or a variable of `compute.env` that it may read.

    The function gets the arguments that it names. `answer`, `reasoning` and `tool_calls` are what
    the model wrote, and each call has a `name` and `arguments`. `expected` is the row's answer or
    `None`, and `expected_calls` has its calls. `question` is the question as text, and `messages`
    as messages. Any other name, or `**columns`, gets the row's columns. Default: `exact`.
    """
    judge: Judge | None = Field(None, exclude_if=is_unset)
    """The model that marks the answers. It is required with `score: judge`, and refused without.

    It is sent the question with the row's system prompt, the expected answer, and the answer
    without its reasoning. It is told that these are data, but an answer can still sway a weak
    judge. A request that fails is tried again for a minute or more.
    """
    columns: dict[str, str] = Field({}, exclude_if=is_unset)
    """For `answer`: what your columns are called, as in `{question: Frage, answer: Antwort}`. Its
    keys are `prompt`, `completion`, `question`, `answer`, `instruction`, `input`, `output`,
    `system`, `messages`, `tools`, `chosen` and `rejected`."""
    max_new_tokens: PositiveInt | None = Field(None, exclude_if=is_unset)
    """For `answer`: the most tokens that an answer may have, with its reasoning. An answer that is
    cut off is scored as it stands, and is empty if its reasoning is not over.

    Default: 512.
    """

    @property
    def has_own_scorer(self) -> bool:
        return self.score is not None and self.score not in SCORES

    @model_validator(mode="after")
    def _keys_fit_the_type(self) -> Self:
        known = {"type", "files", "limit", *_OWN_KEYS.get(self.type, _CORE_KEYS)}
        known |= set() if self.type == "lm_eval" else {"sheet"}
        article = "an" if self.type == "answer" else "a"
        problems = dict.fromkeys(
            sorted(self.model_fields_set - known),
            f"has no meaning for {article} {self.type} task. Remove it.",
        )
        if self.type == "answer":
            problems |= self._answer_problems()
        if not self.files and self.type not in ("lm_eval", "answer"):
            problems["files"] = "is missing. Name the file that holds the task."
        if problems:
            raise KeyProblems(problems)
        return self

    def _answer_problems(self) -> dict[str, str]:
        problems = {
            f"columns.{key}": f"is not a known key. {suggest(key, _COLUMNS)}"
            for key in self.columns
            if key not in _COLUMNS
        }
        file, _, function = (self.score or "").rpartition(":")
        if self.has_own_scorer and not (file.endswith(".py") and function.isidentifier()):
            hint = suggest(str(self.score), SCORES)
            problems["score"] = f"is not a known scorer. {hint} Name your own as FILE.py:NAME."
        elif self.score == "judge" and not self.judge:
            problems["judge"] = "is missing. Add it, as in {url: URL, model: NAME}."
        elif self.judge and self.score != "judge":
            problems["judge"] = "is only for score: judge. Set that, or remove it."
        return problems


class Evaluate(Section):
    prompts: Strings = []
    """The prompts for the report's samples. The model continues or answers each one, always
    choosing its likeliest token. Default: two places in the held-out text; after post-training, the
    first three held-out rows, or training rows if none are held out."""
    max_new_tokens: PositiveInt = 64
    """The most tokens that each sample may have. A task of type `answer` has its own limit."""
    tasks: dict[str, EvaluationTask] = {}
    """The tasks to score, each under a name of your choice.

    The name begins the names of the task's metrics, as in `faq.accuracy`. It may hold up to 100
    letters, digits, `_` and `-`. A key that has no meaning for the task's `type` is refused.
    """
    bundle: str | None = None
    """The folder of a CORE bundle, such as nanochat's `eval_bundle`. It holds `core.yaml`,
    `eval_meta_data.csv` and `eval_data/`. Each of its tasks is scored, and the metric `core` then
    covers only those.

    Each entry of `icl_tasks` becomes a task under its `label`, with the first of its `num_fewshot`
    and its `Random baseline`.
    """
    limit: PositiveInt | None = None
    """Score at most this many items of each task that has no `limit` of its own. Default: all."""
    every_steps: PositiveInt | None = Field(None, exclude=True)  # It changes no artifact.
    """Also evaluate the checkpoint at each multiple of this step, while the training goes on. The
    scores become curves in MLflow. It changes no weights, and can't be used with `train.command` or
    `evaluate.command`.

    Each checkpoint is scored by a job of its own, with the settings of `compute.stages.evaluation`.
    It gets one GPU, unless `gpus_per_node` is set there. On the machine that also trains, it gets
    CPUs until the training ends. `weightline logs RECIPE/checkpoint_scores` shows its output. If it
    fails, you get a warning and the training goes on.

    A checkpoint is kept until it is scored, so slow scoring fills the store and delays the export.
    `compute.max_cost` and the report's cost leave these jobs out. A judge is asked at each such
    step.
    """
    command: Command | None = Field(None, exclude_if=is_unset)
    """A command that evaluates the model in weightline's place. It reads `{weights}`,
    `{checkpoint}` or `{export}`, and writes numbers to `{output}/metrics.json`. It runs once, on
    one node. It can't be used with `tasks`, `bundle` or `release.no_worse_than`.

    Nothing that was trained on is left out of its scores.

    It also works after weightline's own trainer. Nested names in the file are joined by dots, and
    `release.require` may name them.
    """
    source: str | None = Field(None, exclude_if=is_unset)
    """The folder that `command` runs in. With a folder of its own, editing the evaluation trains
    nothing again. Default: `train.source`."""

    @model_validator(mode="after")
    def _names_are_plain(self) -> Self:
        if odd := [name for name in self.tasks if not TASK_NAME.fullmatch(name)]:
            raise KeyProblems({"tasks": f"has a task called {odd[0]!r}. {TASK_NAME_RULE}"})
        if self.command and (self.tasks or self.bundle):
            problem = "can't stand beside command, which does all the evaluating. Remove one."
            raise KeyProblems({"tasks" if self.tasks else "bundle": problem})
        if self.source and not self.command:
            raise KeyProblems({"source": "is only for a command. Add evaluate.command."})
        return self
