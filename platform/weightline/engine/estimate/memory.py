"""The memory of one training process at its peak."""

import math
from dataclasses import replace

from weightline.ml.train.speed_ups.architectures import can_slice, is_flat
from weightline.ml.train.workload import (
    FEWEST_PASSES_TO_PACK,
    FOUR_BIT_BYTES,
    MOST_PACKED_BYTES,
    SLICE_COPIES,
    Workload,
    slices_kept,
    tokens_per_pass,
    tokens_per_slice,
)
from weightline.recipe.train import MUON

# Tensors that an activation function keeps, where it is written as several operations.
_KEPT_BY_ACTIVATION = {"gelu_new": 4, "gelu_fast": 6, "quick_gelu": 2}
# On a GPU, TRL's losses score this many tokens against this much of the vocabulary at a time.
_TILE_TOKENS, _TILE_VOCABULARY = 4096, 32_768

# Python, torch and the trainer; on a GPU, the CUDA context, cuBLAS and NCCL.
_CPU_RUNTIME, _GPU_RUNTIME = 0.65e9, 1e9
# What the allocator holds beyond the tensors in use.
_CPU_SLACK, _GPU_SLACK = 0.1, 0.08
# DeepSpeed's `stage3_max_live_parameters`.
_LIVE_PARAMETERS = 1e9
# A layer's gradients arrive while its activations go.
_ARRIVED_AT_THE_PEAK = 0.5
_VLLM_SHARE = 0.3
# Whatever weightline chooses or suggests leaves the rest for the estimate's own error.
SAFE_SHARE = 0.9


def _kept_by_layers(work: Workload) -> float:
    """By all layers together, without gradient checkpointing."""
    per_token = _norms(work) + _inputs_of_linears(work) + _attention(work) + _mlp(work)
    if work.dimensions.residual_dropout:
        per_token += 2 * work.dimensions.layers * work.dimensions.width * _mask_bytes(work)
    return per_token * work.tokens_at_once


def _kept_between_layers(work: Workload) -> float:
    """With it: each layer's input."""
    dimensions = work.dimensions
    return work.tokens_at_once * dimensions.width * dimensions.layers * work.stream_bytes


def _backward_scratch(work: Workload) -> float:
    """Gradients on their way through one layer."""
    dimensions = work.dimensions
    widest = max((linear.inputs for linear in dimensions.linears), default=dimensions.width)
    return work.tokens_at_once * (2 * widest * work.compute_bytes + 2 * dimensions.width * 4)


def _loss_scratch(work: Workload) -> float:
    """The logits, their softmax, and the gradients of both."""
    dimensions, tokens = work.dimensions, work.tokens_at_once
    if not work.cost.has_logits:
        return 0
    if copies := work.cost.whole_logits:
        rows = min(tokens, tokens_per_slice(SLICE_COPIES * dimensions.vocabulary, work.on_gpu))
        return (copies * tokens + SLICE_COPIES * rows) * dimensions.vocabulary * 4
    if not work.cost.is_padded:
        if work.arguments.get("use_liger_kernel"):
            return 2 * dimensions.head * 4
        if can_slice(dimensions.model_type, work.lora, work.arguments):
            return _sliced_loss(work)
        return (
            tokens * dimensions.vocabulary * (3 * 4 + dimensions.caps_logits * work.compute_bytes)
        )
    if work.on_gpu:
        logits = min(tokens, _TILE_TOKENS) * _TILE_VOCABULARY
    else:
        slices = 1 + work.trains_head * slices_kept(dimensions.vocabulary)
        rows = min(tokens, slices * tokens_per_slice(dimensions.vocabulary, on_gpu=False))
        logits = rows * dimensions.vocabulary
    return logits * work.compute_bytes + work.trains_head * dimensions.head * 4


def _sliced_loss(work: Workload) -> float:
    """One slice's logits, and the gradients of the head and of its input."""
    dimensions, narrow = work.dimensions, work.compute_bytes % 4
    rows = min(work.tokens_at_once, tokens_per_slice(dimensions.vocabulary, work.on_gpu))
    logits = rows * dimensions.vocabulary * (4 + 4 * dimensions.caps_logits + 2 * narrow)
    # FSDP's buffers have the 16-bit gradient already.
    head = work.trains_head * dimensions.head * (4 + narrow * (not work.is_fsdp))
    return logits + head + work.tokens_at_once * dimensions.width * 2 * 4


def _norms(work: Workload) -> float:
    dimensions = work.dimensions
    if dimensions.norm == "layer":
        return dimensions.normalized * (4 if work.mixed_precision else work.stream_bytes)
    # An RMS norm works in 32 bits, and keeps its result as well if it has a weight to train.
    return dimensions.normalized * (
        4 + (dimensions.norm == "rms" and not work.lora) * work.stream_bytes
    )


