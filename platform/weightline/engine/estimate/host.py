"""What a training needs beside its GPUs: a node's memory and disk, and room in the store."""

from weightline.engine.estimate.memory import optimizer_bytes, peak_memory
from weightline.job.needs import (
    CORES_PER_PROCESS,
    GB,
    GPU_PROCESS_BYTES,
    ModelSize,
    Needs,
)
from weightline.ml.models.dimensions import Dimensions
from weightline.ml.train.workload import Workload
from weightline.recipe.checkpoints import CheckpointPolicy
from weightline.store.cache import DEFAULT_LIMIT

_AGENT_BYTES, _TORCHRUN_BYTES = 0.15 * GB, 0.2 * GB
# On CPUs, a save's copies and the gathered layers leave holes in one heap. It was measured as 1.3.
_HEAP_UNDER_FSDP = 1.4
# What is gathered for one file of a model, before that is written.
_FILE_BYTES = 2 * GB
# Saves are skipped while so many wait to be uploaded.
_WAITING_SAVES = 2


def checkpoint_bytes(work: Workload) -> float:
    # Stage 3 has the weights only in its optimizer. Under ZeRO, an adapter also has its own file.
    copies = (work.zero_stage != 3) + (work.zero_stage is not None and bool(work.lora))
    return work.trained * (copies * work.trained_bytes + optimizer_bytes(work))


def checkpoints_kept(policy: CheckpointPolicy, steps: int | None) -> int:
    """The most that are in the store at once: the newest arrives before the oldest goes."""
    milestones = steps // policy.keep_every if steps and policy.keep_every else 0
    kept = policy.keep_last + policy.keep_best + milestones + 1
    if steps and policy.every_steps and not policy.every_minutes:
        return min(kept, -(-steps // policy.every_steps) + milestones)
    return kept


def stored_bytes(work: Workload, policy: CheckpointPolicy, steps: int | None) -> float:
    """Of the checkpoints in the store, at their most."""
    kept = checkpoints_kept(policy, steps) + (work.kept_for_more_steps == "earlier")
    return kept * checkpoint_bytes(work) + _beside_the_last(work)


def _beside_the_last(work: Workload) -> float:
    """A last save that keeps the training's state also has the finished model."""
    if work.kept_for_more_steps != "last":
        return 0
    if work.strategy == "ddp":  # There they are the same, unless the model is rounded.
        return work.trained * 2 * (work.dtype == "bfloat16")
    return work.trained * 4


def checkpoint_bytes_on_a_node(work: Workload) -> float:
    """On the first, which writes the most."""
    whole = checkpoint_bytes(work)
    if work.is_fsdp:
        return whole / work.nodes
    sharded = work.trained * optimizer_bytes(work) if work.zero_stage else 0
    return whole - sharded * (1 - 1 / work.nodes)


def scratch_bytes(work: Workload, dataset_bytes: int, store_is_on_disk: bool) -> float:
    """On the first node, when the last save follows others that are still to be uploaded.

    A fast store leaves much of it unused, but ruling out a second waiting save would idle the GPUs.
    It is no hard bound either: a stop or a pinned step is saved however many wait.
    """
    saved = checkpoint_bytes_on_a_node(work)
    has_state = work.strategy == "ddp" or work.kept_for_more_steps == "last"
    last = saved + _beside_the_last(work) if has_state else work.trained * 4
    written = _WAITING_SAVES * saved + last
    if store_is_on_disk:  # Its files are read where they lie.
        return written
    model = (work.dimensions.parameters + _further_parameters(work)) * work.stored_bytes
    # The cache keeps the newest checkpoint. Under hsdp each node resumes from all of it.
    earlier = checkpoint_bytes(work) if work.strategy == "hsdp" else saved
    return written + model + earlier + min(dataset_bytes, DEFAULT_LIMIT)


def host_bytes(work: Workload) -> float:
    """On the first node, at its fullest. Mapped files don't count: the kernel can drop them."""
    ranks = work.processes_per_node
    launchers = _AGENT_BYTES + _TORCHRUN_BYTES * (work.processes > 1)
    if not work.on_gpu:
        held = ranks * peak_memory(work)
        return launchers + (_HEAP_UNDER_FSDP * (held + _saving(work)) if work.is_fsdp else held)
    offloaded = work.offloads_optimizer * work.trained * (optimizer_bytes(work) + 4 + 2)
    frozen = _all_parameters(work) * work.weight_bytes
    offloaded += work.offloads_weights * frozen
    # Torch rounds pinned buffers, of gradients and of weights, up to a power of two.
    offloaded += work.offloads_optimizer * work.trained * 4 + work.offloads_weights * frozen
    passing = max(_loading(work), _saving(work))
    return launchers + ranks * GPU_PROCESS_BYTES + offloaded / work.nodes + passing


def server_needs(model: ModelSize | None, gpus: int) -> Needs:
    """vLLM has a process for each GPU, which reads its weights tensor by tensor, and two more."""
    cores = CORES_PER_PROCESS * (gpus + 1)
    if model is None:
        return Needs(cores)
    memory = (gpus + 2) * GPU_PROCESS_BYTES + gpus * model.largest_part
    return Needs(cores, memory, disk=model.loaded)


def largest_part(dimensions: Dimensions) -> int:
    """The embedding or one layer, in float32."""
    return 4 * max(dimensions.head, int(dimensions.layer_parameters))


def _loading(work: Workload) -> float:
    shapes = [work.dimensions, *(each.dimensions for each in work.further_models.values())]
    ranks = work.processes_per_node
    model = max(each.parameters for each in shapes) * work.stored_bytes
    if work.zero_stage is None or work.four_bit:  # Tensors go to the GPU one by one.
        return ranks * min(model, max(map(largest_part, shapes)))
    return model if work.zero_stage == 3 else ranks * _all_parameters(work) * work.stored_bytes


def _saving(work: Workload) -> float:
    """Under FSDP, each rank's copy of its part stays while training goes on.

    Under ZeRO, each rank reads all of its part when it resumes.
    """
    model = work.trained * 4
    if work.strategy == "ddp":
        return model
    last = min(model, _FILE_BYTES + largest_part(work.dimensions))
    return max(checkpoint_bytes_on_a_node(work), last)


def _all_parameters(work: Workload) -> int:
    copies = 2 if work.cost.has_reference and not work.lora else 1
    return copies * work.dimensions.parameters + _further_parameters(work)


def _further_parameters(work: Workload) -> int:
    return sum(each.dimensions.parameters for each in work.further_models.values())
