"""How the ranks of a training agree, and how fast the network between them is."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from transformers import TrainerCallback

from weightline.job.build_context import BuildContext
from weightline.store.manifest import Metrics

# Ranks wait here for a peer's download, outage and all. Hangs are the supervisor's to notice.
_TIMEOUT = timedelta(days=1)
_GPU_BYTES = 128 * 2**20
_CPU_BYTES = 2 * 2**20
_ROUNDS = 4

T = TypeVar("T")


@dataclass
class StepSum:
    own_count: Callable[[int], int]
    """This rank's count or flag, given the number of the step that has ended."""
    total: int = 0


class Peers(TrainerCallback):
    """Each call returns once every rank has made it.

    As the first callback, it adds up all that later ones need of a step in one all-reduce.
    """

    def __init__(self) -> None:
        several = dist.is_initialized() and dist.get_world_size() > 1
        self._group = new_cpu_group() if several else None
        self._step_sums: list[StepSum] = []

    def sum_each_step(self, own_count: Callable[[int], int]) -> StepSum:
        self._step_sums.append(step_sum := StepSum(own_count))
        return step_sum

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        counts = [each.own_count(state.global_step) for each in self._step_sums]
        for each, total in zip(self._step_sums, self._totals(counts), strict=True):
            each.total = total

    def anyone(self, flag: bool) -> bool:
        return self._totals([flag])[0] > 0

    def from_rank_0(self, value: T) -> T:
        holder = [value]
        if self._group is not None:
            dist.broadcast_object_list(holder, src=0, group=self._group)
        return holder[0]

    def _totals(self, counts: Sequence[int]) -> list[int]:
        if self._group is None:
            return list(counts)
        tensor = torch.tensor(counts, dtype=torch.int64)
        dist.all_reduce(tensor, group=self._group)
        return tensor.tolist()


def new_cpu_group() -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)


def measure_all_reduce(work: BuildContext) -> Metrics:
    """The bus bandwidth, as nccl-tests defines it. Every rank calls it; none draws a number."""
    ranks, on_gpu = work.rank_info.world_size, work.rank_info.uses_gpus
    if ranks == 1:
        return {}
    size, device = (_GPU_BYTES, "cuda") if on_gpu else (_CPU_BYTES, "cpu")
    zeros = torch.zeros(size // 4, dtype=torch.float32, device=device)
    # The first round also opens the connections, and waits for the slowest rank to arrive.
    seconds = min(_timed_all_reduce(zeros) for _ in range(_ROUNDS))
    del zeros
    torch.cuda.empty_cache()
    speed = float(f"{2 * (ranks - 1) / ranks * size / seconds / 1e9:.3g}")
    if work.rank_info.rank == 0:
        work.report.note(
            f"All-reduce among {ranks} ranks: {speed:g} GB/s, over {dist.get_backend()}."
        )
    return {"all_reduce_gb_per_second": speed}


def _timed_all_reduce(tensor: torch.Tensor) -> float:
    began = time.perf_counter()
    dist.all_reduce(tensor)
    if tensor.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - began
