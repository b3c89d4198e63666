"""Copies of a model's matrices that suit a CPU when it generates, with LoRA's adapter added in.

A product with a few rows spends much of its time on rearranging the matrix, for every token anew.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from weightline.ml.models.parts import is_ordinary_lora
from weightline.ml.train.library_internals import packed_linear
from weightline.ml.train.workload import FEWEST_PASSES_TO_PACK, MOST_PACKED_BYTES


@contextlib.contextmanager
def packed_weights(model: Any, passes: int) -> Iterator[None]:
    """For that many passes without gradients. The model's own weights stay as they are."""
    with contextlib.ExitStack() as stack:
        if passes >= FEWEST_PASSES_TO_PACK and _has_packed_products():
            room = MOST_PACKED_BYTES
            for layer in _layers(model):
                if (room := room - layer.weight.nbytes) >= 0:
                    stack.enter_context(_packing(layer))
        yield


def _has_packed_products() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and torch.backends.mkldnn.is_available()


def _layers(module: Any) -> Iterator[Any]:
    if _is_plain(module) or _is_plainly_adapted(module):
        yield module
    elif not hasattr(module, "base_layer"):  # Another kind of adapter may swap its layer's weight.
        for child in module.children():
            yield from _layers(child)


def _is_plain(layer: Any) -> bool:
    """In 16 bits, adding the adapter would round a small one away."""
    return type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32


def _is_plainly_adapted(layer: Any) -> bool:
    if not hasattr(layer, "base_layer"):
        return False
    from peft.tuners.lora import Linear

    if not (isinstance(layer, Linear) and _is_plain(layer.base_layer)):
        return False
    drops = any(each.training and getattr(each, "p", 0) for each in layer.lora_dropout.values())
    return is_ordinary_lora(layer) and not (drops or layer.merged or layer.disable_adapters)


@contextlib.contextmanager
def _packing(layer: Any) -> Iterator[None]:
    """The copy is made when it is first needed, which under autocast is never."""
    plain, was_replaced = layer.forward, "forward" in vars(layer)
    packed: Callable[[torch.Tensor], torch.Tensor] | None = None

    def forward(inputs: torch.Tensor) -> torch.Tensor:
        nonlocal packed
        if inputs.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return plain(inputs)
        packed = packed or packed_linear(_whole_weight(layer), layer.bias)
        return packed(inputs)

    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward
        if was_replaced:
            layer.forward = plain


def _whole_weight(layer: Any) -> torch.Tensor:
    weight = layer.weight
    for name in getattr(layer, "active_adapters", ()):
        if name in layer.lora_A:
            down, up = layer.lora_A[name].weight.float(), layer.lora_B[name].weight.float()
            weight = weight.addmm(up, down, alpha=layer.scaling[name])
    return weight
