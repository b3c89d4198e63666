"""Tensors that lie in rows across the ranks, as a folder of `torch.distributed.checkpoint`.

What is not sharded lies beside them in one small file, so that no node has to download another's
shards for a step count.
"""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from weightline.ml.models.parts import sharded_axis

_UNSHARDED = "unsharded.pt"
_SUFFIX = ".distcp"

Advance = Callable[[], None]


@dataclass
class OwnShards:
    """What one rank has to write, copied to host memory so that training may go on."""

    folder: Path
    tensors: dict[str, torch.Tensor]

    def write(self, group: dist.ProcessGroup, advance: Advance) -> None:
        """It returns once every rank of `group` has written, or raises any one's error on all."""
        writer = dcp.FileSystemWriter(
            self.folder,
            sync_files=False,  # The store is what outlasts this machine.
            per_thread_copy_ahead=0,  # Or this thread would open a CUDA context on the first GPU.
        )
        planner = _AdvancingSave(advance)
        try:
            dcp.save(self.tensors, storage_writer=writer, planner=planner, process_group=group)
        except dcp.CheckpointException as error:
            raise _first_cause(error) from None
        finally:
            self.tensors.clear()


def copy_own_shards(values: Mapping[str, Any], folder: Path) -> OwnShards:
    """Rank 0 writes what is not sharded at once. Replicas of a shard take turns."""
    folder.mkdir(parents=True, exist_ok=True)
    sharded = {name: each.detach() for name, each in values.items() if isinstance(each, DTensor)}
    if dist.get_rank() == 0:
        rest = {name: each for name, each in values.items() if name not in sharded}
        torch.save(rest, folder / _UNSHARDED)
    own, numbers_by_replica = {}, dict[int, int]()
    for name, tensor in sorted(sharded.items(), key=lambda named: -named[1].numel()):
        mesh = tensor.device_mesh
        replica, replicas = (mesh.get_local_rank(0), mesh.size(0)) if mesh.ndim > 1 else (0, 1)
        writer = min(range(replicas), key=lambda each: numbers_by_replica.get(each, 0))
        numbers_by_replica[writer] = numbers_by_replica.get(writer, 0) + tensor.numel()
        if writer == replica:
            own[name] = tensor.to("cpu", copy=True)
    return OwnShards(folder, own)


class Shards:
    """Reads such a folder, on any number of ranks and without a collective."""

    def __init__(self, folder: Path, advance: Advance = lambda: None) -> None:
        self._folder, self._advance = folder, advance
        self._reader = _Reader(folder)
        self._metadata = self._reader.read_metadata()
        self._tensors: dict[str, Any] = self._metadata.state_dict_metadata

    @functools.cached_property
    def unsharded(self) -> dict[str, Any]:
        return dict(torch.load(self._folder / _UNSHARDED, map_location="cpu", weights_only=True))

    @property
    def sharded_names(self) -> Iterable[str]:
        return self._tensors.keys()

    def fill(self, tensors: dict[str, torch.Tensor]) -> None:
        """In place, each with the rows that it holds on this rank."""
        planner = _AdvancingLoad(self._advance)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            try:
                dcp.load(tensors, storage_reader=self._reader, planner=planner, no_dist=True)
            except dcp.CheckpointException as error:
                raise _first_cause(error) from None

    def whole(self, name: str) -> torch.Tensor:
        if name not in self._tensors:
            return self.unsharded[name]
        stored = self._tensors[name]
        self.fill(found := {name: torch.empty(stored.size, dtype=stored.properties.dtype)})
        return found[name]

    def files_with(self, parts: range, count: int) -> set[str]:
        """Those that hold these of the `count` parts into which FSDP cuts every tensor."""
        places = {
            (index.fqn, index.offset): place.relative_path
            for index, place in self._metadata.storage_data.items()
        }
        files = set()
        for name, stored in self._tensors.items():
            axis = sharded_axis(stored.size, count)
            rows = math.ceil(stored.size[axis] / count)
            for chunk in stored.chunks:
                start, end = chunk.offsets[axis], chunk.offsets[axis] + chunk.sizes[axis]
                if max(start, parts.start * rows) < min(end, parts.stop * rows):
                    files.add(places[name, chunk.offsets])
        return files


def is_shard(path: str) -> bool:
    return path.endswith(_SUFFIX)


class _Reader(dcp.FileSystemReader):
    """The list of a large model's shards takes too long to read again for every tensor."""

    _metadata: dcp.Metadata | None = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        self._metadata = self._metadata or super().read_metadata(*args, **kwargs)
        return self._metadata


class _AdvancingSave(dcp.DefaultSavePlanner):
    def __init__(self, advance: Advance) -> None:
        super().__init__(flatten_state_dict=False)
        self._advance = advance

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        self._advance()
        return super().resolve_data(write_item)


class _AdvancingLoad(dcp.DefaultLoadPlanner):
    def __init__(self, advance: Advance) -> None:
        super().__init__(flatten_state_dict=False)
        self._advance = advance

    def commit_tensor(self, read_item: dcp.ReadItem, tensor: torch.Tensor) -> None:
        self._advance()


def _first_cause(error: dcp.CheckpointException) -> BaseException:
    """The wrapper is no `Exception`, so nothing would report it, or know a full disk by it."""
    cause, _ = error.failures[min(error.failures)]
    return cause
