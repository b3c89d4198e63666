"""Notices that the kernel has killed a process for want of memory, which the victim can't say."""

import collections
import contextlib
import re
import threading
import time
from pathlib import Path

from weightline.base.host_memory import memory_groups

# A kill that the job outlived for longer does not explain its end.
_SECONDS_REMEMBERED = 30


class MemoryKills:
    def __init__(self) -> None:
        self._counter = find_counter()
        self._counts = collections.deque([self._count()], maxlen=_SECONDS_REMEMBERED)
        if self._counter:
            threading.Thread(target=self._sample, daemon=True).start()

    @property
    def happened_lately(self) -> bool:
        return self._count() > self._counts[0]

    def _sample(self) -> None:
        while True:
            time.sleep(1)
            self._counts.append(self._count())

    def _count(self) -> int:
        with contextlib.suppress(OSError):
            found = self._counter and re.search(r"(?m)^oom_kill (\d+)", self._counter.read_text())
            return int(found[1]) if found else 0
        return 0


def find_counter(root: Path = Path("/")) -> Path | None:
    """The file that counts kills in this process's cgroup, under version 1 or 2."""
    names = ("memory.oom_control", "memory.events")
    files = (group / name for group in memory_groups(root) for name in names)
    with contextlib.suppress(OSError):
        return next((file for file in files if file.exists()), None)
    return None
