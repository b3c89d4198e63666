"""The store: artifacts by key, and the typed records that everything else keeps beside them.

Artifacts are everyone's. Records have an owner: the project on whose behalf the store is used.
"""

import contextlib
import functools
import json
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, Any, TypeVar

from pydantic import Field, ValidationError

from weightline.base.errors import DamagedFile, InputError, StoreError, StoreUnavailable
from weightline.base.hashing import file_sha256
from weightline.base.processes import ProcessIdentity
from weightline.base.progress import transferring
from weightline.store.manifest import FORMAT, Input, Manifest, Record, StoredFile, now
from weightline.store.storage import Storage, in_parallel

DEPLOYMENTS = "deployments"
PROJECTS = "projects"
ID_FILE = "id"
NEW_PROJECT_FILE = "new"
_LARGE_MANIFEST_BYTES = 100_000
_LARGE_MANIFESTS_KEPT = 4

R = TypeVar("R", bound=Record)


class Membership(Record):
    """Written when a project first uses the store."""

    inherits: bool
    """Whether the records of format 1, which name no project, may be this one's."""
    folder_name: str | None = None
    """That of the clone which came first, if the store can be shared."""


@dataclass(frozen=True)
class Owner:
    name: str = "unnamed"
    home: Path | None = None
    """The project's `.weightline` folder."""
    clone: str | None = None
    """Tells this folder from the project's others. None if the store is the folder's own."""

    @property
    def is_new(self) -> bool:
        """Whether `init` made the project, so that no record of format 1 can be its own."""
        return self.home is not None and (self.home / NEW_PROJECT_FILE).exists()

    def remember(self) -> None:
        """Leave the name in the folder, which then keeps it when it is moved or gets a remote."""
        if self.home is None or remembered_name(self.home) == self.name:
            return
        partial = self.home / f"{uuid.uuid4().hex}.partial"
        with contextlib.suppress(OSError):  # A read-only folder derives the same name again.
            make_home(self.home)
            partial.write_text(f"{self.name}\n")
            partial.replace(self.home / ID_FILE)
        with contextlib.suppress(OSError):
            partial.unlink()


def remembered_name(home: Path) -> str | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return (home / ID_FILE).read_text(errors="replace").strip() or None
    return None


def make_home(home: Path) -> None:
    home.mkdir(exist_ok=True)
    # It holds copies of the data, which `git add .` must not pick up.
    (home / ".gitignore").write_text("*\n")


class _Format(Record):
    format: int = FORMAT


