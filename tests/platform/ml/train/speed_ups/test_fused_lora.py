import pytest
import torch
from peft import LoraConfig, get_peft_model

from support.architectures import assert_alike, gradients, some_tokens, tiny
from weightline.ml.train.speed_ups.fused_lora import fuse_adapters

TOKENS = some_tokens(3, 12)


def adapted(is_fused, model_type="qwen2", **lora):
    settings = {"target_modules": "all-linear", "init_lora_weights": False, "lora_alpha": 3} | lora
    base = tiny(model_type)
    for name, parameter in base.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    model = get_peft_model(base, LoraConfig(**settings)).train()
    if is_fused:
        fuse_adapters(model)
    return model


def outcome(model, in_bf16=False):
    """Also how many products were the fused one."""
    torch.manual_seed(0)
    with torch.autocast("cpu", enabled=in_bf16):
        loss = model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        nodes.add(node := waiting.pop())
        waiting += [each for each, _ in node.next_functions if each and each not in nodes]
    loss.backward()
    fused = sum("AdaptedLinear" in node.name() for node in nodes)
    return {"loss": loss.detach()} | gradients(model), fused


@pytest.mark.parametrize(
    ("settings", "is_fused"),
    [
        ({}, True),
        ({"lora_dropout": 0.3}, True),
        ({"use_rslora": True, "rank_pattern": {"q_proj": 2}}, True),
        ({"model_type": "phi3"}, True),
        ({"use_dora": True}, False),
        ({"model_type": "phi", "lora_bias": True}, False),
        ({"model_type": "phi", "bias": "all"}, False),
        ({"model_type": "gpt2", "fan_in_fan_out": True}, False),
    ],
    ids=str,
)
def test_the_loss_and_its_gradients_are_pefts(settings, is_fused):
    ours, fused = outcome(adapted(True, **settings))

    assert_alike(ours, outcome(adapted(False, **settings))[0])
    assert bool(fused) == is_fused


def test_recomputed_layers_give_the_same():
    model = adapted(True, lora_dropout=0.3)
    model.activation_checkpointing_enable()

    assert_alike(outcome(model)[0], outcome(adapted(False, lora_dropout=0.3))[0])


def test_autocast_is_left_to_peft():
    assert outcome(adapted(True), in_bf16=True)[1] == 0


@torch.no_grad()
def test_an_adapter_that_is_off_or_merged_is_not_added():
    model, plain = adapted(True), adapted(False)
    with model.disable_adapter(), plain.disable_adapter():
        assert torch.equal(model(TOKENS).logits, plain(TOKENS).logits)

    model.merge_adapter()

    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits, atol=1e-4, rtol=0)
