"""Runs the user's `transform` on a row, and checks what it returns."""

import copy
import datetime
import functools
import random
import reprlib
import uuid
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from weightline.base.errors import InputError, StageFailed
from weightline.ml.data.cleaning.redaction import fit_to_show
from weightline.ml.data.cleaning.step import Rewriter
from weightline.ml.data.own_function import OwnFunction
from weightline.ml.data.readers.formats import MAX_NESTING, Row, Struct

_PLAIN = (str, int, float, bytes, Decimal, datetime.date, datetime.time, datetime.timedelta)
_MESSAGE_CHARACTERS = 600


class _NoRow(Exception):
    """What the function returned, in words."""


@dataclass
class Transform(Rewriter):
    function: str
    """As the recipe names it."""
    folder: Path
    entry: str
    name = "transform"

    def rewrite(self, row: Row, counts: Counter[str]) -> list[Row]:
        try:
            function = _loaded(self.function, self.folder, self.entry)
        except StageFailed as error:
            raise InputError(fit_to_show(str(error), _MESSAGE_CHARACTERS)) from None
        # By the row alone, so that the result does not depend on which worker has read what.
        seed = zlib.crc32(repr(row.values).encode(errors="replace"))
        random.seed(seed)
        np.random.seed(seed)
        try:
            returned = function(copy.copy(row.values))
            rows = returned if isinstance(returned, list | tuple) else [returned]
            return [Row(row.place, _as_row(each)) for each in rows if each is not None]
        except StageFailed as error:
            problem = fit_to_show(str(error), _MESSAGE_CHARACTERS)
            if isinstance(error.__cause__, KeyError):
                problem += f". The row's columns are {reprlib.Repr().repr(list(row.values))}."
            raise InputError(f"{row.place}: {problem}") from None
        except _NoRow as what:
            problem = f"{function.place}: the transform {self.function} returned {what}"
            raise InputError(f"{row.place}: {problem}") from None


@functools.cache
def _loaded(function: str, folder: Path, entry: str) -> OwnFunction:
    return OwnFunction(function, folder, entry, "transform")


def _as_row(returned: Any) -> dict[str, Any]:
    if not isinstance(returned, Mapping):
        raise _NoRow(
            f"a value of type {type(returned).__name__}. "
            "Return a dict such as {'text': text}, a list of dicts, or None to drop the row."
        )
    if odd := [name for name in returned if not isinstance(name, str)]:
        raise _NoRow(f"a column whose name is of type {type(odd[0]).__name__}. Name it with text.")
    return _plain(returned, None, 0)


def _plain(value: Any, column: str | None, depth: int) -> Any:
    """Stored as text, a set or an object would be trained on as Python prints it."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, _PLAIN):
        return value
    if isinstance(value, uuid.UUID | PurePath):
        return str(value)
    if depth > MAX_NESTING:
        raise _NoRow(f"{column!r} nested over {MAX_NESTING} deep. Flatten it.")
    if isinstance(value, list | tuple):
        return [_plain(each, column, depth + 1) for each in value]
    if not isinstance(value, Mapping):
        raise _NoRow(
            f"a value of type {type(value).__name__} in {column!r}. "
            "Use text, numbers, lists and dicts."
        )
    fields = copy.copy(value) if isinstance(value, Struct) else {}
    fields.update((key, _plain(each, column or key, depth + 1)) for key, each in value.items())
    return fields
