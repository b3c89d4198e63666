"""The random state of a resumed training, where the checkpoint has none for a rank."""

import re
from typing import Any

import numpy as np
from transformers import TrainerCallback, set_seed

from weightline.job.build_context import BuildContext
from weightline.store.checkpoints import Checkpoint

_FILE = re.compile(r"rng_state(?:_(\d+))?\.pth")


def without_unused_random_states(saved: Checkpoint, ranks: range, world_size: int) -> Checkpoint:
    """A state is that of one rank's share of the batches, and means nothing for another share."""

    def is_unused(path: str) -> bool:
        rank = _rank_of(path)
        return rank is not None and (rank not in ranks or saved.world_size != world_size)

    files = [file for file in saved.files if not is_unused(file.path)]
    return saved.model_copy(update={"files": files})


class NewRandomState(TrainerCallback):
    """Left alone, the trainer says nothing, and such a rank draws step 0's numbers again."""

    def __init__(self, resumed: Checkpoint | None, work: BuildContext) -> None:
        self._resumed, self._work = resumed, work

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        saved, rank_info, report = self._resumed, self._work.rank_info, self._work.report
        if saved is None:
            return
        if saved.world_size == rank_info.world_size:
            if any(_rank_of(file.path) == rank_info.rank for file in saved.files):
                return
            report.warn(
                f"The checkpoint of step {saved.step} has no random state of rank "
                f"{rank_info.rank}, so dropout and sampling differ from an undisturbed run's."
            )
        elif rank_info.rank == 0:
            report.note(
                f"The number of processes has changed from {saved.world_size} to "
                f"{rank_info.world_size}. The batches stay the same; dropout and sampling don't."
            )
        seeds = np.random.SeedSequence([args.seed, saved.step, rank_info.rank])
        set_seed(int(seeds.generate_state(1)[0]))


def _rank_of(path: str) -> int | None:
    return int(found[1] or 0) if (found := _FILE.fullmatch(path)) else None