def _inputs_of_linears(work: Workload) -> float:
    """Only trained layers keep theirs. Siblings share one, unless each casts it for itself."""
    size, total, shared = work.compute_bytes, 0.0, {}
    drops = bool(work.lora and work.lora.get("lora_dropout"))
    casts = work.trained_bytes > size and not (work.is_fsdp and work.mixed_precision)
    for linear in work.adapted if work.lora else work.dimensions.linears:
        count = linear.count * work.dimensions.share_of_tokens(linear)
        numbers = linear.inputs * count
        if work.lora and (drops or casts):
            own = size if work.mixed_precision else work.trained_bytes
            total += numbers * (own + drops * _mask_bytes(work))
        elif work.stream_bytes > size and not linear.ends_block:
            total += numbers * size
        elif not (linear.ends_block and linear.in_attention):  # Attention keeps that one.
            shared[linear.in_attention, linear.ends_block, linear.inputs] = numbers * size
        total += work.lora["r"] * count * size if work.lora else 0
    return total + sum(shared.values()) + work.trains_head * work.dimensions.width * size


def _attention(work: Workload) -> float:
    dimensions, size = work.dimensions, work.compute_bytes
    # On CPUs, dropout makes torch fall back to the plain formula.
    is_plain = work.eager_attention or (dimensions.attention_dropout and not work.on_gpu)
    is_masked = work.cost.is_padded and not is_flat(work)
    groups = dimensions.heads if is_plain or is_masked else dimensions.key_value_heads
    kept = 2 * (dimensions.heads + groups) * dimensions.head_size * size
    if is_plain:
        cast = size if size < 4 else 0
        dropout = dimensions.attention_dropout * (size + _mask_bytes(work))
        kept += dimensions.heads * work.length * (4 + (dropout or cast))
    elif is_masked:
        kept += work.length * size
    elif is_flat(work):  # Its result is put back into the row's order.
        kept += dimensions.heads * dimensions.head_size * size
    return dimensions.layers * kept


def _mlp(work: Workload) -> float:
    dimensions = work.dimensions
    mlp = [
        (each, each.count * dimensions.share_of_tokens(each))
        for each in dimensions.linears
        if not each.in_attention
    ]
    widened = sum(each.outputs * n for each, n in mlp if each.inputs == dimensions.width)
    inner = sum(each.inputs * n for each, n in mlp if each.inputs != dimensions.width) or widened
    is_gated = widened > 1.5 * inner
    numbers = inner * (_KEPT_BY_ACTIVATION.get(dimensions.activation, 1) + 2 * is_gated)
    if dimensions.activation == "relu2" and work.on_gpu and work.mixed_precision:
        numbers += 2 * inner  # CUDA's autocast squares in 32 bits.
    # An expert has three matrices and keeps four vectors, and a copy of its input and output.
    experts = 4 * dimensions.expert_parameters * dimensions.active_share / (3 * dimensions.width)
    copies = 2 * dimensions.experts_per_token * dimensions.layers * dimensions.width
    return (numbers + experts + copies) * work.compute_bytes


def _mask_bytes(work: Workload) -> int:
    return 1 if work.on_gpu else work.compute_bytes


Parts = dict[str, float]


def memory_parts(work: Workload, capacity: float | None = None) -> Parts:
    """Bytes by name, which add up to the peak. vLLM takes a share of the GPU's `capacity`."""
    parts = tensor_parts(work)
    runtime, slack = (_GPU_RUNTIME, _GPU_SLACK) if work.on_gpu else (_CPU_RUNTIME, _CPU_SLACK)
    overhead = runtime + slack * sum(parts.values())
    if work.vllm == "colocate" and capacity:
        share = work.arguments.get("vllm_gpu_memory_utilization") or _VLLM_SHARE
        parts["vllm"] = share * capacity
    return parts | {"overhead": overhead}


def peak_memory(work: Workload, capacity: float | None = None) -> float:
    return sum(memory_parts(work, capacity).values())


def tensor_parts(work: Workload) -> Parts:
    """The tensors that exist at the fullest moment of a step."""
    work = _with_one_pass_as_micro_batch(work)
    buffers = _buffers(work) + _table_with_rows(work)
    moments = [each | {"buffers": each.get("buffers", 0) + buffers} for each in _passes(work)]
    update = _update_scratch(work) + (0 if work.shards_weights else buffers)
    moments.append({"gradients": _gradients(work), "buffers": update})
    parts = _held(work) | max(moments, key=lambda moment: sum(moment.values()))
    return {name: size for name, size in parts.items() if size}


