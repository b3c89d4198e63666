"""A recipe's `schedule`: when it is built with nobody asking.

No library checks its cron line, because each misreads some. croniter, which Dagster has built in,
takes `3-3` for every hour; cronsim refuses `sat-sun`; and both take `*/90` for every 60 minutes.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from pydantic import GetJsonSchemaHandler, model_validator

from weightline.recipe.data import Data
from weightline.recipe.section import KeyProblems, Seconds, Section, time_zone_fault

_EXAMPLE = 'as in "0 3 * * *" for 03:00 every day'
_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_TERM = re.compile(r"(?:\*|(?P<first>\w+)(?:-(?P<last>\w+))?)(?:/(?P<step>\d{1,2}))?", re.ASCII)
_LONGEST_MONTHS = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)


class _Field(NamedTuple):
    name: str
    lowest: int
    highest: int
    words: str = ""
    wraps: bool = False
    """The highest is the lowest again: Sunday is both 0 and 7."""

    def values(self, text: str) -> set[int]:
        return {value for term in text.split(",") for value in self._expand(term)}

    def unambiguous(self, text: str) -> str:
        """Dagster reads a range of one value, such as 3-3 or dec/2, as all values."""
        terms = text.split(",")
        if all(map(self._is_plain, terms)):
            return text
        return ",".join(map(str, sorted(self.values(text))))

    def _is_plain(self, term: str) -> bool:
        if term.isalnum() or term.startswith("*"):
            return True
        values = self._expand(term)
        return "/" not in term and len(values) > 1 and values == sorted(set(values))

    def _expand(self, term: str) -> list[int]:
        if not (match := _TERM.fullmatch(term)):
            raise ValueError(f"its {self.name} should be *, a number, a list, a range or a step")
        first = self._number(match["first"]) if match["first"] else self.lowest
        last = first if match["first"] and not match["step"] else self.highest - self.wraps
        last = self._number(match["last"]) if match["last"] else last
        if self.wraps and last == 0 < first:
            last = self.highest
        step, count = int(match["step"] or 1), self.highest - self.lowest + 1 - self.wraps
        if last < first or step == 0:
            raise ValueError(f"{term} names no {self.name}")
        if step > count:
            raise ValueError(f"a step can't span more than {count} {self.name}s")
        return [value % count if self.wraps else value for value in range(first, last + 1, step)]

    def _number(self, word: str) -> int:
        if word.lower() in self.words.split():
            return self.lowest + self.words.split().index(word.lower())
        if not word.isdigit() or len(word) > 2 or not self.lowest <= int(word) <= self.highest:
            raise ValueError(f"its {self.name} should be from {self.lowest} to {self.highest}")
        return int(word)


_FIELDS = (
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _Field("day", 1, 31),
    _Field("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    _Field("weekday", 0, 7, "sun mon tue wed thu fri sat", wraps=True),
)


def checked_cron(line: str) -> str:
    """The line with five fields, for Dagster, or a ValueError that says what is wrong with it."""
    words = _ALIASES.get(line.strip(), line).split()
    if len(words) != len(_FIELDS):
        raise ValueError(f"a cron line has minute, hour, day, month and weekday, {_EXAMPLE}")
    _, _, days, months, _ = (field.values(word) for field, word in zip(_FIELDS, words, strict=True))
    if min(days) > max(_LONGEST_MONTHS[month - 1] for month in months):
        raise ValueError("that day never comes")
    return " ".join(field.unambiguous(word) for field, word in zip(_FIELDS, words, strict=True))


def can_be_listed(entry: str) -> bool:
    return not entry.startswith(("http://", "https://", "hf://"))


class Schedule(Section):
    cron: str | None = None
    """When to run: minute, hour, day, month and weekday, as in `"0 3 * * *"`. Each may be `*`, a
    number, a list, a range or a step, and months and weekdays may have names. `@hourly`, `@daily`,
    `@weekly`, `@monthly` and `@yearly` work too. Put it in quotes. A step starts anew each hour or
    day, so `*/45` means the minutes 0 and 45.

    No run starts while one is under way, or if the last one missed a gate and nothing has changed
    since. A run that failed is tried again at the next scheduled time.

    With partitions, the newest one that has ended is built. With `continue_from` or `names`,
    earlier partitions are also built if they are missing or have new files.
    """
    timezone: str = "UTC"
    """The time zone of the cron line, such as `Europe/Paris`. Default: that of `partitions`, else
    `UTC`."""
    on_change: bool = False
    """Run when the source files change, in place of `cron`. Files on a disk or in a bucket are
    watched. Hub data sets, web addresses and the recipe itself are not.

    The recipe's other files are watched too: its tasks, code, chat template and DeepSpeed file, and
    the folder of its model or tokenizer. So are the files of the recipes that it starts from.

    If all days, weeks or months share the file that changed, only the newest partition is rebuilt.
    Use `weightline backfill` for the others. A model that missed a gate is judged again when
    another becomes champion.
    """
    settle: Seconds = 300
    """With `on_change`: how long the files must stay as they are before a run starts."""

    @model_validator(mode="before")
    @classmethod
    def _from_one_line(cls, value: Any) -> Any:
        if isinstance(value, bool | int | float | list):
            raise ValueError(f"should be null, on_change or a cron line, {_EXAMPLE}")
        if not isinstance(value, str):
            return value
        if value.strip() == "on_change":
            return {"on_change": True}
        if len(value.split()) < 2 and value.strip() not in _ALIASES:
            raise ValueError(f"should be on_change or a cron line, {_EXAMPLE}")
        return {"cron": checked_cron(value)}

    @model_validator(mode="after")
    def _one_trigger(self) -> Self:
        if self.cron is None and not self.on_change:
            raise KeyProblems({"cron": f"is missing. Add it, {_EXAMPLE}, or on_change: true."})
        if self.cron is not None and self.on_change:
            raise KeyProblems({"on_change": "can't stand beside cron. Set one of them to null."})
        try:
            if self.cron is not None:
                checked_cron(self.cron)
        except ValueError as error:
            raise KeyProblems({"cron": f'is "{self.cron}", but {error}.'}) from None
        if fault := time_zone_fault(self.timezone):
            raise KeyProblems({"timezone": fault})
        return self

    def check_sources(self, data: Data | None, inputs: Iterable[str], has_parent: bool) -> None:
        entries = [entry for source in data.sources for entry in source.paths] if data else []
        entries += inputs
        if self.on_change and not has_parent and not any(map(can_be_listed, entries)):
            problem = "watches files on a disk or in a bucket, and there are none. Use a cron line."
            raise KeyProblems({"schedule": f"is on_change, which {problem}"})

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> Any:
        line = {"type": "string", "examples": ["0 3 * * *", "on_change"]}
        return {"anyOf": [line, super().__get_pydantic_json_schema__(core, handler)]}
