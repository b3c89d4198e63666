"""A recipe's `partitions` section: one model for each day, week, month or name."""

import re
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, PositiveInt, model_validator

from weightline.base.errors import suggest
from weightline.recipe.section import KeyProblems, Seconds, Section, Strings, time_zone_fault

# A name becomes a folder in the store, a part of a glob and a Dagster partition key.
_NAME = re.compile(r"(?!.*\.\.)[A-Za-z0-9]([A-Za-z0-9_.-]{0,62}[A-Za-z0-9])?")
_FIRST_YEAR, _LAST_YEAR = 1900, 2999


def _day(value: Any) -> date | None:
    """Only the form that keys have. Python would also read 20260301, and pydantic seconds."""
    try:
        day = date.fromisoformat(str(value))
    except ValueError:
        return None
    return day if day.isoformat() == str(value) and _FIRST_YEAR <= day.year <= _LAST_YEAR else None


def _require_day(value: Any) -> date:
    if (day := _day(value)) is None:
        raise ValueError("should be a date such as 2026-01-01")
    return day


class Partitions(Section):
    every: Literal["day", "week", "month"] | None = None
    """The period that each partition covers. A partition's key is its first day, as in
    `2026-03-01`. It can be built once it has ended."""
    start: Annotated[date, BeforeValidator(_require_day)] | None = None
    """The first day of the first partition, as in `2026-01-01`. Weeks begin on this day's weekday.
    For months, it must be the 1st."""
    timezone: str = "UTC"
    """The time zone in which the days begin and end, such as `Europe/Paris`. Default: that of
    `schedule`, else that of the recipe that it starts from, else `UTC`."""
    names: Strings = []
    """Partitions by name and in this order, in place of `every`, `start` and `timezone`. A name has
    up to 64 letters and digits, with `_`, `-` or a single `.` between them."""
    window: PositiveInt = 1
    """How many partitions' files each model trains on: its own, and those just before it."""
    continue_from: Literal["previous", "released"] | None = None
    """Start from an earlier partition's weights. `previous` takes the partition before, which must
    have been built. `released` takes the nearest earlier one that was released and not rolled back,
    or `model` if there is none. A model that the recipe released before it had partitions counts
    as an earlier one. The optimizer and the learning-rate schedule begin anew. Without this key,
    every partition starts from `model`.

    An edit to `data`, `train`, `model.dtype`, `model.attn_implementation` or `model.load_in_4bit`
    applies from the next partition that is built. Any other edit to `model` or `tokenizer` is
    refused, because it can't apply to a model that is already trained.
    """
    if_empty: Literal["fail", "skip"] = "fail"
    """What happens to a partition that has no training files. `fail` makes that an error. With
    `skip`, the run says so and succeeds, and windows and later partitions pass over it.

    Files of no size and URLs that answer 404 or 410 count as none. A hub data set is never empty.
    It is still an error if files that were read before are gone, if they can't be read as text, or
    if the folder above all partitions is missing.
    """
    freeze_after: Seconds | None = None
    """How long after its end a trained partition is frozen, such as `14d`. Late files and edits to
    the recipe then no longer rebuild it. Not with `names`.

    Its files may be deleted once every partition whose window holds them is frozen. Trials are not
    frozen, and a model is still judged by today's gates and tasks until it is released. To rebuild
    a frozen partition, run it with `--set partitions.freeze_after=null`.
    """

    @model_validator(mode="after")
    def _by_time_or_by_name(self) -> Self:
        if problems := dict(self._name_problems() if self.names else self._time_problems()):
            raise KeyProblems(problems)
        return self

    def _name_problems(self) -> Iterator[tuple[str, str]]:
        for key in ("every", "start", "timezone", "freeze_after"):
            if key in self.model_fields_set:
                yield key, "can't stand beside names, which have no dates. Keep one of them."
        seen = set()
        for name in self.names:
            if not _NAME.fullmatch(name):
                fix = "Use up to 64 letters and digits, with _, - or a single . between them."
                yield "names", f"holds {name[:80]!r}, which can't be a folder's name. {fix}"
            elif name.lower() in seen:  # Some disks don't tell the cases apart.
                yield "names", f"holds {name} twice. Remove one."
            seen.add(name.lower())

    def _time_problems(self) -> Iterator[tuple[str, str]]:
        if not self.every:
            yield "every", "is missing. Give every and start, or names."
        elif not self.start:
            yield "start", "is missing. Give the first partition's first day, as in 2026-01-01."
        elif self.every == "month" and self.start.day != 1:
            first = self.start.replace(day=1)
            yield "start", f"is {self.start}, but a month begins on its first day. Use {first}."
        if fault := time_zone_fault(self.timezone):
            yield "timezone", fault

    @property
    def axis(self) -> tuple[object, ...]:
        """Equal for two recipes that have the same partitions."""
        return self.every, self.start, self.timezone, self.names

    def finished(self, at: datetime) -> list[str]:
        """The keys of the partitions that have ended by then, oldest first."""
        return [self._key(number) for number in range(self._finished_by(at))]

    def newest(self, at: datetime) -> str | None:
        """The last of `finished`."""
        count = self._finished_by(at)
        return self._key(count - 1) if count else None

    def position(self, key: str) -> int | None:
        """How many partitions come before this one. None if it is no partition's key."""
        if self.names:
            return self.names.index(key) if key in self.names else None
        if (day := _day(key)) is None or (number := self._number_of(day)) < 0:
            return None
        return number if self._key(number) == key else None

    def before(self, key: str) -> Iterator[str]:
        """The keys before this one, newest first."""
        return map(self._key, reversed(range(self.position(key) or 0)))

    def window_of(self, key: str) -> list[str]:
        """The keys whose data this partition trains on, oldest first."""
        last = self.position(key) or 0
        return [self._key(number) for number in range(max(0, last + 1 - self.window), last + 1)]

    def end_of(self, key: str) -> datetime:
        """For partitions by time."""
        following = self._first_day(self._number_of(date.fromisoformat(key)) + 1)
        return datetime.combine(following, time(), ZoneInfo(self.timezone)).astimezone(UTC)

    def is_past_freezing(self, key: str, at: datetime) -> bool:
        if self.freeze_after is None:
            return False
        return (at - self.end_of(key)).total_seconds() >= self.freeze_after

    def key_fault(self, key: str, at: datetime) -> str | None:
        """Why there is no such partition to build, as sentences that go on from its key."""
        if (position := self.position(key)) is None:
            if self.names:
                return f"is none of its partitions. {suggest(key, self.names)}"
            day = _day(key) or _day(f"{key}-01")
            near = self._key(max(0, self._number_of(day)) if day else 0)
            rule = f"A key is the first day of a {self.every}, from {self.start} on"
            return f"is none of its partitions. {rule}, as in {near}."
        if position >= self._finished_by(at):
            newest = self.newest(at)
            fix = f"The newest finished one is {newest}." if newest else "None has finished yet."
            return f"is not finished: it ends at {self.end_of(key):%Y-%m-%d %H:%M} UTC. {fix}"
        return None

    def _finished_by(self, at: datetime) -> int:
        if self.names:
            return len(self.names)
        return max(0, self._number_of(at.astimezone(ZoneInfo(self.timezone)).date()))

    def _key(self, number: int) -> str:
        return self.names[number] if self.names else self._first_day(number).isoformat()

    def _first_day(self, number: int) -> date:
        assert self.start
        if self.every == "month":
            years, month = divmod(self.start.month - 1 + number, 12)
            return date(self.start.year + years, month + 1, 1)
        return self.start + timedelta(days=number * (7 if self.every == "week" else 1))

    def _number_of(self, day: date) -> int:
        """Of the partition that holds this day. Negative before `start`."""
        assert self.start
        if self.every == "month":
            return (day.year - self.start.year) * 12 + day.month - self.start.month
        return (day - self.start).days // (7 if self.every == "week" else 1)
