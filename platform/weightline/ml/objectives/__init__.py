"""The objectives. Each is the `OBJECTIVE` of the module with its name."""

import importlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from weightline.ml.data.chat.row_format import RowFormat
    from weightline.ml.objectives.base import Objective
    from weightline.store.manifest import Manifest

_NAMES = (
    "pretrain",
    "sft",
    "dpo",
    "grpo",
    "kto",
    "reward",
    "distill",
)


class _Registry(Mapping[str, "Objective"]):
    """It imports an objective when that is first asked for, so that a command pays for one."""

    def __getitem__(self, name: str) -> "Objective":
        if name not in _NAMES:
            raise KeyError(name)
        return importlib.import_module(f"{__name__}.{name}").OBJECTIVE

    def __iter__(self) -> Iterator[str]:
        return iter(_NAMES)

    def __len__(self) -> int:
        return len(_NAMES)


OBJECTIVES: Mapping[str, "Objective"] = _Registry()


def objective_of(dataset: "Manifest") -> "Objective | None":
    """The one whose rows a stored data set holds. None for a data set of plain text."""
    examples = dataset.params.get("examples")
    return OBJECTIVES[examples["objective"]] if examples else None


def row_format_of(dataset: "Manifest") -> "RowFormat | None":
    return objective.rows if (objective := objective_of(dataset)) else None


def question_formats() -> list["RowFormat"]:
    """Those that read the rows of an `answer` task, in the order in which they are tried.

    A pair's chosen answer is the expected one. Rows for kto and grpo are read as for sft.
    """
    return [rows for name in ("dpo", "sft") if (rows := OBJECTIVES[name].rows)]
