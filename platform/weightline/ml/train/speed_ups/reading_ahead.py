"""Reads pretraining's samples ahead of the step that needs them."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class ReadingAhead:
    """A data set that reads the next step's samples while the GPU works on this one's.

    A thread will do, where a forked loader would inherit the store's connections.
    """

    def __init__(self, samples: Any, per_step: int) -> None:
        self._samples, self._per_step = samples, per_step
        self._reader = ThreadPoolExecutor(1)
        self._asked: dict[tuple[int, ...], Future[list[Any]]] = {}

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return self._read((index,)).result()[0]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        batch = self._asked.pop(tuple(indices), None) or self._read(tuple(indices))
        later = tuple(index + self._per_step for index in indices)
        if max(later) < len(self):
            self._asked[later] = self._read(later)
        return batch.result()

    def _read(self, indices: tuple[int, ...]) -> Future[list[Any]]:
        return self._reader.submit(self._samples.__getitems__, list(indices))
