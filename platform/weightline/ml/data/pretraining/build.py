"""Assembles a pretraining `dataset` from shards, without copies of its held-out text."""

import itertools
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from weightline.base.errors import InputError
from weightline.base.progress import working
from weightline.job.build_context import BuildContext
from weightline.ml.data.chat.files import SOURCE_STARTS, STARTS_KEPT
from weightline.ml.data.indexed import encode_index, read_index
from weightline.ml.data.node_group import NodeGroup, balanced_shares
from weightline.ml.data.pretraining.layout import LAYOUT_FILE, Layout, Stream
from weightline.ml.data.pretraining.shards import ShardMaker
from weightline.ml.data.pretraining.token_batches import CORES
from weightline.ml.data.repeats import Passages, Speller, mask_of, spans_of
from weightline.ml.data.split import Part, Selection, name_files, split_corpus
from weightline.store import packs
from weightline.store.manifest import Metrics
from weightline.store.shared import Memo

_NEARLY_ALL = 0.9
_LONG_HELD_OUT_BYTES = 1 << 22
_SHARDS_AT_ONCE = min(CORES, 4)  # Each is held as text, several times over.


def build_token_dataset(
    selection: Selection,
    max_tokens: int | None,
    validation_max_tokens: int,
    cuts_copies: bool,
    work: BuildContext,
) -> Metrics:
    """Every node of the task runs this."""
    with NodeGroup(work) as nodes:
        split = split_corpus(selection, work, nodes)
        while True:  # At most twice: a second pass is without gigatoken and its shards.
            assembly = _Assembly(selection, work, nodes)
            batches = assembly.maker.batches
            layout = Layout(
                dtype=batches.dtype.name,
                eos_token_id=batches.encoder.eos_token_id,
                train=assembly.training_streams(split.train, max_tokens),
                validation=assembly.validation_stream(split.validation, validation_max_tokens),
            )
            batches.encoder.free_caches()  # The search for copies needs the memory.
            if not any(must for (must,) in nodes.gather([int(batches.must_start_over())])):
                break
            work.out.linked.clear()
        encoded = [count for (count,) in nodes.gather([batches.tokens_encoded])]
        if nodes.size > 1:
            work.out.details["tokens_encoded_by_node"] = encoded
        layout, emptied = _cut_held_out_copies(layout, work, nodes) if cuts_copies else (layout, 0)
        (work.out.folder / LAYOUT_FILE).write_text(layout.model_dump_json())

    sizes = [stream.tokens for stream in layout.train]
    train_tokens, smallest = sum(sizes), min(zip(sizes, assembly.stream_files, strict=True))
    work.out.details.update(
        dtype=layout.dtype,
        tokens_encoded=sum(encoded),
        smallest_stream=dict(zip(("tokens", "files"), smallest, strict=True)),
    )
    if len(selection.sources) > 1:
        work.out.details[SOURCE_STARTS] = [each[:STARTS_KEPT] for each in assembly.source_shards]
    return {
        "documents": assembly.documents - emptied,
        "tokens": train_tokens + layout.validation.tokens,
        "train_tokens": train_tokens,
        "validation_tokens": layout.validation.tokens,
    }


