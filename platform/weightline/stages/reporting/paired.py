"""Whether two models' scores on the same items differ by more than chance would have them.

It is the two-sided permutation test on the sum of the differences: were the models alike, each
difference would as likely have the other sign. For scores of 0 and 1, that is McNemar's exact test.

It covers the luck in the choice of items, but not that of the training's seed or a judge's
mistakes. It is not corrected for the number of tasks, and gates don't use it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

SIGNIFICANCE = 0.05

# Every number up to 10 divides it, so that thirds and sevenths still add up to ties.
_GRID = 2520
_MOST_COUNTED = 200
_SMALLEST_SHOWN = 0.001


class Comparison(NamedTuple):
    """Of this model with another."""

    items: int
    better: int
    worse: int
    difference: float
    """Of the means."""
    p: float

    @property
    def is_beyond_noise(self) -> bool:
        return self.p < SIGNIFICANCE

    @property
    def p_in_words(self) -> str:
        return f"p < {_SMALLEST_SHOWN}" if self.p < _SMALLEST_SHOWN else f"p = {self.p:.3f}"


def compare(pairs: Iterable[tuple[float, float]]) -> Comparison:
    """Each pair is this model's score and the other's, from 0 to 1."""
    differences = [own - other for own, other in pairs]
    steps = [step for each in differences if (step := round(each * _GRID))]
    better = sum(step > 0 for step in steps)
    mean = math.fsum(differences) / max(len(differences), 1)
    return Comparison(len(differences), better, len(steps) - better, mean, _p_value(steps))


def _p_value(differences: Sequence[int]) -> float:
    sizes = sorted(map(abs, differences))
    rarer = min(sum(d for d in differences if d > 0), -sum(d for d in differences if d < 0))
    if len(set(sizes)) == 1:
        tail = _binomial_tail(rarer // sizes[0], len(sizes))
    elif len(sizes) <= _MOST_COUNTED:
        chances = np.zeros(rarer + 1)  # Of each sum that the sizes with one sign can have.
        chances[0] = 1
        for size in sizes:
            chances[size:] += chances[:-size].copy()
            chances /= 2
        tail = float(chances.sum())
    else:
        spread = math.sqrt(sum(size**2 for size in sizes))
        tail = math.erfc(abs(sum(differences)) / spread / math.sqrt(2)) / 2
    return min(1.0, 2 * tail)


def _binomial_tail(heads: int, tosses: int) -> float:
    every = math.lgamma(tosses + 1) - tosses * math.log(2)
    logs = (every - math.lgamma(k + 1) - math.lgamma(tosses - k + 1) for k in range(heads + 1))
    return math.fsum(map(math.exp, logs))
