"""What a recipe's rewards, and their files, add to the request for weights. It runs none."""

from collections.abc import Iterator, Mapping
from typing import Any

from weightline.base.errors import InputError, require_extra
from weightline.job.stage import PlanContext
from weightline.ml.data.own_code import OwnCode
from weightline.recipe.keyed_variables import keyed_variables
from weightline.recipe.recipe import Recipe
from weightline.recipe.rewards import BUILT_IN, CHECK_MATH, RUN_CODE
from weightline.store.manifest import StoredFile

TRAINER_ARGUMENTS = frozenset(
    {"prompts", "completions", "completion_ids", "texts"}
    | {"trainer_state", "log_extra", "log_metric"}
)

_COLUMNS = {
    **{name: {"solution"} for name in CHECK_MATH},
    "code": {"verification_info"},
    "binary_code": {"verification_info"},
    "ioi_code": {"id", "test_cases", "grader_files"},
    "cf_code": {"official_tests"},
}
_UNKEYED = {"code_eval_test_batch_size"}
_VERSIONS = {"length": 2, "cosine": 2}
"""Raise a reward's when it would give another value. Only its own trainings then run again."""


def reward_problems(recipe: Recipe) -> Iterator[str]:
    sandbox = recipe.train.sandbox
    for name, reward in recipe.train.rewards.items():
        subject = f"{recipe.place('train.rewards')}: the reward {name}"
        try:
            if name in CHECK_MATH:
                require_extra("math_verify", "math", subject)
            elif name in RUN_CODE and sandbox is None:
                yield (
                    f"{subject} runs generated code, which needs a sandbox. "
                    "Set train.sandbox, as in {kind: piston, endpoints: [URL]} or {kind: e2b}."
                )
            elif name in RUN_CODE and sandbox and sandbox.kind == "e2b":
                require_extra("e2b", "e2b", subject)
            elif name not in BUILT_IN:
                OwnCode(recipe, name).columns(reward.model_extra or {}, TRAINER_ARGUMENTS)
        except InputError as error:
            yield str(error)


def reward_request(
    recipe: Recipe, context: PlanContext
) -> tuple[dict[str, Any], dict[str, list[StoredFile]], dict[str, Any]]:
    """The keyed settings by reward, the user's code by role, and what must not be keyed."""
    params: dict[str, Any] = {}
    attachments: dict[str, list[StoredFile]] = {}
    unkeyed = {}
    for name, reward in sorted(recipe.train.rewards.items()):
        settings = reward.model_dump(mode="json", exclude={"weight"})
        params[name] = entry = {"weight": reward.weight, "settings": settings}
        if name in _VERSIONS:
            entry["version"] = _VERSIONS[name]
        if name in BUILT_IN:
            unkeyed[name] = {key: settings.pop(key) for key in _UNKEYED & settings.keys()}
        else:
            code, role = OwnCode(recipe, name), f"reward_code_{len(attachments)}"
            attachments[role] = code.pin(context.local_files)
            columns = sorted(code.columns(settings, TRAINER_ARGUMENTS))
            entry |= {"role": role, "file": code.entry, "columns": columns}
    sandbox = recipe.train.sandbox
    options = {"sandbox": sandbox and sandbox.model_dump(mode="json"), "settings": unkeyed}
    return params, attachments, options


def reward_variables(recipe: Recipe) -> dict[str, str] | None:
    """Only the user's own rewards may read `compute.env`."""
    has_own = recipe.train.rewards.keys() - BUILT_IN.keys()
    return keyed_variables(recipe, "weights") if has_own else None


def recipe_columns(recipe: Recipe) -> dict[str, set[str]]:
    """The same as `needed_columns`, for the stages that come before any request for weights."""
    return {
        name: set(_COLUMNS.get(name, ()))
        if name in BUILT_IN
        else set(OwnCode(recipe, name).columns(reward.model_extra or {}, TRAINER_ARGUMENTS))
        for name, reward in recipe.train.rewards.items()
    }


def needed_columns(params: Mapping[str, Any]) -> dict[str, set[str]]:
    """The columns that each reward can't do without."""
    return {
        name: set(entry.get("columns", _COLUMNS.get(name, ()))) for name, entry in params.items()
    }
