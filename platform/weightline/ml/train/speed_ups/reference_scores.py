"""Keeps what a frozen reference gave each row, so that it reads a row once for all epochs.

A score's last digits depend on the rows that were read with it. So checkpoints carry the scores,
and a resumed training does not read them anew in other company.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback

_FILE = "reference_scores.npy"


class ReferenceScores(TrainerCallback):
    """Every rank holds all of them, since a row goes to any rank in the next epoch."""

    def __init__(self, accelerator: Any, rows: int, per_row: int) -> None:
        self._accelerator = accelerator
        self._known = np.full((rows, per_row), np.nan, dtype=np.float32)

    def lacks(self, numbers: torch.Tensor) -> bool:
        """Any of these rows, or of another rank's: a sharded reference is read by all or none."""
        return bool(np.isnan(self._known[self._accelerator.gather(numbers).tolist()]).any())

    def add(self, numbers: torch.Tensor, scores: torch.Tensor) -> None:
        """All ranks call it together. A row keeps its first scores."""
        gather = self._accelerator.gather
        for number, row in zip(gather(numbers).tolist(), gather(scores).tolist(), strict=True):
            if np.isnan(self._known[number]).any():
                self._known[number] = row

    def of(self, numbers: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._known[numbers.tolist()]).to(numbers.device)

    def load(self, checkpoint: Path) -> None:
        if (checkpoint / _FILE).exists():
            self._known = np.load(checkpoint / _FILE)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            np.save(Path(args.output_dir, f"checkpoint-{state.global_step}", _FILE), self._known)