class Store:
    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        self.storage = Storage(url, options)
        self.owner = Owner()
        self._large_manifests: dict[bytes, Manifest] = {}

    def patient(
        self, seconds: float, on_outage: Callable[[StoreUnavailable], None] | None = None
    ) -> "Store":
        """The same store, for a caller that would rather wait through an outage than fail."""
        store = Store(self.storage.url, self.storage.options)
        store.owner, store.storage.patience = self.owner, seconds
        if on_outage:
            store.storage.on_outage = on_outage
        return store

    def check_format(self) -> bool:
        """Refuse a store from a newer release. Return whether there is a store yet."""
        return self.read("store.json", Record) is not None

    def initialize(self) -> None:
        """Before a project writes. An older release's `gc` would not see what it needs."""
        if self.read("store.json", _Format) != _Format():
            self.write("store.json", _Format())
        if self.membership() is None:
            owner = self.owner
            name = owner.home.parent.name if owner.home and owner.clone else None
            membership = Membership(inherits=not owner.is_new, folder_name=name)
            self.create(self.own("project.json"), membership)
        self.owner.remember()

    def membership(self) -> Membership | None:
        return self.read(self.own("project.json"), Membership)

    def lies_in(self, folder: Path) -> bool:
        return self.storage.on_disk and Path(self.storage.url).is_relative_to(folder)

    @property
    def is_private(self) -> bool:
        """Whether it lies in its owner's `.weightline` folder."""
        return self.owner.home is not None and self.lies_in(self.owner.home)

    def own(self, path: str) -> str:
        """Where the owner's records are written."""
        return f"{PROJECTS}/{self.owner.name}/{path}"

    def places(self, path: str) -> list[str]:
        """Where they are read: `own`, and then where format 1 had them for all projects."""
        kind, *name = path.split("/")[:2]
        inherited = self._inherited.get(kind, [])
        is_inherited = name[0] in inherited if name else bool(inherited)
        return [self.own(path), path] if is_inherited else [self.own(path)]

    @functools.cached_property
    def _inherited(self) -> dict[str, list[str]]:
        """Nothing is written there any more, so one look is enough."""
        if not (recipes := self.storage.children("recipes")):
            return {}
        membership = self.membership()
        if not (membership.inherits if membership else not self.owner.is_new):
            return {}
        return {"recipes": recipes, "releases": self.storage.children("releases")}

    def read(self, path: str, kind: type[R]) -> R | None:
        if (data := self.storage.read(path)) is None:
            return None
        return self._decode(path, data, kind)

    def _decode(self, path: str, data: bytes, kind: type[R]) -> R:
        uri = self.storage.uri(path)
        try:
            values = json.loads(data)
            if (found := values.get("format", FORMAT)) > FORMAT:
                raise InputError(
                    f"{uri} has format {found}, and this weightline reads up to format {FORMAT}. "
                    "Upgrade weightline."
                )
            # Some records hold a section of a recipe, which by itself refuses unknown keys.
            return kind.model_validate(values, extra="ignore")
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise DamagedFile(f"{uri} is damaged: {reason}. Restore or delete it.") from None

    def write(self, path: str, record: Record) -> None:
        self.storage.write(path, _encode(record))

    def create(self, path: str, record: Record) -> bool:
        return self.storage.create(path, _encode(record))

    def manifest(self, stage: str, key: str) -> Manifest | None:
        """It is read each time, but a large one is not parsed again while it stays the same."""
        if (data := self.storage.read(path := manifest_path(stage, key))) is None:
            return None
        if len(data) < _LARGE_MANIFEST_BYTES:
            return self._decode(path, data, Manifest)
        if (manifest := self._large_manifests.get(data)) is None:
            if len(self._large_manifests) >= _LARGE_MANIFESTS_KEPT:
                self._large_manifests.clear()
            manifest = self._large_manifests[data] = self._decode(path, data, Manifest)
        return manifest

    def require(self, wanted: Input) -> Manifest:
        """An input as its consumer reads it: on top of any artifact that it stands in for."""
        return self.as_consumed(self._existing(wanted))

    def find(self, wanted: Input) -> Manifest | None:
        """The same, or None if the store no longer has it."""
        manifest = self.manifest(wanted.stage, wanted.key)
        return manifest and self.as_consumed(manifest)

    def as_consumed(self, manifest: Manifest) -> Manifest:
        if manifest.replaces is None:
            return manifest
        earlier = self.require(manifest.replaces)
        parts = ("params", "inputs", "metrics", "details")
        merged = {part: getattr(earlier, part) | getattr(manifest, part) for part in parts}
        return manifest.model_copy(update=merged)

    def original(self, wanted: Input) -> Input:
        """The first artifact in its role, before any stage stood in for it."""
        replaced = self._existing(wanted).replaces if wanted.provides else None
        return self.original(replaced) if replaced else wanted

    def _existing(self, wanted: Input) -> Manifest:
        if (manifest := self.manifest(wanted.stage, wanted.key)) is None:
            raise StoreError(
                f"{wanted.stage} {wanted.key} is no longer in {self.storage.url}. "
                "Run its recipe again to rebuild it."
            )
        return manifest

    def publish(self, manifest: Manifest) -> Manifest:
        """Make the artifact exist. Of two racing writers, both go on with the winner's."""
        if self.create(manifest_path(manifest.stage, manifest.key), manifest):
            return manifest
        return self._existing(manifest.as_input())

    def upload_folder(
        self, folder: Path, prefix: str, final: Sequence[Path] = ()
    ) -> list[StoredFile]:
        """Upload file by file, so that a retry writes the same names.

        The files that really lie in a `final` folder are never written again.
        """

        def upload(source: Path) -> StoredFile:
            path = source.relative_to(folder).as_posix()
            size, stored_at = source.stat().st_size, f"{prefix}/{path}"
            is_final = any(source.resolve().is_relative_to(each.resolve()) for each in final)
            send = self.storage.take if is_final else self.storage.upload
            sha256 = send(source, stored_at) or file_sha256(source)
            return StoredFile(path=path, size=size, sha256=sha256, stored_at=stored_at)

        sources = sorted(path for path in folder.rglob("*") if path.is_file())
        with transferring("uploading", sum(path.stat().st_size for path in sources)):
            return in_parallel(upload, sources)

    @contextlib.contextmanager
    def opened(self, file: StoredFile) -> Iterator[IO[bytes]]:
        """For a look at it where there is no job, and so no cache."""
        place = str(file.pinned_at or file.stored_at)
        try:
            with Path(place).open("rb") if file.pinned_at else self.storage.open(place) as opened:
                yield opened
        except (FileNotFoundError, ValueError) as error:
            raise DamagedFile(
                f"{place} can't be read: {error}. Run `weightline verify --repair`."
            ) from None

    def json_of(self, artifact: Manifest, path: str) -> dict[str, Any]:
        """Empty if it has no such file."""
        for file in artifact.files:
            if file.path == path:
                with self.opened(file) as opened:
                    return dict(json.load(opened))
        return {}

    def uri(self, manifest: Manifest) -> str:
        return self.storage.uri(manifest.folder)


def artifact_prefix(stage: str, key: str) -> str:
    return f"artifacts/{stage}/{key}"


def manifest_path(stage: str, key: str) -> str:
    return f"{artifact_prefix(stage, key)}/manifest.json"


class Use(Record):
    """When an artifact was last wanted, and by whom. `gc` spares what is in use."""

    stage: str
    key: str
    by: ProcessIdentity = Field(default_factory=ProcessIdentity.own)
    at: datetime = Field(default_factory=now)


def use_path(key: str) -> str:
    return f"uses/{key}.json"


def use_manifest(store: Store, stage: str, key: str) -> Manifest | None:
    """Look an artifact up, to depend on it."""
    # In this order, `gc` either sees the use, or has removed the manifest before we look.
    store.write(use_path(key), Use(stage=stage, key=key))
    return store.manifest(stage, key)


def _encode(record: Record) -> bytes:
    return record.model_dump_json(indent=1).encode()
