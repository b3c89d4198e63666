"""The first pass: a corpus's rows go through their steps, into shards that are remembered.

A shard is a group of small files, or a slice of a large one. Where it ends depends only on the
files, and so on no number of nodes or processes.
"""

import itertools
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from weightline.base.hashing import fingerprint
from weightline.base.progress import note_position, reading_files
from weightline.job.build_context import BuildContext
from weightline.ml.data.chat.reading import ROWS_THAT_SHOW_THE_SHAPE
from weightline.ml.data.cleaning.cleaner import Cleaner, Piece
from weightline.ml.data.cleaning.tally import Tally
from weightline.ml.data.cleaning.workers import Batch, clean_all
from weightline.ml.data.node_group import NodeGroup
from weightline.ml.data.readers.formats import DOCUMENTS, Row, format_of
from weightline.ml.data.split import Part
from weightline.store.manifest import StoredFile
from weightline.store.packs import in_groups
from weightline.store.shared import Memo
from weightline.store.storage import in_parallel

SLICE_CHARACTERS = 8 << 20
LARGE_BYTES = 1 << 20
WORTH_PROCESSES_BYTES = 4 << 20


class Group(NamedTuple):
    """Small files of one source, or one large file."""

    source: str
    """Its folder in the corpus."""
    files: list[StoredFile]
    key: str

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def key_of(self, shard: int) -> str:
        return fingerprint([self.key, shard])


class Shard(NamedTuple):
    group: Group
    rows: StoredFile
    entries: StoredFile
    """Each row's file and length, and then the signatures."""


class _Share(NamedTuple):
    """One node's shards of a group: every `stride`th, from number `first` on."""

    group: Group
    first: int
    stride: int


class ShardMaker:
    def __init__(
        self, cleaners: Mapping[str, Cleaner], work: BuildContext, nodes: NodeGroup, processes: int
    ) -> None:
        self._cleaners, self._work, self._nodes, self._processes = cleaners, work, nodes, processes
        self._corpus = work.inputs["corpus"]
        self.rows_cleaned = 0
        """By this node, in this attempt."""

    def groups(self, source: str, settings: str) -> Iterator[Group]:
        """`settings` is a hash of all that decides what becomes of a row."""
        reading = self._cleaners[source].reading
        files = [
            file for path, file in sorted(self._corpus.files.items()) if path.startswith(source)
        ]
        # With its name, which the examples of dropped rows give.
        marks = {f.path: fingerprint([Part(f, reading).identity, f.source]) for f in files}
        for is_large, run in itertools.groupby(files, _is_sliced):
            groups: Iterator[list[StoredFile]]
            if is_large:
                groups = ([file] for file in run)
            else:
                groups = in_groups(run, lambda file: marks[file.path], lambda file: file.size)
            for some in groups:
                content = [marks[file.path] for file in some]
                yield Group(source, some, fingerprint([settings, SLICE_CHARACTERS, content]))

    def make(self, groups: Sequence[Group]) -> list[tuple[list[Shard], Tally]]:
        """Each group's shards, and what its steps have dropped. Every node must make the call."""
        divide = self._nodes.divide
        recalled = divide(lambda some: in_parallel(self._recall, some), groups, lambda _: 1)
        missing = [group for group, memo in zip(groups, recalled, strict=True) if memo is None]
        divide(self._clean, self._shares(missing), lambda share: share.group.size / share.stride)
        joined = iter(divide(lambda some: in_parallel(self._join, some), missing, lambda _: 1))
        memos = [memo or next(joined) for memo in recalled]
        return [
            ([Shard(group, *pair) for pair in _in_pairs(memo.files)], Tally(**memo.details))
            for group, memo in zip(groups, memos, strict=True)
        ]

    def _recall(self, group: Group) -> Memo | None:
        self._work.report.advance()
        return self._work.shared.recall(group.key)

    def _shares(self, groups: Sequence[Group]) -> list[_Share]:
        """A file is shared if it would be over half of a node's work. Each share reads it."""
        nodes, total, shares = self._nodes.size, sum(group.size for group in groups), []
        for group in groups:
            is_sliced = _is_sliced(group.files[0])
            count = min(nodes, math.ceil(2 * nodes * group.size / total)) if is_sliced else 1
            shares += [_Share(group, number, count) for number in range(count)]
        return shares

    def _clean(self, shares: list[_Share]) -> list[None]:
        work = self._work
        size = sum(share.group.size for share in shares)
        batches = itertools.chain.from_iterable(map(self._batches, shares))
        processes = self._processes if size >= WORTH_PROCESSES_BYTES else 1
        unit = "rows" if self._nodes.size == 1 else f"rows on the first of {self._nodes.size} nodes"
        with reading_files("cleaning", size):
            for batch, tally in clean_all(batches, self._cleaners, processes, work.report.advance):
                files = [work.shared.add(batch.folder / name, name) for name in ("rows", "index")]
                work.shared.remember(
                    batch.key, Memo(files=files, details=tally.model_dump(mode="json"))
                )
                shutil.rmtree(batch.folder)
                for piece in batch.pieces:
                    if isinstance(piece.rows, Path):  # Another process may have read it.
                        note_position(piece.rows, piece.file.size)
                self.rows_cleaned += tally.read
                work.report.progress(self.rows_cleaned, None, unit)
        return [None] * len(shares)

    def _batches(self, share: _Share) -> Iterator[Batch]:
        """Without those that an earlier attempt has finished."""
        group, file = share.group, share.group.files[0]
        slices = self._slices(group.source, file) if _is_sliced(file) else [None]
        for number, piece in itertools.islice(enumerate(slices), share.first, None, share.stride):
            if self._work.shared.recall(key := group.key_of(number)) is None:
                folder = Path(tempfile.mkdtemp(dir=self._work.scratch))
                yield Batch(
                    key, group.source, [piece] if piece else self._copied(group, folder), folder
                )

    def _copied(self, group: Group, folder: Path) -> list[Piece]:
        """The node's cache may let a file go before a worker has opened it."""
        return in_parallel(
            lambda file: Piece(
                file, shutil.copyfile(self._corpus.fetch(file.path), folder / Path(file.path).name)
            ),
            group.files,
        )

    def _slices(self, source: str, file: StoredFile) -> Iterator[Piece]:
        head: list[Row] = []
        rows: list[Row] = []
        characters = 0
        for row in self._cleaners[source].read(self._corpus.fetch(file.path), file):
            self._work.report.advance()
            if characters >= SLICE_CHARACTERS:
                yield Piece(file, rows, head)
                head, rows, characters = head or rows[:ROWS_THAT_SHOW_THE_SHAPE], [], 0
            rows.append(row)
            # A short row takes far more memory than its characters.
            characters += 50 + sum(len(str(value)) for value in row.values.values())
        yield Piece(file, rows, head)

    def _join(self, group: Group) -> Memo:
        files, tally = [], Tally()
        for number in itertools.count():
            self._work.report.advance()
            if (shard := self._work.shared.recall(group.key_of(number))) is None:
                break
            files += shard.files
            tally.add(Tally(**shard.details))
        memo = Memo(files=files, details=tally.model_dump(mode="json"))
        self._work.shared.remember(group.key, memo)
        return memo


def _is_sliced(file: StoredFile) -> bool:
    return file.size >= LARGE_BYTES and format_of(file.path) not in DOCUMENTS


def _in_pairs(files: list[StoredFile]) -> Iterator[tuple[StoredFile, StoredFile]]:
    return zip(files[::2], files[1::2], strict=True)
