"""Runs real code on tensors that have a shape and no memory, and counts their bytes."""

import collections
import contextlib
import weakref
from unittest import mock

import torch
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_MOST_REAL_INTEGERS = 1 << 20
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class FakeFloats(TorchDispatchMode):
    """Token ids, masks and counters stay real, since trainers branch on them. The rest is fake.

    A fake number that is read is 1, and a fake condition is false.
    """

    def __init__(self):
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._sizes, self._names, self._changes = {}, {}, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # It comes back with this rank's shards.
        if active_fake_mode():  # DTensor works out a result's shape with whole tensors of its own.
            return operation(*args, **kwargs)
        result = self._run(operation, args, kwargs)
        for each in tree_leaves(result):
            if isinstance(each, FakeTensor) and each.device.type != "meta":
                self._count(each, operation)
        return result

    def _run(self, operation, args, kwargs):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        is_real = not any(isinstance(each, FakeTensor) for each in tensors)
        if operation is torch.ops.aten._local_scalar_dense.default and not is_real:
            return False if args[0].dtype == torch.bool else 1
        if operation is torch.ops.aten.index.Tensor:  # Only a real mask tells the result's shape.
            args = args[0], [place for index in args[1] for place in _as_places(index)]
        makes_a_tensor = operation.namespace == "aten" and not _NEED_VALUES & set(operation.tags)
        if is_real and (not makes_a_tensor or operation._schema.is_mutable or operation.is_view):
            return operation(*args, **kwargs)
        with self._fake:
            result = operation(*args, **kwargs)
        stays_real = is_real and all(map(_may_be_real, tree_leaves(result)))
        return operation(*args, **kwargs) if stays_real else result

    def _count(self, tensor, operation):
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._sizes:
            self._names[key] = f"{operation} {list(tensor.shape)} {tensor.dtype}"
            weakref.finalize(storage, self._free, key)
        self._resize(key, storage.nbytes())

    def _resize(self, key, size):
        if change := size - self._sizes.get(key, 0):
            self._changes.append((self._names[key], change))
        self._sizes[key] = size

    def _free(self, key):
        self._resize(key, 0)
        del self._sizes[key]

    @contextlib.contextmanager
    def counting(self):
        """FSDP frees a gathered layer by resizing its storage, which is no operation of torch's."""
        resize = torch.UntypedStorage.resize_

        def counted(storage, size):
            if id(storage) in self._sizes:
                self._resize(id(storage), size)
            return resize(storage, size)

        with (
            mock.patch.object(torch.UntypedStorage, "resize_", counted),
            # By this accelerate tells an optimizer's parameters apart.
            mock.patch.object(FakeTensor, "data_ptr", lambda each: id(each.untyped_storage())),
            self,
        ):
            yield self

    def at_peak(self):
        """Bytes by the operation and shape that they came from."""
        now, peak, end = 0, 0, 0
        for number, (_, change) in enumerate(self._changes):
            now += change
            if now > peak:
                peak, end = now, number + 1
        held = collections.Counter()
        for name, change in self._changes[:end]:
            held[name] += change
        return +held


def _as_places(index):
    is_mask = index is not None and index.dtype == torch.bool
    return index.nonzero(as_tuple=True) if is_mask else [index]


def _may_be_real(result):
    if not isinstance(result, torch.Tensor) or result.device.type == "meta":
        return True
    is_weights = result.is_floating_point() or result.dtype == torch.uint8  # As FSDP packs them.
    return result.numel() <= (1 if is_weights else _MOST_REAL_INTEGERS)
