"""Event files for TensorBoard, written without torch or TensorFlow."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import field_validator

from weightline.base.paths import starting_at
from weightline.tracking.mirrors.base import Mirror, Writer

if TYPE_CHECKING:
    from weightline.tracking.training import Point, Training


class TensorBoard(Mirror):
    """Writes event files for TensorBoard.

    Each training is a folder `RECIPE/ID`. If weightline is killed just after a write, those points
    appear twice.
    """

    library = "tensorboard"

    folder: str = ".weightline/tensorboard"
    """The folder to write to, which you then give to `tensorboard --logdir`. It must be on the
    machine that runs the recipe."""

    @field_validator("folder")
    @classmethod
    def _is_local(cls, folder: str) -> str:
        if not folder or "://" in folder:
            raise ValueError("should be a folder on this machine")
        return folder

    def open(self, training: "Training", home: Path) -> Writer:
        return _EventFile(self._run_folder(training, home))

    def has_lost(self, training: "Training", home: Path) -> bool:
        return not self._run_folder(training, home).exists()

    def _run_folder(self, training: "Training", home: Path) -> Path:
        root = starting_at(home.parent, self.folder)
        return root / training.task.made.recipe / training.short_identity


class _EventFile:
    """A new file for each writer: nothing after a record that a kill cut short could be read."""

    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"events.out.tfevents.{time.time_ns()}.weightline"
        self._event, self._records = Event, RecordWriter(path.open("xb"))
        self._add(wall_time=time.time(), file_version="brain.Event:2")

    def write(
        self, training: "Training", curves: Sequence["Point"], results: Sequence["Point"]
    ) -> None:
        for point in [*curves, *results]:
            summary = {"value": [{"tag": point.name, "simple_value": point.value}]}
            self._add(wall_time=point.time, step=point.step, summary=summary)
        self._records.flush()

    def close(self) -> None:
        self._records.close()

    def _add(self, **fields: object) -> None:
        self._records.write(self._event(**fields).SerializeToString())
