"""A recipe's `train.rewards` and `train.sandbox`. Settings have the names that open-r1 uses."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
    ValidationError,
    model_validator,
)

from weightline.base.errors import suggest
from weightline.recipe.model import recipe_reference
from weightline.recipe.section import KeyProblems, Section, Strings


class Weighted(Section):
    weight: float = 1.0
    """The reward's factor in the sum."""


class Cosine(Weighted):
    cosine_max_len: PositiveInt = 1000
    """The length, in characters, from which the value stops changing."""
    cosine_min_value_correct: float = 0.5
    """The value of the longest right answer."""
    cosine_max_value_correct: float = 1.0
    """The value of the shortest right answer."""
    cosine_min_value_wrong: float = 0.0
    """The value of the shortest wrong answer."""
    cosine_max_value_wrong: float = -0.5
    """The value of the longest wrong answer."""


class RepetitionPenalty(Weighted):
    repetition_n_grams: PositiveInt = 3
    """The number of words in an n-gram."""
    repetition_max_penalty: float = Field(-1.0, le=0)
    """The penalty, by which the share of repeats is multiplied."""


class SoftOverlongPunishment(Weighted):
    max_completion_len: PositiveInt = 16384
    """The length, in tokens, at which the value reaches -1."""
    soft_punish_cache: NonNegativeInt = 4096
    """The value starts to fall this many tokens before `max_completion_len`. It may be at most
    that, and the fall must start before `train.max_completion_length`."""

    @model_validator(mode="after")
    def _starts_within_the_completion(self) -> Self:
        if self.soft_punish_cache > self.max_completion_len:
            problem = f"is {self.soft_punish_cache}, which is over max_completion_len. Lower it."
            raise KeyProblems({"soft_punish_cache": problem})
        return self


class CodeFormat(Weighted):
    code_language: str = "python"
    """The language of rows that have no `language`."""


class Contest(Weighted):
    code_eval_test_batch_size: int = Field(1, ge=-1)
    """How many tests run before weightline looks whether one has failed. -1 or 0 runs them all at
    once. `cf_code` uses it only with `pass_fail`. Changing it rebuilds nothing."""


class Codeforces(Contest):
    code_eval_scoring_mode: Literal["pass_fail", "partial", "weighted_sum"] = "weighted_sum"
    """How a program that compiles is scored.

    - `pass_fail` gives 1 if all tests pass, and otherwise 0.
    - `partial` gives the share of tests that pass.
    - `weighted_sum` gives the `pass_fail` value plus a tenth of that share.
    """


class Own(Weighted):
    """A function of the user's. Its other settings become its arguments."""

    model_config = ConfigDict(extra="allow")


BUILT_IN: dict[str, type[Weighted]] = {
    "accuracy": Weighted,
    "format": Weighted,
    "tag_count": Weighted,
    "reasoning_steps": Weighted,
    "length": Weighted,
    "cosine": Cosine,
    "repetition_penalty": RepetitionPenalty,
    "soft_overlong_punishment": SoftOverlongPunishment,
    "code_format": CodeFormat,
    "code": Weighted,
    "binary_code": Weighted,
    "ioi_code": Contest,
    "cf_code": Codeforces,
}
_VALUES = {
    "accuracy": (
        "1 if the answer equals the row's `solution`, and otherwise 0. It gives no value if the "
        "solution can't be read or the comparison fails. A solution is LaTeX, a bare number or "
        "expression, or text that ends in `#### 42`. The completion must mark its answer: in "
        r'`\boxed{}`, as LaTeX after "answer", or with a closing `#### 42`. Needs the `math` extra.'
    ),
    "format": (
        r"1 if the completion begins with `<think>\n…\n</think>\n<answer>\n…\n</answer>`, up to "
        "the end of a line, and otherwise 0."
    ),
    "tag_count": "0.25 for each of the four tags of `format` that occurs exactly once.",
    "reasoning_steps": (
        "A third, up to 1 in all, for each `Step N:`, bullet, opening `N.`, `First,`, `Second,`, "
        "`Next,` or `Finally,`."
    ),
    "length": (
        "From 0.5 for the shortest completion in one process's batch to -0.5 for the longest. A "
        "wrong answer gets at most 0. It gives no value if the row's `solution` can't be read. "
        "Needs the `math` extra."
    ),
    "cosine": (
        "Tells right answers from wrong ones, and changes with a completion's length along a "
        "cosine. It gives no value if the row's `solution` can't be read. Needs the `math` extra."
    ),
    "repetition_penalty": "The share of word n-grams that are repeats, times a penalty.",
    "soft_overlong_punishment": "Falls from 0 to -1 as a completion nears a limit in tokens.",
    "code_format": "As `format`, and the answer must hold a fenced block in the row's `language`.",
    "code": (
        "The share of the row's tests that the completion's last Python block passes. The tests "
        "are in `verification_info.test_cases`, each with `input` and `output`, and may take 5 s "
        "each. Needs `train.sandbox`."
    ),
    "binary_code": "1 if `code` would give over 0.99, and otherwise 0. Needs `train.sandbox`.",
    "ioi_code": (
        "The lowest score among the tests of a C++ subtask. Needs `train.sandbox`.\n\n"
        "A row needs `id`, `test_cases` as pairs of input and output, and `grader_files` as pairs "
        "of a name in `graders/` or `checker/` and its content. It may have `test_names`, "
        "`time_limit` in seconds and `memory_limit` in bytes."
    ),
    "cf_code": (
        "Scores a program on the tests of a Codeforces problem. A completion without code gets "
        "-1, and one that does not compile -0.1. Needs `train.sandbox`.\n\n"
        "A row needs `official_tests`, each with `input` and `output`. It may have `language` "
        "(`cpp` or `python`), `time_limit` in seconds, `memory_limit` in MiB and "
        "`generated_checker`."
    ),
}
_OWN_VALUE = (
    "What a function of yours returns: a finite number or `None` for each completion. It may be "
    "`async`. It names the arguments that it wants, or takes `**columns` for all of them:\n"
    "- `texts` has each completion as a string, and `completion_ids` as tokens.\n"
    "- `prompts` and `completions` have strings, or lists of messages for conversations.\n"
    "- A column's name has that column's value for each completion.\n"
    "- A setting's name, other than `weight`, has its value in the recipe.\n"
    "- `trainer_state`, `log_metric` and `log_extra` are as TRL passes them.\n\n"
    "A file in the project's folder or in `recipes/` reaches the workers with the modules beside "
    "it that it imports. A file in any other folder takes that whole folder or its package along, "
    "without hidden files. The limit is 1,000 files and 32 MiB. A change in those files, or in "
    "`compute.env`, starts a new training."
)
_MODELS_VALUE = (
    "The score of the model that another recipe trains with `objective: reward`. That recipe's "
    "gates are not asked. Each process holds the whole model, in this recipe's `model.dtype`. It "
    "reads each completion with its own chat template, system prompt and tokenizer. Of a text that "
    "is too long for it, it reads the end."
)
CHECK_MATH = ("accuracy", "length", "cosine")
RUN_CODE = ("code", "binary_code", "ioi_code", "cf_code")
_OTHER_KINDS = "Name your own as FILE.py:FUNCTION, or a reward model as recipe:NAME."


