"""The plan's memory, against the real step at the widths of published models.

Layers are alike and each takes time, so these have few. `benchmarks/memory.py shapes` has all.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from support.fake_steps import peak_and_plan

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real sizes")]


@pytest.fixture(scope="module")
def another_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("case", ["7B", "32B, LoRA", "70B", "30B mixture", "3B, pretraining"])
def test_the_plans_peak_is_within_a_tenth_of_the_steps(another_process, case):
    real, plan = another_process.submit(peak_and_plan, case, layers=6).result()

    assert plan == pytest.approx(real, rel=0.1)
