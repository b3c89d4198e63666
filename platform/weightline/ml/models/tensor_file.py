"""Writes a safetensors file one tensor at a time. `save_file` needs all of them at once."""

import io
import itertools
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save

from weightline.base.progress import working
from weightline.ml.models.files import read_header

_NUMBERS_AT_ONCE = 2**22


def in_pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """For work that makes several copies of what it is given."""
    return tensor.flatten().split(_NUMBERS_AT_ONCE)


def write_file(
    path: Path,
    like: Mapping[str, torch.Tensor],
    read: Callable[[str], torch.Tensor],
    metadata: dict[str, str] | None,
) -> None:
    """The very bytes of `save_file`. `like` gives the shapes and types, and is never read."""
    # The library still settles the order, and the names of the types.
    outline = save({name: torch.zeros(1, dtype=each.dtype) for name, each in like.items()})
    entries, _ = read_header(io.BytesIO(outline), len(outline))
    ends = itertools.accumulate(like[name].nbytes for name in entries)
    for (name, entry), end in zip(entries.items(), ends, strict=True):
        entry |= {"shape": list(like[name].shape), "data_offsets": [end - like[name].nbytes, end]}
    described = ({"__metadata__": metadata} if metadata else {}) | entries
    header = json.dumps(described, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % 8)
    size = sum(each.nbytes for each in like.values())
    with path.open("wb") as file, working("writing the weights", size, "bytes") as work:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in entries:
            tensor = read(name)
            assert (tensor.shape, tensor.dtype) == (like[name].shape, like[name].dtype), name
            file.write(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
            work.advance(tensor.nbytes)