def is_model(name: str) -> bool:
    """Whether a known reward is another recipe's model."""
    return name not in BUILT_IN and _settings_type(name) is not Own


def is_own(name: str) -> bool:
    return _settings_type(name) is Own


def _settings_type(name: str) -> type[Weighted]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    file, _, function = name.rpartition(":")
    if file.endswith(".py") and function.isidentifier():
        return Own
    if recipe_reference(name):
        return Weighted
    hint = "" if {":", "."} & set(name) else f"{suggest(name, BUILT_IN)} "
    raise KeyProblems({name: f"is not a known reward. {hint}{_OTHER_KINDS}"})


def _rewards(values: Any) -> Any:
    if not isinstance(values, dict):
        raise ValueError("should give each reward a weight, as in {accuracy: 1.0}")
    rewards = {}
    errors: list[Any] = []
    for name, value in values.items():
        if value is None:  # This is how a recipe drops a reward of the one that it extends.
            continue
        settings = value if isinstance(value, dict | Weighted) else {"weight": value}
        try:
            rewards[name] = _settings_type(str(name)).model_validate(settings)
        except KeyProblems as problem:
            errors.append({"type": "value_error", "input": value, "ctx": {"error": problem}})
        except ValidationError as error:
            errors += [each | {"loc": (name, *each["loc"])} for each in error.errors()]
    if errors:
        raise ValidationError.from_exception_data("Rewards", errors)
    return rewards


def _schema(settings: type[Weighted], meaning: str) -> dict[str, Any]:
    forms = [{"type": ["number", "null"]}, settings.model_json_schema()]
    return {"description": meaning, "anyOf": forms}


class _RewardsSchema:
    """Made only when it is asked for, since a section's schema reads its source."""

    def __get_pydantic_json_schema__(self, core: Any, handler: Any) -> dict[str, Any]:
        return {
            "type": "object",
            "properties": {name: _schema(kind, _VALUES[name]) for name, kind in BUILT_IN.items()},
            "patternProperties": {
                r"\.py:\w+$": {"title": "FILE.py:FUNCTION"} | _schema(Own, _OWN_VALUE),
                "^recipe:[^:]+$": {"title": "recipe:NAME"} | _schema(Weighted, _MODELS_VALUE),
            },
            "additionalProperties": False,
        }


Rewards = Annotated[
    dict[str, SerializeAsAny[Weighted]], BeforeValidator(_rewards), _RewardsSchema()
]


class Sandbox(Section):
    kind: Literal["piston", "e2b"]
    """The service that runs the programs: your own Piston servers, or E2B. E2B needs the `e2b`
    extra, and runs each program in a new sandbox without a network."""
    endpoints: Strings = []
    """Piston's URLs, without a password or a query. `slurm` finds the running jobs that are named
    `piston-worker-PORT`. It is required for `piston`, and refused for `e2b`."""
    concurrency: PositiveInt = 2
    """How many programs each training process runs at once: on each Piston endpoint, or in all on
    E2B."""
    template: str | None = None
    """Only for `e2b`: the template to start. It needs `python3`, and `g++` for C++. Default: E2B's
    own."""

    @model_validator(mode="after")
    def _endpoints_suit_the_kind(self) -> Self:
        if self.kind == "e2b":
            if self.endpoints:
                raise KeyProblems({"endpoints": "is only for kind piston. Remove it."})
        elif self.template:
            raise KeyProblems({"template": "is only for kind e2b. Remove it."})
        elif not self.endpoints:
            raise KeyProblems({"endpoints": "is missing. Give Piston's URLs, or slurm."})
        elif self.endpoints != ["slurm"]:
            for endpoint in self.endpoints:
                _check_endpoint(endpoint)
        return self


def _check_endpoint(endpoint: str) -> None:
    if {"@", "?", "#"} & set(endpoint):
        problem = (
            "holds a password or a query, which would be saved in the store. Remove it, and put "
            "the Authorization header's value in the variable PISTON_API_KEY."
        )
        raise KeyProblems({"endpoints": problem})
    try:
        url = urlsplit(endpoint)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid or {",", " "} & set(endpoint):
        problem = f"has {endpoint}. Give a list of URLs, such as [http://piston:2000], or slurm."
        raise KeyProblems({"endpoints": problem})
