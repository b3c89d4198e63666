"""Builds a cleaned corpus: the steps, the search for duplicates, and then the files that stay."""

import bisect
import codecs
import hashlib
import itertools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from weightline.base.errors import InputError
from weightline.base.hashing import fingerprint
from weightline.base.progress import counted
from weightline.job.build_context import Artifact, BuildContext
from weightline.ml.data.cleaning.cleaner import Cleaner, excerpt_of, read_index, text_in
from weightline.ml.data.cleaning.duplicates import REASONS, Duplicates
from weightline.ml.data.cleaning.shards import Shard, ShardMaker
from weightline.ml.data.cleaning.summary import heavy_losses
from weightline.ml.data.cleaning.tally import DETAIL, DroppedRow, Tally
from weightline.ml.data.node_group import NodeGroup
from weightline.ml.data.readers.cleaned_rows import SUFFIX, from_line
from weightline.ml.data.readers.formats import Row, is_text, name_of
from weightline.ml.data.split import name_files
from weightline.store.manifest import Metrics, StoredFile
from weightline.store.shared import Memo

HELD_OUT = "validation/"


def build_cleaned_corpus(
    cleaners: Mapping[str, Cleaner],
    settings: Mapping[str, str],
    work: BuildContext,
    processes: int,
    warnings: Sequence[str],
) -> Metrics:
    """The first two are by folder of the corpus, with `HELD_OUT` first. Every node runs this."""
    with NodeGroup(work) as nodes, tempfile.TemporaryDirectory(dir=work.scratch) as folder:
        maker = ShardMaker(cleaners, work, nodes, processes)
        groups = [group for source in cleaners for group in maker.groups(source, settings[source])]
        tallies, shards = {source: Tally() for source in cleaners}, []
        for group, (own, tally) in zip(groups, maker.make(groups), strict=True):
            shards += own
            tallies[group.source].add(tally)
        survivors = _Survivors(shards, cleaners, work, Path(folder))
        survivors.count(tallies)
        warnings = [*warnings] + [
            warning
            for source, tally in tallies.items()
            for warning in _checked(source, tally, cleaners[source], work.inputs["corpus"])
        ]
        survivors.link(nodes)
        cleaned = [count for (count,) in nodes.gather([maker.rows_cleaned])]
    for path, file in work.inputs["corpus"].files.items():
        if not path.startswith(tuple(cleaners)):
            work.out.link(file)
    total = Tally()
    for source in (source for source in tallies if source != HELD_OUT):
        total.add(tallies[source])
    work.out.details.update({DETAIL: total.model_dump(mode="json"), "rows_by_node": cleaned})
    if warnings and not nodes.rank:
        # Later stages read these details over those of `corpus`.
        earlier = work.inputs["corpus"].manifest.details.get("warnings", [])
        work.out.details["warnings"] = [*earlier, *warnings]
        for warning in warnings:
            work.report.warn(warning)
    return {"rows_read": total.read, "rows_kept": total.kept, "rows_dropped": total.dropped.total()}


def _checked(source: str, tally: Tally, cleaner: Cleaner, corpus: Artifact) -> Iterator[str]:
    """Warnings about a source. It raises if nothing is left of it."""
    names = name_files(corpus, source)
    reasons = ", ".join(f"{reason} ({count:,})" for reason, count in tally.dropped.most_common())
    if not tally.kept:
        raise InputError(
            f"{names}: no row is left after cleaning. Dropped: {reasons or 'none'}. "
            "Change data.clean or data.transform, or leave these files out."
        )
    yield from (f"{names}: {loss}" for loss in heavy_losses(tally))
    files = [file for path, file in corpus.files.items() if path.startswith(source)]
    is_one_text = tally.kept == len(files) == 1 and is_text(files[0])
    if is_one_text and cleaner.cleaning.dedup and source != HELD_OUT:
        yield (
            f"{names}: a text file is one row, so repeats inside it stay. "
            "A data.transform can cut it into rows."
        )


class _Output(NamedTuple):
    """Shards whose rows are written together, by their numbers."""

    shards: list[int]
    slice_number: int


