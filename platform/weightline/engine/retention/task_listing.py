"""Lists the records of tasks, without the hundreds of thousands of chunks of a long one."""

import itertools

from weightline.base.progress import working
from weightline.job.task import Attempt, attempts, task_prefix
from weightline.store.storage import Entry, in_parallel
from weightline.store.store import Store

_STREAMS = ("events", "logs")
_FEW_ATTEMPTS = 5
_FEW_CHUNKS = 1000


def task_entries(store: Store) -> list[Entry]:
    """All of a short task. Of a long one, enough to tell when it was last written to."""
    keys = store.storage.children("tasks")
    with working("listing the store", len(keys), "tasks") as work:
        found = in_parallel(work.counting(lambda key: _entries(store, key)), keys)
    return list(itertools.chain.from_iterable(found))


def task_size(store: Store, key: str) -> int:
    """It lists one attempt at a time."""
    storage, prefix = store.storage, task_prefix(key)
    folders = [f"{prefix}/{name}" for name in storage.children(prefix) if name != "attempts"]
    folders += [f"{prefix}/attempts/{name}" for name in storage.children(f"{prefix}/attempts")]
    return sum(entry.size for folder in folders for entry in storage.walk(folder))


def _entries(store: Store, key: str) -> list[Entry]:
    storage, prefix = store.storage, task_prefix(key)
    tried = attempts(store, key)
    if len(tried) <= _FEW_ATTEMPTS and not any(map(_is_long, tried)):
        return storage.walk(prefix)
    last = tried[-1]  # The others had ended before it began.
    paths = [f"{prefix}/{name}" for name in storage.children(prefix) if name != "attempts"]
    paths += [last.path(name) for name in storage.children(last.prefix) if name not in _STREAMS]
    for stream in _STREAMS:
        for node in map(int, filter(str.isdigit, storage.children(last.path(stream)))):
            paths.append(last.chunk_path(stream, node, last.chunk_count(stream, node) - 1))

    def at_or_below(path: str) -> list[Entry]:
        return [entry] if (entry := storage.entry(path)) else storage.walk(path)

    return list(itertools.chain.from_iterable(in_parallel(at_or_below, paths)))


def _is_long(attempt: Attempt) -> bool:
    return attempt.store.storage.size(attempt.chunk_path("events", 0, _FEW_CHUNKS)) is not None
