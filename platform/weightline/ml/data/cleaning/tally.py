"""What cleaning has dropped and kept, as the manifest holds it."""

from collections import Counter
from typing import Self

from pydantic import BaseModel

from weightline.store.manifest import Manifest

DETAIL = "cleaning"
EXAMPLES_PER_REASON = 3
EXCERPT_CHARACTERS = 200


class DroppedRow(BaseModel):
    place: str
    """Where the row is."""
    excerpt: str
    """A short piece of its text."""
    duplicate_of: str | None = None
    """For a duplicate, the place of the earlier row."""


class Tally(BaseModel):
    """Of the training rows. `read` and `added` together equal `kept` and `dropped`."""

    read: int = 0
    """How many rows were read."""
    added: int = 0
    """How many further rows `transform` has made."""
    kept: int = 0
    """How many rows were kept."""
    dropped: Counter[str] = Counter()
    """How many rows were dropped, by reason."""
    examples: dict[str, list[DroppedRow]] = {}
    """The first few dropped rows, by reason."""
    counts: Counter[str] = Counter()
    """What the steps have counted besides, such as redactions."""
    kept_lengths: Counter[int] = Counter()
    """How many kept rows have each length in characters, rounded down to a power of two."""
    dropped_lengths: Counter[int] = Counter()
    """The same for the dropped rows."""

    @classmethod
    def of(cls, manifest: Manifest) -> Self | None:
        return cls(**manifest.details[DETAIL]) if DETAIL in manifest.details else None

    def shows_next(self, reason: str) -> bool:
        """An excerpt is slow to make."""
        return self.dropped[reason] < EXAMPLES_PER_REASON

    def drop(self, reason: str, row: DroppedRow | None, characters: int) -> None:
        self.dropped[reason] += 1
        self.dropped_lengths[length_class(characters)] += 1
        self._show(reason, [row] if row else [])

    def keep(self, characters: int) -> None:
        self.kept += 1
        self.kept_lengths[length_class(characters)] += 1

    def add(self, later: "Tally") -> None:
        self.read += later.read
        self.added += later.added
        self.kept += later.kept
        self.dropped.update(later.dropped)
        self.counts.update(later.counts)
        self.kept_lengths.update(later.kept_lengths)
        self.dropped_lengths.update(later.dropped_lengths)
        for reason, rows in later.examples.items():
            self._show(reason, rows)

    def _show(self, reason: str, rows: list[DroppedRow]) -> None:
        shown = self.examples.setdefault(reason, [])
        shown += rows[: EXAMPLES_PER_REASON - len(shown)]


def length_class(characters: int) -> int:
    """The greatest power of two that is not above it, or 0."""
    return 1 << characters.bit_length() >> 1
