"""A scorer of the user's, `FILE.py:NAME`. It travels to the workers as a reward does."""

from __future__ import annotations

import inspect
import numbers
import reprlib
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from weightline.base.errors import InputError, StageFailed, suggest
from weightline.ml.data.own_code import OwnCode
from weightline.recipe.recipe import Recipe

if TYPE_CHECKING:
    from weightline.ml.data.own_function import OwnFunction
    from weightline.ml.evaluate.questions import Question
    from weightline.ml.evaluate.replies import Reply

ARGUMENTS = frozenset(
    {"answer", "expected", "question", "messages", "reasoning", "tool_calls", "expected_calls"}
)


def scorer_code(recipe: Recipe, task: str) -> OwnCode:
    name = str(recipe.evaluate.tasks[task].score)
    return OwnCode(recipe, name, f"evaluate.tasks.{task}.score", "scorer")


def require_columns(name: str, needed: Collection[str], questions: Sequence[Question]) -> None:
    for question in questions:
        columns = question.example.extra
        if missing := sorted(each for each in needed if each.casefold() not in columns):
            raise InputError(
                f"{question.place}: the scorer {name} takes {missing[0]}, but the row has no such "
                f"column. {suggest(missing[0], ARGUMENTS | columns.keys())}"
            )


def own_score(function: OwnFunction, name: str, question: Question, reply: Reply) -> float | None:
    """It gets the arguments that it names, or all of them if it takes `**columns`."""
    expected = question.expected
    offered = question.example.extra | {
        "answer": reply.text,
        "expected": expected.text if expected else None,
        "question": question.shown,
        "messages": question.messages,
        "reasoning": reply.reasoning,
        "tool_calls": list(reply.calls),
        "expected_calls": list(expected.calls) if expected else [],
    }
    parameters = inspect.signature(function).parameters
    named = {each: offered[each.casefold()] for each in parameters if each.casefold() in offered}
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    returned = function(**(offered | named if takes_all else named))
    score = returned.tolist() if hasattr(returned, "tolist") else returned
    if score is None or (isinstance(score, numbers.Real) and 0 <= float(score) <= 1):
        return None if score is None else float(score)
    raise StageFailed(
        f"{question.place}: the scorer {name} returned {reprlib.repr(returned)}. "
        "Return True, False, a number from 0 to 1, or None to leave the item out."
    )
