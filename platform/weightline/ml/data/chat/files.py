"""The files of a data set of examples: Parquet by split, and how its conversations end."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from weightline.job.build_context import Artifact

SHARED_PROMPT = "shared_system_prompt"
"""In a data set's `details`: the system prompt that every conversation had."""

SOURCE_STARTS = "source_starts"
"""In a mixture's `details`: for each source, the numbers of its first examples, or its shards."""
STARTS_KEPT = 50

ColumnType = Literal["integers", "booleans", "text", "boolean"]

_GROUP_EXAMPLES = 256
_FILE_GROUPS = 128


def read_examples(dataset: Artifact, split: str) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet as pq

    for path in _paths(dataset, split):
        with pq.ParquetFile(dataset.fetch(path), pre_buffer=False) as file:
            for batch in file.iter_batches(_GROUP_EXAMPLES, use_threads=False):
                yield from batch.to_pylist()


def example_at(dataset: Artifact, split: str, number: int) -> dict[str, Any]:
    import pyarrow.parquet as pq

    group, place = divmod(number, _GROUP_EXAMPLES)
    with pq.ParquetFile(dataset.fetch(_paths(dataset, split)[group // _FILE_GROUPS])) as file:
        return dict(file.read_row_group(group % _FILE_GROUPS).slice(place, 1).to_pylist()[0])


def write_examples(
    examples: Iterable[dict[str, Any]], columns: Mapping[str, ColumnType], folder: Path
) -> int:
    """Returns how many there were."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = {
        "integers": pa.list_(pa.int32()),
        "booleans": pa.list_(pa.bool_()),
        "text": pa.string(),
        "boolean": pa.bool_(),
    }
    schema = pa.schema({name: types[kind] for name, kind in columns.items()})
    stream, count = iter(examples), 0
    groups = iter(lambda: list(itertools.islice(stream, _GROUP_EXAMPLES)), [])
    for number, first in enumerate(groups):
        folder.mkdir(exist_ok=True)
        with pq.ParquetWriter(folder / f"{number:06}.parquet", schema) as writer:
            for group in itertools.chain([first], itertools.islice(groups, _FILE_GROUPS - 1)):
                writer.write_table(pa.Table.from_pylist(group, schema))
                count += len(group)
    return count


def _paths(dataset: Artifact, split: str) -> list[str]:
    return sorted(path for path in dataset.files if path.startswith(f"{split}/"))
