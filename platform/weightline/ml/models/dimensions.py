"""The sizes in a model that decide its memory and its FLOPs, read off the model itself."""

import collections
import contextlib
import itertools
import math
import re
from typing import Any

from weightline.ml.models.heads import has_score_head
from weightline.ml.models.parts import (
    in_experts,
    in_one_expert,
    in_router,
    in_tower,
    is_expert_stack,
)
from weightline.store.manifest import Record

DEFAULT_ARCHITECTURE = "nanochat"
WIDTH_PER_LAYER = 64
WIDTH_PER_HEAD = 128
MLP_RATIO = 4

_LAYER_NUMBER = re.compile(r"\.\d+\.")
_ATTENTION = re.compile(r"att(n|ention)")
_LAST_OF_A_BLOCK = ("o_proj", "out_proj", "c_proj", "dense", "down_proj", "fc2", "wo")
_DROPOUT_KEYS = ("attention_dropout", "attn_pdrop")


class Linear(Record):
    """The linear layers that have one place in each of the model's layers."""

    path: str
    """Of the first of them."""
    inputs: int
    outputs: int
    count: int

    @property
    def parameters(self) -> int:
        return self.inputs * self.outputs * self.count

    @property
    def in_attention(self) -> bool:
        return bool(_ATTENTION.search(self.path))

    @property
    def ends_block(self) -> bool:
        return self.path.rpartition(".")[2] in _LAST_OF_A_BLOCK


class Dimensions(Record):
    model_type: str = ""
    parameters: int
    layers: int
    width: int
    vocabulary: int
    heads: int
    key_value_heads: int
    head_size: int
    linears: list[Linear]
    """Without the output head."""
    normalized: int
    """Numbers for each token that pass through norms, in all layers together."""
    norm: str = "rms"
    """`layer`, `rms`, or `bare` for an RMS norm without a weight."""
    activation: str = "silu"
    tied: bool = False
    caps_logits: bool = False
    attention_dropout: bool = False
    residual_dropout: bool = False
    expert_parameters: int = 0
    active_share: float = 1.0
    """The share of the experts that one token goes through."""
    experts_per_token: int = 0
    expert_stacks: list[Linear] = []
    """The routed experts that are fused into parameters. Each expert counts as one layer."""

    @property
    def is_mixture(self) -> bool:
        return bool(self.expert_parameters) or any(in_experts(each.path) for each in self.linears)

    @property
    def has_towers(self) -> bool:
        return any(in_tower(each.path) for each in self.linears)

    @property
    def adaptable(self) -> list[Linear]:
        """What LoRA adapts by default, beside `expert_stacks`."""
        is_mixture, text = self.is_mixture, [e for e in self.linears if not in_tower(e.path)]
        return [each for each in text if not (is_mixture and in_router(each.path))]

    @property
    def head(self) -> int:
        return self.vocabulary * self.width

    @property
    def multiplied(self) -> float:
        """The parameters that each token is multiplied with."""
        in_layers = sum(each.parameters * self.share_of_tokens(each) for each in self.linears)
        return in_layers + self.expert_parameters * self.active_share + self.head

    @property
    def layer_parameters(self) -> float:
        """Of the average layer."""
        return (self.parameters - self.head * (1 if self.tied else 2)) / self.layers

    def share_of_tokens(self, linear: Linear) -> float:
        """That pass through it."""
        if in_tower(linear.path):
            return 0
        return self.active_share if in_one_expert(linear.path) else 1


def dimensions_of(model: Any) -> Dimensions:
    """Of a transformers model, on the meta device or not."""
    config = model.config.get_text_config()
    vocabulary, width = model.get_input_embeddings().weight.shape
    width = _number(config, "hidden_size") or width
    heads = _number(config, "num_attention_heads")
    norms = {path: each for path, each in model.named_modules() if "Norm" in type(each).__name__}
    head_size = _number(config, "head_dim") or width // max(heads, 1)
    groups = _number(config, "num_key_value_heads") or heads
    per_head = {"q_norm": heads * head_size, "k_norm": groups * head_size}
    experts = [each for path, each in model.named_parameters() if each.ndim == 3 and "exp" in path]
    choices = experts[0].shape[0] if experts else _experts_that_are_modules(model)
    per_token = (_number(config, "num_experts_per_tok") or 1) if choices else 0
    head = getattr(model.get_output_embeddings(), "weight", None)
    return Dimensions(
        model_type=model.config.model_type,
        parameters=model.num_parameters(),
        layers=_number(config, "num_hidden_layers") or 1,
        width=width,
        vocabulary=vocabulary,
        heads=heads,
        key_value_heads=groups,
        head_size=head_size,
        linears=_linears(model),
        normalized=sum(per_head.get(path.rpartition(".")[2], width) for path in norms),
        norm=_kind_of_norm(next(iter(norms.values()), None)),
        activation=str(_setting(config, "hidden_act", "hidden_activation", "activation_function")),
        tied=head is model.get_input_embeddings().weight or has_score_head(model.config),
        caps_logits=bool(_setting(config, "final_logit_softcapping")),
        attention_dropout=bool(_setting(config, *_DROPOUT_KEYS)),
        residual_dropout=bool(_setting(config, "resid_pdrop", "hidden_dropout", "dropout")),
        expert_parameters=sum(each.numel() for each in experts),
        active_share=min(1.0, per_token / choices) if choices else 1.0,
        experts_per_token=per_token,
        expert_stacks=_expert_stacks(model),
    )


