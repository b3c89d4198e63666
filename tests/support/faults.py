"""Faults at exact moments of a real training, so that no test depends on timing."""

import json
import os
from pathlib import Path

import psutil

from support.lab import until


class Faults:
    """Each fault happens once. `step` is the last one finished.

    Moments: `forward`, `validation`, `save` (with the checkpoint half written).
    Actions: `hold` (until released), `raise`, `exit`, `nan`; `oom` fails batches above `step`.
    """

    def __init__(self, folder):
        self.folder, self._faults = folder, []
        folder.mkdir(parents=True)
        folder.chmod(0o777)  # Workers in an image are another user.
        self._write()
        paths = [str(Path(__file__).with_name("mischief")), os.environ.get("PYTHONPATH")]
        self.env = {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "WEIGHTLINE_TEST_FAULTS": str(folder),
        }

    def add(self, action, step, moment="forward", rank=0):
        moment = "always" if action == "oom" else moment
        self._faults.append({"action": action, "step": step, "moment": moment, "rank": rank})
        self._write()
        return len(self._faults) - 1

    def pid_at(self, number):
        """Wait for a fault's moment."""
        marker = self.folder / f"reached-{number}"
        until(marker.exists, seconds=400)
        return int(marker.read_text())

    def reached(self, number):
        """Wait for a fault's moment, and return the rank's process."""
        return psutil.Process(self.pid_at(number))

    def release(self, number):
        (self.folder / f"released-{number}").touch()

    def _write(self):
        (self.folder / "faults.json").write_text(json.dumps(self._faults))
