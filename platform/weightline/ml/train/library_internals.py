"""Every private or undocumented name of a training library that weightline relies on.

None has a public counterpart. test_library_internals.py fails when a library changes one.
Every rank imports this, also for a stage that needs no torch, so it stays light.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def collectives_entered() -> int | None:
    """When a gang hangs, the rank that has entered the fewest is the one being waited for."""
    try:
        return sys.modules["torch.distributed"].group.WORLD._get_sequence_number_for_group()
    except (KeyError, AttributeError, RuntimeError):  # There is no process group, or not yet.
        return None


def attention_of(model: Any) -> str:
    """The implementation that transformers chose. It has a public setter, but no getter."""
    return model.config.get_text_config()._attn_implementation


def remove_autocast(model: Any) -> None:
    """accelerate's public `unwrap_model` would also strip the decorators of the model's own."""
    model.forward = getattr(model, "_original_forward", model.forward)


def configure_compiler(fall_back_to_eager: bool, shapes_vary: bool) -> None:
    """The environment variables for these are read once, when transformers imports torch."""
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor
    from torch.fx.experimental import _config as shapes

    inductor.deterministic = True  # Or timings would choose the order of sums.
    inductor.compile_threads = 1  # A pool of processes takes longer to start than a layer needs.
    dynamo.suppress_errors = fall_back_to_eager  # It then warns, and runs uncompiled.
    dynamo.optimize_ddp = False  # It would cut each layer into pieces.
    dynamo.recompile_limit = 32  # For kinds of layers, with and without a mask, and single rows.
    shapes.use_duck_shape = False  # Sizes that are equal in one batch need not be in the next.
    # These choose the order of a sum by the first batch's size, which is another after a resume.
    inductor.split_reductions = inductor.triton.mix_order_reduction = not shapes_vary
    inductor.batch_invariant = shapes_vary


def packed_linear(weight: "torch.Tensor", bias: "torch.Tensor | None") -> Callable[[Any], Any]:
    """A linear layer for CPUs, with a copy of `weight` in oneDNN's layout. It has no gradient."""
    import torch

    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 8)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")


def skip_shared_memory_op() -> None:
    """On CPUs DeepSpeed would compile it, only to speed up inference."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def is_zero3_sharded(parameter: Any) -> bool:
    return hasattr(parameter, "ds_tensor")


def whole_shape(parameter: Any) -> "torch.Size":
    """ZeRO-3 empties a parameter, and notes the shape that it had."""
    return getattr(parameter, "ds_shape", parameter.shape)


def local_share(parameter: Any) -> "torch.Tensor":
    """What this rank holds of it: ZeRO-3 keeps that in `ds_tensor`, and FSDP behind `to_local`."""
    held = getattr(parameter, "ds_tensor", parameter)
    return getattr(held, "to_local", held.detach)()


def layer_classes_of(model: Any) -> set[str]:
    """The names of the modules that a model wants kept in one piece. Remote code has them too."""
    return set(model._no_split_modules or ())


def settle_fsdp_dtypes(model: Any) -> None:
    """FSDP would do it in the first pass, and find nothing to reduce if the adapter is off then."""
    model._get_fsdp_state()._lazy_init()
