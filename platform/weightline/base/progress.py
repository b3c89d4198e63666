"""What this process is working on, and how far it has got.

Work only keeps count, which costs next to nothing. Whoever shows it asks for `current_progress`:
a command's status line, or a rank's heartbeat. None of it is a sign of life to the supervisor.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple, TypeVar

from weightline.base.transferred import passed_bytes
from weightline.base.units import format_bytes, format_duration

T = TypeVar("T")
R = TypeVar("R")

_LARGEST_COUNT = 1e30
_FILES_REMEMBERED = 256
_LEAST_TIME_LEFT = 1


class Progress(NamedTuple):
    what: str = ""
    done: float = 0
    total: float | None = None
    unit: str = ""
    """Empty if nothing is counted."""
    seconds_left: float | None = None

    @classmethod
    def read(cls, data: Any) -> "Progress | None":
        """From an event, which another release may have written. What is odd is left out."""
        if not isinstance(data, dict):
            return None
        fields: dict[str, Any] = {}
        for name in cls._fields:
            value = data.get(name)
            is_count = isinstance(value, int | float) and 0 <= value < _LARGEST_COUNT
            if isinstance(value, str) if name in ("what", "unit") else is_count:
                fields[name] = value
        return cls(**fields)

    @property
    def is_complete(self) -> bool:
        return self.total is not None and self.done >= self.total

    def __str__(self) -> str:
        amounts = [self.done, self.total] if self.total else [self.done]
        if self.unit == "bytes":
            count = " of ".join(map(format_bytes, amounts))
        else:
            count = f"{' of '.join(f'{int(each):,}' for each in amounts)} {self.unit}"
        parts = [self.what, count if self.unit else ""]
        if self.seconds_left is not None:
            parts.append(f"{format_duration(self.seconds_left)} left")
        return ", ".join(filter(None, parts))


class Work:
    def __init__(
        self,
        what: str,
        total: float | None = None,
        unit: str = "",
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._what, self._total, self._unit, self._clock = what, total, unit, clock
        self.counts_itself, self.thread = bool(unit), threading.current_thread()
        self._first = self._previous = self._last = (clock(), 0.0)
        self._adding = threading.Lock()

    def advance(self, amount: float = 1) -> None:
        with self._adding:
            self.reach(self._last[1] + amount, self._total, self._unit)

    def counting(self, action: Callable[[T], R]) -> Callable[[T], R]:
        """For a pool of threads: each call that returns is one more."""

        def act(item: T) -> R:
            result = action(item)
            self.advance()
            return result

        return act

    def reach(self, done: float, total: float | None, unit: str) -> None:
        now = (self._clock(), done)
        # Another count has begun. It may begin midway, as a resumed training's does.
        if unit != self._unit or done < self._last[1]:
            self._first = self._previous = self._last = now
        elif done > self._last[1]:
            self._previous, self._last = self._last, now
        self._total, self._unit = total, unit

    def progress(self) -> Progress:
        (began, at_first), (counted_at, done) = self._first, self._last
        total, left = self._total, None
        if total and at_first < done < total:
            pace = (counted_at - began) / (done - at_first)
            # It runs down during a long step, but only by as much as that step can be worth.
            worked = min(self._clock() - counted_at, pace * (done - self._previous[1]))
            left = round(max(pace * (total - done) - worked, _LEAST_TIME_LEFT), 1)
        return Progress(self._what, min(done, total or done), total, self._unit, left)


class _Transfer(Work):
    def __init__(self, what: str, total: int | None) -> None:
        super().__init__(what, total, "bytes")
        self._before = passed_bytes()

    def progress(self) -> Progress:
        passed = zip(passed_bytes(), self._before, strict=True)
        self.reach(max(now - before for now, before in passed), self._total, "bytes")
        return super().progress()


class _Reading(Work):
    def __init__(self, what: str, total: float) -> None:
        super().__init__(what, total, "bytes")
        self._positions: dict[object, int] = {}

    def note(self, file: object, position: int) -> None:
        """What is read again, as a file's start often is, counts once."""
        with self._adding:
            before = self._positions.pop(file, 0)
            self._positions[file] = max(position, before)
            if len(self._positions) > _FILES_REMEMBERED:
                del self._positions[next(iter(self._positions))]
        self.advance(max(position - before, 0))


_open: list[Work] = []


@contextlib.contextmanager
def showing(work: Work) -> Iterator[Work]:
    _open.append(work)
    try:
        yield work
    finally:
        _open.remove(work)


@contextlib.contextmanager
def working(what: str, total: float | None = None, unit: str = "") -> Iterator[Work]:
    """With a unit, call `advance`. Without, a stage's `report.progress` supplies any count.

    An empty `what` is that of the work around it.
    """
    with showing(Work(what, total, unit)) as work:
        yield work


@contextlib.contextmanager
def transferring(what: str, total: int | None) -> Iterator[None]:
    """Counts the bytes that this process sends, receives, copies or hashes meanwhile."""
    with showing(_Transfer(what, total)):
        yield


@contextlib.contextmanager
def reading_files(what: str, total: float) -> Iterator[None]:
    """For work whose rows or tokens are not known beforehand, but whose files' sizes are."""
    with showing(_Reading(what, total)):
        yield


def note_position(file: object, position: int) -> None:
    """How many of a file's bytes, as it is stored, have been read."""
    for work in _open[:]:
        if isinstance(work, _Reading):
            work.note(file, position)


def counted(items: Iterable[T], what: str, unit: str, total: int | None = None) -> Iterator[T]:
    with working(what, len(items) if isinstance(items, Sized) else total, unit) as work:
        for item in items:
            yield item
            work.advance()


def count_towards_open_work(done: float, total: float | None, unit: str) -> None:
    """The innermost that has no count of its own, and is not another thread's side job."""
    threads = (threading.current_thread(), threading.main_thread())
    for work in _open[::-1]:
        if not work.counts_itself and work.thread in threads:
            return work.reach(done, total, unit)
    return None


def current_progress() -> Progress | None:
    """The count with the most time left, or else the outermost, or else the innermost work.

    So a count of files gives way to one large file that will take longer than it foretells.
    """
    every: list[Progress] = []
    for work in _open[:]:
        own = work.progress()
        every.append(own._replace(what=every[-1].what) if every and not own.what else own)
    under_way = (each for each in every if each.unit and not each.is_complete)
    return max(
        under_way,
        key=lambda each: (each.seconds_left or 0, each.total is not None),
        default=every[-1] if every else None,
    )
