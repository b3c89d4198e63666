"""One model of a recipe, as `history` and the Python API give it. It imports no library."""

from dataclasses import dataclass, field
from datetime import datetime


@dataclass(frozen=True)
class Released:
    """One release of a model."""

    version: int
    """Its version in MLflow."""
    alias: str
    """The alias that it was released under."""
    has_alias: bool
    """Whether the alias is still this version's."""
    rolled_back: bool
    """Whether this release was rolled back."""
    at: datetime
    """When it was released."""


@dataclass(frozen=True)
class Model:
    """One model in a recipe's history."""

    recipe: str
    """The recipe's name."""
    partition: str | None
    """Its partition, if the recipe has them."""
    trial: bool
    """Whether it is a trial's."""
    key: str
    """The key of its export, or of its training if it has no export."""
    at: datetime
    """When the recipe first got it."""
    keys: dict[str, str]
    """The key of each stage. Of several evaluations or reports, it is the last one's."""
    digest: str
    """The digest of the artifact that `key` names."""
    changes: list[str] = field(default_factory=list)
    """What changed since the model before it, in words. For a trial, since the recipe's own
    model."""
    scores: dict[str, float] = field(default_factory=dict)
    """The metrics of its evaluation, by name."""
    training: dict[str, float] = field(default_factory=dict)
    """The metrics of its training, by name."""
    missed_gates: list[str] = field(default_factory=list)
    """The release gates that it missed, in words."""
    releases: list[Released] = field(default_factory=list)
    """Each time that it was released."""
    current: bool = False
    """Whether it is the last that the recipe, or its partition, got. A trial never is."""
    removed: bool = False
    """Whether the store no longer has its files."""
