"""All that decides what one training step needs, in a form that is cheap to vary."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from weightline.ml.models.dimensions import Dimensions, Linear
from weightline.ml.models.parts import in_tower, is_named, rank_multiple
from weightline.recipe.compute import is_fsdp, shards_weights
from weightline.store.manifest import Record

# A CPU's slice should stay in its cache. A GPU's should be large enough to keep it busy.
_LOGITS_ON_CPU, _LOGITS_ON_GPU = 1 << 20, 1 << 28
_FEWEST_TOKENS = 512
_LOGITS_KEPT = 1 << 27
# A CPU gains nothing from more at once: in tokens, or for a small model in numbers between layers.
_TOKENS_IN_A_PASS, _STATES_IN_A_PASS = 1024, 1 << 24
SLICE_COPIES = 8
"""Of a slice's logits, while two models' distributions over it are compared."""
FEWEST_PASSES_TO_PACK, MOST_PACKED_BYTES = 32, 2 << 30
"""A CPU generates from copies of the matrices, if it writes enough tokens to repay them."""
# NF4 keeps a 32-bit scale for every 64 weights.
FOUR_BIT_BYTES = 0.5 + 4 / 64


@dataclass(frozen=True)
class Cost:
    """What an objective does with each row of a batch. The defaults are for windows of text."""

    is_padded: bool = False
    """Whether rows differ in length. Attention then needs a mask, and the loss is TRL's."""
    flattens: bool = False
    """Whether it lays them end to end, where the model allows that, and so needs no mask."""
    takes_passes: bool = False
    """Whether it cuts such a row to `tokens_per_pass`."""
    sequences_per_row: int = 1
    has_reference: bool = False
    """Whether a frozen model scores each sequence too."""
    keeps_reference_scores: bool = False
    """Whether it does so in the first epoch only."""
    further_passes: int = 0
    """Those of the trained model that need no gradients."""
    generates: bool = False
    has_logits: bool = True
    """False where the model gives one score for a whole sequence."""
    uses: int = 1
    """How often a sequence is trained on, once it has been written and has had those passes."""
    whole_logits: int = 0
    """How many copies of all tokens' logits its loss holds, if it does not go by tiles."""
    writer: str | None = None
    """The further model that generates too, if one does."""

    @property
    def reference_passes(self) -> int:
        return int(self.has_reference)


@dataclass(frozen=True)
class Frozen:
    """A further model, which reads each sequence once. It is never held in four bits."""

    dimensions: Dimensions
    is_sharded: bool = True


