"""What people are told of a tally, in `preview`, the report, the card and warnings."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from weightline.base.nested import leaves
from weightline.ml.data.cleaning.step import Cleaning
from weightline.ml.data.cleaning.tally import DroppedRow, Tally
from weightline.store.ancestry import Ancestry

_ADVICE = {
    "transform": "It drops a row by returning None, as a function without `return` does.",
    "min_characters": "Lower it, if they are good.",
    "language": "If they are good, add their languages.",
    "quality": "If they are good, turn it off. If they are only short, set min_characters.",
    "decontaminate": "Check that the tasks are not made of the training files.",
}


class LengthClass(NamedTuple):
    characters: str
    kept: int
    dropped: int


class Cleaned(NamedTuple):
    tally: Tally
    steps: list[str]
    """Those that any source has asked for."""
    warnings: list[str]


def cleaning_in(ancestry: Ancestry) -> Cleaned | None:
    for manifest in ancestry.stages.values():
        if tally := Tally.of(manifest):
            keys = {key for path, _ in leaves(manifest.params, into_lists=True) for key in path}
            steps = [step for step in Cleaning.model_fields if step in keys]
            return Cleaned(tally, steps, manifest.details.get("warnings", []))
    return None


def place_of(row: DroppedRow) -> str:
    return f"{row.place}, like {row.duplicate_of}" if row.duplicate_of else row.place


def reasons(tally: Tally) -> list[tuple[str, int]]:
    """The commonest first."""
    return sorted(tally.dropped.items(), key=lambda each: (-each[1], each[0]))


def total(tally: Tally) -> int:
    return tally.read + tally.added


def length_classes(tally: Tally) -> Iterator[LengthClass]:
    """From the shortest rows to the longest, with the empty classes between them."""
    known = tally.kept_lengths + tally.dropped_lengths
    least = min(known, default=1)
    while least <= max(known, default=0):
        label = f"{least:,} to {2 * least - 1:,}" if least > 1 else str(least)
        if least or known[least]:
            yield LengthClass(label, tally.kept_lengths[least], tally.dropped_lengths[least])
        least = 2 * least if least else min((each for each in known if each), default=1)


def heavy_losses(tally: Tally) -> Iterator[str]:
    """A step that drops most rows may be right, as on a raw crawl, but must not go unnoticed."""
    by_step: Counter[str] = Counter()
    for reason, rows in tally.dropped.items():
        by_step[reason.partition(":")[0]] += rows
    for step, advice in _ADVICE.items():
        if 2 * by_step[step] > total(tally):
            yield f"{step} drops {by_step[step]:,} of {total(tally):,} rows. {advice}"
