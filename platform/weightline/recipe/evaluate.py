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
    """Of an endpoint with OpenAI's API, such as http://localhost:8000/v1."""
    model: str = Field(min_length=1)
    rubric: str = Field(
        "Pass if the answer is correct and answers the question. Where an expected answer is "
        "given, it must agree with that in substance. Wording and length don't matter.",
        min_length=1,
    )
    """When an answer passes."""
    concurrency: int = Field(4, ge=1, le=256)
    """Requests at once."""
    max_unread: float = Field(0.05, ge=0, lt=1)
    """The share of verdicts that may be unreadable before the stage fails."""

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
    files: Strings = []
    """A path, folder or glob, or a list of them. `lm_eval` needs none for the harness's tasks."""
    sheet: SheetName | None = Field(None, exclude_if=is_unset)
    """The sheet to read, in workbooks that have several."""
    shots: NonNegativeInt | None = None
    """How many solved items come before each question."""
    delimiter: str = " "
    """What stands between a question and its answer."""
    baseline: float | None = Field(None, ge=0, lt=100)
    """What guessing scores: 25 is a percentage, and 0.25 a share. By default, worked out."""
    limit: PositiveInt | None = None
    """Score at most this many items."""
    metrics: Strings = Field(["acc"], min_length=1)
    """For `lm_eval`: which of the task's metrics to keep."""
    chat_template: bool | None = Field(None, exclude_if=lambda value: value is None)
    """For `lm_eval`: `false` asks a chat model in plain text."""
    score: str | None = Field(None, exclude_if=is_unset)
    """For `answer`: exact (default), contains, f1, number, tool_call, judge, or FILE.py:NAME."""
    judge: Judge | None = Field(None, exclude_if=is_unset)
    """For `score: judge`."""
    columns: dict[str, str] = Field({}, exclude_if=is_unset)
    """For `answer`: what the columns are called, as in `data.columns`."""
    max_new_tokens: PositiveInt | None = Field(None, exclude_if=is_unset)
    """For `answer`: the longest one, with its reasoning. Default: 512."""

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
        if not self.files and self.type != "lm_eval":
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
    """The model continues each of these, greedily."""
    max_new_tokens: PositiveInt = 64
    """The length of each sample."""
    tasks: dict[str, EvaluationTask] = {}
    """By name, which begins the names of the task's metrics."""
    bundle: str | None = None
    """The folder of a CORE bundle, such as nanochat's `eval_bundle`."""
    limit: PositiveInt | None = None
    """Score at most this many items of each task that has no limit of its own."""
    every_steps: PositiveInt | None = Field(None, exclude=True)  # It changes no artifact.
    """Also score the checkpoint of each multiple of this step, while the training goes on."""
    command: Command | None = Field(None, exclude_if=is_unset)
    """Evaluates in weightline's place, and writes its figures to `{output}/metrics.json`."""
    source: str | None = Field(None, exclude_if=is_unset)
    """The folder that the command runs in. Default: train.source."""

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
