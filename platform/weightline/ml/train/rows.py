"""A row data set as trainers read it: mapped from the node's disk, in a seeded order."""

from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset
from filelock import FileLock

from weightline.job.build_context import BuildContext

_ROWS_AT_ONCE = 1024


def open_rows(work: BuildContext, split: Literal["train", "validation"]) -> Dataset:
    """Parquet can't be read at random, so one of a node's ranks unpacks it for all of them."""
    unpacked = work.scratch / f"{split}.arrow"
    with FileLock(unpacked.with_suffix(".lock")):
        if not unpacked.exists():
            _unpack(work, split, partial := unpacked.with_suffix(".partial"))
            partial.rename(unpacked)
    return Dataset.from_file(str(unpacked))


def in_training_order(rows: Dataset, seed: int, count: int) -> Dataset:
    return rows.select(training_order(len(rows), seed, count), keep_in_memory=True)


def training_order(size: int, seed: int, count: int) -> np.ndarray:
    """One shuffled epoch after another, so that a batch is whole even where an epoch ends.

    Changing it changes what every training sees. Raise the `weights` stage's version too.
    """
    generator = np.random.RandomState(seed)  # Unlike Generator's, its numbers never change.
    return np.concatenate([generator.permutation(size) for _ in range(0, count, size)])[:count]


def _unpack(work: BuildContext, split: str, target: Path) -> None:
    dataset = work.inputs["dataset"]
    names = sorted(name for name in dataset.files if name.startswith(f"{split}/"))
    schema = pq.read_schema(dataset.fetch(names[0]))
    with pa.ipc.new_stream(str(target), schema) as writer:
        for name in names:  # Fetched one by one, since the node's cache is bounded.
            with pq.ParquetFile(dataset.fetch(name)) as file:
                for batch in file.iter_batches(_ROWS_AT_ONCE):
                    writer.write_batch(batch)
