"""A recipe's `checkpoints` section. Nothing in it enters a key."""

import math

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from weightline.recipe.section import Section

LEAST_DEFAULT_MINUTES = 15.0
SHARE_FOR_SAVES = 0.02


class CheckpointPolicy(Section):
    every_steps: PositiveInt | None = None
    """Save a checkpoint at each multiple of this step."""
    every_minutes: PositiveFloat | None = None
    """Save a checkpoint when this many minutes have passed since the last save. It has no effect on
    a `train.command`. Default: none with `every_steps`; otherwise 15, or more if saving would take
    over 2% of the time."""
    keep_last: PositiveInt = 2
    """Keep this many of the newest checkpoints."""
    keep_best: NonNegativeInt = 0
    """Also keep this many checkpoints with the lowest validation loss, which is then measured at
    each save."""
    keep_every: PositiveInt | None = None
    """Also save a checkpoint at each multiple of this step, and keep it."""
    keep_after_finish: NonNegativeInt | None = None
    """How many of the newest checkpoints to keep once the training has finished. It may be 0.
    If you set it, weightline no longer keeps an extra checkpoint from which a longer training
    could go on. Default: `keep_last`."""

    def seconds_between_saves(self, pause_seconds: float) -> float:
        """`pause_seconds` is how long the last save held the training up."""
        if self.every_minutes:
            return 60 * self.every_minutes
        if self.every_steps:
            return math.inf
        return max(60 * LEAST_DEFAULT_MINUTES, pause_seconds / SHARE_FOR_SAVES)