class _Survivors:
    def __init__(
        self,
        shards: Sequence[Shard],
        cleaners: Mapping[str, Cleaner],
        work: BuildContext,
        folder: Path,
    ) -> None:
        self._shards, self._cleaners, self._work, self._folder = shards, cleaners, work, folder
        duplicates, held_out = Duplicates(folder, work.report.advance), 0
        self._starts = [0]
        """Of each shard, among the rows that are compared."""
        for shard in counted(shards, "finding duplicates", "shards"):
            duplicates.add(self._index(shard)[1])
            self._starts.append(duplicates.rows)
            if shard.group.source == HELD_OUT:
                held_out = duplicates.rows
        self._verdicts, self._originals = duplicates.find(held_out)

    def count(self, tallies: Mapping[str, Tally]) -> None:
        for number, shard in enumerate(self._shards):
            tally, lengths = tallies[shard.group.source], self._index(shard)[0]["characters"]
            verdicts = self._verdicts_of(number).tolist() or [0] * len(lengths)
            for row, (verdict, length) in enumerate(zip(verdicts, lengths.tolist(), strict=True)):
                if not (reason := REASONS[verdict]):
                    tally.keep(length)
                    continue
                is_shown = tally.shows_next(reason)
                example = self._example(self._starts[number] + row) if is_shown else None
                tally.drop(reason, example, length)

    def link(self, nodes: NodeGroup) -> None:
        outputs = list(self._outputs())
        memos = nodes.divide(
            lambda some: list(map(self._recall_or_write, counted(some, "writing", "shards"))),
            outputs,
            lambda output: sum(self._shards[number].rows.size for number in output.shards),
        )
        for output, memo in zip(outputs, memos, strict=True):
            files = self._shards[output.shards[0]].group.files
            for file in memo.files:
                number, _, rest = file.path.partition("-")
                original = files[int(number)]
                path = f"{original.path.partition('.')[0]}-{rest}"
                self._work.out.link(file.model_copy(update={"source": name_of(original)}), path)

    def _outputs(self) -> Iterator[_Output]:
        """A file of examples stays whole, since its first rows say how all of them are read."""
        numbers = range(len(self._shards))
        for _, run in itertools.groupby(numbers, lambda n: self._shards[n].group.files[0].path):
            shards = list(run)
            if self._cleaners[self._shards[shards[0]].group.source].examples:
                yield _Output(shards, 0)
            else:
                yield from (_Output([shard], number) for number, shard in enumerate(shards))

    def _recall_or_write(self, output: _Output) -> Memo:
        self._work.report.advance()
        dropped = [np.flatnonzero(self._verdicts_of(number)) for number in output.shards]
        which = [hashlib.sha256(rows.astype("<u8").tobytes()).hexdigest() for rows in dropped]
        group = self._shards[output.shards[0]].group
        rows = [self._shards[number].rows.sha256 for number in output.shards]
        key = fingerprint(["survivors", group.key, output.slice_number, rows, which])
        if (memo := self._work.shared.recall(key)) is None:
            self._work.shared.remember(key, memo := Memo(files=self._write(output)))
        return memo

    def _write(self, output: _Output) -> list[StoredFile]:
        """Text files stay text files, of which `dataset` holds out the end."""
        group, shared = self._shards[output.shards[0]].group, self._work.shared
        cleaner, small = self._cleaners[group.source], []
        # Later stages read with the source's encoding, unless there is a mark.
        mark = codecs.BOM_UTF8 if cleaner.reading.encoding else b""
        kept = itertools.chain.from_iterable(map(self._kept_lines, output.shards))
        for number, pairs in itertools.groupby(kept, lambda pair: pair[0]):
            lines, name = (line for _, line in pairs), f"{number}-{output.slice_number:06}{SUFFIX}"
            if is_text(group.files[number]) and not cleaner.examples:
                texts: Iterator[bytes]
                texts = (from_line(line, "").values["text"].encode() for line in lines)
                if not cleaner.cleaning.transform:  # Passages are one text again.
                    texts = iter([b"".join(texts)])
                stem = name.removesuffix(SUFFIX)
                small += [(f"{stem}-{n:08}.txt", mark + text) for n, text in enumerate(texts)]
            elif len(group.files) > 1:
                small.append((name, b"".join(lines)))
            else:
                with (path := self._folder / "survivors").open("wb") as file:
                    file.writelines(lines)
                return [shared.add(path, name)]
        return shared.add_together(small)

    def _kept_lines(self, number: int) -> Iterator[tuple[int, bytes]]:
        """Each with the number of its file in the shard's group."""
        shard = self._shards[number]
        files = self._index(shard)[0]["file"].tolist()
        verdicts = self._verdicts_of(number).tolist() or [0] * len(files)
        with self._fetch(shard.rows).open("rb") as lines:
            rows = zip(files, lines, verdicts, strict=True)
            yield from ((file, line) for file, line, verdict in rows if not verdict)

    def _verdicts_of(self, number: int) -> np.ndarray:
        """Empty for a source without `dedup`."""
        return self._verdicts[self._starts[number] : self._starts[number + 1]]

    def _example(self, compared: int) -> DroppedRow:
        row, original = self._row(compared), self._row(int(self._originals[compared]))
        excerpt = excerpt_of(text_in(row))
        return DroppedRow(place=row.place, excerpt=excerpt, duplicate_of=original.place)

    def _row(self, compared: int) -> Row:
        number = bisect.bisect_right(self._starts, compared) - 1
        shard, row = self._shards[number], compared - self._starts[number]
        file = shard.group.files[self._index(shard)[0]["file"][row]]
        with self._fetch(shard.rows).open("rb") as lines:
            return from_line(next(itertools.islice(lines, row, None)), name_of(file))

    def _index(self, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
        return read_index(self._fetch(shard.entries))

    def _fetch(self, file: StoredFile) -> Path:
        self._work.report.advance()
        return self._work.inputs["corpus"].beside([file]).fetch(file.path)
