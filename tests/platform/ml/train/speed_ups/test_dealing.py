import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from weightline.ml.train.speed_ups.dealing import DealtRows, evenly, like_with_like


@st.composite
def steps(draw):
    size, processes, rounds = (draw(st.integers(1, 4)) for _ in range(3))
    count = size * processes * rounds
    return draw(st.lists(st.integers(1, 99), min_size=count, max_size=count)), size, processes


def micro_batches(lengths, order, size):
    return [[lengths[row] for row in order[at : at + size]] for at in range(0, len(order), size)]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(steps())
def test_a_step_keeps_its_rows_and_no_process_gets_much_more_than_another(step):
    lengths, size, processes = step
    grouped, even = like_with_like(*step), evenly(*step)

    assert sorted(grouped) == sorted(even) == list(range(len(lengths)))
    spread = max(lengths) - min(lengths)
    padded = [size * max(batch) for batch in micro_batches(lengths, grouped, size)]
    assert sum(padded) - sum(lengths) <= size * spread
    shares = [sum(padded[rank::processes]) for rank in range(processes)]
    assert max(shares) - min(shares) <= size * spread
    tokens = list(map(sum, micro_batches(lengths, even, size)))
    assert max(tokens) - min(tokens) <= max(lengths)


@pytest.mark.parametrize(
    ("deal", "expected"),
    [(like_with_like, [9, 8, 2, 1, 7, 6, 4, 3]), (evenly, [9, 1, 8, 2, 7, 3, 6, 4])],
)
def test_rows_move_only_within_their_step_wherever_reading_begins(deal, expected):
    rows = Dataset.from_dict({"input_ids": [[0] * n for n in [6, 3, 7, 4, 1, 8, 9, 2]]})
    dealt = DealtRows(rows.select([4, 5, 6, 7, 0, 1, 2, 3]), deal, 4, 2, 1)

    assert len(dealt[5]["input_ids"]) == expected[5]
    assert [len(row["input_ids"]) for row in dealt] == expected
