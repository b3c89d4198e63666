"""Tokenizes parts of the corpus into shards. Each part's shards are shared and remembered."""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from weightline.base.hashing import fingerprint
from weightline.base.progress import reading_files
from weightline.job.build_context import BuildContext
from weightline.ml.data.indexed import lengths_between, write_index
from weightline.ml.data.node_group import NodeGroup
from weightline.ml.data.pretraining.small_parts import SmallParts
from weightline.ml.data.pretraining.token_batches import CORES, BatchEncoder, TokenBatch, slices_in
from weightline.ml.data.split import Part
from weightline.store.shared import Memo
from weightline.store.storage import in_parallel

SHARD_TOKENS = 1 << 23
_MEMO_VERSION = 1
_FILES_AT_ONCE = min(max(CORES, 8), 32)
_BYTES_PER_TOKEN = 4  # A guess that only shares out the work.

T = TypeVar("T")
R = TypeVar("R")


class _SliceShare(NamedTuple):
    """One node's slices of a large part: every `stride`th, from number `first` on."""

    part: Part
    first: int
    stride: int


class ShardMaker:
    def __init__(self, work: BuildContext, nodes: NodeGroup) -> None:
        self._work, self._nodes = work, nodes
        self.batches = BatchEncoder(work)

    def tokenize(self, parts: Sequence[Part], limit: int | None) -> list[tuple[Part, Memo]]:
        """The parts' shards, as far as the first `limit` tokens reach.

        A memo's files are `.bin` and `.idx` in turn; its details are `tokens` and `documents`.
        """
        done: list[tuple[Part, Memo]] = []
        small = SmallParts(parts, self._work, self._nodes, self.batches, SHARD_TOKENS)
        while len(done) < len(parts) and limit != 0:
            group = _likely_to_fit(parts[len(done) :], limit)
            packed = small.shards(group, self._side_by_side)
            others = [part for part, memo in zip(group, packed, strict=True) if memo is None]
            made = iter(self._recall_or_make(others, limit))
            for part, memo in zip(group, [each or next(made) for each in packed], strict=True):
                if limit == 0:
                    break
                if limit is not None:
                    if memo.details["tokens"] > limit:
                        (memo,) = self._recall_or_make([part], limit)
                    limit -= memo.details["tokens"]
                done.append((part, memo))
        return done

    def _recall_or_make(self, parts: Sequence[Part], limit: int | None) -> list[Memo]:
        def cost(part: Part) -> float:
            return min(part.size, _BYTES_PER_TOKEN * (limit or math.inf))

        def recall(some: list[Part]) -> list[Memo | None]:
            return in_parallel(lambda part: self._recall(part, limit), some)

        def store_slices(shares: list[_SliceShare]) -> list[int]:
            store = self.batches.store_slices
            return self._side_by_side(lambda share, cores: store(*share, limit, cores), shares)

        def make(some: list[Part]) -> list[Memo]:
            return self._side_by_side(lambda part, cores: self._make(part, limit, cores), some)

        # Only what is missing is shared out, so a restart or a grown corpus keeps all nodes busy.
        recalled = self._nodes.divide(recall, parts, lambda _: 1)
        missing = [part for part, memo in zip(parts, recalled, strict=True) if memo is None]
        shares = _slice_shares(missing, cost, self._nodes.size)
        with reading_files("tokenizing", sum(map(cost, missing)) / self._nodes.size):
            self._nodes.divide(store_slices, shares, lambda share: cost(share.part) / share.stride)
            # What is left of a part in slices is to join them, which is far less work.
            sliced = {share.part.file.path for share in shares}
            made = iter(
                self._nodes.divide(
                    make, missing, lambda part: cost(part) / (10 if part.file.path in sliced else 1)
                )
            )
        return [memo or next(made) for memo in recalled]

    def _side_by_side(self, action: Callable[[T, int], R], items: list[T]) -> list[R]:
        """`action` also gets the number of cores that are its share."""
        cores = CORES // min(len(items) or 1, _FILES_AT_ONCE)
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            try:
                return list(pool.map(lambda item: action(item, cores), items))
            except BaseException:
                self.batches.abandoned.set()  # Or a bad row's message would wait for large files.
                raise

    def _key(self, part: Part, *cut_at: int | None) -> str:
        what = ["shards", _MEMO_VERSION, SHARD_TOKENS, self.batches.identity, part.identity]
        return fingerprint([*what, *cut_at])

    def _recall(self, part: Part, limit: int | None) -> Memo | None:
        self._work.report.advance()
        memo = self._work.shared.recall(self._key(part))
        if limit is not None and (memo is None or memo.details["tokens"] > limit):
            return self._work.shared.recall(self._key(part, limit))
        return memo

    def _make(self, part: Part, limit: int | None, cores: int) -> Memo:
        if part.index:
            shards = list(self._write(self.batches.of_pair(part, part.index), limit))
        else:
            shards = list(self._resume(part, limit, cores))
        tokens = sum(shard.details["tokens"] for shard in shards)
        documents = sum(shard.details["documents"] for shard in shards)
        if shards and not part.index:
            documents += shards[-1].details["unfinished"]
        files = [file for shard in shards for file in shard.files]
        memo = Memo(files=files, details={"tokens": tokens, "documents": documents})
        key = self._key(part, limit) if tokens == limit else self._key(part)
        self._work.shared.remember(key, memo)
        return memo

    def _resume(self, part: Part, limit: int | None, cores: int) -> Iterator[Memo]:
        """A text's shards: first those that an earlier attempt has finished, and then the rest."""
        shared, count, first, used = self._work.shared, 0, 0, 0

        def key() -> str:
            return self.batches.key(part, "shard", SHARD_TOKENS, count)

        may_fill_a_shard = part.file.size > SHARD_TOKENS // 8  # Even if it is compressed.
        while may_fill_a_shard and (limit is None or limit >= SHARD_TOKENS):
            if (shard := shared.recall(key())) is None:
                break
            self._work.report.advance()
            yield shard
            count, (first, used) = count + 1, shard.details["goes_on_at"]
            limit = None if limit is None else limit - SHARD_TOKENS
        for shard in self._write(self.batches.of_text(part, first, cores), limit, used):
            if shard.details["tokens"] == SHARD_TOKENS:
                shared.remember(key(), shard)
            yield shard
            count += 1

    def _write(
        self, batches: Iterator[TokenBatch], limit: int | None, used: int = 0
    ) -> Iterator[Memo]:
        """Shards of `limit` tokens in all, from after the first `used` of the first batch."""
        left = math.inf if limit is None else limit
        batch = next(batches, None) if left else None
        with tempfile.TemporaryDirectory(dir=self._work.scratch) as folder:
            data, index = Path(folder, "shard.bin"), Path(folder, "shard.idx")
            while batch and left:
                size, room, all_ends = 0, int(min(left, SHARD_TOKENS)), []
                with data.open("wb") as file:
                    while batch:
                        _, ids, ends = batch.after(used)
                        taken = min(len(ids), room - size)
                        file.write(ids[:taken].data)
                        all_ends.append(ends[ends <= taken] + size)
                        size, used = size + taken, used + taken
                        if size == room:
                            break
                        batch, used = next(batches, None), 0
                if not size:
                    return
                ends = np.concatenate(all_ends)
                unfinished = size not in ends[-1:]
                write_index(index, self.batches.dtype, lengths_between(ends, size))
                yield Memo(
                    files=[self._work.shared.add(file, file.name) for file in (data, index)],
                    details={
                        "tokens": size,
                        "documents": len(ends),
                        "unfinished": unfinished,
                        "goes_on_at": [batch.number, used] if batch else None,
                    },
                )
                left -= size


def _likely_to_fit(parts: Sequence[Part], limit: int | None) -> Sequence[Part]:
    """At least one part, and more while they have fewer bytes than the limit has tokens."""
    if limit is None:
        return parts
    sizes = itertools.accumulate(part.size for part in parts)
    return parts[: max(sum(1 for _ in itertools.takewhile(lambda size: size <= limit, sizes)), 1)]


def _slice_shares(
    parts: Sequence[Part], cost: Callable[[Part], float], nodes: int
) -> list[_SliceShare]:
    """For the parts that would be more than half of a node's work. Each share reads the file."""
    total, shares = sum(map(cost, parts)), []
    for part in parts:
        if not part.index and (slices := slices_in(cost(part))):
            count = min(nodes, slices, math.ceil(2 * nodes * cost(part) / total))
            shares += [_SliceShare(part, number, count) for number in range(count) if count > 1]
    return shares
