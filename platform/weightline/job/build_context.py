"""What a running stage can see and do. It knows no cluster, bucket or orchestrator."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightline.job.events import Reporter
from weightline.store.cache import FileCache
from weightline.store.manifest import Manifest, StoredFile
from weightline.store.packs import is_packed
from weightline.store.shared import SharedFiles
from weightline.store.store import Store

if TYPE_CHECKING:
    from weightline.job.node import Recovery
    from weightline.recipe.recipe import ProjectView


class Artifact:
    """An input's files, which are fetched and checked when they are asked for. Read-only."""

    def __init__(
        self, content: Manifest | list[StoredFile], store: Store, cache: FileCache, folder: Path
    ) -> None:
        self._content, self._store, self._cache, self._folder = content, store, cache, folder
        files = content.files if isinstance(content, Manifest) else content
        self.files = {file.path: file for file in files}

    @property
    def manifest(self) -> Manifest:
        if not isinstance(self._content, Manifest):
            raise TypeError("attachments have no manifest")
        return self._content

    @property
    def records(self) -> Store:
        """For reading how it came to be: its ancestors' manifests, and its jobs' attempts."""
        return self._store

    def fetch(self, path: str) -> Path:
        """One file, under an arbitrary name. Open it soon: the node's cache is bounded."""
        return self._cache.fetch(self.files[path])

    def read(self, path: str) -> bytes:
        """A small file's content. For one in a pack, this is quicker than `fetch`."""
        if is_packed(file := self.files[path]):
            return self._cache.read_packed(file)
        return self.fetch(path).read_bytes()

    def read_json(self, path: str) -> Any:
        return json.loads(self.fetch(path).read_bytes())

    def folder(self) -> Path:
        """All the files, under their names."""
        return self._cache.gather(self.files.values(), self._folder)

    def beside(self, files: list[StoredFile]) -> "Artifact":
        """Files that belong with this artifact but are no part of it, such as a checkpoint's."""
        return Artifact(files, self._store, self._cache, self._folder.with_suffix(".beside"))

    def laid_out(self, folder: Path) -> "Artifact":
        """The same artifact, but with the files that this process has put into a folder."""
        return _LaidOut(self.manifest, self._store, self._cache, self._folder, folder)

    def unstored(self, manifest: Manifest, folder: Path) -> "Artifact":
        """What this process has made from this artifact, and will not store."""
        place = self._folder.with_name(manifest.key)
        return _LaidOut(manifest, self._store, self._cache, place, folder, made_from=self)

    def upstream(self, role: str) -> "Artifact":
        """One of the inputs that this artifact was made from."""
        manifest = self._store.require(self.manifest.inputs[role])
        return Artifact(manifest, self._store, self._cache, self._folder.with_name(manifest.key))


class _LaidOut(Artifact):
    def __init__(
        self,
        manifest: Manifest,
        store: Store,
        cache: FileCache,
        folder: Path,
        local: Path,
        made_from: Artifact | None = None,
    ) -> None:
        super().__init__(manifest, store, cache, folder)
        self._local, self._made_from = local, made_from
        sizes = {path.name: path.stat().st_size for path in local.iterdir() if path.is_file()}
        self.files = {name: StoredFile(path=name, size=size) for name, size in sizes.items()}

    def fetch(self, path: str) -> Path:
        return self._local / path

    def folder(self) -> Path:
        return self._local

    def upstream(self, role: str) -> Artifact:
        if self._made_from and self._made_from.manifest.key == self.manifest.inputs[role].key:
            return self._made_from  # It need not be in the store either.
        return super().upstream(role)


@dataclass
class Output:
    folder: Path
    """Every file that is left here becomes part of the artifact."""
    linked: list[StoredFile] = field(default_factory=list)
    outside_digest: set[str] = field(default_factory=set)
    """Paths that no later stage reads. Only these may hold a time, host, path or recipe name."""
    details: dict[str, Any] = field(default_factory=dict)
    """JSON for the manifest, outside the digest."""
    final_folders: list[Path] = field(default_factory=list)
    """Nothing writes to their files once `build` has returned, so the store need not copy them."""

    def link(self, file: StoredFile, path: str | None = None) -> None:
        """Include a shared or pinned file without copying it."""
        if file.stored_at and not file.stored_at.startswith("shared/"):
            raise ValueError(f"{file.stored_at} belongs to another artifact, which may be removed")
        self.linked.append(file.model_copy(update={"path": path}) if path else file)

    def upload(self, store: Store, prefix: str) -> list[StoredFile]:
        files = [*store.upload_folder(self.folder, prefix, self.final_folders), *self.linked]
        return [
            file.model_copy(update={"in_digest": False})
            if file.path in self.outside_digest
            else file
            for file in files
        ]


@dataclass(frozen=True)
class RankInfo:
    """This process's place among the task's workers."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    uses_gpus: bool = False
    server_url: str | None = None
    """Of the task's server, which has answered its health check."""


@dataclass(frozen=True)
class BuildContext:
    inputs: Mapping[str, Artifact]
    """Upstream artifacts and attachments, by role."""
    options: Mapping[str, Any]
    out: Output
    scratch: Path
    shared: SharedFiles
    report: Reporter
    rank_info: RankInfo = field(default_factory=RankInfo)
    recovery: "Recovery | None" = None
    """For a stage that saves checkpoints. Absent where no node agent would upload them."""
    project: "ProjectView | None" = None
    """For a stage that runs in the orchestrator. A worker has no project."""

    @property
    def cache_folder(self) -> Path:
        """For what later jobs on this node can use again, such as compiled code."""
        return self.recovery.cache_folder if self.recovery else self.scratch
