"""Cuts a ZeRO checkpoint anew, for another number of ranks, which DeepSpeed then loads as its own.

Each old shard is read by one rank, and the ranks pass the pieces on. So a node fetches and writes
only its share. DeepSpeed's universal checkpoints would need the whole state three times on each
node's disk, and under stage 3 their loader gives every parameter the first group's weight decay.
"""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from weightline.base.errors import StageFailed
from weightline.job.build_context import BuildContext
from weightline.ml.models.sharded_files import (
    MODEL_STATE,
    SHARD,
    needed_to_resume,
    saved_ranks_read_by,
)
from weightline.ml.models.zero_shards import (
    Piece,
    Shapes,
    open_state,
    pieces_of_cut_groups,
    pieces_of_cut_parameters,
)
from weightline.ml.train.deepspeed_internals import parameter_shapes, wrap_checkpoint_load
from weightline.ml.train.strategies.choice import is_last
from weightline.store.checkpoints import Checkpoint

_NUMBERS_AT_ONCE = 2**24
_STATE = "optimizer_state_dict"
_LOSS_SCALING = ("loss_scaler", "dynamic_loss_scale", "overflow")
_WEIGHTS = "weights"


def fetch_zero_shards(saved: Checkpoint, folder: Path, ranks: range, work: BuildContext) -> None:
    """Download what a node with these ranks reads."""
    assert work.recovery
    if is_last(saved):  # Of the last, only the model is read.
        work.recovery.fetch(saved, folder, lambda file: 0 in ranks and "/" not in file.path)
        return
    read = saved_ranks_read_by(ranks, work.rank_info.world_size, saved.world_size)
    work.recovery.fetch(saved, folder, lambda file: needed_to_resume(file.path, read))
    for file in saved.files:  # DeepSpeed wants all to exist, and opens only its own.
        if SHARD.fullmatch(file.path) and not needed_to_resume(file.path, read):
            (folder / file.path).touch()


def reshard_when_loading(checkpoint: Checkpoint, work: BuildContext) -> None:
    """The new shards depend on DeepSpeed's engine, which the trainer makes just before it loads."""
    ranks, paths = work.rank_info.world_size, [file.path for file in checkpoint.files]
    if checkpoint.world_size == ranks or not any(map(SHARD.fullmatch, paths)):
        return

    def load_resharded(load: Any, engine: Any, folder: str, **options: Any) -> None:
        target = work.scratch / "resharded"
        _write_checkpoint(engine, checkpoint, Path(folder), target, work.rank_info.local_rank == 0)
        dist.barrier()
        load(engine, str(target), **options)
        dist.barrier()
        if work.rank_info.local_rank == 0:
            shutil.rmtree(target)

    wrap_checkpoint_load(load_resharded)


@dataclass
class _Shard:
    """One rank's part of the optimizer, as DeepSpeed saves it."""

    state: dict[str, Any]

    @property
    def cuts_parameters(self) -> bool:
        return "fp32_flat_groups" in self.state

    @property
    def keys(self) -> tuple[str, str]:
        """Of the weights, and of the state of the optimizer that DeepSpeed wraps."""
        if self.cuts_parameters:
            return "fp32_flat_groups", "optimizer_state_dict"
        return "single_partition_of_fp32_groups", "base_optimizer_state"

    @property
    def weights(self) -> list[torch.Tensor]:
        return self.state[self.keys[0]]

    @property
    def optimizer(self) -> dict[str, Any]:
        return self.state[self.keys[1]]

    def vector(self, kind: str, group: int) -> torch.Tensor:
        found = self.weights[group] if kind == _WEIGHTS else self.optimizer["state"][group][kind]
        return found.detach()


@dataclass
class _Common:
    """What is the same in every shard."""

    moments: dict[str, torch.dtype]
    counters: dict[str, Any]
    """Such as the step."""
    settings: list[dict[str, Any]]
    """Each group's learning rate, weight decay and so on."""
    loss_scaling: dict[str, Any]

    @classmethod
    def of(cls, shard: _Shard) -> "_Common":
        first = shard.optimizer["state"].get(0, {})
        vectors = {kind: each for kind, each in first.items() if getattr(each, "ndim", 0)}
        for kind, each in vectors.items():
            if not each.is_floating_point() or each.numel() < shard.weights[0].numel():
                raise StageFailed(
                    f"the optimizer's {kind} can't be cut for another number of processes. Set "
                    "compute back to what it was, or start again from step 0 with --fresh."
                )
        return cls(
            moments={kind: each.dtype for kind, each in vectors.items()},
            counters={kind: _copy(each) for kind, each in first.items() if kind not in vectors},
            settings=shard.optimizer["param_groups"],
            loss_scaling={key: shard.state[key] for key in _LOSS_SCALING if key in shard.state},
        )


