"""What a recipe takes from its corpus, and which parts of that are trained on or held out."""

import hashlib
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple, Self

from weightline.base.hashing import fingerprint
from weightline.base.progress import reading_files
from weightline.job.build_context import Artifact, BuildContext
from weightline.job.stage import Params
from weightline.ml.data.node_group import NodeGroup
from weightline.ml.data.readers.formats import is_text, reader_version
from weightline.ml.data.readers.rows import read_documents
from weightline.ml.data.readers.text import between, chunk_lengths, read_text
from weightline.ml.data.sources.pairs import Pair
from weightline.recipe.data import Data
from weightline.store import packs
from weightline.store.manifest import StoredFile
from weightline.store.shared import Memo
from weightline.store.storage import TRANSFERS_AT_ONCE, in_parallel

_LOTS = 1 << 64
_WORTH_A_MEMO = 1 << 20  # A smaller file is measured as quickly as its memo is fetched.
_SLOW_TO_FETCH = 1 << 28
_FETCHING = threading.Semaphore(TRANSFERS_AT_ONCE)  # Each holds its parts in flight in memory.


class Reading(Params):
    """How one source's files are read, and how much of them counts."""

    columns: dict[str, str] = {}
    encoding: str | None = None
    weight: float | None = None
    fraction: float | None = None


class Selection(Params):
    sources: list[Reading]
    held_out_share: float
    validation_files: Reading | None = None

    @classmethod
    def of(cls, data: Data) -> Self:
        fields = set(Reading.model_fields)
        return cls(
            sources=[Reading(**source.model_dump(include=fields)) for source in data.sources],
            held_out_share=data.held_out_share,
            validation_files=(
                Reading(**data.model_dump(include=fields)) if data.validation_files else None
            ),
        )

    @property
    def is_weighted(self) -> bool:
        return self.sources[0].weight is not None

    @property
    def shares(self) -> list[float]:
        """Each source's share of a budget: by weight, or else equal."""
        weights = [source.weight or 1.0 for source in self.sources]
        return [weight / sum(weights) for weight in weights]


