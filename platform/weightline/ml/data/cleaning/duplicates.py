"""Finds the rows that repeat an earlier one, among more signatures than fit in memory.

Rows that agree in one band of MinHashes are compared on all of them. In theory that finds over 99%
of the pairs that share 90% of their runs of words, and about 90% of those that share 80%. Every
node does the whole search.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

BANDS, HASHES = 14, 112
SIGNATURE = np.dtype([("exact", "<u8"), ("bands", "<u8", BANDS), ("sketch", "u1", HASHES)])
"""A hash of 0 matches nothing. The sketch has one byte of each MinHash."""
REASONS = ("", "near duplicate", "duplicate", "in validation_files")
"""By verdict. Where several hold, the last counts."""
_NEAR, _EXACT, _HELD_OUT = 1, 2, 3

_LEAST_SIMILARITY = 0.7
_ROWS_SORTED_AT_ONCE = 1 << 23
_ROWS_READ_AT_ONCE = 1 << 18


class Duplicates:
    """Rows are numbered as they are added, so the result depends on that order alone."""

    def __init__(self, folder: Path, advance: Callable[[], None]) -> None:
        self._folder, self._advance = folder, advance
        self.rows = 0

    def add(self, signatures: np.ndarray) -> None:
        columns = [signatures["exact"], *signatures["bands"].T]
        for name, values in [*enumerate(columns), ("sketch", signatures["sketch"])]:
            with (self._folder / str(name)).open("ab") as file:
                file.write(values.tobytes())
        self.rows += len(signatures)

    def find(self, held_out: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's verdict, and the row that it repeats. The first `held_out` rows all stay."""
        verdicts = np.zeros(self.rows, np.uint8)
        if not self.rows:
            return verdicts, verdicts
        originals = np.memmap(self._folder / "originals", np.int64, "w+", shape=self.rows)
        sketches = np.memmap(self._folder / "sketch", np.uint8, "r", shape=(self.rows, HASHES))
        for column in range(1 + BANDS):
            for rows, firsts in self._matches(column):
                verdict = np.where(firsts < held_out, _HELD_OUT, _NEAR if column else _EXACT)
                is_new = (verdict > verdicts[rows]) & (rows >= held_out)
                if column:  # Pages that share only their frame agree in a band now and then.
                    alike = sketches[rows[is_new]] == sketches[firsts[is_new]]
                    is_new[is_new] = alike.mean(axis=1) >= _LEAST_SIMILARITY
                verdicts[rows[is_new]], originals[rows[is_new]] = verdict[is_new], firsts[is_new]
        return verdicts, originals

    def _matches(self, column: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Rows whose hash an earlier row has, each with the first such row."""
        passes = -(-self.rows // _ROWS_SORTED_AT_ONCE)
        for share in range(passes):
            hashes, rows = map(np.concatenate, zip(*self._read(column, share, passes), strict=True))
            _, first, group = np.unique(hashes, return_index=True, return_inverse=True)
            firsts = rows[first][group]
            later = np.flatnonzero(firsts != rows)
            for some in np.array_split(later, 1 + len(later) // _ROWS_READ_AT_ONCE):
                yield rows[some], firsts[some]

    def _read(self, column: int, share: int, shares: int) -> Iterator[tuple[np.ndarray, ...]]:
        with (self._folder / str(column)).open("rb") as file:
            for start in range(0, self.rows, _ROWS_READ_AT_ONCE):
                self._advance()
                hashes = np.frombuffer(file.read(8 * _ROWS_READ_AT_ONCE), "<u8")
                wanted = np.flatnonzero((hashes != 0) & (hashes % shares == share))
                yield hashes[wanted], wanted + start
