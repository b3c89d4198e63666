"""A training's checkpoints. One is complete only when its marker lists every file."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from weightline.base.errors import DamagedFile, StoreError
from weightline.store.manifest import FORMAT, Metrics, Record, StoredFile, now
from weightline.store.storage import in_parallel
from weightline.store.store import Store

COPIED = 0
"""The `attempt` of a checkpoint that was taken over from a training of another length."""
EARLIER_CURVES = "earlier_curves.json"
"""In such a checkpoint: pairs of a step and its metrics."""

_NAME = re.compile(r"step-(\d+)-attempt-(\d+)(\.json)?")


class Save(Record):
    """What the trainer says of a checkpoint."""

    step: int
    strategy: str
    world_size: int
    metrics: Metrics = {}
    for_more_steps: bool = Field(False, exclude_if=lambda is_set: not is_set)
    """A longer training would go on from it. If it is the last, it still has its optimizer."""


class Checkpoint(Save):
    format: int = FORMAT
    key: str
    generation: int
    attempt: int
    files: list[StoredFile]
    at: datetime = Field(default_factory=now)

    @property
    def folder(self) -> str:
        return checkpoint_folder(self.key, self.generation, self.step, self.attempt)

    @property
    def marker(self) -> str:
        """Beside the folder, so that one short listing finds the complete checkpoints."""
        return f"{self.folder}.json"

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class NodeFiles(Record):
    files: list[StoredFile]


class Listed(NamedTuple):
    """What a listing says of a save. Only reading its marker shows that it is complete."""

    step: int
    attempt: int
    folder: str
    is_marked: bool


def checkpoint_folder(key: str, generation: int, step: int, attempt: int) -> str:
    return f"checkpoints/{key}/{generation}/step-{step:08}-attempt-{attempt}"


class Checkpoints:
    """Those of one generation of one key. No other is ever resumed."""

    def __init__(self, store: Store, key: str, generation: int) -> None:
        self.store, self.key, self.generation = store, key, generation
        self.prefix = f"checkpoints/{key}/{generation}"

    def listed(self) -> list[Listed]:
        """Oldest first. It reads no marker, of which there may be thousands."""
        found: dict[str, Listed] = {}
        for match in filter(None, map(_NAME.fullmatch, self.store.storage.children(self.prefix))):
            folder = f"{self.prefix}/{match[0].removesuffix('.json')}"
            # A marker is listed after its folder.
            found[folder] = Listed(int(match[1]), int(match[2]), folder, bool(match[3]))
        return sorted(found.values())

    def complete(self, among: Iterable[Listed] | None = None) -> list[Checkpoint]:
        """Oldest first."""
        saves = self.listed() if among is None else sorted(among)
        return list(filter(None, in_parallel(self.read, saves)))

    def newest_first(self, step: int | None = None) -> Iterator[Checkpoint]:
        """The complete ones, or those of one step. Each is read only when it is asked for."""
        saves = (each for each in reversed(self.listed()) if step in (None, each.step))
        return filter(None, map(self.read, saves))

    def newest(self, step: int | None = None) -> Checkpoint | None:
        return next(self.newest_first(step), None)

    def upload(
        self, folder: Path, save: Save, attempt: int, node: int, nodes: int
    ) -> tuple[list[StoredFile], bool]:
        """Add one node's files. Also say whether that completed the checkpoint."""
        prefix = checkpoint_folder(self.key, self.generation, save.step, attempt)
        own = self.store.upload_folder(folder, prefix if node == 0 else f"{prefix}/node-{node}")
        if nodes == 1:
            files = own
        else:
            # Each node reports before it looks, so the last one sees them all.
            self.store.write(f"{prefix}/node-{node}.json", NodeFiles(files=own))
            parts = in_parallel(
                lambda other: self.store.read(f"{prefix}/node-{other}.json", NodeFiles),
                range(nodes),
            )
            if not all(parts):
                return own, False
            by_path = {file.path: file for part in reversed(parts) if part for file in part.files}
            files = list(by_path.values())
        checkpoint = Checkpoint(
            **dict(save), key=self.key, generation=self.generation, attempt=attempt, files=files
        )
        return own, self.store.create(checkpoint.marker, checkpoint)

    def copy_in(self, other: Checkpoint, added: Mapping[str, bytes]) -> None:
        """Make another training's checkpoint one of these, with some further small files."""
        storage = self.store.storage
        prefix = checkpoint_folder(self.key, self.generation, other.step, COPIED)

        def copied(file: StoredFile) -> StoredFile:
            storage.copy(str(file.stored_at), stored_at := f"{prefix}/{file.path}")
            return file.model_copy(update={"stored_at": stored_at})

        try:
            files = in_parallel(copied, other.files)
        except StoreError:
            storage.delete_tree(prefix)
            raise
        for path, data in added.items():
            storage.write(stored_at := f"{prefix}/{path}", data)
            sha256 = hashlib.sha256(data).hexdigest()
            files.append(StoredFile(path=path, size=len(data), sha256=sha256, stored_at=stored_at))
        place = {"key": self.key, "generation": self.generation, "attempt": COPIED}
        checkpoint = other.model_copy(update={**place, "files": files, "at": now()})
        self.store.create(checkpoint.marker, checkpoint)

    def remove(self, checkpoint: Checkpoint) -> int:
        """Return the bytes freed."""
        # Marker first: if we die midway, what is left is unfinished, not complete with holes.
        self.store.storage.delete(checkpoint.marker)
        return self.store.storage.delete_tree(checkpoint.folder)

    def read(self, save: Listed) -> Checkpoint | None:
        if not save.is_marked:
            return None
        marker = f"{save.folder}.json"
        try:
            found = self.store.read(marker, Checkpoint)
        except DamagedFile:  # A marker that can't be read vouches for nothing.
            return None
        # Nor does one that names another place, which pruning would delete.
        return found if found and found.marker == marker else None
