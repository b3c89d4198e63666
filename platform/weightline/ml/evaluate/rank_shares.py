"""Shares an evaluation among a gang's ranks."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from weightline.job.build_context import RankInfo

T = TypeVar("T")

# A rank may wait long for the others. A real stall is the supervisor's to find.
_PATIENCE = timedelta(days=1)


@contextlib.contextmanager
def joined(rank_info: RankInfo, takes_part: bool = True) -> Iterator[RankInfo | None]:
    """This rank's place among those that take part, who get a process group. Rank 0 always does."""
    if rank_info.world_size == 1:
        yield rank_info
        return
    store, *_ = next(
        dist.rendezvous("env://", rank_info.rank, rank_info.world_size, timeout=_PATIENCE)
    )
    store.set(f"takes-part/{rank_info.rank}", "y" if takes_part else "n")
    if not takes_part:
        yield None
        return
    ranks = [n for n in range(rank_info.world_size) if store.get(f"takes-part/{n}") == b"y"]
    place = replace(rank_info, rank=ranks.index(rank_info.rank), world_size=len(ranks))
    # Only a few sums are exchanged, so gloo serves on GPUs too, in float64.
    dist.init_process_group(
        "gloo",
        store=dist.PrefixStore("scoring", store),
        rank=place.rank,
        world_size=place.world_size,
        timeout=_PATIENCE,
    )
    try:
        yield place
    finally:
        dist.destroy_process_group()


def sum_over(rank_info: RankInfo, values: torch.Tensor) -> list[Any]:
    """Every rank must call it, even one that had no work."""
    values = values.double().cpu()
    if rank_info.world_size > 1:
        dist.all_reduce(values)
    return values.tolist()


def gather(rank_info: RankInfo, value: T) -> list[T]:
    """Every rank's value, for every rank."""
    values: list[Any] = [value] * rank_info.world_size
    if rank_info.world_size > 1:
        dist.all_gather_object(values, value)
    return values
