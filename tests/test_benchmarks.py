"""The benchmarks are too slow for the tests. This keeps them importable, and their rows right."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module("benchmarks.__main__")


def test_every_benchmark_can_be_imported(benchmarks):
    for name in benchmarks.NAMES:
        assert callable(importlib.import_module(f"benchmarks.{name}").measure)


@pytest.mark.parametrize(
    ("target", "verdict"),
    [
        ({"at_least": 2}, "≥ 2"),
        ({"at_least": 2.1}, "≥ 2.1, **missed**"),
        ({"at_most": 1.9}, "≤ 1.9, **missed**"),
    ],
)
def test_a_row_judges_the_median_ratio_and_shows_its_range(benchmarks, target, verdict):
    figure = benchmarks.Figure("ours", "theirs", [(1, 1), (4, 2), (27, 3)], **target)

    assert benchmarks.row(figure) == f"| ours: 4 s | theirs: 2 s | 2 (1 to 9) | {verdict} |"


def test_half_the_time_is_twice_the_speed(benchmarks):
    figure = benchmarks.Figure("ours", "theirs", [(1, 2)], at_least=2, as_speed=True)

    assert benchmarks.row(figure).endswith("| 2 times as fast (one run) | ≥ 2 |")
