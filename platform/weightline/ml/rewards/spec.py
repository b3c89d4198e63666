"""What a recipe's rewards, and their files, add to the request for weights. It runs none."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from weightline.base.errors import InputError, require_extra
from weightline.job.requirements import Requirement
from weightline.job.stage import PlanContext
from weightline.ml.data.own_code import OwnCode
from weightline.ml.models.heads import head_of
from weightline.recipe.keyed_variables import keyed_variables
from weightline.recipe.objective import FurtherModel
from weightline.recipe.recipe import Recipe
from weightline.recipe.rewards import BUILT_IN, CHECK_MATH, RUN_CODE, is_model, is_own
from weightline.store.manifest import StoredFile

TRAINER_ARGUMENTS = frozenset(
    {"prompts", "completions", "completion_ids", "texts"}
    | {"trainer_state", "log_extra", "log_metric"}
)
TEMPLATE_INPUTS = "template_inputs"
"""The column in which a reward model gets a row's tools and template variables."""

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


def reward_models(names: Iterable[str]) -> dict[str, FurtherModel]:
    """Those of these rewards that are models, by the names of their inputs.

    Ranks score different numbers of batches, so each holds them whole.
    """
    return {
        "reward_model" + f"_{number}" * (number > 1): FurtherModel(
            f"train.rewards.{name}", name, is_sharded=False
        )
        for number, name in enumerate(sorted(filter(is_model, names)), start=1)
    }


def reward_problems(recipe: Recipe) -> Iterator[str]:
    for each in reward_models(recipe.train.rewards).values():
        if each.link and head_of(recipe.other(each.link.name)) != "score":
            fix = "Name a recipe whose train.objective is reward."
            yield recipe.problem(each.key, f"is a model that writes text and scores none. {fix}")
    sandbox = recipe.train.sandbox
    for name, reward in recipe.train.rewards.items():
        subject = f"{recipe.place('train.rewards')}: the reward {name}"
        try:
            if library := _library_of(name, recipe):
                require_extra(*library, subject)
            elif name in RUN_CODE and sandbox is None:
                yield (
                    f"{subject} runs generated code, which needs a sandbox. "
                    "Set train.sandbox, as in {kind: piston, endpoints: [URL]} or {kind: e2b}."
                )
            elif is_own(name):
                OwnCode(recipe, name).columns(reward.model_extra or {}, TRAINER_ARGUMENTS)
        except InputError as error:
            yield str(error)


def reward_requirements(recipe: Recipe) -> Iterator[Requirement]:
    for name in recipe.train.rewards:
        if library := _library_of(name, recipe):
            module, extra = library
            yield Requirement.extra(extra, f"the reward {name}", module)


def _library_of(reward: str, recipe: Recipe) -> tuple[str, str] | None:
    """The module that it needs, and the extra which has it."""
    if reward in CHECK_MATH:
        return "math_verify", "math"
    sandbox = recipe.train.sandbox
    return ("e2b", "e2b") if reward in RUN_CODE and sandbox and sandbox.kind == "e2b" else None


def reward_request(
    recipe: Recipe, context: PlanContext
) -> tuple[dict[str, Any], dict[str, list[StoredFile]], dict[str, Any]]:
    """The keyed settings by reward, the user's code by role, and what must not be keyed."""
    params: dict[str, Any] = {}
    attachments: dict[str, list[StoredFile]] = {}
    unkeyed = {}
    inputs = {each.source: role for role, each in reward_models(recipe.train.rewards).items()}
    for name, reward in sorted(recipe.train.rewards.items()):
        settings = reward.model_dump(mode="json", exclude={"weight"})
        # A model is keyed by its digest, so its recipe may be renamed.
        params[inputs.get(name, name)] = entry = {"weight": reward.weight, "settings": settings}
        if name in _VERSIONS:
            entry["version"] = _VERSIONS[name]
        if name in BUILT_IN:
            unkeyed[name] = {key: settings.pop(key) for key in _UNKEYED & settings.keys()}
        elif is_own(name):
            code, role = OwnCode(recipe, name), f"reward_code_{len(attachments)}"
            attachments[role] = code.pin(context.local_files)
            columns = sorted(code.columns(settings, TRAINER_ARGUMENTS))
            entry |= {"role": role, "file": code.entry, "columns": columns}
    sandbox = recipe.train.sandbox
    options: dict[str, Any] = {
        "sandbox": sandbox and sandbox.model_dump(mode="json"),
        "settings": unkeyed,
    }
    if inputs:
        options["models"] = {role: name for name, role in inputs.items()}
    return params, attachments, options


def reward_variables(recipe: Recipe) -> dict[str, str] | None:
    """Only the user's own rewards may read `compute.env`."""
    has_own = any(map(is_own, recipe.train.rewards))
    return keyed_variables(recipe, "weights") if has_own else None


def recipe_columns(recipe: Recipe) -> dict[str, set[str]]:
    """The same as `needed_columns`, for the stages that come before any request for weights."""
    return {
        name: set(_COLUMNS.get(name, ()))
        if not is_own(name)
        else set(OwnCode(recipe, name).columns(reward.model_extra or {}, TRAINER_ARGUMENTS))
        for name, reward in recipe.train.rewards.items()
    }


def needed_columns(params: Mapping[str, Any]) -> dict[str, set[str]]:
    """The columns that each reward can't do without."""
    return {
        name: set(entry.get("columns", _COLUMNS.get(name, ()))) for name, entry in params.items()
    }
