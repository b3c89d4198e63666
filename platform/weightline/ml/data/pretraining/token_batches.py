"""Turns a part of the corpus into numbered batches of tokens.

A batch's number and content depend only on the part and the tokenizer. So encoding can go on from
any batch, and other nodes can encode slices of a large file before one node writes its shards.

Slices take as much room in the store as their shards, until `gc` removes them. If gigatoken is
found wrong, data sets that were already published are not rebuilt.
"""

import itertools
import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from weightline.base.errors import InputError
from weightline.base.hashing import fingerprint
from weightline.base.heap import return_only_large_blocks
from weightline.job.build_context import BuildContext
from weightline.ml.data.indexed import token_dtype
from weightline.ml.data.sources.pairs import Pair
from weightline.ml.data.split import Part
from weightline.ml.data.tokenizer import encoder
from weightline.ml.data.tokenizer.encoder import Encoder, Piece
from weightline.store.manifest import StoredFile
from weightline.store.shared import Memo

CORES = os.cpu_count() or 1
_NUMBERING_VERSION = 2
_BATCH_CHARACTERS = 1 << 19
_BATCH_PIECES = 4096
_BATCHES_IN_A_SLICE = 64
_FAST_FROM_CHARACTERS = 1 << 20

T = TypeVar("T")
R = TypeVar("R")


class TokenBatch(NamedTuple):
    number: int
    ids: np.ndarray
    ends: np.ndarray
    """The position after each document that ends among them."""

    def after(self, count: int) -> "TokenBatch":
        return TokenBatch(self.number, self.ids[count:], self.ends[self.ends > count] - count)


class _TextBatch(NamedTuple):
    number: int
    pieces: list[Piece]


def slices_in(size: float) -> int:
    """About how many slices so many bytes of text make."""
    return int(size) // (_BATCH_CHARACTERS * _BATCHES_IN_A_SLICE)