def _write_checkpoint(
    engine: Any, checkpoint: Checkpoint, folder: Path, target: Path, leads_node: bool
) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    shard_name, model_name = (
        next(filter(None, (pattern.fullmatch(file.path) for file in checkpoint.files)))
        for pattern in (SHARD, MODEL_STATE)
    )

    def of_rank(name: Any, number: int) -> str:
        return name[0].replace(f"_pp_rank_{name['rank']}_", f"_pp_rank_{number}_")

    model_state = open_state(folder / of_rank(model_name, 0))
    old = {
        number: _Shard(open_state(folder / of_rank(shard_name, number))[_STATE])
        for number in saved_ranks_read_by(range(rank, rank + 1), ranks, checkpoint.world_size)
    }
    new = _own_shard(engine, old, model_state["param_shapes"], checkpoint.world_size)

    (target / shard_name[0]).parent.mkdir(parents=True, exist_ok=True)
    torch.save({_STATE: new.state}, target / of_rank(shard_name, rank))
    if new.cuts_parameters or leads_node:
        # Frozen weights are still those that the model was loaded with.
        changes = {"dp_world_size": ranks, "frozen_param_fragments": None}
        torch.save(model_state | changes, target / of_rank(model_name, rank))
    if leads_node:
        shutil.copyfile(folder / "latest", target / "latest")
        for number in range(ranks):  # As after a download.
            (target / of_rank(shard_name, number)).touch()


def _own_shard(engine: Any, old: Mapping[int, _Shard], saved: Shapes, saved_ranks: int) -> _Shard:
    """Every rank calls it, with the old shards that it has read."""
    common: _Common = _from_all(_Common.of(old[0]) if 0 in old else None)[0]
    new, shapes = _empty_shard(engine, common), parameter_shapes(engine)
    sources = list(_with_pieces(old, saved, saved_ranks))
    [(_, targets)] = _with_pieces({dist.get_rank(): new}, shapes, dist.get_world_size())
    for name, shape in (each for group in shapes for each in group.items()):
        for kind in (_WEIGHTS, *common.moments):
            for start in range(0, shape.numel(), _NUMBERS_AT_ONCE):
                stop = min(start + _NUMBERS_AT_ONCE, shape.numel())
                # Each number is on one rank and zero on the others, so the sum is exact.
                numbers = torch.zeros(stop - start, dtype=torch.float32, device=engine.device)
                for shard, pieces in sources:
                    there, here = pieces[name].within(start, stop)
                    numbers[here].copy_(shard.vector(kind, pieces[name].group)[there])
                dist.all_reduce(numbers)
                there, here = targets[name].within(start, stop)
                new.vector(kind, targets[name].group)[there].copy_(numbers[here])
    return new


def _empty_shard(engine: Any, common: _Common) -> _Shard:
    """In the engine's layout, and in host memory."""
    live = _Shard(engine.optimizer.state_dict())
    # Below stage 3, the weights are saved without their padding, and the moments with it.
    groups = engine.optimizer.param_groups
    padded = live.weights if live.cuts_parameters else [group["params"][0] for group in groups]
    state = {
        group: {kind: _copy(each) for kind, each in common.counters.items()}
        | {kind: torch.zeros(flat.numel(), dtype=dtype) for kind, dtype in common.moments.items()}
        for group, flat in enumerate(padded)
    }
    settings = [
        saved | {"params": own["params"]}
        for saved, own in zip(common.settings, live.optimizer["param_groups"], strict=True)
    ]
    weights = [torch.zeros(each.numel(), dtype=each.dtype) for each in live.weights]
    filled = dict(
        zip(live.keys, (weights, {"state": state, "param_groups": settings}), strict=True)
    )
    return _Shard(live.state | common.loss_scaling | filled)


def _with_pieces(
    own: Mapping[int, _Shard], shapes: Shapes, ranks: int
) -> Iterator[tuple[_Shard, dict[str, Piece]]]:
    """Every rank calls it, since a shard starts where the one before it ends."""
    lengths = {rank: [each.numel() for each in shard.weights] for rank, shard in own.items()}
    lengths = {rank: each for found in _from_all(lengths) for rank, each in found.items()}
    for rank, shard in own.items():
        if shard.cuts_parameters:
            yield shard, pieces_of_cut_parameters(shapes, rank, ranks)
            continue
        starts = [sum(lengths[n][group] for n in range(rank)) for group in range(len(shapes))]
        parts = [range(at, at + size) for at, size in zip(starts, lengths[rank], strict=True)]
        yield (
            shard,
            pieces_of_cut_groups(shapes, shard.state.get("param_alignment_paddings"), parts),
        )


def _from_all(own: Any) -> list[Any]:
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, own)
    return found


def _copy(counter: Any) -> Any:
    """A tensor that groups shared would count each step once for each of them."""
    return counter.clone() if torch.is_tensor(counter) else counter
