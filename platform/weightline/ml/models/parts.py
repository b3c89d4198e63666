"""Which part of a model a module or tensor belongs to, by its path."""

import re
from collections.abc import Sequence
from typing import Any

TOWER = (
    r"([^\W\d]\w*\.)*(\w*_)?"
    r"(vision|visual|vit|image|video|audio|speech|projector|connector|aligner|perceiver)"
    r"(_\w*)?(\..*)?"
)
"""A pattern for whole paths: the encoders of pictures and sound, which text never reaches."""
EMBEDDING = r"(embed_tokens|wte|embed_in|(word_|tok_)?embeddings?)"
HEAD = r"(lm_head|embed_out)"

_WRAPPERS = re.compile(
    r"^((model|language_model|text_model|transformer|gpt_neox|decoder|backbone)\.)+"
)
_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")
_EXPERTS = re.compile(r"expert|moe")
_ONE_EXPERT = re.compile(r"experts?[._]\d+\.")


def bare_name(tensor: str) -> str:
    """Without the wrappers that differ between a family's classes and between their versions."""
    return _WRAPPERS.sub("", tensor)


def in_tower(path: str) -> bool:
    return bool(re.fullmatch(TOWER, path))


def in_router(path: str) -> bool:
    """Ask it only of a mixture. Other models have gates that route nothing."""
    return bool(_ROUTER.search(path))


def in_experts(path: str) -> bool:
    return bool(_EXPERTS.search(path)) and not in_tower(path)


def in_one_expert(path: str) -> bool:
    """Of a mixture whose experts are modules, and not fused."""
    return bool(_ONE_EXPERT.search(path))


def sharded_axis(shape: Sequence[int], shards: int) -> int:
    """Where FSDP cuts a tensor. It pads uneven rows: 8 experts on 64 ranks would become 64."""
    return int(len(shape) == 3 and shape[0] % shards != 0 and shape[1] % shards == 0)


def is_expert_stack(path: str, shape: tuple[int, ...]) -> bool:
    """Whether a parameter holds one matrix for each routed expert."""
    return len(shape) == 3 and in_experts(path)


def rank_multiple(path: str) -> int:
    """A stack that fuses two projections gets an adapter's rank for each, as in PEFT."""
    return 2 if path.endswith(".gate_up_proj") else 1


def is_named(wanted: str | list[str] | None, path: str) -> bool:
    """PEFT's rule: a text is a pattern, and a list holds the ends of paths."""
    if isinstance(wanted, str):
        return wanted == "all-linear" or bool(re.fullmatch(wanted, path))
    return any(f".{path}".endswith(f".{name}") for name in wanted or [])


def is_ordinary_lora(layer: Any) -> bool:
    """Whether a LoRA layer only adds the product of its two matrices: no DoRA, variant or bias."""
    return not (layer.lora_variant or any(layer.lora_bias.values()))
