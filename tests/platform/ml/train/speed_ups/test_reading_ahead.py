import torch

from weightline.ml.train.speed_ups.reading_ahead import ReadingAhead


def test_reading_ahead_gives_the_same_batches_and_reads_each_sample_once():
    read = []

    class Samples:
        def __len__(self):
            return 24

        def __getitems__(self, indices):
            read.extend(indices)
            return [-index for index in indices]

    batches = [[first, first + 1] for first in range(10, 24, 4)]  # One of two ranks, resumed.
    ahead = ReadingAhead(Samples(), per_step=8)
    loader = iter(torch.utils.data.DataLoader(ahead, batch_sampler=batches))

    first = next(loader)
    assert ahead[0] == 0  # It waits behind what was asked for before.
    assert read == [10, 11, 18, 19, 0]
    assert [batch.tolist() for batch in (first, *loader)] == [[-a, -b] for a, b in batches]
    assert len(read) == len(set(read))
