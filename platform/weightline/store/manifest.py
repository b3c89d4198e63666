"""What the store knows of an artifact. Without a manifest there is no artifact."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from weightline.base.hashing import fingerprint

FORMAT = 2
PROVIDES = "provides"
"""Among a manifest's details: the role of a stage that is not named after it."""
KEEPS_VALIDATION_FILES = "keeps_validation_files"
"""Among the details of a stage in the middle: their rows are the same after it."""

Metrics = dict[str, int | float]


def now() -> datetime:
    return datetime.now(UTC)


def _stays_inside(path: str) -> str:
    enclosed = f"/{path}/"
    if "\\" in path or "\0" in path or "//" in enclosed or "/./" in enclosed or "/../" in enclosed:
        raise ValueError(f"{path!r} could lead outside its folder")
    return path


InnerPath = Annotated[str, AfterValidator(_stays_inside)]
Name = Annotated[str, Field(pattern=r"^[^/]*$"), AfterValidator(_stays_inside)]
"""One part of a path."""


class Record(BaseModel):
    """Something kept as JSON. Fields that a later release adds are ignored, not refused."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", defer_build=True)


class StoredFile(Record):
    path: InnerPath
    """Its name within the artifact."""
    size: int = Field(ge=0)
    sha256: str | None = Field(None, pattern="^[0-9a-f]{64}$")
    """Unknown only for a remote source, which has a `version` instead."""
    stored_at: InnerPath | None = None
    """Where it lies in the store."""
    pinned_at: str | None = None
    """Or the URL or absolute path where it was left."""
    version: str | None = None
    source: str | None = None
    """What the user calls it, for messages and lineage."""
    in_digest: bool = True


class Input(Record):
    stage: str
    key: str
    digest: str
    provides: str | None = Field(None, exclude_if=lambda role: role is None)
    """Set only where the stage's role is not its name."""

    @property
    def role(self) -> str:
        return self.provides or self.stage


class Machine(Record):
    """What one node of a task saw when it started."""

    host: str
    gpus: list[str] = []
    versions: dict[str, str] = {}


class Provenance(Record):
    """How an artifact was made. None of it enters the key."""

    recipe: str
    project: str | None = None
    partition: str | None = None
    trial: bool = False
    at: datetime = Field(default_factory=now)
    seconds: float = 0.0
    cluster: str | None = None
    dagster_run_id: str | None = None
    versions: dict[str, str] = {}
    machines: list[Machine] = []


class Manifest(Record):
    format: int = FORMAT
    stage: Name
    version: int
    key: Name
    digest: str
    params: dict[str, Any]
    inputs: dict[str, Input]
    attachments: dict[str, str] = {}
    """Digests of the local files that went in, by role."""
    folder: InnerPath
    """Where its own files lie in the store."""
    files: list[StoredFile]
    metrics: Metrics
    details: dict[str, Any] = {}
    """What the stage has to say beyond numbers, such as samples."""
    made: Provenance

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def as_input(self) -> Input:
        provides = self.details.get(PROVIDES)
        return Input(stage=self.stage, key=self.key, digest=self.digest, provides=provides)

    @property
    def role(self) -> str:
        return str(self.details.get(PROVIDES, self.stage))

    @property
    def replaces(self) -> Input | None:
        """The input that it stands in for, if its stage is in the middle of the graph."""
        return self.inputs.get(self.role) if self.role != self.stage else None

    @property
    def own_inputs(self) -> list[Input]:
        """Without those of other models, such as a parent or a champion."""
        # The weights of a model that is not trained are its initial ones.
        return [each for role, each in self.inputs.items() if role in (each.role, "weights")]


def artifact_key(
    stage: str, version: int, params: Mapping[str, Any], digests: Mapping[str, str]
) -> str:
    """Name a piece of work. Unset parameters are left out, so a new optional one changes no key."""
    given = {name: value for name, value in params.items() if value is not None}
    return fingerprint(
        {"stage": stage, "version": version, "params": given, "inputs": dict(digests)}
    )


def content_digest(files: Iterable[StoredFile]) -> str:
    """Name the content that later stages read."""
    return fingerprint({file.path: file.sha256 or file.version for file in files if file.in_digest})


def attachment_digest(files: Sequence[StoredFile]) -> str:
    """For keys. A file that is left where it lies is of no use once that place has changed."""
    places = [file.pinned_at for file in files if file.pinned_at]
    return fingerprint([content_digest(files), places]) if places else content_digest(files)
