"""One row in the single form that all formats are read into, and the cells that it comes from."""

import ast
import contextlib
import json
import math
import os
import re
import warnings
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from weightline.ml.data.readers.formats import Struct
from weightline.ml.data.readers.text import unix_line_ends

Message = dict[str, Any]
Turns = str | list[Message]
"""Plain text, which gets no chat template, or messages."""

_LONGEST_LITERAL = 1_000_000  # Python's parser needs far more memory than JSON's.
_OPENS_STRUCTURE = re.compile(r"""\s*\[?\s*\{\s*["']""")


class Unusable(Exception):
    """The row is dropped. Rows are counted by this message, so it holds nothing of the row."""


class TooLong(Unusable):
    """What `train.max_length` leaves of the row teaches nothing."""


@dataclass(frozen=True)
class Example:
    prompt: Turns
    replies: tuple[Turns, ...]
    """The answers to the prompt. There are none where the model writes its own."""
    tools: list[Any] | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    """What else the objective takes from the row."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """The row's `chat_template_kwargs`."""
    doubt: str | None = field(default=None, compare=False)
    """Why its author may not want it learnt. Such rows are counted by this message."""

    @property
    def is_conversation(self) -> bool:
        return not isinstance(self.prompt, str)

    @property
    def asked(self) -> str:
        """All that precedes the last answer, system turns aside. Its hash picks the split."""
        turns = self.prompt
        if not isinstance(turns, str):
            if len(self.replies) == 1:
                turns = [*turns, *self.replies[0][:-1]]
            turns = [message for message in turns if message["role"] != "system"]
        return text_of(turns) or "".join(map(text_of, self.replies))


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def ends_with_an_answer(turns: Turns) -> bool:
    return isinstance(turns, list) and any(each["role"] == "assistant" for each in turns[-1:])


def text_of(turns: Turns) -> str:
    return turns if isinstance(turns, str) else "\n".join(each["content"] for each in turns)


def shared_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071 (these are texts, not paths)


def is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)  # How pandas writes an empty cell.
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def as_text(value: Any, what: str) -> str:
    if isinstance(value, bytes):  # Some Parquet writers don't mark their strings.
        value = value.decode(errors="surrogateescape")
    if isinstance(value, str):
        return unix_line_ends(value.removeprefix("\ufeff"))
    if is_blank(value):
        return ""
    if isinstance(value, int | float | Decimal):
        return json.dumps(value) if isinstance(value, bool) else str(value)
    raise Unusable(f"{what} is not text")


def as_json_text(value: Any) -> str:
    return json.dumps(unpadded(value), ensure_ascii=False, default=str)


def parsed(value: Any, what: str) -> Any:
    """A cell of CSV holds structure as JSON text, or as Python's if pandas wrote it."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value, strict=False)
    # Python would join the strings of a NumPy array, which is printed without commas.
    if len(value) < _LONGEST_LITERAL and value.lstrip().startswith(("[{", "{", "[[")):
        faults = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
        with contextlib.suppress(*faults), warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
    raise Unusable(f"{what} is not valid JSON")


def structure_in(value: Any) -> Any:
    """The object, or the list of objects, that a cell spells. Any other cell is itself."""
    if isinstance(value, str) and _OPENS_STRUCTURE.match(value):
        with contextlib.suppress(Unusable):
            return parsed(value, "the cell")
    return value


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if is_blank(value) else [value]


def fields_of(value: Any) -> dict[str, Any]:
    """An object's fields that are not null, with `toolUse` and `tool_use` both as `tooluse`."""
    items = value.items() if isinstance(value, dict) else ()
    return {bare_name(key): each for key, each in items if each is not None}


def bare_name(name: Any) -> str:
    return str(name).strip().casefold().replace("_", "")


def first_of(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def unpadded(value: Any) -> Any:
    """Without the nulls that Arrow may have added. Those that JSON spells are meant."""
    if isinstance(value, list):
        return [unpadded(each) for each in value]
    if not isinstance(value, dict):
        return value
    is_padded = isinstance(value, Struct)
    return {key: unpadded(each) for key, each in value.items() if not (is_padded and each is None)}
