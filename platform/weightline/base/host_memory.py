"""How much more memory this process may take, by its machine and its cgroups."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

# Under version 1 and 2: the files of a limit and of the use, and the prefix of a group's sums.
_LIMITS = (
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
)


def free_memory(root: Path = Path("/")) -> int:
    """In bytes, without swap. Cached files count as free, since the kernel can drop them."""
    return min([psutil.virtual_memory().available, *_left_under_limits(root)])


def memory_groups(root: Path = Path("/")) -> list[Path]:
    """The folders that this process's cgroup and its parents may have, innermost first."""
    with contextlib.suppress(OSError):
        groups, mounted = (root / "proc/self/cgroup").read_text(), root / "sys/fs/cgroup"
        for pattern, folder in (
            (r"^\d+:(?:.*,)?memory(?:,.*)?:/(.*)", mounted / "memory"),
            (r"^0::/(.*)", mounted),
        ):
            if found := re.search(pattern, groups, re.MULTILINE):
                # A container sees its group at the top, and a group may leave memory to a parent.
                group = Path(found[1])
                return [folder / each for each in (group, *group.parents)]
    return []


def _left_under_limits(root: Path) -> Iterator[int]:
    for group in memory_groups(root):
        for limit, use, prefix in _LIMITS:
            with contextlib.suppress(OSError, ValueError):  # No such limit, or it is "max".
                left = int((group / limit).read_text()) - int((group / use).read_text())
                yield left + _cached(group, prefix)


def _cached(group: Path, prefix: str) -> int:
    with contextlib.suppress(OSError):
        counts = (group / "memory.stat").read_text()
        return sum(map(int, re.findall(rf"(?m)^{prefix}(?:in)?active_file (\d+)", counts)))
    return 0
