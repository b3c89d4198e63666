"""The start of a data set, as text again."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from weightline.job.build_context import Artifact
from weightline.ml.data.chat.files import SOURCE_STARTS, example_at, read_examples
from weightline.ml.data.chat.row_format import RowFormat, StoredRow
from weightline.ml.data.chat.vocabulary import Vocabulary

_DOCUMENT_TOKENS = 256


def first_examples(
    dataset: Artifact, row_format: RowFormat | None, count: int
) -> list[dict[str, Any]]:
    """Each has `sequences`, which have a `name`, `tokens` and `pieces` of `text` and `trained`.

    A mixture's sources take turns and all have one, and each example has its `source`'s number.
    """
    vocabulary = Vocabulary(dataset.upstream("tokenizer").folder())

    def examples(starts: list[Any] | None) -> Iterator[dict[str, Any]]:
        if row_format is None:
            paths = sorted(dataset.files) if starts is None else [f"{e}.bin" for e in starts]
            return _documents(dataset, paths, vocabulary)
        rows = read_examples(dataset, "train")
        if starts is not None:
            rows = (example_at(dataset, "train", number) for number in starts)
        return (_example(row_format, row, vocabulary) for row in rows)

    # A stage that stands in for the data set may have moved its examples.
    sources = None if dataset.manifest.replaces else dataset.manifest.details.get(SOURCE_STARTS)
    if not sources:
        return list(itertools.islice(examples(None), count))
    in_turns = (
        example | {"source": source}
        for turn in itertools.zip_longest(*map(examples, sources))
        for source, example in enumerate(turn)
        if example
    )
    return list(itertools.islice(in_turns, count and max(count, sum(map(bool, sources)))))


def _example(row_format: RowFormat, row: StoredRow, vocabulary: Vocabulary) -> dict[str, Any]:
    sequences = row_format.sequences(row)
    shown = [_sequence(each.name, each.ids, each.trained, vocabulary) for each in sequences]
    return {"sequences": shown, **row_format.notes(row)}


def _documents(
    dataset: Artifact, paths: list[str], vocabulary: Vocabulary
) -> Iterator[dict[str, Any]]:
    import numpy as np

    from weightline.ml.data.indexed import read_index

    for path in paths:
        if path.startswith("train") and path.endswith(".bin") and path in dataset.files:
            name = path.removesuffix(".bin") + ".idx"
            index = read_index(dataset.fetch(name), name, dataset.files[path].size)
            tokens, start = np.memmap(dataset.fetch(path), index.dtype, "r"), 0
            for length in map(int, index.lengths):
                ids = tokens[start : start + min(length, _DOCUMENT_TOKENS)].tolist()
                start += length
                name = "document" if length == len(ids) else "start of a document"
                yield {"sequences": [_sequence(name, ids, [True] * len(ids), vocabulary)]}


def _sequence(
    name: str, ids: Sequence[int], trained: Sequence[bool], vocabulary: Vocabulary
) -> dict[str, Any]:
    # Pieces are cut from the whole text, because a decoder may drop a piece's leading space.
    text, pieces, start, count = vocabulary.decode(ids), [], 0, 0
    for is_trained, run in itertools.groupby(trained):
        count += len(list(run))
        stop = len(vocabulary.decode(ids[:count]))
        pieces.append({"text": text[start:stop], "trained": is_trained})
        start = stop
    return {"name": name, "tokens": len(ids), "trained_tokens": sum(trained), "pieces": pieces}
