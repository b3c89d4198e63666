"""Counts the bytes of files that this process has sent, received, copied or hashed.

It reaches the supervisor, to whom a count that grows is progress. So count only what has arrived,
and nothing that a hung job also does, such as its events and logs.
"""

import threading

_lock = threading.Lock()
_total = 0


def count_transferred(size: int) -> None:
    global _total
    with _lock:
        _total += size


def transferred_bytes() -> int:
    return _total
