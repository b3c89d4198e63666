"""Where each parameter lies in a checkpoint of DeepSpeed's ZeRO, and the model that it holds.

A rank has flat vectors, one for each group of parameters: the float32 weights, and each moment of
the optimizer. Stages 1 and 2 join a group's parameters and cut the result into one part for each
rank. Stage 3 cuts every parameter, and joins each rank's parts.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from weightline.ml.models.sharded_files import MODEL_STATE, SHARD
from weightline.ml.models.writing import Read

Shapes = Sequence[Mapping[str, torch.Size]]
"""For each group, its parameters in order."""


class Piece(NamedTuple):
    """The elements `start:stop` of a flattened parameter, which lie from `at` in a group."""

    group: int
    at: int
    start: int
    stop: int

    def within(self, start: int, stop: int) -> tuple[slice, slice]:
        """What it has of the elements `start:stop`: where in its group, and where among those."""
        first = max(start, self.start)
        count = max(0, min(stop, self.stop) - first)
        at = self.at + first - self.start
        return slice(at, at + count), slice(first - start, first - start + count)


def pieces_of_cut_parameters(shapes: Shapes, rank: int, ranks: int) -> dict[str, Piece]:
    """Under stage 3. The last ranks' parts are padded to the length of the first."""
    pieces = {}
    for group, named in enumerate(shapes):
        at = 0
        for name, shape in named.items():
            part = math.ceil(shape.numel() / ranks)
            start, stop = (min(each * part, shape.numel()) for each in (rank, rank + 1))
            pieces[name] = Piece(group, at, start, stop)
            at += part
    return pieces


def pieces_of_cut_groups(
    shapes: Shapes, paddings: Sequence[Sequence[int]] | None, parts: Sequence[range]
) -> dict[str, Piece]:
    """Under stages 1 and 2. A rank has `parts` of the groups, and `paddings` follow parameters."""
    pieces = {}
    for group, (named, part) in enumerate(zip(shapes, parts, strict=True)):
        offset = 0
        for index, (name, shape) in enumerate(named.items()):
            start, stop = (min(max(0, n - offset), shape.numel()) for n in (part.start, part.stop))
            pieces[name] = Piece(group, max(0, offset - part.start), start, stop)
            offset += shape.numel() + (paddings[group][index] if paddings else 0)
    return pieces


def open_state(path: Path) -> dict[str, Any]:
    """Its tensors are mapped, not read. DeepSpeed pickles its own classes, as it does on resume."""
    return dict(torch.load(path, map_location="cpu", mmap=True, weights_only=False))


def weights_reader(names: Sequence[str], fetch: Callable[[str], Path], scratch: Path) -> Read:
    """For `write_model`, from the files of a checkpoint, in the precision of its training."""
    states, shards = (_by_rank(names, pattern) for pattern in (MODEL_STATE, SHARD))
    module = (first := open_state(fetch(states[0])))["module"]
    if not shards:  # Below stage 3, the model's state is whole.
        return lambda name, _: module[name].clone()

    # Two thirds of a shard are moments, so only one is needed on the disk at a time.
    scratch.mkdir(parents=True, exist_ok=True)
    files = [scratch / f"{rank}.safetensors" for rank in range(len(shards))]
    for rank, file in enumerate(files):
        own = _own_weights(fetch(states[rank]), fetch(shards[rank]), rank, len(shards))
        save_file({name: each.to(module[name].dtype, copy=True) for name, each in own}, file)
    shapes = {name: shape for group in first["param_shapes"] for name, shape in group.items()}
    shapes |= first["frozen_param_shapes"] or {}

    def read(name: str, _: torch.Tensor) -> torch.Tensor:
        name = first["shared_params"].get(name, name)
        if name not in shapes:  # A buffer.
            return module[name].clone()
        parts = []
        for file in files:
            with safe_open(file, "pt") as opened:
                parts.append(opened.get_tensor(name))
        return torch.cat(parts)[: shapes[name].numel()].view(shapes[name])

    return read


def _own_weights(
    model_state: Path, shard: Path, rank: int, ranks: int
) -> Iterator[tuple[str, torch.Tensor]]:
    state = open_state(model_state)
    groups = open_state(shard)["optimizer_state_dict"]["fp32_flat_groups"]
    for name, piece in pieces_of_cut_parameters(state["param_shapes"], rank, ranks).items():
        yield name, groups[piece.group].detach()[piece.at : piece.at + piece.stop - piece.start]
    yield from (state["frozen_param_fragments"] or {}).items()


def _by_rank(names: Sequence[str], pattern: re.Pattern[str]) -> dict[int, str]:
    return {int(found["rank"] or 0): name for name in names if (found := pattern.fullmatch(name))}
