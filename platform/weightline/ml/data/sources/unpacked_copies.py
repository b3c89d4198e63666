"""A project's unpacked copies of archives: one for each, kept until the archive changes."""

import contextlib
import shutil
import time
import uuid
from collections.abc import Callable, Set
from pathlib import Path

from pydantic import ValidationError

from weightline.ml.data.sources.unpacking import Unpacked, count_files

FILES, INNER = "files", "inner"
"""The folders of a copy: with its files, and with the copies of the archives among them."""

_RECORD, _ORIGIN = "unpacked.json", "origin"
_ABANDONED_SECONDS = 86400


def folder_of_copies(home: Path) -> Path:
    return home / "cache" / "archives"


def recall(copy: Path) -> Unpacked | None:
    """None also if some of its files have been deleted."""
    unpacked = _record(copy)
    return unpacked if unpacked and unpacked.files == count_files(copy / FILES) else None


def make(copy: Path, fill: Callable[[Path], Unpacked], origin: Path | None) -> Unpacked:
    """It appears whole or not at all, and replaces those of the archive's earlier versions.

    `fill` gets a new folder. `origin` is the archive, if that is a download of ours.
    """
    partial = copy.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        partial.mkdir(parents=True)
        unpacked = fill(partial)
        (partial / _RECORD).write_text(unpacked.model_dump_json())
        if origin:
            (partial / _ORIGIN).symlink_to(origin)
        if not recall(copy):  # Another process may have been quicker, and be reading its copy.
            shutil.rmtree(copy, ignore_errors=True)
            try:
                partial.rename(copy)
            except OSError:
                if not recall(copy):
                    raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for other in set(copy.parent.iterdir()) - {copy}:
        with contextlib.suppress(FileNotFoundError):
            if not other.suffix or time.time() - other.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(other, ignore_errors=True)
    return unpacked


def delete_copies_with(home: Path, contents: Set[str | None]) -> None:
    """Those that hold a file with one of these SHA-256s, or are unfinished and so may."""

    def holds(copy: Path) -> bool:
        if (unpacked := _record(copy)) is None or not contents.isdisjoint(unpacked.contents):
            return True
        return any(map(holds, copy.glob(f"{INNER}/*/*")))

    for copy in filter(holds, list(folder_of_copies(home).glob("*/*"))):
        if (download := (copy / _ORIGIN).resolve()).is_relative_to(home.resolve()):
            download.unlink(missing_ok=True)
        shutil.rmtree(copy)


def _record(copy: Path) -> Unpacked | None:
    with contextlib.suppress(OSError, ValidationError):
        return Unpacked.model_validate_json((copy / _RECORD).read_bytes())
    return None
