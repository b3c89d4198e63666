"""The parts from which a command describes what its `--json` prints.

Each command's module ends with classes that have an annotation and a docstring for each field, and
with `JSON`, which names the class for each way to call it. A dataclass or record that is printed
whole describes itself. They are the source of docs/reference/json.md, and
tests/frozen/test_json_fields.py holds them to what is really printed.

They are plain classes, never instantiated: `TypedDict`s would add to every command's start.
A field that is named like a keyword ends in `_`.
"""

from typing import Annotated, Generic, Literal, TypeVar

_A = TypeVar("_A")
_B = TypeVar("_B")

Sometimes = Annotated[_A, "sometimes"]
"""A field that may be left out. Its docstring says when it is there."""


class Both(Generic[_A, _B]):
    """One object with the fields of two classes."""


class OfRecipe:
    recipe: str
    """The recipe's name."""
    partition: str | None
    """The partition, or null if the recipe has none."""


class OfStage(OfRecipe):
    stage: str
    """The stage's name."""


class PlannedStage(OfStage):
    status: Literal["build", "reused"]
    """Whether it would be built, or is in the store already."""
    reason: str
    """Why, in words."""


class Failure:
    error: Sometimes[str]
    """Only if the command failed: what went wrong."""
    exit_code: Sometimes[int]
    """Only with `error`: the command's exit code."""