def _with_one_pass_as_micro_batch(work: Workload) -> Workload:
    dimensions = work.dimensions
    most = tokens_per_pass(dimensions, work.strategy, work.processes, work.on_gpu)
    # A mixture may have a balancing loss, which needs the whole micro-batch.
    stays_whole = dimensions.expert_parameters or work.arguments.get("neftune_noise_alpha")
    if not (most and work.cost.takes_passes and is_flat(work)) or stays_whole:
        return work
    return replace(work, micro_batch=min(work.micro_batch, math.ceil(most / work.length)))


def state_bytes(work: Workload) -> float:
    """What a process holds whatever the batch is."""
    return sum(_held(work).values()) + _gradients(work)


def _held(work: Workload) -> Parts:
    return {
        "weights": _weights(work),
        "reference": _frozen_model(work) * (work.cost.has_reference and not work.lora),
        **_further_models(work),
        "optimizer": _optimizer(work),
    }


def _further_models(work: Workload) -> Parts:
    """One that is sharded also gathers its head and a layer, or two while it moves on."""
    parts = {}
    for name, each in work.further_models.items():
        shape = each.dimensions
        if not each.is_sharded:
            parts[name] = float(shape.parameters * work.stored_bytes)
            continue
        gathered = work.shards_weights * (shape.head + 2 * shape.layer_parameters)
        held = _share_of_weights(work, shape.parameters * work.weight_bytes)
        parts[name] = held + gathered * work.compute_bytes
    return parts


def fitting_micro_batch(work: Workload, capacity: float) -> int:
    """The largest divisor of a process's share that leaves some room, or else 1."""
    sizes = (size for size in range(work.share, 1, -1) if work.share % size == 0)
    room = SAFE_SHARE * capacity
    fitting = (n for n in sizes if peak_memory(replace(work, micro_batch=n), capacity) <= room)
    return next(fitting, 1)


def optimizer_bytes(work: Workload) -> float:
    """For each trained parameter. DeepSpeed also keeps a master copy, and all of it in 32 bits."""
    name, is_deepspeed = str(work.arguments.get("optim", "adamw")), work.zero_stage is not None
    size = 1 if "8bit" in name else 0.5 if "4bit" in name else work.trained_bytes
    size = 4 if is_deepspeed and "bit" not in name else size
    states = {"sgd": 0, "adafactor": 0, "lion": 1, "rmsprop": 1, "adagrad": 1, "ademamix": 3}
    count: float = next((count for kind, count in states.items() if kind in name), 2)
    if name == MUON and not is_deepspeed:  # One tensor for each matrix that it takes from AdamW.
        count -= min(1, sum(linear.parameters for linear in work.dimensions.linears) / work.trained)
    return count * size + 4 * is_deepspeed


def _passes(work: Workload) -> list[Parts]:
    """Activations shrink through the backward pass while gradients grow, so it peaks at an end."""
    dimensions, gradients = work.dimensions, _gradients(work)
    earlier = gradients if work.micro_batch < work.share or work.zero_stage == 3 else 0
    # PEFT adds an adapter to a copy of the experts, which the backward pass needs.
    experts = sum(each.parameters for each in work.adapted_experts) * work.compute_bytes
    all_layers = _kept_by_layers(work) + experts
    one_layer, scratch = all_layers / dimensions.layers, _backward_scratch(work)
    scratch += _ARRIVED_AT_THE_PEAK * experts / dimensions.layers
    kept = _kept_between_layers(work) if work.recomputes else all_layers
    casts = _cast_weights(work)
    kept_casts = 0 if work.recomputes else casts
    # The embedding's gradient comes last and whole, and is only then added to an earlier one.
    copies = (
        2 * dimensions.tied
        + bool(earlier and not dimensions.tied)
        + (gradients < dimensions.parameters)
    )
    last_gradient = 0 if work.lora else copies * dimensions.head * work.trained_bytes
    if work.is_fsdp and not work.lora:  # It is whole only once, and once more to be reduced.
        last_gradient = dimensions.head * (work.compute_bytes + 4)
    loss, in_a_layer = _loss_scratch(work), _gathered_in_a_layer(work)
    # What the last norm and the head keep is gone before a layer is recomputed.
    at_the_head = kept + work.recomputes * work.tokens_at_once * dimensions.width * 8
    moments = [
        {"gradients": earlier, "activations": at_the_head, "loss": loss, "buffers": kept_casts},
        {"gradients": earlier, "activations": at_the_head, "loss": loss * 2 / 3, "buffers": casts},
        {
            "gradients": earlier,
            "activations": kept + work.recomputes * one_layer + scratch,
            "buffers": kept_casts + in_a_layer,
        },
        {"gradients": gradients, "activations": one_layer + scratch, "buffers": in_a_layer},
        {"gradients": gradients, "buffers": last_gradient},
    ]
    if work.cost.generates and not work.vllm:
        moments.append({"generation": _generation(work)})
    if writer := work.further_models.get(work.cost.writer or ""):
        moments.append({"generation": _generation(replace(work, dimensions=writer.dimensions))})
    return moments


