"""Deals a step's rows out to its micro-batches, so that little is padded and no process waits.

Each step keeps its rows. The order depends on nothing but their lengths, so a resume repeats it.
"""

import heapq
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

Deal = Callable[[Sequence[int], int, int], list[int]]
"""The rows' order, from their lengths, the size of a micro-batch and the number of processes."""


def like_with_like(lengths: Sequence[int], size: int, processes: int) -> list[int]:
    """For padded micro-batches. Those that run at the same time are alike too."""
    order = _longest_first(lengths)
    return _in_turns([order[at : at + size] for at in range(0, len(order), size)], processes)


def evenly(lengths: Sequence[int], size: int, processes: int) -> list[int]:
    """For flattened micro-batches: the next row goes to the one that has the fewest tokens."""
    batches: list[list[int]] = [[] for _ in range(len(lengths) // size)]
    with_room = [(0, number) for number in range(len(batches))]
    for row in _longest_first(lengths):
        tokens, number = heapq.heappop(with_room)
        batches[number].append(row)
        if len(batches[number]) < size:
            heapq.heappush(with_room, (tokens + lengths[row], number))
    batches.sort(key=lambda batch: -sum(lengths[row] for row in batch))
    return _in_turns(batches, processes)


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda row: -lengths[row])


def _in_turns(batches: list[list[int]], processes: int) -> list[int]:
    """Processes take one each in turn. Without reversed rounds, one would get all the longest."""
    rounds = [batches[at : at + processes] for at in range(0, len(batches), processes)]
    return [row for n, each in enumerate(rounds) for batch in each[:: (-1) ** n] for row in batch]


class DealtRows:
    """A `datasets.Dataset` of whole steps, in which each step's rows are put in order."""

    def __init__(
        self,
        rows: Any,
        deal: Deal,
        per_step: int,
        size: int,
        processes: int,
        token_columns: Sequence[str] = ("input_ids",),
    ) -> None:
        self._rows, self.deal = rows, deal
        self._per_step, self._size, self._processes = per_step, size, processes
        self._tokens = rows.with_format("arrow", columns=list(token_columns))
        self._orders: dict[int, list[int]] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        if index >= len(self):
            raise IndexError(index)
        first = index - index % self._per_step
        if first not in self._orders:
            columns = self._tokens[first : first + self._per_step].columns
            lengths = np.sum([pc.list_value_length(each) for each in columns], 0).tolist()
            self._orders = {first: self.deal(lengths, self._size, self._processes)}
        return self._rows[first + self._orders[first][index - first]]
