"""Adds a LoRA adapter's part within the matrix products, in both directions.

PEFT writes that part out, scales it and adds it: three passes over a tensor as large as the layer's
output, and as many for the gradients. A CPU spends longer on those than on the adapter's products.
"""

import functools
from typing import Any

import torch
from torch import nn

from weightline.ml.models.parts import is_ordinary_lora


def fuse_adapters(model: Any) -> None:
    """For weights that are whole in every process, since it reads them without calling a layer."""
    from peft.tuners.lora import Linear

    for layer in model.modules():
        if type(layer) is Linear and _is_plain(layer):
            # A subclass, unlike a function set on the layer, serves a copy of the model too.
            layer.__class__ = _fused_kind()


def _is_plain(layer: Any) -> bool:
    """Not quantized, transposed, DoRA or another variant, and with no bias to train."""
    base = layer.base_layer
    if type(base) is not nn.Linear or not is_ordinary_lora(layer):
        return False
    return not any(each.requires_grad for each in base.parameters())


@functools.cache
def _fused_kind() -> type:
    from peft.tuners.lora import Linear

    def forward(layer: Any, inputs: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        names = layer.active_adapters
        is_one = len(names) == 1 and names[0] in layer.lora_A
        if is_one and not (args or kwargs or layer.disable_adapters or layer.merged):
            [name], base = names, layer.base_layer
            down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
            has_one_type = inputs.dtype == base.weight.dtype == down.dtype
            if has_one_type and not torch.is_autocast_enabled(inputs.device.type):
                dropped = layer.lora_dropout[name](inputs)
                own_inputs = None if dropped is inputs else dropped
                weights = base.weight, base.bias, down, up
                return _AdaptedLinear.apply(inputs, own_inputs, *weights, layer.scaling[name])
        return Linear.forward(layer, inputs, *args, **kwargs)

    return type("Linear", (Linear,), {"forward": forward, "__module__": Linear.__module__})


class _AdaptedLinear(torch.autograd.Function):
    """`dropped` is what the adapter reads, if that is not `inputs`."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Any,
        dropped: Any,
        weight: Any,
        bias: Any,
        down: Any,
        up: Any,
        scale: float,
    ) -> torch.Tensor:
        read = _rows(inputs if dropped is None else dropped)
        narrow = (read @ down.T).mul_(scale)
        # Not a view, which the model could not go on to change in place.
        outputs = inputs.new_empty(*inputs.shape[:-1], len(weight))
        if bias is None:
            torch.mm(_rows(inputs), weight.T, out=_rows(outputs))
        else:
            torch.addmm(bias, _rows(inputs), weight.T, out=_rows(outputs))
        _rows(outputs).addmm_(narrow, up.T)
        ctx.save_for_backward(read, narrow, weight, down, up)
        ctx.scale, ctx.shape, ctx.drops = scale, inputs.shape, dropped is not None
        return outputs

    @staticmethod
    def backward(ctx: Any, by_outputs: torch.Tensor) -> tuple[Any, ...]:
        read, narrow, weight, down, up = ctx.saved_tensors
        by_outputs = _rows(by_outputs)
        by_narrow = (by_outputs @ up).mul_(ctx.scale)
        by_inputs = by_dropped = None
        if ctx.needs_input_grad[0]:
            by_inputs = by_outputs @ weight
            if ctx.drops:
                by_dropped = (by_narrow @ down).view(ctx.shape)
            else:
                by_inputs.addmm_(by_narrow, down)
            by_inputs = by_inputs.view(ctx.shape)
        return by_inputs, by_dropped, None, None, by_narrow.T @ read, by_outputs.T @ narrow, None


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, tensor.shape[-1])