@dataclass(frozen=True)
class Part:
    """Some of a file: a range of characters or tokens, or the rows whose lots lie in a range."""

    file: StoredFile
    reading: Reading
    start: int = 0
    stop: int | None = None
    row_fraction: float | None = None
    index: StoredFile | None = None
    """The `.idx` file, if `file` holds tokens already."""

    @property
    def identity(self) -> list[Any]:
        """Everything that decides its documents."""
        file, reading = self.file, self.reading
        content = file.sha256 or [file.pinned_at, file.version]
        if index := self.index:
            return [
                content,
                index.sha256 or [index.pinned_at, index.version],
                self.start,
                self.stop,
            ]
        suffixes = file.path.partition(".")[2]
        how = [] if is_text(file) else [reading.columns, self.row_fraction]
        corrected = filter(None, [reader_version([file.path], reading.encoding)])
        return [content, suffixes, reading.encoding, self.start, self.stop, *how, *corrected]

    @property
    def size(self) -> int:
        """About how many of the file's bytes it stands for."""
        whole = self.file.size
        if self.index:
            return whole
        if is_text(self.file):
            return max(min((self.stop or whole) - self.start, whole), 1)
        return max(whole * ((self.stop or _LOTS) - self.start) // _LOTS, 1)

    @property
    def continues_a_document(self) -> bool:
        return self.start > 0 and is_text(self.file) and not self.index

    def fetch(self, work: BuildContext) -> None:
        """Ahead of reading, so that only a few huge files travel at once."""
        if self.file.size >= _SLOW_TO_FETCH:
            with _FETCHING:
                work.inputs["corpus"].fetch(self.file.path)

    def documents(self, corpus: Artifact) -> Iterator[Iterable[str]]:
        """Each document, in chunks."""
        local, encoding = corpus.fetch(self.file.path), self.reading.encoding
        if is_text(self.file):
            yield between(read_text(local, self.file, encoding), self.start, self.stop)
            return
        for text in read_documents(local, self.file, encoding, self.reading.columns):
            if text and self._takes(text):
                yield (text,)

    def _takes(self, row: str) -> bool:
        if self.row_fraction and lot(row, b"fraction") >= self.row_fraction * _LOTS:
            return False
        if self.stop is None:
            return not self.start or lot(row) >= self.start
        return self.start <= lot(row) < self.stop


class Group(NamedTuple):
    """Small parts whose work is remembered together."""

    parts: list[Part]
    identity: str
    size: int


def small_groups(parts: Sequence[Part]) -> list[Group]:
    """None unless there are many small parts."""
    small = [part for part in parts if part.file.size < packs.SMALL_BYTES and not part.index]
    if len(small) < packs.FEWEST_FILES:
        return []
    groups = packs.in_groups(small, _mark, lambda part: part.file.size)
    return [
        Group(some, fingerprint([p.identity for p in some]), sum(p.file.size for p in some))
        for some in groups
    ]


def _mark(part: Part) -> str:
    """With its name, so that many equal files don't each end a group."""
    return hashlib.sha256(f"{part.file.source} {part.file.sha256}".encode()).hexdigest()


class Split(NamedTuple):
    train: list[list[Part]]
    """By source."""
    validation: list[list[Part]]
    """By source, or one list for `validation_files`."""


def split_corpus(selection: Selection, work: BuildContext, nodes: NodeGroup) -> Split:
    corpus, share = work.inputs["corpus"], selection.held_out_share
    sources = [
        _whole_files(corpus, f"train/{number}/", reading)
        for number, reading in enumerate(selection.sources)
    ]
    # One threshold for all sources, or a row that two of them have could land on both sides.
    tables = [part for parts in sources for part in parts if not is_text(part.file)]
    threshold = threshold_among(_lots(tables, work), share)
    divided = [
        _divide(parts, share, reading.fraction or 1, threshold, work, nodes)
        for parts, reading in zip(sources, selection.sources, strict=True)
    ]
    validation = [held_out for _, held_out in divided]
    if selection.validation_files:
        validation = [_whole_files(corpus, "validation/", selection.validation_files)]
    return Split([train for train, _ in divided], validation)


def name_files(corpus: Artifact, prefix: str) -> str:
    """The files under a prefix as the user knows them, for the start of a message."""
    names = [file.source or path for path, file in corpus.files.items() if path.startswith(prefix)]
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


def _whole_files(corpus: Artifact, prefix: str, reading: Reading) -> list[Part]:
    files = corpus.files
    paths = sorted(path for path in files if path.startswith(prefix) and not path.endswith(".idx"))
    return [
        Part(files[path], reading, index=files.get(path.removesuffix(".bin") + ".idx"))
        for path in paths
    ]


def _divide(
    parts: list[Part],
    share: float,
    fraction: float,
    threshold: int,
    work: BuildContext,
    nodes: NodeGroup,
) -> tuple[list[Part], list[Part]]:
    """One source's training parts and held-out parts."""
    if not share and fraction == 1:
        return parts, []
    lengths = _lengths(parts, work, nodes)
    # Through a decimal, because 0.07 * 100 is a little more than 7 in binary.
    held_from = math.floor(sum(lengths) * (1 - Fraction(str(share))))
    trained_to = math.ceil(held_from * Fraction(str(fraction)))
    train, held_out, position = [], [], 0
    for part, length in zip(parts, lengths, strict=True):
        if not is_text(part.file):
            row_fraction = fraction if fraction < 1 else None
            train.append(replace(part, start=threshold, row_fraction=row_fraction))
            if threshold:
                held_out.append(replace(part, stop=threshold))
        elif length:
            if (stop := trained_to - position) > 0:
                train.append(replace(part, stop=stop if stop < length else None))
            if (start := held_from - position) < length:
                held_out.append(replace(part, start=max(start, 0)))
            position += length
    return train, held_out


def _lengths(parts: list[Part], work: BuildContext, nodes: NodeGroup) -> list[int]:
    def of_group(group: Group) -> Memo:
        key = fingerprint(["characters of each", 1, group.identity])
        if (memo := work.shared.recall(key)) is None:
            counts = [_characters(part, work) for part in group.parts]
            work.shared.remember(key, memo := Memo(files=[], details={"characters": counts}))
        work.report.advance()
        return memo

    groups = small_groups([part for part in parts if is_text(part.file)])
    memos = nodes.divide(lambda some: in_parallel(of_group, some), groups, lambda each: each.size)
    known = {
        part.file.path: count
        for group, memo in zip(groups, memos, strict=True)
        for part, count in zip(group.parts, memo.details["characters"], strict=True)
    }
    others = [part for part in parts if part.file.path not in known]
    with reading_files("measuring the text", sum(part.file.size for part in others) / nodes.size):
        counts = nodes.divide(
            lambda some: in_parallel(lambda part: _length(part, work), some),
            others,
            lambda part: part.file.size,
        )
    known.update(zip((part.file.path for part in others), counts, strict=True))
    return [known[part.file.path] for part in parts]


def _length(part: Part, work: BuildContext) -> int:
    """The characters of a plain text, or the tokens of a pair; 0 for rows."""
    if part.index:
        return Pair(work.inputs["corpus"], part.file, part.index).tokens
    if not is_text(part.file):
        return 0
    key = fingerprint(["characters", 1, part.identity])
    memoised = part.file.size >= _WORTH_A_MEMO or part.file.pinned_at
    if memoised and (memo := work.shared.recall(key)):
        return memo.details["characters"]
    count = _characters(part, work)
    if memoised:
        work.shared.remember(key, Memo(files=[], details={"characters": count}))
    return count


def _characters(part: Part, work: BuildContext) -> int:
    """Of the whole file."""
    part.fetch(work)
    count = 0
    local = work.inputs["corpus"].fetch(part.file.path)
    for length in chunk_lengths(local, part.file, part.reading.encoding):
        count += length
        work.report.advance()
    return count


def _lots(tables: Sequence[Part], work: BuildContext) -> Iterator[int]:
    for part in tables:
        part.fetch(work)
        for (row,) in part.documents(work.inputs["corpus"]):
            work.report.advance()
            yield lot(row)


def threshold_among(lots: Iterable[int], share: float) -> int:
    """Rows with a lower lot are held out. It moves only if one side would be left empty."""
    if not share:
        return 0
    threshold, lowest, highest = int(share * _LOTS), _LOTS, -1
    for drawn in lots:
        lowest, highest = min(lowest, drawn), max(highest, drawn)
        if lowest < threshold <= highest:
            return threshold
    if lowest >= highest:
        return 0
    return highest if highest < threshold else lowest + 1


def lot(row: str, purpose: bytes = b"validation") -> int:
    """Drawn from the content, so that duplicates stay together and new files move no row."""
    return int.from_bytes(hashlib.blake2b(row.encode(), digest_size=8, person=purpose).digest())
