"""The time between saves."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from weightline.recipe.checkpoints import CheckpointPolicy

PAUSES = st.floats(0, 10_000)


@settings(derandomize=True)
@given(st.lists(PAUSES, min_size=1))
def test_by_default_saves_take_under_2_percent_and_come_as_soon_as_that_allows(pauses):
    gaps = [CheckpointPolicy().seconds_between_saves(each) for each in pauses]

    assert sum(pauses) / (sum(pauses) + sum(gaps)) < 0.02
    for pause, gap in zip(pauses, gaps, strict=True):
        assert gap == 15 * 60 or (gap > 15 * 60 and pause / gap > 0.0199)


@settings(derandomize=True)
@given(PAUSES, st.sampled_from([None, 10]))
def test_what_a_recipe_sets_holds_whatever_a_save_costs(pause, steps):
    timed = CheckpointPolicy(every_minutes=2, every_steps=steps)

    assert timed.seconds_between_saves(pause) == 120
    assert CheckpointPolicy(every_steps=10).seconds_between_saves(pause) == math.inf
