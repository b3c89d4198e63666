"""Weights that stay in their files until some of their rows are asked for.

transformers loads them as it loads any: it renames, fuses, casts, ties and checks them. PEFT
puts an adapter on them. So a model can be prepared whole by a process that has room for a slice.
"""

import contextlib
from collections.abc import Callable
from types import EllipsisType
from typing import Any, Self
from unittest import mock

import torch
from safetensors import safe_open
from torch.fx.node import map_aggregate

Rows = slice | EllipsisType

_aten = torch.ops.aten
_COPIES = (_aten.alias.default, _aten.detach.default, _aten.clone.default, _aten._to_copy.default)
_JOINS = (_aten.stack.default, _aten.cat.default)


class StoredTensor(torch.Tensor):
    """It looks like a tensor on the CPU. Its copies, views and joins are stored tensors too.

    Any other operation reads it whole, and keeps only the result.
    """

    _read: Callable[[Rows], torch.Tensor]

    def __new__(cls, like: torch.Tensor, read: Callable[[Rows], torch.Tensor]) -> Self:
        tensor = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)
        tensor._read = read
        return tensor  # type: ignore[return-value]

    def read(self, rows: Rows = ...) -> torch.Tensor:
        if isinstance(rows, slice) and not range(len(self))[rows]:
            return torch.empty(0, *self.shape[1:], dtype=self.dtype)
        return self._read(rows).to(self.dtype).contiguous()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def call(convert: Callable[[torch.Tensor], torch.Tensor], **changes: Any) -> Any:
            given = map_aggregate(args, lambda x: convert(x) if torch.is_tensor(x) else x)
            return operation(*given, **(kwargs or {}) | changes)

        if torch.Tag.inplace in operation.tags and isinstance(args[0], cls):
            raise RuntimeError(f"{operation} would change a weight that is still in its file.")
        target = (kwargs or {}).get("device")
        is_moved = target is not None and target.type != "cpu"
        if is_moved or not (operation.is_view or operation in (*_COPIES, *_JOINS)):
            return call(rows_of)
        like = call(_on_meta, **({"device": "meta"} if target else {}))
        if not torch.is_tensor(like):
            return [
                cls(part, lambda rows, index=index: call(rows_of)[index][rows])  # type: ignore[misc]
                for index, part in enumerate(like)
            ]
        axis = args[1] % like.ndim if operation in _JOINS and len(args) > 1 else 0
        if operation is _aten.stack.default and axis == 0:  # Experts: only some are read.
            pieces = list(args[0])
            return cls(like, lambda rows: torch.stack([*map(rows_of, _some(pieces, rows))]))
        if operation in _COPIES or axis:
            return cls(like, lambda rows: call(lambda each: rows_of(each, rows)))
        return cls(like, lambda rows: call(rows_of)[rows])


def rows_of(tensor: torch.Tensor, rows: Rows = ...) -> torch.Tensor:
    """Of any tensor, in memory."""
    return tensor.read(rows) if isinstance(tensor, StoredTensor) else tensor[rows]


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _some(pieces: list[torch.Tensor], rows: Rows) -> list[torch.Tensor]:
    return pieces[rows] if isinstance(rows, slice) else pieces


def left_in_files() -> contextlib.AbstractContextManager[Any]:
    """Within it, `from_pretrained` gives stored tensors. It has no public way to be handed them."""
    return mock.patch("transformers.modeling_utils.safe_open", _StoredFile)


class _StoredFile:
    """As much of `safe_open` as transformers loads a model with. Only vectors are read at once."""

    def __init__(self, path: str, **_: Any) -> None:
        self._path, self._file = path, safe_open(path, framework="pt")
        self.keys, self.__exit__ = self._file.keys, self._file.__exit__

    def get_slice(self, name: str) -> torch.Tensor:
        stored = self._file.get_slice(name)
        if len(shape := stored.get_shape()) < 2:
            return stored[...].clone()
        like = torch.empty(shape, dtype=stored[:1].dtype, device="meta")
        return StoredTensor(like, lambda rows: read_rows(self._path, name, rows))


def read_rows(path: str, name: str, rows: Rows) -> torch.Tensor:
    # Opened for each read, since the pages of a mapped file count as the process's memory.
    with safe_open(path, framework="pt") as file:
        return file.get_slice(name)[rows]
