"""DeepSpeed's checkpoints on another number of ranks: its real engines, and the rule of pieces."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.forks import forking
from weightline.ml.models.sharded_files import saved_ranks_read_by
from weightline.ml.models.zero_shards import Piece

RANKS = st.integers(1, 70)


@settings(derandomize=True)
@given(RANKS, RANKS)
def test_each_shard_has_one_reader_and_they_share_the_work(ranks, saved):
    read = [saved_ranks_read_by(range(rank, rank + 1), ranks, saved) for rank in range(ranks)]

    assert [each for own in read for each in own] == list(range(saved))
    assert max(map(len, read)) - min(map(len, read)) <= 1
    assert 0 in read[0]


@settings(derandomize=True)
@given(*[st.integers(0, 9)] * 5)
def test_a_piece_gives_just_what_it_has_of_a_stretch(at, start, size, first, count):
    group = [None] * at + list(range(start, start + size)) + [None] * 20
    wanted = list(range(first, first + count))

    there, here = Piece(0, at, start, start + size).within(first, first + count)

    assert group[there] == wanted[here] == [each for each in wanted if each in group]


@pytest.mark.slow
def test_two_ranks_resume_on_three_and_then_on_one_with_all_their_state(tmp_path):
    pytest.importorskip("deepspeed")
    from support.zero_engines import run_gang

    with forking("support.zero_engines"):
        two, three, one = (run_gang(tmp_path, gang, (2, 3, 1)) for gang in range(3))

    for name in two:
        for before, after in ((two, three), (three, one)):
            torch.testing.assert_close(after[name]["loaded"], before[name]["saved"], atol=0, rtol=0)
        # A step moves a weight by 0.01. Lost moments, steps or weight decay change that by 1e-4.
        close = 1e-2 if "bf16" in name or "float32" in name else 1e-6
        ends = one[name]["saved"], two[name]["undisturbed"]
        torch.testing.assert_close(*ends, atol=close, rtol=0, msg=lambda said: f"{name}: {said}")  # noqa: B023
