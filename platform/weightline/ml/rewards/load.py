"""Turns a request's rewards into the functions that the trainer calls."""

import functools
import importlib
import inspect
import math
import numbers
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from weightline.base.errors import InputError, StageFailed, suggest
from weightline.job.build_context import BuildContext
from weightline.ml.data.own_function import OwnFunction
from weightline.ml.models.loading import Loading
from weightline.ml.rewards import sandbox as sandboxes
from weightline.ml.rewards.spec import TRAINER_ARGUMENTS
from weightline.recipe.rewards import BUILT_IN, CHECK_MATH, RUN_CODE, Sandbox

_MOST_UNJUDGED = 1000
_USUAL_LOADING = Loading()


class OwnReward(OwnFunction):
    def checked(self, result: Any, count: int) -> list[float | None]:
        scores = _plain(result)
        if not isinstance(scores, list | tuple):
            raise self._wrong(reprlib.repr(result))
        if len(scores) != count:
            raise self._wrong(f"{len(scores)} values for {count} completions")
        scores = [_plain(score) for score in scores]
        for score in scores:
            if score is not None and not (isinstance(score, numbers.Real) and math.isfinite(score)):
                raise self._wrong(f"{reprlib.repr(score)} for a completion")
        return [None if score is None else float(score) for score in scores]

    def _wrong(self, returned: str) -> StageFailed:
        return StageFailed(
            f"{self.place}: the reward {self._name} returned {returned}. "
            "Return a list with a finite number, or None, for each completion."
        )


def _plain(value: Any) -> Any:
    """Arrays and tensors, and their scalars, as lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


Scores = list[float | None]


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float
    function: Callable[..., Scores]
    """As TRL calls it. None means that the reward does not apply to a completion."""


class _Verdicts:
    """Ends a training whose rewards give nothing but None."""

    def __init__(self, rewards: int) -> None:
        self._rewards, self._unjudged, self._has_any = rewards, 0, False

    def count(self, scores: Scores) -> None:
        self._has_any = self._has_any or any(score is not None for score in scores)
        self._unjudged += len(scores)
        if not self._has_any and self._unjudged > _MOST_UNJUDGED * self._rewards:
            raise InputError(
                f"Every reward gave None for the first {_MOST_UNJUDGED:,} completions, so nothing "
                "is being learnt. Check train.rewards against the columns of the data."
            )


def load_rewards(
    params: Mapping[str, Any],
    options: Mapping[str, Any],
    work: BuildContext,
    loading: Loading = _USUAL_LOADING,
) -> list[Reward]:
    """`params` and `options` are those of `reward_request`. `loading` is for reward models."""
    models = options.get("models", {})
    params = {models.get(key, key): entry for key, entry in params.items()}
    inputs = {name: role for role, name in models.items()}
    short_names = Counter(name.rpartition(":")[2] for name in params)
    rewards, verdicts = [], _Verdicts(len(params))
    for name, entry in sorted(params.items()):
        short = name.rpartition(":")[2]
        score: Callable[..., Scores]
        if name in BUILT_IN:
            score = _built_in(name, options)
        elif name in inputs:
            from weightline.ml.rewards.reward_model import RewardModel

            score = RewardModel(name, work.inputs[inputs[name]], loading, work)
        else:
            score = OwnReward(name, work.inputs[entry["role"]].folder(), entry["file"], "reward")
        settings = entry["settings"] | options.get("settings", {}).get(name, {})
        function = _for_trainer(name, score, settings, verdicts)
        function.__name__ = short if short_names[short] == 1 else name
        rewards.append(Reward(function.__name__, entry["weight"], function))
    return rewards


def _built_in(name: str, options: Mapping[str, Any]) -> Callable[..., Scores]:
    if name not in RUN_CODE:
        module = "answers" if name in CHECK_MATH else "format_rewards"
        return getattr(importlib.import_module(f"weightline.ml.rewards.{module}"), f"{name}_reward")

    from weightline.ml.rewards import programs

    sandbox = _connect(Sandbox.model_validate(options["sandbox"]))
    return functools.partial(getattr(programs, f"{name}_reward"), sandbox)


def _for_trainer(
    name: str, score: Callable[..., Scores], settings: Mapping[str, Any], verdicts: _Verdicts
) -> Callable[..., Scores]:
    """Give `score` the arguments that it names, or all of them if it takes `**columns`."""
    parameters = inspect.signature(score).parameters.values()
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]

    def function(
        prompts: list[Any], completions: list[Any], completion_ids: Any = None, **columns: Any
    ) -> Scores:
        offered = {
            **columns,
            "prompts": prompts,
            "completions": completions,
            "completion_ids": completion_ids,
            "texts": [_text_of(completion) for completion in completions],
            **settings,
        }
        for each in named:
            if each.default is each.empty and each.name not in offered:
                hint = suggest(each.name, offered.keys() - (TRAINER_ARGUMENTS & columns.keys()))
                raise InputError(f"The reward {name} needs a column {each.name}. {hint}")
        wanted = offered if takes_all else {p.name for p in named} & offered.keys()
        scores = score(**{key: offered[key] for key in wanted})
        if isinstance(score, OwnReward):
            scores = score.checked(scores, len(completions))
        if "trainer_state" in columns:  # The trainer is asking.
            verdicts.count(scores)
        return scores

    return function


def _text_of(completion: str | list[dict[str, Any]]) -> str:
    if isinstance(completion, str):
        return completion
    turns = [turn for turn in completion if turn.get("role", "assistant") == "assistant"]
    last = turns[-1] if turns else {}
    content = last.get("content") or ""
    if not isinstance(content, str):
        content = "".join(part.get("text") or "" for part in content)
    # For some templates TRL parses the thinking out, and the rewards for form would never see it.
    if thinking := last.get("reasoning_content"):
        return f"<think>\n{thinking.strip()}\n</think>\n{content}"
    return content


def _connect(settings: Sandbox) -> sandboxes.Sandbox:
    if settings.kind == "piston":
        from weightline.ml.rewards.piston import Piston

        return Piston(settings)
    from weightline.ml.rewards.e2b import E2B

    return E2B(settings)
