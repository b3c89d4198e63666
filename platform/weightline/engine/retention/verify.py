"""`verify`: checks every stored file against its digest, and mends what is damaged."""

import contextlib
import hashlib
import io
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from weightline.base.errors import DamagedFile
from weightline.base.progress import counted, working
from weightline.engine.retention.collect import is_manifest
from weightline.job.task import attempts
from weightline.runtime.lease import cleaning
from weightline.runtime.pruning import Removal, delete_checked, remove_all
from weightline.stages.external.adapters import adapter_named
from weightline.store import packs
from weightline.store.checkpoints import Checkpoint
from weightline.store.manifest import Manifest, StoredFile, content_digest
from weightline.store.shared import Memo
from weightline.store.storage import in_parallel
from weightline.store.store import Store

Kind = Literal["artifact", "checkpoint", "memo", "shared file"]


@dataclass(frozen=True)
class Damage:
    kind: Kind
    path: str
    """Of the manifest, marker, memo or shared file."""
    problem: str


class Verifier:
    """Each file is read once, however many artifacts refer to it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._measured: dict[str, tuple[int, str] | None] = {}
        self._unsound: dict[str, StoredFile] = {}
        self._members: dict[str, dict[str, packs.Place] | None] = {}
        """By pack. None for one that is damaged."""

    @property
    def files(self) -> int:
        return sum(map(bool, self._measured.values()))

    @property
    def size(self) -> int:
        return sum(found[0] for found in self._measured.values() if found)

    def damage(self) -> list[Damage]:
        """What refers to a shared file comes before that file."""
        self._store.check_format()
        found = [*self._of_records(), *self._of_shared_files()]
        # Pruning and `gc` remove a record before its files, which is no damage.
        return [each for each in found if self._store.storage.size(each.path) is not None]

    def mend(self, spares: Mapping[str, Path]) -> None:
        """Restore the files that `damage` found from equal ones.

        An export's weights are often also a checkpoint's. `spares` are local files, by SHA-256.
        """
        equals = {found[1]: path for path, found in self._measured.items() if found}
        storage = self._store.storage
        for path, file in self._unsound.items():
            with tempfile.TemporaryDirectory() as folder:
                if not (source := spares.get(str(file.sha256))):
                    if file.sha256 not in equals:
                        continue
                    storage.download(equals[str(file.sha256)], source := Path(folder, "file"))
                storage.upload(source, path)
            self._measured[path] = None
        self._unsound = {}

    def spare_models(self) -> None:
        """A sound model stays, without the probe or logs that `mend` could not restore."""
        for path in filter(is_manifest, self._paths("artifacts/weights", ".*")):
            with contextlib.suppress(DamagedFile):
                if (manifest := self._store.read(path, Manifest)) is None:
                    continue
                stored = [file for file in manifest.files if file.stored_at]
                self._measure_all(str(file.stored_at) for file in stored)
                lost = [file for file in stored if self._problem(file)]
                if lost and all(_is_bookkeeping(manifest, file) for file in lost):
                    files = [file for file in manifest.files if file not in lost]
                    self._store.write(path, manifest.model_copy(update={"files": files}))

    def _of_records(self) -> Iterator[Damage]:
        manifests = list(filter(is_manifest, self._paths("artifacts", ".*")))
        for path in counted(manifests, "verifying", "artifacts"):
            yield from self._check("artifact", path, Manifest)
        for path in counted(
            self._paths("checkpoints", r"[^/]+/\d+/[^/]+\.json"), "verifying", "checkpoints"
        ):
            yield from self._check("checkpoint", path, Checkpoint)
        for path in counted(self._paths("shared/memos", r".*\.json"), "verifying", "memos"):
            yield from self._check("memo", path, Memo)

    def _of_shared_files(self) -> Iterator[Damage]:
        paths = self._paths("shared/files", r"../[0-9a-f]{64}")
        self._measure_all(paths)
        for path in paths:
            if (found := self._measured[path]) and not path.endswith(found[1]):
                yield Damage("shared file", path, "its content does not match its name")
        paths = self._paths(packs.FOLDER, r"../[0-9a-f]{64}")
        self._measure_all(paths)
        for path in paths:
            if self._measured[path] and self._members[path] is None:
                yield Damage("shared file", path, "its files do not match its index")

    def _check(
        self, kind: Kind, path: str, record_type: type[Manifest | Checkpoint | Memo]
    ) -> Iterator[Damage]:
        try:
            record = self._store.read(path, record_type)
        except DamagedFile:
            yield Damage(kind, path, "it can't be read")
            return
        if not isinstance(record, Manifest | Checkpoint | Memo):
            return
        stored = [file for file in record.files if file.stored_at]
        self._measure_all(str(file.stored_at) for file in stored)
        problems = list(filter(None, map(self._problem, stored)))
        alone = (file for file in stored if not packs.is_packed(file))  # A pack is made anew.
        self._unsound |= {str(file.stored_at): file for file in alone if self._problem(file)}
        if isinstance(record, Manifest) and content_digest(record.files) != record.digest:
            problems.append("its digest is not that of its files")
        if problems:
            more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
            yield Damage(kind, path, "; ".join(problems[:3]) + more)

    def _problem(self, file: StoredFile) -> str | None:
        if (found := self._measured[str(file.stored_at)]) is None:
            return f"{file.path} is missing"
        if packs.is_packed(file):
            if (members := self._members[str(file.stored_at)]) is None:
                return f"{file.path} is in a damaged pack"
            return None if file.sha256 in members else f"{file.path} is missing"
        if found[0] != file.size:
            return f"{file.path} has {found[0]:,} bytes, not {file.size:,}"
        return f"{file.path} has changed" if file.sha256 not in (None, found[1]) else None

    def _paths(self, prefix: str, pattern: str) -> list[str]:
        paths = (entry.path for entry in self._store.storage.walk(prefix))
        return [path for path in paths if re.fullmatch(f"{prefix}/{pattern}", path)]

    def _measure_all(self, paths: Iterable[str]) -> None:
        new = list({path for path in paths if not self._measured.get(path)})
        with working("verifying", len(new), "files") as work:
            found = in_parallel(work.counting(self._measure), new)
        self._measured.update(zip(new, found, strict=True))

    def _measure(self, path: str) -> tuple[int, str] | None:
        if path.startswith(packs.FOLDER):
            return self._measure_pack(path)
        digest, size = hashlib.sha256(), 0
        try:
            with self._store.storage.open(path) as file:
                while block := file.read(1 << 23):
                    digest.update(block)
                    size += len(block)
        except FileNotFoundError:
            return None
        return size, digest.hexdigest()

    def _measure_pack(self, path: str) -> tuple[int, str] | None:
        if (data := self._store.storage.read(path)) is None:
            return None
        places = packs.read_places(pack := io.BytesIO(data))
        is_sound = all(packs.read_member(pack, *each) is not None for each in places.items())
        self._members[path] = places if places and is_sound and not pack.read(1) else None
        return len(data), hashlib.sha256(data).hexdigest()


def repair(store: Store, verifier: Verifier, spares: Mapping[str, Path] | None = None) -> None:
    """Restore what the verifier has found. Remove what can't be, for the next run to build."""
    with cleaning(store):
        verifier.mend(spares or {})
        verifier.spare_models()
        for each in verifier.damage():
            if each.kind == "artifact":
                _, _, key, _ = each.path.split("/")
                # Or the next run would publish the same files again.
                for attempt in attempts(store, key):
                    delete_checked(store, attempt.path("result.json"))
            remove_all(store, [_removal(each)])


def _is_bookkeeping(weights: Manifest, file: StoredFile) -> bool:
    """Release 0.1.0 also left parts of a command's model, such as `head.pt`, out of the digest."""
    if file.in_digest or "command" not in weights.params:
        return not file.in_digest
    return not adapter_named(weights.params.get("adapter")).counts_in_digest(file.path)


def _removal(damage: Damage) -> Removal:
    if damage.kind in ("artifact", "checkpoint"):
        folder = damage.path.removesuffix("/manifest.json").removesuffix(".json")
        return Removal(damage.kind, folder, 0, marker=damage.path)
    return Removal(damage.kind, damage.path, 0, is_folder=False)
