"""Gives a model on a GPU Liger's kernels, once they have passed a trial on a small copy of it."""

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from transformers.integrations.liger import apply_liger_kernel
from transformers.utils import is_liger_kernel_available

from weightline.base.errors import InputError
from weightline.ml.models.heads import has_score_head
from weightline.ml.models.loading import is_stock
from weightline.ml.models.parts import in_experts
from weightline.ml.train.setup import Setup
from weightline.ml.train.speed_ups.architectures import LIGER
from weightline.ml.train.strategies.fsdp import compute_dtype_of

# Of each gradient's length. TF32 alone moves it by about 0.001, and another activation by 0.1.
_TOLERANCES = {torch.float32: 0.01, torch.float16: 0.02, torch.bfloat16: 0.08}
_SMALL = {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 64,
    "moe_intermediate_size": 16,
    "vocab_size": 32,
    "pad_token_id": None,
}


def use_liger_by_default(models: list[Any], arguments: Any, setup: Setup) -> None:
    """`models` are transformers' own: the one that learns, and then any reference."""
    model, work = models[0], setup.work
    is_open = setup.arguments.get("use_liger_kernel") is None and work.rank_info.uses_gpus
    if not (is_open and _can_try(model)):
        return
    patches = patches_for(model, arguments.liger_kernel_config or {})
    if fault := try_kernels(model, patches, arguments.device, compute_dtype_of(vars(arguments))):
        if work.rank_info.local_rank == 0:
            work.report.warn(f"Training without Liger's kernels, which {fault}.")
        return
    for each in models:
        _drop_hub_kernels(each)
        apply_liger_kernel(each, patches)


def check_requested_liger(model: Any, arguments: Any) -> None:
    """Under `use_liger_kernel: true` the trainer applies them, and would not try them first."""
    if not (arguments.use_liger_kernel and _can_try(model)):
        return
    given = arguments.liger_kernel_config = _sparing_wrappers(model, arguments.liger_kernel_config)
    patches = patches_for(model, given)
    if fault := try_kernels(model, patches, arguments.device, compute_dtype_of(vars(arguments))):
        raise InputError(f"Liger's kernels {fault}. Remove train.use_liger_kernel.")
    _drop_hub_kernels(model)


def _drop_hub_kernels(model: Any) -> None:
    """Or transformers would put its own choice in the place of Liger's at each `train()`."""
    model.use_kernels = False


def _can_try(model: Any) -> bool:
    is_known = is_stock(model) and model.config.model_type in LIGER
    return is_known and not has_score_head(model.config) and is_liger_kernel_available()


def has_liger(model: Any) -> bool:
    """Whether any of its modules runs Liger's code, whoever put it there."""
    homes = (getattr(each.forward, "__module__", None) or "" for each in model.modules())
    return any(home.startswith("liger_kernel.") for home in homes)


def patches_for(model: Any, given: dict[str, bool]) -> dict[str, bool]:
    """Liger's loss would replace the `forward` that holds ours or TRL's, which need no logits."""
    no_loss = {"fused_linear_cross_entropy": False, "cross_entropy": False}
    return _sparing_wrappers(model, given) | no_loss


def _sparing_wrappers(model: Any, given: dict[str, bool] | None) -> dict[str, bool]:
    """Liger would replace the `forward` of PEFT's wrapper around an MLP or around experts.

    The small copy has no such wrappers, so the trial would not show what is lost.
    """
    paths = [path for path, _ in model.named_parameters()]
    may_be_wrapped = any(in_experts(path) or ".mlp.modules_to_save." in path for path in paths)
    return (given or {}) | ({"swiglu": False, "geglu": False} if may_be_wrapped else {})


def try_kernels(
    model: Any, patches: dict[str, bool], device: torch.device, narrow: torch.dtype | None
) -> str | None:
    """What is wrong with them, if anything. It leaves no trace, and needs none of the weights."""
    # The weights' type and autocast's. Which pair a training has depends on its strategy.
    precisions: list[tuple[torch.dtype, torch.dtype | None]] = [(torch.float32, None)]
    precisions += [(narrow, None), (torch.float32, narrow)] if narrow else []
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), _restoring(sys.modules[type(model).__module__]):
        try:
            small = _small_copy(model).to(device)
            expected = [_outcome(small, *each) for each in precisions]
            apply_liger_kernel(small, patches)
            found = [_outcome(small, *each) for each in precisions]
        except Exception as error:  # Whatever Triton or Liger raises, the plain layers will do.
            return f"failed a trial ({type(error).__name__}: {error})"
    for (dtype, autocast), ours, theirs in zip(precisions, expected, found, strict=True):
        for name, plain in ours.items():
            share = (theirs.get(name, 0) - plain).norm() / plain.norm()
            if not share <= _TOLERANCES[autocast or dtype]:
                return f"changed {name} by {share:.0%} in a trial"
    return None


@contextlib.contextmanager
def _restoring(module: Any) -> Iterator[None]:
    """Liger also replaces functions and classes in the architecture's Python module."""
    before = dict(vars(module))
    try:
        yield
    finally:
        vars(module).update(before)


def _small_copy(model: Any) -> Any:
    """With the real size of a head, and random weights under which every part matters."""
    config = copy.deepcopy(model.config)
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    sizes = _SMALL | {"head_dim": head, "hidden_size": 2 * head}
    if kinds := getattr(config, "layer_types", None):
        sizes["layer_types"] = kinds[:1]
    if experts := getattr(config, "num_experts_per_tok", None):
        # Every token goes to every expert, so that rounding can't send one elsewhere.
        sizes |= dict.fromkeys(("num_experts", "num_local_experts"), experts)
    config.update(sizes)
    torch.default_generator.manual_seed(0)
    small = type(model)(config).float().eval()
    small.set_attn_implementation("eager")  # FlashAttention refuses float32.
    for parameter in small.parameters():
        is_matrix = parameter.ndim > 1
        parameter.data.normal_(*((0, parameter.shape[-1] ** -0.5) if is_matrix else (0.5, 0.1)))
    return small


def _outcome(small: Any, dtype: torch.dtype, autocast: torch.dtype | None) -> dict[str, Any]:
    """The logits of a few tokens, and the gradient of each weight."""
    weights = {
        name: each.detach().to(dtype).requires_grad_() for name, each in small.named_parameters()
    }
    tokens = (torch.arange(24, device=small.device) * 7 % _SMALL["vocab_size"]).view(2, -1)
    with torch.autocast(small.device.type, autocast, enabled=autocast is not None):
        inputs = {"input_ids": tokens, "use_cache": False}
        logits = torch.func.functional_call(small, weights, kwargs=inputs).logits.float()
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flip(1).flatten()).backward()
    return {"the logits": logits.detach()} | {
        f"the gradient of {name}": each.grad.float()
        for name, each in weights.items()
        if each.grad is not None
    }
