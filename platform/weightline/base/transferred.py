"""Counts the bytes of files that this process has sent, received, copied or hashed.

It reaches the supervisor, to whom a count that grows is progress. So count only what has arrived,
and nothing that a hung job also does, such as its events and logs.
"""

import threading

_lock = threading.Lock()
_total = _hashed = 0


def count_transferred(size: int) -> None:
    global _total
    with _lock:
        _total += size


def count_hashed(size: int) -> None:
    global _total, _hashed
    with _lock:
        _total += size
        _hashed += size


def passed_bytes() -> tuple[int, int]:
    """Those moved and those hashed. A file may be among both."""
    with _lock:
        return _total - _hashed, _hashed


def transferred_bytes() -> int:
    return _total
