"""What a training does with a checkpoint that it has taken over from a longer or a shorter one."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from weightline.job.events import Reporter
from weightline.store.checkpoints import EARLIER_CURVES


class EarlierCurves(TrainerCallback):
    """Reports the steps that were taken over as its own, so that every tracker has whole curves."""

    def __init__(self, checkpoint: Path, report: Reporter) -> None:
        self._file, self._report = checkpoint / EARLIER_CURVES, report

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero and self._file.exists():
            for step, values in json.loads(self._file.read_bytes()):
                self._report.metrics(step, values)


class NoStepLeft(Exception):
    pass


class EndingAtOnce(TrainerCallback):
    """For a checkpoint of the last step: the trainer loads it, and would take one step more."""

    def __init__(self, *endings: Callable[[Any, Any, Any], None]) -> None:
        self._endings = endings

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for ending in self._endings:
            ending(args, state, control)
        raise NoStepLeft
