"""A run in Vertex AI Experiments, with its curves in Vertex AI TensorBoard."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import field_validator, model_validator

from weightline.recipe.section import KeyProblems
from weightline.runtime.clusters.vertex.google import LIBRARY, Emulator, ProjectId, Region
from weightline.tracking.mirrors.base import Mirror, Writer

if TYPE_CHECKING:
    from weightline.tracking.training import Training

_TENSORBOARD = re.compile(r"(?:projects/([\w.:-]+)/locations/([a-z0-9-]+)/tensorboards/)?(\d+)")
# With a run's id, it must fit the 128 characters of a resource's.
_LONGEST_EXPERIMENT = 60


class Vertex(Mirror):
    """Logs to Vertex AI Experiments, whatever cluster trains.

    Log in first, with `gcloud auth application-default login`.

    Each training is a run called `RECIPE-ID`.
    """

    library = LIBRARY

    experiment: str | None = None
    """The experiment's name, of 4 to 60 characters from `a-z`, `0-9` and `-`. It is created if it
    is missing. Default: `weightline-` and the name of the project's folder."""
    tensorboard: str | None = None
    """The id or full name of an existing Vertex AI TensorBoard instance, which gets the whole
    curves. Without one, only each metric's last finite value is sent."""
    project: ProjectId | None = None
    """The Google Cloud project. Default: the one in `tensorboard`, else that of your
    credentials."""
    region: Region | None = None
    """The region. It must agree with a full name in `tensorboard`. Default: the one in
    `tensorboard`, else `us-central1`."""
    emulator: Emulator | None = None
    """The `http://` address of an emulator to use in place of Google's APIs. It is sent no
    credentials."""

    @field_validator("experiment")
    @classmethod
    def _is_an_id(cls, name: str) -> str:
        if not re.fullmatch(f"[a-z0-9][a-z0-9-]{{3,{_LONGEST_EXPERIMENT - 1}}}", name):
            raise ValueError(f"should be 4 to {_LONGEST_EXPERIMENT} of a-z, 0-9 and -")
        return name

    @field_validator("tensorboard")
    @classmethod
    def _is_an_instance(cls, name: str) -> str:
        if not _TENSORBOARD.fullmatch(name):
            raise ValueError("should be a number, or projects/P/locations/R/tensorboards/NUMBER")
        return name

    @model_validator(mode="after")
    def _one_region(self) -> Self:
        if (its_own := self._instance()[1]) and self.region not in (None, its_own):
            raise KeyProblems({"region": f"differs from tensorboard's {its_own}. Leave it out."})
        return self

    def open(self, training: "Training", home: Path) -> Writer:
        from weightline.runtime.clusters.vertex.google import Google
        from weightline.tracking.mirrors.vertex_run import Place, Run

        google = Google(self.emulator)
        project, region, instance = self._instance()
        if not (project := self.project or project or google.own_project):
            raise ValueError("no Google Cloud project is known; set also_track.vertex.project")
        experiment = self.experiment or _slug(f"weightline-{home.parent.name}", _LONGEST_EXPERIMENT)
        run = _slug(f"{_slug(training.task.made.recipe, 24)}-{training.short_identity}", 60)
        place = Place(project, self.region or region or "us-central1", experiment, run, instance)
        return Run(google, place)

    def _instance(self) -> tuple[str | None, ...]:
        """Its project, region and id."""
        found = _TENSORBOARD.fullmatch(self.tensorboard or "")
        return found.groups() if found else (None, None, None)


def _slug(text: str, longest: int) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower())[:longest].strip("-")
