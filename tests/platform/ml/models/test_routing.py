"""The export's check on a mixture of experts, where rounding may choose another expert."""

import copy

import pytest
import torch

from support.families import tiny_model
from weightline.ml.models.probe import compare_with_probe, record_probe

MIXTURES = ["Qwen3 MoE", "gpt-oss", "DeepSeek V3"]


def routers(model):
    ends = ("mlp.gate.weight", "router.weight")
    return [each.data for name, each in model.named_parameters() if name.endswith(ends)]


def mixture(family):
    """Its experts matter, and tie in pairs, so that each token's one choice is open."""
    model = tiny_model(family, num_experts_per_tok=1, initializer_range=0.2).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("router.bias"):
            parameter.data.zero_()
    for router in routers(model):
        router.normal_(std=0.2)
        router[1::2] = router[::2]
    return model


def without_choices(probe):
    """As release 0.1.0 recorded it."""
    return {name: probe[name] for name in ("input_ids", "columns", "logits", "epsilon")}


@pytest.mark.parametrize("family", MIXTURES)
def test_a_near_tie_that_falls_the_other_way_is_no_fault(family):
    trained = mixture(family)
    probe, elsewhere = record_probe(trained, 272), copy.deepcopy(trained)
    for router in routers(elsewhere):
        router += 1e-6 * torch.randn_like(router)

    assert compare_with_probe(elsewhere, probe).agrees
    assert not compare_with_probe(elsewhere, without_choices(probe)).agrees
    assert compare_with_probe(trained, without_choices(probe)).max_error == 0


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_router_is_still_found(family, dtype):
    model = mixture(family).to(dtype)
    probe = record_probe(model, 272)
    for router in routers(model):
        router.copy_(router.flip(0))

    assert not compare_with_probe(model, probe).agrees
