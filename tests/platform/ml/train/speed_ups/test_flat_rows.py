import pytest
import torch

from weightline.ml.train.speed_ups.flat_rows import in_passes, shared_length

OPENING = list(range(1, 13))


def row_of(examples, first_trained):
    labels = [[-100] * n + each[n:] for each, n in zip(examples, first_trained, strict=True)]
    positions = [range(len(each)) for each in examples]
    parts = {"input_ids": examples, "labels": labels, "position_ids": positions}
    return {name: torch.tensor([[n for e in each for n in e]]) for name, each in parts.items()}


@pytest.mark.parametrize(
    ("examples", "first_trained", "shared"),
    [
        ([[*OPENING, 20, 21, 22], [*OPENING, 30, 21, 22]], [14, 14], 12),
        ([[*OPENING, 20], [*OPENING, 30]], [12, 10], 9),
        ([OPENING, OPENING], [12, 12], 11),
        ([[*OPENING, 20], [*OPENING, 30]], [12, 3], 0),
        ([[*OPENING, 20], [1]], [12, 1], 0),
        ([OPENING + [20] * 1000, [*OPENING, 30, 31]], [13, 13], 0),
    ],
    ids=["differ", "trained", "equal", "too few", "one token", "long"],
)
def test_an_opening_ends_before_any_token_that_differs_or_predicts(examples, first_trained, shared):
    assert shared_length(row_of(examples, first_trained), [*map(len, examples)]) == shared


def test_passes_hold_whole_examples_and_count_no_padding():
    lengths = [9, 2, 3, 4, 3]  # The last is padding.
    batch = row_of([OPENING[:n] for n in lengths], [1] * 5)
    batch |= {"example_lengths": lengths, "shared_length": 0, "token_count": 18}

    passes = list(in_passes(batch, 5))

    assert [each["example_lengths"] for each in passes] == [[9], [2, 3], [4], [3]]
    assert [each["token_count"] for each in passes] == [9, 5, 4, 0]
    assert torch.equal(torch.cat([each["labels"] for each in passes], 1), batch["labels"])
