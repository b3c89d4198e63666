"""The private methods of transformers' trainer that write and read a checkpoint's large files.

It has no public way to leave them to others. test_sharded_state.py fails when it changes one.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def take_over_state_files(trainer: Any, load: Callable[[Path], None]) -> None:
    """From now on it saves no model, optimizer or scheduler, and has `load` restore all three.

    It still looks for an `optimizer.bin`, and goes on without a word where there is none.
    """

    def only_make_folder(folder: str, **_: Any) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)

    trainer.save_model = trainer._save_optimizer_and_scheduler = only_make_folder
    trainer._load_from_checkpoint = lambda folder, _model: load(Path(folder))