def dimensions_at_depth(depth: int, vocabulary: int) -> Dimensions:
    """What `dimensions_of` gives for `model.depth` alone, without seconds of importing."""
    width = WIDTH_PER_LAYER * depth
    sizes = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    sizes |= {"mlp.fc1": (width, MLP_RATIO * width), "mlp.fc2": (MLP_RATIO * width, width)}
    return Dimensions(
        model_type=DEFAULT_ARCHITECTURE,
        parameters=nanochat_parameters(depth, vocabulary),
        layers=depth,
        width=width,
        vocabulary=vocabulary,
        heads=heads_for(width),
        key_value_heads=heads_for(width),
        head_size=width // heads_for(width),
        linears=[
            Linear(path=f"model.layers.0.{name}", inputs=inputs, outputs=outputs, count=depth)
            for name, (inputs, outputs) in sizes.items()
        ],
        normalized=(4 * depth + 1) * width,
        norm="bare",
        activation="relu2",
        caps_logits=True,
    )


def heads_for(width: int) -> int:
    """The fewest heads of at most 128 dimensions. Rotary positions need an even head size."""
    fewest = math.ceil(width / WIDTH_PER_HEAD)
    multiple = 1 if width % 2 else 2
    return next(heads for heads in itertools.count(fewest) if width % (heads * multiple) == 0)


def nanochat_parameters(depth: int, vocab_size: int) -> int:
    width = WIDTH_PER_LAYER * depth
    return 2 * vocab_size * width + depth * (4 + 2 * MLP_RATIO) * width**2


def _linears(model: Any) -> list[Linear]:
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    alike: dict[tuple[str, int, int], list[str]] = collections.defaultdict(list)
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and _LAYER_NUMBER.search(path):
            outputs = module.nf if isinstance(module, Conv1D) else module.out_features
            inputs = module.weight.numel() // max(outputs, 1)
            alike[_LAYER_NUMBER.sub(".", path), inputs, outputs].append(path)
    return [
        Linear(path=paths[0], inputs=inputs, outputs=outputs, count=len(paths))
        for (_, inputs, outputs), paths in alike.items()
    ]


def _experts_that_are_modules(model: Any) -> int:
    """In one layer."""
    from torch import nn

    lists = (
        module
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and in_one_expert(f"{path}.0.weight")
    )
    return len(next(lists, ()))


def _expert_stacks(model: Any) -> list[Linear]:
    alike: dict[tuple[str, tuple[int, ...]], list[str]] = collections.defaultdict(list)
    for path, parameter in model.named_parameters():
        if is_expert_stack(path, parameter.shape):
            alike[_LAYER_NUMBER.sub(".", path), tuple(parameter.shape)].append(path)
    return [
        Linear(path=paths[0], inputs=inputs, outputs=outputs, count=experts * len(paths))
        for (_, (experts, outputs, inputs)), paths in alike.items()
    ]


def _kind_of_norm(norm: Any) -> str:
    if "RMS" not in type(norm).__name__:
        return "layer"
    return "bare" if getattr(norm, "weight", None) is None else "rms"


def _setting(config: Any, *keys: str) -> Any:
    for key in keys:
        with contextlib.suppress(Exception):  # Also raised for a value that differs by layer.
            if value := getattr(config, key):
                return value
    return None


def _number(config: Any, key: str) -> int:
    value = _setting(config, key)
    value = max(value) if isinstance(value, list | tuple) else value
    return value if isinstance(value, int) else 0