class BatchEncoder:
    """Safe among threads."""

    def __init__(self, work: BuildContext) -> None:
        self._work, self._corpus = work, work.inputs["corpus"]
        tokenizer = work.inputs["tokenizer"]
        digest = tokenizer.manifest.digest
        self._mark = fingerprint(["gigatoken differed", digest])
        self._trusts_fast, self._has_differed = not work.shared.is_marked(self._mark), False
        self.identity = digest if self._trusts_fast else self._mark
        """In the key of every memo with tokens, so that those from before a mark are not found."""
        self.encoder = Encoder(tokenizer.folder())
        self.dtype = token_dtype(self.encoder.vocab_size)
        self.tokens_encoded = self._characters = 0
        self.abandoned = threading.Event()
        self._counting, self._loading = threading.Lock(), threading.Lock()
        nodes = work.rank_info.world_size
        self._unit = "tokens" if nodes == 1 else f"tokens on the first of {nodes} nodes"

    def key(self, part: Part, *detail: str | int) -> str:
        """For a memo that depends on how batches are numbered."""
        sizes = [encoder.PIECE_CHARACTERS, _BATCH_CHARACTERS, _BATCH_PIECES, _BATCHES_IN_A_SLICE]
        return fingerprint(
            ["runs", _NUMBERING_VERSION, sizes, self.identity, part.identity, *detail]
        )

    def must_start_over(self) -> bool:
        """Whether gigatoken was found wrong meanwhile, by any build with this tokenizer."""
        if self._has_differed:  # A batch that was read ahead and dropped hides a failed write.
            self._work.shared.mark(self._mark)
        return self._trusts_fast and self._work.shared.is_marked(self._mark)

    def of_pair(self, part: Part, index: StoredFile) -> Iterator[TokenBatch]:
        pair = Pair(self._corpus, part.file, index)
        read = pair.read(part.start, part.stop, self.encoder.vocab_size)
        for number, (ids, ends) in enumerate(read):
            self._advance()
            yield TokenBatch(number, ids.astype(self.dtype), ends)

    def of_text(self, part: Part, first: int, cores: int) -> Iterator[TokenBatch]:
        """The batches from number `first` on. Slices in the store are not encoded again."""

        def stored_or_to_encode() -> Iterator[TokenBatch | _TextBatch]:
            batches = self._text_batches(part)
            for number in itertools.count(first // _BATCHES_IN_A_SLICE):
                memo = self._slice(part, number)
                last = None
                for last in self._load(memo, number) if memo else _within(batches, number):
                    if last.number >= first:
                        yield last
                if last is None or (last.number + 1) % _BATCHES_IN_A_SLICE:
                    return

        return self._encode(stored_or_to_encode(), cores)

    def of_small_text(self, part: Part, limit: int) -> TokenBatch | None:
        """All of it as one batch, or None if it has `limit` tokens or more."""
        ids, ends, size = [np.empty(0, self.dtype)], [np.empty(0, np.int64)], 0
        for batch in map(self._encoded, self._text_batches(part)):
            ids.append(batch.ids)
            ends.append(batch.ends + size)
            if (size := size + len(batch.ids)) >= limit:
                return None
        return TokenBatch(0, np.concatenate(ids), np.concatenate(ends))

    def store_slices(
        self, part: Part, first: int, stride: int, limit: int | None, cores: int
    ) -> int:
        """Encode every `stride`th slice, as far as `limit` may reach, and return their tokens."""
        batches, tokens = self._text_batches(part), 0
        for number in itertools.count(first, stride):
            if limit is not None and tokens * number >= limit * max(number // stride, 1):
                break
            if (memo := self._slice(part, number)) is None:
                try:
                    memo = self._store(self._encode(_within(batches, number), cores))
                except InputError:
                    if limit is None:  # Otherwise the fault may lie beyond what is needed.
                        raise
                if memo is None:
                    break
                self._work.shared.remember(self.key(part, "slice", number), memo)
            tokens += memo.details["tokens"]
        return tokens

    def _slice(self, part: Part, number: int) -> Memo | None:
        if not slices_in(part.file.size):
            return None
        return self._work.shared.recall(self.key(part, "slice", number))

    def _store(self, batches: Iterator[TokenBatch]) -> Memo | None:
        sizes = []
        with tempfile.TemporaryDirectory(dir=self._work.scratch) as folder:
            with (path := Path(folder, "slice")).open("wb") as file:
                for _, ids, ends in batches:
                    np.save(file, ids)
                    np.save(file, ends)
                    sizes.append(len(ids))
            if not sizes:
                return None
            stored = self._work.shared.add(path, path.name)
        return Memo(files=[stored], details={"runs": len(sizes), "tokens": sum(sizes)})

    def _load(self, memo: Memo, number: int) -> Iterator[TokenBatch]:
        with self._corpus.beside(memo.files).fetch(memo.files[0].path).open("rb") as file:
            for offset in range(memo.details["runs"]):
                self._advance()
                yield TokenBatch(
                    number * _BATCHES_IN_A_SLICE + offset, np.load(file), np.load(file)
                )

    def _text_batches(self, part: Part) -> Iterator[_TextBatch]:
        part.fetch(self._work)
        documents = part.documents(self._corpus)
        pieces = itertools.chain.from_iterable(map(self.encoder.pieces, documents))
        for number, some in enumerate(_in_batches(pieces)):
            self._advance()
            yield _TextBatch(number, some)

    def _encode(self, items: Iterable[TokenBatch | _TextBatch], cores: int) -> Iterator[TokenBatch]:
        return _ahead(self._encoded, items, count=1 + min(cores, 16) // 2)

    def _encoded(self, item: TokenBatch | _TextBatch) -> TokenBatch:
        if isinstance(item, TokenBatch):
            return item
        self._advance()
        self._speed_up_after(item)
        ids, ends = self.encoder.encode_joined(item.pieces, self.dtype)
        with self._counting:
            self.tokens_encoded += len(ids)
            self._work.report.progress(self.tokens_encoded, None, self._unit)
        return TokenBatch(item.number, ids, ends[[piece.closes for piece in item.pieces]])

    def _speed_up_after(self, batch: _TextBatch) -> None:
        """A small corpus is done before the faster library would be loaded."""
        with self._loading:
            before = self._characters
            self._characters += sum(len(piece.text) for piece in batch.pieces)
            if self._trusts_fast and before <= _FAST_FROM_CHARACTERS < self._characters:
                return_only_large_blocks()  # Or each thread's heap keeps the dropped caches.
                self.encoder.speed_up(self._distrust_fast)

    def _distrust_fast(self) -> None:
        self._has_differed = True
        self._work.shared.mark(self._mark)  # At once, as this attempt may not reach its end.
        self._work.report.warn(
            "gigatoken and tokenizers gave different tokens for a sample of the text, so "
            "tokenizers will encode all of it again. Please report this."
        )

    def _advance(self) -> None:
        """Report progress, unless another thread has failed."""
        if self.abandoned.is_set():
            raise InterruptedError
        self._work.report.advance()


def _in_batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _within(batches: Iterator[_TextBatch], number: int) -> Iterator[_TextBatch]:
    """Read on to a slice, and no further than its end."""
    for batch in batches:
        if batch.number >= number * _BATCHES_IN_A_SLICE:
            yield batch
        if batch.number + 1 == (number + 1) * _BATCHES_IN_A_SLICE:
            return


def _ahead(action: Callable[[T], R], items: Iterable[T], count: int) -> Iterator[R]:
    """`map`, with `count` items under way while the next is read and the last is written."""
    with ThreadPoolExecutor(count) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(action, item))
            if len(pending) > count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
