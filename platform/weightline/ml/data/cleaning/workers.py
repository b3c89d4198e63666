"""A node's processes that clean rows. Python's threads would share one core."""

import ctypes
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

from weightline.ml.data.cleaning.cleaner import Cleaner, Piece
from weightline.ml.data.cleaning.tally import Tally

_own: dict[str, Any] = {}
"""What a worker was started with. Its steps load their models once."""


class Batch(NamedTuple):
    """The work for one shard."""

    key: str
    source: str
    pieces: list[Piece]
    folder: Path


def clean_all(
    batches: Iterable[Batch],
    cleaners: Mapping[str, Cleaner],
    processes: int,
    advance: Callable[[], None],
) -> Iterator[tuple[Batch, Tally]]:
    """In order, and with only one batch more in memory than there are processes."""
    if processes == 1:
        for batch in batches:
            yield batch, cleaners[batch.source].clean(batch.pieces, batch.folder, advance)
        return
    context = multiprocessing.get_context("spawn")  # This process has threads.
    rows = context.RawValue(ctypes.c_uint64)
    pending: deque[tuple[Batch, Future[Tally]]] = deque()

    def oldest() -> tuple[Batch, Tally]:
        (batch, future), seen = pending.popleft(), rows.value
        while wait([future], timeout=1).not_done:
            if seen != (seen := rows.value):
                advance()
        return batch, future.result()

    pool = ProcessPoolExecutor(processes, context, _start, (cleaners, rows))
    try:
        for batch in batches:
            pending.append((batch._replace(pieces=[]), pool.submit(_clean, batch)))
            if len(pending) > processes:
                yield oldest()
        while pending:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)


def _start(cleaners: Mapping[str, Cleaner], rows: ctypes.c_uint64) -> None:
    _own.update(cleaners=cleaners, rows=rows)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A pool's processes would wait for ever for a parent that was killed."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _clean(batch: Batch) -> Tally:
    def advance() -> None:
        _own["rows"].value += 1

    return _own["cleaners"][batch.source].clean(batch.pieces, batch.folder, advance)
