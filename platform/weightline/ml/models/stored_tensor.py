"""Weights that stay in their files until some of their rows are asked for.

transformers loads them as it loads any: it renames, fuses, casts, ties and checks them. PEFT
puts an adapter on them, and merges it. So a model can be prepared, run and merged by a process
that has room for one tensor.
"""

import contextlib
import functools
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import Any, Self
from unittest import mock

import torch
from safetensors import safe_open
from torch.fx.node import map_aggregate

Rows = slice | EllipsisType
Read = Callable[[Rows], torch.Tensor]

_aten = torch.ops.aten
_ALIASES = (_aten.alias.default, _aten.detach.default)
_COPIES = (_aten.clone.default, _aten._to_copy.default)
_JOINS = (_aten.stack.default, _aten.cat.default)


@dataclass(frozen=True)
class Scratch:
    """Where changed values go, since the file that they came from must stay as it is."""

    folder: Path
    advance: Callable[[], None] = lambda: None
    """Called for each operation, which on a large model may take seconds."""

    def store(self, tensor: torch.Tensor) -> "StoredTensor":
        return StoredTensor(tensor, self.write(tensor), self)

    def write(self, tensor: torch.Tensor) -> Read:
        """The file lasts as long as the function that reads it."""
        file = self.folder / f"{uuid.uuid4().hex}.tensor"
        torch.save(tensor.detach(), file)  # Unlike safetensors, it keeps the strides.

        def read(rows: Rows) -> torch.Tensor:
            return torch.load(file, mmap=True, weights_only=True)[rows]

        weakref.finalize(read, file.unlink, missing_ok=True)
        return read


@dataclass
class _Values:
    read: Read

    def replace(self, tensor: torch.Tensor, scratch: Scratch) -> None:
        self.read = scratch.write(tensor)


@dataclass(frozen=True)
class _View:
    whole: "_Values | _View"
    select: Callable[[torch.Tensor], torch.Tensor]

    @property
    def read(self) -> Read:
        """Of the values as they are now."""
        whole, select = self.whole.read, self.select
        return lambda rows: select(whole(...))[rows]

    def replace(self, tensor: torch.Tensor, scratch: Scratch) -> None:
        self.select(whole := self.whole.read(...)).copy_(tensor)
        self.whole.replace(whole, scratch)


