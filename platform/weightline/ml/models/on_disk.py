"""Loads a model whose weights stay in their files, so that a small job can run a large model."""

import contextlib
import json
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import linear
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from weightline.base.heap import return_freed_memory
from weightline.ml.models.loading import load_model
from weightline.ml.models.stored_tensor import Scratch, left_in_files, rows_of

_16_BITS = (torch.bfloat16, torch.float16)
_NUMBERS_IN_CACHE = 200_000


def load_on_disk(folder: Path, scratch: Scratch, **options: Any) -> Any:
    """As `load_model`, with the same checks. It can be run and changed, but not trained."""

    def stored(module: Any, name: str, parameter: Any) -> Any:
        """What transformers had to compute as it loaded, such as dequantized weights."""
        if type(parameter) is torch.nn.Parameter and parameter.ndim > 1 and parameter.is_cpu:
            on_disk = torch.nn.Parameter(scratch.store(parameter), parameter.requires_grad)
            vars(on_disk).update(vars(parameter))  # transformers marks what it has loaded.
            return on_disk
        return None

    return_freed_memory()
    with contextlib.ExitStack() as stack:
        stack.enter_context(register_module_parameter_registration_hook(stored))
        if not _is_quantized(folder):  # Its kernels need the very memory, as the hub's do.
            stack.enter_context(left_in_files(scratch))
        return load_model(folder, **options, use_kernels=False).requires_grad_(False)


class ProductsInFloat32(TorchFunctionMode):
    """Within it, a linear layer of 16 bits sums in float32 and then rounds, as its kernel would.

    Most CPUs have no such instructions, and there the kernel takes several times as long.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not linear or kwargs or args[1].ndim != 2 or args[1].dtype not in _16_BITS:
            return func(*args, **kwargs or {})
        inputs, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        if inputs.dtype != weight.dtype:
            return func(*args)
        exact, rows = inputs.float(), max(1, _NUMBERS_IN_CACHE // max(1, weight.shape[1]))
        sums = torch.cat([linear(exact, each.float()) for each in rows_of(weight).split(rows)], -1)
        return (sums if bias is None else sums.add_(bias)).to(weight.dtype)


def _is_quantized(folder: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # Loading says what is wrong.
        return bool(json.loads((folder / "config.json").read_bytes()).get("quantization_config"))
    return False
