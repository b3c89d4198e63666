"""A recipe's `checkpoints` section. Nothing in it enters a key."""

import math

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from weightline.recipe.section import Section

LEAST_DEFAULT_MINUTES = 15.0
SHARE_FOR_SAVES = 0.02


class CheckpointPolicy(Section):
    every_steps: PositiveInt | None = None
    """Save at each multiple of this step. The last step is always saved."""
    every_minutes: PositiveFloat | None = None
    """Save when this long has passed since the last save. Default without every_steps: 15, or
    longer if saves would take over 2% of the time."""
    keep_last: PositiveInt = 2
    keep_best: NonNegativeInt = 0
    """Also keep this many with the lowest validation loss, which is then measured at each save."""
    keep_every: PositiveInt | None = None
    """Also save and keep each multiple of this step."""
    keep_after_finish: NonNegativeInt | None = None
    """Takes the place of keep_last once the training has finished."""

    def seconds_between_saves(self, pause_seconds: float) -> float:
        """`pause_seconds` is how long the last save held the training up."""
        if self.every_minutes:
            return 60 * self.every_minutes
        if self.every_steps:
            return math.inf
        return max(60 * LEAST_DEFAULT_MINUTES, pause_seconds / SHARE_FOR_SAVES)