class StoredTensor(torch.Tensor):
    """It looks like a tensor on the CPU. Its copies, views and joins are stored tensors too.

    Any other operation reads it whole, and keeps only the result. With a `scratch` it can be
    changed, and each `read` must then give a tensor of its own.
    """

    _values: _Values | _View
    _scratch: Scratch | None

    def __new__(
        cls, like: torch.Tensor, read: Read | _Values | _View, scratch: Scratch | None = None
    ) -> Self:
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, strides=like.stride(), dtype=like.dtype
        )
        tensor._values = read if isinstance(read, _Values | _View) else _Values(read)
        tensor._scratch = scratch
        return tensor

    def read(self, rows: Rows = ...) -> torch.Tensor:
        if isinstance(rows, slice) and not range(len(self))[rows]:
            return torch.empty(0, *self.shape[1:], dtype=self.dtype)
        return self._load(rows).contiguous()

    def changed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "StoredTensor":
        """Worked out at each read, so that nothing is written. `change` keeps shape and type."""
        read = self._values.read
        return StoredTensor(self, lambda rows: change(read(...))[rows], self._scratch)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, tensor: torch.Tensor) -> None:
        if not isinstance(tensor, StoredTensor):
            tensor = self._scratch_for("Setting data").store(tensor)
        torch.Tensor.data.__set__(self, tensor)
        self._values = tensor._values

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = memo[id(self)] = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            memo[id(self)] = torch.nn.Parameter(copy, self.requires_grad)
        return memo[id(self)]

    @classmethod
    def __torch_dispatch__(
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operation in _ALIASES:
            return cls(args[0], args[0]._values, args[0]._scratch)
        if operation.is_view or operation is _aten._unsafe_view.default:
            return args[0]._views(lambda whole: operation(whole, *args[1:], **kwargs))
        if operation in (*_COPIES, *_JOINS) and str(kwargs.get("device") or "cpu") == "cpu":
            return _put_off(operation, args, kwargs)
        changed = args[0] if torch.Tag.inplace in operation.tags else kwargs.get("out")
        scratch = changed._scratch_for(operation) if isinstance(changed, cls) else None
        args, kwargs = _replacing((args, kwargs), cls, lambda each: each._load(...))
        result = operation(*args, **kwargs)
        if scratch is None:
            return result
        changed._values.replace(result, scratch)
        return changed

    def _load(self, rows: Rows) -> torch.Tensor:
        if self._scratch:
            self._scratch.advance()
        return self._values.read(rows)

    def _scratch_for(self, change: object) -> Scratch:
        if self._scratch is None:
            raise RuntimeError(f"{change} would change a weight that is still in its file.")
        return self._scratch

    def _views(self, select: Callable[[torch.Tensor], Any]) -> Any:
        def view(like: torch.Tensor, select: Callable[[torch.Tensor], Any]) -> StoredTensor:
            return StoredTensor(like, _View(self._values, select), self._scratch)

        def part(index: int, whole: torch.Tensor) -> torch.Tensor:
            return select(whole)[index]

        if torch.is_tensor(like := select(_on_meta(self))):
            return view(like, select)
        return [view(each, functools.partial(part, index)) for index, each in enumerate(like)]


def rows_of(tensor: torch.Tensor, rows: Rows = ...) -> torch.Tensor:
    """Of any tensor, in memory."""
    return tensor.read(rows) if isinstance(tensor, StoredTensor) else tensor[rows]


def _put_off(operation: Any, args: Any, kwargs: Any) -> StoredTensor:
    """A copy or a join, of the values as they are now."""
    kwargs = {name: value for name, value in kwargs.items() if name != "device"}
    like = operation(*_replacing(args, torch.Tensor, _on_meta), **kwargs)
    given = args[0] if operation in _JOINS else [args[0]]
    reads = [
        t._values.read if isinstance(t, StoredTensor) else t.clone().__getitem__ for t in given
    ]
    scratch = next(each._scratch for each in given if isinstance(each, StoredTensor))
    axis = args[1] % like.ndim if operation in _JOINS and len(args) > 1 else 0

    def read(rows: Rows) -> torch.Tensor:
        if operation in _COPIES:
            return operation(reads[0](rows), **kwargs)
        if axis:
            return operation([each(rows) for each in reads], axis)
        if operation is _aten.stack.default:  # Experts: only some are read.
            return torch.stack([each(...) for each in (reads if rows is ... else reads[rows])])
        return torch.cat([each(...) for each in reads])[rows]

    return StoredTensor(like, read, scratch)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _replacing(nested: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    return map_aggregate(nested, lambda each: replace(each) if isinstance(each, kind) else each)


def left_in_files(scratch: Scratch | None = None) -> contextlib.AbstractContextManager[Any]:
    """Within it, `from_pretrained` gives stored tensors. It has no public way to be handed them."""
    return mock.patch(
        "transformers.modeling_utils.safe_open", functools.partial(_StoredFile, scratch)
    )


class _StoredFile:
    """As much of `safe_open` as transformers loads a model with. Only vectors are read at once."""

    def __init__(self, scratch: Scratch | None, path: str, **_: Any) -> None:
        self._scratch = scratch
        self._path, self._file = path, safe_open(path, framework="pt")
        self.keys = self._file.keys

    def __enter__(self) -> Any:
        """To read only the header, as for `dtype="auto"`, transformers opens it in a `with`."""
        return self._file

    def __exit__(self, *error: Any) -> None:
        self._file.__exit__(*error)

    def get_slice(self, name: str) -> torch.Tensor:
        stored = self._file.get_slice(name)
        if len(shape := stored.get_shape()) < 2:
            return stored[...].clone()
        like = torch.empty(shape, dtype=stored[:1].dtype, device="meta")
        return StoredTensor(like, functools.partial(read_rows, self._path, name), self._scratch)


def read_rows(path: str, name: str, rows: Rows) -> torch.Tensor:
    # Opened for each read, since the pages of a mapped file count as the process's memory.
    with safe_open(path, framework="pt") as file:
        return file.get_slice(name)[rows]