@dataclass(frozen=True)
class Workload:
    dimensions: Dimensions
    length: int
    """The longest sequence, with what the model adds to it."""
    global_batch: int
    micro_batch: int = 1
    cost: Cost = Cost()
    dtype: str = "float32"
    lora: Mapping[str, Any] | None = None
    trains_token_rows: bool = False
    """Whether the adapter has rows of the embedding and the head."""
    four_bit: bool = False
    eager_attention: bool = False
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The trainer's, by their names."""
    strategy: str = "ddp"
    offloads_weights: bool = False
    nodes: int = 1
    processes_per_node: int = 1
    on_gpu: bool = True
    has_bf16: bool = True
    vllm: str | None = None
    """Where completions come from, if from vLLM: `server` or `colocate`."""
    completion_length: int = 0
    """The part of `length` that the model writes."""
    repeated_share: float = 0.0
    """For each token of the rows, how many more there are if each answer has its own prompt."""
    epochs: float = 1.0
    kept_for_more_steps: Literal["last", "earlier"] | None = None
    """Which checkpoint a longer training would go on from."""
    further_models: Mapping[str, Frozen] = field(default_factory=dict)

    @property
    def processes(self) -> int:
        return self.nodes * self.processes_per_node

    @property
    def share(self) -> int:
        """Sequences for each process and step."""
        return max(1, self.global_batch // self.processes)

    @property
    def tokens_at_once(self) -> int:
        return self.micro_batch * self.length * self.cost.sequences_per_row

    @property
    def recomputes(self) -> bool:
        return recomputes(self.arguments)

    @property
    def zero_stage(self) -> int | None:
        return int(self.strategy[4]) if self.strategy.startswith("zero") else None

    @property
    def offloads_optimizer(self) -> bool:
        return self.strategy.endswith("-offload")

    @property
    def is_fsdp(self) -> bool:
        return is_fsdp(self.strategy)

    @property
    def shards_weights(self) -> bool:
        return shards_weights(self.strategy)

    @property
    def shards(self) -> int:
        """Among how many processes whatever the strategy shards is split."""
        return self.processes_per_node if self.strategy == "hsdp" else self.processes

    @property
    def mixed_precision(self) -> bool:
        on_cpu = self.dtype == "bfloat16" and trains_loaded_weights(self.lora)
        bf16 = self.arguments.get("bf16", self.has_bf16 if self.on_gpu else on_cpu)
        return bool(bf16 or self.arguments.get("fp16"))

    @property
    def stored_bytes(self) -> int:
        """Of a weight as it is loaded."""
        return 2 if self.dtype == "bfloat16" else 4

    @property
    def weight_bytes(self) -> int:
        """Of a weight between steps. DeepSpeed casts the model to the precision of its sums."""
        return self.compute_bytes if self.zero_stage is not None else self.stored_bytes

    @property
    def trained_bytes(self) -> int:
        """The same for a weight that is trained, and for its gradient."""
        return 4 if self.zero_stage is None else self.weight_bytes

    @property
    def compute_bytes(self) -> int:
        """Of a matrix product's result."""
        return 2 if self.mixed_precision else self.layer_bytes

    @property
    def stream_bytes(self) -> int:
        """Of the residual stream. Only under ddp does it stay wider than the products."""
        return self.layer_bytes if self.strategy == "ddp" else self.compute_bytes

    @property
    def layer_bytes(self) -> int:
        """Of the layers' own weights, which are widened if they are trained."""
        return self.stored_bytes if self.lora or self.zero_stage is not None else 4

    @functools.cached_property
    def adapted(self) -> list[Linear]:
        lora = self.lora or {}
        is_default = lora.get("target_modules") == "all-linear"
        return [
            linear
            for linear in (self.dimensions.adaptable if is_default else self.dimensions.linears)
            if is_named(lora.get("target_modules"), linear.path) and not in_tower(linear.path)
            if not is_named(lora.get("exclude_modules"), linear.path)
        ]

    @functools.cached_property
    def adapted_experts(self) -> list[Linear]:
        lora = self.lora or {}
        wanted = lora.get("target_parameters")
        if wanted is None and lora.get("target_modules") == "all-linear":
            wanted = "all-linear"
        return [
            stack
            for stack in self.dimensions.expert_stacks
            if is_named(wanted, stack.path)
            if not is_named(lora.get("exclude_modules"), stack.path.rpartition(".")[0])
        ]

    @functools.cached_property
    def adapter_of_linears(self) -> int:
        """In parameters, as are the next two."""
        rank = self.lora["r"] if self.lora else 0
        return sum(rank * (each.inputs + each.outputs) * each.count for each in self.adapted)

    @functools.cached_property
    def adapter_of_experts(self) -> int:
        rank = self.lora["r"] if self.lora else 0
        return sum(
            rank * rank_multiple(each.path) * (each.inputs + each.outputs) * each.count
            for each in self.adapted_experts
        )

    @functools.cached_property
    def linears_trained_whole(self) -> int:
        """Beside an adapter."""
        whole = (self.lora or {}).get("modules_to_save")
        return sum(
            each.parameters for each in self.dimensions.linears if is_named(whole, each.path)
        )

    @functools.cached_property
    def trained(self) -> int:
        """Parameters that get gradients."""
        if not self.lora:
            return self.dimensions.parameters
        whole = self.lora.get("modules_to_save") or []
        tables = sum(1 for name in whole if re.search("head|embed|wte", name))
        # Where weights are sharded, token rows are trained in whole copies of the tables.
        if self.trains_token_rows and self.shards_weights:
            tables += 1 if self.dimensions.tied else 2
        adapter = self.adapter_of_linears + self.adapter_of_experts
        return adapter + self.linears_trained_whole + tables * self.dimensions.head

    @property
    def trains_head(self) -> bool:
        if not self.lora or self.trains_token_rows:
            return True
        return any("head" in n for n in self.lora.get("modules_to_save") or [])


def recomputes(arguments: Mapping[str, Any]) -> bool:
    """Whether gradient checkpointing is on, by either of its names."""
    newer = arguments.get("activation_checkpointing")
    return bool(arguments.get("gradient_checkpointing") if newer is None else newer)


def trains_loaded_weights(lora: Mapping[str, Any] | None) -> bool:
    """Whether any that are trained come in `model.dtype`. PEFT makes its own in float32."""
    return not lora or bool(lora.get("modules_to_save")) or lora.get("bias", "none") != "none"


def tokens_per_slice(vocabulary: int, on_gpu: bool) -> int:
    return max(_FEWEST_TOKENS, (_LOGITS_ON_GPU if on_gpu else _LOGITS_ON_CPU) // vocabulary)


def tokens_per_pass(
    dimensions: Dimensions, strategy: str, processes: int, on_gpu: bool
) -> int | None:
    """How many of a flat micro-batch go through the model at once. None for all of them.

    Several processes would have to agree on the number of passes, and DeepSpeed counts them.
    """
    if on_gpu or processes > 1 or strategy != "ddp":
        return None
    return max(_TOKENS_IN_A_PASS, _STATES_IN_A_PASS // (dimensions.width * dimensions.layers))


def slices_kept(vocabulary: int) -> int:
    """On a CPU, for the gradient of a head that TRL's losses train."""
    return _LOGITS_KEPT // (tokens_per_slice(vocabulary, on_gpu=False) * vocabulary)


class RanAs(Record):
    """What a training's speed depended on, besides its parameters."""

    shape: Dimensions | None
    strategy: str
    processes: int
    on_gpu: bool
    recomputes: bool
    uses_vllm: bool
