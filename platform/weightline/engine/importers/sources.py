"""What Axolotl's and LLaMA-Factory's lists of data sets have in common."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightline.base.errors import InputError
from weightline.engine.importers.draft import Draft, Keys
from weightline.ml.data.readers.formats import Row, is_text
from weightline.ml.data.readers.rows import read_rows
from weightline.store.manifest import StoredFile

OTHER_ROWS = "As large a share, but taken from all over the data."
_MOST_BYTES_TO_COUNT = 200_000_000
_FIRST_ROWS = 100


def source_targets(draft: Draft, count: int) -> list[str]:
    draft.put("data.mixture", [{} for _ in range(count)])
    return [f"data.mixture.{index}" for index in range(count)]


def without_needless_mixture(draft: Draft) -> None:
    """One source that is taken whole stands directly under `data`, once all is known of it."""
    (first, *others), old = draft.get("data.mixture"), "data.mixture.0"
    if others or "fraction" in first or "weight" in first:
        return
    del draft.values["data"]["mixture"]
    draft.values["data"] = first | draft.values["data"]
    draft.move(old, "data")


def import_held_out_share(keys: Keys, key: str, note: str, rows: int | None = None) -> None:
    """From 1 up, both tools count rows."""
    size = keys.number(key)
    if keys.draft.get("data.validation_files"):
        keys.drop([key], "The held-out files take its place.")
    elif size >= 1 and rows and size < rows:
        keys.map(key, "data.validation", round(size / rows, 6), "As a share of the rows.")
    elif size >= 1:
        keys.decide([key], "Left out: it counts rows. Set data.validation to their share.")
    else:
        keys.map(key, "data.validation", note="Other rows are picked than in the original.")
        unscored = "Nothing is held out, so set it to have the model scored."
        keys.draft.default("data.validation", 0.0, f"{note} {unscored}")


@dataclass(frozen=True)
class LocalRows:
    """What a file shows of itself: nothing if it is unreadable, or no file of rows."""

    path: Path | None

    def count(self) -> int | None:
        if not self.path or not self.path.is_file():
            return None
        if self.path.stat().st_size > _MOST_BYTES_TO_COUNT:
            return None
        try:
            return sum(1 for _ in self._rows()) or None
        except InputError:  # `plan` reports it, once the recipe can name an encoding.
            return None

    def first(self) -> list[Mapping[str, Any]]:
        try:
            return [row.values for row in itertools.islice(self._rows(), _FIRST_ROWS)]
        except InputError:
            return []

    def columns(self) -> set[str]:
        return {name for row in self.first() for name in row}

    def _rows(self) -> Iterator[Row]:
        if self.path and self.path.is_file():
            file = StoredFile(path=self.path.name, size=0, source=str(self.path))
            if not is_text(file):
                yield from read_rows(self.path, file, None, {})


def keep_rows(keys: Keys, key: str, target: str, wanted: int, rows: int | None) -> bool:
    """Writes the share that leaves `wanted` rows, if there are more. False if it is unknown."""
    if rows is None or keys.draft.get(f"{target}.weight"):
        return False
    if wanted < rows:
        keys.draft.put(f"{target}.fraction", wanted / rows)
        keys.merge([key], f"{target}.fraction", OTHER_ROWS)
    return True
