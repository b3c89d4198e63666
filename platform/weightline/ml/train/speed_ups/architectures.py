"""The architectures that each speed-up is known to be right for. The tests try every entry.

`plan` imports this, so it stays light.
"""

from collections.abc import Mapping
from typing import Any

from weightline.ml.models.parts import is_named
from weightline.ml.train.workload import Workload

_DENSE = "gemma gemma3_text granite llama mistral olmo2 olmo3 phi3 qwen2 qwen3 smollm3"
_EXPERTS = "mixtral qwen3_moe"
_WITHOUT_LIGER = "cohere deepseek_v3 glm4_moe gpt2 nanochat olmoe phi qwen2_moe"

SLICED = frozenset(f"{_DENSE} {_EXPERTS} {_WITHOUT_LIGER} gemma2 gpt_oss".split())
"""Their logits are those of one linear layer, scaled or capped at most."""

FLATTENED = SLICED | {"gemma3", "mistral3"}
"""Their layers take a token's place from `position_ids`, and only attention mixes tokens."""

LIGER = frozenset(f"{_DENSE} {_EXPERTS} gemma2".split())
"""Liger has kernels for them, and a model of one small layer has all the parts that it patches."""


def is_flat(work: Workload) -> bool:
    """Whether a micro-batch is one row, which has a prompt once for all its answers."""
    is_known = work.dimensions.model_type in FLATTENED
    return work.cost.flattens and is_known and not work.eager_attention


def can_slice(
    model_type: str, lora: Mapping[str, Any] | None, arguments: Mapping[str, Any]
) -> bool:
    """Whether pretraining takes its loss in slices. If a recipe asks for Liger, that takes it."""
    targets = (lora or {}).get("target_modules")
    adapts_head = targets != "all-linear" and is_named(targets, "lm_head")
    has_other_loss = arguments.get("use_liger_kernel") or arguments.get("label_smoothing_factor")
    return model_type in SLICED and not adapts_head and not has_other_loss
