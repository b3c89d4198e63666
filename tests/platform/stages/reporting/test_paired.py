"""The paired test, against scipy's."""

import numpy as np
import pytest
from scipy import stats

from weightline.stages.reporting.paired import compare


def by_permutation(own, other, **options):
    return stats.permutation_test(
        (own - other,), lambda d, axis: d.sum(axis), permutation_type="samples", **options
    ).pvalue


@pytest.mark.parametrize(
    ("better", "worse"), [(1, 0), (5, 0), (6, 0), (0, 6), (3, 3), (9, 2), (40, 61), (20400, 20000)]
)
def test_right_or_wrong_answers_get_mcnemars_exact_test(better, worse):
    found = compare([(1, 0)] * better + [(0, 1)] * worse + [(1, 1), (0, 0)] * 50)

    assert (found.items, found.better, found.worse) == (better + worse + 100, better, worse)
    assert found.p == pytest.approx(stats.binomtest(better, better + worse).pvalue)
    assert found.difference == pytest.approx((better - worse) / found.items)


@pytest.mark.parametrize("seed", range(8))
def test_a_few_partial_scores_get_the_exact_permutation_test(seed):
    random = np.random.default_rng(seed)
    parts = random.integers(1, 11, size=(2, 4 + seed))
    own, other = random.integers(0, parts + 1) * (2520 // parts)  # Whole, so that ties are exact.

    found = compare(zip(own / 2520, other / 2520, strict=True))

    assert found.p == pytest.approx(by_permutation(own, other, n_resamples=np.inf))


@pytest.mark.parametrize("items", [150, 400])
def test_many_partial_scores_agree_with_the_t_test(items):
    own, other = np.random.default_rng(3).random((2, items))
    other *= (own.mean() - 0.8 / items**0.5) / other.mean()

    found, expected = compare(zip(own, other, strict=True)), stats.ttest_rel(own, other).pvalue

    assert 0.01 < expected < 0.1 and found.p == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("pairs", [[], [(1, 1), (0.5, 0.5)]])
def test_no_difference_is_within_noise(pairs):
    assert compare(pairs).p == 1
