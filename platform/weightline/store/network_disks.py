"""What a disk that several machines mount needs: a fresh look at names, and a second try."""

import contextlib
import errno
import functools
import os
import re
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

# NFS gives the first three while its server restarts or a soft mount times out. Lustre, SMB and
# FUSE give the others.
_PASSING = {
    errno.ESTALE,
    errno.EIO,
    errno.ETIMEDOUT,
    errno.ESHUTDOWN,
    errno.EHOSTDOWN,
    errno.ENOTCONN,
}
_PAUSES = (0.0, 0.1, 0.5)

DELETED_BUT_OPEN = re.compile(r"\.nfs[0-9a-f]{8,}")
"""NFS keeps a deleted file under such a name until its last reader closes it."""

P = ParamSpec("P")
R = TypeVar("R")


def can_pass(error: BaseException) -> bool:
    return getattr(error, "errno", None) in _PASSING


def refresh(path: str | os.PathLike[str]) -> None:
    """Make this machine see what others have created, replaced or deleted at `path`.

    NFS trusts what it knows of a name, also that it is missing, until it sees the folder change,
    and looks only once a minute. Opening the folder makes it look now. That is one request, however
    many files the folder has.
    """
    folder = os.path.dirname(path)  # noqa: PTH120 - pathlib is several times slower.
    if not _opens(folder or ".") and folder != os.fspath(path):
        refresh(folder)
        _opens(folder)


def despite_hiccups(action: Callable[P, R]) -> Callable[P, R]:
    """For an action that may be repeated. Waiting for a long outage is its caller's choice."""

    @functools.wraps(action)
    def repeated(*arguments: P.args, **keywords: P.kwargs) -> R:
        for pause in _PAUSES:
            try:
                return action(*arguments, **keywords)
            except OSError as error:
                if not can_pass(error):
                    raise
            time.sleep(pause)
        return action(*arguments, **keywords)

    return repeated


def _opens(folder: str) -> bool:
    """Other faults than a missing folder are left to the operation that follows."""
    with contextlib.suppress(OSError):
        try:
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        except FileNotFoundError:
            return False
    return True
