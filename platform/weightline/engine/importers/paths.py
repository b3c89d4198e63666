"""Finds the files that a config names, whose paths start wherever its tool was run."""

import contextlib
from pathlib import Path

from weightline.engine.importers.draft import Choices, Draft
from weightline.ml.data.sources.local import locate


def find(draft: Draft, choices: Choices, written: str) -> Path | None:
    """From the config's folder or the nearest one above, or else from here or the project."""
    if not written.strip():
        return None
    starts = [*Path(draft.origin).absolute().parents, Path.cwd(), choices.root]
    for start in starts:
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            return locate(start, written).resolve(strict=True)
    return None


def from_project(path: Path, choices: Choices) -> str:
    root = choices.root.resolve()
    return str(path.relative_to(root) if path.is_relative_to(root) else path)
