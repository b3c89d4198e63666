"""`optim: muon`: torch's Muon for the matrices in the layers, and AdamW for the rest.

Orthogonalizing costs the same at any batch size, so it shows only in small batches.
"""

import contextlib
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from weightline.ml.models.heads import output_layer
from weightline.ml.train.device import cpu_has_bf16


def make_muon(trainer: Any) -> torch.optim.Optimizer:
    model, given = trainer.model, trainer.args
    tables = [each for each in model.modules() if isinstance(each, torch.nn.Embedding)]
    ends = {id(p) for each in (*tables, output_layer(model)) for p in each.parameters()}
    decaying = set(trainer.get_decay_parameter_names(model))
    matrices: list[Any] = []
    decayed: list[Any] = []
    spared: list[Any] = []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if parameter.ndim == 2 and id(parameter) not in ends:
            matrices.append(parameter)
        else:
            (decayed if name in decaying else spared).append(parameter)
    shared = {"lr": given.learning_rate, "weight_decay": given.weight_decay}
    parts: list[torch.optim.Optimizer] = []
    if matrices:
        # Scaled to the size of AdamW's updates, so that one learning rate serves both.
        parts.append(torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **shared))
    rest: list[dict[str, Any]] = [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]
    # FSDP can't restore an empty group, and an adapter has nothing but matrices.
    if groups := [group for group in rest if group["params"]]:
        moments = {"betas": (given.adam_beta1, given.adam_beta2), "eps": given.adam_epsilon}
        parts.append(torch.optim.AdamW(groups, fused=True, **moments, **shared))
    return Combined(*parts, slow_bf16=given.use_cpu and not cpu_has_bf16())


class Combined(torch.optim.Optimizer):
    """Optimizers of separate parameters, which a schedule and a checkpoint see as one."""

    def __init__(self, *parts: torch.optim.Optimizer, slow_bf16: bool) -> None:
        groups = [group for part in parts for group in part.param_groups]
        super().__init__(groups, {"lr": parts[0].defaults["lr"]})  # Some schedules read it.
        self._parts = parts
        self._precision = _Float32ForBfloat16 if slow_bf16 else contextlib.nullcontext

    def step(self, closure: None = None) -> None:
        groups = iter(self.param_groups)
        for part in self._parts:
            # Loading a checkpoint replaces both.
            part.state, part.param_groups = self.state, [next(groups) for _ in part.param_groups]
            with self._precision():
                part.step()


class _Float32ForBfloat16(TorchFunctionMode):
    """Muon multiplies in bf16, which a CPU without it does many times slower than in 32 bits."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.bfloat16:
            return args[0].to(torch.float32, copy=True)
        return func(*args, **(kwargs or {}))
