"""Reads windows of tokens from a `dataset`, fetching only the shards that they lie in."""

import bisect
import contextlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from weightline.base.errors import WeightlineError
from weightline.job.build_context import Artifact
from weightline.ml.data.order import Blend, WindowOrder, scramble
from weightline.ml.data.pretraining.layout import LAYOUT_FILE, Layout, Stream, require_one_sample
from weightline.store.packs import is_packed
from weightline.store.storage import in_parallel

_OPEN_BYTES = 1 << 30
_MAPPED_FROM_BYTES = 1 << 22  # Each map holds a file descriptor, so small shards are read whole.
_OPENED_AT_ONCE = 16  # Many more would push each other out before they are read.

Slice = tuple[str, int, int]
"""A shard, and a start and a stop in it."""


class TrainingSamples:
    """Item `i` is `length` tokens, and depends only on the data set, `length`, `seed` and `i`."""

    def __init__(self, dataset: Artifact, length: int, seed: int, count: int) -> None:
        layout = Layout.model_validate(dataset.read_json(LAYOUT_FILE))
        require_one_sample(dataset.manifest, length)
        self._length, self._count = length, count
        self._shards = _OpenShards(dataset, layout.dtype)
        self._blend = Blend([stream.weight for stream in layout.train])
        self._rings = [_Ring(stream, self._shards) for stream in layout.train]
        self._orders = [
            WindowOrder(ring.tokens, length, scramble(seed, number))
            for number, ring in enumerate(self._rings)
        ]
        self._fetched_ahead: dict[int, range] = {}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> np.ndarray:
        return self._shards.read(self._slices(index))

    def __getitems__(self, indices: Sequence[int]) -> list[np.ndarray]:
        """How torch's loader asks for a batch. The shards that it lacks come side by side."""
        samples = [self._slices(index) for index in indices]
        self._shards.open(name for slices in samples for name, _, _ in slices)
        return [self._shards.read(slices) for slices in samples]

    def _slices(self, index: int) -> list[Slice]:
        if not 0 <= index < self._count:
            raise IndexError(f"there is no sample {index} among {self._count}")
        stream, index = self._blend.locate(int(index))
        self._fetch_ahead(stream, index)
        return list(self._rings[stream].slices(self._orders[stream].start(index), self._length))

    def _fetch_ahead(self, stream: int, index: int) -> None:
        """From halfway through a group, bring the next one's shards into the node's cache."""
        ring, order = self._rings[stream], self._orders[stream]
        group = order.group(index)
        holds_everything = len(group) == ring.tokens // self._length
        if holds_everything or index < group[len(group) // 2]:
            return
        if self._fetched_ahead.get(stream) != group:
            self._fetched_ahead[stream] = group
            spans = order.spans(order.group(group.stop))
            names = {name for span in spans for name, _, _ in ring.slices(*span)}
            threading.Thread(target=self._shards.warm, args=(names,), daemon=True).start()


def validation_windows(dataset: Artifact, length: int) -> Sequence[np.ndarray]:
    """Windows that overlap by one token, so that each held-out token is a target exactly once."""
    if length < 2:
        raise ValueError("a window needs room for a token and its target")
    return _ValidationWindows(dataset, length)


def read_shard(dataset: Artifact, path: str, dtype: str) -> np.ndarray:
    """Its tokens, which can't be written to."""
    if dataset.files[path].size < _MAPPED_FROM_BYTES:
        return np.frombuffer(dataset.read(path), dtype)
    return np.asarray(np.memmap(dataset.fetch(path), dtype, mode="r"))


class _ValidationWindows(Sequence[np.ndarray]):
    def __init__(self, dataset: Artifact, length: int) -> None:
        layout = Layout.model_validate(dataset.read_json(LAYOUT_FILE))
        self._ring = _Ring(layout.validation, _OpenShards(dataset, layout.dtype))
        self._eos = layout.eos_token_id
        self._first_targets = range(0, self._ring.tokens, length - 1)

    def __len__(self) -> int:
        return len(self._first_targets)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        first = self._first_targets[index]
        targets = min(self._first_targets.step, self._ring.tokens - first)
        if first == 0:  # In training too, a document follows the end of another.
            return np.insert(self._ring.read(0, targets), 0, self._eos)
        return self._ring.read(first - 1, targets + 1)


class _OpenShards:
    """The shards that were read last."""

    def __init__(self, dataset: Artifact, dtype: str) -> None:
        self._dataset, self._dtype = dataset, dtype
        self._open: OrderedDict[str, np.ndarray] = OrderedDict()
        self._bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _OpenShards, (self._dataset, self._dtype)

    def read(self, slices: Iterable[Slice]) -> np.ndarray:
        return np.concatenate([self._tokens(name)[a:b] for name, a, b in slices], dtype=np.int64)

    def open(self, names: Iterable[str]) -> None:
        missing = [name for name in dict.fromkeys(names) if name not in self._open]
        if len(missing := missing[:_OPENED_AT_ONCE]) > 1:
            for name, tokens in zip(missing, in_parallel(self._load, missing), strict=True):
                self._keep(name, tokens)

    def warm(self, names: set[str]) -> None:
        with contextlib.suppress(WeightlineError, OSError):  # The reader will meet it and say so.
            for name in names:
                is_in_a_pack = is_packed(self._dataset.files[path := f"{name}.bin"])
                (self._dataset.read if is_in_a_pack else self._dataset.fetch)(path)

    def _tokens(self, name: str) -> np.ndarray:
        if name not in self._open:
            self._keep(name, self._load(name))
        self._open.move_to_end(name)
        return self._open[name]

    def _load(self, name: str) -> np.ndarray:
        return read_shard(self._dataset, f"{name}.bin", self._dtype)

    def _keep(self, name: str, tokens: np.ndarray) -> None:
        while self._bytes > _OPEN_BYTES:
            self._bytes -= self._open.popitem(last=False)[1].nbytes
        self._open[name] = tokens
        self._bytes += tokens.nbytes


class _Ring:
    """A stream's tokens, going on from the last to the first."""

    def __init__(self, stream: Stream, shards: _OpenShards) -> None:
        self._shards = shards
        self._names = list(stream.shards)
        self._starts = [0, *itertools.accumulate(stream.shards.values())]
        self.tokens = self._starts[-1]

    def read(self, position: int, count: int) -> np.ndarray:
        return self._shards.read(self.slices(position, count))

    def slices(self, position: int, count: int) -> Iterator[Slice]:
        while count:
            shard = bisect.bisect_right(self._starts, position) - 1
            start = position - self._starts[shard]
            taken = min(count, self._starts[shard + 1] - position)
            yield self._names[shard], start, start + taken
            position, count = (position + taken) % self.tokens, count - taken
