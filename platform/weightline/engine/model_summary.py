"""One model of a recipe, as `history` and the Python API give it. It imports no library."""

from dataclasses import dataclass, field
from datetime import datetime


@dataclass(frozen=True)
class Released:
    version: int
    """In MLflow."""
    alias: str
    has_alias: bool
    """Whether the alias is still this version's."""
    rolled_back: bool
    at: datetime


@dataclass(frozen=True)
class Model:
    recipe: str
    partition: str | None
    trial: bool
    key: str
    """Its export's, or its training's if it has no export."""
    at: datetime
    """When the recipe first got it."""
    keys: dict[str, str]
    """By stage. Of several evaluations or reports, the last."""
    digest: str
    """Of the artifact that `key` names."""
    changes: list[str] = field(default_factory=list)
    """Since the model before it. A trial's are since the recipe's own model."""
    scores: dict[str, float] = field(default_factory=dict)
    training: dict[str, float] = field(default_factory=dict)
    missed_gates: list[str] = field(default_factory=list)
    releases: list[Released] = field(default_factory=list)
    current: bool = False
    """Whether it is the last that the recipe, or its partition, got. A trial never is."""
    removed: bool = False
    """Whether the store no longer has its files."""