class _Assembly:
    def __init__(self, selection: Selection, work: BuildContext, nodes: NodeGroup) -> None:
        self._selection, self._work = selection, work
        self._seen: set[str] = set()
        self.maker = ShardMaker(work, nodes)
        self.documents = 0
        self.source_shards: list[list[str]] = [[] for _ in selection.sources]
        self.stream_files: list[str] = []
        """The files that each training stream came from."""

    def training_streams(self, sources: list[list[Part]], limit: int | None) -> list[Stream]:
        if not self._selection.is_weighted:
            joined = [part for parts in sources for part in parts]
            return [Stream(shards=self._train("train", joined, limit))]
        weighted = enumerate(zip(sources, self._selection.shares, strict=True))
        return [
            Stream(shards=self._train(f"train/{n}", parts, _share_of(limit, share)), weight=share)
            for n, (parts, share) in weighted
        ]

    def validation_stream(self, sources: list[list[Part]], limit: int) -> Stream:
        has_own_files = self._selection.validation_files
        shares = [1.0] if has_own_files else self._selection.shares
        shards: dict[str, int] = {}
        for number, parts in enumerate(sources):
            room = limit - sum(shards.values())
            allowed = int(room * (shares[number] / sum(shares[number:])))
            shards |= self._add(f"validation/{number}", parts, allowed)
        if has_own_files and not shards:
            names = name_files(self._work.inputs["corpus"], "validation/")
            raise InputError(
                f"{names}: no text to validate on. Add some, or drop validation_files."
            )
        return Stream(shards=shards)

    def _train(self, folder: str, parts: list[Part], limit: int | None) -> dict[str, int]:
        shards = self._add(folder, parts, limit)
        names = name_files(self._work.inputs["corpus"], f"{folder}/")
        if not shards:
            raise InputError(
                f"{names}: no text to train on. "
                "Add some, or leave out less of it with `validation` and `fraction`."
            )
        self.stream_files.append(names)
        return shards

    def _add(self, folder: str, parts: list[Part], limit: int | None) -> dict[str, int]:
        """Link the parts' shards into a folder, and return the tokens in each."""
        shards: dict[str, int] = {}
        for part, memo in self.maker.tokenize(parts, limit):
            for data, index in zip(memo.files[::2], memo.files[1::2], strict=True):
                name = f"{folder}/{len(shards):06d}"
                if folder.startswith("train"):
                    self.source_shards[int(part.file.path.split("/")[1])].append(name)
                self._work.out.link(data, f"{name}.bin")
                self._work.out.link(index, f"{name}.idx")
                shards[name] = data.size // self.maker.batches.dtype.itemsize
            if not (part.continues_a_document and part.file.path in self._seen):
                self.documents += memo.details["documents"]
            self._seen.add(part.file.path)
        return shards


def _share_of(limit: int | None, share: float) -> int | None:
    return None if limit is None else max(int(limit * share), 1)


class _Cut(NamedTuple):
    layout: Layout
    documents: int = 0
    """Those of which nothing is left."""


def _cut_held_out_copies(layout: Layout, work: BuildContext, nodes: NodeGroup) -> _Cut:
    """Cut the held-out text out of the shards in `work.out`, if they have nearly all of it.

    Fewer repeats are left where they are, and `evaluation` does not score them. So a training that
    can be judged keeps its data set. Every node must make the call.
    """
    if not layout.validation.shards:
        return _Cut(layout)
    shards = _Shards(layout, work)
    if not (holders := shards.with_copies(nodes)):
        return _Cut(layout)
    cut = nodes.divide(shards.cut, holders, shards.sizes.__getitem__)
    replaced = dict(zip(holders, cut, strict=True))
    train = [_after(stream, replaced) for stream in layout.train]
    before, after = (sum(each.tokens for each in streams) for streams in (layout.train, train))
    if after < (1 - _NEARLY_ALL) * before or not all(stream.tokens for stream in train):
        if nodes.rank == 0:
            work.report.warn(
                "The training text and the held-out text are copies of each other, so there is "
                "little or nothing to score. Name other text in data.validation_files."
            )
        return _Cut(layout)
    work.out.linked = [file for file in work.out.linked if file.path[:-4] not in replaced]
    work.out.linked += [file for memo in cut for file in memo.files]
    work.out.details["held_out_copies"] = {"tokens": before - after}
    if nodes.rank == 0:
        work.report.warn(
            f"Tokens left out of training, as they repeat the held-out text: {before - after:,}"
        )
    emptied = sum(memo.details["emptied"] for memo in cut)
    return _Cut(layout.model_copy(update={"train": train}), emptied)


def _after(stream: Stream, replaced: Mapping[str, Memo]) -> Stream:
    sizes = {
        name: replaced[name].details["tokens"] if name in replaced else tokens
        for name, tokens in stream.shards.items()
    }
    return Stream(shards={name: size for name, size in sizes.items() if size}, weight=stream.weight)


