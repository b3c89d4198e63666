"""Saves under ddp: a large file's tensors are copied to host memory, and written meanwhile.

The trainer still decides what each file holds. Whatever can't be copied, it writes itself.
"""

import contextlib
import copy
import itertools
import mmap
import resource
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from weightline.base.host_memory import free_memory
from weightline.job.build_context import BuildContext
from weightline.ml.train.background_write import BackgroundWrite
from weightline.ml.train.trainer_internals import Write, offer_large_files

SMALLEST_BYTES = 2**22
"""A smaller file is written in a few milliseconds."""

_ALIGNMENT = 64
_SPARE_BYTES = 2**28  # For each rank, beside what its steps are known to take.
_GROWTH_OF_STEPS = 1.25  # A later batch may be longer than any so far.
_PLAIN_VALUES = (bool, int, float, str, torch.dtype, type(None))


class Snapshots:
    """Only rank 0 has large files. Its buffers serve every save."""

    def __init__(self, trainer: Any, work: BuildContext, background: BackgroundWrite) -> None:
        self._trainer, self._work, self._background = trainer, work, background
        self._buffers: list[_Buffer] = []
        self._unwritten: list[Callable[[], None]] = []
        self._has_noted = False
        offer_large_files(trainer, self._begin_save, self._put_off)

    def write_in_background(self, when_written: Callable[[], None]) -> None:
        """What the trainer's last save has left unwritten. If that is nothing, it calls at once."""
        writes, self._unwritten = self._unwritten, []
        if not writes:
            when_written()
            return

        def write_all() -> None:
            for write in writes:
                write()
            when_written()

        self._background.start(write_all)

    def _begin_save(self) -> None:
        self._background.wait()
        if self._is_ending:  # The trainer's own save needs host memory too.
            self._drop_buffers(0)

    @property
    def _is_ending(self) -> bool:
        """With no step to follow, a copy would only add to the wait."""
        return bool(self._trainer.control.should_training_stop)

    def _put_off(self, contents: Any, path: Path, write: Write) -> bool:
        leaves = list(_leaves(contents))
        if self._is_ending or not all(map(_can_copy, leaves)):
            return False
        tensors = list({id(t): t for t in leaves if isinstance(t, torch.Tensor)}.values())
        size = sum(map(_padded_size, tensors))
        if size < SMALLEST_BYTES or (buffer := self._next_buffer(size)) is None:
            return False
        copies = dict(zip(map(id, tensors), buffer.copy(tensors), strict=True))
        snapshot = copy.deepcopy(contents, memo=copies)

        def write_snapshot() -> None:
            write(snapshot, path)
            buffer.let_the_kernel_reclaim()

        self._unwritten.append(write_snapshot)
        return True

    def _next_buffer(self, size: int) -> "_Buffer | None":
        """Each save has the same files in the same order, and nearly always of the same size."""
        place = len(self._unwritten)
        kept = next((each for each in self._buffers[place : place + 1] if each.size == size), None)
        if kept and (kept.is_pinned or self._has_room(size)):
            return kept
        self._drop_buffers(place)
        if self._has_room(size):
            with contextlib.suppress(OSError):  # A limit on the address space.
                self._buffers.append(_Buffer(size, self._work.rank_info.uses_gpus))
                return self._buffers[-1]
        if not self._has_noted:
            self._has_noted = True
            self._work.report.note(
                "The host has too little free memory for a copy of the checkpoint, "
                "so the training waits while it is written."
            )
        return None

    def _drop_buffers(self, first: int) -> None:
        while len(self._buffers) > first:
            self._buffers.pop().unpin()

    def _has_room(self, size: int) -> bool:
        """Also for the steps that run while it is written. The node's other ranks are like this."""
        layout = self._work.recovery.layout if self._work.recovery else None
        ranks = layout.processes_per_node if layout else 1
        memory, free = psutil.Process().memory_info(), free_memory()
        # Pages that were written again after the kernel was offered them still count as free.
        earlier = self._buffers[: len(self._unwritten)]
        free -= sum(each.size for each in earlier if not each.is_pinned)
        if layout and layout.memory_bytes:  # Not every cluster enforces it by a cgroup.
            buffers = sum(each.size for each in self._buffers)
            own = max(0, memory.rss - getattr(memory, "shared", 0) - buffers)
            in_use = sum(each.size for each in earlier)
            free = min(free, layout.memory_bytes - ranks * own - in_use)
        of_steps = 0 if self._work.rank_info.uses_gpus else _GROWTH_OF_STEPS * _peak() - memory.rss
        return size + ranks * (of_steps + _SPARE_BYTES) <= free


class _Buffer:
    """Pages of its own. torch's pinned memory is rounded up to a power of two, and never freed."""

    def __init__(self, size: int, on_gpu: bool) -> None:
        self.size, self._on_gpu = size, on_gpu
        self._pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self._advise("MADV_HUGEPAGE")  # Or the first copy would fault every 4 kB.
        self._advise("MADV_DONTFORK")  # A data loader's workers have no use for it.
        self._address = torch.frombuffer(self._pages, dtype=torch.uint8).data_ptr()
        self.is_pinned = on_gpu and self._pin()

    def copy(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        starts = itertools.accumulate(map(_padded_size, tensors), initial=0)
        copies = [
            self._view(each, start).copy_(each.detach(), non_blocking=self.is_pinned)
            for each, start in zip(tensors, starts, strict=False)
        ]
        if self._on_gpu:
            torch.cuda.synchronize()
        return copies

    def let_the_kernel_reclaim(self) -> None:
        """It takes the pages only if memory runs short, so between saves they cause no kill."""
        if not self.is_pinned:
            self._advise("MADV_FREE")

    def unpin(self) -> None:
        if self.is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._address)
            self.is_pinned = False

    def _view(self, like: torch.Tensor, start: int) -> torch.Tensor:
        """With a storage of its own, since torch.save writes whole storages."""
        if not like.numel():
            return torch.empty_like(like, device="cpu")
        flat = torch.frombuffer(self._pages, dtype=like.dtype, count=like.numel(), offset=start)
        return flat.view(like.shape)

    def _pin(self) -> bool:
        if int(torch.cuda.cudart().cudaHostRegister(self._address, self.size, 0)) == 0:
            return True
        with contextlib.suppress(RuntimeError):  # CUDA reports the refusal again, at a launch.
            torch.ones(1, device="cuda")
        return False

    def _advise(self, name: str) -> None:
        with contextlib.suppress(AttributeError, OSError):  # Not every kernel has each.
            self._pages.madvise(getattr(mmap, name))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


def _can_copy(value: Any) -> bool:
    """A copy would lose a tensor's class, attributes and strides, which its optimizer may need."""
    if type(value) is torch.Tensor:
        return value.layout == torch.strided and value.is_contiguous() and not vars(value)
    return isinstance(value, _PLAIN_VALUES)


def _padded_size(tensor: torch.Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


def _peak() -> int:
    """The most memory that this process has held, in bytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
