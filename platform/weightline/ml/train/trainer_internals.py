"""The private names of transformers' trainer and its libraries that the loop replaces.

There is no public way to leave a checkpoint's large files to others. test_sharded_state.py or
test_snapshots.py fails when a library changes one.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import optimizer
from accelerate.utils import imports
from transformers.trainer import OPTIMIZER_NAME

from weightline.ml.models.tensor_file import write_file

Write = Callable[[Any, Path], None]

_WRITERS_OF_WEIGHTS = ("transformers.modeling_utils", "peft.peft_model")


def take_over_state_files(trainer: Any, load: Callable[[Path], None]) -> None:
    """From now on it saves no model, optimizer or scheduler, and has `load` restore all three.

    It still looks for an `optimizer.bin`, and goes on without a word where there is none.
    """

    def only_make_folder(folder: str, **_: Any) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)

    trainer.save_model = trainer._save_optimizer_and_scheduler = only_make_folder
    take_over_loading(trainer, load)


def take_over_loading(trainer: Any, load: Callable[[Path], None]) -> None:
    """`load` is called where the trainer would read a checkpoint's weights."""
    trainer._load_from_checkpoint = lambda folder, _model=None: load(Path(folder))


def offer_large_files(
    trainer: Any, begin: Callable[[], None], take: Callable[[Any, Path, Write], bool]
) -> None:
    """Each save calls `begin`, and then offers `take` its weights and its optimizer's state.

    `take` gets a file's contents, its path, and a way to write it that lets other threads run.
    If it returns False, the library writes the file.
    """
    save_checkpoint = trainer._save_checkpoint

    def save_weights(
        theirs: Callable[..., None], tensors: Any, path: str, metadata: dict[str, str] | None = None
    ) -> None:
        def write(held: Any, place: Path) -> None:
            write_file(place, held, held.__getitem__, metadata)

        if not take(tensors, Path(path), write):
            theirs(tensors, path, metadata=metadata)

    def save_state(theirs: Callable[..., None], state: Any, path: Any, **options: Any) -> None:
        is_large = str(path).endswith(OPTIMIZER_NAME) and not options
        if not (is_large and take(state, Path(path), theirs)):
            theirs(state, path, **options)

    def offering(*args: Any, **kwargs: Any) -> None:
        begin()
        with contextlib.ExitStack() as stack:
            stack.enter_context(_wrapped(torch, "save", save_state))
            for module in filter(None, map(sys.modules.get, _WRITERS_OF_WEIGHTS)):
                stack.enter_context(_wrapped(module, "safe_save_file", save_weights))
            save_checkpoint(*args, **kwargs)

    trainer._save_checkpoint = offering


def look_for_lomo_once() -> None:
    """accelerate searches the disk for that package twice in every step."""
    optimizer.is_lomo_available = functools.cache(imports.is_lomo_available)


@contextlib.contextmanager
def _wrapped(module: Any, name: str, wrapper: Callable[..., None]) -> Iterator[None]:
    theirs = getattr(module, name)
    setattr(module, name, functools.partial(wrapper, theirs))
    try:
        yield
    finally:
        setattr(module, name, theirs)