def _weights(work: Workload) -> float:
    trained = _share_of_weights(work, work.trained * work.trained_bytes)
    return trained + (_frozen_model(work) if work.lora else 0)


def _frozen_model(work: Workload) -> float:
    dimensions = work.dimensions
    packed = sum(linear.parameters for linear in dimensions.linears) if work.four_bit else 0
    total = packed * FOUR_BIT_BYTES + (dimensions.parameters - packed) * work.weight_bytes
    return _share_of_weights(work, total)


def _share_of_weights(work: Workload, total: float) -> float:
    if work.offloads_weights and work.on_gpu:
        return 0
    return total / (work.shards if work.shards_weights else 1)


def _gradients(work: Workload) -> float:
    if work.offloads_optimizer and work.on_gpu:
        return 0
    is_sharded = work.is_fsdp or (work.zero_stage or 0) >= 2
    return work.trained * work.trained_bytes / (work.shards if is_sharded else 1)


def _optimizer(work: Workload) -> float:
    if work.offloads_optimizer and work.on_gpu:
        return 0
    is_sharded = work.strategy not in ("ddp", "zero0")
    return work.trained * optimizer_bytes(work) / (work.shards if is_sharded else 1)


def _buffers(work: Workload) -> float:
    """What a strategy holds in order to talk to its peers."""
    dimensions, size = work.dimensions, work.compute_bytes
    if work.strategy == "ddp":  # Its buckets are a second copy of the gradients.
        return (work.processes > 1) * work.trained * work.trained_bytes
    layer = work.dimensions.layer_parameters
    if work.is_fsdp:  # The head and its gradient, which stay to the end, and the next layer.
        return ((1 + work.trains_head) * dimensions.head + layer) * size
    if work.zero_stage == 3:
        return min(dimensions.parameters, max(_LIVE_PARAMETERS, layer + dimensions.head)) * size
    return 0


def _gathered_in_a_layer(work: Workload) -> float:
    """Under FSDP: its weights and gradients, and the last layer's, which are reduced in 32 bits."""
    if not work.is_fsdp:
        return 0
    layer, size = work.dimensions.layer_parameters, work.compute_bytes
    trained = work.trained / work.dimensions.layers if work.lora else layer
    return layer * size + trained * (_ARRIVED_AT_THE_PEAK * size + 4)


def _table_with_rows(work: Workload) -> float:
    """PEFT puts token rows into a copy of the head, which then gets a gradient of its size."""
    is_copied = work.trains_token_rows and not work.shards_weights
    return is_copied * 2 * work.dimensions.head * work.weight_bytes


def _cast_weights(work: Workload) -> float:
    """Autocast makes a 16-bit copy of each 32-bit matrix, and the backward pass needs it."""
    if work.stream_bytes == work.compute_bytes:
        return 0
    return (
        work.dimensions.head if work.four_bit else work.dimensions.multiplied
    ) * work.compute_bytes


def _update_scratch(work: Workload) -> float:
    if work.zero_stage is not None:  # It copies its share of the gradients to 32 bits.
        share = work.trained / work.processes
        share = min(share, _LIVE_PARAMETERS) if work.zero_stage == 3 else share
        size = 4 + (work.zero_stage == 2) * work.trained_bytes  # Stage 2 flattens them first.
        return 0 if work.offloads_optimizer and work.on_gpu else size * share
    is_unfused = work.on_gpu and work.arguments.get("optim") == "adamw_torch"
    return _gradients(work) if is_unfused else 0


def _generation(work: Workload) -> float:
    """A process writes all its completions at once, whatever the micro-batch."""
    dimensions, given = work.dimensions, work.arguments
    batch = given.get("generation_batch_size") or work.global_batch * (
        given.get("steps_per_generation") or 1
    )
    cache = (
        2
        * dimensions.layers
        * dimensions.key_value_heads
        * dimensions.head_size
        * work.stream_bytes
    )
    repeated = 2 * dimensions.heads * dimensions.head_size * work.stream_bytes
    per_sequence = work.length * (cache + repeated) + 4 * dimensions.vocabulary * 4
    gathers = work.shards_weights and given.get("ds3_gather_for_generation", True)
    whole_model = dimensions.parameters * work.compute_bytes if gathers else _cast_weights(work)
    return batch / work.processes * per_sequence + whole_model + _packed_weights(work)


def _packed_weights(work: Workload) -> float:
    """The copies that a CPU generates from."""
    is_whole_and_wide = not (work.shards_weights or work.four_bit) and work.compute_bytes == 4
    if work.on_gpu or not is_whole_and_wide or work.completion_length < FEWEST_PASSES_TO_PACK:
        return 0
    return min(4 * work.dimensions.multiplied, MOST_PACKED_BYTES)
