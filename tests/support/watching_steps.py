"""What a rank of `support.gangs` can train inside, to see what it holds and sends in its steps."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from transformers import AttentionInterface, TrainerCallback
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from weightline.ml.train import loop
from weightline.ml.train.library_internals import local_share


@contextlib.contextmanager
def weights_and_gradients():
    seen, verify = SimpleNamespace(reductions=[]), loop.verify_strategy

    def watching(trainer, *others):
        verify(trainer, *others)
        trainer.add_callback(_Watch(trainer, seen))
        _note_reductions(trainer, seen.reductions)

    with mock.patch.object(loop, "verify_strategy", watching):
        yield seen


@contextlib.contextmanager
def under_flash_attentions_check():
    AttentionInterface.register("sdpa", attend_in_16_bits)
    with weights_and_gradients() as seen:
        yield seen
    assert AttentionInterface()["sdpa"] is attend_in_16_bits, "the training replaced the check"


def attend_in_16_bits(module, query, key, value, *others, **named):
    # transformers casts for FlashAttention to autocast's type, or else to the weights' own.
    if not torch.is_autocast_enabled("cpu") and query.dtype == torch.float32:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    return sdpa_attention_forward(module, query, key, value, *others, **named)


class _Watch(TrainerCallback):
    def __init__(self, trainer, seen):
        self.trainer, self.seen, self.computed_with = trainer, seen, set()
        for module in trainer.model.modules():
            module.register_forward_pre_hook(
                lambda module, _: self.computed_with.update(module.parameters(recurse=False))
            )

    def on_train_begin(self, *_, **__):
        trainer, seen = self.trainer, self.seen
        seen.start, seen.history = self.trained(), trainer.state.log_history
        seen.searches = getattr(trainer.model_wrapped, "find_unused_parameters", None)
        held = [(each.requires_grad, each.dtype) for each in trainer.model.parameters()]
        seen.frozen_dtypes = {dtype for is_trained, dtype in held if not is_trained}
        if reference := getattr(trainer, "ref_model", None):
            units = [each for each in reference.modules() if hasattr(each, "reshard")]
            seen.reference_units = len(units)

    def on_substep_end(self, *_, **__):
        """Autograd leaves gradients on the tensors that the layers computed with."""
        tensors = {*self.computed_with, *self.trainer.model.parameters()}
        gradients = [local_share(each.grad) for each in tensors if each.grad is not None]
        self.seen.gradients_held = sum(each.numel() for each in gradients)
        self.seen.gradient_dtypes = {each.dtype for each in gradients}

    def on_optimizer_step(self, *_, **__):
        self.seen.end = self.trained()

    def trained(self):
        """As arrays, since a tensor would be sent back as memory that ends with its process."""
        named = self.trainer.model.named_parameters()
        return {name: self.whole(p).numpy().copy() for name, p in named if p.requires_grad}

    def whole(self, parameter):
        if self.trainer.is_deepspeed_enabled:
            from deepspeed.utils import safe_get_full_fp32_param

            return safe_get_full_fp32_param(parameter).detach()
        return getattr(parameter, "full_tensor", parameter.detach)().detach()


def _note_reductions(trainer, reductions):
    backward = trainer.accelerator.backward

    def noting(name):
        collective = getattr(dist, name)

        def call(*args, **kwargs):
            tensor = args[0] if args else kwargs.get("output", kwargs.get("tensor"))
            if tensor.numel() > 1:
                reductions.append((name, tensor.dtype, trainer.accelerator.sync_gradients))
            return collective(*args, **kwargs)

        return mock.patch.object(dist, name, call)

    def watched_backward(*args, **kwargs):
        with noting("all_reduce"), noting("reduce_scatter_single"):
            backward(*args, **kwargs)

    trainer.accelerator.backward = watched_backward
