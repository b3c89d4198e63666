"""Trackers besides MLflow, under `also_track`. A new one is a file here and a line in KINDS."""

import inspect
import pkgutil
from typing import Any

from pydantic import Field, create_model

from weightline.base.errors import require_extra
from weightline.recipe.section import Section
from weightline.tracking.mirrors.base import Mirror

KINDS = {
    "tensorboard": "tensorboard:TensorBoard",
    "vertex": "vertex:Vertex",
    "wandb": "wandb:WeightsAndBiases",
}

_TYPES = {name: pkgutil.resolve_name(f"{__name__}.{place}") for name, place in KINDS.items()}
_KEYS: dict[str, Any] = {
    name: (kind | None, Field(None, description=inspect.cleandoc(kind.__doc__ or "")))
    for name, kind in _TYPES.items()
}


class AlsoTrack(create_model("Mirrors", __base__=Section, **_KEYS)):  # type: ignore[misc]
    def chosen(self) -> dict[str, Mirror]:
        return {name: mirror for name, mirror in self if mirror is not None}

    def require_libraries(self, file: str) -> None:
        for name, mirror in self.chosen().items():
            require_extra(mirror.library, name, f"{file}: also_track.{name}")
