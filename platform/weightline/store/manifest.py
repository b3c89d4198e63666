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
    """In bytes."""
    sha256: str | None = Field(None, pattern="^[0-9a-f]{64}$")
    """The hash of its content. Unknown only for a remote source, which has a `version` instead."""
    stored_at: InnerPath | None = None
    """Where it lies in the store, if it was stored."""
    pinned_at: str | None = None
    """If it was not stored, the URL or absolute path where it was left."""
    version: str | None = None
    """What identifies the content of a remote source, such as its ETag."""
    source: str | None = None
    """For a source file, the name under which the recipe found it."""
    in_digest: bool = True
    """Whether it counts towards the artifact's `digest`."""


class Input(Record):
    stage: str
    """The stage that made the input."""
    key: str
    """The input's key."""
    digest: str
    """The input's digest."""
    provides: str | None = Field(None, exclude_if=lambda role: role is None)
    """Only where the stage stands in for another: the name of that one."""

    @property
    def role(self) -> str:
        return self.provides or self.stage


class Machine(Record):
    """What one node of a task saw when it started."""

    host: str
    """The node's host name."""
    gpus: list[str] = []
    """The names of its GPUs."""
    versions: dict[str, str] = {}
    """The versions of its libraries, by name."""


class Provenance(Record):
    """How an artifact was made. None of it enters the key."""

    recipe: str
    """The recipe that first asked for it. Others may reuse it."""
    project: str | None = None
    """That recipe's project. weightline 0.1.0 did not record it."""
    partition: str | None = None
    """The partition that it was built for, if any."""
    trial: bool = False
    """Whether a trial built it."""
    at: datetime = Field(default_factory=now)
    """When it was made."""
    seconds: float = 0.0
    """How long that took."""
    cluster: str | None = None
    """The cluster of its job, if it had one."""
    dagster_run_id: str | None = None
    """The Dagster run that built it, if any."""
    versions: dict[str, str] = {}
    """The versions of weightline and its libraries, by name."""
    machines: list[Machine] = []
    """The nodes of its job."""


class Manifest(Record):
    format: int = FORMAT
    """The format of this record."""
    stage: Name
    """The stage's name."""
    version: int
    """The version of the stage's code. It rises when the stage's results are corrected."""
    key: Name
    """A hash of the stage, its version, its parameters and its inputs' digests."""
    digest: str
    """A hash of the content that later stages read."""
    params: dict[str, Any]
    """The parameters that decide its result. Their names may change between releases."""
    inputs: dict[str, Input]
    """The artifacts that it was made from, by role."""
    attachments: dict[str, str] = {}
    """Digests of the local files that went in, by role."""
    folder: InnerPath
    """Where its own files lie, as a path within the store."""
    files: list[StoredFile]
    """Its files."""
    metrics: Metrics
    """Its metrics, by name."""
    details: dict[str, Any] = {}
    """What the stage has to say beyond numbers, such as samples. It may change between releases."""
    made: Provenance
    """When, where and for which recipe it was made."""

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