class _Shards:
    def __init__(self, layout: Layout, work: BuildContext) -> None:
        self._layout, self._work = layout, work
        self._files = work.inputs["corpus"].beside(work.out.linked)
        self._speller = Speller(work.inputs["tokenizer"].folder(), layout.eos_token_id)
        self._held_out = np.concatenate([self._ids(name) for name in layout.validation.shards])
        self._held_out_text = self._speller.text(self._held_out)
        self.sizes = {name: size for each in layout.train for name, size in each.shards.items()}
        """The tokens in each training shard."""

    def with_copies(self, nodes: NodeGroup) -> list[str]:
        """The training shards that have held-out text; none, unless they have nearly all of it."""
        size = len(self._held_out_text.joined)
        # Far quicker, and it settles the matter unless half of that fifth is found.
        if size >= _LONG_HELD_OUT_BYTES and self._search(nodes, size // 5) is None:
            return []
        return self._search(nodes, size) or []

    def _search(self, nodes: NodeGroup, first: int) -> list[str] | None:
        """None if too little is found, even with all of the held-out text after `first` bytes."""
        names, passages = list(self.sizes), Passages(self._held_out_text, first=first)
        own_share = balanced_shares(list(self.sizes.values()), nodes.size)[nodes.rank]
        mine = [names[number] for number in own_share]

        def has_some(name: str) -> bool:
            return passages.read(self._speller.text(self._ids(name)))

        with (
            working("looking for copies of the held-out text", len(mine), "shards") as search,
            ThreadPoolExecutor(_SHARDS_AT_ONCE) as pool,
        ):
            holders = list(itertools.compress(mine, pool.map(search.counting(has_some), mine)))
        spans = spans_of(self._speller.tokens_in(passages.spans(), self._held_out))
        own = Memo(files=[], details={"holders": holders, "spans": spans})
        found = [memo.details for (memo,) in nodes.gather([own])]
        seen = mask_of((span for each in found for span in each["spans"]), len(self._held_out))
        if seen.mean() < _NEARLY_ALL:
            return None
        return sorted(name for each in found for name in each["holders"])

    def cut(self, names: list[str]) -> list[Memo]:
        """Many are stored in packs."""
        groups: Iterable[list[str]] = ([name] for name in names)
        if len(names) >= packs.FEWEST_FILES:
            bins = {name: self._files.files[f"{name}.bin"] for name in names}
            groups = packs.in_groups(names, lambda n: str(bins[n].sha256), lambda n: bins[n].size)
        memos = []
        for group in groups:
            cut = list(map(self._cut, group))
            stored = iter(self._work.shared.add_together([f for files, _ in cut for f in files]))
            memos += [Memo(files=[next(stored) for _ in f], details=details) for f, details in cut]
        return memos

    def _cut(self, name: str) -> tuple[list[tuple[str, bytes]], dict[str, int]]:
        ids = self._ids(name)
        passages = Passages(self._speller.text(ids))
        passages.read(self._held_out_text)
        kept = ~self._speller.tokens_in(passages.spans(), ids)
        lengths = read_index(self._files.fetch(f"{name}.idx"), name, ids.nbytes).lengths
        lengths = lengths[lengths > 0]
        ends = np.cumsum(lengths)
        # What is left of a document still ends with its EOS.
        closing = ends[np.add.reduceat(kept, ends - lengths, dtype=np.int64) > 0] - 1
        kept[closing] |= ids[closing] == self._layout.eos_token_id
        left = np.add.reduceat(kept, ends - lengths, dtype=np.int64)
        details = {"tokens": int(left.sum()), "emptied": int((left == 0).sum())}
        index = encode_index(ids.dtype, left[left > 0])
        files = [(f"{name}.bin", ids[kept].tobytes()), (f"{name}.idx", index)]
        return files if kept.any() else [], details

    def _ids(self, name: str) -> np.ndarray:
        self._work.report.advance()
        return np.frombuffer(self._files.read(f"{name}.bin"), self._layout.dtype)
