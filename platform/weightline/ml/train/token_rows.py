"""Finds the chat tokens that a model has never learnt, so that LoRA trains their rows.

A token that pretraining never saw gets the same updates as every other such token, and all end
with nearly one row. Under a frozen head they keep one logit, so the model can't learn to stop.
`plan` calls this, so it reads a few rows from the stored files and imports no torch.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from weightline.ml.models.files import read_header
from weightline.ml.models.parts import EMBEDDING, HEAD
from weightline.store.manifest import Manifest, StoredFile
from weightline.store.store import Store

if TYPE_CHECKING:
    import numpy as np

# The distance to the nearest other row, as a share of the row's length. The chat tokens of
# SmolLM2-135M are at 0.014 and 0.021, and those of its Instruct model at 0.12 and 0.14.
_SAME_ROW = 0.05
_EMPTY_ROW = 0.01
"""As a share of a usual row's length."""
_PEERS = 256
_GROUPS_READ = 64
_NUMPY_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def rows_to_train(
    lora: Mapping[str, Any], inputs: Mapping[str, Manifest], store: Store
) -> list[int]:
    """The tokens that are new to the model, and those of the dataset that it has not learnt."""
    model, tokenizer = inputs["init_checkpoint"], inputs["tokenizer"]
    if lora.get("trainable_token_indices") is not None:
        return []
    new = {*range(*model.details.get("new_rows", (0,))), *tokenizer.details.get("new_tokens", ())}
    added = [
        each["id"] for each in store.json_of(tokenizer, "tokenizer.json").get("added_tokens", ())
    ]
    read, written = (used & set(added) for used in _tokens_used(inputs["dataset"], store))
    if not (new or read or written):
        return []
    embedding, head = _tables(model, int(tokenizer.metrics["vocab_size"]), store)
    whole = " ".join(_names(lora.get("modules_to_save")) + _names(lora.get("target_modules")))
    trains_embedding, trains_head = (bool(re.search(each, whole)) for each in (EMBEDDING, HEAD))
    if trains_head and (trains_embedding or head is None):
        return []
    if embedding and not trains_embedding:
        # A padding token's row is empty on purpose.
        padding = store.json_of(model, "config.json").get("pad_token_id")
        new |= _untrained(embedding, read - {padding}, added)
    if (head := head or embedding) and not trains_head:
        new |= _untrained(head, written, added)
    return sorted(new)


@dataclass(frozen=True)
class _Table:
    """A matrix in a safetensors file, with a row for each token."""

    store: Store
    file: StoredFile
    start: int
    dtype: str
    shape: Sequence[int]

    def rows(self, numbers: Sequence[int]) -> "np.ndarray":
        import numpy as np

        dtype = np.dtype(_NUMPY_TYPES[self.dtype])
        size, parts = self.shape[1] * dtype.itemsize, []
        with self.store.opened(self.file) as opened:
            for number in numbers:
                opened.seek(self.start + number * size)
                parts.append(np.frombuffer(opened.read(size), dtype))
            rows = np.stack(parts)
        if self.dtype == "BF16":  # The upper half of a float32, which numpy does not know.
            rows = (rows.astype("<u4") << 16).view("<f4")
        return rows.astype(np.float64)


def _untrained(table: _Table, tokens: set[int], added: Sequence[int]) -> set[int]:
    """Unseen tokens are found among the added ones, the bytes, and the spare rows at the end."""
    import numpy as np

    if not tokens:
        return set()
    count = table.shape[0]
    peers = {*added[:_PEERS], *range(min(_PEERS, count)), *range(max(0, count - _PEERS), count)}
    numbers = sorted(peers | tokens)
    rows = table.rows(numbers)
    lengths = np.linalg.norm(rows, axis=1)
    usual, found = np.quantile(lengths, 0.9), set()
    for token in tokens:
        place = numbers.index(token)
        nearest = np.delete(np.linalg.norm(rows - rows[place], axis=1), place).min()
        if nearest <= _SAME_ROW * lengths[place] or lengths[place] <= _EMPTY_ROW * usual:
            found.add(token)
    return found


def _tables(model: Manifest, tokens: int, store: Store) -> tuple[_Table | None, _Table | None]:
    """The embedding and the head. A tied head is not stored."""
    tables = {}
    files = [file for file in model.files if re.fullmatch(r"model.*\.safetensors", file.path)]
    for file in files:
        with store.opened(file) as opened:
            header, data_start = read_header(opened, file.size)
        for name, entry in header.items():
            shape = entry["shape"]
            if len(shape) == 2 and shape[0] >= tokens and entry["dtype"] in _NUMPY_TYPES:
                start = data_start + entry["data_offsets"][0]
                tables[name] = _Table(store, file, start, entry["dtype"], shape)

    def named(pattern: str) -> _Table | None:
        names = [name for name in tables if re.search(rf"(^|\.){pattern}\.weight$", name)]
        return tables[min(names, key=len)] if names else None

    return named(EMBEDDING), named(HEAD)


def _tokens_used(dataset: Manifest, store: Store) -> tuple[set[int], set[int]]:
    """Those that the model must read, and those that it must write. Of large data, a sample."""
    import numpy as np
    import pyarrow.parquet as pq

    read: set[int] = set()
    written: set[int] = set()
    files = [file for file in dataset.files if re.fullmatch(r"train/.*\.parquet", file.path)]
    files = list(_spread(sorted(files, key=lambda file: file.path), _GROUPS_READ // 8))
    for file in files:
        with store.opened(file) as opened, pq.ParquetFile(opened) as parquet:
            for group in _spread(range(parquet.num_row_groups), _GROUPS_READ // len(files)):
                table = parquet.read_row_group(group, use_threads=False)
                for ids, is_read, is_written in _sequences(table):
                    read.update(np.unique(ids[is_read]).tolist())
                    written.update(np.unique(ids[is_written]).tolist())
                of_tokens = [name for name in table.column_names if name.endswith("_ids")]
                if of_tokens == ["prompt_ids"]:  # The model writes the answers.
                    written.update(store.json_of(dataset, "chat.json")["stop_token_ids"])
    return read, written


def _sequences(table: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each column's tokens, with masks. Nothing reads the last token of an example."""
    import numpy as np
    import pyarrow.compute as pc

    def numbers(column: Any) -> Any:
        return np.from_dlpack(column.cast("int64").combine_chunks())  # `to_numpy` imports pandas.

    def flat(name: str) -> Any:
        return numbers(pc.list_flatten(table[name]))

    for name in (name for name in table.column_names if name.endswith("_ids")):
        ids, is_answer = flat(name), name != "prompt_ids"
        is_read, is_written = np.ones(len(ids), bool), np.full(len(ids), is_answer)
        lengths = numbers(pc.list_value_length(table[name]))
        if name == "input_ids":
            is_written, packed = flat("trained") != 0, flat("seq_lengths")
            lengths = packed if len(packed) else lengths
        if is_answer and len(ids):
            is_read[np.cumsum(lengths) - 1] = False
        yield ids, is_read, is_written


def _spread(items: Sequence[Any], most: int) -> Sequence[Any]:
    return items[:: max(1, -(-len(items) // most))]


def _names(modules: str | list[str] | None) -> list[str]:
    return modules if isinstance(modules, list) else []
