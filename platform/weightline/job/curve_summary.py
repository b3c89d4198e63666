"""An attempt's curves in bounded room, so that a report need not read a month of events."""

import bisect
import contextlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from weightline.base.errors import DamagedFile
from weightline.job.events import Event, read_events
from weightline.job.task import Attempt
from weightline.store.manifest import Record

MOST_SPANS = 1024

_LARGEST_DRAWN = 1e100  # Sums and axes overflow before the values themselves do.
# A save is heard of when its upload begins, and by then later steps have been logged.
_STEPS_HELD_APART = 4096
_SAVES_HELD_APART = 16


class Span(NamedTuple):
    """The values that one metric had from step `first` to step `last`."""

    first: int
    last: int
    values: int
    total: float
    least: float
    greatest: float

    @classmethod
    def joined(cls, spans: Iterable["Span"]) -> "Span":
        first, last, values, total, least, greatest = zip(*spans, strict=True)
        return cls(min(first), max(last), sum(values), sum(total), min(least), max(greatest))


def coarsened(spans: Iterable[Span], apart_after: Sequence[int] = ()) -> list[Span]:
    """About MOST_SPANS at most. Widths are powers of two, so those of any two attempts nest."""
    ordered = sorted(spans)
    width = 1 << (max(0, ordered[-1].last - 1) // MOST_SPANS).bit_length() if ordered else 1

    def place(span: Span) -> tuple[int, int]:
        return (span.last - 1) // width, bisect.bisect_left(apart_after, span.last)

    return [Span.joined(group) for _, group in itertools.groupby(ordered, place)]


def curve_events(chunk: bytes) -> Iterator[Event]:
    """Most lines are heartbeats and progress, and are not worth parsing."""
    lines = (line for line in chunk.splitlines() if b'"metrics"' in line or b'"training"' in line)
    return (event for event in read_events(lines) if event.kind in ("metrics", "training"))


def drawable(event: Event) -> dict[str, float]:
    """NaN is not."""
    return {name: x for name, x in event.data["values"].items() if abs(x) < _LARGEST_DRAWN}


class CurveSummary(Record):
    """What the first `chunks` of a node's events say."""

    chunks: int = 0
    resumed_from_step: int | None = None
    spans: dict[str, list[Span]] = {}


class Summarizer:
    """An agent feeds it the chunks that it ships. A reader goes on from what the agent stored."""

    def __init__(self, attempt: Attempt, node: int) -> None:
        self._attempt, self._node = attempt, node
        self._path = attempt.path(f"curves/{node}.json")
        self._saves: list[int] = []
        self._start_from(CurveSummary())

    def _start_from(self, summary: CurveSummary) -> None:
        self.chunks, self.resumed_from_step = summary.chunks, summary.resumed_from_step
        self._spans = dict(summary.spans)
        self._recent: dict[int, dict[str, float]] = {}
        self._reached = max((s.last for each in self._spans.values() for s in each), default=-1)

    @classmethod
    def stored(cls, attempt: Attempt, node: int) -> Self:
        """Without a summary, as from release 0.1.0, it begins at the first chunk."""
        summarizer = cls(attempt, node)
        with contextlib.suppress(DamagedFile):
            if summary := attempt.store.read(summarizer._path, CurveSummary):
                summarizer._start_from(summary)
        return summarizer

    @property
    def is_empty(self) -> bool:
        return self.resumed_from_step is None and not (self._spans or self._recent)

    def absorb(self, chunk: bytes, through: float = math.inf) -> None:
        self.chunks += 1
        for event in curve_events(chunk):
            if event.kind == "training":
                self.resumed_from_step = event.data["resumed_from_step"]
                continue
            self._reached = max(self._reached, step := event.data["step"])
            if step <= through:
                self._recent.setdefault(step, {}).update(drawable(event))
            if len(self._recent) >= 2 * _STEPS_HELD_APART:
                older = sorted(self._recent)[:_STEPS_HELD_APART]
                self._spans = self._with({step: self._recent.pop(step) for step in older})

    def saved(self, step: int) -> None:
        """The next attempt may go back to this step, so no span may reach across it."""
        self._saves = sorted({*self._saves, step})[-_SAVES_HELD_APART:]

    def store(self) -> None:
        summary = {"chunks": self.chunks, "resumed_from_step": self.resumed_from_step}
        text = json.dumps({**summary, "spans": self._with(self._recent)}, separators=(",", ":"))
        self._attempt.store.storage.write(self._path, text.encode())

    def start(self) -> int | None:
        """The step that the attempt went on from. None if this node has not said."""
        self._read_until(lambda: not self.is_empty)
        return self.resumed_from_step

    def through(self, step: float) -> dict[str, list[Span]]:
        """The curves without the steps after this one."""
        if any(s.first <= step < s.last for each in self._spans.values() for s in each):
            self._start_from(CurveSummary())  # It went back further than the summary allows for.
        self._recent = {at: values for at, values in self._recent.items() if at <= step}
        self._spans = {n: [s for s in each if s.last <= step] for n, each in self._spans.items()}
        self._read_until(lambda: self._reached > step, step)
        self._spans, self._recent = self._with(self._recent), {}
        return self._spans

    def _read_until(self, is_enough: Callable[[], bool], through: float = math.inf) -> None:
        chunks = self._attempt.chunks_of("events", self._node, self.chunks)
        while not is_enough() and (chunk := next(chunks, None)):
            self.absorb(chunk, through)

    def _with(self, steps: dict[int, dict[str, float]]) -> dict[str, list[Span]]:
        spans = {name: list(each) for name, each in self._spans.items()}
        for step, values in steps.items():
            for name, value in values.items():
                spans.setdefault(name, []).append(Span(step, step, 1, value, value, value))
        return {name: coarsened(each, self._saves) for name, each in spans.items() if each}
