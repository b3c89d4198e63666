"""Takes pretraining's loss in slices of the batch, so that the whole logits never exist.

torch's `linear_cross_entropy` can't cap logits, as nanochat's model does, and TRL's fused head
computes them twice.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers.modeling_outputs import CausalLMOutput

from weightline.ml.train.workload import tokens_per_slice

_IGNORED = -100


class _Shaping(NamedTuple):
    """What a model does to its head's output, in this order."""

    scale: float
    cap: float | None

    @classmethod
    def of(cls, config: Any) -> "_Shaping":
        scale = getattr(config, "logit_scale", 1.0) if config.model_type == "cohere" else 1.0
        scale /= config.logits_scaling if config.model_type == "granite" else 1.0
        return cls(scale, getattr(config, "final_logit_softcapping", None))


def slice_loss(model: Any) -> None:
    """Calls with `labels` now return the loss and no logits, which are the largest tensor by far.

    `model` is transformers' own, for which `can_slice` holds. PEFT and sharding may come later.
    """
    whole, shaping = model.forward, _Shaping.of(model.config)

    @functools.wraps(whole)  # Trainer reads the signature.
    def forward(
        input_ids: Any = None, labels: Any = None, num_items_in_batch: Any = None, **others: Any
    ) -> Any:
        if labels is None:
            return whole(input_ids=input_ids, **others)
        targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=_IGNORED).flatten()
        count = (targets >= 0).sum() if num_items_in_batch is None else num_items_in_batch

        def loss_of(hidden: Any, weight: Any, bias: Any) -> torch.Tensor:
            states, trains = hidden.flatten(0, 1), torch.is_grad_enabled()
            return _SummedLoss.apply(states, weight, bias, targets, shaping, trains) / count

        with _in_place_of_logits(model.get_output_embeddings(), loss_of) as losses:
            outputs = whole(input_ids=input_ids, **others | {"use_cache": False})
        [loss] = losses
        if (balance := getattr(outputs, "aux_loss", None)) is not None:
            loss = loss + model.router_aux_loss_coef * balance
        return CausalLMOutput(loss=loss)

    model.forward = forward


@contextlib.contextmanager
def _in_place_of_logits(head: Any, loss_of: Callable[..., Any]) -> Iterator[list[Any]]:
    """The head itself computes the loss, since ZeRO-3 gathers its weight only while it is called.

    The list gets what it returns, before the model scales or caps that as if it were logits.
    """
    copies = getattr(head, "modules_to_save", None)
    layer = copies[head.active_adapters[0]] if copies else head
    # With trained token rows, PEFT merges them into `weight`, and hides the bias.
    has_bias = getattr(layer, "original_module", layer)
    losses: list[Any] = []
    own = vars(layer).get("forward")
    layer.forward = lambda hidden: loss_of(hidden, layer.weight, has_bias.bias)
    try:
        with head.register_forward_hook(lambda _head, _inputs, loss: losses.append(loss)):
            yield losses
    finally:
        del layer.forward
        if own:
            layer.forward = own


class _SummedLoss(torch.autograd.Function):
    """Each slice's gradients are taken while its logits are at hand, so none is kept or redone."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Any, head: Any, bias: Any, targets: Any, shaping: _Shaping, trains: bool
    ) -> torch.Tensor:
        device = hidden.device.type
        autocast = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if autocast else head.dtype
        weight, size = head.to(dtype), tokens_per_slice(len(head), hidden.is_cuda)
        total = hidden.new_zeros((), dtype=torch.float32)
        for_hidden, for_head, for_bias = (trains and each for each in ctx.needs_input_grad[:3])
        by_hidden = torch.empty_like(hidden) if for_hidden else None
        by_head = torch.zeros_like(head, dtype=torch.float32) if for_head else None
        by_bias = torch.zeros_like(bias, dtype=torch.float32) if for_bias else None
        for start in range(0, len(hidden), size):
            part = slice(start, start + size)
            counts = targets[part, None] >= 0
            states = hidden[part].to(dtype) * counts
            logits = torch.nn.functional.linear(states, weight, bias)
            losses, by_logits = _score(logits, targets[part, None] * counts, shaping)
            total += (losses * counts).sum()
            if by_hidden is not None:
                by_hidden[part] = by_logits @ weight * counts
            if by_head is not None and dtype == torch.float32:
                by_head.addmm_(by_logits.T, states)
            elif by_head is not None:
                by_head += by_logits.T @ states
            if by_bias is not None:
                by_bias += by_logits.mul_(counts).sum(0, dtype=torch.float32)
            del logits, by_logits  # Or they would live on beside the next slice's.
        ctx.save_for_backward(by_hidden, by_head, by_bias)
        ctx.scale = shaping.scale
        return total

    @staticmethod
    def backward(ctx: Any, by_total: torch.Tensor) -> tuple[Any, ...]:
        scale = by_total * ctx.scale
        scaled = (each if each is None else each.mul_(scale) for each in ctx.saved_tensors)
        return *scaled, None, None, None


def _score(logits: Any, targets: Any, shaping: _Shaping) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's loss, and its gradient by the scaled logits, which it overwrites."""
    scores, cap = logits.float(), shaping.cap
    if shaping.scale != 1:
        scores.mul_(shaping.scale)
    if cap:
        squashed = scores.div_(cap).tanh_()
        scores = squashed * cap
    torch.log_softmax(scores, -1, out=scores)
    picked = scores.gather(-1, targets)
    gradient = scores.exp_().scatter_(-1, targets, picked.expm1())
    if cap:
        gradient.addcmul_(gradient, squashed.square_(), value=-1)
    return -picked, gradient.to(logits.dtype)
