"""A tiny random model of any architecture that a speed-up lists."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.families import tiny_model

VOCABULARY = 40
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "initializer_range": 0.3,  # Logits large enough for a cap or a scale to matter.
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 8, "output_router_logits": True}
_BALANCED = _ROUTED | {"router_aux_loss_coef": 0.5, "num_experts": 4, "num_local_experts": 4}
_GROUPED = {
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_WINDOW = {"sliding_window": 3}
_BOTH_KINDS = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_OWN = {
    "deepseek_v3": _GROUPED | _LATENT | {"num_key_value_heads": 2, "v_head_dim": 4},
    "gemma2": _BOTH_KINDS | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
    "gemma3_text": _BOTH_KINDS | {"final_logit_softcapping": 2.0},
    "glm4_moe": _GROUPED,
    "gpt_oss": _BALANCED,
    "granite": {"logits_scaling": 4.0},
    "mistral": _WINDOW,
    "mixtral": _BALANCED | _WINDOW,
    "olmo3": _BOTH_KINDS,
    "olmoe": _BALANCED,
    "phi3": _WINDOW,
    "qwen2": _BOTH_KINDS | {"use_sliding_window": True},
    "qwen2_moe": _BALANCED | {"shared_expert_intermediate_size": 8},
    "qwen3_moe": _BALANCED,
}
_WITH_TOWERS = {"gemma3": "Gemma 3", "mistral3": "Mistral 3"}


def tiny(model_type, **changes):
    """In eval mode, so that no dropout tells two copies apart."""
    if model_type in _WITH_TOWERS:
        return tiny_model(_WITH_TOWERS[model_type]).eval()
    config = AutoConfig.for_model(model_type, **_SIZES | _OWN.get(model_type, {}) | changes)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


def some_tokens(*shape):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(1))


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_alike(ours, theirs, share=1e-4):
    """Of two dictionaries of tensors, some of which may be zero but for rounding."""
    assert ours.keys() == theirs.keys()
    floor = 1e-2 * max(each.norm() for each in theirs.values())
    for name, expected in theirs.items():
        assert (ours[name] - expected).norm() <= share * max(expected.norm(), floor), name
